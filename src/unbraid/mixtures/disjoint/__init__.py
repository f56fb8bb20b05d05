"""`split`: the search over partitions of the alphabet, for sources with disjoint symbols.

This module has the operations on partitions, and the configuration and the score interface of the search.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import combinations
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from unbraid._arrays import Float64Array, Int64Array

type Mask = NDArray[np.bool_]
type Partition = Int64Array
"""The source of each symbol, numbered consecutively from 0."""

MIN_LOG_BAYES_FACTOR = 5.0
"""Nats required to report memory in a source, a Markov switch, or a split over one process."""

RARE_COUNT = 2
"""Symbols with at most this many events do not steer the search, and are assigned afterwards."""

MIN_MOVE_GAIN = 1e-3
"""Nats that a move must gain, so that rounding errors cannot cause a cycle of moves."""

NO_LOG_ODDS = np.empty((0, 0))

_OPERATIONS_PER_CALL = 2e7
"""Events visited in one kernel call: about half a second, after which SIGINT is handled."""


@dataclass(frozen=True)
class SearchConfig:
    """The effort of the search. A *cost* is events times symbols: the work of one sweep from singletons."""

    max_sweeps: int = 16
    coarse_start_count: int = 6
    """The stages of the adjacency clustering with at most this many communities are starts."""
    max_exhaustive_cost: float = 6e5
    """Up to this cost, every start is optimized, and random ones too. Small problems have the most local optima."""
    random_start_count: int = 4
    max_singleton_cost: float = 2e7
    max_time_cost: float = 3e7
    screened_start_count: int = 6
    """On a costly sample, this many starts get `screening_sweeps`, and the best `refined_start_count` continue."""
    screening_sweeps: int = 3
    refined_start_count: int = 2
    crossover_count: int = 3
    time_margin: float = 10.0
    """Nats by which the model with times must beat the one without, since it has more parameters."""
    initial_sample: tuple[int, int] = (8_000, 60)
    """Events in the first sample: at least the first value, and the second for each symbol."""
    final_sample: tuple[int, int] = (120_000, 900)
    max_sample: int = 2_000_000
    sample_growth: int = 4
    converged_fraction: float = 0.002
    """A larger sample that moves less than this fraction of the events is the last."""
    restart_fraction: float = 0.2
    """If it moves more than this fraction, the search starts again."""
    min_duplicate_excess: float = 0.1
    """If every frequent symbol has this excess fraction of adjacent repeats, they are duplicated lines."""
    higher_order_restarts: int = 4
    max_restart_symbols: int = 16
    """With at most this many symbols, the search for higher orders can afford random restarts."""
    windows: tuple[int, ...] = (4, 32, 160, 640)
    """For co-occurrence counts. A source's next event comes about as many events later as there are sources."""
    wide_symbol_count: int = 180
    """From this many symbols, co-occurrence counts give the starting partition."""
    max_exact_cost: float = 8e6
    """Up to this cost, the search from singletons follows, which does better on rare symbols."""
    max_dense_symbols: int = 1_024
    """The exact scorers keep tables of symbols by symbols, for at most this many."""
    batch_symbols: int = 128
    wide_round_count: int = 2
    wide_sweeps: int = 3
    wide_events_per_symbol: int = 200
    wide_split_cost: float = 1e6
    min_wide_gain_per_symbol: float = 0.2
    max_chain_templates: int = 32
    """A group of more frequent templates than this is likely to be several programs."""


CONFIG = SearchConfig()


class Scorer(Protocol):
    def score(self, partition: Partition) -> float:
        """Return the log posterior of `partition`, up to a constant."""

    def compute_gains(self, partition: Partition) -> Float64Array:
        """Return, for each source, the log Bayes factor that its symbols depend on each other."""

    def move_blocks(
        self, partition: Partition, block_of: Partition, order: Int64Array, odds: Float64Array = NO_LOG_ODDS
    ) -> tuple[Partition, int]:
        """Move each block of `order` to its best source. Return the new partition and the number of moves.

        If `odds` has rows, move nothing, and set `odds[block, source]` to the log odds against a source of its own.
        """


def split_sweep(order: Int64Array, operation_count: float) -> list[Int64Array]:
    """Split the blocks of a sweep into one array for each kernel call."""
    return np.array_split(order, int(operation_count // _OPERATIONS_PER_CALL) + 1)


def relabel_partition(labels: Int64Array) -> Partition:
    """Number the groups by their first symbol, so that equal partitions are equal arrays."""
    _, first, inverse = np.unique(labels, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first))[inverse]


def refine_partition(a: Partition, b: Partition) -> Partition:
    """Return the coarsest common refinement of `a` and `b`."""
    return relabel_partition(a * len(b) + b)


def split_into_singletons(partition: Partition, is_kept: Mask) -> Partition:
    """Give each symbol outside the mask `is_kept` a group of its own."""
    return relabel_partition(np.where(is_kept, partition, partition.max() + 1 + np.arange(len(partition))))


def merge_greedily(
    partition: Partition, groups: list[int], test: Callable[[Mask, Mask], float], threshold: float
) -> Partition:
    """Merge the pair of `groups` with the highest `test` of their symbol masks while that exceeds `threshold`."""
    partition, remaining = partition.copy(), list(groups)
    scores = {(a, b): test(partition == a, partition == b) for a, b in combinations(groups, 2)}
    while scores and max(scores.values()) > threshold:
        a, b = max(scores, key=scores.__getitem__)
        partition[partition == b] = a
        remaining.remove(b)
        scores = {pair: score for pair, score in scores.items() if a not in pair and b not in pair}
        scores |= {(a, other): test(partition == a, partition == other) for other in remaining if other != a}
    return relabel_partition(partition)


def sort_groups(partition: Partition, frequency: Int64Array, is_named: Mask | None = None) -> Partition:
    """Number the groups by descending event count, with singletons last unless their symbol `is_named` by a writer."""
    is_memoryless = (np.bincount(partition) == 1) & (is_named is None or np.bincount(partition, is_named) == 0)
    return np.argsort(np.lexsort((-np.bincount(partition, frequency), is_memoryless)))[partition]
