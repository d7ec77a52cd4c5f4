"""The parser, for a caller that takes generation over part-way to constrain or to cut short what comes next."""

from collections.abc import Collection, Iterable

from msgspec import Struct

from .._events import Event, Recovery
from .._format.prefills import Thinking
from .parser import Parser
from .state import Pause, Point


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
