"""What every engine is asked, and the conservative way to ask it.

`Engine` is both the interface that the rest of the gateway uses and the `generic` kind, which sends only OpenAI's own
fields to /v1/completions. Each subclass states only how its server differs.

Theory of operation
-------------------
All text comes through `Engine.generate`:

    EngineRequest -> stream_request or image_request -> StreamRequest -> open_stream -> deltas

If the engine refuses, `attempts.py` chooses another form of the request. A request is never sent again once it has
given a delta. The constraint of a call first goes through `grammars.py`, which writes it as a grammar.

A prompt becomes ids in one place, `Engine.token_ids`. A long one is sent so even where text would do, since passages.py
can spare the engine most of its tokenizing. If the engine cannot read control tokens, every prompt is: control_ids.py.

Owners and the prefix cache
---------------------------
A shared prefix cache tells one owner how far a prompt agrees with another's, by `cached_tokens` and by its speed. An
engine that takes a salt shares a prefix only among requests with the same salt, so each owner gets its own. For any
other engine, the count is hidden.
"""

import hashlib
import re
from collections.abc import AsyncGenerator, Collection, Mapping
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import ClassVar

import msgspec
from msgspec import structs

from thinkgate_parsers.integration import GrammarForm

from ..core.completion import Delta, EngineRequest, SentRequest
from ..core.context import cache_scope
from ..core.errors import OVERFLOW, ApiError, PromptTooLong, unsupported
from ..core.json import Json
from ..core.limits import offload
from ..core.prompt import Prompt, Rendered, TemplateSource
from ..core.request import Constraint, Grammar, JsonSchema, Request, Sampling, ValidCalls
from .attempts import Attempts
from .client import EngineClient, StreamRequest
from .control_ids import ControlIds
from .exact_ids import MidSequence, with_every_id
from .frames import CompletionsDecoder
from .grammars import CallGrammars
from .listing import ListedModel, list_models
from .own_fields import OwnFields, for_phase, refuse_harmful, without_lengthening
from .passages import Passages, TokenIds
from .substitution import Substitution

OPENAI_SAMPLING = ("temperature", "top_p", "seed", "presence_penalty", "frequency_penalty", "logit_bias")
ALL_SAMPLING = (*OPENAI_SAMPLING, "top_k", "min_p", "repetition_penalty")
KEEP_SPECIAL_TOKENS = {"skip_special_tokens": False, "spaces_between_special_tokens": False}
PRIORITY = "priority"
DEFAULT_LIMIT = 4096  # tokens, for a request with no limit where the context's size is not known either

_WITHOUT_EFFECT = {
    "top_k": (0, -1),
    "min_p": (0,),
    "repetition_penalty": (1,),
    "presence_penalty": (0,),
    "frequency_penalty": (0,),
}
_LEAST_TOP_P = 1e-6  # engines refuse 0, and this too leaves only the likeliest token
_SIGNS_OF_A_RESTART = ("engine_error", "engine_refused", "engine_unavailable")
_SIGNS_OF_NO_VISION = ("engine_refused", "engine_error", "unsupported_parameter")
_STATED_CONTEXT_SIZE = re.compile(r"(?:context length is |max_model_len=(?:max_total_tokens=)?)(\d+)")
_TRUNCATION = "truncate_prompt_tokens"
_PROMPT_FIELDS = ("prompt", "text", "messages", "chat_template", "chat_template_kwargs", "image_data", "input_ids")


@dataclass(frozen=True, slots=True)
class EngineCapabilities:
    """What a kind of engine can do. The defaults are what any OpenAI-compatible server can."""

    # Fields of a request
    sampling: tuple[str, ...] = OPENAI_SAMPLING  # the settings that it honours
    renamed: Mapping[str, str] = field(default_factory=dict)  # its own names for some of them
    own_fields: OwnFields = field(default_factory=OwnFields)
    high_priority_waits: bool = False  # however it was started, a higher `priority` is served later
    top_k_off: int = 0  # the value that turns top_k off
    constraints: tuple[type[Constraint], ...] = ()
    grammar_forms: tuple[GrammarForm, ...] = (GrammarForm.XGRAMMAR_GBNF,)  # for a call, if it takes a Grammar
    merges_all_of: bool = False  # its grammar takes a schema's allOf with several branches
    logprobs: bool = False
    prompt_logprobs: bool = False
    gives_ids: bool = False  # it takes a prompt as token ids, and says which ones it samples
    completes_ids: bool = False  # /v1/completions takes ids as its prompt
    prefers_ids: bool = False  # it is sent text there, but for a long prompt, which it reads as ids with less work

    # Token limits
    reduces_limit: bool = False  # in every release, it lowers a token limit that does not fit
    hidden_reserve: int = 0  # how many tokens of the context it may keep for itself without saying

    # Continuations and the prefix cache
    max_breaks: int = 0  # how many breaks it may be given as stop strings; it must say which one matched
    awaits_close: bool = False  # a continuation misses its cache unless it has first seen the last stream close
    cache_salts: tuple[str, ...] = ()  # the fields that divide its prefix cache; /v1/completions needs only the first

    # Images
    wraps_images: bool = False  # it writes the tokens around an image itself, so the prompt has only IMAGE_MARK
    image_placeholders: Mapping[str, str] = field(default_factory=dict)  # a template's, and what it needs instead
    unreadable_images: tuple[str, ...] = ()  # media types


class Engine:
    """One model on one running server. The base class is the `generic` kind."""

    kind: ClassVar[str] = "generic"
    capabilities = EngineCapabilities()

    # Sentences for error messages, which tell the operator how to start the server.
    template_advice: ClassVar[str] = ""  # so that it hands out its chat template, if it can
    tokenizer_advice: ClassVar[str] = "Start it with the model's Hugging Face tokenizer"
    image_advice: ClassVar[str] = ""  # so that it takes images
    hiding_advice: ClassVar[str] = "Use another engine"  # if it drops a model's markers
    backend_advice: ClassVar[str] = "Start it with xgrammar as its grammar backend"

    def __init__(self, client: EngineClient, listed: ListedModel) -> None:
        self.client = client
        self.listed = listed
        self.model = listed.id  # as a request's `model` has to spell it
        self.context_size = listed.context_size
        self.extra_body: Json = {}  # the operator's fields, which any others override
        self.divides_cache = bool(self.capabilities.cache_salts)  # the salts have an effect
        self.is_suspect = False  # it has failed since it was discovered; behind a proxy, a restart looks like that
        self._adds_bos: bool | None = None  # not known until a prompt begins with one
        self.wants_text = False  # `token_ids: never`
        self.passages = Passages(self.tokenize)
        self.control_ids: ControlIds | None = None  # if its tokenizer reads control tokens as plain text
        self._substitution = Substitution(self.passages)
        self._mid_sequence = MidSequence(self.prompt_ids, self.detokenize)
        self._call_grammars = CallGrammars(
            self._generate, listed.id, self.capabilities.grammar_forms, self.backend_advice
        )

        # What it says about its chat template. Each kind says at most a part of this.
        self.model_path = listed.root or listed.id  # where the model's own files may be found
        self.gguf_path = ""  # the file that it says it serves
        self.source: TemplateSource | None = None  # the template itself, or only the facts that go with it
        self.tokenizer_config: Json = {}  # the whole file that holds the template
        self.template_setting = ""  # only the name or the path of its operator's template
        self.template_kwargs: Json = {}  # its operator's defaults

    # Finding out what the server is

    @classmethod
    def recognises(cls, listed: ListedModel) -> bool:
        """Whether an entry of /v1/models comes from this kind of server."""
        return listed.owner == cls.kind

    async def discover(self) -> None:
        """Asks for whatever /v1/models does not say."""

    def configure(self, context_size: int | None, extra_body: Json) -> None:
        """Takes the operator's settings, which win over what discovery has found."""
        if context_size:
            self.context_size = context_size
        self.extra_body = extra_body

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

    def with_own_turns(self, request: Request) -> Request:
        """The request, with whatever its operator has every conversation begin with."""
        return request

    def hidden_tokens(self, source: TemplateSource) -> Collection[str]:
        """Those of a model's tokens that it drops from its output."""
        return ()

    async def own_prompt(self, messages: list[Json], kwargs: Json) -> str:
        """The prompt that its own chat route would render, if it will say and might have a template of its own."""
        return ""

    async def image_fault(self, sample: Prompt) -> str:
        """Why the model cannot be shown images here, or "" if it can. By default it tries a prompt that has one."""
        try:
            await self.count(sample)
        except ApiError as error:
            if error.code not in _SIGNS_OF_NO_VISION:
                raise
            sentences = [error.message.rstrip("."), self.image_advice]
            return ". ".join(filter(None, sentences))
        return ""

    @property
    def shares_cache(self) -> bool:
        """Whether the running request shares the prefix cache with other owners, and so must not learn what it hit."""
        return not self.divides_cache and bool(cache_scope())

    def jumps_queue(self, fields: Json) -> bool:
        """Whether a client's `priority` may put it ahead of another owner, and so must not reach the engine."""
        if PRIORITY not in fields or not cache_scope():
            return False
        usual = self.extra_body.get(PRIORITY, 0)
        asked = fields[PRIORITY]
        are_numbers = isinstance(usual, int) and isinstance(asked, int)
        return not (self.capabilities.high_priority_waits and are_numbers and asked >= usual)

    # Refusing what it cannot honour

    def check(self, request: Request) -> None:
        """Refuses what a client asks for and this engine cannot honour."""
        refused = self.refused_settings(request.sampling)
        if request.logprobs is not None and not self.capabilities.logprobs:
            refused.append("logprobs")
        if request.prompt_logprobs is not None and not self.capabilities.prompt_logprobs:
            refused.append("prompt_logprobs")
        if request.returns_ids and not self.capabilities.gives_ids:
            refused.append("return_token_ids")
        wanted = request.answer_grammar
        if wanted:
            if not isinstance(wanted.constraint, self.capabilities.constraints):
                refused.append(wanted.param)
            if isinstance(wanted.constraint, Grammar):
                self.check_grammar(wanted.constraint.gbnf, wanted.param)
        if refused:
            raise unsupported(refused[0], f"this model's engine ({self.kind}) cannot honour it")
        if request.returns_ids:
            self._check_prompt_is_known(request, "return_token_ids")
        if request.prompt_logprobs is not None:
            self._check_prompt_is_known(request, "prompt_logprobs")

    def _check_prompt_is_known(self, request: Request, param: str) -> None:
        """Refuses a request for which the model would read other tokens than those of the prompt's text."""
        if request.has_images:
            raise unsupported(param, "only the engine knows the tokens of a prompt that has an image")
        fields = self.extra_body | request.other_fields
        if fields.get(_TRUNCATION) and _TRUNCATION in self.capabilities.own_fields.passed:
            raise unsupported(param, f"with {_TRUNCATION}, the engine would read only a part of the prompt")

    def check_relayed(self, fields: Json) -> None:
        """Refuses what no client may send to any route: fields and grammars that do harm."""
        refuse_harmful(fields, self.capabilities.own_fields)
        grammar = fields.get("grammar")
        if isinstance(grammar, str):
            self.check_grammar(grammar, "grammar")

    def check_grammar(self, text: str, param: str) -> None:
        """Refuses a client's grammar that is known to take the engine down."""

    def refused_settings(self, sampling: Sampling) -> list[str]:
        """The settings that would have an effect, and that this engine would ignore."""
        refused = []
        for name, value in sampling.given().items():
            if name not in self.capabilities.sampling and value not in _WITHOUT_EFFECT.get(name, ()):
                refused.append(name)
        return refused

    # Generating

    def generate(self, request: EngineRequest) -> AsyncGenerator[list[Delta], None]:
        """Yields the deltas of each read. It ends normally only after a finish reason."""
        if isinstance(request.constraint, ValidCalls):
            return self._call_grammars.generate(request, request.constraint)
        return self._generate(request)

    async def _generate(self, request: EngineRequest) -> AsyncGenerator[list[Delta], None]:
        plan_attempts = partial(Attempts, request, merges_all_of=self.capabilities.merges_all_of)
        if isinstance(request.constraint, JsonSchema):
            attempts = await offload(0, plan_attempts)  # a client's schema may take long to loosen
        else:
            attempts = plan_attempts()
        shares_cache = self.shares_cache
        has_begun = False
        has_refused_ids = False  # in this attempt
        while True:
            prepared = await self._request_for(attempts.request)
            by_ids = None
            if self.capabilities.prefers_ids and not (has_refused_ids or self.control_ids):
                by_ids = await self._by_ids(prepared, attempts.request)
            prepared = by_ids or prepared
            sent = prepared
            if self.extra_body:
                sent = structs.replace(prepared, body=self.extra_body | prepared.body)
            stream = self.open_stream(sent)
            if request.ids is not None:
                stream = with_every_id(stream, request)
            if request.sent is not None:
                stream = _recorded(stream, request, prepared)  # the operator's fields stay out of a trace
            try:
                async with aclosing(stream):
                    async for deltas in stream:
                        if not has_begun:
                            self._note_success(attempts, by_ids=bool(by_ids), has_refused_ids=has_refused_ids)
                        has_begun = True
                        if shares_cache:
                            _hide_cached_tokens(deltas)
                        yield deltas
                return
            except ApiError as error:
                if not has_begun:
                    has_refused_ids = bool(by_ids) and self._substitution.may_be_the_cause(error)
                    if has_refused_ids or await self._prepare_retry(attempts, sent, error):
                        continue
                if error.code in _SIGNS_OF_A_RESTART:
                    self.is_suspect = True
                raise

    def open_stream(self, request: StreamRequest) -> AsyncGenerator[list[Delta], None]:
        """Sends a request for a reply's text."""
        return self.client.stream(request)

    def note_lowered_limit(self) -> None:
        """Is told that a refused request went through with a lower limit, so that later ones can start with one."""

    def _note_success(self, attempts: Attempts, *, by_ids: bool, has_refused_ids: bool) -> None:
        if attempts.lowered_limit:
            self.note_lowered_limit()
        if by_ids:
            self._substitution.note_ids_taken()
        if has_refused_ids:
            self._substitution.note_only_text_taken()

    async def _prepare_retry(self, attempts: Attempts, sent: StreamRequest, error: ApiError) -> bool:
        """Moves to another form of a request that has given no text, and says whether there is one."""
        if error.code not in (OVERFLOW, "engine_refused"):
            return False
        limit = None  # unless the limit may be the cause
        if not self.capabilities.reduces_limit:
            limit = sent.body.get("max_tokens")
        room = None
        if limit is not None or error.code != OVERFLOW:
            room = await self.room_after(attempts.request, error)
        return attempts.advance(error, limit, room, self.capabilities.hidden_reserve)

    async def room_after(self, request: EngineRequest, refusal: ApiError) -> int | None:
        """How many tokens the context has beyond the prompt. Some servers state their size only in a refusal."""
        sizes = [self.context_size]
        stated = _STATED_CONTEXT_SIZE.search(refusal.message)
        if stated:
            sizes.append(int(stated[1]))
        size = min(filter(None, sizes), default=None)
        if not size:
            return None
        with suppress(ApiError):
            length = await self.length_of(request)
            if length:
                return size - length
        return None

    # Putting a request in the engine's own words

    async def _request_for(self, request: EngineRequest) -> StreamRequest:
        if request.prompt.images:
            return await self.image_request(request)
        prepared = await self.stream_request(request)
        if self.control_ids and request.ids is None:
            return self.with_prompt_ids(prepared, request, await self.token_ids(request.prompt))
        return prepared

    async def _by_ids(self, for_text: StreamRequest, request: EngineRequest) -> StreamRequest | None:
        """The same request with ids in place of its text, if that saves the engine work and changes nothing else."""
        if request.ids is not None or request.prompt.images:
            return None
        if _TRUNCATION in request.own_fields or _TRUNCATION in self.extra_body:  # text and ids may be cut differently
            return None
        ids = await self._substitution.ids(request.prompt, self.context_size)
        if ids is None:
            return None
        return self.with_prompt_ids(for_text, request, ids)

    def with_prompt_ids(self, for_text: StreamRequest, request: EngineRequest, ids: TokenIds) -> StreamRequest:
        """Puts ids where a request has its prompt's text. The reply is still read as text."""
        return structs.replace(for_text, body=for_text.body | {"prompt": ids.as_json()})

    async def stream_request(self, request: EngineRequest) -> StreamRequest:
        """The route, the body and the frame decoder for a request."""
        body = await self.body(request)
        breaks: tuple[str, ...] = ()
        if 0 < len(request.breaks) <= self.capabilities.max_breaks:
            breaks = request.breaks
            body["stop"] = breaks
        if request.ids is not None:
            body["prompt"] = request.ids
            body["return_token_ids"] = True
        decoder = CompletionsDecoder(logprobs=request.logprobs is not None, breaks=breaks)
        awaits_close = self.capabilities.awaits_close and request.may_continue
        return StreamRequest("/v1/completions", body, decoder.decode, awaits_close)

    async def image_request(self, request: EngineRequest) -> StreamRequest:
        """As `stream_request`, for a prompt with images. No /v1/completions takes those."""
        raise unsupported("image", f"the gateway knows no route for one on this kind of engine ({self.kind})")

    async def body(self, request: EngineRequest) -> Json:
        """The body for /v1/completions."""
        # An unknown server may have OpenAI's default of 16 tokens, and may refuse a limit beyond its context.
        default_limit = DEFAULT_LIMIT
        if self.context_size:
            default_limit = self.context_size // 2
        body = self.common_fields(request)
        body["prompt"] = await self.with_one_bos(request.prompt)
        body["max_tokens"] = request.max_tokens or default_limit
        return body

    def common_fields(self, request: EngineRequest) -> Json:
        """The part of a body that is alike on every engine, as a new dict."""
        body: Json = {
            "model": self.model,
            "prompt": request.prompt.text,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        body |= self.sampling_fields(request.sampling)
        if request.max_tokens:
            body["max_tokens"] = request.max_tokens
        if request.logprobs is not None:
            body["logprobs"] = max(request.logprobs, 1)
        if request.own_fields:
            body |= for_phase(request)
        scope = cache_scope()
        if scope:
            body |= salt_fields(scope, self.extra_body | body, self.capabilities.cache_salts[:1])
        return body

    def sampling_fields(self, sampling: Sampling) -> Json:
        """The settings that it honours, under its own names."""
        capabilities = self.capabilities
        fields = {}
        for name, value in sampling.given().items():
            if name not in capabilities.sampling:
                continue
            if name == "top_k" and value <= 0:
                value = capabilities.top_k_off
            if name == "top_p" and value == 0:
                value = _LEAST_TOP_P
            fields[capabilities.renamed.get(name, name)] = value
        return fields

    async def with_one_bos(self, prompt: Prompt) -> str:
        """The prompt's text for an engine that cannot be told to leave its own BOS out."""
        text = prompt.text
        if not prompt.bos or not text.startswith(prompt.bos):
            return text
        if self._adds_bos is None:
            self._adds_bos = await self.adds_bos(prompt.bos)
        if self._adds_bos:
            return text.removeprefix(prompt.bos)
        return text

    async def adds_bos(self, bos: str) -> bool:
        """Whether the engine puts a BOS before every prompt. If it will not say, two are safer than none."""
        length = await self.count(Prompt((Rendered(bos),)))
        return length is not None and length > 1

    # Token ids

    async def tokenize(self, prompt: Prompt) -> list[int]:
        """Asks for the ids that it would make of a prompt's text. They are empty if it will not say."""
        return []

    async def detokenize(self, ids: list[int]) -> str:
        """Asks for the text of ids, with special tokens shown. It is empty if it will not say."""
        return ""

    async def token_ids(self, prompt: Prompt) -> TokenIds:
        """Exactly the ids that the model is to read for a prompt's text, or none if the engine will not say."""
        if self.control_ids:
            return await self.control_ids.ids(prompt)
        return await self.passages.ids(prompt) or TokenIds.of(await self.tokenize(prompt))

    async def prompt_ids(self, prompt: Prompt) -> list[int]:
        """The same, as a list."""
        ids = await self.token_ids(prompt)
        return ids.as_list()

    async def ids_of_request(self, request: EngineRequest) -> TokenIds:
        """The ids to send, for a route that needs ids."""
        if request.ids is not None:
            return TokenIds.of(request.ids)
        return await self.token_ids(request.prompt)

    async def continuation_ids(self, text: str) -> list[int]:
        """The ids of a text in the middle of a sequence, such as a prefill. It raises a 400 if they cannot be had."""
        return await self._mid_sequence.ids(text)

    async def spell(self, ids: list[int]) -> str:
        """The exact text of ids in the middle of a sequence. It raises a 400 if that cannot be had."""
        return await self._mid_sequence.text(ids)

    async def prompt_logprobs(self, prompt: Prompt, alternatives: int, own_fields: Json) -> list[Json | None]:
        """For each token of the prompt but the first, its own score and the likeliest tokens', in vLLM's shape."""
        ids = await self.prompt_ids(prompt)
        if not ids:
            raise unsupported("prompt_logprobs", "the engine does not tokenize a prompt, as some routers do not")
        request = EngineRequest(prompt, max_tokens=1, own_fields=without_lengthening(own_fields), ids=ids)
        scores = await self.score_prompt(request, alternatives)
        if len(scores) != len(ids):
            raise unsupported("prompt_logprobs", "the engine did not give one for each token of the prompt")
        return scores

    async def score_prompt(self, request: EngineRequest, alternatives: int) -> list[Json | None]:
        """Sends a request by ids that is only for `prompt_logprobs`. No engine gives those in a stream."""
        return []

    async def request_scores(self, path: str, body: Json) -> Json:
        """The answer to such a request, which waits its turn as any other that generates does."""
        return await self.client.request_json(path, body, optional=False, may_load=True)

    # Counting tokens

    async def length_of(self, request: EngineRequest) -> int | None:
        """The length of a request's prompt, as it will be sent."""
        if request.ids is not None:
            return len(request.ids)
        return await self.count(request.prompt)

    async def count(self, prompt: Prompt) -> int | None:
        """The prompt's length in tokens, or None if the engine will not say."""
        if not prompt.images:
            length = await self.tokenized_length(prompt)
            if length:
                return length
        request = await self._request_for(EngineRequest(prompt, max_tokens=1))
        return await self._count_by_generating(request)

    async def tokenized_length(self, prompt: Prompt) -> int | None:
        """The length of a prompt's text, if the engine can tell that without generating a token."""
        ids = await self.token_ids(prompt)
        return ids.count or None

    async def with_token_counts(self, overflow: ApiError, prompt: Prompt) -> ApiError:
        """The overflow with the lengths of the prompt and the context, if those are its cause and can be had."""
        if not self.context_size:
            return overflow
        with suppress(ApiError):
            length = await self.tokenized_length(prompt)
            if length and length > self.context_size:
                return PromptTooLong(overflow, length, self.context_size)
        return overflow

    async def _count_by_generating(self, request: StreamRequest) -> int | None:
        """The first length that the stream states for its prompt. It is read to its end, to keep the connection."""
        length = None
        async for deltas in self.client.stream(request):
            for delta in deltas:
                if length is None and delta.counts and delta.counts.prompt:
                    length = delta.counts.prompt
        return length


def running_usage(request: EngineRequest) -> Json:
    """The field that asks vLLM, SGLang or TRT-LLM for counts in every frame, if the request needs them."""
    return {"stream_options": {"include_usage": True, "continuous_usage_stats": request.running_counts}}


def salt_fields(scope: str, given: Json, names: tuple[str, ...]) -> Json:
    """The fields with these names, each salted for one owner. A salt in `given` divides that owner's share further."""
    salts: Json = {}
    if not scope:
        return salts
    for name in names:
        clients_salt = given.get(name) or ""
        if isinstance(clients_salt, list):  # SGLang takes one for each prompt of a batch
            salts[name] = [_salt(scope, each) for each in clients_salt]
        else:
            salts[name] = _salt(scope, clients_salt)
    return salts


def _salt(scope: str, clients_salt: object) -> str:
    """A salt always has one length, so that no text which an engine joins to it can make it another owner's."""
    return hashlib.sha256(msgspec.json.encode([scope, clients_salt])).hexdigest()


def _hide_cached_tokens(deltas: list[Delta]) -> None:
    for delta in deltas:
        if delta.counts:
            delta.counts.cached = 0


async def _recorded(
    stream: AsyncGenerator[list[Delta], None], request: EngineRequest, prepared: StreamRequest
) -> AsyncGenerator[list[Delta], None]:
    """The same stream. What the engine was sent, and what it answers, is noted in `request.sent` for a trace."""
    assert request.sent is not None
    fields = {name: value for name, value in prepared.body.items() if name not in _PROMPT_FIELDS}
    record = SentRequest(prepared.path, fields, request.prompt.reply)
    request.sent.append(record)
    try:
        async with aclosing(stream):
            async for deltas in stream:
                for delta in deltas:
                    record.texts.append(delta.text or "")
                    if delta.finish:
                        record.finish = delta.finish
                yield deltas
    except ApiError as error:
        record.error = error.message
        raise
