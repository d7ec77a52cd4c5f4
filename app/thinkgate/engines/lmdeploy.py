"""LMDeploy's api_server.

Its /v1/completions can neither constrain nor count as it goes, so a request takes the best of three routes:

    /v1/chat/completions, given ids   does everything, but only on a server with no reasoning parser
    /generate                         counts, but takes no seed, adapter or constraint
    /v1/completions                   is what is left

Nothing says whether a server runs a parser, so discovery tries the first two routes, with one token each.
"""

from contextlib import suppress
from dataclasses import replace

from msgspec import structs

from ..core.completion import EngineRequest
from ..core.errors import ApiError, unsupported
from ..core.json import Json
from ..core.prompt import Prompt, Rendered
from ..core.request import JsonSchema, Regex, Request, Sampling
from .base import KEEP_SPECIAL_TOKENS, Engine, EngineCapabilities
from .chat_route import CHAT, ChatDecoder
from .client import StreamRequest
from .exact_ids import no_ids
from .frames import GENERATE, GenerateDecoder
from .own_fields import LMDEPLOY

_RAW_CHAT: Json = {"messages": [], "tool_choice": "none", "return_token_ids": True}  # "none" turns a tool parser off
_NO_LIMIT = 2**24  # /generate needs a number, and lowers it to the room that is left

# Given ids, it only repeats the token that stands for a patch of the image. Some templates print less than the model
# needs and leave the rest to the image processor, so the gateway writes it.
_IMAGE_PLACEHOLDERS = {
    "<start_of_image>": "\n\n<start_of_image><image_soft_token><end_of_image>\n\n",
    "<IMG_CONTEXT>": "<img><IMG_CONTEXT></img>",
    "<image>": "<img><IMG_CONTEXT></img>",
}


class Lmdeploy(Engine):
    """A model on LMDeploy."""

    kind = "lmdeploy"
    capabilities = EngineCapabilities(
        # It accepts the other penalties, but they have no effect.
        ("temperature", "top_p", "seed", "top_k", "min_p", "repetition_penalty"),
        own_fields=LMDEPLOY,
        gives_ids=True,
        reduces_limit=True,
        image_placeholders=_IMAGE_PLACEHOLDERS,
    )
    image_advice = (
        "If the model does see: LMDeploy places some models' images in a raw prompt only with --backend pytorch, "
        "and others not at all, such as Llama 4's. vLLM and SGLang do"
    )

    _best_route = ""  # CHAT or GENERATE, or empty if it has neither
    _reads_sampling = False  # from the model's file, or from its operator's --generation-config

    async def discover(self) -> None:
        self._reads_sampling = await self._has_no_fixed_temperature()
        ids = await self.tokenize(Prompt((Rendered("Hello"),)))
        if not ids:
            return
        if await self._has_raw_chat_route(ids):
            self._best_route = CHAT
            self.capabilities = replace(self.capabilities, constraints=(JsonSchema, Regex))
        elif not self.listed.parent:
            reply = await self._try_one_token(GENERATE, {"input_ids": ids})
            if "meta_info" in reply:
                self._best_route = GENERATE

    def sampling_defaults(self, from_model: Sampling) -> Sampling:
        if self._reads_sampling:
            return Sampling()
        return from_model

    def check(self, request: Request) -> None:
        super().check(request)
        if self._best_route == CHAT:
            return
        if request.returns_ids:
            raise no_ids("the gateway reads LMDeploy's from its chat route, which needs it to run no reasoning parser")
        if request.other_fields.get("min_new_tokens"):
            raise unsupported("min_new_tokens", "LMDeploy has it only on a route that a reasoning parser takes over")
        if request.sampling.seed is not None and request.has_images:
            raise unsupported("seed", "LMDeploy takes it beside an image only if it runs no reasoning parser")

    async def tokenize(self, prompt: Prompt) -> list[int]:
        answer = await self.client.request_json("/v1/encode", {"input": prompt.text, "add_bos": True})
        return answer.get("input_ids") or []

    async def stream_request(self, request: EngineRequest) -> StreamRequest:
        if self._best_route == CHAT:
            return await self._chat_request(request)
        if self._best_route == GENERATE and request.sampling.seed is None and request.running_counts:
            return await self._generate_request(request)
        return await super().stream_request(request)

    async def image_request(self, request: EngineRequest) -> StreamRequest:
        if self._best_route == CHAT:
            for_text = await self._chat_request(request)
        elif self._best_route == GENERATE:
            for_text = await self._generate_request(request)
        else:
            raise unsupported("image", "this LMDeploy is too old for one, or has a reasoning parser and an adapter")
        images = [image.url for image in request.prompt.images]
        return structs.replace(for_text, body=for_text.body | {"image_data": images})

    async def body(self, request: EngineRequest) -> Json:
        """The prompt is sent as it is, since LMDeploy removes a doubled BOS itself."""
        body = self.common_fields(request) | KEEP_SPECIAL_TOKENS
        body["max_tokens"] = request.max_tokens  # null means no limit, where some releases take no field to mean 16
        match request.constraint:
            case Regex(pattern):
                body["response_format"] = {"type": "regex_schema", "regex_schema": pattern}
            case JsonSchema(schema):
                body["response_format"] = {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}
        return body

    async def _chat_request(self, request: EngineRequest) -> StreamRequest:
        body = await self.body(request) | _RAW_CHAT
        ids = await self.ids_of_request(request)
        del body["prompt"]
        body["input_ids"] = ids.as_json()
        prompt_tokens = ids.count
        if request.prompt.images:  # only the engine can count those
            prompt_tokens = 0
        with_ids = request.ids is not None
        if with_ids:
            body["include_stop_str_in_output"] = True  # or the end token is left out
        return StreamRequest(CHAT, body, ChatDecoder(prompt_tokens=prompt_tokens, with_ids=with_ids).decode)

    async def _generate_request(self, request: EngineRequest) -> StreamRequest:
        body = await self.body(request)
        body["max_tokens"] = request.max_tokens or _NO_LIMIT
        del body["model"], body["stream_options"]
        if request.prompt.images:  # given text, it adds placeholders of its own, wherever it likes
            del body["prompt"]
            body["input_ids"] = await self.prompt_ids(request.prompt)
        return StreamRequest(GENERATE, body, GenerateDecoder().decode)

    async def _has_no_fixed_temperature(self) -> bool:
        """Releases that read no file of defaults have a fixed temperature in their schema of a request."""
        with suppress(ApiError, KeyError, TypeError, AttributeError):
            openapi = await self.client.request_json("/openapi.json")
            fields = openapi["components"]["schemas"]["CompletionRequest"]["properties"]
            return fields["temperature"].get("default") is None
        return False

    async def _has_raw_chat_route(self, ids: list[int]) -> bool:
        reply = await self._try_one_token(CHAT, _RAW_CHAT | {"model": self.model, "input_ids": ids})
        usage = reply.get("usage") or {}
        reads_ids = usage.get("prompt_tokens") == len(ids)  # an early release ignores them
        has_parser = bool(usage.get("completion_tokens_details"))  # only a parser counts reasoning tokens
        return reads_ids and not has_parser

    async def _try_one_token(self, path: str, body: Json) -> Json:
        """The route's reply, or {} if the route is missing or fails."""
        try:
            return await self.client.request_json(path, body | {"max_tokens": 1})
        except ApiError as error:
            if error.code != "engine_error":
                raise
            return {}
