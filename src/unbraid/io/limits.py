"""Limits on input. Each is far above what real data needs, and is checked before the work that it bounds."""

from unbraid.errors import InputError

MAX_SYMBOLS = 100_000
MAX_LINE_BYTES = 1 << 24
"""Applies to logs and tables. A line of symbols or of DNA may have any length."""
MAX_NESTING_DEPTH = 64
"""Levels of XML elements or JSON objects."""
MAX_COLUMNS = 10_000
MAX_CELLS = 200_000_000
"""Rows times columns. A few outlying keys or cells could otherwise expand a small file into a huge sparse table."""

_MIN_DECOMPRESSED_LIMIT = 1 << 28
_MAX_COMPRESSION_RATIO = 200


class SymbolLimitError(InputError):
    """The data has more than `MAX_SYMBOLS` distinct values."""


def check_compression_ratio(name: str, compressed_size: float | None, size: int) -> None:
    """Raise InputError for a decompression bomb. `compressed_size` is None for a pipe."""
    limit = 16 * _MIN_DECOMPRESSED_LIMIT if compressed_size is None else _MAX_COMPRESSION_RATIO * compressed_size
    if size > max(limit, _MIN_DECOMPRESSED_LIMIT):
        raise InputError(
            f"{name} decompresses to over {size >> 20:,} MB, which exceeds the limit. Decompress it first."
        )


def check_line_lengths(name: str, text: bytes, line_offset: int = 0) -> None:
    """Raise InputError if a line of `text` is longer than `MAX_LINE_BYTES`."""
    start = 0
    while len(text) - start > MAX_LINE_BYTES:
        end = text.rfind(b"\n", start, start + MAX_LINE_BYTES + 1)
        if end < 0:
            line = line_offset + text.count(b"\n", 0, start) + 1
            raise InputError(f"{name}, line {line:,}: longer than {MAX_LINE_BYTES >> 20} MB. Check the format.")
        start = end + 1


def check_symbol_count(description: str, symbol_count: int) -> None:
    """Raise SymbolLimitError if `symbol_count` exceeds `MAX_SYMBOLS`."""
    if symbol_count > MAX_SYMBOLS:
        raise SymbolLimitError(
            f"{description} has {symbol_count:,} distinct values, and the limit is {MAX_SYMBOLS:,} symbols. They look "
            "like ids or measurements: pass the type of each event instead."
        )


def check_table_size(name: str, row_count: int, column_count: int) -> None:
    """Raise InputError if a table exceeds `MAX_COLUMNS`, or is wide and exceeds `MAX_CELLS`."""
    if column_count > MAX_COLUMNS or (column_count > 200 and row_count * column_count > MAX_CELLS):
        raise InputError(
            f"{name} spans {row_count:,} rows and {column_count:,} columns, which is too many. Remove some columns."
        )
