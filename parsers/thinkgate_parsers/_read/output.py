"""Turns what readers find into events. Framing whitespace and calls that may still fail wait here."""

from .._events import CallAbort, CallArguments, CallEnd, CallStart, Event, Reasoning, Text
from .._format.description import Format
from .._format.ids import new_id
from .fences import CodeFences

_NEWLINES = "\r\n"


class Output:
    def __init__(self, format: Format, *, expects_calls: bool, whole_calls: bool) -> None:
        self.events: list[Event] = []
        self.fences = CodeFences() if expects_calls else None
        self.calling = ""  # the name of the call being read
        self._format = format
        self._trims = expects_calls and format.trim
        self._whole_calls = whole_calls
        self.index = 0  # of the next call, over the whole conversation
        self._held: list[Event] | None = None
        self._call_sent = self._after_call = False
        self._space: list[str] = []  # whitespace that is framing if a call comes next
        self._in_text = self._has_text = self._framed = False
        self._newlines: list[str] = []  # newlines that are framing if the reasoning ends next
        self._in_reasoning = self._has_reasoning = False

    def reasoning(self, text: str) -> None:
        if not self._in_reasoning:
            if not (text := text.lstrip(_NEWLINES)):
                return
            self._newlines = ["\n"] if self._has_reasoning else []
            self._in_reasoning = self._has_reasoning = True
        body = text.rstrip(_NEWLINES)
        if body:
            self.events.append(Reasoning("".join(self._newlines) + body if self._newlines else body))
            self._newlines.clear()
        if len(body) < len(text):
            self._newlines.append(text[len(body) :])

    def end_reasoning(self) -> None:
        self._in_reasoning = False
        self._framed = not self._has_text

    def text(self, text: str, is_prose: bool = True) -> None:
        if self.fences and is_prose:  # a fence in a broken call's arguments must not hide the calls that follow
            self.fences.add(text)
        if self._in_text and not self._space and not (self._trims and text[-1:].isspace()):
            if text:
                self.events.append(Text(text))
        elif body := text.rstrip():
            kept = body if self._trims else text
            self._send_text("".join(self._space) + kept)
            self._space = [text[len(kept) :]] if len(kept) < len(text) else []
        elif text:
            self._space.append(text)

    def forget_whitespace(self) -> None:
        self._space.clear()
        self._newlines.clear()

    def finish(self) -> None:
        if self._in_text or not self._after_call:
            self._send_text("".join(self._space))

    def hold(self) -> None:
        """Keeps call events back until `commit`."""
        if self._held is None:
            self._held = []

    def start_call(self, name: str) -> None:
        if self._whole_calls:
            self.hold()
        self.calling = name
        self._call_sent |= self._held is None
        self._add(CallStart(new_id(self._format, name, self.index), name))
        self.index += 1

    def arguments(self, text: str) -> None:
        (self.events if self._held is None else self._held).append(CallArguments(text))

    def end_call(self) -> None:
        self._add(CallArguments("}"))
        self._add(CallEnd())

    def commit(self) -> None:
        self.events += self._held or ()
        self.withdraw()
        self._space.clear()
        self._in_text, self._after_call, self._framed = False, True, not self._has_text

    def withdraw(self) -> None:
        self._held, self._call_sent, self.calling = None, False, ""

    def abort(self, raw: str, *, cut: bool) -> None:
        """A malformed call that the client has not seen goes back to being text. A cut one leaves no trace."""
        if named := self.calling:
            self.events.append(CallAbort(cut))
        self._held = None
        if cut or self._call_sent:
            self.commit()
        else:
            self.withdraw()
            self.text(raw, is_prose=not named)

    def _add(self, event: Event) -> None:
        (self.events if self._held is None else self._held).append(event)

    def _send_text(self, text: str) -> None:
        if self._framed:
            text = text.lstrip(_NEWLINES)
        if text:
            self.events.append(Text(text))
            self._in_text = self._has_text = True
            self._framed = False
