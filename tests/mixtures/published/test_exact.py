import numpy as np
import pytest
from pytest import approx  # noqa: PT013

import unbraid as ub
from tests.mixtures.published.cases import (
    CYCLE,
    LUMPED,
    ONE,
    K,
    N,
    R,
    build_chain,
    build_disjoint_mixture,
    draw_disjoint_mixture,
    draw_irreducible_matrix,
    draw_overlapping_mixture,
    get_sorted_groups,
)
from unbraid.mixtures.published import WordDistribution
from unbraid.mixtures.published.exact import ExactOracle, recover_disjoint
from unbraid.mixtures.published.identical import recover_copied_chain, recover_identical
from unbraid.mixtures.published.merging import merge
from unbraid.mixtures.published.overlapping import recover_overlapping


def assert_same_mixture(result, truth):
    assert [source.symbols for source in result.sources] == [source.symbols for source in truth.sources]
    assert result.switch == approx(truth.switch, abs=1e-6)
    for one, other in zip(result.sources, truth.sources, strict=True):
        assert one.matrix == approx(other.matrix, abs=1e-6)


@pytest.mark.parametrize("markov", [False, True])
def test_random_disjoint_mixtures_are_recovered_in_canonical_form(markov):
    for seed in range(40):
        mixture = draw_disjoint_mixture(seed, markov=markov)
        assert_same_mixture(recover_disjoint(mixture, markov=markov), mixture.canonical())


@pytest.mark.parametrize(
    ("switch_options", "markov", "middle"),
    [({}, False, (2,)), ({}, True, (2,)), ({"switch": [[0, 1], [1, 0]]}, True, (3, 2, 3))],
)
def test_a_symbol_that_no_witness_names_is_attached_last(switch_options, markov, middle):
    mixture = build_disjoint_mixture(N, ONE, **switch_options)
    merged = merge(ExactOracle(WordDistribution(mixture)), markov=markov)
    assert all(2 not in witness.pair for witness in merged.witnesses)
    assert merged.merges[-1].middle == middle
    assert get_sorted_groups(recover_disjoint(mixture, markov=markov)) == [[0, 1, 2], [3]]


@pytest.mark.parametrize("first", [K, LUMPED])
def test_a_one_way_switch_is_resolved(first):
    mixture = build_disjoint_mixture(first, K, K, switch=CYCLE)
    assert_same_mixture(recover_disjoint(mixture), mixture)


def test_a_bridge_cannot_always_be_crossed_twice():
    flip = [[0, 1], [1, 0]]
    mixture = build_disjoint_mixture(N, flip, flip, switch=np.roll(np.eye(3), 1, axis=1))
    assert_same_mixture(recover_disjoint(mixture), mixture)


def test_one_chain_and_memoryless_chains_become_single_symbols():
    assert_same_mixture(recover_disjoint(build_chain(R)), build_disjoint_mixture(ONE, ONE, ONE, switch=R))
    mixture = build_disjoint_mixture([[0.25, 0.75]] * 2, K, switch=[[0.8, 0.2], [0.4, 0.6]])
    truth = build_disjoint_mixture(ONE, ONE, K, switch=[[0.2, 0.6, 0.2], [0.2, 0.6, 0.2], [0.1, 0.3, 0.6]])
    assert_same_mixture(mixture.canonical(), truth)


def test_the_canonical_form_omits_transient_symbols_and_rejects_overlap():
    mixture = build_disjoint_mixture([[0, 0.5, 0.5], [0, 0.75, 0.25], [0, 0.25, 0.75]], ONE, R, weights=[0.5, 0.5, 0])
    assert get_sorted_groups(mixture.canonical()) == [[1, 2], [3]]
    with pytest.raises(ub.InputError, match="share the symbol"):
        draw_overlapping_mixture(0).canonical()


@pytest.mark.parametrize("copies", [2, 3, 5])
def test_random_identical_chains_are_recovered(copies):
    for seed in range(30):
        rng = np.random.default_rng(seed)
        size = int(rng.integers(2, 6))
        source = build_chain((draw_irreducible_matrix(size, rng) + rng.dirichlet(np.ones(size), size)) / 2)
        weights = np.sort(rng.dirichlet(np.full(copies, 2)))[::-1]
        mixture = ub.Mixture([source] * copies, weights)
        result, w = recover_copied_chain(mixture)
        assert result.matrix == approx(source.matrix, abs=1e-6)
        assert w == approx(weights @ weights, abs=1e-6)
        if copies > 3:
            with pytest.raises(ub.InputError, match="only if they are equal"):
                recover_identical(mixture, copies)
        else:
            assert_same_mixture(recover_identical(mixture, copies), mixture)
        assert_same_mixture(recover_identical(ub.Mixture([source] * copies), copies), ub.Mixture([source] * copies))


def test_copies_of_a_symmetric_chain_need_their_number_and_memoryless_ones_are_rejected():
    mixture = ub.Mixture([build_chain(K)] * 2, [0.7, 0.3])
    with pytest.raises(ub.InputError, match="number of copies"):
        recover_copied_chain(mixture)
    assert_same_mixture(recover_identical(mixture), mixture)
    with pytest.raises(ub.InputError, match="no symbol depends"):
        recover_identical(ub.Mixture([build_chain([[0.3, 0.7]] * 2)] * 2))


def test_random_overlapping_chains_are_recovered():
    for seed in range(120):
        mixture = draw_overlapping_mixture(seed)
        first = mixture.sources[0]
        if not np.allclose(first.matrix[0], first.stationary):
            result = recover_overlapping(mixture)
            step = 1 if 0 in result.sources[0].symbols else -1
            assert_same_mixture(ub.Mixture(result.sources[::step], result.weights[::step]), mixture)


def test_one_chain_is_one_source_and_no_exclusive_symbol_is_rejected():
    assert_same_mixture(recover_overlapping(build_chain(R)), ub.Mixture([build_chain(R)]))
    for mixture in (
        ub.Mixture([build_chain(R), build_chain(N)]),
        ub.Mixture([build_chain([[0.5, 0.5]] * 2), build_chain(ONE, [1])]),
    ):
        with pytest.raises(ub.InputError, match="only one of two chains emits"):
            recover_overlapping(mixture)
