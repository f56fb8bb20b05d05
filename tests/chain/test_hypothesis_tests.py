"""Hypothesis tests: against SciPy and enumeration, under the null, and under alternatives."""

from collections import Counter
from itertools import pairwise, permutations

import numpy as np
import polars as pl
import pytest
from scipy.stats import chi2_contingency, chisquare

import unbraid as ub
from benchmarks.fit import MODEL_1
from benchmarks.toolkit import draw_null_p_values
from unbraid._chain.hypothesis_tests import (
    compare_chains,
    compare_groups,
    run_goodness_of_fit_test,
    run_homogeneity_test,
    run_order_test,
)
from unbraid._chain.summary import format_test
from unbraid._stats.contingency import StratifiedTable, _sample_eulerian_paths
from unbraid._stats.counting import count_folds

STICKY = ub.Chain.from_matrix([[0.8, 0.2], [0.3, 0.7]], "ab")
VOLATILE = ub.Chain.from_matrix([[0.6, 0.4], [0.3, 0.7]], "ab")


@pytest.mark.parametrize(("statistic", "power"), [("pearson", 1), ("likelihood-ratio", 0)])
def test_dense_statistics_match_scipy(statistic, power):
    events = STICKY.sample(5000)
    codes, tables = events.codes, np.zeros((2, 2, 2))
    np.add.at(tables, (codes[1:-1], codes[:-2], codes[2:]), 1)
    result = run_order_test(events, statistic=statistic)
    expected = sum(chi2_contingency(table, correction=False, lambda_=power).statistic for table in tables)
    assert (result.statistic, result.degrees_of_freedom, result.method) == (pytest.approx(expected), 2, "chi-squared")
    assert result.p_value == pytest.approx(np.exp(-expected / 2))


def test_goodness_of_fit_matches_scipy_and_rejects_an_impossible_transition():
    events = STICKY.sample(3000)
    counts = ub.fit(events, order=1, structure="full").counts
    expected = chisquare(counts, counts.sum(axis=1, keepdims=True) * STICKY.matrix, axis=1).statistic.sum()
    assert run_goodness_of_fit_test(events, STICKY.matrix).statistic == pytest.approx(expected)
    assert run_goodness_of_fit_test(events, [[0, 1], [0.5, 0.5]]).p_value == 0


def test_the_permutation_p_value_is_the_mid_p_value_of_all_permutations():
    rows, columns, strata = np.array([0, 0, 0, 1, 1, 2]), np.array([0, 0, 1, 1, 2, 2]), np.zeros(6, int)
    null = [StratifiedTable.from_observations(strata, rows, np.array(order)) for order in set(permutations(columns))]
    values = np.array([table.compute_statistic("pearson") for table in null]).round(9)
    result = StratifiedTable.from_observations(strata, rows, columns).run_independence_test(
        "pearson", np.random.default_rng(0)
    )
    observed = round(result.statistic, 9)
    assert result.p_value == pytest.approx(np.mean(values > observed) + np.mean(values == observed) / 2, abs=0.04)


def test_shuffled_paths_are_uniform_over_the_sequences_with_the_same_transitions():
    states = np.array([0, 1, 0, 2, 1, 1, 0, 2])
    bigrams, edges = Counter(pairwise(states.tolist())), np.argsort(states[:-1], kind="stable")
    expected = {(0, *rest) for rest in permutations(states[1:].tolist()) if Counter(pairwise((0, *rest))) == bigrams}
    paths, offsets = np.empty((6000, 7), np.int64), np.searchsorted(states[edges], np.arange(4))
    _sample_eulerian_paths(states, offsets, edges, 0, np.empty(3, np.int64), paths)
    counts = Counter((0, *path) for path in states[paths + 1].tolist())
    assert set(counts) == expected
    assert chisquare(list(counts.values())).pvalue > 0.001


def test_null_p_values_on_sparse_tables_are_centered():
    p_values = np.array([list(draw_null_p_values("very sparse", seed).values()) for seed in range(12)])
    assert p_values.mean(axis=0) == pytest.approx(0.5, abs=0.25)
    assert (p_values <= 0.05).mean() <= 0.12


def test_each_test_rejects_its_alternative():
    sticky, volatile = (chain.sample_sequences(60, length=40).sequences() for chain in (STICKY, VOLATILE))
    assert run_order_test(MODEL_1.sample(5000)).p_value < 1e-6
    assert run_order_test(STICKY.sample(300), order=0).p_value < 1e-6
    assert run_homogeneity_test([a + b for a, b in zip(sticky, volatile, strict=True)], 2).p_value < 1e-6
    assert compare_groups(sticky + volatile, ["x"] * 60 + ["y"] * 60).p_value < 1e-6
    assert compare_groups([sum(sticky, []), sum(volatile, [])], ["x", "y"]).p_value < 1e-6  # noqa: RUF017
    assert run_goodness_of_fit_test(sticky, VOLATILE).p_value < 1e-6
    assert compare_chains(ub.fit(sticky), ub.fit(volatile)).p_value < 1e-4


def test_chains_that_differ_only_above_order_one_are_distinguished():
    parity = ub.Chain.from_classes([["00", "11"], ["01", "10"]], [[0.8, 0.2], [0.2, 0.8]], range(2))
    samples = (chain.sample_sequences(20, length=50) for chain in (parity, ub.Chain.from_shares([0.5] * 2, range(2))))
    assert compare_chains(*map(ub.fit, samples)).p_value < 1e-4


def test_halves_of_heterogeneous_sequences_do_not_differ_also_after_saving(tmp_path):
    rng, p_values = np.random.default_rng(0), []
    for _ in range(10):
        for name in "ab":
            sequences = [rng.choice(4, 100, p=row) for row in rng.dirichlet(np.ones(4), 30)]
            ub.fit(sequences[:15], order=1).update(sequences[15:]).save(tmp_path / f"{name}.json")
        p_values.append(compare_chains(ub.load(tmp_path / "a.json"), ub.load(tmp_path / "b.json")).p_value)
    assert np.median(p_values) > 0.15


def test_fold_counts_are_the_same_in_batches():
    events = ub.read(
        pl.DataFrame({"case": np.arange(300) // 15, "event": [*"abbab", None, "a"] * 42 + [*"aabbab"]}),
        case="case",
        event="event",
    )
    counts = count_folds(events)
    assert count_folds(ub.Scan.from_events(events, 37)) == counts
    assert counts.recode_symbols(np.arange(32) % 2) == ub.fit(events, order=1).ngram_counts.select_transitions()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: run_order_test(["a", "b"]), "run of 3 consecutive"),
        (lambda: run_order_test(list("abab"), statistic="t"), "'pearson' or 'likelihood-ratio'"),
        (lambda: run_homogeneity_test(list("abab"), blocks=1), "blocks must be"),
        (lambda: compare_groups([list("ab")] * 3, "xyz"), "xyz"),
        (lambda: compare_groups([list("ab")] * 3, [1, 1, 1]), "at least 2 distinct"),
        (lambda: compare_groups([list("ab")] * 2, [1, 2, 1, 1]), "constant within a sequence"),
        (lambda: compare_chains(STICKY, VOLATILE), "needs a fitted chain"),
    ],
)
def test_invalid_arguments_are_named(call, message):
    with pytest.raises(ub.InputError, match=message):
        call()


def test_samples_with_no_context_in_common_differ():
    first, second = list("ab" * 20), list("cd" * 20)
    assert compare_chains(ub.fit(first), ub.fit(second)).p_value < 1e-6
    assert compare_chains(ub.fit(first), ub.fit(first[1:])).p_value == 1
    assert compare_groups([first, second] * 9, [0, 1] * 9, order=2).p_value < 1e-3


def test_a_test_without_degrees_of_freedom_says_that_it_has_no_power():
    assert "no power" in format_test(run_homogeneity_test([list("ab"), list("ba"), list("aa")] * 9))
