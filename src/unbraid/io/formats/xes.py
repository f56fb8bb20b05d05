"""XES, the XML format of process mining (IEEE 1849)."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, BinaryIO
from xml.parsers import expat

import msgspec
import numpy as np
import polars as pl

from unbraid._events import Events, ReadOptions
from unbraid._events.fields import make_unique_name
from unbraid._events.reading import ReadWarning
from unbraid.errors import InputError
from unbraid.io.formats.jsonl import build_frame_from_records
from unbraid.io.input_file import InputFile
from unbraid.io.limits import MAX_NESTING_DEPTH
from unbraid.io.roles import XES_ACTIVITY, XES_CASE, XES_TIME
from unbraid.io.table import Table

_TYPES = {"int": pl.Int64, "float": pl.Float64}
_ISO_TIME = r"^\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(?:\.\d+)?(?:Z|[-+]\d\d:\d\d)?$"
_ESCAPES = {"&": "&amp;", "<": "&lt;", ">": "&gt;", '"': "&quot;", "\n": "&#10;", "\r": "&#13;", "\t": "&#9;"}
_ESCAPES |= {chr(code): ascii(chr(code))[1:-1] for code in (*range(32), 0xFFFE, 0xFFFF) if chr(code) not in _ESCAPES}
"""XML cannot hold control characters at all, so they are escaped as in Python."""
_NAMESPACE = "http://www.xes-standard.org/"
_EXTENSIONS = {"Concept": "concept", "Time": "time", "Lifecycle": "lifecycle", "Organizational": "org"}
_SLICE_ROWS = 1 << 16


def load(input_file: InputFile, options: ReadOptions) -> Table:
    """Load a row for each event, with its trace's attributes as `case:...`. A nested attribute is `outer.inner`."""
    log, name = _XesParser(input_file), input_file.name
    if not log.events:
        raise InputError(f"{name} holds no XES events. Pass a log with <event> elements in <trace> elements.")
    rows = build_frame_from_records(log.events, name)
    traces = build_frame_from_records(({XES_CASE: None} | trace for trace in log.traces), name)
    case = XES_CASE
    if traces[XES_CASE].has_nulls() or traces[XES_CASE].n_unique() < traces.height:
        case = make_unique_name("trace", rows.columns)
        traces = traces.with_row_index(case, 1)
    traces = traces.drop(column.name for column in traces if not column.count())
    rows = rows.rename({key: make_unique_name(key, traces.columns) for key in rows.columns if key in traces.columns})
    rows = rows.hstack(traces[log.trace_indices])
    rows = rows.with_columns(_cast_column(rows[key], tags) for key, tags in log.tags.items() if key in rows.columns)
    empty_count = len(log.traces) - len(set(log.trace_indices))
    warning = ReadWarning("empty_traces", "{count:,} traces have no events, and were left out.", empty_count)
    event = options.event or ((XES_ACTIVITY,) if XES_ACTIVITY in rows.columns else ())
    options = msgspec.structs.replace(options, event=event, case=options.case or case)
    table = replace(Table.from_frame(name, rows), lines=np.array(log.lines), options=options)
    return replace(table, warnings=(warning,)) if empty_count else table


def add_standard_columns(table: pl.DataFrame, events: Events, session: str | None) -> pl.DataFrame:
    """Return `table` with the standard XES columns first, sorted by case and time.

    The cases are those of the column `session`, where a null is a case of one event, or else the sequences.
    """
    frame = events.to_frame()
    case = table[session] if session else frame.get_column("case", default=pl.repeat("1", len(frame), eager=True))
    case = case.cast(pl.String).fill_null("alone-" + pl.int_range(1, len(frame) + 1, eager=True).cast(pl.String))
    standard = [case.alias(XES_CASE), frame["event"].cast(pl.String).fill_null("").alias(XES_ACTIVITY)]
    if "time" in frame.columns:
        is_iso = table.schema.get(XES_TIME) == pl.String and table[XES_TIME].str.contains(_ISO_TIME).all(
            ignore_nulls=False
        )
        standard.append(table[XES_TIME] if is_iso else _format_iso_times(frame["time"]).alias(XES_TIME))
    unchanged = [each.name for each in standard if each.name in table.columns and table[each.name].equals(each)]
    table = table.drop(unchanged)
    # After regrouping, the attributes of the input's traces belong to the events.
    reserved = re.compile(f"{XES_ACTIVITY}|{XES_TIME}" + ("" if XES_CASE in unchanged else "|case:.*"))
    renamed = filter(reserved.fullmatch, table.columns)
    table = table.rename({name: make_unique_name(f"input:{name}", table.columns) for name in renamed})
    rows = pl.DataFrame({"case": case}).with_row_index()
    first_row = rows.select(pl.col("index").min().over("case")).to_series().to_numpy()
    if session is None:
        sort_keys = events.to_input_order(np.arange(len(events)))
    else:
        sort_keys = np.arange(len(events)) if events.timestamps is None else events.to_input_order(events.timestamps)
    return pl.DataFrame(standard).hstack(table)[np.lexsort((sort_keys, first_row))]


def write(tables: Iterator[pl.DataFrame], file: BinaryIO) -> None:
    """Write the one table of `tables`, which is a result of `add_standard_columns`."""
    table = next(tables)
    file.write(f'<?xml version="1.0" encoding="UTF-8"?>\n<log xes.version="1.0" xmlns="{_NAMESPACE}">\n'.encode())
    for name, prefix in _EXTENSIONS.items():
        file.write(f'<extension name="{name}" prefix="{prefix}" uri="{_NAMESPACE}{prefix}.xesext"/>\n'.encode())
    file.write(f'<classifier name="Activity" keys="{XES_ACTIVITY}"/>\n'.encode())
    case = table[XES_CASE]
    trace_columns = [name for name in table.columns if name.startswith("case:")]
    starts, stops = case.ne_missing(case.shift(1)), case.ne_missing(case.shift(-1))
    trace_columns = [name for name in trace_columns if (starts | table[name].eq_missing(table[name].shift(1))).all()]
    trace = [_format_attribute(table[name], name.removeprefix("case:"), "  ") for name in trace_columns]
    event = [_format_attribute(table[name], name, "    ") for name in table.columns if name not in trace_columns]
    start_tag = pl.concat_str(pl.lit("<trace>\n"), *trace, ignore_nulls=True)
    element = pl.concat_str(pl.lit("  <event>\n"), *event, pl.lit("  </event>\n"), ignore_nulls=True)
    for start in range(0, table.height, _SLICE_ROWS):
        opening = pl.when(starts.slice(start, _SLICE_ROWS)).then(start_tag)
        closing = pl.when(stops.slice(start, _SLICE_ROWS)).then(pl.lit("</trace>\n"))
        text = pl.concat_str(opening, element, closing, ignore_nulls=True)
        file.write(table.slice(start, _SLICE_ROWS).select(text.str.join("").cast(pl.Binary)).item())
    file.write(b"</log>\n")


def _format_attribute(column: pl.Series, key: str, indent: str) -> pl.Expr:
    value = pl.col(column.name)
    if column.dtype in (pl.Datetime, pl.Date):
        tag, value = "date", value.cast(pl.Datetime("us", "UTC")).dt.strftime("%Y-%m-%dT%H:%M:%S%.f+00:00")
    elif column.dtype.is_numeric() or column.dtype == pl.Boolean:
        tag = "int" if column.dtype.is_integer() else "float" if column.dtype.is_numeric() else "boolean"
    else:
        is_date = key != XES_ACTIVITY and column.cast(pl.String).str.contains(_ISO_TIME).all()
        tag, value = "date" if is_date else "string", value.cast(pl.String).str.replace_many(_ESCAPES)
    start = f'{indent}<{tag} key="{key.translate(str.maketrans(_ESCAPES))}" value="'
    return pl.concat_str(pl.lit(start), value.cast(pl.String), pl.lit('"/>\n'))


def _format_iso_times(times: pl.Series) -> pl.Series:
    digits = 3 if (times.dt.microsecond() % 1000 == 0).all() else 6
    return times.dt.strftime(f"%Y-%m-%dT%H:%M:%S%.{digits}f+00:00")


def _cast_column(column: pl.Series, tags: set[str]) -> pl.Series:
    """Cast `column` to the numeric or boolean type in `tags`. Dates stay text, so that each keeps its offset."""
    if tags == {"boolean"} and column.is_in(["true", "false"]).all():
        return column == "true"
    if len(tags) == 1 and column.name not in (XES_CASE, XES_ACTIVITY) and (dtype := _TYPES.get(min(tags))):
        numbers = column.cast(dtype, strict=False)
        return numbers if numbers.count() == column.count() else column
    return column


class _XesParser:
    """Parses the attributes of a file's traces and events."""

    def __init__(self, input_file: InputFile) -> None:
        self.traces: list[dict[str, Any]] = []
        self.events: list[dict[str, Any]] = []
        self.trace_indices: list[int] = []
        self.lines: list[int] = []
        self.tags: defaultdict[str, set[str]] = defaultdict(set)
        self._name = input_file.name
        self._element_stack: list[tuple[dict[str, Any] | None, str]] = [(None, "")]
        """For each open element, the row that receives its attributes, and the prefix of their names."""
        declared = re.match(rb"""<\?xml[^>]*encoding=["'](?!(?i:utf))([\w-]+)""", input_file.content)
        if declared:
            input_file = replace(input_file, buffer=input_file.content, encoding=declared[1].decode())
        self._parser = expat.ParserCreate("utf-8")
        self._parser.StartElementHandler = self._start_element
        self._parser.EndElementHandler = lambda _: self._element_stack.pop()
        self._parser.EntityDeclHandler = self._reject_entities
        self._parser.AttlistDeclHandler = self._reject_entities
        try:
            self._parser.Parse(input_file.text.lstrip(), True)
        except expat.ExpatError as error:
            cause = expat.ErrorString(error.code)
            raise InputError(f"{self._name}, line {error.lineno:,}: broken XML ({cause}). Export it again.") from None

    def _start_element(self, tag: str, attributes: dict[str, str]) -> None:
        row, prefix = self._element_stack[-1]
        if len(self._element_stack) > MAX_NESTING_DEPTH:
            raise self._create_error(f"elements are nested more than {MAX_NESTING_DEPTH} deep. Flatten them")
        if ":" in tag:
            tag = tag.rpartition(":")[2]
        if row is not None and "key" in attributes:
            key = prefix + attributes["key"]
            if key in row:
                key = f"{key}_{len(row)}"
            if "value" in attributes:
                row[key] = attributes["value"]
                self.tags[key].add(tag)
            prefix = key + "."
        elif tag == "trace":
            self.traces.append(row := {})
            prefix = "case:"
        elif tag == "event":
            if row is None and (not self.trace_indices or self.traces[-1] != {XES_CASE: ""}):
                self.traces.append({XES_CASE: ""})  # For the events outside any trace.
            self.events.append(row := {})
            self.trace_indices.append(len(self.traces) - 1)
            self.lines.append(self._parser.CurrentLineNumber)
            prefix = ""
        self._element_stack.append((row, prefix))

    def _reject_entities(self, *_: object) -> None:
        raise self._create_error("XES needs no entities or defaults, and they can expand without limit. Remove them")

    def _create_error(self, message: str) -> InputError:
        return InputError(f"{self._name}, line {self._parser.CurrentLineNumber:,}: {message}.")
