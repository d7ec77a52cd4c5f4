"""Reads arguments that are written as a pair of tags each, and writes them as JSON as they arrive.

    <parameter=city>Oslo</parameter><parameter=days>2</parameter>      gives      {"city": "Oslo", "days": 2}

Tags do not show that 2 is a number, so the tool's schema gives each value its type, unless the format has type labels.
This module puts the JSON together. tag_keys.py reads the markup between two values, and tag_values.py reads a value.
"""

from json.encoder import encode_basestring

from .._events import Slip
from .._format.description import Tags, stripped
from .._format.json_schema import ValueSchema, meant_types
from .boundaries import Boundaries
from .cursor import Sink, Step
from .faults import TOO_DEEP, Malformed, expected, quoted
from .literals import MAX_DEPTH
from .state import ReaderState, starts_with_damaged
from .tag_keys import TagKey, TagKeyReader
from .tag_values import STRING, TagValue, ValueEndReader

_STARTS_OF_LISTS = ("[", "(", "null", "None")
_CONTAINERS = frozenset({"array", "object"})

# Why a call is malformed
_NO_OPENER = "a value lacks its opener"


class TagReader:
    """The reader of one call's tagged arguments. `closers` are those of the call.

    In the methods that read a value, `outer` are the closers of what holds that value: the call, or another value.
    """

    def __init__(self, state: ReaderState, tags: Tags, boundaries: Boundaries, closers: tuple[str, ...]) -> None:
        self._state = state
        self._cursor = state.cursor
        self._tags = tags
        self._emit: Sink = state.output.calls.arguments
        self._opener = tags.open.strip()
        self._closers = closers
        self._boundaries = boundaries
        self._parameters = ValueSchema(state.tools.get(state.call_name))
        self._keys = TagKeyReader(state, tags, boundaries, closers, self._parameters)

    def expect_beginning(self) -> Step[None]:
        """Raises unless arguments come next, or the end of a call that has none. It consumes only whitespace."""
        if not (yield from self._keys.can_advance()):
            raise Malformed(expected((self._opener, *self._closers)))

    def arguments(self) -> Step[None]:
        """Reads through the call's closer, but leaves the closing brace for the caller to send."""
        self._emit("{")
        comma = ""
        while (yield from self._keys.advance()):
            key = yield from self._keys.key()
            self._keys.note_given(key.name)
            self._emit(f"{comma}{encode_basestring(key.name)}: ")
            yield from self._member(key, self._parameters.member(key.name), self._closers, depth=1)
            comma = ", "
        self._keys.check_complete()

    def _member(self, key: TagKey, schema: ValueSchema, outer: tuple[str, ...], depth: int) -> Step[None]:
        """Reads a member's value. That may be a list whose entries each have the member's tags, as in XML."""
        is_list = schema.types - {"null"} == {"array"}
        may_be_repeated = is_list and self._state.can_recover
        if may_be_repeated and not (yield from self._state.sees(self._whole_list_follows(key))):
            yield from self._repeated_entries(key, schema.item(), outer, depth)
        else:
            yield from self._value(key, schema, outer, depth)

    def _whole_list_follows(self, key: TagKey) -> Step[bool]:
        """Whether the value that comes next is written as a list, or as null, or is empty."""
        tags = self._tags
        yield from self._keys.label(key)
        yield from self._keys.value_opener()
        if tags.verbatim:
            yield from self._cursor.take(tags.verbatim.open)
        starts: tuple[str, ...] = _STARTS_OF_LISTS + stripped(tags.closer(key.name))
        if tags.item:
            starts += (self._opener + tags.item + tags.key_end,)
        return bool((yield from self._cursor.peek_spaced(starts)))

    def _repeated_entries(self, key: TagKey, schema: ValueSchema, outer: tuple[str, ...], depth: int) -> Step[None]:
        """Reads the values of neighbouring tags with one key. They are held, since only a second makes them a list."""
        emit = self._emit
        entries: list[str] = []
        while True:
            pieces: list[str] = []
            self._emit = pieces.append
            yield from self._value(key, schema, outer, depth)
            entries.append("".join(pieces))
            next_key = yield from self._keys.next_key()
            if next_key != key.name:
                break
            self._state.slip(Slip.REPEATED_KEY)
            yield from self._state.take_loosely((self._opener,))
            key = yield from self._keys.key()
        self._emit = emit
        if len(entries) > 1:
            emit(f"[{', '.join(entries)}]")
        elif entries[0].endswith(']"'):
            raise Malformed("a list has lost its opening bracket")
        else:
            emit(entries[0])

    def _value(self, key: TagKey, schema: ValueSchema, outer: tuple[str, ...], depth: int) -> Step[None]:
        """Reads one value, through its closer."""
        state = self._state
        tags = self._tags
        closer = tags.closer(key.name)
        declared = schema.types
        types = declared
        if state.can_recover:
            types = meant_types(declared)

        labelled_as_text = yield from self._keys.label(key)
        if labelled_as_text is None:
            value = TagValue(types, self._emit)
        elif labelled_as_text:
            value = TagValue(STRING, self._emit)
        else:
            value = TagValue(frozenset(), self._emit, is_json=True)
        is_opened = True
        if tags.value_open:
            is_opened = yield from self._keys.value_opener()
        may_nest = is_opened and bool(tags.item and closer) and types != STRING
        if may_nest and (yield from self._nested(schema, types, closer, depth)):
            return

        if tags.padding:
            yield from self._cursor.take((tags.padding,))
        if not is_opened:
            yield from self._unopened_text(value, closer)
        elif tags.verbatim and (yield from self._cursor.take(tags.verbatim.open)):
            yield from self._verbatim_text(value, tags.verbatim.close, closer)
        elif closer:
            yield from ValueEndReader(state, tags, self._boundaries, self._keys, value, closer, outer).read()
        else:
            yield from self._text_without_closer(value, outer)

        is_string = value.close()
        used_loose_type = labelled_as_text is None and types != declared
        if used_loose_type and not is_string:
            state.slip(Slip.LOOSE_TYPE)

    def _text_without_closer(self, value: TagValue, outer: tuple[str, ...]) -> Step[None]:
        """Reads a value that runs to the next tag, in a format where at most whitespace closes one."""
        followers = (self._opener, *outer)
        spaced_followers = tuple(self._tags.close + marker for marker in followers)
        yield from self._cursor.stream_before(followers + spaced_followers, value.add)

    def _verbatim_text(self, value: TagValue, ends: tuple[str, ...], closer: str) -> Step[None]:
        """Reads a value inside a wrapper such as CDATA, which cannot hold the wrapper's end."""
        if not (yield from self._cursor.stream_until(ends, value.add)):
            raise Malformed("a wrapped value never ends")
        yield from self._cursor.expect((closer,))

    def _unopened_text(self, value: TagValue, closer: str) -> Step[None]:
        """Reads a value whose opener is missing. It must hold no markup, and have its closer."""
        cursor = self._cursor
        opener = self._tags.value_open.strip()
        self._state.slip(Slip.MISSING_OPENER)
        if not closer:
            raise Malformed(_NO_OPENER)
        first = yield from cursor.peek((opener[0], closer))
        if first == opener[0]:
            raise Malformed(_NO_OPENER)  # this may be what is left of a damaged one
        pieces: list[str] = []
        marker = yield from cursor.stream_before((closer, opener, self._opener, *self._closers), pieces.append)
        text = "".join(pieces)
        if marker != closer or starts_with_damaged(text, opener):
            raise Malformed(_NO_OPENER)
        value.add(text)
        yield from cursor.take((closer,))

    # Values that are made of further tags

    def _nested(self, schema: ValueSchema, types: frozenset[str], closer: str, depth: int) -> Step[bool]:
        """Reads a value that is made of further tags, if this one is, and says whether it was."""
        marker = yield from self._cursor.peek((self._opener, closer))
        if marker == closer and types & _CONTAINERS and "string" not in types:
            yield from self._cursor.take((closer,))
            if "array" in types:
                self._emit("[]")
            else:
                self._emit("{}")
            return True
        if marker != self._opener:
            return False
        if depth > MAX_DEPTH:
            raise Malformed(TOO_DEEP)

        first_key = yield from self._inner_key(closer)
        may_be_list = "array" in types or "object" not in types
        if first_key and first_key.name == self._tags.item and may_be_list:
            yield from self._nested_list(first_key, schema.item(), closer, depth + 1)
        else:
            yield from self._nested_object(first_key, schema, closer, depth + 1)
        return True

    def _nested_list(self, key: TagKey | None, item_schema: ValueSchema, closer: str, depth: int) -> Step[None]:
        self._emit("[")
        while key:
            if key.name != self._tags.item:
                raise Malformed(f"{quoted(key.name)} stands among the items of a list")
            yield from self._value(key, item_schema, (closer,), depth)
            key = yield from self._inner_key(closer)
            if key:
                self._emit(", ")
        self._emit("]")

    def _nested_object(self, key: TagKey | None, schema: ValueSchema, closer: str, depth: int) -> Step[None]:
        given: set[str] = set()
        self._emit("{")
        while key:
            if key.name in given:
                raise Malformed(f"the key {quoted(key.name)} is repeated")  # a client would keep only one value
            given.add(key.name)
            self._emit(f"{encode_basestring(key.name)}: ")
            yield from self._member(key, schema.member(key.name), (closer,), depth)
            key = yield from self._inner_key(closer)
            if key:
                self._emit(", ")
        self._emit("}")

    def _inner_key(self, closer: str) -> Step[TagKey | None]:
        """Reads the key of the next tag inside a value. At the value's closer, it reads that and gives None."""
        marker = yield from self._cursor.take_spaced((self._opener, closer))
        if marker == closer:
            return None
        if not marker:
            raise Malformed(expected((self._opener, closer)))
        return (yield from self._keys.key())
