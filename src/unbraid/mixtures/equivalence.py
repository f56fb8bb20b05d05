"""Compare two chains or mixtures: exactly, and against the sampling error of their counts."""

from collections import deque
from dataclasses import dataclass
from functools import reduce
from math import prod

import numpy as np
from numpy.typing import NDArray

from unbraid._chain import Chain
from unbraid._chain.hypothesis_tests import compare_chain_sets, compare_chains, run_goodness_of_fit_test
from unbraid._events import Symbol
from unbraid._events.alphabet import extend_alphabet
from unbraid._progress import log_progress
from unbraid._stats.contingency import HypothesisTest
from unbraid.errors import InputError, create_rng
from unbraid.mixtures import Mixture
from unbraid.mixtures.published import (
    TOLERANCE,
    Word,
    WordDistribution,
    are_different,
    compute_canonical_parameters,
    find_canonical_form_violation,
)
from unbraid.mixtures.published.exact import ExactOracle
from unbraid.mixtures.published.merging import AdjacencyGraph

MAX_HIDDEN_STATES = 4096
"""Hidden states of both models together. The decision takes cubic time in their number."""

MAX_ENUMERATED_LENGTH = 3
MAX_ENUMERATED_WORDS = 10**6
"""All words of a length are compared while there are no more than this."""


@dataclass(frozen=True)
class WordDistance:
    """The distance between two models on the words of one length."""

    length: int
    distance: float
    """The total variation distance, from 0 to 1."""
    word: list[Symbol]
    """The word on which they differ most."""
    probabilities: tuple[float, float]


@dataclass(frozen=True)
class Comparison:
    """True when the models are equivalent."""

    word: list[Symbol] | None = None
    """A word to which the models give different probabilities, if there is one."""
    probabilities: tuple[float, float] | None = None
    """Those of `word`, under the first model and the second."""
    gaps: tuple[WordDistance, ...] = ()
    """For models that differ: by how much, on words of up to three symbols. Fitted models always differ a little."""

    def __bool__(self) -> bool:
        return self.word is None


def equivalent(a: Chain | Mixture, b: Chain | Mixture) -> Comparison:
    """Test whether two models give every word the same probability in their stationary distributions.

    Parameters
    ----------
    a, b
        The chains or mixtures to compare.

    Examples
    --------
    >>> coin = Chain.from_matrix([[0.5, 0.5], [0.5, 0.5]], ["heads", "tails"])
    >>> equivalent(coin, Chain.from_matrix([[1, 0], [0, 1]], ["heads", "tails"])).word
    ['heads', 'heads']
    """
    for ordinal, model in ("first", a), ("second", b):
        if not isinstance(model, Chain | Mixture):
            raise InputError(
                f"the {ordinal} model is a {type(model).__name__}, and only a Chain or a Mixture can be compared"
                + ": open it with load(path)" * isinstance(model, str)
            )
    symbols = extend_alphabet(a.symbols, b.symbols, match_types=True)
    log_progress("comparing short words")
    first, second = WordDistribution(a, symbols), WordDistribution(b, symbols)
    word, gaps = None, []
    for length in range(1, MAX_ENUMERATED_LENGTH + 1):
        if length > 1 and len(symbols) ** length > MAX_ENUMERATED_WORDS:
            break
        p, q = first.compute_all_words(length), second.compute_all_words(length)
        word, largest = word or _find_largest_difference(p, q), np.unravel_index(np.abs(p - q).argmax(), p.shape)
        largest_word, distance = [symbols[code] for code in largest], float(np.abs(p - q).sum() / 2)
        gaps.append(WordDistance(length, distance, largest_word, (float(p[largest]), float(q[largest]))))
    if word is None and not _are_parameters_equal(first, second):
        word = _find_longer_word(a, b, first, second)
    if word is None:
        return Comparison()
    probabilities = first.compute_probability(word), second.compute_probability(word)
    return Comparison([symbols[code] for code in word], probabilities, tuple(gaps))


def _find_largest_difference(p: NDArray[np.float64], q: NDArray[np.float64]) -> Word | None:
    difference = np.abs(p - q) * are_different(p, q)
    return tuple(map(int, np.unravel_index(difference.argmax(), difference.shape))) if difference.any() else None


def _find_longer_word(
    a: Chain | Mixture, b: Chain | Mixture, first: WordDistribution, second: WordDistribution
) -> Word | None:
    has_canonical_form = not find_canonical_form_violation(first) and not find_canonical_form_violation(second)
    canonical = (WordDistribution(Mixture(**compute_canonical_parameters(model)), first.symbols) for model in (a, b))
    if has_canonical_form and _are_parameters_equal(*canonical):
        return None
    log_progress("comparing longer words")
    sizes = [prod(len(chain.start) for chain in distribution.chains) for distribution in (first, second)]
    if sum(sizes) <= MAX_HIDDEN_STATES:
        return find_distinguishing_word(first, second)
    if has_canonical_form:  # Pairs and the words around bridges determine every parameter of the canonical form.
        for middle in [(), *sorted(AdjacencyGraph(ExactOracle(first)).find_bridges(), key=len)]:
            if ends := _find_largest_difference(first.compute_flank_table(middle), second.compute_flank_table(middle)):
                return ends[0], *middle, ends[1]
        return None
    raise InputError(
        f"the models agree on the shortest words, but have {sizes[0]:,} and {sizes[1]:,} hidden states, and deciding "
        f"on longer words takes at most {MAX_HIDDEN_STATES:,} in all: compare their sources one by one"
    )


def _are_parameters_equal(first: WordDistribution, second: WordDistribution) -> bool:
    """Whether the models are equal up to the order of their sources. This needs no hidden states."""
    unmatched, matches = list(range(len(second.source_chains))), []
    for codes, chain in zip(first.source_codes, first.source_chains, strict=True):
        for index in unmatched:
            other = second.source_chains[index]
            is_comparable = second.source_codes[index] == codes and other.order == chain.order
            if is_comparable and not are_different(other.table, chain.table).any():
                unmatched.remove(index)
                matches.append(index)
                break
        else:
            return False
    if unmatched or first.switch_chain.order != second.switch_chain.order:
        return False
    axis_count = first.switch_chain.order + 1
    switch = second.switch_chain.table.reshape((len(matches),) * axis_count)[np.ix_(*[matches] * axis_count)]
    return not are_different(switch.ravel(), first.switch_chain.table.ravel()).any()


def find_distinguishing_word(first: WordDistribution, second: WordDistribution) -> Word | None:
    """Return a shortest word on which two models over the same symbols differ, by a search for a spanning set."""
    # A hidden state is the context of the switch and of every source.
    factors = ([chain.start for chain in distribution.chains] for distribution in (first, second))
    starts = [reduce(lambda a, b: np.outer(a, b).ravel(), each) for each in factors]
    first_size, size = len(starts[0]), sum(map(len, starts))
    basis, rank = np.empty((size, size)), 0
    # Kept orthogonal to the basis, so that a few products show most vectors to be in its span.
    probes = np.random.default_rng(0).normal(size=(8, size))
    queue: deque[tuple[Word, NDArray[np.float64]]] = deque([((), np.concatenate(starts))])
    while queue:
        word, vector = queue.popleft()
        children = np.hstack([_emit_symbols(first, vector[:first_size]), _emit_symbols(second, vector[first_size:])])
        children /= np.maximum(children.sum(axis=1, keepdims=True), np.finfo(float).tiny)
        gaps = np.abs(children[:, :first_size].sum(axis=1) - children[:, first_size:].sum(axis=1))
        if gaps.max() > TOLERANCE:
            return (*word, int(gaps.argmax()))
        for code, child in enumerate(children):
            threshold = TOLERANCE * np.linalg.norm(child)
            if rank == size or np.abs(probes @ child).max() <= threshold / 100:
                continue
            residual = child - basis[:rank] @ child @ basis[:rank]
            if np.linalg.norm(residual) > threshold:
                residual -= basis[:rank] @ residual @ basis[:rank]  # Once is not enough in floating point.
                basis[rank] = residual / np.linalg.norm(residual)
                probes -= np.outer(probes @ basis[rank], basis[rank])
                rank += 1
                queue.append(((*word, code), child.copy()))
    return None


def _emit_symbols(distribution: WordDistribution, mass: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return `[symbol, hidden state]`: the unnormalized distribution of the state after each symbol."""
    strides = np.cumprod([len(chain.start) for chain in distribution.chains]).tolist()
    states = np.zeros((len(distribution.symbols), len(mass)))
    for source, chain in enumerate(distribution.source_chains):
        switched = distribution.switch_chain.emit_symbol(mass, source, 1)
        for local_code, code in enumerate(distribution.source_codes[source]):
            states[code] += chain.emit_symbol(switched, local_code, strides[source])
    return states


def run_difference_test(first: Chain | Mixture, second: Chain | Mixture) -> HypothesisTest | None:
    """Test that two models differ only by sampling error. Return None if their counts allow no test."""
    if isinstance(first, Chain) and isinstance(second, Chain):
        fitted, other = (first, second) if first.ngram_counts is not None else (second, first)
        if fitted.ngram_counts is not None and other.ngram_counts is None:
            return run_goodness_of_fit_test(fitted, other) if fitted.ngram_counts.order >= other.order else None
        return None if fitted.ngram_counts is None else compare_chains(first, second)
    if isinstance(first, Mixture) and isinstance(second, Mixture) and not first.shared and not second.shared:
        index_by_alphabet = {frozenset(source.symbols): index for index, source in enumerate(first.sources)}
        indices = [index_by_alphabet.get(frozenset(source.symbols), -1) for source in second.sources]
        if sorted(indices) != list(range(len(first.sources))) or second.switch_chain.ngram_counts is None:
            return None
        switch = Chain(indices, second.switch_chain.ngram_counts, order=second.switch_chain.order)
        pairs = [(first.switch_chain, switch), *zip((first.sources[i] for i in indices), second.sources, strict=True)]
    else:
        return None
    if any(chain.ngram_counts is None for pair in pairs for chain in pair):
        return None
    return compare_chain_sets(pairs, "likelihood-ratio", create_rng(0))
