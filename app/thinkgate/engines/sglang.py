import json

from ..core.completion import EngineRequest
from ..core.constraints import Grammar, JsonSchema, Regex
from ..core.json import Json
from ..core.prompt import Prompt
from .base import ALL_SAMPLING, Engine, EngineCapabilities, running_usage
from .http import failures
from .own_fields import SGLANG

_KEPT_FROM_THE_PROMPT = 5  # its longest prompt is this much shorter than its longest prompt and reply together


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
    )
    _keeps_reserve = False

    async def discover(self) -> None:
        if self.listed.parent:  # it ignores a name that is not spelt so, and the base model answers
            self.model = f"{self.listed.parent}:{self.listed.id}"
        info = await self._model_info()
        self.model_path = info.get("tokenizer_path") or info.get("model_path") or self.model_path
        # Its cache may hold less than the model's context, and it never fills the context's last token.
        if longest_prompt := (await self.client.request_json("/server_info")).get("max_req_input_len"):
            self.context_size = longest_prompt + _KEPT_FROM_THE_PROMPT
        elif self.context_size:
            self.context_size -= 1

    async def fingerprint(self) -> object:
        """The listing and the model's path, which the listing lacks."""
        return await super().fingerprint(), await self._model_info()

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
        match request.constraint:
            case Grammar(gbnf):
                body["ebnf"] = gbnf
            case Regex(pattern):
                body["regex"] = pattern
            case JsonSchema(schema):
                body["json_schema"] = json.dumps(schema)
        return body

    async def count(self, prompt: Prompt) -> int | None:
        return len(await self._ids(prompt)) or await super().count(prompt)

    async def _ids(self, prompt: Prompt) -> list[int]:
        question = {"model": self.model, "prompt": prompt.text, "add_special_tokens": prompt.lacks_bos}
        return (await self.client.request_json("/tokenize", question)).get("tokens") or []

    async def _model_info(self) -> Json:
        return await self.client.request_json("/model_info") or await self.client.request_json("/get_model_info")
