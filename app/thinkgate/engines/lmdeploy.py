"""LMDeploy's /v1/completions can neither constrain nor count as it goes, so a request takes the best of three routes.

/v1/chat/completions, given ids   does everything, but only on a server with no reasoning parser
/generate                         counts, but takes no seed, adapter or constraint
/v1/completions                   is what is left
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
from .frames import GENERATE, GenerateDecoder
from .own_fields import LMDEPLOY

_RAW_CHAT: Json = {"messages": [], "tool_choice": "none", "return_token_ids": True}  # "none" turns a tool parser off
_NO_LIMIT = 2**24  # /generate needs a number, and lowers it to the room that is left
# Given ids, it only repeats the token that stands for a patch of the image. Some templates leave more to the processor.
_IMAGE_PLACEHOLDERS = {
    "<start_of_image>": "\n\n<start_of_image><image_soft_token><end_of_image>\n\n",
    "<IMG_CONTEXT>": "<img><IMG_CONTEXT></img>",
    "<image>": "<img><IMG_CONTEXT></img>",
}


class Lmdeploy(Engine):
    """LMDeploy's api_server."""

    kind = "lmdeploy"
    # It accepts the other penalties, but they have no effect.
    capabilities = EngineCapabilities(
        ("temperature", "top_p", "seed", "top_k", "min_p", "repetition_penalty"),
        own_fields=LMDEPLOY,
        reduces_limit=True,
        image_placeholders=_IMAGE_PLACEHOLDERS,
    )
    image_advice = (
        "If the model does see: LMDeploy places some models' images in a raw prompt only with --backend pytorch, "
        "and others not at all, such as Llama 4's. vLLM and SGLang do"
    )
    _route = ""  # the best one that this server has
    _reads_sampling = False  # from the model's file, or from its operator's --generation-config

    async def discover(self) -> None:
        """Tries the two better routes with one token each, since nothing else says whether it runs a parser."""
        self._reads_sampling = await self._leaves_temperature_open()
        if not (ids := await self._ids(Prompt((Rendered("Hello"),)))):
            return
        reply = await self._try(CHAT, _RAW_CHAT | {"model": self.model, "input_ids": ids})
        usage = reply.get("usage") or {}
        # An early release ignores the ids. Only a parser counts reasoning tokens.
        if usage.get("prompt_tokens") == len(ids) and not usage.get("completion_tokens_details"):
            self._route, self.capabilities = CHAT, replace(self.capabilities, constraints=(JsonSchema, Regex))
        elif not self.listed.parent and "meta_info" in await self._try(GENERATE, {"input_ids": ids}):
            self._route = GENERATE

    def sampling_defaults(self, from_model: Sampling) -> Sampling:
        if self._reads_sampling:
            return Sampling()
        return from_model

    def check(self, request: Request) -> None:
        super().check(request)
        if request.other_fields.get("min_new_tokens") and self._route != CHAT:
            raise unsupported("min_new_tokens", "LMDeploy has it only on a route that a reasoning parser takes over")
        if request.sampling.seed is not None and self._route != CHAT and request.has_images:
            raise unsupported("seed", "LMDeploy takes it beside an image only if it runs no reasoning parser")

    async def stream_request(self, request: EngineRequest) -> StreamRequest:
        if self._route == CHAT:
            return await self._to_chat(request)
        if self._route == GENERATE and request.sampling.seed is None and request.running_counts:
            return await self._to_generate(request)
        return await super().stream_request(request)

    async def image_request(self, request: EngineRequest) -> StreamRequest:
        if not self._route:
            raise unsupported("image", "this LMDeploy is too old for one, or has a reasoning parser and an adapter")
        sent = await (self._to_chat(request) if self._route == CHAT else self._to_generate(request))
        return structs.replace(sent, body=sent.body | {"image_data": [image.url for image in request.prompt.images]})

    async def body(self, request: EngineRequest) -> Json:
        # It removes a doubled BOS itself. A null limit means none, where leaving it out once meant 16.
        body = self.common_fields(request) | KEEP_SPECIAL_TOKENS | {"max_tokens": request.max_tokens}
        match request.constraint:
            case Regex(pattern):
                body["response_format"] = {"type": "regex_schema", "regex_schema": pattern}
            case JsonSchema(schema):
                body["response_format"] = {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}
        return body

    async def tokenized_length(self, prompt: Prompt) -> int | None:
        return len(await self._ids(prompt))

    async def _to_chat(self, request: EngineRequest) -> StreamRequest:
        body, ids = await self.body(request), await self._ids(request.prompt)
        del body["prompt"]
        decoder = ChatDecoder(prompt_tokens=0 if request.prompt.images else len(ids))
        return StreamRequest(CHAT, body | _RAW_CHAT | {"input_ids": ids}, decoder.decode)

    async def _to_generate(self, request: EngineRequest) -> StreamRequest:
        body = await self.body(request) | {"max_tokens": request.max_tokens or _NO_LIMIT}
        del body["model"], body["stream_options"]
        if request.prompt.images:  # given text, it adds placeholders of its own, wherever it likes
            del body["prompt"]
            body["input_ids"] = await self._ids(request.prompt)
        return StreamRequest(GENERATE, body, GenerateDecoder().decode)

    async def _ids(self, prompt: Prompt) -> list[int]:
        answer = await self.client.request_json("/v1/encode", {"input": prompt.text, "add_bos": True})
        return answer.get("input_ids") or []

    async def _leaves_temperature_open(self) -> bool:
        """Releases that read no file of defaults have a fixed temperature in their schema of a request."""
        with suppress(ApiError, KeyError, TypeError, AttributeError):
            schemas = (await self.client.request_json("/openapi.json"))["components"]["schemas"]
            return schemas["CompletionRequest"]["properties"]["temperature"].get("default") is None
        return False

    async def _try(self, path: str, body: Json) -> Json:
        try:
            return await self.client.request_json(path, body | {"max_tokens": 1})
        except ApiError as error:
            if error.code != "engine_error":
                raise
            return {}
