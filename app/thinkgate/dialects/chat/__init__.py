"""Chat Completions."""

from ...core.errors import ApiError
from ...core.json import Json
from ..base import Dialect, Encoder, Exchange, StoredItems
from ..openai import error_document
from .decode import ChatBody, decode
from .encode import ChunkEncoder, CompletionEncoder, ReplyStyle


class ChatDialect(Dialect[ChatBody]):
    """Chat Completions. `reasoning_field` is the name that its replies give to the reasoning, or `both`."""

    path = "/v1/chat/completions"
    schema = ChatBody

    def __init__(self, reasoning_field: str) -> None:
        self._reasoning_fields: tuple[str, ...] = (reasoning_field,)
        if reasoning_field == "both":
            self._reasoning_fields = ("reasoning_content", "reasoning")

    def decode(self, body: ChatBody, stored: StoredItems, size: int) -> Exchange:
        request = decode(body, size)
        reasoning_fields = self._reasoning_fields
        if not body.shows_reasoning:
            reasoning_fields = ()
        style = ReplyStyle(
            reasoning_fields=reasoning_fields,
            as_function_call=bool(body.functions),
            custom_tools=body.custom_tools(),
            include_usage=bool(body.stream_options.include_usage),
            shows_prompt=body.return_prompt_text,
        )
        encoder: Encoder
        if request.stream:
            encoder = ChunkEncoder(request, style)
        else:
            encoder = CompletionEncoder(request, style)
        return Exchange(request, encoder, may_be_remembered=self.allows_keeping(body))

    def error_document(self, error: ApiError) -> Json:
        return error_document(error)
