"""The input of every detector: a batch of events, and their grouping into sessions."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import polars as pl
from numpy.typing import ArrayLike, NDArray

from unbraid._arrays import Int64Array
from unbraid._events import Events, Symbol
from unbraid._events.fields import Field, FieldSource
from unbraid.io.logs.secrets import mask_secrets

LINE_BITS = 40
"""A location is a line number in this many low bits, with the index of its file above them."""


class FieldValues(NamedTuple):
    """The values of one field, in time order."""

    indices: Int64Array
    values: pl.Series


@dataclass(frozen=True)
class SessionBatch:
    """The sessions that are open during a batch. Session `i` has the events `indices[offsets[i] : offsets[i + 1]]`."""

    indices: Int64Array
    offsets: Int64Array
    codes: NDArray[np.int32]
    """The code of each event of `indices`."""
    previous: Int64Array
    """The index of each session among those that the previous batch left open, or -1."""
    cases: NDArray[np.object_]
    event_counts: Int64Array
    """This and the `last_` arrays include earlier batches."""
    last_codes: NDArray[np.int32]
    last_locations: Int64Array
    last_timestamps: Int64Array
    is_closed: NDArray[np.bool_]
    is_left_censored: NDArray[np.bool_]
    """The session may have started before the input did."""
    is_right_censored: NDArray[np.bool_]
    """The session may continue after the input ends."""

    def __len__(self) -> int:
        return len(self.previous)

    @cached_property
    def session_indices(self) -> Int64Array:
        """The session of each event of `indices`."""
        return np.repeat(np.arange(len(self)), np.diff(self.offsets))

    @property
    def is_complete(self) -> NDArray[np.bool_]:
        return ~self.is_left_censored & ~self.is_right_censored

    def restore_state(self, stored: NDArray[Any] | None, initial: ArrayLike | None) -> NDArray[Any]:
        """Return a value for each session: that of `stored` (one for each open session) or, if it is new, `initial`."""
        return restore_values(self.previous, stored, initial)


def restore_values(previous: Int64Array, stored: NDArray[Any] | None, initial: ArrayLike | None) -> NDArray[Any]:
    """Return `stored[previous]`, with `initial` where `previous` is -1."""
    values = np.full((len(previous), *np.shape(np.asarray(initial))), initial)
    if stored is not None and len(stored):
        values[previous >= 0] = stored[previous[previous >= 0]]
    return values


@dataclass(frozen=True)
class Batch:
    """Events in stream order. Fields and raw text are fetched from `inputs` on demand."""

    codes: NDArray[np.int32]
    """Indices into the baseline's known symbols, or UNSEEN or BREAK."""
    local_codes: NDArray[np.int32]
    symbols: list[Symbol]
    """The alphabet of `local_codes`."""
    locations: Int64Array
    timestamps: Int64Array | None
    offsets: Int64Array
    """The boundaries of the sequences of the input."""
    cases: list[Symbol] | None
    continues: bool
    """The first sequence continues the last sequence of the previous batch."""
    session_labels: Int64Array | None
    """The session that the baseline's keys give each event, or -1."""
    inputs: tuple[Events, ...]
    input_indices: NDArray[np.int32]
    rows: Int64Array
    """Event `i` is the input row `rows[i]` of `inputs[input_indices[i]]`."""
    sessions: SessionBatch | None = None
    start_time: int | None = None
    """The first timestamp of the whole input, in microseconds."""
    end_time: int | None = None
    """The time up to which the input is complete."""
    is_case_final: NDArray[np.bool_] | None = None
    """Whether the case of each event is known to have no event in a later batch."""

    @classmethod
    def from_events(cls, events: Events, known_symbols: Sequence[Symbol], locations: Int64Array) -> Self:
        """Wrap `events`, given the location of each in input order."""
        is_stream = events.n_sequences == 1 and not (events.reading and events.reading.sequence_a_line)
        return cls(
            codes=events.map_codes(known_symbols),
            local_codes=events.codes,
            symbols=events.symbols,
            locations=events.to_stream_order(locations),
            timestamps=events.timestamps,
            offsets=events.offsets,
            cases=events.cases,
            continues=events.continues or (is_stream and events.cases is None),
            session_labels=None,
            inputs=(events,),
            input_indices=np.zeros(len(events), np.int32),
            rows=np.arange(len(events)) if events.rows is None else events.rows,
        )

    def __len__(self) -> int:
        return len(self.codes)

    @cached_property
    def time_order(self) -> Int64Array:
        """The indices of the events, sorted by time and then by location."""
        if len(self.offsets) <= 2:
            return np.arange(len(self))
        return np.lexsort((self.locations,) if self.timestamps is None else (self.locations, self.timestamps))

    def take_events(self, indices: Int64Array) -> Self:
        """Return the events at `indices`, which must be grouped by sequence, without the sequences that lose all."""
        sequences = np.searchsorted(self.offsets, indices, side="right") - 1
        starts = np.flatnonzero(np.diff(sequences, prepend=-1))
        used, input_indices = np.unique(self.input_indices[indices], return_inverse=True)
        return replace(
            self,
            codes=self.codes[indices],
            local_codes=self.local_codes[indices],
            locations=self.locations[indices],
            timestamps=None if self.timestamps is None else self.timestamps[indices],
            offsets=np.append(starts, len(indices)),
            cases=self.cases and [self.cases[index] for index in sequences[starts].tolist()],
            session_labels=None if self.session_labels is None else self.session_labels[indices],
            inputs=tuple(self.inputs[index] for index in used),
            input_indices=input_indices.astype(np.int32),
            rows=self.rows[indices],
            sessions=None,
        )

    @classmethod
    def merge_by_time(cls, batches: Sequence[Self]) -> Self:
        """Join `batches`, which have timestamps: sequences with one case become one, and each is sorted by time."""
        code_of: dict[Symbol, int] = {}
        sequence_of: dict[Symbol, int] = {}
        local_codes, sequences, input_indices, input_count = [], [], [], 0
        for batch in batches:
            code_map = np.full(len(batch.symbols) + 1, -1, np.int32)
            used = np.flatnonzero(np.bincount(batch.local_codes + 1)[1:]).tolist()
            code_map[used] = [code_of.setdefault(batch.symbols[code], len(code_of)) for code in used]
            local_codes.append(code_map[batch.local_codes])
            cases = batch.cases or [0] * (len(batch.offsets) - 1)
            indices = np.array([sequence_of.setdefault(case, len(sequence_of)) for case in cases], np.int64)
            sequences.append(np.repeat(indices, np.diff(batch.offsets)))
            input_indices.append(batch.input_indices + input_count)
            input_count += len(batch.inputs)
        sequence_indices = np.concatenate(sequences)
        order = np.lexsort((np.concatenate([np.asarray(batch.timestamps) for batch in batches]), sequence_indices))

        def join_arrays(name: str) -> NDArray[Any]:
            return np.concatenate([getattr(batch, name) for batch in batches])[order]

        return cls(
            codes=join_arrays("codes"),
            local_codes=np.concatenate(local_codes)[order],
            symbols=list(code_of),
            locations=join_arrays("locations"),
            timestamps=join_arrays("timestamps"),
            offsets=np.append(0, np.bincount(sequence_indices, minlength=len(sequence_of)).cumsum()),
            cases=list(sequence_of) if any(batch.cases for batch in batches) else None,
            continues=True,
            session_labels=None if batches[0].session_labels is None else join_arrays("session_labels"),
            inputs=tuple(events for batch in batches for events in batch.inputs),
            input_indices=np.concatenate(input_indices)[order],
            rows=join_arrays("rows"),
        )

    def get_fields(self, names: Collection[str], *, as_numbers: bool = False) -> dict[str, FieldValues]:
        """Return the values of those fields of `names` that occur: as text, or as numbers with NaN for other text."""
        parts: dict[str, list[FieldValues]] = {}
        for events, rank_of_row in zip(self.inputs, self._time_ranks, strict=True) if names else ():
            for name, field in events.extract_fields(list(names)).items():
                values = pl.Series(field.numbers) if as_numbers else field.values
                parts.setdefault(name, []).append(FieldValues(rank_of_row[field.rows], values))
        fields = {}
        for name, pieces in parts.items():
            ranks = np.concatenate([piece.indices for piece in pieces])
            order = np.argsort(ranks, kind="stable")[np.count_nonzero(ranks < 0) :]
            values = pl.concat([piece.values for piece in pieces]).gather(order)
            fields[name] = FieldValues(self.time_order[ranks[order]], values)
        return fields

    def describe_events(self, indices: Int64Array) -> list[tuple[str, bool]]:
        """Return the first raw line of each event of `indices`, with secrets masked, and whether it is an error."""
        descriptions = [("", False)] * len(indices)
        for input_index in np.unique(self.input_indices[indices]).tolist():
            events, selected = self.inputs[input_index], np.flatnonzero(self.input_indices[indices] == input_index)
            rows = self.rows[indices[selected]]
            texts = mask_secrets(events.get_texts(rows, whole=True).cast(pl.String).str.extract(r"^(.*)"))
            for index, text, is_error in zip(selected, texts, events.find_errors()[rows].tolist(), strict=True):
                descriptions[index] = text or "", is_error
        return descriptions

    def find_indices(self, locations: Int64Array) -> Int64Array:
        """Return the index of an event at each of `locations`, or -1."""
        if not len(self) or not len(locations):
            return np.full(len(locations), -1)
        order = self._location_order
        indices = order[np.searchsorted(self.locations, locations, sorter=order).clip(max=len(self) - 1)]
        return np.where(self.locations[indices] == locations, indices, -1)

    @cached_property
    def _time_ranks(self) -> list[Int64Array]:
        """For each row of each input, its position in `time_order`, or -1 if it is not in this batch."""
        tables = [np.full(len(events), -1) for events in self.inputs]
        for input_index, table in enumerate(tables):
            ranks = np.flatnonzero(self.input_indices[self.time_order] == input_index)
            table[self.rows[self.time_order[ranks]]] = ranks
        return tables

    @cached_property
    def _location_order(self) -> Int64Array:
        return np.argsort(self.locations, kind="stable")


class _CachedFields:
    """A `FieldSource` that extracts the fields `names`, or all, in one pass on first use."""

    def __init__(self, source: FieldSource, names: Collection[str] | None) -> None:
        self._source, self._names = source, names
        self._fields: dict[str, Field] | None = None

    def extract_fields(self, events: Events, names: Collection[str] | None, limit: int | None) -> dict[str, Field]:
        if limit is not None or (self._names is not None and (names is None or not set(names) <= set(self._names))):
            return self._source.extract_fields(events, names, limit)
        if self._fields is None:
            self._fields = self._source.extract_fields(events, self._names, None)
        return {name: field for name, field in self._fields.items() if names is None or name in names}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._source, name)


def cache_fields(events: Events, names: Collection[str] | None) -> Events:
    """Return `events` with a cache of the fields `names`, or of all."""
    return (
        events
        if events.field_source is None
        else replace(events, field_source=_CachedFields(events.field_source, names))
    )


def map_codes(table: Sequence[int] | Int64Array, codes: NDArray[np.integer[Any]]) -> Int64Array:
    """Return `table[codes]`, with -1 for a code outside `table`, such as that of a new or accepted symbol."""
    return np.array([*table, -1], np.int64)[np.where((codes >= 0) & (codes < len(table)), codes, -1)]
