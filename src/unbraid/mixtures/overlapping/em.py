"""EM for overlapping sources: the model structure, the iterations and the initial states."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from unbraid._arrays import Float64Array, Int64Array
from unbraid._inference.em import EMConfig, run_em
from unbraid._stats.marginal_likelihood import compute_log_bayes_factor
from unbraid.mixtures.overlapping import CONTINUES, RESUMES, STARTS, Automaton, EncodedStream, MixtureTables
from unbraid.mixtures.overlapping.forward_backward import FactoredForwardBackward, ForwardBackward
from unbraid.mixtures.overlapping.inference import BeamForwardBackward

MAX_ITERATIONS = 600


@dataclass(frozen=True)
class UnmixConfig:
    """The tuning parameters of `unmix`. Gains and penalties are in nats."""

    pseudocount: float = 1.0
    """Per row during EM. Hidden labels amplify any smoothing, so it is small."""
    membership_penalty: float = 1.0
    """For each symbol in the alphabet of each source."""
    min_gain: float = 5.0
    """The log Bayes factor required of another source, of a Markov switch, or of a candidate for sharing."""
    min_alphabet_gain: float = 25.0
    """The dependence required within an alphabet, which is higher because the search chose it to look dependent."""
    tolerance: float = 0.02
    tolerance_per_event: float = 2e-6
    trial_iterations: int = 25
    """A candidate structure is scored after this many iterations, or on convergence to `trial_tolerance`."""
    trial_tolerance: float = 1.0
    identical_beam_width: int = 256
    min_batch_size: int = 1_000
    batch_size_per_cell: int = 2
    max_batch_size: int = 10_000
    step_size: float = 0.8
    batches_per_source: int = 50
    min_batch_count: int = 30
    restart_budget: float = 4e8
    """Events times states visited, over all restarts for one number of sources."""
    restart_range: tuple[int, int] = (2, 12)
    max_added_sources: int = 6
    """How many sources `chains="auto"` may add to those that are fixed or have symbols of their own."""
    small_source_fraction: float = 0.05
    """A source with a smaller fraction of the events is a candidate for removal."""
    max_shared_per_round: int = 12
    sharing_rounds: int = 4
    weak_deviance: float = 10.0
    """A symbol with less deviance in a source is a candidate for removal from it."""
    weak_deviance_per_symbol: float = 3.0
    min_disjoint_symbol_count: int = 11
    """With fewer symbols, EM finds disjoint alphabets without the search of `split`."""
    min_burstiness: float = 0.3
    """The excess probability that the next event stays in its group, above which groups count as bursts."""
    screening_sample_size: int = 20_000
    """Events on which starts are compared, and on which three or more identical sources are searched."""
    search_sample_size: int = 100_000
    search_sample_size_per_symbol: int = 1_000
    final_sample_size: int = 1_000_000
    """Events on which EM converges. An iteration for three or more identical sources costs 30 times as much, so
    they use `search_sample_size`."""


CONFIG = UnmixConfig()


@dataclass(frozen=True, eq=False)
class ModelStructure:
    """What EM holds constant. Counts are `[symbol, state]`, as in `MixtureTables`.

    A learned source has a state per symbol, and a start state if there are several sequences. Otherwise, and after a
    break, its state is drawn from its marginal distribution.
    """

    membership: NDArray[np.bool_]
    """`membership[source, symbol]` for the learned sources, which follow the fixed ones."""
    fixed: tuple[tuple[Automaton, Int64Array], ...] = ()
    """Each fixed source, and the codes of its symbols."""
    markov: bool = False
    identical: bool = False
    has_starts: bool = False

    @property
    def source_count(self) -> int:
        return len(self.fixed) + len(self.membership)

    @property
    def has_many_copies(self) -> bool:
        """Whether there are three or more identical sources, for which the factored approximation is biased."""
        return self.identical and self.source_count > 2

    @property
    def state_count(self) -> int:
        return int(self._template.offsets[-1])

    @cached_property
    def full_membership(self) -> NDArray[np.bool_]:
        """`membership` for all sources, fixed ones included."""
        fixed = np.zeros((len(self.fixed), self.membership.shape[1]), np.bool_)
        for row, (_, alphabet) in zip(fixed, self.fixed, strict=True):
            row[alphabet] = True
        return np.concatenate([fixed, self.membership])

    @cached_property
    def alphabets(self) -> list[Int64Array]:
        return [np.flatnonzero(row) for row in self.membership]

    def build_tables(self, counts: Float64Array, switch_counts: Float64Array) -> MixtureTables:
        """Perform the M step."""
        template, first = self._template, self._template.offsets[len(self.fixed)]
        emissions, initial_states = template.emissions.copy(), template.initial_states.copy()
        if len(self.membership):
            source, symbol = self._states
            own = self.sum_identical_counts(counts)[:, first:]
            totals = np.add.reduceat(own, template.offsets[len(self.fixed) : -1] - first, axis=1)
            base = (totals + 0.5) * self.membership.T
            base /= base.sum(axis=0)
            own = (own + CONFIG.pseudocount * base[:, source]) * (template.emissions[:, first:] > 0)
            emissions[:, first:] = own / (own.sum(axis=0) + 1e-300)
            initial_states[RESUMES, first:] = base[symbol, source] * (symbol >= 0)
            if not self.has_starts:
                initial_states[STARTS, first:] = initial_states[RESUMES, first:]
        marginal = switch_counts.sum(axis=0) + 0.5
        rows = switch_counts * self.markov + CONFIG.pseudocount * marginal / marginal.sum()
        switch = template.switch._replace(rows=rows / rows.sum(axis=1, keepdims=True))
        return template._replace(emissions=emissions, initial_states=initial_states, switch=switch)

    def compute_complexity_penalty(self, counts: Float64Array, switch_counts: Float64Array) -> float:
        """Return the log-likelihood less the Cheeseman-Stutz estimate of the log marginal likelihood, in nats."""
        learned = self.unpack_counts(self.sum_identical_counts(counts))[: 1 if self.identical else None]
        penalty = sum(_compute_table_penalty(table) + CONFIG.membership_penalty * table.shape[1] for table in learned)
        switch = switch_counts if self.markov else switch_counts.sum(axis=0, keepdims=True)
        return penalty + (_compute_table_penalty(switch) if self.source_count > 1 else 0.0)

    def unpack_counts(self, counts: Float64Array) -> list[Float64Array]:
        """Return each learned source's counts `[previous symbol, symbol]`, with a last row for starts if any."""
        offsets = self._template.offsets[len(self.fixed) : -1]
        return [
            counts[alphabet, first : first + len(alphabet) + self.has_starts].T
            for alphabet, first in zip(self.alphabets, offsets, strict=True)
        ]

    def pack_counts(self, tables: list[Float64Array]) -> Float64Array:
        """Invert `unpack_counts`."""
        counts, offsets = np.zeros_like(self._template.emissions), self._template.offsets[len(self.fixed) : -1]
        for alphabet, first, table in zip(self.alphabets, offsets, tables, strict=True):
            counts[alphabet, first : first + len(table)] = table.T
        return counts

    def sum_identical_counts(self, counts: Float64Array) -> Float64Array:
        """Give each of several identical sources the sum of their counts."""
        if not self.identical:
            return counts
        return self.pack_counts([np.sum(self.unpack_counts(counts), axis=0)] * len(self.membership))

    @cached_property
    def _template(self) -> MixtureTables:
        """Tables that are final for the fixed sources, and positive wherever a learned one has a transition."""
        learned = [_build_first_order_automaton(len(alphabet), int(self.has_starts)) for alphabet in self.alphabets]
        sources, alphabets = [automaton for automaton, _ in self.fixed], [alphabet for _, alphabet in self.fixed]
        switch, symbol_count = _build_first_order_automaton(self.source_count, 2), self.membership.shape[1]
        return MixtureTables.from_automata(sources + learned, alphabets + self.alphabets, switch, symbol_count)

    @cached_property
    def _states(self) -> tuple[Int64Array, Int64Array]:
        """For each state of a learned source, its row in `membership`, and its symbol or -1."""
        sizes = np.diff(self._template.offsets[len(self.fixed) :])
        symbols = [
            np.append(alphabet, np.full(size - len(alphabet), -1))
            for alphabet, size in zip(self.alphabets, sizes, strict=True)
        ]
        return np.repeat(np.arange(len(sizes)), sizes), np.concatenate(symbols)


def _build_first_order_automaton(symbol_count: int, initial_state_count: int) -> Automaton:
    state_count = symbol_count + initial_state_count
    next_states = np.tile(np.arange(symbol_count), (state_count, 1))
    initial_states = np.minimum([symbol_count, symbol_count + 1], state_count - 1)
    return Automaton(np.ones((state_count, symbol_count)), next_states, initial_states)


def _compute_table_penalty(table: Float64Array) -> float:
    marginal = table.sum(axis=0) + 1e-9
    overfit = compute_deviances(table).sum() - compute_log_bayes_factor(table, marginal)
    return float(overfit + np.log1p(marginal).sum() / 2)


def compute_deviances(table: Float64Array) -> Float64Array:
    """Return each cell's term of the log-likelihood ratio of `table` against independent rows and columns."""
    expected = np.outer(table.sum(axis=1), table.sum(axis=0)) / max(table.sum(), 1e-9)
    return np.asarray(table * np.log((table + 1e-9) / (expected + 1e-9)) - table + expected)


@dataclass(frozen=True, eq=False)
class EMState:
    """The expected counts, from which the M step derives the probabilities."""

    structure: ModelStructure
    counts: Float64Array
    switch_counts: Float64Array
    log_likelihood: float = -np.inf
    """Of the parameters before the last M step, so usually slightly too low."""
    iteration_count: int = 0
    converged: bool = False

    @classmethod
    def from_tables(cls, structure: ModelStructure, tables: list[Float64Array], totals: Float64Array) -> EMState:
        """Start from each learned source's counts, and an independent switch with `totals` events for each source."""
        switch_counts = np.vstack([np.outer(totals, totals) / totals.sum(), np.zeros((2, len(totals)))])
        return cls(structure, structure.pack_counts(tables), switch_counts)

    @property
    def tables(self) -> list[Float64Array]:
        return self.structure.unpack_counts(self.counts)

    @cached_property
    def score(self) -> float:
        """The log marginal likelihood."""
        return self.log_likelihood - self.structure.compute_complexity_penalty(self.counts, self.switch_counts)

    @cached_property
    def symbol_counts(self) -> Float64Array:
        """The expected number of events `[learned source, symbol]`."""
        symbol_counts = np.zeros(self.structure.membership.shape)
        for source, table in enumerate(self.tables):
            symbol_counts[source, self.structure.alphabets[source]] = table.sum(axis=0)
        return symbol_counts

    def create_passes(self) -> ForwardBackward:
        tables = self.structure.build_tables(self.counts, self.switch_counts)
        if self.structure.has_many_copies:
            return BeamForwardBackward(tables, CONFIG.identical_beam_width)
        return FactoredForwardBackward(tables)

    def replace_switch(self, markov: bool) -> EMState:
        return replace(self, structure=replace(self.structure, markov=markov), converged=False)

    def replace_membership(self, membership: NDArray[np.bool_], symbol_counts: Float64Array) -> EMState:
        """Change the alphabets. A symbol that a source gains gets `symbol_counts` memoryless events."""
        structure, tables = replace(self.structure, membership=membership), self.tables
        starts = np.full(int(structure.has_starts), -1)
        for source, (old, new) in enumerate(zip(self.structure.alphabets, structure.alphabets, strict=True)):
            totals = symbol_counts[source, new]
            table = np.outer(np.append(totals, [1.0] * structure.has_starts), totals) / max(totals.sum(), 1e-9)
            indices = np.intersect1d(old, new, return_indices=True)[1:]
            old_cells, new_cells = (np.ix_(np.append(each, starts), each) for each in indices)
            table[new_cells] = tables[source][old_cells]
            tables[source] = table
        counts = structure.pack_counts(tables)
        return EMState(structure, counts, self.switch_counts, iteration_count=self.iteration_count)


def run_em_iteration(state: EMState, stream: EncodedStream, passes: ForwardBackward | None = None) -> EMState:
    """Perform one M step and one E step, reusing the workspace of `passes` if given."""
    tables = state.structure.build_tables(state.counts, state.switch_counts)
    log_likelihood, counts, switch_counts = (passes or state.create_passes()).compute_expectation(tables, stream)
    return EMState(state.structure, counts, switch_counts, log_likelihood, state.iteration_count + 1)


def get_batch_size(structure: ModelStructure, stream: EncodedStream) -> int:
    cells = sum(len(alphabet) ** 2 for alphabet in structure.alphabets)
    return min(max(CONFIG.min_batch_size, CONFIG.batch_size_per_cell * cells), CONFIG.max_batch_size, len(stream))


def run_stepwise_em(state: EMState, stream: EncodedStream, batch_count: int, rng: np.random.Generator) -> EMState:
    """Run stepwise EM on `batch_count` mini-batches, whose noise helps to leave plateaus."""
    size, passes = get_batch_size(state.structure, stream), state.create_passes()
    start, scale = int(rng.integers(len(stream))), len(stream) / size
    for batch in range(batch_count):
        start += size
        if start + size > len(stream):
            start = int(rng.integers(min(size, len(stream) - size + 1)))
        batch_state = run_em_iteration(state, stream[start : start + size], passes)
        rate = CONFIG.step_size * min(1, 0.1 + 3 * (1 - batch / batch_count))  # The step size decays towards the end.
        counts = (1 - rate) * state.counts + rate * scale * batch_state.counts
        switch_counts = (1 - rate) * state.switch_counts + rate * scale * batch_state.switch_counts
        state = EMState(state.structure, counts, switch_counts)
    return state


def run_squarem(
    state: EMState, stream: EncodedStream, max_iterations: int | None = None, tolerance: float = CONFIG.tolerance
) -> EMState:
    """Run EM with squared extrapolation (SQUAREM) on the square roots of the counts, which keeps them positive."""
    passes, max_step = state.create_passes(), 4.0

    def run_cycle(start: EMState, _: int) -> tuple[EMState, float]:
        nonlocal max_step
        once = run_em_iteration(start, stream, passes)
        twice = run_em_iteration(once, stream, passes)
        roots = [np.sqrt(np.append(each.counts, each.switch_counts)) for each in (start, once, twice)]
        slope, curvature = roots[1] - roots[0], roots[2] - 2 * roots[1] + roots[0]
        step = float(np.clip(np.sqrt(np.square(slope).sum() / (np.square(curvature).sum() + 1e-300)), 1, max_step))
        counts, switch = np.split(np.square(roots[0] + 2 * step * slope + step**2 * curvature), [start.counts.size])
        counts, switch = counts.reshape(start.counts.shape), switch.reshape(start.switch_counts.shape)
        result = run_em_iteration(replace(twice, counts=counts, switch_counts=switch), stream, passes)
        if result.log_likelihood > twice.log_likelihood - 1:
            max_step *= 4 if step == max_step else 1
        else:
            result, max_step = replace(twice, iteration_count=result.iteration_count), max(step / 4, 1)
        return result, result.log_likelihood

    # Each extrapolation costs three iterations.
    cycle_count = ((max_iterations or MAX_ITERATIONS) - 1) // 3
    config = EMConfig(max_iterations=cycle_count, tolerance=tolerance, tolerance_per_event=CONFIG.tolerance_per_event)
    state = run_em_iteration(state, stream, passes)
    result = run_em(run_cycle, state, config, event_count=len(stream), objective=state.log_likelihood)
    return replace(result.state, converged=result.converged)


def run_trial_em(state: EMState, stream: EncodedStream) -> EMState:
    """Run just enough EM to score a candidate structure."""
    return run_squarem(state, stream, CONFIG.trial_iterations, CONFIG.trial_tolerance)


def initialize_randomly(structure: ModelStructure, pair_counts: Float64Array, rng: np.random.Generator) -> EMState:
    """Divide each cell of the stream's `pair_counts` among the sources at random."""
    source_count = len(structure.membership)
    parts = rng.dirichlet(np.full(max(source_count, 2), 1.0), pair_counts.shape)
    weights = rng.dirichlet(np.full(structure.source_count, 5.0))
    weights[: len(structure.fixed)] *= 3
    tables = [pair_counts * parts[..., 0 if structure.identical else source] for source in range(source_count)]
    return EMState.from_tables(structure, tables, weights * pair_counts.sum() / weights.sum())


def initialize_identical(structure: ModelStructure, pair_counts: Float64Array) -> EMState:
    """Estimate by moments: a pair comes from one source with probability `weights @ weights`."""
    source_count = structure.source_count
    weights = np.linspace(1.3, 0.7, source_count) / source_count
    between = np.outer(pair_counts.sum(axis=1), pair_counts.sum(axis=0)) / pair_counts.sum()
    within = np.maximum(between + (pair_counts - between) / (weights @ weights), between / 50)
    return EMState.from_tables(structure, [within / source_count] * source_count, weights * pair_counts.sum())


def initialize_from_labels(structure: ModelStructure, stream: EncodedStream, labels: Int64Array) -> EMState:
    """Count transitions as if `labels` were the sources. No source may be fixed."""
    is_boundary, tables = stream.boundaries[:, 0] != CONTINUES, []
    segment_of, kinds = np.cumsum(is_boundary) - 1, stream.boundaries[is_boundary, 0]
    for source, alphabet in enumerate(structure.alphabets):
        codes, segments = np.searchsorted(alphabet, stream.codes[labels == source]), segment_of[labels == source]
        boundaries = np.where(np.diff(segments, prepend=-1) != 0, kinds[segments], CONTINUES)
        tables.append(_count_transitions(codes, boundaries, len(alphabet))[: len(alphabet) + structure.has_starts])
    switch_counts = _count_transitions(labels, stream.boundaries[:, 1], structure.source_count)
    return EMState(structure, structure.pack_counts(tables), switch_counts)


def _count_transitions(codes: Int64Array, boundaries: NDArray[np.int8], size: int) -> Float64Array:
    """Return the counts `[previous code, code]`, with two last rows for the kinds of boundary."""
    previous = np.where(boundaries == CONTINUES, np.roll(codes, 1), size + boundaries.astype(np.int64))
    return np.bincount(previous * size + codes, minlength=(size + 2) * size).reshape(-1, size).astype(np.float64)


def split_source(state: EMState, source: int, rng: np.random.Generator) -> EMState:
    """Add a source that takes a random fraction of each count of the learned source `source`."""
    membership, tables, totals = state.structure.membership, state.tables, state.switch_counts.sum(axis=0)
    part, index = tables[source] * rng.random(tables[source].shape), len(state.structure.fixed) + source
    tables[source], totals[index] = tables[source] - part, totals[index] / 2
    structure = replace(state.structure, membership=np.vstack([membership, membership[source]]))
    return EMState.from_tables(structure, [*tables, part], np.append(totals, totals[index]))


def merge_sources(state: EMState, kept: int, removed: int) -> EMState:
    """Add the counts of the learned source `removed` to `kept`, and delete it."""
    membership, first = state.structure.membership.copy(), len(state.structure.fixed)
    membership[[kept, removed]] = membership[kept] | membership[removed]
    tables, totals = state.replace_membership(membership, state.symbol_counts).tables, state.switch_counts.sum(axis=0)
    tables[kept], totals[first + kept] = tables[kept] + tables[removed], totals[first + kept] + totals[first + removed]
    del tables[removed]
    structure = replace(state.structure, membership=np.delete(membership, removed, axis=0))
    return EMState.from_tables(structure, tables, np.delete(totals, first + removed))
