import numpy as np
import pytest

from unbraid._events import BREAK
from unbraid._inference.ngrams import NgramIndex
from unbraid._stats import START


def list_reference_ngrams(codes, offsets, order):
    ngrams, ngram = [], ()
    for event, code in enumerate(codes):
        ngram = (START,) * (order + 1) if event in offsets else ngram
        ngram = (*ngram[1:], code) if code >= 0 else (BREAK,) * (order + 1)
        ngrams.append(list(ngram))
    return ngrams


@pytest.mark.parametrize(("symbol_count", "order"), [(1, 2), (2, 0), (2, 3), (4, 6), (300, 3)])
def test_each_event_gets_its_own_context(symbol_count, order, monkeypatch):
    monkeypatch.setattr("unbraid._inference.ngrams.EVENTS_PER_CALL", 7)
    rng = np.random.default_rng(0)
    codes = np.where(rng.random(900) < 0.1, rng.integers(-2, 0, 900), rng.integers(symbol_count, size=900))
    offsets = np.sort([0, 900, 900, *rng.integers(900, size=40)])
    ngrams = NgramIndex.from_codes(codes.astype(np.int32), offsets, symbol_count, order)
    assert ngrams.table[ngrams.rows].tolist() == list_reference_ngrams(codes, offsets, order)
    assert len(np.unique(ngrams.table, axis=0)) == len(ngrams.table)
    reduced = ngrams.reduce_order(order // 2)
    assert reduced.table[reduced.rows].tolist() == list_reference_ngrams(codes, offsets, order // 2)
