"""Start-up latency of the command line."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import unbraid as ub
from benchmarks.harness import UNBRAID, Figure, measure_command, record_figure, require_maximum

EXAMPLE = Path(__file__).parents[1] / "examples" / "shop.log"


def measure_speed() -> Iterator[Figure]:
    yield require_maximum("unbraid --help", measure_command(UNBRAID, "--help").seconds, 0.3, "s")
    yield require_maximum("unbraid split --help", measure_command(UNBRAID, "split", "--help").seconds, 0.3, "s")
    with tempfile.TemporaryDirectory() as directory:
        log, table = Path(directory, "shop.log"), Path(directory, "shop.csv")
        log.write_text("".join(EXAMPLE.read_text().splitlines(keepends=True)[:2000]))
        ub.read(log).to_frame().write_csv(table)
        for name, file in ("raw log", log), ("table", table):
            cost = measure_command(UNBRAID, "split", file)
            yield require_maximum(f"split a {name} of 2,000 rows", cost.seconds, 1.5, "s")
        yield record_figure("  its peak memory", cost.gigabytes, "GB")

        empty_cache = f"NUMBA_CACHE_DIR={Path(directory, 'cache')}"
        first = measure_command("env", empty_cache, UNBRAID, "split", log, repeats=1, warm_up=False)
        yield require_maximum("the first run, which compiles", first.seconds, 15, "s")


def measure_figures() -> Iterator[Figure]:
    return measure_speed()
