r"""Grammars for strings: which texts a schema allows, and how a notation spells them.

Most of a call's tokens are in its strings, so the shape of these rules decides what a grammar costs. xgrammar works
out beforehand which tokens each place in a rule allows. A token that runs past the end of its rule has to be tried
again at every step. With a rule for one character nearly all tokens do, and a step takes 100 ms. So each state of a
string has one rule, which leads on to the next state and ends only with the string:

    text ::= "\"" | [^"\\] text | "\\" ["\\/bfnrt] text

Working one state out takes xgrammar about 20 ms, once. So states are rationed, and a string whose schema needs too
many is held to less of it.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from .._format.json_schema import Shape, count_of
from .automata import (
    ALL,
    ANY_TEXT,
    ASCII,
    DIGITS,
    WORD,
    Automaton,
    Characters,
    NoAutomaton,
    between,
    intersection,
    of_length,
    one_of,
    other_than,
)
from .patterns import of_pattern
from .tree import FreeText, Node, Rule, Rules, choice, sequence

_STRINGS_PER_GRAMMAR = 10  # all of a grammar's strings may have the states of so many of the largest

_DATE = "[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])"
_TIME = r"([01][0-9]|2[0-3]):[0-5][0-9]:([0-5][0-9]|60)(\.[0-9]+)?([Zz]|[+-][0-9]{2}:[0-9]{2})"
_FORMATS = {
    "date": f"^{_DATE}$",
    "time": f"^{_TIME}$",
    "date-time": f"^{_DATE}[Tt]{_TIME}$",
    "uuid": "^[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$",
}

_CONTROL = between("\x00", "\x1f")
_BACKSLASH = one_of("\\")
_ESCAPE_LETTERS = {"\b": "b", "\f": "f", "\n": "n", "\r": "r", "\t": "t", "/": "/", "\\": "\\", '"': '"'}
_HEX = DIGITS | between("a", "f") | between("A", "F")
_D = one_of("dD")
# What follows \u: a character of the basic plane, or a pair of surrogates. One surrogate alone is not text.
_CODE = Rule(
    choice(
        sequence(_HEX - _D, _HEX, _HEX, _HEX),
        sequence(_D, between("0", "7"), _HEX, _HEX),
        sequence(_D, one_of("89abAB"), _HEX, _HEX, "\\u", _D, one_of("cdefCDEF"), _HEX, _HEX),
    )
)

# A key with no quotes around it. Every reader of such keys takes these characters.
_KEY_START = WORD | one_of(".$@-") | ~between("\x00", "\xa0")
_BARE_KEY = Automaton((((_KEY_START, 1),), ((_KEY_START | one_of(" /"), 1),)), frozenset({1}))


class Quoting(NamedTuple):
    """What is particular to one notation's quoted strings."""

    unescaped: str  # the control characters that need no escape
    followed_by: Node  # how the text after a string begins


def is_bare_key(text: str) -> bool:
    """Whether a key that the model chooses may be this one, where keys have no quotes."""
    return bool(text) and all(character in _KEY_START for character in text)


class Strings:
    """The writer of the rules for one grammar's strings. `longest` is the greatest length that they hold one to."""

    def __init__(self, rules: Rules, longest: int) -> None:
        self._rules = rules
        self._longest = longest
        self._most_states = 2 * longest
        self._states_left = _STRINGS_PER_GRAMMAR * self._most_states
        self._automata: dict[tuple[object, ...], Automaton | None] = {}

    # Which texts are allowed

    def texts_of(self, shape: Shape) -> Automaton:
        """The texts that fit a string's shape, or more of them if that would take too many states."""
        pattern = shape.get("pattern") or _FORMATS.get(str(shape.get("format")))
        if not isinstance(pattern, str):
            pattern = ""
        least = min(count_of(shape, "minLength") or 0, self._longest)
        most = count_of(shape, "maxLength")
        if most is not None and most > self._longest:
            most = None
        for conditions in ((pattern, least, most), (pattern, 0, None), ("", least, most)):
            texts = self._rationed(self._fitting, *conditions)
            if texts:
                return texts
        return ANY_TEXT

    def keys_other_than(self, names: Iterable[str], *, bare: bool) -> Automaton | None:
        """The keys that are none of these names, or None if that would take too many states."""
        return self._rationed(self._other_keys, tuple(names), bare)

    def any_key(self, *, bare: bool) -> Automaton:
        if bare:
            return _BARE_KEY
        return ANY_TEXT

    def _fitting(self, pattern: str, least: int, most: int | None) -> Automaton:
        lengths = of_length(least, most, self._most_states)
        if not pattern:
            return lengths
        return intersection(of_pattern(pattern, self._most_states), lengths, self._most_states)

    def _other_keys(self, names: tuple[str, ...], bare: bool) -> Automaton:
        return intersection(other_than(names, self._most_states), self.any_key(bare=bare), self._most_states)

    def _rationed(self, make: Callable[..., Automaton], *arguments: object) -> Automaton | None:
        """Makes an automaton once, and counts its states against the grammar's."""
        key = (make, *arguments)
        if key not in self._automata:
            self._automata[key] = None
            with suppress(NoAutomaton):
                automaton = make(*arguments)
                if len(automaton.moves) <= self._states_left:
                    self._states_left -= len(automaton.moves)
                    self._automata[key] = automaton
        return self._automata[key]

    # How they are spelt

    def quoted(self, texts: Automaton, quote: str, quoting: Quoting) -> Node:
        """A string in quotation marks, with backslashes for escapes."""
        spell = partial(_with_escapes, quote, quoting.unescaped)
        make = partial(_states, texts, quote, spell, followed_by=quoting.followed_by)
        # xgrammar would take a hint for the whole truth, unless the rule that has it also ends another.
        return Rule(sequence(quote, self._rules.named((texts, quote, quoting), make)))

    def triple_quoted(self, quote: str, quoting: Quoting) -> Node:
        """Any of Python's long strings, in which one or two quotation marks need no escape."""

        def make() -> Node:
            start = Rule()
            spellings = [sequence(spelling, start) for spelling in _with_escapes(quote, quoting.unescaped, ALL)]
            after_two_quotes = Rule(choice(quote, *spellings))
            after_one_quote = Rule(choice(sequence(quote, after_two_quotes), *spellings))
            start.body = choice(sequence(quote, after_one_quote), *spellings)
            return start

        return sequence(quote * 3, self._rules.named((quote, "triple"), make))

    def bare(self, texts: Automaton, end: str) -> Node:
        """A text as it stands, and then `end`. No text may hold the first character of that."""
        return self._rules.named((texts, "bare", end), partial(_states, texts, end, lambda characters: [characters]))

    def raw(self, texts: Automaton, banned: Iterable[str], end: Node, padding: str = "") -> Node:
        """A text with no escapes that holds no banned string, and then its `end`.

        `padding` stands on each side of the text and is no part of it. It can be left out only of a free text, since
        in any other it would not be clear what to count.

        To follow the banned strings through each state would multiply the states. So a text is free from the first
        character that could begin one.
        """
        ban = _Ban(self._rules, banned)
        if texts == ANY_TEXT:
            return sequence(FreeText(ban.strings, ban.rule("")), end)

        def spell(characters: Characters) -> list[Node]:
            return [characters - ban.first_characters - one_of("\0")]

        def exits(characters: Characters) -> list[Node]:
            return [sequence(beginning, end) for beginning in ban.beginnings(characters)]

        make = partial(_states, texts, sequence(padding, end), spell, exits)
        return sequence(padding, self._rules.named((texts, ban.strings, end, padding), make))


def _states(
    texts: Automaton,
    end: Node,
    spell: Callable[[Characters], Iterable[Node]],
    exits: Callable[[Characters], Iterable[Node]] = lambda _: (),
    followed_by: Node = "",
) -> Node:
    """One rule for each state. `spell` gives the ways to write a character, and `exits` those that leave the states."""
    rules = [Rule(followed_by=followed_by) for _ in texts.moves]
    for state, moves in enumerate(texts.moves):
        options: list[Node] = []
        if state in texts.accepting:
            options.append(end)
        for characters, target in moves:
            options += [sequence(spelling, rules[target]) for spelling in spell(characters) if spelling]
            options += exits(characters)
        rules[state].body = choice(*options or [end])  # There are none if a state takes only what cannot be spelt.
    return rules[0]


def _with_escapes(quote: str, unescaped: str, characters: Characters) -> Iterator[Node]:
    r"""The ways to write one of the characters inside a string.

    A class that goes beyond ASCII may be written with any \u code, since few models write one.
    """
    needing_escapes = (_CONTROL - one_of(unescaped)) | _BACKSLASH | one_of(quote)
    yield characters - needing_escapes
    letters = _ESCAPE_LETTERS | {quote: quote}
    escaped = one_of(letter for character, letter in letters.items() if character in characters)
    if escaped:
        yield sequence("\\", escaped)
    controls_without_letter = _CONTROL - one_of(letters)
    if characters - ASCII or characters & controls_without_letter:
        yield sequence("\\u", _CODE)


class _Ban:
    """The rules for a text that holds none of some strings. GBNF cannot say "not".

    A state is the longest start of a banned string that the text ends with. Most characters leave it empty.
    """

    def __init__(self, rules: Rules, banned: Iterable[str]) -> None:
        strings = set(banned) - {""}
        # A string that holds another is banned with that one.
        self.strings = tuple(sorted(long for long in strings if not any(short in long for short in strings - {long})))
        self.first_characters = one_of(string[0] for string in self.strings)
        self._rules = rules

    def rule(self, state: str) -> Rule:
        return self._rules.named((self.strings, state), partial(self._body, state))

    def beginnings(self, characters: Characters) -> list[Node]:
        """The texts that begin with one of the characters, where that could also begin a banned string."""
        return self._steps("", [first for first in self._next_characters("") if first in characters])

    def _body(self, state: str) -> Node:
        characters = self._next_characters(state)
        any_other = sequence(~one_of(characters), self.rule(""))
        return choice("", any_other, *self._steps(state, characters))

    def _steps(self, state: str, characters: list[str]) -> list[Node]:
        """Each of the characters that does not finish a banned string, and the rule of the state that it leads to."""
        steps = []
        for character in characters:
            text = state + character
            if not text.endswith(self.strings):
                following = next(suffix for suffix in _suffixes(text) if self._begins_one(suffix))
                steps.append(sequence(character, self.rule(following)))
        return steps

    def _next_characters(self, state: str) -> list[str]:
        """The characters that would begin or continue a banned string."""
        characters = set()
        for suffix in _suffixes(state):
            for string in self.strings:
                if string.startswith(suffix):
                    characters.add(string[len(suffix)])
        return sorted(characters)

    def _begins_one(self, text: str) -> bool:
        return any(string.startswith(text) for string in self.strings)


def _suffixes(text: str) -> list[str]:
    """Every end of the text, from the whole of it to the empty one."""
    return [text[at:] for at in range(len(text) + 1)]
