"""Sparse graphs of symbols, and their communities.

On a sparse `SymbolGraph`, whose symbols may also have words, a partition scores the sum over its communities of:

- edges: an edge stays inside its community with odds `affinity` to 1, and its end is proportional to degree, which
  gives `internal weight * log(1 + affinity * total degree / degree of the community)`;
- words: the Dirichlet-multinomial marginal likelihood of the community's words, centred on those of the whole graph;
- a Chinese-restaurant prior, `prior_weight * lgamma(size)`.
"""

from dataclasses import dataclass
from math import exp, lgamma, log
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from unbraid._arrays import Float64Array, Int64Array
from unbraid._jit import jit_inline, jit_kernel
from unbraid.mixtures.disjoint import CONFIG, Partition, relabel_partition
from unbraid.mixtures.disjoint.sample import Sample

_AFFINITY, _WORD_CONCENTRATION = 10.0, 100.0
_EDGES_PER_SYMBOL, _MIN_DEVIANCE = 16, 3.0


class _Rows(NamedTuple):
    """A CSR matrix in the form that kernels take."""

    offsets: Int64Array
    columns: Int64Array
    values: Float64Array

    @classmethod
    def from_matrix(cls, matrix: csr_array) -> _Rows:
        return cls(matrix.indptr.astype(np.int64), matrix.indices.astype(np.int64), matrix.data.astype(np.float64))


class _Scales(NamedTuple):
    degree: float
    words: float
    prior: float


_INTERNAL, _DEGREE, _SIZE, _WORDS = range(4)
"""The columns of the totals of a block or a community."""


@dataclass(frozen=True)
class SymbolGraph:
    edges: csr_array
    """Symmetric weights, in observations. The diagonal holds twice the weight of each self-loop."""
    words: csr_array
    """`[symbol, word]` weights, in observations."""
    prior_weight: float

    @property
    def word_prior(self) -> Float64Array:
        totals = self.words.sum(axis=0)
        return np.asarray(_WORD_CONCENTRATION * totals / max(totals.sum(), 1e-9), np.float64)

    def find_communities(self, rng: np.random.Generator) -> Partition:
        """Alternate between moving single symbols and merging whole communities, from singletons."""
        symbols = partition = np.arange(self.edges.shape[0])
        for _ in range(CONFIG.max_sweeps):
            moved = self._move_blocks(partition, symbols, rng)
            partition = self._move_blocks(moved, moved, rng)
            if partition.max() == moved.max():
                break
        return partition

    def compute_confidence(self, partition: Partition, reported: Partition) -> Float64Array:
        """Return the posterior that each symbol is in its group of `reported`, which is a coarsening of `partition`."""
        symbols, confidence = np.arange(len(partition)), np.ones(len(partition))
        group_of = np.full(len(partition) + 1, -1)
        group_of[partition] = reported
        _run_sweep(*self._aggregate_blocks(symbols), partition.copy(), symbols, group_of, confidence)
        return confidence

    def _move_blocks(self, partition: Partition, block_of: Partition, rng: np.random.Generator) -> Partition:
        arguments, labels = self._aggregate_blocks(block_of), np.zeros(block_of.max() + 1, np.int64)
        labels[block_of] = partition
        for _ in range(CONFIG.max_sweeps):
            if not _run_sweep(*arguments, labels, rng.permutation(len(labels)), labels[:0], np.empty(0)):
                break
        return relabel_partition(labels[block_of])

    def _aggregate_blocks(self, block_of: Partition) -> tuple[_Rows, _Rows, _Rows, Float64Array, Float64Array, _Scales]:
        members = csr_array((np.ones(len(block_of)), (block_of, np.arange(len(block_of)))))
        edges, words = csr_array(members @ self.edges @ members.T), csr_array(members @ self.words)
        totals = np.column_stack([edges.diagonal() / 2, edges.sum(axis=1), members.sum(axis=1), words.sum(axis=1)])
        edge_rows, word_rows, postings = map(_Rows.from_matrix, (edges, words, csr_array(words.T)))
        scales = _Scales(_AFFINITY * float(edges.sum()), float(self.word_prior.sum()), self.prior_weight)
        return edge_rows, word_rows, postings, totals, self.word_prior, scales


@jit_inline
def _score_totals(internal: float, degree: float, size: float, words: float, scales: _Scales) -> float:
    """Return the terms of a community's score that depend only on its totals."""
    if size < 0.5:
        return 0.0
    edge_term = internal * log(1 + scales.degree / degree) if degree > 1e-9 else 0.0
    word_term = lgamma(scales.words) - lgamma(scales.words + words) if scales.words else 0.0
    return edge_term + word_term + scales.prior * lgamma(size)


@jit_kernel
def _run_sweep(
    edges: _Rows,
    words: _Rows,
    postings: _Rows,
    blocks: Float64Array,
    word_prior: Float64Array,
    scales: _Scales,
    labels: Int64Array,
    order: Int64Array,
    group_of: Int64Array,
    confidence: Float64Array,
) -> int:
    """Move each block of `order` to the best community that shares an edge or a word with it. Return the move count.

    If `confidence` is not empty, move nothing, and fill it with the posterior of each block's own `group_of[label]`.
    """
    count, move_count = len(labels), 0
    totals, links, word_gains = np.zeros((count + 1, 4)), np.zeros(count + 1), np.zeros(count + 1)
    word_counts, gains = np.zeros(count + 1), np.zeros(count + 1)
    candidates, last_visitor = np.empty(count + 1, np.int64), np.full(count + 1, -1)
    for block in range(count):
        for column in range(4):
            totals[labels[block], column] += blocks[block, column]
        for entry in range(edges.offsets[block], edges.offsets[block + 1]):
            if edges.columns[entry] < block and labels[edges.columns[entry]] == labels[block]:
                totals[labels[block], _INTERNAL] += edges.values[entry]
    empty = count
    for block in order:
        home, own, candidate_count = labels[block], blocks[block], 1
        candidates[0], last_visitor[home], links[home], word_gains[home] = home, block, 0.0, 0.0
        for entry in range(edges.offsets[block], edges.offsets[block + 1]):
            label = labels[edges.columns[entry]]
            if last_visitor[label] != block:
                candidates[candidate_count], last_visitor[label], links[label], word_gains[label] = label, block, 0, 0
                candidate_count += 1
            links[label] += edges.values[entry] * (edges.columns[entry] != block)
        for entry in range(words.offsets[block], words.offsets[block + 1]):
            word, weight = words.columns[entry], words.values[entry]
            start, stop, base = postings.offsets[word], postings.offsets[word + 1], word_prior[word]
            for posting in range(start, stop):
                if postings.columns[posting] != block:
                    word_counts[labels[postings.columns[posting]]] += postings.values[posting]
            for posting in range(start, stop):
                label = labels[postings.columns[posting]]
                if word_counts[label] == 0:
                    continue
                if last_visitor[label] != block:
                    candidates[candidate_count], last_visitor[label] = label, block
                    links[label], word_gains[label], candidate_count = 0, 0, candidate_count + 1
                word_gains[label] += lgamma(base + word_counts[label] + weight) - lgamma(base + word_counts[label])
                word_gains[label] -= lgamma(base + weight) - lgamma(base)
                word_counts[label] = 0
        for column in range(4):
            totals[home, column] -= own[column] + (links[home] if column == _INTERNAL else 0.0)
        while totals[empty, _SIZE] > 0.5:
            empty = (empty + 1) % (count + 1)
        # Gains are relative to a community of the block's own, which is `home` if nothing else is in it.
        separate = home if totals[home, _SIZE] < 0.5 else empty
        best, best_gain = separate, 0.0
        separate_score = _score_totals(own[_INTERNAL], own[_DEGREE], own[_SIZE], own[_WORDS], scales)
        for index in range(candidate_count):
            label = candidates[index]
            internal, degree, size, word_total = totals[label, 0], totals[label, 1], totals[label, 2], totals[label, 3]
            gains[index] = word_gains[label] - separate_score + (1e-6 if label == home else -1e-6)
            gains[index] -= _score_totals(internal, degree, size, word_total, scales)
            internal, degree = internal + own[_INTERNAL] + links[label], degree + own[_DEGREE]
            gains[index] += _score_totals(internal, degree, size + own[_SIZE], word_total + own[_WORDS], scales)
            if size > 0.5 and gains[index] > best_gain:
                best, best_gain = label, gains[index]
        if len(confidence):
            matching, total = 0.0, (0.0 if separate == home else exp(-best_gain))
            for index in range(candidate_count):
                total += exp(gains[index] - best_gain)
                matching += exp(gains[index] - best_gain) * (group_of[candidates[index]] == group_of[home])
            confidence[block], best = matching / total, home
        link = links[best] if last_visitor[best] == block else 0.0
        for column in range(4):
            totals[best, column] += own[column] + (link if column == _INTERNAL else 0.0)
        labels[block], move_count = best, move_count + (best != home)
    return move_count


def build_cooccurrence_graph(sample: Sample, window: int) -> csr_array:
    """Return the Poisson deviances of the pairs that follow each other most unusually often, or seldom, in `window`."""
    size = sample.symbol_count
    positions, offsets = np.argsort(sample.events, kind="stable"), np.append(0, np.cumsum(sample.frequency))
    neighbors, deviances = np.zeros((size, _EDGES_PER_SYMBOL), np.int64), np.zeros((size, _EDGES_PER_SYMBOL))
    _find_neighbors(sample.events, positions, offsets, window, neighbors, deviances)
    rows, slots = np.nonzero(deviances)
    edges = csr_array((deviances[rows, slots], (rows, neighbors[rows, slots])), shape=(size, size))
    return csr_array(edges.maximum(edges.T))


@jit_kernel
def _find_neighbors(
    codes: NDArray[np.int32],
    positions: Int64Array,
    offsets: Int64Array,
    window: int,
    neighbors: Int64Array,
    deviances: Float64Array,
) -> None:
    """Fill each symbol's row with its followers of highest deviance. Overlapping windows count an event once."""
    counts, touched = np.zeros(len(neighbors), np.int64), np.empty(len(neighbors) + 1, np.int64)
    for symbol in range(len(neighbors)):
        touched_count, exposure, weakest = 0, 0, 0
        for entry in range(offsets[symbol], offsets[symbol + 1]):
            limit = positions[entry + 1] if entry + 1 < offsets[symbol + 1] else len(codes)
            for index in range(positions[entry] + 1, min(positions[entry] + window + 1, limit)):
                touched[touched_count] = codes[index]
                touched_count += counts[codes[index]] == 0
                counts[codes[index]] += 1
                exposure += 1
        rate = exposure / max(len(codes) - offsets[symbol + 1] + offsets[symbol], 1)
        for slot in range(touched_count):
            other = touched[slot]
            observed, expected, counts[other] = counts[other], rate * (offsets[other + 1] - offsets[other]), 0
            threshold = max(deviances[symbol, weakest], _MIN_DEVIANCE)
            if observed < 2 or (observed - expected) ** 2 < threshold * expected:  # This bounds the deviance.
                continue
            deviance = observed * log(observed / expected) - observed + expected
            if deviance > threshold:
                neighbors[symbol, weakest], deviances[symbol, weakest] = other, deviance
                for candidate in range(deviances.shape[1]):
                    if deviances[symbol, candidate] < deviances[symbol, weakest]:
                        weakest = candidate
