"""The Responses route, and those for what it has stored."""

from functools import partial
from typing import Literal

from msgspec import json
from pydantic import BaseModel, Field

from ...core.errors import bad_request, unsupported
from ...core.json import Json
from ...core.limits import offload
from ...core.request import Request
from ...store.responses import Store
from ..base import Count, Exchange, Incoming, Route
from ..bodies import validated
from ..fields import read_body
from ..openai import OpenAIDialect
from .compaction import CompactionEncoder, summary_request
from .conversation import conversation, opened
from .decode import ResponsesBody, as_listed, decode
from .encode import ResponseEncoder
from .tools import Toolbox


class Page(BaseModel):
    """The query of a listing of input items."""

    after: str | None = None
    limit: int = Field(default=20, ge=1, le=100)
    order: Literal["asc", "desc"] = "desc"


class ResponsesDialect(OpenAIDialect):
    """The Responses API. With `reasoning_as_text`, reasoning goes out as raw text as well as in a summary."""

    prefixes = ("/v1/responses", "/responses")

    def __init__(self, store: Store, *, max_body: int, reasoning_as_text: bool) -> None:
        self._store, self._max_body, self._reasoning_as_text = store, max_body, reasoning_as_text

    def routes(self) -> list[Route]:
        return [
            Route("POST", "/v1/responses", self._create, "Create a response", ResponsesBody, is_traced=True),
            Route("POST", "/v1/responses/input_tokens", self._count, "Count a response's input tokens", ResponsesBody),
            Route(
                "POST", "/v1/responses/compact", self._compact, "Compact a conversation", ResponsesBody, is_traced=True
            ),
            Route("GET", "/v1/responses/{response_id}", self._retrieve, "Get a stored response"),
            Route("DELETE", "/v1/responses/{response_id}", self._delete, "Delete a stored response"),
            Route("GET", "/v1/responses/{response_id}/input_items", self._input_items, "List its input"),
        ]

    async def _create(self, incoming: Incoming) -> Exchange:
        store = self._store
        body, items, request, toolbox = await self._read(incoming)
        keep = None
        if body.store and store.enabled:
            await store.ready("store")  # so that its absence is an HTTP status, and costs no generation
            keep = partial(store.save, incoming.owner, items, request.size)
        encoder = partial(ResponseEncoder, body, toolbox, keep, reasoning_as_text=self._reasoning_as_text)
        return Exchange(request, await offload(len(incoming.body), encoder, is_light=True))

    async def _count(self, incoming: Incoming) -> Count:
        _, _, request, _ = await self._read(incoming)
        return Count(request, lambda tokens: {"object": "response.input_tokens", "input_tokens": tokens})

    async def _compact(self, incoming: Incoming) -> Exchange:
        _, items, request, _ = await self._read(incoming)
        return Exchange(summary_request(request), CompactionEncoder(items))

    async def _retrieve(self, incoming: Incoming) -> bytes:
        if incoming.query.get("stream") == "true":
            raise unsupported("stream", "a stored response cannot be streamed again")
        return await self._store.document(incoming.owner, incoming.path["response_id"])

    async def _delete(self, incoming: Incoming) -> bytes:
        await self._store.delete(incoming.owner, response_id := incoming.path["response_id"])
        return json.encode({"id": response_id, "object": "response.deleted", "deleted": True})

    async def _input_items(self, incoming: Incoming) -> bytes:
        page, response_id = validated(Page, dict(incoming.query)), incoming.path["response_id"]
        document = await self._store.document(incoming.owner, response_id)
        chain = await self._store.conversation(incoming.owner, response_id)
        response, *items = await opened(stored := [document, *(item for _, item in chain)], incoming.claim)
        inputs = [*zip((key for key, _ in chain), items[: len(items) - len(response["output"])], strict=False)]
        return await offload(sum(map(len, stored)), lambda: json.encode(_page(inputs, page)))

    async def _read(self, incoming: Incoming) -> tuple[ResponsesBody, list[Json], Request, Toolbox]:
        """The body, its whole conversation, and what the two decode to."""
        body = await read_body(ResponsesBody, incoming)
        body.check()
        items, size = await conversation(self._store, incoming, body, self._max_body)
        return body, items, *await offload(size, lambda: decode(body, items, size), is_light=True)


def _page(chain: list[tuple[str, Json]], page: Page) -> Json:
    items: dict[str, Json] = {}
    for key, item in chain:
        own_id = item.get("id")
        item_id = own_id if isinstance(own_id, str) and own_id not in items else f"item_{key}"
        items[item_id] = item
    ids = list(items) if page.order == "asc" else list(reversed(items))
    if page.after is not None:
        if page.after not in items:
            raise bad_request("'after' is not the id of one of this response's input items.", "after")
        ids = ids[ids.index(page.after) + 1 :]
    shown = ids[: page.limit]
    return {
        "object": "list",
        "data": [as_listed(items[item_id]) | {"id": item_id} for item_id in shown],
        "first_id": shown[0] if shown else "",
        "last_id": shown[-1] if shown else "",
        "has_more": len(ids) > page.limit,
    }
