"""Keeps clients' text as text. An engine reads a marker anywhere in a prompt as the real thing.

Theory of operation
-------------------
To escape a word is to put a zero-width space after its first character. Words are found with any such spaces in them
ignored, and one that has a space there already always gets another. Taking one away therefore gives back the client's
own text, which `pipeline/filters.py` does to whatever the model writes.

`find_words` probes a template for the words that mean something to it or to its model, and an `Escaper` escapes them.
Some words do harm anywhere, and others only in one kind of text.

A marker can also come together while the template renders: from the end of one text and the start of the next, or
around a word that the template removes. Whether it will is not known beforehand, so a seam is put at each such place.
A seam is a random number, which passes through a template unchanged. Afterwards the seams are taken out, and a word
that lies across one is escaped.

Example
-------
`~` stands for the space and `#` for a seam. The template removes `/think`.

    the client sends     the template gets     the model sees     the client gets back
    <|end|>              <~|end|>              <~|end|>           <|end|>
    <~|end|>             <~~|end|>             <~~|end|>          <~|end|>
    <|end/think|>        <|end#/think|>        <~|end|>           <|end|>
    a <                  a <#                  a <                a <
"""

import json
import re
import secrets
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import msgspec

from thinkgate_parsers import Format, ToolCall
from thinkgate_parsers.integration import MARKER, MarkerPair, stripped

from ..core.deadline import check_time
from ..core.errors import too_costly
from .adapting import TextTurn, parsed_arguments
from .probing import AGAIN, ASK, LAST, LOOP, REPLY, SENTINEL, SYSTEM, TOOLS, Prober, calling, result

ZERO_WIDTH_SPACE = "\u200b"
_SPACE_IN_ASCII_JSON = re.compile(r"\\u200b")
_SEAM = "9" + "".join(secrets.choice("012345678") for _ in range(23))  # with one 9, it cannot overlap itself
_MOST_STARTS = 500_000  # places in one text where a marker could begin; no other thread runs while they are tried
_WORD_GOES_ON = re.compile(r"[\w/>-]|\.\w", re.ASCII)

_PUNCTUATED = r"[\[\]][~\w]{2,4}[\[\]]"  # markers such as ]~b]
_CANDIDATE = re.compile(f"{MARKER}|{_PUNCTUATED}")
_PLAINLY_CONTROL = re.compile(r"[|｜~]|^\[/?[A-Z]+_[A-Z_]+\]")
_SCRAP_OF_JINJA = re.compile(r"[\s'{]")
_SWITCH = re.compile(r"/\w+")
_PROSE_LENGTH = 200  # a line this long is a template's own prose, which may name any tag
# What may become of "ZQ<role>before<word>ZQ<role>after"
_WORD_REMOVED = re.compile(r"ZQ(\w)beforeZQ\1after")
_REPLY_INTACT = re.compile(r"ZQabefore[^\n]{1,60}?ZQaafter")

WordTree = dict[str, "WordTree"]  # by each next character; an empty one is the end of a word
_Rule = Callable[[re.Match[str]], str]  # gives what to put in place of the first character of a word that was found


@dataclass(frozen=True, slots=True)
class TemplateWords:
    """The words that one template's escaper looks for, by where they do harm."""

    markers: frozenset[str] = frozenset()  # anywhere: they bound a turn, a result or a string, or are special tokens
    thought: frozenset[str] = frozenset()  # in the assistant's text, which is divided at them, as at </think>
    switches: frozenset[str] = frozenset()  # in tools and their results, since the template obeys them, as /no_think
    removed: tuple[str, ...] = ()  # the template deletes them, and so joins what stood on either side
    reasoning: MarkerPair | None = None


class Escaper:
    """Escapes one template's words. It keeps no state, so that requests and threads can share it.

    There is a rule for each kind of text, which escapes the markers and what else does harm there:

        data            tools, their results and kwargs     the switches
        reply           all that the assistant wrote        the words that divide reasoning from an answer
        instructions    system and user text                a switch, if it is a part of something longer
    """

    def __init__(self, words: TemplateWords) -> None:
        self._words = words
        self._data_rule = partial(_escape_unless, words.thought - words.switches)
        self._reply_rule = partial(_escape_unless, words.switches - words.thought)
        self._markers_rule = partial(_escape_unless, words.thought | words.switches)

        every_word = words.markers | words.thought | words.switches
        self.tree = _tree(every_word)
        self._longest = max(map(len, every_word), default=0)
        self._beginnings = _beginnings(every_word)
        # A pattern matches only a word's first character, and its group has the rest. So words may overlap.
        self._patterns = [
            (first, re.compile(f"{re.escape(first)}(?=({_pattern(rests)}))")) for first, rests in self.tree.items()
        ]
        self._removed = re.compile(f"({'|'.join(map(re.escape, words.removed))})")
        self._removes_others = not every_word.issuperset(words.removed)  # such as "\r", which the patterns do not find

        # Most text needs no change. These find that out cheaply.
        first_characters = {*self.tree, *(word[0] for word in words.removed)}
        self._may_change = _any_of(first_characters).search
        self._suspect_json = _suspect_json(self.tree)
        is_verbatim_in_json = all(json.dumps(first, ensure_ascii=False) == f'"{first}"' for first in self.tree)
        self._json_shows_words = is_verbatim_in_json and not self._removes_others

    # Text that no template will see, and so needs no seams

    def value(self, value: Any) -> Any:
        """An escaped copy of any JSON value, spelt as the model sees it in a tool's definition."""
        return _each_string(value, lambda text: self._escape(text, self._data_rule))

    def reasoning(self, text: str) -> str:
        """Escaped reasoning, for a prompt that ends with it."""
        return self._escape(text, self._reply_rule)

    # Text for a template. What the template makes of it must go through `close_seams`.

    def turn(self, turn: TextTurn) -> TextTurn:
        """An escaped turn, with seams."""
        check_time()
        content = turn.content
        reasoning = turn.reasoning
        if turn.role == "tool":
            content = self._seamed(content, self._data_rule)
        elif turn.role != "assistant":
            content = self._seamed(content, self._instructions_rule)
        elif reasoning:
            content = self._seamed(content, self._reply_rule)
        elif content:
            content = self._reply_with_reasoning(content)
        if reasoning:
            reasoning = self._seamed(reasoning, self._reply_rule)

        call_id = turn.call_id
        name = turn.name
        if self._may_change(call_id + name):
            call_id = self._data(call_id)
            name = self._data(name)
        calls = turn.calls
        if calls:
            calls = tuple(map(self._call, calls))
        return TextTurn(turn.role, content, reasoning, calls, call_id, name, turn.is_note)

    def for_template(self, value: Any) -> Any:
        """As `value`, with seams."""
        if self._json_shows_words:
            text = msgspec.json.encode(value).decode()
            if not self._suspect_json.search(text):
                return msgspec.json.decode(text)  # the quickest way to a copy
        return _each_string(value, self._data)

    def kwarg(self, value: Any) -> Any:
        """As `for_template`, but a text may end in a reasoning marker, since kwargs set the thinking mode."""
        markers = self._words.reasoning
        if markers and isinstance(value, str):
            for marker in stripped(*markers.open, *markers.close):
                if value.rstrip().endswith(marker):
                    before, _, space = value.rpartition(marker)
                    return self._data(before) + marker + space
        return self.for_template(value)

    def close_seams(self, rendered: str) -> str:
        """Takes the seams out of a template's output, and escapes each word that lies across one."""
        if _SEAM not in rendered:
            return rendered
        pieces = rendered.split(_SEAM)
        text = "".join(pieces)
        word_starts: set[int] = set()
        for seam in accumulate(map(len, pieces[:-1])):
            word_starts.update(self._words_across(text, seam))
        cuts = [0, *(start + 1 for start in sorted(word_starts)), len(text)]
        return ZERO_WIDTH_SPACE.join(text[start:end] for start, end in pairwise(cuts))

    # Questions

    def forges_marker(self, name: str, write: Callable[[str], str]) -> bool:
        """Whether a name, as `write` sets it among other text, holds a marker or a part of one."""
        if not self._may_change(name):
            return False
        escaped = self._seamed(name, self._markers_rule)
        return escaped != name and self.close_seams(write(escaped)) != write(name)

    def has_escaped(self, prompt: str) -> bool:
        """Whether a prompt holds an escaped word. A template that prints JSON as ASCII spells the space out."""
        if "\\" in prompt:
            prompt = _SPACE_IN_ASCII_JSON.sub(ZERO_WIDTH_SPACE, prompt)
        if ZERO_WIDTH_SPACE not in prompt:
            return False
        return any(first + ZERO_WIDTH_SPACE in prompt for first in self.tree)

    # Each kind of text

    def _data(self, text: str) -> str:
        return self._seamed(text, self._data_rule)

    def _reply(self, text: str) -> str:
        return self._seamed(text, self._reply_rule)

    def _instructions_rule(self, found: re.Match[str]) -> str:
        """The system and the user may use a switch. As a part of something longer, such as a path, it is text."""
        if _WORD_GOES_ON.match(found.string, found.end(1)):
            return self._data_rule(found)
        return self._markers_rule(found)

    def _reply_with_reasoning(self, text: str) -> str:
        """Some clients keep reasoning at the start of the answer. That block's markers are meant, and no others."""
        markers = self._words.reasoning
        if not markers:
            return self._reply(text)
        for opener in stripped(*markers.open):
            if not text.lstrip().startswith(opener):
                continue
            space, _, rest = text.partition(opener)
            for closer in stripped(*markers.close):
                reasoning, found, answer = rest.partition(closer)
                if found:
                    opening = self._escape(opener, self._markers_rule)
                    closing = self._escape(closer, self._markers_rule)
                    return space + opening + self._reply(reasoning) + closing + self._reply(answer)
        return self._reply(text)

    def _call(self, call: ToolCall) -> ToolCall:
        """An escaped call. Its arguments are searched as values too, since JSON escapes can spell a marker."""
        arguments = call.arguments
        if not self._json_shows_words or self._suspect_json.search(arguments):
            values = parsed_arguments(call)
            escaped = _each_string(values, self._reply)
            # The text may hold more than the values do: of two members with one key, only the last is kept.
            if escaped != values or self._escape(arguments, self._reply_rule) != arguments:
                arguments = json.dumps(escaped, ensure_ascii=False)
        if arguments is call.arguments and not self._may_change(call.id + call.name):
            return call
        return ToolCall(self._data(call.id), self._reply(call.name), arguments)

    # Spaces and seams

    def _escape(self, text: str, rule: _Rule) -> str:
        for _, pattern in self._patterns:
            text = pattern.sub(rule, text)
        return text

    def _seamed(self, text: str, rule: _Rule) -> str:
        """As `_escape`, with a seam wherever the template could complete a word."""
        if not text:
            return text
        may_end_in_word = False
        may_have_removed_word = self._removes_others
        for first, pattern in self._patterns:
            if first not in text:  # far quicker than a pattern
                continue
            if len(text) > _MOST_STARTS and text.count(first) > _MOST_STARTS:
                raise too_costly(f"One text may hold {first!r}, which could begin a marker, {_MOST_STARTS:,} times.")
            text, found = pattern.subn(rule, text)
            may_end_in_word = True
            if found:
                may_have_removed_word = True
        if may_have_removed_word and any(word in text for word in self._words.removed):
            return self._with_seams_at_removed(text)
        if may_end_in_word:
            return self._with_seam_at_end(text)
        return text

    def _with_seams_at_removed(self, text: str) -> str:
        """Adds a seam before each word that the template removes.

        A seam never follows whitespace or stands first, where it would keep a template from trimming the text.
        """
        *pieces, last = self._removed.split(text)  # every second one is a removed word
        for at in range(0, len(pieces), 2):
            before = pieces[at]
            if before and not before[-1].isspace():
                pieces[at] = before + _SEAM
            else:
                pieces[at] = self._with_seam_at_end(before)
        return "".join(pieces) + self._with_seam_at_end(last)

    def _with_seam_at_end(self, text: str) -> str:
        """Adds a seam only if the text ends in the beginning of a word, apart from whitespace."""
        body = text.rstrip()
        for first in self.tree:
            start = body.find(first, -self._longest)
            while start >= 0:
                if body[start:] in self._beginnings:
                    return body + _SEAM + text[len(body) :]
                start = body.find(first, start + 1)
        return text

    def _words_across(self, text: str, seam: int) -> Iterator[int]:
        """The start of each word that lies across this position, and is not escaped already."""
        check_time()
        for first, pattern in self._patterns:
            start = text.find(first, max(seam - self._longest, 0), seam)
            while start >= 0:
                found = pattern.match(text, start, seam + self._longest)
                if found and found.end(1) > seam and not found[1].startswith(ZERO_WIDTH_SPACE):
                    yield start
                start = text.find(first, start + 1, seam)


def _escape_unless(harmless: frozenset[str], found: re.Match[str]) -> str:
    """The first character of a word that was found, and the space unless the word does no harm where it is."""
    check_time()
    first = found[0]
    if first + found[1] in harmless:
        return first
    return first + ZERO_WIDTH_SPACE


def _each_string(value: Any, change: Callable[[str], str]) -> Any:
    """A copy of a JSON value, with each of its strings and keys changed."""
    if isinstance(value, str):
        return change(value)
    check_time()
    if isinstance(value, dict):
        return {change(key): _each_string(member, change) for key, member in value.items()}
    if isinstance(value, list):
        return [_each_string(item, change) for item in value]
    return value


# Patterns for a set of words


def _tree(words: Iterable[str]) -> WordTree:
    """The words as a tree. One that begins with another is left out, since the shorter one's space breaks both."""
    root: WordTree = {}
    for word in sorted(words, key=len, reverse=True):
        node = root
        for character in word:
            node = node.setdefault(character, {})
        node.clear()
    return root


def _pattern(tree: WordTree) -> str:
    """A regular expression for the tree's words, with any number of spaces before each character."""
    pattern = ""
    while len(tree) == 1:
        character, tree = next(iter(tree.items()))
        pattern += f"{ZERO_WIDTH_SPACE}*{re.escape(character)}"
    if not tree:
        return pattern
    branches = "|".join(re.escape(character) + _pattern(rest) for character, rest in tree.items())
    return f"{pattern}{ZERO_WIDTH_SPACE}*(?:{branches})"


def _beginnings(words: Iterable[str]) -> set[str]:
    """Every text that one of the words begins with, short of the whole word."""
    beginnings: set[str] = set()
    for word in words:
        beginnings.update(word[:size] for size in range(1, len(word)))
    return beginnings


def _any_of(characters: set[str]) -> re.Pattern[str]:
    if not characters:
        return re.compile("(?!)")  # it matches nothing
    return re.compile(f"[{re.escape(''.join(characters))}]")


def _suspect_json(tree: WordTree) -> re.Pattern[str]:
    """Finds where JSON text may spell a word or end a string in one. Text with no such place need not be parsed."""
    after_any_first = ZERO_WIDTH_SPACE + r'\s"\\'
    places = [r"\\u"]
    for first, rests in tree.items():
        second = re.escape("".join(rests)) + after_any_first
        places.append(f"{re.escape(first)}(?:[{second}]|$)")
    return re.compile("|".join(places))


# Finding a template's words


def find_words(prober: Prober, special_tokens: Collection[str]) -> TemplateWords:
    """The words that mean something to a template or its model, and so must not come from a client's text."""
    format = prober.format
    reasoning: set[str] = set()
    if format.reasoning:
        reasoning.update(stripped(*format.reasoning.open, *format.reasoning.close))

    found = _turn_markers(prober) | _result_markers(prober) | _string_delimiters(format)
    found.update(prober.template.tokens.values(), format.end)
    found -= reasoning  # these start no turn, and people do write about them
    found.update(special_tokens)
    markers = _escapable(found)

    # What the template does with each word that it searches for
    printed = {word: _printed_around(prober, word) for word in sorted(prober.template.searched_words)}
    removed = tuple(word for word, prompt in printed.items() if _WORD_REMOVED.search(prompt))
    obeyed = {word for word in printed if _SWITCH.fullmatch(word)}
    switches = _escapable(obeyed.union(removed) - reasoning)
    dividers: set[str] = set()
    if reasoning:
        dividers.update(word for word, prompt in printed.items() if _divides_reply(prompt))
    evidence = prober.template.text + prober.render([ASK])
    if any(marker in evidence for marker in reasoning):
        dividers |= reasoning
    thought = _escapable(dividers)

    # The escaper sees only the shorter of two words that begin alike, so that one has to be escaped everywhere.
    markers |= {word for word in thought | switches if any(marker.startswith(word) for marker in markers)}
    return TemplateWords(markers, thought - markers, switches - markers, removed, format.reasoning)


def _escapable(words: Iterable[str]) -> frozenset[str]:
    """Leaves out what could be ordinary text."""
    return frozenset(word for word in words if len(word) > 2 and not word[0].isalnum() and word.strip())


def _turn_markers(prober: Prober) -> set[str]:
    """What the template puts between messages, and every other token that cannot be ordinary text."""
    opening, *gaps = SENTINEL.split(prober.render([SYSTEM, ASK, REPLY, AGAIN, REPLY, LAST]))
    markers = set(_CANDIDATE.findall(_without_prose("\n".join(gaps))))
    markers.update(_CANDIDATE.findall(opening)[:2])  # a default system text may follow these

    loop = prober.render([*LOOP, REPLY, AGAIN], TOOLS)
    others = [word for word in _CANDIDATE.findall(prober.template.text + loop) if not _SCRAP_OF_JINJA.search(word)]
    others += _CANDIDATE.findall(_after(ASK.content, loop))  # what it has printed there is no scrap of Jinja
    markers.update(filter(_PLAINLY_CONTROL.search, others))
    return markers


def _result_markers(prober: Prober) -> set[str]:
    """The tags around tool results. Many templates put those in a user's turn, where nothing else sets them apart."""
    turns = [ASK, calling(0, 1)]
    around_calls = _after(ASK.content, prober.render(turns, TOOLS, generate=False))
    after_calls = _after("ZQ1value", prober.render([*turns, result(0), result(1)], TOOLS))
    around_results = _without_prose(SENTINEL.sub("\n", after_calls))
    tags = set(_CANDIDATE.findall(around_results))
    tags.difference_update(_CANDIDATE.findall(around_calls), prober.format.markers())
    # An opening tag with attributes is found from its closing tag: "<result " from "</result>".
    openers = {f"<{tag[2:-1]} " for tag in tags if tag.startswith("</")}
    return tags | {opener for opener in openers if opener in around_results}


def _string_delimiters(format: Format) -> set[str]:
    """What ends a string in a notation that has no way to write that word inside one, such as <|"|>."""
    arguments = format.arguments
    if arguments.tagged and arguments.tagged.verbatim:
        return set(stripped(*arguments.tagged.verbatim.close))
    if arguments.literal.escapes == "none":
        return set(stripped(*arguments.literal.quotes))
    return set()


def _printed_around(prober: Prober, word: str) -> str:
    """The prompt for a conversation in which every message holds the word."""
    system, user, reply, tool = (f"ZQ{role}before{word}ZQ{role}after" for role in ("s", "u", "a", "t"))
    turns = [TextTurn("system", system), TextTurn("user", user), calling(0, content=reply), result(0, tool)]
    return prober.render([*turns, TextTurn("assistant", reply), AGAIN], TOOLS)


def _divides_reply(printed: str) -> bool:
    """Whether the template took either of the assistant's two texts apart."""
    return len(_REPLY_INTACT.findall(printed)) < 2


def _after(sentinel: str, prompt: str) -> str:
    _, _, rest = prompt.partition(sentinel)
    return rest


def _without_prose(text: str) -> str:
    return "\n".join(line for line in text.splitlines() if len(line) < _PROSE_LENGTH)
