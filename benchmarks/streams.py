"""Streams whose sources are known: generated mixtures, null streams, and real logs that are interleaved."""

import re
from bisect import bisect
from dataclasses import replace

import numpy as np
import polars as pl

import unbraid as ub
from unbraid._events import Events

CLOCK_SETS = [
    ("openstack", "openssh", "apache"),
    ("hdfs", "spark", "openssh"),
    ("openstack", "hadoop", "healthapp"),
    ("openstack", "hdfs", "apache", "openssh", "spark"),
]
RAW_PREFIXES = {
    "apache": r"^\[.*?\] \[\w+\] ",
    "hdfs": r"^\d+ \d+ \d+ \w+ \S+ ",
    "healthapp": r"^.*?\|.*?\|.*?\|",
    "spark": r"^\S+ \S+ \w+ \S+ ",
}


def sample_chain(matrix, n, rng):
    """Return `n` states of the chain with transition `matrix`."""
    cumulative = np.cumsum(matrix, axis=1)[:, :-1].tolist()
    state, states = int(rng.integers(len(matrix))), []
    for uniform in rng.random(n).tolist():
        state = bisect(cumulative[state], uniform)
        states.append(state)
    return np.array(states, np.int64)


def draw_dense_rows(size, rng):
    return rng.dirichlet(np.ones(size), size)


def draw_sparse_rows(size, rng):
    """Three successors for each symbol, one of them the next on a cycle."""
    matrix = np.zeros((size, size))
    for symbol in range(size):
        successor = (symbol + 1) % size
        others = rng.choice(np.delete(np.arange(size), successor), 2, replace=False)
        matrix[symbol, [successor, *others]] = rng.dirichlet(np.ones(3))
    return matrix


def draw_sources(k, n, switch, rng):
    """Return which of `k` sources writes each of `n` events."""
    if switch == "independent":
        return rng.integers(k, size=n)
    if switch == "markov":
        return sample_chain(draw_dense_rows(k, rng), n, rng)
    return sample_chain(np.where(np.eye(k), 0.9, 0.1 / (k - 1)), n, rng)


def generate_mixture(sizes, n, seed, *, switch="independent", rows=draw_dense_rows):
    """Return a stream of integers, and the true groups as a set of frozen sets."""
    rng = np.random.default_rng(seed)
    groups = np.split(rng.permutation(sum(sizes)), np.cumsum(sizes)[:-1])
    source, stream = draw_sources(len(sizes), n, switch, rng), np.empty(n, np.int64)
    for index, group in enumerate(groups):
        stream[source == index] = group[sample_chain(rows(len(group), rng), (source == index).sum(), rng)]
    seen = set(np.unique(stream).tolist())
    return stream, {frozenset(seen.intersection(group.tolist())) for group in groups} - {frozenset()}


def generate_null_stream(kind, n, seed):
    """Independent symbols (`uniform`, `zipf`), or one chain (`dense`, `sparse`), over 4 to 50 symbols."""
    rng = np.random.default_rng(seed)
    size = int(rng.choice([4, 8, 15, 30, 50]))
    if kind in ("dense", "sparse"):
        return sample_chain((draw_dense_rows if kind == "dense" else draw_sparse_rows)(size, rng), n, rng)
    weights = np.ones(size) if kind == "uniform" else 1 / np.arange(1, size + 1)
    return rng.choice(size, n, p=weights / weights.sum())


def add_uninformative_times(stream, kind, seed):
    """The stream as Events, with uninformative times: `random`, `even`, `tied`, or `none` at all."""
    symbols, codes = np.unique(stream, return_inverse=True)
    events = Events.from_codes(codes, symbols.tolist())
    if kind == "none":
        return events
    arrivals = np.cumsum(np.random.default_rng([seed, 1]).exponential(size=len(stream)))
    seconds = {"random": arrivals, "even": np.arange(len(stream)), "tied": arrivals // 10}[kind]
    return replace(events, timestamps=(seconds * 1e6).astype(np.int64))


def read_log(data, name):
    return pl.read_csv(data / "logs" / f"{name}_2k.csv", try_parse_dates=True)


def read_case_events(data, name, *, by_time=False):
    """The events of a case log, in time order or with its cases laid end to end."""
    table = pl.read_csv(data / "cases" / f"{name}.csv.gz", infer_schema=False)
    return (table if by_time else table.group_by("case", maintain_order=True).agg("event").explode("event"))["event"]


def _build_events(names, timestamps=None):
    symbols, codes = np.unique(names, return_inverse=True)
    return replace(Events.from_codes(codes, symbols.tolist()), timestamps=timestamps)


def interleave_logs(logs, n, seed, switch="independent"):
    """Return at most `n` events of `logs`, interleaved at random, and the log that each came from."""
    source = draw_sources(len(logs), n, switch, np.random.default_rng(seed))
    source = source[np.array([np.cumsum(source == k) <= len(log) for k, log in enumerate(logs)])[source, np.arange(n)]]
    names = np.empty(len(source), object)
    for index, log in enumerate(logs):
        names[source == index] = [f"{index}:{event}" for event in log[: int((source == index).sum())]]
    return _build_events(names.astype(str)), source


def _merge_by_clock(logs, rng):
    """Stretch each log's `(texts, sorted times)` to one hour. Return the texts, times and logs in time order."""
    stretched = []
    for _, times in logs:
        spread = np.sort(times + rng.random(len(times)) * np.gcd.reduce(np.diff(times)))
        stretched.append(np.round((spread - spread[0]) / (spread[-1] - spread[0]) * 3.6e6).astype(np.int64) * 1000)
    source = np.repeat(np.arange(len(logs)), list(map(len, stretched)))
    order = np.argsort(timestamps := np.concatenate(stretched), kind="stable")
    return np.concatenate([texts for texts, _ in logs])[order], timestamps[order], source[order]


def merge_logs_by_clock(data, systems, seed=0):
    """Return the event ids of `systems` merged by time, and the log that each event came from."""
    tables = [read_log(data, system).sort("time", maintain_order=True) for system in systems]
    logs = [
        ([f"{index}:{event}" for event in table["event"]], table["time"].dt.epoch("us").to_numpy())
        for index, table in enumerate(tables)
    ]
    names, timestamps, source = _merge_by_clock(logs, np.random.default_rng(seed))
    return _build_events(names, timestamps), source


def merge_raw_logs_by_clock(data, systems, path):
    """Write the messages of `systems` to `path` with only a time. Return their events, and the log of each."""
    logs = []
    for system in systems:
        events = ub.read(raw_path := data / "rawlogs" / f"{system}_2k.log")
        messages = np.array([re.sub(RAW_PREFIXES[system], "", line) for line in raw_path.read_text().splitlines()])
        order = np.argsort(times := events.to_input_order(events.timestamps), kind="stable")
        logs.append((messages[order], times[order]))
    messages, timestamps, source = _merge_by_clock(logs, np.random.default_rng(0))
    times = np.datetime64("2026-01-01", "ms") + timestamps // 1000
    path.write_text("".join(f"{time} {message}\n" for time, message in zip(times, messages, strict=True)))
    return ub.read(path), source


def build_contingency_table(truth, predicted):
    table = np.zeros((truth.max() + 1, predicted.max() + 1))
    np.add.at(table, (truth, predicted), 1)
    return table


def compute_adjusted_rand(truth, predicted):
    table = build_contingency_table(truth, predicted)
    both, rows, columns, total = ((t * (t - 1)).sum() for t in (table, table.sum(1), table.sum(0), table.sum()))
    expected = rows * columns / total
    return float((both - expected) / ((rows + columns) / 2 - expected))


def compute_homogeneity(truth, predicted):
    """1 when no predicted source mixes two true ones."""

    def compute_entropy(counts):
        proportions = counts[counts > 0] / counts.sum()
        return -(proportions * np.log(proportions)).sum()

    table = build_contingency_table(truth, predicted)
    return float(1 - (compute_entropy(table) - compute_entropy(table.sum(0))) / compute_entropy(table.sum(1)))


def generate_parity_mixture(n, seed, switch="independent"):
    """Two binary sources that each write the exclusive-or of their last two symbols with probability 0.9."""
    rng = np.random.default_rng(seed)
    source, stream = draw_sources(2, n, switch, rng), np.empty(n, np.int64)
    for index in range(2):
        bits = [0, 1]
        for flip in (rng.random((source == index).sum()) < 0.1).tolist():
            bits.append(bits[-1] ^ bits[-2] ^ flip)
        stream[source == index] = np.array(bits[2:]) + 2 * index
    return stream, {frozenset({0, 1}), frozenset({2, 3})}
