"""FASTA and FASTQ files of DNA, RNA or protein."""

import io
import re
from collections.abc import Sequence
from itertools import pairwise, takewhile
from typing import BinaryIO, Literal

import dnaio
import numpy as np
import polars as pl
from numpy.typing import NDArray

from unbraid._events import BREAK, Events, ReadOptions
from unbraid.errors import InputError
from unbraid.io.input_file import InputFile
from unbraid.io.ordering import concatenate_files

_UNAMBIGUOUS_LETTERS = {"nucleotide": b"ACGTU", "protein": b"ACDEFGHIKLMNOPQRSTUVWY"}
"""Every other letter is an ambiguity code, and is a break, as are gaps and stops."""
_MIN_NUCLEOTIDE_FRACTION = 0.9
_UPPER = bytes(range(256)).upper()
_IGNORED_BYTES = b" \t\r0123456789"
"""Spaces and the position numbers of a sequence copied from a GenBank page."""
_LINE_WIDTH = 60


def parse(input_files: Sequence[InputFile], options: ReadOptions) -> tuple[Events, None]:
    """Return an event for each letter, and a sequence for each record. The first file decides the molecule."""
    first = _read_file(input_files[0], options)
    others = [_read_file(input_file, first.reading or options) for input_file in input_files[1:]]
    return concatenate_files(input_files, [first, *others]), None


def _read_file(input_file: InputFile, options: ReadOptions) -> Events:
    names, sequences = _parse_records(input_file)
    letters = b"".join(sequences)
    if invalid_letters := letters.translate(None, b"ABCDEFGHIJKLMNOPQRSTUVWXYZ*-.?"):
        name = next(name for name, sequence in zip(names, sequences, strict=True) if invalid_letters[:1] in sequence)
        letter = chr(invalid_letters[0])
        raise InputError(f"{input_file.name}, record {name!r}: {letter!r} is not a base or a residue. Remove it.")
    if not letters:
        raise InputError(f"{input_file.name} has no sequence below its headers. Pass a file that holds one.")
    molecule = options.molecule or _infer_molecule(letters)
    alphabet = [letter for letter in _UNAMBIGUOUS_LETTERS[molecule] if letter in letters]
    code_by_letter = np.full(256, BREAK, np.int8)
    code_by_letter[alphabet] = np.arange(len(alphabet))
    codes = np.frombuffer(letters.translate(code_by_letter.tobytes()), np.int8).astype(np.int32)
    offsets = np.cumsum([0, *map(len, sequences)], dtype=np.int64)

    def load_table() -> pl.DataFrame:
        record = np.repeat(np.arange(len(names)), np.diff(offsets))
        positions = np.arange(len(letters)) - offsets[record] + 1
        cells = pl.Series(list(map(chr, range(128)))).gather(np.frombuffer(letters, np.uint8))
        return pl.DataFrame({"record": pl.Series(names).gather(record), "position": positions, "event": cells})

    options = ReadOptions(format="fasta", molecule=molecule)
    return Events(codes, list(map(chr, alphabet)), offsets, cases=list(names), table=load_table, reading=options)


def write_part(events: Events, keep: NDArray[np.bool_] | None, file: BinaryIO) -> None:
    """Write a record for each sequence, with the letters that `keep` selects, or all. A break becomes a gap."""
    if events.table and events.reading and events.reading.format == "fasta":  # It has the ambiguity codes too.
        letters = np.frombuffer(events.table()["event"].str.join("").item().encode(), np.uint8)
    else:
        letters = np.frombuffer("".join([*map(str, events.symbols), "-"]).encode(), np.uint8)[events.codes]
    names = events.cases or range(1, events.n_sequences + 1)
    for name, (start, stop) in zip(names, pairwise(events.offsets), strict=True):
        sequence = (letters[start:stop] if keep is None else letters[start:stop][keep[start:stop]]).tobytes()
        if sequence or keep is None:
            lines = (sequence[index : index + _LINE_WIDTH] for index in range(0, len(sequence), _LINE_WIDTH))
            file.write(b"\n".join([b">" + "_".join(str(name).split()).encode(), *lines, b""]))


def _unwrap_fastq(text: bytes) -> bytes:
    """Return `text` with four lines per record. Qualities may start with `@`, so their length ends a record."""
    lines, records = map(bytes.rstrip, text.splitlines()), []
    for header in filter(None, lines):
        sequence, qualities = b"".join(takewhile(re.compile(rb"(?!\+)").match, lines)), b""
        while len(qualities) < len(sequence) and (line := next(lines, None)) is not None:
            qualities += line
        records.append(b"%b\n%b\n+\n%b\n" % (header, sequence, qualities))
    return b"".join(records)


def _parse_records(input_file: InputFile) -> tuple[list[str], list[bytes]]:
    text = input_file.text.lstrip()
    if not text.isascii():  # dnaio takes nothing else, but descriptions hold Greek letters and accents.
        text = text.decode().replace("\xa0", " ").encode("ascii", "backslashreplace")
    if text.startswith(b"@"):
        text = text.rstrip() + b"\n"
        if not re.fullmatch(rb"(?:@.*\n.*\n\+.*(?<! )\n.*\n)*+", text):
            text = _unwrap_fastq(text)
    elif b";" in text:
        text = re.sub(rb"(?m)^;", b"#", text)
    if text[:1] not in b">@#":
        text = b">\n" + text
    names: list[str] = []
    sequences = []
    try:
        with dnaio.open(io.BytesIO(text), fileformat="fastq" if text.startswith(b"@") else "fasta") as records:
            for record in records:
                names.append((record.name.split() or [f"record_{len(names) + 1}"])[0])
                sequences.append(record.sequence.encode().translate(_UPPER, _IGNORED_BYTES))
    except dnaio.FileFormatError as error:
        cause = " ".join(str(error).split())
        raise InputError(f"{input_file.name}: {cause:.200}. Check that the file is complete.") from None
    return names, sequences


def _infer_molecule(letters: bytes) -> Literal["nucleotide", "protein"]:
    sample = letters[:: len(letters) // 100_000 + 1].translate(None, b"N*-.?")
    others = sample.translate(None, _UNAMBIGUOUS_LETTERS["nucleotide"])
    only_ambiguity_codes = not others.translate(None, b"RYSWKMBDHVX") and 2 * len(others) <= len(sample)
    is_nucleotide = only_ambiguity_codes or len(others) <= (1 - _MIN_NUCLEOTIDE_FRACTION) * len(sample)
    return "nucleotide" if is_nucleotide else "protein"
