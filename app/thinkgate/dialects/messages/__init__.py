"""Anthropic's Messages API."""

from ...core.errors import ApiError, unsupported
from ...core.json import Json
from ..base import Dialect, Exchange, StoredItems
from .decode import MessagesBody, decode
from .encode import MessageEncoder, error_document


class MessagesDialect(Dialect[MessagesBody]):
    """Anthropic's Messages API."""

    path = "/v1/messages"
    schema = MessagesBody
    key_hint = "'x-api-key: KEY' or 'Authorization: Bearer KEY'"

    def decode(self, body: MessagesBody, stored: StoredItems, size: int) -> Exchange:
        request = decode(body, size)
        encoder = MessageEncoder(request, shows_reasoning=body.shows_reasoning, warms_cache=body.warms_cache)
        return Exchange(request, encoder, may_be_remembered=self.allows_keeping(body))

    def check_reply(self, body: MessagesBody) -> None:
        if body.compaction is not None:
            raise unsupported("compaction", "the gateway writes no such block; ask the model for a summary")

    def error_document(self, error: ApiError) -> Json:
        return error_document(error)
