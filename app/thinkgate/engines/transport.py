"""An HTTP/1.1 transport for httpx, built for long streams of tiny chunks.

httpx's own yields one HTTP chunk at a time and slows as its pool grows. This one yields everything that has arrived,
takes a connection in constant time, and arms no timer per read.
"""

import asyncio
import math
import ssl
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import suppress
from typing import cast

import httptools
import httpx

_IDLE_EXPIRY = 2.0  # engines close idle connections after 5 s, and a request should not race that
_LAST_EXPIRY = 30.0  # but the last one stays for as long as the engine lets it, since it shows that none has restarted
_HIGH_WATER = 256 * 1024  # beyond this much unread, the engine is made to wait
_STALE_WITHIN = 1.0  # seconds; an engine that closes later than this has read the request, and may have acted on it


class _Stale(Exception):
    """The server closed an idle connection just as it was reused, so the request is safe to send again."""


class _Connection(asyncio.Protocol):
    """One socket, and the response that is arriving on it."""

    def __init__(self, pool: "Transport") -> None:
        self._pool, self._loop = pool, asyncio.get_running_loop()
        self.body: list[bytes] = []
        self.on_body = self.body.append
        self._parser = httptools.HttpResponseParser(self)
        self._waiter: asyncio.Future[bytes] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._deadline, self._timer_due = 0.0, math.inf
        self.paused = self._awaits_head = False
        self.closed = self.retired = False
        self.opened_at = time.monotonic()
        self.expiry: asyncio.TimerHandle | None = None
        self._reset()

    def _reset(self) -> None:
        self.headers: list[tuple[bytes, bytes]] = []
        self.status = self._unread = 0
        self.body.clear()
        self.heard = self.complete = self.reusable = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._pool.live.add(self)

    def connection_lost(self, error: Exception | None) -> None:
        self.close()

    def data_received(self, data: bytes) -> None:
        if self.complete:  # nothing was asked
            self.close()
            return
        self.heard = True
        self._unread += len(data)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.close()
        if self._waiter and (self.body or self.complete or (self._awaits_head and self.status)):
            self._deliver(self._waiter)
        if self._unread > _HIGH_WATER and not (self.closed or self.complete):
            if self.body:
                self.paused = True
                self._transport.pause_reading()
            else:  # headers without end
                self.close()

    def eof_received(self) -> None:
        sized = any(name.lower() in (b"content-length", b"transfer-encoding") for name, _ in self.headers)
        self.complete |= bool(self.status) and not sized
        self.close()

    def on_message_begin(self) -> None:
        if self.complete:  # this stops the parser, and so closes the connection
            raise httpx.RemoteProtocolError("a second response came")
        self.headers = []  # those so far were of an interim response

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers.append((name, value))

    def on_headers_complete(self) -> None:
        status = self._parser.get_status_code()
        self.status = status if status >= 200 else 0

    def on_message_complete(self) -> None:
        self.complete, self.reusable = bool(self.status), self._parser.should_keep_alive()

    def send(self, data: tuple[bytes, ...]) -> None:
        self._reset()
        if not self.closed:
            self._transport.writelines(data)

    def end_sending(self) -> bool:
        """Closes our half of the connection, and says whether that was possible: TLS has no such thing."""
        if possible := not self.closed and self._transport.can_write_eof():
            self._transport.write_eof()
        return possible

    def read(self, timeout: float) -> asyncio.Future[bytes]:
        """All of the body that has arrived, once there is some, or b"" at its end."""
        waiter = self._waiter = self._loop.create_future()
        if self.body or self.complete or self.closed:
            self._deliver(waiter)
        else:
            # One timer serves many waits: it is moved on only when it fires.
            self._deadline = self._loop.time() + timeout
            if self._timer_due > self._deadline:
                self._arm()
        return waiter

    async def read_head(self, timeout: float) -> None:
        """Waits for the status and the headers, or for the connection to close."""
        if not self.closed:
            self._awaits_head = True
            await self.read(timeout)

    def close(self) -> None:
        self.closed = True
        self._pool.live.discard(self)
        self._pool.idle.pop(self, None)
        for timer in (self._timer, self.expiry):
            if timer:
                timer.cancel()
        self._transport.abort()
        if self._waiter:
            self._deliver(self._waiter)

    def _deliver(self, waiter: asyncio.Future[bytes]) -> None:
        if waiter.done():
            return
        if self._awaits_head:
            self._awaits_head = False
            waiter.set_result(b"")
        elif self.body or self.complete:
            waiter.set_result(b"".join(self.body))
            self.body.clear()
            self._unread = 0
            if self.paused and not self.closed:
                self.paused = False
                self._transport.resume_reading()
        else:
            waiter.set_exception(httpx.ReadError("the connection closed before the response was complete"))

    def _arm(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer, self._timer_due = self._loop.call_at(self._deadline, self._check_deadline), self._deadline

    def _check_deadline(self) -> None:
        self._timer, self._timer_due = None, math.inf
        if self._waiter and not self._waiter.done():
            if self._loop.time() < self._deadline:
                self._arm()
            else:
                self._waiter.set_exception(httpx.ReadTimeout("the engine sent nothing"))


class ResponseBody(httpx.AsyncByteStream):
    """A response's bytes. It is also in the response's `body` extension, for a caller whose time-out varies."""

    def __init__(self, pool: "Transport", connection: _Connection, timeout: float) -> None:
        self._pool, self._connection, self._timeout = pool, connection, timeout
        self.status, self.headers = connection.status, connection.headers
        self.read = connection.read
        self._is_released = False

    async def hang_up(self, timeout: float) -> None:
        """Tells the server that nobody is listening, and waits until it has ended the response or the connection."""
        with suppress(TimeoutError, OSError, httpx.HTTPError):
            if not self._connection.complete and self._connection.end_sending():
                self._connection.retired = True
                async with asyncio.timeout(timeout):
                    while await self.read(timeout):
                        pass

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while data := await self.read(self._timeout):
            yield data

    async def aclose(self) -> None:
        if not self._is_released:  # the connection may be another request's by now
            self._is_released = True
            self._pool.release(self._connection)


class Transport(httpx.AsyncBaseTransport):
    """A pool of connections to one origin."""

    def __init__(self, origin: httpx.URL, tls: ssl.SSLContext | None, connect_timeout: float) -> None:
        self._origin, self._tls, self._connect_timeout = origin, tls, connect_timeout
        self.live: set[_Connection] = set()
        self.idle: dict[_Connection, None] = {}

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        head = request_line(request.method, request.url) + header_lines(request.headers.raw) + b"\r\n"
        body = await self.send((head, request.content), request.extensions["timeout"]["read"])
        return httpx.Response(body.status, headers=body.headers, stream=body, extensions={"body": body})

    async def send(self, data: tuple[bytes, ...], timeout: float) -> ResponseBody:
        """Sends a request that is already written out, and waits for the head of its response."""
        if reused := self._reuse():
            try:
                return await self._exchange(reused, data, timeout, _STALE_WITHIN)
            except _Stale:
                pass
        return await self._exchange(await self._connect(), data, timeout)

    async def aclose(self) -> None:
        for connection in list(self.live):
            connection.close()

    def release(self, connection: _Connection) -> None:
        if (
            connection.complete
            and connection.reusable
            and not (connection.closed or connection.retired or connection.paused)
        ):
            self.idle[connection] = None
            connection.expiry = asyncio.get_running_loop().call_later(_IDLE_EXPIRY, self._expire, connection)
        else:
            connection.close()  # this is also what tells an engine to stop generating

    def can_reuse(self, opened_before: float) -> bool:
        return bool(self.idle) and next(reversed(self.idle)).opened_at <= opened_before

    def retire(self) -> None:
        """Lets no connection that is open now carry another request."""
        for connection in self.live:
            connection.retired = True
        for connection in list(self.idle):
            connection.close()

    def _expire(self, connection: _Connection) -> None:
        if len(self.idle) > 1:
            connection.close()
        else:
            connection.expiry = asyncio.get_running_loop().call_later(_LAST_EXPIRY, connection.close)

    def _reuse(self) -> _Connection | None:
        connection = self.idle.popitem()[0] if self.idle else None
        if connection and connection.expiry:
            connection.expiry.cancel()
        return connection

    async def _connect(self) -> _Connection:
        host, port = self._origin.raw_host.decode(), self._origin.port or (443 if self._tls else 80)
        try:
            async with asyncio.timeout(self._connect_timeout):
                loop = asyncio.get_running_loop()
                return (await loop.create_connection(lambda: _Connection(self), host, port, ssl=self._tls))[1]
        except TimeoutError:
            raise httpx.ConnectTimeout("the connection timed out") from None
        except ssl.SSLError as error:
            raise httpx.ConnectError(f"TLS failed: {error.reason}") from None
        except OSError as error:
            raise httpx.ConnectError(type(error).__name__) from None

    async def _exchange(
        self, connection: _Connection, data: tuple[bytes, ...], timeout: float, stale_within: float = 0
    ) -> ResponseBody:
        stale_until = time.monotonic() + stale_within
        try:
            connection.send(data)
            await connection.read_head(timeout)
            if not connection.status:
                is_stale = not connection.heard and time.monotonic() < stale_until
                failure = _Stale if is_stale else httpx.RemoteProtocolError
                raise failure("the connection closed before a valid HTTP response")
        except BaseException:
            connection.close()
            raise
        return ResponseBody(self, connection, timeout)


def request_line(method: str, url: httpx.URL) -> bytes:
    return b"%s %s HTTP/1.1\r\n" % (method.encode(), url.raw_path)


def header_lines(headers: Iterable[tuple[bytes, bytes]]) -> bytes:
    return b"".join([b"%s: %s\r\n" % header for header in headers])
