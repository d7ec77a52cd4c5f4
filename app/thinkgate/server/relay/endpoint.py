"""The relayed routes. They are an allow-list, so that an engine's control routes stay out of reach."""

import time

from msgspec.json import encode
from starlette.requests import Request
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from ...core.context import cache_scope
from ...core.errors import ApiError, SetupError, unavailable_model
from ...core.limits import offload
from ...dialects.openai import error_fields
from ...engines.base import Engine, salt_fields
from ...models.registry import Model
from ..gateway import Gateway
from ..intake import receive_body
from ..request_log import RequestLog
from ..supervision import supervise
from .bodies import RelayedBody
from .responses import ResponseFilter

RELAYED = ("/v1/completions", "/v1/embeddings", "/v1/rerank", "/v1/score", "/infill", "/tokenize", "/detokenize")
_WITHOUT_V1 = {"/completions": "/v1/completions", "/embeddings": "/v1/embeddings", "/rerank": "/v1/rerank"}
_WITHOUT_CACHE = ("/tokenize", "/detokenize")
_PASSED_HEADERS = (b"content-type", b"content-disposition", b"retry-after")


class Relay:
    """The ASGI app for the relayed routes. It also gets unknown paths, which a model's `passthrough` may list."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    def routes(self) -> list[Route]:
        return [Route(path, self, methods=["POST"]) for path in (*RELAYED, *_WITHOUT_V1)]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        gateway, http, entry = self._gateway, Request(scope, receive), scope["log"]
        asked: str = scope["path"]
        path = _WITHOUT_V1.get(asked, asked)
        if path not in RELAYED and not any(path in model.passthrough for model in gateway.config.models.values()):
            raise _no_route(http)
        entry.route = path
        content = await receive_body(scope, receive, gateway.config.limits)
        body = await offload(len(content), lambda: self._read(http, path, content))
        scope["claim"].add(0, body.values)
        name = body.model or await gateway.models.only_name()
        model = await gateway.models.find(name)
        if path not in (*RELAYED, *model.config.passthrough):
            raise _no_route(http)
        entry.model = model.name
        passage = Passage(send, entry)
        try:
            await supervise(gateway, model.name, passage.run(model, name, http.method, path, body), receive)
        except ApiError as error:
            await passage.fail(error)

    def _read(self, http: Request, path: str, content: bytes) -> RelayedBody:
        content_type = http.headers.get("content-type", "")
        body = RelayedBody(http.url.query, content, content_type, must_be_json=path in RELAYED)
        body.refuse_media_urls()
        body.refuse_more_choices(self._gateway.config.limits.choices)
        return body


class Passage:
    """One request's way to the engine, and its response's way back."""

    def __init__(self, send: Send, entry: RequestLog) -> None:
        self._send, self._entry = send, entry
        self._has_begun = False

    async def run(self, model: Model, name: str, method: str, path: str, body: RelayedBody) -> None:
        engine, entry = await _engine_of(model), self._entry
        await offload(0, lambda: engine.check_relayed(body.fields))
        scope = cache_scope()
        salted = engine.capabilities.cache_salts
        if path in _WITHOUT_CACHE:
            salted = ()
        query, content = await offload(
            body.size, lambda: body.for_engine(engine.model, salt_fields(scope, body.fields, salted))
        )
        async with engine.client.relay(method, path + query, content, body.content_type) as response:
            content_type = response.headers.get("content-type", "")
            passing = ResponseFilter(content_type, engine.model, name, entry.usage, hides_cache=engine.shares_cache)
            headers = [(key.lower(), value) for key, value in response.headers.raw if key.lower() in _PASSED_HEADERS]
            headers += [(b"x-accel-buffering", b"no")] if passing.is_stream else []
            self._has_begun, entry.stream = True, passing.is_stream
            await self._send({"type": "http.response.start", "status": response.status_code, "headers": headers})
            wait = model.config.timeouts.first_token
            while data := await response.extensions["body"].read(wait):
                entry.first_token, wait = (
                    entry.first_token or time.monotonic() - entry.started,
                    model.config.timeouts.idle,
                )
                await self._send({"type": "http.response.body", "body": passing.feed(data), "more_body": True})
            await self._send({"type": "http.response.body", "body": passing.finish()})

    async def fail(self, error: ApiError) -> None:
        """Ends a stream with an error frame. Any other body is left unfinished, which closes the connection."""
        if not self._has_begun:
            raise error
        self._entry.record_failure(error)
        if self._entry.stream:
            frame = b"\n\ndata: %s\n\n" % encode({"error": error_fields(error)})
            await self._send({"type": "http.response.body", "body": frame})


async def _engine_of(model: Model) -> Engine:
    try:
        return await model.upstream.engine()
    except SetupError as error:
        raise unavailable_model(error) from None


def _no_route(http: Request) -> ApiError:
    return ApiError(404, f"Not Found: {http.method} {http.scope['path'][:200]}", code="unknown_route")
