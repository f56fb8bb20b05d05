"""How fast `baseline` and `check` are, what they find, and whether they keep their rate of false alarms."""

import tempfile
from pathlib import Path

import numpy as np
import polars as pl
from scipy.stats import mannwhitneyu

import unbraid as ub
from benchmarks import streams
from benchmarks.harness import (
    UNBRAID,
    get_data_directory,
    measure_command,
    measure_median_time,
    record_figure,
    require_maximum,
    require_minimum,
)

HDFS = "hdfs_train.txt", "hdfs_test_normal_sample.txt.gz", "hdfs_test_abnormal.txt.gz"
CASE_LOGS = ("receipt", "sepsis", "helpdesk", "bpic2013_closed_problems", "hospital_billing_10k", "bpic2012")
TIME_SPLIT_LOGS = [
    ("CAN bus", "can/rav4_bus0.csv.gz", None),
    ("hospital billing", "cases/hospital_billing_10k.csv.gz", "case"),
    ("bpic2012", "cases/bpic2012.csv.gz", "case"),
]
LABELLED_SETS = {"hdfs": "HDFS", "bgl": "BGL", "adfa_ld": "ADFA-LD", "openstack_kalaki": "OpenStack"}
TARGETS = {
    ("hdfs", "F1 with defaults"): 0.985,
    ("hdfs", "F1 at the best threshold"): 0.99,
    ("bgl", "F1 with defaults"): 0.99,
    ("adfa_ld", "ROC AUC"): 0.86,
    ("openstack_kalaki", "F1 with defaults"): 0.92,
}
STEPS = ["Received basket", "Reserved item 17", "Payment of 20 EUR taken", "Packed item 17", "Handed to the carrier"]


def write_orders(path, line_count):
    """A raw log of five-step orders, a thousand at a time and a hundred lines a second. One step in 50,000 is new."""
    with path.open("wb") as file:
        for start in range(0, line_count, 500_000):
            row = pl.int_range(start, min(start + 500_000, line_count), dtype=pl.Int64)
            step = pl.lit(pl.Series(STEPS)).gather(row // 1000 % 5)
            step = pl.when(row % 50_000 == 49_999).then(pl.lit("Lost the warehouse")).otherwise(step)
            time = (row * 10 + 1_772_000_000_000).cast(pl.Datetime("ms")).dt.to_string("%F %T%.3f")
            lines = pl.select(pl.format("{} INFO {} order={}", time, step, row // 5000 * 1000 + row % 1000))
            lines.write_csv(file, include_header=False)


def measure_follow_costs(*lengths):
    """The time and memory to check each of `lengths` raw lines from a pipe."""
    with tempfile.TemporaryDirectory() as directory:
        log, model = Path(directory, "orders.log"), Path(directory, "normal.json")
        write_orders(log, 45_000)
        ub.baseline(ub.read(log, case="order")).save(model)
        write_orders(log, max(lengths))
        script = 'head -n "$1" "$2" | "$3" check "$4" - --follow --json; test $? = 1'
        _, *costs = (
            measure_command("sh", "-c", script, "sh", str(n), log, UNBRAID, model, repeats=1, warm_up=False)
            for n in (100_000, *lengths)
        )
        return costs


def measure_check_speed():
    stream, _ = streams.generate_mixture((10,) * 5, 500_000, 0, rows=streams.draw_sparse_rows)
    normal, long = ub.baseline(stream[:20_000]), np.tile(stream, 10)
    rate = len(long) / measure_median_time(lambda: normal.check(long)) / 1e6
    yield require_minimum("check an array of 5 million events", rate, 5, "million/s")


def measure_long_pipe():
    short, full = measure_follow_costs(10**6, 10**7)
    yield require_minimum("follow 1 million raw lines in a pipe, with start-up", 1e6 / short.seconds, 1e5, "lines/s")
    yield require_minimum("follow 10 million", 1e7 / full.seconds, 2e5, "lines/s")
    yield record_figure("peak memory over 1 million lines", short.gigabytes, "GB")
    yield require_maximum("peak memory over 10 million", full.gigabytes, 1.2 * short.gigabytes, "GB")


def measure_hdfs_speed(data):
    train, held_out, _ = (data / "anomaly" / name for name in HDFS)
    yield require_maximum("HDFS: read and learn", measure_median_time(lambda: ub.baseline(train)), 2, "s")
    yield require_maximum(
        "HDFS: unbraid baseline", measure_command(UNBRAID, "baseline", train, repeats=3).seconds, 2, "s"
    )
    normal, held_out = ub.baseline(train), ub.read(held_out)
    yield require_minimum(
        "HDFS: check sessions",
        len(held_out) / measure_median_time(lambda: normal.check(held_out)) / 1e6,
        5,
        "million/s",
    )


def measure_speed():
    yield from measure_check_speed()
    yield from measure_long_pipe()
    if data := get_data_directory():
        yield from measure_hdfs_speed(data)


def measure_labelled_set(data, name, title):
    """Yield F1 and ROC AUC on the complete test files, beside those of flagging new symbols alone."""
    training, normal, faulty = (
        ub.read(next((data / "anomaly").glob(f"{name}_{part}.txt*")))
        for part in ("train", "test_normal", "test_abnormal")
    )
    baseline = ub.baseline(training)
    negatives, positives = (np.sort(baseline.check(events)["score"].to_numpy()) for events in (normal, faulty))

    def compute_f1(true_count, false_count):
        return 2 * true_count / (true_count + false_count + len(positives))

    def count_new(events):
        return len(np.unique(events.get_sequence_indices()[events.map_codes(training.symbols) < 0]))

    thresholds = np.append(baseline.threshold, np.unique(negatives))
    f1 = compute_f1(*(len(each) - np.searchsorted(each, thresholds, side="right") for each in (positives, negatives)))
    auc = mannwhitneyu(positives, negatives, method="asymptotic").statistic / len(positives) / len(negatives)
    for measure, value in {"F1 with defaults": f1[0], "F1 at the best threshold": f1.max(), "ROC AUC": auc}.items():
        target = TARGETS.get((name, measure))
        yield (
            require_minimum(f"{title}: {measure}", value, target)
            if target
            else record_figure(f"{title}: {measure}", value)
        )
    yield record_figure(f"{title}: recall with defaults", np.mean(positives > baseline.threshold))
    yield record_figure(f"{title}: F1 of new symbols alone", compute_f1(count_new(faulty), count_new(normal)))
    rate = np.mean(negatives > baseline.threshold)
    yield require_maximum(f"{title}: false alarms", rate, 2 * baseline.supported_false_alarms)


def measure_redrawn_training(data, draw_count=10):
    """F1 on HDFS with training sessions drawn from the normal test set, which shows how much one split matters."""
    normal, faulty = (ub.read(data / "anomaly" / f"hdfs_test_{part}.txt.gz") for part in ("normal", "abnormal"))
    sequences, size, scores = np.split(normal.codes, normal.offsets[1:-1]), 4855, []
    for seed in range(draw_count):
        drawn = np.random.default_rng(seed).choice(len(sequences), size, replace=False)
        baseline = ub.baseline([[normal.symbols[code] for code in sequences[index]] for index in drawn])
        false_count = np.delete(baseline.check(normal)["anomalous"].to_numpy(), drawn).sum()
        true_count = baseline.check(faulty)["anomalous"].sum()
        scores.append(2 * true_count / (true_count + false_count + faulty.n_sequences))
    yield record_figure(f"HDFS: F1 with defaults, mean of {draw_count} other training samples", np.mean(scores))
    yield record_figure("HDFS: the lowest of them", min(scores))


def measure_time_splits(data):
    """Learn from the first half by time and check the second, which is cut by event time or by the start of a case."""
    for name, path, case in TIME_SPLIT_LOGS:
        times = ub.read(data / path).times
        table = pl.read_csv(data / path, infer_schema=False).with_columns(sort_time=times)
        time = pl.col("sort_time")
        for cut, key in [("events", time)] + ([("cases", time.min().over(case))] if case else []):
            halves = (table.filter(side).drop("sort_time") for side in (key <= key.median(), key > key.median()))
            training, test = (ub.read(half, case=case) for half in halves)
            for rate in (0.001, 0.01):
                baseline = ub.baseline(training, false_alarms=rate)
                stated = baseline.supported_false_alarms
                title = f"{name}, {cut} split by time: false alarms at {rate} (states {stated:.2g})"
                yield require_maximum(title, baseline.check(test)["anomalous"].mean(), 2 * stated)


def measure_random_splits(data, splits=10):
    """Half of the cases against the other half. Where a rate is not supported, the one that is must hold."""
    for name in CASE_LOGS:
        cases = ub.read(data / "cases" / f"{name}.csv.gz", case="case").sequences()
        for rate in (0.001, 0.01, 0.05):
            rates, supported = [], []
            for seed in range(splits):
                shuffled = [cases[index] for index in np.random.default_rng(seed).permutation(len(cases))]
                normal = ub.baseline(shuffled[::2], false_alarms=rate)
                rates.append(normal.check(shuffled[1::2])["anomalous"].mean())
                supported.append(normal.supported_false_alarms)
            suffix = f" (supports {np.mean(supported):.2g})" * bool(np.mean(supported) > 1.05 * rate)
            yield require_maximum(f"{name}: false alarms at {rate}{suffix}", np.mean(rates), 2 * np.mean(supported))


def inject_faults(stream, groups, rng, fault_count=50):
    """Make some events take a step that their source never takes. Gives the stream and their indices."""
    faulty, indices = stream.copy(), []
    for group in groups:
        source_indices = np.flatnonzero(np.isin(stream, list(group)))
        for position in rng.choice(np.arange(3, len(source_indices), 3), fault_count // len(groups), replace=False):
            possible = stream[source_indices[1:]][stream[source_indices[:-1]] == stream[source_indices[position - 1]]]
            faulty[source_indices[position]] = rng.choice(sorted(group - set(possible.tolist())))
            indices.append(source_indices[position])
    return faulty, np.array(indices)


def measure_mixtures(trials=20, n=10_000):
    """The peer is one chain over the merged stream, with its threshold set to the same held-out false alarms."""
    for name, sizes, rows, switch in (
        ("5x10 sparse", (10,) * 5, streams.draw_sparse_rows, "independent"),
        ("4-5-6 dense", (4, 5, 6), streams.draw_dense_rows, "markov"),
    ):
        rates, recalls, peer_recalls = [], [], []
        for seed in range(trials):
            stream, groups = streams.generate_mixture(sizes, 6 * n, seed, rows=rows, switch=switch)
            normal, held_out = ub.baseline(stream[:n]), stream[n:]
            rates.append(normal.check(held_out)["anomalous"].mean())
            if rows is streams.draw_sparse_rows:
                faulty, indices = inject_faults(held_out, groups, np.random.default_rng(seed))
                chain = ub.fit(stream[:n], order=1, structure="full")
                threshold = np.quantile(chain.surprise(held_out), 1 - max(rates[-1], normal.false_alarms))
                recalls.append(normal.check(faulty)["anomalous"].to_numpy()[indices].mean())
                peer_recalls.append((chain.surprise(faulty)[indices] > threshold).mean())
        yield require_maximum(f"{name}: false alarms at 0.001, mean", np.mean(rates), 0.002)
        yield record_figure(f"{name}: the worst of {trials} trials", max(rates))
        if recalls:
            yield record_figure(f"{name}: impossible steps found by one chain", np.mean(peer_recalls))
            yield require_minimum(f"{name}: impossible steps found", np.mean(recalls), 2 * np.mean(peer_recalls))


def measure_batch_agreement(data):
    """The HDFS log with its block ids, as a file, in batches of arbitrary size and as a scan."""
    path = data / "logs" / "hdfs_2pct.csv.gz"
    normal = ub.baseline(ub.read(path, event="event", case="block"), false_alarms=0.01)
    for timeout in (60, 3600):
        expected = normal.check(path, timeout=timeout)
        batches = ub.io.read_batches(path, like=normal, interleaved=True, batch_bytes=200_000)
        streamed = pl.concat(normal.check_batches(batches, timeout=timeout))
        differing = (
            len(expected) + len(streamed) - 2 * len(expected.join(streamed, on=expected.columns, nulls_equal=True))
        )
        yield require_maximum(f"rows that differ between file and batches, timeout {timeout} s", differing, 0)
        scanned = normal.findings(ub.scan(path, like=normal, batch_bytes=200_000), timeout=timeout, every=True).rows
        differing = expected.select(pl.struct(pl.all()).ne_missing(scanned.to_struct()).sum()).item()
        yield require_maximum(f"rows that differ between file and scan, timeout {timeout} s", differing, 0)


def measure_figures():
    yield from measure_speed()
    if data := get_data_directory():
        for name, title in LABELLED_SETS.items():
            yield from measure_labelled_set(data, name, title)
        yield from measure_redrawn_training(data)
        yield from measure_time_splits(data)
        yield from measure_batch_agreement(data)
        yield from measure_random_splits(data)
    yield from measure_mixtures()
