"""HTTP to one engine. Only what is built here is sent: no header of a client's ever reaches it."""

import ssl
import time
from collections.abc import AsyncGenerator
from typing import Any

import httpx
import msgspec

from ...config.schema import ModelConfig
from ...core.errors import ApiError, SetupError
from ...core.request import Json
from . import failures
from .sse import FINISHES, Frame, FrameReader
from .transport import Transport

_USAGE_WAIT = 5.0  # how long a finished stream may take to add its usage and end
_QUESTION_WAIT = 60.0


class EngineClient:
    def __init__(self, config: ModelConfig, max_frame: int) -> None:
        self._timeouts, self._max_frame = config.timeouts, max_frame
        self._transport = Transport(_tls(config) if config.upstream.lower().startswith("https") else None)
        self._http = httpx.AsyncClient(transport=self._transport, trust_env=False)
        self._base = config.upstream
        self._completions = httpx.URL(f"{config.upstream}/v1/completions")
        self._headers = {"content-type": "application/json", "accept-encoding": "identity", "user-agent": "thinkgate"}
        if config.upstream_key:
            self._headers["authorization"] = f"Bearer {config.upstream_key.get_secret_value()}"

    @property
    def connected(self) -> bool:
        """While one connection stays open, the engine cannot have restarted."""
        return bool(self._transport.live)

    async def close(self) -> None:
        await self._http.aclose()

    async def request_json(self, path: str, body: Json | None = None, *, optional: bool = True) -> Json:
        """A small JSON route. It gives {} if the engine lacks it, or refuses one that is optional."""
        wait = min(self._timeouts.first_token, _QUESTION_WAIT)
        try:
            response = await self._send(httpx.URL(self._base + path), body, {"read": wait})
            data = await self._read(response)
        except httpx.HTTPError as error:
            raise failures.from_transport(error) from None
        if response.status_code in (404, 405, 501) or (optional and response.is_client_error):
            return {}
        if response.status_code != 200:
            raise failures.from_reply(response.status_code, data)
        try:
            return msgspec.json.decode(data, type=dict[str, Any])
        except (ValueError, RecursionError):
            raise failures.broken(f"its answer to {path} is not a JSON object") from None

    async def complete(self, body: Json) -> AsyncGenerator[list[Frame], None]:
        """Yields the frames of each read. It ends normally only after a finish reason."""
        timeouts, reader, finished = {"read": self._timeouts.first_token}, FrameReader(self._max_frame), False
        try:
            response = await self._send(self._completions, body, timeouts)
            try:
                if response.status_code != 200:
                    raise failures.from_reply(response.status_code, await self._read(response))
                assert isinstance(response.stream, httpx.AsyncByteStream)
                waiting_since = time.monotonic()
                async for data in response.stream:
                    if frames := reader.feed(data):
                        finished = finished or _finishes(frames, reader)
                        timeouts["read"] = _USAGE_WAIT if finished else self._timeouts.idle
                        yield frames
                        waiting_since = time.monotonic()
                    elif time.monotonic() - waiting_since > timeouts["read"]:
                        raise httpx.ReadTimeout("only keep-alive comments came")
                    if reader.error or (reader.done and not finished):
                        break
            finally:
                await response.aclose()
        except httpx.HTTPError as error:
            if not finished:
                raise failures.from_transport(error) from None
        if not finished:
            reader.feed(b"\n")
            raise reader.error or failures.broken("its stream ended with no finish reason")

    async def _send(self, url: httpx.URL, body: Json | None, timeouts: dict[str, float]) -> httpx.Response:
        timeouts["connect"] = self._timeouts.connect
        method, content = ("GET", None) if body is None else ("POST", msgspec.json.encode(body))
        request = httpx.Request(method, url, headers=self._headers, content=content)
        request.extensions["timeout"] = timeouts
        return await self._http.send(request, stream=True)

    async def _read(self, response: httpx.Response) -> bytes:
        data = bytearray()
        try:
            async for chunk in response.aiter_raw():
                data += chunk
                if len(data) > self._max_frame:
                    raise failures.broken(f"it sent a reply of more than {self._max_frame} bytes (limits.frame_mb)")
        finally:
            await response.aclose()
        return bytes(data)


def _finishes(frames: list[Frame], reader: FrameReader) -> bool:
    for frame in frames:
        if frame.choices and (reason := frame.choices[0].finish_reason):
            if reason not in FINISHES:
                reader.error = _gave_up(reason)
            return reason in FINISHES
    return False


def _gave_up(reason: str) -> ApiError:
    return failures.stalled() if reason == "timeout" else failures.broken(f"it ended the reply with {reason[:40]!r}")


def _tls(config: ModelConfig) -> ssl.SSLContext:
    try:
        return (
            ssl.create_default_context(cafile=config.upstream_ca) if config.upstream_ca else httpx.create_ssl_context()
        )
    except OSError as error:
        raise SetupError(f"upstream_ca: {config.upstream_ca} cannot be used: {error}") from None
