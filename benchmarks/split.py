"""The accuracy of `split` on generated and real streams, and its speed."""

import gzip
import sys
from dataclasses import replace
from functools import partial
from itertools import combinations, product
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory

import numpy as np

import unbraid as ub
from benchmarks import stack, streams
from benchmarks.harness import (
    Figure,
    get_data_directory,
    measure_command,
    measure_median_time,
    record_figure,
    require_maximum,
    require_maximum_rate,
    require_minimum,
    require_minimum_rate,
)
from benchmarks.nuisance import NUISANCE_KINDS, generate_nuisance_stream

RECOVERY = [
    ("4-5-6", (4, 5, 6), 1_000, "independent", 0.90),
    ("4-5-6", (4, 5, 6), 2_000, "independent", 0.97),
    ("4-5-6", (4, 5, 6), 2_000, "markov", 0.95),
    ("4-5-6", (4, 5, 6), 5_000, "bursty", 0.90),
    ("5x10", (10,) * 5, 3_000, "independent", 0.95),
]
TIME_KINDS = ("none", "random", "even", "tied")
"""Uninformative times. Trials cycle through them, so that each rate covers them all."""

CASE_LOGS = (
    "receipt",
    "sepsis",
    "helpdesk",
    "bpic2012",
    "hospital_billing_10k",
    "bpic2013_closed_problems",
    "traffic_fines_10k",
)
OTHER_CLOCK_SETS = [
    ("apache", "spark", "healthapp"),
    ("hadoop", "hdfs", "openssh"),
    ("mac", "openstack", "spark"),
    ("healthapp", "openssh"),
]
LOUVAIN_ARI = {"openstack": 0.50, "thunderbird": 0.97, "android": 0.23}
"""The better of Louvain communities by adjacency after a short gap, and by TF-IDF similarity."""


def find_groups(data, **options):
    return {frozenset(group) for group in ub.split(data, **options).groups}


def compare_labels(truth, predicted):
    """Return the adjusted Rand index and the homogeneity."""
    truth = np.unique(truth, return_inverse=True)[1]
    return streams.compute_adjusted_rand(truth, predicted), streams.compute_homogeneity(truth, predicted)


def score_labels(events, truth):
    return compare_labels(truth, ub.split(events).label(events))


def is_recovered(sizes, event_count, switch, seed):
    stream, groups = streams.generate_mixture(sizes, event_count, seed, switch=switch)
    return find_groups(streams.add_uninformative_times(stream, TIME_KINDS[seed % 4], seed)) == groups


def measure_recovery():
    for name, sizes, event_count, switch, target in RECOVERY:
        title = f"exact recovery, {name}, {event_count:,} events, {switch} switch"
        yield require_minimum_rate(title, partial(is_recovered, sizes, event_count, switch), target)

    def is_parity_recovered(seed):
        stream, groups = streams.generate_parity_mixture(10_000, seed)
        return find_groups(stream, max_order=3) == groups

    yield require_minimum_rate("exact recovery, two exclusive-or sources, 10,000 events", is_parity_recovered, 0.95)


def has_false_finding(event_count, seed):
    kind = ("uniform", "zipf", "dense")[seed % 3]
    stream = streams.generate_null_stream(kind, event_count, seed)
    groups = find_groups(streams.add_uninformative_times(stream, TIME_KINDS[seed % 4], seed))
    return sum(len(group) > 1 for group in groups) > (kind == "dense")


def measure_false_findings():
    for count in (300, 3_000, 100_000):
        yield require_maximum_rate(f"false findings, {count:,} events", partial(has_false_finding, count), 0.01)


def measure_nuisance():
    for kind in NUISANCE_KINDS:

        def has_sources(seed, kind=kind):
            events = streams.add_uninformative_times(generate_nuisance_stream(kind, seed), TIME_KINDS[seed % 4], seed)
            return ub.split(events).finding.verdict == "sources"

        yield require_maximum_rate(f"several sources in a nuisance stream: {kind}", has_sources, 0.05, trials=200)


def score_case_logs(data, source_count, switch, *, by_time=False):
    logs = [streams.read_case_events(data, name, by_time=by_time)[:5_000] for name in CASE_LOGS]
    selections = [(logs * 2)[first : first + source_count] for first in range(len(logs))]
    return mean(
        score_labels(*streams.interleave_logs(each, 5_000, seed, switch))[0] for seed, each in enumerate(selections)
    )


def measure_interleaved_logs(data):
    for by_time, switch in ((False, "independent"), (False, "bursty"), (True, "independent")):
        for count in (3, 5):
            name = f"ARI, {count} interleaved case logs{' in time order' * by_time}, {switch} switch"
            yield require_minimum(name, score_case_logs(data, count, switch, by_time=by_time), 0.95)
    yield require_minimum("ARI, interleaved system logs", score_system_logs(data), 0.90)


def score_system_logs(data):
    scores = []
    for systems in streams.CLOCK_SETS + OTHER_CLOCK_SETS:
        logs = [streams.read_log(data, system)["event"] for system in systems]
        scores.append(score_labels(*streams.interleave_logs(logs, 2_000 * len(logs), 0))[0])
    return mean(scores)


def score_clock_merged_logs(data, sets=streams.CLOCK_SETS, transform=lambda timestamps: timestamps, seed_count=3):
    scores = []
    for systems, seed in product(sets, range(seed_count)):
        events, truth = streams.merge_logs_by_clock(data, systems, seed)
        scores.append(score_labels(replace(events, timestamps=transform(events.timestamps)), truth))
    return np.mean(scores, axis=0)


def measure_clock_merged_logs(data):
    ari, homogeneity = score_clock_merged_logs(data)
    yield require_minimum("ARI, clock-merged logs", ari, 0.90)
    yield require_minimum("homogeneity, clock-merged logs", homogeneity, 0.97)
    merges = (streams.merge_logs_by_clock(data, systems) for systems in streams.CLOCK_SETS)
    yield record_figure(
        "ARI, a source for each symbol", mean(compare_labels(truth, events.codes)[0] for events, truth in merges)
    )
    yield record_figure("ARI, four other clock-merged sets", score_clock_merged_logs(data, OTHER_CLOCK_SETS)[0])
    for name, transform in ("a one-second clock", lambda times: times // 10**6 * 10**6), ("no times", lambda _: None):
        yield record_figure(
            f"ARI, clock-merged logs with {name}", score_clock_merged_logs(data, transform=transform)[0]
        )


def score_raw_merges(data):
    """Return the mean ARI and homogeneity of each three of the raw logs merged by clock, and the trivial ARI."""
    scores = []
    for systems in combinations(streams.RAW_PREFIXES, 3):
        with TemporaryDirectory() as directory:
            events, truth = streams.merge_raw_logs_by_clock(data, systems, Path(directory) / "merged.log")
            trivial = compare_labels(truth, events.to_input_order(events.codes))[0]
            scores.append((*score_labels(events, truth), trivial))
    return np.mean(scores, axis=0)


def measure_raw_merges(data):
    names = "ARI, clock-merged messages", "homogeneity, clock-merged messages", "ARI, a source for each template"
    yield from map(record_figure, names, score_raw_merges(data), strict=True)


def read_natural_log(data, name):
    events = ub.read(data / "programs" / f"{name}.log.gz")
    truth = gzip.decompress((data / "programs" / f"{name}.truth.txt.gz").read_bytes()).decode().splitlines()
    return events, np.array(truth)[events.lines - 1]


def measure_natural_logs(data):
    scores = []
    for name, louvain_ari in LOUVAIN_ARI.items():
        events, truth = read_natural_log(data, name)
        scores.append(score_labels(events, truth))
        yield require_minimum(f"ARI, {name}", scores[-1][0], louvain_ari - 0.02)
        yield record_figure(f"homogeneity, {name}", scores[-1][1])
        yield record_figure(
            f"ARI, {name}, a source for each template", compare_labels(truth, events.to_input_order(events.codes))[0]
        )
    yield require_minimum("mean ARI, natural logs", mean(ari for ari, _ in scores), 0.60)
    yield require_minimum("mean homogeneity, natural logs", mean(homogeneity for _, homogeneity in scores), 0.80)


def measure_stack(data):
    """Each figure is the worst of the three runs."""
    for form in stack.FORMS:
        scores, trivial, are_dependencies_right = [], [], True
        for run in stack.RUNS:
            with TemporaryDirectory() as directory:
                path, records = stack.write_run(data, run, form, Path(directory))
                mixture = ub.split(events := ub.read(path))
            truth, labels = np.array([records[line - 1].service for line in events.lines]), mixture.label(events)
            scores.append(compare_labels(truth, labels))
            trivial.append(compare_labels(truth, events.to_input_order(events.codes))[0])
            app, db, cron = (np.bincount(labels[truth == service]).argmax() for service in ("app", "db", "cron"))
            pairs = mixture.dependencies.select("from", "to").rows()
            are_dependencies_right &= (app, db) in pairs and not any(cron in pair for pair in pairs)
        ari, homogeneity = np.min(scores, axis=0)
        yield require_minimum(f"ARI, stack, {form}", ari, 0.85)
        name = f"homogeneity, stack, {form}"
        yield record_figure(name, homogeneity) if form == "bare" else require_minimum(name, homogeneity, 0.99)
        yield record_figure(f"ARI, stack, {form}, a source for each template", min(trivial))
        name = f"app triggers db, and cron is independent, {form}"
        yield Figure(name, str(are_dependencies_right), "True", are_dependencies_right)


def measure_process(expression, assertion="True"):
    """Return the cost of a process that generates `stream, groups = expression` and splits the stream."""
    code = (
        f"import unbraid; from benchmarks.streams import *\nstream, groups = {expression}\n"
        f"found = set(map(frozenset, unbraid.split(stream).groups))\nassert {assertion}"
    )
    return measure_command(sys.executable, "-c", code, repeats=1, warm_up=False)


def measure_wide_alphabets():
    for size, switch, rows in (
        (10, "bursty", "draw_dense_rows"),
        (10, "independent", "draw_sparse_rows"),
        (100, "independent", "draw_sparse_rows"),
    ):
        name, seconds = f"5,000 symbols in sources of {size}, {switch} switch", []
        for symbol_count in (500, 5_000):
            sizes = (size,) * (symbol_count // size)
            stream, groups = streams.generate_mixture(
                sizes, 40 * symbol_count, 0, switch=switch, rows=getattr(streams, rows)
            )
            seconds.append(measure_median_time(lambda stream=stream: ub.split(stream), repeats=1))
        truth = {symbol: index for index, group in enumerate(groups) for symbol in group}
        yield require_maximum(name, seconds[1], 15, "s")
        yield require_maximum(f"{name}, time over that of 500", seconds[1] / seconds[0], 15)
        yield record_figure(f"{name}, ARI", score_labels(stream, [truth[symbol] for symbol in stream.tolist()])[0])
        cost = measure_process(
            f"generate_mixture(({size},) * {len(sizes)}, 200_000, 0, switch={switch!r}, rows={rows})"
        )
        yield require_maximum(f"{name}, memory", cost.gigabytes, 1, "GB")
    expression = "generate_mixture((10,) * 2_000, 800_000, 0, switch='bursty')"
    cost = measure_process(expression, "len(found & groups) > 1_900")
    yield record_figure("20,000 symbols in sources of 10, bursty switch, whole process", cost.seconds, "s")
    yield record_figure("20,000 symbols in sources of 10, bursty switch, memory", cost.gigabytes, "GB")


def measure_speed():
    cases = ((10,) * 5, 3_000, 0.2), ((10,) * 20, 50_000, 2), ((40,) * 5, 50_000, 2), ((10,) * 5, 10_000_000, 1)
    for sizes, event_count, limit in cases:
        stream, groups = streams.generate_mixture(sizes, event_count, 1)
        assert find_groups(stream) == groups
        name = f"{len(sizes)}x{sizes[0]}, {event_count:,} events"
        yield require_maximum(name, measure_median_time(lambda stream=stream: ub.split(stream)), limit, "s")
    for count in (100, 10):
        cost = measure_process(f"generate_mixture(({1000 // count},) * {count}, 10**6, 1)", "found == groups")
        yield require_maximum(f"{count}x{1000 // count}, a million events", cost.seconds, 60, "s")
        yield require_maximum(f"{count}x{1000 // count}, a million events, memory", cost.gigabytes, 2, "GB")
    yield from measure_wide_alphabets()


def measure_figures():
    yield from measure_speed()
    if data := get_data_directory():
        for measure in (measure_natural_logs, measure_stack, measure_interleaved_logs, measure_clock_merged_logs):
            yield from measure(data)
        yield from measure_raw_merges(data)
    yield from measure_recovery()
    yield from measure_nuisance()
    yield from measure_false_findings()
