import json
import re
from functools import lru_cache
from urllib.parse import urlencode

from thinkgate_parsers.integration import json_grammar

from ..core.completion import EngineRequest
from ..core.constraints import Grammar, JsonSchema
from ..core.errors import unsupported
from ..core.json import Json
from ..core.prompt import Prompt
from ..core.template_source import TemplateSource
from .base import ALL_SAMPLING, Engine, EngineCapabilities
from .own_fields import LLAMACPP

_TOKEN_SHAPES = (r"<[^<>]+>", r"\[[^\[\]]+\]", r"｜[^｜<>]+｜", r"^[^<].*?\[(?=<)")


class LlamaCpp(Engine):
    """llama.cpp's llama-server."""

    kind = "llamacpp"
    capabilities = EngineCapabilities(
        ALL_SAMPLING,
        renamed={"repetition_penalty": "repeat_penalty"},
        own_fields=LLAMACPP,
        constraints=(JsonSchema, Grammar),
        merges_all_of=True,
        logprobs=True,
        awaits_close=True,  # or the continuation is given another slot
        reduces_limit=True,
    )

    async def discover(self) -> None:
        props = await self._props()
        self.context_size = (props.get("default_generation_settings") or {}).get("n_ctx") or self.context_size
        tokens = {key: props[key] for key in ("bos_token", "eos_token") if isinstance(props.get(key), str)}
        text, tool_text = (props.get(key) or "" for key in ("chat_template", "chat_template_tool_use"))
        self.source = TemplateSource("the engine", text, tool_text, tokens)

    async def fingerprint(self) -> object:
        """The model's file, template and context size. An alias in the listing may stay the same for any model."""
        props = await self._props()
        size = (props.get("default_generation_settings") or {}).get("n_ctx")
        return size, [props.get(key) for key in ("model_alias", "model_path", "chat_template", "bos_token")]

    def check_grammar(self, text: str, param: str) -> None:
        if text.lstrip().startswith("%llguidance"):
            raise unsupported(param, "a %llguidance grammar aborts a llama-server that was built without it; use GBNF")

    async def body(self, request: EngineRequest) -> Json:
        body = self.common_fields(request)
        body |= {"prompt": await self.with_one_bos(request.prompt), "preserved_tokens": _tokens(request.markers)}
        if request.running_counts:
            body["timings_per_token"] = True
        match request.constraint:
            case Grammar(gbnf):
                body["grammar"] = gbnf
            case JsonSchema(schema) if '"pattern"' in json.dumps(schema):
                # Its own converter fails on escapes such as \d, and some builds then drop the whole schema in silence.
                body["grammar"] = json_grammar(schema)
            case JsonSchema(schema):
                body["json_schema"] = schema
        return body

    async def adds_bos(self, bos: str) -> bool:
        return bool(await self._ids(""))

    async def count(self, prompt: Prompt) -> int | None:
        return len(await self._ids(await self.with_one_bos(prompt))) or None

    async def _ids(self, text: str) -> list[int]:
        question = {"model": self.model, "content": text, "add_special": True}
        return (await self.client.request_json("/tokenize", question, may_load=True)).get("tokens") or []

    async def _props(self) -> Json:
        """The model's properties. In router mode, which gives each model a status, the question has to name it."""
        query = f"?{urlencode({'model': self.model})}" if self.listed.status else ""
        return await self.client.request_json(f"/props{query}", may_load=True)


@lru_cache(maxsize=256)
def _tokens(markers: tuple[str, ...]) -> list[str]:
    """Each marker, and each part of one that may be a control token.

    llama.cpp hides control tokens unless they are listed, and skips any entry that is not one token.
    """
    parts = (part for marker in markers for shape in _TOKEN_SHAPES for part in re.findall(shape, marker))
    return sorted({*markers, *parts})
