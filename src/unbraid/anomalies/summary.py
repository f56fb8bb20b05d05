"""Summaries of a baseline, of a check and of a comparison of two logs."""

from dataclasses import dataclass
from typing import Any, Self

import polars as pl

from unbraid._sessions.keys import list_key_names
from unbraid._summary import Summary, SummaryWriter
from unbraid._text import escape_control_characters, format_count, format_duration, format_percent
from unbraid.anomalies.checking import CheckResult
from unbraid.anomalies.detectors.transition import SourceTransitionDetector, TransitionDetector
from unbraid.anomalies.model import Baseline

MAX_INCIDENT_COUNT = 10
MAX_RELATED_COUNT = 2
MAX_LINE_COUNT = 5
MAX_TEXT_LENGTH = 300


@dataclass(frozen=True)
class BaselineSummary(Summary):
    """What a baseline has learned, and the false-alarm rate that it supports."""

    baseline: Baseline
    sources: int
    order: int
    accepted: int

    @classmethod
    def from_model(cls, model: Baseline) -> Self:
        transitions = [each for each in model.detectors if isinstance(each, TransitionDetector)]
        sources = next((each.sources for each in transitions if isinstance(each, SourceTransitionDetector)), [0])
        accepted = len(model.known_symbols) - len(model.symbols)
        accepted += sum(len(each.accepted) + len(getattr(each, "accepted_values", ())) for each in model.detectors)
        return cls(model, len(set(sources) - {-1}), max((each.order for each in transitions), default=1), accepted)

    @property
    def headline(self) -> str:
        size = format_count(self.baseline.calibration.size, f"normal {self.baseline.unit}")
        return f"A baseline of {size}. {describe_rate(self.baseline)}"

    def to_dict(self) -> dict[str, Any]:
        baseline = self.baseline
        return {
            "unit": baseline.unit,
            "learned_from": baseline.calibration.size,
            "symbols": baseline.symbols,
            "sources": self.sources,
            "keys": list_key_names(baseline.session_keys),
            "detectors": [each.name for each in baseline.detectors],
            "order": self.order,
            "false_alarms": baseline.false_alarms,
            "supported_false_alarms": baseline.supported_false_alarms,
            "threshold": baseline.threshold,
            "timeout": baseline.timeout,
            "accepted": self.accepted,
            "notes": baseline.notes,
        }

    def render(self, writer: SummaryWriter) -> None:
        baseline = self.baseline
        writer.print_paragraph(self.headline, "bold")
        if keys := dict.fromkeys(key.fields[0].name for key in baseline.session_keys):
            writer.print_paragraph(f"Sessions are identified by {', '.join(keys)}.")
        writer.print_paragraph("It detects:")
        for description in filter(None, (each.describe_scope() for each in baseline.detectors)):
            writer.print_paragraph(description, indent="  ")
        for warning in baseline.notes:
            writer.print_paragraph(warning, "yellow")
        if baseline.timeout is not None:
            timeout = format_duration(baseline.timeout)
            writer.print_paragraph(f"With --follow, a session closes after {timeout} without an event (--timeout).")
        if self.accepted:
            writer.print_paragraph(f"Accepted as normal: {format_count(self.accepted, 'exception')}.")


@dataclass(frozen=True)
class CheckSummary(Summary):
    """The incidents of a checked input, and the number of its anomalous rows."""

    baseline: Baseline
    result: CheckResult
    includes_all_rows: bool = False

    @property
    def headline(self) -> str:
        checked, incident_count = format_count(self.result.checked, self.baseline.unit), len(self.result.incidents)
        flagged = int(self.result.rows["anomalous"].sum())
        if not flagged and not incident_count:
            return f"Nothing unusual in {checked}."
        incidents = format_count(incident_count, "incident") if incident_count else "No incident"
        return (
            f"{incidents}. Flagged {flagged:,} of {checked} ({format_percent(flagged / max(self.result.checked, 1))})."
        )

    def to_dict(self) -> dict[str, Any]:
        findings = self.result.rows.filter("anomalous")
        return {
            "unit": self.baseline.unit,
            "checked": self.result.checked,
            "anomalous": len(findings),
            "threshold": self.baseline.threshold,
            "supported_false_alarms": self.baseline.supported_false_alarms,
            "incidents": incidents_to_dicts(self.result.incidents),
            "findings": format_times(findings).to_dicts(),
            **({"verdicts": format_times(self.result.rows).to_dicts()} if self.includes_all_rows else {}),
        }

    def render(self, writer: SummaryWriter) -> None:
        writer.print_paragraph(self.headline, "bold")
        findings = self.result.rows.filter("anomalous")
        if len(findings):
            expected = self.baseline.supported_false_alarms * self.result.checked
            count = f"{expected:.2g}" if expected < 10 else f"{expected:,.0f}"
            writer.print_paragraph(f"Normal data of this size would have up to {count} flagged on average.")
        has_cases = (
            "case" in findings.columns and findings["case"].dtype == pl.String and "file" not in findings.columns
        )
        cases = dict(findings.select("line", "case").drop_nulls().rows()) if has_cases else {}
        render_incidents(self.result.incidents, writer, cases=cases)


@dataclass(frozen=True)
class DiffSummary(Summary):
    """The differences between a good log and a bad one."""

    incidents: pl.DataFrame

    @property
    def headline(self) -> str:
        if self.incidents.is_empty():
            return "No significant difference from the good log."
        return f"{format_count(len(self.incidents), 'difference')} from the good log, most likely cause first."

    def to_dict(self) -> dict[str, Any]:
        return {"incidents": incidents_to_dicts(self.incidents)}

    def render(self, writer: SummaryWriter) -> None:
        writer.print_paragraph(self.headline, "bold")
        render_incidents(self.incidents, writer)


def describe_rate(baseline: Baseline) -> str:
    return f"Of normal {baseline.unit}s, expect at most 1 in {1 / baseline.supported_false_alarms:,.0f} to be flagged."


def render_incidents(
    incidents: pl.DataFrame, writer: SummaryWriter, limit: int = MAX_INCIDENT_COUNT, cases: dict[int, str] | None = None
) -> None:
    """Write the first `limit` of `incidents`. `cases` names the case of a line."""
    shown, omitted = writer.truncate_list(range(len(incidents)), limit)
    for index in shown:
        incident = incidents.row(index, named=True)
        writer.print_blank_line()
        writer.print_paragraph(f"{index + 1}. {format_extent(incident, cases) or 'absent'}", "bold")
        writer.print_paragraph(incident["reason"], "yellow", indent="   ")
        if incident["line"] is not None:
            writer.print_paragraph(f"> {_truncate_text(incident['text'])}", indent="   ")
        related, others = writer.truncate_list(incident["related"], MAX_RELATED_COUNT)
        for reason in related:
            writer.print_paragraph(f"also {reason}", "dim", indent="   ")
        writer.print_omitted_count(others, "   ")
    if omitted:
        writer.print_blank_line()
        writer.print_paragraph(f"And {format_count(len(omitted), 'less severe incident')}.")


def format_extent(incident: dict[str, Any], cases: dict[int, str] | None = None) -> str:
    """The time range and the first lines of `incident`."""
    parts, lines, cases = [], incident["lines"], cases or {}
    if (start := incident["start"]) is not None:
        seconds = (incident["end"] - start).total_seconds()
        parts.append(f"{start:%Y-%m-%d %H:%M:%S}" + f" for {format_duration(seconds)}" * (seconds >= 1))
    if lines:
        listed = ", ".join(f"{line} ({cases[line]})" if line in cases else str(line) for line in lines[:MAX_LINE_COUNT])
        omitted_count = max(incident["event_count"], len(lines)) - len(lines[:MAX_LINE_COUNT])
        prefix = f"{incident['file']} " if incident.get("file") else ""
        parts.append(
            f"{prefix}line{'s' * (len(lines) > 1)} {listed}" + f" and {omitted_count:,} more" * (omitted_count > 0)
        )
    return ", ".join(parts)


def format_live_output(frame: pl.DataFrame, *, as_json: bool) -> str:
    """One line for each alert of `follow_incidents`, or for each row of `follow`."""
    is_alert = "status" in frame.columns
    if as_json:
        return format_times(frame.with_columns(time="start", anomalous=True) if is_alert else frame).write_ndjson()
    lines = map(_format_alert if is_alert else _format_row, frame.iter_rows(named=True))
    return "".join(f"{escape_control_characters(line)}\n" for line in lines)


def incidents_to_dicts(incidents: pl.DataFrame) -> list[dict[str, Any]]:
    return format_times(incidents).to_dicts()


def format_times(frame: pl.DataFrame) -> pl.DataFrame:
    return frame.with_columns(pl.col(pl.Datetime).dt.to_string("%Y-%m-%dT%H:%M:%S%.f"))


def _format_alert(alert: dict[str, Any]) -> str:
    cases = {alert["line"]: alert["case"]} if alert["case"] else None
    text = f" > {_truncate_text(alert['text'])}" if alert["status"] == "open" and alert["line"] else ""
    return f"{alert['status'].upper()} #{alert['incident']} {format_extent(alert, cases)}: {alert['reason']}{text}"


def _format_row(row: dict[str, Any]) -> str:
    location = f"{row['file']} line {row['line']}" if "file" in row else f"line {row['line']}"
    case = f" ({row['case']})" if isinstance(row.get("case"), str) else ""
    return f"{location}{case}: {row['reason'] or 'normal'} (score {row['score']:.1f})"


def _truncate_text(text: str) -> str:
    return text if len(text) <= MAX_TEXT_LENGTH else f"{text[: MAX_TEXT_LENGTH - 3]}..."
