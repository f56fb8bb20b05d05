"""`score`: how well a model explains a stream of any size."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import fsum, isfinite
from typing import Any, NamedTuple

import numpy as np

from unbraid._arrays import Float64Array, Int64Array
from unbraid._events import UNSEEN, Events, Symbol
from unbraid._events.alphabet import build_code_map
from unbraid._model import Model
from unbraid._progress import log_progress
from unbraid._scan import Scan, as_events_or_scan
from unbraid._scan.stream import map_overlap
from unbraid._summary import Summary, SummaryWriter
from unbraid._text import format_count
from unbraid.errors import InputError
from unbraid.io import Data

TOP_EVENT_COUNT = 5

INFERRED_SESSIONS_WARNING = (
    "This input has no ids, so each event was scored within its most probable session, which makes the total "
    "optimistic. If you have the ids, name them with --case."
)


class SurprisingEvent(NamedTuple):
    event: int
    """The position in the input, from 1."""
    line: int | None
    symbol: Symbol
    bits: float


@dataclass(frozen=True)
class Score:
    """The total surprisal of a stream. Breaks are not counted.

    Attributes
    ----------
    events
        The number of events.
    bits
        Their total surprisal: infinite if any has probability 0.
    bits_per_event_without_memory
        The entropy of the stream's own symbol frequencies.
    impossible_events
        The number of events with probability 0.
    unseen
        The count of each symbol that the model lacks.
    most_surprising
        The five events with the highest surprisal.
    """

    events: int
    bits: float
    bits_per_event_without_memory: float
    impossible_events: int
    unseen: dict[Symbol, int]
    most_surprising: list[SurprisingEvent]

    @property
    def bits_per_event(self) -> float:
        return self.bits / self.events


class _BatchScore(NamedTuple):
    bits: float
    impossible_count: int
    top_events: list[tuple[float, int, int]]
    """The negated bits, the row and the code."""


def score(model: Model, data: Data | Scan) -> Score:
    """Sum `model.surprise(data)`. A large file is processed in batches.

    Parameters
    ----------
    model
        A model of any kind.
    data
        The events to score. A path is read as the model's training data was.

    Examples
    --------
    >>> import unbraid as ub
    >>> score(ub.Chain.from_matrix([[0.5, 0.5], [0.5, 0.5]], ["a", "b"]), list("abba")).bits
    4.0
    """
    if not isinstance(model, Model):
        raise InputError(f"score takes a model first, not a {type(model).__name__}. Fit or load one.")
    return score_events(model, as_events_or_scan(data, like=model.reading), model.surprise)


def score_events(model: Model, events: Events | Scan, compute_surprisal: Callable[[Events], Float64Array]) -> Score:
    """Run `score` with `compute_surprisal` in place of `model.surprise`, so that a caller can cache it."""
    counts = events.frequency
    if not counts.any():
        raise InputError("there are no events to score: the data is empty, or contains only breaks")
    if model.is_session_model and isinstance(events, Scan) and events.n_sequences == 1:
        raise InputError(
            "a log without ids is scored by finding its sessions, which cannot run in batches. Name the column of ids "
            "with --case (case=), or pass a part of the log."
        )
    log_progress("scoring")
    if isinstance(events, Scan):
        batches = list(events.executor.iter_results(map_overlap(events, partial(_score_batch, compute_surprisal))))
    else:
        batches = [_score_batch(compute_surprisal, events, np.arange(len(events)))]
    top_events = sorted(event for batch in batches for event in batch.top_events)[:TOP_EVENT_COUNT]
    lines = _get_line_numbers(events, np.array([row for _, row, _ in top_events]))
    marginal = counts[counts > 0] / counts.sum()
    unseen = np.flatnonzero((build_code_map(events.symbols, model.symbols)[:-1] == UNSEEN) & (counts > 0))
    return Score(
        events=int(counts.sum()),
        bits=fsum(batch.bits for batch in batches),
        bits_per_event_without_memory=float(marginal @ np.log2(1 / marginal)),
        impossible_events=sum(batch.impossible_count for batch in batches),
        unseen={events.symbols[code]: int(counts[code]) for code in unseen},
        most_surprising=[
            SurprisingEvent(row + 1, line, events.symbols[code], -bits)
            for (bits, row, code), line in zip(top_events, lines, strict=True)
        ],
    )


def _score_batch(compute_surprisal: Callable[[Events], Float64Array], events: Events, rows: Int64Array) -> _BatchScore:
    """Score the last `len(rows)` events. Any earlier ones are only their context."""
    codes, bits = events.to_input_order(events.codes)[-len(rows) :], compute_surprisal(events)[-len(rows) :]
    if not (is_event := codes >= 0).all():
        codes, bits, rows = codes[is_event], bits[is_event], rows[is_event]
    if not (count := min(TOP_EVENT_COUNT, len(bits))):
        return _BatchScore(0.0, 0, [])
    top = np.flatnonzero(bits >= np.partition(bits, -count)[-count])
    top = top[np.lexsort((rows[top], -bits[top]))[:count]]
    top_events = zip((-bits[top]).tolist(), rows[top].tolist(), codes[top].tolist(), strict=True)
    return _BatchScore(float(bits.sum()), int(np.isinf(bits).sum()), list(top_events))


def _get_line_numbers(events: Events | Scan, rows: Int64Array) -> list[int | None]:
    if isinstance(events, Scan):
        return events.locate_rows(rows)["line"].to_list()
    return [None] * len(rows) if events.lines is None else list(events.lines[rows].tolist())


@dataclass(frozen=True)
class ScoreSummary(Summary):
    score: Score
    has_inferred_sessions: bool = False

    @property
    def headline(self) -> str:
        if self.score.impossible_events:
            return f"The model gives probability 0 to {format_count(self.score.impossible_events, 'event')}."
        return f"{self.score.bits_per_event:.4f} bits per event ({self.score.bits:,.0f} in all)."

    def to_dict(self) -> dict[str, Any]:
        score = self.score
        return {
            "events": score.events,
            "bits": to_json_number(score.bits),
            "bits_per_event": to_json_number(score.bits_per_event),
            "bits_per_event_without_memory": score.bits_per_event_without_memory,
            "impossible_events": score.impossible_events,
            "unseen": [{"symbol": symbol, "count": count} for symbol, count in score.unseen.items()],
            "most_surprising": [{**row._asdict(), "bits": to_json_number(row.bits)} for row in score.most_surprising],
            "notes": [INFERRED_SESSIONS_WARNING] * self.has_inferred_sessions,
        }

    def render(self, writer: SummaryWriter) -> None:
        score = self.score
        writer.print_paragraph(self.headline, "bold")
        memoryless = score.bits_per_event_without_memory
        writer.print_paragraph(f"Lower is better. The file's own symbol frequencies would take {memoryless:.4f}.")
        if self.has_inferred_sessions:
            writer.print_paragraph(INFERRED_SESSIONS_WARNING, "yellow")
        if score.unseen:
            writer.print_blank_line()
            title = f"{format_count(len(score.unseen), 'symbol')} that the model has never seen"
            writer.print_paragraph(title, "bold cyan")
            by_count = sorted(score.unseen.items(), key=lambda item: -item[1])
            shown, omitted = writer.truncate_list(by_count, TOP_EVENT_COUNT)
            for symbol, count in shown:
                writer.print_row(f"  {count:>7,}x  ", symbol)
            writer.print_omitted_count(omitted)
        writer.print_blank_line()
        writer.print_paragraph("Most surprising", "bold cyan")
        for row in score.most_surprising:
            location = f"event {row.event:,}" if row.line is None else f"line {row.line:,}"
            bits = f"{row.bits:5.1f} bits" if isfinite(row.bits) else "impossible"
            writer.print_row(f"  {bits}  {location}  ", row.symbol)


def to_json_number(value: float) -> float | None:
    """Return None for an infinite `value`, which JSON cannot represent."""
    return value if isfinite(value) else None
