"""JSON Lines and JSON logs: one object per line, or one array of objects."""

import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cache
from itertools import batched, chain
from operator import attrgetter
from typing import Any, BinaryIO

import msgspec
import numpy as np
import polars as pl

from unbraid._arrays import Int64Array
from unbraid._events import ReadOptions
from unbraid._events.fields import make_unique_name, normalize_name
from unbraid._events.reading import ReadWarning
from unbraid.errors import InputError
from unbraid.io.input_file import InputFile, NoEventsError, split_lines
from unbraid.io.limits import MAX_NESTING_DEPTH, check_line_lengths, check_table_size
from unbraid.io.roles import choose_columns, list_required_columns
from unbraid.io.table import SAMPLE_ROWS, Table

_SLICE_ROWS = 1 << 14
_MARKUP_LINE = r"^\s*(?://|#|```|~~~)"
"""A comment or a code fence, which is never an event."""
_MAX_DOTS = 5
"""A column name with n dots has 2**n possible nestings."""


def load(input_file: InputFile, options: ReadOptions) -> Table:
    """Parse a row from each object. Nested keys become columns such as `http.method`, and lists become JSON text."""
    name = input_file.name
    if not input_file.is_chunk and is_single_document(input_file) and (array := _decode_array(input_file)):
        sample = _build_frame(name, array[:SAMPLE_ROWS])
        return Table.from_frame(name, _build_frame(name, array, _get_symbol_columns(sample, options, name)))
    check_line_lengths(name, input_file.text, input_file.line_offset)
    all_lines = split_lines(input_file.text)
    stripped = all_lines.str.strip_chars_start(" \t\ufeff\0")
    is_object = stripped.str.starts_with("{")
    texts, starts = stripped.filter(is_object), np.flatnonzero(is_object.to_numpy())
    lines = starts + 1 + input_file.line_offset
    text_lines = (~is_object & (stripped.str.len_bytes() > 0)).arg_true().to_numpy()
    if not len(texts):
        raise NoEventsError(f"{name}: no line holds a JSON object. Pass one per event, or set the format.")

    # A strided sample would miss a key that recurs with the same period.
    indices = np.sort(np.random.default_rng(0).choice(len(texts), min(len(texts), SAMPLE_ROWS), replace=False))
    sample = _build_frame(name, _decode_objects(name, texts.gather(indices), lines[indices]))
    present = set(map(normalize_name, sample.columns))
    named = filter(None, (*options.event, options.time, options.case if options.case != "file" else None))
    if absent := [column for column in named if normalize_name(column) not in present]:
        if input_file.is_chunk:  # The file has these keys, though this chunk may not.
            sample = sample.with_columns(pl.lit(None, pl.String).alias(column) for column in absent)
        elif len(texts) > SAMPLE_ROWS:
            sample = _build_frame(name, _decode_objects(name, texts, lines))
    symbol_columns = _get_symbol_columns(sample, options, name)
    frame = _extract_columns(name, texts, lines, list_required_columns(sample, options, name), symbol_columns)
    load_full_table = cache(lambda: _build_frame(name, _decode_objects(name, texts, lines), symbol_columns))
    table = Table(name, sample, frame, load_full_table, lines)
    return _add_text_lines(table, all_lines, text_lines, symbol_columns, input_file) if len(text_lines) else table


def write(tables: Iterator[pl.DataFrame], file: BinaryIO) -> None:
    """Write one object per row of `tables`."""
    for table in tables:
        file.writelines(rows.write_ndjson().encode() for rows in table.iter_slices(_SLICE_ROWS))


def is_single_document(input_file: InputFile) -> bool:
    """Whether the file starts like one JSON value that holds all events, and so cannot be chunked by lines."""
    head = "\n".join(line for line in input_file.head_lines if not re.match(_MARKUP_LINE, line)).lstrip()
    is_json = input_file.suffix == ".json" and head.startswith(("[", "{")) and not re.match(r"\{.*\}\s*\n\s*\S", head)
    return is_json or re.match(r"\[\s*[{\]]", head) is not None


def build_frame_from_records(
    records: Iterable[Mapping[str, Any]], name: str, text_columns: Collection[str] = ()
) -> pl.DataFrame:
    """Build a column for each key of `records`. In `text_columns`, a mix of integers and floats becomes text."""
    columns: dict[str, list[Any]] = {}
    row_count = 0
    for batch in batched(records, 1024, strict=False):
        keys = dict.fromkeys(chain.from_iterable(batch))
        check_table_size(name, row_count + len(batch), len(columns | keys))
        for key in keys:
            column = columns.setdefault(key, [])
            column += [None] * (row_count - len(column))
            column += [record.get(key) for record in batch]
        row_count += len(batch)
    if not columns:
        raise NoEventsError(f"{name} has no event with any value. Pass a file that holds events.")
    padded = ((key, cells + [None] * (row_count - len(cells))) for key, cells in columns.items())
    return pl.DataFrame([_build_series(key, cells, key in text_columns) for key, cells in padded])


def _add_text_lines(
    table: Table, all_lines: pl.Series, text_lines: Int64Array, symbol_columns: list[str], input_file: InputFile
) -> Table:
    """Add the lines that are not JSON. One that starts a log entry, such as `Killed`, becomes a row of its own.

    Its text is the event, and it takes the time of the row above. Any other line joins that row, in `other_lines`.
    """
    from unbraid.io.logs.continuations import find_foreign_entries

    assert table.lines is not None
    object_lines = table.lines - 1 - input_file.line_offset
    is_object = np.zeros(len(all_lines), bool)
    is_object[object_lines] = True
    is_entry = find_foreign_entries(all_lines, is_object) & bool(symbol_columns)
    is_entry[text_lines] &= ~all_lines.gather(text_lines).str.contains(_MARKUP_LINE).to_numpy()
    row_lines, other_lines = np.flatnonzero(is_object | is_entry), text_lines[~is_entry[text_lines]]
    source_rows = np.searchsorted(object_lines[1:], row_lines, side="right")
    is_record, row_texts = pl.Series(is_object[row_lines]), all_lines.gather(row_lines).str.strip_chars()
    time_columns = [column for column in table.frame.columns if column not in symbol_columns]

    def insert_rows(frame: pl.DataFrame) -> pl.DataFrame:
        if is_record.all():
            return frame
        frame = frame[source_rows]
        frame = frame.with_columns(pl.when(is_record).then(pl.exclude(time_columns)).name.keep())
        event = symbol_columns[0]
        cells = frame[event].cast(pl.String) if event in frame.columns else None
        return frame.with_columns(pl.when(is_record).then(cells).otherwise(row_texts).alias(event))

    @cache
    def load_full_table() -> pl.DataFrame:
        rows = insert_rows(table.load_full_table())
        if not len(other_lines):
            return rows
        owners = np.searchsorted(row_lines[1:], other_lines)
        texts = pl.DataFrame({"row": owners, "text": all_lines.gather(other_lines)})
        joined = texts.group_by("row").agg(pl.col("text").str.join("\n")).sort("row")
        column = pl.repeat(None, len(rows), dtype=pl.String, eager=True).scatter(joined["row"], joined["text"])
        return rows.with_columns(column.alias(make_unique_name("other_lines", rows.columns)))

    template = "{count:,} lines are not JSON, and were "
    warnings = (
        ReadWarning("non_json_lines", template + "kept with the row above.", len(other_lines)),
        ReadWarning("text_entries", template + "read as events.", int(is_entry.sum())),
    )
    result = replace(table, frame=insert_rows(table.frame), lines=row_lines + 1 + input_file.line_offset)
    return replace(result, load_full_table=load_full_table, warnings=tuple(each for each in warnings if each.count))


def _build_series(name: str, cells: list[Any], is_text: bool) -> pl.Series:
    """Cells of mixed types become text, except that integers and floats become floats unless `is_text`."""
    if name == "*" or (name.startswith("^") and name.endswith("$")):  # Polars would expand it.
        name += "_"
    name, types = name or "column", set(map(type, cells)) - {type(None)}
    if types == {int, float} and not is_text and all(type(cell) is not int or abs(cell) <= 2**53 for cell in cells):
        return pl.Series(name, cells, pl.Float64, strict=False)
    if len(types) == 1 and (types != {int} or all(cell is None or -(2**63) <= cell < 2**63 for cell in cells)):
        return pl.Series(name, cells)
    return _build_text_series(name, cells)


def _build_text_series(name: str, cells: list[Any]) -> pl.Series:
    try:
        return pl.Series(name, cells, pl.String)
    except TypeError:
        texts = [cell if cell is None or isinstance(cell, str) else str(cell).lower() for cell in cells]
        return pl.Series(name, texts, pl.String)


def _get_symbol_columns(sample: pl.DataFrame, options: ReadOptions, name: str) -> list[str]:
    """Return the event and case columns, in which 7 and 7.0 are different values."""
    try:
        roles = choose_columns(sample, options, name)
    except InputError:  # `parse_tables` reports it.
        return []
    return [*roles.event, *filter(None, [roles.case])]


def _decode_array(input_file: InputFile) -> list[Any] | None:
    """Return the objects of a file that is one JSON value: an array, or an object with one array of objects."""
    text = input_file.text
    if not text.lstrip().startswith((b"[", b"{")):
        text = re.sub(_MARKUP_LINE.encode() + b".*", b"", text, flags=re.MULTILINE)
    try:
        value = _decode_json(text)
    except (ValueError, RecursionError) as error:
        if b"\n{" in text:  # JSON Lines, whose parser locates the error.
            return None
        raise InputError(f"{input_file.name} is broken JSON ({error}). Check that the file is complete.") from None
    if isinstance(value, dict):
        arrays = [each for each in value.values() if isinstance(each, list) and each and isinstance(each[0], dict)]
        value = arrays[0] if len(arrays) == 1 else [value]
    if not value or not all(isinstance(each, dict) for each in value):
        raise InputError(f"{input_file.name}: the JSON array must hold an object for each event. Convert its items.")
    return list(value)


def _decode_json(text: str | bytes) -> Any:
    try:
        return msgspec.json.decode(text)
    except msgspec.DecodeError:  # Unlike msgspec, `json` accepts the NaN that Python's loggers write.
        value = json.loads(text, strict=False, parse_constant=lambda _: None)
        return json.loads(json.dumps(value, ensure_ascii=False).encode(errors="replace"))


def _decode_objects(name: str, texts: pl.Series, lines: Int64Array) -> Iterator[dict[str, Any]]:
    for index, text in enumerate(texts):
        try:
            yield _decode_json(text)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "too deep or too long")
            raise InputError(f"{name}, line {lines[index]:,}: broken JSON ({cause}). Fix or remove it.") from None


def _build_frame(name: str, objects: Iterable[dict[str, Any]], text_columns: Collection[str] = ()) -> pl.DataFrame:
    return build_frame_from_records((_flatten_object(name, each) for each in objects), name, text_columns)


def _flatten_object(name: str, value: dict[str, Any]) -> dict[str, Any]:
    return value if {dict, list}.isdisjoint(map(type, value.values())) else _add_cells(name, value, {}, "", 1)


def _add_cells(name: str, value: dict[str, Any], row: dict[str, Any], prefix: str, depth: int) -> dict[str, Any]:
    if depth > MAX_NESTING_DEPTH:
        raise InputError(f"{name}: objects are nested more than {MAX_NESTING_DEPTH} deep. Flatten them.")
    for key, cell in value.items():
        if type(cell) is dict and cell:
            _add_cells(name, cell, row, f"{prefix}{key}.", depth + 1)
        else:
            column = prefix + key if prefix + key not in row else make_unique_name(prefix + key, list(row))
            row[column] = msgspec.json.encode(cell).decode() if type(cell) in (list, dict) else cell
    return row


def _extract_columns(
    name: str, texts: pl.Series, lines: Int64Array, columns: list[str], text_columns: list[str]
) -> pl.DataFrame:
    """Return `columns`, with the cells that flattening whole objects gives."""
    slices: dict[str, list[pl.Series]] = {column: [] for column in columns}
    decode_columns = _create_column_decoder(columns)
    for start in range(0, len(texts), _SLICE_ROWS):
        batch = texts.slice(start, _SLICE_ROWS)
        if (values := decode_columns(batch)) is None:
            records = [_flatten_object(name, each) for each in _decode_objects(name, batch, lines[start:])]
            values = [[record.get(column) for record in records] for column in columns]
        for column, cells in zip(columns, values, strict=True):
            is_text = column in text_columns or type(cells[0]) is str
            slices[column].append(_build_text_series(column, cells) if is_text else _build_series(column, cells, True))
    return pl.DataFrame([_concatenate_series(each) for each in slices.values()])


def _concatenate_series(slices: list[pl.Series]) -> pl.Series:
    is_uniform = len({each.dtype for each in slices}) == 1
    return pl.concat(slices if is_uniform else [each.cast(pl.String) for each in slices])


def _create_column_decoder(columns: list[str]) -> Callable[[pl.Series], list[list[Any]] | None]:
    """Create a function that decodes only `columns` of some lines, or returns None if a cell is not a scalar."""
    if any(column.count(".") > _MAX_DOTS for column in columns):
        return lambda _: None
    paths = [_list_key_paths(column) for column in columns]
    attributes = {key: f"key_{index}" for index, key in enumerate(chain.from_iterable(chain.from_iterable(paths)))}
    try:
        decoder = msgspec.json.Decoder(_define_struct(list(chain.from_iterable(paths)), attributes))
    except ValueError:
        return lambda _: None

    def decode_columns(texts: pl.Series) -> list[list[Any]] | None:
        try:
            rows = decoder.decode_lines(texts.str.join("\n").item())
        except msgspec.DecodeError, RecursionError:
            return None
        values = []
        for alternatives in paths:
            found = (list(map(attrgetter(".".join(map(attributes.__getitem__, path))), rows)) for path in alternatives)
            cells = next(found)
            for others in found:
                if cells[0] is None and cells.count(None) == len(rows):
                    cells = others
                elif others.count(None) < len(rows):
                    if any(old is not None and new is not None for old, new in zip(cells, others, strict=True)):
                        return None  # Flattening gives the second cell a column of its own.
                    cells = [new if old is None else old for old, new in zip(cells, others, strict=True)]
            values.append(cells)
        return values if rows and len(rows) == len(texts) else None

    return decode_columns


def _list_key_paths(column: str) -> list[tuple[str, ...]]:
    """List the nestings that flatten to `column`: `a.b` is `{"a.b": 1}` or `{"a": {"b": 1}}`."""
    dots = [index for index, character in enumerate(column) if character == "."]
    return [(column,), *((column[:dot], *rest) for dot in dots for rest in _list_key_paths(column[dot + 1 :]))]


def _define_struct(paths: list[tuple[str, ...]], attributes: dict[str, str]) -> type[msgspec.Struct]:
    """Raises ValueError if a key is both a cell and an object, or has a character that msgspec does not support."""
    fields: list[Any] = []
    keys = dict.fromkeys(path[0] for path in paths)
    for key in keys:
        nested_paths = [path[1:] for path in paths if path[0] == key]
        if not any(nested_paths):
            fields.append((attributes[key], str | int | float | bool | None, None))
        elif all(nested_paths):
            nested = _define_struct(nested_paths, attributes)
            fields.append((attributes[key], nested, nested()))
        else:
            raise ValueError(key)
    return msgspec.defstruct("Row", fields, rename={attributes[key]: key for key in keys}, frozen=True, gc=False)
