"""What a release stored opens whole. The files in released_stores/ were written by one, and are never edited."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import msgspec
import pytest
import redis

from tests.support.servers import call, eventually, root_of, run, sdk
from thinkgate.core.trace import Trace, TraceSummary

STORES = Path(__file__).with_name("released_stores")


def fill(url, name, suffix=""):
    if "://" in url:
        with redis.Redis.from_url(url) as server:
            for line in (STORES / f"{name}.redis.jsonl").read_bytes().splitlines():
                server.execute_command(*json.loads(line))
    else:
        with closing(sqlite3.connect(url + suffix)) as db:
            db.executescript((STORES / f"{name}.sql").read_text())


def load(url, name):
    """Fills a store, and gives its responses, the oldest first."""
    fill(url, name)
    if "://" in url:
        with redis.Redis.from_url(url) as server:
            return [json.loads(server.hget("thinkgate:documents", id)) for id in server.zrange("thinkgate:ages", 0, -1)]
    with closing(sqlite3.connect(url)) as db:
        return [json.loads(document) for (document,) in db.execute("SELECT document FROM responses ORDER BY created")]


async def opens_whole(client, engine, documents):
    first, last = documents
    assert [
        (await client.responses.with_raw_response.retrieve(each["id"])).http_response.json() for each in documents
    ] == documents
    listed = [item.type async for item in client.responses.input_items.list(last["id"], order="asc")]
    assert listed == ["message", "reasoning", "function_call", "function_call_output"]
    await client.responses.create(model="m", input="And now?", previous_response_id=last["id"])
    assert all(text in engine.prompts[0] for text in ("Weather?", "Why.", "Oslo", "18", "Sunny."))
    await client.responses.create(model="m", input=[{"role": "user", "content": "Hi"}, {"id": last["output"][0]["id"]}])
    assert "Sunny." in engine.prompts[1]
    await client.responses.delete(first["id"])
    assert (await client.responses.retrieve(last["id"])).output_text == "Sunny."


async def test_a_store_from_a_gateway_with_no_keys(start, engine, tmp_path):
    documents = load(url := str(tmp_path / "old.db"), "store_version_1")
    await opens_whole(await start({"store": {"url": url, "retention_days": 1e6}}), engine, documents)


@pytest.mark.parametrize("key", ["released-key", {"name": "ann", "key": "released-key"}], ids=["bare", "named"])
async def test_a_store_that_a_key_wrote(start, engine, url, key):
    documents = load(url, "keyed_version_1")
    gateway = await start({"store": {"url": url, "retention_days": 1e6}, "api_keys": [key], "traces": "all"})
    async with sdk(root_of(gateway), "released-key") as client:
        await opens_whole(client, engine, documents)


async def test_what_a_release_stored_counts_for_its_owner_when_the_store_is_full(start, url):
    async def gateway(max_mb):
        limits = {"retention_days": 1e6, "max_mb": max_mb}
        keys = ["unused", {"name": "ann", "key": "released-key"}]
        return await start({"store": {"url": url} | limits, "traces": {"keep": "all"} | limits, "api_keys": keys})

    async def found(key, *ids):
        paths = f"/v1/responses/{ids[0]}", f"/traces/{ids[1]}"
        return [
            (await call(client, "GET", path, headers={"authorization": f"Bearer {key}"})).is_success for path in paths
        ]

    async def is_traced():
        return all(await found("unused", own.id, own.id))

    async def is_evicted():
        return not any(await found("released-key", documents[0]["id"], "released"))

    documents = load(url, "keyed_version_1")
    fill(url, "traces_version_1", ".traces")
    client = await gateway(max_mb=10)
    own = await client.responses.create(model="m", input="Hi")
    await eventually(is_traced)
    assert not await is_evicted()
    await gateway(max_mb=0.001)
    await eventually(is_evicted)
    assert await is_traced()


async def test_a_trace(start, url):
    fill(url, "traces_version_1", ".traces")
    traces = {"keep": "none", "retention_days": 1e6}
    client = await start({"store": url, "api_keys": [{"name": "ann", "key": "new-key"}], "traces": traces})
    listing, trace = [
        (await call(client, "GET", path, headers={"authorization": "Bearer new-key"})).json()
        for path in ("/traces?problem=recovered&q=RELEASED", "/traces/released")
    ]
    assert [(each["id"], each["problems"]) for each in listing["data"]] == [("released", ["recovered"])]
    assert trace["request"]["messages"][0]["content"] == "Weather?" and trace["raw"].startswith("Why.</think>")
    printed = (await run("trace", "released", "--store", url)).stdout
    assert all(text in printed for text in ("user\nWeather?", "A slip was recovered: comma", "call to weather"))


def test_the_types_of_a_trace_give_back_its_stored_bytes():
    with closing(sqlite3.connect(":memory:")) as db:
        db.executescript((STORES / "traces_version_1.sql").read_text())
        [(summary, document)] = db.execute("SELECT summary, document FROM traces")
    trace = Trace.decode(document)
    assert trace.encode(hidden_key="") == document
    assert msgspec.json.encode(msgspec.json.decode(summary, type=TraceSummary)) == summary


async def test_a_case():
    message = json.loads((await run("parse", "--case", STORES / "case_version_1.json")).stdout)
    assert message["reasoning_content"] == "Why."
    assert message["tool_calls"][0]["function"] == {"name": "weather", "arguments": '{"city": "Oslo", "days": 2}'}
