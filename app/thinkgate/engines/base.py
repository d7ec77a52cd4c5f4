"""What every engine is asked, and the conservative way to ask it. Each subclass states only how its engine differs."""

import hashlib
import re
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import ClassVar

import msgspec
from msgspec import structs

from ..core.completion import Delta, EngineRequest
from ..core.context import cache_scope
from ..core.errors import OVERFLOW, ApiError, PromptTooLong, unsupported
from ..core.json import Json
from ..core.limits import offload
from ..core.prompt import Prompt, Rendered, TemplateSource
from ..core.request import Constraint, Grammar, Request, Sampling
from .attempts import Attempts
from .client import EngineClient, StreamRequest, recorded
from .frames import CompletionsDecoder
from .listing import ListedModel, list_models
from .own_fields import OwnFields, for_phase, refuse_harmful

# Keeps owners apart in an engine's prefix cache.
#
# A shared cache tells one owner how far a prompt agrees with another's, by `cached_tokens` and by its speed.
# An engine that takes a salt shares a prefix only among requests with the same one. For any other, the count is hidden.


def salt_fields(scope: str, given: Json, names: tuple[str, ...]) -> Json:
    """The fields with these names, each salted for one owner. A salt in `given` divides that owner's share further."""
    if not scope:
        return {}
    return {name: _salt(scope, given.get(name) or "") for name in names}


def hide_cached_tokens(deltas: list[Delta]) -> None:
    for delta in deltas:
        if delta.counts:
            delta.counts.cached = 0


def _salt(scope: str, given: object) -> str | list[str]:
    """It always has one length, so that no text which an engine joins to it can make it another owner's."""
    if isinstance(given, list):  # SGLang takes one for each prompt of a batch
        return [_digest(scope, each) for each in given]
    return _digest(scope, given)


def _digest(scope: str, given: object) -> str:
    return hashlib.sha256(msgspec.json.encode([scope, given])).hexdigest()


OPENAI_SAMPLING = ("temperature", "top_p", "seed", "presence_penalty", "frequency_penalty", "logit_bias")
ALL_SAMPLING = (*OPENAI_SAMPLING, "top_k", "min_p", "repetition_penalty")
KEEP_SPECIAL_TOKENS = {"skip_special_tokens": False, "spaces_between_special_tokens": False}

_NEUTRAL = {
    "top_k": (0, -1),
    "min_p": (0,),
    "repetition_penalty": (1,),
    "presence_penalty": (0,),
    "frequency_penalty": (0,),
}
_LEAST_TOP_P = 1e-6  # engines refuse 0, and this too leaves only the likeliest token
_SIGNS_OF_A_RESTART = ("engine_error", "engine_refused", "engine_unavailable")


@dataclass(frozen=True, slots=True)
class EngineCapabilities:
    """What a kind of engine can do. The defaults are what any OpenAI-compatible server can."""

    sampling: tuple[str, ...] = OPENAI_SAMPLING  # the settings that it honours
    renamed: Mapping[str, str] = field(default_factory=dict)  # its own names for some of them
    own_fields: OwnFields = field(default_factory=OwnFields)
    top_k_off: int = 0
    constraints: tuple[type[Constraint], ...] = ()
    merges_all_of: bool = False  # its grammar takes a schema's allOf with several branches
    logprobs: bool = False
    reduces_limit: bool = False  # it lowers a token limit that does not fit, in every release
    hidden_reserve: int = 0  # how many tokens of the context it may keep for itself without saying
    max_breaks: int = 0  # how many breaks it is given, if it names the one that matched and they spare it a close
    awaits_close: bool = False  # a continuation misses its cache unless it has first seen the last stream close
    cache_salts: tuple[str, ...] = ()  # the fields that divide its prefix cache; /v1/completions needs only the first
    shows_special_tokens: bool = True
    wraps_images: bool = False  # it writes the tokens around an image itself, so the prompt has only IMAGE_MARK
    image_placeholders: Mapping[str, str] = field(default_factory=dict)  # a template's, and what it needs instead
    unreadable_images: tuple[str, ...] = ()  # media types


class Engine:
    """One model on one running server. The base class is the `generic` kind."""

    kind: ClassVar[str] = "generic"
    capabilities = EngineCapabilities()
    template_advice: ClassVar[str] = ""  # how to make it hand out its chat template, if it can
    tokenizer_advice: ClassVar[str] = "Start it with the model's Hugging Face tokenizer"
    image_advice: ClassVar[str] = ""  # how to make it take images

    def __init__(self, client: EngineClient, listed: ListedModel) -> None:
        self.client, self.listed = client, listed
        self.model = listed.id  # as a request's `model` has to spell it
        self.context_size = listed.context_size
        self.model_path = listed.root or listed.id  # where its template may be found
        self.source: TemplateSource | None = None  # its template, where it hands that out
        self.tokenizer_config: Json = {}  # the same, where it hands out the whole file
        self.template_setting = ""  # its operator's template, where it gives only the name or the path of that
        self.template_kwargs: Json = {}  # its operator's
        self.extra_body: Json = {}  # the operator's fields, under all others
        self.divides_cache = bool(self.capabilities.cache_salts)  # the salts have an effect
        self.is_suspect = False  # it has failed since it was discovered; behind a proxy, a restart looks like that
        self._adds_bos: bool | None = None

    @classmethod
    def recognises(cls, listed: ListedModel) -> bool:
        return listed.owner == cls.kind

    async def discover(self) -> None:
        """Asks for whatever /v1/models does not say."""

    async def fingerprint(self) -> object:
        """A value that is cheap to ask for, and changes when the server is replaced by one with another model."""
        return await list_models(self.client)

    def settings(self) -> object:
        """What discovery has found out about prompts, sampling and the cache, to compare after a restart."""
        sampling = self.sampling_defaults(Sampling(temperature=1))
        return self.template_setting, self.template_kwargs, sampling, self.divides_cache

    def sampling_defaults(self, from_model: Sampling) -> Sampling:
        """What to send of the defaults in the model's files. Whatever is sent beats the engine's own settings."""
        return from_model

    async def own_prompt(self, messages: list[Json], kwargs: Json) -> str:
        """The prompt that its own chat route would render, if it will say and might have a template of its own."""
        return ""

    def refused_settings(self, sampling: Sampling) -> list[str]:
        """The settings that would have an effect, and that this engine would ignore."""
        unknown = {name: value for name, value in sampling.given().items() if name not in self.capabilities.sampling}
        return [name for name, value in unknown.items() if value not in _NEUTRAL.get(name, ())]

    def check(self, request: Request) -> None:
        """Refuses what a client asks for and this engine cannot honour."""
        can, refused = self.capabilities, self.refused_settings(request.sampling)
        refused += ["logprobs"] if request.logprobs is not None and not can.logprobs else []
        if wanted := request.answer_grammar:
            refused += [] if isinstance(wanted.constraint, can.constraints) else [wanted.param]
            if isinstance(wanted.constraint, Grammar):
                self.check_grammar(wanted.constraint.gbnf, wanted.param)
        if refused:
            raise unsupported(refused[0], f"this model's engine ({self.kind}) cannot honour it")

    def check_relayed(self, fields: Json) -> None:
        """Refuses what no client may send to any route: fields and grammars that do harm."""
        refuse_harmful(fields, self.capabilities.own_fields)
        if isinstance(grammar := fields.get("grammar"), str):
            self.check_grammar(grammar, "grammar")

    @property
    def shares_cache(self) -> bool:
        """Whether the running request shares the prefix cache with other owners, and so must not learn what it hit."""
        return not self.divides_cache and bool(cache_scope())

    def check_grammar(self, text: str, param: str) -> None:
        """Refuses a client's grammar that is known to take the engine down."""

    async def generate(self, request: EngineRequest) -> AsyncGenerator[list[Delta], None]:
        """Yields the deltas of each read. It ends normally only after a finish reason."""
        first_attempt = partial(Attempts, request, merges_all_of=self.capabilities.merges_all_of)
        attempts, has_begun = await offload(0, first_attempt) if request.constraint else first_attempt(), False
        shares_cache = self.shares_cache
        while True:
            asked = await self._request_for(attempts.request)
            sent = structs.replace(asked, body=self.extra_body | asked.body) if self.extra_body else asked
            stream = self.open_stream(sent)
            try:
                async with aclosing(stream if request.sent is None else recorded(stream, request, asked)) as stream:
                    async for deltas in stream:
                        if not has_begun and attempts.lowered_limit:
                            self.note_lowered_limit()
                        has_begun = True
                        if shares_cache:
                            hide_cached_tokens(deltas)
                        yield deltas
                return
            except ApiError as error:
                if has_begun or not await self._prepare_retry(attempts, sent, error):
                    self.is_suspect |= error.code in _SIGNS_OF_A_RESTART
                    raise

    def open_stream(self, request: StreamRequest) -> AsyncGenerator[list[Delta], None]:
        """Sends a request for a reply's text."""
        return self.client.stream(request)

    def note_lowered_limit(self) -> None:
        """Is told that a refused request went through with a lower limit, so that later ones can start with one."""

    async def count(self, prompt: Prompt) -> int | None:
        """The prompt's length in tokens, or None if the engine will not say."""
        if not prompt.images and (length := await self.tokenized_length(prompt)):
            return length
        return await self._counted_by(await self._request_for(EngineRequest(prompt, max_tokens=1)))

    async def tokenized_length(self, prompt: Prompt) -> int | None:
        """The length of a prompt's text, if the engine can tell that without generating a token."""
        return None

    async def with_token_counts(self, overflow: ApiError, prompt: Prompt) -> ApiError:
        """The overflow with the lengths of the prompt and the context, if those are its cause and can be had."""
        with suppress(ApiError):
            if self.context_size and (tokens := await self.tokenized_length(prompt) or 0) > self.context_size:
                return PromptTooLong(overflow, tokens, self.context_size)
        return overflow

    async def image_fault(self, sample: Prompt) -> str:
        """Why the model cannot be shown images here, or nothing. This way tries a prompt that has one."""
        try:
            await self.count(sample)
        except ApiError as error:
            if error.code not in ("engine_refused", "engine_error", "unsupported_parameter"):
                raise
            return ". ".join(filter(None, (error.message.rstrip("."), self.image_advice)))
        return ""

    async def image_request(self, request: EngineRequest) -> StreamRequest:
        """As `stream_request`, for a prompt with images. No /v1/completions takes those."""
        raise unsupported("image", f"the gateway knows no route for one on this kind of engine ({self.kind})")

    async def stream_request(self, request: EngineRequest) -> StreamRequest:
        """The route, the body and the frame decoder for a request."""
        body, can = await self.body(request), self.capabilities
        breaks = request.breaks if 0 < len(request.breaks) <= can.max_breaks else ()
        decoder = CompletionsDecoder(logprobs=request.logprobs is not None, breaks=breaks)
        body |= {"stop": breaks} if breaks else {}
        return StreamRequest("/v1/completions", body, decoder.decode, can.awaits_close and request.may_continue)

    async def body(self, request: EngineRequest) -> Json:
        """The request in this engine's own words."""
        # An unknown server may have OpenAI's default of 16 tokens, and may refuse a limit beyond its context.
        room = self.context_size // 2 if self.context_size else 4096
        prompt = await self.with_one_bos(request.prompt)
        return self.common_fields(request) | {"prompt": prompt, "max_tokens": request.max_tokens or room}

    def common_fields(self, request: EngineRequest) -> Json:
        can = self.capabilities
        body: Json = {"model": self.model, "prompt": request.prompt.text, "stream": True}
        body["stream_options"] = {"include_usage": True}
        sampling = {name: value for name, value in request.sampling.given().items() if name in can.sampling}
        if sampling.get("top_k", 1) <= 0:
            sampling["top_k"] = can.top_k_off
        if sampling.get("top_p") == 0:
            sampling["top_p"] = _LEAST_TOP_P
        body |= {can.renamed.get(name, name): value for name, value in sampling.items()}
        if request.max_tokens:
            body["max_tokens"] = request.max_tokens
        if request.logprobs is not None:
            body["logprobs"] = max(request.logprobs, 1)
        if request.own_fields:
            body |= for_phase(request)
        scope = cache_scope()
        if scope:
            body |= salt_fields(scope, self.extra_body | body, can.cache_salts[:1])
        return body

    async def with_one_bos(self, prompt: Prompt) -> str:
        """The prompt's text for an engine that cannot be told to leave its own BOS out."""
        text = prompt.text
        if not (prompt.bos and text.startswith(prompt.bos)):
            return text
        if self._adds_bos is None:
            self._adds_bos = await self.adds_bos(prompt.bos)
        return text.removeprefix(prompt.bos) if self._adds_bos else text

    async def adds_bos(self, bos: str) -> bool:
        """Whether the engine puts a BOS before every prompt. If it will not say, two are safer than none."""
        return (await self.count(Prompt((Rendered(bos),))) or 1) > 1

    async def _request_for(self, request: EngineRequest) -> StreamRequest:
        return await (self.image_request(request) if request.prompt.images else self.stream_request(request))

    async def _counted_by(self, request: StreamRequest) -> int | None:
        counts = [
            delta.counts.prompt async for deltas in self.client.stream(request) for delta in deltas if delta.counts
        ]
        return next(filter(None, counts), None)

    async def _prepare_retry(self, attempts: Attempts, sent: StreamRequest, error: ApiError) -> bool:
        """Says whether a request that has given no text should be sent again in another form."""
        if error.code not in (OVERFLOW, "engine_refused"):
            return False
        limit = None if self.capabilities.reduces_limit else sent.body.get("max_tokens")
        room = None if limit is None and error.code == OVERFLOW else await self._room(attempts.request.prompt, error)
        return attempts.advance(error, limit, room, self.capabilities.hidden_reserve)

    async def _room(self, prompt: Prompt, refusal: ApiError) -> int | None:
        """How many tokens the context has beyond the prompt. Some servers state their size only in a refusal."""
        stated = re.search(r"context length is (\d+)", refusal.message)
        with suppress(ApiError):
            if (self.context_size or stated) and (count := await self.count(prompt)):
                return min(filter(None, (self.context_size, stated and int(stated[1])))) - count
        return None


def running_usage(request: EngineRequest) -> Json:
    return {"stream_options": {"include_usage": True, "continuous_usage_stats": request.running_counts}}
