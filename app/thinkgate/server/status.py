"""Routes that say what the gateway serves, and how it is."""

import asyncio
from collections.abc import Awaitable

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST

from ..config.schema import EVERY_MODEL
from ..core.errors import ApiError, SetupError
from ..core.json import Json
from ..models.chat_model import NoTemplateError
from ..models.registry import Model
from .gateway import Gateway

_READY_WAIT = 3.0
_READY, _CANNOT_CHAT = "ready", "The engine answers, but the model cannot chat: "


def status_routes(gateway: Gateway) -> APIRouter:
    router = APIRouter()

    @router.get("/models", include_in_schema=False)
    @router.get("/v1/models")
    async def list_models() -> Json:
        try:
            await gateway.models.refresh()
        except ApiError:
            if not gateway.models.known():
                raise
        models = gateway.models.known()
        models |= {
            alias: model for alias, name in gateway.models.aliases.items() if (model := gateway.models.get(name))
        }
        cards = await asyncio.gather(*map(_card, models, models.values()))
        paging = {"has_more": False, "first_id": next(iter(models), None), "last_id": next(reversed(models), None)}
        return {"object": "list", "data": cards} | paging

    @router.get("/models/{name:path}", include_in_schema=False)
    @router.get("/v1/models/{name:path}")
    async def retrieve_model(name: str) -> Json:
        model = await gateway.models.find(name)
        return await _card(name if name in gateway.models.aliases else model.name, model)

    @router.head("/health", include_in_schema=False)
    @router.get("/health")
    async def health() -> Json:
        return {"status": "ok"}

    @router.head("/ready", include_in_schema=False)
    @router.get("/ready")
    async def ready(http: Request) -> Response:
        listing = await _state(gateway.models.refresh())
        models = gateway.models.known()
        states = dict(zip(models, await asyncio.gather(*map(_state, map(_probe, models.values()))), strict=True))
        if listing != _READY:
            states[EVERY_MODEL] = listing
        serving = [state for state in states.values() if not state.startswith(_CANNOT_CHAT)]
        is_ready = bool(serving) and all(state.startswith(_READY) for state in serving)
        details = {} if http.scope["log"].owner is None else {"models": states}
        return JSONResponse({"ready": is_ready} | details, 200 if is_ready else 503)

    @router.get("/metrics")
    def metrics() -> Response:
        return Response(gateway.metrics.report(), media_type=CONTENT_TYPE_LATEST)

    return router


async def _card(name: str, model: Model) -> Json:
    """The model as both OpenAI's clients and Anthropic's read it."""
    size = await model.context_size()
    openai = {"id": name, "object": "model", "created": 0, "owned_by": "thinkgate", "max_model_len": size}
    anthropic = {"type": "model", "display_name": name, "created_at": "1970-01-01T00:00:00Z", "lifecycle": "active"}
    return openai | anthropic | {"max_input_tokens": size}


async def _probe(model: Model) -> None:
    if await model.upstream.is_loaded():
        await model.for_chat()


async def _state(probe: Awaitable[None]) -> str:
    try:
        await asyncio.wait_for(probe, _READY_WAIT)
    except NoTemplateError as error:  # as for an embedding model
        return f"{_READY} for relayed routes only: {error}."
    except SetupError as error:
        return f"{_CANNOT_CHAT}{error}."
    except (ApiError, TimeoutError) as error:
        return str(error) or "The engine does not answer."
    return _READY
