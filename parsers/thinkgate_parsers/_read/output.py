"""Turns what the readers find into events."""

from .._events import CallAbort, Event, Recovery
from .._format.description import Format
from .call_buffer import CallBuffer
from .fences import CodeFences
from .whitespace import ReasoningTrimmer, TextTrimmer


class Output:
    """One reply's list of events, and the three writers that add to it: for reasoning, text and calls."""

    __slots__ = ("_reasoning", "_text", "calls", "events", "fences", "reasoning", "recoveries")

    def __init__(self, format: Format, *, expects_calls: bool, whole_calls: bool) -> None:
        self.events: list[Event] = []
        self.recoveries: list[Recovery] = []
        self.fences = CodeFences() if expects_calls else None
        self.calls = CallBuffer(self.events, format, whole_calls=whole_calls)
        self._text = TextTrimmer(self.events, trims_before_calls=expects_calls and format.trim)
        self._reasoning = ReasoningTrimmer(self.events)
        self.reasoning = self._reasoning.add

    def text(self, text: str) -> None:
        if self.fences:
            self.fences.add(text)
        self._text.add(text)

    def end_reasoning(self) -> None:
        self._reasoning.end_block()
        self._text.follow_reasoning()

    def commit_calls(self) -> None:
        """Emits the calls that were held back, now that they are certain."""
        self.calls.release()
        self._text.follow_call()

    def abort_call(self, raw: str, *, truncated: bool) -> None:
        """Gives up on a call. A malformed one that the client has not seen becomes the text `raw` again."""
        name, was_sent = self.calls.name, self.calls.was_sent
        self.calls.discard()
        if name:
            self.events.append(CallAbort(cut=truncated))
        if truncated or was_sent:
            self._text.follow_call()
        elif name:
            self._text.add(raw)  # a code fence in its arguments must not hide the calls that follow
        else:
            self.text(raw)

    def drop_pending_whitespace(self) -> None:
        self._text.drop_pending()
        self._reasoning.drop_pending()

    def finish(self) -> None:
        self._text.finish()
