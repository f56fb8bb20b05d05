from itertools import product

import numpy as np
import pytest
from pytest import approx  # noqa: PT013

import unbraid as ub
from tests.mixtures.enumeration import enumerate_probability
from tests.mixtures.published.cases import (
    ONE,
    R,
    build_chain,
    build_disjoint_mixture,
    draw_irreducible_matrix,
    draw_overlapping_mixture,
)
from unbraid.mixtures.published import Solution, WordDistribution, probability
from unbraid.mixtures.published.automata import from_automaton


@pytest.mark.parametrize("seed", range(12))
def test_probabilities_match_enumeration_under_either_switch(seed):
    rng, mixture = np.random.default_rng(seed), draw_overlapping_mixture(seed)
    if seed % 3:
        mixture = ub.Mixture([*mixture.sources, build_chain(R)], switch=draw_irreducible_matrix(3, rng))
    for length in range(6):
        word = mixture.sample(length, seed).sequences()[0]
        assert mixture.probability(word) == approx(enumerate_probability(mixture, word))
    assert WordDistribution(mixture).compute_all_words(3).sum() == approx(1)


def test_the_formula_for_triples_matches_the_general_one():
    rng = np.random.default_rng(0)
    solution = Solution(rng.dirichlet(np.ones(3)), rng.dirichlet(np.ones(4), (3, 4)))
    mixture = ub.Mixture(solution.to_chains(range(4)), solution.weights)
    assert solution.compute_triples() == approx(WordDistribution(mixture).compute_all_words(3))


def test_a_source_of_higher_order_is_stationary_and_keeps_its_memory():
    parity = ub.Chain.from_classes([["00", "11"], ["01", "10"]], [[0.9, 0.1], [0.1, 0.9]], ["0", "1"])
    mixture = ub.Mixture([parity, build_chain(ONE, ["x"])])
    triples = WordDistribution(mixture).compute_all_words(3)
    assert triples.sum(axis=0) == approx(triples.sum(axis=2))
    assert mixture.probability("0x1x1") / mixture.probability("0x1x") == approx(0.5 * 0.9)


def test_a_fitted_model_is_stationary_too():
    fitted = ub.split(build_disjoint_mixture(R, R).sample(2000))
    assert sum(fitted.probability([symbol, 1, 4]) for symbol in fitted.symbols) == approx(fitted.probability([1, 4]))


def test_the_first_symbol_depends_on_where_the_switch_starts():
    mixture = build_disjoint_mixture(ONE, ONE, switch=[[0.9, 0.1], [0.1, 0.9]])
    assert [probability(mixture, [0], first=row) for row in mixture.switch] == approx([0.9, 0.1])
    assert mixture.probability([0]) == approx(0.5)


def test_empty_unknown_and_malformed_words():
    mixture = ub.Mixture([build_chain(R, ["open", "read", "close"])])
    assert mixture.probability([]) == 1
    assert mixture.probability(["open", "other"]) == 0
    for word in "open", 3, [["open"]], [None]:
        with pytest.raises(ub.InputError, match="list of symbols"):
            mixture.probability(word)


@pytest.mark.parametrize("seed", range(5))
def test_an_automaton_and_its_mixture_give_words_the_same_probability(seed):
    rng = np.random.default_rng(seed)
    moves, start = rng.dirichlet(np.ones(6), 2).reshape(2, 2, 3), rng.dirichlet([1, 1])
    mixture, first = from_automaton(moves, "abc", start)
    assert [len(source.symbols) for source in mixture.sources] == [1] * 6
    for word in product(range(3), repeat=3):
        truth = (start @ moves[..., word[0]] @ moves[..., word[1]] @ moves[..., word[2]]).sum()
        assert probability(mixture, ["abc"[label] for label in word], first=first) == approx(truth)
    with pytest.raises(ub.InputError, match="2 labels"):
        from_automaton(moves, "ab", start)
