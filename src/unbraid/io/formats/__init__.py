"""The registry of formats, and the detection of a file's format. Each is a module, which is imported on first use.

A tabular format has `load(input_file, options) -> Table` and `write(tables, file)`. Any other has
`parse(input_files, options) -> (events, times)`, and `write_part(events, keep, file)` for `write_parts`. A text format
that can be chunked has a boundary rule in `io.chunking`.
"""

import importlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Literal

from unbraid._events import ReadOptions
from unbraid.errors import InputError
from unbraid.io.input_file import InputFile


@dataclass(frozen=True)
class Format:
    """What the reading paths need to know of a format before they import its module."""

    suffixes: tuple[str, ...] = ()
    """The file suffixes that select it."""
    is_tabular: bool = False
    chunking: Literal["none", "rows", "sequential", "seekable"] = "none"
    """A large file is one chunk, is sliced by rows, is chunked from its start, or can also be entered at any offset."""
    is_followable: bool = False


REGISTRY = {
    "csv": Format((".csv", ".tsv", ".psv", ".tab"), is_tabular=True, chunking="seekable", is_followable=True),
    "jsonl": Format((".jsonl", ".ndjson", ".json"), is_tabular=True, chunking="seekable", is_followable=True),
    "parquet": Format(is_tabular=True, chunking="rows"),
    "xlsx": Format(is_tabular=True),
    "xes": Format((".xes",), is_tabular=True),
    "fasta": Format((".fa", ".fasta", ".fna", ".faa", ".ffn", ".fas", ".fq", ".fastq"), chunking="sequential"),
    "lines": Format(chunking="seekable", is_followable=True),
    "characters": Format(chunking="seekable", is_followable=True),
    "log": Format(chunking="seekable", is_followable=True),
}
FORMATS = (*REGISTRY, "wide")
"""`wide` is a layout of any tabular format, with one sequence per row."""
TABULAR_FORMATS = tuple(name for name, format in REGISTRY.items() if format.is_tabular)

_FORMAT_BY_SUFFIX = {suffix: name for name, format in REGISTRY.items() for suffix in format.suffixes}
_FORMAT_BY_MAGIC = {b"PAR1": "parquet", b"PK\3\4": "xlsx", b"\xd0\xcf\x11\xe0": "xlsx"}


def import_format(name: str) -> ModuleType:
    """Import the module of the format `name`. The import is deferred, because it loads Polars."""
    if name not in REGISTRY:
        raise InputError(f"The model's data was read as {name!r}, which this version cannot read. Upgrade unbraid.")
    return importlib.import_module(f"{__name__}.{'lines' if name == 'characters' else name}")


def detect_formats(input_files: Sequence[InputFile], options: ReadOptions, format: str | None) -> list[str]:
    """Return the format of each file, which is `format` if that is set. They must be equal, or all tabular."""
    format = None if format == "wide" else format  # A layout, in any tabular format.
    formats = [format or _detect_format(input_file, options) for input_file in input_files]
    for other in "log", "characters":  # A short file of either kind looks like symbols.
        if set(formats) == {other, "lines"}:
            return [other] * len(formats)
    for input_file, other in zip(input_files, formats, strict=True):
        if other != formats[0] and not {other, formats[0]} <= set(TABULAR_FORMATS):
            first = f"{input_files[0].name} is {formats[0]}"
            raise InputError(f"{first}, but {input_file.name} is {other}. Pass files of one kind.")
    return formats


def _detect_format(input_file: InputFile, options: ReadOptions) -> str:
    """Return the format of `input_file`. A model's `options.format` applies, unless the file evidently has another."""
    suffix = input_file.suffix
    if format := _FORMAT_BY_MAGIC.get(input_file.head_bytes[:4]):
        return format
    if suffix in (".parquet", ".xlsx") and b"\0" in input_file.head_bytes[:1000]:
        return suffix[1:]
    if options.format == "log" and not re.search(r'(?:^|[,\t{])"?event"?(?:$|[,\t:])', input_file.head_lines[0]):
        return "log"  # With that column it is a table of templates, as `-o` and `simulate` write it.
    if not (options.event or options.time or options.format) and _is_enveloped(input_file):
        return "log"
    if suffix in _FORMAT_BY_SUFFIX:
        return _FORMAT_BY_SUFFIX[suffix]
    if options.format in ("lines", "characters"):
        return options.format
    if options.format == "wide":
        return "jsonl" if "".join(input_file.head_lines).lstrip().startswith(("{", "[")) else "csv"
    if options.format == "log":
        return "csv" if _has_header(input_file, options) else "log"
    lines = [line for line in input_file.head_lines if line.strip()] or ["blank"]
    return _detect_by_syntax(lines, options) or _detect_by_content(input_file, lines, options)


def _is_enveloped(input_file: InputFile) -> bool:
    if _FORMAT_BY_SUFFIX.get(input_file.suffix, "jsonl") != "jsonl":
        return False
    from unbraid.io.logs.envelopes import is_enveloped  # Deferred, since its patterns are slow to compile.

    return is_enveloped(input_file.head_lines)


def _detect_by_syntax(lines: list[str], options: ReadOptions) -> str | None:
    if re.match(r"\s*(?:<\?xml|<!--|<log[ >])", lines[0]):
        return "xes"
    if 2 * sum(bool(re.match(r'\s*\{\s*"', line)) for line in lines) >= len(lines) or lines[0].startswith('[{"'):
        return "jsonl"
    is_sequence_file = re.match(r">.*\n[A-Za-z*-]+ *(?:\n|$)|@.*\n(?:[A-Za-z.*-]+\n)+\+", "\n".join(lines))
    return "fasta" if options.format == "fasta" or is_sequence_file else None


def _detect_by_content(input_file: InputFile, lines: list[str], options: ReadOptions) -> str:
    from unbraid.io.formats.lines import are_character_sequences

    has_log_suffix = input_file.suffix == ".log"
    if options.event or options.time:
        is_log = has_log_suffix and _are_timestamped(lines[:1]) and not re.search(r"[,;|\t]\D", lines[0])
        return "log" if is_log else "csv"
    if options.bins is None and _are_timestamped(lines[:1]):
        return "log"
    if _has_header(input_file, options):
        return "csv"
    if options.bins is not None:
        return "lines"
    if options.case or _are_timestamped(lines):
        return "log"
    if all(len(line.split()) == 1 for line in lines):
        return "characters" if are_character_sequences([line.strip() for line in lines]) else "lines"
    return "log" if has_log_suffix or 2 * sum(map(_is_message, lines)) > len(lines) else "lines"


def _has_header(input_file: InputFile, options: ReadOptions) -> bool:
    from unbraid.io.formats.csv_dialect import has_header

    return has_header(input_file, options)


def _are_timestamped(lines: list[str]) -> bool:
    import polars as pl

    from unbraid.io.logs.shapes import find_timestamp_prefixes, normalize_text
    from unbraid.io.timestamps import TO_SHAPE

    shapes = [normalize_text(line.encode()).translate(TO_SHAPE).decode() for line in lines if not line[0].isspace()]
    shapes = [shape for shape in shapes if re.search(r"[^\W\d]", shape)]
    return 4 * (find_timestamp_prefixes(pl.Series(shapes, dtype=pl.String)) != "").sum() > len(shapes)


def _is_message(line: str) -> bool:
    """Whether `line` mixes words with numbers or punctuation, which a sequence of symbols rarely does."""
    words = set(re.findall(r"(?<!\S)[^\W\d_]{2,}(?![^\s:])", line))
    return len(words) > 1 and len(line) < 1000 and bool(re.search(r"(?<!\S)\d|: |\w=|\[|^[A-Z]{4,5} [a-z]", line))
