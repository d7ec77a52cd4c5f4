"""Reads a turn whose markers stand in the text itself: reasoning first, then prose and calls in any order."""

from .._format.description import MarkerPair, stripped
from .._format.thinking import Thinking
from .calls import CallReader
from .cursor import SPACE, Step
from .state import Point, ReaderState


class InlineReader:
    """The reader of a whole turn, for a format with no channels."""

    def __init__(self, state: ReaderState) -> None:
        self._state, self._cursor, self._output, self._format = state, state.cursor, state.output, state.format
        self._calls = CallReader(state)
        self._openers = state.format.openers if state.expects_calls else ()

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
        tried_until = 0  # no text is tried as a call twice, which keeps the time linear
        while (marker := (yield from self._state.stream_before(markers, sink))) and marker not in closers:
            if cursor.position >= tried_until:
                if (yield from self._calls.read_if_last()):
                    return
                tried_until = cursor.position
                cursor.rewind()
            sink((yield from cursor.take((marker,))))
        yield from cursor.take(closers)

    def _reply(self) -> Step[None]:
        state, cursor, output, format = self._state, self._cursor, self._output, self._format
        output.text((yield from cursor.read_while(SPACE)))
        yield from state.reach(Point.REPLY)
        wrapped = yield from cursor.take(format.answer.open)
        if not (yield from cursor.peek(self._openers)):
            if format.unmarked and state.expects_calls and not wrapped:
                start = cursor.position
                yield from self._calls.read(marked=False)
                if cursor.position == start:
                    yield from state.reach(Point.ANSWER)
            else:
                yield from state.reach(Point.ANSWER)
        state.has_reply = True
        yield from self._prose()

    def _prose(self) -> Step[None]:
        cursor, output = self._cursor, self._output
        while marker := (yield from self._state.stream_before(self._openers + self._format.answer.close, output.text)):
            if marker not in self._openers:
                yield from cursor.take((marker,))
            elif output.fences and output.fences.inside():
                output.text((yield from cursor.take((marker,))))
            else:
                yield from self._calls.read()
