"""What each heuristic of `split` and `unmix` contributes: a few figures, with one heuristic disabled at a time.

This is a development aid, and no topic of the whole run. Usage: `python -m benchmarks.ablation [SUITE ...]`.
"""

import sys
import time
from contextlib import nullcontext
from statistics import mean
from unittest.mock import patch

import numpy as np

import unbraid as ub
from benchmarks import shared_streams, split, streams
from benchmarks.harness import get_data_directory
from unbraid.mixtures import disjoint
from unbraid.mixtures.disjoint import dependence, messages, search, selection
from unbraid.mixtures.disjoint.split import CONFIG as GROUPING_CONFIG
from unbraid.mixtures.overlapping import em, fit

BURSTY_SWITCH = np.where(np.eye(3), 0.9, 0.05)


def patch_config(config, **changes):
    return patch.dict(vars(config), changes)


def measure_recovery(_):
    """Exact recovery of 4-5-6 under a Markov and a bursty switch, and one source for a chain of order 2."""
    cases = (2_000, "markov", 200), (1_000, "bursty", 50)
    rates = [
        mean(split.is_recovered((4, 5, 6), n, switch, seed) for seed in range(trials)) for n, switch, trials in cases
    ]
    contexts = [[(a, b)] for a in range(6) for b in range(6)]
    rows = (np.random.default_rng(seed).dirichlet([0.3] * 6, 36) for seed in range(30))
    samples = (ub.Chain.from_classes(contexts, each, range(6)).sample(4_000) for each in rows)
    return [*rates, mean(len(ub.split(sample).groups) == 1 for sample in samples)]


def measure_wide_alphabets(_):
    """The ARI of 1,500 symbols in bursty, small and large sources, and of 400 symbols."""
    scores = []
    cases = (10, 150, "bursty"), (10, 150, "independent"), (100, 15, "independent"), (10, 40, "independent")
    for size, count, switch in cases:
        rows = streams.draw_dense_rows if switch == "bursty" else streams.draw_sparse_rows
        stream, groups = streams.generate_mixture((size,) * count, 40 * size * count, 0, switch=switch, rows=rows)
        source_of = {symbol: index for index, group in enumerate(groups) for symbol in group}
        scores.append(split.score_labels(stream, [source_of[symbol] for symbol in stream.tolist()])[0])
    return scores


def measure_times(data):
    """The ARI and homogeneity of clock-merged event ids."""
    return split.score_clock_merged_logs(data, seed_count=2)


def measure_messages(data):
    """The ARI and homogeneity of the natural logs, and of clock-merged messages."""
    scores = [split.score_labels(*split.read_natural_log(data, name)) for name in split.LOUVAIN_ARI]
    return [*np.mean(scores, axis=0), *split.score_raw_merges(data)[:2]]


def measure_shared_alphabets(_):
    """The accuracy that `unmix` loses on two and on three dense chains, and on an intruder."""
    cases = [(2, 3_000, None), (3, 20_000, None), (2, 10_000, [0.9, 0.1])]
    losses = np.zeros((len(cases), 10))
    for index, seed in np.ndindex(losses.shape):
        count, event_count, weights = cases[index]
        case = shared_streams.generate_shared_mixture(count, event_count, seed, weights=weights)
        fixed = case[0].sources[:1] if weights else ()
        losses[index, seed] = shared_streams.measure_accuracy_loss(case, chains=count, fixed=fixed)
    return losses.mean(axis=1)


def measure_few_shared_symbols(_):
    """The accuracy that `chains="auto"` loses on three bursty sources, and how often it finds three."""
    results = []
    for seed in range(12):
        generated = shared_streams.generate_mostly_disjoint(
            3, 6, 2, 5_000, seed, concentration=0.5, switch=BURSTY_SWITCH
        )
        model, stream, truth = generated
        fitted = ub.unmix(stream, chains="auto")
        best, reached = (shared_streams.compute_accuracy(truth, each.label(stream)) for each in (model, fitted))
        results.append((best - reached, len(fitted.sources) == 3))
    return np.mean(results, axis=0)


def run_batch_em(state, stream, batch_count, _):
    """Replace stepwise EM with SQUAREM on as many events."""
    return em.run_squarem(
        state, stream, max(batch_count * em.get_batch_size(state.structure, stream) // len(stream), 4)
    )


SUITES = {
    measure_recovery: {
        "random starts": patch_config(disjoint.CONFIG, random_start_count=0),
        "adjacency starts": patch.object(search, "partition_by_adjacency", lambda _: []),
        "merging by order": patch.object(selection, "merge_by_order", lambda _, partition: partition),
    },
    measure_wide_alphabets: {
        "refinement": patch_config(disjoint.CONFIG, wide_round_count=0),
        "its second round": patch_config(disjoint.CONFIG, wide_round_count=1),
        "searching each source again": patch_config(disjoint.CONFIG, wide_split_cost=0),
    },
    measure_times: {
        "crossover": patch_config(disjoint.CONFIG, crossover_count=0),
        "the coincidence test": patch.object(dependence, "_score_coincidences", lambda *_: 0.0),
        "the modulation test": patch.object(dependence, "_score_modulation", lambda *_: 0.0),
    },
    measure_messages: {
        "wording": patch_config(messages.CONFIG, word_weight=1e-6),
        "identifiers": patch_config(messages.CONFIG, identifier_weight=0.0),
        "adjacency": patch_config(messages.CONFIG, adjacency_weight=0.0),
        "transitions": patch_config(messages.CONFIG, transition_weight=0.0),
        "merging by the chain score": patch_config(messages.CONFIG, min_event_gain=1e9),
        "merging by coincidences": patch_config(messages.CONFIG, min_coincidence_rate=1e9),
        "pooling rare messages": patch_config(GROUPING_CONFIG, min_rare_run=10**9),
    },
    measure_shared_alphabets: {
        "restarts": patch_config(em.CONFIG, restart_range=(2, 2)),
        "stepwise EM": patch.object(fit, "run_stepwise_em", run_batch_em),
        "pruning alphabets": patch.object(fit, "prune_alphabets", lambda state, _: state),
    },
    measure_few_shared_symbols: {
        "the start from disjoint groups": patch_config(em.CONFIG, min_disjoint_symbol_count=10**9),
        "the start from bursts": patch_config(em.CONFIG, min_burstiness=1.0),
        "merging small sources": patch_config(em.CONFIG, small_source_fraction=0.0),
    },
}


def main(selected):
    data = get_data_directory()
    for measure, ablations in SUITES.items():
        suite = measure.__name__.removeprefix("measure_")
        if (selected and suite not in selected) or (data is None and measure in (measure_times, measure_messages)):
            continue
        print(f"\n{suite}: {measure.__doc__}")
        for name, ablation in {"nothing": nullcontext(), **ablations}.items():
            start = time.process_time()
            with ablation:
                figures = " ".join(f"{value:.3f}" for value in measure(data))
            print(f"  without {name:<32} {figures}  {time.process_time() - start:.0f} s of CPU", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
