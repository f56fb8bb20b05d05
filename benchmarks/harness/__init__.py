"""What a benchmark topic measures with."""

from benchmarks.harness.figures import (
    Figure,
    record_figure,
    require_maximum,
    require_maximum_rate,
    require_minimum,
    require_minimum_rate,
)
from benchmarks.harness.peers import Peer
from benchmarks.harness.setting import describe_machine, get_data_directory
from benchmarks.harness.timing import UNBRAID, Cost, measure_call, measure_command, measure_median_time, measure_speedup
from benchmarks.harness.trials import run_trials

__all__ = [
    "UNBRAID",
    "Cost",
    "Figure",
    "Peer",
    "describe_machine",
    "get_data_directory",
    "measure_call",
    "measure_command",
    "measure_median_time",
    "measure_speedup",
    "record_figure",
    "require_maximum",
    "require_maximum_rate",
    "require_minimum",
    "require_minimum_rate",
    "run_trials",
]
