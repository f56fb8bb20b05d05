import numpy as np
import pytest
from pytest import approx  # noqa: PT013

import unbraid as ub
from benchmarks.published import EXAMPLES, compute_moment_error
from tests.cycles import create_cycle
from tests.mixtures.published.cases import ONE, K, N, R, build_chain, build_disjoint_mixture
from unbraid.io import as_events
from unbraid.mixtures.published import project_to_stochastic


def fit_by_moments(data, chains=2, identical=False):
    return ub.unmix(data, method="moments", chains=chains, identical=identical)


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_million_events_give_every_probability(name):
    assert compute_moment_error(EXAMPLES[name], 10**6, 0) < 0.05


def test_each_source_gets_its_own_alphabet_and_weight():
    result = fit_by_moments(ub.Mixture([build_chain(R), build_chain(K, [2, 3])], [0.6, 0.4]).sample(300_000))
    assert [source.symbols for source in result.sources] == [[0, 1, 2], [2, 3]]
    assert result.weights == approx([0.6, 0.4], abs=0.03)


def test_an_unidentified_solution_is_rejected():
    mixture = ub.Mixture([create_cycle(alphabet, 0.02) for alphabet in ("abc", "bcd")], [0.99, 0.01])
    with pytest.raises(ub.InputError, match="fit their triples about as well"):
        fit_by_moments(mixture.sample(5000))


def test_auto_counts_the_chains():
    source = create_cycle(range(3), 0.05)
    for copies in 1, 2, 3, 4:
        assert len(fit_by_moments(ub.Mixture([source] * copies).sample(200_000), "auto", True).sources) == copies


@pytest.mark.parametrize(
    ("model", "options", "reason"),
    [
        (build_chain([[0.3, 0.7]] * 2), {"identical": True}, "no symbol depends"),
        (ub.Mixture([build_chain([[0.5, 0.5]] * 2), build_chain(ONE, [1])]), {}, "no symbol depends"),
        (build_chain(R), {}, "one ordinary chain"),
        (build_chain(R), {"identical": True}, "one ordinary chain"),
        (ub.Mixture([create_cycle(range(3)), build_chain(N)]), {}, "only one of two chains emits"),
        (build_disjoint_mixture(R, K), {"identical": True}, "not those of 2 copies"),
        (build_disjoint_mixture(R, K), {"chains": 3}, "two different chains"),
        (build_chain(np.full((17, 17), 1 / 17)), {}, "at most 16"),
    ],
)
def test_what_the_events_cannot_identify_is_rejected_with_the_reason(model, options, reason):
    with pytest.raises(ub.InputError, match=reason):
        fit_by_moments(model.sample(200_000), **options)


@pytest.mark.parametrize("identical", [False, True])
def test_short_streams_give_valid_matrices_or_a_reason(identical):
    mixture = ub.Mixture([create_cycle(alphabet, 0.02) for alphabet in (range(3), range(1 - identical, 4 - identical))])
    lengths, errors = (1, 3, 10, 100, 300, 1000, 3000), {}
    for length in lengths:
        events = as_events([*mixture.sample(length, length).sequences(), [99]])
        try:
            result = fit_by_moments(events, identical=identical)
        except ub.InputError as error:
            errors[length] = str(error)
            continue
        assert set(result.symbols) == set(events.symbols)
        assert np.isfinite(result.surprise(events)).all()
        for source in result.sources:
            assert source.matrix.min() > 0
            assert source.matrix.sum(axis=1) == approx(1)
    assert {1, 3, 10} <= set(errors) <= set(lengths[:-2])
    assert all("do not identify the chains" in message for message in errors.values())


def test_rows_are_moved_to_the_nearest_distribution():
    assert project_to_stochastic(np.array([[1.2, -0.2], [0.3, 0.3]])) == approx(np.array([[1, 0], [0.5, 0.5]]))
