"""The grammar for the rest of a run of calls, from a place inside the first one to the end of the turn.

For hermes, one tool `weather(city)` and the place after the opener, it says in effect:

    root ::= call ("<tool_call>" call)*
    call ::= '{"name": "weather", "arguments": {"city": ' string '}}' "</tool_call>"

It covers each closer, since a model may end a value and its call with one token. It holds no end token, which an
engine would never match, and it bounds all whitespace.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from .._format.description import ID, INDEX, JSON, KEY, NAME, NUMBER, Envelope, Format, Head, Tags, canonical, stripped
from .._format.json_schema import ANY, Shape, Shapes, count_of, extras_of, items_of, members_of
from .._format.writer import envelope_of, write_key
from .gbnf import GAP, Rules, choice, in_order, literal, marker, optional, repeat, sequence
from .values import BARE_KEY, LiteralGrammar, json_space, pattern_of

# Grammars for arguments that are written as a pair of tags each.
#
# A text value is not escaped, so the grammar has to end it where the reader will. It therefore keeps out of the value
# its own closer, the opener of a tag and the closer of the call.

_SHORTEST_BAN = 3  # an opener such as "<" is too common to keep out, and no reader ends a value at it


class TagGrammar:
    """The writer of the rules for one tool's tagged arguments."""

    def __init__(self, rules: Rules, format: Format, tags: Tags, shapes: Shapes) -> None:
        self._rules, self._tags, self._shapes = rules, tags, shapes
        self._json = LiteralGrammar(rules, JSON, shapes)
        ends = [end.partition(NAME)[0] for end in stripped(tags.open, *format.call.close)]
        ends += stripped(*tags.verbatim.open) if tags.verbatim else ()
        self._banned = [end for end in ends if len(end) >= _SHORTEST_BAN or not tags.close.strip()]

    def arguments(self, shape: Shape) -> str:
        members = [(self._member(key, schema), required) for key, schema, required in members_of(shape)]
        extras = extras_of(shape)
        return in_order(self._rules, members, "" if extras is None else self._member(None, extras), "")

    def free_arguments(self, shape: Shape) -> str:
        """Any arguments in any order. Where a closer repeats its key, only the declared keys can be written."""
        declared = [self._member(key, schema if self._tags.item else ANY) for key, schema, _ in members_of(shape)]
        members = [*filter(None, [*declared, self._member(None, ANY)])]
        return repeat(choice(*members)) if members else ""

    def _member(self, key: str | None, schema: object) -> str:
        """One pair of tags. With None, the key is the model's choice."""
        tags = self._tags
        if key is None and KEY in tags.close:
            return ""

        def make() -> str:
            closer = tags.close.replace(KEY, key or "")
            values = choice(*(self._labelled(shape, closer.strip()) for shape in self._shapes.of(schema)))
            name = BARE_KEY if key is None else literal(write_key(tags, key))
            opener = sequence(
                GAP if closer.strip() and not tags.item else "",
                literal(tags.open.lstrip()),
                name,
                literal(tags.key_end),
            )
            return sequence(opener, values, literal(closer.rstrip() or closer))

        return self._rules.named((self._shapes, "tag", key, id(schema)), make)

    def _labelled(self, shape: Shape, closer: str) -> str:
        tags, label = self._tags, ""
        if tags.type:
            kind = shape["type"].replace("integer", "number")
            label = (tags.type.string if kind == "string" else tags.type.other or kind) + tags.type.end
        opener = sequence(GAP, marker(tags.value_open.rstrip())) if tags.value_open else ""
        padding = optional(literal(tags.padding))
        return sequence(literal(label), opener, padding, self._value(shape, closer), padding)

    def _value(self, shape: Shape, closer: str) -> str:
        if shape["type"] == "string":
            return literal(shape["const"]) if "const" in shape else self._text(shape, closer)
        if self._tags.item and "const" not in shape:
            if shape["type"] == "object" and members_of(shape):
                return self.arguments(shape)
            first, rest = items_of(shape)
            if shape["type"] == "array" and rest is not None and not first:
                least, most = count_of(shape, "minItems") or 0, count_of(shape, "maxItems")
                return repeat(self._member(self._tags.item, rest), least, most)
        return self._json.shaped(shape)

    def _text(self, shape: Shape, closer: str) -> str:
        banned = [*self._banned, *filter(None, [closer])]
        firsts = {string[0] for string in banned}
        text = pattern_of(shape, self._rules, lambda character: None if character in firsts else character)
        if text is not None:
            return text
        text = self._rules.text_without(banned)
        if not (verbatim := self._tags.verbatim):
            return text
        wrapped = sequence(
            literal(verbatim.open[0]), self._rules.text_without(verbatim.close), literal(verbatim.close[0])
        )
        return choice(text, wrapped)


_COUNT = repeat("[0-9]", 1, 6)
_PLACEHOLDERS = {ID: repeat("[a-zA-Z0-9_]", 1, 40), INDEX: _COUNT, NUMBER: _COUNT}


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


def calls_grammar(
    format: Format, tools: Sequence[Signature], place: Place, *, name: str = "", parallel: bool, in_list: bool = False
) -> str:
    """The grammar, in GBNF. `name` is that of the first call, where it is written already."""
    rules = Rules()
    listed = in_list or format.section.listed is True
    writer = _CallWriter(rules, format, listed=listed)
    calls = {tool.name: writer.parts(tool) for tool in tools}

    def rest(start: Place | None, names: Sequence[str]) -> str:
        return choice(*(_joined(calls[name], start) for name in names))

    section_close = writer.section_close()
    if channels := format.channels:
        another = sequence(section_close, marker(channels.close[0]), marker(channels.start), rest(None, [*calls]))
    elif format.section.per_call and not listed:
        another = sequence(section_close, GAP, marker(format.call.separator), rest(None, [*calls]))
    else:
        separator = marker(", " if listed else format.call.separator)
        another = sequence(GAP, separator, marker(canonical(format.call.open)), rest(Place.OPENED, [*calls]))
    first = rest(place, [name] if name else [*calls])
    return rules.grammar(sequence(first, repeat(another) if parallel else "", section_close))


def _joined(parts: list[str | Place], start: Place | None) -> str:
    return sequence(*(part for part in parts[parts.index(start) if start else 0 :] if isinstance(part, str)))


class _CallWriter:
    """Writes one whole call as a list of expressions, with each Place marked in it."""

    def __init__(self, rules: Rules, format: Format, *, listed: bool) -> None:
        self._rules, self._format, self._listed = rules, format, listed
        self._envelope = format.envelope if listed else envelope_of(format)

    def parts(self, tool: Signature) -> list[str | Place]:
        format, named = self._format, [Place.BEFORE_NAME, literal(tool.name)]
        before, has_name, after = (format.channels.call_header if format.channels else "").partition(NAME)
        parts: list[str | Place] = [literal(before), *(named if has_name else ()), literal(after)]
        parts += ["" if format.unmarked else marker(canonical(format.section.open)), '"["' * self._listed]
        parts += [marker(canonical(format.call.open)), Place.OPENED]
        if self._envelope:
            space = json_space(self._rules)
            parts += [Place.BEFORE_NAME, self._envelope_opening(self._envelope, tool.name), Place.NAMED]
            # A model that needs ids of its own form may write one after the arguments. The reader skips it.
            own_id = sequence(literal(', "id": "'), _PLACEHOLDERS[ID], literal('"')) if format.ids == "nine" else ""
            parts += [space, self._arguments(tool), optional(own_id), space, '"}"']
        else:
            parts += [*self._head(format.call.head, named), Place.NAMED, GAP, self._arguments(tool)]
        closer, tags = canonical(format.call.close).replace(NAME, tool.name).strip(), format.arguments.tagged
        # Whitespace after a value that has no closer of its own would be a part of it.
        return [*parts, GAP if closer and not (tags and not tags.close.strip()) else "", literal(closer)]

    def section_close(self) -> str:
        closer = canonical(self._format.section.close).strip()
        ending = sequence(GAP, literal(closer)) if closer else ""
        return sequence(sequence(GAP, '"]"') * self._listed, optional(ending) if self._format.unmarked else ending)

    def _head(self, head: Head, named: list[Any]) -> list[str | Place]:
        parts: list[str | Place] = []
        for part in head:
            if isinstance(part, tuple):
                parts.append(optional(sequence(*(_PLACEHOLDERS.get(inner) or marker(inner) for inner in part))))
            else:
                parts += named if part == NAME else [_PLACEHOLDERS.get(part) or marker(part)]
        return parts

    def _envelope_opening(self, envelope: Envelope, name: str) -> str:
        space = json_space(self._rules)

        def key(*spellings: str) -> str:
            return sequence(space, choice(*map(_json_text, spellings)), '":"')

        if envelope.keyed:
            return sequence('"{"', key(name))
        index = sequence(key(envelope.index), space, literal('"'), _COUNT, literal('",')) if envelope.index else ""
        return sequence('"{"', index, key(envelope.name[0]), space, _json_text(name), '","', key(*envelope.arguments))

    def _arguments(self, tool: Signature) -> str:
        shapes, format = Shapes(tool.parameters), self._format
        objects: list[Shape] = [shape for shape in shapes.of(tool.parameters) if shape["type"] == "object"]
        objects = [shape for shape in objects if "const" not in shape] or [ANY]
        if tags := format.arguments.tagged:
            grammar = TagGrammar(self._rules, format, tags, shapes)
            written = map(grammar.arguments if tool.strict else grammar.free_arguments, objects)
        else:
            literals = LiteralGrammar(self._rules, format.arguments.literal, shapes)
            written = map(literals.arguments, objects if tool.strict else [ANY])
        return self._rules.shared(choice(*written))


def _json_text(text: str) -> str:
    return literal(json.dumps(text, ensure_ascii=False))


# A JSON Schema for a whole call, for an engine that takes a schema but no grammar.


def envelope_schema(format: Format, tools: Sequence[Signature]) -> dict[str, Any] | None:
    """The schema of the one object that holds a call's name and arguments, or None if the format has no such object.

    A schema for the arguments alone would forbid the token `}}`, and the model would write some other in its place.
    """
    if not (envelope := envelope_of(format)):
        return None
    definitions, calls = {}, []
    for number, tool in enumerate(tools):
        path = f"#/$defs/tool{number}"
        definitions[f"tool{number}"] = _moved(tool.parameters, path) if tool.strict else {"type": "object"}
        named = {envelope.name[0]: {"const": tool.name}, envelope.arguments[0]: {"$ref": path}}
        keys = {tool.name: {"$ref": path}} if envelope.keyed else named
        calls.append({"type": "object", "properties": keys, "required": [*keys], "additionalProperties": False})
    return {"anyOf": calls, "$defs": definitions}


def _moved(node: Any, path: str) -> Any:
    """A copy of a schema whose references still hold when it stands at `path`."""
    if isinstance(node, list):
        return [_moved(item, path) for item in node]
    if not isinstance(node, dict):
        return node
    copy = {key: _moved(value, path) for key, value in node.items()}
    reference = copy.get("$ref")
    return copy | {"$ref": path + reference[1:]} if isinstance(reference, str) and reference[:1] == "#" else copy
