"""The routes that list the models. Each model has a card: its name, its context size and its abilities.

A card never makes an engine load a model, and never waits long for one. What could not be learned is null on the card.
A request sees only the models that its key may use.
"""

import asyncio
from contextlib import suppress

from fastapi import APIRouter, Request

from ..core.errors import ApiError, SetupError
from ..core.json import Json
from ..models.registry import Model, ModelRegistry
from ..templates.profile import TemplateProfile
from .context import RequestContext

router = APIRouter()

# Seconds that an engine gets to answer
_WAIT_IN_LIST = 1.0  # one silent engine must not hold up the other models
_WAIT_ALONE = 10.0  # it may be asked to read a sample image


@router.get("/v1/models")
async def list_models(http: Request) -> Json:
    context = RequestContext.of(http)
    registry = context.gateway.models
    await _refresh(registry)
    named = registry.known()
    for alias, name in registry.aliases.items():
        model = registry.get(name)
        if model:
            named[alias] = model
    allowed = {name: model for name, model in named.items() if context.may_use(model.name)}

    models = set(allowed.values())  # A model is asked once, however many names it has.
    found = await asyncio.gather(*(_facts(model, _WAIT_IN_LIST) for model in models))
    facts = dict(zip(models, found, strict=True))
    return {
        "object": "list",
        "data": [_names(name, model) | facts[model] for name, model in allowed.items()],
        "has_more": False,
        "first_id": next(iter(allowed), None),
        "last_id": next(reversed(allowed), None),
    }


@router.get("/v1/models/{name:path}")
async def retrieve_model(http: Request, name: str) -> Json:
    context = RequestContext.of(http)
    model = await context.find_model(name)
    if name not in context.gateway.models.aliases:
        name = model.name
    return _names(name, model) | await _facts(model, _WAIT_ALONE)


async def _refresh(registry: ModelRegistry) -> None:
    """Asks the engine of the "*" entry for its models. Its failure counts only if there is nothing else to list."""
    if not registry.known():
        await registry.refresh()
        return
    with suppress(ApiError, TimeoutError):
        async with asyncio.timeout(_WAIT_IN_LIST):
            await registry.refresh()


def _names(name: str, model: Model) -> Json:
    """The part of a card that says which model it is, as both OpenAI's clients and Anthropic's read it."""
    openai = {"id": name, "object": "model", "created": 0, "owned_by": "thinkgate"}
    anthropic = {"type": "model", "display_name": name, "created_at": "1970-01-01T00:00:00Z", "lifecycle": "active"}
    alias_of = None
    if name != model.name:
        alias_of = model.name
    return openai | anthropic | {"alias_of": alias_of}


async def _facts(model: Model, wait: float) -> Json:
    """The part of a card that comes from the engine and the template."""
    size, abilities = await asyncio.gather(model.context_size(), _abilities(model, wait))
    if abilities and not size:  # The engine was slow, or the size came with the template.
        size = await model.context_size()
    return {"max_model_len": size, "max_input_tokens": size, "abilities": abilities}


async def _abilities(model: Model, wait: float) -> Json | None:
    """What a client may ask of the model. None if it is not loaded, does not answer or cannot chat."""
    with suppress(ApiError, SetupError, TimeoutError):
        async with asyncio.timeout(wait):
            if await model.upstream.is_loaded():
                chat = await model.for_chat()
                sees = not await chat.vision.fault()
                return {"images": sees, "thinking": _thinks(chat.profile), "efforts": _efforts(chat.profile)}
    return None


def _thinks(profile: TemplateProfile) -> bool:
    has_markers = bool(profile.format.reasoning or profile.format.channels)
    return has_markers and profile.expects_thought


def _efforts(profile: TemplateProfile) -> list[str]:
    """The levels of effort that the template tells apart, from the lowest. "none" turns thinking off."""
    levels: list[str] = [level for level in profile.thinking_kwargs.efforts if level != "none"]
    if profile.thinking_kwargs.can_turn_off or profile.off_word:
        levels.insert(0, "none")
    return levels
