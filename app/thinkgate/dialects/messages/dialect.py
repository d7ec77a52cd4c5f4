"""The routes of the Messages API."""

from ...core.errors import ApiError, unsupported
from ...core.json import Json
from ...core.limits import offload
from ...core.request import Request
from ..base import Count, Dialect, Exchange, Incoming, Route
from ..fields import read_body
from .decode import MessagesBody, decode
from .encode import MessageEncoder, error_document


class MessagesDialect(Dialect):
    """Anthropic's Messages API."""

    prefixes = ("/v1/messages",)
    key_hint = "'x-api-key: KEY' or 'Authorization: Bearer KEY'"

    def routes(self) -> list[Route]:
        return [
            Route("POST", "/v1/messages", self._create, "Create a message", MessagesBody, is_traced=True),
            Route("POST", "/v1/messages/count_tokens", self._count, "Count a message's input tokens", MessagesBody),
        ]

    def error_body(self, error: ApiError) -> Json:
        return error_document(error)

    async def _create(self, incoming: Incoming) -> Exchange:
        body, request = await _read(incoming)
        if body.compaction is not None:  # a count ignores it, as Anthropic's does
            raise unsupported("compaction", "the gateway writes no such block; ask the model for a summary")
        encoder = MessageEncoder(request, shows_reasoning=body.shows_reasoning, warms_cache=body.max_tokens == 0)
        return Exchange(request, encoder)

    async def _count(self, incoming: Incoming) -> Count:
        _, request = await _read(incoming)
        return Count(request, lambda tokens: {"input_tokens": tokens})


async def _read(incoming: Incoming) -> tuple[MessagesBody, Request]:
    body, size = await read_body(MessagesBody, incoming), len(incoming.body)
    return body, await offload(size, lambda: decode(body, size), is_light=True)
