import re
from functools import lru_cache
from types import MappingProxyType

from ..core.request import Json
from ..templates.sources import TemplateSource
from .base import ALL_SAMPLING, Engine, EngineRequest, same_names

_TOKEN_SHAPES = (r"<[^<>]+>", r"\[[^\[\]]+\]", r"｜[^｜<>]+｜", r"^[^<].*?\[(?=<)")


class LlamaCpp(Engine):
    kind = "llamacpp"
    sampling_names = MappingProxyType({**same_names(*ALL_SAMPLING), "repetition_penalty": "repeat_penalty"})
    constrains = has_logprobs = reduces_limit = True

    async def discover(self) -> None:
        props = await self.client.request_json("/props")
        settings = props.get("default_generation_settings") or {}
        self.context_size = settings.get("n_ctx") or (self.listing.get("meta") or {}).get("n_ctx")
        tokens = tuple((key, props[key]) for key in ("bos_token", "eos_token") if isinstance(props.get(key), str))
        texts = (props.get(key) or "" for key in ("chat_template", "chat_template_tool_use"))
        self.source = TemplateSource("the engine", next(texts), next(texts), tokens)

    async def body(self, request: EngineRequest) -> Json:
        body = self.common(request) | {
            "prompt": await self.with_one_bos(request),
            "preserved_tokens": _tokens(request.markers),
        }
        if request.running_usage:
            body["timings_per_token"] = True
        if request.schema is not None:
            body["json_schema"] = request.schema
        return body

    async def adds_bos(self, bos: str) -> bool:
        return bool((await self.client.request_json("/tokenize", {"content": "", "add_special": True})).get("tokens"))


@lru_cache(maxsize=256)
def _tokens(markers: tuple[str, ...]) -> list[str]:
    """It hides control tokens unless they are listed, and skips any entry that is not one token."""
    parts = (part for marker in markers for shape in _TOKEN_SHAPES for part in re.findall(shape, marker))
    return sorted({*markers, *parts})
