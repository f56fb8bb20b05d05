"""The named values of events: the fields of messages, and the lookup of a field or column by its name."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from unbraid.errors import InputError

if TYPE_CHECKING:
    import polars as pl

    from unbraid._events import Events

type FieldKind = Literal["writer", "identifier", "category", "number"]
type Unit = Literal["seconds", "bytes"]

ERROR_LEVELS = ("ERROR", "FATAL")
DURATION_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "μs": 1e-6, "ms": 1e-3, "s": 1.0, "min": 60.0, "h": 3600.0}
DURATION_UNITS |= {"nanos": 1e-9, "micros": 1e-6, "usec": 1e-6, "millis": 1e-3, "msec": 1e-3, "msecs": 1e-3}
DURATION_UNITS |= {"nanoseconds": 1e-9, "microseconds": 1e-6, "milliseconds": 1e-3, "minutes": 60.0, "hours": 3600.0}
DURATION_UNITS |= dict.fromkeys(("sec", "secs", "second", "seconds", "秒"), 1.0) | {"毫秒": 1e-3}
SIZE_UNITS = {"b": 1.0, "byte": 1.0, "bytes": 1.0}
SIZE_UNITS |= {f"{prefix}b": 1000.0**power for power, prefix in enumerate("kmgt", 1)}
SIZE_UNITS |= {f"{prefix}ib": 1024.0**power for power, prefix in enumerate("kmgt", 1)}
_SCALES = DURATION_UNITS | SIZE_UNITS

_QUANTITY = r"^(-?[0-9]+(?:\.[0-9]+)?) ?([^0-9 .:]+)$"
_CLOCK_DURATION = r"^(?:([0-9]+)[:h])?([0-9]+)[:m]([0-9]+(?:\.[0-9]+)?)s?$"
"""`1:02:03.5`, or Go's `1h2m3.5s`."""

_WRITER_NAMES = {"service", "host", "hostname", "container", "pod", "program", "logger", "instance", "app"}
_CATEGORY_WORDS = {"level", "status", "code", "exit", "rc", "errno", "signal", "method", "stream", "result", "state"}
_IDENTIFIER_WORDS = {"id", "pid", "tid", "uid", "uuid", "port", "thread", "ip", "user", "username", "session"}
_NUMBER_WORDS = {"duration", "elapsed", "latency", "took", "time", "size", "length", "count", "total", "rows", "offset"}
_MAX_CATEGORIES = 20
_MAX_NUMERIC_CATEGORIES = 3
_SAMPLE_SIZE = 200


@dataclass(frozen=True, eq=False)
class Field:
    """The values of one field, across all templates that have it.

    Attributes
    ----------
    name
        A function of the line and its template, so another file gives the same name.
    rows
        The ascending input indices of the events that have the field.
    values
        The text of the field in each of `rows`.
    symbol_codes
        The symbol of each of `rows` as it was read, which is evidence for `kind`.
    """

    name: str
    rows: NDArray[np.int64]
    values: pl.Series
    symbol_codes: NDArray[np.int32]

    @cached_property
    def categories(self) -> pl.Series:
        """The distinct values, in order of first occurrence."""
        return self.values.unique(maintain_order=True)

    @cached_property
    def codes(self) -> NDArray[np.int32]:
        """The index of each value in `categories`."""
        import polars as pl

        return self.values.cast(pl.Enum(self.categories)).to_physical().cast(pl.Int32).to_numpy()

    @cached_property
    def hashes(self) -> NDArray[np.uint64]:
        """A hash of each value. It depends on the release of Polars, so it must not be saved."""
        return self.values.hash(0).to_numpy()

    @cached_property
    def unit(self) -> Unit | None:
        """The unit of `numbers`, from the suffix of the values or else of the name."""
        suffixes = [match[2].lower() for value in self._sample if (match := re.match(_QUANTITY, value))]
        clock_count = sum(bool(re.match(_CLOCK_DURATION, value)) for value in self._sample if value.count(":") != 1)
        if 2 * (clock_count + sum(suffix in DURATION_UNITS for suffix in suffixes)) > len(self._sample):
            return "seconds"
        if 2 * sum(suffix in SIZE_UNITS for suffix in suffixes) > len(self._sample):
            return "bytes"
        if self.name == "duration" and any("." in value for value in self._sample):
            return "seconds"
        if self._name_suffix is None:
            return None
        return "seconds" if self._name_suffix in DURATION_UNITS else "bytes"

    @cached_property
    def numbers(self) -> NDArray[np.float64]:
        """Each value in `unit`, or NaN if it is not a number."""
        numbers = _parse_floats(self.values) * _SCALES.get(self._name_suffix or "", 1.0)
        numbers[~np.isfinite(numbers)] = np.nan
        if len(indices := np.flatnonzero(np.isnan(numbers))) and self.unit is not None:
            numbers[indices] = _parse_quantities(self.values.gather(indices))
        return numbers

    @cached_property
    def kind(self) -> FieldKind:
        """What the field is good for, judged by its name and by these values."""
        last_word = self._name_words[-1]
        is_numeric = sum(bool(re.fullmatch(r"-?\d+(\.\d+)?([eE][-+]\d+)?", value)) for value in self._sample)
        is_numeric = is_numeric > 0.9 * len(self._sample)
        is_address = all(re.fullmatch(r"[\d.:]+|[\da-f-]{32,}", value) for value in self._sample)
        if self.name in _WRITER_NAMES and (self.name == "service" or not is_address):
            return "writer"
        if self.unit is not None:
            return "number"
        if last_word in _IDENTIFIER_WORDS:
            return "identifier"
        distinct_count = len(self.categories)
        if last_word in _CATEGORY_WORDS and distinct_count <= min(max(5, len(self.rows) // 3), 5 * _MAX_CATEGORIES):
            return "category"
        if not is_numeric:
            is_opaque = all(re.search(r"\d.*\d.*\d", value) and not {" ", "/"} & {*value} for value in self._sample)
            return "identifier" if is_opaque or distinct_count > _MAX_CATEGORIES else "category"
        if last_word in _NUMBER_WORDS or any("." in value for value in self._sample):
            return "number"
        if distinct_count <= _MAX_NUMERIC_CATEGORIES and len(self.rows) >= 5 * distinct_count:
            return "category"
        # An identifier recurs in several templates, and a measurement belongs to one.
        pair_count = len(np.unique(self.symbol_codes.astype(np.int64) * distinct_count + self.codes))
        return "identifier" if distinct_count > _MAX_CATEGORIES and pair_count > 1.5 * distinct_count else "number"

    def select(self, selection: NDArray[np.bool_] | NDArray[np.integer[Any]]) -> Field:
        """Return the values at `selection`, a mask or ascending indices into `rows`."""
        indices = np.flatnonzero(selection) if selection.dtype == np.bool_ else selection
        return Field(self.name, self.rows[indices], self.values.gather(indices), self.symbol_codes[indices])

    def split_by(self, codes: NDArray[np.integer[Any]]) -> dict[int, Field]:
        """Return the values under each of `codes`, which has an entry for every event in input order."""
        order = np.argsort(codes[self.rows], kind="stable")
        distinct, starts = np.unique(codes[self.rows[order]], return_index=True)
        return dict(zip(distinct.tolist(), map(self.select, np.split(order, starts[1:])), strict=False))

    def to_column(self, event_count: int) -> pl.Series:
        """Return a value for each of `event_count` events, with null where the field is absent."""
        import polars as pl

        indices = np.full(event_count, len(self.rows))
        indices[self.rows] = np.arange(len(self.rows))
        return pl.concat([self.values, pl.Series([None], dtype=pl.String)]).gather(indices).alias(self.name)

    @cached_property
    def _sample(self) -> list[str]:
        return self.values.gather_every(len(self.values) // _SAMPLE_SIZE + 1).to_list()

    @cached_property
    def _name_words(self) -> list[str]:
        words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", self.name)
        return [word.lower() for word in words] or [self.name]

    @cached_property
    def _name_suffix(self) -> str | None:
        """The unit that the name gives, as in `duration_ms` or `bytes_sent`."""
        words = self._name_words
        if "bytes" in words:
            return "bytes"
        is_unit = words[-1] in _SCALES and words[-1] not in ("min", "b", "h") and (len(words) > 1 or len(words[0]) > 1)
        return words[-1] if is_unit else None


class FieldSource(Protocol):
    """The text behind some events. `Events` documents each method."""

    def extract_fields(self, events: Events, names: Collection[str] | None, limit: int | None) -> dict[str, Field]: ...

    def get_column(self, events: Events, name: str) -> pl.Series: ...

    def get_texts(self, events: Events, rows: NDArray[np.int64], whole: bool) -> pl.Series: ...

    def find_error_messages(self, events: Events) -> NDArray[np.bool_]:
        """Whether each event has one of ERROR_LEVELS, or is a crash message or a stack trace without a level."""
        ...


def _parse_floats(values: pl.Series) -> NDArray[np.float64]:
    return np.array(values.cast(float, strict=False).to_numpy(), np.float64)


def _parse_quantities(values: pl.Series) -> NDArray[np.float64]:
    """Convert values such as `12 ms`, `3KB` and `0:00:01.5` to seconds or bytes."""
    magnitudes, suffixes = values.str.extract_groups(_QUANTITY).struct.unnest()
    scales = suffixes.str.to_lowercase().replace_strict(_SCALES, default=None)
    numbers = _parse_floats(magnitudes) * _parse_floats(scales)
    if len(indices := np.flatnonzero(np.isnan(numbers))):
        parts = values.gather(indices).str.extract_groups(_CLOCK_DURATION).struct.unnest()
        hours, minutes, seconds = map(_parse_floats, parts)
        numbers[indices] = 3600 * np.nan_to_num(hours) + 60 * minutes + seconds
    return numbers


def normalize_name(name: str) -> str:
    """`name` in lower case, without spaces and punctuation."""
    return re.sub(r"[\W_]", "", name.casefold()) or name


def format_names(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:20])) + (", ..." if len(names) > 20 else "")


def find_column(name: str, columns: Sequence[str], owner: str) -> str:
    """The one of `columns` that `name` stands for. `owner` names the table in the error."""
    matches = [name] if name in columns else [each for each in columns if normalize_name(each) == normalize_name(name)]
    if len(matches) != 1:
        raise InputError(f"{owner} has no column {name!r}. Its columns are {format_names(columns)}.")
    return matches[0]


def make_unique_name(name: str, existing_names: Sequence[str]) -> str:
    """`name`, or the first of `name_2`, `name_3`, ... that `existing_names` lacks, in any letter case."""
    used = {column.casefold() for column in existing_names}
    candidates = (name, *(f"{name}_{number}" for number in range(2, len(used) + 2)))
    return next(each for each in candidates if each.casefold() not in used)
