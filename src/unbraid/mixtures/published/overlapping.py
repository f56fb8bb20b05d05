"""Recover two chains that share symbols, through a symbol z that only the first emits.

In the paper's terms, `marginals` are a and b, `first_excess` is E1, `second_excess` is E2, and `successor_excess` is J.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from unbraid._arrays import Float64Array
from unbraid._chain import Chain
from unbraid.errors import InputError
from unbraid.mixtures import Mixture
from unbraid.mixtures.published import TOLERANCE, Moments, Solution, WordDistribution, project_to_stochastic

ZERO_TOLERANCE = 1e-11
"""The absolute tolerance within which an exact moment or a discriminant is 0."""

FRACTION_GRID = np.linspace(0, 1, 1001)[1:]
"""The candidate values for the fraction of a symbol's events that the first chain emits."""

NO_EXCLUSIVE_SYMBOL = "the method needs a symbol that only one of two chains emits, and that predicts its next symbol"


@dataclass(frozen=True, eq=False)
class MomentDecomposition:
    """The contribution of each chain to the moments, derived from the triples around and after z."""

    moments: Moments
    z: int
    first_excess: Float64Array
    second_excess: Float64Array
    successor_excess: Float64Array

    @classmethod
    def from_moments(cls, moments: Moments, z: int) -> MomentDecomposition:
        flanks, singles = moments.triples[:, z], moments.singles
        total = max(flanks.sum(), ZERO_TOLERANCE)
        second_excess = (flanks - np.outer(flanks.sum(axis=1), flanks.sum(axis=0)) / total) / total
        second_excess[z] = second_excess[:, z] = 0
        following = moments.triples[z]
        successor_excess = following - np.outer(following.sum(axis=1), singles) - singles[z] * moments.excess
        return cls(moments, z, moments.excess - second_excess, second_excess, successor_excess)

    def solve_exact_marginals(self) -> Float64Array | None:
        """Return the marginal of the first chain by symbol, or None if z is not exclusive to it."""
        singles, row = self.moments.singles, self.first_excess[self.z]
        strongest = np.abs(row).argmax()
        if abs(row[strongest]) < ZERO_TOLERANCE:
            return None
        marginals = singles - self.successor_excess[:, strongest] / row[strongest]
        is_dependent = np.abs(row) > ZERO_TOLERANCE
        g = singles[is_dependent] - self.successor_excess.diagonal()[is_dependent] / row[is_dependent]
        discriminant = g**2 + 4 * self.first_excess.diagonal()[is_dependent]
        if (discriminant < -ZERO_TOLERANCE).any():
            return None
        marginals[is_dependent] = (g + np.sqrt(discriminant * (discriminant > ZERO_TOLERANCE))) / 2
        return np.asarray(marginals)

    def estimate_marginals(self) -> Float64Array:
        """Estimate that marginal by least squares on J(j, s) = b(j) E1(z, s) + E1(z, j) E1(j, s) / a(j).

        The exact formula uses only s = j, so it divides by sampling noise wherever E1(z, j) is small.
        """
        singles, row = self.moments.singles, self.first_excess[self.z]
        marginals = singles.copy()
        for j in np.flatnonzero(np.arange(len(singles)) != self.z):
            a = np.maximum(FRACTION_GRID * singles[j], ZERO_TOLERANCE)[:, None]
            residuals = self.successor_excess[j] - (singles[j] - a) * row - row[j] * self.first_excess[j] / a
            variance = 1 + (row[j] / a) ** 2 / max(singles[self.z], ZERO_TOLERANCE) ** 2
            loss = residuals**2 @ (1 / np.maximum(singles, ZERO_TOLERANCE)) / variance[:, 0]
            padded = np.concatenate([[np.inf], loss, [np.inf]])
            minima = np.flatnonzero((loss <= padded[:-2]) & (loss <= padded[2:]))
            # Of two roots, the smaller would make M1(j, j) negative.
            valid = minima[a[minima, 0] ** 2 >= -self.first_excess[j, j]]
            marginals[j] = a[valid[loss[valid].argmin()] if len(valid) else minima[-1], 0]
        return marginals

    def build_solution(self, marginals: Float64Array, alphabets: NDArray[np.bool_]) -> Solution:
        """Return the nearest valid chains on `alphabets[source, symbol]`, which must cover every symbol."""
        singles = self.moments.singles
        first = np.where(alphabets.all(axis=0), marginals, singles * alphabets[0])
        in_first, in_second = (np.outer(alphabet, alphabet) for alphabet in alphabets)
        second_excess = np.where(in_first, self.second_excess, self.moments.excess) * in_second
        weights, matrices, excesses = [], [], (self.moments.excess - second_excess, second_excess)
        for alphabet, marginal, excess in zip(alphabets, (first, singles - first), excesses, strict=True):
            if alphabet.any():
                weights.append(max(marginal.sum(), ZERO_TOLERANCE))
                rows = (excess / np.maximum(marginal, ZERO_TOLERANCE)[:, None] + marginal) / weights[-1]
                matrices.append(project_to_stochastic(rows, alphabet))
        return Solution(np.array(weights) / sum(weights), np.array(matrices))


def recover_overlapping(model: Chain | Mixture) -> Mixture:
    """Recover a mixture of two chains with an independent switch. A single chain is returned as one source.

    Parameters
    ----------
    model
        Is queried only for the probabilities of triples. At least one symbol must be exclusive to one chain.
    """
    distribution = WordDistribution(model)
    moments = Moments.from_counts(distribution.compute_all_words(3))
    fits = []
    for z in range(len(distribution.symbols)):
        decomposition = MomentDecomposition.from_moments(moments, z)
        if (marginals := decomposition.solve_exact_marginals()) is not None:
            both = np.array([marginals, moments.singles - marginals])
            if (both > -TOLERANCE).all():
                solution = decomposition.build_solution(marginals, both > TOLERANCE)
                fits.append((np.abs(solution.compute_triples() - moments.triples).max(), solution))
    if not fits or min(error for error, _ in fits) > TOLERANCE:
        raise InputError(f"two chains cannot be identified from these triples: {NO_EXCLUSIVE_SYMBOL}")
    _, solution = min(fits, key=lambda fit: fit[0])
    return Mixture(solution.to_chains(distribution.symbols), solution.weights)
