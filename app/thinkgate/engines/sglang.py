"""SGLang's server.

- It is sent token ids from its own /tokenize, which is the only way to avoid a second BOS.
- It refuses a token limit that does not fit beside the prompt, so the gateway works out the room that is left.
- Its raw route reads neither the model's sampling defaults nor its operator's, so both have to be sent.
- An adapter's name has to be spelt "base:adapter". It ignores any other spelling, and the base model answers.
- Images go through /generate, which has its own names for the fields.
"""

import json
import re
from contextlib import suppress
from functools import partial

import msgspec

from thinkgate_parsers.integration import GrammarForm

from ..core.completion import EngineRequest
from ..core.deadline import check_time
from ..core.errors import unsupported
from ..core.json import Json
from ..core.limits import offload
from ..core.prompt import Prompt, Rendered
from ..core.request import Grammar, JsonSchema, Regex, Request, Sampling, StructuralTag
from . import failures
from .base import ALL_SAMPLING, DEFAULT_LIMIT, Engine, EngineCapabilities, running_usage
from .client import StreamRequest
from .frames import GENERATE, GenerateDecoder
from .own_fields import SGLANG

_KEPT_FROM_THE_PROMPT = 5  # its longest prompt is this much shorter than its longest prompt and reply together
_SINCE_VERSION_1 = re.compile(r"[1-9]")

# On /generate, these fields stand at the top of the body. All others go in `sampling_params`, some under other names.
_TOP_LEVEL_FIELDS = (
    *("stream", "lora_path", "priority", "cache_salt", "extra_key", "session_id", "custom_logit_processor"),
    *("images_config", "mm_processor_kwargs", "max_dynamic_patch", "min_dynamic_patch"),
    *("bootstrap_host", "bootstrap_port", "bootstrap_room", "routed_dp_rank", "disagg_prefill_dp_rank"),
)
_NAMES_IN_SAMPLING_PARAMS = {"seed": "sampling_seed", "max_tokens": "max_new_tokens", "min_tokens": "min_new_tokens"}
_SCORES_OF_THE_PROMPT = {"return_logprob": True, "logprob_start_len": 0, "return_text_in_logprobs": True}

_Score = tuple[float | None, int, str]  # a token's log probability, id and text


class Sglang(Engine):
    """A model on SGLang."""

    kind = "sglang"
    capabilities = EngineCapabilities(
        ALL_SAMPLING,
        top_k_off=-1,
        own_fields=SGLANG,
        constraints=(JsonSchema, Grammar, Regex),
        grammar_forms=(GrammarForm.STRUCTURAL_TAG, GrammarForm.XGRAMMAR_GBNF),
        logprobs=True,
        prompt_logprobs=True,
        gives_ids=True,
        completes_ids=True,
        hidden_reserve=64,  # for speculative decoding
        max_breaks=4,
        cache_salts=("cache_salt", "extra_key"),  # earlier releases have only the second on /generate
    )
    backend_advice = "Start SGLang with --grammar-backend xgrammar"

    _keeps_reserve = False  # it has refused a limit that reached into the hidden reserve
    _sends_deltas = False  # a frame of /generate has only the new text
    _ignores_models_sampling = False
    _preferred_sampling = Sampling()

    async def discover(self) -> None:
        if self.listed.parent:
            self.model = f"{self.listed.parent}:{self.listed.id}"
        info = await self._model_info()
        self.model_path = info.get("tokenizer_path") or info.get("model_path") or self.model_path

        server = await self.client.request_json("/server_info")
        self._sends_deltas = bool(server.get("incremental_streaming_output"))
        self._read_operators_settings(server)
        # 0.5.10 takes a salt, and loses it on the way to its scheduler.
        self.divides_cache = bool(_SINCE_VERSION_1.match(str(server.get("version"))))
        # Its cache may hold less than the model's context, and it never fills the context's last token.
        longest_prompt = server.get("max_req_input_len")
        if longest_prompt:
            self.context_size = longest_prompt + _KEPT_FROM_THE_PROMPT
        elif self.context_size:
            self.context_size -= 1

    async def fingerprint(self) -> object:
        """The listing and the model's path, which the listing lacks."""
        listing = await super().fingerprint()
        return listing, await self._model_info()

    def sampling_defaults(self, from_model: Sampling) -> Sampling:
        if self._ignores_models_sampling:
            return self._preferred_sampling
        return self._preferred_sampling.over(from_model)

    async def image_fault(self, sample: Prompt) -> str:
        """It has to be asked, since a model that cannot see would answer as if there were no image."""
        info = await self._model_info()
        if info.get("has_image_understanding"):
            return ""
        return "SGLang says that it does not understand them. Some models see only with --enable-multimodal"

    def check(self, request: Request) -> None:
        super().check(request)
        if request.logprobs is not None and request.has_images:
            why = "SGLang's route for images gives them in a form that the gateway does not read"
            raise unsupported("logprobs", why)

    async def tokenize(self, prompt: Prompt) -> list[int]:
        body = {"model": self.model, "prompt": prompt.text, "add_special_tokens": prompt.lacks_bos}
        answer = await self.client.request_json("/tokenize", body)
        return answer.get("tokens") or []

    async def detokenize(self, ids: list[int]) -> str:
        body = {"model": self.model, "tokens": ids, "skip_special_tokens": False}
        answer = await self.client.request_json("/detokenize", body)
        return str(answer.get("text") or "")

    async def score_prompt(self, request: EngineRequest, alternatives: int) -> list[Json | None]:
        body = self._generate_body(self.extra_body | self.common_fields(request))
        body["stream"] = False
        body["input_ids"] = request.ids
        body["top_logprobs_num"] = alternatives
        answer = await self.request_scores(GENERATE, body | _SCORES_OF_THE_PROMPT)
        meta = answer.get("meta_info") or {}
        tokens = meta.get("input_token_logprobs") or []
        likeliest = meta.get("input_top_logprobs") or [None] * len(tokens)
        return await offload(0, partial(_in_vllms_shape, tokens, likeliest))

    async def adds_bos(self, bos: str) -> bool:
        """It reads the text of a prompt as /tokenize does when that is told to add special tokens."""
        ids = await self.tokenize(Prompt((Rendered(bos),), lacks_bos=True))
        if ids:
            return len(ids) > 1
        return await super().adds_bos(bos)

    def note_lowered_limit(self) -> None:
        self._keeps_reserve = True

    async def body(self, request: EngineRequest) -> Json:
        ids = await self.ids_of_request(request)
        limit = self._limit(request, ids.count)
        body = self.common_fields(request) | running_usage(request)
        body["skip_special_tokens"] = False
        if ids.count and not self.wants_text:  # a router may lack /tokenize
            body["prompt"] = ids.as_json()
        else:
            body["prompt"] = await self.with_one_bos(request.prompt)
        body["max_tokens"] = limit
        if isinstance(request.constraint, StructuralTag):  # only /generate has a field of its own for that
            return body | {"response_format": json.loads(request.constraint.json)}
        return body | _constraint_fields(request)

    async def image_request(self, request: EngineRequest) -> StreamRequest:
        fields = self.extra_body | self.common_fields(request) | _constraint_fields(request)
        fields["skip_special_tokens"] = False
        fields["max_tokens"] = await self._limit_with_images(request)
        body = self._generate_body(fields)
        body["text"] = request.prompt.text
        body["image_data"] = [image.url for image in request.prompt.images]
        return StreamRequest(GENERATE, body, GenerateDecoder(cumulative=not self._sends_deltas).decode)

    def _generate_body(self, fields: Json) -> Json:
        """The body for /generate, but for its prompt. It takes apart `fields`, which are those of /v1/completions."""
        del fields["model"], fields["prompt"], fields["stream_options"]
        body = {name: fields.pop(name) for name in _TOP_LEVEL_FIELDS if name in fields}
        body["sampling_params"] = {_NAMES_IN_SAMPLING_PARAMS.get(name, name): value for name, value in fields.items()}
        if self.listed.parent:
            body["lora_path"] = self.listed.id
        if "cache_salt" in body:  # earlier releases have only `extra_key` on /generate
            body["extra_key"] = f"{body['cache_salt']}{body.get('extra_key', '')}"
        return body

    def _read_operators_settings(self, server: Json) -> None:
        template = server.get("chat_template") or server.get("hf_chat_template_name")
        if template and template != "default":
            self.template_setting = str(template)
        self.template_kwargs = server.get("default_chat_template_kwargs") or {}
        self._ignores_models_sampling = server.get("sampling_defaults") == "openai"
        with suppress(msgspec.ValidationError):  # there are none
            self._preferred_sampling = msgspec.convert(server.get("preferred_sampling_params"), Sampling)

    def _limit(self, request: EngineRequest, length: int) -> int:
        """A token limit that fits beside a prompt of this length, which is 0 if it is not known."""
        size = self.context_size
        limit = request.max_tokens or size or DEFAULT_LIMIT
        if not size or not length:
            return limit
        if length >= size:
            raise failures.overflow(f"the prompt has {length} tokens, and the context {size}")
        room = size - length
        if self._keeps_reserve:
            room -= self.capabilities.hidden_reserve
        return max(min(limit, room), 1)

    async def _limit_with_images(self, request: EngineRequest) -> int | None:
        """The token limit for /generate, where None stands for the rest of the context.

        A number has to fit, and only the engine can count an image.
        """
        limit = request.max_tokens
        size = self.context_size
        if not limit or not size or limit == 1:
            return limit
        if limit + request.prompt.most_tokens < size:  # it is certain to fit
            return limit
        length = await self.count(request.prompt) or 0
        if limit < size - self.capabilities.hidden_reserve - length:
            return limit
        return None

    async def _model_info(self) -> Json:
        info = await self.client.request_json("/model_info")
        return info or await self.client.request_json("/get_model_info")


def _in_vllms_shape(tokens: list[_Score], likeliest: list[list[_Score] | None]) -> list[Json | None]:
    """A prompt's log probabilities. SGLang gives no ranks, so a token has one only if it is among the likeliest."""
    places: list[Json | None] = []
    for (logprob, token, text), alternatives in zip(tokens, likeliest, strict=False):
        check_time()
        if not places:  # Nothing comes before the first token.
            places.append(None)
            continue
        place = {str(token): {"logprob": logprob, "rank": None, "decoded_token": text}}
        for rank, (logprob, token, text) in enumerate(alternatives or (), 1):
            place[str(token)] = {"logprob": logprob, "rank": rank, "decoded_token": text}
        places.append(place)
    return places


def _constraint_fields(request: EngineRequest) -> Json:
    match request.constraint:
        case Grammar(gbnf):
            return {"ebnf": gbnf}
        case StructuralTag(tag):
            return {"structural_tag": tag}
        case Regex(pattern):
            return {"regex": pattern}
        case JsonSchema(schema):
            return {"json_schema": json.dumps(schema)}
    return {}
