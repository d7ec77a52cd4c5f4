"""A grammar as a tree, which belongs to no engine's notation.

A node stands for a set of texts. A plain string stands for itself, so a part that a format lacks can be passed as "".

    sequence("a", optional(one_of("bc")))      stands for      a, ab and ac

Build nodes with the functions here, which keep the tree flat. Only a rule can lead back to itself.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass

from .automata import Characters, one_of

_LONGEST_REPEAT = 1000  # an engine writes a bounded repeat out, and refuses long ones


@dataclass(eq=False, slots=True)
class Rule:
    """A node that is printed once, under a name, however often it is used.

    `followed_by` is a hint, which changes nothing that the rule accepts: whatever comes after the rule begins so.
    """

    body: "Node" = ""
    followed_by: "Node" = ""


@dataclass(frozen=True, slots=True)
class Concatenation:
    """The parts in a row."""

    parts: tuple["Node", ...]


@dataclass(frozen=True, slots=True)
class Alternation:
    """Any one of the options."""

    options: tuple["Node", ...]


@dataclass(frozen=True, slots=True)
class Repeat:
    """A part that comes from `least` to `most` times."""

    part: Rule | Characters
    least: int
    most: int | None


@dataclass(frozen=True, slots=True)
class FreeText:
    """Any text that holds none of the `banned` strings.

    xgrammar has a notation for this. For any other engine, `spelt_out` says the same with plain rules.
    """

    banned: tuple[str, ...]
    spelt_out: Rule


Node = str | Characters | Rule | Concatenation | Alternation | Repeat | FreeText

NOTHING = Alternation(())  # stands for no text at all, not even the empty one

# The whitespace that may stand between two markers. It is bounded, so that a model that is lost still comes to an end.
GAP = Rule(Repeat(one_of(" \n"), 0, 8))


def sequence(*parts: Node) -> Node:
    """The parts in a row. Two gaps that meet are one."""
    row: list[Node] = []
    for outer in parts:
        for part in parts_of(outer):
            if part == NOTHING:
                return NOTHING
            if row and isinstance(row[-1], str) and isinstance(part, str):
                row[-1] += part
            elif not (row and part is GAP and row[-1] is GAP):
                row.append(part)
    if not row:
        return ""
    if len(row) == 1:
        return row[0]
    return Concatenation(tuple(row))


def parts_of(node: Node) -> tuple[Node, ...]:
    """The node as a row of parts."""
    if isinstance(node, Concatenation):
        return node.parts
    if node == "":
        return ()
    return (node,)


def choice(*options: Node) -> Node:
    """Any one of the options."""
    distinct: dict[Node, None] = {}
    for option in options:
        if isinstance(option, Alternation):
            distinct |= dict.fromkeys(option.options)
        else:
            distinct[option] = None
    if len(distinct) == 1:
        return next(iter(distinct))
    return Alternation(tuple(distinct))


def optional(part: Node) -> Node:
    """The part, or the empty text."""
    return choice("", part)


def repeat(part: Node, least: int = 0, most: int | None = None) -> Node:
    """The part from `least` to `most` times. A count that is too large for an engine is loosened."""
    least = min(least, _LONGEST_REPEAT)
    if most is not None and not least <= most <= _LONGEST_REPEAT:
        most = None
    if part == NOTHING and least:
        return NOTHING
    if part in ("", NOTHING) or most == 0:
        return ""
    if not isinstance(part, Rule | Characters):
        part = Rule(part)  # llama.cpp multiplies the counts of repeats that stand inside one another
    return Repeat(part, least, most)


class Rules:
    """Makes one rule for each key. Bodies are made later, so a long chain of references needs no deep recursion."""

    def __init__(self) -> None:
        self._rules: dict[Hashable, Rule] = {}
        self._unmade: list[tuple[Rule, Callable[[], Node]]] = []

    def named(self, key: Hashable, make: Callable[[], Node]) -> Rule:
        """The rule for `key`. `make` gives its body, and may use the rule itself."""
        if key not in self._rules:
            self._rules[key] = Rule()
            self._unmade.append((self._rules[key], make))
        return self._rules[key]

    def make_bodies(self) -> None:
        for rule, make in self._unmade:  # The list grows as the bodies name further rules.
            rule.body = make()
        self._unmade.clear()
