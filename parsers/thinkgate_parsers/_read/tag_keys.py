"""Reads what stands between two tag values: the opening of the next argument, or the closer of the call."""

import re
from functools import lru_cache

from msgspec import Struct

from .._events import Slip
from .._format.description import KEY, Tags, stripped
from .._format.json_schema import ValueSchema
from .boundaries import Boundaries
from .cursor import Malformed, Step
from .quotes import Quotes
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
    """The reader of the markup between one call's values. `parameters` is the tool's schema."""

    def __init__(
        self,
        state: ReaderState,
        tags: Tags,
        boundaries: Boundaries,
        closers: tuple[str, ...],
        parameters: ValueSchema,
    ) -> None:
        self._state = state
        self._cursor = state.cursor
        self._tags = tags
        self._boundaries = boundaries
        self._opener = tags.open.strip()
        self._closers = closers
        self._parameters = parameters
        self._declared = parameters.keys
        # These may begin as the opener does, and must not be taken for it.
        self._frame = boundaries.markers + state.misspellings(closers) if state.can_recover else ()
        self._given: set[str] = set()
        self._swallowed: set[str] = set()
        self.last_value = range(0)  # where its text stands
        self.is_doubtful = False  # an earlier value may really go on, so that this one is only a part of it

    def is_new(self, key: str) -> bool:
        """Whether the key is that of a parameter not yet given."""
        return bool(key) and key not in self._given and (key in self._declared or not self._declared)

    def give(self, key: str) -> None:
        """Notes the key of the next argument. A repeated one is malformed, since a client would keep only one value."""
        if key in self._given:
            raise Malformed
        if self._declared and not self._parameters.describes(key) and self._last_value_ends_in_quotation():
            raise Malformed  # this tag may be quoted in that value
        self.is_doubtful |= not self.is_new(key)
        self._given.add(key)

    def _last_value_ends_in_quotation(self) -> bool:
        if not self.last_value:
            return False
        quotes = Quotes()
        quotes.add(self._cursor.text_since(self.last_value.start)[: len(self.last_value)])
        return bool(quotes.mark() or quotes.fence())

    def note_swallowed(self, key: str, *, if_required: bool = False) -> None:
        """Notes a key inside a value that may be a real argument's. The call must then give it outside that value."""
        if key in self._declared and (key in self._parameters.required or not if_required):
            self._swallowed.add(key)

    def check_complete(self) -> None:
        if not self._swallowed <= self._given:
            raise Malformed

    def is_at_tag(self, closers: tuple[str, ...] = ()) -> Step[bool]:
        """Whether the opener of an argument comes next, or one of the `closers`, which are by default the call's."""
        proper = (self._opener, *(closers or self._closers))
        return (yield from self._cursor.peek_spaced(proper + self._frame)) in proper

    def can_advance(self) -> Step[bool]:
        """Whether `advance` would succeed."""
        if (yield from self.is_at_tag()):
            return True
        return self._state.can_recover and (yield from self._state.sees(self.advances()))

    def advances(self) -> Step[bool]:
        """As `advance`, with a result that is always true, for a look ahead."""
        yield from self.advance()
        return True

    def advance(self) -> Step[bool]:
        """Moves to the next key and says so, or else past the end of the call."""
        state, cursor = self._state, self._cursor
        if state.can_recover and not (yield from self.is_at_tag()):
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
        if self._declared and not self._given and (yield from cursor.peek(self._boundaries.call_openers)):
            raise Malformed  # the head may only have been written twice
        # The end of the text could fall between two arguments, unless the tool has no more.
        is_complete = bool(self._given) and self._given.issuperset(self._declared)
        yield from self._boundaries.mend_closer(self._closers, may_stop=is_complete)
        return False

    def new_argument(self) -> Step[bool]:
        """Whether the whole opening of a parameter not yet given comes next, if need be without its opener."""
        if not (yield from self._state.take_loosely((self._opener,))):
            # A bare word shows a key only if the rest of the opening is markup.
            key_ends = stripped(self._tags.key_end)
            starts = tuple(key + end for key in self._declared for end in key_ends if len(end) > 1)
            if not (yield from self._cursor.peek(starts)):
                return False
        return self.is_new((yield from self._rest_of_opening()))

    def next_key(self) -> Step[str]:
        """The key of the whole opening that comes next, if one does. Nothing is consumed."""
        return (yield from self._state.look_ahead(self.opening())) or ""

    def opening(self) -> Step[str]:
        """Reads from an opener up to its value, and gives the key if nothing is missing."""
        if not (yield from self._state.take_loosely((self._opener,))):
            return ""
        return (yield from self._rest_of_opening())

    def _rest_of_opening(self) -> Step[str]:
        """Reads from a key up to its value, and gives the key if nothing is missing."""
        key = yield from self.key()
        yield from self.label(key)
        if self._tags.value_open and not (yield from self.value_opener()):
            return ""
        return key.name

    def key(self) -> Step[TagKey]:
        cursor, tags = self._cursor, self._tags
        start, text = cursor.position, (yield from cursor.read_while(_key_pattern(tags.key_end)))
        name = text.strip()
        if not name or (KEY in tags.close and name.startswith("/")):
            raise Malformed
        is_labelled = bool(tags.type)
        if not (yield from cursor.take((tags.key_end, *stripped(tags.key_end)))):
            is_labelled = False
            before, bracket, _ = text.partition(">")
            if bracket and before in self._declared and tags.key_end.endswith(bracket):
                self._state.slip(Slip.QUOTING)  # the tag has ended, with no quote after the key
                cursor.back_to(start + len(before + bracket))
                yield from self._refuse_rest(bracket)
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
        opener = yield from self._state.take_loosely(openers)
        if opener and opener not in openers:
            yield from self._refuse_rest(openers[0][len(opener) :])
        return bool(opener) or not openers

    def _refuse_rest(self, rest: str) -> Step[None]:
        """After a tag that seems too short, the `rest` of it may be a part of that tag or of the value."""
        if rest and (yield from self._cursor.peek((rest,))):
            raise Malformed

    def _mend_key_end(self, name: str) -> Step[None]:
        """Ends a key at the end of the whole tag, at a misspelt marker, or where its value plainly begins."""
        state, cursor, tags = self._state, self._cursor, self._tags
        if tags.type:
            state.slip(Slip.MISSING_OPENER)
            yield from cursor.expect(stripped(tags.type.end))
        elif (yield from cursor.take(state.misspellings(stripped(tags.key_end)))):
            state.slip(Slip.MISSPELT_MARKER)
            yield from self._refuse_rest(tags.key_end.strip()[-1])
        else:
            state.slip(Slip.MISSING_CLOSER)
            starts = tuple(filter(None, (tags.value_open, *stripped(tags.value_open), tags.padding)))
            if name not in self._declared or not (yield from cursor.peek(starts)):
                raise Malformed
