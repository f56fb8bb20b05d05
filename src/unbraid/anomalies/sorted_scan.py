"""An external sort of a scan by time, for the detectors that need the order of events."""

from __future__ import annotations

import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import numpy as np
import polars as pl
from numpy.typing import NDArray

from unbraid._arrays import Int64Array
from unbraid._events import Events
from unbraid._events.fields import Field
from unbraid._scan import Scan
from unbraid.anomalies.batch import LINE_BITS
from unbraid.anomalies.checker import Checker, ScoredBatch, Timeout, list_field_names
from unbraid.errors import InputError

if TYPE_CHECKING:
    from unbraid.anomalies.model import Baseline

SORTED_BATCH_SIZE = 1 << 17
"""The events of a scan that are checked at a time, if it is checked in time order."""
SAMPLES_PER_BATCH = 64
FIELD_PREFIX = "field:"


class SortedScan:
    """An external sort of the events of a scan by time, with the fields that `checker` reads."""

    def __init__(self, scan: Scan, checker: Checker, directory: Path) -> None:
        self.checker, self._scan, self._key = checker, scan, "time" if scan.timed else "row"
        self._files: list[tuple[Path, int, int]] = []
        samples, names = [], checker.file_names
        tabulate = partial(_tabulate_events, list_field_names(checker.baseline), self._key)
        for frame in filter(len, scan.map_batches(tabulate)):
            if "line" in frame.columns and scan.inputs is not None and scan.inputs.has_multiple_files:
                name = scan.locate_rows(frame["row"].head(1).to_numpy())["file"].item()
                names += [name] * (name not in names)
                frame = frame.with_columns(pl.col("line") + (names.index(name) << LINE_BITS))
            frame = frame.with_columns(location="line" if "line" in frame.columns else pl.col("row") + 1)
            keys, path = frame[self._key], directory / f"{len(self._files)}.parquet"
            frame.drop("line", strict=False).write_parquet(path, compression="lz4", row_group_size=1 << 14)
            self._files.append((path, keys[0], keys[-1]))
            samples.append(keys.gather_every(SORTED_BATCH_SIZE // SAMPLES_PER_BATCH + 1).to_numpy().copy())
        starts, last_key = np.sort(np.concatenate(samples))[::SAMPLES_PER_BATCH], max(last for *_, last in self._files)
        self._edges = [*np.unique(starts).tolist(), last_key + 1]
        self._cases: pl.DataFrame | None = None
        if "case" in frame.columns:
            groups = self._scan_files().group_by("case").agg(first_row=pl.col("row").min(), last_key=pl.max(self._key))
            self._cases = groups.collect(engine="streaming")
        checker.sessions.input_end = last_key if scan.timed else None

    @classmethod
    @contextmanager
    def open(cls, scan: Scan, baseline: Baseline, timeout: Timeout, *, every: bool = True) -> Iterator[SortedScan]:
        every |= baseline.unit == "sequence"  # Otherwise a sequence would get its row before it is complete.
        with TemporaryDirectory(prefix="unbraid-") as directory:
            try:
                checker = Checker(baseline, timeout=timeout, every=every, max_open_sessions=sys.maxsize)
                sorted_scan = cls(scan, checker, Path(directory))
            except OSError as error:
                raise InputError(f"cannot sort the events in {directory}: {error}. Set TMPDIR.") from error
            yield sorted_scan

    def check_batches(self) -> Iterator[tuple[ScoredBatch, pl.DataFrame, pl.DataFrame]]:
        """Yield the scores of each range of time, the rows that it makes final, and the table of its events."""
        for start, stop in pairwise(self._edges):
            frame = self._scan_files(start, stop).filter(pl.col(self._key).is_between(start, stop - 1)).collect()
            batch = self.checker.create_batch(self.create_events(frame := frame.sort(self._key, "row")))
            if self._cases is not None:  # Closing each case at its last event bounds the number of open sessions.
                ended = self._cases.filter(pl.col("last_key").is_between(start, stop - 1))["case"]
                batch = replace(batch, is_case_final=frame["case"].is_in(ended.implode()).to_numpy()[batch.rows])
            scored = self.checker.score_batch(batch, is_last=stop == self._edges[-1])
            yield scored, self.checker.build_rows(scored), frame

    def read_locations(self, locations: pl.Series) -> pl.DataFrame:
        frame = self._scan_files().filter(pl.col("location").is_in(locations.drop_nulls().unique().implode()))
        return frame.collect(engine="streaming").sort(self._key, "row")

    def sort_cases(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Put the rows of sequences in the order of their cases in the input."""
        if self._cases is None:
            return rows
        rows = rows.join(self._cases, "case", "left", maintain_order="left")
        return rows.sort("first_row", nulls_last=True, maintain_order=True).drop("first_row", "last_key")

    def create_events(self, frame: pl.DataFrame) -> Events:
        """Convert rows of the sorted table, which become the input order."""
        rows, offsets, cases = np.arange(len(frame)), np.array([0, len(frame)]), None
        if "case" in frame.columns:
            groups = frame.with_row_index().group_by("case", maintain_order=True).agg("index")
            rows, cases = groups["index"].explode().to_numpy().astype(np.int64), groups["case"].to_list()
            offsets = np.append(0, groups["index"].list.len().to_numpy().cumsum(dtype=np.int64))
        return Events(
            frame["code"].to_numpy()[rows],
            self._scan.symbols,
            offsets,
            timestamps=frame["time"].to_numpy()[rows] if self._scan.timed else None,
            unordered_timestamps=frame["written_time"].to_numpy() if "written_time" in frame.columns else None,
            rows=rows,
            cases=cases,
            lines=frame["location"].to_numpy(),
            reading=self._scan.reading,
            field_source=_TableFields(frame),
            continues=cases is None,
        )

    def _scan_files(self, start: float = -np.inf, stop: float = np.inf) -> pl.LazyFrame:
        return pl.scan_parquet([path for path, first, last in self._files if first < stop and last >= start])


def _tabulate_events(field_names: list[str], key: str, events: Events, first_row: int) -> pl.DataFrame:
    fields = events.extract_fields(field_names)
    times = None if events.timestamps is None else events.to_input_order(events.timestamps)
    columns = {
        "row": np.arange(len(events)) + first_row,
        "code": events.to_input_order(events.codes),
        "line": events.lines,
        "time": times,
    }
    columns["written_time"] = times if events.unordered_timestamps is None else events.unordered_timestamps
    frame = pl.DataFrame({name: values for name, values in columns.items() if values is not None})
    if events.cases is not None:
        frame = frame.with_columns(case=pl.Series(events.cases)[events.to_input_order(events.get_sequence_indices())])
    for name in field_names:
        values = pl.Series(FIELD_PREFIX + name, dtype=pl.String).clear(len(events))
        frame = frame.with_columns(values.scatter(fields[name].rows, fields[name].values) if name in fields else values)
    return frame.sort(key, "row")


@dataclass(frozen=True)
class _TableFields:
    """The `FieldSource` of a table of `_tabulate_events`."""

    frame: pl.DataFrame

    def extract_fields(self, events: Events, names: Collection[str] | None, limit: int | None) -> dict[str, Field]:
        fields, codes = {}, self.frame["code"].to_numpy()
        for name in names or ():
            values = self.frame.get_column(FIELD_PREFIX + name, default=None)
            if values is not None and values.count():
                rows = np.flatnonzero(values.is_not_null())
                fields[name] = Field(name, rows, values.drop_nulls(), codes[rows])
        return fields

    def get_column(self, events: Events, name: str) -> pl.Series:
        return self.frame[FIELD_PREFIX + name]

    def get_texts(self, events: Events, rows: Int64Array, whole: bool) -> pl.Series:
        return self.frame["text"].gather(rows)

    def find_error_messages(self, events: Events) -> NDArray[np.bool_]:
        return self.frame["is_error"].to_numpy(writable=True)
