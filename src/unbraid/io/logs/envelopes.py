"""Remove what a collector wraps around each line: Docker, Kubernetes, journald, syslog, OTLP and W3C logs."""

import io
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, cast

import msgspec
import numpy as np
import polars as pl
from numpy.typing import NDArray

from unbraid.io.input_file import split_lines
from unbraid.io.logs.messages import LEVELS
from unbraid.io.logs.records import (
    Record,
    decode_record,
    parse_message,
    parse_record,
    split_otlp_line,
    strip_replica_suffix,
)
from unbraid.io.logs.shapes import Lines, normalize_text
from unbraid.io.symbols import factorize_column
from unbraid.io.time_columns import parse_time_column
from unbraid.io.timestamps import NO_TIME, TO_SHAPE

FIELD_COLUMNS = ("service", "host", "instance", "stream", "pid")
"""The columns of an envelope that are fields as they stand."""
_SCHEMA: dict[str, Any] = dict.fromkeys(("text", "time", "record"), pl.String)
_SCHEMA |= dict.fromkeys((*FIELD_COLUMNS, "severity", "level", "own_service"), pl.Categorical)
_SCHEMA |= {"micros": pl.Int64} | dict.fromkeys(("is_partial", "is_syslog", "is_directive"), pl.Boolean)
"""`severity` and `service` are the envelope's, and `level` and `own_service` those of the JSON record inside it."""

# These patterns match shapes, in which every digit is 0. The group `inner` is not part of the envelope.
_DATE_TIME = "0000-00-00T00:00:00"
_RFC3339 = rf"{_DATE_TIME}(?:\.0+)?(?:Z|[-+]00:?00)"
_NANOSECONDS = rf"(?P<time>{_DATE_TIME}\.0{{9}}(?:Z|[-+]00:00))(?: |$)"
_INNER_HEADER = r'(?P<inner>\{"|\[?0000[-/]00[-/]00[T ]00:|[IWEF]0000(?:0000)? 00:|[^ ]+ - [^ ]+ \[00/|\tat )'
_OPTIONAL_TIME = f"(?:{_NANOSECONDS})?"
_NAME = "[A-Za-z0][A-Za-z0_.-]*"
_SWARM_TASK = rf"(?P<instance>{_NAME}\.[a-z0]+\.[a-z0]+)@(?P<host>[^ ]+) +\|(?: |$)"
_SYSLOG_PROGRAM = r"(?P<service>[^ \t:\[(]+(?: [A-Z][A-Za-z]+){0,3})(?:\([^)]*\))?"
_SYSLOG_PID = r"\[(?P<pid>0+)\](?: \([^)]*\))?"
_SYSLOG_HOST = r"(?P<host>[^ \[\]]*[^ \[\]:]) +"
_BSD_TIME = r"[A-Z][a-z]{2} +00? 00:00:00(?:\.0+)?"
_JOURNAL_TIME = (
    rf"{_BSD_TIME}|{_RFC3339}|[A-Z][a-z]{{2}} 0000-00-00 00:00:00 [-+A-Z0]+|\[ *0+\.0{{6}}\]|0{{10}}\.0{{6}}"
)
_PRIORITY = "<(?P<priority>0{1,3})>"
_STRUCTURED_DATA = r'(?P<record>(?:\[(?:[^\]"]|"(?:[^"\\]|\\.)*")*\])+)'
_TEXT_ENVELOPES = {
    "cri": rf"(?P<time>{_RFC3339}) (?P<stream>stdout|stderr) (?P<tag>[FP])(?::[^ ]*)?(?: |$)",
    "kubectl": rf"\[pod/(?P<instance>[^/ ]+)/(?P<service>[^\] ]+)\](?: |$)(?:(?P<time>{_RFC3339})(?: |$))?",
    "swarm": f"(?:(?P<time>{_RFC3339}) )?{_SWARM_TASK}",
    "compose_up": rf"(?P<time>{_DATE_TIME}\.0{{9}}Z) (?P<instance>{_NAME}-0+) +\|(?: |$)",
    "compose": rf"(?P<instance>{_NAME}[-_]0+|[a-z][A-Za-z0_.-]*) +\|(?: |$){_OPTIONAL_TIME}",
    "rfc5424": rf"(?:0+ )?{_PRIORITY}0+ (?:-|(?P<time>{_RFC3339})) (?P<host>[^ ]+) (?P<service>[^ ]+)"
    rf" (?P<pid>[^ ]+) [^ ]+(?: (?:-|{_STRUCTURED_DATA}))?(?: |$)",
    "journal": rf"(?:{_PRIORITY})?(?P<time>{_JOURNAL_TIME}) (?:{_SYSLOG_HOST})?{_SYSLOG_PROGRAM}{_SYSLOG_PID}:(?: |$)",
    "rfc3164": rf"(?:{_PRIORITY})?(?P<time>{_BSD_TIME}) {_SYSLOG_HOST}{_SYSLOG_PROGRAM}:(?: |$)",
    "rfc3164_tag": rf"{_PRIORITY}(?P<time>{_BSD_TIME}) {_SYSLOG_PROGRAM}:(?: |$)",
    "rfc3164_host": rf"{_PRIORITY}(?P<time>{_BSD_TIME}) {_SYSLOG_HOST}",
    "kernel": rf"(?:{_PRIORITY})?(?P<time>{_JOURNAL_TIME}) {_SYSLOG_HOST}(?P<service>kernel|sudo|systemd):(?: |$)",
    "docker": _NANOSECONDS,
    "timestamp": f"(?P<time>{_RFC3339}) {_INNER_HEADER}",
}
_SYSLOG_KINDS = ("rfc5424", "journal", "rfc3164", "rfc3164_tag", "rfc3164_host", "kernel")
_ENVELOPE_SHAPE = "^(?:" + re.sub(r"\(\?P<\w+>", "(?:", "|".join(_TEXT_ENVELOPES.values())) + ")"
_TEXT_ENVELOPE = re.sub(
    r"\\.|\{[\d,]+\}|\[(?:\\.|[^\]])*\]|0",
    lambda match: "[0-9]" if match[0] == "0" else match[0].replace("0", "0-9" if match[0][0] == "[" else "0"),
    _ENVELOPE_SHAPE,
)
"""Any text envelope, with any digits, for Polars."""
_NOTICE = (
    r"^-- (?:Logs begin|Journal begins|Boot [0-9a-f]+|Reboot|No entries)[^\n]* ?--$|^```[a-z]*$"
    r"|^(?:Log file created at: [0-9/: ]+(?:UTC)?|Running on machine: \S+|Binary: Built with .*|Previous log: \S+"
    r"|Running duration \(h:mm:ss\): .*|Log line format: \[IWEF\].*)$"
)
"""A remark of journalctl, the code fence around a pasted log, or the header of a klog or glog file."""
_BLOCK_START = (
    r"^(?:#Fields:|__CURSOR=|\{$|(?:SEVERE|WARNING|INFO|FINE): |(?:info|warn|fail|dbug|crit): \S+\[[0-9]+\]$)"
)
_KEY = r"[A-Z][A-Za-z-]*(?: [A-Za-z]+){0,2} *:"
_DATED_PROPERTY = rf"^{_KEY}[ \t]+[0-9]+[-/.][0-9]+[-/.][0-9]+[T ]+[0-9]+:[0-9:]{{5}}\S*(?: [A-Z]+)?$"
_JSON = r'^\{ ?"'
_ANY_ENVELOPE = "|".join((_ENVELOPE_SHAPE, _NOTICE, _BLOCK_START, _DATED_PROPERTY, _JSON))
_IRREGULAR_RECORD = rf'{_BLOCK_START}|{_DATED_PROPERTY}|^\{{ ?"resourceLogs"'
"""A record that is not exactly one line."""
_DOCKER_LINE = r'^\{"log": ?".*\\n", ?"stream": ?"std(?:out|err)", ?"time": ?"[^"]*"\}$'
_DOCKER_RECORD = pl.Struct(dict.fromkeys(("log", "stream", "time"), pl.String))
_GENERIC_CONTAINERS = {"app", "application", "main", "server", "service", "container", "manager", "controller"}

_JAVA_RECORD = re.compile(
    rb"(?m)^([A-Z][a-z]{2} \d\d, \d{4} [\d:]+\S* ?[AP]M) (\S+) \S+\n(SEVERE|WARNING|INFO|CONFIG|FINE\w*): (.*)"
)
_DOTNET_RECORD = re.compile(rb"(?m)^(info|warn|fail|dbug|trce|crit): (\S+)\[\d+\]\n {6}(.*)")
_RULE = rb"[-=*#]{3,}"
_PROPERTY_BLOCK = re.compile(
    rb"(?m)(?:\A|(?<=\n\n)|^%s\n)((?:%s.*\n(?:[ \t].*\n)*){2,40})(?=\n|%s$|\Z)" % (_RULE, _KEY.encode(), _RULE)
)
_EXPORT_RECORD = re.compile(rb"(?m)^__CURSOR=.*(?:\n.+)*")
_PRETTY_RECORD = re.compile(rb"(?m)^\{\n(?:[ \t].*\n)+\}$")


@dataclass(frozen=True)
class Unwrapped:
    """Row `i` of `columns` holds the envelope of line `i` of `inner`, which came from line `i` of `outer`."""

    inner: Lines
    outer: Lines
    columns: pl.DataFrame
    line_indices: NDArray[np.int64]
    """The line of the input behind each. They differ where a line holds several records."""
    w3c_columns: tuple[str, ...]
    """The last `#Fields` directive."""

    @property
    def has_writers(self) -> bool:
        return any(self.columns[name].count() for name in FIELD_COLUMNS)

    def get_streams(self) -> NDArray[np.int64]:
        """A code for the writer of each line. An indented line without an envelope has that of the line above."""
        writers = self.columns.select(pl.col("service", "host", "instance", "pid").to_physical())
        first_bytes = np.frombuffer(self.inner.text or b"\0", np.uint8).take(self.inner.offsets[:-1], mode="clip")
        is_indented = np.isin(first_bytes, list(b" \t\n"))
        is_inherited = writers.select(pl.all_horizontal(pl.all().is_null())).to_series().to_numpy() & is_indented
        sources = np.maximum.accumulate(np.where(is_inherited, 0, np.arange(writers.height)))
        return writers.hash_rows().to_numpy().view(np.int64)[sources]


def may_have_envelopes(shapes: pl.Series) -> bool:
    return bool(shapes.str.contains(_ANY_ENVELOPE).any())


def is_enveloped(lines: list[str]) -> bool:
    """Whether the first `lines` of a file are a log that only this module can read, whatever they resemble."""
    lines = [line for line in normalize_text("\n".join(lines).encode(errors="replace")).decode().split("\n") if line]
    if lines and re.match(r"\[\s*(?:\{|$)", lines[0]):  # A JSON array is a table.
        lines = [line for line in lines if not line.startswith("{")]
    opening = "\n".join(lines[:8])
    if re.search(r'(?m)^#Fields:|^__CURSOR=|\A\{\s*"(?:__[A-Z]|resourceLogs")', opening):
        return True

    if any(line.startswith('{"') for line in lines) and any(re.match(r"\[?\d[\d/-]+[T ]\d\d:", line) for line in lines):
        return True

    def is_match(line: str) -> bool:
        if not line.startswith("{"):
            match = _match_envelope(line[:1000].encode().translate(TO_SHAPE).decode())
            # Without a replica, a name and a bar may as well start a row of a table.
            return match is not None and (match[0] != "compose" or bool(re.match(r"\S+[-_]\d+ +\|[^|]*$", line)))
        record, row = decode_record(line.removesuffix(",")) or {}, parse_record(line) or {}
        is_request = row.get("text", "").startswith('"')
        return is_request or "__REALTIME_TIMESTAMP" in record or {"log", "stream"} <= record.keys()

    return 2 * sum(map(is_match, lines[:50])) > len(lines[:50])


def unwrap_lines(outer: Lines, lines: Lines, w3c_columns: tuple[str, ...]) -> Unwrapped:
    """Unwrap `lines`, the normalised `outer` lines. `w3c_columns` apply until a `#Fields` directive."""
    if unwrapped := _unwrap_chunks(outer, lines, np.arange(len(outer)), w3c_columns, is_regular=False):
        return unwrapped
    lines, line_indices = Lines(_join_multiline_records(lines.text)), np.arange(len(outer))
    if b'"resourceLogs"' in lines.text:
        requests = [split_otlp_line(line) for line in lines.text.split(b"\n")]
        outer = lines = Lines(b"\n".join(line for each in requests for line in each))
        line_indices = np.repeat(line_indices, list(map(len, requests)))
    return cast(Unwrapped, _unwrap_chunks(outer, lines, line_indices, w3c_columns, is_regular=True))


def _unwrap_chunks(
    outer: Lines, lines: Lines, line_indices: NDArray[np.int64], w3c_columns: tuple[str, ...], *, is_regular: bool
) -> Unwrapped | None:
    """Return None on meeting a record that is not exactly one line, unless `is_regular` says that there is none."""
    frames, buffer, parser = [], io.BytesIO(), _W3CParser(w3c_columns)
    for start, stop in lines.list_chunks():
        chunk = split_lines(lines.get_text(start, stop))
        if not is_regular and chunk.str.contains(_IRREGULAR_RECORD).any():
            return None
        frame = _unwrap_docker_lines(_unwrap_text(chunk))
        is_json = frame["text"].str.contains(_JSON) & frame["is_partial"].ne_missing(True)
        frame = _update_rows(frame, is_json, parse_record)
        if parser.columns or frame["text"].str.starts_with("#Fields:").any():
            frame = _update_rows(frame, frame["text"] != "", parser.parse_line)
        is_notice = frame["text"].str.contains(_NOTICE)
        buffer.writelines([b"\n" * bool(start), _join_lines(frame["text"].set(is_notice, ""))])
        frame = frame.drop("text").with_columns(is_directive=pl.col("is_directive") | is_notice)
        frames.append(_parse_absolute_times(frame))
    columns = pl.concat(frames).with_columns(pl.col(pl.Boolean).fill_null(False))
    text = buffer.getvalue()
    if columns["is_partial"].any():
        columns = _join_partial_lines(columns.with_columns(text=split_lines(text)))
        columns, text = columns.drop("text"), _join_lines(columns["text"])
    return Unwrapped(Lines(normalize_text(text)), outer, columns, line_indices, parser.columns)


def _parse_absolute_times(frame: pl.DataFrame) -> pl.DataFrame:
    """Move the times of `frame` to `micros` if all are RFC 3339, which needs no other line. That frees their text."""
    times = frame["time"]
    if not times.count() or not times.str.contains(f"^{_RFC3339.replace('0', '[0-9]')}$").all():
        return frame
    micros = pl.Series(parse_time_column(times).values).replace(NO_TIME, None)
    return frame.with_columns(micros=pl.coalesce(micros, "micros"), time=pl.lit(None, pl.String))


def _join_lines(lines: pl.Series) -> bytes:
    return bytes(lines.str.join("\n").cast(pl.Binary).item())


def _join_multiline_records(text: bytes) -> bytes:
    """Move each record of a format with several lines onto its first line, and leave the others empty."""

    def pad(match: re.Match[bytes], line: bytes) -> bytes:
        return line + b"\n" * match[0].count(b"\n")

    def format_level(name: bytes) -> bytes:
        return LEVELS.get(name.decode().lower(), "DEBUG").encode()

    def convert_export(match: re.Match[bytes]) -> bytes:
        return pad(match, msgspec.json.encode(dict(line.partition("=")[::2] for line in match[0].decode().split("\n"))))

    def convert_properties(match: re.Match[bytes]) -> bytes:
        lines = match[1].decode().strip().split("\n")
        dated = [line for line in lines if re.match(_DATED_PROPERTY, line)]
        if not dated or len({line.partition(":")[0] for line in lines}) < len(lines):
            return match[0]
        message = "; ".join(" ".join(line.split()) for line in lines if line != dated[0])
        return pad(match, f"{dated[0].partition(':')[2].strip()} ; {message}".encode())

    if text.startswith(b"__CURSOR="):
        return _EXPORT_RECORD.sub(convert_export, text)
    if text.startswith(b"{\n"):
        return _PRETTY_RECORD.sub(lambda match: pad(match, re.sub(rb"\n\s*", b"", match[0])), text)
    text = _JAVA_RECORD.sub(lambda match: b"%s %s %s: %s\n" % (match[1], match[3], match[2], match[4]), text)
    text = _PROPERTY_BLOCK.sub(convert_properties, text)
    return _DOTNET_RECORD.sub(lambda match: b"%s %s: %s\n" % (format_level(match[1]), match[2], match[3]), text)


@cache
def _compile_envelopes() -> dict[str, re.Pattern[str]]:
    return {kind: re.compile(pattern) for kind, pattern in _TEXT_ENVELOPES.items()}


def _match_envelope(shape: str) -> tuple[str, re.Match[str]] | None:
    for kind, pattern in _compile_envelopes().items():
        if match := pattern.match(shape):
            groups = match.groupdict()
            names = (groups.get(name) or "" for name in ("host", "instance", "service"))
            if kind == "kubectl" or not any(len(name) > 2 and name.lower() in LEVELS for name in names):
                return kind, match
    return None


def _unwrap_text(lines: pl.Series) -> pl.DataFrame:
    """Remove the text envelope of each line.

    Each distinct shape of envelope gives the offsets of its parts, and each distinct envelope is parsed once.
    """
    prefix_codes, prefixes = factorize_column(lines.str.extract_all(_TEXT_ENVELOPE).list.first())
    shape_codes, shapes = factorize_column(split_lines(_join_lines(prefixes).translate(TO_SHAPE)))
    codes = np.append(shape_codes, -1)[prefix_codes]
    matches, spans = list(map(_match_envelope, shapes)), np.zeros((len(shapes) + 1, 3), np.int64)
    for index, found in enumerate(matches):
        if found:
            groups, end = found[1].groupdict(), found[1].end()
            time_span = found[1].span("time") if groups.get("time") else (0, 0)
            spans[index] = *time_span, found[1].start("inner") if "inner" in groups else end
    line, (time_start, time_stop, text_start) = pl.lit(lines), (pl.lit(pl.Series(each)) for each in spans[codes].T)
    time = line.str.slice(time_start, time_stop - time_start)
    frame = pl.select(
        text=line.str.slice(text_start),
        time=pl.when(time_stop > 0).then(time),
        key=line.str.slice(0, time_start) + line.str.slice(time_stop, text_start - time_stop),
    )
    key_codes, _ = factorize_column(frame["key"])
    _, rows = np.unique(key_codes, return_index=True)
    envelopes = [
        _parse_envelope(line, *found) if code >= 0 and (found := matches[code]) else {}
        for line, code in zip(lines.gather(rows), codes[rows].tolist(), strict=True)
    ]
    columns = pl.DataFrame({name: [each.get(name) for each in envelopes] for name in _SCHEMA}, _SCHEMA)
    return columns.drop("text", "time")[key_codes].with_columns(frame["text"], frame["time"])


def _parse_envelope(line: str, kind: str, match: re.Match[str]) -> Record:
    """The envelope columns of `line`, given the `match` of its shape."""
    groups = {name: line[slice(*match.span(name))] for name, text in match.groupdict().items() if text and text != "-"}
    return groups | {
        "service": _choose_service(groups.get("instance", ""), groups.get("service", "")),
        "severity": LEVELS[str(int(groups["priority"]) % 8)] if "priority" in groups else None,
        "is_partial": groups.get("tag") == "P",
        "is_syslog": kind in _SYSLOG_KINDS,
    }


def _unwrap_docker_lines(frame: pl.DataFrame) -> pl.DataFrame:
    """Decode lines of Docker's json-file driver without `parse_record`, if all are single, complete and unlabelled."""
    if not (frame["text"].str.contains(_DOCKER_LINE) | (frame["text"] == "")).all():
        return frame
    try:
        records = frame["text"].replace("", None).str.json_decode(_DOCKER_RECORD).struct.unnest()
    except pl.exceptions.PolarsError:
        return frame
    text = records["log"].str.strip_suffix("\n").fill_null("")
    if text.str.contains("\n", literal=True).any():
        return frame
    return frame.with_columns(text=text, time=records["time"], stream=records["stream"].cast(pl.Categorical))


def _choose_service(instance: str, name: str) -> str | None:
    """The container or program `name`, unless it says nothing, and otherwise the `instance` without its suffix."""
    is_generic = not name or (instance and name in _GENERIC_CONTAINERS)
    return strip_replica_suffix(instance if is_generic else name) or None


def _update_rows(frame: pl.DataFrame, mask: pl.Series, parse: Callable[[str], Record | None]) -> pl.DataFrame:
    """Fill the rows at `mask` from `parse(text)`, where that is not None. The outer envelope takes precedence."""
    pairs = [
        (row, values)
        for row, text in zip(mask.arg_true(), frame["text"].filter(mask), strict=True)
        if (values := parse(text))
    ]
    if not pairs:
        return frame
    indices = np.full(frame.height, len(pairs))
    indices[[row for row, _ in pairs]] = np.arange(len(pairs))
    for name in {name for _, values in pairs for name in values}:
        column = pl.Series([*(values.get(name) for _, values in pairs), None], dtype=_SCHEMA[name]).gather(indices)
        merged = pl.coalesce(column, name) if name in ("text", "record", "is_partial") else pl.coalesce(name, column)
        frame = frame.with_columns(merged.alias(name))
    return frame


def _join_partial_lines(columns: pl.DataFrame) -> pl.DataFrame:
    """Join the parts of each line that a container runtime has split, in the row of the first."""
    writer = ("service", "instance", "stream")
    is_first = ~pl.col("is_partial").shift(fill_value=False).over(writer)
    numbered = columns.with_columns(is_first=is_first).with_columns(part=pl.col("is_first").cum_sum().over(writer))
    joined = pl.when("is_first").then(pl.col("text").str.join("").over(*writer, "part")).otherwise(pl.lit(""))
    frame = numbered.with_columns(text=joined).select(*_SCHEMA)
    return _update_rows(frame, frame["is_partial"] & frame["text"].str.contains(_JSON), parse_record)


class _W3CParser:
    """Parses the W3C Extended Log File Format, whose `#Fields` directives name the columns of the lines below."""

    def __init__(self, columns: tuple[str, ...]) -> None:
        self.columns = columns

    def parse_line(self, line: str) -> dict[str, Any] | None:
        if line.startswith("#"):
            self.columns = tuple(line.partition(":")[2].split()) if line.startswith("#Fields:") else self.columns
            return {"text": "", "is_directive": True}
        values = line.split("\t")  # Between tabs, some servers do not quote a value with spaces.
        if len(values) != len(self.columns):
            values = re.findall(r'"(?:[^"]|"")*"|\S+', line)
        if len(values) != len(self.columns):
            return None
        pairs = zip(self.columns, values, strict=True)
        record = {name: re.sub('^"|"$|"(")', r"\1", value) for name, value in pairs if value != "-"}
        record["time"] = f"{record.pop('date', '')} {record.get('time', '')}".strip()
        if address := re.fullmatch(r"([\d.]+):(\d+)", record.get("c-ip", "")):
            record["c-ip"], record["c-port"] = address.groups()
        if duration := record.pop("time-taken", None):  # Seconds by the specification, and milliseconds in IIS.
            record["duration"] = duration + ("s" if "." in duration else "ms")
        return (parse_message(record) or {}) | {"record": msgspec.json.encode(record).decode()}
