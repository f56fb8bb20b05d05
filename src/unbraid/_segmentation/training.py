"""Baum-Welch and Viterbi training of a state path, and its marginal likelihood."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from unbraid._chain import Chain
from unbraid._chain.fitting import fit_counts
from unbraid._chain.selection import Structure
from unbraid._events import Symbol
from unbraid._inference.em import EMConfig, run_em
from unbraid._inference.ngrams import NgramIndex, compute_emissions, find_unique_rows
from unbraid._inference.trellis import Trellis
from unbraid._model import Provenance
from unbraid._segmentation.model import UNKNOWN, StateTopology
from unbraid._stats import START, NgramCounts
from unbraid._stats.marginal_likelihood import compute_log_marginal_likelihoods


@dataclass(frozen=True)
class SegmentationConfig:
    """The tuning parameters of `segment`."""

    min_gain: float = 5.0
    """The log Bayes factor required of each additional part."""
    min_mean_length: int = 10
    """A part with shorter intervals models the memory of one chain, not a regime."""
    pseudocount: float = 2.0
    """Shrinks each state's probabilities towards the pooled ones during Baum-Welch training."""
    em: EMConfig = field(default=EMConfig(max_iterations=40, tolerance=0.2, tolerance_per_event=3e-5))
    max_viterbi_iterations: int = 12
    viterbi_tolerance: float = 0.01
    """Viterbi training has converged when it relabels at most this fraction of the size of the smallest part."""
    sample_size: int = 1 << 18
    sample_block_count: int = 128
    min_block_size: int = 25
    max_block_count: int = 256
    max_block_ngrams: int = 2048
    """The limits of the spectral start of EM."""
    max_em_order: int = 3
    """EM tries full tables of each order up to this, and of the unsplit chain's own order up to twice this."""
    phase_order: int = 2
    """The order that distinguishes the phases of a period: a complete codon, in DNA."""
    random_block_size: int = 200
    """A periodic model starts from random tracks in blocks of this size."""
    cosines_per_interval: int = 4
    """A gradual change is modelled with at most this many frequencies for each interval of the segmentation."""
    min_mode_length: int = 40
    max_mode_overlap: float = 0.2
    min_mode_diversity: float = 1.5
    """Parts of this mean length, shared probability mass and effective alphabet size are regimes without a gain."""
    max_auto_regimes: int = 8
    max_background_parts: int = 6
    """For aperiodic DNA. With one part, any GC-rich interval would be labelled as a gene."""
    border_widths: tuple[int, int] = (12, 6)
    """The bases before and after a stranded interval that cover a splice acceptor and a donor."""


CONFIG = SegmentationConfig()

_PAIRINGS = [dict(zip(bases, bases[::-1], strict=True)) for bases in ("ACGT", "ACGU", "acgt", "acgu")]


def find_complement_codes(symbols: Sequence[Symbol]) -> NDArray[np.int32] | None:
    """Return the code of each base's complement, or None unless `symbols` is the four bases and optionally N."""
    for pairs in _PAIRINGS:
        if set(symbols) - {"N", "n"} == set(pairs):
            return np.array([symbols.index(pairs.get(str(base), base)) for base in symbols], np.int32)
    return None


def compute_reverse_complements(table: NDArray[np.int32], complement: NDArray[np.int32]) -> NDArray[np.int32]:
    """Return complete n-grams as read on the opposite strand, where the oldest base is the predicted one."""
    return complement[table[:, ::-1]]


def run_baum_welch(
    ngrams: NgramIndex,
    topology: StateTopology,
    path: NDArray[np.int16],
    complement: NDArray[np.int32] | None,
    strands: NDArray[np.int8] | None = None,
) -> NDArray[np.int16]:
    """Run EM from `path` with a full table per state, and return the Viterbi path. Known `strands` are respected."""
    complete_rows, complement_rows = _find_reverse_complement_rows(
        ngrams, complement if topology.strand.any() else None
    )
    stranded, mirrored = topology.strand != 0, topology.mirror[topology.advance_states(-ngrams.order)]
    rows, allowed = ngrams.rows, np.ones((1, 1, len(topology)), bool)
    if strands is not None:
        rows = rows + np.int32(len(ngrams.table)) * (strands + 1)
        allowed = np.arange(-1, 2)[:, None, None] * topology.strand >= 0

    def build_trellis(
        emission_counts: NDArray[np.float64], transition_counts: NDArray[np.float64], start_counts: NDArray[np.float64]
    ) -> Trellis:
        emission_counts[np.ix_(complement_rows, mirrored[stranded])] += emission_counts[np.ix_(complete_rows, stranded)]
        emissions = (_estimate_emissions(ngrams, emission_counts) * allowed).reshape(-1, len(topology))
        switch, initial = topology.estimate_switch(transition_counts), topology.estimate_initial(start_counts)
        return Trellis(rows, ngrams.is_start, emissions, switch, initial)

    def iterate(trellis: Trellis, _: int) -> tuple[Trellis, float]:
        expected = trellis.compute_expectation()
        counts = expected.emission_counts.reshape(len(allowed), -1, len(topology)).sum(axis=0)
        return build_trellis(counts, expected.transition_counts, expected.start_counts), expected.log_likelihood

    counts = count_emissions(ngrams, path, len(topology)), *topology.count_transitions(path, ngrams.is_start)
    return run_em(iterate, build_trellis(*counts), CONFIG.em, event_count=len(ngrams)).state.decode_states()


def count_emissions(ngrams: NgramIndex, path: NDArray[np.int16], state_count: int) -> NDArray[np.float64]:
    """Count the occurrences of each n-gram in each state of `path`."""
    cells = (ngrams.rows * np.intp(state_count) + path)[path >= 0]
    return np.bincount(cells, minlength=len(ngrams.table) * state_count).reshape(-1, state_count).astype(np.float64)


def _estimate_emissions(ngrams: NgramIndex, emission_counts: NDArray[np.float64]) -> NDArray[np.float64]:
    is_symbol = ngrams.table[:, -1] >= 0
    totals = np.column_stack([np.bincount(ngrams.contexts, column * is_symbol) for column in emission_counts.T])
    totals = totals[ngrams.contexts]
    pooled = emission_counts.sum(axis=1, keepdims=True) / np.maximum(totals.sum(axis=1, keepdims=True), 1)
    smoothed = (emission_counts + CONFIG.pseudocount * pooled) / (totals + CONFIG.pseudocount)
    return np.where(is_symbol[:, None], smoothed, 1)


def _find_reverse_complement_rows(
    ngrams: NgramIndex, complement: NDArray[np.int32] | None
) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return the rows whose reverse complement is also in the table, and the rows of those complements."""
    if complement is None:
        return np.empty(0, np.intp), np.empty(0, np.intp)
    complete, row_count = np.flatnonzero(ngrams.table[:, 0] >= 0), len(ngrams.table)
    _, inverse = find_unique_rows(
        np.concatenate([ngrams.table, compute_reverse_complements(ngrams.table[complete], complement)])
    )
    row_by_id = np.full(len(inverse), -1)
    row_by_id[inverse[:row_count]] = np.arange(row_count)
    complement_rows = row_by_id[inverse[row_count:]]
    return complete[complement_rows >= 0], complement_rows[complement_rows >= 0]


MIN_LIKELIHOOD_RATIO = 0.1
"""Bounds a linear extrapolation between chains, which could make a probability negative."""

CONCENTRATIONS = 4.0 ** np.arange(9)
"""The Dirichlet concentrations of a state's marginal distribution around that of the stream."""


@dataclass(frozen=True, eq=False)
class Segmentation:
    """A state path with the chains fitted to it."""

    ngrams: NgramIndex
    topology: StateTopology
    path: NDArray[np.int16]
    chains: list[Chain]
    transition_counts: NDArray[np.float64]
    start_counts: NDArray[np.float64]
    evidence: float
    """The joint log marginal likelihood of the events and the path, which penalises each switch."""
    converged: bool = True

    def build_trellis(self, ngrams: NgramIndex) -> Trellis:
        """Return the trellis of `ngrams` under the parameters of this segmentation."""
        switch = self.topology.estimate_switch(self.transition_counts)
        initial = self.topology.estimate_initial(self.start_counts)
        return Trellis(ngrams.rows, ngrams.is_start, compute_emissions(self.chains, ngrams.table), switch, initial)

    def find_event_indices(self, part: int) -> NDArray[np.intp]:
        start, stop = self.topology.offsets[part : part + 2]
        return np.flatnonzero((self.path >= start) & (self.path < stop))

    def compute_mean_lengths(self) -> NDArray[np.float64]:
        """Return the mean number of events for which each part lasts."""
        membership = np.eye(len(self.topology.parts))[self.topology.part]
        counts = membership.T @ self.transition_counts @ membership
        return np.asarray(counts.sum(axis=1) / np.maximum(counts.sum(axis=1) - counts.diagonal(), 1))

    def has_disjoint_alphabets(self) -> bool:
        """Test whether the parts have long intervals and nearly disjoint alphabets of several symbols.

        The previous symbol then identifies the part, so one chain has about the same evidence.
        """
        membership = np.eye(len(self.topology.parts))[self.topology.part]
        frequencies = (membership / membership.sum(axis=0)).T @ [chain.marginal for chain in self.chains]
        overlaps = np.triu(np.minimum(frequencies[:, None], frequencies).sum(axis=2), 1)
        return bool(
            self.compute_mean_lengths().min() >= CONFIG.min_mode_length
            and overlaps.max() <= CONFIG.max_mode_overlap
            and 1 / (frequencies**2).sum(axis=1).max() >= CONFIG.min_mode_diversity
        )

    def is_gradual(self) -> bool:
        """Test whether a smooth interpolation between the regimes' chains has more evidence than abrupt switches.

        Both are measured against the pooled chain, and the switches are summed over all paths.
        """
        if not 1 < len(self.topology) == len(self.topology.parts):
            return False
        rows, membership = self.ngrams.rows, np.eye(len(self.topology))[self.path]
        emissions = compute_emissions(self.chains, self.ngrams.table)[rows]
        pooled = emissions @ membership.mean(axis=0)
        # The derivatives of each event's log-likelihood by the mixing weights, whitened to unit Fisher information.
        scores = np.linalg.svd(emissions[:, 1:] / pooled[:, None] - 1, full_matrices=False).U * np.sqrt(len(rows))
        abrupt = np.log(self.build_trellis(self.ngrams).compute_probabilities() / pooled).sum()
        # Smoothed chains understate their contrast. A smooth curve can extrapolate it, so the steps may too.
        steps = membership @ np.linalg.lstsq(membership, scores)[0] - scores.mean(axis=0)
        path_gain = np.log(emissions[np.arange(len(rows)), self.path] / pooled).sum()
        abrupt += max(_compute_gain(steps, scores) - path_gain, 0)
        max_frequency = CONFIG.cosines_per_interval * (int(np.count_nonzero(np.diff(self.path))) + 2)
        return bool(_compute_smooth_evidence(scores, max_frequency) > abrupt)


def _compute_gain(weights: NDArray[np.float64], scores: NDArray[np.float64]) -> float:
    """Return the log-likelihood ratio of mixing `weights` for each event against the pooled chain."""
    return float(np.log(np.maximum(1 + (weights * scores).sum(axis=1), MIN_LIKELIHOOD_RATIO)).sum())


def _compute_smooth_evidence(scores: NDArray[np.float64], max_frequency: int) -> float:
    """Return the Laplace approximation of the log Bayes factor of weights that follow a Gaussian process.

    Its prior is flat on the lowest cosine frequencies, whose number and variance maximise the marginal likelihood.
    """
    from scipy.fft import dct, idct

    coefficients = dct(scores, axis=0, norm="ortho")[:max_frequency]
    coefficients[0] = 0
    counts = np.arange(1, len(coefficients))[:, None]
    variances = np.maximum(np.cumsum(coefficients[1:] ** 2, axis=0) / counts, 1)
    count = int((counts * (variances - 1 - np.log(variances))).sum(axis=1).argmax()) + 1
    shrinkage = 1 - 1 / variances[count - 1]
    weights = idct(coefficients[: count + 1] * shrinkage, n=len(scores), axis=0, norm="ortho")
    return _compute_gain(weights, scores) - count / 2 * float((shrinkage - np.log1p(-shrinkage)).sum())


@dataclass(frozen=True, eq=False)
class SegmentationScorer:
    """Fits a chain to each state of a path, and computes the marginal likelihood."""

    symbols: Sequence[Symbol]
    frequencies: NDArray[np.float64]
    """The frequency of each symbol in the whole stream."""
    complement: NDArray[np.int32] | None
    origin: Provenance
    order: int | None = None
    """The order of every chain, unless each chooses its own."""
    structure: Structure = "tree"
    """Trees are fast enough for the search. The final fit uses partitions."""

    def score_path(self, ngrams: NgramIndex, topology: StateTopology, path: NDArray[np.int16]) -> Segmentation:
        """Fit and score `path`, dropping the parts that it never enters."""
        emission_counts = count_emissions(ngrams, path, len(topology))
        emission_counts[ngrams.table[:, -1] < 0] = 0
        used = np.bincount(topology.part, emission_counts.sum(axis=0)) > 0
        if not used.all():
            kept = used[topology.part]
            path = np.append(np.where(kept, np.cumsum(kept) - 1, UNKNOWN), UNKNOWN).astype(np.int16)[path]
            topology, emission_counts = StateTopology(compress(topology.parts, used)), emission_counts[:, kept]
        transition_counts, start_counts = topology.count_transitions(path, ngrams.is_start)
        table, weights = ngrams.table, np.ones(len(topology.parts))
        if topology.strand.any():
            opposite_table, opposite_counts = self._count_opposite_strand(ngrams, topology, path)
            # The chains of a stranded part count most events on both strands, but the evidence must count each once.
            own_counts = np.bincount(topology.part, emission_counts[table[:, -2] != START].sum(axis=0))
            weights = own_counts / np.maximum(own_counts + np.bincount(topology.part, opposite_counts.sum(axis=0)), 1)
            table, emission_counts = np.r_[table, opposite_table], np.r_[emission_counts, opposite_counts]
        chains = [self._fit_chain(table, counts) for counts in emission_counts.T]
        evidence = weights[topology.part] @ [self._compute_chain_evidence(chain) for chain in chains]
        evidence += topology.compute_evidence(transition_counts, start_counts)
        return Segmentation(ngrams, topology, path, chains, transition_counts, start_counts, float(evidence))

    def run_viterbi_training(self, current: Segmentation) -> Segmentation:
        """Alternate decoding and fitting while the evidence increases."""
        for _ in range(CONFIG.max_viterbi_iterations if len(current.topology) > 1 else 0):
            path = current.build_trellis(current.ngrams).decode_states()
            if not (changed_count := np.count_nonzero(path != current.path)):
                return current
            candidate = self.score_path(current.ngrams, current.topology, path)
            if candidate.evidence <= current.evidence:
                return current
            current = candidate
            if changed_count <= CONFIG.viterbi_tolerance * np.bincount(current.topology.part[current.path]).min():
                return current
        return replace(current, converged=len(current.topology) == 1)

    def _count_opposite_strand(
        self, ngrams: NgramIndex, topology: StateTopology, path: NDArray[np.int16]
    ) -> tuple[NDArray[np.int32], NDArray[np.float64]]:
        """Count the n-grams of the opposite strand in the stranded states."""
        assert self.complement is not None
        mirrored = np.roll(np.append(np.where(topology.strand, topology.mirror, UNKNOWN), UNKNOWN)[path], ngrams.order)
        head_indices = np.add.outer(np.flatnonzero(ngrams.is_start), np.arange(ngrams.order))
        mirrored[head_indices[head_indices < len(path)]] = UNKNOWN
        complete = ngrams.table[:, 0] >= 0
        emission_counts = count_emissions(ngrams, mirrored.astype(np.int16), len(topology))
        return compute_reverse_complements(ngrams.table[complete], self.complement), emission_counts[complete]

    def _fit_chain(self, table: NDArray[np.int32], counts: NDArray[np.float64]) -> Chain:
        seen = np.flatnonzero(counts)
        ngram_counts = NgramCounts.from_ngrams(table[seen], counts[seen].astype(np.int64))
        return fit_counts(ngram_counts, self.symbols, order=self.order, structure=self.structure, origin=self.origin)

    def _compute_chain_evidence(self, chain: Chain) -> float:
        """Return the chain's evidence with its marginal distribution integrated out instead of plugged in."""
        assert chain.ngram_counts is not None
        counts = chain.ngram_counts.count_symbols(len(self.symbols))
        marginal_evidence = compute_log_marginal_likelihoods(counts, CONCENTRATIONS[:, None] * self.frequencies)
        plugin_log_likelihood = counts @ np.log((counts + 0.5) / (counts + 0.5).sum())
        evidence = max(chain.order_scores.values(), default=plugin_log_likelihood)
        return float(evidence + marginal_evidence.max() - plugin_log_likelihood)
