"""Annotations: parse the user's labels into a regime per event, and compare a model with them."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from unbraid._events import Events, Symbol
from unbraid._events.alphabet import count_symbols, sort_alphabet
from unbraid._segmentation.model import UNKNOWN, Regimes
from unbraid.errors import InputError
from unbraid.io import as_events
from unbraid.io.bed import Bed, is_bed, read_bed

MAX_REGIMES = 32

BACKGROUND, FEATURE = "background", "feature"
"""The regimes of the positions that a BED file does not cover, and of those that it covers."""

MIN_TILING_COVERAGE = 0.999
"""If a BED file covers this fraction of the events with few distinct names, those names are the regimes."""


@dataclass(frozen=True, eq=False)
class Annotation:
    names: list[Symbol]
    regimes: NDArray[np.int32]
    """In stream order, each event's index in `names`, or UNKNOWN."""
    strands: NDArray[np.int8] | None = None
    background: bool = False
    notes: tuple[str, ...] = ()


def parse_annotation(labels: Any, events: Events, *, by_name: bool, min_regimes: int = 2) -> Annotation:
    """Parse `labels`: a BED file, the name of a column, or a label per event, with at least `min_regimes` values."""
    if isinstance(labels, str | os.PathLike) and _is_file_name(labels, events):
        annotation = _from_bed(read_bed(labels, events), events, by_name)
    else:
        annotation = _from_values(_read_label_column(labels, events) if isinstance(labels, str) else labels, events)
    regimes = np.where(events.codes >= 0, annotation.regimes, UNKNOWN)
    used = count_symbols(regimes, len(annotation.names)) > 0
    names = [name for name, is_used in zip(annotation.names, used, strict=True) if is_used]
    if len(names) < min_regimes:
        cause = f"every labelled event is {names[0]!r}" if names else "no event has a label"
        raise InputError(f"{cause}. Label events of two regimes or more, or leave the labels out.")
    if len(names) > MAX_REGIMES:
        raise InputError(
            f"the labels name {len(names):,} regimes, and at most {MAX_REGIMES} can be learned. "
            "Label each event with its kind of regime, not with an id."
        )
    regimes = np.append(np.cumsum(used) - 1, UNKNOWN).astype(np.int32)[regimes]
    return replace(annotation, names=names, regimes=regimes, background=annotation.background and bool(used[0]))


def _is_file_name(labels: str | os.PathLike[str], events: Events) -> bool:
    if not isinstance(labels, str) or is_bed(labels) or labels == "-":
        return True
    if Path(labels).suffix.lower() in (".gff", ".gff3", ".gtf", ".gb", ".gbk"):
        raise InputError(f"{labels}: annotations are read as BED. Convert the features to BED first.")
    exists = os.path.exists(os.path.expanduser(labels))
    if not exists or events.table is None or (events.reading and events.reading.format == "fasta"):
        return exists
    return labels.casefold() not in map(str.casefold, events.table().columns)


def _read_label_column(name: str, events: Events) -> Any:
    if events.reading and name.casefold() in map(str.casefold, events.reading.event):
        raise InputError(
            f"the column {name!r} holds the labels, so it cannot name the events too. Choose with --event."
        )
    column = events.column(name)
    return column.str.strip_chars() if column.dtype.to_python() is str else column


def _from_values(values: Any, events: Events) -> Annotation:
    labelled = as_events(values)
    if len(labelled) != len(events):
        raise InputError(
            f"there are {len(labelled):,} labels for {len(events):,} events. Give one label for each event."
        )
    regimes = events.to_stream_order(labelled.to_input_order(labelled.codes))
    # `label` marks a break with -1. Among only two labels, -1 is a class.
    if -1 in labelled.symbols and len(labelled.symbols) > 2:
        regimes = np.where(regimes == labelled.symbols.index(-1), UNKNOWN, regimes)
    return Annotation(labelled.symbols, regimes)


def _from_bed(bed: Bed, events: Events, by_name: bool) -> Annotation:
    """Label the events from `bed`. Where intervals overlap, the later line takes precedence."""
    line = np.full(len(events), -1, np.int32)
    for index, (start, end) in enumerate(zip(bed.starts.tolist(), bed.ends.tolist(), strict=True)):
        line[start:end] = index
    kinds, is_event = list(dict.fromkeys(bed.names)), events.codes >= 0
    is_tiled = np.count_nonzero(line[is_event] >= 0) >= MIN_TILING_COVERAGE * np.count_nonzero(is_event)
    if not (by_name or len(kinds) == 1 or (is_tiled and len(kinds) <= MAX_REGIMES)):
        regime_codes, names = np.zeros(len(bed.names), np.int32), list[Symbol]([FEATURE])
    else:
        code_by_name = {name: code for code, name in enumerate(kinds)}
        codes = np.array([code_by_name[name] for name in bed.names])
        regime_codes, names = sort_alphabet(codes, [name or FEATURE for name in kinds])
    strands = np.append(bed.strands, 0).astype(np.int8)[line]
    if is_tiled and len(names) > 1:
        return Annotation(names, np.append(regime_codes, UNKNOWN)[line], strands, notes=bed.notes)
    regimes = np.append(np.where(np.array(names)[regime_codes] == BACKGROUND, 0, regime_codes + 1), 0)[line]
    return Annotation([BACKGROUND, *names], regimes, strands, background=True, notes=bed.notes)


class Agreement(msgspec.Struct, frozen=True):
    accuracy: float
    matthews: float
    """Matthews correlation: 1 is perfect and 0 is chance, however rare a regime is."""
    notes: tuple[str, ...] = ()


def compute_agreement(
    model: Regimes, path: NDArray[np.int16], events: Events, labels: Any, *, by_name: bool
) -> Agreement:
    """Compare `path` with `labels`. Regimes are matched by name, or else to maximise the accuracy."""
    truth = parse_annotation(labels, events, by_name=by_name, min_regimes=0)
    is_compared = (truth.regimes >= 0) & (path >= 0)
    if not is_compared.any():
        raise InputError("no event has a label to compare with. Label some events, or leave the labels out.")
    model_names, label_names = [str(name) for name in model.names], [str(name) for name in truth.names]
    size = max(len(model_names), len(label_names))
    cells = truth.regimes[is_compared] * size + model.topology.regime[path[is_compared]]
    confusion = np.bincount(cells, minlength=size * size).reshape(size, size).astype(np.float64)
    pairing_weights = confusion.copy()
    if model.finding is None or model.finding.annotated:
        is_same_name = np.equal.outer(label_names, model_names)
        pairing_weights[: len(label_names), : len(model_names)] += is_same_name * (confusion.sum() + 1)
    from scipy.optimize import linear_sum_assignment

    confusion = confusion[:, linear_sum_assignment(pairing_weights, maximize=True)[1]]
    return Agreement(float(confusion.trace() / confusion.sum()), compute_matthews_correlation(confusion), truth.notes)


def compute_matthews_correlation(confusion: NDArray[np.float64]) -> float:
    """Return the multiclass Matthews correlation, which is 0 if either side has one class."""
    total, true, predicted = confusion.sum(), confusion.sum(axis=1), confusion.sum(axis=0)
    denominator = np.sqrt((total**2 - true @ true) * (total**2 - predicted @ predicted))
    return float((confusion.trace() * total - true @ predicted) / denominator) if denominator else 0.0
