"""The detectors. Where several flag one row, the first in `AnyDetector` gives its kind."""

from typing import get_args

from unbraid.anomalies.detectors import arrival, count, sequence, transition, values
from unbraid.anomalies.detectors.base import Detector

AnyDetector = (
    transition.NewMessageDetector
    | transition.SourceTransitionDetector
    | transition.SessionTransitionDetector
    | count.CountDetector
    | sequence.SequenceDetector
    | sequence.NeighborDetector
    | values.CategoryDetector
    | values.NumberDetector
    | values.DurationDetector
    | arrival.RateDetector
    | arrival.RateDropDetector
    | arrival.SilenceDetector
)

DETECTOR_TYPES: tuple[type[Detector], ...] = get_args(AnyDetector)
