"""Recover one chain from a mixture of its copies.

Pairs determine the chain up to w, the probability that two events come from one copy: M(i, j) = S(j) + G(i, j) / w.
Triples determine w, since Y(i, j, s) = p G(i, j) G(j, s) + q S(j) G(i, s), with p = w3 / w^2 - 1 and q = 1 - w3 / w,
where w3 is the same probability for three events.
"""

from dataclasses import dataclass

import numpy as np
from numpy.polynomial import Polynomial

from unbraid._arrays import Float64Array
from unbraid._chain import Chain
from unbraid.errors import InputError
from unbraid.mixtures import Mixture
from unbraid.mixtures.published import TOLERANCE, Moments, Solution, WordDistribution, project_to_stochastic

NO_MEMORY = "no symbol depends on the one before, so any number of copies with any weights would emit the same stream"
WEIGHTS_UNKNOWN = "triples fix the weights of more than three copies only if they are equal"


@dataclass(frozen=True, eq=False)
class Regression:
    """The normal equations of Y on its two terms. Each triple is weighted by its inverse sampling variance."""

    marginal: Float64Array
    deviation: Float64Array
    """G: the conditional distribution of the next symbol, minus `marginal`."""
    gram: Float64Array
    products: Float64Array

    @classmethod
    def from_moments(cls, moments: Moments) -> Regression:
        marginal, triples = moments.singles, moments.triples
        deviation = moments.excess / np.maximum(marginal, TOLERANCE**2)[:, None]
        by_pairs = triples.sum(axis=2)[:, :, None] * triples.sum(axis=0)
        by_pairs /= np.maximum(triples.sum(axis=(0, 2)), TOLERANCE**2)[:, None]
        terms = np.stack([deviation[:, :, None] * deviation, marginal[:, None] * deviation[:, None, :]])
        terms *= marginal[:, None, None]
        variance = by_pairs + 0.1 * marginal[:, None, None] * marginal[:, None] * marginal + TOLERANCE**2
        weighted = (terms / variance).reshape(2, -1)
        return cls(marginal, deviation, weighted @ terms.reshape(2, -1).T, weighted @ (triples - by_pairs).ravel())

    @property
    def is_determined(self) -> bool:
        """Whether the two terms are linearly independent."""
        return bool(np.linalg.det(self.gram) > TOLERANCE * self.gram[0, 0] * self.gram[1, 1])

    def estimate_power_sums(self) -> tuple[float, float]:
        """Estimate w and w3, the sums of the squared and the cubed weights, for any number of copies."""
        p, q = np.linalg.solve(self.gram, self.products)
        w = (1 - q) / (1 + p)
        return float(w), float(w * (1 - q))

    def compute_loss(self, p: Polynomial, q: Polynomial) -> Polynomial:
        (pp, pq), (_, qq) = self.gram.tolist()
        yp, yq = self.products.tolist()
        loss: Polynomial = p * p * pp + p * q * (2 * pq) + q * q * qq - p * (2 * yp) - q * (2 * yq)
        return loss

    def compute_matrix(self, w: float) -> Float64Array:
        return project_to_stochastic(self.marginal + self.deviation / w)


def solve_identical(moments: Moments, copies: int, *, equal: bool = False) -> Solution:
    """Fit `copies` copies of one chain. The weights are equal if `equal` is true or triples do not determine them."""
    regression, weights = Regression.from_moments(moments), np.full(copies, 1 / copies)
    if copies == 2 and not equal:
        v = Polynomial([0, 1])  # 1 / w
        loss = regression.compute_loss((v - 1) * (2 - v) / 2, (v - 1) / 2)
        candidates = np.append(loss.deriv().roots().real.clip(1, 2), [2, 1])
        weights += _compute_clamped_root(2 / candidates[loss(candidates).argmin()] - 1) * np.array([0.5, -0.5])
    elif copies == 3 and not equal and regression.is_determined:
        w, w3 = regression.estimate_power_sums()
        # The weights are the roots of a cubic, in trigonometric form.
        if radius := _compute_clamped_root((min(w, 1) - 1 / 3) / 1.5):
            angle = np.arccos(np.clip((w3 - w + 2 / 9) / (0.75 * radius**3), -1, 1))
            weights = np.sort(np.maximum(weights + radius * np.cos((angle + 2 * np.pi * np.arange(3)) / 3), 0))[::-1]
            weights = weights / weights.sum()
    return Solution(weights, np.array([regression.compute_matrix(weights @ weights)] * copies))


def _compute_clamped_root(square: float) -> float:
    """Return the square root, or 0 if `square` is within rounding error of 0."""
    return float(np.sqrt(square)) if square > 1e-13 else 0.0


def _compute_exact_moments(model: Chain | Mixture) -> tuple[WordDistribution, Moments]:
    distribution = WordDistribution(model)
    moments = Moments.from_counts(distribution.compute_all_words(3))
    if np.abs(moments.excess).max() < TOLERANCE**1.5:
        raise InputError(f"the copies cannot be identified: {NO_MEMORY}")
    return distribution, moments


def recover_copied_chain(model: Chain | Mixture) -> tuple[Chain, float]:
    """Recover the chain and w, the sum of the squared weights, for an unknown number of copies.

    Parameters
    ----------
    model
        Is queried only for the probabilities of triples.
    """
    distribution, moments = _compute_exact_moments(model)
    regression = Regression.from_moments(moments)
    if not regression.is_determined:
        raise InputError("triples do not fix this chain unless the number of copies is known: use recover_identical")
    w, _ = regression.estimate_power_sums()
    return Chain.from_matrix(regression.compute_matrix(w), distribution.symbols), w


def recover_identical(model: Chain | Mixture, copies: int = 2) -> Mixture:
    """Recover a mixture of copies of one chain.

    Parameters
    ----------
    model
        Is queried only for the probabilities of triples.
    copies
        The number of copies. More than three must have equal weights.
    """
    distribution, moments = _compute_exact_moments(model)
    solution = solve_identical(moments, copies)
    if np.abs(solution.compute_triples() - moments.triples).max() > TOLERANCE:
        limit = f": {WEIGHTS_UNKNOWN}" if copies > 3 else ""
        raise InputError(f"found no {copies} copies of one chain that give these triples{limit}")
    return Mixture(solution.to_chains(distribution.symbols), solution.weights)
