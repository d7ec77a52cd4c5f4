"""Matches a client's stop strings in the answer alone. No part of one is ever sent."""

from thinkgate_parsers import Event, Text
from thinkgate_parsers._read.cursor import MarkerSet


class StopMatcher:
    def __init__(self, strings: tuple[str, ...]) -> None:
        self._stops = MarkerSet(strings)
        self._held = ""
        self.matched = False

    def filter(self, events: list[Event], *, final: bool) -> list[Event]:
        passed: list[Event] = []
        for event in events:
            if isinstance(event, Text):
                self._held += event.text
            passed += self._release(final=not isinstance(event, Text))
            if not (self.matched or isinstance(event, Text)):
                passed.append(event)
        return passed + self._release(final=True) if final else passed

    def _release(self, *, final: bool) -> list[Event]:
        if self.matched:
            return []
        end, stop = self._stops.find(self._held, 0, final)
        text, self._held, self.matched = self._held[:end], self._held[end:], bool(stop)
        return [Text(text)] if text else []
