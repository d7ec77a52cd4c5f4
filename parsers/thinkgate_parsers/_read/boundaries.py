"""Finds where a call ends when its closer is missing or has company. What follows the call is the evidence."""

import re

from .._events import Slip
from .._format.description import NAME, stripped
from .cursor import Malformed, Step
from .head import HeadReader
from .spelling import is_tag
from .state import ReaderState

_TAG_NAME = re.compile(r"[^\n<>]*")
_PUNCTUATION = ("}", "]", ")", ",")
_MOST_STRAYS = 4


class Boundaries:
    """The markers that stand between calls, and the questions that readers ask about them."""

    def __init__(self, state: ReaderState) -> None:
        self._state, self._cursor, self._format = state, state.cursor, state.format
        format, tags = state.format, state.format.arguments.tagged
        self.call_openers = stripped(*format.call.open)
        self.section_openers = stripped(*format.section.open)
        self.section_closers = stripped(*format.section.close)
        self._message_closers = format.channels.close if format.channels else ()
        self._answer_closers = stripped(*format.answer.close) + state.clipped(format.answer.close)
        self._closers = stripped(*format.call.close, *format.section.close, tags.close if tags else "")
        self.turn_closers = self._message_closers + format.end
        self.markers = self.call_openers + self.section_openers + self.section_closers

    def call_closers(self, name: str) -> tuple[str, ...]:
        return tuple(closer.replace(NAME, name) for closer in stripped(*self._format.call.close))

    def take_opener(self, openers: tuple[str, ...]) -> Step[str]:
        """Consumes an opener, which may be misspelt or written twice."""
        opener = yield from self._state.take_loosely(openers)
        if opener and is_tag(opener) and self._state.can_recover and (yield from self._cursor.take_spaced(openers)):
            self._state.slip(Slip.STRAY_MARKER)
        return opener

    def mend_closer(self, closers: tuple[str, ...], *, may_stop: bool) -> Step[None]:
        """Ends a call whose closer does not come next.

        `may_stop` lets the end of the text stand for it. The section's closer stands for it too.
        """
        state, cursor = self._state, self._cursor
        if (yield from state.take_loosely(closers)):
            is_over = yield from state.sees(self._section_ends())
        else:
            state.slip(Slip.MISSING_CLOSER)
            is_over = yield from state.sees(self._section_ends())
            if not may_stop and (yield from cursor.at_end()):
                raise Malformed
        if not (is_over or (yield from state.sees(self.no_text_follows()))):
            raise Malformed

    def no_text_follows(self) -> Step[bool]:
        """Whether the turn ends here or another call begins, with at most the closer of the section between."""
        yield from self._state.take_loosely(self.section_closers)
        if (yield from self._cursor.take_spaced(self._message_closers)):
            return True
        yield from self._cursor.take(self._answer_closers)
        return (yield from self._state.attempt(self._next_call())) or (yield from self._state.has_stopped())

    def call_begins(self) -> Step[bool]:
        """Whether a call to an offered tool comes next, leaving its opener aside."""
        state = self._state
        format = self._format
        if format.envelope and (yield from self._cursor.peek_spaced(("{",))):
            return True
        state.call_name = ""
        name = yield from HeadReader(state).read(format.call.head, marked=False)
        return name in state.tools and (yield from self._arguments_begin(name))

    def any_call_begins(self) -> Step[bool]:
        """Whether a call to any tool comes next. It consumes the call's openers, if it has any, and its head."""
        state = self._state
        cursor = self._cursor
        format = self._format
        section = yield from state.take_loosely(self.section_openers)
        if section and format.section.listed:
            yield from cursor.take_spaced(("[",))
        call = yield from state.take_loosely(self.call_openers)
        if self.call_openers and not (section or call):
            return False
        if format.envelope and (yield from cursor.peek_spaced(("{",))):
            return True
        name = yield from HeadReader(state, takes_any_name=True).read(format.call.head, marked=True)
        return bool(name) and (yield from self._arguments_begin(name))

    def _arguments_begin(self, name: str) -> Step[bool]:
        tags = self._format.arguments.tagged
        if tags is None:
            return bool((yield from self._cursor.peek_spaced((self._format.arguments.literal.open,))))
        starts = (*stripped(tags.open), *self.call_closers(name))
        return bool((yield from self._cursor.peek_spaced(starts + self._state.misspellings(starts))))

    def skip_strays(self, expected: tuple[str, ...]) -> Step[bool]:
        """Drops surplus closers before one of the `expected` markers, another call or the end of the turn.

        The format's own closers are dropped before text too.
        """
        if not (self._state.can_recover and (yield from self._state.sees(self.take_stray(expected)))):
            return False
        if (yield from self._state.attempt(self._strays(expected))):
            return True
        return (yield from self._state.attempt(self.take_stray(expected, only_own=True)))

    def take_stray(self, expected: tuple[str, ...], *, only_own: bool = False, only_tags: bool = False) -> Step[bool]:
        """Consumes one closing tag or bracket that has no part to play here."""
        cursor, format = self._cursor, self._format
        meaningful = expected + self._state.misspellings(expected)
        meaningful += self.call_openers + self.section_openers + self._answer_closers + format.end
        meaningful += self._message_closers + (stripped(*format.reasoning.close) if format.reasoning else ())
        own = tuple(filter(is_tag, self._closers))
        others = () if only_own else ("</",) if only_tags else ("</", *_PUNCTUATION)
        marker = yield from cursor.take_spaced(meaningful + own + others)
        if not marker or marker in meaningful:
            return False
        if marker == "</" and not ((yield from cursor.read_while(_TAG_NAME)) and (yield from cursor.take((">",)))):
            return False
        self._state.slip(
            Slip.STRAY_MARKER if marker not in _PUNCTUATION else Slip.COMMA if marker == "," else Slip.BRACKET
        )
        return True

    def _strays(self, expected: tuple[str, ...]) -> Step[bool]:
        state = self._state
        for _ in range(_MOST_STRAYS):
            if not (yield from state.attempt(self.take_stray(expected))):
                break
        return (yield from state.sees(self._cursor.peek_spaced(expected + self._format.end))) or (
            yield from state.sees(self.no_text_follows())
        )

    def _section_ends(self) -> Step[str]:
        return self._state.take_loosely(self.section_closers)

    def _next_call(self) -> Step[bool]:
        section = yield from self._state.take_loosely(self.section_openers)
        call = yield from self._state.take_loosely(self.call_openers)
        if section and self._format.section.listed and (yield from self._cursor.peek(("[",))):
            return True
        return bool(section or call) and (yield from self.call_begins())
