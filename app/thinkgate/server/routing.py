"""Serves a dialect's routes: takes each request's body in, and sends what the route's handler answers."""

from collections.abc import Awaitable, Callable

from fastapi import APIRouter, Request, Response

from ..config.schema import MB, Limits
from ..core.errors import ApiError
from ..dialects.base import Dialect, Incoming, Route
from .gateway import Gateway
from .replies import Reply


def dialect_routes(gateway: Gateway, dialect: Dialect) -> APIRouter:
    router = APIRouter()
    for route in dialect.routes():
        router.add_api_route(route.path, _endpoint(gateway, route), methods=[route.method])
    return router


def _endpoint(gateway: Gateway, route: Route) -> Callable[[Request], Awaitable[Response]]:
    async def endpoint(http: Request) -> Response:
        body = await _read_body(http, gateway.config.limits) if route.method == "POST" else b""
        answer = await route.handle(Incoming(body, http.path_params, http.query_params, http.scope["log"].owner))
        if isinstance(answer, bytes):
            return Response(answer, media_type="application/json")
        return Reply(gateway, await gateway.models.find(answer.request.model), answer)

    return endpoint


async def _read_body(http: Request, limits: Limits) -> bytes:
    limit = limits.body_mb * MB
    size = int(http.headers.get("content-length", 0))
    chunks: list[bytes] = []
    if size <= limit:
        size = 0
        async for chunk in http.stream():
            chunks.append(chunk)
            if (size := size + len(chunk)) > limit:
                break
    if size > limit:
        raise ApiError(413, f"The body is larger than {limits.body_mb:g} MB.", code="request_too_large")
    return b"".join(chunks)
