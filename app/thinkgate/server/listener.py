"""Serves a gateway on a socket, in this process."""

import asyncio
import errno
import logging
import re
import socket
import sys
import time
from collections.abc import Coroutine
from functools import partial
from http import HTTPStatus
from typing import Any, cast

import uvicorn
from msgspec.json import encode
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from ..core.errors import ApiError
from ..dialects.openai import error_fields
from .app import create_app
from .gateway import Gateway

# uvicorn's HTTP protocol, with limits on what a client can make it wait for or hold.

_MAX_HEAD = 64 * 1024  # bytes
_MOST_PIPELINED = 16
_LEAST_RATE = 1024  # bytes of a body in a second
_LOOKS = 6  # how often a connection is looked at, in the time that its client is given
_OFFER = re.compile(rb"\r\nupgrade:[ \t]*h2c[ \t]*(?=\r\n)", re.IGNORECASE)


class HttpProtocol(HttpToolsProtocol):
    """One client's connection. It is closed when the client has kept it waiting for `patience` seconds."""

    def __init__(self, *arguments: Any, patience: float, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._patience = patience
        self._sending_time = self._reading_time = patience  # what the client has left, for each
        self._unsent = 0  # at the last look
        self._unparsed = 0  # bytes since the last part of a request that was complete
        self._open_cycles: list[RequestResponseCycle] = []
        self._refusal: ApiError | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._timer = self.loop.call_later(self._patience / _LOOKS, self._look)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        for cycle in self._open_cycles:  # uvicorn tells only the last of several pipelined requests
            cycle.disconnected |= not cycle.response_complete
            cycle.message_event.set()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        # Java offers HTTP/2 by default. The parser would take that as accepted and drop the body, so it is removed.
        if data.startswith(b"POST /") and (offer := _OFFER.search(data, 0, data.find(b"\r\n\r\n") + 2)):
            data = data[: offer.start()] + data[offer.end() :]
        self._unparsed += len(data)
        super().data_received(data)
        if self._unparsed > _MAX_HEAD:
            self._refuse(_huge_head())

    def on_headers_complete(self) -> None:
        self._open_cycles = [cycle for cycle in self._open_cycles if not cycle.response_complete]
        if len(self.url) + sum([len(name) + len(value) for name, value in self.headers]) > _MAX_HEAD:
            self._refusal = _huge_head()
        elif len(self._open_cycles) >= _MOST_PIPELINED:
            self._refusal = ApiError(429, "Too many requests are pipelined.", code="rate_limit_exceeded")
        if self._refusal:
            raise self._refusal  # this stops the parser, and leads to `send_400_response`
        super().on_headers_complete()
        self._open_cycles.append(self.cycle)
        self._unparsed = 0

    def on_body(self, body: bytes) -> None:
        self._unparsed = 0
        if not self.cycle.response_complete:  # the rest of a body that was refused earns no time
            self._sending_time = min(self._sending_time + len(body) / _LEAST_RATE, self._patience)
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._unparsed, self._sending_time = 0, self._patience
        super().on_message_complete()

    def resume_writing(self) -> None:
        self._unsent = 0
        super().resume_writing()

    def send_400_response(self, msg: str) -> None:
        self._refuse(self._refusal or ApiError(400, msg, code="invalid_http"))

    def _look(self) -> None:
        step, unsent = self._patience / _LOOKS, self.transport.get_write_buffer_size()
        is_stuck = 0 < self._unsent <= unsent
        self._unsent, self._reading_time = unsent, self._reading_time - step if is_stuck else self._patience
        is_answering = any(not (cycle.more_body or cycle.response_complete) for cycle in self._open_cycles)
        if not (is_answering or unsent or self.timeout_keep_alive_task or self.flow.read_paused):
            self._sending_time -= step
        self._timer = self.loop.call_later(step, self._look)
        if self._reading_time < step / 2:
            self.transport.abort()
        elif self._sending_time < -step / 2:  # the first step may have been short
            self._refuse(ApiError(408, "The request came too slowly (limits.client_seconds).", code="request_timeout"))

    def _refuse(self, error: ApiError) -> None:
        """Closes the connection. The reason is sent first, unless it would be taken for another request's response."""
        if self.transport.is_closing():
            return
        waiting = [cycle for cycle in self._open_cycles if not cycle.response_complete]
        if not any(cycle.response_started or not cycle.more_body for cycle in waiting):
            body, status = encode({"error": error_fields(error)}), HTTPStatus(error.status)
            head = f"HTTP/1.1 {status.value} {status.phrase}\r\ncontent-type: application/json\r\nconnection: close\r\n"
            self.transport.write(f"{head}content-length: {len(body)}\r\n\r\n".encode() + body)
        self.transport.close()


def _huge_head() -> ApiError:
    return ApiError(431, f"A request's line and headers may take at most {_MAX_HEAD} bytes.", code="request_too_large")


log = logging.getLogger("thinkgate")
BACKLOG = 4096
_PAUSE = 0.1  # seconds, after a connection could not be accepted
_WARN_EVERY = 60.0


def run_loop(main: Coroutine[Any, Any, None]) -> None:
    if sys.platform == "win32":
        asyncio.run(main)
    else:
        import uvloop

        uvloop.run(main)


class HttpServer(uvicorn.Server):
    """uvicorn's server, with a loop of its own to accept connections.

    uvloop's accepts only one in each turn, which starves new clients under load. asyncio's logs thousands of tracebacks
    when it runs out of file descriptors.
    """

    def __init__(self, gateway: Gateway, listener: socket.socket) -> None:
        protocol = partial(HttpProtocol, patience=gateway.config.limits.client_seconds)
        config = uvicorn.Config(
            create_app(gateway),
            http=cast(type[asyncio.Protocol], protocol),
            interface="asgi3",
            ws="none",
            lifespan="on",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=75,  # longer than a load balancer's, so that it is the one to close
            timeout_graceful_shutdown=gateway.config.shutdown_grace,  # type: ignore[arg-type]
        )
        super().__init__(config)
        self._listener = listener
        self._new_protocol = partial(protocol, config, self.server_state, {})
        self._opening: set[asyncio.Task[object]] = set()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets=[])
        self._listener.setblocking(False)
        self._accepting = asyncio.create_task(self._accept())

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await self.stop_accepting()
        await super().shutdown()

    async def stop_accepting(self) -> None:
        self._accepting.cancel()
        await asyncio.wait([self._accepting, *self._opening])
        self._listener.close()

    async def _accept(self) -> None:
        loop, warned_at = asyncio.get_running_loop(), -_WARN_EVERY
        while True:
            try:
                self._open((await loop.sock_accept(self._listener))[0])
                for _ in range(BACKLOG):
                    self._open(self._listener.accept()[0])
            except (BlockingIOError, ConnectionError):
                pass
            except OSError as error:
                if time.monotonic() - warned_at >= _WARN_EVERY:
                    advice = "; raise the limit with ulimit -n" if error.errno == errno.EMFILE else ""
                    log.warning("warning: new connections have to wait: %s%s", error.strerror, advice)
                    warned_at = time.monotonic()
                await asyncio.sleep(_PAUSE)

    def _open(self, connection: socket.socket) -> None:
        task = asyncio.create_task(asyncio.get_running_loop().connect_accepted_socket(self._new_protocol, connection))
        self._opening.add(task)
        task.add_done_callback(self._opening.discard)
