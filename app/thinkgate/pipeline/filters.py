"""Filters that stand between the parser and the client.

A filter takes events and passes events on. It may change them, and may hold some back until it knows more, but it
never reorders them. A filter may also stop the reply, and it passes nothing on after that.
"""

import json
import re
from collections import deque
from typing import NamedTuple, Protocol

from thinkgate_parsers import CallAbort, CallArguments, CallEnd, CallStart, Event, Reasoning, Text
from thinkgate_parsers.integration import MarkerSet, MessageStart

from ..core.events import Event as ReplyEvent
from ..core.events import Finish
from ..core.prompt import Prompt
from ..core.request import Request
from ..templates.escaping import ZERO_WIDTH_SPACE, WordTree
from ..templates.profile import TemplateProfile

_Fragment = Reasoning | Text | CallArguments

_BETWEEN_THOUGHTS = "\n\n"  # those of two attempts

# The start of a code fence, up to the first character of what it holds; and any text that may yet become one.
_FENCE_OPENING = re.compile(r"\s*```[a-zA-Z]*\s*(?=[^\sa-zA-Z])|\s*```[a-zA-Z]*[ \t]*\n\s*(?=\S)")
_PARTIAL_FENCE_OPENING = re.compile(r"\s*(?:`{0,2}|```[a-zA-Z]*\s*)")
_LONGEST_FENCE = 256  # characters that are held back, at either end of the answer

# These divide a text so that each zero-width space, and each of JSON's escapes, is a piece of its own.
_PLAIN_PIECE = re.compile(f"{ZERO_WIDTH_SPACE}|[^{ZERO_WIDTH_SPACE}]+")
_JSON_PIECE = re.compile(
    rf"""(?P<escape>\\u[0-9a-fA-F]{{4}}|\\["\\/bfnrt])
       | (?P<unfinished>\\(?:u[0-9a-fA-F]{{0,3}})?\Z)
       | [^\\{ZERO_WIDTH_SPACE}]+ | .""",
    re.VERBOSE,
)


class Filter(Protocol):
    """One stage between the parser and the client."""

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
    if request.answer_schema:
        filters.append(Unfence())
    if request.answer_schema and request.callable_tools:
        filters.append(MarkIds(request.answer_schema.id_mark))
    return filters


class FilterChain:
    """All the filters of one choice. It also notes what came out of them, which is what the client was given."""

    def __init__(self, request: Request, profile: TemplateProfile, prompt: Prompt, forbidden: frozenset[str]) -> None:
        self._filters = filters_for(request, profile, prompt)
        self._beside_calls: TextBesideCalls | None = None
        if request.answer_schema and request.callable_tools:
            self._beside_calls = TextBesideCalls()
            self._filters.insert(0, self._beside_calls)
        self.guard: CallGuard | None = None
        if forbidden:
            self.guard = CallGuard(forbidden)
            self._filters.insert(0, self.guard)
        self._has_call = False
        self.failed_calls: list[str] = []  # why each one failed
        self.finish_reason = ""  # once the choice has finished
        self.recorded: list[Event] | None = None  # every event, if the request is recorded
        if request.recorded:
            self.recorded = []

    def apply(self, events: list[Event], passed: list[ReplyEvent], *, final: bool = False) -> bool:
        """Appends to `passed` what comes through all the filters. Returns whether one has stopped the reply."""
        has_stopped = False
        for stage in self._filters:
            events = stage.apply(events, final=final)
            if stage.stopped:
                has_stopped = True
        for event in events:
            if type(event) is CallStart:
                self._has_call = True
            elif type(event) is CallAbort:
                self.failed_calls.append("cut" if event.cut else "malformed")
        if self.recorded is not None:
            self.recorded += events
        passed += events
        return has_stopped

    def expect_call(self) -> None:
        """Says that the text which comes next stands before a call."""
        if self._beside_calls:
            self._beside_calls.is_calling = True

    @property
    def needs_attempt(self) -> bool:
        """Whether the reply has to be attempted again, since nothing but a forbidden call has stopped it."""
        is_only_stop = sum(stage.stopped for stage in self._filters) == 1
        return self.guard is not None and self.guard.needs_attempt and is_only_stop

    def begin_attempt(self, forbidden: frozenset[str]) -> None:
        assert self.guard
        self.guard.begin_attempt(forbidden)
        if self._beside_calls:
            self._beside_calls.is_calling = False

    def finish(self, *, is_cut: bool) -> Finish:
        """The choice's last event. A reply that a filter stopped is whole, even if the engine's text was cut later."""
        stop_string = "".join([stage.found for stage in self._filters if isinstance(stage, StopStrings)])
        if is_cut and not any(stage.stopped for stage in self._filters):
            finish = Finish("length")
        elif self._has_call:
            finish = Finish("tool_calls", stop_string)
        else:
            finish = Finish("stop", stop_string)
        self.finish_reason = finish.reason
        return finish


class CallGuard:
    """Stops at a call that `tool_choice` forbids. It serves all the attempts of one choice: see `attempt.py`."""

    def __init__(self, forbidden: frozenset[str]) -> None:
        self._forbidden = forbidden
        self._texts: list[str] = []
        self._has_call = False
        self._separator = ""  # what parts this attempt's reasoning from the last one's
        self.has_reasoning = False
        self.stopped = False
        self.refused: list[str] = []  # the name of each call that it has stopped

    @property
    def needs_attempt(self) -> bool:
        """Whether it has stopped a reply that cannot end there."""
        return self.stopped and not self._has_call

    @property
    def text(self) -> str:
        """The answer that it has passed on so far."""
        return "".join(self._texts)

    def begin_attempt(self, forbidden: frozenset[str]) -> None:
        self._forbidden = forbidden
        self.stopped = False
        if self.has_reasoning:
            self._separator = _BETWEEN_THOUGHTS

    def see(self, name: str) -> None:
        """Stops if the tool is forbidden. A call whose events the parser holds back can be shown to it early."""
        if name in self._forbidden and not self.stopped:
            self.stopped = True
            self.refused.append(name)

    def apply(self, events: list[Event], *, final: bool) -> list[Event]:
        passed: list[Event] = []
        for event in events:
            if isinstance(event, CallStart):
                self.see(event.name)
            if self.stopped:
                break
            if isinstance(event, Reasoning):
                event = Reasoning(self._separator + event.text)
                self._separator = ""
                self.has_reasoning = True
            elif isinstance(event, Text):
                self._texts.append(event.text)
            elif isinstance(event, CallStart):
                self._has_call = True
            passed.append(event)
        return passed


class StopStrings:
    """Stops at one of the client's stop strings, in the answer alone. No part of one is ever passed on."""

    def __init__(self, strings: tuple[str, ...]) -> None:
        self._strings = MarkerSet(strings)
        self._held = ""  # text that may be the start of a stop string
        self.found = ""
        self.stopped = False

    def apply(self, events: list[Event], *, final: bool) -> list[Event]:
        passed: list[Event] = []
        for event in events:
            if type(event) is Text:
                self._held += event.text
                passed += self._release(final=False)
            else:
                passed += self._release(final=True)  # A stop string cannot go on beyond another kind of event.
                if not self.stopped:
                    passed.append(event)
        if final:
            passed += self._release(final=True)
        return passed

    def _release(self, *, final: bool) -> list[Event]:
        """Gives the held text up to a stop string, or up to what may still become one."""
        if self.stopped:
            return []
        end, self.found = self._strings.find(self._held, 0, final)
        self.stopped = bool(self.found)
        text = self._held[:end]
        self._held = self._held[end:]
        if not text:
            return []
        return [Text(text)]


class OneCall:
    """Stops after the first call that the client sees, even a malformed one."""

    def __init__(self) -> None:
        self._has_started = False
        self.stopped = False

    def apply(self, events: list[Event], *, final: bool) -> list[Event]:
        if self.stopped:
            return []
        for index, event in enumerate(events):
            if isinstance(event, CallStart):
                self._has_started = True
            elif self._has_started and event in (CallEnd(), CallAbort(cut=False)):
                self.stopped = True
                return events[: index + 1]
        return events


class MarkIds:
    """Ends each call's id with the mark of the answer's schema. `templates/directions.py` says why."""

    stopped = False

    def __init__(self, mark: str) -> None:
        self._mark = mark

    def apply(self, events: list[Event], *, final: bool) -> list[Event]:
        passed: list[Event] = []
        for event in events:
            if isinstance(event, CallStart):
                event = CallStart(event.id + self._mark, event.name)
            passed.append(event)
        return passed


class TextBesideCalls:
    """Makes reasoning of the text beside a call, where the answer must be JSON. The SDKs parse all of a reply's text.

    Text before the first call is held back by the reader, which has `is_calling` set as it lets that text through.
    """

    stopped = False

    def __init__(self) -> None:
        self.is_calling = False
        self._separator = ""  # what parts the text from the reasoning before it

    def apply(self, events: list[Event], *, final: bool) -> list[Event]:
        passed: list[Event] = []
        for event in events:
            if isinstance(event, CallStart):
                self.is_calling = True
            if isinstance(event, Reasoning | CallStart):
                self._separator = "\n"
            if not (self.is_calling and isinstance(event, Text)):
                passed.append(event)
            elif event.text:
                passed.append(Reasoning(self._separator + event.text))
                self._separator = ""
        return passed


class Unfence:
    """Takes a JSON answer out of the Markdown code fence that models like to put it in."""

    stopped = False

    def __init__(self) -> None:
        self._is_fenced: bool | None = None  # None until the answer's start has shown it
        self._held = ""  # text that may be the fence's opening or its end

    def apply(self, events: list[Event], *, final: bool) -> list[Event]:
        passed: list[Event] = []
        for event in events:
            if type(event) is Text:
                passed += self._add(event.text)
            else:
                passed += self._flush()
                passed.append(event)
        if final:
            passed += self._flush()
        return passed

    def _add(self, text: str) -> list[Event]:
        text = self._held + text
        self._held = ""
        if self._is_fenced is None:
            if len(text) < _LONGEST_FENCE and _PARTIAL_FENCE_OPENING.fullmatch(text):
                self._held = text
                return []
            opening = _FENCE_OPENING.match(text)
            self._is_fenced = opening is not None
            if opening:
                text = text[opening.end() :]
        if self._is_fenced:
            end = max(len(text.rstrip("` \t\r\n")), len(text) - _LONGEST_FENCE)
            self._held = text[end:]
            text = text[:end]
        if not text:
            return []
        return [Text(text)]

    def _flush(self) -> list[Event]:
        """Gives the held text, unless it is the end of the fence."""
        text = self._held
        self._held = ""
        ends_fence = self._is_fenced and text.strip() in ("", "```")
        if ends_fence or not text:
            return []
        return [Text(text)]


class Unescape:
    """Takes the gateway's escapes out of what the model writes, so that text which it copies comes back exact.

    `templates/escaping.py` explains the escape: a zero-width space after the first character of a word, such as a
    marker. It is undone in the reasoning, the answer, and the names and arguments of calls.
    """

    stopped = False

    def __init__(self, words: WordTree, *, answers_in_json: bool) -> None:
        self._words = words
        self._answers_in_json = answers_in_json
        self._run: _Run | None = None

    def apply(self, events: list[Event], *, final: bool) -> list[Event]:
        passed: list[Event] = []
        for event in events:
            if self._run and self._run.kind is not type(event):
                passed += self._end_run()
            if isinstance(event, _Fragment) and not isinstance(event, MessageStart):
                passed += self._add(event)
            elif isinstance(event, CallStart):
                name = _UnescapedText(self._words, is_json=False)
                passed.append(CallStart(event.id, name.feed(event.name) + name.finish()))
            else:
                passed.append(event)
        if final:
            passed += self._end_run()
        return passed

    def _add(self, fragment: _Fragment) -> list[Event]:
        kind = type(fragment)
        if not self._run:
            is_json = kind is CallArguments or (kind is Text and self._answers_in_json)
            self._run = _Run(kind, _UnescapedText(self._words, is_json=is_json))
        text = self._run.text.feed(fragment.text)
        if not text:
            return []
        return [kind(text)]

    def _end_run(self) -> list[Event]:
        run = self._run
        if not run:
            return []
        self._run = None
        text = run.text.finish()
        if not text:
            return []
        return [run.kind(text)]


class _Run(NamedTuple):
    """Fragments of one kind that follow one another, and so make one text."""

    kind: type[_Fragment]
    text: "_UnescapedText"


# A stretch of text as it is written, and as it is read. The two differ for one of JSON's escapes.
_Piece = tuple[str, str]


class _UnescapedText:
    """One text, unescaped as its fragments arrive. In JSON, any character may be written as one of JSON's escapes.

    A zero-width space is removed wherever it follows the first character of a word. Text is held back only from such
    a space on, and only until it is known whether the rest of the word follows.
    """

    def __init__(self, words: WordTree, *, is_json: bool) -> None:
        self._words = words
        self._is_json = is_json
        self._previous = ""  # the last character that was passed on
        self._unfinished = ""  # the start of a JSON escape
        self._held: list[_Piece] = []  # a space, and the pieces after it
        self._rest: WordTree = {}  # what has to follow them, to make a word

    def feed(self, fragment: str) -> str:
        if self._is_json:
            return self._read(self._json_pieces(fragment))
        return self._read(deque((piece, piece) for piece in _PLAIN_PIECE.findall(fragment)))

    def finish(self) -> str:
        passed = ""
        while self._held:  # A shorter word may still stand inside the unfinished one.
            pieces = deque[_Piece]()
            passed += self._release(pieces)
            passed += self._read(pieces)
        return passed + self._unfinished

    def _json_pieces(self, fragment: str) -> deque[_Piece]:
        text = self._unfinished + fragment
        self._unfinished = ""
        pieces = deque[_Piece]()
        for match in _JSON_PIECE.finditer(text):
            written = match[0]
            if match["unfinished"]:
                self._unfinished = written
            elif match["escape"]:
                pieces.append((written, json.loads(f'"{written}"')))
            else:
                pieces.append((written, written))
        return pieces

    def _read(self, pieces: deque[_Piece]) -> str:
        passed: list[str] = []
        while pieces:
            piece = pieces.popleft()
            written, read = piece
            if self._held:
                self._held.append(piece)
                is_word = self._completes_word(read)
                if is_word is None:
                    continue
                space = self._release(pieces)
                if not is_word:
                    passed.append(space)
            elif read == ZERO_WIDTH_SPACE and self._previous in self._words:
                self._held = [piece]
                self._rest = self._words[self._previous]
            else:
                passed.append(written)
                self._previous = read[-1]
        return "".join(passed)

    def _completes_word(self, text: str) -> bool | None:
        """Whether the held pieces, which end with this text, are the rest of a word. None while it is too soon."""
        if text == ZERO_WIDTH_SPACE:
            return None
        for character in text:
            if character not in self._rest:
                return False
            self._rest = self._rest[character]
            if not self._rest:
                return True
        return None

    def _release(self, pieces: deque[_Piece]) -> str:
        """Gives the held space, and puts what followed it back among the pieces, since it may hold another word."""
        space, _ = self._held[0]
        pieces.extendleft(reversed(self._held[1:]))
        self._held = []
        self._previous = ZERO_WIDTH_SPACE
        return space
