"""Build the input of the search from the user's arguments and from the fields of messages, in time order."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from unbraid._events import Events, ReadOptions, Symbol
from unbraid._events.alphabet import build_code_map, extend_alphabet, validate_alphabet_size
from unbraid._events.fields import Field
from unbraid._sessions.assignment import run_auction
from unbraid._sessions.data import NONE, SessionData
from unbraid._sessions.key_search import CONFIG
from unbraid._sessions.keys import ABSENT, SessionKey, SessionTracker, extract_keys
from unbraid.errors import InputError
from unbraid.io import Data, as_events, read

if TYPE_CHECKING:
    import polars as pl

type Column = str | ArrayLike | Sequence[Any]
"""The name of a column of the input, or a value for each event in input order."""

type Columns = Column | Sequence[Column] | Mapping[str, Column]
type Symbols = Symbol | Iterable[Symbol]
type Duration = float | timedelta | np.timedelta64

MAX_SYMBOLS = 2_000
"""The search keeps dense tables of symbols by symbols."""

MAX_COLUMN_NAMES = 16
"""A longer list of strings, or one with a duplicate, holds the cells of a column and not column names."""


@dataclass(frozen=True, kw_only=True)
class SessionConstraints:
    """The optional arguments of `sessions`, unvalidated."""

    times: Column | None = None
    known: Column | None = None
    evidence: Columns | None = None
    starts: Symbols | None = None
    ends: Symbols | None = None
    max_gap: Duration | None = None


@dataclass(frozen=True, eq=False)
class PreparedInput:
    data: SessionData
    rows: NDArray[np.intp]
    """The input index of each row of `data`."""
    codes: NDArray[np.int32]
    timestamps: NDArray[np.int64] | None
    known: NDArray[np.int32]
    """These three are in input order, breaks included."""
    ids: list[Symbol]
    evidence_names: list[str]


def read_events(data: Data, times: Column | None, like: ReadOptions | None = None) -> Events:
    """Convert `data` to events. If `times` names a column of a file or frame, that is read as its time column."""
    source: Any = data
    if isinstance(times, str) and (isinstance(data, str | os.PathLike) or hasattr(data, "columns")):
        return read(source, time=times, like=like)
    return as_events(data, like=like)


def prepare_input(events: Events, constraints: SessionConstraints, alphabet: Sequence[Symbol] = ()) -> PreparedInput:
    """Sort the events by time, with ties in input order, so that the cases they were read with have no effect."""
    symbols = extend_alphabet(alphabet, events.symbols)
    validate_alphabet_size(len(symbols), MAX_SYMBOLS, "sessions")
    codes, timestamps = events.to_input_order(events.map_codes(symbols)), get_timestamps(events, constraints.times)
    rows = np.flatnonzero(codes >= 0)
    if not len(rows):
        raise InputError("there are no events. Give at least one.")
    earliest, ticks = np.zeros(len(rows), np.intp), np.zeros(len(rows), np.int64)
    if timestamps is not None:
        rows = rows[np.argsort(timestamps[rows], kind="stable")]
        ticks = timestamps[rows]
    elif events.cases is None:  # The sequences are separate streams, not cases.
        streams = events.to_input_order(events.get_sequence_indices())[rows]
        earliest = np.maximum.accumulate(np.arange(len(rows)) * (np.diff(streams, prepend=0) != 0))
    if constraints.max_gap is not None:
        if timestamps is None:
            raise InputError("max_gap needs times, and the events have none. Name their column, or omit max_gap.")
        max_gap = int(min(convert_to_seconds(constraints.max_gap) * 1e6, ticks[-1] - ticks[0]))
        earliest = np.searchsorted(ticks, ticks - max_gap)
    if len(ticks) > 1 and not np.ptp(np.diff(ticks)):
        ticks = np.zeros_like(ticks)  # Evenly spaced times are row numbers.
    known, ids = np.full(len(codes), NONE, np.int32), list[Symbol]()
    if constraints.known is not None:
        known, ids = factorize_ids(events, constraints.known)
    columns = map_columns_by_name(constraints.evidence)
    values = np.array([factorize_ids(events, column, "evidence")[0][rows] for column in columns.values()], np.int32)
    data = SessionData(
        codes[rows],
        symbols,
        ticks,
        earliest.astype(np.int32),
        known[rows],
        values.reshape(-1, len(rows)),
        _build_symbol_mask(constraints.starts, symbols, "starts"),
        _build_symbol_mask(constraints.ends, symbols, "ends"),
    )
    return PreparedInput(data, rows, codes, timestamps, known, ids, list(columns))


def convert_to_seconds(max_gap: Duration) -> float:
    seconds: Any = max_gap
    if isinstance(max_gap, np.timedelta64):
        seconds = max_gap / np.timedelta64(1, "s")
    elif isinstance(max_gap, timedelta):
        seconds = max_gap.total_seconds()
    if not isinstance(seconds, Real) or not 0 <= float(seconds) < np.inf:
        raise InputError(f"max_gap is {max_gap!r}; give a number of seconds, 0 or more, or a timedelta")
    return float(seconds)


def _build_symbol_mask(selection: Symbols | None, symbols: list[Symbol], parameter: str) -> NDArray[np.bool_]:
    is_scalar = isinstance(selection, str) or not isinstance(selection, Iterable)
    items: Any = [] if selection is None else [selection] if is_scalar else selection
    if not (requested := [item.item() if isinstance(item, np.generic) else item for item in items]):
        return np.ones(len(symbols), bool)
    codes = build_code_map(requested, symbols)[:-1]
    if (codes < 0).any():
        listed = ", ".join(map(repr, symbols[:12])) + ", ..." * (len(symbols) > 12)
        unknown = requested[codes.argmin()]
        raise InputError(f"{parameter} names {unknown!r}, which is no symbol. The symbols are {listed}.")
    return np.isin(np.arange(len(symbols)), codes)


def factorize_ids(events: Events, column: Column, parameter: str = "known") -> tuple[NDArray[np.int32], list[Symbol]]:
    """Return each cell's index among the distinct values, or NONE if it is empty or -1, and those values."""
    cells = _get_cells(events, column, parameter)
    if type(cells).__module__.startswith("polars"):
        cells = cells if cells.dtype.is_integer() else cells.cast(str).str.strip_chars()
    try:
        encoded = as_events(cells)
    except InputError:
        encoded = as_events([None if cell is None or cell != cell else str(cell) for cell in cells])
    if len(encoded) != len(events):
        raise InputError(f"{parameter} must have one value for each event, not a list for each.")
    empty_code = encoded.symbols.index(-1) if -1 in encoded.symbols else NONE
    return np.where(encoded.codes == empty_code, NONE, encoded.codes), encoded.symbols


def map_columns_by_name(columns: Columns | None) -> dict[str, Column]:
    """Return the evidence columns by name. An array is named by its position: "1", "2"..."""
    items: Any = columns
    if columns is None:
        return {}
    if isinstance(columns, Mapping):
        return {str(name): column for name, column in columns.items()}
    if hasattr(columns, "columns"):
        return {str(name): items[name] for name in items.columns}
    if isinstance(columns, np.ndarray) and columns.ndim == 2:
        items = list(columns.T if len(columns) > columns.shape[1] else columns)
    elif not isinstance(columns, list | tuple) or not _are_columns(columns):
        items = [columns]
    return {column if isinstance(column, str) else str(index): column for index, column in enumerate(items, 1)}


def _are_columns(items: Sequence[Any]) -> bool:
    if all(isinstance(item, str) for item in items):
        return len(set(items)) == len(items) <= MAX_COLUMN_NAMES
    return all(hasattr(item, "__len__") for item in items)


def _get_cells(events: Events, column: Column, parameter: str) -> Any:
    cells: Any = events.column(column) if isinstance(column, str) else column
    if not hasattr(cells, "__len__") or isinstance(cells, Mapping):
        type_name = type(column).__name__
        raise InputError(f"{parameter} is a {type_name}. Give the name of a column, or a value for each event.")
    if len(cells) != len(events):
        raise InputError(f"{parameter} has {len(cells):,} values for {len(events):,} events. Give one for each event.")
    return cells


def get_timestamps(events: Events, times: Column | None) -> NDArray[np.int64] | None:
    """Return the microseconds of each event in input order: those of `times`, or else the events' own."""
    if times is None or (isinstance(times, str) and events.reading and events.reading.time == times):
        return None if events.timestamps is None else events.to_input_order(events.timestamps)
    import polars as pl

    from unbraid.io.time_columns import AMBIGUOUS_DATE_MESSAGE, parse_time_column
    from unbraid.io.timestamps import NO_TIME, AmbiguousDateOrder

    cells = _get_cells(events, times, "times")
    if not isinstance(cells, pl.Series):
        array = np.asarray(cells)
        if array.ndim != 1:
            raise InputError("times must have one value for each event, not a list for each.")
        if array.dtype.kind in "mM":
            array = array.astype(f"{array.dtype.kind}8[us]")
        cells = pl.Series(array.tolist(), strict=False) if array.dtype == object else pl.Series(array)
    try:
        timestamps = parse_time_column(cells).values
    except AmbiguousDateOrder as error:
        raise InputError(f"times: the date {cells[error.args[0]]!r} {AMBIGUOUS_DATE_MESSAGE}") from None
    if len(invalid := np.flatnonzero((timestamps == NO_TIME) & (events.to_input_order(events.codes) >= 0))):
        raise InputError(f"times: {cells[int(invalid[0])]!r}, for event {invalid[0] + 1}, is not a time. Correct it.")
    return timestamps


MIN_DURATION_COUNT = 20
MIN_MATCHED_FRACTION = 0.9
"""A duration spans a session if this fraction of the durations, and of the starts, have a partner."""

MAX_CANDIDATES = 8
"""The starts that are tried for a duration, and the navigation paths for a referrer."""

MIN_PROXY_AGENTS = 3
"""An address with this many user agents is shared."""


def add_keys(prepared: PreparedInput, events: Events, keys: Sequence[SessionKey]) -> PreparedInput:
    """Set the known ids of `prepared` to the sessions of `keys`."""
    batch = extract_keys(keys, events)._replace(timestamps=prepared.timestamps)
    labels = SessionTracker(keys).label_batch(batch)[prepared.rows]
    if keys[0].follows_referrers and events.extract_fields(["referrer"]):
        labels = split_visits(events, labels, prepared.rows)
    return replace(prepared, data=replace(prepared.data, known=labels.astype(np.int32), is_keyed=True))


def add_context(prepared: PreparedInput, events: Events, context: Sequence[SessionKey]) -> PreparedInput:
    """Append an evidence column for each field of `context`."""
    hashes = extract_keys(context, events).hashes[:, prepared.rows]
    columns = [np.where(row == ABSENT, NONE, np.unique(row, return_inverse=True)[1]) for row in hashes]
    values = np.vstack([prepared.data.values, *columns]).astype(np.int32)
    names = [*prepared.evidence_names, *(key.fields[0].name for key in context)]
    return replace(
        prepared, data=replace(prepared.data, values=values, context_count=len(context)), evidence_names=names
    )


def add_durations(prepared: PreparedInput, events: Events) -> PreparedInput:
    """Set the known ids of `prepared` to the pairs of `match_durations`, if there are any."""
    ids = match_durations(events, prepared.data, prepared.rows)
    return prepared if ids is None else replace(prepared, data=replace(prepared.data, known=ids, is_keyed=True))


def match_durations(events: Events, data: SessionData, rows: NDArray[np.intp]) -> NDArray[np.int32] | None:
    """Give one id to each event that logs a duration and to the event at which that duration began.

    `rows` is the input index of each row of `data`. Returns None if no duration points at a start beyond chance.
    """
    names = [name for name, field in events.extract_fields(limit=CONFIG.sample_size).items() if field.unit == "seconds"]
    fields = list(events.extract_fields(names).values())
    if not fields or not np.diff(data.timestamps).any():
        return None
    positions = np.full(len(events), NONE)
    positions[rows] = np.arange(len(rows))
    for field in sorted(fields, key=lambda each: -len(each.rows)):
        field = field.select((field.numbers >= 0) & (field.numbers < 1e9) & (positions[field.rows] >= 0))
        if len(field.rows) >= MIN_DURATION_COUNT and (ids := _match_starts(field, data, positions)) is not None:
            return ids
    return None


def _match_starts(field: Field, data: SessionData, positions: NDArray[np.intp]) -> NDArray[np.int32] | None:
    order = np.argsort(positions[field.rows])
    ends, durations = positions[field.rows[order]], np.round(field.numbers[order] * 1e6).astype(np.int64)
    # The commonest template decides which symbols are starts. Others may time a step within the session.
    is_main = data.codes[ends] == np.bincount(data.codes[ends]).argmax()
    timestamps = data.timestamps
    # Both timestamps and the duration are rounded, and the line is written a little after the timer stops.
    tolerance = int(np.gcd.reduce(np.diff(timestamps)) + max(np.gcd.reduce(durations), 1000))

    def find_candidates(starts: NDArray[np.intp], targets: NDArray[np.int64]) -> tuple[NDArray[np.intp], ...]:
        first = np.searchsorted(timestamps[starts], targets - tolerance)
        stop = np.minimum(np.searchsorted(timestamps[starts], targets + tolerance, "right"), starts.searchsorted(ends))
        counts = np.clip(stop - first, 0, MAX_CANDIDATES)
        indices = np.repeat(np.arange(len(ends)), counts)
        return indices, starts[np.arange(len(indices)) + (first - counts.cumsum() + counts)[indices]]

    targets = timestamps[ends] - durations
    indices, candidates = find_candidates(np.setdiff1d(np.arange(len(data)), ends), targets)
    earliest = candidates[(np.diff(indices, prepend=NONE) > 0) & is_main[indices]]
    is_start = np.bincount(data.codes[earliest], minlength=data.n_symbols) > 0.5 * data.frequency
    starts = np.flatnonzero(is_start[data.codes])
    indices, candidates = find_candidates(starts, targets)
    null_indices, _ = find_candidates(starts, timestamps[ends] - np.random.default_rng(0).permutation(durations))
    if not len(indices) or len(np.unique(null_indices)) > 0.5 * len(ends):
        return None
    residuals = (timestamps[candidates] - targets[indices]) / tolerance
    gains = 5 + is_main[indices] - (residuals - np.median(residuals)) ** 2
    offsets = np.searchsorted(ends[indices], np.arange(len(data) + 1))
    partners = run_auction(offsets, candidates.astype(np.int32), gains, np.zeros(len(data)))[ends]
    matched = np.flatnonzero(partners >= 0)
    if len(matched) < MIN_MATCHED_FRACTION * max(is_main.sum(), len(starts)):
        return None
    ids = np.full(len(data), NONE, np.int32)
    ids[ends[matched]] = ids[partners[matched]] = np.arange(len(matched))
    return ids


def split_visits(events: Events, labels: NDArray[np.int64], rows: NDArray[np.intp]) -> NDArray[np.int64]:
    """Split the visits in `labels` that hold several visitors with one address and user agent.

    A request continues the navigation path that last requested its referrer, preferably one that is still on that
    page, and a request from elsewhere starts a path. The paths are different visitors if some overlap in time, or if
    the address has many user agents. `labels` and `rows`, the input indices, are in time order.
    """
    import polars as pl

    fields = events.extract_fields(["ip", "path", "referrer", "user_agent"])
    frame = pl.DataFrame([field.to_column(len(events)).gather(rows) for field in fields.values()])
    path, referrer = pl.col("path"), pl.col("referrer")
    frame = frame.with_row_index().with_columns(
        path.str.replace(r"[?#].*", ""),
        referrer.str.extract(r"^\w+://[^/]*([^?#]*)").replace("", "/"),
        host=referrer.str.extract(r"^\w+://(?:www\.)?([^/]*)"),
        label=labels,
        agent_count=pl.col("user_agent").n_unique().over("ip") if "user_agent" in fields else 1,
    )
    # The site's own host is one whose pages were mostly requested in the same visit.
    frame = frame.with_columns(is_requested=referrer.is_in(path.implode()).over("label"))
    is_internal = pl.col("is_requested").mean().over("host") > 0.5
    frame = frame.with_columns(referrer=pl.when(is_internal).then(referrer))
    is_page = path.is_in(referrer.drop_nulls().unique().implode()).fill_null(False)
    frame = frame.with_columns(is_page=is_page, is_entry=is_page & referrer.is_null())
    frame = frame.filter((pl.col("is_entry").sum().over("label") > 1) & (pl.col("label") >= 0))
    separated, next_label = labels.copy(), int(labels.max()) + 1
    for visit in frame.partition_by("label"):
        paths = np.unique(_find_paths(visit), return_inverse=True)[1]
        if visit["agent_count"][0] >= MIN_PROXY_AGENTS or (np.diff(paths) < 0).any():
            separated[visit["index"].to_numpy()] = next_label + paths
            next_label += len(paths)
    return np.where(separated < 0, NONE, np.unique(separated, return_inverse=True)[1])


def _find_paths(visit: pl.DataFrame) -> list[int]:
    """Return the navigation path of each request of one visit."""
    labels: list[int] = []
    requesters: dict[str, dict[int, None]] = {}  # For each page, the paths that requested it, latest last.
    current_pages: dict[int, str] = {}
    for path, referrer, is_page, is_entry in visit.select("path", "referrer", "is_page", "is_entry").iter_rows():
        recent = list(reversed(requesters.get(referrer, {})))[:MAX_CANDIDATES]
        if recent:
            label = next((each for each in recent if current_pages[each] == referrer), recent[0])
        else:
            label = len(labels) if is_entry or not labels else labels[-1]
        labels.append(label)
        if is_page:
            current_pages[label] = path
            requesters.setdefault(path, {}).pop(label, None)
            requesters[path][label] = None
    return labels
