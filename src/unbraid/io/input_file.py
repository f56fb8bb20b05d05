"""A file, a pipe or a chunk of either, decompressed and decoded on demand."""

from __future__ import annotations

import codecs
import io
import json
import math
import os
import re
import sys
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, Self

from unbraid._events.reading import ReadWarning
from unbraid.errors import InputError
from unbraid.io.limits import check_compression_ratio

if TYPE_CHECKING:
    import polars as pl

    from unbraid.io.formats.csv_dialect import CsvDialect

COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst")
BLOCK_BYTES = 1 << 18
"""The size of a read from a stream. The first block determines the format, however the input is chunked later."""

_COMPRESSED_MAGIC = (b"\x1f\x8b", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", *(b"BZh%d1AY" % level for level in range(1, 10)))
_ZIP_MAGIC = b"PK\3\4"
_SAMPLE_BYTES = 1 << 16
_HEAD_LINE_COUNT = 200
_CONTROL_BYTES = bytes([*range(1, 7), *range(14, 26), *range(28, 32)])
_PYTHON_CODECS = {"shift_jis": "cp932", "euc-kr": "cp949", "gbk": "gb18030", "big5": "cp950", "windows-874": "cp874"}
"""chardetng returns WHATWG labels, some of which name a superset of Python's codec of the same name."""


class NoEventsError(InputError):
    """The input holds no event. A chunk that raises this is skipped, and its `warnings` are kept."""

    def __init__(self, message: str, warnings: tuple[ReadWarning, ...] = ()) -> None:
        super().__init__(message)
        self.warnings = warnings


@dataclass(frozen=True)
class InputFile:
    """An input that is read on first use. Binary formats use `content`, and text formats use `text`."""

    name: str
    path: Path | None
    buffer: bytes | None = None
    """The content, if it is already in memory."""
    line_offset: int = 0
    """The number of lines of the file before this chunk."""
    encoding: str | None = None
    dialect: CsvDialect | None = None
    """For a chunk of a CSV file, the dialect of that file."""
    is_chunk: bool = False
    """`buffer` holds decoded, complete records of a larger input."""
    is_continuation: bool = False
    """Other chunks of the file precede this one."""
    is_last: bool = True
    """No chunk of the file follows this one."""
    rows: range | None = None
    """For a chunk of a Parquet file, its rows."""

    @classmethod
    def open(cls, source: str | os.PathLike[str], encoding: str | None = None) -> Self:
        """Refer to the path `source`, or to standard input for `-`."""
        if os.fspath(source) == "-":
            return cls("standard input", None, encoding=encoding)
        return cls(os.fspath(source), Path(os.path.abspath(os.path.expanduser(source))), encoding=encoding)

    @property
    def suffix(self) -> str:
        """The suffix that indicates the format: `.log` for `app.LOG.2.gz`."""
        suffixes = [suffix.lower() for suffix in (self.path.suffixes if self.path else [])]
        suffixes = [each for each in suffixes if each not in (*COMPRESSED_SUFFIXES, ".zip") and not each[1:].isdigit()]
        return suffixes[-1] if suffixes else ""

    @cached_property
    def is_pipe(self) -> bool:
        """Whether the input can be read only once."""
        if self.buffer is not None or self.path is None:
            return self.buffer is None
        return os.path.exists(self.path) and not os.path.isfile(self.path) and not os.path.isdir(self.path)

    @cached_property
    def seekable_size(self) -> int:
        """The size of an uncompressed regular file when it was first opened, and 0 for any other input."""
        if self.buffer is not None or self.path is None or not os.path.isfile(self.path):
            return 0
        with self.translate_read_errors(), self.path.open("rb") as file:
            return 0 if file.read(8).startswith((*_COMPRESSED_MAGIC, _ZIP_MAGIC)) else os.fstat(file.fileno()).st_size

    @cached_property
    def head_bytes(self) -> bytes:
        """The first `BLOCK_BYTES` of the decompressed content."""
        if self.buffer is not None:
            return self.buffer[:BLOCK_BYTES]
        if self.is_pipe:
            return next(self._pipe_blocks, (b"", None))[0]
        with closing(self._read_blocks()) as blocks:
            return next(blocks, (b"", None))[0]

    @cached_property
    def head_lines(self) -> list[str]:
        """The first lines, which determine the format and the header."""
        is_complete = len(self.head_bytes) < BLOCK_BYTES
        text = self.head_bytes if self.is_chunk else TextDecoder(self).decode(self.head_bytes, is_final=is_complete)
        if is_complete:
            self._check_not_empty(text)
        text = text.lstrip(b"\0")
        lines = text[:_SAMPLE_BYTES].decode(errors="ignore").split("\n")
        lines = lines[:-1] if len(text) > _SAMPLE_BYTES and "".join(lines[:-1]).strip() else lines
        return [line.rstrip("\r") for line in lines[:_HEAD_LINE_COUNT]]

    @cached_property
    def content(self) -> bytes:
        """The decompressed bytes."""
        if self.buffer is not None:
            return self.buffer
        if self.seekable_size > BLOCK_BYTES:
            return bytes(self.read_range(0, self.seekable_size))
        content = io.BytesIO()
        for block, compressed_size in self._iter_sized_blocks():
            content.write(block)
            check_compression_ratio(self.name, compressed_size, content.tell())
        return content.getvalue()

    @cached_property
    def text(self) -> bytes:
        """The content as UTF-8 without a byte-order mark, with LF or CRLF line endings."""
        if self.is_chunk:
            return self.content
        text = self._decoder.decode(self.content, is_final=True)
        self._check_not_empty(text)
        return text

    @property
    def encoding_warning(self) -> ReadWarning | None:
        """The warning that `text` was decoded with a guessed encoding, if it was."""
        return self._decoder.warning

    def iter_blocks(self) -> Iterator[bytes]:
        """Yield the decompressed content in blocks, with no limit on its total size."""
        return (block for block, _ in self._iter_sized_blocks())

    def read_range(self, start: int, stop: int) -> bytes | memoryview:
        """Read the bytes `[start, stop)`. The file is never memory-mapped, since truncation would raise SIGBUS."""
        if self.buffer is not None:
            return memoryview(self.buffer)[start:stop]
        assert self.path is not None
        with self.translate_read_errors(), self.path.open("rb") as file:
            file.seek(start)
            content = file.read(stop - start)
        self.check_size(start + len(content), stop)
        return content

    def check_size(self, size: int, expected_size: int) -> None:
        """Raise InputError if the file ends at `size`, before the `expected_size` that it had when it was opened."""
        if size < expected_size:
            raise InputError(f"{self.name} was truncated while it was read. Pass a copy that no process writes to.")

    @contextmanager
    def translate_read_errors(self) -> Iterator[None]:
        """Convert an error of the file system or of a decompressor to InputError."""
        try:
            yield
        except InputError, MemoryError:
            raise
        except FileNotFoundError:
            raise InputError(f"{self.name}: no such file. Check the path.") from None
        except IsADirectoryError:
            raise InputError(f"{self.name} is a directory. Name the files in it.") from None
        except Exception as error:  # Each decompressor has its own exception types.
            if isinstance(error, OSError) and error.strerror:
                raise InputError(f"{self.name}: cannot be read ({error.strerror}). Check file permissions.") from None
            raise InputError(
                f"{self.name}: the compressed data is damaged or truncated ({error}). Copy the file again."
            ) from None

    @cached_property
    def _decoder(self) -> TextDecoder:
        return TextDecoder(self)

    @cached_property
    def _pipe_blocks(self) -> Iterator[tuple[bytes, float | None]]:
        return self._read_blocks()

    def _iter_sized_blocks(self) -> Iterator[tuple[bytes, float | None]]:
        if self.buffer is not None:
            return iter([(self.buffer, math.inf)])
        return chain([(self.head_bytes, None)], self._pipe_blocks) if self.is_pipe else self._read_blocks()

    def _read_blocks(self) -> Generator[tuple[bytes, float | None]]:
        """Yield each block with the compressed bytes consumed so far: infinite if uncompressed, None if unknown."""
        with self.translate_read_errors(), ExitStack() as stack:
            raw = sys.stdin.buffer if self.path is None else stack.enter_context(self.path.open("rb"))
            raw = raw if isinstance(raw, io.BufferedReader) else io.BufferedReader(raw)
            initial_size = self.path.stat().st_size if self.path and not self.is_pipe else 0
            file = self._open_decompressor(raw, stack)
            while block := file.read(BLOCK_BYTES):
                yield block, math.inf if file is raw else raw.tell() if raw.seekable() else None
            if file is raw and initial_size:
                self.check_size(raw.tell(), initial_size)

    def _open_decompressor(self, raw: io.BufferedReader, stack: ExitStack) -> IO[bytes]:
        magic = raw.peek(8)
        if magic.startswith(_COMPRESSED_MAGIC):
            from xopen import xopen

            return stack.enter_context(xopen(raw, "rb", threads=0))
        if not magic.startswith(_ZIP_MAGIC):
            return raw
        import zipfile

        archive = stack.enter_context(zipfile.ZipFile(raw if raw.seekable() else io.BytesIO(raw.read())))
        members = [each for each in archive.infolist() if not each.is_dir() and "__MACOSX" not in each.filename]
        if len(members) == 1:
            return stack.enter_context(archive.open(members[0]))
        if not {"[Content_Types].xml", "mimetype"} & set(archive.namelist()):
            raise InputError(f"{self.name} is an archive of {len(members)} files. Extract it, and pass the files.")
        compressed_size = sum(member.compress_size for member in members)
        check_compression_ratio(self.name, compressed_size, sum(member.file_size for member in members))
        assert archive.fp is not None
        archive.fp.seek(0)  # A workbook is passed on as a zip file.
        return archive.fp

    def _check_not_empty(self, text: bytes) -> None:
        if not text or text.isspace():
            raise NoEventsError(f"{self.name} is empty. Pass a file that holds events.")


class TextDecoder:
    """Decodes consecutive blocks to UTF-8. The 64 KB from the first non-ASCII byte determine the encoding."""

    def __init__(self, input_file: InputFile) -> None:
        self._name, self._encoding = input_file.name, input_file.encoding
        self._decoder: codecs.IncrementalDecoder | None = None
        self._is_started = self._has_cr_endings = False
        self.warning: ReadWarning | None = None

    def decode_blocks(self, blocks: Iterator[bytes]) -> Iterator[bytes]:
        """Decode the `iter_blocks` of a file, with the same result as for its concatenation."""
        for block in blocks:
            lookahead = next(blocks, b"") if self._decoder is None and not block.isascii() else b""
            yield self.decode(block + lookahead, is_final=len(block) < BLOCK_BYTES)
        yield self.decode(b"", is_final=True)

    def decode(self, block: bytes, *, is_final: bool = False, charset: str | None = None) -> bytes:
        """Decode the next block. `charset` replaces detection. Invalid bytes become `\\xNN`, and so stay distinct."""
        charset = self._encoding or charset
        try:
            if self._decoder is None and (charset or not block.isascii() or self._starts_with_nul(block)):
                self._create_decoder(block, charset)
            text = block if self._decoder is None else self._decoder.decode(block, is_final).encode()
        except (LookupError, UnicodeError) as error:
            raise InputError(f"{self._name} cannot be decoded ({error}). Set --encoding (encoding=).") from None
        if text and not self._is_started:
            self._is_started, text = True, text.removeprefix(codecs.BOM_UTF8)
            head = text[:BLOCK_BYTES]
            self._has_cr_endings = b"\n" not in head and b"\r" in head and (is_final or len(head) > _SAMPLE_BYTES)
            if _is_binary(head):
                raise InputError(f"{self._name} is a binary file of no known format. Pass a table, a log or symbols.")
        return text.replace(b"\r", b"\n") if self._has_cr_endings else text

    def _starts_with_nul(self, block: bytes) -> bool:
        return not self._is_started and b"\0" in block[:64]

    def _create_decoder(self, block: bytes, charset: str | None) -> None:
        codec = charset or detect_charset(block, is_start=not self._is_started)
        b" ".decode(codec, "ignore")  # Raises LookupError for a codec that is not for text, such as "hex".
        self._decoder = codecs.getincrementaldecoder(codec)("strict" if self._encoding else "backslashreplace")
        if not self._encoding and not codec.startswith("utf"):
            word = re.search(r"\w{0,12}[^\0-\x7f]\w{0,12}", _get_non_ascii_sample(block).decode(codec, "ignore"))
            template = "{subject} is not UTF-8, and was read as {codec}{example}. If that is wrong, set --encoding."
            details = {"codec": codec, "example": f", as in {word[0]!r}" if word else ""}
            self.warning = ReadWarning("guessed_encoding", template, subject=self._name, details=details)


def format_file_names(inputs: Sequence[Any]) -> str:
    """Join the `name` of files or tables for a message, as in `a.log and 2 more`."""
    return f"{inputs[0].name}" + (f" and {len(inputs) - 1} more" if len(inputs) > 1 else "")


def split_lines(text: bytes) -> pl.Series:
    """Split UTF-8 `text` at LF or CRLF, keeping a last empty line as `str.split` does."""
    import polars as pl

    if text[:1] in (b"", b"x", b"(", b"\x1f", b"\xef"):  # Polars may take these for a compression magic or a BOM.
        return split_lines(b"\n" + text)[1:]
    lines = pl.read_lines(text).to_series()
    return lines.append(pl.Series([""])) if text.endswith(b"\n") else lines


def detect_charset(block: bytes, *, is_start: bool = True) -> str:
    """Return the codec of `block`. UTF-16 and UTF-32 are considered only if it `is_start` of a file."""
    wide = json.detect_encoding(block) if is_start and not block.startswith(b"\0\0\0\0") else "utf-8"
    if wide in ("utf-16", "utf-32") or (not wide.startswith("utf-8") and block[:64].count(0) > 3):
        return wide
    sample = _get_non_ascii_sample(block)
    characters = re.sub(r"[\0-\x7f]+", "", sample.decode(errors="replace"))
    if 2 * characters.count("\ufffd") <= len(characters):  # Loggers truncate messages inside a character.
        return "utf-8"
    from chardetng_py import detect  # type: ignore[import-untyped]

    label = str(detect(sample[: sample.rfind(b"\n") + 1] or sample))
    return _PYTHON_CODECS.get(label.lower(), label)


def _get_non_ascii_sample(block: bytes) -> bytes:
    for start in range(0, len(block), _SAMPLE_BYTES):
        if not (window := block[start : start + _SAMPLE_BYTES]).isascii():
            first = start + len(window) - len(window.lstrip(bytes(range(128))))
            return block[max(first - 100, 0) : first + _SAMPLE_BYTES]
    return b""


def _is_binary(head: bytes) -> bool:
    """Runs of NULs do not count: a crash, or rotation by truncation, leaves them in a text log."""
    head = re.sub(rb"\0{4,}", b"", head)[:_SAMPLE_BYTES] or head[:1] if b"\0" in head else head[:_SAMPLE_BYTES]
    return len(head.translate(None, _CONTROL_BYTES + b"\0")) < 0.97 * len(head)
