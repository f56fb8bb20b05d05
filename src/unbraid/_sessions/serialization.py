"""The saved forms of `Process` and `Sessions`."""

from typing import Annotated, Self

import msgspec
import numpy as np

from unbraid._chain.validation import validate_symbols
from unbraid._events import Symbol
from unbraid._model import Provenance, Record
from unbraid._sessions.inputs import MAX_SYMBOLS
from unbraid._sessions.link_model import MAX_GAP_PROFILES, GapBins, TransitionCounts
from unbraid._sessions.model import Process, Rules, Sessions
from unbraid.errors import InputError

Count = Annotated[float, msgspec.Meta(ge=0, le=2**53)]
Index = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
Code = Annotated[int, msgspec.Meta(ge=-1, lt=2**31)]
Microseconds = Annotated[int, msgspec.Meta(ge=0, lt=2**63 - 1)]

MAX_TIME_EDGES = 200


class TransitionRecord(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True):
    source: Index
    target: Index
    count: Count
    gaps: dict[Index, Count] | None = None
    """The count in each bin that has any."""


class ProcessRecord(Record, kw_only=True):
    symbols: list[Symbol]
    starts: list[Count]
    ends: list[Count]
    steps: list[TransitionRecord]
    time_edges: list[Microseconds]
    span: Microseconds
    evidence: dict[str, Annotated[float, msgspec.Meta(ge=0, lt=1)]]
    rules: Rules

    @classmethod
    def from_model(cls, model: Process) -> Self:
        counts = model.counts
        pairs = zip(counts.pairs.tolist(), counts.counts.tolist(), strict=True)
        records = [TransitionRecord(source, target, count) for (source, target), count in pairs]
        for record, gaps in zip(records, counts.gaps.tolist(), strict=False):
            record.gaps = {index: count for index, count in enumerate(gaps) if count}
        return cls(
            symbols=model.symbols,
            starts=counts.starts.tolist(),
            ends=counts.ends.tolist(),
            steps=records,
            time_edges=counts.bins.time_edges.tolist(),
            span=counts.span,
            evidence=dict(model.evidence),
            rules=model.rules,
        )

    def to_model(self, origin: Provenance) -> Process:
        size, bins = len(validate_symbols(self.symbols)), GapBins(np.array(self.time_edges, np.int64))
        if not size == len(self.starts) == len(self.ends) <= MAX_SYMBOLS or not sum(self.starts):
            raise InputError("a process needs a count of starts and of ends for each symbol, and some starts")
        edges = bins.time_edges
        if len(edges) == 1 or len(edges) > MAX_TIME_EDGES or (np.diff(edges, prepend=0) <= 0).any():
            raise InputError(f"time_edges must be empty, or hold 2 to {MAX_TIME_EDGES} increasing positive values")
        if not {*self.rules.starts, *self.rules.ends} <= set(self.symbols):
            raise InputError("the rules name a symbol that the process lacks")
        pairs = np.array([(step.source, step.target) for step in self.steps], np.int32).reshape(-1, 2)
        if (pairs >= size).any() or len(np.unique(pairs, axis=0)) < len(pairs):
            raise InputError("each step must join two symbols of the process, and be listed once")
        gaps = np.zeros((sum(step.gaps is not None for step in self.steps[:MAX_GAP_PROFILES]), bins.n_bins))
        for row, step in zip(gaps, self.steps, strict=False):
            if step.gaps is None or max(step.gaps, default=0) >= bins.n_bins:
                raise InputError(f"the steps that have gaps must come first, and use the {bins.n_bins} bins")
            row[list(step.gaps)] = list(step.gaps.values())
        counts = np.array([step.count for step in self.steps], float)
        statistics = TransitionCounts(np.array(self.starts), np.array(self.ends), pairs, counts, gaps, bins, self.span)
        return Process(self.symbols, statistics, self.evidence, self.rules, origin)


class SessionsRecord(Record, kw_only=True):
    """The process, and the per-event columns."""

    process: ProcessRecord
    symbols: list[Symbol]
    codes: list[Code]
    times: list[Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]] | None = None
    labels: list[Code]
    confidence: list[Annotated[float, msgspec.Meta(ge=0, le=1)]]
    known_ids: list[Symbol | None] | None = None
    """Only version 1 saved them. They may be logins or session cookies."""

    @classmethod
    def from_model(cls, model: Sessions) -> Self:
        return cls(
            process=ProcessRecord.from_model(model.model),
            symbols=model.symbols,
            codes=model.codes.tolist(),
            times=None if model.clock is None else model.clock.tolist(),
            labels=model.labels.tolist(),
            confidence=model.confidence.tolist(),
        )

    def to_model(self, origin: Provenance) -> Sessions:
        codes, labels = np.array(self.codes, np.int32), np.array(self.labels, np.int32)
        timestamps = None if self.times is None else np.array(self.times, np.int64)
        if len({len(column) for column in (codes, labels, self.confidence, timestamps) if column is not None}) > 1:
            raise InputError("codes, times, labels and confidence must have the same length")
        if self.symbols[: len(self.process.symbols)] != self.process.symbols or (codes >= len(self.symbols)).any():
            raise InputError("the symbols must begin with those of the process, and cover every code")
        used = np.unique(labels[codes >= 0])
        known_ids = [None] * len(used) if self.known_ids is None else self.known_ids
        if not len(used) or used.tolist() != list(range(len(known_ids))) or labels.max() > used[-1]:
            raise InputError("the labels must number the sessions from 0, and each session must have an event")
        process = self.process.to_model(origin)
        return Sessions(process, self.symbols, codes, timestamps, labels, np.array(self.confidence), known_ids)
