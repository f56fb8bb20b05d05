"""Parquet files."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from itertools import chain
from typing import Any, BinaryIO, cast

import polars as pl
from polars.io.plugins import register_io_source

from unbraid._events import ReadOptions
from unbraid.errors import InputError
from unbraid.io.input_file import InputFile
from unbraid.io.roles import list_required_columns
from unbraid.io.table import SAMPLE_ROWS, Table


def load(input_file: InputFile, options: ReadOptions) -> Table:
    """Load only the required columns of `input_file`, or of its `rows`."""
    scan, rows = _create_scan(input_file), input_file.rows
    scan = scan if rows is None else scan.slice(rows.start, len(rows))
    sample = _collect_query(input_file, scan.head(SAMPLE_ROWS))
    if sample.is_empty():
        raise InputError(f"{input_file.name} has no rows. Pass a file that holds events.")
    columns = list_required_columns(sample, options, input_file.name)
    frame = _collect_query(input_file, scan.select(pl.nth([sample.columns.index(column) for column in columns])))
    load_full_table = cache(partial(_collect_query, input_file, scan))
    return Table(input_file.name, sample, frame, load_full_table, first_row_number=rows.start + 1 if rows else 1)


def count_rows(input_file: InputFile) -> int:
    return int(_collect_query(input_file, _create_scan(input_file).select(pl.len())).item())


def write(tables: Iterator[pl.DataFrame], file: BinaryIO) -> None:
    """Write `tables`, which have the same columns, keeping only a few in memory."""
    first, second = next(tables), next(tables, None)
    with _ErrorPreservingSink(file) as sink:
        if second is None:
            first.write_parquet(cast(BinaryIO, sink))
        else:
            scan = register_io_source(lambda *_: chain([first, second], tables), schema=first.schema)
            scan.sink_parquet(cast(BinaryIO, sink))


class _ErrorPreservingSink(io.RawIOBase):
    """Forwards writes to `file`, and raises their OSError again where Polars has replaced it with a ComputeError."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._error: OSError | None = None

    def write(self, data: Any) -> int:
        try:
            return self._file.write(data)
        except OSError as error:
            self._error = error
            raise

    def __exit__(self, *_: object) -> None:
        if self._error is not None:
            raise self._error


def _create_scan(input_file: InputFile) -> pl.LazyFrame:
    # Arrow allows a fixed offset such as +05:30 as a column's zone, on which Polars panics unless this is set.
    os.environ.setdefault("POLARS_IGNORE_TIMEZONE_PARSE_ERROR", "1")
    source = input_file.path if input_file.path and input_file.seekable_size else input_file.content
    scan = pl.scan_parquet(source, glob=False)
    with _translate_errors(input_file):
        dtypes = scan.collect_schema().dtypes()
    return scan.with_columns(
        pl.nth(index).to_physical().cast(pl.Datetime(dtype.time_unit, "UTC"))
        for index, dtype in enumerate(dtypes)
        if isinstance(dtype, pl.Datetime) and (dtype.time_zone or "").startswith(("+", "-"))
    )


def _collect_query(input_file: InputFile, query: pl.LazyFrame) -> pl.DataFrame:
    with _translate_errors(input_file):
        return query.collect()


@contextmanager
def _translate_errors(input_file: InputFile) -> Iterator[None]:
    try:
        yield
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"{input_file.name} is not a complete Parquet file ({cause:.100}). Copy it again.") from None
