"""Dirichlet-multinomial marginal likelihoods, and the Bayes factors for dependence that are built from them."""

from dataclasses import dataclass
from math import lgamma, log
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from unbraid._arrays import Float64Array
from unbraid._jit import jit_kernel
from unbraid._stats.counts import IntegerArray

CONCENTRATIONS = np.geomspace(0.1, 1e4, 16)
"""Dirichlet concentrations, from nearly deterministic rows to rows that barely differ from the base distribution."""

_log_gamma = np.vectorize(lgamma, otypes=[np.float64])


@dataclass(frozen=True)
class DriftConfig:
    """The windows within which the null model of `compute_cross_symbol_gain` has constant symbol frequencies."""

    min_window_length: int = 64
    """In events of the whole stream, so that a sparse subsequence follows drift as closely."""
    window_events_per_symbol: int = 4
    max_windows: int = 256
    max_change_points: int = 16
    min_absent_events: int = 8
    """A symbol's first or last event is a change point if this many of its events are expected beyond it."""
    fitting_iterations: int = 12


CONFIG = DriftConfig()


def compute_log_marginal_likelihoods(counts: ArrayLike, pseudocounts: Float64Array) -> Float64Array:
    """Return the log probability of a sequence with each row of `counts`, under a Dirichlet(`pseudocounts`) prior.

    A cell whose pseudocount is 0 must have a count of 0. This is for a few small rows; `ClassScore` handles many.
    """
    counts = np.broadcast_to(counts, pseudocounts.shape)
    cells, is_observed = np.zeros(pseudocounts.shape), (counts > 0) & (pseudocounts > 0)
    cells[is_observed] = _log_rising_factorial(pseudocounts[is_observed], counts[is_observed])
    return np.asarray(cells.sum(axis=1) - _log_rising_factorial(pseudocounts.sum(axis=1), counts.sum(axis=1)))


def compute_log_bayes_factor(counts: NDArray[Any], base: NDArray[Any] | None = None) -> float:
    """Return the log Bayes factor, at least 0, of one distribution per row of `counts` against `base` for all rows.

    Each row's prior is centered on `base` (default: the column totals), with the best of `CONCENTRATIONS`.
    """
    return max(float(compute_log_bayes_factors(counts, base).max()), 0.0)


def compute_log_bayes_factors(counts: NDArray[Any], base: NDArray[Any] | None = None) -> Float64Array:
    """Return the log Bayes factor at each of `CONCENTRATIONS`, without clipping at 0."""
    base = counts.sum(axis=0) if base is None else base
    rows, columns = np.nonzero(counts > 1)
    return sum_cell_terms(counts[rows, columns], base[columns] / max(base.sum(), 1), counts.sum(axis=1))


def compute_conditional_log_bayes_factor(
    predictor: IntegerArray, outcome: IntegerArray, condition: IntegerArray | None = None
) -> float:
    """Return `compute_log_bayes_factor` of the table `predictor` by `outcome`, from one element per observation.

    Each value of `condition` has its own table and base distribution, and all share one concentration.
    """
    if len(predictor) == 0:
        return 0.0
    zeros = np.zeros_like(predictor)
    table, table_totals = _factorize_pairs(zeros if condition is None else condition, zeros)
    row, row_totals = _factorize_pairs(table, predictor)
    column, column_totals = _factorize_pairs(table, outcome)
    cell, cell_counts = _factorize_pairs(row, column)
    base = np.empty(len(cell_counts))
    base[cell] = column_totals[column] / table_totals[table]
    return max(float(sum_cell_terms(cell_counts, base, row_totals).max()), 0.0)


def compute_cross_symbol_gain(
    codes: IntegerArray, is_member: NDArray[np.bool_] | None = None, *, allow_bursts: bool = True
) -> float:
    """Return the log Bayes factor, in nats, that a symbol predicts another beyond repeats and local frequencies.

    Under the null, each window of the stream has its own symbol frequencies, and a symbol may repeat itself more often
    than they imply. The alternative is a Dirichlet-multinomial transition table centred on the null's expected counts.

    Parameters
    ----------
    codes
        Symbol codes in stream order. No transition crosses a negative code.
    is_member
        A mask over `codes` that selects the subsequence to test. The default is every event.
    allow_bursts
        Whether the null also allows excess repeats with other events between them. Adjacent ones are always allowed.
    """
    indices = np.flatnonzero(codes >= 0 if is_member is None else is_member & (codes >= 0))
    alphabet, symbols = np.unique(codes[indices], return_inverse=True)
    is_linked = np.diff(np.cumsum(codes < 0)[indices]) == 0
    size, previous, current = len(alphabet), symbols[:-1][is_linked], symbols[1:][is_linked]
    if size < 2 or len(current) < 2:
        return 0.0
    windows = _assign_windows(current, size, CONFIG.min_window_length * len(indices) // int((codes >= 0).sum()))
    window_count = int(windows[-1]) + 1

    def count_by_window(values: NDArray[np.intp], mask: NDArray[np.bool_]) -> NDArray[np.intp]:
        return np.bincount((windows * size + values)[mask], minlength=window_count * size).reshape(-1, size)

    # After a symbol with excess repeats, only the changes of symbol are modelled: they are conditional on a change.
    is_repeat, is_adjacent = previous == current, np.diff(indices)[is_linked] == 1
    counts = count_by_window(current, np.ones(len(current), bool))
    repeat_probabilities = ((counts - 1) / np.maximum(counts.sum(axis=1, keepdims=True) - 1, 1))[windows, previous]
    is_conditional = np.zeros(len(current), bool)
    for stratum in (is_adjacent, ~is_adjacent)[: 1 + allow_bursts]:
        excess = np.bincount(previous, stratum * (is_repeat - repeat_probabilities), size)
        is_conditional |= stratum & (excess[previous] > 0)
    is_kept = ~(is_conditional & is_repeat)
    counts = count_by_window(current, is_kept)
    conditional = count_by_window(previous, is_kept & is_conditional)
    unconditional = count_by_window(previous, ~is_conditional)
    frequencies = _fit_frequencies(counts, conditional, unconditional.sum(axis=1, keepdims=True))

    cells, observed = np.unique((previous * size + current)[is_kept], return_counts=True)
    rows, columns = np.divmod(cells[observed > 1], size)
    # The previous event is itself counted in its window, so the next one is drawn without replacement.
    others = np.maximum(counts.sum(axis=1, keepdims=True) - 1, 1)
    weights = conditional / np.maximum(1 - frequencies, 1e-9) + unconditional * (others + 1) / others
    expected = sum(weight[rows] * frequency[columns] for weight, frequency in zip(weights, frequencies, strict=True))
    expected_repeats = (unconditional * np.maximum(frequencies * (others + 1) - 1, 0) / others).sum(axis=0)
    totals = np.bincount(previous[is_kept], minlength=size)
    proportions = np.where(rows == columns, expected_repeats[rows], expected) / totals[rows]
    return max(float(sum_cell_terms(observed[observed > 1], proportions.clip(1e-9, 1), totals).max()), 0.0)


def _assign_windows(symbols: NDArray[np.intp], size: int, min_length: int) -> NDArray[np.intp]:
    """Return each event's window. Windows have equal lengths, but also end where a symbol appears or disappears."""
    count, indices = len(symbols), np.arange(len(symbols))
    window_length = max(min_length, CONFIG.window_events_per_symbol * size, count // CONFIG.max_windows)
    window_count = max(count // window_length, 1)
    first, stop = np.full(size, count), np.zeros(size, np.intp)
    np.minimum.at(first, symbols, indices)
    np.maximum.at(stop, symbols, indices + 1)
    rates = np.maximum(np.bincount(symbols, minlength=size) - 1, 0) / np.maximum(stop - first, 1)
    absent_counts = np.concatenate([rates * first, rates * (count - stop)])
    changes = np.argsort(-absent_counts, kind="stable")[: CONFIG.max_change_points]
    change_points = np.concatenate([first, stop])[changes[absent_counts[changes] >= CONFIG.min_absent_events]]
    starts = np.union1d(np.arange(window_count) * count // window_count, change_points)
    return np.searchsorted(starts, indices, "right") - 1


def _fit_frequencies(
    counts: NDArray[np.intp], conditional: NDArray[np.intp], unconditional: NDArray[np.intp]
) -> NDArray[np.float64]:
    """Fit `[window, symbol]` frequencies by iterative scaling.

    `conditional[window, symbol]` draws excluded that symbol, and `unconditional[window]` draws excluded none.
    """
    frequencies = np.full(counts.shape, 1 / counts.shape[1])
    for _ in range(CONFIG.fitting_iterations):
        exposure = conditional / np.maximum(1 - frequencies, 1e-9)
        frequencies = counts / np.maximum(unconditional + exposure.sum(axis=1, keepdims=True) - exposure, 1e-9)
        frequencies /= np.maximum(frequencies.sum(axis=1, keepdims=True), 1e-9)
    return frequencies


def _factorize_pairs(first: IntegerArray, second: IntegerArray) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return the index of each observation's pair of values, and the count of each distinct pair."""
    keys = first.astype(np.int64) * (int(second.max()) + 1) + second
    return np.unique(keys, return_inverse=True, return_counts=True)[1:]


def _log_rising_factorial(start: Float64Array, factor_count: ArrayLike) -> Float64Array:
    return np.asarray(_log_gamma(np.add(start, factor_count)) - _log_gamma(start))


def sum_cell_terms(cell_counts: NDArray[Any], cell_base: NDArray[Any], row_totals: NDArray[Any]) -> Float64Array:
    """Return `compute_log_bayes_factors` from a sparse table. Cells with a count under 2 may be omitted."""
    sums = np.zeros(len(CONCENTRATIONS))
    _add_urn_terms(cell_counts.astype(np.float64), cell_base, CONCENTRATIONS, 1.0, sums)
    _add_urn_terms(row_totals.astype(np.float64), np.ones(len(row_totals)), CONCENTRATIONS, -1.0, sums)
    return sums


@jit_kernel
def _add_urn_terms(
    counts: Float64Array, base: Float64Array, concentrations: Float64Array, sign: float, sums: Float64Array
) -> None:
    """For each concentration c and count m, add log((1 + 1/a)(1 + 2/a)...(1 + (m - 1)/a)), where a = c * base."""
    for grid_index in range(len(concentrations)):
        for i in range(len(counts)):
            if counts[i] > 1:
                prior = concentrations[grid_index] * base[i]
                sums[grid_index] += sign * (lgamma(prior + counts[i]) - lgamma(prior) - counts[i] * log(prior))
