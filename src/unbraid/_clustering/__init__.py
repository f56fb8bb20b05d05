"""`cluster_sequences`: EM for a mixture of chains over whole sequences, and the search for the number of clusters."""

from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from math import lgamma, log
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse.linalg import ArpackError, LinearOperator, eigsh
from scipy.special import entr, gammaln, logsumexp, xlogy

from unbraid._arrays import Float64Array, Int64Array
from unbraid._chain import Chain
from unbraid._chain.fitting import fit, fit_counts
from unbraid._clustering.model import (
    ClusterFinding,
    Clusters,
    SequenceCounts,
    compute_posterior,
    compute_responsibilities,
)
from unbraid._events import Events
from unbraid._inference.em import EMConfig, run_em
from unbraid._inference.ngrams import NgramIndex
from unbraid._model import Provenance
from unbraid._progress import log_progress
from unbraid._stats import END, START, NgramCounts
from unbraid._stats.counts import expand_ranges, get_max_order
from unbraid.errors import InputError, create_rng, validate_integer
from unbraid.io import Data, as_events

MAX_CLUSTERS = 100
MAX_TABLE_CELLS = 20_000_000
"""Distinct n-grams times clusters."""

COUNT_DECIMALS = 2


@dataclass(frozen=True)
class ClusteringConfig:
    """The tuning parameters of `cluster_sequences`."""

    max_auto_clusters: int = 20
    min_gain: float = 3.0
    """The log Bayes factor required of each additional cluster."""
    max_failures: int = 2
    """The search ends after this many consecutive additional clusters without that gain."""
    random_start_count: int = 3
    pseudocount: float = 4.0
    """Shrinks each cluster's rows towards the pooled ones, until the concentration has been estimated."""
    concentrations: tuple[float, ...] = (0.5, 2, 8, 32, 128, 512, 2048)
    """The marginal likelihood is maximised over these Dirichlet concentrations around the pooled rows."""
    differing_fractions: tuple[float, ...] = (0.999, 0.5, 0.1)
    """It is also maximised over these prior probabilities that the clusters differ in a context."""
    null_extra_order: int = 3
    """By how much the order of the null model's single chain may exceed that of the clusters."""
    bootstrap_count: int = 2
    bootstrap_ratio: float = 1.5
    bootstrap_margin: float = 30.0
    """Clusters must gain `bootstrap_ratio` times as much as in data simulated from that chain, plus this many nats."""
    min_persistence: float = 0.8
    """Clusters whose labels agree this well between the halves of the sequences need not beat that chain."""
    sample_event_count: int = 300_000
    min_sample_sequence_count: int = 500
    trial_em: EMConfig = field(
        default=EMConfig(max_iterations=30, min_iterations=5, tolerance=0.1, tolerance_per_event=2e-5)
    )
    final_em: EMConfig = field(default=EMConfig(max_iterations=300, tolerance=0.01, tolerance_per_event=1e-6))


CONFIG = ClusteringConfig()


def cluster_sequences(
    data: Data, *, n_clusters: int | Literal["auto"] = "auto", order: int = 1, seed: int = 0
) -> Clusters:
    """Fit a mixture of Markov chains in which each whole sequence comes from one chain.

    Parameters
    ----------
    data
        Several sequences: a list of lists, a matrix with a sequence per row, a path, or `Events` with cases.
    n_clusters
        The number of clusters, or `"auto"` to choose it by marginal likelihood. That may choose one.
    order
        The order of each cluster's chain. Above 1, each is a partition model, in which similar contexts share a row.
    seed
        The seed of the random starts and of the sample on which a large data set is searched.

    Returns
    -------
    Clusters
        The clusters, largest first, with the label of each sequence in `labels`.

    Examples
    --------
    >>> cluster_sequences([list("ababababab")] * 6 + [list("aaaaabbbbb")] * 4).labels.tolist()
    [0, 0, 0, 0, 0, 0, 1, 1, 1, 1]
    """
    is_auto = isinstance(n_clusters, str) and n_clusters == "auto"
    cluster_count = None if is_auto else validate_integer("n_clusters", n_clusters, 1, MAX_CLUSTERS, otherwise="auto")
    rng, events = create_rng(seed), as_events(data)
    order = validate_integer("order", order, 0, get_max_order(len(events.symbols)))
    known_counts = np.diff(events.offsets) - np.diff(np.searchsorted(np.flatnonzero(events.codes < 0), events.offsets))
    nonempty = np.flatnonzero(known_counts)
    if len(nonempty) < 2:
        raise InputError(
            f"clustering requires at least 2 sequences with events, and the data has {len(nonempty)}. Name the column "
            "that identifies a sequence with --case (read(case=)), or pass a list of sequences."
        )
    if (cluster_count or 1) > len(nonempty):
        raise InputError(f"n_clusters is {cluster_count}, but the data has only {len(nonempty)} sequences with events.")
    ngrams = NgramIndex.from_codes(events.codes, events.offsets, len(events.symbols), max(order, 1))
    if len(ngrams.table) * (cluster_count or 2) > MAX_TABLE_CELLS:
        raise InputError(f"the data has {len(ngrams.table):,} distinct n-grams at order {order}. Reduce order.")
    sample_size = max(CONFIG.sample_event_count * len(nonempty) // len(events), CONFIG.min_sample_sequence_count)
    indices = np.sort(rng.choice(nonempty, min(sample_size, len(nonempty)), replace=False))
    sample = _select_sequences(events, indices)
    sample_clustering, search_order, bits_saved = _search_sample(sample, cluster_count, order, rng)

    log_progress("fitting the clusters to all sequences")
    search_ngrams = ngrams if search_order == ngrams.order else ngrams.reduce_order(search_order)
    counts = SequenceCounts.from_ngrams(search_ngrams, events.offsets)
    clustering = _extend_clustering(sample_clustering, counts, indices)
    responsibilities = clustering.responsibilities * (known_counts > 0)[:, None]
    responsibilities = responsibilities[:, np.argsort(-responsibilities.sum(axis=0), kind="stable")]
    origin = Provenance.from_events(events, {"n_clusters": n_clusters, "order": order, "seed": seed})
    counts = counts if search_ngrams is ngrams else SequenceCounts.from_ngrams(ngrams, events.offsets)
    chains = _fit_chains(events, ngrams, counts, responsibilities, order, origin)
    weights = responsibilities.sum(axis=0) / len(nonempty)
    posterior = compute_posterior(chains, weights, ngrams, counts)
    labels = np.where(known_counts > 0, posterior.argmax(axis=1), -1)
    finding = ClusterFinding(
        sequences=tuple(np.bincount(labels[nonempty], minlength=len(chains)).tolist()),
        bits_saved=bits_saved,
        mean_posterior=float(posterior.max(axis=1)[nonempty].mean()),
        converged=clustering.converged,
    )
    return Clusters(chains, weights, labels=labels, finding=finding, origin=origin)


def _select_sequences(events: Events, indices: Int64Array) -> Events:
    positions, lengths = expand_ranges(events.offsets, indices)
    return Events(events.codes[positions], events.symbols, np.append(0, lengths.cumsum()))


def _search_sample(
    sample: Events, cluster_count: int | None, order: int, rng: np.random.Generator
) -> tuple[Clustering, int, float]:
    """Return the best clustering, the order of its contexts, and its log Bayes factor in bits per sequence."""
    log_progress("fitting one chain to all sequences")
    null_chain = fit(sample, max_order=order + CONFIG.null_extra_order, structure="tree")

    def get_null_score(max_order: int) -> float:
        return max((score for each, score in null_chain.order_scores.items() if each <= max_order), default=0.0)

    def search(codes: NDArray[np.int32], context_order: int) -> list[Clustering]:
        ngrams = NgramIndex.from_codes(codes, sample.offsets, len(sample.symbols), context_order)
        counts = SequenceCounts.from_ngrams(ngrams, sample.offsets).select_sequences(np.arange(sample.n_sequences))
        return search_clusterings(counts, cluster_count, rng)

    # Full tables of a high order are too sparse to show a difference that a lower order shows.
    log_progress("searching for clusters")
    paths = {each: search(sample.codes, each) for each in range(min(order, 1), order + 1)}
    best_order = max(paths, key=lambda each: get_null_score(each) + paths[each][-1].score)
    best = paths[best_order][-1]
    gain, null_gain = best.evidence.log_bayes_factor, 0.0
    is_null_better = get_null_score(null_chain.order) > get_null_score(best_order) + gain
    if best.cluster_count > 1 and gain > 0 and is_null_better and not _is_persistent(best, sample, best_order):
        # Clusters can mimic the longer memory of one chain. A parametric bootstrap measures how much that gains.
        log_progress("comparing the clusters with one chain of higher order")
        lengths = np.diff(sample.offsets).tolist()
        for _ in range(CONFIG.bootstrap_count):
            codes = np.concatenate([null_chain.sample_codes(length, rng) for length in lengths])
            simulated = search(np.where(sample.codes < 0, sample.codes, codes), best_order)[-1]
            null_gain = max(null_gain, simulated.evidence.log_bayes_factor)
        if gain < CONFIG.bootstrap_ratio * null_gain + CONFIG.bootstrap_margin:
            null_gain = gain
        if cluster_count is None:
            best = next(each for each in paths[best_order] if each.evidence.log_bayes_factor >= gain - null_gain)
    return best, best_order, (gain - null_gain) / log(2) / sample.n_sequences


def _is_persistent(clustering: Clustering, events: Events, order: int) -> bool:
    """Test whether both halves of nearly every sequence get the same label, by Cohen's kappa.

    A chain of higher order can also encode such clusters, but only as classes of states that do not communicate.
    """
    ngrams = NgramIndex.from_codes(events.codes, events.offsets, len(events.symbols), order)
    offsets = np.sort(np.concatenate([events.offsets, (events.offsets[:-1] + events.offsets[1:]) // 2]))
    parameters = estimate_parameters(clustering.counts, clustering.responsibilities, CONFIG.pseudocount)
    posterior = compute_responsibilities(SequenceCounts.from_ngrams(ngrams, offsets), *parameters)[0]
    first, second = posterior[::2], posterior[1::2]
    expected_disagreement = 1 - first.mean(axis=0) @ second.mean(axis=0)
    return bool(1 - (first * second).sum(axis=1).mean() < (1 - CONFIG.min_persistence) * expected_disagreement)


def _extend_clustering(sample: Clustering, counts: SequenceCounts, indices: Int64Array) -> Clustering:
    """Run EM to convergence on all of `counts`, from the clustering of its rows `indices`."""
    pseudocount = sample.evidence.concentration
    parameters = estimate_parameters(counts.select_sequences(indices), sample.responsibilities, pseudocount)
    return refine_clustering(counts, compute_responsibilities(counts, *parameters)[0], CONFIG.final_em, pseudocount)


def _fit_chains(
    events: Events,
    ngrams: NgramIndex,
    counts: SequenceCounts,
    responsibilities: Float64Array,
    order: int,
    origin: Provenance,
) -> list[Chain]:
    """Fit a chain to the expected counts of each cluster, including the ends of its sequences."""
    nonempty = np.flatnonzero(np.diff(events.offsets))
    last_rows = ngrams.rows[events.offsets[nonempty + 1] - 1]
    is_event = ngrams.table[:, -1] >= 0
    end_table = np.column_stack([ngrams.table[:, 1:], np.full(len(is_event), END, np.int32)])
    table, chains = np.concatenate([ngrams.table, end_table]), []
    expected_counts, is_start = counts.transposed @ responsibilities, ngrams.table[:, -2] == START
    start_gains = [compute_context_gains(counts, expected_counts, each) for each in CONFIG.concentrations]
    if np.mean(np.exp(np.minimum(start_gains, 50)[:, ngrams.contexts[is_start][:1]].sum(axis=1))) < 1:
        # A sequence has only one start, so the initial distribution is tied unless the evidence shows a difference.
        start_totals = expected_counts[is_start].sum(axis=0)
        expected_counts[is_start] = np.outer(counts.pooled_probabilities[is_start], start_totals)
    for expected, weights in zip(expected_counts.T, responsibilities.T, strict=True):
        end_counts = np.bincount(last_rows, weights[nonempty], len(is_event)) * is_event
        totals = np.concatenate([expected, end_counts]).round(COUNT_DECIMALS)
        ngram_counts = NgramCounts.from_ngrams(table[totals > 0], totals[totals > 0])
        rounded = NgramCounts(ngram_counts.ngrams, ngram_counts.counts.round().astype(np.int64))
        tree = None if order == 1 else fit_counts(rounded, events.symbols, order=order).tree
        chains.append(Chain(events.symbols, ngram_counts, tree=tree, order=order, origin=origin))
    return chains


class Evidence(NamedTuple):
    log_bayes_factor: float
    """Of the clusters against one chain with the same contexts."""
    concentration: float


@dataclass(frozen=True, eq=False)
class Clustering:
    counts: SequenceCounts
    responsibilities: Float64Array
    """`responsibilities[sequence, cluster]`"""
    converged: bool = True

    @property
    def cluster_count(self) -> int:
        return int(self.responsibilities.shape[1])

    @property
    def score(self) -> float:
        return self.evidence.log_bayes_factor - CONFIG.min_gain * (self.cluster_count - 1)

    @cached_property
    def evidence(self) -> Evidence:
        """The variational bound under a hierarchical prior: in each context, the clusters' rows are either equal or
        drawn from a Dirichlet distribution around the pooled row."""
        if self.cluster_count == 1:
            return Evidence(0.0, CONFIG.pseudocount)
        sizes, expected = self.responsibilities.sum(axis=0), self.counts.transposed @ self.responsibilities
        assignment = gammaln(sizes + 1).sum() + lgamma(len(sizes)) - lgamma(len(self.counts) + len(sizes))
        assignment += entr(self.responsibilities).sum() + lgamma(len(sizes) + 1)  # The last term counts relabellings.
        fractions = np.array(CONFIG.differing_fractions)[:, None]
        candidates = []
        for concentration in CONFIG.concentrations:
            gains = compute_context_gains(self.counts, expected, concentration)
            gain = np.logaddexp(gains + np.log(fractions), np.log1p(-fractions)).sum(axis=1).max()
            candidates.append(Evidence(float(gain + assignment), concentration))
        return max(candidates)


def compute_context_gains(counts: SequenceCounts, expected: Float64Array, concentration: float) -> Float64Array:
    """Return each context's log Bayes factor for a row per cluster, given the `expected` counts `[ngram, cluster]`."""
    sums, totals = counts.context_sums, counts.totals
    prior, row_totals = concentration * counts.pooled_probabilities[:, None], sums @ expected
    cells = (gammaln(expected + prior) - gammaln(prior)).sum(axis=1) - xlogy(totals, counts.pooled_probabilities)
    gains = sums @ cells - (gammaln(row_totals + concentration) - lgamma(concentration)).sum(axis=1)
    # Both models estimate the pooled row, but the clusters determine it less precisely. The Laplace approximation of
    # the two integrals gives the ratio of actual to effective counts; without it k clusters would cost k rows
    # more than one chain, instead of k - 1.
    effective = (expected * (prior + 1) / (prior + np.maximum(expected, 1))).sum(axis=1)
    gains += sums @ np.log(np.maximum(totals, 1) / np.maximum(effective, 1)) / 2
    return np.asarray(gains - np.log(np.maximum(sums @ totals, 1) / np.maximum(sums @ effective, 1)) / 2)


def estimate_parameters(
    counts: SequenceCounts, responsibilities: Float64Array, pseudocount: float
) -> tuple[Float64Array, Float64Array]:
    """Perform the M step: return the log probabilities `[ngram, cluster]` and the log weights."""
    expected, sizes = counts.transposed @ responsibilities, responsibilities.sum(axis=0) + 1
    totals = (counts.context_sums @ expected)[counts.contexts] + pseudocount
    return np.log((expected + pseudocount * counts.pooled_probabilities[:, None]) / totals), np.log(sizes / sizes.sum())


def refine_clustering(
    counts: SequenceCounts,
    responsibilities: Float64Array,
    config: EMConfig = CONFIG.trial_em,
    pseudocount: float = CONFIG.pseudocount,
) -> Clustering:
    """Run EM from `responsibilities`."""
    result = run_em(
        lambda state, _: compute_responsibilities(counts, *estimate_parameters(counts, state, pseudocount)),
        responsibilities,
        config,
        event_count=int(counts.totals.sum()),
    )
    return Clustering(counts, result.state, result.converged)


def search_clusterings(counts: SequenceCounts, cluster_count: int | None, rng: np.random.Generator) -> list[Clustering]:
    """Return a clustering of each size from 1 to `cluster_count`, or if that is None to the best size."""
    path, best_size = [Clustering(counts, np.ones((len(counts), 1)))], 1
    for size in range(2, min(cluster_count or CONFIG.max_auto_clusters, len(counts)) + 1):
        random_starts = rng.dirichlet(np.ones(size), (CONFIG.random_start_count, len(counts)))
        trials = [refine_clustering(counts, start) for start in (_split_best_cluster(path[-1], rng), *random_starts)]
        best = max(trials, key=lambda trial: trial.score)
        shrunk = refine_clustering(counts, best.responsibilities, pseudocount=best.evidence.concentration)
        path.append(max(best, shrunk, key=lambda trial: trial.score))
        if cluster_count is not None or path[-1].score > path[best_size - 1].score:
            best_size = size
        elif size - best_size >= CONFIG.max_failures:
            break
    del path[best_size:]
    while cluster_count is None and len(path) > 2 and (trial := _remove_cluster(path[-1])).score > path[-1].score:
        path[-2:] = [trial]
    return path


def _split_best_cluster(clustering: Clustering, rng: np.random.Generator) -> Float64Array:
    """Return responsibilities with one more cluster, from the bisection with the most evidence."""
    labels, splits = clustering.responsibilities.argmax(axis=1), []
    for cluster in np.flatnonzero(np.bincount(labels) > 1):
        members = np.flatnonzero(labels == cluster)
        counts = clustering.counts.select_sequences(members)
        splits.append((refine_clustering(counts, np.eye(2)[_bisect_spectrally(counts, rng)]), cluster, members))
    halves, cluster, members = max(splits, key=lambda split: split[0].score)
    result = np.pad(clustering.responsibilities, ((0, 0), (0, 1)))
    result[np.ix_(members, [cluster, -1])] = halves.responsibilities * result[members, cluster, None]
    return result


def _remove_cluster(clustering: Clustering) -> Clustering:
    """Refit without the cluster whose removal lowers the likelihood least."""
    counts, pseudocount = clustering.counts, clustering.evidence.concentration
    log_probabilities, log_weights = estimate_parameters(counts, clustering.responsibilities, pseudocount)
    candidates = (
        compute_responsibilities(counts, log_probabilities[:, kept], log_weights[kept] - logsumexp(log_weights[kept]))
        for kept in ~np.eye(clustering.cluster_count, dtype=bool)
    )
    return refine_clustering(counts, max(candidates, key=lambda result: result[1])[0], pseudocount=pseudocount)


def _bisect_spectrally(counts: SequenceCounts, rng: np.random.Generator) -> Int64Array:
    """Assign each sequence to 0 or 1 by the leading eigenvector of the Gram matrix of its Pearson residuals.

    The diagonal is removed. EM cannot exclude that self-similarity, so on sparse counts it stays at a random start.
    """
    matrix, sums = counts.matrix, counts.context_sums
    ngram_scale, context_scale = 1 / np.maximum(counts.totals, 1), 1 / np.maximum(sums @ counts.totals, 1)
    sequence_scale = 1 / np.sqrt(np.maximum(matrix.sum(axis=1), 1))
    diagonal = matrix.power(2) @ ngram_scale - (matrix @ sums.T).power(2) @ context_scale

    def multiply(vector: Float64Array) -> Float64Array:
        vector = vector * sequence_scale
        weighted = counts.transposed @ vector
        residuals = weighted * ngram_scale - (sums @ weighted * context_scale)[counts.contexts]
        return np.asarray((matrix @ residuals - diagonal * vector) * sequence_scale)

    axis, operator = rng.normal(size=len(counts)), LinearOperator((len(counts),) * 2, multiply, dtype=np.float64)
    with suppress(ArpackError):  # Identical sequences give a zero matrix, for which the random vector is as good.
        axis = eigsh(operator, 1, which="LA", v0=axis, tol=0.01, rng=rng)[1][:, 0]
    return np.asarray(axis * axis[np.abs(axis).argmax()] > 0, np.int64)
