"""`fit`: speed and growth, the published tables, recovery, false findings, held-out loss and ablations."""

import sys
from dataclasses import replace
from functools import partial
from time import process_time
from unittest.mock import patch

import numpy as np
from scipy.stats import fisher_exact

import unbraid as ub
from benchmarks.harness import (
    UNBRAID,
    Figure,
    Peer,
    get_data_directory,
    measure_command,
    measure_median_time,
    measure_speedup,
    record_figure,
    require_maximum,
    require_minimum,
    require_minimum_rate,
    run_trials,
)
from unbraid._chain import search
from unbraid._chain.context_tree import ContextTree
from unbraid._stats import class_scores

MODEL_1 = ub.Chain.from_classes(
    [["*0", "*22"], ["*1"], ["*12", "002"], ["102"], ["202"]],
    [[0.2, 0.3, 0.5], [0.4, 0.3, 0.3], [0.4, 0.1, 0.5], [0.1, 0.4, 0.5], [0.3, 0.5, 0.2]],
    range(3),
)
MODEL_2 = ub.Chain.from_classes(
    [["0000", "0111"], ["*01", "*011"], ["*10", "*100"], ["1000", "1111"]],
    [[0.2, 0.8], [0.8, 0.2], [0.6, 0.4], [0.4, 0.6]],
    range(2),
)
MODELS = {"Model 1": MODEL_1, "Model 2": MODEL_2}

PUBLISHED = {
    "Model 1": {5000: 361, 10_000: 813, 15_000: 908, 20_000: 962},
    "Model 2": {5000: 686, 10_000: 876, 15_000: 926, 20_000: 940},
}
"""Exact recoveries in 1,000 samples (García and González-López, 2011)."""

TARGETS = {"Model 1": {5000: 0.9, 10_000: 0.97}, "Model 2": {5000: 0.72, 10_000: 0.89}}

GENOME_PATH, CLICKS_PATH = "dna/ecoli_mg1655.fa.gz", "series/wikispeedia_unfinished.txt.gz"

SPEED_EVENT_COUNT = 10**7

MIN_LONG_EVENT_COUNT = 100_000
"""Below this many events, held-out loss is averaged over several cut points and allowed two standard errors."""


def is_recovered(model, n, seed, **options):
    return sorted(ub.fit(model.sample(n, seed), **options).classes) == sorted(model.classes)


def measure_published_tables():
    """Both counts are samples, so a cell holds unless Fisher's test distinguishes them, at 5% over the eight cells."""
    for name, model in MODELS.items():
        for n, reference in PUBLISHED[name].items():
            recovered_count = sum(run_trials(partial(is_recovered, model, n, order=model.order, criterion="bic"), 1000))
            is_consistent = (
                fisher_exact([[recovered_count, 1000 - recovered_count], [reference, 1000 - reference]]).pvalue
                > 0.05 / 8
            )
            yield Figure(
                f"BIC, {name}, {n:,} events: recoveries in 1,000",
                str(recovered_count),
                f"about {reference}",
                bool(is_consistent),
            )


def measure_recovery():
    for name, model in MODELS.items():
        for n, target in TARGETS[name].items():
            trial = partial(is_recovered, model, n, order=model.order)
            yield require_minimum_rate(f"Default, {name}, {n:,} events", trial, target, trials=1000)
    yield require_minimum_rate(
        "Default, Model 1, 5,000 events, order free", partial(is_recovered, MODEL_1, 5000), 0.85, 1000
    )


def is_memoryless_fit(seed, **options):
    rng = np.random.default_rng(seed)
    marginal = 1 / np.arange(1, rng.choice([2, 3, 4, 10, 50]) + 1) ** rng.choice([0, 1])
    chain = ub.fit(rng.choice(len(marginal), rng.choice([200, 1000, 5000]), p=marginal / marginal.sum()), **options)
    return (chain.order, chain.n_classes) == (0, 1)


def measure_false_findings():
    yield require_minimum_rate("Independent streams: order 0", is_memoryless_fit, 0.99, trials=1000)
    yield require_minimum_rate("The same, max_order=8", partial(is_memoryless_fit, max_order=8), 0.99, trials=1000)


def take_prefix(events, cut):
    return ub.Events(events.codes[:cut], events.symbols, np.append(events.offsets[events.offsets < cut], cut))


def compute_bic_tree_surprisal(events, cut):
    """The peer predicts with half a count added to each cell of a leaf, and as our own tree does off the leaves."""
    tree = ub.fit(take_prefix(events, cut), max_order=10, structure="tree", criterion="bic")
    smoothed_counts = tree.counts + 0.5
    labels, bits = events.to_stream_order(tree.label(events)), events.to_stream_order(tree.surprise(events))
    return np.where(
        labels < 0, bits, -np.log2(smoothed_counts / smoothed_counts.sum(axis=1, keepdims=True))[labels, events.codes]
    )


def measure_held_out_loss(path):
    events = ub.read(path)
    tenth, is_short = len(events) // 10, len(events) < MIN_LONG_EVENT_COUNT
    excess = []
    for tenths in [6, 7, 8, 9] if is_short else [9]:
        cut = len(events) * tenths // 10
        chain = ub.fit(take_prefix(events, cut))
        bits = events.to_stream_order(chain.surprise(events))[cut : cut + tenth]
        excess.append(bits - compute_bic_tree_surprisal(events, cut)[cut : cut + tenth])
    excess, name = np.concatenate(excess), path.name.partition(".")[0]
    allowed = max(0.002, 2 * excess.std() / np.sqrt(len(excess)) * is_short)
    yield require_maximum(f"{name}: held-out loss over the BIC tree's", excess.mean(), allowed, "bits")
    if name.startswith("ecoli"):
        yield Figure(f"{name}: held-out loss", f"{bits.mean():.5f} bits", "<= 1.9344 bits", bool(bits.mean() <= 1.9344))
        yield require_maximum(f"{name}: parameters", chain.n_parameters, 5682 // 4)


def prepare_deeptime_fit(codes):
    from deeptime.markov import TransitionCountEstimator
    from deeptime.markov.msm import MaximumLikelihoodMSM

    def run_fit():
        counts = TransitionCountEstimator(1, "sliding").fit_fetch(codes)
        return MaximumLikelihoodMSM(reversible=False).fit_fetch(counts).transition_matrix

    return run_fit


def prepare_quantecon_simulation(matrix, n):
    from quantecon import MarkovChain

    chain = MarkovChain(matrix)
    return lambda: len(chain.simulate(n, init=0, random_state=0))


def prepare_vlmc_tree(codes):
    import vlmc

    sequences = [codes.tolist()]
    return lambda: vlmc.VLMC(4, max_depth=10, method="bic").fit(sequences) and None


def generate_dense_chain(size):
    return ub.Chain.from_matrix(np.random.default_rng(0).dirichlet(np.ones(size), size), range(size))


def measure_simulation_speedup(chain):
    with Peer("quantecon", prepare_quantecon_simulation, np.array(chain.matrix), SPEED_EVENT_COUNT) as peer:
        return measure_speedup(partial(chain.sample, SPEED_EVENT_COUNT), peer, repeats=3)


def measure_generated_speed():
    chain = generate_dense_chain(50)
    yield require_minimum("Simulation over quantecon, 50 symbols", measure_simulation_speedup(chain), 4, "x")
    codes = chain.sample(SPEED_EVENT_COUNT).codes
    with Peer("deeptime", prepare_deeptime_fit, codes) as peer:
        ratio = measure_speedup(lambda: ub.fit(codes, order=1, structure="full").matrix, peer)
    yield require_minimum("Order-1 fit over deeptime", ratio, 3, "x")
    yield record_figure("Default fit, 5,000 events", measure_median_time(partial(ub.fit, MODEL_1.sample(5000))), "s")


def measure_real_speed(data):
    genome = ub.read(data / GENOME_PATH)
    with Peer("vlmc", prepare_vlmc_tree, genome.codes) as peer:
        reference = measure_median_time(peer, repeats=1)
    tree = measure_median_time(lambda: ub.fit(genome, max_order=10, structure="tree", criterion="bic"), repeats=3)
    yield require_minimum("E. coli: BIC tree over vlmc", reference / tree, 20, "x")
    default = measure_median_time(lambda: ub.fit(genome, max_order=10), repeats=3)
    yield require_minimum("E. coli: default fit over vlmc's tree", reference / default, 2, "x")
    cost = measure_command(UNBRAID, "fit", data / CLICKS_PATH, "--max-order", "3", repeats=1)
    yield require_maximum("Wikispeedia, up to order 3: time", cost.seconds, 10, "s")
    yield require_maximum("Wikispeedia, up to order 3: memory", cost.gigabytes, 1, "GB")


def generate_second_order_codes(symbol_count, class_count, concentration, event_count):
    """Sample a chain of order 2 whose contexts are assigned at random to classes with Dirichlet rows."""
    rng, tree = np.random.default_rng(0), ContextTree.create_full(symbol_count, 2)
    labels = (rng.permutation(symbol_count**2) % class_count).astype(np.int32)[tree.labels]
    rows = rng.dirichlet(np.full(symbol_count, concentration), class_count)
    return ub.Chain(range(symbol_count), rows, tree=replace(tree, labels=labels)).sample(event_count).codes


def measure_cpu_time(work):
    start = process_time()
    work()
    return process_time() - start


def measure_growth():
    """Time fits on either side of the size at which 40,000 contexts become distinguishable."""
    for class_count in 40_000, 20_000, 100:
        codes = generate_second_order_codes(200, class_count, 1.0, 8_000_000)
        ub.fit(codes[:800_000])
        small, large = (measure_cpu_time(partial(ub.fit, each)) for each in (codes[:800_000], codes))
        name = f"Order 2, 200 symbols, {class_count:,} classes: CPU at 0.8M and 8M events"
        yield Figure(name, f"{small:.2f}, {large:.2f} s")


def disable_heuristic(module, **overrides):
    return patch.object(module, "CONFIG", replace(module.CONFIG, **overrides))


def measure_ablations():
    """Disable each heuristic on a workload for which it is intended."""
    for name, overrides in {
        "with all heuristics": {},
        "without the unpruned start": {"max_unpruned_contexts": 0},
        "without repruning": {"max_iterations": 0},
    }.items():
        with disable_heuristic(search, **overrides):
            count = sum(is_recovered(MODEL_2, 5000, seed, order=4) for seed in range(200))
        yield record_figure(f"Recoveries of Model 2 in 200, {name}", count)
    shared, distinct = (generate_second_order_codes(150, count, 0.2, 2_000_000) for count in (5000, 22_500))
    workloads = [
        ("the sample of leaves", distinct, search, {"min_shared_fraction": 0}),
        ("the limit on cost", shared, search, {"max_full_cost": np.inf}),
        ("the inverted index", shared, class_scores, {"candidates_per_symbol": 1 << 30}),
    ]
    if data := get_data_directory():
        genome, clicks = map(ub.read, (data / GENOME_PATH, data / CLICKS_PATH))
        workloads.append(("the limit on growth", genome, search, {"max_growth_depth": 99}))
        workloads.append(("the limit on restarts", clicks, search, {"max_restart_size": np.inf}))
    for name, events, module, overrides in workloads:
        default = measure_cpu_time(partial(ub.fit, events))
        with disable_heuristic(module, **overrides):
            yield record_figure(f"CPU time without {name}", measure_cpu_time(partial(ub.fit, events)) / default, "x")


def measure_speed():
    yield from measure_generated_speed()
    if data := get_data_directory():
        yield from measure_real_speed(data)


def measure_figures():
    yield from measure_speed()
    yield record_figure(
        "Simulation over quantecon, 1,000 symbols", measure_simulation_speedup(generate_dense_chain(1000)), "x"
    )
    if data := get_data_directory():
        for path in sorted([*(data / "dna").glob("*.fa*"), *(data / "series").iterdir()]):
            yield from measure_held_out_loss(path)
    yield from measure_published_tables()
    yield from measure_recovery()
    yield from measure_false_findings()
    yield from measure_growth()
    yield from measure_ablations()


if __name__ == "__main__":
    tables = list(measure_published_tables())
    for figure in tables:
        print(f"{figure.name}: {figure.measured} (published: {figure.target.removeprefix('about ')})")
    sys.exit(not all(figure.holds for figure in tables))
