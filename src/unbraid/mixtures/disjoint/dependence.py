"""Tests of dependence between groups of symbols: which trigger each other, and which are parts of one source.

A program with more state than a first-order chain scores best in parts. Parts that depend on each other both ways are
merged again. A workflow that another one merely triggers stays a source of its own.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from math import log

import numpy as np
from numpy.typing import NDArray

from unbraid._arrays import Float64Array, Int64Array
from unbraid._stats.marginal_likelihood import compute_conditional_log_bayes_factor
from unbraid.mixtures import Dependency
from unbraid.mixtures.disjoint import MIN_LOG_BAYES_FACTOR, Mask, Partition, merge_greedily
from unbraid.mixtures.disjoint.sample import Sample


@dataclass(frozen=True)
class DependenceConfig:
    max_groups: int = 24
    """Only this many of the largest groups are tested, and only those with `min_events`."""
    min_events: int = 10
    max_pair_events: int = 8_000
    coincidence_threshold: float = 3.0
    control_fraction: float = 0.1
    """A merge that shared load could explain needs this fraction of the events to stay outside it."""
    min_modulation_score: float = 4.0
    min_modulation_events: int = 50
    shift_count: int = 60
    max_channels: int = 48
    """Triggers are tested between this many of the most frequent symbols, and between whole sources."""
    min_trigger_count: int = 5


CONFIG = DependenceConfig()

_CLOSENESS_LEVELS = 4.0 ** -np.arange(1, 6)
_COUPLED_FRACTIONS = np.array([0.03, 0.1, 0.3, 0.9])
"""The alternatives to independence: such a fraction of handovers have at most such a fraction of the possible lag."""


def select_largest_groups(partition: Partition, frequency: Int64Array, min_events: int = 0) -> list[int]:
    counts = np.bincount(partition, frequency)
    largest = np.argsort(-counts, kind="stable")[: CONFIG.max_groups]
    return [int(group) for group in largest if counts[group] >= max(min_events, CONFIG.min_events)]


def merge_by_order(sample: Sample, partition: Partition) -> Partition:
    """Merge groups in which a symbol predicts which group writes next, as it does not under any switch.

    It does among independent programs that write in bursts, but then every group depends on every other. So such
    merges need a control: groups that stay independent. Otherwise, a symbol must predict the other group's symbol.
    """
    merged = _merge_dependent(sample, partition, _score_switch_prediction, MIN_LOG_BAYES_FACTOR)
    is_workflow = (np.bincount(partition) > 1) & (np.bincount(partition, sample.frequency) >= CONFIG.min_events)
    if _has_control(sample, merged) or np.count_nonzero(is_workflow) < 2:
        return merged
    return _merge_dependent(sample, partition, _score_symbol_prediction, MIN_LOG_BAYES_FACTOR)


def merge_by_times(sample: Sample, partition: Partition) -> Partition:
    """Merge groups whose events coincide, or whose state sets the other's rate, unless one only triggers the other."""
    one_way = find_one_way_triggers(sample, partition)
    cannot_link = [(int(np.argmax(partition == a)), int(np.argmax(partition == b))) for a, b in one_way]
    merged = _merge_dependent(sample, partition, _score_coincidences, CONFIG.coincidence_threshold, cannot_link)
    groups = select_largest_groups(merged, sample.frequency, CONFIG.min_modulation_events)
    if len(groups) < 3:
        return merged
    test = partial(_score_pair, sample, _score_modulation, cannot_link)
    modulated = merge_greedily(merged, groups, test, CONFIG.min_modulation_score)
    return modulated if _has_control(sample, modulated) else merged


def find_one_way_triggers(sample: Sample, partition: Partition) -> dict[tuple[int, int], float]:
    """Return the score of each pair of groups of several symbols in which only the first triggers the other."""
    sizes = np.bincount(partition)
    scores = {(each.source, each.target): each.score for each in find_dependencies(sample, partition)}
    return {
        (a, b): score
        for (a, b), score in scores.items()
        if scores.get((b, a), 0) < score / 4 and min(sizes[a], sizes[b]) > 1
    }


def compute_coincidence_rate(sample: Sample, a: Mask, b: Mask) -> float:
    """Return the evidence that the symbols in the masks `a` and `b` coincide, in nats for each handover."""
    indices, is_second = _select_pair_events(sample, a, b)
    return (_score_coincidences(sample, indices, is_second) - MIN_LOG_BAYES_FACTOR) / int(np.diff(is_second).sum())


def _has_control(sample: Sample, partition: Partition) -> bool:
    return bool(np.bincount(partition, sample.frequency).max() <= (1 - CONFIG.control_fraction) * sample.event_count)


type Pairs = Sequence[tuple[int, int]]
type PairTest = Callable[[Sample, Int64Array, Mask], float]
"""The evidence that two groups are dependent, from the indices of their events and the mask of the second group's."""


def _merge_dependent(
    sample: Sample, partition: Partition, test: PairTest, threshold: float, cannot_link: Pairs = ()
) -> Partition:
    groups = select_largest_groups(partition, sample.frequency)
    threshold *= 1 + log(max(len(groups), 1)) / (2 * CONFIG.coincidence_threshold)  # There are more pairs to test.
    return merge_greedily(partition, groups, partial(_score_pair, sample, test, cannot_link), threshold)


def _score_pair(sample: Sample, test: PairTest, cannot_link: Pairs, a: Mask, b: Mask) -> float:
    if any((a[one] and b[other]) or (a[other] and b[one]) for one, other in cannot_link):
        return -np.inf
    return test(sample, *_select_pair_events(sample, a, b))


def _select_pair_events(sample: Sample, a: Mask, b: Mask) -> tuple[Int64Array, Mask]:
    """Return the arguments of a `PairTest` for the symbols in the masks `a` and `b`, around their first handover."""
    indices = np.flatnonzero((a | b)[sample.events])
    is_second = b[sample.events[indices]]
    start = max(int((is_second != is_second[0]).argmax()) - CONFIG.max_pair_events // 2, 0)
    return indices[start : start + CONFIG.max_pair_events], is_second[start : start + CONFIG.max_pair_events]


def _score_switch_prediction(sample: Sample, indices: Int64Array, is_second: Mask) -> float:
    """How well a symbol predicts the next group, or the previous one, whichever is less."""
    codes, groups = sample.events[indices], is_second.astype(np.int64)
    forward = compute_conditional_log_bayes_factor(codes[:-1], groups[1:], groups[:-1])
    if forward <= MIN_LOG_BAYES_FACTOR:
        return forward
    return min(forward, compute_conditional_log_bayes_factor(codes[1:], groups[:-1], groups[1:]))


def _score_symbol_prediction(sample: Sample, indices: Int64Array, is_second: Mask) -> float:
    """How well, at a handover, one group's last symbol predicts the other's next, beyond that group's own last."""
    codes, last = sample.events[indices], np.flatnonzero(np.diff(is_second))
    return compute_conditional_log_bayes_factor(codes[last[1:]], codes[last[1:] + 1], codes[last[:-1]])


def _score_coincidences(sample: Sample, indices: Int64Array, is_second: Mask) -> float:
    """The log Bayes factor that the groups hand over to each other sooner than independent ones would.

    The lag of a handover is at most the gap that the first group then leaves, and the one that the second has just
    left. For independent groups it is uniform up to that bound, under any shared load. Handovers are pooled, and also
    classified by direction, by either symbol and by the pair.
    """
    assert sample.timestamps is not None
    codes, times = sample.events[indices].astype(np.int64), sample.timestamps[indices]
    tick = max(int(sample.ticks[codes[side]].min()) for side in (is_second, ~is_second))
    last = np.flatnonzero(np.diff(is_second))
    before, after = times[last], times[last + 1]
    following, preceding = np.append(after[1:], sample.timestamps[-1]), np.append(sample.timestamps[0], before[:-1])
    lags = after - before + tick
    closeness = lags / (np.minimum(following - before, after - preceding) + tick)
    level, levels = (closeness[:, None] <= _CLOSENESS_LEVELS).sum(axis=1), np.arange(len(_CLOSENESS_LEVELS) + 1)
    density = (levels[:, None] > levels[:-1]) / _CLOSENESS_LEVELS
    log_ratios = np.log1p((density[:, :, None] - 1) * _COUPLED_FRACTIONS).reshape(len(levels), -1)
    scores = []
    for key in (last * 0, is_second[last], codes[last], codes[last + 1], codes[last] << 32 | codes[last + 1]):
        classes, class_of = np.unique(key, return_inverse=True)
        counts = np.bincount(class_of * len(levels) + level, minlength=len(classes) * len(levels))
        fits = counts.reshape(len(classes), -1) @ log_ratios
        evidence = np.logaddexp.reduce(fits, axis=1) - log(fits.shape[1])
        for coupled in np.flatnonzero(evidence > 1):
            is_hit = (class_of == coupled) & (level > fits[coupled].argmax() // len(_COUPLED_FRACTIONS))
            evidence[coupled] *= not _is_periodic(before[is_hit], lags[is_hit])
        prior = min(2 / len(classes), 0.9)  # Two classes are expected to be coupled, if any is.
        scores.append(np.logaddexp(log(1 - prior), log(prior) + evidence).sum())
    return float(np.logaddexp.reduce(scores)) - log(len(scores))


def _score_modulation(sample: Sample, indices: Int64Array, is_second: Mask) -> float:
    """How well either group's last symbol predicts the other's rate, as a z-score among circular shifts in time."""
    assert sample.timestamps is not None
    codes, times = sample.events[indices], sample.timestamps[indices] - sample.timestamps[indices[0]]
    span, scores = times[-1] + 1, [0.0]
    shifts = np.append(0, np.random.default_rng(0).uniform(0.02, 0.98, CONFIG.shift_count) * span).astype(np.int64)
    for side in (is_second, ~is_second):
        states, state_of = np.unique(codes[side], return_inverse=True)
        state_times, other_times = times[side], times[~side][:: 1 + np.count_nonzero(~side) // 1_000]
        if len(states) < 2:
            continue
        durations = np.bincount(state_of, np.diff(state_times, append=state_times[0] + span))
        shifted = state_of[np.searchsorted(state_times, (other_times + shifts[:, None]) % span, "right") - 1]
        observed = np.array([np.bincount(row, minlength=len(states)) for row in shifted])
        distances = np.square(np.sqrt(observed) - np.sqrt(durations / span * len(other_times))).sum(axis=1)
        # The floor is the standard deviation under Poisson counts, and 1 for the long tail of few states.
        scores.append((distances[0] - distances[1:].mean()) / max(distances[1:].std(), np.sqrt(len(states) / 8), 1))
    return float(max(scores))


def _is_periodic(times: NDArray[np.number], lags: NDArray[np.number]) -> bool:
    """Whether coincidences recur at multiples of a period, as those of two independent timers do."""
    gaps = np.diff(times)
    gaps = np.sort(gaps[gaps > 0])
    if len(gaps) < 2:
        return False
    period = gaps[len(gaps) // 4]
    tolerance = np.clip(2 * np.sort(lags)[len(lags) // 2], 0.005 * period, 0.05 * period)
    return bool((np.abs(gaps - np.round(gaps / period) * period) <= tolerance).mean() > 0.6)


def find_dependencies(sample: Sample, partition: Partition) -> list[Dependency]:
    """Return the ordered pairs of groups in which one triggers the other, strongest first."""
    groups = select_largest_groups(partition, sample.frequency)
    if sample.timestamps is None or len(groups) < 2:
        return []
    # Spread the events over their clock tick, in their order, so that lags under independence are continuous.
    times, ticks = (sample.timestamps - sample.timestamps[0]).astype(np.float64), sample.ticks[sample.events]
    for tick in np.unique(ticks):
        has_tick = ticks == tick
        times[has_tick] = np.sort(times[has_tick] + np.random.default_rng(tick).random(has_tick.sum()) * tick)
    order = np.argsort(times, kind="stable")
    times, codes = times[order], sample.events[order]
    frequent = np.argsort(-sample.frequency * np.isin(partition, groups), kind="stable")[: CONFIG.max_channels]
    found: list[Dependency] = []
    for members in (list(frequent[:, None]), [np.flatnonzero(partition == group) for group in groups]):
        channel_of = np.full(sample.symbol_count, -1)
        for channel, symbols in enumerate(members):
            channel_of[symbols] = channel
        channels, sources = channel_of[codes], partition[[symbols[0] for symbols in members]]
        channel_ticks = np.array([sample.ticks[symbols].min() for symbols in members])
        found += _find_triggers(times[channels >= 0], channels[channels >= 0], sources, channel_ticks)
    return _select_strongest(found)


def _select_strongest(found: list[Dependency]) -> list[Dependency]:
    """Keep the strongest dependency of each ordered pair, strongest first."""
    strongest = {(each.source, each.target): each for each in sorted(found, key=lambda each: each.score)}
    return sorted(strongest.values(), key=lambda each: -each.score)


def select_direct_dependencies(sample: Sample, partition: Partition, found: list[Dependency]) -> list[Dependency]:
    """Drop responses, and dependencies whose two sources are both linked to a third with twice the score."""
    pairs = {(each.source, each.target) for each in found}
    found = [
        each
        for each in _select_strongest(found)
        if (each.target, each.source) not in pairs or not _is_response(sample, partition, each)
    ]
    scores = {frozenset((each.source, each.target)): each.score for each in reversed(found)}

    def is_indirect(each: Dependency, third: int) -> bool:
        return all(scores.get(frozenset((end, third)), 0) > 2 * each.score for end in (each.source, each.target))

    sources = {source for pair in scores for source in pair}
    return [each for each in found if not any(is_indirect(each, third) for third in sources)]


def _is_response(sample: Sample, partition: Partition, dependency: Dependency) -> bool:
    """Whether the target of `dependency`, and not its source, tends to write first after an idle period."""
    assert sample.timestamps is not None
    sources = partition[sample.events]
    indices = np.flatnonzero((sources == dependency.source) | (sources == dependency.target))
    gaps, is_target = np.diff(sample.timestamps[indices]), sources[indices[1:]] == dependency.target
    starts, fraction = is_target[gaps >= np.quantile(gaps, 0.95)], is_target.mean()
    return bool(starts.mean() - fraction > 3 * np.sqrt(fraction * (1 - fraction) / len(starts)))


def _find_triggers(
    times: Float64Array, channels: Int64Array, sources: Int64Array, ticks: Int64Array
) -> list[Dependency]:
    """Test each pair of channels of different `sources` for a range of lags with at least twice the expected count.

    Under independence, the lag from an event of one channel to the next event of the other is uniform up to the shorter
    of their two surrounding gaps. Only the lower half counts, since a trigger the other way fills the upper half.
    """
    count, order, previous = len(sources), np.argsort(channels.astype(np.int8), kind="stable"), np.full(len(times), -1)
    previous[order[1:]] = np.where(np.diff(channels[order]) == 0, order[:-1], -1)
    edges = np.append(0, ticks.min() * 2 ** (np.arange(2 * np.log2(times[-1] / ticks.min() + 2) + 2) / 2))
    low, high = np.triu_indices(len(edges), 1)
    low, high = (bound[(low == 0) | (high - low <= 4)] for bound in (low, high))
    penalty, found = log(len(low) * count**2), []

    def accumulate(targets: Int64Array, values: Float64Array, weights: Float64Array | None = None) -> Float64Array:
        cells = targets * (len(edges) + 1) + np.searchsorted(edges, values, "right")
        return np.bincount(cells, weights, count * (len(edges) + 1)).reshape(count, -1).cumsum(axis=1, dtype=np.float64)

    for channel in range(count):
        positions, rank = np.flatnonzero(channels == channel), np.cumsum(channels == channel) - 1
        is_first = (rank >= 0) & (rank < len(positions) - 1) & (previous >= 0) & (positions[rank] > previous)
        effects = np.flatnonzero(is_first & (sources != sources[channel])[channels])
        cause_times = times[positions[rank[effects]]]
        lags, cause_gaps = times[effects] - cause_times, times[positions[rank[effects] + 1]] - cause_times
        bounds = np.minimum(cause_gaps, times[effects] - times[previous[effects]]) / 2
        effects, lags, bounds = (values[lags < bounds] for values in (effects, lags, bounds))
        targets = channels[effects]
        below, bounded = accumulate(targets, lags), accumulate(targets, bounds)
        inverse = accumulate(targets, bounds, 1 / bounds)
        cumulative = bounded[:, :-1] + edges * (inverse[:, -1:] - inverse[:, :-1])
        observed, expected = below[:, high] - below[:, low], np.maximum(cumulative[:, high] - cumulative[:, low], 1e-9)
        is_resolved = edges[high] >= np.maximum(ticks, ticks[channel])[:, None]
        is_tested = (observed >= np.maximum(2 * expected, CONFIG.min_trigger_count)) & is_resolved
        hits, mean, trials = observed[is_tested], expected[is_tested], (bounded[:, -1:] - bounded[:, low])[is_tested]
        scores, misses = np.zeros(observed.shape), np.maximum(trials - hits, 1e-9)
        scores[is_tested] = hits * np.log(hits / mean) + misses * np.log(misses / (trials - mean)) - penalty
        for target in np.flatnonzero(scores.max(axis=1) > MIN_LOG_BAYES_FACTOR):
            best = scores[target].argmax()
            is_hit = (targets == target) & (lags >= edges[low[best]]) & (lags < edges[high[best]])
            if not _is_periodic(times[effects[is_hit]], lags[is_hit]):
                lag, score = float(np.median(lags[is_hit])) / 1e6, float(scores[target, best])
                pair = int(sources[channel]), int(sources[target])
                found.append(Dependency(source=pair[0], target=pair[1], lag_seconds=lag, score=score))
    return found
