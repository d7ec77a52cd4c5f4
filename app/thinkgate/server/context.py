"""The state of one request, and the middleware that opens and closes it around every route.

Whatever becomes of a request, it leaves through `RequestMiddleware`. There its error gets the shape of its API, its
memory is released, and it gets exactly one log line. So a route only has to raise an `ApiError`.

This is middleware and not a FastAPI dependency, because a dependency does not run for an unknown path.
"""

import asyncio
import re
import secrets
import zlib
from collections.abc import AsyncIterator, Awaitable, Collection, Coroutine
from typing import Any, TypeVar

from fastapi import Request, Response
from fastapi.responses import JSONResponse
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..config.schema import MB
from ..core.context import Owner, enter_request
from ..core.errors import ApiError, bad_request, unsupported
from ..core.gunzip import GZIP_NAMES, Gunzip
from ..core.json import Json
from ..core.limits import Claim
from ..dialects import ChatDialect, MessagesDialect
from ..dialects.base import Dialect
from ..models.registry import Model
from .gateway import Gateway
from .keys import Grant, site_refusal
from .log import CLIENT_LEFT, RequestLog
from .metrics import METRICS_PATH

T = TypeVar("T")

SERVERS_SEND = "thinkgate.send"  # the key in a scope of the server's own `send`, which no middleware has wrapped

_CLIENTS_ID = re.compile(rb"[\w.:-]{1,128}")  # a request id that a client may choose
_ERROR_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}, 503: {"retry-after": "5"}}
_WITHOUT_V1 = re.compile(r"/(chat/completions(/render)?|completions|embeddings|rerank|(models|responses)(/.*)?)")


class RequestContext:
    """All that belongs to one request. A route gets it with `RequestContext.of`."""

    def __init__(self, gateway: Gateway, scope: Scope) -> None:
        self.gateway = gateway
        # A stream's tokens are sent with this. The `send` that a route gets is wrapped once for each layer on the way,
        # to watch for the start of the response, and those wrappers would add to the cost of every token.
        self.send_body: Send = scope.pop(SERVERS_SEND)
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self.log = RequestLog(self._request_id(), scope["method"], scope["path"])
        self.traced_body: bytes | None = None  # kept only if the request may get a trace

        self._grant, self._api_key = gateway.keys.admit(self.headers)
        self._refusal = site_refusal(self.headers, gateway.config)
        if self._refusal:
            self._grant = None
        if self._grant:
            self.log.key_name = self._grant.owner.name
        cache_scope = gateway.keys.cache_scope(self._grant)
        enter_request(self.log.id, self.headers.get(b"traceparent", b""), cache_scope)
        self.claim = Claim(gateway.memory, cache_scope)  # what it holds of the memory for requests
        self._places = 0  # what it holds of `concurrent_requests`

    @staticmethod
    def of(http: Request) -> "RequestContext":
        context: RequestContext = http.state.context
        return context

    @property
    def is_let_in(self) -> bool:
        """Whether the client has a valid key, or needs none. Any other client reaches only the open routes."""
        return self._grant is not None

    @property
    def grant(self) -> Grant:
        assert self._grant, "a route that is open to everyone has no key"
        return self._grant

    @property
    def owner(self) -> Owner:
        return self.grant.owner

    def require_key(self) -> None:
        if self._refusal:
            raise self._refusal
        if not self.is_let_in:
            raise ApiError(401, f"Send a valid API key as {self._dialect().key_hint}.", code="invalid_api_key")

    def require_metrics_key(self) -> None:
        if not self.gateway.keys.has_metrics_key(self.headers):
            raise ApiError(401, "Send the metrics_key as 'Authorization: Bearer KEY'.", code="invalid_api_key")

    def may_use(self, model_name: str) -> bool:
        return self.gateway.models.allows(self.grant.models, model_name)

    async def find_model(self, name: str) -> Model:
        """The model with this name or alias, or a 404 if there is none that the client may use."""
        self.log.asked_model = name
        return await self.gateway.models.find(name, self.grant.models)

    async def only_model_name(self) -> str:
        """The model for a request that names none."""
        return await self.gateway.models.only_name(self.grant.models)

    def refuse_other_adapters(self, fields: Json) -> None:
        """SGLang's `lora_path` names an adapter beside the request's model, and so would get round a key's `models`."""
        if self.grant.models and fields.get("lora_path"):
            raise unsupported("lora_path", "this key may use only some models; name an adapter in 'model'")

    def take_places(self, choices: int) -> None:
        """Counts the request as this many against `concurrent_requests`, or raises."""
        if choices > self._places:
            self.gateway.places.take(self.grant, held=self._places, wanted=choices)
            self._places = choices

    async def receive_body(self, receive: Receive) -> bytes:
        """The body, decompressed. It is added to the claim as it arrives."""
        encoding = self.headers.get(b"content-encoding", b"").lower().decode("latin-1")
        if encoding not in ("", "identity", *GZIP_NAMES):
            raise ApiError(415, f"A body may be plain or gzip, and not {encoding[:40]}.", code="unsupported_encoding")
        most_mb = self.gateway.config.limits.body_mb
        announced = int(self.headers.get(b"content-length", 0))
        _check_size(announced, most_mb)
        self.claim.expect(announced)

        arriving = _chunks(receive, most_mb)
        if encoding in GZIP_NAMES:
            arriving = _decompressed(arriving, most_mb)
        chunks = []
        async for chunk in arriving:
            self.claim.add(len(chunk))
            chunks.append(chunk)
        return b"".join(chunks)

    async def while_connected(self, work: Coroutine[Any, Any, T], receive: Receive) -> T:
        """Gives the result of work on the request's model, or cancels that work. Starlette would let it run on.

        It raises ClientDisconnect if the client leaves first, and a 503 if the gateway shuts down.

        The work has a task of its own, so that a token does not wake the coroutines of all the middleware.
        The request's task listens to the client meanwhile, and is woken by a cancellation when the work is done.
        """
        request_task = asyncio.current_task()
        assert request_task
        is_listening = True

        def stop_listening(_: object) -> None:
            if is_listening:
                request_task.cancel()

        working = asyncio.create_task(work)
        working.add_done_callback(stop_listening)
        open_streams = self.gateway.metrics.open_streams(self.log.model)
        open_streams.inc()
        try:
            while (await receive())["type"] != "http.disconnect":
                pass
            if not working.done():
                raise ClientDisconnect
        except asyncio.CancelledError:
            request_task.uncancel()
            if not working.done():  # so the cancellation was the server's
                raise shutting_down() from None
        finally:
            is_listening = False
            open_streams.dec()
            if not working.done():
                working.cancel()
                await asyncio.gather(working, return_exceptions=True)
        return working.result()

    def error_response(self, error: Exception) -> Response:
        """Records a failure, and gives the response for it."""
        failure = self.log.record_failure(error)
        headers = _ERROR_HEADERS.get(failure.status, {}) | failure.headers
        return JSONResponse(self._dialect().error_document(failure), failure.status, headers)

    def no_route(self, status: int = 404, reason: str = "Not Found") -> ApiError:
        return ApiError(status, f"{reason}: {self.log.method} {self.log.path[:200]}", code="unknown_route")

    def close(self) -> None:
        """Logs the request, and lets go of its conversation."""
        self.claim.release()
        if self._places:
            self.gateway.places.give_back(self.grant, self._places)
        line = self.log.report(self.gateway.metrics)
        if self.traced_body is not None:
            self.gateway.tracer.add(self.log, line, self.traced_body, self.owner, self._api_key)
            self.traced_body = None
        self.log.release()

    def _request_id(self) -> str:
        given = self.headers.get(b"x-request-id")
        if given and _CLIENTS_ID.fullmatch(given):
            return given.decode()
        return f"req_{secrets.token_hex(12)}"

    def _dialect(self) -> Dialect[Any]:
        """The dialect that shapes this request's errors. The gateway's own routes, and unknown ones, have Chat's."""
        if self.log.path.startswith(MessagesDialect.path):
            return self.gateway.dialects[MessagesDialect.path]
        return self.gateway.dialects[ChatDialect.path]


class RequestMiddleware:
    """ASGI middleware that gives each request its context, and lets it in or refuses it. `open_paths` need no key."""

    def __init__(self, app: ASGIApp, gateway: Gateway, open_paths: Collection[str]) -> None:
        self._app = app
        self._gateway = gateway
        self._open_paths = open_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":  # the server's own start and end, which no client can send
            await self._app(scope, receive, send)
            return
        if scope["type"] != "http":
            raise NotImplementedError(f"only HTTP is served, and not {scope['type']}")

        context = RequestContext(self._gateway, scope)
        state = scope.setdefault("state", {})
        state["context"] = context
        if _WITHOUT_V1.fullmatch(scope["path"]):  # OpenAI's routes also answer without their prefix
            scope["path"] = "/v1" + scope["path"]
        log = context.log

        def send_with_id(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                request_id = log.id.encode()
                ids = [(b"x-request-id", request_id), (b"request-id", request_id)]  # OpenAI's name, and Anthropic's
                message["headers"] = [*message.get("headers", ()), *ids]
                log.status = message["status"]
            return send(message)

        task = asyncio.current_task()
        assert task
        self._gateway.requests.add(task)
        try:
            self._admit(context)
            await self._app(scope, receive, send_with_id)
        except ClientDisconnect:
            log.status = CLIENT_LEFT
        except Exception as error:
            await context.error_response(error)(scope, receive, send_with_id)
        finally:
            self._gateway.requests.discard(task)
            if "route" in scope:
                log.route = scope["route"].path
            del state["context"]  # an idle connection keeps its last scope
            context.close()

    def _admit(self, context: RequestContext) -> None:
        if context.log.path == METRICS_PATH and self._gateway.config.metrics_key:
            context.require_metrics_key()
        elif context.log.path not in self._open_paths:
            context.require_key()
        if context.headers.get(b"upgrade", b"").lower() == b"websocket":  # 426 makes Codex fall back at once
            raise ApiError(426, "WebSocket is not supported. Use HTTP with 'stream'.", code="websocket_not_supported")
        if context.log.method == "POST" and context.is_let_in:
            context.take_places(1)


def shutting_down() -> ApiError:
    return ApiError(503, "The gateway is shutting down.", code="shutting_down")


async def _chunks(receive: Receive, most_mb: float) -> AsyncIterator[bytes]:
    """The body as it was sent."""
    size = 0
    has_more = True
    while has_more:
        message = await receive()
        if message["type"] != "http.request":
            raise ClientDisconnect
        size += len(message["body"])
        _check_size(size, most_mb)
        yield message["body"]
        has_more = message.get("more_body", False)


async def _decompressed(chunks: AsyncIterator[bytes], most_mb: float) -> AsyncIterator[bytes]:
    gunzip = Gunzip()
    size = 0
    try:
        async for chunk in chunks:
            for piece in gunzip.feed(chunk):
                size += len(piece)
                _check_size(size, most_mb)
                yield piece
                await asyncio.sleep(0)  # other requests get a turn
        gunzip.finish()
    except zlib.error as error:
        raise bad_request(f"The body is not valid gzip: {error}.") from None


def _check_size(size: int, most_mb: float) -> None:
    if size > most_mb * MB:
        raise ApiError(413, f"The body is larger than {most_mb:g} MB.", code="request_too_large")
