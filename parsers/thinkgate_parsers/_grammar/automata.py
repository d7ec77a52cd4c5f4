"""Sets of characters, and the finite automata that say which texts a string may hold.

A pattern, a limit on length and a list of forbidden names each give an automaton. A string that has several of them
gets their intersection. An automaton is about the string's value: quotes and escapes are added in strings.py.

An engine does work for each state, so every function here takes the most states that it may make.
"""

import sys
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import TypeVar

State = TypeVar("State", bound=Hashable)


@dataclass(frozen=True, slots=True)
class Characters:
    """A set of characters. Each range has its first and its last code. They are in order, and no two touch."""

    ranges: tuple[tuple[int, int], ...]

    def __bool__(self) -> bool:
        return bool(self.ranges)

    def __contains__(self, character: str) -> bool:
        return any(first <= ord(character) <= last for first, last in self.ranges)

    def __invert__(self) -> "Characters":
        gaps = []
        start = 0
        for first, last in self.ranges:
            if first > start:
                gaps.append((start, first - 1))
            start = last + 1
        if start <= sys.maxunicode:
            gaps.append((start, sys.maxunicode))
        return Characters(tuple(gaps))

    def __or__(self, other: "Characters") -> "Characters":
        return in_ranges(self.ranges + other.ranges)

    def __and__(self, other: "Characters") -> "Characters":
        return ~(~self | ~other)

    def __sub__(self, other: "Characters") -> "Characters":
        return ~(~self | other)


def in_ranges(ranges: Iterable[tuple[int, int]]) -> Characters:
    """The characters in any of these ranges, which may overlap."""
    joined: list[tuple[int, int]] = []
    for first, last in sorted(ranges):
        if joined and first <= joined[-1][1] + 1:
            earlier_first, earlier_last = joined.pop()
            joined.append((earlier_first, max(earlier_last, last)))
        else:
            joined.append((first, last))
    return Characters(tuple(joined))


def one_of(characters: Iterable[str]) -> Characters:
    return in_ranges((ord(character), ord(character)) for character in characters)


def between(first: str, last: str) -> Characters:
    return Characters(((ord(first), ord(last)),))


ALL = ~one_of("")
ASCII = between("\x00", "\x7f")
DIGITS = between("0", "9")
WORD = DIGITS | between("a", "z") | between("A", "Z") | one_of("_")


@dataclass(frozen=True, slots=True)
class Automaton:
    """A finite automaton that begins in state 0. One character may lead to several states.

    Every state can reach an accepting one, since a model that met a dead end would have no token left to write.
    """

    moves: tuple[tuple[tuple[Characters, int], ...], ...]  # for each state: some characters, and where they lead
    accepting: frozenset[int]


class NoAutomaton(Exception):
    """The automaton would have too many states, or would accept no text at all."""


ANY_TEXT = Automaton((((ALL, 0),),), frozenset({0}))


def explore(
    start: State,
    moves_from: Callable[[State], Iterable[tuple[Characters, State]]],
    accepts: Callable[[State], bool],
    most_states: int,
) -> Automaton:
    """The automaton of all the states that can be reached from `start`."""
    states = [start]
    numbers = {start: 0}
    moves: list[dict[int, Characters]] = []
    for state in states:  # The list grows as new states are met.
        by_target: dict[int, Characters] = {}
        for characters, target in moves_from(state):
            if not characters:
                continue
            if target not in numbers:
                numbers[target] = len(states)
                states.append(target)
            number = numbers[target]
            by_target[number] = by_target.get(number, characters) | characters
        moves.append(by_target)
        if len(states) > most_states:
            raise NoAutomaton
    accepting = {numbers[state] for state in states if accepts(state)}
    return _without_dead_ends(moves, accepting)


def _without_dead_ends(moves: list[dict[int, Characters]], accepting: set[int]) -> Automaton:
    sources: list[list[int]] = [[] for _ in moves]
    for state, by_target in enumerate(moves):
        for target in by_target:
            sources[target].append(state)
    live = set(accepting)
    pending = list(accepting)
    while pending:
        earlier = set(sources[pending.pop()]) - live
        live |= earlier
        pending += earlier
    if 0 not in live:
        raise NoAutomaton

    numbers = {state: number for number, state in enumerate(sorted(live))}
    kept = []
    for state in numbers:
        kept.append(tuple((moves[state][target], numbers[target]) for target in moves[state] if target in live))
    return Automaton(tuple(kept), frozenset(numbers[state] for state in accepting))


def intersection(first: Automaton, second: Automaton, most_states: int) -> Automaton:
    """The texts that both accept."""

    def moves_from(pair: tuple[int, int]) -> Iterable[tuple[Characters, tuple[int, int]]]:
        for first_characters, first_target in first.moves[pair[0]]:
            for second_characters, second_target in second.moves[pair[1]]:
                yield first_characters & second_characters, (first_target, second_target)

    def accepts(pair: tuple[int, int]) -> bool:
        return pair[0] in first.accepting and pair[1] in second.accepting

    return explore((0, 0), moves_from, accepts, most_states)


def of_length(least: int, most: int | None, most_states: int) -> Automaton:
    """The texts of `least` to `most` characters. A state is the count so far, for as long as that matters."""

    def moves_from(count: int) -> Iterable[tuple[Characters, int]]:
        if most is None:
            yield ALL, min(count + 1, least)
        elif count < most:
            yield ALL, count + 1

    return explore(0, moves_from, lambda count: count >= least, most_states)


def other_than(names: Iterable[str], most_states: int) -> Automaton:
    """Every text but these. A state is the text so far while a name begins with it, and None from then on."""
    forbidden = set(names)
    next_characters: dict[str | None, set[str]] = {}
    for name in forbidden:
        for size, character in enumerate(name[:most_states]):
            next_characters.setdefault(name[:size], set()).add(character)

    def moves_from(text: str | None) -> Iterable[tuple[Characters, str | None]]:
        characters = sorted(next_characters.get(text, ()))
        yield ~one_of(characters), None
        for character in characters:
            yield one_of(character), f"{text}{character}"

    start: str | None = ""
    return explore(start, moves_from, lambda text: text not in forbidden, most_states)
