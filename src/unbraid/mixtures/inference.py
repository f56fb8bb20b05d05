"""Labelling, scoring and prediction for disjoint sources."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from unbraid._chain import Chain
from unbraid._chain.context_tree import NO_BOUNDARY, mark_boundaries
from unbraid._chain.parameters import UNSEEN_PENALTY_BITS
from unbraid._events import BREAK, UNSEEN
from unbraid._stats import START

if TYPE_CHECKING:
    pass


@dataclass(frozen=True, eq=False)
class DisjointInference:
    """Inference when the symbol determines the source. Codes index the concatenation of the sources' alphabets.

    A break resets the context of every source, since any of them may have written it. An unseen symbol belongs to none
    of them, so it resets only the context of the switch.
    """

    sources: Sequence[Chain]
    switch_chain: Chain
    source_of: NDArray[np.int32]
    """Each code's source. UNSEEN and BREAK index two last entries, of -1."""
    first_code: NDArray[np.int32]

    @classmethod
    def from_sources(cls, sources: Sequence[Chain], switch_chain: Chain) -> DisjointInference:
        sizes = np.array([len(source.symbols) for source in sources])
        source_of = np.append(np.repeat(np.arange(len(sizes)), sizes), [-1, -1])
        return cls(sources, switch_chain, source_of.astype(np.int32), (sizes.cumsum() - sizes).astype(np.int32))

    def label_events(self, codes: NDArray[np.int32], offsets: NDArray[np.int64]) -> NDArray[np.int32]:
        return self.source_of[codes]

    def compute_posteriors(self, codes: NDArray[np.int32], offsets: NDArray[np.int64]) -> NDArray[np.float64]:
        return np.asarray(self.source_of[codes, None] == np.arange(len(self.sources)), np.float64)

    def compute_surprisal(self, codes: NDArray[np.int32], offsets: NDArray[np.int64]) -> NDArray[np.float64]:
        """Return the surprisal of each event's source under the switch, plus that of its symbol in the source."""
        labels = self.source_of[codes]
        bits = self.switch_chain.predictor.compute_surprisal(labels, mark_boundaries(labels < 0, offsets))
        boundaries = mark_boundaries(codes == BREAK, offsets)[:-1]
        is_boundary = boundaries != NO_BOUNDARY
        segments = np.cumsum(is_boundary, dtype=np.int32)
        segment_boundaries = np.append(np.int8(START), boundaries[is_boundary])
        for index, indices in enumerate(_group_indices(labels, len(self.sources))):
            if len(indices) and self.sources[index].n_parameters:
                source_segments = segments[indices]
                segment_starts = np.flatnonzero(np.diff(source_segments, prepend=np.int32(0)) != 0)
                source_boundaries = np.full(len(indices), NO_BOUNDARY, np.int8)
                source_boundaries[segment_starts] = segment_boundaries[source_segments[segment_starts]]
                local_codes = codes[indices] - self.first_code[index]
                bits[indices] += self.sources[index].predictor.compute_surprisal(local_codes, source_boundaries)
        if (is_unseen := codes == UNSEEN).any():
            source_bits = max((each.predictor.max_surprisal for each in self.sources if each.n_parameters), default=0)
            bits[is_unseen] = self.switch_chain.predictor.max_surprisal + source_bits + UNSEEN_PENALTY_BITS
        return bits

    def predict_codes(self, codes: NDArray[np.int32]) -> NDArray[np.float64]:
        breaks = np.flatnonzero(codes == BREAK)[-1:]
        prefix, recent = codes[breaks], codes[breaks[0] :] if len(breaks) else codes
        labels = self.source_of[recent]
        groups = _group_indices(labels, len(self.sources))
        rows = [
            source.predict_codes(np.append(prefix, recent[indices] - first_code)) if source.n_parameters else [1.0]
            for source, first_code, indices in zip(self.sources, self.first_code, groups, strict=True)
        ]
        return np.asarray(self.switch_chain.predict_codes(labels)[self.source_of[:-2]] * np.concatenate(rows))


def _group_indices(labels: NDArray[np.int32], source_count: int) -> list[NDArray[np.intp]]:
    """Return the ascending indices of each source's events. Events labelled -1 are omitted."""
    narrow_labels = labels.astype(np.min_scalar_type(-source_count - 1))  # NumPy sorts 8 and 16 bits in linear time.
    order = np.argsort(narrow_labels, kind="stable")
    offsets = np.searchsorted(narrow_labels, np.arange(source_count + 1, dtype=narrow_labels.dtype), sorter=order)
    return [order[start:stop] for start, stop in pairwise(offsets.tolist())]
