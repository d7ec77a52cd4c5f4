"""Reads the text of the reasoning or the answer, and tells a marker that is meant from one that is only mentioned.

A marker inside a quotation is text. Models leave quotations open by mistake, though. So where a wrong guess would lose
the rest of the reply, the reader looks ahead, and a quotation counts only if it closes.

    Write `</think>` to end it.      a mention, since the span closes
    It is 5` long.</think>So         meant, since no backtick follows on the line
"""

import re

from .._events import Slip
from .cursor import SPACE, Sink, Step, drop
from .quotes import Quotes
from .state import ReaderState

SENTENCE_ENDS = tuple(".!?\u3002\uff01\uff1f")

_BLANKS = re.compile(r"[ \t\r]*")
_AT_END_OF_LINE = ("", "\r", "\n")
_AFTER_QUOTATION = " \t.,;:!?)]}*"
_LONG_MARK = 3  # characters, as in Python's long strings

_SPECIAL_TOKEN_STARTS = ("<|", "<\uff5c")
_CAPITALS = re.compile(r"[A-Z_]*")
_FEWEST_CAPITALS = 4  # in a special token in square brackets, such as [INST]


class TextReader:
    """The reader of one field of the reply: its reasoning, or its answer."""

    def __init__(self, state: ReaderState, *, in_answer: bool) -> None:
        self._state = state
        self._cursor = state.cursor
        self._in_answer = in_answer
        if in_answer:
            self.quotes: Quotes = state.output.quotes
            self._sink: Sink = state.output.text
        else:
            self.quotes = state.output.reasoning_quotes
            self._sink = state.output.reasoning
        # The last look ahead. It holds for every marker that it passed, which keeps the time linear.
        self._looked_until = 0
        self._closes = False

    def stream_before(self, markers: tuple[str, ...]) -> Step[str]:
        """As the cursor's method, but it drops an end token that ends the turn.

        In the answer, it also drops all that the model wrote after that token because the engine did not stop.
        """
        state = self._state
        cursor = self._cursor
        channels = state.format.channels
        while True:
            marker = yield from cursor.stream_before(markers + state.format.end, self._sink)
            if not marker or marker in markers:
                return marker
            if (yield from self.is_quoted(marker)):
                yield from self.keep(marker)
                continue
            yield from cursor.take((marker,))
            space = yield from cursor.read_while(SPACE)
            if (yield from cursor.at_end()):
                return ""
            if channels and (yield from cursor.peek((channels.start,))):
                return ""
            may_drop = self._in_answer and state.recover and not state.in_prefill
            if may_drop and (yield from self._ends_turn(marker, space)):
                yield from drop_the_rest(state)
                return ""
            self._emit_marker(marker + space)

    def keep(self, marker: str) -> Step[None]:
        """Consumes the marker that comes next, and passes it on as text."""
        text = yield from self._cursor.take((marker,))
        self._emit_marker(text)

    def _emit_marker(self, text: str) -> None:
        if self._in_answer:
            self._state.output.has_kept_marker = True
        self._sink(text)

    def is_quoted(self, marker: str) -> Step[bool]:
        """Whether the marker that comes next stands in a quotation that closes.

        A fence does not count in the reasoning, since a fence in the answer could be taken for its end.
        """
        cursor = self._cursor
        fence = ""
        if self._in_answer:
            fence = self.quotes.fence()
        mark = self.quotes.mark()
        if not (fence or mark):
            return False
        if self._state.in_prefill or self._state.is_written_by_caller:
            return False
        if cursor.position < self._looked_until:
            return self._closes
        cursor.record()
        yield from cursor.take((marker,))
        if fence:
            self._closes = yield from self._fence_closes(fence)
        else:
            self._closes = yield from self._mark_closes(mark)
        self._looked_until = cursor.position
        cursor.rewind()
        return self._closes

    def _fence_closes(self, fence: str) -> Step[bool]:
        """Whether the same fence comes again, at the end of a line or of the turn."""
        cursor = self._cursor
        while (yield from cursor.stream_until((fence,), drop)):
            yield from cursor.read_while(_BLANKS)
            if (yield from cursor.at_end()):
                return True
            if (yield from cursor.peek(("\n", *self._turn_markers()))):
                return True
        return False

    def _mark_closes(self, mark: str) -> Step[bool]:
        """Whether the next such mark is on this line, and looks like the end of a quotation and not like a start."""
        cursor = self._cursor
        start = cursor.position
        escaped_mark = "\\" + mark
        stops: tuple[str, ...] = (mark, escaped_mark)
        may_span_lines = self._in_answer and len(mark) == _LONG_MARK
        if not may_span_lines:
            stops += ("\n",)
        found = escaped_mark
        while found == escaped_mark:
            found = yield from cursor.stream_until(stops, drop)
        if found != mark:
            return False
        quoted = cursor.text_since(start).removesuffix(mark)
        if not quoted or len(mark) == _LONG_MARK:
            return True
        following = yield from cursor.characters(1)
        if following in _AT_END_OF_LINE:
            return True
        return not quoted[-1].isspace() and following in _AFTER_QUOTATION

    def _turn_markers(self) -> tuple[str, ...]:
        format = self._state.format
        if format.channels:
            return format.end + format.channels.close
        return format.end + format.answer.close

    def _ends_turn(self, marker: str, space: str) -> Step[bool]:
        """Whether an end token was meant as one, although `space` and more text follow it."""
        output = self._state.output
        if output.is_after_call:
            return True
        if self.quotes.is_open() or output.has_mentions:
            return False
        before = self.quotes.line()[-1:]
        ends_line = "\n" in space
        if before.isspace() and not ends_line:
            return False
        could_be_html = marker.startswith("</")
        ends_text = before in SENTENCE_ENDS or (ends_line and before.isalnum())
        if ends_text and not could_be_html:
            return True
        token_starts: tuple[str, ...] = ("<",)
        if could_be_html:
            token_starts = _SPECIAL_TOKEN_STARTS
        self._cursor.record()
        token_follows = yield from self._take_token(token_starts)
        self._cursor.rewind()
        return token_follows

    def _take_token(self, starts: tuple[str, ...]) -> Step[bool]:
        """Whether something like a special token comes next, as at the start of another turn."""
        cursor = self._cursor
        start = yield from cursor.take((*starts, *self._state.format.end, "["))
        if start != "[":
            return bool(start)
        word = yield from cursor.read_while(_CAPITALS)
        if len(word) < _FEWEST_CAPITALS:
            return False
        return bool((yield from cursor.take(("]",))))


def drop_the_rest(state: ReaderState) -> Step[None]:
    """Consumes all that the model wrote after it had ended its turn."""
    state.recovered(Slip.TEXT_AFTER_END)
    yield from state.cursor.stream_until((), drop)
