"""Learn a process and its sessions together, by expectation-maximisation over links."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from unbraid._inference.em import EMConfig, run_em
from unbraid._progress import log_progress
from unbraid._sessions import boundaries
from unbraid._sessions.assignment import (
    calibrate_confidence,
    decode_links,
    discount_batches,
    get_link_probabilities,
    temper_probabilities,
)
from unbraid._sessions.boundaries import favor_one_end, favor_one_start
from unbraid._sessions.data import (
    NONE,
    SessionData,
    count_open_sessions,
    find_first_rows,
    find_predecessors,
    find_successors,
)
from unbraid._sessions.inference import CONFIDENCE_BUDGET, FINAL_BUDGET, LEARNING_BUDGET, infer_links, sample_swaps
from unbraid._sessions.link_model import (
    GapBins,
    Links,
    LinkWeights,
    Messages,
    TransitionCounts,
    TransitionProbabilities,
)
from unbraid._sessions.null_test import has_direction, has_ordered_column
from unbraid._sessions.scoring import EvidenceColumns, LinkScorer

type Prior = Callable[
    [LinkScorer, TransitionProbabilities, TransitionCounts, NDArray[np.float64]], TransitionProbabilities
]


@dataclass(frozen=True)
class SearchConfig:
    iteration_count: int = 24
    short_iteration_count: int = 16
    long_log_rows: int = 100_000
    """A longer log gets `short_iteration_count` iterations, and so does one with keys."""
    warmup_iteration_count: int = 4
    """The first iterations find the short links, without a prior on starts and ends."""
    initial_retention: float = 0.5
    min_context_retention: float = 0.8
    """A field that the user did not name is evidence only if it is about constant within a session."""
    max_trial_burstiness: float = 0.1
    trial_rows: int = 6000
    end_prior_penalty: float = 3.0
    """The likelihood is reliable only in a steady log. There both priors are tried on `trial_rows` rows, and
    `favor_one_end` must gain this many nats."""
    untimed_bias: float = 0.12
    """Without times, the Bethe likelihood of simulated logs is too low by about this much for each session."""
    untimed_momentum: float = 0.9
    """Without times EM converges slowly, so each iteration repeats this much of the previous change."""
    max_violation_fraction: float = 0.2
    """If more sessions than this contradict `starts` or `ends`, the process is learned again with them."""
    max_imbalance: float = 0.25
    """The fraction of sessions that may lack or repeat a step which the counts show to occur once in each."""
    max_chained_sessions: int = 3
    """Sessions can be chained end to start only if about this few are open at once."""
    min_unkeyed_count: int = 3
    min_background_fraction: float = 0.9
    neighborhood_rows: int = 100
    unlinked_confidence: float = 0.75
    """Of a row without a key that stands alone because nothing is known about it."""
    swap_iteration_count: int = 16
    samples_per_iteration: int = 6
    swaps_per_sample: int = 10
    """With known ids. The samples of the second half of the iterations are kept."""


CONFIG = SearchConfig()


class SearchResult(NamedTuple):
    predecessors: NDArray[np.int32]
    confidence: NDArray[np.float64]
    counts: TransitionCounts
    retention: NDArray[np.float64]

    @classmethod
    def from_links(
        cls,
        data: SessionData,
        predecessors: NDArray[np.int32],
        confidence: NDArray[np.float64],
        retention: NDArray[np.float64],
    ) -> SearchResult:
        counts = TransitionCounts.from_predecessors(data, GapBins.from_timestamps(data.timestamps), predecessors)
        return cls(predecessors, confidence, counts, retention)


class _State(NamedTuple):
    weights: LinkWeights
    messages: Messages
    retention: NDArray[np.float64]


def discover_sessions(data: SessionData, rng: np.random.Generator, *, test_columns: bool = True) -> SearchResult:
    """Run `learn_sessions`, unless nothing shows that `data` has sessions.

    If only the user's `starts` or `ends` say so, every confidence is 0.
    """
    if (data.known >= 0).any():
        return attach_unkeyed_rows(data, rng) if data.is_keyed else learn_sessions(data, rng)
    if has_direction(data.codes, data.timestamps):
        return _correct_cycle_phase(data, _learn_without_copies(data, rng))
    if test_columns and has_ordered_column(data) and (result := learn_sessions(data, rng)).retention.any():
        return result
    if not data.is_constrained:
        return create_singleton_sessions(data)
    return learn_sessions(data, rng)._replace(confidence=np.zeros(len(data)))


def create_singleton_sessions(data: SessionData) -> SearchResult:
    """Return the result for a log without sessions: each event stands alone, with a confidence of 0."""
    predecessors = np.full(len(data), NONE, np.int32)
    return SearchResult.from_links(data, predecessors, np.zeros(len(data)), np.zeros(len(data.values)))


def attach_unkeyed_rows(data: SessionData, rng: np.random.Generator) -> SearchResult:
    """Link the rows without a key, at a cost that grows with their number and not with the whole log.

    Rows of symbols that are too rare to learn, or that stand alone in the head of the log, are not linked.
    """
    is_unkeyed = data.known < 0
    if not is_unkeyed.any():
        return learn_sessions(data, rng)
    predecessors, confidence = data.known_predecessors.copy(), np.where(is_unkeyed, CONFIG.unlinked_confidence, 1.0)
    is_open = is_unkeyed & ((data.frequency[data.codes] >= CONFIG.min_unkeyed_count) | (is_unkeyed.mean() > 0.5))
    rows, retention = _select_neighborhood(data, is_open), np.zeros(len(data.values))
    if len(rows) > 2 * CONFIG.trial_rows:
        head = rows[: CONFIG.trial_rows]
        result, codes = learn_sessions(data.select_rows(head), rng), data.codes[head]
        is_alone = (result.predecessors < 0) & (find_successors(result.predecessors) < 0)
        alone_counts, totals = (np.bincount(codes, each & is_open[head], data.n_symbols) for each in (is_alone, True))
        alone_fractions = (alone_counts / (totals + 1))[data.codes]
        is_background = is_open & (alone_fractions > CONFIG.min_background_fraction)
        confidence[is_background] = alone_fractions[is_background]
        rows = _select_neighborhood(data, is_open & ~is_background)
    if len(rows):
        local, confidence[rows], _, retention = learn_sessions(data.select_rows(rows), rng)
        predecessors[rows] = np.where(local < 0, NONE, rows[local])
    # A symbol that is mostly outside the keyed sessions is within one only by chance.
    sessions = find_first_rows(predecessors).astype(np.int64)
    is_orphan = np.bincount(sessions, ~is_unkeyed)[sessions] == 0
    is_external = is_unkeyed & (2 * np.bincount(data.codes, is_orphan, data.n_symbols) > data.frequency)[data.codes]
    sessions[is_external & ~is_orphan] += len(data)
    orphans = np.flatnonzero(is_orphan | is_external)
    if len(orphans) and not has_direction(data.codes[orphans], data.timestamps[orphans]):
        sessions[orphans], confidence[orphans] = NONE, np.maximum(confidence[orphans], CONFIG.unlinked_confidence)
    linked, predecessors = predecessors, find_predecessors(sessions)
    confidence[linked != predecessors] = CONFIG.unlinked_confidence
    return SearchResult.from_links(data, predecessors, confidence, retention)


def _select_neighborhood(data: SessionData, is_open: NDArray[np.bool_]) -> NDArray[np.intp]:
    """Return the rows of `is_open`, and those of the keyed sessions that come near one."""
    radius = CONFIG.neighborhood_rows
    totals = np.pad(is_open, (radius + 1, radius)).cumsum()
    is_near = totals[2 * radius + 1 :] > totals[: len(data)]
    return np.flatnonzero(is_open | np.isin(data.known, data.known[is_near & (data.known >= 0)]))


def _correct_cycle_phase(data: SessionData, result: SearchResult) -> SearchResult:
    if data.is_constrained or (predecessors := boundaries.find_cycle_phase(data, result.predecessors)) is None:
        return result
    confidence = np.minimum(result.confidence, boundaries.CONFIG.uncertain_confidence)
    return SearchResult.from_links(data, predecessors, confidence, result.retention)


def _learn_without_copies(data: SessionData, rng: np.random.Generator) -> SearchResult:
    if not (is_copy := boundaries.find_copies(data)).any():
        return learn_sessions(data, rng)
    result = learn_sessions(data.select_rows(np.flatnonzero(~is_copy)), rng)
    predecessors = boundaries.restore_copies(result.predecessors, is_copy)
    confidence = np.full(len(data), boundaries.CONFIG.copy_confidence)
    confidence[~is_copy] = result.confidence
    return SearchResult.from_links(data, predecessors, confidence, result.retention)


def learn_sessions(
    data: SessionData, rng: np.random.Generator, fixed: TransitionProbabilities | None = None
) -> SearchResult:
    """Find the sessions and their process. With `fixed` probabilities, only the gaps are learned."""
    bins = GapBins.from_timestamps(data.timestamps)
    if (data.known >= 0).all():
        links = Links.from_samples(data.known_predecessors[None], data.timestamps, bins)
        retention = EvidenceColumns(data).estimate_retention(links, np.full(len(data.values), CONFIG.initial_retention))
        counts = TransitionCounts.from_links(data, bins, links)
        return SearchResult(data.known_predecessors, np.ones(len(data)), counts, retention)
    scorer, has_ids = LinkScorer(data, bins), (data.known >= 0).any()
    if data.context_count and len(data) > 2 * CONFIG.trial_rows:  # Each useless column costs a restart of EM.
        retention = _fit_weights(_create_trial_scorer(data), None, rng).retention
        scorer.evidence.is_informative[-data.context_count :] &= retention[-data.context_count :] > 0
    if fixed is not None or has_ids:
        # Keys mark the starts themselves, and lines without a key may be no part of any session.
        state = _fit_weights(scorer, None if data.is_keyed else favor_one_start, rng, fixed)
        return _decode_sessions(scorer, state, rng, refit=fixed is None)
    # `starts` and `ends` can mislead the first iterations, so they only correct a result that contradicts them.
    is_any, unconstrained = np.ones(data.n_symbols, bool), copy(scorer)
    unconstrained.data = replace(data, may_start=is_any, may_end=is_any)
    state, predecessors = _search_sessions(unconstrained, rng)
    counts = TransitionCounts.from_predecessors(data, bins, predecessors)
    if violation_count := counts.starts[~data.may_start].sum() + counts.ends[~data.may_end].sum():
        if violation_count > CONFIG.max_violation_fraction * counts.starts.sum():
            state, predecessors = _search_sessions(scorer, rng)
        else:
            # Belief propagation diverges if a truncated log cannot meet them, so only the matching is constrained.
            predecessors = _decode_state(data, state, rng)
        counts = TransitionCounts.from_predecessors(data, bins, predecessors)
    # The priors distort the probabilities, so the confidence comes from the plain counts of the result.
    state = _create_state(scorer, counts, state.retention, rng, state.messages)
    links = infer_links(data, state.weights, state.messages, CONFIDENCE_BUDGET, rng)
    confidence = calibrate_confidence(get_link_probabilities(links, predecessors), scorer, predecessors, counts)
    return SearchResult(predecessors, confidence, counts, state.retention)


def apply_process(
    data: SessionData, counts: TransitionCounts, retention: NDArray[np.float64], rng: np.random.Generator
) -> SearchResult:
    """Find the sessions of a known process, gaps included."""
    scorer = LinkScorer(data, counts.bins)
    weights = scorer.compute_weights(counts.estimate_probabilities(), counts, retention)
    state = _converge_messages(scorer, weights, retention, rng)
    return _decode_sessions(scorer, state, rng, refit=False)


def _decode_state(data: SessionData, state: _State, rng: np.random.Generator) -> NDArray[np.int32]:
    log_progress("linking the events")
    return decode_links(data, infer_links(data, state.weights, state.messages, FINAL_BUDGET, rng))


def _create_trial_scorer(data: SessionData) -> LinkScorer:
    head = data.select_rows(np.arange(CONFIG.trial_rows))
    return LinkScorer(head, GapBins.from_timestamps(head.timestamps))


def _fit_with_best_prior(scorer: LinkScorer, rng: np.random.Generator) -> _State:
    data = scorer.data
    if scorer.is_long_tailed:  # Such sessions start and end anywhere.
        return _fit_weights(scorer, None, rng)
    if scorer.burstiness > CONFIG.max_trial_burstiness or data.is_constrained:
        return _fit_weights(scorer, favor_one_start, rng)
    trial = _create_trial_scorer(data) if len(data) > 2 * CONFIG.trial_rows else scorer  # It costs a third fit.
    penalties: dict[Prior, float] = {favor_one_start: 0.0, favor_one_end: CONFIG.end_prior_penalty}
    states = {prior: _fit_weights(trial, prior, rng) for prior in penalties}
    best = max(states, key=lambda prior: _estimate_log_likelihood(trial, states[prior]) - penalties[prior])
    return states[best] if trial is scorer else _fit_weights(scorer, best, rng)


def _fit_weights(
    scorer: LinkScorer,
    prior: Prior | None,
    rng: np.random.Generator,
    fixed: TransitionProbabilities | None = None,
    is_used: NDArray[np.bool_] | None = None,
) -> _State:
    """Run EM with the evidence columns of `is_used`, and again without any that proves uninformative."""
    data, used = scorer.data, scorer.evidence.is_informative if is_used is None else is_used
    is_context = np.arange(len(used)) >= len(used) - data.context_count
    momentum = 0.0 if scorer.bins.timed else CONFIG.untimed_momentum * (1 - scorer.burstiness)
    history: list[TransitionProbabilities] = []
    is_short = data.is_keyed or len(data) >= CONFIG.long_log_rows
    config = EMConfig(max_iterations=CONFIG.short_iteration_count if is_short else CONFIG.iteration_count)

    def iterate(state: tuple[_State, bool], iteration: int) -> tuple[tuple[_State, bool], None]:
        log_progress(f"learning the process (round {iteration + 1} of {config.max_iterations})")
        (weights, messages, retention), is_warm = state[0], iteration >= CONFIG.warmup_iteration_count
        links = infer_links(data, weights, messages, LEARNING_BUDGET, rng)
        counts = TransitionCounts.from_links(data, scorer.bins, links)
        retention = scorer.evidence.estimate_retention(links, retention) * used
        is_weak = retention < CONFIG.min_context_retention
        retention[is_weak & is_context & is_warm] = 0
        if fixed is None:
            probabilities = scorer.estimate_probabilities(counts)
            if is_warm and prior is not None:
                history.append(prior(scorer, probabilities, counts, links.starts))
                del history[:-2]
                probabilities = _apply_momentum(history[0], history[-1], momentum)
            weights = scorer.compute_regularized_weights(probabilities, counts, retention)
        else:
            weights = scorer.compute_weights(fixed, counts, retention)
        return (_State(weights, messages, retention), is_warm and not retention[used].all()), None

    retention = np.where(used, CONFIG.initial_retention, 0.0)
    weights = scorer.create_initial_weights(fixed or scorer.create_initial_probabilities(), retention)
    initial = _State(weights, Messages.create_uniform(len(data)), retention), False
    state, has_useless_column = run_em(iterate, initial, config, should_abort=lambda each: each[1]).state
    return _fit_weights(scorer, prior, rng, fixed, state.retention > 0) if has_useless_column else state


def _apply_momentum(
    old: TransitionProbabilities, new: TransitionProbabilities, momentum: float
) -> TransitionProbabilities:
    if not momentum:
        return new
    return TransitionProbabilities(*(b * np.clip(b / a, 0.5, 2) ** momentum for a, b in zip(old, new, strict=True)))


def _estimate_log_likelihood(scorer: LinkScorer, state: _State) -> float:
    """Return the Bethe estimate in nats, up to a constant, after two iterations without a prior."""
    data, weights, rng = scorer.data, state.weights, np.random.default_rng(0)
    messages = Messages(state.messages.total.copy(), state.messages.argmax.copy(), state.messages.remainder.copy())
    for _ in range(2):
        links = infer_links(data, weights, messages, LEARNING_BUDGET, rng)
        counts = TransitionCounts.from_links(data, scorer.bins, links)
        weights = scorer.compute_weights(counts.estimate_probabilities(), counts, state.retention)
    links = infer_links(data, weights, messages, FINAL_BUDGET, rng)
    edge_term = -np.log1p(-np.minimum(links.probability.astype(float), 1 - 1e-7)).sum()
    arrivals = counts.starts.sum() * (1 if scorer.bins.timed else 1 - CONFIG.untimed_bias)
    return float(np.log(weights.start / links.starts * messages.total).sum() - edge_term - arrivals)


def _converge_messages(
    scorer: LinkScorer,
    weights: LinkWeights,
    retention: NDArray[np.float64],
    rng: np.random.Generator,
    messages: Messages | None = None,
) -> _State:
    """Run belief propagation with fixed `weights`. From the `messages` of similar weights, one iteration is enough."""
    iteration_count = 1 if messages else CONFIG.warmup_iteration_count
    messages = messages or Messages.create_uniform(len(scorer.data))
    for _ in range(iteration_count):
        infer_links(scorer.data, weights, messages, LEARNING_BUDGET, rng)
    return _State(weights, messages, retention)


def _create_state(
    scorer: LinkScorer,
    counts: TransitionCounts,
    retention: NDArray[np.float64],
    rng: np.random.Generator,
    messages: Messages | None = None,
) -> _State:
    weights = scorer.compute_regularized_weights(scorer.estimate_probabilities(counts), counts, retention)
    return _converge_messages(scorer, weights, retention, rng, messages)


def _search_sessions(scorer: LinkScorer, rng: np.random.Generator) -> tuple[_State, NDArray[np.int32]]:
    """Fit and decode. Relearn from better boundaries if the sessions contradict the counts of steps, or are chained."""
    data, state = scorer.data, _fit_with_best_prior(scorer, rng)
    predecessors = _decode_state(data, state, rng)

    def refit_links(
        target: LinkScorer, examples: SessionData, links: NDArray[np.int32]
    ) -> tuple[_State, NDArray[np.int32]]:
        counts = TransitionCounts.from_predecessors(examples, target.bins, links)
        new_state = _create_state(target, counts, state.retention, rng)
        return new_state, _decode_state(target.data, new_state, rng)

    def is_balanced(links: NDArray[np.int32]) -> bool:
        return boundaries.compute_imbalance(steps[: len(links)], links) <= CONFIG.max_imbalance

    start_code = int(np.bincount(data.codes[predecessors < 0]).argmax())
    steps, sessions = boundaries.rank_balanced_events(data.codes, start_code)
    if steps.max() > 0 and np.mean(steps >= 0) > 0.5 and not is_balanced(predecessors):
        rows = np.arange(len(data))[: 2 * CONFIG.trial_rows]
        examples = replace(data, known=sessions, is_keyed=True).select_rows(rows)
        links = learn_sessions(examples, rng).predecessors
        # A long log is relearned only if that works on its head.
        trials = [LinkScorer(data.select_rows(rows), scorer.bins)] if len(data) > 4 * len(rows) else []
        if all(is_balanced((result := refit_links(each, examples, links))[1]) for each in (*trials, scorer)):
            return result
    may_be_chained = scorer.bins.timed and np.median(count_open_sessions(predecessors)) <= CONFIG.max_chained_sessions
    if may_be_chained and (cut := boundaries.cut_chained_sessions(data, predecessors)) is not None:
        return refit_links(scorer, data, cut)
    return state, predecessors


def _decode_sessions(scorer: LinkScorer, state: _State, rng: np.random.Generator, *, refit: bool) -> SearchResult:
    """Decode the links of `state`. With known ids, sample sessions that agree with them, and `refit` the weights."""
    data, bins, weights = scorer.data, scorer.bins, state.weights
    log_progress("linking the events")
    links = infer_links(data, weights, state.messages, FINAL_BUDGET, rng)
    predecessors = decode_links(data, links)
    if (data.known >= 0).any():
        samples = []
        for iteration in range(CONFIG.swap_iteration_count):
            log_progress(f"linking the events without an id (round {iteration + 1} of {CONFIG.swap_iteration_count})")
            for _ in range(CONFIG.samples_per_iteration):
                sample_swaps(data, weights, predecessors, CONFIG.swaps_per_sample, rng)
                samples.append(predecessors.copy())
            if refit:
                links = Links.from_samples(np.array(samples[-CONFIG.samples_per_iteration :]), data.timestamps, bins)
                counts = TransitionCounts.from_links(data, bins, links)
                weights = scorer.compute_weights(counts.estimate_probabilities(), counts, state.retention)
        links = Links.from_samples(np.array(samples[len(samples) // 2 :]), data.timestamps, bins)
        predecessors = decode_links(data, links)
    probabilities = get_link_probabilities(links, predecessors)
    counts = TransitionCounts.from_predecessors(data, bins, predecessors)
    if data.is_keyed and refit:
        is_certain = (data.known >= 0) & (predecessors == data.known_predecessors) & (probabilities > 0.99)
        confidence = np.where(is_certain, 1.0, calibrate_confidence(probabilities, scorer, predecessors, counts))
    else:
        confidence = discount_batches(temper_probabilities(probabilities, scorer.burstiness), data, predecessors)
    return SearchResult(predecessors, confidence, counts, state.retention)
