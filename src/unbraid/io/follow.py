"""Events from growing files and from pipes, as they arrive."""

import os
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import msgspec
import numpy as np

from unbraid._events import BREAK, Events, ReadOptions
from unbraid._events.fields import normalize_name
from unbraid.errors import InputError
from unbraid.io.chunking import Chunker, ChunkState
from unbraid.io.formats import REGISTRY, detect_formats
from unbraid.io.input_file import InputFile, NoEventsError, TextDecoder, detect_charset
from unbraid.io.limits import check_line_lengths
from unbraid.io.ordering import Timeline
from unbraid.io.reader import Paths, open_input_files

BLOCK_BYTES = 1 << 23
POLL_SECONDS = 0.05
BATCH_INTERVAL_SECONDS = 0.25
"""A batch has a fixed cost, so after one, input accumulates for this long unless there is a backlog."""
MAX_CONSECUTIVE_ERRORS = 100
"""After this many unreadable lines in a row, the stream is taken to be of another kind."""

_PIPE_BYTES = 1 << 16
_FINGERPRINT_BYTES = 256
_MAX_CONTEXT_BYTES = 1 << 16


class Block(NamedTuple):
    """The bytes that one poll of a file or pipe returned."""

    data: bytes
    wait_seconds: float = 0.0
    """The time for which the poll blocked."""
    is_rotation: bool = False
    """The file was replaced or truncated, and the next block starts a new one."""
    is_drained: bool = False
    """No more input was available."""


class Poll(NamedTuple):
    """The events that one poll of all inputs returned."""

    batches: list[tuple[str, Events]]
    """The name of a file and new events from it."""
    wait_seconds: float
    rotated_files: list[str]


def follow_files(
    source: Paths,
    options: ReadOptions,
    *,
    format: str | None = None,
    encoding: str | None = None,
    from_end: bool = False,
    on_warning: Callable[[str], None],
) -> Iterator[Poll]:
    """Poll the inputs that `source` names until all are closed pipes. Idle polls are `POLL_SECONDS` apart.

    With `from_end`, the lines that a file already has are counted but not parsed. `on_warning` receives a message for
    each rotation and each skipped line.
    """
    input_files = open_input_files(source, encoding)
    active = []
    with ExitStack() as stack:
        for input_file in input_files:
            parser = StreamParser(input_file, options, format, on_warning)
            blocks = poll_file(input_file)
            stack.callback(getattr(blocks, "close", lambda: None))
            if from_end and not input_file.is_pipe:
                parser.skip_bytes = input_file.seekable_size
            active.append((input_file.name, blocks, parser))
        while active:
            start, poll, is_idle = time.monotonic(), Poll([], 0.0, []), True
            for name, blocks, parser in list(active):
                block = next(blocks, None)
                if block is None:
                    active.remove((name, blocks, parser))
                    poll.batches.extend((name, events) for events in parser.finish())
                    is_idle = False
                    continue
                poll.batches.extend((name, events) for events in parser.feed(block.data, is_last=block.is_rotation))
                if block.is_rotation:
                    parser.restart()
                    poll.rotated_files.append(name)
                    on_warning(f"{name} was rotated. Lines are counted from its new start.")
                is_idle &= block.is_drained
                poll = poll._replace(wait_seconds=max(poll.wait_seconds, block.wait_seconds))
            if poll.batches or poll.rotated_files or not is_idle:
                yield poll
            if is_idle:
                interval = BATCH_INTERVAL_SECONDS if poll.batches else POLL_SECONDS
                time.sleep(sleep_seconds := max(start + interval - time.monotonic(), 0))
                yield Poll([], sleep_seconds, [])


def poll_file(input_file: InputFile) -> Iterator[Block]:
    """Poll a pipe until it closes, or a file from its start indefinitely. No poll blocks."""
    if input_file.is_pipe:
        return _poll_pipe(input_file.path)
    assert input_file.path is not None
    with input_file.translate_read_errors(), input_file.path.open("rb"):
        return _poll_regular_file(input_file.path)


class StreamParser:
    """Parses blocks as the whole file would be parsed, but skips an unreadable line, since a monitor must outlive it.

    Each chunk is parsed after the last record of the previous one, so the rest of a stack trace joins its entry.
    """

    def __init__(
        self, input_file: InputFile, options: ReadOptions, format: str | None, on_warning: Callable[[str], None]
    ) -> None:
        self._input_file, self._format, self._on_warning = input_file, format, on_warning
        self._options = options
        self._state: ChunkState | None = None
        """The state at the start of the rows of the last file."""
        self._context, self._timeline = b"", Timeline(is_single_file=False)  # A clock step shows only in hindsight.
        self._error: InputError | None = None
        self._error_count, self._has_events = 0, False
        self.restart()

    def restart(self) -> None:
        """Treat the next block as the start of a file."""
        self._decoder, self._head = TextDecoder(self._input_file), b""
        self._chunker: Chunker | None = None
        self.skip_bytes = 0
        """Records that end within this many further bytes are not parsed."""

    def feed(self, data: bytes, *, is_last: bool = False) -> list[Events]:
        """Return the events that `data` completes. If `is_last`, an unterminated line is complete too."""
        if self.skip_bytes and len(data) > self.skip_bytes:
            old, new = data[: self.skip_bytes], data[self.skip_bytes :]
            return self.feed(old) + self.feed(new, is_last=is_last)
        is_skipped, self.skip_bytes = self.skip_bytes > 0, max(self.skip_bytes - len(data), 0)
        if not (data or is_last) or (chunker := self._append(data, is_last)) is None:
            return []
        state, chunk = chunker.state, chunker.pop_chunk(is_last=is_last)
        if chunk is None or is_skipped:
            return []
        return self._read_text(state, chunk.input_file.text[len(state.header) :])

    def finish(self) -> list[Events]:
        """Return the last events of a closed stream. Raise its error if no line of it could be read."""
        batches = self.feed(b"", is_last=True)
        if self._error is not None and not self._has_events:
            raise self._error
        return batches

    def _append(self, data: bytes, is_last: bool) -> Chunker | None:
        """Decode `data` into the chunker, which is created once a complete line shows the format."""
        if self._chunker is not None:
            self._chunker.append(self._decoder.decode(data, is_final=is_last))
            return self._chunker
        self._head += data
        if self._head.startswith(b"\x1f\x8b"):
            raise InputError(f"{self._input_file.name} is compressed, so it does not grow. Check it without --follow.")
        check_line_lengths(self._input_file.name, self._head)
        lines = self._head if is_last else self._head[: self._head.rfind(b"\n") + 1]
        if not lines.strip():
            return None
        text = self._decoder.decode(self._head, is_final=is_last, charset=detect_charset(lines))
        head = replace(self._input_file, buffer=text if is_last else text[: text.rfind(b"\n") + 1], encoding=None)
        try:
            state = self._detect_state(head)
        except NoEventsError:  # Titles or blank cells: the header may follow.
            self._decoder = TextDecoder(self._input_file)
            return None
        self._chunker, self._head, self._context = Chunker(self._input_file, state, is_live=True), b"", b""
        self._chunker.append(text)
        return self._chunker

    def _detect_state(self, head: InputFile) -> ChunkState:
        name = self._input_file.name
        if self._state is None:
            (format,) = detect_formats([head], self._options, self._format)
            if not REGISTRY[format].is_followable:
                raise InputError(f"{name} is {format}, which cannot be followed. Check it as a whole file.")
            self._options = msgspec.structs.replace(self._options, format=format)
        state = ChunkState.from_input_file(head, self._options.format, self._options)
        if state.format == "csv" and state.dialect is not None:
            present = {normalize_name(column) for column in state.dialect.names}
            named = (
                each for each in (*self._options.event, self._options.case) if each and not each.startswith("column_")
            )
            absent = [each for each in named if normalize_name(each) not in present]
            if absent and self._state is not None:  # A rotated table may lack the header.
                return self._state
            if absent and state.dialect.width == 1 and len(head.head_lines) < 20 and " " in head.head_lines[0]:
                raise NoEventsError(f"{name} has only a title so far.")
            if absent:
                raise InputError(
                    f"{name} does not start with a header that has the column {absent[0]!r}. "
                    "Follow the file itself, or pipe it from its first line (tail -n +1 -F)."
                )
        self._state = ChunkState(state.format, state.dialect and replace(state.dialect, header_line_count=0))
        return state

    def _read_text(self, state: ChunkState, text: bytes) -> list[Events]:
        """Parse `text`, which starts at `state`. An unreadable record is isolated by bisection."""
        if not text.strip():
            return []
        try:
            return self._parse_text(state, text)
        except InputError as error:
            middle = state.find_boundary(text[: len(text) // 2], is_live=True) or _find_first_record_end(state, text)
            if 0 < middle < len(text):
                second_state = state.advance(text[:middle], text.count(b"\n", 0, middle))
                return self._read_text(state, text[:middle]) + self._read_text(second_state, text[middle:])
            self._error, self._error_count = error, self._error_count + 1
            if self._error_count >= MAX_CONSECUTIVE_ERRORS:
                raise
            self._on_warning(f"Line {state.line_offset + text.rstrip().count(b'\n') + 1:,} was skipped. {error}")
            return []

    def _parse_text(self, state: ChunkState, text: bytes) -> list[Events]:
        context_state = replace(state, line_offset=state.line_offset - self._context.count(b"\n"))
        chunk = context_state.create_chunk(self._input_file, self._context + text)
        # Until a record has been read, missing columns or entries are errors, as in a whole file.
        is_strict = state.format in ("log", "jsonl") and not self._has_events
        parsed = (chunk.as_file() if is_strict else chunk).parse(self._options)
        if (lines := parsed.events.lines) is None:
            return []
        new = parsed.drop_leading_rows(int(np.searchsorted(lines, state.line_offset, side="right")))
        if state.format == "log" and self._options.templates and not self._options.timed:
            new = new._replace(times=None)
        events = self._timeline.order_batch(new, self._options) if len(new.events) else new.events
        if not self._has_events and events.reading and (events.reading.time or not self._options.time):
            self._options = events.reading
        self._error_count, self._has_events = 0, True
        if state.format in ("log", "jsonl"):
            self._update_context(parsed.events, self._context + text, context_state.line_offset)
        return [events] if len(events) else []

    def _update_context(self, events: Events, text: bytes, line_offset: int) -> None:
        """Keep the text from the last record that has an event and a case, or its first line if that text is long."""
        assert events.lines is not None
        is_complete = events.codes != BREAK
        if events.cases and "" in events.cases:
            is_complete &= events.get_sequence_indices() != events.cases.index("")
        if len(lines := events.lines[events.to_input_order(is_complete)]):
            context = text.split(b"\n", int(lines[-1]) - line_offset - 1)[-1]
            self._context = context if len(context) <= _MAX_CONTEXT_BYTES else context[: context.find(b"\n") + 1]


def _find_first_record_end(state: ChunkState, text: bytes) -> int:
    """Return the end of the first record, or of its first line if no boundary follows soon."""
    first_stop = stop = text.find(b"\n") + 1
    while 0 < stop < min(len(text), _MAX_CONTEXT_BYTES):
        if boundary := state.find_boundary(text[:stop], is_live=True):
            return boundary
        stop = text.find(b"\n", stop) + 1
    return 0 if state.find_boundary(text, is_live=True) == len(text) and stop == len(text) else first_stop


def _poll_regular_file(path: Path) -> Generator[Block]:
    while True:
        with path.open("rb", buffering=0) as file:
            fingerprint = b""
            while _has_fingerprint(file, fingerprint):
                is_replaced = _is_replaced(path, file)  # Checked before the read, so that the last lines are not lost.
                data = file.read(BLOCK_BYTES)
                if is_replaced and not data:
                    break
                fingerprint = (fingerprint + data[-_FINGERPRINT_BYTES:])[-_FINGERPRINT_BYTES:]
                yield Block(data, is_drained=len(data) < BLOCK_BYTES)
        yield Block(b"", is_rotation=True)


def _has_fingerprint(file: BinaryIO, fingerprint: bytes) -> bool:
    """Whether the last bytes read are unchanged. The size would miss a file that was truncated and has grown again."""
    file.seek(-len(fingerprint), os.SEEK_CUR)
    return file.read(len(fingerprint)) == fingerprint


def _is_replaced(path: Path, file: BinaryIO) -> bool:
    """A process writes to a renamed log until it opens the new one, so an empty replacement does not count."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return False
    return status.st_size > 0 and not os.path.samestat(status, os.fstat(file.fileno()))


def _poll_pipe(path: Path | None) -> Generator[Block]:
    """A thread does the blocking reads, so that an idle pipe delays neither results nor SIGINT."""
    buffer, condition, is_closed = bytearray(), threading.Condition(), False
    outcome: Future[None] = Future()
    stdin: Any = None if path else sys.stdin.buffer

    def read_pipe() -> None:
        try:
            with ExitStack() as stack:
                # Unbuffered, or the interpreter would wait at exit for this thread's lock on standard input.
                pipe = stack.enter_context(path.open("rb", 0)) if path else getattr(stdin, "raw", stdin)
                while not is_closed and (data := pipe.read(_PIPE_BYTES)):
                    with condition:
                        buffer.extend(data)
                        condition.wait_for(lambda: is_closed or len(buffer) < BLOCK_BYTES)
            outcome.set_result(None)
        except OSError as error:
            outcome.set_exception(error)

    threading.Thread(target=read_pipe, daemon=True).start()
    try:
        while True:
            is_last = outcome.done()
            with condition:
                data = bytes(buffer)
                buffer.clear()
                condition.notify()
            yield Block(data, is_drained=not is_last and len(data) < BLOCK_BYTES)
            if is_last:
                return outcome.result()
    finally:
        with condition:
            is_closed = True
            condition.notify()
