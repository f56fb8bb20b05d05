"""The record of how an input was read: its options, which a model reuses for new files, its files and warnings."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, Self

import msgspec

LOG_VERSION = 2
"""The current rules for turning log text into templates. Version 1 removed no envelope."""


class ReadOptions(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """The format, columns, time format and templates that turned a file into events."""

    format: str
    event: tuple[str, ...] = ()
    time: str | None = None
    case: str | None = None
    time_format: str | None = None
    """A `strftime` pattern, or the order of numeric dates: `day-first`, `month-first` or `year-first`."""
    templates: tuple[str, ...] = ()
    overrides: tuple[str, ...] = ()
    """The templates that the user wrote. They are tried first."""
    as_written: bool = False
    """The cells of the event column were the symbols, so those of a new file are never turned into templates."""
    sheet: str | None = None
    timed: bool = False
    """Most entries of the raw log have a time. With `is_legacy`, a line without one continues the entry above."""
    sequence_a_line: bool = False
    """Each line of the symbol file is a sequence, even if it holds one symbol."""
    molecule: Literal["nucleotide", "protein"] | None = None
    """What the letters of a FASTA file stand for, which decides whether `N` is a break."""
    w3c_columns: tuple[str, ...] = ()
    """The last `#Fields` directive of a W3C log, which applies to new lines until they bring their own."""
    log_version: int = 1
    """The LOG_VERSION under which `templates` were learned."""
    bins: int | tuple[float, ...] | None = None
    """The edges by which numbers become symbols. In a request it may be a number of quantile bins."""

    @property
    def is_legacy(self) -> bool:
        """Whether `templates` are those of a version-1 model, which only the rules of that version match."""
        return bool(self.templates) and self.log_version < LOG_VERSION


class InputFiles(msgspec.Struct, frozen=True):
    """The files behind some events: output must not replace them, and `write_parts` keeps their format."""

    paths: tuple[Path, ...] = ()
    separator: str = ","
    """The separator of the cells or symbols of a line."""
    is_csv: bool = False
    """All were CSV files, so a cell that a spreadsheet would evaluate is not escaped on output."""


@dataclass(frozen=True)
class Location:
    """A line or a row of an input, formatted as `events.csv, line 7`."""

    file_name: str
    number: int
    unit: Literal["line", "row"] = "line"

    def __str__(self) -> str:
        return f"{self.file_name}, {self.unit} {self.number:,}"


@dataclass(frozen=True)
class ReadWarning:
    """An assumption that the reader made, or input that it skipped."""

    kind: str
    """A stable identifier, such as `missing_case`."""
    template: str
    """A `str.format` template over `count`, `location`, `subject` and the keys of `details`. Never input text."""
    count: int = 0
    """The number of affected rows or lines. It is summed over batches."""
    location: Location | None = None
    """The first affected line or row."""
    subject: str = ""
    """Keeps warnings of one kind apart, for example those about different files."""
    details: Mapping[str, object] = field(default_factory=dict)

    def format_message(self) -> str:
        """Return the sentence that users see."""
        return self.template.format(count=self.count, location=self.location, subject=self.subject, **self.details)

    def shift_lines(self, line_offset: int) -> Self:
        """Return the warning for a batch that starts after `line_offset` lines of its file."""
        if self.location is None or self.location.unit != "line":
            return self
        return replace(self, location=replace(self.location, number=self.location.number + line_offset))


def merge_warnings(warnings: Iterable[ReadWarning]) -> tuple[ReadWarning, ...]:
    """Keep the first warning of each kind and subject, with the sum of their counts."""
    merged: dict[tuple[str, str], ReadWarning] = {}
    for warning in warnings:
        first = merged.get(key := (warning.kind, warning.subject))
        merged[key] = warning if first is None else replace(first, count=first.count + warning.count)
    return tuple(merged.values())
