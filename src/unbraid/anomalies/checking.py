"""Checking of a complete input, with the same result whether it is in memory or scanned."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from os import PathLike
from tempfile import TemporaryFile
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from unbraid._arrays import Int64Array
from unbraid._events import Events
from unbraid._progress import log_progress
from unbraid._scan import Scan
from unbraid._scan.stream import map_overlap
from unbraid.anomalies.batch import LINE_BITS, Batch
from unbraid.anomalies.checker import Checker, Timeout, add_row_findings, convert_timeout, list_field_names
from unbraid.anomalies.incidents import IncidentTracker

if TYPE_CHECKING:
    from unbraid.anomalies.model import Baseline
from unbraid.anomalies.sorted_scan import SortedScan

LABEL_COLUMNS = "score", "anomalous", "reason"


@dataclass(frozen=True)
class CheckResult:
    """The result of `Baseline.findings`. It unpacks as `rows, checked`."""

    rows: pl.DataFrame
    """As `Baseline.check` returns them."""
    checked: int
    """The number of sequences or events that were scored, whether or not they have a row."""
    incidents: pl.DataFrame
    """As `Baseline.find_incidents` returns them."""

    def __iter__(self) -> Iterator[pl.DataFrame | int]:
        return iter((self.rows, self.checked))


def check_events(baseline: Baseline, events: Events, timeout: Timeout, every: bool) -> CheckResult:
    checker = Checker(baseline, timeout=timeout, every=every)
    scored = checker.score_events(events)
    rows = checker.build_rows(scored)
    checked = len(scored.batch.sessions or ()) if baseline.unit == "sequence" else len(events)
    incidents = _group_findings(baseline, checker.list_findings(scored, rows), scored.batch, checker.file_names)
    return CheckResult(checker.decode_locations(rows), checked, incidents)


def label_events(baseline: Baseline, timeout: Timeout, events: Events) -> pl.DataFrame:
    checker = Checker(baseline, timeout=timeout)
    scored = checker.score_events(replace(events, lines=None))
    rows, sessions = checker.build_rows(scored).select(LABEL_COLUMNS), scored.batch.sessions
    if baseline.unit == "event" or sessions is None:
        return rows
    row_of = np.full(len(events), len(rows))
    row_of[scored.batch.rows[sessions.indices]] = sessions.session_indices
    return rows.vstack(rows.clear(1))[row_of]


def check_scan(baseline: Baseline, scan: Scan, timeout: Timeout, every: bool) -> CheckResult:
    convert_timeout(timeout)
    log_progress("checking")
    if _needs_time_order(baseline, scan):
        return _check_in_time_order(baseline, scan, timeout, every)
    return _check_partitions(baseline, scan, timeout, every)


def write_labels(baseline: Baseline, scan: Scan, timeout: Timeout, path: str | PathLike[str]) -> dict[str, str]:
    """Write the rows of `scan` with the columns of `Baseline.label`. Return the names that those columns get."""
    if not _needs_time_order(baseline, scan):
        units = scan.align_runs_to_sequences() if baseline.unit == "sequence" else scan
        return units.write(path, partial(_label_partition, _drop_sequential(baseline), timeout))
    assert scan.inputs is not None
    with TemporaryFile() as file, SortedScan.open(scan, baseline, timeout) as sorted_scan:
        # For each input row: its score if it is an event, or else the number from 1 of its sequence.
        table = np.memmap(file, np.float64, "w+", shape=len(scan))
        parts, open_numbers, session_count = [], np.empty(0, np.int64), 0
        for scored, rows, frame in sorted_scan.check_batches():
            input_rows, sessions = frame["row"].to_numpy(), scored.batch.sessions
            if baseline.unit == "event" or sessions is None:
                table[input_rows] = rows["score"].tail(len(frame))
                parts.append(rows.filter("anomalous"))
                continue
            numbers = np.where(sessions.previous < 0, session_count + 1 + np.arange(len(sessions)), 0)
            numbers += sessions.restore_state(open_numbers, 0)
            table[input_rows[scored.batch.rows[sessions.indices]]] = numbers[sessions.session_indices]
            parts.append(rows.select(*LABEL_COLUMNS, number=pl.Series(numbers[sessions.is_closed])))
            open_numbers, session_count = numbers[~sessions.is_closed], session_count + len(sessions)
        verdicts = pl.concat(parts, how="vertical_relaxed")
        if baseline.unit == "event":
            events = sorted_scan.read_locations(verdicts["line"]).select("row", line="location")
            verdicts = _select_worst_rows(verdicts).join(events, on="line").select("row", *LABEL_COLUMNS)

        def label_rows(start: int, stop: int) -> dict[str, pl.Series]:
            values = pl.Series(table[start:stop])
            if baseline.unit == "sequence":
                labels = pl.DataFrame({"number": values.cast(pl.Int64)})
                return labels.join(verdicts, "number", "left", maintain_order="left").drop("number").to_dict()
            labels = pl.select(row=pl.int_range(start, stop)).join(verdicts, "row", "left", maintain_order="left")
            return labels.select(
                pl.col("score").fill_null(values), pl.col("anomalous").fill_null(False), "reason"
            ).to_dict()

        return scan.write_batches(path, (label_rows(*pair) for pair in pairwise(scan.inputs.row_offsets.tolist())))


def _group_findings(
    baseline: Baseline, findings: pl.DataFrame, batch: Batch | None, file_names: list[str]
) -> pl.DataFrame:
    tracker = IncidentTracker(baseline)
    findings = findings.sort("detector", "location", "cause", nulls_last=True)  # This order breaks ties in time.
    return tracker.build_frame(tracker.add_findings(findings, batch), file_names)


def _needs_time_order(baseline: Baseline, scan: Scan) -> bool:
    """Whether a score depends on the fields of `scan`, or on the times of other partitions."""
    if scan.n_sequences > 1 and not (scan.reading and scan.reading.case):
        return False
    uses_times = baseline.timing.gaps_after or any(each.is_sequential for each in baseline.detectors)
    return bool(len(scan) and (list_field_names(baseline) or (scan.timed and uses_times)))


def _check_partitions(baseline: Baseline, scan: Scan, timeout: Timeout, every: bool) -> CheckResult:
    """Check the runs of `scan` in parallel. They have no raw lines, so the `text` of an incident is its template."""
    units = scan.align_runs_to_sequences() if baseline.unit == "sequence" else scan
    tasks = map_overlap(units, partial(_check_partition, _drop_sequential(baseline), timeout, every))
    parts, counts = zip(*scan.executor.iter_results(tasks), strict=True)
    # Events return to input order. Among sequences, new messages without a case come last.
    order = pl.col("line") if baseline.unit == "event" else pl.col("case").is_null()
    rows = _locate_rows(pl.concat(parts, how="vertical_relaxed").sort(order, maintain_order=True), scan)
    anomalous, file_names = rows.filter("anomalous"), []
    if "file" in rows.columns:
        file_names = anomalous["file"].drop_nulls().unique(maintain_order=True).to_list()
        file_indices = pl.col("file").cast(pl.Enum(file_names)).to_physical().cast(pl.Int64)
        anomalous = anomalous.with_columns(pl.col("line") + file_indices * 2**LINE_BITS)
    return CheckResult(rows, sum(counts), _group_findings(baseline, add_row_findings([], anomalous), None, file_names))


def _drop_sequential(baseline: Baseline) -> Baseline:
    return baseline.with_detectors(each for each in baseline.detectors if not each.is_sequential)


def _check_partition(
    baseline: Baseline, timeout: Timeout, every: bool, events: Events, rows: Int64Array
) -> tuple[pl.DataFrame, int]:
    """Input rows stand in for lines, and indices for the names of cases. The context events have line 0."""
    events = replace(events, lines=np.append(np.zeros(len(events) - len(rows), np.int64), rows + 1))
    if baseline.unit == "event":
        return Checker(baseline, every=every).feed(events, last=True).filter(pl.col("line") > 0), len(rows)
    result = Checker(baseline, timeout=timeout).feed(events, last=True)
    return result if every else result.filter("anomalous"), len(result)


def _label_partition(baseline: Baseline, timeout: Timeout, events: Events) -> dict[str, pl.Series]:
    return label_events(baseline, timeout, events).to_dict()


def _locate_rows(rows: pl.DataFrame, scan: Scan) -> pl.DataFrame:
    assert scan.inputs is not None
    assert scan.reading is not None
    locations, has_line = scan.locate_rows(rows["line"].fill_null(1).to_numpy() - 1), pl.col("line").is_not_null()
    has_lines = scan.locate_rows(np.zeros(1, np.int64))["line"].count()
    if "case" in rows.columns and (scan.reading.case or scan.reading.format == "fasta"):
        names = locations["file" if scan.inputs.has_multiple_files and scan.reading.case == "file" else "case"]
        rows = rows.with_columns(case=pl.when(has_line & pl.col("case").is_not_null()).then(names))
    if "source" in rows.columns and scan.reading.format == "log":  # Its times are shown even if they give no order.
        rows = rows.with_columns(locations["time"])
    if has_lines and scan.inputs.has_multiple_files:
        rows = rows.with_columns(file=pl.when(has_line).then(locations["file"]))
    return rows.with_columns(line=pl.when(has_line).then(locations["line"])) if has_lines else rows


def _check_in_time_order(baseline: Baseline, scan: Scan, timeout: Timeout, every: bool) -> CheckResult:
    is_by_sequence, parts, observations, checked = baseline.unit == "sequence", [], [], 0
    with SortedScan.open(scan, baseline, timeout, every=every) as sorted_scan:
        checker = sorted_scan.checker
        for scored, rows, frame in sorted_scan.check_batches():
            observations += checker.list_observations(scored)
            checked += len(rows) if is_by_sequence else len(frame)
            parts.append(rows if every else rows.filter("anomalous"))
        rows = pl.concat(parts, how="vertical_relaxed")
        rows = sorted_scan.sort_cases(rows) if is_by_sequence else _select_worst_rows(rows)
        findings = add_row_findings(observations, rows if is_by_sequence else pl.DataFrame())
        if findings.is_empty():
            return CheckResult(
                checker.decode_locations(rows), checked, _group_findings(baseline, findings, None, checker.file_names)
            )
        # The last event tells the incidents where the input ends.
        cited = sorted_scan.read_locations(pl.concat([findings["location"], frame["location"].tail(1)]))
    texts = pl.concat(scan.map_batches(partial(_describe_rows, cited["row"].to_numpy())), how="diagonal")
    events = sorted_scan.create_events(cited.join(texts, "row", maintain_order="left"))
    batch = Batch.from_events(events, baseline.known_symbols, cited["location"].to_numpy())
    if not is_by_sequence and scan.timed:  # A second row has the time of its session's end.
        rows = rows.update(
            cited.select(time=pl.col("written_time").cast(pl.Datetime("us")), line="location"), on="line"
        )
    incidents = _group_findings(baseline, findings, batch, checker.file_names)
    return CheckResult(checker.decode_locations(rows), checked, incidents)


def _select_worst_rows(rows: pl.DataFrame) -> pl.DataFrame:
    """Sort the rows of events. The last event of a session has a second row if the session ended in a later batch."""
    return rows.sort("line", "anomalous", "score").unique("line", keep="last", maintain_order=True)


def _describe_rows(rows: Int64Array, events: Events, first_row: int) -> pl.DataFrame:
    """The text of those of the input `rows` that `events` has, and whether each is an error."""
    indices = rows[(rows >= first_row) & (rows < first_row + len(events))] - first_row
    frame = pl.DataFrame({"row": indices + first_row}, schema={"row": pl.Int64})
    if not len(indices):
        return frame
    return frame.with_columns(
        text=events.get_texts(indices, whole=True).cast(pl.String), is_error=pl.Series(events.find_errors()[indices])
    )
