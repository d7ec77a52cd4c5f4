"""The cursor: the readers' view of the text, and the only code that sees how that text was split into deltas.

Theory of operation
-------------------
A reader is an ordinary recursive-descent parser, written as a generator, and it calls the cursor with `yield from`.
Each reading method keeps one rule: it returns only when more input cannot change its answer. Until then it yields,
which suspends the whole stack of readers, and the parser resumes them after the next `push`. So a reader gives the
same result for every split without knowing of splits, and consumed text is never scanned again.

The `stream_*` methods hand text to a sink as soon as it is certain. While one of them waits, a delta that cannot hold
the start of a marker goes from `push` straight to the sink, and no reader is resumed. Most tokens take that path.

A reader that may have to give text back, as when a call turns out to be prose, calls `record` first. It can then ask
for the text with `recorded` or `text_since`, or read it again after `rewind`, or a part of it after `back_to`.

Example
-------
A reader waits in `stream_until(("</think>",), sink)`:

    push("a ")      sink("a ")       no marker can start here, so the reader stays suspended
    push("<")                        this may be the marker, so it stays unread
    push("b </th")  sink("<b ")      it was not; now "</th" stays unread
    push("ink>So")                   the method returns "</think>", and "So" is left for the next read
"""

import re
from bisect import bisect_right
from collections.abc import Callable, Generator, Iterable
from typing import TypeVar

from .faults import Malformed, expected

T = TypeVar("T")
Step = Generator[None, None, T]  # a read that may have to wait for more text, and then gives a T
Sink = Callable[[str], object]

SPACE = re.compile(r"\s*")
_SOME_SPACE = re.compile(r"\s+").match
_NEVER = "(?!)"  # a pattern that matches nothing

_MOST_CACHED = 1_000_000  # characters of markers
_COST_OF_A_SET = 100  # in characters, besides those of its markers

# How much text readers may read again: this many characters, and so many times all that they have consumed.
_FREE_REREADING = 200_000
_REREADS = 4


def drop(text: str) -> None:
    """The sink for text that is not wanted."""


class MarkerSet:
    """A set of markers to search for. The earliest wins, and then the longest."""

    __slots__ = ("_alphabetical", "_firsts", "_longest", "markers", "search_start")

    def __init__(self, markers: Iterable[str]) -> None:
        self.markers = tuple(sorted(set(markers), key=len, reverse=True))
        self._alphabetical = sorted(self.markers)
        self._firsts = {marker[0] for marker in self.markers}
        self._longest = max(map(len, self.markers), default=0)
        # Finds the next place where a marker may begin. It rules most deltas out with one quick search.
        starts = sorted({_start_pattern(marker) for marker in self.markers})
        self.search_start = re.compile("|".join(starts) or _NEVER).search

    def match(self, text: str, at: int, final: bool) -> str | None:
        """The marker at this position, "" if there is none, or None if the text ends too soon to say.

        `final` says that no more text will come.
        """
        if at < len(text) and text[at] not in self._firsts:
            return ""
        if not final and len(text) - at < self._longest:
            rest = text[at:]
            after = bisect_right(self._alphabetical, rest)  # where a longer marker that begins so would stand
            if after < len(self.markers) and self._alphabetical[after].startswith(rest):
                return None
        if text.startswith(self.markers, at):
            for marker in self.markers:
                if text.startswith(marker, at):
                    return marker
        return ""

    def find(self, text: str, at: int, final: bool) -> tuple[int, str]:
        """Where plain text ends, and the marker there. It is "" at the end, or where only a marker's start has come."""
        while start := self.search_start(text, at):
            at = start.start()
            marker = self.match(text, at, final)
            if marker is None:
                return at, ""
            if marker:
                return at, marker
            at += 1
        return len(text), ""


def _start_pattern(marker: str) -> str:
    """A pattern for the marker's first two characters, or for its first one at the end of a text."""
    if len(marker) == 1:
        return re.escape(marker)
    return rf"{re.escape(marker[0])}(?:{re.escape(marker[1])}|\Z)"


class _MarkerSets(dict[tuple[str, ...], MarkerSet]):
    """A cache of each set that has been asked for. Some hold a client's tools, so it is emptied when it grows large."""

    _characters = 0

    def __missing__(self, markers: tuple[str, ...]) -> MarkerSet:
        size = sum(map(len, markers)) + _COST_OF_A_SET
        self._characters += size
        if self._characters > _MOST_CACHED:
            self.clear()
            self._characters = size
        return self.setdefault(markers, MarkerSet(markers))


_MARKER_SETS = _MarkerSets()


class Cursor:
    """The text that has arrived and is not yet consumed, with methods that read it."""

    __slots__ = (
        "_at",
        "_needs_reader",
        "_received",
        "_record_at",
        "_recording",
        "_reread",
        "_sink",
        "_text",
        "ended",
        "hit_eof",
        "recorded_from",
        "truncated",
    )

    def __init__(self) -> None:
        self._text = ""
        self._at = 0  # where the unread part of `_text` begins
        self._received = 0  # characters, over the whole reply
        self._reread = 0  # characters that were given back

        # A recording is these pieces, followed by `_text` from `_record_at` up to `_at`.
        self._recording: list[str] | None = None
        self._record_at = 0
        self.recorded_from = 0  # the position at which it began

        # While a reader waits in a `stream_*` method: where text goes, and the test for a delta that cannot go there.
        self._sink: Sink | None = None
        self._needs_reader: Callable[[str], object] | None = None

        self.ended = False
        self.truncated = False  # it ended at the token limit
        self.hit_eof = False  # a read failed only because the text had ended

    @property
    def position(self) -> int:
        """How many characters have been consumed."""
        return self._received - len(self._text) + self._at

    @property
    def received(self) -> int:
        """How many characters have arrived, consumed or not."""
        return self._received

    @property
    def unread(self) -> int:
        """How many characters have arrived and are not consumed."""
        return len(self._text) - self._at

    @property
    def hit_token_limit(self) -> bool:
        """Whether a read failed only because the token limit had cut the text."""
        return self.hit_eof and self.truncated

    @property
    def has_reread_too_much(self) -> bool:
        """Whether readers have looked ahead so often that the time would no longer be linear if they went on."""
        return self._reread > _FREE_REREADING + _REREADS * self.position

    def push(self, text: str) -> bool:
        """Adds input, and says whether the reader has to be resumed. Most deltas go straight to its sink."""
        self._received += len(text)
        if self._needs_reader is None or self._sink is None or self._needs_reader(text):
            self._text += text
            return True
        if self._recording is not None:
            self._recording.append(text)
        self._sink(text)
        return False

    def stream_until(self, markers: tuple[str, ...], sink: Sink) -> Step[str]:
        """Passes text on up to a marker, which is consumed and returned. Returns "" at the end of the text."""
        marker = yield from self.stream_before(markers, sink)
        self._at += len(marker)
        return marker

    def stream_before(self, markers: tuple[str, ...], sink: Sink) -> Step[str]:
        """Passes text on up to a marker, which is returned but left unread. Returns "" at the end of the text."""
        stops = _MARKER_SETS[markers]
        while True:
            start = self._at
            self._at, marker = stops.find(self._text, start, self.ended)
            if self._at > start:
                sink(self._text[start : self._at])
            if marker or self.ended:
                self.hit_eof = not marker
                return marker
            self._drop_consumed()
            self._sink = sink
            if not self._text:  # otherwise the start of a marker is held, and any delta may settle it
                self._needs_reader = stops.search_start
            yield
            self._sink = None
            self._needs_reader = None

    def stream_while(self, pattern: re.Pattern[str], sink: Sink) -> Step[None]:
        """Passes on the longest run of a repeating pattern."""
        while True:
            match = pattern.match(self._text, self._at)
            if match and match[0]:
                self._at = match.end()
                sink(match[0])
            if self._at < len(self._text):
                return
            if self.ended:
                self.hit_eof = True
                return
            self._drop_consumed()
            self._sink = sink
            self._needs_reader = lambda text: not pattern.fullmatch(text)
            yield
            self._sink = None
            self._needs_reader = None

    def read_while(self, pattern: re.Pattern[str]) -> Step[str]:
        """The longest run of a repeating pattern."""
        match = pattern.match(self._text, self._at)
        if match and match.end() < len(self._text):
            self._at = match.end()
            return match[0]
        pieces: list[str] = []
        yield from self.stream_while(pattern, pieces.append)
        return "".join(pieces)

    def peek(self, markers: tuple[str, ...], *, spaced: bool = False, consume: bool = False) -> Step[str]:
        """The marker that comes next, or "" if none does. The next three methods name its two options."""
        candidates = _MARKER_SETS[markers]
        while True:
            if spaced:
                space = _SOME_SPACE(self._text, self._at)
                if space:
                    self._at = space.end()
            marker = candidates.match(self._text, self._at, self.ended)
            space_may_go_on = spaced and self._at == len(self._text)
            if marker is not None and (self.ended or not space_may_go_on):
                break
            self._drop_consumed()
            yield
        if self.ended and not marker:
            marker_has_begun = candidates.match(self._text, self._at, final=False) is None
            if space_may_go_on or marker_has_begun:
                self.hit_eof = True
        if consume:
            self._at += len(marker)
        return marker

    def take(self, markers: tuple[str, ...]) -> Step[str]:
        """Consumes and returns the marker that comes next, if one does."""
        return self.peek(markers, consume=True)

    def take_spaced(self, markers: tuple[str, ...]) -> Step[str]:
        """As `take`, after consuming any whitespace."""
        return self.peek(markers, spaced=True, consume=True)

    def peek_spaced(self, markers: tuple[str, ...]) -> Step[str]:
        """As `peek`, after consuming any whitespace."""
        return self.peek(markers, spaced=True)

    def expect(self, markers: tuple[str, ...]) -> Step[None]:
        """Consumes whitespace and then one of the markers, if there are any."""
        marker = yield from self.take_spaced(markers)
        if markers and not marker:
            raise Malformed(expected(markers))

    def characters(self, count: int) -> Step[str]:
        """The next `count` characters, or fewer at the end of the text."""
        while self.unread < count and not self.ended:
            self._drop_consumed()
            yield
        text = self._text[self._at : self._at + count]
        self._at += len(text)
        if len(text) < count:
            self.hit_eof = True
        return text

    def at_end(self) -> Step[bool]:
        """Whether the whole reply has been consumed."""
        while not self.unread and not self.ended:
            self._drop_consumed()
            yield
        return not self.unread

    # Giving text back

    def record(self) -> None:
        """Starts to keep consumed text, in case it has to be given back."""
        self._recording = []
        self._record_at = self._at
        self.recorded_from = self.position
        self.hit_eof = False

    def recorded(self) -> str:
        """Stops recording, and returns what was consumed meanwhile."""
        recording = self._recording or []
        self._recording = None
        return "".join(recording) + self._text[self._record_at : self._at]

    def rewind(self) -> None:
        """Stops recording, and makes what was consumed meanwhile unread again."""
        if self._recording:
            self._text = "".join(self._recording) + self._text[self._record_at :]
            self._record_at = 0
        self._at = self._record_at
        self._recording = None
        self.hit_eof = False

    def back_to(self, position: int) -> None:
        """Makes the text from an earlier position unread again. It must have been recorded, and recording goes on."""
        self._reread += self.position - position
        self._move_back(position)

    def text_since(self, position: int) -> str:
        """What was consumed from an earlier position on. It must have been recorded."""
        size = self.position - position
        self._move_back(position)
        self._at += size
        return self._text[self._at - size : self._at]

    def _move_back(self, position: int) -> None:
        """Moves to an earlier position. Whatever `_text` lacks for that is taken from the end of the recording."""
        self._at -= self.position - position
        pieces = []
        while self._at < 0 and self._recording:
            missing = -self._at
            piece = self._recording.pop()
            if len(piece) > missing:
                self._recording.append(piece[:-missing])
                piece = piece[-missing:]
            pieces.append(piece)
            self._at += len(piece)
        if pieces:
            self._text = "".join(reversed(pieces)) + self._text

    # Dropping text

    def discard_unread(self) -> int:
        """Throws the unread text away, and gives its length."""
        count = self.unread
        self._drop_consumed()
        self._text = ""
        self._received -= count
        return count

    def release_unread(self) -> None:
        """Treats the held start of a possible marker as plain text."""
        if self._sink is not None and self.unread:
            self._sink(self._text[self._at :])
            self._at = len(self._text)

    def _drop_consumed(self) -> None:
        """Keeps `_text` short. A reader calls this before it waits, so that `push` copies only unread text."""
        if self._recording is not None and self._at > self._record_at:
            self._recording.append(self._text[self._record_at : self._at])
        self._text = self._text[self._at :]
        self._at = 0
        self._record_at = 0
