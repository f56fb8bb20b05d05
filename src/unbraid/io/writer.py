"""Output of events and tables to files, each of which is replaced only after every byte has been written."""

from __future__ import annotations

import io
import os
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np

from unbraid._events import Events
from unbraid._events.fields import make_unique_name
from unbraid.errors import InputError
from unbraid.io.formats import TABULAR_FORMATS, import_format
from unbraid.io.input_file import COMPRESSED_SUFFIXES
from unbraid.io.symbols import convert_to_text

if TYPE_CHECKING:
    import polars as pl

    from unbraid._scan import Scan

_FORMAT_BY_SUFFIX = {f".{name}": name for name in TABULAR_FORMATS} | {".ndjson": "jsonl", ".pq": "parquet"}
_SUGGESTED_SUFFIXES = {".json": ".jsonl", ".zip": ".csv.gz", ".xml": ".xes"}
_SUGGESTED_SUFFIXES |= dict.fromkeys((".xls", ".xlsm", ".ods"), ".xlsx")
_FASTA_SUFFIXES = (".fa", ".fasta", ".fna", ".faa")
_PART_SUFFIXES = {"lines": ".txt", "characters": ".txt", "fasta": ".fa"}

temporary_files: set[Path] = set()
"""The incomplete outputs, which a process must remove if it exits without unwinding the stack."""


def write(events: Events, path: str | os.PathLike[str], /, **columns: Any) -> dict[str, str]:
    """Write the input's rows, in their order and with all their columns, plus `columns`.

    Parameters
    ----------
    events
        The result of `read`.
    path
        The output file, or `-` for standard output. Its extension chooses the format: `.tsv`, `.jsonl`, `.parquet`,
        `.xlsx`, `.xes`, `.xes.csv` or else CSV, followed by `.gz`, `.bz2`, `.xz` or `.zst` to compress. XES has a
        trace for each value of a column `session`, or else for each sequence. Without `columns`, `.fa` is FASTA.
    **columns
        A value for each event, in input order. None, NaN and the label -1 give an empty cell.

    Returns
    -------
    dict
        The output name of each of `columns`. A name that the input already has gets a suffix, as in `source_2`.
    """
    if not isinstance(events, Events):
        raise InputError(f"write takes Events, not a {type(events).__name__}. Pass what `read` returned.")
    check_output(events, path)
    name = _split_name(path)[0]
    if name.endswith(_FASTA_SUFFIXES) and not columns:
        if not all(re.fullmatch("[A-Za-z]", str(symbol)) for symbol in events.symbols):
            raise InputError(f"{path}: FASTA needs each symbol to be one letter, and these are not. Write .csv.")
        with open_compressed_output(path) as file:
            import_format("fasta").write_part(events, None, file)
        return {}
    table, names = (events.table or events.to_frame)(), {}
    as_read = table.width if events.files and events.files.is_csv else 0
    for key, values in columns.items():
        names[key] = make_unique_name(key, table.columns)
        table = table.with_columns(convert_to_column(names[key], values, len(events)))
    if name.endswith((".xes", ".xes.csv")):
        table, session = _prepare_table(table, "xes", 0), names.get("session") or names.get("case")
        table, as_read = import_format("xes").add_standard_columns(table, events, session), 0
    write_table(table, path, as_read=as_read)
    return names


def write_table(table: pl.DataFrame, path: str | os.PathLike[str], *, as_read: int = 0) -> None:
    """Write a data frame.

    Parameters
    ----------
    table
        The rows to write.
    path
        The output file, as for `write`.
    as_read
        The number of leading columns that come from a CSV input, whose formulas are not escaped again.
    """
    _validate_format(path, table.height)
    if _get_format(path) == "xes" and "case:concept:name" not in table.columns:
        raise InputError(f"{path}: these rows are not events of cases, so they make no XES. Write .csv instead.")
    write_tables(iter([table]), path, as_read=as_read)


def write_tables(tables: Iterator[pl.DataFrame], path: str | os.PathLike[str], *, as_read: int = 0) -> None:
    """Concatenate `tables` into `path`. If `requires_full_table(path)`, there must be only one."""
    format = _get_format(path)
    arguments = ["\t"] if _split_name(path)[0].endswith(".tsv") else []
    with open_compressed_output(path) as file:
        import_format(format).write((_prepare_table(table, format, as_read) for table in tables), file, *arguments)


def requires_full_table(path: str | os.PathLike[str]) -> bool:
    """Return whether the format of `path` cannot be written in batches."""
    return _split_name(path)[0].endswith((".xlsx", ".xes", ".xes.csv"))


def write_parts(events: Events, labels: Any, folder: str | os.PathLike[str]) -> list[Path]:
    """Write each label's events to `source-<label>` in the input's format, and return the paths.

    Parameters
    ----------
    events
        The result of `read`.
    labels
        A label for each event, in input order. Events with none go to `unlabelled`.
    folder
        The output directory, which is created if it is missing.
    """
    column = convert_to_column("label", labels, len(events))
    format = events.reading.format if events.reading and events.files else "csv"
    is_wide = format == "wide"
    format = "csv" if is_wide else format
    separator = events.files.separator if events.files else ","
    suffix = ".tsv" if format == "csv" and separator == "\t" else _PART_SUFFIXES.get(format, f".{format}")
    parts = {}
    for label in column.unique().sort(nulls_last=True):
        stem = "unlabelled" if label is None else "source-" + re.sub(r"[^\w.-]", "_", str(label))
        path = Path(folder).expanduser() / (stem + suffix)
        if path in parts:
            raise InputError(f"Two labels would both be written to {path}. Use numbers or plain words as labels.")
        check_output(events, path)
        parts[path] = label
    try:
        Path(folder).expanduser().mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{folder}: cannot be created as a directory ({error.strerror}). Change the path.") from error
    table = (events.table or events.to_frame)()
    for path, label in parts.items():
        keep = (column.is_null() if label is None else column.eq_missing(label)).to_numpy()
        if format == "xes":
            name = make_unique_name("keep", table.columns)
            rows = import_format("xes").add_standard_columns(table.with_columns(**{name: keep}), events, None)
            write_table(rows.filter(name).drop(name), path)
        elif format in TABULAR_FORMATS and (is_wide or not (events.files and events.files.is_csv)):
            write_table(table.filter(keep), path)
        else:
            with atomic_write(path) as file:
                if format == "csv":  # The cells go out as they came in.
                    import_format(format).write([table.filter(keep)], file, separator)
                else:
                    import_format(format).write_part(events, keep, file)
    return list(parts)


def check_output(events: Events | Scan, path: str | os.PathLike[str]) -> None:
    """Raise InputError if `path` is an input of `events` or has an unsupported format. Call it before long work."""
    target = Path(path).expanduser()
    for input_path in events.files.paths if events.files else ():
        if input_path.is_file() and os.path.exists(target) and target.samefile(input_path):
            raise InputError(f"{path} is the input, and would be lost. Choose another name for the output.")
    _validate_format(path, len(events))


def convert_to_column(name: str, values: Any, length: int) -> pl.Series:
    """Convert `values` to a new column of `length` rows, in which NaN and the label -1 are null."""
    import polars as pl

    if not hasattr(values, "__len__") or isinstance(values, str) or len(values) != length:
        raise InputError(f"Column {name!r} needs one value for each of the {length:,} events.")
    if not isinstance(values, pl.Series) and hasattr(values, "to_numpy"):
        values = values.to_numpy()
    if isinstance(values, np.ndarray) and values.dtype == object:
        values = values.tolist()
    if isinstance(values, list | tuple):
        values = [None if isinstance(value, float) and value != value else value for value in values]
    column = pl.Series(name, values, strict=False)
    if column.dtype.is_signed_integer():
        return column.set(column == -1, None)
    return column.fill_nan(None) if column.dtype.is_float() else column


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Open a binary file that replaces `path` only if the block raises no exception.

    Parameters
    ----------
    path
        The output file, or `-` for standard output. A pipe or a device is written directly.

    Raises
    ------
    InputError
        If a write fails or is incomplete. A closed pipe raises `BrokenPipeError` instead.
    """
    is_stdout = os.fspath(path) == "-"
    try:
        with _open_stdout() if is_stdout else _open_file(Path(path).expanduser()) as file:
            yield file
    except BrokenPipeError:
        raise
    except OSError as error:
        name = "standard output" if is_stdout else path
        raise InputError(f"{name}: cannot be written ({error.strerror or error}).") from error


@contextmanager
def open_compressed_output(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Like `atomic_write`, with the compression that the suffix of `path` names, if any."""
    with atomic_write(path) as file:
        if compression := _split_name(path)[1]:
            from xopen import xopen

            with xopen(file, "wb", format=compression[1:], threads=0) as compressed:
                yield compressed
        else:
            yield file


@contextmanager
def _open_stdout() -> Iterator[BinaryIO]:
    sys.stdout.flush()
    if isinstance(sys.stdout.buffer, io.FileIO):
        # Under PYTHONUNBUFFERED the stream is raw, and a raw `write` reports a short write only in its return value.
        with open(sys.stdout.fileno(), "wb", closefd=False) as file:
            yield file
    else:
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()


@contextmanager
def _open_file(path: Path) -> Iterator[BinaryIO]:
    if path.exists() and not path.is_file():
        with path.open("wb") as file:
            yield file
        return
    target = path.resolve()
    temporary_file = target.with_name(f".unbraid-{os.urandom(6).hex()}.part")
    temporary_files.add(temporary_file)
    try:
        with temporary_file.open("xb") as file:
            if target.exists():
                shutil.copymode(target, temporary_file)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_file.replace(target)
    finally:
        temporary_file.unlink(missing_ok=True)
        temporary_files.discard(temporary_file)


def _get_format(path: str | os.PathLike[str]) -> str:
    return _FORMAT_BY_SUFFIX.get(Path(_split_name(path)[0]).suffix, "csv")


def _validate_format(path: str | os.PathLike[str], row_count: int) -> None:
    suffix = Path(_split_name(path)[0]).suffix
    if suffix in _SUGGESTED_SUFFIXES:
        suggested = _SUGGESTED_SUFFIXES[suffix]
        raise InputError(f"{path}: {suffix} files cannot be written. Choose a name that ends in {suggested}.")
    if suffix == ".xlsx":
        import_format("xlsx").check_size(row_count, os.fspath(path))


def _split_name(path: str | os.PathLike[str]) -> tuple[str, str]:
    """Split `path`, in lower case, into its name and its compression suffix."""
    stem, suffix = os.path.splitext(os.fspath(path).lower())
    return (stem, suffix) if suffix in COMPRESSED_SUFFIXES else (stem + suffix, "")


def _prepare_table(table: pl.DataFrame, format: str, as_read: int) -> pl.DataFrame:
    """Convert the types that `format` cannot hold to text, and for CSV, escape formulas after `as_read` columns."""
    import polars as pl

    def is_supported(dtype: pl.DataType) -> bool:
        if dtype.is_nested():
            return format in ("parquet", "jsonl")
        return dtype != pl.Object and (
            format == "parquet" or not isinstance(dtype, pl.Duration | pl.Binary | pl.BaseExtension)
        )

    table = table.with_columns(convert_to_text(column) for column in table if not is_supported(column.dtype))
    if format != "csv":
        return table
    table = table.with_columns(map(_escape_formulas, table.get_columns()[as_read:]))
    formula_names = [name for name in table.columns[as_read:] if re.match(r"\s*[-=+]|\s*@.*\W", name)]
    return table.rename({name: make_unique_name("'" + name, table.columns) for name in formula_names})


def _escape_formulas(column: pl.Series) -> pl.Series:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    import polars as pl

    if column.dtype not in (pl.String, pl.Categorical, pl.Enum):
        return column
    text = column.cast(pl.String)
    if not (is_formula := text.str.contains(r"^\s*[-=+@]")).any():
        return text
    is_formula &= ~text.str.contains(r"^[-+](?:[0-9.]+(?:[eE][-+]?[0-9]+)?)?$")
    return ("'" + text).zip_with(is_formula, text).alias(column.name)
