"""A client that is slow, silent or sends too much holds nothing for long."""

import asyncio
import json
import sys
from contextlib import suppress

import psutil
import pytest

from tests.support.client import ask
from tests.support.samples import CHATML, HELLO
from tests.support.servers import call, connected, eventually, serving

IMPATIENT = {"limits": {"client_seconds": 0.3, "concurrent_requests": 1}}
BODY = json.dumps({"messages": HELLO, "stream": True}).encode()
REQUEST = b"POST /v1/chat/completions HTTP/1.1\r\ncontent-length: %d\r\n\r\n%s" % (len(BODY), BODY)
HEALTH = b"GET /health HTTP/1.1\r\n\r\n"


async def all_of(reader):
    """What arrives until the gateway closes the connection."""
    data = b""
    with suppress(ConnectionError):
        while more := await asyncio.wait_for(reader.read(2**16), 20):
            data += more
    return data


@pytest.mark.parametrize("sent", [b"", REQUEST[:40], REQUEST[:-5]], ids=["nothing", "half a head", "half a body"])
async def test_a_client_that_stops_sending_gets_a_408_and_frees_its_place(start, sent):
    client = await start(IMPATIENT)
    async with connected(client) as (reader, writer):
        writer.write(sent)
        assert (await all_of(reader)).startswith(b"HTTP/1.1 408")
        assert (await ask(client, "chat")).content == "Hello."


@pytest.mark.parametrize("start_of_it", [REQUEST[:40], REQUEST.replace(b": ", b": 9999", 1), HEALTH])
async def test_a_trickle_does_not_keep_a_connection(start, start_of_it):
    async with connected(await start(IMPATIENT)) as (reader, writer):
        writer.write(start_of_it)
        closing = asyncio.create_task(all_of(reader))
        while not (await asyncio.wait([closing], timeout=0.02))[0]:
            writer.write(b"\r\n" if start_of_it == HEALTH else b"a")
        closing.result()


async def test_a_steady_upload_and_a_slow_engine_may_take_longer(start, engine):
    engine.writes("Late.", wait=0.8)
    async with connected(await start({"limits": {"client_seconds": 0.5}})) as (reader, writer):
        writer.write(b"POST /v1/chat/completions HTTP/1.1\r\ncontent-length: %d\r\n\r\n" % (len(BODY) + 16_000))
        for _ in range(16):
            writer.write(b" " * 1000)
            await asyncio.sleep(0.05)
        writer.write(BODY)
        assert b"Late" in await reader.readuntil(b"[DONE]")


async def test_a_client_that_stops_reading_is_dropped_with_its_engine_request(start, engine):
    client, script = await start(IMPATIENT), engine.writes(["x" * 100_000] * 300, hang=True)
    async with connected(client) as (_, writer):
        writer.write(REQUEST)
        await asyncio.wait_for(script.hung_up.wait(), 20)


@pytest.mark.parametrize(
    "head",
    [b"GET /health HTTP/1.1\r\nx: %s", b"GET /health HTTP/1.1\r\nx: %s\r\n\r\n", b"GET /%s HTTP/1.1\r\n\r\n"],
    ids=["unfinished", "header", "path"],
)
async def test_a_huge_head_gets_a_431(client, head):
    async with connected(client) as (reader, writer):
        writer.write(head % (b"a" * 66_000))
        assert (await all_of(reader)).startswith(b"HTTP/1.1 431")
    assert (await call(client, "GET", "/health", headers={"cookie": "a" * 32_000})).status_code == 200


async def test_sixteen_requests_may_be_pipelined_and_no_more(client):
    async with connected(client) as (reader, writer):
        writer.write(HEALTH * 16)
        for _ in range(16):
            await asyncio.wait_for(reader.readuntil(b'"ok"}'), 20)
        writer.write(HEALTH * 40)
        responses = (await all_of(reader)).split(b"HTTP/1.1 200")[1:]
    assert [b"connection: close" in response for response in responses] == [False] * 15 + [True]


async def test_a_request_is_answered_though_what_follows_it_is_no_http(client):
    async with connected(client) as (reader, writer):
        writer.write(REQUEST + b"\0junk\r\n\r\n")
        assert (await all_of(reader)).endswith(b"[DONE]\n\n\r\n0\r\n\r\n")


@pytest.mark.parametrize("request_", [REQUEST, HEALTH], ids=["of unknown length", "of a stated length"])
async def test_a_client_of_http_1_0_gets_no_chunks(client, request_):
    async with connected(client) as (reader, writer):
        writer.write(request_.replace(b"HTTP/1.1", b"HTTP/1.0"))
        head, _, body = (await all_of(reader)).partition(b"\r\n\r\n")
    assert b"chunked" not in head and b"keep-alive" not in head
    if request_ == HEALTH:
        assert json.loads(body) == {"status": "ok"}
    else:
        assert all(event.startswith(b"data: ") for event in body.split(b"\n\n")[:-1]) and body.endswith(b"[DONE]\n\n")


@pytest.mark.parametrize("wait", [0, 0.3])
@pytest.mark.parametrize("count", [1, 2])
async def test_a_client_that_closes_its_half_still_gets_its_responses(client, engine, wait, count):
    engine.writes("Hello.", wait=wait)
    async with connected(client) as (reader, writer):
        writer.write(REQUEST * count)
        writer.write_eof()
        data = await all_of(reader)
    assert data.startswith(b"HTTP/1.1 200 OK\r\n")
    assert data.count(b"HTTP/1.1") == data.count(b"[DONE]") == count


OFFER = b"connection: Upgrade, HTTP2-Settings\r\nupgrade: h2c\r\nhttp2-settings: AAMAAABk\r\n"
OFFERING = REQUEST.replace(b"content-length", OFFER + b"content-length")
CHUNKED = b"POST /chat/completions HTTP/1.1\r\n%stransfer-encoding: chunked\r\n\r\n%x\r\n%s\r\n0\r\n\r\n"


@pytest.mark.parametrize(
    "reads",
    [
        [OFFERING],
        [OFFERING[:40], OFFERING[40:]],
        [OFFERING[:78], OFFERING[78:-9], OFFERING[-9:]],
        [HEALTH + OFFERING],
        [CHUNKED % (OFFER, len(BODY), BODY)],
        [OFFERING.replace(b"Upgrade, ", b"close, Upgrade, ")],
        [OFFERING.replace(b"h2c", b"TLS/1.2")],
    ],
    ids=["whole", "split", "split in the offer", "pipelined", "chunked", "closing", "of TLS"],
)
async def test_an_offer_of_another_protocol_is_declined_and_the_body_is_kept(client, reads):
    async with connected(client) as (reader, writer):
        for data in reads:
            writer.write(data)
            await asyncio.sleep(0.01)
        assert b"Hell" in await asyncio.wait_for(reader.readuntil(b"[DONE]"), 20)


@pytest.mark.skipif(sys.platform != "linux", reason="it sets another process's limit")
async def test_running_out_of_descriptors_is_logged_once_and_passes(stack, engine, tmp_path):
    log = tmp_path / "log"
    async with serving("--upstream", engine.url, "--template", CHATML, stderr=log) as (server, client):
        process = psutil.Process(server.pid)
        process.rlimit(psutil.RLIMIT_NOFILE, (process.num_fds() + 10,) * 2)
        writers = [(await stack.enter_async_context(connected(client)))[1] for _ in range(40)]

        async def has_warned():
            return "ulimit" in log.read_text()

        await eventually(has_warned)
        await asyncio.sleep(0.3)
        for writer in writers:
            writer.close()
        assert (await call(client, "GET", "/health")).status_code == 200
    assert log.read_text().count("ulimit") == 1 and "Traceback" not in log.read_text()
