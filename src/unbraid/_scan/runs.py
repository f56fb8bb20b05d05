"""Sorted runs of events, and the external sort that puts them in stream order."""

from bisect import bisect_right
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from unbraid._arrays import Int64Array
from unbraid._events import Events, Symbol
from unbraid._progress import log_progress
from unbraid._scan.executors import Deferred, Executor

type SortKey = tuple[int, int, int]
"""The sequence id, the timestamp and the input row of an event. In a newest-first file the row is negated."""

SPLITTERS_PER_RUN = 64


@dataclass(frozen=True, eq=False)
class Run:
    """Events in stream order, which is the order of their sort keys."""

    local_codes: NDArray[Any]
    """Indices into `code_table`, or codes if there is none."""
    code_table: NDArray[np.int32] | None
    offsets: Int64Array
    sequence_ids: Int64Array
    """The index in the whole stream of each sequence that has events here."""
    timestamps: Int64Array | None
    first_row: int
    row_offsets: Int64Array | None
    """Each event's input row minus `first_row`, or None if the rows are consecutive."""

    @classmethod
    def from_events(cls, events: Events) -> Self:
        return cls(events.codes, None, events.offsets, np.arange(events.n_sequences), events.timestamps, 0, events.rows)

    @classmethod
    def from_keys(
        cls, codes: NDArray[Any], sequence_ids: Int64Array, timestamps: Int64Array | None, rows: Int64Array
    ) -> Self:
        """Create a run from one value per event in each array."""
        starts = np.flatnonzero(np.diff(sequence_ids, prepend=-1))
        return cls(codes, None, np.append(starts, len(codes)), sequence_ids[starts], timestamps, 0, rows)

    def __len__(self) -> int:
        return len(self.local_codes)

    def __sizeof__(self) -> int:
        """Dask uses this to estimate the cost of a transfer, and to decide when to spill to disk."""
        arrays = self.local_codes, self.offsets, self.sequence_ids, self.timestamps, self.row_offsets
        return sum(array.nbytes for array in arrays if array is not None)

    @property
    def codes(self) -> NDArray[np.int32]:
        if self.code_table is None:
            return self.local_codes.astype(np.int32, copy=False)
        codes: NDArray[np.int32] = self.code_table[self.local_codes]
        return codes

    @property
    def rows(self) -> Int64Array:
        return self.first_row + (np.arange(len(self)) if self.row_offsets is None else self.row_offsets)

    @property
    def event_sequence_ids(self) -> Int64Array:
        return np.repeat(self.sequence_ids, np.diff(self.offsets))

    def to_events(self, symbols: list[Symbol]) -> Events:
        """Return the run as if it were the whole input, in this order."""
        return Events(self.codes, symbols, self.offsets, self.timestamps)

    def translate_codes(self, table: NDArray[np.int32]) -> Self:
        return replace(self, code_table=table if self.code_table is None else table[self.code_table])

    def slice_events(self, start: int, stop: int) -> Run:
        """Return the events `[start, stop)` without copying them."""
        start, stop = max(start, 0), min(stop, len(self))
        first, last = np.searchsorted(self.offsets, start, side="right") - 1, np.searchsorted(self.offsets, stop)
        return Run(
            self.local_codes[start:stop],
            self.code_table,
            self.offsets[first : max(first, last) + 1].clip(start, stop) - start,
            self.sequence_ids[first:last],
            None if self.timestamps is None else self.timestamps[start:stop],
            self.first_row + start * (self.row_offsets is None),
            None if self.row_offsets is None else self.row_offsets[start:stop],
        )

    def take_events(self, indices: Int64Array) -> Run:
        """Copy the events at `indices`, in that order."""
        sequence_ids = self.sequence_ids[np.searchsorted(self.offsets, indices, side="right") - 1]
        rows = self.first_row + (indices if self.row_offsets is None else self.row_offsets[indices])
        timestamps = None if self.timestamps is None else self.timestamps[indices]
        run = Run.from_keys(self.local_codes[indices], sequence_ids, timestamps, rows)
        return replace(run, code_table=self.code_table)

    def get_sort_keys(self, indices: Int64Array, row_sign: int) -> list[SortKey]:
        run = self.take_events(indices)
        timestamps = np.zeros_like(indices) if run.timestamps is None else run.timestamps
        rows = row_sign * run.rows
        return list(zip(run.event_sequence_ids.tolist(), timestamps.tolist(), rows.tolist(), strict=True))

    def search_key(self, key: SortKey, row_sign: int) -> int:
        """Return the number of events with a key below `key`."""
        sequence_id, timestamp, row = key
        start, stop = self.offsets[np.searchsorted(self.sequence_ids, [sequence_id, sequence_id + 1])].tolist()
        if self.timestamps is not None:
            start, stop = (start + np.searchsorted(self.timestamps[start:stop], [timestamp, timestamp + 1])).tolist()
        if self.row_offsets is None:
            return int(np.clip(row - self.first_row, start, stop))
        return int(start + np.searchsorted(row_sign * self.row_offsets[start:stop], row - row_sign * self.first_row))


class RunExtent(NamedTuple):
    """What the client knows of a run."""

    size: int
    first_sequence: int
    last_sequence: int
    first_sequence_size: int

    @classmethod
    def from_run(cls, run: Run) -> Self:
        if not len(run):
            return cls(0, 0, 0, 0)
        first, last = np.searchsorted(run.offsets, [0, len(run) - 1], side="right") - 1
        return cls(len(run), int(run.sequence_ids[first]), int(run.sequence_ids[last]), int(run.offsets[first + 1]))


def concatenate_runs(*runs: Run) -> Run:
    """Concatenate `runs` without sorting."""
    if len(runs) == 1:
        return runs[0]
    timestamps = [run.timestamps for run in runs if run.timestamps is not None]
    return Run.from_keys(
        np.concatenate([run.codes for run in runs]),
        np.concatenate([run.event_sequence_ids for run in runs]),
        np.concatenate(timestamps) if timestamps else None,
        np.concatenate([run.rows for run in runs]),
    )


def sort_run(run: Run) -> Run:
    """Sort by sequence id and timestamp. The sort is stable."""
    sequence_ids, timestamps = run.event_sequence_ids, run.timestamps
    if timestamps is None:
        order = np.lexsort((sequence_ids,))
    else:
        order = np.lexsort((timestamps,) if len(run.sequence_ids) < 2 else (timestamps, sequence_ids))
        timestamps = timestamps[order]
    result = Run.from_keys(run.local_codes[order], sequence_ids[order], timestamps, run.rows[order])
    return replace(result, code_table=run.code_table)


def sort_runs(
    executor: Executor, runs: list[Deferred], *, is_reversed: bool = False
) -> tuple[list[Deferred], list[RunExtent]]:
    """Sample sort: slice sorted `runs` of consecutive rows at common splitters, and merge the slices of each bucket."""
    row_sign = -1 if is_reversed else 1
    runs = runs[::row_sign]
    ranges = list(executor.map_results(partial(_get_key_range, row_sign), runs))
    if all(previous[-1] < following[0] for (previous, _), (following, _) in pairwise(ranges)):
        return runs, [extent for _, extent in ranges]
    log_progress("sorting the events")
    samples = list(executor.map_results(partial(_sample_keys, row_sign), runs))
    splitters = sorted({key for keys in samples for key in keys[:-1]})[SPLITTERS_PER_RUN::SPLITTERS_PER_RUN]
    bounds: list[SortKey | None] = [None, *splitters, None]
    buckets: list[list[Deferred]] = [[] for _ in bounds[1:]]
    for run, keys in zip(runs, samples, strict=True):
        for index in range(bisect_right(splitters, keys[0]), bisect_right(splitters, keys[-1]) + 1):
            copy_range = partial(_copy_key_range, row_sign, bounds[index], bounds[index + 1])
            buckets[index].append(executor.slice_result(copy_range, run))
    merged = executor.persist_results(executor.delay_call(_merge_runs, *slices) for slices in buckets if slices)
    return drop_empty_runs(executor, merged)


def drop_empty_runs(executor: Executor, runs: list[Deferred]) -> tuple[list[Deferred], list[RunExtent]]:
    """Return the runs that have events, and their extents."""
    extents = list(executor.map_results(RunExtent.from_run, runs))
    return [run for run, each in zip(runs, extents, strict=True) if each.size], [each for each in extents if each.size]


def _get_key_range(row_sign: int, run: Run) -> tuple[list[SortKey], RunExtent]:
    return run.get_sort_keys(np.array([0, len(run) - 1]), row_sign), RunExtent.from_run(run)


def _sample_keys(row_sign: int, run: Run) -> list[SortKey]:
    """Return the first key, evenly spaced keys and the last. A random phase decorrelates similar runs."""
    phase = np.random.default_rng(int(run.first_row + (0 if run.row_offsets is None else run.row_offsets[0]))).random()
    indices = (np.arange(SPLITTERS_PER_RUN) + phase) * len(run) / SPLITTERS_PER_RUN
    return run.get_sort_keys(np.concatenate([[0], indices, [len(run) - 1]]).astype(np.int64), row_sign)


def _copy_key_range(row_sign: int, start: SortKey | None, stop: SortKey | None, run: Run) -> Run:
    """Copy the events in `[start, stop)`, so that the rest of `run` can be freed."""
    first = run.search_key(start, row_sign) if start else 0
    return run.take_events(np.arange(first, run.search_key(stop, row_sign) if stop else len(run)))


def _merge_runs(*runs: Run) -> Run:
    return sort_run(concatenate_runs(*runs))
