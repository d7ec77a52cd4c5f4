"""Puts the routes together."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from starlette.exceptions import HTTPException

from ..config.schema import Config
from ..core.errors import ApiError
from .chat import chat_routes
from .gateway import Gateway
from .inspector import inspector_routes
from .middleware import RequestMiddleware
from .responses import responses_routes
from .status import status_routes


def create_app(config: Config) -> FastAPI:
    gateway = Gateway(config)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        tidying = asyncio.create_task(gateway.store.keep_tidy())
        yield
        tidying.cancel()
        await asyncio.sleep(0.1)  # streams that outlasted the grace period are now sending their error
        await gateway.close()

    app = FastAPI(
        lifespan=lifespan, openapi_url=None, redirect_slashes=False, exception_handlers={HTTPException: _no_route}
    )
    for routes in (chat_routes, responses_routes, status_routes, *([inspector_routes] if config.inspector else [])):
        app.include_router(routes(gateway))
    app.add_middleware(RequestMiddleware, gateway=gateway)
    if config.cors_origins:
        everything = ["*"]
        app.add_middleware(
            CORSMiddleware,
            allow_origins=config.cors_origins,
            allow_methods=everything,
            allow_headers=everything,
            expose_headers=["x-request-id", "retry-after"],
        )
    return app


async def _no_route(http: Request, error: HTTPException) -> Response:
    raise ApiError(error.status_code, f"{error.detail}: {http.method} {http.url.path[:200]}", code="unknown_route")
