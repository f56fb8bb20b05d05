"""`fit`: validate its options, count the data to a suitable depth, and run the search."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from math import log
from typing import Any, Literal, get_args

import msgspec
import numpy as np
from numpy.typing import ArrayLike, NDArray

from unbraid._arrays import Float64Array
from unbraid._chain.context_tree import MAX_ENUMERATED_CONTEXTS, Classes, ContextTree, validate_context_count
from unbraid._chain.merging import partition_by_bic, validate_merge_size
from unbraid._chain.model import Chain
from unbraid._chain.search import create_bic_score
from unbraid._chain.selection import Criterion, SelectedModel, Selection, Structure, select_model
from unbraid._chain.validation import validate_prior, validate_symbols
from unbraid._events import UNSEEN, Events, Symbol
from unbraid._events.alphabet import build_code_map
from unbraid._model import Provenance
from unbraid._progress import log_progress
from unbraid._scan import Scan, as_events_or_scan
from unbraid._stats import NgramCounts, PackedCounts, count_packed
from unbraid._stats.counting import count_folds, count_weighted
from unbraid._stats.counts import get_max_order, validate_order
from unbraid.errors import InputError, validate_choice, validate_integer
from unbraid.io import Data, as_events


@dataclass(frozen=True)
class DepthConfig:
    """The depth of the search when neither `order` nor `max_order` is given."""

    max_order: int = 10
    max_short_events: int = 1 << 17
    """Up to this many events, `max_order` is cheap. Longer data is searched only as deep as its contexts recur."""
    max_unbounded_events: int = 1 << 23
    """Above this many events, the two limits below bound the distinct n-grams, and so the memory of the search."""
    min_events_per_ngram: int = 64
    max_ngrams: int = 5_000_000
    min_bic_events_per_cell: int = 50
    """BIC does not penalize the choice of a partition, so it would select the highest order that is offered."""


CONFIG = DepthConfig()


def fit(
    data: Data | Scan,
    *,
    order: int | None = None,
    max_order: int | None = None,
    structure: Structure = "partition",
    criterion: Criterion = "evidence",
    alphabet: Iterable[Symbol] | None = None,
    prior: float | None = None,
    classes: Classes | None = None,
    start: Literal["contexts", "tree"] | Classes | Chain = "contexts",
    exact: bool = False,
    weights: ArrayLike | str | None = None,
    bins: int | Iterable[float] | None = None,
) -> Chain:
    """Fit a Markov chain to one or many sequences, with as few parameters as the data supports.

    Parameters
    ----------
    data
        Events, a path, a list of symbols or of sequences, an array, a series or a data frame.
    order
        The length of a context. By default it is selected.
    max_order
        The highest order to search.
    structure
        Which contexts may share probabilities: any ("partition"), those with a common suffix ("tree"), or none
        ("full").
    criterion
        "evidence" is the marginal likelihood, and "bic" the method of García and González-López (2011).
    alphabet
        The symbols, in order, whether observed or not.
    prior
        The pseudocount that smooths each class: 0 for maximum likelihood. The default is selected by leave-one-out.
    classes
        Fixed classes, as for `Chain.from_classes`. Only the probabilities are then estimated.
    start
        Where merging by BIC starts: single "contexts", the leaves of the BIC "tree", or given classes.
    exact
        With "bic", search all partitions of up to 18 contexts.
    weights
        How often each sequence counts: one number per sequence, or the name of a column. Scale survey weights to a
        mean of 1, because their sum acts as the sample size.
    bins
        Converts a numeric series to symbols: a number of quantile bins, or their edges. The chain keeps the edges.

    Examples
    --------
    >>> chain = fit(list("aab" * 100))
    >>> chain.order, chain.patterns
    (2, [['*b', 'ba'], ['aa']])
    """
    order = None if order is None else validate_integer("order", order)
    max_order = None if max_order is None else validate_integer("max_order", max_order)
    prior = validate_prior(prior, allow_zero=True)
    if order is not None and max_order is not None:
        raise InputError("pass order or max_order, not both: order fixes the order, and max_order bounds its selection")
    if isinstance(start, str):
        validate_choice("start", start, ("contexts", "tree"))
    plan = _create_plan(structure, criterion, order is not None, from_tree=start == "tree", exact=exact)
    if (start != "contexts" or exact) and (structure, criterion) != ("partition", "bic"):
        raise InputError("start and exact require the structure 'partition' and the criterion 'bic'")
    if classes is not None and (start != "contexts" or exact):
        raise InputError("classes are kept as they are given: to merge them, pass them as start instead")
    events = _apply_alphabet(_read_input(data, bins, has_weights=weights is not None), alphabet)
    sequence_weights = _validate_weights(events, weights) if isinstance(events, Events) else None
    options = {"order": order, "max_order": max_order, "structure": structure, "criterion": criterion}
    origin = Provenance.from_events(events, options)
    folds = count_folds(events) if weights is None else None
    if classes is not None or not isinstance(start, str):
        fixed = start if classes is None else classes
        chain = _fit_fixed_classes(events, fixed, order, prior, origin, sequence_weights)
        return (chain if classes is not None else _merge_fixed_classes(chain, plan, prior)).with_folds(folds)
    symbol_count = len(events.symbols)
    depth = order if order is not None else _choose_depth(events, max_order, plan)
    if structure == "full":
        validate_context_count(symbol_count, depth)
    validate_order(depth, symbol_count)
    log_progress("counting contexts")
    max_ngrams = None
    if order is None and max_order is None and len(events) > CONFIG.max_unbounded_events:
        max_ngrams = min(max(len(events) // CONFIG.min_events_per_ngram, 1 << 19), CONFIG.max_ngrams)
    counts = _count_sequences(events, sequence_weights, depth, max_ngrams)
    selected = select_model(counts, symbol_count, min(depth, counts.order), plan)
    return Chain.from_selected(selected, events.symbols, prior, origin).with_folds(folds)


def fit_counts(
    counts: NgramCounts,
    symbols: Iterable[Symbol],
    *,
    order: int | None = None,
    structure: Structure = "partition",
    prior: float | None = None,
    origin: Provenance | None = None,
) -> Chain:
    """Run `fit` on `counts`: at `order`, which is at most theirs, or by default at the best order up to theirs."""
    symbols, plan = validate_symbols(symbols), _create_plan(structure, "evidence", order is not None)
    selected = select_model(counts, len(symbols), counts.order if order is None else order, plan)
    return Chain.from_selected(selected, symbols, prior, origin)


def _apply_alphabet(events: Events | Scan, alphabet: Iterable[Symbol] | None) -> Events | Scan:
    """Return `events`, recoded by `alphabet` if there is one. Raise `InputError` if there are no events."""
    starts_with_event = isinstance(events, Events) and events.codes[:1].max(initial=-1) >= 0
    if not starts_with_event and not events.frequency.any():
        raise InputError("there are no events to fit: the data is empty, or contains only breaks")
    if alphabet is None:
        return events
    symbols = validate_symbols(alphabet)
    is_unknown = build_code_map(events.symbols, symbols)[:-1] == UNSEEN
    if is_unknown.any() and (is_unknown := is_unknown & (events.frequency > 0)).any():
        symbol = events.symbols[is_unknown.argmax()]
        raise InputError(f"the data has the symbol {symbol!r}, which the alphabet lacks. Add it to the alphabet.")
    return events.with_alphabet(symbols)


def get_sequence_values(events: Events, values: Any, name: str) -> NDArray[Any]:
    """Return one value per sequence, from as many `values`, one per event in input order, or a column name."""
    array = events.column(values).to_numpy() if isinstance(values, str) else np.asarray(values)
    is_by_event = isinstance(values, str) or array.shape != (events.n_sequences,)
    if is_by_event and array.shape != (len(events),):
        raise InputError(
            f"{name} must have one value for each of the {events.n_sequences:,} sequences or {len(events):,} events, "
            f"but its shape is {array.shape}"
        )
    is_missing = (array != array) | (np.equal(array, np.array(None)) if array.dtype == object else False)
    if is_missing.any():
        raise InputError(f"{name} has no value at index {is_missing.argmax():,}. Fill it in, or remove that sequence.")
    if not is_by_event:
        return array
    array = events.to_stream_order(array)
    by_sequence = array[events.offsets[:-1].clip(max=len(array) - 1)]
    if (varies := array != np.repeat(by_sequence, np.diff(events.offsets))).any():
        index = int(events.get_sequence_indices()[varies.argmax()])
        sequence = index if events.cases is None else events.cases[index]
        raise InputError(f"{name} must be constant within a sequence, but varies in the sequence {sequence!r}")
    return np.asarray(by_sequence)


def _read_input(data: Data | Scan, bins: int | Iterable[float] | None, *, has_weights: bool) -> Events | Scan:
    if bins is None and not has_weights:
        return as_events_or_scan(data)
    if isinstance(data, Scan):
        raise InputError("weights and bins need the events in memory: use read instead of scan")
    if bins is None:
        return as_events(data)
    from unbraid.io.binning import request_bins

    return as_events(data, like=request_bins(bins))


def _validate_weights(events: Events, weights: ArrayLike | str | None) -> Float64Array | None:
    if weights is None:
        return None
    values = get_sequence_values(events, weights, "weights")
    try:
        numbers = values.astype(np.float64)
    except ValueError as error:
        raise InputError(f"weights must be numbers: {error}") from None
    if not np.isfinite(numbers).all() or numbers.min() < 0 or not numbers @ np.diff(events.offsets):
        raise InputError("weights must be finite, 0 or more, and not all 0")
    return numbers


def _count_sequences(
    events: Events | Scan, weights: Float64Array | None, order: int, max_ngrams: int | None = None
) -> NgramCounts | PackedCounts:
    if weights is not None and isinstance(events, Events):
        return count_weighted(events, weights, max(order, 1))
    return count_packed(events, order=max(order, 1), max_ngrams=max_ngrams)


def _create_plan(structure: Structure, criterion: Criterion, order_given: bool, **options: bool) -> Selection:
    validate_choice("structure", structure, get_args(Structure))
    validate_choice("criterion", criterion, get_args(Criterion))
    return Selection(structure=structure, criterion=criterion, scores={}, order_given=order_given, **options)


def _choose_depth(events: Events | Scan, max_order: int | None, plan: Selection) -> int:
    symbol_count, log_size = len(events.symbols), log(max(len(events.symbols), 2))
    if max_order is not None:
        return max_order if plan.structure == "full" else min(max_order, get_max_order(symbol_count))
    depth = min(CONFIG.max_order, get_max_order(symbol_count))
    if len(events) > CONFIG.max_short_events:
        depth = min(depth, max(int(log(len(events)) / log_size), 2))
    if plan.structure == "full":
        return min(depth, int(log(min(len(events) * symbol_count, MAX_ENUMERATED_CONTEXTS)) / log_size))
    if plan.merges_contexts:
        max_contexts = 16 if plan.exact else min(len(events) / CONFIG.min_bic_events_per_cell / symbol_count, 1024)
        depth = min(depth, max(int(log(max_contexts) / log_size + 1e-9), 1))
        return fit(events, max_order=depth, structure="tree", criterion="bic").order
    return depth


def _fit_fixed_classes(
    events: Events | Scan,
    classes: Classes | Chain,
    order: int | None,
    prior: float | None,
    origin: Provenance,
    weights: Float64Array | None,
) -> Chain:
    if isinstance(classes, Chain):
        events, tree = _apply_alphabet(events, classes.symbols), classes.tree
    else:
        tree = ContextTree.from_classes(classes, events.symbols)
    order = tree.depth if order is None else order
    counts = _count_sequences(events, weights, order)
    counts = counts.to_counts() if isinstance(counts, PackedCounts) else counts
    return Chain(events.symbols, counts, tree=tree, order=order, prior=prior, origin=origin)


def _merge_fixed_classes(start: Chain, plan: Selection, prior: float | None) -> Chain:
    assert start.ngram_counts is not None
    validate_merge_size(start.n_classes, exact=plan.exact)
    score = create_bic_score(len(start.symbols), start.n_events)
    labels, bic = partition_by_bic(start.class_counts.to_count_rows(start.n_classes), score, exact=plan.exact)
    tree = replace(start.tree, labels=labels[start.tree.labels].astype(np.int32))
    tree = tree.sort_classes() if tree.depth == 1 else tree
    selection = msgspec.structs.replace(plan, scores={start.order: bic}, order_given=True)
    selected = SelectedModel(start.ngram_counts, tree, start.order, selection)
    return Chain.from_selected(selected, start.symbols, prior, start.origin)
