"""Replace the text of rare messages with digests, in any saved record and in the events of a report.

A message that occurs once or twice cannot be told from its values, so its template may hold a name or a password.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal, get_origin

import msgspec

from unbraid._events import Events, ReadOptions, Symbol
from unbraid._events.alphabet import build_code_map, compute_digest
from unbraid._model import MIN_TEMPLATE_COUNT, Provenance


def redact_record[Record](record: Record, origin: Provenance) -> tuple[Record, Provenance]:
    """Return `record` and `origin` with a digest for each rare template, wherever its text occurs.

    A template is rare if an origin lists it so, or if it is in a field named `symbols` and no origin has counted it.
    """
    structs = list(_iterate_structs((record, origin)))
    origins = [struct for struct in structs if isinstance(struct, Provenance) and struct.has_templates]
    if not origins:
        return record, origin
    frequent = {template for each in origins for template in each.list_frequent_templates()}
    for each in origins:
        frequent -= set(each.rare_templates).difference(each.list_frequent_templates())
    candidates = [each.rare_templates for each in origins] + [getattr(struct, "symbols", ()) for struct in structs]
    rare = {symbol for symbols in candidates for symbol in symbols if isinstance(symbol, str)} - frequent
    digests = {text: digest for text, digest in _assign_digests(sorted(rare)).items() if text != digest}
    if not digests:
        return record, origin
    phrases = sorted((text for text in digests if " " in text), key=len, reverse=True)

    def redact_text(text: str, is_symbol: bool) -> str:
        if is_symbol and (text in digests or text in frequent):
            return digests.get(text, text)
        for phrase in phrases if " " in text else ():
            text = text.replace(phrase, digests[phrase])
        return text

    return _map_strings(record, redact_text), _map_strings(origin, redact_text)


def redact_events(events: Events, alphabet: Sequence[Symbol], *, keep_new: bool) -> Events:
    """Mask secrets in the case names of `events`, and rename its templates as a model's redacted `alphabet` does.

    A template that `alphabet` lacks becomes a digest if it is rare in `events`, unless `keep_new` is true.
    """
    if events.cases and isinstance(events.cases[0], str):
        import polars as pl

        from unbraid.io.logs.secrets import mask_secrets

        events = replace(events, cases=mask_secrets(pl.Series(events.cases, dtype=pl.String, strict=False)).to_list())
    if not (events.reading and events.reading.templates):
        return events
    codes, counts = build_code_map(events.symbols, alphabet).tolist(), events.frequency.tolist()
    symbols = [alphabet[code] if code >= 0 else symbol for symbol, code in zip(events.symbols, codes, strict=False)]
    if not keep_new:
        is_rare = (code < 0 and count < MIN_TEMPLATE_COUNT for code, count in zip(codes, counts, strict=False))
        digests = _assign_digests([str(symbol) for symbol, rare in zip(symbols, is_rare, strict=True) if rare])
        symbols = [digests.get(str(symbol), symbol) for symbol in symbols]
    return replace(events, symbols=symbols)


def _assign_digests(templates: Sequence[str]) -> dict[str, str]:
    """A distinct digest for each of `templates`, even where two have the same tokens."""
    templates_by_digest: dict[str, str] = {}
    for template in templates:
        digest = compute_digest(template)
        while digest in templates_by_digest:
            digest = compute_digest(f"{digest} again")
        templates_by_digest[digest] = template
    return {template: digest for digest, template in templates_by_digest.items()}


def _is_numeric(values: Sequence[object]) -> bool:
    return not values or (isinstance(values, list) and all(isinstance(each, int | float) for each in values[:64]))


def _iterate_structs(value: object) -> Iterator[msgspec.Struct]:
    if isinstance(value, msgspec.Struct):
        yield value
        value = msgspec.structs.astuple(value)
    elif isinstance(value, dict):
        value = tuple(value.values())
    if isinstance(value, list | tuple) and not _is_numeric(value):
        for item in value:
            if not isinstance(item, str):
                yield from _iterate_structs(item)


def _map_strings(value: Any, function: Callable[[str, bool], str], is_symbol: bool = True) -> Any:
    """Apply `function` to each string in `value`. A field typed as `str` or `Literal` holds no symbol."""
    match value:
        case str():
            return function(value, is_symbol)
        case ReadOptions():
            return msgspec.structs.replace(value, templates=_map_strings(value.templates, function))
        case Provenance():
            reading, options = _map_strings(value.reading, function), _map_strings(value.options, function, False)
            return msgspec.structs.replace(value, reading=reading, options=options, rare_templates=())
        case msgspec.Struct():
            changes = {
                field.name: _map_strings(getattr(value, field.name), function, field.type not in (str, str | None))
                for field in msgspec.structs.fields(value)
                if get_origin(field.type) is not Literal
            }
            return msgspec.structs.replace(value, **changes)
        case dict():
            return {
                _map_strings(key, function, is_symbol): _map_strings(item, function, is_symbol)
                for key, item in value.items()
            }
        case list() | tuple() if not _is_numeric(value):
            items = [_map_strings(item, function, is_symbol) for item in value]
            return items if isinstance(value, list) else tuple(items)
    return value
