"""The pages of a baseline, of a check against it, and of a comparison of two logs."""

from dataclasses import replace

import numpy as np
import polars as pl

from unbraid._chain import Chain
from unbraid._events import Events
from unbraid._redaction import redact_events
from unbraid._report.charts import build_surprisal_chart
from unbraid._report.explorer import build_incident_table, build_timeline_section, index_values
from unbraid._report.flow_graph import FlowGraph
from unbraid._report.formatting import PALETTE, format_label
from unbraid._report.page import Report, Section, Table
from unbraid._report.pages.mixture import RankedSources
from unbraid._report.plot_data import PlotData
from unbraid._store import redact_model
from unbraid.anomalies import Baseline
from unbraid.anomalies.checking import CheckResult
from unbraid.anomalies.summary import BaselineSummary, CheckSummary, DiffSummary, describe_rate
from unbraid.io.logs.secrets import mask_secrets

MAX_LISTED_LINES = 4
MAX_TIMELINE_EVENTS = 2_500_000
"""Past this, the timeline would take longer than the check."""


def build_page(baseline: Baseline, data: PlotData | None) -> Report:
    if data is not None and not data.is_preview:
        return create_check_report(baseline, baseline.findings(data.events, every=True), data.events)
    summary = BaselineSummary.from_model(baseline)
    sections = [Section("What is tested", "", summary), *_build_model_sections(baseline)]
    notes = [*baseline.notes, "To check new data, pass it to the report."]
    return Report(data.format_title("Baseline") if data else "Baseline", summary.headline, sections, notes)


def create_check_report(baseline: Baseline, result: CheckResult, events: Events) -> Report:
    """Create the page of `result`, which has a row for each unit of `events`."""
    baseline, rows = redact_model(baseline), result.rows
    if rows.schema.get("case") == pl.String:
        rows = rows.with_columns(case=mask_secrets(rows["case"]))
    sections = _build_incident_sections(result.incidents, events, "Departures from the baseline, most severe first.")
    if len(rows):
        sections.append(_build_score_section(baseline, rows))
    if len(findings := rows.filter("anomalous")):
        text = "Findings with one reason are counted together, under the highest score among them."
        table = Table("findings", findings.drop("anomalous").sort("score", descending=True, maintain_order=True), 0)
        sections.append(Section("The worst findings", text, _build_reason_table(findings), table))
    title, headline = PlotData.from_events(events).format_title("Check"), CheckSummary(baseline, result).headline
    return Report(title, headline, [*sections, *_build_model_sections(baseline)], baseline.notes)


def create_diff_report(incidents: pl.DataFrame, events: Events) -> Report:
    """Create the page of the result of `diff_logs`, for the `events` of the bad log."""
    sections = _build_incident_sections(incidents, events, "Departures from the good log.")
    return Report(PlotData.from_events(events).format_title("Diff"), DiffSummary(incidents).headline, sections)


def _build_incident_sections(incidents: pl.DataFrame, events: Events, text: str) -> list[Section]:
    """Return the table of `incidents`, if there are any, and the timeline of `events`."""
    table, sections = build_incident_table(incidents, quotes_lines=True), []
    if len(events) > MAX_TIMELINE_EVENTS:
        table = replace(table, actions=())
        timeline = Section("Timeline", f"It is drawn for up to {MAX_TIMELINE_EVENTS:,} events.")
    else:
        timeline = _build_timeline(incidents, events)
    if len(incidents):
        related = incidents.with_row_index("#", 1).select("#", reason="related").explode("reason").drop_nulls()
        text += " Under each is the line most to blame, with addresses and credentials masked."
        sections.append(Section("Incidents", text, table, Table("related findings", related, 0)))
    return [*sections, timeline]


def _build_timeline(incidents: pl.DataFrame, events: Events) -> Section:
    """Plot a track for each writer. A rare template is redacted, unless it is in an incident."""
    codes, writers = events.to_input_order(events.codes), events.writers or [None] * len(events.symbols)
    counts = pl.DataFrame({"writer": pl.Series(writers, dtype=pl.String), "count": events.frequency})
    totals = counts.filter(pl.col("count") > 0).drop_nulls().group_by("writer", maintain_order=True).sum()
    services = totals.sort("count", descending=True, maintain_order=True)["writer"].to_list()
    sequences = np.repeat(np.arange(events.n_sequences), np.diff(events.offsets))
    labels = counts.select(service=index_values(pl.col("writer"), services).append(-1).gather(codes)).with_columns(
        workflow=-1, session=pl.Series(events.to_input_order(sequences)) if events.n_sequences > 1 else -1
    )
    lines = pl.DataFrame({"code": codes, "line": events.lines}, {"code": pl.Int32, "line": pl.Int64})
    if "file" in incidents.columns:
        lines = lines.with_columns(file=events.column("file").cast(incidents["file"].dtype))
    cited_lines = incidents.with_columns(line=pl.concat_list("line", "lines")).explode("line")
    cited_codes = lines.join(cited_lines, lines.columns[1:], "semi")["code"].unique()
    redacted = redact_events(events, [events.symbols[code] for code in cited_codes if code >= 0], keep_new=False)
    return build_timeline_section(redacted, incidents, labels, {"service": services, "workflow": []})


def _build_score_section(baseline: Baseline, rows: pl.DataFrame) -> Section:
    times = rows["time"]
    is_timed = baseline.timing.sorts and not times.null_count() and times.min() != times.max()
    positions = times.dt.epoch("us") / 1000 if is_timed else rows["line"].fill_null(0).cast(pl.Float64)

    def format_tooltip(index: int) -> str:
        row = rows.row(index, named=True)
        names = [name for name in ("case", "file", "line", "time") if row.get(name) is not None]
        location = ", ".join(f"{name} {format_label(row[name])}" for name in names)
        parts = [row["event"], location, f"score {row['score']:.3g}", row["reason"]]
        return "\n".join(format_label(part) for part in parts if part is not None)

    scores = rows["score"].fill_null(0).to_numpy()
    chart = build_surprisal_chart(
        positions.to_numpy(),
        scores,
        format_tooltip,
        title="line",
        has_timestamps=is_timed,
        threshold=baseline.threshold,
    )
    text = (
        f"Each mark is the highest-scoring {baseline.unit} of its interval, and the grey line is the mean. "
        f"A triangle, above the dashed threshold, is a finding. {describe_rate(baseline)}"
    )
    return Section("Surprise over time" if is_timed else "Surprise along the data", text, chart)


def _build_reason_table(findings: pl.DataFrame) -> Table:
    def list_first(values: pl.Expr) -> pl.Expr:
        ellipsis = pl.when(pl.len() > MAX_LISTED_LINES).then(pl.lit(", …")).otherwise(pl.lit(""))
        return values.head(MAX_LISTED_LINES).str.join(", ") + ellipsis

    line = pl.col("line").cast(pl.String)
    columns = {"lines": list_first(pl.col("file").cast(pl.String) + ":" + line if "file" in findings.columns else line)}
    if "case" in findings.columns and not findings["case"].dtype.is_integer():  # Integers are only indices.
        columns["cases"] = list_first(pl.col("case").cast(pl.String))
    reasons = findings.group_by("reason", maintain_order=True).agg(pl.col("score").max(), count=pl.len(), **columns)
    ranked = reasons.sort("score", "count", descending=True, maintain_order=True)
    return Table("reasons", ranked.select("score", "count", "reason", *columns))


def _build_model_sections(baseline: Baseline) -> list[Section]:
    model = baseline.model
    if isinstance(model, Chain):
        card = FlowGraph.from_chain(model).build_card("normal steps", "Steps", PALETTE[0])
        return [Section("What is normal", "An arrow gives the probability of the next symbol in normal data.", [card])]
    if sections := RankedSources.from_mixture(model).build_graph_sections("What is normal"):
        return sections
    fractions = [weight * source.marginal for weight, source in zip(model.weights, model.sources, strict=True)]
    table = Table.from_columns("symbols", {"symbol": model.symbols, "share": np.concatenate(fractions)})
    return [Section("What is normal", "The symbols of the normal stream are independent of each other.", table)]
