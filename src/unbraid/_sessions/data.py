"""Sessions as arrays of predecessors: the events that are linked, and the traversal of their links."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from unbraid._events import Symbol

if TYPE_CHECKING:
    pass

NONE = -1
"""A missing row, id or value."""


@dataclass(frozen=True, eq=False)
class SessionData:
    """The events that have a symbol, oldest first, and the constraints on their sessions."""

    codes: NDArray[np.int32]
    symbols: Sequence[Symbol]
    timestamps: NDArray[np.int64]
    """In microseconds. All 0 without times, so that every event ties."""
    earliest: NDArray[np.int32]
    """The first row that may be the predecessor of each row."""
    known: NDArray[np.int32]
    """The index of each row's id, or NONE."""
    values: NDArray[np.int32]
    """`values[column, row]`: the index of the value in each evidence column, or NONE."""
    may_start: NDArray[np.bool_]
    may_end: NDArray[np.bool_]
    """For each symbol."""
    context_count: int = 0
    """The last columns of `values` are fields of the messages, which the user did not name."""
    is_keyed: bool = False
    """Whether `known` depends on the symbol, as keys do. The user's ids may be missing at random."""

    def __len__(self) -> int:
        return len(self.codes)

    @property
    def n_symbols(self) -> int:
        return len(self.symbols)

    @property
    def is_constrained(self) -> bool:
        """Whether the user named starts or ends."""
        return not (self.may_start.all() and self.may_end.all())

    @cached_property
    def frequency(self) -> NDArray[np.intp]:
        return np.bincount(self.codes, minlength=self.n_symbols)

    @cached_property
    def known_predecessors(self) -> NDArray[np.int32]:
        """The previous row with the same known id."""
        return find_predecessors(self.known)

    @cached_property
    def known_successors(self) -> NDArray[np.int32]:
        return find_successors(self.known_predecessors)

    def select_rows(self, kept: NDArray[np.intp]) -> SessionData:
        return replace(
            self,
            codes=self.codes[kept],
            timestamps=self.timestamps[kept],
            earliest=np.searchsorted(kept, self.earliest[kept]).astype(np.int32),
            known=self.known[kept],
            values=np.ascontiguousarray(self.values[:, kept]),
        )

    def group_rows_by_symbol(self) -> list[NDArray[np.intp]]:
        """Return the rows of each symbol that occurs."""
        order = np.argsort(self.codes, kind="stable")
        return np.split(order, np.flatnonzero(np.diff(self.codes[order])) + 1)


def find_predecessors(labels: NDArray[np.integer[Any]]) -> NDArray[np.int32]:
    """Return for each row the previous row with the same label, or NONE. A negative label matches nothing."""
    order = np.argsort(labels, kind="stable")
    is_linked = (labels[order[1:]] == labels[order[:-1]]) & (labels[order[1:]] >= 0)
    predecessors = np.full(len(labels), NONE, np.int32)
    predecessors[order[1:][is_linked]] = order[:-1][is_linked]
    return predecessors


def find_successors(predecessors: NDArray[np.int32]) -> NDArray[np.int32]:
    """Return the same links in the forward direction."""
    successors = np.full(len(predecessors), NONE, np.int32)
    linked = np.flatnonzero(predecessors >= 0)
    successors[predecessors[linked]] = linked
    return successors


def find_first_rows(predecessors: NDArray[np.int32]) -> NDArray[np.int32]:
    """Return the first row of each row's session, by pointer jumping."""
    first_rows = np.where(predecessors < 0, np.arange(len(predecessors)), predecessors).astype(np.int32)
    while not np.array_equal(jumped := first_rows[first_rows], first_rows):
        first_rows = jumped
    return first_rows


def count_open_sessions(predecessors: NDArray[np.int32]) -> NDArray[np.intp]:
    """Count at each row the sessions that are between their first event and their last, its own included."""
    is_last = (find_successors(predecessors) < 0).astype(np.intp)
    return np.asarray(np.cumsum((predecessors < 0) - is_last) + is_last)


HIGH_CONFIDENCE = 0.9
