from ..core.completion import EngineRequest
from ..core.constraints import JsonSchema
from ..core.json import Json
from ..core.prompt import Prompt
from .base import ALL_SAMPLING, KEEP_SPECIAL_TOKENS, Engine, EngineCapabilities, running_usage


class Vllm(Engine):
    """vLLM's OpenAI-compatible server."""

    kind = "vllm"
    # Every release takes a top_k of -1; only later ones take 0.
    capabilities = EngineCapabilities(ALL_SAMPLING, top_k_off=-1, constraints=(JsonSchema,), logprobs=True)

    async def body(self, request: EngineRequest) -> Json:
        body = self.common_fields(request) | KEEP_SPECIAL_TOKENS | running_usage(request)
        body["add_special_tokens"] = request.prompt.lacks_bos
        # The default is 16 tokens. The whole context is accepted, and reduced to the room left; more is refused.
        body["max_tokens"] = min(filter(None, (request.max_tokens, self.context_size)), default=4096)
        match request.constraint:
            case JsonSchema(schema):
                body["response_format"] = {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}
        return body

    async def count(self, prompt: Prompt) -> int | None:
        question = {"model": self.model, "prompt": prompt.text, "add_special_tokens": prompt.lacks_bos}
        return (await self.client.request_json("/tokenize", question)).get("count") or await super().count(prompt)
