"""Convert numeric series to symbols. A model keeps the bin edges in `ReadOptions.bins`."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain, pairwise
from typing import Any

import msgspec
import numpy as np
import polars as pl

from unbraid._arrays import Float64Array
from unbraid._events import BREAK, Events, ReadOptions
from unbraid.errors import InputError, validate_integer

MAX_BIN_COUNT = 1_000
MAX_ROUNDING_SHIFT = 0.01
"""A quantile is rounded to the fewest digits that move at most this fraction of a bin's values."""

MISSING_VALUES = ("", "na", "n/a", "#n/a", "nan", "null", "none")


def request_bins(bins: int | Iterable[float]) -> ReadOptions:
    """Return the options, for `like=`, that read numbers into `bins`: a number of quantile bins, or their edges."""
    if isinstance(bins, str) or not isinstance(bins, Iterable):
        return ReadOptions(format="", as_written=True, bins=validate_integer("bins", bins, 2, MAX_BIN_COUNT))
    try:
        edges = np.array(list(bins), np.float64)
    except TypeError, ValueError:
        edges = np.empty(0)
    is_increasing = edges.ndim == 1 and (edges[1:] > edges[:-1]).all()
    if not is_increasing or not 0 < np.isfinite(edges).sum() < MAX_BIN_COUNT:
        raise InputError(f"bins must be a count, or 1 to {MAX_BIN_COUNT - 1} increasing edges, not {bins!r:.60}")
    return ReadOptions(format="", as_written=True, bins=tuple(edges[np.isfinite(edges)].tolist()))


def parse_bins(text: str) -> ReadOptions:
    """`request_bins` for the option --bins: an integer, or edges separated by commas."""
    try:
        bins = int(text) if text.isdecimal() else [float(edge) for edge in text.strip(",").split(",")]
    except ValueError:
        raise InputError(f"--bins must be a count such as 5, or edges such as 0.5,2,10, not {text!r:.60}") from None
    return request_bins(bins)


def choose_numeric_column(sample: pl.DataFrame, columns: Sequence[str], name: str) -> str:
    """Return the only one of `columns` that holds numbers. `name` identifies the table in the error."""
    plain = [column for column in columns if sample[column].dtype == pl.String or sample[column].dtype.is_numeric()]
    numeric = [column for column in plain if 2 * _parse_numbers(sample[column]).count() > sample[column].count()]
    numeric = plain if len(plain) == 1 else numeric  # `bin_column` then names the cell that is not a number.
    if len(numeric) != 1:
        cause = f"{', '.join(map(repr, numeric[:8]))} all hold numbers" if numeric else "no column holds numbers"
        raise InputError(f"{name}: {cause}. Name the column to bin with --event (event=).")
    return numeric[0]


def bin_column(column: pl.Series, options: ReadOptions, name: str = "The data") -> Events:
    """Return one sequence of the bins of `column`. A missing value is a break, and a bin's own symbol is kept."""
    if column.dtype.is_nested() or column.dtype.is_temporal() or column.dtype in (pl.Object, pl.Binary):
        raise InputError(f"{name} holds {column.dtype}, but bins require numbers.")
    values = _parse_numbers(column).to_numpy()
    is_missing = np.isnan(values)
    texts = column.filter(is_missing).cast(pl.String).fill_null("").str.strip_chars().str.to_lowercase()
    known_symbols = _format_bins(options.bins) if isinstance(options.bins, tuple) else []
    code_by_text = dict.fromkeys(MISSING_VALUES, BREAK) | {symbol: code for code, symbol in enumerate(known_symbols)}
    if len(invalid := column.filter(is_missing).filter(~texts.is_in(list(code_by_text)))):
        raise InputError(f"{name} holds {invalid[0]!r:.60}, but bins require numbers, written as 1234.5.")
    edges = options.bins if isinstance(options.bins, tuple) else _find_edges(values[~is_missing], options.bins or 2)
    codes, symbols = np.searchsorted(edges, values, side="right"), _format_bins(edges)
    codes[is_missing] = texts.replace_strict(code_by_text, return_dtype=pl.Int32).to_numpy()
    return replace(Events.from_codes(codes, symbols), reading=msgspec.structs.replace(options, bins=edges))


def bin_data(data: Any, like: ReadOptions) -> Events:
    """Bin a series, a list or matrix of series, or `Events` whose symbols are numbers, as `like.bins` specifies."""
    if isinstance(data, Events):
        is_binned = data.reading is not None and all(str(symbol).startswith("[") for symbol in data.symbols)
        if is_binned and data.reading and data.reading.bins == like.bins:
            return data
        options = msgspec.structs.replace(data.reading or like, bins=like.bins)
        binned = bin_column(pl.Series([*map(str, data.symbols), None], dtype=pl.String).gather(data.codes), options)
        return replace(data, codes=binned.codes, symbols=binned.symbols, reading=binned.reading)
    if isinstance(data, pl.Series) and not data.dtype.is_nested():
        return bin_column(data, like)
    if isinstance(data, np.ma.MaskedArray):
        data = np.ma.filled(data.astype(np.float64), np.nan)
    if not isinstance(data, Iterable):
        raise InputError(f"A {type(data).__name__} is not a numeric series. Pass a path, list, array or series.")
    items: Any = np.asarray(data) if hasattr(data, "__array__") else list(data)
    lengths = [len(items)]
    if isinstance(items, np.ndarray) and items.ndim == 2:
        items, lengths = items.ravel(), [items.shape[-1]] * len(items) if items.shape[-1] > 1 else lengths
    elif len(items) and all(isinstance(item, Iterable) and not isinstance(item, str) for item in items):
        items, lengths = list(chain.from_iterable(items)), list(map(len, items))
    if isinstance(items, np.ndarray) and items.ndim == 1 and items.dtype != object:
        column = pl.Series(items)
    else:
        column = pl.Series([str(item).replace("<NA>", "") for item in items], dtype=pl.String)
    return replace(bin_column(column, like), offsets=np.cumsum([0, *lengths], dtype=np.int64))


def _format_bins(edges: Sequence[float]) -> list[str]:
    bounds = ["-inf", *(repr(edge).removesuffix(".0") for edge in edges), "inf"]
    return [f"[{lower},{upper})" for lower, upper in pairwise(bounds)]


def _parse_numbers(column: pl.Series) -> pl.Series:
    numbers = column if column.dtype.is_numeric() else column.cast(pl.String).str.strip_chars()
    return numbers.cast(pl.Float64, strict=False)


def _find_edges(values: Float64Array, bin_count: int) -> tuple[float, ...]:
    """Return rounded quantiles of `values`. Ties may leave fewer than `bin_count` bins, none of them empty."""
    values = np.sort(values[np.isfinite(values)])
    if not len(values) or values[0] == values[-1]:
        raise InputError("bins require at least two distinct numbers, and the data has fewer.")
    first_rank = int(np.searchsorted(values, values[0], side="right"))
    quantiles = np.unique(values[np.maximum(np.arange(1, bin_count) * len(values) // bin_count, first_rank)])
    edges = {}
    for quantile, rank in zip(quantiles, np.searchsorted(values, quantiles), strict=True):
        candidates = np.array([float(f"{quantile:.{digits}g}") for digits in range(1, 18)])
        ranks = np.searchsorted(values, candidates)
        is_close = (np.abs(ranks - rank) <= MAX_ROUNDING_SHIFT * len(values) / bin_count) & (ranks % len(values) > 0)
        edges[ranks[is_close][0]] = float(candidates[is_close][0])
    return tuple(sorted(edges.values()))
