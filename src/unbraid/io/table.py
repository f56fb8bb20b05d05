"""The conversion from tables to events, which all tabular formats and data frames share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, Self

import msgspec
import numpy as np
import polars as pl

from unbraid._arrays import Int64Array
from unbraid._events import BREAK, Events, ReadOptions
from unbraid._events.fields import find_column, make_unique_name, normalize_name
from unbraid._events.reading import Location, ReadWarning, merge_warnings
from unbraid.errors import InputError
from unbraid.io.cells import encode_event_column
from unbraid.io.input_file import format_file_names
from unbraid.io.ordering import ParsedEvents, group_by_case, group_by_file
from unbraid.io.roles import (
    choose_columns,
    extract_time_column,
    find_unused_case,
    find_wide_columns,
    list_required_columns,
)
from unbraid.io.symbols import convert_to_text, encode_column, order_alphabet
from unbraid.io.time_columns import AMBIGUOUS_DATE_MESSAGE, parse_time_column
from unbraid.io.timestamps import NO_TIME, AmbiguousDateError, AmbiguousDateOrder, Times

SAMPLE_ROWS = 5000
"""The number of rows from which column roles are inferred."""

_MISSING_CELLS = ["", "NA", "NaN"]
_FRAME_NAME = "The data frame"


@dataclass(frozen=True)
class Table:
    """A loaded file or data frame."""

    name: str
    sample: pl.DataFrame
    """The first rows, with all columns."""
    frame: pl.DataFrame
    """All rows, with at least the columns of `list_required_columns`, unless `categories` is set."""
    load_full_table: Callable[[], pl.DataFrame]
    lines: Int64Array | None = None
    """The line on which each row starts, if the format has lines."""
    warnings: tuple[ReadWarning, ...] = ()
    first_row_number: int = 1
    separator: str = ","
    from_file: bool = True
    """Symbols and cases are then text, without surrounding spaces."""
    options: ReadOptions | None = None
    """The caller's options, with the columns that the format prescribes."""
    categories: pl.Series | None = None
    """If set, `frame` has only the event column, which holds indices into these texts, and `times` is parsed."""
    times: Times | None = None

    @classmethod
    def from_frame(cls, name: str, frame: pl.DataFrame) -> Self:
        return cls(name, frame.head(SAMPLE_ROWS), frame, lambda: frame)

    def locate_row(self, row: int) -> Location:
        if self.lines is None:
            return Location(self.name, self.first_row_number + row, "row")
        return Location(self.name, int(self.lines[row]))


def parse_tables(tables: Sequence[Table], requested: ReadOptions) -> ParsedEvents:
    """Convert `tables` to events. Several are concatenated, with a column `file`."""
    requested = tables[0].options or requested
    wide_columns = find_wide_columns(tables[0].sample, requested)
    if len(tables) > 1 and not wide_columns:
        options = choose_columns(tables[0].sample, requested, tables[0].name)
        for table in tables[1:]:
            choose_columns(table.sample, options, table.name)  # Raises if the table lacks a column.
    table = tables[0] if len(tables) == 1 else _concatenate_tables(tables)
    if wide_columns:
        return ParsedEvents(_parse_wide_table(table, wide_columns, requested))
    options = choose_columns(table.sample, requested, table.name)
    events = encode_event_column(table.frame, options, table.name, table.categories, from_file=table.from_file)
    first_rows = np.cumsum([0, *(each.frame.height for each in tables)])
    if options.case:
        cases = table.frame[options.case]
        keeps_type = cases.dtype.is_integer() and not table.from_file
        events = group_by_case(events, cases if keeps_type else convert_to_text(cases), table.from_file)
    elif len(tables) > 1:
        events = group_by_file(events, np.repeat(np.arange(len(tables)), np.diff(first_rows)))
    warnings = (*table.warnings, *events.warnings)
    if column := find_unused_case(table.sample, options):
        template = "The rows were read as one sequence. If {subject!r} names their cases, give it as --case (case=)."
        warnings += (ReadWarning("unused_case", template, subject=column),)
    events = replace(events, lines=table.lines, table=table.load_full_table, warnings=warnings)
    if not options.time or table.times is not None:
        return ParsedEvents(events, table.times)

    def locate_row(row: int) -> Location:
        index = int(np.searchsorted(first_rows, row, side="right")) - 1
        return tables[index].locate_row(row - int(first_rows[index]))

    return _parse_times(events, extract_time_column(table.frame, options.time), locate_row)


def parse_data_frame(data: Any, requested: ReadOptions) -> ParsedEvents:
    """Convert a pandas or Polars frame to events. Integers and text keep their type, and categories their order."""
    if isinstance(data, pl.LazyFrame):
        data = data.collect()
    if isinstance(data, pl.DataFrame):
        data = data.clone()
    else:  # A named index is a column, often the time.
        data = data.reset_index(drop=not any(data.index.names), allow_duplicates=True)
    if 0 in data.shape:
        raise InputError(f"{_FRAME_NAME} is empty. Pass one that holds events.")
    sample = _convert_to_polars(data.head(SAMPLE_ROWS))
    frame = _convert_to_polars(data, list_required_columns(sample, requested, _FRAME_NAME))
    load_full_table = cache(partial(_convert_to_polars, data))
    table = Table(_FRAME_NAME, sample, frame, load_full_table, first_row_number=0, from_file=False)
    parsed = parse_tables([table], requested)
    assert parsed.events.reading is not None
    name = (parsed.events.reading.event or find_wide_columns(sample, requested))[0]
    dtype = list(data.dtypes)[sample.columns.index(name)]
    categories = () if isinstance(dtype, pl.Categorical) else getattr(dtype, "categories", ())
    return parsed._replace(events=order_alphabet(parsed.events, categories))


def normalize_column_names(frame: pl.DataFrame, known_names: dict[str, str]) -> pl.DataFrame:
    """Rename the columns of `frame` to their first spelling in any file, which `known_names` accumulates."""
    names = [known_names.setdefault(normalize_name(name), name) for name in frame.columns]
    return frame.rename(dict(zip(frame.columns, names, strict=True))) if len(set(names)) == len(names) else frame


def _parse_times(events: Events, column: pl.Series, locate_row: Callable[[int], Location]) -> ParsedEvents:
    """A row with neither event nor time is a break. Other rows without a time are counted in the time warnings."""
    options = events.reading
    assert options is not None
    try:
        times = parse_time_column(column, options.time_format)
    except AmbiguousDateOrder as error:
        row = error.args[0]
        raise AmbiguousDateError(f"{locate_row(row)}: the date {column[row]!r} {AMBIGUOUS_DATE_MESSAGE}") from None
    warnings = [times.warning] if times.warning else []
    rows = np.flatnonzero(times.values == NO_TIME)
    if len(rows) and len(rows := rows[events.to_input_order(events.codes)[rows] != BREAK]):
        cells = convert_to_text(column.gather(rows)).fill_null("").str.strip_chars()
        is_empty = (cells == "").to_numpy()
        if len(malformed := rows[~is_empty]):
            cause = f"{cells.filter(~is_empty)[0]!r:.60} in column {options.time!r} is not a time"
            template, location = "{location}: {cause}. Correct it, or give the time format.", locate_row(malformed[0])
            warnings.append(ReadWarning("malformed_time", template, len(malformed), location, details={"cause": cause}))
        if len(empty := rows[is_empty]):
            template, details = (
                "{location}: {cause}. Fill it in, or remove the row.",
                {"cause": f"{options.time!r} is empty"},
            )
            warnings.append(ReadWarning("empty_time", template, len(empty), locate_row(empty[0]), details=details))
    options = msgspec.structs.replace(options, time_format=options.time_format or times.order)
    return ParsedEvents(replace(events, reading=options), times, tuple(warnings))


def _concatenate_tables(tables: Sequence[Table]) -> Table:
    """Match columns by name, in any letter case, and put the file's name first. The first file gives the sample."""
    known_names: dict[str, str] = {}
    frames = [normalize_column_names(table.load_full_table(), known_names) for table in tables]
    file_column, name = make_unique_name("file", list(known_names.values())), format_file_names(tables)
    pairs = zip(tables, frames, strict=True)
    frames = [frame.select(pl.lit(table.name).alias(file_column), pl.all()) for table, frame in pairs]
    try:
        frame = pl.concat(frames, how="diagonal_relaxed")
    except pl.exceptions.PolarsError as error:
        raise InputError(f"{name}: a column has incompatible types. Convert them to one type.") from error
    lines = [table.lines for table in tables if table.lines is not None]
    return replace(
        Table.from_frame(name, frame),
        sample=frame[: min(SAMPLE_ROWS, frames[0].height), : frames[0].width],
        lines=np.concatenate(lines) if len(lines) == len(tables) else None,
        warnings=merge_warnings(warning for table in tables for warning in table.warnings),
    )


def _parse_wide_table(table: Table, columns: list[str], options: ReadOptions) -> Events:
    """Return a sequence for each row. Empty cells at either end are padding, and others are breaks."""
    frame = table.load_full_table()
    columns = [name for name in columns if name in frame.columns]  # It lacks empty columns without a name.
    if len(columns) == 1:
        cells = _split_cells(frame[columns[0]])
    else:
        cells = frame.select(
            pl.concat_list(pl.col(columns).cast(pl.String) if table.from_file else columns)
        ).to_series()
    rows = np.repeat(np.arange(frame.height), cells.list.len().fill_null(0).to_numpy())
    values = cells.explode(empty_as_null=False, keep_nulls=False)
    if values.dtype == pl.String:
        values = values.set(values.str.strip_chars().is_in(_MISSING_CELLS).fill_null(False), None)
    codes, symbols = encode_column(values, strip=True, description=table.name)
    if not symbols:
        raise InputError(f"{table.name}: the sequence columns are empty. Name them with --event, or read(..., event=).")
    has_symbol = pl.col("has_symbol")
    is_inside = (has_symbol.cum_max() & has_symbol.cum_max(reverse=True)).over("row")
    is_kept = pl.DataFrame({"row": rows, "has_symbol": codes != BREAK}).select(is_inside).to_series().to_numpy()
    rows, attributes = rows[is_kept], frame.drop(columns)
    offsets = np.searchsorted(rows, np.arange(frame.height + 1)).astype(np.int64)
    case = options.case and find_column(options.case, frame.columns, table.name)
    case = case or next((name for name in attributes.columns if normalize_name(name) in ("id", "case")), None)

    def build_table() -> pl.DataFrame:
        added = {"position": np.arange(len(rows)) - offsets[rows] + 1, "event": values.filter(is_kept)}
        if case is None:
            added = {"sequence": rows + 1} | added
        result = pl.DataFrame({make_unique_name(name, attributes.columns): column for name, column in added.items()})
        return attributes[rows].hstack(result) if attributes.width else result

    names = None if case is None else frame[case].cast(pl.String).fill_null("")
    cases = None if names is None or names.n_unique() < len(names) else names.to_list()
    options = msgspec.structs.replace(options, format="wide", event=(), as_written=True)
    return Events(
        codes[is_kept], symbols, offsets, cases=cases, table=build_table, reading=options, warnings=table.warnings
    )


def _split_cells(column: pl.Series) -> pl.Series:
    """Split each cell at the first separator that `column` holds, or else into characters."""
    if column.dtype == pl.List:
        return column
    column = column.cast(pl.String).str.strip_chars()
    separators = (text for text in ("->", ">", ",", ";", " ", "-") if column.str.contains(text, literal=True).any())
    return column.str.extract_all(r"\S+") if (separator := next(separators, "")) == " " else column.str.split(separator)


def _convert_to_polars(frame: Any, columns: list[str] | None = None) -> pl.DataFrame:
    if isinstance(frame, pl.DataFrame):
        return frame if columns is None else frame[columns]
    columns_by_name = {str(name): column for name, column in frame.items()}
    if len(columns_by_name) < frame.shape[1]:
        raise InputError(f"{_FRAME_NAME} has two columns of one name. Rename one.")
    return pl.DataFrame([_convert_series(name, columns_by_name[name]) for name in columns or columns_by_name])


def _convert_series(name: str, column: Any) -> pl.Series:
    """Convert a pandas `column` to Polars. `pl.from_pandas` would need PyArrow."""
    dtype = column.dtype
    if getattr(dtype, "tz", None) is not None:
        return _convert_series(name, column.dt.tz_convert(None)).dt.replace_time_zone("UTC")
    if isinstance(dtype, np.dtype) and dtype.kind in "mM":
        return pl.Series(name, column.to_numpy().astype(f"{dtype.kind}8[{'ns' if 'ns' in dtype.name else 'us'}]"))
    if isinstance(dtype, np.dtype) and dtype.kind != "O":
        return pl.Series(name, column.to_numpy(), nan_to_null=True)
    return pl.Series(name, column.astype(object).where(column.notna(), None).tolist(), strict=False)
