"""An engine's own chat route, used as a raw one, and its frames as deltas.

On vLLM, TRT-LLM and `transformers serve`, only the chat route takes images. It is given two messages, the whole prompt
and then the images, with a template that prints the first and nothing else.
"""

from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Struct

from ..core.completion import Delta, EngineRequest, TokenCounts
from ..core.errors import ApiError
from ..core.json import Json
from ..core.prompt import Prompt, Rendered
from . import failures
from .base import Engine
from .client import StreamRequest
from .frames import FrameUsage, LogprobReader, finish_of

CHAT = "/v1/chat/completions"
PRINT_FIRST_MESSAGE = "{% set c = messages[0].content %}{{ c if c is string else c[0].text }}"
_SOME_TEXT = "The tide comes in, and the tide goes out."


class ImagesThroughChat(Engine):
    """An engine that is sent images through its chat route."""

    template_fields: Json = {"chat_template": PRINT_FIRST_MESSAGE}

    async def image_request(self, request: EngineRequest) -> StreamRequest:
        body = await self.body(request) | self.template_fields
        images = [{"type": "image_url", "image_url": {"url": image.url}} for image in request.prompt.images]
        body["messages"] = [{"role": "user", "content": content} for content in (body.pop("prompt"), images) if content]
        if request.logprobs is not None:
            body |= {"logprobs": True, "top_logprobs": body["logprobs"]}
        return StreamRequest(CHAT, body, ChatDecoder(logprobs=request.logprobs is not None).decode)

    async def image_fault(self, sample: Prompt) -> str:
        """It also checks that the template is used. For some models, vLLM renders in Python whatever it is given."""
        if fault := await super().image_fault(sample):
            return fault
        text = Prompt((Rendered(sample.bos + _SOME_TEXT),), sample.bos, sample.lacks_bos)
        with suppress(ApiError):
            through_chat = await self._counted_by(await self.image_request(EngineRequest(text, max_tokens=1)))
            if through_chat and (raw := await self.count(text)) and through_chat > raw + 1:
                return f"the engine ({self.kind}) puts its own template around the prompt on its route for images"
        return ""


class _ChatDelta(Struct, gc=False):
    """The `delta` of a frame."""

    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: Any = None


class _ChatChoice(Struct, gc=False):
    """An entry of a frame's `choices`."""

    delta: _ChatDelta
    finish_reason: str | None = None
    logprobs: Json | None = None
    output_ids: list[int] | None = None  # LMDeploy's
    token_ids: list[int] | None = None  # vLLM's


class _ChatFrame(Struct, gc=False):
    """The fields of a frame that the gateway reads."""

    choices: list[_ChatChoice] | None = None
    usage: FrameUsage | None = None
    error: Any = None


_decode = msgspec.json.Decoder(_ChatFrame).decode


class ChatDecoder:
    """The decoder of one stream's frames. Where they have token ids and no usage, it counts those.

    With `only_ids`, it gives the ids and ignores the text, since the engine's parsers have been at that.
    """

    def __init__(self, *, logprobs: bool = False, prompt_tokens: int = 0, only_ids: bool = False) -> None:
        self._only_ids = only_ids
        self._logprobs = LogprobReader() if logprobs else None
        self._prompt_tokens, self._generated = prompt_tokens, 0

    def decode(self, data: bytes) -> Delta:
        frame = _decode(data)
        if frame.error:
            raise failures.from_reply(200, data)
        counts = frame.usage.counts() if frame.usage else None
        if not frame.choices:
            return Delta(counts=counts)
        choice = frame.choices[0]
        if self._only_ids:
            return self._ids_of(choice, counts)
        if choice.delta.reasoning_content or choice.delta.reasoning or choice.delta.tool_calls:
            raise failures.broken("it parsed the reply itself; start it with no reasoning parser and no tool parser")
        if choice.output_ids:
            self._generated += len(choice.output_ids)
        if self._generated and not counts:
            counts = TokenCounts(self._prompt_tokens, 0, self._generated)
        text, reason = choice.delta.content, choice.finish_reason
        logprobs = self._logprobs.read(choice.logprobs, text or "", final=bool(reason)) if self._logprobs else None
        is_token = text or (not reason and (choice.output_ids or logprobs))  # the first frame has only the role
        return Delta(text or "" if is_token else None, finish_of(reason) if reason else None, counts, logprobs)

    def _ids_of(self, choice: _ChatChoice, counts: TokenCounts | None) -> Delta:
        delta = Delta(counts=counts, ids=choice.token_ids or [])
        if choice.finish_reason:
            delta.finish = finish_of(choice.finish_reason)
        if self._logprobs:
            delta.logprobs = self._logprobs.read(choice.logprobs, "", final=bool(choice.finish_reason))
        return delta
