"""The long-run behavior of a chain: stationary distribution, forecasts, passage times, absorption and classes.

A chain of any order becomes a sparse first-order graph over contexts, whose results are then averaged by symbol.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from unbraid._arrays import Float64Array, Int64Array
from unbraid._chain.context_tree import Codes, enumerate_contexts, mark_boundaries
from unbraid._chain.parameters import FittedParameters, Predictor, ProbabilityRows
from unbraid._chain.sampling import AliasSampler
from unbraid._chain.transition_graph import (
    AUXILIARY,
    CONFIG,
    Mask,
    TransitionGraph,
)
from unbraid._events import BREAK
from unbraid._stats import START, NgramCounts
from unbraid._stats.counts import expand_ranges
from unbraid.errors import InputError

START_DIGIT, FIRST_SYMBOL_DIGIT = 1, 2


PATH_ORIGIN_COUNT = 20
"""Typical paths start from this many of the most frequent symbols."""


MIN_RELATIVE_PROBABILITY = 0.25
"""A transition to a new symbol is preferred down to this fraction of the maximum, so that a path exits retry loops."""


MIN_RELATIVE_FLOW = 0.9
"""Paths within this fraction of the maximum probability flow tie. A cycle wins the tie, and then the shortest path."""


def compute_context_distribution(table: Float64Array) -> Float64Array:
    """Return the Cesàro limit over the contexts of `table[context, symbol]`, from a uniform start."""
    size = len(table)
    if size > CONFIG.max_dense_size or not (table > 0).all():
        return TransitionGraph.from_table(table).compute_stationary(np.full(size, 1 / size))
    # The chain is irreducible, so the last balance equation is redundant and the normalization replaces it.
    cells, right_side = np.arange(table.size), np.zeros(size)
    equations = np.bincount(cells % size * size + cells // table.shape[1], table.ravel(), size * size).reshape(size, -1)
    np.fill_diagonal(equations, 0)
    np.fill_diagonal(equations, -equations.sum(axis=0))
    equations[-1] = right_side[-1] = 1
    return np.asarray(np.maximum(np.linalg.solve(equations, right_side), 0), np.float64)


class StateSpaceTooLargeError(InputError):
    """The chain has too many contexts or transitions for exact analysis."""


@dataclass(frozen=True, eq=False)
class StateSpace:
    """The states are the substrings of the tree's suffixes, which is the least set that determines the next state.

    A state's *key* has a digit per symbol, with the newest lowest. Its *anchor* is its longest suffix that some state
    extends by one symbol. The next state depends only on the anchor and the new symbol.
    """

    predictor: Predictor

    @property
    def symbol_count(self) -> int:
        return len(self.predictor.rows.base)

    @cached_property
    def keys(self) -> Int64Array:
        """The sorted keys of the states. The first `symbol_count` are the single symbols."""
        tree, row_by_match, powers = self.predictor.tree, self.predictor.row_by_match, self._powers
        node_keys, parts = np.zeros(tree.node_count, np.int64), [np.arange(self.symbol_count) + FIRST_SYMBOL_DIGIT]
        has_start_row = row_by_match[tree.node_count :] != row_by_match[: tree.node_count]
        for depth, level in enumerate(tree.levels[1:], 1):
            digits = tree.codes[level].astype(np.int64) + FIRST_SYMBOL_DIGIT
            node_keys[level] = node_keys[tree.parents[level]] + digits * powers[depth - 1]
            parts += [node_keys[level], node_keys[level][has_start_row[level]] + START_DIGIT * powers[depth]]
        keys = prefixes = np.unique(np.concatenate(parts))
        while len(prefixes := np.setdiff1d(prefixes // self._radix, np.append(keys, [0, START_DIGIT]))):
            keys = np.union1d(keys, prefixes)
        return keys

    @cached_property
    def codes(self) -> Int64Array:
        """Each state's last symbol."""
        return self.keys % self._radix - FIRST_SYMBOL_DIGIT

    @cached_property
    def matches(self) -> Codes:
        """Each state's result of `ContextTree.match_contexts`."""
        digits = self.keys[:, None] // self._powers[-2::-1] % self._radix
        contexts = np.append([BREAK, START], np.arange(self.symbol_count)).astype(np.int32)[digits]
        return self.predictor.tree.match_contexts(contexts)

    @cached_property
    def is_complete(self) -> Mask:
        """Whether each state has the maximum length, and determines a leaf of the tree."""
        lengths, tree = np.searchsorted(self._powers, self.keys, side="right"), self.predictor.tree
        return np.asarray(tree.is_leaf[self.matches % tree.node_count] & (lengths == lengths.max()))

    @cached_property
    def graph(self) -> TransitionGraph:
        """The chain of `Chain.matrix` or `Chain.table`, which ignores sequence ends."""
        rows, state_count = self.predictor.rows, len(self.keys)
        row, anchor = self.predictor.row_by_match[self.matches].astype(np.int64), self._find_anchors(self.keys)
        nodes, node_count, edges = np.arange(state_count), state_count, []
        lengths = np.diff(rows.offsets)
        if lengths[row].sum() > CONFIG.max_unshared_transitions:
            pairs, group = np.unique(row * len(self._anchors) + anchor, return_inverse=True)
            if 2 * lengths[pairs // len(self._anchors)].sum() < lengths[row].sum():
                edges.append((nodes, state_count + group, np.ones(state_count)))
                row, anchor = np.divmod(pairs, len(self._anchors))
                nodes, node_count = state_count + np.arange(len(pairs)), state_count + len(pairs)
        if self.predictor.tree.depth > 1 and (edge_count := lengths[row].sum()) > CONFIG.max_transitions:
            raise StateSpaceTooLargeError(
                f"the chain has {edge_count:,} transitions between contexts, and the limit for analysis is "
                f"{CONFIG.max_transitions:,}. Fit it with a lower max_order."
            )
        entries, sizes = expand_ranges(rows.offsets, row)
        targets = self._find_next_states(np.repeat(anchor, sizes), rows.codes[entries])
        edges.append((np.repeat(nodes, sizes), targets, rows.values[entries]))
        if (is_smoothed := rows.backoff[row] > 0).any():
            edges.append((nodes[is_smoothed], node_count + anchor[is_smoothed], rows.backoff[row[is_smoothed]]))
            edges += self._build_backoff_edges(node_count)
            node_count += len(self._anchors)
        codes = np.full(node_count, AUXILIARY)
        codes[:state_count] = self.codes
        sources, targets, weights = map(np.concatenate, zip(*edges, strict=True))
        return TransitionGraph(sources, targets, weights, codes)

    def forecast_symbols(
        self, history: Codes, first_step: Float64Array, steps: int, end_probabilities: Float64Array
    ) -> Float64Array:
        """Return the distribution of the symbol `steps` after `history`, given that of the next symbol.

        A sequence ends after each symbol with its element of `end_probabilities`, so the result may sum to less than 1.
        """
        graph, context = self.graph, np.append(START, history[-len(self._powers) :].clip(BREAK))
        anchors = self._find_anchors(self._encode_contexts(context[None])).repeat(self.symbol_count)
        mass = np.bincount(self._find_next_states(anchors, np.arange(self.symbol_count)), first_step, graph.size)
        survival = 1 - np.append(end_probabilities, 1)[graph.codes]
        if graph.size <= CONFIG.max_dense_size:
            transposed = graph.advance_distribution(np.diag(survival))
            mass = np.linalg.matrix_power(transposed, steps - 1) @ mass
        else:
            for _ in range(steps - 1):
                previous, mass = mass, graph.advance_distribution(mass * survival)
                if np.abs(mass - previous).sum() < 1e-15:
                    break
        result = self.sum_by_symbol(mass[: len(self.keys)].clip(0))
        return result if end_probabilities.any() else result / result.sum()  # Rounding errors grow with `steps`.

    def count_states(self, counts: NgramCounts) -> Float64Array:
        """Return how many of the events of `counts` led to each state."""
        is_event = counts.ngrams[:, -1] >= 0
        states = self._find_longest_suffixes(self._encode_contexts(counts.ngrams[is_event]), self.keys)
        return np.asarray(np.bincount(states, counts.counts[is_event], len(self.keys)), np.float64)

    def sum_by_symbol(self, by_state: Float64Array) -> Float64Array:
        return np.asarray(np.bincount(self.codes, by_state, self.symbol_count), np.float64)

    @property
    def _radix(self) -> int:
        return self.symbol_count + FIRST_SYMBOL_DIGIT

    @cached_property
    def _powers(self) -> Int64Array:
        depth = max(self.predictor.tree.depth, 1)
        if self._radix ** (depth + 1) >= 1 << 63:
            raise StateSpaceTooLargeError(f"contexts of {depth} symbols are too long for analysis: use a lower order")
        return self._radix ** np.arange(depth + 1)

    @cached_property
    def _anchors(self) -> Int64Array:
        """The sorted keys that some state extends. The first is 0, the empty context."""
        return np.unique(self.keys // self._radix)

    def _encode_contexts(self, contexts: Codes) -> Int64Array:
        """Return the key of the last symbols of each row. No state contains a break, whose digit is 0."""
        contexts = contexts[:, 1 - len(self._powers) :]
        digits = np.where(contexts >= 0, contexts + FIRST_SYMBOL_DIGIT, START_DIGIT * (contexts == START))
        return np.asarray(digits @ self._powers[contexts.shape[1] - 1 :: -1])

    def _drop_oldest(self, keys: Int64Array) -> Int64Array:
        return np.asarray(keys % self._powers[np.searchsorted(self._powers, keys, side="right").clip(1) - 1])

    def _find_longest_suffixes(self, keys: Int64Array, candidates: Int64Array) -> Int64Array:
        """Return the index in the sorted `candidates` of the longest suffix of each of `keys`."""
        indices = np.searchsorted(candidates, keys).clip(max=len(candidates) - 1)
        if len(missing := np.flatnonzero(candidates[indices] != keys)):
            indices[missing] = self._find_longest_suffixes(self._drop_oldest(keys[missing]), candidates)
        return indices

    def _find_anchors(self, keys: Int64Array) -> Int64Array:
        return self._find_longest_suffixes(keys, self._anchors)

    def _find_next_states(self, anchors: Int64Array, codes: Codes | Int64Array) -> Int64Array:
        if len(self._anchors) == 1:
            return codes.astype(np.int64)
        return self._find_longest_suffixes(self._anchors[anchors] * self._radix + codes + FIRST_SYMBOL_DIGIT, self.keys)

    def _build_backoff_edges(self, first_node: int) -> list[tuple[Int64Array, Int64Array, Float64Array]]:
        """Give each anchor an auxiliary node that emits a symbol from the base distribution.

        It acts as the node of the anchor without its oldest symbol, corrected for the states that extend the anchor.
        So smoothing takes three edges per state, not one per state and symbol.
        """
        states, anchors = np.arange(len(self.keys)), np.arange(1, len(self._anchors))
        nodes = first_node + np.searchsorted(self._anchors, self.keys // self._radix)
        weights = self.predictor.rows.base[self.codes]
        longer = slice(self.symbol_count, None)
        shorter_states = np.searchsorted(self.keys, self._drop_oldest(self.keys[longer]))
        shorter_anchors = np.searchsorted(self._anchors, self._drop_oldest(self._anchors[1:]))
        return [
            (nodes, states, weights),
            (nodes[longer], shorter_states, -weights[longer]),
            (first_node + anchors, first_node + shorter_anchors, np.ones(len(anchors))),
        ]


@dataclass(frozen=True, eq=False)
class SymbolAnalysis:
    """Results by symbol, for the chain in which the symbols `is_terminal` are absorbing."""

    space: StateSpace
    is_terminal: Mask
    fitted: FittedParameters | None

    @cached_property
    def stationary(self) -> Float64Array:
        """By state, ignoring `is_terminal`. A reducible chain starts from the data's symbols, or any full context."""
        space, mass = self.space, np.zeros(self.space.graph.size)
        if self.fitted is not None:
            mass[: space.symbol_count] = self.fitted.marginal
        else:
            mass[: len(space.keys)] = space.is_complete / space.is_complete.sum()
        return space.graph.compute_stationary(mass)[: len(space.keys)]

    @cached_property
    def long_run_fractions(self) -> tuple[Float64Array, Float64Array]:
        """The stationary distribution of the last symbol, and of the match of the context in the tree."""
        predictor, tree, symbol_count = self.space.predictor, self.space.predictor.tree, self.space.symbol_count
        if self.fitted is None and not tree.depth:
            return predictor.get_row_probabilities(0, 1)[0], np.array([1.0, 0.0])
        if self.fitted is None and symbol_count ** (tree.depth + 1) <= CONFIG.max_dense_table_cells:
            contexts = enumerate_contexts(symbol_count, tree.depth)
            codes, matches = contexts[:, -1], tree.match_contexts(contexts)
            weights = compute_context_distribution(predictor.get_row_probabilities()[tree.labels[matches]])
        else:
            try:
                codes, matches, weights = self.space.codes.astype(np.int32), self.space.matches, self.stationary
            except StateSpaceTooLargeError:
                sampler, rng = AliasSampler.from_predictor(predictor), np.random.default_rng(0)
                codes = sampler.sample_codes(CONFIG.stationary_sample_size, rng)
                matches = tree.match_events(codes, mark_boundaries(codes < 0, np.array([0, len(codes)]))[:-1])
                weights = np.full(len(codes), 1 / len(codes))
        by_match = np.bincount(matches, weights, 2 * tree.node_count)
        return np.bincount(codes, weights, symbol_count).astype(np.float64), by_match.astype(np.float64)

    @cached_property
    def graph(self) -> TransitionGraph:
        return self.space.graph.make_absorbing(np.append(self.is_terminal, False)[self.space.graph.codes])

    def compute_passage_times(self, is_target: Mask) -> Float64Array:
        graph = self.graph
        return self._average_by_symbol(graph, graph.compute_hitting_times(np.append(is_target, False)[graph.codes]))

    def compute_passage_time_matrix(self) -> Float64Array:
        graph, count = self.graph, self.space.symbol_count
        self._validate_result_size(count, "Pass a target symbol.")
        is_first_order = len(self.space.keys) == count
        if count > 64 and is_first_order and np.ptp(graph.components[0][:count]) == 0 and self.stationary.min() > 1e-9:
            # One inversion replaces a solve per target (Kemeny and Snell, 1960), but its error grows as 1 / stationary.
            transposed = graph.advance_distribution(np.eye(graph.size, count))[:count]
            fundamental = np.linalg.inv(np.eye(count) - transposed.T + self.stationary)
            return np.asarray((np.diag(fundamental) - fundamental) / self.stationary)
        return np.column_stack([self.compute_passage_times(np.arange(count) == code) for code in range(count)])

    def compute_absorption_probabilities(self, ends: tuple[Float64Array, Float64Array] | None) -> Float64Array:
        """With `ends`, the probabilities by node and by symbol of `SequenceRules`, the end of a sequence absorbs it."""
        graph, count = self.graph, self.space.symbol_count
        self._validate_result_size(graph.size, "Fit the chain with a lower max_order or fewer symbols.")
        if ends is not None:
            by_node, by_symbol = ends[0][self.space.matches % len(ends[0])], ends[1][self.space.codes]
            by_state = np.where((by_node < 0) | (by_symbol == 1), by_symbol, by_node)
            graph = graph.add_exits(np.append(by_state, np.zeros(graph.size - len(by_state))))
        codes, by_start = graph.compute_absorption()
        probabilities = np.zeros((count, count))
        probabilities[:, codes] = self._average_by_symbol(graph, by_start)
        return probabilities

    def find_classes(self, *, closed_only: bool) -> list[list[int]]:
        """Return the communicating classes, each sorted by code, in the order of their first codes."""
        labels, is_recurrent = self.graph.merge_states(self.space.symbol_count).components
        classes: dict[int, list[int]] = {}
        for code, label in enumerate(labels[: self.space.symbol_count].tolist()):
            if is_recurrent[code] or not closed_only:
                classes.setdefault(label, []).append(code)
        return list(classes.values())

    def _average_by_symbol(self, graph: TransitionGraph, by_node: Float64Array) -> Float64Array:
        """Average over the states that end in each symbol, by their stationary probabilities.

        A transient symbol has none, so its states are weighted by their counts. Without counts, it takes the state that
        consists of that symbol alone.
        """
        count, state_count = self.space.symbol_count, len(self.space.keys)
        if state_count == count:
            return by_node[:count]
        from scipy.sparse import csr_array

        weights = self.stationary * ((self.stationary > 1e-13) & graph.components[1][:state_count])
        if self.fitted is not None and (is_transient := self.space.sum_by_symbol(weights) == 0).any():
            weights += self.space.count_states(self.fitted.ngram_counts) * is_transient[self.space.codes]
        weights[:count] += self.space.sum_by_symbol(weights) == 0
        states = np.flatnonzero(weights)
        codes = graph.codes[states]
        weights = weights[states] / self.space.sum_by_symbol(weights)[codes]
        return np.asarray(csr_array((weights, (codes, states)), shape=(count, len(by_node))) @ by_node)

    def _validate_result_size(self, row_count: int, remedy: str) -> None:
        if (cell_count := row_count * self.space.symbol_count) > CONFIG.max_result_cells:
            limit = CONFIG.max_result_cells
            raise InputError(f"this result needs {cell_count:,} numbers, and the limit is {limit:,}. {remedy}")


def find_typical_path(
    rows: ProbabilityRows, marginal: Float64Array, first: int, end_probabilities: Float64Array | None, limit: int
) -> list[int]:
    """Return the greedy path of a first-order chain that carries the most probability flow.

    With `end_probabilities` the path starts at `first`. Otherwise a cycle starts where the path from `first` enters it.
    """
    if end_probabilities is not None:
        return _follow_greedy_path(first, rows, marginal, end_probabilities, limit)[1]
    origins = {first, *np.argsort(-marginal, kind="stable")[:PATH_ORIGIN_COUNT].tolist()}
    paths = {origin: _follow_greedy_path(origin, rows, marginal, np.zeros_like(marginal), limit) for origin in origins}
    max_flow = max(flow for flow, _ in paths.values())
    tied = [path for flow, path in paths.values() if flow >= MIN_RELATIVE_FLOW * max_flow]
    best = min(tied, key=lambda path: (path[0] != path[-1], len(path), path[0] != first, path))
    if best[0] != best[-1]:
        return best
    entry = next((best.index(code) for code in paths[first][1] if code in best), 0)
    return best[entry:-1] + best[: entry + 1] if entry else best


def _follow_greedy_path(
    origin: int, rows: ProbabilityRows, marginal: Float64Array, end_probabilities: Float64Array, limit: int
) -> tuple[float, list[int]]:
    """Move to the most probable new symbol while one qualifies. Then close the cycle, unless an end is likelier."""
    path, flow = [origin], 0.0
    while len(path) < limit and path[-1] not in path[:-1]:
        current, end_probability = path[-1], end_probabilities[path[-1]]
        entries = slice(rows.offsets[current], rows.offsets[current + 1])
        codes = rows.codes[entries]
        probabilities = np.where(codes == current, 0, rows.values[entries]) * (1 - end_probability)
        if probabilities.sum() <= end_probability:
            break
        priority = np.where(np.isin(codes, path), np.where(codes == origin, 1, 0), 2)
        threshold = MIN_RELATIVE_PROBABILITY * probabilities.max()
        best = np.where(probabilities >= threshold, priority + probabilities / 2, -1).argmax()
        if not priority[best] and end_probability >= threshold:
            break
        path.append(int(codes[best]))
        flow += marginal[current] * probabilities[best]
    return flow, path
