"""Inputs that break sequence models, held for every kind of model."""

import numpy as np
import pytest

import unbraid as ub
from unbraid.io import as_events
from unbraid.mixtures.estimation import estimate_mixture


def as_one_source(data):
    events = as_events(data)
    return estimate_mixture(events, np.zeros(len(events.symbols), int), markov=False)


def as_a_switch(data):
    events = as_events(data)
    return estimate_mixture(events, np.arange(len(events.symbols)), markov=True)


def as_a_chain(data):
    return as_one_source(data).sources[0]


def get_chain(model):
    return model if isinstance(model, ub.Chain) else model.switch_chain if model.markov else model.sources[0]


def list_transitions(model):
    return {(model.symbols[a], model.symbols[b]) for a, b in np.argwhere(get_chain(model).counts)}


@pytest.fixture(params=[as_a_chain, as_one_source, as_a_switch])
def learn(request):
    return request.param


def test_a_symbol_that_nothing_follows_still_predicts_and_samples(learn):
    model = learn([list("abc"), list("ab")])
    assert model.symbols == list("abc")
    assert get_chain(model).matrix.sum(axis=1) == pytest.approx(1)
    assert sum(model.predict(["c"]).values()) == pytest.approx(1)
    assert sum(sequence.count("c") for sequence in model.sample(200).sequences()) > 5


def test_no_transition_crosses_from_one_sequence_or_case_to_the_next(learn, tmp_path):
    (tmp_path / "cases.csv").write_text("case,event\n1,a\n2,c\n1,b\n2,d\n")
    for data in [list("ab"), list("cd")], ub.read(tmp_path / "cases.csv", event="event", case="case"):
        assert list_transitions(learn(data)) == {("a", "b"), ("c", "d")}


def test_an_empty_cell_breaks_the_context_and_keeps_its_row(learn, tmp_path):
    (tmp_path / "gap.csv").write_text("id,event\n1,a\n2,b\n3,\n4,c\n5,NA\n6,null\n")
    events = ub.read(tmp_path / "gap.csv", event="event")
    model = learn(events)
    assert list_transitions(model) == {("a", "b"), ("c", "NA"), ("NA", "null")}
    assert (model.surprise(events) > 0).tolist() == [True, True, False, True, True, True]
    assert as_one_source(events).label(events).tolist() == [0, 0, -1, 0, 0, 0]


def test_periodic_and_reducible_chains_have_the_datas_shares(learn):
    assert get_chain(learn(list("ab" * 50))).marginal.tolist() == [0.5, 0.5]
    two_classes = learn([list("ab" * 30), list("cd" * 10)])
    assert get_chain(two_classes).marginal == pytest.approx([3 / 8, 3 / 8, 1 / 8, 1 / 8])


def test_an_unseen_symbol_is_the_most_surprising_and_still_finite(learn):
    bits = learn(list("ab" * 500 + "c")).surprise(list("azbbcc"))
    assert np.isfinite(bits).all()
    assert bits.argmax() == 1


def test_spellings_of_one_number_stay_apart_through_a_saved_file(learn, tmp_path):
    (tmp_path / "sevens.csv").write_text("id,event\n1,7\n2,07\n3,7.0\n")
    learn(ub.read(tmp_path / "sevens.csv", event="event")).save(tmp_path / "model.json")
    assert set(ub.load(tmp_path / "model.json").symbols) == {"7", "07", "7.0"}


def test_a_saved_model_reads_a_path_as_its_data_was_read(learn, tmp_path):
    (tmp_path / "log.csv").write_text("message,step\n" + "x,a\ny,b\n" * 20)
    learn(ub.read(tmp_path / "log.csv", event="step")).save(tmp_path / "model.json")
    assert ub.load(tmp_path / "model.json").surprise(str(tmp_path / "log.csv")).max() < 1.01


def test_a_prediction_follows_the_last_sequence_of_the_history(learn):
    model = learn(list("abc" * 9))
    assert model.predict([["a"], ["c", "b"]]) == model.predict(("b",)) != model.predict([])
