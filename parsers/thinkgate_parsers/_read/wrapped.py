"""Unwraps arguments that a model wrote inside one further object, as in `{"arguments": {"city": "Oslo"}}`."""

from contextlib import suppress

import msgspec

from .._format.json_schema import ValueSchema

_WRAPPERS = ("arguments", "args", "input", "parameters", "params")
_Members = dict[str, msgspec.Raw]


class WrappedArguments:
    """The JSON of one call's arguments, which is held back for as long as it may be a wrapper."""

    def __init__(self, parameters: object) -> None:
        self._schema = ValueSchema(parameters)
        self._wrappers = [key for key in _WRAPPERS if not self._schema.describes(key)]
        self._is_wrapper = False
        self.held: list[str] = []

    def holds(self, text: str) -> bool:
        """Takes the next fragment, and says whether it must wait. If not, `held` is free to go."""
        self.held.append(text)
        if self._is_wrapper:
            return True
        start = "".join(self.held).removeprefix("{").lstrip()
        openings = [f'"{key}"' for key in self._wrappers]
        self._is_wrapper = start.startswith(tuple(openings))
        return self._is_wrapper or any(opening.startswith(start) for opening in openings)

    def unwrapped(self) -> str | None:
        """The inner object, if it is the only member and fits the tool. Like `held`, it lacks its closing brace."""
        text = "".join(self.held) + "}"
        with suppress(ValueError, RecursionError):
            members = msgspec.json.decode(text, type=_Members)
            while len(members) == 1 and next(iter(members)) in self._wrappers:
                text = bytes(next(iter(members.values()))).decode()
                if text.startswith('"'):
                    text = msgspec.json.decode(text, type=str).strip()
                members = msgspec.json.decode(text, type=_Members)
                if self._schema.required <= members.keys() <= set(self._schema.keys):
                    return text.removesuffix("}")
        return None
