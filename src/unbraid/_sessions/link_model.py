"""The model of a session: counts of starts, transitions, gaps and ends, and the simulation of a log from them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from unbraid._events import Events, Symbol
from unbraid._sessions.data import NONE, SessionData

TIE_LAGS = np.array([1, 2, 3, 4, 6, 9, 14, 22, 36, 64, 128, 256, 1024, 4096, 16384])
"""The edges of the first gap bins: the lag in rows between events with the same time."""

N_TIE_BINS = len(TIE_LAGS) - 1

MAX_TIE_LAG = int(TIE_LAGS[-1]) - 1
"""The distance between two tied events is their lag, up to this. Otherwise it is this plus their gap."""

BIN_RATIO = 1.5
"""The ratio of consecutive edges of the time bins."""

PSEUDOCOUNT, MAX_TOTAL_PSEUDOCOUNT = 0.1, 4.0
"""For each start, end and transition, and for all transitions from one symbol."""

GAP_PSEUDOCOUNT = 20.0
"""The gaps of a transition are smoothed towards the pooled gaps with this weight."""

MIN_TRANSITION_COUNT = 0.01
MAX_GAP_PROFILES = 4096
"""Only this many of the commonest transitions have their own gap distribution."""


@dataclass(frozen=True, eq=False)
class GapBins:
    """The bins for ties, then those for time."""

    time_edges: NDArray[np.int64]
    """In microseconds. The first is the resolution of the timestamps. Empty without times."""

    @classmethod
    def from_timestamps(cls, timestamps: NDArray[np.int64]) -> GapBins:
        gaps = np.diff(timestamps)
        if not gaps.any():
            return cls(np.empty(0, np.int64))
        tick, min_gap, span = np.gcd.reduce(gaps), gaps[gaps > 0].min(), timestamps[-1] - timestamps[0]
        powers = np.arange(1, np.log(span / min_gap) / np.log(BIN_RATIO) + 2)
        return cls(np.unique([1, *np.ceil(min_gap / tick * BIN_RATIO**powers)]).astype(np.int64) * tick)

    @property
    def timed(self) -> bool:
        return len(self.time_edges) > 0

    @property
    def n_bins(self) -> int:
        return len(self.edges) - 1

    @cached_property
    def edges(self) -> NDArray[np.int64]:
        """The distance at which each bin begins. The last bin is unbounded."""
        timed = [MAX_TIE_LAG + 1, *(self.time_edges[1:-1] + MAX_TIE_LAG)] if self.timed else []
        return np.array([*TIE_LAGS[:-1], *timed, np.iinfo(np.int64).max], np.int64)

    @cached_property
    def smoothing_matrix(self) -> NDArray[np.float64]:
        """Spreads a histogram over neighbouring time bins, with a Gaussian kernel."""
        indices = np.arange(self.n_bins - N_TIE_BINS)
        kernel = np.exp(-0.5 * (indices[:, None] - indices) ** 2)
        matrix = np.eye(self.n_bins)
        matrix[N_TIE_BINS:, N_TIE_BINS:] = kernel / kernel.sum(axis=1, keepdims=True)
        return matrix

    def assign_bins(
        self, timestamps: NDArray[np.int64], source: NDArray[np.int32], target: NDArray[np.int32]
    ) -> NDArray[np.uint8]:
        gaps = timestamps[target] - timestamps[source]
        distances = np.where(gaps > 0, gaps + MAX_TIE_LAG, np.minimum(target - source, MAX_TIE_LAG))
        return (np.searchsorted(self.edges, distances, "right") - 1).astype(np.uint8)


class TransitionProbabilities(NamedTuple):
    start: NDArray[np.float64]
    """The fraction of all events that start a session with each symbol."""
    transition: NDArray[np.float64]
    """`[symbol, next symbol]`."""
    end: NDArray[np.float64]


class LinkWeights(NamedTuple):
    """The factors of the probability of a set of sessions: one for each start, each end and each link.

    A link from row `i` (symbol `a`) to row `j` (symbol `b`) whose gap is in `bin` weighs
    `transition[b, a] * profiles[profile_indices[b, a], bin] * inverse_intensity[j, bin]`, times
    `match_factors[column, j]` or `mismatch_factors[column]` for each evidence column in which both rows have a value.
    """

    start: NDArray[np.float64]
    end: NDArray[np.float64]
    transition: NDArray[np.float64]
    profile_indices: NDArray[np.int32]
    profiles: NDArray[np.float64]
    edges: NDArray[np.int64]
    inverse_intensity: NDArray[np.float32]
    values: NDArray[np.int32]
    value_predecessors: NDArray[np.int32]
    """`[column, row]`: the previous row with the same value."""
    match_factors: NDArray[np.float64]
    mismatch_factors: NDArray[np.float64]


class Messages(NamedTuple):
    """The belief propagation messages to each event as a predecessor, summed. They persist between iterations."""

    total: NDArray[np.float64]
    """The weight of ending, plus the messages of all later events."""
    argmax: NDArray[np.int32]
    """The event with the largest message."""
    remainder: NDArray[np.float64]
    """`total` without that message."""

    @classmethod
    def create_uniform(cls, row_count: int) -> Messages:
        return cls(np.ones(row_count), np.full(row_count, NONE, np.int32), np.ones(row_count))


class Links(NamedTuple):
    """Candidate links, sorted by target."""

    source: NDArray[np.int32]
    target: NDArray[np.int32]
    bins: NDArray[np.uint8]
    probability: NDArray[np.float32]
    """Of this link and of the unsampled ones that it represents."""
    multiplicity: NDArray[np.float32]
    starts: NDArray[np.float64]
    """For each row, the probability that it starts a session."""

    @classmethod
    def from_samples(cls, samples: NDArray[np.int32], timestamps: NDArray[np.int64], bins: GapBins) -> Links:
        """Count the links of equally likely sets of sessions. `samples[sample, row]` is the row's predecessor."""
        ranked = np.sort(samples.T, axis=1)
        firsts = np.flatnonzero(np.diff(ranked, axis=1, prepend=-2))
        source, probability = ranked.ravel()[firsts], np.diff(firsts, append=ranked.size) / len(samples)
        is_link = source >= 0
        source, target = source[is_link], (firsts[is_link] // len(samples)).astype(np.int32)
        return cls(
            source,
            target,
            bins.assign_bins(timestamps, source, target),
            probability[is_link].astype(np.float32),
            np.ones(len(source), np.float32),
            (samples < 0).mean(0),
        )


@dataclass(frozen=True, eq=False)
class TransitionCounts:
    """The sufficient statistics of a process."""

    starts: NDArray[np.float64]
    ends: NDArray[np.float64]
    """For each symbol."""
    pairs: NDArray[np.int32]
    """`pairs[transition]` is a symbol and the next, commonest first."""
    counts: NDArray[np.float64]
    gaps: NDArray[np.float64]
    """`gaps[transition, bin]`, for the first transitions."""
    bins: GapBins
    span: int
    """The microseconds from the first event to the last."""

    @classmethod
    def from_links(cls, data: SessionData, bins: GapBins, links: Links) -> TransitionCounts:
        size, n_bins = data.n_symbols, bins.n_bins
        cells = data.codes[links.source] * size + data.codes[links.target]
        table = np.bincount(cells, links.probability, size * size).astype(float)
        seen = np.flatnonzero(table >= MIN_TRANSITION_COUNT)
        seen = seen[np.argsort(-table[seen], kind="stable")]
        profile_count = min(len(seen), MAX_GAP_PROFILES)
        profiles = np.full(size * size, profile_count, np.int32)
        profiles[seen[:profile_count]] = np.arange(profile_count)
        gaps = np.bincount(profiles[cells] * n_bins + links.bins, links.probability, (profile_count + 1) * n_bins)
        return cls(
            np.bincount(data.codes, links.starts, size).astype(float),
            np.maximum(data.frequency - table.reshape(size, size).sum(axis=1), 0),
            np.column_stack(np.divmod(seen, size)).astype(np.int32),
            table[seen],
            gaps.astype(float).reshape(-1, n_bins)[:profile_count],
            bins,
            int(data.timestamps[-1] - data.timestamps[0]),
        )

    @classmethod
    def from_predecessors(cls, data: SessionData, bins: GapBins, predecessors: NDArray[np.int32]) -> TransitionCounts:
        return cls.from_links(data, bins, Links.from_samples(predecessors[None], data.timestamps, bins))

    def extend_alphabet(self, n_symbols: int) -> TransitionCounts:
        padding = (0, n_symbols - len(self.starts))
        return replace(self, starts=np.pad(self.starts, padding), ends=np.pad(self.ends, padding))

    def to_matrix(self) -> NDArray[np.float64]:
        """Return the counts as `[symbol, next symbol]`."""
        table = np.zeros((len(self.starts),) * 2)
        table[self.pairs[:, 0], self.pairs[:, 1]] = self.counts
        return table

    def estimate_probabilities(self, discount: float = 0.0) -> TransitionProbabilities:
        """Smooth the counts. Up to `discount` is taken from each transition, and spread by symbol frequency."""
        pseudocount = min(PSEUDOCOUNT, MAX_TOTAL_PSEUDOCOUNT / len(self.starts))
        table, ends = self.to_matrix(), self.ends + PSEUDOCOUNT
        removed, marginal = np.minimum(table, discount), table.sum(axis=0) + pseudocount
        table += np.outer(removed.sum(axis=1), marginal / marginal.sum()) - removed + pseudocount
        totals = table.sum(axis=1) + ends
        return TransitionProbabilities(
            (self.starts + PSEUDOCOUNT) / totals.sum(), table / totals[:, None], ends / totals
        )

    def estimate_gap_profiles(self) -> tuple[NDArray[np.int32], NDArray[np.float64]]:
        """Return the row `[symbol, next symbol]` of each transition in a table of smoothed P(bin), and that table."""
        gaps = np.vstack([self.gaps @ self.bins.smoothing_matrix, np.zeros(self.bins.n_bins)])
        pooled = gaps.sum(axis=0) + 1e-3
        indices = np.full((len(self.starts),) * 2, len(self.gaps), np.int32)
        sources, targets = self.pairs[: len(self.gaps)].T
        indices[sources, targets] = np.arange(len(self.gaps))
        totals = gaps.sum(axis=1, keepdims=True) + GAP_PSEUDOCOUNT
        return indices, (gaps + GAP_PSEUDOCOUNT * pooled / pooled.sum()) / totals

    def compute_tie_correction(self, tied_fraction: float) -> NDArray[np.float64]:
        """Return a factor for each tie bin, because a row holds exactly one event.

        Without it, the next row is a gap that never misses, and one endless session explains any log best. With
        hazard h for each row, the wait has the weight h exp(-sum h) of a Poisson process, not h prod(1 - h).
        """
        pooled, widths = self.gaps.sum(axis=0), np.diff(TIE_LAGS)
        at_risk = pooled[::-1].cumsum()[::-1]
        hazard = tied_fraction * np.minimum(pooled[:N_TIE_BINS] / (at_risk[:N_TIE_BINS] + 1) / widths, 0.95)
        excess = widths * (-hazard - np.log1p(-hazard))
        return np.asarray(np.exp(excess.cumsum() - excess - hazard))


def simulate_sessions(
    counts: TransitionCounts, n: int, rng: np.random.Generator
) -> tuple[NDArray[np.int32], NDArray[np.float64], NDArray[np.intp]]:
    """Return the codes, times (microseconds, or rows without times) and sessions of the first `n` events."""
    size, edges = len(counts.starts), counts.bins.time_edges
    table = np.column_stack([counts.to_matrix(), counts.ends + 1e-3])
    profile_indices, profiles = counts.estimate_gap_profiles()
    lower, upper, mean_gap = TIE_LAGS[:-1] - 0.5, TIE_LAGS[1:] - 0.5, 1.0
    if counts.bins.timed:
        lower, upper = (np.concatenate([np.zeros(N_TIE_BINS), each]) for each in (edges[:-1], edges[1:]))
        mean_gap = counts.span / (counts.counts.sum() + counts.starts.sum())
    arrival_gap = mean_gap * (1 + counts.counts.sum() / counts.starts.sum())
    # The count doubles until the last session starts after event `n`.
    session_count = min(n, int(2 * n * mean_gap / arrival_gap) + 100)
    while True:
        session, time = np.arange(session_count), rng.exponential(arrival_gap, session_count).cumsum()
        code = rng.choice(size, session_count, p=counts.starts / counts.starts.sum())
        generations = [(code, time, session)]
        while len(code) and len(generations) < n:
            next_code = _sample_columns(table, code, rng)
            is_open = next_code < size
            code, time, session, next_code = code[is_open], time[is_open], session[is_open], next_code[is_open]
            bins = _sample_columns(profiles, profile_indices[code, next_code].astype(np.intp), rng)
            code, time = next_code, time + rng.uniform(lower[bins], upper[bins])
            generations.append((code, time, session))
        codes, times, sessions = (np.concatenate(each) for each in zip(*generations, strict=True))
        if session_count == n or np.count_nonzero(times <= generations[0][1][-1]) >= n:
            order = np.argsort(times, kind="stable")[:n]
            return codes[order].astype(np.int32), times[order], sessions[order]
        session_count = min(n, 2 * session_count)


def simulate_events(counts: TransitionCounts, symbols: Sequence[Symbol], n: int, rng: np.random.Generator) -> Events:
    import polars as pl

    codes, times, sessions = simulate_sessions(counts, n, rng)
    events = Events.from_codes(codes, symbols)
    if counts.bins.timed:
        events = events.with_timestamps((times - times % counts.bins.time_edges[0]).astype(np.int64))
    return replace(events, table=lambda: events.to_frame().with_columns(pl.Series("session", sessions)))


def _sample_columns(table: NDArray[np.float64], rows: NDArray[np.intp], rng: np.random.Generator) -> NDArray[np.intp]:
    """Draw a column for each of `rows`, in proportion to the entries of `table`."""
    cumulative = table.cumsum(axis=1)
    thresholds = (cumulative / cumulative[:, -1:] + np.arange(len(table))[:, None]).ravel()
    columns = np.searchsorted(thresholds, rows + rng.random(len(rows)), "right") - rows * table.shape[1]
    return np.asarray(np.minimum(columns, table.shape[1] - 1))
