"""Group the symbols of disjoint sources, by querying an oracle of exact probabilities or statistical tests.

The lift of (i, u, s) is T(ius) T(u) / (T(iu) T(us)). It is M(i, s) / S(s) when i and s share a source that the word u
avoids, and 1 otherwise. So a lift other than 1 merges i with s, and a symbol that changes that lift joins them.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from unbraid.mixtures.published import Word


@dataclass(frozen=True)
class Dependence:
    """The frequency of `first + middle + last` contradicts the hypothesis that `pair` has two sources."""

    pair: tuple[int, int]
    first: int
    middle: Word
    last: int
    observed: float
    expected: float
    p_value: float = 0.0
    """Corrected for the number of tests, and 0 for exact probabilities."""


class DependenceOracle(Protocol):
    """The queries of `merge` about a stream over the codes 0 to `symbol_count - 1`."""

    symbol_count: int
    is_exact: bool
    """Whether a 0 from `compute_extensions` means impossible, and not only unobserved."""

    def compute_extensions(self, word: Word) -> NDArray[np.float64]:
        """Return the frequency of `word + y` for every symbol y."""

    def find_dependences(self, middle: Word, lasts: Sequence[int]) -> list[Dependence]:
        """Find each (i, middle, s), with s in `lasts`, whose lift is not 1."""

    def find_lift_changes(self, witnesses: Sequence[Dependence], middle: Word, symbol: int) -> list[Dependence]:
        """Link `symbol` to each of `witnesses` whose lift changes when `middle` replaces its own middle."""


@dataclass(frozen=True)
class MergeResult:
    group_of: NDArray[np.int64]
    merges: list[Dependence]
    """One dependence for each union of two groups."""
    witnesses: list[Dependence]
    """The strongest dependence for each pair of outer symbols, which may be equal."""


def merge(oracle: DependenceOracle, *, markov: bool) -> MergeResult:
    """Run the paper's Grow_Components.

    Parameters
    ----------
    oracle
        Answers the queries about lifts.
    markov
        Use the variant with bridges, which is valid when the switch depends on the previous source.
    """
    symbol_count = oracle.symbol_count
    graph = AdjacencyGraph(oracle)
    best: dict[tuple[int, int], Dependence] = {}
    for middle, lasts in (graph.find_bridges() if markov else {(): list(range(symbol_count))}).items():
        for dependence in oracle.find_dependences(middle, lasts):
            best[dependence.pair] = min(best.get(dependence.pair, dependence), dependence, key=_get_sort_key)
    result = MergeResult(np.arange(symbol_count), [], sorted(best.values(), key=_get_sort_key))
    group_of, witnesses = result.group_of, result.witnesses
    apply_merges(result, witnesses)
    first_codes, last_codes = np.array([dependence.pair for dependence in witnesses], np.int64).reshape(-1, 2).T
    for symbol in range(symbol_count):
        is_between = graph.edges[first_codes, symbol] & graph.edges[symbol, last_codes]
        if len(candidates := np.flatnonzero(is_between & (group_of[first_codes] != group_of[symbol]))):
            apply_merges(result, oracle.find_lift_changes([witnesses[each] for each in candidates], (symbol,), symbol))
    if markov:
        for witness, middle, symbol in _find_detours(oracle, graph, result):
            apply_merges(result, oracle.find_lift_changes([witness], middle, symbol))
    return result


def _get_sort_key(dependence: Dependence) -> tuple[float, float]:
    return dependence.p_value, -abs(dependence.observed - dependence.expected)


def apply_merges(result: MergeResult, dependences: Sequence[Dependence]) -> None:
    """Merge the groups of each of `dependences`, strongest first, and record the unions in `result`."""
    for dependence in sorted(dependences, key=_get_sort_key):
        target_group, merged_group = result.group_of[list(dependence.pair)]
        if target_group != merged_group:
            result.group_of[result.group_of == merged_group] = target_group
            result.merges.append(dependence)


class AdjacencyGraph:
    """The directly-follows graph of the symbols, with its shortest paths."""

    def __init__(self, oracle: DependenceOracle) -> None:
        from scipy.sparse import csr_array
        from scipy.sparse.csgraph import shortest_path

        self._oracle, size = oracle, oracle.symbol_count
        self.edges = np.reshape([oracle.compute_extensions((symbol,)) for symbol in range(size)], (size, size)) > 0
        self._distance = self.edges if self.edges.all() else shortest_path(csr_array(self.edges), unweighted=True)

    def extend_word(self, word: Word, target: int, allowed: NDArray[np.bool_] | bool = True) -> Word | None:
        """Extend `word` along the most frequent shortest path of `allowed` symbols until `target` can follow."""
        while not self.edges[word[-1], target]:
            is_closer = self._distance[:, target] < self._distance[word[-1], target]
            weights = self._oracle.compute_extensions(word) * (is_closer & allowed)
            if not weights.any():
                return None
            word = (*word, int(weights.argmax()))
        return word

    def find_bridges(self) -> dict[Word, list[int]]:
        """Map each shortest path to the symbols that it leads to. A path from outside a source stays outside it."""
        targets = defaultdict(list)
        for start, target in np.ndindex(self.edges.shape):
            if start != target and (bridge := self.extend_word((start,), target)):
                targets[bridge].append(target)
        return targets


def _find_detours(
    oracle: DependenceOracle, graph: AdjacencyGraph, result: MergeResult
) -> Iterator[tuple[Dependence, Word, int]]:
    """Yield the queries for sources that never emit twice in a row, whose symbols occur only between two bridges."""
    group_of = result.group_of
    # In a sample, a shortest path may pass through the source. The bridges of its witnesses provably do not.
    is_foreign = np.full((oracle.symbol_count, oracle.symbol_count), oracle.is_exact)
    for witness in result.witnesses:
        is_foreign[witness.first, list(witness.middle)] = True
    for witness in result.witnesses:
        members = group_of == group_of[witness.first]
        if graph.edges[members][:, members].any():
            continue
        prefix, allowed = (witness.first, *witness.middle), is_foreign[members].any(axis=0)
        for symbol in np.flatnonzero(oracle.compute_extensions(prefix)).tolist():
            is_tested = graph.edges[witness.first, symbol] and graph.edges[symbol, witness.last]
            if is_tested or group_of[symbol] == group_of[witness.first]:
                continue
            if word := graph.extend_word((*prefix, symbol), witness.last, allowed):
                yield witness, word[1:], symbol
