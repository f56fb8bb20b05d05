"""Templates and fields of raw logs, and the cost of reading a table."""

import gzip
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import polars as pl

import unbraid as ub
from benchmarks import stack
from benchmarks.harness import (
    UNBRAID,
    Peer,
    get_data_directory,
    measure_command,
    measure_median_time,
    measure_speedup,
    record_figure,
    require_maximum,
    require_minimum,
)
from unbraid.io import as_events
from unbraid.io.logs.entries import match_lines

DRAIN_STRIDE = 50
"""Drain3 gets one line in this many: its time per line does not fall, and on some logs it grows without bound."""


def compute_grouping_accuracy(found, truth):
    """The fraction of lines whose template holds exactly the same lines as their true one."""
    found_sizes, true_sizes = Counter(found), Counter(truth)
    pairs = Counter(zip(found, truth, strict=True))
    exact = (size for (ours, true), size in pairs.items() if size == found_sizes[ours] == true_sizes[true])
    return sum(exact) / len(truth)


def read_lines(path):
    return (gzip.decompress(path.read_bytes()).decode() if path.suffix == ".gz" else path.read_text()).splitlines()


def list_raw_logs(data):
    return sorted((data / "rawlogs").glob("*.log"))


def repeat_with_new_digits(lines, copies):
    """Copies of a log with random digits in the second half of each line, so that lines do not simply repeat."""
    text = np.frombuffer("\n".join(lines * copies).encode(), np.uint8).copy()
    is_late = np.concatenate([np.arange(len(line.encode()) + 1) > max(30, len(line) // 2) for line in lines])
    is_digit = np.tile(is_late, copies)[:-1] & (text >= ord("0")) & (text <= ord("9"))
    text[is_digit] = np.random.default_rng(0).integers(ord("0"), ord("9") + 1, is_digit.sum())
    return text.tobytes().decode().split("\n")


def generate_diverse_logs(line_count=200_000):
    """Logs in which few lines repeat, even without their digits."""
    rng = np.random.default_rng(0)
    verbs = ["opened", "closed", "queued", "stored", "merged", "synced"]
    heads = [f"2026-03-14 10:{n // 4000:02}:00,120 INFO shop.Cart: {verbs[n % 6]} the" for n in range(line_count)]
    ids = rng.bytes(16 * line_count).hex()
    names = rng.integers(ord("g"), ord("z") + 1, (line_count, 2, 7), np.uint8).view("S7").astype(str)[:, :, 0].tolist()
    with_ids = [f"{head} cart {ids[32 * n : 32 * n + 32]} in {n % 90} ms" for n, head in enumerate(heads)]
    with_names = [
        f"{head} file {names[n][0]} of the account {names[n][1]} today" if n % 18 < 6 else f"{head} cart {n} in 3 ms"
        for n, head in enumerate(heads)
    ]
    return {"A new hexadecimal id in each line": with_ids, "New words in a third of the lines": with_names}


def prepare_drain(lines):
    from drain3 import TemplateMiner
    from drain3.template_miner_config import TemplateMinerConfig

    def mine_templates():
        miner = TemplateMiner(config=TemplateMinerConfig())
        return [miner.add_log_message(line)["cluster_id"] for line in lines]

    return mine_templates


def prepare_tipping(lines):
    import tipping

    return lambda: tipping.parse(lines)


def measure_against_drain(name, lines, directory):
    path = directory / "drain.log"
    path.write_text("\n".join(lines))
    with Peer("drain3", prepare_drain, lines[: len(lines) // DRAIN_STRIDE]) as peer:
        ratio = DRAIN_STRIDE * measure_speedup(lambda: ub.read(path), peer, repeats=3)
    return require_minimum(f"{name}: speed over Drain3, {len(lines):,} lines", ratio, 5, "x")


def measure_raw_log(path, directory):
    lines, options = repeat_with_new_digits(read_lines(path), 100), ub.read(path).reading
    yield measure_against_drain(path.stem, lines, directory)
    batches = [lines[start : start + 2000] for start in range(0, 40_000, 2000)]
    seconds = measure_median_time(lambda: [match_lines(batch, options) for batch in batches], repeats=3)
    yield require_minimum(f"{path.stem}: saved templates, batches of 2,000", 40_000 / seconds, 100_000, "lines/s")


def measure_against_tipping(data, directory):
    lines, path = read_lines(data / "sessions" / "hdfs.log.gz"), directory / "hdfs.log"
    path.write_text("\n".join(lines))
    with Peer("tipping", prepare_tipping, lines) as peer:
        yield require_minimum(
            "HDFS: read, speed over tipping", measure_speedup(lambda: ub.read(path), peer, repeats=3), 10, "x"
        )
        ratio = measure_speedup(lambda: ub.read(path).list_fields(), peer, repeats=3)
        yield require_minimum("HDFS: read and all fields, speed over tipping", ratio, 4, "x")
    path.write_text(stack.write_run(data, "normal_a", "kubectl", directory)[0].read_text() * 10)
    with Peer("tipping", prepare_tipping, read_lines(path)) as peer:
        ratio = measure_speedup(lambda: ub.read(path), peer, repeats=3)
        yield require_minimum("Stack behind kubectl: read, speed over tipping", ratio, 2, "x")


def measure_inspect_memory(data, directory):
    path = directory / "large.log"
    texts = {
        "HDFS": "\n".join([*read_lines(data / "sessions" / "hdfs.log.gz"), ""]),
        "Stack behind kubectl": stack.write_run(data, "normal_a", "kubectl", directory)[0].read_text(),
    }
    for name, text in texts.items():
        path.write_text(text[:20_000])
        startup = measure_command(UNBRAID, "inspect", path, repeats=1).gigabytes
        path.write_text(text * (170_000_000 // len(text)))
        gigabytes = measure_command(UNBRAID, "inspect", path, repeats=1, warm_up=False).gigabytes - startup
        yield require_maximum(
            f"{name}: memory of inspect over the file's size", 1e9 * gigabytes / path.stat().st_size, 4, "x"
        )


def measure_table(directory, row_count=10**7):
    rng = np.random.default_rng(0)
    codes = rng.integers(50, size=row_count)
    yield require_maximum("Ten million integers to events", measure_median_time(lambda: as_events(codes)), 0.1, "s")
    times = np.datetime64("2026-01-01", "us") + np.cumsum(rng.integers(10**6, size=row_count))
    path = directory / "events.csv"
    pl.DataFrame({"time": times, "event": "E" + pl.Series(codes).cast(pl.String)}).write_csv(path)
    ratio = measure_speedup(lambda: pl.read_csv(path), lambda: ub.read(path), repeats=3)
    yield require_maximum("Ten million timed rows: time over polars.read_csv", ratio, 1.5, "x")


def measure_grouping(data):
    """The trivial rule takes the words of a line that hold no digit for its template."""
    truths = {path: read_lines(path.with_suffix(".truth.txt")) for path in list_raw_logs(data)}
    truths[data / "sessions" / "openssh.log.gz"] = pl.read_csv(data / "logs" / "openssh_2k.csv")["event"].to_list()
    for path, truth in truths.items():
        name, found = path.name.partition(".")[0], ub.read(path).to_frame()["event"].to_list()
        yield require_minimum(f"{name}: grouping accuracy", compute_grouping_accuracy(found, truth), 0.9)
        trivial = pl.Series(read_lines(path)).str.replace_all(r"\S*\d\S*", "").to_list()
        yield record_figure(
            f"{name}: grouping accuracy of the words without digits", compute_grouping_accuracy(trivial, truth)
        )


def measure_stack_forms(data, directory):
    """Whether each line has its true service, and the same template in every envelope."""
    line_count = agreeing_count = 0
    for run in stack.RUNS:
        frames = []
        for form in "compose", "kubectl", "journal":
            path, records = stack.write_run(data, run, form, directory)
            events = ub.read(path)
            frames.append(
                dict(zip(events.lines, zip(*map(events.column, ("service", "event")), strict=True), strict=True))
            )
        for line, record in enumerate(records, 1):
            results = {frame.get(line, (None, None)) for frame in frames}
            agreeing_count += len(results) == 1 and results.pop()[0] == record.service
        line_count += len(records)
    return require_minimum(
        f"Stack: lines that agree in all envelopes, of {line_count:,}", agreeing_count / line_count, 1
    )


def measure_speed():
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        if data := get_data_directory():
            yield from measure_against_tipping(data, directory)
            yield from measure_inspect_memory(data, directory)
            for path in list_raw_logs(data):
                yield from measure_raw_log(path, directory)
        for log_name, lines in generate_diverse_logs().items():
            yield measure_against_drain(log_name, lines, directory)
        yield from measure_table(directory)


def measure_figures():
    yield from measure_speed()
    if data := get_data_directory():
        yield from measure_grouping(data)
        with tempfile.TemporaryDirectory() as name:
            yield measure_stack_forms(data, Path(name))
