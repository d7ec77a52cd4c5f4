"""What a client that wants token ids is promised: each id is the engine's own, and none is missing.

Whether a server keeps that promise often shows only by trying, since an early release ignores a field that it does not
know and a router may lack a route. Whatever cannot be had exactly is therefore a 400 here, and never a guess.

A tokenizer treats the start of a text specially: it may add a BOS or a space, and drop a space on the way back. So text
or ids from the middle of a sequence are put after an *anchor*, a character that is taken away again afterwards.
"""

from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing

from ..core.completion import Delta, EngineRequest, TokenCounts
from ..core.errors import ApiError, unsupported
from ..core.prompt import Prompt, Rendered

Tokenize = Callable[[Prompt], Awaitable[list[int]]]
Detokenize = Callable[[list[int]], Awaitable[str]]

_ANCHORS = ("7", "\n", ";")  # A text's first token may join one of them, but not all.
_SPACED_TEXT = " . It 's  so\n"  # some tokenizers remove such spaces


def no_ids(why: str) -> ApiError:
    return unsupported("return_token_ids", why)


class MidSequence:
    """Turns text into ids and back, as it stands in the middle of a sequence, with one engine's own tokenizer."""

    def __init__(self, tokenize: Tokenize, detokenize: Detokenize) -> None:
        self._tokenize = tokenize
        self._detokenize = detokenize
        self._anchor_ids: dict[str, list[int]] = {}
        self._anchor_text = ""  # of the first anchor's ids, once they are known to come back exact

    async def ids(self, text: str) -> list[int]:
        if not text:
            return []
        for anchor in _ANCHORS:
            before = await self._ids_of_anchor(anchor)
            ids = await self._tokenize(Prompt((Rendered(anchor + text),)))
            if before and ids[: len(before)] == before:
                return ids[len(before) :]
        self._forget()
        raise no_ids("the engine does not tokenize the text that the gateway has to write into this reply")

    async def text(self, ids: list[int]) -> str:
        if not ids:
            return ""
        if await self.has_exact_text():
            text = await self._detokenize(await self._ids_of_anchor(_ANCHORS[0]) + ids)
            if self._anchor_text and text.startswith(self._anchor_text):
                return text.removeprefix(self._anchor_text)
        self._forget()
        raise no_ids("this reply needs the exact text of some ids, and the engine has no /detokenize that gives it")

    async def has_exact_text(self) -> bool:
        """Whether the engine turns ids into text, and tidies nothing in it. Only a yes is kept."""
        if self._anchor_text:
            return True
        anchor_text = await self._detokenize(await self._ids_of_anchor(_ANCHORS[0]))
        sample = await self._tokenize(Prompt((Rendered(_ANCHORS[0] + _SPACED_TEXT),)))
        if anchor_text and await self._detokenize(sample) == anchor_text + _SPACED_TEXT:
            self._anchor_text = anchor_text
        return bool(self._anchor_text)

    def _forget(self) -> None:
        """The engine may have another tokenizer by now."""
        self._anchor_ids = {}
        self._anchor_text = ""

    async def _ids_of_anchor(self, anchor: str) -> list[int]:
        ids = self._anchor_ids.get(anchor) or await self._tokenize(Prompt((Rendered(anchor),)))
        self._anchor_ids[anchor] = ids
        return ids


async def with_every_id(
    stream: AsyncGenerator[list[Delta], None], request: EngineRequest
) -> AsyncGenerator[list[Delta], None]:
    """The stream of a request by ids, checked against the engine's own counts.

    A token's log probability waits for the rest of its character, so the frames of one character are then joined.
    """
    assert request.ids is not None
    sampled = 0
    waiting: list[Delta] = []
    async with aclosing(stream):
        async for deltas in stream:
            ready = []
            for delta in deltas:
                if delta.text and delta.ids is None:
                    raise no_ids("this release of the engine does not say which tokens it samples")
                sampled += len(delta.ids or ())
                if delta.counts:
                    _check_counts(delta.counts, len(request.ids), sampled)
                waiting.append(delta)
                whole = joined(waiting)
                if request.logprobs is None or len(whole.logprobs or ()) == len(whole.ids or ()):
                    ready.append(whole)
                    waiting = []
                elif whole.finish:
                    raise no_ids("the engine does not give one log probability for each token")
            if ready:
                yield ready


def joined(deltas: list[Delta]) -> Delta:
    """One delta for several. It has a list of ids, and text if it has any ids and is not the last."""
    whole = Delta()
    ids: list[int] = []
    text = ""
    for delta in deltas:
        ids += delta.ids or ()
        text += delta.text or ""
        whole.finish = delta.finish or whole.finish
        whole.counts = delta.counts or whole.counts
        if delta.logprobs:
            whole.logprobs = (whole.logprobs or []) + delta.logprobs
    whole.ids = ids
    if text or (ids and not whole.finish):
        whole.text = text
    return whole


def _check_counts(counts: TokenCounts, prompt: int, sampled: int) -> None:
    if counts.completion > sampled:
        raise no_ids("the engine does not give the id of every token that it samples")
    if counts.prompt and counts.prompt != prompt:
        raise no_ids(f"the engine was sent {prompt} tokens, and read {counts.prompt}")
