"""Session keys: the fields that identify a session, and their application to a file or to consecutive batches."""

from collections.abc import Mapping, Sequence
from typing import Annotated, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from unbraid._events import Events, Symbol
from unbraid._events.alphabet import build_code_map
from unbraid._events.fields import Field
from unbraid._sessions.data import HIGH_CONFIDENCE, NONE
from unbraid.errors import InputError

ABSENT = np.uint64(0)
"""The hash of an event that has no value of a key."""

PLACEHOLDERS = ("", "-", "null", "NULL", "None", "none", "nil", "N/A", "undefined", "unknown")
"""Values that loggers write for a missing id."""

_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class KeyField(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """A field that holds the value of a key, in the templates `symbols`, or in all templates if that is empty."""

    name: str
    symbols: tuple[Symbol, ...] = ()


class SessionKey(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """One identifier, which may have several field names, and the rules that separate its reuses."""

    fields: tuple[KeyField, ...]
    qualifiers: tuple[str, ...] = ()
    """Fields that must be equal too, such as the host of a pid."""
    end_symbols: tuple[Symbol, ...] = ()
    start_symbols: tuple[Symbol, ...] = ()
    """A transition from one of `end_symbols` to one of `start_symbols` starts a new session."""
    max_gap: Annotated[float, msgspec.Meta(ge=0)] | None = None
    """So does a gap of more than this many seconds."""
    confidence: Annotated[float, msgspec.Meta(ge=0, le=1)] = 1.0
    """The confidence of the links that the key makes."""
    follows_referrers: bool = False
    """Whether the referrers of an access log separate the visitors who share the key."""
    is_explicit: bool = False
    """Whether the user named the fields. They are then read with `Events.column`."""

    @property
    def is_uncertain(self) -> bool:
        """Whether the key may be cut at the wrong step of its cycle."""
        return bool(self.end_symbols) and self.confidence < HIGH_CONFIDENCE


class KeyedBatch(NamedTuple):
    """All that `SessionTracker` needs of some events, in input order. A worker extracts it."""

    hashes: NDArray[np.uint64]
    """`hashes[key, event]`, or ABSENT."""
    is_end: NDArray[np.bool_]
    is_start: NDArray[np.bool_]
    """`[key, event]`: whether the event has one of the key's `end_symbols`, or `start_symbols`."""
    timestamps: NDArray[np.int64] | None


def list_key_names(keys: Sequence[SessionKey]) -> list[str]:
    """Return the names of the fields and qualifiers of `keys`, each once."""
    names = (name for key in keys for name in (*(field.name for field in key.fields), *key.qualifiers))
    return list(dict.fromkeys(names))


def hash_field(events: Events, fields: Mapping[str, Field], name: str, *, is_explicit: bool) -> NDArray[np.uint64]:
    """Return the hash of `name` for each event in input order, or ABSENT. An explicit name may be any column."""
    hashes = np.zeros(len(events), np.uint64)
    if (field := fields.get(name)) is not None:
        hashes[field.rows] = np.where(field.values.is_in(PLACEHOLDERS).to_numpy(), ABSENT, field.hashes)
    elif is_explicit:
        try:
            values = events.column(name).cast(str).str.strip_chars().fill_null("")
        except InputError:  # A batch may lack a field. `create_explicit_keys` has validated the name.
            return hashes
        hashes = np.where(values.is_in(PLACEHOLDERS).to_numpy(), ABSENT, values.hash().to_numpy())
    return hashes


def _match_symbols(events: Events, symbols: Sequence[Symbol]) -> NDArray[np.bool_]:
    is_selected = build_code_map(events.symbols, symbols)[:-1] >= 0
    return np.asarray(np.append(is_selected, False)[events.to_input_order(events.codes)])


def extract_keys(keys: Sequence[SessionKey], events: Events, fields: Mapping[str, Field] | None = None) -> KeyedBatch:
    """Read the values of `keys` from `events`, or from `fields` if those are already extracted."""
    fields = events.extract_fields(list_key_names(keys)) if fields is None else fields
    hashes = np.zeros((len(keys), len(events)), np.uint64)
    is_end, is_start = np.zeros(hashes.shape, bool), np.zeros(hashes.shape, bool)
    for index, (key, key_hashes) in enumerate(zip(keys, hashes, strict=True)):
        for field in key.fields:
            is_open = key_hashes == ABSENT
            if field.symbols:
                is_open &= _match_symbols(events, field.symbols)
            np.copyto(key_hashes, hash_field(events, fields, field.name, is_explicit=key.is_explicit), where=is_open)
        for name in key.qualifiers:
            qualified = key_hashes * _HASH_MULTIPLIER + hash_field(events, fields, name, is_explicit=key.is_explicit)
            np.copyto(key_hashes, qualified, where=key_hashes != ABSENT)
        if key.end_symbols:
            is_end[index] = _match_symbols(events, key.end_symbols)
            is_start[index] = _match_symbols(events, key.start_symbols)
    timestamps = None if events.timestamps is None else events.to_input_order(events.timestamps)
    return KeyedBatch(hashes, is_end, is_start, timestamps)


_LAST_EVENT = np.dtype([("hash", np.uint64), ("label", np.int64), ("timestamp", np.int64), ("is_end", np.bool_)])


class SessionTracker:
    """Numbers the sessions of consecutive batches by their keys.

    The first key defines the sessions. Each later key extends them to the events that share its value, and never
    merges two of them. The state is one record for each distinct value.
    """

    def __init__(self, keys: Sequence[SessionKey]) -> None:
        self.keys = tuple(keys)
        self.session_count = 0
        self._last_events = [np.empty(0, _LAST_EVENT) for _ in keys]

    def label_events(self, events: Events) -> NDArray[np.int64]:
        """Return the session number of each event in input order, or -1 if it has no key.

        A session keeps its number in later batches.
        """
        return self.label_batch(extract_keys(self.keys, events))

    def label_batch(self, batch: KeyedBatch) -> NDArray[np.int64]:
        """`label_events` for values that are already extracted."""
        size = batch.hashes.shape[1]
        timestamps = np.zeros(size, np.int64) if batch.timestamps is None else batch.timestamps
        time_order, labels = np.argsort(timestamps, kind="stable"), np.full(size, NONE, np.int64)
        for index, hashes in enumerate(batch.hashes):
            rows = time_order[hashes[time_order] != ABSENT]
            if len(rows):
                rows = rows[np.argsort(hashes[rows], kind="stable")]
                events = np.empty(len(rows), _LAST_EVENT)
                events["hash"], events["label"] = hashes[rows], labels[rows]
                events["timestamp"], events["is_end"] = timestamps[rows], batch.is_end[index, rows]
                labels[rows] = self._extend_labels(index, events, batch.is_start[index, rows])
        return labels

    def expire_values(self, timestamp: int) -> None:
        """Forget the values that were last seen before `timestamp`, in microseconds, to bound the state."""
        self._last_events = [last[last["timestamp"] >= timestamp] for last in self._last_events]

    def _extend_labels(
        self, key_index: int, events: NDArray[np.void], is_start: NDArray[np.bool_]
    ) -> NDArray[np.int64]:
        """Label `events`, which are sorted by hash and time, and remember the last event of each value."""
        key, last, hashes = self.keys[key_index], self._last_events[key_index], events["hash"]
        firsts = np.flatnonzero(np.append(True, hashes[1:] != hashes[:-1]))
        positions = np.searchsorted(last["hash"], hashes[firsts])
        is_known = positions < len(last)
        is_known[is_known] = last["hash"][positions[is_known]] == hashes[firsts[is_known]]
        previous = np.roll(events, 1)
        previous["label"] = NONE
        previous[firsts[is_known]] = last[positions[is_known]]
        is_boundary = previous["is_end"] & is_start
        is_boundary[firsts[~is_known]] = True
        if key.max_gap is not None:
            is_boundary |= events["timestamp"] - previous["timestamp"] > round(key.max_gap * 1e6)
        labels = np.where((events["label"] < 0) & ~is_boundary, previous["label"], events["label"])
        is_boundary[firsts] = True
        events["label"] = labels = self._fill_segments(labels, is_boundary)
        lasts = events[np.append(firsts[1:], len(events)) - 1]
        last[positions[is_known]] = lasts[is_known]
        self._last_events[key_index] = np.insert(last, positions[~is_known], lasts[~is_known])
        return labels

    def _fill_segments(self, labels: NDArray[np.int64], is_boundary: NDArray[np.bool_]) -> NDArray[np.int64]:
        """Give each unlabelled event the previous label of its segment, else the next one, else a new one."""
        starts, segments = np.flatnonzero(is_boundary), is_boundary.cumsum() - 1
        labelled = np.flatnonzero(labels >= 0)
        first_labels = np.full(len(starts), NONE, np.int64)
        first_labels[segments[labelled[::-1]]] = labels[labelled[::-1]]
        is_new = first_labels < 0
        first_labels[is_new] = self.session_count + np.arange(np.count_nonzero(is_new))
        self.session_count += int(np.count_nonzero(is_new))
        labels[starts] = first_labels
        return labels[np.maximum.accumulate(np.arange(len(labels)) * (labels >= 0))]


def set_max_gap(keys: Sequence[SessionKey], max_gap: float) -> tuple[SessionKey, ...]:
    """Return `keys` with a longest pause of `max_gap` seconds."""
    return tuple(msgspec.structs.replace(key, max_gap=max_gap) for key in keys)
