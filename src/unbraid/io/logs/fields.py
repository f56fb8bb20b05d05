"""The fields of log lines: name the values of one line, copy them from all lines of its structure, or search."""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache
from itertools import pairwise

import numpy as np
import polars as pl
from numpy.typing import NDArray

from unbraid._events import Symbol
from unbraid._events.alphabet import VALUE, WILDCARD, is_digest
from unbraid._events.fields import DURATION_UNITS, SIZE_UNITS
from unbraid.errors import InputError
from unbraid.io.input_file import split_lines
from unbraid.io.logs.messages import LEVEL_WORDS, MAX_LINE_LENGTH, METHODS, RELATIVE_PATH
from unbraid.io.logs.secrets import mask_text
from unbraid.io.logs.templates import PHRASE

type Slot = tuple[str, int, int, int, int]
"""A field name, then the index of a token boundary and the distance after it for each end of the value."""


def _to_latin1(text: str) -> str:
    """Give each UTF-8 byte a character, so that the offsets of a match are byte offsets."""
    return text.encode().decode("latin-1")


def _compile(*patterns: str) -> list[re.Pattern[str]]:
    return [re.compile(pattern, re.ASCII) for pattern in patterns]


# The timestamp is replaced by NULs before these are tried.
_LEVEL = f"(?:{LEVEL_WORDS.upper()})"
_THREAD = r"\[ *(?P<thread>(?:[^\[\]]|\[[^\]]*\])+)\]"
_HEADER_PATTERNS = _compile(
    r"^.{0,100}?[\w)]\[(?P<pid>\d+)\](?: \([^)]*\))?:",
    r"\[pid:? (?P<pid>\d+)(?::tid (?P<thread>\d+))?",
    r"\0\]? +(?P<pid>\d+) +(?P<thread>\d+) +[VDIWEF] ",
    rf"\0\]? +(?P<pid>\d+) +(?:\d+ +)?(?:{_LEVEL}|[VDIWEF] |[\w.-]+:\d+\])",
    rf"\0\]? +{_LEVEL} +(?P<pid>\d+) --",
    r"\0\]? +(?:\[[a-z]+\] )?(?:\[(?P<pid>\d+)[\]:])",
    r"\0\]? +\[[a-z]+\] (?P<pid>\d+)#(?P<thread>\d+):",
    r"\0\]? *\|?[^\s|]*\|(?P<pid>\d+)\|",
    r"^(?P<pid>\d+):[A-Z] \0",
    r"\0 #(?P<pid>\d+)\]",
    rf"\0\]?[ -]*{_THREAD}(?: +|(?:\[[^\]]*\])?\[){_LEVEL}",
    rf"\0\]?[ -]+{_LEVEL}(?: +\d+ ---)? +{_THREAD}",
)
_ACCESS_PATTERNS = _compile(
    r'^(?:[\w.-]+:\d+ )?(?P<ip>[^\s\0]+) \S+ (?P<user>\S+) \[\0+\] "',
    rf'"(?P<method>{METHODS}) (?P<path>[^\s?"]+)[^"]*" (?P<status>\d{{3}})(?: (?P<bytes>\d+|-)(?= |$)'
    r'(?: "(?P<referrer>(?:[^"\\]|\\.)*)" "(?P<user_agent>(?:[^"\\]|\\.)*)"(?: "[^"]*")*)?'
    r"(?: (?P<duration>\d+\.\d+)(?= |$))?)?",
    r'\0\] "[^"]*" (?P<status>\d{3}) (?P<bytes>\d+|-)',
)
_UNITS = "|".join(sorted(map(_to_latin1, DURATION_UNITS | SIZE_UNITS), key=len, reverse=True))
_QUANTITY = rf"-?\d+(?:\.\d+)? ?(?i:{_UNITS})(?![\w/=-])"
_CLOCK_DURATION = r"(?:\d|00):\d\d:\d\d(?:\.\d+)?s?(?![\w:])"
_UNQUOTED = r"""[^\s,;"'()\[\]{}<>&|\x00]*[^\s,;"'()\[\]{}<>&|.:\x00]"""
_QUOTED = r""""(?P<double>(?:[^"\\]|\\.)*)"|'(?P<single>[^']*)'|<(?P<angle>[^<>\s]+)>"""
_ASSIGNMENT, _PATH, _VALUE, _DATE, _ADDRESS, _PREFIX, _WORD, _UUID = _compile(
    r"(?<![\w.-])(?P<key>[A-Za-z_][\w.-]{0,40})"
    r"""(?:=|["']: ?| = (?=[-\d"'])|: ?(?=/?-?[\w.-]*\d))"""
    rf"(?:{_QUOTED}|(?P<plain>{_QUANTITY}|{_UNQUOTED}))",
    r"""(?<![\w/.<*>-])(?:[a-z]{2,12}:/|~|\.\.?)?/(?![\d.]+(?::|\s|$))[^\s,;"'()\[\]?\0]*[^\s,;"'()\[\]?:.\0]|"""
    + RELATIVE_PATH,
    rf"(?<![\w$])(?<!\w[.-])(?:(?P<duration>{_CLOCK_DURATION})|(?P<quantity>{_QUANTITY})"
    r"|[\w.+-]+@[\w-]+(?:\.[\w-]+)+"
    r"|(?P<ip>(?:[\da-f]{1,4}:){7}[\da-f]{1,4}|(?:[\da-f]{1,4}:)+(?::[\da-f]{1,4})+)(?![\w:])"
    r"|(?P<host>(?:[\w-]+\.)+(?:com|net|org|edu|gov|local|internal))(?![\w.-]*\w)"
    r"|-?(?=[\w.-]*\d)\w+(?:[.-]\w+)*)",
    r"\d{4}[-/]\d\d[-/]\d\d(?:[T ]\d\d:\d\d[\d:.,]*(?:Z| ?[-+]\d\d:?\d\d)?)?"
    r"|(?<![\w:])(?!00)\d\d:\d\d:\d\d[\d.,]*(?![\w:])"
    r"|HTTP/[\d.]+|(?<![\w./-])[\w./-]+\.(?:go|py|java|[jt]s|r[bs]|cc?|cpp|php):\d+",
    r"/?(?P<ip>\d+\.\d+\.\d+\.\d+)(?::(?P<port>\d+))?(?![\w-]|\.\w)",
    r"([A-Za-z]+)[-_]",
    r"[A-Za-z_][A-Za-z_-]*[A-Za-z]|[\x80-\xff]+",
    r"[\da-fA-F]{8}(?:-[\da-fA-F]{4}){3}-[\da-fA-F]{12}$",
)
_HTTP_STATUS = re.compile(
    r"[1-5]\d\d (?:OK|Created|Accepted|No Content|Moved|Found|See Other|Not [FMA]|Bad [RG]|Unauthorized|Forbidden"
    r"|Conflict|Unprocessable|Too Many|Internal Server|Service Unavailable|Gateway Time)"
)
_FUNCTION_WORDS = "a|after|an|and|are|as|at|be|by|for|from|has|in|into|is|it|not|of|on|or|than|the|to|via|was|were|with"
_STOP_WORDS = frozenset(f"{_FUNCTION_WORDS}|{LEVEL_WORDS}".split("|"))
_MESSAGE_KEYS = {"msg", "message"}
_HEADER_KEYS = {"time", "ts", "timestamp", "level", "lvl"}


@lru_cache(1 << 12)
def is_credential(name: str) -> bool:
    """Whether the value of the key `name` is a secret."""
    is_header = re.search(r"(?i)(?:cookie|authorization)\)?$", name)
    return bool(is_header) or mask_text(probe := f"{name}=x") != probe


def find_slots(line: bytes, time_span: tuple[int, int], boundaries: Sequence[int], template: str) -> list[Slot]:
    """Return the slots of `line`, given the span of its timestamp and the `boundaries` of its tokens."""
    text, (time_start, time_stop) = line.decode("latin-1"), time_span
    finder = _SlotFinder(text[:time_start] + "\0" * (time_stop - time_start) + text[time_stop:], boundaries, template)
    finder.match_patterns(_ACCESS_PATTERNS if '" ' in text else ())
    finder.match_patterns(_HEADER_PATTERNS)
    finder.match_assignments(0, len(text))
    finder.match_wildcards()
    finder.match_values()
    return [slot for slot in finder.slots if not is_credential(slot[0])]


class _SlotFinder:
    """Collects slots. Each byte of the line is claimed by the first rule that matches it."""

    def __init__(self, text: str, boundaries: Sequence[int], template: str) -> None:
        self._text, self._boundaries, self._template = text, boundaries, _to_latin1(template)
        self._constants = None if is_digest(template) else set(_WORD.findall(self._template))
        self._is_claimed = bytearray(len(text))
        self._names: set[str] = set()
        self.slots: list[Slot] = []

    def match_patterns(self, patterns: Sequence[re.Pattern[str]]) -> None:
        for pattern in patterns:
            if match := pattern.search(self._text):
                for name, value in match.groupdict().items():
                    if value and value != "-" and name not in self._names and self._is_free(*match.span(name)):
                        self._add_value(name, *match.span(name))

    def match_assignments(self, start: int, stop: int) -> None:
        for match in _ASSIGNMENT.finditer(self._text, start, stop):
            key, span = match["key"], match.span(match.lastgroup or 0)
            is_prose = self._text[match.end("key")] == ":" and not self._is_key(key, self._text[slice(*span)])
            if key in _MESSAGE_KEYS:
                self.match_assignments(*span)
            elif span[0] < span[1] and self._is_free(match.start(), span[1]) and not is_prose:
                if key not in _HEADER_KEYS or re.fullmatch(f"{_QUANTITY}|{_CLOCK_DURATION}", self._text[slice(*span)]):
                    self._add_value(key, *span)
                self._claim(*match.span())

    def match_wildcards(self) -> None:
        for pattern in _compile_wildcard_patterns(self._template):
            match = next((each for each in pattern.finditer(self._text) if self._is_free(*each.span(1))), None)
            if match:
                self._add_value(self._get_preceding_word(match.start(1)) or "name", *match.span(1))

    def match_values(self) -> None:
        for match in _DATE.finditer(self._text):
            self._claim(*match.span())
        for match in _PATH.finditer(self._text):
            if self._is_free(*match.span()):
                self._add_value("url" if "://" in match[0] else "path", *match.span())
        for match in _VALUE.finditer(self._text):
            start, stop = match.span()
            if not self._is_free(start, stop):
                continue
            if address := _ADDRESS.match(self._text, start):
                self._add_value("ip", *address.span())
            elif match["quantity"]:
                unit = match[0].lstrip("-0123456789. ").encode("latin-1").decode().lower()
                self._add_value("size" if unit in SIZE_UNITS else "duration", start, stop)
            else:
                self._add_value(name := match.lastgroup or self._name_value(start, stop), start, stop)
                # A prefix that varies within the template, as in `libxcb-1`, is part of a name and may be no type.
                prefix = _PREFIX.match(match[0])
                is_variable = prefix and prefix[1].lower() == name and prefix[0] not in self._template
                if (
                    is_variable
                    and self._text[start - 1] == " "
                    and (word := self._get_preceding_word(start))
                    and word != name
                ):
                    self._add_slot(word, start, stop)

    def _name_value(self, start: int, stop: int) -> str:
        is_uuid = _UUID.match(self._text, start, stop)
        if _HTTP_STATUS.match(self._text, start):
            return "status"
        if not is_uuid and (prefix := _PREFIX.match(self._text, start, stop)) and len(prefix[1]) > 1:
            return prefix[1].lower()
        if word := self._get_preceding_word(start):
            return word
        following = _WORD.match(self._text, stop + self._text.startswith(" ", stop))
        if following and not is_uuid and self._is_name(following[0]):
            return _from_latin1(following[0]).lower()
        return "uuid" if is_uuid else "id" if self._text.startswith(": ", stop) else "value"

    def _get_preceding_word(self, start: int) -> str | None:
        before = self._text[max(start - 60, 0) : start].rstrip(" #:=([{<'\"")
        words = list(_WORD.finditer(before))
        if words and words[-1].end() == len(before) and self._is_name(words[-1][0]):
            return _from_latin1(words[-1][0]).lower()
        return None

    def _is_name(self, word: str) -> bool:
        """Whether `word` can name a value, which needs it to be constant in the template."""
        return (self._constants is None or word in self._constants) and word.lower() not in _STOP_WORDS

    def _is_key(self, word: str, value: str) -> bool:
        """Whether `word: value` is an assignment, and not a logger or a phrase before a value that names itself."""
        is_key = re.fullmatch(r"[a-z][\w-]*", word) and (self._is_name(word) or f"[{word}: " in self._text)
        return bool(is_key) and (bool(_UUID.match(value)) or not _PREFIX.match(value))

    def _add_value(self, name: str, start: int, stop: int) -> None:
        """Add a slot, and one for each part of an address or each id in a path."""
        self._claim(start, stop)
        if address := _ADDRESS.fullmatch(self._text, start, stop):
            name = self._add_slot(name, *address.span("ip"))
            if address["port"]:
                self._add_slot("port" if name.startswith("ip") else f"{name}_port", *address.span("port"))
            return
        self._add_slot(name, start, stop)
        is_absolute = _PATH.match(self._text, start, stop) and not re.match(RELATIVE_PATH, self._text[start:stop])
        if is_absolute and name not in ("referrer", "user_agent"):
            for segment in re.compile(r"([A-Za-z_-]*)/((?=[\w.-]*\d)[\w.-]+)").finditer(self._text, start, stop):
                prefix = None if _UUID.match(segment[2]) else _PREFIX.match(segment[2])
                parent = segment[1] if self._locate(segment.start(1)) else ""
                self._add_slot((prefix[1] if prefix else parent).lower() or "path_id", *segment.span(2))

    def _add_slot(self, name: str, start: int, stop: int) -> str:
        first, last = self._locate(start), self._locate(stop)
        if first and last:
            candidates = (name, *(f"{name}_{number}" for number in range(2, 10)))
            if unique_name := next((each for each in candidates if each not in self._names), None):
                self._names.add(name := unique_name)
                self.slots.append((name, *first, *last))
        return name

    def _locate(self, position: int) -> tuple[int, int] | None:
        """The last boundary at or before `position`, and the distance from it. None inside a token."""
        index = bisect_right(self._boundaries, position) - 1
        distance = position - self._boundaries[index]
        return None if index % 2 and distance else (index, distance)

    def _is_free(self, start: int, stop: int) -> bool:
        return self._is_claimed.find(1, start, stop) < 0

    def _claim(self, start: int, stop: int) -> None:
        self._is_claimed[start:stop] = b"\1" * (stop - start)


def _from_latin1(text: str) -> str:
    words = re.findall(r"\w+", text.encode("latin-1").decode(errors="ignore").replace("-", "_"))
    return words[-1] if words else "value"


@lru_cache(1 << 12)
def _compile_wildcard_patterns(template: str) -> list[re.Pattern[str]]:
    """For each wildcard of `template`, a pattern that finds its text by the constant text on either side."""
    parts = re.split(f"({WILDCARD}|{PHRASE}|{re.escape(VALUE)})", template)
    patterns = []
    for before, marker, after in zip(parts[::2], parts[1::2], parts[2::2], strict=False):
        left, right = " ".join(before.split(" ")[-2:]), " ".join(after.split(" ")[:2])
        if marker != VALUE and (left + right).strip() and (left or not right.startswith(": ")):
            value = r"([\w.@$~#/\\\x80-\xff-]+)" if marker == WILDCARD else r"(\S.*?)" + "$" * (not right)
            left, right = (re.escape(side).replace(r"\ ", r"\s+") for side in (left, right.rstrip()))
            patterns.append(re.compile(left + value + right, re.ASCII))
    return patterns


type SparseColumn = tuple[NDArray[np.int64], pl.Series]
"""Ascending row indices, and the text in each."""

_CHUNK_BYTES = 1 << 21
_EDGE = r"(?:^|[^\w.-])"
_IDENTIFIER = r"-?(?:[A-Za-z]+[-_]?)*[0-9](?:[\w.-]*\w)?"
_TYPE_PATTERNS = {
    "ip": r"(?:^|[^\d.])(\d{1,3}(?:\.\d{1,3}){3})(?:$|[^\d.]|\.(?:$|\D))",
    "uuid": r"([0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12})",
}
_ALIASES = {"process": "pid", "processid": "pid", "tid": "thread", "client": "ip", "referer": "referrer"}
_ALIASES |= {"_pid": "pid", "_hostname": "host", "syslog_identifier": "service"}


def extract_values(
    text: bytes,
    spans: NDArray[np.int64],
    codes: NDArray[np.int32],
    symbols: Sequence[Symbol],
    names: Collection[str] | None,
) -> dict[str, SparseColumn]:
    """Extract the fields `names`, or all, from some lines of `text`.

    Each distinct pair of a template and a token structure is parsed once, and a kernel copies its slots from all lines.

    Parameters
    ----------
    spans
        For each line: its start, the start and stop of its timestamp, and its stop.
    codes, symbols
        The template of each line.
    """
    from unbraid.io.logs.kernels import BYTE_CLASSES, tokenize_lines

    data = np.frombuffer(text, np.uint8)
    spans = _truncate_spans(data, spans)
    sizes = np.cumsum(spans[:, 3] - spans[:, 0] + 1)
    edges = np.unique(np.searchsorted(sizes, np.arange(0, sizes.max(initial=0) + 2 * _CHUNK_BYTES, _CHUNK_BYTES)))
    boundaries = np.empty(2 * (_CHUNK_BYTES + MAX_LINE_LENGTH + 1), np.uint16)
    slots_by_hash: dict[int, list[Slot]] = {}
    parts: dict[str, list[SparseColumn]] = defaultdict(list)
    for start, stop in pairwise(edges.tolist()):
        chunk, hashes = spans[start:stop], codes[start:stop].astype(np.int64) << 32
        offsets = np.empty(len(chunk) + 1, np.int64)
        tokenize_lines(data, BYTE_CLASSES, chunk, hashes, boundaries, offsets)
        distinct, first_lines, structure_indices = np.unique(hashes, return_index=True, return_inverse=True)
        for key, line in zip(distinct.tolist(), first_lines.tolist(), strict=True):
            if key not in slots_by_hash:
                line_start, time_start, time_stop, line_stop = chunk[line].tolist()
                time_span = time_start - line_start, time_stop - line_start
                tokens, code = boundaries[offsets[line] : offsets[line + 1]].tolist(), codes[start + line]
                slots = find_slots(text[line_start:line_stop], time_span, tokens, str(symbols[code]) * int(code >= 0))
                slots_by_hash[key] = [slot for slot in slots if names is None or slot[0] in names]
        slot_lists = [slots_by_hash[key] for key in distinct.tolist()]
        line_starts = np.ascontiguousarray(chunk[:, 0])
        for name, (rows, values) in _copy_slots(data, line_starts, boundaries, offsets, slot_lists, structure_indices):
            parts[name].append((rows + start, values))
    return {
        name: (np.concatenate([rows for rows, _ in columns]), pl.concat([values for _, values in columns]))
        for name, columns in parts.items()
    }


def _truncate_spans(data: NDArray[np.uint8], spans: NDArray[np.int64]) -> NDArray[np.int64]:
    """Limit each line to MAX_LINE_LENGTH bytes, without splitting a UTF-8 character."""
    long_lines = np.flatnonzero(spans[:, 3] - spans[:, 0] > MAX_LINE_LENGTH)
    if len(long_lines):
        stops, spans = spans[long_lines, 0] + MAX_LINE_LENGTH, spans.copy()
        for _ in range(3):
            stops -= data[stops] >> 6 == 2
        spans[long_lines] = np.minimum(spans[long_lines], stops[:, None])
    return spans


def _copy_slots(
    data: NDArray[np.uint8],
    line_starts: NDArray[np.int64],
    boundaries: NDArray[np.uint16],
    offsets: NDArray[np.int64],
    slot_lists: list[list[Slot]],
    list_indices: NDArray[np.intp],
) -> Iterable[tuple[str, SparseColumn]]:
    """Copy the slots `slot_lists[list_indices[i]]` from each line `i` into one column for each field."""
    from unbraid.io.logs.kernels import copy_values

    indices: dict[str, int] = {}
    slots = [(indices.setdefault(name, len(indices)), *ends) for each in slot_lists for name, *ends in each]
    if not slots:
        return []
    edges = np.cumsum([0, *map(len, slot_lists)])
    ranges = np.column_stack([edges[:-1], edges[1:]])[list_indices]
    arguments = data, line_starts, boundaries, offsets, ranges, np.array(slots)
    sizes = np.zeros((len(indices), 2), np.int64)
    copy_values(*arguments, sizes, np.empty(0, np.uint8), np.empty(0, np.int64))
    stops = sizes.cumsum(axis=0)
    output, rows = np.empty(stops[-1, 0], np.uint8), np.empty(stops[-1, 1], np.int64)
    copy_values(*arguments, stops - sizes, output, rows)
    values, edges = split_lines(output.tobytes()), np.append(0, stops[:, 1])
    return zip(indices, ((rows[start:stop], values[start:stop]) for start, stop in pairwise(edges)), strict=True)


def to_sparse_column(column: pl.Series) -> SparseColumn:
    column = column.cast(pl.String)
    is_present = (column != "").fill_null(False)
    return np.flatnonzero(is_present.to_numpy()), column.filter(is_present)


def merge_columns(preferred: SparseColumn, fallback: SparseColumn) -> SparseColumn:
    """The values of `preferred`, and those of `fallback` in the other rows."""
    if not len(fallback[0]) or not len(preferred[0]):
        return preferred if len(preferred[0]) else fallback
    rows, indices = np.unique(np.concatenate([preferred[0], fallback[0]]), return_index=True)
    return rows, pl.concat([preferred[1], fallback[1]]).gather(indices)


def is_pattern(name: str) -> bool:
    """Whether `name` is a regular expression, and not the name of a field."""
    return not re.fullmatch(r"[\w.@-]+", name)


def list_name_variants(name: str) -> list[str]:
    """The field names that `name`, as a user typed it, may stand for, best first."""
    return list(dict.fromkeys([name, name.lower(), _ALIASES.get(name.lower(), name)]))


def search_lines(lines: pl.Series, name: str, *, allow_words: bool) -> pl.Series:
    """Search `lines` for a value after the word `name`, which finds what extraction gives another name.

    With `allow_words`, a plain word after `name` counts if no line has any other value.
    """
    key = rf"{_EDGE}(?i:{pl.escape_regex(name)})"
    patterns = [rf"""{key}["']?(?:=|: ?)(?:"([^"]+)"|'([^']+)'|({_UNQUOTED}))"""]
    if name.lower() in _TYPE_PATTERNS:
        patterns.append(_TYPE_PATTERNS[name.lower()])
    else:
        patterns += [rf"{_EDGE}((?i:{pl.escape_regex(name)})[-_]{_IDENTIFIER})", rf"{key} #?({_IDENTIFIER})"]
    values = pl.repeat(None, len(lines), dtype=pl.String, eager=True)
    for pattern in (*patterns, word_pattern := rf"{key} ({_UNQUOTED})"):
        if pattern == word_pattern and (values.count() or not allow_words):
            break
        # `contains` is far faster than `extract_groups`.
        rows = (values.is_null() & lines.str.contains(pattern)).arg_true()
        if len(rows):
            groups = lines.gather(rows).str.extract_groups(pattern).struct.unnest()
            values.scatter(rows, groups.select(pl.coalesce(pl.all())).to_series())
    return values


def match_pattern(lines: pl.Series, pattern: str) -> pl.Series:
    """The first group of `pattern` in each of `lines`, or else its whole match, or null."""
    try:
        compiled = re.compile(pattern)
    except (re.error, RecursionError, OverflowError) as error:
        raise InputError(f"{pattern!r} is neither a field name nor a valid regular expression ({error}).") from None
    matches = map(compiled.search, lines)
    values = [each and (next(filter(None, each.groups()), None) if compiled.groups else each[0]) for each in matches]
    return pl.Series(pattern, values, pl.String).replace("", None)
