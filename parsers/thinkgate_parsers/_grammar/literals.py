"""Grammars for values that are written as literals: in JSON, or in a notation such as Python's.

Templates print one value in several ways, and a model writes what its template showed it. So every spelling that the
reader takes without a slip is allowed, such as both `True` and `true` outside JSON, and `é` by its code.
"""

import json
from functools import partial
from typing import NamedTuple

from .._format.description import Notation
from .._format.json_schema import ANY, Member, Shape, Shapes, bounds_of, extras_of, members_of
from .._format.writer import has_bare_inner_keys, write_literal
from .automata import ANY_TEXT, Automaton, one_of
from .containers import Objects, items
from .numbers import decimals, integers
from .strings import Quoting, Strings, is_bare_key
from .tree import NOTHING, Node, Rule, Rules, choice, repeat, sequence

# The whitespace between two tokens of a literal: none, one space, or a new line with its indentation.
SPACE = Rule(choice("", " ", sequence("\n", repeat(one_of(" \t"), 0, 32))))
_COMMA = sequence(",", SPACE)


class ObjectKeys(NamedTuple):
    """The keys that an object may have."""

    listed: list[Member]
    added: Automaton | None = None  # those that the model may add, if it may add any
    added_schema: object = None


class GrammarParts:
    """What all the values of one grammar share. `longest_string` is the greatest length that one is held to."""

    def __init__(self, longest_string: int) -> None:
        self.rules = Rules()
        self.strings = Strings(self.rules, longest_string)
        self.objects = Objects()

    def finish(self) -> None:
        """Gives every rule its body."""
        self.rules.make_bodies()
        self.objects.make_bodies()

    def keys_of(self, shape: Shape, *, bare: bool) -> ObjectKeys:
        """The keys of an object. `bare` says that they have no quotes.

        A key that the model adds must differ from the listed ones, or an engine would follow two readings of each. If
        that takes too many states, fewer are listed, and the others count as added keys with any value.
        """
        members = members_of(shape)
        added_schema = extras_of(shape)
        if added_schema is None:
            return ObjectKeys(members)
        required = [member for member in members if member.is_required]
        for listed in (members, required):
            added = self.strings.keys_other_than([member.key for member in listed], bare=bare)
            if added:
                return ObjectKeys(listed, added, added_schema)
            added_schema = ANY
        return ObjectKeys([], self.strings.any_key(bare=bare), ANY)


class LiteralGrammar:
    """The writer of the rules for one tool's values, in one notation."""

    def __init__(self, parts: GrammarParts, notation: Notation, shapes: Shapes) -> None:
        self._parts = parts
        self._rules = parts.rules
        self._strings = parts.strings
        self._notation = notation
        self._shapes = shapes
        unescaped = ""
        if notation.escapes == "python":
            unescaped = "\n\t"  # Some templates print these as they are, though Python would not take a line break.
        signs = one_of(",:]}" + notation.assign[0] + notation.close[0])
        self._quoting = Quoting(unescaped, followed_by=sequence(repeat(one_of(" \n\t")), signs))

    def arguments(self, shape: Shape) -> Node:
        """A call's arguments, which have the notation's own brackets and sign."""
        notation = self._notation
        members = self._members(shape, notation.assign, bare_keys=notation.bare_keys)
        return _between(notation.open, members, notation.close)

    def value(self, schema: object) -> Node:
        """Any value that fits the schema."""
        return Rule(choice(*map(self.shaped, self._shapes.of(schema))))

    def shaped(self, shape: Shape) -> Node:
        """Any value of one shape. All the references to a schema share its rule."""
        return self._rules.named((self._notation, id(shape)), partial(self._body, shape))

    def _body(self, shape: Shape) -> Node:
        if "enum" in shape:
            return choice(*map(self._constant, shape["enum"]))
        match shape["type"]:
            case "string":
                return self._string(self._strings.texts_of(shape))
            case "integer":
                bounds = bounds_of(shape)
                return self._rules.named((integers, bounds), partial(integers, *bounds))
            case "number":
                bounds = bounds_of(shape)
                return self._rules.named((decimals, bounds), partial(decimals, *bounds))
            case "boolean":
                return choice(self._constant(True), self._constant(False))
            case "object":
                return _between("{", self._members(shape, ":", bare_keys=has_bare_inner_keys(self._notation)), "}")
            case "array":
                return _between("[", items(shape, self.value, _COMMA), "]")
        return self._constant(None)

    def _members(self, shape: Shape, assign: str, *, bare_keys: bool) -> Node:
        keys = self._parts.keys_of(shape, bare=bare_keys)
        members = []
        for key, schema, is_required in keys.listed:
            member = sequence(self._key(key, bare=bare_keys), assign, SPACE, self.value(schema))
            members.append((member, is_required))

        extra: Node = NOTHING
        if keys.added:
            if bare_keys:
                key_and_sign = self._strings.bare(keys.added, assign)
            else:
                key_and_sign = sequence(self._string(keys.added), assign)
            extra = sequence(key_and_sign, SPACE, self.value(keys.added_schema))
        return self._parts.objects.in_any_order(members, extra, _COMMA)

    def _key(self, key: str, *, bare: bool) -> Node:
        """A key that would need quotes may also go without, where that is how the notation has them all."""
        if not bare:
            return self._constant(key)
        if is_bare_key(key):
            return key
        if is_bare_key(key.replace(" ", "")):
            return choice(key, self._constant(key))
        return self._constant(key)

    def _string(self, texts: Automaton) -> Node:
        quotes = self._notation.quotes
        if self._notation.escapes == "none":
            return sequence(quotes[0], self._strings.raw(texts, quotes[:1], quotes[0]))
        options = []
        for quote in quotes:
            if len(quote) == 1:
                options.append(self._strings.quoted(texts, quote, self._quoting))
            elif quote == quote[0] * 3 and texts == ANY_TEXT:
                options.append(self._strings.triple_quoted(quote[0], self._quoting))
        return choice(*options)

    def _constant(self, value: object) -> Node:
        """One value, in each of its spellings."""
        if isinstance(value, str):
            return choice(*self._spellings(value))
        if isinstance(value, list):
            separated = [part for item in value for part in (_COMMA, self._constant(item))]
            return Rule(_between("[", sequence(*separated[1:]), "]"))
        if isinstance(value, dict):
            bare_keys = has_bare_inner_keys(self._notation)
            members = []
            for key, member in value.items():
                members.append((sequence(self._key(key, bare=bare_keys), ":", SPACE, self._constant(member)), True))
            return Rule(_between("{", self._parts.objects.in_any_order(members, NOTHING, _COMMA), "}"))
        if isinstance(value, float) and value.is_integer():
            return choice(json.dumps(value), str(int(value)))
        if self._notation.escapes == "json":
            return json.dumps(value)
        return choice(json.dumps(value), repr(value))

    def _spellings(self, text: str) -> list[str]:
        notation = self._notation
        if notation.escapes == "none":
            return [write_literal(notation, text)]
        spellings = []
        for quote in notation.quotes:
            if len(quote) == 1:
                spellings += [_quoted(text, quote, only_ascii=False), _quoted(text, quote, only_ascii=True)]
        return spellings


def _between(opener: str, inner: Node, closer: str) -> Node:
    if inner == "":
        return sequence(opener, SPACE, closer)
    return sequence(opener, SPACE, inner, SPACE, closer)


def _quoted(text: str, quote: str, *, only_ascii: bool) -> str:
    escaped = json.dumps(text, ensure_ascii=only_ascii)[1:-1]
    if quote != '"':
        escaped = escaped.replace('\\"', '"').replace(quote, "\\" + quote)
    return quote + escaped + quote
