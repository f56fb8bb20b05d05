"""The published algorithms on data: speed, false merges, recovery against the default method, and moment estimates."""

from functools import partial
from itertools import permutations
from pathlib import Path
from statistics import median

import numpy as np

import unbraid as ub
from benchmarks import streams
from benchmarks.harness import (
    Figure,
    measure_median_time,
    record_figure,
    require_maximum,
    require_maximum_rate,
    require_minimum_rate,
    run_trials,
)
from benchmarks.split import find_groups

PLOT_PATH = Path(__file__).parents[1] / "docs" / "recovery.svg"
LENGTHS = (300, 1_000, 3_000, 10_000, 30_000, 100_000, 200_000)
CURVES = {
    "evidence": {},
    "tests": {"method": "tests"},
    "tests, independent switch": {"method": "tests", "switch": "independent"},
}


def _build_mixture(weights, *sources):
    return ub.Mixture([ub.Chain.from_matrix(matrix, symbols) for matrix, symbols in sources], weights)


_TWO = [[0.75, 0.25], [0.5, 0.5]], "ab"
_CYCLE = [[0.1, 0.8, 0.1], [0.1, 0.1, 0.8], [0.8, 0.1, 0.1]], "abc"
_STICKY = [[0.7, 0.2, 0.1], [0.1, 0.6, 0.3], [0.2, 0.2, 0.6]], "bcd"
EXAMPLES = {
    "two copies": _build_mixture([0.5, 0.5], _TWO, _TWO),
    "three copies": _build_mixture([0.5, 0.3, 0.2], _CYCLE, _CYCLE, _CYCLE),
    "two shared symbols": _build_mixture([0.6, 0.4], _CYCLE, _STICKY),
    "one within the other": _build_mixture([0.75, 0.25], ([[0, 1], [0.5, 0.5]], "ab"), ([[1]], "b")),
}


def compute_moment_error(truth, n, seed):
    """Return the largest error of any transition probability, under the best matching of sources."""

    def to_dense_matrix(source):
        matrix, codes = np.zeros((len(truth.symbols),) * 2), [truth.symbols.index(each) for each in source.symbols]
        matrix[np.ix_(codes, codes)] = source.matrix
        return matrix

    true = np.array([to_dense_matrix(source) for source in truth.sources])
    found = ub.unmix(truth.sample(n, seed), method="moments", chains=len(true), identical=bool((true == true[0]).all()))
    return min(
        np.abs(np.array(matrices) - true).max() for matrices in permutations(map(to_dense_matrix, found.sources))
    )


def measure_speed():
    stream, groups = streams.generate_mixture((10,) * 5, 10**7, 1)
    assert find_groups(stream, method="tests") == groups
    yield require_maximum(
        "tests, 5x10, 10,000,000 events", measure_median_time(lambda: ub.split(stream, method="tests"), 3), 2, "s"
    )


def compute_example_error(name, event_count, seed):
    return compute_moment_error(EXAMPLES[name], event_count, seed)


def measure_moment_errors():
    for name in EXAMPLES:
        errors = {n: run_trials(partial(compute_example_error, name, n), 10) for n in (30_000, 10**5, 10**6)}
        yield require_maximum(f"moments, {name}, worst error at a million events", max(errors[10**6]), 0.05)
        medians = [median(each) for each in errors.values()]
        formatted = " ".join(f"{each:.3f}" for each in medians)
        yield Figure(f"moments, {name}, median error by length", formatted, "falls", medians == sorted(medians)[::-1])


def draw_slow_rows(size, rng):
    return 0.98 * np.eye(size) + 0.02 * streams.draw_dense_rows(size, rng)


def measure_false_merges(trials=1_000):
    """Trials cycle through the stream lengths, so that each rate covers all of them."""
    for chains, rows, switch, assumed in (
        ("dense", streams.draw_dense_rows, "independent", "auto"),
        ("dense", streams.draw_dense_rows, "bursty", "auto"),
        ("sparse", streams.draw_sparse_rows, "markov", "auto"),
        ("slow", draw_slow_rows, "independent", "independent"),
        ("slow", draw_slow_rows, "independent", "auto"),
        ("slow", draw_slow_rows, "bursty", "auto"),
    ):

        def has_false_merge(seed, rows=rows, switch=switch, assumed=assumed):
            stream, truth = streams.generate_mixture(
                (3, 3), (300, 1_000, 3_000, 10_000, 30_000)[seed % 5], seed, switch=switch, rows=rows
            )
            found = find_groups(stream, method="tests", switch=assumed)
            return any(not any(group <= each for each in truth) for group in found)

        yield require_maximum_rate(
            f"false merges, {chains} chains, {switch} switch, switch={assumed}", has_false_merge, 0.05, trials
        )


def run_recovery_trial(event_count, seed):
    """Return whether each method of `CURVES` recovers the groups of one stream."""
    stream, groups = streams.generate_mixture((4, 5, 6), event_count, seed)
    return [find_groups(stream, **options) == groups for options in CURVES.values()]


def measure_recovery(trials=200):
    """Yield the rates of exact recovery by stream length, and save their plot to `PLOT_PATH`."""
    points = []
    for n in LENGTHS:
        results = np.array(run_trials(partial(run_recovery_trial, n), trials))
        for name, hits in zip(CURVES, results.T.tolist(), strict=True):
            points.append({"method": name, "events": n, "recovery": float(np.mean(hits))})
            title = f"exact recovery, 4-5-6, {n:,} events, {name}"
            yield (
                require_minimum_rate(title, hits.__getitem__, 0.95, trials)
                if n == LENGTHS[-1]
                else record_figure(title, np.mean(hits))
            )
    save_recovery_plot(points, trials)


def save_recovery_plot(points, trials):
    import altair as alt

    legend = alt.Legend(title=None, orient="bottom", labelLimit=0)
    alt.Chart(alt.Data(values=points), title="Three sources of 4, 5 and 6 symbols").mark_line(point=True).encode(
        x=alt.X("events:Q", title="Events", scale=alt.Scale(type="log", nice=False), axis=alt.Axis(values=LENGTHS)),
        y=alt.Y("recovery:Q", title=f"Exact recovery in {trials} trials", axis=alt.Axis(format="%")),
        color=alt.Color("method:N", legend=legend),
    ).properties(width=560, height=280).save(PLOT_PATH)


def measure_figures():
    yield from measure_speed()
    yield from measure_moment_errors()
    yield from measure_false_merges()
    yield from measure_recovery()
