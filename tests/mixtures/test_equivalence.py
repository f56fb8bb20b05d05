import numpy as np
import pytest
from pytest import approx  # noqa: PT013

import unbraid as ub
from tests.mixtures.published.cases import (
    CYCLE,
    ONE,
    K,
    R,
    build_chain,
    build_disjoint_mixture,
    build_pairwise_chain,
    draw_disjoint_mixture,
    draw_overlapping_mixture,
)
from unbraid.mixtures.equivalence import find_distinguishing_word
from unbraid.mixtures.published import WordDistribution, probability


def assert_distinguished(a, b, length):
    found = ub.equivalent(a, b)
    assert not found
    assert len(found.word) == length
    assert found.probabilities == approx((probability(a, found.word), probability(b, found.word)))
    assert found.probabilities[0] != approx(found.probabilities[1], abs=0)


def test_the_decision_procedure_agrees_with_the_canonical_form():
    for seed in range(0, 24, 3):
        mixture = draw_disjoint_mixture(seed, markov=seed > 8)
        for other in mixture.canonical(), build_pairwise_chain(mixture):
            same = find_distinguishing_word(WordDistribution(mixture), WordDistribution(other, mixture.symbols)) is None
            assert same == bool(ub.equivalent(mixture, other))
            assert same == (
                len(mixture.canonical().sources) == len(ub.Mixture([other]).canonical().sources)
                if isinstance(other, ub.Chain)
                else True
            )


def test_overlapping_mixtures_with_other_parameters_can_be_equivalent():
    one = ub.Mixture([build_chain([[1 / 2, 1 / 2]] * 2), build_chain(ONE, [1])])
    other = ub.Mixture([build_chain([[3 / 4, 1 / 4]] * 2), build_chain(ONE, [1])], [1 / 3, 2 / 3])
    assert ub.equivalent(one, other)
    assert ub.equivalent(one, other).word is None
    mixture = draw_overlapping_mixture(1)
    assert ub.equivalent(mixture, ub.Mixture(mixture.sources, switch=mixture.switch))
    assert_distinguished(mixture, build_pairwise_chain(mixture), 3)


@pytest.mark.parametrize("size", [2, 12])
def test_a_difference_that_only_long_words_show_is_found_at_any_size(size):
    matrix = (np.eye(size) + 1 / size) / 2
    mixture = build_disjoint_mixture(matrix, matrix, matrix, switch=CYCLE)
    assert_distinguished(mixture, build_pairwise_chain(mixture), 4)


def test_chains_of_higher_order():
    symbols = ["0", "1"]
    parity = ub.Chain.from_classes(
        [["000", "001", "010", "011"], ["100", "101", "110", "111"]], [[0.9, 0.1], [0.1, 0.9]], symbols
    )
    assert_distinguished(parity, ub.Chain.from_shares([0.5, 0.5], symbols), 4)
    padded = ub.Chain.from_classes([["00", "10"], ["01", "11"]], K, symbols)
    assert ub.equivalent(ub.Mixture([padded] * 2), ub.Mixture([build_chain(K, symbols)] * 2))


def test_other_alphabets_differ():
    assert_distinguished(build_chain(K), build_chain(K, ["0", "1"]), 1)


def test_fitted_models_converge_as_samples_grow_and_equal_their_saved_form(tmp_path):
    truth = build_disjoint_mixture(R, K)
    small, large = (ub.split(truth.sample(n)) for n in (2000, 200_000))
    gaps = [ub.equivalent(truth, fitted).gaps for fitted in (small, large)]
    assert [gap.length for gap in gaps[0]] == [1, 2, 3]
    assert gaps[1][2].distance < min(0.02, gaps[0][2].distance / 3)
    large.save(tmp_path / "model.json")
    assert ub.equivalent(large, ub.load(tmp_path / "model.json"))
    assert ub.equivalent(large, large.canonical())


def test_large_models_are_decided_where_that_is_cheap_and_rejected_elsewhere():
    rng = np.random.default_rng(0)
    sources = [build_chain(rng.dirichlet(np.ones(6), 6)) for _ in range(6)]
    mixture = ub.Mixture(sources)
    assert ub.equivalent(mixture, ub.Mixture(sources[::-1]))
    with pytest.raises(ub.InputError, match="46,656 and 279,936 hidden states"):
        ub.equivalent(mixture, ub.Mixture(sources, switch=mixture.switch))


def test_other_kinds_are_rejected():
    with pytest.raises(ub.InputError, match=r"second model is a str.*load"):
        ub.equivalent(build_chain(K), "model.json")
