import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing

from msgspec import structs

from ..core.completion import Delta, EngineRequest
from ..core.errors import unsupported
from ..core.json import Json
from ..core.prompt import Prompt, Rendered
from ..core.request import Grammar, JsonSchema, Regex, Sampling
from . import failures
from .base import ALL_SAMPLING, KEEP_SPECIAL_TOKENS, EngineCapabilities, running_usage
from .chat_route import CHAT, ChatDecoder, ImagesThroughChat
from .client import StreamRequest
from .own_fields import VLLM

# Turns a stream of token ids into text, by asking the engine's own tokenizer.
#
# vLLM's parsers cannot be turned off on its chat route, and they take calls out of the text. The ids are left whole.

LEAD = "a"  # it stands before the ids, since some tokenizers drop a space at the start of a text
Detokenizer = Callable[[list[int]], Awaitable[str]]


class Speller:
    """Spells one stream's ids. It asks once for each read, so a slow answer only makes the next read longer."""

    def __init__(self, detokenize: Detokenizer, lead_ids: list[int]) -> None:
        self._detokenize = detokenize
        self._lead_ids = lead_ids
        self._waiting: list[int] = []

    async def spelt(self, stream: AsyncGenerator[list[Delta], None]) -> AsyncGenerator[list[Delta], None]:
        async with aclosing(stream):
            async for deltas in stream:
                yield [await self._joined(deltas)]

    async def _joined(self, deltas: list[Delta]) -> Delta:
        joined = Delta()
        for delta in deltas:
            self._waiting += delta.ids or []
            joined.finish = delta.finish or joined.finish
            joined.counts = delta.counts or joined.counts
            if delta.logprobs:
                joined.logprobs = (joined.logprobs or []) + delta.logprobs
        if joined.finish == "stop":
            del self._waiting[-1:]  # the token that ended the turn is no part of its text
        if self._waiting:
            joined.text = await self._text(is_last=bool(joined.finish))
        return joined

    async def _text(self, *, is_last: bool) -> str:
        text = await self._detokenize(self._lead_ids + self._waiting)
        if not text.startswith(LEAD):
            raise failures.broken("it did not give the text of the tokens that it wrote")
        if text.endswith("\ufffd") and not is_last:  # the rest of a character is still to come
            return ""
        self._waiting = []
        return text.removeprefix(LEAD)


_PARSERS_KNOWN_FOR = 30.0  # seconds; a restart with other flags changes nothing else that can be seen
_OFFER_OF_A_TOOL: Json = {"tools": [{"type": "function", "function": {"name": "look"}}], "tool_choice": "auto"}
_SPACED_TEXT = " . It 's  so\n"  # some tokenizers tidy such spaces away
_NO_PARSERS = "start it without --tool-call-parser and --reasoning-parser"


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
    image_advice = "For images, vLLM needs --trust-request-chat-template, and for Mistral --tokenizer-mode hf"
    _lead_ids: list[int] = []  # empty unless it has a parser, and its replies have to be spelt from their ids
    _parsers_known_until = 0.0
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

    async def image_request(self, request: EngineRequest) -> StreamRequest:
        sent = await super().image_request(request)
        if time.monotonic() > self._parsers_known_until:
            self._lead_ids = await self._lead_ids_if_it_parses()
            self._parsers_known_until = time.monotonic() + _PARSERS_KNOWN_FOR
        if not self._lead_ids:
            return sent
        decoder = ChatDecoder(logprobs=request.logprobs is not None, only_ids=True)
        return structs.replace(sent, body=sent.body | {"return_token_ids": True}, decode=decoder.decode, gives_ids=True)

    def open_stream(self, request: StreamRequest) -> AsyncGenerator[list[Delta], None]:
        stream = super().open_stream(request)
        if request.gives_ids:
            return Speller(self._detokenized, self._lead_ids).spelt(stream)
        return stream

    async def tokenized_length(self, prompt: Prompt) -> int | None:
        return (await self._tokenized(prompt)).get("count")

    async def _tokenized(self, prompt: Prompt) -> Json:
        question = {"model": self.model, "prompt": prompt.text, "add_special_tokens": prompt.lacks_bos}
        return await self.client.request_json("/tokenize", question)

    async def _lead_ids_if_it_parses(self) -> list[int]:
        """It raises if the chat route has a parser, and there is no way to get the exact text past that."""
        if not await self._has_parser():
            return []
        lead_ids = (await self._tokenized(Prompt((Rendered(LEAD),)))).get("tokens") or []
        spaced_ids = (await self._tokenized(Prompt((Rendered(LEAD + _SPACED_TEXT),)))).get("tokens") or []
        if await self._detokenized(spaced_ids) != LEAD + _SPACED_TEXT:
            why = "vLLM's parsers would change the reply, and its /detokenize does not give exact text"
            raise unsupported("image", f"{why}; {_NO_PARSERS}")
        return lead_ids

    async def _has_parser(self) -> bool:
        """Only with a tool parser does it take an offer of tools, and only with the other does it find reasoning.

        Releases that give no ids count as having none: their tool parsers leave a request without tools alone.
        """
        question = {"model": self.model, "messages": [{"role": "user", "content": LEAD}], "max_tokens": 1}
        question |= self.template_fields | {"return_token_ids": True}
        if (await self.client.request_json(CHAT, question | _OFFER_OF_A_TOOL)).get("prompt_token_ids"):
            return True
        match await self.client.request_json(CHAT, question):
            case {"prompt_token_ids": [_, *_], "usage": {"completion_tokens_details": {"reasoning_tokens": int()}}}:
                return True
            case {"prompt_token_ids": [_, *_], "choices": [{"message": {"reasoning": str()}}]}:
                return True
        return False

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
