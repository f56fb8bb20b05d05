"""The saved form of a `Chain`, and matrices in CSV files."""

from typing import Annotated, Self

import msgspec
import numpy as np

from unbraid._chain import Chain
from unbraid._chain.context_tree import ContextTree
from unbraid._chain.selection import Selection
from unbraid._chain.validation import normalize_sparse_rows
from unbraid._events import Symbol
from unbraid._model import Provenance, Record
from unbraid._stats import END, NgramCounts
from unbraid._stats.counts import SparseCounts
from unbraid.errors import InputError

Code = Annotated[int, msgspec.Meta(ge=END, lt=2**31)]
Index = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
Number = Annotated[int, msgspec.Meta(gt=0, le=2**53)] | Annotated[float, msgspec.Meta(gt=0, le=2.0**53)]

MAX_DENSE_CELLS = 1 << 16


class CountsRecord(msgspec.Struct, forbid_unknown_fields=True):
    """`NgramCounts` by column: `steps` has one per n-gram position, and `numbers` has the counts."""

    steps: list[list[Code]]
    numbers: list[Number]

    def to_model(self, order: int, *, allow_deeper: bool = False) -> NgramCounts:
        column_count = max(order + 1, len(self.steps) * allow_deeper)
        if [len(column) for column in self.steps] != [len(self.numbers)] * column_count:
            raise InputError(f"the steps of an order-{order} chain must be {order + 1} columns as long as its numbers")
        return NgramCounts(np.array(self.steps, np.int32).T.copy(), np.array(self.numbers or np.empty(0, np.int64)))


class TreeRecord(msgspec.Struct, forbid_unknown_fields=True):
    """`ContextTree` by column."""

    parents: list[Code]
    codes: list[Code]
    labels: list[Code]

    def to_model(self) -> ContextTree:
        return ContextTree(*(np.array(column, np.int32) for column in (self.parents, self.codes, self.labels)))


class SparseRecord(msgspec.Struct, forbid_unknown_fields=True):
    """The positive probabilities of a large table, by column."""

    classes: list[Index]
    codes: list[Index]
    values: list[Number]

    def to_model(self, class_count: int, symbol_count: int) -> SparseCounts:
        rows, codes = np.array(self.classes, np.int64), np.array(self.codes, np.int32)
        if not len(rows) == len(codes) == len(self.values) or rows.max() >= class_count or codes.max() >= symbol_count:
            raise InputError("the sparse probabilities do not match the classes and symbols")
        return normalize_sparse_rows(SparseCounts.from_entries(rows, codes, np.array(self.values, float)), class_count)


class ChainRecord(Record, kw_only=True):
    """A fitted chain stores its counts and prior, which determine the rest. Any other stores its probabilities."""

    symbols: list[Symbol]
    order: Annotated[int, msgspec.Meta(ge=0, le=1000)]
    tree: TreeRecord | None = None
    """Omitted if every context is a class."""
    counts: CountsRecord | None = None
    folds: CountsRecord | None = None
    """Omitted inside another model."""
    prior: float | None = None
    prior_is_learned: bool = False
    """Whether an update selects the prior again."""
    probabilities: list[list[float]] | None = None
    sparse_probabilities: SparseRecord | None = None
    selection: Selection | None = None
    origin: Provenance | None = None
    """Set only if it differs from that of the enclosing model."""

    @classmethod
    def from_model(cls, model: Chain, within: Provenance | None = None) -> Self:
        counts, tree = model.ngram_counts, model.tree
        folds = model.fold_counts if within is None else None
        dense = sparse = None
        if (fixed := model.fixed_probabilities) is not None:
            if model.n_classes * len(model.symbols) <= max(MAX_DENSE_CELLS, 3 * len(fixed.codes)):
                dense = fixed.to_dense(0, model.n_classes, len(model.symbols)).tolist()
            else:
                sparse = SparseRecord(fixed.rows.tolist(), fixed.codes.tolist(), fixed.counts.tolist())
        return cls(
            symbols=model.symbols,
            order=model.order,
            tree=None if model.is_full else TreeRecord(*(a.tolist() for a in (tree.parents, tree.codes, tree.labels))),
            counts=None if counts is None else CountsRecord(counts.ngrams.T.tolist(), counts.counts.tolist()),
            folds=None if folds is None else CountsRecord(folds.ngrams.T.tolist(), folds.counts.tolist()),
            prior=model.prior,
            prior_is_learned=counts is not None and model.prior_is_learned,
            probabilities=dense,
            sparse_probabilities=sparse,
            selection=model.selection,
            origin=None if within in (None, model.origin) else model.origin,
        )

    def to_model(self, origin: Provenance) -> Chain:
        parameters: NgramCounts | SparseCounts | list[list[float]]
        tree = None if self.tree is None else self.tree.to_model()
        match self.counts, self.prior, self.probabilities or self.sparse_probabilities:
            case CountsRecord() as counts, float(), None:
                parameters = counts.to_model(self.order, allow_deeper=bool(self.tree or self.selection))
            case None, None, list() as parameters:
                pass
            case None, None, SparseRecord() as sparse:
                class_count = len(self.symbols) ** self.order if tree is None else tree.n_classes
                parameters = sparse.to_model(min(class_count, len(sparse.values)), len(self.symbols))
            case _:
                raise InputError(
                    "a chain must have either counts and a prior, or a row of probabilities for each class"
                )
        return Chain(
            self.symbols,
            parameters,
            tree=tree,
            order=self.order,
            prior=self.prior,
            prior_is_learned=self.prior_is_learned,
            selection=self.selection,
            origin=self.origin or origin,
        ).with_folds(None if self.folds is None else self.folds.to_model(1).select_transitions())


def read_matrix(path: str) -> Chain:
    """Read a CSV file with the symbols as its header, of transition probabilities or of integer counts."""
    import polars as pl

    try:
        frame = pl.read_csv(path, infer_schema=False, glob=False)
        values = frame[:, -len(frame) :].select(pl.all().str.strip_chars().cast(pl.Float64))
        is_counts = (values.to_numpy() % 1 == 0).all() and (values.sum_horizontal() != 1).any()
        if frame.width - len(frame) not in (0, 1):
            raise InputError(f"it has {len(frame):,} rows and {frame.width:,} columns")
        return (Chain.from_counts if is_counts else Chain.from_matrix)(frame.with_columns(values))
    except (pl.exceptions.PolarsError, InputError) as error:
        cause = str(error).splitlines()[0]
        raise InputError(f"{path}: not a square transition matrix ({cause}). For events, run 'unbraid fit'.") from None
