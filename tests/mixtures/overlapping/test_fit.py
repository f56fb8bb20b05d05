from pathlib import Path

import numpy as np
import pytest

import unbraid as ub
from benchmarks.nuisance import generate_nuisance_stream
from benchmarks.shared_streams import (
    compute_accuracy,
    generate_mostly_disjoint,
    generate_shared_mixture,
    measure_accuracy_loss,
)
from benchmarks.streams import generate_null_stream
from unbraid.mixtures.overlapping import em


def build_bursty_switch(source_count):
    return np.where(np.eye(source_count), 0.9, 0.1 / (source_count - 1))


@pytest.fixture(scope="module")
def pair():
    model, stream, truth = generate_shared_mixture(2, 8_000, 1)
    return model, stream, truth, ub.unmix(stream)


def test_two_chains_on_the_same_symbols_are_recovered(pair):
    model, stream, truth, found = pair
    assert (found.label(stream) == truth).mean() > compute_accuracy(truth, model.label(stream)) - 0.015
    assert found.weights == pytest.approx([0.6, 0.4], abs=0.03)
    assert (found.finding.verdict, found.converged, found.markov) == ("sources", True, False)
    assert sorted(symbol for group in found.groups for symbol in group) == list(range(8))


def test_a_saved_mixture_is_the_same(pair, tmp_path):
    _, stream, _, found = pair
    found.save(tmp_path / "model.json")
    loaded = ub.load(tmp_path / "model.json")
    assert (loaded.finding, loaded.groups, loaded.shared) == (found.finding, found.groups, found.shared)
    assert np.array_equal(loaded.posterior(stream), found.posterior(stream))


def test_the_result_does_not_depend_on_the_number_of_threads(pair, monkeypatch):
    for threads in 1, 3:
        monkeypatch.setattr("unbraid._scan.executors.get_thread_count", lambda threads=threads: threads)
        assert np.array_equal(ub.unmix(pair[1]).weights, pair[3].weights)


def test_em_that_reaches_its_iteration_limit_has_not_converged(pair, monkeypatch):
    monkeypatch.setattr(em, "MAX_ITERATIONS", 2)
    found = ub.unmix(pair[1])
    assert not found.converged
    assert "not converged" in repr(found)


def test_the_number_of_chains_is_chosen(pair):
    assert len(ub.unmix(pair[1], chains="auto").sources) == 2


@pytest.mark.parametrize(("kind", "verdict"), [("zipf", "noise"), ("dense", "one process"), ("sparse", "one process")])
def test_no_sources_are_found_where_there_are_none(kind, verdict):
    stream = generate_null_stream(kind, 1_500, 1)
    found = ub.unmix(stream, chains="auto")
    assert (len(found.sources), found.finding.verdict) == (1, verdict)
    assert ub.unmix(stream).finding.verdict == verdict


def test_longer_memory_is_not_mistaken_for_two_chains():
    rng = np.random.default_rng(0)
    contexts = [[(a, b)] for a in range(4) for b in range(4)]
    chain = ub.Chain.from_classes(contexts, rng.dirichlet([0.5] * 4, 16), range(4))
    assert len(ub.unmix(chain.sample(4_000), chains="auto").sources) == 1


def test_a_cycle_is_not_mistaken_for_alternating_sources():
    assert len(ub.unmix(list("abcdef") * 100, chains="auto").sources) == 1


@pytest.mark.parametrize("switch", [None, build_bursty_switch(3)])
def test_the_few_shared_symbols_are_found(switch):
    model, stream, truth = generate_mostly_disjoint(3, 6, 2, 6_000, 0, concentration=0.5, switch=switch)
    found = ub.unmix(stream, chains="auto")
    assert {frozenset(source.symbols) for source in found.sources} == {frozenset(s.symbols) for s in model.sources}
    assert (sorted(found.shared), found.markov) == ([0, 1], switch is not None)
    assert compute_accuracy(truth, found.label(stream)) > compute_accuracy(truth, model.label(stream)) - 0.01


def test_a_markov_switch_is_learned_unless_it_is_ruled_out():
    stream = generate_shared_mixture(2, 5_000, 0, switch=build_bursty_switch(2))[1]
    assert ub.unmix(stream).switch == pytest.approx(build_bursty_switch(2), abs=0.03)
    assert not ub.unmix(stream, switch="independent").markov


@pytest.mark.parametrize(("source_count", "event_count", "error"), [(2, 8_000, 0.03), (3, 2_000, 0.08)])
def test_identical_chains_are_recovered(source_count, event_count, error):
    model, stream, _ = generate_shared_mixture(source_count, event_count, 0, identical=True)
    found = ub.unmix(stream, chains=source_count, identical=True)
    assert all(np.array_equal(source.matrix, found.sources[0].matrix) for source in found.sources)
    assert np.abs(found.sources[0].matrix - model.sources[0].matrix).mean() < error / 2
    assert found.weights.min() > 0.1


def test_a_fixed_chain_is_held_and_the_intruder_learned():
    case = generate_shared_mixture(2, 10_000, 0, weights=[0.9, 0.1])
    normal = case[0].sources[0]
    assert measure_accuracy_loss(case, fixed=[normal]) < 0.01
    assert ub.unmix(case[1], fixed=normal, chains="auto").weights == pytest.approx([0.9, 0.1], abs=0.02)
    single = ub.unmix(normal.sample(3_000), fixed=normal, chains="auto")
    assert (single.sources, single.finding.verdict) == ([normal], "one process")


def test_a_fixed_chain_may_have_longer_memory_and_lack_symbols():
    rng = np.random.default_rng(0)
    contexts = [[(a, b)] for a in "abc" for b in "abc"]
    normal = ub.Chain.from_classes(contexts, rng.dirichlet([0.4] * 3, 9), "abc")
    intruder = ub.Chain.from_matrix([[0, 1, 0], [0, 0, 1], [1, 0, 0]], "axb")
    found = ub.unmix(ub.Mixture([normal, intruder], [0.8, 0.2]).sample(4_000), fixed=[normal])
    assert found.sources[0] is normal
    assert sorted(found.sources[1].symbols) == ["a", "b", "x"]
    assert found.sources[1].predict(["x"])["b"] > 0.9


def test_fixed_chains_alone_leave_only_the_weights_to_learn(pair):
    model, stream, _, _ = pair
    assert ub.unmix(stream, fixed=model).weights == pytest.approx([0.6, 0.4], abs=0.02)


def test_each_sequence_resets_the_sources():
    rng = np.random.default_rng(0)
    cycles, sequences = (["open", "ok", "close"], ["ping", "pong", "ok"]), []
    for sources in rng.integers(2, size=(200, 8)):
        sequences.append(
            [cycles[source][(sources[:index] == source).sum() % 3] for index, source in enumerate(sources)]
        )
    found = ub.unmix(sequences)
    assert list(found.shared) == ["ok"]
    assert found.predict()["open"] + found.predict()["ping"] > 0.98


def test_a_long_stream_is_searched_on_a_sample_and_counted_in_full(pair, monkeypatch):
    for name, size in ("search_sample_size", 2_000), ("search_sample_size_per_symbol", 1), ("final_sample_size", 4_000):
        monkeypatch.setitem(vars(em.CONFIG), name, size)
    stream = pair[1].copy()
    stream[300] = 99
    found = ub.unmix(stream)
    assert found.label(stream).min() == 0
    assert sum(source.n_events for source in found.sources) == pytest.approx(len(stream), abs=2)
    assert (found.label(stream) == pair[2]).mean() > 0.85


@pytest.mark.parametrize("data", [["a"], ["a"] * 20, [["a"], ["b"]], [None, "a", None, "b"]])
def test_tiny_input_is_noise(data):
    found = ub.unmix(data)
    assert found.finding.verdict == "noise"
    assert np.isfinite(found.surprise(data)).all()


def test_moments_are_reached_through_unmix():
    chain = ub.Chain.from_matrix([[0.9, 0.1], [0.2, 0.8]], "ab")
    found = ub.unmix(ub.Mixture([chain, chain]).sample(100_000), method="moments", identical=True)
    assert found.sources[0].matrix == pytest.approx(chain.matrix, abs=0.05)


KNOWN = ub.Chain.from_matrix([[0, 1], [1, 0]], "ab")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"chains": 0}, "from 1 to 20"),
        ({"chains": "two"}, "or 'auto'"),
        ({"chains": 2.5}, "whole number"),
        ({"method": "magic"}, "'em' or 'moments'"),
        ({"switch": "often"}, "'auto', 'independent' or 'markov'"),
        ({"seed": -1}, "0 or more"),
        ({"fixed": "model.json"}, "must hold chains"),
        ({"fixed": [KNOWN] * 3}, "chains=4"),
        ({"fixed": [KNOWN], "chains": 1}, "no fixed chain writes 'c'"),
        ({"fixed": [KNOWN], "identical": True}, "cannot be used with identical"),
        ({"method": "moments", "switch": "markov"}, "independent switch"),
    ],
)
def test_bad_options_raise(options, message):
    with pytest.raises(ub.InputError, match=message):
        ub.unmix(list("abcabc"), **options)


def test_too_many_symbols_raise():
    with pytest.raises(ub.InputError, match="at most 1,000"):
        ub.unmix(np.arange(1_001))


def test_a_mixture_saved_by_the_first_release_opens():
    mixture = ub.load(Path(__file__).parents[2] / "store" / "samples" / "mixture-shared-1.json")
    assert (list(mixture.shared), mixture.converged) == (["ok"], True)
    assert mixture.label(["read", "ok", "ping", "read"]).tolist() == [0, 0, 1, 0]


@pytest.mark.parametrize("kind", ["frequency_shift", "deploy", "bursts"])
def test_artefacts_of_logging_are_noise(kind):
    assert ub.unmix(generate_nuisance_stream(kind, 1, event_count=2_000)).finding.verdict == "noise"
