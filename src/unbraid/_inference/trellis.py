"""Scaled forward-backward and pruned Viterbi decoding for a hidden Markov model over one stream."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unbraid._jit import jit_kernel

MAX_STATES = 256
"""A backpointer is one byte."""

COALESCENCE_WINDOW = 1 << 13
"""The survivor paths this far into a chunk almost always share their entry state."""

CELLS_PER_CALL = 1 << 21
"""Events times states per kernel call. It bounds the memory of a pass and the latency of SIGINT."""

PROBABILITY_FLOOR = 1e-100
"""Replaces probability 0, so that the pass continues after an impossible event."""

ZERO_THRESHOLD = 1e-90
"""A probability below this is due to PROBABILITY_FLOOR alone."""


@dataclass(frozen=True, eq=False)
class Expectation:
    """The expected sufficient statistics, given the whole stream."""

    emission_counts: NDArray[np.float64]
    """`emission_counts[row, state]`"""
    transition_counts: NDArray[np.float64]
    """`transition_counts[state, next state]`"""
    start_counts: NDArray[np.float64]
    log_likelihood: float


class Trellis:
    """Event `i` has probability `emissions[rows[i], state]`.

    The state follows `transitions` before each event, and is drawn from `initial` where `is_start` is true.
    """

    def __init__(
        self,
        rows: NDArray[np.int32],
        is_start: NDArray[np.bool_],
        emissions: NDArray[np.float64],
        transitions: NDArray[np.float64],
        initial: NDArray[np.float64],
    ) -> None:
        self._rows, self._is_start = rows, is_start
        self._emissions, self._transitions, self._initial = (
            np.maximum(array, PROBABILITY_FLOOR, order="C") for array in (emissions, transitions, initial)
        )
        targets, sources = np.nonzero(self._transitions.T > ZERO_THRESHOLD)
        indptr = np.searchsorted(targets, np.arange(len(initial) + 1))
        self._incoming_edges = indptr.astype(np.uint64), sources.astype(np.uint64), self._transitions[sources, targets]
        size = max(CELLS_PER_CALL // len(initial), 1)
        self._chunks = [slice(start, min(start + size, len(rows))) for start in range(0, len(rows), size)]

    def compute_probabilities(self) -> NDArray[np.float64]:
        """Return the probability of each event, given the events before it."""
        probabilities = np.empty(len(self._rows))
        for chunk, _, _, chunk_probabilities in self._iter_forward():
            probabilities[chunk] = np.where(chunk_probabilities < ZERO_THRESHOLD, 0, chunk_probabilities)
        return probabilities

    def predict_next_state(self) -> NDArray[np.float64]:
        """Return the distribution of the state at the next event of the last sequence."""
        prediction = self._initial
        for _, _, beliefs, _ in self._iter_forward():
            prediction = beliefs[-1] @ self._transitions
        return prediction

    def compute_posterior(self, groups: NDArray[np.float64]) -> NDArray[np.float64]:
        """Return the smoothed state probabilities of each event, multiplied by `groups[state, group]`."""
        posteriors = np.empty((len(self._rows), groups.shape[1]))
        for chunk, beliefs, _ in self._iter_backward(*self._allocate_counts()):
            posteriors[chunk] = beliefs @ groups
        return posteriors

    def compute_expectation(self) -> Expectation:
        """Perform the E step of EM."""
        emission_counts, transition_counts, start_counts = self._allocate_counts()
        log_likelihood = sum(
            float(np.log(probabilities).sum())
            for _, _, probabilities in self._iter_backward(emission_counts, transition_counts, start_counts)
        )
        return Expectation(emission_counts, transition_counts, start_counts, log_likelihood)

    def decode_states(self) -> NDArray[np.int16]:
        """Return the Viterbi path. Backpointers are released when the survivor paths coalesce, to bound the memory."""
        emissions, transitions, initial = map(np.log, (self._emissions, self._transitions, self._initial))
        state_count = len(initial)
        advance: Callable[..., None] = _advance_two_states if state_count == 2 else _advance
        pruning = () if state_count == 2 else _prepare_pruning(transitions)
        scores, path = np.zeros(2 * state_count), np.empty(len(self._rows), np.int16)
        pending: list[tuple[slice, NDArray[np.uint8]]] = []

        def flush_pending(state: int) -> None:
            while pending:
                chunk, pointers = pending.pop()
                state = _backtrack(pointers, state, path[chunk])

        for chunk in self._chunks:
            rows, is_start = self._rows[chunk], self._is_start[chunk]
            pointers = np.empty((len(rows), state_count), np.uint8)
            advance(rows, is_start, emissions, transitions, initial, *pruning, scores, pointers)
            if pending:
                origins = {
                    _backtrack(pointers[:COALESCENCE_WINDOW], state, path[chunk]) for state in range(state_count)
                }
                if len(origins) == 1:
                    flush_pending(origins.pop())
            pending.append((chunk, pointers))
        flush_pending(int(scores[:state_count].argmax()))
        return path

    def _allocate_counts(self) -> tuple[NDArray[np.float64], NDArray[np.float64], NDArray[np.float64]]:
        return np.zeros_like(self._emissions), np.zeros_like(self._transitions), np.zeros_like(self._initial)

    def _filter_chunk(
        self, chunk: slice, previous_belief: NDArray[np.float64]
    ) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        rows = self._rows[chunk]
        beliefs, probabilities = np.empty((len(rows), len(previous_belief))), np.empty(len(rows))
        model, belief = (self._emissions, *self._incoming_edges, self._initial), previous_belief.copy()
        _run_forward(rows, self._is_start[chunk], *model, belief, beliefs, probabilities)
        return beliefs, probabilities

    def _iter_forward(self) -> Iterator[tuple[slice, NDArray[np.float64], NDArray[np.float64], NDArray[np.float64]]]:
        """Yield each chunk, the belief before it, its filtered beliefs and the probabilities of its events."""
        previous_belief = self._initial
        for chunk in self._chunks:
            beliefs, probabilities = self._filter_chunk(chunk, previous_belief)
            yield chunk, previous_belief, beliefs, probabilities
            previous_belief = beliefs[-1].copy()

    def _iter_backward(
        self, *counts: NDArray[np.float64]
    ) -> Iterator[tuple[slice, NDArray[np.float64], NDArray[np.float64]]]:
        """Add to `counts`, and yield each chunk's smoothed beliefs in reverse. Its forward pass is recomputed."""
        checkpoints = []
        for chunk, previous_belief, *latest in self._iter_forward():  # noqa: B007
            checkpoints.append((chunk, previous_belief))
        backward_message = np.ones_like(self._initial)
        for chunk, previous_belief in reversed(checkpoints):
            beliefs, probabilities = latest if chunk == self._chunks[-1] else self._filter_chunk(chunk, previous_belief)
            stream = self._rows[chunk], self._is_start[chunk], self._emissions, *self._incoming_edges
            _run_backward(*stream, previous_belief, probabilities, beliefs, backward_message, *counts)
            yield chunk, beliefs, probabilities


MIN_STATE_PROBABILITY = 1e-150
"""Keeps every state reachable, and every belief out of the slow subnormal range."""


@jit_kernel
def _run_forward(
    rows: NDArray[np.int32],
    is_start: NDArray[np.bool_],
    emissions: NDArray[np.float64],
    indptr: NDArray[np.uint64],
    sources: NDArray[np.uint64],
    weights: NDArray[np.float64],
    initial: NDArray[np.float64],
    belief: NDArray[np.float64],
    beliefs: NDArray[np.float64],
    probabilities: NDArray[np.float64],
) -> None:
    """Fill `beliefs` with P(state | events so far), and `probabilities` with P(event | earlier events).

    The edges into a state are `indptr[state] : indptr[state + 1]` of `sources` and `weights`. `belief` is the
    distribution before the first event. It is normalised at each event to prevent underflow.
    """
    state_count = len(initial)
    for event in range(len(rows)):
        row, total = np.uint32(rows[event]), 0.0
        for state in range(state_count):
            if is_start[event]:
                predicted = initial[state]
            else:
                predicted = 0.0
                for edge in range(indptr[state], indptr[state + 1]):
                    predicted += belief[sources[edge]] * weights[edge]
            predicted = (predicted + MIN_STATE_PROBABILITY) * emissions[row, state]
            beliefs[event, state] = predicted
            total += predicted
        probabilities[event] = total
        scale = 1 / total
        for state in range(state_count):
            belief[state] = beliefs[event, state] = beliefs[event, state] * scale


@jit_kernel
def _run_backward(
    rows: NDArray[np.int32],
    is_start: NDArray[np.bool_],
    emissions: NDArray[np.float64],
    indptr: NDArray[np.uint64],
    sources: NDArray[np.uint64],
    weights: NDArray[np.float64],
    previous_belief: NDArray[np.float64],
    probabilities: NDArray[np.float64],
    beliefs: NDArray[np.float64],
    backward_message: NDArray[np.float64],
    emission_counts: NDArray[np.float64],
    transition_counts: NDArray[np.float64],
    start_counts: NDArray[np.float64],
) -> None:
    """Overwrite `beliefs` with P(state | all events), and accumulate the expected counts.

    `backward_message` is the scaled backward variable. It is updated in place for the preceding chunk.
    """
    state_count = len(backward_message)
    weighted_message = np.empty(state_count)
    for event in range(len(rows) - 1, -1, -1):
        row, scale = np.uint32(rows[event]), 1 / probabilities[event]
        floor_message = 0.0
        for state in range(state_count):
            posterior = beliefs[event, state] * backward_message[state]
            beliefs[event, state] = posterior
            emission_counts[row, state] += posterior
            weighted_message[state] = backward_message[state] * emissions[row, state] * scale
            floor_message += MIN_STATE_PROBABILITY * weighted_message[state]
        for state in range(state_count):
            backward_message[state] = 1.0 if is_start[event] else floor_message
        if is_start[event]:
            for state in range(state_count):
                start_counts[state] += beliefs[event, state]
            continue
        for state in range(state_count):
            for edge in range(indptr[state], indptr[state + 1]):
                previous, flow = sources[edge], weights[edge] * weighted_message[state]
                backward_message[previous] += flow
                filtered = beliefs[event - 1, previous] if event else previous_belief[previous]
                transition_counts[previous, state] += flow * filtered


def _prepare_pruning(log_transitions: NDArray[np.float64]) -> tuple[NDArray[Any], ...]:
    """Return the arguments of `_advance` from `default_source` to `targets`. Impossible transitions are no edges."""
    states, default_source = np.arange(len(log_transitions)), log_transitions.argmax(axis=0)
    is_edge = (default_source != states[:, None]) & (log_transitions > np.log(ZERO_THRESHOLD))
    switches = np.where(is_edge, log_transitions, -np.inf)
    margins = np.array([(switches - row).max(axis=1) for row in log_transitions])
    sources, targets = np.nonzero(is_edge)
    indptr = np.searchsorted(sources, np.arange(len(states) + 1)).astype(np.uint64)
    return default_source.astype(np.uint64), log_transitions.max(axis=0), margins, indptr, targets.astype(np.uint64)


@jit_kernel
def _advance(
    rows: NDArray[np.int32],
    is_start: NDArray[np.bool_],
    emissions: NDArray[np.float64],
    transitions: NDArray[np.float64],
    initial: NDArray[np.float64],
    default_source: NDArray[np.uint64],
    default_transitions: NDArray[np.float64],
    margins: NDArray[np.float64],
    indptr: NDArray[np.uint64],
    targets: NDArray[np.uint64],
    scores: NDArray[np.float64],
    pointers: NDArray[np.uint8],
) -> None:
    """Run the Viterbi recursion over one chunk, with exact pruning.

    A state is entered from its `default_source` or by a switch. A source that trails the best state by more than
    `margins[best_state, source]` cannot win any switch, so its `targets` are skipped. `scores` is a double buffer.
    Indices are unsigned, which removes Numba's check for negative ones.
    """
    state_count = np.uint64(len(initial))
    zero: Any = np.uint64(0)
    old, new, best_state = zero, state_count, zero
    for state in range(state_count):
        if scores[state] > scores[best_state]:
            best_state = state
    best_score = scores[best_state]
    for event in range(len(rows)):
        row, next_best_state, next_best_score = np.uint32(rows[event]), zero, -np.inf
        if is_start[event]:
            for state in range(state_count):
                score = scores[new + state] = best_score + initial[state] + emissions[row, state]
                pointers[event, state] = best_state
                if score > next_best_score:
                    next_best_state, next_best_score = state, score
        else:
            for state in range(state_count):
                previous = default_source[state]
                default_score = scores[old + previous] + default_transitions[state]
                switch_score = best_score + transitions[best_state, state]
                pointers[event, state] = previous if default_score >= switch_score else best_state
                score = scores[new + state] = max(default_score, switch_score) + emissions[row, state]
                next_best_state = state if score > next_best_score else next_best_state
                next_best_score = max(next_best_score, score)
            for source in range(state_count):
                if scores[old + source] + margins[best_state, source] > best_score:
                    for edge in range(indptr[source], indptr[source + np.uint64(1)]):
                        state = targets[edge]
                        score = scores[old + source] + transitions[source, state] + emissions[row, state]
                        if score > scores[new + state]:
                            scores[new + state], pointers[event, state] = score, source
                            if score > next_best_score:
                                next_best_state, next_best_score = state, score
        old, new, best_state, best_score = new, old, next_best_state, next_best_score
    for state in range(state_count):
        scores[state] = scores[old + state] - best_score


@jit_kernel
def _advance_two_states(
    rows: NDArray[np.int32],
    is_start: NDArray[np.bool_],
    emissions: NDArray[np.float64],
    transitions: NDArray[np.float64],
    initial: NDArray[np.float64],
    scores: NDArray[np.float64],
    pointers: NDArray[np.uint8],
) -> None:
    """Run the recursion for two states, whose scores fit in registers. A tie keeps the state."""
    a, b = scores[0], scores[1]
    for event in range(len(rows)):
        row, is_first = np.uint32(rows[event]), is_start[event]
        a_to_a = a + (initial[0] if is_first else transitions[0, 0])
        a_to_b = a + (initial[1] if is_first else transitions[0, 1])
        b_to_a = b + (initial[0] if is_first else transitions[1, 0])
        b_to_b = b + (initial[1] if is_first else transitions[1, 1])
        pointers[event, 0], pointers[event, 1] = b_to_a > a_to_a, b_to_b >= a_to_b
        a = (b_to_a if b_to_a > a_to_a else a_to_a) + emissions[row, 0]
        b = (b_to_b if b_to_b > a_to_b else a_to_b) + emissions[row, 1]
    scores[0], scores[1] = 0.0, b - a


@jit_kernel
def _backtrack(pointers: NDArray[np.uint8], state: int, path: NDArray[np.int16]) -> int:
    """Fill in the `path` that ends in `state`, and return its state before the first event."""
    for event in range(len(pointers) - 1, -1, -1):
        path[event] = state
        state = pointers[event, np.uint64(state)]
    return state
