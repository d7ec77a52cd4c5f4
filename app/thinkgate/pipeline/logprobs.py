"""Gives the answer's text the log probabilities of its own tokens, and none of a marker's or the reasoning's."""

from thinkgate_parsers import CallArguments, Reasoning, Text

from ..core.events import Event, Logprobs
from ..core.request import Json
from ..engines.http.sse import chat_logprobs


class LogprobMatcher:
    def __init__(self, alternatives: int) -> None:
        self._alternatives = alternatives
        self._waiting: list[Json] = []  # tokens whose text the parser still holds, or has dropped as framing

    def attach(self, logprobs: Json | None, events: list[Event]) -> list[Event]:
        for entry in chat_logprobs(logprobs) if logprobs else ():
            self._waiting.append(entry | {"top_logprobs": entry["top_logprobs"][: self._alternatives]})
        texts = [event for event in events if isinstance(event, Text)]
        if texts:
            at = events.index(texts[0])
            return [*events[:at], Logprobs(self._covering("".join(event.text for event in texts))), *events[at:]]
        if any(isinstance(event, Reasoning | CallArguments) for event in events):
            self._waiting.clear()
        return events

    def _covering(self, text: str) -> list[Json]:
        spelt = b"".join(bytes(entry["bytes"]) for entry in self._waiting)
        wanted = text.encode()
        # The text may begin with the held-back end of a token that has gone out already.
        wanted = wanted if wanted in spelt else wanted.lstrip()
        start = spelt.find(wanted)
        start, end = (start, start + len(wanted)) if start >= 0 else (0, len(spelt))
        covering, later, position = [], [], 0
        for entry in self._waiting:
            size = len(entry["bytes"])
            if position >= end:
                later.append(entry)
            elif position + size > start:
                covering.append(entry)
            position += size
        self._waiting = later
        return covering
