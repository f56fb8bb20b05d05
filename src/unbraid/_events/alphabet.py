"""Symbols: their integer codes, the tokens of a template, and the digest that replaces a rare template."""

import hashlib
import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unbraid.errors import InputError

Symbol = str | int

_NUMBER = re.compile(r"(^-?[0-9]{1,30}|[0-9]{1,30})")
_BLOCK_SIZE = 1 << 16

BREAK = -1
"""The code of an empty cell or an `N`: no symbol. It resets the context, but does not end the sequence."""

UNSEEN = -2
"""The code of a symbol that the alphabet of a model lacks."""


def build_code_map(
    symbols: Sequence[Symbol], alphabet: Sequence[Symbol], *, match_types: bool = False
) -> NDArray[np.int32]:
    """A table from codes of `symbols` to codes of `alphabet`. Its extra last entry maps BREAK to itself.

    Without an exact match, equal text matches: the "7" of a file is the 7 of a model made from integers.
    `match_types` turns that off. A template and its digest always match.
    """
    codes_by_symbol = {symbol: code for code, symbol in enumerate(alphabet)}
    codes_by_text = {str(symbol): code for symbol, code in codes_by_symbol.items()}
    codes = [
        codes_by_symbol.get(symbol, UNSEEN if match_types else codes_by_text.get(str(symbol), UNSEEN))
        for symbol in symbols
    ]
    if UNSEEN in codes and any(map(is_digest, (*alphabet, *symbols))):
        codes_by_digest = {compute_digest(text): code for text, code in codes_by_text.items()}
        for index, symbol in enumerate(symbols):
            code = codes_by_digest.get(compute_digest(str(symbol)), UNSEEN) if codes[index] == UNSEEN else UNSEEN
            if code != UNSEEN and (is_digest(symbol) or is_digest(alphabet[code])):
                codes[index] = code
    return np.array([*codes, BREAK], np.int32)


def extend_alphabet(
    alphabet: Sequence[Symbol], symbols: Sequence[Symbol], *, match_types: bool = False
) -> list[Symbol]:
    """`alphabet`, and then those of `symbols` that it lacks."""
    is_new = build_code_map(symbols, alphabet, match_types=match_types) == UNSEEN
    return [*alphabet, *(symbols[code] for code in np.flatnonzero(is_new).tolist())]


def count_symbols(codes: NDArray[np.integer[Any]], symbol_count: int) -> NDArray[np.int64]:
    """The count of each symbol in `codes`, which may hold breaks."""
    return np.bincount(codes + 1, minlength=symbol_count + 1)[1:]


def validate_alphabet_size(
    symbol_count: int, max_size: int, command: str, remedy: str = "if they are ids or hold ids,"
) -> None:
    """Raise InputError if `symbol_count` exceeds the `max_size` of `command`. The usual cause is a wrong column."""
    if symbol_count > max_size:
        raise InputError(
            f"there are {symbol_count:,} different symbols, and {command} takes at most {max_size:,}; "
            f"{remedy} choose the column that names the kind of each event"
        )


def sort_alphabet(
    codes: NDArray[np.integer[Any]], symbols: Sequence[Symbol | None]
) -> tuple[NDArray[np.int32], list[Symbol]]:
    """Renumber `codes`, which index `symbols`, so that the alphabet is sorted. None and code -1 become BREAK.

    Digits sort as numbers, so the integers of an array and the same symbols read from a file get the same codes.
    """
    alphabet = sorted({symbol for symbol in symbols if symbol is not None}, key=get_natural_sort_key)
    if alphabet == list(symbols):
        return codes.astype(np.int32, copy=False), alphabet
    codes_by_symbol = {symbol: code for code, symbol in enumerate(alphabet)}
    table = np.array([*(BREAK if symbol is None else codes_by_symbol[symbol] for symbol in symbols), BREAK], np.int32)
    new_codes = np.empty(len(codes), np.int32)
    for start in range(0, len(codes), _BLOCK_SIZE):  # In one call, NumPy would copy all codes to 64 bits.
        table.take(codes[start : start + _BLOCK_SIZE], out=new_codes[start : start + _BLOCK_SIZE], mode="wrap")
    return new_codes, alphabet


def get_natural_sort_key(symbol: Symbol) -> tuple[list[str | int], str, bool]:
    """A key that sorts `E2` before `E10`."""
    text = str(symbol)
    parts = [int(part) if index % 2 else part for index, part in enumerate(_NUMBER.split(text))]
    return parts, text, isinstance(symbol, str)


VALUE = "<*>"
"""A masked value: a number, an id, an address or a path."""
WILDCARD = "<word>"
"""A token that varies. It matches any token, while VALUE matches only masked values."""

type Tokens = tuple[str, ...]

_TOKEN_CHARACTER = r"[\w.@$~#/\\-]"
_VALUE_TOKEN = rf"{_TOKEN_CHARACTER}*+<\*>(?:{_TOKEN_CHARACTER}|<\*>)*+"
TOKEN_PATTERN = re.compile(rf"({_VALUE_TOKEN}(?:(?:, ?| ){_VALUE_TOKEN})*|(?:<word>|{_TOKEN_CHARACTER})+)")
"""A list of values is one token, so that its length does not affect the template."""

_DIGEST_PATTERN = re.compile(r"<rare message [0-9a-f]{16}((?: [0-9]{1,4})*)>")


@lru_cache(1 << 16)
def tokenize_template(template: str) -> tuple[Tokens, Tokens]:
    """Split `template` into separators and tokens. `blk_<*>` becomes VALUE, unless it is a logger or a route."""
    parts = TOKEN_PATTERN.split(template)
    separators, tokens = tuple(parts[::2]), parts[1::2]
    for index, token in enumerate(tokens):
        if VALUE in token and not is_logger(separators, index) and not is_route(tokens, index):
            tokens[index] = VALUE
    return separators, tuple(tokens)


def join_tokens(separators: Tokens, tokens: Iterable[str]) -> str:
    return "".join(separator + token for separator, token in zip(separators, (*tokens, ""), strict=True))


def is_logger(separators: Tokens, index: int) -> bool:
    return index == 0 and separators[1].startswith(": ")


def is_route(tokens: Tokens | list[str], index: int) -> bool:
    return index > 0 and tokens[index].startswith("/") and tokens[index - 1].isupper()


def compute_digest(template: str) -> str:
    """The symbol that replaces a rare `template`: a SHA-256 prefix of its tokens, and the indices of its wildcards."""
    if is_digest(template):
        return template
    separators, tokens = tokenize_template(template)
    checksum = hashlib.sha256(join_tokens(separators, tokens).encode(errors="replace")).hexdigest()[:16]
    indices = "".join(f" {index}" for index, token in enumerate(tokens) if token == WILDCARD)
    return f"<rare message {checksum}{indices}>"


def is_digest(symbol: object) -> bool:
    return isinstance(symbol, str) and symbol.startswith("<rare ") and bool(_DIGEST_PATTERN.fullmatch(symbol))


def get_wildcard_indices(digest: str) -> tuple[int, ...]:
    return tuple(map(int, digest.removesuffix(">").split()[3:]))
