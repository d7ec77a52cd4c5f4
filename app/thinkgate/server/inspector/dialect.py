"""The inspector: a static page, and a route that streams one request's prompt, raw text and events back to it.

Nothing is recorded, so the page can show only what it asked for itself.
"""

import base64
import hashlib
import re
from dataclasses import asdict
from importlib.resources import files

from fastapi import APIRouter, Response
from fastapi.responses import HTMLResponse
from msgspec import json, structs
from msgspec.structs import replace
from sse_starlette import ServerSentEvent

from ...core.errors import ApiError
from ...core.events import Event, Preparation, Usage
from ...core.json import Json
from ...dialects.base import Exchange, Incoming, Route, StreamEncoder
from ...dialects.chat.dialect import read_chat
from ...dialects.openai import OpenAIDialect


class InspectorDialect(OpenAIDialect):
    """The page's own API: a Chat Completions body goes in, and the pipeline's events come out as they are."""

    prefixes = ("/inspect",)

    def routes(self) -> list[Route]:
        return [Route("POST", "/inspect", self._inspect, "Stream what the inspector shows of a request")]

    async def _inspect(self, incoming: Incoming) -> Exchange:
        _, request = await read_chat(incoming)
        return Exchange(replace(request, stream=True, traced=True, n=1), TraceEncoder())


class TraceEncoder(StreamEncoder):
    """The encoder for the page. It sends the prompt, and then each event under the name of its class."""

    def __init__(self) -> None:
        self._unsent_prompt = b""

    def prepared(self, preparation: Preparation) -> None:
        facts = {"engine": preparation.engine, "format": preparation.format, "thinking": preparation.thinking}
        self._unsent_prompt = _event("Prompt", facts | {"text": preparation.prompt.text})

    def open(self) -> bytes:
        return self.encode(0, []) or self.heartbeat()

    def encode(self, index: int, events: list[Event]) -> bytes:
        prompt, self._unsent_prompt = self._unsent_prompt, b""
        return prompt + b"".join(_event(type(event).__name__, structs.asdict(event)) for event in events)

    def heartbeat(self) -> bytes:
        return _event("Heartbeat", {})

    async def close(self, usage: Usage) -> bytes:
        return _event("Usage", asdict(usage))

    async def fail(self, error: ApiError, usage: Usage) -> bytes:
        return _event("Error", {"message": error.message})


def _event(kind: str, fields: Json) -> bytes:
    return ServerSentEvent(json.encode({"type": kind} | fields).decode(), sep="\n").encode()


def page_route() -> APIRouter:
    router = APIRouter()
    page = files(__package__).joinpath("static", "index.html").read_text(encoding="utf-8")
    sources = ("default-src 'none'", "connect-src 'self'", "img-src data:", "frame-ancestors 'none'")
    policy = "; ".join((*sources, _own(page, "script"), _own(page, "style")))

    @router.get("/")
    async def show() -> Response:
        return HTMLResponse(page, headers={"content-security-policy": policy})

    return router


def _own(page: str, tag: str) -> str:
    """Lets the browser run the page's own script or style, and no other."""
    text = re.findall(f"<{tag}>(.*?)</{tag}>", page, re.DOTALL)[0]
    return f"{tag}-src 'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
