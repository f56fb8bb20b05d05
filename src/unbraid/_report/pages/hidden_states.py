"""The pages of the models whose hidden state selects a chain: `Regimes` and `Clusters`."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from unbraid._clustering.model import Clusters
from unbraid._clustering.summary import ClustersSummary
from unbraid._events import Events
from unbraid._report import charts
from unbraid._report.charts import Chart, Row, Spec, build_chart_spec, build_layer
from unbraid._report.flow_graph import FlowGraph
from unbraid._report.formatting import MUTED_COLOR, PALETTE, format_label, format_path, get_color, truncate_label
from unbraid._report.page import Report, Section, Table
from unbraid._report.plot_data import SIMULATED_EVENT_COUNT, PlotData, compute_bin_edges, count_by_bin
from unbraid._segmentation.model import Regimes
from unbraid._segmentation.summary import RegimesSummary
from unbraid._text import format_count, format_percent
from unbraid.io.bed import list_sequence_names

MAX_GRAPHS = 10
MAX_TRACKS = 12
MAX_INTERVALS = 300
"""With more intervals, the chart shows each regime's fraction of equal bins, followed by a detail."""

DETAIL_INTERVAL_COUNT = 40
MAX_SEQUENCE_MARKERS = 30
TRACK_PITCH, TRACK_HEIGHT = 48, 24


def build_regimes_page(model: Regimes, data: PlotData | None) -> Report:
    summary, finding = RegimesSummary.from_model(model), model.finding
    titles = [_format_title("regime", state) for state in summary.regimes]
    regimes: NDArray[np.signedinteger[Any]]
    if data is None:
        codes, regimes = model.sample_labelled_codes(5 * SIMULATED_EVENT_COUNT, np.random.default_rng(0))
        data, table = PlotData.from_simulation(Events.from_codes(codes, model.symbols)), None
    else:
        path = model.decode_states(data.events)
        regimes = np.append(model.topology.regime, -1).astype(np.int16)[path]
        table = Table("intervals", model.build_intervals(path, data.events), 0)
    edges = np.union1d(np.flatnonzero(regimes[1:] != regimes[:-1]) + 1, data.events.offsets)
    interval_count = int((regimes[edges[:-1]] >= 0).sum())
    text = f"A track for each regime, with {format_count(interval_count, 'interval')} in all."
    if data.events.n_sequences > 1:
        text += f" The {data.events.n_sequences:,} sequences stand end to end."
    if len(edges) <= MAX_INTERVALS:
        sections = [Section("The track", text, _build_track_chart("track", model, titles, data, regimes, edges), table)]
    else:
        text += " They are too many to draw, so a bar's height is the regime's share of that bin."
        overview = _build_track_chart("track", model, titles, data, regimes, None)
        densest = int((edges[DETAIL_INTERVAL_COUNT:] - edges[:-DETAIL_INTERVAL_COUNT]).argmin())
        detail = _build_track_chart(
            "close-up", model, titles, data, regimes, edges[densest:][: DETAIL_INTERVAL_COUNT + 1]
        )
        sections = [
            Section("The track", text, overview, table),
            Section("A closer look", f"The {DETAIL_INTERVAL_COUNT} intervals that lie closest together.", detail),
        ]
    table = _tabulate_states("regimes", summary.regimes, "regime", "share", "mean_length")
    text = f"{summary.description} Shares and lengths, in events, are the model's own.".lstrip()
    sections.append(Section("What marks each regime", text, table))
    notes = [data.describe_coverage(sum(finding.events) if finding else None), *(finding.notes if finding else ())]
    return Report(data.format_title("Regimes"), summary.headline, sections, notes + summary.warnings)


def build_clusters_page(model: Clusters, data: PlotData | None) -> Report:
    summary, shown = ClustersSummary.from_model(model), range(min(model.n_clusters, MAX_GRAPHS))
    names, colors = [f"cluster {index}" for index in shown], [get_color(index) for index in shown]
    chart = charts.build_bar_chart("weights", names, model.weights[:MAX_GRAPHS], colors)
    table = _tabulate_states("clusters", summary.clusters, "cluster", "share", "sequences", "mean_length")
    cards = [
        FlowGraph.from_chain(chain).build_card(
            name, _format_title("cluster", state), color, f"{format_percent(state['share'])} of sequences"
        )
        for chain, state, name, color in zip(model.chains, summary.clusters, names, colors, strict=False)
    ]
    sections = [
        Section("The clusters", "Each cluster's share of the sequences, and what distinguishes it.", table, chart),
        Section("Their chains", "An arrow gives the probability of the next symbol within a cluster.", cards),
    ]
    if data is not None:
        labels, posterior = model.classify_sequences(data.events)
        columns = {"case": list_sequence_names(data.events), "cluster": labels, "probability": posterior.max(axis=1)}
        text = f"The most probable cluster of each sequence. {data.describe_coverage(None)}".strip()
        sections.append(Section("The sequences", text, Table.from_columns("sequences", columns)))
    return Report(data.format_title("Clusters") if data else "Clusters", summary.headline, sections, summary.warnings)


def _format_title(noun: str, state: dict[str, Any]) -> str:
    """Name a numbered regime or cluster after its most enriched n-gram."""
    if not isinstance(name := state[noun], int):
        return format_label(name)
    return (
        f"More {format_path(state['traits'][0]['word'])} ({noun} {name})"
        if state["traits"]
        else f"{noun.title()} {name}"
    )


def _tabulate_states(name: str, states: list[dict[str, Any]], *keys: str) -> Table:
    """Tabulate the `keys` and the enriched n-grams of the JSON object of each regime or cluster."""

    def format_ngram(ngram: dict[str, Any]) -> str:
        here, elsewhere = format_percent(ngram["share"]), format_percent(ngram["elsewhere"])
        return f"{format_path(ngram['word'])}: {here} against {elsewhere}"

    columns = {key.replace("_", " "): [state[key] for state in states] for key in keys}
    columns["commoner here than elsewhere"] = ["; ".join(map(format_ngram, state["traits"])) for state in states]
    return Table.from_columns(name, columns, MAX_TRACKS)


def _build_track_chart(
    name: str,
    model: Regimes,
    titles: list[str],
    data: PlotData,
    regimes: NDArray[Any],
    interval_edges: NDArray[np.int64] | None,
) -> Chart:
    """Draw a track per regime, with the intervals between `interval_edges`, or else its fraction of equal bins."""
    is_binned = interval_edges is None
    edges = compute_bin_edges(len(regimes), 160) if interval_edges is None else interval_edges
    first, last, offsets = int(edges[0]), int(edges[-1]), data.events.offsets
    fractions = count_by_bin(regimes[first:last], edges - first, model.n_regimes) / np.diff(edges)[:, None]
    shown, peaks = np.sort(np.argsort(-model.shares, kind="stable")[:MAX_TRACKS]).tolist(), fractions.max(axis=0)
    tracks = [{"y": top, "y2": top + TRACK_HEIGHT} for top in range(18, len(shown) * TRACK_PITCH, TRACK_PITCH)]
    bars: list[Row] = []
    for index, track in np.argwhere(fractions[:, shown]).tolist():
        (start, stop), regime, bottom = edges[index : index + 2].tolist(), shown[track], tracks[track]["y2"]
        size = f"{format_percent(fractions[index, regime])} of " * is_binned + format_count(stop - start, "event")
        tooltip = f"{titles[regime]}: {size}\nfrom {data.format_location(start)}\nto {data.format_location(stop - 1)}"
        color = get_color(regime) if model.n_regimes <= len(PALETTE) else PALETTE[0]
        top = bottom - max(TRACK_HEIGHT * fractions[index, regime] / peaks[regime], 1)
        bars.append({"x": start, "x2": stop, "y": top, "y2": bottom, "color": color, "tooltip": tooltip})
    sequences = list_sequence_names(data.events) if data.events.n_sequences <= MAX_SEQUENCE_MARKERS else []
    markers = [
        {**track, "x": int(start), "tooltip": f"{format_label(sequence)} starts here"}
        for start, sequence in zip(offsets, sequences, strict=False)
        for track in tracks
        if first < start < last
    ]
    scales = [f", up to {format_percent(peak)}" * is_binned for peak in peaks]

    def build_spec(width: int) -> Spec:
        x, pixel = charts.build_integer_axis("position", first, last, width), (last - first) / width
        widened = [
            {**bar, "x2": bar["x2"] + pixel / 2 if is_binned else max(bar["x2"], bar["x"] + 1.5 * pixel)}
            for bar in bars
        ]
        headings = [
            {"y": track["y"] - 3, "text": truncate_label(titles[regime], width // 12) + scales[regime]}
            for track, regime in zip(tracks, shown, strict=True)
        ]
        return build_chart_spec(
            TRACK_PITCH * len(shown),
            build_layer(
                {"type": "rect", "color": "#f1f3f5"}, [{**each, "x": first, "x2": last} for each in tracks], x=x
            ),
            build_layer("rect", widened, x=x),
            build_layer({"type": "rule", "color": MUTED_COLOR, "strokeWidth": 1.5}, markers, x=x),
            charts.build_heading_layer(headings),
        )

    return Chart(name, build_spec)
