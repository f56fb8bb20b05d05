"""Encoding of lists, arrays and Polars columns as integer codes. Only columns need Polars, which is imported late."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain, count
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from unbraid._arrays import as_kernel_array
from unbraid._events import Events, Symbol
from unbraid._events.alphabet import sort_alphabet
from unbraid.errors import InputError
from unbraid.io.limits import check_symbol_count

if TYPE_CHECKING:
    import polars as pl

type Encoded = tuple[NDArray[np.int32], list[Symbol]]

_DENSE_RANGE = 1 << 20
"""Integers with a smaller range are encoded through a lookup table, not by sorting."""

_BATCH_SIZE = 1 << 16
"""This many events nearly always contain the whole alphabet, which saves a pass over the rest."""

_SAMPLE_SIZE = 50_000


def convert_array(array: NDArray[Any]) -> Events:
    """Return one sequence for a vector or a single column, and one sequence per row for a matrix."""
    if array.ndim not in (1, 2):
        raise InputError(f"The array has {array.ndim} dimensions. Pass a vector, or a matrix with a sequence a row.")
    if isinstance(array, np.ma.MaskedArray):
        array = np.where(np.ma.getmaskarray(array), np.array(None), array.data.astype(object))
    codes, symbols = encode_array(np.asarray(array).ravel())
    if array.ndim == 1 or array.shape[1] <= 1:
        return Events.from_codes(codes, symbols)
    return Events(codes, symbols, np.arange(len(array) + 1, dtype=np.int64) * array.shape[1])


def convert_list(items: Sequence[Any]) -> Events:
    """Return one sequence for a list of symbols, and several for a list of such lists."""
    if len(items) == 0 or not _is_sequence(items[0]):
        return Events.from_codes(*_encode_objects(items))
    if not all(map(_is_sequence, items)):
        raise InputError("The list mixes sequences and symbols. Pass a list of symbols, or a list of such lists.")
    if all(isinstance(item, np.ndarray) and item.ndim == 1 and item.dtype == items[0].dtype for item in items):
        codes, symbols = encode_array(np.concatenate(items))
    else:
        codes, symbols = _encode_objects(list(chain.from_iterable(items)))
    return Events(codes, symbols, np.cumsum([0, *map(len, items)], dtype=np.int64))


def order_alphabet(events: Events, categories: Iterable[object]) -> Events:
    """Put the alphabet of `events` in the order of `categories`, if they include all its symbols."""
    observed = set(events.symbols)
    symbols = [symbol for symbol in map(as_symbol, categories) if symbol is not None and symbol in observed]
    return events.with_alphabet(symbols) if len(symbols) == len(observed) else events


def encode_array(values: NDArray[Any]) -> Encoded:
    """Return the codes and sorted alphabet of the vector `values`."""
    if len(values) and values.dtype.kind in "iub":
        return _encode_integers(values.view(np.uint8) if values.dtype.kind == "b" else values)
    if len(values) > _BATCH_SIZE and values.dtype.kind == "U":
        return _encode_text(values)
    if values.dtype.kind in "mM":
        raise InputError("The array holds times, not symbols. Pass the kind of each event, as text or integers.")
    if values.dtype.kind == "f":
        distinct = np.unique(values)
        return sort_alphabet(np.searchsorted(distinct, values), list(map(as_symbol, distinct.tolist())))
    return _encode_objects(values.tolist())


def encode_column(column: pl.Series, *, strip: bool = False, description: str = "The data") -> Encoded:
    """Return the codes and sorted alphabet of `column`. `strip` trims each symbol and normalises it to NFC."""
    import polars as pl

    if column.dtype.is_temporal() or column.dtype.is_nested() or column.dtype == pl.Binary:
        raise InputError(f"Column {column.name!r} holds {column.dtype}, but symbols are text or integers.")
    if column.dtype.is_numeric() or column.dtype in (pl.Boolean, pl.Object):
        needs_objects = column.has_nulls() and column.dtype.is_integer()  # NumPy would turn these into floats.
        codes, symbols = encode_array(np.array(column.to_list(), object) if needs_objects else column.to_numpy())
        check_symbol_count(description, len(symbols))
        return codes, symbols
    return encode_categories(*factorize_column(column), strip=strip, description=description)


def encode_categories(indices: NDArray[np.int32], categories: pl.Series, *, strip: bool, description: str) -> Encoded:
    """Convert the result of `factorize_column` to codes of a sorted alphabet. `description` names it in errors."""
    check_symbol_count(description, len(categories))
    if strip:
        categories = categories.str.replace_all("\xa0", " ", literal=True).str.strip_chars().str.normalize("NFC")
    return sort_alphabet(indices, list(map(as_symbol, categories)))


def factorize_column(column: pl.Series) -> tuple[NDArray[np.int32], pl.Series]:
    """Return each cell's index among the distinct texts of `column` (-1 for null), and those texts."""
    import polars as pl

    def find_indices(cells: pl.Series, categories: pl.Series) -> pl.Series:
        return cells.cast(pl.Enum(categories), strict=False).to_physical().cast(pl.Int32)

    column = column.cast(pl.String)
    # Casting to an Enum is faster than `unique`, and a sample often holds every text.
    distinct = column.gather_every(len(column) // _SAMPLE_SIZE + 1).drop_nulls().unique(maintain_order=True)
    codes = find_indices(column, distinct)
    if codes.null_count() == column.null_count():
        return codes.fill_null(-1).to_numpy(), distinct
    unmatched_rows = (codes.is_null() & column.is_not_null()).arg_true()
    unmatched = column.gather(unmatched_rows)
    additional = unmatched.unique(maintain_order=True)
    indices = codes.fill_null(-1).to_numpy(writable=True)
    indices[unmatched_rows.to_numpy()] = find_indices(unmatched, additional).to_numpy() + len(distinct)
    return indices, pl.concat([distinct, additional])


def convert_to_text(column: pl.Series) -> pl.Series:
    """Cast a column of any type to text. Binary values that are not UTF-8 become UUIDs or hexadecimal digits."""
    import polars as pl

    if column.dtype == pl.Binary:
        try:
            return column.cast(pl.String)
        except pl.exceptions.PolarsError:
            return column.bin.encode("hex").str.replace(r"^(.{8})(.{4})(.{4})(.{4})(.{12})$", "$1-$2-$3-$4-$5")
    if isinstance(column.dtype, pl.BaseExtension):
        return convert_to_text(column.ext.storage())
    if column.dtype.is_nested() or column.dtype in (pl.Object, pl.Duration):
        return pl.Series(column.name, [None if cell is None else str(cell) for cell in column.to_list()], pl.String)
    return column.cast(pl.String)


def as_symbol(value: object) -> Symbol | None:
    """Return `value` as a built-in `str` or `int`, or None if it is missing."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, str):
        return value or None
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace") or None
    if isinstance(value, int) or (isinstance(value, float) and value.is_integer()):
        return int(value)
    if value is None or type(value).__name__ in ("NAType", "NaTType") or value != value:
        return None
    fix = "Pass bins= to fit or segment" if isinstance(value, float) else "Convert it first"
    raise InputError(f"{value!r:.60} is not a symbol: symbols are text or integers. {fix}.")


def _is_sequence(item: object) -> bool:
    return hasattr(item, "__len__") and not isinstance(item, str | bytes | dict | set)


def _encode_objects(items: Sequence[Any]) -> Encoded:
    code_by_value: dict[object, int] = defaultdict(count().__next__)
    try:
        codes = np.fromiter(map(code_by_value.__getitem__, items), np.int32, len(items))
    except TypeError as error:
        raise InputError(f"Symbols are text or integers, but the data holds something else ({error}).") from error
    return sort_alphabet(codes, list(map(as_symbol, code_by_value)))


def _encode_integers(values: NDArray[np.integer[Any]]) -> Encoded:
    minimum, maximum = int(values.min()), int(values.max())
    if maximum - minimum >= _DENSE_RANGE or maximum >= 1 << 63:
        distinct = np.unique(values)
        return np.searchsorted(distinct, values).astype(np.int32), distinct.tolist()
    if minimum:  # Both operands overflow equally, and their difference is small.
        codes = np.subtract(values, values.dtype.type(minimum), dtype=np.int32, casting="unsafe")
    else:  # This may be `values` itself: a model copies the codes that it keeps.
        codes = as_kernel_array(values, np.int32)
    is_present = np.zeros(maximum - minimum + 1, bool)
    is_present[codes[:_BATCH_SIZE]] = True
    if not is_present.all():
        is_present[codes] = True
    if not is_present.all():
        codes = (np.cumsum(is_present, dtype=np.int32) - 1)[codes]
    return codes, [minimum + int(index) for index in np.flatnonzero(is_present)]


def _encode_text(values: NDArray[np.str_]) -> Encoded:
    """Encode through a direct-mapped hash table. Only the cache misses go through Python."""
    characters = np.ascontiguousarray(values).view(np.uint32).reshape(len(values), -1)
    weights = np.random.default_rng(0).integers(1 << 32, size=characters.shape[1], dtype=np.uint32) | np.uint32(1)
    codes = np.empty(len(values), np.int32)
    code_by_value: dict[str, int] = defaultdict(count().__next__)
    slot_texts, slot_code = (
        np.full(1 << 16, values[0], values.dtype),
        np.full(1 << 16, code_by_value[str(values[0])], np.int32),
    )
    slot_characters = slot_texts.view(np.uint32).reshape(len(slot_texts), -1)
    for start in range(0, len(values), _BATCH_SIZE):
        batch = characters[start : start + _BATCH_SIZE]
        slots = (batch @ weights) >> 16
        codes[start : start + _BATCH_SIZE] = slot_code.take(slots)
        differs = slot_characters.take(slots, axis=0) != batch
        if differs.any():
            new = np.flatnonzero(differs.any(axis=1))
            codes[start + new] = [code_by_value[text] for text in values[start + new].tolist()]
            filled_slots, first = np.unique(slots[new], return_index=True)
            slot_texts[filled_slots], slot_code[filled_slots] = values[start + new[first]], codes[start + new[first]]
    return sort_alphabet(codes, list(map(as_symbol, code_by_value)))
