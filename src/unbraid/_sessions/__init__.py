"""Sessions: concurrent instances of one process that share every symbol, in memory or in a `Scan`."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, overload

import numpy as np
from numpy.typing import NDArray

from unbraid._events import Events
from unbraid._scan import Scan
from unbraid._sessions.data import NONE
from unbraid._sessions.inputs import Column, Columns, Duration, SessionConstraints, Symbols, read_events
from unbraid._sessions.key_search import CONFIG, create_explicit_keys, find_keys
from unbraid._sessions.keys import KeyedBatch, SessionKey, SessionTracker, extract_keys
from unbraid._sessions.model import Process, Rules, Sessions, recover_sessions
from unbraid.errors import InputError, validate_integer

if TYPE_CHECKING:
    from unbraid.io import Data

__all__ = ["NoKeyError", "Process", "SessionScan", "Sessions", "sessions"]


@overload
def sessions(
    data: Scan, *, keys: str | Sequence[str] | None = ..., max_gap: Duration | None = ..., seed: int = ...
) -> SessionScan: ...
@overload
def sessions(
    data: Data,
    *,
    keys: str | Sequence[str] | None = ...,
    times: Column | None = ...,
    known: Column | None = ...,
    evidence: Columns | None = ...,
    starts: Symbols | None = ...,
    ends: Symbols | None = ...,
    max_gap: Duration | None = ...,
    seed: int = ...,
) -> Sessions: ...
def sessions(
    data: Data | Scan,
    *,
    keys: str | Sequence[str] | None = None,
    times: Column | None = None,
    known: Column | None = None,
    evidence: Columns | None = None,
    starts: Symbols | None = None,
    ends: Symbols | None = None,
    max_gap: Duration | None = None,
    seed: int = 0,
) -> Sessions | SessionScan:
    """Give each event a session, where many copies of one process run concurrently, and learn that process.

    Parameters
    ----------
    data
        The events. The cases that they were read with are never used. A `Scan` needs a key.
    keys
        The fields or columns that identify a session. By default they are found among the fields of messages, unless
        `known` is given. `[]` uses no field.
    times
        The name of a column, or a time for each event. By default the events' own times.
    known
        Ids for some rows, which are never contradicted. None, NaN, empty text and -1 mean no id.
    evidence
        Columns, such as user or host, that may keep their value along a session. Their weight is learned.
    starts, ends
        The only symbols with which sessions begin, or end, as far as the log allows.
    max_gap
        The longest pause in a session, in seconds.
    seed
        The seed of the search.

    Returns
    -------
    Sessions or SessionScan
        If the log shows no order, `any_found` is false and each event stands alone.
    """
    seed, names = validate_integer("seed", seed), _validate_key_names(keys)
    if names and known is not None:
        raise InputError("keys and known both give ids. Omit one of them.")
    constraints = SessionConstraints(
        times=times, known=known, evidence=evidence, starts=starts, ends=ends, max_gap=max_gap
    )
    if not isinstance(data, Scan):
        events = read_events(data, times)
        return recover_sessions(events, constraints, _select_fields(events, names if known is None else []), seed)
    if any(argument is not None for argument in (times, known, evidence, starts, ends)):
        raise InputError("times, known, evidence, starts and ends need all events in memory. Give what `read` returns.")
    head = data.read_head(CONFIG.sample_size)
    if not (fields := _select_fields(head, names)).keys:
        raise NoKeyError("no session key was found, and linking needs all events in memory. Name a key, or use `read`.")
    return SessionScan(data, recover_sessions(head, constraints, fields, seed))


class NoKeyError(InputError):
    """A `Scan` has no key, so its sessions cannot be found by batches."""


def _validate_key_names(keys: Any) -> list[str] | None:
    names = [keys] if isinstance(keys, str) else keys
    if names is not None and not (isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)):
        raise InputError("keys must be None or a list of field names. Give an id for each event as known=.")
    return None if names is None else list(names)


def _select_fields(events: Events, names: Sequence[str] | None) -> Rules:
    if names is not None:
        return Rules(keys=create_explicit_keys(events, names))
    keys, context = find_keys(events)
    return Rules(keys=keys, context=context, uses_durations=bool(events.extract_fields(limit=CONFIG.sample_size)))


class SessionScan:
    """The keyed sessions of a `Scan`. Memory grows with the number of ids, not of events.

    An event without a key stands alone, with a confidence of 0, and referrers are not followed.
    """

    head: Sessions
    """The sessions of the first events, on which the keys were chosen and `model` was learned."""

    def __init__(self, scan: Scan, head: Sessions) -> None:
        self.head, self._scan = head, scan
        self._totals: tuple[int, int] | None = None

    def __repr__(self) -> str:
        return f"SessionScan({len(self._scan):,} events, by {', '.join(self.keys)})"

    @property
    def model(self) -> Process:
        return self.head.model

    @property
    def keys(self) -> list[str]:
        return self.head.keys

    @property
    def event_count(self) -> int:
        return len(self._scan)

    @property
    def n_sessions(self) -> int:
        return self._get_totals()[0]

    @property
    def unkeyed_count(self) -> int:
        """The events that have no key."""
        return self._get_totals()[1]

    @property
    def labels(self) -> NDArray[np.int64]:
        """The session of every event, in input order and in memory."""
        return np.concatenate([columns["session"] for columns in self.iterate_batches()])

    def iterate_batches(self) -> Iterator[dict[str, NDArray[Any]]]:
        """Read the input again, and yield the `session` and `confidence` of each batch of events, in input order."""
        keys = self.model.rules.keys
        tracker, numbers, session_count, unkeyed_count = SessionTracker(keys), np.empty(0, np.int64), 0, 0
        for batch in self._scan.map_batches(partial(_extract_batch, keys)):
            labels = tracker.label_batch(batch)
            numbers = np.pad(numbers, (0, tracker.session_count + 1 - len(numbers)), constant_values=NONE)
            # Sessions are renumbered in the order of their first rows. The last entry of `numbers` stays NONE.
            is_unkeyed, is_first = labels < 0, labels < 0
            is_first[np.unique(labels, return_index=True)[1]] = True
            is_first &= numbers[labels] < 0
            new_numbers = session_count + is_first.cumsum() - 1
            numbers[labels[is_first & ~is_unkeyed]] = new_numbers[is_first & ~is_unkeyed]
            session_count += int(is_first.sum())
            unkeyed_count += int(is_unkeyed.sum())
            yield {
                "session": np.where(is_unkeyed, new_numbers, numbers[labels]),
                "confidence": keys[0].confidence * ~is_unkeyed,
            }
        self._totals = session_count, unkeyed_count

    def write(self, path: str | os.PathLike[str]) -> dict[str, str]:
        """Write the input's rows to `path` with `session` and `confidence`, and return the names of those columns."""
        return self._scan.write_batches(path, self.iterate_batches())

    def _get_totals(self) -> tuple[int, int]:
        if self._totals is None:
            deque(self.iterate_batches(), maxlen=0)
        assert self._totals is not None
        return self._totals


def _extract_batch(keys: Sequence[SessionKey], events: Events, first_row: int) -> KeyedBatch:
    return extract_keys(keys, events)
