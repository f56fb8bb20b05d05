"""Tests of a chain's order, its homogeneity in time and across groups, and its fit (Anderson and Goodman, 1957)."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import reduce
from math import lgamma, log
from typing import Any, NamedTuple, get_args

import numpy as np
from numpy.typing import ArrayLike

from unbraid._arrays import Int64Array
from unbraid._chain.context_tree import Codes
from unbraid._chain.fitting import get_sequence_values
from unbraid._chain.model import Chain
from unbraid._events import UNSEEN, Events, Symbol
from unbraid._events.alphabet import build_code_map, extend_alphabet
from unbraid._scan import Scan, as_events_or_scan
from unbraid._stats import NgramCounts, count_ngrams
from unbraid._stats.contingency import (
    HypothesisTest,
    Statistic,
    StratifiedTable,
    create_group_sampler,
    create_path_sampler,
    run_multinomial_test,
)
from unbraid._stats.counting import FOLD_COUNT, NO_NGRAM, NgramEncoder
from unbraid._stats.counts import KEY_BITS, SHIFT, START, encode_ngrams, factorize_keys, get_digit_bits, validate_order
from unbraid.errors import InputError, create_rng, validate_choice, validate_integer
from unbraid.io import Data, as_events

MIN_GROUP_ASSIGNMENTS = 200
"""With fewer ways to assign the sequences to the groups, a permutation of sequences cannot give a small p-value."""

MAX_SHUFFLED_EVENTS = 20_000
"""Up to this length, a single sequence with sparse counts gets the exact null distribution of its shuffled paths."""

MAX_GOODNESS_OF_FIT_CELLS = 1 << 25


class Transitions(NamedTuple):
    """The events that have a complete context."""

    indices: Int64Array
    states: Int64Array
    """The index of each event's context among the distinct ones, and then that of the context after the last event."""
    codes: Codes

    @property
    def contexts(self) -> Int64Array:
        return self.states[:-1]


def run_order_test(
    data: Data | Scan, order: int = 1, *, statistic: Statistic = "pearson", seed: int = 0
) -> HypothesisTest:
    """Test that the chain has `order`, against `order + 1`. Order 1 is the Markov property, and 0 is independence.

    Parameters
    ----------
    data
        One or many sequences.
    order
        The order under the null hypothesis.
    statistic
        "pearson" or "likelihood-ratio".
    seed
        The seed of the permutations, which give the p-value if the counts are too sparse for the chi-squared limit.
    """
    order, rng, events = validate_integer("order", order), _validate_options(statistic, seed), as_events_or_scan(data)
    counts = count_ngrams(events, order=order + 1).select_transitions()
    _require_transitions(len(counts.counts), order + 1)
    ngrams = counts.ngrams
    strata = _encode_contexts(ngrams[:, 1:-1])
    table = StratifiedTable.from_observations(strata, ngrams[:, 0], ngrams[:, -1], counts.counts)
    if not order or not isinstance(events, Events) or not _can_shuffle(events, table, statistic):
        return table.run_independence_test(statistic, rng)
    _, states, codes = _find_transitions(events, order)
    sampler = create_path_sampler(states, codes, lambda paths: states[paths[:, :-1]], statistic, rng)
    return table.run_resampled_test(statistic, sampler, "path permutation")


def run_homogeneity_test(
    data: Data, blocks: int = 10, *, order: int = 1, statistic: Statistic = "pearson", seed: int = 0
) -> HypothesisTest:
    """Test that the transition probabilities are the same in consecutive blocks of time.

    Parameters
    ----------
    data
        One or many sequences. Several are cut by their timestamps if they have any, and otherwise by the position
        within each sequence, as the waves of a panel.
    blocks
        The number of blocks, which have about equally many events.
    order
        The order of the chain.
    statistic, seed
        As for `run_order_test`.
    """
    blocks, rng, events = validate_integer("blocks", blocks, 2), _validate_options(statistic, seed), as_events(data)
    transitions = _find_transitions(events, order)
    previous = transitions.indices - (order > 0)  # A transition belongs to the block of its source event.
    ranks = previous + 1
    if events.n_sequences > 1:
        positions = np.arange(len(events)) - np.repeat(events.offsets[:-1], np.diff(events.offsets))
        times = (positions if events.timestamps is None else events.timestamps)[previous]
        time_indices = factorize_keys(times - times.min())[1]
        counts = np.bincount(time_indices)
        ranks = ((counts.cumsum() - counts / 2) * (len(events) / len(times))).astype(np.int64)[time_indices] + 1
    block_indices = (ranks * min(blocks, len(events)) - 1) // len(events)
    table = StratifiedTable.from_observations(transitions.contexts, block_indices, transitions.codes)
    if not order or not _can_shuffle(events, table, statistic):
        return table.run_independence_test(statistic, rng)
    _, states, codes = transitions
    sampler = create_path_sampler(states, codes, lambda paths: np.tile(block_indices, (len(paths), 1)), statistic, rng)
    return table.run_resampled_test(statistic, sampler, "path permutation")


def compare_groups(
    data: Data, groups: ArrayLike | str, *, order: int = 1, statistic: Statistic = "likelihood-ratio", seed: int = 0
) -> HypothesisTest:
    """Test that groups of sequences have the same transition probabilities.

    The p-value comes from permuting whole sequences between the groups, so it stays valid if the sequences differ
    within a group or have a higher order. With too few sequences for that, it assumes a chain of `order`. If no
    context occurs in two groups, they are compared at the highest order at which one does.

    Parameters
    ----------
    data
        Many sequences.
    groups
        The group of each sequence or of each event, or the name of a column.
    order
        The order of the chain.
    statistic, seed
        As for `run_order_test`.
    """
    rng, events = _validate_options(statistic, seed), as_events(data)
    names, labels = np.unique(get_sequence_values(events, groups, "groups").astype(str), return_inverse=True)
    if len(names) < 2:
        raise InputError(f"groups must have at least 2 distinct values, not {len(names)}")
    transitions = _find_transitions(events, order)
    used, sequences = factorize_keys(events.get_sequence_indices()[transitions.indices])
    labels = factorize_keys(labels[used])[1]
    table = StratifiedTable.from_observations(transitions.contexts, labels[sequences], transitions.codes)
    if order and labels.any() and not table.has_shared_stratum:
        return compare_groups(events, groups, order=order - 1, statistic=statistic, seed=seed)
    log_assignments = lgamma(len(labels) + 1) - sum(lgamma(size + 1) for size in np.bincount(labels).tolist())
    if log_assignments < log(MIN_GROUP_ASSIGNMENTS) or not table.degrees_of_freedom.any():
        return table.run_independence_test(statistic, rng)
    sampler = create_group_sampler(transitions.contexts, transitions.codes, None, sequences, labels, statistic, rng)
    return table.run_resampled_test(statistic, sampler, "sequence permutation")


def run_goodness_of_fit_test(
    data: Data | Scan | Chain,
    expected: Chain | ArrayLike,
    symbols: Iterable[Symbol] | None = None,
    *,
    statistic: Statistic = "pearson",
    seed: int = 0,
) -> HypothesisTest:
    """Test that `data` follows given transition probabilities.

    Parameters
    ----------
    data
        One or many sequences, or a fitted chain, whose counts are then used.
    expected
        A chain of any order, whose probabilities are taken as exact, or a matrix as for `Chain.from_matrix`.
    symbols
        The symbols of a matrix without labels. The default is those of `data`, in their order.
    statistic, seed
        As for `run_order_test`. Sparse counts get a parametric bootstrap.
    """
    rng = _validate_options(statistic, seed)
    like = expected.reading if isinstance(expected, Chain) else None
    source = data if isinstance(data, Chain) else as_events_or_scan(data, like=like)
    if not isinstance(expected, Chain):
        has_labels = symbols is not None or hasattr(expected, "columns")
        expected = Chain.from_matrix(expected, symbols if has_labels else source.symbols)
    if isinstance(source, Chain):
        if _get_complete_order(source) < expected.order:
            raise InputError(f"the fitted chain has no counts of order {expected.order}: test its data instead")
        counts = _get_counts(source).reduce_order(expected.order).select_transitions()
    else:
        counts = count_ngrams(source, order=expected.order).select_transitions()
    _require_transitions(len(counts.counts), expected.order)
    ngrams, symbol_count = build_code_map(source.symbols, expected.symbols)[counts.ngrams], len(expected.symbols)
    _, firsts, rows = np.unique(_encode_contexts(ngrams[:, :-1]), return_index=True, return_inverse=True)
    if (ngrams == UNSEEN).any():
        return HypothesisTest(np.inf, len(firsts) * (symbol_count - 1), 0.0, "chi-squared")
    if len(firsts) * symbol_count > MAX_GOODNESS_OF_FIT_CELLS:
        raise InputError(f"the test needs {len(firsts):,} contexts times {symbol_count:,} symbols: use a lower order")
    observed = np.zeros((len(firsts), symbol_count))
    observed[rows, ngrams[:, -1]] = counts.counts
    context_rows = expected.predictor.find_context_rows(ngrams[firsts, :-1]).tolist()
    probabilities = np.vstack([expected.predictor.get_row_probabilities(row, row + 1) for row in context_rows])
    return run_multinomial_test(observed, probabilities, statistic, rng)


def compare_chains(*chains: Chain, statistic: Statistic = "likelihood-ratio", seed: int = 0) -> HypothesisTest:
    """Test that fitted chains differ only by sampling error, from their counts at the highest of their orders.

    A chain that was fitted to many sequences also has counts by fold of sequences. The test then permutes
    the folds, so that it allows for the differences between sequences.

    Parameters
    ----------
    *chains
        Two or more chains that were fitted to independent samples, or created by `Chain.from_counts`.
    statistic, seed
        As for `run_order_test`.
    """
    if len(chains) < 2:
        raise InputError(f"compare_chains takes at least 2 chains, not {len(chains)}")
    rng = _validate_options(statistic, seed)
    table = _tabulate_chains([chains])
    if any(chain.fold_counts is None for chain in chains):
        return table.run_independence_test(statistic, rng)
    bigrams, counts, folds, labels = _concatenate_folds(chains)
    first_order = StratifiedTable.from_observations(bigrams[:, 0], labels[folds], bigrams[:, 1], counts)
    if not first_order.degrees_of_freedom.any():
        return table.run_independence_test(statistic, rng)
    sampler = create_group_sampler(bigrams[:, 0], bigrams[:, 1], counts, folds, labels, statistic, rng)
    by_fold = first_order.run_resampled_test(statistic, sampler, "sequence permutation")
    if max(chain.order for chain in chains) <= 1:
        return by_fold
    # The folds have order 1 only. They give the design effect for the higher order, and Bonferroni joins both tests.
    design_effect = max(float(sampler[0](200).mean()) / (first_order.estimate_null_mean(statistic, rng) or 1), 1)
    result = table.run_independence_test(statistic, rng, design_effect)
    return replace(result, p_value=min(2 * by_fold.p_value, 2 * result.p_value, 1), method=by_fold.method)


def compare_chain_sets(
    chain_sets: Sequence[Sequence[Chain]], statistic: Statistic, rng: np.random.Generator
) -> HypothesisTest:
    """Run one test that the chains within each of `chain_sets` are equal."""
    return _tabulate_chains(chain_sets).run_independence_test(statistic, rng)


def _merge_alphabets(chains: Sequence[Chain]) -> list[Symbol]:
    return reduce(extend_alphabet, (chain.symbols for chain in chains), [])


def _concatenate_folds(chains: Sequence[Chain]) -> tuple[Codes, Int64Array, Int64Array, Int64Array]:
    """Return the bigrams of all `fold_counts`, their counts, their nonempty folds, and the chain of each fold."""
    symbols, parts = _merge_alphabets(chains), []
    for label, chain in enumerate(chains):
        assert chain.fold_counts is not None
        folds, codes = np.divmod(chain.fold_counts.ngrams, len(chain.symbols))
        bigrams = build_code_map(chain.symbols, symbols)[codes]
        parts.append((bigrams, chain.fold_counts.counts, label * FOLD_COUNT + folds[:, 0]))
    bigrams, counts, folds = map(np.concatenate, zip(*parts, strict=True))
    fold_keys, fold_indices = factorize_keys(folds)
    return bigrams, counts, fold_indices, fold_keys // FOLD_COUNT


def _tabulate_chains(chain_sets: Sequence[Sequence[Chain]], max_order: int = KEY_BITS) -> StratifiedTable:
    """Return a table of chains by next symbols for each context of each set.

    Chains with no context in common could not differ in any table, so the order is then lowered.
    """
    columns: list[tuple[Any, ...]] = []
    stratum_count = 0
    for chains in chain_sets:
        order = min(min(map(_get_complete_order, chains)), max(chain.order for chain in chains), max_order)
        symbols = _merge_alphabets(chains)
        validate_order(order, len(symbols))
        parts = [
            _get_counts(chain).reduce_order(order).recode_symbols(build_code_map(chain.symbols, symbols)[:-1])
            for chain in chains
        ]
        ngrams, counts = np.vstack([part.ngrams for part in parts]), np.concatenate([part.counts for part in parts])
        samples = np.repeat(np.arange(len(parts)), [len(part.counts) for part in parts])
        keep = (ngrams[:, -2:] >= 0).all(axis=1)
        keys, strata = factorize_keys(_encode_contexts(ngrams[keep, :-1]))
        columns.append((stratum_count + strata, samples[keep], ngrams[keep, -1], counts[keep]))
        stratum_count += len(keys)
    _require_transitions(stratum_count, 1)
    table = StratifiedTable.from_observations(*map(np.concatenate, zip(*columns, strict=True)))
    return _tabulate_chains(chain_sets, order - 1) if order and not table.has_shared_stratum else table


def _validate_options(statistic: Statistic, seed: int) -> np.random.Generator:
    validate_choice("statistic", statistic, get_args(Statistic.__value__))
    return create_rng(seed)


def _require_transitions(count: int, order: int) -> None:
    if not count:
        raise InputError(f"the test needs at least one run of {order + 1} consecutive events, and the data has none")


def _get_counts(chain: Chain) -> NgramCounts:
    if not isinstance(chain, Chain) or chain.ngram_counts is None:
        raise InputError(f"a test needs a fitted chain, which has counts, not {chain!r}")
    return chain.ngram_counts


def _get_complete_order(chain: Chain) -> int:
    """Return the highest order at which `chain` has all its counts."""
    order = _get_counts(chain).order
    return order if chain.selection is None else min(order, chain.selection.thinned_from or order)


def _encode_contexts(contexts: Codes) -> Int64Array:
    """Return a key for each row of `contexts`, with the newest symbol as the highest digit."""
    bits = get_digit_bits(int(contexts.max(initial=0)) + 1)
    return encode_ngrams(np.pad(contexts, ((0, 0), (0, 1))), bits) >> bits


def _find_transitions(events: Events, order: int) -> Transitions:
    validate_order(order := validate_integer("order", order), len(events.symbols))
    if order:
        encoder, bits = NgramEncoder([0] * len(events.symbols), order), get_digit_bits(len(events.symbols))
        last_contexts = encoder.create_contexts(events.n_sequences, START)
        keys = encoder.encode_events(events.codes, events.offsets, last_contexts)
        indices = np.flatnonzero((keys != NO_NGRAM) & (keys >> bits & (1 << bits) - 1 >= SHIFT))
        contexts = np.append(keys[indices] >> bits, last_contexts[-1:])
    else:
        indices = np.flatnonzero(events.codes >= 0)
        contexts = np.zeros(len(indices) + 1, np.int64)
    _require_transitions(len(indices), order)
    return Transitions(indices, factorize_keys(contexts)[1], events.codes[indices])


def _can_shuffle(events: Events, table: StratifiedTable, statistic: Statistic) -> bool:
    is_short_path = events.n_sequences == 1 and len(events) <= MAX_SHUFFLED_EVENTS and events.codes.min() >= 0
    return bool(is_short_path and not table.is_dense(statistic))
