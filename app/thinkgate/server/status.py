"""The routes that say how the gateway is. None of them makes an engine load a model."""

import asyncio
from collections.abc import Awaitable
from typing import NamedTuple

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST

from ..config.schema import EVERY_MODEL
from ..core.errors import ApiError, SetupError
from ..core.json import Json
from ..models.chat_model import NoTemplateError
from ..models.registry import Model
from .context import RequestContext

router = APIRouter()

_PROBE_SECONDS = 3.0


class Readiness(NamedTuple):
    """What a probe of one model found."""

    description: str
    answers: bool  # its engine does
    is_usable: bool  # for chat, or at least for the relayed routes


_READY = Readiness("ready", answers=True, is_usable=True)


@router.head("/health", include_in_schema=False)
@router.get("/health")
async def health() -> Json:
    return {"status": "ok"}


@router.head("/ready", include_in_schema=False)
@router.get("/ready")
async def ready(http: Request) -> Response:
    """Is 200 if every engine answers and some model can be used. A client with a key also gets each model's state."""
    context = RequestContext.of(http)
    listing = await _readiness(context.gateway.models.refresh())
    models = context.gateway.models.known()
    probed = await asyncio.gather(*(_readiness(_probe(model)) for model in models.values()))
    states = dict(zip(models, probed, strict=True))
    if listing != _READY:
        states[EVERY_MODEL] = listing

    is_ready = all(state.answers for state in states.values()) and any(state.is_usable for state in states.values())
    document: Json = {"ready": is_ready}
    if context.is_let_in:
        document["models"] = {name: state.description for name, state in states.items()}
    if is_ready:
        return JSONResponse(document)
    return JSONResponse(document, 503)


@router.get("/metrics")
def metrics(http: Request) -> Response:
    report = RequestContext.of(http).gateway.metrics.report()
    return Response(report, media_type=CONTENT_TYPE_LATEST)


@router.get("/openapi.json", include_in_schema=False)
async def describe(http: Request) -> Response:
    return JSONResponse(http.app.openapi())


async def _probe(model: Model) -> None:
    if await model.upstream.is_loaded():
        await model.for_chat()


async def _readiness(probe: Awaitable[None]) -> Readiness:
    try:
        await asyncio.wait_for(probe, _PROBE_SECONDS)
    except NoTemplateError as error:  # as for an embedding model
        return Readiness(f"ready for relayed routes only: {error}.", answers=True, is_usable=True)
    except SetupError as error:
        return Readiness(f"The engine answers, but the model cannot chat: {error}.", answers=True, is_usable=False)
    except (ApiError, TimeoutError) as error:
        return Readiness(str(error) or "The engine does not answer.", answers=False, is_usable=False)
    return _READY
