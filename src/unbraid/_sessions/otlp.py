"""Write sessions as traces in the JSON encoding of the OpenTelemetry protocol."""

import os
from hashlib import blake2b
from typing import Any

import msgspec
import polars as pl

from unbraid._events import Events
from unbraid.errors import InputError
from unbraid.io.writer import atomic_write

OTLP_SUFFIX = ".otlp.json"

SPAN_KIND_INTERNAL, STATUS_CODE_ERROR = 1, 2
DEFAULT_SERVICE = "unknown_service"


def write_traces(frame: pl.DataFrame, path: str | os.PathLike[str], events: Events | None) -> None:
    """Write the rows of `Sessions.to_frame` to `path`, as one `ExportTraceServiceRequest`.

    Each session has a root span. Each event is a child span, which lasts until the next event of the session.
    """
    if "time" not in frame.columns:
        raise InputError("OTLP traces need times, and the events have none. Name their column, or write a table.")
    if events is not None and len(events) != frame.height:
        raise InputError(
            f"data has {len(events):,} events, and the sessions have {frame.height:,}. Give their own data."
        )
    service = events and events.extract_fields(["service"]).get("service")
    spans = frame.with_row_index("row", 1).with_columns(
        pl.col("event").cast(str),
        start=pl.col("time").dt.epoch("us"),
        service=pl.lit(service.to_column(frame.height) if service else None, pl.String).fill_null(DEFAULT_SERVICE),
        line=pl.lit(None, pl.Int64) if events is None or events.lines is None else pl.Series(events.lines),
        is_error=pl.lit(False) if events is None else pl.Series(events.find_errors()),
    )
    spans = spans.drop_nulls("event").sort("session", "start", maintain_order=True)
    if spans["start"].lt(0).any():
        raise InputError("OTLP cannot hold times before 1970. Write a table instead.")
    spans = spans.with_columns(
        stop=pl.col("start").shift(-1).over("session").fill_null(pl.col("start")),
        is_first=pl.col("session").is_first_distinct(),
        session_stop=pl.col("start").max().over("session"),
    )
    # The prefix keeps the traces of different logs apart in one viewer.
    prefix = blake2b(spans["start"].to_numpy().tobytes(), digest_size=8).hexdigest()
    with atomic_write(path) as file:
        file.write(b'{"resourceSpans":[')
        for index, ((name,), rows) in enumerate(spans.group_by("service", maintain_order=True)):
            resource = {"attributes": [_create_attribute("service.name", "stringValue", name)]}
            file.write(b"," * bool(index) + b'{"resource":' + msgspec.json.encode(resource))
            file.write(b',"scopeSpans":[{"scope":{"name":"unbraid"},"spans":[')
            for chunk_index, chunk in enumerate(rows.iter_slices()):
                encoded = msgspec.json.encode(
                    [s for row in chunk.iter_rows(named=True) for s in _create_spans(row, prefix)]
                )
                file.write(b"," * bool(chunk_index) + encoded[1:-1])
            file.write(b"]}]}")
        file.write(b"]}\n")


def _create_attribute(key: str, value_type: str, value: object) -> dict[str, Any]:
    return {"key": key, "value": {value_type: value}}


def _create_spans(row: dict[str, Any], prefix: str) -> list[dict[str, Any]]:
    """Return the span of an event, after the root span if it is the first of its session."""
    root_id = f"f{row['session']:015x}"
    common = {
        "traceId": f"{prefix}{row['session'] + 1:016x}",
        "name": row["event"],
        "kind": SPAN_KIND_INTERNAL,
        "startTimeUnixNano": str(row["start"] * 1000),
    }
    attributes = [_create_attribute("unbraid.confidence", "doubleValue", round(row["confidence"], 3))]
    if row["line"] is not None:
        attributes.append(_create_attribute("unbraid.line", "intValue", str(row["line"])))
    span = common | {
        "spanId": f"{row['row']:016x}",
        "parentSpanId": root_id,
        "endTimeUnixNano": str(row["stop"] * 1000),
        "attributes": attributes,
        "status": {"code": STATUS_CODE_ERROR} if row["is_error"] else {},
    }
    if not row["is_first"]:
        return [span]
    session = _create_attribute("session.id", "stringValue", str(row["session"]))
    return [
        common | {"spanId": root_id, "endTimeUnixNano": str(row["session_stop"] * 1000), "attributes": [session]},
        span,
    ]
