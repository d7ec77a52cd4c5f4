"""The grammar for the rest of a run of calls, from a place inside the first one to the end of the turn.

For hermes, one tool `weather(city)` and the place after the opener, it says in effect:

    root ::= call ("<tool_call>" call)*
    call ::= '{"name": "weather", "arguments": {"city": ' string '}}' "</tool_call>"

It covers each closer, since a model may end a value and its call with one token. It holds no end token, which an
engine would never match, and it bounds all whitespace.

For an engine that takes a JSON Schema but no grammar, `envelope_schema` says as much as a schema can.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from .._format.description import ID, INDEX, JSON, KEY, NAME, NUMBER, Envelope, Format, Tags, canonical, stripped
from .._format.json_schema import ANY, Shape, Shapes, count_of, extras_of, is_anchor, items_of, members_of
from .._format.writer import envelope_of, write_key, write_label
from .gbnf import GAP, Rules, choice, in_order, literal, marker, optional, repeat, sequence
from .literals import BARE_KEY, LiteralGrammar, json_space, pattern_of, unescaped

_COUNT = repeat("[0-9]", 1, 6)
_PLACEHOLDERS = {ID: repeat("[a-zA-Z0-9_]", 1, 40), INDEX: _COUNT, NUMBER: _COUNT}
_SHORTEST_BAN = 3  # an opener such as "<" is too common to keep out of a value, and no reader ends one at it


@dataclass(frozen=True, slots=True)
class Signature:
    """A tool that may be called. If it is not strict, only the markup around its arguments is held to the format."""

    name: str
    parameters: Mapping[str, Any]
    strict: bool = True


class Place(Enum):
    """How much of a call has been written."""

    OPENED = auto()  # through its opener
    BEFORE_NAME = auto()  # as far as `start_of_call` goes when it is given no name
    NAMED = auto()  # all that comes before its arguments


# One whole call: a row of expressions, with each Place marked in it.
_Parts = list[str | Place]


def calls_grammar(
    format: Format, tools: Sequence[Signature], place: Place, *, name: str = "", parallel: bool, in_list: bool = False
) -> str:
    """The grammar, in GBNF.

    `name` is that of the first call, if it is written already. `parallel` lets more calls follow. `in_list` says that
    the model has put its calls in brackets, in a format where it may choose.
    """
    rules = Rules()
    grammar = _CallGrammar(rules, format, listed=in_list or format.section.listed is True)
    calls = {tool.name: grammar.parts(tool) for tool in tools}
    if name:
        first = _any_call([calls[name]], place)
    else:
        first = _any_call(calls.values(), place)
    others = ""
    if parallel:
        others = repeat(grammar.further_call(calls.values()))
    return rules.grammar(sequence(first, others, grammar.section_close()))


def _any_call(calls: Iterable[_Parts], start: Place | None = None) -> str:
    """Any one of the calls, from a place in it or else from its very beginning."""
    options = []
    for parts in calls:
        if start:
            parts = parts[parts.index(start) :]
        options.append(sequence(*(part for part in parts if isinstance(part, str))))
    return choice(*options)


class _CallGrammar:
    """The writer of the rules for a format's calls. `listed` says that they stand in brackets."""

    def __init__(self, rules: Rules, format: Format, *, listed: bool) -> None:
        self._rules = rules
        self._format = format
        self._listed = listed
        self._envelope = envelope_of(format)
        if listed:
            self._envelope = format.envelope

    def parts(self, tool: Signature) -> _Parts:
        """A call to the tool, with all that stands before a first call."""
        format = self._format
        parts = self._header(tool.name)
        if not format.unmarked:
            parts.append(marker(canonical(format.section.open)))
        if self._listed:
            parts.append('"["')
        parts += [marker(canonical(format.call.open)), Place.OPENED]
        if self._envelope:
            parts += self._enveloped(self._envelope, tool)
        else:
            parts += self._head(tool.name)
            parts += [Place.NAMED, GAP, self._arguments(tool)]
        parts.append(self._call_close(tool.name))
        return parts

    def further_call(self, calls: Iterable[_Parts]) -> str:
        """Any call that follows another, with all that stands between the two."""
        format = self._format
        channels = format.channels
        if channels:
            new_message = sequence(marker(channels.close[0]), marker(channels.start))
            return sequence(self.section_close(), new_message, _any_call(calls))
        separator = marker(format.call.separator)
        if self._listed:
            separator = marker(", ")
        elif format.section.per_call:
            return sequence(self.section_close(), GAP, separator, _any_call(calls))
        return sequence(GAP, separator, marker(canonical(format.call.open)), _any_call(calls, Place.OPENED))

    def section_close(self) -> str:
        """All that follows the last call of a section."""
        closer = canonical(self._format.section.close).strip()
        ending = ""
        if closer:
            ending = sequence(GAP, literal(closer))
        if self._format.unmarked:
            ending = optional(ending)
        if self._listed:
            return sequence(GAP, '"]"', ending)
        return ending

    def _header(self, name: str) -> _Parts:
        """The header of a call's message, in a format with channels."""
        channels = self._format.channels
        if not channels:
            return []
        before, has_name, after = channels.call_header.partition(NAME)
        if not has_name:
            return [literal(before)]
        return [literal(before), Place.BEFORE_NAME, literal(name), literal(after)]

    def _head(self, name: str) -> _Parts:
        parts: _Parts = []
        for part in self._format.call.head:
            if isinstance(part, tuple):
                parts.append(optional(sequence(*map(_head_part, part))))
            elif part == NAME:
                parts += [Place.BEFORE_NAME, literal(name)]
            else:
                parts.append(_head_part(part))
        return parts

    def _enveloped(self, envelope: Envelope, tool: Signature) -> _Parts:
        space = json_space(self._rules)
        opening = self._envelope_opening(envelope, tool.name)
        parts: _Parts = [Place.BEFORE_NAME, opening, Place.NAMED, space, self._arguments(tool)]
        if self._format.ids == "nine":
            # A model that needs ids of its own form may write one after the arguments. The reader skips it.
            own_id = sequence(literal(', "id": "'), _PLACEHOLDERS[ID], literal('"'))
            parts.append(optional(own_id))
        return [*parts, space, '"}"']

    def _envelope_opening(self, envelope: Envelope, name: str) -> str:
        space = json_space(self._rules)

        def key(*spellings: str) -> str:
            return sequence(space, choice(*map(_json_string, spellings)), '":"')

        if envelope.keyed:
            return sequence('"{"', key(name))
        index = ""
        if envelope.index:
            index = sequence(key(envelope.index), space, literal('"'), _COUNT, literal('",'))
        named = sequence(key(envelope.name[0]), space, _json_string(name), '","')
        return sequence('"{"', index, named, key(*envelope.arguments))

    def _arguments(self, tool: Signature) -> str:
        shapes = Shapes(tool.parameters)
        objects = [shape for shape in shapes.of(tool.parameters) if shape["type"] == "object" and "const" not in shape]
        if not objects:
            objects = [ANY]
        tags = self._format.arguments.tagged
        if tags:
            tagged = _TagGrammar(self._rules, self._format, tags, shapes)
            if tool.strict:
                options = [tagged.arguments(shape) for shape in objects]
            else:
                options = [tagged.free_arguments(shape) for shape in objects]
        else:
            literals = LiteralGrammar(self._rules, self._format.arguments.literal, shapes)
            if tool.strict:
                options = [literals.arguments(shape) for shape in objects]
            else:
                options = [literals.arguments(ANY)]
        return self._rules.shared(choice(*options))

    def _call_close(self, name: str) -> str:
        closer = canonical(self._format.call.close).replace(NAME, name).strip()
        if not closer:
            return ""
        tags = self._format.arguments.tagged
        if tags and not tags.close.strip():
            return literal(closer)  # whitespace after a value that has no closer of its own would be a part of it
        return sequence(GAP, literal(closer))


def _head_part(part: str) -> str:
    if part in _PLACEHOLDERS:
        return _PLACEHOLDERS[part]
    return marker(part)


def _json_string(text: str) -> str:
    return literal(json.dumps(text, ensure_ascii=False))


class _TagGrammar:
    """The writer of the rules for one tool's arguments, where each is written as a pair of tags.

    A text value is not escaped, so the grammar has to end it where the reader will. It therefore keeps out of the
    value its own closer, the opener of a tag and the closer of the call.
    """

    def __init__(self, rules: Rules, format: Format, tags: Tags, shapes: Shapes) -> None:
        self._rules = rules
        self._tags = tags
        self._shapes = shapes
        self._json = LiteralGrammar(rules, JSON, shapes)
        self._banned = [end.partition(NAME)[0] for end in stripped(tags.open, *format.call.close)]
        if tags.verbatim:
            self._banned += stripped(*tags.verbatim.open)
        if tags.close.strip():
            self._banned = [end for end in self._banned if len(end) >= _SHORTEST_BAN]

    def arguments(self, shape: Shape) -> str:
        """The arguments that the shape allows, in its order."""
        members = [(self._member(key, schema), is_required) for key, schema, is_required in members_of(shape)]
        extra = ""
        extra_schema = extras_of(shape)
        if extra_schema is not None:
            extra = self._member(None, extra_schema)
        return in_order(self._rules, members, extra, "")

    def free_arguments(self, shape: Shape) -> str:
        """Any arguments in any order. Where a closer repeats its key, only the declared keys can be written."""
        members = []
        for key, schema, _ in members_of(shape):
            if self._tags.item:
                members.append(self._member(key, schema))  # the schema gives the keys of the nested tags
            else:
                members.append(self._member(key, ANY))
        any_member = self._member(None, ANY)
        if any_member:
            members.append(any_member)
        if not members:
            return ""
        return repeat(choice(*members))

    def _member(self, key: str | None, schema: object) -> str:
        """One pair of tags. With None, the key is the model's choice, which a grammar cannot repeat in a closer."""
        if key is None and KEY in self._tags.close:
            return ""
        return self._rules.named((self._shapes, "tag", key, id(schema)), lambda: self._pair(key, schema))

    def _pair(self, key: str | None, schema: object) -> str:
        tags = self._tags
        closing = tags.close.replace(KEY, key or "")
        closer = closing.strip()
        values = choice(*(self._after_key(shape, closer) for shape in self._shapes.of(schema)))
        name = BARE_KEY
        if key is not None:
            name = literal(write_key(tags, key))
        opening = sequence(literal(tags.open.lstrip()), name, literal(tags.key_end))
        if closer:
            closing = closing.rstrip()
            if not tags.item:
                opening = sequence(GAP, opening)
        return sequence(opening, values, literal(closing))

    def _after_key(self, shape: Shape, closer: str) -> str:
        """A value of one shape, with its label, its opener and its padding."""
        tags = self._tags
        label = literal(write_label(tags, shape["type"]))
        opener = ""
        if tags.value_open:
            opener = sequence(GAP, marker(tags.value_open.rstrip()))
        padding = optional(literal(tags.padding))
        return sequence(label, opener, padding, self._value(shape, closer), padding)

    def _value(self, shape: Shape, closer: str) -> str:
        if shape["type"] == "string":
            return self._text(shape, closer)
        if self._tags.item and "const" not in shape:
            if shape["type"] == "object" and members_of(shape):
                return self.arguments(shape)
            first, rest = items_of(shape)
            if shape["type"] == "array" and rest is not None and not first:
                least = count_of(shape, "minItems") or 0
                return repeat(self._member(self._tags.item, rest), least, count_of(shape, "maxItems"))
        return self._json.shaped(shape)

    def _text(self, shape: Shape, closer: str) -> str:
        if "const" in shape:
            return literal(shape["const"])
        banned = self._banned.copy()
        if closer:
            banned.append(closer)
        first_characters = "".join(string[0] for string in banned)
        patterned = pattern_of(shape, self._rules, unescaped(banned=first_characters))
        if patterned is not None:
            return patterned
        text = self._rules.text_without(banned)
        verbatim = self._tags.verbatim
        if not verbatim:
            return text
        inner = self._rules.text_without(verbatim.close)
        return choice(text, sequence(literal(verbatim.open[0]), inner, literal(verbatim.close[0])))


def envelope_schema(format: Format, tools: Sequence[Signature]) -> dict[str, Any] | None:
    """The schema of the one object that holds a call's name and arguments, or None if the format has no such object.

    A schema for the arguments alone would forbid the token `}}`, and the model would write some other in its place.
    """
    envelope = envelope_of(format)
    if not envelope:
        return None
    definitions = {}
    calls = []
    for number, tool in enumerate(tools):
        definition = f"tool{number}"
        path = f"#/$defs/{definition}"
        if tool.strict:
            definitions[definition] = _moved(tool.parameters, path)
        else:
            definitions[definition] = {"type": "object"}
        if envelope.keyed:
            members = {tool.name: {"$ref": path}}
        else:
            members = {envelope.name[0]: {"const": tool.name}, envelope.arguments[0]: {"$ref": path}}
        calls.append({"type": "object", "properties": members, "required": [*members], "additionalProperties": False})
    return {"anyOf": calls, "$defs": definitions}


def _moved(node: Any, path: str) -> Any:
    """A copy of a schema whose references still hold when it stands at `path`."""
    if isinstance(node, list):
        return [_moved(item, path) for item in node]
    if not isinstance(node, dict):
        return node
    copy = {key: _moved(value, path) for key, value in node.items()}
    reference = copy.get("$ref")
    if isinstance(reference, str) and reference.startswith("#") and not is_anchor(reference):
        copy["$ref"] = path + reference.removeprefix("#")
    return copy
