"""Structured log records: JSON messages, and the JSON envelopes of Docker, journald and OTLP."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import msgspec
import numpy as np
import polars as pl

from unbraid.io.limits import MAX_NESTING_DEPTH
from unbraid.io.logs.fields import SparseColumn, is_credential, merge_columns, to_sparse_column
from unbraid.io.logs.messages import LEVELS, MESSAGE_MARKER

type Record = dict[str, Any]

_MESSAGE_KEYS = ("msg", "message", "Message", "@m", "@message", "@mt", "event", "log", "text", "body", "short_message")
_ALIASES = {
    "level": "level severity levelname log.level lvl loglevel LogLevel Level @l @level level_name",
    "service": "service service.name serviceName service_name app application container_name container "
    "kubernetes.container_name program",
    "method": "method request_method http_method http.method http.request.method request.method req.method verb "
    "httpRequest.requestMethod RequestMethod cs-method",
    "path": "path uri request_uri url.path url.original request.uri req.url http.path http.url url "
    "httpRequest.requestUrl RequestPath cs-uri-stem cs-uri",
    "status": "status status_code statusCode response_code http.status_code http.response.status_code response.status "
    "res.statusCode httpRequest.status DownstreamStatus sc-status",
    "ip": "ip remote_addr remote_ip client_ip client.ip source.ip request.remote_ip httpRequest.remoteIp "
    "ClientHost c-ip",
    "user_agent": "user_agent http_user_agent userAgent user_agent.original request.headers.User-Agent "
    "httpRequest.userAgent cs(User-Agent)",
    "referrer": "referrer referer http_referer http_referrer httpRequest.referer cs(Referer)",
}
_KEYS = {name: tuple(aliases.split()) for name, aliases in _ALIASES.items()}
"""The keys under which common loggers and servers write each standard field, best first."""
_TIME_KEYS: tuple[str, ...] = (
    "time",
    "timestamp",
    "ts",
    "@timestamp",
    "@t",
    "asctime",
    "datetime",
    "date",
    "Timestamp",
)
_TIME_KEYS += ("t", "time_local", "time_iso8601", "start_time", "StartUTC")
_ACCESS_MESSAGES = (None, "", "handled request")
_OTLP_LEVELS = ("TRACE", "DEBUG", "INFO", "WARN", "ERROR", "FATAL")
_ENVELOPE_KEYS = {"MESSAGE", "PRIORITY", "SYSLOG_IDENTIFIER", "SYSLOG_TIMESTAMP", "SYSLOG_PID", "_PID", "_HOSTNAME"}
_ENVELOPE_KEYS |= {"_SOURCE_REALTIME_TIMESTAMP", "_SOURCE_MONOTONIC_TIMESTAMP", "_SOURCE_BOOTTIME_TIMESTAMP"}
_REPLICA_CHARACTER = "[bcdfghjklmnpqrstvwxz24-9]"
_REPLICA_SUFFIX = re.compile(
    rf"(?:-(?:{_REPLICA_CHARACTER}|\d){{6,10}}-[a-z\d]{{5}}|-{_REPLICA_CHARACTER}{{5}}|[-_]\d+|(?:@.*)?\.service"
    r"|\.(?:\d+|[a-z\d]{25})\.[a-z\d]{12,25})$"
)


@lru_cache(1 << 12)
def strip_replica_suffix(name: str) -> str:
    """Remove the suffix of a Compose replica, a Swarm task, a Kubernetes pod or a systemd unit."""
    return _REPLICA_SUFFIX.sub("", name) or name


def decode_record(line: str | bytes) -> Record | None:
    try:
        return msgspec.json.decode(line, type=dict[str, Any])
    except msgspec.MsgspecError, RecursionError, UnicodeError:
        return None


def parse_record(line: str) -> Record | None:
    """Return the `text` of a JSON line and the envelope columns that it gives, or None if it is no log record."""
    if (record := decode_record(line := line.removesuffix(","))) is None:
        return None
    if "MESSAGE" in record or "__REALTIME_TIMESTAMP" in record:
        row = _parse_journald(record) | {"record": line}
    elif "resourceLogs" in record:
        row = _parse_otlp(record)
    elif isinstance(record.get("log"), str) and "stream" in record:
        row = _parse_docker(record)
    else:
        return (message := parse_message(flatten_record(record))) and message | {"record": line}
    inner = parse_record(row["text"]) if row["text"].startswith("{") and not row.get("is_partial") else None
    row = {key: value for key, value in row.items() if value is not None}
    if inner is None or "is_directive" in inner:
        return row | {"text": row["text"].lstrip("\r\n").partition("\n")[0]}
    if "time" in row or "micros" in row:
        inner |= {"time": None, "micros": None}
    if "resourceLogs" in record and inner.get("record"):  # The attributes stay beside the keys of the body.
        inner["record"] = _format_value(msgspec.json.decode(row["record"]) | msgspec.json.decode(inner["record"]))
    return inner | row | {key: inner[key] for key in ("text", "record", "level") if inner.get(key)}


def parse_message(record: Record) -> Record | None:
    """The message, time, level and service of a flat `record`. A request becomes the text of an access log."""
    message, time, level, service = map(record.get, _find_standard_keys(tuple(record)))
    if message in _ACCESS_MESSAGES and (request := _format_request(record)):
        text = request
    elif isinstance(message, str):
        text = MESSAGE_MARKER + message.strip().partition("\n")[0]
    else:
        return None
    row = {"text": text, "level": LEVELS.get(str(level).lower()), "own_service": _format_value(service) or None}
    return row | _parse_time(time)


@lru_cache(1 << 10)
def _find_standard_keys(keys: tuple[str, ...]) -> list[str]:
    """The one of `keys` that holds the message, the time, the level and the service, or an empty string."""
    groups = _MESSAGE_KEYS, _TIME_KEYS, _KEYS["level"], _KEYS["service"]
    return [next((key for key in group if key in keys), "") for group in groups]


def _get_first(record: Record, keys: tuple[str, ...]) -> Any:
    for key in keys:
        if (value := record.get(key)) is not None:
            return value
    return None


def _format_request(record: Record) -> str | None:
    method, path, status = (_get_first(record, _KEYS[name]) for name in ("method", "path", "status"))
    if len(words := str(record.get("request")).split()) == 3 and not (method and path):
        method, path, _ = words
    if not (method and path and re.fullmatch(r"\d{3}", str(status))):
        return None
    path = re.sub(r'^[a-z]+://[^/]*|[\s"]', "", str(path)) or "/"
    return f'"{"".join(str(method).upper().split())} {path} HTTP/1.1" {status} -'


def _parse_time(value: object) -> Record:
    """A `time` as text, or the `micros` of a number of seconds, milliseconds, microseconds or nanoseconds."""
    if isinstance(value, str) and not value.replace(".", "", 1).isdecimal():
        return {"time": value}
    try:
        number = int(value) if isinstance(value, str) and "." not in value else value
        number = float(number) if isinstance(number, str) else number
    except ValueError:
        return {}
    if not isinstance(number, int | float) or not 0 < number < 2**63:
        return {}
    scale = next((10**power for power in (6, 3, 0) if number < 10 ** (17 - power)), None)
    return {"micros": int(number // 1000) if scale is None else round(number * scale)}


def flatten_record(record: Record, prefix: str = "", depth: int = 1) -> Record:
    """Give nested keys dotted names. A list of one value, such as an HTTP header, becomes that value."""
    if not prefix and {dict, list}.isdisjoint(map(type, record.values())):
        return record
    flat = {}
    for key, value in record.items():
        if isinstance(value, dict) and depth < MAX_NESTING_DEPTH:
            flat.update(flatten_record(value, f"{prefix}{key}.", depth + 1))
        else:
            flat[prefix + key] = value[0] if isinstance(value, list) and len(value) == 1 else value
    return flat


def _format_value(value: object) -> str | None:
    if type(value) is int:
        return str(value)
    return value if value is None or isinstance(value, str) else msgspec.json.encode(value).decode()


def _parse_docker(record: Record) -> Record:
    """A line of Docker's json-file driver. Over 16 KB a message is split, and only its last part ends in LF."""
    flat, text = flatten_record(record), record["log"]
    service = _get_first(flat, ("attrs.com.docker.compose.service", "attrs.tag", *_KEYS["service"]))
    return _parse_time(record.get("time")) | {
        "text": text.removesuffix("\n"),
        "is_partial": len(text) >= 4096 and not text.endswith("\n"),
        "stream": _format_value(record["stream"]),
        "service": strip_replica_suffix(str(service or "").lstrip("/")) or None,
    }


def _parse_journald(record: Record) -> Record:
    """An entry in the journal's JSON format, where a value may also be an array of bytes, a list of values or null."""

    def get_text(*keys: str) -> str | None:
        value = _get_first(record, keys)
        if isinstance(value, list) and all(type(each) is int and 0 <= each < 256 for each in value):
            return bytes(value).decode(errors="backslashreplace")
        return _format_value(value[0] if isinstance(value, list) else value)

    service = get_text("CONTAINER_NAME", "SYSLOG_IDENTIFIER", "_SYSTEMD_UNIT", "_COMM")
    return _parse_time(get_text("__REALTIME_TIMESTAMP")) | {
        "text": get_text("MESSAGE") or MESSAGE_MARKER,
        "is_partial": record.get("CONTAINER_PARTIAL_MESSAGE") == "true"
        and record.get("CONTAINER_PARTIAL_LAST") != "true",
        "service": service and strip_replica_suffix(service),
        "host": get_text("_HOSTNAME"),
        "pid": get_text("_PID", "SYSLOG_PID"),
        "severity": LEVELS.get(get_text("PRIORITY") or ""),
    }


def _get_objects(record: Record, key: str) -> list[Record]:
    values = record.get(key)
    return [each for each in values if isinstance(each, dict)] if isinstance(values, list) else []


def _iterate_otlp(record: Record) -> Iterator[tuple[Record, Record, Record]]:
    for resource in _get_objects(record, "resourceLogs"):
        for scope in _get_objects(resource, "scopeLogs"):
            for each in _get_objects(scope, "logRecords"):
                yield resource, scope, each


def split_otlp_line(line: bytes) -> list[bytes]:
    """An OTLP export request for each log record of `line`, or else `line` itself."""
    requests = (
        {"resourceLogs": [resource | {"scopeLogs": [scope | {"logRecords": [each]}]}]}
        for resource, scope, each in _iterate_otlp(decode_record(line) or {})
    )
    return list(map(msgspec.json.encode, requests)) or [line]


def _convert_any_value(value: object, depth: int = 0) -> Any:
    """Convert an OTLP AnyValue to plain data."""
    if not isinstance(value, dict) or depth > MAX_NESTING_DEPTH:
        return None
    kind, content = next((item for item in value.items() if item[0].endswith("Value")), (None, None))
    if kind == "kvlistValue":
        return _convert_attributes(content, "values", depth + 1)
    if kind == "arrayValue" and isinstance(content, dict):
        return [_convert_any_value(each, depth + 1) for each in _get_objects(content, "values")]
    return content


def _convert_attributes(owner: object, key: str = "attributes", depth: int = 0) -> Record:
    pairs = _get_objects(owner, key) if isinstance(owner, dict) else []
    return {str(pair.get("key")): _convert_any_value(pair.get("value"), depth) for pair in pairs}


def _parse_otlp(record: Record) -> Record:
    resource, _, entry = next(_iterate_otlp(record), (record, record, None))
    if entry is None:
        return {"text": "", "is_directive": True}
    resource, number = _convert_attributes(resource.get("resource")), entry.get("severityNumber")
    # The ids are case-insensitive, and one of only zeros means none.
    ids = {f"{name}_id": str(entry.get(f"{name}Id") or "").lower() for name in ("trace", "span")}
    ids = {name: value for name, value in ids.items() if value.strip("0")}
    severity = _OTLP_LEVELS[(number - 1) // 4] if isinstance(number, int) and 1 <= number <= 24 else None
    return (_parse_time(entry.get("timeUnixNano")) or _parse_time(entry.get("observedTimeUnixNano"))) | {
        "text": _format_value(_convert_any_value(entry.get("body")) or entry.get("eventName")) or MESSAGE_MARKER,
        "service": _format_value(resource.get("service.name")),
        "host": _format_value(resource.get("host.name")),
        "instance": _format_value(_get_first(resource, ("k8s.pod.name", "service.instance.id"))),
        "pid": _format_value(resource.get("process.pid")),
        "severity": severity or LEVELS.get(str(entry.get("severityText")).lower()),
        "record": _format_value(_convert_attributes(entry) | ids),
    }


def extract_record_values(records: pl.Series) -> dict[str, SparseColumn]:
    """The keys of each JSON object, or the parameters of each piece of RFC 5424 structured data, in `records`."""
    columns: dict[str, tuple[list[int], list[str | None]]] = defaultdict(lambda: ([], []))
    skipped = {*_MESSAGE_KEYS[:5], *_TIME_KEYS, *_ENVELOPE_KEYS}
    for row, text in zip(records.is_not_null().arg_true(), records.drop_nulls(), strict=True):
        record = decode_record(text) or dict(re.findall(r' ([^= \]"]+)="((?:[^"\\]|\\.)*)"', text))
        for key, value in flatten_record(record).items():
            if value is not None and value != "" and key not in skipped:
                columns[key][0].append(row)
                columns[key][1].append(_format_value(value))
    sparse = {key: (np.array(rows), pl.Series(values, dtype=pl.String)) for key, (rows, values) in columns.items()}
    return standardize_columns(sparse)


def standardize_columns(columns: dict[str, SparseColumn]) -> dict[str, SparseColumn]:
    """Give the standard fields among `columns` their names and values, and drop times and credentials."""
    excluded = {*_TIME_KEYS, *_ENVELOPE_KEYS}
    columns = {
        key: column
        for key, column in columns.items()
        if len(column[0]) and key not in excluded and not key.startswith("__") and not is_credential(key)
    }
    for name, keys in _KEYS.items():
        for key in keys:
            if key in columns and (name not in columns or not np.isin(columns[key][0], columns[name][0]).any()):
                column = columns.pop(key)
                columns[name] = merge_columns(columns[name], column) if name in columns else column
    if "level" in columns:
        rows, values = columns["level"]
        columns["level"] = rows, values.str.to_lowercase().replace(LEVELS).str.to_uppercase()
    if "service" in columns:
        rows, values = columns["service"]
        columns["service"] = rows, values.replace({each: strip_replica_suffix(each) for each in values.unique()})
    return columns


def extract_table_values(table: pl.DataFrame) -> dict[str, SparseColumn]:
    """`standardize_columns` for the columns of a JSON log that was read as a table."""
    scalars = (
        column for column in table if not column.dtype.is_nested() and column.dtype not in (pl.Object, pl.Binary)
    )
    return standardize_columns({column.name: to_sparse_column(column) for column in scalars})
