"""Sparse count tables: n-grams as rows of codes or as packed keys, and matrices in COO and CSR form."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from unbraid._arrays import Float64Array, Int64Array
from unbraid._jit import jit_kernel
from unbraid.errors import InputError

type IntegerArray = NDArray[np.integer[Any]]

START = -3
"""In a context: the sequence began here."""

END = -4
"""As the last code: the sequence ended here."""

SHIFT = -END
"""`code + SHIFT` is a nonnegative digit for every symbol and marker."""


@dataclass(frozen=True, eq=False)
class NgramCounts:
    """Distinct n-grams in sorted order, and their counts.

    An n-gram is a row of `order + 1` codes: a context, oldest symbol first, then the symbol that followed it, or END.
    A context that is truncated is padded on the left with START or BREAK, so every event is in exactly one n-gram.
    """

    ngrams: NDArray[np.int32]
    counts: NDArray[Any]
    """Integers, or floats where events have weights."""

    def __post_init__(self) -> None:
        self.ngrams.flags.writeable = self.counts.flags.writeable = False

    @classmethod
    def from_ngrams(cls, ngrams: NDArray[np.int32], counts: NDArray[Any]) -> NgramCounts:
        """Sum the `counts` of `ngrams`, which may be unsorted and repeated."""
        shape = (int(ngrams.max(initial=0)) + SHIFT + 1,) * ngrams.shape[1]
        indices, sums = _sum_by_key(np.ravel_multi_index(tuple(np.add(ngrams.T, SHIFT, order="C")), shape), counts)
        return cls(ngrams.take(indices, axis=0), sums)

    def __add__(self, other: NgramCounts) -> NgramCounts:
        """Add the counts of separate sequences. To join the batches of one sequence, use `BatchCounts`."""
        return NgramCounts.from_ngrams(np.vstack([self.ngrams, other.ngrams]), np.append(self.counts, other.counts))

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, NgramCounts)
            and np.array_equal(self.ngrams, other.ngrams)
            and np.array_equal(self.counts, other.counts)
        )

    @property
    def order(self) -> int:
        return int(self.ngrams.shape[1]) - 1

    def count_symbols(self, symbol_count: int) -> NDArray[Any]:
        """Return the number of events of each symbol."""
        return self._sum_by_symbol(self.ngrams[:, -1], self.ngrams[:, -1] != END, symbol_count)

    def count_starts(self, symbol_count: int) -> NDArray[Any]:
        """Return the number of sequences that start with each symbol. Order 0 does not record them."""
        return self._sum_by_symbol(self.ngrams[:, -1], self._get_last_context_codes() == START, symbol_count)

    def count_ends(self, symbol_count: int) -> NDArray[Any]:
        """Return the number of sequences that end with each symbol. Order 0 does not record them."""
        return self._sum_by_symbol(self._get_last_context_codes(), self.ngrams[:, -1] == END, symbol_count)

    def select_transitions(self) -> NgramCounts:
        """Keep only the n-grams from a complete context to a symbol."""
        is_complete = (self.ngrams[:, 0] >= 0) & (self.ngrams[:, -1] >= 0)
        return NgramCounts(self.ngrams.compress(is_complete, axis=0), self.counts[is_complete])

    def reduce_order(self, order: int) -> NgramCounts:
        """Count the same events with contexts of `order` symbols. Order 0 has no sequence ends."""
        if order == self.order:
            return self
        keep = slice(None) if order else self.ngrams[:, -1] != END
        return NgramCounts.from_ngrams(self.ngrams[keep, -order - 1 :], self.counts[keep])

    def recode_symbols(self, new_code: IntegerArray) -> NgramCounts:
        """Return the counts of the stream in which each symbol is replaced by `new_code[symbol]`."""
        return NgramCounts.from_ngrams(_recode_ngrams(self.ngrams, new_code), self.counts)

    def split_by_source(self, source_of: NDArray[np.int32]) -> list[NgramCounts]:
        """Split counts that were made within each source. Each source's symbols are numbered from 0, in order."""
        sizes = np.bincount(source_of)
        local_codes = np.empty_like(source_of)
        first_indices = np.repeat(sizes.cumsum() - sizes, sizes)
        local_codes[np.argsort(source_of, kind="stable")] = np.arange(len(source_of)) - first_indices
        sources = source_of[np.maximum(self.ngrams[:, -1], self._get_last_context_codes())]
        sort_order = np.argsort(sources, kind="stable")
        ngrams, counts = _recode_ngrams(self.ngrams.take(sort_order, axis=0), local_codes), self.counts[sort_order]
        offsets = np.searchsorted(sources[sort_order], np.arange(len(sizes) + 1)).tolist()
        return [NgramCounts(ngrams[start:stop], counts[start:stop]) for start, stop in pairwise(offsets)]

    def _get_last_context_codes(self) -> NDArray[np.int32]:
        """Return the last code of each context. At order 0 it is the symbol, which is never a marker."""
        return self.ngrams[:, max(self.order - 1, 0)]

    def _sum_by_symbol(self, codes: NDArray[np.int32], mask: NDArray[np.bool_], symbol_count: int) -> NDArray[Any]:
        return np.bincount(codes[mask], self.counts[mask], symbol_count).astype(self.counts.dtype)


def _recode_ngrams(ngrams: NDArray[np.int32], new_code: IntegerArray) -> NDArray[np.int32]:
    """Markers are negative, so they index the end of the table, where each maps to itself."""
    return np.concatenate([new_code, np.arange(END, 0)]).astype(np.int32)[ngrams]


KEY_BITS = 63


def get_digit_bits(symbol_count: int) -> int:
    """Return the width in bits of a digit that can hold any symbol or marker."""
    return (symbol_count + SHIFT - 1).bit_length()


def get_max_order(symbol_count: int) -> int:
    """Return the length of the longest context that fits in a key."""
    return KEY_BITS // get_digit_bits(symbol_count) - 1


def validate_order(order: int, symbol_count: int) -> None:
    if order > get_max_order(symbol_count):
        raise InputError(
            f"order {order} is too high: contexts over {symbol_count:,} symbols can be counted up to order "
            f"{get_max_order(symbol_count)}. Choose a lower order."
        )


def encode_ngrams(ngrams: NDArray[np.int32], digit_bits: int) -> Int64Array:
    """Pack each row into a key. From the top, its digits are the context, *newest* symbol first, then the last code."""
    return (ngrams.astype(np.int64) + SHIFT) @ (1 << digit_bits * _get_digit_positions(ngrams.shape[1] - 1))


def decode_ngrams(keys: Int64Array, order: int, digit_bits: int) -> NDArray[np.int32]:
    """Invert `encode_ngrams`."""
    ngrams = np.empty((len(keys), order + 1), np.int32)
    for column, position in enumerate(_get_digit_positions(order)):
        ngrams[:, column] = (keys >> digit_bits * position & (1 << digit_bits) - 1) - SHIFT
    return ngrams


@dataclass(frozen=True, eq=False)
class PackedCounts:
    """Counts by key. Keys are distinct and sorted, so the contexts that share a suffix are adjacent."""

    keys: Int64Array
    counts: Int64Array
    order: int
    bits: int
    """The width of a digit, which holds a code plus SHIFT."""

    @classmethod
    def from_counts(cls, counts: NgramCounts, bits: int) -> PackedCounts:
        """Fractional counts are rounded."""
        keys, rounded = encode_ngrams(counts.ngrams, bits), np.rint(counts.counts).astype(np.int64)
        sort_order = np.argsort(keys, kind="stable")
        sort_order = sort_order[rounded[sort_order] > 0]
        return cls(keys[sort_order], rounded[sort_order], counts.order, bits)

    @classmethod
    def sum(cls, parts: Sequence[PackedCounts]) -> PackedCounts:
        """Add `parts`, which have the same `order` and `bits`."""
        queue = list(parts)
        while len(queue) > 1:
            *queue, a, b = sorted(queue, key=lambda part: -len(part.keys))
            keys, counts = np.empty((2, len(a.keys) + len(b.keys)), np.int64)
            n = _merge_sorted_counts(a.keys, a.counts, b.keys, b.counts, keys, counts)
            queue.append(cls(keys[:n], counts[:n], a.order, a.bits))
        return queue[0]

    def to_counts(self) -> NgramCounts:
        ngrams = decode_ngrams(self.keys, self.order, self.bits)
        if self.order < 2:  # The keys are already in lexicographic order.
            return NgramCounts(ngrams, self.counts.copy())
        return NgramCounts.from_ngrams(ngrams, self.counts)

    def reduce_order(self) -> PackedCounts:
        """Marginalize the oldest symbol of each context."""
        keys, counts = np.empty((2, len(self.keys)), np.int64)
        sums, observed = np.zeros((2, 1 << self.bits), np.int64)
        n = _marginalize_oldest(self.keys, self.counts, self.bits, sums, observed, keys, counts)
        keys, counts = keys[:n], counts[:n]
        if self.bits > MAX_SCANNED_BITS:
            sort_order = np.argsort(keys, kind="stable")
            keys, counts = keys[sort_order], counts[sort_order]
        return PackedCounts(keys, counts, self.order - 1, self.bits)


MAX_SCANNED_BITS = 5
"""Up to this width, scanning every symbol of a context is faster than sorting the observed ones."""


def _get_digit_positions(order: int) -> Int64Array:
    """Return the digit position of each column of an n-gram, counted from the bottom of the key."""
    return np.roll(np.arange(order + 1, dtype=np.int64), -1)


@dataclass(frozen=True, eq=False)
class SparseCounts:
    """A count matrix in COO form, sorted by row and then by symbol code."""

    rows: NDArray[Any]
    codes: NDArray[np.int32]
    counts: NDArray[Any]

    @classmethod
    def create_empty(cls) -> Self:
        return cls(np.empty(0, np.int32), np.empty(0, np.int32), np.empty(0, np.int64))

    @classmethod
    def from_entries(cls, rows: NDArray[Any], codes: NDArray[np.int32], counts: NDArray[Any]) -> Self:
        """Sort the entries, and sum duplicates."""
        keys = rows.astype(np.int64) << 32 | codes
        if (keys[1:] > keys[:-1]).all():
            return cls(rows, codes, counts)
        indices, sums = _sum_by_key(keys, counts)
        return cls(rows[indices], codes[indices], sums)

    @classmethod
    def from_dense(cls, matrix: NDArray[Any]) -> Self:
        rows, codes = np.nonzero(matrix)
        return cls(rows, codes.astype(np.int32), matrix[rows, codes])

    @classmethod
    def sum(cls, parts: Sequence[SparseCounts]) -> Self:
        columns = zip(*((part.rows, part.codes, part.counts) for part in parts), strict=True)
        return cls.from_entries(*map(np.concatenate, columns))

    def filter_entries(self, keep: NDArray[np.bool_]) -> SparseCounts:
        return SparseCounts(self.rows[keep], self.codes[keep], self.counts[keep])

    def remap_rows(self, new_rows: NDArray[Any]) -> SparseCounts:
        return SparseCounts.from_entries(new_rows[self.rows], self.codes, self.counts)

    def to_count_rows(self, row_count: int) -> CountRows:
        """Convert to CSR form, with counts rounded to integers."""
        offsets = np.searchsorted(self.rows, np.arange(row_count + 1))
        return CountRows(offsets, self.codes.astype(np.int64), np.rint(self.counts).astype(np.int64))

    def to_dense(self, start: int, stop: int, symbol_count: int) -> NDArray[Any]:
        """Return the rows from `start` up to `stop`."""
        entries = slice(*np.searchsorted(self.rows, np.array([start, stop], self.rows.dtype)))
        matrix = np.zeros((stop - start, symbol_count), self.counts.dtype)
        matrix[self.rows[entries] - start, self.codes[entries]] = self.counts[entries]
        return matrix

    def get_cells(self, rows: NDArray[Any], codes: NDArray[Any]) -> tuple[NDArray[Any], Float64Array]:
        """Return the count of each cell `(rows[i], codes[i])`, and the total of its row."""
        keys = np.append(self.rows.astype(np.int64) << 32 | self.codes, -1)
        queries = rows.astype(np.int64) << 32 | codes
        entries = np.searchsorted(keys[:-1], queries)
        totals = np.bincount(self.rows, self.counts, int(rows.max(initial=0)) + 1).astype(np.float64)
        return np.append(self.counts, 0)[entries] * (keys[entries] == queries), totals[rows]

    def get_row_totals(self) -> Float64Array:
        """Return, for each entry, the total of its row."""
        return np.asarray(np.bincount(self.rows, self.counts)[self.rows], np.float64)


class CountRows(NamedTuple):
    """A count matrix in CSR form: row `r` has `counts[offsets[r] : offsets[r + 1]]` at the same slice of `codes`."""

    offsets: Int64Array
    codes: Int64Array
    counts: Int64Array

    @classmethod
    def from_pooled(cls, pooled: Int64Array) -> Self:
        """Convert the result of `sum_by_label` to one row per class."""
        counts = pooled[:, :-1]
        is_observed = counts > 0
        rows, codes = np.divmod(np.flatnonzero(is_observed), counts.shape[1])
        return cls(np.searchsorted(rows, np.arange(len(pooled) + 1)), codes, counts[is_observed])

    @property
    def row_count(self) -> int:
        return len(self.offsets) - 1

    def take_rows(self, rows: Int64Array) -> CountRows:
        entries, lengths = expand_ranges(self.offsets, rows)
        return CountRows(np.append(0, lengths.cumsum()), self.codes[entries], self.counts[entries])

    def count_entries(self, rows: Int64Array) -> Int64Array:
        return self.offsets[rows + 1] - self.offsets[rows]

    def sum_rows(self) -> Int64Array:
        return np.diff(np.append(0, self.counts.cumsum())[self.offsets])

    def sum_by_label(self, labels: Int64Array, symbol_count: int, class_count: int) -> Int64Array:
        """Return the pooled counts `[class, symbol]`, with each class's total in an extra last column."""
        pooled = np.zeros((class_count, symbol_count + 1), np.int64)
        _add_rows(*self, labels, pooled)
        return pooled


def factorize_keys(keys: IntegerArray) -> tuple[Int64Array, Int64Array]:
    """Return the sorted distinct `keys`, which are not negative, and the index of each key among them."""
    if keys.max(initial=0) > 4 * len(keys):
        values, indices = np.unique(keys, return_inverse=True)
        return values.astype(np.int64), indices
    is_present = np.bincount(keys) > 0
    return np.flatnonzero(is_present), (np.cumsum(is_present) - 1)[keys]


def find_run_offsets(keys: IntegerArray) -> Int64Array:
    """Return the start of each run of equal `keys`, and then their length."""
    is_first = np.ones(len(keys) + 1, np.bool_)
    np.not_equal(keys[1:], keys[:-1], out=is_first[1:-1])
    return np.flatnonzero(is_first)


def _sum_by_key(keys: IntegerArray, counts: NDArray[Any]) -> tuple[Int64Array, NDArray[Any]]:
    """Return, for each distinct key in ascending order, the index of one occurrence and the sum of its `counts`."""
    sort_order = np.argsort(keys, kind="stable")  # Nearly linear on concatenated sorted runs.
    firsts = find_run_offsets(keys[sort_order])[:-1]
    if len(firsts) == len(keys):
        return sort_order, counts[sort_order]
    return sort_order[firsts], np.add.reduceat(counts[sort_order], firsts)


def expand_ranges(offsets: Int64Array, rows: Int64Array) -> tuple[Int64Array, Int64Array]:
    """Return `range(offsets[r], offsets[r + 1])` for each of `rows`, concatenated, and the length of each range."""
    starts = offsets[rows]
    lengths = offsets[rows + 1] - starts
    return np.repeat(starts - lengths.cumsum() + lengths, lengths) + np.arange(lengths.sum()), lengths


@jit_kernel
def _add_rows(
    offsets: Int64Array, codes: Int64Array, counts: Int64Array, labels: Int64Array, pooled: Int64Array
) -> None:
    for row in range(len(labels)):
        class_counts = pooled[labels[row]]
        for entry in range(offsets[row], offsets[row + 1]):
            class_counts[np.uint64(codes[entry])] += counts[entry]
            class_counts[-1] += counts[entry]


@jit_kernel
def _merge_sorted_counts(
    a: Int64Array, a_counts: Int64Array, b: Int64Array, b_counts: Int64Array, keys: Int64Array, counts: Int64Array
) -> int:
    i = j = n = 0
    while i < len(a) and j < len(b):
        left, right = a[np.uint64(i)], b[np.uint64(j)]
        from_a, from_b = left <= right, right <= left  # Used as integers: a branch would miss half the time.
        keys[np.uint64(n)] = min(left, right)
        counts[np.uint64(n)] = from_a * a_counts[np.uint64(i)] + from_b * b_counts[np.uint64(j)]
        i, j, n = i + from_a, j + from_b, n + 1
    for index in range(i, len(a)):
        keys[n], counts[n] = a[index], a_counts[index]
        n += 1
    for index in range(j, len(b)):
        keys[n], counts[n] = b[index], b_counts[index]
        n += 1
    return n


@jit_kernel
def _marginalize_oldest(
    keys: Int64Array,
    counts: Int64Array,
    bits: int,
    sums: Int64Array,
    observed: Int64Array,
    reduced_keys: Int64Array,
    totals: Int64Array,
) -> int:
    """Sum each run of keys that agree in all but their oldest symbol. Wide digits come out unsorted in a run."""
    mask = (1 << bits) - 1
    entry = n = 0
    while entry < len(keys):
        suffix = keys[entry] >> 2 * bits
        observed_count = 0
        while entry < len(keys) and keys[np.uint64(entry)] >> 2 * bits == suffix:
            digit = np.uint64(keys[np.uint64(entry)] & mask)
            if bits > MAX_SCANNED_BITS and sums[digit] == 0:
                observed[observed_count] = digit
                observed_count += 1
            sums[digit] += counts[np.uint64(entry)]
            entry += 1
        for index in range(observed_count if bits > MAX_SCANNED_BITS else mask + 1):
            symbol = observed[index] if bits > MAX_SCANNED_BITS else index
            if sums[symbol]:
                reduced_keys[n], totals[n] = suffix << bits | symbol, sums[symbol]
                sums[symbol] = 0
                n += 1
    return n
