"""The steps of the paper as printed, each failing on its counter-example, beside the corrected step."""

from itertools import combinations, product

import numpy as np
from pytest import approx  # noqa: PT013

import unbraid as ub
from tests.mixtures.published.cases import (
    CYCLE,
    LUMPED,
    ONE,
    K,
    R,
    build_chain,
    build_disjoint_mixture,
    build_pairwise_chain,
    get_sorted_groups,
)
from unbraid.mixtures.published import WordDistribution
from unbraid.mixtures.published.exact import recover_disjoint
from unbraid.mixtures.published.identical import recover_identical
from unbraid.mixtures.published.overlapping import recover_overlapping


def compute_lift(mixture, i, j, s):
    t = mixture.probability
    return t([i, j, s]) * t([j]) / (t([i, j]) * t([j, s]))


def test_merging_the_first_two_symbols_of_a_revealing_triple_mixes_sources():
    mixture = build_disjoint_mixture(R, ONE)
    merged = {(i, j) for i, j, s in product(range(4), repeat=3) if compute_lift(mixture, i, j, s) != approx(1)}
    assert compute_lift(mixture, 0, 3, 2) == approx(1 / 2)
    assert (0, 3) in merged
    assert get_sorted_groups(recover_disjoint(mixture)) == [[0, 1, 2], [3]]


def test_the_second_phase_without_a_witness_absorbs_a_foreign_symbol():
    mixture = build_disjoint_mixture(R, ONE)
    assert [mixture.probability(word) for word in ([0, 3, 1], [0, 3], [3, 1], [3])] == approx(
        [1 / 72, 1 / 12, 1 / 12, 1 / 2]
    )
    group = [0, 1, 2]
    absorbed = {j for i, s, j in product(group, group, range(4)) if compute_lift(mixture, i, j, s) == approx(1)}
    assert 3 in absorbed


def test_triples_cannot_resolve_a_one_way_switch():
    mixture = build_disjoint_mixture(K, K, K, switch=CYCLE)
    single = build_pairwise_chain(mixture)
    assert WordDistribution(mixture).compute_all_words(3) == approx(WordDistribution(single).compute_all_words(3))
    assert mixture.probability([0, 2, 4, 0]) == approx(1 / 256)
    assert ub.Mixture([single]).probability([0, 2, 4, 0]) == approx(1 / 384)
    assert get_sorted_groups(recover_disjoint(mixture)) == [[0, 1], [2, 3], [4, 5]]
    assert get_sorted_groups(recover_disjoint(single)) == [[symbol] for symbol in range(6)]


def find_minimal_closures(model):
    pairs = WordDistribution(model).compute_all_words(2)
    r, closures = pairs / np.outer(pairs.sum(axis=1), pairs.sum(axis=1)), set()
    for i, j in combinations(range(len(r)), 2):
        if pairs[i, j] + pairs[j, i] > 0:
            members = [i, j]
            for _ in r:
                varies = np.maximum(np.ptp(r[members], axis=0), np.ptp(r[:, members], axis=1)) > 1e-9
                members = sorted({*members, *np.flatnonzero(varies).tolist()})
            closures.add(frozenset(members))
    return sorted(sorted(each) for each in closures if not any(other < each for other in closures))


def test_minimal_closures_split_a_chain():
    mixture = build_disjoint_mixture(LUMPED, K, K, switch=CYCLE)
    assert find_minimal_closures(mixture) == [[0, 1], [3, 4], [5, 6]]
    pairs, parts = WordDistribution(mixture).compute_all_words(2), [[0, 1], [2], [3, 4], [5, 6]]
    flow = np.array([[pairs[np.ix_(a, b)].sum() for b in parts] for a in parts])
    assert not ub.equivalent(
        mixture, build_disjoint_mixture([[0.5, 0.5]] * 2, ONE, K, K, switch=flow / flow.sum(1, keepdims=True))
    )
    assert get_sorted_groups(recover_disjoint(mixture)) == [[0, 1, 2], [3, 4], [5, 6]]
    single = build_pairwise_chain(build_disjoint_mixture(K, K, K, switch=CYCLE))
    assert find_minimal_closures(single) == [[0, 1], [2, 3], [4, 5]]


def test_a_feasible_w_is_not_enough():
    matrix = np.array([[3 / 4, 1 / 4], [1 / 2, 1 / 2]])
    mixture = ub.Mixture([build_chain(matrix)] * 2)
    single = build_pairwise_chain(mixture)  # The paper's answer for w = 1.
    assert single.matrix == approx(np.array([[17 / 24, 7 / 24], [7 / 12, 5 / 12]]))
    assert mixture.probability([0, 0, 0]) == approx(11 / 32)
    assert ub.Mixture([single]).probability([0, 0, 0]) == approx(289 / 864)
    assert recover_identical(mixture).sources[0].matrix == approx(matrix)


def test_pairs_do_not_determine_overlapping_chains():
    for q, weight, triple in (1 / 2, 3 / 4, 9 / 128), (2 / 3, 5 / 8, 25 / 384):
        mixture = ub.Mixture([build_chain([[0, 1], [q, 1 - q]]), build_chain(ONE, [1])], [weight, 1 - weight])
        assert WordDistribution(mixture).compute_all_words(2).ravel() == approx([0, 1 / 4, 1 / 4, 1 / 2])
        assert mixture.probability([0, 1, 0]) == approx(triple)
        result = recover_overlapping(mixture)
        assert (result.sources[0].matrix[1, 0], result.weights[0]) == approx((q, weight))


def merge_on_equality(stream):
    """The pairs that Grow_Components merges when "equal" means that a test at its share of 0.05 does not reject."""
    triples = np.zeros((6, 6, 6))
    np.add.at(triples, (stream[:-2], stream[1:-1], stream[2:]), 1)
    marginal, pairs = np.bincount(stream) / len(stream), triples.sum(axis=2)
    by_pairs = len(stream) * np.outer(marginal, marginal)
    by_triples = by_pairs[:, :, None] * marginal
    witnesses = np.argwhere(np.abs(pairs - by_pairs) > 3.4 * np.sqrt(by_pairs))
    equal = np.abs(triples - by_triples) <= 3.4 * np.sqrt(by_triples)
    return {(i, p) for i, s in witnesses for p in range(6) if equal[i, p, s]}


def test_merging_on_equality_mixes_sources_in_a_short_stream():
    cycle = 0.1 + 0.7 * np.roll(np.eye(3), 1, axis=1)
    streams = [build_disjoint_mixture(cycle, cycle).sample(3000, seed) for seed in range(20)]
    assert all(any(i // 3 != p // 3 for i, p in merge_on_equality(events.codes)) for events in streams)
    result = [get_sorted_groups(ub.split(events, method="tests", switch="independent")) for events in streams]
    assert result.count([[0, 1, 2], [3, 4, 5]]) >= 19
