"""Finds the words that mean something to a template or its model, and so must not come from a client's text."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from thinkgate_parsers import Format
from thinkgate_parsers.integration import MARKER, MarkerPair, stripped

from .parts import TextTurn
from .probing import AGAIN, ASK, LAST, LOOP, REPLY, SENTINEL, SYSTEM, TOOLS, Prober, calling, result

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
