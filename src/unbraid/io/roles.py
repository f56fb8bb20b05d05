"""Column roles: which columns of a table hold the event, the time and the case, or a whole sequence per row."""

import re
from collections.abc import Sequence
from itertools import groupby, pairwise

import msgspec
import polars as pl

from unbraid._events import ReadOptions
from unbraid._events.alphabet import get_natural_sort_key
from unbraid._events.fields import find_column, format_names, normalize_name
from unbraid.errors import InputError
from unbraid.io.binning import choose_numeric_column
from unbraid.io.timestamps import CALENDAR, TO_SHAPE

XES_CASE, XES_ACTIVITY, XES_TIME = "case:concept:name", "concept:name", "time:timestamp"
"""The standard columns of process mining (IEEE 1849)."""

# These names are compared after `normalize_name`.
_EVENT_NAMES = {"event", "events", "activity", "activityname", "conceptname", "action", "symbol", "eventname"}
_EVENT_NAMES |= {"eventtype", "eventid", "eventcode", "message", "msg", "template", "operation", "page", "state"}
_MESSAGE_NAMES = {"message", "msg", "log", "text", "content", "body"}
_TIME_NAMES = ("timetimestamp", "timestamp", "datetime", "eventtime", "time", "ts", "createdat", "date", "t", "asctime")
_CASE_NAMES = {"case", "caseid", "caseconceptname", "casenumber", "session", "sessionid"}
_METADATA_NAMES = {"level", "loglevel", "severity", "priority", "line", "index", "row", "host", "hostname", "pid", "id"}
_METADATA_NAMES |= {"user", "userid", "thread", "trace", "file", "logger", "request", "requestid", "traceid", "source"}
_METADATA_NAMES |= _CASE_NAMES
_EVENT_OPTION = "--event, or read(..., event=)"
_BINS_HINT = "For numbers, give --bins (bins=) to fit or segment."
_SEQUENCE_NAMES = ("sequence", "sequences", "seq")
_MIN_NUMBERED_COLUMNS, _MIN_UNNUMBERED_COLUMNS = 3, 8
"""A wide layout is detected from this many columns named like `t1, t2, t3`, or that only share their values."""
_MIN_IDENTIFIER_ROWS = 30
"""With fewer rows, a column of distinct values need not be an identifier."""
_MIN_REJECTED_IDENTIFIER_ROWS = 200
"""With this many rows, an identifier column is rejected even if the user names it as the event."""
_TIME_OF_DAY = r"(?:1899-12-3[01] )?(\d\d?:\d\d[\d:.,]*(?: ?[AaPp][Mm])?)"
"""A workbook stores a time of day on its day zero."""


class AmbiguousEventColumnError(InputError):
    """Several columns, listed in `choices`, could hold the events."""

    def __init__(self, message: str, choices: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.choices = choices


def is_known_name(cell: str, options: ReadOptions) -> bool:
    """Return whether `cell` names a column of `options` or, if it has none, a common column of event tables."""
    expected = {normalize_name(name) for name in (*options.event, options.time, options.case) if name}
    return normalize_name(cell) in (expected or {*_EVENT_NAMES, *_TIME_NAMES, "case", "caseid"})


def is_message_name(column: str) -> bool:
    """Return whether loggers use the name `column` for the text of an entry."""
    return normalize_name(column.rpartition(".")[2]) in _MESSAGE_NAMES


def is_time(cell: str) -> bool:
    """Return whether `cell` holds a date or a time of day."""
    mask = cell.strip().encode().translate(TO_SHAPE).decode()
    return bool(re.fullmatch(r"0+[-/.]00?[-/.]00+", mask) or (":" in mask and re.fullmatch(CALENDAR, mask)))


def choose_columns(sample: pl.DataFrame, options: ReadOptions, input_name: str) -> ReadOptions:
    """Return `options` with the table's own column names, and with each unambiguous role filled in."""
    options = _adapt_options(options, sample)
    event = tuple(find_column(column, sample.columns, input_name) for column in options.event)
    case = options.case and find_column(options.case, sample.columns, input_name)
    is_remembered = bool(options.templates or options.as_written)
    if {XES_CASE, XES_ACTIVITY} <= set(sample.columns) and not (event or case or is_remembered):
        event, case = (XES_ACTIVITY,), XES_CASE
    unassigned = [column for column in sample.columns if column not in (*event, case)]
    time = find_column(options.time, sample.columns, input_name) if options.time else _find_time(sample, unassigned)
    infer_event = _infer_event if options.bins is None else choose_numeric_column
    event = event or (infer_event(sample, [column for column in unassigned if column != time], input_name),)
    cells = sample[event[0]]
    if options.event and not is_remembered and cells.count() >= _MIN_REJECTED_IDENTIFIER_ROWS and _is_identifier(cells):
        others = format_names([column for column in sample.columns if column != event[0]])
        raise InputError(
            f"{input_name}: {event[0]!r} looks like an id or a measurement, not a kind of event: nearly every row has "
            f"a new value. Name another column with {_EVENT_OPTION}: {others}. {_BINS_HINT}"
        )
    return msgspec.structs.replace(options, event=event, time=time, case=case)


def list_required_columns(sample: pl.DataFrame, options: ReadOptions, input_name: str) -> list[str]:
    """Return the columns from which events are made."""
    if find_wide_columns(sample, options):
        return sample.columns
    options = choose_columns(sample, options, input_name)
    date = options.time and _find_date_column(sample, options.time)
    return [column for column in sample.columns if column in (*options.event, options.time, options.case, date)]


def find_wide_columns(sample: pl.DataFrame, options: ReadOptions) -> list[str]:
    """Return the columns of `sample` that hold each row's sequence, or none if the table has an event per row."""
    is_requested = options.format == "wide"
    if is_requested and options.event and not options.as_written:
        return [find_column(name, sample.columns, "The table") for name in options.event]
    has_event_name = any(normalize_name(name) in _EVENT_NAMES or is_message_name(name) for name in sample.columns)
    if not is_requested and (options.event or options.time or options.bins or has_event_name):
        return []
    columns = [name for name in sample.columns if name != options.case]
    for name in columns:
        if normalize_name(name) in _SEQUENCE_NAMES and _has_sequence_cells(sample[name]):
            return [name]
    if not is_requested and _find_time(sample, columns):
        return []
    runs = [list(names) for _, names in groupby(columns, key=lambda name: re.sub(r"\d+", "0", name))]
    numbered = max(runs, key=len, default=[])
    shared = _find_shared_value_columns(sample.select(columns))
    if len(shared) > len(numbered) and (is_requested or len(shared) >= _MIN_UNNUMBERED_COLUMNS):
        return shared
    if is_requested or (len(numbered) >= _MIN_NUMBERED_COLUMNS and not _is_measure_or_id(sample[numbered[0]])):
        # A pivot table sorts its columns as text: t1, t10, t2.
        return sorted(numbered, key=get_natural_sort_key) if numbered == sorted(numbered) else numbered
    return []


def find_unused_case(sample: pl.DataFrame, options: ReadOptions) -> str | None:
    """Return a column that is named like a case, if `options` have no case and are not those of a saved model."""
    if options.case or options.as_written or options.templates:
        return None
    unused = (column for column in sample.columns if column not in (*options.event, options.time))
    return next((column for column in unused if normalize_name(column) in _CASE_NAMES), None)


def extract_time_column(frame: pl.DataFrame, time: str) -> pl.Series:
    """Return the column `time`, joined to its date column if it has one."""
    if (date := _find_date_column(frame, time)) is None:
        return frame[time]
    dates, times = (frame[name].cast(pl.String).str.strip_chars() for name in (date, time))
    dates = dates.str.replace(r"[ T]00:00(?::00(?:\.0+)?)?$", "")
    return dates + " " + times.str.replace(f"^{_TIME_OF_DAY}$", "${1}")


def _adapt_options(options: ReadOptions, sample: pl.DataFrame) -> ReadOptions:
    """Drop the `options` that cannot apply: a case of `file`, or a model's columns in a table from `simulate`."""
    columns = set(sample.columns)
    if (options.as_written or options.templates) and "event" in columns and columns <= {"time", "event", "case"}:
        time, case = (name if name in columns else None for name in ("time", "case"))
        has_model_columns = columns.issuperset(filter(None, (*options.event, options.time, options.case)))
        if not has_model_columns and (case or not time or not options.case):
            return msgspec.structs.replace(options, event=("event",), time=time, case=case, time_format=None)
    return msgspec.structs.replace(options, case=None) if options.case == "file" and "file" not in columns else options


def _find_time(sample: pl.DataFrame, columns: Sequence[str]) -> str | None:
    """Return the one of `columns` that has a common name for a time, or else the only one that holds times."""
    for name in _TIME_NAMES if sample.width > 1 else ():
        for column in columns:
            if normalize_name(column) == name:
                return column
    candidates = [column for column in columns if is_time(_get_first_text(sample[column]))]
    return candidates[0] if len(candidates) == 1 else None


def _find_date_column(sample: pl.DataFrame, time: str) -> str | None:
    """Return the column that holds the date, if the column `time` holds only the time of day."""
    if not re.fullmatch(_TIME_OF_DAY, _get_first_text(sample[time])):
        return None
    return next((name for name in sample.columns if normalize_name(name) in ("date", "day") and name != time), None)


def _is_measure_or_id(column: pl.Series) -> bool:
    return _has_opaque_type(column) or is_time(_get_first_text(column)) or _is_identifier(column)


def _get_first_text(column: pl.Series) -> str:
    return next((text for cell in column.drop_nulls().head(20) if (text := str(cell).strip())), "")


def _infer_event(sample: pl.DataFrame, columns: list[str], input_name: str) -> str:
    if len(columns) == 1 and not _is_measure_or_id(sample[columns[0]]):
        return columns[0]
    if exact_matches := [column for column in columns if normalize_name(column) == "event"]:
        return exact_matches[0]
    eligible = [
        name for name in columns if normalize_name(name) not in _METADATA_NAMES and not _is_measure_or_id(sample[name])
    ]
    candidates = (
        [column for column in eligible if normalize_name(column) in _EVENT_NAMES]
        or [column for column in eligible if is_message_name(column)]
        or [column for column in eligible if sample[column].n_unique() > 1]
    )
    if len(candidates) == 1:
        return candidates[0]
    if candidates:
        message = f"{input_name}: the event could be in any of {format_names(candidates)}."
        raise AmbiguousEventColumnError(f"{message} Name one with {_EVENT_OPTION}.", candidates)
    raise InputError(
        f"{input_name}: no column looks like events. Name one of {format_names(sample.columns)} with {_EVENT_OPTION}. "
        f"{_BINS_HINT}"
    )


def _has_opaque_type(column: pl.Series) -> bool:
    return column.dtype.is_nested() or isinstance(column.dtype, pl.Object | pl.Binary | pl.Duration | pl.BaseExtension)


def _is_identifier(column: pl.Series) -> bool:
    if _has_opaque_type(column):
        return False
    cells = column.drop_nulls().cast(pl.String).str.strip_chars()
    are_sentences = 2 * cells.str.contains(" ").sum() > len(cells)
    are_decimals = len(cells) > 4 and cells.str.contains(r"^-?\d+[.,]\d+$").all()
    is_distinct = cells.n_unique() > 0.9 * len(cells)
    return (are_decimals or len(cells) >= _MIN_IDENTIFIER_ROWS) and is_distinct and not are_sentences


def _has_sequence_cells(column: pl.Series) -> bool:
    if column.dtype == pl.List:
        return True
    return column.dtype == pl.String and 2 * column.str.contains(r"^[A-Za-z]{8,}$|\w[ >,-]+\w").sum() > len(column)


def _find_shared_value_columns(sample: pl.DataFrame) -> list[str]:
    """Return the longest run of columns in which most values of each column also occur in its neighbours."""
    cells = [
        column.cast(pl.String).drop_nulls() if not column.dtype.is_nested() else pl.Series(column.name, [column.name])
        for column in sample.head(1000)
    ]

    def is_subset(left: pl.Series, right: pl.Series) -> bool:
        return 2 * left.is_in(right.implode()).sum() >= len(left)

    runs = [[name] for name in sample.columns[:1]]
    for left, right in pairwise(cells):
        if right.len() and not (is_subset(left, right) and is_subset(right, left)):
            runs.append([])
        runs[-1].append(right.name)
    return max(runs, key=len, default=[])
