"""Find the symbols that sources share: add those that depend on a source, and prune those that lower the score."""

from dataclasses import dataclass
from math import log
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unbraid._arrays import Float64Array, Int64Array
from unbraid._events import Events
from unbraid._events.alphabet import count_symbols
from unbraid.mixtures import SharedSymbols
from unbraid.mixtures.overlapping import EncodedStream
from unbraid.mixtures.overlapping.em import (
    CONFIG,
    EMState,
    ModelStructure,
    compute_deviances,
    initialize_from_labels,
    run_em_iteration,
    run_squarem,
    run_trial_em,
)


def _compute_dependence_gains(
    stream: EncodedStream, labels: Int64Array, membership: NDArray[np.bool_], *, by_length: bool = False
) -> Float64Array:
    """Return `[source, symbol]`: the log-likelihood ratio of a foreign symbol's dependence on the source's symbols.

    A symbol counts once per gap between two events of the source, or bursts would pass for evidence. `by_length`
    corrects for gaps that hold more of every foreign symbol, as when one of the source's own events is missing.
    """
    symbol_count, gains = membership.shape[1], np.full(membership.shape, -np.inf)
    permutation = np.argsort(stream.codes.astype(np.int16), kind="stable")
    sorted_codes = stream.codes[permutation].astype(np.int64)
    is_first = np.diff(sorted_codes, prepend=-1) != 0
    for source, is_member in enumerate(membership):
        own = labels == source
        codes, size = (np.cumsum(is_member) - 1)[stream.codes[own]], int(is_member.sum())
        gap = np.cumsum(own)[permutation]
        kept = (is_first | (np.diff(gap, prepend=-1) != 0)) & (gap > 0) & (gap < len(codes))
        gap, symbols, gain = gap[kept], sorted_codes[kept], np.zeros(symbol_count)
        for side in codes[:-1], codes[1:]:
            cells = side[gap - 1] * symbol_count + symbols
            observed = np.bincount(cells, minlength=size * symbol_count).reshape(size, symbol_count)
            exposure = observed[:, ~is_member].sum(axis=1) if by_length else np.bincount(side, minlength=size)
            expected = np.outer(exposure, observed.sum(axis=0)) / max(float(exposure.sum()), 1)
            gain += (observed * np.log((observed + 1e-9) / (expected + 1e-9)) - 0.75 * expected.clip(max=1)).sum(axis=0)
        gains[source, ~is_member] = gain[~is_member]
    return gains


def add_shared_symbols(state: EMState, symbols: Int64Array) -> EMState:
    """Add `symbols` to the alphabet of every learned source."""
    membership, symbol_counts = state.structure.membership.copy(), state.symbol_counts
    membership[:, symbols] = True
    weights = symbol_counts.sum(axis=1) / symbol_counts.sum()
    added_counts = np.outer(weights, symbol_counts.sum(axis=0)) / 2
    return state.replace_membership(membership, np.where(state.structure.membership, symbol_counts, added_counts))


def _select_strongest_symbols(gains: Float64Array, min_gain: float, max_count: int) -> Int64Array:
    """Return at most `max_count` symbols whose best gain exceeds `min_gain`, best first."""
    best = gains.max(axis=0)
    order = np.argsort(-best, kind="stable")[:max_count]
    return np.asarray(order[best[order] > min_gain])


def expand_alphabets(state: EMState, stream: EncodedStream) -> EMState:
    """Share more symbols while the score increases."""
    for _ in range(CONFIG.sharing_rounds):
        gains = _compute_dependence_gains(stream, _label_events(state, stream), state.structure.membership)
        if not len(symbols := _select_strongest_symbols(gains, CONFIG.min_gain, CONFIG.max_shared_per_round)):
            break
        trial = add_shared_symbols(state, symbols)
        trial = prune_alphabets(run_squarem(trial, stream, 2 * CONFIG.trial_iterations, CONFIG.trial_tolerance), stream)
        if trial.score <= state.score or np.array_equal(trial.structure.membership, state.structure.membership):
            break
        state = trial
    return state


def prune_alphabets(state: EMState, stream: EncodedStream) -> EMState:
    """Remove weak symbols from the sources while the score increases, halving the batch after each failure."""
    max_count = state.structure.membership.size
    while max_count and len(weak := _find_weak_memberships(state)[:max_count]):
        membership = state.structure.membership.copy()
        membership.flat[weak] = False
        trial = run_trial_em(state.replace_membership(membership, state.symbol_counts), stream)
        if trial.score > state.score:
            state = trial
        else:
            max_count = len(weak) // 2
    return state


def _find_weak_memberships(state: EMState) -> Int64Array:
    """Return flat indices into `membership`, weakest first. Each symbol keeps a source, and each source a symbol."""
    structure, symbol_counts = state.structure, state.symbol_counts
    strength = np.full(structure.membership.shape, np.inf)
    for row, alphabet, table in zip(strength, structure.alphabets, state.tables, strict=True):
        cells = compute_deviances(table)
        threshold = CONFIG.weak_deviance + CONFIG.weak_deviance_per_symbol * len(alphabet)
        row[alphabet] = (cells.sum(axis=0) + cells.sum(axis=1)[: len(alphabet)]) / threshold
    learned_only = np.flatnonzero(~structure.full_membership[: len(structure.fixed)].any(axis=0))
    strength[symbol_counts.argmax(axis=0)[learned_only], learned_only] = np.inf
    strength[np.arange(len(symbol_counts)), symbol_counts.argmax(axis=1)] = np.inf
    indices = np.flatnonzero(strength < 1)
    return np.asarray(indices[np.argsort(strength.flat[indices] * symbol_counts.flat[indices], kind="stable")])


def _label_events(state: EMState, stream: EncodedStream) -> Int64Array:
    """Return the most probable learned source of each event."""
    windows = [posteriors.argmax(axis=1) for _, posteriors in state.create_passes().smooth_stream(stream)]
    return np.asarray(np.concatenate(windows[::-1]) - len(state.structure.fixed))


@dataclass(frozen=True)
class SharingHintConfig:
    """The limits and thresholds of `detect_shared_symbols`. Gains are in nats."""

    sample_size_range: tuple[int, int] = (8_000, 20_000)
    sample_size_per_symbol: int = 200
    max_sources: int = 6
    max_symbols: int = 200
    max_shared: int = 8
    iterations: int = 7
    min_dependence: float = 15.0
    """Below this gain no EM is run, so its kernels are not loaded."""
    min_gain: float = 25.0
    min_bits_per_event: float = 0.02
    min_foreign_fraction: float = 0.1
    """A symbol is shared if its main source leaves more than this fraction of its events to others."""


HINT = SharingHintConfig()


def detect_shared_symbols(events: Events, source_by_symbol: NDArray[np.integer[Any]]) -> SharedSymbols | None:
    """Test quickly, for `split`, whether sharing a few symbols raises the marginal likelihood substantially.

    `source_by_symbol` is the partition before dependent sources are merged, since shared symbols cause dependence.
    """
    codes = events.codes[: np.clip(HINT.sample_size_per_symbol * len(source_by_symbol), *HINT.sample_size_range)]
    frequency = count_symbols(codes, len(source_by_symbol))
    sizes = np.bincount(source_by_symbol, frequency > 0)
    largest = np.argsort(-np.bincount(source_by_symbol, frequency) * (sizes > 1), kind="stable")[: HINT.max_sources]
    largest = largest[sizes[largest] > 1]
    if len(largest) < 2:
        return None
    # Singleton sources are pooled. The sources are independent, so omitting the small ones causes no bias.
    source_index = np.where(sizes == 1, len(largest), -1)
    source_index[largest] = np.arange(len(largest))
    eligible_counts = frequency * (source_index[source_by_symbol] >= 0)
    alphabet = np.sort(np.argsort(-eligible_counts, kind="stable")[: HINT.max_symbols])
    alphabet = alphabet[eligible_counts[alphabet] > 0]
    kept = np.flatnonzero(np.isin(codes, [-1, *alphabet]))
    new_codes = np.where(codes[kept] < 0, -1, np.searchsorted(alphabet, codes[kept])).astype(np.int32)
    offsets = np.searchsorted(kept, [*events.offsets[events.offsets < len(codes)], len(codes)])
    stream = EncodedStream.from_codes(new_codes, offsets)
    _, owner = np.unique(source_index[source_by_symbol[alphabet]], return_inverse=True)
    membership = owner == np.arange(owner.max() + 1)[:, None]
    structure = ModelStructure(membership, markov=True, has_starts=events.n_sequences > 1)
    candidates = _find_shared_candidates(stream, owner, membership, len(largest))
    if not len(candidates):
        return None
    disjoint = run_em_iteration(initialize_from_labels(structure, stream, owner[stream.codes]), stream)
    overlapping = run_squarem(add_shared_symbols(disjoint, candidates), stream, HINT.iterations)
    gain, symbol_counts = overlapping.score - disjoint.score, overlapping.symbol_counts[:, candidates]
    shared = candidates[symbol_counts.max(axis=0) < (1 - HINT.min_foreign_fraction) * symbol_counts.sum(axis=0)]
    bits = gain / len(stream) / log(2)
    if gain < HINT.min_gain or bits < HINT.min_bits_per_event or not len(shared):
        return None
    if (membership[:, shared].sum(axis=1) == membership.sum(axis=1))[: len(largest)].any():
        return None  # A source without symbols of its own models something else, such as concurrent runs.
    return SharedSymbols(symbols=tuple(events.symbols[code] for code in np.sort(alphabet[shared])), bits_saved=bits)


def _find_shared_candidates(
    stream: EncodedStream, owner: Int64Array, membership: NDArray[np.bool_], group_count: int
) -> Int64Array:
    """Return the symbols without which two sources are independent. Parts of one program depend through many."""
    gains = _compute_dependence_gains(stream, owner[stream.codes], membership)
    candidates = _select_strongest_symbols(gains, HINT.min_dependence, HINT.max_shared)
    if not len(candidates):
        return candidates
    # Remove as few as possible: a shared symbol also makes its predecessors seem dependent on the wrong source.
    for removed_count in range(1, len(candidates) + 1):
        others = ~np.isin(stream.codes, candidates[:removed_count])
        rest = EncodedStream(stream.codes[others], stream.boundaries[others])
        residual_gains = _compute_dependence_gains(rest, owner[rest.codes], membership, by_length=True)
        if residual_gains.max() < HINT.min_dependence / 2:
            break
    is_dependent = np.array([residual_gains[:, own].max(axis=1) > HINT.min_dependence / 2 for own in membership])
    keeps_own_symbols = membership[:, candidates[:removed_count]].sum(axis=1) <= membership.sum(axis=1) / 2
    keeps_own_symbols[group_count:] = True
    disjoint = ~(is_dependent | is_dependent.T) & keeps_own_symbols & keeps_own_symbols[:, None]
    is_shared = (gains[:, candidates] > HINT.min_dependence) & disjoint[:, owner[candidates]]
    return np.asarray(candidates[is_shared.any(axis=0)])
