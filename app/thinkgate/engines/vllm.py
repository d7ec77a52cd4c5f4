from ..core.request import Json
from .base import ALL_SAMPLING, KEEP_SPECIAL_TOKENS, Engine, EngineRequest, running_usage, same_names


class Vllm(Engine):
    kind = "vllm"
    sampling_names = same_names(*ALL_SAMPLING)
    top_k_off = -1  # every release takes this; only later ones take 0
    constrains = has_logprobs = True

    async def body(self, request: EngineRequest) -> Json:
        body = (
            self.common(request)
            | KEEP_SPECIAL_TOKENS
            | running_usage(request)
            | {"add_special_tokens": request.wants_bos}
        )
        # The default is 16 tokens. The whole context is accepted, and reduced to the room left; more is refused.
        body["max_tokens"] = min(filter(None, (request.max_tokens, self.context_size)), default=4096)
        if request.schema is not None:
            body["response_format"] = {
                "type": "json_schema",
                "json_schema": {"name": "reply", "schema": request.schema},
            }
        return body

    async def count(self, request: EngineRequest) -> int:
        question = {"model": self.model, "prompt": request.prompt, "add_special_tokens": request.wants_bos}
        return int((await self.client.request_json("/tokenize", question)).get("count") or await super().count(request))
