"""What the readers of one turn share. It belongs to one choice of one request."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum

from .._format.description import Format, MarkerPair, stripped
from .cursor import SPACE, Cursor, Sink, Step
from .output import Output


class Thinking(Enum):
    OPEN = "open"
    CLOSED = "closed"
    UNDECIDED = "left to the model"


class Point(Enum):
    """A place at which generation can be taken over."""

    REPLY = "whatever follows the reasoning"
    PROSE = "the answer, unless it is a call"
    ARGUMENTS = "a call's arguments"


def starting_mode(prompt: str, format: Format) -> Thinking:
    """With channels, each message's header decides."""
    return Thinking.UNDECIDED if format.channels else thinking_mode(prompt, format.reasoning)


def thinking_mode(prompt: str, markers: MarkerPair | None) -> Thinking:
    """Only the prompt's end counts: earlier turns and users' text hold the same markers."""
    tail = prompt[-1000:].rstrip()
    if markers is None or tail.endswith(stripped(*markers.close)):
        return Thinking.CLOSED
    return Thinking.OPEN if tail.endswith(stripped(*markers.open)) else Thinking.UNDECIDED


@dataclass(slots=True)
class ReaderState:
    format: Format
    cursor: Cursor
    output: Output
    tools: Mapping[str, object]  # each name's parameters
    expects_calls: bool
    thinking: Thinking
    reasoning_opener: str  # or the end of the prompt, until the model writes one
    only_offered: bool = False
    in_draft_call: bool = False  # inside what may be a call, in the middle of reasoning
    pause_at: Point | None = None
    discarded: int | None = None  # how much text the last pause threw away

    def reach(self, point: Point) -> Step[None]:
        if point is self.pause_at and not self.cursor.ended and not self.in_draft_call:
            self.pause_at, self.discarded = None, self.cursor.discard_unread()
            yield

    def stream_until(self, markers: tuple[str, ...], sink: Sink) -> Step[str]:
        """Passes text on up to a marker, which is left unread. An end token is dropped where it ends the turn."""
        cursor, channels = self.cursor, self.format.channels
        while (marker := (yield from cursor.stream_before(markers + self.format.end, sink))) and marker not in markers:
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
