"""Anthropic's Messages API."""

from thinkgate_parsers import CallStart, ToolCall

from ...core.errors import ApiError, unsupported
from ...core.json import Json
from ...core.request import Request
from ..base import Dialect, Exchange, StoredItems
from .decode import MessagesBody, decode
from .encode import MessageEncoder, error_document


class _MessageEncoderWithIds(MessageEncoder):
    """Notes the id under which each call goes out, which need not be the model's."""

    def __init__(self, request: Request, *, shows_reasoning: bool, warms_cache: bool) -> None:
        super().__init__(request, shows_reasoning=shows_reasoning, warms_cache=warms_cache)
        self._call_ids: list[str] = []

    def as_sent_back(self, calls: tuple[ToolCall, ...]) -> tuple[ToolCall, ...]:
        pairs = zip(self._call_ids, calls, strict=False)
        return tuple(ToolCall(call_id, call.name, call.arguments) for call_id, call in pairs)

    def _start_call(self, start: CallStart) -> None:
        super()._start_call(start)
        assert self._block
        self._call_ids.append(self._block.fields["id"])


class MessagesDialect(Dialect[MessagesBody]):
    """Anthropic's Messages API."""

    path = "/v1/messages"
    schema = MessagesBody
    key_hint = "'x-api-key: KEY' or 'Authorization: Bearer KEY'"

    def decode(self, body: MessagesBody, stored: StoredItems, size: int) -> Exchange:
        request = decode(body, size)
        encoder = _MessageEncoderWithIds(request, shows_reasoning=body.shows_reasoning, warms_cache=body.warms_cache)
        return Exchange(request, encoder, may_be_remembered=self.allows_keeping(body))

    def check_reply(self, body: MessagesBody) -> None:
        if body.compaction is not None:
            raise unsupported("compaction", "the gateway writes no such block; ask the model for a summary")

    def error_document(self, error: ApiError) -> Json:
        return error_document(error)
