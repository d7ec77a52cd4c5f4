"""What `render` and `parse` share: users' files, and a template's profile with no server running."""

import asyncio
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..config.file import decode_saved
from ..config.schema import EVERY_MODEL, Config, ModelConfig
from ..core.errors import ApiError, SetupError
from ..core.json import Json
from ..core.prompt import Prompt
from ..core.request import Image, Request
from ..dialects.bodies import read_json, validated
from ..dialects.chat import decode as chat
from ..dialects.guessing import CHAT, MESSAGES, route_of
from ..dialects.messages import decode as messages
from ..dialects.responses import decode as responses
from ..engines.base import DEFAULT_MODEL
from ..models.chat_model import SAMPLE_IMAGE
from ..models.registry import ModelRegistry
from ..pipeline.media import replace_media
from ..pipeline.recording import Case
from ..sources.files import load_source
from ..templates.profile import TemplateProfile, build_profile
from ..templates.rendering import render
from .settings import NO_ENGINE

STANDARD_INPUT = "-"


def read_completion() -> str:
    """A model's text, from standard input. If every line ends in CRLF, the CRs came with saving it."""
    text = _read_text(STANDARD_INPUT)
    if "\n" in text and text.count("\r\n") == text.count("\n"):
        return text.replace("\r\n", "\n")
    if "\r" in text:
        print("thinkgate: not every line ends in CRLF, so each CR is read as the model's own", file=sys.stderr)
    return text


def read_case(path: str) -> Case:
    with _naming(path):
        return validated(Case, _read_document(path))


def read_request(path: str) -> Request:
    with _naming(path):
        return _as_request({"model": DEFAULT_MODEL} | _read_document(path))


def _name_of(path: str) -> str:
    if path == STANDARD_INPUT:
        return "standard input"
    return path


@contextmanager
def _naming(path: str) -> Iterator[None]:
    """Puts the file's name before a complaint that was written for an HTTP body."""
    try:
        yield
    except ApiError as error:
        raise SetupError(f"{_name_of(path)}: {error}") from None


def _read_text(path: str) -> str:
    try:
        data = sys.stdin.buffer.read() if path == STANDARD_INPUT else Path(path).read_bytes()
    except OSError as error:
        raise SetupError(f"{path}: {error.strerror}") from None
    return decode_saved(data, _name_of(path))


def _read_document(path: str) -> Json:
    text = _read_text(path)
    try:
        json.loads(text)  # the server's decoder gives only a byte's offset
    except json.JSONDecodeError as error:
        place = f"{_name_of(path)}, line {error.lineno}, column {error.colno}"
        raise SetupError(f"{place}: this is not JSON: {error.msg.removesuffix(' at')}") from None
    except (RecursionError, ValueError):
        pass  # read_json names the limit
    return read_json(text.encode())


def _as_request(fields: Json) -> Request:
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
