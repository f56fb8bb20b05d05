"""Detectors of unusual values: the numbers and categories of a field, and the duration of a step."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Annotated, Any, Literal, Self

import msgspec
import numpy as np
import polars as pl

from unbraid._arrays import Float64Array, Int64Array
from unbraid._events import Symbol
from unbraid._text import format_count, format_duration, format_percent
from unbraid.anomalies.batch import Batch, map_codes
from unbraid.anomalies.detectors.base import (
    Count,
    Evidence,
    Explanation,
    Index,
    Positive,
    Scores,
    Slot,
    State,
    Structure,
    quote_message,
    quote_symbol,
    search_sorted,
)
from unbraid.anomalies.detectors.cusum import (
    ARRIVAL_GAIN,
    ARRIVAL_LOSS,
    MAX_GAIN,
    CusumDetector,
    Observations,
    round_significant,
    shift_within_groups,
)
from unbraid.anomalies.sessions import MIN_SPAN_PER_GAP
from unbraid.io.logs.secrets import mask_text

MIN_SAMPLE_SIZE = 8
MIN_PAIRED_FRACTION = 0.95
MAX_TIED_FRACTION = 0.9
"""On a fine clock, a step with more ties ends in a line that takes its time from the line above, whoever wrote that."""
MIN_SKEWED_SAMPLE_SIZE = 50
"""Fewer durations do not show where a long tail ends."""
MIN_SLOWDOWN_SECONDS = 0.05
"""A step that is slower by less than this may only have waited for the scheduler."""
MAX_TREND_CORRELATION = 0.8
"""A number whose rank correlates this much with time is a counter or a clock."""
OUTLIER_GAIN, DOUBLING_GAIN, INLIER_LOSS = 1.0, 3.0, 0.5
"""In bits. A run needs one value in three to be just outside the range, or one in nine at twice that distance."""

MAX_VALUE_COUNT = 32
MIN_EVENTS_PER_VALUE = 8
MAX_LATE_VALUE_COUNT = 1
"""If more values first occur in the second half of the normal data, the field's set of values is open."""
MAX_TESTED_FRACTION = 0.15
"""A more frequent value cannot become several times as frequent."""

OUTCOME_NAME = re.compile(r"(?i)status|code|exit|errno|result|signal|level|severity|state|outcome|(?<![a-z])rc$")
"""The integers of such a field are categories. Other integers are quantities, however few their values."""
_WORDS = r"^[\p{L}_ /.:-]{1,40}$"
_SHORT_CODE = r"^[\p{L}_ -]{0,40}[0-9]{0,5}$"


class Range(msgspec.Struct, frozen=True, array_like=True):
    """A normal value lies from `median - below` to `median + above`."""

    median: float
    below: Positive
    above: Positive

    @classmethod
    def from_durations(cls, seconds: Float64Array, resolution: float = 0.0) -> Self:
        median, high = np.quantile(seconds, [0.5, 0.95]).tolist()
        above = max(median, 1.5 * high - median, MIN_SLOWDOWN_SECONDS, high - median + 1.5 * resolution)
        return cls(round_significant(median), 1e300, round_significant(above))

    @classmethod
    def from_numbers(cls, numbers: Float64Array) -> Self:
        low, median, high = np.quantile(numbers, [0.02, 0.5, 0.98]).tolist()
        min_width = max(abs(median) / 4, 1.5 if (numbers % 1 == 0).all() else 1e-9)
        below, above = max(2 * (median - low), min_width), max(2 * (high - median), min_width)
        if low > 0:
            below = min(below, median - low / 4)
        return cls(round_significant(median), round_significant(below), round_significant(above))


class MagnitudeDetector(CusumDetector, frozen=True, kw_only=True):
    """Tests for runs of values outside `ranges[cause]`."""

    ranges: list[Range]

    def _observe_values(self, indices: Int64Array, causes: Int64Array, values: Float64Array) -> Observations:
        medians, below, above = self._range_table[causes].T
        distances = np.maximum((values - medians) / above, (medians - values) / below)
        gains = np.minimum(OUTLIER_GAIN + DOUBLING_GAIN * np.log2(distances.clip(1)), MAX_GAIN) * (distances > 1)
        return Observations(indices, causes, gains, INLIER_LOSS * (distances <= 1), measurements=values)

    def _explain_duration(self, subject: str, cause: int, evidence: Evidence) -> Explanation:
        normal = format_duration(max(self.ranges[cause].median, 0))
        if not evidence.event_count:
            return Explanation("slow step", f"{subject} takes longer than the normal {normal}")
        observed, count = format_duration(float(np.median(evidence.measurements))), evidence.event_count
        return Explanation(
            "slow step", f"{subject} takes {observed}, normally {normal}, in {format_count(count, 'event')}"
        )

    @cached_property
    def _range_table(self) -> Float64Array:
        return np.array([msgspec.structs.astuple(each) for each in self.ranges])


class NumberDetector(MagnitudeDetector, frozen=True, kw_only=True, tag="number"):
    """The numeric fields of each template. A cause is an index into `slots`."""

    slots: list[tuple[Index, str, Literal["seconds", "bytes"] | None]]
    """A template, the name of its field, and the unit."""

    @classmethod
    def fit(cls, batch: Batch, structure: Structure) -> tuple[Self, None] | None:
        slots, ranges = [], []
        for (code, name, _, unit), values in _get_slot_values(batch, structure, "number"):
            numbers = values.to_numpy()
            numbers = numbers[np.abs(numbers) < 1e100]
            if len(numbers) >= MIN_SAMPLE_SIZE and not _has_trend(numbers):
                slots.append((code, name, unit))
                ranges.append(Range.from_durations(numbers) if unit == "seconds" else Range.from_numbers(numbers))
        return cls(slots=slots, ranges=ranges).fit_scales(batch, np.ones(len(slots)))

    def observe_batch(self, batch: Batch, state: State) -> list[Observations]:
        observations = []
        for name, (indices, values) in batch.get_fields(self.field_names, as_numbers=True).items():
            causes, numbers = map_codes(self._causes_by_name[name], batch.codes[indices]), values.to_numpy()
            kept = np.flatnonzero((causes >= 0) & np.isfinite(numbers))
            observations.append(self._observe_values(indices[kept], causes[kept], numbers[kept]))
        return observations

    def explain(self, cause: int, evidence: Evidence, symbols: Sequence[Symbol]) -> Explanation:
        code, name, unit = self.slots[cause]
        if unit == "seconds":
            is_only_duration = sum(slot[0] == code and slot[2] == unit for slot in self.slots) == 1
            subject = f"{name} of " * (not is_only_duration) + quote_message(symbols[code])
            return self._explain_duration(subject, cause, evidence)
        subject, suffix = f"{name} of {quote_message(symbols[code])}", f" {unit}" if unit else ""
        normal = f"{self.ranges[cause].median:,.10g}{suffix}"
        if not evidence.event_count:
            return Explanation("unusual value", f"{subject} is far from the normal {normal}")
        observed = f"{round_significant(float(np.median(evidence.measurements))):,.10g}{suffix}"
        text = f"{subject} is {observed}, normally {normal}, in {format_count(evidence.event_count, 'event')}"
        return Explanation("unusual value", text)

    def get_salience(self, cause: int) -> float:
        """A field that is named only by its position says less than any other finding."""
        return -3.0 * bool(re.fullmatch(r"value_\d+", self.slots[cause][1]))

    def describe_scope(self) -> str:
        return f"unusual values of {format_count(len(self.slots), 'numeric field')}"

    def is_consistent(self, symbol_count: int) -> bool:
        sizes = {len(self.slots), len(self.ranges), len(self.scales)}
        return len(sizes) == 1 and all(code < symbol_count for code, *_ in self.slots)

    @property
    def field_names(self) -> list[str]:
        return list(self._causes_by_name)

    @cached_property
    def _causes_by_name(self) -> dict[str, Int64Array]:
        return _index_slots([slot[:2] for slot in self.slots])


class DurationDetector(MagnitudeDetector, frozen=True, kw_only=True, tag="duration"):
    """The time between consecutive events of a session, or of a source. A cause is an index into `steps`."""

    steps: list[tuple[Index, Index]]
    """Pairs of consecutive symbols, in ascending order."""
    sources: list[int]

    @classmethod
    def fit(cls, batch: Batch, structure: Structure) -> tuple[Self, None] | None:
        if batch.timestamps is None:
            return None
        indices, keys, seconds = _measure_steps(batch, structure.sources, {})
        times, span = batch.timestamps[indices], np.ptp(batch.timestamps) / 1e6
        time = pl.col("time")
        frame = pl.DataFrame({"key": keys, "seconds": seconds, "time": times})
        extent, is_rounded = (time.max() - time.min()) / 1e6, (time % 1_000_000 == 0).mean() > 0.9
        groups = frame.group_by("key").agg("seconds", count=pl.len(), extent=extent, resolution=is_rounded)
        # A step of only one phase of the normal data says nothing about its duration in another.
        groups = groups.filter(pl.col("count") >= MIN_SAMPLE_SIZE, pl.col("extent") >= span / 2).sort("key")
        symbol_counts, steps, ranges = np.bincount(batch.codes[batch.codes >= 0]), [], []
        for key, values, resolution in zip(*groups["key", "seconds", "resolution"], strict=True):
            durations = values.to_numpy()
            step, normal = divmod(key, 1 << 32), Range.from_durations(durations, resolution)
            is_borrowed = not resolution and np.mean(durations == 0) > MAX_TIED_FRACTION
            is_skewed = normal.above > 4 * max(normal.median, MIN_SLOWDOWN_SECONDS)
            is_truncated = (normal.median + normal.above) * MIN_SPAN_PER_GAP > span
            if is_borrowed or is_truncated or (is_skewed and len(durations) < MIN_SKEWED_SAMPLE_SIZE):
                continue
            is_in_source = bool(structure.sources) and structure.sources[step[1]] >= 0
            # Within a source, a gap that varies much is idle time between jobs, which depends on the load. A pair that
            # is not always adjacent may be two periodic messages, whose phases drift.
            is_paired = len(durations) >= MIN_PAIRED_FRACTION * symbol_counts[list(step)].max() - 1
            if not is_in_source or (is_paired and normal.above <= max(2 * normal.median, MIN_SLOWDOWN_SECONDS)):
                steps.append(step)
                ranges.append(normal)
        return cls(steps=steps, ranges=ranges, sources=structure.sources).fit_scales(batch, np.ones(len(steps)))

    def observe_batch(self, batch: Batch, state: State) -> list[Observations]:
        if batch.timestamps is None:
            return []
        indices, keys, seconds = _measure_steps(batch, self.sources, state)
        causes, is_known = search_sorted(self._keys, keys)
        kept = np.flatnonzero(is_known)
        kept = kept[np.lexsort((batch.locations[indices[kept]], batch.timestamps[indices[kept]]))]
        return [self._observe_values(indices[kept], causes[kept], seconds[kept])]

    def explain(self, cause: int, evidence: Evidence, symbols: Sequence[Symbol]) -> Explanation:
        first, second = (quote_message(symbols[code]) for code in self.steps[cause])
        return self._explain_duration(f"{second} after {first}", cause, evidence)

    def describe_scope(self) -> str:
        return f"slowness of {format_count(len(self.steps), 'step')}"

    def is_consistent(self, symbol_count: int) -> bool:
        return (
            len(self.steps) == len(self.ranges) == len(self.scales) > 0
            and all(max(step) < symbol_count for step in self.steps)
            and all(-1 <= source < symbol_count for source in self.sources)
        )

    @cached_property
    def _keys(self) -> Int64Array:
        return np.array([first << 32 | second for first, second in self.steps], np.int64)


class CategorySlot(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The values of one field of one template."""

    code: Index
    name: str
    digests: Annotated[list[str], msgspec.Meta(min_length=1)]
    """Of each value, most frequent first. Values may be names of people, so their text is not saved."""
    counts: list[Count]
    mode: str | None = None
    """The text of the most frequent value, if the field is an outcome or has only this value."""


class CategoryDetector(CusumDetector, frozen=True, kw_only=True, tag="category"):
    """Each slot has a cause for all new values, followed by one for each known value."""

    burst_exponent = 0.5

    slots: list[CategorySlot]
    accepted_values: tuple[tuple[Index, str], ...] = ()
    """Pairs of a slot's index and a digest."""

    @classmethod
    def fit(cls, batch: Batch, structure: Structure) -> tuple[Self, None] | None:
        slots = []
        for (code, name, *_), values in _get_slot_values(batch, structure, "category"):
            firsts, is_outcome = values.arg_unique(), bool(OUTCOME_NAME.search(name))
            if (
                0 < len(firsts) <= min(MAX_VALUE_COUNT, len(values) // MIN_EVENTS_PER_VALUE)
                and (firsts > len(values) // 2).sum() <= MAX_LATE_VALUE_COUNT
                and values.gather(firsts).str.contains(_SHORT_CODE if is_outcome else _WORDS).all()
            ):
                distinct, counts = values.value_counts().sort("count", "value", descending=True)
                is_shown = is_outcome or (len(distinct) == 1 and _mask_value(name, distinct[0]) == distinct[0])
                digests = list(map(_compute_digest, distinct))
                slots.append(CategorySlot(code, name, digests, counts.to_list(), distinct[0] if is_shown else None))
        return cls(slots=slots).fit_scales(batch, np.ones(sum(len(slot.digests) + 1 for slot in slots)))

    def observe_batch(self, batch: Batch, state: State) -> list[Observations]:
        event_counts = state.setdefault("event_counts", np.zeros(len(self.slots), np.int64))
        last_ranks = state.setdefault("last_ranks", np.zeros(len(self.scales), np.int64))
        observations, state["new"] = [], []
        for name, (indices, values) in batch.get_fields(self.field_names).items():
            slots = map_codes(self._slots_by_name[name], batch.codes[indices])
            frame = pl.DataFrame({"index": indices, "slot": slots, "value": values}).filter(pl.col("slot") >= 0)
            pairs = frame.select("slot", "value").unique()
            pairs = pairs.with_columns(
                cause=pl.Series([self._find_cause(*pair) for pair in pairs.rows()], dtype=pl.Int64)
            )
            frame = frame.join(pairs, on=["slot", "value"], maintain_order="left")
            ranks = frame.select(pl.int_range(pl.len()).over("slot")).to_series().to_numpy() + 1
            indices, slots, causes = (frame[column].to_numpy(writable=True) for column in ("index", "slot", "cause"))
            ranks += event_counts[slots]
            event_counts += np.bincount(slots, minlength=len(self.slots))
            fractions = np.append(self._fractions, 1)[causes]
            kept = np.flatnonzero(fractions <= MAX_TESTED_FRACTION)
            indices, causes, ranks, fractions = indices[kept], causes[kept], ranks[kept], fractions[kept]
            gaps = (ranks - shift_within_groups(causes, ranks, last_ranks)).astype(np.float64)
            labels = frame["value"].gather(kept).to_numpy()
            gains, losses = ARRIVAL_GAIN * (fractions > 0), ARRIVAL_LOSS * fractions * gaps
            observations.append(Observations(indices, causes, gains, losses, measurements=gaps, labels=labels))
            state["new"].append((indices[fractions == 0], causes[fractions == 0], labels[fractions == 0]))
        return observations

    def score(self, batch: Batch, state: State) -> list[Scores]:
        """A new value needs no run: it scores the threshold's floor plus the log of its slot's sample size."""
        scores = super().score(batch, state)
        for indices, causes, labels in state.pop("new"):
            values = self.min_threshold + np.log2(self._sample_sizes[causes])
            scores.append(Scores(values, causes, indices, labels=labels))
        return scores

    def explain(self, cause: int, evidence: Evidence, symbols: Sequence[Symbol]) -> Explanation:
        slot = self.slots[self._find_slot(cause)]
        text = f"{slot.name} of {quote_message(symbols[slot.code])} is "
        text += quote_symbol(_mask_value(slot.name, evidence.label))
        if not self._fractions[cause]:
            text += ", a new value" + (f"; normally {quote_symbol(slot.mode)}" if slot.mode else "")
        elif evidence.event_count:
            fraction = format_percent(1 / float(np.mean(evidence.measurements)))
            text += f" in {fraction} of events ({format_count(evidence.event_count, 'time')})"
            text += f", normally {format_percent(self._fractions[cause])}"
        else:
            text += f" more often than the normal {format_percent(self._fractions[cause])}"
        return Explanation("unusual value", text)

    def accept(self, causes: Int64Array, excesses: Float64Array, labels: Sequence[Any]) -> Self:
        is_new = self._fractions[causes] == 0
        new = {
            (self._find_slot(causes[index]), _compute_digest(labels[index]))
            for index in np.flatnonzero(is_new).tolist()
        }
        detector = super().accept(causes[~is_new], excesses[~is_new], ())
        return msgspec.structs.replace(detector, accepted_values=tuple(sorted({*self.accepted_values, *new})))

    def describe_scope(self) -> str:
        return f"new or more frequent values of {format_count(len(self.slots), 'categorical field')}"

    def is_consistent(self, symbol_count: int) -> bool:
        return len(self.scales) == self._cause_offsets[-1] > 0 and all(
            slot.code < symbol_count and len(slot.digests) == len(slot.counts) and all(slot.counts)
            for slot in self.slots
        )

    @property
    def field_names(self) -> list[str]:
        return list(self._slots_by_name)

    def _find_cause(self, slot_index: int, value: str) -> int:
        """The cause of `value`, or -1 if it was accepted."""
        digest, digests, first = _compute_digest(value), self.slots[slot_index].digests, self._cause_offsets[slot_index]
        if digest in digests:
            return int(first) + 1 + digests.index(digest)
        return -1 if (slot_index, digest) in self.accepted_values else int(first)

    def _find_slot(self, cause: int) -> int:
        return int(np.searchsorted(self._cause_offsets, cause, side="right")) - 1

    @cached_property
    def _cause_offsets(self) -> Int64Array:
        return np.cumsum([0, *(len(slot.digests) + 1 for slot in self.slots)])

    @cached_property
    def _sample_sizes(self) -> Int64Array:
        return np.repeat([sum(slot.counts) for slot in self.slots], np.diff(self._cause_offsets))

    @cached_property
    def _fractions(self) -> Float64Array:
        return np.asarray(np.concatenate([[0, *slot.counts] for slot in self.slots]) / self._sample_sizes)

    @cached_property
    def _slots_by_name(self) -> dict[str, Int64Array]:
        return _index_slots([(slot.code, slot.name) for slot in self.slots])


def _get_slot_values(batch: Batch, structure: Structure, kind: str) -> Iterator[tuple[Slot, pl.Series]]:
    """Yield each slot of `kind` whose field occurs in `batch`, and its values in time order."""
    slots = [slot for slot in structure.slots if slot.kind == kind]
    fields = batch.get_fields({slot.name for slot in slots}, as_numbers=kind == "number")
    for slot in slots:
        if field := fields.get(slot.name):
            yield slot, field.values.filter(batch.codes[field.indices] == slot.code).alias("value")


def _index_slots(slots: Sequence[tuple[int, str]]) -> dict[str, Int64Array]:
    """For each field name, a table from a template's code to the index of that pair in `slots`, or -1."""
    size = max((code for code, _ in slots), default=0) + 1
    tables = {name: np.full(size, -1) for name in dict.fromkeys(name for _, name in slots)}
    for index, (code, name) in enumerate(slots):
        tables[name][code] = index
    return tables


def _measure_steps(batch: Batch, sources: list[int], state: State) -> tuple[Int64Array, Int64Array, Float64Array]:
    """For each event that has a predecessor: its index, `predecessor's code << 32 | code`, and the seconds between."""
    assert batch.timestamps is not None
    source_indices = map_codes(sources, batch.codes[batch.time_order])
    indices, groups = batch.time_order[source_indices >= 0], source_indices[source_indices >= 0]
    source_count = max(sources, default=-1) + 1
    last = state.get("last_of_sources", np.full((source_count, 2), -1))
    if (sessions := batch.sessions) is not None:
        indices, groups = (
            np.append(indices, sessions.indices),
            np.append(groups, sessions.session_indices + source_count),
        )
        last = np.vstack([last, sessions.restore_state(state.get("last_of_sessions"), [-1, -1])])
    codes, timestamps, last = batch.codes[indices].astype(np.int64), batch.timestamps[indices], last.T.copy()
    previous_codes = shift_within_groups(groups, codes, last[0])
    seconds = (timestamps - shift_within_groups(groups, timestamps, last[1])) / 1e6
    state["last_of_sources"] = last.T[:source_count]
    if sessions is not None:
        state["last_of_sessions"] = last.T[source_count:][~sessions.is_closed]
    kept = np.flatnonzero((previous_codes >= 0) & (codes >= 0))
    return indices[kept], previous_codes[kept] << 32 | codes[kept], seconds[kept]


def _has_trend(numbers: Float64Array) -> bool:
    if np.ptp(numbers) == 0:
        return False
    correlation = np.corrcoef(pl.Series(numbers).rank().to_numpy(), np.arange(len(numbers)))[0, 1]
    return bool(abs(correlation) > MAX_TREND_CORRELATION)


def _compute_digest(value: str) -> str:
    """24 bits tell a few values apart, and are too few to identify one."""
    return hashlib.sha256(value.encode(errors="replace")).hexdigest()[:6]


def _mask_value(name: str, value: str) -> str:
    return mask_text(f"{name}={value}").partition("=")[2]
