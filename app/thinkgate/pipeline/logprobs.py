"""Gives the answer's text the log probabilities of its own tokens, and none of a marker's or the reasoning's."""

from msgspec import structs

from thinkgate_parsers import CallArguments, Reasoning, Text

from ..core.completion import TokenLogprob
from ..core.events import Event, Logprobs


class LogprobMatcher:
    """Pairs tokens with Text events, which the parser may emit later than the tokens came."""

    def __init__(self, alternatives: int) -> None:
        self._alternatives = alternatives
        self._waiting: list[TokenLogprob] = []  # tokens whose text the parser still holds, or has dropped as markup

    def attach(self, tokens: list[TokenLogprob] | None, events: list[Event]) -> list[Event]:
        """Takes one delta's tokens, and gives its events with a Logprobs before their text."""
        for token in tokens or ():
            self._waiting.append(structs.replace(token, alternatives=token.alternatives[: self._alternatives]))
        texts = [event for event in events if isinstance(event, Text)]
        if texts:
            at = events.index(texts[0])
            return [*events[:at], Logprobs(self._covering("".join(event.text for event in texts))), *events[at:]]
        if any(isinstance(event, Reasoning | CallArguments) for event in events):
            self.discard_waiting()
        return events

    def discard_waiting(self) -> None:
        self._waiting.clear()

    def _covering(self, text: str) -> list[TokenLogprob]:
        """Takes the waiting tokens that spell the text, and drops those before them."""
        spelt = b"".join(token.utf8 for token in self._waiting)
        wanted = text.encode()
        # The text may begin with the held-back end of a token that has gone out already.
        wanted = wanted if wanted in spelt else wanted.lstrip()
        start = spelt.find(wanted)
        start, end = (start, start + len(wanted)) if start >= 0 else (0, len(spelt))
        covering, later, position = [], [], 0
        for token in self._waiting:
            if position >= end:
                later.append(token)
            elif position >= start or position + len(token.utf8) > start:
                covering.append(token)
            position += len(token.utf8)
        self._waiting = later
        return covering
