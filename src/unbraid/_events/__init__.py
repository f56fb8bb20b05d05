"""Events: symbols as integer codes in sequences, with their times, fields and input rows."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from unbraid._events.alphabet import BREAK, UNSEEN, Symbol, build_code_map, count_symbols
from unbraid._events.fields import Field, FieldSource, find_column
from unbraid._events.reading import InputFiles, ReadOptions, ReadWarning

if TYPE_CHECKING:
    import polars as pl

__all__ = ["BREAK", "UNSEEN", "EventPreview", "Events", "InputFiles", "ReadOptions", "Symbol"]

MAX_PREVIEW_BYTES = 5_000_000
"""Enough for a bacterial genome, or for 200,000 log lines with their times."""


@dataclass(frozen=True, eq=False, repr=False)
class Events:
    """A stream of events, encoded for counting.

    `codes` and `timestamps` are in *stream order*: sequence by sequence, each sorted by time, ties in file order.
    Results for users are in *input order*; `to_input_order` and `to_stream_order` convert.
    """

    codes: NDArray[np.int32]
    """Each event's index in `symbols`, or BREAK."""
    symbols: list[Symbol]
    """The alphabet."""
    offsets: NDArray[np.int64]
    """Sequence `i` is `codes[offsets[i] : offsets[i + 1]]`."""
    timestamps: NDArray[np.int64] | None = None
    """Each event's time, in microseconds since 1970."""
    rows: NDArray[np.int64] | None = None
    """Each event's index in the input, or None if the two orders agree."""
    cases: list[Symbol] | None = None
    """The name of each sequence: a case id or a FASTA record."""
    lines: NDArray[np.int64] | None = None
    """In input order, the line of the file on which each event starts, counted from 1."""
    layouts: NDArray[np.int32] | None = None
    """For each symbol of a raw log, the index of the layout of its lines. One logger writes one layout."""
    table: Callable[[], pl.DataFrame] | None = None
    """Returns the input's rows, one for each event, with all their columns."""
    reading: ReadOptions | None = None
    """How the file was read."""
    unordered_timestamps: NDArray[np.int64] | None = None
    """In input order, the times as written, if clocks disagree or step. `timestamps` is then None or corrected."""
    files: InputFiles | None = None
    """The files that were read."""
    warnings: tuple[ReadWarning, ...] = ()
    """Assumptions that the reader made, and input that it skipped."""
    field_source: FieldSource | None = None
    """The text from which fields are extracted."""
    writers: list[str | None] | None = None
    """For each symbol of a raw log, the service that writes it, if exactly one does."""
    message_counts: Counter[str] | None = None
    """Where symbols are templates, the event count of each masked message."""
    continues: bool = False
    """For a batch: its first sequence continues the last sequence of the previous batch."""

    @classmethod
    def from_codes(cls, codes: NDArray[np.integer[Any]], symbols: Sequence[Symbol]) -> Events:
        """Create one sequence.

        Parameters
        ----------
        codes
            An index into `symbols` for each event, or -1 for a break.
        symbols
            The alphabet.
        """
        return cls(np.ascontiguousarray(codes, np.int32), list(symbols), np.array([0, len(codes)], np.int64))

    def __len__(self) -> int:
        return len(self.codes)

    def __repr__(self) -> str:
        timed = "" if self.timestamps is None else ", with times"
        return f"Events({len(self):,} events, {len(self.symbols):,} symbols, {self.n_sequences:,} sequences{timed})"

    @property
    def n_sequences(self) -> int:
        return len(self.offsets) - 1

    @property
    def notes(self) -> tuple[str, ...]:
        """The `warnings` about how the input was read, as one sentence each."""
        return tuple(warning.format_message() for warning in self.warnings)

    @property
    def timed(self) -> bool:
        return self.timestamps is not None

    @property
    def frequency(self) -> NDArray[np.int64]:
        """The event count of each symbol."""
        return count_symbols(self.codes, len(self.symbols))

    @property
    def times(self) -> NDArray[np.datetime64] | None:
        """Each event's time, in input order."""
        times = self.unordered_timestamps
        if times is None and self.timestamps is not None:
            times = self.to_input_order(self.timestamps)
        return None if times is None else times.view("datetime64[us]")

    def column(self, name: str) -> pl.Series:
        """Return a value for each event, in input order.

        Parameters
        ----------
        name
            A column of the input, a field such as `service` or `pid`, or for a raw log a regular expression.
        """
        if self.field_source is not None:
            return self.field_source.get_column(self, name)
        table = (self.table or self.to_frame)()
        return table[find_column(name, table.columns, "The input")]

    def extract_fields(self, names: Collection[str] | None = None, *, limit: int | None = None) -> dict[str, Field]:
        """Return the fields of the messages by name. Data without messages has none.

        Parameters
        ----------
        names
            The fields to extract, by default all. Those that no event has are omitted.
        limit
            Use only this many events from the start of the input.
        """
        return {} if self.field_source is None else self.field_source.extract_fields(self, names, limit)

    def list_fields(self) -> pl.DataFrame:
        """Return the `name`, `kind`, `distinct_count`, `event_count` and `unit` of each field, by frequency."""
        import polars as pl

        fields = sorted(self.extract_fields().values(), key=lambda field: (-len(field.rows), field.name))
        rows = [(field.name, field.kind, len(field.categories), len(field.rows), field.unit) for field in fields]
        schema = {"name": str, "kind": str, "distinct_count": int, "event_count": int, "unit": str}
        return pl.DataFrame(rows, schema, orient="row")

    def get_texts(self, rows: ArrayLike, whole: bool = False) -> pl.Series:
        """Return the unmasked text of some events, or their symbols if the input has no text.

        Parameters
        ----------
        rows
            Indices in input order.
        whole
            Return each entry as it is in the input, instead of its first line without the envelope.
        """
        rows = np.asarray(rows, np.int64)
        if self.field_source is None:
            return self.to_frame()["event"].gather(rows).cast(str).alias("text")
        return self.field_source.get_texts(self, rows, whole).alias("text")

    def find_errors(self) -> NDArray[np.bool_]:
        """Return, in input order, whether each event has level ERROR or FATAL, has status 5xx, or reports a crash."""
        if self.field_source is None:
            return np.zeros(len(self), bool)
        is_error = self.field_source.find_error_messages(self)
        if status := self.extract_fields(["status"]).get("status"):
            is_error[status.rows[status.values.str.contains("^5[0-9][0-9]$").to_numpy()]] = True
        return is_error

    def sequences(self) -> list[list[Symbol | None]]:
        """Return the symbols of each sequence, with None at a break."""
        symbols = np.array([*self.symbols, None], object)[self.codes]
        return [symbols[start:stop].tolist() for start, stop in pairwise(self.offsets)]

    def get_sequence_indices(self) -> NDArray[np.int64]:
        """The sequence of each event, in stream order."""
        return np.repeat(np.arange(self.n_sequences), np.diff(self.offsets))

    def to_input_order[Value: np.generic](self, values: NDArray[Value]) -> NDArray[Value]:
        """Reorder `values`, which has an element or a row for each event, from stream order to input order."""
        if self.rows is None:
            return values
        reordered = np.empty_like(values)
        reordered[self.rows] = values
        return reordered

    def to_stream_order[Value: np.generic](self, values: NDArray[Value]) -> NDArray[Value]:
        """Reorder `values`, which has an element or a row for each event, from input order to stream order."""
        return values if self.rows is None else values[self.rows]

    def map_codes(self, alphabet: Sequence[Symbol]) -> NDArray[np.int32]:
        """`codes` as indices into `alphabet`, with UNSEEN for the symbols that it lacks."""
        return self.codes if list(alphabet) == self.symbols else build_code_map(self.symbols, alphabet)[self.codes]

    def with_alphabet(self, alphabet: Sequence[Symbol]) -> Events:
        """These events, encoded by an `alphabet` that holds all their symbols."""
        writers = None
        if self.writers is not None:
            by_code = dict(zip(build_code_map(self.symbols, alphabet).tolist(), self.writers, strict=False))
            writers = [by_code.get(code) for code in range(len(alphabet))]
        return replace(self, codes=self.map_codes(alphabet), symbols=list(alphabet), writers=writers)

    def with_timestamps(self, timestamps: NDArray[np.int64]) -> Events:
        """These events with each sequence sorted by `timestamps`, which are microseconds in input order."""
        timestamps = self.to_stream_order(timestamps)
        backward_steps = np.flatnonzero(timestamps[1:] < timestamps[:-1]) + 1
        if np.isin(backward_steps, self.offsets).all():
            return replace(self, timestamps=timestamps)
        order = np.lexsort((timestamps, self.get_sequence_indices()) if self.n_sequences > 1 else (timestamps,))
        rows = order if self.rows is None else self.rows[order]
        return replace(self, codes=self.codes[order], timestamps=timestamps[order], rows=rows)

    def drop_leading_rows(self, count: int) -> Events:
        """These events without the first `count` of the input, and without the sequences that become empty."""
        if not count:
            return self
        rows, table = self.to_stream_order(np.arange(len(self))) - count, self.table
        is_kept = rows >= 0
        sizes = np.bincount(self.get_sequence_indices()[is_kept], minlength=self.n_sequences)
        sequences = np.flatnonzero(sizes) if is_kept.any() else np.zeros(1, np.int64)
        unordered = self.unordered_timestamps
        return replace(
            self,
            codes=self.codes[is_kept],
            offsets=np.append(0, np.cumsum(sizes[sequences])),
            timestamps=None if self.timestamps is None else self.timestamps[is_kept],
            rows=None if self.rows is None else rows[is_kept],
            cases=self.cases and [self.cases[index] for index in sequences],
            lines=None if self.lines is None else self.lines[count:],
            table=None if table is None else lambda: table().slice(count),
            unordered_timestamps=None if unordered is None else unordered[count:],
            field_source=self.field_source and _SuffixSource(self, self.field_source, count),
        )

    def to_frame(self) -> pl.DataFrame:
        """Return a row for each event, in input order: `event`, and `time` and `case` where there are any."""
        import polars as pl

        def decode(name: str, names: Sequence[Symbol], codes: NDArray[np.integer[Any]]) -> pl.Series:
            return pl.Series(name, [*names, None], strict=False).gather(self.to_input_order(codes))

        columns = [decode("event", self.symbols, self.codes)]
        if (times := self.times) is not None:
            columns.insert(0, pl.Series("time", times))
        if self.cases is not None or self.n_sequences > 1:
            columns.append(decode("case", self.cases or range(self.n_sequences), self.get_sequence_indices()))
        return pl.DataFrame(columns)


@dataclass(frozen=True)
class _SuffixSource:
    """The FieldSource of the events of `parent` from input index `start` on."""

    parent: Events
    source: FieldSource
    start: int

    def extract_fields(self, events: Events, names: Collection[str] | None, limit: int | None) -> dict[str, Field]:
        fields = self.parent.extract_fields(names, limit=limit and limit + self.start).values()
        selected = (field.select(field.rows >= self.start) for field in fields)
        return {field.name: replace(field, rows=field.rows - self.start) for field in selected if len(field.rows)}

    def get_column(self, events: Events, name: str) -> pl.Series:
        return self.parent.column(name).slice(self.start)

    def get_texts(self, events: Events, rows: NDArray[np.int64], whole: bool) -> pl.Series:
        return self.parent.get_texts(rows + self.start, whole)

    def find_error_messages(self, events: Events) -> NDArray[np.bool_]:
        return self.source.find_error_messages(self.parent)[self.start :]


@dataclass(frozen=True, eq=False)
class EventPreview:
    """A copy of the first events in stream order. It holds no row of the input and no reference to the stream."""

    total_count: int
    """The event count of the whole stream."""
    paths: tuple[Path, ...]
    rows: NDArray[np.int64] | None
    """Each copied event's index in the input, or None if the two orders agree."""
    _codes: NDArray[np.signedinteger[Any]]
    _attributes: dict[str, Any]

    @classmethod
    def from_events(cls, events: Events) -> EventPreview:
        dtype = np.min_scalar_type(-len(events.symbols) - 1)
        event_bytes = dtype.itemsize + 8 * sum(
            each is not None for each in (events.timestamps, events.rows, events.lines)
        )
        sequence_bytes = (8 if events.cases is None else 80) * events.n_sequences / max(len(events), 1)
        count = min(len(events), int(MAX_PREVIEW_BYTES / (event_bytes + sequence_bytes)))
        sequence_count = max(int(np.searchsorted(events.offsets, count)), 1)
        rows = None if events.rows is None else events.rows[:count].copy()
        attributes = {
            "symbols": list(events.symbols),
            "offsets": np.append(events.offsets[:sequence_count], count),
            "timestamps": None if events.timestamps is None else events.timestamps[:count].copy(),
            "cases": None if events.cases is None else events.cases[:sequence_count],
            "lines": None if events.lines is None else events.lines[slice(count) if rows is None else rows].copy(),
            "reading": events.reading,
        }
        paths = events.files.paths if events.files else ()
        return cls(len(events), paths, rows, events.codes[:count].astype(dtype), attributes)

    def to_events(self) -> Events:
        """The copied events, whose input order is their stream order."""
        return Events(self._codes.astype(np.int32), **self._attributes)
