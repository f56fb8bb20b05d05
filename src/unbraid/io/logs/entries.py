"""Split raw text into entries, and give each its time, template and fields."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import polars as pl
from numpy.typing import NDArray

from unbraid._events import ReadOptions, Symbol
from unbraid._events.fields import Field
from unbraid._events.reading import ReadWarning
from unbraid.io.logs.continuations import classify_shapes, find_entry_starts
from unbraid.io.logs.envelopes import FIELD_COLUMNS, Unwrapped, may_have_envelopes, unwrap_lines
from unbraid.io.logs.fields import (
    SparseColumn,
    extract_values,
    is_pattern,
    list_name_variants,
    match_pattern,
    merge_columns,
    search_lines,
    to_sparse_column,
)
from unbraid.io.logs.messages import (
    MESSAGE_MARKER,
    METHODS,
    REQUEST_STYLE,
    ParsedLine,
    mask_identifiers,
    mask_message,
    parse_line,
)
from unbraid.io.logs.records import extract_record_values, strip_replica_suffix
from unbraid.io.logs.shapes import (
    Lines,
    Shapes,
    find_shapes,
    get_timestamp_layout,
    normalize_text,
    protect_escaped_bytes,
    split_timestamp_prefix,
)
from unbraid.io.logs.templates import encode_messages
from unbraid.io.symbols import factorize_column
from unbraid.io.time_columns import AMBIGUOUS_DATE_MESSAGE, parse_time_column, parse_with_format
from unbraid.io.timestamps import DATE_ORDERS, NO_TIME, AmbiguousDateOrder, Times, parse_timestamps, shift_dates

_STATUS = r'" [0-9]{3}(?: |$)'
_REQUEST = r'^(\] "[A-Z]{3,7} [^\s?"]+)[^"]*" 000 [0-].*'
_QUOTED_ROUTE = rf'({METHODS}) "(/[^"\s]*)"'
_SHORT_CODE = r"(?:^|[\s|,;\x1e])((?:[A-Za-z][A-Za-z_.-]*)?[0-9]{1,3}(?:[_-][0-9]{1,3})?|0x[0-9A-Fa-f]{1,3})\s*$"
_KLOG_TIMESTAMP = re.compile(r"([IWEF])0000(?:0000)? ")
_FORM_COLUMNS = ["service", "severity", "level", "own_service", "is_syslog"]
_YEAR = 365.25 * 86_400 * 10**6

type Form = tuple[str, ParsedLine]
"""The layout of a timestamp, and a masked line."""


@dataclass(frozen=True)
class Structure:
    """The lines of a log without their envelopes, and the entry that each belongs to."""

    outer: Lines
    inner: Lines
    envelopes: Unwrapped | None
    shapes: Shapes
    kinds: NDArray[np.int32]
    """The LineKind flags of each shape."""
    starts: NDArray[np.int64]
    """For each line, the first line of its entry, or -1."""


@dataclass(frozen=True)
class Entries:
    """The entries of some raw text. An entry is a line and the lines that continue it."""

    lines: NDArray[np.int64]
    """The line on which each entry starts, counted from 0."""
    codes: NDArray[np.int32]
    symbols: list[Symbol]
    times: Times
    message_counts: Counter[str]
    forms: list[Form]
    form_indices: NDArray[np.int32]
    structure: Structure
    inner_lines: NDArray[np.int64]
    """The first line of each entry in `structure`."""
    timestamp_spans: NDArray[np.int64]
    """For each shape, the byte offsets at which its timestamp starts and stops."""

    def field(self, name: str) -> pl.Series:
        """For each entry, the field `name` (`pid`, `request_id`) or the match of a regular expression, or null."""
        rows = np.arange(len(self.lines))
        if is_pattern(name):
            # A pattern may refer to the envelope.
            has_envelopes = self.structure.envelopes is not None
            lines = Lines(normalize_text(self.structure.outer.text)) if has_envelopes else self.structure.inner
            return match_pattern(lines.gather(self.inner_lines), name)
        fields = self.extract_fields(variants := list_name_variants(name))
        field = next((fields[variant] for variant in variants if variant in fields), None)
        column = field.to_column(len(rows)) if field else pl.repeat(None, len(rows), dtype=pl.String, eager=True)
        if len(rows := column.is_null().arg_true().to_numpy()) and name.lower() not in ("level", "logger", "service"):
            column = column.scatter(rows, search_lines(self.get_messages(rows), name, allow_words=field is None))
        return column.alias(name)

    def extract_fields(self, names: Collection[str] | None = None, limit: int | None = None) -> dict[str, Field]:
        """Return the fields `names`, or all, of the first `limit` entries."""
        lines, inner = self.inner_lines[:limit], self.structure.inner
        header_names = {"level", "logger"}
        columns = {}
        if names is None or not header_names.issuperset(names):
            spans = np.empty((len(lines), 4), np.int64)
            spans[:, 0], spans[:, 3] = inner.offsets[lines], inner.offsets[lines + 1] - 1
            for index, offsets in enumerate(self.timestamp_spans.T, 1):
                spans[:, index] = spans[:, 0] + offsets[self.structure.shapes.indices[lines]]
            inner_names = names and {*names, *(name.removesuffix("_2") for name in names)}
            columns = extract_values(inner.text, spans, self.codes[:limit], self.symbols, inner_names)
        requested = [name for name in ("level", "logger", "service") if names is None or name in names]
        overrides = [{name: self._get_header_column(name, limit) for name in requested}]
        if self.structure.envelopes is not None:
            envelopes = self.structure.envelopes.columns
            if envelopes["record"].count() and (names is None or not header_names.issuperset(names)):
                overrides.insert(0, extract_record_values(envelopes["record"].gather(lines)))
            requested = [name for name in FIELD_COLUMNS if names is None or {name, f"{name}_2"}.intersection(names)]
            overrides.append({name: to_sparse_column(envelopes[name].gather(lines)) for name in requested})
        for override in overrides:
            for name, column in override.items():
                _add_column(columns, name, column)
        return {
            name: Field(name, rows, values, self.codes[rows])
            for name, (rows, values) in columns.items()
            if len(rows) and (names is None or name in names)
        }

    def get_messages(self, rows: NDArray[np.integer]) -> pl.Series:
        """The first line of each of `rows`, without its envelope."""
        return self.structure.inner.gather(self.inner_lines[rows]).str.strip_prefix(MESSAGE_MARKER)

    def get_entry_texts(self, rows: NDArray[np.integer]) -> pl.Series:
        """All lines of each of `rows`, as they are in the input."""
        distinct, inverse = np.unique(rows, return_inverse=True)
        members = np.flatnonzero(np.isin(self._line_owners, distinct, kind="table"))
        texts = self.structure.outer.gather(members).str.strip_suffix("\r")
        if len(members) > len(distinct):
            frame = pl.DataFrame({"entry": self._line_owners[members], "text": texts})
            texts = frame.group_by("entry").agg(pl.col("text").str.join("\n")).sort("entry")["text"]
        return texts.gather(inverse).alias("text")

    @cached_property
    def _line_owners(self) -> NDArray[np.int64]:
        """The entry of each line. A line with no entry above it goes with the nearest, and a directive with none."""
        starts, outer = self.structure.starts, self.structure.outer
        lines = np.where(starts >= 0, starts, np.arange(len(starts)))
        owners = np.maximum(np.searchsorted(self.inner_lines, lines, side="right") - 1, 0)
        if self.structure.envelopes is not None:
            owners[self.structure.envelopes.columns["is_directive"].to_numpy()] = -1
            owners[self.inner_lines] = np.arange(len(self.inner_lines))
        return owners[: len(owners) - (not outer.get_text(len(outer) - 1, len(outer)).strip(b"\r"))]

    def _get_header_column(self, name: str, limit: int | None) -> SparseColumn:
        values = pl.Series([getattr(line, name) or None for _, line in self.forms], dtype=pl.String)
        rows = np.flatnonzero(values.is_not_null().to_numpy()[self.form_indices[:limit]])
        return rows, values.gather(self.form_indices[rows])


def _add_column(columns: dict[str, SparseColumn], name: str, column: SparseColumn) -> None:
    """Put `column` over the values of `name`. The message's own pid and host are not those of the envelope."""
    if (own := columns.get(name)) is None:
        columns[name] = column
    elif name == "pid":
        columns[name] = merge_columns(own, column)
    else:
        columns[name] = merge_columns(column, own)
        if name in ("host", "instance", "stream") and (is_hidden := np.isin(own[0], column[0])).any():
            columns.setdefault(f"{name}_2", (own[0][is_hidden], own[1].filter(is_hidden)))


def match_lines(lines: Sequence[str], reading: ReadOptions) -> Entries:
    """Read a batch of raw lines with saved templates.

    Parameters
    ----------
    lines
        The lines. Those that continue an entry of an earlier batch give no event.
    reading
        The `reading` of a model.

    Returns
    -------
    Entries
        `lines`, `codes`, `symbols` and `times`. `field(reading.case)` gives the case of each entry.
    """
    return read_entries("\n".join(line.rstrip("\n") for line in lines).encode(errors="replace"), reading)


def read_entries(text: bytes, options: ReadOptions) -> Entries:
    """Find the entries of UTF-8 `text`. Their templates are those of `options`, or else learned."""
    structure, excluded = find_structure(text, options), np.empty(0, np.int64)
    while True:
        entries, samples = _build_entries(structure, options), structure.shapes.bucket_samples
        if not len(samples):
            return entries
        codes = np.full(len(structure.inner), -1, np.int32)
        codes[entries.inner_lines] = entries.codes
        if not (is_mixed := np.ptp(codes[samples], axis=1) > 0).any():
            return entries
        excluded = np.concatenate([excluded, samples[is_mixed, 0]])
        shapes = find_shapes(structure.inner, structure.inner.sample_shapes(), _get_time_pattern(options), excluded)
        structure = _build_structure(structure.outer, structure.inner, structure.envelopes, shapes, options)


def find_structure(text: bytes, options: ReadOptions) -> Structure:
    outer, normalized = Lines(text), normalize_text(text)
    normalized = normalized if options.is_legacy else protect_escaped_bytes(normalized)
    inner, excluded = outer if normalized is text else Lines(normalized), np.empty(0, np.int64)
    sample, time_pattern = inner.sample_shapes(), _get_time_pattern(options)
    if options.is_legacy or not (options.w3c_columns or may_have_envelopes(sample)):
        shapes = find_shapes(inner, sample, time_pattern, excluded)
        if options.is_legacy or not may_have_envelopes(shapes.texts):
            return _build_structure(outer, inner, None, shapes, options)
    envelopes = unwrap_lines(outer, inner, options.w3c_columns)
    shapes = find_shapes(envelopes.inner, envelopes.inner.sample_shapes(), time_pattern, excluded)
    return _build_structure(envelopes.outer, envelopes.inner, envelopes, shapes, options)


def _build_structure(
    outer: Lines, inner: Lines, envelopes: Unwrapped | None, shapes: Shapes, options: ReadOptions
) -> Structure:
    if envelopes is not None and envelopes.columns["is_syslog"].any():  # Ten digits there are an id, not an epoch.
        shapes = replace(shapes, prefixes=shapes.prefixes.set(shapes.prefixes.str.contains("^[^.:]*0{10}$"), ""))
    kinds = classify_shapes(shapes)
    streams = is_syslog = None
    if envelopes is not None and envelopes.has_writers:
        streams, is_syslog = envelopes.get_streams(), envelopes.columns["is_syslog"].to_numpy()
    starts = find_entry_starts(kinds[shapes.indices], options, streams, is_syslog)
    return Structure(outer, inner, envelopes, shapes, kinds, starts)


def _get_time_pattern(options: ReadOptions) -> str | None:
    return None if options.time_format in DATE_ORDERS else options.time_format


def _build_entries(structure: Structure, options: ReadOptions) -> Entries:
    shapes, inner, envelopes = structure.shapes, structure.inner, structure.envelopes
    lines = np.flatnonzero(structure.starts == np.arange(len(inner)))
    shape_indices = shapes.indices[lines]
    prefix_indices, prefixes = factorize_column(shapes.prefixes)
    leading_texts, timestamps = zip(
        *(split_timestamp_prefix(each, _get_time_pattern(options)) for each in prefixes), strict=True
    )
    # The first letter of a klog timestamp is its level.
    letters = [
        (match[1] if (match := _KLOG_TIMESTAMP.match(each)) and not options.is_legacy else "") for each in timestamps
    ]
    headers = mask_identifiers(pl.Series(leading_texts)) + pl.Series(letters) + "\n"
    headers += pl.Series(map(get_timestamp_layout, timestamps)) + "\n"
    rests = shapes.texts.str.strip_prefix(shapes.prefixes)
    if rests.str.starts_with('] "').any():  # The query, the referrer and the agent would make most requests distinct.
        rests = rests.str.replace(_REQUEST, '${1}" 0 0')
    if not options.is_legacy and rests.str.contains(' "/', literal=True).any():
        rests = rests.str.replace(_QUOTED_ROUTE, "${1} ${2}")
    rests = mask_identifiers(rests)
    form_indices, masked = factorize_column(headers.gather(prefix_indices) + rests)
    parts = [line.split("\n") for line in masked]
    form_indices = form_indices[shape_indices]
    if envelopes is None:
        forms = [_parse_form(before, layout, rest, options.is_legacy) for before, layout, rest in parts]
    else:
        forms, form_indices = _parse_enveloped_forms(parts, form_indices, envelopes.columns[_FORM_COLUMNS][lines])
    _restore_digits(forms, form_indices, inner, lines)
    messages = [line.text for _, line in forms]
    codes, symbols, counts = encode_messages(messages, form_indices, options, lambda: inner.gather(lines))

    spans = np.cumsum(
        [[len(each.encode()) for each in pair] for pair in zip(leading_texts, timestamps, strict=True)], axis=1
    )

    def read_inner_times() -> Times:
        indices = prefix_indices[shape_indices]
        return _read_inner_times(inner.text, inner.offsets[lines] + spans[indices, 0], indices, timestamps, options)

    if envelopes is None:
        times = read_inner_times()
    else:
        times = _read_envelope_times(envelopes.columns["time", "micros"][lines], options)
        if times.basis or _get_time_pattern(options) or (times.values == NO_TIME).any():
            times = _merge_times(times, read_inner_times(), options)
    input_lines = lines if envelopes is None else envelopes.line_indices[lines]
    return Entries(
        input_lines, codes, symbols, times, counts, forms, form_indices, structure, lines, spans[prefix_indices]
    )


def _parse_form(before: str, layout: str, rest: str, is_legacy: bool = False) -> Form:
    is_syslog = layout.startswith("a 0 0") or layout.endswith("+")
    return ("[" if before.endswith("[") else "") + layout, parse_line(before, rest, is_syslog, is_legacy)


def _parse_enveloped_forms(
    parts: list[list[str]], indices: NDArray[np.int32], envelopes: pl.DataFrame
) -> tuple[list[Form], NDArray[np.int32]]:
    """A form for each distinct pair of a masked line, `parts[indices[i]]`, and what its envelope says."""
    keys = pl.DataFrame({"index": indices}).hstack(envelopes)
    first_rows, form_indices = _factorize_rows(keys)
    forms = []
    for index, service, severity, level, own_service, is_syslog in keys[first_rows].iter_rows():
        before, layout, rest = parts[index]
        layout, line = _parse_form(before, layout, rest)
        has_header = line.style or rest.startswith(MESSAGE_MARKER) or (layout and " " not in before.strip())
        is_shared = is_syslog and service and not has_header
        if is_shared:  # Several programs may write it, and then they share a template.
            line = ParsedLine(mask_message(f"{before}{'0' * bool(layout)}{rest}"), service.replace(" ", "-"))
        if severity in ("WARN", "ERROR", "FATAL") and not (line.level or level or line.style):
            line = line._replace(alert=severity)
        writer = service or line.service or (own_service and strip_replica_suffix(own_service))
        line = line._replace(
            service=writer, level=level or line.level or severity, is_separate=bool(service and not is_shared)
        )
        forms.append(("syslog" if is_shared else layout, line))
    return forms, form_indices


def _factorize_rows(frame: pl.DataFrame) -> tuple[NDArray[np.uint32], NDArray[np.int32]]:
    """The first of each distinct row of `frame`, and each row's index among those."""
    hashes = frame.select(pl.all().to_physical()).hash_rows()
    first_rows = hashes.arg_unique().to_numpy()
    distinct = hashes.to_numpy()[first_rows]
    order = np.argsort(distinct).astype(np.int32)
    return first_rows, order[np.searchsorted(distinct[order], hashes.to_numpy())]


def _restore_digits(forms: list[Form], form_indices: NDArray[np.int32], inner: Lines, lines: NDArray[np.int64]) -> None:
    """Add forms that keep the status of a request, and the digits of a message that is only a code such as `E12`."""
    masks = {
        _STATUS: [line.style == REQUEST_STYLE for _, line in forms],
        _SHORT_CODE: [line.is_value for _, line in forms],
    }
    selections = {pattern: np.flatnonzero(np.array(mask)[form_indices]) for pattern, mask in masks.items() if any(mask)}
    for pattern, rows in selections.items():
        codes, matches = factorize_column(inner.gather(lines[rows]).str.extract_all(pattern).list.first())
        rows, codes = rows[codes >= 0], codes[codes >= 0]
        pairs, inverse = np.unique(form_indices[rows].astype(np.int64) * len(matches) + codes, return_inverse=True)
        form_indices[rows] = len(forms) + inverse
        for form, code in (divmod(pair, len(matches)) for pair in pairs.tolist()):
            (layout, line), digits = forms[form], matches[code].strip(' \t|,;"\x1e')
            forms.append((layout, line._replace(message=f"{line.message} {digits}" if pattern is _STATUS else digits)))


def _read_inner_times(
    text: bytes, starts: NDArray[np.int64], indices: NDArray[np.int32], shapes: Sequence[str], options: ReadOptions
) -> Times:
    """Parse the timestamps that begin at `starts` in `text` and have the shapes `shapes[indices]`."""
    if pattern := _get_time_pattern(options):
        stops = starts + np.array([len(shape.encode()) for shape in shapes])[indices]
        cells = [text[start:stop].decode() for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)]
        return Times(parse_with_format(pl.Series(cells, dtype=pl.String), pattern), pattern)
    codes, distinct = factorize_column(pl.Series(shapes))
    try:
        return parse_timestamps(text, starts, codes[indices], distinct.to_list(), options.time_format, in_log=True)
    except AmbiguousDateOrder as error:
        start = starts[error.args[0]]
        return _reject_ambiguous_dates(len(starts), text[start : start + len(shapes[indices[error.args[0]]])].decode())


def _reject_ambiguous_dates(count: int, example: str) -> Times:
    template = "The times were not used: {example!r} " + AMBIGUOUS_DATE_MESSAGE
    return Times(
        np.full(count, NO_TIME), warning=ReadWarning("ambiguous_dates", template, details={"example": example})
    )


def _read_envelope_times(envelopes: pl.DataFrame, options: ReadOptions) -> Times:
    micros, texts = envelopes["micros"].fill_null(NO_TIME).to_numpy(), envelopes["time"]
    if not texts.count():
        return Times(micros)
    try:
        times = parse_time_column(texts, options.time_format if options.time_format in DATE_ORDERS else None)
    except AmbiguousDateOrder as error:
        times = _reject_ambiguous_dates(len(texts), texts[error.args[0]])
    return replace(times, values=np.where(times.values == NO_TIME, micros, times.values), nanoseconds=None)


def _merge_times(outer: Times, inner: Times, options: ReadOptions) -> Times:
    """Prefer the time of the envelope, unless the user gave a pattern. The inner lines supply a missing year."""
    has_outer, has_inner = outer.values != NO_TIME, inner.values != NO_TIME
    lacks_year = (outer.basis or "").endswith("years") and inner.basis is None
    if lacks_year and len(dated := np.flatnonzero(inner.values > 10 * _YEAR)):
        rows = np.flatnonzero(has_outer)
        nearest = dated[np.minimum(np.searchsorted(dated, rows), len(dated) - 1)]
        years = float(np.median(inner.values[nearest] - outer.values[rows])) / _YEAR if len(rows) else 0.5
        if abs(years - round(years)) < 0.1:
            shifted = shift_dates(np.where(has_outer, outer.values, 0), round(years), "years")
            outer = Times(np.where(has_outer, shifted, NO_TIME))
    uses_outer = has_outer & ~(has_inner & bool(_get_time_pattern(options)))
    main = outer if (uses_outer | ~has_inner).all() and (has_outer.any() or outer.warning) else inner
    main = replace(main, warning=main.warning or outer.warning, basis=main.basis or outer.basis)
    values = np.where(uses_outer, outer.values, inner.values)
    return replace(main, values=values, order=inner.order or outer.order, nanoseconds=None)
