"""Watches over the work for one client, and ends it if the client leaves. Starlette would let it run on."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect
from starlette.types import Receive

from ..core.errors import ApiError
from .gateway import Gateway

T = TypeVar("T")


async def supervise(gateway: Gateway, model: str, work: Coroutine[Any, Any, T], receive: Receive) -> T:
    """Gives the work's result. It raises ClientDisconnect if the client leaves first, and a 503 at shutdown.

    The work has a task of its own, so that a token wakes few coroutines. The request's task listens to the client.
    """
    own, working, is_listening = asyncio.current_task(), asyncio.create_task(work), True
    assert own
    working.add_done_callback(lambda _: is_listening and own.cancel())
    open_streams = gateway.metrics.open_streams_of(model)
    open_streams.inc()
    try:
        while (await receive())["type"] != "http.disconnect":
            pass
        if not working.done():
            raise ClientDisconnect
    except asyncio.CancelledError:
        own.uncancel()
        if not working.done():
            raise ApiError(503, "The gateway is shutting down.", code="shutting_down") from None
    finally:
        is_listening = False
        open_streams.dec()
        if working.cancel():
            await asyncio.gather(working, return_exceptions=True)
    return working.result()
