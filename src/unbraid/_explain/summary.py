"""The summary of an `Explanation`: one screen of text in the words of the log."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from os.path import commonprefix
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from unbraid._events.alphabet import is_digest
from unbraid._summary import Summary, SummaryWriter
from unbraid._text import abbreviate_message, format_count, format_duration
from unbraid.anomalies.summary import incidents_to_dicts

if TYPE_CHECKING:
    from unbraid._explain.model import Explanation

SCREEN_WIDTH = 80
MAX_QUOTATION_LENGTH = 50
MAX_JSON_PATHS = 100
RESOLUTION_SAMPLE_SIZE = 10_000

_SHARED_PREFIX = re.compile(r"(?:\S+ ){4,}|(?:\S+: )+")
_QUOTED_TEMPLATE = re.compile(r"(?<!\S)'(.+?)'(?=[,.]?(?: |$))")


def format_steps(messages: Sequence[str], width: int | None = None) -> str:
    """Join the abbreviated `messages` with arrows. Past `width` characters, the first and the last share the width."""
    text = " → ".join(_abbreviate_steps(messages))
    if width is None or len(text) <= width or len(messages) == 1:
        return _truncate(text, width)
    first, last = _abbreviate_steps([messages[0], messages[-1]])
    separator = " → … → " if len(messages) > 2 else " → "
    available = width - len(separator)
    if len(first) > (limit := max(available - len(last), available // 2)):
        first, separator = first[: limit + len(separator) - 4].rstrip(), "… → "
    return _truncate(first + separator + last, width)


def _abbreviate_steps(messages: Sequence[str]) -> Iterator[str]:
    """Abbreviate each of `messages`, and omit a prefix such as `api: ` that the previous one has too."""
    previous = ""
    for message in messages:
        step = "(rare message)" if is_digest(message) else abbreviate_message(message)
        match = _SHARED_PREFIX.match(commonprefix([previous, step]))  # noqa: RUF071
        yield step[match.end() if match else 0 :]
        previous = step


def _shorten_quotation(match: re.Match[str]) -> str:
    template = re.sub(r"(?<=.{20})\.\.\..+", "…", match[1])  # The reason may have elided the middle already.
    return f"'{format_steps([template], MAX_QUOTATION_LENGTH)}'"


def _truncate(text: str, width: int | None) -> str:
    return text if width is None or len(text) <= width else text[: max(width - 1, 1)].rstrip() + "…"


@dataclass(frozen=True, eq=False)
class ExplanationSummary(Summary):
    explanation: Explanation
    session_keys: dict[str, str]
    """The name of each field that links sessions, with an example value."""
    expected_accuracy: float | None
    """For sessions that were inferred without keys, the expected fraction of right links."""
    format_steps = staticmethod(format_steps)

    @property
    def session_count(self) -> int:
        return int(self.explanation.paths["session_count"].sum())

    @property
    def error_count(self) -> int:
        return int(self.explanation.errors["event_count"].sum())

    @property
    def headline(self) -> str:
        result = self.explanation
        counts = {"service": result.services.height, "workflow": result.workflows.height, "session": self.session_count}
        parts = [format_count(count, noun) for noun, count in counts.items() if count]
        structure = f"Found {' and '.join(filter(None, (', '.join(parts[:-1]), parts[-1])))}." if parts else ""
        size = format_count(len(result.events), "event")
        if result.events.timestamps is not None and (span := int(np.ptp(result.events.timestamps))):
            size += f" over {format_duration(span / 1e6)}"
        findings = [format_count(self.error_count, "error")] * bool(self.error_count)
        if "incidents" not in result.skipped:
            count = result.incidents.height
            findings.insert(0, format_count(count, "incident") if count else "No incidents")
        if findings:
            size = f"{(' and ' if result.incidents.height else ' but ').join(findings)} in {size}"
        size += ", against the baseline" * result.has_baseline
        return f"{size}. {structure or 'Found no workflows or sessions.'}"

    def describe_sessions(self, *, with_example: bool = False) -> str:
        """Say how many sessions there are, and what identifies them."""
        result = self.explanation
        basis = "the cases of the input"
        if self.session_keys:
            first, *others = self.session_keys
            example = self.session_keys[first] * with_example
            basis = f"linked by {first}" + f" (such as {_truncate(example, 24)})" * bool(example)
            basis += f" or {others[0]}" if len(others) == 1 else f" and {len(others)} other ids" * bool(others)
        elif self.expected_accuracy is not None:
            basis = f"inferred without ids, with about {self.expected_accuracy:.0%} of links right"
        fraction = 1 - result.to_frame()["session"].null_count() / len(result.events)
        coverage = f" in {fraction:.0%} of the events," * (fraction < 0.95)
        return f"{self.session_count:,} on {format_count(result.paths.height, 'path')},{coverage} {basis}"

    def format_seconds(self, seconds: float) -> str:
        """Format a duration. Zero is written as less than the resolution of the log's clock."""
        timestamps = self.explanation.events.timestamps
        if seconds or timestamps is None:
            return format_duration(seconds)
        resolution = int(np.gcd.reduce(np.diff(timestamps[:RESOLUTION_SAMPLE_SIZE])))
        return f"<{format_duration(resolution / 1e6)}" if resolution else format_duration(0)

    def list_skipped(self) -> list[str]:
        return [f"Skipped {name}: {reason.rstrip('.')}." for name, reason in self.explanation.skipped.items()]

    @staticmethod
    def describe_difference(path: dict[str, Any], width: int | None = None) -> str:
        """Say what `path` adds to its reference path, and what it lacks."""
        changes = [
            (preposition, path[key]) for preposition, key in (("with", "added"), ("without", "missing")) if path[key]
        ]
        text = "; ".join(f"{preposition} '{format_steps(messages)}'" for preposition, messages in changes)
        if width is None or len(text) <= width:
            return text
        preposition, messages = changes[0]
        suffix = " etc." * (len(path["added"]) + len(path["missing"]) > 1)
        return f"{preposition} '{format_steps(messages[:1], width - len(preposition + suffix) - 3)}'{suffix}"

    def describe_path(self, path: dict[str, Any], width: int | None = None) -> str:
        """List the steps of `path`, or its difference from a more frequent path if that is shorter."""
        if path["reference"] is None or len(path["added"]) + len(path["missing"]) >= len(path["messages"]) / 2:
            return format_steps(path["messages"], width)
        prefix = f"path {path['reference'] + 1} "
        return prefix + self.describe_difference(path, width and width - len(prefix))

    def to_dict(self) -> dict[str, Any]:
        result = self.explanation
        paths = result.paths.drop("sessions").with_row_index()
        sessions = {
            "count": self.session_count,
            "keys": list(self.session_keys),
            "expected_accuracy": self.expected_accuracy,
            "path_count": paths.height,
            "paths": paths.remove("is_rare").head(MAX_JSON_PATHS).to_dicts(),
            "rare_paths": paths.filter("is_rare").to_dicts(),
        }
        return {
            "headline": self.headline,
            "incidents": incidents_to_dicts(result.incidents),
            "errors": result.errors.to_dicts(),
            "rare_failures": result.rare_failures.to_dicts(),
            "services": result.services.to_dicts(),
            "workflows": result.workflows.to_dicts(),
            "dependencies": result.dependencies.to_dicts(),
            "sessions": sessions if self.session_count else None,
            "skipped": dict(result.skipped),
        }

    def render(self, writer: SummaryWriter) -> None:
        writer.print_paragraph(self.headline)
        writer.print_blank_line()
        self._render_incidents(writer)
        self._render_errors(writer)
        self._render_services(writer)
        self._render_workflows(writer)
        self._render_sessions(writer)
        for line in self.list_skipped():
            writer.print_paragraph(line, "dim")

    def _render_incidents(self, writer: SummaryWriter) -> None:
        times = self.explanation.events.times
        is_one_day = times is None or times.min().astype("datetime64[D]") == times.max().astype("datetime64[D]")
        for row in _start_section(writer, "Incidents", self.explanation.incidents.to_dicts(), 5):
            location = row["line"] and _format_location(row)
            start = row["start"] and format(row["start"], "%H:%M:%S" if is_one_day else "%b %d %H:%M:%S")
            reason = row["reason"] if writer.show_all else _QUOTED_TEMPLATE.sub(_shorten_quotation, row["reason"])
            writer.print_paragraph(f"{', '.join(filter(None, (start, location)))}: {reason}", indent="  - ")

    def _get_row_limit(self, limit: int) -> int:
        """Halve `limit` if incidents take much of the screen."""
        return (limit + 1) // 2 if self.explanation.incidents.height > 2 else limit

    def _render_errors(self, writer: SummaryWriter) -> None:
        result, limit = self.explanation, self._get_row_limit(3)
        for title, messages in ("Error messages", result.errors), ("Rare failure messages", result.rare_failures):
            for row in _start_section(writer, title, messages.to_dicts(), limit if messages is result.errors else 1):
                margin = f"{row['event_count']:>9,}  "
                remark = "  " + f"status {row.get('status')}, " * bool(row.get("status")) + _format_location(row)
                writer.print_row(margin, format_steps([row["message"]], _get_width(writer, margin + remark)), remark)

    def _render_services(self, writer: SummaryWriter) -> None:
        services, omitted = writer.truncate_list(self.explanation.services.rows(), 6)
        names = [f"{name} ({count:,})" for name, count, _ in services] + [f"{len(omitted):,} more"] * bool(omitted)
        if names:
            writer.print_paragraph(", ".join(names), indent="Services: ")

    def _render_workflows(self, writer: SummaryWriter) -> None:
        result = self.explanation
        for row in _start_section(writer, "Workflows", result.workflows.to_dicts(), self._get_row_limit(4)):
            margin = f"{row['event_count']:>9,}  "
            writer.print_row(margin, format_steps(row["path"], _get_width(writer, margin)))
        names = dict(result.workflows.select("source", "name").rows())
        # Of two workflows that trigger each other, only the stronger direction is listed.
        pairs = {frozenset(row[:2]): row for row in reversed(result.dependencies.rows())}
        rows = sorted(pairs.values(), key=lambda row: -row[3])
        for source, target, lag, _ in _start_section(writer, "Dependencies", rows, self._get_row_limit(2)):
            writer.print_row("  ", f"'{names[source]}' triggers '{names[target]}' after {format_duration(lag)}")

    def _render_sessions(self, writer: SummaryWriter) -> None:
        paths = self.explanation.paths.drop("sessions")
        if not paths.height:
            return
        writer.print_paragraph(f"Sessions: {self.describe_sessions(with_example=True)}", "bold")
        common = paths.with_row_index(offset=1).remove("is_rare").to_dicts()
        for path in _start_section(writer, "", common, self._get_row_limit(3)):
            duration = "" if path["median_seconds"] is None else f"{self.format_seconds(path['median_seconds']):>7}  "
            margin = f"{path['session_count']:>9,}  {duration}{path['index']}. "
            writer.print_row(margin, self.describe_path(path, _get_width(writer, margin)))
        for path in _start_section(
            writer, "Rare paths", paths.filter("is_rare").reverse().to_dicts(), self._get_row_limit(2)
        ):
            margin, remark = f"{path['session_count']:>9,}  ", f"  line {path['line']}"
            prefix = f"path {path['reference'] + 1} "
            difference = self.describe_difference(path, _get_width(writer, margin + prefix + remark))
            writer.print_row(margin, prefix + difference, remark)


def _start_section[T](writer: SummaryWriter, title: str, items: Sequence[T], limit: int) -> Sequence[T]:
    """Print `title`, if any, unless `items` is empty, and return the items to show under it."""
    shown = items if writer.show_all else items[:limit]
    writer.is_truncated |= len(shown) < len(items)
    if shown and title:
        writer.print_paragraph(title + f" ({len(shown)} of {len(items):,})" * (len(shown) < len(items)), "bold")
    return shown


def _format_location(row: dict[str, Any]) -> str:
    return f"{Path(row['file']).name}:{row['line']}" if row.get("file") else f"line {row['line']}"


def _get_width(writer: SummaryWriter, margins: str) -> int | None:
    return None if writer.show_all else SCREEN_WIDTH - len(margins)
