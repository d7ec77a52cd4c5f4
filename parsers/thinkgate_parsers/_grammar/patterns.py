r"""Turns a schema's `pattern` into an automaton.

A pattern means what it means to the check of a finished call, which searches a string with the `regex` package. That
package is also asked which characters each class holds, so `\w` and `\p{L}` cannot differ between the two.

The automaton allows more than the pattern in three cases:

- A look-around or a word boundary counts as satisfied.
- A count that is too large has no upper limit.
- A class of very many ranges, as `\w` is, also takes the characters in its narrowest gaps beyond ASCII.

A pattern with a back-reference, a flag or any other rare part has no automaton.

Theory of operation
-------------------
The pattern is parsed into parts. The parts are laid out as a graph in which an edge takes a character, an anchor or
nothing (Thompson's construction). The automaton's states are the nodes at which a character has just been taken.
"""

import sys
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache, lru_cache

import regex

from .automata import ALL, ASCII, Automaton, Characters, NoAutomaton, explore, in_ranges, one_of

_LONGEST_PATTERN = 1000  # characters
_DEEPEST_NESTING = 50  # of groups
_NODES_PER_STATE = 8  # the graph may be this much larger than the automaton
_MOST_RANGES = 8  # beyond ASCII, in one class; each takes several states in an engine that reads bytes

_TOKEN = regex.compile(
    r"""
      (?P<quantifier> [*+?] | \{ (?:\d{1,9} | \d{0,9},\d{0,9}) \} ) [?+]?
    | (?P<look_around> \(\?<?[=!] )
    | (?P<group> \((?![?*]) | \(\?[:>] | \(\?P?<\w+> )
    | (?P<boundary> \\[bB] )
    | (?P<start> \^ | \\A )
    | (?P<end> \$ | \\[Zz] )
    | (?P<class> \. | \[ \^? \]?+ (?:\\. | \[:\^?\w+:\] | [^\]\\])* \]
        | \\ (?:[dDsSwWfnrtv] | [pP]\{[^}]+\} | [pP]\w | x\w{2} | u\w{4} | U\w{8}) )
    | \\ (?P<character> [^0-9A-Za-z] )
    | [|)]
    | (?P<character> [^\\(\[{] )
    """,
    regex.VERBOSE | regex.DOTALL,
)
_COUNTS: dict[str, tuple[int, int | None]] = {"*": (0, None), "+": (1, None), "?": (0, 1)}


class _Anchor(Enum):
    """A place in the text at which a pattern has to be."""

    START = auto()
    END = auto()


@dataclass(frozen=True, slots=True)
class _Group:
    """Any one of some alternatives, each a row of parts."""

    alternatives: list[list["_Part"]]


@dataclass(frozen=True, slots=True)
class _Quantified:
    """A part that comes from `least` to `most` times."""

    part: "_Part"
    least: int
    most: int | None


_Part = Characters | _Anchor | _Group | _Quantified
_ALWAYS = _Group([[]])
_ANYTHING = _Quantified(ALL, 0, None)


def of_pattern(pattern: str, most_states: int) -> Automaton:
    """The texts in which the pattern is found."""
    if len(pattern) > _LONGEST_PATTERN:
        raise NoAutomaton
    try:
        regex.compile(pattern)
    except (regex.error, RecursionError):
        raise NoAutomaton from None
    search = _Group([[_ANYTHING, _parse_group(_tokens(pattern), depth=0), _ANYTHING]])
    return _Graph(search, most_states).automaton()


# Parsing


def _tokens(pattern: str) -> Iterator[regex.Match[str]]:
    position = 0
    while position < len(pattern):
        token = _TOKEN.match(pattern, position)
        if not token:
            raise NoAutomaton
        yield token
        position = token.end()


def _parse_group(tokens: Iterator[regex.Match[str]], depth: int) -> _Group:
    """Reads through the group's closing bracket, or to the end of the pattern."""
    if depth > _DEEPEST_NESTING:
        raise NoAutomaton
    alternatives: list[list[_Part]] = [[]]
    for token in tokens:
        row = alternatives[-1]
        if token[0] == ")":
            break
        if token[0] == "|":
            alternatives.append([])
        elif token["quantifier"]:
            row[-1] = _Quantified(row[-1], *_counts(token["quantifier"]))
        elif token["group"]:
            row.append(_parse_group(tokens, depth + 1))
        elif token["look_around"]:
            _parse_group(tokens, depth + 1)
            row.append(_ALWAYS)
        else:
            row.append(_single_part(token))
    return _Group(alternatives)


def _single_part(token: regex.Match[str]) -> _Part:
    if token["start"]:
        return _Anchor.START
    if token["end"]:
        return _Anchor.END
    if token["boundary"]:
        return _ALWAYS
    if token["class"]:
        return _characters_in(token["class"])
    return one_of(token["character"])


def _counts(quantifier: str) -> tuple[int, int | None]:
    """The least and the most repeats that a quantifier such as `+` or `{2,5}` allows."""
    if quantifier in _COUNTS:
        return _COUNTS[quantifier]
    least, comma, most = quantifier.strip("{}").partition(",")
    if not comma:
        return int(least), int(least)
    if not most:
        return int(least or 0), None
    return int(least or 0), int(most)


@lru_cache(maxsize=1024)
def _characters_in(character_class: str) -> Characters:
    runs = regex.finditer(character_class + "+", _every_character())
    exact = in_ranges((run.start(), run.end() - 1) for run in runs)
    gaps = (~exact - ASCII).ranges
    widest_gaps = sorted(gaps, key=lambda gap: gap[0] - gap[1])[:_MOST_RANGES]
    return exact | (~ASCII - in_ranges(widest_gaps))


@cache
def _every_character() -> str:
    """A text in which each character's position is its code."""
    return array("I", range(sys.maxunicode + 1)).tobytes().decode("utf-32", "surrogatepass")


# Laying out


class _Graph:
    """A pattern as a graph. A node is a number, and node 0 is the start."""

    def __init__(self, pattern: _Part, most_states: int) -> None:
        self._most_states = most_states
        self._edges: list[list[tuple[Characters | _Anchor | None, int]]] = []
        self._last = self._lay_out(pattern, self._new_node())

    def automaton(self) -> Automaton:
        def moves_from(node: int) -> Iterable[tuple[Characters, int]]:
            for nearby in self._reachable(node, at_end=False):
                for label, target in self._edges[nearby]:
                    if isinstance(label, Characters):
                        yield label, target

        def accepts(node: int) -> bool:
            return self._last in self._reachable(node, at_end=True)

        return explore(0, moves_from, accepts, self._most_states)

    def _reachable(self, node: int, *, at_end: bool) -> list[int]:
        """The nodes that can be reached from this one without taking a character."""
        passable: list[_Anchor | None] = [None]
        if node == 0:
            passable.append(_Anchor.START)
        if at_end:
            passable.append(_Anchor.END)
        nodes = [node]
        seen = {node}
        for nearby in nodes:  # The list grows as new nodes are met.
            for label, target in self._edges[nearby]:
                if label in passable and target not in seen:
                    seen.add(target)
                    nodes.append(target)
        return nodes

    def _lay_out(self, part: _Part, start: int) -> int:
        """Adds a part that begins at a node, and gives the node at which it ends."""
        if isinstance(part, _Quantified):
            return self._lay_out_repeats(part, start)
        end = self._new_node()
        if not isinstance(part, _Group):
            self._edges[start].append((part, end))
            return end
        for row in part.alternatives:
            node = start
            for inner in row:
                node = self._lay_out(inner, node)
            self._edges[node].append((None, end))
        return end

    def _lay_out_repeats(self, repeated: _Quantified, start: int) -> int:
        longest_count = self._most_states // 2
        node = start
        for _ in range(min(repeated.least, longest_count)):
            node = self._lay_out(repeated.part, node)
        end = self._new_node()
        self._edges[node].append((None, end))
        if repeated.most is None or repeated.most > longest_count:
            self._edges[self._lay_out(repeated.part, end)].append((None, end))
            return end
        for _ in range(repeated.most - repeated.least):
            node = self._lay_out(repeated.part, node)
            self._edges[node].append((None, end))
        return end

    def _new_node(self) -> int:
        if len(self._edges) > _NODES_PER_STATE * self._most_states:
            raise NoAutomaton
        self._edges.append([])
        return len(self._edges) - 1
