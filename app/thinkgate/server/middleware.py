"""The door that every request comes through: its id, its key, the cap on requests, and its log line."""

import hashlib
import hmac
import logging
import re
import secrets
from collections.abc import Awaitable

from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..core.errors import ApiError
from .gateway import Gateway
from .request_log import RequestLog

log = logging.getLogger("thinkgate")
_OPEN_PATHS = ("/", "/health", "/ready")
_CLIENT_ID = re.compile(rb"[\w.:-]{1,128}")


def error_response(error: ApiError) -> JSONResponse:
    headers = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}, 503: {"retry-after": "5"}}
    return JSONResponse({"error": error.fields()}, error.status, headers.get(error.status))


def as_api_error(error: Exception, entry: RequestLog) -> ApiError:
    if not isinstance(error, ApiError):
        log.error("request %s failed", entry.id, exc_info=error)
        error = ApiError(500, f"The gateway failed. Its log has the cause, under {entry.id}.", code="internal_error")
    entry.status, entry.error = error.status, error.code
    return error


class RequestMiddleware:
    def __init__(self, app: ASGIApp, gateway: Gateway) -> None:
        self._app, self._metrics = app, gateway.metrics
        self._keys = [hashlib.sha256(key.get_secret_value().encode()).digest() for key in gateway.config.api_keys]
        self._cap = gateway.config.limits.concurrent_requests
        self._running = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        headers = dict(scope["headers"])
        given = headers.get(b"x-request-id", b"")
        request_id = given.decode() if _CLIENT_ID.fullmatch(given) else f"req_{secrets.token_hex(12)}"
        entry = scope["log"] = RequestLog(request_id, scope["method"], scope["path"], owner=self._owner(headers))
        counted = scope["method"] == "POST"

        def send_with_id(message: Message) -> Awaitable[None]:
            if "status" in message:
                message["headers"] = [*message.get("headers", ()), (b"x-request-id", request_id.encode())]
                entry.status = message["status"]
            return send(message)

        self._running += counted
        try:
            self._admit(entry, headers, counted)
            await self._app(scope, receive, send_with_id)
        except ClientDisconnect:
            pass
        except Exception as error:
            await error_response(as_api_error(error, entry))(scope, receive, send_with_id)
        finally:
            self._running -= counted
            entry.route = getattr(scope.get("route"), "path", entry.route)
            entry.report(self._metrics)

    def _admit(self, entry: RequestLog, headers: dict[bytes, bytes], counted: bool) -> None:
        if entry.owner is None and entry.path not in _OPEN_PATHS:
            raise ApiError(401, "Send a valid API key as 'Authorization: Bearer KEY'.", code="invalid_api_key")
        if headers.get(b"upgrade", b"").lower() == b"websocket":  # 426 makes Codex fall back at once
            raise ApiError(426, "WebSocket is not supported. Use HTTP with 'stream'.", code="websocket_not_supported")
        if counted and self._cap and self._running > self._cap:
            raise ApiError(429, f"The gateway is at its limit of {self._cap} requests.", code="rate_limit_exceeded")

    def _owner(self, headers: dict[bytes, bytes]) -> str | None:
        if not self._keys:
            return ""
        scheme, _, key = headers.get(b"authorization", b"").partition(b" ")
        digest = hashlib.sha256(key.strip()).digest()  # so that not even a key's length shows in the timing
        matches = [hmac.compare_digest(digest, known) for known in self._keys]
        return digest.hex()[:32] if any(matches) and scheme.lower() == b"bearer" else None
