"""The suffix tree that maps each context to its class, and the text notation of contexts."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from unbraid._arrays import Int64Array, as_kernel_array
from unbraid._events import BREAK, Symbol
from unbraid._jit import jit_kernel
from unbraid._stats import START
from unbraid.errors import InputError

type Codes = NDArray[np.int32]
type Context = Sequence[Symbol] | str
"""Symbols, oldest first: a list, or text such as `"002"`, `"*1"` or `"* open read"`."""
type Classes = Sequence[Sequence[Context]]

WILDCARD = "*"
MAX_ENUMERATED_CONTEXTS = 1 << 22

NO_BOUNDARY = 0
"""The event directly follows the previous one. The other boundary values are `START` and `BREAK`."""


def mark_boundaries(is_break: NDArray[np.bool_], offsets: Int64Array) -> NDArray[np.int8]:
    """Return the boundary before each event, plus one for the event that would extend the last sequence."""
    boundaries = np.full(len(is_break) + 1, NO_BOUNDARY, np.int8)
    boundaries[1:][is_break] = BREAK
    boundaries[offsets[:-1]] = START
    return boundaries


def validate_context_count(
    symbol_count: int, order: int, remedy: str = "Use a lower order, or structure='partition'."
) -> None:
    """Raise `InputError` if the contexts of `order` are too many to enumerate."""
    if order > 1 and order * np.log2(symbol_count) > np.log2(MAX_ENUMERATED_CONTEXTS):
        raise InputError(
            f"a full table of order {order} over {symbol_count:,} symbols has {symbol_count}^{order} contexts, and the "
            f"limit is {MAX_ENUMERATED_CONTEXTS:,}. {remedy}"
        )


def enumerate_contexts(symbol_count: int, order: int) -> Codes:
    """Return every context as a row of codes, in lexicographic order."""
    validate_context_count(symbol_count, order, "Use the chain's patterns instead.")
    powers = symbol_count ** np.arange(order, dtype=np.int32)[::-1]
    return np.asarray(np.arange(symbol_count**order, dtype=np.int32)[:, None] // powers % symbol_count, np.int32)


class ContextNotation:
    """Parses and formats contexts. Symbols are concatenated if each is one character, else separated by spaces."""

    def __init__(self, symbols: Sequence[Symbol]) -> None:
        self._texts = [str(symbol) for symbol in symbols]
        self._codes: dict[object, int] = {text: code for code, text in enumerate(self._texts)}
        self._codes.update({symbol: code for code, symbol in enumerate(symbols)})
        self._separator = "" if all(len(text) == 1 for text in self._texts) else " "

    def parse_context(self, context: Context) -> tuple[int, ...]:
        if not isinstance(context, Iterable):
            raise InputError(f"a context is a list of symbols, oldest first, not {context!r}")
        tokens = list(context)
        if isinstance(context, str) and (self._separator or (" " in context and " " not in self._codes)):
            tokens = [context] if context in self._codes else list(context.split())
        if tokens[:1] == [WILDCARD] and WILDCARD not in self._codes:
            tokens = tokens[1:]
        for token in tokens:
            if token not in self._codes and str(token) not in self._codes:
                raise InputError(f"{token!r} is not a symbol of this chain: pass the context as a list of its symbols")
        return tuple(self._codes.get(token, self._codes.get(str(token), 0)) for token in tokens)

    def format_suffix(self, suffix: Sequence[int], order: int) -> str:
        prefix = [WILDCARD] if len(suffix) < order or not suffix else []
        return self._separator.join(prefix + [self._texts[code] for code in suffix])


@dataclass(frozen=True, eq=False)
class ContextTree:
    """Node 0 is the empty suffix, and a child is its parent's suffix with one older symbol prepended.

    Nodes are sorted by parent, then by code. A context has the class of the deepest node that matches its end, which
    is a leaf unless the context was never observed.
    """

    parents: Codes
    """-1 for the root."""
    codes: Codes
    """The oldest symbol of each node's suffix, and -1 for the root."""
    labels: Codes
    """Each node's class. An inner node has the class of its most frequent leaf."""

    @classmethod
    def create_full(cls, symbol_count: int, order: int) -> Self:
        """Create one class per context, numbered with the oldest symbol as the most significant digit."""
        validate_context_count(symbol_count, order)
        levels, symbols = [np.zeros(1, np.int32)], np.arange(symbol_count, dtype=np.int32)
        for depth in range(order):
            levels.append((levels[-1][:, None] + symbols * symbol_count**depth).ravel())
        labels = np.concatenate(levels)
        parents, codes = np.divmod(np.arange(-1, len(labels) - 1, dtype=np.int32), np.int32(symbol_count))
        codes[0] = -1
        return cls(parents, codes, labels)

    @classmethod
    def from_leaves(cls, paths: Codes, labels: NDArray[np.integer[Any]], weights: NDArray[Any]) -> Self:
        """`paths[leaf]` is a suffix, newest symbol first, padded with -1. No path may be a prefix of another."""
        by_weight = np.argsort(-weights, kind="stable")
        paths, labels = paths[by_weight], labels[by_weight]
        nodes, node_count = np.zeros(len(paths), np.int64), 1
        levels: list[Any] = [([-1], [-1], labels[:1])]
        for column in paths.T:
            active = np.flatnonzero(column >= 0)
            _, firsts, child = np.unique(nodes[active] << 32 | column[active], return_index=True, return_inverse=True)
            levels.append((nodes[active[firsts]], column[active[firsts]], labels[active[firsts]]))
            nodes[active] = node_count + child
            node_count += len(firsts)
        return cls(*(np.concatenate(part).astype(np.int32) for part in zip(*levels, strict=True)))

    @classmethod
    def from_classes(cls, classes: Classes, symbols: Sequence[Symbol]) -> Self:
        """Parse `classes`. Every context must end with a listed suffix, and the longest such suffix applies."""
        notation = ContextNotation(symbols)
        label_by_path: dict[tuple[int, ...], int] = {}
        if isinstance(classes, str) or not isinstance(classes, Iterable):
            raise InputError("classes must be a list of lists of contexts, such as [['*0'], ['01', '11']]")
        for label, members in enumerate(classes):
            for context in [members] if isinstance(members, str | int) else members:
                if label_by_path.setdefault(notation.parse_context(context)[::-1], label) != label:
                    raise InputError(f"the context {context!r} is in two classes: list it once")
        inner_paths = {path[:length] for path in label_by_path for length in range(len(path))}
        depth = max(map(len, label_by_path), default=0)
        leaves, labels = [], []
        stack: list[tuple[tuple[int, ...], int]] = [((), -1)]
        while stack:
            path, label = stack.pop()
            label = label_by_path.get(path, label)
            if path in inner_paths:
                stack += [((*path, code), label) for code in range(len(symbols))]
            elif label < 0:
                text = notation.format_suffix(path[::-1], depth)
                raise InputError(f"no class contains the context {text!r}: add it to one")
            else:
                leaves.append(path + (-1,) * (depth - len(path)))
                labels.append(label)
        if empty_labels := set(range(len(classes))) - set(labels):
            raise InputError(f"class {min(empty_labels)} contains no context: remove it")
        paths = np.array(leaves, np.int32).reshape(len(leaves), depth)
        return cls.from_leaves(paths, np.array(labels), (paths < 0).sum(axis=1))

    @property
    def node_count(self) -> int:
        return len(self.parents)

    @cached_property
    def child_offsets(self) -> Int64Array:
        """The children of node `i` are `child_offsets[i] : child_offsets[i + 1]`."""
        return np.searchsorted(self.parents, np.arange(self.node_count + 1, dtype=np.int32))

    @cached_property
    def levels(self) -> list[slice]:
        """The nodes of each depth."""
        levels = [slice(0, 1)]
        while levels[-1].stop < self.node_count:
            levels.append(slice(levels[-1].stop, int(self.child_offsets[levels[-1].stop])))
        return levels

    @cached_property
    def is_leaf(self) -> NDArray[np.bool_]:
        return np.asarray(np.diff(self.child_offsets) == 0)

    @property
    def depth(self) -> int:
        return len(self.levels) - 1

    @cached_property
    def n_classes(self) -> int:
        return int(self.labels.max()) + 1

    def sort_classes(self) -> ContextTree:
        """Number the classes by their first leaves, so that at order 1 they follow the symbols."""
        ranks = np.argsort(np.argsort(np.unique(self.labels[self.is_leaf], return_index=True)[1]))
        return ContextTree(self.parents, self.codes, ranks[self.labels].astype(np.int32))

    def get_suffixes(self, nodes: NDArray[np.integer[Any]]) -> list[tuple[int, ...]]:
        """Return the codes of each node's suffix, oldest first."""
        columns = []
        for _ in self.levels:
            columns.append(self.codes[nodes])
            nodes = np.maximum(self.parents[nodes], 0)
        return [tuple(row[: row.index(-1)]) for row in np.column_stack(columns).tolist()]

    def list_class_suffixes(self) -> list[list[tuple[int, ...]]]:
        """Return, for each class, the minimal set of suffixes that covers its leaves."""
        nodes = self.find_minimal_cover()
        suffixes: list[list[tuple[int, ...]]] = [[] for _ in range(self.n_classes)]
        for suffix, label in zip(self.get_suffixes(nodes), self.labels[nodes].tolist(), strict=True):
            suffixes[label].append(suffix)
        return suffixes

    def find_minimal_cover(self) -> NDArray[np.intp]:
        """Return the roots of the maximal subtrees whose leaves all have one class."""
        is_uniform = np.ones(self.node_count, np.bool_)
        for level in reversed(self.levels[1:]):
            parents = self.parents[level]
            is_uniform[parents[~is_uniform[level] | (self.labels[level] != self.labels[parents])]] = False
        return np.flatnonzero(is_uniform & np.append(True, ~is_uniform[self.parents[1:]]))

    def match_contexts(self, contexts: Codes) -> Codes:
        """Return each row's *match*: its deepest node, plus `node_count` if `START` stopped the descent."""
        nodes, active = np.zeros(len(contexts), np.int32), np.arange(len(contexts))
        for column in contexts.T[::-1][: self.depth]:
            keys = nodes[active].astype(np.int64) << 32 | column[active]
            edges = np.minimum(np.searchsorted(self._edge_keys, keys), len(self._edge_keys) - 1)
            is_found = self._edge_keys[edges] == keys
            nodes[active[column[active] == START]] += self.node_count
            active = active[is_found]
            nodes[active] = edges[is_found] + 1
        if not self.depth and contexts.shape[1]:
            nodes[contexts[:, -1] == START] = 1
        return nodes

    def match_events(self, codes: Codes, boundaries: NDArray[np.int8]) -> Codes:
        """Return the match of the context before each of `boundaries`. The last event's code may be omitted."""
        nodes = np.zeros(len(boundaries), np.int32)
        codes, boundaries = as_kernel_array(codes, np.int32), as_kernel_array(boundaries, np.int8)
        _traverse_tree(self.child_offsets, self.codes, codes, boundaries, nodes)
        return nodes

    def match_history(self, codes: Codes) -> int:
        """Return the match of the context after `codes`, which are the start of a sequence."""
        return int(self.match_contexts(np.append(START, codes[-self.depth - 1 :].clip(BREAK))[None])[0])

    @cached_property
    def _edge_keys(self) -> Int64Array:
        return self.parents[1:].astype(np.int64) << 32 | self.codes[1:]


@jit_kernel
def _traverse_tree(
    child_offsets: Int64Array, node_codes: Codes, codes: Codes, boundaries: NDArray[np.int8], nodes: Codes
) -> None:
    for event in range(len(nodes)):
        node, index = 0, event
        while index and boundaries[np.uint64(index)] == NO_BOUNDARY:
            index -= 1
            code, child = codes[np.uint64(index)], child_offsets[np.uint64(node)]
            size = child_offsets[np.uint64(node + 1)] - child
            if 0 <= code < size and node_codes[np.uint64(child + code)] == code:
                node = child + code
                continue
            while size > 1:
                half = size >> 1
                child += half * (node_codes[child + half] <= code)
                size -= half
            if not size or node_codes[child] != code:
                index = -1
                break
            node = child
        nodes[event] = node + len(node_codes) * (index >= 0 and boundaries[index] == START)
