"""The event column of a table: its cells as symbols, or if they are messages, their templates and fields."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import msgspec
import numpy as np
import polars as pl
from numpy.typing import NDArray

from unbraid._arrays import as_kernel_array
from unbraid._events import Events, ReadOptions
from unbraid._events.fields import ERROR_LEVELS, Field, find_column, normalize_name
from unbraid._events.reading import LOG_VERSION, ReadWarning
from unbraid.errors import InputError
from unbraid.io.binning import bin_column
from unbraid.io.roles import is_message_name
from unbraid.io.symbols import encode_categories, encode_column, factorize_column

if TYPE_CHECKING:  # The log parser is imported only when needed, because it compiles many patterns.
    from unbraid.io.logs.fields import SparseColumn

_MIN_DISTINCT_SENTENCES = 100
"""Sentences become templates if more than this many differ, and a quarter of the rows do."""
_MIN_DISTINCT_MESSAGES = 20
"""In a JSON log this many suffice, if most of them hold numbers."""
_LOG_KEYS = {"level", "loglevel", "levelname", "severity", "lvl", "logger"}


def encode_event_column(
    frame: pl.DataFrame, options: ReadOptions, input_name: str, categories: pl.Series | None, *, from_file: bool
) -> Events:
    """Return the rows of `frame` as one sequence. With `from_file`, symbols are text without surrounding spaces.

    If `categories` is set, the event column holds indices into it.
    """
    column = _join_columns(frame, options.event, from_file)
    description, is_json = f"{input_name}: column {'+'.join(options.event)!r}", options.format == "jsonl"
    if options.bins is not None:
        return bin_column(column if categories is None else categories.gather(column), options, description)
    is_number = column.dtype.is_numeric() or column.dtype == pl.Boolean
    if column.dtype not in (pl.String, pl.Categorical, pl.Enum) and not (from_file and is_number):
        return replace(Events.from_codes(*encode_column(column, description=description)), reading=options)
    indices, cells = (
        factorize_column(_restore_integers(column)) if categories is None else (column.to_numpy(), categories)
    )
    indices = as_kernel_array(indices, np.int32)
    if not (options.templates or options.overrides or is_free_text(cells, len(indices), options)):
        if not options.as_written and len(cells) < 3 and not any(cells.str.strip_chars()):
            raise InputError(f"{description} is empty in every row. Name another with --event (event=).")
        events = Events.from_codes(*encode_categories(indices, cells, strip=from_file, description=description))
        options = msgspec.structs.replace(options, as_written=True)
        return replace(events, reading=options, field_source=_TableSource(None) if is_json else None)
    from unbraid.io.logs.templates import encode_cells

    codes, symbols, counts = encode_cells(cells, indices, options)
    if not options.templates:
        options = msgspec.structs.replace(options, templates=tuple(map(str, symbols)), log_version=LOG_VERSION)
    warning = ReadWarning("free_text", "The events are free text, so each was replaced by its template.")
    events = replace(Events.from_codes(codes, symbols), reading=options, warnings=() if is_json else (warning,))
    return replace(events, message_counts=counts, field_source=_TableSource((cells, indices)))


def is_free_text(distinct: pl.Series, row_count: int, options: ReadOptions) -> bool:
    """Whether the `distinct` cells of an event column with `row_count` rows are messages, and not names of events."""
    if options.as_written:
        return False
    texts = distinct.gather_every(len(distinct) // 5000 + 1).str.strip_chars()
    space_counts = texts.str.count_matches(" ", literal=True).to_numpy()
    is_diverse = len(distinct) > max(_MIN_DISTINCT_SENTENCES, min(row_count // 4, 20_000))
    if is_diverse and 2 * np.count_nonzero(space_counts > 1) > len(texts):
        return True
    if is_message_name(options.event[-1]):
        return bool(space_counts.any() or (texts.str.len_bytes() > 2 * texts.str.len_chars()).any())
    if options.format != "jsonl" or 2 * np.count_nonzero(space_counts) <= len(texts):
        return False
    return len(distinct) > _MIN_DISTINCT_MESSAGES and 2 * int(texts.str.contains("[0-9]").sum()) > len(texts)


def _join_columns(frame: pl.DataFrame, columns: tuple[str, ...], strip: bool) -> pl.Series:
    if len(columns) == 1 or (nested := [name for name in columns if frame[name].dtype.is_nested()]):
        return frame[columns[0] if len(columns) == 1 else nested[0]]
    parts = [pl.lit(_restore_integers(frame[column])).cast(pl.String).fill_null("") for column in columns]
    joined = pl.concat_str([part.str.strip_chars() if strip else part for part in parts], separator="+")
    return pl.select(joined.replace("+" * (len(columns) - 1), None)).to_series()


def _restore_integers(column: pl.Series) -> pl.Series:
    """pandas saves integers as floats as soon as one is missing."""
    if not column.dtype.is_float():
        return column
    column = column.fill_nan(None)
    return column.cast(pl.Int64) if ((column % 1 == 0) & (column.abs() < 2**53)).all() else column


@dataclass(frozen=True)
class _TableSource:
    """The FieldSource of a table. `messages` is its distinct messages and each row's index among them, if any."""

    messages: tuple[pl.Series, NDArray[np.int32]] | None
    _cache: dict[int, dict[str, Field]] = field(default_factory=dict)

    def extract_fields(self, events: Events, names: Collection[str] | None, limit: int | None) -> dict[str, Field]:
        from unbraid.io.logs.fields import merge_columns

        row_count = len(events) if limit is None else min(limit, len(events))
        if row_count not in self._cache:
            codes = events.to_input_order(events.codes)
            columns = self._extract_from_messages(events, row_count)
            for name, column in self._extract_from_columns(events, row_count).items():
                columns[name] = merge_columns(column, columns[name]) if name in columns else column
            self._cache[row_count] = {name: Field(name, *column, codes[column[0]]) for name, column in columns.items()}
        return {name: each for name, each in self._cache[row_count].items() if names is None or name in names}

    def get_column(self, events: Events, name: str) -> pl.Series:
        table = (events.table or events.to_frame)()
        try:
            return table[find_column(name, table.columns, "The input")]
        except InputError:
            from unbraid.io.logs.fields import list_name_variants

            fields = self.extract_fields(events, variants := list_name_variants(name), None)
            if found := next((fields[variant] for variant in variants if variant in fields), None):
                return found.to_column(len(events)).alias(name)
            raise

    def get_texts(self, events: Events, rows: NDArray[np.int64], whole: bool) -> pl.Series:
        if whole and events.table is not None and events.reading is not None and events.reading.format == "jsonl":
            return events.table()[rows].to_struct("text").struct.json_encode()
        if self.messages is None:
            return events.to_frame()["event"].cast(pl.String).gather(rows)
        cells, indices = self.messages
        return cells.extend_constant("", 1).gather(indices[rows])

    def find_error_messages(self, events: Events) -> NDArray[np.bool_]:
        is_error = np.zeros(len(events), bool)
        if level := self.extract_fields(events, ["level"], None).get("level"):
            is_error[level.rows] = level.values.is_in(ERROR_LEVELS).to_numpy()
        return is_error

    def _extract_from_messages(self, events: Events, row_count: int) -> dict[str, SparseColumn]:
        """Each distinct message is parsed once."""
        from unbraid.io.logs.fields import extract_values
        from unbraid.io.logs.shapes import Lines
        from unbraid.io.logs.templates import join_first_lines

        if self.messages is None:
            return {}
        cells, indices = self.messages
        lines, cell_codes = Lines(join_first_lines(cells)), np.zeros(len(cells) + 1, np.int32)
        cell_codes[indices] = events.to_input_order(events.codes)
        starts, stops = lines.offsets[: len(cells)], lines.offsets[1 : len(cells) + 1] - 1
        spans, columns = np.column_stack([starts, starts, starts, stops]), {}
        for name, (cell_rows, values) in extract_values(lines.text, spans, cell_codes, events.symbols, None).items():
            positions = np.full(len(cells) + 1, -1)
            positions[cell_rows] = np.arange(len(cell_rows))
            if len(rows := np.flatnonzero(positions[indices[:row_count]] >= 0)):
                columns[name] = rows, values.gather(positions[indices[rows]])
        return columns

    def _extract_from_columns(self, events: Events, row_count: int) -> dict[str, SparseColumn]:
        """All other keys of a JSON log, the level and service of any other table of messages, and else nothing."""
        from unbraid.io.logs.records import extract_table_values

        if events.table is None or (options := events.reading) is None:
            return {}
        table = events.table().head(row_count)
        is_log = any(is_message_name(name) or normalize_name(name) in _LOG_KEYS for name in table.columns)
        if self.messages is None and not is_log:
            return {}
        columns = extract_table_values(table.drop(*options.event, options.time or "", "other_lines", strict=False))
        names = columns if options.format == "jsonl" else ("level", "service")
        return {name: columns[name] for name in columns if name in names}
