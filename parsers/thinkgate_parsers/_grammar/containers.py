"""Grammars for what an object or an array holds, whatever notation each member or item is written in.

Keys may come in any order. A model that is held to one order cannot go back for a key that it has passed, and then
makes a valid call without it.

A grammar has no memory, so it needs a rule for each set of keys that may have been written: 256 rules for 8 keys. A
larger object is held to less, and the check of the finished call refuses what gets through.

    the object                       the grammar keeps track of    so it lets through
    has few keys                     each key                      nothing
    has few required keys            each required key             an optional key twice
    has many required keys           how many of those have come   also one required key twice, in place of another

"Few" is 8, or less in a grammar that has very many objects.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from .._format.json_schema import Shape, count_of, items_of
from .tree import NOTHING, Node, Rule, choice, optional, repeat, sequence

_MOST_TRACKED = 8  # keys of one object
_LEAST_TRACKED = 3
_MOST_SETS = 2048  # of keys, in all of a grammar's objects; llama.cpp parses the grammar anew for each request


@dataclass(frozen=True, slots=True)
class _Tally:
    """Some members that may be written `count` times between them. If they are required, they must be."""

    members: Node
    count: int
    is_required: bool


@dataclass(frozen=True, slots=True)
class _Object:
    """An object's members, each with its key and its value."""

    required: list[Node]
    optional: list[Node]
    extra: Node  # one whose key the model chooses, which may come any number of times
    separator: Node

    def tallies(self, most_tracked: int) -> tuple[list[_Tally], Node]:
        """What is kept track of, and the members that may come at any time."""
        required = [_Tally(member, 1, is_required=True) for member in self.required]
        if len(self.required) + len(self.optional) <= most_tracked:
            return required + [_Tally(member, 1, is_required=False) for member in self.optional], self.extra
        untracked = choice(*self.optional, self.extra)
        if len(self.required) <= most_tracked:
            return required, untracked
        return [_Tally(Rule(choice(*self.required)), len(self.required), is_required=True)], untracked

    def count_sets(self, most_tracked: int) -> int:
        """How many sets of keys it needs a rule for. A plain count needs none, since that grows only with the keys."""
        for keys in (len(self.required) + len(self.optional), len(self.required)):
            if keys <= most_tracked:
                return 1 << keys
        return 0


class Objects:
    """The writer of the rules for one grammar's objects. They are written last, since all share one limit."""

    def __init__(self) -> None:
        self._objects: dict[Rule, _Object] = {}

    def in_any_order(self, members: list[tuple[Node, bool]], extra: Node, separator: Node) -> Node:
        """The members, each given with whether it is required, and any number of `extra`, which may be NOTHING."""
        if not members and extra == NOTHING:
            return ""
        required: list[Node] = [Rule(member) for member, is_required in members if is_required]
        others: list[Node] = [Rule(member) for member, is_required in members if not is_required]
        rule = Rule()
        self._objects[rule] = _Object(required, others, extra, Rule(separator))
        return rule

    def make_bodies(self) -> None:
        most_tracked = _MOST_TRACKED
        while most_tracked > _LEAST_TRACKED and self._count_sets(most_tracked) > _MOST_SETS:
            most_tracked -= 1
        for rule, members in self._objects.items():
            tallies, untracked = members.tallies(most_tracked)
            rule.body = _in_any_order(tallies, untracked, members.separator)

    def _count_sets(self, most_tracked: int) -> int:
        return sum(members.count_sets(most_tracked) for members in self._objects.values())


def _in_any_order(tallies: list[_Tally], untracked: Node, separator: Node) -> Node:
    """A state says how many members each tally has left. Its rule holds all that may follow a member."""
    if untracked != NOTHING:
        untracked = Rule(untracked)
    unmade: list[tuple[int, ...]] = []

    @cache
    def after_member(left: tuple[int, ...]) -> Rule:
        unmade.append(left)
        return Rule()

    def rest(left: tuple[int, ...], before_member: Node) -> Node:
        options = []
        if untracked != NOTHING:
            options.append(sequence(untracked, after_member(left)))
        for at, tally in enumerate(tallies):
            if left[at]:
                fewer = (*left[:at], left[at] - 1, *left[at + 1 :])
                options.append(sequence(tally.members, after_member(fewer)))
        further = sequence(before_member, choice(*options))
        if any(count and tally.is_required for count, tally in zip(left, tallies, strict=True)):
            return further
        return optional(further)

    whole = rest(tuple(tally.count for tally in tallies), "")
    for left in unmade:  # The list grows as new states are met.
        after_member(left).body = rest(left, separator)
    return whole


def items(shape: Shape, write: Callable[[object], Node], separator: Node) -> Node:
    """An array's items. `write` gives the node of one item from its schema."""
    first, rest = items_of(shape)
    least = count_of(shape, "minItems") or 0
    most = count_of(shape, "maxItems")
    if rest is not None and not first:
        first = [rest]  # At least one item is written out, since the first has no separator before it.
    first = first[:most]

    following: Node = ""  # all that may follow the item in hand, from the last one backwards
    if rest is not None:
        most_further = None
        if most is not None:
            most_further = most - len(first)
        following = repeat(sequence(separator, write(rest)), max(least - len(first), 0), most_further)
    for at in reversed(range(len(first))):
        following = sequence(write(first[at]), following)
        if at > 0:
            following = sequence(separator, following)
        if at >= least:
            following = Rule(optional(following))
    return following
