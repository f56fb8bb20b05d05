"""`read` and `as_events`: files, frames and Python data to `Events` in memory."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Protocol

import msgspec
import numpy as np
from numpy.typing import NDArray

from unbraid._events import Events, InputFiles, ReadOptions
from unbraid._progress import log_progress
from unbraid.errors import InputError
from unbraid.io.formats import FORMATS, REGISTRY, TABULAR_FORMATS, detect_formats, import_format
from unbraid.io.input_file import InputFile, format_file_names
from unbraid.io.symbols import convert_array, convert_list, encode_column, order_alphabet

if TYPE_CHECKING:
    import polars as pl

    from unbraid.io.ordering import ParsedEvents

type Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
type Data = Events | str | os.PathLike[str] | Sequence[Any] | NDArray[Any] | pl.Series | pl.DataFrame
"""Events, paths, a list of symbols, a list of such lists, an array, or a pandas or Polars series or frame."""

_DATA_SUFFIXES = (".log", ".txt", ".parquet", ".xlsx", *(end for each in REGISTRY.values() for end in each.suffixes))


class HasReadOptions(Protocol):
    """A model, or events, that record how their data was read."""

    @property
    def reading(self) -> ReadOptions | None: ...


def read(
    source: Any,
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
) -> Events:
    """Read events from files (plain or compressed), standard input (`-`), or a pandas or Polars data frame.

    Parameters
    ----------
    source
        A path, a list of paths, a pattern such as `logs/*.log`, or a data frame.
    event
        The column that holds the event, or several to join. By default, the one plausible column.
    time
        The column by which to sort events. By default, a column that evidently holds times.
    case
        The column that identifies an event's sequence. For a raw log, a field such as `pid` or `request_id`, or a
        regular expression. For several files, `file` makes each a sequence.
    format
        One of `unbraid.io.FORMATS`. By default it is detected.
    time_format
        `day-first`, `month-first`, `year-first` or a `strptime` pattern. Common formats need none.
    like
        A model whose columns, templates and time format apply.
    template
        Templates that take precedence over learned ones, with `<*>` for any text, such as `Login of <*> failed`.
    sheet
        The sheet of a workbook. By default, the one with the most rows.
    encoding
        The encoding of text that is not Unicode, such as `cp1250`. By default it is detected.

    Returns
    -------
    Events
        All events of the input. `notes` lists what was assumed or skipped.
    """
    options = build_read_options(
        like, format, event=event, time=time, case=case, time_format=time_format, template=template, sheet=sheet
    )
    if isinstance(source, str | os.PathLike | list | tuple):
        log_progress("reading")
        input_files = open_input_files(source, encoding)
        return read_input_files(input_files, detect_formats(input_files, options, format), options)
    if not hasattr(type(source), "columns"):
        name = type(source).__name__
        raise InputError(f"read takes a path or a data frame, not a {name}. Other functions take it directly.")
    from unbraid.io.ordering import Timeline
    from unbraid.io.table import parse_data_frame

    return Timeline(is_single_file=True).order_batch(parse_data_frame(source, _set_format(options, "csv")), options)


def as_events(data: Data, *, like: ReadOptions | msgspec.UnsetType | None = msgspec.UNSET) -> Events:
    """Convert any supported data to `Events`. A `str` is always a path; None, NaN and empty text are breaks.

    `like` holds the read options of the model that the data is for. It is omitted for training data.
    """
    if like and like.bins is not None and not (is_path_input(data) or hasattr(data, "columns")):
        from unbraid.io.binning import bin_data

        return bin_data(data, like)
    if isinstance(data, Events):
        return data
    if isinstance(data, np.ndarray):
        return convert_array(data)
    untyped: Any = data
    if is_path_input(data) or hasattr(data, "columns"):
        return read(untyped, like=like or None)
    if type(data).__module__.startswith("polars") and not untyped.dtype.is_nested():
        return Events.from_codes(*encode_column(untyped))
    if type(data).__module__.startswith("pandas") and hasattr(data, "to_numpy"):
        if untyped.dtype == "category":
            return order_alphabet(convert_list(list(untyped)), untyped.dtype.categories)
        values = untyped.to_numpy() if isinstance(untyped.dtype, np.dtype) else untyped.to_numpy(object)
        return convert_list(values.tolist()) if values.dtype == object else convert_array(values)
    if not isinstance(data, Iterable) or isinstance(data, bytes | Mapping | Set):
        raise InputError(f"A {type(data).__name__} is not a stream of events. Pass a path, list, array or series.")
    items = data if isinstance(data, list | tuple) else list(data)
    events = convert_list(items)
    if like is msgspec.UNSET and len(items) > 1 and isinstance(items[0], str):
        _check_not_character_sequences(events)
    return events


def is_path_input(data: object) -> bool:
    """Whether `data` names files. A list of strings does if they are distinct, and all are named like data files."""
    if not isinstance(data, list | tuple) or not data:
        return isinstance(data, str | os.PathLike)
    if isinstance(data[0], os.PathLike):
        return True
    if not all(isinstance(item, str | os.PathLike) and _is_data_file_name(os.fspath(item)) for item in data):
        return False
    return len(set(data)) == len(data)


def build_read_options(
    like: HasReadOptions | ReadOptions | None, format: str | None, **arguments: str | Sequence[str] | None
) -> ReadOptions:
    """Return the options of the model `like`, overridden by `format` and `arguments`."""
    if format is not None and format not in FORMATS:
        raise InputError(f"There is no format {format!r}. Choose one of {', '.join(FORMATS)}.")
    options = (like if like is None or isinstance(like, ReadOptions) else like.reading) or ReadOptions(format="")
    for name, value in arguments.items():
        is_list = name in ("event", "template") and isinstance(value, list | tuple)
        if value is not None and not all(isinstance(item, str) for item in (value if is_list else [value])):
            raise InputError(f"{name}= takes a name, not a {type(value).__name__}. Pass a str.")
        if value and name in ("event", "template"):
            arguments[name] = (value,) if isinstance(value, str) else tuple(value)
    arguments |= {"overrides": arguments.pop("template", None), "format": format}
    if arguments.get("event") and arguments["event"] != options.event:
        options = msgspec.structs.replace(options, as_written=False)
    return msgspec.structs.replace(options, **{name: value for name, value in arguments.items() if value})


def open_input_files(source: Any, encoding: str | None) -> list[InputFile]:
    """Return each file that `source` names, once. `source` is a path, a pattern or a list of them."""
    paths = [source] if isinstance(source, str | os.PathLike) else source
    if not paths or not all(isinstance(path, str | os.PathLike) for path in paths):
        raise InputError(
            "read takes a path, a list of paths or a data frame. Other functions take other data directly."
        )
    input_files = {}
    for path in (str(os.fspath(each)) for each in paths):
        if not path or "\0" in path:
            raise InputError(f"{path!r} is not the name of a file. Check the path.")
        is_pattern = "*" in path and not os.path.lexists(path)
        for match in (sorted(glob.glob(os.path.expanduser(path))) if is_pattern else []) or [path]:
            input_file = InputFile.open(match, encoding)
            input_files[input_file.path] = input_file
    return list(input_files.values())


def read_input_files(input_files: Sequence[InputFile], formats: Sequence[str], options: ReadOptions) -> Events:
    """Parse whole files, and order their events."""
    from unbraid.io.ordering import Timeline

    timeline = Timeline(is_single_file=len(input_files) == 1)
    return timeline.order_batch(parse_input_files(input_files, formats, options), options)


def parse_input_files(input_files: Sequence[InputFile], formats: Sequence[str], options: ReadOptions) -> ParsedEvents:
    """Parse whole files or one chunk. Every reading path ends here."""
    from unbraid.io.binning import bin_data
    from unbraid.io.ordering import ParsedEvents
    from unbraid.io.table import parse_tables

    format, separator = formats[0], ","
    options = _set_format(options, format)
    if format in TABULAR_FORMATS:
        tables = [import_format(name).load(file, options) for file, name in zip(input_files, formats, strict=True)]
        parsed, separator = parse_tables(tables, options), tables[0].separator
    elif options.event or options.time or (options.case and format != "log"):
        remedy = "Its events are templates, which --template changes" if format == "log" else "Name none"
        raise InputError(f"{input_files[0].name} is read as {format}, which has no columns. {remedy}, or pass a table.")
    else:
        events, times = import_format(format).parse(input_files, options)
        events = events if options.bins is None else bin_data(events, options)
        parsed = ParsedEvents.from_entries(events, times, format_file_names(input_files))
    events = parsed.events
    paths = tuple(input_file.path for input_file in input_files if input_file.path)
    files = InputFiles(paths, events.files.separator if events.files else separator, set(formats) == {"csv"})
    warnings = (*events.warnings, *filter(None, (input_file.encoding_warning for input_file in input_files)))
    return parsed._replace(events=replace(events, files=files, warnings=warnings))


def _set_format(options: ReadOptions, format: str) -> ReadOptions:
    """Return `options` with `format`, unless they ask for the wide layout of a table."""
    if format in TABULAR_FORMATS and options.format == "wide":
        return options
    if format in TABULAR_FORMATS and options.format == "log":  # The model's time format applies to raw lines.
        return msgspec.structs.replace(options, format=format, time_format=None)
    return msgspec.structs.replace(options, format=format)


def _is_data_file_name(name: str) -> bool:
    stem = re.sub(r"(?:\.(?:gz|bz2|xz|zst|zip|\d+))+$", "", name.lower())
    return stem.endswith(_DATA_SUFFIXES) or (os.path.isabs(name) and stem != name.lower() and os.path.isfile(name))


def _check_not_character_sequences(events: Events) -> None:
    """Refuse a list such as `["AACGT", "ACCGT"]`, in which each string would be a symbol that occurs once."""
    strings = [symbol for symbol in events.symbols if isinstance(symbol, str) and symbol.isalpha()]
    if len(strings) < len(events):
        return
    from unbraid.io.formats.lines import are_character_sequences

    if all(re.fullmatch(r"(?i)[ACGTUN]{4,}", string) for string in strings) or are_character_sequences(strings):
        raise InputError(
            f"Each string of the list, such as {strings[0]!r:.30}, would be one symbol that occurs once. For a symbol "
            "per character, pass [list(s) for s in strings]. To keep whole strings as symbols, pass [strings]."
        )
