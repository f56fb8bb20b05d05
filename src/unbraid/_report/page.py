"""`Report`, and the sections, cards and tables of its page."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cache, cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import polars as pl
import vl_convert
from jinja2 import Environment, PackageLoader, StrictUndefined

from unbraid import __version__
from unbraid._report.charts import Chart
from unbraid._report.formatting import format_label, write_text
from unbraid._report.graphs import Graph
from unbraid._summary import Summary, SummaryWriter
from unbraid._text import escape_control_characters, format_percent
from unbraid.errors import InputError

MAX_TABLE_ROWS = 300
PERCENT_COLUMNS = frozenset({"share", "confidence", "probability", "low", "high"})
IDENTIFIER_COLUMNS = frozenset({"line", "session", "case", "symbol", "event"})
"""Numbers that readers search for, which therefore have no thousands separator."""


@dataclass(frozen=True, eq=False)
class Table:
    """A data frame, of which the page shows the first `MAX_TABLE_ROWS` rows."""

    name: str
    frame: pl.DataFrame
    visible_row_count: int = 10
    """Later rows are collapsed, if there are several."""
    actions: Sequence[str] = ()
    """For each row, what its button opens in the `Explorer` of the page, such as "incident 0"."""
    quotations: Sequence[str] = ()
    """For each row, a line of the log that is shown under it."""

    @classmethod
    def from_columns(cls, name: str, columns: Mapping[str, Any], visible_row_count: int = 10) -> Table:
        series = [pl.Series(title, _escape_surrogates(values), strict=False) for title, values in columns.items()]
        return cls(name, pl.DataFrame(series), visible_row_count)

    def link_rows(self, kind: str, indices: Iterable[int] | None = None) -> Table:
        """Give each row a button that opens the `kind` at its index in `indices`, and omit the empty columns."""
        frame = self.frame.select(column for column in self.frame if column.null_count() < len(column))
        actions = [f"{kind} {index}" for index in (range(frame.height) if indices is None else indices)]
        return replace(self, frame=frame, actions=actions)

    @property
    def column_classes(self) -> list[str]:
        """The CSS class of each column."""
        head = self.frame.head(MAX_TABLE_ROWS)
        is_long = [each.dtype == pl.String and (each.str.len_chars() > 24).any() for each in head]
        return [
            "long" if long else "number" * each.dtype.is_numeric() for each, long in zip(head, is_long, strict=True)
        ]

    @property
    def rows(self) -> list[list[str]]:
        return [
            [_format_cell(*item) for item in row.items()]
            for row in self.frame.head(MAX_TABLE_ROWS).iter_rows(named=True)
        ]


def _escape_surrogates(values: Any) -> Any:
    """Escape lone surrogates, which a Python string can contain and a Polars frame cannot."""
    if not isinstance(values, Sequence):
        return values
    return [each.encode(errors="backslashreplace").decode() if isinstance(each, str) else each for each in values]


def _format_cell(column: str, value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, float):
        return (
            format_percent(value)
            if column in PERCENT_COLUMNS
            else format(value, ",.0f" if abs(value) >= 100 else ".3g")
        )
    if isinstance(value, int) and column not in IDENTIFIER_COLUMNS:
        return f"{value:,}"
    return value.isoformat(" ", "seconds") if isinstance(value, datetime) else format_label(value)


_NON_HTML_EXTENSIONS = {".svg", ".dot", ".gv", ".png", ".pdf", ".md", ".txt", ".log", ".gz"}
_NON_HTML_EXTENSIONS |= {".json", ".jsonl", ".csv", ".tsv", ".xlsx", ".parquet", ".xes", ".fa", ".fasta", ".bed"}


@dataclass(frozen=True)
class Card:
    """One of several figures that are laid out side by side."""

    title: str
    caption: str
    figure: Chart | Graph
    color: str
    detail: Graph | None = None
    """A larger graph, which is collapsed."""
    narrow: Graph | None = None
    """A smaller graph for narrow screens."""


class HtmlWriter(SummaryWriter):
    """Collects a summary as blocks, which the page template escapes and renders."""

    def __init__(self) -> None:
        self.blocks: list[tuple[str, str, str, str]] = []
        """The CSS class, margin, text and remark of each block."""

    def print_paragraph(self, text: str, style: str = "", *, indent: str = "") -> None:
        self.blocks.append((style, indent, escape_control_characters(text), ""))

    def print_row(self, margin: str, symbol: object, remark: str = "") -> None:
        self.blocks.append(("row", margin, format_label(symbol), remark))

    def print_command(self, line: str) -> None:
        self.blocks.append(("command", "", escape_control_characters(line), ""))

    def print_blank_line(self) -> None:
        self.blocks.append(("blank", "", "", ""))


@dataclass(frozen=True, repr=False)
class Explorer:
    """The interactive timeline and line viewer of a log."""

    payload: str
    """The rows as base64 of gzipped JSON."""

    @staticmethod
    @cache
    def bundle_library() -> str:
        """Return the source of Vega. Bundling takes over a second, which a notebook's view does not need."""
        return vl_convert.javascript_bundle("window.vegaEmbed = vegaEmbed;")


type Item = Chart | Graph | Table | Summary | Explorer | list[Card]


class Section:
    def __init__(self, title: str, text: str, *items: Item | None) -> None:
        self.title, self.text, self.items = title, text, [item for item in items if item]


@dataclass(frozen=True, eq=False, repr=False)
class Report:
    """An HTML page, with access to its figures and tables by name."""

    title: str
    finding: str
    """The result, in one or two sentences."""
    sections: Sequence[Section]
    notes: Sequence[str] = ()

    @property
    def graphs(self) -> dict[str, Graph]:
        return {part.name: part for part in self._iterate_items() if isinstance(part, Graph)}

    @property
    def charts(self) -> dict[str, Chart]:
        return {part.name: part for part in self._iterate_items() if isinstance(part, Chart)}

    @property
    def tables(self) -> dict[str, pl.DataFrame]:
        """Each table with all its rows, including those that the page omits."""
        return {part.name: part.frame for part in self._iterate_items() if isinstance(part, Table)}

    @cached_property
    def html(self) -> str:
        """The complete page, which loads no external resource."""
        return self._render_template("page.html", standalone=True)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the page to `path`, or to standard output if it is "-"."""
        self.validate_extension(path)
        write_text(self.html, path)

    @staticmethod
    def validate_extension(path: str | PathLike[str]) -> None:
        if Path(path).suffix.lower() in _NON_HTML_EXTENSIONS:
            raise InputError(f"{path}: a report is one HTML page that includes its graphs. Use the extension .html.")

    def _iterate_items(self) -> Iterator[object]:
        for item in (item for section in self.sections for item in section.items):
            yield from [p for card in item for p in (card.figure, card.detail)] if isinstance(item, list) else [item]

    def _render_template(self, template: str, *, standalone: bool) -> str:
        page = _get_environment().get_template(template)
        return page.render(report=self, standalone=standalone, version=__version__)

    def _repr_html_(self) -> str:
        return self._render_template("body.html", standalone=False)

    def __repr__(self) -> str:
        return f"Report({self.finding!r})"


@cache
def _get_environment() -> Environment:
    loader = PackageLoader("unbraid._report")
    environment = Environment(
        loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["kind"] = lambda item: type(item).__name__
    environment.filters["summary_blocks"] = _list_summary_blocks
    environment.tests["summary"] = lambda item: isinstance(item, Summary)
    return environment


def _list_summary_blocks(summary: Summary) -> list[tuple[str, str, str, str]]:
    writer = HtmlWriter()
    summary.render(writer)
    return writer.blocks
