"""Puts a request's whole conversation together, from its own input and from what it refers to in the store."""

from msgspec.json import decode

from ...core.errors import ApiError, bad_request
from ...core.json import Json
from ...core.limits import Claim, offload
from ...store.responses import Store
from ..base import Incoming
from .decode import ResponsesBody, kind_of

_MOST_ITEMS, _MOST_REFERENCES = 50_000, 10_000


async def conversation(store: Store, incoming: Incoming, body: ResponsesBody, max_body: int) -> tuple[list[Json], int]:
    """All items that a request stands for, and the size of their JSON. A reference counts as a part of the body."""
    items, size = body.items(), len(incoming.body)
    _check_count(len(items))
    if places := [at for at, item in enumerate(items) if "id" in item and kind_of(item) == "item_reference"]:
        if len(places) > _MOST_REFERENCES:
            raise bad_request(f"'input' may refer to at most {_MOST_REFERENCES:,} stored items.", "input")
        found = []
        for at in places:
            found.append(await store.item(incoming.owner, str(items[at].get("id"))))
            incoming.claim.add(len(found[-1]))
            if (size := size + len(found[-1])) > max_body:
                message = "With the items that it refers to, the body is larger than limits.body_mb."
                raise ApiError(413, message, code="request_too_large", param="input")
        by_place = dict(zip(places, await _decoded(found, incoming.claim), strict=True))
        items = [by_place.get(at, item) for at, item in enumerate(items)]
    if body.previous_response_id:
        chain = await store.conversation(incoming.owner, body.previous_response_id, "previous_response_id")
        _check_count(len(chain) + len(items))
        earlier = [item for _, item in chain]
        items, size = await opened(earlier, incoming.claim) + items, size + sum(map(len, earlier))
    return items, size


async def opened(stored: list[bytes], claim: Claim) -> list[Json]:
    """Documents from the store, added to a request's claim and decoded."""
    claim.add(sum(map(len, stored)))
    return await _decoded(stored, claim)


async def _decoded(stored: list[bytes], claim: Claim) -> list[Json]:
    size = sum(map(len, stored))
    claim.add(0, values=await offload(size, lambda: sum(text.count(b",") for text in stored)))
    return await offload(size, lambda: [decode(text) for text in stored])


def _check_count(items: int) -> None:
    if items > _MOST_ITEMS:
        raise bad_request(f"A conversation may have at most {_MOST_ITEMS:,} items.", "input")
