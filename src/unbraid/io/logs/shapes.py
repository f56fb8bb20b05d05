"""Normalise the lines of a log, deduplicate them by *shape*, in which every digit is 0, and find their timestamps."""

import codecs
import re
import unicodedata
from dataclasses import dataclass, field
from functools import cache, lru_cache
from itertools import pairwise

import numpy as np
import polars as pl
from numpy.typing import NDArray

from unbraid.io.input_file import split_lines
from unbraid.io.logs.messages import MESSAGE_MARKER
from unbraid.io.symbols import factorize_column
from unbraid.io.timestamps import CALENDAR, COUNTER, TO_SHAPE

_CHUNK_BYTES = 1 << 22
_SAMPLE_SIZE = 2000
_MIN_LINES_TO_HASH = 4000
_MIN_UNIQUE_FRACTION = 0.15
"""If this fraction of a sample's shapes occur once, ids or names make most shapes new, and hashing is faster."""
_BUCKET_SAMPLE_SIZE = 80
"""So many lines that differ only in rare words suffice to learn that those words vary."""

_TERMINAL_ESCAPE = re.compile(rb"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[ -/]*[0-~])")
"""A control sequence, an operating system command or another escape sequence of ECMA-48."""
_ESCAPED_BYTE = re.compile(r"\\x[89a-f][0-9a-f]")
_TO_SUBSCRIPTS = str.maketrans("0123456789", "₀₁₂₃₄₅₆₇₈₉")

_FIELD = r"[^ \t]+[ \t]+"
_NON_WORD_FIELD = r"(?:[A-Z]?[a-z]*[^A-Za-z \t][^ \t]*|[A-Z]+)[ \t]+"
_BEFORE_TIMESTAMP = "|".join(
    (
        r"""[ \t]*[\[(<"']?""",
        # Up to five fields may come first, but not a sentence: a time there belongs to the message.
        rf"""(?:{_NON_WORD_FIELD}(?:{_FIELD}){{0,4}}?|[A-Za-z]+[ \t]+(?:[-|:][ \t]+)?)??(?:[^ \t]*?[\[(<>"'=|,;])??""",
        r"""(?:\{|[a-z]+=).*?\b(?:time|timestamp|ts)(?:=|": ?)"?""",
        r"[^ \t]+ (?:[^ \t]+ )?- [^ \t]+ \[",  # The client and the user of the Common Log Format.
    )
)
_SENTENCE = rf"[a-z:] (?:at|on|since|until|from|to|before|after|is|was) |^[^ ]*(?:Exception|Error): |^{MESSAGE_MARKER}"
_DIRECTIVES = {"Y": "0000", "z": "(?:Z|[-+]00:?00)", "f": "0+", ".f": r"\.0+", "s": "0+", "j": "000", "%": "%"}
_DIRECTIVES |= dict.fromkeys("aAbBpZ", "[A-Za-z]+") | {"F": "0000-00-00", "T": "00:00:00", "e": " ?00?"}


def normalize_text(text: bytes) -> bytes:
    """Remove CRs, NULs, byte-order marks and terminal escapes from UTF-8 `text`, and keep its number of lines."""
    for control in b"\r", b"\0":
        if control in text:
            text = text.replace(control, b"")
    if not text.isascii():
        text = text.replace(codecs.BOM_UTF8, b"").replace("\xa0".encode(), b" ")
        if b"\xcc" in text:  # Combining accents, as macOS writes them.
            text = unicodedata.normalize("NFC", text.decode()).encode()
    return _TERMINAL_ESCAPE.sub(b"", text) if b"\x1b" in text else text


def protect_escaped_bytes(text: bytes) -> bytes:
    r"""Write the digits of an undecodable byte such as `\xf3` as subscripts, so that they are not masked."""
    if b"\\" not in text or b"\\x" not in text:
        return text
    return _ESCAPED_BYTE.sub(lambda match: match[0].translate(_TO_SUBSCRIPTS), text.decode()).encode()


class Lines:
    """The lines of UTF-8 `text`, as `split(b"\\n")` gives them. Line `i` starts at byte `offsets[i]`."""

    def __init__(self, text: bytes) -> None:
        self.text, data = text, np.frombuffer(text, np.uint8)
        starts = range(0, len(text), _CHUNK_BYTES)
        breaks = [np.flatnonzero(data[start : start + _CHUNK_BYTES] == 10) + (start + 1) for start in starts]
        self.offsets: NDArray[np.int64] = np.concatenate([[0], *breaks, [len(text) + 1]])

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def list_chunks(self) -> list[tuple[int, int]]:
        """Consecutive ranges of lines, of a few megabytes each."""
        starts = np.searchsorted(self.offsets, range(0, len(self.text) + 1, _CHUNK_BYTES))
        return list(pairwise(np.unique(np.append(starts, len(self))).tolist()))

    def get_text(self, start: int, stop: int) -> bytes:
        return self.text[self.offsets[start] : self.offsets[stop] - 1]

    def gather(self, indices: NDArray[np.integer], *, as_shapes: bool = False) -> pl.Series:
        """The lines at `indices`, at a cost that grows with their number."""
        if 8 * len(indices) > len(self) and not as_shapes:
            return split_lines(self.text).gather(indices)
        spans = zip(self.offsets[indices].tolist(), self.offsets[indices + 1].tolist(), strict=True)
        text = b"".join([self.text[start : stop - 1] + b"\n" for start, stop in spans])
        return split_lines(text.translate(TO_SHAPE) if as_shapes else text).head(len(indices))

    def sample_shapes(self) -> pl.Series:
        return self.gather(np.arange(0, len(self), len(self) // _SAMPLE_SIZE + 1), as_shapes=True)


@dataclass(frozen=True)
class Shapes:
    """Line `i` is parsed as `texts[indices[i]]`, whose timestamp ends `prefixes[indices[i]]`."""

    indices: NDArray[np.int32]
    texts: pl.Series
    prefixes: pl.Series
    bucket_samples: NDArray[np.int64] = field(default_factory=lambda: np.empty((0, _BUCKET_SAMPLE_SIZE), np.int64))
    """For each bucket of lines that differ only in rare words, the lines that keep their own shape. The others take
    that of the first, which is correct only if the whole sample shares a template."""


def find_shapes(lines: Lines, sample: pl.Series, time_pattern: str | None, excluded: NDArray[np.int64]) -> Shapes:
    """Find the shapes of `lines`, given a `sample` of them. The buckets of the lines `excluded` are not sampled."""
    is_diverse = len(lines) >= _MIN_LINES_TO_HASH and sample.is_unique().sum() >= _MIN_UNIQUE_FRACTION * len(sample)
    if not is_diverse and len(lines.text) < _CHUNK_BYTES:  # Loading a kernel would take longer.
        indices, texts = factorize_column(split_lines(lines.text.translate(TO_SHAPE)))
        return Shapes(indices, texts, find_timestamp_prefixes(texts, time_pattern))
    bucket_samples = np.empty((0, _BUCKET_SAMPLE_SIZE), np.int64)
    if is_diverse:
        representatives, bucket_samples = _choose_representatives(lines, excluded)
    else:
        representatives = _find_equal_shapes(lines)
    is_kept = representatives == np.arange(len(lines))
    indices = (np.cumsum(is_kept, dtype=np.int32) - 1)[representatives]
    texts = lines.gather(np.flatnonzero(is_kept), as_shapes=True)
    prefixes = find_timestamp_prefixes(texts, time_pattern)
    # An id or a name before the timestamp moves it, so such a line keeps its own shape.
    for start, stop in lines.list_chunks() if is_diverse else ():
        shapes = split_lines(lines.get_text(start, stop).translate(TO_SHAPE))
        is_moved = ~pl.select(pl.lit(shapes).str.starts_with(pl.lit(prefixes.gather(indices[start:stop])))).to_series()
        if is_moved.any():
            codes, moved = factorize_column(shapes.filter(is_moved))
            indices[start:stop][is_moved.to_numpy()] = len(texts) + codes
            texts = pl.concat([texts, moved])
            prefixes = pl.concat([prefixes, find_timestamp_prefixes(moved, time_pattern)])
    return Shapes(indices, texts, prefixes, bucket_samples)


def _find_equal_shapes(lines: Lines) -> NDArray[np.int64]:
    """For each line, the first with the same shape. Lines within eight bytes of the end are their own."""
    from unbraid.io.logs.kernels import factorize_shapes

    words = np.ndarray(max(len(lines.text) - 7, 0), "<u8", lines.text, strides=(1,))
    firsts, count = np.arange(len(lines)), np.searchsorted(lines.offsets[1:], len(words))
    factorize_shapes(words, lines.offsets, np.zeros((2 << len(lines).bit_length(), 2), np.int64), firsts[:count])
    return firsts


def _choose_representatives(lines: Lines, excluded: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """For each line, the first that differs only in ids or else one of its bucket; and the sample of each bucket."""
    from unbraid.io.logs.kernels import BYTE_CLASSES, hash_lines

    data, exact, loose = np.frombuffer(lines.text, np.uint8), *np.empty((2, len(lines)), np.int64)
    word_counts = np.zeros(1 << min((16 * len(lines)).bit_length(), 28), np.uint8)
    for is_counting in True, False:
        for start, stop in lines.list_chunks():
            chunk = data[lines.offsets[start] : lines.offsets[stop] - 1]
            hash_lines(chunk, BYTE_CLASSES, word_counts, is_counting, exact[start:], loose[start:])
    rows = pl.DataFrame({"exact": exact, "loose": loose}).with_row_index()
    firsts = rows.select(pl.col("index").first().over("exact")).to_series().to_numpy().astype(np.int64)
    distinct = rows.filter((firsts == np.arange(len(lines))) & ~np.isin(loose, loose[excluded]))
    buckets = distinct.group_by("loose").agg("index").filter(pl.col("index").list.len() > _BUCKET_SAMPLE_SIZE)["index"]
    samples, substitutes = np.empty((len(buckets), _BUCKET_SAMPLE_SIZE), np.int64), np.arange(len(lines))
    for index, members in enumerate(map(pl.Series.to_numpy, buckets)):
        samples[index], substitutes[members[_BUCKET_SAMPLE_SIZE:]] = members[:_BUCKET_SAMPLE_SIZE], members[0]
    return substitutes[firsts], samples


def find_timestamp_prefixes(shapes: pl.Series, time_pattern: str | None = None) -> pl.Series:
    """Each of `shapes` up to the end of the timestamp in its header, or empty. `time_pattern` is for `strptime`."""
    prefixes = pl.repeat(None, len(shapes), dtype=pl.String, eager=True)
    for timestamp in _list_timestamp_patterns(time_pattern):
        if prefixes.has_nulls():
            pattern = f"^(?:{_BEFORE_TIMESTAMP})(?:{timestamp})".replace(r"\b", r"(?-u:\b)")
            prefixes = prefixes.fill_null(shapes.str.extract_all(pattern).list.first())  # Far faster than `extract`.
    return prefixes.set(prefixes.str.contains(_SENTENCE).fill_null(True), "")


@lru_cache(4096)
def split_timestamp_prefix(prefix: str, time_pattern: str | None) -> tuple[str, str]:
    """Return the text before the timestamp, and the timestamp."""
    for timestamp in _list_timestamp_patterns(time_pattern) if prefix else ():
        if match := re.fullmatch(f"({_BEFORE_TIMESTAMP})({timestamp})", prefix, re.ASCII):
            return match[1], match[2]
    return prefix, ""


@lru_cache(4096)
def get_timestamp_layout(timestamp: str) -> str:
    """What all timestamps of one logger share: not the names, the widths, a missing fraction or the offset."""
    layout = re.sub(r"(?<=0) ?[-+]00:?00$", "+", timestamp) if ":" in timestamp else timestamp
    layout = re.sub(r"[A-Za-z]{2,}|^[IWEF]", "a", layout)
    return re.sub(" +", " ", re.sub("0+", "0", layout)).replace("[ ", "[").replace(":0.0", ":0")


@cache
def _list_timestamp_patterns(time_pattern: str | None) -> tuple[str, ...]:
    """Regular expressions for the shape of a timestamp, best first."""
    if time_pattern is None:
        return CALENDAR, COUNTER
    shape = ""
    for index, part in enumerate(re.split(r"%(\.f|.)", time_pattern.encode().translate(TO_SHAPE).decode())):
        shape += _DIRECTIVES.get(part, "00?") if index % 2 else re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", part)
    return (shape,)
