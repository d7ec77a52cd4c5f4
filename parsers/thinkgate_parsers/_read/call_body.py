"""Reads one call, from its opener through its closer. Its name goes out only once its arguments have begun."""

import json
import re
from functools import lru_cache

from .._format.description import JSON, NAME, PLACEHOLDERS, Envelope, Head, stripped
from .._format.json_schema import ValueSchema
from .cursor import SPACE, Cursor, Malformed, Step
from .literals import LiteralReader, translate
from .state import Point, ReaderState
from .tags import TagReader

_NAME = re.compile(r"[^\s<>\"\ud800-\udfff]{1,256}")


@lru_cache(maxsize=256)
def _word_pattern(following: Head) -> re.Pattern[str]:
    """A name or an id, which ends at any punctuation that the rest of the head can begin with."""
    literals = [part if isinstance(part, str) else part[0] for part in following]
    firsts = {literal[0] for literal in stripped(*literals)}
    return re.compile(rf"[\w{re.escape(''.join(sorted(set('.:/-') - firsts)))}]*")


class CallBodyReader:
    """The reader of one call: its name, its arguments and its closer."""

    def __init__(self, state: ReaderState) -> None:
        self._state, self._cursor, self._format = state, state.cursor, state.format

    def read(self, *, marked: bool, name: str = "") -> Step[None]:
        """Reads the call. With no marker before it, only the name of an offered tool tells it from prose."""
        cursor, format = self._cursor, self._format
        yield from cursor.read_while(SPACE)
        if marked and (self._state.opener_confirmed or (format.envelope and (yield from cursor.peek(("{",))))):
            yield from self._state.reach(Point.CALL)
        if format.envelope and (NAME not in format.call.head or (yield from cursor.peek(("{",)))):
            name = yield from self._envelope(format.envelope, marked)
        else:
            name = (yield from self._head(format.call.head, marked)) or name
            if tags := format.arguments.tagged:
                closers = self.closers(name)
                yield from self._begin(name, marked, (*stripped(tags.open), *closers))
                reader = TagReader(cursor, format, tags, self._state.output.calls.arguments)
                yield from reader.arguments(ValueSchema(self._state.tools.get(name)), closers)
                return
            yield from self._literal(name, marked)
        # A literal shows its own end, so a model that stops right after it has left nothing unwritten.
        closers = self.closers(name)
        if closers and not (yield from cursor.take_spaced(closers)) and not (yield from self._state.has_stopped()):
            raise Malformed

    def closers(self, name: str) -> tuple[str, ...]:
        return tuple(closer.replace(NAME, name) for closer in stripped(*self._format.call.close))

    def _head(self, head: Head, marked: bool) -> Step[str]:
        cursor, name = self._cursor, ""
        for position, part in enumerate(head):
            yield from cursor.read_while(SPACE)
            if isinstance(part, tuple):
                if (yield from cursor.peek(stripped(part[0]))):
                    yield from self._head(part, marked)
            elif part not in PLACEHOLDERS:
                yield from cursor.expect(stripped(part))
            elif part == NAME:
                name = yield from self._name(_word_pattern(head[position + 1 :]))
                self._check(name, marked)
            else:
                yield from cursor.read_while(_word_pattern(head[position + 1 :]))
        return name

    def _name(self, word: re.Pattern[str]) -> Step[str]:
        """Reads a tool's name. An offered one may hold punctuation that would otherwise end it, as in `files@read`."""
        name = yield from self._cursor.read_while(word)
        rests = tuple(offered[len(name) :] for offered in self._state.tools if offered.startswith(name))
        if rest := (yield from self._cursor.take(tuple(filter(None, rests)))):
            name += rest + (yield from self._cursor.read_while(word))
        return name

    def _check(self, name: str, marked: bool) -> None:
        must_be_offered = self._state.only_offered or (not marked and self._state.tools)
        if not _NAME.fullmatch(name) or (must_be_offered and name not in self._state.tools):
            raise Malformed

    def _begin(self, name: str, marked: bool, openers: tuple[str, ...]) -> Step[None]:
        self._check(name, marked)
        yield from self._cursor.read_while(SPACE)
        if not (yield from self._cursor.peek(openers)):
            raise Malformed
        self._state.output.calls.start(name)
        yield from self._state.reach(Point.ARGUMENTS)

    def _literal(self, name: str, marked: bool) -> Step[None]:
        notation = self._format.arguments.literal
        yield from self._begin(name, marked, (notation.open,))
        yield from LiteralReader(self._cursor, notation, self._state.output.calls.arguments).arguments()

    def _envelope(self, envelope: Envelope, marked: bool) -> Step[str]:
        cursor, output = self._cursor, self._state.output
        name, arguments, streamed = "", None, False
        yield from cursor.expect(("{",))
        while True:
            key = yield from _json_string(cursor)
            yield from cursor.expect((":",))
            yield from cursor.read_while(SPACE)
            if envelope.keyed and not name:
                name, key = key, envelope.arguments[0]
            if key in envelope.name and not name:
                name = yield from _json_string(cursor)
                self._check(name, marked)
            elif key not in envelope.arguments:
                if not marked and not name and key != "type":
                    raise Malformed  # a JSON answer, which should not be held back any longer
                yield from _json_value(cursor)
            elif streamed or arguments is not None:
                raise Malformed
            elif name and (yield from cursor.peek(("{",))):
                yield from self._literal(name, marked)
                streamed = True
            else:
                arguments = _as_object((yield from _json_value(cursor)))
            if not (yield from cursor.take_spaced((",",))):
                break
        yield from cursor.expect(("}",))
        if not streamed:
            if arguments is None and not marked:
                raise Malformed
            self._check(name, marked)
            output.calls.start(name)
            output.calls.arguments((arguments or "{}")[:-1])
        return name


def _json_value(cursor: Cursor) -> Step[str]:
    pieces: list[str] = []
    yield from LiteralReader(cursor, JSON, pieces.append).value()
    return "".join(pieces)


def _json_string(cursor: Cursor) -> Step[str]:
    yield from cursor.read_while(SPACE)
    if not (yield from cursor.peek(('"',))):
        raise Malformed
    return str(json.loads((yield from _json_value(cursor))))


def _as_object(value: str) -> str:
    """The arguments as a JSON object. Models also write them as null, or as a string that holds the object."""
    if value.startswith('"'):
        inner = json.loads(value).encode(errors="backslashreplace").decode()
        value = translate(inner or "null", JSON) or ""
    if value != "null" and not value.startswith("{"):
        raise Malformed
    return "{}" if value == "null" else value
