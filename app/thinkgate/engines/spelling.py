"""Turns a stream of token ids into text, by asking the engine's own tokenizer.

vLLM's parsers cannot be turned off on its chat route, and they take calls out of the text. The ids are left whole.
"""

from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing

from ..core.completion import Delta
from .http import failures

LEAD = "a"  # it stands before the ids, since some tokenizers drop a space at the start of a text
Detokenizer = Callable[[list[int]], Awaitable[str]]


class Speller:
    """Spells one stream's ids. It asks once for each read, so a slow answer only makes the next read longer."""

    def __init__(self, detokenize: Detokenizer, lead_ids: list[int]) -> None:
        self._detokenize = detokenize
        self._lead_ids = lead_ids
        self._waiting: list[int] = []

    async def spelt(self, stream: AsyncGenerator[list[Delta], None]) -> AsyncGenerator[list[Delta], None]:
        async with aclosing(stream):
            async for deltas in stream:
                yield [await self._joined(deltas)]

    async def _joined(self, deltas: list[Delta]) -> Delta:
        joined = Delta()
        for delta in deltas:
            self._waiting += delta.ids or []
            joined.finish = delta.finish or joined.finish
            joined.counts = delta.counts or joined.counts
            if delta.logprobs:
                joined.logprobs = (joined.logprobs or []) + delta.logprobs
        if joined.finish == "stop":
            del self._waiting[-1:]  # the token that ended the turn is no part of its text
        if self._waiting:
            joined.text = await self._text(is_last=bool(joined.finish))
        return joined

    async def _text(self, *, is_last: bool) -> str:
        text = await self._detokenize(self._lead_ids + self._waiting)
        if not text.startswith(LEAD):
            raise failures.broken("it did not give the text of the tokens that it wrote")
        if text.endswith("\ufffd") and not is_last:  # the rest of a character is still to come
            return ""
        self._waiting = []
        return text.removeprefix(LEAD)
