"""Serves a gateway on a socket, in this process.

All that touches uvicorn's internals is in this module, and pyproject.toml caps uvicorn's version for its sake.
It is here for what uvicorn has no setting for: limits on slow and greedy clients, and accepting connections under load.
"""

import asyncio
import errno
import logging
import socket
import sys
import time
from collections.abc import Coroutine
from functools import partial
from http import HTTPStatus
from typing import Any, cast

import httptools
import uvicorn
from msgspec.json import encode
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from ..core.errors import ApiError
from ..dialects.openai import error_document
from .app import GatewayApp
from .gateway import Gateway

log = logging.getLogger("thinkgate")

BACKLOG = 4096
_ACCEPT_PAUSE = 0.1  # seconds, after a connection could not be accepted
_SECONDS_BETWEEN_WARNINGS = 60.0

_MAX_HEAD = 64 * 1024  # bytes
_MOST_PIPELINED = 16
_LEAST_RATE = 1024  # bytes of a body in a second
_CHECKS_PER_TIMEOUT = 6
_START_OF_RESPONSE = b"HTTP/1.1 "
_FIRST_PROBE_PAUSE = 0.002  # seconds; each is three times the last


def run_loop(main: Coroutine[Any, Any, None]) -> None:
    """Runs a process's event loop: uvloop's, where there is one."""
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
        protocol = partial(HttpProtocol, timeout=gateway.config.limits.client_seconds)
        config = uvicorn.Config(
            GatewayApp(gateway),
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
        loop = asyncio.get_running_loop()
        warned_at = -_SECONDS_BETWEEN_WARNINGS
        while True:
            try:
                connection, _ = await loop.sock_accept(self._listener)
                self._open(connection)
                for _ in range(BACKLOG):  # those that wait behind it, until BlockingIOError says that none is left
                    connection, _ = self._listener.accept()
                    self._open(connection)
            except (BlockingIOError, ConnectionError):
                pass
            except OSError as error:
                if time.monotonic() - warned_at >= _SECONDS_BETWEEN_WARNINGS:
                    _warn_of_waiting(error)
                    warned_at = time.monotonic()
                await asyncio.sleep(_ACCEPT_PAUSE)

    def _open(self, connection: socket.socket) -> None:
        task = asyncio.create_task(asyncio.get_running_loop().connect_accepted_socket(self._new_protocol, connection))
        self._opening.add(task)
        task.add_done_callback(self._opening.discard)


def _warn_of_waiting(error: OSError) -> None:
    advice = ""
    if error.errno == errno.EMFILE:
        advice = "; raise the limit with ulimit -n"
    log.warning("warning: new connections have to wait: %s%s", error.strerror, advice)


class HttpProtocol(HttpToolsProtocol):
    """One client's connection: uvicorn's protocol, with limits on what a client can make it wait for or hold.

    A client has `timeout` seconds to send a request, and earns more time with each part of its body. It has as long
    again to take some of a response that is waiting for it. A timer checks both, several times in that period.
    uvicorn calls one request with its response a cycle.
    """

    def __init__(self, *arguments: Any, timeout: float, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._timeout = timeout
        self._check_interval = timeout / _CHECKS_PER_TIMEOUT
        self._time_to_send = timeout  # what the client has left
        self._time_to_read = timeout
        self._unsent = 0  # bytes of the response that were waiting at the last check
        self._unparsed = 0  # bytes since the last part of a request that was complete
        self._open_cycles: list[RequestResponseCycle] = []
        self._refusal: ApiError | None = None
        self._is_deaf = False  # it reads no further request, and closes once it has answered those that it has

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._timer = self.loop.call_later(self._check_interval, self._check_timeouts)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        for cycle in self._open_cycles:  # uvicorn tells only the last of several pipelined requests
            if not cycle.response_complete:
                cycle.disconnected = True
            cycle.message_event.set()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._is_deaf:
            return
        self._unset_keepalive_if_required()
        self._unparsed += len(data)
        while data:
            data = self._parse(data)
        if self._unparsed > _MAX_HEAD:
            self._refuse(_huge_head())

    def eof_received(self) -> bool:  # type: ignore[override]
        """Says whether the connection stays open. It does if the client may only have closed its own half."""
        cycles = self._unanswered_cycles()
        if not cycles or cycles[0].response_started or cycles[-1].more_body:
            return False
        cycles[-1].keep_alive = False
        cycles[0].waiting_for_100_continue = False
        cycles[0].transport = cast(asyncio.Transport, _ProbingTransport(self.transport))
        return True

    def on_headers_complete(self) -> None:
        self._open_cycles = self._unanswered_cycles()
        head_size = len(self.url) + sum([len(name) + len(value) for name, value in self.headers])
        if head_size > _MAX_HEAD:
            self._refusal = _huge_head()
        elif len(self._open_cycles) >= _MOST_PIPELINED:
            self._refusal = ApiError(429, "Too many requests are pipelined.", code="rate_limit_exceeded")
        if self._refusal:
            raise self._refusal  # the parser stops, with an error of its own
        if self._offers_other_protocol():
            return
        super().on_headers_complete()
        if self.scope["http_version"] == "1.0":
            _send_without_chunks(self.cycle)
        self._open_cycles.append(self.cycle)
        self._unparsed = 0

    def on_body(self, body: bytes) -> None:
        self._unparsed = 0
        if not self.cycle.response_complete:  # the rest of a body that was refused earns no time
            earned = len(body) / _LEAST_RATE
            self._time_to_send = min(self._time_to_send + earned, self._timeout)
        super().on_body(body)

    def on_message_complete(self) -> None:
        if self._offers_other_protocol():
            return
        self._unparsed = 0
        self._time_to_send = self._timeout
        super().on_message_complete()

    def resume_writing(self) -> None:
        self._unsent = 0
        super().resume_writing()

    def _parse(self, data: bytes) -> bytes:
        """Feeds the parser, and gives what has to be fed again.

        Java offers to upgrade to HTTP/2 by default. The parser takes any such offer as accepted, and stops at the end
        of the head, before the body. So that head is parsed again without the offer, however it was split into reads.
        """
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserError:
            self._refuse(self._refusal or ApiError(400, "Invalid HTTP request received.", code="invalid_http"))
        except httptools.HttpParserUpgrade as upgrade:
            if self._offers_other_protocol():
                (end_of_head,) = upgrade.args
                head = self._head_without_offer()
                self.parser = httptools.HttpRequestParser(self)
                self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn's own has
                return head + data[end_of_head:]
        return b""

    def _offers_other_protocol(self) -> bool:
        """Whether the request has an offer to decline. One of WebSocket goes on to the app, which refuses it."""
        if not self.parser.should_upgrade():
            return False
        return any(name == b"upgrade" and value.lower() != b"websocket" for name, value in self.headers)

    def _head_without_offer(self) -> bytes:
        version = self.parser.get_http_version().encode()
        lines = [b"%s %s HTTP/%s" % (self.parser.get_method(), self.url, version)]
        lines += [b"%s: %s" % (name, value) for name, value in self.headers if name != b"upgrade"]
        return b"\r\n".join(lines) + b"\r\n\r\n"

    def _unanswered_cycles(self) -> list[RequestResponseCycle]:
        return [cycle for cycle in self._open_cycles if not cycle.response_complete]

    def _check_timeouts(self) -> None:
        interval = self._check_interval
        self._timer = self.loop.call_later(interval, self._check_timeouts)

        unsent = self.transport.get_write_buffer_size()
        has_read_nothing = 0 < self._unsent <= unsent
        self._unsent = unsent
        if has_read_nothing:
            self._time_to_read -= interval
        else:
            self._time_to_read = self._timeout
        if self._waits_for_request():
            self._time_to_send -= interval

        # Half an interval allows for rounding. The sender gets one check more, since its first may have come early.
        if self._time_to_read < interval / 2:
            self.transport.abort()
        elif self._time_to_send < -interval / 2:
            self._refuse(ApiError(408, "The request came too slowly (limits.client_seconds).", code="request_timeout"))

    def _waits_for_request(self) -> bool:
        """Whether it is the client's turn to send. An idle connection is left to uvicorn's keep-alive timer."""
        if self._unsent or self.timeout_keep_alive_task or self.flow.read_paused:
            return False
        return all(cycle.more_body for cycle in self._unanswered_cycles())

    def _refuse(self, error: ApiError) -> None:
        """Closes the connection. The reason is sent first, unless it would be taken for another request's response.

        Requests that came whole before the one at fault are still answered. A client then sends the rest again.
        """
        if self.transport.is_closing() or self._is_deaf:
            return
        whole = [cycle for cycle in self._unanswered_cycles() if not cycle.more_body]
        if whole:
            whole[-1].keep_alive = False
            self._is_deaf = True
            return
        if not any(cycle.response_started for cycle in self._unanswered_cycles()):
            body = encode(error_document(error))
            head = (
                f"HTTP/1.1 {error.status} {HTTPStatus(error.status).phrase}\r\n"
                "content-type: application/json\r\n"
                "connection: close\r\n"
                f"content-length: {len(body)}\r\n\r\n"
            )
            self.transport.write(head.encode() + body)
        self.transport.close()


class _ProbingTransport:
    """The way to a client that has stopped sending before its response has begun.

    It may have left, and then its engine must stop at once. Or it may have closed only its own half, as netcat does.
    Only a write tells the two apart, since one that has left answers with a reset. Every response begins with the same
    few bytes, so those are written ahead of it, one at a time.
    """

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._written_ahead = 0
        self._has_begun = False  # the response has
        self.close = transport.close
        self.is_closing = transport.is_closing
        self._probe()

    def write(self, data: bytes) -> None:
        if not self._has_begun:
            self._has_begun = True
            data = data[self._written_ahead :]
        self._transport.write(data)

    def _probe(self) -> None:
        at = self._written_ahead
        if self._has_begun or self._transport.is_closing() or at == len(_START_OF_RESPONSE):
            return
        self._transport.write(_START_OF_RESPONSE[at : at + 1])
        self._written_ahead += 1
        asyncio.get_running_loop().call_later(_FIRST_PROBE_PAUSE * 3**at, self._probe)


def _send_without_chunks(cycle: RequestResponseCycle) -> None:
    """HTTP/1.0 has no chunks, so a body of unknown length ends where the connection does. Many proxies speak it."""
    send = cycle.send
    states_length = False

    async def send_unchunked(message: Any) -> None:
        nonlocal states_length
        if message["type"] == "http.response.start":
            states_length = any(name == b"content-length" for name, _ in message.get("headers", ()))
            if not states_length:
                cycle.chunked_encoding = False
        elif not states_length:
            cycle.expected_content_length += len(message.get("body", b""))
        await send(message)

    cycle.send = send_unchunked  # type: ignore[method-assign]


def _huge_head() -> ApiError:
    return ApiError(431, f"A request's line and headers may take at most {_MAX_HEAD} bytes.", code="request_too_large")
