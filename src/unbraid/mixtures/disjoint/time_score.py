"""Score partitions of the alphabet by the order and the times of events.

Each source is a marked renewal process with its own clock, so there is no switch, and a partition scores the sum of its
sources. A source scores the probability of its events, each predicted from the earlier ones:

- the symbol, from the previous one, backing off to the number of distinct symbols that it has followed;
- the gap, in power-of-two bins of the source's clock ticks, from the pair of symbols, backing off to the symbol and
  then to the source;
- for events that share a tick, the probability of their interleaving with other sources, m1! m2! ... / m!. The
  numerator is the source's term. Without it, any split would explain the order within a tick at no cost.
"""

from math import lgamma, log
from typing import NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import leading_zeros
from numpy.typing import NDArray

from unbraid._arrays import Float64Array, Int64Array
from unbraid._jit import jit_inline, jit_kernel
from unbraid._stats.marginal_likelihood import compute_conditional_log_bayes_factor
from unbraid.mixtures.disjoint import CONFIG, MIN_MOVE_GAIN, NO_LOG_ODDS, Partition, relabel_partition, split_sweep
from unbraid.mixtures.disjoint.sample import Sample

_MIN_SOURCE_EVENTS = 10
"""Fewer events that occur together are a coincidence, not a source."""

SYMBOL_STRENGTHS = (0.3, 1.5, 8.0, 50.0)
GAP_STRENGTHS = (1.5, 8.0, 50.0, 1000.0)
"""The pseudocount of each back-off. Every source takes the strength that maximizes its likelihood."""

_BIN_PRIOR = 0.1


def are_times_informative(sample: Sample) -> bool:
    """Return whether the gap before an event depends on its symbol, on the previous symbol, or on the pair."""
    if sample.timestamps is None or sample.event_count < 2:
        return False
    codes, gap_bins = sample.events.astype(np.int64), np.frexp(np.diff(sample.timestamps))[1]
    predictors = (codes[1:], codes[:-1], codes[:-1] * sample.symbol_count + codes[1:])
    return any(compute_conditional_log_bayes_factor(each, gap_bins) > CONFIG.time_margin for each in predictors)


class TimeScorer:
    """The log posterior of a partition when each source has its own clock."""

    def __init__(self, sample: Sample) -> None:
        assert sample.timestamps is not None
        self.stream = Stream(sample.events, sample.timestamps, sample.sequence_ids, sample.frequency, sample.ticks)
        self._bin_count = int((sample.timestamps[-1] - sample.timestamps[0]) // sample.ticks.min()).bit_length() + 3

    def score(self, partition: Partition) -> float:
        return float(self._score_sources(partition).sum())

    def compute_gains(self, partition: Partition) -> Float64Array:
        as_singletons = np.bincount(partition, self._score_sources(np.arange(len(partition))))
        prior = np.array([lgamma(size) for size in np.bincount(partition)])
        is_large = np.bincount(partition, self.stream.frequency) >= _MIN_SOURCE_EVENTS
        return np.where(is_large, self._score_sources(partition) - as_singletons - prior, 0.0)

    def move_blocks(
        self, partition: Partition, block_of: Partition, order: Int64Array, odds: Float64Array = NO_LOG_ODDS
    ) -> tuple[Partition, int]:
        state, counts = self._allocate_workspace(partition)
        chunks = split_sweep(order, 2 * len(self.stream.codes) * (len(order) + int(partition.max())))
        move_count = sum(sweep(self.stream, state, counts, block_of, chunk, odds) for chunk in chunks)
        return relabel_partition(state.source_of), move_count

    def _score_sources(self, partition: Partition) -> Float64Array:
        state, counts = self._allocate_workspace(partition)
        sweep(self.stream, state, counts, partition, np.empty(0, np.int64), NO_LOG_ODDS)
        return state.score[: partition.max() + 1]

    def _allocate_workspace(self, partition: Partition) -> tuple[Sources, SourceCounts]:
        symbol_count, length = len(partition), len(self.stream.codes)
        max_pairs = min(length, symbol_count * (symbol_count + 1)) + 1
        size, tick = np.zeros((2, symbol_count + 2), np.int64)
        offsets, position = np.zeros(symbol_count + 4, np.int64), np.empty(length, np.int64)
        counts = SourceCounts(
            pair_of=np.zeros((symbol_count + 1, symbol_count), np.int32),
            pairs=np.empty((max_pairs, 2), np.int64),
            by_pair=np.zeros((max_pairs, self._bin_count)),
            by_symbol=np.zeros((symbol_count + 1, self._bin_count)),
            row_totals=np.zeros(symbol_count + 1),
            predecessor_counts=np.zeros(symbol_count),
            likelihoods=np.zeros((4, 4)),
        )
        return Sources(partition.copy(), size, tick, np.zeros(symbol_count + 2), offsets, position), counts


class Stream(NamedTuple):
    """The arrays that are constant during a search, without boundaries."""

    codes: NDArray[np.int32]
    timestamps: Int64Array
    sequence_ids: Int64Array
    frequency: Int64Array
    tick: Int64Array
    """The resolution of each symbol's times."""


class SourceCounts(NamedTuple):
    """Counts of the source that is being scored. All zero between calls."""

    pair_of: NDArray[np.int32]
    """pair_of[symbol, next symbol] is a row of `by_pair`, or 0. The last symbol denotes the start of a sequence."""
    pairs: Int64Array
    """The two symbols of each row of `by_pair`."""
    by_pair: Float64Array
    """Counts of gap bins, and their total in the last column. So is `by_symbol`, whose last row is the sum."""
    by_symbol: Float64Array
    row_totals: Float64Array
    predecessor_counts: Float64Array
    likelihoods: Float64Array
    """For each strength: a running product, and the sum of the logs of earlier products."""


class Sources(NamedTuple):
    source_of: Int64Array
    size: Int64Array
    tick: Int64Array
    score: Float64Array
    offsets: Int64Array
    """Source s has the events position[offsets[s + 1] : offsets[s + 2]]."""
    position: Int64Array


@jit_inline
def _sort_events(stream: Stream, state: Sources) -> None:
    """Sort the events by source."""
    offsets, source_of = state.offsets, state.source_of
    for source in range(len(state.size)):
        state.size[source], state.tick[source], offsets[source + 1] = 0, 1 << 62, 0
    for symbol in range(len(source_of)):
        source = source_of[symbol]
        state.size[source] += 1
        offsets[source + 1] += stream.frequency[symbol]
        if stream.tick[symbol] < state.tick[source]:
            state.tick[source] = stream.tick[symbol]
    for source in range(len(state.size)):
        offsets[source + 1] += offsets[source]
    offsets[-1] = len(stream.codes)
    for index in range(len(stream.codes) - 1, -1, -1):
        source = source_of[stream.codes[index]]
        offsets[source + 1] -= 1
        state.position[offsets[source + 1]] = index


@jit_inline
def _score_merged(stream: Stream, state: Sources, counts: SourceCounts, a: int, b: int) -> float:
    """Return the log probability of the events of sources `a` and `b` merged, plus the Chinese-restaurant prior."""
    size = state.size[a] + state.size[b]
    if size == 0:
        return 0.0
    position, by_pair, by_symbol, likelihoods = state.position, counts.by_pair, counts.by_symbol, counts.likelihoods
    i, i_end, j, j_end = state.offsets[a + 1], state.offsets[a + 2], state.offsets[b + 1], state.offsets[b + 2]
    tick = state.tick[a] if state.tick[a] < state.tick[b] else state.tick[b]
    span, per_tick = (stream.timestamps[-1] - stream.timestamps[0]) // tick, 1 / tick
    bins = 65 - leading_zeros(span)
    total = lgamma(size + 0.0) - log(span + 1.0) - log(size + 0.0)
    event_count, previous, pair_count, tie_count, width_bits = i_end - i + j_end - j, -1, 0, 1, 0
    for level in range(4):
        likelihoods[0, level], likelihoods[1, level], likelihoods[2, level], likelihoods[3, level] = 1.0, 1.0, 0.0, 0.0
    for rank in range(event_count):
        if j == j_end or (i < i_end and position[i] < position[j]):
            index, i = position[i], i + 1
        else:
            index, j = position[j], j + 1
        if rank:
            symbol = stream.codes[index]
            is_linked = stream.sequence_ids[previous] == stream.sequence_ids[index]
            last = stream.codes[previous] if is_linked else len(stream.tick)
            gap = stream.timestamps[index] - stream.timestamps[previous]
            gap_bin = 64 - leading_zeros(np.int64(gap * per_tick + 0.5))
            tie_count = 1 if gap_bin else tie_count + 1
            width_bits += gap_bin - (gap_bin > 0)
            base = (counts.predecessor_counts[symbol] + 1) / (pair_count + size)
            pair = counts.pair_of[last, symbol]
            if pair == 0:
                pair_count += 1
                pair = counts.pair_of[last, symbol] = pair_count
                counts.pairs[pair, 0], counts.pairs[pair, 1] = last, symbol
                counts.predecessor_counts[symbol] += 1
            pooled = (by_symbol[-1, gap_bin] + _BIN_PRIOR) / (rank - 1 + _BIN_PRIOR * bins)
            pair_total, symbol_total, row_total = by_pair[pair, -1], by_symbol[symbol, -1], counts.row_totals[last]
            in_pair, in_symbol = by_pair[pair, gap_bin], by_symbol[symbol, gap_bin]
            for level in range(4):
                strength = SYMBOL_STRENGTHS[level]
                likelihoods[0, level] *= tie_count * (pair_total + strength * base) / (row_total + strength)
                strength = GAP_STRENGTHS[level]
                numerator = in_pair * (symbol_total + strength) + strength * (in_symbol + strength * pooled)
                likelihoods[1, level] *= numerator / ((pair_total + strength) * (symbol_total + strength))
            by_pair[pair, gap_bin] += 1
            by_pair[pair, -1] += 1
            by_symbol[symbol, gap_bin] += 1
            by_symbol[symbol, -1] += 1
            by_symbol[-1, gap_bin] += 1
            counts.row_totals[last] += 1
            if rank % 16 == 0 or rank == event_count - 1:
                for row in range(2):
                    for level in range(4):
                        likelihoods[row + 2, level] += log(likelihoods[row, level])
                        likelihoods[row, level] = 1.0
        previous = index
    for pair in range(1, pair_count + 1):
        last, symbol = counts.pairs[pair, 0], counts.pairs[pair, 1]
        counts.pair_of[last, symbol], counts.row_totals[last], counts.predecessor_counts[symbol] = 0, 0.0, 0.0
        by_pair[pair, -1], by_symbol[symbol, -1] = 0.0, 0.0
        for gap_bin in range(bins + 1):
            by_pair[pair, gap_bin], by_symbol[symbol, gap_bin], by_symbol[-1, gap_bin] = 0.0, 0.0, 0.0
    for row in range(2, 4):
        total += max(likelihoods[row, 0], likelihoods[row, 1], likelihoods[row, 2], likelihoods[row, 3])
    return float(total - width_bits * log(2.0))


@jit_kernel
def sweep(
    stream: Stream, state: Sources, counts: SourceCounts, block_of: Int64Array, order: Int64Array, odds: Float64Array
) -> int:
    """Score every source, then move each block of `order` to its best source or a new one. Return the move count.

    The last two sources are empty. If `odds` has rows, nothing moves: odds[block, source] gets the log odds of that
    source against a new one.
    """
    source_of, score, move_count = state.source_of, state.score, 0
    separate, unused = len(state.size) - 2, len(state.size) - 1
    _sort_events(stream, state)
    for source in range(separate):
        score[source] = _score_merged(stream, state, counts, source, unused)
    for block in order:
        current = -1
        for symbol in range(len(source_of)):
            if block_of[symbol] == block:
                current, source_of[symbol] = source_of[symbol], separate
        _sort_events(stream, state)
        current_score, separate_score = score[current], _score_merged(stream, state, counts, separate, unused)
        score[current] = _score_merged(stream, state, counts, current, unused)
        best_source, best_score, empty = current, current_score, -1
        best = current_score - score[current] - separate_score + MIN_MOVE_GAIN
        for source in range(separate):
            if state.size[source] == 0:
                empty = source
                continue
            merged_score = current_score
            if source != current:
                merged_score = _score_merged(stream, state, counts, separate, source)
            change = merged_score - score[source] - separate_score
            if len(odds):
                odds[block, source] = change
            elif change > best:
                best_source, best, best_score = source, change, merged_score
        if best < 0 and not len(odds):
            best_source, best_score = empty, separate_score
        for symbol in range(len(source_of)):
            if block_of[symbol] == block:
                source_of[symbol] = best_source
        score[best_source] = best_score
        move_count += best_source != current
    return move_count
