"""The weights of links in one log, from the counts of a process, the rates of the log and its evidence columns."""

import re
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from unbraid._sessions.data import SessionData, find_predecessors
from unbraid._sessions.link_model import (
    N_TIE_BINS,
    TIE_LAGS,
    GapBins,
    Links,
    LinkWeights,
    TransitionCounts,
    TransitionProbabilities,
)

RETENTION_GRID = np.array([0, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.98, 0.99, 0.997, 0.999])
MICROSECONDS_PER_HOUR = 3_600_000_000


@dataclass(frozen=True)
class ScoringConfig:
    excluded_weight: float = 1e-9
    """Of a start or end that a constraint excludes. A truncated log may leave no alternative."""
    initial_start_fraction: float = 0.15
    initial_boundary_factor: float = 0.02
    """Of a transition into a symbol of `starts`, or out of a symbol of `ends`."""
    max_boundary_fraction: float = 0.4
    """That factor applies only if those symbols have at most this fraction of the events."""
    burst_length: int = 8
    """This many events of one symbol in quick succession are a burst: more than most sessions repeat a step."""
    full_burstiness: float = 0.25
    """A log that is this far from steady has a burstiness of 1."""
    rate_neighbors: int = 8
    symbol_rate_neighbors: int = 2
    """The local rate is measured over at least this many other times: of all events, and of the event's symbol."""
    coincident_tie_fraction: float = 0.5
    """This fraction of ties may be chance at any resolution: times are rounded, and jobs run concurrently."""
    outlier_gap_fraction: float = 0.1
    """In a bursty log, this fraction of the gaps of any transition may have any length."""
    min_repeat_factor: float = 0.25
    """Of a self-transition of a symbol that comes only in bursts, which look like loops."""
    min_evidence_nats: float = 5.0
    min_evidence_nats_per_row: float = 0.01
    """An evidence column that explains less than the sum of these has a retention of 0."""
    recent_rows: int = 8
    """A value that fills this many previous rows, as a busy worker's name does, is expected in the next."""
    max_prefix_length: int = 4
    end_pseudocount: float = 20.0
    """With a long-tailed alphabet, the weight of the mean end probability in that of each symbol."""


CONFIG = ScoringConfig()


class LinkScorer:
    """Holds what does not change while a process is learned."""

    def __init__(self, data: SessionData, bins: GapBins) -> None:
        self.data, self.bins, self.evidence = data, bins, EvidenceColumns(data)
        self._steadiness = _compute_steadiness(data, bins)
        self._batch_fractions = compute_batch_fractions(data)
        self.burstiness = min(float(1 - self._steadiness[data.codes].mean()) / CONFIG.full_burstiness, 1.0)
        """0 for independent sessions that arrive at a steady rate, up to 1 for shifts and batches."""
        self.discount = min(data.n_symbols**2 / len(data), 1) ** 3
        """With more pairs of symbols than events, any link would confirm itself, so its first count is removed."""
        self._inverse_intensity = _compute_inverse_intensity(data, bins, self.burstiness)
        self._tied_fraction = float(np.minimum(1 / self._inverse_intensity[:, 0], 1).mean())

    @property
    def is_long_tailed(self) -> bool:
        """Whether most symbols are rare, as the pages of a web site are."""
        frequency = self.data.frequency[self.data.frequency > 0]
        return bool(self.discount == 1 and len(frequency) > 100 and np.median(frequency) < 0.5 * frequency.mean())

    def create_initial_probabilities(self) -> TransitionProbabilities:
        """Any symbol follows any other, unless the user named starts or ends."""
        data = self.data
        marginal = (data.frequency + 1e-3) / len(data)
        start, end = CONFIG.initial_start_fraction * marginal, np.full(data.n_symbols, CONFIG.initial_start_fraction)
        transition = np.tile(marginal - start, (data.n_symbols, 1))
        if marginal[data.may_start].sum() < CONFIG.max_boundary_fraction:
            start = marginal
            transition[:, data.may_start] *= CONFIG.initial_boundary_factor
        if marginal[data.may_end].sum() < CONFIG.max_boundary_fraction:
            end[:] = 1
            transition[data.may_end] *= CONFIG.initial_boundary_factor
        return TransitionProbabilities(start, transition, end)

    def estimate_probabilities(self, counts: TransitionCounts) -> TransitionProbabilities:
        """Smooth `counts` by absolute discounting.

        With a long-tailed alphabet, the discounted mass goes in equal parts to the symbols with a similar name, and
        to those that the chain reaches backwards or in two steps.
        """
        if not self.is_long_tailed:
            return counts.estimate_probabilities(self.discount)
        from scipy.sparse import csr_array

        table, frequency = counts.to_matrix(), self.data.frequency + 1e-3
        removed = np.minimum(table, 1)
        table -= removed
        source_mass, target_mass = removed.sum(axis=1) + 2, removed.sum(axis=0) + 1e-3
        lengths, expected = self._prefix_lengths, np.outer(source_mass, target_mass / target_mass.sum())
        lift = (np.bincount(lengths.ravel(), removed.ravel()) + 1) / (
            np.bincount(lengths.ravel(), expected.ravel()) + 1
        )
        by_name = target_mass * lift[lengths]
        by_name /= by_name.sum(axis=1, keepdims=True)
        sparse = csr_array(table)
        by_chain = (sparse.T + sparse @ csr_array(sparse / frequency[:, None])).toarray()
        np.fill_diagonal(by_chain, 0)
        backoff = (by_name + (by_chain + by_name) / (by_chain.sum(axis=1, keepdims=True) + 1)) / 2
        table += source_mass[:, None] * backoff
        session_fraction = counts.starts.sum() / len(self.data)
        end = (counts.ends + CONFIG.end_pseudocount * session_fraction) / (frequency + CONFIG.end_pseudocount)
        starts = np.maximum(counts.starts - 1, 0) + np.minimum(counts.starts, 1).sum() * frequency / len(self.data)
        table *= (np.maximum(1 - end, 1e-3) / table.sum(axis=1))[:, None]
        return TransitionProbabilities(starts / len(self.data), table, end)

    def create_initial_weights(
        self, probabilities: TransitionProbabilities, retention: NDArray[np.float64]
    ) -> LinkWeights:
        profile_indices = np.zeros(probabilities.transition.shape, np.int32)
        return self._build_weights(probabilities, profile_indices, self._background_gaps[None], retention)

    def compute_weights(
        self,
        probabilities: TransitionProbabilities,
        counts: TransitionCounts,
        retention: NDArray[np.float64],
        outlier_fraction: float = 0.0,
    ) -> LinkWeights:
        """Combine `probabilities` with the gaps of `counts`, of which `outlier_fraction` may have any length."""
        profile_indices, profiles = counts.estimate_gap_profiles()
        profiles[:, :N_TIE_BINS] *= counts.compute_tie_correction(self._tied_fraction)
        profiles = (1 - outlier_fraction) * profiles + outlier_fraction * self._background_gaps
        return self._build_weights(probabilities, profile_indices, profiles, retention)

    def compute_regularized_weights(
        self, probabilities: TransitionProbabilities, counts: TransitionCounts, retention: NDArray[np.float64]
    ) -> LinkWeights:
        """`compute_weights` for counts that were inferred: allows long pauses, and penalizes loops within bursts."""
        weights = self.compute_weights(probabilities, counts, retention, CONFIG.outlier_gap_fraction * self.burstiness)
        loops = weights.profile_indices.diagonal()
        has_loop, floor = loops < len(counts.gaps), CONFIG.min_repeat_factor
        weights.profiles[loops[has_loop], :N_TIE_BINS] *= np.maximum(1 - self._batch_fractions[has_loop, None], floor)
        weights.profiles[loops[has_loop], N_TIE_BINS:] *= np.maximum(self._steadiness[has_loop, None], floor)
        return weights

    def _constrain_weights(self, weights: LinkWeights) -> LinkWeights:
        """Exclude the starts and ends that the constraints or the known ids rule out."""
        data = self.data
        may_start = data.may_start[data.codes] & (data.known_predecessors < 0)
        may_end = data.may_end[data.codes] & (data.known_successors < 0)
        return weights._replace(
            start=weights.start * np.where(may_start, 1, CONFIG.excluded_weight),
            end=weights.end * np.where(may_end, 1, CONFIG.excluded_weight),
        )

    @cached_property
    def _prefix_lengths(self) -> NDArray[np.intp]:
        """`[symbol, symbol]`: how many leading words or path segments two names share. The diagonal has its own."""
        words = [re.findall(r"[^/\s]+", str(symbol)) for symbol in self.data.symbols]
        lengths = np.zeros((len(words),) * 2, np.intp)
        for length in range(1, CONFIG.max_prefix_length + 1):
            prefixes = ["/".join(each[:length]) if len(each) >= length else f" {i}" for i, each in enumerate(words)]
            groups = np.unique(prefixes, return_inverse=True)[1]
            lengths += groups[:, None] == groups
        np.fill_diagonal(lengths, CONFIG.max_prefix_length + 1)
        return lengths

    @cached_property
    def _background_gaps(self) -> NDArray[np.float64]:
        """The distribution of gaps between rows whose lag is log-uniform."""
        data, profile = self.data, np.full(self.bins.n_bins, 1e-6)
        for lag in np.geomspace(1, max(len(data) // 2, 1), 32).astype(np.int32):
            rows = np.arange(lag, len(data), len(data) // 4096 + 1, dtype=np.int32)
            profile += np.bincount(self.bins.assign_bins(data.timestamps, rows - lag, rows), minlength=len(profile))
        return np.asarray(profile / profile.sum())

    def _build_weights(
        self,
        probabilities: TransitionProbabilities,
        profile_indices: NDArray[np.int32],
        profiles: NDArray[np.float64],
        retention: NDArray[np.float64],
    ) -> LinkWeights:
        data, is_used = self.data, retention > 0
        weights = LinkWeights(
            probabilities.start[data.codes],
            probabilities.end[data.codes],
            probabilities.transition.T.copy(),
            profile_indices.T.copy(),
            profiles,
            self.bins.edges,
            self._inverse_intensity,
            data.values[is_used],
            self.evidence.value_predecessors[is_used],
            self.evidence.compute_match_factors(retention)[is_used],
            1 - retention[is_used],
        )
        return self._constrain_weights(weights)


class EvidenceColumns:
    """The next event keeps a column's value with probability `retention`, and otherwise draws an independent one."""

    def __init__(self, data: SessionData) -> None:
        self._values, shape = data.values, data.values.shape
        self.is_informative = np.array([not _is_time_bucket(row, data.timestamps) for row in data.values], bool)
        self.value_predecessors = np.array([find_predecessors(row) for row in data.values], np.int32).reshape(shape)
        self._background = np.array([_estimate_background(row, data.codes) for row in data.values]).reshape(shape)

    def compute_match_factors(self, retention: NDArray[np.float64]) -> NDArray[np.float64]:
        """Return `[column, row]`: the factor of a link from a row with the same value. Others have `1 - retention`."""
        return np.asarray(retention[:, None] / self._background + 1 - retention[:, None])

    def estimate_retention(self, links: Links, retention: NDArray[np.float64]) -> NDArray[np.float64]:
        """Return the most likely retention of each column, from `links` that were weighted with `retention`."""
        estimates, size = np.zeros(len(retention)), len(links.starts)
        for column in np.flatnonzero(self.is_informative):
            values, background, old = self._values[column], self._background[column], retention[column]
            earlier, later = values[links.source], values[links.target]
            comparable = links.probability * ((earlier >= 0) & (later >= 0))
            same = np.bincount(links.target, comparable * (earlier == later), size)
            different = np.bincount(links.target, comparable, size) - same
            rest = np.maximum(1 - same - different, 0)
            same, different = same / (old / background + 1 - old), different / (1 - old)
            likelihoods = (rest + same * (r / background + 1 - r) + different * (1 - r) for r in RETENTION_GRID)
            nats = np.array([np.log(each).sum() for each in likelihoods])
            threshold = CONFIG.min_evidence_nats + CONFIG.min_evidence_nats_per_row * np.count_nonzero(values >= 0)
            if nats.max() - nats[0] > threshold:
                estimates[column] = RETENTION_GRID[nats.argmax()]
        return estimates


def _is_time_bucket(values: NDArray[np.int32], timestamps: NDArray[np.int64]) -> bool:
    """Whether a column hardly changes within an hour, as a date or a shift. It would count a short gap twice."""
    is_same_hour, changes = np.diff(timestamps // MICROSECONDS_PER_HOUR) == 0, np.diff(values) != 0
    return bool(is_same_hour.sum() >= 100 and not is_same_hour.all() and changes[is_same_hour].mean() < 0.01)


def _estimate_background(values: NDArray[np.int32], codes: NDArray[np.int32]) -> NDArray[np.float64]:
    """Return the probability of each row's value without a link: overall, given its symbol, or from recent rows."""

    def count_others(keys: NDArray[np.int64]) -> NDArray[np.intp]:
        _, indices, counts = np.unique(keys, return_inverse=True, return_counts=True)
        return np.asarray(counts[indices] - 1)

    wide, symbols = values.astype(np.int64), codes.astype(np.int64)
    overall = (count_others(wide) + 0.5) / len(values)
    joint_counts = count_others(wide * (codes.max() + 1) + symbols)
    by_symbol = (joint_counts + 10 * overall) / (count_others(2 * symbols + (values < 0)) + 10)
    recent = np.zeros(len(values))
    for lag in range(1, CONFIG.recent_rows + 1):
        recent[lag:] += (values[lag:] == values[:-lag]) / CONFIG.recent_rows
    return np.asarray(np.maximum(np.maximum(by_symbol, overall), recent))


def _compute_steadiness(data: SessionData, bins: GapBins) -> NDArray[np.float64]:
    """Return for each symbol 1 if it comes at a steady rate, and towards 0 the more it comes in bursts."""
    timestamps, tick = (data.timestamps, bins.time_edges[0]) if bins.timed else (np.arange(len(data)), 1)
    steadiness, length = np.ones(data.n_symbols), CONFIG.burst_length
    for rows in data.group_rows_by_symbol():
        if len(rows) > 2 * length:
            spans = timestamps[rows[length:]] - timestamps[rows[:-length]] + tick
            # The geometric over the arithmetic mean, with twice the allowance that a Poisson process needs.
            steadiness[data.codes[rows[0]]] = min(np.exp(np.log(spans).mean() + 1 / length) / spans.mean(), 1) ** 2
    return steadiness


def compute_batch_fractions(data: SessionData) -> NDArray[np.float64]:
    """Return for each symbol the fraction of its events that lie in a long run of that symbol."""
    firsts = np.flatnonzero(np.diff(data.codes, prepend=-1))
    lengths = np.diff(firsts, append=len(data))
    batched_counts = np.bincount(data.codes[firsts], lengths * (lengths >= CONFIG.burst_length), data.n_symbols)
    return np.asarray(batched_counts / np.maximum(data.frequency, 1))


def _compute_inverse_intensity(data: SessionData, bins: GapBins, burstiness: float) -> NDArray[np.float32]:
    """Return `[row, bin]`: one over the expected count of events in an interval of the bin's width near the row.

    A short gap at a busy time says little. The local rate is the geometric mean of that of all events and that of the
    row's symbol. With a `burstiness` of 0 its variation is noise, and the mean rate replaces it.
    """
    size = len(data)
    table = np.empty((size, bins.n_bins), np.float32)
    table[:, :N_TIE_BINS] = 1 / np.diff(TIE_LAGS)
    if not bins.timed:
        return table
    times, widths = data.timestamps - data.timestamps[0], np.diff(bins.time_edges, prepend=0)
    span = int(times[-1] + bins.time_edges[0])
    coincident_ties = np.float32(CONFIG.coincident_tie_fraction * np.mean(np.diff(times) == 0))
    mean_counts = (widths * (size / span)).astype(np.float32)
    overall = (_estimate_rates(times, widths, span, CONFIG.rate_neighbors) * (span / size)) ** (burstiness / 2)
    for rows in data.group_rows_by_symbol():
        rates = _estimate_rates(times[rows], widths, span, CONFIG.symbol_rate_neighbors)
        by_symbol = (rates * (span / len(rows))) ** (burstiness / 2)
        expected = mean_counts * overall[rows] * by_symbol
        table[rows, N_TIE_BINS:] = 1 / expected[:, 1:]
        tied = np.minimum(np.maximum(expected[:, 0], coincident_ties), by_symbol[:, 0] / overall[rows, 0])
        table[rows, :N_TIE_BINS] /= tied[:, None]
    return table


def _estimate_rates(
    timestamps: NDArray[np.int64], widths: NDArray[np.int64], span: int, neighbors: int
) -> NDArray[np.float32]:
    """Return `[event, width]`: other events per microsecond in a window of that width, widened to hold `neighbors`."""
    distinct, indices, counts = np.unique(timestamps, return_inverse=True, return_counts=True)
    if len(distinct) <= neighbors + 1:
        return np.full((len(timestamps), len(widths)), len(timestamps) / span, np.float32)
    times, cumulative = distinct.astype(float), np.concatenate([[0], counts.cumsum()])
    padded = np.pad(times, neighbors, constant_values=(-np.inf, np.inf))
    shifted = np.lib.stride_tricks.sliding_window_view(padded, len(times))
    min_radius = np.maximum(times - shifted[: neighbors + 1], shifted[neighbors:] - times).min(axis=0) + widths[0] / 2
    rates = np.empty((len(widths), len(times)), np.float32)
    for row, width in zip(rates, widths, strict=True):
        radius = np.maximum(width / 2, min_radius)
        lower, upper = times - radius, times + radius
        inside = cumulative[np.searchsorted(times, upper, "right")] - cumulative[np.searchsorted(times, lower)]
        row[:] = (inside - 1) / (np.minimum(upper, span) - np.maximum(lower, 0))
    return rates.T[indices]
