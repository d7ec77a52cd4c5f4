"""Serves a dialect's routes: takes each request's body in, and sends what the route's handler answers.

They are plain ASGI routes, since a dialect reads its own body and has no use for FastAPI's parameters.
"""

from collections import defaultdict
from collections.abc import Awaitable
from urllib.parse import parse_qsl

from starlette import routing
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from ..dialects.base import Count, Dialect, Incoming, Route
from .gateway import Gateway
from .intake import receive_body
from .replies import Reply, counted


def dialect_routes(gateway: Gateway, dialect: Dialect) -> list[routing.Route]:
    by_path: dict[str, dict[str, Route]] = defaultdict(dict)
    for route in dialect.routes():
        for path in dict.fromkeys((route.path, route.path.removeprefix("/v1"))):
            if path.startswith(dialect.prefixes):
                by_path[path][route.method] = route
    return [routing.Route(path, Endpoint(gateway, routes), methods=[*routes]) for path, routes in by_path.items()]


def with_short_cuts(app: ASGIApp, routes: list[routing.Route]) -> ASGIApp:
    """The app, but a POST to one of these routes goes straight there, and so its tokens pass no framework code."""
    direct = {route.path: route.app for route in routes if "POST" in (route.methods or ())}

    def dispatch(scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        return (direct.get(scope["path"], app) if scope.get("method") == "POST" else app)(scope, receive, send)

    return dispatch


class Endpoint:
    """The ASGI app for one path, with a route for each of its methods."""

    def __init__(self, gateway: Gateway, routes: dict[str, Route]) -> None:
        self._gateway, self._routes = gateway, routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        gateway = self._gateway
        route = self._routes.get(scope["method"]) or self._routes["GET"]  # which also answers HEAD
        scope["log"].route = route.path
        body = await receive_body(scope, receive, gateway.config.limits) if route.method == "POST" else b""
        if gateway.tracer.is_on and route.is_traced:
            scope["log"].body = body
        owner, claim, path = scope["log"].owner, scope["claim"], scope.get("path_params", {})
        query = dict(parse_qsl(scope["query_string"].decode("latin-1"), True)) if scope["query_string"] else {}
        answer = await route.handle(Incoming(body, path, query, owner, claim, gateway.models.only_name))
        del body  # a reply may take minutes
        if isinstance(answer, Count):
            answer = await counted(gateway, answer, scope, receive)
        if isinstance(answer, bytes):
            await Response(answer, media_type="application/json")(scope, receive, send)
        else:
            await Reply(gateway, await gateway.models.find(answer.request.model), answer)(scope, receive, send)
