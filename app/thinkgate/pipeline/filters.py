"""Filters between the parser and the client. Each passes events on until it has stopped, and none after that."""

from typing import Protocol

from thinkgate_parsers import CallAbort, CallEnd, CallStart, Event, Reasoning, Text
from thinkgate_parsers.integration import MarkerSet

from ..core.prompt import Prompt
from ..core.request import Request
from ..templates.profile import TemplateProfile
from .restoring import Unescape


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
