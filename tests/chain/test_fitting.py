import pickle
from itertools import product

import numpy as np
import pytest

from benchmarks.fit import MODEL_1, MODEL_2, is_memoryless_fit, is_recovered, measure_held_out_loss
from unbraid import Chain, Events, InputError, fit, load
from unbraid._chain import sampling, selection, transition_graph
from unbraid._stats import NgramCounts, count_ngrams

METHODS = [{"structure": s, "criterion": c} for s, c in product(["partition", "tree", "full"], ["evidence", "bic"])]


def test_the_default_recovers_the_published_models():
    assert sum(is_recovered(MODEL_1, 10_000, seed) for seed in range(10)) >= 9
    assert sum(is_recovered(MODEL_2, 10_000, seed, order=4) for seed in range(20)) >= 15


def test_independent_symbols_have_no_memory():
    assert all(is_memoryless_fit(seed, max_order=8) for seed in range(25))


def test_memory_is_found_where_no_shorter_context_is_informative():
    rng, codes = np.random.default_rng(0), [0, 1, 1, 0, 1, 0]
    for flip in rng.random(4000) < 0.1:
        codes.append(codes[-6] ^ codes[-1] ^ int(flip))
    chain = fit(codes)
    assert (chain.order, chain.n_classes) == (6, 2)


@pytest.mark.parametrize("method", METHODS)
def test_every_method_finds_the_order_and_round_trips(method, tmp_path):
    events = MODEL_1.sample(30_000)
    chain = fit(events, **method)
    assert chain.order == 3 == max(chain.order_scores, key=lambda order: round(chain.order_scores[order], 6))
    assert chain.n_classes == {"partition": 5, "tree": 7, "full": 27}[method["structure"]]
    assert chain.entropy_rate == pytest.approx(MODEL_1.entropy_rate, abs=0.015)
    chain.save(tmp_path / "chain.json")
    for copy in load(tmp_path / "chain.json"), pickle.loads(pickle.dumps(chain)):
        assert (copy.patterns, copy.order_scores) == (chain.patterns, chain.order_scores)
        assert copy.surprise(events).tolist() == chain.surprise(events).tolist()
        assert copy.dendrogram().linkage.tolist() == chain.dendrogram().linkage.tolist()


@pytest.mark.parametrize("method", METHODS)
def test_irregular_data_gives_a_chain_whose_surprise_agrees_with_its_predictions(method):
    for seed in range(12):
        rng = np.random.default_rng(seed)
        shape = rng.choice(["a", "ab", "aab", "abacad"])
        data = [
            [None if rng.random() < seed % 3 / 8 else shape[index % len(shape)] for index in range(length)] + ["a"]
            for length in rng.integers(0, [3, 9, 40][seed // 4], rng.choice([1, 2, 30]))
        ]
        chain = fit(data, order=[None, 0, 1, 3][seed % 4], alphabet="dcbae" if seed % 5 == 0 else None, **method)
        history = [*chain.sample(6, seed).sequences()[0], None, *rng.choice(chain.symbols, 4).tolist()]
        predictions = [chain.predict(history[:n]) for n in range(len(history))]
        assert [sum(item.values()) for item in predictions] == pytest.approx([1] * len(history))
        expected = [item.get(symbol, 1) for item, symbol in zip(predictions, history, strict=True)]
        assert 2 ** -chain.surprise(history) == pytest.approx(expected)
        assert sum(map(len, chain.classes)) == len(chain.symbols) ** chain.order
        assert chain.update(data).n_events == 2 * chain.n_events
        assert chain.stability(1).shape == (chain.n_classes,)
        assert len(chain.dendrogram().linkage) == len(chain.dendrogram().leaves) - 1


def test_an_unseen_context_falls_back_to_its_longest_seen_suffix():
    for structure in "partition", "tree", "full":
        chain = fit(list("xab" * 60 + "yac" * 20), order=2, structure=structure, prior=0.01)
        assert chain.predict(list("xa"))["b"] > 0.99
        assert chain.predict(list("ba"))["b"] == chain.predict(["x", None, "a"])["b"] == pytest.approx(0.75, abs=0.01)


def test_the_start_of_a_sequence_is_a_context_of_its_own():
    chain = fit([list("abac")] * 50)
    assert min(chain.predict([])["a"], chain.predict(["a"])["b"], chain.predict(list("aba"))["c"]) > 0.95
    assert chain.end_probabilities == pytest.approx([0, 0, 1], abs=0.02)


def test_samples_follow_the_classes():
    sparse = fit(np.random.default_rng(0).integers(0, 5, 30), order=2, structure="full", prior=2)
    for chain in MODEL_1, sparse:
        counts = fit(chain.sample(200_000), order=chain.order, structure="full").counts
        expected = counts.sum(axis=1, keepdims=True) * chain.table()
        assert (np.abs(counts - expected) <= 5 * np.sqrt(expected)).all()


def test_buffered_samples_follow_the_matrix(monkeypatch):
    monkeypatch.setattr(sampling, "MAX_CACHED_SLOTS", 0)
    chain = fit(np.random.default_rng(0).integers(0, 5, 30), order=1, structure="full", prior=2)
    counts = fit(chain.sample(200_000), order=1, structure="full").counts
    expected = counts.sum(axis=1, keepdims=True) * chain.matrix
    assert (np.abs(counts - expected) <= 5 * np.sqrt(expected)).all()


def test_stationary_and_entropy_rate_are_those_of_a_long_sample(monkeypatch):
    events = MODEL_1.sample(300_000)
    assert MODEL_1.stationary == pytest.approx(np.bincount(events.codes) / len(events), abs=0.004)
    assert MODEL_1.entropy_rate == pytest.approx(MODEL_1.surprise(events).mean(), abs=0.004)
    monkeypatch.setitem(vars(transition_graph.CONFIG), "max_dense_table_cells", 0)
    sparse = Chain.from_classes(MODEL_1.classes, MODEL_1.probabilities, range(3))
    assert sparse.stationary == pytest.approx(MODEL_1.stationary)


def test_classes_are_written_and_shown_by_suffix():
    assert Chain.from_classes(MODEL_1.classes, MODEL_1.probabilities, range(3)).patterns == MODEL_1.patterns
    assert MODEL_1.patterns == [["*0", "*22"], ["*1"], ["*12", "002"], ["102"], ["202"]]
    assert MODEL_1.class_of([2, 1, 0, 2]) == MODEL_1.class_of("102") == 3
    words = Chain.from_classes([["*"], ["up up"]], [[0.5, 0.5], [1, 0]], ["down", "up"])
    assert words.patterns == [["* down", "down up"], ["up up"]]
    learned = fit(MODEL_1.sample(50_000), classes=MODEL_1.patterns)
    assert learned.probabilities == pytest.approx(MODEL_1.probabilities, abs=0.03)
    assert learned.label([1, 0, 2, 1]).tolist() == [-1, 1, 0, 3]


def test_intervals_cover_the_truth_at_their_level():
    bounds = [fit(MODEL_1.sample(2000, seed), classes=MODEL_1).intervals(0.9) for seed in range(60)]
    truth = MODEL_1.probabilities
    assert np.mean([(lower <= truth) & (truth <= upper) for lower, upper in bounds]) == pytest.approx(0.9, abs=0.04)


def test_stability_is_high_with_much_data_and_low_for_classes_of_noise():
    assert fit(MODEL_1.sample(50_000)).stability(5).min() > 0.95
    assert fit(MODEL_1.sample(1500), order=4, criterion="bic").stability(5).mean() < 0.7


def test_an_update_is_a_fit_to_all_the_data(tmp_path):
    first, second = MODEL_1.sample(60).sequences()[0], [*MODEL_1.sample(9000, 1).sequences()[0], 3]
    fit(first).save(tmp_path / "early.json")
    updated, expected = load(tmp_path / "early.json").update(second), fit([first, second])
    assert (updated.order, updated.patterns, updated.prior) == (3, expected.patterns, expected.prior)
    assert updated.ngram_counts == expected.ngram_counts


@pytest.mark.parametrize("method", METHODS[:1] + METHODS[2:4])
def test_pruned_counts_give_the_same_chain(method, monkeypatch):
    data = [MODEL_1.sample(5000, seed).sequences()[0] for seed in range(6)]
    expected = fit(data, **method)
    monkeypatch.setattr(selection, "MAX_RETAINED_NGRAMS", 20)
    pruned = fit(data, **method)
    assert pruned.selection.thinned_from == 1
    assert len(pruned.ngram_counts.ngrams) < 60
    assert pruned.surprise(data) == pytest.approx(expected.surprise(data))
    assert pruned.end_probabilities == pytest.approx(expected.end_probabilities)
    assert pruned.update(data).counts.tolist() == (2 * expected.counts).tolist()


def test_the_counts_of_a_chain_may_be_fractional(tmp_path):
    expected = count_ngrams(MODEL_1.sample(4000), order=2)
    chain = Chain.from_ngram_counts(NgramCounts(expected.ngrams, 0.7 * expected.counts), range(3))
    assert chain.counts == pytest.approx(0.7 * Chain.from_ngram_counts(expected, range(3)).counts)
    chain.save(tmp_path / "chain.json")
    assert load(tmp_path / "chain.json").counts.tolist() == chain.counts.tolist()


def test_a_declared_alphabet_keeps_its_order_and_its_unseen_symbols():
    chain = fit(list("ACCA" * 30), alphabet="TGCA")
    assert chain.symbols == list("TGCA")
    assert 0 < chain.predict(list("AC"))["G"] < 0.01


def test_a_large_alphabet_limits_the_search_and_not_the_fit():
    chain = fit(Events.from_codes(np.tile(np.arange(300), 20), range(300)), max_order=30)
    assert (chain.order, max(chain.order_scores)) == (1, 6)


def test_short_real_series_are_not_overfitted(real_data):
    assert all(
        figure.holds
        for name in ("pewee", "bnrf1EB")
        for figure in measure_held_out_loss(real_data / f"series/{name}.txt")
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"order": 30, "structure": "full"}, r"3\^30 contexts"),
        ({"max_order": 30, "structure": "full"}, r"3\^30 contexts"),
        ({"order": 10**9}, "up to order 20"),
        ({"order": 2, "max_order": 3}, "not both"),
        ({"order": -1}, "whole number"),
        ({"max_order": 2.5}, "whole number"),
        ({"structure": "bush"}, "'partition', 'tree' or 'full'"),
        ({"criterion": "aic"}, "'evidence' or 'bic'"),
        ({"alphabet": [0, 1]}, "symbol 2, which the alphabet lacks"),
        ({"prior": -1}, "0 or more"),
        ({"exact": True}, "criterion 'bic'"),
        ({"order": 3, "criterion": "bic", "exact": True}, "at most 18 contexts"),
        ({"classes": [["0"], ["1"]]}, "no class contains the context '2'"),
        ({"classes": [["*", "0"], ["0"]]}, "in two classes"),
        ({"classes": [["*"], ["7"]]}, "'7' is not a symbol"),
        ({"classes": [["*"], ["000"]], "order": 2}, "contexts of 3 symbols"),
    ],
)
def test_an_impossible_request_raises_with_the_reason(options, message):
    with pytest.raises(InputError, match=message):
        fit(MODEL_1.sample(1000), **options)


@pytest.mark.parametrize("data", [[], [None, None]])
def test_no_events_raise_an_error(data):
    with pytest.raises(InputError, match="no events"):
        fit(data)


def test_a_large_skewed_alphabet_is_not_mistaken_for_memory():
    assert fit(np.random.default_rng(0).zipf(1.3, 40_000) % 100_000, max_order=2).order == 0


def test_contexts_that_all_differ_keep_their_own_classes():
    chain = fit(np.tile(np.arange(6000), 3), max_order=1)
    assert chain.n_classes == 6000
    assert chain.predict([7])[8] > 0.9
