"""The `Baseline` model."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from os import PathLike
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from unbraid._arrays import Float64Array
from unbraid._chain import Chain
from unbraid._events import Events, Symbol
from unbraid._model import Model, Provenance
from unbraid._scan import as_events_or_scan
from unbraid._sessions.keys import SessionKey
from unbraid.anomalies import checking, streaming
from unbraid.anomalies.batch import LINE_BITS
from unbraid.anomalies.calibration import Calibration
from unbraid.anomalies.checker import Checker, ScoredBatch, Timeout
from unbraid.anomalies.detectors.base import Detector
from unbraid.anomalies.detectors.transition import NewMessageDetector, SessionTransitionDetector, TransitionDetector
from unbraid.anomalies.sessions import Timing
from unbraid.errors import InputError
from unbraid.mixtures import Mixture

if TYPE_CHECKING:
    from unbraid._scan import Scan
    from unbraid.io import Data

type Source = str | PathLike[str] | Sequence[str | PathLike[str]]

TIMEOUT_GAP_MULTIPLIER = 3
MIN_TIMEOUT_SECONDS = 60.0
MAX_ACCEPT_ROUNDS = 1000


class Baseline(Model):
    """Detectors of normal behaviour, and the thresholds at which they raise an alarm. Created by `unbraid.baseline`."""

    model: Chain | Mixture
    """The chain of the sequences, or the sources of the stream. It serves `surprise`, `predict` and `sample`."""
    detectors: tuple[Detector, ...]
    calibration: Calibration
    timing: Timing
    session_keys: tuple[SessionKey, ...]
    """The identifiers by which the events of a stream are grouped into sessions."""

    def __init__(
        self,
        model: Chain | Mixture,
        detectors: Sequence[Detector],
        calibration: Calibration,
        timing: Timing,
        session_keys: Sequence[SessionKey] = (),
        *,
        origin: Provenance,
    ) -> None:
        self._set_attributes(model=model, detectors=tuple(detectors), calibration=calibration, timing=timing)
        self._set_attributes(session_keys=tuple(session_keys), origin=origin)

    @property
    def symbols(self) -> list[Symbol]:
        return self.model.symbols

    @property
    def unit(self) -> str:
        """What gets a row of `check`: each `sequence` or each `event`."""
        has_sessions = any(isinstance(each, SessionTransitionDetector) for each in self.detectors)
        return "sequence" if isinstance(self.model, Chain) and has_sessions else "event"

    @property
    def threshold(self) -> float:
        """A score above this is anomalous."""
        return self.calibration.order_bits

    @property
    def false_alarms(self) -> float:
        """The requested false-alarm rate."""
        return self.calibration.asked

    @property
    def supported_false_alarms(self) -> float:
        """The highest rate to expect: the requested one, unless the normal data was too small or too varied."""
        return self.calibration.supported

    @property
    def notes(self) -> list[str]:
        """Warnings about the false-alarm rate."""
        return self.calibration.list_warnings(self.unit)

    @property
    def timeout(self) -> float | None:
        """The default seconds without an event after which `follow` closes a session."""
        gap = self.timing.longest_gap
        return None if gap is None else max(TIMEOUT_GAP_MULTIPLIER * gap, MIN_TIMEOUT_SECONDS)

    def find_incidents(self, data: Data | Scan, *, timeout: Timeout = None) -> pl.DataFrame:
        """Group the findings of all detectors into incidents.

        Parameters
        ----------
        data
            The data to check. A path is read as the normal data was, in batches if it is large.
        timeout
            A longer gap, in seconds, ends a session.

        Returns
        -------
        polars.DataFrame
            A row for each incident, most severe first: `start`, `end`, `kinds`, `reason`, `score`, `event_count`,
            `lines`, the `text` and `line` most to blame, the `related` reasons, and `file` if there are several.
        """
        return self.findings(data, timeout=timeout).incidents

    def check(self, data: Data, *, timeout: Timeout = None) -> pl.DataFrame:
        """Score each sequence, or each event if the baseline was learned from one stream.

        Parameters
        ----------
        data
            The data to check.
        timeout
            A longer gap, in seconds, ends a session.

        Returns
        -------
        polars.DataFrame
            `case` and `events` (for sequences) or `source` (for events), then `score`, `anomalous`, `kind`, `reason`,
            and the `line`, `time` and `event` most to blame. In data that is no file, `line` counts events from 1.
        """
        checker = Checker(self, timeout=timeout)
        return checker.decode_locations(checker.build_rows(checker.score_events(self._read_events(data))))

    def findings(self, data: Data | Scan, *, timeout: Timeout = None, every: bool = False) -> checking.CheckResult:
        """Run `check` and `find_incidents` in one pass, in batches if `data` is large.

        Parameters
        ----------
        data
            The data to check.
        timeout
            A longer gap, in seconds, ends a session.
        every
            Keep the rows that are not anomalous.

        Returns
        -------
        CheckResult
            The `rows`, how many units were `checked`, and the `incidents`.
        """
        events = as_events_or_scan(data, like=self.reading)
        if isinstance(events, Events):
            return checking.check_events(self, self._read_events(events), timeout, every)
        return checking.check_scan(self, events, timeout, every)

    def label(self, data: Data, *, timeout: Timeout = None) -> pl.DataFrame:
        """Return `score`, `anomalous` and `reason` for each event of `data`, in input order.

        They are those of the event, or of its sequence. `timeout` is as in `check`.
        """
        return checking.label_events(self, timeout, self._read_events(data))

    def check_batches(
        self, batches: Iterable[Data], *, timeout: Timeout = None, every: bool = True
    ) -> Iterator[pl.DataFrame]:
        """Run `check` with `timeout` on consecutive `batches`, in bounded memory. Without `every`, yield findings."""
        return streaming.check_batches(self, map(self._read_events, batches), timeout, every)

    def follow(
        self,
        source: Source,
        *,
        timeout: Timeout = None,
        every: bool = False,
        note: Callable[[str], None] | None = None,
        from_end: bool = False,
        **reading: Any,
    ) -> Iterator[pl.DataFrame]:
        """Check growing files, or a pipe until it closes, and yield rows of `check` as lines arrive.

        Parameters
        ----------
        source
            A path, several paths, or `-` for standard input.
        timeout
            The seconds of log time after which an idle session is closed. By default, `.timeout`.
        every
            Yield every final row. By default each finding is yielded once, as soon as it is certain.
        note
            Called with a warning on rotation, on an unreadable line, and when sessions are evicted.
        from_end
            Skip the lines that the files already have.
        reading
            Arguments of `unbraid.read`, if the lines are not to be read as the normal data was.
        """
        monitor = streaming.StreamMonitor(self, timeout, every=every)
        return (rows for rows, _ in monitor.follow_source(source, note, from_end, **reading) if len(rows))

    def follow_incidents(
        self,
        source: Source,
        *,
        timeout: Timeout = None,
        note: Callable[[str], None] | None = None,
        from_end: bool = False,
        **reading: Any,
    ) -> Iterator[pl.DataFrame]:
        """Follow `source` as `follow` does, and yield one alert when an incident opens and one when it closes.

        An alert has the columns of `find_incidents`, the `incident` number, its `status` (`open` or `closed`), and the
        log time at which it was `alerted`. While no line arrives, log time advances with the wall clock.
        """
        monitor = streaming.StreamMonitor(self, timeout, every=False, tracks_incidents=True)
        return (alerts for _, alerts in monitor.follow_source(source, note, from_end, **reading) if len(alerts))

    def accept(self, data: Data, *, lines: Iterable[int] | None = None, timeout: Timeout = None) -> Baseline:
        """Return a baseline for which the findings in `data` are normal: all of them, or those reported on `lines`.

        Only the causes of those findings change, so no other finding appears. `timeout` is as in `check`.
        """
        return _accept_findings(self, self._read_events(data), lines, timeout)

    def scores(self, data: Data) -> Float64Array:
        """Return the score of the transition to each event of `data`, in input order, to compare with `threshold`."""
        events = self._read_events(data)
        values = np.zeros(len(events))
        for index, scores in Checker(self).score_events(events).scores:
            if scores.indices is not None and isinstance(
                self.detectors[index], NewMessageDetector | TransitionDetector
            ):
                values[scores.indices] = np.maximum(values[scores.indices], scores.values + self.score_shifts[index])
        return events.to_input_order(values)

    def with_detectors(self, detectors: Iterable[Detector]) -> Baseline:
        return Baseline(self.model, [*detectors], self.calibration, self.timing, self.session_keys, origin=self.origin)

    @cached_property
    def known_symbols(self) -> list[Symbol]:
        """The symbols of the normal data, followed by the accepted ones."""
        accepted = (each.symbols for each in self.detectors if isinstance(each, NewMessageDetector))
        return [*self.symbols, *next(accepted, ())]

    @cached_property
    def source_of(self) -> list[int]:
        return get_sources(self.model)

    @cached_property
    def detector_thresholds(self) -> list[float]:
        return [self.calibration.thresholds.get(each.name, each.min_threshold) for each in self.detectors]

    @cached_property
    def score_shifts(self) -> list[float]:
        """What to add to each detector's scores so that `threshold` serves all.

        A new symbol exceeds every bound, unless a detector measures how severe it is.
        """
        shifts = [self.threshold - threshold for threshold in self.detector_thresholds]
        if any(each.measures_severity for each in self.detectors):
            return shifts
        bounds = [each.max_score + shift for each, shift in zip(self.detectors, shifts, strict=True) if each.max_score]
        new_shift = max([self.threshold, *bounds]) - NewMessageDetector.min_threshold
        pairs = zip(self.detectors, shifts, strict=True)
        return [new_shift if isinstance(each, NewMessageDetector) else shift for each, shift in pairs]

    def predict_codes(self, codes: NDArray[np.int32]) -> Float64Array:
        return self.model.predict_codes(codes)

    def sample_codes(self, n: int, rng: np.random.Generator) -> NDArray[np.int32]:
        return self.model.sample_codes(n, rng)

    def _compute_surprisal(self, events: Events) -> Float64Array:
        return self.model._compute_surprisal(events)

    def _read_events(self, data: Data) -> Events:
        events, case = super()._read_events(data), self.reading and self.reading.case
        if case and events.files is not None and events.cases is None and events.n_sequences == 1:
            raise InputError(
                f"the baseline groups events by case={case!r}, but these events were read as one sequence. "
                "Pass the path itself, or read it with like=baseline."
            )
        return events

    def _describe(self) -> str:
        rate = f"false alarms up to {self.supported_false_alarms:.2g} for each {self.unit}"
        if self.notes:
            rate += f", since the data does not support {self.false_alarms:.2g}"
        return f"{len(self.symbols):,} symbols, from {self.calibration.size:,} {self.unit}s, {rate}"


def _accept_findings(baseline: Baseline, events: Events, lines: Iterable[int] | None, timeout: Timeout) -> Baseline:
    """Accept in rounds, because a detector may report only the worst cause of a session."""
    checker = Checker(baseline, timeout=timeout)
    scored = checker.score_events(events)
    is_selected, is_session_selected = _select_findings(checker, scored, lines)
    for _ in range(MAX_ACCEPT_ROUNDS):
        detectors = list(baseline.detectors)
        for index, scores in scored.scores:
            excesses = scores.values - baseline.detector_thresholds[index]
            is_accepted = excesses > 0
            if scores.indices is not None:
                is_blamed = is_selected[scores.indices] & is_accepted
                # Accepting part of a run would leave the rest of it anomalous.
                is_accepted &= is_blamed if scores.runs is None else np.isin(scores.causes, scores.causes[is_blamed])
            else:
                is_accepted &= lines is None if scores.sessions is None else is_session_selected[scores.sessions]
            if is_accepted.any():
                labels = [] if scores.labels is None else scores.labels[is_accepted].tolist()
                detectors[index] = detectors[index].accept(scores.causes[is_accepted], excesses[is_accepted], labels)
        if all(new is old for new, old in zip(detectors, baseline.detectors, strict=True)):
            break
        baseline = baseline.with_detectors(detectors)
        scored = Checker(baseline, timeout=timeout).score_events(events)
        if scored.batch.sessions is not None:  # An accepted message without a case is no longer a session.
            is_session_selected = is_session_selected[: len(scored.batch.sessions)]
    return baseline


def _select_findings(
    checker: Checker, scored: ScoredBatch, lines: Iterable[int] | None
) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Whether the findings of each event, and of each session, are to be accepted."""
    batch, sessions = scored.batch, scored.batch.sessions
    if lines is None:
        return np.ones(len(batch), bool), np.ones(len(sessions or ()), bool)
    rows, lines = checker.build_rows(scored), list(lines)
    row_lines = rows["line"].fill_null(0) % 2**LINE_BITS
    if unknown := sorted(set(lines).difference(row_lines.filter(rows["anomalous"]))):
        raise InputError(f"no finding is reported on line {unknown[0]}. Set lines to values that check reports.")
    is_row_selected = rows["anomalous"].to_numpy() & np.isin(row_lines.to_numpy(), lines)
    if checker.baseline.unit == "sequence" and sessions is not None:
        is_selected = np.zeros(len(batch), bool)
        is_selected[sessions.indices] = is_row_selected[sessions.session_indices]
        return is_selected, is_row_selected
    is_selected = is_row_selected[batch.rows]
    if sessions is None:
        return is_selected, np.zeros(0, bool)
    return is_selected, np.bincount(sessions.session_indices, is_selected[sessions.indices], len(sessions)) > 0


def get_sources(model: Chain | Mixture) -> list[int]:
    """The source of each symbol, or -1 for one that depends on no other and so is normal anywhere."""
    if isinstance(model, Chain):
        return [0] * len(model.symbols)
    source_of = {symbol: index for index, group in enumerate(model.groups) if len(group) > 1 for symbol in group}
    return [source_of.get(symbol, -1) for symbol in model.symbols]
