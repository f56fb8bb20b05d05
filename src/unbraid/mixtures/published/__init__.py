"""The algorithms of Batu, Guha and Kannan, "Inferring Mixtures of Markov Chains", corrected where they fail.

This module computes what they all query: the word probabilities T(w) of a mixture, and its canonical form.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike, NDArray

from unbraid._arrays import Float64Array
from unbraid._chain import Chain
from unbraid._chain.analysis import compute_context_distribution
from unbraid._chain.validation import validate_probabilities
from unbraid._events import Symbol
from unbraid._events.alphabet import build_code_map, get_natural_sort_key
from unbraid._model import Provenance
from unbraid.errors import InputError

if TYPE_CHECKING:
    from unbraid.mixtures import Mixture

TOLERANCE = 1e-9
"""The relative tolerance within which exact probabilities are equal."""

ABSOLUTE_TOLERANCE = 1e-15
"""The rounding error of a stationary probability of 0."""

Word = tuple[int, ...]
"""Symbols as codes, oldest first."""

MAX_TABLE_SIZE = 1 << 22


@dataclass(frozen=True, eq=False)
class DenseChain:
    """A chain of any order as `table[context, symbol]`. A context is a base-n number, oldest symbol first."""

    order: int
    table: NDArray[np.float64]
    start: NDArray[np.float64]
    """The stationary probability of each context. `Chain.stationary` of a fitted chain is empirical instead."""

    @classmethod
    def from_chain(cls, chain: Chain) -> DenseChain:
        symbol_count = len(chain.symbols)
        if symbol_count == 1:
            return cls(0, np.ones((1, 1)), np.ones(1))
        if chain.order > 1 and symbol_count ** (chain.order + 1) > MAX_TABLE_SIZE:
            raise InputError(
                f"a chain of order {chain.order} over {symbol_count:,} symbols has "
                f"{symbol_count}^{chain.order + 1} transitions, and exact word "
                f"probabilities support at most {MAX_TABLE_SIZE:,}: fit it with a lower max_order"
            )
        table = chain.table()
        return cls(chain.order, table, compute_context_distribution(table) if chain.order else np.ones(1))

    def predict_next(self, history: Word) -> NDArray[np.float64]:
        """Return the distribution of the next symbol given `history`, which has at most `order` symbols."""
        symbol_count, context = self.table.shape[1], 0
        for code in history:
            context = context * symbol_count + code
        if len(history) == self.order:
            return np.asarray(self.table[context])
        joint = self.start.reshape(symbol_count ** len(history), symbol_count, -1)[context].sum(axis=1)
        return np.asarray(joint / (joint.sum() or 1))

    def advance_context(self, history: Word, code: int) -> Word:
        """Append `code` to `history`, and keep the last `order` symbols."""
        return (*history, code)[-self.order :] if self.order else ()

    def emit_symbol(self, mass: NDArray[np.float64], code: int, leading_size: int) -> NDArray[np.float64]:
        """Emit `code` from `mass`, a flat array over hidden states whose earlier axes have `leading_size` cells."""
        context_count, symbol_count = self.table.shape
        if not self.order:
            return np.asarray(mass * self.table[0, code])
        weighted = mass.reshape(leading_size, context_count, -1) * self.table[:, code, None]
        suffix_count = context_count // symbol_count
        advanced = np.zeros((leading_size, suffix_count, symbol_count, weighted.shape[2]))
        advanced[:, :, code] = weighted.reshape(leading_size, symbol_count, suffix_count, -1).sum(axis=1)
        return advanced.ravel()


State = tuple[Word, tuple[tuple[int, Word], ...]]
"""The history of the switch, and that of each source that has emitted. The other sources are still stationary."""

MAX_STATES = 100_000
"""The limit on hidden states that are tracked for one word."""


class WordDistribution:
    """The stationary word probabilities of a model, over codes into `symbols`."""

    def __init__(
        self, model: Chain | Mixture, symbols: Sequence[Symbol] | None = None, first: ArrayLike | None = None
    ) -> None:
        """`symbols` may extend the model's alphabet. `first` replaces the stationary distribution of the switch."""
        if isinstance(model, Chain):
            switch_chain, sources = build_singleton_chain(0), [model]
        elif hasattr(model, "switch_chain"):
            switch_chain, sources = model.switch_chain, model.sources
        else:
            raise InputError(f"word probabilities need a Chain or a Mixture, not a {type(model).__name__}")
        self.symbols = list(model.symbols if symbols is None else symbols)
        self.code_of = {symbol: code for code, symbol in enumerate(self.symbols)}
        self.switch_chain = DenseChain.from_chain(switch_chain)
        self.source_chains = [DenseChain.from_chain(source) for source in sources]
        self.chains = [self.switch_chain, *self.source_chains]
        self.source_codes = [build_code_map(source.symbols, self.symbols)[:-1].tolist() for source in sources]
        self.emitters: list[list[tuple[int, int]]] = [[] for _ in self.symbols]
        """For each symbol, the sources that emit it, with its local code in each."""
        for source, codes in enumerate(self.source_codes):
            for local_code, code in enumerate(codes):
                self.emitters[code].append((source, local_code))
        self._first = self.switch_chain.predict_next(())
        if first is not None:
            self._first = validate_probabilities(first, (len(sources),), "first", "source")
        sizes = [len(codes) for codes in self.source_codes]
        self._offsets, self._emission_sources = np.cumsum([0, *sizes]), np.repeat(np.arange(len(sizes)), sizes)
        self._emission_codes = np.concatenate(self.source_codes)
        self._stationary_emissions = np.concatenate([chain.predict_next(()) for chain in self.source_chains])

    def compute_probability(self, word: Word) -> float:
        return float(sum(self._compute_states(word).values()))

    def compute_extensions(self, word: Word) -> NDArray[np.float64]:
        """Return T(word + y) for every symbol y."""
        total = np.zeros(len(self._stationary_emissions))
        for (switch_history, source_histories), mass in self._compute_states(word).items():
            emissions = self._stationary_emissions.copy()
            for source, history in source_histories:
                start, stop = self._offsets[source : source + 2]
                emissions[start:stop] = self.source_chains[source].predict_next(history)
            source_probabilities = self.switch_chain.predict_next(switch_history) if word else self._first
            total += mass * source_probabilities[self._emission_sources] * emissions
        return np.asarray(np.bincount(self._emission_codes, total, len(self.symbols)), np.float64)

    def compute_flank_table(self, middle: Word) -> NDArray[np.float64]:
        """Return T(i + middle + s), indexed `[i, s]`."""
        return np.array([self.compute_extensions((code, *middle)) for code in range(len(self.symbols))])

    def compute_all_words(self, length: int) -> NDArray[np.float64]:
        """Return T of every word of `length` symbols, with an axis for each position."""
        prefixes = product(range(len(self.symbols)), repeat=length - 1)
        return np.reshape([self.compute_extensions(prefix) for prefix in prefixes], (len(self.symbols),) * length)

    def _compute_states(self, word: Word) -> dict[State, float]:
        states: dict[State, float] = {((), ()): 1.0}
        for index, code in enumerate(word):
            next_states: dict[State, float] = defaultdict(float)
            for (switch_history, source_histories), mass in states.items():
                source_probabilities = self.switch_chain.predict_next(switch_history) if index else self._first
                for source, local_code in self.emitters[code]:
                    chain, histories = self.source_chains[source], dict(source_histories)
                    history = histories.get(source, ())
                    if factor := source_probabilities[source] * chain.predict_next(history)[local_code]:
                        if chain.order:
                            histories[source] = chain.advance_context(history, local_code)
                        next_switch_history = self.switch_chain.advance_context(switch_history, source)
                        next_states[next_switch_history, tuple(sorted(histories.items()))] += mass * factor
            if len(next_states) > MAX_STATES:
                raise InputError(f"word has more than {MAX_STATES:,} assignments to sources: pass a shorter word")
            states = next_states
        return states


_distribution_cache: WeakKeyDictionary[Chain | Mixture, WordDistribution] = WeakKeyDictionary()


def probability(model: Chain | Mixture, word: Iterable[Symbol], *, first: ArrayLike | None = None) -> float:
    """Return the probability that the stationary stream continues with `word`.

    Parameters
    ----------
    model
        Any chain or mixture.
    word
        A sequence of symbols. The result is 0 if `model` lacks one of them.
    first
        The probability that each source emits first. The default is the stationary distribution of the switch.
    """
    if first is not None:
        distribution = WordDistribution(model, first=first)
    else:
        distribution = _distribution_cache.get(model) or _distribution_cache.setdefault(model, WordDistribution(model))
    is_iterable = isinstance(word, Iterable)
    if isinstance(word, str):
        is_iterable = all(isinstance(each, str) and len(each) == 1 for each in distribution.symbols)
    symbols = list(word) if is_iterable else None
    if symbols is None or not all(isinstance(symbol, str | int | np.integer) for symbol in symbols):
        raise InputError(f"a word is a list of symbols, such as {distribution.symbols[:2]!r}, not {word!r:.60}")
    if not all(symbol in distribution.code_of for symbol in symbols):
        return 0.0
    return distribution.compute_probability(tuple(distribution.code_of[symbol] for symbol in symbols))


def are_different(a: NDArray[np.float64] | float, b: NDArray[np.float64] | float) -> NDArray[np.bool_]:
    """Compare exact probabilities or lifts elementwise, within the tolerances."""
    return np.asarray(np.abs(a - b) > TOLERANCE * np.maximum(a, b) + ABSOLUTE_TOLERANCE)


def find_canonical_form_violation(distribution: WordDistribution) -> str | None:
    """Return the reason why a model has no canonical form, or None."""
    for symbol, emitters in zip(distribution.symbols, distribution.emitters, strict=True):
        if len(emitters) > 1:
            return f"{len(emitters)} sources share the symbol {symbol!r}"
    if (order := max(chain.order for chain in distribution.chains)) > 1:
        return f"one of its chains has order {order}"
    return None


def compute_canonical_parameters(model: Chain | Mixture) -> dict[str, Any]:
    """Return the keyword arguments of the canonical `Mixture` that is equivalent to `model`.

    A memoryless or only source becomes one source per symbol. Symbols are sorted, and sources by their first symbol.
    Transient symbols are omitted.
    """
    distribution = WordDistribution(model)
    if reason := find_canonical_form_violation(distribution):
        raise InputError(
            f"the canonical form is for disjoint sources of order 1, and {reason}: use equivalent(a, b) to compare it"
        )
    recurrent_sources = np.flatnonzero(distribution.switch_chain.predict_next(()) > ABSOLUTE_TOLERANCE).tolist()
    sources: list[Chain] = []
    parents, entry_probabilities = [], []
    for source in recurrent_sources:
        chain = distribution.source_chains[source]
        names = [distribution.symbols[code] for code in distribution.source_codes[source]]
        marginal = chain.predict_next(())
        codes = np.flatnonzero(marginal > ABSOLUTE_TOLERANCE).tolist()
        codes.sort(key=lambda code: get_natural_sort_key(names[code]))
        matrix = np.broadcast_to(chain.table, (len(names),) * 2)[np.ix_(codes, codes)]
        if len(recurrent_sources) == 1:
            return build_mixture_arguments([build_singleton_chain(names[code]) for code in codes], matrix)
        if are_different(matrix, marginal[codes]).any():
            parts, entry = [Chain.from_matrix(matrix, [names[code] for code in codes])], [1.0]
        else:
            parts, entry = [build_singleton_chain(names[code]) for code in codes], marginal[codes].tolist()
        sources += parts
        entry_probabilities += entry
        parents += [source] * len(parts)
    switch = np.broadcast_to(distribution.switch_chain.table, (len(distribution.source_chains),) * 2)
    switch = switch[np.ix_(parents, parents)] * entry_probabilities
    ranking = sorted(range(len(sources)), key=lambda source: get_natural_sort_key(sources[source].symbols[0]))
    return build_mixture_arguments([sources[source] for source in ranking], switch[np.ix_(ranking, ranking)])


def build_singleton_chain(symbol: Symbol) -> Chain:
    """Build the chain that always emits `symbol`."""
    return Chain.from_matrix([[1]], [symbol])


def build_mixture_arguments(sources: list[Chain], switch: NDArray[np.float64]) -> dict[str, Any]:
    """Return the keyword arguments of a `Mixture`, with `switch` as `weights` if its rows are equal."""
    is_markov = are_different(switch, switch[0]).any()
    return {"sources": sources, "switch": switch} if is_markov else {"sources": sources, "weights": switch[0]}


@dataclass(frozen=True, eq=False)
class Moments:
    """The paper's T(i), T(ij), T(ijs) and D(i, j) = T(ij) - T(i) T(j)."""

    singles: Float64Array
    pairs: Float64Array
    triples: Float64Array
    excess: Float64Array

    @classmethod
    def from_counts(cls, counts: Float64Array) -> Moments:
        triples = counts / counts.sum()
        pairs = (triples.sum(axis=0) + triples.sum(axis=2)) / 2
        singles = (pairs.sum(axis=0) + pairs.sum(axis=1)) / 2
        return cls(singles, pairs, triples, pairs - np.outer(singles, singles))


@dataclass(frozen=True, eq=False)
class Solution:
    """Sources over one alphabet. The row and column of a symbol that a source lacks are 0."""

    weights: Float64Array
    matrices: Float64Array

    @cached_property
    def alphabets(self) -> NDArray[np.bool_]:
        return np.asarray(self.matrices.any(axis=2))

    @cached_property
    def marginals(self) -> Float64Array:
        """`marginals[source, symbol]`, as fractions of all events: the paper's a and b."""
        marginals = np.zeros(self.alphabets.shape)
        for source, alphabet in enumerate(self.alphabets):
            marginals[source, alphabet] = compute_context_distribution(self.matrices[source][alphabet][:, alphabet])
        return self.weights[:, None] * marginals

    @property
    def flows(self) -> Float64Array:
        """`flows[source, i, j]`: the fraction of all events that are the transition from i to j of that source."""
        return self.marginals[:, :, None] * self.matrices

    def compute_triples(self) -> Float64Array:
        return compute_triples(self.flows)

    def to_chains(self, symbols: Sequence[Symbol], origin: Provenance | None = None) -> list[Chain]:
        alphabets = [np.flatnonzero(alphabet).tolist() for alphabet in self.alphabets]
        return [
            Chain.from_matrix(matrix[np.ix_(codes, codes)], [symbols[code] for code in codes], origin=origin)
            for matrix, codes in zip(self.matrices, alphabets, strict=True)
        ]


def compute_triples(flows: Float64Array) -> Float64Array:
    """Compute T(ijs) from `flows[..., source, i, j]`. Emitting i adds `deviation[i]` to the next distribution."""
    marginals = flows.sum(axis=-1, keepdims=True)
    row_marginals = marginals.swapaxes(-1, -2)
    excess = row_marginals.sum(axis=-1, keepdims=True) * flows - marginals * row_marginals
    deviation = excess / np.where(marginals > 0, marginals, 1)
    singles, total = marginals.sum(axis=-3), excess.sum(axis=-3)
    pairs = singles * singles.swapaxes(-1, -2) + total
    triples = pairs[..., None] * singles[..., None, None, :, 0] + singles[..., None] * total[..., None, :, :]
    for source in range(flows.shape[-3]):
        source_excess, others = excess[..., source, :, :], singles - marginals[..., source, :, :]
        triples += source_excess[..., None, :] * others[..., None, :, :]
        triples += source_excess[..., None] * deviation[..., source, None, :, :]
    return np.asarray(triples)


def project_to_stochastic(rows: Float64Array, alphabet: NDArray[np.bool_] | None = None) -> Float64Array:
    """Return the Euclidean projection of `rows` onto the transition matrices over `alphabet`."""
    alphabet = np.ones(len(rows), bool) if alphabet is None else alphabet
    block, matrix = rows[alphabet][:, alphabet], np.zeros(rows.shape)
    sums = np.cumsum(-np.sort(-block, axis=1), axis=1)
    shift = ((sums - 1) / np.arange(1, len(block) + 1)).max(axis=1, keepdims=True)
    matrix[np.ix_(alphabet, alphabet)] = np.maximum(block - shift, 0)
    return matrix
