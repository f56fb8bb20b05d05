"""`unmix(method="moments")`: estimate chains that share symbols from trigram counts."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise
from typing import Literal, NoReturn

import numpy as np
from numpy.typing import NDArray

from unbraid._arrays import Float64Array
from unbraid._events import Events
from unbraid._model import Option, Provenance
from unbraid._progress import log_progress
from unbraid._stats.contingency import StratifiedTable, compute_chi_squared_tail
from unbraid.errors import InputError
from unbraid.mixtures import FitDiagnostics, Mixture, Outcome
from unbraid.mixtures.published import Moments, Solution, compute_triples
from unbraid.mixtures.published.identical import NO_MEMORY, WEIGHTS_UNKNOWN, Regression, solve_identical
from unbraid.mixtures.published.overlapping import NO_EXCLUSIVE_SYMBOL, MomentDecomposition
from unbraid.mixtures.published.testing import (
    compute_batch_offsets,
    compute_jackknife_error,
    count_triples,
    insert_breaks,
)

ANSCOMBE_OFFSET = 3 / 8
"""With this offset, twice the square root of a count has a variance near 1 (Anscombe, 1948)."""

SIGNIFICANCE_LEVEL = 0.001
"""The level of the tests for first-order and second-order dependence."""


@dataclass(frozen=True, eq=False)
class TripleSample:
    """The trigram counts of a stream by batch, and the goodness of fit of a `Solution` to them."""

    by_batch: Float64Array

    @classmethod
    def from_events(cls, events: Events) -> TripleSample:
        codes = insert_breaks(events)
        batches = pairwise(compute_batch_offsets(len(codes)))
        return cls(np.array([count_triples(codes[start : stop + 2], len(events.symbols)) for start, stop in batches]))

    @cached_property
    def counts(self) -> Float64Array:
        return np.asarray(self.by_batch.sum(axis=0))

    @cached_property
    def moments(self) -> Moments:
        return Moments.from_counts(self.counts)

    @cached_property
    def _overdispersion(self) -> Float64Array:
        """The ratio of the standard deviation of each count to its value under a second-order chain."""
        probabilities = self.counts / np.maximum(self.counts.sum(axis=2, keepdims=True), 1)
        squares = sum((batch - batch.sum(axis=2, keepdims=True) * probabilities) ** 2 for batch in self.by_batch)
        return np.asarray(np.sqrt(np.maximum(squares / (self.counts + ANSCOMBE_OFFSET), 1)))

    def compute_residuals(self, triples: Float64Array) -> Float64Array:
        """Return the standardized residual of each symbol after each pair. Leading axes of `triples` index models."""
        probabilities = triples.clip(0) / np.maximum(triples.clip(0).sum(axis=-1, keepdims=True), 1e-300)
        expected = self.counts.sum(axis=2, keepdims=True) * probabilities
        differences = np.sqrt(expected + ANSCOMBE_OFFSET) - np.sqrt(self.counts + ANSCOMBE_OFFSET)
        return np.asarray(2 * differences / self._overdispersion)

    def compute_loss(self, solution: Solution) -> float:
        return float((self.compute_residuals(solution.compute_triples()) ** 2).sum())

    def is_consistent_with(self, solution: Solution) -> bool:
        """Whether the loss is within sampling error. The margin is wide because the residuals are correlated."""
        degrees_of_freedom = np.count_nonzero(self.counts + (solution.compute_triples() * self.counts.sum() > 0.5))
        return bool(self.compute_loss(solution) <= degrees_of_freedom + 5 * np.sqrt(2 * degrees_of_freedom))

    def has_memory(self) -> bool:
        """Whether a symbol depends on the previous one."""
        return _reject_independence(self.counts.sum(axis=2)[None])

    def has_second_order_memory(self) -> bool:
        """Whether a symbol depends on the one two positions back, given the previous one."""
        return _reject_independence(self.counts.swapaxes(0, 1))


def _reject_independence(tables: Float64Array) -> bool:
    """Run Pearson's test of independence, pooled over `tables`. Sparse rows and columns are omitted."""
    for axis in 1, 2:
        is_sparse = tables.sum(axis=axis, keepdims=True) ** 2 < 2 * tables.sum(axis=(1, 2), keepdims=True)
        tables = tables * ~is_sparse
    strata, rows, columns = np.nonzero(tables)
    table = StratifiedTable.from_observations(strata, rows, columns, tables[strata, rows, columns])
    p_value = compute_chi_squared_tail(table.compute_statistic("pearson"), int(table.degrees_of_freedom.sum()))
    return p_value < SIGNIFICANCE_LEVEL


MAX_ITERATIONS = 60
LOSS_TOLERANCE = 0.05
"""A decrease in loss below this is far inside the sampling error."""
CONSTRAINT_WEIGHT = 100.0
"""The weight of a flow-balance constraint, relative to that of a count of the whole stream."""
FINITE_DIFFERENCE_STEP = 1e-9
MIN_MARGINAL = 1e-7
"""A source lacks a symbol whose marginal is below this."""


@dataclass(frozen=True, eq=False)
class LeastSquaresFit:
    """A fit of two overlapping chains to all triples of a sample.

    The unknowns are the flows, which are non-negative and balance at every symbol. Each Gauss-Newton iteration is a
    non-negative least-squares problem, in which the balance constraints are heavily weighted residuals.
    """

    sample: TripleSample
    flows: Float64Array
    alphabets: NDArray[np.bool_]
    loss: float

    @classmethod
    def from_initial_flows(
        cls, sample: TripleSample, flows: Float64Array, alphabets: NDArray[np.bool_], max_loss: float = np.inf
    ) -> LeastSquaresFit:
        """Optimize `flows` within `alphabets[source, symbol]`. Stop early if the loss cannot reach `max_loss`."""
        from scipy.linalg import cholesky, solve_triangular
        from scipy.optimize import nnls

        flows, damping = flows * _build_transition_mask(alphabets), 1e-4
        residuals = _compute_residuals(sample, flows)
        for _ in range(MAX_ITERATIONS):
            alphabets = alphabets & (flows.sum(axis=2) > MIN_MARGINAL)
            is_free = _build_transition_mask(alphabets)
            jacobian = _compute_jacobian(partial(_compute_residuals, sample), flows, is_free)
            gram = jacobian @ jacobian.T
            scale = np.square(jacobian[:, : sample.counts.size]).sum(axis=1) + sample.counts.sum()
            for _ in range(8):
                factor = cholesky(gram + np.diag(damping * scale))
                target = factor @ flows[is_free] - solve_triangular(factor, jacobian @ residuals, trans="T")
                new_flows = np.zeros(flows.shape)
                new_flows[is_free] = nnls(factor, target, maxiter=30 * len(target))[0]
                new_residuals = _compute_residuals(sample, new_flows)
                if (gain := residuals @ residuals - new_residuals @ new_residuals) > 0:
                    flows, residuals, damping = new_flows, new_residuals, max(damping / 10, 1e-8)
                    break
                damping *= 10
            if gain < LOSS_TOLERANCE or residuals @ residuals - 10 * gain > max_loss:
                break
        return cls(sample, flows, alphabets & (flows.sum(axis=2) > MIN_MARGINAL), float(residuals @ residuals))

    def prune_alphabets(self) -> LeastSquaresFit:
        """Remove each shared symbol from a source if the loss does not increase significantly."""
        best, marginals = self, self.flows.sum(axis=2)
        fractions = marginals / np.maximum(marginals.sum(axis=0), MIN_MARGINAL)
        for symbol in np.argsort(fractions.min(axis=0)):
            source = fractions[:, symbol].argmin()
            if not best.alphabets[:, symbol].all() or best.alphabets[source].sum() == 1:
                continue
            alphabets = best.alphabets.copy()
            alphabets[source, symbol] = False
            removed_parameters = 2 * alphabets[source].sum()
            max_loss = best.loss + removed_parameters + 3 * np.sqrt(2 * removed_parameters)
            pruned = LeastSquaresFit.from_initial_flows(self.sample, best.flows, alphabets, max_loss)
            if pruned.loss < max_loss:
                best = pruned
        return best

    def to_solution(self) -> Solution:
        flows = self.flows * _build_transition_mask(self.alphabets)
        return Solution(flows.sum(axis=(1, 2)) / flows.sum(), _normalize_flows(flows))

    def compute_standard_errors(self) -> Float64Array:
        """Return the standard error of each transition probability, or 0 outside the alphabet of its source."""
        is_free = _build_transition_mask(self.alphabets) & (self.flows > 0)
        jacobian = _compute_jacobian(partial(_compute_residuals, self.sample), self.flows, is_free)
        axes, singular_values, _ = np.linalg.svd(jacobian, full_matrices=False)
        changes = _compute_jacobian(_normalize_flows, self.flows, is_free)
        errors = np.tensordot((axes / np.maximum(singular_values, FINITE_DIFFERENCE_STEP)).T, changes, 1)
        return np.asarray(np.linalg.norm(errors, axis=0))


def _build_transition_mask(alphabets: NDArray[np.bool_]) -> NDArray[np.bool_]:
    return np.asarray(alphabets[:, :, None] & alphabets[:, None, :])


def _normalize_flows(flows: Float64Array) -> Float64Array:
    return np.asarray(flows / np.maximum(flows.sum(axis=-1, keepdims=True), 1e-300))


def _compute_residuals(sample: TripleSample, flows: Float64Array) -> Float64Array:
    models = flows.shape[:-3]
    balances = (flows.sum(axis=-1) - flows.sum(axis=-2)).reshape(*models, -1)
    constraints = np.append(balances, flows.sum(axis=(-1, -2, -3))[..., None] - 1, axis=-1)
    residuals = sample.compute_residuals(compute_triples(flows)).reshape(*models, -1)
    return np.asarray(np.append(residuals, constraints * CONSTRAINT_WEIGHT * np.sqrt(sample.counts.sum()), axis=-1))


def _compute_jacobian(
    function: Callable[[Float64Array], Float64Array], flows: Float64Array, is_free: NDArray[np.bool_]
) -> Float64Array:
    """Return the forward differences of `function`, with a first axis for the flows in the mask `is_free`."""
    perturbed = np.repeat(flows[None], is_free.sum(), axis=0)
    perturbed[np.arange(len(perturbed)), *np.nonzero(is_free)] += FINITE_DIFFERENCE_STEP
    return (function(perturbed) - function(flows)) / FINITE_DIFFERENCE_STEP


MAX_IDENTICAL_SYMBOLS = 64
MAX_OVERLAPPING_SYMBOLS = 16
"""Two overlapping chains are fitted to the count of every triple, whose number is cubic in this."""

MAX_COPIES = 8
"""The largest number of copies that `chains="auto"` tries."""

START_COUNT = 3
"""The number of candidates for the exclusive symbol that are optimized."""

MAX_STANDARD_ERROR = 0.15
"""A source whose mean standard error per row exceeds this is not identified."""


def unmix_by_moments(
    events: Events, chains: int | Literal["auto"], identical: bool, prior: float | None, options: Mapping[str, Option]
) -> Mixture:
    """Estimate copies of one chain, or two chains with an exclusive symbol. The arguments are those of `unmix`."""
    if not identical and chains not in (1, 2, "auto"):
        raise InputError(f"the method 'moments' finds two different chains, not {chains}: use the method 'em'")
    max_symbols = MAX_IDENTICAL_SYMBOLS if identical else MAX_OVERLAPPING_SYMBOLS
    if len(events.symbols) > max_symbols:
        raise InputError(
            f"there are {len(events.symbols):,} different symbols, and the method 'moments' takes at most "
            f"{max_symbols} for {'identical' if identical else 'different'} chains: use the method 'em'"
        )
    log_progress("counting triples")
    sample = TripleSample.from_events(events)
    if not sample.counts.any():
        _raise_unidentifiable("no sequence has three events in a row", "Pass longer sequences")
    if chains == 1 or (chains == "auto" and not sample.has_second_order_memory()):
        solution = Solution(np.ones(1), Regression.from_moments(sample.moments).compute_matrix(1)[None])
    elif not sample.has_second_order_memory():
        if not sample.has_memory():
            _raise_unidentifiable(f"as far as the events show, {NO_MEMORY}", "Pass more events")
        _raise_unidentifiable("one ordinary chain explains their triples", "Use fit, or pass more events")
    else:
        log_progress("solving for the chains")
        solution = _fit_identical(sample, chains) if identical else _fit_overlapping(sample)
    origin, event_count = Provenance.from_events(events, options), int(events.frequency.sum())
    verdict: Outcome = "sources" if len(solution.weights) > 1 else "one process" if sample.has_memory() else "noise"
    finding = FitDiagnostics(verdict=verdict, n_events=event_count, bits_saved=0.0)
    counts = event_count * solution.marginals
    if identical:  # Copies pool their counts, so that they stay identical.
        counts = counts.sum(axis=0)
    solution = _smooth_rows(solution, 1 / (1 + counts[..., None] / (prior or 1.0)))
    return Mixture(solution.to_chains(events.symbols, origin), solution.weights, finding=finding, origin=origin)


def _smooth_rows(solution: Solution, weight: Float64Array | float) -> Solution:
    """Mix each row with `weight` of the uniform distribution over the alphabet of its source."""
    uniform = _normalize_flows(_build_transition_mask(solution.alphabets).astype(np.float64))
    return Solution(solution.weights, (1 - weight) * solution.matrices + weight * uniform)


def _raise_unidentifiable(reason: str, remedy: str) -> NoReturn:
    raise InputError(f"these events do not identify the chains: {reason}. {remedy}.")


def _validate_standard_errors(solution: Solution, errors: Float64Array) -> None:
    mean_error = ((errors.max(axis=2).clip(0, 1) * solution.marginals).sum(axis=1) / solution.weights.clip(1e-12)).max()
    if not mean_error <= MAX_STANDARD_ERROR:
        _raise_unidentifiable(
            f"very different chains fit their triples about as well (standard errors of {mean_error:.2f} or so)",
            "Pass more events, or use the method 'em'",
        )


def _fit_identical(sample: TripleSample, chains: int | Literal["auto"]) -> Solution:
    for copies in range(2, MAX_COPIES + 1) if chains == "auto" else [chains]:
        solution = solve_identical(sample.moments, copies)
        if sample.is_consistent_with(solution):
            break
    else:
        reason = f"their triples are not those of {'any' if chains == 'auto' else chains} copies of one chain"
        limit = f" with equal weights, and {WEIGHTS_UNKNOWN}" * (chains != "auto" and chains > 3)
        _raise_unidentifiable(reason + limit, "Try another number of chains, or the method 'em'")
    jackknife_fits = [
        solve_identical(Moments.from_counts(sample.counts - batch), copies)
        for batch in sample.by_batch
        if (batch != sample.counts).any()
    ]
    _validate_standard_errors(solution, compute_jackknife_error(np.array([each.matrices for each in jackknife_fits])))
    # Near equal weights, a small error in w is a large one in the weights.
    error = compute_jackknife_error(np.array([each.weights @ each.weights for each in jackknife_fits]))
    if solution.weights @ solution.weights - 1 / copies < 2 * error:
        equal = solve_identical(sample.moments, copies, equal=True)
        return equal if sample.is_consistent_with(equal) else solution
    return solution


def _build_initial_solutions(sample: TripleSample) -> list[Solution]:
    """Return the closed-form solution with each symbol as the exclusive one, lowest loss first."""
    singles, solutions = sample.moments.singles, []
    for z in range(len(singles)):
        decomposition, alphabets = MomentDecomposition.from_moments(sample.moments, z), np.ones((2, len(singles)), bool)
        alphabets[1, z] = False
        marginals = decomposition.estimate_marginals().clip(0.03 * singles, 0.97 * singles)
        solutions.append(_smooth_rows(decomposition.build_solution(marginals, alphabets), 0.02))  # No flow may be 0.
    return sorted(solutions, key=sample.compute_loss)


def _fit_overlapping(sample: TripleSample) -> Solution:
    starts = _build_initial_solutions(sample)[:START_COUNT]
    fits = (LeastSquaresFit.from_initial_flows(sample, start.flows, start.alphabets) for start in starts)
    best = min(fits, key=lambda fit: fit.loss)
    if not best.alphabets.any(axis=1).all() or not sample.is_consistent_with(best.to_solution()):
        reason = f"{NO_EXCLUSIVE_SYMBOL}, and no such pair of chains fits their triples"
        _raise_unidentifiable(reason, "Use the method 'em'")
    best = best.prune_alphabets()
    solution = best.to_solution()
    # A flow on the boundary has no estimated error, so the binomial error of adjacent pairs is a lower bound.
    adjacent = sample.counts.sum() * solution.marginals * solution.weights[:, None]
    min_errors = 0.5 / np.sqrt(adjacent[:, :, None] + 1)
    _validate_standard_errors(solution, np.maximum(best.compute_standard_errors(), min_errors))
    # A symbol too rare to assign goes to the larger source, with the marginal of that source as its row.
    ranking, matrices = np.argsort(-solution.weights), solution.matrices.copy()
    larger = ranking[0]
    matrices[larger, ~solution.alphabets.any(axis=0)] = solution.marginals[larger] / solution.weights[larger]
    return Solution(solution.weights[ranking], matrices[ranking])
