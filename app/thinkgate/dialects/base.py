"""What the server needs of a dialect: a way from a body to a `Request`, and an `Encoder` for the reply to it.

A dialect is pure. It knows its API's wire format, and no model, engine, store or web framework. It never waits and has
no side effect, so the server may run a step in any thread, and run it again. The server's steps are:

    body, values = dialect.read(data)           # bytes to a validated body
    references = dialect.references(body)       # what the server then has to fetch from the store
    exchange = dialect.decode(body, stored, size)
    exchange.encoder.encode(index, events)      # for each batch of events
    exchange.encoder.close(usage)
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, Generic, TypeVar

from msgspec import Struct

from thinkgate_parsers import ToolCall

from ..core.errors import ApiError
from ..core.events import Event, Preparation, Usage
from ..core.json import VALUE_SIZE, Json, size_in_memory
from ..core.request import Request
from .bodies import read_counted, validated
from .fields import BodyFields

Body = TypeVar("Body", bound=BodyFields)

_SMALL_BODY = 100_000  # bytes
_VALUES_OF_A_MESSAGE = 8  # beside its own, since it is held as several objects


class StoredReferences(Struct, frozen=True):
    """What a body refers to in the store."""

    previous_response_id: str | None
    item_ids: Sequence[str]
    input_length: int  # how many items the body's own input has, these references included


class StoredItems(Struct, frozen=True):
    """What the store had for a body's references."""

    earlier: Sequence[Json] = ()  # the conversation up to the end of the previous response
    referenced: Sequence[Json] = ()  # one for each of the item ids
    size: int = 0  # of all their JSON, in bytes


class FinishedResponse(Struct, frozen=True):
    """A response that is to be stored, with the whole conversation that led to it."""

    items: list[Json]
    response: Json


class Encoder(ABC):
    """Turns the events of one reply into the bytes that its client gets."""

    reply_id = ""
    to_store: FinishedResponse | None = None  # an API that stores its replies sets this when the reply ends

    def prepared(self, preparation: Preparation) -> None:  # noqa: B027
        """Is told what the request became, before any event."""

    @abstractmethod
    def encode(self, index: int, events: list[Event]) -> bytes:
        """The bytes to send now, for these events of one choice. A reply that is not streamed has none."""

    @abstractmethod
    def close(self, usage: Usage) -> bytes:
        """The end of the stream, or the whole reply."""

    def reply_despite(self, error: ApiError, usage: Usage) -> bytes | None:
        """The whole reply, if this API reports the failure in a reply. With None, the failure is an HTTP status."""
        return None

    def as_sent_back(self, calls: tuple[ToolCall, ...]) -> tuple[ToolCall, ...]:
        """The calls of a choice that has ended, as the dialect will decode them when the client sends them back."""
        return calls


class StreamEncoder(Encoder):
    """An encoder that can also give a stream of server-sent events."""

    @abstractmethod
    def open(self) -> bytes:
        """The stream's first events. On a slow start, this comes before `prepared`."""

    @abstractmethod
    def heartbeat(self) -> bytes:
        """An event that says nothing, and resets a client's idle timer."""

    @abstractmethod
    def fail(self, error: ApiError, usage: Usage) -> bytes:
        """The end of a stream that has failed. It takes the place of what `close` gave, if that could not be stored."""


class Exchange(Struct, frozen=True):
    """A request to generate a reply to, and the encoder for that reply: a StreamEncoder if the request streams."""

    request: Request
    encoder: Encoder
    is_stored: bool = False  # the reply will have to be stored
    skipped: Sequence[str] = ()  # the kinds of hosted tool, and of their items, that the model is not shown
    may_be_remembered: bool = False  # the reply will come back as a turn, and the client lets its reasoning be kept


class Dialect(ABC, Generic[Body]):
    """One API that clients speak. It holds only settings, and serves all requests."""

    path: ClassVar[str]  # of the route that generates a reply
    schema: type[Body]
    key_hint: ClassVar[str] = "'Authorization: Bearer KEY'"  # how to send a key, for the error that asks for one

    def read(self, data: bytes) -> tuple[Body, int]:
        """The body, and how many JSON values it counts for."""
        document, values = read_counted(data)
        if len(data) > _SMALL_BODY:  # A text with an emoji in it takes four bytes for each character.
            values = max(values, (size_in_memory(document) - len(data)) // VALUE_SIZE)
        conversation = document.get("messages") or document.get("input")
        if isinstance(conversation, list):
            values += _VALUES_OF_A_MESSAGE * len(conversation)
        return validated(self.schema, document), values

    def references(self, body: Body) -> StoredReferences | None:
        """What the body refers to in the store, or None in an API that stores nothing."""
        return None

    @abstractmethod
    def decode(self, body: Body, stored: StoredItems, size: int) -> Exchange:
        """`size` is that of the body's JSON and the stored items' together, in bytes."""

    def check_reply(self, body: Body) -> None:
        """Refuses what no reply can honour, though a count of the prompt's tokens may ignore it."""

    def allows_keeping(self, body: Body) -> bool:
        """Whether the client lets anything of the reply be kept. `store: false` forbids that on every API."""
        return getattr(body, "store", None) in (None, True)

    def count_document(self, tokens: int) -> Json:
        """The answer to a request that asks only for a count of its prompt's tokens."""
        return {"input_tokens": tokens}

    @abstractmethod
    def error_document(self, error: ApiError) -> Json:
        """The body of an HTTP error."""
