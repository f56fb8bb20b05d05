"""The kernels against enumeration of every matching of a tiny log."""

from itertools import product

import numpy as np
import pytest

import unbraid as ub
from unbraid._sessions.assignment import run_auction
from unbraid._sessions.data import find_first_rows, find_predecessors
from unbraid._sessions.inference import InferenceBudget, infer_links, sample_swaps
from unbraid._sessions.inputs import SessionConstraints, prepare_input
from unbraid._sessions.link_model import GapBins, Links, Messages, TransitionProbabilities
from unbraid._sessions.scoring import LinkScorer


def create_problem(seed, n=6, known=None):
    rng = np.random.default_rng(seed)
    constraints = SessionConstraints(
        times=np.sort(rng.integers(20, size=n)), known=known, evidence=[rng.integers(2, size=n)]
    )
    data = prepare_input(ub.Events.from_codes(rng.integers(3, size=n), ["a", "b", "c"]), constraints).data
    probabilities = TransitionProbabilities(
        rng.uniform(0.2, 0.5, 3), rng.uniform(0.1, 1, (3, 3)), rng.uniform(0.2, 0.5, 3)
    )
    return data, LinkScorer(data, GapBins.from_timestamps(data.timestamps)).create_initial_weights(
        probabilities, np.array([0.3])
    )


def compute_link_weight(data, weights, i, j):
    gap = GapBins.from_timestamps(data.timestamps).assign_bins(data.timestamps, np.array([i]), np.array([j]))[0]
    pair = data.codes[j], data.codes[i]
    evidence = weights.match_factors[0, j] if data.values[0, i] == data.values[0, j] else weights.mismatch_factors[0]
    return (
        weights.transition[pair]
        * weights.profiles[weights.profile_indices[pair], gap]
        * weights.inverse_intensity[j, gap]
        * evidence
    )


def enumerate_matchings(n):
    for predecessors in product(*(range(-1, j) for j in range(n))):
        if len({i for i in predecessors if i >= 0}) == sum(i >= 0 for i in predecessors):
            yield np.array(predecessors, np.int32)


def compute_exact_probabilities(data, weights):
    """Return `[row, predecessor]`, with starts in the last column."""
    n, known = len(data), data.known >= 0
    table = np.zeros((n, n + 1))
    for predecessors in enumerate_matchings(n):
        if np.array_equal(
            find_predecessors(find_first_rows(predecessors)[known]), find_predecessors(data.known[known])
        ):
            factors = [
                weights.start[j] if i < 0 else compute_link_weight(data, weights, i, j)
                for j, i in enumerate(predecessors)
            ]
            table[np.arange(n), predecessors] += (
                np.prod(factors) * np.delete(weights.end, predecessors[predecessors >= 0]).prod()
            )
    return table / table.sum(axis=1, keepdims=True)


def convert_to_table(links):
    table = np.zeros((len(links.starts), len(links.starts) + 1))
    table[links.target, links.source], table[:, -1] = links.probability, links.starts
    return table


@pytest.mark.parametrize("seed", range(4))
def test_beliefs_are_near_the_exact_probabilities(seed):
    data, weights = create_problem(seed)
    links = infer_links(
        data, weights, Messages.create_uniform(len(data)), InferenceBudget(32, 4000, 30), np.random.default_rng(0)
    )
    assert convert_to_table(links) == pytest.approx(compute_exact_probabilities(data, weights), abs=0.08)


def test_sampled_links_stand_for_those_left_out():
    data, weights = create_problem(0, n=300)

    def count_starts(budget):
        messages, rng = Messages.create_uniform(300), np.random.default_rng(0)
        return [infer_links(data, weights, messages, budget, rng).starts.sum() for _ in range(6)][-1]

    assert count_starts(InferenceBudget(8, 12, 3)) == pytest.approx(
        count_starts(InferenceBudget(400, 2000, 3)), rel=0.05
    )


@pytest.mark.parametrize("known", [[7, -1, 8, -1, 7, -1], [-1, -1, 7, -1, -1, 8], [7, 8, -1, -1, 8, 7]])
def test_swaps_sample_the_exact_probabilities(known):
    data, weights = create_problem(1, known=known)
    predecessors, rng, samples = data.known_predecessors.copy(), np.random.default_rng(0), []
    for _ in range(2500):
        sample_swaps(data, weights, predecessors, 8, rng)
        samples.append(predecessors.copy())
    links = Links.from_samples(np.array(samples), data.timestamps, GapBins.from_timestamps(data.timestamps))
    assert convert_to_table(links) == pytest.approx(compute_exact_probabilities(data, weights), abs=0.05)


@pytest.mark.parametrize("seed", range(5))
def test_the_auction_finds_the_best_matching(seed):
    gain = np.random.default_rng(seed).random((6, 7))
    target, source = np.tril_indices(6, -1)
    offsets = np.searchsorted(target, np.arange(7))
    predecessors = run_auction(offsets, source.astype(np.int32), gain[target, source], gain[:, -1].copy())
    best = max(gain[np.arange(6), each].sum() for each in enumerate_matchings(6))
    assert gain[np.arange(6), predecessors].sum() == pytest.approx(best, abs=0.006)
