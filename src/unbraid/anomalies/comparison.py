"""Incidents without a saved baseline: findings on which several references agree, such as the blocks of one log."""

from collections.abc import Sequence
from dataclasses import replace
from math import inf, log2

import msgspec
import numpy as np
import polars as pl
from numpy.typing import NDArray

from unbraid._arrays import Int64Array
from unbraid._chain import Chain
from unbraid._events import Events
from unbraid._model import Provenance
from unbraid._sessions.key_search import find_keys
from unbraid._sessions.keys import SessionKey, SessionTracker, list_key_names
from unbraid._stats import count_ngrams
from unbraid.anomalies.batch import Batch, cache_fields
from unbraid.anomalies.calibration import Calibration
from unbraid.anomalies.checker import FINDING_SCHEMA, Checker
from unbraid.anomalies.detectors import DETECTOR_TYPES
from unbraid.anomalies.detectors.arrival import (
    FAILURE_WORDS,
    MIN_SPAN_SECONDS,
    RateDetector,
    SilenceDetector,
    list_client_fields,
)
from unbraid.anomalies.detectors.base import Detector, Structure, quote_message
from unbraid.anomalies.incidents import INCIDENT_SCHEMA, MIN_REPEAT_COUNT, IncidentTracker, get_onset_tolerance
from unbraid.anomalies.learning import assign_sessions, find_structure
from unbraid.anomalies.model import Baseline
from unbraid.anomalies.sessions import Timing
from unbraid.io import Data, as_events

SEQUENTIAL_TYPES = [each for each in DETECTOR_TYPES if each.is_sequential]
CUSUM_TYPES = [each for each in SEQUENTIAL_TYPES if each is not SilenceDetector]
BLOCK_COUNT = 6
MIN_EVENT_COUNT = 120
MAX_BLOCK_SIZE = 30_000
CELL_COUNT = 200
FALSE_ALARM_RATE = 1e-4
FALSE_RUN_PROBABILITY, MAX_CLUSTERING_P_VALUE = 1e-3, 1e-6
WARM_UP_TIMEOUTS = 2
MAX_NOVELTY_COUNT, MAX_NOVELTY_RATE = 2, 0.002
SHUTDOWN_WORDS = r"(?i)shut(?:ting)? ?down|stopping|sigterm|graceful"

_UNCALIBRATED = Calibration(asked=FALSE_ALARM_RATE, supported=1.0, size=1, novel=0, order_bits=Detector.min_threshold)


def find_incidents_within(
    data: Data, *, keys: Sequence[SessionKey] | None = None, labels: Int64Array | None = None
) -> pl.DataFrame:
    """Find what is unusual within one log: transient changes, new failures, and a regular writer that stops.

    The log is cut into equal time ranges, and a finding must hold against every range but its own and the nearest.
    So a slow drift is no incident, nor is a lasting change, unless it is a silence or a new failure message.

    Parameters
    ----------
    data
        A log with times. Without them the result is empty.
    keys
        The session keys of `data`, if they are already known.
    labels
        The session that `keys` give each event in input order, or -1, if that is already known too.

    Returns
    -------
    polars.DataFrame
        The columns of `Baseline.find_incidents`.
    """
    events = as_events(data)
    if not is_steady(events):
        return pl.DataFrame(schema=INCIDENT_SCHEMA)
    keys = (find_keys(events).keys if events.n_sequences == 1 else ()) if keys is None else keys
    structure = find_structure(events, events.symbols, MAX_BLOCK_SIZE)
    field_names = {slot.name for slot in structure.slots if slot.kind != "identifier"}
    events = cache_fields(events, {"status", *field_names, *list_client_fields(structure)})
    if keys and labels is None:
        labels = SessionTracker(keys).label_events(cache_fields(events, list_key_names(keys)))
    timing = Timing(mean_gap=int(np.ptp(_get_timestamps(events))) // len(events))
    # A CUSUM exceeds `bits` at one of n normal events with a probability of at most n * 2 ** -bits.
    bits = log2(len(events) / FALSE_RUN_PROBABILITY)
    thresholds = {str(each.__struct_config__.tag): bits for each in CUSUM_TYPES}
    # Every value is new somewhere, so one must recur to be an incident.
    calibration = msgspec.structs.replace(_UNCALIBRATED, thresholds=thresholds, incident_thresholds={"category": inf})
    empty = Baseline(fit_chain(events), [], calibration, timing, keys, origin=Provenance())
    checker = Checker(Baseline(empty.model, [], _UNCALIBRATED, timing, origin=Provenance()))
    session_labels = events.to_stream_order(labels) if keys and labels is not None else None
    batch = replace(checker.create_batch(events), inputs=(events,), session_labels=session_labels)

    blocks = _compute_bins(batch, BLOCK_COUNT)
    voters = [
        empty.with_detectors(_fit_block(batch, blocks == index, structure, timing)) for index in range(BLOCK_COUNT)
    ]
    findings, counts = _vote_by_block(voters, batch), _count_by_block(events, blocks)
    start_time, tolerance = int(_get_timestamps(batch).min()), get_onset_tolerance(timing)
    findings = findings.filter(pl.col("start") > start_time + tolerance)  # A start-up is unlike the rest of its log.
    if _has_phases(counts):  # Then a message or value that is confined in time is normal.
        steady = [str(events.symbols[code]) for code in np.flatnonzero(counts.all(axis=1))]
        is_tested = pl.col("event").is_in(steady) | pl.col("event").str.contains(FAILURE_WORDS.pattern)
        findings = findings.filter(is_tested, pl.col("run").is_not_null())
    else:
        new_messages = _list_new_messages(batch, tolerance)
        findings = pl.concat([findings.join(new_messages, on="event", how="anti"), new_messages], how="diagonal")
    voters = _pool_mean_rates(voters, findings, batch, counts)

    if fit := SilenceDetector.fit(batch, structure, is_self_check=True):
        voters.append(checker.baseline.with_detectors([fit[0]]))
        # A gap soon after the start of the log may only be the wait for the first client.
        timeouts = pl.lit(pl.Series([each.timeout for each in fit[0].heartbeats])).gather("cause")
        has_started = pl.col("normal_time") > start_time + WARM_UP_TIMEOUTS * 1e6 * timeouts
        findings = pl.concat([findings, list_votes(voters, BLOCK_COUNT, batch).filter(has_started)])
    return group_findings(findings, voters, batch, checker.file_names)


def is_steady(events: Events) -> bool:
    """Whether most events have templates that occur throughout, as in a service's log and unlike in a job's."""
    timestamps = events.timestamps
    if timestamps is None or len(events) < MIN_EVENT_COUNT or np.ptp(timestamps) < MIN_SPAN_SECONDS * 1e6:
        return False
    counts = _count_by_block(events, _compute_bins(events, BLOCK_COUNT))
    return bool(counts[np.count_nonzero(counts, axis=1) >= BLOCK_COUNT - 1].sum() > len(events) / 2)


def fit_chain(events: Events) -> Chain:
    return Chain.from_ngram_counts(count_ngrams(events), events.symbols)


def _get_timestamps(events: Events | Batch) -> Int64Array:
    assert events.timestamps is not None
    return events.timestamps


def _compute_bins(events: Events | Batch, bin_count: int, times: Int64Array | None = None) -> Int64Array:
    """Cut the span of `events` into `bin_count` equal ranges, and return that of each event, or of each of `times`."""
    timestamps = _get_timestamps(events)
    offsets = (timestamps if times is None else times) - timestamps.min()
    return np.asarray(offsets * (bin_count / (np.ptp(timestamps) + 1000)), np.int64)


def _count_by_block(events: Events, blocks: Int64Array) -> Int64Array:
    """A row for each symbol, and a column for each block."""
    cells = (events.codes * BLOCK_COUNT + blocks)[events.codes >= 0]
    return np.bincount(cells, minlength=len(events.symbols) * BLOCK_COUNT).reshape(-1, BLOCK_COUNT)


def _has_phases(counts: Int64Array) -> bool:
    """Whether most blocks after the first introduce many templates, in number and per event."""
    new_counts = np.bincount((counts > 0).argmax(axis=1), minlength=BLOCK_COUNT)
    limits = np.maximum(MAX_NOVELTY_COUNT, MAX_NOVELTY_RATE * counts.sum(axis=0))
    return bool(np.mean(new_counts[1:] > limits[1:]) > 0.5)


def _fit_block(batch: Batch, is_in_block: NDArray[np.bool_], structure: Structure, timing: Timing) -> list[Detector]:
    if not is_in_block.any():
        return []
    block = assign_sessions(batch.take_events(np.flatnonzero(is_in_block)[:MAX_BLOCK_SIZE]), timing)
    return [fit[0] for each in CUSUM_TYPES if (fit := each.fit(block, structure))]


def _vote_by_block(voters: Sequence[Baseline], batch: Batch) -> pl.DataFrame:
    """The findings on which the `voters` of all blocks agree, except for the two blocks that are nearest."""
    # A finding needs every vote, so one distant block proposes candidates. Each voter scores only around those left.
    cells, votes = _compute_bins(batch, CELL_COUNT), []
    halves = {BLOCK_COUNT - 1: cells < CELL_COUNT // 2, 0: cells >= CELL_COUNT // 2}
    parts = [list_votes(voters, index, batch.take_events(np.flatnonzero(half))) for index, half in halves.items()]

    def is_distant(voter: int, findings: pl.DataFrame) -> NDArray[np.bool_]:
        half_blocks = _compute_bins(batch, 2 * BLOCK_COUNT, findings["start"].to_numpy())
        return ~np.isin(voter - ((half_blocks - 1) // 2).clip(0, BLOCK_COUNT - 2), (0, 1))

    # The low end of a drift looks like a drop in rate, so a drop needs voters on both sides.
    candidates = pl.concat(parts)
    is_inner = np.isin(_compute_bins(batch, 4, candidates["start"].to_numpy()), (1, 2))
    candidates = candidates.filter((pl.col("kind") != "silence") | pl.Series(is_inner))
    drop_locations = candidates.filter(kind="silence")["location"].implode()
    for voter in sorted(range(BLOCK_COUNT), key=lambda index: abs(2 * index + 1 - BLOCK_COUNT)):
        if candidates.is_empty():
            return candidates
        centres = _compute_bins(batch, CELL_COUNT, candidates["start"].to_numpy())
        nearby = batch.take_events(np.flatnonzero(np.isin(cells, [centres - 1, centres, centres + 1], kind="table")))
        findings = list_votes(voters, voter, nearby)
        # The omitted cells look like a drop too.
        is_valid = (pl.col("kind") != "silence") | pl.col("location").is_in(drop_locations)
        votes.append(findings.filter(is_valid, pl.Series(is_distant(voter, findings))))
        is_confirmed = candidates["location"].is_in(votes[-1]["location"].implode())
        candidates = candidates.filter(is_confirmed | ~pl.Series(is_distant(voter, candidates)))
    return select_agreed(pl.concat(votes), BLOCK_COUNT - 2)


def _list_new_messages(batch: Batch, tolerance: int) -> pl.DataFrame:
    """Findings for the templates that first occur together, include a failure, and are confined in time."""
    timestamps, time, events = _get_timestamps(batch), pl.col("start"), batch.inputs[0]
    is_error = events.to_stream_order(events.find_errors())
    rows = pl.DataFrame({"code": batch.codes, "location": batch.locations, "start": timestamps, "is_error": is_error})
    groups = rows.filter(pl.col("code") >= 0).group_by("code")
    templates = groups.agg(pl.col("is_error").all(), count=pl.len(), first=time.min(), last=time.max())

    def measure_extent(first: pl.Expr, last: pl.Expr) -> pl.Expr:
        return (last - first + tolerance) / float(np.ptp(timestamps) + tolerance)

    def is_clustered(count: pl.Expr, extent: pl.Expr) -> pl.Expr:
        """`count` uniform times lie within the fraction `extent` with a probability of at most this product."""
        return count * extent ** (count - 1) < MAX_CLUSTERING_P_VALUE

    count, first, last = pl.col("count"), pl.col("first"), pl.col("last")
    extent = measure_extent(first, last)
    templates = templates.filter((extent < 1 / BLOCK_COUNT) | ((extent < 2 / 3) & is_clustered(count, extent)))
    symbols = [batch.symbols[code] for code in templates["code"]]
    messages = list(map(quote_message, symbols))
    reasons = [
        f"new message: {message} occurs only in this incident" + f" ({total:,} times)" * (total > 1)
        for message, total in zip(messages, templates["count"], strict=True)
    ]
    templates = templates.with_columns(
        is_failure=pl.col("is_error") | pl.Series(messages, dtype=pl.String).str.contains(FAILURE_WORDS.pattern),
        event=pl.Series(list(map(str, symbols)), dtype=pl.String),
        reason=pl.Series(reasons, dtype=pl.String),
    )
    templates = templates.sort("first").with_columns(cluster=(first.diff() > tolerance).fill_null(False).cum_sum())
    is_last = last.max() > int(timestamps.max()) - tolerance
    is_shutdown = is_last & pl.col("event").str.contains(SHUTDOWN_WORDS).any() & ~pl.col("is_error").any()
    is_incident = pl.all_horizontal(
        first.min() > int(timestamps.min()) + tolerance,  # Otherwise they are the messages of a start-up.
        pl.col("is_failure").any() & ~is_shutdown,
        count.sum() >= MIN_REPEAT_COUNT,
        is_clustered(count.sum(), measure_extent(first.min(), last.max())),
    )
    rows = rows.join(templates.filter(is_incident.over("cluster")), on="code", maintain_order="left")
    return rows.select("location", "start", "event", "reason", end=time, kind=pl.lit("new message"))


def _pool_mean_rates(
    voters: Sequence[Baseline], findings: pl.DataFrame, batch: Batch, counts: Int64Array
) -> list[Baseline]:
    """Give `voters` the mean rate of each symbol over the blocks without a burst of it, for their reasons to cite."""
    bursts = batch.find_indices(findings.filter(kind="burst")["location"].to_numpy())
    is_normal, timestamps = np.ones(counts.shape, bool), _get_timestamps(batch)
    is_normal[batch.codes[bursts], _compute_bins(batch, BLOCK_COUNT, timestamps[bursts])] = False
    seconds = is_normal.sum(axis=1).clip(1) * np.ptp(timestamps) / BLOCK_COUNT / 1e6
    rates = ((counts * is_normal).sum(axis=1) / seconds).tolist()
    return [
        voter.with_detectors(
            msgspec.structs.replace(each, mean_rates=rates + each.mean_rates[len(rates) :])
            if isinstance(each, RateDetector)
            else each
            for each in voter.detectors
        )
        for voter in voters
    ]


def list_votes(voters: Sequence[Baseline], index: int, batch: Batch) -> pl.DataFrame:
    """The findings of `voters[index]`, with their detectors numbered across all `voters`."""
    findings = pl.DataFrame(schema=FINDING_SCHEMA)
    if voters[index].detectors and len(batch):
        checker = Checker(voters[index])
        findings = checker.list_findings(checker.score_batch(batch, is_last=True), pl.DataFrame())
    return findings.with_columns(pl.col("detector") + sum(len(each.detectors) for each in voters[:index]), voter=index)


def select_agreed(findings: pl.DataFrame, vote_count: int) -> pl.DataFrame:
    """Keep one of each finding that `vote_count` voters share, and for one template always the same voter's."""
    # An event is identified by its location, and a silence by the last event before it.
    subject = ["kind", "location", pl.when(pl.col("location").is_null()).then("normal_time").alias("subject")]
    findings = findings.filter(pl.col("voter").n_unique().over(subject) >= vote_count)
    findings = findings.with_columns(support=pl.col("location").n_unique().over("kind", "event", "voter"))
    best_voter = pl.col("voter").get(pl.col("support").arg_max()).over(subject)
    return findings.filter(pl.col("voter") == best_voter).drop("support")


def group_findings(
    findings: pl.DataFrame, voters: Sequence[Baseline], batch: Batch, file_names: Sequence[str]
) -> pl.DataFrame:
    tracker = IncidentTracker(*voters)
    return tracker.build_frame(tracker.add_findings(findings.drop("voter"), batch), file_names)
