"""Puts the routes together."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cache

from fastapi import FastAPI
from fastapi.middleware.asyncexitstack import AsyncExitStackMiddleware
from fastapi.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from ..config.schema import MB
from ..core.json import Json
from ..dialects.base import Dialect
from ..dialects.chat.dialect import ChatDialect
from ..dialects.messages.dialect import MessagesDialect
from ..dialects.responses.dialect import ResponsesDialect
from ..dialects.traces import TracesDialect
from .gateway import Gateway
from .inspector.dialect import InspectorDialect
from .inspector.page import page_routes
from .middleware import RequestMiddleware
from .openapi import openapi_document
from .relay import Relay
from .routing import dialect_routes, with_short_cuts
from .status import status_routes


def create_app(gateway: Gateway) -> ASGIApp:
    """The app, which closes the gateway when it shuts down."""
    config = gateway.config

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        tidying = asyncio.create_task(gateway.store.sweep_forever())
        yield
        tidying.cancel()
        await gateway.close()

    app = FastAPI(lifespan=lifespan, openapi_url=None, redirect_slashes=False)
    app.middleware_stack = AsyncExitStackMiddleware(app.router)  # with none that answers errors, which is ours to do
    dialects = _dialects(gateway)
    status, relay = status_routes(gateway), Relay(gateway)
    own_routes = [route for dialect in dialects for route in dialect_routes(gateway, dialect)] + relay.routes()
    app.router.routes += own_routes
    app.router.default = relay
    app.include_router(status)

    @app.get("/openapi.json")
    @cache
    def describe() -> Json:
        return openapi_document([route for dialect in dialects for route in dialect.routes()], status)

    page = page_routes() if config.inspector else []
    app.router.routes += page
    open_paths = {"/", "/health", "/ready", *(route.path for route in page)}
    guarded = RequestMiddleware(with_short_cuts(app, own_routes), gateway, dialects, open_paths)
    if not config.cors_origins:
        return guarded
    return CORSMiddleware(
        guarded,
        allow_origins=config.cors_origins,
        allow_methods=["*"],
        allow_headers=["*"],
        expose_headers=["x-request-id", "request-id", "retry-after", "x-should-retry"],
    )


def _dialects(gateway: Gateway) -> list[Dialect]:
    config = gateway.config
    apis = [
        ChatDialect(config.reasoning_field),
        ResponsesDialect(
            gateway.store,
            max_body=int(config.limits.body_mb * MB),
            reasoning_as_text=config.responses_reasoning == "both",
        ),
        MessagesDialect(),
    ]
    return [*apis, TracesDialect(gateway.store), *([InspectorDialect(apis)] if config.inspector else [])]
