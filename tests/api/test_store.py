"""Stored responses, which behave the same in SQLite and in Redis."""

import asyncio
import json
import sqlite3
from contextlib import closing, suppress

import httpx
import openai
import pytest
import redis
from openai.types.responses import ResponseItemList

from tests.support.client import ask
from tests.support.samples import CALLS, CHATML, WEATHER
from tests.support.servers import call, eventually, root_of, run, sdk, serving
from thinkgate.store.responses import Store

TOOLS = [{"type": "function", **WEATHER["function"]}]


@pytest.fixture
async def client(start, url):
    return await start({"store": url})


def stored_bytes(url):
    if "://" in url:
        with redis.Redis.from_url(url) as server:
            return sum(len(body) for name in ("bodies", "documents") for body in server.hvals(f"thinkgate:{name}"))
    with closing(sqlite3.connect(url)) as db:
        return sum(
            db.execute(f"SELECT total(length({c})) FROM {t}").fetchone()[0]
            for t, c in [("nodes", "body"), ("responses", "document")]
        )


async def say(client, text, previous=None, **options):
    return await client.responses.create(
        model="m", input=text, previous_response_id=previous and previous.id, **options
    )


async def is_stored(client, response):
    with suppress(openai.NotFoundError):
        return bool(await client.responses.retrieve(response.id))
    return False


async def test_a_chain_keeps_everything_but_instructions(client, engine):
    engine.writes(turn := f"<think>\nWhy.\n</think>\n\n{CALLS['hermes']}")
    first = await say(client, "FIRST", instructions="ONCE", tools=TOOLS)
    await say(client, [{"type": "function_call_output", "call_id": first.output[1].call_id, "output": "RESULT"}], first)
    assert all(text in engine.prompts[1] for text in ("FIRST", turn, "RESULT")) and "ONCE" not in engine.prompts[1]


async def test_a_cut_call_is_not_replayed(client, engine):
    engine.writes(CALLS["hermes"][:-25], finish="length")
    *_, last = [event async for event in await say(client, "Hi", tools=TOOLS, stream=True)]
    await say(client, "Again", last.response)
    assert "<tool_call>" not in engine.prompts[1]


async def test_retrieve_and_delete(client, url):
    unstored, response = await say(client, "Hi", store=False), await say(client, "Hi", metadata={"a": "b"})
    assert await client.responses.retrieve(response.id) == response and not await is_stored(client, unstored)
    await client.responses.delete(response.id)
    for gone in (
        client.responses.delete(response.id),
        client.responses.input_items.list(response.id),
        say(client, "Hi", response),
    ):
        with pytest.raises(openai.NotFoundError):
            await gone
    assert stored_bytes(url) == 0


async def test_deleting_a_response_leaves_its_successors_whole(client, engine):
    first = await say(client, "FIRST")
    second = await say(client, "SECOND", first)
    await client.responses.delete(first.id)
    await say(client, "THIRD", second)
    assert "FIRST" in engine.prompts[2]


async def test_an_item_reference_gives_the_original_item(client, engine):
    engine.writes("<think>WHY</think>SO")
    first = await say(client, "Hi")
    await say(
        client, [{"role": "user", "content": "x"}, {"type": "reasoning", "id": first.output[0].id, "summary": []}]
    )
    await say(
        client,
        [{"role": "user", "content": "x"}, *({"type": "item_reference", "id": item.id} for item in first.output)],
    )
    assert "WHY\n</think>\n\nSO" in engine.prompts[2]
    with pytest.raises(openai.NotFoundError, match="rs_none"):
        await say(client, [{"type": "item_reference", "id": "rs_none"}])


async def test_input_items_are_listed_in_pages(client):
    second = await say(
        client, [{"role": "developer", "content": "B"}, {"role": "user", "content": "C"}], await say(client, "A")
    )
    texts = [item.content[0].text async for item in client.responses.input_items.list(second.id, limit=3, order="asc")]
    assert texts == ["A", "Hello.", "B", "C"]
    page = ResponseItemList.model_validate((await call(client, "GET", f"/v1/responses/{second.id}/input_items")).json())
    assert page.data[0].content[0].text == "C" and not page.has_more


async def test_one_key_cannot_reach_anothers_responses(start, url):
    anonymous = await start({"store": url, "api_keys": ["ada", "bob"]})
    async with sdk(root_of(anonymous), "ada") as ada, sdk(root_of(anonymous), "bob") as bob:
        response = await say(ada, "Hi")
        reference = [{"type": "item_reference", "id": response.output[0].id}]
        attempts = (bob.responses.retrieve, bob.responses.delete, bob.responses.input_items.list)
        for attempt in (*(route(response.id) for route in attempts), say(bob, "Hi", response), say(bob, reference)):
            with pytest.raises(openai.NotFoundError):
                await attempt
        assert await is_stored(ada, response)


@pytest.mark.parametrize("resends", [True, False])
async def test_storage_grows_linearly(client, url, resends):
    history, previous, sizes = [], None, []
    for turn in range(20):
        history.append({"role": "user", "content": f"{turn} " + "x" * 3000})
        previous = await (say(client, history) if resends else say(client, history[-1:], previous))
        history += [item.to_dict() for item in previous.output]
        sizes.append(stored_bytes(url))
    assert sizes[19] < 2.1 * sizes[9]


async def test_the_oldest_responses_go_when_the_store_is_full(start, url):
    client = await start({"store": {"url": url, "max_mb": 0.25}})
    responses = [await say(client, f"{n} " + "x" * 30_000) for n in range(15)]
    assert stored_bytes(url) <= 0.25 * 2**20
    assert [await is_stored(client, responses[n]) for n in (0, -2, -1)] == [False, True, True]


KEYS = [{"name": "ann", "key": "unused"}, {"name": "bob", "key": "bobs"}]


@pytest.mark.parametrize("sizes", [[30_000] * 15, [400_000]], ids=["many", "one that is larger than the store"])
async def test_a_full_store_evicts_from_the_owner_who_holds_most(start, url, caplog, sizes):
    ann = await start({"store": {"url": url, "max_mb": 0.25}, "api_keys": KEYS})
    bob = ann.with_options(api_key="bobs")
    await ann.responses.delete((await say(ann, "z" * 150_000)).id)
    anns = [await say(ann, "x" * 10_000)]
    bobs = [await say(bob, f"{n} " + "x" * size) for n, size in enumerate(sizes)]
    assert await is_stored(bob, bobs[-1])
    anns.append(await say(ann, "y" * 10_000))
    assert all([await is_stored(ann, response) for response in anns]) and not await is_stored(bob, bobs[0])
    assert stored_bytes(url) <= 0.25 * 2**20
    assert "oldest responses of bob were removed" in caplog.text and "of ann" not in caplog.text


async def test_an_owner_holds_the_items_that_its_deleted_responses_left_to_their_successors(start, url):
    ann = await start({"store": {"url": url, "max_mb": 0.25}, "api_keys": KEYS})
    bob, own = ann.with_options(api_key="bobs"), await say(ann, "x" * 20_000)
    for n in range(10):
        large = await say(bob, f"{n} " + "x" * 40_000)
        await say(bob, "Hi", large)
        await bob.responses.delete(large.id)
    assert await is_stored(ann, own) and stored_bytes(url) <= 0.25 * 2**20


async def test_expired_responses_are_gone_and_then_removed(start, client, url):
    response = await say(client, "Hi")
    strict = await start({"store": {"url": url, "retention_days": 1e-9}})
    assert not await is_stored(strict, response)

    async def is_empty():
        return stored_bytes(url) == 0

    await eventually(is_empty)


async def test_a_chain_goes_on_at_another_replica(start, client, engine, url):
    await say(await start({"store": url}), "SECOND", await say(client, "FIRST"))
    assert "FIRST" in engine.prompts[1]


async def test_a_newer_schema_is_refused(engine, url):
    if "://" in url:
        with redis.Redis.from_url(url) as server:
            server.set("thinkgate:version", 2)
    else:
        with closing(sqlite3.connect(url)) as db:
            db.execute("PRAGMA user_version = 2")
    result = await run("serve", "--upstream", engine.url, "--template", CHATML, "--store", url, "--port", 0)
    assert result.returncode == 1 and "schema version 2" in result.stderr


async def test_a_store_that_is_down_fails_only_stateful_requests(start, redis_server):
    client = await start({"store": redis_server.url})
    before = await say(client, "Hi")
    redis_server.stop()
    for stateful in (
        say(client, "Hi", stream=True),
        say(client, "Hi", before, store=False),
        client.responses.retrieve(before.id),
    ):
        with pytest.raises(openai.APIStatusError) as failure:
            await stateful
        assert (failure.value.status_code, failure.value.code) == (503, "store_unavailable")
    assert (await say(client, "Hi", store=False)).output_text == (await ask(client, "chat")).content == "Hello."
    redis_server.start()
    assert await is_stored(client, await say(client, "Hi"))


async def test_a_response_that_cannot_be_stored_does_not_complete(start, engine, redis_server):
    script = engine.writes("a b c", gap=0.1)
    asking = asyncio.create_task(ask(await start({"store": redis_server.url}), "responses-stream"))
    await script.started.wait()
    redis_server.stop()
    with pytest.raises(openai.APIError, match="store is unavailable"):
        await asking


async def test_kill_9_under_load_loses_no_completed_response(engine, url):
    flags, completed = ("--upstream", engine.url, "--template", CHATML, "--store", url), []

    async def keep_asking(client, gateway):
        with suppress(openai.APIError, httpx.HTTPError):
            for _ in range(200):
                async for event in await say(client, "Hi", stream=True):
                    if event.type == "response.completed":
                        completed.append(event.response)
                        if len(completed) == 100:
                            gateway.kill()

    async with serving(*flags) as (gateway, client):
        await asyncio.gather(*(keep_asking(client, gateway) for _ in range(8)), return_exceptions=True)
    async with serving(*flags) as (_, client):
        assert len(completed) >= 100 and all([await is_stored(client, response) for response in completed])


async def test_referenced_items_count_against_the_body_limit(start, url):
    client = await start({"store": url, "limits": {"body_mb": 0.01}})
    await say(client, [{"role": "user", "content": "x" * 3000, "id": "large"}])
    assert (await say(client, [{"id": "large"}] * 3)).status == "completed"
    with pytest.raises(openai.APIStatusError, match=r"limits\.body_mb"):
        await say(client, [{"id": "large"}] * 4)


async def test_a_deleted_response_leaves_the_disk(start, tmp_path):
    client = await start({"store": str(tmp_path / "store" / "own.db")})

    def is_on_disk():
        return any(b"PRIVATE" in file.read_bytes() for file in (tmp_path / "store").iterdir())

    response = await say(client, "PRIVATE")
    assert is_on_disk()
    await client.responses.delete(response.id)
    assert not is_on_disk()


async def test_a_read_does_not_wait_behind_a_write(start, engine, tmp_path):
    client = await start({"store": str(tmp_path / "own.db")})
    response, script = await say(client, "Hi"), engine.writes("Again.")
    with closing(sqlite3.connect(tmp_path / "own.db", isolation_level=None)) as other_process:
        other_process.execute("BEGIN IMMEDIATE")
        writing = asyncio.create_task(say(client, "Hi"))
        await script.started.wait()
        await asyncio.sleep(0.1)
        assert await is_stored(client, response) and not writing.done()
    assert (await writing).output_text == "Again."


MANY_TOOLS = [{**TOOLS[0], "name": f"tool_{n}"} for n in range(40)]


async def test_long_settings_are_stored_once_and_go_with_their_last_response(client, url):
    sent, previous = [], None
    for turn in range(10):
        instructions = f"{turn // 5} " + "Briefly. " * 120
        reply = await say(client.with_raw_response, "Hi", previous, tools=MANY_TOOLS, instructions=instructions)
        sent.append(reply.content)
        previous = reply.parse()
    assert stored_bytes(url) < 3.5 * len(sent[0])
    for document in sent:
        path = f"/v1/responses/{json.loads(document)['id']}"
        assert (await call(client, "GET", path)).content == document
        assert (await call(client, "DELETE", path)).is_success
    assert stored_bytes(url) == 0


@pytest.mark.parametrize("order", ["asc", "desc"])
async def test_paging_reads_the_whole_conversation_once(client, monkeypatch, order):
    conversation, reads = Store.conversation, []
    monkeypatch.setattr(Store, "conversation", lambda *arguments: reads.append(1) or conversation(*arguments))
    response = await say(client, [{"role": "user", "content": str(n), "id": f"own_{n % 20}"} for n in range(25)])
    listed = [item async for item in client.responses.input_items.list(response.id, limit=4, order=order)]
    assert [int(item.content[0].text) for item in listed] == sorted(range(25), reverse=order == "desc")
    assert len({item.id for item in listed}) == 25 and len(reads) == 1
    await client.responses.delete(response.id)
    with pytest.raises(openai.NotFoundError):
        await client.responses.input_items.list(response.id)
