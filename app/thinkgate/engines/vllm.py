"""vLLM's OpenAI-compatible server.

- It applies the model's sampling defaults and its operator's by itself, so it is sent only what a request sets.
- Its default token limit is 16, so one is always sent. Earlier releases refuse a limit that does not fit beside the
  prompt. After one such refusal, the gateway counts each long prompt first.
- It hands out its template only if it was started with a flag for that.
- Under a grammar in GBNF it forbids every special token, so the grammar of a call goes as a structural tag.
- With Mistral's own tokenizer it leaves most control tokens out of its text, whatever it is asked. Those that
  the format needs are put back by their ids.
- Images go through its chat route, where its parsers cannot be turned off. They take calls out of the text, but leave
  the token ids whole. So if it has a parser, the gateway reads the ids, and has /detokenize turn them into text.
"""

import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing

from msgspec import structs

from thinkgate_parsers.integration import GrammarForm

from ..core.completion import Delta, EngineRequest
from ..core.errors import unsupported
from ..core.json import Json
from ..core.prompt import Prompt
from ..core.request import Grammar, JsonSchema, Regex, Sampling, StructuralTag
from .base import ALL_SAMPLING, DEFAULT_LIMIT, KEEP_SPECIAL_TOKENS, EngineCapabilities, running_usage
from .chat_route import CHAT, ChatDecoder, ImagesThroughChat
from .client import StreamRequest
from .exact_ids import joined
from .own_fields import VLLM

_PARSERS_KNOWN_FOR = 30.0  # seconds; a restart with other flags changes nothing else that can be seen
_OFFER_OF_A_TOOL: Json = {"tools": [{"type": "function", "function": {"name": "look"}}], "tool_choice": "auto"}
_SHOWN_BY_MISTRALS_TOKENIZER = ("[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]")
_NO_EXACT_TEXT = (
    "vLLM's parsers would change the reply, and its /detokenize does not give exact text; "
    "start it without --tool-call-parser and --reasoning-parser"
)


class Vllm(ImagesThroughChat):
    """A model on vLLM."""

    kind = "vllm"
    capabilities = EngineCapabilities(
        ALL_SAMPLING,
        top_k_off=-1,  # every release takes this; only later ones take 0
        own_fields=VLLM,
        high_priority_waits=True,
        constraints=(JsonSchema, Grammar, Regex),
        grammar_forms=(GrammarForm.STRUCTURAL_TAG, GrammarForm.XGRAMMAR_GBNF),
        logprobs=True,
        prompt_logprobs=True,
        gives_ids=True,
        completes_ids=True,
        prefers_ids=True,
        max_breaks=4,
        cache_salts=("cache_salt",),
    )
    template_advice = "vLLM hands out its template when it is started with --enable-tokenizer-info-endpoint"
    tokenizer_advice = "Start vLLM with --tokenizer-mode hf, on a model that has a tokenizer.json"
    image_advice = "For images, vLLM needs --trust-request-chat-template, and for Mistral --tokenizer-mode hf"
    backend_advice = "Start vLLM with --structured-outputs-config.backend set to auto or xgrammar"

    _limit_must_fit = False  # it has refused a limit that did not fit
    _parses_replies = False  # so that replies to images are read as ids
    _parsers_known_until = 0.0

    async def discover(self) -> None:
        self.tokenizer_config = await self.client.request_json("/tokenizer_info")
        if self.context_size is None:  # a router's /v1/models may not say
            answer = await self._ask_tokenizer(Prompt(()))
            self.context_size = answer.get("max_model_len")

    async def fingerprint(self) -> object:
        """The listing, and the template if it hands one out: a container may serve any model from one path."""
        listing = await super().fingerprint()
        info: Json = {}
        if self.tokenizer_config:
            info = await self.client.request_json("/tokenizer_info")
        return listing, info.get("chat_template")

    def sampling_defaults(self, from_model: Sampling) -> Sampling:
        """Nothing: it reads the model's file itself, and then applies its operator's overrides."""
        return Sampling()

    async def own_prompt(self, messages: list[Json], kwargs: Json) -> str:
        body = {"model": self.model, "messages": messages, "chat_template_kwargs": kwargs}
        answer = await self.client.request_json("/tokenize", body)
        return await self.detokenize(answer.get("tokens") or [])

    async def tokenize(self, prompt: Prompt) -> list[int]:
        answer = await self._ask_tokenizer(prompt)
        return answer.get("tokens") or []

    async def detokenize(self, ids: list[int]) -> str:
        answer = await self.client.request_json("/detokenize", {"model": self.model, "tokens": ids})
        return str(answer.get("prompt") or "")

    async def score_prompt(self, request: EngineRequest, alternatives: int) -> list[Json | None]:
        body = self.extra_body | self.common_fields(request)
        del body["stream"], body["stream_options"]
        body["prompt"] = request.ids
        body["prompt_logprobs"] = alternatives
        match await self.request_scores("/v1/completions", body):
            case {"choices": [{"prompt_logprobs": list(scores)}]}:
                return scores
        return []

    def note_lowered_limit(self) -> None:
        self._limit_must_fit = True

    async def body(self, request: EngineRequest) -> Json:
        body = self.common_fields(request) | KEEP_SPECIAL_TOKENS | running_usage(request)
        body["add_special_tokens"] = request.prompt.lacks_bos
        body["max_tokens"] = await self._limit(request)
        match request.constraint:
            case Grammar(gbnf):
                body["structured_outputs"] = {"grammar": gbnf}
            case StructuralTag(tag):  # in `response_format`, early releases would ignore it
                body["structured_outputs"] = {"structural_tag": tag}
            case Regex(pattern):
                body["structured_outputs"] = {"regex": pattern}
            case JsonSchema(schema):
                body["response_format"] = {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}
        return body

    async def stream_request(self, request: EngineRequest) -> StreamRequest:
        hidden: tuple[str, ...] = ()
        if self.control_ids:
            controls = filter(self.control_ids.is_control, request.markers)
            hidden = tuple(marker for marker in controls if marker not in _SHOWN_BY_MISTRALS_TOKENIZER)
        if not hidden:
            return await super().stream_request(request)
        # It holds back the start of a stop string, which would part the text from its ids.
        prepared = await super().stream_request(structs.replace(request, breaks=()))
        return structs.replace(prepared, body=prepared.body | {"return_token_ids": True}, restores=hidden)

    async def image_request(self, request: EngineRequest) -> StreamRequest:
        for_text = await super().image_request(request)
        if time.monotonic() > self._parsers_known_until:
            self._parses_replies = await self._has_parser()
            if self._parses_replies and not await self._mid_sequence.has_exact_text():
                raise unsupported("image", _NO_EXACT_TEXT)
            self._parsers_known_until = time.monotonic() + _PARSERS_KNOWN_FOR
        if not self._parses_replies:
            return for_text
        body = for_text.body | {"return_token_ids": True}
        decoder = ChatDecoder(logprobs=request.logprobs is not None, only_ids=True)
        return structs.replace(for_text, body=body, decode=decoder.decode, gives_only_ids=True)

    def open_stream(self, request: StreamRequest) -> AsyncGenerator[list[Delta], None]:
        stream = super().open_stream(request)
        if request.gives_only_ids:
            return _with_text(stream, self.spell)
        if self.control_ids and request.restores:
            return self.control_ids.restored(stream, request.restores, self.detokenize)
        return stream

    async def _limit(self, request: EngineRequest) -> int:
        """The token limit to send. No release takes one that is beyond the context."""
        size = self.context_size
        if not size:
            return request.max_tokens or DEFAULT_LIMIT
        limit = min(request.max_tokens or size, size)
        if not self._limit_must_fit or limit == 1:
            return limit
        if limit + request.prompt.most_tokens < size:  # it is certain to fit
            return limit
        length = await self.length_of(request) or 0
        return max(min(limit, size - length), 1)

    async def _has_parser(self) -> bool:
        """Whether its chat route has a tool parser or a reasoning parser.

        Only with the first does it take an offer of tools, and only with the second does it find reasoning. Releases
        that give no ids count as having none, since their tool parsers leave a request without tools alone.
        """
        body = {"model": self.model, "messages": [{"role": "user", "content": "a"}], "max_tokens": 1}
        body |= self.template_fields
        body["return_token_ids"] = True
        with_tools = await self.client.request_json(CHAT, body | _OFFER_OF_A_TOOL)
        if with_tools.get("prompt_token_ids"):
            return True
        match await self.client.request_json(CHAT, body):
            case {"prompt_token_ids": [_, *_], "usage": {"completion_tokens_details": {"reasoning_tokens": int()}}}:
                return True
            case {"prompt_token_ids": [_, *_], "choices": [{"message": {"reasoning": str()}}]}:
                return True
        return False

    async def _ask_tokenizer(self, prompt: Prompt) -> Json:
        body = {"model": self.model, "prompt": prompt.text, "add_special_tokens": prompt.lacks_bos}
        return await self.client.request_json("/tokenize", body)


async def _with_text(
    stream: AsyncGenerator[list[Delta], None], spell: Callable[[list[int]], Awaitable[str]]
) -> AsyncGenerator[list[Delta], None]:
    """Turns a stream's token ids into text. It asks once for each read, so a slow answer only makes the next longer."""
    waiting: list[int] = []  # ids whose text has not been given out
    async with aclosing(stream):
        async for deltas in stream:
            delta = joined(deltas)
            waiting += delta.ids or ()
            delta.ids = None
            if delta.finish == "stop":
                del waiting[-1:]  # the token that ended the turn is no part of its text
            if waiting:
                text = await spell(waiting)
                if delta.finish or not text.endswith("\ufffd"):  # or the rest of a character is still to come
                    delta.text = text
                    waiting = []
            yield [delta]
