"""A vectorised timestamp parser, which infers the year, day or date order where a timestamp omits it.

Text is matched by its digit mask, in which every digit is 0. A million timestamps have a few masks, and a mask gives
the position of each field, so a field's value is a weighted sum of digit columns.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cache, lru_cache
from itertools import count
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from unbraid._arrays import Int64Array
from unbraid._events.reading import ReadWarning
from unbraid.errors import InputError

NO_TIME = np.iinfo(np.int64).min
"""The value of a missing time. It equals NumPy's NaT."""
SECOND = 1_000_000
HOUR = 3600 * SECOND
DAY = 24 * HOUR
DATE_ORDERS = {"year-first": (0, 1, 2), "day-first": (2, 1, 0), "month-first": (2, 0, 1)}
"""The indices of the year, month and day in a date such as 03/04/05."""
ROLLOVER_BASES = ("years", "leap_years", "nights", "midnights")
"""The values of `Times.basis` for times whose year or day was counted from the start of the batch."""

_LEAP_YEAR, _COMMON_YEAR = 2000, 2001
_MAX_MONTHS_BACKWARD, _MAX_MONTHS_FORWARD = 5, 9
"""A larger step between yearless dates crosses a new year."""
_MAX_UPTIME_DAYS = 3650
"""A smaller day number is counted from boot, not from 1970."""
TO_SHAPE = bytes.maketrans(b"123456789", b"0" * 9)
"""The translation table from text to its digit mask."""

_UNKNOWN_ZONE = re.compile(rb" (?!(?:PO|HO|TE|LI|LA|RE|DE|FIR)ST\b)([A-Z]{1,3}[SD]T) ")
_MAX_OFFSET_MINUTES = 14 * 60
_EPOCH_RANGE = (10**9, 3 * 10**9)
"""Ten digits are seconds since 1970 only if that puts them between 2001 and 2065."""

_MONTH_NAMES = (
    "jan jän jänner ene enero gen gennaio sty янв",
    "feb fév févr février fev fevereiro lut фев",
    "mar mär märz mrz maart mrt мар",
    "apr avr avril abr abril kwi апр",
    "may mai maio mag maggio mei maj май мая",
    "jun juin giu giugno cze июн",
    "jul juil juillet lug luglio lip июл",
    "aug août aoû ago agosto sie авг",
    "sep set settembre setembro wrz сен",
    "oct okt oktober ott ottobre out outubro paź окт",
    "nov lis ноя",
    "dec dez dezember dezembro déc décembre dic diciembre dicembre des desember gru дек",
)
_MONTH_NUMBERS = {name: number for number, names in enumerate(_MONTH_NAMES, 1) for name in names.split()}
"""Lower-case month names. A name that extends an English abbreviation, such as `marzo`, needs no entry."""

_ZONES_BY_OFFSET: dict[float | None, str] = {
    -10: "HST", -9: "AKST HDT", -8: "PST AKDT", -7: "MST PDT", -6: "CST MDT", -5: "EST CDT", -4: "EDT AST CLT",
    -3.5: "NST", -3: "ADT BRT CLST", -2.5: "NDT", -2: "BRST", 0: "Z UTC GMT WET", 1: "WEST BST CET MET MEZ WAT",
    2: "CEST MEST MESZ EET SAST CAT", 3: "EEST MSK IDT EAT TRT", 5: "PKT", 7: "WIB ICT", 8: "AWST HKT SGT MYT PHT WITA",
    9: "JST KST", 9.5: "ACST", 10: "AEST ChST", 10.5: "ACDT", 11: "AEDT", 12: "NZST", 13: "NZDT", None: "IST",
}  # fmt: skip
ZONE_OFFSETS = {zone: hours for hours, zones in _ZONES_BY_OFFSET.items() for zone in zones.split()}
"""Hours east of UTC. IST is used in India, Ireland and Israel, so it has none."""

# In these patterns, `(name:...)` is a field.
_ENGLISH_MONTHS = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
_OTHER_MONTHS = "|".join(
    f"[{name[0]}{name[0].upper()}]{name[1:]}"
    for name in sorted(_MONTH_NUMBERS, key=len, reverse=True)
    if not re.fullmatch(rf"(?:{_ENGLISH_MONTHS})[a-z]*", name)
)
_MONTH = rf"(name:{_OTHER_MONTHS}|(?i:(?:{_ENGLISH_MONTHS})[a-z]{{0,6}}))\.?"
_WEEKDAY = r"(?:(?i:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]{0,6}),? +)?"
_DATES = (
    r"(year:0000)[-/.](month:00?)[-/.](day:00?)",
    r"(first:00?)[-/.](second:00?)[-/.](third:0000|00)",
    rf"(day:00?)(?:st|nd|rd|th|\.| de)?[-/ ]?{_MONTH}(?: de |[-/ ,]{{0,2}})(year:0000|00)",
    rf"(year:0000)[-/ ]{_MONTH}[-/ ](day:00?)",
    rf"{_MONTH} +(day:00?)(?:st|nd|rd|th)?,? (year:0000)",
    r"(year:0000)(month:00)(day:00)",
    r"(year:0000)(?:年|년 )(month:00?)(?:月|월 )(day:00?)(?:日|일)",
)
_YEARLESS_DATES = (
    rf"{_MONTH} +(day:00?)",
    rf"(day:00?) {_MONTH}",
    r"(month:00?)月 +(day:00?)",
    r"(month:00)[-/.](day:00)",
    r"[IWEF](year:0000)?(month:00)(day:00)",  # glog, whose recent versions write the year.
)
_FRACTION = r"(?:[.,](fraction:0+)|:(milli:0{1,3}))?"
_ZONE = (
    rf"(?: ?(zone:{'|'.join(ZONE_OFFSETS)})\b|z\b)?"
    r"(?: ?(sign:[-+])(hours:00):?(minutes:00)|(sign:[-+])(hours:00)\b)?"
)
_MERIDIEM = r"(?: ?(meridiem:[AaPp])[Mm]\b)?"
_DATE = "|".join(_DATES)
_TIMES = (
    rf"{_WEEKDAY}{_MONTH} +(day:00?) (hour:00):(minute:00):(seconds:00){_FRACTION}{_ZONE} (year:0000)\b",
    rf"{_WEEKDAY}(?:{_DATE}|{'|'.join(_YEARLESS_DATES)})(?:[Tt_:-]|,? +(?:at |- )?)"
    rf"(hour:00?)(?::(minute:00?)(?::(seconds:00?){_FRACTION})?|[.-](minute:00)[.-](seconds:00){_FRACTION})"
    rf"{_MERIDIEM}{_ZONE}",
    rf"(year:0000|00)(month:00)(day:00)[T _-](hour:00)(minute:00)(seconds:00){_FRACTION}{_ZONE}",
    rf"(year:0000)(month:00)(day:00)(hour:00)(minute:00)(seconds:00)\b{_FRACTION}",
    rf"(hour:00?):(minute:00):(seconds:00){_FRACTION}{_MERIDIEM}",
)
_COUNTERS = (
    r"(epoch:0{10})(?:\.(fraction:0+)|(fraction:000|000000|000000000))?\b",
    r"\[ *(uptime:0+)\.(fraction:0{3,9})\]",
)
_CELL_ONLY_TIMES = (
    rf"{_WEEKDAY}(?:{_DATE})",
    rf"(hour:00?):(minute:00){_MERIDIEM}",
    r"(year:0000)(month:00)(day:00)[T _]?(hour:00)(minute:00)",
)
_FIELD = re.compile(r"\(([a-z]+):")

CALENDAR = _FIELD.sub("(?:", "|".join(_TIMES))
"""Matches the digit mask of a time of day, with or without a date, in Python and in Polars."""
COUNTER = _FIELD.sub("(?:", "|".join(_COUNTERS))
"""Matches the digit mask of seconds since 1970 or since boot."""


class AmbiguousDateOrder(Exception):
    """Dates such as 03/04/2026 are valid in more than one order. The argument is the row index of one of them."""


class AmbiguousDateError(InputError):
    """`AmbiguousDateOrder`, with the location and the fix for the user."""


@dataclass(frozen=True)
class Times:
    """Parsed timestamps, and the assumptions that parsing made."""

    values: Int64Array
    """Microseconds since 1970, or NO_TIME."""
    order: str | None = None
    """The key of `DATE_ORDERS` that numeric dates were read in."""
    warning: ReadWarning | None = None
    basis: str | None = None
    """An assumption that the batches of a file must share: a unit, or one of `ROLLOVER_BASES`."""
    nanoseconds: Int64Array | None = None
    """The remainders below a microsecond, which only break ties."""


class _DateKind(IntEnum):
    INVALID = 0
    COMPLETE = 1
    UNORDERED = 2
    NO_YEAR = 3
    NO_DATE = 4
    COUNTER = 5


class _ParsePlan(NamedTuple):
    """How to compute each field of the timestamps that share a digit mask."""

    byte_count: int
    digit_weights: dict[str, list[tuple[int, int]]]
    """For each field, the byte offset and the weight of each of its digits."""
    constants: dict[str, int]
    ambiguous_zone: str | None
    has_zone: bool


@cache
def _compile_grammar() -> re.Pattern[str]:
    serial = count()
    grammar = "|".join((*_TIMES, *_COUNTERS, *_CELL_ONLY_TIMES))
    return re.compile(_FIELD.sub(lambda field: f"(?P<{field[1]}_{next(serial)}>", grammar), re.ASCII)


@lru_cache(4096)
def _compile_plan(mask: str) -> _ParsePlan | None:
    """Return the plan for the digit mask `mask`, or None if it is not that of a timestamp."""
    if (match := _compile_grammar().fullmatch(mask)) is None:
        return None
    groups = {group.split("_")[0]: (match.start(group), text) for group, text in match.groupdict().items() if text}
    texts = {name: text for name, (_, text) in groups.items()}
    sign = -1 if texts.get("sign") == "-" else 1
    scaled_fields = {"milli": ("micro", 1000), "hours": ("offset", 60 * sign), "minutes": ("offset", sign)}
    digit_weights = defaultdict(list)
    for name, (start, text) in groups.items():
        offset = len(mask[:start].encode())
        if name == "fraction":
            for index in range(min(len(text), 9)):
                field, power = ("micro", 5 - index) if index < 6 else ("nano", 8 - index)
                digit_weights[field].append((offset + index, 10**power))
        elif text.isdecimal():
            field, scale = scaled_fields.get(name, (name, 1))
            digit_weights[field] += [(offset + i, scale * 10 ** (len(text) - 1 - i)) for i in range(len(text))]
    kinds = {
        "year": _DateKind.COMPLETE,
        "first": _DateKind.UNORDERED,
        "day": _DateKind.NO_YEAR,
        "hour": _DateKind.NO_DATE,
    }
    month_name, zone_offset = texts.get("name", "").lower(), ZONE_OFFSETS[texts.get("zone", "Z")]
    constants = {
        "kind": next((kind for name, kind in kinds.items() if name in texts), _DateKind.COUNTER),
        "month": _MONTH_NUMBERS.get(month_name) or _MONTH_NUMBERS.get(month_name[:3], 0),
        "offset": round(60 * (zone_offset or 0)),
        "meridiem": " ap".index(texts.get("meridiem", " ").lower()),
    }
    return _ParsePlan(
        len(mask.encode()),
        dict(digit_weights),
        {name: int(value) for name, value in constants.items() if value},
        texts["zone"] if zone_offset is None else None,
        "zone" in texts or "sign" in texts,
    )


def parse_timestamps(
    text: bytes,
    starts: Int64Array,
    mask_indices: NDArray[np.int32],
    masks: list[str],
    order: str | None = None,
    *,
    in_log: bool = False,
) -> Times:
    """Parse the timestamps that begin at `starts` in `text`, and have the digit masks `masks[mask_indices]`."""
    fields, warning = _extract_fields(text, starts, mask_indices, masks)
    kind, hour, epoch = fields["kind"], fields["hour"], fields["epoch"]
    if "meridiem" in fields:
        hour = np.where((fields["meridiem"] > 0) & (hour <= 12), hour % 12 + 12 * (fields["meridiem"] - 1), hour)
    seconds = (hour * 60 + fields["minute"] - fields["offset"]) * 60 + fields["seconds"] + epoch + fields["uptime"]
    time_of_day = seconds * SECOND + fields["micro"]
    if (is_leap_second := fields["seconds"] == 60).any():  # It stays before the first instant of the next minute.
        time_of_day[is_leap_second] = seconds[is_leap_second] * SECOND - 1
    is_valid = (kind != _DateKind.INVALID) & (hour <= 24) & (fields["minute"] < 60) & (fields["seconds"] <= 60)
    is_valid &= (epoch == 0) | ((epoch >= _EPOCH_RANGE[0]) & (epoch < _EPOCH_RANGE[1]))
    days = np.where(kind == _DateKind.COMPLETE, _compute_days(fields["year"], fields["month"], fields["day"]), NO_TIME)
    if (is_counter := kind == _DateKind.COUNTER).any():
        days[is_counter] = seconds[is_counter] // 86_400
        time_of_day[is_counter] %= DAY
    basis = None
    if (rows := np.flatnonzero(is_valid & (kind == _DateKind.UNORDERED))).size:
        parts = [fields[name][rows] for name in ("first", "second", "third")]
        if order is None:
            order, order_warning = _choose_date_order(parts, rows, days, in_log=in_log)
            warning = warning or order_warning
        days[rows] = _compute_days(*(parts[index] for index in DATE_ORDERS[order]))
    if (rows := np.flatnonzero(is_valid & (kind == _DateKind.NO_YEAR))).size:
        month, day = fields["month"][rows], fields["day"][rows]
        year, basis = _infer_years(month, day, days, int(rows[0]))
        days[rows] = _compute_days(year, month, day)
        if basis and not warning:
            warning = ReadWarning("missing_year", "The times give no year, so the years shown are arbitrary.")
    if (rows := np.flatnonzero(is_valid & (kind == _DateKind.NO_DATE))).size:
        days[rows], day_basis = _infer_days(time_of_day[rows], days, int(rows[0]))
        basis = day_basis or basis
        if day_basis and in_log:
            warning = warning or _check_unparsed_date(text, int(starts[rows[0]]))
    values = np.where(is_valid & (days != NO_TIME), days * DAY + time_of_day, NO_TIME)
    if in_log and "micro" in fields:
        has_fraction = np.array([bool(plan and "micro" in plan.digit_weights) for plan in map(_compile_plan, masks)])
        if not (is_precise := has_fraction[mask_indices] | (values == NO_TIME)).all():
            _round_up_truncated_times(values, is_precise)
    return Times(values, order, warning, basis, fields.get("nano"))


def _round_up_truncated_times(values: Int64Array, is_precise: NDArray[np.bool_]) -> None:
    """Give each time in whole seconds the latest time of the lines directly above that are in the same second.

    Otherwise sorting would move a line of a logger without fractions before the lines that caused it.
    """
    rows = np.flatnonzero(values != NO_TIME)
    seconds = values[rows] // SECOND
    run_indices = np.cumsum(np.diff(seconds, prepend=0) != 0)
    latest = np.maximum.accumulate(run_indices * SECOND + values[rows] % SECOND) % SECOND
    values[rows] = np.where(is_precise[rows], values[rows], seconds * SECOND + latest)


def _extract_fields(
    text: bytes, starts: Int64Array, mask_indices: NDArray[np.int32], masks: Sequence[str]
) -> tuple[defaultdict[str, Int64Array], ReadWarning | None]:
    """Return each field's value in each timestamp (0 where it is absent), and a warning about zones."""
    fields: defaultdict[str, Int64Array] = defaultdict(lambda: np.zeros(len(starts), np.int64))
    buffer, warning = np.frombuffer(text, np.uint8), None
    by_mask = np.argsort(mask_indices.astype(np.min_scalar_type(-len(masks) - 1)), kind="stable")
    offsets = np.searchsorted(mask_indices[by_mask], np.arange(len(masks) + 1))
    for mask_index, mask in enumerate(masks):
        rows = by_mask[offsets[mask_index] : offsets[mask_index + 1]]
        if not len(rows) or (plan := _compile_plan(mask)) is None:
            continue
        digits = sliding_window_view(buffer, plan.byte_count)[starts[rows]].T.copy() & 15  # "0" is 0x30.
        values = {
            name: sum((digits[offset] * np.int64(weight) for offset, weight in weights), np.zeros(1, np.int64))
            for name, weights in plan.digit_weights.items()
        }
        ends = starts[rows] + plan.byte_count
        if "offset" in values and not _are_utc_offsets(values["offset"], buffer.take(ends, mode="clip")):
            del values["offset"]
            warning = ReadWarning("invalid_offset", "A number after the time is not a UTC offset, and was not applied.")
        warning = warning or _check_zone(plan, text, int(ends[0]))
        for name in (*values, *plan.constants):
            selection = rows if len(rows) < len(starts) else slice(None)
            fields[name][selection] = values.get(name, 0) + plan.constants.get(name, 0)
    return fields, warning


def _are_utc_offsets(minutes: Int64Array, next_bytes: NDArray[np.uint8]) -> bool:
    """Distinguish offsets from a number that a logger joins with hyphens, as in `26,120-1234-INFO`."""
    is_valid = (minutes % 15 == 0) & (np.abs(minutes) <= _MAX_OFFSET_MINUTES)
    return bool(is_valid.all() and not (next_bytes == ord("-")).any())


def _check_zone(plan: _ParsePlan, text: bytes, end: int) -> ReadWarning | None:
    match = None if plan.has_zone else _UNKNOWN_ZONE.match(text, end)
    zone = match[1].decode() if match else plan.ambiguous_zone
    template = "The time zone {subject!r} is unknown or ambiguous, so its times were read as UTC."
    return ReadWarning("unknown_zone", template, subject=zone) if zone else None


def _check_unparsed_date(text: bytes, start: int) -> ReadWarning | None:
    """Warn if a number precedes a time of day on its line, since it may be a date in an unknown format."""
    if not re.search(rb"\d\S*\s+$", text[text.rfind(b"\n", 0, start) + 1 : start][-40:]):
        return None
    template = "No date was recognised before the times, so only the time of day was used. Give the time format."
    return ReadWarning("unparsed_date", template)


def _compute_days(year: Int64Array, month: Int64Array, day: Int64Array) -> Int64Array:
    """Return days since 1970, or NO_TIME for an invalid date. Two-digit years run from 1969 to 2068."""
    year = np.where(year < 100, year + np.where(year < 69, 2000, 1900), year)
    month_index, month_starts = (year - 1600) * 12 + month - 1, _list_month_starts()
    days = month_starts.take(month_index, mode="clip") + day - 1
    is_valid = (month >= 1) & (month <= 12) & (day >= 1) & (days < month_starts.take(month_index + 1, mode="clip"))
    return np.where(is_valid, days, NO_TIME)


def _infer_years(month: Int64Array, day: Int64Array, known_days: Int64Array, row: int) -> tuple[Int64Array, str | None]:
    """Return years for yearless dates that start at `row`, and their basis unless a dated neighbour fixes them."""
    years = _count_new_years(month)
    if (neighbour_day := _find_nearest_day(known_days, row)) is not None:
        first_day = int(_compute_days(np.array([_LEAP_YEAR]), month[:1], np.ones(1, np.int64))[0] + day[0])
        return years + _LEAP_YEAR + round((neighbour_day - first_day) / 365.25), None
    if len(leap_rows := np.flatnonzero((month == 2) & (day == 29))):
        return years + _LEAP_YEAR - years[leap_rows[0]], "leap_years"
    return years + _COMMON_YEAR, "years"


def _infer_days(time_of_day: Int64Array, known_days: Int64Array, row: int) -> tuple[Int64Array, str | None]:
    """Return days for dateless times that start at `row`, and their basis unless a dated neighbour fixes them."""
    # A rare long backward step is a night. Frequent ones are unsorted rows, and then only midnight starts a day.
    basis = "midnights" if (np.diff(time_of_day, prepend=0) < -HOUR).mean() > 0.02 else "nights"
    neighbour_day = _find_nearest_day(known_days, row)
    return _count_new_days(time_of_day, basis) + (neighbour_day or 0), basis if neighbour_day is None else None


def _choose_date_order(
    parts: Sequence[Int64Array], rows: NDArray[np.intp], known_days: Int64Array, *, in_log: bool
) -> tuple[str, ReadWarning | None]:
    """Return the only order in which the three `parts` are valid dates. In a log, dated neighbours also count."""
    days_by_order = {
        name: _compute_days(*(parts[index] for index in indices))
        for name, indices in DATE_ORDERS.items()
        if name != "year-first" or parts[2].max() < 100
    }
    invalid_counts = {name: int((days == NO_TIME).sum()) for name, days in days_by_order.items()}
    candidates = [name for name in invalid_counts if invalid_counts[name] == min(invalid_counts.values())]
    if len(candidates) == 1 or invalid_counts[candidates[0]]:
        return candidates[0], None
    if in_log:
        neighbour_day = _find_nearest_day(known_days, int(rows[0]))
        for name in candidates:
            if neighbour_day is not None and abs(days_by_order[name][0] - neighbour_day) <= 1:
                return name, None
        # Default logger layouts put a two-digit year first. Accept that only if no other order gives a shorter span.
        spans = {name: int(np.ptp(days_by_order[name])) for name in candidates}
        if candidates[0] == "year-first" and spans["year-first"] == min(spans.values()):
            template = "Dates were read as year/month/day. If that is wrong, give the time format."
            return "year-first", ReadWarning("guessed_date_order", template)
    raise AmbiguousDateOrder(int(rows[0]))


def count_rollovers(previous_time: int, first_time: int, basis: str) -> int:
    """Return the days or years to add to a batch's `first_time` so that it follows `previous_time`."""
    times = np.array([previous_time, first_time])
    if basis.endswith("years"):
        years, months = np.divmod(times.view("datetime64[us]").astype("datetime64[M]").view(np.int64), 12)
        return int(years[0] - years[1] + _count_new_years(months)[1])
    return int(previous_time // DAY - first_time // DAY + _count_new_days(times % DAY, basis)[1])


def shift_dates(times: Int64Array, rollover_count: int, basis: str) -> Int64Array:
    """Add `rollover_count` years or days to `times`, as `basis` says."""
    if not basis.endswith("years"):
        return times + rollover_count * DAY
    instants = times.view("datetime64[us]")
    months = instants.astype("datetime64[M]")
    return np.asarray(months + np.timedelta64(12 * rollover_count, "M") + (instants - months)).view(np.int64)


@cache
def _list_month_starts() -> Int64Array:
    return np.arange("1600-01", "2400-02", dtype="datetime64[M]").astype("datetime64[D]").view(np.int64)


def _count_wraparounds(values: Int64Array, max_backward: int, max_forward: int) -> Int64Array:
    steps = np.diff(values, prepend=values[0])
    return np.cumsum((steps < -max_backward).astype(np.int64) - (steps > max_forward))


def _count_new_years(months: Int64Array) -> Int64Array:
    return _count_wraparounds(months, _MAX_MONTHS_BACKWARD, _MAX_MONTHS_FORWARD)


def _count_new_days(time_of_day: Int64Array, basis: str) -> Int64Array:
    if basis == "midnights":
        return _count_wraparounds(time_of_day, 18 * HOUR, 18 * HOUR)
    return _count_wraparounds(time_of_day, HOUR, 23 * HOUR)


def _find_nearest_day(known_days: Int64Array, row: int) -> int | None:
    dated_rows = np.flatnonzero(known_days > _MAX_UPTIME_DAYS)
    return int(known_days[dated_rows[np.abs(dated_rows - row).argmin()]]) if len(dated_rows) else None
