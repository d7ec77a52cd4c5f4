"""What the readers of one reply share."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from enum import Enum, auto

from .._format.description import Format
from .._format.thinking import Thinking
from .cursor import SPACE, Cursor, Sink, Step
from .output import Output


class Point(Enum):
    """A place in a reply at which the parser can pause, so that its caller can take generation over."""

    REASONING = auto()  # just inside reasoning that the model opens itself
    REPLY = auto()  # before whatever follows the reasoning
    ANSWER = auto()  # before the text that follows the reasoning, unless it is a call
    CALL = auto()  # after a call's opener, once what follows shows that it is no mere mention
    ARGUMENTS = auto()  # after a call's name, before its arguments


@dataclass(frozen=True, slots=True)
class Pause:
    """A pause that has happened."""

    point: Point
    discarded: int  # how many characters beyond the point had been fed, and were thrown away


@dataclass(slots=True)
class ReaderState:
    """One reply's input, its output, and what is known about it so far."""

    format: Format
    cursor: Cursor
    output: Output
    tools: Mapping[str, object]  # each name's parameters
    expects_calls: bool
    thinking: Thinking
    reasoning_opener: str  # or the end of the prompt, until the model writes one
    reasoning_end: int = 0  # the cursor's position after the last reasoning that was closed
    only_offered: bool = False  # a call to any other tool is text
    in_draft_call: bool = False  # inside what may be a call, in the middle of reasoning
    recover: bool = True  # slips that have one possible reading are read
    in_list: bool = False  # the calls being read stand in brackets
    opener_confirmed: bool = False  # a second marker has followed the first, as it would not in prose
    has_reply: bool = False  # an answer or a call has begun
    pause_at: Collection[Point] = ()
    pause: Pause | None = None

    def reach(self, point: Point) -> Step[None]:
        """Pauses here, if the caller asked for that."""
        if point in self.pause_at and not self.cursor.ended and not self.in_draft_call:
            self.pause_at, self.pause = (), Pause(point, self.cursor.discard_unread())
            yield

    def stream_before(self, markers: tuple[str, ...], sink: Sink) -> Step[str]:
        """As the cursor's method, but it also drops an end token that ends the turn."""
        cursor, channels, stops = self.cursor, self.format.channels, markers + self.format.end
        while (marker := (yield from cursor.stream_before(stops, sink))) and marker not in markers:
            yield from cursor.take((marker,))
            space = yield from cursor.read_while(SPACE)
            if (yield from cursor.at_end()) or (channels and (yield from cursor.peek((channels.start,)))):
                return ""
            sink(marker + space)
        return marker

    def has_stopped(self) -> Step[bool]:
        """Whether the model ended its turn here, of its own accord."""
        yield from self.cursor.take_spaced(self.format.end)
        yield from self.cursor.read_while(SPACE)
        return (yield from self.cursor.at_end()) and not self.cursor.truncated
