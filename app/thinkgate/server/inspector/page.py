"""Serves the page's files. They hold no data, so they need no key."""

from functools import partial
from importlib.resources import files
from pathlib import PurePath

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; frame-ancestors 'none'"
)
_HEADERS = {"content-security-policy": _POLICY, "cache-control": "no-cache", "x-content-type-options": "nosniff"}


def page_routes() -> list[Route]:
    routes = []
    for file in files("thinkgate.server").joinpath("static").iterdir():
        if media_type := _TYPES.get(PurePath(file.name).suffix):
            path = "/" if file.name == "index.html" else f"/inspector/{file.name}"
            routes.append(Route(path, partial(_send, file.read_bytes(), media_type)))
    return routes


async def _send(content: bytes, media_type: str, _: Request) -> Response:
    return Response(content, media_type=media_type, headers=_HEADERS)
