"""The inspector: a static page, and a route that streams one request's prompt, raw text and events back to it.

Nothing is recorded, so the page can show only what it asked for itself.
"""

import base64
import hashlib
import re
from dataclasses import asdict, replace
from importlib.resources import files

from fastapi import APIRouter, Request, Response
from fastapi.responses import HTMLResponse
from msgspec import json, structs
from sse_starlette import ServerSentEvent

from thinkgate_parsers._read.state import starting_mode

from ..core.errors import ApiError
from ..core.events import Event, Usage
from ..core.request import Json
from ..pipeline.generation import Generation
from .chat import read_chat
from .gateway import Gateway
from .replies import reply


class TraceEncoder:
    def __init__(self, generation: Generation) -> None:
        self._generation = generation
        self._has_prompt = False

    def open(self) -> bytes:
        return self._prompt() or self.heartbeat()

    def encode(self, index: int, events: list[Event]) -> bytes:
        return self._prompt() + b"".join(_event(type(event).__name__, structs.asdict(event)) for event in events)

    def heartbeat(self) -> bytes:
        return _event("Heartbeat", {})

    async def close(self, usage: Usage) -> bytes:
        return _event("Usage", asdict(usage))

    async def fail(self, error: ApiError, usage: Usage) -> bytes:
        return _event("Error", {"message": error.message})

    def _prompt(self) -> bytes:
        backend, prompt = self._generation.backend, self._generation.prompt
        if self._has_prompt or backend is None:
            return b""
        self._has_prompt = True
        thinking = starting_mode(prompt.head, backend.profile.format).value
        facts = {"engine": backend.engine.kind, "format": backend.profile.detection.name, "thinking": thinking}
        return _event("Prompt", facts | {"text": prompt.text})


def _event(kind: str, fields: Json) -> bytes:
    return ServerSentEvent(json.encode({"type": kind} | fields).decode(), sep="\n").encode()


def inspector_routes(gateway: Gateway) -> APIRouter:
    router = APIRouter()
    page = files(__package__).joinpath("inspector.html").read_text(encoding="utf-8")
    sources = ("default-src 'none'", "connect-src 'self'", "img-src data:", "frame-ancestors 'none'")
    policy = "; ".join((*sources, _own(page, "script"), _own(page, "style")))

    @router.get("/")
    async def show() -> Response:
        return HTMLResponse(page, headers={"content-security-policy": policy})

    @router.post("/inspect")
    async def inspect(http: Request) -> Response:
        request = replace((await read_chat(gateway, http))[1], stream=True, traced=True, n=1)
        generation = Generation(await gateway.models.find(request.model), request, gateway.config.limits)
        return reply(gateway, generation, TraceEncoder(generation))

    return router


def _own(page: str, tag: str) -> str:
    """Lets the browser run the page's own script or style, and no other."""
    text = re.findall(f"<{tag}>(.*?)</{tag}>", page, re.DOTALL)[0]
    return f"{tag}-src 'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
