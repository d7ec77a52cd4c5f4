"""Reads a call that is one JSON object, which holds both its name and its arguments."""

import json
from collections.abc import Callable
from contextlib import suppress

from .._events import Slip
from .._format.description import JSON, PYTHON, Envelope, Notation
from .._format.json_schema import ValueSchema
from .boundaries import Boundaries
from .cursor import SPACE, Malformed, Step
from .head import HeadReader
from .literals import WORD, translate
from .loose_literals import literal_reader
from .state import ReaderState

_OTHER_NAME_KEYS = ("name", "tool_name")
_USUAL_ARGUMENT_KEYS = ("arguments", "parameters")
_OTHER_ARGUMENT_KEYS = ("args", "input", "params")


class EnvelopeReader:
    """The reader of one envelope. `stream_arguments` starts the call and reads a literal as its arguments."""

    def __init__(
        self, state: ReaderState, envelope: Envelope, stream_arguments: Callable[[str, Notation], Step[None]]
    ) -> None:
        self._state, self._cursor, self._envelope = state, state.cursor, envelope
        self._stream_arguments = stream_arguments
        self._name = ""
        self._held: str | None = None  # arguments that could not be streamed
        self._streamed: range | None = None  # where in the text the others stand
        self._tolerated: list[Slip] = []
        self._other_keys: set[str] = set()
        self.ends_with_arguments = False

    def read(self, *, marked: bool) -> Step[str]:
        """Reads through the closing brace, and gives the name."""
        yield from self._cursor.expect(("{",))
        yield from self._member(marked)
        while (yield from self._next_member()):
            yield from self._member(marked)
        if self._other_keys and self._other_keys.intersection(ValueSchema(self._state.tools.get(self._name)).keys):
            raise Malformed  # an argument stands beside the arguments, and would be lost
        if self._streamed is None:
            # With no arguments, other members may be the arguments themselves, or those under a damaged key.
            if self._held is None and (self._other_keys or not marked):
                raise Malformed
            self._state.start_call(HeadReader(self._state).accept(self._name, marked=marked))
            self._state.output.calls.arguments((self._held or "{}")[:-1])
        for kind in self._tolerated:
            self._state.tolerate(kind)
        return self._name

    def _member(self, marked: bool) -> Step[None]:
        cursor, envelope = self._cursor, self._envelope
        key = yield from self._key()
        yield from cursor.expect((":",))
        yield from cursor.read_while(SPACE)
        if envelope.keyed and not self._name:
            self._name, key = key, envelope.arguments[0]
        key = self._own_key(key)
        self.ends_with_arguments = key in envelope.arguments
        if key in envelope.name and not self._name:
            self._name = HeadReader(self._state).accept((yield from self._string()), marked=marked)
        elif key not in envelope.arguments:
            if key not in ("type", "id", envelope.index):
                self._other_keys.add(key)
            if self._other_keys and not (marked or self._has_arguments):
                raise Malformed  # a JSON answer, which should not be held back any longer
            yield from self._value()
        elif self._has_arguments:
            raise Malformed
        elif self._name and (yield from cursor.peek(("{",))):
            start, self._name = cursor.position, HeadReader(self._state).accept(self._name, marked=marked)
            yield from self._stream_arguments(self._name, JSON)
            self._streamed = range(start, cursor.position)
        else:
            value = yield from self._value()
            if value.startswith('"'):
                self._tolerate(Slip.WRAPPED_ARGUMENTS)
            self._held = _as_object(value)

    def _tolerate(self, kind: Slip) -> None:
        """Keeps a slip until the call has started. Noted any sooner, it would demand an offered tool."""
        if not self._state.recover:
            raise Malformed
        self._tolerated.append(kind)

    @property
    def _has_arguments(self) -> bool:
        return self._streamed is not None or self._held is not None

    def _own_key(self, key: str) -> str:
        """The envelope's own word for a key that other envelopes use."""
        envelope = self._envelope
        if key in envelope.name + envelope.arguments:
            return key
        if key in _USUAL_ARGUMENT_KEYS and not self._has_arguments:
            self._tolerate(Slip.OTHER_NOTATION)
            return envelope.arguments[0]
        if not self._state.can_recover:
            return key
        is_name = key in _OTHER_NAME_KEYS and not self._name
        if not is_name and not (key in _OTHER_ARGUMENT_KEYS and self._name and not self._has_arguments):
            return key
        self._state.slip(Slip.OTHER_NOTATION)
        return envelope.name[0] if is_name else envelope.arguments[0]

    def _next_member(self) -> Step[bool]:
        state, cursor = self._state, self._cursor
        punctuation = yield from cursor.take_spaced((",", "}"))
        if punctuation == "}" or not state.can_recover:
            if not punctuation:
                raise Malformed
            return punctuation == ","
        following = yield from cursor.peek_spaced(("}", "{", *PYTHON.quotes))
        if punctuation and following == "}":
            state.slip(Slip.COMMA)
            yield from cursor.take(("}",))
            return False
        if following in PYTHON.quotes:
            if not punctuation:
                state.slip(Slip.COMMA)
            return True
        if punctuation and not (following and state.in_list):
            return True
        yield from self._mend_brace()
        return False

    def _mend_brace(self) -> Step[None]:
        """Ends an envelope whose arguments are whole, and whose own brace is missing or is another bracket."""
        state, cursor, boundaries = self._state, self._cursor, Boundaries(self._state)
        state.slip(Slip.BRACKET)
        if not self.ends_with_arguments:
            raise Malformed
        if not state.in_list and (yield from cursor.take(("]", ")"))):
            return
        closers = boundaries.call_closers(self._name) + boundaries.section_closers
        is_closed = yield from cursor.peek(("]", "{") if state.in_list else closers)
        if not is_closed and (closers or not (yield from state.sees(boundaries.no_text_follows()))):
            raise Malformed
        if self._streamed and (yield from self._may_lack_an_inner_brace(self._streamed)):
            raise Malformed

    def _may_lack_an_inner_brace(self, span: range) -> Step[bool]:
        """Whether a member seems to stand one level too deep: the call's id, or a parameter that was not given."""
        cursor, position = self._cursor, self._cursor.position
        cursor.back_to(span.start)
        text = (yield from cursor.characters(position - span.start))[: len(span)]
        value = None
        with suppress(ValueError):
            value = json.loads(translate(text, PYTHON) or "")
        if value is None and (self._state.in_list or Slip.COMMA in self._state.output.slips):
            return True  # the slip inside the arguments may have taken the brace's place
        declared = ValueSchema(self._state.tools[self._name]).keys
        if "id" not in declared and list(value or ())[-1:] == ["id"]:
            return True
        absent = set(declared).difference(value or ())
        while isinstance(value, dict) and value:
            value = list(value.values())[-1]
            if isinstance(value, dict) and absent.intersection(list(value)[1:]):
                return True
        return False

    def _key(self) -> Step[str]:
        yield from self._cursor.read_while(SPACE)
        if self._state.can_recover and (word := (yield from self._cursor.read_while(WORD))):
            self._state.slip(Slip.QUOTING)
            return word
        return (yield from self._string())

    def _string(self) -> Step[str]:
        if not (yield from self._cursor.peek(('"', "'"))):
            raise Malformed
        return str(json.loads((yield from self._value())))

    def _value(self) -> Step[str]:
        pieces: list[str] = []
        yield from literal_reader(self._state, JSON, pieces.append).value()
        return "".join(pieces)


def _as_object(value: str) -> str:
    """The arguments as a JSON object. Models also write them as null, or as a string that holds the object."""
    if value.startswith('"'):
        inner = json.loads(value).encode(errors="backslashreplace").decode()
        value = translate(inner or "null", JSON) or ""
    if value != "null" and not value.startswith("{"):
        raise Malformed
    return "{}" if value == "null" else value
