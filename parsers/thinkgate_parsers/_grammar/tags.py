"""Grammars for arguments that are written as a pair of tags each, such as `<parameter=city>Oslo</parameter>`.

A text value is not escaped, so the grammar has to end it where the reader will. It therefore keeps out of the value its
own closer, the opener of a tag and the closer of the call. Any other value is a literal. Templates print those as JSON
or as Python does, and the reader takes both.
"""

from functools import partial
from typing import NamedTuple

from .._format.description import KEY, NAME, Format, Notation, Tags, stripped
from .._format.json_schema import ANY, Shape, Shapes, members_of
from .._format.writer import write_key, write_label
from .automata import ANY_TEXT, Automaton
from .containers import items
from .literals import GrammarParts, LiteralGrammar
from .strings import is_bare_key
from .tree import GAP, NOTHING, Node, Rule, choice, optional, repeat, sequence

_JSON_OR_PYTHON = Notation(quotes=('"', "'"), escapes="python")
_TEXT = {"type": "string"}
_SHORTEST_BAN = 3  # an opener such as "<" is too common to keep out of a value, and no reader ends one at it


class _Closer(NamedTuple):
    """What ends a value, and as much of its start as is known before the model writes it."""

    node: Node
    start: str


class TagGrammar:
    """The writer of the rules for one tool's tagged arguments."""

    def __init__(self, parts: GrammarParts, format: Format, tags: Tags, shapes: Shapes) -> None:
        self._parts = parts
        self._rules = parts.rules
        self._strings = parts.strings
        self._tags = tags
        self._shapes = shapes
        self._literals = LiteralGrammar(parts, _JSON_OR_PYTHON, shapes)

        self._banned = [end.partition(NAME)[0] for end in stripped(tags.open, *format.call.close)]
        if tags.verbatim:
            self._banned += stripped(*tags.verbatim.open)
        # Where values have no closer of their own, whitespace after one would be a part of it.
        self._closer = tags.close
        self._separator: Node = ""
        if tags.close.strip():
            self._banned = [end for end in self._banned if len(end) >= _SHORTEST_BAN]
            self._closer = tags.close.rstrip()
            self._separator = GAP

    def arguments(self, shape: Shape) -> Node:
        """The arguments that the shape allows."""
        return self._members(shape, self._separator)

    def free_arguments(self, shape: Shape) -> Node:
        """Any arguments at all. Where a closer repeats its key, a tool that lists its keys is held to those."""
        repeats_key = KEY in self._closer
        members = []
        for key, schema, _ in members_of(shape):
            types = {option["type"] for option in self._shapes.of(schema)}
            if self._tags.item and types & {"object", "array"}:
                members.append(self._member(key, schema))  # The schema gives the keys of the nested tags.
            elif self._tags.item:
                members.append(self._member(key, _TEXT))
            elif repeats_key or not is_bare_key(key):
                members.append(self._member(key, ANY))
        if not (members and repeats_key):
            members.append(self._extra_member(self._strings.any_key(bare=True), ANY))
        member = Rule(choice(*members))
        return optional(sequence(member, repeat(sequence(self._separator, member))))

    def _members(self, shape: Shape, separator: Node) -> Node:
        keys = self._parts.keys_of(shape, bare=True)
        members = [(self._member(key, schema), is_required) for key, schema, is_required in keys.listed]
        extra: Node = NOTHING
        if keys.added:
            extra = self._extra_member(keys.added, keys.added_schema)
        return self._parts.objects.in_any_order(members, extra, separator)

    def _member(self, key: str, schema: object) -> Node:
        """One pair of tags."""
        tags = self._tags
        opening = tags.open.lstrip() + write_key(tags, key) + tags.key_end
        closer = self._closer.replace(KEY, key)
        return sequence(opening, self._value(schema, _Closer(closer, closer.strip())))

    def _extra_member(self, keys: Automaton, schema: object) -> Node:
        """A pair of tags whose key the model chooses. No grammar can make a closer repeat that key."""
        before_key, repeats_key, after_key = self._closer.partition(KEY)
        closer: Node = before_key
        if repeats_key:
            closer = sequence(before_key, self._strings.bare(self._strings.any_key(bare=True), after_key))
        opening = sequence(self._tags.open.lstrip(), self._strings.bare(keys, self._tags.key_end))
        return sequence(opening, self._value(schema, _Closer(closer, before_key.strip())))

    def _value(self, schema: object, closer: _Closer) -> Node:
        """All that follows a key, through the closer."""
        shapes = self._shapes.of(schema)
        free_texts = list(filter(self._is_free_text, shapes))
        if free_texts and not (self._tags.type or self._tags.item):
            shapes = free_texts[:1]  # With no label to tell them apart, that already holds every literal.
        options = []
        for shape in shapes:
            options.append(self._rules.named((id(shape), closer), partial(self._shaped, shape, closer)))
        return choice(*options)

    def _is_free_text(self, shape: Shape) -> bool:
        return shape["type"] == "string" and "enum" not in shape and self._strings.texts_of(shape) == ANY_TEXT

    def _shaped(self, shape: Shape, closer: _Closer) -> Node:
        """A value of one shape, with its label, its opener and its closer."""
        tags = self._tags
        before: Node = write_label(tags, shape["type"])
        if tags.value_open:
            before = sequence(before, GAP, tags.value_open.strip())
        if shape["type"] == "string" and "enum" not in shape:
            return sequence(before, self._text(shape, closer))
        padding = optional(tags.padding)
        return sequence(before, padding, self._other_than_text(shape), padding, closer.node)

    def _text(self, shape: Shape, closer: _Closer) -> Node:
        tags = self._tags
        texts = self._strings.texts_of(shape)
        plain = self._strings.raw(texts, [*self._banned, closer.start], closer.node, tags.padding)
        if not tags.verbatim:
            return plain
        wrapped = self._strings.raw(texts, tags.verbatim.close, tags.verbatim.close[0])
        return choice(plain, sequence(optional(tags.padding), tags.verbatim.open[0], wrapped, closer.node))

    def _other_than_text(self, shape: Shape) -> Node:
        """One of some listed words, further tags, or a literal."""
        tags = self._tags
        if shape["type"] == "string":
            word = Rule(choice(*shape["enum"]))
            if not tags.verbatim:
                return word
            return choice(word, sequence(tags.verbatim.open[0], word, tags.verbatim.close[0]))
        if tags.item and "enum" not in shape:
            if shape["type"] == "object":
                return self._members(shape, "")
            if shape["type"] == "array":
                return items(shape, partial(self._member, tags.item), "")
        return self._literals.shaped(shape)
