"""The HTTP transport, against a server that writes exact bytes."""

import asyncio
from contextlib import suppress

import httpx
import pytest

from thinkgate.engines import transport
from thinkgate.engines.transport import Transport

OK = b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok"
CHUNKED = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n"
CLOSE = None


class ExactServer:
    """Answers each request with the next list of steps: bytes to write, seconds to wait, or CLOSE."""

    def __init__(self):
        self.answers, self.seen, self.connections = [], [], 0  # `seen` has the connection of each request

    async def serve(self, reader, writer):
        number = self.connections = self.connections + 1
        with suppress(asyncio.IncompleteReadError, ConnectionError, asyncio.CancelledError):
            while not writer.is_closing():
                await reader.readuntil(b"\r\n\r\n")
                self.seen.append(number)
                for step in self.answers.pop(0):
                    if step is CLOSE:
                        writer.close()
                    elif isinstance(step, bytes):
                        writer.write(step)
                    else:
                        await asyncio.sleep(step)
        writer.close()

    async def send(self, method="GET", timeout=10):
        request = httpx.Request(method, "http://engine/", extensions={"timeout": {"read": timeout}})
        return await self.transport.handle_async_request(request)

    async def get(self, *answers, **options):
        self.answers += answers
        response = await self.send(**options)
        try:
            return await response.aread()
        finally:
            await response.aclose()


@pytest.fixture
async def server():
    exact = ExactServer()
    listener = await asyncio.start_server(exact.serve, "127.0.0.1", 0)
    exact.transport = Transport(httpx.URL(f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}"), None, 10)
    yield exact
    await exact.transport.aclose()
    listener.close()


@pytest.mark.parametrize(
    ("answer", "is_reused"),
    [
        ([OK], True),
        ([step for byte in OK for step in (bytes([byte]), 0)], True),
        ([CHUNKED, 0.01, b"1\r\no\r\n", 0.01, b"1\r\nk\r\n0\r\n\r\n"], True),
        ([b"HTTP/1.1 103 Early Hints\r\ncontent-length: 0\r\n\r\n", 0.01, OK], True),
        ([OK.replace(b"OK", b"OK\r\nconnection: close")], False),
        ([b"HTTP/1.0 200 OK\r\n\r\nok", CLOSE], False),
        ([OK + OK.replace(b"ok", b"no")], False),
        ([OK + b"junk"], False),
        ([OK, 0.01, OK], False),
        ([OK, CLOSE], False),
    ],
)
async def test_a_response_is_read_to_its_end_and_no_further(server, answer, is_reused):
    assert await server.get(answer) == b"ok"
    await asyncio.sleep(0.05)
    assert await server.get([OK]) == b"ok" and server.seen == [1, 1 if is_reused else 2]


@pytest.mark.parametrize(
    ("method", "answer"),
    [
        ("HEAD", [OK.removesuffix(b"ok")]),
        ("HEAD", [CHUNKED]),
        ("HEAD", [b"HTTP/1.1 200 OK\r\n\r\n"]),
        ("HEAD", [b"HTTP/1.1 100 Continue\r\n\r\n", 0.01, OK.removesuffix(b"ok")]),
        ("HEAD", [OK]),
        ("GET", [b"HTTP/1.1 204 No Content\r\n\r\n"]),
        ("GET", [b"HTTP/1.1 204 No Content\r\ntransfer-encoding: chunked\r\n\r\n"]),
        ("GET", [b"HTTP/1.1 304 Not Modified\r\ncontent-length: 2\r\n\r\n"]),
    ],
)
async def test_a_response_with_no_body_ends_at_its_headers(server, method, answer):
    assert await server.get(answer, method=method, timeout=2) == b""
    assert await server.get([OK]) == b"ok"


@pytest.mark.parametrize(
    "answer",
    [
        [CLOSE],
        [b"HTTP/1.1 2", CLOSE],
        [b"junk"],
        [OK[:-1], CLOSE],
        [CHUNKED + b"2\r\nok\r\n", CLOSE],
        [OK[:17] + b"x: " + b"a" * 2**20],
    ],
)
async def test_a_broken_response_on_a_new_connection_is_an_error_and_is_not_asked_for_again(server, answer):
    with pytest.raises((httpx.RemoteProtocolError, httpx.ReadError)):
        await server.get(answer, [OK])
    assert server.seen == [1]


async def test_a_request_is_sent_again_once_if_a_reused_connection_was_stale(server):
    await server.get([OK])
    assert await server.get([CLOSE], [OK]) == b"ok" and server.seen == [1, 1, 2]
    with pytest.raises(httpx.RemoteProtocolError):
        await server.get([CLOSE], [CLOSE], [OK])
    assert server.seen[3:] == [2, 3]


@pytest.mark.parametrize("answer", [[b"HTTP", CLOSE], [0.1, CLOSE]], ids=["began to answer", "worked on it"])
async def test_a_request_that_the_engine_has_taken_up_is_not_sent_again(server, monkeypatch, answer):
    monkeypatch.setattr(transport, "_STALE_WITHIN", 0.05)
    await server.get([OK])
    with pytest.raises(httpx.RemoteProtocolError):
        await server.get(answer, [OK])
    assert server.seen == [1, 1]


@pytest.mark.parametrize("answer", [[10], [CHUNKED, 10]])
async def test_silence_is_a_time_out_and_ends_the_connection(server, answer):
    with pytest.raises(httpx.ReadTimeout):
        await server.get(answer, timeout=0.05)
    assert not server.transport.live


async def test_what_nobody_reads_is_left_with_the_server(server):
    size = 8 * 2**20
    server.answers.append([b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n" % size, b"x" * size])
    response = await server.send()
    await asyncio.sleep(0.1)
    sizes = [len(data) async for data in response.aiter_raw()]
    assert sum(sizes) == size and max(sizes) < 2**19
