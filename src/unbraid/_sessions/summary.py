"""The summaries of `Sessions` and of a `Process`."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, Self

import numpy as np

from unbraid._events import Symbol
from unbraid._sessions import SessionScan
from unbraid._sessions.data import HIGH_CONFIDENCE
from unbraid._sessions.metrics import Accuracy, RankedPaths
from unbraid._sessions.model import Process, Rules, Sessions
from unbraid._summary import MAX_INLINE_SYMBOL_LENGTH, Summary, SummaryWriter
from unbraid._text import format_count, format_duration, format_percent

SHOWN_PATHS, SHOWN_TRANSITIONS, MAX_PATHS = 6, 12, 100

MIN_RELIABLE_FRACTION = 0.5
"""If a smaller fraction of sessions is expected to be wholly correct, the headline says that the log cannot tell."""

NO_SESSIONS_MESSAGE = (
    "No field identifies sessions, and the events show no more order forwards than backwards, so each stands alone, "
    "with no confidence. A longer log, a key, or a column such as user or host as evidence may show more."
)


@dataclass(frozen=True, kw_only=True)
class SessionsSummary(Summary):
    any_found: bool
    session_count: int
    event_count: int
    median_open: int
    max_open: int
    expected_accuracy: float
    expected_exact: float
    """The expected fraction of events in a wholly correct session, if that is the confidence of its weakest link."""
    confident_fraction: float
    paths: RankedPaths
    keys: list[str]
    rules: Rules
    evidence: Mapping[str, float]
    head_count: int | None = None
    """For a scan, the number of first events that the paths and the open sessions describe."""
    accuracy: Accuracy | None = None
    truth_name: str = ""
    has_unused_cases: bool = False

    @classmethod
    def from_model(cls, model: Sessions) -> Self:
        is_event = model.codes >= 0
        labels, confidence = model.labels[is_event], model.confidence[is_event]
        open_counts = model.open_sessions[is_event]
        weakest = np.ones(model.n_sessions)
        np.minimum.at(weakest, labels, confidence)
        return cls(
            any_found=model.any_found,
            session_count=model.n_sessions,
            event_count=len(labels),
            median_open=int(np.median(open_counts)),
            max_open=int(open_counts.max()),
            expected_accuracy=model.expected_accuracy,
            expected_exact=float(weakest[labels].mean()),
            confident_fraction=float((confidence >= HIGH_CONFIDENCE).mean()),
            paths=model.rank_paths(),
            keys=model.keys,
            rules=model.model.rules,
            evidence=dict(model.model.evidence),
        )

    @classmethod
    def from_scan(cls, scan: SessionScan) -> Self:
        head, key_confidence = cls.from_model(scan.head), scan.model.rules.keys[0].confidence
        keyed_fraction = 1 - scan.unkeyed_count / scan.event_count
        return replace(
            head,
            session_count=scan.n_sessions,
            event_count=scan.event_count,
            expected_accuracy=key_confidence * keyed_fraction,
            expected_exact=key_confidence * keyed_fraction,
            confident_fraction=keyed_fraction * (key_confidence >= HIGH_CONFIDENCE),
            evidence={},
            head_count=head.event_count if head.event_count < scan.event_count else None,
        )

    @property
    def is_reliable(self) -> bool:
        return self.expected_exact >= MIN_RELIABLE_FRACTION and not any(key.is_uncertain for key in self.rules.keys[:1])

    @property
    def headline(self) -> str:
        events, sessions = format_count(self.event_count, "event"), format_count(self.session_count, "session")
        if not self.any_found:
            return f"No sessions were found in {events}."
        links = f"{self.expected_accuracy:.0%} of links are expected to be right"
        if not self.is_reliable:
            return f"This log cannot tell its sessions apart: the best guess is {sessions} in {events}, and {links}."
        # A key may have several names, some of them just the word before its value.
        names = [
            max((f.name for f in key.fields), key=lambda name: name.lower().endswith("id")) for key in self.rules.keys
        ]
        names += [name for key in self.rules.keys for name in key.qualifiers]
        return f"Found {sessions} in {events}{', by ' * bool(names)}{', '.join(names)}. {links}."

    def to_dict(self) -> dict[str, Any]:
        return {
            "any_found": self.any_found,
            "reliable": self.is_reliable,
            "sessions": self.session_count,
            "events": self.event_count,
            "keys": self.keys,
            "open": {"median": self.median_open, "most": self.max_open},
            "expected_accuracy": self.expected_accuracy,
            "sure": self.confident_fraction,
            "n_paths": len(self.paths),
            "paths": [{"path": path, "sessions": count} for path, count in self.paths[:MAX_PATHS]],
            "evidence": self.evidence,
            "accuracy": self.accuracy and self.accuracy._asdict(),
        }

    def render(self, writer: SummaryWriter) -> None:
        writer.print_paragraph(self.headline, "bold")
        if not self.any_found:
            writer.print_paragraph(NO_SESSIONS_MESSAGE)
        elif not self.is_reliable:
            advice = "Add what you know: --key, --evidence, --known, --starts, --ends or --max-gap."
            writer.print_paragraph(f"Rely on the process map, not on single sessions. {advice}", "yellow")
        if self.has_unused_cases:
            writer.print_paragraph(
                "The input's own cases were not used. To learn from them, name their column with --known."
            )
        _render_fields(self.rules, self.evidence, writer)
        if self.any_found:
            writer.print_paragraph(
                f"A session has {self.event_count / self.session_count:.1f} events on average. "
                f"{self.confident_fraction:.0%} of links have a confidence of {HIGH_CONFIDENCE} or more."
            )
            if self.head_count is not None:
                writer.print_paragraph(f"The rest describes the first {self.head_count:,} events.")
            writer.print_paragraph(f"Open at once: typically {self.median_open:,}, at most {self.max_open:,}.")
            self._render_paths(writer)
        if self.accuracy is not None:
            _render_accuracy(self.accuracy, self.truth_name, writer)

    def _render_paths(self, writer: SummaryWriter) -> None:
        writer.print_blank_line()
        writer.print_paragraph("Commonest paths", "bold")
        (shown, omitted), total = writer.truncate_list(self.paths, SHOWN_PATHS), int(self.paths.counts.sum())
        symbols = list(dict.fromkeys(symbol for path, _ in shown for symbol in path))
        # Long symbols are numbered, or a path would be truncated in its middle, which is where paths differ.
        are_long = any(len(str(symbol)) > MAX_INLINE_SYMBOL_LENGTH for symbol in symbols)
        numbers = {symbol: number for number, symbol in enumerate(symbols, 1) if are_long}
        for path, count in shown:
            runs = ((numbers.get(symbol, symbol), len(list(run))) for symbol, run in groupby(path))
            text = _format_path(symbol if length == 1 else f"{symbol} (x{length})" for symbol, length in runs)
            writer.print_row(f"{count:7,} {format_percent(count / total):>6}  ", text)
        if omitted:
            fraction = format_percent(self.paths.counts[len(shown) :].sum() / total)
            writer.print_paragraph(f"and {len(omitted):,} rarer paths, with {fraction} of sessions", indent="  ")
        if numbers:
            writer.print_paragraph("where the steps are:", indent="  ")
        for symbol, number in numbers.items():
            writer.print_row(f"  {number:>5}  ", symbol)


@dataclass(frozen=True, kw_only=True)
class ProcessSummary(Summary):
    symbols: list[Symbol]
    session_count: int
    is_timed: bool
    transitions: list[dict[str, Any]]
    keys: list[str]
    rules: Rules
    evidence: Mapping[str, float]

    @classmethod
    def from_model(cls, model: Process) -> Self:
        return cls(
            symbols=model.symbols,
            session_count=round(model.counts.starts.sum()),
            is_timed=model.timed,
            transitions=model.transitions().to_dicts(),
            keys=model.keys,
            rules=model.rules,
            evidence=dict(model.evidence),
        )

    @property
    def has_transitions(self) -> bool:
        return any(row["source"] is not None and row["target"] is not None for row in self.transitions)

    @property
    def headline(self) -> str:
        if not self.has_transitions:
            return "No sessions were found in the log that this process was learned from."
        symbols, sessions = format_count(len(self.symbols), "symbol"), format_count(self.session_count, "session")
        return f"A process of {symbols}, learned from {sessions} {'with' if self.is_timed else 'without'} times."

    def to_dict(self) -> dict[str, Any]:
        return {
            "symbols": self.symbols,
            "sessions": self.session_count,
            "timed": self.is_timed,
            "transitions": self.transitions,
            "keys": self.keys,
            "evidence": self.evidence,
            "rules": {"starts": self.rules.starts, "ends": self.rules.ends, "max_gap": self.rules.max_gap},
        }

    def render(self, writer: SummaryWriter) -> None:
        writer.print_paragraph(self.headline, "bold")
        if not self.has_transitions:
            return
        if self.keys:
            writer.print_paragraph(f"Keys: {', '.join(self.keys)}.")
        _render_fields(self.rules, self.evidence, writer)
        writer.print_blank_line()
        writer.print_paragraph("Commonest steps (count, share of the steps from there, typical gap)", "bold")
        shown, omitted = writer.truncate_list(self.transitions, SHOWN_TRANSITIONS)
        for source, target, count, probability, seconds in map(dict.values, shown):
            text = _format_path(["(start)" if source is None else source, "(end)" if target is None else target])
            gap = "" if seconds is None else format_duration(seconds)
            writer.print_row(f"{count:9,.0f} {format_percent(probability):>6} {gap:>9}  ", text)
        if omitted:
            writer.print_paragraph(f"and {len(omitted):,} rarer steps", indent="  ")


def _format_path(symbols: Iterable[object]) -> str:
    return " > ".join(map(str, symbols))


def _render_fields(rules: Rules, evidence: Mapping[str, float], writer: SummaryWriter) -> None:
    for key in rules.keys:
        name = key.fields[0].name
        if key.end_symbols:
            writer.print_paragraph(f"Values of '{name}' are reused, so they are cut where a session begins again.")
        if key.is_uncertain:
            writer.print_paragraph("The log does not show at which message that is, so the cut may be misplaced.")
        if key.max_gap is not None:
            writer.print_paragraph(f"A pause of more than {format_duration(key.max_gap)} in '{name}' ends a session.")
        if key.follows_referrers:
            writer.print_paragraph("Referrers, where they are logged, separate visitors who share an address.")
    if rules.uses_durations:
        writer.print_paragraph("A logged duration ties the end of each session to its start.")
    for name, retention in evidence.items():
        effect = f"{format_percent(retention)} of steps keep its value, beyond chance"
        writer.print_paragraph(f"Evidence '{name}': {effect if retention else 'no help, so it is ignored'}.")


def _render_accuracy(accuracy: Accuracy, truth_name: str, writer: SummaryWriter) -> None:
    writer.print_blank_line()
    writer.print_paragraph(f"Against the true ids in '{truth_name}'", "bold")
    lines = [
        f"Events in an exactly right session: {format_percent(accuracy.exact)}.",
        f"Right links: {format_percent(accuracy.links)}. Following the row before gives "
        f"{format_percent(accuracy.previous_row)}, and standing alone {format_percent(accuracy.alone)}.",
        f"Overlap with the true process map: {format_percent(accuracy.flow)}.",
        f"Sessions: {accuracy.sessions:,} found, {accuracy.true_sessions:,} true.",
    ]
    if accuracy.sure_right is not None:
        precision = format_percent(accuracy.sure_right)
        lines.insert(2, f"Right among the links with a confidence of {HIGH_CONFIDENCE} or more: {precision}.")
    for line in lines:
        writer.print_paragraph(line, indent="  ")
