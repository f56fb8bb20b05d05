"""Raw text logs, with or without an envelope."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import BinaryIO

import msgspec
import numpy as np
import polars as pl
from numpy.typing import NDArray

from unbraid._events import Events, ReadOptions
from unbraid._events.fields import ERROR_LEVELS, Field, format_names, make_unique_name
from unbraid._events.reading import LOG_VERSION, ReadWarning
from unbraid.errors import InputError
from unbraid.io.input_file import InputFile, NoEventsError, format_file_names
from unbraid.io.limits import check_line_lengths, check_symbol_count
from unbraid.io.logs.continuations import MAX_INTERLEAVED_LINES, LineKind
from unbraid.io.logs.entries import Entries, find_structure, read_entries
from unbraid.io.logs.fields import is_pattern
from unbraid.io.ordering import group_by_case, group_by_file
from unbraid.io.timestamps import NO_TIME, Times

_MIN_STYLE_FRACTION = 0.02
"""A header style with a smaller fraction of the lines that share its timestamp layout is not another logger."""
_MIN_COLUMN_FRACTION = 0.05
_MAX_FIELD_COLUMNS = 12
_HEADER_FIELDS = ("service", "pid", "thread", "level", "host", "ip")
_BOUNDARY_WINDOW_BYTES = 1 << 13


def parse(input_files: Sequence[InputFile], options: ReadOptions) -> tuple[Events, Times]:
    """Return an untimed event for each entry, whose symbol is its template, and the times. Files share templates."""
    name, has_several = format_file_names(input_files), len(input_files) > 1
    texts = [each.text.removesuffix(b"\n") for each in input_files] if has_several else [input_files[0].text]
    first_lines = np.cumsum([0, *(text.count(b"\n") + 1 for text in texts[:-1])])
    for each in input_files:
        check_line_lengths(each.name, each.text, each.line_offset)
    entries = read_entries(b"\n".join(texts), options)
    if not len(entries.lines):
        remedy = "Check that it is the same kind of log as the model's" if options.templates else "Check the format"
        raise NoEventsError(f"{name}: no line starts a log entry. {remedy}.")
    if options.time_format and not options.templates and (entries.times.values == NO_TIME).all():
        raise InputError(f"{name}: no line has a time like {options.time_format!r}. Check the time format.")
    check_symbol_count(f"{name}: the list of templates", len(entries.symbols))
    file_indices = np.searchsorted(first_lines, entries.lines, side="right") - 1
    file_names = [each.name for each in input_files] if has_several or options.case == "file" else None
    source = _LogSource(entries, name, options, file_names, file_indices if file_names else file_indices[:0])
    events = replace(
        Events.from_codes(entries.codes, entries.symbols),
        lines=entries.lines + 1 + input_files[0].line_offset - first_lines[file_indices],
        layouts=_find_layouts(entries),
        writers=_find_writers(entries),
        reading=_resolve_options(options, entries),
        field_source=source,
        message_counts=entries.message_counts,
        warnings=_count_directives(entries),
    )
    if options.case:
        events = group_by_case(events, source.get_field_column(options.case), strip=False)
    elif has_several:
        events = group_by_file(events, file_indices)
    return replace(events, table=cache(lambda: source.build_table(events))), entries.times


def write_part(events: Events, keep: NDArray[np.bool_], file: BinaryIO) -> None:
    """Write the entries at `keep` as they are in the input."""
    if events.reading is not None and events.reading.w3c_columns:
        file.write(f"#Fields: {' '.join(events.reading.w3c_columns)}\n".encode())
    file.write((events.get_texts(np.flatnonzero(keep), whole=True) + "\n").str.join("").cast(pl.Binary).item())


def find_entry_boundary(text: bytes) -> int:
    """Return the last offset in `text` before which all entries are complete, whatever follows, or 0.

    Only the end of `text` is parsed, in a window that grows until it holds a boundary.
    """
    end, size = text.rfind(b"\n") + 1, _BOUNDARY_WINDOW_BYTES
    while end:
        start = text.find(b"\n", end - size) + 1 if size < end else 0
        window = text[start : max(end - 1, start)]
        if line := _find_last_boundary(window.decode(errors="replace").encode(), is_complete=start == 0):
            return start + len(window) - len(window.split(b"\n", line)[-1])
        if start == 0:
            break
        size *= 4
    return 0


def _find_last_boundary(text: bytes, is_complete: bool) -> int:
    """The last line that no entry spans. Unless `is_complete`, the text may start inside an entry."""
    structure = find_structure(text, ReadOptions(format="log"))
    starts, kinds = structure.starts, structure.kinds[structure.shapes.indices]
    indices, is_header = np.arange(len(starts)), kinds & LineKind.HEADER > 0
    earliest_below = np.minimum.accumulate(np.where(starts >= 0, starts, len(starts))[::-1])[::-1]
    is_boundary = (earliest_below >= indices) & (starts == indices)
    if not is_boundary[is_header].any():
        # Without a header, a line starts an entry only in the context of the next line and the block above.
        is_boundary &= (indices < indices[kinds & LineKind.BLANK == 0].max(initial=0)) & (is_complete | (indices > 256))
        is_boundary &= kinds & LineKind.INDENTED == 0
    else:
        is_boundary &= is_header
    # The lines from a `Key: value` line on might form a block at the start of a chunk.
    if (is_boundary & (kinds & LineKind.PROPERTY == 0)).any():
        is_boundary &= kinds & LineKind.PROPERTY == 0
    if (envelopes := structure.envelopes) is None:
        return int(indices[is_boundary].max(initial=0))
    # The entry of another writer, or a record of several lines, may be incomplete at either end of the text.
    is_boundary &= indices < len(starts) - MAX_INTERLEAVED_LINES
    is_boundary &= is_complete | (indices > MAX_INTERLEAVED_LINES)
    is_boundary &= np.diff(envelopes.line_indices, prepend=-1) > 0
    return int(envelopes.line_indices[is_boundary].max(initial=0))


def get_chunk_header(text: bytes) -> bytes:
    """Return the last W3C `#Fields` directive of `text`, which the next chunk needs, or nothing."""
    start = text.rfind(b"#Fields:") if text.startswith(b"#") else -1
    return text[start : text.find(b"\n", start) + 1] if start >= 0 else b""


@dataclass(frozen=True)
class _LogSource:
    """The FieldSource of a raw log. `name` is that of its files, for error messages."""

    entries: Entries
    name: str
    options: ReadOptions
    file_names: list[str] | None
    file_indices: NDArray[np.int64]
    _cache: dict[frozenset[str] | None, dict[str, Field]] = field(default_factory=dict)

    def extract_fields(self, events: Events, names: Collection[str] | None, limit: int | None) -> dict[str, Field]:
        if limit is not None and limit < len(events):
            return self.entries.extract_fields(names, limit)
        key = None if names is None or None in self._cache else frozenset(names)
        if key not in self._cache:
            self._cache[key] = self.entries.extract_fields(names)
        return {name: each for name, each in self._cache[key].items() if names is None or name in names}

    def get_column(self, events: Events, name: str) -> pl.Series:
        if name == "text":
            return self.entries.get_entry_texts(np.arange(len(events)))
        if name == "line":
            return pl.Series("line", events.lines)
        if name == "event" or (name == "time" and events.times is not None):
            return events.to_frame()[name]
        return self.get_field_column(name)

    def get_texts(self, events: Events, rows: NDArray[np.int64], whole: bool) -> pl.Series:
        return self.entries.get_entry_texts(rows) if whole else self.entries.get_messages(rows)

    def find_error_messages(self, events: Events) -> NDArray[np.bool_]:
        entries, kinds = self.entries, self.entries.structure.kinds
        is_crash = (kinds & (LineKind.CRASH | LineKind.TRACE_START) > 0) & (kinds & LineKind.HEADER == 0)
        is_error = np.array([line.level in ERROR_LEVELS for _, line in entries.forms])[entries.form_indices]
        is_error[is_crash[entries.structure.shapes.indices[entries.inner_lines]]] = True
        return is_error

    def get_field_column(self, name: str) -> pl.Series:
        if name == "file" and self.file_names:
            return pl.Series("file", self.file_names).gather(self.file_indices)
        column = self.entries.field(name)
        # A batch or a new file may lack the case field of a model.
        if not column.count() and not (self.options.templates and name == self.options.case):
            names = format_names(_select_columns(self.entries.extract_fields(), len(column))) or "none"
            raise InputError(
                f"{self.name}: no line has {name!r}. Give a regular expression, or a field (found: {names})."
            )
        return column

    def build_table(self, events: Events) -> pl.DataFrame:
        """The columns `line`, `time`, `event` and `text`, the case, and the most frequent fields."""
        table = events.to_frame().drop("case", strict=False).insert_column(0, self.get_column(events, "line"))
        table = table.with_columns(self.get_column(events, "text"))
        if has_file := len(self.file_names or ()) > 1:
            table.insert_column(0, self.get_field_column("file"))
        fields, case = self.extract_fields(events, None, None), self.options.case
        for name in dict.fromkeys(filter(None, [case, *_select_columns(fields, len(events))])):
            if name != "file" or not has_file:
                column = self.get_field_column(name) if name == case else fields[name].to_column(len(events))
                table = table.with_columns(
                    column.alias(make_unique_name("case" if is_pattern(name) else name, table.columns))
                )
        return table


def _select_columns(fields: dict[str, Field], event_count: int) -> list[str]:
    """The names of the frequent `fields` but plain numbers: those of the header first, then identifiers."""
    frequent = [each for each in fields.values() if len(each.rows) >= _MIN_COLUMN_FRACTION * event_count]
    frequent.sort(key=lambda each: (each.name not in _HEADER_FIELDS, each.kind != "identifier", -len(each.rows)))
    names = [each.name for each in frequent if each.name != "logger" and (each.kind != "number" or each.unit)]
    return names[:_MAX_FIELD_COLUMNS]


def _resolve_options(options: ReadOptions, entries: Entries) -> ReadOptions:
    envelopes = entries.structure.envelopes
    options = msgspec.structs.replace(
        options, time_format=entries.times.order, w3c_columns=envelopes.w3c_columns if envelopes else ()
    )
    if options.templates:
        return options
    templates = tuple(map(str, entries.symbols))
    return msgspec.structs.replace(options, templates=templates, log_version=LOG_VERSION)


def _count_directives(entries: Entries) -> tuple[ReadWarning, ...]:
    envelopes = entries.structure.envelopes
    count = int(envelopes.columns["is_directive"].sum()) if envelopes else 0
    template = "{count:,} lines describe the log itself, and are not events."
    return (ReadWarning("directives", template, count),) if count else ()


def _list_form_symbols(entries: Entries) -> list[int]:
    """The symbol of each form, or -1 if no entry has it."""
    symbols = np.full(len(entries.forms), -1)
    symbols[entries.form_indices] = entries.codes
    return list(symbols.tolist())


def _find_writers(entries: Entries) -> list[str | None] | None:
    """For each symbol, the one service that writes it."""
    services: dict[int, set[str | None]] = defaultdict(set)
    for symbol, (_, line) in zip(_list_form_symbols(entries), entries.forms, strict=True):
        services[symbol].add(line.service)
    writers = [services[code].pop() if len(services[code]) == 1 else None for code in range(len(entries.symbols))]
    return writers if any(writers) else None


def _find_layouts(entries: Entries) -> NDArray[np.int32]:
    """For each symbol, the layout (timestamp and level style) of most of its lines. Unused symbols get 0."""
    counts = np.bincount(entries.form_indices, minlength=len(entries.forms)).tolist()
    # A style that occurs only with alerts may be no level at all, but a message that starts with "ERROR".
    routine = {(layout, line.style) for layout, line in entries.forms if line.style and not line.alert}
    keys = [(layout, line.style if (layout, line.style) in routine else "") for layout, line in entries.forms]
    style_counts: dict[str, Counter[str]] = defaultdict(Counter)
    for (layout, style), count in zip(keys, counts, strict=True):
        style_counts[layout][style] += count
    votes: dict[int, Counter[tuple[str, str]]] = defaultdict(Counter)
    for (layout, style), (_, line), symbol, count in zip(
        keys, entries.forms, _list_form_symbols(entries), counts, strict=True
    ):
        styles = style_counts[layout]
        # An upper-case label, such as PostgreSQL's `DETAIL:`, stands in the position of a level.
        is_label = not style and line.logger.isupper()
        if is_label or style != line.style or styles[style] < _MIN_STYLE_FRACTION * styles.total():
            style = styles.most_common(1)[0][0]
        if symbol >= 0:
            votes[symbol][layout, style] += count
    layouts = np.zeros(len(entries.symbols), np.int32)
    indices: dict[tuple[str, str], int] = {}
    for symbol in sorted(votes):
        layouts[symbol] = indices.setdefault(votes[symbol].most_common(1)[0][0], len(indices))
    return layouts
