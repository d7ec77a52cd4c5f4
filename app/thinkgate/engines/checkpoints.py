"""Makes llama-server keep a checkpoint where the user's question begins, for a model that cannot do without one.

A hybrid, recurrent or sliding-window model cannot go back to any token of a cached prompt, but only to a checkpoint.
The server's chat route sets one at the last user message. A raw prompt gets them only near its end, so a new
conversation would read the system text and the tools again.

Theory of operation
-------------------
Every prompt gets a checkpoint four tokens before its end. So a *primer* is sent first: the prompt's own tokens, as far
as four past the place, with nothing to generate. The request itself then goes on from where the primer ended.

    system text and tools <|im_start|>user\\n What is the weather in Oslo? <|im_end|> ...
                               checkpoint ^             ^ the primer's end

The server does not say whether it keeps checkpoints, but its reports of progress show it: to make one, it pauses four
tokens before the end. Until a request has shown that, the answer is taken to be yes.

A primer never changes a reply, and it is left out wherever it could cost more than it saves:

- It cuts its slot back, so it is not sent for a question that begins as a recent one did. The slot may hold more.
- A request that came between it and its own could displace it. So it needs a free slot, and nobody overtakes it.
- It is given up on a server that keeps losing it, as one with --no-cache-prompt does.

Build 9222 aborts if a hybrid model's slot already holds exactly the prompt that it is sent, as it would after a primer
whose client has left. On such a build each primer ends with a token of its own, which costs the request four more.
"""

import asyncio
import itertools
import secrets
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass, field
from functools import partial

import msgspec
from cachetools import LRUCache
from msgspec import Struct, structs

from ..core.completion import Delta, EngineRequest, PromptProgress, SentRequest
from ..core.context import cache_scope
from ..core.errors import ApiError
from ..core.json import Json
from ..core.prompt import Prompt
from ..core.request import IMAGE_MARK
from .client import EngineClient
from .event_stream import FrameDecoder
from .grammars import Generate

# Tokens
_TAIL = 4  # between a prompt's last checkpoint and its end
_SPACING = 64  # within which older builds make no second checkpoint, and no first
_OPENING = 16  # of a question, by which it is told from others

_LEAST_SHARE = 0.1  # of a prompt that a slot must hold, for the server to choose it among several
_MOST_LOSSES = 3  # of primers in a row
_REMEMBERED = 4096  # hashes of prompts and of openings
_LEAST_VOCABULARY = 256
_CACHE_FIELDS = ("lora", "id_slot", "cache_prompt", "n_cache_reuse")


@dataclass(eq=False, slots=True)
class _Visit:
    """One engine request, and what was done for it."""

    has_slot: asyncio.Event = field(default_factory=asyncio.Event)  # or needs none any more
    has_paused: bool = False  # the server has made the checkpoint before the prompt's end
    opening: int | None = None  # the hash of its prompt, as far as the question's first tokens
    checkpoint: int = 0  # how many tokens lie before the one that is wanted
    is_primed: bool = False
    primer_read: int = 0  # tokens of the primer that were not cached


@dataclass(frozen=True, slots=True)
class ServerFacts:
    """What /props says that bears on primers."""

    slots: int
    context_size: int  # of one slot
    aborts_on_repeat: bool


class Checkpoints:
    """What this process knows of the checkpoints of one model on one server."""

    def __init__(
        self, client: EngineClient, model: str, tokenize: Callable[[Prompt], Awaitable[list[int]]], server: ServerFacts
    ) -> None:
        self._client = client
        self._model = model
        self._tokenize = tokenize
        self._server = server
        self._serials = itertools.count(secrets.randbelow(_LEAST_VOCABULARY))  # Each process starts at another.
        self._server_keeps_them = True
        self._losses = 0
        self._seen = LRUCache[int, bool](_REMEMBERED)
        self._running = 0
        self._priming: set[_Visit] = set()

    @property
    def are_wanted(self) -> bool:
        return self._server_keeps_them and self._losses < _MOST_LOSSES

    async def generate(
        self, request: EngineRequest, extra_body: Json, generate: Generate
    ) -> AsyncGenerator[list[Delta], None]:
        """Yields what `generate` does, after a primer if one helps. What the primer read does not count as cached."""
        visit = _Visit()
        has_free_slot = self._running < self._server.slots
        self._running += 1
        try:
            if has_free_slot:
                self._priming.add(visit)
            else:
                for earlier in list(self._priming):
                    await earlier.has_slot.wait()
            await self._prepare(visit, request, cache_fields(extra_body | request.own_fields))
            if not visit.is_primed:
                self._let_others_pass(visit)

            watched = structs.replace(request, on_progress=partial(self._note_progress, visit))
            async with aclosing(generate(watched)) as stream:
                async for deltas in stream:
                    if visit.is_primed:
                        self._let_others_pass(visit)
                        _count_as_read(deltas, visit.primer_read)
                    yield deltas
        finally:
            self._running -= 1
            self._let_others_pass(visit)

    def _let_others_pass(self, visit: _Visit) -> None:
        self._priming.discard(visit)
        visit.has_slot.set()

    # Before the request

    async def _prepare(self, visit: _Visit, request: EngineRequest, fields: Json) -> None:
        """Sends a primer if one helps. Of its failures only a time-out is raised, which the request would meet too."""
        try:
            primer = await self._primer_for(visit, request.prompt, fields)
            if primer and visit in self._priming:
                await self._send(visit, primer, fields, request.sent)
        except ApiError as error:
            if error.code == "engine_timeout":
                raise

    async def _primer_for(self, visit: _Visit, prompt: Prompt, fields: Json) -> list[int]:
        """The tokens to send first, if any."""
        # With n_cache_reuse, the server may want the very tokens that a primer would drop.
        if fields.get("cache_prompt") is False or fields.get("n_cache_reuse"):
            return []
        text = prompt.conversation.partition(IMAGE_MARK)[0]
        if not _SPACING < prompt.question_start <= len(text):
            return []
        # Each owner has its own memory, or its traces would show what another has asked.
        setting = (cache_scope(), msgspec.json.encode(fields))
        if not self._is_new(hash((setting, prompt.conversation, prompt.images))):
            return []

        ids = await self._tokenize(prompt.first(len(text)))
        if len(ids) >= self._server.context_size:
            return []  # The request is about to be refused.
        head = await self._tokenize(prompt.first(prompt.question_start))
        place = len(head) - 1  # The head's last token may be joined to a question's first.
        if place <= _SPACING:
            return []
        if self._server.slots > 1 and place <= _LEAST_SHARE * len(ids):
            return []
        primer = ids[: place + _TAIL]
        if primer == ids and not prompt.images:
            return []

        visit.checkpoint = len(primer) - _TAIL
        visit.opening = hash((setting, *ids[: place + _OPENING]))
        if not self._is_new(visit.opening):
            return []
        if self._server.aborts_on_repeat:
            primer[-1] = next(self._serials) % _LEAST_VOCABULARY
        return primer

    def _is_new(self, key: int) -> bool:
        """Says so once."""
        is_new = key not in self._seen
        self._seen[key] = True
        return is_new

    async def _send(self, visit: _Visit, primer: list[int], fields: Json, sent: list[SentRequest] | None) -> None:
        body = {"model": self._model, "n_predict": 0, "response_fields": ["timings"]}
        record = SentRequest("/completion", body, continues="")
        if sent is not None:
            sent.append(record)
        try:
            answer = await self._client.request_json(
                record.path, body | fields | {"prompt": primer}, optional=False, may_load=True
            )
        except ApiError as error:
            record.error = error.message
            raise
        match answer:
            case {"timings": {"prompt_n": int(read)}}:
                record.finish = "length"
                visit.is_primed = True
                visit.primer_read = read

    # While the server reads the request's prompt

    def _note_progress(self, visit: _Visit, progress: PromptProgress) -> None:
        self._let_others_pass(visit)
        if progress.processed == progress.total - _TAIL:
            visit.has_paused = True
        if progress.processed < progress.total:
            return
        if progress.total - progress.cache > _TAIL:
            self._server_keeps_them = visit.has_paused

        has_missed = progress.cache < visit.checkpoint - _SPACING
        if visit.is_primed and has_missed:
            self._losses += 1
        elif visit.is_primed:
            self._losses = 0
        if visit.opening is not None and has_missed:
            self._seen.pop(visit.opening, None)  # The checkpoint has gone, so the next such question sets it again.


def cache_fields(fields: Json) -> Json:
    """Those of a request's fields that decide which cache it gets."""
    return {name: fields[name] for name in _CACHE_FIELDS if name in fields}


def _count_as_read(deltas: list[Delta], tokens: int) -> None:
    for delta in deltas:
        if delta.counts:
            delta.counts.cached = max(delta.counts.cached - tokens, 0)


class _ProgressFrame(Struct):
    """The field by which a frame of either route reports progress."""

    prompt_progress: PromptProgress | None = None


_decode_progress = msgspec.json.Decoder(_ProgressFrame).decode


def without_progress(decode: FrameDecoder, on_progress: Callable[[PromptProgress], None]) -> FrameDecoder:
    """A decoder that takes the reports of progress out of a stream. Each looks like a token with no text."""

    def decode_frame(data: bytes) -> Delta | None:
        if b'"prompt_progress"' in data:
            progress = _decode_progress(data).prompt_progress
            if progress:
                on_progress(progress)
                return None
        return decode(data)

    return decode_frame
