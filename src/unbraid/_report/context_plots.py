"""The dendrogram and the context tree, which show how the contexts of a chain form its classes."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from unbraid._chain import Chain
from unbraid._chain.context_tree import ContextNotation
from unbraid._report.charts import Chart, Row, Spec, build_axis, build_chart_spec, build_layer, build_row_label_layer
from unbraid._report.formatting import (
    MUTED_COLOR,
    TEXT_COLOR,
    format_label,
    format_path,
    tint_color,
    truncate_label,
    truncate_labels,
)
from unbraid._report.graphs import Edge, Graph, Node
from unbraid._report.page import Table
from unbraid._text import format_count

MAX_CONTEXT_LENGTH = 40
"""If a context could exceed this many characters, symbols are labeled by frequency rank: #1, #2 and so on."""


class ContextLabeler:
    def __init__(self, chain: Chain) -> None:
        self._symbols, self._order = chain.symbols, chain.order
        self.uses_numbers = chain.order * max(len(str(symbol)) for symbol in self._symbols) > MAX_CONTEXT_LENGTH
        sizes = np.zeros(len(self._symbols)) if chain.ngram_counts is None else chain.marginal
        self._ranked = np.argsort(-sizes, kind="stable")
        self._numbers = [f"#{rank + 1}" for rank in np.argsort(self._ranked)]
        self._notation = ContextNotation(self._numbers if self.uses_numbers else self._symbols)

    def format_symbol(self, code: int) -> str:
        return f"{self._numbers[code]} " * self.uses_numbers + str(self._symbols[code])

    def format_context(self, suffix: Sequence[int]) -> str:
        return self._notation.format_suffix(suffix, self._order)

    def describe_context(self, suffix: Sequence[int]) -> str:
        return f"After {format_path((self._symbols[code] for code in suffix), 120)}" if suffix else "Any context"

    def build_legend_table(self) -> Table | None:
        columns = {"name": [self._numbers[c] for c in self._ranked], "symbol": [self._symbols[c] for c in self._ranked]}
        return Table.from_columns("symbols", columns, 8) if self.uses_numbers else None


MAX_DRAWN_LEAVES = 32
LEAF_ROW_HEIGHT = 17

MAX_LINKAGE_COST = 2_000_000
"""Clustering costs leaves squared times symbols. This limit takes a few tenths of a second."""

ColorMap = Callable[[int], str]


def count_leaf_transitions(chain: Chain) -> NDArray[np.float64]:
    """Return the transition count of each leaf node. The leaves of a chain without data are ranked by class."""
    if chain.fitted_parameters is None:
        return chain.tree.is_leaf / (1.0 + chain.tree.labels)
    counts = chain.fitted_parameters.leaf_counts
    return np.asarray(np.bincount(counts.rows, counts.counts, len(chain.tree.parents)), np.float64)


def _select_frequent_leaves(sizes: NDArray[np.float64], labels: NDArray[np.int32]) -> NDArray[np.intp]:
    """Select the most frequent leaves, starting with one from each large class."""
    order = np.argsort(-sizes, kind="stable")
    class_leaders = order[np.sort(np.unique(labels[order], return_index=True)[1])][: MAX_DRAWN_LEAVES // 2]
    return np.sort(np.concatenate([class_leaders, order[~np.isin(order, class_leaders)]])[:MAX_DRAWN_LEAVES])


def build_context_tree_graph(chain: Chain, labeler: ContextLabeler, get_class_color: ColorMap) -> Graph:
    tree, sizes = chain.tree, count_leaf_transitions(chain)
    leaves = np.flatnonzero(tree.is_leaf)
    shown = level = leaves[_select_frequent_leaves(sizes[leaves], tree.labels[leaves])]
    for _ in range(tree.depth):
        level = np.maximum(tree.parents[level], 0)
        shown = np.union1d(shown, level)
    node_index = {node: index for index, node in enumerate(shown.tolist())}
    nodes, max_length = [], max(100 // len(tree.get_suffixes(shown[-1:])[0]) - 6, 5)
    for node, suffix in zip(node_index, tree.get_suffixes(shown), strict=True):
        label = int(tree.labels[node])
        text = truncate_label(labeler.format_symbol(suffix[0]), max_length) if suffix else "*"
        tooltip = labeler.describe_context(suffix)
        if not tree.is_leaf[node]:
            nodes.append(Node([text], tooltip, "#ffffff", MUTED_COLOR))
            continue
        size = f", {format_count(round(sizes[node]), 'transition')}" * (chain.ngram_counts is not None)
        color = get_class_color(label)
        nodes.append(
            Node([f"{text}: class {label}"], f"{tooltip}\nclass {label}{size}", tint_color(color, 0.35), color)
        )
    edges = [Edge(node_index[int(tree.parents[node])], node_index[node]) for node in node_index if node]
    return Graph("context tree", nodes, edges, is_tree=True)


def can_cluster_all_leaves(chain: Chain) -> bool:
    """Whether the dendrogram is computed on all leaves, and not only on those that are drawn."""
    leaf_count = int(chain.tree.is_leaf.sum())
    return leaf_count <= MAX_DRAWN_LEAVES or leaf_count**2 * len(chain.symbols) <= MAX_LINKAGE_COST


def build_dendrogram_chart(chain: Chain, labeler: ContextLabeler, get_class_color: ColorMap) -> tuple[Chart, bool]:
    """Return the dendrogram of the most frequent leaves, and whether a cut at one height gives the classes."""
    nodes = np.flatnonzero(chain.tree.is_leaf)
    shown = nodes[_select_frequent_leaves(count_leaf_transitions(chain)[nodes], chain.tree.labels[nodes])]
    nodes = nodes if can_cluster_all_leaves(chain) else shown
    merges, drawn_leaves = chain.build_dendrogram(nodes), np.searchsorted(nodes, shown).tolist()
    leaf_count, labels = len(nodes), merges.labels
    suffix_of = dict(zip(drawn_leaves, chain.tree.get_suffixes(shown), strict=True))
    # A cluster is the list of its drawn leaves. A cluster with none is omitted, with its merges.
    members: dict[int, list[int]] = {leaf: [leaf] for leaf in drawn_leaves}
    representative, joins = {leaf: leaf for leaf in drawn_leaves}, []
    for step, (first, second, distance, size) in enumerate(merges.linkage.tolist()):
        children = [representative[child] for child in (int(first), int(second)) if child in representative]
        if len(children) == 2:
            members[leaf_count + step] = members[children[0]] + members[children[1]]
            joins.append((leaf_count + step, children, distance, int(size)))
        if children:
            representative[leaf_count + step] = leaf_count + step if len(children) == 2 else children[0]
    order = members[representative[2 * leaf_count - 2]]
    position = {leaf: (0.0, (row + 0.5) * LEAF_ROW_HEIGHT + 14) for row, leaf in enumerate(order)}
    lines: list[Row] = []
    class_roots = {labels[leaf]: leaf for leaf in order}
    for cluster, children, distance, size in joins:
        is_within, label = cluster - leaf_count < merges.cut, labels[members[cluster][0]]
        (xa, ya), (xb, yb) = position[children[0]], position[children[1]]
        x = max(distance, xa, xb)  # A later merge can be closer than an earlier one, and branches must not cross.
        position[cluster] = x, (ya + yb) / 2
        if is_within:
            class_roots[label] = cluster
        tooltip = f"{size:,} contexts merge at distance {distance:.3g}\n"
        tooltip += f"within class {label}" if is_within else "This merge of classes was rejected"
        color, opacity = (get_class_color(label), 1) if is_within else (TEXT_COLOR, 0.25)
        for x1, x2, y1, y2 in (xa, x, ya, ya), (xb, x, yb, yb), (x, x, ya, yb):
            lines.append({"x": x1, "x2": x2, "y": y1, "y2": y2, "color": color, "opacity": opacity, "tooltip": tooltip})
    heights = merges.linkage[:, 2]
    last_kept, first_rejected = heights[: merges.cut].max(initial=0), heights[merges.cut :].min(initial=np.inf)
    has_single_cut = bool(last_kept < first_rejected < np.inf)
    cut = merges.threshold
    if has_single_cut and not last_kept < cut < first_rejected:
        cut = (last_kept + first_rejected) / 2
    max_distance = 1.1 * max(cut, *(x for x, _ in position.values()))
    height = LEAF_ROW_HEIGHT * len(order) + 14

    def build_spec(width: int) -> Spec:
        ticks = [0, *(10**power for power in range(12) if 10**power <= max_distance)]
        x = build_axis(
            "x", "distance d between classes", 0, max_distance, "symlog", values=ticks, format=",d", grid=False
        )
        texts = [labeler.format_context(suffix_of[leaf]) for leaf in order]
        names = [
            {
                "y": position[leaf][1],
                "text": text,
                "tooltip": f"{format_label(labeler.describe_context(suffix_of[leaf]))}\nclass {labels[leaf]}",
            }
            for leaf, text in zip(order, truncate_labels(texts, width // 15), strict=True)
        ]
        dots = [
            {"x": position[top][0], "y": position[top][1], "color": get_class_color(label), "tooltip": f"Class {label}"}
            for label, top in class_roots.items()
        ]
        line = [{"x": cut, "x2": cut, "y": 12, "y2": height}]
        return build_chart_spec(
            height,
            build_layer({"type": "rule", "strokeWidth": 1.8}, lines, x=x),
            build_layer({"type": "rule", "strokeDash": [4, 3], "color": TEXT_COLOR}, line, x=x),
            build_layer("text", [{"x": cut, "y": 4, "text": "cut" if has_single_cut else "BIC"}], x=x),
            build_layer({"type": "circle", "size": 70, "opacity": 1}, dots, x=x),
            build_row_label_layer(names),
        )

    return Chart("dendrogram", build_spec), has_single_cut
