"""Tracking of sessions across batches: which are open, which have timed out, and which an end of the input cuts."""

from dataclasses import replace
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from unbraid._arrays import Int64Array
from unbraid._events import BREAK, UNSEEN
from unbraid.anomalies.batch import Batch, SessionBatch, map_codes, restore_values
from unbraid.io.timestamps import NO_TIME

MAX_OPEN_SESSIONS = 200_000
"""Above this count, the sessions that have been idle longest are closed."""

CENSORING_MARGIN = 2
"""A session is censored within this multiple of a symbol's longest normal gap from an end of the input."""

MIN_SPAN_PER_GAP = 5
"""A gap that fits fewer times into the normal data is truncated by the length of that data, so its bound is unknown."""
UNBOUNDED_GAP = 2**58

type Microseconds = Annotated[int, msgspec.Meta(ge=-1, le=2**60)]


_INITIAL: dict[str, Any] = {
    "event_counts": 0,
    "last_codes": np.int32(BREAK),
    "last_locations": 0,
    "last_timestamps": NO_TIME,
    "is_left_censored": False,
}
"""The summary of a new session, by the name of its field in `SessionBatch`."""


class Timing(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """Statistics of the timestamps of the normal data."""

    sorts: bool = True
    """False if the timestamps came from clocks that disagree, so that line order is event order."""
    longest_gap: float | None = None
    """The longest gap within a session, in seconds."""
    gaps_before: tuple[Microseconds, ...] = ()
    """For each symbol, the longest gap before it within a session, or -1 if it only ever starts one."""
    gaps_after: tuple[Microseconds, ...] = ()
    mean_gap: Microseconds = 0
    """The mean time between consecutive events."""
    max_lateness: Microseconds | None = None
    """The furthest that a line was written behind an earlier line's timestamp."""


class _Grouping(NamedTuple):
    indices: Int64Array
    offsets: Int64Array
    cases: NDArray[np.object_]


class OpenSessions:
    """Assigns the events of consecutive batches to sessions, and keeps a fixed-size summary of each open session."""

    def __init__(self, timing: Timing, timeout: int | None, max_open_count: int = MAX_OPEN_SESSIONS) -> None:
        self._timing, self._timeout, self._max_open_count = timing, timeout, max_open_count
        self._summaries: dict[str, NDArray[Any]] = {"cases": np.empty(0, object)}
        self._sequence_count = 0
        self.evicted_count = 0
        self.input_end: int | None = None
        """The last timestamp of the input, if it is known before the last batch."""

    def __len__(self) -> int:
        return len(self._summaries["cases"])

    def assign_events(self, batch: Batch, *, is_last: bool) -> Batch:
        """Return `batch` with its `sessions`. The open sessions without an event in it come first."""
        grouping = self._group_by_sequence(batch) if batch.session_labels is None else _group_by_label(batch)
        indices, offsets, cases = self._split_at_timeouts(grouping, batch)
        previous = self._match_open_sessions(_Grouping(indices, offsets, cases), batch)
        idle = np.delete(np.arange(len(self)), previous[previous >= 0])
        previous, cases = np.append(idle, previous), np.append(self._summaries["cases"][idle], cases)
        offsets = np.append(np.zeros(len(idle), np.int64), offsets)

        summaries = {name: restore_values(previous, self._summaries.get(name), each) for name, each in _INITIAL.items()}
        summaries["cases"] = cases
        summaries["event_counts"] += np.diff(offsets)
        active = np.flatnonzero(np.diff(offsets))
        firsts, lasts = indices[offsets[active]], indices[offsets[active + 1] - 1]
        summaries["last_codes"][active] = batch.codes[lasts]
        summaries["last_locations"][active] = batch.locations[lasts]
        if batch.timestamps is not None and batch.start_time is not None:
            summaries["last_timestamps"][active] = batch.timestamps[lasts]
            distances = batch.timestamps[firsts] - batch.start_time
            is_cut = _is_within_gap(self._timing.gaps_before, batch.codes[firsts], distances)
            summaries["is_left_censored"][active] |= is_cut & (previous[active] < 0)

        is_final, is_right_censored = np.full(len(cases), is_last), np.zeros(len(cases), bool)
        if batch.is_case_final is not None:
            is_final[active] |= batch.is_case_final[lasts]
        is_closed = is_final if is_last else is_final | ~self._find_open_sessions(summaries, batch)
        if is_final.any() and (end_time := self.input_end or batch.end_time) is not None:
            distances = end_time - np.maximum(summaries["last_timestamps"], -(2**61))
            is_right_censored = is_final & _is_within_gap(self._timing.gaps_after, summaries["last_codes"], distances)
            is_right_censored &= self._timeout is None or distances <= self._timeout
        self._summaries = {name: values[~is_closed] for name, values in summaries.items()}
        sessions = SessionBatch(
            indices=indices,
            offsets=offsets,
            codes=batch.codes[indices],
            previous=previous,
            is_closed=is_closed,
            is_right_censored=is_right_censored,
            **summaries,
        )
        return replace(batch, sessions=sessions)

    def _group_by_sequence(self, batch: Batch) -> _Grouping:
        """An event without a case belongs to no session, unless its symbol is new: then it is one, with case None."""
        count, indices = len(batch.offsets) - 1, np.arange(len(batch))
        first = max(self._sequence_count - (batch.inputs[0].continues if batch.inputs else 0), 0)
        self._sequence_count = first + count
        cases = np.fromiter(batch.cases or range(first, first + count), object, count)
        if not batch.cases or "" not in batch.cases:
            return _Grouping(indices, batch.offsets, cases)
        unnamed = batch.cases.index("")
        start, stop = batch.offsets[unnamed : unnamed + 2]
        new = start + np.flatnonzero(batch.codes[start:stop] == UNSEEN)
        sizes = np.concatenate([[0], np.delete(np.diff(batch.offsets), unnamed), np.ones(len(new), np.int64)])
        cases = np.append(np.delete(cases, unnamed), np.full(len(new), None))
        return _Grouping(np.concatenate([indices[:start], indices[stop:], new]), sizes.cumsum(), cases)

    def _split_at_timeouts(self, grouping: _Grouping, batch: Batch) -> _Grouping:
        indices, offsets, cases = grouping
        if self._timeout is None or batch.timestamps is None:
            return grouping
        splits = np.flatnonzero(np.diff(batch.timestamps[indices]) > self._timeout) + 1
        splits = splits[~np.isin(splits, offsets)]
        after = np.searchsorted(offsets, splits)
        return _Grouping(indices, np.insert(offsets, after, splits), np.insert(cases, after, cases[after - 1]))

    def _match_open_sessions(self, grouping: _Grouping, batch: Batch) -> Int64Array:
        if not len(self):
            return np.full(len(grouping.cases), -1)
        index_of = dict(zip(self._summaries["cases"].tolist(), range(len(self)), strict=True))
        previous = np.array([index_of.pop(case, -1) for case in grouping.cases.tolist()], np.int64)
        if self._timeout is not None and batch.timestamps is not None:
            matched = np.flatnonzero(previous >= 0)
            deadlines = self._summaries["last_timestamps"][previous[matched]] + self._timeout
            previous[matched[batch.timestamps[grouping.indices[grouping.offsets[matched]]] > deadlines]] = -1
        return previous

    def _find_open_sessions(self, summaries: dict[str, NDArray[Any]], batch: Batch) -> NDArray[np.bool_]:
        is_open: NDArray[np.bool_] = np.not_equal(summaries["cases"], np.array(None))
        if batch.cases is None and batch.session_labels is None and len(batch.offsets) > 1:
            is_open[:-1] = False  # Of sequences without names, only the last can continue.
        if self._timeout is not None and batch.end_time is not None:
            is_open &= summaries["last_timestamps"] >= batch.end_time - self._timeout
        evicted = np.flatnonzero(is_open)[: -self._max_open_count]
        is_open[evicted] = False
        self.evicted_count += len(evicted)
        return is_open


def _group_by_label(batch: Batch) -> _Grouping:
    assert batch.session_labels is not None
    indices = batch.time_order[batch.session_labels[batch.time_order] >= 0]
    indices = indices[np.argsort(batch.session_labels[indices], kind="stable")]
    labels = batch.session_labels[indices]
    starts = np.flatnonzero(np.diff(labels, prepend=-1))
    return _Grouping(indices, np.append(starts, len(indices)), labels[starts].astype(object))


def _is_within_gap(gaps: tuple[int, ...], codes: NDArray[np.int32], distances: Int64Array) -> NDArray[np.bool_]:
    return distances <= CENSORING_MARGIN * map_codes(gaps, codes)


def measure_timing(batch: Batch, symbol_count: int) -> Timing:
    """Measure the gaps of a whole training `batch`, whose sessions are assigned."""
    if batch.timestamps is None:
        return Timing(sorts=batch.inputs[0].unordered_timestamps is None)
    in_file_order = batch.timestamps[np.argsort(batch.locations, kind="stable")]
    timing = Timing(
        mean_gap=int(np.ptp(batch.timestamps)) // len(batch),
        max_lateness=int((np.maximum.accumulate(in_file_order) - in_file_order).max()),
    )
    if (sessions := batch.sessions) is None:
        return timing
    pairs = np.flatnonzero(np.diff(sessions.session_indices) == 0)
    gaps = np.diff(batch.timestamps[sessions.indices])[pairs]
    before, after = np.full((2, symbol_count + 1), -1)
    # A step that is usually instant still takes a tick of the clock, or waits for the scheduler, now and then.
    padded = np.maximum(gaps, min(int(gaps.max(initial=0)), 1_000_000))
    np.maximum.at(before, sessions.codes[pairs + 1].clip(-1), padded)
    np.maximum.at(after, sessions.codes[pairs].clip(-1), padded)
    for longest in before, after:
        longest[longest * MIN_SPAN_PER_GAP > np.ptp(batch.timestamps)] = UNBOUNDED_GAP
    return msgspec.structs.replace(
        timing,
        longest_gap=float(gaps.max(initial=0)) / 1e6,
        gaps_before=tuple(before[:-1].tolist()),
        gaps_after=tuple(after[:-1].tolist()),
    )


def restrict_censoring(batch: Batch, timing: Timing) -> Batch:
    """Keep a training session censored only if its first or last symbol is never one far from the ends of the input.

    Otherwise a table of complete cases that last as long as the table would lose all its starts and ends.
    """
    sessions = batch.sessions
    if sessions is None or batch.timestamps is None or batch.start_time is None or batch.end_time is None:
        return batch
    timestamps, codes = batch.timestamps[sessions.indices], sessions.codes

    def find_censored(gaps: tuple[int, ...], distances: Int64Array, edges: Int64Array) -> NDArray[np.bool_]:
        is_near, size = _is_within_gap(gaps, codes, distances), len(gaps) + 1
        is_mostly_far = 2 * np.bincount(codes + 1, is_near, size) <= np.bincount(codes + 1, minlength=size)
        is_mostly_far[codes[edges[~is_near[edges]]] + 1] = False
        return np.asarray(is_near[edges] & is_mostly_far[codes[edges] + 1])

    if not len(codes) or not np.diff(sessions.offsets).all():
        return batch
    left = find_censored(timing.gaps_before, timestamps - batch.start_time, sessions.offsets[:-1])
    right = find_censored(timing.gaps_after, batch.end_time - timestamps, sessions.offsets[1:] - 1)
    return replace(batch, sessions=replace(sessions, is_left_censored=left, is_right_censored=right))
