from ..core.completion import EngineRequest
from ..core.constraints import Grammar, JsonSchema, Regex
from ..core.json import Json
from ..core.prompt import Prompt
from ..core.sampling import Sampling
from .base import ALL_SAMPLING, KEEP_SPECIAL_TOKENS, EngineCapabilities, running_usage
from .chat_route import ImagesThroughChat
from .own_fields import VLLM


class Vllm(ImagesThroughChat):
    """vLLM's OpenAI-compatible server."""

    kind = "vllm"
    capabilities = EngineCapabilities(
        ALL_SAMPLING,
        top_k_off=-1,  # every release takes this; only later ones take 0
        own_fields=VLLM,
        constraints=(JsonSchema, Grammar, Regex),
        logprobs=True,
        max_breaks=4,
        cache_salts=("cache_salt",),
    )
    template_advice = "vLLM hands out its template when it is started with --enable-tokenizer-info-endpoint"
    tokenizer_advice = "Start vLLM with --tokenizer-mode hf, on a model that has a tokenizer.json"
    image_advice = "For images, vLLM needs --trust-request-chat-template, and no reasoning parser"
    _limit_must_fit = False  # later releases lower a limit to the room that is left, and earlier ones refuse it

    async def discover(self) -> None:
        self.tokenizer_config = await self.client.request_json("/tokenizer_info")
        if self.context_size is None:  # a router's /v1/models may not say
            self.context_size = (await self._tokenized(Prompt(()))).get("max_model_len")

    async def fingerprint(self) -> object:
        """The listing, and the template if it hands one out: a container may serve any model from one path."""
        listing = await super().fingerprint()
        info = await self.client.request_json("/tokenizer_info") if self.tokenizer_config else {}
        return listing, info.get("chat_template")

    def sampling_defaults(self, from_model: Sampling) -> Sampling:
        """Nothing: it reads the model's file itself, and then applies its operator's overrides."""
        return Sampling()

    async def own_prompt(self, messages: list[Json], kwargs: Json) -> str:
        question = {"model": self.model, "messages": messages, "chat_template_kwargs": kwargs}
        answer = await self.client.request_json("/tokenize", question)
        return await self._detokenized(answer.get("tokens") or [])

    def note_lowered_limit(self) -> None:
        self._limit_must_fit = True

    async def body(self, request: EngineRequest) -> Json:
        body = self.common_fields(request) | KEEP_SPECIAL_TOKENS | running_usage(request)
        body |= {"add_special_tokens": request.prompt.lacks_bos, "max_tokens": await self._limit(request)}
        match request.constraint:
            case Grammar(gbnf):
                body["structured_outputs"] = {"grammar": gbnf}
            case Regex(pattern):
                body["structured_outputs"] = {"regex": pattern}
            case JsonSchema(schema):
                body["response_format"] = {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}
        return body

    async def tokenized_length(self, prompt: Prompt) -> int | None:
        return (await self._tokenized(prompt)).get("count")

    async def _tokenized(self, prompt: Prompt) -> Json:
        question = {"model": self.model, "prompt": prompt.text, "add_special_tokens": prompt.lacks_bos}
        return await self.client.request_json("/tokenize", question)

    async def _detokenized(self, ids: list[int]) -> str:
        answer = await self.client.request_json("/detokenize", {"model": self.model, "tokens": ids})
        return str(answer.get("prompt") or "")

    async def _limit(self, request: EngineRequest) -> int:
        """The limit to send. There must be one, since the default is 16 tokens, and none may be beyond the context."""
        limit = min(filter(None, (request.max_tokens, self.context_size)), default=4096)
        if not self._limit_must_fit or not self.context_size or limit == 1:
            return limit
        if limit + request.prompt.most_tokens < self.context_size:
            return limit
        return max(min(limit, self.context_size - (await self.count(request.prompt) or 0)), 1)
