"""The parser: text goes in as it arrives, and events come out.

A parser serves one reply and is never reset. Any split of the text gives the same events, and bad model output never
raises an error. There are three classes, and each adds to the one before it.

- `Parser` is the public one.
- `SteerableParser` can pause, so that the gateway can take generation over.
- `MarkingParser` also notes what became of each span of the text, for traces.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from .._events import CallAbort, CallEnd, CallStart, Event, Message, ReadingProblem, Recovery, fold, merged
from .._format.description import Format, find_format
from .._format.prefills import Thinking, starting_mode
from .channels import ChannelReader, open_message
from .cursor import Cursor
from .faults import CallFault
from .inline import InlineReader
from .output import Output
from .state import Pause, Point, ReaderState

AnyFormat = Format | str | Mapping[str, Any]  # a format, its name, or its description
Tools = Iterable[Mapping[str, Any]] | None
SpanKind = Literal["reasoning", "content", "call", "cut", "malformed", "unfinished"]

_PROMPT_END = 200  # characters; enough to hold the marker with which a prompt opens the reasoning


class Parser:
    """A streaming parser for one reply.

    `prompt` is the rendered prompt, whose end sets the thinking mode. `tools` are in OpenAI's shape. With an empty
    list, call-shaped text is content. With None, any call counts. `whole_calls` holds each call back until it is
    complete. With `recover`, a slip that has one possible reading is read that way.
    """

    def __init__(
        self,
        format: AnyFormat,
        *,
        prompt: str = "",
        tools: Tools = None,
        whole_calls: bool = False,
        recover: bool = True,
    ) -> None:
        if isinstance(format, str):
            format = find_format(format)
        elif not isinstance(format, Format):
            format = Format.model_validate(format)
        schemas = {}
        for tool in tools or ():
            function = tool.get("function", tool)
            schemas[function["name"]] = function.get("parameters")
        expects_calls = tools is None or bool(schemas)

        self._cursor = Cursor()
        self._ended_in_reasoning = False
        self._output = self._new_output(format, expects_calls, whole_calls)
        self._state = ReaderState(
            format,
            self._cursor,
            self._output,
            tools=schemas,
            expects_calls=expects_calls,
            recover=recover,
            thinking=starting_mode(prompt, format),
            reasoning_opener=prompt[-_PROMPT_END:].rstrip(),
        )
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
        if len(pending) > 1:
            events = merged(pending)
        else:
            events = pending.copy()
        pending.clear()
        return events

    def finish(self, *, cut: bool = False) -> list[Event]:
        """Ends the reply. `cut` says that the token limit ended it, and not the model."""
        self._ended_in_reasoning = self._state.thinking is Thinking.OPEN
        self._cursor.ended = True
        self._cursor.truncated = cut
        next(self._reader, None)
        self._output.finish()
        return self.feed("")

    def prefill(self, text: str) -> None:
        """Reads the part of the turn that the client wrote. Only a call that it leaves open is reported."""
        self._prefill([text])

    @property
    def thinking(self) -> Thinking:
        """Whether the text that comes next is reasoning."""
        return self._state.thinking

    @property
    def problems(self) -> tuple[ReadingProblem, ...]:
        """What was recovered, malformed or cut in the text so far. All of it is known once the reply has finished."""
        problems = []
        for recovery in sorted(self._output.recoveries, key=lambda recovery: recovery.position):
            slip = recovery.kind.replace("_", " ")
            problems.append(ReadingProblem("recovered", f"A slip was recovered: {slip}."))
        for fault in self._output.faults:
            problems.append(ReadingProblem("malformed", fault.message))
        if self._cursor.truncated:
            place = self._place_of_cut()
            problems.append(ReadingProblem("cut", f"The token limit or the context cut the reply{place}."))
        return tuple(problems)

    def _place_of_cut(self) -> str:
        """The words for where the text ended. There are none for a place between two parts of the reply."""
        if self._output.has_cut_call:
            return " inside a call, which must not be run"
        if self._ended_in_reasoning:
            return " inside its reasoning"
        if not self._output.has_no_text:
            return " inside its answer"
        return ""

    def _new_output(self, format: Format, expects_calls: bool, whole_calls: bool) -> Output:
        return Output(format, expects_calls=expects_calls, whole_calls=whole_calls)

    def _prefill(self, pieces: Iterable[str]) -> None:
        events: list[Event] = []
        self._state.in_prefill = True
        for piece in pieces:
            events += self.feed(piece)
        self._state.in_prefill = False
        events = merged(events)

        # Whatever is still held is the client's too, and must not come out later as if the model had written it.
        self._output.recoveries.clear()
        self._output.faults.clear()
        self._cursor.release_unread()
        events += self.feed("")
        self._output.drop_pending_whitespace()

        self._output.events += _open_call(events)


def _open_call(events: list[Event]) -> list[Event]:
    """The events from the start of a last call that has not ended. There are none if every call has."""
    for index in reversed(range(len(events))):
        if isinstance(events[index], CallStart):
            return events[index:]
        if isinstance(events[index], CallEnd | CallAbort):
            break
    return []


def parse(
    text: str, format: AnyFormat, *, prompt: str = "", tools: Tools = None, cut: bool = False, recover: bool = True
) -> Message:
    """A whole reply, through the same parser."""
    parser = Parser(format, prompt=prompt, tools=tools, whole_calls=True, recover=recover)
    events = parser.feed(text) + parser.finish(cut=cut)
    return fold(events, parser.problems)


class Progress(Struct, frozen=True):
    """How far a reply has come."""

    thinking: Thinking
    reasoning_opener: str = ""  # the marker that opened the reasoning, or text that ends with it
    calling: str = ""  # the name of the call being read
    has_reply: bool = False  # an answer or a call has begun, or may have
    in_list: bool = False  # the call being read stands in brackets


class SteerableParser(Parser):
    """A parser for a caller that takes generation over part-way, to constrain or to cut short what comes next."""

    def accept_only_offered(self) -> None:
        """Makes the parser read a call to a tool that was not offered as text."""
        self._state.only_offered = True

    def mark_messages(self) -> None:
        """Makes the parser give MessageStart events."""
        self._output.marks_messages = True

    def number_calls_from(self, index: int) -> None:
        """Sets the index of the reply's first call, for a format whose ids count over the whole conversation."""
        self._output.calls.index = index

    def keep_written_ids(self, taken: Iterable[str]) -> None:
        """Gives a call the id that the model wrote for it, unless that is `taken` or clients could not use it.

        The next prompt then shows the call as the model wrote it, and so the engine's cache holds.
        """
        self._output.calls.taken_ids = set(taken)

    def prefill_in_pieces(self, pieces: Iterable[str]) -> None:
        """As `prefill`, for a caller that may want to give up between two pieces."""
        self._prefill(pieces)

    def write(self, text: str) -> list[Event]:
        """As `feed`, for text that the caller writes for the model. Its markers count even inside a quotation."""
        start = self._cursor.received
        self._state.written = range(start, start + len(text))
        return self.feed(text)

    def pause_at(self, points: Collection[Point]) -> None:
        """Makes the parser throw away what it was fed beyond the first of the points. `feed` goes on from there."""
        self._state.pause_at = points
        self._state.pause = None

    @property
    def pause(self) -> Pause | None:
        """The pause since the last `pause_at`, once it has happened."""
        return self._state.pause

    @property
    def can_close_reasoning(self) -> bool:
        """Whether the reply is in its reasoning, and not in the middle of a marker or of a call."""
        return self._state.thinking is Thinking.OPEN and not self._state.in_draft_call and not self._cursor.unread

    @property
    def certain_call(self) -> str:
        """The name of the call being read, even if its events are held back. It is "" if it may be an example."""
        if self._state.in_draft_call:
            return ""
        return self._output.calls.name

    @property
    def since_reasoning(self) -> int:
        """How many characters have been fed since the reasoning was closed."""
        state = self._state
        if state.thinking is Thinking.OPEN:
            return 0
        fed = self._cursor.received
        if state.pause:
            fed += state.pause.discarded
        return max(fed - state.reasoning_end, 0)

    @property
    def recoveries(self) -> list[Recovery]:
        """The slips that have been read so far."""
        return self._output.recoveries

    def progress(self) -> Progress:
        """How far the reply has come."""
        state = self._state
        in_marker = state.thinking is not Thinking.OPEN and self._cursor.unread > 0
        has_reply = state.has_reply or state.in_draft_call or in_marker
        return Progress(state.thinking, state.reasoning_opener, self._output.calls.name, has_reply, state.in_list)


class Span(NamedTuple):
    """A stretch of the text that the parser was fed. The last three kinds are calls that were not completed."""

    kind: SpanKind
    start: int
    end: int


class MarkingParser(SteerableParser):
    """A parser that also notes what became of each span of its text, for people who want to see why.

    Its positions count from the start of the reply, and what lies between its spans is markup.
    """

    def __init__(self, format: Format, **options: Any) -> None:
        super().__init__(format, **options)
        self._origin = self._cursor.received  # it may have read a header that the prompt left open

    def spans(self) -> list[Span]:
        """The spans so far, with one for a call that is still being read."""
        spans = self._marking_output.spans.copy()
        if self._output.calls.name:
            _add_span(spans, "unfinished", self._cursor.recorded_from, self._cursor.received)
        in_reply = [span for span in spans if span.end > self._origin]
        return [Span(span.kind, self._in_reply(span.start), self._in_reply(span.end)) for span in in_reply]

    def placed_recoveries(self) -> list[Recovery]:
        """The slips that have been read so far, with positions that count as those of the spans do."""
        return [Recovery(recovery.kind, self._in_reply(recovery.position)) for recovery in self.recoveries]

    def placed_faults(self) -> list[CallFault]:
        """What was wrong with each malformed call so far, with positions that count as those of the spans do."""
        return [replace(fault, position=self._in_reply(fault.position)) for fault in self._output.faults]

    def _in_reply(self, position: int) -> int:
        return max(position - self._origin, 0)

    def _new_output(self, format: Format, expects_calls: bool, whole_calls: bool) -> Output:
        output = _MarkingOutput(format, self._cursor, expects_calls=expects_calls, whole_calls=whole_calls)
        self._marking_output = output
        return output


class _MarkingOutput(Output):
    """An output that notes spans. Readers hand text over just after they consume it, so it ends at the cursor."""

    def __init__(self, format: Format, cursor: Cursor, *, expects_calls: bool, whole_calls: bool) -> None:
        super().__init__(format, expects_calls=expects_calls, whole_calls=whole_calls)
        self._cursor = cursor
        self.spans: list[Span] = []

    def reasoning(self, text: str) -> None:
        self._mark("reasoning", text)
        super().reasoning(text)

    def text(self, text: str) -> None:
        self._mark("content", text)
        super().text(text)

    def commit_calls(self) -> None:
        _add_span(self.spans, "call", self._cursor.recorded_from, self._cursor.position)
        super().commit_calls()

    def abort_call(self, raw: str, *, truncated: bool, is_call: bool) -> None:
        if truncated:
            self._mark("cut", raw)
        elif is_call:
            self._mark("malformed", raw)
        super().abort_call(raw, truncated=truncated, is_call=is_call)

    def _mark(self, kind: SpanKind, text: str) -> None:
        end = self._cursor.position
        _add_span(self.spans, kind, end - len(text), end)


def _add_span(spans: list[Span], kind: SpanKind, start: int, end: int) -> None:
    """Adds a span. One that touches the last is joined to it if it is of the same kind, and otherwise follows it."""
    if spans and start <= spans[-1].end:
        last = spans[-1]
        if last.kind == kind and end > last.end:
            start = spans.pop().start
        else:
            start = last.end
    if start < end:
        spans.append(Span(kind, start, end))
