"""Validate the inputs of a chain, because its kernels do not check bounds."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from unbraid._arrays import Float64Array, make_read_only
from unbraid._chain.context_tree import Codes, ContextTree
from unbraid._events import BREAK, UNSEEN, Symbol
from unbraid._events.alphabet import build_code_map
from unbraid._stats import END, START, NgramCounts
from unbraid._stats.counts import SparseCounts, validate_order
from unbraid.errors import InputError

ROW_SUM_TOLERANCE = 2e-3
"""Accepts thirds and sixths that are rounded to three decimals."""


def validate_symbols(symbols: Iterable[Symbol]) -> tuple[Symbol, ...]:
    """Return `symbols` as distinct Python strings and integers."""
    if not isinstance(symbols, Iterable):
        raise InputError(f"symbols must be a list of strings or integers, not {symbols!r}")
    values = tuple(symbols)
    if has_other_types := not set(map(type, values)) <= {str, int}:
        values = tuple(symbol.item() if isinstance(symbol, np.generic) else symbol for symbol in values)
    if not values:
        raise InputError("a chain needs at least one symbol")
    for symbol in values if has_other_types else ():
        if not isinstance(symbol, str | int) or isinstance(symbol, bool):
            raise InputError(f"the symbol {symbol!r} is a {type(symbol).__name__}: use strings or integers")
    if len(set(values)) < len(values):
        raise InputError(f"the symbol {Counter(values).most_common(1)[0][0]!r} is listed twice: list each symbol once")
    return values


def validate_probabilities(values: ArrayLike, shape: tuple[int, ...], name: str, unit: str) -> Float64Array:
    """Return a read-only copy of a vector or matrix with one element per `unit`, whose rows sum to 1."""
    array = _convert_to_array(values, shape, name, unit)
    _validate_nonnegative(array, f"{name} must contain probabilities, from 0 to 1")
    return make_read_only(array / _get_row_divisors(array.sum(axis=-1, keepdims=True), name))


def normalize_sparse_rows(entries: SparseCounts, row_count: int) -> SparseCounts:
    """Return `entries`, which are not negative, if each row sums to 1."""
    divisors = _get_row_divisors(np.bincount(entries.rows, entries.counts, row_count)[:, None], "the matrix")
    return SparseCounts(entries.rows, entries.codes, entries.counts / divisors[entries.rows, 0])


def parse_square_matrix(
    matrix: Any, symbols: Iterable[Symbol] | None, name: str, content: str
) -> tuple[SparseCounts, tuple[Symbol, ...]]:
    """Return the entries of an array, a SciPy sparse matrix or a labelled data frame, and its symbols."""
    row_labels = column_labels = None
    if hasattr(matrix, "columns"):
        matrix, row_labels, column_labels = _split_frame(matrix)
    if symbols is None and (symbols := row_labels or column_labels) is None:
        raise InputError(f"{name} has no labels: pass symbols, or a data frame whose columns are the symbols")
    symbols = validate_symbols(symbols)
    shape = len(symbols), len(symbols)
    if hasattr(matrix, "tocoo") and matrix.shape == shape:
        coo = matrix.tocoo()
        entries = SparseCounts(coo.row.astype(np.int64), coo.col.astype(np.int32), coo.data.astype(np.float64))
    else:
        entries = SparseCounts.from_dense(_convert_to_array(matrix, shape, name, "symbol"))
    _validate_nonnegative(entries.counts, f"{name} must contain {content}")
    rows, codes = entries.rows, entries.codes
    if column_labels is not None:
        row_labels = row_labels or column_labels
        is_renamed = (build_code_map(row_labels, symbols)[:-1] == UNSEEN).all()
        targets = row_labels if is_renamed else symbols
        rows, codes = _match_labels(row_labels, targets, name)[rows], _match_labels(column_labels, targets, name)[codes]
    entries = SparseCounts.from_entries(rows, codes, entries.counts)
    return entries.filter_entries(entries.counts > 0), symbols


def _split_frame(frame: Any) -> tuple[Any, list[Symbol] | None, list[Symbol] | None]:
    """Return the values, row labels and column labels. A frame with an extra first column has its row labels there."""
    columns, row_labels = list(frame.columns), None
    if len(columns) == len(frame) + 1:
        row_labels, frame, columns = frame[columns[0]].to_list(), frame[columns[1:]], columns[1:]
    elif hasattr(frame, "index") and type(frame.index).__name__ != "RangeIndex":
        row_labels = frame.index.to_list()
    if type(frame.columns).__name__ == "RangeIndex" and row_labels is not None:
        columns = row_labels
    return frame.to_numpy(), row_labels and list(validate_symbols(row_labels)), list(validate_symbols(columns))


def _match_labels(labels: list[Symbol], symbols: Iterable[Symbol], name: str) -> Codes:
    codes = build_code_map(labels, list(symbols))[:-1]
    if (codes == UNSEEN).any():
        raise InputError(
            f"{name} has the label {labels[codes.argmin()]!r}, which is not among the symbols of its rows, its "
            "columns and the symbols argument. Use the same symbols in all."
        )
    return codes


def _convert_to_array(values: Any, shape: tuple[int, ...], name: str, unit: str) -> Float64Array:
    expected = f"{shape[0]} numbers, one" if len(shape) == 1 else f"{shape[0]} rows of {shape[1]} numbers, one"
    try:
        array = np.asarray(values, np.float64, order="C")
    except TypeError, ValueError:
        raise InputError(f"{name} must be {expected} for each {unit}") from None
    if array.shape != shape:
        raise InputError(f"{name} must be {expected} for each {unit}, but the shape is {array.shape}")
    return array


def _validate_nonnegative(values: Float64Array, requirement: str) -> None:
    if len(invalid := values[~np.isfinite(values) | (values < 0)]):
        raise InputError(f"{requirement}, not {invalid[0]:g}")


def _get_row_divisors(sums: NDArray[Any], name: str) -> Float64Array:
    errors = np.abs(sums - 1)
    if errors.max() > ROW_SUM_TOLERANCE:
        row = int(errors.argmax())
        subject = name if sums.ndim == 1 else f"row {row} of {name}"
        raise InputError(f"{subject} must sum to 1, not {sums.flat[row]:g}: divide by the sum")
    return np.where(errors > 1e-12, sums, 1)  # Normalized rows stay bit-identical, also through save and load.


def validate_counts(counts: NgramCounts, symbol_count: int) -> NgramCounts:
    """Return `counts` without zeros, if its n-grams are sorted and valid over `symbol_count` symbols."""
    ngrams = np.asfortranarray(counts.ngrams)  # Comparisons along short rows are slow.
    validate_order(counts.order, symbol_count)
    contexts, outcomes = ngrams[:, :-1], ngrams[:, -1]
    is_padding = (contexts == START) | (contexts == BREAK)
    can_end = (ngrams[:, -2] >= 0) if counts.order else False
    if not (
        ((contexts >= 0) | is_padding).all()
        and ((contexts[:, :-1] == contexts[:, 1:]) | ~is_padding[:, 1:]).all()
        and ((outcomes >= 0) | ((outcomes == END) & can_end)).all()
        and ngrams.max(initial=0) < symbol_count
    ):
        raise InputError(f"the counts contain an n-gram that is impossible over {symbol_count} symbols")
    keys = np.zeros(len(ngrams), np.int64)
    for column in ngrams.T:
        keys = keys * (symbol_count - END) + (column - END)
    if (keys[1:] <= keys[:-1]).any():
        raise InputError("the n-grams of the counts must be distinct and sorted")
    if not np.isfinite(counts.counts).all() or counts.counts.min(initial=0) < 0:
        raise InputError("counts must be finite numbers, 0 or more")
    is_positive = counts.counts > 0
    return counts if is_positive.all() else NgramCounts(counts.ngrams[is_positive], counts.counts[is_positive])


def validate_tree(tree: ContextTree, symbol_count: int) -> ContextTree:
    """Return `tree` if its nodes are sorted, it has one root, and its leaves use every class."""
    parents, codes, labels = tree.parents.astype(np.int64), tree.codes, tree.labels
    if not (
        len(parents) == len(codes) == len(labels) > 0
        and parents[0] == codes[0] == -1
        and ((parents[1:] >= 0) & (parents[1:] < np.arange(1, len(parents)))).all()
        and ((codes[1:] >= 0) & (codes[1:] < symbol_count)).all()
        and (np.diff(parents * symbol_count + codes) > 0).all()
        and ((labels >= 0) & (labels < len(labels))).all()
        and np.bincount(labels[tree.is_leaf], minlength=tree.n_classes).all()
    ):
        raise InputError(f"the nodes do not form a context tree over {symbol_count} symbols")
    return tree


def validate_prior(prior: float | None, *, allow_zero: bool = False) -> float | None:
    """Return a pseudocount, or None."""
    if prior is None:
        return None
    if not isinstance(prior, int | float | np.number) or not 0 <= prior < np.inf or not (prior or allow_zero):
        bound = ", 0 or more" if allow_zero else " above 0"
        raise InputError(f"prior must be a number{bound}, or None to estimate it from the data, not {prior!r}")
    return float(prior)
