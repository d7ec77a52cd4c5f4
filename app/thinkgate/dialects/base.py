"""What the server needs of a dialect. A dialect knows its API's wire format, and no model, engine or web framework."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import ClassVar, Literal

from msgspec import Struct
from pydantic import BaseModel

from ..core.context import Owner
from ..core.errors import ApiError
from ..core.events import Event, Preparation, Usage
from ..core.json import Json
from ..core.limits import Claim
from ..core.request import Request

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
