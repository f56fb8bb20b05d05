"""The count detector: how improbable it is that a session contains a symbol so many times.

Counts often depend on each other, as those of `open` and `close` do. So a symbol may have a conditioning symbol, and is
then compared with the normal sessions that contain that one equally often.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from unbraid._arrays import Float64Array, Int64Array, as_kernel_array
from unbraid._events import Symbol
from unbraid._jit import jit_kernel
from unbraid._stats.counts import expand_ranges
from unbraid.anomalies.batch import Batch
from unbraid.anomalies.detectors.base import (
    Count,
    Detector,
    Evidence,
    Explanation,
    Index,
    Scores,
    State,
    Structure,
    quote_symbol,
)
from unbraid.anomalies.sessions import MIN_SPAN_PER_GAP

EXACT_BIN_COUNT = 32
BIN_EDGES = np.append(np.arange(EXACT_BIN_COUNT), np.ceil(EXACT_BIN_COUNT * 2 ** (np.arange(120) / 6))).astype(np.int64)
"""The lowest count of each bin: exact up to 31, then six bins per doubling. Saved models depend on these."""
BIN_COUNT = len(BIN_EDGES)

PSEUDOCOUNT = 0.25
"""The mass that each observed bin spreads over its neighbours."""
MAX_CONDITIONED_SYMBOLS = 128
CANDIDATES_PER_SYMBOL = 3
MIN_CONDITIONING_GAIN = 0.2
"""The fraction of a symbol's held-out bits that conditioning must save, since it divides the data."""
MAX_SAMPLED_SESSIONS = 50_000

_BIN_DISTANCES = np.abs(np.subtract.outer(np.arange(BIN_COUNT), np.arange(BIN_COUNT)))
_SMOOTHING_KERNEL = (_BIN_DISTANCES > 0) / np.maximum(2 * _BIN_DISTANCES * (_BIN_DISTANCES + 1), 1)


class SymbolCounts(NamedTuple):
    """Sparse counts. Session `i` has the entries `offsets[i] : offsets[i + 1]`."""

    offsets: Int64Array
    entries: Int64Array
    """Rows of a code, its count, and the location of its last event."""

    @classmethod
    def from_batch(
        cls, batch: Batch, symbol_count: int, state: State | None = None, codes: NDArray[np.int32] | None = None
    ) -> Self:
        """Count the session events of `batch`, or their `codes`. `state` carries the counts of the open sessions."""
        sessions, state = batch.sessions, {} if state is None else state
        assert sessions is not None
        old = state.get("counts") or SymbolCounts(np.zeros(1, np.int64), np.empty((0, 3), np.int64))
        capacity = min(len(old.entries) + len(sessions.codes), len(sessions) * symbol_count)
        offsets, entries = np.zeros(len(sessions) + 1, np.int64), np.empty((capacity, 3), np.int64)
        codes = as_kernel_array(sessions.codes if codes is None else codes, np.int32)
        locations, workspace = batch.locations[sessions.indices], np.full(symbol_count, -1, np.int64)
        _count_symbols(
            old.offsets, old.entries, sessions.previous, codes, locations, sessions.offsets, workspace, offsets, entries
        )
        counts = cls(offsets, entries[: offsets[-1]])
        state["counts"] = counts.take_sessions(np.flatnonzero(~sessions.is_closed))
        return counts

    def take_sessions(self, sessions: Int64Array) -> Self:
        """Select the ascending `sessions`."""
        if len(sessions) == len(self.offsets) - 1:
            return self
        indices, sizes = expand_ranges(self.offsets, sessions)
        return type(self)(np.append(0, sizes.cumsum()), self.entries[indices])

    def build_histograms(self, symbol_count: int) -> Int64Array:
        """The number of sessions for each `[symbol, bin]`."""
        cells = self.entries[:, 0] * BIN_COUNT + find_bins(self.entries[:, 1])
        histograms = np.bincount(cells, minlength=symbol_count * BIN_COUNT).reshape(symbol_count, BIN_COUNT)
        histograms[:, 0] = len(self.offsets) - 1 - histograms.sum(axis=1)
        return histograms

    def find_distinct(self) -> tuple[Self, Int64Array]:
        """Return the distinct count vectors, and the index of each session among them. No session may be empty."""
        codes, counts = self.entries[:, :2].T
        multipliers = np.random.default_rng(0).integers(2**63, size=codes.max(initial=0) + 1)
        hashes = np.add.reduceat(multipliers[codes] * counts, self.offsets[:-1])
        _, firsts, indices = np.unique(hashes, return_index=True, return_inverse=True)
        return self.take_sessions(np.sort(firsts)), firsts.argsort().argsort()[indices]


class CountDetector(Detector, frozen=True, kw_only=True, tag="count"):
    """Histograms with a row for each symbol, then one for each count of each conditioning symbol.

    A cause is `count << 32 | row`. An accepted cause has the lowest count of its bin.
    """

    rank_priority = 1

    symbol_count: Index
    cells: list[tuple[Index, Count, Count]]
    """A row, the lowest count of a bin, and the number of normal sessions in that bin."""
    conditions: list[tuple[Index, Index, Count]]
    """For each row after those of the symbols: its symbol, the conditioning symbol, and the count of that."""
    sums_excesses: bool = False
    """Each further symbol that occurs more often than in any normal session adds its surprisal."""
    unbounded: tuple[Index, ...] = ()
    """The symbols whose normal counts are only lower bounds, so that no count of them is too high."""

    @classmethod
    def fit(cls, batch: Batch, structure: Structure) -> tuple[Self, Scores] | None:
        if (sessions := batch.sessions) is None:
            return None
        complete = np.flatnonzero(sessions.is_complete)
        if not len(complete):
            return None
        symbol_count = structure.symbol_count
        all_counts = SymbolCounts.from_batch(batch, symbol_count)
        counts = all_counts.take_sessions(complete)
        marginal = counts.build_histograms(symbol_count)
        partial = all_counts.take_sessions(np.flatnonzero(sessions.is_left_censored ^ sessions.is_right_censored))
        is_exceeded = (partial.build_histograms(symbol_count) > 0) & (_sum_upper_tails(marginal) == 0)
        unbounded = np.union1d(np.flatnonzero(is_exceeded.any(axis=1)), _find_late_symbols(batch))
        tables, conditions = _fit_conditions(counts, marginal)
        histograms = np.concatenate([marginal, *tables])
        cells = [(int(row), int(BIN_EDGES[bin]), int(histograms[row, bin])) for row, bin in np.argwhere(histograms)]
        detector = cls(
            symbol_count=symbol_count,
            cells=cells,
            conditions=conditions,
            sums_excesses=True,
            unbounded=tuple(unbounded.tolist()),
        )
        surprisals = detector.compute_surprisals(held_out=True)
        scores = detector.find_maxima(counts, surprisals, complete)
        sums = detector._add_excesses(scores, counts, detector._select_excesses(surprisals, held_out=True))
        if sums.values.max() > scores.values.max():  # The sums would raise the threshold above any single count.
            return msgspec.structs.replace(detector, sums_excesses=False), scores
        return detector, sums

    def score(self, batch: Batch, state: State) -> list[Scores]:
        if (sessions := batch.sessions) is None:
            return []
        counts = SymbolCounts.from_batch(batch, self.symbol_count, state)
        complete = np.flatnonzero(sessions.is_closed & sessions.is_complete)
        # One censored end can hide events but cannot add any. With two, the session may be a long-lived process.
        partial = np.flatnonzero(sessions.is_closed & (sessions.is_left_censored ^ sessions.is_right_censored))
        scores = []
        for selected, surprisals in (complete, self._surprisals), (partial, self._excess_surprisals):
            subset = counts.take_sessions(selected)
            maxima = self.find_maxima(subset, surprisals, selected, is_conditional=selected is complete)
            scores.append(self._add_excesses(maxima, subset, self._excess_surprisals))
        return scores

    def explain(self, cause: int, evidence: Evidence, symbols: Sequence[Symbol]) -> Explanation:
        count, row = divmod(cause, 1 << 32)
        code, population = row, "normal sequences"
        if row >= self.symbol_count:
            code, other, other_count = self.conditions[row - self.symbol_count]
            about = "about " * (other_count >= EXACT_BIN_COUNT)
            population += f" with {about}{other_count:,} of" if other_count else " without"
            population += f" {quote_symbol(symbols[other])}"
        observed = np.flatnonzero(self.histograms[row])
        lowest, mode = BIN_EDGES[observed[0]], BIN_EDGES[self.histograms[row].argmax()]
        highest = BIN_EDGES[min(observed[-1] + 1, BIN_COUNT - 1)] - 1
        found = {0: "does not occur", 1: "occurs once"}.get(count, f"occurs {count:,} times")
        expected = f"{mode:,}" if lowest == highest else f"{lowest:,} to {highest:,}, most often {mode:,}"
        text = f"{quote_symbol(symbols[code])} {found}, where {population} have {expected}"
        return Explanation("missing step" if count < mode else "extra step", text)

    def accept(self, causes: Int64Array, excesses: Float64Array, labels: Sequence[object]) -> Self:
        return super().accept(BIN_EDGES[find_bins(causes >> 32)] << 32 | causes & 2**32 - 1, excesses, labels)

    def get_normal_count(self, cause: int) -> int:
        return int(self.histograms[cause & 2**32 - 1, find_bins(np.array([cause >> 32]))[0]])

    def describe_scope(self) -> str:
        return "missing and extra steps of sessions"

    def is_consistent(self, symbol_count: int) -> bool:
        row_count, edges = symbol_count + len(self.conditions), set(BIN_EDGES.tolist())
        cells = [cell[:2] for cell in self.cells] + [divmod(cause, 1 << 32)[::-1] for cause, _ in self.accepted]
        return (
            self.symbol_count == symbol_count
            and all(row < row_count and count in edges for row, count in cells)
            and all(max(code, other) < symbol_count and count in edges for code, other, count in self.conditions)
            and bool(self.histograms.any(axis=1).all())
            and len(set(self.histograms[:symbol_count].sum(axis=1).tolist())) == 1
        )

    @property
    def max_score(self) -> float:
        return float(self._surprisals.max())

    @cached_property
    def histograms(self) -> Int64Array:
        rows, counts, session_counts = np.array(self.cells, np.int64).reshape(-1, 3).T
        histograms = np.zeros((self.symbol_count + len(self.conditions), BIN_COUNT), np.int64)
        histograms[rows, find_bins(counts)] = session_counts
        return histograms

    def compute_surprisals(self, *, held_out: bool = False) -> Float64Array:
        """For each row and bin, -log2 of its probability relative to the mode; if `held_out`, with one session less."""
        weights = _smooth_histograms(self.histograms, held_out)
        surprisals = np.log2(weights.max(axis=1, keepdims=True) / weights)
        conditional, marginal = surprisals[self.symbol_count :], surprisals[[code for code, *_ in self.conditions]]
        # A rare condition has few sessions, so it removes at most half of the marginal surprisal.
        np.maximum(conditional, (conditional + marginal) / 2, out=conditional)
        is_empty = self.histograms[self.symbol_count :].sum(axis=1) <= held_out
        conditional[is_empty] = marginal[is_empty]
        rows = np.isin([*range(self.symbol_count), *(code for code, *_ in self.conditions)], self.unbounded)
        surprisals[rows] *= np.arange(BIN_COUNT) <= self.histograms[rows].argmax(axis=1, keepdims=True)
        return np.asarray(surprisals)

    def find_maxima(
        self, counts: SymbolCounts, surprisals: Float64Array, sessions: Int64Array, is_conditional: bool = True
    ) -> Scores:
        """Score each of `sessions` by its most surprising count."""
        condition_of, row_of = self._condition_tables
        if not is_conditional:
            condition_of = np.full_like(condition_of, -1)
        values, details = np.empty(len(sessions)), np.zeros((len(sessions), 4), np.int64)
        absence_order = np.lexsort((-surprisals[: self.symbol_count, 0], condition_of < 0))
        workspace, bins = np.full(self.symbol_count, -1, np.int64), find_bins(counts.entries[:, 1])
        _find_maxima(*counts, bins, surprisals, condition_of, row_of, absence_order, workspace, values, details)
        codes, symbol_counts, locations, rows = details.T
        return Scores(values, symbol_counts << 32 | rows, sessions=sessions, codes=codes, locations=locations)

    def _add_excesses(self, maxima: Scores, counts: SymbolCounts, excesses: Float64Array) -> Scores:
        """Missing steps are not added up, because one early end removes them all."""
        if not self.sums_excesses:
            return maxima
        codes, bits = counts.entries[:, 0], excesses[counts.entries[:, 0], find_bins(counts.entries[:, 1])]
        entries = np.flatnonzero(bits > 0)
        owners = np.searchsorted(counts.offsets, entries, side="right") - 1
        is_other = codes[entries] != np.asarray(maxima.codes)[owners]
        return replace(maxima, values=maxima.values + np.bincount(owners, bits[entries] * is_other, len(maxima.values)))

    def _select_excesses(self, surprisals: Float64Array, *, held_out: bool = False) -> Float64Array:
        """Zero up to the highest normal count of each row, and for a symbol that no complete session has."""
        is_reached = _sum_upper_tails(self.histograms) > held_out
        return np.where(is_reached | ~is_reached[:, [1]], 0.0, surprisals)

    @cached_property
    def _surprisals(self) -> Float64Array:
        surprisals = self.compute_surprisals()
        for cause, reduction in self.accepted:
            surprisals[cause & 2**32 - 1, np.searchsorted(BIN_EDGES, cause >> 32)] -= reduction
        return surprisals

    @cached_property
    def _excess_surprisals(self) -> Float64Array:
        return self._select_excesses(self._surprisals)

    @cached_property
    def _condition_tables(self) -> tuple[Int64Array, Int64Array]:
        """The conditioning symbol of each symbol or -1, and the row for `[symbol, bin of the conditioning symbol]`."""
        codes, others, counts = np.array(self.conditions, np.int64).reshape(-1, 3).T
        condition_of = np.full(self.symbol_count, -1, np.int64)
        row_of = np.repeat(np.arange(self.symbol_count), BIN_COUNT).reshape(-1, BIN_COUNT)
        condition_of[codes], row_of[codes, find_bins(counts)] = others, self.symbol_count + np.arange(len(codes))
        return condition_of, row_of


def find_bins(counts: Int64Array) -> Int64Array:
    bins = counts.copy()
    large = np.flatnonzero(counts >= EXACT_BIN_COUNT)
    bins[large] = np.searchsorted(BIN_EDGES, counts[large], side="right") - 1
    return bins


def _find_late_symbols(batch: Batch) -> Int64Array:
    """The symbols that occur so late in a session that a longer log would show more of them.

    A table of cases is not a time window: its cases are taken as complete.
    """
    sessions, reading = batch.sessions, batch.inputs[0].reading
    is_window = batch.session_labels is not None or (reading is not None and reading.format == "log")
    if sessions is None or batch.timestamps is None or not is_window:
        return np.empty(0, np.int64)
    timestamps = batch.timestamps[sessions.indices]
    ages = timestamps - timestamps[sessions.offsets[sessions.session_indices]]
    is_late = (ages * MIN_SPAN_PER_GAP > np.ptp(batch.timestamps)) & (sessions.codes >= 0)
    return np.unique(sessions.codes[is_late]).astype(np.int64)


def _sum_upper_tails(histograms: Int64Array) -> Int64Array:
    return histograms[:, ::-1].cumsum(axis=1)[:, ::-1]


def _smooth_histograms(histograms: Int64Array, held_out: bool) -> Float64Array:
    """An unobserved count is more probable near many observed ones."""
    smoothed = PSEUDOCOUNT * (histograms > 0) @ _SMOOTHING_KERNEL + 2.0**-24
    return np.asarray(np.maximum(histograms - held_out, 0) + smoothed)


def _cross_tabulate(condition_bins: NDArray[np.uint8], bins: NDArray[np.uint8]) -> Int64Array:
    cells = condition_bins.astype(np.int64) * BIN_COUNT + bins
    return np.bincount(cells, minlength=BIN_COUNT**2).reshape(BIN_COUNT, BIN_COUNT)


def _compute_held_out_loss(table: Int64Array) -> float:
    """Leave-one-out bits. A session that is alone in its row is scored by the sum of the rows."""
    table = table[table.any(axis=1)]
    sizes = table.sum(axis=1, keepdims=True)
    weights = np.where(sizes > 1, _smooth_histograms(table, True), _smooth_histograms(table.sum(axis=0), True))
    totals = np.where(sizes > 1, sizes - 1 + PSEUDOCOUNT * (table > 0).sum(axis=1, keepdims=True), table.sum())
    return float(-(table * np.log2(weights / totals)).sum())


def _fit_conditions(counts: SymbolCounts, marginal: Int64Array) -> tuple[list[Int64Array], list[tuple[int, int, int]]]:
    """The histograms of the conditioned symbols, and the `conditions` of their rows."""
    size, (codes, symbol_counts) = len(counts.offsets) - 1, counts.entries[:, :2].T
    varying = np.flatnonzero(size - marginal.max(axis=1) > 1)
    varying = varying[np.argsort(marginal[varying, 0], kind="stable")[:MAX_CONDITIONED_SYMBOLS]]
    index_of = np.full(len(marginal), len(varying))
    index_of[varying] = np.arange(len(varying))
    matrix = np.zeros((len(varying) + 1, size), np.uint8)
    matrix[index_of[codes], np.repeat(np.arange(size), np.diff(counts.offsets))] = find_bins(symbol_counts)
    tables, conditions = [], []
    for target, other in _select_conditions(matrix[:-1, :: size // MAX_SAMPLED_SESSIONS + 1]):
        table = _cross_tabulate(matrix[other], matrix[target])
        observed = np.flatnonzero(table.any(axis=1))
        tables.append(table[observed])
        conditions += [(int(varying[target]), int(varying[other]), int(BIN_EDGES[each])) for each in observed]
    return tables, conditions


def _select_conditions(matrix: NDArray[np.uint8]) -> list[tuple[int, int]]:
    """Pairs of rows of the `[symbol, session]` matrix of bins, of which the second predicts the first."""
    if len(matrix) < 2:
        return []
    with np.errstate(invalid="ignore", divide="ignore"):
        correlations = np.nan_to_num(np.abs(np.corrcoef(matrix)))
    np.fill_diagonal(correlations, -1)
    pairs = []
    for target, bins in enumerate(matrix):
        candidates = np.argsort(-correlations[target], kind="stable")[: min(CANDIDATES_PER_SYMBOL, len(matrix) - 1)]
        loss, other = min((_compute_held_out_loss(_cross_tabulate(matrix[each], bins)), each) for each in candidates)
        if loss < (1 - MIN_CONDITIONING_GAIN) * _compute_held_out_loss(np.bincount(bins, minlength=BIN_COUNT)[None]):
            pairs.append((target, int(other)))
    return pairs


@jit_kernel
def _count_symbols(
    stored_offsets: Int64Array,
    stored_entries: Int64Array,
    previous: Int64Array,
    codes: NDArray[np.int32],
    locations: Int64Array,
    event_offsets: Int64Array,
    entry_of: Int64Array,
    offsets: Int64Array,
    entries: Int64Array,
) -> None:
    size = 0
    for session in range(len(previous)):
        if previous[session] >= 0:
            for entry in range(stored_offsets[previous[session]], stored_offsets[previous[session] + 1]):
                for column in range(3):
                    entries[size, column] = stored_entries[entry, column]
                entry_of[stored_entries[entry, 0]] = size
                size += 1
        for event in range(event_offsets[session], event_offsets[session + 1]):
            code = codes[event]
            if 0 <= code < len(entry_of):
                if entry_of[code] < offsets[session]:
                    entry_of[code], entries[size, 0], entries[size, 1] = size, code, 0
                    size += 1
                entries[entry_of[code], 1] += 1
                entries[entry_of[code], 2] = locations[event]
        offsets[session + 1] = size


@jit_kernel
def _find_maxima(
    offsets: Int64Array,
    entries: Int64Array,
    bins: Int64Array,
    surprisals: Float64Array,
    condition_of: Int64Array,
    row_of: Int64Array,
    absence_order: Int64Array,
    entry_of: Int64Array,
    maxima: Float64Array,
    details: Int64Array,
) -> None:
    """`absence_order` lists the conditioned symbols, then the others by descending surprisal of their absence."""
    for session in range(len(maxima)):
        start, stop, maximum = offsets[session], offsets[session + 1], -np.inf
        for entry in range(start, stop):
            entry_of[entries[entry, 0]] = entry
        for entry in range(start, stop + len(absence_order)):
            is_present = entry < stop
            code = entries[entry, 0] if is_present else absence_order[entry - stop]
            if not is_present and entry_of[code] >= start:
                continue
            row, other = code, condition_of[code]
            if other >= 0:
                row = row_of[code, bins[entry_of[other]] if entry_of[other] >= start else 0]
            surprisal = surprisals[row, bins[entry] if is_present else 0]
            if surprisal > maximum:
                maximum, details[session, 0], details[session, 3] = surprisal, code, row
                details[session, 1] = entries[entry, 1] if is_present else 0
                details[session, 2] = entries[entry, 2] if is_present else 0
            if not is_present and other < 0:
                break
        maxima[session] = maximum
