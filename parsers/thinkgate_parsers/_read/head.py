"""Reads what stands between a call's opener and its arguments, and decides whether a name may be called."""

import re
from functools import lru_cache

from .._events import Slip
from .._format.description import NAME, PLACEHOLDERS, Head, stripped
from .cursor import SPACE, Malformed, Step
from .state import ReaderState

_NAME = re.compile(r"[^\s<>\"\ud800-\udfff]{1,256}")
_NAMESPACE = "functions"  # OpenAI's, which many models have seen in training


@lru_cache(maxsize=256)
def _word_pattern(following: Head) -> re.Pattern[str]:
    """A name or an id, which ends at any punctuation that the rest of the head can begin with."""
    literals = [part if isinstance(part, str) else part[0] for part in following]
    firsts = {literal[0] for literal in stripped(*literals)}
    return re.compile(rf"[\w{re.escape(''.join(sorted(set('.:/-') - firsts)))}]*")


class HeadReader:
    """The reader of a call's head: its name, and the literals and ids around it."""

    def __init__(self, state: ReaderState, *, takes_any_name: bool = False) -> None:
        self._state = state
        self._cursor = state.cursor
        self._takes_any_name = takes_any_name  # for a look ahead, which only asks whether this is a call

    def read(self, head: Head, *, marked: bool) -> Step[str]:
        """Reads the head, and gives the name if it holds one."""
        cursor, name = self._cursor, ""
        for position, part in enumerate(head):
            yield from cursor.read_while(SPACE)
            if isinstance(part, tuple):
                if (yield from cursor.peek(stripped(part[0]))):
                    yield from self.read(part, marked=marked)
            elif part == NAME:
                name = self.accept((yield from self._name(_word_pattern(head[position + 1 :]))), marked=marked)
            elif part in PLACEHOLDERS:
                yield from cursor.read_while(_word_pattern(head[position + 1 :]))
            elif part.strip():
                yield from self._literal(part.strip())
        return name

    def accept(self, name: str, *, marked: bool) -> str:
        """The tool that the name stands for. With no marker before it, or after a slip, it must be an offered one."""
        state = self._state
        if name not in state.tools and state.can_recover and (offered := self._unqualified(name)):
            state.slip(Slip.QUALIFIED_NAME)
            name = offered
        must_be_offered = state.only_offered or (state.tools and (state.output.slips or not marked))
        is_refused = must_be_offered and name not in state.tools and not self._takes_any_name
        if is_refused or not _NAME.fullmatch(name):
            raise Malformed
        state.call_name = name
        return name

    def _unqualified(self, name: str) -> str:
        if name.strip() in self._state.tools:
            return name.strip()
        first, _, rest = name.partition(".")
        if first == _NAMESPACE:
            first = rest
        elif first != rest and not self._state.format.call.wildcard:
            return ""
        return first if first in self._state.tools else ""

    def _literal(self, literal: str) -> Step[None]:
        """Reads a literal. It may be missing, or only its last sign may be there, if all else shows a call."""
        if not (yield from self._state.take_loosely((literal,))):
            self._state.slip(Slip.MISSING_OPENER)
            if not literal[-1].isalnum():
                yield from self._cursor.take((literal[-1], '"' + literal[-1]))

    def _name(self, word: re.Pattern[str]) -> Step[str]:
        """Reads a tool's name. An offered one may hold punctuation that would otherwise end it, as in `files@read`."""
        name = yield from self._cursor.read_while(word)
        rests = tuple(offered[len(name) :] for offered in self._state.tools if offered.startswith(name))
        if rest := (yield from self._cursor.take(tuple(filter(None, rests)))):
            name += rest + (yield from self._cursor.read_while(word))
        return name
