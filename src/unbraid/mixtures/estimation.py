"""Estimate the parameters of a mixture whose groups are known."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unbraid._chain import Chain
from unbraid._events import Events, Symbol
from unbraid._model import Option, Provenance
from unbraid._scan import Scan
from unbraid._stats import NgramCounts, count_ngrams
from unbraid._stats.counts import get_max_order
from unbraid.mixtures import Dependency, FitDiagnostics, Mixture


def estimate_mixture(
    events: Events | Scan,
    source_of: NDArray[np.integer[Any]],
    *,
    markov: bool,
    confidence: NDArray[np.float64] | None = None,
    finding: FitDiagnostics | None = None,
    options: Mapping[str, Option] | None = None,
    prior: float | None = None,
    max_order: int = 1,
    writers: Sequence[str | None] | None = None,
    dependencies: Sequence[Dependency] = (),
) -> Mixture:
    """Return the mixture in which the symbol with code `c` belongs to source `source_of[c]`, numbered from 0.

    `confidence` is indexed by code, `writers` by source. `options` are recorded in the model, and `prior` smooths
    every chain. Sources are full chains of order 1, unless `max_order` allows each a partition model.
    """
    source_codes = np.asarray(source_of, np.int32)
    origin = Provenance.from_events(events, options or {})
    groups: list[list[Symbol]] = [[] for _ in range(source_codes.max() + 1)]
    for symbol, source in zip(events.symbols, source_codes.tolist(), strict=True):
        groups[source].append(symbol)
    source_counts = count_ngrams(events, source_codes, order=min(max_order, get_max_order(len(source_codes))))
    sources = [
        _fit_source(counts, group, max_order, prior, origin)
        for counts, group in zip(source_counts.split_by_source(source_codes), groups, strict=True)
    ]
    if markov:
        switch_counts = count_ngrams(events, new_code=source_codes)
    else:
        switch_counts = source_counts.reduce_order(0).recode_symbols(source_codes)
    return Mixture(
        sources,
        switch=Chain.from_ngram_counts(switch_counts, range(len(groups)), prior=prior, origin=origin),
        confidence=None if confidence is None else dict(zip(events.symbols, confidence.clip(0, 1), strict=True)),
        finding=finding,
        writers=writers,
        dependencies=dependencies,
        origin=origin,
    )


def _fit_source(
    counts: NgramCounts, group: list[Symbol], max_order: int, prior: float | None, origin: Provenance
) -> Chain:
    if max_order == 1 or len(group) == 1:
        return Chain.from_ngram_counts(counts.reduce_order(1), group, prior=prior, origin=origin)
    from unbraid._chain.fitting import fit_counts

    return fit_counts(counts, group, order=None, prior=prior, origin=origin)
