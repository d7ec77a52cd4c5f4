import math
import re
from functools import lru_cache, partial
from typing import Any
from urllib.parse import urlencode

import msgspec
from msgspec import Struct, structs

from thinkgate_parsers.integration import json_grammar

from ..core.completion import Delta, EngineRequest, TokenCounts
from ..core.deadline import check_time
from ..core.errors import unsupported
from ..core.json import Json
from ..core.limits import isolated
from ..core.prompt import Prompt, TemplateSource
from ..core.request import IMAGE_MARK, Grammar, JsonSchema, Sampling
from . import failures
from .base import ALL_SAMPLING, Engine, EngineCapabilities
from .client import StreamRequest
from .frames import LogprobReader
from .own_fields import LLAMACPP

# Finds what would take llama-server down in a client's grammar. Build 9222 aborts or hangs on each of these.

_DEEPEST = 100  # parentheses; its parser is recursive
_TOKEN = re.compile(
    r"""(?:"(?:[^"\\]|\\.)*+"?|\[(?:[^\]\\]|\\.)*+\]?)
      | \#.* | (?P<id><\[) | <[^>]*+>? | \{\s*+(?P<least>\d{1,9})\s*+,\s*+(?P<most>\d{1,9}) | [()]""",
    re.VERBOSE,
)
_NUL = re.compile(r"\0|\\(?:x00|u0000|U00000000)")


def grammar_fault(text: str) -> str:
    if text.lstrip().startswith("%llguidance"):
        return "a %llguidance grammar aborts a llama-server that was built without it; use GBNF"
    depth = 0
    for token in _TOKEN.finditer(text):
        check_time()
        depth += {"(": 1, ")": -1}.get(token[0], 0)
        if not 0 <= depth <= _DEEPEST:
            return f"its parentheses must be paired, and at most {_DEEPEST} deep"
        if token["id"]:
            return "an unknown token id aborts llama-server; give the token's text instead"
        if token["most"] and int(token["least"]) > int(token["most"]):
            return "a repetition's least count is above its greatest"
        if token[0].startswith('"') and _NUL.search(token[0]):
            return "a NUL character aborts llama-server"
    return ""


_TOKEN_SHAPES = (r"<[^<>]+>", r"\[[^\[\]]+\]", r"｜[^｜<>]+｜", r"^[^<].*?\[(?=<)")
_BUILT_IN_SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05, "repetition_penalty": 1.0}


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
        wraps_images=True,
        unreadable_images=("image/webp",),
    )
    _own_sampling: tuple[str, ...] = ()  # the settings that its flags or its model's file have changed

    async def discover(self) -> None:
        props = await self._props()
        self.context_size = (props.get("default_generation_settings") or {}).get("n_ctx") or self.context_size
        tokens = {key: props[key] for key in ("bos_token", "eos_token") if isinstance(props.get(key), str)}
        text, tool_text = (props.get(key) or "" for key in ("chat_template", "chat_template_tool_use"))
        self.source = TemplateSource("the engine", text, tool_text, tokens)
        self._own_sampling = self._changed_sampling(props)

    async def fingerprint(self) -> object:
        """The model's file and settings. An alias in the listing may stay the same for any model."""
        props = await self._props()
        size = (props.get("default_generation_settings") or {}).get("n_ctx")
        model = [props.get(key) for key in ("model_alias", "model_path", "chat_template", "bos_token")]
        return size, model, self._changed_sampling(props)

    def sampling_defaults(self, from_model: Sampling) -> Sampling:
        return structs.replace(from_model, **dict.fromkeys(self._own_sampling))

    def check_grammar(self, text: str, param: str) -> None:
        if fault := grammar_fault(text):
            raise unsupported(param, fault)

    async def body(self, request: EngineRequest) -> Json:
        body = self.common_fields(request)
        body |= {"prompt": await self.with_one_bos(request.prompt), "preserved_tokens": _tokens(request.markers)}
        if request.running_counts:
            body["timings_per_token"] = True
        match request.constraint:
            case Grammar(gbnf):
                body["grammar"] = gbnf
            case JsonSchema(schema) if b'"pattern"' in msgspec.json.encode(schema):
                # Its own converter fails on escapes such as \d, and some builds then drop the whole schema in silence.
                body["grammar"] = await isolated(partial(json_grammar, schema), "Writing a grammar for the schema")
            case JsonSchema(schema):
                body["json_schema"] = schema
        return body

    async def adds_bos(self, bos: str) -> bool:
        return bool(await self._ids(""))

    async def tokenized_length(self, prompt: Prompt) -> int | None:
        return len(await self._ids(await self.with_one_bos(prompt)))

    async def image_fault(self, sample: Prompt) -> str:
        sees = ((await self._props()).get("modalities") or {}).get("vision")
        return "" if sees else "llama-server has no projector loaded. If the model has one, give it with --mmproj"

    async def image_request(self, request: EngineRequest) -> StreamRequest:
        body = await self.body(request)
        marker = (await self._props()).get("media_marker") or "<__media__>"  # it is new after every restart
        images = [image.base64 for image in request.prompt.images]
        body["prompt"] = {"prompt_string": body["prompt"].replace(IMAGE_MARK, marker), "multimodal_data": images}
        body["response_fields"] = _NativeFrame.__struct_fields__  # or the last frame repeats the whole prompt
        del body["stream_options"]
        for name, native in ("max_tokens", "n_predict"), ("logprobs", "n_probs"):
            body |= {native: body.pop(name)} if name in body else {}
        return StreamRequest("/completion", body, _native_delta, request.may_continue)

    def _changed_sampling(self, props: Json) -> tuple[str, ...]:
        params = (props.get("default_generation_settings") or {}).get("params") or {}
        changed = []
        for name, built_in in _BUILT_IN_SAMPLING.items():
            value = params.get(self.capabilities.renamed.get(name, name))
            if isinstance(value, int | float) and not math.isclose(value, built_in, abs_tol=1e-6):
                changed.append(name)
        return tuple(changed)

    async def _ids(self, text: str) -> list[int]:
        question = {"model": self.model, "content": text, "add_special": True}
        return (await self.client.request_json("/tokenize", question, may_load=True)).get("tokens") or []

    async def _props(self) -> Json:
        """The model's properties. In router mode, which gives each model a status, the question has to name it."""
        query = f"?{urlencode({'model': self.model})}" if self.listed.status else ""
        return await self.client.request_json(f"/props{query}", may_load=True)


class _NativeFrame(Struct, gc=False):
    """The fields of a frame of /completion that the gateway reads."""

    content: str = ""
    stop: bool = False
    stop_type: str = ""
    tokens_evaluated: int = 0
    tokens_predicted: int = 0
    timings: Json | None = None
    completion_probabilities: list[Json] | None = None
    error: Any = None


_decode_native = msgspec.json.Decoder(_NativeFrame).decode


def _native_delta(data: bytes) -> Delta:
    frame = _decode_native(data)
    if frame.error:
        raise failures.from_reply(200, data)
    counts = TokenCounts(frame.tokens_evaluated, (frame.timings or {}).get("cache_n", 0), frame.tokens_predicted)
    if frame.stop:
        return Delta(frame.content or None, "length" if frame.stop_type == "limit" else "stop", counts)
    scored = frame.completion_probabilities
    return Delta(
        frame.content, None, counts, LogprobReader().read({"content": scored}, "", final=False) if scored else None
    )


@lru_cache(maxsize=256)
def _tokens(markers: tuple[str, ...]) -> list[str]:
    """Each marker, and each part of one that may be a control token.

    llama.cpp hides control tokens unless they are listed, and skips any entry that is not one token.
    """
    parts = (part for marker in markers for shape in _TOKEN_SHAPES for part in re.findall(shape, marker))
    return sorted({*markers, *parts})
