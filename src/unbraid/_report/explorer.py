"""The parts that the pages of logs share: the table of incidents, and the timeline that opens their lines."""

import base64
import gzip
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import polars as pl
from numpy.typing import NDArray

from unbraid._events import Events
from unbraid._events.alphabet import is_digest
from unbraid._report.formatting import OTHER_COLOR, PALETTE, format_durations, format_label, truncate_label
from unbraid._report.page import MAX_TABLE_ROWS, Explorer, Section, Table
from unbraid.io.logs.secrets import mask_secrets

MAX_PAYLOAD_BYTES = 8_000_000
MAX_LINES = 250_000
MAX_LINES_WITH_TEXT = 100_000
MAX_TEXT_LENGTH = 4_000
MAX_RELATED_FINDINGS = 5
LINES_PER_BIN = 200
"""Omitted lines are counted in one time bin for each of this many embedded lines."""

REQUIRED_LINES_PER_INCIDENT = 300
REQUIRED_LINES_PER_MESSAGE = 5
REQUIRED_SESSIONS_PER_PATH = 10


def build_incident_table(incidents: pl.DataFrame, *, quotes_lines: bool) -> Table:
    """Tabulate the result of `find_incidents`. With `quotes_lines`, each incident shows the line most to blame."""
    columns = {
        "#": range(1, incidents.height + 1),
        "start": incidents["start"],
        "duration": format_durations((incidents["end"] - incidents["start"]).dt.total_microseconds() / 1e6),
        "what happened": incidents["reason"],
        "file": [incident.get("file") and Path(incident["file"]).name for incident in incidents.iter_rows(named=True)],
        "line": incidents["line"],
    }
    blamed = incidents.select("line", "text").rows() if quotes_lines else []
    quotations = ["" if line is None else format_label(text) for line, text in blamed]
    return replace(Table.from_columns("incidents", columns).link_rows("incident"), quotations=quotations)


def build_timeline_section(
    events: Events,
    incidents: pl.DataFrame,
    labels: pl.DataFrame,
    names: Mapping[str, Sequence[str]],
    paths: Sequence[Mapping[str, Any]] = (),
    *,
    with_lines: bool = False,
) -> Section:
    """Embed as many of `events` as fit in a page, and counts in place of the rest, for explorer.js.

    Parameters
    ----------
    events
        The log, with its rare templates redacted.
    incidents
        The result of `find_incidents`.
    labels
        For each event in input order, the indices `service`, `workflow` and `session`, or -1.
    names
        The names of the values of `service` and of `workflow`, largest first.
    paths
        The `text`, `sessionCount` and `sessions` of each path that a table links to.
    with_lines
        Embed the text of the lines, with secrets masked.
    """
    files = events.column("file").cast(pl.String) if events.files and len(events.files.paths) > 1 else pl.Series([])
    file_names = files.drop_nulls().unique(maintain_order=True).to_list()
    rows = labels.with_row_index("row").with_columns(
        template=pl.Series(events.to_input_order(events.codes)),
        line=pl.col("row").cast(pl.Int64) + 1 if events.lines is None else pl.Series(events.lines),
        position=pl.Series(events.times).dt.epoch("ms") if events.timed else pl.col("row").cast(pl.Int64) + 1,
        **({"file": index_values(pl.lit(files), file_names)} if file_names else {}),
    )
    if (rows := rows.filter(pl.col("template") >= 0).sort("position", maintain_order=True)).is_empty():
        return Section("Timeline", "There are no events.")
    located = _locate_incidents(incidents.head(MAX_TABLE_ROWS), rows, file_names, events.timed)
    required_rows = [row for incident in located for row in incident["rows"][:REQUIRED_LINES_PER_INCIDENT]]
    required_sessions = [label for path in paths for label in path["sessions"][:REQUIRED_SESSIONS_PER_PATH]]
    rows = rows.with_columns(
        is_required=pl.col("row").is_in(required_rows)
        | pl.col("session").is_in(required_sessions)
        | (pl.int_range(pl.len()).over("template") < REQUIRED_LINES_PER_MESSAGE)
    )
    track_column = "service" if len(names["service"]) > 1 else "workflow"
    metadata = {
        "hasTimestamps": events.timed,
        "templates": [format_label(symbol) for symbol in events.symbols],
        "services": [format_label(name) for name in names["service"]],
        "workflows": [format_label(name) for name in names["workflow"]],
        "files": [format_label(Path(name).name) for name in file_names],
        "trackColumn": track_column,
        "tracks": _list_tracks(names[track_column], rows[track_column]),
        "incidents": located,
        "paths": paths,
    }
    text = "Drag across the timeline to zoom, or focus it and press + - ← → or 0. "
    if with_lines:
        text += "E-mail addresses and credentials are masked in the lines."
    else:
        text += "Each line appears as its template, with <*> for a value."
        text += " A rare message is hidden, unless an incident cites it." * any(map(is_digest, events.symbols))
    return Section("Timeline", text, _encode_rows(rows, metadata, events if with_lines else None))


def index_values(column: pl.Expr, values: Sequence[Any]) -> pl.Expr:
    """Replace each element of `column` with its index in `values`, or -1."""
    return column.replace_strict(values, range(len(values)), default=-1, return_dtype=pl.Int32)


def _list_tracks(names: Sequence[str], indices: pl.Series) -> list[dict[str, str]]:
    tracks = [{"name": truncate_label(name, 70), "color": color} for name, color in zip(names, PALETTE, strict=False)]
    if indices.is_between(0, len(tracks) - 1).all():
        return tracks
    return (
        [*tracks, {"name": "Other lines", "color": OTHER_COLOR}]
        if tracks
        else [{"name": "All lines", "color": PALETTE[0]}]
    )


def _locate_incidents(
    incidents: pl.DataFrame, rows: pl.DataFrame, file_names: list[str], has_timestamps: bool
) -> list[dict[str, Any]]:
    """Return the input rows of each incident, and its span on the timeline."""
    result = []
    candidates = rows.filter(pl.col("line").is_in(incidents["lines"].explode().append(incidents["line"]).implode()))
    spans = incidents.select(pl.col("start", "end").dt.epoch("ms")).rows()
    for number, (incident, span) in enumerate(zip(incidents.iter_rows(named=True), spans, strict=True), 1):
        members = candidates.filter(pl.col("line").is_in(incident["lines"] or [incident["line"]]))
        if incident.get("file") in file_names:
            members = members.filter(file=file_names.index(incident["file"]))
        if span[0] is None or not has_timestamps:
            span = members["position"].min(), members["position"].max()
        result.append(
            {
                "number": number,
                "reason": format_label(incident["reason"]),
                "related": [format_label(reason) for reason in incident["related"][:MAX_RELATED_FINDINGS]],
                "span": None if span[0] is None else span,
                "lineCount": members.height,
                "rows": members["row"].to_list(),
            }
        )
    return result


def _encode_rows(rows: pl.DataFrame, metadata: Mapping[str, Any], text_source: Events | None) -> Explorer:
    """Compress `rows` and `metadata`, with fewer lines until they fit in `MAX_PAYLOAD_BYTES`."""
    priorities = _assign_priorities(rows)
    line_limit = MAX_LINES if text_source is None else MAX_LINES_WITH_TEXT
    while True:
        content = msgspec.json.encode(_select_content(rows, priorities, line_limit, metadata, text_source))
        payload = base64.b64encode(gzip.compress(content, 5, mtime=0)).decode()
        if len(payload) <= MAX_PAYLOAD_BYTES or line_limit <= LINES_PER_BIN:
            return Explorer(payload)
        line_limit = int(0.8 * min(line_limit, rows.height) * MAX_PAYLOAD_BYTES / len(payload))


def _assign_priorities(rows: pl.DataFrame) -> NDArray[np.float64]:
    """Return a random priority per row, lowest first. A session shares one, so that it is embedded whole or not."""
    sessions, is_required = rows["session"].to_numpy(), rows["is_required"].to_numpy()
    groups = np.where(sessions >= 0, sessions, sessions.max() + 1 + np.arange(len(sessions)))
    priorities = np.random.default_rng(0).random(groups.max() + 1)
    priorities[groups[is_required]] -= 1
    return np.asarray(priorities[groups])


def _select_content(
    rows: pl.DataFrame,
    priorities: NDArray[np.float64],
    line_limit: int,
    metadata: Mapping[str, Any],
    text_source: Events | None,
) -> dict[str, Any]:
    """Keep about `line_limit` of `rows`, and aggregate the others by time bin and message."""
    positions = rows["position"].to_numpy()
    resolution = max(int(np.gcd.reduce(np.diff(positions))), 1)
    is_selected = np.ones(rows.height, bool)
    if rows.height > line_limit:
        is_selected = priorities < np.partition(priorities, line_limit)[line_limit]
        bin_count = max(line_limit // LINES_PER_BIN, 1)
        resolution *= int(positions[-1] - positions[0]) // (resolution * bin_count) + 1
    # A required line is kept even if its session is too long to embed, and then it has no link to that session.
    rows = rows.with_columns(session=pl.when(pl.Series(is_selected)).then("session").otherwise(-1))
    is_embedded = pl.Series(is_selected) | (rows["is_required"] & (rows["is_required"].cum_sum() <= line_limit // 4))
    embedded = rows.filter(is_embedded).with_columns(count=1)
    if text_source is not None:
        texts = mask_secrets(text_source.get_texts(embedded["row"].to_numpy(), whole=True))
        embedded = embedded.with_columns(text=texts.str.slice(0, MAX_TEXT_LENGTH))
    bin_start = (pl.col("position") // resolution * resolution).clip(int(positions[0]))
    counts = (
        rows.filter(~is_embedded)
        .group_by(bin_start, "template", "service", "workflow", maintain_order=True)
        .len("count")
    )
    table = pl.concat([embedded, counts.with_columns(line=0, session=-1)], how="diagonal_relaxed")
    table = table.sort("position", maintain_order=True)
    deltas = table.with_columns(pl.col(name) - pl.col(name).shift(fill_value=0) for name in ("position", "line"))
    index, sessions = table.with_row_index().select("index", "row"), embedded["session"].unique().implode()
    return {
        **metadata,
        "resolution": resolution,
        "rows": deltas.drop("row", "is_required").to_dict(as_series=False),
        "incidents": [
            {**each, "rows": index.filter(pl.col("row").is_in(each["rows"]))["index"].to_list()}
            for each in metadata["incidents"]
        ],
        "paths": [
            {**each, "sessions": each["sessions"].filter(each["sessions"].is_in(sessions)).to_list()}
            for each in metadata["paths"]
        ],
    }
