"""Finds the read options under which the chunks of an input agree with a read of the whole input.

A sample gives provisional options, and every chunk is parsed with them. The chunks' summaries then decide what depends
on all the data. If that changes an option, the chunks are parsed again.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, compress, groupby
from operator import call
from typing import Any, Self

import numpy as np
import polars as pl
from msgspec.structs import replace as replace_options
from numpy.typing import NDArray

from unbraid._arrays import Int64Array
from unbraid._events import Events, InputFiles, ReadOptions, Symbol
from unbraid._events.alphabet import count_symbols
from unbraid._events.reading import LOG_VERSION, merge_warnings
from unbraid._progress import log_progress
from unbraid.errors import InputError
from unbraid.io.cells import is_free_text
from unbraid.io.chunking import Chunk, InputSplit, split_input_file
from unbraid.io.input_file import NoEventsError
from unbraid.io.limits import SymbolLimitError
from unbraid.io.logs.templates import learn_sorted_templates, match_templates, validate_template_used
from unbraid.io.ordering import (
    InvalidTimeError,
    ParsedEvents,
    TimeAdjustment,
    TimeSummary,
    Warnings,
    align_batches,
    validate_times,
)
from unbraid.io.table import SAMPLE_ROWS
from unbraid.io.time_columns import UNITS
from unbraid.io.timestamps import AmbiguousDateError

SAMPLE_BYTES = 1 << 22
MAX_MESSAGES = 200_000
"""Templates are learned from about this many distinct masked messages: the first to occur."""

_DATE_ORDER_WARNINGS = {"ambiguous_dates", "guessed_date_order"}


@dataclass(frozen=True, eq=False)
class BatchSummary:
    """What the planner needs to know of a parsed chunk."""

    size: int
    line_count: int
    symbols: list[Symbol]
    frequency: Int64Array
    layouts: NDArray[np.int32] | None
    writers: list[str | None] | None
    sequence_count: int
    continues: bool
    options: ReadOptions
    warnings: Warnings
    time_warnings: Warnings
    times: TimeSummary | None
    message_counts: Counter[str] | None

    @classmethod
    def from_parsed(cls, parsed: ParsedEvents, line_count: int) -> Self:
        events = parsed.events
        # In blocks: once a task holds twice the size of its text, glibc returns its memory to the system each time.
        counts = [count_symbols(codes, len(events.symbols)) for codes in np.array_split(events.codes, 8)]
        return cls(
            size=len(events),
            line_count=line_count,
            symbols=events.symbols,
            frequency=np.sum(counts, axis=0),
            layouts=events.layouts,
            writers=events.writers,
            sequence_count=events.n_sequences,
            continues=events.continues,
            options=events.reading or ReadOptions(format=""),
            warnings=events.warnings,
            time_warnings=parsed.time_warnings,
            times=None if parsed.times is None else TimeSummary.from_times(parsed.times, events),
            message_counts=events.message_counts,
        )


@dataclass(frozen=True, eq=False)
class Partition:
    """A parsed chunk that has events, and its position in the input."""

    split: InputSplit
    value: Any
    """What the `SplitRunner` kept of its events."""
    summary: BatchSummary
    line_shift: int
    """To be added to its line numbers."""
    time_adjustment: TimeAdjustment = field(default_factory=TimeAdjustment)


@dataclass(frozen=True, eq=False)
class ReadPlan:
    """The partitions of an input, and the `chunk_options` under which they agree."""

    partitions: list[Partition]
    chunk_options: ReadOptions
    options: ReadOptions
    """Those that a whole read records."""
    warnings: Warnings
    time_warnings: Warnings
    message_counts: Counter[str]
    files: InputFiles | None = None

    @property
    def summaries(self) -> list[BatchSummary]:
        return [partition.summary for partition in self.partitions]

    def group_by_split(self) -> list[list[Partition]]:
        return [list(group) for _, group in groupby(self.partitions, key=lambda partition: id(partition.split))]


class SplitRunner:
    """Runs the tasks of the planner in this thread, and keeps only the summaries. A scan overrides both."""

    def run_tasks[Result](self, tasks: Sequence[Callable[[], Result]]) -> Iterable[Result]:
        """Return the result of each task, in order."""
        return map(call, tasks)

    def parse_splits(self, splits: list[InputSplit], options: ReadOptions) -> Iterable[list[tuple[Any, BatchSummary]]]:
        """Return, for each split, a value and the summary of each of its chunks."""
        return ([(None, summary) for _, summary in parse_split(split, options)] for split in splits)


def parse_split(split: InputSplit, options: ReadOptions) -> Iterator[tuple[ParsedEvents, BatchSummary]]:
    """Parse and summarize each chunk of `split`."""
    for chunk in split.iter_chunks(options):
        parsed = chunk.parse(options)
        yield parsed, BatchSummary.from_parsed(parsed, chunk.line_count)


def plan_read(files: list[InputSplit], requested: ReadOptions, runner: SplitRunner) -> ReadPlan:
    """Parse `files` with `runner`, as often as is needed for all chunks to agree."""
    options, sample = _resolve_options(files, requested)
    parse = _InputParser(files, options, requested, runner).parse
    may_be_free_text = options.as_written and not requested.as_written and options.format != "wide"
    unresolved = replace_options(options, as_written=False)
    try:
        plan = parse(options)
        is_templated = may_be_free_text and _has_free_text(plan.summaries, unresolved)
    except SymbolLimitError:
        is_templated = may_be_free_text and any(each.templates for each in _iter_chunk_options(files, unresolved))
        if not is_templated:
            raise
    if is_templated:
        log_progress("reading again, since the events are free text")
        plan = parse(replace_options(unresolved, templates=("<*>",), log_version=LOG_VERSION))
    if not options.sequence_a_line and any(each.options.sequence_a_line for each in plan.summaries):
        plan = parse(replace_options(plan.chunk_options, sequence_a_line=True))
    if unit := _find_common_unit(plan.summaries):
        log_progress(f"reading again, with all times in {unit}")
        plan = parse(replace_options(plan.chunk_options, time_format=unit))
    if plan.chunk_options.templates and not requested.templates:
        plan = _refit_templates(plan, parse)
    filled_paths = {each.split.input_file.path for each in plan.partitions if each.summary.frequency.any()}
    for file in files:
        if file.input_file.path not in filled_paths:
            _parse_head(file, requested)  # A chunk may lack events or keys, but for a file this raises the error.
    case_warnings = (each for each in sample.events.warnings if each.kind == "unused_case")
    date_warnings = (each for each in sample.time_warnings if each.kind in _DATE_ORDER_WARNINGS)
    plan = replace(
        plan,
        options=plan.chunk_options,
        warnings=merge_warnings((*plan.warnings, *case_warnings)),
        time_warnings=merge_warnings((*date_warnings, *plan.time_warnings)),
        files=sample.events.files,
    )
    return _align_times(plan, requested, is_single_file=len(files) == 1)


def iter_partition_events(partitions: list[Partition], options: ReadOptions) -> Iterator[Events]:
    """Parse the split of `partitions` again, and yield their events with final line numbers and times."""
    split = partitions[0].split.shift_lines(partitions[0].line_shift)
    batches = filter(lambda parsed: len(parsed.events), (chunk.parse(options) for chunk in split.iter_chunks(options)))
    for partition in partitions:
        parsed, name = next(batches, None), split.input_file.name
        if parsed is None or len(parsed.events) != partition.summary.size:
            raise InputError(f"{name} changed while it was read. Pass a copy that no process writes to.")
        events = partition.time_adjustment.apply(parsed.events, parsed.times)
        yield replace(events, continues=partition.summary.continues)


class _InputParser:
    """Parses all splits of the input. A file whose guessed splits fail is parsed from its start instead."""

    def __init__(
        self, files: list[InputSplit], options: ReadOptions, requested: ReadOptions, runner: SplitRunner
    ) -> None:
        self._files, self._requested, self._runner = files, requested, runner
        self._splits = list(runner.run_tasks([partial(split_input_file, file, options) for file in files]))
        self._file_index = 0

    def parse(self, options: ReadOptions) -> ReadPlan:
        try:
            return self._parse_splits(options)
        except SymbolLimitError, InvalidTimeError:
            raise
        except InputError:
            # A cluster reports an error for a bundle of splits, so the failed one may be any that remains.
            remaining = slice(self._file_index, None)
            if not any(splits[0].is_guessed for splits in self._splits[remaining]):
                raise
            self._splits[remaining] = [[file] for file in self._files[remaining]]
        return self.parse(options)

    def _parse_splits(self, options: ReadOptions) -> ReadPlan:
        results = iter(self._runner.parse_splits(list(chain.from_iterable(self._splits)), options))
        partitions, warnings, time_warnings, message_counts = [], [], [], Counter[str]()
        for file_index, splits in enumerate(self._splits):
            self._file_index, line_count, has_events = file_index, 0, False
            for split, batches in zip(splits, results, strict=False):
                line_shift = line_count
                for value, summary in batches:
                    line_count += summary.line_count
                    warnings += [each.shift_lines(line_shift) for each in summary.warnings]
                    time_warnings += (shifted := [each.shift_lines(line_shift) for each in summary.time_warnings])
                    # A named column fails early. An empty cell waits, since a malformed one is reported first.
                    validate_times([each for each in shifted if each.kind == "malformed_time"], 0, self._requested)
                    _add_messages(message_counts, summary.message_counts or Counter())
                    if summary.size:
                        stored = replace(summary, message_counts=None, continues=summary.continues and has_events)
                        partitions.append(Partition(split, value, stored, line_shift))
                        has_events = True
        return ReadPlan(partitions, options, options, warnings, time_warnings, message_counts)


def _add_messages(total_counts: Counter[str], counts: Counter[str]) -> None:
    is_full = len(total_counts) >= MAX_MESSAGES
    total_counts.update({key: counts[key] for key in counts if key in total_counts} if is_full else counts)


def _resolve_options(files: list[InputSplit], requested: ReadOptions) -> tuple[ReadOptions, ParsedEvents]:
    """Return provisional options, and the sample that they come from."""
    # The sample may hold no line for one of the user's templates.
    sample = _parse_sample(files, requested if requested.templates else replace_options(requested, overrides=()))
    options = sample.events.reading
    assert options is not None
    if requested.case == "file":
        options = replace_options(options, case="file")
    if requested.overrides and not requested.templates and (options.templates or options.as_written):
        templates = tuple(dict.fromkeys(options.templates + requested.overrides))
        options = replace_options(options, templates=templates, overrides=requested.overrides)
        options = replace_options(options, as_written=False, log_version=LOG_VERSION)
    elif options.event and options.templates and not requested.templates:
        # Cells that are too diverse for the rows of the sample may not be so for all rows.
        literal = replace_options(options, templates=(), as_written=True)
        with suppress(InputError):
            cells = pl.Series(_parse_head(files[0], literal).events.symbols, dtype=pl.String)
            if not is_free_text(cells, 1 << 62, replace_options(literal, as_written=False)):
                options = literal
    return options, sample


def _parse_sample(files: list[InputSplit], options: ReadOptions) -> ParsedEvents:
    """Parse a sample of the first file. If its dates are ambiguous, any chunk that is not decides their order."""

    def parse_first_file(options: ReadOptions) -> ParsedEvents:
        if files[0].format == "jsonl":  # Its keys may change anywhere.
            with suppress(InputError):  # These lines lack true numbers, so the head or a chunk reports the error.
                return _sample_lines(files[0], options).parse(options)
        return _parse_head(files[0], options)

    with suppress(AmbiguousDateError):
        sample = parse_first_file(options)
        if any(each.kind == "guessed_date_order" for each in sample.time_warnings):
            sample = _sample_lines(files[0], options).parse(options)
        if not any(each.kind == "ambiguous_dates" for each in sample.time_warnings):
            return sample
    order = next((each.time_format for each in _iter_chunk_options(files, options) if each.time_format), None)
    return parse_first_file(replace_options(options, time_format=order or options.time_format))


def _parse_head(file: InputSplit, options: ReadOptions) -> ParsedEvents:
    """Parse the first chunk of about `SAMPLE_BYTES` that has events, with the checks that apply to a whole file."""
    error = NoEventsError(f"{file.input_file.name} is empty. Pass a file that holds events.")
    with closing(replace(file, chunk_bytes=SAMPLE_BYTES).iter_chunks(options)) as chunks:
        for chunk in chunks:
            try:
                return chunk.as_file().parse(options)
            except NoEventsError as raised:
                error = raised
    raise error


def _sample_lines(file: InputSplit, options: ReadOptions) -> Chunk:
    """Return a small file whole, and of a large one, evenly spaced lines and the first line with each named key."""
    with closing(replace(file, chunk_bytes=SAMPLE_BYTES).iter_chunks(options)) as chunks:
        first = next(chunks)
        if first.input_file.is_last:
            return first.as_file()
        names = filter(None, (*options.event, options.time, options.case))
        absent_keys = {name.rpartition(".")[2].encode() + b'"' for name in names}
        lines, key_lines, stride, rng = [], [], 1 << 10, np.random.default_rng(0)
        for chunk in chain([first], chunks):
            text = chunk.input_file.text
            for key in sorted(absent_keys):
                if (offset := text.find(key)) >= 0:
                    key_lines.append(_get_line(text, offset))
                    absent_keys.remove(key)
            offsets = np.sort(rng.integers(len(text), size=rng.poisson(len(text) / stride)))
            lines += [_get_line(text, offset) for offset in offsets.tolist()]
            while len(lines) + len(key_lines) > SAMPLE_ROWS:
                lines, stride = lines[::2], 2 * stride
    return replace(first, input_file=replace(first.input_file, buffer=b"\n".join([*key_lines, *lines]), is_chunk=False))


def _get_line(text: bytes, offset: int) -> bytes:
    start = text.rfind(b"\n", 0, offset) + 1
    return text[start : text.find(b"\n", start) % (len(text) + 1)]


def _iter_chunk_options(files: list[InputSplit], options: ReadOptions) -> Iterator[ReadOptions]:
    """Yield the options that each chunk resolves by itself, without guessing the order of dates."""
    for file in files:
        for chunk in replace(file, chunk_bytes=max(file.chunk_bytes, SAMPLE_BYTES)).iter_chunks(options):
            with suppress(InputError):
                events, _, warnings = chunk.parse(options)
                if events.reading and _DATE_ORDER_WARNINGS.isdisjoint(each.kind for each in warnings):
                    yield events.reading


def _has_free_text(summaries: list[BatchSummary], options: ReadOptions) -> bool:
    cells = sorted({str(symbol) for summary in summaries for symbol in summary.symbols})
    return is_free_text(pl.Series(cells, dtype=pl.String), sum(summary.size for summary in summaries), options)


def _find_common_unit(summaries: list[BatchSummary]) -> str | None:
    """Return the unit of the median numeric time, if batches assumed different units."""
    sizes = Counter[str]()
    for summary in summaries:
        if summary.times and summary.times.basis in (*UNITS, "days", "seconds or days"):
            sizes[summary.times.basis] += summary.size
    if len(sizes) < 2:
        return None
    larger_sizes = np.cumsum([sizes[unit] for unit in reversed(UNITS)][:-1])
    return list(UNITS)[np.count_nonzero(larger_sizes > sizes.total() / 2)]


def _refit_templates(plan: ReadPlan, parse: Callable[[ReadOptions], ReadPlan]) -> ReadPlan:
    """Learn templates from all messages. If each provisional one lies within a new one, it is renamed, not parsed."""
    options, counts = plan.chunk_options, plan.message_counts
    user_templates = list(dict.fromkeys(options.overrides))
    used = {symbol for each in plan.summaries for symbol in compress(each.symbols, each.frequency)}
    for template in user_templates:
        validate_template_used(template, template in used)
    templates = learn_sorted_templates(counts, user_templates)
    old = match_templates(counts, options.templates, user_templates, exact=True)
    new = match_templates(counts, templates, user_templates)
    pairs = {(old[message], new[message]) for message in counts} | {(each, each) for each in user_templates}
    new_names, options = dict(pairs), replace_options(options, templates=templates)
    if len(new_names) < len(pairs) or not used <= new_names.keys() or len(counts) >= MAX_MESSAGES:
        log_progress("reading again, with the templates of the whole input")
        return parse(options)
    partitions = []
    for partition in plan.partitions:  # A symbol without events may take any name.
        symbols: list[Symbol] = [new_names.get(str(symbol), templates[0]) for symbol in partition.summary.symbols]
        partitions.append(replace(partition, summary=replace(partition.summary, symbols=symbols)))
    return replace(plan, partitions=partitions, chunk_options=options)


def _align_times(plan: ReadPlan, requested: ReadOptions, *, is_single_file: bool) -> ReadPlan:
    summaries = [summary.times for summary in plan.summaries if summary.times]
    if len(summaries) < len(plan.partitions):
        return plan
    validate_times(plan.time_warnings, sum(summary.size for summary in plan.summaries), requested)
    timeline, adjustments = align_batches(summaries, is_single_file=is_single_file)
    adjustments, options, warnings = timeline.align(adjustments, plan.time_warnings, plan.options, requested)
    pairs = zip(plan.partitions, adjustments, strict=True)
    partitions = [replace(partition, time_adjustment=adjustment) for partition, adjustment in pairs]
    return replace(plan, partitions=partitions, options=options, warnings=(*plan.warnings, *warnings))
