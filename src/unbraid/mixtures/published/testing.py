"""`split(method="tests")`: sources with a stated probability of a false merge, and a witness for each merge.

A test takes the larger of two p-values: an exact one for small counts, and a jackknife over batches for slow mixing.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import combinations
from statistics import NormalDist

import numpy as np
from numpy.typing import ArrayLike, NDArray

from unbraid._arrays import Float64Array
from unbraid._events import BREAK, Events
from unbraid._events.alphabet import count_symbols
from unbraid._model import Option
from unbraid._progress import log_progress
from unbraid._stats import count_ngrams
from unbraid._text import format_count
from unbraid.errors import InputError, validate_probability
from unbraid.mixtures import FitDiagnostics, MergeTest, Mixture, Outcome
from unbraid.mixtures.disjoint import relabel_partition, sort_groups
from unbraid.mixtures.estimation import estimate_mixture
from unbraid.mixtures.published import Word
from unbraid.mixtures.published.merging import Dependence, merge

BATCH_COUNT = 30
"""The stream is cut into this many equal batches, whose variance gives standard errors under slow mixing."""

BatchCounts = NDArray[np.float64]
"""Counts whose first axis is the batch."""

MAX_CACHED_CELLS = 1 << 25


def insert_breaks(events: Events) -> NDArray[np.int32]:
    """Return the codes with a break before and after every sequence, so that no window spans two sequences."""
    return np.insert(events.codes, events.offsets, BREAK)


def compute_batch_offsets(length: int) -> NDArray[np.int64]:
    return np.arange(BATCH_COUNT + 1) * length // BATCH_COUNT


def count_triples(codes: NDArray[np.int32], symbol_count: int, stride: int = 1) -> Float64Array:
    """Return `counts[i, j, s]` over the windows that start every `stride` events and contain no break."""
    first, middle, last = codes[:-2:stride], codes[1:-1:stride], codes[2::stride]
    cells = ((first * symbol_count + middle) * symbol_count + last)[(first | middle | last) >= 0]
    return np.bincount(cells, minlength=symbol_count**3).reshape((symbol_count,) * 3).astype(np.float64)


@dataclass(frozen=True, eq=False)
class FlankCounts:
    """The windows around one word, by batch, first symbol and last symbol. Unobserved symbols map to index 0."""

    counts: NDArray[np.int32]
    row_of: NDArray[np.int64]
    column_of: NDArray[np.int64]
    row_totals: BatchCounts
    column_totals: BatchCounts

    def compute_z_scores(self) -> NDArray[np.float64]:
        """Return the absolute standardized residual of each cell, under independence of the two flanks."""
        rows, columns = self.row_totals.sum(axis=0), self.column_totals.sum(axis=0)
        total = max(rows.sum(), 1)
        expected = np.outer(rows, columns) / total
        variance = expected * np.outer(1 - rows / total, 1 - columns / total)
        return np.asarray(np.abs(self.counts.sum(axis=0) - expected) / np.sqrt(variance + 1e-12))

    def get_contingency_tables(self, firsts: ArrayLike, lasts: ArrayLike) -> Float64Array:
        """Return the joint count, the row total, the column total and the grand total, each as `[batch, pair]`."""
        rows, columns = self.row_of.take(np.asarray(firsts)), self.column_of.take(np.asarray(lasts))
        cells = self.counts[:, rows, columns], self.row_totals[:, rows], self.column_totals[:, columns]
        return np.array(np.broadcast_arrays(*cells, self.row_totals.sum(axis=1, keepdims=True)), np.float64)


class WindowIndex:
    """The positions of each symbol in a stream. Untested symbols share the code `symbol_count`."""

    def __init__(self, codes: NDArray[np.int32], tested_codes: NDArray[np.int64], alphabet_size: int) -> None:
        """`codes` comes from `insert_breaks`, and `tested_codes[c]` is renumbered to `c`."""
        self.symbol_count = len(tested_codes)
        self._break_code = self.symbol_count + 1
        dtype = np.min_scalar_type(self._break_code)
        new_code = np.append(np.full(alphabet_size, self.symbol_count), self._break_code).astype(dtype)
        new_code[tested_codes] = np.arange(self.symbol_count)
        self._codes, self._batch_offsets = new_code[codes], compute_batch_offsets(len(codes))
        ranking = np.argsort(self._codes, kind="stable")
        ends = np.searchsorted(self._codes, np.arange(1, self.symbol_count + 1, dtype=dtype), sorter=ranking)
        self._positions = np.split(ranking, ends)
        self.count_flanks = lru_cache(MAX_CACHED_CELLS // (BATCH_COUNT * self._break_code**2))(self._count_flanks)
        self.count_extensions = lru_cache(MAX_CACHED_CELLS // 8 // self._break_code)(self._count_extensions)

    def _find_occurrences(self, word: Word) -> NDArray[np.intp]:
        positions = self._positions[word[0]]
        for distance, code in enumerate(word[1:], 1):
            positions = positions[self._codes[positions + distance] == code]
        return positions

    def _count_extensions(self, word: Word) -> NDArray[np.float64]:
        following = self._codes[self._find_occurrences(word) + len(word)]
        return np.bincount(following, minlength=self.symbol_count)[: self.symbol_count].astype(np.float64)

    def _count_flanks(self, middle: Word) -> FlankCounts:
        if middle:
            positions = self._find_occurrences(middle) - 1
            firsts, lasts = self._codes[positions], self._codes[positions + len(middle) + 1]
            offsets = np.searchsorted(positions, self._batch_offsets)
        else:
            firsts, lasts, offsets = self._codes[:-1], self._codes[1:], self._batch_offsets
        row_of, column_of = self._index_observed_codes(firsts), self._index_observed_codes(lasts)
        height, width = row_of.max() + 1, column_of.max() + 1
        counts = np.empty((BATCH_COUNT, height, width), np.int32)
        for batch in range(BATCH_COUNT):
            batch_slice = slice(offsets[batch], offsets[batch + 1])
            cells = row_of[firsts[batch_slice]] * width + column_of[lasts[batch_slice]]
            counts[batch] = np.bincount(cells, minlength=height * width).reshape(height, width)
        counts[:, 0], counts[:, :, 0] = 0, 0  # Windows that contain a break.
        return FlankCounts(counts, row_of, column_of, counts.sum(2, np.float64), counts.sum(1, np.float64))

    def _index_observed_codes(self, codes: NDArray[np.unsignedinteger]) -> NDArray[np.int64]:
        """Number the symbols of `codes` from 1. Other symbols and breaks get 0."""
        is_observed = np.zeros(self._break_code + 1, bool)
        is_observed[codes] = True
        is_observed[self._break_code] = False
        return np.asarray(np.cumsum(is_observed) * is_observed)


def sum_leave_one_out(tables: Float64Array) -> Float64Array:
    """Return the totals with each batch omitted in turn. Batches are on the last axis but one."""
    return np.asarray(tables.sum(axis=-2, keepdims=True) - tables)


def compute_jackknife_error(estimates: BatchCounts) -> Float64Array:
    """Return the jackknife standard error from leave-one-batch-out `estimates`."""
    return np.asarray(np.sqrt((BATCH_COUNT - 1) * estimates.var(axis=0)))


def compute_jackknife_p_value(differences: BatchCounts) -> Float64Array:
    """Return Student's two-sided p-value for a zero difference, or 1 where the batches have no variance."""
    from scipy.special import stdtr

    error = compute_jackknife_error(differences)
    t = np.abs(differences.mean(axis=0)) / np.where(error > 0, error, np.inf)
    return np.asarray(2 * stdtr(BATCH_COUNT - 1, -t))


def compute_fisher_p_value(
    joint: Float64Array, row: Float64Array, column: Float64Array, total: Float64Array
) -> Float64Array:
    """Return twice the observed tail of Fisher's exact test. SciPy's is too slow for thousands of tables."""
    from scipy.special import gammaln

    is_lower_tail = joint * total < row * column  # Swapping the columns turns a lower tail into an upper one.
    a, column = np.where(is_lower_tail, row - joint, joint), np.where(is_lower_tail, total - column, column)
    b, c, d = row - a, column - a, total - row - column + a
    margins = gammaln(np.array([row, column, total - row, total - column]) + 1).sum(axis=0)
    first = np.exp(margins - gammaln(np.array([a, b, c, d, total]) + 1).sum(axis=0))
    deviation = np.sqrt(np.min([a, b, c, d], axis=0).max(initial=0))
    k = np.arange(20 + 8 * deviation)[:, None]  # The tail beyond eight standard deviations is negligible.
    ratios = np.maximum(b - k, 0) * np.maximum(c - k, 0) / ((a + k + 1) * (d + k + 1))
    return np.asarray(np.minimum(2 * first * (1 + np.cumprod(ratios, axis=0).sum(axis=0)), 1))


def compute_binomial_p_value(
    successes: Float64Array, trials: Float64Array, probability: Float64Array | float
) -> Float64Array:
    """Return twice the smaller binomial tail."""
    from scipy.special import betainc

    failures = trials - successes
    upper = np.where(successes > 0, betainc(np.maximum(successes, 1), failures + 1, probability), 1)
    lower = np.where(failures > 0, betainc(np.maximum(failures, 1), successes + 1, 1 - probability), 1)
    return np.asarray(np.minimum(2 * np.minimum(upper, lower), 1))


def compute_expected_count(tables: Float64Array) -> Float64Array:
    """Return the joint count that independence implies for the result of `get_contingency_tables`, or its sums."""
    _, row, column, total = tables
    return np.asarray(row * column / np.maximum(total, 1))


def compute_independence_p_value(tables: Float64Array, threshold: float) -> Float64Array:
    """Test the 2 x 2 tables of `get_contingency_tables`. A result above `threshold` is only a lower bound."""
    sums = sum_leave_one_out(tables)
    p = compute_jackknife_p_value(sums[0] - compute_expected_count(sums))
    if (passed := p <= threshold).any():
        p[passed] = np.maximum(p[passed], compute_fisher_p_value(*tables.sum(axis=1)[:, passed]))
    return p


class SampleOracle:
    """A `DependenceOracle` that reports only significant differences. Each of its two tests gets half of `level`."""

    is_exact = False

    def __init__(self, windows: WindowIndex, level: float, *, markov: bool) -> None:
        self.symbol_count, self._windows, self._level = windows.symbol_count, windows, level
        self._correction = 2 * max(self.symbol_count, 1) ** (3 if markov else 2)
        self._table_cache: dict[Dependence, BatchCounts] = {}

    def compute_extensions(self, word: Word) -> NDArray[np.float64]:
        return self._windows.count_extensions(word)

    def find_dependences(self, middle: Word, lasts: Sequence[int]) -> list[Dependence]:
        table, threshold = self._windows.count_flanks(middle), self._level / self._correction
        # Prefilter: Fisher's test never rejects below half the critical z-score of the normal approximation.
        scores = table.compute_z_scores()[table.row_of[: self.symbol_count, None], table.column_of[lasts]]
        first, index = np.nonzero(scores > -NormalDist().inv_cdf(threshold / 2) / 2)
        last = np.array(lasts, np.int64)[index]
        tables = table.get_contingency_tables(first, last)
        p, sums = compute_independence_p_value(tables, threshold), tables.sum(axis=1)
        columns = first, last, sums[0], compute_expected_count(sums), p * self._correction
        rows = zip(*(column[p <= threshold].tolist() for column in columns), strict=True)
        return [Dependence((i, s), i, middle, s, *statistics) for i, s, *statistics in rows]

    def find_lift_changes(self, witnesses: Sequence[Dependence], middle: Word, symbol: int) -> list[Dependence]:
        first, last = np.array([dependence.pair for dependence in witnesses]).T
        old = np.concatenate([self._get_witness_table(dependence) for dependence in witnesses], axis=-1)
        new = self._windows.count_flanks(middle).get_contingency_tables(first, last)
        observed, expected = old[0].sum(axis=0), compute_expected_count(old.sum(axis=1))
        new_observed, new_expected = new[0].sum(axis=0), compute_expected_count(new.sum(axis=1))
        p = compute_binomial_p_value(new_observed, observed + new_observed, new_expected / (expected + new_expected))
        old, new = sum_leave_one_out(old), sum_leave_one_out(new)
        differences = new[0] * compute_expected_count(old) - old[0] * compute_expected_count(new)
        p = np.maximum(p, compute_jackknife_p_value(differences)) * self._correction * self.symbol_count
        is_changed = (p <= self._level) & (new_expected > 0)
        columns = first, last, new_observed, new_expected * observed / expected, p
        rows = zip(*(column[is_changed].tolist() for column in columns), strict=True)
        return [Dependence((i, symbol), i, middle, s, *statistics) for i, s, *statistics in rows]

    def _get_witness_table(self, witness: Dependence) -> Float64Array:
        if witness not in self._table_cache:
            counts = self._windows.count_flanks(witness.middle)
            self._table_cache[witness] = counts.get_contingency_tables([witness.first], [witness.last])
        return self._table_cache[witness]


def is_one_chain(windows: WindowIndex, level: float) -> bool:
    """Test whether the counts reject every source that has at least two of the symbols but not all.

    Neither one chain nor an undersampled mixture has a lift other than 1, so the absence of witnesses proves nothing.
    Instead, assume that two symbols share a source, and add every symbol that is significantly not foreign to them. If
    that closure is the whole alphabet for every pair, no proper source exists.
    """
    symbol_count, threshold = windows.symbol_count, level / (4 * windows.symbol_count**3)
    table = windows.count_flanks(())
    pairs = table.counts[:, table.row_of[:symbol_count, None], table.column_of[:symbol_count]].astype(np.float64)
    totals = table.row_totals[:, table.row_of[:symbol_count]], table.column_totals[:, table.column_of[:symbol_count]]

    def are_rates_different(
        successes: BatchCounts, trials: BatchCounts, other_successes: BatchCounts, other_trials: BatchCounts
    ) -> NDArray[np.bool_]:
        cells = np.broadcast_arrays(successes, trials, successes + other_successes, trials + other_trials)
        return compute_independence_p_value(np.array(cells), threshold) <= threshold

    def find_members_by_pairs(i: int, j: int) -> NDArray[np.bool_]:
        """A foreign symbol follows, and precedes, `i` and `j` with equal probability."""
        after = are_rates_different(pairs[:, i], totals[0][:, [i]], pairs[:, j], totals[0][:, [j]])
        return after | are_rates_different(pairs[:, :, i], totals[1][:, [i]], pairs[:, :, j], totals[1][:, [j]])

    def is_member_by_triples(i: int, j: int, between: int) -> bool:
        """A foreign symbol in between does not change the transition probabilities among `i` and `j`."""
        tables = windows.count_flanks((between,)).get_contingency_tables([i, i, j, j], [i, j, i, j])
        apart, adjacent = tables[0].reshape(-1, 2, 2), pairs[:, [[i], [j]], [i, j]]
        return bool(are_rates_different(apart[..., 0], apart.sum(axis=2), adjacent[..., 0], adjacent.sum(axis=2)).any())

    spans_alphabet = np.zeros((symbol_count, symbol_count), bool)
    for i, j in combinations(range(symbol_count), 2):
        members, pending = np.isin(np.arange(symbol_count), (i, j)), [j]
        while not members.all() and not spans_alphabet[members][:, members].any():
            if pending:
                added = np.flatnonzero(find_members_by_pairs(i, pending.pop()) & ~members).tolist()
            else:
                added = [other for other in np.flatnonzero(~members).tolist() if is_member_by_triples(i, j, other)]
                if not added:
                    return False
            members[added] = True
            pending += added
        spans_alphabet[i, j] = True
    return True


MIN_OCCUPIED_BATCHES = 24
"""The jackknife cannot estimate the error of a symbol that is absent from more than a fifth of the batches."""

MAX_TESTED_SYMBOLS = 250
"""The number of tests grows with the cube of the number of symbols."""

UNMERGED_CONFIDENCE = 0.5
"""The confidence of an unmerged symbol. A test can show a dependence, but never its absence."""


def split_by_tests(
    events: Events, switch: str, level: float, prior: float | None, options: Mapping[str, Option]
) -> Mixture:
    """Merge symbols only on significant evidence. The arguments are those of `split`.

    An "independent" `switch` tests pairs first. Any other value uses the tests that are valid under any switch.
    """
    level, codes = validate_probability("level", level, 0.05), insert_breaks(events)
    log_progress("counting windows")
    batches = np.split(codes, compute_batch_offsets(len(codes))[1:-1])
    by_batch = np.array([count_symbols(batch, len(events.symbols)) for batch in batches])
    tested = np.flatnonzero((by_batch > 0).sum(axis=0) >= MIN_OCCUPIED_BATCHES)
    if len(tested) > MAX_TESTED_SYMBOLS:
        raise InputError(
            f"{len(tested):,} symbols are common enough to test, and the method 'tests' takes at most "
            f"{MAX_TESTED_SYMBOLS}; use the method 'evidence'"
        )
    windows, markov = WindowIndex(codes, tested, len(events.symbols)), switch != "independent"
    log_progress("testing for dependence between symbols")
    merged = merge(SampleOracle(windows, level, markov=markov), markov=markov)
    has_dependence = bool(merged.witnesses)
    if markov and not merged.merges:
        adjacent = merge(SampleOracle(windows, level, markov=False), markov=False)
        has_dependence = has_dependence or bool(adjacent.witnesses)
        # Tested symbols may each belong to another source, whose other symbols are too rare to test.
        all_tested = len(tested) == np.count_nonzero(by_batch.any(axis=0))
        if adjacent.merges and all_tested and not merged.witnesses and is_one_chain(windows, level):
            merged = adjacent
    has_several_sources = bool(merged.merges) and len(merged.merges) < len(tested) - 1
    verdict: Outcome = "sources" if has_several_sources else "one process" if has_dependence else "noise"
    return build_mixture(events, tested, merged.merges, verdict, switch, level, prior, options)


def build_mixture(
    events: Events,
    tested: NDArray[np.int64],
    merges: Sequence[Dependence],
    verdict: Outcome,
    switch: str,
    level: float,
    prior: float | None,
    options: Mapping[str, Option],
) -> Mixture:
    """Fit the mixture whose groups `merges` defines. Their codes index `tested`, which contains codes of `events`."""
    symbol_count, names = len(events.symbols), [events.symbols[code] for code in tested]
    labels, confidence = np.arange(symbol_count), np.full(symbol_count, UNMERGED_CONFIDENCE)
    for dependence in merges:
        pair = tested[list(dependence.pair)]
        labels[labels == labels[pair[1]]] = labels[pair[0]]
        confidence[pair] = np.maximum(confidence[pair], 1 - dependence.p_value)
    witnesses = tuple(
        MergeTest(
            symbols=(names[dependence.pair[0]], names[dependence.pair[1]]),
            word=tuple(names[code] for code in (dependence.first, *dependence.middle, dependence.last)),
            observed=int(dependence.observed),
            expected=float(dependence.expected),
            p_value=float(dependence.p_value),
        )
        for dependence in merges
    )
    source_of, markov = sort_groups(relabel_partition(labels), events.frequency), switch == "markov"
    if switch == "auto":  # Dependence that no merge explains is attributed to the switch.
        markov = (verdict == "one process" and not merges) or _is_markov_switch_preferred(events, source_of)
        verdict = "one process" if markov and verdict == "noise" else verdict
    event_count = int(events.frequency.sum())
    finding = FitDiagnostics(verdict=verdict, n_events=event_count, bits_saved=0.0, level=level, witnesses=witnesses)
    return estimate_mixture(
        events, source_of, markov=markov, confidence=confidence, finding=finding, options=options, prior=prior
    )


def _is_markov_switch_preferred(events: Events, source_of: NDArray[np.int64]) -> bool:
    """Whether BIC prefers a switch that depends on the previous source."""
    switch_counts = count_ngrams(events, new_code=source_of.astype(np.int32)).select_transitions()
    (previous, following), counts = switch_counts.ngrams.T, switch_counts.counts
    total = max(counts.sum(), 1)
    lifts = counts * float(total) / np.bincount(previous, counts)[previous] / np.bincount(following, counts)[following]
    return bool(counts @ np.log(lifts) > source_of.max() ** 2 * np.log(total) / 2 + 1e-9)


def explain(witness: MergeTest) -> str:
    """Describe `witness`, an element of `Mixture.finding.witnesses`, in one sentence."""
    (first, second), word = witness.symbols, " -> ".join(map(str, witness.word))
    return (
        f"{first} goes with {second}: {word} occurs {format_count(witness.observed, 'time')}, "
        f"where separate sources would give {witness.expected:,.0f} (p = {witness.p_value:.1g})"
    )
