"""Translates a schema's `pattern` or `format` into a grammar, which has the same operators as a regular expression."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from .gbnf import Rules, choice, literal, one_of, repeat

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
