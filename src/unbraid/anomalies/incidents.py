"""Grouping of findings into ranked incidents.

The findings of one cause that are close in time form an episode. Episodes that start together form an incident.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice
from math import inf, log2
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from unbraid.anomalies.batch import LINE_BITS, Batch
from unbraid.anomalies.detectors.arrival import FAILURE_WORDS
from unbraid.anomalies.detectors.base import Evidence
from unbraid.io.logs.secrets import mask_text

if TYPE_CHECKING:
    from unbraid.anomalies.model import Baseline
    from unbraid.anomalies.sessions import Timing

INCIDENT_SCHEMA = pl.Schema(
    {
        "start": pl.Datetime("us"),
        "end": pl.Datetime("us"),
        "kinds": pl.List(pl.String),
        "reason": pl.String(),
        "score": pl.Float64(),
        "event_count": pl.Int64(),
        "lines": pl.List(pl.Int64),
        "text": pl.String(),
        "line": pl.Int64(),
        "related": pl.List(pl.String),
    }
)
_ALERT_SCHEMA: dict[str, Any] = {"incident": pl.Int64, "status": pl.String, "alerted": pl.Datetime("us")}
_ALERT_SCHEMA |= {"kind": pl.String, "event": pl.String, "case": pl.String}

MIN_ONSET_TOLERANCE = 3_000_000
ONSET_TOLERANCE_GAPS = 20
"""Onsets coincide within this many mean gaps between events, and at least MIN_ONSET_TOLERANCE microseconds."""
RUN_HOLD, POINT_HOLD = 3, 10
"""An episode of a run, or of isolated findings, ends after this many onset tolerances without a finding."""
FLAP_MEMORY, FLAP_BACKOFF = 20, 4
"""An episode that recurs within FLAP_MEMORY holds is then held for FLAP_BACKOFF times that gap."""
MIN_REPEAT_COUNT = 5
"""This many findings of one cause are an incident, even if each is within the false-alarm budget."""
ERROR_BONUS = 10.0
MAX_RANKED_RATIO = 4.0
"""Beyond this multiple of its threshold a score only reflects how long the anomaly has lasted."""
MAX_RELATED_COUNT = 20
MAX_LIVE_SAMPLE_SIZE = 1000
MAX_LIVE_EPISODE_COUNT = 10_000
MAX_PENDING_COUNT = 5000


@dataclass
class Episode:
    """Consecutive findings of one cause. Times are microseconds, or 0 in data without times."""

    first: dict[str, Any]
    """The first anomalous finding, with its `text`, the `bonus` to its severity, and its `clock_offset`."""
    start: int
    end: int
    normal_time: int
    """The onset lies between this time and `start`."""
    hold: float
    ratio: float = 0.0
    """The highest score over the threshold."""
    count: int = 0
    locations: list[int] = field(default_factory=list)
    measurements: list[float] = field(default_factory=list)
    subjects: set[int] = field(default_factory=set)
    """The sessions of its events, and the negated locations of the events that have none."""
    incident: Incident | None = None

    @property
    def severity(self) -> float:
        return 10 * log2(1 + min(self.ratio, MAX_RANKED_RATIO)) + log2(1 + self.count) + float(self.first["bonus"])


@dataclass(eq=False)
class Incident:
    number: int
    start: int
    episodes: list[Episode] = field(default_factory=list)
    end: int = 0
    is_closed: bool = False

    def matches_onset(self, episode: Episode, tolerance: int) -> bool:
        """Whether `episode` starts with this incident, or overlaps it and shares an onset, lines or sessions."""
        if abs(episode.start - self.start) <= tolerance:
            return True
        if not self.start <= episode.start <= self.end + tolerance:
            return False
        kind, location = episode.first["kind"], episode.first["location"]
        if not (peers := [each for each in self.episodes if each.first["kind"] == kind]):
            runs = (each for each in self.episodes if each.first["run"] is not None)
            is_isolated = episode.first["run"] is None and kind != "new message"
            return is_isolated and any(location in each.locations for each in runs)
        is_cascade = kind == "new message" and episode.start <= peers[-1].start + tolerance
        # Steps share processors and queues, so overlapping slowdowns have one cause. A drop in rate brings long gaps.
        is_lasting = kind in ("slow step", "silence") and any(each.first["run"] is not None for each in peers)
        if is_cascade or is_lasting or episode.normal_time <= self.start + tolerance:
            return True
        return 2 * len(set().union(*(episode.subjects & each.subjects for each in peers))) > len(episode.subjects)

    def ends_with(self, other: Incident, tolerance: int) -> bool:
        """Whether this incident began during `other`, lasted for a good part of it, and recovered with it."""
        onset = min(each.normal_time for each in self.episodes)
        is_nested = other.start <= self.start and 4 * (other.end - onset) > other.end - other.start > tolerance
        has_new_message = any(each.first["kind"] == "new message" for each in self.episodes)
        return is_nested and abs(self.end - other.end) <= tolerance and not has_new_message


def get_onset_tolerance(timing: Timing) -> int:
    return max(MIN_ONSET_TOLERANCE, ONSET_TOLERANCE_GAPS * timing.mean_gap)


def score_failure(message: str, is_error: bool) -> float:
    """The points of severity for a message that has an error level, or that names a failure."""
    return ERROR_BONUS * (is_error + bool(FAILURE_WORDS.search(message))) / 2


def _measure_clock_offset(batch: Batch, index: int, time: int | None) -> int:
    """The written time of event `index`, or else of the event nearest to `time`, less its time after clock steps."""
    if time is None or batch.timestamps is None or all(each.unordered_timestamps is None for each in batch.inputs):
        return 0
    index = index if index >= 0 else int(np.abs(batch.timestamps - time).argmin())
    written = batch.inputs[batch.input_indices[index]].unordered_timestamps
    return 0 if written is None else int(written[batch.rows[index]] - batch.timestamps[index])


class IncidentTracker:
    """Builds incidents from the findings of consecutive batches. If `is_live`, it forgets the closed ones."""

    def __init__(self, *baselines: Baseline, is_live: bool = False) -> None:
        """Findings index the concatenated detectors of `baselines`."""
        self._detectors = [detector for each in baselines for detector in each.detectors]
        self._symbols = [each.known_symbols for each in baselines for _ in each.detectors]
        self._thresholds = [threshold for each in baselines for threshold in each.detector_thresholds]
        self._min_values = [baselines[0].calibration.incident_thresholds.get(each.name, 0) for each in self._detectors]
        self._row_threshold, self._is_live = baselines[0].threshold, is_live
        self._tolerance = get_onset_tolerance(baselines[0].timing)
        self._pending = pl.DataFrame()
        self._episodes: dict[str, Episode] = {}
        self._incidents: list[Incident] = []
        self._incident_count = self._end_time = 0

    def add_findings(self, findings: pl.DataFrame, batch: Batch | None = None) -> list[Incident]:
        """Add `findings`, whose raw lines are in `batch`. Return the incidents that open."""
        if batch is not None and batch.timestamps is not None and len(batch):
            self._end_time = int(batch.timestamps.max())
        if findings.is_empty() or (findings := self._select_anomalous_runs(findings)).is_empty():
            return []
        segments, known_count = self._segment_findings(findings), len(self._incidents)
        indices = np.full(len(segments), -1)
        if batch is not None:
            indices = batch.find_indices(np.array([segment["first"]["location"] or -1 for segment in segments]))
        descriptions = iter(batch.describe_events(indices[indices >= 0]) if batch is not None else ())
        for segment, index in zip(segments, indices.tolist(), strict=True):
            first = segment["first"]
            detector = first["detector"]
            first["text"], is_error = (
                next(descriptions) if index >= 0 else (first["event"] and mask_text(first["event"]), False)
            )
            is_blamed = first["kind"] not in ("silence", "slow step")  # A failure that is late or absent is no worse.
            first["bonus"] = score_failure(first["event"] or "", is_error) * is_blamed
            first["bonus"] += 0.0 if detector is None else self._detectors[detector].get_salience(first["cause"])
            first["clock_offset"] = 0 if batch is None else _measure_clock_offset(batch, index, segment["start"])
            episode = self._extend_episode(segment)
            if episode.incident is None and self._is_significant(episode, segment["value"]):
                self._assign_incident(episode)
            if episode.incident is not None:
                episode.incident.end = max(episode.incident.end, episode.end)
        return self._incidents[known_count:]

    def close_incidents(self, now: float = inf) -> list[Incident]:
        """Remove and return the incidents that have had no finding for their hold time before `now`."""
        for incident in self._incidents:
            incident.is_closed = now == inf or all(each.end + each.hold < now for each in incident.episodes)
        excess = sum(len(each.episodes) for each in self._incidents) - MAX_LIVE_EPISODE_COUNT
        for incident in self._incidents:
            incident.is_closed |= excess > 0
            excess -= len(incident.episodes)
        closed = [each for each in self._incidents if each.is_closed]
        self._incidents = [each for each in self._incidents if not each.is_closed]
        recent = [pair for pair in self._episodes.items() if pair[1].end + FLAP_MEMORY * pair[1].hold >= now]
        self._episodes = dict(recent[-MAX_LIVE_EPISODE_COUNT:])
        return closed

    def build_frame(self, incidents: Sequence[Incident], file_names: Sequence[str]) -> pl.DataFrame:
        """Return `incidents` in INCIDENT_SCHEMA, most severe first."""
        rows = [self._describe_incident(incident, file_names) for incident in self._merge_symptoms(incidents)]
        frame = pl.DataFrame(rows, schema=INCIDENT_SCHEMA | ({"file": pl.String} if file_names else {}))
        return frame.sort("score", descending=True, maintain_order=True)

    def build_alerts(
        self, opened: Sequence[Incident], closed: Sequence[Incident], now: int | None, file_names: Sequence[str]
    ) -> pl.DataFrame:
        rows = [
            self._describe_incident(incident, file_names) | {"status": status, "alerted": now}
            for status, incidents in (("open", opened), ("closed", closed))
            for incident in incidents
        ]
        return pl.DataFrame(rows, schema=_ALERT_SCHEMA | INCIDENT_SCHEMA | ({"file": pl.String} if file_names else {}))

    def _select_anomalous_runs(self, findings: pl.DataFrame) -> pl.DataFrame:
        """Add `ratio`, and hold back the observations of each run until one of them is anomalous."""
        thresholds = pl.lit(pl.Series(self._thresholds, dtype=pl.Float64)).gather("detector")
        ratio = pl.col("value") / thresholds.fill_null(self._row_threshold)
        findings = findings.with_columns(
            ratio=ratio.fill_null(MAX_RANKED_RATIO)
        )  # A finding without a score is certain.
        findings = pl.concat([self._pending, findings]) if len(self._pending) else findings
        is_anomalous = pl.col("run").is_null() | (pl.col("ratio").max().over("reason", "run") > 1)
        findings = findings.with_columns(is_anomalous=is_anomalous)
        is_latest = pl.col("run") == pl.col("run").last().over("reason")
        self._pending = findings.filter(~pl.col("is_anomalous"), is_latest).drop("is_anomalous").tail(MAX_PENDING_COUNT)
        return findings.filter("is_anomalous")

    def _segment_findings(self, findings: pl.DataFrame) -> list[dict[str, Any]]:
        is_run = pl.col("normal_time").is_not_null()
        hold = pl.when(pl.col("start").is_null()).then(inf).when(is_run).then(RUN_HOLD).otherwise(POINT_HOLD)
        findings = findings.sort("start", maintain_order=True).with_columns(hold=hold * self._tolerance)
        is_same_run = (pl.col("run") == pl.col("run").shift()).fill_null(False)
        is_separate = (pl.col("start") - pl.col("end").cum_max().shift() > pl.col("hold")) & ~is_same_run
        findings = findings.with_columns(segment=is_separate.fill_null(False).cum_sum().over("reason"))
        first = pl.struct("detector", "cause", "run", "location", "start", "label", "kind", "reason", "event", "case")
        segments = findings.group_by("reason", "segment", maintain_order=True).agg(
            pl.col("start", "normal_time", "hold").min(),
            pl.col("end", "ratio", "value").max(),
            pl.col("location", "measurement").drop_nulls(),
            subjects=pl.when(pl.col("session") >= 0).then("session").otherwise(-pl.col("location")).drop_nulls(),
            first=first.get((pl.col("ratio") > 1).arg_max()),
        )
        return segments.to_dicts()

    def _extend_episode(self, segment: dict[str, Any]) -> Episode:
        start, end, hold = segment["start"] or 0, segment["end"] or 0, segment["hold"]
        episode = self._episodes.pop(segment["reason"], None)
        is_same_run = episode and episode.first["run"] is not None and episode.first["run"] == segment["first"]["run"]
        if (
            episode is None
            or (episode.incident and episode.incident.is_closed)
            or (start - episode.end > episode.hold and not is_same_run)
        ):
            if episode is not None and episode.incident and start - episode.end <= FLAP_MEMORY * episode.hold:
                hold = max(hold, FLAP_BACKOFF * (start - episode.end))
            episode = Episode(segment["first"], start, end, segment["normal_time"] or start, hold)
        self._episodes[segment["reason"]] = episode
        episode.end, episode.ratio = max(episode.end, end), max(episode.ratio, segment["ratio"])
        episode.count += len(segment["location"])
        episode.locations += segment["location"]
        episode.measurements += segment["measurement"]
        if self._is_live and len(episode.subjects) > MAX_PENDING_COUNT:
            episode.subjects.clear()
        episode.subjects.update(segment["subjects"])
        if self._is_live:
            del episode.locations[MAX_LIVE_SAMPLE_SIZE:], episode.measurements[1:-MAX_LIVE_SAMPLE_SIZE]
        return episode

    def _is_significant(self, episode: Episode, value: float) -> bool:
        """An isolated finding must be far beyond the normal data, or recur more often than its cause did there."""
        if (index := episode.first["detector"]) is None or not self._min_values[index]:
            return True
        normal_count = self._detectors[index].get_normal_count(episode.first["cause"])
        is_extreme = value > self._min_values[index] and not normal_count
        return is_extreme or episode.count >= MIN_REPEAT_COUNT * (1 + normal_count)

    def _assign_incident(self, episode: Episode) -> None:
        candidates = self._incidents[-MAX_RELATED_COUNT:] if episode.first["start"] is not None else []
        incident = next((each for each in reversed(candidates) if each.matches_onset(episode, self._tolerance)), None)
        if incident is None:
            self._incident_count += 1
            self._incidents.append(incident := Incident(self._incident_count, episode.start, end=episode.end))
        episode.incident = incident
        incident.episodes.append(episode)

    def _merge_symptoms(self, incidents: Sequence[Incident]) -> list[Incident]:
        """Join the incidents that recover together. The end of the input is no recovery."""
        merged: list[Incident] = []
        for incident in sorted(incidents, key=lambda each: each.start):
            candidates = merged[-MAX_RELATED_COUNT:] if incident.end + self._tolerance < self._end_time else []
            if cause := next((each for each in candidates if incident.ends_with(each, self._tolerance)), None):
                cause.episodes += incident.episodes
                cause.end = max(cause.end, incident.end)
            else:
                merged.append(incident)
        return merged

    def _explain_episode(self, episode: Episode) -> str:
        first = episode.first
        if first["detector"] is None or not self._detectors[first["detector"]].is_sequential:
            return str(first["reason"])
        evidence = Evidence(first["label"], episode.count, (episode.end - episode.start) / 1e6, episode.measurements)
        index: int = first["detector"]
        return self._detectors[index].explain(first["cause"], evidence, self._symbols[index]).reason

    def _describe_incident(self, incident: Incident, file_names: Sequence[str]) -> dict[str, Any]:
        episodes = sorted(incident.episodes, key=lambda episode: -episode.severity)
        primary, locations = episodes[0].first, {location for each in episodes for location in each.locations}
        # Only the first few reasons are printed, so each kind comes once before any comes twice.
        leaders = {each.first["kind"]: each for each in reversed(episodes)}
        cited: dict[str, Episode] = {}
        for episode in sorted(episodes, key=lambda each: each is not leaders[each.first["kind"]]):
            cited.setdefault(episode.first["reason"], episode)
        reasons = list(map(self._explain_episode, islice(cited.values(), MAX_RELATED_COUNT + 1)))
        file_index, line = divmod(primary["location"] or min(locations, default=0), 2**LINE_BITS)
        is_timed = primary["start"] is not None
        return {
            "start": min(each.start for each in episodes) + primary["clock_offset"] if is_timed else None,
            "end": incident.end + primary["clock_offset"] if is_timed else None,
            "kinds": list(dict.fromkeys(each.first["kind"] for each in episodes)),
            "reason": reasons[0],
            "score": episodes[0].severity + log2(len(episodes)),
            "event_count": max(len(locations), *(len(each.locations) < each.count and each.count for each in episodes)),
            "lines": sorted(each % 2**LINE_BITS for each in locations if each >> LINE_BITS == file_index),
            "text": primary["text"] or next((each.first["text"] for each in episodes if each.first["text"]), ""),
            "line": line if primary["location"] else None,
            "related": reasons[1:],
            "file": file_names[file_index] if file_names and locations else None,
            "incident": incident.number,
            **{name: primary[name] for name in ("kind", "event", "case")},
        }
