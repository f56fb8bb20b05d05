import pickle
from math import log

import numpy as np
import pytest

from unbraid import Chain, Events, InputError
from unbraid._stats import count_ngrams
from unbraid.io import as_events

CYCLE = [[0, 1, 0], [0, 0, 1], [1, 0, 0]]


def fit_bigrams(data, **options):
    events = as_events(data)
    return Chain.from_ngram_counts(count_ngrams(events), events.symbols, **options)


def generate_matrix(rng, n, density):
    matrix = rng.random((n, n)) * (rng.random((n, n)) < density)
    matrix[np.arange(n), rng.integers(0, n, n)] += 0.1
    return matrix / matrix.sum(axis=1, keepdims=True)


def test_counts_likelihood_and_bic_are_unsmoothed():
    chain = fit_bigrams(list("aabab"), prior=50)
    assert chain.counts.tolist() == [[1, 2], [1, 0]]
    assert chain.log_likelihood == pytest.approx(log(1 / 3) + 2 * log(2 / 3))
    assert chain.bic == pytest.approx(chain.log_likelihood - log(5))
    assert (chain.order, chain.n_classes, chain.n_parameters) == (1, 2, 2)
    assert chain.classes == [[("a",)], [("b",)]]
    assert chain.class_of(["a", "b"]) == 1


def test_the_prior_distributes_pseudocounts_by_the_marginal():
    marginal = np.array([3.5, 2.5]) / 6
    assert fit_bigrams(list("aabab"), prior=2).matrix == pytest.approx(([[1, 2], [1, 0]] + 2 * marginal) / [[5], [3]])


def test_the_default_prior_is_small_for_a_deterministic_process_and_large_for_noise():
    assert fit_bigrams(list("abc" * 100)).prior < 1
    assert fit_bigrams(np.random.default_rng(0).integers(0, 20, 1000)).prior > 100


def test_starts_and_ends_are_learned_from_several_sequences_only():
    chain = fit_bigrams([list("abc")] * 30 + [list("ab")] * 10)
    assert chain.start_probabilities == pytest.approx([1, 0, 0], abs=0.01)
    assert chain.end_probabilities == pytest.approx([0, 0.25, 1], abs=0.03)
    assert chain.predict([])["a"] == chain.start_probabilities[0]
    assert chain.surprise(["b"])[0] > 5
    single = fit_bigrams(list("abcabc"))
    assert single.start_probabilities is None
    assert single.end_probabilities is None


@pytest.mark.parametrize("seed", range(8))
def test_surprise_matches_a_lookup_in_the_matrix(seed):
    rng = np.random.default_rng(seed)
    fixed = Chain.from_matrix(generate_matrix(rng, 9, seed / 7), range(9))
    codes = rng.integers(0, 9, 300)
    for chain in fixed, fit_bigrams(fixed.sample(100, seed)):
        expected = np.append(chain.predict([])[chain.symbols[codes[0]]], chain.matrix[codes[:-1], codes[1:]])
        assert 2 ** -chain.surprise(Events.from_codes(codes, chain.symbols)) == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(6))
def test_samples_follow_the_matrix(seed):
    rng = np.random.default_rng(seed)
    fixed = Chain.from_matrix(generate_matrix(rng, 7, (seed + 1) / 6), range(7))
    for chain in fixed, fit_bigrams(fixed.sample(40, seed), prior=3):
        counts = fit_bigrams(chain.sample(200_000, seed)).counts
        expected = counts.sum(axis=1, keepdims=True) * chain.matrix
        assert (np.abs(counts - expected) <= 5 * np.sqrt(expected)).all()


def test_a_sample_depends_on_its_seed_alone():
    chain = Chain.from_shares([0.2, 0.8], "ab")
    assert chain.sample(99, seed=1).sequences() == chain.sample(99, seed=1).sequences() != chain.sample(99).sequences()
    assert len(chain.sample(0)) == 0


def test_stationary_is_the_mean_of_a_long_sample_even_if_periodic_or_reducible():
    for seed in range(40):
        matrix = generate_matrix(np.random.default_rng(seed), 6, [0, 0.15, 1][seed % 3])
        limit = np.linalg.matrix_power((matrix + np.eye(6)) / 2, 1 << 16).mean(axis=0)
        assert Chain.from_matrix(matrix, range(6)).stationary == pytest.approx(limit, abs=1e-8)


def test_typical_path_is_the_main_cycle_or_the_main_case():
    assert Chain.from_matrix(CYCLE, "abc").typical_path() == list("abca")
    assert Chain.from_matrix(CYCLE, "abc").typical_path(limit=2) == list("ab")
    assert fit_bigrams(list("x" + "abbbbbc" * 20)).typical_path() == list("abca")
    assert fit_bigrams(list("x" + "bca" * 20)).typical_path() == list("bcab")
    assert fit_bigrams([list("axd")] * 2 + [list("abcd")] * 9).typical_path() == list("abcd")
    assert fit_bigrams(["open", "read", "close"] * 9).typical_path() == ["open", "read", "close", "open"]
    assert fit_bigrams(["a", "a"]).typical_path() == ["a"]


def test_typical_path_exits_a_loop():
    assert fit_bigrams([list("sababababcd")] * 9).typical_path() == list("sabcd")
    assert fit_bigrams(list("abababcde" * 20)).typical_path() == list("abcdea")


def test_memory_grows_with_the_observed_transitions_not_the_alphabet():
    events = Events.from_codes(np.tile(np.arange(100_000), 2), range(100_000))
    chain = fit_bigrams(events)
    assert chain.surprise(events)[1:].max() < 1
    assert len(chain.sample(10)) == 10
    assert chain.predict([5])[6] > 0.8


def test_a_chain_is_immutable():
    matrix = np.array(CYCLE, float)
    chain = Chain.from_matrix(matrix, "abc")
    matrix[0] = 1 / 3
    chain.symbols.clear()
    with pytest.raises(AttributeError, match="cannot be changed"):
        chain.order = 2
    for array in chain.matrix, chain.stationary, chain.counts:
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 0
    assert pickle.loads(pickle.dumps(chain)).predict(["a"]) == {"a": 0, "b": 1, "c": 0}


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Chain.from_matrix([[1, 0], [0.5, 0.4]], "ab"), "row 1 of the matrix must sum to 1, not 0.9"),
        (lambda: Chain.from_matrix([[1, 0], [1]], "ab"), "2 rows of 2 numbers"),
        (lambda: Chain.from_matrix(CYCLE, "ab"), r"shape is \(3, 3\)"),
        (lambda: Chain.from_matrix([[2, -1], [0, 1]], "ab"), "not -1"),
        (lambda: Chain.from_matrix([[np.nan, 1], [0, 1]], "ab"), "not nan"),
        (lambda: Chain.from_matrix(CYCLE, "aba"), "'a' is listed twice"),
        (lambda: Chain.from_matrix([[1]], [1.5]), "strings or integers"),
        (lambda: Chain.from_matrix([], []), "at least one symbol"),
        (lambda: Chain.from_ngram_counts(count_ngrams(as_events(list("abc"))), "ab"), "impossible over 2 symbols"),
        (lambda: fit_bigrams(list("ab"), prior=-1), "0 or more"),
        (lambda: fit_bigrams(list("ab")).sample(-1), "n must be a whole number"),
        (lambda: fit_bigrams(list("ab")).class_of(["z"]), "'z' is not a symbol"),
        (lambda: fit_bigrams(list("ab")).class_of([]), "empty"),
    ],
)
def test_invalid_input_names_its_cause(build, message):
    with pytest.raises(InputError, match=message):
        build()
