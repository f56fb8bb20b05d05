"""Detectors of arrival times: a template or client that writes too often, too rarely, or no longer."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from math import log, sqrt
from typing import Annotated, Self

import msgspec
import numpy as np
import polars as pl
from numpy.typing import NDArray

from unbraid._arrays import Float64Array, Int64Array
from unbraid._events import Symbol
from unbraid._text import format_count, format_duration
from unbraid.anomalies.batch import Batch, map_codes
from unbraid.anomalies.detectors.base import (
    Detector,
    Evidence,
    Explanation,
    Index,
    Positive,
    Scores,
    State,
    Structure,
    quote_message,
    quote_symbol,
)
from unbraid.anomalies.detectors.cusum import (
    ARRIVAL_GAIN,
    ARRIVAL_LOSS,
    MAX_GAIN,
    NULL_RATE_MARGIN,
    RATE_RATIO,
    CusumDetector,
    Observations,
    round_significant,
    shift_within_groups,
)
from unbraid.io.logs.secrets import mask_text

MIN_SPAN_SECONDS = 5.0
"""Rates and gaps are not learned from a shorter log."""
WINDOW_COUNT, MIN_WINDOW_SIZE = 12, 8
"""Peak and trough rates are those of a sliding window that holds a twelfth of the arrivals."""
CLOCK_TICK_SECONDS = 1.2
"""The uncertainty of a gap, since many logs have timestamps in whole seconds."""
CLIENT_BUCKET_COUNT = 1 << 16
"""Clients are hashed into this many accumulators, which bounds memory."""
CLIENT_FIELDS = frozenset(
    "ip client clientip remoteaddr remoteip remoteaddress rhost src srcip sourceip peer user username".split()  # noqa: SIM905
)
MIN_CLIENT_COUNT = 3
MAX_DISPERSION, DISPERSION_PRIOR_COUNT = 20.0, 10

MIN_SILENCE_SECONDS = 4.0
MIN_ARRIVAL_COUNT = 4
MAX_GAP_MARGIN = 2.0
"""A timeout is at least this multiple of the longest normal gap, whose tail need not be exponential."""
PERIODIC_GAP_RATIO = 1.5
"""A writer is periodic if its longest gap is below this multiple of its mean gap."""
BASELINE_FALSE_SILENCES, SELF_CHECK_FALSE_SILENCES = 0.05, 1e-5
"""The expected number of false silences, over all writers, in a log as long as the fitted one.

The timeouts of a baseline delay its live alerts, so they have the larger budget.
"""
MAX_OUTAGE_COUNT = 2
"""In a log that is checked against itself, up to this many gaps of each writer are excluded from the fit."""
MIN_ACTIVE_FRACTION = 1 / 6
"""A writer that was active for less of such a log has finished its job."""

FAILURE_WORDS = re.compile(
    r"(?i)error|fail(?:ed|ure|ing|s|\b)|fatal|panic|exception|traceback|killed|crash|abort|segfault|segmentation"
    r"|denied|refused|reject|time(?:d )?out\b|cannot|can't|could not|unable|no such|unreachable|out of memory|corrupt"
)

type Rate = Annotated[float, msgspec.Meta(ge=0)]


class RateDetector(CusumDetector, frozen=True, kw_only=True, tag="rate"):
    """A Poisson CUSUM for bursts. The causes are the symbols, followed by `client_fields`."""

    blames_sessions = False
    burst_exponent = 0.5

    mean_rates: list[Rate]
    """Events per second. For a client field, the rate of its busiest client."""
    peak_rates: list[Positive]
    """The rate in the busiest window of the normal data, less the sampling error."""
    client_fields: list[str]

    @classmethod
    def fit(cls, batch: Batch, structure: Structure) -> tuple[Self, None] | None:
        if (seconds := _get_elapsed_seconds(batch)) is None:
            return None
        order, span = batch.time_order, float(seconds.max())
        client_fields: list[str] = []
        arrivals = dict(_split_by_group(seconds[order], batch.codes[order]))
        for name, (indices, values) in sorted(batch.get_fields(list_client_fields(structure)).items()):
            if values.n_unique() >= MIN_CLIENT_COUNT:
                buckets = _hash_clients(values)
                busiest = indices[buckets == np.bincount(buckets).argmax()]
                arrivals[structure.symbol_count + len(client_fields)] = seconds[busiest]
                client_fields.append(name)
        cause_count = structure.symbol_count + len(client_fields)
        mean_rates, peak_rates = [0.0] * cause_count, [round_significant(1 / span)] * cause_count
        for cause, times in arrivals.items():
            mean_rates[cause] = round_significant(len(times) / span)
            peak_rates[cause] = round_significant(_estimate_peak_rate(times, span))
        detector = cls(mean_rates=mean_rates, peak_rates=peak_rates, client_fields=client_fields)
        dispersions = _estimate_dispersions(batch.codes[order], structure.symbol_count)
        return detector.fit_scales(batch, np.append(dispersions, np.ones(len(client_fields))))

    def observe_batch(self, batch: Batch, state: State) -> list[Observations]:
        if batch.timestamps is None:
            return []

        def observe_arrivals(indices: Int64Array, causes: Int64Array, accumulators: Int64Array) -> Observations:
            gaps = _measure_gaps(batch, indices, accumulators, state, self.accumulator_count)
            drains, gains = ARRIVAL_LOSS * np.array(self.peak_rates)[causes], np.full(len(indices), ARRIVAL_GAIN)
            return Observations(indices, causes, gains, drains * gaps, accumulators, drains * CLOCK_TICK_SECONDS)

        codes = batch.codes[batch.time_order].astype(np.int64)
        is_known = (codes >= 0) & (codes < self._symbol_count)
        observations = [observe_arrivals(batch.time_order[is_known], codes[is_known], codes[is_known])]
        for name, (indices, values) in batch.get_fields(self.client_fields).items():
            field_index = self.client_fields.index(name)
            accumulators = self._symbol_count + field_index * CLIENT_BUCKET_COUNT + _hash_clients(values)
            causes = np.full(len(indices), self._symbol_count + field_index)
            observations.append(replace(observe_arrivals(indices, causes, accumulators), labels=values.to_numpy()))
        return observations

    def explain(self, cause: int, evidence: Evidence, symbols: Sequence[Symbol]) -> Explanation:
        normal = _format_rate(self.mean_rates[cause])
        if cause < self._symbol_count:
            subject = quote_message(symbols[cause])
        else:
            subject = f"{self.client_fields[cause - self._symbol_count]} {quote_symbol(mask_text(evidence.label))}"
            normal = f"at most {normal} from one client"
        return Explanation("burst", f"{subject} occurs {_format_arrivals(evidence) or 'too often'}, normally {normal}")

    def get_salience(self, cause: int) -> float:
        return 4.0 * (cause >= self._symbol_count)

    def describe_scope(self) -> str:
        return "bursts of any message" + "".join(f", or from one {name}" for name in self.client_fields)

    def is_consistent(self, symbol_count: int) -> bool:
        return len(self.mean_rates) == len(self.peak_rates) == len(self.scales) and self._symbol_count == symbol_count

    @property
    def field_names(self) -> list[str]:
        return self.client_fields

    @property
    def accumulator_count(self) -> int:
        return self._symbol_count + CLIENT_BUCKET_COUNT * len(self.client_fields)

    @property
    def _symbol_count(self) -> int:
        return len(self.mean_rates) - len(self.client_fields)


class RateDropDetector(CusumDetector, frozen=True, kw_only=True, tag="rate_drop"):
    """A Poisson CUSUM for a frequent message that becomes rare. A cause is an index into `templates`."""

    blames_sessions = False
    bits_per_second = 2.0  # A stall of a few seconds is no drop.

    templates: list[tuple[Index, Positive, Positive]]
    """A code, its mean rate, and its rate in the quietest window of the normal data plus the sampling error."""

    @classmethod
    def fit(cls, batch: Batch, structure: Structure) -> tuple[Self, None] | None:
        if (seconds := _get_elapsed_seconds(batch)) is None:
            return None
        span, codes, templates = float(seconds.max()), batch.codes[batch.time_order], []
        failure_codes = _find_failure_codes(batch)
        for code, times in _split_by_group(seconds[batch.time_order], codes):
            if np.diff(times, prepend=0, append=span).max() < span / WINDOW_COUNT and code not in failure_codes:
                size, durations = _measure_windows(np.concatenate([[0], times, [span]]))
                mean_rate, trough_rate = len(times) / span, (sqrt(size) + 1) ** 2 / durations.max()
                templates.append((code, round_significant(mean_rate), round_significant(min(trough_rate, mean_rate))))
        dispersions = _estimate_dispersions(codes, structure.symbol_count)
        return cls(templates=templates).fit_scales(batch, dispersions[[code for code, *_ in templates]])

    def observe_batch(self, batch: Batch, state: State) -> list[Observations]:
        if batch.timestamps is None:
            return []
        causes = map_codes(self._causes_by_code, batch.codes[batch.time_order])
        indices, causes = batch.time_order[causes >= 0], causes[causes >= 0]
        gaps = _measure_gaps(batch, indices, causes, state, len(self.templates))
        null_rates = np.array([rate for *_, rate in self.templates]) / NULL_RATE_MARGIN
        # One long gap is a silence, and is left to that detector by the cap on its gain.
        ratios = np.minimum(null_rates[causes] * gaps * (1 - 1 / RATE_RATIO) / log(2), MAX_GAIN) - ARRIVAL_GAIN
        return [Observations(indices, causes, ratios.clip(0), (-ratios).clip(0))]

    def explain(self, cause: int, evidence: Evidence, symbols: Sequence[Symbol]) -> Explanation:
        code, mean_rate, _ = self.templates[cause]
        observed = f"only {_format_arrivals(evidence)}" if evidence.event_count else "too rarely"
        text = f"{quote_message(symbols[code])} occurs {observed}, normally {_format_rate(mean_rate)}"
        return Explanation("silence", text)

    def describe_scope(self) -> str:
        return f"a drop in the rate of {format_count(len(self.templates), 'frequent message')}"

    def is_consistent(self, symbol_count: int) -> bool:
        return len(self.templates) == len(self.scales) > 0 and all(code < symbol_count for code, *_ in self.templates)

    @cached_property
    def _causes_by_code(self) -> Int64Array:
        return _invert_indices([code for code, *_ in self.templates])


class Heartbeat(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """A template, a service or (with neither) the whole log, and its normal gaps in seconds."""

    mean_gap: Positive
    max_gap: Positive
    timeout: Positive
    code: Index | None = None
    service: Index | None = None


class SilenceDetector(Detector, frozen=True, kw_only=True, tag="silence"):
    """Scores a gap by its ratio to a timeout. A cause is an index into `heartbeats`."""

    min_threshold = 16.0
    is_sequential = True
    blames_sessions = False

    heartbeats: list[Heartbeat]
    services: list[str]
    service_indices: list[Annotated[int, msgspec.Meta(ge=-1)]]
    """The service of each symbol."""

    @classmethod
    def fit(cls, batch: Batch, structure: Structure, *, is_self_check: bool = False) -> tuple[Self, None] | None:
        """If `is_self_check`, `batch` is the data to be checked, and may contain silences."""
        if (seconds := _get_elapsed_seconds(batch)) is None:
            return None
        assert batch.timestamps is not None
        seconds, codes = seconds[batch.time_order], batch.codes[batch.time_order]
        services = sorted({service for service in structure.services if service})
        service_indices = [services.index(service) if service else -1 for service in structure.services]
        groupings: dict[str, NDArray[np.integer]] = {
            "log": codes * 0,
            "service": map_codes(service_indices, codes),
            "code": codes,
        }
        writers = [
            ({} if name == "log" else {name: group}, times)
            for name, groups in groupings.items()
            for group, times in _split_by_group(seconds, groups)
            if len(times) >= MIN_ARRIVAL_COUNT and times[-1] > times[0]
        ]
        resolution, heartbeats = float(np.mean(batch.timestamps % 1_000_000 == 0) > 0.9), []
        budget = (SELF_CHECK_FALSE_SILENCES if is_self_check else BASELINE_FALSE_SILENCES) / max(len(writers), 1)
        # An irregular failure that stops is no fault. Nor, without a baseline, is any irregular message: it may have
        # been renamed, or its traffic may have moved.
        optional_codes = range(structure.symbol_count) if is_self_check else _find_failure_codes(batch)
        fit_writer = _fit_around_outages if is_self_check else _fit_heartbeat
        for writer, times in writers:
            if (heartbeat := fit_writer(times, seconds[-1], budget, resolution)) is None:
                continue
            is_irregular = "code" in writer and heartbeat.max_gap > PERIODIC_GAP_RATIO * heartbeat.mean_gap + resolution
            if not (is_irregular and writer["code"] in optional_codes):
                heartbeats.append(msgspec.structs.replace(heartbeat, **writer))
        if not heartbeats:
            return None
        return cls(heartbeats=heartbeats, services=services, service_indices=service_indices), None

    def score(self, batch: Batch, state: State) -> list[Scores]:
        if batch.start_time is None or batch.end_time is None or (len(batch) and batch.timestamps is None):
            return []
        last_seen = state.setdefault("last_seen", np.full(len(self.heartbeats), batch.start_time))
        max_gaps, timeouts, blamed_codes = self._heartbeat_table.T

        def select_overdue(causes: Int64Array, starts: Int64Array, ends: Int64Array) -> Int64Array:
            is_overdue = ends - starts > timeouts[causes]
            return np.array([causes[is_overdue], starts[is_overdue], ends[is_overdue]])

        parts = []
        if batch.timestamps is not None:
            timestamps, codes = batch.timestamps[batch.time_order], batch.codes[batch.time_order]
            by_code, by_service, of_log = self._cause_tables
            for causes in map_codes(by_code, codes), map_codes(by_service, codes), np.full(len(codes), of_log):
                causes, ends = causes[causes >= 0], timestamps[causes >= 0]
                parts.append(select_overdue(causes, shift_within_groups(causes, ends, last_seen), ends))
        parts.append(select_overdue(np.arange(len(last_seen)), last_seen, np.full(len(last_seen), batch.end_time)))
        causes, starts, ends = np.hstack(parts)
        scores = Scores(
            self.reduce_accepted(self.min_threshold * (ends - starts) / timeouts[causes], causes),
            causes,
            codes=blamed_codes[causes],
            measurements=(ends - starts) / 1e6,
            starts=starts + max_gaps[causes],
            ends=ends,
            normal_times=starts,
        )
        return [scores]

    def explain(self, cause: int, evidence: Evidence, symbols: Sequence[Symbol]) -> Explanation:
        heartbeat = self.heartbeats[cause]
        if heartbeat.code is not None:
            subject = f"{quote_message(symbols[heartbeat.code])} does not occur"
        elif heartbeat.service is not None:
            subject = f"the service {quote_symbol(self.services[heartbeat.service])} writes nothing"
        else:
            subject = "the log has no line"
        gap = max(evidence.measurements, default=heartbeat.timeout)
        observed, overdue = format_duration(gap), format_duration(max(gap - heartbeat.max_gap, 0))
        observed += f" ({overdue} overdue)" * (overdue != observed)  # An incident starts when a writer is overdue.
        normal = f"every {format_duration(heartbeat.mean_gap)}, at most {format_duration(heartbeat.max_gap)} apart"
        return Explanation("silence", f"{subject} for {observed}, normally {normal}")

    def get_salience(self, cause: int) -> float:
        heartbeat = self.heartbeats[cause]
        return 0.0 if heartbeat.code is not None else 4.0 if heartbeat.service is not None else 8.0

    def describe_scope(self) -> str:
        services = [self.services[each.service] for each in self.heartbeats if each.service is not None]
        messages = format_count(sum(each.code is not None for each in self.heartbeats), "regular message")
        return f"silence of {messages}" + f", or of the services {', '.join(services)}" * bool(services)

    def is_consistent(self, symbol_count: int) -> bool:
        return bool(self.heartbeats) and all(
            (each.code or 0) < symbol_count and (each.service is None or each.service < len(self.services))
            for each in self.heartbeats
        )

    @cached_property
    def _cause_tables(self) -> tuple[Int64Array, Int64Array, int]:
        """The cause of each code, of the service of each code, and of the whole log, or -1."""
        by_service = _invert_indices([each.service for each in self.heartbeats])
        log_causes = (cause for cause, each in enumerate(self.heartbeats) if each.code is each.service is None)
        return (
            _invert_indices([each.code for each in self.heartbeats]),
            map_codes(by_service, np.array(self.service_indices, np.int64)),
            next(log_causes, -1),
        )

    @cached_property
    def _heartbeat_table(self) -> Int64Array:
        """`max_gap` and `timeout` in microseconds, and `code` or -1."""
        rows = [
            (each.max_gap * 1e6, each.timeout * 1e6, -1 if each.code is None else each.code) for each in self.heartbeats
        ]
        return np.ceil(rows).clip(max=2**60).astype(np.int64)


def estimate_timeout(gaps: Float64Array, budget: float, resolution: float) -> float:
    """Return the gap that a sample like `gaps` exceeds `budget` times on average.

    The tail is the longest gaps that cover half of the time, which ignores the short gaps within a burst of lines. Its
    `k` excesses are taken as exponential. With their scale integrated out, `(1 + x / sum(excesses)) ** -k` of new
    excesses exceed `x`, so a small sample gives a long timeout.
    """
    # Ties on a clock of this `resolution` would shorten the tail, so they are dithered.
    dithered = np.sort(gaps + resolution * (gaps > 0) * np.random.default_rng(0).uniform(-0.5, 0.5, len(gaps)))
    tail = dithered[min(int(np.searchsorted(dithered.cumsum(), dithered.sum() / 2)), len(gaps) - 3) :]
    excess_count = len(tail) - 1
    quantile = tail[0] + (tail - tail[0]).sum() * ((len(tail) / budget) ** (1 / excess_count) - 1)
    return float(max(quantile, MAX_GAP_MARGIN * gaps.max(), MIN_SILENCE_SECONDS))


def _fit_heartbeat(times: Float64Array, span: float, budget: float, resolution: float) -> Heartbeat | None:
    """Fit the normal arrivals `times`, unless they pause for half of `span`."""
    gaps = np.diff(times)
    if (max_gap := max(gaps.max(), times[0], span - times[-1])) >= span / 2:
        return None
    timeout = max(estimate_timeout(gaps, budget, resolution), MAX_GAP_MARGIN * max_gap)
    return Heartbeat(round_significant(gaps.mean()), round_significant(max_gap), round_significant(timeout))


def _fit_around_outages(times: Float64Array, span: float, budget: float, resolution: float) -> Heartbeat | None:
    """Fit the gaps of `times` without the longest few, if those exceed the timeout of the rest."""
    gaps = np.sort(np.diff(times, append=max(span, times[-1])))
    for count in range(min(MAX_OUTAGE_COUNT, len(gaps) - 3), 0, -1):
        normal = gaps[:-count]
        is_candidate = gaps[-count] > MAX_GAP_MARGIN * normal[-1] and normal.sum() > MIN_ACTIVE_FRACTION * span
        if is_candidate and gaps[-count] > (timeout := estimate_timeout(normal, budget, resolution)):
            return Heartbeat(float(normal.mean()), float(normal[-1]), timeout)
    return None


def _estimate_peak_rate(times: Float64Array, span: float) -> float:
    """Windows have equal counts, not equal lengths, so a message of one short phase gets its rate in that phase."""
    mean_rate = (len(times) + 1) / span
    if len(times) <= MIN_WINDOW_SIZE:
        return mean_rate
    size, durations = _measure_windows(times)
    return float(max((sqrt(size) - 1.5) ** 2 / (durations.min() + CLOCK_TICK_SECONDS), mean_rate))


def _measure_windows(times: Float64Array) -> tuple[int, Float64Array]:
    """Return the number of gaps in a window, and the duration of each sliding window of `times`."""
    size = max(len(times) // WINDOW_COUNT, MIN_WINDOW_SIZE)
    return size, times[size:] - times[:-size]


def _measure_gaps(
    batch: Batch, indices: Int64Array, groups: Int64Array, state: State, group_count: int
) -> Float64Array:
    """The seconds since the previous event of the same group, or else since the start of the input."""
    assert batch.timestamps is not None
    if "arrivals" not in state:
        state["arrivals"] = np.full(group_count, batch.start_time or 0)
    arrivals = batch.timestamps[indices]
    return np.asarray((arrivals - shift_within_groups(groups, arrivals, state["arrivals"])).clip(0) / 1e6)


def _get_elapsed_seconds(batch: Batch) -> Float64Array | None:
    """The time of each event since the first, or None if `batch` has no timestamps or is too short."""
    if batch.timestamps is None or not len(batch) or np.ptp(batch.timestamps) < MIN_SPAN_SECONDS * 1e6:
        return None
    return np.asarray((batch.timestamps - batch.timestamps.min()) / 1e6)


def _split_by_group(times: Float64Array, groups: NDArray[np.integer]) -> Iterator[tuple[int, Float64Array]]:
    """Yield each non-negative group and its `times`."""
    frame = pl.DataFrame({"group": groups, "time": times}).filter(pl.col("group") >= 0)
    for group, values in zip(*frame.group_by("group").agg("time").sort("group"), strict=True):
        yield group, values.to_numpy()


def _invert_indices(indices: Sequence[int | None]) -> Int64Array:
    """Return a table with `table[indices[i]] == i`, and -1 elsewhere."""
    position_of = {index: position for position, index in enumerate(indices) if index is not None}
    return np.array([position_of.get(index, -1) for index in range(max(position_of, default=-1) + 1)], np.int64)


def _estimate_dispersions(codes: NDArray[np.int32], symbol_count: int) -> Float64Array:
    """For each symbol, the variance of its count over that of Poisson arrivals, from its run lengths."""
    codes = codes[codes >= 0]
    starts = np.flatnonzero(np.diff(codes, prepend=-1))
    lengths, counts = np.diff(starts, append=len(codes)), np.bincount(codes, minlength=symbol_count)
    # The length-weighted mean length of the runs of an independent symbol with probability p is (1 + p) / (1 - p).
    fractions = counts / max(len(codes), 1)
    weighted_counts = np.bincount(codes[starts], lengths**2, symbol_count) * (1 - fractions) / (1 + fractions)
    # A rare symbol has too few runs to tell, so each estimate is shrunk toward that of the whole log.
    prior = DISPERSION_PRIOR_COUNT * weighted_counts.sum() / max(len(codes), 1)
    return np.asarray(np.clip((weighted_counts + prior) / (counts + DISPERSION_PRIOR_COUNT), 1, MAX_DISPERSION))


def _find_failure_codes(batch: Batch) -> set[int]:
    is_failure = np.array([*(bool(FAILURE_WORDS.search(quote_message(each))) for each in batch.symbols), False])
    return set(np.unique(batch.codes[is_failure[batch.local_codes]]).tolist())


def list_client_fields(structure: Structure) -> set[str]:
    return {slot.name for slot in structure.slots if re.sub(r".*\.|[_-]", "", slot.name).lower() in CLIENT_FIELDS}


def _hash_clients(values: pl.Series) -> Int64Array:
    return np.asarray(values.hash().to_numpy() % CLIENT_BUCKET_COUNT, np.int64)


def _format_arrivals(evidence: Evidence) -> str:
    """The count and rate of a run, whose `measurements` are running counts. Empty for a single row."""
    if not evidence.event_count:
        return ""
    count, seconds = int(np.ptp(evidence.measurements)) + 1, max(evidence.seconds, 1.0)
    return f"{format_count(count, 'time')} in {format_duration(seconds)} ({_format_rate(count / seconds)})"


def _format_rate(per_second: float) -> str:
    for seconds, unit in (1, "second"), (60, "minute"), (3600, "hour"):
        if per_second * seconds >= 1:
            return f"{per_second * seconds:,.{int(per_second * seconds < 10)}f} per {unit}"
    return f"{per_second * 86400:.2g} per day" if per_second else "never"
