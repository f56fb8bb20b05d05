"""Encoding and counting of n-grams, batch by batch: one path for threads, files, streams and clusters."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from unbraid._arrays import Float64Array, Int64Array, as_kernel_array
from unbraid._events import BREAK, Events
from unbraid._jit import jit_kernel
from unbraid._scan import Scan, get_thread_count
from unbraid._scan.runs import Run, RunExtent
from unbraid._stats.counts import (
    END,
    SHIFT,
    START,
    NgramCounts,
    PackedCounts,
    find_run_offsets,
    get_digit_bits,
    validate_order,
)
from unbraid.errors import InputError

OPEN = -5
"""At the edge of a batch: no later event of the batch concerns this source."""

KEY_BUFFER_SIZE = 2048
"""Keys are buffered this many at a time and then added to the dense table. Doing both at once is twice as slow."""


MAX_BATCH_SIZE = 1 << 23
"""The maximum events per call. Batches are as large as the threads allow, because sparse counts are slow to add."""

MIN_BATCH_SIZE = 1 << 19
"""Fewer events than this are faster on one thread."""

CELLS_PER_EVENT = 4
"""Up to this size a dense table is faster to fill and scan than the keys are to sort."""

PROBE_EVENTS_PER_NGRAM = 4
"""This many events per n-gram of `max_ngrams` usually show whether that limit is exceeded."""


NO_NGRAM = -1
"""The key of an event that has no context, or that belongs to no source."""


FOLD_COUNT, MIN_FOLD_SEQUENCES, MAX_FOLD_BIGRAMS = 16, 8, 1 << 17
"""Bigrams are counted by fold only for enough sequences and few enough distinct bigrams."""


@dataclass(frozen=True, eq=False)
class BatchCounts:
    """The counts of one batch, with the contexts that join it to its neighbours.

    Each source is counted along its own subsequence. `concatenate` is associative.
    A break or the end of a sequence cuts the context of every source.
    """

    packed: PackedCounts
    """The n-grams that lie entirely inside the batch."""
    first: NDArray[np.int32]
    """`[source, order]`: the first symbols, uncounted since they lack a context, padded with BREAK, END or OPEN."""
    last: NDArray[np.int32]
    """`[source, order]`: the context in which each source is left, padded on the left with BREAK, START or OPEN."""

    @classmethod
    def create_initial(cls, source_of: NDArray[np.int32], order: int = 1) -> BatchCounts:
        """Return the empty batch that precedes a stream, so that the first events count as sequence starts."""
        empty = PackedCounts(np.empty(0, np.int64), np.empty(0, np.int64), order, get_digit_bits(len(source_of)))
        shape = _count_values(source_of), order
        return cls(empty, np.full(shape, BREAK, np.int32), np.full(shape, START, np.int32))

    @classmethod
    def concatenate(cls, batches: Sequence[BatchCounts]) -> BatchCounts:
        """Sum consecutive `batches`, with the n-grams that span their boundaries."""
        first, last = batches[0].first, batches[0].last
        order = first.shape[1]
        boundary_parts = [np.empty((0, order + 1), np.int32)]
        for batch in batches[1:]:
            ngrams = sliding_window_view(np.hstack([last, batch.first]), order + 1, axis=1)
            is_event = (ngrams[..., -1] >= 0) | ((ngrams[..., -1] == END) & (ngrams[..., -2] >= 0))
            boundary_parts.append(ngrams[is_event & (ngrams[..., 0] != OPEN)])
            first = _fill_open_tails(first, batch.first)
            last = _fill_open_tails(batch.last[:, ::-1], last[:, ::-1])[:, ::-1]
        parts, boundary_ngrams = [batch.packed for batch in batches], np.concatenate(boundary_parts)
        unpacked = NgramCounts.from_ngrams(boundary_ngrams, np.ones(len(boundary_ngrams), np.int64))
        boundary_counts = PackedCounts.from_counts(unpacked, parts[0].bits)
        return cls(PackedCounts.sum([*parts, boundary_counts]), first, last)


def _fill_open_tails(known: NDArray[np.int32], following: NDArray[np.int32]) -> NDArray[np.int32]:
    """Replace the OPEN tail of each row of `known` with the start of the same row of `following`."""
    indices = np.arange(known.shape[1]) - (known != OPEN).sum(axis=1, keepdims=True)
    return np.where(indices < 0, known, np.take_along_axis(following, indices, axis=1))


def count_ngrams(
    events: Events | Scan,
    source_of: NDArray[np.int32] | None = None,
    *,
    new_code: NDArray[np.int32] | None = None,
    order: int = 1,
) -> NgramCounts:
    """Count the n-grams of whole sequences: within each source's own subsequence, if `source_of[code]` is given.

    With `new_code`, each symbol is first replaced by `new_code[code]`: by its source, for the switch chain.
    """
    return count_packed(events, source_of, new_code=new_code, order=max(order, 1)).to_counts().reduce_order(order)


def count_packed(
    events: Events | Scan,
    source_of: NDArray[np.int32] | None = None,
    *,
    new_code: NDArray[np.int32] | None = None,
    order: int = 1,
    max_ngrams: int | None = None,
) -> PackedCounts:
    """Run `count_ngrams`, at `order` 1 or more, in the packed form that searches use.

    With `max_ngrams`, use the highest order up to `order` that has at most that many n-grams, or else order 1.
    """
    symbol_count = len(events.symbols) if new_code is None else _count_values(new_code)
    sources = np.zeros(symbol_count, np.int32) if source_of is None else source_of
    batch_count = get_thread_count() * (len(events) // (get_thread_count() * MAX_BATCH_SIZE) + 1)
    stream = Scan.from_events(events, min(max(len(events) // batch_count + 1, MIN_BATCH_SIZE), MAX_BATCH_SIZE))
    # A cluster starts every submitted task, so the runs that can show `order` to be too high are submitted first.
    head = int(np.searchsorted(stream.run_offsets, PROBE_EVENTS_PER_NGRAM * max_ngrams)) if max_ngrams else 0
    while True:
        limit = max_ngrams if max_ngrams and order > 1 else np.inf
        packed = _count_runs(stream, sources, new_code, order, limit, head)
        if len(packed.keys) <= limit:
            return packed
        while packed.order > 1 and len(packed.keys) > limit:
            packed = packed.reduce_order()
        order, head = packed.order, 0
        del packed


def _count_runs(
    stream: Scan,
    source_of: NDArray[np.int32],
    new_code: NDArray[np.int32] | None,
    order: int,
    max_ngrams: float,
    head: int,
) -> PackedCounts:
    """Stop early, with more than `max_ngrams`, once that limit is exceeded."""
    deferred = [
        stream.executor.delay_call(partial(_count_run, source_of, new_code, order, not is_continued), run)
        for run, is_continued in zip(stream.runs, stream.continues[1:], strict=False)
    ]
    batches = [BatchCounts.create_initial(source_of, order)]
    for group in deferred[:head], deferred[head:]:
        for batch in stream.executor.reduce_results(BatchCounts.concatenate, group):
            batches.append(batch)
            # Summing only once the pending batches exceed the total bounds both the memory and the copying.
            if len(batches) > 2 and sum(len(each.packed.keys) for each in batches[1:]) > len(batches[0].packed.keys):
                batches = [BatchCounts.concatenate(batches)]
            if max(len(each.packed.keys) for each in batches) > max_ngrams:
                break
        batches = [BatchCounts.concatenate(batches)] if len(batches) > 1 else batches
        if len(batches[0].packed.keys) > max_ngrams:
            break
    return batches[0].packed


def _count_run(
    source_of: NDArray[np.int32], new_code: NDArray[np.int32] | None, order: int, ends: bool, run: Run
) -> BatchCounts:
    if run.code_table is not None:  # The kernel looks each code up anyway.
        table = run.code_table[:-1].clip(0)  # A symbol without events may lie outside the alphabet.
        new_code = table if new_code is None else new_code[table]
    return count_batch(run.local_codes, run.offsets[1:] if ends else run.offsets[1:-1], source_of, new_code, order)


def count_batch(
    codes: NDArray[np.signedinteger[Any]],
    ends: Int64Array,
    source_of: NDArray[np.int32],
    new_code: NDArray[np.int32] | None = None,
    order: int = 1,
) -> BatchCounts:
    """Count one batch of a stream, in which a sequence ends after `codes[:end]` for each of the sorted `ends`."""
    validate_order(order, len(source_of))
    source_count, bits = _count_values(source_of), get_digit_bits(len(source_of))
    cell_count = 1 << bits * (order + 1)
    is_dense = cell_count <= CELLS_PER_EVENT * len(codes)
    cells = np.zeros(cell_count if is_dense else 0, np.int64)
    max_end_count = min(len(codes), len(ends) * source_count)
    keys = np.empty(KEY_BUFFER_SIZE + source_count if is_dense else len(codes) + max_end_count, np.int64)
    first = np.full((source_count, order), OPEN, np.int32)
    contexts, active = np.zeros((2, source_count), np.int64)
    new_code = np.arange(len(source_of), dtype=np.int32) if new_code is None else new_code
    digits, sources = new_code.astype(np.int64) + SHIFT, source_of[new_code].astype(np.uint32)
    codes = np.ascontiguousarray(codes, np.int32).view()
    codes.flags.writeable = False  # Numba would compile once for writable input and again for read-only input.
    stops = np.append(ends, len(codes)).astype(np.int64)
    key_count, first_cut, initial_context = _encode_batch(
        codes, stops, digits, sources, bits, keys, cells, first, contexts, active
    )
    if key_count < 0:
        raise InputError(f"an event has the code {codes.max()}, but there are only {len(new_code)} symbols")
    if is_dense:
        keys = np.flatnonzero(cells != 0)
        counts = cells[keys]
    else:
        keys, counts = _count_distinct_keys(keys[:key_count], bits * (order + 1))
    first[first == OPEN] = first_cut
    last = np.where(contexts, contexts, initial_context)[:, None] >> bits * np.arange(order) & (1 << bits) - 1
    last_codes = np.where(last, last - SHIFT, OPEN).astype(np.int32)
    return BatchCounts(PackedCounts(keys, counts, order, bits), first, last_codes)


def _count_values(labels: NDArray[np.integer[Any]]) -> int:
    return int(labels.max(initial=0)) + 1


def _count_distinct_keys(keys: Int64Array, key_bits: int) -> tuple[Int64Array, Int64Array]:
    """Sort `keys` in place, which `np.unique` cannot, and count them. Keys of up to 32 bits sort in half the time."""
    narrow = keys.astype(np.uint32) if key_bits <= 32 else keys
    narrow.sort()
    offsets = find_run_offsets(narrow)
    return narrow[offsets[:-1]].astype(np.int64, copy=False), np.diff(offsets)


def count_weighted(events: Events, weights: Float64Array, order: int) -> NgramCounts:
    """Return `count_ngrams(events, order=order)`, with each sequence counted `weights` times."""
    validate_order(order, len(events.symbols))
    lengths = np.diff(events.offsets) + 1
    codes, starts = np.insert(events.codes, events.offsets[1:], END), lengths.cumsum() - lengths
    previous = np.roll(codes, 1)
    previous[starts] = START
    indices = np.flatnonzero((codes >= 0) | ((codes == END) & (previous >= 0)))
    ngrams = np.empty((len(indices), order + 1), np.int32, order="F")
    ngrams[:, -1], ngrams[:, -2] = codes[indices], previous[indices]
    for lag in range(1, order):
        newer = ngrams[:, -1 - lag]
        ngrams[:, -2 - lag] = np.where(newer < 0, newer, previous[(indices - lag).clip(0)])
    values = weights.astype(np.int64) if (weights == np.rint(weights)).all() and weights.max() < 2**31 else weights
    return NgramCounts.from_ngrams(ngrams, np.repeat(values, lengths)[indices])


def count_folds(events: Events | Scan) -> NgramCounts | None:
    """Count the transitions of sequence `i` in fold `i % FOLD_COUNT`, as codes `fold * len(symbols) + code`."""
    if events.n_sequences < MIN_FOLD_SEQUENCES:
        return None
    count_run = partial(_count_run_folds, len(events.symbols))
    results = events.map_runs(count_run) if isinstance(events, Scan) else [count_run(Run.from_events(events))]
    total, previous_sequence, previous_code = NgramCounts(np.empty((0, 2), np.int32), np.empty(0, np.int64)), -1, BREAK
    for counts, extent, first_code, last_code in filter(None, results):
        total += counts
        if extent.first_sequence == previous_sequence and min(previous_code, first_code) >= 0:
            total += NgramCounts(np.array([[previous_code, first_code]], np.int32), np.ones(1, np.int64))
        if len(total.counts) > MAX_FOLD_BIGRAMS:
            return None
        previous_sequence, previous_code = extent.last_sequence, last_code
    return total if len(total.counts) else None


def _count_run_folds(symbol_count: int, run: Run) -> tuple[NgramCounts, RunExtent, int, int] | None:
    """Return the counts within `run`, and its first and last codes for the transitions between runs."""
    if not len(run):
        return None
    original, first_codes = run.codes, (run.sequence_ids % FOLD_COUNT * symbol_count).astype(np.int32)
    codes = np.repeat(first_codes, np.diff(run.offsets))
    codes += original
    if original.min() < 0:
        codes[original < 0] = BREAK
    batch = count_batch(codes, run.offsets[1:], np.zeros(FOLD_COUNT * symbol_count, np.int32))
    return batch.packed.to_counts().select_transitions(), RunExtent.from_run(run), int(codes[0]), int(codes[-1])


class NgramEncoder:
    """Computes the `encode_ngrams` key of each event's n-gram within its source. `count_batch` only counts keys.

    A symbol whose source is -1, or whose code is outside `source_of`, is skipped. `order` is at least 1.
    """

    def __init__(self, source_of: Sequence[int], order: int) -> None:
        self._source_of, self._bits = np.array(source_of, np.int64), get_digit_bits(len(source_of))
        self._top = self._bits * (order - 1)
        self._ones = ((1 << self._bits * order) - 1) // ((1 << self._bits) - 1)
        self._break_context = (BREAK + SHIFT) * self._ones

    def create_contexts(self, sequence_count: int, marker: int) -> Int64Array:
        """Return the `[sequence, source]` contexts that consist of `marker`, which is START or BREAK."""
        return np.full((sequence_count, _count_values(self._source_of)), (marker + SHIFT) * self._ones, np.int64)

    def encode_events(self, codes: NDArray[np.int32], offsets: Int64Array, contexts: Int64Array) -> Int64Array:
        """Return the key of each event of the sequences that `offsets` delimit, and update `contexts`."""
        keys = np.empty(len(codes), np.int64)
        codes, offsets = as_kernel_array(codes, np.int32), as_kernel_array(offsets, np.int64)
        _encode_events(codes, offsets, self._source_of, self._bits, self._top, self._break_context, contexts, keys)
        return keys

    def encode_ends(self, contexts: Int64Array) -> Int64Array:
        """Return the key of the end of a sequence after each of `contexts`."""
        return np.where(contexts == self._break_context, NO_NGRAM, contexts << self._bits | END + SHIFT)


@jit_kernel
def _encode_single_source(
    codes: NDArray[np.int32],
    digits: Int64Array,
    bits: int,
    top: int,
    keys: Int64Array,
    cells: Int64Array,
    contexts: Int64Array,
) -> int:
    """The fast path for a single source whose context is known, which stays in a register. Stops at a break."""
    context, length = contexts[0], len(codes)
    for event in range(len(codes)):
        code = np.uint64(codes[event])
        if code >= np.uint64(len(digits)):
            length = event
            break
        digit = digits[code]
        key = context << (bits & 63) | digit
        context = context >> (bits & 63) | digit << (top & 63)
        if len(cells):
            cells[np.uint64(key)] += 1
        else:
            keys[event] = key
    contexts[0] = context
    return length


@jit_kernel
def _encode_batch(
    codes: NDArray[np.int32],
    stops: Int64Array,
    digits: Int64Array,
    sources: NDArray[np.uint32],
    bits: int,
    keys: Int64Array,
    cells: Int64Array,
    first: NDArray[np.int32],
    contexts: Int64Array,
    active: Int64Array,
) -> tuple[int, int, int]:
    """Write each n-gram to `keys`, or count it in `cells` if that is not empty. An invalid code gives -1 keys.

    A digit of 0 in a context lies before the batch. `active` lists the sources seen since the last cut, so that a cut
    costs no more than the events before it; the others have `initial_context`. Unsigned indices avoid Numba's test for
    negative ones.
    """
    mask, top = (1 << bits) - 1, bits * (first.shape[1] - 1)
    ones = ((1 << top + bits) - 1) // mask
    key_count = active_count = position = sequence = initial_context = 0
    first_cut = OPEN
    while sequence < len(stops):
        stop = min(stops[sequence], position + KEY_BUFFER_SIZE)
        if len(contexts) == 1 and contexts[0] & mask:
            length = _encode_single_source(codes[position:stop], digits, bits, top, keys[key_count:], cells, contexts)
            position += length
            key_count += 0 if len(cells) else length
        while position < stop and np.uint32(codes[np.uint64(position)]) < len(digits):
            code = np.uint32(codes[np.uint64(position)])
            digit, source = digits[code], sources[code]
            position += 1
            context = contexts[source]
            if context == 0:
                active[active_count] = source
                active_count += 1
                context = initial_context
            contexts[source] = context >> (bits & 63) | digit << (top & 63)
            if context & mask:
                keys[np.uint64(key_count)] = context << (bits & 63) | digit
                key_count += 1
            else:
                index = 0
                while first[source, index] != OPEN:
                    index += 1
                first[source, index] = digit - SHIFT
        cut = OPEN
        if position < stop:
            if codes[position] >= 0:
                return -1, first_cut, initial_context
            cut = BREAK
            position += 1
        elif position == stops[sequence]:
            sequence += 1
            cut = END if sequence < len(stops) else OPEN  # The last stop is only the edge of the batch.
        if cut != OPEN:
            while active_count:
                active_count -= 1
                if cut == END and contexts[active[active_count]] & mask:
                    keys[key_count] = contexts[active[active_count]] << bits | END + SHIFT
                    key_count += 1
                contexts[active[active_count]] = 0
            first_cut = cut if first_cut == OPEN else first_cut
            initial_context = ones * ((START if cut == END else BREAK) + SHIFT)
        if len(cells):
            for entry in range(key_count):
                cells[np.uint64(keys[entry])] += 1
            key_count = 0
    return key_count, first_cut, initial_context


@jit_kernel
def _encode_events(
    codes: NDArray[np.int32],
    offsets: Int64Array,
    source_of: Int64Array,
    bits: int,
    top: int,
    break_context: int,
    contexts: Int64Array,
    keys: Int64Array,
) -> None:
    for sequence in range(len(offsets) - 1):
        for event in range(offsets[sequence], offsets[sequence + 1]):
            code = codes[event]
            keys[event] = NO_NGRAM
            if code == BREAK:
                for source in range(contexts.shape[1]):
                    contexts[sequence, source] = break_context
            elif 0 <= code < len(source_of) and source_of[code] >= 0:
                context = contexts[sequence, source_of[code]]
                if context != break_context:
                    keys[event] = context << bits | code + SHIFT
                contexts[sequence, source_of[code]] = context >> bits | code + SHIFT << top
