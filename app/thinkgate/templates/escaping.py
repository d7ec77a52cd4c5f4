"""Keeps clients' text as text. An engine reads a marker anywhere in a prompt as the real thing.

Theory of operation
-------------------
To escape a word is to put a zero-width space after its first character. Words are found with any such spaces in them
ignored, and one that has a space there already always gets another. Taking one away therefore gives back the client's
own text, which `pipeline/filters.py` does to whatever the model writes.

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
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import msgspec

from thinkgate_parsers import Format, ToolCall
from thinkgate_parsers.integration import MARKER, MarkerPair, stripped

from ..core.deadline import check_time
from ..core.errors import too_costly
from .adapting import TextTurn, parsed_arguments
from .probing import AGAIN, ASK, LAST, LOOP, REPLY, SENTINEL, SYSTEM, TOOLS, Prober, calling, result

# Finds the words that mean something to a template or its model, and so must not come from a client's text.

_PUNCTUATED = r"[\[\]][~\w]{2,4}[\[\]]"  # markers such as ]~b]
_CANDIDATE = re.compile(f"{MARKER}|{_PUNCTUATED}")
_PLAINLY_CONTROL = re.compile(r"[|｜~]|^\[/?[A-Z]+_[A-Z_]+\]")
_SWITCH = re.compile(r"/\w+")


@dataclass(frozen=True, slots=True)
class TemplateWords:
    """The words that one template's escaper looks for, by where they do harm."""

    markers: frozenset[str] = frozenset()  # anywhere: they bound a turn, a result or a string, or are special tokens
    thought: frozenset[str] = frozenset()  # in the assistant's text, which is divided at them, as at </think>
    switches: frozenset[str] = frozenset()  # in tools and their results, since the template obeys them, as /no_think
    removed: tuple[str, ...] = ()  # the template deletes them, and so joins what stood on either side
    reasoning: MarkerPair | None = None


def find_words(prober: Prober, special_tokens: Collection[str]) -> TemplateWords:
    format, searched = prober.format, sorted(prober.template.searched_words)
    reasoning = set(stripped(*format.reasoning.open, *format.reasoning.close)) if format.reasoning else set()
    found = {*_turn_markers(prober), *_result_markers(prober), *prober.template.tokens.values(), *format.end}
    found |= _string_delimiters(format)
    # Reasoning markers start no turn, and people do write about them.
    markers = _escapable(found - reasoning | set(special_tokens))
    printed = {word: _printed_around(prober, word) for word in searched}
    removed = tuple(word for word in searched if re.search(r"ZQ(\w)beforeZQ\1after", printed[word]))
    switches = _escapable({*filter(_SWITCH.fullmatch, searched), *removed} - reasoning)
    evidence = prober.template.text + prober.render([ASK])
    thought = {word for word in searched if _divides_reply(printed[word])} if reasoning else set()
    if any(marker in evidence for marker in reasoning):
        thought |= reasoning
    # The escaper sees only the shorter of two words that begin alike, so that one has to be escaped everywhere.
    markers |= {word for word in _escapable(thought) | switches if any(m.startswith(word) for m in markers)}
    return TemplateWords(markers, _escapable(thought) - markers, switches - markers, removed, format.reasoning)


def _escapable(words: Iterable[str]) -> frozenset[str]:
    """Leaves out what could be ordinary text."""
    return frozenset(word for word in words if len(word) > 2 and not word[0].isalnum() and word.strip())


def _turn_markers(prober: Prober) -> set[str]:
    """What the template puts between messages, and every other token that cannot be ordinary text."""
    opening, *gaps = SENTINEL.split(prober.render([SYSTEM, ASK, REPLY, AGAIN, REPLY, LAST]))
    lines = [line for gap in gaps for line in gap.splitlines() if len(line) < 200]
    found = {*_CANDIDATE.findall("\n".join(lines)), *_CANDIDATE.findall(opening)[:2]}
    loop = prober.render([*LOOP, REPLY, AGAIN], TOOLS)
    others = [marker for marker in _CANDIDATE.findall(prober.template.text + loop) if not re.search(r"[\s'{]", marker)]
    others += _CANDIDATE.findall(loop.partition(ASK.content)[2])  # what it has printed is no scrap of Jinja
    return found | set(filter(_PLAINLY_CONTROL.search, others))


def _result_markers(prober: Prober) -> set[str]:
    """The tags around tool results. Many templates put those in a user's turn, where nothing else sets them apart."""
    asked = [ASK, calling(0, 1)]
    of_calls = set(_CANDIDATE.findall(prober.render(asked, TOOLS, generate=False).partition(ASK.content)[2]))
    after_calls = prober.render([*asked, result(0), result(1)], TOOLS).partition("ZQ1value")[2]
    around = "\n".join(line for line in SENTINEL.sub("\n", after_calls).splitlines() if len(line) < 200)
    tags = set(_CANDIDATE.findall(around)) - of_calls - set(prober.format.markers())
    with_attributes = {f"<{tag[2:-1]} " for tag in tags if tag.startswith("</")}
    return tags | {opener for opener in with_attributes if opener in around}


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
    system, user, reply, tool = (f"ZQ{role}before{word}ZQ{role}after" for role in "suat")
    turns = [TextTurn("system", system), TextTurn("user", user), calling(0, content=reply), result(0, tool)]
    return prober.render([*turns, TextTurn("assistant", reply), AGAIN], TOOLS)


def _divides_reply(printed: str) -> bool:
    """Whether the template took either of the assistant's two texts apart."""
    return len(re.findall(r"ZQabefore[^\n]{1,60}?ZQaafter", printed)) < 2


ZERO_WIDTH_SPACE = "\u200b"
WordTree = dict[str, "WordTree"]  # by each next character; an empty one is the end of a word

_SEAM = "9" + "".join(secrets.choice("012345678") for _ in range(23))  # with one 9, it cannot overlap itself
_MOST_STARTS = 500_000  # places in one text where a marker could begin; no other thread runs while they are tried
_WORD_GOES_ON = re.compile(r"[\w/>-]|\.\w", re.ASCII)
_SPELT_OUT = re.compile(r"\\u200b")
_Rule = Callable[[re.Match[str]], str]


class Escaper:
    """Escapes one template's words. It keeps no state, so that requests and threads can share it."""

    def __init__(self, words: TemplateWords) -> None:
        every = words.markers | words.thought | words.switches
        self.tree = _tree(every)
        self._patterns = [
            (first, re.compile(f"{re.escape(first)}(?=({_pattern(rests)}))")) for first, rests in self.tree.items()
        ]
        self._beginnings = frozenset(word[:size] for word in every for size in range(1, len(word)))
        self._suspect_json = _suspect_json(self.tree)
        self._longest = max(map(len, every), default=0)
        self._words = words
        self._removed = re.compile(f"({'|'.join(map(re.escape, words.removed))})")
        self._removes_others = not every.issuperset(words.removed)  # such as "\r", which the patterns do not find
        self._json_shows_words = not self._removes_others and all(
            json.dumps(c, ensure_ascii=False)[1] == c for c in self.tree
        )
        starts = {*self.tree, *(word[0] for word in words.removed)}
        self._may_change = re.compile(f"[{re.escape(''.join(starts))}]" if starts else "(?!)").search
        self._in_data = partial(self._escaped_start, words.thought - words.switches)
        self._in_reply = partial(self._escaped_start, words.switches - words.thought)
        self._markers_only = partial(self._escaped_start, words.thought | words.switches)

    def value(self, value: Any) -> Any:
        """An escaped copy of any JSON value, spelt as the model sees it in a tool's definition."""
        return _each_string(value, lambda text: self._escape(text, self._in_data))

    def reasoning(self, text: str) -> str:
        """Escaped reasoning, for a prompt that ends with it."""
        return self._escape(text, self._in_reply)

    def for_template(self, value: Any) -> Any:
        """As `value`, with seams. What the template makes of it must go through `close_seams`."""
        if self._json_shows_words and not self._suspect_json.search(text := msgspec.json.encode(value).decode()):
            return msgspec.json.decode(text)
        return _each_string(value, self._data)

    def kwarg(self, value: Any) -> Any:
        """As `for_template`, but a text may end in a reasoning marker, since kwargs set the thinking mode."""
        pair = self._words.reasoning
        for marker in stripped(*pair.open, *pair.close) if pair and isinstance(value, str) else ():
            if value.rstrip().endswith(marker):
                before, _, space = value.rpartition(marker)
                return self._data(before) + marker + space
        return self.for_template(value)

    def turn(self, turn: TextTurn) -> TextTurn:
        """An escaped turn, with seams."""
        check_time()
        content, reasoning, call_id, name = turn.content, turn.reasoning, turn.call_id, turn.name
        if turn.role != "assistant":
            content = self._seamed(content, self._in_data if turn.role == "tool" else self._in_instructions)
        elif content:
            content = self._reply(content) if reasoning else self._reply_with_thought(content)
        if self._may_change(call_id + name):
            call_id, name = self._data(call_id), self._data(name)
        reasoning, calls = reasoning and self._seamed(reasoning, self._in_reply), tuple(map(self._call, turn.calls))
        return TextTurn(turn.role, content, reasoning, calls, call_id, name)

    def close_seams(self, rendered: str) -> str:
        """Takes the seams out of a template's output, and escapes each word that lies across one."""
        if _SEAM not in rendered:
            return rendered
        pieces = rendered.split(_SEAM)
        text, seams = "".join(pieces), accumulate(map(len, pieces[:-1]))
        cuts = sorted({start + 1 for seam in seams for start in self._words_across(text, seam)})
        return ZERO_WIDTH_SPACE.join(text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True))

    def forges_marker(self, name: str, write: Callable[[str], str]) -> bool:
        """Whether a name, as `write` sets it among other text, holds a marker or a part of one."""
        escaped = self._seamed(name, self._markers_only) if self._may_change(name) else name
        return escaped != name and self.close_seams(write(escaped)) != write(name)

    def has_escaped(self, prompt: str) -> bool:
        """Whether a prompt holds an escaped word. A template that prints JSON as ASCII spells the space out."""
        text = _SPELT_OUT.sub(ZERO_WIDTH_SPACE, prompt) if "\\" in prompt else prompt
        return ZERO_WIDTH_SPACE in text and any(first + ZERO_WIDTH_SPACE in text for first in self.tree)

    def _data(self, text: str) -> str:
        return self._seamed(text, self._in_data)

    def _reply(self, text: str) -> str:
        return self._seamed(text, self._in_reply)

    def _reply_with_thought(self, text: str) -> str:
        """Some clients keep reasoning at the start of the answer. That block's markers are meant, and no others."""
        if markers := self._words.reasoning:
            for opener in stripped(*markers.open):
                if not text.lstrip().startswith(opener):
                    continue
                space, _, rest = text.partition(opener)
                for closer in stripped(*markers.close):
                    thought, found, answer = rest.partition(closer)
                    if found:
                        opening, closing = (
                            self._escape(opener, self._markers_only),
                            self._escape(closer, self._markers_only),
                        )
                        return space + opening + self._reply(thought) + closing + self._reply(answer)
        return self._reply(text)

    def _call(self, call: ToolCall) -> ToolCall:
        """An escaped call. Its arguments are searched as values too, since JSON escapes can spell a marker."""
        arguments = call.arguments
        if not self._json_shows_words or self._suspect_json.search(arguments):
            values = parsed_arguments(call)
            escaped = _each_string(values, self._reply)
            # The text may hold more than the values do: of two members with one key, only the last is kept.
            if escaped != values or self.reasoning(arguments) != arguments:
                arguments = json.dumps(escaped, ensure_ascii=False)
        if arguments is call.arguments and not self._may_change(call.id + call.name):
            return call
        return ToolCall(self._data(call.id), self._reply(call.name), arguments)

    def _escape(self, text: str, rule: _Rule) -> str:
        for _, pattern in self._patterns:
            text = pattern.sub(rule, text)
        return text

    def _seamed(self, text: str, rule: _Rule) -> str:
        if not text:
            return text
        may_end_open, may_lose_word = False, self._removes_others
        for first, pattern in self._patterns:
            if first in text:  # far quicker than a pattern
                if len(text) > _MOST_STARTS and text.count(first) > _MOST_STARTS:
                    raise too_costly(
                        f"One text may hold {first!r}, which could begin a marker, {_MOST_STARTS:,} times."
                    )
                text, found = pattern.subn(rule, text)
                may_end_open, may_lose_word = True, may_lose_word or found > 0
        if may_lose_word and any(word in text for word in self._words.removed):
            return self._with_seams_at_removed(text)
        return self._with_seam_at_end(text) if may_end_open else text

    def _with_seams_at_removed(self, text: str) -> str:
        """A seam never follows whitespace or stands first, where it would keep a template from trimming the text."""
        *pieces, last = self._removed.split(text)
        pieces[::2] = [p + _SEAM if p[-1:].strip() else self._with_seam_at_end(p) for p in pieces[::2]]
        return "".join(pieces) + self._with_seam_at_end(last)

    def _with_seam_at_end(self, text: str) -> str:
        """Adds one only if the text ends in the beginning of a word, apart from whitespace."""
        body = text.rstrip()
        for first in self.tree:
            start = body.find(first, -self._longest)
            while start >= 0:
                if body[start:] in self._beginnings:
                    return body + _SEAM + text[len(body) :]
                start = body.find(first, start + 1)
        return text

    def _words_across(self, text: str, seam: int) -> Iterable[int]:
        check_time()
        for first, pattern in self._patterns:
            start = text.find(first, max(seam - self._longest, 0), seam)
            while start >= 0:
                found = pattern.match(text, start, seam + self._longest)
                if found and found.end(1) > seam and not found[1].startswith(ZERO_WIDTH_SPACE):
                    yield start
                start = text.find(first, start + 1, seam)

    def _in_instructions(self, found: re.Match[str]) -> str:
        """The system and the user may use a switch. As a part of something longer, such as a path, it is text."""
        is_part = _WORD_GOES_ON.match(found.string, found.end(1))
        return self._in_data(found) if is_part else self._markers_only(found)

    @staticmethod
    def _escaped_start(harmless: frozenset[str], found: re.Match[str]) -> str:
        """The first character of a word that was found, and the space unless the word does no harm where it is."""
        check_time()
        return found[0] if found[0] + found[1] in harmless else found[0] + ZERO_WIDTH_SPACE


def _each_string(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    check_time()
    if isinstance(value, dict):
        return {change(key): _each_string(member, change) for key, member in value.items()}
    return [_each_string(item, change) for item in value] if isinstance(value, list) else value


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
        ((character, tree),) = tree.items()
        pattern += f"{ZERO_WIDTH_SPACE}*{re.escape(character)}"
    branches = "|".join(re.escape(character) + _pattern(rest) for character, rest in tree.items())
    return f"{pattern}{ZERO_WIDTH_SPACE}*(?:{branches})" if tree else pattern


def _suspect_json(tree: WordTree) -> re.Pattern[str]:
    """Finds where JSON text may spell a word or end a string in one. Text with no such place need not be parsed."""
    either = ZERO_WIDTH_SPACE + r'\s"\\'
    starts = [f"{re.escape(first)}(?:[{re.escape(''.join(rests))}{either}]|$)" for first, rests in tree.items()]
    return re.compile("|".join([r"\\u", *starts]))
