"""The formatting that all figures share: colors, labels that fit, and SVG elements."""

import re
import textwrap
from collections.abc import Iterable, Sequence
from os import PathLike
from os.path import commonprefix
from unicodedata import combining, east_asian_width, normalize
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np

from unbraid._events.alphabet import WILDCARD, is_digest
from unbraid._text import abbreviate_message, escape_control_characters, format_duration
from unbraid.io import atomic_write

PALETTE = ("#0072b2", "#e69f00", "#009e73", "#332288", "#d55e00", "#56b4e9", "#882255")
"""Distinct for color-blind readers: five of Okabe and Ito's colors, with indigo and wine from Paul Tol's."""

OTHER_COLOR = "#999999"
TEXT_COLOR = "#1c2330"
MUTED_COLOR = "#5b6472"
ALERT_COLOR = PALETTE[4]


def get_color(rank: int) -> str:
    """Return the color of `rank`, or gray past the palette: a repeated color would imply a relation."""
    return PALETTE[rank] if 0 <= rank < len(PALETTE) else OTHER_COLOR


def tint_color(color: str, strength: float) -> str:
    """Mix `color` with white, as a background for dark text. A `strength` of 0 gives white."""
    return "#" + "".join(f"{round(255 - (255 - value) * strength):02x}" for value in bytes.fromhex(color[1:]))


MAX_LABEL_LENGTH = 400
"""The limit on the characters of a symbol, also in tooltips. It bounds the size of a page."""

# fmt: off
_ASCII_ADVANCES = (
    278, 278, 355, 556, 556, 889, 667, 191, 333, 333, 389, 584, 278, 333, 278, 278,
    556, 556, 556, 556, 556, 556, 556, 556, 556, 556, 278, 278, 584, 584, 584, 556,
    1015, 667, 667, 722, 722, 667, 611, 778, 722, 278, 500, 667, 556, 833, 722, 778,
    667, 778, 722, 667, 611, 722, 667, 944, 667, 667, 611, 278, 278, 278, 469, 556,
    333, 556, 556, 500, 556, 556, 278, 556, 556, 222, 222, 500, 222, 833, 556, 556,
    556, 556, 333, 500, 278, 556, 500, 722, 500, 500, 500, 334, 260, 334, 584,
)
# fmt: on
_ADVANCES = dict(zip(map(chr, range(32, 127)), _ASCII_ADVANCES, strict=True)) | {"…": 1000, "→": 1000}
"""Advance widths of Arial, Helvetica and Liberation Sans, in thousandths of the font size."""


def measure_text(text: str, font_size: float) -> float:
    """Return the width of `text` in pixels in the chart font. Characters outside the table get a typical width."""
    characters = [each for each in normalize("NFC", re.sub(" +", " ", text.strip())) if not combining(each)]
    advances = (_ADVANCES.get(each, 1000 if east_asian_width(each) in "WF" else 580) for each in characters)
    return font_size * sum(advances) / 1000


def truncate_label(text: object, max_length: int) -> str:
    """Escape `text` to one line, and elide its middle past `max_length`: templates often differ only at the end."""
    raw = f"(rare message {str(text)[14:20]})" if is_digest(text) else str(text)
    escaped = escape_control_characters(raw if len(raw) <= 2 * max_length else raw[:max_length] + raw[-max_length:])
    if len(escaped) <= max_length:
        return escaped
    tail = (max_length - 1) // 3
    return f"{escaped[: max_length - 1 - tail]}…{escaped[len(escaped) - tail :]}"


def format_label(text: object) -> str:
    """Escape `text` for a table cell or tooltip."""
    return truncate_label(text, MAX_LABEL_LENGTH)


def truncate_labels(texts: Sequence[object], max_length: int) -> list[str]:
    """Truncate each of `texts`. Labels that collide show the first word that differs, or else get a number."""
    labels = [truncate_label(text, max_length) for text in texts]
    for indices in _find_duplicates(labels):
        prefix = commonprefix([str(texts[index]) for index in indices])  # noqa: RUF071
        head, start = max_length // 3, max(prefix.rfind(" ") + 1, len(prefix) - max_length // 4)
        previous_word = prefix.rfind(" ", 0, max(start - 1, 0)) + 1
        start = max(previous_word, start - max_length // 6)
        for index in indices if start > head else ():
            text = escape_control_characters(f"{prefix[:head]}… {str(texts[index])[start : start + max_length]}")
            labels[index] = text if len(text) <= max_length else f"{text[: max_length - 1]}…"
    for indices in _find_duplicates(labels):
        for number, index in enumerate(indices, 1):
            labels[index] = f"{truncate_label(labels[index], max_length - 4)} ({number})"
    return labels


def abbreviate_templates(symbols: Sequence[object]) -> Sequence[object]:
    """If `symbols` are templates, remove their boilerplate and a prefix such as `api: ` that they all have."""
    if not any(WILDCARD in str(symbol) for symbol in symbols):
        return symbols
    texts = {symbol: abbreviate_message(str(symbol)) for symbol in symbols if not is_digest(symbol)}
    prefix = re.match(r"(?:\S+: )*", commonprefix(list(texts.values())))  # noqa: RUF071
    return [texts[symbol][prefix.end() :] if prefix and symbol in texts else symbol for symbol in symbols]


def _find_duplicates(labels: Sequence[str]) -> list[list[int]]:
    indices: dict[str, list[int]] = {}
    for index, label in enumerate(labels):
        indices.setdefault(label, []).append(index)
    return [each for each in indices.values() if len(each) > 1]


def wrap_label(label: str, width: int) -> list[str]:
    return textwrap.wrap(label, width, break_on_hyphens=False) or [label]


def count_columns(line: str) -> int:
    """Return the width of `line` in cells of a monospaced font."""
    return sum(1 + (east_asian_width(character) in "WF") for character in line)


def format_path(symbols: Iterable[object], max_length: int = 40) -> str:
    return " → ".join(truncate_label(symbol, max_length) for symbol in symbols)


def format_durations(seconds: Iterable[float | None]) -> list[str | None]:
    return [None if value is None else format_duration(value) for value in seconds]


def format_timestamp(microseconds: int) -> str:
    return str(np.datetime64(microseconds, "us")).replace("T", " ").rstrip("0").rstrip(".")


SVG_NAMESPACE = "http://www.w3.org/2000/svg"


def parse_svg(svg: str | bytes) -> Element:
    """Parse `svg` and strip its namespaces and ids, which would collide between the figures of one page."""
    root = ElementTree.fromstring(svg)
    for element in root.iter():
        element.tag = element.tag.removeprefix(f"{{{SVG_NAMESPACE}}}")
        element.attrib.pop("id", None)
    root.set("xmlns", SVG_NAMESPACE)
    return root


def set_tooltip(element: Element, text: str) -> None:
    """Replace the `title` of `element`, which browsers show on hover without a script, as in a notebook."""
    for old in element.findall("title"):
        element.remove(old)
    if text:
        ElementTree.SubElement(element, "title").text = text


def set_text_width(text: Element, width: float) -> None:
    """Make the browser scale a `text` element to `width` pixels, so that it fits in any fallback font."""
    text.attrib.update(textLength=f"{width:.1f}", lengthAdjust="spacingAndGlyphs")


def serialize_svg(root: Element) -> str:
    return ElementTree.tostring(root, encoding="unicode")


def write_text(text: str, path: str | PathLike[str]) -> None:
    with atomic_write(path) as file:
        file.write(text.encode())
