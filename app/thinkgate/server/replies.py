"""Runs an exchange for one client, and sends what its encoder makes of it. A failure never looks like an ending."""

import asyncio
import time
from collections.abc import Awaitable
from contextlib import aclosing

from msgspec.json import encode
from msgspec.structs import replace
from sse_starlette import EventSourceResponse
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ..core.events import Usage
from ..core.limits import Claim
from ..dialects.base import Count, Encoder, Exchange, StreamEncoder
from ..models.registry import Model
from ..pipeline.generation import Generation
from .gateway import Gateway
from .log import RequestLog
from .supervision import supervise

_STREAM_HEADERS = EventSourceResponse(iter(())).raw_headers


class EventStream:
    """The sending side of a streamed reply.

    It opens at the engine's first frame, so that a refusal can still be an HTTP status, or at the first heartbeat if
    that comes sooner. Its headers are sse-starlette's, but not its send loop, which arms a cancel scope for every
    event, nor its pings, which are comments that clients' idle timers ignore.
    """

    def __init__(self, send: Send, send_body: Send, encoder: StreamEncoder, period: float) -> None:
        self._send_head, self._send, self.encoder, self._period = send, send_body, encoder, period
        self.is_open = False
        self._is_quiet = True  # nothing was sent since the last heartbeat was due
        self._next_beat: asyncio.TimerHandle | asyncio.Task[None] = self._schedule_beat()

    async def open(self, data: bytes = b"") -> None:
        self.is_open = True
        await self._send_head({"type": "http.response.start", "status": 200, "headers": [*_STREAM_HEADERS]})
        await self.write(data)

    def write(self, data: bytes) -> Awaitable[None]:
        self._is_quiet = False
        return self._send({"type": "http.response.body", "body": data, "more_body": True})

    def stop_heartbeats(self) -> None:
        self._next_beat.cancel()

    async def close(self, data: bytes) -> None:
        await self._send({"type": "http.response.body", "body": data})

    def _schedule_beat(self) -> asyncio.TimerHandle:
        return asyncio.get_running_loop().call_later(self._period, self._start_beat)

    def _start_beat(self) -> None:
        self._next_beat = asyncio.create_task(self._beat())

    async def _beat(self) -> None:
        if self._is_quiet:
            await (self.write(self.encoder.heartbeat()) if self.is_open else self.open(self.encoder.open()))
        self._is_quiet, self._next_beat = True, self._schedule_beat()


class Reply:
    """The HTTP response to an exchange, streamed or whole. It generates while it is being sent."""

    def __init__(self, gateway: Gateway, model: Model, exchange: Exchange) -> None:
        self._gateway, self._config = gateway, gateway.config
        self._model, self._request, self._encoder = model, exchange.request, exchange.encoder

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        entry: RequestLog = scope["log"]
        entry.model, entry.stream, entry.reply_id = self._model.name, self._request.stream, self._encoder.reply_id
        if entry.body is not None:
            self._request = replace(self._request, recorded=True)
        stream = None
        if self._request.stream or self._request.inspected:
            assert isinstance(self._encoder, StreamEncoder)
            stream = EventStream(send, scope["send_body"], self._encoder, self._config.heartbeat)
        try:
            usage = await supervise(self._gateway, entry.model, self._generate(stream, entry, scope["claim"]), receive)
            ending = await self._encoder.close(usage)
        except ClientDisconnect:
            raise
        except Exception as error:
            ending = await _fail(error, self._encoder, stream, entry)
        if stream:
            await stream.close(ending)
        else:
            await Response(ending, media_type="application/json")(scope, receive, send)

    async def _generate(self, stream: EventStream | None, entry: RequestLog, claim: Claim) -> Usage:
        try:
            generation = await Generation.prepare(self._model, self._request, self._config.limits, claim)
            entry.generation, encode_events = generation, self._encoder.encode
            self._encoder.prepared(generation.preparation)
            if stream and self._request.inspected:  # its prompt is shown at once
                await (stream.write if stream.is_open else stream.open)(stream.encoder.open())
            async with aclosing(generation.batches()) as batches:
                async for index, events in batches:
                    if entry.first_token is None:
                        entry.first_token = time.monotonic() - entry.started
                        if stream and not stream.is_open:
                            await stream.open(stream.encoder.open() + encode_events(index, events))
                            continue
                    if (data := encode_events(index, events)) and stream:
                        await stream.write(data)
            return generation.usage
        finally:
            if stream:
                stream.stop_heartbeats()


async def counted(gateway: Gateway, count: Count, scope: Scope, receive: Receive) -> bytes:
    """The answer to a request for a count. Its prompt is the very one that a reply would get."""
    model = await gateway.models.find(count.request.model)
    scope["log"].model = model.name
    generation = await Generation.prepare(model, count.request, gateway.config.limits, scope["claim"])
    return encode(count.document(await supervise(gateway, model.name, generation.count_prompt(), receive)))


async def _fail(error: Exception, encoder: Encoder, stream: EventStream | None, entry: RequestLog) -> bytes:
    """The end of an open stream, or a whole reply that tells of the failure. Else it is raised, for an HTTP status."""
    failure = entry.record_failure(error)
    usage = Usage()
    if entry.generation:
        usage = entry.generation.usage
    if stream and stream.is_open:
        return await stream.encoder.fail(failure, usage)
    if stream is None:
        reply = encoder.reply_despite(failure, usage)
        if reply:
            return reply
    raise failure
