"""Decides when an engine that reads text is sent ids in its place, only to save it work.

Nobody has asked for these ids, so they must never fail a request that text would have served. Whatever goes wrong with
them, the request goes as text, and so do all others for a while.
"""

import asyncio
import time

from ..core.errors import ApiError
from ..core.prompt import Prompt
from .passages import Passages, TokenIds

# Seconds
_LEAST_WAIT = 5.0  # for the tokenizer
_WAIT_PER_CHARACTER = 1e-5
_TEXT_AFTER_A_FAILURE = 30.0
_TEXT_AFTER_A_REFUSAL = 600.0

_LONGEST_TOKENS = 16  # characters on average. An engine refuses a longer text for less than it costs to tokenize.
_SIGNS_OF_A_REFUSAL = ("engine_refused", "engine_error")


class Substitution:
    """What is known of whether one engine, with any router before it, can be sent ids."""

    def __init__(self, passages: Passages) -> None:
        self._passages = passages
        self._text_until = 0.0
        self._takes_ids = False  # the last request by ids went through

    async def ids(self, prompt: Prompt, context_size: int | None) -> TokenIds | None:
        """The ids to send, or None for the text."""
        size = prompt.size
        if time.monotonic() < self._text_until or (context_size and size > context_size * _LONGEST_TOKENS):
            return None
        if not self._passages.are_for(prompt):
            return None
        try:
            async with asyncio.timeout(_LEAST_WAIT + size * _WAIT_PER_CHARACTER):
                return await self._passages.ids(prompt)
        except (ApiError, TimeoutError):
            self._text_until = time.monotonic() + _TEXT_AFTER_A_FAILURE
            return None

    def note_ids_taken(self) -> None:
        self._takes_ids = True

    def may_be_the_cause(self, error: ApiError) -> bool:
        """Whether a request by ids that has failed so should be tried as text. Some routers take only that."""
        if error.code not in _SIGNS_OF_A_REFUSAL:
            return False
        is_in_doubt = not self._takes_ids
        self._takes_ids = False
        return is_in_doubt

    def note_only_text_taken(self) -> None:
        self._text_until = time.monotonic() + _TEXT_AFTER_A_REFUSAL
