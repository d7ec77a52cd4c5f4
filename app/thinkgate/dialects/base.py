"""What the server needs of a dialect. A dialect knows its API's wire format, and no model, engine or web framework."""

import re
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, TypeVar

import msgspec
from msgspec import Struct
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from ..core.context import Owner
from ..core.deadline import check_time
from ..core.errors import ApiError, bad_request
from ..core.events import Event, Preparation, Usage
from ..core.json import MAX_NESTING, Json, check_size, count_values
from ..core.limits import Claim
from ..core.request import Request

# Reads a request body into a schema. Whatever is wrong with it becomes a 400 that names the place.

Schema = TypeVar("Schema", bound=BaseModel)
T = TypeVar("T")
Entries = Annotated[list[T], Field(fail_fast=True)]  # an error for each bad entry could take hundreds of megabytes
# pydantic would make a deep copy of a default of [] or {}, for every body.
NO_ENTRIES: Any = Field(default_factory=list)
NO_MEMBERS: Any = Field(default_factory=dict)

_ESCAPES = re.compile(rb"\\(?:u[dD][89abAB]..\\u[dD][c-fC-F]|(?P<lone>u[dD][89a-fA-F][\da-fA-F]{2})|\\)")


class Options(BaseModel):
    """An object of settings in a body. It is frozen, so that pydantic shares a default one and does not copy it."""

    model_config = ConfigDict(frozen=True)


def refused(advice: str) -> BeforeValidator:
    """The annotation of a field that only another API has, and whose content would be lost. An empty one is allowed."""

    def refuse(value: object) -> None:
        if value:
            raise ValueError(f"it belongs to another API; {advice}")

    return BeforeValidator(refuse)


def read_json(data: bytes) -> Json:
    return read_counted(data)[0]


def read_counted(data: bytes) -> tuple[Json, int]:
    """A JSON object, and how many values it holds."""
    check_size(data, "A body")
    try:
        document = msgspec.json.decode(data)
    except RecursionError:
        raise _too_deep() from None
    except ValueError as error:
        raise ApiError(
            400, f"The body is not valid UTF-8 JSON: {_lone_surrogate(data) or error}.", code="invalid_json"
        ) from None
    if not isinstance(document, dict):
        raise bad_request("The body must be a JSON object.")
    if (values := count_values(document)) is None:
        raise _too_deep()
    return document, values


def _too_deep() -> ApiError:
    return bad_request(f"The body is nested more than {MAX_NESTING} levels deep.")


def _lone_surrogate(data: bytes) -> str:
    """JavaScript writes one where it cuts a string inside an emoji, and the decoder's own error does not say so."""
    for escape in _ESCAPES.finditer(data):
        check_time()
        if escape["lone"]:
            return f"{escape[0].decode()} at byte {escape.start()} is half of a surrogate pair, so a character was cut"
    return ""


def without_nulls(fields: Json) -> Json:
    return {key: value for key, value in fields.items() if value is not None}


def validated(schema: type[Schema], fields: object, place: str = "") -> Schema:
    """A null field is the same as an absent one."""
    check_time()
    if isinstance(fields, dict) and None in fields.values():
        fields = without_nulls(fields)
    try:
        return schema.model_validate(fields)
    except ValidationError as invalid:
        problem = max(
            invalid.errors(include_url=False, include_context=False, include_input=False),
            key=lambda problem: len(problem["loc"]),
        )
        steps = [step for step in problem["loc"] if isinstance(step, int) or _is_field(step)]
        param = (place + "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps)).lstrip(".")
        raise bad_request(f"Invalid '{param}': {problem['msg'].removeprefix('Value error, ')}.", param) from None


def _is_field(step: str) -> bool:
    """pydantic also puts the branches of a union in a location."""
    return step.isidentifier() and step not in ("str", "int", "bool", "float")


# Tells which API a body was written for, where no route says so.

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
_ANTHROPIC_FIELDS = ("system", "stop_sequences", "output_config", "output_format")
_ANTHROPIC_BLOCKS = ("tool_use", "tool_result", "redacted_thinking")


def route_of(body: Json) -> str:
    """A body that Chat Completions and Messages would both take counts as Chat's."""
    if "messages" not in body:
        return RESPONSES if body.keys() & {"input", "instructions", "previous_response_id"} else CHAT
    blocks = [block for message in _objects(body["messages"]) for block in _objects(message.get("content"))]
    signs = (
        body.keys() & _ANTHROPIC_FIELDS,
        any("input_schema" in tool for tool in _objects(body.get("tools"))),
        any(block.get("type") in _ANTHROPIC_BLOCKS or block.keys() & {"source", "signature"} for block in blocks),
    )
    return MESSAGES if any(signs) else CHAT


def _objects(value: object) -> list[Json]:
    return [entry for entry in value if isinstance(entry, dict)] if isinstance(value, list) else []


class Encoder(ABC):
    """Turns the events of one reply into the bytes that its client gets."""

    reply_id = ""

    def prepared(self, preparation: Preparation) -> None:  # noqa: B027
        """Is told what the request became, before any event."""

    @abstractmethod
    def encode(self, index: int, events: list[Event]) -> bytes:
        """The bytes to send now, for these events of one choice. A reply that is not streamed has none."""

    @abstractmethod
    async def close(self, usage: Usage) -> bytes:
        """The end of the stream, or the whole reply."""

    def reply_despite(self, error: ApiError, usage: Usage) -> bytes | None:
        """The whole reply, if this API reports the failure in a reply. With None, the failure is an HTTP status."""
        return None


class StreamEncoder(Encoder):
    """An encoder that can also give a stream of server-sent events."""

    @abstractmethod
    def open(self) -> bytes:
        """The stream's first events. On a slow start, this comes before `prepared`."""

    @abstractmethod
    def heartbeat(self) -> bytes:
        """An event that says nothing, and resets a client's idle timer."""

    @abstractmethod
    async def fail(self, error: ApiError, usage: Usage) -> bytes:
        """The end of a stream that has failed."""


class Incoming(Struct, frozen=True):
    """An HTTP request that the server has let in."""

    body: bytes
    path: Mapping[str, str]  # the values of the route's {placeholders}
    query: Mapping[str, str]
    owner: Owner  # of the client's API key
    claim: Claim  # what it holds of the memory for requests, so far its body
    only_model: Callable[[], Awaitable[str]]  # gives the name for a body that has none, or raises


class Exchange(Struct, frozen=True):
    """A request to generate a reply to, and the encoder for that reply: a StreamEncoder if the request streams."""

    request: Request
    encoder: Encoder


class Count(Struct, frozen=True):
    """A request whose prompt is only to be counted, and how to make a document of that number."""

    request: Request
    document: Callable[[int], Json]


class Route(Struct, frozen=True):
    """One method on one path. Its handler answers with a JSON document, or with work for the server to do."""

    method: Literal["GET", "POST", "DELETE"]
    path: str
    handle: Callable[[Incoming], Awaitable[bytes | Exchange | Count]]
    summary: str  # for the OpenAPI document, as is the body's schema
    body: type[BaseModel] | None = None
    is_traced: bool = False


class Dialect(ABC):
    """One client-facing API: its routes, the shape of its errors, and how its clients send a key."""

    prefixes: ClassVar[tuple[str, ...]]  # it answers for every path that begins so, even one that it has no route for
    key_hint: ClassVar[str] = "'Authorization: Bearer KEY'"  # how to send a key, for the error that asks for one

    @abstractmethod
    def routes(self) -> Sequence[Route]: ...

    @abstractmethod
    def error_body(self, error: ApiError) -> Json: ...

    def api_keys(self, headers: Mapping[bytes, bytes]) -> tuple[bytes, ...]:
        """What the client sent in each place where a key may stand. The headers' names are in lower case."""
        scheme, _, key = headers.get(b"authorization", b"").partition(b" ")
        keys = []
        if scheme.lower() == b"bearer":
            keys.append(key.strip())
        if b"x-api-key" in headers:  # Anthropic's clients send it to every route, /v1/models included
            keys.append(headers[b"x-api-key"])
        return tuple(keys)
