"""Reads one call, from its opener through its closer. Its name goes out only once its arguments have begun."""

import json
from collections.abc import Callable
from contextlib import suppress

from .._events import Slip
from .._format.description import (
    JSON,
    NAME,
    PYTHON,
    Arguments,
    Call,
    Envelope,
    Format,
    Notation,
    Section,
    Tags,
    TypeLabel,
    stripped,
)
from .._format.json_schema import ValueSchema
from .boundaries import Boundaries, HeadReader
from .cursor import SPACE, Malformed, Step
from .literals import WORD, literal_reader, translate
from .state import Point, ReaderState
from .tags import TagReader

# The notations that models know from other models' output, and fall into.

_PARENTHESES = {"open": "(", "close": ")", "assign": "=", "bare_keys": True}
_PYTHON_ARGUMENTS = PYTHON.model_copy(update=_PARENTHESES)

FUNCTION = Call(open=("<function=",), head=(NAME, ">"), close=("</function>",))
FUNCTION_TAGS = Tags(open="<parameter=", key_end=">", close="</parameter>", padding="\n", unclosed="line")

INVOKE = Call(open=('<invoke name="',), head=(NAME, '">'), close=("</invoke>",))
_INVOKE_TAGS = Tags(
    open='<parameter name="',
    key_end='" string="',
    type=TypeLabel(string="true", other="false", end='">'),
    close="</parameter>",
)
_INVOKE_SECTION = Section(
    open=("<function_calls>", "<tool_calls>"), close=("</function_calls>", "</tool_calls>"), optional=True
)


def keyword_arguments(own: Notation) -> Notation:
    """Arguments in parentheses, as in `f(a=1)`. A model whose quotes are special tokens keeps those."""
    if own.escapes == "none":
        return own.model_copy(update=_PARENTHESES)
    return _PYTHON_ARGUMENTS


def invoke_tags(format: Format) -> Tags:
    """The tags inside `<invoke>`. A model that pads its own values pads these too."""
    own = format.arguments.tagged
    if own and own.padding:
        return _INVOKE_TAGS.model_copy(update={"padding": own.padding})
    return _INVOKE_TAGS


def invoke_format(format: Format) -> Format:
    """The format, with its calls written as plain `<invoke>` tags."""
    calls = {
        "section": _INVOKE_SECTION,
        "call": INVOKE,
        "envelope": None,
        "arguments": Arguments(tagged=invoke_tags(format)),
    }
    return format.model_copy(update=calls)


INVOKE_OPENERS = _INVOKE_SECTION.open + INVOKE.open


_ENVELOPE = Envelope()


class CallBodyReader:
    """The reader of one call: its name, its arguments and its closer."""

    def __init__(self, state: ReaderState, boundaries: Boundaries) -> None:
        self._state, self._cursor, self._format = state, state.cursor, state.format
        self._boundaries, self._head = boundaries, HeadReader(state)
        self._keyword_arguments = keyword_arguments(state.format.arguments.literal)

    def read(self, *, marked: bool, opened: bool, name: str = "") -> Step[None]:
        """Reads the call. With no marker before it, only the name of an offered tool tells it from prose.

        `opened` says that the call's own opener was there, and `name` is the one that a header gave.
        """
        state, cursor, format = self._state, self._cursor, self._format
        lacks_opener = marked and not opened and bool(format.call.open)
        if lacks_opener and not state.can_recover:
            raise Malformed
        yield from cursor.read_while(SPACE)
        if marked and format.envelope and (yield from cursor.peek(("{",))):
            state.opener_confirmed = True
        if marked and state.opener_confirmed:
            yield from state.reach(Point.CALL)
        if (marked or state.in_draft_call) and (start := (yield from cursor.peek(self._other_notations()))):
            yield from self._in_other_notation(start, marked, opened)
            return
        if lacks_opener:
            state.slip(Slip.MISSING_OPENER)
            state.output.calls.hold()  # it counts only if it has its closer
        is_tidy = True
        if format.envelope and (NAME not in format.call.head or (yield from cursor.peek(("{",)))):
            name, is_tidy = yield from self._envelope(format.envelope, marked)
        else:
            name = (yield from self._head.read(format.call.head, marked=marked)) or self._head.accept(
                name, marked=marked
            )
            if (yield from self._arguments(name)):
                return
        closers = self._boundaries.call_closers(name)
        if lacks_opener:
            yield from cursor.expect(closers)  # with neither marker, too little is left of the call
        elif closers and not (yield from cursor.take_spaced(closers)):
            yield from self._close_loosely(closers, is_tidy)

    def _arguments(self, name: str) -> Step[bool]:
        """Reads the arguments after a head, and says whether that took the call's closer too."""
        state, cursor = self._state, self._cursor
        tags, own = self._format.arguments.tagged, self._format.arguments.literal
        reader = tags and TagReader(state, tags, self._boundaries, self._boundaries.call_closers(name))
        notations = {other.open: other for other in (JSON, self._keyword_arguments) if state.can_recover}
        notations |= {} if reader else {own.open: own}
        opener = yield from cursor.peek_spaced(tuple(notations))
        if not opener and not (reader and (yield from reader.can_begin())):
            raise Malformed
        if notations.get(opener, own) is not own and not state.awaits_call:
            state.slip(Slip.OTHER_NOTATION)  # already here, since it may make the call doubtful
        yield from self._start(name)
        notation = notations.get((yield from cursor.peek_spaced(tuple(notations))), own)
        if reader and notation is own:
            yield from reader.arguments()
            return True
        if notation is not own:
            state.slip(Slip.OTHER_NOTATION)
        yield from literal_reader(state, notation, state.output.calls.arguments).arguments()
        return False

    def _start(self, name: str) -> Step[None]:
        self._state.start_call(name)
        yield from self._state.reach(Point.ARGUMENTS)

    def _literal(self, name: str, notation: Notation) -> Step[None]:
        yield from self._start(name)
        yield from literal_reader(self._state, notation, self._state.output.calls.arguments).arguments()

    def _envelope(self, envelope: Envelope, marked: bool) -> Step[tuple[str, bool]]:
        reader = EnvelopeReader(self._state, envelope, self._literal)
        return (yield from reader.read(marked=marked)), reader.ends_with_arguments

    def _close_loosely(self, closers: tuple[str, ...], is_tidy: bool) -> Step[None]:
        """Ends a call whose literal is not followed by its closer.

        Unless it `is_tidy`, members followed its arguments, and a surplus brace may mean that they were arguments too.
        """
        state, boundaries = self._state, self._boundaries
        skipped = is_tidy and (yield from boundaries.skip_strays(closers + boundaries.section_closers))
        if skipped and (yield from self._cursor.take_spaced(closers)):
            return
        # A literal shows its own end, so a model that stops right after it has left nothing unwritten.
        if (yield from state.attempt(state.has_stopped())):
            state.tolerate_missing_closer(closers)
            return
        if (yield from self._cursor.peek_spaced(self._format.end)):
            state.slip(Slip.MISSING_CLOSER)
        else:
            yield from boundaries.mend_closer(closers, may_stop=True)

    def _other_notations(self) -> tuple[str, ...]:
        """How a call begins in each notation that is not the format's own."""
        format = self._format
        if not self._state.can_recover or not (format.envelope or NAME in format.call.head):
            return ()
        starts: tuple[str, ...] = () if format.envelope else ("{",)
        starts += tuple(call.open[0] for call in (FUNCTION, INVOKE) if call.open != format.call.open)
        if format.arguments.literal.open != self._keyword_arguments.open:
            starts += tuple(name + self._keyword_arguments.open for name in self._state.tools)
        return starts

    def _in_other_notation(self, start: str, marked: bool, opened: bool) -> Step[None]:
        state, cursor, boundaries = self._state, self._cursor, self._boundaries
        state.slip(Slip.OTHER_NOTATION)
        is_tidy = True
        if start == "{":
            name, is_tidy = yield from self._envelope(_ENVELOPE, marked)
        elif start in FUNCTION.open:
            name = yield from self._in_other_tags(FUNCTION, FUNCTION_TAGS, marked)
        elif start in INVOKE.open:
            name = yield from self._in_other_tags(INVOKE, invoke_tags(self._format), marked)
        else:
            name = self._head.accept((yield from cursor.characters(len(start) - 1)), marked=marked)
            yield from self._literal(name, self._keyword_arguments)
        closers = boundaries.call_closers(name)
        if (yield from cursor.take_spaced(closers)):
            return
        between_calls = (*stripped(self._format.call.separator), *((",", "]") if state.in_list else ()))
        if (opened and closers) or not (yield from cursor.peek(boundaries.section_closers + between_calls)):
            yield from self._close_loosely(closers, is_tidy)

    def _in_other_tags(self, call: Call, tags: Tags, marked: bool) -> Step[str]:
        yield from self._cursor.take(call.open)
        name = yield from self._head.read(call.head, marked=marked)
        reader = TagReader(self._state, tags, self._boundaries, call.close)
        if not (yield from reader.can_begin()):
            raise Malformed
        yield from self._start(name)
        yield from reader.arguments()
        return name


# Reads a call that is one JSON object, which holds both its name and its arguments.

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
