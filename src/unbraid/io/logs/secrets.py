"""Masking of e-mail addresses, credentials and high-entropy tokens in log text."""

import re
from functools import lru_cache
from itertools import pairwise

import polars as pl

from unbraid._events.alphabet import VALUE

_MASK = "\U0001d7ce"
"""Replaces VALUE during matching. It is a Unicode digit, so patterns treat a masked number as they treat a raw one."""

_PASSWORD_KEY = r"pass(?:word|wd|phrase|code|wort)|secret|(?<![a-z])(?:pwd|pw)"
_TOKEN_KEY = (
    r"token|credentials?|jwt|(?:api|access|secret|private|signing|encryption|license|account|master|auth|client|app"
    r"|subscription|session|shared)[ _.-]?key(?:[_-]?id)?"
)
_ASSIGNED_KEY = (
    r"(?<![a-z])(?:pass|auth|pin|otp|totp|psk|sig|cvv|cvc|creds|hmac)|signature|sessid|jsessionid|csrf|xsrf"
    r"|(?:auth|authorization|verification|reset|recovery|security)[ _-]?code"
)
_KEY_SUFFIX = r"(?:[_-]?(?:hash|value|confirmation|confirm|base|string|new|old|\d+))?"
_QUOTED = r"""\\"(?:[^\\]|\\[^"])*\\"|"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'"""
_UNQUOTED = r"""(?:(?![,;&]["']?[\w.-]+["']?[=:])\S)+"""
"""Extends to the next space or `key=`, because a password may contain any punctuation."""
_SECRET = rf"(?P<secret>{_QUOTED}|{_UNQUOTED})"

_UNCONDITIONAL_PATTERNS = [
    re.compile(pattern)
    for pattern in (
        r"://(?P<secret>[^\s/:@]*:[^\s@]*(?:@[^\s/@]*)*|[^\s/@]+)@",
        r"(?<![\w.:/-])(?P<secret>[\w.-]+:[^\s@/]+)@(?=tcp\(|unix\(|[\w.-]+[:/][\w/])(?!sha)",
        rf"(?i)(?:{_PASSWORD_KEY}|{_TOKEN_KEY}|{_ASSIGNED_KEY}){_KEY_SUFFIX}\]?(?:\\?[\"']\]? ?(?:=>|[:=]) ?|=>?| =>? )"
        rf"(?<!(?-i:PWD)=(?=/))(?!(?:true|false|null|none|yes|no)\b){_SECRET}",
        rf"(?i)<(?:\w*(?:{_PASSWORD_KEY}|{_TOKEN_KEY}))>(?P<secret>[^<]+)</",
        r"(?i)[?&](?:code|key|k|t|ticket|nonce|hash|sid|session|reset|invite)=(?P<secret>[^\s&\"']{6,})",
        rf"(?i)(?<!\S)--?[\w-]*(?:{_PASSWORD_KEY}|{_TOKEN_KEY}|(?<=-)pass) +(?!-){_SECRET}",
        r"\b(?:mysql\w*|mariadb\S*)(?: \S+){0,12}? -p(?P<secret>\S+)",
        rf"\b(?:sshpass -p|redis-cli(?: \S+){{0,12}}? -a|login(?: \S+){{0,12}}? -p) {_SECRET}",
        r"(?<!\S)(?:-u|--user)[ =][\"']?(?P<secret>[^\s:\d]+:[^\s\"']+)",
        rf"(?i)\bidentified (?:with \w+ )?by (?P<secret>{_QUOTED})",
        r"(?i)\bcookie[\"']?[:=] ?[\"']?(?P<secret>[\w.-]+=[^\s;\"']*(?:; ?[\w.-]+=[^\s;\"']*)*)",
        r"-----BEGIN [A-Z ]*PRIVATE KEY-----(?P<secret>.+)",
        r"(?<![^\W_])(?P<secret>(?:AKIA|ASIA)[A-Z\d]{8,}|(?:[spr]k_(?:live|test)|whsec|gh[pousr]|github_pat)_\w{6,}"
        r"|(?:xox[a-z]-|glpat-|AIza|sk-(?:proj|ant)-|ya29\.)[\w-]{8,}|(?:eyJ|SG\.)[\w-]{6,}(?:\.[\w-]*){1,4})",
        r"(?<![\w.+%-])(?P<secret>[\w.+%-]+(?:'[\w.+-]+)?(?:@|%40)(?:[\w-]+\.)+"
        r"(?!(?:service|socket|slice|scope|timer|target|mount|device)\b)[^\W\d_][\w-]+)(?!\.?[\w-])",
    )
]
"""The group `secret` of every match is masked."""

_PASSWORD_IN_PROSE = re.compile(
    rf"(?i)(?:{_PASSWORD_KEY}|(?:{_TOKEN_KEY}|{_ASSIGNED_KEY})(?= ?:)|\bbearer)"
    r"(?:(?: for(?: user)? \S+)? (?:is|was|(?:set|reset|changed) to):? +| for(?: user)? \S+: +(?=\S+$)| ?: *| +)"
    rf"(?=(?!(?:bearer|basic) ){_SECRET})"
)
_TOKEN_IN_PROSE = re.compile(rf"(?i)(?:{_TOKEN_KEY}|\bbasic|\bpin|\botp)(?: is| was)? +(?={_SECRET})")
_AUTHORIZATION = re.compile(
    r"(?i)authorization\\?[\"']?[:=] ?\[?\\?[\"']?(?:(?:bearer|basic|token|digest|negotiate|ntlm|apikey) )?"
    r"(?=(?P<secret>[^\s\"'\\]+))"
)
_ONE_TIME_LINK = re.compile(
    r"(?i)/[\w-]*(?:reset|verify|confirm|activate|invite|magic|token|unsubscribe)[\w-]*/(?=(?P<secret>[\w=.~-]{8,}))"
)
_PROSE_WORDS = """
    a about access after again against age agent all already an and are as at attempt attempts auth authentication
    authenticator bad be because been before below blank but by cache callback can cannot change changes check checks
    complexity confirmation contains could credentials data database db did do does doesn't done during email empty
    encryption entry error errors exists expiration expires expiry fail fails failure false field file files for form
    format found from has hash hashes have header history if in incorrect input into invalid is isn't it key keys
    length link list login manager match matches may method mismatch missing mode must name needs never new no none not
    null of ok okay on only or page path plugin policy prompt provider recovery refresh request requests requires
    reset resets retry rotation rules scheme sent server service set shall should size store strength string success
    successful successfully support sync than that the this timeout to token tokens too true type unavailable unknown
    unset update updates user users valid validation value verification version via volume was weak were when while
    will with without would wrong yes accepted added changed checked configured created deleted denied detected
    disabled enabled entered expired expiring failed generated granted hashed hashing ignored issued loaded locked
    mounted needed protected provided received refreshed rejected removed renewed requested required revoked rotated
    saved specified stored succeeded supplied updated used using validated verified
"""
_NON_SECRET_WORDS = frozenset(_PROSE_WORDS.split())
"""Words that follow `password` or `token:` in ordinary messages. Any other word there is treated as the secret."""
_PLAIN_WORDS = re.compile(r"[A-Za-z][a-z]*(?:[-_'][a-z]+)*|[A-Z]+")
_CLOSING_PUNCTUATION = ".,;:)]}\"'"

_LONG_HEXADECIMAL = re.compile(r"(?<![^\W_])(?:[\da-f]{32,}|[\dA-F]{32,})(?![^\W_])")
_CORRELATION_KEY = re.compile(
    r"(?i)(?:request|req|trace|span|correlation|job|task|order|transaction|message|event)[_.-]?id[\"']?[:=] ?[\"']?$"
)
"""The random value of such a key grants no access, and is what a reader searches the log for."""

_MIN_TOKEN_LENGTH = 16
_LONG_TOKEN = re.compile(rf"[A-Za-z\d+/_-]{{{_MIN_TOKEN_LENGTH},}}=*")
_TOKEN_PART = re.compile(r"[A-Za-z\d]+")
_HEXADECIMAL = re.compile(r"(?:0x)?[\da-fA-F]+")
_CASE_SEGMENT = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_BIGRAM_TABLE = """
    95449759596344959343657769 36573887459377469446398949 39673783594478289463589979 46552677399476469546477979
    47445568798453757334766579 48764378299487389455498969 57662754499464579435578998 28772898398667379564698989
    55455659899442459543969695 49572888485777369637298979 56561656398575668536675989 37652788398487369854578959
    25772888498657339856599979 48433537496676469743568989 66448669696442549354465799 38663796499388349354598959
    67777897999676975558088999 37552768396655369444677959 58572774396677548742487959 37562694398667469345587959
    54564669599343649343899899 27881789399878679788998999 27664784298664469346887899 57363686399657639752777559
    65464577599554529533766987 48771797399667469848798967
"""
_BIGRAM_BITS = {
    (chr(first), chr(second)): int(bits)
    for first, row in enumerate(_BIGRAM_TABLE.split(), ord("a"))
    for second, bits in enumerate(row, ord("a"))
}
"""Rounded -log2 P(second letter | first letter), capped at 9, in the identifiers of Python's standard library."""
_MAX_WORD_BITS = 5.2
"""Identifiers average 3.7 bits per bigram, and uniformly random letters 6.2."""
_MIN_WORD_LENGTH = 2.9
"""The mean length of a camel-case segment is above 4 in identifiers, and about 2.5 in random mixed-case letters."""

_CARD_NUMBER = re.compile(r"(?<![\w.-])[3-6][0-9]{3}([ -]?)[0-9]{4}\1[0-9]{4}\1[0-9]{3,4}(?![\w-])")
_KEYWORD = (
    r"(?i)@|%40|pass|secret|pw|token|cred|jwt|key|auth|pin|otp|psk|sig|cv[vc]|hmac|sess|[cx]srf|code|bearer|basic|cookie"
    r"|identified|\?| -[pua]|--user|reset|verify|confirm|activate|invite|magic|unsubscribe"
    r"|(?-i:AKIA|ASIA|k_live|k_test|gh[pousr]_|github_pat|whsec|xox|glpat|AIza|sk-|ya29|eyJ|SG\.)|[0-9a-f]{32}"
)
_HAS_KEYWORD = re.compile(_KEYWORD).search
_CANDIDATE = rf"{_KEYWORD}|[a-z0-9+/_<*>-]{{{_MIN_TOKEN_LENGTH - 1}}}|[0-9]{{4}} [0-9]{{4}} "
"""Matches every text that `mask_text` changes."""


def mask_secrets(lines: pl.Series) -> pl.Series:
    """Replace the e-mail addresses, credentials and high-entropy tokens in `lines` with `<*>`.

    Parameters
    ----------
    lines
        Raw lines or messages. Nulls stay null.

    Returns
    -------
    polars.Series
        The masked lines. Numbers, IP addresses, paths and UUIDs are kept, unless they are the value of a credential.
    """
    lines = lines.cast(pl.String)
    candidates = lines.filter(lines.str.contains(_CANDIDATE)).unique()
    return lines.replace(candidates, pl.Series([mask_text(line) for line in candidates], dtype=pl.String))


@lru_cache(1 << 16)
def mask_text(text: str) -> str:
    """Apply `mask_secrets` to one raw line, or to one message in which numbers are already `<*>`."""
    text = text.replace(VALUE, _MASK)
    if _HAS_KEYWORD(text):
        for pattern in _UNCONDITIONAL_PATTERNS:
            text = _mask_matches(text, list(pattern.finditer(text)))
        for pattern in _AUTHORIZATION, _PASSWORD_IN_PROSE:
            text = _mask_matches(text, [match for match in pattern.finditer(text) if not _is_prose(match["secret"])])
        for pattern in _TOKEN_IN_PROSE, _ONE_TIME_LINK:
            text = _mask_matches(text, [match for match in pattern.finditer(text) if _is_token(match["secret"])])
        text = _LONG_HEXADECIMAL.sub(lambda match: match[0] if _is_correlation_id(match) else _MASK, text)
    text = _CARD_NUMBER.sub(_mask_card_number, _LONG_TOKEN.sub(_mask_random_parts, text))
    return text.replace(_MASK, VALUE)


def _mask_matches(text: str, matches: list[re.Match[str]]) -> str:
    """Mask the group `secret` of each match, and keep the quotes around it or the punctuation after it."""
    pieces, position = [], 0
    for match in matches:
        (start, stop), secret = match.span("secret"), match["secret"]
        if start < position:
            continue
        if re.fullmatch(_QUOTED, secret):
            quote_length = 1 + secret.startswith("\\")
            start, stop = start + quote_length, stop - quote_length
        else:
            stop = start + len(secret.rstrip(_CLOSING_PUNCTUATION))
        if start < stop:
            pieces += [text[position:start], _MASK]
            position = stop
    return "".join([*pieces, text[position:]])


def _is_correlation_id(match: re.Match[str]) -> bool:
    return bool(_CORRELATION_KEY.search(match.string, max(match.start() - 20, 0), match.start()))


def _is_prose(word: str) -> bool:
    """Whether `word`, which follows a keyword such as `password`, continues the sentence."""
    if word.startswith(("(", "[")) or re.match(r"[a-z_]+=.", word):
        return True
    word = word.rstrip(_CLOSING_PUNCTUATION + "!?").lower()
    return word in _NON_SECRET_WORDS or not any(map(str.isalnum, word))


def _is_token(word: str) -> bool:
    """Whether `word`, which follows a keyword such as `token`, is a value, unlike that of `token bucket`."""
    stripped = word.strip(_CLOSING_PUNCTUATION)
    if _is_prose(word) or (len(stripped) < 4 and _MASK not in stripped):
        return False
    return not _PLAIN_WORDS.fullmatch(stripped) or len(stripped) >= 14 or (len(stripped) >= 8 and _is_random(stripped))


def _is_random(token: str) -> bool:
    """Whether the letters of `token` are more likely uniformly random than concatenated words."""
    segments = _CASE_SEGMENT.findall(token)
    letters = "".join(segments).lower()
    if len(letters) < 2 or _HEXADECIMAL.fullmatch(token):
        return False
    bits = sum(map(_BIGRAM_BITS.__getitem__, pairwise(letters))) / (len(letters) - 1)
    has_short_segments = len(segments) > 3 and len(letters) < _MIN_WORD_LENGTH * len(segments)
    return bits > _MAX_WORD_BITS - has_short_segments


def _mask_random_parts(match: re.Match[str]) -> str:
    """Mask a token from its first to its last random part, which keeps a prefix such as `/reset/`."""
    token = match[0]
    parts = [part for part in _TOKEN_PART.finditer(token) if _is_random(part[0])]
    if not parts or _is_correlation_id(match):
        return token
    start, stop = parts[0].start(), parts[-1].end()
    span, letter_count = token[start:stop], sum(map(str.isalpha, token[start:stop]))
    is_base64 = 0.25 < sum(map(str.isupper, span)) / letter_count < 0.85 and len(span) >= _MIN_TOKEN_LENGTH
    if letter_count < 10 or not (is_base64 or any(len(part[0]) >= _MIN_TOKEN_LENGTH for part in parts)):
        return token
    if not _is_random(span):
        return _TOKEN_PART.sub(_mask_long_random_part, token)
    return token[:start] + _MASK + token[stop:].lstrip("=")


def _mask_long_random_part(part: re.Match[str]) -> str:
    return _MASK if len(part[0]) >= _MIN_TOKEN_LENGTH and _is_random(part[0]) else part[0]


def _mask_card_number(match: re.Match[str]) -> str:
    """Mask a number that passes the Luhn checksum."""
    digits = [int(digit) for digit in reversed(match[0]) if digit.isdigit()]
    checksum = sum(digits[::2]) + sum(sum(divmod(2 * digit, 10)) for digit in digits[1::2])
    return match[0] if checksum % 10 else _MASK
