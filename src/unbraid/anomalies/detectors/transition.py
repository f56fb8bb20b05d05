"""Detectors of single events: a new symbol, or one that is improbable after the one or two before it."""

from collections.abc import Sequence
from functools import cached_property
from typing import Annotated, Any, NamedTuple, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from unbraid._arrays import Float64Array, Int64Array
from unbraid._events import BREAK, UNSEEN, Symbol
from unbraid._stats.counting import NO_NGRAM, NgramEncoder
from unbraid._stats.counts import END, SHIFT, START, decode_ngrams, encode_ngrams, get_digit_bits
from unbraid._text import format_count
from unbraid.anomalies.batch import Batch, SessionBatch
from unbraid.anomalies.detectors.base import (
    Count,
    Detector,
    Evidence,
    Explanation,
    Index,
    Positive,
    Scores,
    State,
    Structure,
    quote_symbol,
    search_sorted,
)

PRIOR_GRID = 2.0 ** np.arange(-4, 7)
"""Candidate pseudocounts for each distinct successor of a context."""

MIN_ORDER_2_GAIN = 0.02
"""The held-out bits per event that a second context symbol must save, since it also adds variance."""

STREAM_BLOCK_COUNT = 20
"""A stream is held out in contiguous blocks, not event by event, because rare transitions come in bursts."""

MAX_DENSE_KEY_BITS = 18
MAX_LISTED_SUCCESSORS = 3


class NewMessageDetector(Detector, frozen=True, kw_only=True, tag="new_message"):
    """Flags every symbol that the normal data lacks."""

    is_calibrated = False

    symbols: tuple[Symbol, ...] = ()
    """The new symbols that were accepted."""

    @classmethod
    def fit(cls, batch: Batch, structure: Structure) -> tuple[Self, None]:
        return cls(), None

    def score(self, batch: Batch, state: State) -> list[Scores]:
        indices = np.flatnonzero(batch.codes == UNSEEN)
        labels = np.array(batch.symbols, object)[batch.local_codes[indices]]
        values = np.full(len(indices), self.min_threshold + 1)
        return [Scores(values, np.zeros_like(indices), indices, labels=labels)]

    def explain(self, cause: int, evidence: Evidence, symbols: Sequence[Symbol]) -> Explanation:
        return Explanation("new message", f"{quote_symbol(evidence.label)} never occurs in normal data")

    def accept(self, causes: Int64Array, excesses: Float64Array, labels: Sequence[Any]) -> Self:
        return msgspec.structs.replace(self, symbols=tuple(dict.fromkeys([*self.symbols, *labels])))

    def get_salience(self, cause: int) -> float:
        return 10.0

    def describe_scope(self) -> str:
        return "new messages"

    def is_consistent(self, symbol_count: int) -> bool:
        return len(set(self.symbols)) == len(self.symbols)


class Statistics(NamedTuple):
    """For some n-grams: their counts, and the total count and number of distinct successors of their contexts."""

    counts: NDArray[Any]
    totals: NDArray[Any]
    successor_counts: NDArray[Any]

    def interpolate(self, lower_order: Float64Array, prior: float) -> Float64Array:
        """Witten-Bell interpolation with the probabilities of the next lower order."""
        weight = prior * np.maximum(self.successor_counts, 1)
        return np.asarray((self.counts + weight * lower_order) / (self.totals + weight))


class NgramTable:
    """The counts of n-gram keys of one order."""

    def __init__(self, keys: Int64Array, counts: NDArray[Any], digit_bits: int) -> None:
        self.digit_bits = digit_bits
        self.keys, key_indices = np.unique(keys, return_inverse=True)
        self.counts = np.bincount(key_indices, counts)
        self._contexts, context_indices = np.unique(self.keys >> digit_bits, return_inverse=True)
        self.totals, self.successor_counts = np.bincount(context_indices, self.counts), np.bincount(context_indices)

    def get_statistics(self, keys: Int64Array) -> Statistics:
        indices, has_key = search_sorted(self.keys, keys)
        contexts, has_context = search_sorted(self._contexts, keys >> self.digit_bits)
        totals, successor_counts = self.totals[contexts] * has_context, self.successor_counts[contexts] * has_context
        return Statistics(self.counts[indices] * has_key, totals, successor_counts)

    def hold_out(self, keys: Int64Array, units: Int64Array, counts: Int64Array) -> tuple[Statistics, Float64Array]:
        """The statistics of each entry without its unit, and its fraction of an n-gram that only that unit has."""
        full, contexts = self.get_statistics(keys), keys >> self.digit_bits
        own_counts = _sum_within_units(units, keys, counts)
        exclusive = (full.counts == own_counts) * counts / own_counts
        totals = full.totals - _sum_within_units(units, contexts, counts)
        successor_counts = full.successor_counts - _sum_within_units(units, contexts, exclusive)
        return Statistics(full.counts - own_counts, totals, successor_counts), exclusive

    def list_successors(self, key: int) -> list[tuple[int, float]]:
        """The codes that follow the context of `key`, most frequent first, and their counts."""
        first = key >> self.digit_bits << self.digit_bits
        start, stop = np.searchsorted(self.keys, [first, first + (1 << self.digit_bits)])
        order = start + np.argsort(-self.counts[start:stop], kind="stable")
        return list(zip((self.keys[order] - first - SHIFT).tolist(), self.counts[order].tolist(), strict=True))

    def count_predecessors(self, symbol_count: int) -> tuple[Float64Array, float]:
        """The Kneser-Ney weight of each digit, and the total weight of the symbols and the two markers."""
        size = 1 << self.digit_bits
        weights = np.bincount(self.keys & size - 1, minlength=size).astype(np.float64) + 0.5
        return weights, len(self.keys) + 0.5 * (symbol_count + 2)


class TransitionDetector(Detector, frozen=True, kw_only=True):
    """Scores an event by its surprisal under an interpolated chain of order 1 or 2. A cause is an n-gram key."""

    rank_priority = 1

    symbol_count: Index
    ngrams: list[list[Annotated[int, msgspec.Meta(ge=END, lt=2**31)]]]
    counts: list[Count]
    priors: Annotated[tuple[Positive, ...], msgspec.Meta(min_length=1, max_length=2)]
    """One for each context length."""

    @classmethod
    def _fit_keys(cls, keys: Int64Array, units: Int64Array, symbol_count: int, **fields: Any) -> tuple[Self, Any]:
        """Fit order-2 `keys`. Also return the surprisal of each without the events of its unit."""
        surprisals, is_scored, digit_bits = np.zeros(len(keys)), keys != NO_NGRAM, get_digit_bits(symbol_count)
        if not is_scored.any():
            return cls(symbol_count=symbol_count, ngrams=[], counts=[], priors=(1.0,), **fields), surprisals
        distinct = np.unique(keys[is_scored])
        pairs = units[is_scored] * len(distinct) + np.searchsorted(distinct, keys[is_scored])
        pairs, entry_indices, counts = np.unique(pairs, return_inverse=True, return_counts=True)
        long_keys, units = distinct[pairs % len(distinct)], pairs // len(distinct)
        short_keys, outcomes = truncate_contexts(long_keys, 1, digit_bits), long_keys & (1 << digit_bits) - 1
        short, long = NgramTable(short_keys, counts, digit_bits), NgramTable(long_keys, counts, digit_bits)
        statistics, exclusive = short.hold_out(short_keys, units, counts)
        weights, total = short.count_predecessors(symbol_count)
        base = (weights[outcomes] - _sum_within_units(units, outcomes, exclusive)) / total
        first_prior, first = _select_prior(statistics, base, counts)
        second_prior, second = _select_prior(long.hold_out(long_keys, units, counts)[0], first, counts)
        is_order_2 = np.average(np.log2(second / first), weights=counts) > MIN_ORDER_2_GAIN
        table, priors = (long, (first_prior, second_prior)) if is_order_2 else (short, (first_prior,))
        surprisals[is_scored] = -np.log2(second if is_order_2 else first)[entry_indices]
        ngrams, totals = decode_ngrams(table.keys, len(priors), digit_bits), table.counts.astype(np.int64)
        detector = cls(
            symbol_count=symbol_count, ngrams=ngrams.tolist(), counts=totals.tolist(), priors=priors, **fields
        )
        return detector, surprisals

    @property
    def order(self) -> int:
        return len(self.priors)

    def encode_ngrams(self, ngrams: list[list[int]]) -> Int64Array:
        return encode_ngrams(np.array(ngrams, np.int32).reshape(-1, self.order + 1), self.digit_bits)

    def compute_surprisals(self, keys: Int64Array) -> Float64Array:
        """-log2 of the probability of each of `keys`, and 0 for NO_NGRAM."""
        if not self.counts:
            return np.zeros(len(keys))
        if self.digit_bits * (self.order + 1) <= MAX_DENSE_KEY_BITS:
            return self._dense_surprisals.take(keys)
        distinct, indices = np.unique(keys, return_inverse=True)
        return np.where(distinct == NO_NGRAM, 0, self._evaluate_keys(distinct))[indices]

    def explain(self, cause: int, evidence: Evidence, symbols: Sequence[Symbol]) -> Explanation:
        """Cite one context symbol, unless the transition is expected after that one and only improbable after two."""

        def format_code(code: int) -> str:
            return "the end" if code == END else quote_symbol(symbols[code]) if code >= 0 else ""

        keys = np.array([cause])
        *older, last, outcome = decode_ngrams(keys, self.order, self.digit_bits)[0].tolist()
        table, key, context = self._tables[0], int(self._split_orders(keys)[0][0]), format_code(last)
        count, total, _ = (int(column[0]) for column in table.get_statistics(np.array([key])))
        if older and older != [BREAK]:
            long_count, long_total, _ = (int(column[0]) for column in self._tables[1].get_statistics(keys))
            if 2 * long_count * total < count * long_total >= total:
                table, key, count, total = self._tables[1], cause, long_count, long_total
                context = f"an opening {context}" if older == [START] else f"{format_code(older[0])} then {context}"
        adverb = "rarely" if count else "never"
        if outcome == END:
            text = f"a sequence is {adverb} empty" if last == START else f"a sequence {adverb} ends after {context}"
        elif last == START:
            text = f"a sequence {adverb} starts with {format_code(outcome)}"
        else:
            text = f"{format_code(outcome)} {adverb} follows {context}"
        if count:
            text += f" ({count:,} of {total:,} times)"
        expected = [
            f"{format_code(code)} ({successor_count / total:.0%})"
            for code, successor_count in table.list_successors(key)
            if code != outcome and successor_count >= 0.01 * total
        ]
        if expected:
            text += f"; expected {' or '.join(expected[:MAX_LISTED_SUCCESSORS])}"
        return Explanation("early end" if outcome == END else "unexpected step", text)

    def is_consistent(self, symbol_count: int) -> bool:
        return (
            self.symbol_count == symbol_count
            and len(self.ngrams) == len(self.counts)
            and all(self.counts)
            and all(len(ngram) == self.order + 1 and UNSEEN not in ngram for ngram in self.ngrams)
            and all(max(ngram) < symbol_count for ngram in self.ngrams)
        )

    def get_normal_count(self, cause: int) -> int:
        """A symbol that occurs once, as at start-up or shutdown, has no known predecessor, so any is normal."""
        table, mask = self._tables[-1], (1 << self.digit_bits) - 1
        is_singleton = table.counts[table.keys & mask == cause & mask].sum() == 1
        return int(max(table.get_statistics(np.array([cause])).counts[0], is_singleton))

    def is_citable(self, causes: Int64Array) -> NDArray[np.bool_]:
        """A transition that never occurs shows where a session went wrong."""
        if not self.counts:
            return np.zeros(len(causes), bool)
        return np.asarray((causes >= 0) & (self._tables[0].get_statistics(self._split_orders(causes)[0]).counts == 0))

    @property
    def max_score(self) -> float:
        if not self.counts:
            return 0.0
        escapes = [
            (prior * table.successor_counts / (table.totals + prior * table.successor_counts)).min()
            for table, prior in zip(self._tables, self.priors, strict=True)
        ]
        weights, total = self._tables[0].count_predecessors(self.symbol_count)
        return float(-np.log2(weights.min() / total * np.prod(escapes)))

    @property
    def digit_bits(self) -> int:
        return get_digit_bits(self.symbol_count)

    @cached_property
    def _tables(self) -> list[NgramTable]:
        keys, counts = self.encode_ngrams(self.ngrams), np.array(self.counts)
        return [NgramTable(each, counts, self.digit_bits) for each in self._split_orders(keys)]

    @cached_property
    def _dense_surprisals(self) -> Float64Array:
        return np.append(self._evaluate_keys(np.arange(1 << self.digit_bits * (self.order + 1))), 0.0)

    def _split_orders(self, keys: Int64Array) -> list[Int64Array]:
        return [keys] if self.order == 1 else [truncate_contexts(keys, 1, self.digit_bits), keys]

    def _evaluate_keys(self, keys: Int64Array) -> Float64Array:
        weights, total = self._tables[0].count_predecessors(self.symbol_count)
        probabilities = weights[keys & len(weights) - 1] / total
        for table, prior, each in zip(self._tables, self.priors, self._split_orders(keys), strict=True):
            probabilities = table.get_statistics(each).interpolate(probabilities, prior)
        return self.reduce_accepted(np.maximum(-np.log2(probabilities), 0), keys)


class SourceTransitionDetector(TransitionDetector, frozen=True, kw_only=True, tag="source_transition"):
    """Transitions within each source of a stream."""

    sources: list[Annotated[int, msgspec.Meta(ge=-1, lt=2**20)]]
    """The source of each symbol, or -1 for one that is not scored."""

    @classmethod
    def fit(cls, batch: Batch, structure: Structure) -> tuple[Self, Scores] | None:
        if not structure.sources:
            return None
        encoder, indices = NgramEncoder(structure.sources, 2), np.arange(len(batch))
        keys = encoder.encode_events(batch.codes, batch.offsets, encoder.create_contexts(len(batch.offsets) - 1, BREAK))
        blocks = indices * STREAM_BLOCK_COUNT // len(batch)
        detector, surprisals = cls._fit_keys(keys, blocks, structure.symbol_count, sources=structure.sources)
        return detector, Scores(surprisals, keys, indices)

    def score(self, batch: Batch, state: State) -> list[Scores]:
        encoder = NgramEncoder(self.sources, self.order)
        contexts = encoder.create_contexts(len(batch.offsets) - 1, BREAK)
        if len(contexts) and batch.continues:
            contexts[0] = state.get("contexts", contexts[0])
        keys = encoder.encode_events(batch.codes, batch.offsets, contexts)
        if len(contexts):
            state["contexts"] = contexts[-1].copy()
        return [Scores(self.compute_surprisals(keys), keys, np.arange(len(batch)))]

    def describe_scope(self) -> str:
        count = len(set(self.sources) - {-1})
        return f"unexpected steps within {format_count(count, 'source')}" if count else ""

    def is_consistent(self, symbol_count: int) -> bool:
        return len(self.sources) == symbol_count and super().is_consistent(symbol_count)


class SessionTransitionDetector(TransitionDetector, frozen=True, kw_only=True, tag="session_transition"):
    """Transitions within each session, including its start and its end unless they are censored."""

    @classmethod
    def fit(cls, batch: Batch, structure: Structure) -> tuple[Self, Scores] | None:
        if (sessions := batch.sessions) is None or not len(sessions):
            return None
        keys, ended, end_keys = encode_sessions(sessions, sessions.codes, structure.symbol_count, 2, {})
        units = np.append(sessions.session_indices, ended)
        detector, surprisals = cls._fit_keys(np.append(keys, end_keys), units, structure.symbol_count)
        maxima = np.zeros(len(sessions))
        np.maximum.at(maxima, units, surprisals)
        return detector, Scores(maxima, np.zeros(len(sessions), np.int64), sessions=np.arange(len(sessions)))

    def describe_scope(self) -> str:
        return "unexpected steps, starts and ends of sessions"

    def score(self, batch: Batch, state: State) -> list[Scores]:
        if (sessions := batch.sessions) is None:
            return []
        keys, ended, end_keys = encode_sessions(sessions, sessions.codes, self.symbol_count, self.order, state)
        return [
            Scores(self.compute_surprisals(keys), keys, sessions.indices),
            Scores(self.compute_surprisals(end_keys), end_keys, sessions=ended),
        ]


def encode_sessions(
    sessions: SessionBatch, codes: NDArray[np.int32], symbol_count: int, order: int, state: State
) -> tuple[Int64Array, Int64Array, Int64Array]:
    """Return the key of each of the `codes` of `sessions`, the sessions that end, and the keys of their ends."""
    encoder = NgramEncoder([0] * symbol_count, order)
    contexts = sessions.restore_state(state.get("contexts"), encoder.create_contexts(1, START)[0])
    contexts[sessions.is_left_censored & (sessions.previous < 0)] = encoder.create_contexts(1, BREAK)[0]
    keys = encoder.encode_events(codes, sessions.offsets, contexts)
    state["contexts"] = contexts[~sessions.is_closed]
    ended = np.flatnonzero(sessions.is_closed & ~sessions.is_right_censored)
    return keys, ended, encoder.encode_ends(contexts[ended, 0])


def truncate_contexts(keys: Int64Array, dropped_count: int, digit_bits: int) -> Int64Array:
    """Remove the `dropped_count` oldest context symbols from each of `keys`."""
    return keys >> (dropped_count + 1) * digit_bits << digit_bits | keys & (1 << digit_bits) - 1


def _sum_within_units(units: Int64Array, groups: Int64Array, values: NDArray[Any]) -> Float64Array:
    """For each entry, the sum of the `values` of the entries with its unit and group."""
    distinct = np.unique(groups)
    indices = np.unique(units * len(distinct) + np.searchsorted(distinct, groups), return_inverse=True)[1]
    return np.bincount(indices, values)[indices]


def _select_prior(statistics: Statistics, lower_order: Float64Array, counts: Int64Array) -> tuple[float, Float64Array]:
    """Return the prior with the highest held-out likelihood, and the probabilities that it gives."""
    sample = slice(None, None, len(counts) // 200_000 + 1)
    sampled = Statistics(*(column[sample] for column in statistics))
    prior = max(PRIOR_GRID, key=lambda prior: counts[sample] @ np.log(sampled.interpolate(lower_order[sample], prior)))
    return float(prior), statistics.interpolate(lower_order, prior)
