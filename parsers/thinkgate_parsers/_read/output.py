"""Turns what the readers find into events. No other module of the readers makes one.

An event cannot be taken back, so whatever is still uncertain waits here:

- a call, while it may yet turn out to be text, or if the caller wants calls whole;
- a call's arguments, while they may be wrapped in one further object;
- whitespace, until what follows shows whether it belongs to the text or only lays out a marker.
"""

from contextlib import suppress

import msgspec

from .._events import CallAbort, CallArguments, CallEnd, CallStart, Event, MessageStart, Reasoning, Recovery, Slip, Text
from .._format.description import Format
from .._format.json_schema import ValueSchema
from .._format.writer import is_usable_id, new_id
from .cursor import MarkerSet
from .faults import CallFault
from .quotes import Quotes

_NEWLINES = "\r\n"
_WRAPPER_KEYS = ("arguments", "args", "input", "parameters", "params")
_QUOTED_WRAPPER_KEYS = MarkerSet(f'"{key}"' for key in _WRAPPER_KEYS)
_Members = dict[str, msgspec.Raw]  # an object whose values are left as they were written


class Output:
    """One reply's list of events, and the three writers that add to it: for reasoning, text and calls."""

    __slots__ = (
        "_reasoning",
        "_text",
        "calls",
        "events",
        "faults",
        "has_cut_call",
        "has_kept_marker",
        "marks_messages",
        "quotes",
        "reasoning_quotes",
        "recoveries",
        "slips",
    )

    def __init__(self, format: Format, *, expects_calls: bool, whole_calls: bool) -> None:
        self.events: list[Event] = []  # those that the parser has not yet handed out
        self.recoveries: list[Recovery] = []
        self.slips: dict[Slip, int] = {}  # of the call being read, with their positions
        self.faults: list[CallFault] = []  # one for each malformed call
        self.has_cut_call = False
        self.quotes = Quotes()  # in the answer
        self.reasoning_quotes = Quotes()
        self.has_kept_marker = False  # the answer holds a marker as text
        self.marks_messages = False  # the caller wants MessageStart events
        self.calls = _CallBuffer(self.events, format, whole_calls=whole_calls)
        self._text = _TextTrimmer(self.events, trims_before_calls=expects_calls and format.trim)
        self._reasoning = _ReasoningTrimmer(self.events)

    # Reasoning and text

    def reasoning(self, text: str) -> None:
        """Takes a piece of the reasoning."""
        self.reasoning_quotes.add(text)
        self._reasoning.add(text)

    def end_reasoning(self) -> None:
        """Ends a block of reasoning. Another may follow later."""
        self.reasoning_quotes.add("\n")
        self._reasoning.end_block()
        self._text.follow_reasoning()

    def text(self, text: str) -> None:
        """Takes a piece of the answer."""
        self.quotes.add(text)
        self._text.add(text)

    def begin_message(self, *, is_commentary: bool) -> None:
        """Begins a message of text, in a format with channels."""
        self._text.begin_message(is_commentary=is_commentary, marked=self.marks_messages)

    def drop_pending_whitespace(self) -> None:
        """Forgets the whitespace that is waiting, as at the end of a prefill."""
        self._text.drop_pending()
        self._reasoning.drop_pending()

    def finish(self) -> None:
        """Ends the reply."""
        self._text.finish()

    # What the answer looks like so far

    @property
    def has_no_text(self) -> bool:
        """Whether nothing but whitespace has come since the last call, or since the start."""
        return not self._text.in_text

    @property
    def is_after_call(self) -> bool:
        """Whether there has been a call, and no text since."""
        return self._text.has_seen_call and not self._text.in_text

    @property
    def has_mentions(self) -> bool:
        """Whether the answer has named a marker or a special token, and so is a text about such things."""
        return self.has_kept_marker or self.quotes.names_token()

    @property
    def is_in_quotation(self) -> bool:
        """Whether the answer is inside a quotation. Blanks at its very start are no indentation."""
        return self.quotes.is_open() and not self.has_no_text

    @property
    def is_at_line_start(self) -> bool:
        """Whether the answer's last line is blank so far."""
        return self.has_no_text or not self.quotes.line().strip()

    # What becomes of calls

    def commit_calls(self) -> None:
        """Emits the calls that were held back, now that they are certain."""
        self.calls.release()
        self.quotes.reset()
        self._text.follow_call()
        self.report_slips()

    def report_slips(self) -> None:
        """Reports the slips that have been noted, now that their call is complete."""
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
        if truncated and raw.strip():  # with no text, the cut came just after a call that is complete
            self.has_cut_call = True
        if truncated or was_sent:
            self._text.follow_call()
        elif has_started:
            self._text.add(raw)  # not to `quotes`: a code fence in its arguments must not hide the calls that follow
        else:
            self.text(raw)


class WrappedArguments:
    """The JSON of one call's arguments, which is held back for as long as it may be a wrapper.

    A wrapper is one further object around the real arguments, as in `{"arguments": {"city": "Oslo"}}`.
    """

    def __init__(self, parameters: object) -> None:
        self._parameters = parameters
        self._has_wrapper_key = False
        self.held: list[str] = []

    def holds(self, text: str) -> bool:
        """Takes the next fragment, and says whether it must wait. If not, `held` is free to go."""
        self.held.append(text)
        if self._has_wrapper_key:
            return True
        start = "".join(self.held).removeprefix("{").lstrip()
        quoted_key = _QUOTED_WRAPPER_KEYS.match(start, 0, final=False)
        if quoted_key is None:  # too little of the first key has come
            return True
        self._has_wrapper_key = self._is_wrapper_key(quoted_key.strip('"'))
        return self._has_wrapper_key

    def unwrapped(self) -> str | None:
        """The inner object, if it is the only member and fits the tool. Like `held`, it lacks its closing brace."""
        schema = ValueSchema(self._parameters)
        with suppress(ValueError, RecursionError):
            members = msgspec.json.decode("".join(self.held) + "}", type=_Members)
            while len(members) == 1:
                key, value = members.popitem()
                if not self._is_wrapper_key(key):
                    break
                text = bytes(value).decode()
                if text.startswith('"'):  # the object may be written as a string
                    text = msgspec.json.decode(text, type=str).strip()
                members = msgspec.json.decode(text, type=_Members)
                if schema.required <= members.keys() <= set(schema.keys):
                    return text.removesuffix("}")
        return None

    def _is_wrapper_key(self, key: str) -> bool:
        return key in _WRAPPER_KEYS and not ValueSchema(self._parameters).describes(key)


class _CallBuffer:
    """Emits the events of calls. They go straight out, unless `hold` was called or calls are sent whole."""

    __slots__ = ("_events", "_format", "_target", "_whole_calls", "_wrapped", "index", "name", "taken_ids", "was_sent")

    def __init__(self, events: list[Event], format: Format, *, whole_calls: bool) -> None:
        self._events = events
        self._target = events  # or a list of its own, while events are held back
        self._format = format
        self._whole_calls = whole_calls
        self._wrapped: WrappedArguments | None = None  # while the arguments may be inside a wrapper
        self.index = 0  # of the next call, over the whole conversation
        self.name = ""  # of the call being read
        self.taken_ids: set[str] | None = None  # those in the conversation, if the model's own ids are to be kept
        self.was_sent = False  # its start has gone out, and cannot be taken back

    @property
    def is_holding(self) -> bool:
        """Whether events are being held back."""
        return self._target is not self._events

    def hold(self) -> None:
        """Keeps events back until `release` or `discard`."""
        if not self.is_holding:
            self._target = []

    def start(self, name: str, written_id: str, wrapped: WrappedArguments | None) -> None:
        """Starts a call. With `wrapped`, its arguments are unwrapped if they need it."""
        if self._whole_calls:
            self.hold()
        if not self.is_holding:
            self.was_sent = True
        self.name = name
        self._wrapped = wrapped
        call_id = written_id
        if not self._takes_id(written_id):
            call_id = new_id(self._format, name, self.index)
        self._target.append(CallStart(call_id, name))
        self.index += 1

    def give_late_id(self, written_id: str) -> None:
        """Takes an id that the model wrote after a call's arguments. It is too late once its start has gone out."""
        if self.was_sent or not self._takes_id(written_id):
            return
        for at in reversed(range(len(self._target))):
            if type(self._target[at]) is CallStart:
                self._target[at] = CallStart(written_id, self.name)
                return

    def _takes_id(self, written_id: str) -> bool:
        if self.taken_ids is None or written_id in self.taken_ids or not is_usable_id(self._format, written_id):
            return False
        self.taken_ids.add(written_id)
        return True

    def arguments(self, text: str) -> None:
        """Takes a fragment of the call's JSON."""
        if self._wrapped:
            if self._wrapped.holds(text):
                return
            text = "".join(self._wrapped.held)
            self._wrapped = None
        self._target.append(CallArguments(text))

    def end(self) -> bool:
        """Adds the arguments' closing brace, which the readers leave out, and the call's end.

        It says whether the arguments were unwrapped.
        """
        unwrapped = None
        if self._wrapped:
            unwrapped = self._wrapped.unwrapped()
            self._target.append(CallArguments(unwrapped or "".join(self._wrapped.held)))
            self._wrapped = None
        self._target.append(CallArguments("}"))
        self._target.append(CallEnd())
        return unwrapped is not None

    def release(self) -> None:
        """Emits the events that were held back."""
        if self.is_holding:
            self._events.extend(self._target)
        self.discard()

    def discard(self) -> None:
        """Forgets the call being read, and the events that were held back."""
        self._target = self._events
        self.was_sent = False
        self.name = ""


class _ReasoningTrimmer:
    """Emits reasoning without the newlines at the two ends of each block. One newline joins two blocks."""

    __slots__ = ("_events", "_has_emitted", "_in_block", "_newlines")

    def __init__(self, events: list[Event]) -> None:
        self._events = events
        self._newlines: list[str] = []  # dropped if the block ends next
        self._in_block = False
        self._has_emitted = False

    def add(self, text: str) -> None:
        if not self._in_block:
            text = text.lstrip(_NEWLINES)
            if not text:
                return
            self._begin_block()
        body = text.rstrip(_NEWLINES)
        if body and self._newlines:
            self._events.append(Reasoning("".join(self._newlines) + body))
            self._newlines.clear()
        elif body:
            self._events.append(Reasoning(body))
        if len(body) < len(text):
            self._newlines.append(text[len(body) :])

    def end_block(self) -> None:
        self._in_block = False

    def drop_pending(self) -> None:
        self._newlines.clear()

    def _begin_block(self) -> None:
        self._newlines.clear()
        if self._has_emitted:
            self._newlines.append("\n")
        self._in_block = True
        self._has_emitted = True


class _TextTrimmer:
    """Emits the answer's text without the newlines that follow reasoning or a call at its start.

    Text that is only whitespace is dropped beside a call. With `trims_before_calls`, so is whitespace that ends a
    longer text.
    """

    __slots__ = ("_break", "_events", "_has_emitted", "_skips_newlines", "_space", "_trims", "has_seen_call", "in_text")

    def __init__(self, events: list[Event], *, trims_before_calls: bool) -> None:
        self._events = events
        self._trims = trims_before_calls
        self._space: list[str] = []  # dropped if a call comes next
        self._break: Text | None = None  # between two messages; it goes before the next text, if any comes
        self._has_emitted = False
        self._skips_newlines = False
        self.in_text = False  # text has been emitted since the last call
        self.has_seen_call = False

    def add(self, text: str) -> None:
        if not text:
            return
        must_wait = self._trims and text[-1].isspace()
        if self.in_text and not (must_wait or self._space or self._break):
            self._events.append(Text(text))  # most tokens end here
            return
        if text.isspace():
            self._space.append(text)
            return
        space = "".join(self._space)
        self._space = []
        if must_wait:
            body = text.rstrip()
            self._space.append(text[len(body) :])
            text = body
        self._emit(space + text)

    def begin_message(self, *, is_commentary: bool, marked: bool) -> None:
        """A blank line parts a message's text from that of the one before."""
        gap = ""
        if self._has_emitted:
            gap = "\n\n"
        if marked and (gap or is_commentary):
            self._break = MessageStart(gap, is_commentary)
        elif gap:
            self._break = Text(gap)
        else:
            self._break = None

    def follow_reasoning(self) -> None:
        self._skips_newlines = not self._has_emitted

    def follow_call(self) -> None:
        self.drop_pending()
        self.in_text = False
        self.has_seen_call = True
        self._skips_newlines = not self._has_emitted

    def drop_pending(self) -> None:
        self._space.clear()

    def finish(self) -> None:
        if self.in_text or not self.has_seen_call:
            self._emit("".join(self._space))

    def _emit(self, text: str) -> None:
        if self._skips_newlines:
            text = text.lstrip(_NEWLINES)
        if not text:
            return
        if self._break:
            self._events.append(self._break)
            self._break = None
        self._events.append(Text(text))
        self.in_text = True
        self._has_emitted = True
        self._skips_newlines = False
