"""Reads key/value tags and writes them as JSON, as they arrive. The tool's schema gives each value its type."""

from json.encoder import encode_basestring

from .._events import Slip
from .._format.description import KEY, Tags
from .._format.json_schema import ValueSchema, meant_types
from .boundaries import Boundaries
from .cursor import Malformed, Sink, Step
from .literals import MAX_DEPTH
from .state import ReaderState, holds_damaged
from .tag_keys import TagKey, TagKeyReader
from .tag_values import STRING, TagValue, ValueEndReader

_STARTS_OF_LISTS = ("[", "(", "null", "None")


class TagReader:
    """The reader of one call's tagged arguments. It emits the same arguments as JSON."""

    def __init__(self, state: ReaderState, tags: Tags, boundaries: Boundaries, closers: tuple[str, ...]) -> None:
        self._state = state
        self._cursor = state.cursor
        self._tags = tags
        self._emit: Sink = state.output.calls.arguments
        self._opener = tags.open.strip()
        self._closers = closers
        self._boundaries = boundaries
        self._shape = ValueSchema(state.tools.get(state.call_name))
        self._keys = TagKeyReader(state, tags, boundaries, closers, self._shape)

    def can_begin(self) -> Step[bool]:
        """Whether arguments come next, or the end of a call that has none."""
        return self._keys.can_advance()

    def arguments(self) -> Step[None]:
        """Reads through the call's closer, but leaves the closing brace for the caller to send."""
        self._emit("{")
        comma = ""
        while (yield from self._keys.advance()):
            key = yield from self._keys.key()
            self._keys.give(key.name)
            self._emit(f"{comma}{encode_basestring(key.name)}: ")
            yield from self._member(key, self._shape.member(key.name), self._closers, 1)
            comma = ", "
        self._keys.check_complete()

    def _member(self, key: TagKey, shape: ValueSchema, outer: tuple[str, ...], depth: int) -> Step[None]:
        """Reads a member's value. That may be a list whose entries each have the member's tags, as in XML."""
        is_list = "array" in shape.types and shape.types <= {"array", "null"}
        if is_list and self._state.can_recover and not (yield from self._state.sees(self._whole_list_follows(key))):
            yield from self._repeated_entries(key, shape.item(), outer, depth)
        else:
            yield from self._value(key, shape, outer, depth)

    def _whole_list_follows(self, key: TagKey) -> Step[bool]:
        tags = self._tags
        yield from self._keys.label(key)
        yield from self._keys.value_opener()
        if tags.verbatim:
            yield from self._cursor.take(tags.verbatim.open)
        starts: tuple[str, ...] = (*_STARTS_OF_LISTS, self._closer_of(key))
        if tags.item:
            starts += (self._opener + tags.item + tags.key_end,)
        return bool((yield from self._cursor.peek_spaced(tuple(filter(None, starts)))))

    def _repeated_entries(self, key: TagKey, shape: ValueSchema, outer: tuple[str, ...], depth: int) -> Step[None]:
        emit = self._emit
        entries: list[str] = []
        while True:
            pieces: list[str] = []
            self._emit = pieces.append
            yield from self._value(key, shape, outer, depth)
            entries.append("".join(pieces))
            if (yield from self._keys.next_key()) != key.name:
                break
            self._state.slip(Slip.REPEATED_KEY)
            yield from self._state.take_loosely((self._opener,))
            key = yield from self._keys.key()
        self._emit = emit
        if len(entries) > 1:
            emit(f"[{', '.join(entries)}]")
        elif entries[0].endswith(']"'):
            raise Malformed  # a whole list after all, which has lost its opening bracket
        else:
            emit(entries[0])

    def _value(self, key: TagKey, shape: ValueSchema, outer: tuple[str, ...], depth: int) -> Step[None]:
        """Reads one value, through its closer. `outer` are the closers of what holds it."""
        state, cursor, tags = self._state, self._cursor, self._tags
        closer, declared = self._closer_of(key), shape.types
        types = meant_types(declared) if state.can_recover else declared
        value = TagValue(types, self._emit)
        if (is_text := (yield from self._keys.label(key))) is not None:
            value = TagValue(STRING if is_text else frozenset(), self._emit, is_json=not is_text)
        is_opened = not tags.value_open or (yield from self._keys.value_opener())
        may_nest = is_opened and tags.item and closer and types != STRING
        if may_nest and (yield from self._nested(shape, types, closer, depth)):
            return
        if tags.padding:
            yield from cursor.take((tags.padding,))
        if not is_opened:
            yield from self._unopened_text(value, closer)
        elif tags.verbatim and (yield from cursor.take(tags.verbatim.open)):
            yield from self._verbatim_text(value, tags.verbatim.close, closer)
        elif closer:
            yield from ValueEndReader(state, tags, self._boundaries, self._keys, value, closer, outer).read()
        else:
            followers = (self._opener, *outer)
            yield from cursor.stream_before((*followers, *(tags.close + marker for marker in followers)), value.add)
        if not value.close() and is_text is None and types != declared:
            state.slip(Slip.LOOSE_TYPE)

    def _closer_of(self, key: TagKey) -> str:
        return self._tags.close.replace(KEY, key.name).strip()

    def _verbatim_text(self, value: TagValue, ends: tuple[str, ...], closer: str) -> Step[None]:
        """Reads a value inside a wrapper such as CDATA, which cannot hold the wrapper's end."""
        if not (yield from self._cursor.stream_until(ends, value.add)):
            raise Malformed
        yield from self._cursor.expect((closer,))

    def _unopened_text(self, value: TagValue, closer: str) -> Step[None]:
        """Reads a value whose opener is missing. It must hold no markup, and have its closer."""
        cursor, opener = self._cursor, self._tags.value_open.strip()
        self._state.slip(Slip.MISSING_OPENER)
        if not closer or (yield from cursor.peek((opener[0], closer))) == opener[0]:
            raise Malformed
        pieces: list[str] = []
        marker = yield from cursor.stream_before((closer, opener, self._opener, *self._closers), pieces.append)
        text = "".join(pieces)
        if marker != closer or holds_damaged(text, opener):
            raise Malformed
        value.add(text)
        yield from cursor.take((closer,))

    def _nested(self, shape: ValueSchema, types: frozenset[str], closer: str, depth: int) -> Step[bool]:
        """Reads a value that is made of further tags, if this one is."""
        cursor = self._cursor
        marker = yield from cursor.peek((self._opener, closer))
        if marker == closer and types & {"array", "object"} and "string" not in types:
            yield from cursor.take((closer,))
            self._emit("[]" if "array" in types else "{}")
            return True
        if marker != self._opener:
            return False
        if depth > MAX_DEPTH:
            raise Malformed
        brackets = ""
        given: set[str] = set()
        while (marker := (yield from cursor.take_spaced((self._opener, closer)))) != closer:
            if not marker:
                raise Malformed
            key = yield from self._keys.key()
            if brackets:
                self._emit(", ")
            else:
                is_list = key.name == self._tags.item and ("array" in types or "object" not in types)
                brackets = "[]" if is_list else "{}"
                self._emit(brackets[0])
            if brackets == "[]":
                if key.name != self._tags.item:
                    raise Malformed
                yield from self._value(key, shape.item(), (closer,), depth + 1)
            elif key.name in given:
                raise Malformed
            else:
                given.add(key.name)
                self._emit(f"{encode_basestring(key.name)}: ")
                yield from self._member(key, shape.member(key.name), (closer,), depth + 1)
        self._emit(brackets[1])
        return True
