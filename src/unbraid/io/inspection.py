"""Summarize what an input holds, and which command to run on it first."""

import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import msgspec
import numpy as np
import polars as pl
from numpy.typing import NDArray

from unbraid._events import Events, ReadOptions, Symbol
from unbraid._events.fields import Field, format_names, normalize_name
from unbraid._events.reading import ReadWarning
from unbraid._summary import Summary, SummaryWriter
from unbraid._text import escape_control_characters, format_count, format_percent
from unbraid.io.formats import detect_formats
from unbraid.io.reader import build_read_options, open_input_files, read_input_files
from unbraid.io.roles import AmbiguousEventColumnError, is_time

_ID_NAME = re.compile(r"id$|case|session|request|trace|user|order|ticket|block|blk|process|thread|instance|job|cart")
_SAMPLE_SIZE = 200_000
"""Columns and fields are described from this many leading events."""
_READ_OPTIONS = ("time", "case", "format", "time_format", "sheet", "encoding")
_LIKELY_ID = "likely id"
_MAX_COLUMNS, _MAX_SYMBOLS, _MAX_NAME_WIDTH, _MAX_EXAMPLE_LENGTH = 20, 15, 24, 300


@dataclass(frozen=True)
class ColumnSummary:
    """A column of a table, or a field. `filled` is the fraction of the events that have it."""

    name: str
    role: str
    distinct: int
    filled: float
    example: str
    kind: str | None = None
    unit: str | None = None


@dataclass(frozen=True)
class SymbolSummary:
    """A symbol with its event count, and for a template the count of errors and the text of an event of either sort."""

    symbol: Symbol
    events: int
    errors: int
    example: str | None
    error_example: str | None


@dataclass(frozen=True)
class InputSummary(Summary):
    """What `unbraid inspect` shows. The attributes are the keys of its JSON."""

    columns: list[ColumnSummary]
    likely_ids: list[str]
    times: dict[str, str] | None
    breaks: int
    symbols: list[SymbolSummary]
    next: list[dict[str, str]]

    @property
    def headline(self) -> str:
        if self.times is None:
            return ""
        first, last = (self.times[end].replace("T", " ").removesuffix(".000000") for end in ("first", "last"))
        return f"Times run from {first} to {last}."

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def render(self, writer: SummaryWriter) -> None:
        if self.headline:
            writer.print_paragraph(self.headline)
            writer.print_blank_line()
        width = len(f"{max((each.events for each in self.symbols), default=0):,}")
        errors = [each for each in self.symbols if each.errors]
        others = [each for each in self.symbols if each.errors < each.events or not each.events]
        if errors:
            _print_symbols(writer, "Errors", [(each.errors, each.symbol, each.error_example) for each in errors], width)
            writer.print_blank_line()
        for heading, is_field in ("Columns", False), ("Fields", True):
            if columns := [each for each in self.columns if (each.kind is not None) == is_field]:
                _print_columns(writer, heading, columns)
                writer.print_blank_line()
        if others:
            heading = "Templates" if any(each.example is not None for each in others) else "Symbols"
            others.sort(key=lambda each: each.errors - each.events)
            rows = [(each.events - each.errors, each.symbol, each.example) for each in others]
            _print_symbols(writer, heading, rows, width)
        if self.breaks:
            writer.print_paragraph(
                f"and {format_count(self.breaks, 'break')}, which no transition crosses", indent="  "
            )
        if others or self.breaks:
            writer.print_blank_line()
        writer.print_paragraph("Next", "bold")
        for step in self.next:
            writer.print_paragraph(f"To {step['why']}:", indent="  ")
            writer.print_command(step["command"])


def _print_symbols(writer: SummaryWriter, heading: str, rows: list[tuple[int, Symbol, str | None]], width: int) -> None:
    writer.print_paragraph(heading, "bold")
    shown, omitted = writer.truncate_list(rows, _MAX_SYMBOLS)
    for count, symbol, example in shown:
        writer.print_row(f"  {count:>{width},}  ", symbol)
        if example and not example.endswith(str(symbol)):
            writer.print_row(f"  {'':>{width}}    e.g. ", example)
    writer.print_omitted_count(omitted)


def _print_columns(writer: SummaryWriter, heading: str, columns: list[ColumnSummary]) -> None:
    writer.print_paragraph(heading, "bold")
    shown, omitted = writer.truncate_list(sorted(columns, key=lambda column: not column.role), _MAX_COLUMNS)
    width = min(max(len(escape_control_characters(column.name)) for column in shown), _MAX_NAME_WIDTH)
    for column in shown:
        filled = "" if column.filled == 1 else f" in {format_percent(column.filled)} of rows"
        example = f", such as {column.example:.60}" if column.distinct else ""
        role = column.role or column.unit or column.kind or ""
        margin = f"  {escape_control_characters(column.name):<{width}}  {role:<10}  "
        writer.print_row(margin, format_count(column.distinct, "value") + filled + example)
    writer.print_omitted_count(omitted)


def inspect_source(
    source: str | os.PathLike[str] | Sequence[str | os.PathLike[str]], **arguments: Any
) -> tuple[Events, InputSummary]:
    """Read `source` with the `arguments` of `read`, and summarize it.

    Where `read` would ask which column holds the events, the first candidate is used, with a warning.
    """
    columns = {key: arguments.get(key) for key in ("event", "time", "case", "time_format", "sheet", "template")}
    options = build_read_options(arguments.get("like"), arguments.get("format"), **columns)
    input_files = open_input_files(source, arguments.get("encoding"))
    formats = detect_formats(input_files, options, arguments.get("format"))
    try:
        events = read_input_files(input_files, formats, options)
    except AmbiguousEventColumnError as error:
        options = msgspec.structs.replace(options, event=tuple(error.choices[:1]))
        events = read_input_files(input_files, formats, options)
        template = "The event could be in any of {columns}. The first is shown: choose with --event."
        warning = ReadWarning("ambiguous_event", template, details={"columns": format_names(error.choices)})
        events = replace(events, warnings=(*events.warnings, warning))
    words = ["-" if each.path is None else each.name for each in input_files]
    words += [word for column in options.event for word in ("--event", column)]
    words += [word for template in options.overrides for word in ("--template", template)]
    for key in filter(arguments.get, _READ_OPTIONS):
        words += [f"--{key.replace('_', '-')}", arguments[key]]
    return events, _summarize_events(events, words)


def _summarize_events(events: Events, command_words: list[str]) -> InputSummary:
    """`command_words` are the files and options that read `events`."""
    assert events.reading is not None
    assert events.table is not None
    options, times = events.reading, events.times
    columns = [] if options.format in ("fasta", "lines", "log") else _summarize_columns(events.table(), options)
    columns += _summarize_fields(events, {column.name for column in columns})
    ids = [column.name for column in columns if column.role == _LIKELY_ID]
    times = None if times is None else times[~np.isnat(times)]
    return InputSummary(
        columns,
        ids,
        None if times is None else {"first": str(times.min()), "last": str(times.max())},
        len(events) - int(events.frequency.sum()),
        _summarize_symbols(events, has_templates=bool(options.templates)),
        [
            {"command": shlex.join(["unbraid", command, *command_words, *arguments]), "why": purpose}
            for command, arguments, purpose in _suggest_commands(events, options, ids)
        ],
    )


def _summarize_symbols(events: Events, *, has_templates: bool) -> list[SymbolSummary]:
    """Those with errors come first, and each group is in order of descending count."""
    counts, symbol_count = events.frequency, len(events.symbols)
    error_counts = np.zeros(symbol_count, np.int64)
    examples: dict[int, str] = {}
    error_examples: dict[int, str] = {}
    if has_templates:
        codes, is_error = events.to_input_order(events.codes), events.find_errors()
        error_counts = np.bincount(codes[is_error] + 1, minlength=symbol_count + 1)[1:]
        error_examples = _find_examples(events, codes, is_error)
        examples = error_examples | _find_examples(events, codes, ~is_error)
    rows = zip(events.symbols, counts.tolist(), error_counts.tolist(), strict=True)
    summaries = [SymbolSummary(*row, examples.get(code), error_examples.get(code)) for code, row in enumerate(rows)]
    return sorted(summaries, key=lambda each: (-each.errors, -each.events))


def _find_examples(events: Events, codes: NDArray[np.int32], mask: NDArray[np.bool_]) -> dict[int, str]:
    """For each of `codes`, the text of its first event at `mask`, with secrets masked."""
    from unbraid.io.logs.secrets import mask_secrets

    rows = np.flatnonzero(mask)
    rows = rows[pl.Series(codes[rows]).arg_unique().to_numpy()]
    texts = mask_secrets(events.get_texts(rows).str.head(2 * _MAX_EXAMPLE_LENGTH))
    return dict(zip(codes[rows].tolist(), texts.str.head(_MAX_EXAMPLE_LENGTH).str.strip_chars(), strict=True))


def _summarize_columns(table: pl.DataFrame, options: ReadOptions) -> list[ColumnSummary]:
    roles = {options.time: "time", options.case: "case"} | dict.fromkeys(options.event, "event")
    summaries = []
    for column in table.head(_SAMPLE_SIZE):
        cells = column.drop_nulls()
        distinct_count = cells.n_unique()
        role = roles.get(column.name) or (_LIKELY_ID if _is_likely_id(cells, distinct_count) else "")
        example = str(cells[0]) if len(cells) else ""
        summaries.append(ColumnSummary(column.name, role, distinct_count, len(cells) / len(column), example))
    return summaries


def _summarize_fields(events: Events, excluded_names: set[str]) -> list[ColumnSummary]:
    """The fields, the most frequent first. A pid or a thread, which is reused, follows others that are as frequent."""
    fields = [each for each in events.extract_fields(limit=_SAMPLE_SIZE).values() if each.name not in excluded_names]
    if not fields:
        return []
    from unbraid.io.logs.secrets import mask_text

    case, event_count = events.reading and events.reading.case, min(len(events), _SAMPLE_SIZE)

    def summarize_field(field: Field) -> ColumnSummary:
        distinct_count, filled = len(field.categories), len(field.rows) / event_count
        is_id = field.kind == "identifier" and filled >= 0.05
        is_id = is_id and _is_likely_id(field.values.alias(field.name), distinct_count)
        role, example = "case" if field.name == case else _LIKELY_ID * is_id, mask_text(field.values[0])
        return ColumnSummary(field.name, role, distinct_count, filled, example, field.kind, field.unit)

    summaries = sorted(map(summarize_field, fields), key=lambda each: (-each.filled, each.name))
    return sorted(summaries, key=lambda each: (-round(each.filled, 1), each.name in ("pid", "thread")))


def _is_likely_id(cells: pl.Series, distinct_count: int) -> bool:
    """Whether the values of `cells` are many and recur, as case ids do, and do not look like measurements."""
    if not (cells.dtype == pl.String or cells.dtype.is_integer()) or not 2 < distinct_count <= 0.7 * len(cells):
        return False
    texts = cells.head(1000).cast(pl.String)
    if is_time(texts[0]) or texts.str.contains(r"^-?\d+[.,]\d+$| .* ").any():
        return False
    is_alphanumeric = texts.str.contains(r"[0-9]").all() and texts.str.contains(r"[^0-9-]").all()
    return bool(_ID_NAME.search(normalize_name(cells.name))) or (is_alphanumeric and distinct_count >= 20)


def _suggest_commands(events: Events, options: ReadOptions, ids: list[str]) -> list[tuple[str, list[str], str]]:
    """The name, extra arguments and purpose of each command that suits `events`."""
    save = ["--save", "normal.json"]
    fit: tuple[str, list[str], str] = ("fit", [], "find how far back it remembers")
    split: tuple[str, list[str], str] = ("split", [], "find the sources that wrote it")
    if options.format == "fasta":
        return [fit, ("segment", [], "cut it into stretches that differ")]
    if events.n_sequences > 1:
        return [fit, ("baseline", save, "learn what a normal sequence is, to check new ones")]
    if not ids:
        return [split, ("sessions", [], "recover the cases, which have no id") if events.timed else fit]
    baseline = ("baseline", ["--case", ids[0], *save], f"learn what is normal for each {ids[0]!r}")
    if options.templates:
        return [split, baseline, ("sessions", [], "recover the sessions")]
    purpose = f"recover the cases, if several share one {ids[0]!r}"
    return [split, baseline, ("sessions", ["--evidence", ids[0]], purpose)]
