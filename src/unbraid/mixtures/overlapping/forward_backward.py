"""Windowed forward-backward over the hidden states of all sources, and its factored approximation."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from operator import call
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

from unbraid._arrays import Float64Array
from unbraid._jit import jit_inline, jit_kernel
from unbraid._scan import get_thread_count, map_threads
from unbraid.mixtures.overlapping import (
    ABSENT,
    CONTINUES,
    STATE_DEPENDENT,
    VECTOR_WIDTH,
    Automaton,
    EncodedStream,
    MixtureTables,
)


class ExpectedCounts(NamedTuple):
    log_likelihood: float
    counts: Float64Array
    switch_counts: Float64Array


class ForwardBackward(ABC):
    """Owns the workspace for one window, so an instance must not be shared between threads."""

    def __init__(self, tables: MixtureTables, window: int) -> None:
        self.tables, self.window = tables, window
        self._counts, self._switch_counts = np.zeros_like(tables.emissions), np.zeros_like(tables.switch.rows)
        """The expected emission and switch counts, accumulated by `run_backward`."""

    @abstractmethod
    def create_initial_belief(self) -> Any:
        """Return the belief after a break."""

    @abstractmethod
    def run_forward(self, belief: Any, chunk: EncodedStream, probabilities: Float64Array) -> Any:
        """Fill in the probability of each event of one window, and return the belief after the last."""

    @abstractmethod
    def run_backward(self, message: Any, chunk: EncodedStream, posteriors: Float64Array) -> Any:
        """Smooth the window of the last `run_forward` call. `message` is that of the next window, or None."""

    def get_emission_counts(self) -> Float64Array:
        """Return the expected counts `[symbol, state]`."""
        return self._counts.copy()

    def filter_stream(self, stream: EncodedStream, belief: Any = None) -> tuple[Float64Array, list[Any]]:
        """Return the probability of each event, and the belief at each window boundary."""
        probabilities, beliefs = np.empty(len(stream)), [self.create_initial_belief() if belief is None else belief]
        for start in range(0, len(stream), self.window):
            beliefs.append(self.run_forward(beliefs[-1], stream[start : start + self.window], probabilities[start:]))
        return probabilities, beliefs

    def smooth_stream(self, stream: EncodedStream) -> Iterator[tuple[slice, Float64Array]]:
        """Yield the posteriors `[event, source]` of each window in reverse, recomputing its forward pass."""
        starts = range(0, len(stream), self.window)
        _, beliefs = self.filter_stream(stream[: max(starts, default=0)])
        probabilities, message = np.empty(self.window), None
        for start, belief in zip(reversed(starts), reversed(beliefs), strict=False):
            window = slice(start, start + self.window)
            chunk = stream[window]
            posteriors = np.empty((len(chunk), self.tables.source_count))
            self.run_forward(belief, chunk, probabilities)
            message = self.run_backward(message, chunk, posteriors)
            yield window, posteriors.clip(max=1)

    def compute_expectation(self, tables: MixtureTables, stream: EncodedStream) -> ExpectedCounts:
        """Perform the E step under `tables`, which must have the shape of the current ones.

        Smoothing stops at the end of each window, which leaves the counts unbiased and saves a second forward pass.
        """
        self.tables = tables
        return self.compute_expectation_from(self.create_initial_belief(), stream)[0]

    def compute_expectation_from(self, belief: Any, stream: EncodedStream) -> tuple[ExpectedCounts, Any]:
        """Perform the E step from `belief`, and also return the belief after the last event."""
        self._counts[:], self._switch_counts[:] = 0, 0
        probabilities, log_likelihood = np.empty(self.window), 0.0
        posteriors = np.empty((self.window, self.tables.source_count))
        for start in range(0, len(stream), self.window):
            chunk = stream[start : start + self.window]
            belief = self.run_forward(belief, chunk, probabilities)
            self.run_backward(None, chunk, posteriors)
            log_likelihood += float(np.log(probabilities[: len(chunk)]).sum())
        return ExpectedCounts(log_likelihood, self.get_emission_counts(), self._switch_counts.copy()), belief


type Belief = tuple[Float64Array, Float64Array]
"""For each source as the last active one: its probability, and the marginals of all sources' states."""

FORWARD_CACHE_SIZE, MIN_WINDOW = 2**16, 128
"""The beliefs of one window hold about this many floats, so that they stay in the CPU cache."""

MIN_PARALLEL_EVENT_COUNT, HEAD_FRACTION = 1 << 15, 0.6
"""A second thread takes the events after HEAD_FRACTION of a block. It must first filter the head."""

WINDOWS_PER_BLOCK = 512
"""Bounds the latency of SIGINT."""

BELIEF_FLOOR = 1e-150
"""Added to every entry of a belief, which could otherwise decay into the slow subnormal range."""


class FactoredForwardBackward(ForwardBackward):
    """Treats the sources' states as independent given the last active source. The switch has order 0 or 1.

    The last active source is at the last symbol, so the pass is exact for two first-order chains. For more, it is
    assumed-density filtering with one backward sweep of expectation propagation. An event costs the square of the
    number of its possible sources times the sum, not the product, of the sources' state counts.
    """

    def __init__(self, tables: MixtureTables) -> None:
        source_count, width = tables.source_count, tables.emissions.shape[1]
        super().__init__(tables, max(FORWARD_CACHE_SIZE // (source_count * width), MIN_WINDOW))
        self._weights = np.zeros((self.window + 1, source_count))
        self._marginals = np.zeros((self.window + 1, source_count, width))

    def get_emission_counts(self) -> Float64Array:
        """Convert the gradient of the log-likelihood, which the kernel accumulates, to counts."""
        return self._counts * self.tables.emissions

    def compute_expectation(self, tables: MixtureTables, stream: EncodedStream) -> ExpectedCounts:
        if len(stream) < MIN_PARALLEL_EVENT_COUNT:
            return super().compute_expectation(tables, stream)
        self.tables, belief, parts = tables, self.create_initial_belief(), []
        for start in range(0, len(stream), WINDOWS_PER_BLOCK * self.window):
            head, (tail, belief) = self._process_block(belief, stream[start : start + WINDOWS_PER_BLOCK * self.window])
            parts += [head, tail]
        return ExpectedCounts._make(map(sum, zip(*parts, strict=True)))

    def _process_block(self, belief: Belief, block: EncodedStream) -> tuple[ExpectedCounts, Any]:
        """Sum the head and the tail of `block` separately, so that the result is the same at any thread count."""
        head_length = round(HEAD_FRACTION * len(block) / self.window) * self.window
        head, tail = block[:head_length], block[head_length:]
        if get_thread_count() < 2:
            head_counts, middle = self.compute_expectation_from(belief, head)
            return head_counts, self.compute_expectation_from(middle, tail)
        other = FactoredForwardBackward(self.tables)
        jobs = (
            lambda: self.compute_expectation_from(belief, head),
            lambda: other.compute_expectation_from(other.filter_stream(head, belief)[1][-1], tail),
        )
        (head_counts, _), tail_result = map_threads(call, jobs)
        return head_counts, tail_result

    def create_initial_belief(self) -> Belief:
        source_count = self.tables.source_count
        return np.eye(source_count)[0], np.tile(self.tables.initial_states[1], (source_count, 1))

    def run_forward(self, belief: Belief, chunk: EncodedStream, probabilities: Float64Array) -> Belief:
        self._weights[0], self._marginals[0] = belief
        beliefs = self._weights, self._marginals
        run_factored_forward(self.tables, chunk.codes, chunk.boundaries, beliefs, probabilities)
        return self._weights[len(chunk)].copy(), self._marginals[len(chunk)].copy()

    def run_backward(self, message: Belief | None, chunk: EncodedStream, posteriors: Float64Array) -> Belief:
        weights, messages = np.ones(self._weights.shape[1]), np.ones((2, *self._marginals.shape[1:]))
        if message is not None:
            weights[:], messages[len(chunk) % 2] = message
        beliefs, outputs = (self._weights, self._marginals), (posteriors, self._counts, self._switch_counts)
        run_factored_backward(self.tables, chunk.codes, chunk.boundaries, beliefs, (weights, messages), outputs)
        return weights, messages[0]


# The loops over a source's states are too short for LLVM's vectoriser, whose prologue would dominate them.
# These two intrinsics emit the vector instructions directly. Offsets index the flattened array.

_VECTOR = ir.VectorType(ir.DoubleType(), VECTOR_WIDTH)
_LANE_INDEX = ir.IntType(32)
_FUSED = ("contract",)
"""Allows fused multiply-add."""


@contextmanager
def _iter_vector_pointers(context: Any, builder: Any, argument_types: Any, values: Any) -> Iterator[list[Any]]:
    """Emit a loop over two slices, given as (array, offset, array, offset, length), with a pointer into each."""
    base_pointers = [
        builder.gep(context.make_array(argument_types[i])(context, builder, values[i]).data, [values[i + 1]])
        for i in (0, 2)
    ]
    with cgutils.for_range_slice(builder, values[4].type(0), values[4], values[4].type(VECTOR_WIDTH)) as (offset, _):
        yield [builder.bitcast(builder.gep(run, [offset]), _VECTOR.as_pointer()) for run in base_pointers]


@intrinsic  # type: ignore[untyped-decorator]
def _compute_dot_product(_: Any, left: Any, left_offset: Any, right: Any, right_offset: Any, length: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        total = cgutils.alloca_once_value(builder, _VECTOR([0.0] * VECTOR_WIDTH))
        with _iter_vector_pointers(context, builder, signature.args, values) as pointers:
            product = builder.fmul(*(builder.load(pointer, align=8) for pointer in pointers), flags=_FUSED)
            builder.store(builder.fadd(builder.load(total), product, flags=_FUSED), total)
        a, b, c, d = (builder.extract_element(builder.load(total), _LANE_INDEX(lane)) for lane in range(VECTOR_WIDTH))
        return builder.fadd(builder.fadd(a, c), builder.fadd(b, d))

    return types.float64(left, types.int64, right, types.int64, types.int64), build


@intrinsic  # type: ignore[untyped-decorator]
def _blend(_: Any, out: Any, out_offset: Any, term: Any, term_offset: Any, length: Any, keep: Any, weight: Any) -> Any:
    """out = keep * out + weight * term + BELIEF_FLOOR"""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        broadcast_mask = ir.VectorType(_LANE_INDEX, VECTOR_WIDTH)([0] * VECTOR_WIDTH)
        singles = [builder.insert_element(_VECTOR(None), value, _LANE_INDEX(0)) for value in values[5:]]
        factors = [builder.shuffle_vector(single, single, broadcast_mask) for single in singles]
        with _iter_vector_pointers(context, builder, signature.args, values) as pointers:
            blended = _VECTOR([BELIEF_FLOOR] * VECTOR_WIDTH)
            for factor, pointer in zip(factors, pointers, strict=True):
                chunk = builder.fmul(factor, builder.load(pointer, align=8), flags=_FUSED)
                blended = builder.fadd(blended, chunk, flags=_FUSED)
            builder.store(blended, pointers[0], align=8)
        return context.get_dummy_value()

    return types.void(out, types.int64, term, types.int64, types.int64, types.float64, types.float64), build


@jit_inline
def _get_switch_state(switch: Automaton, boundary: int, last: int) -> np.uintp:
    """The index is unsigned, like `code` in the kernels, so that Numba omits the test for a negative one."""
    return np.uintp(switch.next_states[0, last] if boundary == CONTINUES else switch.initial_states[boundary])


@jit_kernel
def run_factored_forward(
    tables: MixtureTables, codes: NDArray[np.int32], boundaries: NDArray[np.int8], beliefs: Belief, out: Float64Array
) -> None:
    """Filter one window, with each event's probability in `out`. Row `t` of `beliefs` is the one before event `t`."""
    offsets, emissions, next_states, fixed_next_states, initial_states, switch = tables
    weights, marginals = beliefs
    source_count, width = marginals.shape[1:]
    masses, joints = np.empty(source_count), np.empty(source_count)
    for t in range(len(codes)):
        code, boundary, switch_boundary = np.uintp(codes[t]), boundaries[t, 0], boundaries[t, 1]
        column, before, after = np.intp(code) * width, t * source_count * width, (t + 1) * source_count * width
        if boundary != CONTINUES:
            for last in range(source_count):
                weights[t, last] = last == 0
            _blend(marginals, before, initial_states, boundary * width, width, 0.0, 1.0)
        total = 0.0
        for active in range(source_count):
            weight, next_state = 0.0, fixed_next_states[code, active]
            if next_state != ABSENT:
                start, stop, new = offsets[active], offsets[active + 1], after + active * width
                for last in range(source_count):
                    if weights[t, last] > 0:
                        switch_state = _get_switch_state(switch, switch_boundary, last)
                        masses[last], old = weights[t, last] * switch.rows[switch_state, active], before + last * width
                        emission = _compute_dot_product(marginals, old + start, emissions, column + start, stop - start)
                        joints[last] = masses[last] * emission
                        weight += joints[last]
                inverse, keep = 1 / weight, 0.0
                _blend(marginals, new + start, emissions, 0, stop - start, 0.0, 0.0)
                if next_state != STATE_DEPENDENT:
                    marginals[t + 1, active, np.uintp(next_state)] = 1.0
                for last in range(source_count):
                    if weights[t, last] > 0:
                        old, fraction = before + last * width, joints[last] * inverse
                        _blend(marginals, new, marginals, old, start, keep, fraction)
                        _blend(marginals, new + stop, marginals, old + stop, width - stop, keep, fraction)
                        keep = 1.0
                        if next_state == STATE_DEPENDENT:
                            for state in range(start, stop):
                                flow = masses[last] * marginals[t, last, state] * emissions[code, state]
                                marginals[t + 1, active, next_states[code, state]] += flow * inverse
            weights[t + 1, active] = weight
            total += weight
        out[t], scale = total, 1 / total
        for active in range(source_count):
            weights[t + 1, active] *= scale


@jit_kernel
def run_factored_backward(
    tables: MixtureTables,
    codes: NDArray[np.int32],
    boundaries: NDArray[np.int8],
    beliefs: Belief,
    backward: Belief,
    outputs: tuple[Float64Array, Float64Array, Float64Array],
) -> None:
    """Smooth one window. `outputs` are the posteriors, and the gradient and the switch counts to add to.

    The likelihood of the events from `t` on is `backward_weights[last]` times, for each source,
    `messages[t % 2, last, state]`. `factors[last, active]` holds each source's factor in the likelihood of that pair
    of active sources, followed by their product.
    """
    offsets, emissions, next_states, fixed_next_states, _, switch = tables
    (weights, marginals), (backward_weights, messages) = beliefs, backward
    posteriors, gradient, switch_counts = outputs
    source_count, width = marginals.shape[1:]
    factors = np.empty((source_count, source_count, source_count + 1))
    for reverse_index in range(len(codes)):
        t = len(codes) - 1 - reverse_index
        code, switch_boundary, parity = np.uintp(codes[t]), boundaries[t, 1], t & 1
        column, before = np.intp(code) * width, t * source_count * width
        earlier, later, total = parity * source_count * width, (1 - parity) * source_count * width, 0.0
        for active in range(source_count):
            posteriors[t, active] = 0.0
            if fixed_next_states[code, active] == ABSENT:
                continue
            start, size, message = offsets[active], offsets[active + 1] - offsets[active], later + active * width
            if fixed_next_states[code, active] == STATE_DEPENDENT:
                for state in range(start, start + size):
                    likelihood = messages[1 - parity, active, next_states[code, state]]
                    messages[parity, active, state] = emissions[code, state] * likelihood
                _blend(messages, message + start, messages, earlier + active * width + start, size, 0.0, 1.0)
            else:
                _blend(messages, message + start, emissions, column + start, size, 0.0, 1.0)
            for last in range(source_count):
                if weights[t, last] > 0:
                    switch_state, belief = _get_switch_state(switch, switch_boundary, last), before + last * width
                    joint = weights[t, last] * switch.rows[switch_state, active] * backward_weights[active]
                    for source in range(source_count):
                        start, size = offsets[source], offsets[source + 1] - offsets[source]
                        factor = _compute_dot_product(marginals, belief + start, messages, message + start, size)
                        factors[last, active, source] = factor
                        joint *= factor
                    factors[last, active, source_count] = joint + 1e-290
                    total += joint + 1e-290
        scale = 1 / total
        for last in range(source_count):
            if weights[t, last] == 0:
                continue
            switch_state, mass, keep = _get_switch_state(switch, switch_boundary, last), 0.0, 0.0
            for active in range(source_count):
                if fixed_next_states[code, active] != ABSENT:
                    mass += factors[last, active, source_count]
            backward_weights[last] = mass * scale / weights[t, last]
            belief, new = before + last * width, earlier + last * width
            for active in range(source_count):
                if fixed_next_states[code, active] == ABSENT:
                    continue
                joint, message = factors[last, active, source_count], later + active * width
                fraction, posterior = joint / mass, joint * scale
                posteriors[t, active] += posterior
                switch_counts[switch_state, active] += posterior
                for source in range(source_count):
                    start, size = offsets[source], offsets[source + 1] - offsets[source]
                    inverse = 1 / factors[last, active, source]
                    _blend(messages, new + start, messages, message + start, size, keep, fraction * inverse)
                    if source == active:
                        _blend(gradient, column + start, marginals, belief + start, size, 1.0, posterior * inverse)
                keep = 1.0
        if boundaries[t, 0] != CONTINUES:
            for last in range(source_count):
                backward_weights[last] = 1.0
                for state in range(width):
                    messages[parity, last, state] = 1.0
