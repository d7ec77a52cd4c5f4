"""Writes calls in a format, for past turns, for instructions and for prefills.

The writer is the readers' inverse: what it writes, they read back as the same calls. It always uses a marker's
canonical spelling. The same calls always give the same text, so that a past turn stays in the engine's cache.
"""

import hashlib
import json
import re
import secrets
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from .description import ID, INDEX, KEY, NAME, NUMBER, Envelope, Format, Head, Notation, Tags, canonical
from .json_schema import json_type

_SHORT_ID_LENGTH = 9
_SHORT_ID = re.compile(rf"[A-Za-z0-9]{{{_SHORT_ID_LENGTH}}}")
_PLAIN_ID = re.compile(r"[A-Za-z0-9_-]{1,32}")
_INDEXED_ID = re.compile(r".*:(?P<index>[0-9]{1,9})")


def write_calls(format: Format, calls: Sequence[tuple[str, Mapping[str, Any]]], first_index: int = 0) -> str:
    """A run of calls as the model would write it. Each call is a name and its arguments."""
    written = []
    for position, (name, arguments) in enumerate(calls):
        before = _before_arguments(format, name, index=first_index + position, number=position + 1)
        written.append(before + _arguments(format, arguments) + _after_arguments(format, name))

    opening, closing = _section_markers(format)
    channels = format.channels
    if channels:
        messages = []
        for (name, _), call in zip(calls, written, strict=True):
            header = channels.call_header.replace(NAME, name)
            messages.append(header + opening + call + closing)
        between_messages = channels.close[0] + channels.start
        return between_messages.join(messages)

    separator = format.call.separator
    if format.section.per_call:
        return separator.join(opening + call + closing for call in written)
    if format.section.listed is True:
        separator = ", "
    return opening + separator.join(written) + closing


def call_opening(format: Format, name: str | None, index: int) -> str:
    """Everything before a first call's arguments. With no name, as much as comes before the model has to choose."""
    opening, _ = _section_markers(format)
    if format.channels:
        opening = format.channels.call_header + opening
    if name is not None:
        return opening.replace(NAME, name) + _before_arguments(format, name, index, number=1)
    if envelope_of(format):
        opening += canonical(format.call.open)
    else:
        opening += _before_arguments(format, NAME, index, number=1)
    before_name, _, _ = opening.partition(NAME)
    return before_name


def envelope_of(format: Format) -> Envelope | None:
    """The envelope, if calls are written with one. A format that also has a name in its head only reads envelopes."""
    if NAME in format.call.head:
        return None
    return format.envelope


# What stands around the arguments


def _section_markers(format: Format) -> tuple[str, str]:
    """The text before a run of calls, and the text after it."""
    opening = ""
    closing = ""
    if not format.unmarked:
        opening = canonical(format.section.open)
        closing = canonical(format.section.close)
    if format.section.listed is True:
        return opening + "[", "]" + closing
    return opening, closing


def _before_arguments(format: Format, name: str, index: int, number: int) -> str:
    opener = canonical(format.call.open)
    envelope = envelope_of(format)
    if envelope:
        return opener + _envelope_opening(envelope, name, index)
    call_id = native_id(format, f"call_{index}", name, index)
    values = {NAME: name, ID: call_id, INDEX: str(index), NUMBER: str(number)}
    return opener + _head(format.call.head, values)


def _envelope_opening(envelope: Envelope, name: str, index: int) -> str:
    if envelope.keyed:
        return f"{{{_json(name)}: "
    opening = "{"
    if envelope.index:
        opening += f'{_json(envelope.index)}: "{index}", '
    return f"{opening}{_json(envelope.name[0])}: {_json(name)}, {_json(envelope.arguments[0])}: "


def _head(head: Head, values: Mapping[str, str]) -> str:
    """The head with its placeholders filled in. An optional group is written too, unless it holds an id."""
    parts: list[str] = []
    for part in head:
        if isinstance(part, str):
            parts.append(part)
        elif ID not in part:
            parts.extend(part)
    return "".join(values.get(part, part) for part in parts)


def _after_arguments(format: Format, name: str) -> str:
    closer = canonical(format.call.close).replace(NAME, name)
    if envelope_of(format):
        return "}" + closer
    return closer


# The arguments


def _arguments(format: Format, arguments: Mapping[str, Any]) -> str:
    tags = format.arguments.tagged
    if tags:
        return "".join(_tag(tags, key, value) for key, value in arguments.items())
    if format.writes_json:
        return _json(arguments)
    notation = format.arguments.literal
    members = _members(notation, arguments, notation.assign, bare_keys=notation.bare_keys)
    return notation.open + members + notation.close


def write_literal(notation: Notation, value: object) -> str:
    """One value in a notation."""
    if isinstance(value, dict):
        return "{" + _members(notation, value, ":", bare_keys=has_bare_inner_keys(notation)) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(write_literal(notation, item) for item in value) + "]"
    if isinstance(value, str):
        return _string(notation, value)
    if notation.escapes == "python":
        return repr(value)
    return _json(value)


def has_bare_inner_keys(notation: Notation) -> bool:
    """Whether an object inside the arguments has keys with no quotes. In Python, only keyword arguments do."""
    return notation.bare_keys and notation.escapes != "python"


def _members(notation: Notation, members: Mapping[str, Any], assign: str, *, bare_keys: bool) -> str:
    written = []
    for key, value in members.items():
        if not bare_keys:
            key = write_literal(notation, key)
        written.append(key + assign + write_literal(notation, value))
    return ", ".join(written)


def _string(notation: Notation, text: str) -> str:
    quote = notation.quotes[0]
    if notation.escapes != "none":
        text = _json(text)[1:-1]
        if quote != '"':
            text = text.replace(quote, "\\" + quote)
    return quote + text + quote


def _tag(tags: Tags, key: str, value: object) -> str:
    label = write_label(tags, json_type(value))
    opening = tags.open + write_key(tags, key) + tags.key_end + label + tags.value_open
    closing = tags.close.replace(KEY, key)
    return opening + tags.padding + _tag_value(tags, value) + tags.padding + closing


def _tag_value(tags: Tags, value: object) -> str:
    if isinstance(value, str):
        if tags.verbatim and "<" in value:
            return tags.verbatim.open[0] + value + tags.verbatim.close[0]
        return value
    if tags.item and isinstance(value, dict):
        return "".join(_tag(tags, key, member) for key, member in value.items())
    if tags.item and isinstance(value, list):
        return "".join(_tag(tags, tags.item, item) for item in value)
    return _json(value)


def write_key(tags: Tags, key: str) -> str:
    """An argument's key as it stands in its tag."""
    if tags.escaped_keys:
        return key.replace("&", "&amp;").replace('"', "&quot;")
    return key


def write_label(tags: Tags, type_name: str) -> str:
    """The label for a value of this JSON type, with the marker that ends it. It is empty if the format has none."""
    label = tags.type
    if not label:
        return ""
    if type_name == "string":
        return label.string + label.end
    if label.other:
        return label.other + label.end
    if type_name == "integer":
        return "number" + label.end
    return type_name + label.end


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


# Call ids


def new_id(format: Format, name: str, index: int) -> str:
    """An id for a call that the model has just made."""
    return native_id(format, f"call_{secrets.token_hex(12)}", name, index)


def is_usable_id(format: Format, call_id: str) -> bool:
    """Whether an id that the model wrote suits clients, and would be printed as it is in the next prompt."""
    return _PLAIN_ID.fullmatch(call_id) is not None and native_id(format, call_id, "", 0) == call_id


def native_id(format: Format, call_id: str, name: str, index: int) -> str:
    """The id in the style that the model's template needs. The same call always gets the same one."""
    if format.ids == "indexed":
        return f"functions.{name}:{index}"
    if format.ids == "nine" and not _SHORT_ID.fullmatch(call_id):
        digest = hashlib.sha256(call_id.encode()).hexdigest()
        return digest[:_SHORT_ID_LENGTH]
    return call_id


def next_index(past_ids: Iterable[str]) -> int:
    """An index that no past call has, even if the client has dropped some of them."""
    ids = list(past_ids)
    index = len(ids)
    for call_id in ids:
        indexed = _INDEXED_ID.fullmatch(call_id)
        if indexed:
            index = max(index, int(indexed["index"]) + 1)
    return index
