import numpy as np
import pytest
from pytest import approx  # noqa: PT013
from scipy import stats

import unbraid as ub
from benchmarks import streams
from tests.mixtures.published.cases import (
    CYCLE,
    ONE,
    K,
    N,
    R,
    build_chain,
    build_disjoint_mixture,
    draw_disjoint_mixture,
    get_sorted_groups,
)
from unbraid.io import as_events
from unbraid.mixtures.published import WordDistribution
from unbraid.mixtures.published.swaps import split_by_swaps
from unbraid.mixtures.published.testing import (
    WindowIndex,
    compute_binomial_p_value,
    compute_fisher_p_value,
    compute_jackknife_p_value,
    explain,
    insert_breaks,
    sum_leave_one_out,
)


def split_with_tests(data, **options):
    return ub.split(data, method="tests", **options)


def test_p_values_match_scipy():
    rng = np.random.default_rng(0)
    a, b, c, d = rng.poisson(rng.choice([3, 40, 3000], 60), (4, 60)).astype(float)
    distribution = stats.hypergeom(a + b + c + d, a + b, a + c)
    assert compute_fisher_p_value(a, a + b, a + c, a + b + c + d) == approx(
        np.minimum(2 * np.minimum(distribution.cdf(a), distribution.sf(a - 1)), 1)
    )
    distribution = stats.binom(a + b, 0.45)
    assert compute_binomial_p_value(a, a + b, 0.45) == approx(
        np.minimum(2 * np.minimum(distribution.cdf(a), distribution.sf(a - 1)), 1)
    )
    batches = rng.normal(0.3, 1, (30, 5))
    assert compute_jackknife_p_value(sum_leave_one_out(batches)) == approx(stats.ttest_1samp(batches, 0).pvalue)
    assert compute_jackknife_p_value(np.ones((30, 1))) == 1


@pytest.mark.parametrize("middle", [(), (1,), (2, 0)])
def test_windows_match_a_direct_count_and_cross_no_break(middle):
    rng = np.random.default_rng(0)
    sequences = [[[0, 1, 2, 3, None][code] for code in rng.integers(5, size=size)] for size in (300, 1, 500)]
    windows = WindowIndex(insert_breaks(as_events(sequences)), np.arange(3), 4)
    size = len(middle) + 2
    seen = [each[k : k + size] for each in sequences for k in range(len(each) - size + 1)]
    seen = [word for word in seen if None not in word and tuple(word[1:-1]) == middle]
    cells = windows.count_flanks(middle).get_contingency_tables(np.array([2]), np.array([1]))
    firsts, lasts = np.array(seen)[:, 0] == 2, np.array(seen)[:, -1] == 1
    assert [each.sum() for each in cells] == [(firsts & lasts).sum(), firsts.sum(), lasts.sum(), len(seen)]


@pytest.mark.parametrize(
    ("mixture", "markov"),
    [
        (build_disjoint_mixture(N, ONE), False),
        (build_disjoint_mixture(R, K), False),
        (build_disjoint_mixture(K, K, K, switch=CYCLE), True),
        (build_disjoint_mixture(N, ONE, switch=[[0, 1], [1, 0]]), True),
    ],
)
def test_the_worked_examples_are_recovered_from_a_sample(mixture, markov):
    result = split_with_tests(mixture.sample(60_000))
    assert (get_sorted_groups(result), result.markov, result.finding.verdict) == (
        get_sorted_groups(mixture),
        markov,
        "sources",
    )


def test_each_merge_has_a_witness_that_can_be_counted_and_is_saved(tmp_path):
    events = ub.Mixture([build_chain(N, ["a", "b", "c"]), build_chain(K, [7, 8])]).sample(50_000)
    result, stream = split_with_tests(events, level=0.01), events.sequences()[0]
    assert (sorted(result.groups, key=len), result.finding.level) == ([[7, 8], ["a", "b", "c"]], 0.01)
    assert len(result.finding.witnesses) == 3
    for witness in result.finding.witnesses:
        assert witness.observed == list(zip(stream, stream[1:], stream[2:], strict=False)).count(witness.word)
        assert witness.p_value <= 0.01
        assert f"occurs {witness.observed:,} times" in explain(witness)
    result.save(tmp_path / "model.json")
    assert ub.load(tmp_path / "model.json").finding == result.finding


@pytest.mark.parametrize("matrix", [R, K, N, 0.1 + 0.6 * np.eye(4)])
def test_one_chain_is_one_group(matrix):
    result = split_with_tests(build_chain(matrix).sample(50_000))
    assert (len(result.groups), result.finding.verdict) == (1, "one process")


def test_noise_and_tiny_streams_merge_nothing():
    for data in np.random.default_rng(0).integers(6, size=5000), ["a"], ["a", "b"], ["a"] * 100:
        result = split_with_tests(data)
        assert (result.memoryless, result.finding.verdict, result.markov) == (result.symbols, "noise", False)


@pytest.mark.parametrize(("switch", "stay"), [("bursty", 0), ("independent", 0.98), ("bursty", 0.98)])
def test_slow_chains_and_bursty_switches_cause_few_false_merges(switch, stay):
    def draw_rows(size, rng):
        return stay * np.eye(size) + (1 - stay) * streams.draw_dense_rows(size, rng)

    false_merge_count = 0
    for seed in range(30):
        stream, truth = streams.generate_mixture((3, 3), (500, 3000)[seed % 2], seed, switch=switch, rows=draw_rows)
        false_merge_count += any(
            not any(set(group) <= each for each in truth) for group in split_with_tests(stream).groups
        )
    assert false_merge_count <= 2


def test_common_symbols_of_two_bursty_sources_are_not_mistaken_for_one_chain():
    rare_second = [[0.998, 0.002], [0.9, 0.1]]
    result = split_with_tests(
        build_disjoint_mixture(rare_second, rare_second, switch=[[0.9, 0.1], [0.1, 0.9]]).sample(5000)
    )
    assert get_sorted_groups(result) == [[0], [1], [2], [3]]


def test_swaps_find_the_same_groups_from_a_sample_and_from_exact_probabilities():
    assert get_sorted_groups(split_by_swaps(build_disjoint_mixture(N, R).sample(300_000))) == [[0, 1, 2], [3, 4, 5]]
    for seed in range(20):
        mixture = draw_disjoint_mixture(seed, markov=False)
        t = WordDistribution(mixture, sorted(mixture.symbols)).compute_all_words(3)
        is_dependent = (np.abs(t - t.swapaxes(1, 2)) > 1e-12).any(axis=0) | (np.abs(t - t.swapaxes(0, 1)) > 1e-12).any(
            axis=2
        )
        reached = np.linalg.matrix_power(is_dependent | np.eye(len(t), dtype=bool), len(t))
        assert sorted(map(list, {tuple(np.flatnonzero(row)) for row in reached})) == get_sorted_groups(
            mixture.canonical()
        )


def test_bad_levels_and_too_many_symbols_are_rejected():
    for level in 0, 1, 5, "0.05", float("nan"):
        with pytest.raises(ub.InputError, match="level"):
            split_with_tests(["a", "b"], level=level)
    with pytest.raises(ub.InputError, match="at most 250"):
        split_with_tests(np.tile(np.arange(300), 40))
