"""Test whether a log has any order for sessions to explain.

Links can be fitted to any log, so the test comes first and uses none. Sessions have a direction: some symbols precede
others. Noise has none, even if its lines are duplicated or its frequencies drift. So the null hypothesis is that each
short block of the log is as likely reversed as not, and the test is a sign-flip test on the asymmetries of the blocks.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from unbraid._jit import jit_kernel
from unbraid._progress import log_progress
from unbraid._sessions.data import SessionData, find_predecessors


@dataclass(frozen=True)
class NullTestConfig:
    significance: float = 0.005
    replicate_count: int = 600
    max_symbols: int = 48
    """Rarer symbols share the rows of the tables."""
    min_block_count: int = 24
    min_blocked_rows: int = 300
    """A shorter log has too few blocks, and too little drift to matter. Its runs are permuted instead."""
    window_growth: int = 3
    min_recurrence_z: float = 5.0


CONFIG = NullTestConfig()


def has_direction(codes: NDArray[np.int32], timestamps: NDArray[np.int64]) -> bool:
    """Whether the sequence of symbols and gaps differs from its reverse beyond chance."""
    log_progress("testing the log for order")
    ranks = np.argsort(np.argsort(-np.bincount(codes), kind="stable"))[codes] % CONFIG.max_symbols
    if not ranks.any():
        return False
    rng, size, gaps = np.random.default_rng(0), int(ranks.max()) + 1, np.diff(timestamps)  # One verdict for any seed.
    gap_classes = np.searchsorted(np.quantile(gaps, [0.25, 0.6, 0.9]), gaps)
    if len(codes) < CONFIG.min_blocked_rows:
        # Duplicated lines count once.
        is_kept = np.append(True, ranks[1:] != ranks[:-1]) if _are_runs_long(ranks) else np.ones(len(ranks), bool)
        ranks, gap_classes = ranks[is_kept], gap_classes[is_kept[1:]]
        orders = [ranks, *(rng.permutation(ranks) for _ in range(CONFIG.replicate_count // 2))]
        asymmetries = [_compute_asymmetries(order, gap_classes, size, len(ranks)) for order in orders]
        statistics = [np.array(group) for group in zip(*asymmetries, strict=True)]
        statistics[0] *= is_kept.all()
    else:
        block_count = max(CONFIG.min_block_count, int(np.sqrt(len(codes)) / 3))
        offsets = np.linspace(0, len(codes), block_count + 1).astype(np.intp)
        asymmetries = [
            _compute_asymmetries(ranks[start:stop], gap_classes[start : stop - 1], size, len(codes) // block_count)
            for start, stop in pairwise(offsets)
        ]
        signs = np.vstack([np.ones(block_count), rng.choice([-1.0, 1.0], (CONFIG.replicate_count, block_count))])
        statistics = [signs @ np.array(group) for group in zip(*asymmetries, strict=True)]
    statistics[0] = np.maximum(statistics[0], 0)
    totals = np.array([(group**2 / ((group**2).mean(axis=0) + 1e-9)).sum(axis=1) for group in statistics]).T
    scores = (np.maximum(totals - totals.mean(axis=0), 0) ** 2 / (totals.var(axis=0) + 1e-9)).sum(axis=1)
    return bool(np.mean(scores >= scores[0] - 1e-9) <= CONFIG.significance)


def has_ordered_column(data: SessionData) -> bool:
    """Whether the equal values of an evidence column are close together, or their symbols have a direction."""
    untimed = np.zeros_like(data.timestamps)
    return any(
        _has_local_recurrence(values) or has_direction(data.codes[np.argsort(values, kind="stable")], untimed)
        for values in data.values
    )


def _has_local_recurrence(values: NDArray[np.int32]) -> bool:
    """Whether values recur sooner than the median wait of a random order more than half of the time."""
    predecessors = find_predecessors(values)
    shuffled = find_predecessors(np.random.default_rng(0).permutation(values))
    lags, null_lags = (np.flatnonzero(each >= 0) - each[each >= 0] for each in (predecessors, shuffled))
    if not len(lags):
        return False
    median = np.median(null_lags)
    excess = np.count_nonzero(lags <= median) - np.count_nonzero(null_lags <= median)
    return bool(excess > CONFIG.min_recurrence_z * np.sqrt(len(lags) / 2))


def _are_runs_long(ranks: NDArray[np.intp]) -> bool:
    return bool(_count_missing_repeats(ranks) < -np.sqrt(len(ranks)))


def _count_missing_repeats(ranks: NDArray[np.intp]) -> float:
    """Return how many fewer neighbours are equal than in a random order. Duplicates and drift only lower it."""
    counts = np.bincount(ranks)
    return float(counts @ (counts - 1) / len(ranks) - np.count_nonzero(ranks[1:] == ranks[:-1]))


def _compute_asymmetries(
    ranks: NDArray[np.intp], gap_classes: NDArray[np.intp], size: int, max_window: int
) -> list[NDArray[np.float64]]:
    """Return groups of statistics of one block. All but the first change their sign if the block is reversed.

    They are: the missing repeats; the gap after each symbol against the gap before it; the order of neighbours across
    a short gap; and the order of pairs within windows of growing length.
    """
    earlier, later, is_short = ranks[:-1], ranks[1:], gap_classes <= 1
    after, before = (np.bincount(gap_classes * size + each, minlength=4 * size) for each in (earlier, later))
    tables = [np.bincount(earlier[is_short] * size + later[is_short], minlength=size * size).reshape(size, size)]
    window = 1
    while window == 1 or 2 * window <= max_window:
        tables.append(np.zeros((size, size), np.int64))
        _count_pairs(ranks, window, np.zeros(size, np.int64), tables[-1])
        window *= CONFIG.window_growth
    is_upper = np.arange(size)[:, None] < np.arange(size)
    groups = [np.array([_count_missing_repeats(ranks)]), after - before, *((t - t.T)[is_upper] for t in tables)]
    return [group.astype(float) for group in groups]


@jit_kernel
def _count_pairs(ranks: NDArray[np.int64], window: int, recent: NDArray[np.int64], table: NDArray[np.int64]) -> None:
    """Add to `table[later, earlier]` the pairs of events that are at most `window` rows apart."""
    for row in range(len(ranks)):
        rank = ranks[row]
        for other in range(len(recent)):
            table[rank, other] += recent[other]
        recent[rank] += 1
        if row >= window:
            recent[ranks[row - window]] -= 1
