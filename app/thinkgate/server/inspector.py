"""The inspector: a static page, and the route that runs a request for it. The page's files are in static/.

The route takes a body of any API through the same steps as generate.py. In place of that API's reply, it streams the
prompt, then each event under the name of its class, and at the end what a trace would hold. It stores nothing.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing
from dataclasses import asdict
from importlib.resources import files
from pathlib import PurePath

import anyio
from fastapi import APIRouter, Request, Response
from msgspec import json, structs
from sse_starlette import EventSourceResponse, ServerSentEvent

from ..core.errors import bad_request
from ..core.json import Json
from ..core.limits import offload
from ..dialects import guess_path
from ..dialects.bodies import read_json
from ..pipeline.generation import Generation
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
async def inspect(http: Request, route: str = "", model: str = "") -> Response:
    """Streams what the inspector shows of a request. `route` is its body's, and `model` takes the place of its own."""
    context = RequestContext.of(http)
    gateway = context.gateway
    data = await context.receive_body(http.receive)
    if not route:
        route = await offload(len(data), lambda: guess_path(read_json(data)))
    if route not in gateway.dialects:
        raise bad_request(f"'route' must be one of {', '.join(gateway.dialects)}.", "route")

    exchange = await decode_body(context, gateway.dialects[route], data, model=model)
    found = await gateway.models.find(exchange.request.model)
    context.log.model = found.name
    request = await with_thoughts(context, found, exchange)
    request = structs.replace(request, inspected=True, recorded=True, n=1)
    context.log.stream = request.stream
    generation = await Generation.prepare(found, request, gateway.config.limits, context.claim)
    context.log.generation = generation

    shutdown = anyio.Event()  # sse-starlette sets it when the server is told to stop
    return EventSourceResponse(
        _events(context, generation, {"model": request.model, "route": route}, shutdown),
        sep="\n",
        ping=gateway.config.heartbeat,
        ping_message_factory=lambda: _event("Heartbeat", {}),
        shutdown_event=shutdown,
        shutdown_grace_period=max(gateway.config.shutdown_grace - _SHUTDOWN_MARGIN, 0),
    )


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
