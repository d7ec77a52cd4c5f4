"""TensorRT-LLM's server.

- It refuses any field that it does not know, and null in most that it does. So a body holds only what is needed.
- It does not publish its context size, but it lowers a token limit that does not fit.
- Every kind of constraint goes in `response_format`.
- Images go through its chat route.
"""

from ..core.completion import EngineRequest
from ..core.json import Json
from ..core.prompt import Prompt
from ..core.request import Grammar, JsonSchema, Regex
from .base import ALL_SAMPLING, KEEP_SPECIAL_TOKENS, EngineCapabilities, running_usage
from .chat_route import ImagesThroughChat
from .listing import ListedModel
from .own_fields import TRTLLM


class Trtllm(ImagesThroughChat):
    """A model on TensorRT-LLM."""

    kind = "trtllm"
    capabilities = EngineCapabilities(
        ALL_SAMPLING,
        own_fields=TRTLLM,
        constraints=(JsonSchema, Grammar, Regex),
        logprobs=True,
        reduces_limit=True,
    )
    image_advice = "For images, TRT-LLM needs --allow_request_chat_template, and no reasoning parser"

    @classmethod
    def recognises(cls, listed: ListedModel) -> bool:
        return listed.owner == "tensorrt_llm"

    async def body(self, request: EngineRequest) -> Json:
        body = self.common_fields(request) | KEEP_SPECIAL_TOKENS | running_usage(request)
        body["add_special_tokens"] = request.prompt.lacks_bos
        match request.constraint:
            case Grammar(gbnf):
                body["response_format"] = {"type": "ebnf", "ebnf": gbnf}
            case Regex(pattern):
                body["response_format"] = {"type": "regex", "regex": pattern}
            case JsonSchema(schema):
                body["response_format"] = {"type": "json", "schema": schema}  # type json_schema may lose its schema
        return body

    async def tokenized_length(self, prompt: Prompt) -> int | None:
        text = prompt.text.removeprefix(prompt.bos)
        answer = await self.client.request_json("/_internal/tokenize", {"prompt": text})
        return answer.get("count")
