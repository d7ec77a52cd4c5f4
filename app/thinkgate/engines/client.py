"""HTTP to one engine. Of a client's headers, only the two in core/context.py ever reach it."""

import ssl
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager
from functools import lru_cache, partial
from typing import Any

import httpx
import msgspec
from msgspec import Struct

from ..config.schema import ModelConfig
from ..core.completion import Delta, EngineRequest, SentRequest
from ..core.context import engine_headers
from ..core.errors import ApiError, SetupError
from ..core.json import Json
from . import failures
from .transport import ResponseBody, Transport, header_lines, request_line

# Reads an engine's server-sent events. Lines are split as bytes, since text splitters also break at U+2028.

# Turns one frame's JSON into a delta. It raises ApiError for an error frame, and ValueError for anything unreadable.
FrameDecoder = Callable[[bytes], Delta]


class FrameReader:
    """The reader of one stream. It keeps a failure in `error`, so that the deltas before it still reach the client."""

    def __init__(self, decode: FrameDecoder, max_frame: int) -> None:
        self._decode, self._max_frame = decode, max_frame
        self._partial = bytearray()
        self.error: ApiError | None = None
        self.finished = False  # a delta has had a finish reason
        self.done = False  # [DONE] has come

    def feed(self, data: bytes) -> list[Delta]:
        lines, deltas = data.split(b"\n"), []
        if self._partial or lines[-1]:
            self._join_partial(lines)
        for line in filter(None, lines):
            if self.error:
                break
            if len(line) > self._max_frame:
                self._refuse_size()
            elif line.startswith(b"data:"):
                try:
                    delta = self._decode(line[5:])
                except (ValueError, RecursionError):
                    self._read_other(line[5:].strip())
                except ApiError as error:
                    self.error = error
                else:
                    deltas.append(delta)
                    if delta.finish:
                        self.finished = True
            elif line.startswith(b"error:"):
                self.error = failures.from_reply(200, line[6:])
            elif line.strip() and not line.startswith((b":", b"event:", b"id:", b"retry:")):
                self.error = failures.broken("it sent a line that is not part of an event stream")
        if self._partial and len(self._partial) > self._max_frame and not self.error:
            self._refuse_size()
        return deltas

    def _join_partial(self, lines: list[bytes]) -> None:
        """Completes the first line with what was left from the last read, and keeps the last line for the next."""
        rest = lines.pop()
        if lines:
            lines[0] = bytes(self._partial) + lines[0]
            self._partial.clear()
        self._partial += rest

    def _read_other(self, payload: bytes) -> None:
        if payload == b"[DONE]":
            self.done = True
        elif payload:
            self.error = failures.broken("it sent a frame that is not a valid completion")

    def _refuse_size(self) -> None:
        self.error = failures.broken(f"it sent a frame of more than {self._max_frame} bytes (limits.frame_mb)")


_USAGE_WAIT = 5.0  # how long a finished stream may take to add its usage and end
_CLOSE_WAIT = 2.0
_QUESTION_WAIT = 60.0


class StreamRequest(Struct, frozen=True):
    """A request for an event stream, and how to read that stream."""

    path: str
    body: Json
    decode: FrameDecoder
    awaits_close: bool = False  # if it is closed early, wait until the engine has let go of it too
    gives_ids: bool = False  # its deltas have ids, and no text


class WholeResponse(Struct, frozen=True):
    """A response that has been read to its end."""

    status: int
    headers: list[tuple[bytes, bytes]]
    data: bytes


class EngineClient:
    """The connections to one engine, with its key and its time-outs."""

    def __init__(self, config: ModelConfig, max_frame: int) -> None:
        self._timeouts, self._max_frame = config.timeouts, max_frame
        origin = httpx.URL(config.upstream)
        self._transport = Transport(origin, _tls(config) if origin.scheme == "https" else None, config.timeouts.connect)
        self._base = config.upstream
        self._headers = {"content-type": "application/json", "accept-encoding": "identity", "user-agent": "thinkgate"}
        if config.upstream_key:
            self._headers["authorization"] = f"Bearer {config.upstream_key.get_secret_value()}"
        self._head = lru_cache(partial(_head, self._base, self._headers))

    def can_reuse(self, opened_before: float) -> bool:
        """Whether the next request would go over a connection that was already open at that monotonic time."""
        return self._transport.can_reuse(opened_before)

    def retire_connections(self) -> None:
        self._transport.retire()

    async def close(self) -> None:
        await self._transport.aclose()

    async def request_json(
        self, path: str, body: Json | None = None, *, optional: bool = True, may_load: bool = False
    ) -> Json:
        """Calls a small JSON route. It gives {} if the engine lacks it, or refuses one that is optional.

        `may_load` says that the engine may have to load a model before it answers.
        """
        data = await self.request_bytes(path, body, optional=optional, may_load=may_load)
        try:
            return {} if data is None else msgspec.json.decode(data, type=dict[str, Any])
        except (ValueError, RecursionError):
            raise failures.broken(f"its answer to {path} is not a JSON object") from None

    async def request_bytes(
        self, path: str, body: Json | None = None, *, optional: bool = True, may_load: bool = False
    ) -> bytes | None:
        response = await self.request(path, body, may_load=may_load)
        if response.status in (404, 405, 501) or (optional and 400 <= response.status < 500):
            return None
        if response.status != 200:
            raise failures.from_reply(response.status, response.data)
        return response.data

    async def request(self, path: str, body: Json | None = None, *, may_load: bool = False) -> WholeResponse:
        """Calls a small route, and gives its response whatever the status."""
        wait = self._timeouts.first_token if may_load else min(self._timeouts.first_token, _QUESTION_WAIT)
        try:
            response = await self._send(path, body, wait)
            return WholeResponse(response.status, response.headers, await self._read(response))
        except httpx.HTTPError as error:
            raise failures.from_transport(error) from None

    async def stream(self, request: StreamRequest) -> AsyncGenerator[list[Delta], None]:
        """Yields the deltas of each read from an event stream. It ends normally only after a finish reason."""
        wait, reader = self._timeouts.first_token, FrameReader(request.decode, self._max_frame)
        try:
            response = await self._send(request.path, request.body, wait)
            try:
                if response.status != 200:
                    raise failures.from_reply(response.status, await self._read(response))
                waiting_since = time.monotonic()
                while data := await response.read(wait):
                    if deltas := reader.feed(data):
                        wait = _USAGE_WAIT if reader.finished else self._timeouts.idle
                        yield deltas
                        waiting_since = time.monotonic()
                    elif time.monotonic() - waiting_since > wait:
                        raise httpx.ReadTimeout("only keep-alive comments came")
                    if reader.error or (reader.done and not reader.finished):
                        break
            except GeneratorExit:
                if request.awaits_close:
                    await response.hang_up(_CLOSE_WAIT)
                raise
            finally:
                await response.aclose()
        except httpx.HTTPError as error:
            if not reader.finished:
                raise failures.from_transport(error) from None
        if not reader.finished:
            reader.feed(b"\n")
            raise reader.error or failures.broken("its stream ended with no finish reason")

    @asynccontextmanager
    async def relay(self, method: str, target: str, content: bytes, content_type: str) -> AsyncIterator[httpx.Response]:
        """Sends a request as it is, and gives the response while its body is still to come."""
        headers, url = httpx.Headers(self._headers | {"content-type": content_type}), httpx.URL(self._base + target)
        headers.update(engine_headers())
        timeout = {"read": self._timeouts.first_token}
        request = httpx.Request(method, url, headers=headers, content=content, extensions={"timeout": timeout})
        try:
            # httpx's own client would add cookies, redirects and authentication, which are not wanted.
            response = await self._transport.handle_async_request(request)
            try:
                if response.status_code in (401, 403):
                    raise failures.from_reply(response.status_code, b"")
                yield response
            finally:
                await response.aclose()
        except httpx.HTTPError as error:
            raise failures.from_transport(error) from None

    async def _send(self, path: str, body: Json | None, wait: float) -> ResponseBody:
        """httpx's request and response would cost a tenth of a short reply, so this writes the request out itself."""
        head = self._head("GET" if body is None else "POST", path) + header_lines(engine_headers())
        if body is None:
            return await self._transport.send((head, b"\r\n"), wait)
        content = msgspec.json.encode(body)
        return await self._transport.send((b"%scontent-length: %d\r\n\r\n" % (head, len(content)), content), wait)

    async def _read(self, response: ResponseBody) -> bytes:
        data = bytearray()
        try:
            async for chunk in response:
                data += chunk
                if len(data) > self._max_frame:
                    raise failures.broken(f"it sent a reply of more than {self._max_frame} bytes (limits.frame_mb)")
        finally:
            await response.aclose()
        return bytes(data)


def _head(base: str, headers: dict[str, str], method: str, path: str) -> bytes:
    url = httpx.URL(base + path)
    return request_line(method, url) + header_lines([(b"host", url.netloc), *httpx.Headers(headers).raw])


def _tls(config: ModelConfig) -> ssl.SSLContext:
    try:
        return (
            ssl.create_default_context(cafile=config.upstream_ca) if config.upstream_ca else httpx.create_ssl_context()
        )
    except OSError as error:
        raise SetupError(f"upstream_ca: {config.upstream_ca} cannot be used: {error}") from None


# Notes what an engine is sent and what it answers, for a trace.

_PROMPT_FIELDS = ("prompt", "text", "messages", "chat_template", "chat_template_kwargs", "image_data", "input_ids")


async def recorded(
    stream: AsyncGenerator[list[Delta], None], request: EngineRequest, asked: StreamRequest
) -> AsyncGenerator[list[Delta], None]:
    """The same stream, noted in `request.sent`."""
    assert request.sent is not None
    fields = {name: value for name, value in asked.body.items() if name not in _PROMPT_FIELDS}
    request.sent.append(note := SentRequest(asked.path, fields, request.prompt.reply))
    try:
        async with aclosing(stream):
            async for deltas in stream:
                for delta in deltas:
                    note.texts.append(delta.text or "")
                    note.finish = delta.finish or note.finish
                yield deltas
    except ApiError as error:
        note.error = error.message
        raise
