"""The events that a page plots, and their tooltips."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unbraid._events import EventPreview, Events
from unbraid._report.formatting import format_label, format_timestamp
from unbraid._text import format_count

SIMULATED_EVENT_COUNT = 2000
"""The number of events that are simulated for a model without data."""


@dataclass(frozen=True, eq=False)
class PlotData:
    events: Events
    total_count: int
    """The length of the whole stream, of which `events` may be a prefix."""
    paths: tuple[Path, ...] = ()
    rows: NDArray[np.integer[Any]] | None = None
    """The input row of each event, unless the stream is in input order."""
    is_preview: bool = False
    """Whether no data was passed, and the start of the training data is plotted instead."""
    is_simulated: bool = False

    @classmethod
    def from_events(cls, events: Events) -> PlotData:
        return cls(events, len(events), events.files.paths if events.files else (), events.rows)

    @classmethod
    def from_preview(cls, preview: EventPreview) -> PlotData:
        return cls(preview.to_events(), preview.total_count, preview.paths, preview.rows, is_preview=True)

    @classmethod
    def from_simulation(cls, events: Events) -> PlotData:
        return cls(events, len(events), is_simulated=True)

    def format_title(self, noun: str) -> str:
        """Return "`noun` of" the name of the input. Its directory is omitted, because pages are shared."""
        suffix = f" and {format_count(len(self.paths) - 1, 'more file')}" * (len(self.paths) > 1)
        return f"{noun} of {format_label(self.paths[0].name)}{suffix}" if self.paths else noun

    def describe_coverage(self, training_event_count: int | None) -> str:
        """Return a note if the events are simulated, truncated or not the training data, and otherwise ""."""
        if self.is_simulated:
            return "These events are simulated, since this model holds no data. To see real ones, give the report data."
        if self.is_preview and len(self.events) < self.total_count:
            return (
                f"The model keeps only the first {len(self.events):,} of its {self.total_count:,} events. "
                "To see them all, give the report the data."
            )
        sizes = None, self.total_count, np.count_nonzero(self.events.codes >= 0)
        if not self.is_preview and training_event_count not in sizes:
            size = format_count(self.total_count, "event")
            return f"The finding is about the data that made the model. The figures show other data, of {size}."
        return ""

    def format_location(self, index: int) -> str:
        """Format the line, time and case of the event at `index` in stream order."""
        events, rows = self.events, self.rows
        parts = [f"event {(index if rows is None else rows[index]) + 1:,}"]
        if events.lines is not None:
            parts = [f"line {events.lines[index if events.rows is None else events.rows[index]]}"]
        if events.timestamps is not None:
            parts.append(format_timestamp(int(events.timestamps[index])))
        if events.cases is not None:
            parts.append(f"in {format_label(events.cases[self.find_sequence(index)])}")
        return ", ".join(parts)

    def find_sequence(self, index: int) -> int:
        return int(np.searchsorted(self.events.offsets, index, side="right")) - 1

    def format_tooltip(self, index: int) -> str:
        code = self.events.codes[index]
        return f"{format_label(self.events.symbols[code]) if code >= 0 else '(empty)'}\n{self.format_location(index)}"

    def slice_events(self, start: int, stop: int) -> Events:
        """Return the events from `start` to `stop` in stream order."""
        offsets = self.events.offsets
        inner_offsets = offsets[np.searchsorted(offsets, start, side="right") : np.searchsorted(offsets, stop)]
        return Events(self.events.codes[start:stop], self.events.symbols, np.r_[start, inner_offsets, stop] - start)


def compute_bin_edges(size: int, max_bins: int) -> NDArray[np.int64]:
    """Divide `size` indices into at most `max_bins` bins of nearly equal length."""
    return np.arange(min(size, max_bins) + 1) * size // max(min(size, max_bins), 1)


def count_by_bin(values: NDArray[np.integer[Any]], edges: NDArray[np.int64], value_count: int) -> NDArray[np.int64]:
    """Return `counts[bin, value]` for the values from 0 to `value_count - 1`. Negative values are ignored."""
    parts = np.split(values, edges[1:-1])
    return np.array([np.bincount(part[part >= 0], minlength=value_count) for part in parts])
