"""Grammars for arguments that are written as a pair of tags each.

A text value is not escaped, so the grammar has to end it where the reader will. It therefore keeps out of the value
its own closer, the opener of a tag and the closer of the call.
"""

from .._format.description import JSON, KEY, NAME, Format, Tags, stripped
from .._format.json_schema import ANY, Shape, Shapes, count_of, extras_of, items_of, members_of
from .._format.writer import write_key
from .gbnf import GAP, Rules, choice, in_order, literal, marker, optional, repeat, sequence
from .literals import BARE_KEY, LiteralGrammar
from .patterns import pattern_of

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
