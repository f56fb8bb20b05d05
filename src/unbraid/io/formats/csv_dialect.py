"""The grammar of delimited text: quoting, the separator, and the header below any title.

All quoting rules are in `RowTokenizer`. They apply row by row, so a row means the same in any chunk of its file.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import takewhile
from typing import NamedTuple

import polars as pl

from unbraid._events import ReadOptions
from unbraid.io.input_file import InputFile, NoEventsError
from unbraid.io.limits import MAX_COLUMNS, check_table_size
from unbraid.io.roles import is_known_name, is_time

_SEPARATORS = "\t;,|"
"""In order of preference. A comma also occurs inside the numbers and sentences of other dialects."""
_MAX_TITLE_ROWS = 20
_MIN_DFA_BYTES = 1 << 18


@dataclass(frozen=True)
class CsvDialect:
    """The layout of a delimited file, as its first lines show it."""

    separator: str
    names: list[str]
    """The cells of the header, or none if the table has no header."""
    width: int
    header_line_count: int
    """The lines before the first data row: titles and the header."""
    has_quoting: bool = True
    """False for tab-separated text in which quotes are ordinary characters."""

    @property
    def tokenizer(self) -> RowTokenizer:
        return _get_tokenizer(self.separator, self.width, self.has_quoting)

    def list_column_names(self) -> list[str]:
        """Return a distinct name for each column."""
        names: dict[str, None] = {}
        for cell in (self.names + [""] * self.width)[: self.width]:
            name = cell.strip() or f"column_{len(names) + 1}"
            is_selector = name == "*" or (name.startswith("^") and name.endswith("$"))  # Polars would expand it.
            while name in names or is_selector:
                name, is_selector = f"{name}_{len(names) + 1}", False
            names[name] = None
        return list(names)

    def find_body_start(self, text: bytes) -> int:
        """Return the offset of the first data row in `text`."""
        offset = 0
        for _ in range(self.header_line_count):
            offset = text.find(b"\n", offset) + 1 or len(text)
        return offset


class Row(NamedTuple):
    cells: list[bytes] | None
    """None if the row is malformed or incomplete."""
    stop: int
    """The offset after the row. For a malformed row, after its first line."""
    is_incomplete: bool = False
    """The text ends before the row's extent is known."""
    has_literal_quote: bool = False


class RowTokenizer:
    """Splits text into rows.

    A quote opens a cell only at its start, after any spaces. The first of these readings that fits a row applies:
    one line with doubled quotes (RFC 4180), one line with backslash escapes, one line whose quotes are ordinary
    characters, several lines with doubled quotes, several lines with backslash escapes.
    """

    def __init__(self, separator: str, width: int, has_quoting: bool) -> None:
        self._separator, self._width, self._has_quoting = separator.encode(), width, has_quoting
        delimiter = re.escape(self._separator)
        end = rb"(?:(%s)|\r?\n|\r?\Z)" % delimiter
        bare = rb"((?:[^%s\r\n]++|\r(?!\n|\Z))*+)" % delimiter
        self._cell_patterns, open_rows = [], []
        for content, escape in (rb'(?:[^"]++|"")*+', rb'"(")'), (rb'(?:[^"\\]++|\\.)*+', rb'\\(["\\])'):
            cell = rb'(?: *+"(%s)" *+|(?! *+")%s)' % (content, bare)
            self._cell_patterns.append((re.compile(cell + end, re.DOTALL), re.compile(escape)))
            open_rows.append(rb'(?:%s%s)* *+"%s\Z' % (cell, delimiter, content))
        self._open_row = re.compile(b"|".join(open_rows), re.DOTALL)
        self._unclosed_cell = re.compile(rb'(?:^|%s) *+"[^"]*+(?:""[^"]*+)*+$' % delimiter)
        # Rows for which the readings above agree with RFC 4180, and which Polars therefore parses as they stand.
        excluded = b"\n" if separator == "\t" else b""
        plain = rb'[^%s"\n]*+' % delimiter if has_quoting else rb"[^%s\n]*+" % delimiter
        content = rb'[^"\\%s]*+' % excluded
        cell = rb'(?:"%s(?:(?:""|\\+[^"\\%s])%s)*+"|%s)' % (content, excluded, content, plain) if has_quoting else plain
        self._standard_rows = re.compile(rb"(?:%s(?:%s%s){0,%d}+\r?\n)*+" % (cell, delimiter, cell, width - 1))

    def iter_irregular_rows(self, text: bytes, start: int, *, is_final: bool = True) -> Iterator[tuple[int, Row]]:
        """Yield the offset and content of each row from `start` on that is not plain RFC 4180 within the width."""
        if len(text) >= _MIN_DFA_BYTES and self._are_rows_standard(text, start):
            return
        while (match := self._standard_rows.match(text, start)) and match.end() < len(text):
            row = self.read_row(text, match.end(), is_final=is_final)
            yield match.end(), row
            start = row.stop

    def iter_rows(self, text: bytes) -> Iterator[Row]:
        start = 0
        while start < len(text):
            yield (row := self.read_row(text, start))
            start = row.stop

    def read_row(self, text: bytes, start: int, *, is_final: bool = True) -> Row:
        """Read the row at `start`. Unless `is_final`, more text may follow."""
        line_stop = text.find(b"\n", start) + 1 or len(text)
        line = text[start:line_stop].removesuffix(b"\n").removesuffix(b"\r")
        literal = Row(line.split(self._separator), line_stop, has_literal_quote=b'"' in line)
        if not self._has_quoting or b'"' not in line:
            return literal
        if row := self._read_quoted_row(text, start, line_stop):
            return row
        if not self._unclosed_cell.search(line) and line.count(self._separator) < self._width:
            return literal
        if self._separator == b"\t" and line.count(b"\t") == self._width - 1 > 0:
            # Tab-separated values have no standard quoting. If the next line is a full row, the quote opens nothing.
            if line_stop == len(text):
                return literal if is_final else Row(None, line_stop, is_incomplete=True)
            next_line = text[line_stop : text.find(b"\n", line_stop) + 1 or len(text)]
            if next_line.count(b"\t") == self._width - 1 and not next_line.startswith(b"\t"):
                return literal
        if row := self._read_quoted_row(text, start, len(text)):
            return row
        return Row(None, line_stop, is_incomplete=not is_final and self._open_row.match(text, start) is not None)

    def _are_rows_standard(self, text: bytes, start: int) -> bool:
        """Match `_standard_rows` with Polars' regex engine, which is several times as fast and releases the GIL."""
        pattern = self._standard_rows.pattern.decode().replace("*+", "*").replace("}+", "}").replace("\\\t", "\t")
        try:
            return bool(pl.Series([text[start:]]).cast(pl.String).str.contains(rf"\A{pattern}\z").item())
        except pl.exceptions.PolarsError:  # The text is not UTF-8, or the table is too wide for the engine.
            return False

    def _read_quoted_row(self, text: bytes, start: int, stop: int) -> Row | None:
        """Return the first reading of `text[start:stop]` that fits the width, else the first that is well formed."""
        oversized = None
        for cell_pattern, escape in self._cell_patterns:
            cells, offset, has_literal_quote = [], start, False
            while match := cell_pattern.match(text, offset, stop):
                quoted, bare, separator = match.groups()
                cells.append(bare if quoted is None else escape.sub(rb"\1", quoted) if quoted else quoted)
                offset, has_literal_quote = match.end(), has_literal_quote or (quoted is None and b'"' in bare)
                if separator is None:
                    row = Row(cells, offset, has_literal_quote=has_literal_quote)
                    if len(cells) <= self._width:
                        return row
                    oversized = oversized or row
                    break
        return oversized


_get_tokenizer = cache(RowTokenizer)


def detect_dialect(input_file: InputFile, options: ReadOptions, separator: str | None = None) -> CsvDialect:
    """Find the separator, the quoting and the header from the first lines of `input_file`."""
    if input_file.dialect is not None:
        return input_file.dialect
    text = "".join(line.replace("\r", " ") + "\n" for line in input_file.head_lines).encode()
    split_rows = cache(partial(_split_rows, text))
    candidates = [each for each in _SEPARATORS if each.encode() in text]
    separator = separator or _detect_separator(candidates, split_rows, options)
    separator = separator or ("\t" if input_file.suffix == ".tsv" else ",")
    tokenized = takewhile(lambda row: row.cells, _get_tokenizer(separator, MAX_COLUMNS, True).iter_rows(text))
    has_quoting = separator != "\t" or not any(row.has_literal_quote for row in tokenized)
    rows, line_counts = split_rows(separator, has_quoting)
    filled_counts = [sum(bool(cell.strip()) for cell in row) for row in rows]
    if not any(filled_counts):
        raise NoEventsError(f"{input_file.name} has only empty cells. Pass a file that holds events.")
    known_counts = [sum(is_known_name(cell, options) for cell in row) for row in rows[:_MAX_TITLE_ROWS]]
    top = _find_top_row(rows, filled_counts, known_counts)
    width = max(len(row) for row in rows[top:] if not "".join(row[len(rows[top]) :]).strip())
    check_table_size(input_file.name, 1, width)
    if not any(known_counts[top : top + 1]) and _is_data_row(rows[top], rows[top + 1 :]):
        return CsvDialect(separator, [], width, line_counts[top], has_quoting)
    return CsvDialect(separator, rows[top], width, line_counts[top + 1], has_quoting)


def has_header(input_file: InputFile, options: ReadOptions) -> bool:
    """Whether the text starts like a table with a header, for a file whose name does not show its format."""
    if not any(line.strip(' \t,;|"`~') for line in input_file.head_lines):
        return False
    dialect = detect_dialect(input_file, options)
    names = [name.strip() for name in dialect.names]
    if not names or not all(re.fullmatch(r"(?:[^\W\d]|@)[\w .:/()-]{0,40}|", name) for name in names):
        return False
    rows = input_file.head_lines[dialect.header_line_count :]
    rows = [row for row in rows if row.strip() and not is_code_fence(row.encode())]
    if dialect.width == 1:
        is_event_name = names[0].lower() in ("event", "activity", "symbol")
        return dialect.header_line_count == 1 and is_event_name and names[0] not in rows
    is_rectangular = sum(row.count(dialect.separator) >= len(names) - 1 for row in rows) >= 0.8 * len(rows)
    cells = {cell.strip() for row in rows for cell in row.split(dialect.separator)}
    has_known_name = any(is_known_name(name, options) for name in names)
    return is_rectangular and (has_known_name or (bool(rows) and not cells & set(names)))


def is_code_fence(line: bytes) -> bool:
    """Whether `line` opens or closes a Markdown code block, as around a table that was pasted from a document."""
    return re.fullmatch(rb"\s*(?:```|~~~)[`~]*\w*\s*", line) is not None


def _split_rows(text: bytes, separator: str, has_quoting: bool) -> tuple[list[list[str]], list[int]]:
    """Return the rows, and the number of lines before each and after the last. A malformed row has no cells."""
    rows, line_counts, start = [], [0], 0
    for row in _get_tokenizer(separator, MAX_COLUMNS, has_quoting).iter_rows(text):
        cells = [] if row.cells is None or is_code_fence(text[start : row.stop]) else row.cells
        rows.append([cell.decode().lstrip(" ") for cell in cells])
        line_counts.append(line_counts[-1] + text.count(b"\n", start, row.stop))
        start = row.stop
    return rows, line_counts


def _detect_separator(
    candidates: list[str], split_rows: Callable[[str, bool], tuple[list[list[str]], list[int]]], options: ReadOptions
) -> str | None:
    """Choose the separator that gives the most rows of one width. A header with a known name triples the score."""

    def compute_score(separator: str) -> int:
        rows = [row for row in split_rows(separator, True)[0] if len(row) > 1]
        has_header = any(is_known_name(cell, options) for row in rows[:_MAX_TITLE_ROWS] for cell in row[:200])
        return max(Counter(map(len, rows)).values(), default=0) * (3 if has_header else 1)

    scores = {separator: compute_score(separator) for separator in candidates}
    return max(scores, key=scores.__getitem__) if any(scores.values()) else None


def _find_top_row(rows: list[list[str]], filled_counts: list[int], known_counts: list[int]) -> int:
    """Return the first row with the modal number of cells, unless a row near it is more like a header."""
    mode = Counter(count for count in reversed(filled_counts) if count).most_common(1)[0][0]
    top = next(index for index, count in enumerate(filled_counts) if count and count + (not rows[index][0]) >= mode)
    for index, known_count in enumerate(known_counts):
        if not known_count or _is_data_row(rows[index], []):
            continue
        if index <= top and (filled_counts[index] > 1 or mode == 1 or index == top):
            return index
        is_below_title = mode == 1 and " " in rows[top][0] and rows.count(rows[index]) == 1
        if index > top and (filled_counts[index] > filled_counts[top] or known_count > 1 or is_below_title):
            return index
    return top


def _is_data_row(row: list[str], later_rows: list[list[str]]) -> bool:
    """Whether `row` holds times or numbers, or a cell that recurs in its column, and so is not a header."""
    recurs = any(cell and [cell] == other[index : index + 1] for other in later_rows for index, cell in enumerate(row))
    return recurs or any(is_time(cell) or re.fullmatch(r"\d{9,}|\d+\.\d+", cell.strip()) for cell in row)
