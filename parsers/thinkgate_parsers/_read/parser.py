"""The parser: text goes in as it arrives, and events come out. It serves one reply and is never reset."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from .._events import CallAbort, CallEnd, CallStart, Event, Message, Recovery, fold, merged
from .._format.description import Format, find_format
from .._format.prefills import Thinking, starting_mode
from .channels import ChannelReader, open_message
from .cursor import Cursor
from .inline import InlineReader
from .output import Output
from .state import Pause, Point, ReaderState

Tools = Iterable[Mapping[str, Any]] | None


class Parser:
    """A streaming parser for one reply.

    `prompt` is the rendered prompt, whose end sets the thinking mode. `tools` are in OpenAI's shape. With an empty
    list, call-shaped text is content. With None, any call counts. `recover` has slips with one possible reading read
    that way.
    """

    def __init__(
        self,
        format: Format | str,
        *,
        prompt: str = "",
        tools: Tools = None,
        whole_calls: bool = False,
        recover: bool = True,
    ) -> None:
        format = find_format(format) if isinstance(format, str) else format
        functions = (tool.get("function", tool) for tool in tools or ())
        schemas = {function["name"]: function.get("parameters") for function in functions}
        expects_calls = tools is None or bool(schemas)
        self._cursor = Cursor()
        self._output = self._new_output(format, expects_calls, whole_calls)
        mode = starting_mode(prompt, format)
        self._state = ReaderState(
            format, self._cursor, self._output, schemas, expects_calls, mode, prompt[-200:].rstrip()
        )
        self._state.recover = recover
        if format.channels:
            self._reader = ChannelReader(self._state, format.channels).read()
            self.prefill(open_message(prompt, format.channels))
        else:
            self._reader = InlineReader(self._state).read()

    def feed(self, text: str) -> list[Event]:
        """Reads the next piece of text, and gives the events that are now certain."""
        if text and self._cursor.push(text):
            next(self._reader, None)
        pending = self._output.events
        events = merged(pending) if len(pending) > 1 else pending.copy()
        pending.clear()
        return events

    def finish(self, *, cut: bool = False) -> list[Event]:
        """Ends the reply. `cut` says that the token limit ended it, and not the model."""
        self._cursor.ended, self._cursor.truncated = True, cut
        next(self._reader, None)
        self._output.finish()
        return self.feed("")

    def prefill(self, text: str) -> None:
        """Reads the part of the turn that the client wrote. Only a call that it leaves open is reported."""
        self._prefill([text])

    def _new_output(self, format: Format, expects_calls: bool, whole_calls: bool) -> Output:
        return Output(format, expects_calls=expects_calls, whole_calls=whole_calls)

    def _prefill(self, pieces: Iterable[str]) -> None:
        self._state.in_prefill = True
        events = merged([event for piece in pieces for event in self.feed(piece)])
        self._state.in_prefill = False
        self._output.recoveries.clear()
        self._cursor.release_unread()
        events += self.feed("")
        self._output.drop_pending_whitespace()
        edges = [at for at, event in enumerate(events) if isinstance(event, CallStart | CallEnd | CallAbort)]
        if edges and isinstance(events[edges[-1]], CallStart):
            self._output.events += events[edges[-1] :]

    @property
    def thinking(self) -> Thinking:
        return self._state.thinking


def parse(
    text: str, format: Format | str, *, prompt: str = "", tools: Tools = None, cut: bool = False, recover: bool = True
) -> Message:
    """A whole reply, through the same parser."""
    parser = Parser(format, prompt=prompt, tools=tools, whole_calls=True, recover=recover)
    return fold(parser.feed(text) + parser.finish(cut=cut))


# The parser, for a caller that takes generation over part-way to constrain or to cut short what comes next.


class Progress(Struct, frozen=True):
    """How far a reply has come."""

    thinking: Thinking
    reasoning_opener: str = ""  # the marker that opened the reasoning, or text that ends with it
    calling: str = ""  # the name of the call being read
    has_reply: bool = False  # an answer or a call has begun, or may have
    in_list: bool = False  # the call being read stands in brackets


class SteerableParser(Parser):
    """A parser that can pause at a point in the reply, and say how far the reply has come."""

    def accept_only_offered(self) -> None:
        """Makes a call to any other tool text."""
        self._state.only_offered = True

    def mark_messages(self) -> None:
        """Has the parser give MessageStart events."""
        self._output.marks_messages = True

    def number_calls_from(self, index: int) -> None:
        self._output.calls.index = index

    def prefill_in_pieces(self, pieces: Iterable[str]) -> None:
        """As `prefill`, for a caller that may want to give up between two pieces."""
        self._prefill(pieces)

    def write(self, text: str) -> list[Event]:
        """As `feed`, for text that the caller writes for the model. Its markers count even inside a quotation."""
        start = self._cursor.position + self._cursor.unread
        self._state.written = range(start, start + len(text))
        return self.feed(text)

    def pause_at(self, points: Collection[Point]) -> None:
        """Makes the parser throw away what it was fed beyond the first of the points. `feed` goes on from there."""
        self._state.pause_at, self._state.pause = points, None

    @property
    def pause(self) -> Pause | None:
        """The pause since the last `pause_at`, once it has happened."""
        return self._state.pause

    @property
    def can_close_reasoning(self) -> bool:
        """True in reasoning, but not in the middle of a marker or of a call."""
        return self._state.thinking is Thinking.OPEN and not self._state.in_draft_call and not self._cursor.unread

    @property
    def since_reasoning(self) -> int:
        """How many characters have been fed since the reasoning was closed."""
        cursor, state = self._cursor, self._state
        fed = cursor.position + cursor.unread + (state.pause.discarded if state.pause else 0)
        return 0 if state.thinking is Thinking.OPEN else max(fed - state.reasoning_end, 0)

    @property
    def recoveries(self) -> list[Recovery]:
        """The slips that have been read so far."""
        return self._output.recoveries

    def progress(self) -> Progress:
        state = self._state
        in_marker = state.thinking is not Thinking.OPEN and self._cursor.unread > 0
        has_reply = state.has_reply or state.in_draft_call or in_marker
        return Progress(state.thinking, state.reasoning_opener, self._output.calls.name, has_reply, state.in_list)


# A parser that also notes what became of each span of its text, for people who want to see why.

SpanKind = Literal["reasoning", "content", "call", "cut", "malformed", "unfinished"]


class Span(NamedTuple):
    """A stretch of the text that the parser was fed. The last three kinds are calls that were not completed."""

    kind: SpanKind
    start: int
    end: int


class _MarkingOutput(Output):
    """An output that notes spans. Readers hand text over just after they consume it, so it ends at the cursor."""

    def __init__(self, format: Format, cursor: Cursor, *, expects_calls: bool, whole_calls: bool) -> None:
        super().__init__(format, expects_calls=expects_calls, whole_calls=whole_calls)
        self._cursor = cursor
        self.spans: list[Span] = []

    def reasoning(self, text: str) -> None:
        _mark(self.spans, "reasoning", self._cursor.position - len(text), self._cursor.position)
        super().reasoning(text)

    def text(self, text: str) -> None:
        _mark(self.spans, "content", self._cursor.position - len(text), self._cursor.position)
        super().text(text)

    def commit_calls(self) -> None:
        _mark(self.spans, "call", self._cursor.recorded_from, self._cursor.position)
        super().commit_calls()

    def abort_call(self, raw: str, *, truncated: bool, is_call: bool) -> None:
        if truncated or is_call:
            _mark(
                self.spans, "cut" if truncated else "malformed", self._cursor.position - len(raw), self._cursor.position
            )
        super().abort_call(raw, truncated=truncated, is_call=is_call)


def _mark(spans: list[Span], kind: SpanKind, start: int, end: int) -> None:
    if spans and start <= spans[-1].end:
        start = spans.pop().start if spans[-1].kind == kind and end > spans[-1].end else spans[-1].end
    if start < end:
        spans.append(Span(kind, start, end))


class MarkingParser(SteerableParser):
    """The parser. Its positions count from the start of the reply, and what lies between its spans is markup."""

    def __init__(self, format: Format, **options: Any) -> None:
        super().__init__(format, **options)
        self._origin = self._cursor.position + self._cursor.unread  # it has read a header that the prompt left open

    def spans(self) -> list[Span]:
        spans = self._marks.spans.copy()
        if self._output.calls.name:
            _mark(spans, "unfinished", self._cursor.recorded_from, self._cursor.position + self._cursor.unread)
        moved = (Span(kind, max(start - self._origin, 0), end - self._origin) for kind, start, end in spans)
        return [span for span in moved if span.end > 0]

    def placed_recoveries(self) -> list[Recovery]:
        return [Recovery(each.kind, max(each.position - self._origin, 0)) for each in self.recoveries]

    def _new_output(self, format: Format, expects_calls: bool, whole_calls: bool) -> Output:
        self._marks = _MarkingOutput(format, self._cursor, expects_calls=expects_calls, whole_calls=whole_calls)
        return self._marks
