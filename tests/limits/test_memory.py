"""What requests hold is counted, refused beyond the budget, and freed as soon as they end."""

import gc
import gzip
import json
import tracemalloc
from contextlib import contextmanager

import openai
import pytest

from tests.support.client import ask
from tests.support.engine import Script
from tests.support.samples import HELLO
from tests.support.servers import call, connected, eventually

MB = 2**20
BODIES = {
    "/v1/chat/completions": lambda text: {"messages": [{"role": "user", "content": text}]},
    "/v1/responses": lambda text: {"input": text, "store": False},
    "/v1/messages": lambda text: {"messages": [{"role": "user", "content": text}]},
    "/v1/completions": lambda text: {"prompt": text},
}
CHAT = "/v1/chat/completions"


@contextmanager
def traced_memory():
    """Gives what is held now and the peak, in MB. Nothing is collected meanwhile."""
    gc.disable()
    tracemalloc.start()
    try:
        yield lambda: [size / MB for size in tracemalloc.get_traced_memory()]
    finally:
        tracemalloc.stop()
        gc.enable()


async def holding(stack, client, size):
    """A request that has sent all but the last byte of its body."""
    _, writer = await stack.enter_async_context(connected(client))
    writer.write(b"POST %s HTTP/1.1\r\ncontent-length: %d\r\n\r\n%s" % (CHAT.encode(), size + 1, b" " * size))
    return writer


async def status_of(client, path, size):
    return (await call(client, "POST", path, json=BODIES[path]("x" * size))).status_code


@pytest.mark.parametrize("path", BODIES)
async def test_large_bodies_in_flight_keep_out_other_large_ones_but_not_small_ones(stack, start, engine, path):
    engine.answers("/v1/completions", {}, status=503)
    client = await start({"limits": {"in_flight_mb": 20}})
    holder = await holding(stack, client, 6 * MB)

    async def is_refused():
        return await status_of(client, path, 5 * MB) == 429

    async def is_let_in():
        return await status_of(client, path, 5 * MB) == 503

    await eventually(is_refused)
    assert await status_of(client, path, 100) == 503
    holder.close()
    await eventually(is_let_in)
    assert await status_of(client, path, 11 * MB) == 413


@pytest.mark.parametrize("way", ["chat", "responses", "responses-stream"])
async def test_log_probabilities_that_a_reply_holds_are_counted(start, engine, way):
    client = await start({"limits": {"in_flight_mb": 0.2}})
    engine.choose = lambda body: Script(["word "] * 100)
    assert (await ask(client, way, top_logprobs=1)).finish == "stop"
    with pytest.raises(openai.APIError, match="in_flight_mb"):
        await ask(client, way, top_logprobs=20)


async def test_log_probabilities_that_are_streamed_and_forgotten_are_not(start, engine):
    client = await start({"limits": {"in_flight_mb": 0.2}})
    engine.writes(["word "] * 100, gap=0.001)
    assert (await ask(client, "chat-stream", top_logprobs=20)).content == "word " * 100


async def test_announcing_a_body_reserves_nothing(stack, start):
    client = await start({"limits": {"in_flight_mb": 0.01}})
    for _ in range(4):
        _, writer = await stack.enter_async_context(connected(client))
        writer.write(b"POST %s HTTP/1.1\r\ncontent-length: 5000\r\n\r\n" % CHAT.encode())
    assert (await ask(client, "chat")).content == "Hello."


@pytest.mark.parametrize(
    "options",
    [
        {"json": {"messages": HELLO, "other": [[]] * 20_000}},
        {"json": BODIES[CHAT]("x" * 10_000) | {"n": 100}},
        {
            "content": gzip.compress(json.dumps(BODIES[CHAT]("x" * MB)).encode()),
            "headers": {"content-encoding": "gzip"},
        },
        {"json": {"messages": HELLO * 2000}},
        {"json": BODIES[CHAT]("x" * 150_000 + "🌊")},
    ],
    ids=["values", "choices", "gzip", "turns", "an emoji"],
)
async def test_a_small_body_counts_for_what_it_becomes(start, options):
    reply = await call(await start({"limits": {"in_flight_mb": 1}}), "POST", CHAT, **options)
    assert reply.status_code == 413 and "in_flight_mb" in reply.text


@pytest.mark.parametrize(
    "text", ["x" * 400_000, "x" * 150_000 + "—", "潮" * 100_000], ids=["plain", "a dash", "Chinese"]
)
async def test_a_text_with_no_emoji_counts_for_less(start, engine, text):
    engine.writes(status=503, error={})
    reply = await call(await start({"limits": {"in_flight_mb": 1}}), "POST", CHAT, json=BODIES[CHAT](text))
    assert "in_flight_mb" not in reply.text


@pytest.mark.parametrize("way", ["previous_response_id", "item_reference", "input_items"])
async def test_stored_items_count_for_the_request_that_reads_them(start, way):
    stored = await (await start()).responses.create(
        model="m", input=[{"id": "msg_1", "role": "user", "content": "x" * MB}]
    )
    client = await start({"limits": {"in_flight_mb": 1}})
    if way == "input_items":
        reply = await call(client, "GET", f"/v1/responses/{stored.id}/input_items")
    elif way == "item_reference":
        reply = await call(client, "POST", "/v1/responses/input_tokens", json={"input": [{"id": "msg_1"}]})
    else:
        reply = await call(client, "POST", "/v1/responses/input_tokens", json={"previous_response_id": stored.id})
    assert reply.status_code == 413 and "in_flight_mb" in reply.text


async def test_many_choices_of_a_long_prompt_are_refused(client, engine):
    reply = await call(client, "POST", CHAT, json=BODIES[CHAT]("x" * MB) | {"n": 128})
    assert (reply.status_code, reply.json()["error"]["param"], engine.prompts) == (400, "n", [])


@pytest.mark.parametrize(
    ("path", "field"), [(CHAT, "messages"), (CHAT, "tools"), ("/v1/responses", "input"), ("/v1/messages", "system")]
)
async def test_many_bad_entries_take_little_memory(client, path, field):
    data = json.dumps(BODIES[path]("Hi") | {field: [0] * 50_000})
    with traced_memory() as memory:
        reply = await call(client, "POST", path, content=data)
        assert reply.status_code == 400 and memory()[1] < 5


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize("ending", ["refused", "failed", "broken off", "answered"])
async def test_a_request_is_freed_without_the_garbage_collector(start, engine, path, ending):
    frames = b'data: {"choices": [{"text": "Hi", "finish_reason": "stop"}]}\n\n'
    frames = frames.replace(b'"stop"', b"null") if ending == "broken off" else frames
    engine.answers("/v1/completions", frames, "text/event-stream", status=500 if ending == "failed" else 200)
    client = await start()
    await status_of(client, path, 10)
    body = json.dumps(
        BODIES[path]("x" * 2 * MB) | {"stream": True, "model": 5 if ending == "refused" else "m"}
    ).encode()
    request = b"POST %s HTTP/1.1\r\ncontent-length: %d\r\n\r\n%s" % (
        path.encode(),
        len(body),
        body,
    )

    async def is_freed():
        engine.relayed.clear()
        return memory()[0] < 1.5

    with traced_memory() as memory:
        async with connected(client) as (reader, writer):
            writer.write(request)
            await reader.readuntil(b"\r\n\r\n")
            await eventually(is_freed, 5)
