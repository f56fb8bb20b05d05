"""Model selection on a growing sample: order or times, and several sources, one process or noise."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import log
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from unbraid._scan import Scan
from unbraid._stats.marginal_likelihood import compute_cross_symbol_gain
from unbraid.mixtures import Outcome
from unbraid.mixtures.disjoint import (
    CONFIG,
    MIN_LOG_BAYES_FACTOR,
    RARE_COUNT,
    Mask,
    Partition,
    relabel_partition,
    split_into_singletons,
)
from unbraid.mixtures.disjoint.dependence import (
    find_dependencies,
    find_one_way_triggers,
    merge_by_order,
    merge_by_times,
)
from unbraid.mixtures.disjoint.order_score import HigherOrderScorer, OrderScorer, SparseScorer
from unbraid.mixtures.disjoint.sample import Sample, draw_sample
from unbraid.mixtures.disjoint.search import run_local_search, search_by_order, search_from_starts, search_wide_sample
from unbraid.mixtures.disjoint.time_score import TimeScorer, are_times_informative

if TYPE_CHECKING:
    from unbraid.mixtures.disjoint.messages import MessageFeatures

_MIN_UNEXPLAINED_FRACTION = 0.3
"""A gain is real if the null model for duplicates, bursts and drift leaves this fraction of it unexplained."""

_MAX_TRIGGER_MOVES = 4


@dataclass(frozen=True)
class SearchOptions:
    markov: bool
    """Whether the switch may have memory."""
    max_order: int = 1

    def create_scorer(self, sample: Sample, *, timed: bool = False) -> OrderScorer | HigherOrderScorer | TimeScorer:
        if timed:
            return TimeScorer(sample)
        if self.max_order > 1:
            return HigherOrderScorer(sample, self.max_order, markov=self.markov)
        return OrderScorer(sample, markov=self.markov)


@dataclass(frozen=True)
class LocalOptimum:
    """The best partition that the search found for a sample."""

    sample: Sample
    scorer: OrderScorer | HigherOrderScorer | TimeScorer
    partition: Partition

    @property
    def timed(self) -> bool:
        return isinstance(self.scorer, TimeScorer)

    @cached_property
    def dependence_gains(self) -> NDArray[np.float64]:
        return self.scorer.compute_gains(self.partition)

    @property
    def is_dependent(self) -> Mask:
        """Whether each symbol is in a source with significant memory."""
        return (self.dependence_gains > MIN_LOG_BAYES_FACTOR)[self.partition]

    @cached_property
    def gain_over_one_process(self) -> float:
        """By order, one process is either a plain chain or the switch over these groups without their memory."""
        gain = self.scorer.score(self.partition) - self.scorer.score(np.zeros_like(self.partition))
        return gain if self.timed else min(gain, float(self.dependence_gains.sum()))

    @property
    def bits_saved(self) -> float:
        return self.gain_over_one_process / self.sample.event_count / log(2)

    def translate_to(self, sample: Sample) -> Partition:
        return sample.translate_partition(self.partition, self.sample)


@dataclass(frozen=True)
class PartitionResult:
    """The reported groups of a sample's symbols."""

    outcome: Outcome
    sample: Sample
    groups: Partition
    confidence: NDArray[np.float64]
    bits_saved: float = 0.0
    used_times: bool = False
    used_wording: bool = False
    unmerged: Partition | None = None
    """The optimum of the chain score, if it beats one process."""

    @property
    def chain_partition(self) -> Partition:
        return self.groups if self.unmerged is None else self.unmerged

    def extend_to(self, sample: Sample) -> PartitionResult:
        """Add the other symbols of `sample`, as singletons unless there is one process."""
        is_known = np.isin(sample.alphabet, self.sample.alphabet)
        groups, confidence = sample.translate_partition(self.groups, self.sample), np.full(sample.symbol_count, 0.5)
        confidence[is_known] = self.confidence
        unmerged = None if self.unmerged is None else sample.translate_partition(self.unmerged, self.sample)
        groups *= self.outcome != "one process"
        return replace(self, sample=sample, groups=groups, confidence=confidence, unmerged=unmerged)


def partition_stream(
    stream: Scan,
    frequency: NDArray[np.int64],
    rng: np.random.Generator,
    options: SearchOptions,
    features: MessageFeatures | None = None,
) -> PartitionResult:
    """Group the symbols of `stream` by the chain score and, given the `features` of a raw log, by their text too."""
    symbol_count = int(np.count_nonzero(frequency > RARE_COUNT))
    size, final_size = (max(floor, each * symbol_count) for floor, each in (CONFIG.initial_sample, CONFIG.final_sample))
    sample, hints = draw_sample(stream, frequency, size), []
    if symbol_count >= CONFIG.wide_symbol_count:
        result = _partition_wide(draw_sample(stream, frequency, min(final_size, CONFIG.max_sample)), rng, options)
        cost = sample.event_count * symbol_count if symbol_count <= CONFIG.max_dense_symbols else np.inf
        has_more_terms = cost <= CONFIG.max_time_cost and (options.max_order > 1 or are_times_informative(sample))
        if cost > CONFIG.max_exact_cost and not has_more_terms:
            return _add_text_evidence(result, features, rng)
        hints = [(result.chain_partition, result.sample)]
    optimum = search_sample(sample, hints, rng, options)
    while sample.event_count < frequency.sum() and size < final_size and not (features and optimum.timed):
        size *= CONFIG.sample_growth
        if optimum.timed and size * symbol_count > CONFIG.max_time_cost:
            break
        sample = draw_sample(stream, frequency, size)
        optimum, has_converged = _extend_search(optimum, sample, hints, rng, options)
        if has_converged:
            break
    if features and optimum.timed and _has_structure(optimum):
        partition, bits = optimum.translate_to(sample), optimum.bits_saved
        result = PartitionResult("sources", sample, partition, np.ones(len(partition)), bits, True, unmerged=partition)
    elif sample.symbol_count > CONFIG.max_dense_symbols:
        result = select_model(optimum, optimum.sample, rng, options).extend_to(sample)
    else:
        result = _search_without_duplicates(select_model(optimum, sample, rng, options), rng, options)
    return _add_text_evidence(result, features, rng)


def _search_without_duplicates(
    result: PartitionResult, rng: np.random.Generator, options: SearchOptions
) -> PartitionResult:
    """If every symbol repeats far more often than by chance, which hides sources, search again without the repeats."""
    sample = result.sample
    is_repeat = np.diff(sample.events, prepend=-1) == 0
    excess = np.bincount(sample.events, is_repeat) / sample.frequency - sample.frequency / sample.event_count
    min_excess = excess[sample.frequency >= np.median(sample.frequency)].min()
    if result.outcome == "noise" or min_excess < CONFIG.min_duplicate_excess:
        return result
    collapsed = sample.select_events(~is_repeat)
    retried = select_model(search_sample(collapsed, [], rng, options), collapsed, rng, options)
    return replace(retried, sample=sample) if retried.outcome == "sources" else result


def _extend_search(
    optimum: LocalOptimum,
    sample: Sample,
    hints: Sequence[tuple[Partition, Sample]],
    rng: np.random.Generator,
    options: SearchOptions,
) -> tuple[LocalOptimum, bool]:
    """Continue from `optimum` on a larger `sample`. Also return whether the partition has converged."""
    common = sample.select_symbols(sample.is_frequent)
    scorer, previous = options.create_scorer(common, timed=optimum.timed), optimum.translate_to(common)
    optimum = LocalOptimum(common, scorer, run_local_search(scorer, previous, rng))
    # One source, or a source without memory, may only mean that the sample is still too small.
    sizes, moved_fraction = np.bincount(optimum.partition), _compute_moved_fraction(previous, optimum)
    is_clear = len(sizes) > 1 and bool((optimum.dependence_gains[sizes > 1] > 0).all())
    if not is_clear or moved_fraction > CONFIG.restart_fraction:
        return search_sample(sample, [(optimum.partition, optimum.sample), *hints], rng, options), False
    return optimum, moved_fraction < CONFIG.converged_fraction


def _partition_wide(sample: Sample, rng: np.random.Generator, options: SearchOptions) -> PartitionResult:
    common = sample.select_symbols(sample.is_frequent)
    partition, confidence = search_wide_sample(common, rng, markov=options.markov)
    if sample.symbol_count <= CONFIG.max_dense_symbols:
        head = sample.truncate(CONFIG.wide_events_per_symbol * sample.symbol_count)
        common, options = head.select_symbols(sample.is_frequent), replace(options, max_order=1)
        return select_model(LocalOptimum(common, options.create_scorer(common), partition), head, rng, options)
    scorer, sizes = SparseScorer(common, markov=options.markov), np.bincount(partition)
    gains, gain = scorer.compute_gains(partition), scorer.score(partition) - scorer.score(partition * 0)
    # The search chose each group among very many, so its gain must exceed the cost of naming its symbols, unless the
    # switch pays for that.
    naming_costs = (sizes - 1) * np.log(len(partition) / sizes)
    if scorer.compute_switch_gain(partition) >= naming_costs.sum():
        naming_costs *= 0
    is_dependent = gains > MIN_LOG_BAYES_FACTOR + naming_costs / 2
    largest = np.argsort(-gains * is_dependent)[: min(np.count_nonzero(is_dependent), 8)]
    if not any(_is_significant(common, partition == group, gains[group], allow_bursts=True) for group in largest):
        return PartitionResult("noise", sample, np.arange(sample.symbol_count), np.full(sample.symbol_count, 0.5))
    groups = merge_by_order(common, split_into_singletons(partition, is_dependent[partition]))
    result = PartitionResult("one process", common, groups, confidence)
    if groups.any():
        confidence, bits_saved = np.where(is_dependent[partition], confidence, 0.5), gain / common.event_count / log(2)
        result = PartitionResult("sources", common, groups, confidence, bits_saved, unmerged=partition)
    return result.extend_to(sample)


def _add_text_evidence(
    result: PartitionResult, features: MessageFeatures | None, rng: np.random.Generator
) -> PartitionResult:
    """Add the evidence of the text, unless there are no informative times and each group has the size of a program."""
    sample, is_frequent = result.sample, result.sample.is_frequent
    is_small = np.bincount(result.groups, is_frequent).max() <= CONFIG.max_chain_templates
    if features is None or result.outcome == "noise" or (is_small and not are_times_informative(sample)):
        return result
    from unbraid.mixtures.disjoint.messages import group_messages

    groups, confidence = group_messages(sample, result.chain_partition, features, rng)
    confidence = np.minimum(confidence, np.where(is_frequent, 1.0, 0.5))
    if np.count_nonzero(np.bincount(groups, is_frequent)) < 2:
        return PartitionResult("one process", sample, groups * 0, confidence)
    return replace(result, outcome="sources", groups=groups, confidence=confidence, used_wording=True)


def search_sample(
    sample: Sample, hints: Sequence[tuple[Partition, Sample]], rng: np.random.Generator, options: SearchOptions
) -> LocalOptimum:
    """Return the best partition of the frequent symbols by order alone, or with times if that scores better."""
    common = sample.select_symbols(sample.is_frequent)
    if common.symbol_count < 2:
        sample = sample.select_symbols(np.arange(sample.symbol_count) < CONFIG.max_dense_symbols)
        return LocalOptimum(sample, options.create_scorer(sample), np.zeros(sample.symbol_count, np.int64))
    starts = [common.translate_partition(*hint) for hint in hints]
    order_scorer = OrderScorer(common, markov=options.markov)
    optimum = LocalOptimum(common, order_scorer, search_by_order(order_scorer, starts, rng))
    if common.cost <= CONFIG.max_time_cost and are_times_informative(common):
        time_scorer, starts = TimeScorer(common), [np.arange(common.symbol_count), optimum.partition]
        timed = LocalOptimum(common, time_scorer, search_from_starts(time_scorer, starts, rng))
        # As one process, both models give the data the same probability.
        if timed.gain_over_one_process > max(optimum.gain_over_one_process, 0) + CONFIG.time_margin:
            return timed
    return _search_higher_orders(optimum, rng, options) if options.max_order > 1 else optimum


def select_model(
    optimum: LocalOptimum, sample: Sample, rng: np.random.Generator, options: SearchOptions
) -> PartitionResult:
    """Assign the rare symbols of `sample`, merge dependent groups, and dissolve groups without memory."""
    has_sources = optimum.gain_over_one_process > MIN_LOG_BAYES_FACTOR and _has_structure(optimum)
    unmerged = optimum.translate_to(sample) if has_sources else None
    if has_sources:
        bits_saved, optimum = optimum.bits_saved, _move_triggered_symbols(optimum)
        complete = _assign_rare_symbols(optimum, sample, rng, options)
        merged = (merge_by_times if optimum.timed else merge_by_order)(sample, complete.partition)
        is_dependent = complete.is_dependent
        is_dependent[sample.is_frequent] |= optimum.is_dependent
        is_dependent |= np.bincount(merged)[merged] > np.bincount(complete.partition)[complete.partition]
        is_dependent = (np.bincount(merged, is_dependent) > 0)[merged]
        groups = split_into_singletons(merged, is_dependent)
        if is_dependent.any() and not _is_one_process(complete, groups, is_dependent):
            confidence = _compute_confidence(complete, np.where(is_dependent, merged, -1))
            return PartitionResult("sources", sample, groups, confidence, bits_saved, optimum.timed, unmerged=unmerged)
    single = LocalOptimum(sample, options.create_scorer(sample), np.zeros(sample.symbol_count, np.int64))
    if single.dependence_gains[0] > MIN_LOG_BAYES_FACTOR and (has_sources or _has_structure(single)):
        confidence = _compute_confidence(single, single.partition)
        return PartitionResult("one process", sample, single.partition, confidence, unmerged=unmerged)
    confidence = _compute_confidence(single, single.partition - 1)
    # A gain that the null model explains is no evidence against any symbol being on its own.
    confidence[single.is_dependent] = 0.5
    return PartitionResult("noise", sample, np.arange(sample.symbol_count), confidence)


def _is_significant(sample: Sample, is_member: Mask, gain: float, *, allow_bursts: bool) -> bool:
    """Whether the symbols in the mask `is_member` owe their `gain` to more than duplicates, bursts and drift."""
    codes = np.where(sample.codes == sample.symbol_count, -1, sample.codes)
    mask, threshold = np.append(is_member, False)[codes], _MIN_UNEXPLAINED_FRACTION * gain
    if compute_cross_symbol_gain(codes, mask) > min(MIN_LOG_BAYES_FACTOR, threshold):
        return True
    threshold = max(2 * MIN_LOG_BAYES_FACTOR, threshold)
    return not allow_bursts and compute_cross_symbol_gain(codes, mask, allow_bursts=False) > threshold


def _has_structure(optimum: LocalOptimum) -> bool:
    """Whether any group, the whole sample or the lag between two symbols rejects the null model."""
    sample, partition, gains = optimum.sample, optimum.partition, optimum.dependence_gains
    scorer = optimum.scorer
    is_bursty = isinstance(scorer, TimeScorer) or scorer.compute_switch_gain(partition) > MIN_LOG_BAYES_FACTOR
    first_order = SparseScorer(sample, markov=False)
    if isinstance(scorer, HigherOrderScorer) and gains.sum() > 2 * first_order.compute_gains(partition).sum():
        return True  # The null model is of order 1, and so is all that it can explain.
    groups = [group for group in np.argsort(-gains) if gains[group] > MIN_LOG_BAYES_FACTOR]
    return (
        any(_is_significant(sample, partition == group, gains[group], allow_bursts=is_bursty) for group in groups)
        or _is_significant(sample, partition >= 0, np.inf, allow_bursts=True)
        or (optimum.timed and bool(find_dependencies(sample, np.arange(sample.symbol_count))))
    )


def _compute_moved_fraction(previous: Partition, optimum: LocalOptimum) -> float:
    """Return the fraction of events outside the largest part of their old group, or of their new one."""
    overlap = np.zeros((previous.max() + 1, optimum.partition.max() + 1))
    np.add.at(overlap, (previous, optimum.partition), optimum.sample.frequency)
    return float(1 - min(overlap.max(axis=0).sum(), overlap.max(axis=1).sum()) / overlap.sum())


def _search_higher_orders(optimum: LocalOptimum, rng: np.random.Generator, options: SearchOptions) -> LocalOptimum:
    """Continue from the sources of order 1, with the memoryless symbols as singletons and in random groups."""
    size, scorer = optimum.sample.symbol_count, options.create_scorer(optimum.sample)
    is_dependent = optimum.is_dependent
    can_restart = size <= CONFIG.max_restart_symbols
    regroupings = [
        rng.integers(2 + start % 2, size=size) for start in range(CONFIG.higher_order_restarts * can_restart)
    ]
    starts = [optimum.partition]
    starts += [np.where(is_dependent, optimum.partition, size + labels) for labels in [np.arange(size), *regroupings]]
    starts = [*map(relabel_partition, starts), *[np.arange(size)] * can_restart]
    return LocalOptimum(optimum.sample, scorer, search_from_starts(scorer, starts, rng))


def _move_triggered_symbols(optimum: LocalOptimum) -> LocalOptimum:
    """Return the first symbol of a triggered workflow to it, if the trigger explains what its present source gains.

    The score with times has no term for a trigger, so it puts that symbol in the source that it closely follows.
    """
    if not optimum.timed:
        return optimum
    partition, symbols = optimum.partition, np.arange(len(optimum.partition))
    odds = np.zeros((len(symbols), partition.max() + 1))
    optimum.scorer.move_blocks(partition, symbols, symbols, odds)
    current_odds = odds[symbols, partition]
    odds[symbols, partition] = 0
    for symbol in np.argsort(-odds.max(axis=1))[:_MAX_TRIGGER_MOVES]:
        source, target = partition[symbol], odds[symbol].argmax()
        if odds[symbol, target] > CONFIG.time_margin:
            moved = np.where(symbols == symbol, target, partition)
            gain = find_one_way_triggers(optimum.sample, moved).get((source, target), 0.0)
            # The trigger test counts only the lower half of the lags.
            partition = moved if 2 * gain > current_odds[symbol] - odds[symbol, target] else partition
    return replace(optimum, partition=relabel_partition(partition))


def _is_one_process(optimum: LocalOptimum, groups: Partition, is_dependent: Mask) -> bool:
    """Whether only rare symbols lie outside one group, or the switch alone explains the order of most events."""
    frequency = optimum.sample.frequency
    if np.count_nonzero(np.bincount(groups, frequency * (frequency > RARE_COUNT))) < 2:
        return True
    if isinstance(optimum.scorer, TimeScorer) or frequency[is_dependent].sum() >= frequency.sum() / 2:
        return False
    return bool(optimum.scorer.compute_switch_gain(optimum.partition) > optimum.dependence_gains.sum())


def _assign_rare_symbols(
    optimum: LocalOptimum, sample: Sample, rng: np.random.Generator, options: SearchOptions
) -> LocalOptimum:
    if optimum.sample.symbol_count == sample.symbol_count:
        return optimum
    scorer, partition = options.create_scorer(sample, timed=optimum.timed), optimum.translate_to(sample)
    symbols, rare = np.arange(sample.symbol_count), np.flatnonzero(~sample.is_frequent)
    for _ in range(2):
        partition, _ = scorer.move_blocks(partition, symbols, rng.permutation(rare))
    return LocalOptimum(sample, scorer, partition)


def _compute_confidence(optimum: LocalOptimum, reported: NDArray[np.int64]) -> NDArray[np.float64]:
    """Return the posterior of each symbol's `reported` source, or of none where that is -1, given all other symbols."""
    partition = optimum.partition
    symbols, group_count = np.arange(len(partition)), int(partition.max()) + 1
    odds = np.full((len(symbols), group_count + 1), -np.inf)
    odds[:, -1] = 0.0
    optimum.scorer.move_blocks(partition, symbols, symbols, odds)
    reported_group = np.full(group_count + 1, -1)
    reported_group[partition] = reported
    is_reported = reported_group == reported[:, None]
    is_reported[:, -1] |= np.bincount(partition)[partition] == 1  # It was a singleton before it was merged.
    weights = np.exp(odds - odds.max(axis=1, keepdims=True))
    posterior = (weights * is_reported).sum(axis=1) / weights.sum(axis=1)
    return np.asarray(np.minimum(posterior, np.where(optimum.sample.is_frequent, 1.0, 0.5)))
