"""Detectors of whole sessions that are unlike the normal ones, although no single step or count need be."""

from collections.abc import Sequence
from functools import cached_property
from typing import Annotated, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from unbraid._arrays import Float64Array, Int64Array
from unbraid._events import UNSEEN, Symbol
from unbraid._stats.counting import NO_NGRAM
from unbraid._stats.counts import get_digit_bits, get_max_order
from unbraid.anomalies.batch import Batch, SessionBatch
from unbraid.anomalies.detectors.base import (
    Count,
    Detector,
    Evidence,
    Explanation,
    Index,
    Scores,
    State,
    Structure,
)
from unbraid.anomalies.detectors.count import SymbolCounts
from unbraid.anomalies.detectors.transition import NgramTable, Statistics, encode_sessions, truncate_contexts

MAX_ORDER = 6
MIN_SESSION_LENGTH = 30
"""A quantile of fewer surprisals is too variable. The chain applies if half of the sessions are this long."""
MIN_SESSION_COUNT = 10
MAX_TRAINING_EVENTS = 500_000
QUANTILE = 0.75
BINS_PER_BIT = 8
BIN_COUNT = 12 * BINS_PER_BIT

MAX_PROTOTYPE_COUNT = 1000
MAX_MATRIX_SIZE = 1 << 21
"""The cells of the matrix of prototypes, and of the similarities that are computed at a time."""
MIN_SIMILARITY = 2.0**-4
"""This bounds the divergence at 8 bits per event."""

type Key = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]


class SequenceDetector(Detector, frozen=True, kw_only=True, tag="sequence"):
    """Scores a session by the upper quartile of its surprisals, plus a tenth of their mean, which breaks ties.

    The worst transition of a long session mostly measures its length, and a quantile does not. The chain is Witten-Bell
    interpolated. An n-gram counts once per session, so that one long loop does not dominate.
    """

    min_threshold = 1.0
    rank_priority = 2
    is_aggregate = True

    symbol_count: Index
    keys: list[list[Key]]
    """For each order from 0, the n-grams whose context has a count above 1, which makes the order variable."""
    counts: list[list[Count]]
    median_score: float = 0.0

    @classmethod
    def fit(cls, batch: Batch, structure: Structure) -> tuple[Self, Scores] | None:
        sessions, symbol_count = batch.sessions, structure.symbol_count
        if not sessions or len(sessions) < MIN_SESSION_COUNT or np.median(sessions.event_counts) < MIN_SESSION_LENGTH:
            return None
        order, digit_bits = min(MAX_ORDER, get_max_order(symbol_count + 1)), get_digit_bits(symbol_count + 1)
        keys, owners = _encode_steps(sessions, symbol_count, order, {})
        is_sampled = owners % (len(keys) // MAX_TRAINING_EVENTS + 1) == 0
        held_out = np.full(is_sampled.sum(), 1 / (symbol_count + 1))
        all_keys, all_counts = [], []
        for length in range(order + 1):
            distinct, ranks = np.unique(
                truncate_contexts(keys[is_sampled], order - length, digit_bits), return_inverse=True
            )
            pairs, pair_indices = np.unique(owners[is_sampled] * len(distinct) + ranks, return_inverse=True)
            units, ngrams, ones = pairs // len(distinct), distinct[pairs % len(distinct)], np.ones_like(pairs)
            table = NgramTable(ngrams, ones, digit_bits)
            statistics = Statistics(*(each[pair_indices] for each in table.hold_out(ngrams, units, ones)[0]))
            held_out = np.where(statistics.totals > 1, statistics.interpolate(held_out, 1.0), held_out)
            is_kept = table.get_statistics(table.keys).totals > 1
            all_keys.append(table.keys[is_kept].tolist())
            all_counts.append(table.counts[is_kept].astype(np.int64).tolist())
        detector = cls(symbol_count=symbol_count, keys=all_keys, counts=all_counts)
        probabilities = np.empty(len(keys))
        probabilities[is_sampled], probabilities[~is_sampled] = held_out, detector.predict_keys(keys[~is_sampled])
        scored = np.flatnonzero(sessions.event_counts >= MIN_SESSION_LENGTH)
        values = _summarize_histograms(_bin_surprisals(probabilities, owners, len(sessions))[scored])
        detector = msgspec.structs.replace(detector, median_score=float(np.median(values)))
        return detector, Scores(values, np.zeros_like(scored), sessions=scored)

    def score(self, batch: Batch, state: State) -> list[Scores]:
        if (sessions := batch.sessions) is None:
            return []
        keys, owners = _encode_steps(sessions, self.symbol_count, len(self.keys) - 1, state)
        histograms = sessions.restore_state(state.get("histograms"), np.zeros(BIN_COUNT, np.int32))
        histograms += _bin_surprisals(self.predict_keys(keys), owners, len(sessions))
        state["histograms"], closed = histograms[~sessions.is_closed], np.flatnonzero(sessions.is_closed)
        values = _summarize_histograms(histograms[closed]) * (sessions.event_counts[closed] >= MIN_SESSION_LENGTH)
        causes = np.rint(values).astype(np.int64)
        return [Scores(self.reduce_accepted(values, causes), causes, sessions=closed)]

    def predict_keys(self, keys: Int64Array) -> Float64Array:
        """The probability of the last symbol of each of `keys`, given its context."""
        distinct, indices = np.unique(keys, return_inverse=True)
        probabilities = np.full(len(distinct), 1 / (self.symbol_count + 1))
        for dropped_count, table in self._tables:
            statistics = table.get_statistics(truncate_contexts(distinct, dropped_count, table.digit_bits))
            probabilities = statistics.interpolate(probabilities, 1.0)
        return probabilities[indices]

    def explain(self, cause: int, evidence: Evidence, symbols: Sequence[Symbol]) -> Explanation:
        text = f"a quarter of its steps cost about {cause} bits or more, normally {self.median_score:.1f}"
        return Explanation("unusual sequence", f"the sequence is unlike the normal ones: {text}")

    def describe_scope(self) -> str:
        return "long sessions that the normal ones do not predict"

    def is_consistent(self, symbol_count: int) -> bool:
        return (
            self.symbol_count == symbol_count
            and list(map(len, self.keys)) == list(map(len, self.counts))
            and 0 < len(self.keys) - 1 <= get_max_order(symbol_count + 1)
        )

    @cached_property
    def _tables(self) -> list[tuple[int, NgramTable]]:
        """The table of each order that has n-grams, and the number of context symbols that it ignores."""
        digit_bits = get_digit_bits(self.symbol_count + 1)
        return [
            (len(self.keys) - 1 - length, NgramTable(np.array(keys), np.array(counts), digit_bits))
            for length, (keys, counts) in enumerate(zip(self.keys, self.counts, strict=True))
            if keys
        ]


class NeighborDetector(Detector, frozen=True, kw_only=True, tag="neighbor"):
    """Ranks anomalous sequences by how far their symbol frequencies are from those of the nearest normal sequence.

    The score is the length times the Renyi divergence of order 1/2, which stays finite for a new or a missing symbol.
    It flags nothing, because its share of the false-alarm budget would cost more findings than it adds.
    """

    min_threshold = np.inf
    is_calibrated = False
    measures_severity = True

    symbol_count: Index
    prototypes: Annotated[list[list[tuple[Index, Count]]], msgspec.Meta(min_length=1, max_length=MAX_PROTOTYPE_COUNT)]
    """The most frequent count vectors of the normal sequences, as pairs of a code and its count."""

    @classmethod
    def fit(cls, batch: Batch, structure: Structure) -> tuple[Self, None] | None:
        if (sessions := batch.sessions) is None or batch.session_labels is not None:
            return None
        counts = SymbolCounts.from_batch(batch, structure.symbol_count)
        complete = np.flatnonzero(sessions.is_complete & (np.diff(counts.offsets) > 0))
        if not len(complete):
            return None
        distinct, indices = counts.take_sessions(complete).find_distinct()
        capacity = min(MAX_PROTOTYPE_COUNT, MAX_MATRIX_SIZE // (structure.symbol_count + 1))
        prototypes = [
            list(map(tuple, distinct.entries[distinct.offsets[index] : distinct.offsets[index + 1], :2].tolist()))
            for index in np.argsort(-np.bincount(indices), stable=True)[:capacity]
        ]
        return cls(symbol_count=structure.symbol_count, prototypes=prototypes), None

    def score(self, batch: Batch, state: State) -> list[Scores]:
        from scipy.sparse import csr_array

        if (sessions := batch.sessions) is None:
            return []
        size = self.symbol_count + 1
        counts = SymbolCounts.from_batch(batch, size, state, _recode_new_symbols(sessions.codes, self.symbol_count))
        complete = np.flatnonzero(sessions.is_closed & sessions.is_complete & (np.diff(counts.offsets) > 0))
        (offsets, entries), indices = counts.take_sessions(complete).find_distinct()
        vectors = csr_array((entries[:, 1], entries[:, 0], offsets), (len(offsets) - 1, size), copy=True)
        vectors.sort_indices()  # So that rounding does not depend on the order of the events.
        lengths, similarities = vectors.sum(axis=1), np.empty(len(offsets) - 1)
        for start in range(0, len(lengths), chunk_size := MAX_MATRIX_SIZE // len(self.prototypes)):
            chunk = slice(start, start + chunk_size)
            similarities[chunk] = (vectors[chunk].sqrt() @ self._roots).max(axis=1) / np.sqrt(lengths[chunk])
        values = -2.0 * lengths * np.log2(similarities.clip(MIN_SIMILARITY, 1))
        return [Scores(values[indices], np.zeros_like(complete), sessions=complete)]

    def describe_scope(self) -> str:
        return ""

    def is_consistent(self, symbol_count: int) -> bool:
        return self.symbol_count == symbol_count and all(
            prototype and all(code < symbol_count and count for code, count in prototype)
            for prototype in self.prototypes
        )

    @cached_property
    def _roots(self) -> Float64Array:
        """The roots of the frequencies, as `[code, prototype]`. The last row stands for all new symbols."""
        counts = np.zeros((self.symbol_count + 1, len(self.prototypes)))
        for column, prototype in zip(counts.T, self.prototypes, strict=True):
            column.put(*np.transpose(prototype))
        return np.asarray(np.sqrt(counts / counts.sum(axis=0)))


def _recode_new_symbols(codes: NDArray[np.int32], symbol_count: int) -> NDArray[np.int32]:
    """Give all new symbols the code `symbol_count`, and the accepted ones a code that is skipped."""
    return np.where(codes == UNSEEN, symbol_count, np.where(codes >= symbol_count, UNSEEN, codes))


def _encode_steps(sessions: SessionBatch, symbol_count: int, order: int, state: State) -> tuple[Int64Array, Int64Array]:
    """The key and the session of each event that has an n-gram, a new symbol included."""
    codes = _recode_new_symbols(sessions.codes, symbol_count)
    keys = encode_sessions(sessions, codes, symbol_count + 1, order, state)[0]
    return keys[keys != NO_NGRAM], sessions.session_indices[keys != NO_NGRAM]


def _bin_surprisals(probabilities: Float64Array, owners: Int64Array, session_count: int) -> Int64Array:
    """A histogram for each session."""
    bins = (-np.log2(probabilities) * BINS_PER_BIT).astype(np.int64).clip(max=BIN_COUNT - 1)
    return np.bincount(owners * BIN_COUNT + bins, minlength=session_count * BIN_COUNT).reshape(-1, BIN_COUNT)


def _summarize_histograms(histograms: Int64Array) -> Float64Array:
    cumulative = histograms.cumsum(axis=1)
    totals, rows = cumulative[:, -1].clip(1), np.arange(len(histograms))
    bins = (cumulative < QUANTILE * totals[:, None]).sum(axis=1).clip(max=BIN_COUNT - 1)
    quantiles = bins + 1 - (cumulative[rows, bins] - QUANTILE * totals) / histograms[rows, bins].clip(1)
    means = histograms @ (np.arange(BIN_COUNT) + 0.5) / totals
    return np.asarray((quantiles + 0.1 * means) / BINS_PER_BIT * (cumulative[:, -1] > 0))
