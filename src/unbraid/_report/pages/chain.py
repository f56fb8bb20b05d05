"""The page of a chain."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import polars as pl

from unbraid._arrays import Float64Array
from unbraid._chain import Chain
from unbraid._chain.summary import ChainSummary
from unbraid._report.charts import (
    MIN_SHOWN_PROBABILITY,
    Chart,
    build_axis,
    build_chart_spec,
    build_heat_map,
    build_layer,
    build_row_label_layer,
    build_surprisal_chart,
)
from unbraid._report.context_plots import (
    MAX_DRAWN_LEAVES,
    ColorMap,
    ContextLabeler,
    build_context_tree_graph,
    build_dendrogram_chart,
    can_cluster_all_leaves,
    count_leaf_transitions,
)
from unbraid._report.flow_graph import FlowGraph
from unbraid._report.formatting import (
    ALERT_COLOR,
    PALETTE,
    format_label,
    get_color,
    truncate_label,
    truncate_labels,
)
from unbraid._report.page import Card, Report, Section, Table
from unbraid._report.plot_data import PlotData
from unbraid._stats import END
from unbraid._text import format_count, format_percent
from unbraid.errors import InputError

MAX_CARDS = 12
MAX_HEAT_MAP_SIZE = 24
MAX_CARD_SYMBOLS = MAX_PATTERNS = 6
MAX_LISTED_CLASSES = 2000


def build_page(chain: Chain, data: PlotData | None) -> Report:
    summary, labeler = ChainSummary(chain), ContextLabeler(chain)
    ranked = np.argsort(-chain.class_marginal, kind="stable")[:MAX_LISTED_CLASSES].tolist()
    ranked = [label for label in ranked if chain.ngram_counts is None or chain.class_marginal[label]]
    ranks = {label: rank for rank, label in enumerate(ranked)}

    def get_class_color(label: int) -> str:
        return get_color(ranks.get(label, -1))

    sections = [
        *_build_heat_map_sections(chain, labeler),
        *_build_structure_sections(chain, labeler, get_class_color),
        _build_class_section(chain, ranked, labeler, get_class_color),
        _build_order_section(chain, summary.description),
    ]
    if chain.order:
        sections.append(_build_flow_section(chain))
    if data is not None and not data.is_preview:
        sections.append(_build_surprisal_section(chain, data))
    return Report(data.format_title("Chain") if data else "Chain", summary.headline, sections)


def _build_heat_map_sections(chain: Chain, labeler: ContextLabeler) -> Iterator[Section]:
    """Draw the most frequent contexts and symbols, in alphabet order. Above order 1 a row is a leaf of the tree."""
    if not chain.order:
        return
    tree, symbols, predictor = chain.tree, chain.symbols, chain.predictor
    codes = np.sort(np.argsort(-chain.marginal, kind="stable")[:MAX_HEAT_MAP_SIZE]).tolist()
    if chain.order == 1:
        terminal_symbols = set(chain.terminal_symbols)
        sources = [code for code in codes if symbols[code] not in terminal_symbols]
        contexts, rows = [(code,) for code in sources], predictor.find_context_rows(np.array(sources, "i4")[:, None])
    else:
        leaves = np.flatnonzero(tree.is_leaf)
        leaves = leaves[np.argsort(-count_leaf_transitions(chain)[leaves], kind="stable")[:MAX_HEAT_MAP_SIZE]]
        leaves = leaves[np.argsort(tree.labels[leaves], kind="stable")]
        contexts, rows = [*tree.get_suffixes(leaves)], predictor.row_by_match[leaves]
    if not contexts:
        return
    matrix = np.array([predictor.get_row_probabilities(row, row + 1)[0, codes] for row in rows.tolist()])
    row_names, column_names = list(map(labeler.format_context, contexts)), list(map(labeler.format_symbol, codes))
    text = "The probability of the next symbol (column) after each context (row)."
    is_partial = len(codes) < len(symbols) or int(tree.is_leaf.sum()) > MAX_HEAT_MAP_SIZE
    text += f" These are the {MAX_HEAT_MAP_SIZE} most frequent at most." * is_partial
    text += " Terminal symbols have no row." * (chain.order == 1 and bool(chain.terminal_symbols))
    chart = build_heat_map("heat map", matrix, row_names, column_names)
    is_listed = int(tree.is_leaf.sum()) * len(symbols) <= MAX_LISTED_CLASSES * MAX_HEAT_MAP_SIZE
    table = Table("transitions", _omit_terminal_rows(chain), 0) if is_listed else None
    yield Section("Transition probabilities", text, chart, table, labeler.build_legend_table())


def _omit_terminal_rows(chain: Chain) -> pl.DataFrame:
    frame = chain.to_frame().rename({"lower": "low", "upper": "high"})
    return frame.filter(~pl.col("from").cast(pl.String).is_in([str(symbol) for symbol in chain.terminal_symbols]))


def _build_flow_section(chain: Chain) -> Section:
    """At order 1 the arrows carry the model's probabilities, so that the page has one value per transition."""
    graph, text = FlowGraph.from_chain(chain), "An arrow gives the probability of the next symbol."
    if chain.order > 1:
        text = "An arrow gives the frequency of the next symbol, over all contexts that end in the same symbol."
    elif chain.ngram_counts is not None:
        rows = chain.predictor.find_context_rows(graph.sources[:, None])
        probabilities = chain.predictor.rows.get_probabilities(rows, graph.targets)
        if chain.end_probabilities is not None:
            probabilities = np.where(
                graph.targets == END, chain.end_probabilities[graph.sources.clip(0)], probabilities
            )
            text = "An arrow gives the probability of the end, or of the next symbol if the sequence continues."
        graph = replace(graph, probabilities=probabilities)
    return Section("The main paths", text, [graph.build_card("steps", "Transitions", PALETTE[0])])


def _build_structure_sections(chain: Chain, labeler: ContextLabeler, colors: ColorMap) -> Iterator[Section]:
    if (leaf_count := int(chain.tree.is_leaf.sum())) < 2:
        return
    coverage = f" These are the {MAX_DRAWN_LEAVES} most frequent of {leaf_count:,} contexts."
    coverage *= leaf_count > MAX_DRAWN_LEAVES
    title = "Which contexts act alike"
    try:
        chart, has_level_cut = build_dendrogram_chart(chain, labeler, colors)
    except InputError as error:
        yield Section(title, f"There is no dendrogram: {error}.")
    else:
        cut = "the dashed line is the cut" if has_level_cut else "BIC alone would cut at the dashed line"
        text = f"Contexts that predict alike merge first. A dot marks where each class is cut off, and {cut}."
        text += f" The newest symbol is last, and * is any past.{coverage}"
        text += "" if can_cluster_all_leaves(chain) else " Only their own counts set the distances here."
        yield Section(title, text, chart)
    text = f"From the root, each edge goes one symbol further into the past, until the class is determined.{coverage}"
    yield Section("The context tree", text, build_context_tree_graph(chain, labeler, colors))


def _build_class_section(chain: Chain, ranked: list[int], labeler: ContextLabeler, colors: ColorMap) -> Section:
    fractions, patterns, symbols = chain.class_marginal, _format_patterns(chain, ranked, labeler), chain.symbols
    shown, cards, get_row = ranked[:MAX_CARDS], [], chain.predictor.get_row_probabilities
    estimates = np.array([[get_row(i, i + 1)[0], *chain.compute_class_intervals(i, i + 1)[:, 0]] for i in shown])
    for label, rows in zip(shown, estimates, strict=True):
        title = f"Class {label}: {format_percent(fractions[label])} of transitions"
        chart = _build_interval_chart(f"class {label}", rows, min(1.05 * estimates.max(), 1), labeler, colors(label))
        cards.append(Card(title, f"After {truncate_label(patterns[label], 130)}", chart, colors(label)))
    text = "The probability of the next symbol" + ", with its 95% interval" * (chain.ngram_counts is not None) + "."
    text += " Each class shows its most probable symbols." * (len(symbols) > MAX_CARD_SYMBOLS)
    text += f" These are the {MAX_CARDS} largest of {chain.n_classes:,} classes." * (chain.n_classes > MAX_CARDS)
    classes = {"class": ranked, "share": fractions[ranked], "contexts": list(patterns.values())}
    cells = {"class": np.repeat(shown, len(symbols)), "symbol": symbols * len(shown)}
    cells |= {name: estimates[:, index].ravel() for index, name in enumerate(("probability", "low", "high"))}
    tables = Table.from_columns("classes", classes, 0), Table.from_columns("probabilities", cells, 0)
    return Section("What each class predicts", text, cards, *tables)


def _format_patterns(chain: Chain, labels: list[int], labeler: ContextLabeler) -> dict[int, str]:
    """Format the most frequent suffixes of each class."""
    tree, totals = chain.tree, count_leaf_transitions(chain)
    for level in reversed(tree.levels[1:]):
        np.add.at(totals, tree.parents[level], totals[level])
    nodes = tree.find_minimal_cover()
    nodes = nodes[np.lexsort((-totals[nodes], tree.labels[nodes]))]
    offsets, texts = np.searchsorted(tree.labels[nodes], np.arange(chain.n_classes + 1)), {}
    for label in labels:
        members = nodes[offsets[label] : offsets[label + 1]]
        texts[label] = ", ".join(map(labeler.format_context, tree.get_suffixes(members[:MAX_PATTERNS])))
        texts[label] += f" and {len(members) - MAX_PATTERNS:,} more" * (len(members) > MAX_PATTERNS)
    return texts


def _build_interval_chart(name: str, rows: Float64Array, x_max: float, labeler: ContextLabeler, color: str) -> Chart:
    """`rows` are the probabilities, their lower bounds and their upper bounds."""
    codes = list(range(rows.shape[1]))
    if len(codes) > MAX_CARD_SYMBOLS:
        codes = np.argsort(-rows[0], kind="stable")[:MAX_CARD_SYMBOLS].tolist()
        codes = [code for code in codes if rows[0, code] >= min(MIN_SHOWN_PROBABILITY, rows[0].max() / 2)]
    texts = [labeler.format_symbol(code) for code in codes]
    is_label_above = max(map(len, texts)) > 16  # A long label needs the full width.
    row_height, bars, points, labels = 32 if is_label_above else 20, [], [], []
    for index, (code, text, label) in enumerate(zip(codes, texts, truncate_labels(texts, 48), strict=True)):
        (probability, lower, upper), y = rows[:, code].tolist(), row_height * (index + 1) - 10
        tooltip = f"{format_label(text)}\n{format_percent(probability)}"
        tooltip += f", from {format_percent(lower)} to {format_percent(upper)}" * (lower < upper)
        bars.append({"x": lower, "x2": upper, "y": y, "tooltip": tooltip})
        points.append({"x": probability, "y": y, "tooltip": tooltip})
        labels.append({"y": y - 12 * is_label_above, "text": label, "tooltip": tooltip})
    x = build_axis("x", None, 0, float(x_max), format="%", tickCount=4)
    layers = [
        build_layer({"type": "rule", "color": color, "strokeWidth": 10, "opacity": 0.3}, bars, x=x),
        build_layer({"type": "circle", "color": color, "size": 36, "opacity": 1}, points, x=x),
        build_layer({"type": "text", "align": "left"}, labels, x={"value": 0})
        if is_label_above
        else build_row_label_layer(labels),
    ]
    return Chart(name, lambda _: build_chart_spec(row_height * len(codes), *layers), is_small=True)


def _build_order_section(chain: Chain, description: str) -> Section:
    scores = dict(sorted(chain.order_scores.items()))
    if len(scores) < 2 or chain.selection is None:
        return Section("The fit", description)
    best, name = max(scores.values()), "BIC" if chain.selection.criterion == "bic" else "log evidence"
    line = [{"x": order, "y": score - best} for order, score in scores.items()]
    points = [
        {**point, "tooltip": f"Order {order}\n{name} {score:,.1f}, {best - score:,.1f} under the best"}
        for point, (order, score) in zip(line, scores.items(), strict=True)
    ]
    span, selected = max(best - min(scores.values()), 1), [point for point in points if point["x"] == chain.order]
    ticks = [0, *(-(10**power) for power in range(1, 12) if 10**power <= span)]
    x = build_axis("x", "order", min(scores) - 0.3, max(scores) + 0.3, values=list(scores), format="d", grid=False)
    y = build_axis("y", "nats under the best", -1.3 * span, 0.5, "symlog", values=ticks, format=",d")
    spec = build_chart_spec(
        170,
        build_layer({"type": "line", "color": PALETTE[0]}, line, x=x, y=y),
        build_layer({"type": "circle", "color": PALETTE[0], "size": 50, "opacity": 1}, points, x=x, y=y),
        build_layer({"type": "point", "color": ALERT_COLOR, "size": 220, "opacity": 1}, selected, x=x, y=y),
    )
    text = f"{description} The chart gives the {name} of the best model at each order, with a ring on this chain's."
    table = Table.from_columns("orders", {"order": list(scores), "score": list(scores.values())}, 0)
    return Section("The fit", text, Chart("orders", lambda _: spec, is_small=True), table)


def _build_surprisal_section(chain: Chain, data: PlotData) -> Section:
    events = data.events
    bits = events.to_stream_order(chain.surprise(events))
    chart = build_surprisal_chart(
        np.arange(1.0, len(bits) + 1),
        bits,
        lambda index: f"{data.format_tooltip(index)}\n{bits[index]:.3g} bits",
        title="event",
        has_timestamps=False,
    )
    mean = bits.sum() / max(int((events.codes >= 0).sum()), 1)
    text = f"The mean over {format_count(len(events), 'event')} is {mean:.3g} bits."
    return Section("Surprise along the data", f"{text} A dot is the most surprising event of its bin.", chart)
