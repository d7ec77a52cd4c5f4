"""What every request goes through: its id, its key and site, the cap on requests, its error, its log line and trace."""

import asyncio
import re
import secrets
from collections.abc import Awaitable, Collection, Sequence

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..core.context import enter_request
from ..core.errors import ApiError
from ..core.limits import Claim
from ..dialects.base import Dialect
from .gateway import Gateway
from .keys import site_refusal
from .log import CLIENT_LEFT, RequestLog

_CLIENT_ID = re.compile(rb"[\w.:-]{1,128}")
_ID_HEADERS = (b"x-request-id", b"request-id")  # where the SDKs of OpenAI and of Anthropic look
_ERROR_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}, 503: {"retry-after": "5"}}


class RequestMiddleware:
    """ASGI middleware around all routes. The dialect that a path belongs to reads the key and shapes any error."""

    def __init__(
        self, app: ASGIApp, gateway: Gateway, dialects: Sequence[Dialect], open_paths: Collection[str]
    ) -> None:
        self._app, self._gateway, self._open_paths = app, gateway, open_paths
        by_prefix = {prefix: dialect for dialect in dialects for prefix in dialect.prefixes}
        self._dialects = sorted(by_prefix.items(), key=lambda entry: len(entry[0]), reverse=True)
        self._cap = gateway.config.limits.concurrent_requests
        self._running = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":  # the server's own start and end, which no client can send
            await self._app(scope, receive, send)
            return
        if scope["type"] != "http":
            raise NotImplementedError(f"only HTTP is served, and not {scope['type']}")
        headers, dialect = dict(scope["headers"]), self._dialect_of(scope["path"])
        given = headers.get(b"x-request-id", b"")
        request_id = given.decode() if _CLIENT_ID.fullmatch(given) else f"req_{secrets.token_hex(12)}"
        gateway, task = self._gateway, asyncio.current_task()
        assert task
        owner, api_key = gateway.keys.admit(dialect.api_keys(headers))
        refusal = site_refusal(headers, gateway.config)
        if refusal:
            owner = None
        enter_request(request_id, headers.get(b"traceparent", b""), gateway.keys.cache_scope(owner))
        entry = scope["log"] = RequestLog(request_id, scope["method"], scope["path"], owner=owner, api_key=api_key)
        claim = scope["claim"] = Claim(gateway.memory)
        counted = scope["method"] == "POST"

        scope["send_body"] = send  # tokens need not pass through here

        def send_with_id(message: Message) -> Awaitable[None]:
            if "status" in message:
                ids = [(name, request_id.encode()) for name in _ID_HEADERS]
                message["headers"] = [*message.get("headers", ()), *ids]
                entry.status = message["status"]
            return send(message)

        self._running += counted
        gateway.requests.add(task)
        try:
            if owner is None and entry.path not in self._open_paths:
                raise refusal or ApiError(401, f"Send a valid API key as {dialect.key_hint}.", code="invalid_api_key")
            self._admit(headers, counted)
            await self._app(scope, receive, send_with_id)
        except ClientDisconnect:
            entry.status = CLIENT_LEFT
        except Exception as error:
            failure = entry.record_failure(_no_route(entry, error) if isinstance(error, HTTPException) else error)
            extra = _ERROR_HEADERS.get(failure.status, {}) | failure.headers
            response = JSONResponse(dialect.error_body(failure), failure.status, extra)
            await response(scope, receive, send_with_id)
        finally:
            self._running -= counted
            gateway.requests.discard(task)
            claim.release()
            entry.route = entry.route or getattr(scope.get("route"), "path", "other")
            line = entry.report(gateway.metrics)
            if entry.body is not None:
                gateway.tracer.add(entry, line)
            entry.release()

    def _dialect_of(self, path: str) -> Dialect:
        for prefix, dialect in self._dialects:
            if path.startswith(prefix):
                return dialect
        return self._dialects[-1][1]

    def _admit(self, headers: dict[bytes, bytes], counted: bool) -> None:
        if headers.get(b"upgrade", b"").lower() == b"websocket":  # 426 makes Codex fall back at once
            raise ApiError(426, "WebSocket is not supported. Use HTTP with 'stream'.", code="websocket_not_supported")
        if counted and self._cap and self._running > self._cap:
            raise ApiError(429, f"The gateway is at its limit of {self._cap} requests.", code="rate_limit_exceeded")


def _no_route(entry: RequestLog, error: HTTPException) -> ApiError:
    failure = ApiError(error.status_code, f"{error.detail}: {entry.method} {entry.path[:200]}", code="unknown_route")
    failure.headers.update(error.headers or {})  # a 405 has `Allow`
    return failure
