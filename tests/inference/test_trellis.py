"""Forward-backward and Viterbi against the enumeration of every path."""

from itertools import product

import numpy as np
import pytest

from unbraid._inference.trellis import Trellis


def create_random_model(seed, event_count=6, state_count=3):
    rng = np.random.default_rng(seed)
    is_start = rng.random(event_count) < 0.2 * (event_count < 100)
    is_start[0] = True
    transitions = rng.dirichlet(np.ones(state_count), state_count) * rng.choice([1, 0.02])
    transitions[np.arange(state_count), rng.permutation(state_count)] += 1 - transitions.sum(axis=1)
    rows = rng.integers(4, size=event_count).astype(np.int32)
    return rows, is_start, rng.random((4, state_count)) ** 3, transitions, rng.dirichlet(np.ones(state_count))


def enumerate_paths(rows, is_start, emissions, transitions, initial):
    paths = np.array(list(product(range(len(initial)), repeat=len(rows))))
    moves = np.where(is_start, initial[paths], transitions[np.roll(paths, 1, axis=1), paths])
    return paths, (moves * emissions[rows, paths]).prod(axis=1)


@pytest.fixture(params=[6, 1 << 21], ids=["in chunks", "at once"])
def chunks(request, monkeypatch):
    monkeypatch.setattr("unbraid._inference.trellis.CELLS_PER_CALL", request.param)


@pytest.mark.parametrize("seed", range(15))
def test_every_answer_matches_enumeration(seed, chunks):
    model = rows, is_start, _, transitions, _ = create_random_model(seed)
    trellis, (paths, weights) = Trellis(*model), enumerate_paths(*model)
    posterior = np.einsum("p,pts->ts", weights, np.eye(3)[paths]) / weights.sum()
    pairs = np.einsum("p,pti,ptj,t->ij", weights, np.eye(3)[paths[:, :-1]], np.eye(3)[paths[:, 1:]], ~is_start[1:])
    expectation = trellis.compute_expectation()
    assert trellis.compute_probabilities().prod() == pytest.approx(weights.sum())
    assert trellis.compute_posterior(np.eye(3)) == pytest.approx(posterior)
    assert trellis.predict_next_state() == pytest.approx(posterior[-1] @ transitions)
    assert trellis.decode_states().tolist() == paths[weights.argmax()].tolist()
    assert expectation.log_likelihood == pytest.approx(np.log(weights.sum()))
    assert expectation.transition_counts == pytest.approx(pairs / weights.sum())
    assert expectation.start_counts == pytest.approx(posterior[is_start].sum(axis=0))
    assert expectation.emission_counts == pytest.approx(np.eye(4)[rows].T @ posterior)


@pytest.mark.parametrize("seed", range(10))
def test_the_best_path_of_two_states_matches_enumeration(seed, chunks):
    model = create_random_model(seed, 10, 2)
    paths, weights = enumerate_paths(*model)
    assert Trellis(*model).decode_states().tolist() == paths[weights.argmax()].tolist()


@pytest.mark.parametrize("seed", range(8))
def test_pruned_viterbi_matches_the_reference(seed, monkeypatch):
    monkeypatch.setattr("unbraid._inference.trellis.CELLS_PER_CALL", 7 * 100)
    model = rows, _, emissions, transitions, initial = create_random_model(seed, 1000, 7)
    scores = np.log(initial * emissions[rows[0]])
    for row in rows[1:]:
        scores = (scores[:, None] + np.log(transitions)).max(axis=0) + np.log(emissions[row])
    path = Trellis(*model).decode_states()
    score = (
        np.log(initial[path[0]]) + np.log(transitions[path[:-1], path[1:]]).sum() + np.log(emissions[rows, path]).sum()
    )
    assert score == pytest.approx(scores.max())


def test_nothing_underflows_when_a_state_is_ruled_out_for_long_and_then_needed():
    rows = np.repeat(np.array([0, 1], np.int32), 100_000)
    emissions = np.array([[1, 1e-9], [0, 1]])
    trellis = Trellis(rows, np.arange(len(rows)) == 0, emissions, np.array([[0.9, 0.1], [0, 1]]), np.array([0.5, 0.5]))
    assert np.isfinite(trellis.compute_expectation().log_likelihood)
    assert (trellis.compute_posterior(np.eye(2)).argmax(axis=1) == rows).all()
    assert (trellis.decode_states() == rows).all()
