"""Watches over the work for one client, and ends it if the client leaves. Starlette would let it run on."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect
from starlette.types import Receive

from ..core.errors import ApiError
from .gateway import Gateway

T = TypeVar("T")


async def supervise(
    gateway: Gateway,
    model: str,
    work: Coroutine[Any, Any, T],
    receive: Receive,
    heartbeat: Callable[[], Awaitable[None]] | None = None,
) -> T:
    """Gives the work's result. It raises ClientDisconnect if the client leaves first, and a 503 at shutdown.

    The work has a task of its own, so that a token does not wake all of the web framework's coroutines.
    """
    own = asyncio.current_task()
    assert own
    working, departure = asyncio.create_task(work), asyncio.create_task(_client_leaves(receive))
    open_streams = gateway.metrics.open_streams.labels(model)
    open_streams.inc()
    gateway.replies.add(own)
    try:
        while True:
            await asyncio.wait((working, departure), timeout=gateway.config.heartbeat, return_when="FIRST_COMPLETED")
            if working.done():
                return working.result()
            if departure.done():
                raise ClientDisconnect
            if heartbeat:
                await heartbeat()
    except asyncio.CancelledError:
        own.uncancel()
        raise ApiError(503, "The gateway is shutting down.", code="shutting_down") from None
    finally:
        open_streams.dec()
        gateway.replies.discard(own)
        departure.cancel()
        if working.cancel():
            await asyncio.gather(working, return_exceptions=True)


async def _client_leaves(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
