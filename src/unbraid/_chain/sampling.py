"""Simulate a chain in constant time per event, by Walker's alias method."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from unbraid._arrays import Float64Array, Int64Array
from unbraid._chain.context_tree import Codes
from unbraid._chain.parameters import Predictor
from unbraid._jit import jit_inline, jit_kernel

CHUNK_SIZE = 1 << 24
"""Events per kernel call, so that Python can handle SIGINT between calls."""

MAX_CACHED_SLOTS = 1 << 16
"""Larger alias tables do not fit the CPU cache."""

BUFFER_SIZE = 64
"""With larger tables, a row's next symbols are drawn this many at a time, so that cache misses overlap."""

ESCAPE = -1
"""The code of a row's backoff: emit nothing, and draw again from the base distribution."""

FIXED_POINT_ONE = 1 << 32
SPLITMIX_INCREMENT = 0x9E3779B97F4A7C15

# Each draw depends on the previous one, so an outcome packs all that the next needs into one word. From the top: the
# code to emit, the first slot of the next table, and the shift that maps a random word to an index into that table.
CODE_SHIFT, SLOT_SHIFT = 38, 6


class SequenceRules(NamedTuple):
    """How simulated sequences start and end."""

    node_end_probabilities: Float64Array
    """By tree node, or -1 where `symbol_end_probabilities` applies."""
    symbol_end_probabilities: Float64Array
    """Empty for one endless sequence."""
    first_codes: Codes
    """If not empty, a sequence starts with a uniform draw from these."""
    max_length: int = 1 << 62


ENDLESS = SequenceRules(np.empty(0), np.empty(0), np.empty(0, np.int32))


@dataclass(frozen=True, eq=False)
class AliasSampler:
    """An alias table for each row, then one for the base distribution, each padded to a power of two."""

    predictor: Predictor
    tables: Int64Array
    """The address of each table, as the low bits of an outcome."""
    slots: Int64Array
    """For each slot: a threshold, the outcome below it, and the outcome at or above it."""
    row_by_code: Codes
    """The row that predicts the event after each code, in a chain of order at most 1."""

    @classmethod
    def from_predictor(cls, predictor: Predictor) -> Self:
        rows, symbol_count = predictor.rows, len(predictor.rows.base)
        row_by_code = predictor.find_context_rows(np.arange(symbol_count, dtype=np.int32)[:, None])
        codes = np.concatenate([np.insert(rows.codes, rows.offsets[1:], ESCAPE), np.arange(symbol_count)])
        weights = np.concatenate([np.insert(rows.values, rows.offsets[1:], rows.backoff), rows.base])
        table = np.repeat(np.arange(len(rows.offsets)), np.append(np.diff(rows.offsets) + 1, symbol_count))
        codes, table, weights = codes[weights > 0], table[weights > 0], weights[weights > 0]
        index_bits = np.ceil(np.log2(np.maximum(np.bincount(table), 2))).astype(np.int64)
        offsets = np.append(0, np.cumsum(1 << index_bits))
        tables = offsets[:-1] << SLOT_SHIFT | 64 - index_bits
        indices = offsets[table] + np.arange(len(table)) - np.searchsorted(table, table)
        slots, masses = np.full((offsets[-1], 3), FIXED_POINT_ONE), np.zeros(offsets[-1])
        slots[indices, 1] = slots[indices, 2] = codes << CODE_SHIFT | tables[np.append(row_by_code, -1)[codes]]
        masses[indices] = weights * (1 << index_bits[table])
        _assign_aliases(offsets, masses, slots, np.empty(1 << index_bits.max(), np.int64))
        return cls(predictor, tables, slots, row_by_code)

    def sample_codes(self, length: int, rng: np.random.Generator) -> Codes:
        """Return one sequence of `length` codes, which ignores sequence ends."""
        tree = self.predictor.tree
        if len(self.row_by_code) == 1:
            return np.zeros(length, np.int32)
        if tree.depth > 1:
            return self.sample_sequences(ENDLESS, length, None, rng)[0]
        row = int(self.predictor.row_by_match[tree.node_count])
        codes, outcome, table_count = np.empty(length, np.int32), int(self.tables[row]), len(self.tables)
        is_buffered = len(self.slots) > MAX_CACHED_SLOTS and length > BUFFER_SIZE * table_count
        for start in range(0, length, CHUNK_SIZE):
            seed, chunk = rng.integers(2**64, dtype=np.uint64), codes[start : start + CHUNK_SIZE]
            if is_buffered:
                buffers, sizes = np.empty((table_count, BUFFER_SIZE), np.int32), np.zeros(table_count, np.int32)
                row = _sample_buffered(self.slots, self.tables, self.row_by_code, row, seed, buffers, sizes, chunk)
            else:
                outcome = _sample_first_order(self.slots, outcome, seed, chunk)
        return codes

    def sample_sequences(
        self, rules: SequenceRules, event_count: int, sequence_count: int | None, rng: np.random.Generator
    ) -> tuple[Codes, Int64Array]:
        """Return codes and sequence offsets, up to `event_count` events or `sequence_count` complete sequences."""
        capacity = event_count if sequence_count is None else min(event_count, 1 << 12)
        codes, is_start = np.empty(capacity, np.int32), np.zeros(capacity, np.bool_)
        state = np.array([0, 0, -1 if sequence_count is None else sequence_count])
        tree = self.predictor.tree
        arrays = self.slots, self.tables[self.predictor.row_by_match], tree.child_offsets, tree.codes
        while state[0] < event_count and state[2]:
            if state[0] == len(codes):
                extra = min(len(codes), event_count - len(codes))
                codes, is_start = np.pad(codes, (0, extra)), np.pad(is_start, (0, extra))
            seed, prefix = rng.integers(2**64, dtype=np.uint64), codes[: state[0] + CHUNK_SIZE // 4]
            _sample_tree(*arrays, *rules, seed, state, prefix, is_start)
        return codes[: state[0]], np.append(np.flatnonzero(is_start), state[0])


@jit_kernel
def _assign_aliases(offsets: Int64Array, masses: Float64Array, slots: Int64Array, stacks: Int64Array) -> None:
    """Vose's algorithm. Slots with mass below 1 are stacked from the left of `stacks`, the others from the right."""
    for table in range(len(offsets) - 1):
        small_count, large_top = 0, len(stacks)
        for slot in range(offsets[table], offsets[table + 1]):
            if masses[slot] < 1:
                stacks[small_count] = slot
                small_count += 1
            else:
                large_top -= 1
                stacks[large_top] = slot
        while small_count and large_top < len(stacks):
            small, large = stacks[small_count - 1], stacks[large_top]
            slots[small, 0] = int(masses[small] * FIXED_POINT_ONE)
            slots[small, 2] = slots[large, 1]
            masses[large] -= 1 - masses[small]
            if masses[large] < 1:
                stacks[small_count - 1] = large
                large_top += 1
            else:
                small_count -= 1


@jit_inline
def _hash_counter(counter: np.uint64) -> np.uint64:
    """SplitMix64 (Steele, Lea and Flood, 2014). It does not depend on the state, so it overlaps the table lookups."""
    word = (counter ^ counter >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    word = (word ^ word >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return word ^ word >> np.uint64(31)


@jit_inline
def _draw_outcome(slots: Int64Array, outcome: int, counter: np.uint64) -> int:
    """The high bits of a random word select the slot, and its low 32 bits select one of the slot's two outcomes."""
    word = _hash_counter(counter)
    slot = np.uint64(outcome >> SLOT_SHIFT & FIXED_POINT_ONE - 1) + (word >> np.uint64(outcome & 63))
    below, above = slots[slot, 1], slots[slot, 2]
    below_mask = (np.int64(word & np.uint64(FIXED_POINT_ONE - 1)) - slots[slot, 0]) >> 63  # Branch-free selection.
    return int(above ^ (above ^ below) & below_mask)


@jit_kernel
def _sample_first_order(slots: Int64Array, outcome: int, counter: np.uint64, codes: Codes) -> int:
    event = 0
    while event < len(codes):
        counter += np.uint64(SPLITMIX_INCREMENT)
        outcome = _draw_outcome(slots, outcome, counter)
        codes[np.uint64(event)] = outcome >> CODE_SHIFT
        if outcome >= 0:
            event += 1
    return outcome


@jit_kernel
def _sample_buffered(
    slots: Int64Array,
    tables: Int64Array,
    row_by_code: Codes,
    row: int,
    counter: np.uint64,
    buffers: Codes,
    sizes: Codes,
    codes: Codes,
) -> int:
    for event in range(len(codes)):
        current = np.uint64(row)
        if not sizes[current]:
            for i in range(BUFFER_SIZE):
                counter += np.uint64(SPLITMIX_INCREMENT)
                buffers[current, i] = _draw_outcome(slots, tables[current], counter) >> CODE_SHIFT
            for i in range(BUFFER_SIZE):
                if buffers[current, i] == ESCAPE:
                    counter += np.uint64(SPLITMIX_INCREMENT)
                    buffers[current, i] = _draw_outcome(slots, tables[len(tables) - 1], counter) >> CODE_SHIFT
            sizes[current] = BUFFER_SIZE
        sizes[current] -= 1
        codes[event] = buffers[current, np.uint64(sizes[current])]
        row = row_by_code[np.uint64(codes[event])]
    return row


@jit_kernel
def _sample_tree(
    slots: Int64Array,
    tables: Int64Array,
    child_offsets: Int64Array,
    node_codes: Codes,
    node_end_probabilities: Float64Array,
    symbol_end_probabilities: Float64Array,
    first_codes: Codes,
    max_length: int,
    counter: np.uint64,
    state: Int64Array,
    codes: Codes,
    is_start: NDArray[np.bool_],
) -> None:
    """`state` is the next event, the start of its sequence, and the number of sequences still to complete."""
    start = state[1]
    for event in range(state[0], len(codes)):
        node, index = 0, event
        while index > start:
            code, first = codes[np.uint64(index - 1)], child_offsets[np.uint64(node)]
            child = min(first + code, child_offsets[np.uint64(node + 1)] - 1)  # Exact if no sibling is missing.
            while child >= first and node_codes[np.uint64(child)] > code:
                child -= 1
            if child < first or node_codes[np.uint64(child)] != code:
                break
            node, index = child, index - 1
        if len(symbol_end_probabilities) and event > start:
            probability, counter = node_end_probabilities[node], counter + np.uint64(SPLITMIX_INCREMENT)
            if probability < 0 or symbol_end_probabilities[codes[event - 1]] == 1:
                probability = symbol_end_probabilities[codes[event - 1]]
            if event - start == max_length or (_hash_counter(counter) >> np.uint64(11)) * 2.0**-53 < probability:
                node, index, start = 0, event, event
                state[2] -= 1
                if not state[2]:
                    state[0] = event
                    return
        outcome = tables[node + len(node_codes) * (index == start)]
        while True:
            counter += np.uint64(SPLITMIX_INCREMENT)
            outcome = _draw_outcome(slots, outcome, counter)
            if outcome >= 0:
                break
        codes[event] = outcome >> CODE_SHIFT
        if event == start:
            is_start[event] = True
            if len(first_codes):
                codes[event] = first_codes[_hash_counter(counter) % np.uint64(len(first_codes))]
    state[0], state[1] = len(codes), start
