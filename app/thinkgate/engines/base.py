"""What every engine is asked, and the conservative way to ask it. Each subclass states only how its engine differs."""

import re
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import ClassVar

from ..core.completion import Delta, EngineRequest
from ..core.constraints import Constraint
from ..core.errors import OVERFLOW, ApiError, unsupported
from ..core.json import Json
from ..core.prompt import Prompt, Rendered
from ..core.sampling import Sampling
from ..core.template_source import TemplateSource
from .completions import decode_frame
from .http.client import EngineClient
from .listing import ListedModel

OPENAI_SAMPLING = ("temperature", "top_p", "seed", "presence_penalty", "frequency_penalty", "logit_bias")
ALL_SAMPLING = (*OPENAI_SAMPLING, "top_k", "min_p", "repetition_penalty")
KEEP_SPECIAL_TOKENS = {"skip_special_tokens": False, "spaces_between_special_tokens": False}

_NEUTRAL = {
    "top_k": (0, -1),
    "min_p": (0,),
    "repetition_penalty": (1,),
    "presence_penalty": (0,),
    "frequency_penalty": (0,),
}
_SIGNS_OF_A_RESTART = ("engine_error", "engine_refused", "engine_unavailable")


@dataclass(frozen=True, slots=True)
class EngineCapabilities:
    """What a kind of engine can do. The defaults are what any OpenAI-compatible server can."""

    sampling: tuple[str, ...] = OPENAI_SAMPLING  # the settings that it honours
    renamed: Mapping[str, str] = field(default_factory=dict)  # its own names for some of them
    top_k_off: int = 0
    constraints: tuple[type[Constraint], ...] = ()
    logprobs: bool = False
    reduces_limit: bool = False  # it lowers a token limit that does not fit, in every release
    shows_special_tokens: bool = True


class Engine:
    """One model on one running server. The base class is the `generic` kind."""

    kind: ClassVar[str] = "generic"
    capabilities: ClassVar[EngineCapabilities] = EngineCapabilities()

    def __init__(self, client: EngineClient, model: str, listed: ListedModel) -> None:
        self.client, self.model = client, model
        self.context_size = listed.context_size
        self.model_path = listed.root or model  # where its template may be found
        self.source: TemplateSource | None = None  # the template, where the engine hands it out
        self.is_suspect = False  # it has failed since it was discovered; behind a proxy, a restart looks like that
        self._adds_bos: bool | None = None

    @classmethod
    def recognises(cls, listed: ListedModel) -> bool:
        return listed.owner == cls.kind

    async def discover(self) -> None:
        """Asks for whatever /v1/models does not say."""

    def refused_settings(self, sampling: Sampling) -> list[str]:
        """The settings that would have an effect, and that this engine would ignore."""
        known = self.capabilities.sampling
        return [
            name
            for name, value in sampling.given().items()
            if name not in known and value not in _NEUTRAL.get(name, ())
        ]

    def check(self, sampling: Sampling, logprobs: int | None) -> None:
        """Refuses what a client asks for and this engine cannot honour."""
        refused = self.refused_settings(sampling)
        refused += ["logprobs"] if logprobs is not None and not self.capabilities.logprobs else []
        if refused:
            raise unsupported(refused[0], f"this model's engine ({self.kind}) cannot honour it")

    async def generate(self, request: EngineRequest) -> AsyncGenerator[list[Delta], None]:
        """Yields the deltas of each read. It ends normally only after a finish reason."""
        body: Json | None = await self.body(request)
        may_retry = True
        while body is not None:
            try:
                async with aclosing(self.client.stream("/v1/completions", body, decode_frame)) as stream:
                    async for deltas in stream:
                        may_retry = False
                        yield deltas
                return
            except ApiError as error:
                self.is_suspect |= error.code in _SIGNS_OF_A_RESTART
                body = await self.second_try(request, body, error) if may_retry and error.code == OVERFLOW else None
                may_retry = False
                if body is None:
                    raise

    async def count(self, prompt: Prompt) -> int | None:
        """The prompt's length in tokens, or None if the engine will not say. This way costs one generated token."""
        body = await self.body(EngineRequest(prompt, max_tokens=1))
        stream = self.client.stream("/v1/completions", body, decode_frame)
        counts = [delta.counts.prompt async for deltas in stream for delta in deltas if delta.counts]
        return next(filter(None, counts), None)

    async def body(self, request: EngineRequest) -> Json:
        """The request in this engine's own words."""
        # An unknown server may have OpenAI's default of 16 tokens, and may refuse a limit beyond its context.
        room = self.context_size // 2 if self.context_size else 4096
        prompt = await self.with_one_bos(request.prompt)
        return self.common_fields(request) | {"prompt": prompt, "max_tokens": request.max_tokens or room}

    async def second_try(self, request: EngineRequest, body: Json, overflow: ApiError) -> Json | None:
        """A body with a smaller limit, for a server that refuses one that does not fit instead of reducing it."""
        stated = re.search(r"context length is (\d+)", overflow.message)
        if self.capabilities.reduces_limit or not stated:
            return None
        room = int(stated[1]) - (await self.count(request.prompt) or 0)
        return body | {"max_tokens": room} if 0 < room < body["max_tokens"] else None

    def common_fields(self, request: EngineRequest) -> Json:
        capabilities = self.capabilities
        body: Json = {"model": self.model, "prompt": request.prompt.text, "stream": True}
        body["stream_options"] = {"include_usage": True}
        for name, value in request.sampling.given().items():
            if name in capabilities.sampling:
                is_off = name == "top_k" and value <= 0
                body[capabilities.renamed.get(name, name)] = capabilities.top_k_off if is_off else value
        if request.max_tokens:
            body["max_tokens"] = request.max_tokens
        if request.logprobs is not None:
            body["logprobs"] = max(request.logprobs, 1)
        return body

    async def with_one_bos(self, prompt: Prompt) -> str:
        """The prompt's text for an engine that cannot be told to leave its own BOS out."""
        text = prompt.text
        if not (prompt.bos and text.startswith(prompt.bos)):
            return text
        if self._adds_bos is None:
            self._adds_bos = await self.adds_bos(prompt.bos)
        return text.removeprefix(prompt.bos) if self._adds_bos else text

    async def adds_bos(self, bos: str) -> bool:
        """Whether the engine puts a BOS before every prompt. If it will not say, two are safer than none."""
        return (await self.count(Prompt((Rendered(bos),))) or 1) > 1


def running_usage(request: EngineRequest) -> Json:
    return {"stream_options": {"include_usage": True, "continuous_usage_stats": request.may_close_early}}
