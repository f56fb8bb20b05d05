"""From the probabilities of links to one set of sessions, with a confidence for each link."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from unbraid._jit import jit_kernel
from unbraid._sessions.data import NONE, SessionData, find_first_rows, find_predecessors
from unbraid._sessions.link_model import Links, TransitionCounts
from unbraid._sessions.scoring import LinkScorer, compute_batch_fractions

MIN_BID = 1e-3
"""The matching is within this of the optimum, for each event."""

BIDS_PER_CALL = 1 << 20


@dataclass(frozen=True)
class AssignmentConfig:
    symbol_gain: float = 0.3
    """The gain of a link from the correct symbol, where the correct link gains 1 more.

    An event with 500 equally likely predecessors is more likely to start a session than to follow any one of them.
    Counting correct links alone would therefore cut sessions at every long pause.
    """
    count_tolerance: float = 0.05
    max_bisections: int = 5
    """The gain of a start is bisected until the count of sessions is within `count_tolerance` of its expectation."""
    tempering: float = 0.4
    """In a bursty log the sessions are not independent, and the log-odds of a link lose this fraction."""
    calibration: tuple[float, ...] = (-0.26, 0.67, -0.48, -0.61, -2.81, -2.48, -0.89)
    """The coefficients of `build_calibration_features`. `benchmarks/sessions.py` fits and cross-validates them."""


CONFIG = AssignmentConfig()


def decode_links(data: SessionData, links: Links) -> NDArray[np.int32]:
    """Return each row's predecessor in the matching that maximizes the expected count of correct links and symbols.

    The matching has about as many sessions as are expected, and agrees with the known ids.
    """
    offsets = np.searchsorted(links.target, np.arange(len(data) + 1))
    symbols = data.codes[links.source]
    symbol_probabilities = _sum_by_symbol(offsets, symbols, links.probability, data.n_symbols)
    gain = links.probability / links.multiplicity + CONFIG.symbol_gain * symbol_probabilities
    gain += ~data.may_end[symbols] * (links.probability > MIN_BID)
    may_start = data.may_start[data.codes] & (data.known_predecessors < 0)
    expected, lower, upper = links.starts.sum(), -1.0, 1.0
    for _ in range(CONFIG.max_bisections):
        exponent = (lower + upper) / 2
        start_gain = np.where(may_start, (1 + CONFIG.symbol_gain) * links.starts * 4**exponent, -1.0)
        predecessors = run_auction(offsets, links.source, gain, start_gain)
        excess = np.count_nonzero(predecessors < 0) - expected
        if abs(excess) <= CONFIG.count_tolerance * expected + 1:
            break
        lower, upper = (lower, exponent) if excess > 0 else (exponent, upper)
    if (data.known < 0).all():
        return predecessors
    return _enforce_known_ids(data, predecessors, get_link_probabilities(links, predecessors))


def run_auction(
    offsets: NDArray[np.intp], source: NDArray[np.int32], gain: NDArray[np.float64], start_gain: NDArray[np.float64]
) -> NDArray[np.int32]:
    """Return the `source` of each row in the matching of maximal gain, or NONE, by Bertsekas's auction.

    The candidates of row `j` are `offsets[j]` to `offsets[j + 1]`. On these banded problems the auction takes linear
    time, and `scipy.sparse.csgraph.min_weight_full_bipartite_matching` quadratic time.
    """
    row_count = len(start_gain)
    predecessors, owner = np.full((2, row_count), NONE, np.int32)
    price = np.zeros(row_count)
    unassigned, unassigned_count = np.arange(row_count, dtype=np.int32)[::-1].copy(), row_count
    while unassigned_count:
        unassigned_count = _submit_bids(
            offsets, source, gain, start_gain, predecessors, owner, price, unassigned, unassigned_count
        )
    return np.asarray(predecessors)


def _enforce_known_ids(
    data: SessionData, predecessors: NDArray[np.int32], confidence: NDArray[np.float64]
) -> NDArray[np.int32]:
    """Cut each session at the weakest link between two different ids, and join the segments with one id."""
    predecessors, known = predecessors.copy(), data.known
    for row in np.flatnonzero(known >= 0).tolist():
        weakest, earlier = row, predecessors[row]
        while earlier >= 0 and known[earlier] < 0:
            weakest = earlier if confidence[earlier] < confidence[weakest] else weakest
            earlier = predecessors[earlier]
        if earlier >= 0 and known[earlier] != known[row]:
            predecessors[weakest] = NONE
    first_rows, session = find_first_rows(predecessors), np.arange(len(data)) + known.max() + 1
    session[first_rows[known >= 0]] = known[known >= 0]
    return find_predecessors(session[first_rows])


def get_link_probabilities(links: Links, predecessors: NDArray[np.int32]) -> NDArray[np.float64]:
    """Return the probability of each link or start in `predecessors`."""
    confidence = np.where(predecessors < 0, links.starts, 0.0)
    is_chosen = predecessors[links.target] == links.source
    confidence[links.target[is_chosen]] = links.probability[is_chosen] / links.multiplicity[is_chosen]
    return confidence


@jit_kernel
def _sum_by_symbol(
    offsets: NDArray[np.int64], symbols: NDArray[np.int32], probability: NDArray[np.float32], n_symbols: int
) -> NDArray[np.float64]:
    """Return for each link the probability that its target follows any event with the symbol of its source."""
    sums, result = np.zeros(n_symbols), np.zeros(len(probability))
    for j in range(len(offsets) - 1):
        for link in range(offsets[j], offsets[j + 1]):
            sums[symbols[link]] += probability[link]
        for link in range(offsets[j], offsets[j + 1]):
            result[link] = sums[symbols[link]]
        for link in range(offsets[j], offsets[j + 1]):
            sums[symbols[link]] = 0.0
    return result


@jit_kernel
def _submit_bids(
    offsets: NDArray[np.int64],
    source: NDArray[np.int32],
    gain: NDArray[np.float64],
    start_gain: NDArray[np.float64],
    predecessors: NDArray[np.int32],
    owner: NDArray[np.int32],
    price: NDArray[np.float64],
    unassigned: NDArray[np.int32],
    unassigned_count: int,
) -> int:
    """Let unassigned rows outbid each other for predecessors. Returns how many remain."""
    for _ in range(BIDS_PER_CALL):
        if not unassigned_count:
            break
        unassigned_count -= 1
        j = unassigned[unassigned_count]
        choice, best, second = NONE, start_gain[j], start_gain[j]
        for link in range(offsets[j], offsets[j + 1]):
            value = gain[link] - price[source[link]]
            if value > best:
                choice, best, second = source[link], value, best
            elif value > second:
                second = value
        predecessors[j] = choice
        if choice >= 0:
            price[choice] += best - second + MIN_BID
            if owner[choice] >= 0:
                unassigned[unassigned_count] = owner[choice]
                unassigned_count += 1
            owner[choice] = j
    return unassigned_count


def build_calibration_features(
    probabilities: NDArray[np.float64], scorer: LinkScorer, predecessors: NDArray[np.int32], counts: TransitionCounts
) -> NDArray[np.float64]:
    """Return `[row, feature]` for the logistic regression of whether a link is correct.

    A process that is learned from its own links is too sure of them. That holds most for a start whose symbol also
    occurs within sessions or is one of a large alphabet, for an unusual self-transition, for a rare transition, and
    for a recurring symbol in a bursty log.
    """
    codes, is_start, table = scorer.data.codes, predecessors < 0, counts.to_matrix()
    sources, frequency = codes[predecessors], scorer.data.frequency[codes]
    clipped = np.clip(probabilities, 1e-3, 1 - 1e-3)
    log_odds = np.log(clipped / (1 - clipped))
    pairs = find_first_rows(predecessors).astype(np.int64) << 32 | codes
    _, indices, pair_counts = np.unique(pairs, return_inverse=True, return_counts=True)
    features = (
        np.ones(len(codes)),
        log_odds,
        log_odds * is_start * np.minimum((1 - counts.starts[codes] / frequency) / 0.03, 1),
        log_odds * is_start * scorer.is_long_tailed,
        (~is_start & (sources == codes)) * (1 - table[codes, codes] / frequency) ** 2,
        1 / (1 + np.where(is_start, counts.starts[codes], table[sources, codes])),
        np.bincount(codes, pair_counts[indices] > 1)[codes] / frequency * min(scorer.burstiness / 0.15, 1),
    )
    return np.column_stack(features)


def calibrate_confidence(
    probabilities: NDArray[np.float64], scorer: LinkScorer, predecessors: NDArray[np.int32], counts: TransitionCounts
) -> NDArray[np.float64]:
    """Convert the `probabilities` of a process that was learned without ids to the chance that each link is correct."""
    log_odds = build_calibration_features(probabilities, scorer, predecessors, counts) @ CONFIG.calibration
    return discount_batches(1 / (1 + np.exp(-log_odds)), scorer.data, predecessors)


def temper_probabilities(probabilities: NDArray[np.float64], burstiness: float) -> NDArray[np.float64]:
    """Scale the positive log-odds of `probabilities` by `1 - tempering * burstiness`."""
    clipped, power = np.clip(probabilities, 0, 1), 1 - CONFIG.tempering * burstiness
    return np.asarray(np.minimum(clipped, clipped**power / (clipped**power + (1 - clipped) ** power)))


def discount_batches(
    confidence: NDArray[np.float64], data: SessionData, predecessors: NDArray[np.int32]
) -> NDArray[np.float64]:
    """Lower the confidence of self-transitions within one tick, where a loop and a batch are indistinguishable."""
    is_tied = data.timestamps[predecessors] == data.timestamps
    is_loop = (predecessors >= 0) & (data.codes[predecessors] == data.codes) & is_tied
    is_known = (data.known >= 0) & (data.known[predecessors] == data.known)
    return np.where(is_loop & ~is_known, confidence * (1 - compute_batch_fractions(data)[data.codes]), confidence)
