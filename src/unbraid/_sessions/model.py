"""`Process` and `Sessions`, and the learning and applying of a process."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import count
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from unbraid._arrays import make_read_only
from unbraid._chain import Chain
from unbraid._events import Events, Symbol
from unbraid._model import Model, Provenance
from unbraid._sessions.data import NONE, SessionData, count_open_sessions, find_first_rows, find_predecessors
from unbraid._sessions.em import (
    SearchResult,
    apply_process,
    create_singleton_sessions,
    discover_sessions,
    learn_sessions,
)
from unbraid._sessions.inputs import (
    Column,
    Columns,
    Duration,
    PreparedInput,
    SessionConstraints,
    add_context,
    add_durations,
    add_keys,
    convert_to_seconds,
    factorize_ids,
    prepare_input,
    read_events,
)
from unbraid._sessions.keys import SessionKey, list_key_names, set_max_gap
from unbraid._sessions.link_model import N_TIE_BINS, GapBins, TransitionCounts, simulate_events, simulate_sessions
from unbraid._sessions.metrics import Accuracy, RankedPaths, build_flow_frame, compute_accuracy, count_flows
from unbraid._sessions.null_test import has_direction, has_ordered_column
from unbraid._stats import END, START, NgramCounts
from unbraid.errors import InputError, create_rng, validate_integer

if TYPE_CHECKING:
    import polars as pl

    from unbraid.io import Data

MIN_DISTINCT_TIMES = 30
"""Fewer distinct times do not show the resolution of a clock."""

MIN_TESTED_ROWS = 500
"""A shorter log may show no order by chance, so it is assumed to follow the process that labels it."""

MIN_SESSION_PROBABILITY = 1e-6
"""A sequence that one session would outlast with a lower probability is treated as interleaved sessions."""


class Rules(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """The constraints and fields with which a process was learned. They apply to new logs too."""

    starts: tuple[Symbol, ...] = ()
    ends: tuple[Symbol, ...] = ()
    max_gap: float | None = None
    """In seconds."""
    keys: tuple[SessionKey, ...] = ()
    context: tuple[SessionKey, ...] = ()
    """The fields of messages that serve as evidence."""
    uses_durations: bool = False
    """Whether a logged duration points at the start of its session."""


class Process(Model):
    """What every session of a log follows: a chain with starts, ends and the gaps of each transition.

    `label` finds the sessions of an interleaved log. `predict` and `surprise` take each sequence as one session, but
    `surprise` first separates a log without ids that is too long to be one.
    """

    is_session_model = True
    counts: TransitionCounts
    rules: Rules
    evidence: Mapping[str, float]
    """For each evidence column, how often a transition keeps its value beyond chance. A column with 0 is ignored."""
    _symbols: tuple[Symbol, ...]

    def __init__(
        self,
        symbols: Iterable[Symbol],
        counts: TransitionCounts,
        evidence: Mapping[str, float],
        rules: Rules,
        origin: Provenance,
    ) -> None:
        """Use `sessions(...).model` or `Process.fit`."""
        self._set_attributes(_symbols=tuple(symbols), counts=counts, rules=rules, origin=origin)
        self._set_attributes(evidence=MappingProxyType(dict(evidence)))

    @classmethod
    def fit(
        cls, data: Data, *, case: Column | None = None, times: Column | None = None, evidence: Columns | None = None
    ) -> Process:
        """Learn a process from a log that has ids.

        Parameters
        ----------
        data
            The events.
        case
            The id of each event, or the name of that column. By default each sequence of `data` is a session.
        times, evidence
            As for `unbraid.sessions`.
        """
        events = read_events(data, times)
        if case is None:
            if events.cases is None and events.n_sequences < 2:
                raise InputError("the events have no cases to learn from. Name the column of ids with case=.")
            indices = events.to_input_order(events.get_sequence_indices())
            unnamed = events.cases.index("") if events.cases and "" in events.cases else NONE
            case = np.where(indices == unnamed, NONE, indices)
        elif not (factorize_ids(events, case, "case")[0] >= 0).any():
            raise InputError("case is empty in every row. Name the column of ids.")
        return recover_sessions(
            events, SessionConstraints(times=times, known=case, evidence=evidence), Rules(), 0
        ).model

    @property
    def symbols(self) -> list[Symbol]:
        return list(self._symbols)

    @property
    def keys(self) -> list[str]:
        """The names of the fields that identify sessions."""
        return list_key_names(self.rules.keys)

    @property
    def timed(self) -> bool:
        """Whether the gaps were learned from times, and not only from the order of rows."""
        return self.counts.bins.timed

    @cached_property
    def chain(self) -> Chain:
        """The order of symbols within a session, with its start and end probabilities."""
        codes = np.arange(len(self._symbols))
        firsts, lasts = np.column_stack([0 * codes + START, codes]), np.column_stack([codes, 0 * codes + END])
        counts = np.concatenate([self.counts.counts, self.counts.starts, self.counts.ends])
        pairs = np.vstack([self.counts.pairs, firsts, lasts]).astype(np.int32)
        ngrams = NgramCounts.from_ngrams(pairs[counts > 0], counts[counts > 0])
        return Chain.from_ngram_counts(ngrams, self._symbols, origin=self.origin)

    def transitions(self) -> pl.DataFrame:
        """Return a row for each transition: `source`, `target`, `count`, `probability` and typical `seconds`.

        A start has no source, and an end no target. The commonest come first.
        """
        counts, size = self.counts, len(self._symbols)
        table = np.zeros((size + 1, size + 1))
        table[:-1, :-1], table[-1, :-1], table[:-1, -1] = counts.to_matrix(), counts.starts, counts.ends
        seconds = np.full(table.shape, np.nan)
        if self.timed:
            edges, (sources, targets) = counts.bins.time_edges, counts.pairs[: len(counts.gaps)].T
            centers = np.concatenate([np.zeros(N_TIE_BINS), np.sqrt(edges[:-1] * 1.0 * (edges[1:] - edges[0]))])
            cumulative = counts.gaps.cumsum(axis=1)
            seconds[sources, targets] = centers[(cumulative >= cumulative[:, -1:] / 2).argmax(axis=1)] / 1e6
        return build_flow_frame(self._symbols, table, seconds)

    def sessions(
        self,
        data: Data,
        *,
        times: Column | None = None,
        known: Column | None = None,
        evidence: Columns | None = None,
        max_gap: Duration | None = None,
        seed: int = 0,
    ) -> Sessions:
        """Find the sessions of another log of this process, with the same keys.

        Parameters
        ----------
        data, times, known, max_gap, seed
            As for `unbraid.sessions`.
        evidence
            By default, the columns that proved informative are looked up by name.
        """
        rng, events, rules = create_rng(seed), read_events(data, times, self.reading), self.rules
        if evidence is not None:
            rules = msgspec.structs.replace(rules, context=())
        elif events.table is not None:
            fields = {key.fields[0].name for key in rules.context}
            evidence = [
                name for name, kept in self.evidence.items() if kept and not name.isdigit() and name not in fields
            ]
        if max_gap is not None:
            rules = msgspec.structs.replace(rules, keys=set_max_gap(rules.keys, convert_to_seconds(max_gap)))
        elif times is not None or events.timestamps is not None:
            max_gap = rules.max_gap
        constraints = SessionConstraints(
            times=times, known=known, evidence=evidence, starts=rules.starts, ends=rules.ends, max_gap=max_gap
        )
        prepared = prepare_input(events, constraints, self._symbols)
        prepared = prepared if known is not None else _add_fields(prepared, events, rules)
        log, counts = prepared.data, self.counts.extend_alphabet(prepared.data.n_symbols)
        if self._is_absent_from(log):
            result = create_singleton_sessions(log)
        elif log.is_keyed and (log.known >= 0).all():
            result = learn_sessions(log, rng)
        elif set(prepared.evidence_names) <= set(self.evidence) and self._has_matching_resolution(log.timestamps):
            if self.timed:
                log = replace(log, timestamps=log.timestamps - log.timestamps % counts.bins.time_edges[0])
            result = apply_process(
                log, counts, np.array([self.evidence[name] for name in prepared.evidence_names]), rng
            )
        else:
            result = learn_sessions(log, rng, counts.estimate_probabilities())
        return Sessions.from_search(prepared, result, self)

    def label(
        self,
        data: Data,
        *,
        times: Column | None = None,
        known: Column | None = None,
        evidence: Columns | None = None,
        seed: int = 0,
    ) -> NDArray[np.int32]:
        """Return the session of each event of another log, in input order: `sessions(data, ...).labels`."""
        return self.sessions(data, times=times, known=known, evidence=evidence, seed=seed).labels

    def predict_codes(self, codes: NDArray[np.int32]) -> NDArray[np.float64]:
        return self.chain.predict_codes(codes)

    def sample_codes(self, n: int, rng: np.random.Generator) -> NDArray[np.int32]:
        return simulate_sessions(self.counts, n, rng)[0]

    def sample(self, n: int, seed: int = 0) -> Events:
        """Simulate a log of `n` events of overlapping sessions. Its column `session` holds the true ids."""
        return simulate_events(self.counts, self._symbols, validate_integer("n", n), create_rng(seed))

    def _is_absent_from(self, data: SessionData) -> bool:
        """Whether the process has no transitions, or `data` lacks the order that as many of its events would show."""
        if (data.known >= 0).any():
            return False
        if not len(self.counts.pairs):
            return True
        if len(data) < MIN_TESTED_ROWS or has_direction(data.codes, data.timestamps) or has_ordered_column(data):
            return False
        return has_direction(self.sample_codes(len(data), np.random.default_rng(0)), np.zeros_like(data.timestamps))

    def _has_matching_resolution(self, timestamps: NDArray[np.int64]) -> bool:
        """Whether the learned gaps apply: both logs have times or neither has, and the new clock is no coarser."""
        bins = GapBins.from_timestamps(timestamps)
        if not (bins.timed and self.timed):
            return bins.timed == self.timed
        is_finer = bins.time_edges[0] <= self.counts.bins.time_edges[0]
        return bool(is_finer or len(np.unique(timestamps)) < MIN_DISTINCT_TIMES)

    def _compute_surprisal(self, events: Events) -> NDArray[np.float64]:
        if not self._is_interleaved(events):
            return events.to_stream_order(self.chain.surprise(events))
        labels = events.to_stream_order(self.label(events))
        rows = np.argsort(labels, kind="stable")
        offsets = np.flatnonzero(np.diff(labels[rows], prepend=-2, append=-2))
        return self.chain.surprise(Events(events.codes[rows], events.symbols, offsets, rows=rows))

    def _is_interleaved(self, events: Events) -> bool:
        """Whether events without ids continue past so many likely ends that they cannot be one session."""
        ends = self.chain.end_probabilities
        if events.n_sequences > 1 or (events.reading and events.reading.case) or ends is None:
            return False
        codes = events.map_codes(self._symbols)[:-1]
        return bool(np.prod(1 - ends[codes[codes >= 0]]) < MIN_SESSION_PROBABILITY)

    def _describe(self) -> str:
        if not len(self.counts.pairs):
            return f"{len(self._symbols):,} symbols and no steps: no sessions were found"
        gaps = "with" if self.timed else "without"
        return f"{len(self._symbols):,} symbols, {gaps} times, from {self.counts.starts.sum():,.0f} sessions"


class Sessions(Model):
    """The sessions of one log. Each array has an entry for each event, in input order.

    `surprise`, `predict` and `sample` are those of `model`.
    """

    is_session_model = True
    labels: NDArray[np.int32]
    """Each event's session, numbered from 0 in the order in which they start. A row without a symbol has -1."""
    confidence: NDArray[np.float64]
    """The probability that each event's predecessor in its session, or its lack of one, is correct."""
    model: Process
    codes: NDArray[np.int32]
    """Each event's index in `symbols`, or -1."""
    clock: NDArray[np.int64] | None
    """Each event's time in microseconds."""
    known_ids: tuple[Symbol | None, ...]
    """For each session, the id that the user gave to some of its rows, or None. They are not saved."""
    _symbols: tuple[Symbol, ...]

    def __init__(
        self,
        model: Process,
        symbols: Iterable[Symbol],
        codes: NDArray[np.int32],
        timestamps: NDArray[np.int64] | None,
        labels: NDArray[np.int32],
        confidence: NDArray[np.float64],
        known_ids: Iterable[Symbol | None],
    ) -> None:
        """Use `unbraid.sessions` or `Process.sessions`."""
        for name, array in {"codes": codes, "clock": timestamps, "labels": labels, "confidence": confidence}.items():
            self._set_attributes(**{name: None if array is None else make_read_only(array.copy())})
        self._set_attributes(model=model, origin=model.origin, _symbols=tuple(symbols), known_ids=tuple(known_ids))

    @classmethod
    def from_search(cls, prepared: PreparedInput, result: SearchResult, model: Process) -> Sessions:
        known, keys = prepared.known, model.rules.keys
        labels, confidence = np.full(len(known), NONE, np.int32), np.zeros(len(known))
        labels[prepared.rows] = (np.cumsum(result.predecessors < 0) - 1)[find_first_rows(result.predecessors)]
        confidence[prepared.rows] = result.confidence * (keys[0].confidence if keys and prepared.data.is_keyed else 1)
        label_of_id = np.full(len(prepared.ids) + 1, NONE, np.int32)
        is_labelled = (known >= 0) & (labels >= 0)
        label_of_id[known[is_labelled]] = labels[is_labelled]
        labels = np.where(labels < 0, label_of_id[known], labels)
        known_ids = map(dict(zip(label_of_id.tolist(), prepared.ids, strict=False)).get, range(labels.max() + 1))
        return cls(model, prepared.data.symbols, prepared.codes, prepared.timestamps, labels, confidence, known_ids)

    @property
    def symbols(self) -> list[Symbol]:
        return list(self._symbols)

    @property
    def keys(self) -> list[str]:
        """The names of the fields that identify the sessions. Empty if none was used."""
        return self.model.keys

    @property
    def n_sessions(self) -> int:
        return len(self.known_ids)

    @property
    def any_found(self) -> bool:
        """False if the log shows no sessions. Each event then stands alone, with a confidence of 0."""
        return self.n_sessions < len(self._rows) or bool(self.confidence.any())

    @property
    def times(self) -> NDArray[np.datetime64] | None:
        return None if self.clock is None else self.clock.view("datetime64[us]")

    @property
    def expected_accuracy(self) -> float:
        """The expected fraction of correct links: the mean confidence."""
        return float(self.confidence[self._rows].mean())

    @property
    def predecessors(self) -> NDArray[np.intp]:
        """The input index of the previous event in each event's session, or -1."""
        return self._to_input_order(np.where(self._predecessors < 0, NONE, self._rows[self._predecessors]), NONE)

    @property
    def open_sessions(self) -> NDArray[np.intp]:
        """At each event, how many sessions are between their first event and their last, its own included."""
        return self._to_input_order(count_open_sessions(self._predecessors), 0)

    @property
    def ids(self) -> NDArray[Any]:
        """What `-o` writes: `labels`, or with known ids those, and `new-1`, `new-2`... for the other sessions."""
        taken = {str(name) for name in self.known_ids if name is not None}
        if not taken:
            return self.labels
        unused = (name for number in count(1) if (name := f"new-{number}") not in taken)
        names = [next(unused) if name is None else str(name) for name in self.known_ids]
        return np.array([*names, None], object)[self.labels]

    def sequences(self) -> list[list[Symbol]]:
        """Return the symbols of each session, oldest first."""
        codes, offsets = self._session_codes
        return [part.tolist() for part in np.split(np.array(self._symbols, object)[codes], offsets[1:-1])]

    def paths(self, limit: int | None = None) -> list[tuple[tuple[Symbol, ...], int]]:
        """Return the `limit` commonest sequences of symbols, each with its number of sessions."""
        return list(self.rank_paths()[:limit])

    def rank_paths(self) -> RankedPaths:
        """Return `paths` as a lazy sequence."""
        return RankedPaths.from_sessions(self._symbols, *self._session_codes)

    def transitions(self) -> pl.DataFrame:
        """Return the process map: `source`, `target`, `count`, `probability` and median `seconds` of each transition.

        A start has no source, and an end no target. The commonest come first.
        """
        import polars as pl

        codes, later = self.codes[self._rows], np.flatnonzero(self._predecessors >= 0)
        table = count_flows(codes, self._predecessors, len(self._symbols))
        seconds = np.full(table.shape, np.nan)
        if self.clock is not None:
            timestamps, earlier = self.clock[self._rows], self._predecessors[later]
            links = {"source": codes[earlier], "target": codes[later], "gap": timestamps[later] - timestamps[earlier]}
            source, target, median = pl.DataFrame(links).group_by("source", "target").median()
            seconds[source.to_numpy(), target.to_numpy()] = median.to_numpy() / 1e6
        return build_flow_frame(self._symbols, table, seconds)

    def to_frame(self) -> pl.DataFrame:
        """Return a row for each event: `time` if there is any, `event`, `session` and `confidence`."""
        import polars as pl

        frame = pl.DataFrame({} if self.times is None else {"time": self.times})
        names = pl.Series("event", [*self._symbols, None], strict=False).gather(self.codes)
        return frame.hstack([names, pl.Series("session", self.labels), pl.Series("confidence", self.confidence)])

    def write_otlp(self, path: str | os.PathLike[str], data: Data | None = None) -> None:
        """Write the sessions as traces in OTLP JSON, which Jaeger, Grafana Tempo and other trace viewers open.

        Parameters
        ----------
        path
            The output file.
        data
            The events of these sessions. Spans then have their service, line number and error status.
        """
        from unbraid._sessions.otlp import write_traces

        write_traces(self.to_frame(), path, None if data is None else self._read_events(data))

    def accuracy(self, truth: Sequence[Any] | NDArray[Any] | pl.Series) -> Accuracy:
        """Compare with `truth`, the true id of each event in input order. Events without one are left out."""
        ids = factorize_ids(Events.from_codes(self.codes, self._symbols), truth, "truth")[0]
        rows = self._rows[ids[self._rows] >= 0]
        if not len(rows):
            raise InputError("truth is empty for every event. Give the column of true ids.")
        actual, expected = find_predecessors(self.labels[rows]), find_predecessors(ids[rows])
        return compute_accuracy(self.codes[rows], actual, self.confidence[rows], expected)

    def sample(self, n: int, seed: int = 0) -> Events:
        return self.model.sample(n, seed)

    def predict_codes(self, codes: NDArray[np.int32]) -> NDArray[np.float64]:
        size = len(self.model.symbols)
        probabilities = self.model.predict_codes(np.where(codes < size, codes, np.int32(NONE)))
        return np.pad(probabilities, (0, len(self._symbols) - size))

    def sample_codes(self, n: int, rng: np.random.Generator) -> NDArray[np.int32]:
        return self.model.sample_codes(n, rng)

    def _compute_surprisal(self, events: Events) -> NDArray[np.float64]:
        return events.to_stream_order(self.model.surprise(events))

    def _describe(self) -> str:
        if not self.any_found:
            return f"no sessions found in {len(self._rows):,} events, so each stands alone"
        size = f"{self.n_sessions:,} sessions in {len(self._rows):,} events"
        return f"{size}, {self.expected_accuracy:.0%} of links expected to be right"

    @cached_property
    def _rows(self) -> NDArray[np.intp]:
        """The events that have a symbol, oldest first."""
        rows = np.flatnonzero(self.codes >= 0)
        return rows if self.clock is None else rows[np.argsort(self.clock[rows], kind="stable")]

    @cached_property
    def _predecessors(self) -> NDArray[np.int32]:
        return find_predecessors(self.labels[self._rows])

    @cached_property
    def _session_codes(self) -> tuple[NDArray[np.int32], NDArray[np.intp]]:
        """The codes sorted by session and time, and the offset of each session."""
        labels = self.labels[self._rows]
        return self.codes[self._rows[np.argsort(labels, kind="stable")]], np.append(0, np.bincount(labels).cumsum())

    def _to_input_order(self, values: NDArray[np.intp], missing: int) -> NDArray[np.intp]:
        result = np.full(len(self.codes), missing, np.intp)
        result[self._rows] = values
        return result


def recover_sessions(events: Events, constraints: SessionConstraints, fields: Rules, seed: int) -> Sessions:
    """Learn a process and its sessions. `fields` holds the keys, context and durations to try."""
    max_gap = None if constraints.max_gap is None else convert_to_seconds(constraints.max_gap)
    fields = msgspec.structs.replace(fields, keys=fields.keys if max_gap is None else set_max_gap(fields.keys, max_gap))
    prepared = prepare_input(events, constraints)
    column_names, prepared = prepared.evidence_names, _add_fields(prepared, events, fields)
    data = prepared.data
    result = discover_sessions(data, np.random.default_rng(seed), test_columns=bool(column_names))
    retentions = zip(prepared.evidence_names, result.retention.tolist(), strict=True)
    evidence = {name: retention for name, retention in retentions if retention or name in column_names}
    starts, ends = (
        () if mask.all() else tuple(data.symbols[code] for code in np.flatnonzero(mask).tolist())
        for mask in (data.may_start, data.may_end)
    )
    rules = Rules(
        starts=starts,
        ends=ends,
        max_gap=max_gap,
        keys=fields.keys,
        context=tuple(key for key in fields.context if key.fields[0].name in evidence.keys() - column_names),
        uses_durations=data.is_keyed and not fields.keys,
    )
    origin = Provenance.from_events(events, {"seed": seed})
    if origin.reading is not None:  # The logs that the process will label have no ids.
        origin = msgspec.structs.replace(origin, reading=msgspec.structs.replace(origin.reading, case=None))
    return Sessions.from_search(prepared, result, Process(data.symbols, result.counts, evidence, rules, origin))


def _add_fields(prepared: PreparedInput, events: Events, rules: Rules) -> PreparedInput:
    if rules.keys:
        prepared = add_keys(prepared, events, rules.keys)
    elif rules.uses_durations:
        prepared = add_durations(prepared, events)
    context = [key for key in rules.context if key.fields[0].name not in prepared.evidence_names]
    return add_context(prepared, events, context) if context and (prepared.data.known < 0).any() else prepared
