"""Reads one tag's value: finds where its text ends, and gives that text its JSON type.

Theory of operation
-------------------
Values are not escaped, so one may hold any marker, and even whole calls. Tags inside the value are counted as brackets
are. Three readings of the text are possible, in this order of rank.

1. Balanced: the value ends at a closer that no tag inside it has opened, and that the next tag follows. Nearly every
   value ends so, at the first marker in it.
2. Recovered: the value's closer, or the tag after it, is missing or misspelt, and all else shows that it is over.
3. Mention: the value mentions an opener and never closes it, so its own closer only seems to belong to that mention.

The second and the third hold only if the first never comes, and that is not known before the end of the turn. So the
value streams up to the first place where it might end, and waits from there. If a reading leaves a doubt about what
the model meant, the call is malformed: a value that is cut short would pass for a whole one.

Example
-------
`<P a>` and `</P>` stand for an argument's tags, and `</F>` for the call's closer. The tool has parameters a and b.

    <P a>x<P b>y</P>z</P></F>       balanced   a is "x<P b>y</P>z"
    <P a>x<P b>y</P></F>            recovered  a is "x", and b is "y"
    <P a>x<P b>y</P><P b>z</P></F>  mention    a is "x<P b>y", since b is given later
    <P a>x</P></P></F>              malformed  the closer may be part of a, or written twice
"""

import re
from enum import Enum, auto
from json.encoder import encode_basestring

from msgspec import Struct

from .._events import Slip
from .._format.description import JSON, PYTHON, Tags, stripped
from .boundaries import AnyValueCloser, Boundaries
from .cursor import SPACE, Sink, Step, drop
from .faults import TOO_TANGLED, Malformed
from .literals import escaped, translate
from .state import ReaderState, is_tag, nearly_starts_with
from .tag_keys import TagKeyReader

STRING = frozenset({"string"})
_ANY_TYPE = frozenset({"string", "null", "boolean", "integer", "number", "object", "array"})
_KEYWORDS = {"null": ("null", "None"), "boolean": ("true", "false", "True", "False")}
_NUMERIC = re.compile(r"-?[0-9.eE+-]*")
_WHOLE_NUMBER = re.compile(r"(?P<digits>-?[0-9]+)(\.0+)?")
_ROUND_NUMBER = re.compile(r"(?P<digits>-?[1-9][0-9]*)[eE]\+?(?P<zeros>[0-9]{1,3})")  # such as 1e6
_TYPES_BY_FIRST_CHARACTER = {"{": "object", "[": "array", '"': "string", "t": "boolean", "f": "boolean", "n": "null"}
_UNDECIDED_FOR = 64  # characters; a value whose type is still undecided then waits for its end

_ATTRIBUTE = re.compile(r"""(?: \w+="|=)\Z""")  # what follows the element's name in an opener
_CLOSING_TAG = re.compile(r"</(?P<name>[^<>\s]*)>?\s*\Z")
_QUOTATION_MARKS = ("`", '"', "'")
_LOOK_BEHIND = 120  # characters; more than any marker has
_ROOM_FOR_DAMAGE = 2  # characters by which a damaged tag may be longer than a whole one

# Why a call is malformed
_NO_END = "a value never ends"
_TWO_ENDS = "a value could end at more than one place"


class TagValue:
    """One tag's text, on its way to JSON. It is held until it ends, or until it can only be a string.

    `types` are those that the schema allows, and are empty if it does not say. `is_json` says that a label has called
    the text JSON.
    """

    def __init__(self, types: frozenset[str], emit: Sink, *, is_json: bool = False) -> None:
        self._types = types or _ANY_TYPE
        self._is_declared = bool(types)
        self._emit = emit
        self._is_json = is_json
        self._held: list[str] | None = []  # None once the value streams
        self._size = 0
        self._has_last_newline = False
        self.can_be_text = "string" in self._types and not is_json

    def add(self, text: str) -> None:
        """Takes the next piece of the text."""
        if self._held is None:
            self._emit(encode_basestring(text)[1:-1])
            return
        self._held.append(text)
        if self._size < _UNDECIDED_FOR and self.can_be_text:
            start = "".join(self._held)
            if not self._may_begin_other_type(start.strip()):
                self._held = None
                self._emit('"' + escaped(start))
        self._size += len(text)

    def add_unless_layout(self, text: str) -> None:
        """As `add`, but a last newline waits. If the closer is missing, it only lays out the next tag."""
        if self._has_last_newline:
            text = "\n" + text
            self._has_last_newline = False
        if text[-1] == "\n":
            text = text[:-1]
            self._has_last_newline = True
        if self._held is not None:
            self.add(text)
        elif text:
            self._emit(encode_basestring(text)[1:-1])

    def drop_layout(self) -> None:
        """Forgets the newline that waits."""
        self._has_last_newline = False

    def close(self) -> bool:
        """Ends the value, and says whether it is a string."""
        if self._has_last_newline:
            self.add("\n")
        if self._held is None:
            self._emit('"')
            return True
        value = self._converted("".join(self._held))
        self._emit(value)
        return value.startswith('"')

    def _may_begin_other_type(self, start: str) -> bool:
        """Whether a text that begins so may yet be something other than a string, which the schema allows too."""
        types = self._types
        for name, keywords in _KEYWORDS.items():
            if name in types and any(keyword.startswith(start) for keyword in keywords):
                return True
        if "integer" in types and _NUMERIC.fullmatch(start):
            return True
        if "object" in types and start[:1] in ("", "{"):
            return True
        return "array" in types and start[:1] in ("", "[")

    def _converted(self, text: str) -> str:
        """The value as JSON. Text that fits none of its types stays text, so that the client can say what is wrong.

        But a list or an object whose syntax is damaged is malformed, as it is in a call that is all JSON.
        """
        value = self._as_literal(text)
        if value is None:
            has_brackets = text.lstrip().startswith(("[", "{")) or text.rstrip().endswith(("]", "}"))
            if has_brackets and not self.can_be_text and self._types & {"array", "object"}:
                raise Malformed("a value should be a list or an object, and its syntax is damaged")
            return encode_basestring(text)
        if self._is_json:
            return value
        whole_number = _WHOLE_NUMBER.fullmatch(value)
        if whole_number and "integer" in self._types and "number" not in self._types:
            return whole_number["digits"]
        round_number = _ROUND_NUMBER.fullmatch(value)
        if round_number and "integer" in self._types and not self._types & {"number", "string"}:
            return round_number["digits"] + "0" * int(round_number["zeros"])
        type_name = _TYPES_BY_FIRST_CHARACTER.get(value[0], "number")
        if type_name == "string" or type_name not in self._types:
            return encode_basestring(text)
        return value

    def _as_literal(self, text: str) -> str | None:
        """The JSON of a text that is a literal of JSON's or of Python's. Those that are also prose give None."""
        if text.strip().startswith("("):
            return None
        if text.strip() == "None" and not (self._is_declared or self._is_json):
            return None
        return translate(text, JSON) or translate(text, PYTHON)


class _Follower(Enum):
    """What comes after a closer."""

    ARGUMENT = auto()
    CALL_CLOSER = auto()
    MARKUP = auto()  # some other tag, or a new line
    PROSE = auto()


class _End(Struct, frozen=True):
    """A place where the value may end."""

    text_end: int
    resume_at: int  # past the closer, if there is one
    slip: Slip | None = None  # in the closer; one in the tag after it is noted when that is read
    key: str = ""  # of the argument that would come next, or that this reading would put inside the value
    is_certain: bool = True  # otherwise the text before it has two readings


class _Opening(Struct, frozen=True):
    """A tag inside the value that has not been closed."""

    key: str = ""  # unless it is only a part of a tag
    is_in_example: bool = False  # it stands where a call has its tags: after a head, or after another argument
    is_in_sentence: bool = False


class ValueEndReader:
    """The reader of one value's text, through its closer. `outer` are the closers of what holds the value."""

    def __init__(
        self,
        state: ReaderState,
        tags: Tags,
        boundaries: Boundaries,
        keys: TagKeyReader,
        value: TagValue,
        closer: str,
        outer: tuple[str, ...],
    ) -> None:
        self._state = state
        self._cursor = state.cursor
        self._tags = tags
        self._boundaries = boundaries
        self._keys = keys
        self._value = value
        self._opener = tags.open.strip()
        self._closer = closer
        self._outer = outer
        self._start = state.cursor.position

        # The markup that the value has held so far.
        self._open_tags: list[_Opening] = []
        self._open_in_examples = 0
        self._next_opening = _Opening()  # in formats where a marker after the key opens the value
        self._head_end: int | None = None  # of an example call, until its first tag has come
        self._has_markup = False
        self._has_stray_closer = False

        # The readings other than the balanced one.
        self._held_from: int | None = None  # the first place where the value may end
        self._recovered_end: _End | None = None
        self._end_after_mention: _End | None = None
        self._has_two_readings = False  # if it is read as balanced
        self._later_keys: set[str] = set()  # given after the recovered end, in what would be the same call
        self._has_left_call = False  # that call would have ended

    def read(self) -> Step[None]:
        """Gives the value its text, and leaves the cursor after its closer."""
        closers = (self._tags.padding + self._closer, self._closer)
        # The markers at which a value ends if its own closer is lost.
        other_closers = (*self._misspelt_closers(), self._outer[0])
        openers = (self._opener, *self._state.misspellings((self._opener,), in_text=True))
        partial_openers = self._partial_openers()
        call_openers = self._boundaries.call_openers
        markers = (*closers, *other_closers, *openers, *partial_openers, *call_openers)
        sink: Sink = self._value.add_unless_layout
        while marker := (yield from self._cursor.stream_before(markers, sink)):
            if marker in closers:
                has_ended = yield from self._at_closer(marker)
                if has_ended:
                    return
            else:
                if marker in other_closers:
                    yield from self._note_lost_closer(marker)
                if marker in call_openers:
                    yield from self._at_call_opener()
                elif marker.startswith(openers):
                    yield from self._at_opener()
                elif marker in partial_openers:
                    self._push(self._next_opening)
                yield from self._cursor.take((marker,))
            if self._held_from is None:
                self._value.add_unless_layout(marker)
            else:
                sink = drop  # `_finish` takes what belongs to the value from the cursor's recording
        self._end_unbalanced()

    def _misspelt_closers(self) -> tuple[str, ...]:
        misspelt = self._state.misspellings((self._closer,), in_text=True)
        if not self._tags.padding:
            return misspelt
        return misspelt + tuple(self._tags.padding + marker for marker in misspelt)

    def _partial_openers(self) -> tuple[str, ...]:
        """What the closer would close besides an argument's whole opening: `<arg_value>`, or a bare `<parameter>`."""
        if self._tags.value_open:
            return stripped(self._tags.value_open)
        element = _ATTRIBUTE.sub("", self._opener)
        if element == self._opener:
            return ()
        return (element + ">", element + " ")

    # The markers inside the value

    def _at_opener(self) -> Step[None]:
        """Notes the opener of an argument, which comes next."""
        cursor = self._cursor
        position = cursor.position
        key = yield from self._keys.next_key()
        follows_head = self._head_end is not None and not cursor.text_since(self._head_end).strip()
        self._head_end = None
        follows_closer = AnyValueCloser(self._tags).ends(self._text_before(position))
        if key and not self._has_markup:
            self._note_unclosed_before(key, position)
        is_in_example = False
        if key and (follows_head or follows_closer):
            is_quoted = yield from self._state.sees(self._ends_quotation())
            is_in_example = not is_quoted
        opening = _Opening(key, is_in_example, self._is_in_sentence(position))
        if self._tags.value_open:
            self._next_opening = opening
        elif self._tags.closer(key) == self._closer:
            self._push(opening)

    def _ends_quotation(self) -> Step[bool]:
        """Whether a quotation mark follows the opening that comes next, which is then only the start of an example."""
        yield from self._keys.opening()
        return bool((yield from self._cursor.peek(_QUOTATION_MARKS)))

    def _is_in_sentence(self, position: int) -> bool:
        """Whether an opening at this position is a word among others, as no real one is."""
        _, _, line = self._text_before(position).rpartition("\n")
        follows_word = bool(line.strip()) and line.endswith((" ", "`"))
        return follows_word and not self._nearly_ends_in_closer(line)

    def _nearly_ends_in_closer(self, text: str) -> bool:
        return is_tag(self._closer) and nearly_starts_with(text.rstrip()[::-1], self._closer[::-1])

    def _at_call_opener(self) -> Step[None]:
        """Notes the head of an example call, if one comes next."""
        head_end = yield from self._state.look_ahead(self._end_of_head())
        if head_end:
            self._head_end = head_end
            self._has_markup = True

    def _end_of_head(self) -> Step[int]:
        if not (yield from self._boundaries.any_call_begins()):
            raise Malformed("no call begins here")
        return self._cursor.position

    def _push(self, opening: _Opening) -> None:
        self._open_tags.append(opening)
        self._next_opening = _Opening()
        if opening.is_in_example:
            self._open_in_examples += 1
        self._has_markup = True

    def _at_closer(self, marker: str) -> Step[bool]:
        """Consumes a closer, and says whether the value has ended at it."""
        cursor = self._cursor
        text_end = cursor.position
        yield from cursor.take((marker,))
        end = _End(text_end, cursor.position)
        if self._open_tags:
            yield from self._close_inner(end)
        elif (yield from self._is_balanced_end()):
            # An earlier closer of the value's own, with a damaged tag after it, is as good an end as this one.
            is_second_end = self._recovered_end is not None and self._recovered_end.slip is None
            if is_second_end or self._has_two_readings:
                raise Malformed(_TWO_ENDS)
            self._finish(end)
            return True
        else:
            yield from self._at_stray_closer(marker, end)
        self._has_markup = True
        return False

    def _is_balanced_end(self) -> Step[bool]:
        """Whether the next tag follows this closer. A value that cannot be text needs less evidence of that."""
        state = self._state
        if (yield from state.sees(self._keys.is_at_tag(self._outer))):
            return True
        if not state.can_recover:
            return False
        if self._value.can_be_text:
            return (yield from state.sees(self._keys.new_argument()))
        return (yield from state.sees(self._keys.advances()))

    def _close_inner(self, end: _End) -> Step[None]:
        """Notes a closer that a tag inside the value has opened. It is the value's own if that tag is a mention."""
        opening = self._open_tags.pop()
        follower, key = yield from self._follower()
        if self._recovered_end and not self._has_left_call:
            self._later_keys.add(key)
            self._has_left_call = follower is _Follower.CALL_CLOSER
        fits_call = follower is _Follower.CALL_CLOSER or self._keys.is_new(key)
        if opening.is_in_example:
            self._open_in_examples -= 1
            if self._end_after_mention and follower is _Follower.PROSE:
                self._has_two_readings = True  # this may be a later value, which mentions a closer
            self._keys.note_inside_value(opening.key, if_required=True)
        elif fits_call and not (self._end_after_mention or self._open_in_examples):
            self._end_after_mention = end
            # It may be a real argument's opening, after a closer that is missing, damaged, or followed by junk.
            if self._has_stray_closer or not opening.is_in_sentence:
                self._end_after_mention = _End(end.text_end, end.resume_at, key=opening.key)
            self._hold(end)

    def _at_stray_closer(self, marker: str, end: _End) -> Step[None]:
        """Notes a closer that closes nothing, and that no tag follows. It is text, unless that tag is damaged."""
        state = self._state
        if self._keys.is_doubtful:
            raise Malformed(_TWO_ENDS)
        self._has_stray_closer = True
        if (yield from state.sees(self._is_mention(marker, end))):
            return
        may_end_here = state.can_recover and not self._recovered_end
        if may_end_here and (yield from state.sees(self._keys.advances())):
            self._recovered_end = end
            self._hold(end)
        elif (yield from state.sees(self._damaged_tag_follows())):
            raise Malformed("a damaged tag follows a value")

    def _is_mention(self, marker: str, end: _End) -> Step[bool]:
        """Whether a closer stands in quotes, or ends a value in a way that a closer written twice would not."""
        cursor = self._cursor
        before = self._text_before(end.text_end)[-1:]
        if before in _QUOTATION_MARKS and (yield from cursor.peek((before,))):
            return True
        padding = self._tags.padding
        lacks_padding = bool(padding) and marker == self._closer
        if lacks_padding and (yield from cursor.peek((padding + self._closer,))):
            return True
        if before != " ":
            return False
        return bool((yield from cursor.peek((self._closer,))))

    def _damaged_tag_follows(self) -> Step[bool]:
        """Whether a tag comes next that has one wrong character in it or before it."""
        cursor = self._cursor
        tags = tuple(filter(is_tag, (self._opener, *self._outer)))
        longest = max(map(len, tags), default=0)
        space = yield from cursor.read_while(SPACE)
        text = yield from cursor.characters(longest + _ROOM_FOR_DAMAGE)
        if not space and text[1:].lstrip().startswith(tags):
            return True
        return any(nearly_starts_with(text, tag) for tag in tags)

    def _follower(self) -> Step[tuple[_Follower, str]]:
        """What comes next, and its key if it is an argument. Nothing is consumed."""
        cursor = self._cursor
        position = cursor.position
        space = yield from cursor.read_while(SPACE)
        key = ""
        if (yield from cursor.peek(self._outer)):
            follower = _Follower.CALL_CLOSER
        else:
            key = yield from self._keys.next_key()
            if key:
                follower = _Follower.ARGUMENT
            elif "\n" in space or (yield from cursor.peek(("<",))):
                follower = _Follower.MARKUP
            else:
                follower = _Follower.PROSE
        cursor.back_to(position)
        return follower, key

    # The places where a value that lost its closer would end

    def _note_unclosed_before(self, key: str, position: int) -> None:
        """Notes that the value may have run into the next argument."""
        text = self._text_before(position)
        _, newline, line = text.rpartition("\n")
        begins_line = bool(newline) and not line
        if not self._keys.is_new(key):
            if begins_line and self._tags.unclosed == "line":
                self._note_recovered_end(_End(position, position, Slip.MISSING_CLOSER, is_certain=False))
            return
        has_damaged_closer = self._ends_in_damaged_closer()
        if has_damaged_closer or not self._is_in_sentence(position):
            is_certain = not (has_damaged_closer or line.isspace() or line.endswith(_QUOTATION_MARKS))
            self._note_recovered_end(_End(position, position, Slip.MISSING_CLOSER, key, is_certain))

    def _note_lost_closer(self, marker: str) -> Step[None]:
        """Notes that the value may end at a misspelt closer, or at the call's closer."""
        cursor = self._cursor
        position = cursor.position
        if self._has_markup:
            return
        if marker == self._outer[0]:
            if (yield from self._state.sees(self._call_ends())):
                is_certain = not self._ends_in_damaged_closer()
                self._note_recovered_end(_End(position, position, Slip.MISSING_CLOSER, is_certain=is_certain))
            return
        yield from cursor.take((marker,))
        key = yield from self._keys.next_key()
        if self._keys.is_new(key) or (yield from self._state.sees(self._call_ends())):
            is_certain = not self._text_before(position).endswith(self._closer[0])  # that may belong to the closer
            self._note_recovered_end(_End(position, cursor.position, Slip.MISSPELT_MARKER, key, is_certain))
        cursor.back_to(position)

    def _call_ends(self) -> Step[bool]:
        if not (yield from self._state.take_loosely(self._outer[:1])):
            return False
        return (yield from self._boundaries.no_text_follows())

    def _ends_in_damaged_closer(self) -> bool:
        """Whether the text so far ends in a misspelt closer, or in the closer of a tag that it never opened."""
        text = self._cursor.text_since(self._start)
        tail = text[-_LOOK_BEHIND:].rstrip()
        closing_tag = _CLOSING_TAG.search(tail)
        if closing_tag and "<" + closing_tag["name"] not in text:
            return True
        return self._nearly_ends_in_closer(tail)

    def _note_recovered_end(self, end: _End) -> None:
        self._recovered_end = end
        self._has_markup = True
        self._hold(end)

    # The end

    def _end_unbalanced(self) -> None:
        """Chooses among the other readings, now that the turn is over."""
        if self._cursor.truncated:
            raise Malformed(_NO_END)
        recovered = self._recovered_end
        if recovered and recovered.key and recovered.key in self._later_keys:
            recovered = None  # the call gives that argument later, so this tag was a mention
        if recovered:
            if not recovered.is_certain:
                raise Malformed(_TWO_ENDS)
            self._finish(recovered)
        elif self._end_after_mention:
            self._keys.note_inside_value(self._end_after_mention.key)
            self._finish(self._end_after_mention)
        else:
            raise Malformed(_NO_END)
        self._keys.is_doubtful = True

    def _hold(self, end: _End) -> None:
        """Stops the value from streaming past a place where it may end."""
        if self._cursor.has_reread_too_much:
            raise Malformed(TOO_TANGLED)
        if self._held_from is None:
            self._held_from = end.text_end

    def _finish(self, end: _End) -> None:
        """Ends the value at this place, which the cursor may be far past."""
        cursor = self._cursor
        cursor.back_to(end.resume_at)
        cursor.hit_eof = False
        self._keys.last_value = range(self._start, end.text_end)
        if self._held_from is not None and end.text_end > self._held_from:
            held = cursor.text_since(self._held_from)
            self._value.add_unless_layout(held[: end.text_end - self._held_from])
        if end.slip is Slip.MISSING_CLOSER:
            self._value.drop_layout()
        if end.slip is Slip.MISSING_CLOSER and self._tags.unclosed != "never":
            self._state.tolerate(end.slip)  # the format says that its models often do this
        elif end.slip:
            self._state.slip(end.slip)

    def _text_before(self, position: int) -> str:
        """The last of the value's text before a position that the cursor has reached."""
        start = max(self._start, position - _LOOK_BEHIND)
        return self._cursor.text_since(start)[: position - start]
