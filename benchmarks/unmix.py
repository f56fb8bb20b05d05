"""The label accuracy, the choice of the number of sources and the speed of `unmix`."""

from functools import partial
from statistics import mean

import numpy as np

import unbraid as ub
from benchmarks import streams
from benchmarks.harness import (
    Peer,
    measure_median_time,
    measure_speedup,
    record_figure,
    require_maximum,
    require_maximum_rate,
    require_minimum,
    require_minimum_rate,
    run_trials,
)
from benchmarks.nuisance import NUISANCE_KINDS, generate_nuisance_stream
from benchmarks.shared_streams import generate_mostly_disjoint, generate_shared_mixture, measure_accuracy_loss
from unbraid.mixtures.overlapping import EncodedStream
from unbraid.mixtures.overlapping.em import ModelStructure, initialize_randomly, run_em_iteration
from unbraid.mixtures.overlapping.fit import SingleChainModel


def prepare_product_chain_iteration(codes, first, second, weights):
    """One step of EM on 64 states, one for each pair of the chains' states, by the faster of its two methods."""
    import logging

    import numpy as np
    from hmmlearn.hmm import CategoricalHMM

    logging.disable(logging.WARNING)
    symbol_count = len(first)
    transitions = weights[0] * np.kron(first, np.eye(symbol_count)) + weights[1] * np.kron(np.eye(symbol_count), second)
    identity, state_count = np.eye(symbol_count), symbol_count**2
    emissions = (np.repeat(identity, symbol_count, axis=0) + np.tile(identity, (symbol_count, 1))) / 2

    def run_iteration():
        options = {"n_iter": 1, "init_params": "", "params": "t", "implementation": "scaling"}
        model = CategoricalHMM(state_count, n_features=symbol_count, **options)
        model.startprob_ = np.full(state_count, 1 / state_count)
        model.transmat_, model.emissionprob_ = transitions, emissions
        model.fit(codes[:, None])

    return run_iteration


def measure_speed():
    model, codes, _ = generate_shared_mixture(2, 100_000, 0)
    stream = EncodedStream.from_codes(codes.astype(np.int32), np.array([0, len(codes)]))
    pairs = SingleChainModel.from_stream(stream, np.ones(8, bool), False).pair_counts
    state = initialize_randomly(ModelStructure(np.ones((2, 8), bool)), pairs, np.random.default_rng(0))
    matrices = [np.array(source.matrix) for source in model.sources]
    with Peer("hmmlearn", prepare_product_chain_iteration, codes, *matrices, np.array(model.weights)) as peer:
        yield require_minimum(
            "an EM step against hmmlearn, 100,000 events",
            measure_speedup(lambda: run_em_iteration(state, stream), peer),
            50,
            "x",
        )
    yield require_maximum("two chains, 20,000 events", measure_median_time(lambda: ub.unmix(codes[:20_000])), 2, "s")
    wide = generate_mostly_disjoint(5, 19, 5, 30_000, 0, concentration=0.3)[1]
    yield record_figure(
        "five sources, 100 symbols, 30,000 events", measure_median_time(lambda: ub.unmix(wide, chains=5), 1), "s"
    )
    long = generate_shared_mixture(2, 1_000_000, 0)[1]
    yield record_figure("two chains, 1,000,000 events", measure_median_time(lambda: ub.unmix(long), 1), "s")
    yield record_figure("labelling them", measure_median_time(lambda: model.label(long), 3), "s")


def measure_intruder_loss(seed):
    case = generate_shared_mixture(2, 20_000, seed, weights=[0.9, 0.1])
    return measure_accuracy_loss(case, fixed=case[0].sources[:1])


def measure_dense_loss(source_count, event_count, seed):
    return measure_accuracy_loss(generate_shared_mixture(source_count, event_count, seed), chains=source_count)


def measure_mostly_disjoint_loss(seed):
    return measure_accuracy_loss(generate_mostly_disjoint(3, 10, 2, 10_000, seed), chains=3)


def measure_accuracies(trials=20):
    for name, trial, target in (
        ("two chains, 20,000 events", partial(measure_dense_loss, 2, 20_000), 0.01),
        ("two chains, 3,000 events", partial(measure_dense_loss, 2, 3_000), None),
        ("three chains, 50,000 events", partial(measure_dense_loss, 3, 50_000), 0.03),
        ("3x10 sharing 2, 10,000 events", measure_mostly_disjoint_loss, 0.02),
        ("an intruder with 10% of 20,000 events", measure_intruder_loss, 0.02),
    ):
        name, value = f"accuracy below the true model's, {name}", mean(run_trials(trial, trials))
        yield record_figure(name, value) if target is None else require_maximum(name, value, target)


def count_sources(stream):
    return len(ub.unmix(stream, chains="auto").sources)


def is_count_correct(source_count, seed):
    return count_sources(generate_shared_mixture(source_count, 50_000, seed)[1]) == source_count


def has_false_sources(seed):
    kind = ("uniform", "zipf", "dense", "sparse")[seed % 4]
    return count_sources(streams.generate_null_stream(kind, 2_000, seed)) > 1


def has_nuisance_sources(kind, seed):
    return count_sources(generate_nuisance_stream(kind, seed)) > 1


def measure_source_counts(trials=200):
    for count in (1, 2, 3):
        name = f"chains='auto' finds {count}, 50,000 events"
        yield require_minimum_rate(name, partial(is_count_correct, count), 0.9, trials)
    yield require_maximum_rate("several sources in noise or one chain, 2,000 events", has_false_sources, 0.01, trials)
    for kind in NUISANCE_KINDS:
        name = f"several sources in a nuisance stream: {kind}"
        yield require_maximum_rate(name, partial(has_nuisance_sources, kind), 0.05, trials)


def measure_figures():
    yield from measure_speed()
    yield from measure_accuracies()
    yield from measure_source_counts()
