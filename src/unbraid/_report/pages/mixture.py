"""The page of a mixture, and the figures of its sources, which other pages share."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from unbraid._chain import Chain
from unbraid._events import Events, Symbol
from unbraid._events.alphabet import build_code_map
from unbraid._report import charts
from unbraid._report.charts import Chart, Row, Spec, build_chart_spec, build_layer
from unbraid._report.flow_graph import FlowGraph
from unbraid._report.formatting import (
    OTHER_COLOR,
    PALETTE,
    format_label,
    format_path,
    get_color,
    tint_color,
    truncate_label,
    wrap_label,
)
from unbraid._report.graphs import Edge, Graph, Node
from unbraid._report.page import Card, Report, Section, Table
from unbraid._report.plot_data import SIMULATED_EVENT_COUNT, PlotData, compute_bin_edges, count_by_bin
from unbraid._text import format_count, format_duration, format_percent
from unbraid.mixtures import HIGH_CONFIDENCE, Mixture
from unbraid.mixtures.summary import ComparisonSummary, MixtureSummary

MAX_GRAPHS = 10
MAX_DEPENDENCY_EDGES = 30
PIXELS_PER_EVENT = 6
WINDOW_SIZE = 160
CANDIDATE_WINDOW_COUNT = 100
CONTEXT_SIZE = 200
"""The events on each side of the window that are decoded with it, for sources that share symbols."""


def build_page(mixture: Mixture, data: PlotData | None) -> Report:
    sources, summary, labels = RankedSources.from_mixture(mixture), MixtureSummary.from_model(mixture), None
    if data is None:
        codes, labels = mixture.sample_labelled_codes(SIMULATED_EVENT_COUNT, np.random.default_rng(0))
        data = PlotData.from_simulation(Events.from_codes(codes, mixture.symbols))
    tracks = _Tracks(sources, data)
    text = (
        "Above, a range of the events in their order. Below, the same events in a track for each source, where the "
        "height of a dot is its symbol: a repeating shape is a repeating order."
    )
    sections = [Section("The stream, pulled apart", text, tracks.build_stream_chart(labels))]
    if not (data.is_simulated or mixture.shared) and len(data.events) >= 3 * WINDOW_SIZE and len(mixture.sources) > 1:
        text = "Each track's fraction of the events, along the stream."
        sections.append(Section("Who writes when", text, tracks.build_proportion_chart()))
    sections += [*sources.build_dependency_sections(), *sources.build_graph_sections("The sources")]
    sections += [_build_switch_section(sources), _build_symbol_section(mixture)]
    coverage = data.describe_coverage(mixture.finding.n_events if mixture.finding else None)
    return Report(data.format_title("Sources"), summary.headline, sections, [coverage, *summary.list_warnings()])


def create_comparison_report(models: Sequence[Chain | Mixture], summary: ComparisonSummary) -> Report:
    sections = []
    if (comparison := summary.comparison) is not None and comparison.word is not None:
        columns = {
            "length": [gap.length for gap in comparison.gaps],
            "share": [gap.distance for gap in comparison.gaps],
            "most on": [format_path(gap.word) for gap in comparison.gaps],
            "first": [gap.probabilities[0] for gap in comparison.gaps],
            "second": [gap.probabilities[1] for gap in comparison.gaps],
        }
        text = "The total variation distance between the distributions of the words of each length."
        sections.append(Section("How far apart they are", text, Table.from_columns("gaps", columns)))
    for ordinal, model, name in zip(("first", "second"), models, summary.names, strict=True):
        mixture = model if isinstance(model, Mixture) else Mixture([model])
        cards = RankedSources.from_mixture(mixture).build_cards(f"{ordinal} source")
        title = f"The {ordinal}: {format_label(Path(name).name)}" if name else f"The {ordinal}"
        sections.append(Section(title, format_label(repr(model)), cards))
    return Report("Comparison", summary.headline, sections)


@dataclass(frozen=True, eq=False)
class RankedSources:
    mixture: Mixture
    names: dict[int, str]
    """The name of each source that is not memoryless, largest first. The first seven have a color each."""

    @classmethod
    def from_mixture(cls, mixture: Mixture) -> RankedSources:
        memoryless, sources, names = set(mixture.memoryless), mixture.sources, mixture.names
        ranked = np.argsort(-mixture.weights, kind="stable").tolist()
        return cls(mixture, {index: names[index] for index in ranked if sources[index].symbols[0] not in memoryless})

    def format_title(self, source: int, max_length: int = 60) -> str:
        """Name `source` in the words of the log, then by its number in `label` and -o."""
        name = self.names[source] if source in self.names else self.mixture.names[source]
        return f"{truncate_label(name, max_length)} (source {source})"

    def build_cards(self, graph_name: str, limit: int = MAX_GRAPHS) -> list[Card]:
        chains, weights = self.mixture.sources, self.mixture.weights
        return [
            FlowGraph.from_chain(chains[source]).build_card(
                f"{graph_name} {source}",
                self.format_title(source),
                get_color(rank),
                f"{format_percent(weights[source])} of events",
            )
            for rank, source in enumerate(list(self.names)[:limit])
        ]

    def build_graph_sections(self, title: str) -> list[Section]:
        """Return a section with a graph of each source, if there are any."""
        mixture = self.mixture
        text = "An arrow gives the probability of a source's next symbol, whatever other sources write in between."
        text += f" These are the {MAX_GRAPHS} largest of {len(self.names):,}." * (len(self.names) > MAX_GRAPHS)
        sizes = [len(source.symbols) for source in mixture.sources]
        columns = {"source": range(len(sizes)), "name": mixture.names, "share": mixture.weights, "symbols": sizes}
        frame = Table.from_columns("sources", columns).frame.sort("share", descending=True, maintain_order=True)
        return [Section(title, text, self.build_cards("source"), Table("sources", frame, 0))] if self.names else []

    def build_dependency_sections(self) -> list[Section]:
        """Return a section with the graph and the table of `Mixture.dependencies`, if there are any."""
        frame = self.mixture.dependencies
        if not (shown := frame.head(MAX_DEPENDENCY_EDGES).select("from", "to", "lag_seconds", "score").rows()):
            return []
        colors = dict(zip(self.names, PALETTE, strict=False))
        sources, nodes, edges = sorted({source for row in shown for source in row[:2]}), [], []
        for source in sources:
            color, lines = colors.get(source, OTHER_COLOR), wrap_label(self.format_title(source, 48), 24)
            tooltip = f"{self.format_title(source)}\n{format_percent(self.mixture.weights[source])} of events"
            nodes.append(Node(lines, tooltip, tint_color(color, 0.15), color))
        for source, target, seconds, score in shown:
            lag, strength = format_duration(seconds), min(score / max(shown[0][3], 1), 1)
            tooltip = f"{self.format_title(target)}\nfollows {self.format_title(source)} after about {lag}"
            edges.append(Edge(sources.index(source), sources.index(target), lag, tooltip, strength))
        text = "An arrow leads to a source that follows the other more closely than by chance, at that median lag."
        return [Section("Dependencies", text, Graph("dependencies", nodes, edges), Table("dependencies", frame, 0))]


class _Tracks:
    """The charts of an interleaved stream, with a track for each large source and one for each kind of remainder."""

    def __init__(self, sources: RankedSources, data: PlotData) -> None:
        self._sources, self._data, mixture = sources, data, sources.mixture
        self._largest = largest = list(sources.names)[: len(PALETTE)]
        self._names = [sources.format_title(source, 30) for source in largest]
        self._names += ["Smaller sources", "Memoryless symbols", "Unknown to the model"]
        self._colors = [*PALETTE[: len(largest)], "#666666", "#bbbbbb", "#000000"]
        # The last element of both arrays is for the index -1.
        self._track_by_source = np.append(np.full(len(mixture.sources), len(largest) + 1), len(largest) + 2)
        self._track_by_source[list(sources.names)] = np.minimum(np.arange(len(sources.names)), len(largest))
        main_sources = np.array([*(source for source, group in enumerate(mixture.groups) for _ in group), -1, -1])
        codes = build_code_map(data.events.symbols, [symbol for group in mixture.groups for symbol in group])
        self._track_by_code = self._track_by_source[main_sources[codes]]

    def build_stream_chart(self, labels: NDArray[np.int32] | None) -> Chart:
        """Plot one window of events. `labels` is the source of every event, if it is known."""
        data, start, first = self._data, self._select_window(), 0
        stop = min(start + WINDOW_SIZE, len(data.events))
        if labels is None:
            first = max(start - CONTEXT_SIZE, 0)
            labels = self._sources.mixture.label(data.slice_events(first, min(stop + CONTEXT_SIZE, len(data.events))))
        sources, codes = labels[start - first : stop - first], data.events.codes[start:stop]

        def build_spec(width: int) -> Spec:
            event_count = min(width // PIXELS_PER_EVENT, stop - start)
            x = charts.build_integer_axis("event", start + 0.5, start + event_count + 0.5, width)
            tracks = np.where(codes[:event_count] >= 0, self._track_by_source[sources[:event_count]], -1)
            ticks: list[Row] = []
            dots: list[Row] = []
            vertices: list[Row] = []
            headings, top = [{"y": 14, "text": "All events, in order"}], 62
            for track in np.unique(tracks[tracks >= 0]).tolist():
                indices, color = np.flatnonzero(tracks == track).tolist(), self._colors[track]
                levels = self._compute_levels(track, [data.events.symbols[code] for code in codes[indices]])
                height = min(9 * max(levels), 45)
                headings.append({"y": top + 14, "text": self._names[track]})
                for index, level in zip(indices, levels, strict=True):
                    writer = self._sources.format_title(sources[index]) if sources[index] >= 0 else self._names[track]
                    position, tooltip = start + index + 1, f"{data.format_tooltip(start + index)}\n{writer}"
                    point = {"x": position, "y": top + 24 + height * level / max(*levels, 1), "color": color}
                    dots.append({**point, "tooltip": tooltip})
                    ticks.append({**dots[-1], "x": position - 0.42, "x2": position + 0.42, "y": 20, "y2": 50})
                    if track < len(self._largest):
                        vertices.append({**point, "polyline": f"{track} {data.find_sequence(start + index)}"})
                top += height + 38
            line = {"type": "line", "strokeWidth": 1, "opacity": 0.55}
            return build_chart_spec(
                top,
                build_layer("rect", ticks, x=x),
                build_layer(line, vertices, x=x, detail={"field": "polyline"}),
                build_layer({"type": "circle", "size": 44, "opacity": 1}, dots, x=x),
                charts.build_heading_layer(headings),
            )

        return Chart("stream", build_spec)

    def build_proportion_chart(self) -> Chart:
        """Plot the fraction of each track along the stream."""
        events, rows = self._data.events, []
        edges = compute_bin_edges(len(events), min(len(events) // 40, 80))
        counts = (
            count_by_bin(events.codes, edges, len(events.symbols)) @ np.eye(len(self._names))[self._track_by_code[:-1]]
        )
        fractions = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
        for index, track in np.argwhere(fractions).tolist():
            (start, stop), fraction = edges[index : index + 2].tolist(), fractions[index, track]
            tooltip = f"{self._names[track]}: {format_percent(fraction)} of {stop - start:,} events"
            tooltip += f"\nfrom {self._data.format_location(start)}"
            top, color = fractions[index, : track + 1].sum(), self._names[track]
            rows.append({"x": start, "x2": stop, "y": top - fraction, "y2": top, "color": color, "tooltip": tooltip})
        present = np.flatnonzero(counts.any(axis=0))
        scale = {"domain": np.take(self._names, present).tolist(), "range": np.take(self._colors, present).tolist()}

        def build_spec(width: int) -> Spec:
            legend = {"title": None, "orient": "top", "columns": width // 300, "symbolType": "square", "aria": False}
            color = {"field": "color", "type": "nominal", "scale": scale, "legend": {**legend, "labelLimit": 280}}
            x = charts.build_integer_axis("event", 0, len(events), width)
            y = charts.build_axis("y", None, 0, 1, format="%", tickCount=2)
            mark = {"type": "rect", "stroke": "white", "strokeWidth": 0.4}
            return build_chart_spec(110, build_layer(mark, rows, x=x, y=y, color=color))

        return Chart("shares", build_spec)

    def _select_window(self) -> int:
        """Return the start of the most interleaved window. A log often begins with a single source."""
        codes = self._data.events.codes

        def score_interleaving(start: int) -> float:
            tracks = self._track_by_code[codes[start : start + WINDOW_SIZE]]
            # A narrow screen shows only the first third.
            counts = [np.bincount(part)[: len(self._largest)] for part in (tracks, tracks[: WINDOW_SIZE // 3])]
            return float(np.sqrt([*np.concatenate(counts), np.count_nonzero(np.diff(tracks))]).sum())

        starts = np.linspace(0, max(len(codes) - WINDOW_SIZE, 0), CANDIDATE_WINDOW_COUNT + 1, dtype=int)
        return int(max(starts, key=score_interleaving))

    def _compute_levels(self, track: int, symbols: list[Symbol]) -> list[int]:
        """Return the y rank of each of `symbols` along the typical path, so that a cycle appears as a sawtooth."""
        path = (
            self._sources.mixture.sources[self._largest[track]].typical_path(30) if track < len(self._largest) else []
        )
        present = dict.fromkeys(map(str, symbols))
        order = list(dict.fromkeys([*(text for text in map(str, path) if text in present), *present]))
        return [order.index(str(symbol)) for symbol in symbols]


def _build_switch_section(sources: RankedSources) -> Section:
    mixture, weights = sources.mixture, sources.mixture.weights
    if len(weights) == 1:
        return Section("The switch", "There is one source, so it writes every event.")
    shown = list(sources.names or np.argsort(-weights, kind="stable").tolist())[: len(PALETTE)]
    names = [*(sources.names.get(source) or mixture.names[source] for source in shown), "The rest"][: len(weights)]
    group_by_source = np.full(len(weights), len(shown))
    group_by_source[shown] = np.arange(len(shown))
    membership = np.eye(len(names))[group_by_source]
    if not mixture.markov:
        colors = [get_color(rank if sources.names and rank < len(shown) else -1) for rank in range(len(names))]
        text = "Who writes next does not depend on who wrote last: each source writes this fraction of the events."
        return Section("The switch", text, charts.build_bar_chart("switch", names, weights @ membership, colors))
    switch = membership.T * (weights + 1e-12) @ mixture.switch @ membership
    chart = charts.build_heat_map("switch", switch / switch.sum(axis=1, keepdims=True), names, names)
    text = "Who writes next depends on who wrote last. Each row gives the probabilities after one source."
    return Section("The switch", text, chart)


def _build_symbol_section(mixture: Mixture) -> Section:
    confidence, fractions = mixture.confidence, dict.fromkeys(mixture.symbols, 0.0)
    for source, weight in zip(mixture.sources, mixture.weights.tolist(), strict=True):
        for symbol, fraction in zip(source.symbols, source.marginal.tolist(), strict=True):
            fractions[symbol] += weight * fraction
    source_of = {symbol: index for index, group in enumerate(mixture.groups) for symbol in group}
    symbols = sorted(fractions, key=lambda symbol: -fractions[symbol])
    columns = {
        "symbol": symbols,
        "source": [source_of[symbol] for symbol in symbols],
        "share": [fractions[symbol] for symbol in symbols],
        "confidence": [confidence[symbol] for symbol in symbols],
    }
    all_symbols = Table.from_columns("symbols", columns, 0)
    uncertain = all_symbols.frame.filter(all_symbols.frame["confidence"] < HIGH_CONFIDENCE)
    text = f"Every symbol is assigned with a confidence of {HIGH_CONFIDENCE:.0%} or more."
    if uncertain.height:
        total = format_percent(float(uncertain["share"].sum()))
        size = f"{format_count(uncertain.height, 'symbol')}, with {total} of the events"
        cause = "A longer log may resolve them."
        if mixture.shared:
            cause = "Sources share symbols here, so confidence is the fraction of a symbol that its main source writes."
        text = f"Confidence is under {HIGH_CONFIDENCE:.0%} for {size}. {cause}"
    return Section("Symbols of low confidence", text, Table("low confidence", uncertain), all_symbols)
