"""Checking of a stream in batches: from the caller, from growing files or from a pipe."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TYPE_CHECKING

import msgspec
import numpy as np
import polars as pl

from unbraid._events import Events, ReadOptions
from unbraid.anomalies.batch import Batch
from unbraid.anomalies.checker import NO_EVENTS, Checker, Timeout
from unbraid.anomalies.incidents import IncidentTracker
from unbraid.anomalies.sessions import MAX_OPEN_SESSIONS
from unbraid.io.follow import Poll, follow_files
from unbraid.io.reader import HasReadOptions, build_read_options

if TYPE_CHECKING:
    from unbraid.anomalies.model import Baseline, Source

type Update = tuple[pl.DataFrame, pl.DataFrame]
"""Rows, and alerts."""

MIN_LATENESS, MAX_LATENESS = 2_000_000, 60_000_000
"""The bounds of the microseconds of log time for which an event waits for earlier ones."""
MAX_WAIT_SECONDS = 0.5
MAX_BUFFERED_COUNT = 100_000
MAX_MERGED_COUNT = 1_000_000
"""The limit in place of MAX_BUFFERED_COUNT while several files are read at different times."""
IDLE_CHECK_SECONDS = 0.5
MIN_BACKLOG_COUNT = 5000


class ReorderBuffer:
    """Puts events that are slightly out of order into time order, as reading a whole file does.

    An event is released once the log is `lateness` ahead of it, after MAX_WAIT_SECONDS of waiting for input, or when
    MAX_BUFFERED_COUNT later ones are buffered.
    """

    def __init__(self, lateness: int) -> None:
        self._lateness, self._wait_seconds = lateness, 0.0
        self._batches: list[Batch] = []
        self._deadlines: list[tuple[float, int]] = []

    def release_events(
        self, arrived: Sequence[Batch], wait_seconds: float = 0.0, horizon: int | None = None
    ) -> Batch | None:
        """Add the batches that have `arrived`, which have timestamps, and return the events that are due.

        `horizon` is the time up to which every file has been read, if some have been read further.
        """
        self._wait_seconds += wait_seconds
        cutoffs = [latest for deadline, latest in self._deadlines if deadline <= self._wait_seconds]
        del self._deadlines[: len(cutoffs)]
        self._batches += arrived
        if arrived:
            cutoffs.append((max(map(_get_last_time, arrived)) if horizon is None else horizon) - self._lateness)
        if arrived and horizon is None:
            latest = max(int(np.max(batch.timestamps)) for batch in arrived)  # type: ignore[arg-type]
            if self._deadlines and self._deadlines[-1][0] == self._wait_seconds + MAX_WAIT_SECONDS:
                latest = max(latest, self._deadlines.pop()[1])
            self._deadlines.append((self._wait_seconds + MAX_WAIT_SECONDS, latest))
        if not cutoffs or not self._batches:
            return None
        merged = Batch.merge_by_time(self._batches)
        assert merged.timestamps is not None
        if len(merged) > (capacity := MAX_BUFFERED_COUNT if horizon is None else MAX_MERGED_COUNT):
            cutoffs.append(int(np.partition(merged.timestamps, -capacity)[-capacity]))
        is_due = merged.timestamps <= max(cutoffs)
        self._batches = [] if is_due.all() else [merged.take_events(np.flatnonzero(~is_due))]
        return merged.take_events(np.flatnonzero(is_due)) if is_due.any() else None

    def flush_events(self) -> Batch | None:
        batches, self._batches = self._batches, []
        return Batch.merge_by_time(batches) if batches else None


class StreamMonitor:
    """Feeds a checker, and optionally an incident tracker, from consecutive batches or polls."""

    def __init__(
        self, baseline: Baseline, timeout: Timeout, *, every: bool, tracks_incidents: bool = False, is_live: bool = True
    ) -> None:
        self._baseline, lateness = baseline, baseline.timing.max_lateness
        self._timeout = baseline.timeout if timeout is None and is_live else timeout
        self._checker = Checker(baseline, timeout=self._timeout, every=every)
        # Waiting delays alerts, so a live stream waits only twice as long as its normal data needed.
        if lateness is None or baseline.unit == "sequence" or not is_live:
            lateness = MAX_LATENESS
        self._buffer = ReorderBuffer(min(max(2 * lateness, MIN_LATENESS), MAX_LATENESS))
        self._tracker = IncidentTracker(baseline, is_live=True) if tracks_incidents else None
        self._last_time: int | None = None
        self._idle_seconds = self._next_idle_check = 0.0

    def check_batches(self, batches: Iterable[Events]) -> Iterator[Update]:
        for events in batches:
            batch = self._checker.create_batch(events)
            is_stream = events.n_sequences == 1 and self._baseline.unit == "event"
            if is_stream and batch.timestamps is None and self._last_time is not None:
                batch = replace(batch, timestamps=np.full(len(batch), self._last_time))
            if len(batch) and batch.timestamps is not None and (events.cases is not None or is_stream):
                self._last_time = int(batch.timestamps.max())
                yield from self._check_batch(self._buffer.release_events([batch]))
            else:
                yield from self._check_batch(self._buffer.flush_events())
                yield from self._check_batch(batch)
        yield from self._finish_stream()

    def follow_source(
        self,
        source: Source,
        on_warning: Callable[[str], None] | None,
        from_end: bool,
        *,
        like: HasReadOptions | ReadOptions | None = None,
        format: str | None = None,
        template: str | Sequence[str] | None = None,
        encoding: str | None = None,
        **columns: str | Sequence[str] | None,
    ) -> Iterator[Update]:
        on_warning = on_warning or (lambda _: None)
        options = build_read_options(like or self._baseline, format, template=template, **columns)
        if not options.format and not options.case and self._baseline.unit == "sequence":
            options = msgspec.structs.replace(options, sequence_a_line=True)
        has_several_files = (isinstance(source, list | tuple) and len(source) > 1) or "*" in str(source)
        polls = follow_files(
            source, options, format=format, encoding=encoding, from_end=from_end, on_warning=on_warning
        )
        for poll in _prefetch_polls(polls):
            had_evicted = self._checker.sessions.evicted_count > 0
            yield from self._check_poll(poll, has_several_files)
            if self._checker.sessions.evicted_count and not had_evicted:
                on_warning(
                    f"More than {MAX_OPEN_SESSIONS:,} sessions are open, so the idlest are closed. Lower timeout."
                )
        yield from self._finish_stream()

    def _check_poll(self, poll: Poll, has_several_files: bool) -> Iterator[Update]:
        timed, is_by_sequence, arrival_time = [], self._baseline.unit == "sequence", time.time_ns() // 1000
        for name, events in poll.batches:
            batch = self._checker.create_batch(events, name if has_several_files else None)
            is_complete = bool(events.reading and events.reading.sequence_a_line)
            if is_by_sequence and batch.cases is None and not is_complete:
                batch = replace(batch, cases=[0])  # As in a whole file, all events are one sequence.
            if self._baseline.timing.sorts and (batch.timestamps is not None or self._last_time is not None):
                timestamps = np.full(len(batch), self._last_time) if batch.timestamps is None else batch.timestamps
                self._last_time = int(timestamps[batch.locations.argmax()])
                timed.append(replace(batch, timestamps=timestamps))
                continue
            is_timed_by_arrival = is_by_sequence and self._timeout is not None
            batch = replace(batch, timestamps=np.full(len(batch), arrival_time) if is_timed_by_arrival else None)
            yield from self._check_batch(batch, is_last=is_complete)
        backlog = [_get_last_time(batch) for batch in timed if has_several_files and len(batch) >= MIN_BACKLOG_COUNT]
        yield from self._check_batch(self._buffer.release_events(timed, poll.wait_seconds, min(backlog, default=None)))
        self._idle_seconds = 0.0 if poll.batches else self._idle_seconds + poll.wait_seconds
        if poll.batches:
            self._next_idle_check = MAX_WAIT_SECONDS + IDLE_CHECK_SECONDS
        if self._last_time is None and len(self._checker.sessions) and self._timeout is not None and not poll.batches:
            yield from self._check_batch(self._checker.create_batch(NO_EVENTS), now=arrival_time)
        elif self._tracker and self._checker.end_time is not None and self._idle_seconds >= self._next_idle_check:
            self._next_idle_check = self._idle_seconds + IDLE_CHECK_SECONDS
            now = self._checker.end_time + round(self._idle_seconds * 1e6)
            yield from self._check_batch(self._checker.create_batch(NO_EVENTS), now=now)

    def _check_batch(self, batch: Batch | None, *, is_last: bool = False, now: int | None = None) -> Iterator[Update]:
        if batch is None:
            return
        scored, alerts = self._checker.score_batch(batch, is_last=is_last, now=now), pl.DataFrame()
        needs_rows = self._tracker is None or self._baseline.unit == "sequence"
        rows = self._checker.build_rows(scored) if needs_rows else pl.DataFrame()
        if self._tracker is not None:
            now = scored.batch.end_time
            opened = self._tracker.add_findings(self._checker.list_findings(scored, rows), scored.batch)
            closed = self._tracker.close_incidents(now or 0)
            if opened or closed:
                alerts = self._tracker.build_alerts(opened, closed, now, self._checker.file_names)
        yield self._checker.decode_locations(rows) if needs_rows else rows, alerts

    def _finish_stream(self) -> Iterator[Update]:
        yield from self._check_batch(self._buffer.flush_events())
        yield from self._check_batch(self._checker.create_batch(NO_EVENTS), is_last=True)
        if self._tracker is not None:
            closed = self._tracker.close_incidents()
            yield (
                pl.DataFrame(),
                self._tracker.build_alerts([], closed, self._checker.end_time, self._checker.file_names),
            )


def _get_last_time(batch: Batch) -> int:
    """The timestamp of the last line, which unlike the maximum is not stuck at one wrong date."""
    assert batch.timestamps is not None
    return int(batch.timestamps[batch.locations.argmax()])


def _prefetch_polls(polls: Iterator[Poll]) -> Iterator[Poll]:
    """While there is a backlog, parse the next poll on a thread as the caller checks this one."""
    with ThreadPoolExecutor(1) as executor:
        poll = next(polls, None)
        while poll is not None:
            has_backlog = sum(len(events) for _, events in poll.batches) >= MIN_BACKLOG_COUNT
            prefetched = executor.submit(next, polls, None) if has_backlog else None
            yield poll
            poll = next(polls, None) if prefetched is None else prefetched.result()


def check_batches(
    baseline: Baseline, batches: Iterable[Events], timeout: Timeout, every: bool
) -> Iterator[pl.DataFrame]:
    monitor = StreamMonitor(baseline, timeout, every=every, is_live=False)
    return (rows for rows, _ in monitor.check_batches(batches) if len(rows))
