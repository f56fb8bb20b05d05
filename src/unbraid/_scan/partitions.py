"""The parsed partitions of a scan's input: the way from its rows back to their lines, text and columns."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from operator import methodcaller
from typing import Any, Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from unbraid._arrays import Int64Array
from unbraid._events import Events, ReadOptions, Symbol
from unbraid._events.fields import make_unique_name
from unbraid._progress import log_progress
from unbraid._scan.executors import Deferred, Executor
from unbraid._scan.runs import Run, sort_run
from unbraid.errors import InputError
from unbraid.io.chunking import InputSplit
from unbraid.io.ordering import ParsedEvents, TimeAdjustment
from unbraid.io.planning import BatchSummary, Partition, ReadPlan, SplitRunner, iter_partition_events, parse_split
from unbraid.io.table import normalize_column_names
from unbraid.io.timestamps import Times
from unbraid.io.writer import convert_to_column, write_tables

_ROW_COLUMN = "\0row"


@dataclass(frozen=True, eq=False)
class ParsedBatch:
    """A batch without its text, not yet ordered by time. Its codes, sequences, rows and lines are local to it."""

    run: Run
    cases: pl.Series | None
    lines: Int64Array | int | None
    """In input order; or only the first, if they are consecutive."""
    times: Times | None

    @classmethod
    def from_parsed(cls, parsed: ParsedEvents) -> Self:
        events, times, _ = parsed
        local_codes = events.codes.astype(np.min_scalar_type(-len(events.symbols) - 1))
        lines: Int64Array | int | None = events.lines
        if (each := events.lines) is not None and each[-1] - each[0] == len(each) - 1 and (each[1:] > each[:-1]).all():
            lines = int(each[0])
        if times is not None and times.nanoseconds is not None and not times.nanoseconds.any():
            times = replace(times, nanoseconds=None)
        cases = None if events.cases is None else pl.Series(events.cases, dtype=pl.String)
        return cls(replace(Run.from_events(events), local_codes=local_codes), cases, lines, times)

    def __sizeof__(self) -> int:
        return sys.getsizeof(self.run) + sum(
            getattr(each, "nbytes", 0) for each in (self.lines, self.times and self.times.values)
        )

    def hash_cases(self) -> tuple[NDArray[np.uint64], int | None]:
        """Return a hash of each case, and the index of the sequence of the rows without a case, if any."""
        assert self.cases is not None
        return self.cases.hash(0).to_numpy(), self.cases.index_of("")

    def create_run(
        self,
        code_map: NDArray[np.int32],
        ids: Int64Array | int,
        first_row: int,
        adjustment: TimeAdjustment,
        in_nanoseconds: bool,
    ) -> Run:
        """Sort the batch, with global codes, sequence ids and rows. `ids` is that of its first sequence, or of each."""
        run = self.run
        events = adjustment.apply(Events(run.local_codes, [], run.offsets, rows=run.row_offsets), self.times)
        timestamps = events.timestamps
        if in_nanoseconds and timestamps is not None and self.times is not None:
            remainders = adjustment.complete_times(self.times).nanoseconds
            timestamps = 1000 * timestamps + (0 if remainders is None else events.to_stream_order(remainders))
        ids = run.sequence_ids + ids if isinstance(ids, int) else ids
        run = Run(events.codes, code_map, run.offsets, ids, timestamps, first_row, events.rows)
        return run if (ids[1:] > ids[:-1]).all() else sort_run(run)

    def locate_rows(
        self, rows: Int64Array, file_name: str, line_shift: int, adjustment: TimeAdjustment
    ) -> pl.DataFrame:
        run, lines, indices = self.run, self.lines, rows
        if run.row_offsets is not None:
            indices = np.empty_like(run.row_offsets)
            indices[run.row_offsets] = np.arange(len(run))
            indices = indices[rows]
        lines = lines + rows if isinstance(lines, int) else None if lines is None else lines[rows]
        times = None if self.times is None or adjustment.order == "untimed" else adjustment.complete_times(self.times)
        sequences = np.searchsorted(run.offsets, indices, side="right") - 1
        return pl.select(file=pl.repeat(file_name, len(rows))).with_columns(
            line=pl.lit(None if lines is None else pl.Series(lines + line_shift)).cast(pl.Int64),
            case=pl.lit(None if self.cases is None else self.cases.gather(sequences)).cast(pl.String),
            time=pl.lit(times and pl.Series(times.values[rows])).cast(pl.Datetime("us")),
        )


@dataclass(frozen=True)
class ExecutorRunner(SplitRunner):
    """Runs the planner's tasks on `executor`, and keeps a deferred `ParsedBatch` for each chunk."""

    executor: Executor

    def run_tasks[Result](self, tasks: Sequence[Callable[[], Result]]) -> Iterable[Result]:
        return self.executor.iter_results(map(self.executor.delay_call, tasks))

    def parse_splits(self, splits: list[InputSplit], options: ReadOptions) -> Iterable[list[tuple[Any, BatchSummary]]]:
        return self.executor.run_producers([partial(_parse_batches, split, options) for split in splits])


@dataclass(frozen=True, eq=False)
class PartitionedInput:
    """The `plan` that an `ExecutorRunner` made for `files`."""

    executor: Executor
    plan: ReadPlan
    files: list[InputSplit]

    @cached_property
    def row_offsets(self) -> Int64Array:
        """Partition `i` holds the rows `[row_offsets[i], row_offsets[i + 1])`."""
        return np.cumsum([0, *(summary.size for summary in self.plan.summaries)])

    @property
    def has_multiple_files(self) -> bool:
        return len(self.files) > 1

    def locate_rows(self, rows: Int64Array) -> pl.DataFrame:
        """Return the `file`, `line`, `case` and `time` of `rows`, with null where the input has none."""
        distinct_rows, inverse = np.unique(rows, return_inverse=True)
        groups = np.split(distinct_rows, np.searchsorted(distinct_rows, self.row_offsets[1:-1]))
        frames = []
        for each, group, offset in zip(self.plan.partitions, groups, self.row_offsets, strict=False):
            if len(group) or not offset:
                arguments = group - offset, each.split.input_file.name, each.line_shift, each.time_adjustment
                frames.append(self.executor.delay_call(methodcaller("locate_rows", *arguments), each.value))
        locations: pl.DataFrame = pl.concat(self.executor.iter_results(frames))
        return locations[inverse]

    def map_batches[Result](self, function: Callable[[Events, int], Result], symbols: list[Symbol]) -> Iterator[Result]:
        tasks, first_row = [], 0
        for group in self.plan.group_by_split():
            partitions = [replace(partition, value=None) for partition in group]
            task = partial(_map_split, function, partitions, self.plan.chunk_options, symbols, first_row)
            tasks.append(self.executor.delay_call(task))
            first_row += sum(partition.summary.size for partition in group)
        return chain.from_iterable(self.executor.iter_results(tasks))

    def read_head(self, event_count: int) -> Events:
        first, options = self.plan.partitions[0], self.plan.chunk_options
        size = max(first.split.chunk_bytes * event_count // first.summary.size, 1)
        batches = (chunk.parse(options) for chunk in replace(self.files[0], chunk_bytes=size).iter_chunks(options))
        events, times, _ = next(parsed for parsed in batches if len(parsed.events))
        adjustment = replace(first.time_adjustment, is_trivial=False)  # The head may be longer than the partition.
        return adjustment.apply(events, times)

    def write_batches(self, path: str | os.PathLike[str], columns: Iterable[Mapping[str, Any]]) -> dict[str, str]:
        """Write each partition's rows beside its new `columns`, and return the name that each new column got."""
        return self._write_rows(path, map(_build_frame, columns, np.diff(self.row_offsets).tolist(), strict=True))

    def write_runs(self, path: str | os.PathLike[str], run_frames: list[Deferred]) -> dict[str, str]:
        """Like `write_batches`, with the `build_run_frame` of each run, into which the rows were sorted."""
        executor, offsets = self.executor, self.row_offsets
        slices: list[list[Deferred]] = [[] for _ in self.plan.partitions]
        overlaps = executor.map_results(partial(_find_partitions, offsets), run_frames)
        for frame, indices in zip(run_frames, overlaps, strict=True):
            for index in indices:
                slices[index].append(executor.slice_result(partial(_filter_rows, *offsets[index : index + 2]), frame))
        return self._write_rows(
            path, executor.iter_results([executor.delay_call(_merge_frames, *each) for each in slices])
        )

    def _write_rows(self, path: str | os.PathLike[str], frames: Iterator[pl.DataFrame]) -> dict[str, str]:
        log_progress("writing the rows")
        first_frame, tables = next(frames), self._iter_tables()
        first_table = next(tables)
        names: dict[str, str] = {}
        for name in first_frame.columns:
            names[name] = make_unique_name(name, [*first_table.columns, *names.values()])
        pairs = zip(chain([first_table], tables), chain([first_frame], frames), strict=True)
        as_read = first_table.width * all(file.format == "csv" for file in self.files)
        write_tables((table.hstack(frame.rename(names)) for table, frame in pairs), path, as_read=as_read)
        return names

    def _iter_tables(self) -> Iterator[pl.DataFrame]:
        """Yield the rows of each partition with all columns. Any row may add one, so all are read first."""
        executor, plan = Executor(), self.plan
        producers = [partial(_read_tables, partitions, plan.chunk_options) for partitions in plan.group_by_split()]
        tables, summaries = zip(*chain.from_iterable(executor.run_producers(producers)), strict=True)
        names: dict[str, str] = {}
        try:
            schema = pl.concat([normalize_column_names(empty, names) for empty, _ in summaries], how="diagonal_relaxed")
        except pl.exceptions.PolarsError as error:
            raise InputError("a column of the input has incompatible types. Convert them to one type.") from error
        if self.has_multiple_files and plan.options.format == "log":
            schema = schema.drop("file", strict=False)
        last_position = 0  # In the FASTA record that the previous partition ended in.
        for partition, table, (_, last_size) in zip(
            plan.partitions, executor.iter_results(tables), summaries, strict=True
        ):
            table = pl.concat([schema, normalize_column_names(table, names)], how="diagonal_relaxed")[:, : schema.width]
            if partition.split.format == "fasta":
                is_continued = (pl.col("position") == pl.int_range(1, pl.len() + 1)) & partition.summary.continues
                table = table.with_columns(pl.col("position") + is_continued * last_position)
                last_position = table["position"][-1] * (last_size > 0)
            file_column = pl.lit(partition.split.input_file.name).alias(make_unique_name("file", schema.columns))
            yield table.select(file_column, pl.all()) if self.has_multiple_files else table


def build_run_frame(columns: Callable[[Events], Mapping[str, Any]], events: Events, rows: Int64Array) -> pl.DataFrame:
    """Compute the new columns of one run of `map_overlap`, sorted by input row."""
    frame = _build_frame(columns(events), len(events)).tail(len(rows))
    return frame.with_columns(pl.Series(_ROW_COLUMN, rows)).sort(_ROW_COLUMN)


def _build_frame(columns: Mapping[str, Any], row_count: int) -> pl.DataFrame:
    return pl.DataFrame([convert_to_column(name, values, row_count) for name, values in columns.items()])


def _parse_batches(split: InputSplit, options: ReadOptions) -> Iterator[tuple[ParsedBatch, BatchSummary]]:
    return ((ParsedBatch.from_parsed(parsed), summary) for parsed, summary in parse_split(split, options))


def _map_split[Result](
    function: Callable[[Events, int], Result],
    partitions: list[Partition],
    options: ReadOptions,
    symbols: list[Symbol],
    first_row: int,
) -> list[Result]:
    results = []
    for events in iter_partition_events(partitions, options):
        results.append(function(events.with_alphabet(symbols), first_row))
        first_row += len(events)
    return results


def _read_tables(
    partitions: list[Partition], options: ReadOptions
) -> Iterator[tuple[pl.DataFrame, tuple[pl.DataFrame, int]]]:
    """Yield each table, with its schema and the size of its last sequence."""
    for events in iter_partition_events(partitions, options):
        table = (events.table or events.to_frame)()
        yield table, (table.clear(), len(events) - int(events.offsets[-2]))


def _find_partitions(row_offsets: Int64Array, frame: pl.DataFrame) -> Int64Array:
    return np.flatnonzero(np.diff(np.searchsorted(frame[_ROW_COLUMN].to_numpy(), row_offsets)))


def _filter_rows(start: int, stop: int, frame: pl.DataFrame) -> pl.DataFrame:
    return frame.filter(pl.col(_ROW_COLUMN).is_between(start, stop, closed="left"))


def _merge_frames(*frames: pl.DataFrame) -> pl.DataFrame:
    return pl.concat(frames, how="vertical_relaxed").sort(_ROW_COLUMN).drop(_ROW_COLUMN)
