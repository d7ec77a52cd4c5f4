"""A parser that also notes what became of each span of its text, for people who want to see why."""

from typing import Any, Literal, NamedTuple

from .._events import Recovery
from .._format.description import Format
from .cursor import Cursor
from .output import Output
from .steerable import SteerableParser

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
