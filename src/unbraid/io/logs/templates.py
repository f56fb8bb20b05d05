"""Learn which tokens of masked messages vary, and match messages to templates.

A message behind an envelope is its service, a line break and its inner text. Each service is learned separately, and
its templates start with `service: `.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache

import numpy as np
import polars as pl
from numpy.typing import NDArray

from unbraid._events import BREAK, ReadOptions, Symbol
from unbraid._events.alphabet import (
    TOKEN_PATTERN,
    VALUE,
    WILDCARD,
    Tokens,
    compute_digest,
    count_symbols,
    get_natural_sort_key,
    get_wildcard_indices,
    is_digest,
    is_logger,
    is_route,
    join_tokens,
    tokenize_template,
)
from unbraid.errors import InputError
from unbraid.io.input_file import split_lines
from unbraid.io.logs.messages import UNSPACED_LETTER, mask_identifiers, mask_message
from unbraid.io.logs.secrets import mask_text
from unbraid.io.logs.shapes import normalize_text
from unbraid.io.symbols import factorize_column
from unbraid.io.timestamps import TO_SHAPE

# The distinct tokens that make a position a variable. Merging two kinds of event hides structure, while a spare symbol
# costs little, so a position without a keyword needs many.
_MIN_AFTER_KEY, _MIN_AFTER_KEYWORD, _MIN_LOGGERS, _MIN_WITHOUT_KEYWORD, _MIN_EVENT_TYPES = 2, 3, 6, 16, 60
_NAME_KEYWORDS = {"user", "username", "account", "host", "hostname", "customer", "tenant"}
_NAME_PREPOSITIONS = {"for", "by", "as", "of", "from"}
_VARIABLE_KEYWORDS = {"for", "from", "by", "on", "at", "of", "name", "named", "file", "table", "queue", "topic", "key"}
_TYPE_KEYWORDS = {"event", "action", "activity", "op", "operation", "state", "status", "type", "kind", "step", "stage"}
_TYPE_KEYWORDS |= {"msg", "message", "method", "cmd", "command", "result", "outcome", "level", "phase", "path", "route"}
_TYPE_KEYWORDS |= {"service", "svc", "app", "component", "module", "logger", "source", "evt"}
_MIN_SHARED_TOKENS = 4
"""Programs that write the same message of this many tokens share the code that writes it."""
_NOT_A_PROGRAM = re.compile(r"[A-Z][a-z]+|[A-Z]+|[a-z]+(?:ed|ing)|sent|request|response|reply|error")
_MAX_RARE_TOKEN_COUNT = 2
_MIN_RARE_GROUP_SIZE = 6


def learn_templates(counts: Mapping[str, int]) -> list[str]:
    """Return the templates of the masked messages in `counts`, which gives the number of lines of each."""
    counts_by_service: dict[str, Counter[str]] = defaultdict(Counter)
    for message, count in counts.items():
        service, _, text = message.rpartition("\n")
        counts_by_service[service][mask_text(text)] += count
    templates = []
    for service, texts in counts_by_service.items():
        requests = {text: texts.pop(text) for text in list(texts) if is_request(text)}
        learned = learn_request_templates(requests) + merge_phrases(_learn_message_templates(texts))
        templates += [f"{service}: {template}" if service else template for template in learned]
    return sorted(templates)


def _learn_message_templates(counts: Mapping[str, int]) -> list[str]:
    groups: dict[Tokens, Counter[Tokens]] = defaultdict(Counter)
    for message, count in sorted(counts.items()):
        separators, tokens = tokenize_template(message)
        groups[separators][(WILDCARD, *tokens[1:]) if _is_shareable(separators, tokens) else tokens] += count
    matcher = TemplateMatcher(
        join_tokens(separators, tokens)
        for separators, group in groups.items()
        for tokens in _generalize_group(separators, group)
    )
    members = defaultdict(list)
    for message in counts:
        members[matcher.match(message)].append(message)
    return [_restore_common_tokens(template, messages) for template, messages in members.items()]


class TemplateMatcher:
    """Finds the most specific template of a masked message, among `templates` that start with `prefix`, and digests."""

    def __init__(self, templates: Iterable[str], prefix: str = "") -> None:
        self._templates, self._prefix = set(templates), prefix
        self._service_matchers: dict[str, TemplateMatcher] = {}
        self._digests = set(filter(is_digest, self._templates))
        shift = len(tokenize_template(prefix)[1])
        wildcards = {tuple(index - shift for index in get_wildcard_indices(digest)) for digest in self._digests}
        self._digest_wildcards = sorted(wildcards, key=lambda indices: (len(indices), indices))
        texts = sorted(each for each in self._templates - self._digests if each.startswith(prefix))
        self._has_phrases = any(PHRASE in text for text in texts)
        self._index: dict[Tokens, dict[tuple[int, ...], dict[Tokens, str]]] = defaultdict(dict)
        parsed = [(*tokenize_template(text.removeprefix(prefix)), text) for text in texts]
        for separators, tokens, template in sorted(parsed, key=lambda entry: entry[1].count(WILDCARD)):
            constants = tuple(index for index, token in enumerate(tokens) if token != WILDCARD)
            self._index[separators].setdefault(constants, {})[tuple(tokens[index] for index in constants)] = template

    def match(self, message: str) -> str:
        """Return the template of `message`. A message that fits none is its own template."""
        service, _, text = message.rpartition("\n")
        if service:
            if service not in self._service_matchers:
                self._service_matchers[service] = TemplateMatcher(self._templates, f"{service}: ")
            return self._service_matchers[service].match(text)
        masked = mask_text(message)
        # The templates of a version-1 model hold unmasked secrets.
        template = self._find_template(message) or (masked != message and self._find_template(masked))
        if not template and (is_request(masked) or self._has_phrases):
            candidates = list_generalizations(masked) if is_request(masked) else list_phrase_templates(masked)
            template = next(filter(None, map(self._find_template, candidates)), None)
        return template or self._prefix + join_tokens(*tokenize_template(masked))

    def _find_template(self, message: str) -> str | None:
        separators, tokens = tokenize_template(message)
        template, wildcard_count = None, len(tokens) + 1
        for constants, templates in self._index.get(separators, {}).items():
            if template := templates.get(tuple([tokens[index] for index in constants])):
                wildcard_count = len(tokens) - len(constants)
                break
        for indices in self._digest_wildcards:
            if len(indices) < wildcard_count and max(indices, default=-1) < len(tokens):
                general = (WILDCARD if index in indices else token for index, token in enumerate(tokens))
                if (digest := compute_digest(self._prefix + join_tokens(separators, general))) in self._digests:
                    return digest
        return template


@lru_cache(8)
def get_matcher(templates: tuple[str, ...]) -> TemplateMatcher:
    """The matcher of a model's `templates`, built once for all batches."""
    return TemplateMatcher(templates)


def _is_shareable(separators: Tokens, tokens: Tokens) -> bool:
    """Whether a message is one kind of event whichever program writes it, as those of a library are."""
    is_long = sum(token != VALUE for token in tokens[1:]) >= _MIN_SHARED_TOKENS
    return is_long and is_logger(separators, 0) and not separators[0] and not _NOT_A_PROGRAM.fullmatch(tokens[0])


def _restore_common_tokens(template: str, messages: list[str]) -> str:
    """Write `blk_<*>` for `<*>`, and the name of the logger, where all `messages` agree."""
    separators, tokens = tokenize_template(template)
    variants = map(set, zip(*(TOKEN_PATTERN.split(message)[1::2] for message in messages), strict=True))
    restored = (
        seen.pop() if (token == VALUE or is_logger(separators, index)) and len(seen) == 1 else token
        for index, (token, seen) in enumerate(zip(tokens, variants, strict=True))
    )
    return join_tokens(separators, restored)


def _get_min_distinct(separators: Tokens, tokens: Tokens, index: int) -> int:
    """The number of distinct tokens that makes position `index` a variable."""
    separator, token = separators[index], tokens[index]
    previous = tokens[index - 1].lower() if index else ""
    if is_logger(separators, index):
        return _MIN_LOGGERS
    if is_route(tokens, index) or (previous in _TYPE_KEYWORDS and separator.strip()):
        return _MIN_EVENT_TYPES
    if "=" in separator and separators[index + 1][:1] != "=" and separator[-1] not in "\"'":
        return _MIN_AFTER_KEY
    is_quoted = separator[-1:] in ("'", '"') and separators[index + 1][:1] == separator[-1]
    if token in ("true", "false", "null") or is_quoted:
        return _MIN_AFTER_KEY if token.islower() else _MIN_AFTER_KEYWORD
    if previous in _NAME_KEYWORDS and not token.endswith(("ed", "ing")) and (index > 2 or separator != " "):
        return _MIN_AFTER_KEY if separator != " " or tokens[index - 2] in _NAME_PREPOSITIONS else _MIN_AFTER_KEYWORD
    if previous in _VARIABLE_KEYWORDS and not token.isupper():
        return _MIN_AFTER_KEYWORD
    if index > 1 and not token.rpartition(".")[2].isupper() and any(mark in token.strip(".") for mark in "./@\\"):
        return _MIN_AFTER_KEYWORD
    return _MIN_LOGGERS if previous in _NAME_KEYWORDS and len(tokens) > index + 2 else _MIN_WITHOUT_KEYWORD


def _generalize_group(separators: Tokens, group: Counter[Tokens]) -> Iterable[Tokens]:
    """The templates of the messages in `group`, which share their `separators`."""
    if len(group) == 1:
        return group

    def is_keyed(tokens: Tokens, index: int) -> bool:
        return tokens[index] == VALUE or _get_min_distinct(separators, tokens, index) == _MIN_AFTER_KEY

    previous_size = 0
    while previous_size != len(group):
        previous_size = len(group)
        for index in range(len(separators) - 1):
            group = _merge_at(separators, group, index)
        group = _merge_where(group, is_keyed, _MIN_AFTER_KEY)
    token_counts: Counter[tuple[int, str]] = Counter()
    for tokens, count in group.items():
        token_counts.update(dict.fromkeys(enumerate(tokens), count))

    def is_rare(tokens: Tokens, index: int) -> bool:
        return not is_logger(separators, index) and token_counts[index, tokens[index]] <= _MAX_RARE_TOKEN_COUNT

    # Tokens that vary together, such as a name and a title, appear as rare tokens in a long message.
    return _drop_special_cases(_merge_where(group, is_rare, _MIN_RARE_GROUP_SIZE) if len(separators) > 5 else group)


def _drop_special_cases(group: Counter[Tokens]) -> list[Tokens]:
    """Drop each template that a more general one matches."""
    masks = {frozenset(index for index, token in enumerate(tokens) if token == WILDCARD) for tokens in group}

    def generalize(tokens: Tokens) -> Iterable[Tokens]:
        return (tuple(WILDCARD if index in mask else token for index, token in enumerate(tokens)) for mask in masks)

    return [tokens for tokens in group if not any(each != tokens and each in group for each in generalize(tokens))]


def _merge_where(group: Counter[Tokens], may_vary: Callable[[Tokens, int], bool], min_size: int) -> Counter[Tokens]:
    """Merge each set of at least `min_size` messages that differ only at positions that `may_vary`."""
    buckets = defaultdict(list)
    for tokens in group:
        buckets[tuple("" if may_vary(tokens, index) else token for index, token in enumerate(tokens))].append(tokens)
    merged: Counter[Tokens] = Counter()
    for key, members in buckets.items():
        template = tuple(column[0] if len(set(column)) == 1 else WILDCARD for column in zip(*members, strict=True))
        has_constants = any(key) and (min_size == _MIN_AFTER_KEY or 3 * key.count("") <= len(key))
        for tokens in members:
            merged[template if len(members) >= min_size and has_constants else tokens] += group[tokens]
    return merged


def _merge_at(separators: Tokens, group: Counter[Tokens], index: int) -> Counter[Tokens]:
    """Merge the messages that differ only at `index`, where enough distinct tokens occur there."""
    if len({tokens[index] for tokens in group}) == 1:
        return group
    buckets = defaultdict(list)
    for tokens in group:
        buckets[(*tokens[:index], WILDCARD, *tokens[index + 1 :])].append(tokens)
    merged: Counter[Tokens] = Counter()
    for template, members in buckets.items():
        is_variable = len(members) > 1 and _is_variable(separators, template, members, index)
        for tokens in members:
            merged[template if is_variable else tokens] += group[tokens]
    return merged


def _is_variable(separators: Tokens, template: Tokens, members: list[Tokens], index: int) -> bool:
    constant_count = sum(token not in (VALUE, WILDCARD) for token in template[is_logger(separators, 0) :])
    literals = [tokens for tokens in members if tokens[index] not in (VALUE, WILDCARD)]
    thresholds = sorted(_get_min_distinct(separators, tokens, index) for tokens in literals[:_MIN_EVENT_TYPES])
    threshold = thresholds[len(thresholds) // 2] if thresholds else _MIN_AFTER_KEY
    has_value = len(literals) < len(members)
    if has_value and (threshold <= _MIN_AFTER_KEYWORD or (threshold <= _MIN_WITHOUT_KEYWORD and constant_count >= 4)):
        return constant_count > 0
    if constant_count < 3:  # In a short message, the token is probably the type of the event.
        threshold = 2 * threshold if constant_count == 2 else _MIN_EVENT_TYPES
    return constant_count > 0 and len(members) >= threshold


type EncodedMessages = tuple[NDArray[np.int32], list[Symbol], Counter[str]]
"""Codes, their alphabet, and the event count of each masked message that fits none of the user's templates."""


def join_first_lines(cells: pl.Series) -> bytes:
    """The first line of each of `cells`, as normalised text."""
    first_lines = cells.fill_null("").str.strip_chars().str.splitn("\n", 2).struct[0]
    return normalize_text(first_lines.str.join("\n").cast(pl.Binary).item())


def encode_cells(cells: pl.Series, cell_indices: NDArray[np.int32], options: ReadOptions) -> EncodedMessages:
    """Encode `cells[cell_indices]`, messages without a header such as the distinct cells of a table."""
    cells = cells.str.strip_chars()
    masked_indices, masked = factorize_column(
        mask_identifiers(split_lines(join_first_lines(cells).translate(TO_SHAPE)))
    )
    indices = np.append(np.where((cells == "").to_numpy(), BREAK, masked_indices[: len(cells)]), BREAK)
    messages = [mask_message(message, options.is_legacy) for message in masked]
    # The cells of an output table are templates already, with a quote in front of a possible formula.
    unquoted = cells.str.strip_prefix("'")
    if digests := set(filter(is_digest, options.templates)):
        candidates = {cell: compute_digest(cell) for cell in unquoted.filter(~unquoted.str.contains("[0-9]{4}"))}
        unquoted = unquoted.replace({cell: digest for cell, digest in candidates.items() if digest in digests})
    if (is_template := unquoted.is_in(options.templates).to_numpy()).any():
        indices[np.flatnonzero(is_template)] = len(messages) + np.arange(is_template.sum())
        messages += unquoted.filter(is_template).to_list()
    message_indices = indices.astype(np.int32)[cell_indices]
    return encode_messages(
        messages, message_indices, options, lambda: cells.extend_constant("", 1).gather(cell_indices)
    )


def encode_messages(
    messages: list[str], indices: NDArray[np.int32], options: ReadOptions, get_raw_lines: Callable[[], pl.Series]
) -> EncodedMessages:
    """Encode `messages[indices]`. Saved templates keep their codes, and new ones follow.

    `get_raw_lines` returns the unmasked text of each event, which the user's templates need.
    """
    overrides = list(dict.fromkeys(options.overrides))
    if overrides:
        indices = _apply_overrides(messages, indices, overrides, get_raw_lines())
    sizes = count_symbols(indices, len(messages) + len(overrides)).tolist()
    counts: Counter[str] = Counter()
    for message, size in zip(messages, sizes, strict=False):
        if size:
            counts[message] += size
    templates = options.templates or learn_sorted_templates(counts, overrides)
    matches = match_templates(counts, templates, overrides, exact=bool(options.templates))
    new_templates = sorted({*matches.values(), *overrides}.difference(templates), key=get_natural_sort_key)
    symbols: list[Symbol] = [*templates, *new_templates]
    codes = {symbol: code for code, symbol in enumerate(symbols)}
    for template, size in zip(overrides, sizes[len(messages) :], strict=True):
        validate_template_used(template, bool(size or options.templates))
    message_codes = [codes[matches[message]] if message in matches else BREAK for message in messages]
    return np.array([*message_codes, *map(codes.get, overrides), BREAK], np.int32)[indices], symbols, counts


def learn_sorted_templates(counts: Counter[str], overrides: list[str]) -> tuple[str, ...]:
    return tuple(sorted({*learn_templates(counts), *overrides}, key=get_natural_sort_key))


def match_templates(
    messages: Iterable[str], templates: tuple[str, ...], overrides: list[str], *, exact: bool = False
) -> dict[str, str]:
    """Return the template of each of `messages`. With `exact`, a message that equals a template is that template."""
    matcher = get_matcher(tuple(each for each in templates if each not in overrides) if overrides else templates)
    literals = set(templates if exact else ())
    return {message: message if message in literals else matcher.match(message) for message in messages}


def validate_template_used(template: str, is_used: bool) -> None:
    if not is_used:
        raise InputError(f"No line fits the template {template!r}. Write a whole message, with <*> for what varies.")


def _apply_overrides(
    messages: list[str], indices: NDArray[np.int32], overrides: list[str], raw_lines: pl.Series
) -> NDArray[np.int32]:
    """Give the events that fit `overrides[n]` the index `len(messages) + n`. The first template that fits wins.

    A template fits the end of the raw line, or of the masked message.
    """
    masked, result = pl.Series([*messages, None], dtype=pl.String).str.replace("\n", ": "), indices.copy()
    for index, template in reversed(list(enumerate(overrides))):
        constants = re.split(r"<\*>|<words?>", template.strip())
        pattern = ".*".join(re.sub(" +", r"\\s+", pl.escape_regex(constant)) for constant in constants)
        pattern = rf"(?:^|\W){pattern}\s*$"
        is_match = masked.str.contains(pattern).fill_null(False).to_numpy()[indices]
        result[(is_match | raw_lines.str.contains(pattern).to_numpy()) & (indices != BREAK)] = len(messages) + index
    return result


_REQUEST = re.compile(r"([A-Z]{3,9}) (\S+) ([0-9]{3})")
"""Masking leaves digits in no other message."""
_MIN_SIBLING_COUNT = 20
"""So many infrequent routes that differ in one segment share a template."""
_MIN_BUSY_FRACTION = 0.005
_MIN_BUSY_COUNT = 8
"""A route with this fraction and this count of the requests keeps its own template."""


def is_request(message: str) -> bool:
    return message[-1:].isdigit() and bool(_REQUEST.fullmatch(message))


def list_generalizations(request: str) -> list[str]:
    """Return `request` with wildcards in its route, from the most specific template to the least."""
    method, route, status = request.split(" ")
    return [f"{method} {each} {status}" for each in _generalize_route(route)]


def learn_request_templates(counts: Mapping[str, int]) -> list[str]:
    """Return the templates of the requests in `counts`. The method and the status never vary within one."""
    route_counts: Counter[str] = Counter()
    for request, count in counts.items():
        route_counts[request.split(" ")[1]] += count
    min_count = max(_MIN_BUSY_COUNT, _MIN_BUSY_FRACTION * route_counts.total())
    pending = {route: _generalize_route(route) for route, count in route_counts.items() if count < min_count}
    templates: dict[str, str] = {}
    for level in range(max(map(len, pending.values()), default=0)):
        siblings = defaultdict(list)
        for route, candidates in pending.items():
            if route not in templates and level < len(candidates):
                siblings[candidates[level]].append(route)
        for template, routes in siblings.items():
            if len(routes) >= _MIN_SIBLING_COUNT:
                templates.update(dict.fromkeys(routes, template))
    parts = (request.split(" ") for request in counts)
    return list({f"{method} {templates.get(route, route)} {status}" for method, route, status in parts})


def _generalize_route(route: str) -> list[str]:
    """Replace the last segment, then each inner one, then all but the first.

    A wildcard keeps the file extension and never matches a hidden file, so that `/.git/config` and `/dump.sql` are new.
    """
    segments = route.removesuffix("/").split("/")
    if "/." in route or len(segments) < 2 or len(segments) > 12:
        return []
    extension = re.search(r"(?:\.[A-Za-z]{1,5}(?:<\*>)?)?/?$", route)
    assert extension is not None
    last = len(segments) - 1
    choices = [{last}, *({index} for index in range(last - 1, 1, -1))]
    choices += [set(range(first, last + 1)) for first in range(last - 1, 1, -1)]
    return [
        "/".join(WILDCARD if index in choice and each != VALUE else each for index, each in enumerate(segments))
        + (extension[0] if last in choice else "/" * route.endswith("/"))
        for choice in choices
    ]


PHRASE = "<words>"

_MAX_WORDS = 4
_MAX_CHARACTERS = 6
_MAX_TEMPLATE_LENGTH = 400
_MIN_DISTINCT_AFTER_KEYWORD, _MIN_DISTINCT = 4, 12
_NAME_KEYWORD = re.compile(
    r"(?:(?i:\b(?:user|customer|account|name|named|by|for|from|to|in|at)):? |[=:] ?['\"]?|['\"]"
    r"|用户|用戶|客户|客戶|会员|账号|账户|ユーザー|ユーザ|顧客|[\uff1a「“])$"
)
_WORD = re.compile(r"<word>|[^\W\d_]+(?:['\u2019-][^\W\d_]+)*")
_UNSPACED_RUN = re.compile(f"{UNSPACED_LETTER}+")
_NAME_PARTICLES = {"van", "von", "de", "der", "den", "da", "di", "do", "dos", "del", "la", "le", "bin", "al", "of"}


def merge_phrases(templates: list[str]) -> list[str]:
    """Merge the `templates` that differ only in one phrase, where enough distinct phrases occur there."""
    groups: dict[str, dict[str, str]] = defaultdict(dict)
    for template in templates:
        for candidate, phrase in _iterate_phrases(template):
            groups[candidate][template] = phrase
    merged: dict[str, str] = {}
    # The largest group wins, and among equal groups the one that keeps the most text.
    for candidate in sorted(groups, key=lambda each: (-len(groups[each]), -len(each), each)):
        members = {template: phrase for template, phrase in groups[candidate].items() if template not in merged}
        if len(members) > 1 and _is_variable_phrase(candidate, list(members.values())):
            merged.update(dict.fromkeys(members, candidate))
    return list({merged.get(template, template) for template in templates})


def list_phrase_templates(message: str) -> list[str]:
    """Return `message` with each possible phrase replaced by PHRASE."""
    return [candidate for candidate, _ in _iterate_phrases(message, require_names=False)]


def _iterate_phrases(template: str, *, require_names: bool = True) -> Iterator[tuple[str, str]]:
    """Yield `template` with PHRASE for one phrase, and that phrase. Unless matching, words must be capitalised."""
    if len(template) > _MAX_TEMPLATE_LENGTH:
        return
    text = join_tokens(*tokenize_template(template))
    for run in () if text.isascii() else _UNSPACED_RUN.finditer(text):
        for start in range(*run.span()):
            for stop in range(start + 1, min(start + _MAX_CHARACTERS, run.end()) + 1):
                yield text[:start] + PHRASE + text[stop:], text[start:stop]
    words = list(_WORD.finditer(text))
    for index, first in enumerate(words):
        stop = first.start() - 1
        for last in words[index : index + _MAX_WORDS]:
            is_name = last[0] == WILDCARD == first[0] or (last[0][0].isupper() and not last[0].isupper())
            is_particle = last is not first and last[0] in _NAME_PARTICLES
            if last is not first and (text[stop : last.start()] != " " or WILDCARD in (first[0], last[0])):
                break
            if not (is_name or is_particle or (last is first and not require_names)):
                break
            stop = last.end()
            if not is_particle:
                yield text[: first.start()] + PHRASE + text[stop:], text[first.start() : stop]


def _is_variable_phrase(candidate: str, phrases: list[str]) -> bool:
    before, _, after = candidate.partition(PHRASE)
    min_count = _MIN_DISTINCT_AFTER_KEYWORD if _NAME_KEYWORD.search(before) else _MIN_DISTINCT
    if _UNSPACED_RUN.match(phrases[0]):
        # The verb of such a sentence varies too, but it does not stand between two other words.
        is_inside = all(len(_UNSPACED_RUN.sub("", side)) <= len(side) - 2 for side in (before[-3:], after[:3]))
        return len(phrases) >= min_count and (is_inside or min_count == _MIN_DISTINCT_AFTER_KEYWORD)
    # A name stands out by its capitals. In a message that is all title case, they mean nothing.
    words = _WORD.findall(re.sub(r"^\S+: |<words?>", "", candidate))
    is_partial = re.search(r"\w [A-Z]\w* $", re.sub(r"^\S+: (?:[A-Z]+ )?|^[A-Z]+ ", "", before)) or re.match(
        " [A-Z][a-z]", after
    )
    if is_partial or sum(map(str.islower, words)) < 2 or not any(" " in phrase for phrase in phrases):
        return False
    return WILDCARD in phrases or len(phrases) >= min_count
