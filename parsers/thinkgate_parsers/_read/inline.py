"""Reads a turn whose markers stand in the text itself: reasoning first, then prose and calls in any order."""

from .._events import Slip
from .._format.description import NAME, PLACEHOLDERS, MarkerPair, stripped
from .._format.thinking import Thinking
from .calls import CallReader
from .cursor import SPACE, Step
from .extra_reasoning import ExtraReasoningReader
from .mentions import stream_in_turn
from .state import Point, ReaderState


class InlineReader:
    """The reader of a whole turn, for a format with no channels."""

    def __init__(self, state: ReaderState) -> None:
        self._state, self._cursor, self._output, self._format = state, state.cursor, state.output, state.format
        self._calls = CallReader(state)
        self._openers = state.format.openers if state.expects_calls else ()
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
            yield from self._reasoning(stripped(*markers.close))
        state.thinking, state.reasoning_end = Thinking.CLOSED, cursor.position
        output.end_reasoning()

    def _reasoning(self, closers: tuple[str, ...]) -> Step[None]:
        cursor, sink, markers = self._cursor, self._output.reasoning, closers + self._openers
        while (marker := (yield from stream_in_turn(self._state, markers, sink))) and marker not in closers:
            if (yield from self._try_last_calls(closers=closers)):
                return
            sink((yield from cursor.take((marker,))))
        yield from cursor.take(closers)

    def _try_last_calls(
        self, slip: Slip | None = None, *, marked: bool = True, closers: tuple[str, ...] = ()
    ) -> Step[bool]:
        """Reads doubtful calls if they end the turn, and otherwise nothing."""
        if self._cursor.position < self._tried_until:
            return False
        if (yield from self._calls.read_if_last(slip, marked=marked, closers=closers)):
            return True
        self._tried_until = self._cursor.position
        self._cursor.rewind()
        return False

    def _reply(self) -> Step[None]:
        state, cursor, output, format = self._state, self._cursor, self._output, self._format
        self._tried_until = 0
        output.text((yield from cursor.read_while(SPACE)))
        yield from state.reach(Point.REPLY)
        wrapped = yield from cursor.take(format.answer.open)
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
        state, cursor, output = self._state, self._cursor, self._output
        extra_reasoning, answer_closers = ExtraReasoningReader(state), self._format.answer.close
        markers = self._openers + answer_closers + self._calls.loose_openers() + extra_reasoning.markers
        while marker := (yield from stream_in_turn(state, markers, output.text, is_answer=True)):
            start = cursor.position
            if marker in answer_closers and marker not in self._openers:
                yield from cursor.take((marker,))
            elif marker in extra_reasoning.markers:
                yield from extra_reasoning.read(marker)
            else:
                yield from self._calls_at(marker)
            if cursor.position == start:
                output.text((yield from cursor.take((marker,))))

    def _calls_at(self, opener: str) -> Step[None]:
        """Reads the calls that an opener in the answer begins, or nothing if it is only mentioned."""
        output = self._output
        if output.fences.inside():
            if output.fences.in_block() and self._may_hold_a_call:
                yield from self._try_last_calls(Slip.OPEN_FENCE)
        elif opener in self._openers or (output.is_at_line_start and self._state.can_recover):
            yield from self._calls.read()
        elif self._may_hold_a_call:
            yield from self._try_last_calls()
