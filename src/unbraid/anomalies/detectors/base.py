"""The interface of a detector."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from unbraid._arrays import Float64Array, Int64Array
from unbraid._events import Symbol
from unbraid.anomalies.batch import Batch

MAX_QUOTED_LENGTH = 120
QUOTED_PREFIX_LENGTH = 80

type State = dict[str, Any]
"""What a detector remembers between the batches of one input. It starts empty, and its size must be bounded."""
type Index = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
type Count = Annotated[int, msgspec.Meta(ge=0, le=2**53)]
type Positive = Annotated[float, msgspec.Meta(gt=0)]


class Slot(NamedTuple):
    """A field of one template."""

    code: int
    name: str
    kind: str
    unit: Literal["seconds", "bytes"] | None


@dataclass(frozen=True)
class Structure:
    """What is known about the normal data before any detector is fitted."""

    symbol_count: int
    sources: list[int] = field(default_factory=list)
    """The source of each symbol that belongs to no session, or -1."""
    services: list[str | None] = field(default_factory=list)
    slots: list[Slot] = field(default_factory=list)


@dataclass(frozen=True)
class Scores:
    """Scored observations. Each belongs to an event (`indices`), a session (`sessions`) or only a time."""

    values: Float64Array
    causes: Int64Array
    """Integers that `explain` and `accept` interpret."""
    indices: Int64Array | None = None
    sessions: Int64Array | None = None
    codes: Int64Array | None = None
    """The symbol to blame, where it is not that of the event or of the session's last event."""
    locations: Int64Array | None = None
    """Likewise its location; 0 selects the default."""
    labels: NDArray[np.object_] | None = None
    """Text of the checked data that the explanation needs, such as a client's address."""
    measurements: Float64Array | None = None
    runs: Int64Array | None = None
    """The observations of one run are evidence for each other: all are reported if one is anomalous."""
    is_run_open: NDArray[np.bool_] | bool = False
    starts: Int64Array | None = None
    """The time at which the anomaly began, for observations of neither an event nor a session."""
    ends: Int64Array | None = None
    normal_times: Int64Array | None = None
    """The last time before each observation at which the cause was observed."""


class Evidence(NamedTuple):
    """The observations behind an explanation. Only `label` is set when a single row is explained."""

    label: Any = None
    event_count: int = 0
    seconds: float = 0.0
    measurements: Sequence[float] = ()


class Explanation(NamedTuple):
    kind: str
    text: str

    @property
    def reason(self) -> str:
        return f"{self.kind}: {self.text}"


class Detector(
    msgspec.Struct,
    frozen=True,
    kw_only=True,
    dict=True,
    omit_defaults=True,
    forbid_unknown_fields=True,
    tag_field="detector",
):
    """An immutable model of one aspect of normal data. Its fields are its saved form, and its `tag` is its name.

    A detector scores in bits and knows no threshold. To add one, subclass this and list it in `detectors.AnyDetector`.
    """

    min_threshold: ClassVar[float] = 3.0
    """Calibration never sets a lower threshold."""
    is_sequential: ClassVar[bool] = False
    """Scores accumulate over the whole input in time order, so a partition of it cannot be scored alone."""
    blames_sessions: ClassVar[bool] = True
    """A finding on an event makes the event's session anomalous."""
    rank_priority: ClassVar[int] = 0
    """Rows that are not anomalous are scored by the detectors with the highest priority."""
    is_calibrated: ClassVar[bool] = True
    """Otherwise its threshold is `min_threshold`, whatever the normal data."""
    is_aggregate: ClassVar[bool] = False
    """It scores a whole session by many steps. So its scores have a smooth tail."""
    measures_severity: ClassVar[bool] = False
    """Its score is added to that of each anomalous sequence."""

    accepted: tuple[tuple[int, float], ...] = ()
    """Pairs of a cause and the bits that are subtracted from its scores."""

    @classmethod
    def fit(cls, batch: Batch, structure: Structure) -> tuple[Self, Scores | None] | None:
        """Learn from `batch`, or return None if the detector does not apply to it.

        The second result holds scores of the training data that are held out, if the detector can compute them.
        """
        raise NotImplementedError

    def score(self, batch: Batch, state: State) -> list[Scores]:
        """Score `batch` and update `state`. The scores must not depend on how the input is cut into batches."""
        raise NotImplementedError

    def explain(self, cause: int, evidence: Evidence, symbols: Sequence[Symbol]) -> Explanation:
        """Describe `cause` in the units of the log."""
        raise NotImplementedError

    def accept(self, causes: Int64Array, excesses: Float64Array, labels: Sequence[Any]) -> Self:
        """Return a detector that scores each of `causes` lower by at least its excess over the threshold."""
        reductions = dict(self.accepted)
        worst = dict(sorted(zip(causes.tolist(), excesses.tolist(), strict=True)))
        reductions |= {cause: reductions.get(cause, 0.0) + excess + 1e-9 for cause, excess in worst.items()}
        return msgspec.structs.replace(self, accepted=tuple(sorted(reductions.items())))

    def describe_scope(self) -> str:
        """What the detector tests, as a phrase for the summary of a baseline. Empty if it has nothing to test."""
        raise NotImplementedError

    def is_consistent(self, symbol_count: int) -> bool:
        """Whether the fields of a loaded detector agree with each other and with an alphabet of `symbol_count`."""
        raise NotImplementedError

    def get_salience(self, cause: int) -> float:
        """Points added to the severity of `cause`, so that the most informative finding leads its incident."""
        return 0.0

    def get_normal_count(self, cause: int) -> int:
        """How often `cause` occurs in the normal data. If it does, only its recurrence is an incident."""
        return 0

    def is_citable(self, causes: Int64Array) -> NDArray[np.bool_]:
        """Whether each of `causes` helps to explain a session that only another detector has flagged."""
        return np.zeros(len(causes), bool)

    @property
    def name(self) -> str:
        return str(self.__struct_config__.tag)

    @property
    def field_names(self) -> list[str]:
        """The fields that `score` reads. Those of all detectors are extracted in one pass."""
        return []

    @property
    def max_score(self) -> float:
        """An upper bound of the scores, or 0 if there is none."""
        return 0.0

    def reduce_accepted(self, values: Float64Array, causes: Int64Array) -> Float64Array:
        """Apply `accepted` to `values`."""
        if not self.accepted:
            return values
        accepted, reductions = map(np.array, zip(*sorted(self.accepted), strict=True))
        indices, is_found = search_sorted(accepted, causes)
        return np.asarray(values - reductions[indices] * is_found)


def search_sorted(table: Int64Array, keys: Int64Array) -> tuple[Int64Array, NDArray[np.bool_]]:
    """Return a valid index into the sorted, non-empty `table` for each of `keys`, and whether the key is there."""
    indices = np.minimum(np.searchsorted(table, keys), len(table) - 1)
    return indices, table[indices] == keys


def quote_message(symbol: Symbol) -> str:
    """Quote a template without its `key=<*>` pairs, which say nothing about the message."""
    return quote_symbol(re.sub(r" [\w.-]+=(?:<\*>|<word>)(?!\S)", "", str(symbol)))


def quote_symbol(symbol: Symbol) -> str:
    text = str(symbol)
    if len(text) > MAX_QUOTED_LENGTH:  # Templates often differ only near their end, so the middle is omitted.
        text = f"{text[:QUOTED_PREFIX_LENGTH]}...{text[QUOTED_PREFIX_LENGTH + 3 - MAX_QUOTED_LENGTH :]}"
    return f"'{text}'"
