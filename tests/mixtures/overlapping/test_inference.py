"""Forward-backward for overlapping sources, against the enumeration of every assignment of events to sources."""

from itertools import product

import numpy as np
import pytest

import unbraid as ub
from benchmarks.shared_streams import generate_shared_mixture
from unbraid._chain.context_tree import mark_boundaries
from unbraid.mixtures.inference import DisjointInference
from unbraid.mixtures.overlapping import Automaton, EncodedStream
from unbraid.mixtures.overlapping import forward_backward as factored
from unbraid.mixtures.overlapping import inference as beam
from unbraid.mixtures.overlapping.inference import OverlappingInference


def create_random_chain(symbols, order, rng):
    words = [rng.choice(list(symbols), 30, p=rng.dirichlet(np.ones(len(symbols)))).tolist() for _ in range(4)]
    return ub.fit(words, order=order, structure="full", alphabet=list(symbols))


def create_random_mixture(alphabets, orders, switch_order, seed):
    rng = np.random.default_rng(seed)
    sources = [create_random_chain(symbols, order, rng) for symbols, order in zip(alphabets, orders, strict=True)]
    return ub.Mixture(sources, switch=create_random_chain(range(len(sources)), switch_order, rng))


def enumerate_assignments(mixture, word):
    """The probability of the word, and the posterior of each event's source."""
    sources = mixture.sources
    joint = np.zeros((len(word), len(sources)))
    for labels in product(*([n for n, source in enumerate(sources) if symbol in source.symbols] for symbol in word)):
        bits = mixture.switch_chain.surprise(list(labels)).sum()
        for source_index in set(labels):
            bits += (
                sources[source_index]
                .surprise([s for s, n in zip(word, labels, strict=True) if n == source_index])
                .sum()
            )
        joint[range(len(word)), labels] += 2.0**-bits
    return joint[0].sum(), joint / joint[0].sum()


@pytest.mark.parametrize(
    ("alphabets", "orders", "switch_order"),
    [
        (["abc", "abc"], [1, 1], 0),
        (["abc", "bcd"], [1, 0], 1),
        (["abc", "bcd", "ad"], [1, 1, 1], 1),
        (["abc", "bcd"], [3, 2], 2),
    ],
)
def test_surprise_posterior_and_prediction_are_exact(alphabets, orders, switch_order):
    mixture = create_random_mixture(alphabets, orders, switch_order, 0)
    word = mixture.sample(7, seed=1).sequences()[0]
    probability, posterior = enumerate_assignments(mixture, word)
    assert 2 ** -mixture.surprise(word).sum() == pytest.approx(probability)
    assert mixture.posterior(word) == pytest.approx(posterior)
    assert mixture.label(word).tolist() == posterior.argmax(axis=1).tolist()
    predicted = mixture.predict(word[:-1])
    assert sum(predicted.values()) == pytest.approx(1)
    assert predicted[word[-1]] == pytest.approx(2 ** -mixture.surprise(word)[-1])


@pytest.mark.parametrize("alphabets", [["ab", "cd"], ["ab", "cd", "ef"]])
def test_breaks_starts_and_unseen_symbols_reset_contexts_as_they_do_without_sharing(alphabets):
    mixture = create_random_mixture(alphabets, [1] * len(alphabets), 1, 1)
    codes = np.random.default_rng(0).integers(-2, len(mixture.symbols), size=400).astype(np.int32)
    offsets = np.array([0, *range(5, 400, 9), 400])
    parts = mixture.sources, mixture.switch_chain
    overlap, disjoint = (
        OverlappingInference.from_chains(*parts, mixture.symbols),
        DisjointInference.from_sources(*parts),
    )
    assert overlap.compute_surprisal(codes, offsets) == pytest.approx(disjoint.compute_surprisal(codes, offsets))
    assert np.array_equal(overlap.label_events(codes, offsets), disjoint.label_events(codes, offsets))
    for end in range(30):
        assert overlap.predict_codes(codes[:end]) == pytest.approx(disjoint.predict_codes(codes[:end]))


@pytest.mark.parametrize("source_count", [2, 3])
def test_window_size_does_not_change_the_posterior(source_count, monkeypatch):
    mixture, stream, _ = generate_shared_mixture(source_count, 300, 0)
    sequences = [stream[:100].tolist(), [*stream[100:200].tolist(), None, *stream[200:].tolist()]]
    expected = mixture.posterior(sequences)
    assert expected[100:200] == pytest.approx(mixture.posterior(stream[100:200]))
    monkeypatch.setattr(factored, "FORWARD_CACHE_SIZE", 0)
    monkeypatch.setattr(factored, "MIN_WINDOW", 7)
    monkeypatch.setattr(beam, "MAX_WINDOW_EDGES", 7 * 3 * beam.BEAM_WIDTH)
    assert mixture.posterior(sequences) == pytest.approx(expected)


def test_an_automaton_follows_a_pruned_tree():
    rng = np.random.default_rng(0)
    truth = ub.Chain.from_classes(
        [["*0"], ["*01"], ["011"], ["111"]], [[0.1, 0.9], [0.5, 0.5], [0.1, 0.9], [0.8, 0.2]], ["0", "1"]
    )
    chain = ub.fit([truth.sample(500, seed).sequences()[0] for seed in range(8)], structure="tree")
    automaton, codes = Automaton.from_chain(chain), truth.sample_codes(200, rng)
    state, bits = automaton.initial_states[0], []
    for code in codes:
        bits.append(-np.log2(automaton.rows[state, code]))
        state = automaton.next_states[state, code]
    assert chain.order > 1
    assert bits == pytest.approx(
        chain.predictor.compute_surprisal(codes, mark_boundaries(codes < 0, np.array([0, 200])))
    )


@pytest.mark.parametrize("orders", [[1, 1, 1], [2, 1]])
def test_the_approximate_passes_stay_near_the_exact_one(orders):
    mixture = create_random_mixture(["abcd"] * len(orders), orders, 1, 2)
    stream = EncodedStream.from_codes(mixture.sample_codes(100, np.random.default_rng(0)), np.array([0, 100]))
    tables, results = mixture._inference.tables, []
    for passes in (
        beam.BeamForwardBackward(tables),
        beam.BeamForwardBackward(tables, width=40),
        factored.FactoredForwardBackward(tables),
    ):
        probabilities, posterior = passes.filter_stream(stream)[0], np.empty((100, len(orders)))
        passes.run_backward(None, stream, posterior)
        results.append((np.log(probabilities).mean(), posterior))
    for log_likelihood, posterior in results[1:]:
        assert log_likelihood == pytest.approx(results[0][0], abs=0.01)
        assert np.abs(posterior - results[0][1]).mean() < 0.02
        assert posterior.sum(axis=1) == pytest.approx(1)


@pytest.mark.parametrize("kind", [factored.FactoredForwardBackward, beam.BeamForwardBackward])
def test_expected_counts_are_the_gradient_of_the_likelihood(kind):
    mixture, codes, _ = generate_shared_mixture(2, 200, 0)
    tables, stream = mixture._inference.tables, EncodedStream.from_codes(codes.astype(np.int32), np.array([0, 200]))
    passes = kind(tables)
    log_likelihood, counts, switch_counts = passes.compute_expectation(tables, stream)
    perturbation = np.random.default_rng(0).normal(size=counts.shape) * 1e-7
    perturbed = passes.compute_expectation(tables._replace(emissions=tables.emissions * np.exp(perturbation)), stream)[
        0
    ]
    assert perturbed - log_likelihood == pytest.approx((counts * perturbation).sum(), rel=1e-4)
    assert counts.sum() == pytest.approx(200) == switch_counts.sum()


@pytest.mark.parametrize(("source_count", "n"), [(2, 100), (2, 1500), (3, 1409)])
def test_parallel_e_step_equals_the_serial_one(source_count, n, monkeypatch):
    mixture, codes, _ = generate_shared_mixture(source_count, n, 0)
    tables, stream = mixture._inference.tables, EncodedStream.from_codes(codes.astype(np.int32), np.array([0, 70, n]))
    monkeypatch.setattr(factored, "FORWARD_CACHE_SIZE", 1)
    expected = factored.FactoredForwardBackward(tables).compute_expectation(tables, stream)
    monkeypatch.setattr(factored, "MIN_PARALLEL_EVENT_COUNT", 1)
    monkeypatch.setattr(factored, "WINDOWS_PER_BLOCK", 5)
    found = []
    for threads in 1, 2:
        monkeypatch.setattr(factored, "get_thread_count", lambda threads=threads: threads)
        found.append(factored.FactoredForwardBackward(tables).compute_expectation(tables, stream))
    for reference, one, two in zip(expected, *found, strict=True):
        assert np.array_equal(one, two)
        assert one == pytest.approx(reference, rel=1e-12)


@pytest.mark.parametrize("source_count", [2, 3])
def test_an_impossible_event_is_infinitely_surprising_and_later_events_are_scored(source_count):
    cycle = ub.Chain.from_matrix([[0, 1], [1, 0]], ["open", "close"])
    word = ["open"] * (source_count + 1) + ["close"]
    mixture = ub.Mixture([cycle] * source_count)
    assert np.isinf(mixture.surprise(word)).tolist() == [False] * source_count + [True, False]
    assert mixture.posterior(word).sum(axis=1) == pytest.approx(1)
    assert mixture.predict(word[:source_count]) == {"open": 0, "close": pytest.approx(1)}


def test_nothing_underflows_on_a_long_stream():
    mixture, stream, truth = generate_shared_mixture(2, 500_000, 0)
    posterior = mixture.posterior(stream)
    assert np.isfinite(mixture.surprise(stream)).all()
    assert (posterior.argmax(axis=1) == truth).mean() == pytest.approx(posterior.max(axis=1).mean(), abs=0.005)


def test_a_shared_symbol_is_in_the_group_that_writes_it_most():
    first, second = (ub.Chain.from_matrix([[0, 1], [1, 0]], [own, "ok"]) for own in ("read", "ping"))
    mixture = ub.Mixture([first, second], weights=[0.25, 0.75])
    assert mixture.groups == [["read"], ["ping", "ok"]]
    assert mixture.memoryless == []
    assert mixture.shared == {"ok": {0: 0.25, 1: 0.75}}
    assert mixture.confidence == {"read": 1, "ok": 0.75, "ping": 1}
