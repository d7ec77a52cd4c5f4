"""Reads a turn whose markers stand in the text itself: reasoning first, then prose and calls in any order."""

from dataclasses import replace

from .._events import Slip
from .._format.description import NAME, PLACEHOLDERS, MarkerPair, stripped
from .._format.prefills import Thinking
from .calls import CallReader
from .cursor import SPACE, Step
from .extra_reasoning import ExtraReasoningReader
from .mentions import Mentions
from .notations import INVOKE_OPENERS, invoke_format
from .state import Point, ReaderState


class InlineReader:
    """The reader of a whole turn, for a format with no channels."""

    def __init__(self, state: ReaderState) -> None:
        self._state, self._cursor, self._output, self._format = state, state.cursor, state.output, state.format
        self._calls = CallReader(state)
        self._openers = state.format.openers if state.expects_calls else ()
        self._answer = Mentions(state, in_answer=True)
        self._tried_until = 0  # no text is tried as a call twice, which keeps the time linear

    def read(self) -> Step[None]:
        if self._format.reasoning:
            yield from self._reasoning_block(self._format.reasoning)
        yield from self._reply()

    def _reasoning_block(self, markers: MarkerPair) -> Step[None]:
        state, cursor, output = self._state, self._cursor, self._output
        if state.thinking is not Thinking.CLOSED:
            space = yield from cursor.read_while(SPACE)
            if opener := (yield from cursor.take(stripped(*markers.open))):
                state.thinking, state.reasoning_opener = Thinking.OPEN, opener
                yield from state.reach(Point.REASONING)
            elif state.thinking is Thinking.OPEN:
                output.reasoning(space)
            elif not (yield from cursor.take(stripped(*markers.close))):
                state.thinking = Thinking.CLOSED
                output.text(space)
                return
        if state.thinking is Thinking.OPEN:
            yield from self._reasoning(stripped(*markers.open), stripped(*markers.close))
        state.thinking, state.reasoning_end = Thinking.CLOSED, cursor.position
        output.end_reasoning()

    def _reasoning(self, openers: tuple[str, ...], closers: tuple[str, ...]) -> Step[None]:
        """Reads through the closer of the reasoning, or through the calls that end the turn inside it."""
        state = self._state
        reasoning = Mentions(state, in_answer=False)
        clipped = state.clipped(closers)
        example_is_open = False  # a fence holds an opener, whose closer is still to come
        while True:
            marker = yield from reasoning.stream_before(closers + clipped + openers + self._openers)
            if not marker:
                return
            is_fenced = bool(reasoning.quotes.fence())
            if marker in closers + clipped:
                closes_example = example_is_open and is_fenced and not state.is_written_by_caller
                example_is_open = False
                if not (closes_example or (yield from reasoning.is_quoted(marker))):
                    break
            elif marker in openers:
                example_is_open = is_fenced
            elif (yield from self._try_last_calls(closers=closers)):
                return
            yield from reasoning.keep(marker)
        yield from self._cursor.take((marker,))
        if marker in clipped:
            state.recovered(Slip.MISSPELT_MARKER)

    def _try_last_calls(
        self,
        slip: Slip | None = None,
        *,
        reader: CallReader | None = None,
        marked: bool = True,
        closers: tuple[str, ...] = (),
        drops_cut: bool = False,
    ) -> Step[bool]:
        """Reads doubtful calls if they end the turn, and otherwise nothing."""
        if self._cursor.position < self._tried_until:
            return False
        reader = reader or self._calls
        if (yield from reader.read_if_last(slip, marked=marked, closers=closers, drops_cut=drops_cut)):
            return True
        self._tried_until = self._cursor.position
        self._cursor.rewind()
        return False

    def _reply(self) -> Step[None]:
        state, cursor, output, format = self._state, self._cursor, self._output, self._format
        self._tried_until = 0
        output.text((yield from cursor.read_while(SPACE)))
        yield from state.reach(Point.REPLY)
        wrapped = yield from cursor.take(format.answer.open + state.clipped(format.answer.open))
        if not (yield from cursor.peek(self._openers)):
            start, is_awaited = cursor.position, Point.ANSWER in state.pause_at
            if format.unmarked and state.expects_calls and not wrapped:
                yield from self._calls.read(marked=False)
            if cursor.position == start:
                yield from state.reach(Point.ANSWER)
                state.has_reply = True
                if (
                    self._may_hold_a_call
                    and not (wrapped or is_awaited)
                    and (yield from cursor.peek(self._bare_starts()))
                ):
                    yield from self._try_last_calls(Slip.MISSING_OPENER, marked=False)
        state.has_reply = True
        yield from self._prose()

    @property
    def _may_hold_a_call(self) -> bool:
        return self._state.can_recover and not self._state.in_prefill

    def _bare_starts(self) -> tuple[str, ...]:
        """How a reply begins if it is a call with no opener."""
        format, names = self._format, tuple(filter(None, self._state.tools))
        starts: tuple[str, ...] = ("{", "[") if format.section.listed else ("{",)
        for part in format.call.head:
            if part == NAME:
                return starts + names
            if isinstance(part, tuple):
                starts += stripped(part[0])
            elif part not in PLACEHOLDERS:
                return starts + stripped(part)
        return starts

    def _prose(self) -> Step[None]:
        state = self._state
        cursor = self._cursor
        extra_reasoning = ExtraReasoningReader(state)
        call_openers = self._openers + self._calls.loose_openers()
        answer_closers = self._format.answer.close + state.clipped(self._format.answer.close)
        markers = call_openers + answer_closers + extra_reasoning.markers
        if state.can_recover:
            markers += INVOKE_OPENERS
        while marker := (yield from self._answer.stream_before(markers)):
            start = cursor.position
            if marker in answer_closers and marker not in self._openers:
                if not (yield from self._answer.is_quoted(marker)):
                    yield from cursor.take((marker,))
            elif marker in extra_reasoning.markers:
                yield from extra_reasoning.read(marker)
            elif marker in call_openers:
                yield from self._calls_at(marker)
            else:
                yield from self._plain_invoke_calls()
            if cursor.position == start:
                yield from self._answer.keep(marker)

    def _calls_at(self, opener: str) -> Step[None]:
        """Reads the calls that an opener in the answer begins, or nothing if it is only mentioned."""
        state = self._state
        output = self._output
        if state.is_written_by_caller:
            yield from self._calls.read()
        elif output.quotes.fence():
            if self._may_hold_a_call:
                yield from self._try_last_calls(Slip.OPEN_FENCE)
        elif output.is_in_quotation:
            if not state.in_prefill:
                yield from self._try_last_calls()
        elif opener in self._openers or (output.is_at_line_start and state.can_recover):
            if not (yield from self._calls.read()):
                yield from self._try_last_calls(drops_cut=True)
        elif self._may_hold_a_call:
            yield from self._try_last_calls()

    def _plain_invoke_calls(self) -> Step[None]:
        """Reads calls in plain `<invoke>` tags, which count if they end the turn."""
        if self._may_hold_a_call and not self._output.is_in_quotation:
            state = replace(self._state, format=invoke_format(self._format), _spelling=None)
            yield from self._try_last_calls(Slip.OTHER_NOTATION, reader=CallReader(state), drops_cut=True)
