"""What the readers of one reply share."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from enum import Enum, auto

from .._events import Recovery, Slip
from .._format.description import Format
from .._format.thinking import Thinking
from .cursor import SPACE, Cursor, Malformed, Step
from .output import Output
from .spelling import Spelling, near_misses, spelling_of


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
    in_draft_call: bool = False  # inside what may be a call, which counts only if it ends the turn
    in_prefill: bool = False  # the text is the client's, and must not be held back to come out later
    call_name: str = ""  # of the call being read, or of the one just before in its section
    recover: bool = True  # slips that have one possible reading are read
    in_list: bool = False  # the calls being read stand in brackets
    opener_confirmed: bool = False  # a second marker has followed the first, as it would not in prose
    has_reply: bool = False  # an answer or a call has begun
    pause_at: Collection[Point] = ()
    pause: Pause | None = None
    _spelling: Spelling | None = None  # looked up at its first use, since a format is slow to hash

    def reach(self, point: Point) -> Step[None]:
        """Pauses here, if the caller asked for that."""
        if point in self.pause_at and not self.cursor.ended and not self.in_draft_call:
            self.pause_at, self.pause = (), Pause(point, self.cursor.discard_unread())
            yield

    def has_stopped(self) -> Step[bool]:
        """Whether the model ended its turn here, of its own accord."""
        yield from self.cursor.take_spaced(self.format.end)
        yield from self.cursor.read_while(SPACE)
        return (yield from self.cursor.at_end()) and not self.cursor.truncated

    @property
    def can_recover(self) -> bool:
        """Whether a slip in a call may be read here.

        The call must be to an offered tool. And while a caller waits to take a call over, the call must open properly,
        or else it would get past the pause.
        """
        if self.call_name:
            return self.recover and self.call_name in self.tools
        is_awaited = Point.CALL in self.pause_at or Point.ARGUMENTS in self.pause_at
        return self.recover and bool(self.tools) and not is_awaited

    def slip(self, kind: Slip) -> None:
        """Notes a slip in the call being read. Where none may be read, the call is malformed."""
        if not self.can_recover:
            raise Malformed
        self.output.slips.setdefault(kind, self.cursor.position)

    def recovered(self, kind: Slip) -> None:
        """Reports a slip outside any call, which has taken effect at once."""
        self.output.recoveries.append(Recovery(kind, self.cursor.position))

    def misspellings(self, markers: tuple[str, ...], *, in_text: bool = False) -> tuple[str, ...]:
        """What is read as one of these markers if it is slightly off. `in_text` is for prose and values."""
        if not (markers and self.can_recover):
            return ()
        self._spelling = self._spelling or spelling_of(self.format)
        return near_misses(markers, self._spelling, in_text)

    def take_loosely(self, markers: tuple[str, ...]) -> Step[str]:
        """As the cursor's `take_spaced`, but the marker may be misspelt."""
        cursor = self.cursor
        if (marker := (yield from cursor.take_spaced(markers))) or (cursor.hit_eof and cursor.truncated):
            return marker
        if marker := (yield from cursor.take(self.misspellings(markers))):
            self.slip(Slip.MISSPELT_MARKER)
        return marker

    def attempt(self, reader: Step[object], *, consume: bool = True) -> Step[bool]:
        """Whether a reader that emits nothing gives a true result. If not, all is as before. Needs a recording."""
        position, name, slips = self.cursor.position, self.call_name, self.output.slips.copy()
        try:
            succeeded = bool((yield from reader))
        except Malformed:
            succeeded = False
        if not (succeeded and consume):
            self.cursor.back_to(position)
            self.call_name, self.output.slips = name, slips
        return succeeded

    def sees(self, reader: Step[object]) -> Step[bool]:
        """As `attempt`, but it only looks ahead."""
        return self.attempt(reader, consume=False)
