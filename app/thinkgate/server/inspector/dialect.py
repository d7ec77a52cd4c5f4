"""The page's own route. It runs a request of any API, and streams its prompt, its raw text and its events."""

from collections.abc import Sequence
from dataclasses import asdict

from msgspec import json, structs
from sse_starlette import ServerSentEvent

from ...core.errors import ApiError, bad_request
from ...core.events import Event, Preparation, Usage
from ...core.json import Json
from ...core.limits import offload
from ...dialects.base import Dialect, Exchange, Incoming, Route, StreamEncoder, route_of
from ...dialects.bodies import read_json
from ...dialects.openai import OpenAIDialect


class InspectorDialect(OpenAIDialect):
    """The query may give the body's `route`, and a `model` to use in place of its own. Nothing is stored."""

    prefixes = ("/inspect",)

    def __init__(self, apis: Sequence[Dialect]) -> None:
        self._routes = {route.path: route for api in apis for route in api.routes() if route.is_traced}

    def routes(self) -> list[Route]:
        return [Route("POST", "/inspect", self._inspect, "Stream what the inspector shows of a request")]

    async def _inspect(self, incoming: Incoming) -> Exchange:
        path, model = incoming.query.get("route"), incoming.query.get("model")
        path = path or await offload(len(incoming.body), lambda: route_of(read_json(incoming.body)))
        if path not in self._routes:
            raise bad_request(f"'route' must be one of {', '.join(self._routes)}.", "route")

        async def only_model() -> str:
            return model or await incoming.only_model()

        exchange = await self._routes[path].handle(structs.replace(incoming, only_model=only_model))
        assert isinstance(exchange, Exchange)
        model = model or exchange.request.model
        request = structs.replace(exchange.request, model=model, inspected=True, recorded=True, n=1)
        return Exchange(request, InspectorEncoder({"model": model, "route": path}))


class InspectorEncoder(StreamEncoder):
    """Sends the prompt, then each event under the name of its class, and at the end what a trace would hold."""

    def __init__(self, facts: Json) -> None:
        self._facts = facts
        self._preparation: Preparation | None = None

    def prepared(self, preparation: Preparation) -> None:
        self._facts, self._preparation = self._facts | preparation.facts(), preparation

    def open(self) -> bytes:
        if self._preparation is None:
            return self.heartbeat()
        return _event("Prompt", self._facts | {"text": self._preparation.prompt.text})

    def encode(self, index: int, events: list[Event]) -> bytes:
        return b"".join(_event(type(event).__name__, structs.asdict(event)) for event in events)

    def heartbeat(self) -> bytes:
        return _event("Heartbeat", {})

    async def close(self, usage: Usage) -> bytes:
        return _event("Usage", asdict(usage)) + await self._report()

    async def fail(self, error: ApiError, usage: Usage) -> bytes:
        return _event("Error", {"message": error.message}) + await self._report()

    async def _report(self) -> bytes:
        report = self._preparation and self._preparation.report
        if not report:
            return b""
        return _event("Report", structs.asdict(await report()))


def _event(kind: str, fields: Json) -> bytes:
    return ServerSentEvent(json.encode({"type": kind} | fields).decode(), sep="\n").encode()
