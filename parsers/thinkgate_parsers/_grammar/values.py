"""Grammars for values that are written as literals: in JSON, or in a notation such as Python's."""

import json
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

from .._format.description import JSON, Notation
from .._format.json_schema import ANY, Shape, Shapes, bounds_of, count_of, extras_of, items_of, members_of
from .._format.writer import write_literal
from .gbnf import Rules, choice, in_order, literal, one_of, optional, repeat, sequence

# Grammars for the numbers between two bounds.

_DIGITS = 21  # so that a number ends
_LARGEST = 10**_DIGITS - 1
_FRACTION = sequence('"."', repeat("[0-9]", 1, _DIGITS))
_EXPONENT = sequence("[eE]", optional('"+" | "-"'), repeat("[0-9]", 1, 2))


def integers(low: float, high: float) -> str:
    """Exactly the integers from `low` to `high`, either of which may be infinite."""
    first, last = math.ceil(max(low, -_LARGEST)), math.floor(min(high, _LARGEST))
    negative = [sequence('"-"', _naturals(max(-last, 1), -first))] if first < 0 else []
    return choice(*negative, *([_naturals(max(first, 0), last)] if last >= 0 else []))


def decimals(low: float, high: float) -> str:
    """The numbers from `low` to `high`. A bound that is not whole lets the rest of its unit through."""
    if low == -math.inf and high == math.inf:
        return sequence(optional('"-"'), _naturals(0, _LARGEST), optional(_FRACTION), optional(_EXPONENT))
    negative = [sequence('"-"', _magnitudes(max(-high, 0), -low))] if low < 0 else []
    return choice(*negative, *([_magnitudes(max(low, 0), high)] if high >= 0 else []))


def _magnitudes(low: float, high: float) -> str:
    first, end = math.floor(min(low, _LARGEST)), math.ceil(min(high, _LARGEST))
    below_end = [sequence(_naturals(first, end - 1), optional(_FRACTION))] if first < end else []
    return choice(*below_end, *([sequence(literal(str(end)), optional('".0"'))] if end <= high else []))


def _naturals(first: int, last: int) -> str:
    low, high = str(first), str(last)
    if len(low) == len(high):
        return _same_length(low, high)
    between = [sequence("[1-9]", repeat("[0-9]", len(low), len(high) - 2))] if len(high) - len(low) > 1 else []
    return choice(_same_length(low, "9" * len(low)), *between, _same_length("1".ljust(len(high), "0"), high))


def _same_length(low: str, high: str) -> str:
    if low == high:
        return literal(low)
    rest = len(low) - 1
    if low[1:] == "0" * rest and high[1:] == "9" * rest:
        return sequence(f"[{low[0]}-{high[0]}]", repeat("[0-9]", rest, rest))
    if low[0] == high[0]:
        return sequence(literal(low[0]), _same_length(low[1:], high[1:]))
    first, last = int(low[0]), int(high[0])
    between = [_same_length(f"{first + 1}{'0' * rest}", f"{last - 1}{'9' * rest}")] if last - first > 1 else []
    return choice(_same_length(low, low[0] + "9" * rest), *between, _same_length(high[0] + "0" * rest, high))


# Translates a schema's `pattern` or `format` into a grammar, which has the same operators as a regular expression.

_DATE = r"\d{4}-(0[1-9]|1[0-2])-(0[1-9]|[12]\d|3[01])"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,9})?(Z|[+-]\d\d:\d\d)"
_FORMATS = {
    "date": f"^{_DATE}$",
    "time": f"^{_TIME}$",
    "date-time": f"^{_DATE}T{_TIME}$",
    "uuid": "^[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$",
}
_TOKEN = re.compile(
    r"(?P<repeat>[*+?]|\{\d{1,3}(?:,\d{0,3})?\})\??"
    r"|(?P<group>\((?!\?)|\(\?:|[)|])"
    r"|(?P<characters>\[\^?(?:\\[^upPx]|[ -Z^-~])+\]|\\[dDsSwWnt\W]|[^\\\[(){^$])"
)
_ASCII = ["\t", "\n", *map(chr, range(32, 127))]
_NOT_ASCII = "[^\\u0000-\\u007f]"
_LONGEST = 1000

# How a string spells a character. None where the character cannot be written there with any certainty.
Spelling = Callable[[str], str | None]


def pattern_of(schema: Mapping[str, Any], rules: Rules, spell: Spelling) -> str | None:
    """The text of a string that fits the schema's pattern or format. None if it has none that translates."""
    pattern = schema.get("pattern") or _FORMATS.get(str(schema.get("format")))
    if not isinstance(pattern, str) or len(pattern) > _LONGEST:
        return None
    inner = pattern.removeprefix("^").removesuffix("$")
    # A schema searches for its pattern, so anything may stand at an end that has no anchor.
    whole = r"[\s\S]*" * (pattern[0] != "^") + f"({inner})" + r"[\s\S]*" * (pattern[-1] != "$")
    tokens = [*_TOKEN.finditer(whole)]
    try:
        re.compile(whole)
    except (re.error, RecursionError):
        return None
    if sum(len(token[0]) for token in tokens) != len(whole):
        return None
    groups: list[list[list[str]]] = [[[]]]  # for each open group, its alternatives, each a list of expressions
    for token in tokens:
        parts = groups[-1][-1]
        if token["characters"]:
            if (characters := _characters(token[0], spell)) is None:
                return None
            parts.append(rules.shared(characters))
        elif token["repeat"]:
            parts[-1] = repeat(parts[-1], *_bounds(token["repeat"]))
        elif token[0] == "|":
            groups[-1].append([])
        elif token[0] == ")":
            closed = groups.pop()
            groups[-1][-1].append(choice(*(" ".join(filter(None, option)) for option in closed)))
        else:
            groups.append([[]])
    return " ".join(filter(None, groups[0][0])) if len(groups[0]) == 1 else None


def _bounds(quantifier: str) -> tuple[int, int | None]:
    least, comma, most = {"*": "0,", "+": "1,", "?": "0,1"}.get(quantifier, quantifier[1:-1]).partition(",")
    return int(least), int(most) if most else None if comma else int(least)


def _characters(token: str, spell: Spelling) -> str | None:
    """One character out of those that a literal, a class or an escape stands for."""
    matches = re.compile(token, re.ASCII).fullmatch
    spellings = {c: spell(c) for c in ([token] if len(token) == 1 and token != "." else filter(matches, _ASCII))}
    if None in spellings.values() or not spellings:
        return None
    plain = [c for c, spelt in spellings.items() if spelt == c]
    escaped = [literal(spelt) for c, spelt in spellings.items() if spelt and spelt != c]
    others = [_NOT_ASCII] if matches("潮") and token != "潮" else []  # one stands for all, as in "." or "[^,]"
    return choice(*([one_of(plain)] if plain else []), *escaped, *others)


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
