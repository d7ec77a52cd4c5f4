"""Filters between the parser and the client. Each passes events on until it has stopped, and none after that."""

import json
import re
from collections import deque
from typing import Protocol

from thinkgate_parsers import CallAbort, CallArguments, CallEnd, CallStart, Event, Reasoning, Text
from thinkgate_parsers.integration import MarkerSet, MessageStart

from ..core.prompt import Prompt
from ..core.request import Request
from ..templates.escaping import ZERO_WIDTH_SPACE, WordTree
from ..templates.profile import TemplateProfile

# Takes the gateway's escapes out of what the model writes, so that text which it copies comes back exact.
#
# `templates/escaping.py` explains the escape. One space goes wherever it follows the first character of a word. Text is
# held back only from such a space, and only until it is known whether the rest of the word follows.

_PLAIN_PIECE = re.compile(f"{ZERO_WIDTH_SPACE}|[^{ZERO_WIDTH_SPACE}]+")
_JSON_PIECE = re.compile(
    rf"""(?P<escape>\\u[0-9a-fA-F]{{4}}|\\["\\/bfnrt])
       | (?P<unfinished>\\(?:u[0-9a-fA-F]{{0,3}})?\Z)
       | [^\\{ZERO_WIDTH_SPACE}]+ | .""",
    re.VERBOSE,
)
_Fragment = Reasoning | Text | CallArguments


class Unescape:
    """The filter that restores reasoning, answer and calls. It never stops a reply."""

    stopped = False

    def __init__(self, words: WordTree, *, answers_in_json: bool) -> None:
        self._words, self._answers_in_json = words, answers_in_json
        self._run: tuple[type[_Fragment], RestoredText] | None = None  # of fragments of one kind

    def apply(self, events: list[Event], *, final: bool) -> list[Event]:
        passed: list[Event] = []
        for event in events:
            if self._run and self._run[0] is not type(event):
                passed += self._end_run()
            if isinstance(event, _Fragment) and not isinstance(event, MessageStart):
                passed += self._restored(event)
            elif isinstance(event, CallStart):
                name = RestoredText(self._words, is_json=False)
                passed.append(CallStart(event.id, name.feed(event.name) + name.finish()))
            else:
                passed.append(event)
        return passed + self._end_run() if final else passed

    def _restored(self, fragment: _Fragment) -> list[Event]:
        kind = type(fragment)
        if not self._run:
            is_json = kind is CallArguments or (kind is Text and self._answers_in_json)
            self._run = kind, RestoredText(self._words, is_json=is_json)
        text = self._run[1].feed(fragment.text)
        return [kind(text)] if text else []

    def _end_run(self) -> list[Event]:
        run, self._run = self._run, None
        return [run[0](text)] if run and (text := run[1].finish()) else []


class RestoredText:
    """One text, restored as its fragments arrive. In JSON, any character may be written as an escape."""

    def __init__(self, words: WordTree, *, is_json: bool) -> None:
        self._words, self._is_json = words, is_json
        self._previous = ""  # the last character that was passed on
        self._unfinished = ""  # the start of a JSON escape
        self._held: list[tuple[str, str]] = []  # pieces from a space on, each as it is written and as it is read
        self._rest: WordTree = {}  # what has to follow them, to make a word

    def feed(self, fragment: str) -> str:
        if self._is_json:
            return self._read(self._json_pieces(fragment))
        return self._read(deque((piece, piece) for piece in _PLAIN_PIECE.findall(fragment)))

    def finish(self) -> str:
        passed = ""
        while self._held:  # a shorter word may still stand inside the unfinished one
            pieces = deque[tuple[str, str]]()
            passed += self._release(pieces) + self._read(pieces)
        return passed + self._unfinished

    def _json_pieces(self, fragment: str) -> deque[tuple[str, str]]:
        text, self._unfinished = self._unfinished + fragment, ""
        pieces = deque[tuple[str, str]]()
        for piece in _JSON_PIECE.finditer(text):
            if piece["unfinished"]:
                self._unfinished = piece[0]
            else:
                pieces.append((piece[0], json.loads(f'"{piece[0]}"') if piece["escape"] else piece[0]))
        return pieces

    def _read(self, pieces: deque[tuple[str, str]]) -> str:
        passed: list[str] = []
        while pieces:
            written, read = piece = pieces.popleft()
            if self._held:
                self._held.append(piece)
                if (is_word := self._completes_word(read)) is not None:
                    space = self._release(pieces)
                    passed.append("" if is_word else space)
            elif read == ZERO_WIDTH_SPACE and self._previous in self._words:
                self._held, self._rest = [piece], self._words[self._previous]
            else:
                passed.append(written)
                self._previous = read[-1]
        return "".join(passed)

    def _completes_word(self, text: str) -> bool | None:
        """None while it is too soon to say."""
        for character in "" if text == ZERO_WIDTH_SPACE else text:
            if character not in self._rest:
                return False
            self._rest = self._rest[character]
            if not self._rest:
                return True
        return None

    def _release(self, pieces: deque[tuple[str, str]]) -> str:
        """Gives the held space, and puts what followed it back among the pieces, since it may hold another word."""
        (space, _), *following = self._held
        pieces.extendleft(reversed(following))
        self._held, self._previous = [], ZERO_WIDTH_SPACE
        return space


# Takes a JSON answer out of the Markdown code fence that models like to put it in.

_OPENING = re.compile(r"\s*```[a-zA-Z]*\s*(?=[^\sa-zA-Z])|\s*```[a-zA-Z]*[ \t]*\n\s*(?=\S)")
_MAY_OPEN = re.compile(r"\s*(?:`{0,2}|```[a-zA-Z]*\s*)")
_LONGEST_OPENING = 256


class Unfence:
    """A filter for an answer that must be JSON. It drops a fence that the answer begins with, and that fence's end."""

    stopped = False

    def __init__(self) -> None:
        self._is_fenced: bool | None = None
        self._held = ""

    def apply(self, events: list[Event], *, final: bool) -> list[Event]:
        passed: list[Event] = []
        for event in events:
            passed += self._add(event.text) if type(event) is Text else [*self._flush(), event]
        return passed + self._flush() if final else passed

    def _add(self, text: str) -> list[Event]:
        text, self._held = self._held + text, ""
        if self._is_fenced is None:
            if len(text) < _LONGEST_OPENING and _MAY_OPEN.fullmatch(text):
                self._held = text
                return []
            opening = _OPENING.match(text)
            self._is_fenced, text = bool(opening), text[opening.end() if opening else 0 :]
        if self._is_fenced:
            kept = max(len(text.rstrip("` \t\r\n")), len(text) - _LONGEST_OPENING)
            text, self._held = text[:kept], text[kept:]
        return [Text(text)] if text else []

    def _flush(self) -> list[Event]:
        text, self._held = self._held, ""
        return [Text(text)] if text and not (self._is_fenced and text.strip() in ("", "```")) else []


class Filter(Protocol):
    """A stage between the parser and the client."""

    stopped: bool

    def apply(self, events: list[Event], *, final: bool) -> list[Event]:
        """`final` says that no more events will come, so nothing may be held back."""
        ...


def filters_for(request: Request, profile: TemplateProfile, prompt: Prompt) -> list[Filter]:
    """One choice's filters, in order. Escapes go first, so that a stop string is found as the client spelt it."""
    filters: list[Filter] = []
    if prompt.escaped:
        filters.append(Unescape(profile.escaper.tree, answers_in_json=request.answer_schema is not None))
    if request.stop:
        filters.append(StopStrings(request.stop))
    if request.tools and not request.tool_choice.parallel:
        filters.append(OneCall())
    return filters


class StopStrings:
    """Stops at one of the client's stop strings, in the answer alone. No part of one is ever passed on."""

    def __init__(self, strings: tuple[str, ...]) -> None:
        self._strings = MarkerSet(strings)
        self._held = self.found = ""
        self.stopped = False

    def apply(self, events: list[Event], *, final: bool) -> list[Event]:
        passed: list[Event] = []
        for event in events:
            if type(event) is Text:
                self._held += event.text
            passed += self._release(final=type(event) is not Text)
            if not (self.stopped or type(event) is Text):
                passed.append(event)
        return passed + self._release(final=True) if final else passed

    def _release(self, *, final: bool) -> list[Event]:
        if self.stopped:
            return []
        end, self.found = self._strings.find(self._held, 0, final)
        text, self._held, self.stopped = self._held[:end], self._held[end:], bool(self.found)
        return [Text(text)] if text else []


class OneCall:
    """Stops after the first call that the client sees, even a malformed one."""

    def __init__(self) -> None:
        self._started = self.stopped = False

    def apply(self, events: list[Event], *, final: bool) -> list[Event]:
        if self.stopped:
            return []
        for at, event in enumerate(events):
            self._started |= isinstance(event, CallStart)
            if self._started and event in (CallEnd(), CallAbort(cut=False)):
                self.stopped = True
                return events[: at + 1]
        return events


class TextBesideCalls:
    """Makes reasoning of the text beside a call, where the answer must be JSON. The SDKs parse all of a reply's text.

    Text before the first call is held back by the reader, which sets `is_calling` as it lets that through.
    """

    def __init__(self) -> None:
        self.is_calling = False
        self._gap = ""  # what parts the text from the reasoning before it

    def apply(self, events: list[Event]) -> list[Event]:
        passed: list[Event] = []
        for event in events:
            self.is_calling |= isinstance(event, CallStart)
            if not (self.is_calling and isinstance(event, Text)):
                self._gap = "\n" if isinstance(event, Reasoning | CallStart) else self._gap
                passed.append(event)
            elif event.text:
                passed.append(Reasoning(self._gap + event.text))
                self._gap = ""
        return passed
