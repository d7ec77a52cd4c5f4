"""Reads a turn whose markers stand in the text itself: reasoning first, then prose and calls in any order."""

from .._format.description import Pair, solid
from .calls import CallReader
from .cursor import SPACE, Step
from .state import Point, Thinking, Turn


class InlineReader:
    def __init__(self, turn: Turn) -> None:
        self._turn, self._cursor, self._output, self._format = turn, turn.cursor, turn.output, turn.format
        self._calls = CallReader(turn)
        self._openers = turn.format.openers if turn.expects_calls else ()

    def read(self) -> Step[None]:
        if self._format.reasoning:
            yield from self._reasoning_block(self._format.reasoning)
        yield from self._reply()

    def _reasoning_block(self, markers: Pair) -> Step[None]:
        turn, cursor, output = self._turn, self._cursor, self._output
        if turn.thinking is not Thinking.CLOSED:
            space = yield from cursor.run(SPACE)
            if opener := (yield from cursor.take(solid(*markers.open))):
                turn.thinking, turn.reasoning_opener = Thinking.OPEN, opener
            elif turn.thinking is Thinking.OPEN:
                output.reasoning(space)
            elif not (yield from cursor.take(solid(*markers.close))):
                turn.thinking = Thinking.CLOSED
                output.text(space)
                return
        if turn.thinking is Thinking.OPEN:
            yield from self._reasoning(solid(*markers.close))
        turn.thinking = Thinking.CLOSED
        output.end_reasoning()

    def _reasoning(self, closers: tuple[str, ...]) -> Step[None]:
        cursor, sink = self._cursor, self._output.reasoning
        tried_until = 0  # no text is tried as a call twice, which keeps the time linear
        while (marker := (yield from self._turn.flow(closers + self._openers, sink))) and marker not in closers:
            if cursor.position >= tried_until:
                if (yield from self._calls.read_if_last()):
                    return
                tried_until = cursor.position
                cursor.rewind()
            sink((yield from cursor.take((marker,))))
        yield from cursor.take(closers)

    def _reply(self) -> Step[None]:
        turn, cursor, output, format = self._turn, self._cursor, self._output, self._format
        output.text((yield from cursor.run(SPACE)))
        yield from turn.reach(Point.REPLY)
        wrapped = yield from cursor.take(format.answer.open)
        if not (yield from cursor.peek(self._openers)):
            if format.unmarked and turn.expects_calls and not wrapped:
                start = cursor.position
                yield from self._calls.read(marked=False)
                if cursor.position == start:
                    yield from turn.reach(Point.PROSE)
            else:
                yield from turn.reach(Point.PROSE)
        yield from self._prose()

    def _prose(self) -> Step[None]:
        cursor, output = self._cursor, self._output
        while marker := (yield from self._turn.flow(self._openers + self._format.answer.close, output.text)):
            if marker not in self._openers:
                yield from cursor.take((marker,))
            elif output.fences and output.fences.inside():
                output.text((yield from cursor.take((marker,))))
            else:
                yield from self._calls.read()
