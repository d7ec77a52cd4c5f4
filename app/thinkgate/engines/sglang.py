import json
import re

from ..core.completion import EngineRequest
from ..core.constraints import JsonSchema
from ..core.errors import ApiError
from ..core.json import Json
from .base import ALL_SAMPLING, Engine, EngineCapabilities, running_usage


class Sglang(Engine):
    """SGLang's server."""

    kind = "sglang"
    capabilities = EngineCapabilities(ALL_SAMPLING, top_k_off=-1, constraints=(JsonSchema,), logprobs=True)

    async def discover(self) -> None:
        info = await self.client.request_json("/model_info") or await self.client.request_json("/get_model_info")
        self.model_path = info.get("tokenizer_path") or info.get("model_path") or self.model
        # Its cache may hold less than the model's context.
        self.context_size = (await self.client.request_json("/server_info")).get("max_req_len") or self.context_size

    async def body(self, request: EngineRequest) -> Json:
        # Only ids avoid a second BOS. They also give the length, and the limit has to fit in what is left.
        prompt = request.prompt
        question = {"model": self.model, "prompt": prompt.text, "add_special_tokens": prompt.lacks_bos}
        ids = (await self.client.request_json("/tokenize", question)).get("tokens")
        room = max((self.context_size or 4096) - len(ids or ()), 1)
        body = self.common_fields(request) | running_usage(request) | {"skip_special_tokens": False}
        body |= {"prompt": ids or await self.with_one_bos(prompt), "max_tokens": min(request.max_tokens or room, room)}
        match request.constraint:
            case JsonSchema(schema):
                body["json_schema"] = json.dumps(schema)
        return body

    async def second_try(self, request: EngineRequest, body: Json, overflow: ApiError) -> Json | None:
        """A body with a smaller limit. SGLang may reserve tokens of its own, and its refusal shows how many."""
        sizes = re.search(r"context length is (\d+) tokens.*total of (\d+) tokens", overflow.message)
        room = body["max_tokens"] - (int(sizes[2]) - int(sizes[1])) - 1 if sizes else 0
        return body | {"max_tokens": room} if 0 < room < body["max_tokens"] else None
