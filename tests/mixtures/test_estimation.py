import numpy as np
import pytest

from unbraid import Chain, Mixture, load
from unbraid.mixtures.estimation import estimate_mixture


def build_parity_chain(zero, one):
    return Chain.from_classes(
        [[[zero, zero], [one, one]], [[zero, one], [one, zero]]], [[0.9, 0.1], [0.1, 0.9]], [zero, one]
    )


def test_each_source_gets_a_partition_model_of_its_own(tmp_path):
    truth = Mixture([build_parity_chain("a", "b"), build_parity_chain("x", "y"), Chain.from_shares([1], "z")])
    events = truth.sample(6000)
    found = estimate_mixture(events, np.array([0, 0, 1, 1, 2]), markov=False, max_order=4)
    assert [sorted(source.classes) for source in found.sources[:2]] == [source.classes for source in truth.sources[:2]]
    assert found.surprise(events).mean() == pytest.approx(truth.surprise(events).mean(), abs=0.01)
    found.save(tmp_path / "model.json")
    assert load(tmp_path / "model.json").surprise(events).tolist() == found.surprise(events).tolist()
    history = [*events.sequences()[0][:30], None, *"abxzya"]
    predicted = [found.predict(history[:n])[symbol] if symbol else 1 for n, symbol in enumerate(history)]
    assert 2 ** -found.surprise(history) == pytest.approx(predicted)
