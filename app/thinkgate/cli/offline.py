"""What `render` and `parse` share: a request from a file, and a template's profile with no server running."""

import asyncio
import sys
from pathlib import Path

from ..config.schema import EVERY_MODEL, Config, ModelConfig
from ..core.errors import SetupError
from ..core.images import Image
from ..core.json import Json
from ..core.prompt import Prompt
from ..core.request import Request
from ..dialects.bodies import read_json, validated
from ..dialects.chat import decode as chat
from ..dialects.guessing import CHAT, MESSAGES, route_of
from ..dialects.messages import decode as messages
from ..dialects.responses import decode as responses
from ..engines.listing import DEFAULT_MODEL
from ..models.registry import ModelRegistry
from ..models.vision import SAMPLE_IMAGE
from ..pipeline.media import replace_media
from ..templates.profile import TemplateProfile, build_profile
from ..templates.rendering import render
from ..templates.sources import load_source
from .settings import NO_ENGINE


def read_document(path: str) -> Json:
    try:
        data = sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes()
    except OSError as error:
        raise SetupError(f"{path}: {error.strerror}") from None
    return read_json(data.removeprefix(b"\xef\xbb\xbf"))


def read_request(path: str) -> Request:
    fields = {"model": DEFAULT_MODEL} | read_document(path)
    if (route := route_of(fields)) == CHAT:
        return chat.decode(validated(chat.ChatBody, fields))
    if route == MESSAGES:
        return messages.decode(validated(messages.MessagesBody, fields))
    body = validated(responses.ResponsesBody, fields)
    if body.previous_response_id:
        raise SetupError("a request with previous_response_id needs the server's store; give its whole input instead")
    return responses.decode(body, body.items())[0]


def choose_model(config: Config, name: str | None) -> tuple[str, ModelConfig]:
    if name in config.models:
        return name, config.models[name]
    if len(config.models) > 1:
        raise SetupError(f"choose one of the config's models with --model: {', '.join(config.models)}")
    return next(iter(config.models.items()))


def load_profile(config: Config, name: str | None) -> TemplateProfile:
    """The profile of a model's template. The engine is asked only if it has to supply the template."""
    key, settings = choose_model(config, name)
    if settings.template:
        return build_profile(load_source(settings.template), settings)
    if settings.upstream == NO_ENGINE:
        raise SetupError("give the model's template with --template, --upstream or --config")

    async def ask() -> TemplateProfile:
        models = ModelRegistry(config.model_copy(update={"models": {key: settings}}))
        try:
            await models.refresh()
            wanted = key if key != EVERY_MODEL else name if name in models.known() else DEFAULT_MODEL
            return (await (await models.find(wanted)).for_chat()).profile
        finally:
            await models.close()

    return asyncio.run(ask())


def render_offline(profile: TemplateProfile, request: Request) -> Prompt:
    """The prompt, with a placeholder for each image. None is opened or fetched."""

    async def load(url: str) -> Image:
        return SAMPLE_IMAGE

    fault = "" if profile.images.placeholder else "its chat template prints no placeholder for one"
    return render(profile, asyncio.run(replace_media(request, fault, load)))
