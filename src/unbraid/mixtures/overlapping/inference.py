"""Labelling, scoring and prediction for overlapping sources, by beam search over their joint states."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from unbraid._arrays import Float64Array, Int64Array
from unbraid._chain import Chain
from unbraid._chain.parameters import UNSEEN_PENALTY_BITS
from unbraid._events import UNSEEN, Symbol
from unbraid._events.alphabet import build_code_map
from unbraid._jit import jit_kernel
from unbraid.mixtures.overlapping import ABSENT, CONTINUES, PROBABILITY_FLOOR, Automaton, EncodedStream, MixtureTables
from unbraid.mixtures.overlapping.forward_backward import FactoredForwardBackward, ForwardBackward

type Belief = tuple[Float64Array, NDArray[np.int32]]
"""The probability of each joint state, and its components: the state of each source, then that of the switch."""

BEAM_WIDTH = 512
"""The maximum number of joint states. Three chains on twelve symbols need 432."""

PRUNE_THRESHOLD = 1e-15
"""A joint state with a lower probability is dropped even if the beam is not full."""

MAX_WINDOW_EDGES = 2**21


class Beam(NamedTuple):
    """The workspace of the kernels. In the first three arrays, row 0 is the belief and row 1 its successors."""

    masses: Float64Array
    components: NDArray[np.int32]
    keys: Int64Array
    """The XOR of one of `zobrist_keys` for each component. Those of the switch follow those of the sources."""
    zobrist_keys: Int64Array
    slots: NDArray[np.int32]
    """An open-addressing hash table from keys to successors."""
    indices: Int64Array
    """For each successor: its slot in row 0, and its index after pruning, or -1, in row 1."""
    initial_states: Int64Array
    """`[kind of boundary, component]`"""
    ends: Int64Array
    """Event `t` has the edges from `ends[t]` to `ends[t + 1]`."""
    edges: NDArray[np.int32]
    """Rows of (old index, new index, active source, its state, switch state)."""
    flows: Float64Array
    width: int


class BeamForwardBackward(ForwardBackward):
    """Exact while the plausible joint states fit in the beam. The sources and the switch may have any order."""

    def __init__(self, tables: MixtureTables, width: int = BEAM_WIDTH) -> None:
        size = width * int((tables.fixed_next_states != ABSENT).sum(axis=1).max())
        super().__init__(tables, max(MAX_WINDOW_EDGES // size, 1))
        modes = [
            start + tables.initial_states[:, start:stop].argmax(axis=1) for start, stop in pairwise(tables.offsets)
        ]
        self._beam = Beam(
            masses=np.zeros((2, size)),
            components=np.empty((2, size, tables.source_count + 1), np.int32),
            keys=np.empty((2, size), np.int64),
            zobrist_keys=np.random.default_rng(0).integers(2**63, size=tables.offsets[-1] + len(tables.switch.rows)),
            slots=np.full(1 << (4 * size).bit_length(), -1, np.int32),
            indices=np.empty((2, size), np.int64),
            initial_states=np.column_stack([*modes, tables.switch.initial_states]),
            ends=np.zeros(self.window + 1, np.int64),
            edges=np.empty((self.window * size, 5), np.int32),
            flows=np.empty(self.window * size),
            width=width,
        )

    def create_initial_belief(self) -> Belief:
        return np.ones(1), self._beam.initial_states[1:].astype(np.int32)

    def run_forward(self, belief: Belief, chunk: EncodedStream, probabilities: Float64Array) -> Belief:
        beam, size = self._beam, len(belief[0])
        beam.masses[0, :size], beam.components[0, :size] = belief
        size = _run_beam_forward(self.tables, beam, size, chunk.codes, chunk.boundaries, probabilities)
        return beam.masses[0, :size].copy(), beam.components[0, :size].copy()

    def run_backward(self, message: Any, chunk: EncodedStream, posteriors: Float64Array) -> Any:
        messages = np.zeros((2, self._beam.width))
        messages[len(chunk) % 2] = self._beam.masses[0, : self._beam.width] if message is None else message
        posteriors[: len(chunk)] = 0
        _run_beam_backward(self._beam, chunk.codes, messages, (posteriors, self._counts, self._switch_counts))
        return messages[0]


@jit_kernel
def _run_beam_forward(
    tables: MixtureTables,
    beam: Beam,
    size: int,
    codes: NDArray[np.int32],
    boundaries: NDArray[np.int8],
    out: Float64Array,
) -> int:
    """Filter one window from `size` joint states, with each event's probability in `out`. Return the final size."""
    _, emissions, next_states, fixed_next_states, _, switch = tables
    masses, components, keys, zobrist_keys, slots, indices, initial_states, ends, edges, flows, width = beam
    source_count, switch_keys, mask = fixed_next_states.shape[1], zobrist_keys[emissions.shape[1] :], len(slots) - 1
    for t in range(len(codes)):
        code, edge_count, successor_count, total = codes[t], ends[t], 0, 0.0
        if t == 0 or boundaries[t, 1] != CONTINUES:
            for old in range(size):
                if boundaries[t, 1] != CONTINUES:
                    components[0, old, source_count] = initial_states[boundaries[t, 1], source_count]
                keys[0, old] = switch_keys[components[0, old, source_count]]
                for source in range(source_count):
                    if boundaries[t, 0] != CONTINUES:
                        components[0, old, source] = initial_states[boundaries[t, 0], source]
                    keys[0, old] ^= zobrist_keys[components[0, old, source]]
        for active in range(source_count):
            if fixed_next_states[code, active] == ABSENT:
                continue
            for old in range(size):
                state, switch_state = np.uintp(components[0, old, active]), np.uintp(components[0, old, source_count])
                flow = masses[0, old] * switch.rows[switch_state, active] * emissions[code, state]
                next_state, next_switch_state = next_states[code, state], switch.next_states[switch_state, active]
                key = keys[0, old] ^ zobrist_keys[state] ^ zobrist_keys[next_state]
                key ^= switch_keys[switch_state] ^ switch_keys[next_switch_state]
                slot = key & mask
                while slots[slot] >= 0 and keys[1, slots[slot]] != key:
                    slot = (slot + 1) & mask
                new = slots[slot]
                if new < 0:
                    new, slots[slot] = successor_count, successor_count
                    successor_count += 1
                    masses[1, new], keys[1, new], indices[0, new] = 0.0, key, slot
                    for source in range(source_count):
                        components[1, new, source] = components[0, old, source]
                    components[1, new, active], components[1, new, source_count] = next_state, next_switch_state
                masses[1, new] += flow
                total += flow
                edges[edge_count, 0], edges[edge_count, 1], edges[edge_count, 2] = old, new, active
                edges[edge_count, 3], edges[edge_count, 4], flows[edge_count] = state, switch_state, flow
                edge_count += 1
        out[t] = total
        lower, upper, free_count = total * PRUNE_THRESHOLD, total, width
        if successor_count > width:  # Bisect for the threshold that nearly fills the beam.
            for _ in range(8):
                middle, above = np.sqrt(lower * upper), 0
                for new in range(successor_count):
                    above += masses[1, new] > middle
                if above >= width:
                    lower = middle
                else:
                    upper = middle
            for new in range(successor_count):
                free_count -= masses[1, new] > upper
        size, kept_mass = 0, 0.0
        for new in range(successor_count):
            slots[indices[0, new]], indices[1, new] = -1, -1
            if masses[1, new] > upper or (masses[1, new] > lower and free_count > 0):
                free_count -= masses[1, new] <= upper
                masses[0, size], keys[0, size], indices[1, new] = masses[1, new], keys[1, new], size
                for source in range(source_count + 1):
                    components[0, size, source] = components[1, new, source]
                kept_mass += masses[1, new]
                size += 1
        for old in range(size):
            masses[0, old] /= kept_mass
        for edge in range(ends[t], edge_count):
            new = edges[edge, 1]
            edges[edge, 1] = indices[1, new]
            flows[edge] /= masses[1, new]
        ends[t + 1] = edge_count
    return size


@jit_kernel
def _run_beam_backward(
    beam: Beam, codes: NDArray[np.int32], messages: Float64Array, outputs: tuple[Float64Array, ...]
) -> None:
    """Smooth one window. `messages[t % 2]` is the posterior of each joint state before event `t`."""
    ends, edges, flows = beam.ends, beam.edges, beam.flows
    posteriors, counts, switch_counts = outputs
    for t in range(len(codes) - 1, -1, -1):
        for edge in range(ends[t], ends[t + 1]):
            messages[t & 1, edges[edge, 0]] = 0.0
        for edge in range(ends[t], ends[t + 1]):
            if edges[edge, 1] >= 0:
                mass = flows[edge] * messages[(t + 1) & 1, edges[edge, 1]]
                messages[t & 1, edges[edge, 0]] += mass
                posteriors[t, edges[edge, 2]] += mass
                counts[codes[t], edges[edge, 3]] += mass
                switch_counts[edges[edge, 4], edges[edge, 2]] += mass


ZERO_THRESHOLD = PROBABILITY_FLOOR * 1e3
"""A probability below this is due to PROBABILITY_FLOOR alone."""


@dataclass(frozen=True, eq=False)
class OverlappingInference:
    """Takes codes into the mixture's alphabet. Its workspace does not grow with the stream."""

    tables: MixtureTables
    is_factored: bool
    unseen_bits: float

    @classmethod
    def from_chains(cls, sources: Sequence[Chain], switch: Chain, symbols: Sequence[Symbol]) -> OverlappingInference:
        alphabets = [build_code_map(source.symbols, symbols)[:-1].astype(np.int64) for source in sources]
        automata = [Automaton.from_chain(source) for source in sources]
        tables = MixtureTables.from_automata(automata, alphabets, Automaton.from_chain(switch), len(symbols))
        is_first_order = all(chain.order <= 1 for chain in (*sources, switch))
        is_factored = is_first_order and (len(sources) == 2 or _is_beam_exceeded(sources, alphabets, switch.marginal))
        max_surprisal = switch.predictor.max_surprisal + max(source.predictor.max_surprisal for source in sources)
        return cls(tables, is_factored, max_surprisal + UNSEEN_PENALTY_BITS)

    def compute_posteriors(self, codes: NDArray[np.int32], offsets: Int64Array) -> Float64Array:
        """Return the posteriors `[event, source]`, which are all 0 for a code that is not a symbol."""
        posteriors = np.zeros((len(codes), self.tables.source_count))
        for indices, block in self._iter_posteriors(codes, offsets):
            posteriors[indices] = block
        return posteriors

    def label_events(self, codes: NDArray[np.int32], offsets: Int64Array) -> NDArray[np.int32]:
        labels = np.full(len(codes), -1, np.int32)
        for indices, block in self._iter_posteriors(codes, offsets):
            labels[indices] = block.argmax(axis=1)
        return labels

    def compute_surprisal(self, codes: NDArray[np.int32], offsets: Int64Array) -> Float64Array:
        probabilities, _ = self._create_passes().filter_stream(EncodedStream.from_codes(codes, offsets))
        bits = np.where(codes == UNSEEN, self.unseen_bits, 0.0)
        bits[codes >= 0] = np.where(probabilities < ZERO_THRESHOLD, np.inf, np.log2(1 / probabilities.clip(max=1)))
        return bits

    def predict_codes(self, codes: NDArray[np.int32]) -> Float64Array:
        stream = EncodedStream.from_codes(np.append(codes, np.int32(0)), np.array([0, len(codes) + 1]))
        passes, probabilities = self._create_passes(), np.empty(len(self.tables.emissions))
        belief = passes.filter_stream(stream[:-1])[1][-1]
        for code in range(len(probabilities)):
            event = EncodedStream(np.array([code], np.int32), stream.boundaries[-1:])
            passes.run_forward(belief, event, probabilities[code:])
        return np.where(probabilities < ZERO_THRESHOLD, 0.0, probabilities)

    def _create_passes(self) -> ForwardBackward:
        return FactoredForwardBackward(self.tables) if self.is_factored else BeamForwardBackward(self.tables)

    def _iter_posteriors(
        self, codes: NDArray[np.int32], offsets: Int64Array
    ) -> Iterator[tuple[Int64Array, Float64Array]]:
        indices = np.flatnonzero(codes >= 0)
        for window, posteriors in self._create_passes().smooth_stream(EncodedStream.from_codes(codes, offsets)):
            yield indices[window], posteriors


def _is_beam_exceeded(sources: Sequence[Chain], alphabets: list[Int64Array], weights: Float64Array) -> bool:
    """Test whether most events are shared, with more joint states than the beam holds."""
    is_shared = np.bincount(np.concatenate(alphabets)) > 1
    shared_fractions = [sources[index].marginal[is_shared[codes]].sum() for index, codes in enumerate(alphabets)]
    sizes = sorted(max(int(is_shared[alphabet].sum()), 1) for alphabet in alphabets)
    return bool(weights @ shared_fractions > 0.5 and len(sizes) * prod(sizes[1:]) > BEAM_WIDTH)
