"""Decide which lines start an entry and which continue one.

The decision uses only the lines of the entry above and the next line, so it is the same in every chunk of a file.
A line is absorbed only on evidence, because an extra event is visible and an absorbed one is not.
"""

from enum import IntFlag, auto

import numpy as np
import polars as pl
from numpy.typing import ArrayLike, NDArray

from unbraid._events import ReadOptions
from unbraid.io.logs.messages import LEVEL_FIRST, MAX_LINE_LENGTH, MESSAGE_MARKER, METHODS
from unbraid.io.logs.shapes import Shapes, find_timestamp_prefixes

MAX_INTERLEAVED_LINES = 50
"""Behind an envelope, at most this many lines of other services may separate two lines of an entry."""
_MAX_BLOCK_LINES = 200
"""Lines without the syntax of a stack trace continue an entry only this far below its header."""


class LineKind(IntFlag):
    BLANK = auto()
    HEADER = auto()
    INDENTED = auto()
    FRAME = auto()
    TRACE_BODY = auto()
    TRACE_START = auto()
    TRACEBACK = auto()
    CRASH = auto()
    OPEN = auto()
    ERROR = auto()
    CLAUSE = auto()
    PROPERTY = auto()
    PROSE = auto()
    SENTENCE = auto()
    ENDS_IN_WORDS = auto()


_EXCEPTION = r"(?:[\w$]+(?:\.|::|\\))*[\w$]*(?:Exception|[a-zA-Z]Error|Throwable)(?: \[\w+\]| \(0x\w+\))?(?::|\s*$)"
_WORD = "[a-z][a-z'-]*"
_UNTIMED_PATTERNS = {
    LineKind.BLANK: r"^\s*$",
    LineKind.HEADER: rf'{LEVEL_FIRST}|^{MESSAGE_MARKER}|^"(?:{METHODS}) ',
    LineKind.INDENTED: r"^\s",
    LineKind.FRAME: r'^\s+(?:at \S|File "|from \S+:0|\S+\.\w+:0|0+: |\.\.\. 0)',
    LineKind.TRACE_BODY: (
        r"^(?:Caused by:|During handling of|The above exception|goroutine 0|created by \S+\.\S|\[signal "
        r"|exit status 0+$"
        r"|\.\.\. 0+ |[\])}^]|at [\w.$<>]+ ?\(|\[stacktrace\]"
        r"|(?:PHP )?(?i:stack ?(?:back)?trace|backtrace):?\s*$"
        r'|PHP +0+\. |note: run with|--- End of |---> \S+Exception|Node\.js v0|"\}'
        r"|#0+ +(?:\S+\(0+\): |\{main\}|\[internal func|0x)"
        r"|\S+:0+:in [`'])"
    ),
    LineKind.TRACE_START: r"^(?:Traceback \(|Exception in thread|\*\* \(|"
    rf"(?:Next |\[previous exception\] )?{_EXCEPTION})",
    LineKind.TRACEBACK: r"^Traceback \(",
    LineKind.CRASH: (
        r"(?i)^(?:panic: |fatal error: |thread '.*' panicked|killed\b|aborted\b|terminate called|unhandled exception)"
        r"|segmentation fault|core dumped|bus error|illegal instruction|out of memory|double free|stack smashing"
    ),
    LineKind.CLAUSE: (
        r"^(?:(?:SELECT|INSERT|UPDATE|DELETE|SET|VALUES|AND|OR|ON|LIMIT|HAVING|UNION|RETURNING|LINE 0+:|DETAIL:|HINT:) "
        r"|(?i:(?:from|where|(?:left |right |inner )?join|order by|group by) \S)"
        r"|use \w+;|[-|] |\+--|</?[A-Za-z?])"
    ),
    LineKind.PROPERTY: r"^(?:# )?[A-Z][\w@-]*(?: \w+){0,2} ?[:=](?:\s|$)",
    # A line that cannot stand alone: the rest of a wrapped sentence, or a sentence that refers back.
    LineKind.PROSE: (
        rf"^{_WORD}(?: \S+)* {_WORD}[.!?]\s*$|^{_WORD}(?:[.,;]? (?i:{_WORD})){{7}}"
        r"|^(?:It|This|These|They|That|Please|See|If|To|For more|You|Your|Otherwise|However|Did you),? [a-z]\S* \S"
    ),
}
_CONTEXT_PATTERNS = {
    LineKind.OPEN: r"(?:[:,{(\[\\=]|---|===)\s*$",
    LineKind.ERROR: r"(?i)err(?:or|\b)|exception|fail|fatal|severe|crit|panic|warn|traceback|unable|cannot|could not"
    r"|(?-i:^[WEF]0000(?:0000)? | [WEF][ /])",
    LineKind.PROPERTY: _UNTIMED_PATTERNS[LineKind.PROPERTY],
    LineKind.SENTENCE: rf" {_WORD} \S*[^\s.][.!?]\s*$",
    LineKind.ENDS_IN_WORDS: rf" {_WORD}(?: \S+)?[.!?]?\s*$",
}
"""These matter in a line with a timestamp too."""


def classify_shapes(shapes: Shapes) -> NDArray[np.int32]:
    """Return the LineKind flags of each shape."""
    is_timed = (shapes.prefixes != "").to_numpy()
    kinds = np.where(is_timed, LineKind.HEADER, LineKind.BLANK).astype(np.int32)
    untimed = shapes.texts.filter(~is_timed)
    if (untimed != "").any():  # Most logs have only the empty line at their end, and compiling takes time.
        kinds[~is_timed] = _match_patterns(untimed, _UNTIMED_PATTERNS)
        kinds |= _match_patterns(shapes.texts, _CONTEXT_PATTERNS)
    return kinds


def _match_patterns(texts: pl.Series, patterns: dict[LineKind, str]) -> NDArray[np.int32]:
    flags = (pl.first().str.contains(pattern).cast(pl.Int32) * kind.value for kind, pattern in patterns.items())
    return texts.to_frame().select(pl.sum_horizontal(flags)).to_series().to_numpy()


def find_entry_starts(
    kinds: NDArray[np.int32],
    options: ReadOptions,
    streams: NDArray[np.int64] | None,
    is_syslog: NDArray[np.bool_] | None,
) -> NDArray[np.int64]:
    """Return the first line of the entry that each line belongs to, or -1 if there is none above it.

    Parameters
    ----------
    kinds
        The LineKind flags of each line.
    streams
        Behind an envelope, the writer of each line. A line continues only an entry of its own writer.
    is_syslog
        Whether each line is a syslog message, which may be indented without continuing anything.
    """
    order = np.arange(len(kinds)) if streams is None else np.argsort(streams, kind="stable")
    is_first = np.zeros(len(kinds), bool)
    if streams is not None:
        is_first = (np.diff(streams[order], prepend=~streams[order[0]]) != 0) | (
            np.diff(order, prepend=0) > MAX_INTERLEAVED_LINES
        )
        kinds = kinds[order]
    is_start = kinds & LineKind.HEADER > 0
    is_filled = kinds & LineKind.BLANK == 0
    if (is_filled & ~is_start).any():
        if options.is_legacy:
            continuations = LineKind.INDENTED | LineKind.TRACE_BODY | LineKind.TRACE_START | LineKind.BLANK
            is_start |= (kinds & continuations == 0) & (not options.timed)
        else:
            is_orphan = np.diff(np.cumsum(is_first)[is_filled], prepend=0) > 0
            syslog_flags = np.zeros(len(kinds), bool) if is_syslog is None else is_syslog[order]
            is_start[is_filled] = _find_starts(kinds[is_filled], is_orphan, syslog_flags[is_filled])
        if not is_start.any() and not options.timed:  # The whole text is indented.
            is_start = is_filled
    last_starts = _find_last(is_start)
    starts = np.empty(len(kinds), np.int64)
    starts[order] = np.where(last_starts >= np.maximum(_find_last(is_first), 0), order[last_starts], -1)
    return starts


def find_foreign_entries(lines: pl.Series, is_record: ArrayLike) -> NDArray[np.bool_]:
    """Return whether each of `lines` is text, and not a JSON record, that starts an entry of its own in a JSON log."""
    is_record = np.asarray(is_record, bool)
    rows = np.flatnonzero(~is_record | np.append(~is_record[1:], False))
    shapes = lines.gather(rows).str.head(MAX_LINE_LENGTH).str.replace_all("[1-9]", "0")
    kinds = np.full(len(lines), LineKind.HEADER, np.int32)
    kinds[rows] = classify_shapes(Shapes(np.empty(0, np.int32), shapes, find_timestamp_prefixes(shapes)))
    kinds[is_record] = kinds[is_record] & LineKind.ERROR | LineKind.HEADER
    starts = find_entry_starts(kinds, ReadOptions(format="jsonl"), None, None)
    return np.asarray((starts == np.arange(len(lines))) & ~is_record)


def _find_last(mask: NDArray[np.bool_]) -> NDArray[np.int64]:
    """For each index, the last one at or before it where `mask` holds, or -1."""
    return np.maximum.accumulate(np.where(mask, np.arange(len(mask)), -1))


def _find_starts(
    kinds: NDArray[np.int32], is_orphan: NDArray[np.bool_], is_syslog: NDArray[np.bool_]
) -> NDArray[np.bool_]:
    """Apply the rules to the lines that are not blank, ordered by writer. `is_orphan` marks the first of a writer."""

    def has(flags: NDArray[np.int32], kind: LineKind) -> NDArray[np.bool_]:
        return flags & kind > 0

    def get_kinds(indices: NDArray[np.int64]) -> NDArray[np.int32]:
        return np.append(kinds, np.int32(0))[indices]

    previous = get_kinds(np.arange(len(kinds)) - 1)
    following = np.where(np.append(is_orphan[1:], True), 0, get_kinds(np.arange(len(kinds)) + 1))
    is_header, is_indented = has(kinds, LineKind.HEADER), has(kinds, LineKind.INDENTED)
    unindented = get_kinds(np.append(-1, _find_last(~is_indented | is_orphan)[:-1]))
    in_trace = LineKind.HEADER | LineKind.TRACE_START | LineKind.TRACE_BODY | LineKind.CRASH

    is_continuation = is_indented & (~is_syslog | has(kinds, LineKind.FRAME) | has(unindented, in_trace))
    is_continuation |= has(kinds, LineKind.TRACE_BODY)
    # A call in a Go trace, which is not indented.
    is_continuation |= (
        has(previous, LineKind.FRAME | LineKind.TRACE_BODY)
        & has(following, LineKind.FRAME)
        & ~has(kinds, LineKind.TRACE_START)
    )
    # The exception that ends a Python traceback.
    is_continuation |= has(previous, LineKind.INDENTED) & has(unindented, LineKind.TRACEBACK)
    # A stack trace belongs to the error above it. Below a routine message it is a crash, and an event of its own.
    opens_trace = has(kinds, LineKind.TRACE_START) | has(following, LineKind.FRAME | LineKind.TRACE_BODY)
    is_cause = has(previous, LineKind.TRACE_BODY) & has(previous, LineKind.OPEN)
    is_cause |= has(previous, LineKind.ERROR | LineKind.OPEN) & (
        has(previous, LineKind.HEADER) | has(kinds, LineKind.TRACE_START)
    )
    is_cause |= has(previous, LineKind.INDENTED) & has(kinds, LineKind.TRACE_START) & ~has(kinds, LineKind.TRACEBACK)
    is_continuation |= opens_trace & is_cause & ~has(kinds, LineKind.CRASH)
    is_continuation &= ~(is_header | is_orphan)

    # The lines of a message that has several: each must follow the header without an entry in between.
    header_indices = _find_last(is_header)
    header = get_kinds(header_indices)
    is_tail = has(kinds, LineKind.CLAUSE) | has(previous, LineKind.OPEN) | has(header, LineKind.OPEN)
    is_tail |= has(header, LineKind.PROPERTY) | (has(header, LineKind.ERROR) & has(following, LineKind.INDENTED))
    is_tail |= has(kinds, LineKind.PROPERTY) & (
        has(header, LineKind.ERROR) | has(previous | following, LineKind.PROPERTY)
    )
    is_prose = has(kinds, LineKind.PROSE) & has(previous, LineKind.ENDS_IN_WORDS)
    is_prose |= has(kinds & previous, LineKind.SENTENCE)
    is_tail |= is_prose & (has(header, LineKind.ERROR) | ~has(kinds, LineKind.ERROR))
    is_tail &= ~(is_header | is_orphan | has(kinds, LineKind.CRASH) | (is_syslog & ~has(kinds, LineKind.CLAUSE)))
    is_tail &= (header_indices >= 0) & (np.arange(len(kinds)) - header_indices <= _MAX_BLOCK_LINES)
    is_tail &= _find_last(~(is_continuation | is_tail)) == header_indices
    return ~(is_continuation | is_tail)
