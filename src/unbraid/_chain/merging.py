"""Agglomerative merging of classes: the BIC partitions and dendrograms of García and González-López (2011)."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import log
from typing import NamedTuple, Self

import numpy as np

from unbraid._arrays import Float64Array, Int64Array
from unbraid._jit import jit_kernel
from unbraid._stats.class_scores import ClassScore
from unbraid._stats.counts import CountRows
from unbraid.errors import InputError

MAX_MERGED_CONTEXTS = 5000
"""Merging takes quadratic time: a few seconds at this limit."""

MAX_EXACT_CONTEXTS = 18
"""The exact search takes 3^n operations for n contexts: about a second at this limit."""


class Merge(NamedTuple):
    target: int
    source: int
    gain: float


def iter_merges(
    score: ClassScore,
    pooled: Int64Array,
    *,
    sizes: Int64Array | None = None,
    log_alpha: float = 0.0,
    groups: Int64Array | None = None,
    min_gain: float = -np.inf,
) -> Iterator[Merge]:
    """Merge rows of `pooled` in place, best pair first, within `groups`. Each merge is applied after it is yielded.

    With `sizes` (leaves per class), gains include a Chinese restaurant process prior of weight `exp(log_alpha)`, and
    only initial neighbors can merge if the classes are many. Each class caches its best partner. A stale gain is an
    upper bound, so it is recomputed only when it becomes the maximum.
    """
    class_count = len(pooled)
    is_active, is_stale = np.ones((2, class_count), np.bool_)
    best_gains, partners, edges = np.full(class_count, np.inf), np.zeros(class_count, np.int64), None

    def compute_prior_gains(first_sizes: Int64Array, second_sizes: Int64Array) -> Float64Array:
        merged = log_gamma[first_sizes + second_sizes]
        return np.asarray(merged - log_gamma[second_sizes] - (log_gamma[first_sizes] + log_alpha))

    if sizes is not None:
        sizes = sizes.copy()
        log_gamma = np.append([np.inf, 0], np.log(np.arange(1, 2 * sizes.sum())).cumsum())
        neighbors, gains = score.find_neighbors(pooled, sizes)
        gains += compute_prior_gains(sizes[:, None], sizes[neighbors])
        best_gains, partners = gains.max(axis=1), neighbors[np.arange(class_count), gains.argmax(axis=1)]
        is_stale[:] = False
        if neighbors.shape[1] < class_count:
            edges = np.array([np.nonzero(neighbors >= 0)[0], neighbors[neighbors >= 0]])

    def update_partner(label: int) -> tuple[Int64Array, Float64Array]:
        can_merge = is_active.copy() if groups is None else is_active & (groups == groups[label])
        if edges is not None:
            can_merge &= np.bincount(edges[::-1][edges == label], minlength=class_count) > 0
        can_merge[label] = False
        others = np.flatnonzero(can_merge)
        gains = score.compute_merge_gains(pooled, label, others)
        if sizes is not None:
            gains += compute_prior_gains(sizes[label], sizes[others])
        best_gains[label], is_stale[label] = gains.max(initial=-np.inf), False
        partners[label] = others[gains.argmax()] if len(others) else label
        return others, gains

    while best_gains[label := int(best_gains.argmax())] > min_gain:
        if is_stale[label]:
            update_partner(label)
            continue
        target, source = sorted((label, int(partners[label])))
        yield Merge(target, source, float(best_gains[label]))
        pooled[target] += pooled[source]
        pooled[source] = 0
        if sizes is not None:
            sizes[target] += sizes[source]
        if edges is not None:
            edges[edges == source] = target
        is_active[source], best_gains[source] = False, -np.inf
        is_stale |= (partners == target) | (partners == source)
        others, gains = update_partner(target)
        is_improved = gains > best_gains[others]
        improved = others[is_improved]
        best_gains[improved], partners[improved], is_stale[improved] = gains[is_improved], target, False


@dataclass(frozen=True, eq=False)
class Dendrogram:
    """The merges of a chain's leaves, closest pair first: within the classes, and then between them.

    Attributes
    ----------
    leaves
        Each leaf's suffix, as in `Chain.patterns`. The leaves are the classes if the tree has too many.
    labels
        Each leaf's class.
    linkage
        As in SciPy: row `i` merges two clusters into cluster `len(leaves) + i`, with their distance and its size.
    cut
        The number of merges that form the classes.
    threshold
        `(symbols - 1) / 2`. A merge at a smaller distance raises BIC.
    """

    leaves: list[str]
    labels: list[int]
    linkage: Float64Array
    cut: int
    threshold: float

    @classmethod
    def from_leaves(cls, leaves: list[str], labels: Int64Array, pooled: Int64Array, event_count: int) -> Self:
        """Merge `pooled`, which has the counts of each of `leaves` in the form of `CountRows.sum_by_label`."""
        leaf_count, symbol_count = len(leaves), pooled.shape[1] - 1
        clusters, sizes, groups = list(range(leaf_count)), [1] * leaf_count, labels
        linkage: list[tuple[int, int, float, int]] = []
        for _ in "within classes", "between classes":
            removed = []
            for target, source, gain in iter_merges(ClassScore.from_likelihood(symbol_count), pooled, groups=groups):
                sizes[target] += sizes[source]
                height = max(-gain, 0) / log(max(event_count, 2))
                linkage.append((clusters[target], clusters[source], height, sizes[target]))
                clusters[target] = leaf_count + len(linkage) - 1
                removed.append(source)
            groups = np.zeros(leaf_count, np.int64)
            groups[removed] = 1 + np.arange(len(removed))
        cut = leaf_count - len(np.unique(labels))
        return cls(leaves, labels.tolist(), np.array(linkage).reshape(-1, 4), cut, (symbol_count - 1) / 2)


def merge_classes(
    score: ClassScore, pooled: Int64Array, *, sizes: Int64Array | None = None, log_alpha: float = 0.0
) -> Int64Array:
    """Merge `pooled` in place while the gain is positive. Return each row's new label, numbered consecutively."""
    labels = np.arange(len(pooled))
    for merge in iter_merges(score, pooled, sizes=sizes, log_alpha=log_alpha, min_gain=0):
        labels[labels == merge.source] = merge.target
    return np.unique(labels, return_inverse=True)[1]


def validate_merge_size(context_count: int, *, exact: bool) -> None:
    limit, method = (MAX_EXACT_CONTEXTS, "the exact search") if exact else (MAX_MERGED_CONTEXTS, "merging by BIC")
    if context_count > limit:
        raise InputError(
            f"{method} can start from at most {limit:,} contexts, and there are {context_count:,}. "
            "Use a lower order, start='tree', or the default criterion."
        )


def partition_by_bic(table: CountRows, score: ClassScore, *, exact: bool) -> tuple[Int64Array, float]:
    """Return each row's class, and the BIC. A merge raises BIC exactly if its distance is below (symbols - 1) / 2."""
    pooled = table.sum_by_label(np.arange(table.row_count), score.symbol_count, table.row_count)
    labels = _find_optimal_partition(pooled, score.penalty) if exact else merge_classes(score, pooled)
    classes = CountRows.from_pooled(table.sum_by_label(labels, score.symbol_count, int(labels.max()) + 1))
    return labels, float(score.score_rows(classes).sum())


def _find_optimal_partition(pooled: Int64Array, penalty: float) -> Int64Array:
    """Score every subset of the rows, then maximize over set partitions by dynamic programming."""
    row_count = len(pooled)
    scores = np.full(1 << row_count, -penalty)
    for symbol in np.flatnonzero(pooled.any(axis=0)):
        counts = np.zeros(1)
        for count in pooled[:, symbol]:
            counts = np.append(counts, counts + count)
        scores += (-1 if symbol == pooled.shape[1] - 1 else 1) * counts * np.log(np.maximum(counts, 1))
    first_classes = np.zeros(1 << row_count, np.int64)
    _solve_subsets(scores, np.zeros(1 << row_count), first_classes)
    labels, remaining = np.zeros(row_count, np.int64), (1 << row_count) - 1
    while remaining := remaining ^ int(first_classes[remaining]):
        labels += remaining >> np.arange(row_count) & 1
    return labels


@jit_kernel
def _solve_subsets(scores: Float64Array, optima: Float64Array, first_classes: Int64Array) -> None:
    """Set `first_classes[subset]` to the bit mask of the class of the first row in the best partition of `subset`."""
    for subset in range(1, len(scores)):
        first = subset & -subset
        rest = members = subset ^ first
        best = -np.inf
        while True:
            score = scores[np.uint64(first | members)] + optima[np.uint64(rest ^ members)]
            if score > best:
                best, first_classes[subset] = score, first | members
            if members == 0:
                break
            members = members - 1 & rest
        optima[subset] = best
