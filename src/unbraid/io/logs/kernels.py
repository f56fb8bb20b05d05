"""Kernels over the bytes of log lines: hashes that skip values, token boundaries, and copies of field values."""

import numpy as np
from numpy.typing import NDArray

from unbraid._jit import jit_inline, jit_kernel

_LETTER, _DIGIT, _NOT_HEX, _DOT, _DASH, _UNDERSCORE, _NON_ASCII = 1, 2, 4, 8, 16, 32, 64
_ALPHANUMERIC = _LETTER | _DIGIT | _UNDERSCORE
BYTE_CLASSES = np.zeros(256, np.uint8)
BYTE_CLASSES[list(b"ghijklmnopqrstuvwxyzGHIJKLMNOPQRSTUVWXYZ")] = _LETTER | _NOT_HEX
BYTE_CLASSES[list(b"abcdefABCDEF")] = _LETTER
BYTE_CLASSES[list(b"0123456789")] = _DIGIT
BYTE_CLASSES[list(b".-_")] = _DOT, _DASH, _UNDERSCORE | _NOT_HEX
BYTE_CLASSES[128:] = _NON_ASCII

MAX_RARE_COUNT = 2
"""A word with no more occurrences than this is rare."""
_PRIME = 0x100000001B3
_MIX = 0x2545F4914F6CDD1D


@jit_inline
def _mix(state: int, value: int) -> int:
    return ((state ^ (state >> 29)) + value) * _MIX + 1


@jit_kernel
def factorize_shapes(
    words: NDArray[np.uint64], offsets: NDArray[np.int64], table: NDArray[np.int64], firsts: NDArray[np.int64]
) -> None:
    """For each line that starts at one of `offsets`, find the first with the same bytes apart from its digits' values.

    `words[i]` is the eight bytes from offset `i`. `table` is an empty hash table of pairs: a hash, and a line plus 1.
    """
    ones = np.uint64(0x0101010101010101)
    for line in range(len(firsts)):
        start, stop = offsets[line], offsets[line + 1] - 1
        state = int(stop - start)
        for index in range(start, stop, 8):
            word = words[np.uint64(index)] << np.uint64(8 * max(index + 8 - stop, 0))
            shifted = word ^ (ones * np.uint64(0x30))  # A digit becomes a byte below 10.
            is_other = ((shifted & (ones * np.uint64(0x7F))) + ones * np.uint64(0x76)) | shifted
            word &= ~(((~is_other >> np.uint64(7)) & ones) * np.uint64(0x0F))
            state = _mix(_mix(state, np.int64(word)), 0)  # type: ignore[arg-type]
        slot = (state >> 32) & (len(table) - 1)
        while table[slot, 1] and table[slot, 0] != state:
            slot = (slot + 1) & (len(table) - 1)
        if not table[slot, 1]:
            table[slot, 0], table[slot, 1] = state, line + 1
        firsts[line] = table[slot, 1] - 1


@jit_kernel
def hash_lines(
    text: NDArray[np.uint8],
    byte_classes: NDArray[np.uint8],
    word_counts: NDArray[np.uint8],
    is_counting: bool,
    exact_hashes: NDArray[np.int64],
    loose_hashes: NDArray[np.int64],
) -> None:
    """Hash each line of `text` without its digits and hexadecimal ids (exact), and without its rare words (loose).

    `word_counts` is indexed by word hash: call with `is_counting` on all text first.
    """
    line, word, length, classes, exact, loose = 0, 0, 0, 0, 0, 0
    for index in range(len(text) + 1):
        byte = int(text[np.uint64(index)]) if index < len(text) else 10
        byte_class = int(byte_classes[np.uint64(byte)])
        if byte_class & _ALPHANUMERIC:
            word = (word ^ (48 if byte_class == _DIGIT else byte)) * _PRIME
            length, classes = length + 1, classes | byte_class
            continue
        loose_word = word
        if classes & (_DIGIT | _NOT_HEX) == _DIGIT:
            word = loose_word = length
        elif length:
            slot = np.uint64((word * _MIX >> 32) & (len(word_counts) - 1))
            if word_counts[slot] <= MAX_RARE_COUNT:
                word_counts[slot] += is_counting
                loose_word = -1 - (classes & _DIGIT)
        exact, loose = _mix(exact, word) + byte, _mix(loose, loose_word) + byte
        word, length, classes = 0, 0, 0
        if byte == 10:
            exact_hashes[line], loose_hashes[line] = exact, loose
            line, exact, loose = line + 1, 0, 0


@jit_inline
def _hash_bytes(text: NDArray[np.uint8], start: int, stop: int) -> int:
    state = 7
    for index in range(start, stop):
        state = (state ^ int(text[np.uint64(index)])) * _PRIME
    return state


@jit_inline
def _classify_value(
    text: NDArray[np.uint8], byte_classes: NDArray[np.uint8], start: int, stop: int, classes: int, dot_count: int
) -> int:
    """Hash what decides the field name of a token with digits: number, IPv4 address, UUID, unit, or prefix."""
    if not classes & (_LETTER | _UNDERSCORE):
        return 1 + min(dot_count, 4) + (classes & _DASH)
    if stop - start == 36 and text[np.uint64(start + 8)] == 45 and text[np.uint64(start + 23)] == 45:
        return 32
    index = start
    while index < stop and byte_classes[text[np.uint64(index)]] & (_DIGIT | _DOT):
        index += 1
    if index > start:
        suffix_start = index
        while index < stop and byte_classes[text[np.uint64(index)]] & _LETTER:
            index += 1
        return _hash_bytes(text, suffix_start, stop) if index == stop and stop - start <= 20 else 33
    while index < stop and byte_classes[text[np.uint64(index)]] & _LETTER:
        index += 1
    has_prefix = index < stop and byte_classes[text[np.uint64(index)]] & (_DASH | _UNDERSCORE)
    return _hash_bytes(text, start, index + 1) if has_prefix else 33


@jit_kernel
def tokenize_lines(
    text: NDArray[np.uint8],
    byte_classes: NDArray[np.uint8],
    spans: NDArray[np.int64],
    hashes: NDArray[np.int64],
    boundaries: NDArray[np.uint16],
    offsets: NDArray[np.int64],
) -> None:
    """Find the tokens of each line, and mix its structure (separators, token classes and keys) into `hashes`.

    A row of `spans` holds the start of a line, the start and stop of its timestamp, which is one token, and its stop.
    `boundaries[offsets[i] : offsets[i + 1]]` receives 0 and then each token's start and stop within line `i`.
    """
    count = 0
    for line in range(len(spans)):
        line_start, time_start, time_stop, line_stop = spans[line, 0], spans[line, 1], spans[line, 2], spans[line, 3]
        offsets[line], boundaries[count] = count, 0
        count += 1
        state, index, word_start, word_stop = int(hashes[line]), int(line_start), 0, 0
        while index < line_stop:
            start, byte = index, int(text[np.uint64(index)])
            classes = int(byte_classes[np.uint64(byte)])
            limit = time_start if index < time_start else line_stop
            if index == time_start and time_stop > time_start:
                index, token_class = time_stop, 40
            elif classes & _ALPHANUMERIC:
                dot_count = 0
                while index < limit:
                    byte_class = int(byte_classes[text[np.uint64(index)]])
                    if not byte_class & _ALPHANUMERIC:
                        # A dot or a dash belongs to the token only if more of the token follows.
                        if not byte_class & (_DOT | _DASH) or index + 1 == limit:
                            break
                        if not byte_classes[text[np.uint64(index + 1)]] & _ALPHANUMERIC:
                            break
                        dot_count += byte_class == _DOT
                    classes |= byte_class
                    index += 1
                if classes & _DIGIT:
                    token_class = _classify_value(text, byte_classes, start, index, classes, dot_count)
                    if start == word_stop + 1 and text[np.uint64(word_stop)] == 47:  # The id in `/items/42`.
                        token_class += _hash_bytes(text, word_start, word_stop)
                else:
                    token_class, word_start, word_stop = 41, start, index
                if index < line_stop and text[np.uint64(index)] == 61:  # The key in `key=value`.
                    token_class = _hash_bytes(text, start, index)
            elif classes & _NON_ASCII:
                while index < limit and text[np.uint64(index)] >= 128:
                    index += 1
                token_class = 42
            else:
                state, index = (state ^ byte) * _PRIME, index + 1
                continue
            state = _mix(state, token_class)
            boundaries[np.uint64(count)], boundaries[np.uint64(count + 1)] = start - line_start, index - line_start
            count += 2
        hashes[line] = state
    offsets[len(spans)] = count


@jit_kernel
def copy_values(
    text: NDArray[np.uint8],
    line_starts: NDArray[np.int64],
    boundaries: NDArray[np.uint16],
    offsets: NDArray[np.int64],
    slot_ranges: NDArray[np.int64],
    slots: NDArray[np.int64],
    cursors: NDArray[np.int64],
    output: NDArray[np.uint8],
    output_lines: NDArray[np.int64],
) -> None:
    """Copy the values of `slots[slot_ranges[i, 0] : slot_ranges[i, 1]]` from each line `i`, grouped by field.

    A slot holds a field index, then a boundary index and a distance for each end of the value. Row `f` of `cursors`
    holds the next byte of `output` and entry of `output_lines` for field `f`. With an empty `output` it only counts.
    """
    for line in range(len(line_starts)):
        for slot in range(slot_ranges[line, 0], slot_ranges[line, 1]):
            field = slots[slot, 0]
            start = line_starts[line] + boundaries[offsets[line] + slots[slot, 1]] + slots[slot, 2]
            stop = line_starts[line] + boundaries[offsets[line] + slots[slot, 3]] + slots[slot, 4]
            position = cursors[field, 0]
            if len(output):
                for index in range(stop - start):
                    output[np.uint64(position + index)] = text[np.uint64(start + index)]
                output[position + stop - start] = 10
                output_lines[cursors[field, 1]] = line
            cursors[field, 0] = position + stop - start + 1
            cursors[field, 1] += 1
