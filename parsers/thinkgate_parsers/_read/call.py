"""Reads one call, from just after its opener through its closer.

A call is written in one of two ways:

    a head, then the arguments      <function=weather> <parameter=city>Oslo</parameter> </function>
    an envelope, which holds both   {"name": "weather", "arguments": {"city": "Oslo"}}

Its name goes out only once its arguments have begun, since until then the text may be prose. The closing brace of the
arguments is never sent from here: sections.py adds it once the call is known to be complete.

Models also fall into notations that they know from other models' output. Such a call is read if it is whole in that
notation: an envelope, `weather(city="Oslo")`, or `<function=...>` or `<invoke ...>` tags.
"""

import json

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
from .cursor import SPACE, Step
from .faults import Malformed, expected, unmended
from .literals import WORD, literal_reader, translate
from .state import Point, ReaderState
from .tags import TagReader

# The notations that models fall into.
_ENVELOPE = Envelope()
_PARENTHESES = {"open": "(", "close": ")", "assign": "=", "bare_keys": True}
_PYTHON_ARGUMENTS = PYTHON.model_copy(update=_PARENTHESES)
_FUNCTION = Call(open=("<function=",), head=(NAME, ">"), close=("</function>",))
_FUNCTION_TAGS = Tags(open="<parameter=", key_end=">", close="</parameter>", padding="\n", unclosed="line")
_INVOKE = Call(open=('<invoke name="',), head=(NAME, '">'), close=("</invoke>",))
_INVOKE_TAGS = Tags(
    open='<parameter name="',
    key_end='" string="',
    type=TypeLabel(string="true", other="false", end='">'),
    close="</parameter>",
)
_INVOKE_SECTION = Section(
    open=("<function_calls>", "<tool_calls>"), close=("</function_calls>", "</tool_calls>"), optional=True
)
INVOKE_OPENERS = _INVOKE_SECTION.open + _INVOKE.open

# The keys that other formats' envelopes use.
_OTHER_NAME_KEYS = ("name", "tool_name")
_USUAL_ARGUMENT_KEYS = ("arguments", "parameters")  # these are read for any tool
_OTHER_ARGUMENT_KEYS = ("args", "input", "params")
_IGNORED_KEYS = ("type", "id")


class CallReader:
    """The reader of one call: its name, its arguments and its closer."""

    def __init__(self, state: ReaderState, boundaries: Boundaries) -> None:
        self._state = state
        self._cursor = state.cursor
        self._format = state.format
        self._boundaries = boundaries
        self._head = HeadReader(state)
        self._keyword_arguments = _keyword_arguments(state.format.arguments.literal)

    def read(self, *, marked: bool, opened: bool, name: str = "") -> Step[None]:
        """Reads the call. Unless it is `marked`, only the name of an offered tool tells it from prose.

        `opened` says that the call's own opener was there, and `name` is the one that a header gave.
        """
        state = self._state
        cursor = self._cursor
        lacks_opener = marked and not opened and bool(self._format.call.open)
        if lacks_opener and not state.can_recover:
            raise Malformed("it has no opener")
        if marked and opened and state.opener_confirmed:  # at once, since an engine may have ended its stream here
            yield from state.reach(Point.CALL)
        yield from cursor.read_while(SPACE)
        if marked:
            if self._format.envelope and (yield from cursor.peek(("{",))):
                state.opener_confirmed = True
            if state.opener_confirmed:
                yield from state.reach(Point.CALL)

        if marked or state.in_draft_call:
            start = yield from cursor.peek(self._starts_of_other_notations())
            if start:
                yield from self._in_other_notation(start, marked=marked, opened=opened)
                return
        if lacks_opener:
            state.slip(Slip.MISSING_OPENER)
            state.output.calls.hold()  # it counts only if it has its closer
        yield from self._in_own_notation(name, marked=marked, lacks_opener=lacks_opener)

    def _in_own_notation(self, name: str, *, marked: bool, lacks_opener: bool) -> Step[None]:
        cursor = self._cursor
        envelope = self._format.envelope
        head = self._format.call.head
        if envelope and (NAME not in head or (yield from cursor.peek(("{",)))):
            name, ends_with_arguments = yield from self._envelope(envelope, marked)
        else:
            name_in_head = yield from self._head.read(head, marked=marked)
            name = name_in_head or self._head.accept(name, marked=marked)
            took_closer = yield from self._arguments(name)
            if took_closer:
                return
            ends_with_arguments = True

        closers = self._boundaries.call_closers(name)
        if lacks_opener:
            yield from cursor.expect(closers)  # with neither marker, too little is left of the call
        elif closers and not (yield from cursor.take_spaced(closers)):
            yield from self._close_loosely(closers, ends_with_arguments)

    def _arguments(self, name: str) -> Step[bool]:
        """Reads the arguments after a head, and says whether that took the call's closer too, as tags do."""
        state = self._state
        tags = self._format.arguments.tagged
        own = self._format.arguments.literal
        notations = {}  # those in which a literal may be written here, by their opening brackets
        if state.can_recover:
            notations = {JSON.open: JSON, self._keyword_arguments.open: self._keyword_arguments}
        tag_reader = None
        if tags:
            tag_reader = TagReader(state, tags, self._boundaries, self._boundaries.call_closers(name))
        else:
            notations[own.open] = own

        bracket = yield from self._cursor.peek_spaced(tuple(notations))
        if not bracket:
            if not tag_reader:
                raise Malformed(expected((own.open,)))
            yield from tag_reader.expect_beginning()
        elif notations[bracket] is not own and not state.awaits_call:
            state.slip(Slip.OTHER_NOTATION)  # before the call starts, since it may make the call doubtful
        yield from _start_call(state, name)

        # The parser may have paused there, and what follows is then new.
        bracket = yield from self._cursor.peek_spaced(tuple(notations))
        notation = notations.get(bracket, own)
        if notation is not own:
            state.slip(Slip.OTHER_NOTATION)
        elif tag_reader:
            yield from tag_reader.arguments()
            return True
        yield from _literal_arguments(state, notation)
        return False

    def _envelope(self, envelope: Envelope, marked: bool) -> Step[tuple[str, bool]]:
        """Reads an envelope. It gives the name, and whether the arguments were the last member."""
        reader = _EnvelopeReader(self._state, self._boundaries, envelope, marked=marked)
        name = yield from reader.read()
        return name, reader.ends_with_arguments

    def _close_loosely(self, closers: tuple[str, ...], ends_with_arguments: bool) -> Step[None]:
        """Ends a call whose literal is not followed by its closer.

        Strays are dropped only if the call ends with its arguments. Where other members followed those, a surplus
        brace may mean that these members were arguments too.
        """
        state = self._state
        if ends_with_arguments:
            had_strays = yield from self._boundaries.skip_strays(closers + self._boundaries.section_closers)
            if had_strays and (yield from self._cursor.take_spaced(closers)):
                return
        if (yield from state.attempt(state.has_stopped())):
            # A literal shows its own end, so a model that stops right after it has left nothing unwritten.
            state.tolerate_missing_closer(closers)
        elif (yield from self._cursor.peek_spaced(self._format.end)):
            state.slip(Slip.MISSING_CLOSER)
        else:
            yield from self._boundaries.recover_closer(closers, may_stop=True)

    # Other notations

    def _starts_of_other_notations(self) -> tuple[str, ...]:
        """How a call begins in each notation that is not the format's own."""
        format = self._format
        holds_its_name = bool(format.envelope) or NAME in format.call.head
        if not (self._state.can_recover and holds_its_name):
            return ()
        starts = []
        if not format.envelope:
            starts.append("{")
        for call in (_FUNCTION, _INVOKE):
            if call.open != format.call.open:
                starts += call.open
        parenthesis = self._keyword_arguments.open
        if format.arguments.literal.open != parenthesis:
            starts += [name + parenthesis for name in self._state.tools]
        return tuple(starts)

    def _in_other_notation(self, start: str, *, marked: bool, opened: bool) -> Step[None]:
        state = self._state
        cursor = self._cursor
        state.slip(Slip.OTHER_NOTATION)
        ends_with_arguments = True
        if start == "{":
            name, ends_with_arguments = yield from self._envelope(_ENVELOPE, marked)
        elif start in _FUNCTION.open:
            name = yield from self._in_other_tags(_FUNCTION, _FUNCTION_TAGS, marked)
        elif start in _INVOKE.open:
            name = yield from self._in_other_tags(_INVOKE, _invoke_tags(self._format), marked)
        else:
            name = yield from self._with_keyword_arguments(start, marked)

        closers = self._boundaries.call_closers(name)
        if (yield from cursor.take_spaced(closers)):
            return
        # A call that did not have the format's opener needs no closer of the format's, if its section goes on or ends.
        needs_closer = opened and bool(closers)
        followers = self._boundaries.section_closers + stripped(self._format.call.separator)
        if state.in_list:
            followers += (",", "]")
        if needs_closer or not (yield from cursor.peek(followers)):
            yield from self._close_loosely(closers, ends_with_arguments)

    def _in_other_tags(self, call: Call, tags: Tags, marked: bool) -> Step[str]:
        yield from self._cursor.take(call.open)
        name = yield from self._head.read(call.head, marked=marked)
        reader = TagReader(self._state, tags, self._boundaries, call.close)
        yield from reader.expect_beginning()
        yield from _start_call(self._state, name)
        yield from reader.arguments()
        return name

    def _with_keyword_arguments(self, start: str, marked: bool) -> Step[str]:
        """Reads a call such as `f(a=1)`, of which `start` is the name and the parenthesis."""
        written = start.removesuffix(self._keyword_arguments.open)
        yield from self._cursor.characters(len(written))
        name = self._head.accept(written, marked=marked)
        yield from _start_call(self._state, name)
        yield from _literal_arguments(self._state, self._keyword_arguments)
        return name


def _start_call(state: ReaderState, name: str) -> Step[None]:
    state.start_call(name)
    yield from state.reach(Point.ARGUMENTS)


def _literal_arguments(state: ReaderState, notation: Notation) -> Step[None]:
    return literal_reader(state, notation, state.output.calls.arguments).arguments()


def _keyword_arguments(own: Notation) -> Notation:
    """Arguments in parentheses, as in `f(a=1)`. A model whose quotes are special tokens keeps those."""
    if own.escapes == "none":
        return own.model_copy(update=_PARENTHESES)
    return _PYTHON_ARGUMENTS


def _invoke_tags(format: Format) -> Tags:
    """The tags inside `<invoke>`. A model that pads its own values pads these too."""
    own = format.arguments.tagged
    if own and own.padding:
        return _INVOKE_TAGS.model_copy(update={"padding": own.padding})
    return _INVOKE_TAGS


def invoke_format(format: Format) -> Format:
    """The format, with its calls written as plain `<invoke>` tags."""
    calls = {
        "section": _INVOKE_SECTION,
        "call": _INVOKE,
        "envelope": None,
        "arguments": Arguments(tagged=_invoke_tags(format)),
    }
    return format.model_copy(update=calls)


class _EnvelopeReader:
    """The reader of one envelope. The arguments stream if they are an object and the name has come before them."""

    def __init__(self, state: ReaderState, boundaries: Boundaries, envelope: Envelope, *, marked: bool) -> None:
        self._state = state
        self._cursor = state.cursor
        self._boundaries = boundaries
        self._envelope = envelope
        self._marked = marked
        self._name = ""
        self._streamed: range | None = None  # where in the text the arguments stand, if they were streamed
        self._held: str | None = None  # their JSON, if they were not
        self._tolerated: list[Slip] = []
        self._other_keys: set[str] = set()
        self._written_id = ""
        self.ends_with_arguments = False

    def read(self) -> Step[str]:
        """Reads through the closing brace, and gives the name."""
        yield from self._cursor.expect(("{",))
        yield from self._member()
        while (yield from self._next_member()):
            yield from self._member()
        if self._other_keys and self._other_keys.intersection(self._parameter_names()):
            raise Malformed("an argument stands beside the arguments, and would be lost")
        if self._streamed is None:
            self._emit_held_call()
        if self._state.format.ids == "nine":  # Other models write no id, unless they have strayed from their format.
            self._state.output.calls.give_late_id(self._written_id)
        for kind in self._tolerated:
            self._state.tolerate(kind)
        return self._name

    def _emit_held_call(self) -> None:
        arguments = self._held
        if arguments is None:
            # With no arguments, other members may be the arguments themselves, or those under a damaged key.
            if self._other_keys or not self._marked:
                raise Malformed("it has no member that holds the arguments")
            arguments = "{}"
        self._state.start_call(self._accept(self._name))
        self._state.output.calls.arguments(arguments.removesuffix("}"))

    @property
    def _has_arguments(self) -> bool:
        return self._streamed is not None or self._held is not None

    def _accept(self, name: str) -> str:
        return HeadReader(self._state).accept(name, marked=self._marked)

    def _parameter_names(self) -> tuple[str, ...]:
        return ValueSchema(self._state.tools.get(self._name)).keys

    def _tolerate(self, kind: Slip) -> None:
        """Keeps a slip until the call has started. Noted any sooner, it would demand an offered tool."""
        if not self._state.recover:
            raise Malformed(unmended(kind))
        self._tolerated.append(kind)

    # Members

    def _member(self) -> Step[None]:
        envelope = self._envelope
        key = yield from self._key()
        yield from self._cursor.expect((":",))
        yield from self._cursor.read_while(SPACE)
        if envelope.keyed and not self._name:
            self._name = key
            key = envelope.arguments[0]
        key = self._own_key(key)
        self.ends_with_arguments = key in envelope.arguments
        if key in envelope.name and not self._name:
            written = yield from self._string()
            self._name = self._accept(written)
        elif key in envelope.arguments:
            yield from self._arguments()
        else:
            if key not in _IGNORED_KEYS and key != envelope.index:
                self._other_keys.add(key)
            if self._other_keys and not (self._marked or self._has_arguments):
                raise Malformed("it is an answer in JSON")  # which should not be held back any longer
            value = yield from self._value()
            if key == "id":
                self._written_id = value.strip('"')

    def _arguments(self) -> Step[None]:
        cursor = self._cursor
        if self._has_arguments:
            raise Malformed("it gives its arguments twice")
        if self._name and (yield from cursor.peek(("{",))):
            start = cursor.position
            self._name = self._accept(self._name)
            yield from _start_call(self._state, self._name)
            yield from _literal_arguments(self._state, JSON)
            self._streamed = range(start, cursor.position)
            return
        value = yield from self._value()
        if value.startswith('"'):
            self._tolerate(Slip.WRAPPED_ARGUMENTS)
        self._held = _as_object(value)

    def _own_key(self, key: str) -> str:
        """The envelope's own word for a key that other envelopes use. Any other key stays as it is."""
        envelope = self._envelope
        if key in envelope.name or key in envelope.arguments:
            return key
        if key in _USUAL_ARGUMENT_KEYS and not self._has_arguments:
            self._tolerate(Slip.OTHER_NOTATION)
            return envelope.arguments[0]
        if not self._state.can_recover:
            return key
        if key in _OTHER_NAME_KEYS and not self._name:
            self._state.slip(Slip.OTHER_NOTATION)
            return envelope.name[0]
        if key in _OTHER_ARGUMENT_KEYS and self._name and not self._has_arguments:
            self._state.slip(Slip.OTHER_NOTATION)
            return envelope.arguments[0]
        return key

    def _key(self) -> Step[str]:
        yield from self._cursor.read_while(SPACE)
        if self._state.can_recover:
            bare_key = yield from self._cursor.read_while(WORD)
            if bare_key:
                self._state.slip(Slip.QUOTING)
                return bare_key
        return (yield from self._string())

    def _string(self) -> Step[str]:
        if not (yield from self._cursor.peek(('"', "'"))):
            raise Malformed("a string in quotes was expected")
        value = yield from self._value()
        return str(json.loads(value))

    def _value(self) -> Step[str]:
        """Reads one value, and gives it as JSON."""
        pieces: list[str] = []
        yield from literal_reader(self._state, JSON, pieces.append).value()
        return "".join(pieces)

    # Between members, and after the last

    def _next_member(self) -> Step[bool]:
        """Reads up to the next member and says so, or else past the end of the envelope."""
        state = self._state
        cursor = self._cursor
        punctuation = yield from cursor.take_spaced((",", "}"))
        if punctuation == "}":
            return False
        has_comma = punctuation == ","
        if not state.can_recover:
            if not has_comma:
                raise Malformed(expected((",", "}")))
            return True

        following = yield from cursor.peek_spaced(("}", "{", *PYTHON.quotes))
        if has_comma and following == "}":
            state.slip(Slip.COMMA)
            yield from cursor.take(("}",))
            return False
        if following in PYTHON.quotes:
            if not has_comma:
                state.slip(Slip.COMMA)
            return True
        next_call_begins = state.in_list and following == "{"
        if has_comma and not next_call_begins:
            return True
        yield from self._recover_brace()
        return False

    def _recover_brace(self) -> Step[None]:
        """Ends an envelope whose arguments are whole, and whose own brace is missing or is another bracket."""
        state = self._state
        state.slip(Slip.BRACKET)
        if not self.ends_with_arguments:
            raise Malformed(expected((",", "}")))
        if not state.in_list and (yield from self._cursor.take(("]", ")"))):
            return
        if not (yield from self._call_ends()):
            raise Malformed(expected((",", "}")))
        if self._streamed and (yield from self._may_lack_an_inner_brace(self._streamed)):
            raise Malformed("a brace is missing, and may belong inside the arguments")

    def _call_ends(self) -> Step[bool]:
        """Whether what comes next shows that the call is over. In a format that has closers, it must be markup."""
        boundaries = self._boundaries
        closers = boundaries.call_closers(self._name) + boundaries.section_closers
        endings = closers
        if self._state.in_list:
            endings = ("]", "{")
        if (yield from self._cursor.peek(endings)):
            return True
        if closers:
            return False
        return (yield from self._state.sees(boundaries.no_text_follows()))

    def _may_lack_an_inner_brace(self, span: range) -> Step[bool]:
        """Whether the brace that is missing may be one inside the arguments, which stand at `span`."""
        cursor = self._cursor
        consumed = cursor.position - span.start
        cursor.back_to(span.start)
        text = yield from cursor.characters(consumed)
        try:
            arguments = json.loads(translate(text[: len(span)], PYTHON) or "")
        except ValueError:
            # The arguments have a slip of their own, which may have taken the brace's place.
            return self._state.in_list or Slip.COMMA in self._state.output.slips
        return _has_member_too_deep(arguments, self._parameter_names())


def _has_member_too_deep(arguments: dict[str, object], parameters: tuple[str, ...]) -> bool:
    """Whether a member seems to stand one level too deep: the call's id, or a parameter that was not given."""
    if "id" not in parameters and list(arguments)[-1:] == ["id"]:
        return True
    absent = set(parameters).difference(arguments)
    members = arguments
    while members:
        # Only the last value of an object can have run on past its end.
        last = list(members.values())[-1]
        if not isinstance(last, dict):
            break
        later_keys = list(last)[1:]
        if absent.intersection(later_keys):
            return True
        members = last
    return False


def _as_object(value: str) -> str:
    """The arguments as a JSON object. Models also write them as null, or as a string that holds the object."""
    if value.startswith('"'):
        # A lone surrogate is no text, so it becomes an escape again.
        inner = json.loads(value).encode(errors="backslashreplace").decode()
        value = translate(inner or "null", JSON) or ""
    if value == "null":
        return "{}"
    if not value.startswith("{"):
        raise Malformed("its arguments are not a JSON object")
    return value
