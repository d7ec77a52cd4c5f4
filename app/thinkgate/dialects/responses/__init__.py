"""The Responses API. It is the only one whose bodies refer to the store, and whose replies are kept there."""

from msgspec.structs import replace

from ...core.errors import ApiError
from ...core.json import Json
from ..base import Dialect, Exchange, StoredItems, StoredReferences
from ..openai import error_document
from .compaction import CompactionEncoder, TriggeredCompactionEncoder, after_compaction, summary_request
from .decode import ResponsesBody, decode
from .encode import ResponseEncoder


class ResponsesDialect(Dialect[ResponsesBody]):
    """The Responses API. With `reasoning_as_text`, reasoning goes out as raw text as well as in a summary."""

    path = "/v1/responses"
    schema = ResponsesBody

    def __init__(self, *, reasoning_as_text: bool = False, can_store: bool = False) -> None:
        self._reasoning_as_text = reasoning_as_text
        self._can_store = can_store

    def read(self, data: bytes) -> tuple[ResponsesBody, int]:
        body, values = super().read(data)
        body.refuse_unsupported()
        return body, values

    def references(self, body: ResponsesBody) -> StoredReferences:
        return body.references()

    def decode(self, body: ResponsesBody, stored: StoredItems, size: int) -> Exchange:
        items = body.all_items(stored)
        request, toolbox, skipped = decode(body, items, size)
        is_stored = body.store and self._can_store
        if body.asks_for_compaction:
            summing_up = TriggeredCompactionEncoder(body, toolbox)
            if is_stored:
                summing_up.store_after(after_compaction(items))
            return Exchange(summary_request(request), summing_up, is_stored, skipped)
        encoder = ResponseEncoder(body, toolbox, reasoning_as_text=self._reasoning_as_text)
        if is_stored:
            encoder.store_after(items)
        return Exchange(request, encoder, is_stored, skipped, may_be_remembered=self.allows_keeping(body))

    def count_document(self, tokens: int) -> Json:
        return {"object": "response.input_tokens", "input_tokens": tokens}

    def error_document(self, error: ApiError) -> Json:
        return error_document(error)


class CompactionDialect(ResponsesDialect):
    """The route of the Responses API that takes the same body, and answers with its conversation summed up."""

    path = "/v1/responses/compact"

    def decode(self, body: ResponsesBody, stored: StoredItems, size: int) -> Exchange:
        items = body.all_items(stored)
        request, _, skipped = decode(body, items, size)
        return Exchange(replace(summary_request(request), stream=False), CompactionEncoder(items), skipped=skipped)
