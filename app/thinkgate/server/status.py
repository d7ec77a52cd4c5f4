"""Routes that say what the gateway serves, and how it is."""

import asyncio
from contextlib import suppress

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST

from ..core.errors import ApiError, SetupError
from ..core.request import Json
from ..models.model import Model
from .gateway import Gateway

_READY_WAIT = 3.0


def status_routes(gateway: Gateway) -> APIRouter:
    router = APIRouter()

    @router.get("/v1/models")
    async def list_models() -> Json:
        return {"object": "list", "data": [_card(name) for name in await gateway.models.all()]}

    @router.get("/v1/models/{name:path}")
    async def retrieve_model(name: str) -> Json:
        return _card((await gateway.models.find(name)).name)

    @router.get("/health")
    async def health() -> Json:
        return {"status": "ok"}

    @router.get("/ready")
    async def ready(http: Request) -> Response:
        with suppress(ApiError, TimeoutError):
            await asyncio.wait_for(gateway.models.all(), _READY_WAIT)
        models = gateway.models.known()
        states = dict(zip(models, await asyncio.gather(*map(_state, models.values())), strict=True))
        is_ready = set(states.values()) == {"ready"}
        details = {} if http.scope["log"].owner is None else {"models": states}
        return JSONResponse({"ready": is_ready} | details, 200 if is_ready else 503)

    @router.get("/metrics")
    def metrics() -> Response:
        return Response(gateway.metrics.report(), media_type=CONTENT_TYPE_LATEST)

    return router


def _card(name: str) -> Json:
    return {"id": name, "object": "model", "created": 0, "owned_by": "thinkgate"}


async def _state(model: Model) -> str:
    try:
        async with asyncio.timeout(_READY_WAIT):
            await model.ping()
            await model.backend()
    except (ApiError, SetupError, TimeoutError) as error:
        return str(error) or "The engine does not answer."
    return "ready"
