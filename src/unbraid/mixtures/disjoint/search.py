"""Find the best partition of one sample, by local search from several starts.

On a wide alphabet, the communities of a co-occurrence graph are refined in batches of linked groups, since the events
of any set of independent sources are again a mixture. That keeps time and memory linear in the number of symbols.
"""

from collections.abc import Callable, Sequence
from functools import partial
from math import log
from typing import TYPE_CHECKING

import numpy as np

from unbraid._arrays import Float64Array
from unbraid._scan import map_threads
from unbraid.mixtures.disjoint import (
    CONFIG,
    MIN_LOG_BAYES_FACTOR,
    Mask,
    Partition,
    Scorer,
    refine_partition,
    relabel_partition,
)
from unbraid.mixtures.disjoint.order_score import OrderScorer, SparseScorer, compute_log_prior
from unbraid.mixtures.disjoint.sample import Sample

if TYPE_CHECKING:
    from scipy.sparse import coo_array, csr_array

_MAX_EDGE_WEIGHT = 4.0


def map_seeded[Item, Result](
    function: Callable[[Item, np.random.Generator], Result], items: Sequence[Item], rng: np.random.Generator
) -> list[Result]:
    """Map on threads. Each item has its own generator, so the results do not depend on the thread count."""
    return map_threads(lambda task: function(*task), zip(items, rng.spawn(len(items)), strict=True))


def run_local_search(
    scorer: Scorer, partition: Partition, rng: np.random.Generator, max_sweeps: int = CONFIG.max_sweeps
) -> Partition:
    """Move single symbols and merge whole sources, until a sweep merges none and moves at most 1% of the symbols."""
    symbols = np.arange(len(partition))
    partition = relabel_partition(partition)
    for sweep in range(max_sweeps):
        partition, move_count = scorer.move_blocks(partition, symbols, rng.permutation(symbols))
        if move_count * 10 < len(symbols) or sweep > 2:  # An earlier merge would join sources that are still forming.
            partition, merge_count = scorer.move_blocks(partition, partition, rng.permutation(int(partition.max()) + 1))
            if merge_count == 0 and move_count <= len(symbols) // 100:
                break
    return partition


def search_from_starts(scorer: Scorer, starts: Sequence[Partition], rng: np.random.Generator) -> Partition:
    """Optimize each start, then move whole blocks on which the best optimum differs from a runner-up."""
    best, *runners_up = _optimize_starts(scorer, starts, rng)
    for runner_up in runners_up[: CONFIG.crossover_count]:
        blocks = refine_partition(best, runner_up)
        crossed, move_count = scorer.move_blocks(best, blocks, rng.permutation(int(blocks.max()) + 1))
        if move_count:
            best = max(best, run_local_search(scorer, crossed, rng), key=scorer.score)
    return best


def _optimize_starts(
    scorer: Scorer, starts: Sequence[Partition], rng: np.random.Generator, max_sweeps: int = CONFIG.max_sweeps
) -> list[Partition]:
    """Return the distinct local optima that `starts` lead to, best first."""
    return _rank(scorer, map_seeded(partial(run_local_search, scorer, max_sweeps=max_sweeps), starts, rng))


def search_by_order(scorer: OrderScorer, hints: Sequence[Partition], rng: np.random.Generator) -> Partition:
    """Start from `hints` and singletons and, unless that is conclusive, from adjacency communities and at random."""
    sample = scorer.sample
    # Under a Markov switch the singletons already form one chain, which no single move improves.
    independent = scorer.copy_as_independent()
    singletons = [np.arange(sample.symbol_count)] * (2 if sample.cost <= CONFIG.max_singleton_cost else 0)
    starts = _rank(scorer, _optimize_starts(independent, [*singletons, *_rank(independent, hints)[:1]], rng))
    if starts and sample.cost > CONFIG.max_exhaustive_cost and _is_conclusive(scorer, starts[0]):
        return starts[0]
    starts = _rank(scorer, [*starts, *hints, *partition_by_adjacency(sample)])
    if sample.cost > CONFIG.max_exhaustive_cost:
        starts = _optimize_starts(scorer, starts[: CONFIG.screened_start_count], rng, CONFIG.screening_sweeps)
        return search_from_starts(scorer, starts[: CONFIG.refined_start_count], rng)
    starts += [rng.integers(2 + start % 4, size=sample.symbol_count) for start in range(CONFIG.random_start_count)]
    return search_from_starts(scorer, starts, rng)


def _is_conclusive(scorer: OrderScorer, partition: Partition) -> bool:
    """Whether several sources have strong memory under an independent switch, which rules out a local optimum."""
    has_memory = scorer.compute_gains(partition) > MIN_LOG_BAYES_FACTOR * np.bincount(partition)
    return bool(partition.any() and has_memory.all() and scorer.compute_switch_gain(partition) < MIN_LOG_BAYES_FACTOR)


def _rank(scorer: Scorer, partitions: Sequence[Partition]) -> list[Partition]:
    return sorted({partition.tobytes(): partition for partition in partitions}.values(), key=scorer.score, reverse=True)


def partition_by_adjacency(sample: Sample) -> list[Partition]:
    """Merge communities of adjacent symbols greedily, and return the stage of highest modularity and the last stages.

    Under a bursty switch, these starts escape the local optimum of one source.
    """
    affinity = sample.count_adjacent_pairs()
    size, weights = len(affinity), affinity + affinity.T
    np.fill_diagonal(weights, 0)
    degree = weights.sum(axis=1)
    excess = weights - np.outer(degree, degree / max(degree.sum(), 1))
    np.fill_diagonal(excess, -np.inf)
    symbols, nearest, community = np.arange(size), excess.argmax(axis=1), np.arange(size)
    best, coarse = None, []
    for community_count in range(size - 1, 1, -1):
        a = int(excess[symbols, nearest].argmax())
        b = int(nearest[a])
        if best is None and excess[a, b] <= 0:
            best = relabel_partition(community)
        excess[a] += excess[b]
        excess[:, a] = excess[a]
        excess[b] = excess[:, b] = -np.inf
        community[community == b] = a
        stale = np.flatnonzero((community == symbols) & ((nearest == a) | (nearest == b) | (symbols == a)))
        nearest[stale] = excess[stale].argmax(axis=1)
        if community_count <= CONFIG.coarse_start_count:
            coarse.append(relabel_partition(community))
    return [relabel_partition(community) if best is None else best, *coarse]


def search_wide_sample(sample: Sample, rng: np.random.Generator, *, markov: bool) -> tuple[Partition, Float64Array]:
    """Return the best partition of `sample`, and the confidence in each symbol's group."""
    from scipy.sparse import csr_array  # SciPy takes 0.1 s to import, and most searches do not need it.
    from scipy.special import expit

    from unbraid.mixtures.disjoint.communities import SymbolGraph, build_cooccurrence_graph

    scorer, size = SparseScorer(sample, markov=markov), sample.symbol_count

    def build_proposal(window: int, rng: np.random.Generator) -> tuple[float, Partition, csr_array]:
        edges = build_cooccurrence_graph(sample, window)
        weights = edges.copy()
        weights.data = np.minimum(2 * (weights.data / log(size)) ** 3, _MAX_EDGE_WEIGHT)
        communities = SymbolGraph(weights, csr_array((size, 0)), prior_weight=0.0).find_communities(rng)
        return scorer.score(communities) - compute_log_prior(communities), communities, edges

    proposals = map_seeded(build_proposal, [window for window in CONFIG.windows if 2 * window < size], rng)
    gain, partition, edges = max(proposals, key=lambda proposal: proposal[0])
    links = edges.tocoo()
    if gain > MIN_LOG_BAYES_FACTOR + CONFIG.min_wide_gain_per_symbol * size:
        is_bursty = markov and scorer.compute_switch_gain(partition) > gain / 4
        for _ in range(CONFIG.wide_round_count):
            previous, partition = partition, _refine_batches(sample, partition, links, rng, markov=is_bursty)
            if size <= CONFIG.max_dense_symbols or np.array_equal(previous, partition):
                break
        partition = max(partition, partition * 0, key=scorer.score)
    else:
        partition = np.zeros(size, np.int64)
    support = np.where(partition[links.row] == partition[links.col], 1, -1) * np.maximum(links.data - log(size), 0)
    return partition, expit(np.bincount(links.row, support, size))


def _refine_batches(
    sample: Sample, partition: Partition, edges: coo_array, rng: np.random.Generator, *, markov: bool
) -> Partition:
    """Run the exact search on each batch of linked groups that fits its tables."""
    batch_of = _pack_groups(partition, edges)[partition]
    sizes = np.bincount(batch_of)
    masks = [batch_of == batch for batch in np.flatnonzero((sizes > 1) & (sizes <= CONFIG.max_dense_symbols))]

    def refine_batch(is_member: Mask, rng: np.random.Generator) -> Partition:
        batch, start = sample.select_symbols(is_member), relabel_partition(partition[is_member])
        scorer = OrderScorer(batch := batch.truncate(CONFIG.wide_events_per_symbol * len(start)), markov=markov)
        start = max(start, _split_sources(batch, start, rng), key=scorer.score)
        best = run_local_search(scorer, start, rng, CONFIG.wide_sweeps)
        if len(masks) > 1 or np.array_equal(parts := _split_sources(batch, best, rng), best):
            return best
        return max(best, run_local_search(scorer, parts, rng), key=scorer.score)

    labels = partition + len(partition)
    for is_member, result in zip(masks, map_seeded(refine_batch, masks, rng), strict=True):
        labels[is_member] = result
    return refine_partition(batch_of, relabel_partition(labels))


def _split_sources(sample: Sample, partition: Partition, rng: np.random.Generator) -> Partition:
    """Search each source again from singletons, since no move of one symbol separates two merged sources."""
    sizes = np.bincount(partition)
    costs = sizes * np.bincount(partition, sample.frequency)
    sources = np.flatnonzero((sizes > 3) & (sizes < len(partition)) & (costs <= CONFIG.wide_split_cost)).tolist()

    def search_source(source: int, rng: np.random.Generator) -> Partition:
        scorer = OrderScorer(sample.select_symbols(partition == source), markov=False)
        return run_local_search(scorer, np.arange(sizes[source]), rng)

    parts = np.zeros_like(partition)
    for source, result in zip(sources, map_seeded(search_source, sources, rng), strict=True):
        parts[partition == source] = result
    return refine_partition(partition, parts)


def _pack_groups(partition: Partition, edges: coo_array) -> Partition:
    """Return the batch of each group: Kruskal's algorithm on the summed edges, with a bound on the batch size."""
    from scipy.sparse import csr_array

    sizes, largest = np.bincount(partition).tolist(), np.bincount(partition).tolist()
    if len(partition) <= CONFIG.max_dense_symbols:
        return np.zeros(len(sizes), np.int64)
    links = csr_array((edges.data**2, (partition[edges.row], partition[edges.col])), shape=(len(sizes),) * 2).tocoo()
    order, batch_of = np.argsort(-links.data, kind="stable"), np.arange(len(sizes))
    for row, column in zip(links.row[order].tolist(), links.col[order].tolist(), strict=True):
        a, b = batch_of[row], batch_of[column]
        if a != b and sizes[a] + sizes[b] <= max(CONFIG.batch_symbols, 1.5 * max(largest[a], largest[b])):
            batch_of[batch_of == b], sizes[a], largest[a] = a, sizes[a] + sizes[b], max(largest[a], largest[b])
    return relabel_partition(batch_of)
