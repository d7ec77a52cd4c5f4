"""Traces, which behave the same in SQLite and in Redis."""

import asyncio
import json
import logging
import sqlite3
import time
from contextlib import closing, suppress

import openai
import pytest
import redis

from tests.support.client import ask
from tests.support.loops import RUNNING
from tests.support.samples import CALLS, CHATML, HELLO, WEATHER
from tests.support.servers import call, connected, eventually, root_of, run, sdk, serving
from thinkgate.core.context import cache_scope
from thinkgate.core.errors import too_costly
from thinkgate.store.traces import TraceStore
from thinkgate_parsers import parse

CALL = CALLS["hermes"]
KEYS = [{"name": "ann", "key": "key-ann"}, "key-bob"]
BODIES = {
    "/v1/chat/completions": {"messages": HELLO},
    "/v1/responses": {"input": "Hi", "store": False},
    "/v1/messages": {"messages": HELLO},
}
# Each: how the engine goes, and the kinds of problem.
FAILURES = [
    ({"text": CALL[:-20], "finish": "length"}, ["cut"]),
    ({"text": "<think>Wh", "finish": "length"}, ["cut"]),
    ({"text": CALL.replace('"Oslo"', "Os")}, ["malformed"]),
    ({"text": CALL.replace("}}", ",}}")}, ["recovered"]),
    ({"text": CALL.replace("2}", '"two"}')}, ["off_schema"]),
    ({"text": CALL.replace("weather", "other")}, ["off_schema"]),
    ({"text": ["<think>", *["Once more, from the very start. " * 10] * 20]}, ["circle"]),
    ({"text": "<think>Why.</think>\n\n"}, ["empty"]),
    ({"text": " "}, ["empty"]),
    ({"text": "Half", "drop": True, "gap": 0.005}, ["error"]),
    ({"status": 500, "error": {}}, ["error"]),
]


async def get(client, path):
    return await call(client, "GET", path, headers={"authorization": f"Bearer {client.api_key}"})


async def listed(client, count, query=""):
    """The listing, once it has so many traces."""

    async def has_them():
        return len((await get(client, "/traces?limit=100")).json()["data"]) >= count

    await eventually(has_them)
    return (await get(client, f"/traces?{query}")).json()["data"]


async def newest(client, count=1):
    return (await get(client, f"/traces/{(await listed(client, count))[0]['id']}")).json()


@pytest.mark.parametrize("route", BODIES)
@pytest.mark.parametrize("stream", [False, True])
async def test_a_trace_has_the_request_as_written_the_prompt_the_raw_text_and_the_reply(start, engine, route, stream):
    client = await start({"traces": "all"})
    engine.writes(raw := "<think>Why.</think>So.")
    body = json.dumps(BODIES[route] | {"stream": stream}, indent=1)[:-1] + ',"temperature": 1.0}'
    reply = await call(client, "POST", route, content=body)
    trace = await newest(client)
    assert trace["id"] == reply.headers["x-request-id"] and trace["reply_id"] in reply.text
    assert (trace["request_text"], trace["request"], trace["prompt"]) == (body, json.loads(body), engine.prompts[0])
    assert (trace["raw"], trace["problems"], trace["route"]) == (raw, [], route)
    assert [part["text"] for part in trace["reply"]["choices"][0]["parts"]] == ["Why.", "So."]
    assert (await get(client, f"/traces/{trace['reply_id']}")).json() == trace


async def test_each_engine_request_is_there_with_what_was_thrown_away(start, engine):
    client = await start({"traces": "all"}, extra_body={"cache_salt": "OPERATORS"})
    engine.always_writes(lambda prompt: f"<think>Why.</think>{CALL if '<tool_call>' in prompt else 'No need.'}")
    await ask(client, "chat", tools=[WEATHER], tool_choice="required")
    trace = await newest(client)
    requests, spans = trace["engine_requests"], trace["reply"]["choices"][0]["spans"]
    assert [trace["prompt"] + requests[at]["continues"] for at in (0, -1)] == engine.prompts
    # The first request is closed as the answer begins, so only its first letter is sure to have arrived.
    assert "</think>N" in trace["raw"] and "N" not in "".join(span["text"] for span in spans)
    assert "structured_outputs" in requests[-1]["fields"] and "OPERATORS" not in json.dumps(trace)
    assert [span["kind"] for span in spans if not span["by_model"]] == ["call"]


async def test_failures_are_kept_and_nothing_else(start, engine, url):
    client = await start({"traces": "failures", "store": url})
    for script in [{"text": CALL}, {"text": "Fine."}, *(script for script, _ in FAILURES)]:
        engine.writes(**script)
        with suppress(openai.APIError):
            await ask(client, "chat-stream", tools=[WEATHER])
    await call(client, "POST", "/v1/chat/completions", content=b"{\xff")
    expected = [*(kinds for _, kinds in FAILURES), ["error"]]
    assert [trace["problems"] for trace in reversed(await listed(client, len(expected)))] == expected
    assert (await newest(client))["request"] == "{\ufffd"


@pytest.mark.parametrize("script", [script for script, _ in FAILURES[:4]])
async def test_the_parser_alone_words_a_problem_as_a_trace_does(start, engine, script):
    client = await start({"traces": "all"})
    engine.writes(**script)
    with suppress(openai.APIError):
        await ask(client, "chat-stream", tools=[WEATHER])
    traced = [(problem["kind"], problem["message"]) for problem in (await newest(client))["problems"]]
    message = parse(script["text"], "hermes", tools=[WEATHER], cut="finish" in script)
    assert [(problem.kind, problem.message) for problem in message.problems] == traced


@pytest.mark.parametrize("route", BODIES)
@pytest.mark.parametrize(
    ("script", "moment"), [({"wait": 60}, "before the first token"), ({"hang": True}, "in the middle of the reply")]
)
async def test_a_client_that_leaves_is_a_failure(start, engine, route, script, moment):
    client = await start({"traces": "failures"})
    started = engine.writes("Half", **script).started
    body = json.dumps(BODIES[route] | {"stream": True}).encode()
    async with connected(client) as (reader, writer):
        writer.write(b"POST %s HTTP/1.1\r\ncontent-length: %d\r\n\r\n%s" % (route.encode(), len(body), body))
        await started.wait()
        if "hang" in script:
            await reader.readuntil(b"Half")
    [row] = await listed(client, 1)
    assert (row["status"], row["problems"]) == (499, ["left"]) and moment in row["wrong"]


async def test_a_call_that_breaks_before_its_first_argument_is_counted_and_placed(start, engine, caplog):
    caplog.set_level(logging.INFO, "thinkgate.requests")
    client = await start({"traces": "failures"}, parser="qwen-xml")
    engine.writes(text := "<tool_call>\n<function=weather>\n<parameter city Paris\n</function>\n</tool_call>")
    assert (await ask(client, "chat", tools=[WEATHER], enable_thinking=False)).content == text
    trace = await newest(client)
    [problem] = trace["problems"]
    assert problem["kind"] == "malformed" and "weather was malformed: `<parameter=` or" in problem["message"]
    before, fault, *_ = trace["reply"]["choices"][0]["spans"]
    assert before["text"].endswith("<function=weather>\n") and fault["reason"] in problem["message"]
    assert '"malformed_calls":1' in caplog.text


def said(role, *texts):
    return {"role": role, "content": [{"type": "text", "text": text} for text in texts]}


@pytest.mark.parametrize(
    ("body", "asked"),
    [
        ({"messages": [said("user", "Old"), said("user", "A note", "New\n  one"), said("tool", "18")]}, "New one"),
        ({"messages": [*HELLO, {"role": "user", "content": [{"type": "tool_result"}]}, 7]}, HELLO[0]["content"]),
        ({"input": "x" * 300}, "x" * 200 + "…"),
        ({"input": [{"output": "First"}, {"output": "Last"}]}, "Last"),
        ({"input": "x" * 197 + "key-ann"}, "x" * 197 + "***…"),
        ({"messages": "Hi"}, None),
    ],
)
async def test_a_row_says_what_was_asked_even_in_a_refused_body(start, body, asked):
    client = (await start({"traces": "all", "api_keys": KEYS})).with_options(api_key="key-ann")
    await call(client, "POST", "/v1/messages", json=body | {"max_tokens": "x"}, headers={"x-api-key": "key-ann"})
    [row] = await listed(client, 1)
    assert row.get("asked") == asked and row["wrong"].startswith("Invalid")


async def test_filters_search_the_whole_store_in_bounded_steps(start, engine, url, monkeypatch):
    async def found(query):
        ids, page = [], {"has_more": True, "last_id": ""}
        while page["has_more"]:
            page = (await get(client, f"/traces?limit=2&after={page['last_id']}&{query}")).json()
            ids += [trace["id"] for trace in page["data"]]
        return "".join(ids)

    monkeypatch.setattr("thinkgate.store.traces._SEARCH_BATCH", 2)
    monkeypatch.setattr("thinkgate.store.traces._MOST_BATCHES", 2)
    client = await start({"traces": "all", "store": url})
    times = {}
    for name in "ABCDEFGHIJ":
        times[name] = time.time()
        engine.writes({"A": "", "C": CALL.replace('"Oslo"', "Os")}.get(name, "Fine."))
        body = {"messages": [said("user", f"Größe {name}?")], "tools": [WEATHER], "model": {"J": "gpt"}.get(name, "m")}
        await call(client, "POST", "/v1/chat/completions", json=body, headers={"x-request-id": name})
        await listed(client, len(times))
    expected = {
        "": "JIHGFEDCBA",
        "problem=any": "JCA",
        "problem=empty": "A",
        "model=gpt": "J",
        "model=m&problem=any": "CA",
        "q=GRÖSSE b": "B",
        "q=no quotes": "C",
        "q=model_not_found": "J",
        "q=nowhere": "",
        f"since={times['C']}&until={times['G']}": "FEDC",
    }
    assert {query: await found(query) for query in expected} == expected
    for query in ("problem=odd", "since=nan", "since=-1", f"until={times['A'] * 1000}"):
        assert (await get(client, f"/traces?{query}")).json()["error"]["param"] == query.partition("=")[0]


async def test_nothing_is_recorded_by_default(client, tmp_path):
    await call(client, "POST", "/v1/chat/completions", json={})
    assert (await get(client, "/traces")).json()["data"] == [] and not [*tmp_path.glob("*traces*")]


async def test_a_key_reads_only_its_own_and_none_holds_a_key(start, engine, url):
    gateway = await start({"traces": "all", "store": url, "api_keys": KEYS})
    async with sdk(root_of(gateway), "key-ann") as ann, sdk(root_of(gateway), "key-bob") as bob:
        for client in ann, bob:
            messages = [{"role": "user", "content": f"I am {client.api_key[4:]}, with {client.api_key}"}]
            await client.chat.completions.create(model="m", messages=messages, extra_headers={"x-request-id": "same"})
        anns, bobs = await newest(ann), await newest(bob)
        assert (
            "ann, with *******" in anns["prompt"] and "bob" in bobs["prompt"] and "key-" not in json.dumps([anns, bobs])
        )
        names = anns["trace_id"], anns["reply_id"], "%00", "same%00"
        assert {(await get(bob, f"/traces/{name}")).status_code for name in names} == {404}
    assert (await get(gateway, "/traces")).status_code == 401


async def test_a_key_that_the_gateway_does_not_have_is_an_ordinary_word(start, engine):
    client = await start({"traces": "all"})
    engine.writes(text := f"{client.api_key}_imports")
    await ask(client, "chat", [{"role": "user", "content": text}])
    trace = await newest(client)
    assert trace["raw"] == trace["request"]["messages"][0]["content"] == text


async def test_the_listing_is_paged_even_where_ids_repeat(start, url):
    client = await start({"traces": "all", "store": url})
    for _ in range(5):
        await client.chat.completions.create(model="m", messages=HELLO, extra_headers={"x-request-id": "same"})
    everything, pages = await listed(client, 5), [(await get(client, "/traces?limit=2")).json()]
    while pages[-1]["has_more"]:
        pages.append((await get(client, f"/traces?limit=2&after={pages[-1]['last_id']}")).json())
    assert [page["data"] for page in pages] == [everything[:2], everything[2:4], everything[4:]]
    assert everything == sorted(everything, key=lambda trace: trace["trace_id"], reverse=True)


async def test_traces_have_their_own_cap_and_retention(start, url):
    client = await start({"traces": {"keep": "all", "max_mb": 0.2}, "store": url})
    responses = [await client.responses.create(model="m", input=f"{at} " + "x" * 15_000) for at in range(15)]

    async def has_only_the_newest():
        found = [(await get(client, f"/traces/{responses[at].id}")).status_code for at in (0, -2, -1)]
        return found == [404, 200, 200]

    async def has_none():
        return not (await get(client, "/traces")).json()["data"]

    await eventually(has_only_the_newest)
    await start({"traces": {"keep": "none", "retention_days": 1e-9}, "store": url})
    await eventually(has_none)
    assert await client.responses.retrieve(responses[0].id) == responses[0]


async def test_one_key_cannot_push_out_anothers_traces(start, url, caplog):
    ann = (await start({"traces": {"keep": "all", "max_mb": 0.2}, "store": url, "api_keys": KEYS})).with_options(
        api_key="key-ann"
    )
    bob, own = ann.with_options(api_key="key-bob"), await ann.responses.create(model="m", input="Hi")
    bobs = [await bob.responses.create(model="m", input="x" * 15_000) for _ in range(15)]

    async def has_only_the_newest():
        return [(await get(bob, f"/traces/{bobs[at].id}")).status_code for at in (0, -1)] == [404, 200]

    await eventually(has_only_the_newest)
    assert (await get(ann, f"/traces/{own.id}")).status_code == 200 and "traces.max_mb is reached" in caplog.text


async def test_deleting_a_response_deletes_its_trace(start, url, tmp_path):
    client = await start({"traces": "all", "store": url})
    response = await client.responses.create(model="m", input="PRIVATE")
    await listed(client, 1)
    await client.responses.delete(response.id)
    assert await listed(client, 0) == [] and not any(b"PRIVATE" in file.read_bytes() for file in tmp_path.iterdir())


async def test_a_trace_that_another_process_has_yet_to_write_is_deleted_too(start, url, tmp_path, monkeypatch):
    settings = {"traces": "all", "store": url, "api_keys": ["unused", "bob"]}
    writing, other = await start(settings), await start(settings)
    may_write, save = asyncio.Event(), TraceStore.save

    async def save_later(*given):
        await may_write.wait()
        await save(*given)

    monkeypatch.setattr(TraceStore, "save", save_later)
    deleted, kept = [await writing.responses.create(model="m", input=text) for text in ("PRIVATE", "Hi")]
    await other.responses.delete(deleted.id)
    with pytest.raises(openai.NotFoundError):
        await other.with_options(api_key="bob").responses.delete(kept.id)
    may_write.set()
    assert [trace["reply_id"] for trace in await listed(other, 1)] == [kept.id]
    assert not any(b"PRIVATE" in file.read_bytes() for file in tmp_path.iterdir())


async def test_a_trace_that_may_have_outlasted_the_mark_of_its_deletion_is_dropped(start, monkeypatch, caplog):
    async def has_warned():
        return "waited too long" in caplog.text

    monkeypatch.setattr("thinkgate.store.traces._LONGEST_WAIT", -60)
    await ask(client := await start({"traces": "all"}), "responses")
    await eventually(has_warned)
    assert await listed(client, 0) == []


async def test_a_full_redis_still_deletes_a_response_and_its_trace(start, redis_server):
    client = await start({"traces": "all", "store": redis_server.url})
    response = await client.responses.create(model="m", input="Hi")
    await listed(client, 1)
    with redis.Redis.from_url(redis_server.url) as server:
        server.config_set("maxmemory", 1)
        await client.responses.delete(response.id)
        assert server.hlen("thinkgate:documents") == server.hlen("thinkgate:traces:documents") == 0


async def test_a_store_that_is_blocked_delays_no_reply(start, tmp_path):
    client = await start({"traces": "all"})
    await ask(client, "responses")
    await listed(client, 1)
    with closing(sqlite3.connect(tmp_path / "responses.db.traces", isolation_level=None)) as other_process:
        other_process.execute("BEGIN IMMEDIATE")
        for _ in range(2):
            assert (await asyncio.wait_for(ask(client, "responses"), 5)).content == "Hello."
    await listed(client, 3)


async def test_traces_that_wait_for_a_slow_store_are_bounded(start, monkeypatch, caplog):
    may_write, save = asyncio.Event(), TraceStore.save

    async def save_later(*given):
        await may_write.wait()
        await save(*given)

    monkeypatch.setattr(TraceStore, "save", save_later)
    monkeypatch.setattr("thinkgate.server.tracing._MOST_WAITING", 120_000)  # room for two short requests
    client = await start({"traces": "all"})
    replies = [await client.responses.create(model="m", input="Hi") for _ in range(4)]
    may_write.set()
    await listed(client, 2)
    replies.append(await client.responses.create(model="m", input="Hi"))
    assert [trace["reply_id"] for trace in await listed(client, 3)] == [replies[at].id for at in (4, 1, 0)]
    assert "cannot keep up" in caplog.text


async def test_one_keys_slow_checks_neither_delay_nor_push_out_anothers_traces(start, engine, monkeypatch, caplog):
    may_check = asyncio.Event()
    scopes = []

    async def check_later(*given):
        scopes.append(cache_scope())
        if scopes[-1] == scopes[0]:
            await may_check.wait()
        return ""

    monkeypatch.setattr("thinkgate.pipeline.recording.isolated", check_later)
    monkeypatch.setattr("thinkgate.server.tracing._MOST_WAITING", 180_000)  # room for three short requests
    gateway = await start({"traces": "all", "api_keys": KEYS})
    ann = gateway.with_options(api_key="key-ann")
    bob = gateway.with_options(api_key="key-bob")
    engine.always_writes(CALL)
    for client in (bob, bob, bob, ann):
        await ask(client, "chat", tools=[WEATHER])
    await listed(ann, 1)
    assert await listed(bob, 0) == [] and "cannot keep up" in caplog.text
    may_check.set()
    await listed(bob, 2)


async def test_a_schema_that_cannot_be_applied_is_not_tried_for_each_call(start, engine, monkeypatch):
    tries = []

    async def refuse(work, what, size):
        tries.append(what)
        raise too_costly("Too slow.")

    monkeypatch.setattr("thinkgate.pipeline.checks.isolated", refuse)
    monkeypatch.setattr("thinkgate.pipeline.recording.isolated", refuse)
    client = await start({"traces": "all"}, strict_tools="all")
    engine.drops_constraints = True
    engine.always_writes("\n".join([CALL] * 5))
    assert len((await ask(client, "chat", tools=[WEATHER], enable_thinking=False)).raw_calls) == 5
    assert (await newest(client))["problems"] == []
    assert len(tries) == 2  # once for the reply, and once for its trace


async def test_a_store_that_is_down_fails_no_request_and_is_logged(start, redis_server, caplog):
    client = await start({"traces": "all", "store": redis_server.url})
    redis_server.stop()
    assert (await ask(client, "chat")).content == "Hello."

    async def has_warned():
        return "a trace was not kept" in caplog.text

    await eventually(has_warned)


async def test_the_operator_prints_a_trace_and_replays_its_case(engine, url, tmp_path):
    engine.writes(f"Why.</think>\x1b[2J{CALL.replace('}}', ',}}')}")
    async with serving("--upstream", engine.url, "--template", CHATML, "--store", url, "--traces", "failures") as (
        _,
        client,
    ):
        messages = [{"role": "user", "content": "PRIVATE"}]
        reply = await ask(client, "chat", messages, tools=[WEATHER], enable_thinking=True)
    name, case = reply.events[0].id, tmp_path / "case.json"
    printed = (await run("trace", name, "--store", url)).stdout
    assert all(
        text in printed for text in ("user\nPRIVATE", "A slip was recovered: comma", "call to weather", "\\x1b[2J")
    )
    await run("trace", name, "--store", url, "--case", case)
    replayed = await run("parse", "--case", case)
    message = json.loads(replayed.stdout)
    assert (message["reasoning_content"], message["content"]) == ("Why.", reply.content) and "comma" in replayed.stderr
    assert (
        message["tool_calls"][0]["function"]["arguments"] == reply.raw_calls[0][2] and "PRIVATE" not in case.read_text()
    )
    missing = await run("trace", "req_none", "--store", url)
    assert missing.returncode == 1 and "No trace has the id" in missing.stderr


async def test_traces_need_a_store(engine):
    result = await run("serve", "--upstream", engine.url, "--store", "none", "--traces", "all", "--port", 0)
    assert result.returncode == 1 and "store: none" in result.stderr


async def test_a_trace_has_each_attempt_after_a_forbidden_call(start, engine):
    client = await start({"traces": "failures"})
    engine.writes(CALL)
    engine.writes("It is 18.")
    await ask(client, "chat", RUNNING, tools=[WEATHER], tool_choice="none")
    trace = await newest(client)
    assert [problem["kind"] for problem in trace["problems"]] == ["forbidden"]
    assert [request["raw"][:9] for request in trace["engine_requests"]] == [CALL[:9], "It is 18."]
