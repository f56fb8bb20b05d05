"""Workbooks."""

import io
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import BinaryIO

import polars as pl

from unbraid._events import ReadOptions
from unbraid._events.fields import format_names
from unbraid._events.reading import ReadWarning
from unbraid.errors import InputError
from unbraid.io.formats import csv
from unbraid.io.input_file import InputFile
from unbraid.io.limits import check_table_size
from unbraid.io.table import Table

_MAX_ROWS, _MAX_COLUMNS, _MAX_CELL_LENGTH = (1 << 20) - 1, 1 << 14, 32_767


def load(input_file: InputFile, options: ReadOptions) -> Table:
    """Load `options.sheet`, or else the sheet with the most rows, through the CSV reader, which finds its header."""
    import fastexcel

    name = input_file.name
    try:
        _check_extent(input_file)
        book = fastexcel.read_excel(input_file.content)
        if options.sheet is not None and options.sheet not in book.sheet_names:
            raise InputError(f"{name} has no sheet {options.sheet!r}. Its sheets are {format_names(book.sheet_names)}.")
        names = book.sheet_names if options.sheet is None else [options.sheet]
        sheets = [book.load_sheet(each, header_row=None, skip_rows=0, dtypes="string") for each in names]
        nonempty_sheets = [sheet for sheet in sheets if sheet.height and sheet.width]
        if not nonempty_sheets:
            raise InputError(f"{name} is empty. Pass a file that holds events.")
        sheet = max(nonempty_sheets, key=lambda sheet: (sheet.visible == "visible", sheet.height))
        numbers = book.load_sheet(sheet.name, header_row=None, skip_rows=0, dtypes="float").to_polars()
        cells = pl.DataFrame(map(_restore_precision, sheet.to_polars(), numbers, strict=True))
        text = cells.write_csv(include_header=False, separator="\t").encode()
    except (fastexcel.FastExcelError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"{name} is not a workbook that can be read ({cause:.100}). Save it again.") from None
    table = csv.load(InputFile(name, None, text), options, separator="\t")
    template = "Of the sheets {sheets}, {subject!r} was read: --sheet picks another."
    details = {"sheets": format_names([sheet.name for sheet in nonempty_sheets])}
    warning = ReadWarning("chosen_sheet", template, subject=sheet.name, details=details)
    return replace(table, separator=",", warnings=(warning,) * (len(nonempty_sheets) > 1) + table.warnings)


def _restore_precision(texts: pl.Series, numbers: pl.Series) -> pl.Series:
    """Undo fastexcel's rounding of numeric cells to nine decimals when it formats them as text."""
    return numbers.cast(pl.String).zip_with((texts.cast(pl.Float64, strict=False) != numbers).fill_null(False), texts)


def check_size(rows: int, path: str) -> None:
    if rows > _MAX_ROWS:
        raise InputError(f"{path}: a workbook holds {_MAX_ROWS:,} rows, not {rows:,}. Write .csv or .parquet instead.")


def write(tables: Iterator[pl.DataFrame], file: BinaryIO) -> None:
    """Write the one table of `tables` with no formulas. A text column becomes numeric only if that changes no digit."""
    import xlsxwriter  # type: ignore[import-untyped]

    columns = [_as_cells(column) for column in next(tables)]
    if len(columns) > _MAX_COLUMNS:
        raise InputError(f"A workbook holds {_MAX_COLUMNS:,} columns. Write .csv or .parquet instead.")
    buffer = io.BytesIO()
    settings = {"in_memory": True, "nan_inf_to_errors": True, "default_date_format": "yyyy-mm-dd hh:mm:ss.000"}
    book = xlsxwriter.Workbook(buffer, settings | {"use_zip64": True})
    sheet = book.add_worksheet("events")
    sheet.freeze_panes(1, 0)
    bold = book.add_format({"bold": True})
    for index, column in enumerate(columns):
        sheet.write_string(0, index, column.name, bold)
        sheet.set_column(index, index, 24 if column.dtype == pl.String or column.dtype.is_temporal() else 12)
        write_cell: Callable[..., object] = sheet.write_string if column.dtype == pl.String else sheet.write
        for row, cell in enumerate(column, 1):
            if isinstance(cell, str) and cell.startswith("<r>") and cell.endswith("</r>"):
                sheet.write_rich_string(row, index, "<", "r", cell[2:])  # XlsxWriter would take it for its own markup.
            elif cell is not None:
                write_cell(row, index, cell)
    book.close()
    file.write(buffer.getbuffer())


def _as_cells(column: pl.Series) -> pl.Series:
    """Convert `column` to text if it needs more than a workbook's 15 digits, milliseconds and local times."""
    if column.dtype == pl.Datetime("us") or column.dtype == pl.Datetime("ms"):
        is_representable = (column.dt.microsecond() % 1000 == 0).all() and (column.dt.year() > 1900).all()
        if is_representable and getattr(column.dtype, "time_zone", None) is None:
            return column
    if column.dtype in (pl.Boolean, pl.Date) or column.dtype.is_float():
        return column
    text = column.cast(pl.String)
    if text.str.contains(r"^(?:0|-?[1-9][0-9]{0,14})$").all():
        return text.cast(pl.Int64)
    if (text.str.len_chars() > _MAX_CELL_LENGTH).any():
        raise InputError(f"A cell of {column.name!r} is too long for a workbook. Write .csv or .parquet instead.")
    is_decimal = text.str.contains(r"^-?(?:0|[1-9][0-9]*)(?:\.[0-9]*[1-9])?(?:e-[1-9][0-9]?)?$") & (text != "-0")
    return text.cast(pl.Float64) if (is_decimal & (text.str.len_bytes() < 16)).all() else text


def _check_extent(input_file: InputFile) -> None:
    """Reject a sheet with too large an extent: it is loaded as a dense grid, which could exhaust memory."""
    if not input_file.content.startswith(b"PK"):
        return
    with zipfile.ZipFile(io.BytesIO(input_file.content)) as archive:
        for name in filter(re.compile(r"xl/worksheets/[^/]*\.xml").fullmatch, archive.namelist()):
            sheet = archive.read(name)
            if column_names := set(re.findall(rb' r="([A-Z]{2,3})\d+"[^>/]*>', sheet)):
                last = max(column_names, key=lambda letters: (len(letters), letters))
                column_count = sum((letter - 64) * 26**power for power, letter in enumerate(reversed(last)))
                row_count = max(map(int, re.findall(rb' r="[A-Z]+(\d{1,9})"[^>/]*>', sheet)))
                check_table_size(input_file.name, row_count, column_count)
