import numpy as np
import pytest

import unbraid as ub
from benchmarks.clustering import NULL_SHAPES, generate_clusters, has_one_cluster
from benchmarks.shared_streams import compute_accuracy
from unbraid._clustering import CONFIG
from unbraid._clustering.model import Clusters


@pytest.fixture(scope="module")
def planted():
    sequences, labels, bayes_labels = generate_clusters(0, 3, 6, 300, 20)
    return sequences, labels, compute_accuracy(labels, bayes_labels), ub.cluster_sequences(sequences)


def test_planted_clusters_are_recovered_with_calibrated_posteriors(planted):
    sequences, labels, bayes_accuracy, model = planted
    accuracy = compute_accuracy(labels, model.labels)
    assert (model.n_clusters, model.converged) == (3, True)
    assert accuracy > bayes_accuracy - 0.02
    assert model.finding.mean_posterior == pytest.approx(accuracy, abs=0.03)
    assert model.weights.tolist() == sorted(model.weights, reverse=True)
    assert np.array_equal(model.label(sequences), model.labels)


def test_posterior_and_likelihood_follow_from_the_chains(planted):
    model, sequences = planted[3], [[0, 1, None, 2, 3], [5], [4, 4, 0, 1]]
    joint = (
        np.array([[2 ** -chain.surprise(each).sum() for chain in model.chains] for each in sequences]) * model.weights
    )
    assert model.posterior(sequences) == pytest.approx(joint / joint.sum(axis=1, keepdims=True))
    assert model.score_sequences(sequences) == pytest.approx(np.log(joint.sum(axis=1)))
    assert model.predict([4, 4, 0])[1] == pytest.approx(2 ** -model.surprise(sequences[2])[-1])


def test_sequence_without_a_known_symbol_has_no_label(planted):
    model = planted[3]
    assert model.label([["new"], [], [0, "new", 1]]).tolist()[:2] == [-1, -1]
    assert model.posterior([["new"], []]) == pytest.approx(np.tile(model.weights, (2, 1)))


def test_chains_count_every_event_start_and_end(planted):
    counts = sum((chain.ngram_counts for chain in planted[3].chains[1:]), planted[3].chains[0].ngram_counts)
    expected = ub.fit(planted[0], order=1, structure="full").ngram_counts
    assert np.array_equal(counts.ngrams, expected.ngrams)
    assert counts.counts == pytest.approx(expected.counts, abs=0.05)


@pytest.mark.parametrize("seed", range(len(NULL_SHAPES)))
def test_one_chain_of_any_order_is_one_cluster(seed):
    assert has_one_cluster(seed)


def test_requested_clusters_of_one_chain_save_nothing():
    model = ub.cluster_sequences(generate_clusters(0, 1, 4, 200, 30, order=2)[0], n_clusters=2)
    assert model.n_clusters == 2
    assert model.finding.bits_saved <= 0


def test_higher_order_clusters_are_partition_models():
    contexts = [[(0, 0), (1, 1)], [(0, 1), (1, 0)]]
    chains = [ub.Chain.from_classes(contexts, [[p, 1 - p], [1 - p, p]], [0, 1]) for p in (0.85, 0.15)]
    sequences = [chains[index % 2].sample(40, index).sequences()[0] for index in range(80)]
    model = ub.cluster_sequences(sequences, order=2)
    assert compute_accuracy(np.arange(80) % 2, model.labels) == 1
    assert [(chain.order, chain.n_classes) for chain in model.chains] == [(2, 2), (2, 2)]


def test_large_data_is_searched_on_a_sample_and_fitted_completely(planted, monkeypatch):
    monkeypatch.setitem(vars(CONFIG), "sample_event_count", 2_000)
    monkeypatch.setitem(vars(CONFIG), "min_sample_sequence_count", 10)
    model = ub.cluster_sequences(planted[0])
    assert sum(model.finding.sequences) == 300
    assert compute_accuracy(planted[3].labels, model.labels) > 0.99


@pytest.mark.parametrize("order", [0, 1, 2])
@pytest.mark.parametrize("data", [[["a"], ["a"]], [["a"], [], ["b", None]], [list("abab")] * 5])
def test_degenerate_data_is_one_cluster_unless_more_are_requested(data, order):
    assert ub.cluster_sequences(data, order=order).labels.tolist() == [0 if each else -1 for each in data]
    assert np.isfinite(ub.cluster_sequences(data, n_clusters=2, order=order).surprise(data)).all()


def test_saved_model_is_identical(planted, tmp_path):
    sequences, _, _, model = planted
    model.save(tmp_path / "model.json")
    loaded = ub.load(tmp_path / "model.json")
    assert (loaded.finding, loaded.labels.tolist()) == (model.finding, model.labels.tolist())
    assert np.array_equal(loaded.posterior(sequences), model.posterior(sequences))


def test_sample_comes_from_one_chain():
    model = Clusters([ub.Chain.from_shares(shares, "ab") for shares in ([1, 0], [0, 1])])
    assert {"".join(model.sample(3, seed).sequences()[0]) for seed in range(12)} == {"aaa", "bbb"}


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (list("abab"), {}, "at least 2 sequences"),
        ([["a"], ["b"]], {"n_clusters": 3}, "only 2 sequences"),
        ([["a"], ["b"]], {"n_clusters": "many"}, "n_clusters must be"),
        ([["a"], ["b"]], {"order": -1}, "order must be"),
    ],
)
def test_invalid_request_names_its_cause(data, options, message):
    with pytest.raises(ub.InputError, match=message):
        ub.cluster_sequences(data, **options)
