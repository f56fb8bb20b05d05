"""A first-order chain as a sparse graph: its classes, stationary distribution and passage times."""

from dataclasses import dataclass
from functools import cached_property
from math import lcm
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from unbraid._arrays import Float64Array, Int64Array

type Mask = NDArray[np.bool_]
type SparseMatrix = Any
"""A `scipy.sparse.csr_array`. SciPy is imported on first use, because most commands do not need it."""

AUXILIARY = -1


@dataclass(frozen=True)
class AnalysisConfig:
    max_dense_size: int = 256
    max_dense_size_for_many_columns: int = 6000
    min_dense_fraction: float = 0.5
    """A system with this fraction of nonzero elements is solved as dense at any size."""
    max_banded_cost: float = 2e8
    """The limit on size times bandwidth squared, which bounds the cost of LU factorization."""
    max_krylov_iterations: int = 1000
    tolerance: float = 1e-12
    """The relative residual at which BiCGSTAB stops."""
    max_transitions: int = 1 << 25
    """The limit on the edges of a chain of order 2 or more: about 2 GB at the peak."""
    max_unshared_transitions: int = 1 << 16
    """Above this many edges, states with the same row and the same anchor share an auxiliary node."""
    max_result_cells: int = 1 << 26
    max_dense_table_cells: int = 1 << 16
    """Up to this size, fixed probabilities get their stationary distribution from the full table, without SciPy."""
    stationary_sample_size: int = 1 << 22
    """The simulated events from which long-run values are estimated when a chain is too large for exact analysis."""


CONFIG = AnalysisConfig()


@dataclass(frozen=True, eq=False)
class TransitionGraph:
    """A transition matrix in COO form, over states and auxiliary nodes.

    A step from an auxiliary node takes no time. Such nodes factor out what many rows share, such as their smoothing.
    Their rows sum to 1, but may contain negative corrections.
    """

    sources: Int64Array
    targets: Int64Array
    weights: Float64Array
    codes: Int64Array
    """For each node: the last symbol of the state, or `AUXILIARY`."""

    @classmethod
    def from_table(cls, table: Float64Array) -> Self:
        """Build the graph of the contexts of `table[context, symbol]`, which are in lexicographic order."""
        cells, (size, symbol_count) = np.flatnonzero(table), table.shape
        return cls(cells // symbol_count, cells % size, table.ravel()[cells], np.arange(size) % symbol_count)

    @property
    def size(self) -> int:
        return len(self.codes)

    @property
    def is_state(self) -> Mask:
        return np.asarray(self.codes != AUXILIARY)

    @cached_property
    def matrix(self) -> SparseMatrix:
        return build_sparse_matrix(self.weights, self.sources, self.targets, self.size)

    @cached_property
    def components(self) -> tuple[Int64Array, Mask]:
        """Each node's strongly connected component, and whether the node is recurrent."""
        from scipy.sparse.csgraph import connected_components

        sources, targets = self._edges
        count, labels = connected_components(build_sparse_matrix(1, sources, targets, self.size), connection="strong")
        has_exit = np.zeros(count, np.bool_)
        has_exit[labels[sources[labels[sources] != labels[targets]]]] = True
        return labels.astype(np.int64), ~has_exit[labels]

    def add_exits(self, probabilities: Float64Array) -> TransitionGraph:
        """Move each node, with its element of `probabilities`, to a new absorbing state with the same symbol."""
        exiting = np.flatnonzero(probabilities > 0)
        codes, exits = np.unique(self.codes[exiting], return_inverse=True)
        new_nodes = self.size + np.arange(len(codes))
        return TransitionGraph(
            np.concatenate([self.sources, exiting, new_nodes]),
            np.concatenate([self.targets, new_nodes[exits], new_nodes]),
            np.concatenate([self.weights * (1 - probabilities[self.sources]), probabilities[exiting], codes * 0 + 1]),
            np.append(self.codes, codes),
        )

    def make_absorbing(self, is_absorbing: Mask) -> TransitionGraph:
        if not is_absorbing.any():
            return self
        keep, loops = ~is_absorbing[self.sources], np.flatnonzero(is_absorbing)
        sources, targets = np.append(self.sources[keep], loops), np.append(self.targets[keep], loops)
        return TransitionGraph(sources, targets, np.append(self.weights[keep], np.ones(len(loops))), self.codes)

    def advance_distribution(self, mass: Float64Array) -> Float64Array:
        """Return `mass[node]`, or `mass[node, column]`, one time step later."""
        is_auxiliary = (~self.is_state).reshape(-1, *[1] * (mass.ndim - 1))
        mass = self.matrix.T @ mass
        while (pending := mass * is_auxiliary).any():
            mass = mass - pending + self.matrix.T @ pending
        return np.asarray(mass)

    def compute_stationary(self, initial: Float64Array) -> Float64Array:
        """Return the Cesàro limit from `initial`, which periodic and reducible chains also have."""
        labels, is_recurrent = self.components
        # Each closed class is solved relative to one state, which must not have a negligible probability.
        estimate = self.is_state / self.size
        for _ in range(16):
            estimate = (estimate + self.matrix.T @ estimate) / 2
        states = np.flatnonzero(is_recurrent & self.is_state)
        states = states[np.argsort(-estimate[states], kind="stable")]
        references = states[np.unique(labels[states], return_index=True)[1]]
        mass, is_unknown = np.zeros(self.size), is_recurrent.copy()
        mass[references], is_unknown[references] = 1, False
        mass[is_unknown] = self._solve(is_unknown, (self.matrix.T @ mass)[is_unknown], transpose=True)
        mass = np.maximum(mass, 0) * self.is_state
        if len(references) > 1:
            visits = np.zeros(self.size)
            visits[~is_recurrent] = self._solve(~is_recurrent, initial[~is_recurrent], transpose=True)
            inflow = np.bincount(labels, initial + self.matrix.T @ visits)
            mass[states] *= inflow[labels[states]].clip(0) / np.bincount(labels, mass)[labels[states]]
        return np.asarray(mass / mass.sum())

    def compute_hitting_times(self, is_target: Mask) -> Float64Array:
        """Return the expected steps from each node to a target: inf unless one is reached with probability 1."""
        labels, _ = self.components
        is_finite = np.ones(self.size, np.bool_)
        if labels.any():
            is_finite = ~self._find_ancestors(~self._find_ancestors(is_target, is_target), is_target)
        times, is_unknown = np.where(is_finite, 0.0, np.inf), is_finite & ~is_target
        times[is_unknown] = self._solve(is_unknown, self.is_state[is_unknown].astype(np.float64))
        return times

    def compute_absorption(self) -> tuple[Int64Array, Float64Array]:
        """Return the symbols of the recurrent states, and `[node, symbol]`: which of them is entered first."""
        is_final = self.components[1] & self.is_state
        codes, columns = np.unique(self.codes[is_final], return_inverse=True)
        probabilities = np.zeros((self.size, len(codes)))
        probabilities[np.flatnonzero(is_final), columns] = 1
        probabilities[~is_final] = self._solve(~is_final, (self.matrix @ probabilities)[~is_final])
        return codes, probabilities.clip(0, 1)

    def compute_period(self) -> int:
        """Return the least common multiple of the periods of the closed classes."""
        from scipy.sparse.csgraph import dijkstra

        labels, is_recurrent = self.components
        sources, targets = (nodes[is_recurrent[self._edges[0]]] for nodes in self._edges)
        lengths = build_sparse_matrix(1, sources, targets, self.size)
        lengths.data = np.repeat(np.where(self.is_state, 1, 1e-9), np.diff(lengths.indptr))
        roots = np.unique(labels, return_index=True)[1]
        levels = dijkstra(lengths, indices=roots[is_recurrent[roots]], min_only=True)
        periods = np.zeros(len(roots), np.int64)
        level_gaps = np.rint(levels[sources] + self.is_state[sources] - levels[targets]).astype(np.int64)
        np.gcd.at(periods, labels[sources], level_gaps)
        return lcm(*np.unique(periods[periods > 0]).tolist())

    def merge_states(self, symbol_count: int) -> TransitionGraph:
        """Return the graph with one state per symbol, and then the auxiliary nodes. Only its edges are meaningful.

        A symbol that has recurrent states keeps only their edges, so that its class is closed.
        """
        nodes = np.where(self.is_state, self.codes, symbol_count + np.cumsum(~self.is_state) - 1)
        codes, is_recurrent = np.append(np.arange(symbol_count), self.codes[~self.is_state]), self.components[1]
        keep = (is_recurrent | (np.bincount(nodes, is_recurrent) == 0)[nodes])[self.sources]
        return TransitionGraph(nodes[self.sources[keep]], nodes[self.targets[keep]], self.weights[keep], codes)

    @cached_property
    def _edges(self) -> tuple[Int64Array, Int64Array]:
        return self.sources[self.weights > 0], self.targets[self.weights > 0]

    def _find_ancestors(self, is_goal: Mask, is_blocked: Mask) -> Mask:
        """Return whether each node can reach a goal without leaving a blocked node."""
        from scipy.sparse.csgraph import dijkstra

        if not is_goal.any():
            return is_goal
        sources, targets = (nodes[~is_blocked[self._edges[0]]] for nodes in self._edges)
        reverse = build_sparse_matrix(1, targets, sources, self.size)
        return np.asarray(np.isfinite(dijkstra(reverse, indices=np.flatnonzero(is_goal), min_only=True)))

    def _solve(self, is_unknown: Mask, right_side: Float64Array, *, transpose: bool = False) -> Float64Array:
        """Solve `(I - Q) x = right_side`, or its transpose, where Q is the matrix restricted to `is_unknown`."""
        if not (size := len(right_side)):
            return right_side
        is_move = self.sources != self.targets
        # The diagonal is summed from the off-diagonal elements, because 1 - Q[i, i] would lose rare exits.
        diagonal = np.bincount(self.sources, self.weights * is_move, self.size)[is_unknown]
        keep, index = is_move & is_unknown[self.sources] & is_unknown[self.targets], np.cumsum(is_unknown) - 1
        rows, columns = index[self.sources[keep]], index[self.targets[keep]]
        values = np.append(-self.weights[keep] / diagonal[rows], np.ones(size))
        rows, columns = np.append(rows, np.arange(size)), np.append(columns, np.arange(size))
        if transpose:
            return np.asarray(solve_sparse_system(values, columns, rows, right_side) / diagonal)
        return solve_sparse_system(values, rows, columns, (right_side.T / diagonal).T)


def solve_sparse_system(
    values: Float64Array, rows: Int64Array, columns: Int64Array, right_side: Float64Array
) -> Float64Array:
    """Solve a system in COO form with the method that suits its structure.

    A chain with a narrow band mixes slowly, but its LU factors have little fill-in. A chain without one usually mixes
    fast, so BiCGSTAB converges in few iterations where the factors would be dense. LU is its fallback.
    """
    size, column_count = len(right_side), right_side.size // len(right_side)
    max_dense_size = CONFIG.max_dense_size if column_count <= 16 else CONFIG.max_dense_size_for_many_columns
    if size <= max_dense_size or len(values) >= CONFIG.min_dense_fraction * size * size:
        dense = np.bincount(rows * size + columns, values, size * size).reshape(size, size)
        return np.asarray(np.linalg.solve(dense, right_side), np.float64)
    from scipy.sparse.csgraph import reverse_cuthill_mckee
    from scipy.sparse.linalg import bicgstab, splu

    matrix = build_sparse_matrix(values, rows, columns, size)

    def solve_directly() -> Float64Array:
        options = {"SymmetricMode": True}
        factors = splu(matrix.tocsc(), "MMD_AT_PLUS_A", diag_pivot_thresh=0.01, relax=1, panel_size=4, options=options)
        return np.asarray(factors.solve(right_side), np.float64)

    rank = np.argsort(reverse_cuthill_mckee(matrix))
    if size * float(np.abs(rank[rows] - rank[columns]).max()) ** 2 <= CONFIG.max_banded_cost:
        return solve_directly()
    solutions = []
    for column in right_side.reshape(size, -1).T:
        # A random start avoids the breakdown of BiCGSTAB on a right side with few nonzero elements.
        scale = np.abs(column).max() or 1.0
        start, unit = np.random.default_rng(0).random(size) * column.any(), column / scale
        with np.errstate(all="ignore"):
            solution, _ = bicgstab(matrix, unit, start, rtol=CONFIG.tolerance, maxiter=CONFIG.max_krylov_iterations)
        if not np.abs(matrix @ solution - unit).max() <= 1e4 * CONFIG.tolerance:
            return solve_directly()
        solutions.append(solution * scale)
    return np.column_stack(solutions).reshape(right_side.shape)


def build_sparse_matrix(values: Float64Array | int, rows: Int64Array, columns: Int64Array, size: int) -> SparseMatrix:
    from scipy.sparse import csr_array

    return csr_array((np.broadcast_to(values, len(rows)).astype(np.float64), (rows, columns)), shape=(size, size))
