"""The sample of a stream that the search reads."""

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from numpy.typing import NDArray

from unbraid._arrays import sample_blocks
from unbraid._events import Events
from unbraid._events.alphabet import count_symbols
from unbraid._jit import jit_kernel
from unbraid._scan import Scan
from unbraid._scan.runs import Run
from unbraid.mixtures.disjoint import RARE_COUNT, Partition, relabel_partition

_RANGE_COUNT = 8
"""A long stream is sampled in this many evenly spaced ranges."""

_MIN_OCCURRENCES_PER_SYMBOL = 40
_MAX_CONTEXT_WINDOW = 64
"""Events kept on each side of an occurrence that is added to reach `_MIN_OCCURRENCES_PER_SYMBOL`."""


@dataclass(frozen=True)
class Sample:
    """Events of a stream, recoded over the symbols that occur among them."""

    codes: NDArray[np.int32]
    """The code `symbol_count` is a boundary: it is at both ends, at each break and between sequences."""
    alphabet: NDArray[np.int64]
    """The stream's code for each symbol."""
    frequency: NDArray[np.int64]
    timestamps: NDArray[np.int64] | None
    """The nondecreasing time of each event, with no entry for boundaries."""
    indices: NDArray[np.int64]
    """The stream index of each event, with no entry for boundaries."""

    @property
    def symbol_count(self) -> int:
        return len(self.frequency)

    @property
    def event_count(self) -> int:
        return len(self.indices)

    @property
    def cost(self) -> int:
        """The work of one sweep from singletons."""
        return self.event_count * self.symbol_count

    @property
    def is_frequent(self) -> NDArray[np.bool_]:
        return self.frequency > RARE_COUNT

    @cached_property
    def events(self) -> NDArray[np.int32]:
        """The codes without the boundaries."""
        return np.compress(self.codes != self.symbol_count, self.codes)

    @cached_property
    def sequence_ids(self) -> NDArray[np.int64]:
        """For each event, the number of boundaries before it."""
        is_boundary = self.codes == self.symbol_count
        return np.compress(~is_boundary, np.cumsum(is_boundary))

    @cached_property
    def ticks(self) -> NDArray[np.int64]:
        """The resolution of each symbol's timestamps, which differs between the systems of a merged log."""
        assert self.timestamps is not None
        ticks = np.full(self.symbol_count, max(int(np.gcd.reduce(np.diff(self.timestamps))), 1))
        for unit in (1_000, 1_000_000):
            is_multiple = np.bincount(self.events, self.timestamps % unit != 0) == 0
            ticks[is_multiple] = np.maximum(ticks[is_multiple], unit)
        return ticks

    def select_symbols(self, is_kept: NDArray[np.bool_]) -> Sample:
        """Return the events of the symbols in the mask `is_kept`."""
        new_code = np.append(np.cumsum(is_kept) - 1, is_kept.sum()).astype(np.int32)
        codes, is_event_kept = new_code[self.codes[np.append(is_kept, True)[self.codes]]], is_kept[self.events]
        timestamps = None if self.timestamps is None else self.timestamps[is_event_kept]
        return Sample(codes, self.alphabet[is_kept], self.frequency[is_kept], timestamps, self.indices[is_event_kept])

    def truncate(self, event_count: int) -> Sample:
        """Return the first `event_count` events, plus later ones of each symbol up to `_MIN_OCCURRENCES_PER_SYMBOL`."""
        is_kept = np.arange(self.event_count) < event_count
        is_kept[_find_first_occurrences(self.events, np.full(self.symbol_count, _MIN_OCCURRENCES_PER_SYMBOL))] = True
        return self.select_events(is_kept)

    def select_events(self, is_kept: NDArray[np.bool_]) -> Sample:
        """Return the events in the mask `is_kept`, which must include every symbol."""
        is_code_kept = self.codes == self.symbol_count
        is_code_kept[~is_code_kept] = is_kept
        frequency = np.bincount(self.events[is_kept])
        timestamps = None if self.timestamps is None else self.timestamps[is_kept]
        return Sample(self.codes[is_code_kept], self.alphabet, frequency, timestamps, self.indices[is_kept])

    def translate_partition(self, partition: Partition, origin: Sample) -> Partition:
        """Translate a `partition` of the symbols of `origin` to this sample. Symbols that it lacks are singletons."""
        labels = len(partition) + np.arange(self.symbol_count)
        _, old, new = np.intersect1d(origin.alphabet, self.alphabet, assume_unique=True, return_indices=True)
        labels[new] = partition[old]
        return relabel_partition(labels)

    def count_adjacent_pairs(self) -> NDArray[np.float64]:
        """Return the dense `[symbol, next symbol]` counts of consecutive events."""
        size, events = self.symbol_count, self.events.astype(np.int64)
        return np.bincount(events[:-1] * size + events[1:], minlength=size**2).reshape(size, size).astype(np.float64)

    def find_transitions(self, partition: Partition) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """Return the indices into `events` of each pair of consecutive events of one source, grouped by source."""
        sources = partition[self.events]
        order = np.argsort(sources.astype(np.min_scalar_type(len(partition))), kind="stable")
        is_linked = (np.diff(sources[order]) == 0) & (np.diff(self.sequence_ids[order]) == 0)
        return order[:-1][is_linked], order[1:][is_linked]


def draw_sample(events: Events | Scan, frequency: NDArray[np.int64], size: int) -> Sample:
    """Return about `size` events, or all if there are fewer than `2 * size`. Every symbol is among them."""
    stream = Scan.from_events(events)
    is_complete = len(stream) < 2 * size
    indices = np.arange(len(stream)) if is_complete else sample_blocks(len(stream), size, _RANGE_COUNT)
    run, previous = _take_with_previous(stream, indices)
    if not is_complete and len(extra := _find_rare_contexts(stream, frequency, size, run)):
        indices = np.union1d(indices, extra)
        run, previous = _take_with_previous(stream, indices)
    codes, sequence_ids = run.codes, run.event_sequence_ids
    is_event = codes >= 0
    segments, codes = (sequence_ids + np.cumsum(~is_event))[is_event], codes[is_event]
    counts = np.bincount(codes, minlength=len(stream.symbols))
    alphabet, new_code = np.flatnonzero(counts), (np.cumsum(counts > 0) - 1).astype(np.int32)
    boundaries = np.concatenate([[0], np.flatnonzero(np.diff(segments)) + 1, [len(codes)]])
    timestamps = None if run.timestamps is None else run.timestamps[is_event]
    if timestamps is not None and previous.timestamps is not None and (stream.n_sequences > 1 or not is_complete):
        # Each event keeps the gap before it, so no time passes over omitted events or between sequences.
        is_continuation = (previous.event_sequence_ids == sequence_ids)[is_event]
        timestamps = timestamps[0] + np.cumsum((timestamps - previous.timestamps[is_event]) * is_continuation)
    codes = np.insert(new_code[codes], boundaries, len(alphabet))
    return Sample(codes, alphabet, counts[alphabet], timestamps, indices[is_event])


def _take_with_previous(stream: Scan, indices: NDArray[np.int64]) -> tuple[Run, Run]:
    """Fetch the events at the sorted `indices` and the predecessor of each, in one pass. Event 0 precedes itself."""
    follows_gap = np.diff(indices, prepend=-1) > 1
    fetched = stream.take_events(np.insert(indices, np.flatnonzero(follows_gap), indices[follows_gap] - 1))
    requested = np.arange(len(indices)) + follows_gap.cumsum()
    return fetched.take_events(requested), fetched.take_events(np.maximum(requested - 1, 0))


def _find_rare_contexts(stream: Scan, frequency: NDArray[np.int64], size: int, run: Run) -> NDArray[np.int64]:
    """Return the indices around the first occurrences of the symbols of which `run` has too few."""
    is_sparse = count_symbols(run.codes, len(frequency)) < np.minimum(frequency, _MIN_OCCURRENCES_PER_SYMBOL / 2)
    quotas = np.minimum(frequency, _MIN_OCCURRENCES_PER_SYMBOL) * is_sparse
    if not quotas.any():
        return np.empty(0, np.int64)
    parts, remaining = [], quotas.copy()
    runs = stream.map_runs(partial(_find_in_run, quotas))
    for start, (indices, codes) in zip(stream.run_offsets, runs, strict=False):
        parts.append(start + indices[_find_first_occurrences(codes, remaining)])
        if not remaining.any():
            break
    centres = np.concatenate(parts)
    radius = int(np.clip(size // len(centres), 4, _MAX_CONTEXT_WINDOW))
    return np.ravel(np.add.outer(centres, np.arange(-radius, radius + 1)).clip(0, len(stream) - 1))


def _find_in_run(quotas: NDArray[np.int64], run: Run) -> tuple[NDArray[np.int64], NDArray[np.int32]]:
    codes = run.codes
    indices = _find_first_occurrences(codes, quotas.copy())
    return indices, codes[indices]


def _find_first_occurrences(codes: NDArray[np.int32], quotas: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return the indices of the first `quotas[symbol]` occurrences of each symbol, and decrement `quotas`."""
    indices = np.empty(quotas.sum(), np.int64)
    return indices[: _fill_first_occurrences(codes, quotas, indices)]


@jit_kernel
def _fill_first_occurrences(codes: NDArray[np.int32], quotas: NDArray[np.int64], indices: NDArray[np.int64]) -> int:
    count = 0
    for index in range(len(codes)):
        if codes[index] >= 0 and quotas[codes[index]] > 0:
            quotas[codes[index]] -= 1
            indices[count] = index
            count += 1
    return count
