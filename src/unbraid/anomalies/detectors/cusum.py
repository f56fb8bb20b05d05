"""The base of the detectors that test runs of events: one slow request is normal, and thirty in a row are not."""

from dataclasses import dataclass
from typing import ClassVar, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from unbraid._arrays import Float64Array, Int64Array
from unbraid._jit import jit_kernel
from unbraid.anomalies.batch import Batch
from unbraid.anomalies.detectors.base import Detector, Positive, Scores, State
from unbraid.io.timestamps import NO_TIME

MAX_DRAWDOWN = 8.0
"""A run ends when its sum has fallen this many bits below its peak."""
MAX_GAIN = 10.0
"""The bits of one observation are capped, so that it is never anomalous alone."""
MIN_REPORTED_SUM = 3.0
PEAK_MARGIN = 1.5
"""A cause must exceed its highest score in the training data by this factor."""

NULL_RATE_MARGIN = 1.5
RATE_RATIO = 4.0
"""A test of arrivals compares `NULL_RATE_MARGIN` times the normal rate with this multiple of that."""
ARRIVAL_GAIN = float(np.log2(RATE_RATIO))
ARRIVAL_LOSS = NULL_RATE_MARGIN * (RATE_RATIO - 1) / float(np.log(2))
"""The bits that an arrival adds to a Poisson log-likelihood ratio, and that an expected arrival removes."""


@dataclass(frozen=True)
class Observations:
    """Log-likelihood ratios in bits, in time order for each accumulator."""

    indices: Int64Array
    causes: Int64Array
    gains: Float64Array
    losses: Float64Array
    """Subtracted before the gain is added."""
    accumulators: Int64Array | None = None
    """By default there is one for each cause."""
    drawdowns: Float64Array | float = 0.0
    """Added to MAX_DRAWDOWN."""
    measurements: Float64Array | None = None
    """By default, the running count of the observations of each accumulator."""
    labels: NDArray[np.object_] | None = None


class CusumDetector(Detector, frozen=True, kw_only=True):
    """Scores an event by the cumulative sum of the log-likelihood ratios of its cause (Page's CUSUM)."""

    min_threshold = 16.0
    is_sequential = True
    bits_per_second: ClassVar[float] = 5.0
    """Events that are close in time are not independent, so a score grows at about this rate at most."""
    burst_exponent: ClassVar[float] = 0.4
    """A sum `s` that arrives in an instant scores `s ** burst_exponent`."""

    scales: tuple[Positive, ...] = ()
    """The divisor of each cause's scores, which is above 1 if its normal data is overdispersed."""

    def observe_batch(self, batch: Batch, state: State) -> list[Observations]:
        """Compute the log-likelihood ratios of `batch`."""
        raise NotImplementedError

    @property
    def accumulator_count(self) -> int:
        return len(self.scales)

    def fit_scales(self, batch: Batch, min_scales: Float64Array) -> tuple[Self, None] | None:
        """Finish `fit`: raise `min_scales`, one for each cause, by its peak score in the training `batch`."""
        if not len(min_scales):
            return None
        peaks = np.zeros(len(min_scales))
        for scores in msgspec.structs.replace(self, scales=(1.0,) * len(peaks)).score(batch, {}):
            np.maximum.at(peaks, scores.causes, scores.values)
        scales = np.maximum(PEAK_MARGIN * peaks / self.min_threshold, min_scales).round(2)
        return msgspec.structs.replace(self, scales=tuple(scales.tolist())), None

    def score(self, batch: Batch, state: State) -> list[Scores]:
        if "sums" not in state:
            state["sums"] = np.zeros((self.accumulator_count, 5))
            state["observed"] = np.full(self.accumulator_count, batch.start_time or NO_TIME)
        return [self._score_observations(each, batch, state) for each in self.observe_batch(batch, state)]

    def _score_observations(self, observations: Observations, batch: Batch, state: State) -> Scores:
        indices, causes = observations.indices, observations.causes
        accumulators = causes if observations.accumulators is None else observations.accumulators
        allowances, normal_times = np.full(len(indices), np.inf), None
        if batch.timestamps is not None:
            timestamps = batch.timestamps[indices]
            normal_times = shift_within_groups(accumulators, timestamps, state["observed"])
            allowances = (timestamps - normal_times.astype(np.float64)).clip(0) * self.bits_per_second / 1e6
        drawdowns = np.full(len(indices), MAX_DRAWDOWN) + observations.drawdowns
        gains, losses, results = observations.gains, observations.losses, np.empty((4, len(indices)))
        _accumulate_runs(accumulators, gains, losses, allowances, drawdowns, state["sums"], results)
        kept = np.flatnonzero((gains > losses) & (results[0] >= MIN_REPORTED_SUM))
        (sums, limits, runs, counts), causes = results[:, kept], causes[kept]
        values = np.minimum(sums, limits + sums**self.burst_exponent) / np.array(self.scales)[causes]
        return Scores(
            self.reduce_accepted(values, causes),
            causes,
            indices[kept],
            labels=None if observations.labels is None else observations.labels[kept],
            measurements=counts if observations.measurements is None else observations.measurements[kept],
            runs=accumulators[kept] << 40 | runs.astype(np.int64),
            is_run_open=runs == state["sums"][accumulators[kept], 3],
            normal_times=None if normal_times is None else normal_times[kept],
        )


def round_significant(value: float) -> float:
    """Four significant digits are enough for a parameter, and do not preserve an account or telephone number."""
    return float(f"{value:.4g}")


def shift_within_groups(groups: Int64Array, values: Int64Array, last_values: Int64Array) -> Int64Array:
    """Return the preceding value of each entry's group. `last_values` supplies the first, and is updated."""
    previous = np.empty(len(values), np.int64)
    _shift_within_groups(groups, values, last_values, previous)
    return previous


@jit_kernel
def _shift_within_groups(groups: Int64Array, values: Int64Array, last_values: Int64Array, previous: Int64Array) -> None:
    for index in range(len(groups)):
        previous[index], last_values[groups[index]] = last_values[groups[index]], values[index]


@jit_kernel
def _accumulate_runs(
    accumulators: Int64Array,
    gains: Float64Array,
    losses: Float64Array,
    allowances: Float64Array,
    drawdowns: Float64Array,
    states: Float64Array,
    results: Float64Array,
) -> None:
    """A state is a sum, its peak, the allowances that the run has used, the number of the run, and a running count."""
    for index in range(len(accumulators)):
        state = states[accumulators[index]]
        total, allowance = state[0] - losses[index], allowances[index]
        if total <= 0 or total < state[1] - drawdowns[index]:
            total, state[1], state[2] = 0.0, 0.0, 0.0
            state[3] += 1
            allowance = min(allowance, gains[index])
        state[0] = total + gains[index]
        state[1] = max(state[1], state[0])
        state[2] = min(state[2] + allowance, state[0])
        state[4] += 1
        results[0, index], results[1, index] = state[0], state[2]
        results[2, index], results[3, index] = state[3], state[4]
