"""The one request that every dialect decodes to. Nothing after this point knows which API the client used.

A request and its parts are frozen, so offloaded work can read them from any thread, and can be run again.
"""

import hashlib
import re
import secrets
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Literal

from msgspec import Struct, structs
from msgspec.json import encode
from pydantic import BaseModel, Field

from thinkgate_parsers import Format, ToolCall

from .json import Json

Role = Literal["system", "user", "assistant", "tool"]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

# This holds an image's place in a text. Letters and digits pass through any template unchanged, and a client cannot
# guess these.
IMAGE_MARK = f"zqimage{secrets.token_hex(8)}z"
NUMBERED_MARK = re.compile(f"{IMAGE_MARK}([0-9]+)z")

_ID_MARK = re.compile(r"_s[0-9a-f]{6}\Z")  # see `AnswerSchema.id_mark`


# Sampling.


class Sampling(Struct, frozen=True):
    """How to pick each token. A setting that is None is left to the engine.

    A request, the configuration and a model's own files may each give some.
    """

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    logit_bias: dict[str, float] | None = None

    def given(self) -> dict[str, Any]:
        """The settings that are not None, by name."""
        return {name: value for name, value in structs.asdict(self).items() if value is not None}

    def over(self, defaults: "Sampling") -> "Sampling":
        """These settings, with the defaults for those that are None."""
        if defaults == _UNSET:
            return self
        return structs.replace(defaults, **self.given())


_UNSET = Sampling()


class SamplingFields(BaseModel):
    """The settings as users write them, with their bounds. A request's body and config.yaml share these."""

    temperature: float | None = Field(default=None, ge=0, le=2)
    top_p: float | None = Field(default=None, ge=0, le=1)
    top_k: int | None = Field(default=None, ge=-1, lt=2**31)
    min_p: float | None = Field(default=None, ge=0, le=1)
    repetition_penalty: float | None = Field(default=None, gt=0, le=100)
    presence_penalty: float | None = Field(default=None, ge=-2, le=2)
    frequency_penalty: float | None = Field(default=None, ge=-2, le=2)

    def as_sampling(self) -> Sampling:
        """Also takes `seed` and `logit_bias` from a subclass that has them."""
        fields = vars(self)
        return Sampling(*map(fields.get, Sampling.__struct_fields__))


# Constraints: what an engine can hold its output to. Each engine lists the kinds that it takes, and spells them.


@dataclass(frozen=True, slots=True)
class JsonSchema:
    """The output is one JSON value that fits the schema."""

    schema: Json
    any_order: bool = False  # its keys must not be held to the schema's order, as an engine's own grammar holds them


@dataclass(frozen=True, slots=True)
class Grammar:
    """The output is a text that the grammar accepts."""

    gbnf: str


@dataclass(frozen=True, slots=True)
class StructuralTag:
    """The output is a text that the tag accepts. That is xgrammar's own kind of grammar, and is written in JSON."""

    json: str


@dataclass(frozen=True, slots=True)
class Regex:
    """The output is a text that a regular expression matches whole."""

    pattern: str


@dataclass(frozen=True, slots=True)
class ValidCalls:
    """The output is the rest of a run of calls to these tools, or with no tools an answer that has no call.

    The engine chooses which kind of grammar says so.
    """

    format: Format
    tools: tuple["Tool", ...]  # one that is not strict may have any arguments
    place: "CallPlace"
    name: str  # of the first call, if that is written already
    parallel: bool  # more calls may follow
    in_list: bool  # the model has put its calls in brackets, in a format where it may choose
    may_spell_end: bool = False  # the engine takes an end token other than the EOS for text, which a grammar must allow


CallPlace = Literal["opened", "before name", "named"]  # how much of the first call is written
Constraint = JsonSchema | Grammar | StructuralTag | Regex | ValidCalls


# The conversation.


class Image(Struct, frozen=True):
    """An image whose type was read from its bytes, and which the gateway has encoded itself."""

    media_type: str
    base64: str

    @property
    def url(self) -> str:
        return f"data:{self.media_type};base64,{self.base64}"


def numbered_mark(number: int) -> str:
    """Stands for one of a request's images, whose order may change while the conversation is adapted."""
    return f"{IMAGE_MARK}{number}z"


class TextPart(Struct, frozen=True):
    """Text in a message."""

    text: str


class MediaPart(Struct, frozen=True):
    """An image, audio, video or file as a client gave it. `pipeline/media.py` makes an Image or a note of it."""

    medium: str
    param: str  # where it stood in the client's body, for errors
    url: str = ""  # of an image, and not yet checked


Part = TextPart | MediaPart | Image


class Turn(Struct, frozen=True):
    """One message of a conversation."""

    role: Role
    content: tuple[Part, ...] = ()
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    call_id: str = ""  # of the call that a tool result answers
    name: str = ""
    is_note: bool = False  # it has a user's role, but is a program's text, which must not end a tool loop


# What a client asks of the reply.


class Tool(Struct, frozen=True):
    """A function that the model may call."""

    definition: Json  # name, description, parameters and strict, in the client's order, since the model sees them

    @property
    def name(self) -> str:
        return str(self.definition["name"])

    @property
    def parameters(self) -> Json:
        """The schema of its arguments. A tool that declares none takes none."""
        return self.definition.get("parameters") or {"type": "object", "properties": {}, "additionalProperties": False}

    @property
    def strict(self) -> bool:
        return bool(self.definition.get("strict"))


class Showing(Enum):
    """How the prompt shows the tools that may not be called. `pipeline/attempt.py` says when each way is used."""

    SILENT = auto()  # like the others, so the prompt is the same as without the choice
    TOLD = auto()  # like the others, and the prompt ends by saying which may be called
    HIDDEN = auto()  # not at all, which changes the start of the prompt


class ToolChoice(Struct, frozen=True):
    """Which calls a reply may and must hold. A named function is one required call, with one name allowed."""

    required: bool = False
    allowed: frozenset[str] | None = None  # with None, even a call to a tool that was not offered is passed on
    parallel: bool = True
    showing: Showing = Showing.SILENT
    is_named: bool = False  # the client has named the one function to call


class AnswerSchema(Struct, frozen=True):
    """A JSON Schema that the answer must fit."""

    schema: Json
    param: str  # what the client's dialect calls it, for errors
    description: str = ""

    @property
    def id_mark(self) -> str:
        """What ends the id of a call that is made under this schema. `templates/directions.py` says why."""
        return "_s" + hashlib.sha256(encode(self.schema)).hexdigest()[:6]


def without_id_mark(call_id: str) -> str:
    """A call's id as the model knows it."""
    return _ID_MARK.sub("", call_id)


class AnswerGrammar(Struct, frozen=True):
    """A grammar or a regular expression that the answer must fit. The gateway cannot check it, so never drops it."""

    constraint: Grammar | Regex
    param: str


class ThinkingOptions(Struct, frozen=True):
    """What the client asked of the model's reasoning. None leaves a choice to the model's defaults."""

    enabled: bool | None = None
    effort: Effort | None = None
    budget: int | None = None  # in tokens
    prefers_off: bool = False  # off where the template can turn it off, and elsewhere at `effort`


class Request(Struct, frozen=True):
    """A conversation, and all that the client asked of the reply to it."""

    model: str
    turns: list[Turn]
    tools: tuple[Tool, ...] = ()  # those that the conversation has, even if `tool_choice` forbids some
    unshown_tools: tuple[Tool, ...] = ()  # the client would also run a call to one of these
    tool_choice: ToolChoice = ToolChoice()
    answer_schema: AnswerSchema | None = None
    answer_grammar: AnswerGrammar | None = None
    sampling: Sampling = Sampling()  # only what the client set
    thinking: ThinkingOptions = ThinkingOptions()
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    n: int = 1
    logprobs: int | None = None  # how many alternatives to give for each token
    prompt_logprobs: int | None = None  # the same, for the prompt's tokens
    returns_ids: bool = False  # the client wants the very token ids that the engine reads and samples
    invalid_output: Literal["error", "return"] | None = "error"  # None leaves it to the model's setting
    template_kwargs: Json = {}
    other_fields: Json = {}  # those that no dialect reads, which may be the engine's own
    add_generation_prompt: bool = True
    continue_final: bool = False
    stream: bool = False
    shows_usage: bool = True  # the client is told how many tokens its reply took
    streams_logprobs: bool = False  # they are sent and forgotten, where any other reply holds them until its end
    streamed_tools: frozenset[str] | None = None  # those whose arguments the client wants in fragments; None is all
    inspected: bool = False  # its prompt and its raw text are streamed too, whatever `stream` says
    recorded: bool = False  # all that happens is kept, for a trace
    size: int = 0  # bytes of JSON that it was decoded from

    @property
    def has_images(self) -> bool:
        return any(isinstance(part, Image) for turn in self.turns for part in turn.content)

    @property
    def shown_tools(self) -> tuple[Tool, ...]:
        if self.tool_choice.showing is Showing.HIDDEN:
            return self.callable_tools
        return self.tools

    @property
    def callable_tools(self) -> tuple[Tool, ...]:
        allowed = self.tool_choice.allowed
        if allowed is None:
            return self.tools
        return tuple(tool for tool in self.tools if tool.name in allowed)
