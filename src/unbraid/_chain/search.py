"""Search for the best full table, context tree or partition at each order.

Trees are pruned bottom-up (Csiszár and Talata, 2006). The default search for a partition alternates between clustering
the leaves of a tree and pruning the tree for those classes.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from math import lgamma, log
from operator import attrgetter
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from unbraid._arrays import Float64Array, Int64Array
from unbraid._chain.context_tree import ContextTree
from unbraid._chain.merging import merge_classes, partition_by_bic, validate_merge_size
from unbraid._progress import log_progress
from unbraid._stats import END, START, PackedCounts, class_scores
from unbraid._stats.class_scores import TOP_K, ClassScore, TopClasses, compute_log_likelihoods
from unbraid._stats.counts import SHIFT, CountRows, expand_ranges, find_run_offsets

type Leaves = list[Int64Array]
"""For each depth from 0, the nodes that are leaves."""


@dataclass(frozen=True)
class SearchConfig:
    """The *cost* of a partition is the nonzero counts of its leaves times its classes."""

    branching_factor: float = 4 / 3
    """The prior expects this many children of an inner node to be inner nodes, for any alphabet size."""
    log_alpha: float = log(0.5)
    """The log weight of a new class in the Chinese restaurant process."""
    min_log_bayes_factor: float = 3.0
    """The margin by which any order above 0 must beat order 0: odds of 20 to 1."""
    concentration_ratio: float = 3.0
    """The ratio between neighboring concentrations of the line search."""
    min_concentration: float = 0.1
    max_concentration_per_symbol: float = 100.0
    """Above this, classes would be equal a priori and a split would have no cost."""
    max_unpruned_contexts: int = 100
    """Up to this many contexts, the unpruned tree is also a start. It finds classes that no pruned tree separates."""
    max_restart_size: int = 1 << 17
    """Above this many leaves times classes, only the deepest tree is a further start."""
    max_pooled_cells: int = 1 << 23
    """The limit on classes times symbols, which bounds memory."""
    max_iterations: int = 6
    max_growth_depth: int = 2
    """The levels that a tree can gain in one iteration."""
    tolerance: float = 1e-4
    """The relative gain in score at which iterations stop."""
    max_full_cost: int = 1 << 26
    """Above this cost only the best start is refined, to `coarse_tolerance`, and rare nodes are ranked lazily."""
    coarse_tolerance: float = 1e-3
    min_ranked_count: int = 32
    """A node with a lower count is rare."""
    max_relative_loss: float = 0.25
    max_absolute_loss: float = 50.0
    """If clustering loses more than both limits of the tree's gain, each leaf stays a class.

    That happens when hundreds of contexts all differ, which is improbable under the Chinese restaurant process.
    """
    sample_leaf_count: int = 2000
    min_shared_fraction: float = 0.02
    """A larger tree is clustered only if this fraction of a sample of its leaves has evidence of a shared class."""


CONFIG = SearchConfig()


class SearchResult(NamedTuple):
    """The best model at one order."""

    order: int
    score: float
    leaves: Leaves | None
    """None for the full table."""
    labels: Int64Array | None = None
    """Each leaf's class, or None if each leaf is its own class."""


class PrunedTree(NamedTuple):
    score: float
    leaves: Leaves


class NodeCosts(NamedTuple):
    """The negative log prior of a leaf above the maximum depth, and of an inner node."""

    leaf: float = 0.0
    split: float = 0.0

    @classmethod
    def from_alphabet_size(cls, symbol_count: int) -> Self:
        split_probability = CONFIG.branching_factor / max(symbol_count, 2)
        return cls(-log(1 - split_probability), -log(split_probability))


class SuffixLevel:
    """The observed suffixes of one length. Each is a node, numbered in key order."""

    def __init__(self, packed: PackedCounts) -> None:
        self.packed, self.mask = packed, (1 << packed.bits) - 1

    @cached_property
    def table(self) -> CountRows:
        offsets, codes = find_run_offsets(self.packed.keys >> self.packed.bits), self.packed.keys & self.mask
        codes -= SHIFT
        return CountRows(offsets, codes, self.packed.counts)

    @cached_property
    def suffixes(self) -> Int64Array:
        return self.packed.keys[self.table.offsets[:-1]] >> self.packed.bits

    @cached_property
    def sibling_offsets(self) -> Int64Array:
        """The children of node `i` of the previous level are `sibling_offsets[i] : sibling_offsets[i + 1]`."""
        return find_run_offsets(self.suffixes >> self.packed.bits)

    def is_truncated(self, nodes: Int64Array) -> NDArray[np.bool_]:
        """Return whether each suffix reaches a sequence start or a break."""
        return (self.suffixes[nodes] & self.mask < SHIFT) & (self.packed.order > 0)

    def list_complete_nodes(self) -> Int64Array:
        return np.flatnonzero(~self.is_truncated(np.arange(len(self.suffixes))))


@dataclass(frozen=True, eq=False)
class SuffixCounts:
    """The counts of every observed suffix. All levels hold the same events, so scores compare across orders."""

    levels: list[SuffixLevel]
    symbol_count: int

    @classmethod
    def from_packed(cls, packed: PackedCounts, symbol_count: int, *, complete_only: bool) -> Self:
        """Exclude sequence ends and first events, which have separate parameters."""
        keys, bits = packed.keys, packed.bits
        keep = keys & (1 << bits) - 1 != END + SHIFT
        if packed.order:
            keep[: np.searchsorted(keys, START + SHIFT + 1 << bits * packed.order)] = False
            if complete_only:
                keep &= keys & (1 << bits) - SHIFT << bits != 0
        by_order = [PackedCounts(keys[keep], packed.counts[keep], packed.order, bits)]
        while by_order[-1].order:
            by_order.append(by_order[-1].reduce_order())
        return cls([SuffixLevel(counts) for counts in reversed(by_order)], symbol_count)

    def __getitem__(self, depth: int) -> SuffixLevel:
        return self.levels[depth]

    @property
    def depth(self) -> int:
        return len(self.levels) - 1

    @property
    def event_count(self) -> int:
        return int(self[0].packed.counts.sum())

    @cached_property
    def base(self) -> Float64Array:
        """The marginal distribution, on which the prior of every class is centered."""
        counts = np.bincount(self[0].table.codes, self[0].table.counts, self.symbol_count) + 1e-6
        return np.asarray(counts / counts.sum())

    @cached_property
    def memoryless_score(self) -> float:
        """The score of a single class: the log-likelihood under `base`.

        `base` is estimated from these counts, so the marginal likelihood of one class would lose to classes of noise.
        """
        return float(self[0].table.counts @ np.log(self.base[self[0].table.codes]))

    def score_nodes(self, nodes_by_depth: list[Int64Array], score: ClassScore) -> list[Float64Array]:
        return [score.score_rows(self[depth].table, nodes) for depth, nodes in enumerate(nodes_by_depth)]

    def build_leaf_table(self, leaves: Leaves) -> CountRows:
        parts = [self[depth].table.take_rows(nodes) for depth, nodes in enumerate(leaves) if len(nodes)]
        lengths = np.concatenate([np.diff(part.offsets) for part in parts])
        codes, counts = np.concatenate([part.codes for part in parts]), np.concatenate([part.counts for part in parts])
        return CountRows(np.append(0, lengths.cumsum()), codes, counts)

    def build_tree(self, leaves: Leaves, labels: Int64Array | None = None) -> ContextTree:
        """Build the tree with its classes in descending order of count. By default each leaf is a class."""
        totals = self.build_leaf_table(leaves).sum_rows()
        labels = np.arange(len(totals)) if labels is None else labels
        ranks = np.argsort(np.argsort(-np.bincount(labels, totals), kind="stable"))
        paths, start = np.full((len(totals), len(leaves) - 1), -1, np.int32), 0
        for depth, nodes in enumerate(leaves):
            if len(nodes):
                level = self[depth]
                shifts = level.packed.bits * np.arange(depth)[::-1]
                paths[start : start + len(nodes), :depth] = (level.suffixes[nodes, None] >> shifts & level.mask) - SHIFT
                start += len(nodes)
        return ContextTree.from_leaves(paths, ranks[labels], totals)


@dataclass(frozen=True, eq=False)
class CandidateTree:
    """The nodes that a pruned tree may use, by depth."""

    nodes: list[Int64Array]
    parents: list[Int64Array]
    """Each node's parent, as an index into the previous element of `nodes`."""
    is_truncated: list[NDArray[np.bool_]]
    """A truncated suffix is scored, but is not a leaf and has no cost."""

    @classmethod
    def grow(
        cls, counts: SuffixCounts, order: int, can_split: Callable[[int, Int64Array], NDArray[np.bool_]] | None = None
    ) -> Self:
        """Expand from the root while `can_split(depth, nodes)`. A deterministic node is never split."""
        tree = cls([np.zeros(1, np.int64)], [np.zeros(1, np.int64)], [np.zeros(1, np.bool_)])
        for depth in range(order):
            nodes = tree.nodes[-1]
            is_expandable = ~tree.is_truncated[-1] & (counts[depth].table.count_entries(nodes) > 1)
            expanded = np.flatnonzero(is_expandable if can_split is None else is_expandable & can_split(depth, nodes))
            if not len(expanded):
                break
            children, lengths = expand_ranges(counts[depth + 1].sibling_offsets, nodes[expanded])
            is_truncated = counts[depth + 1].is_truncated(children)
            # Truncated suffixes sort first, so a parent has a complete child if its last child is complete.
            keep = np.repeat(~is_truncated[lengths.cumsum() - 1], lengths)
            tree.nodes.append(children[keep])
            tree.parents.append(np.repeat(expanded, lengths)[keep])
            tree.is_truncated.append(is_truncated[keep])
        return tree

    def prune(self, scores: list[Float64Array], order: int, costs: NodeCosts, *, keep_all: bool = False) -> PrunedTree:
        """Return the best tree of depth at most `order`, or with `keep_all` the largest. `scores` are leaf scores."""
        max_depth = min(order, len(self.nodes) - 1)
        splits: list[NDArray[np.bool_]] = []
        best = np.empty(0)
        for depth in range(max_depth, -1, -1):
            leaf_scores = scores[depth] - costs.leaf * (depth < order) * ~self.is_truncated[depth]
            split_scores = np.full(len(leaf_scores), -np.inf)
            if depth < max_depth:
                parents = self.parents[depth + 1]
                split_scores[parents] = -costs.split
                split_scores += np.bincount(parents, best, len(leaf_scores))
            splits.insert(0, split_scores > (-np.inf if keep_all else leaf_scores + 1e-9))
            best = np.where(splits[0], split_scores, leaf_scores)
        leaves, is_reachable = [], np.ones(1, np.bool_)
        for depth, is_split in enumerate(splits):
            leaves.append(self.nodes[depth][is_reachable & ~is_split & ~self.is_truncated[depth]])
            is_split &= is_reachable
            if not is_split.any():
                break
            is_reachable = is_split[self.parents[depth + 1]]
        return PrunedTree(float(best[0]), leaves)


class BayesianTreePruner:
    """Prunes by marginal likelihood, at the concentration that is best for the deepest tree."""

    def __init__(self, counts: SuffixCounts) -> None:
        self._costs = NodeCosts.from_alphabet_size(counts.symbol_count)
        self._candidates = CandidateTree.grow(counts, counts.depth)

        @cache
        def score_nodes(concentration: float) -> list[Float64Array]:
            scores = counts.score_nodes(self._candidates.nodes, ClassScore.from_dirichlet(counts.base, concentration))
            return [np.array([counts.memoryless_score]), *scores[1:]]

        def score_tree(concentration: float) -> float:
            # The root's score does not depend on the concentration, so it would make the objective flat.
            scores = [np.array([-1e300]), *score_nodes(concentration)[1:]]
            return self._candidates.prune(scores, counts.depth, self._costs).score

        self.concentration = optimize_concentration(score_tree, counts.symbol_count)
        self._scores = score_nodes(self.concentration)

    def prune(self, order: int, *, keep_all: bool = False) -> PrunedTree:
        return self._candidates.prune(self._scores, order, self._costs, keep_all=keep_all)


def create_bic_score(symbol_count: int, event_count: float) -> ClassScore:
    return ClassScore.from_likelihood(symbol_count, (symbol_count - 1) * log(event_count) / 2)


def optimize_concentration(objective: Callable[[float], float], symbol_count: int, start: float | None = None) -> float:
    """Maximize `objective` on a geometric grid, from `start` (default: one pseudocount per symbol)."""
    best = start or float(symbol_count)
    best_score = objective(best)
    for ratio in CONFIG.concentration_ratio, 1 / CONFIG.concentration_ratio:
        initial = best
        while CONFIG.min_concentration <= best * ratio <= CONFIG.max_concentration_per_symbol * symbol_count:
            if (score := objective(best * ratio)) <= best_score + 1e-9:
                break
            best, best_score = best * ratio, score
        if best != initial:
            break
    return best


def search_by_evidence(counts: SuffixCounts, orders: range, structure: str) -> Iterable[SearchResult]:
    if structure == "partition":
        return _search_partitions_by_evidence(counts, orders)
    if structure == "full":
        return (SearchResult(order, _score_full_table_by_evidence(counts, order), None) for order in orders)
    pruner = BayesianTreePruner(counts)
    return (SearchResult(order, *pruner.prune(order)) for order in orders)


def score_full_tables_by_bic(counts: SuffixCounts, orders: Iterable[int], score: ClassScore) -> Iterator[SearchResult]:
    for order in orders:
        scores = score.score_rows(counts[order].table)
        unobserved_count = counts.symbol_count**order - len(scores)
        yield SearchResult(order, float(scores.sum()) - score.penalty * unobserved_count, None)


def _score_full_table_by_evidence(counts: SuffixCounts, order: int) -> float:
    @cache
    def score_table(concentration: float) -> float:
        return float(ClassScore.from_dirichlet(counts.base, concentration).score_rows(counts[order].table).sum())

    return score_table(optimize_concentration(score_table, counts.symbol_count)) if order else counts.memoryless_score


def search_trees_by_bic(counts: SuffixCounts, orders: Iterable[int], score: ClassScore) -> Iterator[SearchResult]:
    def can_split(depth: int, nodes: Int64Array) -> NDArray[np.bool_]:
        # Deterministic children, the best case, still score minus their penalties.
        offsets = counts[depth + 1].sibling_offsets
        upper_bound = -score.penalty * (offsets[nodes + 1] - offsets[nodes])
        return score.score_rows(counts[depth].table, nodes) < upper_bound + 1e-6

    candidates = CandidateTree.grow(counts, counts.depth, can_split)
    scores = counts.score_nodes(candidates.nodes, score)
    return (SearchResult(order, *candidates.prune(scores, order, NodeCosts())) for order in orders)


def search_partitions_by_bic(
    counts: SuffixCounts, orders: Iterable[int], score: ClassScore, *, from_tree: bool, exact: bool
) -> Iterator[SearchResult]:
    """Merge the observed contexts of each order or, with `from_tree`, the leaves of the BIC tree."""
    if from_tree:
        starts = {tree.order: tree.leaves or [] for tree in search_trees_by_bic(counts, orders, score)}
    else:
        starts = {order: [np.empty(0, np.int64)] * order + [counts[order].list_complete_nodes()] for order in orders}
    for leaves in starts.values():
        validate_merge_size(sum(map(len, leaves)), exact=exact)
    for order, leaves in starts.items():
        log_progress(f"merging contexts at order {order}")
        labels, bic = partition_by_bic(counts.build_leaf_table(leaves), score, exact=exact)
        yield SearchResult(order, bic, leaves, labels)


class LeafPartition(NamedTuple):
    score: float
    leaves: Leaves
    labels: Int64Array
    concentration: float
    pooled: Int64Array
    cost: int = 0


class NodeAssignments(NamedTuple):
    """For each node: its best class, log(class proportion * likelihood), and its top classes."""

    labels: Int64Array
    scores: Float64Array
    ranking: TopClasses

    def take_rows(self, rows: Int64Array) -> NodeAssignments:
        return NodeAssignments(self.labels[rows], self.scores[rows], self.ranking.take_rows(rows))


def _search_partitions_by_evidence(counts: SuffixCounts, orders: range) -> Iterator[SearchResult]:
    """Start each order from the previous order's result, and from its own best tree if that is deeper."""
    pruner, get_score = BayesianTreePruner(counts), attrgetter("score")
    best: LeafPartition | None = None
    max_level_count, tried_level_count = len(pruner.prune(orders[-1]).leaves), 0
    for order in orders:
        log_progress(f"searching for classes at order {order}")
        search, tree = _OrderSearch(counts, order), pruner.prune(order)
        if search.has_distinct_leaves(tree.leaves, pruner.concentration):
            best, tried_level_count = None, 0
            yield SearchResult(order, *tree)
            continue
        starts = [] if best is None else [search.extend_order(best)]
        is_small = best is None or len(best.labels) * best.labels.max() <= CONFIG.max_restart_size
        if len(tree.leaves) > tried_level_count and (is_small or len(tree.leaves) == max_level_count):
            starts.append(search.initialize_from_tree(tree, pruner.concentration))
            tried_level_count = len(tree.leaves)
        if order and counts.symbol_count**order <= CONFIG.max_unpruned_contexts:
            starts.append(search.initialize_from_tree(pruner.prune(order, keep_all=True), pruner.concentration))
        if any(start.cost > CONFIG.max_full_cost for start in starts):
            starts = [max(starts, key=get_score)]
        best = max(map(search.refine_partition, starts), key=get_score)
        tree_gain = tree.score - counts.memoryless_score
        if tree.score - best.score > max(CONFIG.max_relative_loss * tree_gain, CONFIG.max_absolute_loss):
            yield SearchResult(order, *tree)
        else:
            yield SearchResult(order, best.score, best.leaves, best.labels)


class _OrderSearch:
    def __init__(self, counts: SuffixCounts, order: int) -> None:
        self.counts, self.order, self.costs = counts, order, NodeCosts.from_alphabet_size(counts.symbol_count)

    def has_distinct_leaves(self, leaves: Leaves, concentration: float) -> bool:
        """Return whether a sample of a large tree shows that clustering, which takes quadratic time, would not gain.

        If classes average 2 of L leaves, a sample of m has about m * m / L leaves that share one. A class is evidence
        if its gain exceeds the cost of naming its members. Leaves with low counts give none, but form few classes.
        """
        leaf_count = sum(map(len, leaves))
        if leaf_count <= 2 * CONFIG.sample_leaf_count:
            return False
        min_count = CONFIG.min_shared_fraction * CONFIG.sample_leaf_count
        fraction = CONFIG.sample_leaf_count / leaf_count
        # Where classes are large, an eighth of the sample already shows enough shared ones.
        for sample_fraction in fraction / 8, fraction:
            shared_count, class_count = self._cluster_sample(leaves, sample_fraction, concentration)
            if shared_count >= min_count:
                return False
        return class_count > min_count

    def _cluster_sample(self, leaves: Leaves, fraction: float, concentration: float) -> tuple[int, int]:
        """Cluster a `fraction` of `leaves`. Return how many share a class with evidence, and the number of classes."""
        rng = np.random.default_rng(0)
        table = self.counts.build_leaf_table([nodes[rng.random(len(nodes)) < fraction] for nodes in leaves])
        score = ClassScore.from_dirichlet(self.counts.base, concentration)
        labels, pooled = _assign_leaves(table, score, None)
        sizes = np.bincount(labels)
        gains = score.score_rows(CountRows.from_pooled(pooled)) - np.bincount(labels, score.score_rows(table))
        costs = (sizes - 1) * log(len(labels)) - np.array([lgamma(size) for size in sizes])
        return int(sizes[(gains > costs) & (sizes > 1)].sum()), len(sizes)

    def extend_order(self, partition: LeafPartition) -> LeafPartition:
        """Rescore a result of the previous order, whose deepest leaves now incur the leaf cost."""
        deepest_count = len(partition.leaves[-1]) if len(partition.leaves) == self.order else 0
        return partition._replace(score=partition.score - self.costs.leaf * deepest_count)

    def initialize_from_tree(self, tree: PrunedTree, concentration: float) -> LeafPartition:
        counts = self.counts
        if len(tree.leaves) == 1:
            labels = np.zeros(1, np.int64)
            pooled = counts[0].table.sum_by_label(labels, counts.symbol_count, 1)
            return LeafPartition(tree.score, tree.leaves, labels, concentration, pooled)
        leaf_scores = counts.score_nodes(tree.leaves, ClassScore.from_dirichlet(counts.base, concentration))
        shape_score = tree.score - sum(scores.sum() for scores in leaf_scores)
        return self._cluster_leaves(tree.leaves, None, shape_score, concentration)

    def refine_partition(self, best: LeafPartition) -> LeafPartition:
        for _ in range(CONFIG.max_iterations if best.labels.max() else 0):
            candidate = self._reprune_tree(best)
            gain = candidate.score - best.score
            best = candidate if gain > 0 else best
            tolerance = CONFIG.tolerance if best.cost <= CONFIG.max_full_cost else CONFIG.coarse_tolerance
            if gain <= tolerance * -best.score:
                break
        return best

    def _cluster_leaves(
        self, leaves: Leaves, initial: NodeAssignments | None, shape_score: float, concentration: float
    ) -> LeafPartition:
        """`shape_score` is the log prior of the tree plus the score of the truncated contexts."""
        base, symbol_count = self.counts.base, self.counts.symbol_count
        table, score = self.counts.build_leaf_table(leaves), ClassScore.from_dirichlet(base, concentration)
        labels, pooled = _assign_leaves(table, score, initial)
        labels = merge_classes(score, pooled, sizes=np.bincount(labels), log_alpha=CONFIG.log_alpha)[labels]
        pooled = pooled[pooled[:, -1] > 0]
        sizes, classes = np.bincount(labels), CountRows.from_pooled(pooled)

        def score_classes(concentration: float) -> float:
            return float(ClassScore.from_dirichlet(base, concentration).score_rows(classes).sum())

        concentration = optimize_concentration(score_classes, symbol_count, concentration)
        total = shape_score + score_classes(concentration) + _compute_partition_log_prior(sizes)
        return LeafPartition(total, leaves, labels, concentration, pooled, len(table.codes) * len(sizes))

    def _reprune_tree(self, partition: LeafPartition) -> LeafPartition:
        """Prune with each node scored by its best class of `partition`, then cluster the new leaves."""
        counts = self.counts
        candidates = CandidateTree.grow(
            counts, self.order, lambda depth, nodes: self._can_grow(partition.leaves, depth, nodes)
        )
        assigner, by_depth = _NodeAssigner(counts, partition), list[NodeAssignments]()
        leaf_labels = np.split(partition.labels, np.cumsum([len(nodes) for nodes in partition.leaves]))
        for depth, (nodes, parents) in enumerate(zip(candidates.nodes, candidates.parents, strict=True)):
            table, is_truncated = counts[depth].table, candidates.is_truncated[depth]
            if depth and table.count_entries(nodes).sum() * len(partition.pooled) > CONFIG.max_full_cost:
                current = np.full(table.row_count, -1)
                if depth < len(partition.leaves):
                    current[partition.leaves[depth]] = leaf_labels[depth]
                assigned = assigner.assign_lazily(table, nodes, current[nodes], parents, by_depth[-1].labels[parents])
            else:
                assigned = assigner.assign_nodes(table, nodes)
            assigned.scores[is_truncated] = assigner.score.score_rows(table, nodes[is_truncated])
            by_depth.append(assigned)
        total, leaves = candidates.prune([level.scores for level in by_depth], self.order, self.costs)
        labels, scores, rankings = zip(
            *(by_depth[i].take_rows(np.searchsorted(candidates.nodes[i], nodes)) for i, nodes in enumerate(leaves)),
            strict=True,
        )
        initial = NodeAssignments(np.concatenate(labels), np.concatenate(scores), TopClasses.concatenate(rankings))
        shape_score = total - initial.scores.sum()
        if len(leaves) == 1:
            root = PrunedTree(shape_score + counts.memoryless_score, leaves)
            return self.initialize_from_tree(root, partition.concentration)
        return self._cluster_leaves(leaves, initial, shape_score, partition.concentration)

    def _can_grow(self, leaves: Leaves, depth: int, nodes: Int64Array) -> NDArray[np.bool_]:
        """Return whether each node's children are at most `max_growth_depth` levels below one of `leaves`."""
        level, ancestor_depth = self.counts[depth], depth - CONFIG.max_growth_depth
        if not 0 <= ancestor_depth < len(leaves):
            return np.ones(len(nodes), np.bool_)
        ancestors = level.suffixes[nodes] >> level.packed.bits * CONFIG.max_growth_depth
        return ~np.isin(ancestors, self.counts[ancestor_depth].suffixes[leaves[ancestor_depth]])


class _NodeAssigner:
    """Assigns tree nodes to the fixed classes of a partition."""

    def __init__(self, counts: SuffixCounts, partition: LeafPartition) -> None:
        self.score = ClassScore.from_dirichlet(counts.base, partition.concentration)
        sizes = np.bincount(partition.labels)
        self._k = TOP_K if partition.cost > class_scores.CONFIG.max_exhaustive_cost else 1
        self._log_table = self.score.compute_log_table(partition.pooled, sizes)
        self._log_proportions = np.log(sizes / sizes.sum())

    def assign_nodes(self, table: CountRows, nodes: Int64Array) -> NodeAssignments:
        ranking = TopClasses.create_empty(len(nodes), self._k).add_classes(table, nodes, self._log_table)
        labels = ranking.labels[:, 0].copy()
        return NodeAssignments(labels, self._score_nodes(table, nodes, labels), ranking)

    def assign_lazily(
        self, table: CountRows, nodes: Int64Array, current: Int64Array, parents: Int64Array, parent_labels: Int64Array
    ) -> NodeAssignments:
        """Start each node in its `current` class, or its parent's where that is -1, and rank only the promising ones.

        Frequent nodes and the most frequent child of each parent are ranked first. Their siblings are ranked only if
        one of them scores higher in a class of its own choice than in its parent's class with no label cost.
        """
        labels = np.where(current < 0, parent_labels, current)
        initial_scores = self._score_nodes(table, nodes, labels)
        ranking = TopClasses.create_empty(len(nodes), self._k)._replace(ranked_count=len(self._log_table))
        result = NodeAssignments(labels, initial_scores.copy(), ranking)

        def reassign_nodes(indices: Int64Array) -> None:
            best = self.assign_nodes(table, nodes[indices])
            labels[indices] = np.where(best.scores > initial_scores[indices], best.labels, labels[indices])
            result.scores[indices] = np.maximum(best.scores, initial_scores[indices])
            ranking.labels[indices], ranking.scores[indices], _ = best.ranking

        totals, node_count = table.sum_rows()[nodes], len(nodes)
        is_frequent, offsets = totals >= CONFIG.min_ranked_count, find_run_offsets(parents)[:-1]
        is_frequent[np.maximum.reduceat(totals * node_count + np.arange(node_count), offsets) % node_count] = True
        reassign_nodes(np.flatnonzero(is_frequent))
        split_parents = parents[(current >= 0) | (result.scores > initial_scores - self._log_proportions[labels])]
        reassign_nodes(np.flatnonzero(np.isin(parents, split_parents) & ~is_frequent))
        return result

    def _score_nodes(self, table: CountRows, nodes: Int64Array, labels: Int64Array) -> Float64Array:
        log_likelihoods = compute_log_likelihoods(table, nodes, labels, self._log_table)
        return np.asarray(log_likelihoods + self._log_proportions[labels])


def _assign_leaves(
    table: CountRows, score: ClassScore, initial: NodeAssignments | None
) -> tuple[Int64Array, Int64Array]:
    """Assign the rows of `table` to classes greedily, most frequent first. Return the labels and the pooled counts."""
    capacity = max(min(table.row_count, CONFIG.max_pooled_cells // score.symbol_count), 2)
    if initial is None:
        labels, pooled = np.full(table.row_count, -1), np.zeros((capacity, score.symbol_count + 1), np.int64)
    else:
        labels, class_count = initial.labels, initial.ranking.ranked_count
        pooled = table.sum_by_label(labels, score.symbol_count, max(min(capacity, 3 * class_count + 8), class_count))
    ranking = initial.ranking if initial and initial.ranking.labels.shape[1] > 1 else None
    score.assign_rows(table, np.argsort(-table.sum_rows(), kind="stable"), labels, pooled, CONFIG.log_alpha, ranking)
    used_labels, labels = np.unique(labels, return_inverse=True)
    return labels, pooled[used_labels]


def _compute_partition_log_prior(sizes: Int64Array) -> float:
    """Return the Chinese restaurant process log probability of classes with `sizes` leaves."""
    alpha = float(np.exp(CONFIG.log_alpha))
    numerator = sum(map(lgamma, sizes.tolist())) + len(sizes) * CONFIG.log_alpha
    return numerator + lgamma(alpha) - lgamma(sizes.sum() + alpha)
