"""Parsing of a time column, in any common format, to microseconds since 1970."""

import re
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl

from unbraid._arrays import Int64Array
from unbraid._events.reading import ReadWarning
from unbraid.errors import InputError
from unbraid.io.input_file import split_lines
from unbraid.io.symbols import factorize_column
from unbraid.io.timestamps import (
    DATE_ORDERS,
    DAY,
    NO_TIME,
    SECOND,
    TO_SHAPE,
    ZONE_OFFSETS,
    AmbiguousDateOrder,
    Times,
    parse_timestamps,
)

AMBIGUOUS_DATE_MESSAGE = "could have the day or the month first. Give the time format: day-first or month-first."

UNITS = {"seconds": 10**9, "milliseconds": 10**6, "microseconds": 10**3, "nanoseconds": 1}
"""The time formats of numeric columns, with the nanoseconds per unit."""

_ISO_TIME = re.compile(r"\d{4}-\d\d-\d\d([T ])\d\d:\d\d:\d\d(\.\d{3}|\.\d{6}|\.\d{9})?(Z?|[-+]\d\d:\d\d)")
_NUMBER = re.compile(r"[-+]?\d+([.,]\d*)?([eE][-+]?\d+)?")
_PACKED_DATE = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d([0-2]\d[0-5]\d(\d\d)?)?")
_SPREADSHEET_EPOCH, _SPREADSHEET_DAY_RANGE = 25_569, (32_874, 54_789)
"""A spreadsheet's day numbers of 1970, and of 1990 and 2050."""


def parse_time_column(column: pl.Series, time_format: str | None = None) -> Times:
    """Parse each cell of `column`, or give NO_TIME for it. A time without an offset is UTC."""
    if column.dtype == pl.Time:
        return Times(_to_array(column.to_physical() // 1000))
    if column.dtype == pl.Duration:
        return Times(_to_array(column.dt.total_microseconds()))
    if column.dtype == pl.Datetime("ns"):
        return replace(_convert_numbers(column.to_physical(), "nanoseconds"), basis=None)
    if column.dtype.is_temporal():
        return Times(_to_array(column.to_physical() if column.dtype == pl.Datetime("us") else column.dt.epoch("us")))
    if time_format in UNITS:
        return _convert_numbers(_cast_to_numbers(column), time_format)
    if time_format is not None and time_format not in DATE_ORDERS:
        return Times(parse_with_format(column.cast(pl.String).str.strip_chars(), time_format))
    first = str((column.drop_nulls() if column.has_nulls() else column).first())
    if column.dtype.is_numeric() and not _PACKED_DATE.fullmatch(first):
        return _parse_numbers(column)
    column = column.cast(pl.String)
    if iso_match := _ISO_TIME.fullmatch(first):
        return _parse_iso_column(column, iso_match, time_format)
    column = column.str.strip_chars()
    cells = column.filter(column != "")
    are_numbers = [_is_number(cell) for cell in cells.gather_every(len(cells) // 100 + 1)]
    if 2 * sum(are_numbers) > len(are_numbers):  # A majority decides, so that one stray cell is the one in error.
        return _parse_numbers(_cast_to_numbers(column))
    return _parse_text(column, time_format)


def detect_time_unit(sample: pl.Series, time_format: str | None) -> str | None:
    """Return `iso` if `sample` holds ISO times, its key of `UNITS` if it holds numbers, and otherwise None."""
    first = str(sample.first())
    if time_format is not None and time_format not in DATE_ORDERS:
        return time_format if time_format in UNITS else None
    if _is_number(first):
        numbers = sample.cast(pl.Float64, strict=False)
        return None if _can_be_spreadsheet_days(numbers) else _infer_unit(numbers)
    return "iso" if re.match(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:", first) else None


def parse_with_format(column: pl.Series, pattern: str) -> Int64Array:
    """Parse `column` as `datetime.strptime` would with `pattern`. Polars' directives are also accepted."""
    message = (
        f"The time format {pattern!r} is not understood. Give day-first, month-first or one like '%d.%m.%Y %H:%M'."
    )
    if "%" not in pattern:
        raise InputError(message)
    if not re.search("%[YyGcxFDs+]", pattern):  # Both parsers require a year with a day. 2000 has a 29 February.
        date, date_pattern = ("2000 ", "%Y ") if re.search("%-?[dej]", pattern) else ("1900-01-01 ", "%Y-%m-%d ")
        column, pattern = date + column, date_pattern + pattern
    if "%Z" in pattern:
        column, pattern = _replace_zone_names(column), pattern.replace("%Z", "%z")
    if ",%f" in pattern:
        column, pattern = column.str.replace(r"^(.*\d),(\d)", "${1}.${2}"), pattern.replace(",%f", ".%f")
    polars_pattern = pattern.replace(".%f", "%.f")
    if "%f" not in polars_pattern:  # In Polars, a bare %f counts nanoseconds.
        with suppress(pl.exceptions.PolarsError):
            if ((values := _parse_with_polars(column, polars_pattern)) != NO_TIME).any():
                return values
    codes, texts = factorize_column(column)
    try:
        return np.array([*(_parse_with_strptime(text, pattern) for text in texts), NO_TIME])[codes]
    except (ValueError, re.PatternError) as error:
        raise InputError(message) from error


def _is_number(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text) and not _PACKED_DATE.fullmatch(text))


def _parse_with_polars(column: pl.Series, pattern: str) -> Int64Array:
    parsed = pl.first().str.to_datetime(pattern, time_unit="us", strict=False, cache=False)
    return _to_array(column.to_frame().lazy().select(parsed.to_physical()).collect().to_series())


def _parse_with_strptime(text: str, pattern: str) -> int:
    try:
        parsed = datetime.strptime(text, pattern)
    except ValueError as error:
        if "directive" in str(error) or "stray %" in str(error):
            raise
        return NO_TIME
    return (parsed.replace(tzinfo=parsed.tzinfo or UTC) - datetime.fromtimestamp(0, UTC)) // timedelta(microseconds=1)


def _replace_zone_names(column: pl.Series) -> pl.Series:
    offsets = {
        zone: f"{'-' if hours < 0 else '+'}{int(abs(hours)):02}{round(abs(hours) % 1 * 60):02}"
        for zone, hours in ZONE_OFFSETS.items()
        if hours is not None
    }
    zones = column.str.extract(rf"(?:^|[^A-Za-z])({'|'.join(offsets)})\b").drop_nulls().unique()
    for zone in zones:
        column = column.str.replace(rf"(^|[^A-Za-z]){zone}\b", "${1}" + offsets[zone])
    return column


def _parse_iso_column(column: pl.Series, first: re.Match[str], order: str | None) -> Times:
    """Parse the cells that are formatted like `first` with Polars, and only the others with the general grammar."""
    separator, fraction, zone = first.groups("")
    # Polars parses `.%6f` six times as fast as `%.f`.
    pattern = f"%Y-%m-%d{separator}%H:%M:%S" + (f".%{len(fraction) - 1}f" if fraction else "")
    if len(zone) > 1:
        values = _parse_with_polars(column.str.head(first.start(3)), pattern)
        zone_codes, zones = factorize_column(column.str.slice(first.start(3)).fill_null(""))
        shifts = _parse_text("1970-01-01T00:00:00" + zones, None).values[zone_codes]
        values = np.where((values == NO_TIME) | (shifts == NO_TIME), NO_TIME, values + shifts)
    else:
        values = _parse_with_polars(column, pattern + zone)
    nanoseconds = None
    if len(fraction) == 10:
        nanoseconds = column.str.slice(26, 3).cast(pl.Int64, strict=False).fill_null(0).to_numpy()
    # Polars moves a leap second into the next minute, so the first second of a day is parsed again.
    first_second_rows = np.flatnonzero(values % DAY < SECOND)
    leap_rows = first_second_rows[column.gather(first_second_rows).str.contains(":60").fill_null(False).to_numpy()]
    other_rows = np.union1d(np.flatnonzero(values == NO_TIME), leap_rows)
    if len(other_rows) == column.null_count():
        return Times(values, nanoseconds=nanoseconds)
    try:
        others = _parse_text(column.gather(other_rows).str.strip_chars(), order)
    except AmbiguousDateOrder as error:
        raise AmbiguousDateOrder(int(other_rows[error.args[0]])) from None
    values = values.copy()
    values[other_rows] = others.values
    return Times(values, others.order, others.warning, nanoseconds=nanoseconds)


def _parse_text(column: pl.Series, order: str | None) -> Times:
    cells = column.fill_null("").str.replace_many(["\n", "\r", "\u202f", "\xa0"], [" "] * 4)
    text = cells.str.join("\n").cast(pl.Binary).item()
    mask_indices, masks = factorize_column(split_lines(text.translate(TO_SHAPE)))
    sizes = cells.str.len_bytes().to_numpy().astype(np.int64) + 1
    return parse_timestamps(text, sizes.cumsum() - sizes, mask_indices, masks.to_list(), order)


def _cast_to_numbers(column: pl.Series) -> pl.Series:
    if column.dtype.is_numeric():
        return column
    column = column.cast(pl.String).str.strip_chars()
    integers = column.cast(pl.Int64, strict=False)
    if integers.null_count() == column.null_count():
        return integers
    return column.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)


def _infer_unit(numbers: pl.Series) -> str:
    """Return the largest unit that puts the median of `numbers` before the year 5000."""
    sample = numbers.gather_every(len(numbers) // 10_000 + 1).cast(pl.Float64).fill_nan(None)
    median = abs(float(sample.to_frame().median().item() or 0))
    return next((unit for unit, nanoseconds in UNITS.items() if median * nanoseconds < 10**20), "nanoseconds")


def _can_be_spreadsheet_days(numbers: pl.Series) -> bool:
    return bool(numbers.count() and numbers.is_between(*_SPREADSHEET_DAY_RANGE).all())


def _are_day_fractions(numbers: pl.Series) -> bool:
    """Return whether `numbers` are whole seconds when read as days, but need over six decimals when read as seconds."""
    values = numbers.drop_nulls().cast(pl.Float64).to_numpy()
    has_long_fractions = (np.abs(values - values.round(6)) > 1e-8).any()
    return bool(has_long_fractions and (np.abs(values * 86_400 - (values * 86_400).round()) < 1e-3).all())


def _parse_numbers(numbers: pl.Series) -> Times:
    unit = _infer_unit(numbers)
    if not _can_be_spreadsheet_days(numbers):
        return _convert_numbers(numbers, unit)
    if not (re.search("(?i)date|stamp|day", numbers.name) or _are_day_fractions(numbers)):
        template = "{subject!r} was read as seconds. If it holds a spreadsheet's days, format the cells as dates."
        warning = ReadWarning("seconds_or_days", template, subject=numbers.name)
        return Times(_convert_numbers(numbers, unit).values, warning=warning, basis="seconds or days")
    milliseconds = ((numbers.cast(pl.Float64) - _SPREADSHEET_EPOCH) * 86_400_000).round()
    return Times(_to_array(milliseconds.cast(pl.Int64) * 1000), basis="days")


def _convert_numbers(numbers: pl.Series, unit: str) -> Times:
    unit_nanoseconds = UNITS[unit]
    if not numbers.dtype.is_integer():
        microseconds = (numbers.cast(pl.Float64) * (unit_nanoseconds / 1000)).round()
        return Times(_to_array(microseconds.cast(pl.Int64, strict=False)), basis=unit)
    integers = numbers.cast(pl.Int64, strict=False)
    if unit_nanoseconds == 1:
        return Times(_to_array(integers // 1000), basis=unit, nanoseconds=(integers % 1000).fill_null(0).to_numpy())
    return Times(_to_array(integers * (unit_nanoseconds // 1000)), basis=unit)


def _to_array(microseconds: pl.Series) -> Int64Array:
    return (microseconds.fill_null(NO_TIME) if microseconds.has_nulls() else microseconds).to_numpy()
