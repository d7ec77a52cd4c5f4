"""Gives a tag's raw value its JSON type. A value streams from the moment that it can only be a string."""

import re
from json.encoder import encode_basestring

from .._format.description import JSON, PYTHON
from .cursor import Malformed, Sink
from .literals import escaped, translate

STRING = frozenset({"string"})
ANYTHING = frozenset({"string", "null", "boolean", "integer", "number", "object", "array"})

_WORDS = {"null": ("null", "None"), "boolean": ("true", "false", "True", "False")}
_NUMERIC = re.compile(r"-?[0-9.eE+-]*")
_WHOLE_NUMBER = re.compile(r"(-?[0-9]+)(\.0+)?")
_FIRST_CHARACTERS = {"{": "object", "[": "array", '"': "string", "t": "boolean", "f": "boolean", "n": "null"}
_UNDECIDED_FOR = 64  # characters; a value that is still undecided then waits for its end


class TagValue:
    """One tag's value. Its text is held until its JSON type is known."""

    def __init__(self, types: frozenset[str], emit: Sink, *, is_json: bool = False) -> None:
        self._types, self._emit, self._is_json = types or ANYTHING, emit, is_json
        self._declared = bool(types)
        self._held: list[str] | None = []
        self._size = 0
        self._newline = ""

    @property
    def can_be_text(self) -> bool:
        return "string" in self._types and not self._is_json

    def add_unless_layout(self, text: str) -> None:
        """As `add`, but a last newline waits. If the closer is missing, it only stands before the next tag."""
        if self._newline:
            text, self._newline = "\n" + text, ""
        if text[-1] == "\n":
            text, self._newline = text[:-1], "\n"
        if self._held is not None:
            self.add(text)
        elif text:
            self._emit(encode_basestring(text)[1:-1])

    def drop_layout(self) -> None:
        self._newline = ""

    def add(self, text: str) -> None:
        if self._held is None:
            self._emit(encode_basestring(text)[1:-1])
            return
        self._held.append(text)
        if self._size < _UNDECIDED_FOR and self._is_plainly_text(start := "".join(self._held)):
            self._held = None
            self._emit('"' + escaped(start))
        self._size += len(text)

    def close(self) -> bool:
        """Ends the value, and says whether it is a string."""
        if self._newline:
            self.add(self._newline)
        rest = '"' if self._held is None else self._converted("".join(self._held))
        self._emit(rest)
        return rest.startswith('"')

    def _is_plainly_text(self, start: str) -> bool:
        if self._is_json or "string" not in self._types:
            return False
        start, types = start.strip(), self._types
        return not (
            any(word.startswith(start) for kind in _WORDS.keys() & types for word in _WORDS[kind])
            or ("integer" in types and _NUMERIC.fullmatch(start))
            or ("object" in types and start[:1] in "{")
            or ("array" in types and start[:1] in "[")
        )

    def _converted(self, text: str) -> str:
        """The value as JSON. Text that fits none of its types stays text, so that the client can say what is wrong.

        But a list or an object whose syntax is damaged is malformed, as it is in a call that is all JSON.
        """
        guesses = text.strip().startswith("(") or (not self._declared and text.strip() == "None")
        value = None if guesses else translate(text, JSON) or translate(text, PYTHON)
        if value is None:
            has_brackets = text.lstrip().startswith(("[", "{")) or text.rstrip().endswith(("]", "}"))
            if has_brackets and not self.can_be_text and self._types & {"array", "object"}:
                raise Malformed
            return encode_basestring(text)
        if self._is_json:
            return value
        if "integer" in self._types and (whole := _WHOLE_NUMBER.fullmatch(value)):
            return value if "number" in self._types else whole[1]
        kind = _FIRST_CHARACTERS.get(value[0], "number")
        return value if kind in self._types and kind != "string" else encode_basestring(text)
