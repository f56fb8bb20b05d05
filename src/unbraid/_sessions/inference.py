"""The posterior probability of each link, in the matching of events to their predecessors.

Belief propagation uses the messages of Williams and Lau (2014). Any earlier event may be the predecessor, at a cost
that does not grow with the log: distant and unlikely links are sampled, and each represents those left out. With known
ids, a Metropolis-Hastings sampler refines the result.
"""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from unbraid._jit import jit_inline, jit_kernel
from unbraid._scan.executors import map_threads
from unbraid._sessions.data import NONE, SessionData, find_successors
from unbraid._sessions.link_model import MAX_TIE_LAG, Links, LinkWeights, Messages

SPARSE_LAG = 4096
"""Beyond this lag the strata grow so fast that their number is bounded."""

ROWS_PER_CALL, SWAPS_PER_CALL = 8192, 1 << 20
"""SIGINT is handled between calls of a kernel."""

SAME_VALUE_CANDIDATES = 24
"""This many previous rows with a row's value in an evidence column are candidates, at any lag."""

SINGLETON_PROPOSAL_FRACTION = 0.05
"""The fraction of proposals that make a segment a session of its own."""

EXCLUDED_LINK_WEIGHT = 1e-30
"""Not 0, so that the sampler can leave a state that holds an excluded link."""


class InferenceBudget(NamedTuple):
    dense_lag: int
    """Every row up to this lag is weighted. At twice the lag every second row is, and so on."""
    candidate_count: int
    """The links kept for each event."""
    sweep_count: int


LEARNING_BUDGET, FINAL_BUDGET = InferenceBudget(32, 12, 3), InferenceBudget(192, 32, 8)
CONFIDENCE_BUDGET = InferenceBudget(64, 32, 3)
"""Only the chosen links matter here, and one that is too distant to be sampled has a probability near 0."""


class _Candidates(NamedTuple):
    """The sampled links of each row, as `[row, link]`. Row `j` has `sizes[j]` of them."""

    sizes: NDArray[np.int32]
    source: NDArray[np.int32]
    bins: NDArray[np.uint8]
    weight: NDArray[np.float64]
    multiplicity: NDArray[np.float32]
    message: NDArray[np.float64]
    probability: NDArray[np.float32]

    @classmethod
    def allocate(cls, row_count: int, capacity: int) -> _Candidates:
        dtypes: list[Any] = [np.int32, np.uint8, np.float64, np.float32, np.float64, np.float32]
        return cls(np.zeros(row_count, np.int32), *(np.zeros((row_count, capacity), dtype) for dtype in dtypes))


def infer_links(
    data: SessionData, weights: LinkWeights, messages: Messages, budget: InferenceBudget, rng: np.random.Generator
) -> Links:
    """Return the likely links and their probabilities, and update `messages` in place."""
    row_count, capacity = len(data), budget.candidate_count + 2
    lags, uniforms = _build_strata(budget.dense_lag, row_count), rng.random((row_count, 2))
    links, starts = _Candidates.allocate(row_count, capacity), np.zeros(row_count)
    blocks = list(pairwise([*range(0, row_count, ROWS_PER_CALL), row_count]))
    constraints = data.earliest, data.known, data.known_predecessors, data.known_successors

    def sample_block(block: tuple[int, int]) -> None:
        seen = np.zeros(row_count, np.int32)  # Row 0 has no candidates, and untouched pages cost nothing.
        _sample_candidates(
            block, data.codes, data.timestamps, constraints, weights, messages, lags, uniforms, seen, links
        )

    map_threads(sample_block, blocks)
    for sweep in range(budget.sweep_count):
        for block in blocks:
            _pass_messages(block, sweep == 0, links, weights.start, messages, starts)
        _sum_messages(links, weights.end, messages)
    used = np.flatnonzero(np.arange(capacity) < links.sizes[:, None])
    source, target, bins = links.source.take(used), (used // capacity).astype(np.int32), links.bins.take(used)
    return Links(source, target, bins, links.probability.take(used), links.multiplicity.take(used), starts)


def _build_strata(dense_lag: int, row_count: int) -> NDArray[np.int64]:
    """Return the first lag of each stratum of earlier rows. One row is drawn from each stratum."""
    lags = [1]
    while (lag := lags[-1]) < row_count:
        lags.append(lag + 1 + lag * (SPARSE_LAG + lag) // (dense_lag * SPARSE_LAG))
    return np.array(lags, np.int64)


@jit_kernel
def _pass_messages(
    block: tuple[int, int],
    is_first_sweep: bool,
    links: _Candidates,
    start: NDArray[np.float64],
    messages: Messages,
    starts: NDArray[np.float64],
) -> None:
    """Compute each row's beliefs about its candidate predecessors, and its message to each."""
    total, argmax, remainder = messages
    sizes, source, _, weight, _, link_messages, probability = links
    belief = np.empty(source.shape[1])
    for j in range(block[0], block[1]):
        belief_sum = start[j]
        for k in range(sizes[j]):
            i = source[j, k]
            if is_first_sweep:
                belief[k] = weight[j, k] / (remainder[i] if argmax[i] == j else total[i])
            else:
                belief[k] = weight[j, k] / max(total[i] - link_messages[j, k], 1e-12 * abs(total[i]) + 1e-100)
            belief_sum += belief[k]
        for k in range(sizes[j]):
            new = weight[j, k] / max(belief_sum - belief[k], 1e-12 * belief_sum)
            if not is_first_sweep:
                total[source[j, k]] += new - link_messages[j, k]
            link_messages[j, k], probability[j, k] = new, belief[k] / belief_sum
        starts[j] = start[j] / belief_sum


@jit_kernel
def _sum_messages(links: _Candidates, end: NDArray[np.float64], messages: Messages) -> None:
    sizes, source, link_messages = links.sizes, links.source, links.message
    total, argmax, remainder = messages
    for i in range(len(end)):
        total[i], argmax[i], remainder[i] = 0.0, NONE, end[i]
    for j in range(len(end)):
        for k in range(sizes[j]):
            i = source[j, k]
            remainder[i] += min(total[i], link_messages[j, k])
            if link_messages[j, k] > total[i]:
                total[i], argmax[i] = link_messages[j, k], j
    for i in range(len(end)):
        total[i] += remainder[i]


@jit_inline
def _compute_distance(timestamps: NDArray[np.int64], i: int, j: int) -> int:
    """Return the quantity that `LinkWeights.edges` bins: the lag of tied events, or else their gap."""
    gap = timestamps[j] - timestamps[i]
    return int(gap + MAX_TIE_LAG if gap > 0 else min(j - i, MAX_TIE_LAG))


@jit_inline
def _compute_link_weight(weights: LinkWeights, codes: NDArray[np.int32], i: int, j: int, gap_bin: int) -> float:
    """Return the weight of the link from row `i` to row `j`."""
    profile = weights.profile_indices[codes[j], codes[i]]
    weight = weights.transition[codes[j], codes[i]] * weights.profiles[profile, gap_bin]
    weight *= weights.inverse_intensity[j, gap_bin]
    for column in range(len(weights.values)):
        source_value, target_value = weights.values[column, i], weights.values[column, j]
        if source_value >= 0 and target_value >= 0:
            is_match = source_value == target_value
            weight *= weights.match_factors[column, j] if is_match else weights.mismatch_factors[column]
    return float(weight)


@jit_kernel
def _sample_candidates(
    block: tuple[int, int],
    codes: NDArray[np.int32],
    timestamps: NDArray[np.int64],
    constraints: tuple[NDArray[np.int32], NDArray[np.int32], NDArray[np.int32], NDArray[np.int32]],
    weights: LinkWeights,
    messages: Messages,
    lags: NDArray[np.int64],
    uniforms: NDArray[np.float64],
    seen: NDArray[np.int32],
    links: _Candidates,
) -> None:
    """Weight a stratified sample of each row's predecessors, and keep each in proportion to its belief."""
    earliest, known, known_predecessors, known_successors = constraints
    sizes, source, bins, weight, multiplicity, _, _ = links
    edges, value_predecessors = weights.edges, weights.value_predecessors
    total, argmax, remainder = messages
    capacity = len(lags) + SAME_VALUE_CANDIDATES * len(value_predecessors) + 1
    rows, counts, candidate_bins = np.empty(capacity, np.int64), np.empty(capacity), np.empty(capacity, np.int64)
    candidate_weights, proposal_weights = np.empty(capacity), np.empty(capacity)
    for j in range(block[0], block[1]):
        size, first = 0, max(earliest[j], known_predecessors[j] + 1)
        if known_predecessors[j] >= 0:
            rows[0], counts[0], size = known_predecessors[j], 1.0, 1
        for column in range(len(value_predecessors)):
            i = value_predecessors[column, j]
            for _ in range(SAME_VALUE_CANDIDATES):
                if i < first:
                    break
                if seen[i] != j:
                    seen[i], rows[size], counts[size] = j, i, 1.0
                    size += 1
                i = value_predecessors[column, i]
        for stratum in range(len(lags) - 1):
            width = lags[stratum + 1] - lags[stratum]
            i = j - lags[stratum] - int(uniforms[j, 0] * width)
            if i < first:
                break
            if seen[i] != j and (known[i] < 0 or (known[j] < 0 and not 0 <= known_successors[i] < j)):
                rows[size], counts[size] = i, width
                size += 1

        gap_bin, best, rest = 0, 0.0, 0.0
        for k in range(size):
            i = rows[k]
            distance = _compute_distance(timestamps, i, j)
            while distance >= edges[gap_bin + 1]:
                gap_bin += 1
            while distance < edges[gap_bin]:
                gap_bin -= 1
            candidate_weights[k] = _compute_link_weight(weights, codes, i, j, gap_bin) * counts[k]
            candidate_bins[k] = gap_bin
            proposal_weights[k] = candidate_weights[k] / (remainder[i] if argmax[i] == j else total[i])
            rest += min(best, proposal_weights[k])
            best = max(best, proposal_weights[k])

        # Systematic sampling. The best link is left out of the scale, so that alternatives are always sampled.
        scale, cumulative, kept = (source.shape[1] - 2) / (rest + 1e-12 * best + 1e-200), uniforms[j, 1], 0
        for k in range(size):
            inclusion = min(proposal_weights[k] * scale, 1.0)
            cumulative += inclusion
            if cumulative >= 1.0 and kept < source.shape[1]:
                cumulative -= 1.0
                source[j, kept], bins[j, kept] = rows[k], candidate_bins[k]
                weight[j, kept], multiplicity[j, kept] = candidate_weights[k] / inclusion, counts[k] / inclusion
                kept += 1
        sizes[j] = kept


def sample_swaps(
    data: SessionData,
    weights: LinkWeights,
    predecessors: NDArray[np.int32],
    attempt_count: int,
    rng: np.random.Generator,
) -> None:
    """Update `predecessors` by Metropolis-Hastings, with `attempt_count` proposals each way for each row without an id.

    Belief propagation sees one link at a time, so it cannot tell that a segment without ids must leave and rejoin the
    same session. Here every state is a set of sessions, and a swap never moves a row that has an id.
    """
    successors, free_rows = find_successors(predecessors), np.flatnonzero(data.known < 0)
    by_lag = np.log1p(1 / np.arange(1, len(data) + 1)) / np.log(len(data) + 1)
    proposals = np.concatenate([[SINGLETON_PROPOSAL_FRACTION], (1 - SINGLETON_PROPOSAL_FRACTION) * by_lag])
    columns = data.codes, data.timestamps, data.earliest, data.known
    for rows in np.array_split(free_rows, len(free_rows) * attempt_count // SWAPS_PER_CALL + 1):
        for direction, backward, forward in (1, predecessors, successors), (-1, successors, predecessors):
            seed = int(rng.integers(1 << 62))
            _propose_swaps(rows, attempt_count, direction, backward, forward, *columns, weights, proposals, seed)


@jit_kernel
def _propose_swaps(
    rows: NDArray[np.intp],
    attempt_count: int,
    direction: int,
    backward: NDArray[np.int32],
    forward: NDArray[np.int32],
    codes: NDArray[np.int32],
    timestamps: NDArray[np.int64],
    earliest: NDArray[np.int32],
    known: NDArray[np.int32],
    weights: LinkWeights,
    proposal_probabilities: NDArray[np.float64],
    seed: int,
) -> None:
    """Propose for each row another predecessor (`direction` 1) or successor (-1).

    The two sessions exchange their segments from that row up to a cut, which is no later than the next id in either.
    The same cut reverses the exchange, so only the probabilities of the two proposals enter the Hastings ratio.
    """
    start, end, edges = weights.start, weights.end, weights.edges
    n, max_log_lag = len(codes), np.log(len(codes) + 1)
    tails, heads = np.empty(8, np.int64), np.empty(8, np.int64)
    for row in rows:
        for _ in range(attempt_count):
            seed = seed * 6364136223846793005 + 1442695040888963407
            uniform = ((seed >> 34) & 0x3FFFFFFF) / 0x40000000
            uniform = (uniform - SINGLETON_PROPOSAL_FRACTION) / (1 - SINGLETON_PROPOSAL_FRACTION)
            lag = 0 if uniform < 0 else int(np.exp(uniform * max_log_lag))
            old, new, displaced = backward[row], NONE, NONE
            if lag:
                new = row - direction * lag
                if not 0 <= new < n or (forward[new] >= 0 and direction * (forward[new] - row) <= 0):
                    continue
                displaced = forward[new]
            elif old < 0:
                continue
            seed = seed * 6364136223846793005 + 1442695040888963407
            length = n if seed < 0 else 1 << ((seed >> 59) & 15)
            our_last, our_exit, their_last, their_exit = row, forward[row], NONE, displaced
            while our_exit >= 0 or their_exit >= 0:
                is_ours = their_exit < 0 or (our_exit >= 0 and direction * our_exit < direction * their_exit)
                nearest = our_exit if is_ours else their_exit
                if known[nearest] >= 0 or direction * (nearest - row) >= length:
                    break
                if is_ours:
                    our_last, our_exit = nearest, forward[nearest]
                else:
                    their_last, their_exit = nearest, forward[nearest]
            if old < 0 and (our_exit >= 0 or their_last >= 0):
                continue  # No proposal reverses it.

            # The links that the exchange makes are in the first half, and those that it breaks in the second.
            tails[0], heads[0], tails[1], heads[1] = new, row, our_last, their_exit
            tails[4], heads[4], tails[5], heads[5] = old, row, our_last, our_exit
            if their_last >= 0:
                tails[2], heads[2], tails[3], heads[3] = old, displaced, their_last, our_exit
                tails[6], heads[6], tails[7], heads[7] = new, displaced, their_last, their_exit
            else:
                tails[2], heads[2], tails[3], heads[3] = old, our_exit, NONE, NONE
                tails[6], heads[6], tails[7], heads[7] = new, their_exit, NONE, NONE
            ratio = proposal_probabilities[abs(row - old) if old >= 0 else 0] / proposal_probabilities[lag]
            for link in range(8):
                i, j = (tails[link], heads[link]) if direction > 0 else (heads[link], tails[link])
                if i < 0 or j < 0:
                    w = start[j] if j >= 0 else end[i] if i >= 0 else 1.0
                elif i < earliest[j]:
                    w = EXCLUDED_LINK_WEIGHT
                else:
                    distance, gap_bin, size = _compute_distance(timestamps, i, j), 0, len(edges) - 1
                    while size > 1:
                        gap_bin += (size >> 1) * (edges[gap_bin + (size >> 1)] <= distance)
                        size -= size >> 1
                    w = _compute_link_weight(weights, codes, i, j, gap_bin)
                ratio = ratio * w if link < 4 else ratio / w
            seed = seed * 6364136223846793005 + 1442695040888963407
            if ((seed >> 34) & 0x3FFFFFFF) < ratio * 0x40000000:
                for link in range(4):
                    if tails[link] >= 0:
                        forward[tails[link]] = heads[link]
                    if heads[link] >= 0:
                        backward[heads[link]] = tails[link]
