"""Tables whose cells are separated by commas, semicolons, tabs or vertical bars."""

import io
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import BinaryIO

import numpy as np
import polars as pl
from numpy.typing import NDArray

from unbraid._events import ReadOptions
from unbraid._events.reading import Location, ReadWarning, merge_warnings
from unbraid.errors import InputError
from unbraid.io.formats.csv_dialect import CsvDialect, detect_dialect, is_code_fence
from unbraid.io.input_file import InputFile, NoEventsError
from unbraid.io.limits import check_line_lengths
from unbraid.io.roles import choose_columns, find_wide_columns, is_time, list_required_columns
from unbraid.io.table import SAMPLE_ROWS, Table
from unbraid.io.time_columns import detect_time_unit

_MIN_KERNEL_BYTES = 1 << 23
"""Smaller text is parsed whole, which is faster than loading the kernel."""
_TAIL_BYTES = 1 << 12
_CHUNK_SAMPLE_ROWS = 200
"""The sample of a chunk, whose columns are already chosen."""
_SLICE_ROWS = 1 << 18

_UNIT_CELL = re.compile(
    r"(?i)[-–—]+|[\[(].{0,24}[\])]|[mµun]?s|secs?|seconds|min|h|utc|%|[kmg]?b|bytes|°[cf]|[$€£]|eur|usd"  # noqa: RUF001
    r"|(?:yyyy|yy|mm|dd|hh|ss|f+|[-/:. t])+"
)
_TOTAL_CELL = re.compile(r"(?i)\b(?:grand )?(?:totals?|totale|totaal|sum|summe|gesamt)\b:?")
_NUMBER_CELL = re.compile(r"[-+]?\d[\d.,]*")


def load(input_file: InputFile, options: ReadOptions, separator: str | None = None) -> Table:
    """Parse the data rows. Of a large, regular file, only the required columns are parsed."""
    dialect = detect_dialect(input_file, options, separator)
    table = _load_required_columns(input_file, dialect, options) or _load_all_columns(input_file, dialect)
    title_indices = range(dialect.header_line_count - bool(dialect.names))
    title_count = sum(bool(input_file.head_lines[index].strip(" \t" + dialect.separator)) for index in title_indices)
    warnings = merge_warnings((*_warn_about_non_data(title_count), *table.warnings))
    if table.frame.is_empty():
        raise NoEventsError(f"{input_file.name} has a header but no rows. Pass a file that holds events.", warnings)

    @cache
    def load_full_table() -> pl.DataFrame:
        rows, named = table.load_full_table(), {index for index, name in enumerate(dialect.names) if name.strip()}
        return rows.drop(column.name for index, column in enumerate(rows) if index not in named and not column.count())

    return replace(table, load_full_table=load_full_table, warnings=warnings, separator=dialect.separator)


def write(tables: Iterator[pl.DataFrame], file: BinaryIO, separator: str = ",") -> None:
    """Write `tables` in slices through Python, so that a full disk, a closed pipe and SIGINT raise exceptions."""
    for index, table in enumerate(tables):
        for start in range(0, max(table.height, 1), _SLICE_ROWS):
            buffer = io.BytesIO()
            table.slice(start, _SLICE_ROWS).write_csv(buffer, separator=separator, include_header=index == start == 0)
            file.write(buffer.getvalue())


def find_row_boundary(text: bytes, dialect: CsvDialect) -> int:
    """Return the end of the last complete row of `text`, which starts with the dialect's header lines, or else 0."""
    start, stop = dialect.find_body_start(text), text.rfind(b"\n") + 1
    if start < stop and dialect.has_quoting and text.find(b'"', start, stop) >= 0:
        rows = dialect.tokenizer.iter_irregular_rows(text[:stop], start, is_final=False)
        if stop - start < _MIN_KERNEL_BYTES or not _are_rows_regular(text, start, stop - 1, dialect):
            stop = next((offset for offset, row in rows if row.is_incomplete), stop)
    return stop if start < stop else 0


def count_lines(text: bytes) -> int:
    """Count line feeds. On large text, the kernel is ten times as fast as `bytes.count`."""
    if len(text) < _MIN_KERNEL_BYTES // 2:
        return text.count(b"\n")
    from unbraid.io.formats.csv_kernel import count_line_feeds

    return count_line_feeds(np.frombuffer(text, np.uint8))


def _are_rows_regular(text: bytes, start: int, stop: int, dialect: CsvDialect) -> bool:
    from unbraid.io.formats.csv_kernel import scan_columns

    return scan_columns(InputFile("", None, text, is_chunk=True), start, stop, dialect) is not None


def _warn_about_non_data(line_count: int) -> list[ReadWarning]:
    template = "Lines that are not data (titles, repeats of the header, code fences) were skipped: {count:,}."
    return [ReadWarning("non_data_lines", template, line_count)] if line_count else []


def _load_all_columns(input_file: InputFile, dialect: CsvDialect) -> Table:
    text = input_file.text
    frame = _parse_rows(input_file, text, dialect)
    lines = input_file.line_offset + dialect.header_line_count + 1 + np.arange(frame.height)
    if b'"' in text and count_lines(text) - text.endswith(b"\n") >= dialect.header_line_count + frame.height:
        line_feeds = frame.select(pl.sum_horizontal(pl.all().str.count_matches("\n", literal=True))).to_series()
        lines[1:] += line_feeds.cum_sum().to_numpy()[:-1]
    is_kept, non_data_count = _find_data_rows(frame)
    if is_kept is not None:
        frame, lines = frame.filter(is_kept), lines[is_kept]
    has_units = not input_file.is_continuation and _has_units_row(frame)
    has_totals = input_file.is_last and frame.height > 2 * (not input_file.is_continuation) and _has_totals_row(frame)
    warnings = _warn_about_non_data(non_data_count)
    for kind, row in [("units", 0)] * has_units + [("totals", -1)] * has_totals:
        location = Location(input_file.name, int(lines[row]))
        warnings.append(ReadWarning(f"{kind}_row", f"{{location}}: a row of {kind} was skipped.", 1, location))
    rows = slice(int(has_units), frame.height - has_totals)
    return replace(Table.from_frame(input_file.name, frame[rows]), lines=lines[rows], warnings=tuple(warnings))


def _load_required_columns(input_file: InputFile, dialect: CsvDialect, options: ReadOptions) -> Table | None:
    """Return None for a small file, and for one with rows that are irregular or may not be data."""
    head = input_file.head_bytes
    is_read_by_range = input_file.seekable_size > 0 and not input_file.encoding and _is_plain_utf8(head)
    source = input_file if is_read_by_range else replace(input_file, buffer=input_file.text)
    head, size = source.head_bytes, source.seekable_size or len(input_file.text)
    if size < _MIN_KERNEL_BYTES or not dialect.has_quoting:
        return None
    from unbraid.io.formats.csv_kernel import scan_columns

    sample_rows = _CHUNK_SAMPLE_ROWS if input_file.is_chunk and options.as_written else SAMPLE_ROWS
    sample_text = bytes(source.read_range(0, min(size, 2 * sample_rows * len(head) // (head.count(b"\n") + 1))))
    sample_text = sample_text[: find_row_boundary(sample_text, dialect)].decode("utf-8-sig", "replace").encode()
    sample = _parse_rows(input_file, sample_text, dialect).head(sample_rows)
    tail = bytes(source.read_range(max(size - _TAIL_BYTES, 0), size))
    size, tail = size - len(tail) + len(tail.rstrip(b"\r\n")), tail.rstrip(b"\r\n")
    may_have_totals = input_file.is_last and _TOTAL_CELL.search(tail.rpartition(b"\n")[2].decode(errors="replace"))
    if sample.is_empty() or may_have_totals or _has_units_row(sample) or find_wide_columns(sample, options):
        return None
    if not input_file.is_chunk and _find_data_rows(sample)[0] is not None:  # They could mislead the roles.
        return None
    start = dialect.find_body_start(head) or 3 * head.startswith(b"\xef\xbb\xbf")
    required = list_required_columns(sample, options, input_file.name)
    options = choose_columns(sample, options, input_file.name)
    event, time = options.event[0], options.time
    unit = detect_time_unit(sample[time], options.time_format) if time else None
    scanned, categories, times = None, None, None
    if len(required) == 1 + bool(time) and not options.case and (not time or unit not in (None, "nanoseconds")):
        time_index = sample.columns.index(time) if time else -1
        scanned = scan_columns(source, start, size, dialect, sample.columns.index(event), time_index, unit)
    if scanned and (
        time or not any(cell.strip() in ("", event) or is_code_fence(cell.encode()) for cell in scanned.categories)
    ):
        frame, categories, times = pl.DataFrame({event: scanned.codes}), pl.Series(scanned.categories), scanned.times
    elif scan_columns(source, start, size, dialect):  # Polars does not validate the columns that it skips.
        frame = _scan_with_polars(input_file.text, dialect).select(required).collect()
        may_be_empty = pl.all_horizontal(pl.all().is_null() | (pl.all().str.strip_chars_start() == ""))
        may_be_header = (pl.last().str.strip_chars() == frame.columns[-1]).fill_null(False)
        if frame.select((may_be_empty | may_be_header).any()).item():
            return None
    else:
        return None
    first_line, row_count = input_file.line_offset + dialect.header_line_count + 1, frame.height

    def load_full_table() -> pl.DataFrame:
        return _parse_rows(input_file, input_file.text, dialect).head(row_count)

    lines = np.arange(first_line, first_line + row_count)
    return Table(input_file.name, sample, frame, load_full_table, lines, categories=categories, times=times)


def _is_plain_utf8(head: bytes) -> bool:
    with suppress(UnicodeDecodeError):
        return b"\0" not in head and bool(head[: head.rfind(b"\n") + 1].decode())
    return False


def _scan_with_polars(text: bytes, dialect: CsvDialect) -> pl.LazyFrame:
    is_ambiguous = text[:1] in (b"x", b"\xef")  # Polars would take the text for zlib data, or strip a byte-order mark.
    return pl.scan_csv(
        b"\n" + text if is_ambiguous else text,
        has_header=False,
        schema=dict.fromkeys(dialect.list_column_names(), pl.String),
        separator=dialect.separator,
        quote_char='"' if dialect.has_quoting else None,
        skip_lines=dialect.header_line_count + is_ambiguous,
        raise_if_empty=False,
        missing_columns="insert",
        glob=False,
    )


def _parse_rows(input_file: InputFile, text: bytes, dialect: CsvDialect) -> pl.DataFrame:
    check_line_lengths(input_file.name, text, input_file.line_offset)
    if b'"' not in text:
        with suppress(pl.exceptions.PolarsError):  # Raised for a row with too many cells.
            return _scan_with_polars(text, dialect).collect()
    try:
        return _scan_with_polars(_normalize_rows(input_file, text, dialect), dialect).collect()
    except pl.exceptions.PolarsError as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"{input_file.name} cannot be parsed as CSV ({cause:.100}). Check the format.") from None


def _normalize_rows(input_file: InputFile, text: bytes, dialect: CsvDialect) -> bytes:
    """Rewrite irregular rows as RFC 4180 on the same lines, and raise InputError for a malformed one."""
    segments, offset, separator = [], 0, dialect.separator
    for start, row in dialect.tokenizer.iter_irregular_rows(text, dialect.find_body_start(text)):
        if row.cells is None or b"".join(row.cells[dialect.width :]).strip():
            line = input_file.line_offset + text.count(b"\n", 0, start) + 1
            cause = "a quoted cell is not closed. Close it, or double any quotes inside it"
            if row.cells is not None:
                cause = f"{len(row.cells)} cells, but the table has {dialect.width} columns. "
                cause += f"Quote cells that hold {separator!r}"
            raise InputError(f"{input_file.name}, line {line:,}: {cause}.")
        cells = row.cells[: dialect.width]
        if dialect.has_quoting:
            cells = [b'"%s"' % cell.replace(b'"', b'""') if cell else cell for cell in cells]
        segments += [text[offset:start], separator.encode().join(cells), b"\n"]
        offset = row.stop
    return b"".join([*segments, text[offset:]])


def _find_data_rows(frame: pl.DataFrame) -> tuple[NDArray[np.bool_] | None, int]:
    """Return a mask without empty rows, repeats of the header and code fences, and the count of the latter two.

    The mask is None if every row is data. In a table of one column, an empty row before the last event is a break.
    """
    first, last = frame.to_series(0), frame.to_series(frame.width - 1)
    may_have_others = (
        frame.width == 1 or last.has_nulls() or (last == last.name).any() or last.str.contains(r"^\s").any()
    )
    if frame.is_empty() or not may_have_others:
        return None, 0
    is_blank = pl.all().str.strip_chars().fill_null("") == ""
    blank_counts = frame.select(pl.sum_horizontal(is_blank)).to_series().to_numpy()
    is_empty, is_non_data = blank_counts == frame.width, np.zeros(frame.height, bool)
    if frame.width > 1:
        repeats = (pl.nth(index).str.strip_chars().eq_missing(name) for index, name in enumerate(frame.columns))
        is_non_data |= frame.select(pl.all_horizontal(repeats)).to_series().to_numpy()
    for index in first.str.contains(r"^\s*(?:```|~~~)").arg_true():
        is_non_data[index] |= blank_counts[index] == frame.width - 1 and is_code_fence(first[index].encode())
    if frame.width == 1:
        is_empty = np.arange(frame.height) > np.flatnonzero(~is_empty & ~is_non_data).max(initial=-1)
    is_dropped = is_empty | is_non_data
    return ~is_dropped if is_dropped.any() else None, int(is_non_data.sum())


def _has_units_row(frame: pl.DataFrame) -> bool:
    """Return whether the first row has a unit above numbers or times, and no value of its own column."""
    has_unit = False
    for column in frame.head(20) if frame.width > 1 and frame.height > 2 else ():
        first, *others = ((cell or "").strip() for cell in column)
        if first and (first in others or not _UNIT_CELL.fullmatch(first)):
            return False
        has_unit |= bool(first) and all(_NUMBER_CELL.fullmatch(cell) or is_time(cell) for cell in others if cell)
    return has_unit


def _has_totals_row(frame: pl.DataFrame) -> bool:
    """Return whether the last row is a label such as `Total`, used only there, and numbers. It has no time."""
    cells = [(cell or "").strip() for cell in frame.row(-1)]
    labels = [index for index, cell in enumerate(cells) if cell and not _NUMBER_CELL.fullmatch(cell)]
    if frame.width < 2 or len(labels) != 1 or any(cells[: labels[0]]) or not _TOTAL_CELL.fullmatch(cells[labels[0]]):
        return False
    return frame.to_series(labels[0]).tail(SAMPLE_ROWS).str.strip_chars().eq(cells[labels[0]]).sum() == 1
