"""TensorRT-LLM's server.

- It refuses any field that it does not know, and null in most that it does. So a body holds only what is needed.
- It does not publish its context size, but it lowers a token limit that does not fit.
- Every kind of constraint goes in `response_format`.
- It compiles a constraint only once the stream has begun, and gives a failure there no status.
- In earlier trees only the tokenizer's EOS ends a grammar, so the grammar of a call also allows the other end tokens.
- For some models it adds a BOS although it is told not to, as Gemma 3's input processor does. So that is measured.
- Images go through its chat route.
"""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace

from msgspec import structs

from ..core.completion import Delta, EngineRequest
from ..core.errors import ApiError
from ..core.json import Json
from ..core.prompt import Prompt, Rendered
from ..core.request import Grammar, JsonSchema, Regex, ValidCalls
from . import failures
from .base import ALL_SAMPLING, KEEP_SPECIAL_TOKENS, EngineCapabilities, running_usage
from .chat_route import ImagesThroughChat
from .client import StreamRequest
from .listing import ListedModel
from .own_fields import TRTLLM

_CONSTRAINT_FAILED = "Guided decoding error"


class Trtllm(ImagesThroughChat):
    """A model on TensorRT-LLM."""

    kind = "trtllm"
    capabilities = EngineCapabilities(
        ALL_SAMPLING,
        own_fields=TRTLLM,
        constraints=(JsonSchema, Grammar, Regex),
        logprobs=True,
        reduces_limit=True,
    )
    image_advice = "For images, TRT-LLM needs --allow_request_chat_template, and no reasoning parser"
    backend_advice = "Start TRT-LLM with guided_decoding_backend: xgrammar"

    @classmethod
    def recognises(cls, listed: ListedModel) -> bool:
        return listed.owner == "tensorrt_llm"

    def generate(self, request: EngineRequest) -> AsyncGenerator[list[Delta], None]:
        if isinstance(request.constraint, ValidCalls):
            request = structs.replace(request, constraint=replace(request.constraint, may_spell_end=True))
        return super().generate(request)

    async def adds_bos(self, bos: str) -> bool:
        """Its route that tokenizes bypasses the input processor, so only a request that generates can tell.

        It is told to add none, and nearly always obeys. So only a count of exactly two BOS shows that it does not.
        """
        request = await self.stream_request(EngineRequest(Prompt((Rendered(bos),)), max_tokens=1))
        return await self._count_by_generating(request) == 2

    async def body(self, request: EngineRequest) -> Json:
        body = self.common_fields(request) | KEEP_SPECIAL_TOKENS | running_usage(request)
        body["prompt"] = await self.with_one_bos(request.prompt)
        body["add_special_tokens"] = request.prompt.lacks_bos
        match request.constraint:
            case Grammar(gbnf):
                body["response_format"] = {"type": "ebnf", "ebnf": gbnf}
            case Regex(pattern):
                body["response_format"] = {"type": "regex", "regex": pattern}
            case JsonSchema(schema):
                body["response_format"] = {"type": "json", "schema": schema}  # type json_schema may lose its schema
        return body

    def open_stream(self, request: StreamRequest) -> AsyncGenerator[list[Delta], None]:
        stream = super().open_stream(request)
        if "response_format" in request.body:
            return _with_refusals(stream)
        return stream

    async def tokenized_length(self, prompt: Prompt) -> int | None:
        text = prompt.text.removeprefix(prompt.bos)
        answer = await self.client.request_json("/_internal/tokenize", {"prompt": text})
        return answer.get("count")


async def _with_refusals(stream: AsyncGenerator[list[Delta], None]) -> AsyncGenerator[list[Delta], None]:
    """The same stream, in which a constraint that fails before any text is a refusal, as on other engines."""
    async with aclosing(stream):
        first: list[Delta] = []  # Frames with no text wait, since a request is not sent again once it has given one.
        try:
            async for deltas in stream:
                first += deltas
                if any(delta.text or delta.finish for delta in deltas):
                    break
        except ApiError as error:
            _, has_failed, reason = error.message.partition(_CONSTRAINT_FAILED)
            if has_failed:
                raise failures.refused(_CONSTRAINT_FAILED + reason.rstrip(".")) from None
            raise
        yield first
        async for deltas in stream:
            yield deltas
