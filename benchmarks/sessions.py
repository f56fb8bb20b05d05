"""The accuracy, calibration and speed of `sessions`, on real logs and on generated ones."""

import gzip
import re
import tempfile
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from unittest import mock

import numpy as np
import polars as pl

import unbraid as ub
from benchmarks.harness import (
    UNBRAID,
    get_data_directory,
    measure_command,
    measure_median_time,
    measure_speedup,
    record_figure,
    require_maximum,
    require_minimum,
    run_trials,
)
from benchmarks.nuisance import NUISANCE_KINDS, generate_nuisance_stream
from benchmarks.session_logs import (
    ID_KINDS,
    TIME_KINDS,
    generate_access_log,
    generate_noise,
    generate_package_log,
    generate_pool_log,
    generate_service_log,
    generate_workflow,
)
from unbraid._sessions import assignment, boundaries, em, scoring
from unbraid._sessions.data import find_predecessors
from unbraid._sessions.metrics import compute_accuracy

CASE_LOGS = ("receipt", "sepsis", "helpdesk", "bpic2013_closed_problems", "bpic2012", "hospital_billing_10k")
CASE_ROWS, TRACE_ROWS = 6000, 10_000
TRACE_TARGETS = {
    "traces_hotel": ("exact", 0.58),
    "traces_node": ("exact", 0.73),
    "nasa_web": ("links", 0.57),
    "patients": ("links", 0.48),
}
EXACT_TARGETS = dict.fromkeys(("hdfs", "openssh", "postgres", "openstack_instances", "app_and_worker"), 0.98)
EXACT_TARGETS |= {"openssh_without_id": 0.85, "app_without_id": 0.88, "postgres_without_id": 0.88}

RECORDINGS = {"slapd": r"conn=(\d+)", "mosquitto": r"(sensor-\w+)", "vsftpd": r"pid (\d+)"}
"""OpenLDAP 2.5, Mosquitto 2.0 and vsftpd 3.0 under six scripted clients, and the pattern of the true id."""

ABLATIONS = {
    "outlier gaps": (scoring, "CONFIG", replace(scoring.CONFIG, outlier_gap_fraction=0.0)),
    "the penalty on loops in bursts": (scoring, "CONFIG", replace(scoring.CONFIG, min_repeat_factor=1.0)),
    "the start prior": (em, "favor_one_start", lambda scorer, probabilities, *_: probabilities),
    "the gain of a correct symbol": (assignment, "CONFIG", replace(assignment.CONFIG, symbol_gain=0.0)),
}


def factorize_column(column):
    return (column.fill_null("").rank("dense") - 1).to_numpy().astype(np.int32)


def shuffle_ties(log):
    """Put rows with equal times in a random order, in which each case keeps its own."""
    cases = factorize_column(log["case"])
    shuffled = cases[np.lexsort((np.random.default_rng(0).random(len(log)), factorize_column(log["time"])))]
    order = np.empty(len(log), int)
    order[np.argsort(shuffled, kind="stable")] = np.argsort(cases, kind="stable")
    return log[order]


def score_case_log(log, **options):
    return ub.sessions(log.select("time", "event"), **options).accuracy(log["case"])


def read_lines(lines):
    with tempfile.TemporaryDirectory() as directory:
        (path := Path(directory) / "generated.log").write_text("\n".join(lines) + "\n", encoding="utf-8")
        return ub.read(path)


def read_compressed_lines(path):
    return gzip.decompress(path.read_bytes()).decode().splitlines()


def read_recording(name):
    """Return the events of one of `RECORDINGS`, and the true id of each."""
    lines = read_compressed_lines(path := Path(__file__).with_name("recordings") / f"{name}.log.gz")
    events = ub.read(path)
    return events, [(match := re.search(RECORDINGS[name], lines[line - 1])) and match[1] for line in events.lines]


def read_case_log(data, name):
    return pl.read_csv(data / "cases" / f"{name}.csv.gz").head(CASE_ROWS if name in CASE_LOGS else TRACE_ROWS)


def run_greedy_method(log, iteration_count=10):
    """Score hard assignment after Ferreira and Gillblad (2009), reimplemented.

    An event joins the open case, among those without its symbol, that most likely leads to it, unless a start is more
    likely. A case closes when ending is its likeliest step. The chain is then counted afresh.
    """
    codes = factorize_column(log["event"])
    row_count, size = len(codes), codes.max() + 1
    predecessors = np.arange(-1, row_count - 1, dtype=np.int32)
    for _ in range(iteration_count):
        chain = np.zeros((size + 1, size + 1))
        np.add.at(chain, (np.where(predecessors < 0, size, codes[predecessors]), codes), 1)
        np.add.at(chain, (np.delete(codes, predecessors[predecessors >= 0]), size), 1)
        chain /= chain.sum(axis=1, keepdims=True)
        is_end = chain[:, size] > chain[:, :size].max(axis=1)
        open_rows, has_symbol = [], np.zeros((row_count, size), bool)
        predecessors = np.full(row_count, -1, np.int32)
        for row, code in enumerate(codes):
            scores = np.where(has_symbol[open_rows, code], -1, chain[codes[open_rows], code])
            if open_rows and scores.max() >= chain[size, code]:
                predecessors[row] = open_rows.pop(scores.argmax())
                has_symbol[row] = has_symbol[predecessors[row]]
            has_symbol[row, code] = True
            if not is_end[code]:
                open_rows.append(row)
    return compute_accuracy(codes, predecessors, np.zeros(row_count), find_predecessors(factorize_column(log["case"])))


def describe_result(name, found, truth, measure="exact", target=None):
    """Yield a figure with its trivial rule, and the calibration."""
    result = found.accuracy(truth)
    for each in "exact", "links":
        label, value = f"{name}: {each}", getattr(result, each)
        yield require_minimum(label, value, target) if each == measure and target else record_figure(label, value)
    yield record_figure("  links by the better trivial rule", max(result.previous_row, result.alone))
    yield require_maximum("  calibration error", abs(found.expected_accuracy - result.links), 0.1)
    if result.sure_right is not None:
        yield require_minimum("  correct among links with confidence 0.9", result.sure_right, 0.85)


def measure_raw_logs(data):
    for name, target in EXACT_TARGETS.items():
        path = data / "sessions" / f"{name}.log.gz"
        truth = read_compressed_lines(path.with_name(f"{name}.truth.txt.gz"))
        yield from describe_result(name, ub.sessions(path), truth, target=target)
        if name.endswith("without_id"):
            yield record_figure("  exact with keys=[]", ub.sessions(path, keys=[]).accuracy(truth).exact)
        if name == "hdfs":
            events = read_lines([re.sub(r"blk_-?\d+", "blk", line) for line in read_compressed_lines(path)])
            yield from describe_result("hdfs without block ids", ub.sessions(events), truth)


def measure_generated_logs():
    for name in RECORDINGS:
        events, truth = read_recording(name)
        yield from describe_result(name, ub.sessions(events), truth, target=0.98)
    for id_kind in ID_KINDS:
        lines, truth = generate_service_log(0, id_kind, 1000, heartbeat_count=100)
        yield from describe_result(f"Service log, id: {id_kind}", ub.sessions(read_lines(lines)), truth)
    lines, truth = generate_package_log(0)
    yield from describe_result("Package log", ub.sessions(read_lines(lines)), truth, target=0.98)
    for dispatch, has_users in ("queue", False), ("stack", False), ("busy", True):
        lines, truth = generate_pool_log(0, dispatch, has_users=has_users, session_count=2000)
        yield from describe_result(f"Thread pool, {dispatch}", ub.sessions(read_lines(lines)), truth, target=0.98)
    found = ub.sessions(read_lines(generate_pool_log(0, "busy", session_count=2000)[0]))
    yield require_maximum("Thread pool, busy and without values: highest confidence", found.confidence.max(), 0.8)
    lines, truth = generate_access_log(0, 2000)
    events = read_lines(lines)
    yield from describe_result("Access log", ub.sessions(events), truth)
    for keys in ["ip"], ["ip", "user_agent"]:
        yield record_figure(
            f"  exact with keys={keys}", ub.sessions(events, keys=keys, max_gap=1800).accuracy(truth).exact
        )


def measure_case_logs(data, calibration_samples):
    logs, results = {name: read_case_log(data, name) for name in (*CASE_LOGS, *TRACE_TARGETS)}, []
    for name, log in logs.items():
        found, calibration_samples[name] = recover_with_features(log)
        yield from describe_result(name, found, log["case"], *TRACE_TARGETS.get(name, ()))
        yield record_figure("  links, ties shuffled", score_case_log(shuffle_ties(log)).links)
        results.append(found.accuracy(log["case"]))
        paths = log.group_by("case").agg(first=pl.first("event"), last=pl.last("event"))
        starts, ends = paths["first"].unique().to_list(), paths["last"].unique().to_list()
        change = score_case_log(log, starts=starts, ends=ends).links - results[-1].links
        yield require_minimum("  change in links with the true starts and ends", change, -0.01)
    six = [logs[name] for name in CASE_LOGS]
    yield require_minimum("Six logs: links", np.mean([each.links for each in results[: len(six)]]), 0.645)
    yield record_figure("  flow", np.mean([each.flow for each in results[: len(six)]]))
    yield record_figure("  greedy method", np.mean([run_greedy_method(log).links for log in six]))
    is_hidden = np.random.default_rng(0).random(CASE_ROWS) < 0.5
    halves = [score_case_log(log, known=np.where(is_hidden, -1, factorize_column(log["case"]))).links for log in six]
    yield require_minimum("  half of the ids known", np.mean(halves), 0.76)
    for name, patch in ABLATIONS.items():
        with mock.patch.object(*patch):
            ablated = [score_case_log(log) for log in six]
        yield record_figure(f"  links without {name}", np.mean([each.links for each in ablated]))
        yield record_figure(f"  flow without {name}", np.mean([each.flow for each in ablated]))


def recover_with_features(log):
    """Return the sessions of `log`, and a pair: the calibration features of the links, and whether each is correct."""
    with mock.patch.object(em, "calibrate_confidence", wraps=assignment.calibrate_confidence) as spy:
        found = ub.sessions(log.drop("case"))
    arguments = spy.call_args.args
    is_correct = arguments[2] == find_predecessors(factorize_column(log["case"]))
    return found, (assignment.build_calibration_features(*arguments), is_correct)


def fit_calibration(samples):
    """Fit a logistic regression by Newton's method, with equal weight for each log."""
    features, outcomes = (np.concatenate(each) for each in zip(*samples, strict=True))
    weights = np.concatenate([np.full(len(each), 2000 / len(each)) for _, each in samples])
    coefficients = np.zeros(features.shape[1])
    for _ in range(10):
        predicted = 1 / (1 + np.exp(-features @ coefficients))
        hessian = (features.T * weights * predicted * (1 - predicted)) @ features + np.eye(len(coefficients))
        coefficients += np.linalg.solve(hessian, features.T @ (weights * (outcomes - predicted)))
    return coefficients


def cross_validate_calibration(data, samples):
    """Fit the calibration on `samples`, those of the case logs, and on three further logs."""
    hdfs = pl.read_csv(data / "logs" / "hdfs_2pct.csv.gz").select("time", "event", case="block").head(TRACE_ROWS)
    logs = {"hdfs": hdfs, "workflow": generate_workflow(0), "three starts": generate_workflow(1, start_count=3)}
    samples = samples | {name: recover_with_features(log)[1] for name, log in logs.items()}
    for index, coefficient in enumerate(fit_calibration(list(samples.values()))):
        yield record_figure(f"Calibration coefficient {index}", coefficient)
    for name, (features, is_correct) in samples.items():
        coefficients = fit_calibration([sample for other, sample in samples.items() if other != name])
        error = abs(np.mean(1 / (1 + np.exp(-features @ coefficients))) - is_correct.mean())
        yield record_figure(f"Calibration error, fitted without the log: {name}", error)


def measure_boundary_steps(data):
    """Yield the gain of each step that only some logs need."""
    hdfs = pl.read_csv(data / "logs" / "hdfs_2pct.csv.gz").rename({"block": "case"})
    workflow = generate_workflow(1, start_count=3)
    for name, log, patch in (
        ("copies, on HDFS", hdfs, (boundaries, "CONFIG", replace(boundaries.CONFIG, max_copies=1))),
        ("the end prior, on three starts", workflow, (em, "CONFIG", replace(em.CONFIG, max_trial_burstiness=-1.0))),
        (
            "balanced steps, on patients",
            read_case_log(data, "patients"),
            (em, "CONFIG", replace(em.CONFIG, max_imbalance=1.0)),
        ),
    ):
        yield record_figure(f"Links with {name}", score_case_log(log).links)
        with mock.patch.object(*patch):
            yield record_figure("  without", score_case_log(log).links)


def measure_untimed_logs(trial_count=10):
    logs = [generate_workflow(seed) for seed in range(trial_count)]
    results = [ub.sessions(log["event"]).accuracy(log["case"]) for log in logs]
    gain = min(each.links / each.previous_row for each in results)
    yield require_minimum(
        f"No times, five open, worst of {trial_count}: links over the previous-row rule", gain, 1.5, "x"
    )
    yield require_maximum(
        "  error in the count", max(abs(each.sessions / each.true_sessions - 1) for each in results), 0.2
    )


def has_sessions_in_nuisance(kind, seed):
    return ub.sessions(generate_nuisance_stream(kind, seed)).any_found


def measure_false_positives(trial_count=200):
    kinds = list(product((100, 500, 3000), (2, 3, 5, 20, 200), TIME_KINDS * 5))

    def has_sessions_in_noise(seed):
        codes, times = generate_noise(seed, *kinds[seed])
        return ub.sessions(codes, times=times).any_found

    yield require_maximum("Noise given sessions", np.mean(run_trials(has_sessions_in_noise, len(kinds))), 0.02)
    for kind in NUISANCE_KINDS:
        rate = np.mean(run_trials(partial(has_sessions_in_nuisance, kind), trial_count))
        yield require_maximum(f"Nuisance streams given sessions: {kind}", rate, 0.05)


def measure_speed():
    if not (data := get_data_directory()):
        return
    path = data / "sessions" / "hdfs.log.gz"
    yield require_maximum(
        "hdfs: time of sessions over that of read",
        measure_speedup(lambda: ub.read(path), lambda: ub.sessions(path)),
        10,
        "x",
    )
    log = pl.read_csv(data / "cases" / "bpic2012.csv.gz")
    events = ub.read(log.head(CASE_ROWS).drop("case"))
    yield require_maximum(f"bpic2012, {CASE_ROWS:,} rows", measure_median_time(lambda: ub.sessions(events), 3), 2, "s")
    with tempfile.TemporaryDirectory() as directory:
        costs = []
        for row_count in len(log) // 10, len(log):
            log.head(row_count).drop("case").write_csv(table_path := Path(directory) / "log.csv")
            costs.append(measure_command(UNBRAID, "sessions", table_path, repeats=1, warm_up=False))
    tenth, full = costs
    yield require_maximum(f"bpic2012, {len(log):,} rows: the command", full.seconds, 60, "s")
    yield require_maximum("  peak memory", full.gigabytes, 2, "GB")
    yield require_maximum("  time over a tenth of the rows", full.seconds / tenth.seconds, 12, "x")


def measure_figures():
    yield from measure_speed()
    yield from measure_false_positives()
    yield from measure_untimed_logs()
    yield from measure_generated_logs()
    if data := get_data_directory():
        yield from measure_raw_logs(data)
        yield from measure_case_logs(data, calibration_samples := {})
        yield from cross_validate_calibration(data, calibration_samples)
        yield from measure_boundary_steps(data)
