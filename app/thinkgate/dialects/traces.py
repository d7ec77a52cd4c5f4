"""The routes on which a key reads its own traces."""

import msgspec
from pydantic import BaseModel, Field

from ..core.limits import offload
from ..core.trace import TraceSummary, with_request
from ..store.responses import Store
from .base import Incoming, Route
from .bodies import validated
from .openai import OpenAIDialect


class TracePage(BaseModel):
    """The query of a listing of traces."""

    after: str | None = None
    limit: int = Field(default=20, ge=1, le=100)


class TracesDialect(OpenAIDialect):
    """The gateway's own API for traces, in OpenAI's style."""

    prefixes = ("/traces",)

    def __init__(self, store: Store) -> None:
        self._store = store

    def routes(self) -> list[Route]:
        return [
            Route("GET", "/traces", self._list, "List the caller's traces, the newest first"),
            Route("GET", "/traces/{id}", self._retrieve, "Get a trace, by its request's id or its reply's"),
        ]

    async def _list(self, incoming: Incoming) -> bytes:
        page, traces = validated(TracePage, dict(incoming.query)), self._store.traces
        found = await traces.summaries(await self._store.owners.ids_of(incoming.owner), page.after, page.limit + 1)
        data = [msgspec.Raw(summary) for summary in found[: page.limit]]
        last_id = None
        if data:
            last_id = msgspec.json.decode(data[-1], type=TraceSummary).trace_id
        paging = {"last_id": last_id, "has_more": len(found) > page.limit}
        return msgspec.json.encode({"object": "list", "data": data, **paging, "keep": traces.config.keep})

    async def _retrieve(self, incoming: Incoming) -> bytes:
        document = await self._store.traces.document(
            incoming.path["id"], await self._store.owners.ids_of(incoming.owner)
        )
        incoming.claim.add(len(document))
        return await offload(len(document), lambda: with_request(document))
