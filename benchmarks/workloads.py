"""Inputs for the sweep, of any length and in every format. No default of the library was chosen with them in view."""

import gzip
from itertools import pairwise, product
from pathlib import Path

import numpy as np
import polars as pl

import unbraid as ub
from benchmarks.streams import draw_sparse_rows

ACTIONS = ["Opened", "Closed", "Loaded", "Stored", "Queued", "Signed", "Merged", "Polled", "Locked", "Copied"]
OBJECTS = ["invoice", "parcel", "ticket", "ledger", "avatar", "coupon", "socket", "bucket", "review", "filter"]
KINDS = ["", "draft", "spare"]
NAMES = np.array([f"{action}_{kind}{thing}" for kind, thing, action in product(KINDS, OBJECTS, ACTIONS)])
START = np.datetime64("2026-05-04T08:00:00", "ms")


def _add_times(codes, rng, **columns):
    times = START + rng.exponential(40, len(codes)).cumsum().astype(np.int64)
    return _build_frame(times, codes, rng, **columns)


def _build_frame(times, codes, rng, **columns):
    event = pl.Series(NAMES).gather(codes)
    return pl.DataFrame({"time": times, "event": event, **columns, "bytes": rng.integers(10**5, size=len(codes))})


def _build_mixture(alphabets, rng):
    chains = [ub.Chain.from_matrix(draw_sparse_rows(len(each), rng), each) for each in alphabets]
    return ub.Mixture(chains, weights=rng.dirichlet(np.full(len(chains), 8)))


def _sample_symbols(model, n):
    return np.array(model.symbols)[model.sample(n, 1).codes]


def generate_merged(n, rng):
    """Six sources of unequal sizes and shares."""
    ends = [0, 4, 11, 20, 33, 50, 72]
    return _add_times(_sample_symbols(_build_mixture([range(*pair) for pair in pairwise(ends)], rng), n), rng)


def generate_wide(n, rng):
    """Five sources of 60 symbols each. The model that the data supports grows with it, to thousands of classes."""
    return _add_times(
        _sample_symbols(_build_mixture([range(start, start + 60) for start in range(0, 300, 60)], rng), n), rng
    )


def generate_paced(n, rng):
    """Five sources that each keep their own time, with a typical wait before each symbol."""
    median_gaps = rng.lognormal(0, 1.5, 45)
    sources = [_sample_symbols(_build_mixture([range(start, start + 9)], rng), n // 5) for start in range(0, 45, 9)]
    gaps = [median_gaps[codes] * rng.lognormal(0, 0.3, len(codes)) for codes in sources]
    times = np.concatenate([each.cumsum() * 200 / each.mean() for each in gaps])
    order = np.argsort(times)
    return _build_frame(START + times[order].astype(np.int64), np.concatenate(sources)[order], rng)


def generate_sharing(n, rng):
    """Two sources, of 9 and 14 symbols, that have five in common."""
    return _add_times(_sample_symbols(_build_mixture([range(9), range(4, 18)], rng), n), rng)


def _sample_regimes(n, size, order, n_regimes, rng):
    contexts = [[context] for context in product(range(size), repeat=order)]
    rows = rng.dirichlet(np.full(size, 0.7), (n_regimes, len(contexts)))
    walks = np.array([_sample_symbols(ub.Chain.from_classes(contexts, each, range(size)), n) for each in rows])
    return walks[(rng.random(n) < 1 / 300).cumsum() % n_regimes, np.arange(n)]


def generate_modes(n, rng):
    """Two regimes over eleven symbols, which hold for some 300 events."""
    return _add_times(_sample_regimes(n, 11, 1, 2, rng), rng)


def generate_memory(n, rng):
    """One process of order two, over 14 symbols."""
    return _add_times(_sample_regimes(n, 14, 2, 1, rng), rng)


def generate_bases(n, rng):
    """Two regimes of order three, over four symbols."""
    return _add_times(_sample_regimes(n, 4, 3, 2, rng), rng)


def generate_cases(n, rng):
    """Walks through 24 steps that mostly go forward, with about twelve of them under way at any time."""
    successors = np.minimum(np.arange(25)[:, None] + [1, 2, 5, -2], 24).clip(0)
    median_gaps, count = rng.uniform(2000, 30_000, 25), n // 5
    step, case, times = np.zeros(count, int), np.arange(count), rng.exponential(15_000, count).cumsum()
    rows = []
    while len(case):
        rows.append((times, step, case))
        step = successors[step, rng.choice(4, len(step), p=[0.55, 0.25, 0.15, 0.05])]
        times = times + median_gaps[step] * rng.lognormal(0, 0.6, len(step))
        step, case, times = step[step < 24], case[step < 24], times[step < 24]
    times, step, case = map(np.concatenate, zip(*rows, strict=True))
    first = np.argsort(times)[:n]
    return _build_frame(START + times[first].astype(np.int64), step[first], rng, case=case[first])


def generate_visits(n, rng):
    """The same walks, without their ids."""
    return generate_cases(n, rng).drop("case")


def write_input(table: pl.DataFrame, path: Path) -> None:
    """The name gives the format: .log has times, .out is such a log without them, and .txt has only symbols."""
    words = pl.col("event").str.replace("_", " the ")
    message = pl.format("INFO shop.Desk: {} in {} ms for 10.0.{}.7", words, "bytes", pl.col("bytes") % 256)
    if "case" in table.columns:
        message = pl.format("{} case={}", message, "case")
    lines = {
        ".log": pl.format("{} {}", pl.col("time").dt.to_string("%F %T%.3f"), message),
        ".out": message,
        ".txt": pl.col("event"),
    }
    if path.suffix in lines:
        table.select(lines[path.suffix]).write_csv(path, include_header=False, quote_style="never")
    elif path.suffix == ".fa":
        letters = table["event"].replace_strict(NAMES[:4].tolist(), list("ACGT")).str.join("").item()
        path.write_text(
            ">sweep\n" + "".join(f"{letters[start : start + 70]}\n" for start in range(0, len(letters), 70))
        )
    elif path.suffix == ".gz":
        path.write_bytes(gzip.compress(table.write_csv().encode(), 1))
    else:
        ub.write(ub.read(table, case="case" if "case" in table.columns else None), path)


def write_mixture(n: int, path: Path) -> None:
    """A mixture of four dense sources with about n probabilities in all."""
    rng, size = np.random.default_rng(0), round((n / 4) ** 0.5)
    alphabets = np.arange(4 * size).reshape(4, size).tolist()
    ub.Mixture([ub.Chain.from_matrix(rng.dirichlet(np.ones(size), size), each) for each in alphabets]).save(path)


def write_chain(n: int, path: Path) -> None:
    """A dense chain with about n probabilities."""
    size = round(n**0.5)
    ub.Chain.from_matrix(np.random.default_rng(0).dirichlet(np.ones(size), size), range(size)).save(path)


MODEL_WRITERS = {"mixture.json": write_mixture, "chain.json": write_chain}
WORKLOADS = {
    each.__name__.removeprefix("generate_"): each
    for each in (
        generate_merged,
        generate_wide,
        generate_paced,
        generate_sharing,
        generate_modes,
        generate_memory,
        generate_bases,
        generate_cases,
        generate_visits,
    )
}


def create_input(name: str, n: int, directory: Path) -> Path:
    """The file for a name such as `merged.csv`, with n events. Every length comes from the same processes."""
    path = directory / f"{n}-{name}"
    if not path.exists():
        if name in MODEL_WRITERS:
            MODEL_WRITERS[name](n, path)
        else:
            write_input(WORKLOADS[name.partition(".")[0]](n, np.random.default_rng(77)), path)
    return path
