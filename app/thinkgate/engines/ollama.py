"""Ollama, on /api/generate in raw mode. Its /v1/completions would put a template around the prompt.

- Its stream is JSON lines. Only the last has counts, and there is no route that tokenizes.
- Unless it is told otherwise, it cuts a long prompt in silence, and moves reasoning out of the text.
- Its context is its own setting, and far smaller than the model's. It says the size only of a model that is loaded.
- It hands out the vocabulary, but seldom a Jinja template. That is read from the GGUF file which it names.
- From 0.30 on it hides control tokens from its output, and no request can have them shown.
- It ends a stream, with no last frame, once one token has come 31 times in a row.
- Its only constraint is a JSON Schema, and some of those crash it: see ollama_schemas.py.
"""

import re
from collections.abc import AsyncGenerator, Collection
from contextlib import aclosing, suppress
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import Any, Literal

import msgspec
from msgspec import Struct, structs

from ..core.completion import Delta, EngineRequest, TokenCounts
from ..core.errors import ApiError, SetupError
from ..core.json import Json
from ..core.limits import offload
from ..core.prompt import Prompt, TemplateSource
from ..core.request import IMAGE_MARK, JsonSchema, Request, Sampling, TextPart, Turn
from ..sources.gguf import MAX_METADATA, source_from_metadata
from . import failures
from .base import Engine, EngineCapabilities
from .client import StreamRequest
from .frames import LogprobReader, finished
from .ollama_schemas import harmless

_OLDEST = (0, 12, 11)  # the first release with all of `truncate`, `shift` and `logprobs`
_FIRST_TO_HIDE = (0, 30)
_OWN_BUILD = (0, 0, 0)  # what a build from the source calls itself
_ALWAYS_SHOWN = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>")  # llama.cpp spares gpt-oss's

_LEAST_DEFAULT_CONTEXT = 4096  # tokens; it takes more where there is much video memory
_MOST_REPEATS = 30
_IMAGE_OPENER = "[img-"
_BAD_SCHEMA = "invalid JSON schema"
_FILE_IN_MODELFILE = re.compile(r"^FROM (.+)$", re.MULTILINE)
_PULLED_FROM_THE_HUB = re.compile(r"(?:hf|huggingface)\.co/(.+)")


class _Example(Struct):
    """A message with which a Modelfile has every conversation begin."""

    role: Literal["system", "user", "assistant"]
    content: str = ""


class _Shown(Struct):
    """The answer of /api/show."""

    modelfile: str = ""
    parameters: str = ""  # a name and a value on each line
    template: str = ""
    system: str = ""
    messages: list[_Example] = []
    capabilities: list[str] = []
    model_info: dict[str, msgspec.Raw] = {}  # the GGUF file's metadata, without its template


class Ollama(Engine):
    """A model on Ollama."""

    kind = "ollama"
    capabilities = EngineCapabilities(
        (
            *("temperature", "top_p", "top_k", "min_p", "seed"),
            *("presence_penalty", "frequency_penalty", "repetition_penalty"),
        ),
        renamed={"repetition_penalty": "repeat_penalty"},
        constraints=(JsonSchema,),
        merges_all_of=True,
        logprobs=True,
        reduces_limit=True,
        wraps_images=True,
    )
    template_advice = "Ollama keeps the template in the model's GGUF file, so let the gateway read its folder of models"
    hiding_advice = "Serve the model's GGUF file with llama-server, or use an Ollama before 0.30"

    _hidden_tokens: Collection[str] = ()
    _parameters: dict[str, str] = {}  # those that its Modelfile sets
    _system = ""  # its Modelfile's, as are the examples
    _examples: tuple[Turn, ...] = ()
    _sees = False
    _models_own_size: int | None = None  # of its context; Ollama takes no larger one
    _is_size_a_guess = False

    async def discover(self) -> None:
        release = await self._release()
        if _OWN_BUILD < release < _OLDEST:
            found, oldest = (".".join(map(str, numbers)) for numbers in (release, _OLDEST))
            raise SetupError(f"Ollama {found} may cut a long prompt in silence. Upgrade it to {oldest} or later")
        shown = await self._show()
        source = await offload(sum(map(len, shown.model_info.values())), partial(_source_of, shown))
        if not _OWN_BUILD < release < _FIRST_TO_HIDE:
            self._hidden_tokens = [token for token in source.special_tokens if token not in _ALWAYS_SHOWN]
        self._sees = "vision" in shown.capabilities
        if self._sees:  # so that a client's text cannot hold it
            source = replace(source, special_tokens=(*source.special_tokens, _IMAGE_OPENER))
        self.source = source

        file = _FILE_IN_MODELFILE.search(shown.modelfile)
        if file:
            self.gguf_path = file[1]
        pulled = _PULLED_FROM_THE_HUB.fullmatch(self.model)
        self.model_path = ""  # Any other name is Ollama's own, and may be a stranger's on Hugging Face.
        if pulled:
            self.model_path = pulled[1]

        self._parameters = dict(re.findall(r"^(\w+) +(.*)$", shown.parameters, re.MULTILINE))
        self._system = shown.system
        self._examples = tuple(Turn(each.role, (TextPart(each.content),)) for each in shown.messages)
        self._find_context_size(source.context_size)
        await self._correct_context_size()

    async def fingerprint(self) -> object:
        """The release, and the model's digest, which covers its file and its Modelfile."""
        answer = await self.client.request_json("/api/tags")
        return await self._release(), self._own_entry(answer).get("digest")

    def configure(self, context_size: int | None, extra_body: Json) -> None:
        """A size is not only believed, but asked for."""
        options = extra_body.get("options") or {}
        if not isinstance(options, dict):
            raise SetupError("extra_body.options must be a mapping of Ollama's options")
        if context_size:
            options = options | {"num_ctx": context_size}
        if isinstance(options.get("num_ctx"), int):
            context_size = min(options["num_ctx"], self._models_own_size or options["num_ctx"])
            self._is_size_a_guess = False
        super().configure(context_size, extra_body | {"options": options})

    def sampling_defaults(self, from_model: Sampling) -> Sampling:
        """The model's defaults, without the settings that its Modelfile or its operator has."""
        taken = self._parameters | self.extra_body["options"]
        unset = [name for name in from_model.given() if self.capabilities.renamed.get(name, name) in taken]
        return structs.replace(from_model, **dict.fromkeys(unset))

    def with_own_turns(self, request: Request) -> Request:
        """Raw mode leaves out the Modelfile's examples, and its system text for a conversation that has none."""
        system = list(takewhile(lambda turn: turn.role == "system", request.turns))
        rest = request.turns[len(system) :]
        if self._system and not system:
            system = [Turn("system", (TextPart(self._system),))]
        return structs.replace(request, turns=[*system, *self._examples, *rest])

    def hidden_tokens(self, source: TemplateSource) -> Collection[str]:
        return self._hidden_tokens

    async def image_fault(self, sample: Prompt) -> str:
        """It has to be asked, since a model that cannot see would answer as if there were no image."""
        if self._sees:
            return ""
        return "Ollama does not list vision among the model's capabilities"

    async def generate(self, request: EngineRequest) -> AsyncGenerator[list[Delta], None]:
        """The stream, with a proper end where Ollama breaks it off for repeating itself."""
        if isinstance(request.constraint, JsonSchema):  # Only xgrammar reads the form in which keys have any order.
            request = structs.replace(request, constraint=JsonSchema(request.constraint.schema))
        last_text = None
        repeats = 0
        try:
            async with aclosing(super().generate(request)) as stream:
                async for deltas in stream:
                    for delta in deltas:
                        text = (delta.text or "").strip()
                        if text != last_text:
                            repeats = 0
                        repeats += 1
                        last_text = text
                    yield deltas
        except failures.EndedEarly:
            if repeats < _MOST_REPEATS:
                raise
            yield [Delta(finish="length", counts=TokenCounts(await self.count(request.prompt) or 0))]

    async def open_stream(self, request: StreamRequest) -> AsyncGenerator[list[Delta], None]:
        """The stream, in which a schema that it cannot compile is a refusal, as on other engines."""
        try:
            async with aclosing(super().open_stream(request)) as stream:
                async for deltas in stream:
                    yield deltas
        except ApiError as error:
            if _BAD_SCHEMA in error.message:
                raise failures.refused(_BAD_SCHEMA) from None
            raise

    async def stream_request(self, request: EngineRequest) -> StreamRequest:
        await self._correct_context_size()
        options = self.extra_body.get("options", {}) | self.sampling_fields(request.sampling)
        options["stop"] = []  # or those of its Modelfile would cut the text
        if request.max_tokens:
            options["num_predict"] = request.max_tokens
        body = {"model": self.model, "prompt": await self.with_one_bos(request.prompt), "options": options}
        body |= {"stream": True, "raw": True, "think": False, "truncate": False, "shift": False}
        if request.logprobs is not None:
            body["logprobs"] = True
            body["top_logprobs"] = request.logprobs
        if isinstance(request.constraint, JsonSchema):
            body["format"] = await offload(0, partial(harmless, request.constraint.schema))
        return StreamRequest("/api/generate", body, partial(_decode, LogprobReader()), frame_prefix=b"")

    async def image_request(self, request: EngineRequest) -> StreamRequest:
        prepared = await self.stream_request(request)
        text, *rest = prepared.body["prompt"].split(IMAGE_MARK)
        for number, piece in enumerate(rest):
            text += f"{_IMAGE_OPENER}{number}]{piece}"
        images = [image.base64 for image in request.prompt.images]
        return structs.replace(prepared, body=prepared.body | {"prompt": text, "images": images})

    async def with_token_counts(self, overflow: ApiError, prompt: Prompt) -> ApiError:
        """It cannot count a prompt that does not fit. So the error says how large the context is, and how to set it."""
        await self._correct_context_size()
        cure = "`context_size:` in the gateway's config, or OLLAMA_CONTEXT_LENGTH"
        return failures.overflow(f"the prompt exceeds Ollama's context of {self.context_size} tokens, set by {cure}")

    async def room_after(self, request: EngineRequest, refusal: ApiError) -> int | None:
        """It names an overflow itself, and lowers a limit that does not fit."""
        return None

    # Asking it about itself

    async def _release(self) -> tuple[int, ...]:
        answer = await self.client.request_json("/api/version")
        numbers = re.match(r"(\d+)\.(\d+)\.(\d+)", str(answer.get("version")))
        if not numbers:
            return _OWN_BUILD
        return tuple(map(int, numbers.groups()))

    async def _show(self) -> _Shown:
        body = {"model": self.model, "verbose": True}
        response = await self.client.request("/api/show", body, most_bytes=MAX_METADATA)
        if response.status == 404:
            raise SetupError(f"Ollama has no model '{self.model}'. Get one with `ollama pull`")
        if response.status != 200:
            raise failures.from_reply(response.status, response.data)
        try:
            return msgspec.json.decode(response.data, type=_Shown)
        except (ValueError, RecursionError):
            raise failures.broken("its answer to /api/show has an unknown shape") from None

    def _find_context_size(self, models_own: int | None) -> None:
        self._models_own_size = models_own
        size = _LEAST_DEFAULT_CONTEXT
        self._is_size_a_guess = not self._parameters.get("num_ctx", "").isdecimal()
        if not self._is_size_a_guess:
            size = int(self._parameters["num_ctx"])
        self.context_size = min(size, models_own or size)

    async def _correct_context_size(self) -> None:
        """Replaces the guess by the real size, once the model is loaded."""
        if not self._is_size_a_guess:
            return
        with suppress(ApiError):
            size = self._own_entry(await self.client.request_json("/api/ps")).get("context_length")
            if isinstance(size, int) and size > 0:
                self.context_size = size
                self._is_size_a_guess = False

    def _own_entry(self, listing: Json) -> Json:
        """This model's entry in one of Ollama's lists, or {}."""
        for entry in listing.get("models") or ():
            if isinstance(entry, dict) and entry.get("name") in (self.model, f"{self.model}:latest"):
                return entry
        return {}


def _source_of(shown: _Shown) -> TemplateSource:
    """The model's facts. The source has a `text` only if Ollama's template is Jinja, and not Go."""
    metadata = {key: msgspec.json.decode(raw) for key, raw in shown.model_info.items() if not key.endswith(".merges")}
    source = source_from_metadata({key: value for key, value in metadata.items() if value is not None}, "the engine")
    if "{%" in shown.template:
        return replace(source, text=shown.template)
    return source


class _Logprob(Struct):
    """One token of a frame. Its `bytes` are left out, since they are wrong where a character takes several."""

    token: str = ""
    logprob: float | None = None
    top_logprobs: list["_Logprob"] = []


class _Line(Struct, gc=False):
    """A frame of /api/generate."""

    response: str = ""
    thinking: str = ""
    done: bool = False
    done_reason: str = ""
    prompt_eval_count: int = 0
    eval_count: int = 0
    logprobs: list[_Logprob] | None = None
    error: Any = None


_decode_line = msgspec.json.Decoder(_Line).decode


def _decode(logprob_reader: LogprobReader, data: bytes) -> Delta:
    frame = _decode_line(data)
    if frame.error:
        raise failures.from_reply(200, data)
    if frame.thinking:
        raise failures.broken("it took the reasoning out of the text, although it was asked not to")
    delta = Delta(frame.response)
    if frame.logprobs or frame.done:
        delta.logprobs = logprob_reader.read(_in_columns(frame.logprobs or []), frame.response, final=frame.done)
    if not frame.done:
        return delta
    delta.text = frame.response or None
    delta.counts = TokenCounts(frame.prompt_eval_count, 0, frame.eval_count)
    return finished(delta, frame.done_reason)


def _in_columns(tokens: list[_Logprob]) -> Json:
    """The shape of /v1/completions, from which a `LogprobReader` finds each token's bytes."""
    return {
        "tokens": [token.token for token in tokens],
        "token_logprobs": [token.logprob for token in tokens],
        "top_logprobs": [{other.token: other.logprob for other in token.top_logprobs} for token in tokens],
    }
