"""`unmix`: fit interleaved sources that may share any of their symbols."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import cycle
from math import log
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from unbraid._arrays import Float64Array, Int64Array
from unbraid._chain import Chain
from unbraid._chain.validation import validate_prior
from unbraid._events import BREAK, Events, Symbol
from unbraid._events.alphabet import build_code_map, extend_alphabet, validate_alphabet_size
from unbraid._model import Option, Provenance
from unbraid._progress import log_progress
from unbraid._stats import END, START, NgramCounts
from unbraid._stats.marginal_likelihood import (
    compute_conditional_log_bayes_factor,
    compute_cross_symbol_gain,
    compute_log_bayes_factor,
)
from unbraid.errors import InputError, validate_choice, validate_integer
from unbraid.io import Data, as_events
from unbraid.mixtures import FitDiagnostics, Mixture, Outcome
from unbraid.mixtures.disjoint import MIN_LOG_BAYES_FACTOR
from unbraid.mixtures.disjoint.sample import draw_sample
from unbraid.mixtures.disjoint.search import map_seeded, partition_by_adjacency
from unbraid.mixtures.disjoint.selection import LocalOptimum, SearchOptions, search_sample
from unbraid.mixtures.overlapping import CONTINUES, RESUMES, Automaton, EncodedStream
from unbraid.mixtures.overlapping.em import (
    CONFIG,
    EMState,
    ModelStructure,
    get_batch_size,
    initialize_from_labels,
    initialize_identical,
    initialize_randomly,
    merge_sources,
    run_em_iteration,
    run_squarem,
    run_stepwise_em,
    run_trial_em,
    split_source,
)
from unbraid.mixtures.overlapping.sharing import add_shared_symbols, expand_alphabets, prune_alphabets

MAX_SOURCES = 20
"""The cost of an event is up to cubic in the number of sources."""

COUNT_DECIMALS = 2
"""Expected counts are rounded, so that transitions with a negligible count are not saved."""

MAX_SYMBOLS = 1_000
"""Each source has a dense transition table."""


def unmix(
    data: Data,
    *,
    chains: int | Literal["auto"] = 2,
    method: Literal["em", "moments"] = "em",
    identical: bool = False,
    fixed: Chain | Mixture | Iterable[Chain | Mixture] = (),
    switch: Literal["auto", "independent", "markov"] = "auto",
    seed: int = 0,
    prior: float | None = None,
) -> Mixture:
    """Separate the interleaved sources of one stream when they may write the same symbols.

    Parameters
    ----------
    data
        The events, a path, or anything else that `fit` accepts.
    chains
        The number of sources, `fixed` ones included, or `"auto"` to choose it.
    method
        `"em"`, or `"moments"` for the algorithm of Batu, Guha and Kannan.
    identical
        Whether all sources are copies of one chain.
    fixed
        Chains or mixtures to hold constant. They come first in the result.
    switch
        Whether the active source is `"independent"` of the previous one or `"markov"`; `"auto"` chooses.
    seed
        The seed of the random starts.
    prior
        The pseudocounts that smooth each row of the result. By default they are estimated.

    Returns
    -------
    Mixture
        Learned sources are sorted by weight. `finding.verdict` is `"sources"` only if they beat a single process.
    """
    fixed_chains = _validate_fixed(fixed)
    _validate_options(chains, method, identical, len(fixed_chains), switch, seed)
    validate_prior(prior)
    events = as_events(data, like=next((chain.reading for chain in fixed_chains if chain.reading), None))
    validate_alphabet_size(len(events.symbols), MAX_SYMBOLS, "unmix", "use split first and unmix one of its parts, or")
    if events.codes.max(initial=-1) < 0:
        raise InputError("there are no events to unmix; check that the event column is not empty")
    options: dict[str, Option] = {"chains": chains, "method": method, "identical": identical}
    options |= {"fixed": len(fixed_chains), "switch": switch, "seed": seed}
    if method == "moments":
        from unbraid.mixtures.published.moments import unmix_by_moments

        return unmix_by_moments(events, chains, identical, prior, options)

    fixed_symbols = dict.fromkeys(symbol for chain in fixed_chains for symbol in chain.symbols)
    symbols = extend_alphabet(list(fixed_symbols), events.symbols)
    stream = EncodedStream.from_codes(events.map_codes(symbols), events.offsets)
    is_present = np.bincount(stream.codes, minlength=len(symbols)) > 0
    uncovered = len(fixed_symbols) + np.flatnonzero(is_present[len(fixed_symbols) :])
    if chains == len(fixed_chains) and len(uncovered):
        raise InputError(
            f"no fixed chain writes {symbols[uncovered[0]]!r}, and chains={chains} leaves none to learn; "
            f"give chains={len(fixed_chains) + 1} or 'auto'"
        )
    automata = tuple(
        (Automaton.from_chain(chain), build_code_map(chain.symbols, symbols)[:-1].astype(np.int64))
        for chain in fixed_chains
    )
    membership = np.zeros((0, len(symbols)), np.bool_)
    structure = ModelStructure(membership, automata, switch == "markov", identical, events.n_sequences > 1)
    rng, switches = np.random.default_rng(seed), (False, True) if switch == "auto" else (switch == "markov",)
    groups = None if fixed_chains or identical or chains == 1 else _find_disjoint_groups(events, rng, any(switches))
    search_size = max(CONFIG.search_sample_size, CONFIG.search_sample_size_per_symbol * len(symbols))
    sample = stream.sample(CONFIG.screening_sample_size if identical and chains not in (1, 2) else search_size)
    search = SourceSearch(sample, structure, is_present, switches, groups, rng)
    state = search.search_best_count() if chains == "auto" else search.search_fixed_count(chains - len(fixed_chains))
    log_progress(f"refining {state.structure.source_count} sources")
    state = run_squarem(state, sample)
    verdict, bits = search.test_against_null(state)
    final_size = CONFIG.search_sample_size if state.structure.has_many_copies else CONFIG.final_sample_size
    if len(sample) < min(len(stream), final_size):
        state = run_squarem(state, stream.sample(final_size))
    if len(stream) > max(final_size, len(sample)):
        state = replace(run_squarem(state, stream, 1), converged=state.converged)
    finding = FitDiagnostics(
        verdict=verdict, n_events=len(stream), bits_saved=bits, converged=state.converged, steps=state.iteration_count
    )
    return _build_mixture(state, symbols, fixed_chains, finding, Provenance.from_events(events, options), prior)


def _validate_fixed(fixed: Any) -> list[Chain]:
    items = list(fixed) if isinstance(fixed, Iterable) and not isinstance(fixed, str) else [fixed]
    chains = [chain for item in items for chain in (item.sources if isinstance(item, Mixture) else [item])]
    if invalid := [type(chain).__name__ for chain in chains if not isinstance(chain, Chain)]:
        raise InputError(f"fixed must hold chains or mixtures, not a {invalid[0]}; make one with fit, or load one")
    return chains


def _validate_options(
    chains: object, method: str, identical: bool, fixed_count: int, switch: str, seed: object
) -> None:
    validate_choice("method", method, ("em", "moments"))
    validate_choice("switch", switch, ("auto", "independent", "markov"))
    validate_integer("seed", seed)
    if chains != "auto" and validate_integer("chains", chains, 1, MAX_SOURCES, otherwise="auto") < fixed_count:
        raise InputError(
            f"chains counts the {fixed_count} fixed ones too; give chains={fixed_count + 1} to learn one more"
        )
    if fixed_count and (identical or method == "moments"):
        raise InputError(f"fixed chains cannot be used with {'identical' if identical else 'the method moments'}")
    if method == "moments" and switch == "markov":
        raise InputError("the method moments assumes an independent switch; use the method em for a Markov switch")


def _find_disjoint_groups(events: Events, rng: np.random.Generator, markov: bool) -> Int64Array | None:
    """Return each symbol's group, largest first, or -1 if it is independent. None if there are under two groups.

    This omits the last stage of `split`, which would merge the groups because shared symbols make them dependent.
    """
    symbol_count = len(events.symbols)
    if symbol_count < CONFIG.min_disjoint_symbol_count:
        return None
    log_progress("searching for sources with symbols of their own")
    sample = draw_sample(events, events.frequency, max(CONFIG.screening_sample_size, 300 * symbol_count))
    optimum = search_sample(sample, [], rng, SearchOptions(markov))
    if markov and (optimum.dependence_gains > MIN_LOG_BAYES_FACTOR).sum() < 2:
        optimum = _partition_by_bursts(optimum)
    is_dependent = optimum.dependence_gains > MIN_LOG_BAYES_FACTOR
    if is_dependent.sum() < 2:
        return None
    sizes = np.bincount(optimum.partition, optimum.sample.frequency) * is_dependent
    ranks, groups = np.argsort(np.argsort(-sizes, kind="stable")), np.full(symbol_count, -1)
    groups[optimum.sample.alphabet] = np.where(is_dependent, ranks, -1)[optimum.partition]
    return groups


def _partition_by_bursts(optimum: LocalOptimum) -> LocalOptimum:
    """Group symbols by adjacency. Shared symbols interrupt bursts, which makes a single chain win the search."""

    def compute_burstiness(partition: Int64Array) -> float:
        groups = partition[optimum.sample.events]
        return float((groups[1:] == groups[:-1]).mean() - np.square(np.bincount(groups) / len(groups)).sum())

    best = max(partition_by_adjacency(optimum.sample), key=compute_burstiness, default=optimum.partition)
    return replace(optimum, partition=best) if compute_burstiness(best) > CONFIG.min_burstiness else optimum


def _build_mixture(
    state: EMState,
    symbols: Sequence[Symbol],
    fixed: Sequence[Chain],
    finding: FitDiagnostics,
    origin: Provenance,
    prior: float | None,
) -> Mixture:
    """Build the mixture of the `fixed` sources followed by the learned ones, largest first."""
    structure, source_count = state.structure, state.structure.source_count
    tables = structure.unpack_counts(structure.sum_identical_counts(state.counts))
    largest = np.argsort(-state.symbol_counts.sum(axis=1), kind="stable").tolist()
    convert_counts, sources = partial(_convert_counts, with_ends=structure.has_starts), list(fixed)
    for source in largest:
        counts = convert_counts(tables[source], [START] * structure.has_starts)
        names = [symbols[code] for code in structure.alphabets[source]]
        sources.append(Chain.from_ngram_counts(counts, names, prior=prior, origin=origin))
    order = [*range(len(fixed)), *(len(fixed) + source for source in largest)]
    counts = convert_counts(state.switch_counts[[*order, source_count, source_count + 1]][:, order], [START, BREAK])
    counts = counts if structure.markov else counts.reduce_order(0)
    switch = Chain.from_ngram_counts(counts, range(source_count), prior=prior, origin=origin)
    return Mixture(sources, switch=switch, finding=finding, origin=origin)


def _convert_counts(table: Float64Array, initial_states: list[int], *, with_ends: bool) -> NgramCounts:
    """Convert a table with a row per symbol and then per initial state. An event without a successor is an end."""
    symbol_count = table.shape[1]
    ends = np.zeros(len(table))
    ends[:symbol_count] = (table.sum(axis=0) - table[:symbol_count].sum(axis=1)).clip(min=0) * with_ends
    table = np.column_stack([table, ends]).round(COUNT_DECIMALS)
    rows, columns = np.nonzero(table)
    ngrams = np.column_stack([np.r_[:symbol_count, initial_states][rows], np.r_[:symbol_count, END][columns]])
    return NgramCounts.from_ngrams(ngrams.astype(np.int32), table[rows, columns])


@dataclass(frozen=True, eq=False)
class SingleChainModel:
    stream: EncodedStream
    state: EMState
    """One first-order chain."""
    score: float
    """The log marginal likelihood of that chain or of one of order 2, since two sources can mimic longer memory."""

    @classmethod
    def from_stream(cls, stream: EncodedStream, is_present: NDArray[np.bool_], has_starts: bool) -> SingleChainModel:
        symbol_count, structure = len(is_present), ModelStructure(is_present[None], has_starts=has_starts)
        state = run_em_iteration(initialize_from_labels(structure, stream, np.zeros(len(stream), np.int64)), stream)
        previous = stream.get_previous_codes(symbol_count)
        earlier = np.where(previous < symbol_count, np.roll(previous, 1), symbol_count)
        return cls(stream, state, state.score + compute_conditional_log_bayes_factor(earlier, stream.codes, previous))

    @property
    def pair_counts(self) -> Float64Array:
        """The transition counts of the stream."""
        return self.state.tables[0]

    def has_memory(self) -> bool:
        gain = compute_log_bayes_factor(self.pair_counts) + self.score - self.state.score
        return gain > CONFIG.min_gain and self._has_cross_symbol_dependence(self.state)

    def is_rejected_by(self, state: EMState) -> bool:
        """Test whether `state` scores higher, and is neither one first-order chain nor an artefact of logging."""
        return (
            state.score > self.score + CONFIG.min_gain
            and self._compute_long_memory_gain(state) > CONFIG.min_gain
            and (bool(state.structure.fixed) or self._has_cross_symbol_dependence(state))
        )

    def _has_cross_symbol_dependence(self, state: EMState) -> bool:
        """Test the stream, and each source's alphabet, for more order than duplicates, bursts and drift explain."""
        is_present = self.state.structure.membership[0]
        if is_present.sum() <= 2:  # Every first-order chain on two symbols is a pattern of bursts.
            return True
        codes = np.insert(self.stream.codes, np.flatnonzero(self.stream.boundaries[:, 0] != CONTINUES), BREAK)
        return compute_cross_symbol_gain(codes) > CONFIG.min_gain or any(
            compute_cross_symbol_gain(codes, is_member[codes]) > CONFIG.min_alphabet_gain
            for is_member in state.structure.membership
        )

    def _compute_long_memory_gain(self, state: EMState) -> float:
        """Return the log-likelihood that `state` gains from the history before the previous symbol."""
        symbol_count, stream = state.structure.membership.shape[1], self.stream
        has_previous = stream.boundaries[:, 0] == CONTINUES
        pair_codes = stream.get_previous_codes(symbol_count) * symbol_count + stream.codes
        pair_codes, occurrences = np.unique(pair_codes[has_previous], return_counts=True)
        codes = np.column_stack(np.divmod(pair_codes, symbol_count)).astype(np.int32).ravel()
        boundaries = np.tile(np.array([[RESUMES] * 2, [CONTINUES] * 2], np.int8), (len(pair_codes), 1))
        passes = state.create_passes()
        full, pairwise = (np.log(passes.filter_stream(each)[0]) for each in (stream, EncodedStream(codes, boundaries)))
        return float(full[has_previous].sum() - occurrences @ pairwise[1::2])


@dataclass(frozen=True, eq=False)
class SourceSearch:
    stream: EncodedStream
    base_structure: ModelStructure
    """The user's constraints, with no learned source."""
    is_present: NDArray[np.bool_]
    """The symbols that occur in the data, of which `stream` may be a sample."""
    switches: tuple[bool, ...]
    """Whether the switch may be independent (False), Markov (True) or either."""
    disjoint_groups: Int64Array | None
    """The result of `_find_disjoint_groups`."""
    rng: np.random.Generator

    @cached_property
    def null_model(self) -> SingleChainModel:
        return SingleChainModel.from_stream(self.stream, self.is_present, self.base_structure.has_starts)

    def test_against_null(self, state: EMState) -> tuple[Outcome, float]:
        """Return the verdict, and the bits per event saved against one process, which may be a fixed chain."""
        null_score = self.null_model.score
        for source in self.base_structure.fixed:
            structure = replace(self.base_structure, fixed=(source,), markov=False)
            if structure.full_membership[0, self.is_present].all():
                single = EMState.from_tables(structure, [], np.ones(1))
                null_score = max(null_score, run_em_iteration(single, self.stream).log_likelihood)
        gain = state.score - null_score if state.structure.source_count > 1 else 0.0
        bits = gain / len(self.stream) / log(2)
        if gain > CONFIG.min_gain and self.null_model.is_rejected_by(state):
            return "sources", bits
        return "one process" if self.null_model.has_memory() else "noise", min(bits, 0.0)

    def search_fixed_count(self, learned_count: int) -> EMState:
        """Return the best state with `learned_count` learned sources."""
        if not learned_count or (learned_count == 1 and not self.base_structure.fixed):
            return self._fit_without_search(learned_count)
        candidates = []
        if self.disjoint_groups is not None:
            state = self._fit_from_groups(learned_count)
            while len(state.structure.membership) < learned_count:
                state = self._prune_alphabets(self._select_best_start(self._create_split_starts(state)))
            if self._is_mostly_separate(state):
                return state
            candidates.append(state)
        candidates.append(self._prune_alphabets(self._select_best_start(self._create_random_starts(learned_count))))
        return _select_best(candidates)

    def search_best_count(self) -> EMState:
        """Add sources while the penalised score increases."""
        covered = self.base_structure.full_membership[:, self.is_present].any(axis=0).all()
        minimal = self._fit_without_search(0) if covered else self.search_fixed_count(1)
        candidates = []
        if self.disjoint_groups is not None:
            group_count = min(int(self.disjoint_groups.max()) + 1, MAX_SOURCES - 1)
            counts = range(group_count, group_count + 1 + (self.disjoint_groups < 0).any())
            state = _select_best(map(self._fit_from_groups, counts))
            candidates.append(self._add_sources(state, from_scratch=False))
        if not candidates or not self._is_mostly_separate(candidates[0]):
            candidates.append(self._add_sources(minimal, from_scratch=True))
        if not self.base_structure.fixed:
            candidates = [state for state in candidates if self.null_model.is_rejected_by(state)]
        return _select_best([minimal, *candidates])

    def _fit_without_search(self, learned_count: int) -> EMState:
        """Fit a model that has no learned source, or only one source."""
        start = initialize_randomly(self._build_full_structure(learned_count), self.null_model.pair_counts, self.rng)
        return self._select_switch(run_trial_em(start, self.stream))

    def _add_sources(self, state: EMState, *, from_scratch: bool) -> EMState:
        for _ in range(min(CONFIG.max_added_sources, MAX_SOURCES - state.structure.source_count)):
            learned_count = len(state.structure.membership) + 1
            starts = self._create_random_starts(learned_count) if from_scratch else self._create_split_starts(state)
            trial = self._select_best_start(starts)
            if trial.log_likelihood - state.log_likelihood > state.score - trial.score:  # It gains half its penalty.
                trial = self._prune_alphabets(trial)
            if _compute_penalized_score(trial) <= _compute_penalized_score(state):
                break
            state = trial
        return self._remove_small_sources(state)

    def _remove_small_sources(self, state: EMState) -> EMState:
        """Merge small sources, which may only hold symbols that were wrongly pruned from the others."""
        while (
            len(sizes := state.symbol_counts.sum(axis=1)) > 1
            and sizes.min() < CONFIG.small_source_fraction * sizes.sum()
            and not self.base_structure.identical
        ):
            smallest = int(sizes.argmin())
            orphaned_symbols = np.flatnonzero(state.structure.membership[smallest])
            trial = add_shared_symbols(merge_sources(state, int(sizes.argmax()), smallest), orphaned_symbols)
            trial = self._select_switch(self._prune_alphabets(run_trial_em(trial, self.stream)))
            if _compute_penalized_score(trial) < _compute_penalized_score(state):
                break
            state = trial
        return state

    def _fit_from_groups(self, learned_count: int) -> EMState:
        """Start from disjoint sources. The last takes the surplus groups and the independent symbols."""
        assert self.disjoint_groups is not None
        log_progress("looking for symbols that sources share")
        groups = self.disjoint_groups
        source_of = np.where(groups < 0, groups.max() + 1, groups).clip(max=learned_count - 1)
        structure = replace(self.base_structure, membership=source_of == np.arange(source_of.max() + 1)[:, None])
        state = initialize_from_labels(structure, self.stream, source_of[self.stream.codes])
        state = self._select_switch(run_em_iteration(state, self.stream))
        return self._select_switch(expand_alphabets(state, self.stream))

    def _is_mostly_separate(self, state: EMState) -> bool:
        is_shared = state.structure.membership.sum(axis=0) > 1
        return bool(is_shared.mean() < 1 / 3) and self.null_model.is_rejected_by(state)

    def _build_full_structure(self, learned_count: int) -> ModelStructure:
        """Give every learned source every symbol of the stream."""
        return replace(self.base_structure, membership=np.tile(self.is_present, (learned_count, 1)))

    def _create_random_starts(self, learned_count: int) -> list[EMState]:
        structure = self._build_full_structure(learned_count)
        if structure.has_many_copies:
            return [initialize_identical(structure, self.null_model.pair_counts)]
        cost = self._estimate_batch_cost(structure) * CONFIG.batches_per_source * max(structure.source_count - 1, 1)
        count = int(np.clip(CONFIG.restart_budget / cost, *CONFIG.restart_range))
        starts = [initialize_randomly(structure, self.null_model.pair_counts, self.rng) for _ in range(count)]
        return list(map(EMState.replace_switch, starts, cycle(self.switches)))

    def _create_split_starts(self, state: EMState) -> list[EMState]:
        largest = np.argsort(-state.symbol_counts.sum(axis=1), kind="stable")[: CONFIG.restart_range[1]]
        return [split_source(state, source, self.rng) for source in largest.tolist()]

    def _select_best_start(self, states: Sequence[EMState]) -> EMState:
        """Run stepwise EM from each start in parallel, and refine the best."""
        structure, sample = states[0].structure, self.stream.sample(CONFIG.screening_sample_size)
        log_progress(f"trying {structure.source_count} sources")
        if structure.has_many_copies:
            return self._select_switch(run_trial_em(states[0], self.stream))
        limit = max(CONFIG.restart_budget / len(states) / self._estimate_batch_cost(structure), CONFIG.min_batch_count)
        batch_count = int(min(CONFIG.batches_per_source * max(structure.source_count - 1, 1), limit))

        def run_start(start: EMState, rng: np.random.Generator) -> tuple[float, EMState]:
            state = run_stepwise_em(start, self.stream, batch_count, rng)
            return _compute_penalized_score(run_em_iteration(state, sample)), state

        results = map_seeded(run_start, states, self.rng)
        return self._select_switch(run_trial_em(max(results, key=lambda result: result[0])[1], self.stream))

    def _select_switch(self, state: EMState) -> EMState:
        """Try the other kind of switch, unless two iterations show that a Markov switch gains too little."""
        other = state.replace_switch(not state.structure.markov)
        if other.structure.markov not in self.switches or state.structure.source_count == 1:
            return state
        if other.structure.markov:
            other = run_em_iteration(run_em_iteration(other, self.stream), self.stream)
            if other.log_likelihood < state.log_likelihood + CONFIG.min_gain:
                return state
        return _select_best([state, run_trial_em(other, self.stream)])

    def _estimate_batch_cost(self, structure: ModelStructure) -> float:
        frequency = self.null_model.pair_counts.sum(axis=0) + 1e-9
        sources_per_event = np.average(structure.full_membership[:, self.is_present].sum(axis=0), weights=frequency)
        event_cost = sources_per_event**2 * (structure.state_count + 16 * structure.source_count)
        return float(get_batch_size(structure, self.stream) * event_cost)

    def _prune_alphabets(self, state: EMState) -> EMState:
        return state if state.structure.identical else prune_alphabets(state, self.stream)


def _compute_penalized_score(state: EMState) -> float:
    return state.score - CONFIG.min_gain * (state.structure.source_count + state.structure.markov)


def _select_best(states: Iterable[EMState]) -> EMState:
    return max(states, key=_compute_penalized_score)
