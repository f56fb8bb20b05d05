"""`read_batches`: an input of any size as a series of `Events`, in bounded memory."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
import numpy as np

from unbraid._events import Events, InputFiles, ReadOptions, Symbol
from unbraid.errors import InputError, validate_integer
from unbraid.io.formats import TABULAR_FORMATS, detect_formats
from unbraid.io.input_file import InputFile, NoEventsError
from unbraid.io.limits import check_symbol_count
from unbraid.io.reader import HasReadOptions, Paths, build_read_options, open_input_files

if TYPE_CHECKING:
    from unbraid.io.chunking import InputSplit

BATCH_BYTES = 1 << 24
_MAX_LATE_FRACTION = 0.01
"""Threads write a log slightly out of order. If more of a batch precedes the end of the last, the file is unsorted."""


def read_batches(
    source: Paths,
    *,
    event: str | Sequence[str] | None = None,
    time: str | None = None,
    case: str | None = None,
    format: str | None = None,
    time_format: str | None = None,
    like: HasReadOptions | ReadOptions | None = None,
    template: str | Sequence[str] | None = None,
    sheet: str | None = None,
    encoding: str | None = None,
    batch_bytes: int = BATCH_BYTES,
    interleaved: bool = False,
) -> Iterator[Events]:
    """Read files one batch at a time, with the symbols and times that `read` gives.

    Without `like`, the input is parsed once in advance to find its columns and templates, and a pipe is copied to a
    temporary file for that. Workbooks, XES and JSON arrays are one batch, and files are not merged by time.

    Parameters
    ----------
    source, event, time, case, format, time_format, like, template, sheet, encoding
        As for `read`.
    batch_bytes
        The approximate size of the decompressed text of a batch.
    interleaved
        Allow a case to recur in a later batch. The caller must then join sequences by `batch.cases`.

    Yields
    ------
    Events
        `continues` is true if the first sequence continues the last one of the previous batch. Symbols keep their codes
        from batch to batch, and new ones are appended.
    """
    from unbraid.io.chunking import InputSplit

    validate_integer("batch_bytes", batch_bytes, 1)
    options = build_read_options(
        like, format, event=event, time=time, case=case, time_format=time_format, template=template, sheet=sheet
    )
    input_files = open_input_files(source, encoding)
    paths = tuple(input_file.path for input_file in input_files if input_file.path)
    formats = detect_formats(input_files, options, format)
    is_resolved = like is not None and formats[0] == options.format and _are_options_complete(options)
    symbols: list[Symbol] = []
    with ExitStack() as stack:
        if not is_resolved:
            input_files = [_spool_pipe(each, stack) if each.is_pipe else each for each in input_files]
        files = [InputSplit(*pair, batch_bytes) for pair in zip(input_files, formats, strict=True)]
        batches = _iter_resolved_batches(files, options) if is_resolved else _iter_planned_batches(files, options)
        for name, group in groupby(batches, key=lambda pair: pair[0]):
            validator = _BoundaryValidator(name, interleaved)
            for _, batch in group:
                known = set(symbols)
                symbols = [*symbols, *(symbol for symbol in batch.symbols if symbol not in known)]
                check_symbol_count(name, len(symbols))
                metadata = msgspec.structs.replace(batch.files or InputFiles(), paths=paths)
                yield replace(_extend_alphabet(batch, symbols), continues=validator.validate(batch), files=metadata)


def _are_options_complete(options: ReadOptions) -> bool:
    """Whether `options` leave no decision that depends on the whole input."""
    if options.format == "log":
        return bool(options.templates) and options.timed
    return bool(options.as_written or options.templates) or options.format not in TABULAR_FORMATS


def _iter_planned_batches(files: list[InputSplit], options: ReadOptions) -> Iterator[tuple[str, Events]]:
    from unbraid.io.planning import SplitRunner, iter_partition_events, plan_read

    plan = plan_read(files, options, SplitRunner())
    warnings = tuple(plan.warnings)
    for partitions in plan.group_by_split():
        for events in iter_partition_events(partitions, plan.chunk_options):
            options = msgspec.structs.replace(
                events.reading or options, time=plan.options.time, timed=plan.options.timed
            )
            yield partitions[0].split.input_file.name, replace(events, reading=options, warnings=warnings)
            warnings = ()  # The first batch has those of the whole input.


def _iter_resolved_batches(files: list[InputSplit], options: ReadOptions) -> Iterator[tuple[str, Events]]:
    """Read in one pass with the options of a model."""
    from unbraid.io.ordering import Timeline

    can_restart = not any(file.input_file.is_pipe for file in files)
    for file in files:
        timeline = Timeline(is_single_file=len(files) == 1)
        name, event_count, symbol_count = file.input_file.name, 0, 0
        for chunk in file.iter_chunks(options):
            parsed = chunk.parse(options)
            if not len(parsed.events) or (found := parsed.events.reading) is None:
                continue
            if can_restart and found.time and not options.time:  # All rows decide whether an inferred column is used.
                yield from _iter_planned_batches(files, options)
                return
            if event_count and found.sequence_a_line != options.sequence_a_line:
                raise InputError(f"{name} starts with one symbol per line, but later lines have more. Use one layout.")
            options, can_restart = msgspec.structs.replace(options, sequence_a_line=found.sequence_a_line), False
            events = timeline.order_batch(parsed, options)
            yield name, replace(events, continues=events.continues and event_count > 0)
            event_count, symbol_count = event_count + len(events), symbol_count + int(events.frequency.sum())
        if not symbol_count:
            raise NoEventsError(f"{name} holds no events. Check that it is of the same kind as the model's data.")


def _spool_pipe(input_file: InputFile, stack: ExitStack) -> InputFile:
    try:
        file = stack.enter_context(tempfile.NamedTemporaryFile(prefix="unbraid-", delete_on_close=False))  # noqa: SIM115
        file.writelines(input_file.iter_blocks())
        file.close()
    except OSError as error:
        raise InputError(
            f"a temporary file cannot be written ({error.strerror}). Set TMPDIR to another disk."
        ) from None
    return replace(input_file, path=Path(file.name))


def _extend_alphabet(batch: Events, symbols: list[Symbol]) -> Events:
    layouts = batch.layouts
    if layouts is not None and batch.symbols != symbols:
        layout_by_symbol = dict(zip(batch.symbols, layouts.tolist(), strict=True))
        layouts = np.array([layout_by_symbol.get(symbol, 0) for symbol in symbols], np.int32)
    return replace(batch.with_alphabet(symbols), layouts=layouts)


class _BoundaryValidator:
    """Checks that the batches of a file, each sorted and grouped by itself, are in order."""

    def __init__(self, name: str, is_interleaved: bool) -> None:
        self._name, self._is_interleaved = name, is_interleaved
        self._last_case: Symbol | None = None
        self._last_time: int | None = None
        self._case_hashes = np.empty(0, np.int64)
        """Sorted. At 8 bytes per case, this is the only state that grows with the file."""

    def validate(self, batch: Events) -> bool:
        """Return whether `batch` continues the last sequence of the previous batch."""
        continues = batch.continues
        if batch.reading and batch.reading.case and batch.cases:
            continues = continues and batch.cases[0] == self._last_case
            self._last_case = batch.cases[-1]
            if not self._is_interleaved:
                self._check_new_cases(batch.cases[continues:])
        if continues and batch.timestamps is not None and self._last_time is not None:
            late_count = np.searchsorted(batch.timestamps[: batch.offsets[1]], self._last_time)
            if late_count > max(_MAX_LATE_FRACTION * len(batch), 10):
                raise InputError(f"{self._name} is not in order of time, so it cannot be read in batches. Use scan.")
        self._last_time = None if batch.timestamps is None else int(batch.timestamps[-1])
        return continues

    def _check_new_cases(self, cases: list[Symbol]) -> None:
        hashes, known = np.fromiter(map(hash, cases), np.int64, len(cases)), self._case_hashes
        if len(known) and (is_known := known.take(known.searchsorted(hashes), mode="clip") == hashes).any():
            raise InputError(
                f"{self._name}: the rows of case {cases[is_known.argmax()]!r} are not adjacent, so it cannot be read "
                "in batches. Sort it by case."
            )
        self._case_hashes = np.sort(np.concatenate([known, hashes]), kind="stable")
