"""Select a chain's order and classes from counts, repeat that selection, and retain the counts that it needs."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

import msgspec
import numpy as np

from unbraid._arrays import Float64Array, Int64Array
from unbraid._chain import search
from unbraid._chain.context_tree import Codes, ContextTree
from unbraid._chain.search import SearchResult, SuffixCounts
from unbraid._chain.validation import validate_counts
from unbraid._events import BREAK
from unbraid._progress import log_progress
from unbraid._stats import START, NgramCounts, PackedCounts
from unbraid._stats.counts import SHIFT, decode_ngrams, expand_ranges, get_digit_bits

Structure = Literal["partition", "tree", "full"]
Criterion = Literal["evidence", "bic"]


MAX_RETAINED_NGRAMS = 1 << 15
"""Counts deeper than the tree are retained for `update` up to this size: about a megabyte when saved."""


class Selection(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """The options and scores of the search that selected a chain's structure."""

    structure: Structure
    criterion: Criterion
    scores: dict[int, float]
    """The best log marginal likelihood or BIC at each order, in nats. Higher is better."""
    order_given: bool = False
    from_tree: bool = False
    exact: bool = False
    thinned_from: int | None = None
    """If set, counts above this order are retained only along the tree."""

    @property
    def merges_contexts(self) -> bool:
        """Whether the search is BIC merging from single contexts."""
        return (self.structure, self.criterion, self.from_tree) == ("partition", "bic", False)


class SelectedModel(NamedTuple):
    counts: NgramCounts
    tree: ContextTree | None
    """None for the full table."""
    order: int
    selection: Selection


def select_model(counts: NgramCounts | PackedCounts, symbol_count: int, depth: int, plan: Selection) -> SelectedModel:
    """Search orders up to `depth`, with the options of `plan`."""
    if isinstance(counts, NgramCounts) and counts.counts.dtype.kind == "f":
        return _select_from_weighted(counts, symbol_count, depth, plan)
    if isinstance(counts, NgramCounts):
        counts = PackedCounts.from_counts(validate_counts(counts, symbol_count), get_digit_bits(symbol_count))
    while counts.order > max(depth, 1):
        counts = counts.reduce_order()
    suffixes = _count_suffixes(counts, symbol_count, depth, plan)
    if not suffixes.event_count:  # No event has a context.
        order, scores = depth * plan.order_given, {}
        tree = None if plan.structure == "full" else ContextTree.create_full(symbol_count, 0)
    else:
        results = list(_search_orders(suffixes, min(depth, suffixes.depth), plan, _count_events(counts)))
        margin = search.CONFIG.min_log_bayes_factor * (plan.criterion == "evidence")
        best = max(results, key=lambda result: round(result.score - margin * (result.order > 0), 6))
        tree = None if best.leaves is None else suffixes.build_tree(best.leaves, best.labels)
        order = best.order if tree is None or plan.order_given else tree.depth
        scores = {result.order: float(result.score) for result in results}
    if tree is not None and tree.depth == 1:
        tree = tree.sort_classes()
    del suffixes  # Pruning the counts is the peak of memory.
    plan = msgspec.structs.replace(plan, scores=scores)
    while counts.order > max(order, 1) and len(counts.keys) > MAX_RETAINED_NGRAMS:
        counts = counts.reduce_order()
    is_small = len(counts.keys) <= MAX_RETAINED_NGRAMS or counts.order < 2
    if tree is None or plan.merges_contexts or plan.thinned_from or is_small:
        return SelectedModel(counts.to_counts(), tree, order, plan)
    pruned, min_depth = prune_counts(counts, tree)
    return SelectedModel(pruned, tree, order, msgspec.structs.replace(plan, thinned_from=min_depth))


def repeat_selection(
    selection: Selection, order: int, counts: NgramCounts, symbol_count: int, max_depth: int
) -> SelectedModel:
    """Repeat, on `counts`, the search that gave `selection` and `order`."""
    depth = max(selection.scores, default=order if selection.order_given else max_depth)
    return select_model(counts, symbol_count, min(depth, max_depth), selection)


def estimate_stability(
    model: SelectedModel, symbol_count: int, resample_count: int, rng: np.random.Generator
) -> Float64Array:
    """Return each class's mean Jaccard index with its best match in a Poisson bootstrap refit (Hennig, 2007)."""
    counts, tree, order, selection = model
    assert tree is not None
    counts = counts.reduce_order(max(order, 1))
    nodes = tree.match_contexts(counts.ngrams[:, :-1]) % tree.node_count
    in_class = tree.is_leaf[nodes] & (counts.ngrams[:, -1] >= 0)
    contexts, weights, labels = counts.ngrams[in_class, :-1], counts.counts[in_class], tree.labels[nodes[in_class]]
    jaccard = np.zeros((resample_count, tree.n_classes))
    for number, best in enumerate(jaccard, 1):
        log_progress(f"refitting resample {number} of {resample_count}")
        resample = NgramCounts(counts.ngrams, rng.poisson(counts.counts))
        refit = repeat_selection(selection, order, resample, symbol_count, order).tree
        assert refit is not None
        new_labels = refit.labels[refit.match_contexts(contexts) % refit.node_count]
        pairs, pair_indices = np.unique(labels.astype(np.int64) * refit.n_classes + new_labels, return_inverse=True)
        (old, new), intersections = np.divmod(pairs, refit.n_classes), np.bincount(pair_indices, weights)
        unions = np.bincount(labels, weights)[old] + np.bincount(new_labels, weights)[new] - intersections
        np.maximum.at(best, old, intersections / unions)
    return np.asarray(jaccard.mean(axis=0))


def prune_counts(packed: PackedCounts, tree: ContextTree, min_depth: int | None = None) -> tuple[NgramCounts, int]:
    """Truncate each context where it leaves `tree`, as a break would, but not below `min_depth` symbols.

    `min_depth` defaults to the highest order with at most `MAX_RETAINED_NGRAMS` n-grams, and is also returned.
    """
    bits, order = packed.bits, packed.order
    suffixes = np.zeros(tree.node_count, np.int64)
    inner = [np.empty(0, np.int64)] * (order + 1)
    for length, level in enumerate(tree.levels[1:], 1):
        suffixes[level] = suffixes[tree.parents[level]] << bits | tree.codes[level] + SHIFT
        inner[length] = suffixes[level][~tree.is_leaf[level]]
    ngrams, counts = [], []
    while True:
        keys = packed.keys
        is_last = packed.order == min_depth if min_depth else packed.order == 1 or len(keys) <= MAX_RETAINED_NGRAMS
        entries = np.arange(len(keys)) if is_last else _find_prefixed_keys(keys, inner[packed.order - 1], 2 * bits)
        entries = entries[~np.isin(keys[entries] >> bits, inner[packed.order])]
        ngrams.append(_pad_ngrams(decode_ngrams(keys[entries], packed.order, bits), order))
        counts.append(packed.counts[entries])
        if is_last:
            return NgramCounts.from_ngrams(np.concatenate(ngrams), np.concatenate(counts)), packed.order
        packed = packed.reduce_order()


def _select_from_weighted(counts: NgramCounts, symbol_count: int, depth: int, plan: Selection) -> SelectedModel:
    """The search takes integers, so it gets the counts with their running sum rounded. The model keeps exact ones."""
    by_suffix = np.lexsort(np.roll(counts.ngrams, 1, axis=1).T)
    rounded = np.empty(len(by_suffix), np.int64)
    rounded[by_suffix] = np.diff(np.rint(counts.counts[by_suffix].cumsum()), prepend=0)
    selected = select_model(NgramCounts(counts.ngrams, rounded), symbol_count, depth, plan)
    selection = msgspec.structs.replace(selected.selection, thinned_from=plan.thinned_from)
    return selected._replace(counts=counts.reduce_order(selected.counts.order), selection=selection)


def _count_suffixes(packed: PackedCounts, symbol_count: int, depth: int, plan: Selection) -> SuffixCounts:
    """BIC uses complete contexts only, up to the order at which half of the events still have one."""
    if plan.criterion == "evidence" or not depth or plan.thinned_from:
        return SuffixCounts.from_packed(packed, symbol_count, complete_only=False)
    suffixes = SuffixCounts.from_packed(packed, symbol_count, complete_only=True)
    while not plan.order_given and packed.order > 1 and 2 * suffixes.event_count < _count_events(packed):
        packed = packed.reduce_order()
        suffixes = SuffixCounts.from_packed(packed, symbol_count, complete_only=True)
    return suffixes


def _count_events(packed: PackedCounts) -> int:
    return int(packed.counts.sum(where=packed.keys & (1 << packed.bits) - SHIFT != 0))


def _search_orders(counts: SuffixCounts, depth: int, plan: Selection, event_count: int) -> Iterable[SearchResult]:
    orders = range(depth * plan.order_given, depth + 1)
    if plan.criterion == "evidence":
        return search.search_by_evidence(counts, orders, plan.structure)
    score = search.create_bic_score(counts.symbol_count, event_count)
    if plan.structure == "partition":
        return search.search_partitions_by_bic(counts, orders, score, from_tree=plan.from_tree, exact=plan.exact)
    if plan.structure == "tree":
        return search.search_trees_by_bic(counts, orders, score)
    return search.score_full_tables_by_bic(counts, orders, score)


def _find_prefixed_keys(keys: Int64Array, prefixes: Int64Array, shift: int) -> Int64Array:
    """Return the indices at which `keys >> shift` is one of the sorted `prefixes`."""
    minima = prefixes << shift
    offsets = np.searchsorted(keys, np.column_stack([minima - 1, minima | (1 << shift) - 1]).ravel(), side="right")
    return expand_ranges(offsets, np.arange(0, len(offsets), 2))[0]


def _pad_ngrams(ngrams: Codes, order: int) -> Codes:
    if not (missing_count := order + 1 - ngrams.shape[1]):
        return ngrams
    padding = np.where(ngrams[:, :1] == START, START, BREAK).astype(np.int32)
    return np.hstack([padding.repeat(missing_count, axis=1), ngrams])
