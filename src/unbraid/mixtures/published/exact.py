"""Recover a disjoint mixture from its exact word probabilities."""

from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from unbraid._chain import Chain
from unbraid._events.alphabet import get_natural_sort_key
from unbraid.mixtures import Mixture
from unbraid.mixtures.published import (
    Word,
    WordDistribution,
    are_different,
    build_mixture_arguments,
    build_singleton_chain,
)
from unbraid.mixtures.published.merging import Dependence, merge


class ExactOracle:
    """A `DependenceOracle` that uses only the word probabilities of a model."""

    is_exact = True

    def __init__(self, distribution: WordDistribution) -> None:
        self.symbol_count, self.compute_extensions = len(distribution.symbols), distribution.compute_extensions
        self.compute_flank_table = cache(distribution.compute_flank_table)

    def compute_lift(self, middle: Word) -> NDArray[np.float64]:
        """Return the lifts of `middle`, indexed `[i, s]`. An undefined lift is NaN, which `are_different` ignores."""
        with np.errstate(invalid="ignore"):
            return np.asarray(self.compute_flank_table(middle) / self._compute_expected(middle))

    def find_dependences(self, middle: Word, lasts: Sequence[int]) -> list[Dependence]:
        observed, expected = self.compute_flank_table(middle), self._compute_expected(middle)
        cells = np.argwhere(are_different(self.compute_lift(middle), 1.0)).tolist()
        return [Dependence((i, s), i, middle, s, observed[i, s], expected[i, s]) for i, s in cells if s in lasts]

    def find_lift_changes(self, witnesses: Sequence[Dependence], middle: Word, symbol: int) -> list[Dependence]:
        observed, expected = self.compute_flank_table(middle), self._compute_expected(middle)
        lift = self.compute_lift(middle)
        return [
            Dependence((i, symbol), i, middle, s, observed[i, s], expected[i, s] * witness_lift)
            for (i, s), witness_lift in ((each.pair, each.observed / each.expected) for each in witnesses)
            if are_different(lift[i, s], witness_lift)
        ]

    def _compute_expected(self, middle: Word) -> NDArray[np.float64]:
        table = self.compute_flank_table(middle)
        return np.asarray(np.outer(table.sum(axis=1), table.sum(axis=0)) / table.sum())


def recover_disjoint(model: Chain | Mixture, *, markov: bool = True) -> Mixture:
    """Recover a disjoint mixture of ergodic chains, in canonical form, from its word probabilities.

    Parameters
    ----------
    model
        Is queried only for word probabilities.
    markov
        Allow a Markov switch. Otherwise the switch must be independent, and a single chain is returned as one source.
    """
    distribution = WordDistribution(model, sorted(WordDistribution(model).symbols, key=get_natural_sort_key))
    oracle = ExactOracle(distribution)
    merged, pairs = merge(oracle, markov=markov), oracle.compute_flank_table(())
    groups = [np.flatnonzero(merged.group_of == group) for group in dict.fromkeys(merged.group_of.tolist())]
    bridge_of = {merged.group_of[dependence.first]: dependence.middle for dependence in reversed(merged.witnesses)}
    sources = []
    for group in groups:
        names, marginal = [distribution.symbols[code] for code in group], pairs[group].sum(axis=1)
        if len(group) == 1:
            sources.append(build_singleton_chain(names[0]))
        else:
            lift = oracle.compute_lift(bridge_of[merged.group_of[group[0]]])[np.ix_(group, group)]
            sources.append(Chain.from_matrix(lift * marginal / marginal.sum(), names))
    flow = np.array([[pairs[np.ix_(a, b)].sum() for b in groups] for a in groups])
    return Mixture(**build_mixture_arguments(sources, flow / flow.sum(axis=1, keepdims=True)))
