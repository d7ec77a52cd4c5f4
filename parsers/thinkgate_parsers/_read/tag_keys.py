"""Reads what stands between two tag values: the opening of the next argument, or the closer of the call.

An opening is all that comes before a value. Only some formats have its last two parts.

    <arg_key>    city       </arg_key>                       <arg_value>
    the opener   the key    the key's end    a type label    the value's opener

Values are not escaped, so what looks like an opening may be a part of one. The keys are the evidence: a real argument
names a parameter that the call has not yet given. So this reader also keeps account of the keys, and refuses a call in
which an argument would be lost.
"""

import re
from functools import lru_cache

from msgspec import Struct

from .._events import Slip
from .._format.description import KEY, Tags, stripped
from .._format.json_schema import ValueSchema
from .boundaries import Boundaries
from .cursor import Step
from .faults import Malformed, expected, quoted
from .quotes import Quotes
from .state import ReaderState

_LABEL = re.compile(r"\w*")
_ANNOTATION = re.compile(r"[^<\n]*")


class TagKey(Struct, frozen=True):
    """An argument's key, and whether a type label follows it."""

    name: str
    is_labelled: bool


class TagKeyReader:
    """The reader of the markup between one call's values. `closers` are the call's, and `parameters` is its schema."""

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
        # The markers between calls may begin as the opener does, and must not be taken for it.
        self._lookalikes: tuple[str, ...] = ()
        if state.can_recover:
            self._lookalikes = boundaries.markers + state.misspellings(closers)
        self._given: set[str] = set()
        self._seen_in_values: set[str] = set()
        self.last_value = range(0)  # where its text stands
        self.is_doubtful = False  # an earlier value may really go on, so that this one is only a part of it

    # Keeping account of the keys

    def is_new(self, key: str) -> bool:
        """Whether the key is that of a parameter not yet given."""
        if not key or key in self._given:
            return False
        return key in self._declared or not self._declared

    def note_given(self, key: str) -> None:
        """Notes the key of the next argument. A repeated one is malformed, since a client would keep only one value."""
        if key in self._given:
            raise Malformed(f"the argument {quoted(key)} is repeated")
        is_unknown = bool(self._declared) and not self._parameters.describes(key)
        if is_unknown and self._last_value_ends_in_quotation():
            raise Malformed(f"{quoted(key)} is no parameter, and its tag may be quoted in the value before it")
        if not self.is_new(key):
            self.is_doubtful = True
        self._given.add(key)

    def _last_value_ends_in_quotation(self) -> bool:
        if not self.last_value:
            return False
        since_value = self._cursor.text_since(self.last_value.start)
        quotes = Quotes()
        quotes.add(since_value[: len(self.last_value)])
        return bool(quotes.mark() or quotes.fence())

    def note_inside_value(self, key: str, *, if_required: bool = False) -> None:
        """Notes a key inside a value that may be a real argument's. The call must then give it outside that value."""
        if if_required and key not in self._parameters.required:
            return
        if key in self._declared:
            self._seen_in_values.add(key)

    def check_complete(self) -> None:
        """Refuses a call in which a value may have run over an argument that is given nowhere else."""
        lost = self._seen_in_values - self._given
        if lost:
            raise Malformed(f"a value may have run over the argument {quoted(min(lost))}")

    # Moving on from a value

    def is_at_tag(self, closers: tuple[str, ...] = ()) -> Step[bool]:
        """Whether the opener of an argument comes next, or one of the `closers`, which are by default the call's."""
        proper = (self._opener, *(closers or self._closers))
        marker = yield from self._cursor.peek_spaced(proper + self._lookalikes)
        return marker in proper

    def can_advance(self) -> Step[bool]:
        """Whether `advance` would succeed."""
        if (yield from self.is_at_tag()):
            return True
        if not self._state.can_recover:
            return False
        return (yield from self._state.sees(self.advances()))

    def advances(self) -> Step[bool]:
        """As `advance`, with a result that is always true, for a look ahead."""
        yield from self.advance()
        return True

    def advance(self) -> Step[bool]:
        """Moves to the next key and says so, or else past the end of the call."""
        state = self._state
        cursor = self._cursor
        if state.can_recover and not (yield from self.is_at_tag()):
            proper = (self._opener, *self._closers, *self._boundaries.markers)
            yield from state.attempt(self._boundaries.take_stray_tag(proper))
        if (yield from self.is_at_tag()):
            marker = yield from cursor.take((self._opener, *self._closers))
            return marker == self._opener
        if not state.can_recover:
            raise Malformed(expected((self._opener, *self._closers)))
        if (yield from state.sees(self.new_argument())):
            if not (yield from state.take_loosely((self._opener,))):
                state.slip(Slip.MISSING_OPENER)
            return True
        if self._declared and not self._given and (yield from cursor.peek(self._boundaries.call_openers)):
            raise Malformed("another call opens before its first argument")  # its head may be written twice
        # The end of the text could fall between two arguments, unless the tool has no more.
        is_complete = bool(self._given) and self._given.issuperset(self._declared)
        yield from self._boundaries.recover_closer(self._closers, may_stop=is_complete)
        return False

    def new_argument(self) -> Step[bool]:
        """Whether the whole opening of a parameter not yet given comes next, if need be without its opener."""
        if not (yield from self._state.take_loosely((self._opener,))):
            # A bare word shows a key only if markup ends it, and not a single sign.
            key_end = self._tags.key_end.strip()
            if len(key_end) <= 1:
                return False
            if not (yield from self._cursor.peek(tuple(key + key_end for key in self._declared))):
                return False
        key = yield from self._rest_of_opening()
        return self.is_new(key)

    def next_key(self) -> Step[str]:
        """The key of the whole opening that comes next, if one does. Nothing is consumed."""
        key = yield from self._state.look_ahead(self.opening())
        return key or ""

    # The parts of an opening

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
        """Reads a key and the marker that ends it."""
        cursor = self._cursor
        tags = self._tags
        text = yield from cursor.read_while(_key_pattern(tags.key_end))
        name = text.strip()
        is_closing_tag = KEY in tags.close and name.startswith("/")  # `</city>` begins as `<city>` does
        if not name or is_closing_tag:
            raise Malformed("an argument's tag has no key")
        if (yield from cursor.take((tags.key_end, *stripped(tags.key_end)))):
            is_labelled = bool(tags.type)
        else:
            is_labelled = False
            name = yield from self._recover_key_end(text)

        unquoted = name.strip("\"'")
        if name not in self._declared and unquoted in self._declared and self._state.can_recover:
            self._state.slip(Slip.QUOTING)
            name = unquoted
        if tags.escaped_keys:
            name = name.replace("&quot;", '"').replace("&amp;", "&")
        return TagKey(name, is_labelled)

    def label(self, key: TagKey) -> Step[bool | None]:
        """Reads the type label and says whether it calls the value text. With no label, it gives None."""
        if not (self._tags.type and key.is_labelled):
            return None
        label = yield from self._cursor.read_while(_LABEL)
        yield from self._cursor.expect(stripped(self._tags.type.end))
        return label == self._tags.type.string

    def value_opener(self) -> Step[bool]:
        """Reads the marker before a value, and says whether it was there."""
        cursor = self._cursor
        annotation = self._tags.annotation
        if annotation and self._state.can_recover and (yield from cursor.take_spaced(annotation.open)):
            self._state.slip(Slip.OTHER_NOTATION)
            yield from cursor.read_while(_ANNOTATION)
            yield from cursor.expect(annotation.close)
        openers = stripped(self._tags.value_open)
        opener = yield from self._state.take_loosely(openers)
        if opener and opener not in openers:
            yield from self._refuse_rest(openers[0][len(opener) :])
        return bool(opener) or not openers

    def _recover_key_end(self, text: str) -> Step[str]:
        """Ends a key that its marker does not follow, and gives its name. `text` is what was read as the key."""
        state = self._state
        cursor = self._cursor
        tags = self._tags
        before, bracket, after = text.partition(">")
        if bracket and before in self._declared and tags.key_end.endswith(bracket):
            # The tag has ended with no quote after the key, and the text has run on into the value.
            state.slip(Slip.QUOTING)
            cursor.back_to(cursor.position - len(after))
            yield from self._refuse_rest(bracket)
            return before

        name = text.strip()
        if tags.type:
            # The label is left out, so the end of the whole tag has to follow.
            state.slip(Slip.MISSING_OPENER)
            yield from cursor.expect(stripped(tags.type.end))
        elif (yield from cursor.take(state.misspellings(stripped(tags.key_end)))):
            state.slip(Slip.MISSPELT_MARKER)
            yield from self._refuse_rest(tags.key_end.strip()[-1])
        else:
            # The marker is left out, so the value has to begin plainly.
            state.slip(Slip.MISSING_CLOSER)
            value_starts = tuple(filter(None, (tags.value_open, tags.value_open.strip(), tags.padding)))
            if name not in self._declared or not (yield from cursor.peek(value_starts)):
                raise Malformed(f"the key {quoted(name)} does not end with {quoted(tags.key_end)}")
        return name

    def _refuse_rest(self, rest: str) -> Step[None]:
        """Refuses a tag that seemed too short if the `rest` of it follows, since that may also begin the value."""
        if rest and (yield from self._cursor.peek((rest,))):
            raise Malformed(f"{quoted(rest)} may end a damaged tag, or begin the value")


@lru_cache(maxsize=256)
def _key_pattern(key_end: str) -> re.Pattern[str]:
    """A key, which runs up to the first sign of its end, and holds neither a tag nor a line break."""
    marker = key_end.strip() or key_end
    return re.compile(rf"[^\n<{re.escape(marker[0])}]*")
