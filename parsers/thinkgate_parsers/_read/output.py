"""Turns what the readers find into events."""

from contextlib import suppress

import msgspec

from .._events import CallAbort, CallArguments, CallEnd, CallStart, Event, MessageStart, Reasoning, Recovery, Slip, Text
from .._format.description import Format
from .._format.json_schema import ValueSchema
from .._format.writer import new_id
from .cursor import MarkerSet
from .quotes import Quotes

# Unwraps arguments that a model wrote inside one further object, as in `{"arguments": {"city": "Oslo"}}`.

_WRAPPERS = ("arguments", "args", "input", "parameters", "params")
_OPENINGS = MarkerSet(f'"{key}"' for key in _WRAPPERS)
_Members = dict[str, msgspec.Raw]


class WrappedArguments:
    """The JSON of one call's arguments, which is held back for as long as it may be a wrapper."""

    def __init__(self, parameters: object) -> None:
        self._parameters = parameters
        self._is_wrapper = False
        self.held: list[str] = []

    def holds(self, text: str) -> bool:
        """Takes the next fragment, and says whether it must wait. If not, `held` is free to go."""
        self.held.append(text)
        if self._is_wrapper:
            return True
        start = "".join(self.held).removeprefix("{").lstrip()
        opening = _OPENINGS.match(start, 0, final=False)
        if opening is None:  # too little of the first key has come
            return True
        self._is_wrapper = bool(opening) and self._wraps(opening.strip('"'))
        return self._is_wrapper

    def unwrapped(self) -> str | None:
        """The inner object, if it is the only member and fits the tool. Like `held`, it lacks its closing brace."""
        text = "".join(self.held) + "}"
        schema = ValueSchema(self._parameters)
        with suppress(ValueError, RecursionError):
            members = msgspec.json.decode(text, type=_Members)
            while len(members) == 1 and self._wraps(next(iter(members))):
                text = bytes(next(iter(members.values()))).decode()
                if text.startswith('"'):
                    text = msgspec.json.decode(text, type=str).strip()
                members = msgspec.json.decode(text, type=_Members)
                if schema.required <= members.keys() <= set(schema.keys):
                    return text.removesuffix("}")
        return None

    def _wraps(self, key: str) -> bool:
        return key in _WRAPPERS and not ValueSchema(self._parameters).describes(key)


# Emits the events of calls, and holds them back while a call may still turn out to be text.


class CallBuffer:
    """The events of the calls being read. They go straight out, unless `hold` was called or calls are sent whole."""

    __slots__ = ("_events", "_format", "_held", "_whole_calls", "_wrapped", "index", "name", "was_sent")

    def __init__(self, events: list[Event], format: Format, *, whole_calls: bool) -> None:
        self._events, self._format, self._whole_calls = events, format, whole_calls
        self._held: list[Event] | None = None
        self._wrapped: WrappedArguments | None = None  # while the arguments may be inside a wrapper
        self.index = 0  # of the next call, over the whole conversation
        self.name = ""  # of the call being read
        self.was_sent = False  # its start has gone out, and cannot be taken back

    def hold(self) -> None:
        """Keeps events back until `release` or `discard`."""
        if self._held is None:
            self._held = []

    def start(self, name: str, wrapped: WrappedArguments | None) -> None:
        self._wrapped = wrapped
        if self._whole_calls:
            self.hold()
        self.name = name
        self.was_sent |= self._held is None
        self._add(CallStart(new_id(self._format, name, self.index), name))
        self.index += 1

    def arguments(self, text: str) -> None:
        if self._wrapped:
            if self._wrapped.holds(text):
                return
            text = "".join(self._wrapped.held)
            self._wrapped = None
        (self._events if self._held is None else self._held).append(CallArguments(text))

    def end(self) -> bool:
        """Adds the arguments' closing brace, which the readers leave out, and the call's end.

        It says whether the arguments were unwrapped.
        """
        unwrapped = None
        if self._wrapped:
            unwrapped = self._wrapped.unwrapped()
            self._add(CallArguments(unwrapped or "".join(self._wrapped.held)))
            self._wrapped = None
        self._add(CallArguments("}"))
        self._add(CallEnd())
        return unwrapped is not None

    def release(self) -> None:
        self._events.extend(self._held or ())
        self.discard()

    def discard(self) -> None:
        self._held, self.was_sent, self.name = None, False, ""

    def _add(self, event: Event) -> None:
        (self._events if self._held is None else self._held).append(event)


# Separates a field's own whitespace from the whitespace that only lays out markers.
#
# Which of the two a run of whitespace is depends on what follows it, so it waits here until that is known.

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


class Output:
    """One reply's list of events, and the three writers that add to it: for reasoning, text and calls."""

    __slots__ = (
        "_reasoning",
        "_text",
        "calls",
        "events",
        "has_kept_marker",
        "marks_messages",
        "quotes",
        "reasoning_quotes",
        "recoveries",
        "slips",
    )

    def __init__(self, format: Format, *, expects_calls: bool, whole_calls: bool) -> None:
        self.events: list[Event] = []
        self.recoveries: list[Recovery] = []
        self.slips: dict[Slip, int] = {}  # of the call being read, by position; they count once it is complete
        self.quotes = Quotes()  # in the answer
        self.reasoning_quotes = Quotes()
        self.has_kept_marker = False  # as text, in the answer
        self.marks_messages = False
        self.calls = CallBuffer(self.events, format, whole_calls=whole_calls)
        self._text = TextTrimmer(self.events, trims_before_calls=expects_calls and format.trim)
        self._reasoning = ReasoningTrimmer(self.events)

    def reasoning(self, text: str) -> None:
        self.reasoning_quotes.add(text)
        self._reasoning.add(text)

    def text(self, text: str) -> None:
        self.quotes.add(text)
        self._text.add(text)

    @property
    def has_no_text(self) -> bool:
        """Whether no text has come since the last call, or since the start."""
        return self._text.is_empty

    @property
    def is_after_call(self) -> bool:
        return self._text.is_after_call

    @property
    def has_mentions(self) -> bool:
        """Whether the answer has named a marker or a special token. It then talks about such things."""
        return self.has_kept_marker or self.quotes.names_token()

    @property
    def is_in_quotation(self) -> bool:
        """Whether the answer is inside a quotation. Blanks at its very start are no indentation."""
        return self.quotes.is_open() and not self.has_no_text

    @property
    def is_at_line_start(self) -> bool:
        return self.has_no_text or not self.quotes.line().strip()

    def begin_message(self, *, is_commentary: bool) -> None:
        self._text.begin_message(is_commentary=is_commentary, marked=self.marks_messages)

    def end_reasoning(self) -> None:
        self.reasoning_quotes.add("\n")
        self._reasoning.end_block()
        self._text.follow_reasoning()

    def commit_calls(self) -> None:
        """Emits the calls that were held back, now that they are certain."""
        self.calls.release()
        self.quotes.reset()
        self._text.follow_call()
        self.report_slips()

    def report_slips(self) -> None:
        self.recoveries += [Recovery(kind, position) for kind, position in self.slips.items()]
        self.slips = {}

    def discard_calls(self) -> None:
        """Forgets the calls that were held back, and their slips."""
        self.calls.discard()
        self.slips = {}

    def abort_call(self, raw: str, *, truncated: bool, is_call: bool) -> None:
        """Gives up on a call. A malformed one that the client has not seen becomes the text `raw` again.

        Unless it `is_call`, the text only began like one, and nothing is reported.
        """
        was_sent = self.calls.was_sent
        has_started = bool(self.calls.name)
        self.discard_calls()
        if is_call:
            self.events.append(CallAbort(cut=truncated))
        if truncated or was_sent:
            self._text.follow_call()
        elif has_started:
            self._text.add(raw)  # a code fence in its arguments must not hide the calls that follow
        else:
            self.text(raw)

    def drop_pending_whitespace(self) -> None:
        self._text.drop_pending()
        self._reasoning.drop_pending()

    def finish(self) -> None:
        self._text.finish()
