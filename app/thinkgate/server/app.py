"""The FastAPI application: its routes, its middleware and its OpenAPI document.

A request passes CORS, if that is configured, then `RequestMiddleware`, and then reaches one of these:

    generate.py     the three APIs
    stored.py       stored responses and traces
    status.py       the models, health and metrics
    inspector.py    the page at /, and the route that it runs requests on
    relay.py        an engine's other routes, and any path that matches nothing else
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.routing import APIRoute
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException

from ..core.json import Json
from . import generate, inspector, relay, status, stored
from .context import RequestContext, RequestMiddleware
from .gateway import Gateway

_VERSION = version("thinkgate")
_OPEN_PATHS = ("/", "/health", "/ready")  # these need no key
_RESPONSES: dict[int | str, Json] = {
    200: {"description": "A JSON document, or server-sent events if the request has `stream`"},
    "default": {"description": "An error, in the shape of the route's API"},
}


class GatewayApp(FastAPI):
    """The application that serves a gateway. It closes the gateway when it shuts down."""

    def __init__(self, gateway: Gateway) -> None:
        super().__init__(
            title="thinkgate",
            version=_VERSION,
            lifespan=self._lifespan,
            docs_url=None,  # both pages load their scripts from another site
            redoc_url=None,
            redirect_slashes=False,
            responses=_RESPONSES,
            exception_handlers={HTTPException: self._wrong_method},
        )
        self._gateway = gateway
        config = gateway.config

        self._routers: list[APIRouter] = [generate.router, stored.router, relay.router, status.router]
        open_paths = {*_OPEN_PATHS}
        if config.inspector:
            self._routers.append(inspector.router)
            open_paths.update(inspector.PAGE_PATHS)
        for router in self._routers:
            self.include_router(router)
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

    def openapi(self) -> Json:
        """FastAPI's document, with what it cannot know: the schemas of the bodies, and how a key is sent."""
        document = super().openapi()
        if "security" not in document:
            bodies = dict.fromkeys(dialect.schema for dialect in self._gateway.dialects.values())
            _, schemas = models_json_schema(
                [(body, "validation") for body in bodies], ref_template=generate.SCHEMA_PLACE
            )
            components = document.setdefault("components", {})
            components.setdefault("schemas", {}).update(schemas["$defs"])
            components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
            document["security"] = [{"key": []}, {}]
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
        for router in self._routers:
            for route in router.routes:
                if isinstance(route, APIRoute) and route.path_regex.match(http.scope["path"]):
                    methods.update(route.methods or ())
        context = RequestContext.of(http)
        failure = context.no_route(error.status_code, error.detail)
        failure.headers["allow"] = ", ".join(sorted(methods))
        return context.error_response(failure)
