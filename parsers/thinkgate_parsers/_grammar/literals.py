"""Grammars for values that are written as literals: in JSON, or in a notation such as Python's."""

import json
import re

from .._format.description import JSON, Notation
from .._format.json_schema import ANY, Shape, Shapes, bounds_of, count_of, extras_of, items_of, members_of
from .._format.writer import write_literal
from .gbnf import Rules, choice, in_order, literal, optional, repeat, sequence
from .numbers import decimals, integers
from .patterns import pattern_of

_HEX = "[0-9a-fA-F]"
# A character of the basic plane, or a pair of surrogates. One surrogate alone is not text.
_CODE_POINT = choice(
    sequence("[0-9a-cA-CefEF]", repeat(_HEX, 3, 3)),
    sequence("[dD] [0-7]", repeat(_HEX, 2, 2)),
    sequence("[dD] [89abAB]", repeat(_HEX, 2, 2), literal("\\u"), "[dD] [c-fC-F]", repeat(_HEX, 2, 2)),
)
BARE_KEY = sequence("[a-zA-Z_]", repeat("[a-zA-Z0-9_]", 0, 63))


def json_space(rules: Rules) -> str:
    """The whitespace between two of JSON's tokens. It is bounded, or a model that is lost would write it for ever."""
    return rules.shared(optional('" " | "\\n" [ \\t]{0,16}'))


def json_grammar(schema: object) -> str:
    """The grammar of one JSON value that fits the schema, in GBNF."""
    rules = Rules()
    return rules.grammar(sequence(json_space(rules), LiteralGrammar(rules, JSON, Shapes(schema)).value(schema)))


class LiteralGrammar:
    """The writer of the rules for one tool's values, in one notation."""

    def __init__(self, rules: Rules, notation: Notation, shapes: Shapes) -> None:
        self._rules, self._notation, self._shapes = rules, notation, shapes
        self._space = json_space(rules) if notation.escapes == "json" else rules.shared(optional('" "'))
        self._comma = sequence('","', self._space)

    def arguments(self, shape: Shape) -> str:
        notation = self._notation
        members = self._members(shape, notation.assign, bare=notation.bare_keys)
        return self._between(notation.open, members, notation.close)

    def value(self, schema: object) -> str:
        key = (self._notation, "any") if schema == ANY else (self._shapes, self._notation, id(schema))
        return self._rules.named(key, lambda: choice(*map(self.shaped, self._shapes.of(schema))))

    def shaped(self, shape: Shape) -> str:
        if "const" in shape:
            return self._constant(shape["const"])
        match shape["type"]:
            case "string":
                return self._string(shape)
            case "integer":
                return self._rules.shared(integers(*bounds_of(shape)))
            case "number":
                return self._rules.shared(decimals(*bounds_of(shape)))
            case "boolean":
                return choice(self._constant(True), self._constant(False))
            case "object":
                bare = self._notation.bare_keys and self._notation.escapes != "python"
                return self._between("{", self._members(shape, ":", bare=bare), "}")
            case "array":
                return self._between("[", self._items(shape), "]")
        return self._constant(None)

    def _constant(self, value: object) -> str:
        if self._notation.escapes == "json":
            return literal(json.dumps(value, ensure_ascii=False))
        return literal(write_literal(self._notation, value))

    def _between(self, opener: str, inner: str, closer: str) -> str:
        return sequence(literal(opener), self._space, inner, self._space if inner else "", literal(closer))

    def _members(self, shape: Shape, assign: str, *, bare: bool) -> str:
        def member(key: str, schema: object) -> str:
            return sequence(key, literal(assign), self._space, self.value(schema))

        def spelt(key: str) -> str:
            return literal(key) if bare and re.fullmatch(r"[\w.$@-]+", key) else self._constant(key)

        members = [(member(spelt(key), schema), required) for key, schema, required in members_of(shape)]
        extras = extras_of(shape)
        extra = "" if extras is None else self._rules.shared(member(BARE_KEY if bare else self._string(ANY), extras))
        return in_order(self._rules, members, extra, self._comma)

    def _items(self, shape: Shape) -> str:
        first, rest = items_of(shape)
        least, most = count_of(shape, "minItems") or 0, count_of(shape, "maxItems")
        if most == 0 or (rest is None and not first):
            return ""
        items = [*map(self.value, first or [rest])]
        left = None if most is None else max(most - len(items), 0)
        more = "" if rest is None else repeat(sequence(self._comma, self.value(rest)), max(least - len(items), 0), left)
        written = sequence(f" {self._comma} ".join(items), more)
        return written if least or first else optional(written)

    def _string(self, shape: Shape) -> str:
        notation = self._notation
        if notation.escapes == "none":
            quote = notation.quotes[0]
            text = pattern_of(shape, self._rules, lambda character: None if character == quote[0] else character)
            return sequence(literal(quote), self._rules.text_without([quote]) if text is None else text, literal(quote))
        return choice(*(self._quoted(shape, quote) for quote in notation.quotes if len(quote) == 1))

    def _quoted(self, shape: Shape, quote: str) -> str:
        def spell(character: str) -> str:
            return "\\" + quote if character == quote else json.dumps(character, ensure_ascii=False)[1:-1]

        text = pattern_of(shape, self._rules, spell)
        if text is None:
            letters = "[bfnrt/\\u005c\\u0022" + "'" * (self._notation.escapes == "python") + "]"
            escape = sequence(literal("\\"), choice(letters, sequence('"u"', _CODE_POINT)))
            character = self._rules.shared(choice(f"[^\\u{ord(quote):04x}\\u005c\\u0000-\\u001f]", escape))
            text = repeat(character, count_of(shape, "minLength") or 0, count_of(shape, "maxLength"))
        return self._rules.shared(sequence(literal(quote), text, literal(quote)))
