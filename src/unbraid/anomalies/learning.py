"""`baseline`: find the structure of normal data, fit the detectors, and score it held out."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import msgspec
import numpy as np
from numpy.typing import NDArray

from unbraid._arrays import Float64Array, Int64Array
from unbraid._chain import Chain
from unbraid._events import Events
from unbraid._events.alphabet import validate_alphabet_size
from unbraid._model import Provenance
from unbraid._progress import log_progress
from unbraid._sessions.key_search import find_keys
from unbraid._sessions.keys import SessionKey, SessionTracker
from unbraid._stats import count_ngrams
from unbraid.anomalies.batch import Batch, cache_fields
from unbraid.anomalies.calibration import Calibration, HeldOutScores, calibrate_thresholds
from unbraid.anomalies.detectors import DETECTOR_TYPES
from unbraid.anomalies.detectors.base import Detector, Scores, Slot, Structure
from unbraid.anomalies.detectors.sequence import SequenceDetector
from unbraid.anomalies.detectors.transition import STREAM_BLOCK_COUNT, NewMessageDetector
from unbraid.anomalies.detectors.values import MIN_SAMPLE_SIZE, OUTCOME_NAME
from unbraid.anomalies.model import Baseline, get_sources
from unbraid.anomalies.sessions import OpenSessions, Timing, measure_timing, restrict_censoring
from unbraid.errors import InputError, validate_integer, validate_probability
from unbraid.io import Data, as_events
from unbraid.mixtures import Mixture
from unbraid.mixtures.disjoint.split import split

MAX_SYMBOL_COUNT = 50_000
DEPLOYMENT_FIELDS = frozenset({"service", "host", "hostname", "instance", "pid", "thread", "port", "version"})
"""Their values change from one run or release to the next."""


def baseline(data: Data, *, false_alarms: float = 0.001, seed: int = 0) -> Baseline:
    """Learn from normal data alone, so that `find_incidents` and `check` can flag what does not fit.

    Parameters
    ----------
    data
        Many sequences (cases), or one stream. In a stream, sessions are found from the identifiers in its messages,
        and the remaining events are split into their sources.
    false_alarms
        The highest fraction of new normal sequences, or of the events of a stream, that may be flagged by all
        detectors together. If `data` cannot support it, `supported_false_alarms` and `notes` give the rate that holds.
    seed
        The random seed for the split of a stream.

    Returns
    -------
    Baseline

    Examples
    --------
    >>> normal = baseline([["open", "read", "close"]] * 100)
    >>> normal.check([["open", "read", "close"], ["open", "close"]])["anomalous"].to_list()
    [False, True]
    """
    rate, seed = validate_probability("false_alarms", false_alarms, 0.001), validate_integer("seed", seed)
    events = as_events(data)
    validate_alphabet_size(len(events.symbols), MAX_SYMBOL_COUNT, "baseline")
    if not (events.codes >= 0).any():
        raise InputError("data has no events to learn from. Pass normal data.")
    origin = Provenance.from_events(events, {"false_alarms": rate, "seed": seed})
    model: Chain | Mixture
    keys: tuple[SessionKey, ...]
    if is_by_sequence := events.n_sequences > 1:
        model, keys = Chain.from_ngram_counts(count_ngrams(events), events.symbols, origin=origin), ()
    else:
        model, keys = split(events, seed=seed), find_keys(events).keys
    batch, timing = create_training_batch(events, model.symbols, keys)
    structure = find_structure(batch.inputs[0], model.symbols)
    if not is_by_sequence:
        structure = replace(structure, sources=_find_sources(batch, model, structure, seed))
    log_progress("fitting the detectors")
    detectors, calibration = fit_detectors(batch, structure, timing, rate)
    return Baseline(model, detectors, calibration, timing, keys, origin=origin)


def create_training_batch(
    events: Events, symbols: Sequence[str | int], keys: Sequence[SessionKey]
) -> tuple[Batch, Timing]:
    """Wrap all of `events`, assign their sessions and measure their gaps."""
    events = cache_fields(events, None)
    batch = Batch.from_events(events, symbols, np.arange(1, len(events) + 1))
    if keys:
        batch = replace(batch, session_labels=events.to_stream_order(SessionTracker(keys).label_events(events)))
    batch = assign_sessions(batch, Timing())
    timing = measure_timing(batch, len(symbols))
    return restrict_censoring(batch, timing), timing


def assign_sessions(batch: Batch, timing: Timing) -> Batch:
    """Treat `batch` as a whole input."""
    if batch.timestamps is not None:
        batch = replace(batch, start_time=int(batch.timestamps.min()), end_time=int(batch.timestamps.max()))
    if batch.session_labels is None and batch.inputs[0].n_sequences == 1:
        return batch
    return OpenSessions(timing, None).assign_events(batch, is_last=True)


def find_structure(events: Events, symbols: Sequence[str | int], limit: int | None = None) -> Structure:
    """Find the service of each symbol, and its fields in the first `limit` events."""
    codes, slots = events.to_input_order(events.map_codes(symbols)), []
    for name, field in events.extract_fields(limit=limit).items():
        is_in_template = name == "logger" or (name == "level" and events.reading and events.reading.format == "log")
        if is_in_template or name.lower() in DEPLOYMENT_FIELDS or len(field.rows) < MIN_SAMPLE_SIZE:
            continue
        for code, values in field.split_by(codes).items():
            if code < 0 or len(values.rows) < MIN_SAMPLE_SIZE:
                continue
            if len(values.categories) == 1 and f"{name}={values.categories[0]}" in str(symbols[code]):
                continue  # Another value would be a new message.
            kind: str = values.kind
            if OUTCOME_NAME.search(name) and values.unit is None:
                kind = "category"
            elif kind == "category" and np.isfinite(values.numbers).all():
                kind = "number"
            slots.append(Slot(code, name, kind, values.unit))
    service_of = dict(zip(events.symbols, events.writers or (), strict=False))
    return Structure(len(symbols), [], [service_of.get(symbol) for symbol in symbols], slots)


def _find_sources(batch: Batch, model: Chain | Mixture, structure: Structure, seed: int) -> list[int]:
    """The source of each symbol that sessions do not explain. A source never spans two services."""
    sources = get_sources(model)
    if batch.sessions is not None:
        counts = np.bincount(batch.codes + 1, minlength=len(sources) + 1)[1:]
        unkeyed = np.flatnonzero(2 * np.bincount(batch.sessions.codes + 1, minlength=len(sources) + 1)[1:] < counts)
        sources, indices = [-1] * len(sources), np.flatnonzero(np.isin(batch.codes, unkeyed))
        if len(unkeyed) > 1:
            rest = Events.from_codes(np.searchsorted(unkeyed, batch.codes[indices]), unkeyed.tolist())
            if batch.timestamps is not None:
                rest = rest.with_timestamps(batch.timestamps[indices])
            mixture = split(rest, seed=seed)
            for code, source in zip(mixture.symbols, get_sources(mixture), strict=True):
                sources[int(code)] = source
    index_of: dict[tuple[int, str | None], int] = {}
    pairs = zip(sources, structure.services, strict=True)
    return [index_of.setdefault(pair, len(index_of)) if pair[0] >= 0 else -1 for pair in pairs]


def fit_detectors(
    batch: Batch, structure: Structure, timing: Timing, rate: float, types: Iterable[type[Detector]] = DETECTOR_TYPES
) -> tuple[tuple[Detector, ...], Calibration]:
    """Fit those of `types` that apply to `batch`, and calibrate them to the false-alarm rate `rate`."""
    fits = [fit for detector_type in types if (fit := detector_type.fit(batch, structure))]
    detectors, units = [detector for detector, _ in fits], _get_units(batch)
    size = len(batch.sessions) if _is_by_sequence(batch) and batch.sessions else int((batch.codes >= 0).sum())
    blocks = units if _is_by_sequence(batch) else np.arange(len(batch)) * STREAM_BLOCK_COUNT // len(batch)
    is_novel = _find_exclusive_symbols(batch.codes, np.where(units < 0, -2, blocks), structure.symbol_count)
    novel_units = np.unique(units[is_novel & (units >= 0)])
    if _tolerates_new_symbols(batch, detectors, len(novel_units) > rate * size):
        detectors = [each for each in detectors if not isinstance(each, NewMessageDetector)]
        novel_units = novel_units[:0]
    held_out = {each.name: [_get_unit_scores(scores, batch, units)] for each, scores in fits if scores is not None}
    validations = [_merge_scores(held_out, novel_units)]
    if batch.timestamps is not None or any(each.is_sequential for each in detectors):
        ranks = np.argsort(batch.time_order)
        validations.append(_validate_halves(batch, structure, timing, detectors, ranks >= len(batch) // 2))
        if _is_by_sequence(batch):  # Cases that last as long as the data are all censored by a cut at one time.
            starts = np.repeat(ranks[batch.offsets[:-1].clip(max=len(batch) - 1)], np.diff(batch.offsets))
            whole_detectors = [each for each in detectors if not each.is_sequential]
            validations.append(
                _validate_halves(batch, structure, Timing(), whole_detectors, starts > np.median(starts))
            )
    calibration = calibrate_thresholds(validations, [each for each in detectors if each.is_calibrated], size, rate)
    if _is_by_sequence(batch) or batch.timestamps is None:
        return tuple(detectors), msgspec.structs.replace(calibration, incident_thresholds={})
    isolated = {name: bits for name, bits in calibration.incident_thresholds.items() if name in held_out}
    return tuple(detectors), msgspec.structs.replace(calibration, incident_thresholds=isolated)


def _tolerates_new_symbols(batch: Batch, detectors: Sequence[Detector], exceeds_budget: bool) -> bool:
    """In long traces that often have a symbol that all others lack, a new one is only one more surprising step.

    The text of a new log message is always worth reading, so templates are excluded.
    """
    reading = batch.inputs[0].reading
    has_long_sequences = _is_by_sequence(batch) and any(isinstance(each, SequenceDetector) for each in detectors)
    return exceeds_budget and has_long_sequences and not (reading and reading.templates)


def _validate_halves(
    batch: Batch, structure: Structure, timing: Timing, detectors: Sequence[Detector], is_late: NDArray[np.bool_]
) -> HeldOutScores:
    """Score the early and the late events with detectors that are fitted to the others, which exposes drift."""
    units = _get_units(batch)
    is_novel = _find_exclusive_symbols(batch.codes, is_late.astype(np.int64), structure.symbol_count)
    held_out: dict[str, list[tuple[Int64Array, Float64Array]]] = {}
    for is_training in (is_late, ~is_late) if 0 < is_late.sum() < len(batch) else ():
        training = restrict_censoring(assign_sessions(batch.take_events(np.flatnonzero(is_training)), Timing()), timing)
        test = assign_sessions(batch.take_events(np.flatnonzero(~is_training)), timing)
        for detector in detectors:
            if not detector.is_calibrated or not (fit := detector.fit(training, structure)):
                continue
            for scores in fit[0].score(test, {}):
                test_units, values = _get_unit_scores(scores, test, units[~is_training])
                if not len(test_units) or (_is_by_sequence(batch) and not detector.blames_sessions):
                    # These flag no row, so each cause counts as a unit of its own.
                    test_units, values = len(batch) + scores.causes, scores.values
                # Against twice the data, what was never observed is one bit more surprising.
                held_out.setdefault(detector.name, []).append((test_units, values + (detector.rank_priority == 1)))
    flags_new_symbols = any(isinstance(each, NewMessageDetector) for each in detectors)
    validation = _merge_scores(held_out, np.unique(units[is_novel & (units >= 0) & flags_new_symbols]))
    forward_count = len(np.unique(units[is_novel & is_late & (units >= 0) & flags_new_symbols]))
    return validation._replace(novel_count=2 * forward_count)


def _is_by_sequence(batch: Batch) -> bool:
    return batch.inputs[0].n_sequences > 1


def _get_units(batch: Batch) -> Int64Array:
    """The row of `check` that each event belongs to, or -1."""
    if not _is_by_sequence(batch) or batch.sessions is None:
        return np.arange(len(batch))
    units = np.full(len(batch), -1)
    units[batch.sessions.indices] = batch.sessions.session_indices
    return units


def _get_unit_scores(scores: Scores, batch: Batch, units: Int64Array) -> tuple[Int64Array, Float64Array]:
    if scores.indices is not None:
        return units[scores.indices], scores.values
    if scores.sessions is None or batch.sessions is None:
        return np.empty(0, np.int64), np.empty(0)
    if _is_by_sequence(batch) and not np.diff(batch.sessions.offsets).all():  # An empty sequence has no event.
        return scores.sessions, scores.values
    return units[batch.sessions.indices[batch.sessions.offsets[scores.sessions + 1] - 1]], scores.values


def _merge_scores(held_out: dict[str, list[tuple[Int64Array, Float64Array]]], novel_units: Int64Array) -> HeldOutScores:
    """Keep the highest score of each unit, except for `novel_units`."""
    merged = {}
    for name, parts in held_out.items():
        units, values = map(np.concatenate, zip(*parts, strict=True))
        maxima = np.full(units.max(initial=0) + 2, -np.inf)
        np.maximum.at(maxima, units, values)
        maxima[-1] = maxima[novel_units[novel_units < len(maxima)]] = -np.inf
        merged[name] = np.flatnonzero(maxima > -np.inf), maxima[maxima > -np.inf]
    return HeldOutScores(merged, len(novel_units))


def _find_exclusive_symbols(codes: NDArray[np.int32], groups: Int64Array, symbol_count: int) -> NDArray[np.bool_]:
    """Whether the symbol of each event occurs in only one of `groups`."""
    some_group = np.zeros(symbol_count + 1, np.int64)
    some_group[codes] = groups
    is_exclusive = np.ones(symbol_count + 1, bool)
    is_exclusive[codes[some_group[codes] != groups]] = is_exclusive[-1] = False
    return is_exclusive[codes]
