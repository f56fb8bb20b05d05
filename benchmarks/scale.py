"""Files larger than memory, and clusters. It needs about 5 GB in the temporary directory."""

import sys
import tempfile
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from statistics import median

import numpy as np
import polars as pl

import unbraid as ub
from benchmarks.harness import (
    UNBRAID,
    Figure,
    measure_command,
    measure_median_time,
    measure_speedup,
    record_figure,
    require_maximum,
    require_minimum,
)
from benchmarks.streams import draw_sparse_rows, generate_mixture
from unbraid._scan.executors import start_local_cluster

ROW_COUNT, BLOCK_ROWS = 30_000_000, 1_000_000


@cache
def fit_generator():
    return ub.split(generate_mixture([8, 8, 8], 50_000, 0, rows=draw_sparse_rows)[0])


def write_table(path, row_count, first_block=0):
    """Write times and the events of three sources with eight symbols each."""
    model = fit_generator()
    names = pl.Series("event", [f"event_{symbol}" for symbol in model.symbols])
    with open(path, "wb") as file:
        for block in range(first_block, first_block + row_count // BLOCK_ROWS):
            rng = np.random.default_rng(block)
            milliseconds = block * BLOCK_ROWS * 20 + np.sort(rng.integers(BLOCK_ROWS * 20, size=BLOCK_ROWS))
            times = np.datetime64("2026-03-01", "ms") + milliseconds
            table = pl.DataFrame({"time": times, "event": names.gather(model.sample_codes(BLOCK_ROWS, rng))})
            table.write_csv(file, include_header=block == first_block)


def measure_speed() -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as directory:
        write_table(path := Path(directory, "events.csv"), ROW_COUNT)
        commands = (sys.executable, "-c", f"import polars; polars.read_csv({str(path)!r})"), (UNBRAID, "split", path)
        timings = [
            [measure_command(*each, repeats=1, warm_up=not repeat).seconds for each in commands] for repeat in range(5)
        ]
        seconds = median(unbraid_seconds for _, unbraid_seconds in timings)
        yield record_figure("unbraid split, a CSV of 30 million rows", seconds, "s")
        yield require_maximum(
            "  over a process that only calls read_csv",
            median(unbraid_seconds / polars_seconds for polars_seconds, unbraid_seconds in timings),
            3,
            "x",
        )
        yield require_maximum(
            "  over that call alone", seconds / measure_median_time(lambda: pl.read_csv(path)), 3, "x"
        )
    with tempfile.TemporaryDirectory() as directory:
        yield from _measure_cluster(Path(directory))


def measure_figures() -> Iterator[Figure]:
    yield from measure_speed()
    with tempfile.TemporaryDirectory() as directory:
        yield from _measure_memory(Path(directory))


def _measure_memory(directory):
    path, model, baseline = directory / "events.csv", directory / "model.json", directory / "baseline.json"
    write_table(path, BLOCK_ROWS)
    ub.split(path).save(model)
    ub.baseline(path, false_alarms=1e-5).save(baseline)
    write_table(path, 2 * ROW_COUNT)
    yield record_figure("a CSV of 60 million rows", size := path.stat().st_size / 1e9, "GB")
    for command, *arguments in ["split"], ["fit"], ["score", model], ["check", baseline]:
        cost = measure_command(UNBRAID, command, *arguments, path, repeats=1, findings=True)
        yield record_figure(f"unbraid {command} on it", cost.seconds, "s")
        yield require_minimum("  the file over its peak memory", size / cost.gigabytes, 4, "x")


def _measure_cluster(directory):
    """The workers have one core each, and this process, with both schedulers, competes with them for the cores."""
    from distributed import Client

    paths = [directory / f"day{index}.csv" for index in range(32)]
    for index, path in enumerate(paths):
        write_table(path, 4 * BLOCK_ROWS, 4 * index)
    with (
        start_local_cluster(1) as one,
        start_local_cluster(2) as two,
        Client(one) as one_worker,
        Client(two) as two_workers,
    ):

        def measure_gain(function, files, repeats):
            def run_on(client):
                return function(ub.scan(files, client=client))

            return measure_speedup(partial(run_on, two_workers), partial(run_on, one_worker), repeats)

        for name, function in ("split", ub.split), ("fit", ub.fit), ("fit at order 2", partial(ub.fit, order=2)):
            gain = measure_gain(function, paths, 11)  # Single timings vary by more than the margin over the target.
            yield require_minimum(f"two workers against one: {name}, 128 million rows", gain, 1.6, "x")
            gain = measure_gain(function, paths[:8], 5)
            yield record_figure("  on a quarter of the files, where the search weighs more", gain, "x")
