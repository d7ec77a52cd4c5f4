"""LMDeploy's /v1/completions can neither constrain nor count as it goes, so a request takes the best of three routes.

/v1/chat/completions, given ids   does everything, but only on a server with no reasoning parser
/generate                         counts, but takes no seed, adapter or constraint
/v1/completions                   is what is left
"""

from dataclasses import replace
from typing import Any

import msgspec
from msgspec import Struct

from ..core.completion import Delta, EngineRequest, TokenCounts
from ..core.constraints import JsonSchema, Regex
from ..core.errors import ApiError, unsupported
from ..core.json import Json
from ..core.prompt import Prompt, Rendered
from ..core.request import Request
from .base import KEEP_SPECIAL_TOKENS, Engine, EngineCapabilities
from .completions import FrameUsage, finish_of
from .http import failures
from .http.client import StreamRequest
from .own_fields import LMDEPLOY

_CHAT, _GENERATE = "/v1/chat/completions", "/generate"
_RAW_CHAT: Json = {"messages": [], "tool_choice": "none", "return_token_ids": True}  # "none" turns a tool parser off
_NO_LIMIT = 2**24  # /generate needs a number, and lowers it to the room that is left


class Lmdeploy(Engine):
    """LMDeploy's api_server."""

    kind = "lmdeploy"
    # It accepts the other penalties, but they have no effect.
    capabilities = EngineCapabilities(
        ("temperature", "top_p", "seed", "top_k", "min_p", "repetition_penalty"),
        own_fields=LMDEPLOY,
        reduces_limit=True,
    )
    _route = ""  # the best one that this server has

    async def discover(self) -> None:
        """Tries the two better routes with one token each, since nothing else says whether it runs a parser."""
        if not (ids := await self._ids(Prompt((Rendered("Hello"),)))):
            return
        reply = await self._try(_CHAT, _RAW_CHAT | {"model": self.model, "input_ids": ids})
        usage = reply.get("usage") or {}
        # An early release ignores the ids. Only a parser counts reasoning tokens.
        if usage.get("prompt_tokens") == len(ids) and not usage.get("completion_tokens_details"):
            self._route, self.capabilities = _CHAT, replace(self.capabilities, constraints=(JsonSchema, Regex))
        elif not self.listed.parent and "meta_info" in await self._try(_GENERATE, {"input_ids": ids}):
            self._route = _GENERATE

    def check(self, request: Request) -> None:
        super().check(request)
        if request.other_fields.get("min_new_tokens") and self._route != _CHAT:
            raise unsupported("min_new_tokens", "LMDeploy has it only on a route that a reasoning parser takes over")

    async def stream_request(self, request: EngineRequest) -> StreamRequest:
        body = await self.body(request)
        if self._route == _CHAT:
            ids = await self._ids(request.prompt)
            del body["prompt"]
            return StreamRequest(_CHAT, body | _RAW_CHAT | {"input_ids": ids}, _ChatDecoder(len(ids)).decode)
        if self._route == _GENERATE and request.sampling.seed is None and request.running_counts:
            del body["model"], body["stream_options"]
            return StreamRequest(_GENERATE, body | {"max_tokens": request.max_tokens or _NO_LIMIT}, _generate_delta)
        return await super().stream_request(request)

    async def body(self, request: EngineRequest) -> Json:
        # It removes a doubled BOS itself. A null limit means none, where leaving it out once meant 16.
        body = self.common_fields(request) | KEEP_SPECIAL_TOKENS | {"max_tokens": request.max_tokens}
        match request.constraint:
            case Regex(pattern):
                body["response_format"] = {"type": "regex_schema", "regex_schema": pattern}
            case JsonSchema(schema):
                body["response_format"] = {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}
        return body

    async def count(self, prompt: Prompt) -> int | None:
        return len(await self._ids(prompt)) or await super().count(prompt)

    async def _ids(self, prompt: Prompt) -> list[int]:
        answer = await self.client.request_json("/v1/encode", {"input": prompt.text, "add_bos": True})
        return answer.get("input_ids") or []

    async def _try(self, path: str, body: Json) -> Json:
        try:
            return await self.client.request_json(path, body | {"max_tokens": 1})
        except ApiError as error:
            if error.code != "engine_error":
                raise
            return {}


class _ChatDelta(Struct, gc=False):
    """The `delta` of a frame of the chat route."""

    content: str | None = None
    reasoning_content: str | None = None


class _ChatChoice(Struct, gc=False):
    """An entry of that frame's `choices`."""

    delta: _ChatDelta
    finish_reason: str | None = None
    output_ids: list[int] | None = None


class _ChatFrame(Struct, gc=False):
    """A frame of the chat route."""

    choices: list[_ChatChoice] | None = None
    usage: FrameUsage | None = None
    error: Any = None


class _GenerateMeta(Struct, gc=False):
    """The `meta_info` of a frame of /generate."""

    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    finish_reason: Json | None = None


class _GenerateFrame(Struct, gc=False):
    """A frame of /generate."""

    text: str = ""
    meta_info: _GenerateMeta | None = None
    error: Any = None


_decode_chat, _decode_generate = msgspec.json.Decoder(_ChatFrame).decode, msgspec.json.Decoder(_GenerateFrame).decode


class _ChatDecoder:
    """The decoder of one stream from the chat route. It keeps a running count of the ids in the frames."""

    def __init__(self, prompt_tokens: int) -> None:
        self._prompt_tokens, self._generated = prompt_tokens, 0

    def decode(self, data: bytes) -> Delta:
        frame = _decode_chat(data)
        if frame.error:
            raise failures.from_reply(200, data)
        if not frame.choices:
            return Delta(counts=frame.usage.counts() if frame.usage else None)
        choice = frame.choices[0]
        if choice.delta.reasoning_content:
            raise failures.broken("it has been restarted with a reasoning parser; send the request again")
        self._generated += len(choice.output_ids or ())
        return _delta(choice.delta.content, choice.finish_reason, TokenCounts(self._prompt_tokens, 0, self._generated))


def _generate_delta(data: bytes) -> Delta:
    frame = _decode_generate(data)
    if frame.error or (meta := frame.meta_info) is None:
        raise failures.from_reply(200, data)
    counts = TokenCounts(meta.prompt_tokens or 0, 0, meta.completion_tokens or 0)
    return _delta(frame.text, meta.finish_reason and meta.finish_reason.get("type"), counts)


def _delta(text: str | None, reason: Any, counts: TokenCounts) -> Delta:
    return Delta(text or None, finish_of(str(reason)), counts) if reason else Delta(text or "", None, counts)
