"""Statistics of recovered sessions: their paths, their flows, and their accuracy against true ids."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from unbraid._events import Symbol
from unbraid._sessions.data import HIGH_CONFIDENCE, find_first_rows, find_successors

if TYPE_CHECKING:
    import polars as pl


class Accuracy(NamedTuple):
    """Found sessions against true ones, on the events that have a true id."""

    links: float
    """The fraction of events whose predecessor, or lack of one, is correct."""
    flow: float
    """The overlap of the true and the found distributions of directly-follows pairs, starts and ends included."""
    sure: float
    """The fraction of links with a confidence of 0.9 or more."""
    sure_right: float | None
    """The fraction of those that are correct."""
    previous_row: float
    alone: float
    """`links` for two trivial rules: each row follows the previous one, and each row stands alone."""
    sessions: int
    true_sessions: int
    exact: float
    """The fraction of events whose session holds exactly the events of their true session."""


@dataclass(frozen=True, eq=False)
class RankedPaths(Sequence[tuple[tuple[Symbol, ...], int]]):
    """The distinct paths of some sessions with their counts, commonest first. A path is decoded only when indexed."""

    symbols: Sequence[Symbol]
    codes: NDArray[np.int32]
    spans: NDArray[np.intp]
    """The start and stop in `codes` of each path."""
    counts: NDArray[np.intp]

    @classmethod
    def from_sessions(cls, symbols: Sequence[Symbol], codes: NDArray[np.int32], offsets: NDArray[np.intp]) -> Self:
        """Count the sessions `codes[offsets[i] : offsets[i + 1]]` by a hash of their positions and symbols."""
        positions = np.arange(len(codes)) - np.repeat(offsets[:-1], np.diff(offsets))
        table = np.random.default_rng(0).integers(1 << 63, size=(2, max(int(positions.max()) + 1, len(symbols)))) | 1
        hashes = np.add.reduceat(table[0][positions] * table[1][codes], offsets[:-1])
        _, firsts, counts = np.unique(hashes, return_index=True, return_counts=True)
        order = np.lexsort((firsts, -counts))
        return cls(symbols, codes, np.column_stack([offsets[:-1], offsets[1:]])[firsts[order]], counts[order])

    def __len__(self) -> int:
        return len(self.counts)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return replace(self, spans=self.spans[index], counts=self.counts[index])
        codes = self.codes[slice(*self.spans[index])].tolist()
        return tuple(map(self.symbols.__getitem__, codes)), int(self.counts[index])


def count_flows(codes: NDArray[np.int32], predecessors: NDArray[np.int32], n_symbols: int) -> NDArray[np.int64]:
    """Count `[symbol, next symbol]`. An extra last row holds the starts, and a last column the ends."""
    size = n_symbols + 1
    cells = np.where(predecessors < 0, n_symbols, codes[predecessors]) * size + codes
    ends = codes[find_successors(predecessors) < 0] * size + n_symbols
    return np.bincount(np.concatenate([cells, ends]), minlength=size * size).reshape(size, size)


def compute_accuracy(
    codes: NDArray[np.int32], actual: NDArray[np.int32], confidence: NDArray[np.float64], expected: NDArray[np.int32]
) -> Accuracy:
    """Compare the `actual` predecessors with the `expected` ones."""
    is_correct, is_confident = actual == expected, confidence >= HIGH_CONFIDENCE
    actual_flows, expected_flows = (count_flows(codes, links, int(codes.max()) + 1) for links in (actual, expected))
    sessions = find_first_rows(expected)
    error_counts = np.bincount(sessions, ~is_correct | (find_successors(actual) != find_successors(expected)))
    return Accuracy(
        links=float(is_correct.mean()),
        flow=float(np.minimum(actual_flows / actual_flows.sum(), expected_flows / expected_flows.sum()).sum()),
        sure=float(is_confident.mean()),
        sure_right=float(is_correct[is_confident].mean()) if is_confident.any() else None,
        previous_row=float((expected == np.arange(len(expected)) - 1).mean()),
        alone=float((expected < 0).mean()),
        sessions=int((actual < 0).sum()),
        true_sessions=int((expected < 0).sum()),
        exact=float((error_counts[sessions] == 0).mean()),
    )


def build_flow_frame(
    symbols: Sequence[Symbol], table: NDArray[np.number], seconds: NDArray[np.float64]
) -> pl.DataFrame:
    """Return a row for each cell of a `count_flows` table that rounds to one or more, commonest first."""
    import polars as pl

    source, target = np.nonzero(table >= 0.5)
    names = pl.Series([*symbols, None], strict=False)
    columns = {
        "source": names.gather(source),
        "target": names.gather(target),
        "count": table[source, target],
        "probability": table[source, target] / table.sum(axis=1)[source],
        "seconds": pl.Series(seconds[source, target], nan_to_null=True),
    }
    return pl.DataFrame(columns).sort("count", descending=True, maintain_order=True)
