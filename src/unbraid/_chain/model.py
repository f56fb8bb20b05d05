"""The `Chain` model."""

from __future__ import annotations

from collections.abc import Iterable
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from unbraid._arrays import Float64Array, Int64Array, make_read_only
from unbraid._chain.analysis import StateSpace, SymbolAnalysis, find_typical_path
from unbraid._chain.context_tree import (
    Classes,
    Codes,
    Context,
    ContextNotation,
    ContextTree,
    enumerate_contexts,
    mark_boundaries,
)
from unbraid._chain.merging import Dendrogram
from unbraid._chain.parameters import (
    UNSEEN_PENALTY_BITS,
    FittedParameters,
    Predictor,
    build_transition_frame,
    compute_wilson_bounds,
)
from unbraid._chain.sampling import AliasSampler, SequenceRules
from unbraid._chain.selection import SelectedModel, Selection, estimate_stability, prune_counts, repeat_selection
from unbraid._chain.validation import (
    normalize_sparse_rows,
    parse_square_matrix,
    validate_counts,
    validate_prior,
    validate_probabilities,
    validate_symbols,
    validate_tree,
)
from unbraid._events import BREAK, UNSEEN, Events, Symbol
from unbraid._events.alphabet import build_code_map, extend_alphabet
from unbraid._model import Model, Provenance
from unbraid._scan import Scan, as_events_or_scan
from unbraid._stats import END, NgramCounts, count_ngrams, count_packed
from unbraid._stats.counting import FOLD_COUNT, count_folds
from unbraid._stats.counts import CountRows, SparseCounts
from unbraid._text import format_count
from unbraid.errors import InputError, create_rng, validate_integer, validate_probability
from unbraid.io import Data

if TYPE_CHECKING:
    import polars as pl


MAX_SAMPLED_EVENTS = 1 << 28


MAX_DENDROGRAM_LEAVES, MAX_DENDROGRAM_CELLS = 2000, 1 << 24


class Chain(Model):
    """A Markov chain: the next symbol depends on the last `order` symbols, its context.

    Contexts that share their probabilities form a class. A chain is either fitted to counts and smoothed, or has fixed
    probabilities. Create one with `unbraid.fit` or a `from_` method.

    >>> chain = Chain.from_matrix([[0.1, 0.9], [0.5, 0.5]], ["ping", "pong"])
    >>> chain.predict(["ping"])
    {'ping': 0.1, 'pong': 0.9}
    """

    order: int
    tree: ContextTree
    is_full: bool
    """Whether every context is its own class by construction."""
    ngram_counts: NgramCounts | None
    """The training counts, including sequence starts and ends. Their order may exceed `order`."""
    fixed_probabilities: SparseCounts | None
    fold_counts: NgramCounts | None = None
    """The result of `count_folds`, if the chain was fitted to many sequences."""
    selection: Selection | None
    """How a search selected the order and the classes, if one did."""
    prior_is_learned: bool
    _prior: float | None
    _symbols: tuple[Symbol, ...]

    def __init__(
        self,
        symbols: Iterable[Symbol],
        parameters: NgramCounts | SparseCounts | ArrayLike,
        *,
        tree: ContextTree | None = None,
        order: int | None = None,
        prior: float | None = None,
        prior_is_learned: bool = False,
        selection: Selection | None = None,
        origin: Provenance | None = None,
    ) -> None:
        symbols, is_full = validate_symbols(symbols), tree is None
        prior = validate_prior(prior, allow_zero=True)
        self._set_attributes(_symbols=symbols, _prior=prior, origin=origin or Provenance())
        counts = validate_counts(parameters, len(symbols)) if isinstance(parameters, NgramCounts) else None
        is_vector = isinstance(parameters, np.ndarray) and parameters.ndim == 1
        if order is None:
            order = tree.depth if tree is not None else counts.order if counts is not None else int(not is_vector)
        if counts is not None and order > counts.order:
            raise InputError(f"counts of order {counts.order} cannot give a chain of order {order}")
        tree = ContextTree.create_full(len(symbols), order) if tree is None else validate_tree(tree, len(symbols))
        if tree.depth > order:
            raise InputError(f"the classes have contexts of {tree.depth} symbols, which exceeds order {order}")
        fixed = parameters if isinstance(parameters, SparseCounts) else None
        if fixed is not None and fixed.rows[-1] != tree.n_classes - 1:
            raise InputError(f"the probabilities must have a row for each of the {tree.n_classes} classes")
        if not isinstance(parameters, NgramCounts | SparseCounts):
            shape = (len(symbols),) if is_vector and tree.n_classes == 1 else (tree.n_classes, len(symbols))
            names = ("the matrix", "symbol") if is_full else ("the probabilities", "class and symbol")
            fixed = SparseCounts.from_dense(np.atleast_2d(validate_probabilities(parameters, shape, *names)))
        self._set_attributes(order=order, tree=tree, is_full=is_full, ngram_counts=counts, fixed_probabilities=fixed)
        self._set_attributes(selection=selection, prior_is_learned=prior_is_learned or prior is None)

    @classmethod
    def from_matrix(
        cls, matrix: Any, symbols: Iterable[Symbol] | None = None, *, origin: Provenance | None = None
    ) -> Self:
        """Create a chain of order 1 from its transition matrix.

        Parameters
        ----------
        matrix
            `matrix[i][j]` is the probability that `symbols[j]` follows `symbols[i]`: an array, a SciPy sparse matrix,
            or a data frame, whose rows and columns are matched to the symbols by their labels.
        symbols
            Distinct strings or integers. The default is the labels of the data frame.
        origin
            The provenance to record, if the matrix derives from another model.
        """
        entries, symbols = parse_square_matrix(matrix, symbols, "the matrix", "probabilities, from 0 to 1")
        return cls(symbols, normalize_sparse_rows(entries, len(symbols)), origin=origin)

    @classmethod
    def from_counts(cls, counts: Any, symbols: Iterable[Symbol] | None = None, *, prior: float | None = 0) -> Self:
        """Estimate a chain of order 1 from a matrix of transition counts.

        Parameters
        ----------
        counts
            `counts[i][j]` is how often `symbols[j]` followed `symbols[i]`, in any form that `from_matrix` takes. A
            symbol whose row is empty is terminal.
        symbols
            As for `from_matrix`.
        prior
            As for `fit`. The default, 0, gives the maximum likelihood estimate.
        """
        entries, symbols = parse_square_matrix(counts, symbols, "counts", "finite numbers, 0 or more")
        if not len(entries.counts):
            raise InputError("counts must contain at least one transition")
        terminal = np.setdiff1d(entries.codes, entries.rows)
        ngrams = np.column_stack([np.append(entries.rows, terminal), np.append(entries.codes, terminal * 0 + END)])
        end_counts = np.bincount(entries.codes, entries.counts)[terminal].clip(2)  # A single end is not terminal.
        values = np.append(entries.counts, end_counts)
        values = values.astype(np.int64) if (values == np.rint(values)).all() and values.max() < 2**53 else values
        return cls(symbols, NgramCounts.from_ngrams(ngrams.astype(np.int32), values), prior=prior)

    @classmethod
    def from_shares(cls, shares: ArrayLike, symbols: Iterable[Symbol], *, origin: Provenance | None = None) -> Self:
        """Create a chain of order 0, whose symbols are independent.

        Parameters
        ----------
        shares
            The probability of each symbol.
        symbols, origin
            As for `from_matrix`.
        """
        symbols = validate_symbols(symbols)
        return cls(symbols, validate_probabilities(shares, (len(symbols),), "the shares", "symbol"), origin=origin)

    @classmethod
    def from_classes(cls, classes: Classes, probabilities: ArrayLike, symbols: Iterable[Symbol]) -> Self:
        """Create a chain of any order from its classes of contexts.

        Parameters
        ----------
        classes
            The contexts of each class. A short context covers all that end with it, unless a longer one is listed.
        probabilities
            `probabilities[i][j]` is the probability that `symbols[j]` follows a context of `classes[i]`.
        symbols
            Distinct strings or integers.

        Examples
        --------
        >>> Chain.from_classes([["*0", "11"], ["01"]], [[0.5, 0.5], [0.9, 0.1]], [0, 1]).predict([0, 1])
        {0: 0.9, 1: 0.1}
        """
        symbols = validate_symbols(symbols)
        return cls(symbols, probabilities, tree=ContextTree.from_classes(classes, symbols))

    @classmethod
    def from_ngram_counts(
        cls,
        counts: NgramCounts,
        symbols: Iterable[Symbol],
        *,
        tree: ContextTree | None = None,
        prior: float | None = None,
        origin: Provenance | None = None,
    ) -> Self:
        """Estimate a chain from `counts`, with the classes of `tree` (default: one per context)."""
        return cls(symbols, counts, tree=tree, prior=prior, origin=origin)

    @classmethod
    def from_selected(
        cls, selected: SelectedModel, symbols: Iterable[Symbol], prior: float | None, origin: Provenance | None
    ) -> Self:
        counts, tree, order, selection = selected
        return cls(symbols, counts, tree=tree, order=order, prior=prior, selection=selection, origin=origin)

    def with_folds(self, fold_counts: NgramCounts | None) -> Self:
        chain = copy(self)
        chain._set_attributes(fold_counts=fold_counts and validate_counts(fold_counts, FOLD_COUNT * len(self._symbols)))
        return chain

    # Structure.

    @property
    def symbols(self) -> list[Symbol]:
        return list(self._symbols)

    @property
    def classes(self) -> list[list[tuple[Symbol, ...]]]:
        """Every context of each class, oldest symbol first. `patterns` is the compact form."""
        contexts = enumerate_contexts(len(self._symbols), self.order)
        labels = self.tree.labels[self.tree.match_contexts(contexts)]
        classes: list[list[tuple[Symbol, ...]]] = [[] for _ in range(self.n_classes)]
        for context, label in zip(np.array(self._symbols, object)[contexts].tolist(), labels.tolist(), strict=True):
            classes[label].append(tuple(context))
        return classes

    @property
    def suffixes(self) -> list[list[tuple[Symbol, ...]]]:
        """For each class, the minimal set of suffixes that covers its observed contexts."""
        return [[tuple(self._symbols[code] for code in suffix) for suffix in members] for members in self._suffixes]

    @property
    def patterns(self) -> list[list[str]]:
        """`suffixes` as text, in which `*1` is every context that ends in 1."""
        return [[self._notation.format_suffix(suffix, self.order) for suffix in members] for members in self._suffixes]

    @property
    def n_classes(self) -> int:
        return self.tree.n_classes

    @property
    def n_parameters(self) -> int:
        """The number of free transition probabilities."""
        return self.n_classes * (len(self._symbols) - 1)

    @property
    def n_events(self) -> int:
        """The number of training events."""
        return 0 if self.fitted_parameters is None else round(float(self.fitted_parameters.symbol_counts.sum()))

    def class_of(self, context: Context) -> int:
        """Return the index in `classes` of `context`, oldest symbol first. Only its last `order` symbols matter."""
        if not self.order:
            return 0
        codes = self._notation.parse_context(context if isinstance(context, str | int) else [*context][-self.order :])
        node = int(self.tree.match_contexts(np.array([codes], np.int32))[0])
        if not self.tree.is_leaf[node] and len(self.tree.get_suffixes(np.array([node]))[0]) == len(codes):
            length = f"has {len(codes)}" if codes else "is empty"
            raise InputError(f"a context of this chain needs up to {self.order} symbols, and this one {length}")
        return int(self.tree.labels[node])

    def label(self, data: Data) -> Codes:
        """Return the class of each context of `data`, in input order: -1 if truncated, unobserved, or at a break."""
        events = self._read_events(data)
        codes = events.map_codes(self._symbols)
        rows = self.predictor.find_event_rows(codes, mark_boundaries(codes < 0, events.offsets))
        return events.to_input_order(np.where((rows < self.n_classes) & (codes != BREAK), rows, np.int32(-1)))

    # Parameters.

    @property
    def prior(self) -> float | None:
        """The pseudocount that smooths each class, distributed as the symbols are. None for fixed probabilities."""
        return None if self.fitted_parameters is None else self.fitted_parameters.prior

    @cached_property
    def probabilities(self) -> Float64Array:
        """`probabilities[class, symbol]`, smoothed if the chain is fitted."""
        return make_read_only(self.predictor.get_row_probabilities(0, self.n_classes))

    @cached_property
    def counts(self) -> NDArray[Any]:
        """`counts[class, symbol]`: the observed transitions. `to_frame` has them by context, with labels."""
        return make_read_only(self.class_counts.to_dense(0, self.n_classes, len(self._symbols)))

    @cached_property
    def matrix(self) -> Float64Array:
        """`matrix[i, j]` is the probability that `symbols[j]` follows `symbols[i]`, smoothed if the chain is fitted."""
        if self.order > 1:
            raise InputError(f"a chain of order {self.order} has no matrix: use probabilities, by class, or table()")
        return np.broadcast_to(self.probabilities if self.is_full else self.table(), (len(self._symbols),) * 2)

    def table(self) -> Float64Array:
        """Return `[context, symbol]`: the prediction after every context, in lexicographic order."""
        contexts = enumerate_contexts(len(self._symbols), self.order)
        return np.asarray(self.predictor.get_row_probabilities()[self.predictor.find_context_rows(contexts)])

    def to_frame(self, level: float = 0.95) -> pl.DataFrame:
        """Return a row for each context and next symbol.

        Parameters
        ----------
        level
            The confidence level of the interval.

        Returns
        -------
        polars.DataFrame
            `from` is the last symbol at order 1, and otherwise a pattern. `count` and its unsmoothed `estimate` are
            those of that context alone. `probability`, `lower` and `upper` are those of its class.
        """
        level = validate_probability("level", level, 0.95)
        return build_transition_frame(self.symbols, self.order, self.predictor, self.fitted_parameters, level)

    @cached_property
    def start_probabilities(self) -> Float64Array | None:
        """The probability that a sequence starts with each symbol, if the chain was fitted to several."""
        if self.fitted_parameters is None or self.fitted_parameters.start_counts is None:
            return None
        return make_read_only(self.predictor.get_row_probabilities(self.n_classes, self.n_classes + 1)[0])

    @cached_property
    def end_probabilities(self) -> Float64Array | None:
        """The probability that a sequence ends after each symbol, if the chain was fitted to several."""
        if self.fitted_parameters is None or self.fitted_parameters.start_counts is None:
            return None
        return make_read_only(self.fitted_parameters.end_probabilities)

    @property
    def terminal_symbols(self) -> list[Symbol]:
        """The symbols that always ended their sequence in the training data."""
        return [self._symbols[code] for code in np.flatnonzero(self._is_terminal).tolist()]

    @cached_property
    def marginal(self) -> Float64Array:
        """Each symbol's fraction of the training events. For fixed probabilities it is `stationary`."""
        return self.stationary if self.fitted_parameters is None else make_read_only(self.fitted_parameters.marginal)

    @cached_property
    def class_marginal(self) -> Float64Array:
        """Each class's fraction of the training transitions. For fixed probabilities it is `class_shares`."""
        fitted = self.fitted_parameters
        return self.class_shares if fitted is None else make_read_only(fitted.class_marginal)

    # Goodness of fit and uncertainty.

    @property
    def order_scores(self) -> dict[int, float]:
        """The best log marginal likelihood or BIC at each order searched, in nats. Higher is better."""
        return {} if self.selection is None else dict(self.selection.scores)

    @property
    def log_likelihood(self) -> float:
        """The maximum log-likelihood of the observed transitions, in nats."""
        counts = self.class_counts.counts
        return float((counts * np.log(counts / self.class_counts.get_row_totals())).sum())

    @property
    def bic(self) -> float:
        """`log_likelihood - n_parameters * ln(n_events) / 2`. Higher is better."""
        return self.log_likelihood - self.n_parameters * float(np.log(max(self.n_events, 1))) / 2

    def intervals(self, level: float = 0.95) -> Float64Array:
        """Return the lower and upper bounds of `probabilities` at confidence `level`, conditional on the classes."""
        return self.compute_class_intervals(0, self.n_classes, validate_probability("level", level, 0.95))

    def stability(self, resamples: int = 30, seed: int = 0) -> Float64Array:
        """Return each class's mean Jaccard index with its best match in refits to resampled counts.

        Parameters
        ----------
        resamples
            The number of Poisson bootstrap resamples.
        seed
            The seed of the resampling.
        """
        resamples, rng = validate_integer("resamples", resamples, 1), create_rng(seed)
        if self.ngram_counts is None or self.selection is None or self.is_full:
            return np.ones(self.n_classes)
        model = SelectedModel(self.ngram_counts, self.tree, self.order, self.selection)
        return estimate_stability(model, len(self._symbols), resamples, rng)

    def distance(self, first: int, second: int) -> float:
        """Return the distance between the classes `first` and `second`. BIC merges below `(symbols - 1) / 2`."""
        labels = [validate_integer("a class index", label, 0, self.n_classes - 1) for label in (first, second)]
        table = self._require_counts().class_counts.to_count_rows(self.n_classes).take_rows(np.array(labels))
        return float(self._merge_rows(table, ["first", "second"], np.arange(2)).linkage[0, 2])

    def dendrogram(self) -> Dendrogram:
        """Return the merges from the leaves of the tree to the classes, and on to a single class."""
        return self.build_dendrogram(np.flatnonzero(self.tree.is_leaf))

    # Prediction and simulation.

    def predict(self, history: Data = (), steps: int = 1) -> dict[Any, float]:
        """Return the probability of each symbol, `steps` events after `history`.

        Parameters
        ----------
        history
            The events so far, oldest first. Of several sequences, the last one counts.
        steps
            1 for the next event.

        Returns
        -------
        dict
            It has the extra key None, with the probability that the sequence has ended, if it can pass one of
            `terminal_symbols`. After any other symbol, the probabilities assume that the sequence continues.
        """
        steps, codes = validate_integer("steps", steps, 1), self._encode_history(history)
        fitted, probabilities = self.fitted_parameters, self.predict_codes(codes)
        ends = np.zeros(len(self._symbols)) if fitted is None else fitted.end_probabilities * self._is_terminal
        if len(codes) and codes[-1] >= 0:
            probabilities = probabilities * (1 - ends[codes[-1]])
        if steps > 1:
            probabilities = self._analysis.space.forecast_symbols(codes, probabilities, steps, ends)
        result: dict[Any, float] = dict(zip(self._symbols, probabilities.tolist(), strict=True))
        if ends.any() and (end_probability := 1 - float(probabilities.sum())) > 1e-12:
            result[None] = end_probability
        return result

    def predict_end(self, history: Data) -> float | None:
        """Return the probability that the sequence ends after `history`, if the chain was fitted to several."""
        codes, fitted = self._encode_history(history), self.fitted_parameters
        if fitted is None or self.end_probabilities is None or not len(codes) or codes[-1] < 0:
            return None
        node = self.tree.match_history(codes) % self.tree.node_count
        probability = fitted.node_end_probabilities[node]
        uses_symbol = probability < 0 or self._is_terminal[codes[-1]]
        return float(self.end_probabilities[codes[-1]] if uses_symbol else probability)

    def sample(self, n: int, seed: int = 0) -> Events:
        """Simulate `n` events with `seed`: one sequence, or consecutive ones if the chain has `terminal_symbols`."""
        if not self._is_terminal.any() or not validate_integer("n", n):
            return super().sample(n, seed)
        codes, offsets = self._sampler.sample_sequences(self._create_rules(None, None), n, None, create_rng(seed))
        return Events(codes, self.symbols, offsets)

    def sample_sequences(
        self, count: int, seed: int = 0, *, length: int | None = None, start: Symbol | None = None
    ) -> Events:
        """Simulate complete sequences.

        Parameters
        ----------
        count
            The number of sequences.
        seed
            The seed of the simulation.
        length
            The length of each sequence, unless a terminal symbol ends it sooner. By default a sequence ends as those of
            the training data did or, if the chain has none, at its first absorbing symbol.
        start
            The first symbol. By default it is drawn from `start_probabilities` or, if the chain has none, from its
            transient symbols or else its marginal distribution.
        """
        count, rng = validate_integer("count", count, 1, MAX_SAMPLED_EVENTS), create_rng(seed)
        rules = self._create_rules(None if length is None else validate_integer("length", length, 1), start)
        codes, offsets = self._sampler.sample_sequences(rules, MAX_SAMPLED_EVENTS, count, rng)
        if len(codes) == MAX_SAMPLED_EVENTS:
            raise InputError(f"the sequences exceed {MAX_SAMPLED_EVENTS:,} events. Pass a lower count or length.")
        return Events(codes, self.symbols, offsets)

    def score_sequences(self, data: Data) -> Float64Array:
        """Return the log-likelihood in nats of each sequence of `data`: of its events, conditional on its length."""
        events = self._read_events(data)
        bits = np.bincount(events.get_sequence_indices(), self._compute_surprisal(events), events.n_sequences)
        return np.asarray(0 - np.log(2) * bits)

    # Long-run behavior.

    @cached_property
    def stationary(self) -> Float64Array:
        """Each symbol's long-run fraction under `matrix` or `table`. `marginal` has the fractions of the data."""
        return make_read_only(self._analysis.long_run_fractions[0])

    @cached_property
    def class_shares(self) -> Float64Array:
        """Each class's long-run fraction."""
        by_match = self._analysis.long_run_fractions[1]
        return make_read_only(np.asarray(np.bincount(np.tile(self.tree.labels, 2), by_match)))

    @property
    def entropy_rate(self) -> float:
        """The long-run mean entropy of the next symbol, in bits."""
        entropies = self.predictor.rows.compute_entropies()[self.predictor.row_by_match]
        return float(self._analysis.long_run_fractions[1] @ entropies)

    def compute_first_passage_times(self, target: Symbol | Iterable[Symbol] | None = None) -> Float64Array:
        """Return the expected number of steps from each symbol until a target first occurs.

        It is 0 from a target, and inf unless a target is reached with probability 1. Terminal symbols are absorbing.
        Above order 1, the history before the starting symbol follows the stationary distribution or, if that
        symbol is transient, the training data.

        Parameters
        ----------
        target
            A symbol or several. By default the result is the matrix `[from, to]` for all of `symbols`.
        """
        if target is None:
            return self._analysis.compute_passage_time_matrix()
        targets = list(target) if isinstance(target, Iterable) and not isinstance(target, str) else [target]
        is_target = np.zeros(len(self._symbols), np.bool_)
        is_target[self._encode_symbols(targets, "target")] = True
        return self._analysis.compute_passage_times(is_target)

    def compute_absorption_probabilities(self, *, include_ends: bool = False) -> Float64Array:
        """Return `[i, j]`: the probability that `symbols[j]` is the first recurrent symbol from `symbols[i]` on.

        For an absorbing or terminal symbol, that is the probability of finishing in it. Smoothing would make every
        symbol recurrent, so a chain without terminal symbols is analyzed with its unsmoothed estimates.

        Parameters
        ----------
        include_ends
            Whether the end of a sequence absorbs it in its last symbol, whatever that is. By default an end after a
            symbol that is not terminal counts as censoring.
        """
        if include_ends and self.end_probabilities is None:
            raise InputError("include_ends needs a chain that was fitted to several sequences")
        analysis, fitted = self._analysis, self.fitted_parameters
        if fitted is not None and not include_ends and not self._is_terminal.any():
            fitted = replace(fitted, explicit_prior=0)
            analysis = SymbolAnalysis(StateSpace(fitted.predictor), self._is_terminal, fitted)
        return analysis.compute_absorption_probabilities(self._create_rules(None, None)[:2] if include_ends else None)

    def find_communicating_classes(self, *, closed_only: bool = False) -> list[list[Symbol]]:
        """Return the sets of symbols that can all follow each other, or with `closed_only` those with no exit.

        Smoothing makes every transition possible, so fit with `prior=0` for the structure of the observed ones.
        """
        classes = self._analysis.find_classes(closed_only=closed_only)
        return [[self._symbols[code] for code in members] for members in classes]

    @property
    def period(self) -> int:
        """The period of the chain, or the least common multiple of those of its closed classes. 1 is aperiodic."""
        return self._analysis.graph.compute_period()

    def typical_path(self, limit: int = 12) -> list[Symbol]:
        """Return a probable path of at most `limit` symbols, without self-transitions.

        A cycle ends with the symbol to which it returns: `["open", "read", "close", "open"]`.
        """
        counts = self.ngram_counts
        if not self.order or len(self._symbols) == 1:
            return [self._symbols[self.marginal.argmax()]]
        if self.order > 1 or not self.is_full:
            bigrams = count_ngrams(self.sample(10_000)) if counts is None else counts.reduce_order(1)
            return Chain(self._symbols, bigrams).typical_path(limit)
        first = 0 if counts is None else int(counts.count_starts(len(self._symbols)).argmax())
        path = find_typical_path(self.predictor.rows, self.marginal, first, self.end_probabilities, limit)
        return [self._symbols[code] for code in path]

    def update(self, data: Data | Scan) -> Chain:
        """Return a new chain, fitted with the same options to this chain's counts plus the sequences of `data`.

        New symbols are appended to the alphabet.
        """
        if self.ngram_counts is None:
            raise InputError("a chain with fixed probabilities has no counts to update: fit the data instead")
        events, depth = as_events_or_scan(data, like=self.reading), self.ngram_counts.order
        symbols = extend_alphabet(self.symbols, events.symbols)
        events = events.with_alphabet(symbols)
        if self.selection is not None and self.selection.thinned_from:
            new_counts = prune_counts(count_packed(events, order=depth), self.tree, self.selection.thinned_from)[0]
        else:
            new_counts = count_ngrams(events, order=depth)
        counts, prior = self.ngram_counts + new_counts, None if self.prior_is_learned else self.prior
        origin = self.origin.mark_rare_templates(events, is_update=True)
        if self.selection is None:
            tree = None if self.is_full else self.tree
            chain = Chain(symbols, counts, tree=tree, order=self.order, prior=prior, origin=origin)
        else:
            selected = repeat_selection(self.selection, self.order, counts, len(symbols), depth)
            chain = Chain.from_selected(selected, symbols, prior, origin)
        if self.fold_counts is None or (new_folds := count_folds(events)) is None:
            return chain
        folds, codes = np.divmod(np.arange(FOLD_COUNT * len(self._symbols)), len(self._symbols))
        return chain.with_folds(self.fold_counts.recode_symbols(folds * len(symbols) + codes) + new_folds)

    # The array interface, for the models that contain chains.

    @cached_property
    def fitted_parameters(self) -> FittedParameters | None:
        if self.ngram_counts is None:
            return None
        return FittedParameters(self.ngram_counts, self.tree, len(self._symbols), self._prior)

    @property
    def class_counts(self) -> SparseCounts:
        return SparseCounts.create_empty() if self.fitted_parameters is None else self.fitted_parameters.class_counts

    @cached_property
    def predictor(self) -> Predictor:
        if self.fixed_probabilities is not None:
            return Predictor.from_probabilities(self.fixed_probabilities, self.tree, self.stationary)
        return self._require_counts().predictor

    def compute_class_intervals(self, start: int, stop: int, level: float = 0.95) -> Float64Array:
        """Return `intervals` for the classes from `start` up to `stop`. Fixed probabilities have zero width."""
        probabilities = self.predictor.get_row_probabilities(start, stop)
        if self.ngram_counts is None:
            return np.stack([probabilities] * 2)
        counts = self.class_counts.to_dense(start, stop, len(self._symbols))
        return compute_wilson_bounds(counts, counts.sum(axis=1, keepdims=True), probabilities, level)

    def build_dendrogram(self, nodes: NDArray[np.intp]) -> Dendrogram:
        """Merge the leaves `nodes` of `tree`, or the classes if those are too many."""
        fitted, tree = self._require_counts(), self.tree
        limit = min(MAX_DENDROGRAM_LEAVES, MAX_DENDROGRAM_CELLS // len(self._symbols))
        if len(nodes) <= limit:
            names = [self._notation.format_suffix(suffix, self.order) for suffix in tree.get_suffixes(nodes)]
            table = fitted.leaf_counts.to_count_rows(tree.node_count).take_rows(nodes)
            return self._merge_rows(table, names, tree.labels[nodes].astype(np.int64))
        if self.n_classes > limit:
            raise InputError(f"a dendrogram shows at most {limit:,} classes, and this chain has {self.n_classes:,}")
        names = [patterns[0] + ", ..." * (len(patterns) > 1) for patterns in self.patterns]
        return self._merge_rows(fitted.class_counts.to_count_rows(self.n_classes), names, np.arange(self.n_classes))

    def predict_codes(self, codes: Codes) -> Float64Array:
        return self.predictor.predict_next(codes)

    def sample_codes(self, n: int, rng: np.random.Generator) -> Codes:
        return self._sampler.sample_codes(n, rng)

    def _compute_surprisal(self, events: Events) -> Float64Array:
        codes = events.map_codes(self._symbols)
        bits = self.predictor.compute_surprisal(codes, mark_boundaries(codes < 0, events.offsets))
        bits[codes == UNSEEN] = self.predictor.max_surprisal + UNSEEN_PENALTY_BITS
        return bits

    def _describe(self) -> str:
        symbols = ", ".join(map(repr, self._symbols[:5])) + (", ..." if len(self._symbols) > 5 else "")
        classes = "" if self.is_full else f"{format_count(self.n_classes, 'class')}, "
        source = "" if self.ngram_counts is None else f", from {format_count(self.n_events, 'event')}"
        return (
            f"order {self.order}, symbols [{symbols}], {classes}{format_count(self.n_parameters, 'parameter')}{source}"
        )

    def _encode_symbols(self, symbols: list[Any], name: str) -> Codes:
        codes = build_code_map(symbols, self._symbols)[:-1]
        if (codes == UNSEEN).any():
            raise InputError(f"{name} has {symbols[codes.argmin()]!r}, which is not a symbol of {self!r}")
        return codes

    def _encode_history(self, history: Data) -> Codes:
        if isinstance(history, list | tuple | np.ndarray) and len(history) == 0:
            return np.empty(0, np.int32)
        events = self._read_events(history)
        start = int(events.offsets[:-1].max(initial=0))
        context = events.codes[start:][-max(self.order, 1) :].tolist()
        self._encode_symbols([events.symbols[code] for code in context if code >= 0], "history")
        return events.map_codes(self._symbols)[start:]

    def _create_rules(self, length: int | None, start: Symbol | None) -> SequenceRules:
        fitted, has_ends = self.fitted_parameters, self.end_probabilities is not None
        node_ends, symbol_ends = np.full(self.tree.node_count, -1.0), self._is_terminal.astype(np.float64)
        first_codes = self._encode_symbols([] if start is None else [start], "start")
        if not has_ends:
            closed = self._analysis.find_classes(closed_only=True)
            recurrent = np.concatenate(closed)
            if start is None:
                first_codes = np.setdiff1d(np.arange(len(self._symbols)), recurrent).astype(np.int32)
            if length is None and len(recurrent) > len(closed):
                raise InputError(
                    "this chain was not fitted to several sequences, and does not always reach an absorbing symbol, "
                    "so its sequences have no end. Pass a length."
                )
            symbol_ends[recurrent] = symbol_ends[recurrent] if length else 1
        elif length is None and fitted is not None:
            node_ends, symbol_ends = fitted.node_end_probabilities, np.maximum(symbol_ends, fitted.end_probabilities)
        return SequenceRules(node_ends, symbol_ends, first_codes, length or 1 << 62)

    def _require_counts(self) -> FittedParameters:
        if self.fitted_parameters is None:
            raise InputError("distances need counts, and this chain has fixed probabilities: fit one to data")
        return self.fitted_parameters

    def _merge_rows(self, table: CountRows, names: list[str], labels: Int64Array) -> Dendrogram:
        pooled = table.sum_by_label(np.arange(len(names)), len(self._symbols), len(names))
        return Dendrogram.from_leaves(names, labels, pooled, self.n_events)

    @cached_property
    def _is_terminal(self) -> NDArray[np.bool_]:
        fitted = self.fitted_parameters
        return np.zeros(len(self._symbols), np.bool_) if fitted is None else fitted.is_terminal

    @cached_property
    def _analysis(self) -> SymbolAnalysis:
        if self.fixed_probabilities is None:
            return SymbolAnalysis(StateSpace(self.predictor), self._is_terminal, self.fitted_parameters)
        uniform = np.full(len(self._symbols), 1 / len(self._symbols))  # `predictor` needs the stationary distribution.
        predictor = Predictor.from_probabilities(self.fixed_probabilities, self.tree, uniform)
        return SymbolAnalysis(StateSpace(predictor), self._is_terminal, None)

    @cached_property
    def _sampler(self) -> AliasSampler:
        return AliasSampler.from_predictor(self.predictor)

    @cached_property
    def _suffixes(self) -> list[list[tuple[int, ...]]]:
        return self.tree.list_class_suffixes()

    @cached_property
    def _notation(self) -> ContextNotation:
        return ContextNotation(self._symbols)
