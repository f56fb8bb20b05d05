"""`explain_log`: run each analysis that a log supports, and record why any other was skipped."""

import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import polars as pl

from unbraid._events import Events
from unbraid._explain.model import Explanation
from unbraid._explain.session_paths import SessionLabels
from unbraid._progress import log_progress
from unbraid._scan import get_thread_count
from unbraid._sessions import sessions
from unbraid._sessions.key_search import find_keys
from unbraid._sessions.keys import SessionKey
from unbraid._sessions.summary import SessionsSummary
from unbraid._store import is_saved_model, load
from unbraid.anomalies import Baseline, find_incidents_within
from unbraid.anomalies import baseline as learn_baseline
from unbraid.anomalies.batch import cache_fields
from unbraid.anomalies.comparison import is_steady
from unbraid.anomalies.incidents import INCIDENT_SCHEMA
from unbraid.errors import InputError, validate_integer
from unbraid.io import Data, as_events, read
from unbraid.mixtures import Mixture
from unbraid.mixtures.disjoint.split import split

__all__ = ["Explanation", "explain_log", "resolve_baseline"]

MAX_LINKING_COST = 500_000
"""The limit on events times messages (at least 25) for linking without identifiers, which takes seconds."""

MIN_KEYED_FRACTION = 0.1
"""Identifiers that link a smaller fraction of the events do not describe the log."""


def explain_log(data: Data, *, baseline: Baseline | Data | None = None, seed: int = 0) -> Explanation:
    """Find the services, workflows, sessions and incidents of a log.

    Parameters
    ----------
    data
        A path, several paths, `Events`, or any other input that `split` accepts.
    baseline
        A `Baseline`, the path of a saved one, or a normal log from which to learn one. The incidents are then the
        departures from it. By default they are found within `data` itself.
    seed
        The same seed gives the same result.

    Returns
    -------
    Explanation
        Its `skipped` gives the reason for each analysis that the data does not support.
    """
    seed = validate_integer("seed", seed)
    reference = None if baseline is None else resolve_baseline(baseline, seed)
    events = as_events(data) if reference is None else as_events(data, like=reference.reading)
    if not events.frequency.any():
        raise InputError("data has no events to explain. Check that the event column is not empty.")
    cached = cache_fields(events, None)  # The result keeps `events`, so that this memory is released.
    skipped: dict[str, str] = {}
    with ThreadPoolExecutor(1) as pool:
        if get_thread_count() > 1:  # The two searches read only samples, so the full extraction can overlap them.
            pool.submit(cached.extract_fields)
        sources = _find_sources(events, seed, skipped)
        log_progress("finding session keys")
        keys = find_keys(events).keys if events.n_sequences == 1 else ()
    session_labels = _find_sessions(cached, keys, seed, skipped)
    incidents = _find_incidents(cached, reference, session_labels, skipped)
    del cached
    return Explanation.from_results(
        events,
        sources=sources,
        session_labels=session_labels,
        incidents=incidents,
        has_baseline=reference is not None,
        skipped=skipped,
    )


def resolve_baseline(baseline: Baseline | Data, seed: int, **read_options: Any) -> Baseline:
    """Return `baseline` itself, load it from a saved model, or learn it from data read with `read_options`."""
    if isinstance(baseline, Baseline):
        return baseline
    if not (isinstance(baseline, str | os.PathLike) and is_saved_model(os.fspath(baseline))):
        return learn_baseline(read(baseline, **read_options) if read_options else baseline, seed=seed)
    model = load(baseline)
    if not isinstance(model, Baseline):
        raise InputError(f"baseline {baseline} is a saved {type(model).__name__}. Pass a Baseline or a normal log.")
    return model


def _find_sources(events: Events, seed: int, skipped: dict[str, str]) -> Mixture | None:
    try:
        mixture = split(events, seed=seed)
    except InputError as error:
        skipped["workflows"] = str(error)
        return None
    if len(mixture.memoryless) == len(mixture.sources):
        skipped["workflows"] = "no message predicts another"
    return mixture


def _find_sessions(
    events: Events, keys: tuple[SessionKey, ...], seed: int, skipped: dict[str, str]
) -> SessionLabels | None:
    if events.n_sequences > 1:
        return SessionLabels(events.to_input_order(events.get_sequence_indices()))
    if keys:
        keyed = SessionLabels.from_keys(events, keys)
        if np.mean(np.bincount(keyed.labels)[keyed.labels] > 1) >= MIN_KEYED_FRACTION:
            return keyed
    reason = "no identifier links the lines, and their order does not determine them"
    if "workflows" not in skipped and len(events) * max(len(events.symbols), 25) > MAX_LINKING_COST:
        reason = "no identifier links the lines; 'unbraid sessions' can try by their order and times"
    elif "workflows" not in skipped:
        result = sessions(events, seed=seed)
        if result.any_found and SessionsSummary.from_model(result).is_reliable:
            return SessionLabels(result.labels, inferred=result)
    is_table = events.reading is not None and events.reading.event
    skipped["sessions"] = reason + ". If a column has ids, name it with --case" * bool(is_table)
    return None


def _find_incidents(
    events: Events, baseline: Baseline | None, labels: SessionLabels | None, skipped: dict[str, str]
) -> pl.DataFrame:
    log_progress("finding incidents")
    if baseline is not None:
        return baseline.find_incidents(events)
    if is_steady(events):
        if labels is None or labels.is_keyed is None:
            return find_incidents_within(events, keys=())
        return find_incidents_within(events, keys=labels.keys, labels=np.where(labels.is_keyed, labels.labels, -1))
    cause = "is too short or too irregular to compare with itself" if events.timed else "has no ordered times"
    skipped["incidents"] = f"the log {cause}, so they need a baseline"
    return pl.DataFrame(schema=INCIDENT_SCHEMA)
