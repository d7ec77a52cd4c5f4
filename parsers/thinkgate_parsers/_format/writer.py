"""Writes calls in a format, for past turns, for instructions and for prefills. It is the readers' inverse."""

import hashlib
import json
import re
import secrets
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from .description import ID, INDEX, KEY, NAME, NUMBER, Envelope, Format, Notation, Tags, canonical
from .json_schema import json_type

# Call ids, in the form that a model's template needs.

_NINE = re.compile(r"[A-Za-z0-9]{9}")
_INDEXED = re.compile(r".*:([0-9]{1,9})")


def new_id(format: Format, name: str, index: int) -> str:
    return native_id(format, f"call_{secrets.token_hex(12)}", name, index)


def native_id(format: Format, call_id: str, name: str, index: int) -> str:
    """The id in the format's own style. It is the same for the same call, so that past turns render the same bytes."""
    if format.ids == "indexed":
        return f"functions.{name}:{index}"
    if format.ids == "nine" and not _NINE.fullmatch(call_id):
        return hashlib.sha256(call_id.encode()).hexdigest()[:9]
    return call_id


def next_index(past_ids: Iterable[str]) -> int:
    """An index that no past call has, even if the client has dropped some of them."""
    ids = list(past_ids)
    return max([len(ids), *(int(match[1]) + 1 for match in map(_INDEXED.fullmatch, ids) if match)])


def write_calls(format: Format, calls: Sequence[tuple[str, Mapping[str, Any]]], first_index: int = 0) -> str:
    """A run of calls as the model would write it. Each call is a name and its arguments."""
    bodies = [
        _body_opening(format, name, first_index + number, number + 1)
        + _arguments(format, arguments)
        + call_closing(format, name)
        for number, (name, arguments) in enumerate(calls)
    ]
    opening, closing = _section_markers(format)
    if channels := format.channels:
        headers = (channels.call_header.replace(NAME, name) for name, _ in calls)
        messages = (header + opening + body + closing for header, body in zip(headers, bodies, strict=True))
        return (channels.close[0] + channels.start).join(messages)
    if format.section.per_call:
        return format.call.separator.join(opening + body + closing for body in bodies)
    return opening + (", " if format.section.listed is True else format.call.separator).join(bodies) + closing


def call_opening(format: Format, name: str | None, index: int) -> str:
    """Everything before a first call's arguments. With no name, as much as comes before the model has to choose."""
    header = format.channels.call_header if format.channels else ""
    opening = header + _section_markers(format)[0]
    if name is not None:
        return opening.replace(NAME, name) + _body_opening(format, name, index, 1)
    body = canonical(format.call.open) if envelope_of(format) else _body_opening(format, NAME, index, 1)
    return (opening + body).partition(NAME)[0]


def call_closing(format: Format, name: str) -> str:
    """What follows a call's arguments."""
    return ("}" if envelope_of(format) else "") + canonical(format.call.close).replace(NAME, name)


def envelope_of(format: Format) -> Envelope | None:
    """The envelope, if calls are written with one."""
    return None if NAME in format.call.head else format.envelope


def _section_markers(format: Format) -> tuple[str, str]:
    section = format.section
    opening, closing = ("", "") if format.unmarked else (canonical(section.open), canonical(section.close))
    return (opening + "[", "]" + closing) if section.listed is True else (opening, closing)


def _body_opening(format: Format, name: str, index: int, number: int) -> str:
    opening = canonical(format.call.open)
    if envelope := envelope_of(format):
        if envelope.keyed:
            return f"{opening}{{{_json(name)}: "
        count = f'{_json(envelope.index)}: "{index}", ' if envelope.index else ""
        return f"{opening}{{{count}{_json(envelope.name[0])}: {_json(name)}, {_json(envelope.arguments[0])}: "
    values = {NAME: name, ID: native_id(format, f"call_{index}", name, index), INDEX: str(index), NUMBER: str(number)}
    groups = ((part,) if isinstance(part, str) else () if ID in part else part for part in format.call.head)
    return opening + "".join(values.get(part, part) for group in groups for part in group)


def _arguments(format: Format, arguments: Mapping[str, Any]) -> str:
    if tags := format.arguments.tagged:
        return "".join(_tag(tags, key, value) for key, value in arguments.items())
    if format.writes_json:
        return _json(arguments)
    notation = format.arguments.literal
    return notation.open + _members(notation, arguments, notation.assign, notation.bare_keys) + notation.close


def _members(notation: Notation, members: Mapping[str, Any], assign: str, bare: bool) -> str:
    return ", ".join(
        (key if bare else write_literal(notation, key)) + assign + write_literal(notation, value)
        for key, value in members.items()
    )


def write_literal(notation: Notation, value: object) -> str:
    is_python = notation.escapes == "python"
    if isinstance(value, dict):
        return "{" + _members(notation, value, ":", notation.bare_keys and not is_python) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(write_literal(notation, item) for item in value) + "]"
    if isinstance(value, str):
        quote = notation.quotes[0]
        if notation.escapes != "none":
            value = _json(value)[1:-1] if quote == '"' else _json(value)[1:-1].replace(quote, "\\" + quote)
        return quote + value + quote
    return repr(value) if is_python else _json(value)


def _tag(tags: Tags, key: str, value: object) -> str:
    if isinstance(value, str):
        text = value
        if tags.verbatim and "<" in value:
            text = tags.verbatim.open[0] + value + tags.verbatim.close[0]
    elif tags.item and isinstance(value, dict | list):
        members = value.items() if isinstance(value, dict) else ((tags.item, item) for item in value)
        text = "".join(_tag(tags, inner_key, inner) for inner_key, inner in members)
    else:
        text = _json(value)
    label = ""
    if tags.type:
        kind = json_type(value).replace("integer", "number")
        label = (tags.type.string if kind == "string" else tags.type.other or kind) + tags.type.end
    opening = tags.open + write_key(tags, key) + tags.key_end + label + tags.value_open
    return opening + tags.padding + text + tags.padding + tags.close.replace(KEY, key)


def write_key(tags: Tags, key: str) -> str:
    return key.replace("&", "&amp;").replace('"', "&quot;") if tags.escaped_keys else key


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
