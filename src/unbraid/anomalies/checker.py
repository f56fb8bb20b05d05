"""The one path from events to rows and findings, whether the events are a whole file or a batch."""

from __future__ import annotations

from dataclasses import replace
from datetime import timedelta
from functools import cache
from itertools import repeat
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from unbraid._arrays import Float64Array, Int64Array
from unbraid._events import BREAK, UNSEEN, Events
from unbraid._jit import jit_kernel
from unbraid._sessions.keys import SessionTracker, list_key_names
from unbraid.anomalies.batch import LINE_BITS, Batch, cache_fields
from unbraid.anomalies.detectors.base import Evidence, Scores, State
from unbraid.anomalies.detectors.transition import NewMessageDetector
from unbraid.anomalies.sessions import MAX_OPEN_SESSIONS, UNBOUNDED_GAP, OpenSessions
from unbraid.errors import InputError
from unbraid.io.timestamps import NO_TIME

if TYPE_CHECKING:
    from unbraid.anomalies.model import Baseline

type Timeout = float | timedelta | None

NO_EVENTS = Events(np.empty(0, np.int32), [], np.zeros(1, np.int64), lines=np.empty(0, np.int64))

FINDING_SCHEMA = pl.Schema(
    {
        **dict.fromkeys(("detector", "cause", "run", "location", "session", "start", "end", "normal_time"), pl.Int64),
        **dict.fromkeys(("value", "measurement"), pl.Float64),
        **dict.fromkeys(("label", "kind", "reason", "event", "case"), pl.String),
    }
)
"""`value` is on the detector's own scale. It is below the threshold for the early events of a run."""


class ScoredBatch(NamedTuple):
    batch: Batch
    scores: list[tuple[int, Scores]]
    """With the index of their detector."""
    is_last: bool


class Blame(NamedTuple):
    """Observations of one detector, with the event to blame for each."""

    values: Float64Array
    causes: Int64Array
    codes: Int64Array
    locations: Int64Array
    timestamps: Int64Array
    labels: NDArray[np.object_]

    def take_rows(self, selected: NDArray[Any]) -> Blame:
        columns: list[Any] = [column[selected] for column in self]
        return Blame(*columns)


_NO_BLAME = -np.inf, 0, BREAK, 0, NO_TIME, None


class Checker:
    """Takes batches of events in time order, and returns the rows of `Baseline.check` as they become final.

    It keeps the context of each source and a summary of each open session, and never the events themselves.

    Parameters
    ----------
    baseline
        The baseline to check against.
    timeout
        A longer gap, in seconds, ends a session.
    every
        Return every final row. Otherwise return only findings, each once, as soon as it is certain.
    max_open_sessions
        Above this number of open sessions, those that have been idle longest are closed.
    """

    def __init__(
        self,
        baseline: Baseline,
        *,
        timeout: Timeout = None,
        every: bool = True,
        max_open_sessions: int = MAX_OPEN_SESSIONS,
    ) -> None:
        self.baseline, self._every, self._is_by_sequence = baseline, every, baseline.unit == "sequence"
        self._timeout = convert_timeout(baseline.timeout if timeout is None and baseline.session_keys else timeout)
        self.sessions = OpenSessions(baseline.timing, self._timeout, max_open_sessions)
        self._key_tracker = SessionTracker(baseline.session_keys) if baseline.session_keys else None
        self._states: list[State] = [{} for _ in baseline.detectors]
        self._has_long_sessions = UNBOUNDED_GAP in baseline.timing.gaps_after
        self._worst: dict[int, Blame] = {}
        self._is_reported = np.zeros(0, bool)
        top_priority = max((each.rank_priority for each in baseline.detectors), default=0)
        self._ranks_rows = [each.rank_priority == top_priority > 0 for each in baseline.detectors]
        self.start_time: int | None = None
        self.end_time: int | None = None
        self.file_names: list[str] = []
        self.event_count = 0

    def feed(self, events: Events, *, last: bool = False) -> pl.DataFrame:
        """Return the rows that `events` make final. If they are the `last`, every session ends with them."""
        return self.decode_locations(self.build_rows(self.score_batch(self.create_batch(events), is_last=last)))

    def close(self) -> pl.DataFrame:
        """End the sessions that are still open, and return their rows."""
        return self.feed(NO_EVENTS, last=True)

    def score_events(self, events: Events) -> ScoredBatch:
        """Score `events` as a whole input."""
        is_empty = not len(events) and events.n_sequences == 1
        return self.score_batch(self.create_batch(NO_EVENTS if is_empty else events), is_last=True)

    def create_batch(self, events: Events, file_name: str | None = None) -> Batch:
        """Locate `events` and label their sessions. Call it in input order. `file_name` is for one of several files."""
        events, locations = cache_fields(events, {"status", *list_field_names(self.baseline)}), events.lines
        if locations is None:
            locations = np.arange(self.event_count + 1, self.event_count + len(events) + 1)
        elif file_name is not None or (events.files is not None and len(events.files.paths) > 1):
            names = pl.Series([file_name]) if file_name is not None else events.column("file").cast(pl.String)
            self.file_names += [name for name in names.unique(maintain_order=True) if name not in self.file_names]
            locations = locations + (
                names.cast(pl.Enum(self.file_names)).to_physical().to_numpy().astype(np.int64) << LINE_BITS
            )
        self.event_count += len(events)
        batch = Batch.from_events(events, self.baseline.known_symbols, locations)
        if self._key_tracker is None:
            return batch
        labels = self._key_tracker.label_events(events) if len(events) else np.empty(0, np.int64)
        if self.end_time is not None and self._timeout is not None:
            self._key_tracker.expire_values(self.end_time - self._timeout)
        return replace(batch, session_labels=events.to_stream_order(labels))

    def score_batch(self, batch: Batch, *, is_last: bool = False, now: int | None = None) -> ScoredBatch:
        """Run every detector. `now` is a log time that has been reached without an event, in microseconds."""
        if batch.timestamps is not None and len(batch):
            self.start_time = int(batch.timestamps.min()) if self.start_time is None else self.start_time
            self.end_time = int(batch.timestamps.max())  # Not cumulative, so that one wrong date has no lasting effect.
        elif len(batch) and self._is_by_sequence and self._timeout is not None:
            raise InputError(
                "timeout needs times, and these events have none. Name their time column, or omit timeout."
            )
        batch = replace(batch, start_time=self.start_time, end_time=self.end_time)
        if now is not None and self.baseline.timing.longest_gap is None:
            batch = replace(batch, end_time=now)  # The normal data had no times, so sessions are timed by arrival.
        if self._is_by_sequence or self._key_tracker is not None:
            batch = self.sessions.assign_events(batch, is_last=is_last)
        batch = batch if now is None else replace(batch, end_time=now)
        detectors = enumerate(zip(self.baseline.detectors, self._states, strict=True))
        return ScoredBatch(
            batch, [(index, each) for index, (one, state) in detectors for each in one.score(batch, state)], is_last
        )

    def build_rows(self, scored: ScoredBatch) -> pl.DataFrame:
        """Build the rows of `scored`, with locations as lines. Call it once for each batch."""
        return self._build_sequence_rows(scored) if self._is_by_sequence else self._build_event_rows(scored)

    def decode_locations(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Split the locations in `line` into `line` and, if there are several files, `file`."""
        if not self.file_names:
            return rows
        files = pl.lit(pl.Series(self.file_names)).gather(pl.col("line") // 2**LINE_BITS)
        return rows.with_columns(line=pl.col("line") % 2**LINE_BITS, file=files)

    def list_findings(self, scored: ScoredBatch, rows: pl.DataFrame) -> pl.DataFrame:
        """List what incidents are made of, in FINDING_SCHEMA. `rows` are those of `scored`, or none."""
        return add_row_findings(self.list_observations(scored), rows if self._is_by_sequence else pl.DataFrame())

    def list_observations(self, scored: ScoredBatch) -> list[pl.DataFrame]:
        """List the findings of each detector, except for those for which the row of a sequence stands."""
        parts = []
        for index, scores in scored.scores:
            if not self._is_by_sequence or self.baseline.detectors[index].is_sequential:
                threshold = self.baseline.detector_thresholds[index]
                is_listed = scores.values > threshold
                if scores.runs is not None:  # With the rest of their runs, and the runs that may yet become anomalous.
                    may_grow = (scores.values > threshold / 4) & scores.is_run_open & (not scored.is_last)
                    is_listed = np.isin(scores.runs, scores.runs[is_listed | may_grow])
                if is_listed.any():
                    parts.append(self._tabulate_scores(index, scores, scored.batch, np.flatnonzero(is_listed)))
        return parts

    def _tabulate_scores(self, index: int, scores: Scores, batch: Batch, selected: Int64Array) -> pl.DataFrame:
        blame = _get_blame(scores, batch, selected)
        optional = {"run": scores.runs, "normal_time": scores.normal_times, "measurement": scores.measurements}
        optional |= {"start": scores.starts, "end": scores.ends}
        columns = {"cause": blame.causes, "location": blame.locations, "value": blame.values}
        columns |= {"start": blame.timestamps, "end": blame.timestamps}
        columns |= {name: values[selected] for name, values in optional.items() if values is not None}
        if scores.indices is not None and batch.session_labels is not None:
            columns["session"] = batch.session_labels[scores.indices[selected]]
        return pl.DataFrame(columns).with_columns(
            pl.col("start", "end").replace(NO_TIME, None),
            pl.col("location").replace(0, None),
            detector=pl.lit(index, pl.Int64),
            label=_build_name_column(blame.labels.tolist()).cast(pl.String),
            **self._describe_blame(index, blame),
        )

    def _describe_blame(self, index: int, blame: Blame) -> dict[str, pl.Series]:
        explanations = map(cache(self._explain_cause), repeat(index), blame.causes.tolist(), blame.labels)
        kinds, reasons = map(pl.Series, zip(*explanations, strict=True))
        return {"kind": kinds, "reason": reasons, "event": self._name_events(blame.codes, blame.labels).cast(pl.String)}

    def _explain_cause(self, index: int, cause: int, label: Any) -> tuple[str, str]:
        explanation = self.baseline.detectors[index].explain(cause, Evidence(label), self.baseline.known_symbols)
        return explanation.kind, explanation.reason

    def _name_events(self, codes: Int64Array, labels: NDArray[np.object_]) -> pl.Series:
        known, is_new = self.baseline.known_symbols, codes == UNSEEN
        indices = np.where(codes < 0, len(known), codes)
        indices[is_new] = len(known) + 1 + np.arange(is_new.sum())
        return _build_name_column([*known, None, *labels[is_new]]).gather(indices)

    def _build_event_rows(self, scored: ScoredBatch) -> pl.DataFrame:
        """A session that times out blames an event of an earlier batch, which then gets a second row."""
        baseline, batch, parts = self.baseline, scored.batch, []
        values = np.zeros(len(batch))
        for index, scores in scored.scores:
            if scores.indices is not None and self._ranks_rows[index]:
                shifted = scores.values + baseline.score_shifts[index]
                values[scores.indices] = np.maximum(values[scores.indices], shifted)
            selected = np.flatnonzero(scores.values > baseline.detector_thresholds[index])
            if len(selected) and (scores.indices is not None or scores.sessions is not None):
                blame = _get_blame(scores, batch, selected)
                indices = batch.find_indices(blame.locations) if scores.indices is None else scores.indices[selected]
                columns: dict[str, Any] = {
                    "index": indices,
                    "line": blame.locations,
                    "code": blame.codes,
                    "time": _build_time_column(blame.timestamps),
                }
                columns["score"] = blame.values + baseline.score_shifts[index]
                parts.append(pl.DataFrame(columns | self._describe_blame(index, blame)))
        kinds, reasons, late = [None], [None], None
        explanation_of = np.zeros(len(batch), np.uint32)
        if parts:
            groups = pl.concat(parts).group_by("index", "line", maintain_order=True)
            findings = groups.agg(pl.col("score").max(), pl.exclude("score").first())
            late, findings = findings.filter(pl.col("index") < 0), findings.filter(pl.col("index") >= 0)
            indices = findings["index"].to_numpy()
            values[indices], explanation_of[indices] = findings["score"].to_numpy(), np.arange(1, len(indices) + 1)
            kinds, reasons = [None, *findings["kind"]], [None, *findings["reason"]]
        shown = self._order_rows(batch, None if self._every else np.flatnonzero(explanation_of))
        timestamps = batch.timestamps
        if len(batch.inputs) == 1 and batch.inputs[0].unordered_timestamps is not None:
            timestamps = batch.inputs[0].unordered_timestamps[batch.rows]
        rows = pl.select(
            source=self._get_sources(batch.codes[shown]),
            score=pl.Series(values[shown]),
            anomalous=pl.Series(explanation_of[shown] > 0),
            kind=pl.Series(kinds, dtype=pl.String).gather(explanation_of[shown]),
            reason=pl.Series(reasons, dtype=pl.String).gather(explanation_of[shown]),
            line=pl.Series(batch.locations[shown]),
            time=pl.lit(None, pl.Datetime("us")) if timestamps is None else _build_time_column(timestamps[shown]),
            event=_build_name_column([*batch.symbols, None]).gather(batch.local_codes[shown]),
        )
        if late is None or late.is_empty():
            return rows
        late = late.with_columns(source=self._get_sources(late["code"].to_numpy()), anomalous=True)
        return pl.concat([late.select(rows.columns), rows], how="vertical_relaxed")

    @staticmethod
    def _order_rows(batch: Batch, indices: Int64Array | None) -> Int64Array | slice:
        """Put `indices`, or else all events, in input order."""
        if indices is None and len(batch.inputs) == 1 and (batch.rows[1:] > batch.rows[:-1]).all():
            return slice(None)
        indices = np.arange(len(batch)) if indices is None else indices
        return indices[
            np.argsort(batch.input_indices[indices].astype(np.int64) << 40 | batch.rows[indices], stable=True)
        ]

    def _get_sources(self, codes: NDArray[np.integer[Any]]) -> pl.Series:
        padding = [-1] * (len(self.baseline.known_symbols) - len(self.baseline.symbols) + 2)
        return pl.Series([*self.baseline.source_of, *padding], dtype=pl.Int32).replace(-1, None).gather(codes)

    def _find_worst_observations(self, scored: ScoredBatch) -> dict[int, Blame]:
        """For each detector, the highest-scoring observation of each session so far."""
        sessions, worst = scored.batch.sessions, {}
        assert sessions is not None
        session_of = np.full(len(scored.batch), -1)
        session_of[sessions.indices] = sessions.session_indices
        for index, detector in enumerate(self.baseline.detectors):
            # A rate per session would not hold if the detector drifted within the normal data, or if that was too
            # short to contain the longest steps. Its findings are then only incidents.
            is_drifting = self.baseline.detector_thresholds[index] > detector.min_threshold or self._has_long_sessions
            if detector.blames_sessions and not (detector.is_sequential and is_drifting):
                stored = self._worst.get(index, [None] * len(_NO_BLAME))
                worst[index] = Blame(*map(sessions.restore_state, stored, _NO_BLAME, strict=True))
        for index, scores in scored.scores:
            owners = scores.sessions if scores.indices is None else session_of[scores.indices]
            if index in worst and owners is not None:
                best = np.full(len(sessions), -1)
                _find_new_maxima(owners, scores.values, worst[index].values.copy(), best)
                improved = np.flatnonzero(best >= 0)
                for column, update in zip(worst[index], _get_blame(scores, scored.batch, best[improved]), strict=True):
                    column[improved] = update
        self._worst = {index: blame.take_rows(~sessions.is_closed) for index, blame in worst.items()}
        return worst

    def _build_sequence_rows(self, scored: ScoredBatch) -> pl.DataFrame:
        baseline, sessions, worst = self.baseline, scored.batch.sessions, self._find_worst_observations(scored)
        assert sessions is not None
        is_cited = {index: blame.values > baseline.detector_thresholds[index] for index, blame in worst.items()}
        is_anomalous = np.any(list(is_cited.values()), axis=0)
        is_reported = sessions.restore_state(self._is_reported, False)
        self._is_reported = is_anomalous[~sessions.is_closed]
        shown = np.flatnonzero(sessions.is_closed if self._every else is_anomalous & ~is_reported)
        is_anomalous = is_anomalous[shown]
        anomalous = shown[is_anomalous]

        # A sequence that is unusual as a whole has many new steps, so citing one of them would mislead.
        is_diffuse = np.any([is_cited[index] & baseline.detectors[index].is_aggregate for index in worst], axis=0)
        values, citations = np.zeros(len(shown)), []
        default = next((index for index in worst if baseline.detectors[index].rank_priority), next(iter(worst)))
        blame = worst[default].take_rows(shown)
        for index in reversed(worst):
            shifted = worst[index].values[shown] + baseline.score_shifts[index]
            np.maximum(values, shifted, out=values, where=is_cited[index][shown] | self._ranks_rows[index])
            causes = worst[index].causes[anomalous]
            is_citable = baseline.detectors[index].is_citable(causes) & (shifted[is_anomalous] > -np.inf)
            selected = np.flatnonzero(is_cited[index][anomalous] | (is_citable & ~is_diffuse[anomalous]))
            citations.append((index, selected, causes[selected].tolist(), worst[index].labels[anomalous[selected]]))
            for column, source in zip(blame, worst[index], strict=True):
                column[np.flatnonzero(is_anomalous)[selected]] = source[anomalous[selected]]
        for index in (index for index in worst if baseline.detectors[index].measures_severity):
            values[is_anomalous] += worst[index].values[anomalous].clip(0)
        kinds, reasons = self._explain_sequences(citations[::-1], len(anomalous))
        explanation_of = is_anomalous.cumsum() * is_anomalous
        return pl.select(
            case=_build_name_column(sessions.cases[shown].tolist()),
            events=pl.Series(sessions.event_counts[shown]),
            score=pl.Series(values),
            anomalous=pl.Series(is_anomalous),
            kind=pl.Series([None, *kinds], dtype=pl.String).gather(explanation_of),
            reason=pl.Series([None, *reasons], dtype=pl.String).gather(explanation_of),
            line=pl.Series(blame.locations).replace(0, None),
            time=_build_time_column(blame.timestamps),
            event=self._name_events(blame.codes, blame.labels),
        )

    def _explain_sequences(self, citations: list[tuple[Any, ...]], count: int) -> tuple[list[str], list[str]]:
        """Join the reasons of each of `count` sequences. A new symbol is the only reason that its sequence needs."""
        explain, kinds, reasons, is_complete = cache(self._explain_cause), [""] * count, [""] * count, [False] * count
        for index, selected, causes, labels in citations:
            for row, cause, label in zip(selected.tolist(), causes, labels, strict=True):
                if not is_complete[row]:
                    kind, reason = explain(index, cause, label)
                    kinds[row], reasons[row] = kinds[row] or kind, f"{reasons[row]}; {reason}".removeprefix("; ")
                    is_complete[row] = isinstance(self.baseline.detectors[index], NewMessageDetector)
        return kinds, reasons


def list_field_names(baseline: Baseline) -> list[str]:
    """The fields that the detectors and the session keys of `baseline` read."""
    names = (name for each in baseline.detectors for name in each.field_names)
    return sorted({*names, *list_key_names(baseline.session_keys)})


def add_row_findings(observations: list[pl.DataFrame], rows: pl.DataFrame) -> pl.DataFrame:
    """Join `observations`, and add a finding without a detector for each anomalous row that has another reason."""
    findings = pl.concat([pl.DataFrame(schema=FINDING_SCHEMA), *observations], how="diagonal")
    if rows.is_empty():
        return findings
    rows = rows.filter("anomalous", ~pl.col("reason").is_in(findings["reason"].unique().implode()))
    time, texts = pl.col("time").dt.epoch("us"), pl.col("^(kind|reason|event|case)$").cast(pl.String)
    rows = rows.select(texts, location="line", start=time, end=time, value="score")
    return pl.concat([findings, rows], how="diagonal")


def convert_timeout(timeout: Timeout) -> int | None:
    """Validate `timeout`, and convert it to microseconds."""
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if seconds is None:
        return None
    if not isinstance(seconds, Real) or not seconds > 0:
        raise InputError(f"timeout must be a number of seconds above 0, not {timeout!r}")
    return round(min(seconds, 1e11) * 1e6)


def _get_blame(scores: Scores, batch: Batch, selected: Int64Array) -> Blame:
    codes, locations, timestamps = (np.full(len(selected), each) for each in (BREAK, 0, NO_TIME))
    if scores.indices is not None:
        indices = scores.indices[selected]
        codes, locations = batch.codes[indices].astype(np.int64), batch.locations[indices]
        timestamps = timestamps if batch.timestamps is None else batch.timestamps[indices]
    elif scores.sessions is not None and (sessions := batch.sessions) is not None:
        owners = scores.sessions[selected]
        codes, locations = sessions.last_codes[owners].astype(np.int64), sessions.last_locations[owners]
        timestamps = sessions.last_timestamps[owners]
    if scores.locations is not None:
        locations = np.where(scores.locations[selected] > 0, scores.locations[selected], locations)
    codes = codes if scores.codes is None else scores.codes[selected]
    labels = np.full(len(selected), None) if scores.labels is None else scores.labels[selected]
    return Blame(scores.values[selected], scores.causes[selected], codes, locations, timestamps, labels)


def _build_time_column(timestamps: Int64Array) -> pl.Series:
    return pl.Series(timestamps).replace(NO_TIME, None).cast(pl.Datetime("us"))


def _build_name_column(names: list[Any]) -> pl.Series:
    """Symbols or cases: integers if all are, or else text."""
    column = pl.Series(names, strict=False)
    return column.cast(pl.String) if column.dtype == pl.Null else column


@jit_kernel
def _find_new_maxima(owners: Int64Array, values: Float64Array, maxima: Float64Array, best: Int64Array) -> None:
    """Set `best[owner]` to the first index of the owner's highest value, if that exceeds `maxima[owner]`."""
    for index in range(len(owners)):
        if owners[index] >= 0 and values[index] > maxima[owners[index]]:
            maxima[owners[index]], best[owners[index]] = values[index], index
