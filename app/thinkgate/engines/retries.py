"""Decides what to send after an engine has refused a request. The choice rests on counts, not on the error's words.

Two things that the gateway chose itself can be the cause: a token limit that does not fit beside the prompt, which
some releases refuse where others lower it, and a constraint that the engine cannot compile.
"""

from msgspec.structs import replace

from ..core.completion import EngineRequest
from ..core.errors import OVERFLOW, ApiError
from ..core.request import Grammar, JsonSchema
from .http import failures
from .schemas import loosenings

_NEARLY_FULL = 8  # tokens; engines keep up to this much of the context from the prompt


class Attempts:
    """The forms in which an engine request is tried. `request` is the current one, and each later one asks less."""

    def __init__(self, request: EngineRequest, *, merges_all_of: bool) -> None:
        self.request = request
        self.lowered_limit = False  # that was the last change
        self._constraints: list[JsonSchema | None] = [None] if type(request.constraint) is Grammar else []
        if isinstance(request.constraint, JsonSchema):
            schemas = loosenings(request.constraint.schema, merges_all_of=merges_all_of)
            self._constraints = [*map(JsonSchema, schemas), None]
            self._loosen()

    def advance(self, refusal: ApiError, sent_limit: int | None, room: int | None, reserve: int) -> bool:
        """Moves to the next form, if one may help. It raises for an overflow that the engine did not call one.

        `room` is how many tokens the context has beyond the prompt, where that is known. `reserve` is how many of
        those the engine may be keeping for itself.
        """
        if room is not None and sent_limit is not None:
            lower = [limit for limit in (room, room - reserve) if 0 < limit < sent_limit]
            if lower:
                self.request, self.lowered_limit = replace(self.request, max_tokens=lower[0]), True
                return True
        if refusal.code == OVERFLOW:
            return False
        if room is not None and room <= _NEARLY_FULL:
            raise failures.overflow("the prompt leaves no room for a reply in the model's context")
        if not self._constraints:
            return False
        self._loosen()
        return True

    def _loosen(self) -> None:
        self.request, self.lowered_limit = replace(self.request, constraint=self._constraints.pop(0)), False
