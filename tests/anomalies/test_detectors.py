"""The compiled and vectorised parts of the detectors against reference implementations."""

from collections import Counter, defaultdict

import numpy as np
import pytest

import unbraid as ub
from unbraid._events import BREAK, UNSEEN
from unbraid._stats.counting import NO_NGRAM, NgramEncoder
from unbraid._stats.counts import START, encode_ngrams, get_digit_bits
from unbraid.anomalies.detectors import sequence
from unbraid.anomalies.detectors.base import Structure
from unbraid.anomalies.detectors.count import BIN_EDGES, CountDetector, SymbolCounts, find_bins
from unbraid.anomalies.detectors.transition import NgramTable
from unbraid.anomalies.learning import create_training_batch


def create_batch(sequences):
    events = ub.io.as_events(sequences)
    return create_training_batch(events, events.symbols, ())[0], Structure(len(events.symbols))


def test_held_out_statistics_equal_those_without_the_unit():
    rng = np.random.default_rng(0)
    keys, units, counts = rng.integers(64, size=150), rng.integers(6, size=150), rng.integers(1, 4, size=150)
    held_out = np.array(NgramTable(keys, counts, 2).hold_out(keys, units, counts)[0])
    for unit in range(6):
        is_own = units == unit
        expected = NgramTable(keys[~is_own], counts[~is_own], 2).get_statistics(keys[is_own])
        assert np.allclose(held_out[:, is_own], expected)


def test_encoder_gives_the_keys_of_the_ngrams_within_each_source():
    source_of, contexts, expected = [0, 1, 0, -1, 1], {}, []
    codes = np.random.default_rng(0).choice([UNSEEN, BREAK, *range(6)] + [0, 1, 4] * 3, 400)
    for code in codes:
        expected.append(NO_NGRAM)
        if code == BREAK:
            contexts = {}
        elif code in (0, 1, 2, 4):
            older, last = contexts.get(source_of[code], (BREAK, BREAK))
            if last != BREAK:
                expected[-1] = encode_ngrams(np.array([[older, last, code]]), get_digit_bits(5))[0]
            contexts[source_of[code]] = last, code
    encoder = NgramEncoder(source_of, 2)
    assert encoder.encode_events(codes, np.array([0, 400]), encoder.create_contexts(1, BREAK)).tolist() == expected


def test_most_surprising_count_matches_a_loop(orders):
    sessions = [[*each, *["x"] * (index % 7 * 9), *["y"] * (index % 11 > 0)] for index, each in enumerate(orders(300))]
    batch, structure = create_batch(sessions)
    size, detector = structure.symbol_count, CountDetector.fit(batch, structure)[0]
    assert detector.conditions
    surprisals = np.random.default_rng(0).random(detector.histograms.shape)
    maxima = detector.find_maxima(SymbolCounts.from_batch(batch, size), surprisals, np.arange(300)).values
    for codes, maximum in zip(np.split(batch.codes, batch.offsets[1:-1]), maxima, strict=True):
        bins = find_bins(np.bincount(codes, minlength=size))
        conditions = enumerate(detector.conditions, size)
        row_of = {code: row for row, (code, other, count) in conditions if BIN_EDGES[bins[other]] == count}
        assert maximum == max(surprisals[row_of.get(code, code), bins[code]] for code in range(size))


def test_sequence_surprisals_match_witten_bell_interpolation():
    rng = np.random.default_rng(0)
    training, test = rng.integers(3, size=(20, 40)).tolist(), rng.integers(3, size=60).tolist()
    detector = sequence.SequenceDetector.fit(*create_batch(training))[0]
    padding = [START] * sequence.MAX_ORDER
    counts = Counter(
        ngram
        for each in training
        for ngram in {tuple([*padding, *each][stop - size : stop]) for size in range(1, 8) for stop in range(7, 47)}
    )
    successors = defaultdict(dict)
    for ngram, count in counts.items():
        successors[ngram[:-1]][ngram[-1]] = count
    expected, padded = [], [*padding, *test]
    for index, code in enumerate(test, sequence.MAX_ORDER):
        probability = 1 / 4
        for order in range(sequence.MAX_ORDER + 1):
            row = successors[tuple(padded[index - order : index])]
            if sum(row.values()) > 1:
                probability = (row.get(code, 0) + len(row) * probability) / (sum(row.values()) + len(row))
        expected.append(probability)
    ngrams = np.lib.stride_tricks.sliding_window_view(padded, sequence.MAX_ORDER + 1)
    assert detector.predict_keys(encode_ngrams(ngrams, get_digit_bits(4))) == pytest.approx(expected)


def test_held_out_sequence_score_equals_that_of_a_detector_without_the_sequence():
    training = np.random.default_rng(0).integers(3, size=(20, 40)).tolist()
    batch, structure = create_batch(training)
    detector = sequence.SequenceDetector.fit(*create_batch(training[1:]))[0]
    held_out = sequence.SequenceDetector.fit(batch, structure)[1].values[0]
    assert held_out == pytest.approx(detector.score(batch, {})[0].values[0])


def test_divergence_is_that_of_the_nearest_normal_sequence():
    rng = np.random.default_rng(0)
    training, test = ([rng.integers(size, size=rng.integers(1, 9)).tolist() for _ in range(60)] for size in (4, 5))
    detector = sequence.NeighborDetector.fit(*create_batch(training))[0]
    events = ub.io.as_events(test)
    values = detector.score(create_training_batch(events, list(range(4)), ())[0], {})[0].values
    for each, value in zip(test, values, strict=True):
        similarity = max(
            sum((each.count(code) / len(each) * other.count(code) / len(other)) ** 0.5 for code in range(4))
            for other in training
        )
        assert value == pytest.approx(-2 * len(each) * np.log2(max(similarity, sequence.MIN_SIMILARITY)), abs=1e-9)


def test_sequence_with_only_common_transitions_can_be_unusual():
    rng = np.random.default_rng(0)

    def generate_sequence(noise):
        codes = rng.integers(4, size=4).tolist()
        for _ in range(60):
            codes.append(int(rng.integers(4)) if rng.random() < noise else (codes[-3] + 1) % 4)
        return codes

    baseline = ub.baseline([generate_sequence(0.05) for _ in range(300)], false_alarms=0.02)
    rows = baseline.check([generate_sequence(noise) for noise in [0.05] * 100 + [1] * 20])
    assert rows["anomalous"][:100].mean() < 0.06
    assert rows["reason"][100:].str.contains("unusual sequence").all()
