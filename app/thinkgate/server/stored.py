"""Reads what a key has in the store: the items that a request refers to, and the routes for responses and traces.

A client reads only what its own key's owner has stored. A few bytes of a request can stand for megabytes in the store,
so whatever is decoded here is first added to the request's claim.
"""

from typing import Literal

import msgspec
from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field

from ..config.schema import MB
from ..core.errors import ApiError, bad_request, unsupported
from ..core.json import Json
from ..core.limits import Claim, offload
from ..core.trace import PROBLEM_KINDS, with_request
from ..dialects.base import StoredItems, StoredReferences
from ..dialects.bodies import validated
from ..dialects.responses.items import as_listed
from ..store.inputs import InputIndex
from ..store.traces import TraceFilter
from .context import RequestContext

router = APIRouter()

_MOST_ITEMS = 50_000  # in a conversation
_MOST_REFERENCES = 10_000  # in a body
_LATEST_TIME = 10**10  # seconds since 1970. A larger number was surely meant as milliseconds.


class Page(BaseModel):
    """The query of a listing."""

    after: str | None = None
    limit: int = Field(default=20, ge=1, le=100)


class ItemsPage(Page):
    """The query of a listing of a response's input items."""

    order: Literal["asc", "desc"] = "desc"


class TracesPage(Page):
    """The query of a listing of traces."""

    q: str = Field(default="", max_length=200)
    model: str = ""
    problem: str = Field(default="", pattern=f"^(|any|{'|'.join(PROBLEM_KINDS)})$")
    since: float = Field(default=0, ge=0, le=_LATEST_TIME)
    until: float | None = Field(default=None, ge=0, le=_LATEST_TIME)


async def fetch_items(context: RequestContext, references: StoredReferences, body_size: int) -> StoredItems:
    """The stored items that a body refers to."""
    _check_length(references.input_length)
    referenced = await _fetch_referenced(context, references, body_size)
    earlier = []
    if references.previous_response_id:
        store = context.gateway.store
        chain = await store.conversation(context.owner, references.previous_response_id, "previous_response_id")
        _check_length(len(chain) + references.input_length)
        earlier = [item for _, item in chain]
        context.claim.add(_size_of(earlier))
    return StoredItems(
        earlier=await _decoded(earlier, context.claim),
        referenced=await _decoded(referenced, context.claim),
        size=_size_of(earlier) + _size_of(referenced),
    )


async def _fetch_referenced(context: RequestContext, references: StoredReferences, size: int) -> list[bytes]:
    """The items that a body names one by one. They count as a part of that body, whose own size is `size`."""
    if len(references.item_ids) > _MOST_REFERENCES:
        raise bad_request(f"'input' may refer to at most {_MOST_REFERENCES:,} stored items.", "input")
    items = []
    for item_id in references.item_ids:
        item = await context.gateway.store.item(context.owner, item_id)
        context.claim.add(len(item))
        size += len(item)
        if size > context.gateway.config.limits.body_mb * MB:
            message = "With the items that it refers to, the body is larger than limits.body_mb."
            raise ApiError(413, message, code="request_too_large", param="input")
        items.append(item)
    return items


async def _decoded(documents: list[bytes], claim: Claim) -> list[Json]:
    """Stored documents, whose bytes have been claimed. Their values are claimed here, by a count of their commas."""
    if not documents:
        return []
    size = _size_of(documents)
    values = await offload(size, lambda: sum(document.count(b",") for document in documents))
    claim.add(0, values)
    return await offload(size, lambda: [msgspec.json.decode(document) for document in documents])


def _size_of(documents: list[bytes]) -> int:
    return sum(map(len, documents))


def _check_length(items: int) -> None:
    if items > _MOST_ITEMS:
        raise bad_request(f"A conversation may have at most {_MOST_ITEMS:,} items.", "input")


@router.head("/v1/responses/{response_id}", include_in_schema=False)
@router.get("/v1/responses/{response_id}")
async def retrieve_response(http: Request, response_id: str) -> Response:
    context = RequestContext.of(http)
    if http.query_params.get("stream") == "true":
        raise unsupported("stream", "a stored response cannot be streamed again")
    return _json_response(await context.gateway.store.document(context.owner, response_id))


@router.delete("/v1/responses/{response_id}")
async def delete_response(http: Request, response_id: str) -> Json:
    context = RequestContext.of(http)
    await context.gateway.store.delete(context.owner, response_id)
    return {"id": response_id, "object": "response.deleted", "deleted": True}


@router.head("/v1/responses/{response_id}/input_items", include_in_schema=False)
@router.get("/v1/responses/{response_id}/input_items")
async def list_input_items(http: Request, response_id: str) -> Response:
    context = RequestContext.of(http)
    page = validated(ItemsPage, dict(http.query_params))
    store = context.gateway.store
    await store.require(context.owner, response_id)
    index = store.input_indexes.get(response_id)
    if index is None:
        index = await _index_of_input(context, response_id)
        store.input_indexes.add(response_id, index)
    if page.after is not None and page.after not in index:
        raise bad_request("'after' is not the id of one of this response's input items.", "after")

    found = index.page(page.after, page.limit + 1, is_ascending=page.order == "asc")
    shown = found[: page.limit]
    documents = await store.items_at(response_id, [key for _, key in shown])
    size = _size_of(documents)
    context.claim.add(size)
    items = await _decoded(documents, context.claim)
    ids = [item_id for item_id, _ in shown]
    return _json_response(await offload(size, lambda: _listing(ids, items, has_more=len(found) > page.limit)))


async def _index_of_input(context: RequestContext, response_id: str) -> InputIndex:
    document = await context.gateway.store.document(context.owner, response_id)
    chain = await context.gateway.store.conversation(context.owner, response_id)
    size = len(document) + _size_of([item for _, item in chain])
    context.claim.add(size)
    return await offload(size, lambda: InputIndex(document, chain))


def _listing(ids: list[str], items: list[Json], *, has_more: bool) -> bytes:
    listing = {
        "object": "list",
        "data": [as_listed(item) | {"id": item_id} for item_id, item in zip(ids, items, strict=True)],
        "first_id": next(iter(ids), ""),
        "last_id": next(reversed(ids), ""),
        "has_more": has_more,
    }
    return msgspec.json.encode(listing)


@router.head("/traces", include_in_schema=False)
@router.get("/traces")
async def list_traces(http: Request) -> Response:
    """Lists the caller's traces, the newest first."""
    context = RequestContext.of(http)
    store = context.gateway.store
    query = validated(TracesPage, dict(http.query_params))
    wanted = TraceFilter(query.since, query.until, query.model, query.problem, query.q.strip())
    owner_ids = await store.owners.ids_of(context.owner)
    page = await store.traces.page(owner_ids, wanted, query.after, query.limit)
    listing = {
        "object": "list",
        "data": [msgspec.Raw(summary) for summary in page.summaries],
        "last_id": page.last_key,
        "has_more": page.has_more,
        "keep": store.traces.config.keep,
    }
    return _json_response(msgspec.json.encode(listing))


@router.head("/traces/{id}", include_in_schema=False)
@router.get("/traces/{id}")
async def retrieve_trace(http: Request, id: str) -> Response:
    """Gets a trace, by its request's id or its reply's."""
    context = RequestContext.of(http)
    store = context.gateway.store
    owner_ids = await store.owners.ids_of(context.owner)
    document = await store.traces.document(id, owner_ids)
    context.claim.add(len(document))
    return _json_response(await offload(len(document), lambda: with_request(document)))


def _json_response(document: bytes) -> Response:
    return Response(document, media_type="application/json")
