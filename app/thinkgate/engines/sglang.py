import json
import re
from contextlib import suppress

import msgspec

from ..core.completion import EngineRequest
from ..core.errors import unsupported
from ..core.json import Json
from ..core.prompt import Prompt
from ..core.request import Grammar, JsonSchema, Regex, Request, Sampling
from . import failures
from .base import ALL_SAMPLING, Engine, EngineCapabilities, running_usage
from .client import StreamRequest
from .frames import GENERATE, GenerateDecoder
from .own_fields import SGLANG

_KEPT_FROM_THE_PROMPT = 5  # its longest prompt is this much shorter than its longest prompt and reply together
_IN_SAMPLING = {"seed": "sampling_seed", "max_tokens": "max_new_tokens", "min_tokens": "min_new_tokens"}
_BESIDE_SAMPLING = (
    *("stream", "lora_path", "priority", "cache_salt", "extra_key", "session_id", "custom_logit_processor"),
    *("images_config", "mm_processor_kwargs", "max_dynamic_patch", "min_dynamic_patch"),
    *("bootstrap_host", "bootstrap_port", "bootstrap_room", "routed_dp_rank", "disagg_prefill_dp_rank"),
)


class Sglang(Engine):
    """SGLang's server."""

    kind = "sglang"
    capabilities = EngineCapabilities(
        ALL_SAMPLING,
        top_k_off=-1,
        own_fields=SGLANG,
        constraints=(JsonSchema, Grammar, Regex),
        logprobs=True,
        hidden_reserve=64,  # for speculative decoding
        max_breaks=4,
        cache_salts=("cache_salt", "extra_key"),  # earlier releases have only the second on /generate
    )
    _keeps_reserve = _sends_deltas = False
    _ignores_models_sampling = False
    _preferred_sampling = Sampling()

    async def discover(self) -> None:
        if self.listed.parent:  # it ignores a name that is not spelt so, and the base model answers
            self.model = f"{self.listed.parent}:{self.listed.id}"
        info = await self._model_info()
        self.model_path = info.get("tokenizer_path") or info.get("model_path") or self.model_path
        server = await self.client.request_json("/server_info")
        self._sends_deltas = bool(server.get("incremental_streaming_output"))
        self._read_operators_settings(server)
        # 0.5.10 takes a salt, and loses it on the way to its scheduler.
        self.divides_cache = bool(re.match(r"[1-9]", str(server.get("version"))))
        # Its cache may hold less than the model's context, and it never fills the context's last token.
        if longest_prompt := server.get("max_req_input_len"):
            self.context_size = longest_prompt + _KEPT_FROM_THE_PROMPT
        elif self.context_size:
            self.context_size -= 1

    async def fingerprint(self) -> object:
        """The listing and the model's path, which the listing lacks."""
        return await super().fingerprint(), await self._model_info()

    def sampling_defaults(self, from_model: Sampling) -> Sampling:
        """Its raw route reads neither the model's file nor its operator's settings, so both have to be sent."""
        if self._ignores_models_sampling:
            return self._preferred_sampling
        return self._preferred_sampling.over(from_model)

    def check(self, request: Request) -> None:
        super().check(request)
        if request.logprobs is not None and request.has_images:
            raise unsupported(
                "logprobs", "SGLang's route for images gives them in a form that the gateway does not read"
            )

    def note_lowered_limit(self) -> None:
        self._keeps_reserve = True

    async def body(self, request: EngineRequest) -> Json:
        # Only ids avoid a second BOS. They also give the length, and the limit has to fit in what is left.
        ids = await self._ids(request.prompt)
        limit = request.max_tokens or self.context_size or 4096
        if self.context_size and ids:
            if len(ids) >= self.context_size:
                raise failures.overflow(f"the prompt has {len(ids)} tokens, and the context {self.context_size}")
            room = self.context_size - len(ids) - self._keeps_reserve * self.capabilities.hidden_reserve
            limit = max(min(limit, room), 1)
        body = self.common_fields(request) | running_usage(request) | {"skip_special_tokens": False}
        body |= {"prompt": ids or await self.with_one_bos(request.prompt), "max_tokens": limit}
        return body | _constraint_fields(request)

    async def image_fault(self, sample: Prompt) -> str:
        """It has to be asked, since a model that cannot see would answer as if there were no image."""
        sees = (await self._model_info()).get("has_image_understanding")
        if sees:
            return ""
        return "SGLang says that it does not understand them. Some models see only with --enable-multimodal"

    async def image_request(self, request: EngineRequest) -> StreamRequest:
        fields = self.extra_body | self.common_fields(request) | _constraint_fields(request)
        fields |= {"skip_special_tokens": False, "max_tokens": await self._limit_with_images(request)}
        del fields["model"], fields["prompt"], fields["stream_options"]
        body = {name: fields.pop(name) for name in _BESIDE_SAMPLING if name in fields}
        body["sampling_params"] = {_IN_SAMPLING.get(name, name): value for name, value in fields.items()}
        body |= {"text": request.prompt.text, "image_data": [image.url for image in request.prompt.images]}
        if self.listed.parent:
            body["lora_path"] = self.listed.id
        if "cache_salt" in body:  # earlier releases have only this on /generate
            body["extra_key"] = f"{body['cache_salt']}{body.get('extra_key', '')}"
        return StreamRequest(GENERATE, body, GenerateDecoder(cumulative=not self._sends_deltas).decode)

    async def tokenized_length(self, prompt: Prompt) -> int | None:
        return len(await self._ids(prompt))

    def _read_operators_settings(self, server: Json) -> None:
        named = server.get("chat_template") or server.get("hf_chat_template_name")
        if named and named != "default":
            self.template_setting = str(named)
        self.template_kwargs = server.get("default_chat_template_kwargs") or {}
        self._ignores_models_sampling = server.get("sampling_defaults") == "openai"
        with suppress(msgspec.ValidationError):  # there are none
            self._preferred_sampling = msgspec.convert(server.get("preferred_sampling_params"), Sampling)

    async def _limit_with_images(self, request: EngineRequest) -> int | None:
        """None stands for the rest of the context here. A number has to fit, and only the engine can count an image."""
        limit, size = request.max_tokens, self.context_size
        if not (limit and size) or limit == 1 or limit + request.prompt.most_tokens < size:
            return limit
        room = size - self.capabilities.hidden_reserve - (await self.count(request.prompt) or 0)
        return limit if limit < room else None

    async def _ids(self, prompt: Prompt) -> list[int]:
        question = {"model": self.model, "prompt": prompt.text, "add_special_tokens": prompt.lacks_bos}
        return (await self.client.request_json("/tokenize", question)).get("tokens") or []

    async def _model_info(self) -> Json:
        return await self.client.request_json("/model_info") or await self.client.request_json("/get_model_info")


def _constraint_fields(request: EngineRequest) -> Json:
    match request.constraint:
        case Grammar(gbnf):
            return {"ebnf": gbnf}
        case Regex(pattern):
            return {"regex": pattern}
        case JsonSchema(schema):
            return {"json_schema": json.dumps(schema)}
    return {}
