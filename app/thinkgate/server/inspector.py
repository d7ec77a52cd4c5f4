"""The inspector: a static page, and the route that runs a request for it. The page's files are in static/.

The route takes a body of any API through the same steps as generate.py. In place of that API's reply, it streams the
prompt, then each event under the name of its class, and at the end what a trace would hold. It stores nothing.
A refusal has the usual status. Beside its error stands what was known of the run by then.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing, suppress
from dataclasses import asdict
from importlib.resources import files
from pathlib import PurePath

import anyio
from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from msgspec import json, structs
from sse_starlette import EventSourceResponse, ServerSentEvent

from ..core.errors import ApiError, SetupError, bad_request
from ..core.json import Json
from ..core.limits import offload
from ..core.request import MediaPart
from ..core.request import Request as ModelRequest
from ..dialects import ChatDialect, CompactionDialect, MessagesDialect, ResponsesDialect, guess_path
from ..dialects.bodies import read_json
from ..models.registry import Model
from ..pipeline.generation import Generation
from ..templates.profile import TemplateProfile, build_profile
from ..templates.rendering import render
from .context import RequestContext, shutting_down
from .generate import decode_body
from .log import CLIENT_LEFT
from .memory import with_thoughts

router = APIRouter()

_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; frame-ancestors 'none'"
)
_FILE_HEADERS = {"content-security-policy": _POLICY, "cache-control": "no-cache", "x-content-type-options": "nosniff"}
_SHUTDOWN_MARGIN = 1  # seconds by which a stream ends before the server would cancel it
_PROFILE_WAIT = 1  # seconds; an engine that has just failed is not waited for again
_SHARED_FIELDS = {"model", "messages", "max_tokens", "stream", "temperature", "top_p", "top_k", "metadata", "thinking"}

_STATIC = files(__package__) / "static"
_FILES = {file.name: file.read_bytes() for file in _STATIC.iterdir() if PurePath(file.name).suffix in _MEDIA_TYPES}
PAGE_PATHS = ("/", *(f"/inspector/{name}" for name in _FILES))  # the files hold no data, so they need no key


@router.api_route("/", methods=["GET", "HEAD"], include_in_schema=False)
async def page(http: Request) -> Response:
    return await page_file(http, "index.html")


@router.api_route("/inspector/{name}", methods=["GET", "HEAD"], include_in_schema=False)
async def page_file(http: Request, name: str) -> Response:
    if name not in _FILES:
        raise RequestContext.of(http).no_route()
    return Response(_FILES[name], media_type=_MEDIA_TYPES[PurePath(name).suffix], headers=_FILE_HEADERS)


@router.post("/inspect")
async def inspect(http: Request, route: str = "", likely_route: str = "", model: str = "") -> Response:
    """Streams what the inspector shows of a request.

    `route` is its body's. Without one, the body tells it, and `likely_route` decides where the body suits two.
    `model` takes the place of the body's own.
    """
    context = RequestContext.of(http)
    gateway = context.gateway
    data = await context.receive_body(http.receive)
    facts: Json = {"id": context.log.id, "route": route}  # what is known of the run so far
    try:
        if not route:
            facts |= await offload(len(data), lambda: _route_of(read_json(data), likely_route))
        generation = await _prepared(context, data, model, facts)
    except ApiError as error:
        failure = context.log.record_failure(error)
        return JSONResponse({"error": {"message": failure.message, "code": failure.code}, "run": facts}, failure.status)

    shutdown = anyio.Event()  # sse-starlette sets it when the server is told to stop
    return EventSourceResponse(
        _events(context, generation, facts, shutdown),
        sep="\n",
        ping=gateway.config.heartbeat,
        ping_message_factory=lambda: _event("Heartbeat", {}),
        shutdown_event=shutdown,
        shutdown_grace_period=max(gateway.config.shutdown_grace - _SHUTDOWN_MARGIN, 0),
    )


def _route_of(body: Json, likely_route: str) -> Json:
    """The route that a body is taken for, and another that it suits as well."""
    route = guess_path(body)
    if route == ResponsesDialect.path and likely_route == CompactionDialect.path:
        return {"route": likely_route}
    if route != ChatDialect.path or not _suits_messages(body):
        return {"route": route}
    if likely_route == MessagesDialect.path:
        return {"route": likely_route, "other_route": route}
    return {"route": route, "other_route": MessagesDialect.path}


def _suits_messages(body: Json) -> bool:
    """Whether a body that has nothing of Anthropic's own has nothing of OpenAI's own either."""
    messages = body.get("messages")
    if not isinstance(messages, list) or body.get("tools") or body.keys() - _SHARED_FIELDS:
        return False
    return all(map(_is_plain_message, messages))


def _is_plain_message(message: object) -> bool:
    if not isinstance(message, dict) or message.keys() != {"role", "content"}:
        return False
    content = message["content"]
    if isinstance(content, list) and not all(isinstance(part, dict) and "text" in part for part in content):
        return False
    return message["role"] in ("user", "assistant")


async def _prepared(context: RequestContext, data: bytes, model_name: str, facts: Json) -> Generation:
    """The generation for a body. It adds to `facts` whatever it learns on the way."""
    gateway = context.gateway
    dialect = gateway.dialects.get(facts["route"])
    if dialect is None:
        raise bad_request(f"'route' must be one of {', '.join(gateway.dialects)}.", "route")
    exchange = await decode_body(context, dialect, data, model=model_name)
    model = await context.find_model(exchange.request.model)
    facts["model"] = model.name
    context.log.model = model.name

    request = exchange.request
    context.log.stream = request.stream
    try:
        request = await with_thoughts(context, model, exchange)
        request = structs.replace(request, inspected=True, recorded=True, n=1)
        generation = await Generation.prepare(model, request, gateway.config.limits, context.claim)
    except ApiError as error:
        if error.status >= 500:
            facts["prompt"] = await _prompt_without_engine(context, model, request)
        raise
    context.log.generation = generation
    return generation


async def _prompt_without_engine(context: RequestContext, model: Model, request: ModelRequest) -> str:
    """The prompt by the template alone. It is "" if the gateway has yet to learn the template from the engine."""
    with suppress(ApiError, SetupError, TimeoutError):
        profile = await _known_profile(context, model)
        has_media = any(isinstance(part, MediaPart) for turn in request.turns for part in turn.content)
        if not has_media:  # The engine has a say in how an image is shown.
            return await offload(request.size, lambda: render(profile, request).text)
    return ""


async def _known_profile(context: RequestContext, model: Model) -> TemplateProfile:
    try:
        async with asyncio.timeout(_PROFILE_WAIT):
            return await model.profile()
    except (ApiError, TimeoutError):
        source = context.gateway.models.templates.get(model.config.template or "")
        if source is None:
            raise
        return await asyncio.to_thread(build_profile, source, model.config)


async def _events(
    context: RequestContext, generation: Generation, facts: Json, shutdown: anyio.Event
) -> AsyncIterator[ServerSentEvent]:
    preparation = generation.preparation
    yield _event("Prompt", facts | preparation.facts() | {"text": preparation.prompt.text})
    try:
        with context.gateway.metrics.open_streams(context.log.model).track_inprogress():
            async with aclosing(generation.batches()) as batches:
                async for _, events in batches:
                    if context.log.first_token is None:
                        context.log.record_first_token()
                    for event in events:
                        yield _event(type(event).__name__, structs.asdict(event))
    except (asyncio.CancelledError, GeneratorExit):  # sse-starlette has ended the stream, so only the log can say why
        if shutdown.is_set():
            context.log.record_failure(shutting_down())
        else:
            context.log.status = CLIENT_LEFT
        raise
    except Exception as error:
        yield _event("Error", {"message": context.log.record_failure(error).message})
    else:
        yield _event("Usage", asdict(generation.usage))
    assert generation.recording
    yield _event("Report", structs.asdict(await generation.recording.report()))


def _event(kind: str, fields: Json) -> ServerSentEvent:
    return ServerSentEvent(json.encode({"type": kind} | fields).decode(), sep="\n")
