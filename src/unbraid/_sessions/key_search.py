"""Find the session keys among the fields of messages, by marginal likelihood."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array, csr_array
from scipy.sparse.csgraph import connected_components
from scipy.special import bdtrc, gammaln

from unbraid._events import Events, Symbol
from unbraid._events.fields import Field
from unbraid._sessions.boundaries import CONFIG as BOUNDARY_CONFIG
from unbraid._sessions.boundaries import compute_renewal_fraction, find_restart_rule
from unbraid._sessions.data import NONE, find_first_rows, find_predecessors, find_successors
from unbraid._sessions.keys import ABSENT, PLACEHOLDERS, KeyField, SessionKey, SessionTracker, extract_keys, hash_field
from unbraid.errors import InputError

EXECUTOR_FIELDS = ("pid", "thread")
"""An executor runs one session at a time, and its name is unique only within one writer."""

WRITER_FIELDS = ("host", "service", "instance")
ACCESS_FIELDS = ("ip", "path", "status", "method", "user_agent", "referrer", "user")
_TIME_NAME, _EPOCH = r"(?i)time(?:stamp)?$", r"^[12][0-9]{9}(?:[0-9]{3})?(?:$|[^\w-])"


@dataclass(frozen=True)
class KeySearchConfig:
    sample_size: int = 50_000
    """Keys are chosen on this many events from the start of the log."""
    max_candidate_count: int = 32
    max_context_count: int = 3
    min_id_length: int = 8
    """Shorter values can be equal by chance, so they count as shared only in events that are close together."""
    min_order_nats: float = 3.0
    min_order_nats_per_link: float = 0.02
    """The log Bayes factor that the direction of a key's sequences must have is the sum of these two."""
    min_purity: float = 0.9
    """The fraction of events that must agree with a hypothesis about a key."""
    max_restart_count: int = 8
    """A session of a key that is not cut returns to its first symbol at most this often, and never if no new values
    appear."""
    reuse_discount: float = 0.9
    context_discount: float = 0.3
    """A key that has to be cut loses to a unique key, and more so if sessions can share its value, as a user's."""
    max_size_ratio: float = 50.0
    """A field is context if the typical event's value has this many times the events of the typical value."""
    max_p_value: float = 0.001
    min_dispatch_order: float = 0.55
    """Either shows that the threads of a pool wait for work at their cuts, and not within a session."""
    min_sequential_fraction: float = 0.75
    """A time is an id only if fewer of its links join neighbours."""
    max_lag_ratio: float = 0.1
    chance_lag_ratio: float = 0.3
    """Values that recur sooner than the first are a key even without a direction. Chance gives about 0.6."""
    min_enclosing_score: float = 0.6
    """A key that encloses the best one, as a connection does its transactions, wins with this fraction of its score."""
    visit_timeout: float = 1800.0
    """Seconds without a request that end a visit to a web site, by convention."""
    visit_confidence: float = 0.95


CONFIG = KeySearchConfig()


class KeySearchResult(NamedTuple):
    keys: tuple[SessionKey, ...]
    context: tuple[SessionKey, ...]
    """Fields that recur across events but do not identify sessions. The link model may use them as evidence."""


class _Candidate(NamedTuple):
    key: SessionKey
    rows: NDArray[np.intp]
    """The events that have a value, as indices into the sample."""
    predecessors: NDArray[np.int32]
    """The previous event with the same value, as an index into `rows`."""
    score: float
    """The log Bayes factor of the key, or 0 if it cannot define sessions on its own."""


class _Sample(NamedTuple):
    """The first events of a log, in time order."""

    events: Events
    fields: dict[str, Field]
    rows: NDArray[np.intp]
    codes: NDArray[np.int32]
    timestamps: NDArray[np.int64]

    @classmethod
    def from_events(cls, events: Events, fields: dict[str, Field]) -> _Sample:
        codes = events.to_input_order(events.codes)
        rows = np.flatnonzero(codes[: CONFIG.sample_size] >= 0)
        timestamps = np.zeros(len(codes), np.int64) if events.timestamps is None else events.timestamps
        timestamps = events.to_input_order(timestamps)
        rows = rows[np.argsort(timestamps[rows], kind="stable")]
        return cls(events, fields, rows, codes[rows], timestamps[rows])

    def extract_hashes(self, key: SessionKey) -> NDArray[np.uint64]:
        return np.asarray(extract_keys([key], self.events, self.fields).hashes[0, self.rows])

    def label_rows(self, keys: Sequence[SessionKey]) -> NDArray[np.int64]:
        return SessionTracker(keys).label_batch(extract_keys(keys, self.events, self.fields))[self.rows]

    def drop_placeholders(self, field: Field) -> Field:
        is_sampled = np.zeros(len(self.events), bool)
        is_sampled[self.rows] = True
        return field.select(is_sampled[field.rows] & ~field.values.is_in(PLACEHOLDERS).to_numpy())


def find_keys(events: Events) -> KeySearchResult:
    """Choose the keys of `events`. Data without fields has none."""
    fields = events.extract_fields(limit=CONFIG.sample_size)
    usable = [
        field
        for name, field in fields.items()
        if name in EXECUTOR_FIELDS or (field.kind in ("identifier", "number") and field.unit is None)
    ]
    if not fields or not (events.codes >= 0).any():
        return KeySearchResult((), ())
    sample = _Sample.from_events(events, fields)
    size = len(sample.rows)
    is_web = all(name in fields and len(fields[name].rows) >= CONFIG.min_purity * size for name in ACCESS_FIELDS[:3])
    if is_web:
        usable = [field for field in usable if field.name not in ACCESS_FIELDS and 2 * len(field.rows) > size]
    elif "method" in fields:  # The path of a request names a resource, not a session.
        requests = fields["method"].rows
        usable = [each.select(~np.isin(each.rows, requests)) if each.name == "path" else each for each in usable]
    writers = tuple(name for name in WRITER_FIELDS if name in fields and fields[name].kind == "writer")
    writers = tuple(name for name in writers if len(fields[name].categories) > 1)
    candidates = []
    groups = _group_slots(sample, [sample.drop_placeholders(field) for field in usable])
    for group in groups[: CONFIG.max_candidate_count]:
        key = SessionKey(group, writers if all(field.name in EXECUTOR_FIELDS for field in group) else ())
        if (candidate := _evaluate_key(sample, key)) is not None:
            candidates.append(candidate)
    keys = _select_keys(sample, candidates)
    if is_web and not keys:
        qualifiers = ("user_agent",) if "user_agent" in fields else ()
        timeout = None if events.timestamps is None else CONFIG.visit_timeout
        key = SessionKey(
            (KeyField("ip"),), qualifiers, max_gap=timeout, confidence=CONFIG.visit_confidence, follows_referrers=True
        )
        return KeySearchResult((key,), ())
    is_unkeyed = sample.label_rows(keys) < 0
    context = {
        each.key.fields[0].name: SessionKey(each.key.fields, each.key.qualifiers)
        for each in reversed(candidates)
        if is_unkeyed[each.rows].any() and np.ptp(sample.codes[each.rows])
    }
    return KeySearchResult(keys, tuple(reversed(context.values()))[: CONFIG.max_context_count])


def create_explicit_keys(events: Events, names: Sequence[str]) -> tuple[SessionKey, ...]:
    """Create the keys for fields or columns that the user named.

    A name that occurs on the same events as the one before qualifies it, as `user_agent` does `ip`. Names that share
    their values are one key. Any other name extends the sessions to further events.
    """
    keys: list[SessionKey] = []
    key_hashes: list[NDArray[np.uint64]] = []
    for name in dict.fromkeys(names):
        events.column(name)  # Raises the error that lists the valid names.
        hashes = hash_field(events, events.extract_fields([name]), name, is_explicit=True)
        if not (is_present := hashes != ABSENT).any():
            raise InputError(f"the key {name!r} is empty in every event. Name another field or column.")
        for index, (key, previous) in enumerate(zip(keys, key_hashes, strict=True)):
            if np.isin(hashes[is_present], previous).mean() > 0.5:
                keys[index] = msgspec.structs.replace(key, fields=(*key.fields, KeyField(name)))
                key_hashes[index] = np.where(previous == ABSENT, hashes, previous)
                break
            if (previous[is_present] != ABSENT).all():
                keys[index] = msgspec.structs.replace(key, qualifiers=(*key.qualifiers, name))
                break
        else:
            keys.append(SessionKey((KeyField(name),), is_explicit=True))
            key_hashes.append(hashes)
    return tuple(keys)


def _group_slots(sample: _Sample, fields: Sequence[Field]) -> list[tuple[KeyField, ...]]:
    """Group the slots, which are pairs of a field and a template, by their shared values. The largest come first."""
    if not any(len(field.rows) for field in fields):
        return []
    symbols, positions = sample.events.symbols, np.zeros(len(sample.events), np.int64)
    positions[sample.rows] = np.arange(len(sample.rows))
    rows = np.concatenate([positions[field.rows] for field in fields])
    order = np.argsort(rows, kind="stable")
    rows, hashes = rows[order], np.concatenate([field.hashes for field in fields])[order]
    field_indices = np.repeat(np.arange(len(fields)), [len(field.rows) for field in fields])[order]
    is_long = np.concatenate([field.values.str.len_bytes().to_numpy() for field in fields]) >= CONFIG.min_id_length
    slot_ids, slots, sizes = np.unique(
        field_indices * len(symbols) + sample.codes[rows], return_inverse=True, return_counts=True
    )
    values = np.unique(hashes, return_inverse=True)[1]
    clusters, distinct_counts = _cluster_slots(slots, values, rows, field_indices, is_long[order], len(sample.rows))
    groups = defaultdict(list)
    for index, field in enumerate(fields):
        own = np.flatnonzero(slot_ids // len(symbols) == index)
        # Slots that share values with no other belong to the main cluster of their name, if that has several slots.
        is_isolated = np.bincount(clusters)[clusters[own]] == 1
        shared, slot_counts = np.unique(clusters[own[~is_isolated]], return_counts=True)
        is_recurrent = (sizes[own] >= 10) & (sizes[own] > 5 * distinct_counts[own])
        if len(shared) == 1 and slot_counts[0] > 1:
            clusters[own[is_isolated & ~is_recurrent]] = shared[0]
        for cluster in np.unique(clusters[own]).tolist():
            members = own[clusters[own] == cluster]
            templates = tuple(symbols[code] for code in slot_ids[members[sizes[members] >= 3]] % len(symbols))
            if templates:  # A field's name is a word of its message, so it must not come from rare messages alone.
                key_field = KeyField(field.name, () if len(members) == len(own) else templates)
                groups[cluster].append((int(sizes[members].sum()), key_field, set(templates)))
    ranked = sorted(groups.values(), key=lambda group: -sum(size for size, _, _ in group))
    return [_drop_redundant_fields(group) for group in ranked]


def _drop_redundant_fields(group: list[tuple[int, KeyField, set[Symbol]]]) -> tuple[KeyField, ...]:
    """Order the fields of one key by their event counts, and keep those that reach a further template."""
    fields, covered = [], set[Symbol]()
    for _, field, templates in sorted(group, key=lambda each: -each[0]):
        if not templates <= covered:
            fields.append(field)
            covered |= templates
    return tuple(fields)


def _cluster_slots(
    slots: NDArray[np.intp],
    values: NDArray[np.intp],
    rows: NDArray[np.int64],
    names: NDArray[np.intp],
    is_long: NDArray[np.bool_],
    event_count: int,
) -> tuple[NDArray[np.int32], NDArray[np.intp]]:
    """Return the cluster of each slot, and its count of distinct values. The arrays have an entry for each value.

    Two slots are joined if one holds half of the other's distinct values. Short values under different names count
    only if they follow each other far sooner than by chance, and make up much of both slots.
    """
    sizes = np.bincount(slots)

    def build_incidence(columns: NDArray[np.intp], is_used: NDArray[np.bool_]) -> csr_array:
        entries = np.ones(np.count_nonzero(is_used), bool), (slots[is_used], columns[is_used])
        return csr_array(entries, (len(sizes), int(columns.max()) + 1)).astype(np.int32)

    def filter_edges(counts: coo_array, totals: NDArray[np.intp], min_fraction_of_larger: float) -> coo_array:
        counts.sum_duplicates()
        smaller, larger = np.sort(totals[np.array(counts.coords)], axis=0)
        counts.data = counts.data >= np.maximum(np.maximum(0.5 * smaller, min_fraction_of_larger * larger), 2)
        return counts

    by_name = build_incidence(np.unique(values * (names.max() + 1) + names, return_inverse=True)[1], slots >= 0)
    distinct_counts = np.diff(by_name.indptr)
    by_value = build_incidence(values, is_long & (distinct_counts > 1)[slots])
    previous = find_predecessors(values)
    lags = rows - rows[previous]
    close = np.flatnonzero((previous >= 0) & (lags > 0) & (lags * np.bincount(values)[values] < 0.2 * event_count))
    pairs = np.sort([slots[previous[close]], slots[close]], axis=0)
    edges = filter_edges(coo_array((np.ones(pairs.shape[1]), tuple(pairs)), (len(sizes),) * 2), sizes, 0.4)
    for incidence in by_name, by_value:
        edges = edges + filter_edges((incidence @ incidence.T).tocoo(), distinct_counts, 0)
    return connected_components(edges, directed=False)[1], distinct_counts


def _evaluate_key(sample: _Sample, key: SessionKey) -> _Candidate | None:
    """Score `key`, after cutting its sequences if its values are reused. Returns None if it is of no use."""
    hashes = sample.extract_hashes(key)
    rows = np.flatnonzero(hashes != ABSENT)
    codes, predecessors = sample.codes[rows], find_predecessors(np.unique(hashes[rows], return_inverse=True)[1])
    is_first, name = predecessors < 0, key.fields[0].name
    if is_first.all() or np.count_nonzero(is_first) < 2 or _is_clock_reading(sample.fields[name], predecessors):
        return None
    context, first_rows = _Candidate(key, rows, predecessors, 0.0), find_first_rows(predecessors)
    sizes = np.bincount(first_rows)
    size_ratio = np.median(sizes[first_rows]) / np.median(sizes[sizes > 0])
    is_dominated = name not in EXECUTOR_FIELDS and size_ratio > CONFIG.max_size_ratio
    # New session ids keep appearing, whereas all users, hosts and threads appear early.
    is_saturated = bool(is_dominated or is_first[len(rows) // 3 :].sum() < 0.1 * is_first.sum())
    lag_ratio, linked = _compute_lag_ratio(predecessors), np.flatnonzero(~is_first)
    if 4 * len(linked) < len(rows) and lag_ratio > CONFIG.chance_lag_ratio:
        return context  # Most values occur once, and the others collide by chance.
    if not _has_direction(codes, predecessors):
        is_interleaved = 2 * len(linked) > len(sample.rows) and np.mean(linked - predecessors[linked] > 1) > 0.2
        is_key = is_interleaved and not is_saturated and lag_ratio < CONFIG.max_lag_ratio
        return context._replace(score=CONFIG.min_order_nats if is_key else 0.0)
    if (candidate := _cut_reused_key(sample, context, is_saturated)) is not None:
        return candidate
    restart_counts = _count_restarts(codes, predecessors)[first_rows]
    if is_dominated or np.median(restart_counts) > (0 if is_saturated else CONFIG.max_restart_count):
        return context
    is_single = restart_counts[restart_counts <= CONFIG.max_restart_count] == 0
    if name in EXECUTOR_FIELDS and is_single.mean() < CONFIG.min_purity:
        return None  # Each value holds fragments of several sessions, so as evidence it would cut them apart too.
    return context._replace(score=_score_sessions(codes, predecessors))


def _cut_reused_key(sample: _Sample, uncut: _Candidate, is_saturated: bool) -> _Candidate | None:
    """Score `uncut` with a rule for its reuses. Returns None if it has no reuses, and `uncut` if it is context."""
    key, rows, predecessors, _ = uncut
    codes, is_first = sample.codes[rows], predecessors < 0
    times = sample.timestamps[rows] if sample.timestamps.any() else rows
    gaps, is_bound = times - times[predecessors], np.zeros(len(rows), bool)
    if (rule := find_restart_rule(codes, predecessors, gaps)) is None:
        return None
    if is_saturated and (is_bound := _find_bound_links(sample, rows, find_first_rows(predecessors))).any():
        bound, total = (np.bincount(codes[predecessors], each, len(rule.is_end)) for each in (is_bound, ~is_first))
        rule = find_restart_rule(codes, predecessors, gaps, bound <= CONFIG.min_purity * total) or rule
    cut = rule.cut_links(codes, predecessors)
    is_cut = (cut < 0) & ~is_first
    if not (is_saturated or compute_renewal_fraction(codes, is_first, is_cut) > 0.5):
        return None
    is_exclusive = key.fields[0].name in EXECUTOR_FIELDS or is_cut.sum() < (1 - CONFIG.min_purity) * is_first.sum()
    confidence = float(np.mean(_count_restarts(codes, cut)[find_first_rows(cut)] == 0))
    if confidence < CONFIG.min_purity or not (is_exclusive or len(rows) >= CONFIG.min_purity * len(sample.rows)):
        return uncut
    is_shown_by_values = is_bound[cut >= 0].mean() > CONFIG.min_purity > is_bound[is_cut].mean()
    if is_saturated and not (is_shown_by_values or _are_cuts_idle(codes, predecessors, is_cut, times)):
        confidence = BOUNDARY_CONFIG.uncertain_confidence
    ends, starts = (tuple(sample.events.symbols[code] for code in np.flatnonzero(mask)) for mask in rule)
    key = msgspec.structs.replace(key, end_symbols=ends, start_symbols=starts, confidence=round(confidence, 2))
    discount = CONFIG.reuse_discount if is_exclusive else CONFIG.context_discount
    return _Candidate(key, rows, cut, discount * _score_sessions(codes, cut))


def _is_clock_reading(field: Field, predecessors: NDArray[np.int32]) -> bool:
    """Whether `field` holds times, and each gives way to the next as the state of a program does."""
    is_time = re.search(_TIME_NAME, field.name) or field.values.str.contains(_EPOCH).all()
    linked = np.flatnonzero(predecessors >= 0)
    return bool(is_time and np.mean(predecessors[linked] == linked - 1) > CONFIG.min_sequential_fraction)


def _find_bound_links(sample: _Sample, rows: NDArray[np.intp], first_rows: NDArray[np.int32]) -> NDArray[np.bool_]:
    """Return for each of `rows` whether another identifier keeps its value across the link to it, beyond chance."""
    order = np.argsort(first_rows, kind="stable")
    is_bound = np.zeros(len(rows), bool)
    for name, field in sample.fields.items():
        if field.kind == "identifier" and 10 * len(field.rows) > len(rows):
            hashes = hash_field(sample.events, sample.fields, name, is_explicit=False)[sample.rows[rows[order]]]
            present = np.flatnonzero(hashes != ABSENT)
            is_equal = np.diff(hashes[present]) == 0
            # The key itself hardly changes, and a field with a dominant value repeats by chance.
            if len(present) - is_equal.sum() > 5 * len(np.unique(first_rows)):
                is_equal &= 2 * np.unique(hashes[present], return_counts=True)[1].max() < len(present)
                is_bound[order[present[0] + 1 : present[-1] + 1]] |= np.repeat(is_equal, np.diff(present))
    return is_bound


def _are_cuts_idle(
    codes: NDArray[np.int32], predecessors: NDArray[np.int32], is_cut: NDArray[np.bool_], times: NDArray[np.int64]
) -> bool:
    """Whether the executors of a pool are between sessions at `is_cut`. In a busy pool, a slow step looks the same.

    They are if the log starts and stops there more often than the time spent there explains, or if a dispatcher ends
    the waits: in the order of a queue or a stack, or with a preference for some executors.
    """
    is_first, gaps = predecessors < 0, times - times[predecessors]
    first_codes, last_codes = codes[is_first], codes[find_successors(predecessors) < 0]
    match_count = np.isin(first_codes, codes[is_cut]).sum() + np.isin(last_codes, codes[predecessors[is_cut]]).sum()
    p_value = bdtrc(match_count - 1, 2 * len(first_codes), gaps[is_cut].sum() / max(gaps[~is_first].sum(), 1))
    starts, stops = times[predecessors[is_cut]], times[is_cut]
    orders = np.sign(np.diff(starts))[starts[1:] < stops[:-1]]  # Of consecutive waits that overlap.
    is_ordered = abs(orders.sum()) > CONFIG.min_dispatch_order * len(orders) + np.sqrt(len(orders))
    is_varied = np.ptp(np.quantile(stops - starts, [0.25, 0.75])) > np.ptp(stops) / len(stops)
    loads = np.bincount(find_first_rows(predecessors), is_cut)[np.flatnonzero(is_first)]
    return bool(p_value < CONFIG.max_p_value or (is_ordered and is_varied) or loads.var() > 9 * loads.mean())


def _score_sessions(codes: NDArray[np.int32], predecessors: NDArray[np.int32]) -> float:
    """Return the log Bayes factor, less half of what remains of it when each session is shuffled.

    That remainder also rewards a field that only tells the writers of different messages apart.
    """
    sessions = find_first_rows(predecessors)
    shuffled, random_keys = np.empty_like(codes), np.random.default_rng(0).random(len(codes))
    shuffled[np.argsort(sessions, kind="stable")] = codes[np.lexsort((random_keys, sessions))]
    remainder = max(compute_log_bayes_factor(shuffled, predecessors), 0)
    return compute_log_bayes_factor(codes, predecessors) - remainder / 2


def compute_log_bayes_factor(codes: NDArray[np.int32], predecessors: NDArray[np.int32]) -> float:
    """Compare an order-1 chain along `predecessors`, with starts and ends, against independent symbols, in nats.

    Each row of the chain has a Dirichlet prior of weight 1 around the marginal distribution.
    """
    boundary, last_codes = int(codes.max()) + 1, codes[find_successors(predecessors) < 0]
    sources = np.concatenate([np.where(predecessors < 0, boundary, codes[predecessors]), last_codes]).astype(np.int64)
    targets = np.concatenate([codes, np.full(len(last_codes), boundary)])
    pairs, counts = np.unique(sources * (boundary + 1) + targets, return_counts=True)
    prior = np.bincount(targets)[pairs % (boundary + 1)] / len(targets)
    gains = gammaln(prior + counts) - gammaln(prior) - counts * np.log(prior)
    return float(gains.sum() - gammaln(1 + np.bincount(sources)).sum())


def _has_direction(codes: NDArray[np.int32], predecessors: NDArray[np.int32]) -> bool:
    """Whether the marginal likelihood falls if every second sequence is reversed, and if values are reassigned.

    Reversal changes nothing if a field only correlates with the symbol, or joins duplicated lines. Reassignment
    changes nothing if values recur by chance in a log that changes phase.
    """
    first_rows = find_first_rows(predecessors)
    is_reversed = (np.cumsum(predecessors < 0) % 2 == 0)[first_rows]
    mixed = np.where(is_reversed, find_successors(predecessors), predecessors)
    reassigned = find_predecessors(np.random.default_rng(0).permutation(first_rows))
    null_score = max(0, *(compute_log_bayes_factor(codes, each) for each in (mixed, reassigned)))
    threshold = CONFIG.min_order_nats + CONFIG.min_order_nats_per_link * np.count_nonzero(predecessors >= 0)
    return bool(compute_log_bayes_factor(codes, predecessors) - null_score > threshold)


def _compute_lag_ratio(predecessors: NDArray[np.int32]) -> float:
    """Return the median lag at which a value recurs, relative to its mean lag in a random order."""
    linked, first_rows = np.flatnonzero(predecessors >= 0), find_first_rows(predecessors)
    null_lags = len(predecessors) / np.bincount(first_rows)[first_rows[linked]]
    return float(np.median((linked - predecessors[linked]) / null_lags))


def _count_restarts(codes: NDArray[np.int32], predecessors: NDArray[np.int32]) -> NDArray[np.float64]:
    """Return, at the first row of each sequence, how often the sequence returns to its first symbol."""
    first_rows = find_first_rows(predecessors)
    is_restart = (predecessors >= 0) & (codes == codes[first_rows]) & (codes != codes[predecessors])
    return np.bincount(first_rows, is_restart, len(codes)).astype(float)


def _select_keys(sample: _Sample, candidates: Sequence[_Candidate]) -> tuple[SessionKey, ...]:
    """Take the best key, then each that extends its sessions one to one, then the best key of the other events."""
    keys: list[SessionKey] = []
    labels, remaining = np.full(len(sample.rows), NONE, np.int64), sorted(candidates, key=lambda each: -each.score)
    while True:
        remaining = [each for each in remaining if (labels[each.rows] < 0).any()]
        fractions = [_compute_bridged_fraction(each, labels) for each in remaining]
        extensions = (each for each, fraction in zip(remaining, fractions, strict=True) if fraction >= 0.5)
        independent = (
            each
            for each, fraction in zip(remaining, fractions, strict=True)
            if each.score > 2 * np.log(len(labels) / len(each.rows))  # Some small subset has an order by chance.
            and (fraction > 0 or np.mean(labels[each.rows] >= 0) < 0.01)
            and not _is_outscored(each, candidates, sample.codes)
        )
        if (best := next(extensions, None) or next(independent, None)) is None:
            return tuple(keys)
        if not keys:
            best = next((each for each in remaining if _is_enclosing_key(each, best)), best)
        keys.append(best.key)
        remaining = [each for each in remaining if each is not best]
        labels = sample.label_rows(keys)


def _is_outscored(candidate: _Candidate, candidates: Sequence[_Candidate], codes: NDArray[np.int32]) -> bool:
    """Whether other keys explain most events of `candidate` better, so that it leads only by covering more events."""

    def score_subset(each: _Candidate, rows: NDArray[np.intp]) -> float:
        sessions = find_first_rows(each.predecessors)[np.searchsorted(each.rows, rows)]
        return _score_sessions(codes[rows], find_predecessors(sessions))

    is_lost = np.zeros(len(codes), bool)
    for other in candidates:
        if other is not candidate and other.score > 0 and not other.key.end_symbols:
            shared = np.intersect1d(candidate.rows, other.rows, assume_unique=True)
            is_lost[shared] |= len(shared) > 0 and score_subset(other, shared) > score_subset(candidate, shared)
    return bool(2 * np.count_nonzero(is_lost) > len(candidate.rows))


def _is_enclosing_key(outer: _Candidate, inner: _Candidate) -> bool:
    """Whether the sessions of `outer` hold those of `inner`, and start with events that have no `inner`."""
    if outer.key.end_symbols or outer.score < CONFIG.min_enclosing_score * inner.score:
        return False
    has_own_starts = np.isin(outer.rows[outer.predecessors < 0], inner.rows).mean() < 1 - CONFIG.min_purity
    return bool(has_own_starts and np.isin(inner.rows, outer.rows).mean() >= CONFIG.min_purity)


def _compute_bridged_fraction(candidate: _Candidate, labels: NDArray[np.int64]) -> float:
    """Return the fraction of its unlabelled events that `candidate` ties to one session, or 0 if it is context."""
    groups, labels = find_first_rows(candidate.predecessors).astype(np.int64), labels[candidate.rows]
    session_counts = np.bincount(
        np.unique(groups[labels >= 0] << 32 | labels[labels >= 0]) >> 32, minlength=len(groups)
    )
    is_bridge = (session_counts[groups] == 1) & (labels < 0)
    if len(np.unique(groups[is_bridge])) < 2 or np.mean(session_counts[groups] > 1) > 1 - CONFIG.min_purity:
        return 0.0
    return float(is_bridge[labels < 0].mean())
