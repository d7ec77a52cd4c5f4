import re
from functools import lru_cache

from ..core.completion import EngineRequest
from ..core.constraints import JsonSchema
from ..core.json import Json
from ..core.template_source import TemplateSource
from .base import ALL_SAMPLING, Engine, EngineCapabilities

_TOKEN_SHAPES = (r"<[^<>]+>", r"\[[^\[\]]+\]", r"｜[^｜<>]+｜", r"^[^<].*?\[(?=<)")


class LlamaCpp(Engine):
    """llama.cpp's llama-server."""

    kind = "llamacpp"
    capabilities = EngineCapabilities(
        ALL_SAMPLING,
        renamed={"repetition_penalty": "repeat_penalty"},
        constraints=(JsonSchema,),
        logprobs=True,
        reduces_limit=True,
    )

    async def discover(self) -> None:
        props = await self.client.request_json("/props")
        self.context_size = (props.get("default_generation_settings") or {}).get("n_ctx") or self.context_size
        tokens = {key: props[key] for key in ("bos_token", "eos_token") if isinstance(props.get(key), str)}
        text, tool_text = (props.get(key) or "" for key in ("chat_template", "chat_template_tool_use"))
        self.source = TemplateSource("the engine", text, tool_text, tokens)

    async def body(self, request: EngineRequest) -> Json:
        body = self.common_fields(request)
        body |= {"prompt": await self.with_one_bos(request.prompt), "preserved_tokens": _tokens(request.markers)}
        if request.may_close_early:
            body["timings_per_token"] = True
        match request.constraint:
            case JsonSchema(schema):
                body["json_schema"] = schema
        return body

    async def adds_bos(self, bos: str) -> bool:
        return bool((await self.client.request_json("/tokenize", {"content": "", "add_special": True})).get("tokens"))


@lru_cache(maxsize=256)
def _tokens(markers: tuple[str, ...]) -> list[str]:
    """Each marker, and each part of one that may be a control token.

    llama.cpp hides control tokens unless they are listed, and skips any entry that is not one token.
    """
    parts = (part for marker in markers for shape in _TOKEN_SHAPES for part in re.findall(shape, marker))
    return sorted({*markers, *parts})
