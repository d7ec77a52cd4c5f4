r"""Reads a literal in any notation and writes it as JSON, as it arrives.

    (city='Oslo', sunny=True)      gives      {"city": "Oslo", "sunny": true}

Well-formed JSON passes through unchanged, with its own whitespace and escapes. `_LiteralReader` takes only what its
notation allows. Its subclass also reads slips, but only those that leave every value as it was written: where a text
has two readings, as `"C:\temp\data"` has, it is malformed.
"""

import re
from contextlib import suppress
from json.encoder import encode_basestring

import msgspec

from .._events import Slip
from .._format.description import JSON, PYTHON, Notation, stripped
from .._format.json_schema import ValueSchema
from .cursor import SPACE, Cursor, Sink, Step
from .faults import TOO_DEEP, Malformed, expected, quoted
from .state import ReaderState, is_tag, starts_with_damaged

MAX_DEPTH = 64
_OUTERMOST = 1  # the depth of the arguments' own object
_ARGUMENT_DEPTH = 2  # that of one argument's value

WORD = re.compile(r"[\w.+-]*")
_BARE_KEY = re.compile(r"[^:=,{}()\[\]<\"'\n]*")
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")
_JSON_KEYWORDS = {"true": "true", "false": "false", "null": "null"}
_PYTHON_KEYWORDS = _JSON_KEYWORDS | {"True": "true", "False": "false", "None": "null"}
_JSON_SPACE = " \t\r\n"

# A run of a string's text that is valid JSON as it stands, with its escapes.
_JSON_TEXT = re.compile(r'[^"\\\x00-\x1f]*(?:\\(?:["\\/bfnrt]|u[0-9a-fA-F]{4})[^"\\\x00-\x1f]*)*')
# What the letter after a backslash becomes in JSON.
_JSON_ESCAPES = {letter: "\\" + letter for letter in '"\\/bfnrt'}
_PYTHON_ESCAPES = _JSON_ESCAPES | {"'": "'", "\n": "", "a": "\\u0007", "v": "\\u000b", "0": "\\u0000"}
# The escapes that a path or a pattern may hold with no escape meant.
_AMBIGUOUS_JSON_ESCAPE = re.compile(r"\\[\\/bfnrt]")
_AMBIGUOUS_PYTHON_ESCAPE = re.compile(r"\\[\\/abfnrtv0]")
# The escapes that give a character by its code, and how many digits each takes.
_CODE_LENGTHS = {"x": 2, "u": 4, "U": 8}
_HEX = re.compile(r"[0-9a-fA-F]+")
_BROKEN_CODE = re.compile(r"[0-9a-fA-F]{2}")  # after \u, more likely a damaged escape than a word
_LAST_BASIC_CODE = 0xFFFF
_LAST_CODE = 0x10FFFF

_CLOSING_BRACKETS = re.compile(r"[\s)\]}]*")
_UNQUOTED = re.compile(r"[^,{}\[\]<\"']*")
_UNQUOTED_PHRASE = re.compile(r"[^:{}\[\]<]*")  # this one may hold commas and quotation marks

# Why a call is malformed
_INVALID_ESCAPE = "a string has an escape that is not valid"
_NO_KEY = "a key in quotes was expected"
_UNQUOTED_STRING = "a string lacks its quotes"
_WRONG_BRACKET = "more follows a wrong bracket, and could belong to either of two levels"


def literal_reader(state: ReaderState, notation: Notation, emit: Sink) -> "_LiteralReader":
    """The reader for a literal in a call. It reads slips if they may be read."""
    if state.can_recover:
        return _LooseLiteralReader(state, notation, emit)
    return _LiteralReader(state.cursor, notation, emit)


def translate(text: str, notation: Notation) -> str | None:
    """One whole value as JSON, or None if the text is not one."""
    if notation.escapes == "json":
        with suppress(ValueError, RecursionError):  # the same answer, far sooner for a large value
            msgspec.json.decode(text)
            return text.strip()
    cursor = Cursor()
    cursor.push(text.strip())
    cursor.ended = True
    pieces: list[str] = []
    reader = _LiteralReader(cursor, notation, pieces.append)
    try:
        next(reader.value(), None)  # the text has ended, so the reader never waits
    except Malformed:
        return None
    if cursor.unread:
        return None
    return "".join(pieces)


def is_json(text: str) -> bool:
    """Whether the text is one whole JSON value."""
    return translate(text, JSON) is not None


def escaped(text: str) -> str:
    """Text as it stands between the quotes of a JSON string."""
    return encode_basestring(text)[1:-1]


def _scalar(word: str, notation: Notation) -> str:
    """A number or a keyword as JSON, or "" if the word is neither."""
    if _NUMBER.fullmatch(word):
        return word
    if notation.escapes == "json":
        return _JSON_KEYWORDS.get(word, "")
    return _PYTHON_KEYWORDS.get(word, "")


def _no_value(word: str) -> str:
    """Why a call is malformed that has this word for a value."""
    if not word:
        return "a value was expected"
    return f"{quoted(word)} has no quotes, and is no number or keyword"


class _LiteralReader:
    """The reader of one literal in a notation. It gives `emit` the same value as JSON.

    `forbidden` are markers that no string holds, so that one of them shows that a string was left open.
    """

    def __init__(self, cursor: Cursor, notation: Notation, emit: Sink, forbidden: tuple[str, ...] = ()) -> None:
        self._cursor = cursor
        self._notation = notation
        self._emit = emit
        self._forbidden = forbidden
        self._start = cursor.position
        self.has_unknown_escape = False
        self._is_json = notation.escapes == "json"
        if self._is_json:
            self._value_openers = ("{", "[", *notation.quotes)
            self._escapes = _JSON_ESCAPES
            self._ambiguous_escape = _AMBIGUOUS_JSON_ESCAPE
            self._comma = ","  # the model's own whitespace follows
            self._colon = ":"
        else:
            self._value_openers = ("{", "[", "(", *notation.quotes)
            self._escapes = _PYTHON_ESCAPES
            self._ambiguous_escape = _AMBIGUOUS_PYTHON_ESCAPE
            self._comma = ", "
            self._colon = ": "

    def arguments(self) -> Step[None]:
        """Reads the whole object, but leaves its closing brace for the caller to send."""
        yield from self._cursor.expect((self._notation.open,))
        self._emit("{")
        yield from self._entries(self._notation.close, self._notation.assign, _OUTERMOST)
        self._check_escapes()

    def value(self) -> Step[None]:
        """Reads one whole value."""
        yield from self._value(_OUTERMOST)
        self._check_escapes()

    def _check_escapes(self) -> None:
        r"""Refuses a literal that mixes known and unknown escapes.

        An unknown escape shows that the model does not double its backslashes. Its other escapes then have two
        readings: `C:\temp\data` may hold a tab, or a backslash and a t.
        """
        if self.has_unknown_escape and self._ambiguous_escape.search(self._cursor.text_since(self._start)):
            raise Malformed("it mixes known and unknown escapes, so its backslashes have two readings")

    def _value(self, depth: int) -> Step[None]:
        if depth > MAX_DEPTH:
            raise Malformed(TOO_DEEP)
        opener = yield from self._cursor.take(self._value_openers)
        if opener in self._notation.quotes:
            yield from self._string(opener)
        elif opener == "{":
            self._emit("{")
            yield from self._entries("}", ":", depth)
            self._emit("}")
        elif opener == "[":
            yield from self._list("]", depth)
        elif opener == "(":
            yield from self._list(")", depth)
        else:
            yield from self._word(depth)

    def _word(self, depth: int) -> Step[None]:
        word = yield from self._cursor.read_while(WORD)
        value = _scalar(word, self._notation)
        if value:
            self._emit(value)
        else:
            yield from self._unexpected_word(word)

    # Objects and lists

    def _list(self, closer: str, depth: int) -> Step[None]:
        self._emit("[")
        yield from self._entries(closer, "", depth)
        self._emit("]")

    def _entries(self, closer: str, assign: str, depth: int) -> Step[None]:
        """Reads the members of an object or, with no `assign`, the items of a list, through the closer."""
        yield from self._space()
        if (yield from self._cursor.take((closer,))):
            return
        keys: set[str] = set()
        while True:
            if assign:
                key = yield from self._key(assign)
                if key in keys and not self._is_json:
                    raise Malformed(f"the key {quoted(key)} is repeated")  # a client would keep only one value
                keys.add(key)
                self._note_key(key, depth)
            yield from self._value(depth + 1)
            yield from self._space()
            punctuation = yield from self._cursor.take((",", closer))
            if not punctuation:
                punctuation = yield from self._unexpected_punctuation(closer, assign)
            if punctuation == closer:
                return
            if not (yield from self._after_comma(closer)):
                return

    def _after_comma(self, closer: str) -> Step[bool]:
        """Says whether another entry follows. Every notation but JSON allows a comma after the last."""
        if not self._is_json and (yield from self._cursor.take_spaced((closer,))):
            return False
        self._emit(self._comma)
        yield from self._space()
        return True

    def _key(self, assign: str) -> Step[str]:
        """Reads a key and the sign after it, and gives the key as it is written, without quotes."""
        cursor = self._cursor
        start = cursor.position
        quote = yield from cursor.take(self._notation.quotes)
        if quote:
            yield from self._string(quote)
        else:
            yield from self._bare_key()
        written = cursor.text_since(start).strip()
        if not (yield from cursor.take_spaced((assign,))):
            yield from self._unexpected_assign(assign)
        self._emit(self._colon)
        yield from self._space()
        for quote in (*self._notation.quotes, '"', "'"):
            written = written.removeprefix(quote).removesuffix(quote)
        return written

    def _bare_key(self) -> Step[None]:
        text = yield from self._cursor.read_while(_BARE_KEY)
        key = text.strip()
        is_python_number = not self._is_json and _NUMBER.fullmatch(key)
        if key and (self._notation.bare_keys or is_python_number):
            self._emit(encode_basestring(key))
        else:
            yield from self._unexpected_key(key)

    def _space(self) -> Step[None]:
        space = yield from self._cursor.read_while(SPACE)
        self._emit_space(space)

    def _emit_space(self, space: str) -> None:
        if space and self._is_json:
            if space.strip(_JSON_SPACE):
                raise Malformed("it has a kind of space that JSON does not allow")
            self._emit(space)

    # Strings

    def _string(self, quote: str) -> Step[None]:
        """Reads a string, from just after its opening quote."""
        cursor = self._cursor
        emit = self._emit
        stops: tuple[str, ...] = (quote, "\\")
        if self._notation.escapes == "none":
            stops = (quote,)
        emit('"')
        while True:
            if self._is_json:
                yield from cursor.stream_while(_JSON_TEXT, emit)
            else:
                yield from cursor.stream_before(stops + self._forbidden, lambda raw: emit(encode_basestring(raw)[1:-1]))
            marker = yield from cursor.take(stops)
            if marker == quote:
                emit('"')
                return
            if marker:
                text = yield from self._escape()
            else:
                text = yield from self._unexpected_character()
            emit(text)

    def _escape(self) -> Step[str]:
        """Reads what follows a backslash, and gives the escape as it is written in JSON."""
        letter = yield from self._cursor.characters(1)
        if letter in self._escapes:
            return self._escapes[letter]
        if not letter or (self._is_json and letter != "u"):
            return self._unexpected_escape(letter)
        if letter not in _CODE_LENGTHS:
            self.has_unknown_escape = True
            return escaped("\\" + letter)  # Python keeps the backslash of an unknown escape

        digits = yield from self._cursor.characters(_CODE_LENGTHS[letter])
        if len(digits) < _CODE_LENGTHS[letter] or not _HEX.fullmatch(digits):
            return self._unexpected_escape(letter, digits)
        code = int(digits, 16)
        if code > _LAST_CODE:
            return self._unexpected_escape(letter, digits)
        if code > _LAST_BASIC_CODE:
            return chr(code)
        return "\\u" + digits[-4:].zfill(4)

    # The hooks of the subclass. All but the first are called where the text leaves the notation.

    def _note_key(self, key: str, depth: int) -> None:
        pass

    def _unexpected_assign(self, assign: str) -> Step[None]:
        raise Malformed(expected((assign,)))

    def _unexpected_word(self, word: str) -> Step[None]:
        raise Malformed(_no_value(word))

    def _unexpected_key(self, key: str) -> Step[None]:
        raise Malformed(_NO_KEY)

    def _unexpected_punctuation(self, closer: str, assign: str) -> Step[str]:
        raise Malformed(expected((",", closer)))

    def _unexpected_character(self) -> Step[str]:
        raise Malformed("a string has a raw control character, or never ends")

    def _unexpected_escape(self, letter: str, digits: str = "") -> str:
        raise Malformed(_INVALID_ESCAPE)


class _LooseLiteralReader(_LiteralReader):
    """A reader of one literal that also reads slips: in brackets, commas, raw characters, escapes and quotes."""

    def __init__(self, state: ReaderState, notation: Notation, emit: Sink) -> None:
        super().__init__(state.cursor, notation, emit)
        self._state = state
        self._has_token_quotes = notation.escapes == "none"  # its quotes are special tokens, as Gemma's are
        self._had_wrong_bracket = False  # a further member could then belong to either of two levels
        self._supplied_comma = False  # before the key being read, which may then be a part of the value before it
        self._last_key = ""

    def arguments(self) -> Step[None]:
        yield from super().arguments()
        if self._had_wrong_bracket and (yield from self._state.sees(self._literal_goes_on())):
            raise Malformed(_WRONG_BRACKET)

    def _parameters(self) -> ValueSchema:
        return ValueSchema(self._state.tools.get(self._state.call_name))

    # Brackets and commas

    def _literal_goes_on(self) -> Step[bool]:
        """Whether a quote or a member follows the last brackets, so that they may stand inside a value."""
        yield from self._cursor.read_while(_CLOSING_BRACKETS)
        if (yield from self._cursor.peek(self._notation.quotes + PYTHON.quotes)):
            return True
        if not (yield from self._cursor.take((",",))):
            return False
        return (yield from self._key_follows(self._notation.assign))

    def _key_follows(self, assign: str) -> Step[bool]:
        cursor = self._cursor
        if (yield from cursor.peek_spaced(self._notation.quotes + PYTHON.quotes)):
            return True
        if not (yield from cursor.read_while(WORD)):
            return False
        return bool((yield from cursor.take_spaced((assign,))))

    def _unexpected_punctuation(self, closer: str, assign: str) -> Step[str]:
        """Gives the punctuation that was meant: the closer for a wrong bracket, or a comma that was left out."""
        state = self._state
        if (yield from self._cursor.take((")", "]", "}"))):
            state.slip(Slip.BRACKET)
            self._had_wrong_bracket = True
            return closer
        if assign:
            entry_follows = yield from state.sees(self._key_follows(assign))
        else:
            # Two strings in a list may be one string, so a comma is supplied only before an object.
            entry_follows = yield from state.sees(self._cursor.peek(("{",)))
        if not entry_follows:
            raise Malformed(expected((",", closer)))
        state.slip(Slip.COMMA)
        self._supplied_comma = bool(assign)
        return ","

    def _note_key(self, key: str, depth: int) -> None:
        """An argument with no comma before it must be a parameter. If not, a quote may have cut the last one short."""
        if self._supplied_comma and depth == _OUTERMOST and not self._parameters().describes(key):
            raise Malformed(f"{quoted(key)} has no comma before it and is no parameter, so it may be in a string")
        self._supplied_comma = False
        self._last_key = key

    def _unexpected_assign(self, assign: str) -> Step[None]:
        """Reads the other sign between a key and its value, where quotes are special tokens and keys are bare."""
        if not self._has_token_quotes or not (yield from self._cursor.take((":", "="))):
            raise Malformed(expected((assign,)))
        self._state.slip(Slip.OTHER_NOTATION)

    def _after_comma(self, closer: str) -> Step[bool]:
        if self._had_wrong_bracket:
            raise Malformed(_WRONG_BRACKET)
        space = yield from self._cursor.read_while(SPACE)
        followers: tuple[str, ...] = (closer, ",")
        if closer == "]":
            followers = (closer,)  # in a list, two commas may stand around an item that was left out
        following = yield from self._cursor.take(followers)
        if following == closer:
            if self._is_json:
                self._state.slip(Slip.COMMA)
            return False
        self._emit(self._comma)
        if following == ",":
            self._state.slip(Slip.COMMA)
            space = yield from self._cursor.read_while(SPACE)
        self._emit_space(space)
        return True

    # Inside a string

    def _unexpected_character(self) -> Step[str]:
        """Reads a raw line break or tab. If a call's marker follows, the string has rather lost its quote."""
        call = self._state.format.call
        character = yield from self._cursor.characters(1)
        if not character or (yield from self._cursor.peek(stripped(*call.close, *call.open))):
            raise Malformed("a string never ends")
        self._state.slip(Slip.CONTROL_CHARACTER)
        return escaped(character)

    def _unexpected_escape(self, letter: str, digits: str = "") -> str:
        """Keeps the backslash as text. Before an apostrophe or a line break it may be another language's escape."""
        if letter in ("", "'", "\n") or _BROKEN_CODE.match(digits):
            raise Malformed(_INVALID_ESCAPE)
        self.has_unknown_escape = True
        self._state.slip(Slip.UNKNOWN_ESCAPE)
        self._cursor.back_to(self._cursor.position - len(digits))
        return escaped("\\" + letter)

    # Python's quotes and keywords

    def _unexpected_key(self, key: str) -> Step[None]:
        if not key:
            yield from self._python_string()
        elif key.isidentifier():
            self._state.slip(Slip.QUOTING)
            self._emit(encode_basestring(key))
        else:
            raise Malformed(_NO_KEY)

    def _unexpected_word(self, word: str) -> Step[None]:
        if not word:
            yield from self._python_string()
            return
        keyword = _scalar(word, PYTHON)
        if not keyword:
            raise Malformed(_no_value(word))  # it may be a variable
        self._state.slip(Slip.QUOTING)
        self._emit(keyword)

    def _python_string(self) -> Step[None]:
        if not (yield from self._cursor.peek(PYTHON.quotes)):
            raise Malformed("a key or a value was expected")
        self._state.slip(Slip.QUOTING)
        forbidden = tuple(filter(is_tag, self._state.format.openers))
        if self._has_token_quotes:
            forbidden += self._notation.quotes
        reader = _LiteralReader(self._cursor, PYTHON, self._emit, forbidden)
        yield from reader.value()
        if reader.has_unknown_escape:
            self.has_unknown_escape = True

    # Strings with no opening quote, where quotes are special tokens and so are easily left out

    def _word(self, depth: int) -> Step[None]:
        if self._has_token_quotes and not (yield from self._state.sees(self._whole_scalar_follows())):
            yield from self._unquoted(depth)
        else:
            yield from super()._word(depth)

    def _whole_scalar_follows(self) -> Step[bool]:
        word = yield from self._cursor.read_while(WORD)
        if not _scalar(word, self._notation):
            return False
        return bool((yield from self._cursor.peek_spaced((",", ")", "]", "}", self._notation.close))))

    def _unquoted(self, depth: int) -> Step[None]:
        text = yield from self._cursor.read_while(_UNQUOTED)
        if not text.strip():
            yield from self._python_string()
            return
        has_closing_quote = yield from self._cursor.take(self._notation.quotes)
        if not has_closing_quote:
            value = _scalar(text.strip(), self._notation)
            if value:
                self._emit(value)
                return
            if depth != _ARGUMENT_DEPTH:
                raise Malformed(_UNQUOTED_STRING)
            text = yield from self._unquoted_argument(text)
        if depth == _ARGUMENT_DEPTH and not self._parameters().describes(self._last_key):
            raise Malformed(_UNQUOTED_STRING)
        if starts_with_damaged(text, self._notation.quotes[0]):
            raise Malformed("a string begins with a damaged quote")
        self._state.slip(Slip.QUOTING)
        self._emit(encode_basestring(text))

    def _unquoted_argument(self, start: str) -> Step[str]:
        """The text of an argument that begins with `start`. It runs on to a closing quote, or else ends there."""
        pieces = [start]
        if (yield from self._state.attempt(self._through_quote(pieces.append))):
            return "".join(pieces)
        if self._notation.assign in start.strip():
            raise Malformed(_UNQUOTED_STRING)  # it may hold the next argument
        if not (yield from self._state.sees(self._argument_ends())):
            raise Malformed(_UNQUOTED_STRING)
        return start.strip()

    def _through_quote(self, sink: Sink) -> Step[str]:
        phrase = yield from self._cursor.read_while(_UNQUOTED_PHRASE)
        sink(phrase)
        return (yield from self._cursor.take(self._notation.quotes))

    def _argument_ends(self) -> Step[bool]:
        """Whether the end of the arguments comes next, or a parameter of the tool."""
        punctuation = yield from self._cursor.take((",", self._notation.close))
        if punctuation != ",":
            return bool(punctuation)
        key = yield from self._cursor.read_while(_BARE_KEY)
        return key.strip() in self._parameters().keys
