"""Thresholds for all detectors, from their held-out scores and one false-alarm budget."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from math import floor, log
from typing import Annotated, NamedTuple

import msgspec
import numpy as np

from unbraid._arrays import Float64Array, Int64Array
from unbraid._text import format_count
from unbraid.anomalies.detectors.base import Detector, Positive

BUDGET_FRACTION = 0.85
"""The requested rate is an upper bound, and the rate of one baseline varies, so thresholds target this fraction."""

MIN_ALARM_COUNT = 2
"""A supported rate allows this many alarms in the normal data, because the maximum of a sample varies too much."""

TIE_MARGIN = 0.1
"""Bits added to a threshold. A new observation ties with a held-out one, but has slightly more data against it."""

INCIDENT_MARGIN = 4.0
"""The bits by which an isolated finding must exceed every held-out score to be an incident.

A tail of surprisals halves with each bit, so about one normal file in 17 of the same size has such a finding.
"""

TAIL_SIZE = 10


class Calibration(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """The thresholds, and the data behind them."""

    asked: Annotated[float, msgspec.Meta(gt=0, lt=1)]
    supported: Annotated[float, msgspec.Meta(gt=0, le=1)]
    """The requested rate, or else the lowest that the data supports."""
    size: Annotated[int, msgspec.Meta(gt=0, le=2**53)]
    """The number of sequences, or of events of a stream, that were scored."""
    novel: Annotated[int, msgspec.Meta(ge=0)]
    """How many of them have a symbol that the rest of the data lacks."""
    order_bits: Positive
    """The threshold of transitions, to which the scores of every other detector are shifted."""
    amount_bits: float | None = None
    """Format version 1 only: the threshold of counts."""
    thresholds: dict[str, float] = {}
    """By detector name."""
    incident_thresholds: dict[str, float] = {}
    """The score at which one isolated finding is an incident. Without an entry, every finding is."""

    def list_warnings(self, unit: str) -> list[str]:
        if self.supported <= self.asked:
            return []
        statement = (
            f"The normal data ({format_count(self.size, unit)}) supports a false-alarm rate of "
            f"{self.supported:.2g}, not {self.asked:.2g}."
        )
        if self.novel:
            cause = f"A new message is always flagged, and {self.novel:,} of these {unit}s had one that the rest lack."
            return [f"{statement} {cause} Learn from more data."]
        return [f"{statement} That takes about {self.supported / self.asked * (self.size + 1):,.0f} {unit}s."]


class HeldOutScores(NamedTuple):
    """One way of holding out the normal data. A unit is a sequence, or an event of a stream."""

    scores: Mapping[str, tuple[Int64Array, Float64Array]]
    """For each detector, distinct units that have no new symbol, and their scores. Others score 0."""
    novel_count: int


def calibrate_thresholds(
    validations: Sequence[HeldOutScores], detectors: Sequence[Detector], size: int, requested_rate: float
) -> Calibration:
    """Give each detector the highest threshold that any of `validations` requires. The first sets the common scale.

    With the threshold at the k-th highest of n held-out scores, a new score exceeds it with probability k / (n + 1).
    A new symbol is always an alarm, so those are subtracted from the budget first.
    """
    min_thresholds = {each.name: each.min_threshold for each in detectors} or {"": Detector.min_threshold}
    thresholds, maxima, min_alarm_count = dict(min_thresholds), dict(min_thresholds), MIN_ALARM_COUNT
    # With too few units for the rate, the tail is taken as exponential, and extended by this many of its scales.
    extension = max(-log(requested_rate * (size + 1)), 0)
    aggregates = {each.name for each in detectors if each.is_aggregate}
    for scores, novel_count in validations:
        tests = {name: pair for name, pair in scores.items() if pair[1].max(initial=0) > min_thresholds[name]}
        budget = floor(BUDGET_FRACTION * requested_rate * (size + 1) + 1e-9) - novel_count
        alarm_count = novel_count + len(tests)
        for name, threshold in zip(tests, _lower_thresholds(list(tests.values()), budget), strict=True):
            values = tests[name][1]
            if extension and name in aggregates:  # Weissman's estimator, which one outlier moves less than the maximum.
                base, scale, count = _fit_tail(values, size)
                threshold = base + scale * (log(count + 1) + extension)
                alarm_count += int((values > threshold).sum())
            thresholds[name] = max(thresholds[name], threshold + TIE_MARGIN)
            maxima[name] = max(maxima[name], float(values.max()) + INCIDENT_MARGIN)
        min_alarm_count = max(min_alarm_count, alarm_count)
    # Single steps and counts share the longest tail, which shows that the sample has not covered normal behaviour.
    scales = {
        name: _fit_tail(pair[1], size)[1] for name, pair in validations[0].scores.items() if name not in aggregates
    }
    thresholds |= {name: thresholds[name] + max(scales.values()) * extension for name in scales}
    return Calibration(
        asked=requested_rate,
        supported=max(requested_rate, min(min_alarm_count / (size + 1), 1.0)),
        size=size,
        novel=max(validation.novel_count for validation in validations),
        order_bits=next(iter(thresholds.values())),
        thresholds=thresholds,
        incident_thresholds=maxima,
    )


def _lower_thresholds(tests: Sequence[tuple[Int64Array, Float64Array]], budget: int) -> list[float]:
    """Lower the thresholds in turn, one rank at a time, while the union of their alarms fits in `budget`."""
    ranked = [np.append(np.sort(values)[::-1][: max(budget, 0) + 1], 0.0) for _, values in tests]

    def get_thresholds(step: int) -> list[float]:
        return [float(top[min((step + index) // len(tests), len(top) - 1)]) for index, top in enumerate(ranked)]

    def count_alarms(step: int) -> int:
        alarms = [units[values > bits] for (units, values), bits in zip(tests, get_thresholds(step), strict=True)]
        return len(np.unique(np.concatenate(alarms))) + len(tests)

    return get_thresholds(bisect_right(range(1, budget * len(tests) + 1), budget, key=count_alarms))


def _fit_tail(values: Float64Array, size: int) -> tuple[float, float, int]:
    """The base of the tail of `values`, the mean excess over it, and the number of values above it."""
    tail = np.sort(np.append(values, 0.0))[-min(TAIL_SIZE, size // 5) - 1 :]
    return float(tail[0]), float((tail - tail[0]).sum()) / max(len(tail) - 1, 1), len(tail) - 1
