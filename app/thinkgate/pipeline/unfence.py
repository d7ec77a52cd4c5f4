"""Takes a JSON answer out of the Markdown code fence that models like to put it in."""

import re

from thinkgate_parsers import Event, Text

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
