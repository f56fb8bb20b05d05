"""The page of an `Explanation`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import polars as pl

from unbraid._progress import log_progress
from unbraid._report.explorer import build_incident_table, build_timeline_section, index_values
from unbraid._report.formatting import format_durations, format_label
from unbraid._report.page import Report, Section, Table
from unbraid._report.pages.mixture import RankedSources
from unbraid._report.plot_data import PlotData

if TYPE_CHECKING:
    from unbraid._explain.summary import ExplanationSummary

MAX_WORKFLOW_GRAPHS = 6
MAX_PATHS = 50
MAX_PATH_LENGTH = 400


def build_page(summary: ExplanationSummary, rows: pl.DataFrame, *, with_lines: bool) -> Report:
    """Build the page of `summary`. `rows` has the per-event columns of its explanation."""
    log_progress("drawing the report")
    result, sections = summary.explanation, []
    numbered = result.paths.with_row_index("#", 1)
    common, rare = numbered.remove("is_rare").head(MAX_PATHS), numbered.filter("is_rare").reverse().head(MAX_PATHS)
    if result.incidents.height:
        text = (
            f"Departures from {'the baseline' if result.has_baseline else 'the rest of this log'}, most severe first."
        )
        sections.append(Section("Incidents", text, build_incident_table(result.incidents, quotes_lines=with_lines)))
    sections += [
        _build_timeline(summary, rows, pl.concat([common, rare]), with_lines=with_lines),
        *_build_message_sections(summary),
        *_build_session_sections(summary, common, rare),
        *_build_workflow_sections(summary),
    ]
    title = PlotData.from_events(result.events).format_title("Explanation")
    return Report(title, summary.headline, sections, summary.list_skipped())


def _build_timeline(
    summary: ExplanationSummary, rows: pl.DataFrame, paths: pl.DataFrame, *, with_lines: bool
) -> Section:
    result = summary.explanation
    names = {"service": result.services["service"].to_list(), "workflow": result.workflows["name"].to_list()}
    labels = rows.select(
        service=index_values(pl.col("service").cast(pl.String), names["service"]),
        workflow=index_values(pl.col("source"), result.workflows["source"].to_list()),
        session=pl.col("session").fill_null(-1),
    )
    linked_paths = [
        {"text": summary.format_steps(messages, MAX_PATH_LENGTH), "sessionCount": len(sessions), "sessions": sessions}
        for messages, sessions in zip(paths["messages"], paths["sessions"], strict=True)
    ]
    return build_timeline_section(result.events, result.incidents, labels, names, linked_paths, with_lines=with_lines)


def _build_message_sections(summary: ExplanationSummary) -> Iterator[Section]:
    result = summary.explanation
    code_of = {str(symbol): code for code, symbol in enumerate(result.events.symbols)}
    for title, text, frame in (
        ("Errors", "Lines at error level or with a server error status, by message.", result.errors),
        ("Rare failure messages", "Messages that occur once or twice and name a failure.", result.rare_failures),
    ):
        if frame.height:
            columns = {
                "events": frame["event_count"],
                "message": [format_label(message) for message in frame["message"]],
                **frame.select(pl.selectors.by_name("status", "line", require_all=False)).to_dict(),
            }
            codes = [code_of[message] for message in frame["message"]]
            yield Section(title, text, Table.from_columns(title.lower(), columns, 3).link_rows("message", codes))
    if result.services.height:
        services = result.services.select("service", events="event_count", errors="error_count")
        yield Section(
            "Services", "The writers that the log names.", Table("services", services, 8).link_rows("service")
        )


def _build_session_sections(summary: ExplanationSummary, common: pl.DataFrame, rare: pl.DataFrame) -> Iterator[Section]:
    if common.height:
        columns = {
            "#": common["#"],
            "sessions": common["session_count"],
            "median": format_durations(common["median_seconds"]),
            "longest": format_durations(common["max_seconds"]),
            "path": [summary.describe_path(path, MAX_PATH_LENGTH) for path in common.drop("sessions").to_dicts()],
        }
        text = f"{summary.describe_sessions()}. Sessions with the same set of messages have the same path."
        yield Section("Sessions", text, Table.from_columns("paths", columns, 6).link_rows("path"))
    if rare.height:
        columns = {
            "sessions": rare["session_count"],
            "median": format_durations(rare["median_seconds"]),
            "like #": rare["reference"] + 1,
            "difference": [summary.describe_difference(path, MAX_PATH_LENGTH) for path in rare.iter_rows(named=True)],
            "line": rare["line"],
        }
        indices = range(common.height, common.height + rare.height)
        table = Table.from_columns("rare paths", columns, 5).link_rows("path", indices)
        yield Section("Rare paths", "Each is compared with the most similar frequent path.", table)


def _build_workflow_sections(summary: ExplanationSummary) -> Iterator[Section]:
    result = summary.explanation
    if not (workflows := result.workflows).height or result.sources is None:
        return
    columns = {
        "workflow": workflows["name"],
        "events": workflows["event_count"],
        "typical path": [summary.format_steps(messages, MAX_PATH_LENGTH) for messages in workflows["path"]],
    }
    sources = RankedSources(result.sources, dict(workflows.select("source", "name").rows()))
    text = "Each is a source of related messages. An arrow gives the probability of its next message."
    table = Table.from_columns("workflows", columns, 6).link_rows("workflow")
    yield Section("Workflows", text, table, sources.build_cards("workflow", MAX_WORKFLOW_GRAPHS))
    yield from sources.build_dependency_sections()
