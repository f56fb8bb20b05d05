"""Reduce one log line to its masked message: mask what is plainly a value, and separate the header."""

import re
from functools import lru_cache
from itertools import batched
from typing import NamedTuple

import polars as pl

from unbraid._events.alphabet import VALUE

MAX_LINE_LENGTH = 5000
"""Only this prefix of a line determines its template and its fields."""
UNSPACED_LETTER = "[\u0e01-\u0e4e\u0e81-\u0ecd\u1780-\u17d3\u3041-\u30fa\u30fc\u3400-\u9fff\uac00-\ud7a3]"
"""Thai, Lao, Khmer, Japanese, Chinese and Korean, in which no space separates a value from the next word."""
METHODS = "GET|HEAD|POST|PUT|DELETE|CONNECT|OPTIONS|TRACE|PATCH|PROPFIND|PRI"

_HEX = "[0a-fA-F]"
_PATH = r"""([^A-Z] |[=:("'\[,])(?:[A-Z]:\\|(?:~|\.\.?)?/)[^\s,;"'()\[\]/](?:[^\s,;"'()\[\]]*[^\s,;"'()\[\]:])?"""
"""A path after an upper-case word, as in `GET /cart`, is a route and is kept."""
_IDENTIFIER = "|".join(
    (
        r"""[a-z]{2,12}://[^\s"')\]]+""",
        rf"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
        rf"(?-u:\b)(?:{_HEX}{{2}}(?::{_HEX}{{2}}){{5,}}|0x{_HEX}+|{_HEX}*0{_HEX}*|[a-f]{{8,}}|[A-F]{{8,}})(?-u:\b)",
        r"[A-Za-z]*0+[A-Za-z]+0[A-Za-z0]*",
        r"00+",
    )
)

_DATE_NAMES = "Mon|Tue|Wed|Thu|Fri|Sat|Sun|Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec"
_DATE_HOST_OR_UNIT = re.compile(
    rf"\b(?:(?:{_DATE_NAMES}),? )+(?=0)|(?<=0 )(?:{_DATE_NAMES}|[A-Z]{{2,3}}T|UTC)(?= 0)"
    r"|(?<![\w.@-])(?:[\w.+-]+@)?(?:[\w-]+\.)+(?:com|net|org|edu|gov|local|internal)(?:\.[a-z]{2})?(?![\w.]*\w)"
    r"|(?<![\w.@-])(?:[\w-]+\.)+[a-z]+(?=:0)|(?<= \()(?=\))"
    r"|(?<=0) ?(?:[kKMGT]i?B|B|[mnuµ]s|secs?)\b"
)
_REPEATED_SIZE = re.compile(r"(?<=0 bytes) \([0.]+\)")
_SIGN = re.compile(r"(?<![^\s=:(\[,_])[-+<~](?=0)")
_WORD_WITH_VALUE = r"[\w.@$~#/\\-]*0[\w@$~#/\\-]*(?:\.[\w@$~#/\\-]+)*"
_VALUE_RUN = re.compile(rf"(?<![\w.@$~#/\\-]){_WORD_WITH_VALUE}(?:(?:[:+;|%]+|, ?| ){_WORD_WITH_VALUE})+")
_NUMBER = re.compile(r"0(?:[-_.:/]*0)*")
RELATIVE_PATH = r"(?<![\w./@:\\-])(?<![A-Z] )[\w.-]+(?:/[\w.@+-]+)+\.[A-Za-z]\w*(?![\w/-]|[.:]\w)"
"""It has a directory and an extension. With a line number it is a source location instead."""
_REQUEST_TARGET = re.compile(r"(?<=[A-Z] )/\S*(?= HTTP/)")
_QUERY = re.compile(r"(?<=[A-Z] )(/[^\s?]*)\?\S*")
_ROUTE = re.compile(r"(?<=[A-Z] )/\S*")
_ASCII_WORD = r"[A-Za-z0_.@/-]"
_SCRIPT_BOUNDARY = re.compile(rf"(?<={UNSPACED_LETTER})(?={_ASCII_WORD})|(?<={_ASCII_WORD})(?={UNSPACED_LETTER})")


def mask_identifiers(shapes: pl.Series) -> pl.Series:
    """The first, vectorised step: each id, path or number in `shapes` becomes one 0, so few distinct lines remain."""
    return shapes.str.head(MAX_LINE_LENGTH).str.replace_all(_PATH, "${1}0").str.replace_all(_IDENTIFIER, "0")


def mask_message(message: str, is_legacy: bool = False) -> str:
    """The second step, for each distinct line: dates, hosts, units and lists become values.

    With `is_legacy`, the message is masked as for a version-1 model.
    """
    if not (message.isascii() or is_legacy):
        message = _SCRIPT_BOUNDARY.sub(" ", message)
    if "/" in message and not is_legacy:
        message = re.sub(RELATIVE_PATH, "0", message)
    message = _QUERY.sub(r"\1", _REQUEST_TARGET.sub("0", " ".join(message.split())))
    message = _DATE_HOST_OR_UNIT.sub("0", message)
    message = _REPEATED_SIZE.sub("", _SIGN.sub("", message if is_legacy else message.replace("<0>", "0")))
    return mask_numbers(_VALUE_RUN.sub(_collapse_value_run, message))


def mask_numbers(text: str) -> str:
    return _NUMBER.sub(VALUE, text)


def _collapse_value_run(run: re.Match[str]) -> str:
    route = _ROUTE.match(run.string, run.start())
    if route and route.end() < run.end():
        return f"{route[0]} 0"
    return run[0] if run[0].count(" ") == 1 and not re.search("[:+;|%]", run[0]) else "0"


_INFO_LEVELS = "trace|debug|dbg|verbose|fine|finer|finest|information|info|inf|notice|note|log"
_ALERT_LEVELS = "warning|warn|wrn|error|err|severe|critical|crit|fatal|failure|alert|emerg|panic"
LEVEL_WORDS = f"{_INFO_LEVELS}|{_ALERT_LEVELS}"
_LEVEL_ALIASES = {
    "TRACE": "trace trce trc verbose finer finest v t 10",
    "DEBUG": "debug dbug dbg fine config d 7 20",
    "INFO": "info information informational inf log i 6 30",
    "NOTICE": "notice note n 5",
    "WARN": "warn warning wrn w 4 40",
    "ERROR": "error err severe fail failure e 3 50",
    "FATAL": "fatal critical crit alert emerg emergency panic dpanic ftl pnc f c 0 1 2 60",
}
LEVELS = {alias: level for level, aliases in _LEVEL_ALIASES.items() for alias in aliases.split()}
"""The standard name of each lower-case level. 0 to 7 are the severities of syslog, and 10 to 60 those of Bunyan."""
LEVEL_FIRST = rf"^ ?\[?(?:{LEVEL_WORDS.upper()})[\]: ]"
"""Starts a line that has a header but no timestamp."""
MESSAGE_MARKER = "\x1e"
"""Starts a line that is all message, such as one taken from a JSON record."""

_BRACKETS = r"\[(?:[^\[\]]|\[[^\[\]]*\])*\]"
_SEPARATOR = r"(?:[\s|,;]|-+(?=\s))"
_NAME = r"0?[A-Za-z_][\w.$/-]*"
_ONE_WORD = re.compile(r"[\w.<*>-]+")
_LEVEL = re.compile(
    rf"{_SEPARATOR}*(?P<before>(?:(?:{_BRACKETS}|[^\s|\[]*[^\s|:\[]){_SEPARATOR}+){{0,5}}?)"
    rf"(?:(?P<open>[\[<(]|level=) *(?:\w+:)?(?P<marked>(?i:{LEVEL_WORDS})|[VDIWEF]) *(?:[\]>)]|(?=\s))"
    rf"|(?P<bare>{LEVEL_WORDS.upper()}|(?<=0 )[VDIWEF](?= +\S[^:]*:)|[VDIWEF](?=/))(?=[\s|:,/]|$)):?/?"
)
_LEADING_LEVEL = re.compile(
    rf"{_SEPARATOR}*(?P<bare>(?i:{_INFO_LEVELS})(?<!og)|(?i:{_ALERT_LEVELS})(?=\s\s|\t|:| ?\|))[\s|:]"
)
_OTHER_LEVEL = re.compile(rf"(?i:\b(?:lvl|level|severity)=\"?({LEVEL_WORDS})\b)|^.{{0,40}}?\b({LEVEL_WORDS.upper()})\b")
_ADJACENT_BRACKETS = re.compile(r"^(?:\[[^\[\]]*\]){2,}")
_LEVEL_AND_LOGGER = re.compile(
    r" #0\] +([A-Z]+) -- (\S*): "  # Ruby
    r"| (TRC|DBG|INF|WRN|ERR|FTL|PNC) (?:(?:\S*/)?(?:([^\s/]+):0|0) > )?"  # zerolog
    r"| ([TDINWEC]) \| ()"  # capnslog
)
_PROSE = re.compile(r"(?:^|\s)[A-Za-z][a-z]+ [a-z]+\s")
_TWO_KEYS = re.compile(r'=.*=|":.*":')
_CONTEXT = re.compile(rf"{_SEPARATOR}*(?:{_BRACKETS}:?|\([\w .-]*\)(?=\s)|0[0.:#]*(?= +[-\[(]| *\|| +[\w.:]+\]))")
_LOGGER = re.compile(
    rf"{_SEPARATOR}*(?P<name>{_NAME})(?:(?::[\w<>]+)*(?: *\( *0\)|\[0\])?"
    r"(?: *:(?=\s|$)|\]|(?: [*#]0)? +- | *\||\t| {3,}(?![ (]))|(?P<dotted>)(?= ))"
)
_PROGRAM = re.compile(
    r"\s*(?P<host>[^\s\[\]]+ +)?(?P<name>[^\s:\[(]+(?: [A-Z]\w+){0,3})(?:\([^)]*\))?(?P<pid>\[0\](?: \([^)]*\))?)?:\s"
)
_COMMON_LOG_REQUEST = re.compile(r'\s*"(?P<method>[A-Z]{3,7}) (?P<route>[^\s?"]+)[^"]*" 0 [0-]')
_OTHER_REQUEST = re.compile(rf'"(?P<method>{METHODS}) (?P<route>[^\s?"]+)\S* HTTP/[0.]+" 0(?: |$)|^\s*"[^"]*" 0 [0-]')
_PREFIX_NAME = re.compile(rf"(?:^|\s)(?:\[(?P<boxed>{_NAME})\]|(?P<piped>{_NAME})(?: +\||(?<=[a-z]) +$))")
_ALERT = re.compile(rf"\b(?i:{_ALERT_LEVELS})\b|^[WEF]$")
_ALERT_LETTERS = {"W": "WARN", "E": "ERROR", "F": "FATAL"}
_ANY_LEVEL = re.compile(rf"(?i:{LEVEL_WORDS})")
_SIMPLE_NAME = re.compile(rf"(?:^|[\s|])\[? *({_NAME}) *\]?:?(?=[\s|]|$)")

REQUEST_STYLE = "request"


class ParsedLine(NamedTuple):
    """The parts of a masked line."""

    message: str
    logger: str = ""
    alert: str = ""
    """The level as written, if it is a warning or worse."""
    level: str | None = None
    """One of the values of LEVELS."""
    style: str = ""
    """The position and notation of the level, or REQUEST_STYLE. Empty without a level."""
    service: str | None = None
    is_separate: bool = False
    """The service is not the logger, and its templates are learned separately."""

    @property
    def text(self) -> str:
        """The masked message from which templates are learned, as in `db.Pool: WARN Lost <*>`."""
        text = " ".join(filter(None, [self.logger and f"{self.logger}:", self.alert, self.message])) or "(no message)"
        return f"{self.service}\n{text}" if self.is_separate else text

    @property
    def is_value(self) -> bool:
        """The message is one word that contains digits."""
        return VALUE in self.message and bool(_ONE_WORD.fullmatch(self.message))


@lru_cache(1 << 15)
def parse_line(prefix: str, rest: str, is_syslog: bool, is_legacy: bool) -> ParsedLine:
    """Parse the masked text before (`prefix`) and after (`rest`) the timestamp of a line.

    With `is_syslog`, a host precedes the program. With `is_legacy`, the templates are those of a version-1 model.
    """
    if rest.startswith(MESSAGE_MARKER):
        return ParsedLine(mask_message(rest[1:]))
    if (_PROSE.search(prefix) and not prefix.startswith("0")) or _TWO_KEYS.search(prefix):
        prefix, rest = "", f"{prefix}0{rest}"  # The timestamp is part of the message.
    elif prefix.endswith(tuple("\"'[(")) and rest.startswith(tuple("\"'])")):
        rest = rest[1:]
    rest = rest if is_legacy else _normalize_header(rest)
    if request := _COMMON_LOG_REQUEST.match(rest) or (not is_legacy and '" 0' in rest and _OTHER_REQUEST.search(rest)):
        message = f"{request['method']} {request['route']}" if request["method"] else "INVALID request"
        return ParsedLine(mask_numbers(message), style=REQUEST_STYLE)
    logger, level, style, service, message = "", "", "", None, rest
    level_match = _LEADING_LEVEL.match(rest) or _LEVEL.match(rest)
    groups = level_match.groupdict("") if level_match else {}
    if level_match and not _PROSE.search(re.sub(_BRACKETS, "", before := groups.get("before", ""))):
        level = groups["bare"] or groups["marked"]
        style = f"{bool(before)} {groups.get('open', '')} {level.isupper()}"
        logger, message = _split_logger(rest[level_match.end() :])
        logger = logger or _find_last_name(before)
    elif (program := _PROGRAM.match(rest)) and (is_syslog or program["pid"]):
        logger, message = program["name"], rest[program.end() :]
        service = mask_numbers(logger) if program["pid"] and logger.strip("0") else None
    else:
        logger, message = _split_logger(rest)
    if (named := _PREFIX_NAME.search(prefix)) and not _ANY_LEVEL.fullmatch(name := named["boxed"] or named["piped"]):
        logger = logger or name
    message = message.lstrip(" \t|,;:").removeprefix("- ")
    if not message.strip():
        logger, message = "", rest[level_match.end() :] if level and level_match else rest
        message = message.strip(" \t\r|,;:") or rest.strip() or prefix
    alert = _ALERT.search(level or prefix)
    if not level and (other := _OTHER_LEVEL.search(f"{prefix} {logger}") or _OTHER_LEVEL.search(rest * ("=" in rest))):
        level = other[1] or other[2]
    return ParsedLine(
        mask_message(message, is_legacy),
        mask_numbers(".".join(logger.replace(" ", "-").split(".")[-2:])) if logger.strip("0") else "",
        _ALERT_LETTERS.get(alert[0], alert[0].upper()) if alert else "",
        LEVELS.get((alert[0] if alert else level or prefix.strip("0")).lower()),
        style,
        service,
    )


def _normalize_header(text: str) -> str:
    """Rewrite the headers that the general patterns miss as ` LEVEL logger: `."""
    if match := _LEVEL_AND_LOGGER.match(text):
        level, logger = next(pair for pair in batched(match.groups(), 2, strict=True) if pair[0])
        level = level if len(level) > 3 else LEVELS.get(level.lower(), level)
        return f" {level} {f'{logger}: ' if logger else ''}{text[match.end() :]}"
    return _ADJACENT_BRACKETS.sub(lambda match: " " + match[0].replace("][", "] ["), text)


def _split_logger(text: str) -> tuple[str, str]:
    """Return the logger and the message. Without a logger, a name in brackets serves as one."""
    context, text = _split_context(text)
    logger = _LOGGER.match(text)
    if logger and (logger["dotted"] is None or _is_logger_path(logger["name"], text[logger.end() :])):
        return logger["name"], _split_context(text[logger.end() :].removeprefix("0|"))[1]
    return _find_last_name(context), text


def _is_logger_path(name: str, following: str) -> bool:
    return "." in name and (name.count(".") > 1 or following.startswith(" ["))


def _split_context(text: str) -> tuple[str, str]:
    end = 0
    while match := _CONTEXT.match(text, end):
        end = match.end()
    return text[:end], text[end:]


def _find_last_name(header: str) -> str:
    header = re.sub(_BRACKETS, lambda match: match[0] if " " not in match[0][1:-1].strip() else "", header)
    names = [name for name in _SIMPLE_NAME.findall(header) if name.count("0") < 2]
    return names[-1] if names else ""
