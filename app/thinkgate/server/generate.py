"""The routes that generate a reply, or count or render its prompt. All three APIs take the same steps here:

1. Receive the body, and have its dialect read it.
2. Fetch the stored items that it refers to.
3. Have the dialect decode both to a request and an encoder.
4. Restore the reasoning that the client dropped from its tool loops.
5. Prepare the generation, and send what the encoder makes of each batch of its events.
6. Save the reply's reasoning, and store the response if its API does that. Only then send its end.

Dialects are pure, so this module holds them to the limits: it offloads their work, and claims the memory that it takes.
A failure never looks like an ending. It is an HTTP status, or in a stream that has opened, the API's own error event.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from fastapi.routing import APIRoute
from msgspec.json import encode
from msgspec.structs import replace
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from ..core.context import enter_session
from ..core.errors import OVERFLOW, ApiError
from ..core.events import Finish, Usage
from ..core.json import Json
from ..core.limits import offload
from ..core.request import Request as ModelRequest
from ..dialects import ChatDialect, CompactionDialect, MessagesDialect, ResponsesDialect
from ..dialects.base import Dialect, Exchange, StoredItems, StreamEncoder
from ..models.registry import Model
from ..pipeline.generation import Generation
from .context import RequestContext
from .memory import LoopMemory, with_thoughts
from .sessions import session_id
from .stored import fetch_items

log = logging.getLogger("thinkgate")


class _DirectRoute(APIRoute):
    """A route whose function takes the request and gives the response.

    It has no dependencies, so it skips FastAPI's solving and closing of them, which is a twentieth of a short request.
    """

    def __init__(self, path: str, endpoint: Callable[[Request], Awaitable[Response]], **options: Any) -> None:
        super().__init__(path, endpoint, **options)
        self.app = self._respond

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        response = await self.endpoint(Request(scope, receive, send))
        await response(scope, receive, send)


router = APIRouter(route_class=_DirectRoute)

SCHEMA_PLACE = "#/components/schemas/{model}"  # where the OpenAPI document has the schema of a body
_STREAM_HEADERS = (
    (b"cache-control", b"no-store"),
    (b"x-accel-buffering", b"no"),  # for nginx
    (b"content-type", b"text/event-stream; charset=utf-8"),
)


def takes_json(schema: Json) -> Json:
    """What the OpenAPI document says of a route's body. FastAPI describes none that it does not read itself."""
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def _takes_body_of(dialect: type[Dialect[Any]]) -> Json:
    return takes_json({"$ref": SCHEMA_PLACE.format(model=dialect.schema.__name__)})


@router.post(ChatDialect.path, openapi_extra=_takes_body_of(ChatDialect))
async def create_chat_completion(http: Request) -> Response:
    return await _reply(http, ChatDialect.path)


@router.post(ResponsesDialect.path, openapi_extra=_takes_body_of(ResponsesDialect))
async def create_response(http: Request) -> Response:
    return await _reply(http, ResponsesDialect.path)


@router.post(MessagesDialect.path, openapi_extra=_takes_body_of(MessagesDialect))
async def create_message(http: Request) -> Response:
    return await _reply(http, MessagesDialect.path)


@router.post(CompactionDialect.path, openapi_extra=_takes_body_of(CompactionDialect))
async def compact_conversation(http: Request) -> Response:
    return await _reply(http, CompactionDialect.path)


@router.post(f"{ChatDialect.path}/render", openapi_extra=_takes_body_of(ChatDialect))
async def render_chat_prompt(http: Request) -> Response:
    """The prompt that a reply would get, as text and as token ids. The ids are null if the engine will not say."""
    context = RequestContext.of(http)
    generation = await _prepared_only(http, ChatDialect.path)
    ids = await context.while_connected(generation.prompt_ids(), http.receive)
    document = {"prompt_text": generation.preparation.prompt.text, "token_ids": ids or None}
    return Response(encode(document), media_type="application/json")


@router.post("/v1/responses/input_tokens", openapi_extra=_takes_body_of(ResponsesDialect))
async def count_response_tokens(http: Request) -> Response:
    return await _count(http, ResponsesDialect.path)


@router.post("/v1/messages/count_tokens", openapi_extra=_takes_body_of(MessagesDialect))
async def count_message_tokens(http: Request) -> Response:
    return await _count(http, MessagesDialect.path)


async def _reply(http: Request, path: str) -> Response:
    context = RequestContext.of(http)
    gateway = context.gateway
    data = await context.receive_body(http.receive)
    if gateway.tracer.is_on:
        context.traced_body = data
    exchange = await decode_body(context, gateway.dialects[path], data)
    if exchange.is_stored:
        await gateway.store.ready("store")  # so that its absence is an HTTP status, and costs no generation
    model = await context.find_model(exchange.request.model)
    context.take_places(exchange.request.n)
    return Reply(context, model, exchange)


async def _count(http: Request, path: str) -> Response:
    """Counts the very prompt that a reply would get."""
    context = RequestContext.of(http)
    generation = await _prepared_only(http, path)
    tokens = await context.while_connected(generation.count_prompt(), http.receive)
    return JSONResponse(context.gateway.dialects[path].count_document(tokens))


async def _prepared_only(http: Request, path: str) -> Generation:
    """The generation for a body, for a route that wants only its prompt."""
    context = RequestContext.of(http)
    gateway = context.gateway
    data = await context.receive_body(http.receive)
    exchange = await decode_body(context, gateway.dialects[path], data, only_counts=True)
    model = await context.find_model(exchange.request.model)
    context.log.model = model.name
    request = await with_thoughts(context, model, exchange)
    return await Generation.prepare(model, request, gateway.config.limits, context.claim)


async def decode_body(
    context: RequestContext, dialect: Dialect[Any], data: bytes, *, model: str = "", only_counts: bool = False
) -> Exchange:
    """Takes a body through steps 1 to 3. `model` takes the place of the one that it names."""
    body, values = await offload(len(data), lambda: dialect.read(data), is_light=True)
    context.claim.add(0, values)
    body.model = model or body.model or await context.only_model_name()
    if not only_counts:
        dialect.check_reply(body)

    stored = StoredItems()
    references = dialect.references(body)
    if references:
        stored = await fetch_items(context, references, len(data))

    size = len(data) + stored.size
    exchange = await offload(size, lambda: dialect.decode(body, stored, size), is_light=True)
    request = exchange.request
    context.refuse_other_adapters(request.other_fields)
    enter_session(session_id(context.owner, context.headers, body.prompt_cache_key, request.turns))
    if exchange.skipped:
        log.info("skipped hosted tools, or their items, as the gateway runs no tools itself: %r", exchange.skipped[:10])
    return exchange


class Reply(Response):
    """The response to an exchange, streamed or whole. It generates while it is being sent: steps 4 to 6."""

    def __init__(self, context: RequestContext, model: Model, exchange: Exchange) -> None:
        self.background = None  # FastAPI reads this of every response
        self._context = context
        self._model = model
        self._request = exchange.request
        self._encoder = exchange.encoder
        if context.traced_body is not None:
            self._request = replace(self._request, recorded=True)
        self._exchange = replace(exchange, request=self._request)
        context.log.model = model.name
        context.log.stream = self._request.stream
        context.log.reply_id = self._encoder.reply_id

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        stream = None
        if self._request.stream:
            assert isinstance(self._encoder, StreamEncoder)
            stream = EventStream(self._context, send, self._encoder)
        try:
            usage = await self._context.while_connected(self._generate(stream), receive)
            ending = self._encoder.close(usage)
            await self._store()  # first, so that a client never sees the end of a response that could still be lost
        except ClientDisconnect:
            raise
        except Exception as error:
            ending = await self._fail(error, stream)
        if stream:
            await stream.close(ending)
        else:
            await Response(ending, media_type="application/json")(scope, receive, send)

    async def _generate(self, stream: "EventStream | None") -> Usage:
        try:
            memory = await LoopMemory.of(self._context, self._model, self._exchange)
            request = self._request
            if memory:
                request = await memory.restore()
            try:
                return await self._run(request, memory, stream)
            except ApiError as error:
                has_begun = self._context.log.first_token is not None
                if error.code != OVERFLOW or request is self._request or has_begun:
                    raise
            # The client cannot shorten what it did not send, and its own conversation may still fit the context.
            self._context.log.restored_thoughts = 0
            return await self._run(self._request, memory, stream)
        finally:
            if stream:
                stream.stop_heartbeats()

    async def _run(self, request: ModelRequest, memory: LoopMemory | None, stream: "EventStream | None") -> Usage:
        context = self._context
        encoder = self._encoder
        generation = await Generation.prepare(self._model, request, context.gateway.config.limits, context.claim)
        context.log.generation = generation
        encoder.prepared(generation.preparation)
        if memory and not memory.saves:
            memory = None
        unfinished = request.n
        async with aclosing(generation.batches()) as batches:
            async for index, events in batches:
                if context.log.first_token is None:
                    context.log.record_first_token()
                if memory:
                    memory.follow(index, events)
                if stream and not stream.is_open:
                    data = stream.encoder.open() + encoder.encode(index, events)
                    await stream.open()
                else:
                    data = encoder.encode(index, events)
                if events and type(events[-1]) is Finish:
                    unfinished -= 1
                    await _finish_choice(index, data, memory, stream, is_last=not unfinished)
                elif stream and data:
                    await stream.write(data)
        return generation.usage

    async def _store(self) -> None:
        finished = self._encoder.to_store
        if finished:
            context = self._context
            await context.gateway.store.save(context.owner, finished.items, self._request.size, finished.response)

    async def _fail(self, error: Exception, stream: "EventStream | None") -> bytes:
        """The end of an open stream, or a whole reply that tells of the failure. Any other is raised, for a status."""
        failure = self._context.log.record_failure(error)
        usage = self._context.log.usage
        if stream is None:
            reply = self._encoder.reply_despite(failure, usage)
            if reply is None:
                raise failure
            return reply
        if not stream.is_open:
            raise failure
        ending = stream.encoder.fail(failure, usage)
        if failure.status != 503:  # the store may be what is unavailable, and a shutdown cannot wait for it
            with suppress(ApiError):
                await self._store()
        return ending


async def _finish_choice(
    index: int, data: bytes, memory: LoopMemory | None, stream: "EventStream | None", *, is_last: bool
) -> None:
    """Saves a choice's thought before its last bytes go out, since a client may be back as soon as it has seen them.

    Those of the last choice wait for the stream's end, which follows at once. That saves a write.
    """
    if stream:
        stream.hold(data)
    if memory:
        await memory.save(index)
    if stream and not is_last:
        await stream.release()


class EventStream:
    """The sending side of a streamed reply.

    It opens at the engine's first frame, so that a refusal can still be an HTTP status, or at the first heartbeat if
    that comes sooner. A heartbeat is an event of the API's own, since clients' idle timers ignore a comment.

    sse-starlette does not send these streams, because of what it costs: see docs/performance.md.
    """

    def __init__(self, context: RequestContext, send: Send, encoder: StreamEncoder) -> None:
        self.encoder = encoder
        self.is_open = False
        self._held = b""  # events that are encoded, and not yet sent
        self._send_head = send
        self._send_body = context.send_body
        self._heartbeat_seconds = context.gateway.config.heartbeat
        self._is_quiet = True  # nothing was sent since the last heartbeat was due
        self._next_beat: asyncio.TimerHandle | asyncio.Task[None] = self._schedule_beat()

    async def open(self) -> None:
        """Sends the status. The encoder's opening events have to follow."""
        self.is_open = True
        await self._send_head({"type": "http.response.start", "status": 200, "headers": [*_STREAM_HEADERS]})

    def write(self, data: bytes) -> Awaitable[None]:
        self._is_quiet = False
        return self._send_body({"type": "http.response.body", "body": data, "more_body": True})

    def hold(self, data: bytes) -> None:
        """Keeps events back until `release` or `close`. They may be numbered, so no heartbeat overtakes them."""
        self._held = data

    async def release(self) -> None:
        data = self._held
        self._held = b""
        if data:
            await self.write(data)

    def stop_heartbeats(self) -> None:
        self._next_beat.cancel()

    async def close(self, data: bytes) -> None:
        await self._send_body({"type": "http.response.body", "body": self._held + data})

    def _schedule_beat(self) -> asyncio.TimerHandle:
        return asyncio.get_running_loop().call_later(self._heartbeat_seconds, self._start_beat)

    def _start_beat(self) -> None:
        self._next_beat = asyncio.create_task(self._beat())

    async def _beat(self) -> None:
        if not self.is_open:
            await self.open()
            await self.write(self.encoder.open())
        elif self._is_quiet and not self._held:
            await self.write(self.encoder.heartbeat())
        self._is_quiet = True
        self._next_beat = self._schedule_beat()
