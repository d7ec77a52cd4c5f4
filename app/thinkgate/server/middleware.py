"""What every request goes through: its id, its key, the cap on requests, its error response and its log line."""

import hashlib
import hmac
import re
import secrets
from collections.abc import Awaitable, Sequence

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..core.errors import ApiError
from ..core.memory import Claim
from ..dialects.base import Dialect
from .gateway import Gateway
from .request_log import CLIENT_LEFT, RequestLog

_OPEN_PATHS = ("/", "/health", "/ready")
_CLIENT_ID = re.compile(rb"[\w.:-]{1,128}")
_ERROR_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}, 503: {"retry-after": "5"}}


class RequestMiddleware:
    """ASGI middleware around all routes. The dialect that a path belongs to reads the key and shapes any error."""

    def __init__(self, app: ASGIApp, gateway: Gateway, dialects: Sequence[Dialect]) -> None:
        self._app, self._metrics, self._memory = app, gateway.metrics, gateway.memory
        by_prefix = {prefix: dialect for dialect in dialects for prefix in dialect.prefixes}
        self._dialects = sorted(by_prefix.items(), key=lambda entry: len(entry[0]), reverse=True)
        self._keys = [hashlib.sha256(key.get_secret_value().encode()).digest() for key in gateway.config.api_keys]
        self._cap = gateway.config.limits.concurrent_requests
        self._running = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        headers, dialect = dict(scope["headers"]), self._dialect_of(scope["path"])
        given = headers.get(b"x-request-id", b"")
        request_id = given.decode() if _CLIENT_ID.fullmatch(given) else f"req_{secrets.token_hex(12)}"
        owner = next(filter(None, map(self._owner, dialect.api_keys(headers))), None) if self._keys else ""
        entry = scope["log"] = RequestLog(request_id, scope["method"], scope["path"], owner=owner)
        claim = scope["claim"] = Claim(self._memory)
        counted = scope["method"] == "POST"

        scope["send_body"] = send  # tokens need not pass through here

        def send_with_id(message: Message) -> Awaitable[None]:
            if "status" in message:
                message["headers"] = [*message.get("headers", ()), (b"x-request-id", request_id.encode())]
                entry.status = message["status"]
            return send(message)

        self._running += counted
        try:
            if owner is None and entry.path not in _OPEN_PATHS:
                raise ApiError(401, f"Send a valid API key as {dialect.key_hint}.", code="invalid_api_key")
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
            claim.release()
            entry.route = entry.route or getattr(scope.get("route"), "path", "other")
            entry.report(self._metrics)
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

    def _owner(self, key: bytes) -> str | None:
        """What stands for the key in the store, or None for a key that is not accepted."""
        digest = hashlib.sha256(key).digest()  # so that not even a key's length shows in the timing
        matches = [hmac.compare_digest(digest, known) for known in self._keys]
        return digest.hex()[:32] if any(matches) else None


def _no_route(entry: RequestLog, error: HTTPException) -> ApiError:
    failure = ApiError(error.status_code, f"{error.detail}: {entry.method} {entry.path[:200]}", code="unknown_route")
    failure.headers.update(error.headers or {})  # a 405 has `Allow`
    return failure
