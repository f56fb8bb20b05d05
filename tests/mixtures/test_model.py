from itertools import product

import numpy as np
import pytest

from tests.mixtures.enumeration import enumerate_probability
from unbraid import Chain, Events, InputError, Mixture
from unbraid._events import BREAK
from unbraid.mixtures.estimation import estimate_mixture

STICKY = [[0.75, 0.25], [0.25, 0.75]]
FILES = Chain.from_matrix([[0.1, 0.9], [0.7, 0.3]], ["open", "close"])
NETWORK = Chain.from_matrix(STICKY, ["ping", "pong"])
TICK = Chain.from_matrix([[1]], ["tick"])
SWITCH = [[0.6, 0.3, 0.1], [0.2, 0.7, 0.1], [0.5, 0.5, 0]]


@pytest.mark.parametrize("switch_arguments", [{"weights": [0.5, 0.3, 0.2]}, {"switch": SWITCH}])
def test_surprise_adds_up_to_the_probability_of_each_word(switch_arguments):
    mixture = Mixture([FILES, NETWORK, TICK], **switch_arguments)
    words = [list(word) for word in product(mixture.symbols, repeat=4)]
    probabilities = 2 ** -mixture.surprise(words).reshape(-1, 4).sum(axis=1)
    assert probabilities == pytest.approx([enumerate_probability(mixture, word) for word in words])
    assert probabilities.sum() == pytest.approx(1)


def test_a_one_way_switch_gives_the_known_probability():
    sources = [Chain.from_matrix(STICKY, [low, low + 1]) for low in (0, 2, 4)]
    mixture = Mixture(sources, switch=[[0.5, 0.5, 0], [0, 0.5, 0.5], [0.5, 0, 0.5]])
    assert mixture.surprise([0, 2, 4, 0]).sum() == pytest.approx(8)


@pytest.mark.parametrize("markov", [False, True])
def test_predictions_agree_with_surprise_across_starts_breaks_and_unseen_symbols(markov):
    truth = Mixture([FILES, NETWORK, TICK], switch=SWITCH)
    training = Events(truth.sample(300).codes, truth.symbols, np.arange(0, 301, 10))
    mixture = estimate_mixture(training, np.array([0, 0, 1, 1, 2]), markov=markov)
    symbols = [*mixture.symbols, "new"]
    codes = np.random.default_rng(0).integers(BREAK, 6, 120).astype(np.int32)
    bits = mixture.surprise(Events(codes, symbols, np.arange(0, 121, 12)))
    for index in np.flatnonzero((codes >= 0) & (codes < 5)):
        prediction = mixture.predict(Events.from_codes(codes[index - index % 12 : index], symbols))
        assert sum(prediction.values()) == pytest.approx(1)
        assert prediction[symbols[codes[index]]] == pytest.approx(2 ** -bits[index])
    assert bits[codes == 5].min() > bits[codes != 5].max()
    assert not bits[codes == BREAK].any()


def test_an_unseen_symbol_keeps_the_state_of_each_source():
    mixture = Mixture([FILES, NETWORK])
    assert mixture.predict(["open", "new"])["close"] == pytest.approx(0.45)
    assert mixture.label(["open", "new", "pong"]).tolist() == [0, -1, 1]


def test_results_are_in_input_order():
    mixture = Mixture([FILES, NETWORK])
    backwards = Events.from_codes(np.arange(3), ["ping", "close", "open"]).with_timestamps(np.array([3, 2, 1]))
    assert mixture.label(backwards).tolist() == [1, 0, 0]
    assert mixture.surprise(backwards) == pytest.approx(mixture.surprise(["open", "close", "ping"])[::-1])


@pytest.mark.parametrize("switch_arguments", [{"weights": [0.5, 0.3, 0.2]}, {"switch": SWITCH}])
def test_estimates_from_a_sample_recover_the_mixture(switch_arguments):
    truth = Mixture([FILES, NETWORK, TICK], **switch_arguments)
    learned = estimate_mixture(
        truth.sample(200_000), np.array([0, 0, 1, 1, 2]), markov=truth.markov, options={"seed": 4}
    )
    assert (learned.groups, learned.memoryless, learned.seed) == (truth.groups, ["tick"], 4)
    assert learned.weights == pytest.approx(truth.weights, abs=0.01)
    assert learned.switch == pytest.approx(truth.switch, abs=0.01)
    for estimated, expected in zip(learned.sources, truth.sources, strict=True):
        assert estimated.matrix == pytest.approx(expected.matrix, abs=0.01)


def test_confidence_follows_its_symbol_into_any_group():
    events = Events.from_codes(np.array([0, 1, 2, 0]), "abc")
    mixture = estimate_mixture(events, np.array([1, 0, 1]), markov=False, confidence=np.array([0.1, 0.2, 0.3]))
    assert mixture.groups == [["b"], ["a", "c"]]
    assert mixture.confidence == {"a": 0.1, "b": 0.2, "c": 0.3}
    assert mixture.label(events).tolist() == [1, 0, 1, 1]
    assert repr(mixture) == "Mixture(1 source of 2 symbols; 1 memoryless symbol; independent switch)"


@pytest.mark.parametrize("n", [127, 128, 300])
def test_many_sources_keep_their_numbers(n):
    events = Events.from_codes(np.tile(np.arange(2 * n), 5), range(2 * n))
    mixture = estimate_mixture(events, np.arange(2 * n) % n, markov=True)
    assert mixture.label(events).tolist() == (events.codes % n).tolist()
    assert mixture.surprise(events)[n:].max() < 0.2


def test_sources_that_share_symbols_can_be_sampled():
    source = Chain.from_matrix([[0.75, 0.25], [0.5, 0.5]], [0, 1])
    mixture = Mixture([source, source], weights=[0.5, 0.5])
    zero = mixture.sample(300_000).codes == 0
    assert (zero[2:] & zero[1:-1] & zero[:-2]).mean() == pytest.approx(11 / 32, abs=0.005)


@pytest.mark.parametrize(
    ("sources", "switch_arguments", "message"),
    [
        ([], {}, "one or more chains"),
        (FILES, {}, "one or more chains"),
        ([STICKY], {}, "one or more chains"),
        ([FILES, TICK], {"weights": [1, 2]}, "the weights must sum to 1, not 3"),
        ([FILES, TICK], {"weights": [1]}, "2 numbers, one for each source"),
        ([FILES, TICK], {"switch": SWITCH}, "2 rows of 2 numbers"),
        ([FILES, TICK], {"switch": FILES}, "numbers of the sources"),
        ([FILES, TICK], {"switch": STICKY, "weights": [0.5, 0.5]}, "not both"),
        ([TICK], {"confidence": {"tick": 2}}, "confidence"),
    ],
)
def test_invalid_arguments_raise_input_error(sources, switch_arguments, message):
    with pytest.raises(InputError, match=message):
        Mixture(sources, **switch_arguments)
