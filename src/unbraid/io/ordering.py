"""Puts parsed events in stream order: by sequence, and within each by time.

Whether and how times are used depends on all rows. A `Timeline` decides it from summaries that add across batches, and
a whole read is the case of one batch.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import chain
from typing import Literal, NamedTuple, Self

import numpy as np
import polars as pl
from msgspec.structs import replace as replace_options

from unbraid._arrays import Int64Array
from unbraid._events import Events, ReadOptions, Symbol
from unbraid._events.alphabet import get_natural_sort_key
from unbraid._events.fields import make_unique_name
from unbraid._events.reading import Location, ReadWarning
from unbraid.errors import InputError
from unbraid.io.input_file import InputFile
from unbraid.io.symbols import factorize_column
from unbraid.io.timestamps import DAY, HOUR, NO_TIME, ROLLOVER_BASES, SECOND, Times, count_rollovers, shift_dates

type Warnings = Sequence[ReadWarning]
type RowOrder = Literal["sort", "reverse", "file", "untimed"]
"""By time; by time with ties reversed; as in the file, with times only for display; or without times."""

MIN_REVERSAL_STEPS, MIN_REVERSAL_RATIO = 4, 10
"""A newest-first file has at least this many backward steps in all, and for each forward step."""
MIN_CLOCK_STEP, MAX_CLOCK_STEP = 5 * SECOND, 2 * HOUR
"""A smaller backward step is jitter between writers, and a larger one joins two files."""
MAX_CLOCK_STEP_COUNT = 8
CONTEXT_ROWS = 3
"""A clock step overlaps more than this many rows on each side, which a single late row does not."""
MIN_CLOCK_SKEW, MIN_SKEWED_STEPS, MIN_SKEWED_FRACTION = 60 * SECOND, 8, 0.05
"""Clocks disagree if the time often steps this far back where a log's layout changes. Joined files do so only once."""
MAX_DURATION = 10**8 * SECOND
"""Larger values are dates."""


class InvalidTimeError(InputError):
    """A cell of the time column is empty or malformed."""


class ParsedEvents(NamedTuple):
    """Events that are divided into sequences, but not yet ordered by their `times`, which are in input order."""

    events: Events
    times: Times | None = None
    time_warnings: Warnings = ()
    """The kinds `malformed_time`, `empty_time` and `missing_times` count and locate the rows without a time."""

    @classmethod
    def from_entries(cls, events: Events, times: Times | None, input_name: str) -> Self:
        """Pair the entries of a text format with their `times`, if it has any."""
        if times is None or events.lines is None:
            return cls(events)
        warnings = [times.warning] if times.warning else []
        if len(rows := np.flatnonzero(times.values == NO_TIME)):
            template = "{count:,} of the entries have no time, the first on line {location.number:,}"
            location = Location(input_name, int(events.lines[rows[0]]))
            warnings.append(ReadWarning("missing_times", template, len(rows), location))
        return cls(events, times, tuple(warnings))

    def drop_leading_rows(self, count: int) -> Self:
        times = self.times
        if times is not None:
            nanoseconds = None if times.nanoseconds is None else times.nanoseconds[count:]
            times = replace(times, values=times.values[count:], nanoseconds=nanoseconds)
        return self._replace(events=self.events.drop_leading_rows(count), times=times)


def group_by_case(events: Events, column: pl.Series, strip: bool) -> Events:
    """Make a sequence for each value of `column`, in order of first occurrence. Rows without a value form one more."""
    text = column.cast(pl.String).fill_null("")
    case_codes, categories = factorize_column(text.str.strip_chars() if strip else text)
    first_rows = np.empty(len(categories), np.int64)
    first_rows[case_codes[::-1]] = np.arange(len(case_codes))[::-1]
    case_order = np.argsort(first_rows)
    case_codes = np.argsort(case_order).astype(np.min_scalar_type(len(categories)))[case_codes]
    names = column.gather(first_rows[case_order]) if column.dtype.is_integer() else categories.gather(case_order)
    cases: list[Symbol] = ["" if case is None else case for case in names]
    sizes = np.bincount(case_codes)
    if "" in cases:
        template = "{count:,} rows have no {column!r}, and were read as one sequence."
        warning = ReadWarning("missing_case", template, int(sizes[cases.index("")]), details={"column": column.name})
        events = replace(events, warnings=(*events.warnings, warning))
    events = replace(events, offsets=np.concatenate([[0], np.cumsum(sizes)]), cases=cases)
    if (case_codes[1:] >= case_codes[:-1]).all():
        return events
    rows = pl.DataFrame({"case": case_codes}).with_row_index().sort("case", maintain_order=True)["index"].to_numpy()
    return replace(events, codes=events.codes[rows], rows=rows.astype(np.int64))


def group_by_file(events: Events, file_indices: Int64Array) -> Events:
    """Make a sequence for each file. Only times can show that one file continues another."""
    return replace(events, offsets=np.append(np.flatnonzero(np.diff(file_indices, prepend=-1)), len(file_indices)))


def concatenate_files(input_files: Sequence[InputFile], parts: Sequence[Events]) -> Events:
    """Concatenate the sequences of `parts` over one alphabet. The table gains the column `file`."""
    if len(parts) == 1:
        return parts[0]
    symbols = sorted({symbol for part in parts for symbol in part.symbols}, key=get_natural_sort_key)

    def build_table() -> pl.DataFrame:
        pairs = zip(input_files, parts, strict=True)
        return pl.concat(
            part.table().select(pl.lit(file.name).alias("file"), pl.all()) for file, part in pairs if part.table
        )

    lines = [part.lines for part in parts if part.lines is not None]
    return replace(
        parts[0],
        codes=np.concatenate([part.map_codes(symbols) for part in parts]),
        symbols=symbols,
        offsets=np.cumsum(np.concatenate([[0], *(np.diff(part.offsets) for part in parts)])),
        cases=list(chain.from_iterable(part.cases or () for part in parts)) or None,
        lines=np.concatenate(lines) if lines else None,
        table=build_table,
    )


class StepCounts(NamedTuple):
    """Counts of rows, and of the steps between the times of consecutive rows."""

    rows: int = 0
    untimed_rows: int = 0
    forward: int = 0
    backward: int = 0
    large_backward: int = 0
    large_backward_between_cases: int = 0
    layout_changes: int = 0
    skewed: int = 0
    small_forward: int = 0
    small_backward: int = 0
    """Steps within sequences, between values that are too small to be dates."""

    @classmethod
    def from_times(cls, times: Int64Array) -> Self:
        backward_rows = np.flatnonzero(times[1:] < times[:-1])
        large_count = int(np.count_nonzero(times[backward_rows] - times[backward_rows + 1] >= MIN_CLOCK_STEP))
        forward_count = int(np.count_nonzero(times[1:] > times[:-1]))
        return cls(forward=forward_count, backward=len(backward_rows), large_backward=large_count)


@dataclass(frozen=True, eq=False)
class TimeSummary:
    """What a `Timeline` needs to know of the times of one batch."""

    counts: StepCounts
    basis: str | None
    rows: Int64Array
    times: Int64Array
    """An excerpt of the timed `rows`: the first and the last, and those around each large backward step."""
    leading_tie_count: int = 0
    """In a log, the first rows that share a time in whole seconds, which may be truncated."""
    latest_fraction: int = 0
    """In a log, the most microseconds among the last rows that share a second."""
    last_nanoseconds: int | None = None
    """The remainder of the last time below a microsecond, or None if no row has a remainder."""
    max_magnitude: int = 0

    @classmethod
    def from_times(cls, times: Times, events: Events) -> Self:
        values, minimum = times.values, int(times.values.min())
        timed_rows: slice | Int64Array = np.flatnonzero(values != NO_TIME) if minimum == NO_TIME else slice(None)
        timed = values[timed_rows]
        counts = StepCounts.from_times(timed)._replace(rows=len(values), untimed_rows=len(values) - len(timed))
        indices = _select_excerpt(timed, counts.large_backward > 0)
        rows = indices if isinstance(timed_rows, slice) else timed_rows[indices]
        if not len(timed):
            return cls(counts, times.basis, rows, timed)
        if events.cases and events.rows is None and counts.large_backward:  # The rows are sorted by case.
            starts = events.offsets[1:-1]
            is_step = (values[starts] != NO_TIME) & (values[starts] + MIN_CLOCK_STEP <= values[starts - 1])
            counts = counts._replace(large_backward_between_cases=int(is_step.sum()))
        tie_count = latest_fraction = 0
        if events.layouts is not None:  # A log.
            is_change = np.diff(events.layouts[events.to_input_order(events.codes)[timed_rows]]) != 0
            skewed_count = np.count_nonzero(np.diff(timed)[is_change] < -MIN_CLOCK_SKEW)
            counts = counts._replace(layout_changes=int(is_change.sum()), skewed=int(skewed_count))
            if timed[0] % SECOND == 0:
                tie_count = int(np.append((values != timed[0]) & (values != NO_TIME), True).argmax())
            last_run_size = np.append(timed[::-1] // SECOND != timed[-1] // SECOND, True).argmax()
            latest_fraction = int(timed[-last_run_size:].max() % SECOND)
        elif np.median(np.abs(timed[:: len(timed) // 5000 + 1])) < MAX_DURATION:
            grouped = events.to_stream_order(values)
            steps = counts if events.rows is None else StepCounts.from_times(grouped[grouped != NO_TIME])
            counts = counts._replace(small_forward=steps.forward, small_backward=steps.backward)
        remainder = (
            int(times.nanoseconds[rows[-1]]) if times.nanoseconds is not None and times.nanoseconds.any() else None
        )
        magnitude = max(int(timed.max()), -int(timed.min()) if minimum == NO_TIME else -minimum)
        return cls(counts, times.basis, rows, timed[indices], tie_count, latest_fraction, remainder, magnitude)


@dataclass(frozen=True)
class TimeAdjustment:
    """What turns a parsed batch into the corresponding part of a whole read."""

    order: RowOrder = "untimed"
    first_row: int = 0
    is_trivial: bool = False
    """The times of the batch are complete and final, and they never decrease."""
    rollover_count: int = 0
    """The days or years, as `Times.basis` says, that passed before a batch whose times have no date or no year."""
    fill_count: int = 0
    """The first rows, which have no time or a truncated one, and take `fill_time`."""
    fill_time: int | None = None
    fill_nanoseconds: int = 0
    clock_steps: tuple[tuple[int, int], ...] = ()
    """For each step of the clock, the first input row after it, and its size."""

    def complete_times(self, times: Times) -> Times:
        """Return `times` on the calendar of the whole input. A row without a time takes that of the row above."""
        if self.is_trivial:
            return times
        rows = np.maximum.accumulate(np.where(times.values == NO_TIME, 0, np.arange(len(times.values))))
        values = times.values[rows]
        nanoseconds = np.zeros_like(rows) if times.nanoseconds is None else times.nanoseconds[rows]
        if self.rollover_count and times.basis:
            values = shift_dates(values, self.rollover_count, times.basis)
        if self.fill_time is not None:
            values[: self.fill_count], nanoseconds[: self.fill_count] = self.fill_time, self.fill_nanoseconds
        return Times(values, nanoseconds=nanoseconds)

    def apply(self, events: Events, times: Times | None) -> Events:
        """Give `events` their `times`, and put each sequence in order."""
        if times is None or self.order == "untimed":
            return events
        times = self.complete_times(times)
        values = times.values
        if events.table and events.reading and events.reading.format == "log":
            events = replace(events, table=cache(partial(_insert_time_column, events.table, values)))
        if self.order == "file":
            return replace(events, unordered_timestamps=values)
        if self.clock_steps:
            events, values = replace(events, unordered_timestamps=values), values.copy()
        for row, step in self.clock_steps:
            values[max(row - self.first_row, 0) :] += step
        if self.is_trivial:
            return replace(events, timestamps=events.to_stream_order(values))
        if self.order == "sort" and (times.nanoseconds is None or not times.nanoseconds.any()):
            return events.with_timestamps(values)
        rows = events.to_stream_order(np.arange(len(events)))
        nanoseconds = [] if times.nanoseconds is None else [times.nanoseconds[rows]]
        tie_breaker = -rows if self.order == "reverse" else rows
        indices = np.lexsort((tie_breaker, *nanoseconds, values[rows], events.get_sequence_indices()))
        return replace(events, codes=events.codes[indices], timestamps=values[rows[indices]], rows=rows[indices])


class Timeline:
    """The times of the consecutive batches of an input. Several files may overlap, so they have no clock steps."""

    def __init__(self, *, is_single_file: bool, first_rollover_count: int = 0) -> None:
        self._is_single_file, self._first_rollover_count = is_single_file, first_rollover_count
        self._counts, self._rows, self._times = StepCounts(), np.empty(0, np.int64), np.empty(0, np.int64)
        self._last_nanoseconds = 0
        self._latest_time = 0
        """The latest time among the last rows that share a second."""

    def order_batch(self, parsed: ParsedEvents, requested: ReadOptions) -> Events:
        """Append `parsed`, and return its events in the order that all batches so far call for."""
        events, times, warnings = parsed
        if times is None or events.reading is None:
            return events
        validate_times(warnings, len(events), requested)
        adjustment = self.append(TimeSummary.from_times(times, events))
        (adjustment,), options, warnings = self.align([adjustment], warnings, events.reading, requested)
        events = replace(events, reading=options, warnings=(*events.warnings, *warnings))
        if events.cases is None and adjustment.order in ("sort", "reverse"):  # Times merge the files.
            events = replace(events, offsets=events.offsets[[0, -1]])
        return adjustment.apply(events, times)

    def append(self, summary: TimeSummary) -> TimeAdjustment:
        """Add the next batch, and return how its times continue the previous ones. `align` completes the result."""
        counts, times, first_row = summary.counts, summary.times, self._counts.rows
        fill_time = int(self._times[-1]) if len(self._times) else None
        fill_count, rollover_count = int(summary.rows[0]) if len(times) else counts.rows, 0
        if len(times) and summary.basis in ROLLOVER_BASES:
            rollover_count = self._first_rollover_count
            if fill_time is not None:
                rollover_count = count_rollovers(fill_time, times[0], summary.basis)
            times = shift_dates(times, rollover_count, summary.basis)
        if summary.leading_tie_count and 0 < self._latest_time - times[0] < SECOND:
            fill_count, fill_time = summary.leading_tie_count, self._latest_time
            times = np.where(summary.rows < fill_count, fill_time, times)
        fill_nanoseconds = self._last_nanoseconds
        if len(times):
            self._last_nanoseconds = summary.last_nanoseconds or 0
            latest_time = int(times[-1]) // SECOND * SECOND + summary.latest_fraction
            is_same_second = latest_time // SECOND == self._latest_time // SECOND
            self._latest_time = max(latest_time, self._latest_time) if is_same_second else latest_time
        boundary = StepCounts.from_times(np.append(self._times[-1:], times[:1]))
        self._counts = StepCounts(*map(sum, zip(self._counts, counts, boundary, strict=True)))
        rows, times = np.append(self._rows, first_row + summary.rows), np.append(self._times, times)
        indices = _select_excerpt(times, True)
        self._rows, self._times = rows[indices], times[indices]
        is_trivial = not (rollover_count or fill_count or counts.untimed_rows or counts.backward)
        is_trivial &= summary.last_nanoseconds is None
        return TimeAdjustment("sort", first_row, is_trivial, rollover_count, fill_count, fill_time, fill_nanoseconds)

    def align(
        self, adjustments: list[TimeAdjustment], warnings: Warnings, options: ReadOptions, requested: ReadOptions
    ) -> tuple[list[TimeAdjustment], ReadOptions, Warnings]:
        """Decide the order of all rows, and return the final `adjustments`, read `options` and time `warnings`."""
        if options.format == "log":
            is_mostly_timed = 2 * self._counts.untimed_rows < self._counts.rows
            options = replace_options(options, timed=requested.timed if requested.templates else is_mostly_timed)
            is_timed, warnings = self._check_log_times(warnings, is_mostly_timed or options.timed)
        else:
            is_timed, warnings = self._check_table_times(warnings, options, _is_time_named(requested))
            options = options if is_timed else replace_options(options, time=None, time_format=None)
        if not is_timed:
            return [TimeAdjustment()] * len(adjustments), options, warnings
        order, steps, order_warnings = self._choose_order()
        completed = []
        for each in adjustments:
            is_trivial = each.is_trivial and order == "sort" and not steps
            fill_time = int(self._times[0]) if each.fill_time is None else each.fill_time
            completed.append(replace(each, order=order, clock_steps=steps, is_trivial=is_trivial, fill_time=fill_time))
        return completed, options, (*warnings, *order_warnings)

    def _check_log_times(self, warnings: Warnings, is_filled: bool) -> tuple[bool, Warnings]:
        """Return whether times are used, and the warnings. If `is_filled`, some entries may lack a time."""
        others = [each for each in warnings if each.kind != "missing_times"]
        if not len(self._times) or any(each.kind == "ambiguous_dates" for each in warnings):
            return False, others
        outcome = ". Each took the time of the entry above." if is_filled else ", so no time was used."
        missing = [replace(each, template=each.template + outcome) for each in warnings if each not in others]
        return is_filled, others + missing

    def _check_table_times(self, warnings: Warnings, options: ReadOptions, is_named: bool) -> tuple[bool, Warnings]:
        """Return whether times are used, and the warnings. A column that was only inferred must be plausible."""
        template, counts = "The rows were taken in their order, without times ({}).", self._counts
        if invalid := _list_invalid_times(warnings):
            return False, [replace(invalid[0], kind="unused_times", template=template.format("{location}: {cause}"))]
        if not is_named and min(counts.small_forward, counts.small_backward) > counts.rows / 4:
            cause = "{subject!r} may hold durations; name it as the time to sort by it"
            return False, [ReadWarning("unused_times", template.format(cause), subject=str(options.time))]
        return len(self._times) > 0, warnings

    def _choose_order(self) -> tuple[RowOrder, tuple[tuple[int, int], ...], list[ReadWarning]]:
        """Return the order, the clock steps and the warnings about them."""
        counts = self._counts
        if counts.skewed >= max(MIN_SKEWED_STEPS, int(MIN_SKEWED_FRACTION * counts.layout_changes)):
            template = "The lines come from clocks that disagree, so their order in the file was used, not their times."
            return "file", (), [ReadWarning("clock_skew", template)]
        if counts.backward >= max(MIN_REVERSAL_STEPS, MIN_REVERSAL_RATIO * counts.forward):
            template = "The file is newest first, so it was read from its end."
            return "reverse", (), [ReadWarning("newest_first", template)]
        has_one_clock = self._is_single_file and not counts.large_backward_between_cases
        if has_one_clock and 0 < counts.large_backward <= MAX_CLOCK_STEP_COUNT:
            indices = np.flatnonzero(np.diff(self._times) <= -MIN_CLOCK_STEP).tolist()
            steps = tuple((int(self._rows[index + 1]), _measure_clock_step(self._times, index)) for index in indices)
            if steps and all(size for _, size in steps):
                template = "The clock steps back by {seconds:,.0f} s, which was added to later times to keep the order."
                details = {"seconds": sum(size for _, size in steps) / SECOND}
                return "sort", steps, [ReadWarning("clock_step", template, details=details)]
        return "sort", (), []


def align_batches(
    summaries: list[TimeSummary], *, is_single_file: bool, first_rollover_count: int = 0
) -> tuple[Timeline, list[TimeAdjustment]]:
    """Append all `summaries` to a new timeline. Yearless dates are shifted so that a 29 February is in a leap year."""
    timeline = Timeline(is_single_file=is_single_file, first_rollover_count=first_rollover_count)
    adjustments = list(map(timeline.append, summaries))
    pairs = zip(summaries, adjustments, strict=True)
    anchor = next((adjustment.rollover_count for summary, adjustment in pairs if summary.basis == "leap_years"), 0)
    if anchor and not first_rollover_count:
        return align_batches(summaries, is_single_file=is_single_file, first_rollover_count=-anchor)
    return timeline, adjustments


def _is_time_named(requested: ReadOptions) -> bool:
    """Whether the caller asked for the times of a table. The time format of a log's model applies only to raw lines."""
    return bool(requested.time or (requested.time_format and requested.format != "log"))


def validate_times(warnings: Warnings, row_count: int, requested: ReadOptions) -> None:
    """Raise InvalidTimeError if a named time column has invalid cells, or an inferred one has a few malformed ones."""
    if invalid := _list_invalid_times(warnings):
        is_minority = 2 * sum(each.count for each in invalid) < row_count
        if _is_time_named(requested) or (invalid[0].kind == "malformed_time" and is_minority):
            raise InvalidTimeError(invalid[0].format_message())


def _list_invalid_times(warnings: Warnings) -> list[ReadWarning]:
    return [each for kind in ("malformed_time", "empty_time") for each in warnings if each.kind == kind]


def _select_excerpt(times: Int64Array, has_large_steps: bool) -> Int64Array:
    """Return the indices around both ends of `times`, and around its first large backward steps."""
    steps = np.flatnonzero(np.diff(times if has_large_steps else times[:0]) <= -MIN_CLOCK_STEP)
    centres = np.array([0, len(times) - 1, *steps[: MAX_CLOCK_STEP_COUNT + 1]])
    indices = np.unique(np.add.outer(centres, np.arange(-CONTEXT_ROWS - 1, CONTEXT_ROWS + 2)))
    return indices[(indices >= 0) & (indices < len(times))]


def _measure_clock_step(times: Int64Array, index: int) -> int:
    """Return how far the clock was set back after `index`, or 0 for a late row or the start of an appended file."""
    before, after = int(times[index]), int(times[index + 1])
    step = before - after
    neighbour_gaps = np.append(times[index + 2 : index + 3] - before, after - times[max(index - 1, 0) : index])
    if ((neighbour_gaps >= 0) & (neighbour_gaps < step / 10)).any():  # Without one row, the times continue.
        return 0
    if 0.8 * HOUR < step <= HOUR and (after + HOUR) % DAY < 5 * HOUR and before % HOUR > after % HOUR:
        return HOUR  # Summer time ends on the hour, between 23:00 and 04:00.
    if step > MAX_CLOCK_STEP or index < CONTEXT_ROWS or index + 1 + CONTEXT_ROWS >= len(times):
        return 0
    is_sustained = times[index - CONTEXT_ROWS] > after and times[index + 1 + CONTEXT_ROWS] < before
    return step if is_sustained and after - times[0] > step / 4 else 0


def _insert_time_column(load_table: Callable[[], pl.DataFrame], times: Int64Array) -> pl.DataFrame:
    table = load_table()
    table = table.rename({"time": make_unique_name("time", table.columns)}, strict=False)
    return table.insert_column(table.get_column_index("line") + 1, pl.Series("time", times.view("datetime64[us]")))
