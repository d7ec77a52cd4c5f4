"""An engine's own chat route, used as a raw one, and its frames as deltas.

On vLLM, TRT-LLM and `transformers serve`, only the chat route takes images. It is given two messages, the whole prompt
and then the images, with a template that prints the first and nothing else. So the model still reads exactly the
gateway's prompt.

The reply has to be raw too. If the engine has taken reasoning or calls out of its text, that is an error.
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
from .frames import FrameUsage, LogprobReader, finished

CHAT = "/v1/chat/completions"
PRINT_FIRST_MESSAGE = "{% set c = messages[0].content %}{{ c if c is string else c[0].text }}"
_SOME_TEXT = "The tide comes in, and the tide goes out."


class ImagesThroughChat(Engine):
    """An engine that is sent images through its chat route."""

    template_fields: Json = {"chat_template": PRINT_FIRST_MESSAGE}  # how a request gives it a template

    async def image_request(self, request: EngineRequest) -> StreamRequest:
        body = await self.body(request) | self.template_fields
        prompt = body.pop("prompt")
        images = [{"type": "image_url", "image_url": {"url": image.url}} for image in request.prompt.images]
        body["messages"] = [{"role": "user", "content": content} for content in (prompt, images) if content]
        wants_logprobs = request.logprobs is not None
        if wants_logprobs:
            body["top_logprobs"] = body["logprobs"]
            body["logprobs"] = True
        return StreamRequest(CHAT, body, ChatDecoder(logprobs=wants_logprobs).decode)

    async def image_fault(self, sample: Prompt) -> str:
        fault = await super().image_fault(sample)
        if fault:
            return fault
        with suppress(ApiError):
            if await self._ignores_given_template(sample):
                return f"the engine ({self.kind}) puts its own template around the prompt on its route for images"
        return ""

    async def _ignores_given_template(self, sample: Prompt) -> bool:
        """For some models, vLLM renders in Python whatever template it is given. Then a text grows on this route."""
        text = Prompt((Rendered(sample.bos + _SOME_TEXT),), sample.bos, sample.lacks_bos)
        request = await self.image_request(EngineRequest(text, max_tokens=1))
        chat_length = await self._count_by_generating(request)
        if not chat_length:
            return False
        raw_length = await self.count(text)
        if not raw_length:
            return False
        return chat_length > raw_length + 1  # the routes may differ by a BOS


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
    """The decoder of one stream from a chat route. Where frames have token ids and no usage, it counts the ids.

    With `only_ids`, it gives vLLM's ids and ignores the text, which the engine's parsers may have changed. With
    `with_ids`, it gives LMDeploy's beside the text.
    """

    def __init__(
        self, *, logprobs: bool = False, prompt_tokens: int = 0, only_ids: bool = False, with_ids: bool = False
    ) -> None:
        self._only_ids = only_ids
        self._with_ids = with_ids
        self._prompt_tokens = prompt_tokens
        self._generated = 0
        self._logprobs: LogprobReader | None = None
        if logprobs:
            self._logprobs = LogprobReader()

    def decode(self, data: bytes) -> Delta:
        frame = _decode(data)
        if frame.error:
            raise failures.from_reply(200, data)
        delta = Delta()
        if frame.usage:
            delta.counts = frame.usage.counts()
        if not frame.choices:
            return delta

        choice = frame.choices[0]
        reason = choice.finish_reason
        text = ""
        if self._only_ids:
            delta.ids = choice.token_ids or []
        elif choice.delta.reasoning_content or choice.delta.reasoning or choice.delta.tool_calls:
            raise failures.broken("it parsed the reply itself; start it with no reasoning parser and no tool parser")
        else:
            text = choice.delta.content or ""
        if self._logprobs:
            delta.logprobs = self._logprobs.read(choice.logprobs, text, final=bool(reason))
        if not self._only_ids:
            self._add_text(delta, choice, text)
        if reason:
            return finished(delta, reason)
        return delta

    def _add_text(self, delta: Delta, choice: _ChatChoice, text: str) -> None:
        reason = choice.finish_reason
        if self._with_ids:
            delta.ids = choice.output_ids
            if reason == "stop":  # The end token's id comes only with its text, in a frame of its own.
                text = ""
        if choice.output_ids:
            self._generated += len(choice.output_ids)
        if self._generated and not delta.counts:
            delta.counts = TokenCounts(self._prompt_tokens, 0, self._generated)
        # A token may have no text yet. The first frame has none either, but it holds only the role.
        is_token_without_text = not reason and (choice.output_ids or delta.logprobs)
        if text or is_token_without_text:
            delta.text = text
