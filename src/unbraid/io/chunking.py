"""The chunker: it divides a file or a stream into chunks of complete records, each of which is parsed like a file.

`Chunker` serves pipes, compressed files and `--follow`. `split_input_file` applies the same boundary rules at offsets
of a seekable file, so that threads or workers read their splits independently.
"""

import re
from collections.abc import Generator
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

import msgspec
import numpy as np

from unbraid._events import Events, ReadOptions
from unbraid._events.reading import ReadWarning
from unbraid.errors import InputError
from unbraid.io.formats import REGISTRY, import_format
from unbraid.io.formats.csv import count_lines, find_row_boundary
from unbraid.io.formats.csv_dialect import CsvDialect, detect_dialect
from unbraid.io.formats.jsonl import is_single_document
from unbraid.io.formats.lines import detect_separator
from unbraid.io.input_file import InputFile, NoEventsError, TextDecoder, detect_charset
from unbraid.io.limits import MAX_LINE_BYTES, check_line_lengths
from unbraid.io.ordering import ParsedEvents
from unbraid.io.reader import parse_input_files

_WINDOW_BYTES = 1 << 16
"""A boundary is first searched for in this many bytes at the end of the text."""
_MAX_LIVE_ROW_BYTES = 1 << 20
_PARQUET_ROW_BYTES = 32
_NON_BLANK = re.compile(rb"\S")


@dataclass(frozen=True)
class Chunk:
    """Complete records of one input."""

    input_file: InputFile
    format: str
    line_count: int = 0
    is_inside_sequence: bool = False
    """Its first sequence may continue the last sequence of the previous chunk."""
    directive: bytes = b""
    warnings: tuple[ReadWarning, ...] = ()

    def parse(self, options: ReadOptions) -> ParsedEvents:
        """Parse the chunk. The result is empty if it holds only blank lines, headers or directives."""
        if self.format == "lines" and self.is_inside_sequence:
            options = msgspec.structs.replace(options, sequence_a_line=True)
        if self.directive:
            options = msgspec.structs.replace(options, w3c_columns=tuple(self.directive.decode().split()[1:]))
        try:
            parsed = parse_input_files([self.input_file], [self.format], options)
        except NoEventsError as error:
            if not self.input_file.is_chunk:
                raise
            parsed = ParsedEvents(replace(Events.from_codes(np.empty(0, np.int32), []), warnings=error.warnings))
        events = parsed.events
        is_one_sequence = self.format == "lines" and not (events.reading and events.reading.sequence_a_line)
        continues = self.is_inside_sequence or (is_one_sequence and self.input_file.is_continuation)
        return parsed._replace(events=replace(events, continues=continues, warnings=(*events.warnings, *self.warnings)))

    def as_file(self) -> Chunk:
        """Return the chunk as a file of its own, for which missing events or columns are errors."""
        return replace(self, input_file=replace(self.input_file, is_chunk=False)) if self.input_file.is_chunk else self


@dataclass(frozen=True)
class ChunkState:
    """What a chunk needs to know of the text before it, and the boundary rules of each format."""

    format: str
    dialect: CsvDialect | None = None
    header: bytes = b""
    """The name line of the FASTA record that the chunk starts in, which is repeated before it."""
    line_offset: int = 0
    is_continuation: bool = False
    is_inside_sequence: bool = False
    directive: bytes = b""
    """The last `#Fields` line of a W3C log."""

    @classmethod
    def from_input_file(cls, input_file: InputFile, format: str, options: ReadOptions) -> ChunkState:
        """Return the state at the start of `input_file`."""
        if format == "lines":
            return cls(format, CsvDialect(detect_separator(input_file), [], 0, 0))
        return cls(format, detect_dialect(input_file, options) if format == "csv" else None)

    def find_boundary(self, text: bytes, *, is_live: bool = False) -> int:
        """Return the last offset in `text` at which a chunk may end, or 0.

        If `is_live`, an entry counts as complete without the start of the next one, so that no result is delayed.
        """
        match self.format:
            case "csv":
                assert self.dialect is not None
                stop = find_row_boundary(text, self.dialect)
                return _find_last_line_end(text[:stop]) if self.dialect.width == 1 else stop
            case "lines" | "characters":
                stop = _find_last_line_end(text)
                return stop if is_live or len(text) - stop < _WINDOW_BYTES * bool(stop) else self._find_symbol_gap(text)
            case "fasta":
                return _find_fastq_boundary(text) if text.startswith(b"@") else _find_fasta_boundary(text)
            case _ if is_live:
                return text.rfind(b"\n") + 1
            case "jsonl":
                stop = _find_last_match(rb"\n(?=[ \t]*\{)", text)
                return stop if re.search(rb"(?m)^[ \t\0]*\{", memoryview(text)[:stop]) else 0
        return int(import_format(self.format).find_entry_boundary(text))

    def create_chunk(self, input_file: InputFile, text: bytes, *, is_last: bool = False) -> Chunk:
        """Create the chunk of the decoded `text`, which starts at this state."""
        line_offset = self.line_offset - self.header.count(b"\n")
        chunk_file = InputFile(input_file.name, input_file.path, self.header + text, line_offset, dialect=self.dialect)
        chunk_file = replace(chunk_file, is_chunk=True, is_continuation=self.is_continuation, is_last=is_last)
        return Chunk(chunk_file, self.format, count_lines(text), self.is_inside_sequence, self.directive)

    def advance(self, text: bytes, line_count: int) -> ChunkState:
        """Return the state after a chunk of `line_count` lines that ends with `text`."""
        header, is_inside_sequence = b"", self.format not in ("lines", "characters") or not text.endswith(b"\n")
        if self.format == "fasta" and (is_inside_sequence := bool(self.header) or not text.startswith(b"@")):
            start = text.rfind(b"\n>") + 1
            is_named = text[start : start + 1] == b">"
            header = text[start : text.find(b"\n", start) + 1] if is_named else self.header or b">\n"
        dialect = self.dialect and replace(self.dialect, header_line_count=0)
        directive = self.directive
        if self.format == "log" and (directive or text.startswith(b"#")):
            directive = import_format(self.format).get_chunk_header(b"#" + text) or directive
        line_offset = self.line_offset + line_count
        return ChunkState(self.format, dialect, header, line_offset, True, is_inside_sequence, directive)

    def _find_symbol_gap(self, text: bytes) -> int:
        """Find a boundary inside a long line, with a symbol on each side."""
        if self.dialect is None:
            gap = rb"[!-~](?=[!-~])"
        else:
            gap = rb"[^\s,](?=,[ \t]*[^\s,])" if self.dialect.separator == "," else rb"\S(?=[ \t]+\S)"
        return max(_find_last_match(gap, text), _find_last_line_end(text))


class Chunker:
    """Divides consecutive blocks of decoded text into chunks."""

    def __init__(self, input_file: InputFile, state: ChunkState, *, is_live: bool = False) -> None:
        self._input_file, self._is_live, self.state = input_file, is_live, state
        self._blocks: list[bytes] = []
        self.pending_bytes = self._retry_bytes = 0

    def append(self, block: bytes) -> None:
        self._blocks.append(block)
        self.pending_bytes += len(block)

    def pop_chunk(self, *, is_last: bool = False) -> Chunk | None:
        """Remove and return the complete records, or all text if `is_last`. Return None if there are none yet."""
        if self.pending_bytes < (1 if is_last else self._retry_bytes):
            return None
        text = b"".join(self._blocks)
        stop = len(text) if is_last else self.state.find_boundary(text, is_live=self._is_live)
        if not is_last and not self._is_live and not _NON_BLANK.search(text, stop):
            stop = self.state.find_boundary(text[: max(stop - 1, 0)])  # The last chunk must know that it is the last.
        if self._is_live and not is_last and self.state.format == "csv" and len(text) - stop > _MAX_LIVE_ROW_BYTES:
            stop = text.rfind(b"\n") + 1  # An unclosed quote must not stall a monitor.
        self._blocks, self.pending_bytes = [text[stop:]], len(text) - stop
        # Retrying only after the text has doubled keeps the search for the end of a long record linear.
        self._retry_bytes = 0 if stop or self._is_live else 2 * len(text)
        if not stop:
            self._check_pending_size(text)
            return None
        chunk = self.state.create_chunk(self._input_file, text := text[:stop], is_last=is_last)
        self.state = self.state.advance(text, chunk.line_count)
        return chunk

    def _check_pending_size(self, text: bytes) -> None:
        if self._is_live or self.state.format in ("csv", "jsonl", "log"):
            check_line_lengths(self._input_file.name, text, self.state.line_offset)
        if self.state.format == "csv" and len(text) > 2 * MAX_LINE_BYTES and b'"' in text:
            line = self.state.line_offset + 1
            raise InputError(f"{self._input_file.name}, line {line:,}: a quoted cell is not closed. Close it.")


@dataclass(frozen=True)
class InputSplit:
    """The part of the input that one task reads: here a whole file, which is chunked from its start."""

    input_file: InputFile
    format: str
    chunk_bytes: int

    is_guessed: ClassVar[bool] = False
    """Whether its boundaries were guessed, and its lines are numbered from its start."""

    def shift_lines(self, line_count: int) -> InputSplit:
        """Return the split with `line_count` lines before it."""
        return self

    def iter_chunks(self, options: ReadOptions) -> Generator[Chunk]:
        input_file, chunking = self.input_file, _get_chunking(self.input_file, self.format, options)
        if chunking == "none":  # On a copy, so that the content is not retained.
            yield Chunk(input_file if input_file.is_pipe else replace(input_file), self.format)
        elif chunking == "rows":
            for split in _split_rows(self):
                yield from split.iter_chunks(options)
        else:
            decoder = TextDecoder(input_file)
            chunker = Chunker(input_file, ChunkState.from_input_file(input_file, self.format, options))
            for text in decoder.decode_blocks(input_file.iter_blocks()):
                for start in range(0, len(text), self.chunk_bytes):
                    chunker.append(text[start : start + self.chunk_bytes])
                    if chunker.pending_bytes >= self.chunk_bytes and (chunk := chunker.pop_chunk()):
                        yield chunk
            if chunk := chunker.pop_chunk(is_last=True):
                yield replace(chunk, warnings=(decoder.warning,) if decoder.warning else ())


@dataclass(frozen=True)
class RowSplit(InputSplit):
    """Some `rows` of a Parquet file."""

    rows: range
    is_last: bool
    file_size: int

    def iter_chunks(self, options: ReadOptions) -> Generator[Chunk]:
        input_file = replace(self.input_file, rows=self.rows, is_chunk=True, is_last=self.is_last)
        input_file.check_size(input_file.seekable_size, self.file_size)
        yield Chunk(input_file, self.format, is_inside_sequence=self.rows.start > 0)


@dataclass(frozen=True)
class ByteSplit(InputSplit):
    """A range of an uncompressed UTF-8 file."""

    start: int
    stop: int
    state: ChunkState
    is_last: bool

    is_guessed: ClassVar[bool] = True

    def shift_lines(self, line_count: int) -> InputSplit:
        return replace(self, state=replace(self.state, line_offset=line_count))

    def iter_chunks(self, options: ReadOptions) -> Generator[Chunk]:
        text = bytes(self.input_file.read_range(self.start, self.stop))
        if not text.isascii():
            if detect_charset(text, is_start=False) != "utf-8":
                raise InputError(f"{self.input_file.name} is not UTF-8, so it must be decoded from its start.")
            text = text.decode(errors="backslashreplace").encode()
        yield self.state.create_chunk(self.input_file, text, is_last=self.is_last)


def split_input_file(file: InputSplit, options: ReadOptions) -> list[InputSplit]:
    """Divide `file` into splits of at least about `chunk_bytes`, or return it whole if it must be read from its start.

    Only a window before each boundary is read, and is assumed to start outside a quoted cell. The split that ends at a
    wrong boundary fails to parse, so success on all splits proves them right by induction.
    """
    input_file, file = file.input_file, replace(file, input_file=replace(file.input_file))  # Without cached content.
    chunking, size, head = (
        _get_chunking(input_file, file.format, options),
        input_file.seekable_size,
        input_file.head_bytes,
    )
    if chunking == "rows" and size:
        return _split_rows(file)
    is_plain = size and not input_file.encoding and b"\0" not in head[:64] and b"\n" in head
    if chunking != "seekable" or not is_plain or b"#Fields: " in head:  # A W3C log may change its columns anywhere.
        return [file]
    create_split = partial(ByteSplit, file.input_file, file.format, file.chunk_bytes)
    state, splits = ChunkState.from_input_file(input_file, file.format, options), []
    start, count = 3 * head.startswith(b"\xef\xbb\xbf"), size // file.chunk_bytes
    for target in (size * index // count for index in range(1, count)):
        window_start, window_state = max(target - _WINDOW_BYTES, start), state
        text = bytes(input_file.read_range(window_start, max(target, start)))
        if window_start > start:
            skipped = text.find(b"\n") + 1
            window_start, text, window_state = window_start + skipped, text[skipped:], state.advance(b"\n", 0)
        stop = window_state.find_boundary(text)
        if stop and _NON_BLANK.search(input_file.read_range(window_start + stop, min(target + 256, size))):
            splits.append(create_split(start, window_start + stop, state, False))
            start, state = window_start + stop, state.advance(text[:stop], 0)
    splits.append(create_split(start, size, state, True))
    longest = max(split.stop - split.start for split in splits)
    return [*splits] if longest <= 8 * max(file.chunk_bytes, _WINDOW_BYTES) else [file]


def _split_rows(file: InputSplit) -> list[InputSplit]:
    input_file, step = file.input_file, -(-file.chunk_bytes // _PARQUET_ROW_BYTES)
    size, row_count = input_file.seekable_size, import_format(file.format).count_rows(input_file)
    input_file = replace(input_file, buffer=None if size else input_file.content)
    return [
        RowSplit(input_file, file.format, file.chunk_bytes, range(start, start + step), start + step >= row_count, size)
        for start in range(0, max(row_count, 1), step)
    ]


def _get_chunking(input_file: InputFile, format: str, options: ReadOptions) -> str:
    is_whole = options.format == "wide" or (format == "jsonl" and is_single_document(input_file))
    return "none" if is_whole else REGISTRY[format].chunking


def _find_last_match(pattern: bytes, text: bytes) -> int:
    """Return the end of the last match, or 0. The search widens from the end of `text`."""
    regex, window = re.compile(pattern), 1 << 10
    while True:
        start = max(len(text) - window, 0)
        if (end := max((match.end() for match in regex.finditer(text, start)), default=0)) or not start:
            return end
        window *= 8


def _find_last_line_end(text: bytes) -> int:
    """Return the end of the last complete line that is not blank. Blank lines are breaks only if a symbol follows."""
    stop = text.rfind(b"\n") + 1
    while stop and text[(start := text.rfind(b"\n", 0, stop - 1) + 1) : stop].isspace():
        stop = start
    return stop


def _find_fasta_boundary(text: bytes) -> int:
    """Return an offset between two letters of a sequence."""
    stop = len(text)
    while stop > 0:
        start = text.rfind(b"\n", 0, stop) + 1
        line = text[start:stop].rstrip()
        if len(line) > 1 and line[:1] not in b">;#" and line[-2:].isalpha():
            return start + len(line) - 1
        stop = start - 1
    return 0


def _find_fastq_boundary(text: bytes) -> int:
    """Return the start of the last record. A quality line may start with `@` too, so the next lines are checked."""
    pattern = re.compile(rb"\n(?=@[^\n]*\n([A-Za-z.*-]+\r?\n)(?:[A-Za-z.*-]+\r?\n)*\+[^\n]*\n([^\n]*\n))")
    for start in max(len(text) - _WINDOW_BYTES, 0), 0:
        if ends := [match.end() for match in pattern.finditer(text, start) if len(match[1]) == len(match[2])]:
            return ends[-1]
    return 0
