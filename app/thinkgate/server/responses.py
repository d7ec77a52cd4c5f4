"""The Responses route, and those for what it has stored."""

from functools import partial
from typing import Literal

from fastapi import APIRouter, Request, Response
from msgspec import json
from pydantic import BaseModel, Field

from ..core.errors import bad_request, unsupported
from ..core.request import Json
from ..dialects.bodies import read_json, validated
from ..dialects.responses.decode import ResponsesBody, decode
from ..dialects.responses.encode import ResponseEncoder
from ..dialects.responses.items import as_listed, kind_of
from ..pipeline.generation import Generation
from ..store.responses import Store
from .gateway import Gateway
from .intake import off_loop_if_large, read_body
from .replies import reply


class Page(BaseModel):
    after: str | None = None
    limit: int = Field(default=20, ge=1, le=100)
    order: Literal["asc", "desc"] = "desc"


def responses_routes(gateway: Gateway) -> APIRouter:
    router, config, store = APIRouter(prefix="/v1/responses"), gateway.config, gateway.store

    @router.post("")
    async def create(http: Request) -> Response:
        data = await read_body(http, config.limits)
        body = await off_loop_if_large(len(data), lambda: validated(ResponsesBody, read_json(data)))
        body.check()
        model, items = await gateway.models.find(body.model), await _conversation(store, _owner(http), body)
        request, toolbox = await off_loop_if_large(len(data) + 1000 * len(items), lambda: decode(body, items))
        keep = None
        if body.store and store.enabled:
            await store.ready("store")  # so that its absence is an HTTP status, and costs no generation
            keep = partial(store.save, _owner(http), items)
        encoder = ResponseEncoder(body, toolbox, keep, reasoning_as_text=config.responses_reasoning == "both")
        return reply(gateway, Generation(model, request, config.limits), encoder)

    @router.get("/{response_id}")
    async def retrieve(http: Request, response_id: str) -> Response:
        if http.query_params.get("stream") == "true":
            raise unsupported("stream", "a stored response cannot be streamed again")
        return Response(await store.document(_owner(http), response_id), media_type="application/json")

    @router.delete("/{response_id}")
    async def delete(http: Request, response_id: str) -> Json:
        await store.delete(_owner(http), response_id)
        return {"id": response_id, "object": "response.deleted", "deleted": True}

    @router.get("/{response_id}/input_items")
    async def input_items(http: Request, response_id: str) -> Response:
        page = validated(Page, dict(http.query_params))
        outputs = len(json.decode(await store.document(_owner(http), response_id))["output"])
        chain = await store.conversation(_owner(http), response_id)
        return Response(json.encode(_page(chain[: len(chain) - outputs], page)), media_type="application/json")

    return router


def _owner(http: Request) -> str:
    return str(http.scope["log"].owner)


async def _conversation(store: Store, owner: str, body: ResponsesBody) -> list[Json]:
    items = []
    if body.previous_response_id:
        items = [item for _, item in await store.conversation(owner, body.previous_response_id, "previous_response_id")]
    for item in body.items():
        items.append(await store.item(owner, str(item.get("id"))) if kind_of(item) == "item_reference" else item)
    return items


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
