"""Reads an object literal in any notation and writes it as JSON, as it arrives. JSON passes through unchanged."""

import re
from contextlib import suppress
from json.encoder import encode_basestring

import msgspec

from .._events import Slip
from .._format.description import JSON, PYTHON, Notation, stripped
from .._format.json_schema import ValueSchema
from .cursor import SPACE, Cursor, Malformed, Sink, Step
from .state import ReaderState, holds_damaged, is_tag

MAX_DEPTH = 64

WORD = re.compile(r"[\w.+-]*")
BARE_KEY = re.compile(r"[^:=,{}()\[\]<\"'\n]*")
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")
_HEX = re.compile(r"[0-9a-fA-F]+")
_JSON_TEXT = re.compile(r'[^"\\\x00-\x1f]*(?:\\(?:["\\/bfnrt]|u[0-9a-fA-F]{4})[^"\\\x00-\x1f]*)*')
_KEYWORDS = {"true": "true", "false": "false", "null": "null"}
_PYTHON_KEYWORDS = _KEYWORDS | {"True": "true", "False": "false", "None": "null"}
_JSON_ESCAPES = {letter: "\\" + letter for letter in '"\\/bfnrt'}
_PYTHON_ESCAPES = _JSON_ESCAPES | {"'": "'", "\n": "", "a": "\\u0007", "v": "\\u000b", "0": "\\u0000"}
_PLAIN_ESCAPE = re.compile(r"\\[\\/bfnrt]")  # what a path or a pattern may hold with no escape meant
_PLAIN_PYTHON_ESCAPE = re.compile(r"\\[\\/abfnrtv0]")
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}


def escaped(text: str) -> str:
    """Text as it stands between the quotes of a JSON string."""
    return encode_basestring(text)[1:-1]


def translate(text: str, notation: Notation) -> str | None:
    """One whole value as JSON, or None if the text is not one."""
    if notation.escapes == "json":
        with suppress(ValueError, RecursionError):  # the same answer, far sooner for a large value
            msgspec.json.decode(text)
            return text.strip()
    cursor, pieces = Cursor(), list[str]()
    cursor.push(text.strip())
    cursor.ended = True
    try:
        next(LiteralReader(cursor, notation, pieces.append).value(), None)
    except Malformed:
        return None
    return None if cursor.unread else "".join(pieces)


def is_json(text: str) -> bool:
    """Whether the text is one whole JSON value."""
    return translate(text, JSON) is not None


def scalar(word: str, notation: Notation) -> str:
    """A number or a keyword as JSON, or nothing if the word is neither."""
    keywords = _KEYWORDS if notation.escapes == "json" else _PYTHON_KEYWORDS
    return word if _NUMBER.fullmatch(word) else keywords.get(word, "")


class LiteralReader:
    """The reader of one literal in a notation. It gives `emit` the same value as JSON.

    The `_odd_*` methods are called where the text leaves the notation, so that a subclass can read on.
    """

    def __init__(self, cursor: Cursor, notation: Notation, emit: Sink, forbidden: tuple[str, ...] = ()) -> None:
        self._cursor, self._notation, self._emit = cursor, notation, emit
        self._forbidden = forbidden  # markers that show that a string was left open
        self._is_json = notation.escapes == "json"
        self._start = cursor.position
        self.has_unknown_escape = False

    def arguments(self) -> Step[None]:
        """Reads the whole object, but leaves its closing brace for the caller to send."""
        yield from self._cursor.expect((self._notation.open,))
        self._emit("{")
        yield from self._entries(self._notation.close, self._notation.assign, 1)
        self._check_escapes()

    def value(self) -> Step[None]:
        """Reads one whole value."""
        yield from self._value(1)
        self._check_escapes()

    def _check_escapes(self) -> None:
        r"""An unknown escape shows that the model does not double its backslashes.

        Its other escapes then have two readings: `C:\temp\data` may hold a tab, or a backslash and a t.
        """
        plain_escape = _PLAIN_ESCAPE if self._is_json else _PLAIN_PYTHON_ESCAPE
        if self.has_unknown_escape and plain_escape.search(self._cursor.text_since(self._start)):
            raise Malformed

    def _value(self, depth: int) -> Step[None]:
        if depth > MAX_DEPTH:
            raise Malformed
        opener = yield from self._cursor.take(("{", "[", *(() if self._is_json else ("(",)), *self._notation.quotes))
        if opener in self._notation.quotes:
            yield from self._string(opener)
        elif opener == "{":
            self._emit("{")
            yield from self._entries("}", ":", depth)
            self._emit("}")
        elif opener:
            self._emit("[")
            yield from self._entries("]" if opener == "[" else ")", "", depth)
            self._emit("]")
        else:
            yield from self._word(depth)

    def _word(self, depth: int) -> Step[None]:
        word = yield from self._cursor.read_while(WORD)
        if value := scalar(word, self._notation):
            self._emit(value)
        else:
            yield from self._odd_word(word)

    def _entries(self, closer: str, assign: str, depth: int) -> Step[None]:
        """The members of an object or, with no `assign`, of a list."""
        yield from self._space()
        if (yield from self._cursor.take((closer,))):
            return
        keys: set[str] = set()
        while True:
            if assign:
                key = yield from self._key(assign)
                if key in keys and not self._is_json:
                    raise Malformed  # a client would keep only one of the values
                keys.add(key)
                self._note_key(key, depth)
            yield from self._value(depth + 1)
            yield from self._space()
            punctuation = yield from self._cursor.take((",", closer))
            punctuation = punctuation or (yield from self._odd_punctuation(closer, assign))
            if punctuation == closer or not (yield from self._after_comma(closer)):
                return

    def _after_comma(self, closer: str) -> Step[bool]:
        """Says whether another member follows."""
        if not self._is_json and (yield from self._cursor.take_spaced((closer,))):
            return False
        self._emit("," if self._is_json else ", ")
        yield from self._space()
        return True

    def _key(self, assign: str) -> Step[str]:
        """Reads a key and the sign after it, and gives the key as it is written, without quotes."""
        start = self._cursor.position
        if quote := (yield from self._cursor.take(self._notation.quotes)):
            yield from self._string(quote)
        elif (key := (yield from self._cursor.read_while(BARE_KEY)).strip()) and self._takes_bare(key):
            self._emit(encode_basestring(key))
        else:
            yield from self._odd_key(key)
        written = self._cursor.text_since(start).strip()
        if not (yield from self._cursor.take_spaced((assign,))):
            yield from self._odd_assign()
        self._emit(":" if self._is_json else ": ")
        yield from self._space()
        for quote in (*self._notation.quotes, '"', "'"):
            written = written.removeprefix(quote).removesuffix(quote)
        return written

    def _takes_bare(self, key: str) -> bool:
        return self._notation.bare_keys or (not self._is_json and bool(_NUMBER.fullmatch(key)))

    def _space(self) -> Step[None]:
        self._emit_space((yield from self._cursor.read_while(SPACE)))

    def _emit_space(self, space: str) -> None:
        if space and self._is_json:
            if space.strip(" \t\r\n"):
                raise Malformed
            self._emit(space)

    def _string(self, quote: str) -> Step[None]:
        cursor, emit = self._cursor, self._emit
        emit('"')
        stops = (quote,) if self._notation.escapes == "none" else (quote, "\\")
        while True:
            if self._is_json:
                yield from cursor.stream_while(_JSON_TEXT, emit)
            else:
                yield from cursor.stream_before(
                    stops + self._forbidden, lambda text: emit(encode_basestring(text)[1:-1])
                )
            marker = yield from cursor.take(stops)
            if marker == quote:
                emit('"')
                return
            emit((yield from (self._escape() if marker else self._odd_character())))

    def _escape(self) -> Step[str]:
        letter = yield from self._cursor.characters(1)
        simple = _JSON_ESCAPES if self._is_json else _PYTHON_ESCAPES
        if letter in simple:
            return simple[letter]
        if not letter or (self._is_json and letter != "u"):
            return self._odd_escape(letter)
        if letter not in _HEX_DIGITS:
            self.has_unknown_escape = True
            return escaped("\\" + letter)  # Python keeps the backslash of an unknown escape
        digits = yield from self._cursor.characters(_HEX_DIGITS[letter])
        if len(digits) < _HEX_DIGITS[letter] or not _HEX.fullmatch(digits) or int(digits, 16) > 0x10FFFF:
            return self._odd_escape(letter, digits)
        return chr(int(digits, 16)) if int(digits, 16) > 0xFFFF else "\\u" + digits[-4:].zfill(4)

    def _note_key(self, key: str, depth: int) -> None:
        pass

    def _odd_assign(self) -> Step[None]:
        raise Malformed

    def _odd_word(self, word: str) -> Step[None]:
        raise Malformed

    def _odd_key(self, key: str) -> Step[None]:
        raise Malformed

    def _odd_punctuation(self, closer: str, assign: str) -> Step[str]:
        raise Malformed

    def _odd_character(self) -> Step[str]:
        raise Malformed

    def _odd_escape(self, letter: str, digits: str = "") -> str:
        raise Malformed


# Reads the slips in a literal: raw characters, unknown escapes, commas, brackets and other quotes.

BRACKETS = re.compile(r"[\s)\]}]*")
_UNQUOTED = re.compile(r"[^,{}\[\]<\"']*")
_UNQUOTED_PHRASE = re.compile(r"[^:{}\[\]<]*")
_BROKEN_CODE = re.compile(r"[0-9a-fA-F]{2}")  # after \u, more likely a damaged escape than a word
_ARGUMENT_DEPTH = 2


def literal_reader(state: ReaderState, notation: Notation, emit: Sink) -> LiteralReader:
    """The reader for a literal in a call. It reads slips if they may be read."""
    if state.can_recover:
        return LooseLiteralReader(state, notation, emit)
    return LiteralReader(state.cursor, notation, emit)


class LooseLiteralReader(LiteralReader):
    """A reader of one literal that also reads the slips that leave every value as it was written."""

    def __init__(self, state: ReaderState, notation: Notation, emit: Sink) -> None:
        super().__init__(state.cursor, notation, emit)
        self._state = state
        self._is_closing = False  # after a wrong bracket, a further member could belong to either of two levels
        self._has_guessed_key = False  # the last key may be a part of the value before it
        self._key_read = ""

    def arguments(self) -> Step[None]:
        yield from super().arguments()
        if self._is_closing and (yield from self._state.sees(self._further_member())):
            raise Malformed

    def _further_member(self) -> Step[bool]:
        """Whether the literal goes on after its brackets, so that they may stand inside a value."""
        yield from self._cursor.read_while(BRACKETS)
        if (yield from self._cursor.peek(self._notation.quotes + PYTHON.quotes)):
            return True
        return bool((yield from self._cursor.take((",",)))) and (yield from self._key_follows(self._notation.assign))

    def _key_follows(self, assign: str) -> Step[bool]:
        cursor = self._cursor
        if (yield from cursor.peek_spaced(self._notation.quotes + PYTHON.quotes)):
            return True
        return bool((yield from cursor.read_while(WORD)) and (yield from cursor.take_spaced((assign,))))

    def _odd_punctuation(self, closer: str, assign: str) -> Step[str]:
        """Gives the punctuation that was meant. Two strings in a list may be one, so no comma is put between them."""
        if (yield from self._cursor.take((")", "]", "}"))):
            self._state.slip(Slip.BRACKET)
            self._is_closing = True
            return closer
        if not (yield from self._state.sees(self._key_follows(assign) if assign else self._cursor.peek(("{",)))):
            raise Malformed
        self._state.slip(Slip.COMMA)
        self._has_guessed_key = bool(assign)
        return ","

    def _note_key(self, key: str, depth: int) -> None:
        """A key with no comma before it has to be a parameter. Otherwise a quote in a value may have ended that."""
        if self._has_guessed_key and depth == 1 and not self._parameters().describes(key):
            raise Malformed
        self._has_guessed_key = False
        self._key_read = key

    def _parameters(self) -> ValueSchema:
        return ValueSchema(self._state.tools.get(self._state.call_name))

    def _odd_assign(self) -> Step[None]:
        """The other sign between a key and its value, where quotes are special tokens and keys are bare."""
        if self._notation.escapes != "none" or not (yield from self._cursor.take((":", "="))):
            raise Malformed
        self._state.slip(Slip.OTHER_NOTATION)

    def _after_comma(self, closer: str) -> Step[bool]:
        if self._is_closing:
            raise Malformed
        space = yield from self._cursor.read_while(SPACE)
        # In a list, two commas may stand around an entry that was left out.
        surplus = yield from self._cursor.take((closer,) if closer == "]" else (closer, ","))
        if surplus == "," or (surplus and self._is_json):
            self._state.slip(Slip.COMMA)
        if surplus == closer:
            return False
        self._emit("," if self._is_json else ", ")
        self._emit_space((yield from self._cursor.read_while(SPACE)) if surplus else space)
        return True

    def _odd_character(self) -> Step[str]:
        """A raw line break or tab. If a call's marker follows, it is rather the string's quote that is missing."""
        format = self._state.format
        character = yield from self._cursor.characters(1)
        if not character or (yield from self._cursor.peek(stripped(*format.call.close, *format.call.open))):
            raise Malformed
        self._state.slip(Slip.CONTROL_CHARACTER)
        return escaped(character)

    def _odd_escape(self, letter: str, digits: str = "") -> str:
        """The backslash is itself. Before an apostrophe or a line break it might not be, as in other languages."""
        if letter in "'\n" or _BROKEN_CODE.match(digits):
            raise Malformed
        self.has_unknown_escape = True
        self._state.slip(Slip.UNKNOWN_ESCAPE)
        self._cursor.back_to(self._cursor.position - len(digits))
        return escaped("\\" + letter)

    def _odd_key(self, key: str) -> Step[None]:
        if not key:
            yield from self._quoted_otherwise()
        elif key.isidentifier():
            self._state.slip(Slip.QUOTING)
            self._emit(encode_basestring(key))
        else:
            raise Malformed

    def _odd_word(self, word: str) -> Step[None]:
        if not word:
            yield from self._quoted_otherwise()
        elif keyword := scalar(word, PYTHON):
            self._state.slip(Slip.QUOTING)
            self._emit(keyword)
        else:
            raise Malformed

    def _quoted_otherwise(self) -> Step[None]:
        if not (yield from self._cursor.peek(PYTHON.quotes)):
            raise Malformed
        self._state.slip(Slip.QUOTING)
        openers = tuple(filter(is_tag, self._state.format.openers))
        reader = LiteralReader(self._cursor, PYTHON, self._emit, openers + self._special_quotes())
        yield from reader.value()
        self.has_unknown_escape |= reader.has_unknown_escape

    def _special_quotes(self) -> tuple[str, ...]:
        if self._notation.escapes == "none":
            return self._notation.quotes
        return ()

    def _word(self, depth: int) -> Step[None]:
        if self._notation.escapes == "none" and not (yield from self._state.sees(self._whole_scalar())):
            yield from self._unquoted(depth)
        else:
            yield from super()._word(depth)

    def _whole_scalar(self) -> Step[bool]:
        word = yield from self._cursor.read_while(WORD)
        endings = (",", ")", "]", "}", self._notation.close)
        return bool(scalar(word, self._notation)) and bool((yield from self._cursor.peek_spaced(endings)))

    def _unquoted(self, depth: int) -> Step[None]:
        """A value with no opening quote, where quotes are special tokens and so are easily left out."""
        cursor, state = self._cursor, self._state
        pieces = [(yield from cursor.read_while(_UNQUOTED))]
        word = pieces[0].strip()
        if not word:
            yield from self._quoted_otherwise()
            return
        if not (yield from cursor.take(self._notation.quotes)):
            if value := scalar(word, self._notation):
                self._emit(value)
                return
            if depth != _ARGUMENT_DEPTH:
                raise Malformed
            if not (yield from state.attempt(self._through_quote(pieces.append))):
                if self._notation.assign in word or not (yield from state.sees(self._argument_ends())):
                    raise Malformed
                pieces = [word]
        if depth == _ARGUMENT_DEPTH and not self._parameters().describes(self._key_read):
            raise Malformed
        text = "".join(pieces)
        if holds_damaged(text, self._notation.quotes[0]):
            raise Malformed
        state.slip(Slip.QUOTING)
        self._emit(encode_basestring(text))

    def _through_quote(self, add: Sink) -> Step[str]:
        add((yield from self._cursor.read_while(_UNQUOTED_PHRASE)))
        return (yield from self._cursor.take(self._notation.quotes))

    def _argument_ends(self) -> Step[bool]:
        """Whether the end of the arguments comes next, or a parameter of the tool."""
        if (punctuation := (yield from self._cursor.take((",", self._notation.close)))) != ",":
            return bool(punctuation)
        key = yield from self._cursor.read_while(BARE_KEY)
        return key.strip() in self._parameters().keys
