"""Unwraps arguments that a model wrote inside one further object, as in `{"arguments": {"city": "Oslo"}}`."""

from contextlib import suppress

import msgspec

from .._format.json_schema import ValueSchema
from .cursor import MarkerSet

_WRAPPERS = ("arguments", "args", "input", "parameters", "params")
_OPENINGS = MarkerSet(f'"{key}"' for key in _WRAPPERS)
_Members = dict[str, msgspec.Raw]


class WrappedArguments:
    """The JSON of one call's arguments, which is held back for as long as it may be a wrapper."""

    def __init__(self, parameters: object) -> None:
        self._parameters = parameters
        self._is_wrapper = False
        self.held: list[str] = []

    def holds(self, text: str) -> bool:
        """Takes the next fragment, and says whether it must wait. If not, `held` is free to go."""
        self.held.append(text)
        if self._is_wrapper:
            return True
        start = "".join(self.held).removeprefix("{").lstrip()
        opening = _OPENINGS.match(start, 0, final=False)
        if opening is None:  # too little of the first key has come
            return True
        self._is_wrapper = bool(opening) and self._wraps(opening.strip('"'))
        return self._is_wrapper

    def unwrapped(self) -> str | None:
        """The inner object, if it is the only member and fits the tool. Like `held`, it lacks its closing brace."""
        text = "".join(self.held) + "}"
        schema = ValueSchema(self._parameters)
        with suppress(ValueError, RecursionError):
            members = msgspec.json.decode(text, type=_Members)
            while len(members) == 1 and self._wraps(next(iter(members))):
                text = bytes(next(iter(members.values()))).decode()
                if text.startswith('"'):
                    text = msgspec.json.decode(text, type=str).strip()
                members = msgspec.json.decode(text, type=_Members)
                if schema.required <= members.keys() <= set(schema.keys):
                    return text.removesuffix("}")
        return None

    def _wraps(self, key: str) -> bool:
        return key in _WRAPPERS and not ValueSchema(self._parameters).describes(key)
