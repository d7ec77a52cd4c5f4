"""An HTTP/1.1 transport for httpx, built for long streams of tiny chunks.

Only this module touches an engine's sockets. A connection carries one request at a time, and goes back to the pool
only when its response has been read to the end. Any other connection is closed, which is also what tells an engine to
stop generating.

httpx's own transport yields one HTTP chunk at a time, and slows down as its pool grows. This one yields everything
that has arrived, takes a connection in constant time, and arms no timer for each read. It can also do three things
that the gateway needs:

- `Transport.can_reuse` tells whether the next request is certain to reach the same server as an earlier one.
- `ResponseBody.half_close` ends a stream, and waits until the engine has noticed.
- A request is sent again if the engine closed an idle connection just as it was reused.
"""

import asyncio
import math
import ssl
import time
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import suppress
from typing import cast

import httptools
import httpx

from ..core.gunzip import GZIP_NAMES, Gunzip

# Seconds. Engines close an idle connection after 5 s, and a request should not race that.
_IDLE_EXPIRY = 2.0
# The last idle connection is kept for longer, since it shows that the engine has not restarted.
_LAST_EXPIRY = 30.0
# An engine that closes a connection later than this has read the request, and may have acted on it.
_STALE_WITHIN = 1.0

_MOST_UNREAD = 256 * 1024  # bytes; beyond this, the engine is made to wait
_STATUSES_WITHOUT_BODY = (204, 304)
_LENGTH_HEADERS = (b"content-length", b"transfer-encoding")


class Transport(httpx.AsyncBaseTransport):
    """A pool of connections to one origin."""

    def __init__(self, origin: httpx.URL, tls: ssl.SSLContext | None, connect_timeout: float) -> None:
        self._origin = origin
        self._tls = tls
        self._connect_timeout = connect_timeout
        self.live: set[_Connection] = set()
        self.idle: dict[_Connection, None] = {}  # an ordered set; the last one is reused first

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        """Sends a request, and gives its response as soon as the headers have come.

        The response's `body` extension is its `ResponseBody`, for a caller whose time-out varies from read to read.
        """
        content = await request.aread()
        reused = self._take_idle()
        if reused:
            try:
                return await self._exchange(reused, request, content, stale_within=_STALE_WITHIN)
            except _StaleConnection:
                pass
        connection = await self._connect()
        return await self._exchange(connection, request, content, stale_within=0)

    async def aclose(self) -> None:
        for connection in list(self.live):
            connection.close()

    def can_reuse(self, opened_before: float) -> bool:
        """Whether the next request would go over a connection that was already open at that monotonic time."""
        if not self.idle:
            return False
        return next(reversed(self.idle)).opened_at <= opened_before

    def retire(self) -> None:
        """Lets no connection that is open now carry another request."""
        for connection in self.live:
            connection.retired = True
        for connection in list(self.idle):
            connection.close()

    def release(self, connection: "_Connection") -> None:
        """Takes back a connection whose response nobody will read any further."""
        if not connection.is_reusable():
            connection.close()
            return
        self.idle[connection] = None
        connection.expiry = asyncio.get_running_loop().call_later(_IDLE_EXPIRY, self._expire, connection)

    def _expire(self, connection: "_Connection") -> None:
        if len(self.idle) > 1:
            connection.close()
        else:
            connection.expiry = asyncio.get_running_loop().call_later(_LAST_EXPIRY, connection.close)

    def _take_idle(self) -> "_Connection | None":
        if not self.idle:
            return None
        connection, _ = self.idle.popitem()
        if connection.expiry:
            connection.expiry.cancel()
        return connection

    async def _connect(self) -> "_Connection":
        host = self._origin.raw_host.decode()
        default_port = 443 if self._tls else 80
        port = self._origin.port or default_port
        loop = asyncio.get_running_loop()
        try:
            async with asyncio.timeout(self._connect_timeout):
                _, connection = await loop.create_connection(lambda: _Connection(self), host, port, ssl=self._tls)
        except TimeoutError:
            raise httpx.ConnectTimeout("the connection timed out") from None
        except ssl.SSLError as error:
            raise httpx.ConnectError(f"TLS failed: {error.reason}") from None
        except OSError as error:
            raise httpx.ConnectError(type(error).__name__) from None
        return connection

    async def _exchange(
        self, connection: "_Connection", request: httpx.Request, content: bytes, stale_within: float
    ) -> httpx.Response:
        """Sends the request over one connection, and waits for the response's headers."""
        timeout = request.extensions["timeout"]["read"]
        stale_until = time.monotonic() + stale_within
        try:
            connection.send(request, content)
            await connection.read_head(timeout)
            if not connection.status:
                if not connection.has_received and time.monotonic() < stale_until:
                    raise _StaleConnection
                raise httpx.RemoteProtocolError("the connection closed before a valid HTTP response")
        except BaseException:
            connection.close()
            raise
        body = ResponseBody(self, connection, timeout)
        return httpx.Response(connection.status, headers=connection.headers, stream=body, extensions={"body": body})


class ResponseBody(httpx.AsyncByteStream):
    """The bytes of one response. `read(timeout)` gives all that have arrived, or b"" at the end."""

    def __init__(self, pool: Transport, connection: "_Connection", timeout: float) -> None:
        self._pool = pool
        self._connection = connection
        self._timeout = timeout
        self._is_released = False
        self.read: Callable[[float], Awaitable[bytes]] = connection.read  # bound here, to save a call for each token
        for name, value in connection.headers:
            if name.lower() == b"content-encoding" and value.lower() not in (b"", b"identity"):
                self.read = _Decompressing(connection, value.decode("latin-1").lower()).read

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while data := await self.read(self._timeout):
            yield data

    async def half_close(self, timeout: float) -> None:
        """Tells the server that nobody is listening, and waits until it has ended the response or the connection."""
        with suppress(TimeoutError, OSError, httpx.HTTPError):
            if self._connection.complete or not self._connection.end_sending():
                return
            self._connection.retired = True
            async with asyncio.timeout(timeout):
                while await self.read(timeout):
                    pass

    async def aclose(self) -> None:
        if self._is_released:  # the connection may be another request's by now
            return
        self._is_released = True
        self._pool.release(self._connection)


class _Decompressing:
    """The body of a response that is compressed, though the gateway asks for none to be. Some proxies do that."""

    def __init__(self, connection: "_Connection", encoding: str) -> None:
        self._connection = connection
        self._encoding = encoding
        self._gunzip = Gunzip()
        self._pieces: Iterator[bytes] | None = None  # of what was last read

    async def read(self, timeout: float) -> bytes:
        try:
            while not (piece := next(filter(None, self._pieces or ()), b"")):
                data = await self._connection.read(timeout)
                if not data:
                    if self._pieces:  # A response with no body at all, as for HEAD, is whole too.
                        self._gunzip.finish()
                    break
                if self._encoding not in GZIP_NAMES:
                    raise httpx.DecodingError(f"it sent its response as {self._encoding[:40]}, which was not asked for")
                self._pieces = self._gunzip.feed(data)
        except zlib.error as error:
            raise httpx.DecodingError(f"its response is not valid gzip: {error}") from None
        return piece


class _StaleConnection(Exception):
    """The server closed an idle connection just as it was reused, so the request is safe to send again."""


class _Connection(asyncio.Protocol):
    """One socket, and the response that is arriving on it."""

    def __init__(self, pool: Transport) -> None:
        self._pool = pool
        self._loop = asyncio.get_running_loop()
        self.opened_at = time.monotonic()
        self.expiry: asyncio.TimerHandle | None = None  # set while it is idle
        self.retired = False  # it must carry no further request
        self._is_closed = False
        self._is_paused = False

        self._body: list[bytes] = []  # what has arrived, and has not been read
        self.on_body = self._body.append  # the parser's callback, with no Python frame in between
        self._parser = httptools.HttpResponseParser(self)
        self._forget_response()

        self._waiter: asyncio.Future[bytes] | None = None
        self._awaits_head = False  # the waiter is for the headers, and not for the body
        self._deadline = 0.0  # of the waiter
        self._timer: asyncio.TimerHandle | None = None
        self._timer_due = math.inf

    def _forget_response(self) -> None:
        self.status = 0  # until the headers of a final response have come
        self.headers: list[tuple[bytes, bytes]] = []
        self.has_received = False
        self.complete = False
        self._keeps_alive = False
        self._has_no_body = False
        self._unread = 0
        self._body.clear()

    # What the pool and the response's body call

    def send(self, request: httpx.Request, content: bytes) -> None:
        self._forget_response()
        self._has_no_body = request.method == "HEAD"
        if self._is_closed:
            return
        lines = [b"%s %s HTTP/1.1" % (request.method.encode(), request.url.raw_path)]
        lines += map(b": ".join, request.headers.raw)
        head = b"\r\n".join(lines) + b"\r\n\r\n"
        self._transport.writelines((head, content))

    def end_sending(self) -> bool:
        """Closes our half of the connection, and says whether that was possible: TLS has no such thing."""
        if self._is_closed or not self._transport.can_write_eof():
            return False
        self._transport.write_eof()
        return True

    async def read_head(self, timeout: float) -> None:
        """Waits for the status and the headers, or for the connection to close."""
        if not self._is_closed:
            self._awaits_head = True
            await self.read(timeout)

    def read(self, timeout: float) -> asyncio.Future[bytes]:
        """All of the body that has arrived, once there is some, or b"" at its end."""
        waiter = self._loop.create_future()
        self._waiter = waiter
        if self._body or self.complete or self._is_closed:
            self._deliver(waiter)
        else:
            # One timer serves many waits: it is moved on only when it fires.
            self._deadline = self._loop.time() + timeout
            if self._timer_due > self._deadline:
                self._start_timer()
        return waiter

    def is_reusable(self) -> bool:
        if self._is_closed or self._is_paused or self.retired:
            return False
        return self.complete and self._keeps_alive

    def close(self) -> None:
        self._is_closed = True
        self._pool.live.discard(self)
        self._pool.idle.pop(self, None)
        for timer in (self._timer, self.expiry):
            if timer:
                timer.cancel()
        self._transport.abort()
        if self._waiter:
            self._deliver(self._waiter)

    # What asyncio calls

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._pool.live.add(self)

    def connection_lost(self, error: Exception | None) -> None:
        self.close()

    def data_received(self, data: bytes) -> None:
        if self.complete:  # these bytes answer no request
            self.close()
            return
        self.has_received = True
        self._unread += len(data)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.close()
        has_news = self._body or self.complete or (self._awaits_head and self.status)
        if has_news and self._waiter:
            self._deliver(self._waiter)
        if self._unread > _MOST_UNREAD:
            self._stop_reading()

    def eof_received(self) -> None:
        """A response that states no length ends where the connection does."""
        states_length = any(name.lower() in _LENGTH_HEADERS for name, _ in self.headers)
        if self.status and not states_length:
            self.complete = True
        self.close()

    # What the parser calls

    def on_message_begin(self) -> None:
        if self.complete:  # raising stops the parser, and so closes the connection
            raise httpx.RemoteProtocolError("a second response came")
        self.headers = []  # any so far were those of an interim response

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers.append((name, value))

    def on_headers_complete(self) -> None:
        status = self._parser.get_status_code()
        if status < 200:  # an interim response, which the final one follows
            return
        self.status = status
        if status in _STATUSES_WITHOUT_BODY:
            self._has_no_body = True
        if self._has_no_body:
            # It ends here, whatever length its headers state. The parser does not know the request's method, and
            # may go on waiting for a body. Then `_keeps_alive` stays false, and the connection is not reused.
            self.complete = True

    def on_message_complete(self) -> None:
        if self.status:
            self.complete = True
            self._keeps_alive = self._parser.should_keep_alive()

    # Waiting

    def _deliver(self, waiter: asyncio.Future[bytes]) -> None:
        if waiter.done():
            return
        if self._awaits_head:
            self._awaits_head = False
            if self._has_no_body:
                self._body.clear()  # a server may have sent one all the same
            waiter.set_result(b"")
        elif self._body or self.complete:
            waiter.set_result(b"".join(self._body))
            self._body.clear()
            self._unread = 0
            if self._is_paused and not self._is_closed:
                self._is_paused = False
                self._transport.resume_reading()
        else:
            waiter.set_exception(httpx.ReadError("the connection closed before the response was complete"))

    def _stop_reading(self) -> None:
        """Keeps a server from filling the gateway's memory."""
        if self._is_closed or self.complete:
            return
        if self._body:
            self._is_paused = True
            self._transport.pause_reading()
        else:  # its headers have no end
            self.close()

    def _start_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self._loop.call_at(self._deadline, self._check_deadline)
        self._timer_due = self._deadline

    def _check_deadline(self) -> None:
        self._timer = None
        self._timer_due = math.inf
        if not self._waiter or self._waiter.done():
            return
        if self._loop.time() < self._deadline:
            self._start_timer()
        else:
            self._waiter.set_exception(httpx.ReadTimeout("the engine sent nothing"))
