"""Reads key/value tags and writes them as JSON, as they arrive.

Values are not escaped, so they may hold any marker. A closer counts only if what follows it fits the format. A value
that holds neither its closer, nor the opener of a tag, nor the closer of the call is always read as it stands.
"""

from json.encoder import encode_basestring

from .._events import Slip
from .._format.description import KEY, Tags
from .._format.json_schema import ValueSchema, meant_types
from .boundaries import Boundaries
from .cursor import SPACE, Malformed, Step
from .literals import MAX_DEPTH
from .state import ReaderState
from .tag_keys import TagKey, TagKeyReader
from .values import STRING, TagValue


class TagReader:
    """The reader of one call's tagged arguments. It emits the same arguments as JSON."""

    def __init__(self, state: ReaderState, tags: Tags, boundaries: Boundaries, closers: tuple[str, ...]) -> None:
        self._state, self._cursor, self._tags, self._emit = state, state.cursor, tags, state.output.calls.arguments
        self._opener, self._closers, self._boundaries = tags.open.strip(), closers, boundaries
        self._shape = ValueSchema(state.tools.get(state.call_name))
        self._keys = TagKeyReader(state, tags, boundaries, closers, self._shape.keys)

    def can_begin(self) -> Step[bool]:
        """Whether arguments come next, or the end of a call that has none."""
        return self._keys.can_advance()

    def arguments(self) -> Step[None]:
        """Reads through the call's closer, but leaves the closing brace for the caller to send."""
        self._emit("{")
        while (yield from self._keys.advance()):
            key = yield from self._keys.key()
            self._emit(f"{', ' if self._keys.given else ''}{encode_basestring(key.name)}: ")
            self._keys.given.add(key.name)
            if (yield from self._value(key, self._shape.member(key.name), self._closers, 1)):
                return

    def _value(self, key: TagKey, shape: ValueSchema, outer: tuple[str, ...], depth: int) -> Step[bool]:
        """Reads one value, and says whether it ran into the call's closer."""
        state, cursor, tags = self._state, self._cursor, self._tags
        closer, declared = tags.close.replace(KEY, key.name).strip(), shape.types
        types = meant_types(declared) if state.can_recover else declared
        value = TagValue(types, self._emit)
        if (is_text := (yield from self._keys.label(key))) is not None:
            value = TagValue(STRING if is_text else frozenset(), self._emit, is_json=not is_text)
        is_opened = not tags.value_open or (yield from self._keys.value_opener())
        if is_opened and tags.item and closer and (yield from self._nested(shape, types, closer, depth)):
            return False
        if tags.padding:
            yield from cursor.take((tags.padding,))
        call_closed = False
        if not is_opened:
            yield from self._unopened_text(value, closer)
        elif tags.verbatim and (yield from cursor.take(tags.verbatim.open)):
            if not (yield from cursor.stream_until(tuple(end + closer for end in tags.verbatim.close), value.add)):
                raise Malformed
        else:
            call_closed = yield from self._raw_text(value, closer, outer, loosely=depth == 1 and state.can_recover)
        if not value.close() and is_text is None and types != declared:
            state.slip(Slip.LOOSE_TYPE)
        return call_closed

    def _raw_text(self, value: TagValue, closer: str, outer: tuple[str, ...], *, loosely: bool) -> Step[bool]:
        cursor, tags = self._cursor, self._tags
        followers = (self._opener, *outer)
        if not closer:
            yield from cursor.stream_before((*followers, *(tags.close + marker for marker in followers)), value.add)
            return False
        closers = (tags.padding + closer, closer)
        line_starts = tuple("\n" + marker for marker in followers if tags.unclosed == "line")
        call_ends = outer if tags.unclosed == "call" else ()
        suspects = self._suspects(closer) if loosely else ()
        add = value.add_unless_layout if loosely and not line_starts else value.add
        wary = False  # the value has mentioned a tag, so closers in it may well be its own text
        while marker := (yield from cursor.stream_before(closers + line_starts + call_ends + suspects, add)):
            if marker in closers:
                yield from cursor.take((marker,))
                space = yield from cursor.read_while(SPACE)
                if (yield from (self._keys.can_advance(wary=wary) if loosely else cursor.peek(followers))):
                    return False
            elif marker in line_starts or (loosely and (yield from self._ends_unclosed(value, marker))):
                return False
            else:
                wary |= marker == self._opener
                yield from cursor.take((marker,))
                space = (yield from cursor.read_while(SPACE)) if marker in call_ends else ""
                if marker in call_ends and (yield from self._has_left_the_call()):
                    return True
            if cursor.hit_eof and (cursor.truncated or not loosely):
                break
            add(marker + space)
        raise Malformed

    def _has_left_the_call(self) -> Step[bool]:
        if (yield from self._cursor.peek(self._state.format.openers)):
            return True
        return (yield from self._cursor.at_end()) and not self._cursor.truncated

    def _suspects(self, closer: str) -> tuple[str, ...]:
        """The markers that may show that a value's closer is missing or misspelt."""
        misspelt = self._state.misspellings((closer,), in_text=True)
        padded = (self._tags.padding + marker for marker in misspelt if self._tags.padding)
        return (self._opener, self._closers[0], *misspelt, *padded)

    def _ends_unclosed(self, value: TagValue, marker: str) -> Step[bool]:
        """Whether the value ends at this marker, which is not its closer."""
        state = self._state
        if marker not in (self._opener, *self._closers):
            return (yield from state.attempt(self._misspelt_closer(marker)))
        if not (yield from state.sees(self._keys.new_argument() if marker == self._opener else self._call_ends())):
            return False
        state.slip(Slip.MISSING_CLOSER)
        value.drop_layout()
        return True

    def _misspelt_closer(self, marker: str) -> Step[bool]:
        self._state.slip(Slip.MISSPELT_MARKER)
        yield from self._cursor.take((marker,))
        if (yield from self._cursor.peek_spaced((self._opener, self._closers[0]))) == self._opener:
            return (yield from self._state.sees(self._keys.new_argument()))
        return (yield from self._state.sees(self._call_ends()))

    def _call_ends(self) -> Step[bool]:
        return bool((yield from self._cursor.take(self._closers[:1]))) and (
            yield from self._boundaries.no_text_follows()
        )

    def _unopened_text(self, value: TagValue, closer: str) -> Step[None]:
        """Reads a value whose opener is missing. It must hold no markup, and have its closer."""
        cursor, opener = self._cursor, self._tags.value_open.strip()
        self._state.slip(Slip.MISSING_OPENER)
        if not closer or (yield from cursor.peek((opener[0], closer))) == opener[0]:
            raise Malformed
        if (yield from cursor.stream_before((closer, opener, self._opener, *self._closers), value.add)) != closer:
            raise Malformed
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
            if brackets == "{}":
                self._emit(f"{encode_basestring(key.name)}: ")
            inner = shape.member(key.name) if brackets == "{}" else shape.item()
            yield from self._value(key, inner, (closer,), depth + 1)
        self._emit(brackets[1])
        return True
