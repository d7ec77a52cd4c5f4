"""Reads what stands between two tag values: the opening of the next argument, or the closer of the call."""

import re
from functools import lru_cache

from msgspec import Struct

from .._events import Slip
from .._format.description import Tags, stripped
from .boundaries import Boundaries
from .cursor import Malformed, Step
from .state import ReaderState

_LABEL = re.compile(r"\w*")
_ANNOTATION = re.compile(r"[^<\n]*")


@lru_cache(maxsize=256)
def _key_pattern(key_end: str) -> re.Pattern[str]:
    return re.compile(rf"[^\n<{re.escape((key_end.strip() or key_end)[0])}]*")


class TagKey(Struct, frozen=True):
    """An argument's key, and whether a type label follows it."""

    name: str
    is_labelled: bool


class TagKeyReader:
    """The reader of the markup between one call's values. `declared` are the parameters of the tool."""

    def __init__(
        self,
        state: ReaderState,
        tags: Tags,
        boundaries: Boundaries,
        closers: tuple[str, ...],
        declared: tuple[str, ...],
    ) -> None:
        self._state, self._cursor, self._tags, self._boundaries = state, state.cursor, tags, boundaries
        self._opener, self._closers, self._declared = tags.open.strip(), closers, declared
        # These may begin as the opener does, and must not be taken for it.
        self._frame = boundaries.markers + state.misspellings(closers) if state.can_recover else ()
        self.given: set[str] = set()

    def is_at_tag(self) -> Step[bool]:
        """Whether the opener of an argument or the closer of the call comes next."""
        proper = (self._opener, *self._closers)
        return (yield from self._cursor.peek_spaced(proper + self._frame)) in proper

    def can_advance(self, *, wary: bool = False) -> Step[bool]:
        """Whether `advance` would succeed. A `wary` reader is in a value that talks about tags."""
        if (yield from self.is_at_tag()):
            return True
        return self._state.can_recover and (yield from self._state.sees(self._advances(wary)))

    def advance(self, *, wary: bool = False) -> Step[bool]:
        """Moves to the next key and says so, or else past the end of the call."""
        state, cursor = self._state, self._cursor
        if state.can_recover and not wary and not (yield from self.is_at_tag()):
            expected = (self._opener, *self._closers, *self._boundaries.markers)
            yield from state.attempt(self._boundaries.take_stray(expected, only_tags=True))
        if (yield from self.is_at_tag()):
            return (yield from cursor.take((self._opener, *self._closers))) == self._opener
        if not state.can_recover:
            raise Malformed
        if (yield from state.sees(self.new_argument())):
            if not (yield from state.take_loosely((self._opener,))):
                state.slip(Slip.MISSING_OPENER)
            return True
        if self._declared and not self.given and (yield from cursor.peek(self._boundaries.call_openers)):
            raise Malformed  # the head may only have been written twice
        # The end of the text could fall between two arguments, unless the tool has no more.
        is_complete = bool(self.given) and self.given.issuperset(self._declared)
        yield from self._boundaries.mend_closer(self._closers, may_stop=is_complete, wary=wary)
        return False

    def new_argument(self) -> Step[bool]:
        """Whether the whole opening of a parameter not yet given comes next, if need be without its opener."""
        tags, key_ends = self._tags, stripped(self._tags.key_end)
        if not (yield from self._state.take_loosely((self._opener,))):
            # A bare word shows a key only if the rest of the opening is markup.
            starts = tuple(key + end for key in self._declared for end in key_ends if len(end) > 1)
            if not (yield from self._cursor.peek(starts)):
                return False
        key = yield from self.key()
        if key.name in self.given or (self._declared and key.name not in self._declared):
            return False
        yield from self.label(key)
        return not tags.value_open or (yield from self.value_opener())

    def key(self) -> Step[TagKey]:
        cursor, tags = self._cursor, self._tags
        start, text = cursor.position, (yield from cursor.read_while(_key_pattern(tags.key_end)))
        if not (name := text.strip()):
            raise Malformed
        is_labelled = bool(tags.type)
        if not (yield from cursor.take((tags.key_end, *stripped(tags.key_end)))):
            is_labelled = False
            before, bracket, _ = text.partition(">")
            if bracket and before in self._declared and tags.key_end.endswith(bracket):
                self._state.slip(Slip.QUOTING)  # the tag has ended, with no quote after the key
                cursor.back_to(start + len(before + bracket))
                name = before
            else:
                yield from self._mend_key_end(name)
        if name not in self._declared and name.strip("\"'") in self._declared and self._state.can_recover:
            self._state.slip(Slip.QUOTING)
            name = name.strip("\"'")
        return TagKey(name.replace("&quot;", '"').replace("&amp;", "&") if tags.escaped_keys else name, is_labelled)

    def label(self, key: TagKey) -> Step[bool | None]:
        """Reads the type label if there is one, and says whether it calls the value text."""
        if not (self._tags.type and key.is_labelled):
            return None
        is_text = (yield from self._cursor.read_while(_LABEL)) == self._tags.type.string
        yield from self._cursor.expect(stripped(self._tags.type.end))
        return is_text

    def value_opener(self) -> Step[bool]:
        """Reads the marker before a value, and says whether it was there."""
        cursor, annotation = self._cursor, self._tags.annotation
        if annotation and self._state.can_recover and (yield from cursor.take_spaced(annotation.open)):
            self._state.slip(Slip.OTHER_NOTATION)
            yield from cursor.read_while(_ANNOTATION)
            yield from cursor.expect(annotation.close)
        openers = stripped(self._tags.value_open)
        return bool((yield from self._state.take_loosely(openers))) or not openers

    def _advances(self, wary: bool) -> Step[bool]:
        yield from self.advance(wary=wary)
        return True

    def _mend_key_end(self, name: str) -> Step[None]:
        """Ends a key at the end of the whole tag, at a misspelt marker, or where its value plainly begins."""
        state, cursor, tags = self._state, self._cursor, self._tags
        if tags.type:
            state.slip(Slip.MISSING_OPENER)
            yield from cursor.expect(stripped(tags.type.end))
        elif (yield from cursor.take(state.misspellings(stripped(tags.key_end)))):
            state.slip(Slip.MISSPELT_MARKER)
        else:
            state.slip(Slip.MISSING_CLOSER)
            starts = tuple(filter(None, (tags.value_open, *stripped(tags.value_open), tags.padding)))
            if name not in self._declared or not (yield from cursor.peek(starts)):
                raise Malformed
