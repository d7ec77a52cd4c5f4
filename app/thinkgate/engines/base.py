"""What every engine is asked, and the conservative way to ask it. Each subclass states only how its engine differs."""

import re
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from dataclasses import dataclass
from types import MappingProxyType
from typing import ClassVar

from ..core.errors import ApiError, unsupported
from ..core.request import Json
from ..templates.sources import TemplateSource
from .http.client import EngineClient
from .http.failures import OVERFLOW
from .http.sse import Frame

NEUTRAL: Json = {"top_k": 0, "min_p": 0, "repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
KEEP_SPECIAL_TOKENS = {"skip_special_tokens": False, "spaces_between_special_tokens": False}


def same_names(*names: str) -> Mapping[str, str]:
    return MappingProxyType({name: name for name in names})


OPENAI_SAMPLING = ("temperature", "top_p", "seed", "presence_penalty", "frequency_penalty", "logit_bias")
ALL_SAMPLING = (*OPENAI_SAMPLING, "top_k", "min_p", "repetition_penalty")


@dataclass(frozen=True, slots=True)
class EngineRequest:
    prompt: str
    sampling: Json
    max_tokens: int | None
    bos: str  # the template's, where it is known
    wants_bos: bool  # the template prints one, but could not
    markers: tuple[str, ...]  # must come back as text
    schema: Json | None = None
    logprobs: int | None = None
    running_usage: bool = False  # the stream may be cut before its usage comes


class Engine:
    kind: ClassVar[str] = "generic"
    sampling_names: ClassVar[Mapping[str, str]] = same_names(*OPENAI_SAMPLING)
    top_k_off: ClassVar[int] = 0
    constrains: ClassVar[bool] = False
    has_logprobs: ClassVar[bool] = False
    reduces_limit: ClassVar[bool] = False  # by itself, in every release
    shows_special_tokens: ClassVar[bool] = True

    def __init__(self, client: EngineClient, model: str, listing: Json) -> None:
        self.client, self.model, self.listing = client, model, listing
        self.context_size: int | None = listing.get("max_model_len")
        self.model_path: str = listing.get("root") or model  # where its template may be found
        self.source: TemplateSource | None = None  # the template, where the engine hands it out
        self._adds_bos: bool | None = None

    @classmethod
    def recognises(cls, listing: Json) -> bool:
        return listing.get("owned_by") == cls.kind

    async def discover(self) -> None:
        """Asks for whatever /v1/models does not say."""

    def honours(self, name: str, value: object) -> bool:
        return name in self.sampling_names or value == NEUTRAL.get(name) or (name, value) == ("top_k", -1)

    def check(self, sampling: Json, logprobs: int | None) -> None:
        refused = [name for name, value in sampling.items() if not self.honours(name, value)]
        refused += ["logprobs"] if logprobs is not None and not self.has_logprobs else []
        if refused:
            raise unsupported(refused[0], f"this model's engine ({self.kind}) cannot honour it")

    async def body(self, request: EngineRequest) -> Json:
        # An unknown server may have OpenAI's default of 16 tokens, and may refuse a limit beyond its context.
        room = self.context_size // 2 if self.context_size else 4096
        return self.common(request) | {
            "prompt": await self.with_one_bos(request),
            "max_tokens": request.max_tokens or room,
        }

    async def generate(self, request: EngineRequest) -> AsyncGenerator[list[Frame], None]:
        body: Json | None = await self.body(request)
        may_retry = True
        while body is not None:
            try:
                async with aclosing(self.client.complete(body)) as stream:
                    async for frames in stream:
                        may_retry = False
                        yield frames
                return
            except ApiError as error:
                body = await self.second_try(request, body, error) if may_retry and error.code == OVERFLOW else None
                may_retry = False
                if body is None:
                    raise

    async def second_try(self, request: EngineRequest, body: Json, overflow: ApiError) -> Json | None:
        """A body with a smaller limit, for a server that refuses one that does not fit instead of reducing it."""
        stated = re.search(r"context length is (\d+)", overflow.message)
        if self.reduces_limit or not stated:
            return None
        room = int(stated[1]) - await self.count(request)
        return body | {"max_tokens": room} if 0 < room < body["max_tokens"] else None

    def common(self, request: EngineRequest) -> Json:
        body: Json = {"model": self.model, "prompt": request.prompt, "stream": True}
        body["stream_options"] = {"include_usage": True}
        for name, value in request.sampling.items():
            if name in self.sampling_names:
                body[self.sampling_names[name]] = self.top_k_off if name == "top_k" and value <= 0 else value
        if request.max_tokens:
            body["max_tokens"] = request.max_tokens
        if request.logprobs is not None:
            body["logprobs"] = max(request.logprobs, 1)
        return body

    async def with_one_bos(self, request: EngineRequest) -> str:
        """For engines that cannot be told to leave their own BOS out."""
        if not (request.bos and request.prompt.startswith(request.bos)):
            return request.prompt
        if self._adds_bos is None:
            self._adds_bos = await self.adds_bos(request.bos)
        return request.prompt.removeprefix(request.bos) if self._adds_bos else request.prompt

    async def adds_bos(self, bos: str) -> bool:
        return await self.count(EngineRequest(bos, {}, 1, "", False, ())) != 1

    async def count(self, request: EngineRequest) -> int:
        """The prompt's length in tokens. Any engine can tell it, at the price of generating one token."""
        body = await self.body(EngineRequest(request.prompt, {}, 1, request.bos, request.wants_bos, ()))
        counts = [
            frame.usage.prompt_tokens async for frames in self.client.complete(body) for frame in frames if frame.usage
        ]
        return next(filter(None, counts), 0)


def running_usage(request: EngineRequest) -> Json:
    return {"stream_options": {"include_usage": True, "continuous_usage_stats": request.running_usage}}
