"""BED files, which annotate intervals of sequences."""

from __future__ import annotations

import os
import re
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from unbraid._events import Events
from unbraid.errors import InputError
from unbraid.io.input_file import InputFile
from unbraid.io.writer import open_compressed_output

if TYPE_CHECKING:
    import polars as pl

_STRANDS = {"+": 1, "-": -1}
_POSITION = re.compile(r"[0-9]{1,15}(\.0)?|[0-9](\.[0-9]+)?e\+[01][0-9]")
"""pandas writes 562.0 and R writes 1e+05, both exactly. A spreadsheet's 1.23E+06 has lost digits."""

_LINE_FORMAT = "A BED line is: sequence, start (from 0), end, and optionally name, score and strand."


@dataclass(frozen=True, eq=False)
class Bed:
    """The intervals of a BED file, as ranges of the events in stream order."""

    starts: NDArray[np.int64]
    ends: NDArray[np.int64]
    names: list[str]
    """Empty where a line has none."""
    strands: NDArray[np.int8]
    """1, -1, or 0 where a line has none."""
    notes: tuple[str, ...]
    """One sentence for each kind of line that was skipped or clipped."""


def is_bed(path: str | os.PathLike[str]) -> bool:
    return os.fspath(path).lower().removesuffix(".gz").endswith(".bed")


def list_sequence_names(events: Events) -> list[str]:
    """Return the BED name of each sequence: its record or case, or else its index."""
    return [str(name) for name in events.cases or range(events.n_sequences)]


def read_bed(path: str | os.PathLike[str], events: Events) -> Bed:
    """Read BED3 to BED12. Of a twelve-column gene, the coding parts of its blocks count.

    An annotation often covers more than `events`, so intervals outside them are skipped, with a note.
    """
    input_file = InputFile.open(path)
    ranges = dict(zip(list_sequence_names(events), pairwise(events.offsets.tolist()), strict=True))
    intervals: list[tuple[int, int, str, int]] = []
    unknown_sequences: Counter[str] = Counter()
    clipped_count = empty_count = 0
    for line_number, line in enumerate(input_file.text.decode().split("\n"), 1):
        cells = [cell.strip().strip('"') for cell in line.strip().split("\t" if "\t" in line else None)]
        if not any(cells) or re.match(r"#|(track|browser)(\s|$)", cells[0]):
            continue
        if line_number == 1 and len(cells) > 2 and "start" in cells[1].lower():
            continue
        blocks = _parse_blocks(cells, f"{input_file.name}, line {line_number}")
        if not cells[0]:
            raise InputError(f"{input_file.name}, line {line_number}: the sequence name is empty. {_LINE_FORMAT}")
        if cells[0] not in ranges:
            unknown_sequences[cells[0]] += 1
            continue
        sequence_start, sequence_end = ranges[cells[0]]
        name, _, strand = [*cells[3:], "", "", ""][:3]
        clipped_count += any(sequence_start + end > sequence_end for _, end in blocks)
        empty_count += all(start >= end for start, end in blocks)
        for start, end in blocks:
            start, end = sequence_start + start, min(sequence_start + end, sequence_end)
            if start < end:
                intervals.append((start, end, "" if name == "." else name, _STRANDS.get(strand, 0)))
    if not intervals:
        if unknown_sequences and not clipped_count:
            annotated, present = _format_first_names(list(unknown_sequences)), _format_first_names(list(ranges))
            raise InputError(
                f"{input_file.name} annotates {annotated}, but the data holds {present}. "
                "Give the sequences the same names in both."
            )
        raise InputError(f"{input_file.name} has no interval within the data. Give the annotation of these sequences.")
    counts = {
        "lines on sequences that the data lacks were left out": unknown_sequences.total(),
        "lines that run past the end of their sequence were cut there": clipped_count,
        "lines with an empty interval or no coding part were left out": empty_count,
    }
    notes = tuple(f"{input_file.name}: {text}: {count:,}." for text, count in counts.items() if count)
    starts, ends, names, strands = zip(*intervals, strict=True)
    return Bed(np.array(starts, np.int64), np.array(ends, np.int64), list(names), np.array(strands, np.int8), notes)


def write_bed(intervals: pl.DataFrame, path: str | os.PathLike[str]) -> None:
    """Write the frame of `Regimes.intervals` as BED6, with the regime as the name."""
    import polars as pl

    def format_name(column: str) -> pl.Expr:
        return pl.col(column).cast(pl.String).str.replace_all(r"\s+", "_")

    strand = pl.col("strand").fill_null(".") if "strand" in intervals.columns else pl.lit(".")
    table = intervals.select(format_name("sequence"), "start", "end", format_name("regime"), score=0, strand=strand)
    text = table.write_csv(separator="\t", include_header=False, quote_style="never").encode()
    with open_compressed_output(path) as file:
        file.write(text)


def _parse_blocks(cells: list[str], location: str) -> list[tuple[int, int]]:
    if len(cells) < 3:
        raise InputError(f"{location}: fewer than three columns. {_LINE_FORMAT}")
    if not (_POSITION.fullmatch(cells[1]) and _POSITION.fullmatch(cells[2])):
        raise InputError(f"{location}: {cells[1]!r:.40} and {cells[2]!r:.40} are not both positions. {_LINE_FORMAT}")
    start, end = round(float(cells[1])), round(float(cells[2]))
    if end < start:
        raise InputError(f"{location}: the end, {end}, is before the start, {start}. Swap them, and use the strand -.")
    if len(cells) < 12 or not cells[9].isdecimal():
        return [(start, end)]
    try:
        coding_start, coding_end = int(cells[6]), int(cells[7])
        sizes, block_offsets = ([int(text) for text in cell.strip(",").split(",")] for cell in cells[10:12])
        blocks = [(start + offset, start + offset + size) for offset, size in zip(block_offsets, sizes, strict=True)]
    except ValueError:
        raise InputError(f"{location}: columns 7 to 12 are not the blocks of BED12. Keep only the first six.") from None
    return [(max(first, coding_start, start), min(last, coding_end, end)) for first, last in blocks]


def _format_first_names(names: list[str]) -> str:
    return ", ".join(f"{name!r:.60}" for name in names[:3]) + ", ..." * (len(names) > 3)
