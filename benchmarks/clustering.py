"""The accuracy and speed of `cluster_sequences`, and the accuracy of `MarkovClassifier`."""

from statistics import mean

import numpy as np
import polars as pl

import unbraid as ub
from benchmarks.harness import (
    Figure,
    Peer,
    get_data_directory,
    measure_median_time,
    measure_speedup,
    record_figure,
    require_maximum,
    require_minimum,
    require_minimum_rate,
)
from benchmarks.shared_streams import compute_accuracy
from unbraid._clustering import estimate_parameters
from unbraid._clustering.model import SequenceCounts, compute_responsibilities
from unbraid._inference.ngrams import NgramIndex

NULL_SHAPES = [
    {"symbol_count": 2, "sequence_count": 30, "length": 10},
    {"symbol_count": 5, "sequence_count": 250, "length": 30},
    {"symbol_count": 20, "sequence_count": 100, "length": 20, "concentration": 0.1},
    {"symbol_count": 10, "sequence_count": 500, "length": 4, "concentration": 0.3},
    {"symbol_count": 40, "sequence_count": 20, "length": 200, "concentration": 0.3},
    {"symbol_count": 4, "sequence_count": 200, "length": 30, "order": 2, "concentration": 0.3},
    {"symbol_count": 3, "sequence_count": 200, "length": 20, "order": 3},
    {"symbol_count": 10, "sequence_count": 300, "length": 30, "order": 0},
]


def generate_clusters(
    seed, cluster_count=5, symbol_count=10, sequence_count=2_000, length=30, order=1, concentration=1
):
    """Return sequences `[sequence, position]` from chains with Dirichlet rows, their labels and the Bayes labels."""
    rng, context_count = np.random.default_rng(seed), (symbol_count + 1) ** order
    rows = rng.dirichlet(np.full(symbol_count, concentration), (cluster_count, context_count))
    thresholds, log_rows = rows.cumsum(axis=2)[..., :-1], np.log(rows + 1e-300)
    labels, contexts = rng.integers(cluster_count, size=sequence_count), np.zeros(sequence_count, int)
    sequences, log_likelihoods = np.empty((sequence_count, length), np.int32), 0
    for position in range(length):
        codes = (thresholds[labels, contexts] < rng.random((sequence_count, 1))).sum(axis=1)
        log_likelihoods += log_rows[:, contexts, codes]
        sequences[:, position], contexts = codes, (contexts * (symbol_count + 1) + codes + 1) % context_count
    return sequences, labels, log_likelihoods.argmax(axis=0)


def measure_accuracy_loss(seed, **shape):
    sequences, labels, bayes_labels = generate_clusters(seed, **shape)
    model = ub.cluster_sequences(sequences, order=shape.get("order", 1))
    return compute_accuracy(labels, bayes_labels) - compute_accuracy(labels, model.labels)


def has_one_cluster(seed):
    return ub.cluster_sequences(generate_clusters(seed, 1, **NULL_SHAPES[seed % len(NULL_SHAPES)])[0]).n_clusters == 1


def prepare_hmmlearn_iteration(sequences, cluster_count, symbol_count):
    """One EM iteration of the equivalent block-diagonal HMM, with a state per cluster and symbol."""
    import logging

    import numpy as np
    from hmmlearn.hmm import CategoricalHMM
    from scipy.linalg import block_diag

    logging.disable(logging.WARNING)
    state_count = cluster_count * symbol_count
    transitions = block_diag(*np.random.default_rng(0).dirichlet(np.ones(symbol_count), (cluster_count, symbol_count)))

    def run_iteration():
        options = {"n_iter": 1, "init_params": "", "params": "st", "implementation": "scaling"}
        model = CategoricalHMM(state_count, n_features=symbol_count, **options)
        model.startprob_, model.transmat_ = np.full(state_count, 1 / state_count), transitions
        model.emissionprob_ = np.tile(np.eye(symbol_count), (cluster_count, 1))
        model.fit(sequences.reshape(-1, 1), [sequences.shape[1]] * len(sequences))

    return run_iteration


def measure_speed():
    sequences, labels, _ = generate_clusters(0)
    offsets = np.arange(0, sequences.size + 1, sequences.shape[1])
    counts = SequenceCounts.from_ngrams(NgramIndex.from_codes(sequences.ravel(), offsets, 10, 1), offsets)
    responsibilities = np.eye(5)[labels]

    def run_iteration():
        compute_responsibilities(counts, *estimate_parameters(counts, responsibilities, 1.0))

    with Peer("hmmlearn", prepare_hmmlearn_iteration, sequences, 5, 10) as peer:
        yield require_minimum(
            "an EM iteration against hmmlearn, 2,000 sequences", measure_speedup(run_iteration, peer), 50, "x"
        )
    yield record_figure(
        "2,000 sequences of 30 events", measure_median_time(lambda: ub.cluster_sequences(sequences)), "s"
    )
    million = generate_clusters(0, sequence_count=1_000_000)[0]
    yield require_maximum(
        "1,000,000 sequences of 30 events", measure_median_time(lambda: ub.cluster_sequences(million), 1), 20, "s"
    )


def measure_held_out_bits(fit_model, sequences, fold_count=5):
    bits = sum(
        fit_model([each for index, each in enumerate(sequences) if index % fold_count != fold])
        .surprise(sequences[fold::fold_count])
        .sum()
        for fold in range(fold_count)
    )
    return bits / sum(map(len, sequences))


def measure_real_data(data):
    from sklearn.metrics import adjusted_rand_score
    from sklearn.model_selection import StratifiedKFold, cross_val_score

    from unbraid.sklearn import MarkovClassifier

    table = pl.read_csv(data / "statistics" / "clickclust_synth.csv")
    model = ub.cluster_sequences([text.split() for text in table["sequence"]])
    yield Figure("clickclust_synth: clusters", str(model.n_clusters), "2", model.n_clusters == 2)
    yield require_minimum("clickclust_synth: ARI", adjusted_rand_score(table["cluster"], model.labels), 0.84)
    visits = [line.split() for line in (data / "series" / "msnbc323.txt").read_text().splitlines()]
    yield record_figure("msnbc323: clusters", ub.cluster_sequences(visits).n_clusters)
    yield record_figure("msnbc323: held-out bits, fit with defaults", measure_held_out_bits(ub.fit, visits))
    for order in 1, 2:
        single = measure_held_out_bits(lambda train, order=order: ub.fit(train, order=order), visits)
        mixture = measure_held_out_bits(lambda train, order=order: ub.cluster_sequences(train, order=order), visits)
        yield record_figure(f"msnbc323: held-out bits, one chain of order {order}", single)
        yield require_maximum(f"msnbc323: held-out bits, clusters of order {order}", mixture, single)
    table = pl.read_csv(data / "statistics" / "promoters.csv")
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    scores = cross_val_score(MarkovClassifier(), table["sequence"].to_list(), table["class"].to_list(), cv=folds)
    yield require_minimum("promoters: accuracy of MarkovClassifier", scores.mean(), 0.90)


def measure_figures():
    yield from measure_speed()
    if (data := get_data_directory()) is not None:
        yield from measure_real_data(data)
    name = "accuracy below the true model's"
    yield require_maximum(f"{name}, five chains", mean(map(measure_accuracy_loss, range(20))), 0.02)
    shape = {"cluster_count": 3, "symbol_count": 4, "sequence_count": 600, "order": 2}
    yield record_figure(
        f"{name}, three chains of order 2", mean(measure_accuracy_loss(seed, **shape) for seed in range(20))
    )
    yield require_minimum_rate("one cluster in samples from one chain", has_one_cluster, 0.99)
