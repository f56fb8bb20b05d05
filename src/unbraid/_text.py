"""Formatting of numbers and of user text for display."""

import re

_BOILERPLATE = re.compile(
    r"""[\w.-]+=["'(\[]?[^\s=]*<(?:\*|word)>\S*"""  # A key with a masked value.
    r"|\[?\b(?:TRACE|DEBUG|INFO|NOTICE|LOG|info|notice)\b[\]:]*(?= )"
)
_HEADER = re.compile(
    r"^((?:[\w/@-]+: )?)"  # The service, which is kept.
    r"(?:(?:\S*<(?:\*|word)>\S*|\W+) )*"
    r"(?:\[?\w+(?:[.$]\w+)+[\]:]+ )?"  # A dotted logger name.
)
_VALUE_RUN = re.compile(r"<\*>(?:\W+<\*>){2,}\)*")
_DURATION_UNITS = ((86400, "days"), (3600, "h"), (60, "min"), (1, "s"), (1e-3, "ms"))


def escape_control_characters(value: object) -> str:
    """Return `value` as one line of text in which a terminal interprets no character."""
    if (text := str(value)).isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def abbreviate_message(template: str) -> str:
    """Remove the header values, routine level, logger name and `key=<*>` pairs from `template`, if a word remains."""
    text = _VALUE_RUN.sub("<*>", _HEADER.sub(r"\1", " ".join(_BOILERPLATE.sub("", template).split())))
    return text.rstrip(":,") if re.search(r"[^\W\d]\S*(?<!:)(?!\S)", text) else template


def format_count(count: int, noun: str) -> str:
    plural_suffix = "es" if noun.endswith(("s", "ch")) else "s"
    return f"{count:,} {noun}{plural_suffix * (count != 1)}"


def format_percent(fraction: float) -> str:
    return "<0.1%" if 0 < fraction < 0.0005 else f"{fraction:.1%}"


def format_duration(seconds: float) -> str:
    smallest_unit = _DURATION_UNITS[-1 if seconds else -2]
    unit_seconds, unit_name = next((unit for unit in _DURATION_UNITS if seconds >= unit[0]), smallest_unit)
    decimals = 0 if seconds >= 10 * unit_seconds or not seconds else 1
    return f"{seconds / unit_seconds:,.{decimals}f} {unit_name}"
