"""The page of sessions, and of the process that they follow."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import groupby, pairwise

import numpy as np
from numpy.typing import NDArray

from unbraid._events import Events
from unbraid._report import charts
from unbraid._report.charts import Chart, Row, Spec, build_chart_spec, build_layer
from unbraid._report.flow_graph import FlowGraph
from unbraid._report.formatting import (
    OTHER_COLOR,
    PALETTE,
    format_label,
    format_timestamp,
    get_color,
    truncate_label,
    truncate_labels,
)
from unbraid._report.page import Report, Section, Table
from unbraid._report.plot_data import PlotData
from unbraid._sessions import Process, Sessions
from unbraid._sessions.summary import MAX_PATHS, NO_SESSIONS_MESSAGE, ProcessSummary, SessionsSummary
from unbraid._stats import END, START, NgramCounts
from unbraid._text import format_count, format_duration, format_percent
from unbraid.io.logs.secrets import mask_text

SHOWN_PATHS = 8
MAX_PATH_LENGTH = 14
MAX_UNCERTAIN_LINKS = 50
CONFIDENCE_BANDS = (0.5, 0.7, 0.9, 0.99)
LOW_CONFIDENCE = 0.5
MAX_SESSIONS = 24
MAX_EVENTS_PER_SESSION = 40
ROW_HEIGHT, DOT_SPACING = 16, 8
BIN_COUNT = 160


def build_page(model: Sessions | Process, data: PlotData | None) -> Report:
    events = data.events if data is not None and not data.is_preview else None
    if events is not None and not (isinstance(model, Sessions) and _is_result_of(model, events)):
        model = (model if isinstance(model, Process) else model.model).sessions(events)
    if isinstance(model, Process):
        headline = ProcessSummary.from_model(model).headline
        if not len(model.counts.pairs):
            return Report("Process", headline, [])
        hint = "To see the sessions of a log, give the report that data."
        return Report("Process", headline, [_build_map_section(model)], [hint])
    title = data.format_title("Sessions") if data else "Sessions"
    summary = SessionsSummary.from_model(model)
    if not model.any_found:
        return Report(title, f"{summary.headline} {NO_SESSIONS_MESSAGE}", [])
    with ThreadPoolExecutor(1) as executor:  # On millions of events, each half takes a second or two.
        process_map = executor.submit(_build_map_section, model)
        timeline = SessionTimeline.from_sessions(model, None if events is None else events.lines)
        concurrency, confidence = timeline.build_concurrency_chart(), _build_confidence_section(model, timeline)
    text = (
        "A row for each session of an interval. Simultaneous events are drawn side by side, and a hollow dot is "
        f"linked with a confidence under {LOW_CONFIDENCE:.0%}."
    )
    sections = [
        Section("Timeline", text, timeline.build_session_chart()),
        Section("Sessions open at once", "The more are open, the harder they are to tell apart.", concurrency),
        process_map.result(),
        _build_path_section(summary),
        confidence,
    ]
    return Report(title, summary.headline, sections)


def _is_result_of(sessions: Sessions, events: Events) -> bool:
    """Whether `sessions` were found in `events`. They are then kept, with the ids and evidence behind them."""
    if not np.array_equal(events.to_input_order(events.map_codes(sessions.symbols)), sessions.codes):
        return False
    if events.timestamps is None or sessions.clock is None or events.reading is None:
        return True
    has_own_time_column = sessions.reading is not None and sessions.reading.time != events.reading.time
    return has_own_time_column or np.array_equal(events.to_input_order(events.timestamps), sessions.clock)


def _build_map_section(model: Sessions | Process) -> Section:
    transitions, code_of = model.transitions(), {str(symbol): code for code, symbol in enumerate(model.symbols)}
    sources = [START if name is None else code_of[str(name)] for name in transitions["source"]]
    targets = [END if name is None else code_of[str(name)] for name in transitions["target"]]
    pairs = NgramCounts.from_ngrams(np.array([sources, targets], np.int32).T.copy(), transitions["count"].to_numpy())
    typical_gaps = {
        (a, b): format_duration(gap)
        for a, b, gap in zip(sources, targets, transitions["seconds"], strict=True)
        if gap is not None
    }
    graph = replace(FlowGraph.from_counts(pairs, model.symbols, ends=True), typical_gaps=typical_gaps)
    card = graph.build_card("process map", "Steps", PALETTE[0])
    text = "An arrow gives the probability of a step within a session. Hovering adds its count and typical gap."
    return Section("The process map", text, [card], Table("transitions", transitions, 0))


def _build_path_section(summary: SessionsSummary) -> Section:
    texts = []
    for path, _ in summary.paths[:MAX_PATHS]:
        runs = [(symbol, len(list(run))) for symbol, run in groupby(path)]
        labels = [
            truncate_label(symbol, 48) + f" \N{MULTIPLICATION SIGN}{count}" * (count > 1)
            for symbol, count in runs[:MAX_PATH_LENGTH]
        ]
        texts.append(" → ".join(labels + [f"{len(runs) - MAX_PATH_LENGTH:,} more"] * (len(runs) > MAX_PATH_LENGTH)))
    counts = np.array([count for _, count in summary.paths[:MAX_PATHS]])
    fractions = counts / summary.session_count
    table = Table.from_columns("paths", {"sessions": counts, "share": fractions, "path": texts}, SHOWN_PATHS)
    text = f"Sessions take {format_count(len(summary.paths), 'different path')}."
    if len(summary.paths) > SHOWN_PATHS:
        text += f" The commonest {SHOWN_PATHS} cover {format_percent(fractions[:SHOWN_PATHS].sum())} of them."
    return Section("The common paths", text, table)


def _build_confidence_section(sessions: Sessions, timeline: SessionTimeline) -> Section:
    rows = timeline.rows
    confidence = sessions.confidence[rows]
    fractions = -np.diff([1, *(np.count_nonzero(confidence >= band) / len(rows) for band in CONFIDENCE_BANDS), 0])
    names = [f"{lower:.0%} to {upper:.0%}" for lower, upper in pairwise((0, *CONFIDENCE_BANDS, 1))]
    uncertain = np.argpartition(confidence, min(MAX_UNCERTAIN_LINKS, len(rows) - 1))[:MAX_UNCERTAIN_LINKS]
    uncertain = rows[uncertain[np.argsort(confidence[uncertain], kind="stable")]]
    uncertain = uncertain[sessions.confidence[uncertain] < CONFIDENCE_BANDS[2]]
    symbols = sessions.symbols
    columns = {
        "confidence": sessions.confidence[uncertain],
        "session": [timeline.format_session_name(session) for session in sessions.labels[uncertain].tolist()],
        "symbol": [symbols[code] for code in sessions.codes[uncertain]],
        "where": [timeline.format_location(row) for row in uncertain.tolist()],
    }
    text = "The share of events at each level of confidence in the link to the event before."
    chart = charts.build_bar_chart("confidence", names[::-1], fractions[::-1], [PALETTE[0]] * len(names))
    return Section("Confidence", text, chart, Table.from_columns("least sure links", columns, 0))


@dataclass(frozen=True, eq=False)
class SessionTimeline:
    sessions: Sessions
    lines: NDArray[np.int64] | None
    rows: NDArray[np.intp]
    """The input indices of the events that have a symbol, by session and then by time."""
    offsets: NDArray[np.intp]

    @classmethod
    def from_sessions(cls, sessions: Sessions, lines: NDArray[np.int64] | None) -> SessionTimeline:
        rows = np.flatnonzero(sessions.codes >= 0)
        if sessions.clock is not None:
            rows = rows[np.argsort(sessions.clock[rows], kind="stable")]
        labels = sessions.labels[rows]
        return cls(sessions, lines, rows[np.argsort(labels, kind="stable")], np.append(0, np.bincount(labels).cumsum()))

    def format_session_name(self, session: int) -> str:
        known = self.sessions.known_ids[session]
        known = mask_text(known) if isinstance(known, str) else known
        return str(session) if known is None else format_label(known)

    def format_location(self, row: int) -> str:
        location = f"event {row + 1:,}" if self.lines is None else f"line {self.lines[row]}"
        timestamps = self.sessions.clock
        return location if timestamps is None else f"{location}, {format_timestamp(int(timestamps[row]))}"

    def build_session_chart(self) -> Chart:
        sessions, offsets, symbols = self.sessions, self.offsets, self.sessions.symbols
        first = max(len(offsets) - 1 - MAX_SESSIONS, 0) // 2
        shown = range(first, min(first + MAX_SESSIONS, len(offsets) - 1))
        members = [self.rows[offsets[session] : offsets[session + 1]] for session in shown]
        drawn = [rows[:MAX_EVENTS_PER_SESSION] for rows in members]
        codes, counts = np.unique(sessions.codes[np.concatenate(drawn)], return_counts=True)
        ranked = codes[np.argsort(-counts, kind="stable")].tolist()
        legend_labels = truncate_labels([symbols[code] for code in ranked[: len(PALETTE)]], 38)
        legend_labels += ["other symbols"] * (len(ranked) > len(PALETTE))
        positions = self._get_positions(np.concatenate(drawn))
        start, extent = float(positions.min()), max(float(np.ptp(positions)), 1)

        def build_spec(width: int) -> Spec:
            gap = extent / (width - 60) * (DOT_SPACING if width > charts.MOBILE_WIDTH else DOT_SPACING / 2)
            separated = [_separate_positions(self._get_positions(rows), gap) for rows in drawn]
            stop = max(each[-1] for each in separated) + gap
            top, legend = charts.build_legend(legend_labels, [*PALETTE[: len(ranked)], OTHER_COLOR], width - 60)
            spans: list[Row] = []
            dots: list[Row] = []
            names: list[Row] = []
            for index, (session, rows) in enumerate(zip(shown, members, strict=True)):
                y, name = top + (index + 0.5) * ROW_HEIGHT, self.format_session_name(session)
                tooltip = f"Session {name}: {format_count(len(rows), 'event')}"
                tooltip += f", of which the first {len(drawn[index])} are drawn" * (len(drawn[index]) < len(rows))
                first_position, last_position = self._get_positions(rows[[0, -1]]).tolist()
                spans.append({"x": first_position, "x2": min(last_position, stop), "y": y, "tooltip": tooltip})
                names.append({"y": y, "text": truncate_label(name, 8), "tooltip": tooltip})
                for row, position in zip(drawn[index].tolist(), separated[index], strict=True):
                    code, confidence = sessions.codes[row], sessions.confidence[row]
                    color = get_color(ranked.index(code))
                    fill = color if confidence >= LOW_CONFIDENCE else "#ffffff"
                    tooltip = f"{format_label(symbols[code])}\n{self.format_location(row)}"
                    tooltip += f"\nsession {name}, confidence {confidence:.0%}"
                    dots.append({"x": position, "y": y, "color": color, "fill": fill, "tooltip": tooltip})
            x = charts.build_position_axis("event", start - gap, stop, sessions.clock is not None, width)
            return build_chart_spec(
                top + ROW_HEIGHT * len(drawn),
                build_layer({"type": "rule", "color": "#c5cad3", "strokeWidth": 2}, spans, x=x),
                build_layer({"type": "point", "size": 42, "strokeWidth": 1.6, "opacity": 1}, dots, x=x),
                charts.build_row_label_layer(names),
                *legend,
            )

        return Chart("timeline", build_spec)

    def build_concurrency_chart(self) -> Chart:
        starts = np.sort(self._get_positions(self.rows[self.offsets[:-1]]))
        ends = np.sort(self._get_positions(self.rows[self.offsets[1:] - 1]))
        first, last, has_timestamps = float(starts[0]), float(ends[-1]), self.sessions.clock is not None
        edges = np.linspace(first, max(last, first + 1), BIN_COUNT + 1)
        # The count rises only when a session starts, so the maximum of a bin is at a start or at its left edge.
        sample_times = np.concatenate([starts, edges[:-1]])
        open_counts = np.searchsorted(starts, sample_times, side="right") - np.searchsorted(ends, sample_times)
        maxima, rows = np.zeros(BIN_COUNT, np.intp), []
        np.maximum.at(maxima, np.searchsorted(edges[1:-1], sample_times, side="right"), open_counts)
        for (start, stop), count in zip(pairwise(edges.tolist()), maxima.tolist(), strict=True):
            since = format_timestamp(int(start) * 1000) if has_timestamps else f"event {start:,.0f}"
            rows.append({"x": start, "x2": stop, "y": 0, "y2": count, "tooltip": f"Up to {count:,} open\nfrom {since}"})

        def build_spec(width: int) -> Spec:
            x = charts.build_position_axis("event", first, last, has_timestamps, width)
            y = charts.build_axis("y", None, 0, int(maxima.max()), tickCount=3, format=",d", tickMinStep=1)
            mark = {"type": "rect", "color": PALETTE[0], "stroke": PALETTE[0], "strokeWidth": 0.5}
            return build_chart_spec(90, build_layer(mark, rows, x=x, y=y))

        return Chart("open sessions", build_spec)

    def _get_positions(self, rows: NDArray[np.intp]) -> NDArray[np.float64]:
        return np.asarray(rows + 1 if self.sessions.clock is None else self.sessions.clock[rows] / 1000, np.float64)


def _separate_positions(positions: NDArray[np.float64], gap: float) -> list[float]:
    """Shift each of `positions` right until it is `gap` past the previous one, so that no dots overlap."""
    steps = gap * np.arange(len(positions))
    return [float(position) for position in np.maximum.accumulate(positions - steps) + steps]
