"""Anomaly detection: learn a baseline from normal data, and find the incidents in new data."""

from unbraid.anomalies.checker import Checker
from unbraid.anomalies.comparison import find_incidents_within
from unbraid.anomalies.diff import diff_logs
from unbraid.anomalies.learning import baseline
from unbraid.anomalies.model import Baseline

__all__ = ["Baseline", "Checker", "baseline", "diff_logs", "find_incidents_within"]
