"""One compiled pass over CSV rows that validates them, encodes the event cells and parses the times.

It accepts only rows of one line, with the full width and RFC 4180 quoting. For any other, the caller falls back
to `csv_dialect.RowTokenizer`.
"""

from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import config, int64
from numba.extending import intrinsic
from numpy.typing import NDArray

from unbraid._arrays import Int64Array
from unbraid._events.alphabet import get_natural_sort_key
from unbraid._jit import jit_inline, jit_kernel
from unbraid.io.formats.csv_dialect import CsvDialect
from unbraid.io.input_file import InputFile
from unbraid.io.time_columns import UNITS
from unbraid.io.timestamps import Times

type ByteArray = NDArray[np.uint8]

_QUOTE, _LF, _CR, _ZERO, _POINT, _COLON, _MINUS, _PLUS, _SPACE, _T, _Z = b'"\n\r0.:-+ TZ'
_INVALID_TIME = -(1 << 62)
_MICROSECONDS_PER_SECOND = 1_000_000
_DIGIT_NANOSECONDS = np.array([100, 10, 1])
_VECTOR_BYTES = 32
_TASK_BYTES = 1 << 21
"""Small enough for the allocator to reuse a task's buffer, and for the text to stay in the CPU cache."""
_BLOCK_SIZE = 1 << 16
_MAX_CELLS = 1 << 13
"""More distinct event cells in one task are free text or ids, which Polars encodes faster."""

# Cells are hashed and compared as little-endian 64-bit words. Operands must be unsigned, or Numba promotes to float.
_ONE, _HASH_MULTIPLIER = np.uint64(1), np.uint64(0x9E3779B97F4A7C15)


class ScannedColumns(NamedTuple):
    """The event column, as `codes` into its distinct `categories`, and the time column."""

    categories: list[str]
    codes: NDArray[np.int32]
    times: Times | None


def scan_columns(
    source: InputFile,
    start: int,
    stop: int,
    dialect: CsvDialect,
    event_column: int = -1,
    time_column: int = -1,
    time_unit: str | None = None,
) -> ScannedColumns | None:
    """Scan the rows in the bytes `[start, stop)`, or return None if one is irregular. Without columns, only validate.

    `stop` excludes the last line ending, and `time_unit` is `iso` or a key of `UNITS` from microseconds up.
    """
    layout = ord(dialect.separator), dialect.width, event_column, time_column, UNITS.get(time_unit or "", 0) // 1000

    def scan_range(
        span: tuple[int, int],
    ) -> tuple[list[bytes], NDArray[np.int32], Int64Array, NDArray[np.int16]] | None:
        text = np.frombuffer(source.read_range(span[0] + 1, span[1]), np.uint8)
        row_count = count_line_feeds(text) + 1
        codes, times = np.empty(row_count, np.int32), np.empty(row_count * (time_column >= 0), np.int64)
        nanoseconds = np.zeros(len(times), np.int16)
        slots, spans = np.zeros(4 * _MAX_CELLS, np.int32), np.empty((_MAX_CELLS, 2), np.int64)
        if (cell_count := _scan_rows(text, layout, slots, spans, codes, times, nanoseconds)) < 0:
            return None
        cells = [
            text[index : index + size].tobytes().removesuffix(b"\r") for index, size in spans[:cell_count].tolist()
        ]
        return cells, codes, times, nanoseconds

    line_feeds = set()
    for offset in () if source.is_chunk else range(start + _TASK_BYTES, stop, _TASK_BYTES):  # A chunk has a thread.
        if (index := bytes(source.read_range(offset, min(offset + _BLOCK_SIZE, stop))).find(b"\n")) >= 0:
            line_feeds.add(offset + index)
    first, *others = pairwise([start - 1, *sorted(line_feeds), stop])
    results = [scan_range(first)]  # In the calling thread, so that SIGINT can interrupt compilation.
    with ThreadPoolExecutor(config.NUMBA_NUM_THREADS) as executor:
        results += executor.map(scan_range, others if results[0] else [])
    if not all(results):
        return None
    cells, codes, times, nanoseconds = zip(*filter(None, results), strict=True)
    try:
        categories = sorted({cell.decode() for each in cells for cell in each}, key=get_natural_sort_key)
    except UnicodeDecodeError:
        return None
    code_by_cell = {cell.encode(): code for code, cell in enumerate(categories)}
    for local_cells, local_codes in zip(cells, codes, strict=True) if event_column >= 0 else ():
        code_map = np.array([code_by_cell[cell] for cell in local_cells], np.int32)
        for block in np.split(local_codes, range(_BLOCK_SIZE, len(local_codes), _BLOCK_SIZE)):  # `take` widens indices.
            code_map.take(block, out=block, mode="clip")
    remainders = _concatenate(nanoseconds) if any(each.any() for each in nanoseconds) else None
    parsed = Times(_concatenate(times), basis=time_unit if time_unit in UNITS else None, nanoseconds=remainders)
    return ScannedColumns(categories, _concatenate(codes), parsed if time_column >= 0 else None)


def _concatenate(arrays: tuple[NDArray[Any], ...]) -> NDArray[Any]:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


@jit_inline
def _load_byte(text: ByteArray, index: int) -> int:
    return np.int64(text[np.uint64(index)])  # type: ignore[return-value]  # An unsigned index needs no wraparound check.


@jit_inline
def _load_word(text: ByteArray, index: int) -> np.uint64:
    """LLVM compiles the loop to one load."""
    word = np.uint64(0)
    for offset in range(8):
        word |= np.uint64(text[np.uint64(index + offset)]) << np.uint64(8 * offset)
    return word


@jit_inline
def _load_partial_word(text: ByteArray, index: int, length: int) -> np.uint64:
    """Load 1 to 8 bytes without reading past the end of `text`, which has at least 8."""
    start = min(index, len(text) - 8)
    return _load_word(text, start) << np.uint64(8 * (start + 8 - index - length)) >> np.uint64(64 - 8 * length)


@intrinsic  # type: ignore[untyped-decorator]
def _find_in_vector(_: Any, text: Any, index: Any, first: Any, second: Any, third: Any) -> Any:
    """Return the offset of the first of three values in the `_VECTOR_BYTES` from `index`, by SIMD comparison."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = ir.VectorType(ir.IntType(8), _VECTOR_BYTES)
        start = builder.gep(context.make_array(text)(context, builder, arguments[0]).data, [arguments[1]])
        mask, loaded = ir.IntType(_VECTOR_BYTES)(0), builder.load(builder.bitcast(start, vector.as_pointer()), align=1)
        for value in arguments[2:]:
            scalar = builder.insert_element(vector(None), builder.trunc(value, vector.element), ir.IntType(32)(0))
            broadcast = builder.shuffle_vector(scalar, scalar, ir.VectorType(ir.IntType(32), _VECTOR_BYTES)(None))
            mask = builder.or_(mask, builder.bitcast(builder.icmp_unsigned("==", loaded, broadcast), mask.type))
        return builder.zext(builder.cttz(mask, ir.IntType(1)(0)), ir.IntType(64))

    return int64(text, int64, int64, int64, int64), generate_code


@jit_inline
def _find_delimiter(text: ByteArray, index: int, delimiter: int) -> int:
    """Return the index of the next `delimiter`, quote or line feed, or else the length of `text`."""
    while index + _VECTOR_BYTES <= len(text):
        offset: int = _find_in_vector(text, index, delimiter, _QUOTE, _LF)
        index += offset
        if offset < _VECTOR_BYTES:
            return index
    while index < len(text):
        byte = _load_byte(text, index)
        if (byte == delimiter) | (byte == _QUOTE) | (byte == _LF):
            break
        index += 1
    return index


@jit_kernel
def count_line_feeds(text: ByteArray) -> int:
    """Count line feeds. Blocks of 128 are summed in 8 bits, which vectorises."""
    total, aligned_size = 0, len(text) // 128 * 128
    for start in range(0, aligned_size, 128):
        count = np.uint8(0)
        for offset in range(128):
            count = np.uint8(count + np.uint8(text[np.uint64(start + offset)] == _LF))
        total += int(count)
    for index in range(aligned_size, len(text)):
        total += text[index] == _LF
    return total


@jit_inline
def _parse_two_digits(text: ByteArray, index: int) -> int:
    """Return 10,000, which is out of range for every field, if the bytes are not digits."""
    tens, ones = _load_byte(text, index) - _ZERO, _load_byte(text, index + 1) - _ZERO
    return 10 * tens + ones if (tens >= 0) & (tens <= 9) & (ones >= 0) & (ones <= 9) else 10_000


@jit_inline
def _parse_minute(text: ByteArray, index: int) -> int:
    """Parse the 16 bytes `2026-03-14T15:09` to microseconds since 1970."""
    century, short_year = _parse_two_digits(text, index), _parse_two_digits(text, index + 2)
    year = 100 * century + short_year
    month, day = _parse_two_digits(text, index + 5), _parse_two_digits(text, index + 8)
    hour, minute = _parse_two_digits(text, index + 11), _parse_two_digits(text, index + 14)
    is_leap_year = year % 4 == 0 and (short_year != 0 or century % 4 == 0)
    last_day = 28 + is_leap_year if month == 2 else 30 + (month + month // 8) % 2
    is_valid = (1600 <= year < 2400) & (1 <= month <= 12) & (1 <= day <= last_day) & (hour < 24) & (minute < 60)
    is_valid &= (_load_byte(text, index + 4) == _MINUS) & (_load_byte(text, index + 7) == _MINUS)
    is_valid &= (_load_byte(text, index + 10) == _T) | (_load_byte(text, index + 10) == _SPACE)
    if not is_valid or _load_byte(text, index + 13) != _COLON:
        return _INVALID_TIME
    year, month = year - (month < 3), month + 9 if month < 3 else month - 3  # Years start in March.
    days = 365 * year + year // 4 - year // 100 + year // 400 + (153 * month + 2) // 5 + day - 719_469
    return ((days * 24 + hour) * 60 + minute) * 60 * _MICROSECONDS_PER_SECOND


@jit_inline
def _parse_time(text: ByteArray, index: int, stop: int, unit: int, minute: int) -> tuple[int, int, int]:
    """Return the microseconds, nanoseconds and end of a number of `unit`, or for 0, of an ISO time within `minute`."""
    value, nanoseconds, start = 0, 0, index
    if unit:
        while index < stop and index - start < 17 and 0 <= _load_byte(text, index) - _ZERO <= 9:
            value, index = 10 * value + _load_byte(text, index) - _ZERO, index + 1
        if index == start or value > 10**17 // unit:
            return _INVALID_TIME, 0, index
        value *= unit
    else:
        second = _parse_two_digits(text, index + 17)
        if minute == _INVALID_TIME or second > 59 or _load_byte(text, index + 16) != _COLON:
            return _INVALID_TIME, 0, index
        value, index = minute + second * _MICROSECONDS_PER_SECOND, index + 19
    if index + 1 < stop and _load_byte(text, index) == _POINT:
        index, fraction, digit_count = index + 1, 0, 0
        while index < stop and 0 <= _load_byte(text, index) - _ZERO <= 9:
            if digit_count < 6:
                fraction = 10 * fraction + _load_byte(text, index) - _ZERO
            elif digit_count < 9:
                nanoseconds += (_load_byte(text, index) - _ZERO) * _DIGIT_NANOSECONDS[digit_count - 6]
            index, digit_count = index + 1, digit_count + 1
        for _ in range(digit_count, 6):
            fraction *= 10
        if unit and (digit_count > 6 or fraction * unit % _MICROSECONDS_PER_SECOND):  # The value needs rounding.
            return _INVALID_TIME, 0, index
        value += fraction * unit // _MICROSECONDS_PER_SECOND if unit else fraction
    if not unit and index < stop:
        sign = _load_byte(text, index)
        if sign == _Z:
            index += 1
        elif ((sign == _PLUS) | (sign == _MINUS)) and index + 6 <= stop and _load_byte(text, index + 3) == _COLON:
            hours, minutes = _parse_two_digits(text, index + 1), _parse_two_digits(text, index + 4)
            if hours > 23 or minutes > 59:
                return _INVALID_TIME, 0, index
            value += (hours * 60 + minutes) * 60 * _MICROSECONDS_PER_SECOND * (1 if sign == _MINUS else -1)
            index += 6
    return value, nanoseconds, index


@jit_inline
def _intern_cell(
    text: ByteArray, start: int, length: int, slots: NDArray[np.int32], spans: Int64Array, next_code: int
) -> int:
    """Look a cell up in the open-addressing table `slots`, and insert it as `next_code` if it is absent."""
    digest = np.uint64(length)
    for offset in range(0, length, 8):
        word = _load_partial_word(text, start + offset, min(length - offset, 8))
        digest = (digest ^ digest >> np.uint64(32) ^ word) * _HASH_MULTIPLIER
    mask = np.uint64(len(slots) - 1)
    slot = (digest >> np.uint64(32)) * np.uint64(len(slots)) >> np.uint64(32)  # The high bits depend on every byte.
    while slots[slot]:
        code = np.uint32(slots[slot] - 1)
        if spans[code, 1] == length:
            difference = np.uint64(0)
            for offset in range(0, length, 8):
                size = min(length - offset, 8)
                stored = _load_partial_word(text, spans[code, 0] + offset, size)
                difference |= stored ^ _load_partial_word(text, start + offset, size)
            if not difference:
                return int(code)
        slot = (slot + _ONE) & mask
    slots[slot], spans[next_code, 0], spans[next_code, 1] = next_code + 1, start, length
    return next_code


@jit_kernel
def _scan_rows(
    text: ByteArray,
    layout: tuple[int, int, int, int, int],
    slots: NDArray[np.int32],
    spans: Int64Array,
    codes: NDArray[np.int32],
    times: Int64Array,
    nanoseconds: NDArray[np.int16],
) -> int:
    """Fill the last three arrays from `len(codes)` lines, and return the number of distinct event cells, or -1.

    `layout` is the separator, the width, the event column, the time column and its unit. An absent column is -1.
    `spans` receives the start and length of each distinct event cell.
    """
    separator, width, event_column, time_column, unit = layout
    index, start, stop, cell_count = 0, 0, len(text), 0
    if stop < 8:
        return -1
    minute, previous_date, previous_hour = 0, _ONE, _ONE  # Most rows are in the same minute as the previous row.
    for row in range(len(codes)):
        for column in range(width):
            is_quoted = index < stop and _load_byte(text, index) == _QUOTE
            if column == time_column:
                index += is_quoted
                if not unit:
                    if index + 19 > stop:
                        return -1
                    date, hour = _load_word(text, index), _load_word(text, index + 8)
                    if row == 0 or date != previous_date or hour != previous_hour:
                        minute, previous_date, previous_hour = _parse_minute(text, index), date, hour
                times[row], nanoseconds[row], index = _parse_time(text, index, stop, unit, minute)
                if times[row] == _INVALID_TIME:
                    return -1
            elif is_quoted:
                start, index = index + 1, _find_delimiter(text, index + 1, _QUOTE)
                limit = 0 if column == event_column else stop - 1  # An event cell is not unescaped here.
                while index < limit and _load_byte(text, index) == _load_byte(text, index + 1) == _QUOTE:
                    index = _find_delimiter(text, index + 2, _QUOTE)
            else:
                start, index = index, _find_delimiter(text, index, separator)
            if column == event_column:
                code = _intern_cell(text, start, index - start, slots, spans, cell_count)
                codes[row] = code
                if code == cell_count:
                    cell_count += 1
                    if cell_count == len(spans):
                        return -1
            if is_quoted:
                if index == stop or _load_byte(text, index) != _QUOTE:
                    return -1
                index += 1
            expected = separator if column < width - 1 else _LF
            # A branch is predicted, while adding a CR flag to `index` would stall on the load.
            if (_load_byte(text, index) if index < stop else _LF) != expected:
                if expected != _LF or _load_byte(text, index) != _CR:
                    return -1
                if index + 1 < stop and _load_byte(text, index + 1) != _LF:
                    return -1
                index += 1
            index += 1
    return cell_count
