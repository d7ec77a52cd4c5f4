"""A failure never becomes a short, plausible answer, and a client that leaves frees the engine."""

import asyncio
import codecs
import gzip

import openai
import pytest

from tests.support.client import ask, every_way
from tests.support.samples import HELLO, WEATHER
from tests.support.servers import call, eventually
from thinkgate.engines.event_stream import FrameReader
from thinkgate.engines.frames import CompletionsDecoder

BREAKS = {
    "drops": {"drop": True},
    "no finish reason": {"finish": None},
    "done with no finish reason": {"then": b"data: [DONE]\n\n"},
    "aborts": {"finish": "abort"},
    "not JSON": {"then": b"data: {oops\n\n"},
    "not UTF-8": {"then": b'data: {"choices": [{"text": "\xff"}]}\n\n'},
    "wrong shape": {"then": b'data: {"choices": "x"}\n\n'},
    "not a stream": {"then": b'<html>\n\ndata: {"choices": [{"finish_reason": "stop"}]}\n\n'},
    "garbage, then a finish": {"then": b'data: {\n\ndata: {"choices": [{"finish_reason": "stop"}]}\n\n'},
    "error frame": {"then": b'data: {"error": "boom"}\n\n'},
}


async def failure_of(asking):
    with pytest.raises(openai.APIError) as failure:
        await asking
    return getattr(failure.value, "status_code", 200), failure.value.code


@every_way
@pytest.mark.parametrize("how", BREAKS)
async def test_a_broken_stream_is_an_error(client, engine, way, how):
    engine.writes("Half an", gap=0.005, **BREAKS[how])
    assert await failure_of(ask(client, way)) == (200 if way.endswith("stream") else 502, "engine_error")
    assert len(engine.requests) == 1


@pytest.mark.parametrize(
    ("status", "error", "expected"),
    [
        (400, {"error": {"message": "x", "type": "exceed_context_size_error"}}, (400, "context_length_exceeded")),
        (
            400,
            {"object": "error", "message": "must be smaller than the model context length (4)"},
            (400, "context_length_exceeded"),
        ),
        (400, {"detail": "The prompt has 9 tokens, but the model takes at most 8"}, (400, "context_length_exceeded")),
        (422, {"detail": [{"msg": "no"}]}, (400, "engine_refused")),
        (404, {"error": "no such model"}, (502, "engine_error")),
        (429, {}, (429, "engine_busy")),
        (500, "text", (502, "engine_error")),
        (503, {"error": {"message": "Loading model"}}, (503, "engine_unavailable")),
    ],
)
@pytest.mark.parametrize("kind", ["trtllm"])
async def test_a_refusal_keeps_its_meaning_and_is_a_real_status(client, engine, status, error, expected):
    engine.writes(status=status, error=error)
    assert await failure_of(ask(client, "chat-stream")) == expected


@pytest.mark.parametrize("kind", ["trtllm"])
async def test_a_refusal_inside_a_200_is_a_real_status_too(client, engine):
    engine.writes(then=b'data: {"error": {"message": "maximum context length is 4", "code": 400}}\n\n', wait=0.05)
    with pytest.raises(openai.BadRequestError, match="context_length_exceeded: maximum"):
        await ask(client, "responses-stream")


@pytest.mark.parametrize(
    ("timeouts", "script"),
    [({"first_token": 0.3}, {"wait": 30}), ({"idle": 0.1}, {"hang": True}), ({"idle": 0.2}, {"comments": True})],
)
async def test_a_stall_is_a_504(start, engine, timeouts, script):
    stalled = engine.writes("Half", **script)
    assert await failure_of(ask(await start(timeouts=timeouts), "chat")) == (504, "engine_timeout")
    await stalled.hung_up.wait()


async def test_a_long_prefill_is_not_idleness(start, engine):
    engine.writes("So.", wait=1)
    assert (await ask(await start(timeouts={"idle": 0.5}), "chat")).content == "So."


async def test_a_request_that_a_reused_connection_loses_is_sent_once_more(client, engine):
    await ask(client, "chat")
    engine.silent_closes = 1
    assert (await ask(client, "chat")).content == "Hello."
    engine.silent_closes = 3
    assert await failure_of(ask(client, "chat")) == (502, "engine_error")
    assert engine.silent_closes == 1


async def test_an_engine_that_is_down_gives_503_until_it_is_back(start, engine):
    await engine.__aexit__()
    client = await start()
    assert await failure_of(ask(client, "chat-stream")) == (503, "engine_unavailable")
    assert [(await call(client, "GET", path)).status_code for path in ("/health", "/ready")] == [200, 503]
    await engine.__aenter__()
    assert (await call(client, "GET", "/ready")).json() == {"ready": True, "models": {"m": "ready"}}
    assert (await ask(client, "chat")).content == "Hello."


@every_way
@pytest.mark.parametrize("script", [{"wait": 30}, {"hang": True}], ids=["in prefill", "in mid-reply"])
async def test_a_client_that_leaves_closes_the_engines_request(client, engine, way, script):
    running = engine.writes("Half", **script)
    asking = asyncio.create_task(ask(client, way))
    await running.started.wait()
    await asyncio.sleep(0.05)
    asking.cancel()
    await asyncio.wait_for(running.hung_up.wait(), 10)


async def test_one_failed_choice_closes_the_others(client, engine):
    healthy, _ = engine.writes("a", hang=True), engine.writes("a b", drop=True, gap=0.05)
    assert await failure_of(ask(client, "chat", n=2)) == (502, "engine_error")
    await asyncio.wait_for(healthy.hung_up.wait(), 10)


async def test_a_slow_reader_holds_the_engine_back(client, engine):
    script, seen = engine.writes(["x" * 5000] * 6000), []

    async def has_stopped():
        seen.append(script.sent)
        return len(seen) > 5 and len(set(seen[-5:])) == 1

    async with await client.chat.completions.create(model="m", messages=HELLO, stream=True) as stream:
        await eventually(has_stopped)
        assert script.sent < 5000
        assert sum([len(chunk.choices[0].delta.content or "") async for chunk in stream]) == 30_000_000


@pytest.mark.parametrize(
    ("limit", "pieces"), [("frame_mb", ["x" * 200_000]), ("reply_mb", ['<tool_call>{"a": "', *["x" * 1000] * 200])]
)
async def test_output_beyond_a_limit_names_the_limit(start, engine, limit, pieces):
    engine.writes(pieces)
    with pytest.raises(openai.InternalServerError, match=f"limits.{limit}"):
        await ask(await start({"limits": {limit: 0.1}}), "chat", tools=[WEATHER])


EVENTS = (
    ': ping\n\ndata:{"choices": [{"text": "é\u2028"}]}\n\nevent: x\ndata: {"choices": []}\n\ndata: [DONE]\n\n'.encode()
)
LEGAL_STREAMS = {
    "plain": EVENTS,
    "a byte order mark": codecs.BOM_UTF8 + EVENTS.removeprefix(b": ping\n\n"),
    "other fields": b"x-trace: 1\nid\ndata\n\ndata:\n\n" + EVENTS,
    "a frame on several lines": EVENTS.replace(b'[{"text": "', b'[\n: ping\ndata: {"text":\ndata:\ndata: "'),
    "a line that is JSON by itself": EVENTS.replace(b'[{"text"', b'[\ndata: {"text"').replace(b"}]}", b"}\ndata: ]}"),
}


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n", b"\r"])
@pytest.mark.parametrize("form", LEGAL_STREAMS)
def test_any_legal_stream_gives_the_same_frames_however_its_bytes_are_split(form, line_end):
    data = LEGAL_STREAMS[form].replace(b"\n", line_end)
    splits = [[data[:at], data[at:]] for at in range(1, len(data))] + [[bytes([byte]) for byte in data]]
    for reads in splits:
        reader = FrameReader(CompletionsDecoder().decode, 1000)
        frames = [frame for read in reads for frame in reader.feed(read)]
        assert [delta.text for delta in frames] == ["é\u2028", None]
        assert reader.done and not reader.error


def test_a_frame_on_several_lines_has_the_same_limit():
    reader = FrameReader(CompletionsDecoder().decode, 1000)
    reader.feed(b"data: [\n" + b"data: 1,\n" * 500)
    assert "limits.frame_mb" in reader.error.message


def compressed(body, encoding="gzip", content_type="text/event-stream"):
    head = f"HTTP/1.1 200 OK\r\ncontent-type: {content_type}\r\ncontent-encoding: {encoding}\r\nconnection: close\r\n"
    return f"{head}content-length: {len(body)}\r\n\r\n".encode() + body


async def test_a_response_that_is_gzipped_unasked_is_read(client, engine):
    await ask(client, "chat")
    text = "tide " * 200_000
    frame = f'data: {{"choices": [{{"text": "{text}.", "finish_reason": "stop"}}]}}\n\n'.encode()
    engine.canned["/v1/completions"] = compressed(gzip.compress(frame[:50]) + gzip.compress(frame[50:]))
    assert (await ask(client, "chat-stream")).content == f"{text}."
    assert (await call(client, "POST", "/v1/completions", json={"prompt": "Hi"})).content == frame

    for body, encoding, cause in [(gzip.compress(frame)[:100], "gzip", "not valid gzip"), (b"abc", "br", "as br")]:
        engine.canned["/v1/completions"] = compressed(body, encoding)
        with pytest.raises(openai.InternalServerError, match=cause):
            await ask(client, "chat")


PAGE = b"<html>\r\n<head><title>Oh</title></head>\r\n<body><center>nginx at engine-7.internal</center></body></html>"


@pytest.mark.parametrize(
    ("status", "expected"),
    [(502, 503), (503, 503), (504, 504), (500, 502), (413, 400), (404, 502), (302, 502), (200, 502)],
)
@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages", "/v1/completions"])
async def test_a_proxys_page_never_reaches_a_client(client, engine, path, status, expected):
    await ask(client, "chat")
    engine.answers("/v1/completions", PAGE, "text/html", status)
    body = {"prompt": "Hi"} if path == "/v1/completions" else {"messages": HELLO, "max_tokens": 9}
    reply = await call(client, "POST", path, json=body)
    assert reply.status_code == expected
    assert "<" not in reply.text and "engine-7" not in reply.text and reply.json()["error"]["message"]
    assert ("retry-after" in reply.headers) == (expected == 503)


async def test_a_page_that_a_router_quotes_is_left_out_too(client, engine):
    engine.writes(status=500, error={"error": f"worker said: {PAGE.decode()}"})
    with pytest.raises(openai.InternalServerError, match="The engine failed: HTTP 500 Internal Server Error"):
        await ask(client, "chat")
