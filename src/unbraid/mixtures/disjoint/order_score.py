"""Score partitions of the alphabet by the order of events alone.

With h(a, m) = log((1 + 1/a)(1 + 2/a)...(1 + (m - 1)/a)), the log Bayes factor of memory in a source is

    sum over cells of h(weight * frequency[next], count)  -  sum over rows of h(weight * source events, row total)

at concentration weight * source events. In this form a cell's term does not depend on the rest of its source, so a move
costs only the cells that it changes. Sources are disjoint, so one square table holds the counts of all of them. The
code after the last symbol is the *boundary* of a sequence, which belongs to every source.
"""

from copy import copy
from math import ceil, exp, lgamma, log
from typing import NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import leading_zeros, trailing_zeros
from numpy.typing import NDArray

from unbraid._arrays import Float64Array, Int64Array
from unbraid._jit import jit_inline, jit_kernel
from unbraid._stats.marginal_likelihood import (
    CONCENTRATIONS,
    compute_conditional_log_bayes_factor,
    compute_log_bayes_factor,
    compute_log_bayes_factors,
    sum_cell_terms,
)
from unbraid.mixtures.disjoint import (
    MIN_LOG_BAYES_FACTOR,
    MIN_MOVE_GAIN,
    NO_LOG_ODDS,
    Mask,
    Partition,
    relabel_partition,
    split_sweep,
)
from unbraid.mixtures.disjoint.sample import Sample

_SPARE_SOURCE_COUNT = 16
"""New sources that one sweep can create."""

MAX_SWITCH_CONCENTRATION = 100.0
"""Without this bound, a start whose switch has no memory would never acquire any."""

_MIN_SOURCES_FOR_INDEPENDENT_SWITCH = 8
"""From this many sources, a switch without evidence of memory is scored as independent, which is much cheaper."""

_ORDER_PENALTY = 2.0
"""Nats charged for each order above 1, to correct for trying several."""


def compute_log_prior(partition: Partition) -> float:
    """Return the Chinese-restaurant prior of `partition`, up to a constant."""
    return sum(lgamma(size) for size in np.bincount(partition).tolist() if size)


class SparseScorer:
    """The log posterior of a partition under an independent or a Markov switch, relative to independent symbols."""

    def __init__(self, sample: Sample, *, markov: bool) -> None:
        self.sample, self.markov = sample, markov

    def score(self, partition: Partition) -> float:
        switch_gain = self.compute_switch_gain(partition) if self.markov else 0.0
        return float(self.compute_gains(partition).sum()) + switch_gain + compute_log_prior(partition)

    def compute_switch_gain(self, partition: Partition) -> float:
        """Return the log Bayes factor of a Markov switch over an independent one."""
        sources, is_linked = partition[self.sample.events], np.diff(self.sample.sequence_ids) == 0
        return compute_conditional_log_bayes_factor(sources[:-1][is_linked], sources[1:][is_linked])

    def compute_gains(self, partition: Partition) -> Float64Array:
        sample, size, gains = self.sample, len(partition), np.zeros(partition.max() + 1)
        rank = np.argsort(order := np.argsort(partition, kind="stable"))
        previous, current = (rank[sample.events[indices]] for indices in sample.find_transitions(partition))
        cells, counts = np.unique(previous * size + current, return_counts=True)
        cells, counts, totals = cells[counts > 1], counts[counts > 1], np.bincount(previous, minlength=size)
        proportions = (sample.frequency / np.bincount(partition, sample.frequency)[partition])[order][cells % size]
        offsets = np.append(0, np.cumsum(np.bincount(partition)))
        cell_offsets = np.searchsorted(cells, offsets * size)
        for source in np.flatnonzero(np.diff(offsets) > 1):
            own, rows = slice(*cell_offsets[source : source + 2]), slice(*offsets[source : source + 2])
            gains[source] = max(sum_cell_terms(counts[own], proportions[own], totals[rows]).max(), 0.0)
        return gains


class OrderScorer:
    """The score of `SparseScorer` on tables of symbols by symbols, which let the kernel below evaluate moves."""

    def __init__(self, sample: Sample, *, markov: bool) -> None:
        self.sample, self.markov = sample, markov
        term_offsets = np.concatenate([[0], np.cumsum(sample.frequency + 1)])
        terms = np.zeros((term_offsets[-1], ceil(log(sample.event_count / CONCENTRATIONS[0])) + 1))
        self._stream = Stream(sample.codes, sample.frequency, term_offsets, terms)
        _fill_terms(self._stream)

    def copy_as_independent(self) -> OrderScorer:
        """Return a scorer that shares the tables of this one."""
        scorer = copy(self)
        scorer.markov = False
        return scorer

    def score(self, partition: Partition) -> float:
        state, _ = self._build_state(partition, partition)
        switch_gain = compute_log_bayes_factor(state.switch_counts, state.events) if self.markov else 0.0
        return float(state.gain.sum()) + switch_gain + compute_log_prior(partition)

    def compute_switch_gain(self, partition: Partition) -> float:
        state, _ = self._build_state(partition, partition)
        return compute_log_bayes_factor(state.switch_counts, state.events)

    def compute_gains(self, partition: Partition) -> Float64Array:
        return self._build_state(partition, partition)[0].gain[: partition.max() + 1]

    def move_blocks(
        self, partition: Partition, block_of: Partition, order: Int64Array, odds: Float64Array = NO_LOG_ODDS
    ) -> tuple[Partition, int]:
        state, blocks = self._build_state(partition, block_of)
        concentration = 0.0
        if self.markov:
            gains = compute_log_bayes_factors(state.switch_counts, state.events)
            best = min(float(CONCENTRATIONS[gains.argmax()]), MAX_SWITCH_CONCENTRATION)
            if gains.max() >= MIN_LOG_BAYES_FACTOR or partition.max() < _MIN_SOURCES_FOR_INDEPENDENT_SWITCH:
                concentration = best if partition.any() else 1.0
        slots = len(state.size)
        chunks = split_sweep(
            order, slots * (self.sample.event_count + 5 * len(order) * (slots if concentration else 5))
        )
        move_count = sum(sweep(self._stream, state, blocks, chunk, concentration, odds) for chunk in chunks)
        return relabel_partition(state.source_of), move_count

    def _build_state(self, partition: Partition, block_of: Partition) -> tuple[Sources, Blocks]:
        """Count and score `partition`, and index the events of the blocks `block_of`."""
        size, length = self.sample.symbol_count, len(self.sample.codes)
        slots = int(partition.max()) + _SPARE_SOURCE_COUNT + 2
        state = Sources(
            source_of=partition.copy(),
            counts=np.zeros((size + 1, size + 1), np.int32),
            pending=np.zeros((size + 1, size + 1), np.int32),
            touched=np.empty((4 * length, 2), np.int32),
            positions=np.zeros((slots + 1, length // 64 + 1), np.uint64),
            events=np.zeros(slots, np.int64),
            size=np.zeros(slots, np.int64),
            first_member=np.full(slots, -1),
            next_member=np.zeros(size, np.int64),
            cell_terms=np.zeros((slots + 1, self._stream.terms.shape[1])),
            gain=np.zeros(slots),
            best_weight=np.full(slots, self._stream.terms.shape[1] // 2),
            switch_counts=np.zeros((slots, slots), np.int64),
            switch_totals=np.zeros(slots, np.int64),
        )
        offsets = np.concatenate([[0], np.cumsum(np.bincount(block_of, self.sample.frequency))]).astype(np.int64)
        blocks = Blocks(block_of, offsets, *np.empty((2, length), np.int32))
        _initialize_state(self._stream, state, blocks, np.full((3, size), -1))
        return state, blocks


class HigherOrderScorer(SparseScorer):
    """The score for sources up to `max_order`: each older symbol of the context gains what it adds to the newer ones.

    Every candidate source is counted from scratch and cached, so the search should start near the optimum.
    """

    def __init__(self, sample: Sample, max_order: int, *, markov: bool) -> None:
        super().__init__(sample, markov=markov)
        self.max_order, self._adjacent_counts = max_order, sample.count_adjacent_pairs()
        self._gain_cache: dict[bytes, float] = {}

    def compute_switch_gain(self, partition: Partition) -> float:
        if not self.markov:
            return 0.0
        members = np.eye(partition.max() + 1)[partition]
        return compute_log_bayes_factor(members.T @ self._adjacent_counts @ members)

    def compute_gains(self, partition: Partition) -> Float64Array:
        return np.array([self._get_gain(partition == source) for source in range(partition.max() + 1)])

    def move_blocks(
        self, partition: Partition, block_of: Partition, order: Int64Array, odds: Float64Array = NO_LOG_ODDS
    ) -> tuple[Partition, int]:
        move_count = 0
        for block in order:
            members, sources = block_of == block, range(partition.max() + 2)
            scores = np.array([self.score(np.where(members, source, partition)) for source in sources])
            if len(odds):
                others = np.unique(partition[~members])
                odds[block, others] = scores[others] - scores[-1]
            elif scores.max() > scores[partition[members][0]] + MIN_MOVE_GAIN:
                partition = relabel_partition(np.where(members, scores.argmax(), partition))
                move_count += 1
        return partition, move_count

    def _get_gain(self, members: Mask) -> float:
        if members.sum() < 2:
            return 0.0
        if (key := members.tobytes()) not in self._gain_cache:
            self._gain_cache[key] = self._compute_gain(self.sample.select_symbols(members))
        return self._gain_cache[key]

    def _compute_gain(self, source: Sample) -> float:
        codes, boundary = source.codes, source.symbol_count
        indices = np.flatnonzero(codes != boundary)
        context, total, best = np.zeros(len(indices), np.int64), 0.0, 0.0
        for lag in range(1, self.max_order + 1):
            has_context = codes[indices - lag] != boundary
            indices, context = indices[has_context], context[has_context]
            gain = compute_conditional_log_bayes_factor(codes[indices - lag], codes[indices], context)
            total += gain - _ORDER_PENALTY * (lag > 1)
            best = max(best, total)
            contexts, context = np.unique(context * boundary + codes[indices - lag], return_inverse=True)
            if 2 * len(contexts) >= len(indices):  # Longer contexts would occur once each.
                break
        return best


Int32Array = NDArray[np.int32]
BitsetArray = NDArray[np.uint64]

_ALL_BITS = np.uint64(2**64 - 1)


class Stream(NamedTuple):
    """The arrays that are constant during a search."""

    codes: Int32Array
    """Starts and ends with a boundary."""
    frequency: Int64Array
    term_offsets: Int64Array
    terms: Float64Array
    """terms[term_offsets[symbol] + m, g] = h(exp(-g) * frequency[symbol], m)."""


class Sources(NamedTuple):
    """The workspace for one sweep. Arrays with a row for each source have spare rows for new ones."""

    source_of: Int64Array
    counts: Int32Array
    """counts[symbol, next symbol of its source]."""
    pending: Int32Array
    """The change to `counts` that is being evaluated."""
    touched: Int32Array
    """The cells of `pending` in use, as rows of (symbol, next symbol)."""
    positions: BitsetArray
    """positions[source] has a bit for each of its events. The last row marks the boundaries."""
    events: Int64Array
    size: Int64Array
    first_member: Int64Array
    next_member: Int64Array
    cell_terms: Float64Array
    """The sum of the terms of each source's cells, at each weight. The last row is scratch."""
    gain: Float64Array
    best_weight: Int64Array
    switch_counts: Int64Array
    """switch_counts[source, source of the next event]."""
    switch_totals: Int64Array


class Blocks(NamedTuple):
    """Sets of symbols that move as one. Each lies within a source."""

    block_of: Int64Array
    offsets: Int64Array
    """Block b has the entries offsets[b] to offsets[b + 1] of `position` and `successor`."""
    position: Int32Array
    successor: Int32Array
    """The block's next symbol in the same sequence, or the boundary."""


@jit_kernel
def _fill_terms(stream: Stream) -> None:
    for symbol in range(len(stream.frequency)):
        row = stream.term_offsets[symbol]
        for weight_index in range(stream.terms.shape[1]):
            step = exp(weight_index) / stream.frequency[symbol]
            for m in range(1, stream.frequency[symbol]):
                stream.terms[row + m + 1, weight_index] = stream.terms[row + m, weight_index] + log(1 + m * step)


@jit_inline
def _approximate_log_gamma(z: float) -> float:
    """Stirling's series: from z = 2 it is within 3e-5, at a third of the cost of `lgamma`."""
    inverse = 1 / z
    return (z - 0.5) * log(z) - z + 0.9189385332046727 + inverse * (1 / 12 - inverse * inverse / 360)


@jit_inline
def _compute_repeat_term(prior: float, count: int) -> float:
    """Return h(prior, count) of the module docstring."""
    if count < 2:
        return 0.0
    log_factorial = _approximate_log_gamma(prior + count) - _approximate_log_gamma(prior + 2)
    return log_factorial - (count - 1) * log(prior) + log(prior + 1)


@jit_inline
def _compute_gain(stream: Stream, state: Sources, a: int, b: int) -> tuple[float, int]:
    """Return the gain and best weight of sources `a` and `b` merged, from their cell terms in the scratch row."""
    cells, boundary, last = state.cell_terms[-1], len(stream.frequency), stream.terms.shape[1] - 1
    start = state.best_weight[a if state.events[a] > state.events[b] else b]
    if cells[last] < 1e-6 or state.size[a] + state.size[b] < 2:
        return 0.0, start
    # The gain is unimodal in the weight: ascend towards larger weights first, then towards smaller ones.
    weight_index, step, peak, best, before, after = start, -1, start, -np.inf, -np.inf, -np.inf
    while True:
        value = -np.inf
        if 0 <= weight_index <= last:
            prior = (state.events[a] + state.events[b]) * exp(-weight_index)
            value, offset, log_prior = cells[weight_index], lgamma(prior), log(prior)
            for side in range(2):
                member = state.first_member[b if side else a]
                while member >= 0:
                    total = stream.frequency[member] - state.counts[member, boundary] - state.pending[member, boundary]
                    if total > 1:
                        value -= _approximate_log_gamma(prior + total) - offset - total * log_prior
                    member = state.next_member[member]
        if value > best:
            before, best, peak = best, value, weight_index
        elif step < 0 and peak == start:
            before, weight_index, step = value, start, 1
        else:
            after = value
            break
        weight_index += step
    if before > -np.inf and after > -np.inf and before + after < 2 * best:
        best += (after - before) ** 2 / (8 * (2 * best - before - after))  # Parabolic interpolation.
    return (best if best > 0 else 0.0), peak


@jit_inline
def _sum_source_terms(stream: Stream, state: Sources, source: int) -> None:
    """Sum the terms of a source's cells from scratch."""
    for weight_index in range(stream.terms.shape[1]):
        state.cell_terms[source, weight_index] = 0
    row = state.first_member[source]
    while row >= 0:
        column = state.first_member[source]
        while column >= 0:
            if state.counts[row, column] > 1:
                terms = stream.terms[stream.term_offsets[column] + state.counts[row, column]]
                for weight_index in range(len(terms)):
                    state.cell_terms[source, weight_index] += terms[weight_index]
            column = state.next_member[column]
        row = state.next_member[row]


@jit_inline
def _update_gain(stream: Stream, state: Sources, source: int) -> None:
    for weight_index in range(stream.terms.shape[1]):
        state.cell_terms[-1, weight_index] = state.cell_terms[source, weight_index]
    state.gain[source], state.best_weight[source] = _compute_gain(stream, state, source, len(state.size) - 1)


@jit_inline
def _record_interleaving(stream: Stream, state: Sources, blocks: Blocks, block: int, source: int, sign: int) -> int:
    """Record in `pending` the insertion (`sign` 1) or removal (-1) of `block` in `source`. Return the cell count."""
    codes, pending, touched, position = stream.codes, state.pending, state.touched, blocks.position
    members, boundaries = state.positions[source], state.positions[-1]
    cell_count, entry, end = 0, blocks.offsets[block], blocks.offsets[block + 1]
    while entry < end:
        index = position[entry]
        word, above = index >> 6, _ALL_BITS << np.uint64(index & 63)
        bits = (members[word] | boundaries[word]) & ~above
        while bits == 0:
            word -= 1
            bits = members[word] | boundaries[word]
        left = codes[word * 64 + 63 - np.int64(leading_zeros(bits))]
        word = index >> 6
        bits = (members[word] | boundaries[word]) & above
        while bits == 0:
            word += 1
            bits = members[word] | boundaries[word]
        stop = word * 64 + np.int64(trailing_zeros(bits))
        # A run of the block's events lies between `left` and `right`. Only `left` and its end get a new successor.
        while entry < end and position[entry] < stop:
            entry += 1
        right = codes[stop]
        for side in range(2):
            row = codes[position[entry - 1]] if side else left
            old = blocks.successor[entry - 1] if side else right
            new = right if side else codes[index]
            touched[cell_count, 0], touched[cell_count, 1] = row, old
            cell_count += pending[row, old] == 0
            pending[row, old] -= sign
            touched[cell_count, 0], touched[cell_count, 1] = row, new
            cell_count += pending[row, new] == 0
            pending[row, new] += sign
    return cell_count


@jit_inline
def _evaluate_pending(
    stream: Stream, state: Sources, cell_count: int, a: int, b: int, commit: int
) -> tuple[float, int]:
    """Return the gain and best weight of `a` and `b` merged under `pending`, which is applied if `commit` is 1."""
    cells, boundary, counts, pending = state.cell_terms[-1], len(stream.frequency), state.counts, state.pending
    for weight_index in range(len(cells)):
        cells[weight_index] = state.cell_terms[a, weight_index] + state.cell_terms[b, weight_index]
    end_count = 0
    for cell in range(cell_count):
        row, column = state.touched[cell, 0], state.touched[cell, 1]
        if column == boundary:  # Row totals need these until the gain is known.
            state.touched[end_count, 0] = row
            end_count += 1
            continue
        old, change = counts[row, column], pending[row, column]
        if row != boundary and change != 0 and (old > 1 or old + change > 1):
            before = stream.terms[stream.term_offsets[column] + old]
            after = stream.terms[stream.term_offsets[column] + old + change]
            for weight_index in range(len(cells)):
                cells[weight_index] += after[weight_index] - before[weight_index]
        counts[row, column], pending[row, column] = old + commit * change, 0
    result = _compute_gain(stream, state, a, b)
    for cell in range(end_count):
        row = state.touched[cell, 0]
        counts[row, boundary] += commit * pending[row, boundary]
        pending[row, boundary] = 0
    return result


@jit_inline
def _compute_merged_term(prior: float, first: int, second: int) -> float:
    """Return the change in h when two counts with the same `prior` are added."""
    if first == 0 or second == 0:
        return 0.0
    separate = _compute_repeat_term(prior, first) + _compute_repeat_term(prior, second)
    return _compute_repeat_term(prior, first + second) - separate


@jit_inline
def _compute_switch_change(state: Sources, a: int, b: int, concentration: float, event_count: int) -> float:
    """Return the change in the gain of the Markov switch when sources `a` and `b` merge."""
    counts, weight = state.switch_counts, concentration / event_count
    prior_a, prior_b = weight * state.events[a], weight * state.events[b]
    change = _compute_repeat_term(prior_a + prior_b, counts[a, a] + counts[a, b] + counts[b, a] + counts[b, b])
    change -= _compute_merged_term(concentration, state.switch_totals[a], state.switch_totals[b])
    for other in range(len(state.size)):
        if state.size[other]:
            change -= _compute_repeat_term(prior_a, counts[other, a]) + _compute_repeat_term(prior_b, counts[other, b])
            if other != a and other != b:
                change += _compute_repeat_term(prior_a + prior_b, counts[other, a] + counts[other, b])
                change += _compute_merged_term(weight * state.events[other], counts[a, other], counts[b, other])
    return change


@jit_inline
def _move_block(stream: Stream, state: Sources, blocks: Blocks, block: int, old: int, new: int) -> None:
    """Move `block` from source `old` to `new`, without updating the transition counts or the gains."""
    codes, boundary, source_of = stream.codes, len(stream.frequency), state.source_of
    for entry in range(blocks.offsets[block], blocks.offsets[block + 1]):
        index = blocks.position[entry]
        bit = np.uint64(1) << np.uint64(index & 63)
        state.positions[old, index >> 6] ^= bit
        state.positions[new, index >> 6] ^= bit
        before, after = codes[index - 1], codes[index + 1]
        if before != boundary and blocks.block_of[before] != block:
            state.switch_counts[source_of[before], old] -= 1
            state.switch_counts[source_of[before], new] += 1
        if after != boundary:
            state.switch_counts[old, source_of[after]] -= 1
            state.switch_counts[new, new if blocks.block_of[after] == block else source_of[after]] += 1
            state.switch_totals[old] -= 1
            state.switch_totals[new] += 1
    member, state.first_member[old] = state.first_member[old], -1
    while member >= 0:
        next_symbol = state.next_member[member]
        state.size[old] -= 1
        state.events[old] -= stream.frequency[member]
        _add_member(stream, state, member, new if blocks.block_of[member] == block else old)
        member = next_symbol


@jit_inline
def _add_member(stream: Stream, state: Sources, symbol: int, source: int) -> None:
    state.source_of[symbol] = source
    state.next_member[symbol], state.first_member[source] = state.first_member[source], symbol
    state.size[source] += 1
    state.events[source] += stream.frequency[symbol]


@jit_kernel
def _initialize_state(stream: Stream, state: Sources, blocks: Blocks, latest: Int64Array) -> None:
    """Count and score the partition `source_of`. `latest` is scratch: three rows of -1, as long as the alphabet."""
    codes, boundary, source_of = stream.codes, len(stream.frequency), state.source_of
    for symbol in range(boundary):
        _add_member(stream, state, symbol, source_of[symbol])
    next_boundary = len(codes)
    for index in range(len(codes) - 1, -1, -1):
        symbol = codes[index]
        source = -1 if symbol == boundary else source_of[symbol]
        state.positions[source, index >> 6] |= np.uint64(1) << np.uint64(index & 63)
        if symbol == boundary:
            next_boundary = index
            continue
        block = blocks.block_of[symbol]
        state.counts[symbol, codes[latest[0, source]] if index < latest[0, source] < next_boundary else boundary] += 1
        entry = blocks.offsets[block + 1] + latest[2, block]
        blocks.position[entry] = index
        blocks.successor[entry] = codes[latest[1, block]] if index < latest[1, block] < next_boundary else boundary
        latest[0, source], latest[1, block] = index, index
        latest[2, block] -= 1
        if index + 1 < next_boundary:
            state.switch_counts[source, source_of[codes[index + 1]]] += 1
            state.switch_totals[source] += 1
    for source in range(len(state.size) - 1):
        _sum_source_terms(stream, state, source)
        _update_gain(stream, state, source)


@jit_kernel
def sweep(
    stream: Stream, state: Sources, blocks: Blocks, order: Int64Array, concentration: float, odds: Float64Array
) -> int:
    """Move each block of `order` to its best source, or to a new one. Return the number of moves.

    `concentration` is that of the Markov switch, or 0 for the independent one. The last source is always empty.
    If `odds` has rows, nothing moves: odds[block, source] gets the log odds of that source against a new one.
    """
    slots, move_count, event_count = len(state.size) - 1, 0, stream.term_offsets[-1] - len(stream.frequency)
    cell_terms = state.cell_terms
    one, zero = int(np.int64(1)), int(np.int64(0))  # Numba would compile a callee again for each literal.
    for block in order:
        current = state.source_of[stream.codes[blocks.position[blocks.offsets[block]]]]
        separate, free_count = zero, zero
        for source in range(slots):
            if state.size[source] == 0:
                separate, free_count = source, free_count + 1
        _move_block(stream, state, blocks, block, current, separate)
        for weight_index in range(stream.terms.shape[1]):
            cell_terms[separate, weight_index] = 0
        cell_count = _record_interleaving(stream, state, blocks, block, current, -one)
        _evaluate_pending(stream, state, cell_count, separate, current, one)
        _sum_source_terms(stream, state, separate)
        for weight_index in range(stream.terms.shape[1]):
            cell_terms[current, weight_index] = cell_terms[-1, weight_index] - cell_terms[separate, weight_index]
        state.best_weight[separate] = state.best_weight[current]
        _update_gain(stream, state, current)
        _update_gain(stream, state, separate)

        was_separate = state.size[current] == 0
        best_source, best = separate, (0.0 if was_separate or free_count > 1 else -np.inf)
        for source in range(slots):
            if source == separate or state.size[source] == 0:
                continue
            cell_count = _record_interleaving(stream, state, blocks, block, source, one)
            change = _evaluate_pending(stream, state, cell_count, separate, source, zero)[0]
            change -= state.gain[source] + state.gain[separate]
            # A Chinese-restaurant prior on the partition.
            change += lgamma(state.size[source] + state.size[separate] + 0.0)
            change -= lgamma(state.size[source] + 0.0) + lgamma(state.size[separate] + 0.0)
            if concentration > 0:
                change += _compute_switch_change(state, separate, source, concentration, event_count)
            change += MIN_MOVE_GAIN if source == current else -MIN_MOVE_GAIN
            if len(odds):
                odds[block, source] = change
            if change > best:
                best_source, best = source, change
        move_count += best_source != (separate if was_separate else current)
        if len(odds):
            best_source = current
        if best_source != separate:
            cell_count = _record_interleaving(stream, state, blocks, block, best_source, one)
            gain, weight = _evaluate_pending(stream, state, cell_count, separate, best_source, one)
            state.gain[best_source], state.best_weight[best_source], state.gain[separate] = gain, weight, 0.0
            for weight_index in range(stream.terms.shape[1]):
                cell_terms[best_source, weight_index] = cell_terms[-1, weight_index]
            _move_block(stream, state, blocks, block, separate, best_source)
    return move_count
