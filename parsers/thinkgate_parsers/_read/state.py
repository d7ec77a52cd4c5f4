"""What the readers of one reply share."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache

from .._events import Recovery, Slip
from .._format.description import Format
from .._format.prefills import Thinking
from .cursor import SPACE, Cursor, Malformed, Step, T
from .output import Output, WrappedArguments

# The ways in which a model misspells a marker. They are literals too, so they are held back as exactly as markers.

_JOINERS = "_▁- "
_BAR = re.compile("[|\uff5c]")
_OTHER_BARS = ("|", "||", " | ", "\uff5c", "\uff5c\uff5c", "\u2016", "\u2502")
_CONTROL_TOKEN = re.compile(r"<\|\w+\|>")
_LAST_WORD = re.compile(r"(.*?)((?:[_▁][a-z]+)?)(?<=[a-z])(\W+)", re.DOTALL)


@dataclass(frozen=True, slots=True, eq=False)
class Spelling:
    """The markers that a format has, and the misspellings of them that it lists."""

    markers: frozenset[str]
    listed: tuple[tuple[str, str], ...]


@lru_cache(maxsize=256)
def spelling_of(format: Format) -> Spelling:
    return Spelling(frozenset((*format.markers(), *format.end)), format.misspellings)


def is_tag(marker: str) -> bool:
    """Whether the marker is markup, unlike `Action:` or `>>>`, which prose holds too."""
    return 5 <= len(marker) <= 80 and ("<" in marker or marker[0] in "[◁")


@lru_cache(maxsize=4096)
def near_misses(markers: tuple[str, ...], spelling: Spelling, in_text: bool) -> tuple[str, ...]:
    """The markers' misspellings, without any that could be the start of another marker.

    Those that are searched for `in_text` keep their first character, so that no ordinary word is held back.
    """
    others = spelling.markers - set(markers)
    found = {miss for marker in markers if is_tag(marker) for miss in _variants(marker)}
    found.update(clipped(markers))
    found |= {miss for marker, miss in spelling.listed if marker in markers}
    found = {miss for miss in found if not in_text or any(miss[0] == marker[0] for marker in markers)}
    return tuple(sorted(miss for miss in found - set(markers) if not any(own.startswith(miss) for own in others)))


@lru_cache(maxsize=256)
def clipped(markers: tuple[str, ...]) -> tuple[str, ...]:
    """The markers that are a word between two control tokens, each without the second, as in `<|close|>think`."""
    found = []
    for marker in markers:
        tokens = list(_CONTROL_TOKEN.finditer(marker))
        if len(tokens) == 2 and marker.endswith(tokens[1][0]) and marker[tokens[0].end() : tokens[1].start()].isalpha():
            found.append(marker.removesuffix(tokens[1][0]))
    return tuple(found)


def nearly_starts_with(text: str, marker: str) -> bool:
    """Whether the text starts with the marker, but for at most one character that is missing, wrong or surplus."""
    same = next((at for at, character in enumerate(marker) if text[at : at + 1] != character), len(marker))
    rest = marker[same + 1 :]
    return text.startswith(rest, same) or text.startswith(rest, same + 1) or text.startswith(marker[same:], same + 1)


def holds_damaged(text: str, marker: str) -> bool:
    """Whether a value that seems to lack the marker before it really begins with a damaged one."""
    return nearly_starts_with(text, marker) or nearly_starts_with(text, marker[1:])


def _variants(marker: str) -> set[str]:
    """The marker with a character or its last word left out, or with other bars, joiners or case, or as a plural."""
    variants = {marker[:at] + marker[at + 1 :] for at in range(len(marker))}
    for plain in (marker, marker.replace("\uff5c", "|")):
        variants |= {plain, *(plain.replace(old, new) for old in "_▁" for new in (*_JOINERS, ""))}
    variants |= {_BAR.sub(bar, marker) for bar in _OTHER_BARS}
    variants |= {marker.lower(), marker.upper()}
    if parts := _LAST_WORD.fullmatch(marker):
        variants |= {f"{parts[1]}{parts[2]}s{parts[3]}", parts[1] + parts[3]}
    # Without its last bracket, a tag would match the start of any longer word.
    return {variant for variant in variants if not variant[-1].isalnum() and not variant[-1].isspace()}


class Doubtful(Exception):
    """The call that is about to start may be an example. It has to be read again, as a draft."""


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
    written: range = range(0)  # the positions of the last text that the caller wrote for the model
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
        return self.recover and bool(self.tools) and not self.awaits_call

    @property
    def awaits_call(self) -> bool:
        """Whether the caller waits to take a call over."""
        return Point.CALL in self.pause_at or Point.ARGUMENTS in self.pause_at

    @property
    def is_written_by_caller(self) -> bool:
        """Whether the text that comes next is the caller's, whose markers are always meant."""
        return self.cursor.position in self.written

    def start_call(self, name: str) -> None:
        """Starts a call. One that follows text, and did not open as the format's calls do, is Doubtful."""
        follows_text = not (self.output.has_no_text or self.format.channels)
        if self.output.slips and follows_text and not (self.in_draft_call or self.in_prefill or self.awaits_call):
            raise Doubtful
        wrapped = None
        if self.recover and name in self.tools and not self.in_prefill:
            wrapped = WrappedArguments(self.tools[name])
        self.output.calls.start(name, wrapped)

    def slip(self, kind: Slip) -> None:
        """Notes a slip in the call being read. Where none may be read, the call is malformed."""
        if not self.can_recover:
            raise Malformed
        self.output.slips.setdefault(kind, self.cursor.position)

    def tolerate(self, kind: Slip) -> None:
        """As `slip`, for one that leaves so little doubt that the tool need not be an offered one."""
        if not self.recover:
            raise Malformed
        self.output.slips.setdefault(kind, self.cursor.position)

    def tolerate_missing_closer(self, closers: tuple[str, ...]) -> None:
        """Notes that the model left a closer out, unless it is an end token, or the caller wrote the reply's end."""
        is_hidden = any(closer in self.format.end for closer in closers)
        if closers and not is_hidden and self.cursor.position > self.written.stop:
            self.tolerate(Slip.MISSING_CLOSER)

    def recovered(self, kind: Slip) -> None:
        """Reports a slip outside any call, which has taken effect at once."""
        self.output.recoveries.append(Recovery(kind, self.cursor.position))

    def misspellings(self, markers: tuple[str, ...], *, in_text: bool = False) -> tuple[str, ...]:
        """What is read as one of these markers if it is slightly off. `in_text` is for prose and values."""
        if not (markers and self.can_recover):
            return ()
        self._spelling = self._spelling or spelling_of(self.format)
        return near_misses(markers, self._spelling, in_text)

    def clipped(self, markers: tuple[str, ...]) -> tuple[str, ...]:
        """What is read as one of these markers outside any call, although it lacks its last token."""
        if not self.recover:
            return ()
        return clipped(markers)

    def take_loosely(self, markers: tuple[str, ...]) -> Step[str]:
        """As the cursor's `take_spaced`, but the marker may be misspelt."""
        cursor = self.cursor
        if (marker := (yield from cursor.take_spaced(markers))) or (cursor.hit_eof and cursor.truncated):
            return marker
        if marker := (yield from cursor.take(self.misspellings(markers))):
            self.slip(Slip.MISSPELT_MARKER)
        return marker

    def attempt(self, reader: Step[object]) -> Step[bool]:
        """Whether a reader that emits nothing gives a true result. If not, all is as before. Needs a recording."""
        return bool((yield from self._try(reader, consume=True)))

    def sees(self, reader: Step[object]) -> Step[bool]:
        """As `attempt`, but it only looks ahead."""
        return bool((yield from self._try(reader, consume=False)))

    def look_ahead(self, reader: Step[T]) -> Step[T | None]:
        """As `sees`, but it gives the reader's result, or None if the text is malformed."""
        return self._try(reader, consume=False)

    def _try(self, reader: Step[T], *, consume: bool) -> Step[T | None]:
        position = self.cursor.position
        name = self.call_name
        slips = self.output.slips.copy()
        try:
            result = yield from reader
        except Malformed:
            result = None
        if not (result and consume):
            self.cursor.back_to(position)
            self.call_name = name
            self.output.slips = slips
        return result
