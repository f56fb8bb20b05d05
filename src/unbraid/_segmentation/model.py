"""The `Regimes` model, the topology of its hidden states, and its saved form."""

from __future__ import annotations

from bisect import bisect
from collections.abc import Iterable
from functools import cache, cached_property
from os import PathLike
from typing import TYPE_CHECKING, Any, Self

import msgspec
import numpy as np
from numpy.typing import ArrayLike, NDArray

from unbraid._chain import Chain
from unbraid._chain.serialization import ChainRecord
from unbraid._chain.validation import validate_probabilities, validate_symbols
from unbraid._events import BREAK, Events, Symbol
from unbraid._inference.ngrams import build_trellis, compute_hidden_state_surprisal, validate_state_chains
from unbraid._inference.trellis import Trellis
from unbraid._model import Model, Provenance, Record
from unbraid._stats.marginal_likelihood import compute_log_marginal_likelihoods
from unbraid._text import format_count
from unbraid.errors import InputError
from unbraid.io import write_table
from unbraid.io.bed import is_bed, list_sequence_names, write_bed

if TYPE_CHECKING:
    import polars as pl

    from unbraid.io import Data


UNKNOWN = -1
"""The value of an unlabelled event in a path or an annotation."""


class Submodel(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """A group of hidden states within a regime. Most regimes have one; non-coding DNA has several.

    It has a state per phase of its `period`. If it is `stranded`, as many again follow for the reverse strand, which
    traverses the phases backwards. A `border` traverses its phases once; any other submodel cycles.
    """

    regime: int
    period: int = 1
    stranded: bool = False
    border: bool = False

    @property
    def state_count(self) -> int:
        return self.period * (1 + self.stranded)


class StateTopology:
    """The states of the submodels `parts`, as arrays. A *track* is one strand of one submodel."""

    def __init__(self, parts: Iterable[Submodel]) -> None:
        self.parts = tuple(parts)
        sizes = [part.state_count for part in self.parts]
        self.offsets = np.cumsum([0, *sizes])
        """The states of part `p` are `offsets[p] : offsets[p + 1]`."""
        self.part = np.repeat(np.arange(len(sizes)), sizes)
        self.regime = np.array([part.regime for part in self.parts], np.int32)[self.part]
        self.period = np.array([part.period for part in self.parts])[self.part]
        is_reverse, self.phase = np.divmod(np.arange(len(self)) - self.offsets[self.part], self.period)
        self.strand = np.array([part.stranded for part in self.parts])[self.part] * (1 - 2 * is_reverse)
        """1, -1, or 0 in a part that has no strands."""
        self.track = np.cumsum(self.phase == 0) - 1
        self.border = np.array([part.border for part in self.parts])[self.part]
        self._progress = np.where(is_reverse, self.period - 1 - self.phase, self.phase)

    def __len__(self) -> int:
        return int(self.offsets[-1])

    def advance_states(self, event_count: int) -> NDArray[np.int64]:
        """Return the state that each state reaches after `event_count` events without a switch."""
        phase = (self.phase + np.where(self.strand < 0, -event_count, event_count)) % self.period
        return np.asarray(np.arange(len(self)) - self.phase + phase)

    @property
    def mirror(self) -> NDArray[np.int64]:
        """The corresponding state on the opposite strand."""
        return np.asarray(np.arange(len(self)) + self.strand * self.period)

    def count_transitions(
        self, path: NDArray[np.int16], is_start: NDArray[np.bool_]
    ) -> tuple[NDArray[np.float64], ...]:
        """Count the transitions and starts of `path`. A gap of UNKNOWN between states of one track has no switch."""
        state_count, following = len(self), self.advance_states(1)
        known = np.flatnonzero(path >= 0)
        states, gaps = path[known].astype(np.intp), np.diff(known)
        is_first = np.diff(np.cumsum(is_start, dtype=np.int32)[known], prepend=-1) != 0
        sources, targets, joined = states[:-1], states[1:], ~is_first[1:]
        cells = (sources * state_count + targets)[joined & (gaps == 1)]
        transition_counts = np.bincount(cells, minlength=state_count**2).reshape(state_count, -1).astype(float)
        sources, targets, gaps = (each[joined & (gaps > 1)] for each in (sources, targets, gaps))
        is_same_track = self.track[sources] == self.track[targets]
        np.add.at(transition_counts, (sources, following[sources]), gaps - 1 + is_same_track)
        np.add.at(transition_counts, (sources, targets), ~is_same_track)
        return transition_counts, np.bincount(states[is_first], minlength=state_count).astype(float)

    def estimate_switch(self, transition_counts: NDArray[np.float64]) -> NDArray[np.float64]:
        """Estimate the transition matrix. A switch enters each phase equally, and the two strands are tied."""
        stays, jumps = self._count_by_track(transition_counts)
        if self.strand.any():
            opposite_track = self.track[self.mirror][self.phase == 0]
            stays, jumps = (stays + stays[opposite_track]) / 2, (jumps + jumps[opposite_track][:, opposite_track].T) / 2
        jumps = jumps + self._compute_jump_pseudocounts()
        totals = jumps.sum(axis=1)
        jumps /= (totals + (stays + 1) * self._is_cyclic)[:, None]
        may_leave = ~self.border | (self._progress == self.period - 1)
        entry_probabilities = np.where(self.border, self._progress == 0, 1 / self.period)
        switch = jumps[self.track][:, self.track] * entry_probabilities * may_leave[:, None]
        switch[np.arange(len(self)), self.advance_states(1)] += np.maximum(1 - switch.sum(axis=1), 0).round(15)
        return np.asarray(switch)

    def estimate_initial(self, start_counts: NDArray[np.float64]) -> NDArray[np.float64]:
        """Estimate the initial distribution. A single sequence is uninformative, since it may be an excerpt."""
        pseudocounts = [not part.border for part in self.parts]
        by_part = np.bincount(self.part, start_counts) * (start_counts.sum() > 1.5) + pseudocounts
        return np.asarray((by_part / by_part.sum() / np.diff(self.offsets))[self.part])

    def compute_evidence(self, transition_counts: NDArray[np.float64], start_counts: NDArray[np.float64]) -> float:
        """Return the log marginal likelihood of a path with these counts."""
        stays, jumps = self._count_by_track(transition_counts)
        tracks = compute_log_marginal_likelihoods(
            np.column_stack([stays, jumps]), np.column_stack([self._is_cyclic, self._compute_jump_pseudocounts()])
        )
        phases = jumps.sum(axis=0) @ (np.log(self.period[self.phase == 0]) * self._is_cyclic)
        by_part = np.bincount(self.part, start_counts)[None].astype(np.float64)
        starts = compute_log_marginal_likelihoods(by_part, np.ones_like(by_part)) - by_part @ np.log(
            np.diff(self.offsets)
        )
        return float(tracks.sum() - phases + starts[0])

    @property
    def _is_cyclic(self) -> NDArray[np.bool_]:
        """Whether each track cycles through its phases."""
        return np.asarray(~self.border[self.phase == 0])

    def _count_by_track(
        self, transition_counts: NDArray[np.float64]
    ) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Count the self-transitions of each track and its jumps to each track. A jump within one is a phase slip."""
        successors = np.arange(len(self)), self.advance_states(1)
        jumps, membership = transition_counts.copy(), np.eye(self.track[-1] + 1)[self.track]
        jumps[successors] = 0
        return transition_counts[successors] @ membership * self._is_cyclic, membership.T @ jumps @ membership

    def _compute_jump_pseudocounts(self) -> NDArray[np.float64]:
        """Spread half a pseudocount over the possible jumps from each track."""
        possible = 1 - np.diag((self.period[self.phase == 0] == 1) | ~self._is_cyclic)
        return np.asarray(possible / np.maximum(2 * possible.sum(axis=1, keepdims=True), 1))


class RegimeFinding(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """The diagnostics of `segment`."""

    events: tuple[int, ...]
    """The number of training events in each regime."""
    bits_saved: float
    """The log Bayes factor of the regimes and their path against one chain, in bits."""
    converged: bool = True
    annotated: bool = False
    """The regimes were given by labels."""
    background: bool = False
    """Regime 0 is what the annotation left uncovered."""
    notes: tuple[str, ...] = ()
    gradual: bool = False
    """The events change over the stream, but a smooth change explains them better than regimes do."""


class Regimes(Model):
    """A Markov-switching model: a persistent hidden state selects the chain that predicts the next symbol.

    `switch[i][j]` is the probability that `chains[j]` writes the event after one by `chains[i]`. Each chain is a
    regime, unless `parts` groups them into phases and strands.

    >>> calm, busy = Chain.from_shares([0.9, 0.1], "ab"), Chain.from_shares([0.1, 0.9], "ab")
    >>> model = Regimes([calm, busy], [[0.95, 0.05], [0.05, 0.95]], names=["calm", "busy"])
    >>> model.label(list("aaabbb")).tolist()
    ['calm', 'calm', 'calm', 'busy', 'busy', 'busy']
    """

    chains: tuple[Chain, ...]
    """One for each hidden state."""
    switch: NDArray[np.float64]
    initial: NDArray[np.float64]
    """The probability that a sequence begins in each state."""
    topology: StateTopology
    """The regime, strand and phase of each state."""
    finding: RegimeFinding | None
    _names: tuple[Symbol, ...]

    def __init__(
        self,
        chains: Iterable[Chain],
        switch: ArrayLike,
        *,
        initial: ArrayLike | None = None,
        names: Iterable[Symbol] | None = None,
        parts: Iterable[Submodel] | None = None,
        finding: RegimeFinding | None = None,
        origin: Provenance | None = None,
    ) -> None:
        chains = validate_state_chains(chains, "regimes")
        n = len(chains)
        parts = tuple(map(Submodel, range(n)) if parts is None else parts)
        if any(part.period < 1 for part in parts) or sum(part.state_count for part in parts) != n:
            raise InputError(f"the parts must have {n} states in all, one for each chain")
        regimes = {part.regime for part in parts}
        names = validate_symbols(range(len(regimes)) if names is None else names)
        if regimes != set(range(len(names))) or (finding is not None and len(finding.events) != len(names)):
            raise InputError(f"there are {len(names)} names for the regimes {sorted(regimes)}: give one for each")
        self._set_attributes(
            chains=chains,
            switch=validate_probabilities(switch, (n, n), "the switch", "chain"),
            initial=validate_probabilities([1 / n] * n if initial is None else initial, (n,), "initial", "chain"),
            topology=StateTopology(parts),
            finding=finding,
            origin=origin or Provenance(),
            _names=names,
        )

    @property
    def symbols(self) -> list[Symbol]:
        return self.chains[0].symbols

    @property
    def names(self) -> list[Symbol]:
        """The name of each regime: its label in the annotation, or else its rank by size."""
        return list(self._names)

    @property
    def n_regimes(self) -> int:
        return len(self._names)

    @property
    def parts(self) -> tuple[Submodel, ...]:
        return self.topology.parts

    @property
    def converged(self) -> bool:
        """False if training reached its limit on iterations while the path was still changing."""
        return self.finding is None or self.finding.converged

    @cached_property
    def shares(self) -> NDArray[np.float64]:
        """Each regime's fraction of the training events, or else its stationary probability."""
        if self.finding is None:
            return self._state_shares @ self._membership
        return np.divide(self.finding.events, max(sum(self.finding.events), 1))

    @cached_property
    def mean_lengths(self) -> NDArray[np.float64]:
        """The expected duration of each regime in events, which is infinite for an absorbing one."""
        shares = np.maximum(self._state_shares, 1e-12)
        leaving = (self.switch * (self.topology.regime[:, None] != self.topology.regime)).sum(axis=1)
        with np.errstate(divide="ignore"):
            return np.asarray(shares @ self._membership / (shares * leaving @ self._membership))

    def label(self, data: Data) -> NDArray[Any]:
        """Return the name of each event's regime on the Viterbi path, in input order.

        A break has -1, or None if the names are text.

        Parameters
        ----------
        data
            The events, or a path that is read as the training data was.
        """
        events = self._read_events(data)
        return self.label_states(self.decode_states(events), events)

    def intervals(self, data: Data) -> pl.DataFrame:
        """Return a row per interval: `sequence`, `start`, `end`, `regime`, and any strand and times.

        As in BED, positions count from 0 within each sequence, and `end` is exclusive.

        Parameters
        ----------
        data
            The events, or a path that is read as the training data was.
        """
        events = self._read_events(data)
        return self.build_intervals(self.decode_states(events), events)

    def write_intervals(self, intervals: pl.DataFrame, path: str | PathLike[str]) -> int:
        """Write intervals to a file, and return the number of rows written.

        Parameters
        ----------
        intervals
            The result of `intervals`.
        path
            A table, or a BED file. BED omits the background of a BED annotation, so that the two can be compared.
        """
        if not is_bed(path):
            write_table(intervals, path)
            return len(intervals)
        if self.finding is not None and self.finding.background:
            intervals = intervals.filter(intervals["regime"] != self._names[0])
        write_bed(intervals, path)
        return len(intervals)

    def posterior(self, data: Data) -> NDArray[np.float64]:
        """Return the probabilities `[event, regime]` given the whole sequence, in input order.

        Parameters
        ----------
        data
            The events, or a path that is read as the training data was.
        """
        events = self._read_events(data)
        trellis = self._build_trellis(events.map_codes(self.symbols), events.offsets)
        return events.to_input_order(trellis.compute_posterior(self._membership))

    def decode_states(self, events: Events) -> NDArray[np.int16]:
        """Return the Viterbi path in stream order, with -1 at a break."""
        path = self._build_trellis(events.map_codes(self.symbols), events.offsets).decode_states()
        path[events.codes == BREAK] = UNKNOWN
        return path

    def label_states(self, path: NDArray[np.int16], events: Events) -> NDArray[Any]:
        """Convert the result of `decode_states` to that of `label`."""
        state_names = [self._names[regime] for regime in self.topology.regime]
        if all(isinstance(name, int) and 0 <= name < 2**31 for name in state_names):
            return np.array([*state_names, UNKNOWN], np.int32)[events.to_input_order(path)]
        return np.array([*state_names, None], object)[events.to_input_order(path)]

    def build_intervals(self, path: NDArray[np.int16], events: Events) -> pl.DataFrame:
        """Convert the result of `decode_states` to that of `intervals`: a row for each run of a regime and strand."""
        import polars as pl

        topology, names = self.topology, self._names
        strands = topology.strand * ~topology.border
        kinds = np.append(3 * topology.regime + strands + 1, UNKNOWN).astype(np.int16)[path]
        edges = np.union1d(np.flatnonzero(kinds[1:] != kinds[:-1]) + 1, events.offsets)
        labelled = kinds[edges[:-1]] >= 0
        starts, ends = edges[:-1][labelled], edges[1:][labelled]
        sequence, states = np.searchsorted(events.offsets, starts, side="right") - 1, path[starts]
        regimes = pl.Series(names if all(isinstance(name, int) for name in names) else [str(name) for name in names])
        columns = {
            "sequence": pl.Series(list_sequence_names(events), dtype=pl.String).gather(sequence),
            "start": pl.Series(starts - events.offsets[sequence]),
            "end": pl.Series(ends - events.offsets[sequence]),
            "regime": regimes.gather(topology.regime[states]),
        }
        if topology.strand.any():
            columns["strand"] = pl.Series(["-", None, "+"]).gather(strands[states] + 1)
        if events.timestamps is not None:
            columns["first_time"] = pl.Series(events.timestamps[starts].view("datetime64[us]"))
            columns["last_time"] = pl.Series(events.timestamps[ends - 1].view("datetime64[us]"))
        return pl.DataFrame(columns)

    def predict_codes(self, codes: NDArray[np.int32]) -> NDArray[np.float64]:
        state_probabilities = self._build_trellis(codes, np.array([0, len(codes)])).predict_next_state()
        return np.asarray(state_probabilities @ [chain.predict_codes(codes) for chain in self.chains])

    def sample_codes(self, n: int, rng: np.random.Generator) -> NDArray[np.int32]:
        return self.sample_labelled_codes(n, rng)[0]

    def sample_labelled_codes(self, n: int, rng: np.random.Generator) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
        """Return `n` simulated codes, and the index of the regime of each."""

        @cache
        def get_thresholds(state: int, context: tuple[int, ...]) -> list[float]:
            return _compute_thresholds(self.chains[state].predict_codes(np.array(context, np.int32)))

        switch_thresholds = [*map(_compute_thresholds, self.switch), _compute_thresholds(self.initial)]
        orders = [chain.order for chain in self.chains]
        codes: list[int] = []
        states, state = [], -1
        for event, (state_draw, symbol_draw) in enumerate(zip(*rng.random((2, n)).tolist(), strict=True)):
            state = bisect(switch_thresholds[state], state_draw)
            states.append(state)
            codes.append(bisect(get_thresholds(state, tuple(codes[max(event - orders[state], 0) :])), symbol_draw))
        return np.array(codes, np.int32), self.topology.regime[np.array(states, np.intp)]

    def _compute_surprisal(self, events: Events) -> NDArray[np.float64]:
        return compute_hidden_state_surprisal(self.chains, self.switch, self.initial, events)

    def _describe(self) -> str:
        listing = ", ".join(f"{name!r} {share:.1%}" for name, share in zip(self._names, self.shares, strict=True))
        return f"{format_count(self.n_regimes, 'regime')}: {listing}; {len(self.symbols):,} symbols"

    def _build_trellis(self, codes: NDArray[np.int32], offsets: NDArray[np.int64]) -> Trellis:
        return build_trellis(self.chains, self.switch, self.initial, codes, offsets)

    @cached_property
    def _membership(self) -> NDArray[np.float64]:
        return np.eye(self.n_regimes)[self.topology.regime]

    @cached_property
    def _state_shares(self) -> NDArray[np.float64]:
        return Chain.from_matrix(self.switch, range(len(self.chains))).stationary


class RegimesRecord(Record, kw_only=True):
    names: list[Symbol]
    parts: list[Submodel]
    chains: list[ChainRecord]
    switch: list[list[float]]
    initial: list[float]
    finding: RegimeFinding | None = None

    @classmethod
    def from_model(cls, model: Regimes) -> Self:
        return cls(
            names=model.names,
            parts=list(model.parts),
            chains=[ChainRecord.from_model(chain, within=model.origin) for chain in model.chains],
            switch=model.switch.tolist(),
            initial=model.initial.tolist(),
            finding=model.finding,
        )

    def to_model(self, origin: Provenance) -> Regimes:
        return Regimes(
            [chain.to_model(origin) for chain in self.chains],
            self.switch,
            initial=self.initial,
            names=self.names,
            parts=self.parts,
            finding=self.finding,
            origin=origin,
        )


def _compute_thresholds(probabilities: NDArray[np.float64]) -> list[float]:
    """Return the cumulative probabilities of all outcomes but the last."""
    return list(probabilities.cumsum()[:-1].tolist())
