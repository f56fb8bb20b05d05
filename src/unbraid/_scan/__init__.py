"""`scan`: parse files on threads or on a cluster into a stream that need not fit in memory."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import compress
from operator import methodcaller
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from unbraid._arrays import Int64Array
from unbraid._events import Events, InputFiles, ReadOptions, Symbol
from unbraid._events.alphabet import build_code_map, get_natural_sort_key
from unbraid._progress import log_progress
from unbraid._scan.executors import DaskExecutor, Executor, get_thread_count, map_threads
from unbraid._scan.runs import Run, sort_runs
from unbraid._scan.stream import Scan
from unbraid.errors import InputError, validate_integer
from unbraid.io.formats import detect_formats
from unbraid.io.input_file import InputFile
from unbraid.io.limits import check_symbol_count
from unbraid.io.reader import (
    Data,
    HasReadOptions,
    Paths,
    as_events,
    build_read_options,
    is_path_input,
    open_input_files,
)

if TYPE_CHECKING:
    from unbraid._scan.partitions import PartitionedInput
    from unbraid.io.planning import BatchSummary, ReadPlan

__all__ = ["Scan", "as_events_or_scan", "get_thread_count", "is_large_input", "map_threads", "scan"]

LARGE_INPUT_BYTES = 1 << 27
"""Files with this much text are scanned by default."""
COMPRESSION_RATIO = 8
"""Assumed for compressed and Parquet files."""
BATCH_BYTES = 9 << 20
"""Slightly above the size from which CSV text is parsed by the compiled kernel."""


def scan(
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
    client: Any = None,
    batch_bytes: int | None = None,
) -> Scan:
    """Read files of any size. Only codes and times are kept: in a temporary file, or on a cluster's workers.

    Parameters
    ----------
    source, event, time, case, format, time_format, like, template, sheet, encoding
        As for `read`. A pipe cannot be scanned.
    client
        A `dask.distributed.Client`, whose workers see the files under the same paths.
    batch_bytes
        The approximate size of the text that one task parses.

    Returns
    -------
    Scan
        A stream that `fit`, `split`, `score` and `Baseline.findings` accept.
    """
    from unbraid._scan.partitions import ExecutorRunner, PartitionedInput
    from unbraid.io.chunking import InputSplit
    from unbraid.io.planning import plan_read

    batch_bytes = BATCH_BYTES if batch_bytes is None else batch_bytes
    validate_integer("batch_bytes", batch_bytes, 1)
    options = build_read_options(
        like, format, event=event, time=time, case=case, time_format=time_format, template=template, sheet=sheet
    )
    input_files = open_input_files(source, encoding)
    for input_file in input_files:
        if input_file.is_pipe:
            raise InputError(f"{input_file.name} is a pipe, which cannot be split or read twice. Save it to a file.")
    executor = Executor() if client is None else DaskExecutor(client)
    log_progress("reading in batches")
    formats = detect_formats(input_files, options, format)
    files = [InputSplit(replace(file), name, batch_bytes) for file, name in zip(input_files, formats, strict=True)]
    plan = plan_read(files, options, ExecutorRunner(executor))
    return _assemble_scan(PartitionedInput(executor, plan, files), options)


def as_events_or_scan(
    data: Data | Scan, *, like: ReadOptions | msgspec.UnsetType | None = msgspec.UNSET
) -> Events | Scan:
    """Like `as_events`, but large files are scanned."""
    if isinstance(data, Scan):
        return data
    paths: Any = data
    is_large = is_path_input(data) and is_large_input(paths)
    return scan(paths, like=like or None) if is_large else as_events(data, like=like)


def is_large_input(source: Paths) -> bool:
    """Whether `source` names only regular files, with at least `LARGE_INPUT_BYTES` of text."""
    input_files = open_input_files(source, None)
    if not all(input_file.path and input_file.path.is_file() for input_file in input_files):
        return False
    return sum(map(_estimate_text_bytes, input_files)) >= LARGE_INPUT_BYTES


def _estimate_text_bytes(input_file: InputFile) -> int:
    assert input_file.path is not None
    is_text = input_file.seekable_size and input_file.suffix not in (".parquet", ".pq")
    return input_file.path.stat().st_size * (1 if is_text else COMPRESSION_RATIO)


def _assemble_scan(inputs: PartitionedInput, requested: ReadOptions) -> Scan:
    """Number the symbols and sequences of all partitions as a whole read does, and sort the runs."""
    executor, plan, summaries = inputs.executor, inputs.plan, inputs.plan.summaries
    templates, order = plan.options.templates, plan.partitions[0].time_adjustment.order
    found_symbols = {symbol for summary in summaries for symbol in summary.symbols}
    symbols: list[Symbol] = [*templates, *sorted(found_symbols.difference(templates), key=get_natural_sort_key)]
    check_symbol_count(inputs.files[0].input_file.name, len(symbols))
    options = msgspec.structs.replace(
        plan.options,
        templates=tuple(map(str, symbols)) if templates and not requested.templates else templates,
        case="file" if inputs.has_multiple_files and requested.case == "file" else summaries[0].options.case,
        w3c_columns=summaries[-1].options.w3c_columns,
    )
    is_timed, has_cases = order in ("sort", "reverse"), bool(summaries[0].options.case)
    times = [summary.times for summary in summaries if summary.times and is_timed]
    # Remainders below a microsecond break ties between runs too, if the times fit into 64 bits with them.
    in_nanoseconds = any(each.last_nanoseconds is not None for each in times)
    in_nanoseconds &= all(each.max_magnitude < 9e15 for each in times)
    all_ids = _iter_case_ids(inputs) if has_cases else _iter_first_ids(plan, is_merged=is_timed and not options.case)
    get_code_map = cache(partial(build_code_map, alphabet=symbols))  # Most batches have the same symbols.
    code_maps = [get_code_map(tuple(summary.symbols)) for summary in summaries]
    frequency, runs, sequence_count, unnamed_id = np.zeros(len(symbols), np.int64), [], 0, None
    for partition, code_map, (ids, unnamed), row in zip(
        plan.partitions, code_maps, all_ids, inputs.row_offsets.tolist(), strict=False
    ):
        summary, adjustment = partition.summary, partition.time_adjustment
        np.add.at(frequency, code_map[:-1], summary.frequency)
        id_count = ids + summary.sequence_count if isinstance(ids, int) else int(ids.max()) + 1
        sequence_count, unnamed_id = max(sequence_count, id_count), unnamed_id if unnamed is None else unnamed
        create_run = methodcaller("create_run", code_map, ids, row, adjustment, in_nanoseconds)
        run = executor.delay_call(create_run, partition.value)
        runs += executor.persist_results([run]) if has_cases or (is_timed and not adjustment.is_trivial) else [run]
    runs, extents = sort_runs(executor, runs, is_reversed=order == "reverse")
    paths = tuple(file.input_file.path for file in inputs.files if file.input_file.path)
    is_csv = all(file.format == "csv" for file in inputs.files)
    return Scan(
        executor,
        [executor.delay_call(_drop_nanoseconds, run) for run in runs] if in_nanoseconds else runs,
        extents,
        symbols=symbols,
        n_sequences=sequence_count,
        timed=is_timed,
        known_frequency=frequency,
        layouts=_merge_layouts(summaries, code_maps, len(symbols)),
        writers=_merge_writers(summaries, symbols),
        reading=options,
        files=msgspec.structs.replace(plan.files or InputFiles(), paths=paths, is_csv=is_csv),
        warnings=tuple(plan.warnings),
        inputs=inputs,
        unnamed_sequence_id=unnamed_id,
    )


def _drop_nanoseconds(run: Run) -> Run:
    return replace(run, timestamps=None if run.timestamps is None else run.timestamps // 1000)


def _iter_first_ids(plan: ReadPlan, *, is_merged: bool) -> Iterator[tuple[Int64Array | int, int | None]]:
    """Yield the id of each partition's first sequence. If `is_merged`, all files form one sequence."""
    next_id = 0
    for summary in plan.summaries:
        first_id = 0 if is_merged else next_id - summary.continues
        next_id = first_id + summary.sequence_count
        yield first_id, None


def _iter_case_ids(inputs: PartitionedInput) -> Iterator[tuple[Int64Array | int, int | None]]:
    """Yield the sequence ids of each partition's cases, by first occurrence, and that of its rows without a case.

    Only the 64-bit hashes of the cases are kept.
    """
    known_hashes, known_ids = np.empty(0, np.uint64), np.empty(0, np.int64)
    batches = (partition.value for partition in inputs.plan.partitions)
    for hashes, unnamed_index in inputs.executor.map_results(methodcaller("hash_cases"), batches):
        indices = np.searchsorted(known_hashes, hashes)
        is_known = known_hashes.take(indices, mode="clip") == hashes if len(known_ids) else np.zeros(len(hashes), bool)
        ids = len(known_ids) + np.cumsum(~is_known) - 1
        ids[is_known] = known_ids[indices[is_known]]
        new = np.flatnonzero(~is_known)[np.argsort(hashes[~is_known])]
        known_hashes = np.insert(known_hashes, indices[new], hashes[new])
        known_ids = np.insert(known_ids, indices[new], ids[new])
        yield ids, None if unnamed_index is None else int(ids[unnamed_index])


def _merge_writers(summaries: list[BatchSummary], symbols: list[Symbol]) -> list[str | None] | None:
    writers: dict[Symbol, str | None] = {}
    for summary in summaries:
        pairs = zip(summary.symbols, summary.writers or [None] * len(summary.symbols), strict=True)
        for symbol, writer in compress(pairs, summary.frequency):
            writers[symbol] = writer if writers.get(symbol, writer) == writer else None
    return [writers.get(symbol) for symbol in symbols] if any(writers.values()) else None


def _merge_layouts(
    summaries: list[BatchSummary], code_maps: list[NDArray[np.int32]], symbol_count: int
) -> NDArray[np.int32] | None:
    """Identify each layout of a batch with the earlier layout that has most of its events' symbols, if any."""
    layouts = np.full(symbol_count, -1, np.int32)
    for summary, code_map in zip(summaries, code_maps, strict=True):
        if summary.layouts is None:
            return None
        for layout in np.unique(summary.layouts[summary.frequency > 0]):
            is_member = (summary.layouts == layout) & (summary.frequency > 0)
            codes, counts = code_map[:-1][is_member], summary.frequency[is_member]
            is_known = layouts[codes] >= 0
            votes = np.bincount(layouts[codes[is_known]], counts[is_known])
            layouts[codes[~is_known]] = votes.argmax() if is_known.any() else layouts.max() + 1
    return layouts.clip(0)
