"""A chain's next-symbol distributions, estimated or fixed: their lookup, confidence intervals and labelled table."""

from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from unbraid._arrays import Float64Array, Int64Array, as_kernel_array
from unbraid._chain.context_tree import Codes, ContextNotation, ContextTree
from unbraid._events import Symbol
from unbraid._jit import jit_kernel
from unbraid._stats import END, NgramCounts
from unbraid._stats.counts import SparseCounts, expand_ranges

if TYPE_CHECKING:
    import polars as pl

PRIOR_GRID = 2.0 ** np.arange(-2, 13)
"""Candidate priors. The smallest still gives a new transition some probability in a deterministic chain."""

TERMINAL_SIGNIFICANCE = 0.05

START_BACKOFF_WEIGHT = 2.0
"""The pseudocount that a context at a sequence start takes from all contexts with the same suffix."""


UNSEEN_PENALTY_BITS = 1.0
"""A symbol outside the alphabet is half as probable as the least probable transition."""


MAX_FRAME_CELLS = 1 << 20
"""Above this many contexts times symbols, `to_frame` omits the pairs that were not observed or have probability 0."""


@dataclass(frozen=True, eq=False)
class ProbabilityRows:
    """P(symbol | row) = values[row, symbol] + backoff[row] * base[symbol], with `values` in CSR form.

    Memory is proportional to the observed transitions, not to the square of the alphabet.
    """

    offsets: Int64Array
    codes: Codes
    values: Float64Array
    backoff: Float64Array
    base: Float64Array

    @classmethod
    def from_counts(cls, counts: SparseCounts, base: Float64Array, row_count: int, prior: float) -> Self:
        """Take the posterior means under a Dirichlet(`prior * base`) prior on each row."""
        totals = np.bincount(counts.rows, counts.counts, row_count) + prior
        backoff = np.divide(prior, totals, out=np.ones(row_count), where=totals > 0)
        offsets = np.searchsorted(counts.rows, np.arange(row_count + 1))
        values = counts.counts / totals[counts.rows]
        return cls(offsets, counts.codes.astype(np.int32), values, backoff, base.copy())

    def to_dense(self, start: int, stop: int) -> Float64Array:
        """Return the rows from `start` up to `stop`."""
        matrix = np.outer(self.backoff[start:stop], self.base)
        entries = slice(self.offsets[start], self.offsets[stop])
        rows = np.repeat(np.arange(stop - start), np.diff(self.offsets[start : stop + 1]))
        matrix[rows, self.codes[entries]] += self.values[entries]
        return matrix

    def get_probabilities(self, rows: Codes, codes: Codes) -> Float64Array:
        """Return P(codes[i] | rows[i]), and 1 where the code is negative."""
        result, codes = np.ones(len(codes)), as_kernel_array(codes, np.int32)
        _lookup_probabilities(self.offsets, self.codes, self.values, self.backoff, self.base, rows, codes, result)
        return result

    def compute_entropies(self) -> Float64Array:
        """Return the entropy of each row, in bits."""

        def compute_terms(p: Float64Array) -> Float64Array:
            return np.asarray(-p * np.log2(np.where(p > 0, p, 1)))

        rows = np.repeat(np.arange(len(self.backoff)), np.diff(self.offsets))
        smoothing = self.backoff[rows] * self.base[self.codes]
        stored = np.bincount(rows, compute_terms(smoothing + self.values) - compute_terms(smoothing), len(self.backoff))
        return np.asarray(stored + compute_terms(self.backoff) + self.backoff * compute_terms(self.base).sum())


@dataclass(frozen=True, eq=False)
class Predictor:
    """The first rows are the classes. The others predict sequence starts, and truncated or unobserved contexts."""

    tree: ContextTree
    rows: ProbabilityRows
    row_by_match: Codes
    """The row for each result of `ContextTree.match_contexts`."""

    @classmethod
    def from_probabilities(cls, entries: SparseCounts, tree: ContextTree, base: Float64Array) -> Self:
        """`entries[class, symbol]` are fixed probabilities. `base` predicts an event that has no context."""
        rows, row_by_match = np.arange(tree.n_classes + 3), np.tile(tree.labels, 2)
        if tree.depth:
            row_by_match[[0, tree.node_count]] = tree.n_classes + 1, tree.n_classes
        offsets, backoff = np.searchsorted(entries.rows, rows), (rows[:-1] >= tree.n_classes).astype(np.float64)
        return cls(tree, ProbabilityRows(offsets, entries.codes, entries.counts, backoff, base.copy()), row_by_match)

    @cached_property
    def max_surprisal(self) -> float:
        """An upper bound, in bits, on the surprisal of any transition of positive probability."""
        backoff, base = self.rows.backoff, self.rows.base
        min_smoothing = backoff[backoff > 0].min(initial=1) * base[base > 0].min()
        return float(-np.log2(min(min_smoothing, self.rows.values.min(initial=1))))

    def get_row_probabilities(self, start: int = 0, stop: int | None = None) -> Float64Array:
        return self.rows.to_dense(start, len(self.rows.backoff) if stop is None else stop)

    def find_context_rows(self, contexts: Codes) -> Codes:
        return self.row_by_match[self.tree.match_contexts(contexts)]

    def find_event_rows(self, codes: Codes, boundaries: NDArray[np.int8]) -> Codes:
        return self.row_by_match[self.tree.match_events(codes, boundaries[: len(codes)])]

    def compute_surprisal(self, codes: Codes, boundaries: NDArray[np.int8]) -> Float64Array:
        """Return the bits of each event, and 0 where the code is negative."""
        probabilities = self.rows.get_probabilities(self.find_event_rows(codes, boundaries), codes)
        with np.errstate(divide="ignore"):
            return np.subtract(0, np.log2(probabilities, out=probabilities), out=probabilities)

    def predict_next(self, codes: Codes) -> Float64Array:
        row = int(self.row_by_match[self.tree.match_history(codes)])
        return np.asarray(self.rows.to_dense(row, row + 1)[0])


@dataclass(frozen=True, eq=False)
class FittedParameters:
    """The rows are: one per class, the sequence start, the base distribution, and then those of the inner nodes.

    An inner node has a row for all contexts with its suffix, which predicts unobserved contexts and those truncated
    by a break. With several sequences it has a second row, for contexts truncated by the sequence start.
    """

    ngram_counts: NgramCounts
    tree: ContextTree
    symbol_count: int
    explicit_prior: float | None

    @cached_property
    def symbol_counts(self) -> NDArray[Any]:
        return self.ngram_counts.count_symbols(self.symbol_count)

    @cached_property
    def base(self) -> Float64Array:
        """The marginal distribution, with a pseudocount of 1/2 per symbol unless the prior is 0."""
        counts = self.symbol_counts + 0.5 * (self.explicit_prior != 0 or not self.symbol_counts.any())
        return np.asarray(counts / counts.sum())

    @cached_property
    def start_counts(self) -> NDArray[Any] | None:
        """None for a single sequence, whose first event is an arbitrary point of a log."""
        counts = self.ngram_counts.count_starts(self.symbol_count)
        return counts if counts.sum() > 1 else None

    @property
    def marginal(self) -> Float64Array:
        return np.asarray(self.symbol_counts / self.symbol_counts.sum() if self.symbol_counts.any() else self.base)

    @property
    def class_marginal(self) -> Float64Array:
        counts = self.class_counts
        totals = np.bincount(counts.rows, counts.counts, self.tree.n_classes) + (not len(counts.rows))
        return np.asarray(totals / totals.sum())

    @cached_property
    def end_probabilities(self) -> Float64Array:
        """By last symbol, smoothed toward the overall rate. `prior` is tuned for transitions, so the weight is 1."""
        ends, totals = self._end_counts
        return self._smooth_end_counts(ends, totals, self._end_rate)

    @cached_property
    def node_end_probabilities(self) -> Float64Array:
        """By the node at which a context stops, smoothed toward its last symbol's. -1 where only that applies."""
        ngrams, counts, tree = self.ngram_counts.ngrams, self.ngram_counts.counts, self.tree
        if tree.depth < 2:
            return np.full(tree.node_count, -1.0)
        nodes, symbol_rates = tree.match_contexts(ngrams[:, :-1]) % tree.node_count, np.zeros(tree.node_count)
        symbol_rates[nodes] = self.end_probabilities[ngrams[:, -2].clip(0)]
        ends, totals = (np.bincount(nodes, w, tree.node_count) for w in (counts * (ngrams[:, -1] == END), counts))
        totals[0] = 0
        return np.where(totals > 0, self._smooth_end_counts(ends, totals, symbol_rates), -1)

    @cached_property
    def is_terminal(self) -> NDArray[np.bool_]:
        """Whether each symbol always ends its sequence.

        A rare symbol can do so by chance. So if such symbols end under half of the sequences of a smoothed chain, only
        those count that are significant at the overall end rate, with a Bonferroni correction.
        """
        ends, totals = self._end_counts
        is_final = (ends > 0) & (ends >= totals) & (ends.sum() > 1)
        if self.explicit_prior == 0 or 2 * ends[is_final].sum() >= ends.sum():
            return np.asarray(is_final)
        return np.asarray(is_final & (self._end_rate**ends * self.symbol_count < TERMINAL_SIGNIFICANCE))

    @cached_property
    def match_counts(self) -> SparseCounts:
        """The events by the match of their context (`ContextTree.match_contexts`). A leaf has a single row."""
        is_event = self.ngram_counts.ngrams[:, -1] >= 0
        ngrams, node_count = self.ngram_counts.ngrams[is_event], self.tree.node_count
        matches = self.tree.match_contexts(ngrams[:, :-1])
        nodes = matches % node_count
        if self.start_counts is not None:
            nodes = np.where(self.tree.is_leaf[nodes] & (matches != node_count), nodes, matches)
        return SparseCounts.from_entries(nodes, ngrams[:, -1], self.ngram_counts.counts[is_event])

    @cached_property
    def leaf_counts(self) -> SparseCounts:
        is_leaf = np.append(self.tree.is_leaf, np.zeros_like(self.tree.is_leaf))
        return self.match_counts.filter_entries(is_leaf[self.match_counts.rows])

    @cached_property
    def class_counts(self) -> SparseCounts:
        return self.leaf_counts.remap_rows(self.tree.labels)

    @cached_property
    def prior(self) -> float:
        """`explicit_prior`, or else the element of `PRIOR_GRID` with the highest leave-one-out log-likelihood."""
        if self.explicit_prior is not None or self.symbol_count == 1:
            return 1.0 if self.explicit_prior is None else self.explicit_prior
        entries = self._class_and_start_counts
        held_out, base = np.minimum(entries.counts, 1.0), self.base[entries.codes]
        counts, totals = entries.counts - held_out, entries.get_row_totals() - held_out
        scores = [(entries.counts * np.log((counts + prior * base) / (totals + prior))).sum() for prior in PRIOR_GRID]
        return float(PRIOR_GRID[np.argmax(np.array(scores) >= max(scores) - 1e-9)])

    @cached_property
    def _end_counts(self) -> tuple[NDArray[Any], NDArray[Any]]:
        """For each symbol: how often a sequence ended after it, and how often anything came after it."""
        counts, ends = self.ngram_counts, self.ngram_counts.count_ends(self.symbol_count)
        last_codes = counts.ngrams[:, max(counts.order - 1, 0)]
        return ends, np.bincount(last_codes[last_codes >= 0], counts.counts[last_codes >= 0], len(ends))

    @property
    def _end_rate(self) -> float:
        return float((self._end_counts[0].sum() + 0.5) / (self._end_counts[1].sum() + 1))

    def _smooth_end_counts(self, ends: NDArray[Any], totals: NDArray[Any], rates: Float64Array | float) -> Float64Array:
        weights = (self.explicit_prior != 0) | (totals == 0)
        return np.asarray((ends + weights * rates) / (totals + weights))

    @cached_property
    def _class_and_start_counts(self) -> SparseCounts:
        if self.start_counts is None:
            return self.class_counts
        starts = SparseCounts.from_dense(self.start_counts[None]).remap_rows(np.array([self.tree.n_classes], np.int32))
        return SparseCounts.sum([self.class_counts, starts])

    @cached_property
    def predictor(self) -> Predictor:
        tree, node_count, class_count = self.tree, self.tree.node_count, self.tree.n_classes
        inner = self._count_inner_nodes()
        matches, inner_rows = np.unique(inner.rows, return_inverse=True)
        index = np.full(2 * node_count, -1, np.int32)
        index[0], index[node_count] = class_count + 1, class_count
        index[matches] = class_count + 2 + np.arange(len(matches))
        is_observed = np.bincount(self.class_counts.rows, minlength=class_count) > 0
        leaves = np.flatnonzero(tree.is_leaf & is_observed[tree.labels])
        index[leaves] = tree.labels[leaves]
        for level in tree.levels[1:]:
            index[level] = np.where(index[level] < 0, index[tree.parents[level]], index[level])
        index[node_count:] = np.where(index[node_count:] < 0, index[:node_count], index[node_count:])
        if not tree.depth and self.start_counts is None:
            index[:] = 0
        inner = SparseCounts(class_count + 2 + inner_rows, inner.codes, inner.counts)
        counts = SparseCounts.sum([self._class_and_start_counts, inner])
        row_count = class_count + 2 + len(matches)
        return Predictor(tree, ProbabilityRows.from_counts(counts, self.base, row_count, self.prior), index)

    def _count_inner_nodes(self) -> SparseCounts:
        """Return the counts of the inner nodes below the root, with the row numbers of `match_counts`."""
        tree, node_count, direct = self.tree, self.tree.node_count, self.match_counts
        nodes, from_children = direct.rows % node_count, SparseCounts.create_empty()
        levels = [from_children]
        for level in reversed(tree.levels[1:] if tree.depth > 1 else []):
            in_level = (level.start <= nodes) & (nodes < level.stop)
            own = SparseCounts(nodes[in_level], direct.codes[in_level], direct.counts[in_level])
            subtree = SparseCounts.sum([from_children, own])
            levels.append(subtree.filter_entries(~tree.is_leaf[subtree.rows]))
            from_children = subtree.remap_rows(tree.parents)
        inner, at_start = SparseCounts.sum(levels), direct.filter_entries(direct.rows > node_count)
        if self.explicit_prior == 0:
            return SparseCounts.sum([inner, at_start])
        pooled = inner.filter_entries(np.isin(inner.rows + node_count, at_start.rows))
        pseudocounts = START_BACKOFF_WEIGHT * pooled.counts / pooled.get_row_totals()
        return SparseCounts.sum([inner, at_start, SparseCounts(pooled.rows + node_count, pooled.codes, pseudocounts)])


def compute_wilson_bounds(
    counts: NDArray[Any], totals: NDArray[Any], probabilities: Float64Array, level: float
) -> Float64Array:
    """Return the lower and upper Wilson bounds at `level`, widened to contain the smoothed `probabilities`."""
    z = NormalDist().inv_cdf((1 + level) / 2)
    half_width = z * np.sqrt(counts * (1 - counts / np.maximum(totals, 1e-300)) + z * z / 4)
    lower, upper = (counts + z * z / 2 + np.stack([-half_width, half_width])) / (totals + z * z)
    return np.stack([np.minimum(lower, probabilities), np.maximum(upper, probabilities)]).clip(0, 1)


def build_transition_frame(
    symbols: list[Symbol], order: int, predictor: Predictor, fitted: FittedParameters | None, level: float
) -> pl.DataFrame:
    """Build `Chain.to_frame`. The contexts are the symbols at order 1, and otherwise the leaves of the tree."""
    import polars as pl

    tree, symbol_count = predictor.tree, len(symbols)
    is_integer = all(isinstance(symbol, int) and abs(symbol) < 2**63 for symbol in symbols)
    texts = [str(symbol).encode(errors="backslashreplace").decode() for symbol in symbols]  # Polars rejects surrogates.
    names = pl.Series(symbols if is_integer else texts)
    observed = SparseCounts.create_empty()
    if order == 1:
        contexts, rows = names, predictor.find_context_rows(np.arange(symbol_count, dtype=np.int32)[:, None])
        if fitted is not None:
            bigrams = fitted.ngram_counts.reduce_order(1).select_transitions()
            observed = SparseCounts(bigrams.ngrams[:, 0], bigrams.ngrams[:, 1], bigrams.counts)
    else:
        leaves = np.flatnonzero(tree.is_leaf)
        suffixes, notation = tree.get_suffixes(leaves), ContextNotation(texts)
        by_suffix = sorted(range(len(leaves)), key=suffixes.__getitem__)
        contexts = pl.Series([notation.format_suffix(suffixes[index], order) for index in by_suffix])
        rows, ranks = predictor.row_by_match[leaves[by_suffix]], np.zeros(tree.node_count, np.int64)
        ranks[leaves[by_suffix]] = np.arange(len(leaves))
        observed = observed if fitted is None else fitted.leaf_counts.remap_rows(ranks)
    if len(rows) * symbol_count <= MAX_FRAME_CELLS:
        sources, codes = np.divmod(np.arange(len(rows) * symbol_count), symbol_count)
    elif fitted is not None:
        sources, codes = observed.rows, observed.codes
    else:
        entries, lengths = expand_ranges(predictor.rows.offsets, rows.astype(np.int64))
        sources, codes = np.repeat(np.arange(len(rows)), lengths), predictor.rows.codes[entries]
    probabilities = predictor.rows.get_probabilities(rows[sources], codes.astype(np.int32))
    counts, totals = observed.get_cells(sources, codes)
    bounds = np.stack([probabilities] * 2)
    if fitted is not None:
        bounds = compute_wilson_bounds(*fitted.class_counts.get_cells(rows[sources], codes), probabilities, level)
    estimates = pl.Series(counts / np.where(totals > 0, totals, np.nan), nan_to_null=True)
    columns = {"from": contexts.gather(sources), "to": names.gather(codes), "count": counts, "estimate": estimates}
    return pl.DataFrame(columns | {"probability": probabilities, "lower": bounds[0], "upper": bounds[1]})


@jit_kernel
def _lookup_probabilities(
    offsets: Int64Array,
    entry_codes: Codes,
    values: Float64Array,
    backoff: Float64Array,
    base: Float64Array,
    rows: Codes,
    codes: Codes,
    probabilities: Float64Array,
) -> None:
    for event in range(len(codes)):
        row, code = rows[event], codes[event]
        if code < 0:
            continue
        entry = offsets[row]
        size = offsets[row + 1] - entry
        if size == len(base):
            entry += code
        else:
            while size > 1:
                half = size >> 1
                entry += half * (entry_codes[entry + half] <= code)
                size -= half
        probability = backoff[row] * base[code]
        if size and entry_codes[entry] == code:
            probability += values[entry]
        probabilities[event] = probability
