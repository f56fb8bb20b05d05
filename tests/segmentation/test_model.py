"""The model: scoring, prediction, labelling, sampling and saving."""

from pathlib import Path

import numpy as np
import pytest

import unbraid as ub
from unbraid._segmentation.model import StateTopology, Submodel

CALM = ub.Chain.from_matrix([[0.9, 0.1], [0.2, 0.8]], "ab")
BUSY = ub.Chain.from_matrix([[0.1, 0.9], [0.9, 0.1]], "ab")


@pytest.fixture
def model():
    return ub.Regimes([CALM, BUSY], [[0.99, 0.01], [0.03, 0.97]], names=["calm", "busy"])


def test_surprise_is_that_of_each_prediction(model):
    stream = [*"aabab", None, *"abbb"]
    expected = [-np.log2(model.predict(stream[:index]).get(symbol, 1)) for index, symbol in enumerate(stream)]
    assert model.surprise(stream) == pytest.approx(expected)


def test_one_regime_scores_as_its_chain_does_at_starts_and_breaks():
    data = [[*"aab" * 5, None, *"aab" * 5, "z", *"ab"], [*"baa" * 9], ["b"]]
    chain = ub.fit([[*"aab" * 20], [*"aba" * 20]])
    assert ub.Regimes([chain], [[1]]).surprise(data) == pytest.approx(chain.surprise(data))


def test_sequences_are_independent(model):
    first, second = [*"abababab"], [*"aaab"]
    assert model.surprise([first, second])[8:] == pytest.approx(model.surprise(second))
    assert model.intervals([first, [], second]).rows() == [("0", 0, 8, "busy"), ("2", 0, 4, "calm")]


def test_a_break_has_no_label_but_a_new_symbol_has(model):
    stream = [*"aaa", None, "a", "z", "a"]
    assert model.label(stream).tolist() == ["calm"] * 3 + [None] + ["calm"] * 3
    assert model.intervals(stream).select("start", "end").rows() == [(0, 3), (4, 7)]
    assert model.surprise(stream).argmax() == 5


def test_results_come_in_input_order(model):
    stream = [*"a" * 20, *"ab" * 15]
    events = ub.Events.from_codes(np.array([symbol == "b" for symbol in stream[::-1]]), "ab")
    backwards = events.with_timestamps(np.arange(50)[::-1].copy())
    assert model.label(backwards).tolist() == model.label(stream).tolist()[::-1]
    assert model.posterior(backwards) == pytest.approx(model.posterior(stream)[::-1])


def test_an_impossible_event_does_not_affect_others():
    model = ub.Regimes([ub.Chain.from_matrix([[0, 1], [1, 0]], "ab")] * 2, np.eye(2))
    assert model.surprise([*"abbab"]).tolist() == pytest.approx([1, 0, np.inf, 0, 0])


def test_samples_follow_the_model(model):
    codes, regimes = model.sample_labelled_codes(40_000, np.random.default_rng(0))
    assert model.shares == pytest.approx([0.75, 0.25])
    assert model.mean_lengths == pytest.approx([100, 100 / 3])
    assert regimes.mean() == pytest.approx(0.25, abs=0.04)
    assert (codes[1:] != codes[:-1])[regimes[1:] == 1].mean() == pytest.approx(0.9, abs=0.02)


def test_the_switch_treats_both_strands_alike_and_passes_borders_once():
    topology = StateTopology([Submodel(0), Submodel(1, 3, stranded=True), Submodel(0, 2, stranded=True, border=True)])
    path = np.array([0, 0, 0, 7, 8, 1, 2, 3, 1, 0, 0], np.int16)
    switch = topology.estimate_switch(topology.count_transitions(path, np.arange(11) == 0)[0])
    assert switch.sum(axis=1) == pytest.approx(1)
    assert switch[1, 2] == pytest.approx(switch[5, 4])
    assert switch[7, 8] == switch[10, 9] == 1
    assert not switch[0, [8, 9]].any()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"chains": []}, "list of 1 to"),
        ({"chains": [CALM, ub.Chain.from_shares([1], "z")]}, "same symbols"),
        ({"switch": [[1]]}, "2 rows"),
        ({"names": ["one"]}, "one for each"),
        ({"parts": [Submodel(0, 3)]}, "2 states"),
    ],
)
def test_a_model_that_contradicts_itself_raises(arguments, message):
    with pytest.raises(ub.InputError, match=message):
        ub.Regimes(**{"chains": [CALM, BUSY], "switch": np.eye(2), **arguments})


def test_the_saved_sample_opens():
    model = ub.load(Path(__file__).parents[1] / "store" / "samples" / "regimes-1.json")
    assert model.names == ["steady", 7]
    assert model.parts == (Submodel(0), Submodel(1, period=2))
    assert model.label([*"a" * 30, *"bc" * 15]).tolist() == ["steady"] * 30 + [7] * 30
