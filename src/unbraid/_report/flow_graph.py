"""A chain as a state graph that shows its main paths first."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from unbraid._chain import Chain
from unbraid._events import Symbol
from unbraid._report.formatting import (
    MUTED_COLOR,
    abbreviate_templates,
    format_label,
    tint_color,
    truncate_labels,
    wrap_label,
)
from unbraid._report.graphs import Edge, Graph, Node
from unbraid._report.page import Card
from unbraid._stats import END, START, NgramCounts, count_ngrams
from unbraid._text import format_count, format_percent

MAIN_SYMBOL_COUNT, DETAIL_SYMBOL_COUNT = 12, 36
"""The maximum symbols in the main graph, and in the collapsed one."""

LINE_LENGTH, NARROW_LINE_LENGTH = 26, 18
"""The maximum characters in a line of a node, which has about three lines."""

MAX_WIDTH, MAX_PHONE_WIDTH = 1100, 420

MIN_EDGE_PROBABILITY = 0.1
"""A less probable transition is drawn only if it is the main edge into or out of a symbol."""


@dataclass(frozen=True, eq=False)
class FlowGraph:
    """Transition counts. A source may be START, and a target may be END."""

    symbols: Sequence[Symbol]
    sources: NDArray[np.int32]
    targets: NDArray[np.int32]
    counts: NDArray[np.float64]
    """In descending order."""
    symbol_counts: NDArray[np.float64]
    """The events of each symbol."""
    is_counted: bool
    """Whether `counts` are of real events. Otherwise only their ratios are meaningful."""
    typical_gaps: Mapping[tuple[int, int], str] = field(default_factory=dict)
    """The formatted typical gap of each transition."""
    probabilities: NDArray[np.float64] | None = None
    """Of each transition, if they are not the ratios of `counts`."""

    @classmethod
    def from_chain(cls, chain: Chain) -> FlowGraph:
        if chain.ngram_counts is not None:
            ngram_counts = chain.ngram_counts.reduce_order(min(chain.ngram_counts.order, 1))
            return cls.from_counts(ngram_counts, chain.symbols, ends=chain.start_probabilities is not None)
        if chain.order > 1:
            return cls.from_counts(count_ngrams(chain.sample(50_000)), chain.symbols, ends=False, is_counted=False)
        marginal = np.maximum(chain.marginal, 1e-9)  # A transient symbol still has its transitions.
        counts = marginal[:, None] * chain.matrix
        pairs = NgramCounts(np.argwhere(counts > 0).astype(np.int32), counts[counts > 0])
        return replace(
            cls.from_counts(pairs, chain.symbols, ends=False, is_counted=False), symbol_counts=chain.marginal
        )

    @classmethod
    def from_counts(
        cls, pairs: NgramCounts, symbols: Sequence[Symbol], *, ends: bool, is_counted: bool = True
    ) -> FlowGraph:
        transitions = pairs.ngrams[:, [0, -1]]
        is_symbol = transitions >= 0
        is_drawable = (is_symbol | (ends & (transitions == [START, END]))).all(axis=1) & is_symbol.any(axis=1)
        kept = np.flatnonzero(is_drawable & (pairs.counts > 0) & (pairs.order > 0))
        kept = kept[np.argsort(-pairs.counts[kept], kind="stable")]
        counts, symbol_counts = pairs.counts[kept].astype(float), pairs.count_symbols(len(symbols)).astype(float)
        return cls(symbols, transitions[kept, 0], transitions[kept, 1], counts, symbol_counts, is_counted)

    def build_card(self, name: str, title: str, color: str, caption_prefix: str = "") -> Card:
        main, transitions = self._select_main_graph(MAIN_SYMBOL_COUNT)
        caption = format_count(len(self.symbols), "symbol")
        if len(main) < len(self.symbols):
            caption = f"the main {len(main)} of {caption}"
        if self.counts[transitions].sum() < 0.999 * self.counts.sum():
            fraction = format_percent(self.counts[transitions].sum() / self.counts.sum())
            caption += f"; the arrows shown carry {fraction} of the steps"
        caption = f"{caption_prefix}, {caption}." if caption_prefix else f"{caption[0].upper()}{caption[1:]}."
        narrow = graph = self.build_graph(name, color)
        if graph.width > MAX_WIDTH:
            narrow = graph = self.build_graph(name, color, line_length=NARROW_LINE_LENGTH)
        for max_symbols in MAIN_SYMBOL_COUNT, 9, 7, 5, 3:
            if narrow.width > MAX_PHONE_WIDTH:
                narrow = self.build_graph(name, color, max_symbols, NARROW_LINE_LENGTH, is_compact=True)
        has_detail = len(self.symbols) > MAIN_SYMBOL_COUNT
        detail = self.build_graph(f"{name} in detail", color, DETAIL_SYMBOL_COUNT) if has_detail else None
        return Card(title, caption, graph, color, detail, None if narrow is graph else narrow)

    def build_graph(
        self,
        name: str,
        color: str,
        max_symbols: int = MAIN_SYMBOL_COUNT,
        line_length: int = LINE_LENGTH,
        *,
        is_compact: bool = False,
    ) -> Graph:
        codes, transitions = self._select_main_graph(max_symbols, is_compact=is_compact)
        names = {code: format_label(self.symbols[code]) for code in codes} | {START: "the start", END: "the end"}
        nodes = {}
        if START in self.sources[transitions]:
            nodes[START] = Node(["start"], "Where a sequence starts", "#ffffff", MUTED_COLOR)
        fractions = self.symbol_counts / max(self.symbol_counts.sum(), 1e-300)
        labels = truncate_labels(abbreviate_templates([self.symbols[code] for code in codes]), 3 * line_length - 6)
        for code, label in zip(codes, labels, strict=True):
            size = f"{format_count(round(self.symbol_counts[code]), 'event')}, " * self.is_counted
            tooltip = f"{names[code]}\n{size}{format_percent(fractions[code])}"
            fill = tint_color(color, 0.08 + 0.24 * fractions[code] / max(fractions.max(), 1e-300))
            nodes[code] = Node(wrap_label(label, line_length), tooltip, fill, color)
        if END in self.targets[transitions]:
            nodes[END] = Node(["end"], "Where a sequence ends", "#ffffff", MUTED_COLOR)
        node_codes, probabilities, edges = list(nodes), self._compute_probabilities(), []
        for transition in transitions:
            source, target = int(self.sources[transition]), int(self.targets[transition])
            count, probability = self.counts[transition], probabilities[transition]
            times = f"{format_count(round(count), 'time')}, " * self.is_counted
            tooltip = f"After {names[source]}\ncomes {names[target]}\n{times}{format_percent(probability)} of the time"
            if gap := self.typical_gaps.get((source, target)):
                tooltip += f", typically after {gap}"
            label = "<1%" if probability < 0.005 else f"{probability:.0%}"
            edges.append(
                Edge(node_codes.index(source), node_codes.index(target), label, tooltip, count / self.counts[0])
            )
        return Graph(name, list(nodes.values()), edges)

    def _compute_probabilities(self) -> NDArray[np.float64]:
        if self.probabilities is not None:
            return self.probabilities
        return np.asarray(self.counts / np.bincount(self.sources - END, self.counts)[self.sources - END])

    def _select_main_graph(self, max_symbols: int, *, is_compact: bool = False) -> tuple[list[int], list[int]]:
        """Return up to `max_symbols` symbols of the commonest transitions, and the transitions to draw."""
        ends = np.column_stack([self.sources, self.targets]).ravel()
        ranked = np.concatenate([ends[ends >= 0], np.argsort(-self.symbol_counts, kind="stable")])
        codes = ranked[np.sort(np.unique(ranked, return_index=True)[1])][:max_symbols]
        shown = np.append(codes, [START, END])
        candidates = np.flatnonzero(np.isin(self.sources, shown) & np.isin(self.targets, shown))
        non_loops = candidates[self.sources[candidates] != self.targets[candidates]]
        # Each symbol keeps a path from the start and its main outgoing edge, so that the graph stays connected.
        required = {
            *self._find_spanning_tree(non_loops.tolist()),
            *non_loops[np.unique(self.sources[non_loops], return_index=True)[1]].tolist(),
        }
        probabilities = self._compute_probabilities()
        is_small = len(candidates) <= len(codes) + 6
        others = [
            int(transition)
            for transition in candidates
            if transition not in required and (is_small or probabilities[transition] >= MIN_EDGE_PROBABILITY)
        ]
        optional_count = 3 if is_compact else max(max(3 * max_symbols // 2, 18) - len(required), 3)
        return codes.tolist(), sorted([*required, *others[:optional_count]])

    def _find_spanning_tree(self, transitions: list[int]) -> Iterator[int]:
        """Yield a spanning tree of frequent transitions, by Prim's algorithm."""
        pairs = {index: (int(self.sources[index]), int(self.targets[index])) for index in transitions}
        reached = {START}
        while pairs := {index: pair for index, pair in pairs.items() if pair[1] not in reached}:
            transition = next((index for index, (source, _) in pairs.items() if source in reached), next(iter(pairs)))
            reached.update(pairs[transition])
            yield transition
