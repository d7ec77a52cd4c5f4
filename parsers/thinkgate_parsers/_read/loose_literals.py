"""Reads the slips in a literal: raw characters, unknown escapes, commas, brackets and other quotes."""

import re
from json.encoder import encode_basestring

from .._events import Slip
from .._format.description import PYTHON, Notation, stripped
from .._format.json_schema import ValueSchema
from .cursor import SPACE, Malformed, Sink, Step
from .literals import BARE_KEY, WORD, LiteralReader, escaped, scalar
from .spelling import holds_damaged, is_tag
from .state import ReaderState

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
