"""The time and size of a report on ten million events, each written by a process that has drawn nothing yet."""

import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

import unbraid as ub
from benchmarks.harness import record_figure, require_maximum

EVENT_COUNT = 10_000_000
TRAINING_EVENT_COUNT = 200_000


def _build_chain(size, rng, name):
    templates = [f"{name}.Worker: step {i} of request <*> finished on host <*> after <*> ms" for i in range(size)]
    return ub.Chain.from_matrix(rng.dirichlet(np.full(size, 2 / size), size), templates)


def _generate_log(rng):
    """300 long templates from five sources, with times and lines."""
    events = ub.Mixture([_build_chain(60, rng, f"service{number}") for number in range(5)]).sample(EVENT_COUNT)
    timestamps = 1_750_000_000 * 10**6 + rng.integers(1, 20_000, EVENT_COUNT).cumsum()
    return replace(events, timestamps=timestamps, lines=np.arange(1, EVENT_COUNT + 1))


def _take_prefix(events):
    return ub.Events.from_codes(events.codes[:TRAINING_EVENT_COUNT], events.symbols)


def build_mixture(rng):
    events = _generate_log(rng)
    return ub.split(_take_prefix(events)), events


def build_chain(rng):
    events = _generate_log(rng)
    return ub.fit(events, max_order=1), events


def build_check(rng):
    events = _generate_log(rng)
    return ub.baseline(_take_prefix(events)), events


def build_regimes(rng):
    chains = [ub.Chain.from_matrix(rng.dirichlet(np.full(4, 5), 4), "ACGT") for _ in range(3)]
    model = ub.Regimes(chains, 0.001 + 0.997 * np.eye(3))
    return model, ub.Events.from_codes(np.resize(model.sample(TRAINING_EVENT_COUNT).codes, EVENT_COUNT), "ACGT")


def build_sessions(rng):
    """A million sessions of ten events, some fifty open at once. Only drawing is timed, so they are given."""
    source = _build_chain(40, rng, "page")
    process = ub.Process.fit([source.sample(10, seed).sequences()[0] for seed in range(300)])
    starts = np.arange(EVENT_COUNT // 10)[:, None] * 10**6
    timestamps = (starts + rng.integers(1, 10**7, (EVENT_COUNT // 10, 10)).cumsum(1)).ravel()
    order = np.argsort(timestamps)
    codes, labels = source.sample(EVENT_COUNT).codes[order], (order // 10).astype(np.int32)
    ids = [None] * (EVENT_COUNT // 10)
    return ub.Sessions(process, source.symbols, codes, timestamps[order], labels, rng.random(EVENT_COUNT), ids), None


KINDS = {
    "mixture": build_mixture,
    "chain": build_chain,
    "sessions": build_sessions,
    "regimes": build_regimes,
    "check": build_check,
}


def measure_speed():
    for kind in KINDS:
        process = subprocess.run([sys.executable, "-m", __name__, kind], capture_output=True, text=True, check=True)
        seconds, cpu, megabytes = map(float, process.stdout.split())
        yield require_maximum(f"{kind} report, ten million events", seconds, 5, "s")
        yield record_figure(f"{kind} report, CPU time", cpu, "s")
        yield require_maximum(f"{kind} report, size", megabytes, 5, "MB")


def measure_figures():
    return measure_speed()


if __name__ == "__main__":
    model, data = KINDS[sys.argv[1]](np.random.default_rng(0))
    with tempfile.TemporaryDirectory() as output_directory:
        path, start, cpu_start = Path(output_directory, "report.html"), time.perf_counter(), time.process_time()
        model.report(path, data)
        print(time.perf_counter() - start, time.process_time() - cpu_start, path.stat().st_size / 1e6)
