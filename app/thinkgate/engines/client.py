"""HTTP to one engine: streams of deltas, small JSON calls and relayed requests.

All three are an `httpx.Request` that `EngineClient._send` gives to the transport. There is no `httpx.AsyncClient` in
between, since its cookies, redirects and authentication are not wanted, and they cost CPU on every request.

Whatever goes wrong leaves this module as an `ApiError`. Of a client's headers, an engine gets only those that
`engine_headers` gives, and a relayed body's content type.
"""

import ssl
import time
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import asynccontextmanager
from copy import copy
from functools import lru_cache
from typing import Any

import httpx
import msgspec
from msgspec import Struct

from ..config.schema import ModelConfig
from ..core.completion import Delta
from ..core.context import engine_headers
from ..core.errors import SetupError
from ..core.json import Json
from . import failures
from .event_stream import DATA_FIELD, FrameDecoder, FrameReader
from .transport import ResponseBody, Transport

# Seconds
_USAGE_WAIT = 5.0  # for a finished stream to add its usage and end
_CLOSE_WAIT = 2.0  # for an engine to let go of a stream that was closed early
_SMALL_CALL_WAIT = 60.0  # for the answer of a route that generates little or nothing

_JSON = b"application/json"
_METHODS_WITH_BODY = ("POST", "PUT", "PATCH")
_NO_SUCH_ROUTE = (404, 405, 501)
_KEY_REFUSED = (401, 403)

# An engine has only a few routes, and parsing a URL costs more than all else in making a request.
_parsed_url = lru_cache(maxsize=1024)(httpx.URL)


class StreamRequest(Struct, frozen=True):
    """A request for an event stream, and how to read that stream."""

    path: str
    body: Json
    decode: FrameDecoder
    awaits_close: bool = False  # if it is closed early, wait until the engine has let go of it too
    gives_only_ids: bool = False  # its deltas have token ids, and no text
    restores: tuple[str, ...] = ()  # control tokens that its text may lack, and that are put back by their ids
    frame_prefix: bytes = DATA_FIELD  # what begins each line that is a frame. It is empty in a stream of JSON lines.


class WholeResponse(Struct, frozen=True):
    """A response that has been read to its end."""

    status: int
    headers: httpx.Headers
    data: bytes


class EngineClient:
    """The connections to one engine, with its key and its time-outs."""

    def __init__(self, config: ModelConfig, max_frame: int) -> None:
        self._base_url = config.upstream
        self._timeouts = config.timeouts
        self._max_frame = max_frame
        self._detours: Mapping[str, str] = {}

        origin = httpx.URL(config.upstream)
        tls = None
        if origin.scheme == "https":
            tls = _tls_context(config)
        self._transport = Transport(origin, tls, config.timeouts.connect)

        self._headers = [(b"host", origin.netloc), (b"accept-encoding", b"identity"), (b"user-agent", b"thinkgate")]
        if config.upstream_key:
            key = config.upstream_key.get_secret_value()
            self._headers.append((b"authorization", f"Bearer {key}".encode()))

    def with_detours(self, detours: Mapping[str, str]) -> "EngineClient":
        """A client on the same connections, which asks for some paths under others."""
        client = copy(self)
        client._detours = detours
        return client

    def can_reuse(self, opened_before: float) -> bool:
        """Whether the next request would go over a connection that was already open at that monotonic time."""
        return self._transport.can_reuse(opened_before)

    def retire_connections(self) -> None:
        self._transport.retire()

    async def close(self) -> None:
        await self._transport.aclose()

    async def stream(self, request: StreamRequest) -> AsyncGenerator[list[Delta], None]:
        """Yields the deltas of each read from an event stream. It ends normally only after a finish reason."""
        reader = FrameReader(request.decode, self._max_frame, request.frame_prefix)
        wait = self._timeouts.first_token
        try:
            response = await self._send_json(request.path, request.body, wait)
            body: ResponseBody = response.extensions["body"]
            try:
                if response.status_code != 200:
                    raise failures.from_reply(response.status_code, await self._read_whole(response))
                waiting_since = time.monotonic()
                while data := await body.read(wait):
                    deltas = reader.feed(data)
                    if deltas:
                        wait = self._timeouts.idle
                        if reader.finished:
                            wait = _USAGE_WAIT
                        yield deltas
                        waiting_since = time.monotonic()
                    elif time.monotonic() - waiting_since > wait:
                        raise httpx.ReadTimeout("only keep-alive comments came")
                    if reader.error or (reader.done and not reader.finished):
                        break
            except GeneratorExit:
                if request.awaits_close:
                    await body.half_close(_CLOSE_WAIT)
                raise
            finally:
                await body.aclose()
        except httpx.HTTPError as error:
            if not reader.finished:
                raise failures.from_transport(error) from None
        if not reader.finished:
            reader.feed(b"\n\n")  # an unfinished last frame may name the cause
            raise reader.error or failures.EndedEarly()

    async def request_json(
        self, path: str, body: Json | None = None, *, optional: bool = True, may_load: bool = False
    ) -> Json:
        """Calls a small JSON route. It gives {} if the engine lacks the route, or refuses a call that is optional."""
        response = await self.request(path, body, may_load=may_load)
        if response.status in _NO_SUCH_ROUTE:
            return {}
        if optional and 400 <= response.status < 500:
            return {}
        if response.status != 200:
            raise failures.from_reply(response.status, response.data)
        try:
            return msgspec.json.decode(response.data, type=dict[str, Any])
        except (ValueError, RecursionError):
            raise failures.broken(f"its answer to {path} is not a JSON object") from None

    async def request(
        self, path: str, body: Json | None = None, *, may_load: bool = False, most_bytes: int = 0
    ) -> WholeResponse:
        """Calls a small route, and gives its response whatever the status.

        `may_load` says that the engine may have to load a model before it answers.
        `most_bytes` is for an answer that is known to be larger than a frame may be.
        """
        wait = self._timeouts.first_token
        if not may_load:
            wait = min(wait, _SMALL_CALL_WAIT)
        try:
            response = await self._send_json(path, body, wait)
            return WholeResponse(response.status_code, response.headers, await self._read_whole(response, most_bytes))
        except httpx.HTTPError as error:
            raise failures.from_transport(error) from None

    @asynccontextmanager
    async def relay(
        self, method: str, target: str, content: bytes, content_type: str, *, gives_json: bool
    ) -> AsyncIterator[httpx.Response]:
        """Sends a client's request as it is, and gives the response while its body is still to come.

        A web page is a proxy's, and is raised as an error, if it has an error's status or the route `gives_json`.
        """
        url = httpx.URL(self._base_url + target)  # not cached, since its query is the client's
        try:
            response = await self._send(
                method, url, content, content_type.encode("latin-1"), self._timeouts.first_token
            )
            try:
                is_page = "html" in response.headers.get("content-type", "").lower()
                if response.status_code in _KEY_REFUSED or (is_page and not response.is_success):
                    raise failures.from_reply(response.status_code, b"")
                if is_page and gives_json:
                    raise failures.web_page()
                yield response
            finally:
                await response.aclose()
        except httpx.HTTPError as error:
            raise failures.from_transport(error) from None

    async def _send_json(self, path: str, body: Json | None, wait: float) -> httpx.Response:
        """Sends a POST with this body, or a GET if there is none."""
        url = _parsed_url(self._base_url + self._detours.get(path, path))
        if body is None:
            return await self._send("GET", url, b"", _JSON, wait)
        return await self._send("POST", url, msgspec.json.encode(body), _JSON, wait)

    async def _send(
        self, method: str, url: httpx.URL, content: bytes, content_type: bytes, wait: float
    ) -> httpx.Response:
        headers = [*self._headers, (b"content-type", content_type), *engine_headers()]
        if content or method in _METHODS_WITH_BODY:
            headers.append((b"content-length", b"%d" % len(content)))
        # Given `content=`, httpx would work out the host and the length itself, at several times the cost.
        stream = httpx.ByteStream(content)
        request = httpx.Request(method, url, headers=headers, stream=stream, extensions={"timeout": {"read": wait}})
        return await self._transport.handle_async_request(request)

    async def _read_whole(self, response: httpx.Response, most_bytes: int = 0) -> bytes:
        most_bytes = max(most_bytes, self._max_frame)
        body: ResponseBody = response.extensions["body"]
        data = bytearray()
        try:
            async for chunk in body:
                data += chunk
                if len(data) > most_bytes:
                    raise failures.broken(f"it sent a reply of more than {most_bytes} bytes (limits.frame_mb)")
        finally:
            await body.aclose()
        return bytes(data)


def _tls_context(config: ModelConfig) -> ssl.SSLContext:
    try:
        if config.upstream_ca:
            return ssl.create_default_context(cafile=config.upstream_ca)
        return httpx.create_ssl_context()
    except OSError as error:
        raise SetupError(f"upstream_ca: {config.upstream_ca} cannot be used: {error}") from None
