"""What the readers of one reply share, and the rules that say when they may recover a slip.

A reader first tries the text as it should be. Only where that fails does it try a slip, and it then tells the state,
which raises Malformed if no slip may be read there. So `recover=False` holds for every reader. There are three ways to
tell it:

    slip(kind)        in a call to an offered tool
    tolerate(kind)    in a call to any tool
    recovered(kind)   outside any call, after the reader has checked `recover` itself

A slip in a call is reported only once that call is complete.

A marker's misspellings are literals too. They are worked out here from the marker, so the cursor holds them back as
exactly as it does markers.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache

from .._events import Recovery, Slip
from .._format.description import Format
from .._format.prefills import Thinking
from .cursor import SPACE, Cursor, Step, T
from .faults import Malformed, unmended
from .output import Output, WrappedArguments

_SHORTEST_TAG = 5  # characters
_LONGEST_TAG = 80

_WIDE_BAR = "\uff5c"
_BAR = re.compile(f"[|{_WIDE_BAR}]")
_OTHER_BARS = ("|", "||", " | ", _WIDE_BAR, _WIDE_BAR * 2, "\u2016", "\u2502")
_JOINERS = ("_", "▁")
_OTHER_JOINERS = ("_", "▁", "-", " ", "")
_LAST_WORD = re.compile(r"(?P<before>.*?)(?P<word>(?:[_▁][a-z]+)?)(?<=[a-z])(?P<bracket>\W+)", re.DOTALL)
_CONTROL_TOKEN = re.compile(r"<\|\w+\|>")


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


@dataclass(frozen=True, slots=True, eq=False)
class _Spelling:
    """The markers that a format has, and the misspellings of them that it lists. It is hashed by its identity."""

    markers: frozenset[str]
    listed: tuple[tuple[str, str], ...]


@dataclass(slots=True)
class ReaderState:
    """One reply's input, its output, and what is known about it so far."""

    format: Format
    cursor: Cursor
    output: Output
    tools: Mapping[str, object]  # the parameters of each offered tool, by its name
    expects_calls: bool
    recover: bool  # slips that have one possible reading are read

    # How far the reply has come.
    thinking: Thinking
    reasoning_opener: str  # or the end of the prompt, until the model writes one
    reasoning_end: int = 0  # the cursor's position after the last reasoning that was closed
    has_reply: bool = False  # an answer or a call has begun

    # The call being read.
    call_name: str = ""  # its name, or that of the one just before it in its section
    written_id: str = ""  # the id in its head, until it has started
    in_draft_call: bool = False  # it is a draft: it counts only if it ends the turn
    in_list: bool = False  # it stands in brackets
    opener_confirmed: bool = False  # a second marker has followed the first, as it would not in prose

    # What the parser's caller has done or asked for.
    only_offered: bool = False  # a call to a tool that was not offered is text
    in_prefill: bool = False  # the text is the client's, and must not be held back to come out later
    written: range = range(0)  # the positions of the last text that the caller wrote for the model
    pause_at: Collection[Point] = ()
    pause: Pause | None = None

    _spelling: _Spelling | None = None  # looked up at its first use, since a format is slow to hash

    def has_stopped(self) -> Step[bool]:
        """Whether the model ended its turn here, of its own accord. It consumes an end token and whitespace."""
        yield from self.cursor.take_spaced(self.format.end)
        yield from self.cursor.read_while(SPACE)
        is_at_end = yield from self.cursor.at_end()
        return is_at_end and not self.cursor.truncated

    def start_call(self, name: str) -> None:
        """Starts a call. One that follows text, and did not open as the format's calls do, is Doubtful."""
        follows_text = not (self.output.has_no_text or self.format.channels)
        if follows_text and self.output.slips:
            may_become_draft = not (self.in_draft_call or self.in_prefill or self.awaits_call)
            if may_become_draft:
                raise Doubtful
        wrapped = None
        if self.recover and name in self.tools and not self.in_prefill:
            wrapped = WrappedArguments(self.tools[name])
        self.output.calls.start(name, self.written_id, wrapped)
        self.written_id = ""

    # Steering

    def reach(self, point: Point) -> Step[None]:
        """Pauses here, if the caller asked for that."""
        if point in self.pause_at and not self.cursor.ended and not self.in_draft_call:
            discarded = self.cursor.discard_unread()
            self.pause = Pause(point, discarded)
            self.pause_at = ()
            yield

    @property
    def awaits_call(self) -> bool:
        """Whether the caller waits to take a call over."""
        return Point.CALL in self.pause_at or Point.ARGUMENTS in self.pause_at

    @property
    def is_written_by_caller(self) -> bool:
        """Whether the text that comes next is the caller's, whose markers are always meant."""
        return self.cursor.position in self.written

    # Slips

    @property
    def can_recover(self) -> bool:
        """Whether a slip in a call may be read here.

        The call must be to an offered tool. And while a caller waits to take a call over, the call must open properly,
        or else it would get past the pause.
        """
        if self.call_name:
            return self.recover and self.call_name in self.tools
        return self.recover and bool(self.tools) and not self.awaits_call

    def slip(self, kind: Slip) -> None:
        """Notes a slip in the call being read. Where none may be read, the call is malformed."""
        if not self.can_recover:
            raise Malformed(unmended(kind))
        self.output.slips.setdefault(kind, self.cursor.position)

    def tolerate(self, kind: Slip) -> None:
        """As `slip`, for one that leaves so little doubt that the tool need not be an offered one."""
        if not self.recover:
            raise Malformed(unmended(kind))
        self.output.slips.setdefault(kind, self.cursor.position)

    def tolerate_missing_closer(self, closers: tuple[str, ...]) -> None:
        """Notes that the model left a closer out.

        That is no slip if the closer is an end token, which engines hide, or if the caller wrote the reply's end.
        """
        is_end_token = any(closer in self.format.end for closer in closers)
        model_wrote_last = self.cursor.position > self.written.stop
        if closers and model_wrote_last and not is_end_token:
            self.tolerate(Slip.MISSING_CLOSER)

    def recovered(self, kind: Slip) -> None:
        """Reports a slip outside any call, which has taken effect at once."""
        self.output.recoveries.append(Recovery(kind, self.cursor.position))

    def misspellings(self, markers: tuple[str, ...], *, in_text: bool = False) -> tuple[str, ...]:
        """What is read as one of these markers if it is slightly off. `in_text` is for prose and values."""
        if not (markers and self.can_recover):
            return ()
        if self._spelling is None:
            self._spelling = _spelling_of(self.format)
        return _misspellings(markers, self._spelling, in_text)

    def clipped(self, markers: tuple[str, ...]) -> tuple[str, ...]:
        """What is read as one of these markers outside any call, although it lacks its last token."""
        if not self.recover:
            return ()
        return _clipped(markers)

    def take_loosely(self, markers: tuple[str, ...]) -> Step[str]:
        """As the cursor's `take_spaced`, but the marker may be misspelt."""
        cursor = self.cursor
        marker = yield from cursor.take_spaced(markers)
        if marker or cursor.hit_token_limit:
            return marker
        marker = yield from cursor.take(self.misspellings(markers))
        if marker:
            self.slip(Slip.MISSPELT_MARKER)
        return marker

    # Looking ahead. The reader that is given must emit nothing, and the cursor must be recording.

    def attempt(self, reader: Step[object]) -> Step[bool]:
        """Whether the reader gives a true result. If it does not, or finds the text malformed, all is as before."""
        result = yield from self._try(reader, consume=True)
        return bool(result)

    def sees(self, reader: Step[object]) -> Step[bool]:
        """As `attempt`, but all is as before whatever the result."""
        result = yield from self._try(reader, consume=False)
        return bool(result)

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


# The ways in which a model misspells a marker


def is_tag(marker: str) -> bool:
    """Whether the marker is markup, unlike `Action:` or `>>>`, which prose holds too."""
    if not _SHORTEST_TAG <= len(marker) <= _LONGEST_TAG:
        return False
    return "<" in marker or marker[0] in "[◁"


def nearly_starts_with(text: str, marker: str) -> bool:
    """Whether the text starts with the marker, but for at most one character that is missing, wrong or surplus."""
    same = 0
    while same < len(marker) and text.startswith(marker[same], same):
        same += 1
    rest = marker[same + 1 :]
    one_is_missing = text.startswith(rest, same)
    one_is_wrong = text.startswith(rest, same + 1)
    one_is_surplus = text.startswith(marker[same:], same + 1)
    return one_is_missing or one_is_wrong or one_is_surplus


def starts_with_damaged(text: str, marker: str) -> bool:
    """Whether a value that seems to lack the marker before it really begins with a damaged one."""
    return nearly_starts_with(text, marker) or nearly_starts_with(text, marker[1:])


@lru_cache(maxsize=256)
def _spelling_of(format: Format) -> _Spelling:
    return _Spelling(frozenset((*format.markers(), *format.end)), format.misspellings)


@lru_cache(maxsize=4096)
def _misspellings(markers: tuple[str, ...], spelling: _Spelling, in_text: bool) -> tuple[str, ...]:
    """The markers' misspellings, without any that could be the start of another marker.

    Those that are searched for `in_text` keep their first character, so that no ordinary word is held back.
    """
    found = set(_clipped(markers))
    for marker in filter(is_tag, markers):
        found |= _variants(marker)
    for marker, misspelt in spelling.listed:
        if marker in markers:
            found.add(misspelt)
    found.difference_update(markers)

    first_characters = {marker[:1] for marker in markers}
    other_markers = spelling.markers.difference(markers)
    kept = []
    for misspelt in sorted(found):
        if in_text and misspelt[0] not in first_characters:
            continue
        if not any(other.startswith(misspelt) for other in other_markers):
            kept.append(misspelt)
    return tuple(kept)


def _variants(marker: str) -> set[str]:
    """The marker with a character or its last word left out, or with other bars, joiners or case, or as a plural."""
    variants = {marker[:at] + marker[at + 1 :] for at in range(len(marker))}
    for spelt in (marker, marker.replace(_WIDE_BAR, "|")):
        for joiner in _JOINERS:
            variants.update(spelt.replace(joiner, other) for other in _OTHER_JOINERS)
    variants.update(_BAR.sub(bar, marker) for bar in _OTHER_BARS)
    variants.add(marker.lower())
    variants.add(marker.upper())
    parts = _LAST_WORD.fullmatch(marker)
    if parts:
        variants.add(parts["before"] + parts["word"] + "s" + parts["bracket"])
        variants.add(parts["before"] + parts["bracket"])
    # Without its last bracket, a tag would match the start of any longer word.
    return {variant for variant in variants if not variant[-1].isalnum() and not variant[-1].isspace()}


@lru_cache(maxsize=256)
def _clipped(markers: tuple[str, ...]) -> tuple[str, ...]:
    """The markers that are a word between two control tokens, each without the second, as in `<|close|>think`."""
    found = []
    for marker in markers:
        tokens = list(_CONTROL_TOKEN.finditer(marker))
        if len(tokens) != 2:
            continue
        first, second = tokens
        between = marker[first.end() : second.start()]
        if between.isalpha() and second.end() == len(marker):
            found.append(marker[: second.start()])
    return tuple(found)
