"""Reads key/value tags and writes them as JSON, as they arrive.

Values are not escaped, so they may hold any marker. A closer counts only if what follows it fits the format.
"""

import re
from functools import lru_cache
from json.encoder import encode_basestring

from .._format.description import KEY, Format, Tags, stripped
from .._format.json_schema import ValueSchema
from .cursor import SPACE, Cursor, Malformed, Sink, Step
from .literals import MAX_DEPTH
from .values import STRING, TagValue

_LABEL = re.compile(r"\w*")


@lru_cache(maxsize=256)
def _key_pattern(key_end: str) -> re.Pattern[str]:
    return re.compile(rf"[^\n<{re.escape((key_end.strip() or key_end)[0])}]*")


class TagReader:
    """The reader of one call's tagged arguments. It gives `emit` the same arguments as JSON."""

    def __init__(self, cursor: Cursor, format: Format, tags: Tags, emit: Sink) -> None:
        self._cursor, self._format, self._tags, self._emit = cursor, format, tags, emit
        self._opener = tags.open.strip()

    def arguments(self, shape: ValueSchema, closers: tuple[str, ...]) -> Step[None]:
        """Reads through the call's closer, but leaves the closing brace for the caller to send."""
        self._emit("{")
        separator = ""
        while (yield from self._next_key(closers)):
            key = yield from self._key()
            self._emit(f"{separator}{encode_basestring(key)}: ")
            separator = ", "
            if (yield from self._value(key, shape.member(key), closers, 1)):
                return

    def _next_key(self, closers: tuple[str, ...]) -> Step[bool]:
        marker = yield from self._cursor.take_spaced((self._opener, *closers))
        if not marker:
            raise Malformed
        return marker == self._opener

    def _key(self) -> Step[str]:
        key_end = self._tags.key_end
        key = (yield from self._cursor.read_while(_key_pattern(key_end))).strip()
        if not key or not (yield from self._cursor.take((key_end, *stripped(key_end)))):
            raise Malformed
        return key.replace("&quot;", '"').replace("&amp;", "&") if self._tags.escaped_keys else key

    def _value(self, key: str, shape: ValueSchema, outer: tuple[str, ...], depth: int) -> Step[bool]:
        """Reads one value, and says whether it ran into the call's closer."""
        cursor, tags = self._cursor, self._tags
        closer = tags.close.replace(KEY, key).strip()
        value = TagValue(shape.types, self._emit)
        if tags.type:
            is_text = (yield from cursor.read_while(_LABEL)) == tags.type.string
            value = TagValue(STRING if is_text else frozenset(), self._emit, is_json=not is_text)
            yield from cursor.expect(stripped(tags.type.end))
        if tags.value_open:
            yield from cursor.expect(stripped(tags.value_open))
        if tags.item and closer and (yield from self._nested(shape, closer, depth)):
            return False
        if tags.padding:
            yield from cursor.take((tags.padding,))
        if tags.verbatim and (yield from cursor.take(tags.verbatim.open)):
            if not (yield from cursor.stream_until(tuple(end + closer for end in tags.verbatim.close), value.add)):
                raise Malformed
            call_closed = False
        else:
            call_closed = yield from self._raw_text(value.add, closer, outer)
        value.close()
        return call_closed

    def _raw_text(self, add: Sink, closer: str, outer: tuple[str, ...]) -> Step[bool]:
        cursor, tags = self._cursor, self._tags
        followers = (self._opener, *outer)
        if not closer:
            yield from cursor.stream_before((*followers, *(tags.close + marker for marker in followers)), add)
            return False
        closers = (tags.padding + closer, closer)
        fallbacks = {"never": (), "line": tuple("\n" + marker for marker in followers), "call": outer}[tags.unclosed]
        while marker := (yield from cursor.stream_before(closers + fallbacks, add)):
            if marker not in closers and tags.unclosed == "line":
                return False
            yield from cursor.take((marker,))
            space = yield from cursor.read_while(SPACE)
            if marker in closers:
                if (yield from cursor.peek(followers)):
                    return False
            elif (yield from cursor.peek(self._format.openers)) or (
                (yield from cursor.at_end()) and not cursor.truncated
            ):
                return True
            if cursor.hit_eof:
                break
            add(marker + space)
        raise Malformed

    def _nested(self, shape: ValueSchema, closer: str, depth: int) -> Step[bool]:
        """Reads a value that is made of further tags, if this one is."""
        cursor, types = self._cursor, shape.types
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
        while (yield from self._next_key((closer,))):
            key = yield from self._key()
            if brackets:
                self._emit(", ")
            else:
                brackets = "[]" if key == self._tags.item and ("array" in types or "object" not in types) else "{}"
                self._emit(brackets[0])
            if brackets == "{}":
                self._emit(f"{encode_basestring(key)}: ")
            yield from self._value(key, shape.member(key) if brackets == "{}" else shape.item(), (closer,), depth + 1)
        self._emit(brackets[1])
        return True
