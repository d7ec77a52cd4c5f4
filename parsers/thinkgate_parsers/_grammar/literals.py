"""Grammars for values that are written as literals: in JSON, or in a notation such as Python's.

A grammar holds a value to its schema as far as GBNF can say it. What it cannot say, such as a pattern with a look-ahead
or the fraction of a bound, is left open, and the gateway checks the finished value. Numbers and whitespace are bounded
in length, so that a model that is lost still comes to an end.
"""

import json
import math
import re
from collections.abc import Callable

from .._format.description import JSON, Notation
from .._format.json_schema import ANY, Shape, Shapes, bounds_of, count_of, extras_of, items_of, members_of
from .._format.writer import has_bare_inner_keys, write_literal
from .gbnf import Rules, choice, escape, in_order, literal, one_of, optional, repeat, sequence

# How a string spells a character. It gives None if the character cannot be written there with any certainty.
Speller = Callable[[str], str | None]

BARE_KEY = sequence("[a-zA-Z_]", repeat("[a-zA-Z0-9_]", 0, 63))
_NEEDS_NO_QUOTES = re.compile(r"[\w.$@-]+")

_BACKSLASH = escape("\\")
_DOUBLE_QUOTE = escape('"')
_CONTROL_CHARACTERS = escape("\x00") + "-" + escape("\x1f")
_NOT_ASCII = "[^" + escape("\x00") + "-" + escape("\x7f") + "]"
_HEX = "[0-9a-fA-F]"
# What follows \u: a character of the basic plane, or a pair of surrogates. One surrogate alone is not text.
_CODE_POINT = choice(
    sequence("[0-9a-cA-CefEF]", repeat(_HEX, 3, 3)),
    sequence("[dD] [0-7]", repeat(_HEX, 2, 2)),
    sequence("[dD] [89abAB]", repeat(_HEX, 2, 2), literal("\\u"), "[dD] [c-fC-F]", repeat(_HEX, 2, 2)),
)

_MOST_DIGITS = 21
_LARGEST = 10**_MOST_DIGITS - 1
_FRACTION = sequence('"."', repeat("[0-9]", 1, _MOST_DIGITS))
_EXPONENT = sequence("[eE]", optional('"+" | "-"'), repeat("[0-9]", 1, 2))

_DATE = r"\d{4}-(0[1-9]|1[0-2])-(0[1-9]|[12]\d|3[01])"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,9})?(Z|[+-]\d\d:\d\d)"
_STRING_FORMATS = {
    "date": f"^{_DATE}$",
    "time": f"^{_TIME}$",
    "date-time": f"^{_DATE}T{_TIME}$",
    "uuid": "^[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$",
}
# The parts of a regular expression that GBNF has too. A pattern with any other part is not translated.
_PATTERN_TOKEN = re.compile(
    r"(?P<repeat>[*+?]|\{\d{1,3}(?:,\d{0,3})?\})\??"
    r"|(?P<group>\((?!\?)|\(\?:|[)|])"
    r"|(?P<characters>\[(?!\^\])\^?(?:\\[^upPx]|[ -Z^-~])+\]|\\[dDsSwWnt\W]|[^\\\[(){^$])"
)
_QUANTIFIERS: dict[str, tuple[int, int | None]] = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_ANY_TEXT = r"[\s\S]*"
_LONGEST_PATTERN = 1000  # characters
_ASCII = ["\t", "\n", *map(chr, range(32, 127))]
_SAMPLE_BEYOND_ASCII = "潮"  # a class that takes this one, as "." and "[^,]" do, is assumed to take them all


def json_grammar(schema: object) -> str:
    """The whole grammar of one JSON value that fits the schema, in GBNF."""
    rules = Rules()
    space = json_space(rules)
    value = LiteralGrammar(rules, JSON, Shapes(schema)).value(schema)
    return rules.grammar(sequence(space, value))


def json_space(rules: Rules) -> str:
    """The whitespace between two of JSON's tokens: none, one space, or a new line with its indentation."""
    return rules.shared(optional('" " | "\\n" [ \\t]{0,16}'))


class LiteralGrammar:
    """The writer of the rules for one tool's values, in one notation."""

    def __init__(self, rules: Rules, notation: Notation, shapes: Shapes) -> None:
        self._rules = rules
        self._notation = notation
        self._shapes = shapes
        if notation.escapes == "json":
            self._space = json_space(rules)
        else:
            self._space = rules.shared(optional('" "'))
        self._comma = sequence('","', self._space)

    def arguments(self, shape: Shape) -> str:
        """A call's arguments, which have the notation's own brackets and sign."""
        notation = self._notation
        members = self._members(shape, notation.assign, bare_keys=notation.bare_keys)
        return self._between(notation.open, members, notation.close)

    def value(self, schema: object) -> str:
        """Any value that fits the schema. It is a named rule, since a schema may refer to itself."""
        key: tuple[object, ...] = (self._shapes, self._notation, id(schema))
        if schema == ANY:
            key = (self._notation, "any")  # all tools share this one
        return self._rules.named(key, lambda: choice(*map(self.shaped, self._shapes.of(schema))))

    def shaped(self, shape: Shape) -> str:
        """Any value of one shape."""
        if "const" in shape:
            return self._constant(shape["const"])
        match shape["type"]:
            case "string":
                return self._string(shape)
            case "integer":
                return self._rules.shared(_integers(*bounds_of(shape)))
            case "number":
                return self._rules.shared(_decimals(*bounds_of(shape)))
            case "boolean":
                return choice(self._constant(True), self._constant(False))
            case "object":
                members = self._members(shape, ":", bare_keys=has_bare_inner_keys(self._notation))
                return self._between("{", members, "}")
            case "array":
                return self._between("[", self._items(shape), "]")
        return self._constant(None)

    def _constant(self, value: object) -> str:
        if self._notation.escapes == "json":
            return literal(json.dumps(value, ensure_ascii=False))
        return literal(write_literal(self._notation, value))

    def _between(self, opener: str, inner: str, closer: str) -> str:
        if not inner:
            return sequence(literal(opener), self._space, literal(closer))
        return sequence(literal(opener), self._space, inner, self._space, literal(closer))

    def _members(self, shape: Shape, assign: str, *, bare_keys: bool) -> str:
        members = []
        for name, schema, is_required in members_of(shape):
            if bare_keys and _NEEDS_NO_QUOTES.fullmatch(name):
                key = literal(name)
            else:
                key = self._constant(name)
            members.append((self._member(key, assign, schema), is_required))

        extra = ""
        extra_schema = extras_of(shape)
        if extra_schema is not None:
            if bare_keys:
                key = BARE_KEY
            else:
                key = self._string(ANY)
            extra = self._rules.shared(self._member(key, assign, extra_schema))
        return in_order(self._rules, members, extra, self._comma)

    def _member(self, key: str, assign: str, schema: object) -> str:
        return sequence(key, literal(assign), self._space, self.value(schema))

    def _items(self, shape: Shape) -> str:
        first, rest = items_of(shape)
        least = count_of(shape, "minItems") or 0
        most = count_of(shape, "maxItems")
        if most == 0 or (rest is None and not first):
            return ""
        # At least one item is written out, since the first has no comma before it.
        leading = [self.value(schema) for schema in first or [rest]]
        items = f" {self._comma} ".join(leading)
        if rest is not None:
            least_more = max(least - len(leading), 0)
            most_more = None
            if most is not None:
                most_more = max(most - len(leading), 0)
            another = sequence(self._comma, self.value(rest))
            items = sequence(items, repeat(another, least_more, most_more))
        if least or first:
            return items
        return optional(items)

    def _string(self, shape: Shape) -> str:
        quotes = self._notation.quotes
        if self._notation.escapes == "none":
            return self._raw_string(shape, quotes[0])
        return choice(*(self._escaped_string(shape, quote) for quote in quotes if len(quote) == 1))

    def _raw_string(self, shape: Shape, quote: str) -> str:
        text = pattern_of(shape, self._rules, unescaped(banned=quote[0]))
        if text is None:
            text = self._rules.text_without([quote])
        return sequence(literal(quote), text, literal(quote))

    def _escaped_string(self, shape: Shape, quote: str) -> str:
        def spell(character: str) -> str:
            if character == quote:
                return "\\" + quote
            return json.dumps(character, ensure_ascii=False)[1:-1]

        text = pattern_of(shape, self._rules, spell)
        if text is None:
            least = count_of(shape, "minLength") or 0
            text = repeat(self._string_character(quote), least, count_of(shape, "maxLength"))
        return self._rules.shared(sequence(literal(quote), text, literal(quote)))

    def _string_character(self, quote: str) -> str:
        """One character of a string, plain or escaped."""
        letters = f"bfnrt/{_BACKSLASH}{_DOUBLE_QUOTE}"
        if self._notation.escapes == "python":
            letters += "'"
        plain = f"[^{escape(quote)}{_BACKSLASH}{_CONTROL_CHARACTERS}]"
        escaped = sequence(literal("\\"), choice(f"[{letters}]", sequence('"u"', _CODE_POINT)))
        return self._rules.shared(choice(plain, escaped))


# Numbers


def _integers(low: float, high: float) -> str:
    """Exactly the integers from `low` to `high`, either of which may be infinite."""
    first = math.ceil(max(low, -_LARGEST))
    last = math.floor(min(high, _LARGEST))
    options = []
    if first < 0:
        options.append(sequence('"-"', _naturals(max(-last, 1), -first)))
    if last >= 0:
        options.append(_naturals(max(first, 0), last))
    return choice(*options)


def _decimals(low: float, high: float) -> str:
    """The numbers from `low` to `high`. A bound that is not whole is rounded outwards."""
    if low == -math.inf and high == math.inf:
        return sequence(optional('"-"'), _naturals(0, _LARGEST), optional(_FRACTION), optional(_EXPONENT))
    options = []
    if low < 0:
        options.append(sequence('"-"', _unsigned_decimals(max(-high, 0), -low)))
    if high >= 0:
        options.append(_unsigned_decimals(max(low, 0), high))
    return choice(*options)


def _unsigned_decimals(low: float, high: float) -> str:
    first = math.floor(min(low, _LARGEST))
    end = math.ceil(min(high, _LARGEST))
    options = []
    if first < end:
        options.append(sequence(_naturals(first, end - 1), optional(_FRACTION)))
    if end <= high:
        options.append(sequence(literal(str(end)), optional('".0"')))
    return choice(*options)


def _naturals(first: int, last: int) -> str:
    """The whole numbers from `first` to `last`, by their length: 7 to 1234 is 7-9, 10-999 and 1000-1234."""
    low = str(first)
    high = str(last)
    if len(low) == len(high):
        return _same_length(low, high)
    options = [_same_length(low, "9" * len(low))]
    if len(high) - len(low) > 1:
        options.append(sequence("[1-9]", repeat("[0-9]", len(low), len(high) - 2)))
    options.append(_same_length("1".ljust(len(high), "0"), high))
    return choice(*options)


def _same_length(low: str, high: str) -> str:
    """The numerals from `low` to `high`, by their first digit: 25 to 61 is 25-29, 30-59 and 60-61."""
    if low == high:
        return literal(low)
    remaining = len(low) - 1
    zeros = "0" * remaining
    nines = "9" * remaining
    if low[1:] == zeros and high[1:] == nines:
        return sequence(f"[{low[0]}-{high[0]}]", repeat("[0-9]", remaining, remaining))
    if low[0] == high[0]:
        return sequence(literal(low[0]), _same_length(low[1:], high[1:]))
    first = int(low[0])
    last = int(high[0])
    options = [_same_length(low, f"{first}{nines}")]
    if last - first > 1:
        options.append(_same_length(f"{first + 1}{zeros}", f"{last - 1}{nines}"))
    options.append(_same_length(f"{last}{zeros}", high))
    return choice(*options)


# Patterns


def unescaped(banned: str) -> Speller:
    """The speller for a string that has no escapes, and so cannot hold the `banned` characters."""

    def spell(character: str) -> str | None:
        if character in banned:
            return None
        return character

    return spell


def pattern_of(shape: Shape, rules: Rules, spell: Speller) -> str | None:
    """The text of a string that fits the shape's `pattern` or `format`. None if it has none that translates."""
    pattern = shape.get("pattern") or _STRING_FORMATS.get(str(shape.get("format")))
    if not isinstance(pattern, str) or len(pattern) > _LONGEST_PATTERN:
        return None
    regex = _for_whole_text(pattern)
    try:
        re.compile(regex)
    except (re.error, RecursionError):
        return None
    tokens = list(_PATTERN_TOKEN.finditer(regex))
    understood = sum(len(token[0]) for token in tokens)
    if understood != len(regex):
        return None
    return _translated(tokens, rules, spell)


def _for_whole_text(pattern: str) -> str:
    """The pattern without its anchors. A schema searches, so anything may stand at an end that has no anchor."""
    inner = pattern.removeprefix("^").removesuffix("$")
    regex = f"({inner})"
    if not pattern.startswith("^"):
        regex = _ANY_TEXT + regex
    if not pattern.endswith("$"):
        regex += _ANY_TEXT
    return regex


def _translated(tokens: list[re.Match[str]], rules: Rules, spell: Speller) -> str | None:
    """The expression for a pattern's tokens. GBNF has the same operators as a regular expression."""
    alternatives: list[list[str]] = [[]]  # of the innermost open group; each is a row of expressions
    outer_groups: list[list[list[str]]] = []
    for token in tokens:
        row = alternatives[-1]
        if token["characters"]:
            characters = _characters(token[0], spell)
            if characters is None:
                return None
            row.append(rules.shared(characters))
        elif token["repeat"]:
            row[-1] = repeat(row[-1], *_counts(token["repeat"]))
        elif token[0] == "|":
            alternatives.append([])
        elif token[0] == ")":
            group = choice(*(sequence(*alternative) for alternative in alternatives))
            alternatives = outer_groups.pop()
            alternatives[-1].append(group)
        else:
            outer_groups.append(alternatives)
            alternatives = [[]]
    if len(alternatives) > 1:
        return None
    return sequence(*alternatives[0])


def _counts(quantifier: str) -> tuple[int, int | None]:
    """The least and the most repeats that a quantifier such as `+` or `{2,5}` allows."""
    if quantifier in _QUANTIFIERS:
        return _QUANTIFIERS[quantifier]
    least, comma, most = quantifier.strip("{}").partition(",")
    if not comma:
        return int(least), int(least)
    if not most:
        return int(least), None
    return int(least), int(most)


def _characters(token: str, spell: Speller) -> str | None:
    """One character out of those that a literal, a class or an escape stands for."""
    matches = re.compile(token, re.ASCII).fullmatch
    if len(token) == 1 and token != ".":
        characters = [token]
    else:
        characters = [character for character in _ASCII if matches(character)]
    if not characters:
        return None

    plain = []
    options = []
    for character in characters:
        spelt = spell(character)
        if spelt is None:
            return None
        if spelt == character:
            plain.append(character)
        else:
            options.append(literal(spelt))
    if plain:
        options.insert(0, one_of(plain))
    if matches(_SAMPLE_BEYOND_ASCII) and token != _SAMPLE_BEYOND_ASCII:
        options.append(_NOT_ASCII)
    return choice(*options)
