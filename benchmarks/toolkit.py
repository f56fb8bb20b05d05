"""The Markov toolkit: reference values from R, the rejection rates of its tests, and passage times beside deeptime."""

from functools import partial

import numpy as np
import polars as pl
from scipy.sparse import csr_array
from scipy.stats import binomtest

import unbraid as ub
from benchmarks.fit import generate_second_order_codes, measure_cpu_time
from benchmarks.harness import (
    Figure,
    Peer,
    get_data_directory,
    measure_median_time,
    measure_speedup,
    require_minimum,
    run_trials,
)
from unbraid import compare_chains, compare_groups, run_goodness_of_fit_test, run_homogeneity_test, run_order_test
from unbraid._chain.summary import AnalysisSummary

LEVEL = 0.05
STATE_COUNT = 5000

SCENARIOS = {
    "dense": (3, 5.0, 0.0, 1, 4000),
    "sparse": (12, 0.3, 0.0, 1, 300),
    "very sparse": (30, 0.1, 0.0, 1, 200),
    "sticky panel": (6, 0.5, 0.85, 100, 12),
}
"""Symbols, Dirichlet concentration of each row, extra probability of a repeat, sequences, and their length."""


def fit_maximum_likelihood(data):
    return ub.fit(data, order=1, structure="full", prior=0)


def compare_printed(name, values, printed):
    """The figure holds if `values` round to the numbers of `printed`, digit for digit."""
    expected = printed.split()
    actual = [f"{value:.{len(text.partition('.')[2])}f}" for value, text in zip(values, expected, strict=True)]
    return Figure(name, " ".join(actual), printed, actual == expected)


def compare_reference_values(data):
    directory = data / "statistics"
    events = ub.read(directory / "rain.csv", event="rain")
    rain, order, homogeneity = fit_maximum_likelihood(events), run_order_test(events), run_homogeneity_test(events)
    yield compare_printed("rain: last row", rain.matrix[-1], "0.1976285 0.3122530 0.4901186")
    yield compare_printed("rain: stationary", rain.stationary, "0.5008871 0.2693656 0.2297473")
    yield compare_printed("rain: order test", list(vars(order).values())[:3], "26.096 12 0.0104")
    yield compare_printed("rain: homogeneity test", list(vars(homogeneity).values())[:2], "110.02 54")
    yield compare_printed("rain: passage to 6+", rain.compute_first_passage_times()[:2, 2], "7.152826 6.209727")
    yield compare_printed("rain: 3 steps", rain.predict(["0"], steps=3).values(), "0.5268575 0.2642184 0.2089241")
    gene = fit_maximum_likelihood(ub.read(directory / "preproglucacon.csv", event="preproglucacon"))
    yield compare_printed("preproglucacon: row A", gene.matrix[0], "0.3585271 0.1434109 0.1666667 0.3313953")
    samples = (ub.Chain.from_counts(pl.read_csv(directory / f"kullback_{number}.csv")) for number in (1, 2))
    yield compare_printed("Kullback: G-squared", [compare_chains(*samples).statistic], "160.9606")
    holson = fit_maximum_likelihood(directory / "holson.csv")
    yield compare_printed("holson: stationary", holson.stationary, "0.6070703 0.1746392 0.2182905")
    mvad = fit_maximum_likelihood(pl.read_csv(directory / "mvad.csv")[:, 16:86].rows())
    yield compare_printed("mvad: stationary of school", [mvad.stationary[mvad.symbols.index("school")]], "0.0074911")


def draw_null_p_values(scenario, seed):
    """Run every test on samples of one random chain of order 1."""
    size, concentration, self_probability, count, length = SCENARIOS[scenario]
    rng = np.random.default_rng(seed)
    matrix = rng.dirichlet(np.full(size, concentration), size) * 0.98 + 0.02 / size
    truth = ub.Chain.from_matrix(self_probability * np.eye(size) + (1 - self_probability) * matrix, range(size))
    first, second = (truth.sample_sequences(count, 2 * seed + index, length=length) for index in range(2))
    group_size = max(count, 20)
    many = truth.sample_sequences(2 * group_size, seed, length=count * length // group_size)
    results = {
        "order": run_order_test(first, seed=seed),
        "homogeneity": run_homogeneity_test(first, seed=seed),
        "groups": compare_groups(many, np.arange(2 * group_size) % 2, seed=seed),
        "goodness of fit": run_goodness_of_fit_test(first, truth, seed=seed),
        "two chains": compare_chains(fit_maximum_likelihood(first), fit_maximum_likelihood(second), seed=seed),
    }
    return {name: result.p_value for name, result in results.items()}


def describe_rejections(name, p_values):
    rate = np.mean(np.array(p_values) <= LEVEL)
    return Figure(name, f"{rate:.1%}", "3% to 7%", bool(0.03 <= rate <= 0.07))


def measure_null_rejections(trial_count=1000):
    for scenario in SCENARIOS:
        trials = run_trials(partial(draw_null_p_values, scenario), trial_count)
        for name in trials[0]:
            yield describe_rejections(f"Null rejections, {scenario}: {name}", [trial[name] for trial in trials])


def draw_half_p_values(events, seed):
    sequences = np.split(events.codes, events.offsets[1:-1])
    groups = np.random.default_rng(seed).permutation(len(sequences)) % 2
    halves = [[sequences[index] for index in np.flatnonzero(groups == group)] for group in range(2)]
    tests = [compare_chains(*(ub.fit(half, order=order) for half in halves)) for order in (None, 1)]
    return [test.p_value for test in (compare_groups(events, groups, seed=seed), *tests)]


def measure_half_rejections(data, trial_count=200):
    """Random halves of real sequences, which differ from each other and have more memory than order 1.

    The standard error of 200 trials is 1.5%, so a rate holds when it is within sampling error of the range.
    """
    for path in "statistics/holson.csv", "statistics/mvad.csv", "series/msnbc323.txt":
        p_values = run_trials(partial(draw_half_p_values, ub.read(data / path)), trial_count)
        for name, column in zip(["groups", "two chains", "two chains, order=1"], np.transpose(p_values), strict=True):
            rejections = binomtest(int((column <= LEVEL).sum()), trial_count)
            lower, upper = rejections.proportion_ci(method="wilson")
            measured = f"{rejections.statistic:.1%} ({100 * lower:.1f}-{100 * upper:.1f})"
            yield Figure(
                f"Random halves of {path}: {name}", measured, "3% to 7%", bool(lower <= 0.07 and upper >= 0.03)
            )


def generate_sparse_matrix(kind, size, rng):
    """Return a chain on a random graph with 5 edges per state, or a random walk on a line or a square grid."""
    states = np.arange(size)[:, None]
    if kind == "random":
        targets = np.hstack([(states + 1) % size, rng.integers(size, size=(size, 4))])
    else:
        width = round(size**0.5)
        targets = (states + ([-1, 0, 1] if kind == "line" else [-width, -1, 1, width])).clip(0, size - 1)
    weights = rng.dirichlet(np.full(targets.shape[1], 200 if kind == "line" else 5), size)
    return csr_array((weights.ravel(), (states.repeat(targets.shape[1]), targets.ravel())), shape=(size, size))


def prepare_deeptime_passage(values, indices, offsets):
    from deeptime.markov.tools.analysis import mfpt
    from scipy.sparse import csr_matrix

    matrix = csr_matrix((values, indices, offsets))
    return lambda: mfpt(matrix, 0)


def compute_passage_times(matrix):
    return ub.Chain.from_matrix(matrix, range(STATE_COUNT)).compute_first_passage_times(0)


def measure_speed():
    """Our time includes building the chain from the sparse matrix."""
    for kind in "random", "line", "grid":
        matrix = generate_sparse_matrix(kind, STATE_COUNT, np.random.default_rng(0))
        with Peer("deeptime", prepare_deeptime_passage, matrix.data, matrix.indices, matrix.indptr) as peer:
            np.testing.assert_allclose(compute_passage_times(matrix), peer.get_result(), rtol=1e-5, atol=1e-6)
            work = partial(compute_passage_times, matrix)
            # On the random graph the peer takes many seconds, and `get_result` was its warm-up.
            ratio = peer() / measure_median_time(work) if kind == "random" else measure_speedup(work, peer, repeats=3)
        yield require_minimum(f"Passage times over deeptime, {STATE_COUNT:,} states, {kind}", ratio, 2, "x")


def measure_growth():
    """Time the work of `analyze` and `test`, on 100,000 and a million events of a chain of order 2."""
    for symbol_count, class_count in (14, 196), (100, 300):
        codes, times = generate_second_order_codes(symbol_count, class_count, 0.3, 1_000_000), []
        for each in codes[:5000], codes[:100_000], codes:  # The first only loads the kernels.
            jobs = partial(AnalysisSummary.from_model, ub.fit(each)), partial(run_order_test, each)
            times.append([measure_cpu_time(job) for job in (*jobs, partial(run_homogeneity_test, each))])
        for name, (_, small, large) in zip(
            ["analyze", "order test", "homogeneity test"], np.transpose(times), strict=True
        ):
            yield Figure(f"{name}, {symbol_count} symbols: CPU at 0.1M and 1M events", f"{small:.3f}, {large:.3f} s")


def measure_figures():
    yield from measure_speed()
    yield from measure_growth()
    yield from measure_null_rejections()
    if data := get_data_directory():
        yield from compare_reference_values(data)
        yield from measure_half_rejections(data)
