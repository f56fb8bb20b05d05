"""The `Scan` type, and the functions that apply a model to its runs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise
from operator import methodcaller
from os import PathLike
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from unbraid._arrays import Int64Array
from unbraid._events import EventPreview, Events, InputFiles, ReadOptions, Symbol
from unbraid._events.alphabet import build_code_map, count_symbols
from unbraid._events.reading import ReadWarning
from unbraid._scan.executors import Deferred, Executor, get_thread_count
from unbraid._scan.runs import Run, RunExtent, concatenate_runs, drop_empty_runs
from unbraid.errors import InputError
from unbraid.io.writer import check_output, requires_full_table

if TYPE_CHECKING:
    import polars as pl

    from unbraid._scan.partitions import PartitionedInput

HEAD_EVENT_COUNT = 100_000
"""The events that reports plot."""
CONTEXT_EVENT_COUNT = 1 << 14
"""A model with hidden states has unbounded memory, but mixes in far fewer steps than this."""
CONTEXT_EVENTS_PER_SYMBOL = 32
"""More than the order of any chain, so that a source that has long been inactive has its context too."""


@dataclass(frozen=True, eq=False, repr=False)
class Scan:
    """A stream of events that is stored in runs, on disk or on a cluster's workers. `unbraid.scan` creates it.

    It has the same alphabet and the same order as the `Events` of its files.
    """

    executor: Executor
    runs: list[Deferred]
    extents: list[RunExtent]
    symbols: list[Symbol]
    n_sequences: int
    timed: bool
    known_frequency: Int64Array | None = None
    layouts: NDArray[np.int32] | None = None
    reading: ReadOptions | None = None
    files: InputFiles | None = None
    warnings: tuple[ReadWarning, ...] = ()
    inputs: PartitionedInput | None = None
    """Maps rows back to files and lines. A scan of events in memory has none."""
    unnamed_sequence_id: int | None = None
    """The sequence of the rows without a case."""
    writers: list[str | None] | None = None
    """For each symbol of a raw log, the service that writes it, if exactly one does."""

    @classmethod
    def from_events(cls, events: Events | Scan, size: int | None = None) -> Scan:
        """Wrap `events` as runs of `size` events, so that the code for scans serves them too."""
        if isinstance(events, Scan):
            return events
        run, size = Run.from_events(events), size or max(len(events), 1)
        runs = [run.slice_events(start, start + size) for start in range(0, len(events), size)]
        executor, extents = Executor(get_thread_count()), list(map(RunExtent.from_run, runs))
        return cls(executor, runs, extents, events.symbols, events.n_sequences, events.timed)

    def __len__(self) -> int:
        return int(self.run_offsets[-1])

    def __repr__(self) -> str:
        size = f"{len(self):,} events, {len(self.symbols):,} symbols, {self.n_sequences:,} sequences"
        return f"Scan({size}{', with times' * self.timed}, in {len(self.runs):,} runs)"

    def __iter__(self) -> NoReturn:
        raise InputError("this needs all events in memory, and a scan has them in batches. Pass the result of `read`.")

    @cached_property
    def run_offsets(self) -> Int64Array:
        """Run `i` holds the events `[run_offsets[i], run_offsets[i + 1])`."""
        return np.cumsum([0, *(extent.size for extent in self.extents)])

    @cached_property
    def continues(self) -> list[bool]:
        """Whether each run continues the last sequence of the previous one, and a final False."""
        inner = (first.last_sequence == second.first_sequence for first, second in pairwise(self.extents))
        return [False, *inner, False]

    @property
    def notes(self) -> tuple[str, ...]:
        """The `warnings` about how the input was read, as one sentence each."""
        return tuple(warning.format_message() for warning in self.warnings)

    @property
    def frequency(self) -> Int64Array:
        """The number of events of each symbol."""
        if self.known_frequency is not None:
            return self.known_frequency
        return sum(self.map_runs(partial(_count_run_symbols, len(self.symbols))), np.zeros(len(self.symbols), np.int64))

    @cached_property
    def head_events(self) -> Events:
        """The first events in stream order. If they are one sequence of several, an empty one is appended."""
        events = self._head_run.to_events(self.symbols)
        if events.n_sequences == 1 < self.n_sequences:
            events = replace(events, offsets=np.append(events.offsets, len(events)))
        return replace(events, reading=self.reading, files=self.files)

    def map_runs[Result](self, function: Callable[[Run], Result]) -> Iterator[Result]:
        """Yield `function` of each run, in order. `function` must be picklable."""
        return self.executor.map_results(function, self.runs)

    def map_batches[Result](self, function: Callable[[Events, int], Result]) -> Iterator[Result]:
        """Parse the text again, and yield `function(events, first_row)` for each batch, in input order.

        Unlike a run, `events` has columns, fields and line numbers. `function` must be picklable.
        """
        assert self.inputs is not None
        return self.inputs.map_batches(function, self.symbols)

    def read_head(self, event_count: int) -> Events:
        """Parse about the first `event_count` rows of the first file again, with their columns and fields."""
        assert self.inputs is not None
        return self.inputs.read_head(event_count).with_alphabet(self.symbols)

    def _replace_runs(self, runs: list[Deferred]) -> Scan:
        runs, extents = drop_empty_runs(self.executor, runs)
        return replace(self, runs=runs, extents=extents)

    def with_alphabet(self, alphabet: Sequence[Symbol]) -> Scan:
        """Recode the events by `alphabet`, which holds all their symbols."""
        translate = partial(Run.translate_codes, table=build_code_map(self.symbols, alphabet))
        runs = [self.executor.delay_call(translate, run) for run in self.runs]
        return replace(self, runs=runs, symbols=list(alphabet), known_frequency=None, layouts=None, writers=None)

    def filter_symbols(self, kept: NDArray[np.bool_]) -> Scan:
        """Drop the events of each symbol for which `kept` is false."""
        runs = [self.executor.delay_call(partial(_filter_run, np.append(kept, True)), run) for run in self.runs]
        runs = runs if self.inputs is None else self.executor.persist_results(runs)
        return replace(self, known_frequency=None)._replace_runs(runs)

    def take_events(self, indices: Int64Array) -> Run:
        """Fetch the events at the ascending `indices`."""
        groups = np.split(indices, np.searchsorted(indices, self.run_offsets[1:-1]))
        slices = (
            self.executor.delay_call(partial(Run.take_events, indices=group - offset), run)
            for run, group, offset in zip(self.runs, groups, self.run_offsets, strict=False)
            if len(group)
        )
        return concatenate_runs(*self.executor.iter_results(slices))

    def align_runs_to_sequences(self) -> Scan:
        """Return the same stream with no sequence divided between runs."""
        groups: list[list[Deferred]] = []
        for run, extent, continues in zip(self.runs, self.extents, self.continues, strict=False):
            boundary = extent.first_sequence_size * continues
            if boundary:
                groups[-1].append(self.executor.delay_call(methodcaller("slice_events", 0, boundary), run))
            if boundary < extent.size:
                groups.append([self.executor.delay_call(methodcaller("slice_events", boundary, extent.size), run)])
        return self._replace_runs([self.executor.delay_call(concatenate_runs, *group) for group in groups])

    def create_preview(self) -> EventPreview:
        rows = self._head_run.rows
        locations = self.locate_rows(rows)
        lines = None if locations["line"].has_nulls() else locations["line"].to_numpy()
        cases = None if locations["case"].has_nulls() else locations["case"][self._head_run.offsets[:-1]].to_list()
        preview = EventPreview.from_events(replace(self.head_events, lines=lines, cases=cases))
        preview_rows = rows[: len(preview.to_events())].copy() if lines is None else None
        return replace(preview, total_count=len(self), rows=preview_rows)

    def locate_rows(self, rows: Int64Array) -> pl.DataFrame:
        """Return the `file`, `line`, `case` and `time` of zero-based input `rows`, with null where there is none."""
        assert self.inputs is not None
        return self.inputs.locate_rows(rows)

    def write(self, path: str | PathLike[str], columns: Callable[[Events], Mapping[str, Any]]) -> dict[str, str]:
        """Write the input's rows with new columns, one batch at a time, as `unbraid.write` does in memory.

        Parameters
        ----------
        path
            The output file: CSV, JSON Lines or Parquet.
        columns
            Takes some events and returns new columns with one value per event, as a model's methods do.

        Returns
        -------
        dict
            The name under which each new column was written.
        """
        from unbraid._scan.partitions import build_run_frame

        inputs = self._check_output(path)
        frames = self.executor.persist_results(map_overlap(self, partial(build_run_frame, columns)))
        return inputs.write_runs(path, frames)

    def write_batches(self, path: str | PathLike[str], columns: Iterable[Mapping[str, Any]]) -> dict[str, str]:
        """Like `write`, with one mapping of new columns for each batch of `map_batches`."""
        return self._check_output(path).write_batches(path, columns)

    def _check_output(self, path: str | PathLike[str]) -> PartitionedInput:
        check_output(self, path)
        if requires_full_table(path):
            raise InputError(f"{path} cannot be written in batches. Choose .csv, .jsonl or .parquet.")
        assert self.inputs is not None
        return self.inputs

    @cached_property
    def _head_run(self) -> Run:
        return self.take_events(np.arange(min(HEAD_EVENT_COUNT, len(self))))


def map_overlap(stream: Scan, function: Callable[[Events, Int64Array], Any]) -> list[Deferred]:
    """Defer `function(events, rows)` on each run, prefixed by the context that its first events need.

    `events` is in stream order. `rows` holds the input rows of its last events; those before them are only context.
    """
    contexts = [np.empty(0, np.int32)] * len(stream.runs)
    if any(stream.continues):
        for index, tail in enumerate(stream.map_runs(_select_tail_context)):
            if stream.continues[index + 1]:
                is_one_sequence = stream.extents[index].first_sequence == stream.extents[index].last_sequence
                contexts[index + 1] = _select_context(np.append(contexts[index], tail)) if is_one_sequence else tail
    apply = partial(_call_with_context, function, stream.symbols, stream.reading, stream.unnamed_sequence_id)
    pairs = zip(stream.runs, contexts, strict=True)
    return [stream.executor.delay_call(partial(apply, context), run) for run, context in pairs]


def _count_run_symbols(symbol_count: int, run: Run) -> Int64Array:
    return count_symbols(run.codes, symbol_count)


def _filter_run(kept: NDArray[np.bool_], run: Run) -> Run:
    return run.take_events(np.flatnonzero(kept[run.codes]))


def _select_tail_context(run: Run) -> NDArray[np.int32]:
    start = run.offsets[np.searchsorted(run.offsets, len(run)) - 1]
    return _select_context(run.slice_events(start, len(run)).codes)


def _select_context(codes: NDArray[np.int32]) -> NDArray[np.int32]:
    """Return the recent codes, prefixed by the last occurrences of each symbol or break that is rare among them."""
    older, recent = codes[:-CONTEXT_EVENT_COUNT], codes[-CONTEXT_EVENT_COUNT:]
    missing_counts = CONTEXT_EVENTS_PER_SYMBOL - np.bincount(recent + 1, minlength=codes.max() + 2)
    indices = np.flatnonzero((missing_counts > 0)[older + 1])[::-1]
    order = np.argsort(older[indices], kind="stable")
    sorted_codes = older[indices[order]]
    ranks = np.arange(len(sorted_codes)) - np.searchsorted(sorted_codes, sorted_codes)
    return np.append(older[np.sort(indices[order[ranks < missing_counts[sorted_codes + 1]]])], recent)


def _call_with_context(
    function: Callable[[Events, Int64Array], Any],
    symbols: list[Symbol],
    options: ReadOptions | None,
    unnamed_sequence_id: int | None,
    context: NDArray[np.int32],
    run: Run,
) -> Any:
    offsets, timestamps = np.append(0, run.offsets[1:] + len(context)), run.timestamps
    if timestamps is not None:
        timestamps = np.append(np.full(len(context), timestamps[0]), timestamps)
    cases: list[Symbol] = ["" if each == unnamed_sequence_id else each for each in run.sequence_ids.tolist()]
    events = Events(np.append(context, run.codes), symbols, offsets, timestamps, cases=cases, reading=options)
    return function(events, run.rows)
