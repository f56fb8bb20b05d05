"""The n-grams of hidden-state models: an index of a stream's distinct n-grams, and their statistics under chains."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unbraid._arrays import as_kernel_array
from unbraid._chain import Chain
from unbraid._chain.context_tree import mark_boundaries
from unbraid._chain.parameters import UNSEEN_PENALTY_BITS
from unbraid._events import BREAK, UNSEEN, Events
from unbraid._inference.trellis import MAX_STATES, Trellis
from unbraid._jit import jit_kernel
from unbraid._stats.counts import SHIFT, START, decode_ngrams, encode_ngrams, get_digit_bits
from unbraid._summary import SummaryWriter
from unbraid._text import format_percent
from unbraid.errors import InputError

MIN_ENRICHMENT, SUFFICIENT_ENRICHMENT = 1.2, 2.0
"""The frequency ratio at which an n-gram is reported, and that at which longer ones are not examined."""

EVENTS_PER_CALL = 1 << 23
"""Bounds the latency of SIGINT."""


@dataclass(frozen=True, eq=False)
class NgramIndex:
    """Maps each event, with its context, to a row of a table of distinct n-grams.

    An n-gram is laid out as in `NgramCounts`. That of an event without a known symbol is BREAK throughout.
    """

    table: NDArray[np.int32]
    rows: NDArray[np.int32]
    """Each event's row in `table`."""
    is_start: NDArray[np.bool_]
    """Whether each event begins a sequence."""

    @classmethod
    def from_codes(
        cls, codes: NDArray[np.int32], offsets: NDArray[np.int64], symbol_count: int, order: int
    ) -> NgramIndex:
        """Index `codes`, whose sequences begin at `offsets`, with contexts of `order` symbols."""
        is_start = np.zeros(len(codes), np.bool_)
        is_start[offsets[offsets < len(codes)]] = True
        bits, codes = get_digit_bits(symbol_count), as_kernel_array(codes, np.int32)
        start_key, break_key = encode_ngrams(
            np.array([[START], [BREAK]], np.int32).repeat(order + 1, axis=1), bits
        ).tolist()
        capacity = min(
            len(codes), symbol_count ** (order + 1) + 2 * sum(symbol_count**size for size in range(order + 1))
        )
        load_bits = 3 if capacity < 1 << 16 else 1  # A small hash table gets a low load factor.
        slots = np.full(1 << capacity.bit_length() + load_bits, -1, np.int32)
        keys, rows = np.empty(capacity, np.int64), np.empty(len(codes), np.int32)
        layout, state = (bits, order, start_key, break_key, capacity.bit_length() + load_bits), (0, 0)
        for start in range(0, len(codes), EVENTS_PER_CALL):
            chunk = slice(start, start + EVENTS_PER_CALL)
            state = _assign_rows(codes[chunk], is_start[chunk], *layout, *state, slots, keys, rows[chunk])
        return cls(decode_ngrams(keys[: state[1]], order, bits), rows, is_start)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def order(self) -> int:
        return int(self.table.shape[1]) - 1

    @cached_property
    def contexts(self) -> NDArray[np.int32]:
        """The index of the context of each row of `table`."""
        return find_unique_rows(self.table[:, :-1])[1]

    def reduce_order(self, order: int) -> NgramIndex:
        """Return the same events with contexts of at most `order` symbols."""
        used = np.flatnonzero(np.bincount(self.rows, minlength=len(self.table)))
        new_row = np.zeros(len(self.table), np.int32)
        table, new_row[used] = find_unique_rows(self.table[used, max(self.order - order, 0) :])
        return NgramIndex(table, new_row[self.rows], self.is_start)

    def select_events(self, indices: NDArray[np.intp]) -> NgramIndex:
        """Return the events at `indices`, each with the context that it has in the whole stream."""
        sequence = np.searchsorted(np.flatnonzero(self.is_start), indices, side="right")
        return NgramIndex(self.table, self.rows[indices], np.diff(sequence, prepend=-1) != 0)


def find_unique_rows(table: NDArray[np.int32]) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """Return the distinct rows in sorted order and the inverse indices, faster than `np.unique(axis=0)`."""
    permutation = np.lexsort(table.T[::-1]) if table.shape[1] else np.arange(len(table))
    sorted_rows = table[permutation]
    is_new = np.ones(len(table), np.bool_)
    is_new[1:] = (sorted_rows[1:] != sorted_rows[:-1]).any(axis=1)
    inverse = np.empty(len(table), np.int32)
    inverse[permutation] = np.cumsum(is_new) - 1
    return sorted_rows[is_new], inverse


def compute_emissions(chains: Sequence[Chain], table: NDArray[np.int32]) -> NDArray[np.float64]:
    """Return the probability `[row, chain]` of each n-gram of `table`, or 1 for one without a known symbol."""
    emissions = np.empty((len(table), len(chains)))
    for column, chain in enumerate(chains):
        width = chain.order + 1
        marked = table[:, -width:].ravel()
        boundaries = mark_boundaries(marked < 0, np.arange(0, len(marked) + 1, width))
        boundaries[1:][marked == START] = START
        bits = chain.predictor.compute_surprisal(np.maximum(marked, BREAK), boundaries)
        emissions[:, column] = np.exp2(-bits[width - 1 :: width])
    return emissions


def validate_state_chains(chains: Iterable[Chain], kind: str) -> tuple[Chain, ...]:
    """Return the chains of the hidden states of a model. `kind` names the model in errors."""
    chains = tuple(chains) if isinstance(chains, Iterable) else ()
    if not 0 < len(chains) <= MAX_STATES or not all(isinstance(chain, Chain) for chain in chains):
        raise InputError(f"{kind} need a list of 1 to {MAX_STATES} chains")
    if any(chain.symbols != chains[0].symbols for chain in chains):
        raise InputError(f"the chains of {kind} must list the same symbols in the same order: fit them with alphabet=")
    return chains


def build_trellis(
    chains: Sequence[Chain],
    transitions: NDArray[np.float64],
    initial: NDArray[np.float64],
    codes: NDArray[np.int32],
    offsets: NDArray[np.int64],
) -> Trellis:
    """Build the trellis in which the hidden state selects the one of `chains` that predicts each of `codes`."""
    ngrams = NgramIndex.from_codes(codes, offsets, len(chains[0].symbols), max(chain.order for chain in chains))
    return Trellis(ngrams.rows, ngrams.is_start, compute_emissions(chains, ngrams.table), transitions, initial)


def compute_hidden_state_surprisal(
    chains: Sequence[Chain], transitions: NDArray[np.float64], initial: NDArray[np.float64], events: Events
) -> NDArray[np.float64]:
    """Return the bits of each event in stream order, under the model of `build_trellis`."""
    codes = events.map_codes(chains[0].symbols)
    probabilities = build_trellis(chains, transitions, initial, codes, events.offsets).compute_probabilities()
    with np.errstate(divide="ignore"):
        bits = np.where(codes >= 0, np.abs(np.log2(probabilities)), 0)
    bits[codes == UNSEEN] = max(chain.predictor.max_surprisal for chain in chains) + UNSEEN_PENALTY_BITS
    return bits


def find_enriched_ngrams(inside: Sequence[Chain], outside: Sequence[Chain], limit: int = 3) -> list[dict[str, Any]]:
    """Return the shortest n-grams that are more frequent in the training data of `inside` than in that of `outside`.

    Each has the JSON keys `word`, `share` and `elsewhere`. Chains without counts have none.
    """
    result: list[dict[str, Any]] = []
    for length in 1, 2, 3:
        here, elsewhere = _compute_frequencies(inside, length), _compute_frequencies(outside, length)
        if not here or not elsewhere:
            break
        enriched = [ngram for ngram in here if here[ngram] >= MIN_ENRICHMENT * elsewhere.get(ngram, 0)]
        enriched.sort(key=lambda ngram: elsewhere.get(ngram, 0) - here[ngram])
        symbols = inside[0].symbols
        result = [
            {"word": tuple(symbols[code] for code in ngram), "share": here[ngram], "elsewhere": elsewhere.get(ngram, 0)}
            for ngram in enriched[:limit]
        ]
        if result and result[0]["share"] >= SUFFICIENT_ENRICHMENT * result[0]["elsewhere"]:
            break
    return result


def print_enriched_ngrams(ngrams: list[dict[str, Any]], writer: SummaryWriter) -> None:
    for ngram in ngrams:
        remark = f"  ({format_percent(ngram['share'])} here, {format_percent(ngram['elsewhere'])} elsewhere)"
        writer.print_row("  more of  ", " > ".join(map(str, ngram["word"])), remark)


def _compute_frequencies(chains: Sequence[Chain], length: int) -> dict[tuple[int, ...], float]:
    totals: Counter[tuple[int, ...]] = Counter()
    for chain in chains:
        if chain.ngram_counts is None or chain.ngram_counts.order < length - 1:
            return {}
        counts = chain.ngram_counts.reduce_order(length - 1).select_transitions()
        totals.update(dict(zip(map(tuple, counts.ngrams.tolist()), counts.counts.tolist(), strict=True)))
    total = totals.total()
    return {ngram: count / total for ngram, count in totals.items()}


@jit_kernel
def _assign_rows(
    codes: NDArray[np.int32],
    is_start: NDArray[np.bool_],
    bits: int,
    order: int,
    start_key: int,
    break_key: int,
    slot_bits: int,
    context: int,
    key_count: int,
    slots: NDArray[np.int32],
    keys: NDArray[np.int64],
    rows: NDArray[np.int32],
) -> tuple[int, int]:
    """Look up each event's key of `encode_ngrams` in a hash table, and return the new `context` and `key_count`.

    One pass is several times as fast as `NgramEncoder` followed by `factorize_keys`, and stores no key per event.
    """
    slot_mask, top = np.uint64(len(slots) - 1), bits * order
    for event in range(len(codes)):
        if is_start[event]:
            context = start_key >> bits
        if codes[event] >= 0:
            digit = codes[event] + SHIFT
            key, context = context << bits | digit, (context | digit << top) >> bits
        else:
            key, context = break_key, break_key >> bits
        slot = np.uint64(key) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(64 - slot_bits)
        while slots[slot] >= 0 and keys[np.uint32(slots[slot])] != key:
            slot = (slot + np.uint64(1)) & slot_mask
        if slots[slot] < 0:
            slots[slot] = key_count
            keys[key_count] = key
            key_count += 1
        rows[event] = slots[slot]
    return context, key_count
