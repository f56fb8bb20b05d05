"""Files of symbols: one sequence per line, one symbol per line, or one symbol per character."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from typing import BinaryIO

import numpy as np
import polars as pl
from numpy.typing import NDArray

from unbraid._events import Events, InputFiles, ReadOptions
from unbraid._events.alphabet import sort_alphabet
from unbraid.io.input_file import InputFile, NoEventsError, split_lines
from unbraid.io.ordering import concatenate_files
from unbraid.io.symbols import encode_array, encode_column

_MIN_REPEATS_PER_CHARACTER = 2.5
"""In names and words a character occurs fewer than two times on average."""
_MIN_SEQUENCE_LENGTH, _MIN_DIGIT_SEQUENCE_LENGTH = 8, 20
"""Shorter strings are more often codes, and strings of up to 19 digits are numbers."""
_VALUE = re.compile(r"(?i)[-+]?\d*\.\d+(?:e[-+]?\d+)?|nan|(?=.*\d)(?=.*[a-f])[\da-f-]{32,128}")
"""A measurement, a digest or a UUID."""


def parse(input_files: Sequence[InputFile], options: ReadOptions) -> tuple[Events, None]:
    """Read symbols in the format `lines` or `characters`. No sequence spans two files."""
    return concatenate_files(input_files, [_read_file(input_file, options) for input_file in input_files]), None


def write_part(events: Events, keep: NDArray[np.bool_], file: BinaryIO) -> None:
    """Write each sequence with only the symbols that `keep` selects."""
    assert events.table is not None
    assert events.files is not None
    joined = pl.col("event").fill_null("").str.join(events.files.separator) + "\n"
    rows = events.table().with_columns(sequence=events.get_sequence_indices())
    lines = rows.filter(keep).group_by("sequence", "line", maintain_order=True).agg(joined)
    file.write(lines["event"].str.join("").cast(pl.Binary).item())


def detect_separator(input_file: InputFile) -> str:
    """Return what separates the symbols of a line: a comma if the first lines of the file have one, else a space."""
    if input_file.dialect is not None:
        return input_file.dialect.separator
    return "," if any("," in line for line in input_file.head_lines) else " "


def are_character_sequences(strings: Sequence[str]) -> bool:
    """Whether `strings` are mostly distinct and repeat few characters, unlike the names of symbols."""
    text = "".join(strings)
    min_length = _MIN_DIGIT_SEQUENCE_LENGTH if text.isdigit() else _MIN_SEQUENCE_LENGTH
    return (
        "," not in text
        and not all(map(_VALUE.fullmatch, strings))
        and 2 * len(set(strings)) > len(strings)
        and len(text) >= min_length * len(strings)
        and len(text) >= _MIN_REPEATS_PER_CHARACTER * sum(len(set(string)) for string in strings)
    )


def _read_file(input_file: InputFile, options: ReadOptions) -> Events:
    lines = split_lines(input_file.text).str.strip_chars()
    nonempty = np.flatnonzero((lines != "").to_numpy())
    if not len(nonempty):
        raise NoEventsError(f"{input_file.name} is empty. Pass a file that holds events.")
    first_line = input_file.line_offset + 1
    if options.format == "characters":
        separator, events = "", _encode_characters(lines.gather(nonempty))
        line_numbers = np.repeat(nonempty + first_line, np.diff(events.offsets))
    elif options.sequence_a_line or lines.str.contains(r"[\s,]").any():
        separator = detect_separator(input_file)
        tokens = lines.gather(nonempty).str.extract_all(r"[^\s,](?:[^,]*[^\s,])?" if separator == "," else r"\S+")
        lengths = tokens.list.len().to_numpy()
        if not lengths.any():
            raise NoEventsError(f"{input_file.name} has only separators. Pass a file that holds events.")
        offsets = np.concatenate([[0], np.cumsum(lengths[lengths > 0], dtype=np.int64)])
        cells = tokens.filter(lengths > 0).explode()
        events = Events(*encode_column(cells, strip=True, description=input_file.name), offsets)
        line_numbers = np.repeat(nonempty + first_line, lengths)
    else:  # One sequence, in which an empty line between two symbols is a break.
        separator, start, stop = "\n", 0 if input_file.is_continuation else int(nonempty[0]), int(nonempty[-1]) + 1
        events = Events.from_codes(*encode_column(lines[start:stop], strip=True, description=input_file.name))
        line_numbers = np.arange(start + first_line, stop + first_line)
    return replace(
        events,
        lines=line_numbers,
        table=lambda: pl.DataFrame({"line": line_numbers, "event": events.to_frame()["event"]}),
        reading=ReadOptions(format=options.format, sequence_a_line=separator != "\n"),
        files=InputFiles(separator=separator),
    )


def _encode_characters(lines: pl.Series) -> Events:
    """Make each line a sequence, and each code point of its composed form a symbol."""
    text = lines.str.join("").item()
    if not text.isascii() and not unicodedata.is_normalized("NFC", text):
        lines = lines.str.normalize("NFC")
        text = lines.str.join("").item()
    points = np.frombuffer(text.encode(), "u1") if text.isascii() else np.frombuffer(text.encode("utf-32-le"), "<u4")
    codes, distinct_points = encode_array(points)
    offsets = np.concatenate([[0], np.cumsum(lines.str.len_chars().to_numpy(), dtype=np.int64)])
    return Events(*sort_alphabet(codes, [chr(int(point)) for point in distinct_points]), offsets)
