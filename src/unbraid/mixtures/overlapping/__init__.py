"""`unmix`: mixtures whose sources share symbols, so that the source of an event is a hidden variable.

This module has the array representations of a stream and of a mixture that the forward-backward kernels read.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from unbraid._arrays import Float64Array, Int64Array, sample_blocks
from unbraid._chain import Chain
from unbraid._chain.context_tree import mark_boundaries
from unbraid._events import BREAK
from unbraid._stats import START
from unbraid.errors import InputError

CONTINUES, STARTS, RESUMES = -1, 0, 1
"""The kinds of boundary before an event. STARTS and RESUMES index `initial_states`."""

SAMPLE_BLOCK_COUNT = 16


@dataclass(frozen=True, eq=False)
class EncodedStream:
    """The events that have a known symbol.

    A break resets the context of every source and of the switch. An unseen symbol resets only that of the switch.
    """

    codes: NDArray[np.int32]
    boundaries: NDArray[np.int8]
    """`boundaries[event]` holds the kind of boundary for the sources, and that for the switch."""

    @classmethod
    def from_codes(cls, codes: NDArray[np.int32], offsets: NDArray[np.int64]) -> EncodedStream:
        is_known = codes >= 0
        gaps = np.flatnonzero(~is_known)
        boundaries = np.full((len(codes) - len(gaps) + 1, 2), CONTINUES, np.int8)
        starts = offsets[:-1]
        for column, breaks in enumerate((gaps[codes[gaps] == BREAK], gaps)):
            indices = np.concatenate([starts, breaks])
            kinds = np.repeat([STARTS, RESUMES], [len(starts), len(breaks)])
            order = np.argsort(indices, kind="stable")
            events = indices[order] - np.searchsorted(gaps, indices[order])
            is_latest = np.diff(events, append=-1) != 0
            boundaries[events[is_latest], column] = kinds[order][is_latest]
        return cls(codes[is_known], boundaries[:-1])

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, window: slice) -> EncodedStream:
        return EncodedStream(self.codes[window], self.boundaries[window])

    def sample(self, size: int) -> EncodedStream:
        """Return at most `size` events, in evenly spaced blocks."""
        if len(self) <= size:
            return self
        length, indices = size // SAMPLE_BLOCK_COUNT, sample_blocks(len(self), size, SAMPLE_BLOCK_COUNT)
        boundaries = self.boundaries[indices]
        boundaries[::length] = np.where(boundaries[::length] == CONTINUES, RESUMES, boundaries[::length])
        return EncodedStream(self.codes[indices], boundaries)

    def get_previous_codes(self, fill_value: int) -> NDArray[np.int32]:
        """Return the code before each event, or `fill_value` after a boundary."""
        return np.where(self.boundaries[:, 0] == CONTINUES, np.roll(self.codes, 1), np.int32(fill_value))


MAX_TABLE_CELLS = 30_000_000
"""States times symbols, at 12 bytes each."""


class Automaton(NamedTuple):
    """A chain of any order as a finite automaton."""

    rows: NDArray[np.float64]
    """`rows[state, symbol]` is the probability of the symbol."""
    next_states: NDArray[np.int64]
    """`next_states[state, symbol]`"""
    initial_states: NDArray[np.int64]
    """The state at the start of a sequence, and that after a break."""

    @classmethod
    def from_chain(cls, chain: Chain) -> Automaton:
        """Build the Aho-Corasick automaton of the contexts of `chain`."""
        tree, symbol_count = chain.tree, len(chain.symbols)
        _validate_table_size(len(tree.parents), symbol_count)
        contexts = tree.get_suffixes(np.arange(len(tree.parents)))
        contexts += [(START, *contexts[node]) for node in {0, *np.flatnonzero(~tree.is_leaf).tolist()}]
        prefixes = {context[:end] for context in contexts for end in range(len(context) + 1)}
        states = sorted(prefixes, key=lambda state: (len(state), state))
        _validate_table_size(len(states), symbol_count)
        state_index = {state: index for index, state in enumerate(states)}
        next_states = np.zeros((len(states), symbol_count), np.int64)
        for state in states:
            if state and state != (START,):
                next_states[state_index[state[:-1]], state[-1]] = state_index[state]
        for state, row in zip(states[1:], next_states[1:], strict=True):
            row[:] = np.where(row > 0, row, next_states[state_index[state[1:]]])
        # Each state is encoded as a sequence with one extra event, whose predictor row is that of the state.
        sequences = [(*state[1:], 0) if state[:1] == (START,) else (BREAK, *state, 0) for state in states]
        codes, offsets = np.concatenate(sequences).astype(np.int32), np.cumsum([0, *map(len, sequences)])
        rows = chain.predictor.find_event_rows(codes, mark_boundaries(codes < 0, offsets))[offsets[1:] - 1]
        return cls(chain.predictor.get_row_probabilities()[rows], next_states, np.array([state_index[START,], 0]))


def _validate_table_size(state_count: int, symbol_count: int) -> None:
    if state_count * symbol_count > MAX_TABLE_CELLS:
        raise InputError(
            f"the sources have {state_count:,} states over {symbol_count:,} symbols, too many for sources that share "
            "symbols; fit them with a lower max_order, or with fewer symbols"
        )


VECTOR_WIDTH = 4
"""Each source's states are padded to a multiple of this number of SIMD lanes."""

PROBABILITY_FLOOR = 1e-30
"""Replaces probability 0, so that a pass continues after an impossible event."""

ABSENT, STATE_DEPENDENT = -1, -2
"""Markers in `fixed_next_states`: the source lacks the symbol, or its next state depends on its current one."""


class MixtureTables(NamedTuple):
    offsets: Int64Array
    """Source `a` has the states `offsets[a] : offsets[a + 1]`."""
    emissions: Float64Array
    """`emissions[symbol, state]` is the probability of the symbol, given that the state's source is active."""
    next_states: NDArray[np.int32]
    """`next_states[symbol, state]`"""
    fixed_next_states: Int64Array
    """`fixed_next_states[symbol, source]` is the next state if it is unique, and else ABSENT or STATE_DEPENDENT."""
    initial_states: Float64Array
    """The probability of each state at the start of a sequence, and after a break."""
    switch: Automaton

    @classmethod
    def from_automata(
        cls, sources: Sequence[Automaton], alphabets: Sequence[Int64Array], switch: Automaton, symbol_count: int
    ) -> MixtureTables:
        """Concatenate the states of `sources`. `alphabets` maps each one's symbols to the mixture's codes."""
        offsets = np.cumsum([0, *(-(-len(source.rows) // VECTOR_WIDTH) * VECTOR_WIDTH for source in sources)])
        width = int(offsets[-1])
        _validate_table_size(width, symbol_count)
        emissions, next_states = np.zeros((symbol_count, width)), np.zeros((symbol_count, width), np.int32)
        fixed_next_states, initial_states = np.full((symbol_count, len(sources)), ABSENT), np.zeros((2, width))
        for source_index, (source, alphabet, offset) in enumerate(zip(sources, alphabets, offsets, strict=False)):
            states = slice(offset, offset + len(source.rows))
            emissions[alphabet, states] = np.maximum(source.rows.T, PROBABILITY_FLOOR)
            next_states[alphabet, states] = offset + source.next_states.T
            is_fixed = (source.next_states == source.next_states[0]).all()
            fixed_next_states[alphabet, source_index] = offset + source.next_states[0] if is_fixed else STATE_DEPENDENT
            initial_states[[0, 1], offset + source.initial_states] = 1
        switch = switch._replace(rows=np.maximum(switch.rows, PROBABILITY_FLOOR))
        return cls(offsets, emissions, next_states, fixed_next_states, initial_states, switch)

    @property
    def source_count(self) -> int:
        return len(self.offsets) - 1
