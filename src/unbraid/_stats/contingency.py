"""Chi-squared and likelihood-ratio tests on count tables, with a resampled null distribution for sparse tables."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from unbraid._arrays import Float64Array, Int64Array
from unbraid._jit import jit_kernel
from unbraid._stats.counts import IntegerArray, factorize_keys

type Statistic = Literal["pearson", "likelihood-ratio"]
type Sampler = tuple[Callable[[int], Float64Array], float]
"""A function that draws a number of statistics under the null hypothesis, and the cost of one draw."""


@dataclass(frozen=True)
class NullConfig:
    min_expected_count: float = 5.0
    max_relative_bias: float = 0.1
    """The chi-squared null needs Williams' bias of the statistic to be below this many standard deviations."""
    pearson_leniency: float = 2.0
    """Pearson's statistic converges faster than G-squared, so both limits are relaxed by this factor for it."""
    batch_size: int = 200
    max_resamples: int = 2000
    max_exceedances: int = 100
    """Resampling stops early once this many resamples exceed the statistic (Besag and Clifford, 1991)."""
    max_cost: float = 3e8
    """Resampling also stops after the batch in which resamples times their size pass this limit."""
    min_count_per_cell: int = 20
    """From this mean count, a table is drawn cell by cell (Patefield, 1981) instead of by permuting observations."""


CONFIG = NullConfig()


@dataclass(frozen=True)
class HypothesisTest:
    """The result of a test.

    Attributes
    ----------
    statistic
        Pearson's chi-squared, or the likelihood ratio G-squared.
    degrees_of_freedom
        Counted over the rows and columns that occur in the data.
    p_value
        The probability of a statistic at least as large under the null hypothesis.
    method
        The null distribution: "chi-squared", "permutation", "path permutation", "sequence permutation" or "bootstrap".
    """

    statistic: float
    degrees_of_freedom: int
    p_value: float
    method: str


def compute_chi_squared_tail(statistic: float, degrees_of_freedom: float) -> float:
    from scipy.special import chdtrc

    return float(chdtrc(degrees_of_freedom, statistic)) if degrees_of_freedom else 1.0


def estimate_p_value(statistic: float, draw_statistics: Callable[[int], Float64Array], resample_cost: float) -> float:
    """Return the Monte Carlo mid-p value. If no resample reaches `statistic`, extrapolate a scaled chi-squared tail."""
    null, tolerance = np.empty(0), 1e-9 * max(statistic, 1)
    while True:
        null = np.append(null, draw_statistics(CONFIG.batch_size))
        larger_count, tie_count = (null > statistic + tolerance).sum(), (abs(null - statistic) <= tolerance).sum()
        is_exhausted = len(null) >= CONFIG.max_resamples or len(null) * resample_cost >= CONFIG.max_cost
        if is_exhausted or larger_count >= CONFIG.max_exceedances:
            break
    p_value = float((larger_count + (tie_count + 1) / 2) / (len(null) + 1))
    if larger_count + tie_count or not null.var():
        return 1.0 if tie_count == len(null) else p_value
    scale = null.var() / (2 * null.mean())
    return min(p_value, compute_chi_squared_tail(statistic / scale, null.mean() / scale))


def compute_cell_terms(observed: NDArray[Any], expected: NDArray[Any], statistic: Statistic) -> Float64Array:
    """Return terms that sum to the statistic, and are 0 in empty cells, if `observed` and `expected` sum alike."""
    ratios = np.divide(observed, expected, out=np.ones(np.broadcast(observed, expected).shape), where=observed > 0)
    return np.asarray(observed * (ratios - 1) if statistic == "pearson" else 2 * observed * np.log(ratios))


@dataclass(frozen=True, eq=False)
class StratifiedTable:
    """One sparse two-way table per stratum. Rows and columns are numbered across the strata, in order of stratum."""

    rows: Int64Array
    columns: Int64Array
    counts: Float64Array
    row_strata: Int64Array
    column_strata: Int64Array

    @classmethod
    def from_observations(
        cls, strata: IntegerArray, rows: IntegerArray, columns: IntegerArray, counts: NDArray[Any] | None = None
    ) -> Self:
        """Tabulate one element per observation, or per `counts` observations."""
        strata = factorize_keys(strata)[1]
        row_radix, column_radix = int(rows.max(initial=0)) + 1, int(columns.max(initial=0)) + 1
        row_keys, rows = factorize_keys(strata * row_radix + rows)
        cell_keys, cells = factorize_keys(rows * column_radix + columns)
        rows, row_strata = cell_keys // column_radix, row_keys // row_radix
        column_keys, columns = factorize_keys(row_strata[rows] * column_radix + cell_keys % column_radix)
        totals = np.bincount(cells, counts).astype(np.float64)
        return cls(rows, columns, totals, row_strata, column_keys // column_radix)

    @cached_property
    def margins(self) -> tuple[Float64Array, Float64Array, Float64Array]:
        """The totals of the rows, the columns and the strata."""
        indices = self.rows, self.columns, self.row_strata[self.rows]
        row_totals, column_totals, totals = (np.asarray(np.bincount(i, self.counts), np.float64) for i in indices)
        return row_totals, column_totals, totals

    @cached_property
    def degrees_of_freedom(self) -> Int64Array:
        """By stratum."""
        return (np.bincount(self.row_strata) - 1) * (np.bincount(self.column_strata) - 1)

    @property
    def has_shared_stratum(self) -> bool:
        """Whether any stratum has two rows to compare."""
        return len(self.row_strata) > len(self.degrees_of_freedom)

    def compute_terms(self, statistic: Statistic) -> Float64Array:
        """Return each cell's contribution to the statistic."""
        row_totals, column_totals, totals = self.margins
        expected = row_totals[self.rows] * column_totals[self.columns] / totals[self.row_strata[self.rows]]
        return compute_cell_terms(self.counts, expected, statistic)

    def compute_statistic(self, statistic: Statistic) -> float:
        return max(float(self.compute_terms(statistic).sum()), 0.0)

    def run_resampled_test(self, statistic: Statistic, sampler: Sampler, method: str) -> HypothesisTest:
        value = self.compute_statistic(statistic)
        return HypothesisTest(value, int(self.degrees_of_freedom.sum()), estimate_p_value(value, *sampler), method)

    def estimate_null_mean(self, statistic: Statistic, rng: np.random.Generator) -> float:
        if self.is_dense(statistic):
            return float(self.degrees_of_freedom.sum())
        return float(self._round_counts()._create_sampler(statistic, rng)[0](CONFIG.batch_size).mean())

    def run_independence_test(
        self, statistic: Statistic, rng: np.random.Generator, design_effect: float = 1.0
    ) -> HypothesisTest:
        """Test that rows and columns are independent within each stratum.

        The p-value is that of the statistic divided by `design_effect` (Rao and Scott, 1981).
        """
        value, degrees_of_freedom = self.compute_statistic(statistic), int(self.degrees_of_freedom.sum())
        if self.is_dense(statistic):
            p_value = compute_chi_squared_tail(value / design_effect, degrees_of_freedom)
            return HypothesisTest(value, degrees_of_freedom, p_value, "chi-squared")
        table = self._round_counts()
        corrected = table.compute_statistic(statistic) / design_effect
        p_value = estimate_p_value(corrected, *table._create_sampler(statistic, rng))
        return HypothesisTest(value, degrees_of_freedom, p_value, "permutation")

    def is_dense(self, statistic: Statistic) -> bool:
        """Return whether the chi-squared distribution is an accurate null."""
        min_expected, bias = (by_stratum[self.degrees_of_freedom > 0] for by_stratum in self._density)
        leniency = CONFIG.pearson_leniency if statistic == "pearson" else 1
        max_bias = leniency * CONFIG.max_relative_bias * np.sqrt(2 * self.degrees_of_freedom.sum())
        return bool((leniency * min_expected >= CONFIG.min_expected_count).all() and bias.sum() <= max_bias)

    @cached_property
    def _density(self) -> tuple[Float64Array, Float64Array]:
        """By stratum: the smallest expected count, and the bias of G-squared (Williams, 1976)."""
        row_totals, column_totals, totals = self.margins
        min_expected, bias = 1 / totals, 1 / (6 * totals)
        for strata, margin in (self.row_strata, row_totals), (self.column_strata, column_totals):
            min_expected *= np.minimum.reduceat(margin, np.flatnonzero(np.diff(strata, prepend=-1)))
            bias *= totals * np.bincount(strata, 1 / margin) - 1
        return min_expected, bias

    def _round_counts(self) -> StratifiedTable:
        """Weighted counts can be fractional, and only whole observations can be permuted."""
        counts = np.diff(np.rint(self.counts.cumsum()), prepend=0)
        if np.array_equal(counts, self.counts):
            return self
        rows, columns = self.rows[counts > 0], self.columns[counts > 0]
        return self.from_observations(self.row_strata[rows], rows, columns, counts[counts > 0])

    def _create_sampler(self, statistic: Statistic, rng: np.random.Generator) -> Sampler:
        """Draw the statistic of tables with the same margins."""
        row_totals, column_totals, totals = self.margins
        cell_counts = np.bincount(self.row_strata) * np.bincount(self.column_strata)
        is_dense = (self._density[0] >= CONFIG.min_expected_count) & (self.degrees_of_freedom > 0)
        is_sparse = ~is_dense & (self.degrees_of_freedom > 0)
        is_large = is_sparse & (totals >= CONFIG.min_count_per_cell * cell_counts.clip(100))
        is_permuted = is_sparse & ~is_large
        dense_degrees = int(self.degrees_of_freedom[is_dense].sum())
        dense_mean = dense_degrees + self._density[1][is_dense].sum() * (statistic != "pearson")
        columns = np.repeat(np.arange(len(column_totals)), column_totals.astype(int) * is_permuted[self.column_strata])
        row_sizes = row_totals.astype(np.int64)[is_permuted[self.row_strata]]
        stratum_stops = np.cumsum(totals.astype(np.int64) * is_permuted)[self.row_strata[is_permuted[self.row_strata]]]
        proportions = column_totals / totals[self.column_strata]
        margins = [
            (row_totals[self.row_strata == stratum], column_totals[self.column_strata == stratum])
            for stratum in np.flatnonzero(is_large)
        ]

        def draw_statistics(count: int) -> Float64Array:
            values, workspace = np.zeros(count), np.zeros(len(proportions), np.int64)
            if dense_degrees:
                values += rng.chisquare(dense_degrees, count) * dense_mean / dense_degrees
            for value in values[:, None]:
                uniforms = rng.random(len(columns))
                arrays = columns, row_sizes, stratum_stops, proportions, uniforms, workspace
                value += _permute_columns(*arrays, statistic == "pearson")
            for rows, column_sums in margins:
                from scipy.stats import random_table

                tables = random_table.rvs(rows, column_sums, size=count, method="patefield", random_state=rng)
                expected = np.outer(rows, column_sums) / rows.sum()
                values += compute_cell_terms(tables, expected, statistic).sum(axis=(1, 2))
            return values

        return draw_statistics, len(columns) + 10 * cell_counts[is_large].sum()


def run_multinomial_test(
    counts: Float64Array, probabilities: Float64Array, statistic: Statistic, rng: np.random.Generator
) -> HypothesisTest:
    """Test that each row of `counts` is a multinomial sample from the same row of `probabilities`."""
    totals, is_possible = counts.sum(axis=1), probabilities > 0
    expected, degrees_of_freedom = totals[:, None] * probabilities, int(is_possible.sum()) - len(counts)
    if counts[~is_possible].any():
        return HypothesisTest(np.inf, degrees_of_freedom, 0.0, "chi-squared")
    value = max(float(compute_cell_terms(counts, expected, statistic).sum()), 0.0)
    is_random = is_possible & (probabilities < 1)
    bias = (1 / expected[is_random]).sum() / 6
    is_large = expected[is_random].min(initial=np.inf) >= CONFIG.min_expected_count
    if is_large and bias <= CONFIG.max_relative_bias * np.sqrt(2 * degrees_of_freedom):
        p_value = compute_chi_squared_tail(value, degrees_of_freedom)
        return HypothesisTest(value, degrees_of_freedom, p_value, "chi-squared")
    sizes = np.rint(totals).astype(np.int64).clip(1)

    def draw_batch(count: int) -> Float64Array:
        tables = rng.multinomial(sizes, probabilities, (count, len(sizes)))
        return np.asarray(compute_cell_terms(tables, sizes[:, None] * probabilities, statistic).sum(axis=(1, 2)))

    p_value = estimate_p_value(value, partial(_draw_in_batches, draw_batch, counts.size), 10 * counts.size)
    return HypothesisTest(value, degrees_of_freedom, p_value, "bootstrap")


def create_path_sampler(
    states: Int64Array,
    codes: IntegerArray,
    get_rows: Callable[[Int64Array], Int64Array],
    statistic: Statistic,
    rng: np.random.Generator,
) -> Sampler:
    """Draw the statistic of uniformly random sequences with the same start and transition counts (Whittle, 1955).

    Transition `i` emits `codes[i]`, and leads from `states[i]` to `states[i + 1]`. A path is a permutation of the
    transitions. `get_rows(paths)` gives the table row of the last ones of each path.
    """
    edges, state_count = np.argsort(states[:-1], kind="stable"), int(states.max()) + 1
    offsets = np.searchsorted(states[edges], np.arange(state_count + 1))

    def draw_batch(count: int) -> Float64Array:
        paths = np.empty((count, len(edges)), np.int64)
        _sample_eulerian_paths(states, offsets, edges, int(rng.integers(2**32)), np.empty(state_count, np.int64), paths)
        rows = factorize_keys(get_rows(paths).ravel())[1]
        paths = paths[:, -(len(rows) // count) :]
        strata = states[paths] + state_count * np.arange(count)[:, None]
        tables = StratifiedTable.from_observations(strata.ravel(), rows, codes[paths].ravel())
        resamples = factorize_keys(strata.ravel())[0][tables.row_strata[tables.rows]] // state_count
        return np.asarray(np.bincount(resamples, tables.compute_terms(statistic), count), np.float64)

    return partial(_draw_in_batches, draw_batch, len(edges)), 100 * len(edges)


def create_group_sampler(
    contexts: IntegerArray,
    codes: IntegerArray,
    counts: IntegerArray | None,
    units: Int64Array,
    labels: Int64Array,
    statistic: Statistic,
    rng: np.random.Generator,
) -> Sampler:
    """Draw the statistic of the table of groups by `codes` within `contexts`, under permutations of `labels`.

    Each observation belongs to one of `units`, such as sequences, and `labels` is the group of each unit.
    """
    from scipy.sparse import csr_array

    radix, group_count = int(codes.max()) + 1, int(labels.max()) + 1
    cell_keys, cells = factorize_keys(factorize_keys(contexts)[1] * radix + codes)
    strata, cell_totals = cell_keys // radix, np.bincount(cells, counts)
    pooled_probabilities = cell_totals / np.bincount(strata, cell_totals)[strata]
    by_unit = csr_array((np.ones(len(cells)) if counts is None else counts.astype(np.float64), (units, cells)))
    cost, stratum_count = by_unit.nnz + len(labels), int(strata[-1]) + 1

    def draw_batch(count: int) -> Float64Array:
        rows = rng.permuted(np.tile(labels, (count, 1)), axis=1) + group_count * np.arange(count)[:, None]
        membership = csr_array((np.ones(rows.size), (rows.ravel(), np.tile(np.arange(len(labels)), count))))
        tables = (membership @ by_unit).tocoo()
        table_rows = factorize_keys(tables.row.astype(np.int64) * stratum_count + strata[tables.col])[1]
        expected = np.bincount(table_rows, tables.data)[table_rows] * pooled_probabilities[tables.col]
        terms = compute_cell_terms(tables.data, expected, statistic)
        return np.asarray(np.bincount(tables.row // group_count, terms, count), np.float64)

    return partial(_draw_in_batches, draw_batch, cost), 3 * cost


def _draw_in_batches(draw_batch: Callable[[int], Float64Array], size: int, count: int) -> Float64Array:
    """Bound the memory of `count` resamples of `size` elements."""
    batches = np.array_split(np.arange(count), min(count, count * size // (1 << 20) + 1))
    return np.concatenate([draw_batch(len(batch)) for batch in batches])


@jit_kernel
def _permute_columns(
    columns: Int64Array,
    row_sizes: Int64Array,
    stratum_stops: Int64Array,
    proportions: Float64Array,
    uniforms: Float64Array,
    counts: Int64Array,
    is_pearson: bool,
) -> float:
    """Shuffle `columns` within each stratum (Fisher-Yates), assign them to the rows, and return the statistic."""
    statistic, start = 0.0, 0
    for row in range(len(row_sizes)):
        stop = start + row_sizes[row]
        for i in range(start, stop):
            j = i + int(uniforms[i] * (stratum_stops[row] - i))
            columns[i], columns[j] = columns[j], columns[i]
            counts[columns[i]] += 1
        for i in range(start, stop):
            count = counts[columns[i]]
            if count:
                ratio = count / (row_sizes[row] * proportions[columns[i]])
                term = ratio - 1 if is_pearson else 2 * np.log(ratio)
                statistic += count * term
                counts[columns[i]] = 0
        start = stop
    return statistic


@jit_kernel
def _sample_eulerian_paths(
    states: Int64Array, offsets: Int64Array, edges: Int64Array, seed: int, cursors: Int64Array, paths: Int64Array
) -> None:
    """Fill each row of `paths` uniformly (Kandel et al., 1996). Edge `i` leads from `states[i]` to `states[i + 1]`.

    Wilson's algorithm draws the tree of last exits, and the other edges of each state are shuffled.
    """
    np.random.seed(seed)
    for path in paths:
        cursors[:] = -1  # -1: not yet in the tree.
        cursors[states[-1]] = 0
        for root in range(len(cursors)):
            state = root
            while cursors[state] < 0:
                last, choice = offsets[state + 1] - 1, np.random.randint(offsets[state], offsets[state + 1])
                edges[last], edges[choice] = edges[choice], edges[last]
                state = states[edges[last] + 1]
            state = root
            while cursors[state] < 0:
                cursors[state] = 0
                state = states[edges[offsets[state + 1] - 1] + 1]
        state = states[0]
        for step in range(len(path)):
            index = offsets[state] + cursors[state]
            stop = max(offsets[state + 1] - (state != states[-1]), index + 1)
            choice = np.random.randint(index, stop)
            edges[index], edges[choice] = edges[choice], edges[index]
            path[step] = edges[index]
            cursors[state] += 1
            state = states[edges[index] + 1]
