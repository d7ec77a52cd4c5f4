"""llama.cpp's llama-server.

- /props gives its template, its context size and its sampling settings.
- It hides control tokens from its output, unless a request lists them in `preserved_tokens`.
- A prefix is cached in one slot, and a continuation gets that slot only once the last stream has let go of it.
- Some models can resume a cached prompt only at a checkpoint. checkpoints.py sees that there is one.
- Some grammars abort or hang the whole server, so a client's grammar is checked first.
- Images go through its native /completion, which has its own frames. Only those say which ids it samples, and
  fragments.py finds the ones that they leave out.
- In router mode it serves several models, and loads one on the first request that names it.
"""

import math
import re
from collections.abc import AsyncGenerator
from functools import lru_cache, partial
from typing import Any
from urllib.parse import urlencode

import msgspec
from msgspec import Struct, structs

from thinkgate_parsers.integration import GrammarForm

from ..core.completion import Delta, EngineRequest, TokenCounts
from ..core.deadline import check_time
from ..core.errors import unsupported
from ..core.json import Json
from ..core.prompt import Prompt, TemplateSource
from ..core.request import IMAGE_MARK, Grammar, JsonSchema, Sampling
from . import failures
from .base import ALL_SAMPLING, Engine, EngineCapabilities
from .checkpoints import Checkpoints, ServerFacts, without_progress
from .client import StreamRequest
from .fragments import Fragments
from .frames import LogprobReader
from .grammars import answer_grammar
from .own_fields import LLAMACPP
from .passages import TokenIds

_BUILT_IN_SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05, "repetition_penalty": 1.0}
_NATIVE_NAMES = {"max_tokens": "n_predict", "logprobs": "n_probs"}  # on /completion
_CONTROL_TOKEN_SHAPES = (r"<[^<>]+>", r"\[[^\[\]]+\]", r"｜[^｜<>]+｜", r"^[^<].*?\[(?=<)")

_DEEPEST_NESTING = 100  # of a grammar's parentheses; its parser is recursive
_GRAMMAR_PIECE = re.compile(
    r"""
      "(?:[^"\\]|\\.)*+"?                                        # a string
    | \[(?:[^\]\\]|\\.)*+\]?                                     # a class of characters
    | \#.*                                                       # a comment
    | (?P<id><\[)                                                # a token, by its id
    | <[^>]*+>?                                                  # a token, by its text
    | \{\s*+(?P<least>\d{1,9})\s*+,\s*+(?P<most>\d{1,9})         # a repetition
    | [()]
    """,
    re.VERBOSE,
)
_NUL = re.compile(r"\0|\\(?:x00|u0000|U00000000)")


class LlamaCpp(Engine):
    """A model on llama-server."""

    kind = "llamacpp"
    capabilities = EngineCapabilities(
        ALL_SAMPLING,
        renamed={"repetition_penalty": "repeat_penalty"},
        own_fields=LLAMACPP,
        constraints=(JsonSchema, Grammar),
        grammar_forms=(GrammarForm.LLAMA_CPP_GBNF,),
        merges_all_of=True,
        logprobs=True,
        gives_ids=True,
        completes_ids=True,
        prefers_ids=True,
        awaits_close=True,
        reduces_limit=True,
        wraps_images=True,
        unreadable_images=("image/webp",),
    )

    _own_sampling: tuple[str, ...] = ()  # the settings that its flags or its model's file have changed
    _checkpoints: Checkpoints | None = None
    _fragments: Fragments
    _has_projector = False

    async def discover(self) -> None:
        self._fragments = Fragments(self.client, self.model)
        props = await self._props()
        self.context_size = _generation_settings(props).get("n_ctx") or self.context_size
        self._has_projector = any((props.get("modalities") or {}).values())
        self._own_sampling = self._changed_sampling(props)
        self.source = TemplateSource(
            origin="the engine",
            text=props.get("chat_template") or "",
            tool_text=props.get("chat_template_tool_use") or "",
            tokens={key: props[key] for key in ("bos_token", "eos_token") if isinstance(props.get(key), str)},
        )
        slots = props.get("total_slots")
        if isinstance(slots, int) and self.context_size:
            # A build's number may be missing. This property is newer than the abort's repair.
            server = ServerFacts(slots, self.context_size, aborts_on_repeat="model_ftype" not in props)
            self._checkpoints = Checkpoints(self.client, self.model, self.prompt_ids, server)

    async def fingerprint(self) -> object:
        """The model's file and settings. An alias in the listing may stay the same for any model."""
        props = await self._props()
        size = _generation_settings(props).get("n_ctx")
        model = [props.get(key) for key in ("model_alias", "model_path", "chat_template", "bos_token")]
        server = [props.get(key) for key in ("build_info", "total_slots")]
        return size, model, server, self._changed_sampling(props)

    def sampling_defaults(self, from_model: Sampling) -> Sampling:
        """The model's defaults, without the settings for which the server has values of its own."""
        unset = dict.fromkeys(self._own_sampling)
        return structs.replace(from_model, **unset)

    async def image_fault(self, sample: Prompt) -> str:
        props = await self._props()
        modalities = props.get("modalities") or {}
        if modalities.get("vision"):
            return ""
        return "llama-server has no projector loaded. If the model has one, give it with --mmproj"

    def check_grammar(self, text: str, param: str) -> None:
        fault = _grammar_fault(text)
        if fault:
            raise unsupported(param, fault)

    async def adds_bos(self, bos: str) -> bool:
        if not await self._ids("a"):  # a proxy may lack /tokenize
            return await super().adds_bos(bos)
        return bool(await self._ids(""))

    async def tokenize(self, prompt: Prompt) -> list[int]:
        return await self._ids(await self.with_one_bos(prompt))

    async def detokenize(self, ids: list[int]) -> str:
        answer = await self.client.request_json("/detokenize", {"model": self.model, "tokens": ids}, may_load=True)
        return str(answer.get("content") or "")

    def generate(self, request: EngineRequest) -> AsyncGenerator[list[Delta], None]:
        if self._checkpoints and self._checkpoints.are_wanted:
            return self._checkpoints.generate(request, self.extra_body, super().generate)
        return super().generate(request)

    def open_stream(self, request: StreamRequest) -> AsyncGenerator[list[Delta], None]:
        stream = super().open_stream(request)
        if isinstance(request.body["prompt"], list):  # It is a request by ids.
            return self._fragments.restored(stream, request.body)
        return stream

    async def stream_request(self, request: EngineRequest) -> StreamRequest:
        if request.ids is None:
            return _with_progress(await super().stream_request(request), request)
        body = await self.body(request)
        body["prompt"] = request.ids
        body["return_tokens"] = True
        return _native_request(body, request)

    def with_prompt_ids(self, for_text: StreamRequest, request: EngineRequest, ids: TokenIds) -> StreamRequest:
        by_ids = super().with_prompt_ids(for_text, request, ids)
        if self._has_projector:  # Then /v1/completions takes only text.
            return _native_request(by_ids.body, request)
        return by_ids

    async def body(self, request: EngineRequest) -> Json:
        body = self.common_fields(request)
        body["prompt"] = await self.with_one_bos(request.prompt)
        body["preserved_tokens"] = _tokens_to_preserve(request.markers)
        if request.running_counts:
            body["timings_per_token"] = True
        match request.constraint:
            case Grammar(gbnf):
                body["grammar"] = gbnf
            case JsonSchema(schema) if b'"pattern"' in msgspec.json.encode(schema):
                # Its own converter fails on escapes such as \d, and some builds then drop the whole schema in silence.
                body["grammar"] = await answer_grammar(schema)
            case JsonSchema(schema):
                body["json_schema"] = schema
        return body

    async def image_request(self, request: EngineRequest) -> StreamRequest:
        body = await self.body(request)
        props = await self._props()
        marker = props.get("media_marker") or "<__media__>"  # it is new after every restart
        body["prompt"] = {
            "prompt_string": body["prompt"].replace(IMAGE_MARK, marker),
            "multimodal_data": [image.base64 for image in request.prompt.images],
        }
        return _native_request(body, request)

    def _changed_sampling(self, props: Json) -> tuple[str, ...]:
        params = _generation_settings(props).get("params") or {}
        changed = []
        for name, built_in in _BUILT_IN_SAMPLING.items():
            value = params.get(self.capabilities.renamed.get(name, name))
            if isinstance(value, int | float) and not math.isclose(value, built_in, abs_tol=1e-6):
                changed.append(name)
        return tuple(changed)

    async def _ids(self, text: str) -> list[int]:
        body = {"model": self.model, "content": text, "add_special": True}
        answer = await self.client.request_json("/tokenize", body, may_load=True)
        return answer.get("tokens") or []

    async def _props(self) -> Json:
        """The model's properties. In router mode, which gives each model a status, the request has to name it."""
        path = "/props"
        if self.listed.status and self.listed.owner == self.kind:
            path += "?" + urlencode({"model": self.model})
        return await self.client.request_json(path, may_load=True)


def is_llama_servers(props: Json) -> bool:
    """Whether an answer to /props comes from llama-server."""
    return "default_generation_settings" in props or "chat_template" in props


def _generation_settings(props: Json) -> Json:
    return props.get("default_generation_settings") or {}


def _native_request(body: Json, request: EngineRequest) -> StreamRequest:
    """A request to /completion. It changes `body`, which is one for /v1/completions."""
    body["response_fields"] = _NativeFrame.__struct_fields__  # or the last frame repeats the whole prompt
    del body["stream_options"]
    for name, native_name in _NATIVE_NAMES.items():
        if name in body:
            body[native_name] = body.pop(name)
    decode = partial(_native_delta, with_ids=request.ids is not None)
    return _with_progress(StreamRequest("/completion", body, decode, awaits_close=request.may_continue), request)


def _with_progress(prepared: StreamRequest, request: EngineRequest) -> StreamRequest:
    """Asks for reports of progress as well, if the request wants them."""
    if request.on_progress is None:
        return prepared
    body = prepared.body | {"return_progress": True}
    return structs.replace(prepared, body=body, decode=without_progress(prepared.decode, request.on_progress))


@lru_cache(maxsize=256)
def _tokens_to_preserve(markers: tuple[str, ...]) -> list[str]:
    """Each marker, and each part of one that may be a control token. llama.cpp skips any that is not one token."""
    tokens = set(markers)
    for marker in markers:
        for shape in _CONTROL_TOKEN_SHAPES:
            tokens.update(re.findall(shape, marker))
    return sorted(tokens)


def _grammar_fault(text: str) -> str:
    """What in a client's grammar would take llama-server down, or "". Build 9222 aborts or hangs on each of these."""
    if text.lstrip().startswith("%llguidance"):
        return "a %llguidance grammar aborts a llama-server that was built without it; use GBNF"
    depth = 0
    for found in _GRAMMAR_PIECE.finditer(text):
        check_time()
        piece = found[0]
        if piece == "(":
            depth += 1
        elif piece == ")":
            depth -= 1
        if not 0 <= depth <= _DEEPEST_NESTING:
            return f"its parentheses must be paired, and at most {_DEEPEST_NESTING} deep"
        if found["id"]:
            return "an unknown token id aborts llama-server; give the token's text instead"
        if found["most"] and int(found["least"]) > int(found["most"]):
            return "a repetition's least count is above its greatest"
        if piece.startswith('"') and _NUL.search(piece):
            return "a NUL character aborts llama-server"
    return ""


class _NativeFrame(Struct, gc=False):
    """The fields of a frame of /completion that the gateway reads."""

    content: str = ""
    tokens: list[int] | None = None
    stop: bool = False
    stop_type: str = ""
    tokens_evaluated: int = 0
    tokens_predicted: int = 0
    timings: Json | None = None
    completion_probabilities: list[Json] | None = None
    error: Any = None


_decode_native = msgspec.json.Decoder(_NativeFrame).decode


def _native_delta(data: bytes, *, with_ids: bool) -> Delta:
    frame = _decode_native(data)
    if frame.error:
        raise failures.from_reply(200, data)
    timings = frame.timings or {}
    counts = TokenCounts(frame.tokens_evaluated, timings.get("cache_n", 0), frame.tokens_predicted)
    if frame.stop and frame.stop_type == "limit":
        return Delta(frame.content or None, "length", counts)
    if frame.stop:
        return Delta(frame.content or None, "stop", counts)
    logprobs = None
    if frame.completion_probabilities:
        logprobs = LogprobReader().read({"content": frame.completion_probabilities}, "", final=False)
    if with_ids:
        return Delta(frame.content, None, counts, logprobs, frame.tokens)
    return Delta(frame.content, None, counts, logprobs)
