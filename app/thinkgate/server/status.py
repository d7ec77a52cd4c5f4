"""The routes that say how the gateway is. None of them makes an engine load a model."""

import asyncio
from collections.abc import Awaitable, Mapping
from functools import partial
from typing import NamedTuple

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST

from ..config.schema import EVERY_MODEL
from ..core.errors import ApiError, SetupError
from ..core.json import Json
from ..models.chat_model import NoTemplateError
from ..models.registry import Model, ModelRegistry
from .context import RequestContext
from .metrics import METRICS_PATH, Exposition, health_snapshot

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
    """Is 200 if every engine answers and some model can be used. A client with a key also gets each model's state.

    A store that is down is named, but leaves it 200. All replicas would leave the balancer, though each can chat.
    """
    context = RequestContext.of(http)
    gateway = context.gateway
    states, store_trouble = await asyncio.gather(_probe_all(gateway.models), gateway.store.trouble())

    is_ready = all(state.answers for state in states.values()) and any(state.is_usable for state in states.values())
    document: Json = {"ready": is_ready}
    if context.is_let_in:
        document["models"] = {name: state.description for name, state in states.items() if context.may_use(name)}
        if store_trouble:
            document["store"] = "unavailable"
    if is_ready:
        return JSONResponse(document)
    return JSONResponse(document, 503)


@router.get(METRICS_PATH)
async def metrics(http: Request) -> Response:
    """The metrics that the client may read. The engines and the store are asked now whether they are up."""
    context = RequestContext.of(http)
    gateway = context.gateway
    counted, states, store_trouble = await asyncio.gather(
        gateway.metrics.totals(), _probe_all(gateway.models), gateway.store.trouble()
    )
    is_store_up = None
    if gateway.store.enabled:
        is_store_up = not store_trouble
    health = health_snapshot({name: state.answers for name, state in states.items()}, is_store_up)
    exposition = Exposition(counted + health, partial(_may_read, context))
    return Response(await asyncio.to_thread(exposition.text), media_type=CONTENT_TYPE_LATEST)


@router.get("/openapi.json", include_in_schema=False)
async def describe(http: Request) -> Response:
    return JSONResponse(http.app.openapi())


def _may_read(context: RequestContext, labels: Mapping[str, str]) -> bool:
    """Whether the client may read a series. Only the metrics key reads of other keys, and of their models."""
    gateway = context.gateway
    if gateway.config.metrics_key:  # No other key gets this far.
        return True
    if labels.get("model") and not context.may_use(labels["model"]):
        return False
    if "key" not in labels or not gateway.keys.has_several_owners:
        return True
    name = context.owner.name
    return bool(name) and labels["key"] == name  # All keys with no name are counted together.


async def _probe_all(registry: ModelRegistry) -> dict[str, Readiness]:
    """Each model's state. "*" has one too, if its engine does not say which models it serves."""
    listing = await _readiness(registry.refresh())
    models = registry.known()
    probed = await asyncio.gather(*(_readiness(_probe(model)) for model in models.values()))
    states = dict(zip(models, probed, strict=True))
    if listing != _READY:
        states[EVERY_MODEL] = listing
    return states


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
