"""The FastAPI application: its routes, its middleware and its OpenAPI document.

A request passes CORS, if that is configured, then `RequestMiddleware`, and then reaches one of these:

    generate.py     the three APIs
    stored.py       stored responses and traces
    cards.py        the list of models
    status.py       health, metrics and the OpenAPI document
    inspector.py    the page at /, and the route that it runs requests on
    relay.py        an engine's other routes, and any path that matches nothing else
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from ..core.json import Json
from . import cards, generate, inspector, relay, status, stored
from .context import SERVERS_SEND, RequestContext, RequestMiddleware
from .gateway import Gateway

_VERSION = version("thinkgate")
_OPEN_PATHS = ("/", "/health", "/ready")  # these need no key
_RESPONSES = {
    "200": {"description": "A JSON document, or server-sent events if the request has `stream`"},
    "default": {"description": "An error, in the shape of the route's API"},
}


class GatewayApp(FastAPI):
    """The application that serves a gateway. It closes the gateway when it shuts down."""

    def __init__(self, gateway: Gateway) -> None:
        super().__init__(
            title="thinkgate",
            version=_VERSION,
            lifespan=self._lifespan,
            openapi_url=None,  # status.py serves it, without FastAPI's pages, which load scripts from another site
            redirect_slashes=False,
            telemetry={"tracing": False, "metrics": False, "logs": False},  # log.py reports each request
            exception_handlers={HTTPException: self._wrong_method},
        )
        self._gateway = gateway
        config = gateway.config

        routers = [generate.router, stored.router, relay.router, cards.router, status.router]
        open_paths = {*_OPEN_PATHS}
        if config.inspector:
            routers.append(inspector.router)
            open_paths.update(inspector.PAGE_PATHS)
        for router in routers:
            self.router.routes += router.routes  # `include_router` would have each request matched twice
        self.router.default = relay.pass_through

        self.add_middleware(RequestMiddleware, gateway=gateway, open_paths=open_paths)
        if config.cors_origins:  # the last to be added is the outermost
            self.add_middleware(
                CORSMiddleware,
                allow_origins=config.cors_origins,
                allow_methods=["*"],
                allow_headers=["*"],
                expose_headers=["x-request-id", "request-id", "retry-after", "x-should-retry"],
            )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope[SERVERS_SEND] = send
        await super().__call__(scope, receive, send)

    def openapi(self) -> Json:
        """FastAPI's document, with what it cannot know: the bodies' schemas, the responses, and how a key is sent."""
        document = super().openapi()
        if "security" in document:  # FastAPI keeps the document, so this one has been completed before
            return document
        bodies = dict.fromkeys(dialect.schema for dialect in self._gateway.dialects.values())
        _, schemas = models_json_schema([(body, "validation") for body in bodies], ref_template=generate.SCHEMA_PLACE)
        document["components"] = {
            "schemas": schemas["$defs"],
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        }
        document["security"] = [{"key": []}, {}]
        for operations in document["paths"].values():
            for operation in operations.values():
                operation["responses"] = _RESPONSES
        return document

    @asynccontextmanager
    async def _lifespan(self, _: FastAPI) -> AsyncIterator[None]:
        sweeping = asyncio.create_task(self._gateway.store.sweep_forever())
        yield
        sweeping.cancel()
        await self._gateway.close()

    async def _wrong_method(self, http: Request, error: HTTPException) -> Response:
        """The 405, which is the only HTTPException here. The router's own `Allow` has only one route's methods."""
        methods: set[str] = set()
        for route in self.routes:
            if isinstance(route, Route) and route.path_regex.match(http.scope["path"]):
                methods.update(route.methods or ())
        context = RequestContext.of(http)
        failure = context.no_route(error.status_code, error.detail)
        failure.headers["allow"] = ", ".join(sorted(methods))
        return context.error_response(failure)
