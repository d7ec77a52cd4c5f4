"""Separates a field's own whitespace from the whitespace that only lays out markers.

Which of the two a run of whitespace is depends on what follows it, so it waits here until that is known.
"""

from .._events import Event, MessageStart, Reasoning, Text

_NEWLINES = "\r\n"


class ReasoningTrimmer:
    """Emits reasoning without the newlines at the two ends of each block. One newline joins two blocks."""

    __slots__ = ("_events", "_has_emitted", "_in_block", "_newlines")

    def __init__(self, events: list[Event]) -> None:
        self._events = events
        self._newlines: list[str] = []  # dropped if the block ends next
        self._in_block = self._has_emitted = False

    def add(self, text: str) -> None:
        if not self._in_block:
            if not (text := text.lstrip(_NEWLINES)):
                return
            self._newlines = ["\n"] if self._has_emitted else []
            self._in_block = self._has_emitted = True
        body = text.rstrip(_NEWLINES)
        if body:
            self._events.append(Reasoning("".join(self._newlines) + body if self._newlines else body))
            self._newlines.clear()
        if len(body) < len(text):
            self._newlines.append(text[len(body) :])

    def end_block(self) -> None:
        self._in_block = False

    def drop_pending(self) -> None:
        self._newlines.clear()


class TextTrimmer:
    """Emits the answer's text without the newlines that follow reasoning or a call at its start.

    Text that is only whitespace is dropped beside a call. With `trims_before_calls`, so is whitespace that ends a
    longer text.
    """

    __slots__ = ("_after_call", "_events", "_has_emitted", "_in_text", "_next", "_skips_newlines", "_space", "_trims")

    def __init__(self, events: list[Event], *, trims_before_calls: bool) -> None:
        self._events, self._trims = events, trims_before_calls
        self._space: list[str] = []  # dropped if a call comes next
        self._in_text = False  # text has been emitted since the last call
        self._has_emitted = self._after_call = self._skips_newlines = False
        self._next: Text | None = None  # goes before the next text, if any comes

    def add(self, text: str) -> None:
        if self._in_text and not self._space and not self._next and not (self._trims and text[-1:].isspace()):
            if text:
                self._events.append(Text(text))
        elif body := text.rstrip():
            kept = body if self._trims else text
            self._emit("".join(self._space) + kept)
            self._space = [text[len(kept) :]] if len(kept) < len(text) else []
        elif text:
            self._space.append(text)

    @property
    def is_empty(self) -> bool:
        """Whether there has been nothing but whitespace since the last call, or since the start."""
        return not self._in_text

    @property
    def is_after_call(self) -> bool:
        return self._after_call and not self._in_text

    def begin_message(self, *, is_commentary: bool, marked: bool) -> None:
        """A blank line parts a message's text from that of the one before."""
        gap = "\n\n" if self._has_emitted else ""
        if marked and (gap or is_commentary):
            self._next = MessageStart(gap, is_commentary)
        else:
            self._next = Text(gap) if gap else None

    def follow_reasoning(self) -> None:
        self._skips_newlines = not self._has_emitted

    def follow_call(self) -> None:
        self.drop_pending()
        self._in_text, self._after_call, self._skips_newlines = False, True, not self._has_emitted

    def drop_pending(self) -> None:
        self._space.clear()

    def finish(self) -> None:
        if self._in_text or not self._after_call:
            self._emit("".join(self._space))

    def _emit(self, text: str) -> None:
        if self._skips_newlines:
            text = text.lstrip(_NEWLINES)
        if text:
            self._events += (self._next, Text(text)) if self._next else (Text(text),)
            self._next = None
            self._in_text = self._has_emitted = True
            self._skips_newlines = False
