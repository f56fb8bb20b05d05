"""Session boundaries that the likelihood cannot find.

If sessions seldom overlap, an end followed by a start is as good a transition as any other, and the likelihood chains
the sessions together. The priors here are that few symbols start or end sessions, that a session does not pass through
its own start again, and that steps with equal counts occur once in each session.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from unbraid._sessions.data import NONE, SessionData, find_first_rows, find_successors
from unbraid._sessions.link_model import PSEUDOCOUNT, TransitionCounts, TransitionProbabilities
from unbraid._sessions.scoring import LinkScorer, compute_batch_fractions


@dataclass(frozen=True)
class BoundaryConfig:
    sparsity_exponent: float = 0.5
    """The weight of a symbol's starts has this power of its score as a start symbol, and likewise for ends."""
    best_symbol_bonus: float = 0.25
    """In a steady log the starts, or ends, of the best symbol weigh this much more."""
    start_fractions: tuple[float, float] = 0.15, 0.8
    """A symbol that starts less often than the first is pushed towards never, and above the second towards always."""
    end_fractions: tuple[float, float] = 0.3, 0.6
    """Between these fractions of its events that end a session, a symbol comes to count as the end symbol."""
    idle_quantile: float = 0.97
    """A gap above this quantile is idle time, which lies between sessions."""
    min_lift: float = 0.3
    """A symbol may be next to a boundary if it is next to idle time this often, relative to its frequency."""
    min_restart_fraction: float = 0.7
    """Of the successors of a further end symbol, this fraction must be symbols that start sessions."""
    min_removed_repeats: float = 0.5
    """Each cut must remove this many repeated symbols from the sessions."""
    min_session_length: float = 2.0
    """The mean length after cutting. A loop on one symbol is not a sequence of sessions."""
    max_p_value: float = 0.01
    """Two symbols are balanced if independent counts would stay as close with at most this probability."""
    min_balanced_count: int = 20
    max_candidate_count: int = 48
    max_copies: int = 5
    """Runs whose lengths have a larger common factor are batches of a fixed size."""
    min_run_count: int = 30
    min_divisible_fraction: float = 0.85
    """Of the runs of a symbol that is logged in copies. Other events interrupt the rest."""
    copy_confidence: float = 0.95
    uncertain_confidence: float = 0.75
    """Of the links of a cycle that may be cut at the wrong step."""
    min_pause_ratio: float = 10.0
    max_period_variation: float = 0.1
    """A pause of this many times the gap between sessions may be their boundary, and is if it varies this little."""


CONFIG = BoundaryConfig()


def favor_one_start(
    scorer: LinkScorer, probabilities: TransitionProbabilities, counts: TransitionCounts, starts: NDArray[np.float64]
) -> TransitionProbabilities:
    """Apply the prior that sessions begin with one symbol, and may end anywhere. `starts` holds each row's belief."""
    (fractions, scores), steadiness = _score_start_symbols(scorer.data, counts, starts), 1 - scorer.burstiness
    # The prior is weak if even the best symbol mostly occurs within sessions, as a home page does.
    strength = max(scorer.burstiness, fractions[scores.argmax()] ** 2)
    start = probabilities.start * (scores / scores.max()) ** (CONFIG.sparsity_exponent * strength)
    start[scores.argmax()] *= 1 + CONFIG.best_symbol_bonus * steadiness
    return probabilities._replace(start=start)


def favor_one_end(
    scorer: LinkScorer, probabilities: TransitionProbabilities, counts: TransitionCounts, starts: NDArray[np.float64]
) -> TransitionProbabilities:
    """Apply the prior that sessions begin with a few symbols, which may recur, and mostly end with one."""
    (start, transition, end), (lower, upper) = probabilities, CONFIG.start_fractions
    fractions, scores = _score_start_symbols(scorer.data, counts, starts)
    end_fractions = (counts.ends + PSEUDOCOUNT) / (scorer.data.frequency + 1)
    start = start * np.minimum(fractions / min(lower, fractions[scores.argmax()]), 1) ** (CONFIG.sparsity_exponent / 2)
    transition = transition * (1 - np.outer(end, np.interp(fractions, (upper, 1), (0, 1))))
    best = (end_fractions * counts.ends).argmax()
    transition[best] *= 1 - end[best] * fractions
    strength = np.interp(end_fractions[best], CONFIG.end_fractions, (0, 1))
    end = end * np.minimum(end_fractions / min(0.5, end_fractions[best]), 1) ** (CONFIG.sparsity_exponent * strength)
    end[best] *= 1 + CONFIG.best_symbol_bonus * strength
    return TransitionProbabilities(start, transition, end)


def _score_start_symbols(
    data: SessionData, counts: TransitionCounts, starts: NDArray[np.float64]
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return how often each symbol starts a session, and that weighted by its starts early on, where none resume."""
    fractions = (counts.starts + PSEUDOCOUNT) / (data.frequency + 1)
    return fractions, fractions * (np.bincount(data.codes, starts / (np.arange(len(data)) + 5), len(fractions)) + 1e-4)


class RestartRule(NamedTuple):
    """A transition from a symbol of `is_end` to a symbol of `is_start` is a boundary between sessions."""

    is_end: NDArray[np.bool_]
    is_start: NDArray[np.bool_]

    def cut_links(self, codes: NDArray[np.int32], predecessors: NDArray[np.int32]) -> NDArray[np.int32]:
        return np.where(self.is_end[codes[predecessors]] & self.is_start[codes], np.int32(NONE), predecessors)


def count_repeats(codes: NDArray[np.int32], predecessors: NDArray[np.int32]) -> int:
    """Count the events whose symbol occurs earlier in their session, other than directly before them."""
    is_run_start = (predecessors < 0) | (codes[predecessors] != codes)
    pairs = np.sort((find_first_rows(predecessors).astype(np.int64) << 32 | codes)[is_run_start])
    return int(np.count_nonzero(pairs[1:] == pairs[:-1]))


def find_restart_rule(
    codes: NDArray[np.int32],
    predecessors: NDArray[np.int32],
    gaps: NDArray[np.int64],
    may_cut: NDArray[np.bool_] | bool = True,
) -> RestartRule | None:
    """Find the transitions at which the sequences of `predecessors` begin again, or None if they do not.

    `gaps` holds the idle time before each event. The first and last events of the sequences, and those around the
    longest gaps, give the first end symbols. Any symbol that start symbols follow is a further one. An end symbol is
    kept if `may_cut` allows it and cutting after it removes repeats.
    """
    size, linked = int(codes.max()) + 1, np.flatnonzero(predecessors >= 0)
    repeat_count = count_repeats(codes, predecessors)
    if repeat_count < 2:
        return None
    frequency = np.maximum(np.bincount(codes, minlength=size), 1)
    sources, targets = codes[predecessors[linked]], codes[linked]
    may_cut = np.broadcast_to(may_cut, size)
    gaps = gaps[linked] * may_cut[sources]
    is_idle = gaps > np.quantile(gaps, CONFIG.idle_quantile)
    first_codes, last_codes = codes[predecessors < 0], codes[find_successors(predecessors) < 0]

    def pool_fractions(outermost: NDArray[np.int32], idle: NDArray[np.int32]) -> NDArray[np.float64]:
        """Average two distributions of symbols. The ends of the sequences break a tie."""
        counts = np.bincount(outermost, minlength=size) / (len(outermost) + 1)
        return np.asarray(0.6 * counts + 0.4 * np.bincount(idle, minlength=size) / (len(idle) + 1))

    start_fractions = pool_fractions(first_codes, targets[is_idle])
    end_fractions = pool_fractions(last_codes, sources[is_idle])
    may_start, may_end = (each > CONFIG.min_lift * frequency / len(codes) for each in (start_fractions, end_fractions))
    is_end, session_count, is_initial = np.zeros(size, bool), len(first_codes), start_fractions > frequency / len(codes)
    is_main_end = np.zeros(size, bool)
    for each in last_codes, sources[is_idle]:
        is_main_end[np.argmax((np.bincount(each, minlength=size) + 1) * may_cut)] = True
    for code in np.lexsort((-frequency, -end_fractions, ~is_main_end))[: CONFIG.max_candidate_count]:
        successors = targets[(sources == code) & (targets != code)]
        is_followed_by_start = len(successors) and is_initial[successors].mean() > CONFIG.min_restart_fraction
        if not may_cut[code] or not (
            is_main_end[code] or (is_followed_by_start and (may_end[code] or not is_initial[code]))
        ):
            continue
        is_end[code] = True
        cut = RestartRule(is_end, may_start | ~is_end).cut_links(codes, predecessors)
        new_repeat_count, new_session_count = count_repeats(codes, cut), int(np.count_nonzero(cut < 0))
        is_end[code] = (
            repeat_count - new_repeat_count > CONFIG.min_removed_repeats * (new_session_count - session_count)
            and len(codes) >= CONFIG.min_session_length * new_session_count
        )
        if is_end[code]:
            repeat_count, session_count = new_repeat_count, new_session_count
            is_initial |= np.bincount(codes[cut < 0], minlength=size) > CONFIG.min_lift * frequency
    is_start = (may_start | ~is_end) & (np.bincount(targets, is_end[sources], size) + start_fractions > 0)
    return RestartRule(is_end, is_start) if is_end.any() else None


def compute_renewal_fraction(codes: NDArray[np.int32], is_first: NDArray[np.bool_], is_cut: NDArray[np.bool_]) -> float:
    """Return the fraction of the first events whose symbol, where it occurs elsewhere, is commonly at a cut.

    It is near 1 if the cuts separate sessions like the original ones, and near 0 if they separate phases of a session.
    It applies to last events in the same way.
    """
    size = int(codes.max()) + 1
    cut_counts = np.bincount(codes[is_cut], minlength=size)
    is_renewal = cut_counts > 0.5 * np.bincount(codes[~is_first], minlength=size)
    return float(is_renewal[codes[is_first]].mean())


def cut_chained_sessions(data: SessionData, predecessors: NDArray[np.int32]) -> NDArray[np.int32] | None:
    """Cut the sessions of `predecessors` that are several sessions end to start. Returns None if there are none."""
    codes = data.codes
    rule = find_restart_rule(codes, predecessors, np.diff(data.timestamps, prepend=data.timestamps[0]))
    if rule is None:
        return None
    cut = rule.cut_links(codes, predecessors)
    first_rows = predecessors < 0, cut < 0
    last_rows = find_successors(predecessors) < 0, find_successors(cut) < 0
    renewals = (compute_renewal_fraction(codes, old, new & ~old) for old, new in (first_rows, last_rows))
    return cut if max(renewals) > 0.5 else None


def find_cycle_phase(data: SessionData, predecessors: NDArray[np.int32]) -> NDArray[np.int32] | None:
    """Return the likelier links if back-to-back sessions each hold a long pause, and otherwise None.

    Such a log is one cycle, and only its first event decided where sessions start. The pause may be a slow step of a
    busy worker. If it is regular, it is the idle time of a periodic job, and the sessions start after it.
    """
    previous_rows, is_start = np.arange(-1, len(data) - 1, dtype=np.int32), predecessors < 0
    gaps = np.diff(data.timestamps, prepend=data.timestamps[0])
    is_pause = data.codes == np.bincount(data.codes, gaps).argmax()
    is_sequential = np.mean(is_start | (predecessors == previous_rows)) > 0.9 and (data.earliest == 0).all()
    is_step = is_start[is_pause].mean() < 0.1 and abs(is_pause.sum() / is_start.sum() - 1) < 0.2
    lower, pause, upper = np.quantile(gaps[is_pause], [0.25, 0.5, 0.75])
    if not (is_sequential and is_step and pause > CONFIG.min_pause_ratio * np.median(gaps[is_start])):
        return None
    is_periodic = upper - lower < CONFIG.max_period_variation * pause
    return np.where(is_pause, np.int32(NONE), previous_rows) if is_periodic else predecessors


def rank_balanced_events(codes: NDArray[np.int32], start_code: int) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """Assign events to sessions first in, first out, for the steps that occur once in each session.

    A step is a symbol, or two alternative symbols, whose cumulative count stays close to that of `start_code`, or of
    another step. Returns the step and the session of each event, or NONE.
    """
    frequency = np.bincount(codes)
    common = np.argsort(-frequency, kind="stable")[: CONFIG.max_candidate_count].tolist()
    total, steps = frequency[start_code], np.full(len(frequency), NONE, np.int32)
    groups = [[code] for code in common] + [[a, b] for index, a in enumerate(common) for b in common[:index]]
    groups = [group for group in groups if abs(frequency[group].sum() - total) < 0.05 * total]
    start_rows, sessions = np.flatnonzero(codes == start_code), np.full(len(codes), NONE, np.int32)
    steps[start_code], sessions[start_rows] = 0, np.arange(total)
    step_rows = [start_rows]
    for reference in step_rows if total >= CONFIG.min_balanced_count else ():  # The list grows.
        for group in groups:
            if (steps[group] < 0).all() and _are_balanced(reference, rows := np.flatnonzero(np.isin(codes, group))):
                steps[group] = len(step_rows)
                step_rows.append(rows)
                # The log may begin in the middle of some sessions, and a few events may precede their start.
                ranks = np.arange(len(rows))
                ranks += min(int(np.quantile(np.searchsorted(start_rows, rows) - 1 - ranks, 0.03, method="lower")), 0)
                sessions[rows] = np.where(ranks < total, np.maximum(ranks, NONE), NONE)
    return steps[codes], sessions


def _are_balanced(first_rows: NDArray[np.intp], second_rows: NDArray[np.intp]) -> bool:
    """Test the difference of two cumulative counts against a random walk, which is unbounded on both sides."""
    walk = np.where(np.argsort(np.concatenate([first_rows, second_rows])) < len(first_rows), 1, -1).cumsum()
    depths = np.maximum([-walk.min(), walk.max()], 0) + 1
    # By the reflection principle, the probability of staying above -depth and ending no higher than the walk does.
    p_values = depths * (depths + walk[-1] * np.array([1, -1])) ** 2 / len(walk) ** 1.5
    return bool(p_values.min() < CONFIG.max_p_value or np.ptp(walk) < 0.4 * np.sqrt(len(walk)))


def compute_imbalance(steps: NDArray[np.int32], predecessors: NDArray[np.int32]) -> float:
    """Return the fraction of the events of `steps` whose session does not have each step exactly once."""
    sessions, step_count = find_first_rows(predecessors)[steps >= 0].astype(np.int64), int(steps.max()) + 1
    pairs, counts = np.unique(sessions * step_count + steps[steps >= 0], return_counts=True)
    return float(np.mean(np.bincount(pairs // step_count, counts == 1)[sessions] < step_count))


def find_copies(data: SessionData) -> NDArray[np.bool_]:
    """Return for each row whether it is a further copy of the previous row, such as the line of another replica.

    A run of one symbol is usually a batch, with one event for each of many sessions. If the lengths of the runs are
    nearly all multiples of three, it has three events for each.
    """
    changes = (np.diff(data.codes, prepend=NONE) != 0) | (np.diff(data.timestamps, prepend=0) != 0)
    firsts = np.flatnonzero(changes | (data.earliest == np.arange(len(data))))
    lengths, codes = np.diff(firsts, append=len(data)), data.codes[firsts]
    copy_counts = np.ones(len(firsts), np.intp)
    for code in np.flatnonzero(compute_batch_fractions(data) > 0.5):
        if len(runs := lengths[codes == code]) >= CONFIG.min_run_count:
            factor = max(k for k in range(1, 101) if np.mean(runs % k == 0) >= CONFIG.min_divisible_fraction)
            copy_counts[codes == code] = factor if factor <= CONFIG.max_copies else 1
    copy_counts[lengths % copy_counts != 0] = 1
    return np.asarray((np.arange(len(data)) - np.repeat(firsts, lengths)) % np.repeat(copy_counts, lengths) != 0)


def restore_copies(predecessors: NDArray[np.int32], is_copy: NDArray[np.bool_]) -> NDArray[np.int32]:
    """Return the predecessors of all rows, from the `predecessors` of the rows that are not copies."""
    last_copies = np.flatnonzero(~np.append(is_copy[1:], False))
    restored = np.arange(-1, len(is_copy) - 1, dtype=np.int32)
    restored[~is_copy] = np.where(predecessors < 0, NONE, last_copies[predecessors])
    return restored
