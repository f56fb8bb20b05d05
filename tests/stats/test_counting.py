from collections import Counter
from functools import reduce
from itertools import pairwise

import numpy as np
import pytest

from unbraid import InputError
from unbraid._events import BREAK, Events
from unbraid._stats import END, START, count_ngrams, count_packed, counting
from unbraid._stats.counting import BatchCounts, count_batch


def generate_stream(seed):
    """Events with breaks and with sequences, some empty, and a source for each symbol."""
    rng = np.random.default_rng(seed)
    symbol_count, n = rng.choice([1, 3, 6, 40]), rng.integers(0, 120)
    codes = rng.integers(0, symbol_count, n).astype(np.int32)
    codes[rng.random(n) < rng.choice([0, 0.1, 0.6])] = BREAK
    offsets = np.array([0, *sorted(rng.integers(0, n + 1, rng.choice([0, 2, 30]))), n])
    source_of = np.unique(rng.integers(0, rng.integers(1, 9), symbol_count), return_inverse=True)[1]
    return Events(codes, list(range(symbol_count)), offsets), source_of.astype(np.int32)


def count_by_reference(events, source_of, order=1):
    ngrams = Counter()
    for start, stop in pairwise(events.offsets):
        last, marker = {}, START
        for code in events.codes[start:stop].tolist():
            if code == BREAK:
                last, marker = {}, BREAK
            else:
                ngram = (*last.get(source_of[code], [marker] * order), code)
                ngrams[ngram] += 1
                last[source_of[code]] = ngram[1:]
        ngrams.update((*context, END) for context in last.values())
    return sorted(ngrams.items())


def list_counts(counts):
    return list(zip(map(tuple, counts.ngrams.tolist()), counts.counts.tolist(), strict=True))


@pytest.mark.parametrize("batch_size", [1, 7, 1000])
def test_counts_match_the_reference_at_any_batch_size(batch_size, monkeypatch):
    monkeypatch.setattr(counting, "MAX_BATCH_SIZE", batch_size)
    for seed in range(20 if batch_size == 1 else 120):
        order = [1, 2, 5][seed % 3]
        events, source_of = generate_stream(seed)
        assert list_counts(count_ngrams(events, source_of, order=order)) == count_by_reference(events, source_of, order)


@pytest.mark.parametrize("order", [1, 3])
@pytest.mark.parametrize("source_count", [1, 3])
@pytest.mark.parametrize("symbol_count", [4, 500])
def test_long_runs_are_counted_completely_in_a_dense_table_and_by_sorting(symbol_count, source_count, order):
    codes = np.random.default_rng(0).integers(0, symbol_count, 5 * counting.KEY_BUFFER_SIZE).astype(np.int32)
    codes[[2 * counting.KEY_BUFFER_SIZE, 3 * counting.KEY_BUFFER_SIZE]] = BREAK
    events = Events(codes, list(range(symbol_count)), np.array([0, counting.KEY_BUFFER_SIZE, len(codes)]))
    source_of = np.arange(symbol_count, dtype=np.int32) % source_count
    assert list_counts(count_ngrams(events, source_of, order=order)) == count_by_reference(events, source_of, order)


def test_batches_concatenate_associatively():
    for seed in range(100):
        events, source_of = generate_stream(seed)
        boundaries = [0, *sorted(np.random.default_rng(seed).integers(0, len(events) + 1, 4)), len(events)]
        ends = events.offsets[1:]
        order = [1, 2, 5][seed % 3]
        batches = [BatchCounts.create_initial(source_of, order)] + [
            count_batch(events.codes[start:stop], ends[(start < ends) & (ends <= stop)] - start, source_of, order=order)
            for start, stop in pairwise(boundaries)
        ]
        from_left = reduce(lambda earlier, later: BatchCounts.concatenate([earlier, later]), batches)
        from_right = reduce(lambda later, earlier: BatchCounts.concatenate([earlier, later]), reversed(batches))
        expected = count_ngrams(events, source_of, order=order)
        assert from_left.packed.to_counts() == from_right.packed.to_counts() == expected


def test_an_end_may_come_in_a_later_batch():
    one_source, no_ends = np.zeros(2, np.int32), np.empty(0, np.int64)
    batches = [BatchCounts.create_initial(one_source), count_batch(np.array([0, 1]), no_ends, one_source)]
    assert BatchCounts.concatenate(batches).packed.to_counts().count_ends(2).tolist() == [0, 0]
    batches.append(count_batch(no_ends, np.array([0]), one_source))
    assert BatchCounts.concatenate(batches).packed.to_counts().count_ends(2).tolist() == [0, 1]


def test_a_code_outside_the_alphabet_raises_an_error():
    with pytest.raises(InputError, match="code 2"):
        count_batch(np.array([0, 2]), np.array([2]), np.zeros(2, np.int32))


def test_a_break_is_neither_an_end_nor_a_start():
    counts = count_ngrams(Events.from_codes(np.array([0, 1, BREAK, 2, 0]), "abc"))
    assert counts.count_starts(3).tolist() == [1, 0, 0]
    assert counts.count_ends(3).tolist() == [1, 0, 0]
    assert counts.count_symbols(3).tolist() == [2, 1, 1]
    assert list_counts(counts.select_transitions()) == [((0, 1), 1), ((2, 0), 1)]


def test_counts_of_one_source_are_those_of_its_own_subsequence():
    for seed in range(30):
        events, source_of = generate_stream(seed)
        for source, counts in enumerate(count_ngrams(events, source_of).split_by_source(source_of)):
            members = np.flatnonzero(source_of == source)
            keep = np.isin(events.codes, [*members, BREAK])
            codes = np.where(events.codes < 0, BREAK, np.searchsorted(members, events.codes))[keep]
            offsets = np.append(0, keep.cumsum())[events.offsets]
            assert counts == count_ngrams(Events(codes.astype(np.int32), members.tolist(), offsets))


def test_recoding_counts_equals_counting_the_recoded_stream():
    for seed in range(30):
        events, source_of = generate_stream(seed)
        labels = np.append(source_of, BREAK).astype(np.int32)[events.codes]
        expected = count_ngrams(Events(labels, events.symbols, events.offsets))
        assert count_ngrams(events).recode_symbols(source_of) == count_ngrams(events, new_code=source_of) == expected


def test_counts_of_separate_sequences_add():
    first, second = np.array([0, 1, 1]), np.array([2, 0, 1])
    both = Events(np.append(first, second).astype(np.int32), list("abc"), np.array([0, 3, 6]))
    assert count_ngrams(Events.from_codes(first, "ab")) + count_ngrams(
        Events.from_codes(second, "abc")
    ) == count_ngrams(both)


def test_shortening_contexts_is_counting_at_the_lower_order():
    for seed in range(40):
        events, _ = generate_stream(seed)
        packed, expected = count_packed(events, order=3), count_packed(events, order=2)
        assert packed.reduce_order().keys.tolist() == expected.keys.tolist()
        assert packed.reduce_order().to_counts() == packed.to_counts().reduce_order(2) == expected.to_counts()
