"""Which injected faults become incidents, how early they are alerted, and what `diff` finds in failed CI jobs.

The second stack is `recordings/stack`. Set UNBRAID_SECOND_STACK to the output directory of `telemetry_stack/record.py`
to measure a new recording instead.
"""

import gzip
import os
import random
import re
import tempfile
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import cache
from itertools import groupby
from pathlib import Path
from unittest import mock

import polars as pl

import unbraid as ub
from benchmarks import stack
from benchmarks.harness import (
    UNBRAID,
    get_data_directory,
    measure_command,
    record_figure,
    require_maximum,
    require_minimum,
)
from unbraid.anomalies import diff_logs, find_incidents_within
from unbraid.io.follow import Block

EXPECTED_KINDS = {
    "slow": {"slow step", "unusual value"},
    "errors": {"burst", "unusual value"},
    "brute_force": {"burst"},
    "cron_stopped": {"silence", "early end", "missing step"},
    "worker_stopped": {"silence", "early end", "missing step"},
    "backend_killed": {"new message"},
    "rate_drop": {"silence"},
}
ONSET_TOLERANCE_SECONDS = 3
MAX_DELAY_SECONDS = 10


def get_epoch_seconds(time):
    return time.replace(tzinfo=UTC).timestamp()


def match_incidents(incidents, fault):
    return [
        incident
        for incident in incidents.iter_rows(named=True)
        if fault.start - ONSET_TOLERANCE_SECONDS <= get_epoch_seconds(incident["start"]) <= fault.end
        and EXPECTED_KINDS[fault.name] & set(incident["kinds"])
    ]


def count_found(incidents, faults):
    return sum(bool(match_incidents(incidents, fault)) for fault in faults)


def measure_alert_delays(baseline, path, records, faults):
    """Replay `path` without waiting. A delay ends at the last line written when the fault's incident opened."""
    lines, written_time, opening_times, closed = path.read_bytes().splitlines(keepends=True), 0.0, {}, []

    def get_block_key(pair):
        """A block is one second while an alert is due. Longer blocks elsewhere can only lengthen a delay."""
        ages = [pair[0].time - fault.start for fault in faults if fault.start <= pair[0].time]
        return len(ages), min(int(min(ages, default=0)), MAX_DELAY_SECONDS)

    def generate_blocks(*_, **__):
        nonlocal written_time
        for _, block in groupby(zip(records, lines, strict=True), get_block_key):
            block_records, block_lines = zip(*block, strict=True)
            written_time = block_records[-1].time
            yield Block(b"".join(block_lines))

    with mock.patch("unbraid.io.follow.poll_file", generate_blocks):
        for alerts in baseline.follow_incidents("-"):
            opening_times |= dict.fromkeys(alerts.filter(status="open")["incident"], written_time)
            closed.append(alerts.filter(status="closed"))
    matches = [match_incidents(pl.concat(closed), fault) for fault in faults]
    return [
        min((opening_times[each["incident"]] - fault.start for each in incidents), default=float("inf"))
        for fault, incidents in zip(faults, matches, strict=True)
    ]


def measure_stack(data, name, forms):
    faults = stack.read_faults(data)
    for form in forms:
        with tempfile.TemporaryDirectory() as directory:
            (training, _), (normal, _), (faulty, records) = (
                stack.write_run(data, run, form, Path(directory)) for run in stack.RUNS
            )
            baseline, title = ub.baseline(training), f"{name}, {form}"
            incidents = baseline.find_incidents(faulty)
            yield require_minimum(f"{title}: faults found", count_found(incidents, faults), 6)
            yield require_maximum(f"{title}: incidents", len(incidents), 12)
            yield require_maximum(f"{title}: incidents in the normal run", len(baseline.find_incidents(normal)), 1)
            delays = measure_alert_delays(baseline, faulty, records, faults)
            yield require_maximum(f"{title}: longest delay of a live alert", max(delays), MAX_DELAY_SECONDS, "s")
            if form == "kubectl":
                new = incidents.filter(pl.col("kinds").list.contains("new message")).with_columns(kinds=["new message"])
                yield record_figure(f"{title}: faults found by new messages alone", count_found(new, faults))
                within = find_incidents_within(faulty)
                yield record_figure(f"{title}: faults found without a baseline", count_found(within, faults))
                yield record_figure(f"{title}: incidents within the normal run", len(find_incidents_within(normal)))
                yield record_figure(f"{title}: differences between the normal runs", len(diff_logs(training, normal)))


def write_records(path, records, is_rounded=False):
    """Write `records` as journald does: with microseconds, or else in whole seconds."""
    text = "".join(stack.format_record(record, "journal") + "\n" for record in records)
    path.write_text(re.sub(r"(?m)^(.{15})\.\d+", r"\1", text) if is_rounded else text, encoding="utf-8")
    return path


def measure_training_variations(data, name, directory):
    first, second, faulty = (stack.read_records(data, run) for run in stack.RUNS)
    variations = {
        "normal runs swapped": (second, first, False),
        "times in whole seconds": (first, second, True),
        "30 s of training": ([each for each in first if each.time < first[0].time + 30], second, False),
    }
    for variation, (training, normal, is_rounded) in variations.items():
        baseline, title = (
            ub.baseline(write_records(directory / "training.log", training, is_rounded)),
            f"{name}, {variation}",
        )
        incidents = baseline.find_incidents(write_records(directory / "faulty.log", faulty, is_rounded))
        yield require_minimum(f"{title}: faults found", count_found(incidents, stack.read_faults(data)), 6)
        yield require_maximum(f"{title}: incidents", len(incidents), 12)
        incidents = baseline.find_incidents(write_records(directory / "normal.log", normal, is_rounded))
        yield record_figure(f"{title}: incidents in the normal run", len(incidents))


def measure_load_changes(data, name, service, directory):
    """Remove or add clients of `service`, an access log whose lines start with the client's address."""
    training, normal = (
        [each for each in stack.read_records(data, run) if each.service == service] for run in stack.RUNS[:2]
    )
    baseline, start = ub.baseline(write_records(directory / "training.log", training)), normal[0].time
    shifted = [replace(each, time=each.time - training[0].time + start) for each in training]

    def is_kept(record, fraction):
        return random.Random(record.text.split()[0]).random() < fraction

    runs = {
        "half the load": [each for each in normal if is_kept(each, 0.5)],
        "twice the load": sorted(normal + shifted, key=lambda record: record.time),
        "a tenth of the load for 40 s": [
            each for each in normal if not 40 < each.time - start < 80 or is_kept(each, 0.1)
        ],
    }
    for change, records in runs.items():
        incidents = baseline.find_incidents(write_records(directory / "changed.log", records))
        yield record_figure(f"{name}, {service} alone, {change}: incidents", len(incidents))
    drop = stack.Fault("rate_drop", start + 40, start + 80)
    yield require_minimum(f"{name}, {service} alone: drops in rate found", count_found(incidents, [drop]), 1)


def measure_ci_jobs(data):
    found_count = line_count = top_count = 0
    for directory in sorted((data / "ci").iterdir()):
        labels = re.findall(r"line: \|\n\s*(.*)", (directory / "labels.yaml").read_text())
        lines = gzip.decompress((directory / "bad.log.gz").read_bytes()).decode(errors="replace").split("\n")
        incidents = diff_logs(directory / "good.log.gz", directory / "bad.log.gz")
        reported, top = (
            [lines[number - 1] for number in frame["lines"].explode().drop_nulls().unique()]
            for frame in (incidents, incidents.head(3))
        )
        found_count += sum(any(label in line for line in reported) for label in labels)
        line_count += len(reported)
        top_count += any(label in line for label in labels for line in top)
    yield require_minimum("diff: labels found, of 33", found_count, 32)
    yield require_maximum("diff: lines reported", line_count, 60)
    yield require_minimum("diff: pairs with a label in the top three incidents, of 5", top_count, 4)


def write_long_run(data, path, copies):
    """Write the run `normal_b` `copies` times, each where the last ended, and return the number of lines."""
    records = stack.read_records(data, "normal_b")
    text = "".join(stack.format_record(record, "compose") + "\n" for record in records)
    step = round(records[-1].time - records[0].time)

    @cache
    def shift_time(time_of_day, seconds):
        return f"{datetime.strptime(time_of_day, '%H:%M:%S') + timedelta(seconds=seconds):%H:%M:%S}"

    with path.open("w", encoding="utf-8") as file:
        parts = re.split(r"(?<!\d)(10:\d\d:\d\d)", text)
        for copy in range(copies):
            file.writelines(shift_time(part, copy * step) if index % 2 else part for index, part in enumerate(parts))
    return copies * text.count("\n")


def measure_speed():
    if not (data := get_data_directory()):
        return
    with tempfile.TemporaryDirectory() as directory:
        log, model = Path(directory, "long.log"), Path(directory, "normal.json")
        ub.baseline(stack.write_run(data, "normal_a", "compose", Path(directory))[0]).save(model)
        count = write_long_run(data, log, 24)
        script = 'head -n "$1" "$2" | "$3" check "$4" - --follow --json; test $? -le 1'
        start_up, full = (
            measure_command("sh", "-c", script, "sh", str(size), log, UNBRAID, model, repeats=1).seconds
            for size in (100, count)
        )
        yield require_minimum(
            "follow the stack with all detectors, after start-up", count / (full - start_up), 2e5, "lines/s"
        )
        yield record_figure("start-up of check --follow", start_up, "s")


def measure_figures():
    second = Path(os.environ.get("UNBRAID_SECOND_STACK") or Path(__file__).with_name("recordings"))
    stacks = [
        (get_data_directory(), "stack", stack.FORMS, "nginx"),
        (second, "second stack", ("compose", "kubectl"), "proxy"),
    ]
    for data, name, forms, access_log in stacks:
        if data:
            yield from measure_stack(data, name, forms)
            with tempfile.TemporaryDirectory() as directory:
                yield from measure_training_variations(data, name, Path(directory))
                yield from measure_load_changes(data, name, access_log, Path(directory))
    if data := get_data_directory():
        yield from measure_ci_jobs(data)
    yield from measure_speed()
