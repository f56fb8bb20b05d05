"""`explain`: its time and memory against a parser, the size of its page, and its claims on nuisance streams."""

import os
import shutil
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

import unbraid as ub
from benchmarks.harness import (
    UNBRAID,
    Peer,
    measure_command,
    measure_speedup,
    record_figure,
    require_maximum,
    require_minimum,
    run_trials,
)
from benchmarks.nuisance import NUISANCE_KINDS, generate_nuisance_stream

EXAMPLE = Path(__file__).parents[1] / "examples" / "checkout.log"
LINE_COUNT = 2_000_000

# The probability, copies, mean delay in seconds and template of each step of a block's life.
_STEPS = (
    (1, 1, 0, "dfs.FSNamesystem: BLOCK* NameSystem.allocateBlock: /user/root/rand/_task_{n}/part-{n}. {block}"),
    (1, 3, 1, "dfs.DataNode$DataXceiver: Receiving block {block} src: /{ip}:{n} dest: /{ip}:50010"),
    (1, 3, 30, "dfs.DataNode$PacketResponder: PacketResponder {small} for block {block} terminating"),
    (1, 3, 0.2, "dfs.DataNode$PacketResponder: Received block {block} of size 67108864 from /{ip}"),
    (1, 3, 0.5, "dfs.FSNamesystem: BLOCK* NameSystem.addStoredBlock: blockMap updated: {ip}:50010 is added to {block}"),
    (0.2, 1, 300, "dfs.DataBlockScanner: Verification succeeded for {block}"),
    (0.2, 3, 200, "dfs.DataNode$DataXceiver: {ip}:50010 Served block {block} to /{ip}"),
    (0.003, 1, 20, "dfs.DataNode$DataXceiver: writeBlock {block} received exception java.io.IOException"),
    (0.8, 3, 900, "dfs.FSNamesystem: BLOCK* NameSystem.delete: {block} is added to invalidSet of {ip}:50010"),
    (0.8, 3, 100, "dfs.FSDataset: Deleting block {block} file /mnt/hadoop/dfs/data/current/subdir{small}/{block}"),
)


def write_block_log(path, line_count, seed=0):
    """Write `line_count` lines in the style of HDFS, with four new blocks a second and thousands open at once."""
    rng, block_count = np.random.default_rng(seed), line_count // 15
    seconds, identifiers = rng.exponential(0.25, block_count).cumsum(), rng.integers(1 << 62, size=block_count)
    frames = []
    for probability, copies, delay, template in _STEPS:
        seconds = seconds + rng.exponential(delay, block_count)
        blocks = np.repeat(np.flatnonzero(rng.random(block_count) < probability), copies)
        values = {
            "{block}": pl.format("blk_{}", pl.Series(identifiers[blocks])),
            "{ip}": pl.format("10.250.{}.{}", *map(pl.Series, rng.integers(1, 15, (2, len(blocks))))),
            "{n}": pl.Series(rng.integers(30_000, 60_000, len(blocks))),
            "{small}": pl.Series(rng.integers(3, size=len(blocks))),
        }
        parts = [values.get(part, pl.lit(part)) for part in template.replace("{", "|{").replace("}", "}|").split("|")]
        pid = pl.Series(rng.integers(10, 30_000, len(blocks)))
        frames.append(pl.select(second=pl.Series(seconds[blocks]), text=pl.concat_str(pid, pl.lit(" INFO "), *parts)))
    timestamp = pl.from_epoch(pl.col("second").cast(pl.Int64) + 1_226_260_000).dt.strftime("%y%m%d %H%M%S ")
    lines = pl.concat(frames).sort("second", maintain_order=True).head(line_count).select(timestamp + pl.col("text"))
    lines.write_csv(path, include_header=False, quote_style="never")
    return path


def prepare_tipping(path):
    import tipping

    with open(path) as file:
        lines = file.read().splitlines()
    return lambda: tipping.parse(lines)


def measure_opening(path):
    """Return the seconds until the timeline of the page at `path` is drawn, or None without Chromium."""
    from playwright.sync_api import sync_playwright

    if (executable := os.environ.get("UNBRAID_BROWSER") or shutil.which("chromium")) is None:
        return None
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=executable).new_context(offline=True).new_page()
        start = time.perf_counter()
        page.goto(path.as_uri())
        page.wait_for_selector(".explorer[aria-busy=false]")
        return time.perf_counter() - start


def measure_speed():
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        yield require_maximum("explain, 2,144 lines", measure_command(UNBRAID, "explain", EXAMPLE).seconds, 1.5, "s")
        cold = ["env", f"NUMBA_CACHE_DIR={directory / 'cache'}", UNBRAID, "explain", EXAMPLE]
        yield require_maximum("the same, first run", measure_command(*cold, repeats=1, warm_up=False).seconds, 15, "s")
        small, large = (write_block_log(directory / f"{n}.log", n) for n in (LINE_COUNT // 10, LINE_COUNT))
        small_cost, cost = (measure_command(UNBRAID, "explain", path, repeats=3) for path in (small, large))
        yield record_figure("explain, two million lines", cost.seconds, "s")
        yield require_maximum("its memory", cost.gigabytes, 2, "GB")
        yield require_maximum("its time over that of a tenth", cost.seconds / small_cost.seconds, 12, "x")
        yield require_maximum("its memory over that of a tenth", cost.gigabytes / small_cost.gigabytes, 12, "x")
        with Peer("tipping", prepare_tipping, str(large)) as peer:
            ratio = measure_speedup(lambda: ub.explain_log(large).summarize().to_dict(), peer, 1)
        yield require_minimum("speed over tipping.parse, which only parses", ratio, 2, "x")
        explanation, page = ub.explain_log(large), directory / "page.html"
        for label, with_lines in ("page", False), ("page with lines", True):
            start = time.perf_counter()
            explanation.report(page, with_lines=with_lines)
            yield record_figure(f"{label}, time to write", time.perf_counter() - start, "s")
            yield require_maximum(f"{label}, size", page.stat().st_size / 1e6, 10, "MB")
            if (seconds := measure_opening(page)) is not None:
                yield require_maximum(f"{label}, time to open", seconds, 2, "s")


def has_claim(kind, seed):
    """Whether `explain_log` finds a workflow, a session or an incident in a nuisance stream with Poisson times."""
    codes = generate_nuisance_stream(kind, seed)
    times = np.random.default_rng([seed, 1]).exponential(1e6, len(codes)).cumsum().astype("datetime64[us]")
    explanation = ub.explain_log(pl.DataFrame({"time": times, "event": [f"message {chr(97 + c)}" for c in codes]}))
    return bool(explanation.workflows.height or explanation.paths.height or explanation.incidents.height)


def measure_false_claims(trials=200):
    for kind in NUISANCE_KINDS:
        claim_count = sum(run_trials(partial(has_claim, kind), trials))
        yield require_maximum(f"streams with any claim, of {trials}: {kind}", claim_count, 0)


def measure_figures():
    yield from measure_speed()
    yield from measure_false_claims()
