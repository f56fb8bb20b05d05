"""Time and memory of a call or a command."""

import resource
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.harness.peers import Peer

UNBRAID = Path(sys.executable).with_name("unbraid")

# A child's peak memory starts at its parent's, so a bare interpreter stands between this process and the command.
_LAUNCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
status = subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL).returncode
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(time.perf_counter() - start, used.ru_maxrss, used.ru_utime + used.ru_stime)
sys.exit(status)
"""
_BYTES_IN_RSS_UNIT = 1 if sys.platform == "darwin" else 1024


class Cost(NamedTuple):
    seconds: float
    gigabytes: float
    cpu_seconds: float = 0.0
    stderr: str = ""
    """What a command wrote to standard error."""


def _time_call(work: Callable[[], object]) -> float:
    if isinstance(work, Peer):
        return work()
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def measure_median_time(work: Callable[[], object], repeats: int = 5) -> float:
    """Wall time in seconds."""
    work()
    return median(_time_call(work) for _ in range(repeats))


def measure_speedup(ours: Callable[[], object], theirs: Callable[[], object], repeats: int = 5) -> float:
    """The median of their time over ours. The two alternate, so that both run under the same load."""
    ours(), theirs()
    return median(_time_call(theirs) / _time_call(ours) for _ in range(repeats))


def measure_call(work: Callable[[], object], max_repeats: int = 3, timeout: float = 12.0) -> Cost:
    """The minimum times of the calls that start within `timeout` seconds, and this process's peak memory so far."""
    times, end = [], time.perf_counter() + timeout
    while len(times) < max_repeats and time.perf_counter() < end:
        start = time.process_time()
        times.append((_time_call(work), time.process_time() - start))
    seconds, cpu_seconds = map(min, zip(*times, strict=True))
    return Cost(seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _BYTES_IN_RSS_UNIT / 1e9, cpu_seconds)


def measure_command(*command: str | Path, repeats: int = 5, warm_up: bool = True, findings: bool = False) -> Cost:
    """The median times and the peak memory of a command, which must succeed. With `findings`, it may exit with 1."""

    def run() -> Cost:
        process = subprocess.run([sys.executable, "-c", _LAUNCHER, *command], capture_output=True, text=True)
        if process.returncode not in (0, int(findings)) or "Traceback" in process.stderr:
            raise RuntimeError(f"exit status {process.returncode}: {process.stderr}")
        seconds, peak, cpu_seconds = map(float, process.stdout.split())
        return Cost(seconds, peak * _BYTES_IN_RSS_UNIT / 1e9, cpu_seconds, process.stderr)

    if warm_up:
        run()
    seconds, gigabytes, cpu_seconds, stderr = zip(*(run() for _ in range(repeats)), strict=True)
    return Cost(median(seconds), max(gigabytes), median(cpu_seconds), stderr[-1])
