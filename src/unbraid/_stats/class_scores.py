"""Score rows of counts as classes: exact scores and merge gains, and greedy assignment of rows to classes.

With many classes, an approximate float32 ranking selects the few against which a row is scored exactly.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import lgamma, log
from typing import NamedTuple, Self

import numpy as np

from unbraid._arrays import Float32Array, Float64Array, Int64Array
from unbraid._jit import jit_inline, jit_kernel
from unbraid._scan import map_threads
from unbraid._stats.counts import CountRows

LOOKUP_SIZE = 64
"""Terms of smaller counts come from a lookup table. From this count on, Stirling's series is accurate to 1e-8."""


TOP_K = 4


SIMD_WIDTH = 32
"""The top-k search takes maxima over this many interleaved lanes, then scans only the lanes with the highest."""


@dataclass(frozen=True)
class RankingConfig:
    max_exhaustive_cost: int = 1 << 20
    """Above this many entries times classes, a row is scored exactly against its `TopClasses` only."""
    min_batch_size: int = 256
    max_batch_size: int = 1 << 17
    """Between these bounds, the rows that are ranked together are half as many as those already assigned."""
    max_unranked_classes: int = 16
    """Until this many new classes exist, only rows that would create another are scored against them."""
    products_per_task: int = 1 << 25
    candidates_per_symbol: int = 1024
    """The length of each list of the inverted index. Up to twice as many classes are searched without the index."""
    symbol_weight: int = 4
    """A symbol's candidates are the classes under which this many occurrences of it are most likely."""
    gather_cost: int = 12
    """The cost of gathering one probability of a candidate, in products."""


CONFIG = RankingConfig()


class TopClasses(NamedTuple):
    """`[row, rank]`: each row's best classes among the first `ranked_count`, best first, padded with -1."""

    labels: Int64Array
    scores: Float32Array
    """log(class size * likelihood)."""
    ranked_count: int = 0

    @classmethod
    def create_empty(cls, row_count: int, length: int = TOP_K) -> Self:
        return cls(np.full((row_count, length), -1), np.full((row_count, length), -np.inf, np.float32))

    @classmethod
    def concatenate(cls, parts: Sequence[TopClasses]) -> Self:
        labels, scores, ranked_counts = zip(*parts, strict=True)
        return cls(np.concatenate(labels), np.concatenate(scores), ranked_counts[0])

    def take_rows(self, rows: Int64Array | slice) -> TopClasses:
        return TopClasses(self.labels[rows], self.scores[rows], self.ranked_count)

    def add_classes(self, table: CountRows, rows: Int64Array, log_table: Float32Array) -> TopClasses:
        """Rank further classes for `rows`, in place. `log_table` comes from `ClassScore.compute_log_table`."""

        def run_task(task: tuple[Int64Array, Int64Array, Float32Array | None]) -> None:
            indices, classes, columns = task
            columns = _gather_columns(log_table, classes) if columns is None else columns
            workspace = np.empty(columns.shape[1], np.float32), np.empty(SIMD_WIDTH, np.float32)
            _rank_rows(*table, rows, indices, columns, self.ranked_count + classes, *workspace, *self[:2])

        tasks = []
        for indices, classes in find_candidates(table, rows, log_table):
            product_count = (table.count_entries(rows[indices]) + TOP_K).sum() * len(classes)
            task_count = product_count // CONFIG.products_per_task + 1
            # A single task gathers its own columns, so that those of all groups are never in memory together.
            columns = _gather_columns(log_table, classes) if task_count > 1 else None
            tasks += [(part, classes, columns) for part in np.array_split(indices, task_count)]
        map_threads(run_task, tasks)
        return self._replace(ranked_count=self.ranked_count + len(log_table))


@dataclass(frozen=True, eq=False)
class ClassScore:
    """The score `sum(term(count) for each symbol) - term(total) - penalty`.

    For the Dirichlet-multinomial marginal likelihood, term(n) = ln Gamma(prior + n) - ln Gamma(prior). For the
    maximum likelihood, term(n) = n ln n. Arguments named `pooled` come from `CountRows.sum_by_label`.
    """

    terms: Float64Array
    """For each symbol and then the total: `LOOKUP_SIZE` terms, the prior (0 for none), and its ln Gamma."""
    penalty: float

    @classmethod
    def from_dirichlet(cls, base: Float64Array, concentration: float) -> Self:
        priors = np.append(base, 1.0)[:, None] * concentration
        lookup = np.log(priors + np.arange(LOOKUP_SIZE - 1)).cumsum(axis=1)
        return cls(np.hstack([np.zeros_like(priors), lookup, priors, np.vectorize(lgamma)(priors)]), 0.0)

    @classmethod
    def from_likelihood(cls, symbol_count: int, penalty: float = 0.0) -> Self:
        counts = np.arange(LOOKUP_SIZE)
        return cls(np.tile(np.append(counts * np.log(np.maximum(counts, 1)), [0, 0]), (symbol_count + 1, 1)), penalty)

    @property
    def symbol_count(self) -> int:
        return len(self.terms) - 1

    def score_rows(self, table: CountRows, rows: Int64Array | None = None) -> Float64Array:
        rows = np.arange(table.row_count) if rows is None else rows
        scores = np.empty(len(rows))
        _score_rows(self.terms, *table, rows, scores)
        return scores - self.penalty

    def compute_merge_gains(self, pooled: Int64Array, label: int, others: Int64Array) -> Float64Array:
        """Return the change in score from merging class `label` with each of `others`."""
        codes, gains = np.flatnonzero(pooled[label, :-1]), np.empty((1, len(others)))
        _compute_gains(self.terms, np.array([0, len(codes)]), codes, pooled[label, codes], pooled, others[None], gains)
        return gains.ravel() + self.penalty

    def find_neighbors(self, pooled: Int64Array, sizes: Int64Array) -> tuple[Int64Array, Float64Array]:
        """Return each class's merge candidates and their gains, padded with -1 and -inf.

        The candidates are all lower labels if the classes are few, and otherwise the class's `TopClasses`.
        """
        table, labels = CountRows.from_pooled(pooled), np.arange(len(sizes))
        if len(table.codes) * len(labels) <= CONFIG.max_exhaustive_cost or len(labels) <= TOP_K:
            others = np.where(labels < labels[:, None], labels, -1)
        else:
            log_table = self.compute_log_table(pooled, sizes)
            others = TopClasses.create_empty(len(labels)).add_classes(table, labels, log_table).labels
            others[others == labels[:, None]] = -1
        gains = np.full(others.shape, -np.inf)
        _compute_gains(self.terms, *table, pooled, others, gains)
        return others, gains + self.penalty

    def compute_log_table(self, pooled: Int64Array, sizes: Int64Array) -> Float32Array:
        """Return the log posterior predictive `[class, symbol]`, with log(`sizes`) in an extra last column."""
        log_table = pooled.astype(np.float32)
        log_table += self.terms[:, LOOKUP_SIZE].astype(np.float32)
        np.log(log_table, out=log_table)
        log_table -= log_table[:, -1:].copy()
        log_table[:, -1] = np.log(sizes.clip(1))
        return log_table

    def assign_rows(
        self,
        table: CountRows,
        rows: Int64Array,
        labels: Int64Array,
        pooled: Int64Array,
        log_alpha: float,
        ranking: TopClasses | None = None,
    ) -> None:
        """Move each of `rows` to its most probable class, or a new one, under a Chinese restaurant process prior.

        `labels` (-1 for unassigned) and `pooled` change in place. `log_alpha` is the log weight of a new class.
        `ranking` holds every row of `table`, if they are already ranked.
        """
        sizes = np.bincount(labels[labels >= 0], minlength=len(pooled))
        class_count, done_count = max(int(labels.max()) + 1, ranking.ranked_count if ranking else 0), 0

        def assign_batch(batch: Int64Array, top: TopClasses, limit: int) -> tuple[int, int]:
            arrays = self.terms, *table, batch, labels, pooled, sizes
            return _assign_rows(*arrays, log_alpha, top.labels, top.ranked_count, class_count, limit)

        if class_count < (limit := CONFIG.max_exhaustive_cost // len(table.codes) + 1):
            top = TopClasses.create_empty(len(rows), 0)
            done_count, class_count = assign_batch(rows, top, limit)
        while done_count < len(rows):
            batch_size = min(max(int(sizes.sum()) // 2, CONFIG.min_batch_size), CONFIG.max_batch_size)
            batch = rows[done_count : done_count + batch_size]
            done_count += len(batch)
            stack = [(batch, ranking.take_rows(batch) if ranking else TopClasses.create_empty(len(batch)))]
            while stack:
                batch, top = stack.pop()
                if len(sizes[unranked := slice(top.ranked_count, class_count)]):
                    top = top.add_classes(table, batch, self.compute_log_table(pooled[unranked], sizes[unranked]))
                start, class_count = assign_batch(batch, top, class_count + CONFIG.max_unranked_classes)
                # Bisect the remainder, so that later rows are ranked against many new classes in one call.
                middle = start + max((len(batch) - start) // 2, 2 * CONFIG.max_unranked_classes)
                halves = slice(middle, None), slice(start, middle)
                stack += [(batch[half], top.take_rows(half)) for half in halves if len(batch[half])]


def compute_log_likelihoods(
    table: CountRows, rows: Int64Array, labels: Int64Array, log_table: Float32Array
) -> Float64Array:
    """Return the log-likelihood of each of `rows` under its class in `labels`."""
    scores = np.empty(len(rows))
    _sum_log_likelihoods(*table, rows, labels, log_table, scores)
    return scores


def find_candidates(table: CountRows, rows: Int64Array, log_table: Float32Array) -> list[tuple[Int64Array, Int64Array]]:
    """Group indices into `rows` by their most enriched symbol, each group with the classes that favor that symbol."""
    class_count, symbol_count = len(log_table), log_table.shape[1] - 1
    candidate_count = CONFIG.candidates_per_symbol
    if class_count <= 2 * candidate_count:
        return [(np.arange(len(rows)), np.arange(class_count))]
    sample = np.exp(log_table[:: class_count // candidate_count], dtype=float)
    marginal, log_sizes = np.average(sample[:, :-1], axis=0, weights=sample[:, -1]), log_table[:, -1].copy()
    keys = np.empty(len(rows), np.int64)
    _find_enriched_symbols(*table, rows, np.sqrt(marginal), keys)
    saving = np.bincount(keys, table.count_entries(rows), symbol_count) * (class_count - candidate_count)
    keys[(saving < CONFIG.gather_cost * symbol_count * candidate_count)[keys]] = symbol_count  # Search all classes.

    def select_classes(symbol: int) -> Int64Array:
        if symbol == symbol_count:
            return np.arange(class_count)
        costs = -CONFIG.symbol_weight * log_table[:, symbol] - log_sizes
        return np.argpartition(costs, candidate_count)[:candidate_count]

    sizes = np.bincount(keys)
    groups = np.split(np.argsort(keys.astype(np.min_scalar_type(symbol_count)), kind="stable"), sizes.cumsum())
    return [(groups[symbol], select_classes(symbol)) for symbol in np.flatnonzero(sizes).tolist()]


def _gather_columns(log_table: Float32Array, classes: Int64Array) -> Float32Array:
    """Return `log_table[classes].T`, padded to a multiple of `SIMD_WIDTH` with classes that score -inf."""
    columns = np.zeros((log_table.shape[1], -(-len(classes) // SIMD_WIDTH) * SIMD_WIDTH), np.float32)
    columns[-1] = -np.inf
    columns[:, : len(classes)] = log_table[classes].T
    return columns


@jit_kernel
def _find_enriched_symbols(
    offsets: Int64Array,
    codes: Int64Array,
    counts: Int64Array,
    rows: Int64Array,
    sqrt_marginal: Float64Array,
    symbols: Int64Array,
) -> None:
    """Find the symbol most above its expected count in each row. The square root stabilizes the variance."""
    for i in range(len(rows)):
        start, stop = offsets[rows[i]], offsets[rows[i] + 1]
        total = 0
        for entry in range(start, stop):
            total += counts[entry]
        best, scale = -np.inf, np.sqrt(total)
        for entry in range(start, stop):
            excess = np.sqrt(counts[entry]) - scale * sqrt_marginal[np.uint64(codes[entry])]
            if excess > best:
                best, symbols[i] = excess, codes[entry]


@jit_inline
def _score_classes(
    columns: Float32Array, codes: Int64Array, counts: Int64Array, start: int, stop: int, scores: Float32Array
) -> None:
    """Set `scores` to `columns[-1] + counts[start:stop] @ columns[codes[start:stop]]`."""
    for label in range(len(scores)):
        scores[label] = columns[len(columns) - 1, label]
    last = stop - 1
    for i in range(start, stop, 4):  # Unrolled, because the stores to `scores` would dominate.
        a, log_a = np.float32(counts[i]), columns[codes[i]]
        b, log_b = np.float32(counts[min(i + 1, last)] * (i + 1 <= last)), columns[codes[min(i + 1, last)]]
        c, log_c = np.float32(counts[min(i + 2, last)] * (i + 2 <= last)), columns[codes[min(i + 2, last)]]
        d, log_d = np.float32(counts[min(i + 3, last)] * (i + 3 <= last)), columns[codes[min(i + 3, last)]]
        for label in range(len(scores)):
            scores[label] += (a * log_a[label] + b * log_b[label]) + (c * log_c[label] + d * log_d[label])


@jit_inline
def _update_top_k(
    scores: Float32Array, classes: Int64Array, maxima: Float32Array, top_labels: Int64Array, top_scores: Float32Array
) -> None:
    """Insert the best of `classes`, which have `scores`, into one row's sorted list."""
    for lane in range(len(maxima)):
        maxima[lane] = -np.inf
    for block in range(0, len(scores), SIMD_WIDTH):
        for lane in range(len(maxima)):  # The built-in max would compile to a masked store, which is slow.
            maxima[lane] = np.maximum(maxima[lane], scores[np.uint64(block + lane)])
    last = len(top_scores) - 1
    for _ in range(len(top_scores)):
        best_lane, best = 0, maxima[0]
        for lane in range(len(maxima)):
            best_lane, best = (lane, maxima[lane]) if maxima[lane] > best else (best_lane, best)
        if best <= top_scores[last]:
            break
        maxima[best_lane] = -np.inf
        for index in range(best_lane, len(scores), SIMD_WIDTH):
            score, rank = scores[np.uint64(index)], last
            if score > top_scores[last]:
                while rank and top_scores[rank - 1] < score:
                    top_scores[rank], top_labels[rank] = top_scores[rank - 1], top_labels[rank - 1]
                    rank -= 1
                top_scores[rank], top_labels[rank] = score, classes[index]


@jit_kernel
def _rank_rows(
    offsets: Int64Array,
    codes: Int64Array,
    counts: Int64Array,
    rows: Int64Array,
    indices: Int64Array,
    columns: Float32Array,
    classes: Int64Array,
    scores: Float32Array,
    maxima: Float32Array,
    top_labels: Int64Array,
    top_scores: Float32Array,
) -> None:
    for i in indices:
        _score_classes(columns, codes, counts, offsets[rows[i]], offsets[rows[i] + 1], scores)
        _update_top_k(scores, classes, maxima, top_labels[i], top_scores[i])


@jit_kernel
def _sum_log_likelihoods(
    offsets: Int64Array,
    codes: Int64Array,
    counts: Int64Array,
    rows: Int64Array,
    labels: Int64Array,
    log_table: Float32Array,
    scores: Float64Array,
) -> None:
    for i in range(len(rows)):
        score = 0.0
        for entry in range(offsets[rows[i]], offsets[rows[i] + 1]):
            score += counts[entry] * log_table[np.uint64(labels[i]), np.uint64(codes[entry])]
        scores[i] = score


@jit_inline
def _compute_term(terms: Float64Array, symbol: int, count: int) -> float:
    if count < LOOKUP_SIZE:
        return float(terms[np.uint64(symbol), np.uint64(count)])
    prior = terms[np.uint64(symbol), LOOKUP_SIZE]
    x = count + prior
    if prior == 0:
        return float(x * log(x))
    stirling = (x - 0.5) * log(x) - x + 0.9189385332046727 + 1 / (12 * x)
    return float(stirling - terms[np.uint64(symbol), LOOKUP_SIZE + 1])


@jit_inline
def _score_in_class(
    terms: Float64Array, codes: Int64Array, counts: Int64Array, total: int, class_counts: Int64Array, is_member: int
) -> float:
    """Return what a row adds to the score of a class. If `is_member` is 1, `class_counts` already includes the row."""
    rest = class_counts[-1] - is_member * total
    score = _compute_term(terms, len(terms) - 1, rest) - _compute_term(terms, len(terms) - 1, rest + total)
    for entry in range(len(codes)):
        symbol, count = codes[entry], counts[entry]
        rest = class_counts[np.uint64(symbol)] - is_member * count
        score += _compute_term(terms, symbol, rest + count) - _compute_term(terms, symbol, rest)
    return score


@jit_inline
def _score_singleton(terms: Float64Array, codes: Int64Array, counts: Int64Array) -> tuple[float, int]:
    """Return the score of a row as its own class, and the row's total."""
    score, total = 0.0, 0
    for entry in range(len(codes)):
        score += _compute_term(terms, codes[entry], counts[entry])
        total += counts[entry]
    return score - _compute_term(terms, len(terms) - 1, total), total


@jit_kernel
def _score_rows(
    terms: Float64Array,
    offsets: Int64Array,
    codes: Int64Array,
    counts: Int64Array,
    rows: Int64Array,
    scores: Float64Array,
) -> None:
    for i in range(len(rows)):
        start, stop = offsets[rows[i]], offsets[rows[i] + 1]
        scores[i] = _score_singleton(terms, codes[start:stop], counts[start:stop])[0]


@jit_kernel
def _compute_gains(
    terms: Float64Array,
    offsets: Int64Array,
    codes: Int64Array,
    counts: Int64Array,
    pooled: Int64Array,
    others: Int64Array,
    gains: Float64Array,
) -> None:
    """Set `gains[row, i]` to the gain from merging `row` with class `others[row, i]`."""
    for row in range(len(others)):
        row_codes, row_counts = codes[offsets[row] : offsets[row + 1]], counts[offsets[row] : offsets[row + 1]]
        singleton, total = _score_singleton(terms, row_codes, row_counts)
        for i in range(others.shape[1]):
            if others[row, i] >= 0:
                gains[row, i] = _score_in_class(terms, row_codes, row_counts, total, pooled[others[row, i]], 0)
                gains[row, i] -= singleton


@jit_inline
def _add_to_class(
    codes: Int64Array, counts: Int64Array, pooled: Int64Array, sizes: Int64Array, label: int, sign: int
) -> None:
    sizes[label] += sign
    for entry in range(len(codes)):
        pooled[np.uint64(label), np.uint64(codes[entry])] += sign * counts[entry]
        pooled[np.uint64(label), -1] += sign * counts[entry]


@jit_kernel
def _assign_rows(
    terms: Float64Array,
    offsets: Int64Array,
    codes: Int64Array,
    counts: Int64Array,
    rows: Int64Array,
    labels: Int64Array,
    pooled: Int64Array,
    sizes: Int64Array,
    log_alpha: float,
    top_labels: Int64Array,
    ranked_count: int,
    class_count: int,
    max_class_count: int,
) -> tuple[int, int]:
    """Assign `rows` until there are `max_class_count` classes. Return the numbers of assigned rows and of classes."""
    k = top_labels.shape[1]
    for i in range(len(rows)):
        if class_count >= max_class_count:
            return i, class_count
        start, stop, current = offsets[rows[i]], offsets[rows[i] + 1], labels[rows[i]]
        row_codes, row_counts = codes[start:stop], counts[start:stop]
        singleton, total = _score_singleton(terms, row_codes, row_counts)
        new_label = current if current >= 0 and sizes[current] == 1 else class_count
        best_score, best_label = singleton + log_alpha if new_label < len(sizes) else -np.inf, new_label
        # Rank -1 is the current class, ranks below k are the top classes, and the rest are the unranked classes.
        for rank in range(-1, k + class_count - ranked_count):
            if rank == k and k and best_label != new_label:
                break
            label = current if rank < 0 else top_labels[i, rank] if rank < k else ranked_count + rank - k
            if label < 0 or sizes[label] <= (label == current) or (label == current and rank >= 0):
                continue
            is_member = int(label == current)
            score = _score_in_class(terms, row_codes, row_counts, total, pooled[label], is_member)
            score += log(sizes[label] - is_member)
            if score > best_score:
                best_score, best_label = score, label
        if best_label != current:
            if current >= 0:
                _add_to_class(row_codes, row_counts, pooled, sizes, current, -1)
            _add_to_class(row_codes, row_counts, pooled, sizes, best_label, 1)
            labels[rows[i]], class_count = best_label, max(class_count, best_label + 1)
    return len(rows), class_count
