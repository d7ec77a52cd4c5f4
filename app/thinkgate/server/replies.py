"""Runs a generation for one client, and sends what its encoder makes of it. A failure never looks like an ending."""

import asyncio
import time
from contextlib import aclosing, suppress

from sse_starlette import EventSourceResponse
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ..core.errors import ApiError
from ..dialects.openai import Encoder
from ..pipeline.generation import Generation
from .gateway import Gateway
from .middleware import as_api_error
from .request_log import CLIENT_LEFT, RequestLog

_ENGINE_FAULTS = ("engine_error", "engine_refused", "engine_unavailable")


def reply(gateway: Gateway, generation: Generation, encoder: Encoder) -> Response:
    return (StreamedReply if generation.request.stream else WholeReply)(gateway, generation, encoder)


class Reply(Response):
    def __init__(self, gateway: Gateway, generation: Generation, encoder: Encoder) -> None:
        self._gateway, self._generation, self._encoder = gateway, generation, encoder
        self.background = None
        self._opened = self._left = self._ending = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        entry: RequestLog = scope["log"]
        entry.generation, self._send = self._generation, send
        task = asyncio.current_task()
        assert task
        watcher = asyncio.create_task(self._watch(receive, task))
        open_streams = self._gateway.metrics.open_streams.labels(self._generation.model.name)
        open_streams.inc()
        try:
            ending = await self._run(entry)
        except asyncio.CancelledError:
            task.uncancel()
            if self._left:
                entry.status = CLIENT_LEFT
                return
            ending = await self._fail(ApiError(503, "The gateway is shutting down.", code="shutting_down"), entry)
        except Exception as error:
            ending = await self._fail(error, entry)
        finally:
            watcher.cancel()
            open_streams.dec()
        await self._end(ending, scope, receive)

    async def _run(self, entry: RequestLog) -> bytes:
        await self._generation.prepare()
        async with aclosing(self._generation.batches()) as batches:
            async for index, events in batches:
                if entry.first_token is None:
                    entry.first_token = time.monotonic() - entry.started
                    await self._open()
                if data := self._encoder.encode(index, events):
                    await self._write(data)
        self._ending = True
        return await self._encoder.close(self._generation.usage)

    async def _fail(self, error: Exception, entry: RequestLog) -> bytes:
        self._ending = True
        failure = as_api_error(error, entry)
        if failure.code in _ENGINE_FAULTS:
            self._generation.model.invalidate()
        if not self._opened:
            raise failure
        return await self._encoder.fail(failure, self._generation.usage)

    async def _watch(self, receive: Receive, task: asyncio.Task[None]) -> None:
        """Starlette does not cancel a handler whose client has left."""
        await self._until_gone(receive)
        self._left = True
        if not self._ending:  # a response that is being stored is left to finish
            task.cancel()

    async def _until_gone(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    async def _open(self) -> None:
        pass

    async def _write(self, data: bytes) -> None:
        pass

    async def _end(self, data: bytes, scope: Scope, receive: Receive) -> None:
        raise NotImplementedError


class WholeReply(Reply):
    async def _end(self, data: bytes, scope: Scope, receive: Receive) -> None:
        await Response(data, media_type="application/json")(scope, receive, self._send)


class StreamedReply(Reply, EventSourceResponse):
    """An event stream that opens at the engine's first frame, or at the first heartbeat if that comes sooner.

    It replaces EventSourceResponse's send loop, which arms a cancel scope for every event, and its pings, which are
    comments that clients' idle timers ignore.
    """

    def __init__(self, gateway: Gateway, generation: Generation, encoder: Encoder) -> None:
        EventSourceResponse.__init__(self, iter(()), ping=gateway.config.heartbeat)
        Reply.__init__(self, gateway, generation, encoder)
        self._quiet = True

    async def _open(self) -> None:
        if not self._opened:
            self._opened = True
            await self._send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
            await self._write(self._encoder.open())

    async def _write(self, data: bytes) -> None:
        self._quiet = False
        await self._send({"type": "http.response.body", "body": data, "more_body": True})

    async def _end(self, data: bytes, scope: Scope, receive: Receive) -> None:
        await self._send({"type": "http.response.body", "body": data})

    async def _until_gone(self, receive: Receive) -> None:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(self.ping_interval):
                    return await super()._until_gone(receive)
            if self._quiet and not self._ending:
                await (self._write(self._encoder.heartbeat()) if self._opened else self._open())
            self._quiet = True
