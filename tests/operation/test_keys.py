"""Named keys, and the headers that tie an engine's request to a client's."""

import json
import logging
from contextlib import suppress

import openai
import pytest
from pydantic import ValidationError

from tests.support.samples import HELLO
from tests.support.servers import call, eventually, root_of, sdk
from thinkgate.config.schema import Config
from thinkgate.server.keys import Keys

PARENT = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"


def named(name, key):
    return {"name": name, "key": key}


async def test_the_log_and_the_metrics_have_the_name_the_finish_and_the_replys_id(start, caplog):
    caplog.set_level(logging.INFO, "thinkgate.requests")
    client = await start({"api_keys": [named("ann", "unused")]})
    reply = await client.chat.completions.create(model="m", messages=HELLO)
    metrics = (await call(client, "GET", "/metrics", headers={"authorization": "Bearer unused"})).text
    line = json.loads(caplog.records[0].message)
    assert (line["key"], line["finish"], line["reply_id"]) == ("ann", "stop", reply.id)
    assert 'tokens_total{key="ann",kind="answer",model="m"} 2' in metrics and 'requests_total{key="ann"' in metrics


async def test_responses_survive_naming_and_rotating_a_key(start, url):
    async def stored(keys, key):
        async with sdk(root_of(await start({"store": url, "api_keys": keys})), key) as client:
            return (await client.responses.create(model="m", input="Hi")).id

    async def readable(gateway, key, ids):
        found = []
        async with sdk(root_of(gateway), key) as client:
            for id in ids:
                with suppress(openai.NotFoundError):
                    found.append((await client.responses.retrieve(id)).id)
        return found

    ids = [await stored(["old"], "old"), await stored([named("ann", "old"), named("ann", "new")], "new")]
    rotated = await start({"store": url, "api_keys": [named("ann", "newest"), named("bob", "bobs"), "ann"]})
    assert [await readable(rotated, key, ids) for key in ("newest", "bobs", "ann")] == [ids, [], []]


async def test_a_keys_past_never_passes_to_another_name(start, url):
    async def gateway_with(*keys):
        return await start({"store": url, "traces": "all", "api_keys": [*keys]})

    async def seen(gateway, key):
        headers = {"authorization": f"Bearer {key}"}
        traces = (await call(gateway, "GET", "/traces", headers=headers)).json()["data"]
        replies = {id: await call(gateway, "GET", f"/v1/responses/{id}", headers=headers) for id in ids}
        return {id for id in ids if replies[id].is_success}, {trace["reply_id"] for trace in traces}

    async def stored(gateway):
        async def is_traced():
            return ids[-1] in (await seen(gateway, "unused"))[1]

        ids.append((await gateway.responses.create(model="m", input="Hi")).id)
        await eventually(is_traced)
        return ({ids[-1]},) * 2

    ids, ann = [], named("ann", "anns")
    anns = await stored(await gateway_with("unused"))
    await gateway_with(named("ann", "unused"))
    handed_on = await gateway_with(ann, "unused")
    bobs = await stored(handed_on)
    for gateway in (handed_on, await gateway_with(ann, named("bob", "unused"))):
        assert [await seen(gateway, key) for key in ("anns", "unused")] == [anns, bobs]
    assert await seen(await gateway_with(named("cy", "unused")), "unused") == (set(), set())


def test_each_of_several_owners_has_a_lasting_cache_scope():
    def scopes(api_keys, *sent):
        keys = Keys(Config.model_validate({"models": {"m": {"upstream": "http://a"}}, "api_keys": api_keys}))
        return [keys.cache_scope(keys.admit({b"x-api-key": key})[0]) for key in sent]

    ann, bob = scopes([named("ann", "old"), "bobs"], b"old", b"bobs")
    assert len({ann, bob, ""}) == 3
    assert scopes(["bobs", named("ann", "new")], b"new", b"bobs") == [ann, bob]
    assert scopes([named("ann", "old"), named("ann", "new")], b"old") == scopes([], b"any") == [""]


def test_one_key_cannot_have_two_names():
    with pytest.raises(ValidationError, match="ann and bob have the same key"):
        Config.model_validate(
            {"models": {"m": {"upstream": "http://a"}}, "api_keys": [named("ann", "k"), named("bob", "k")]}
        )


@pytest.mark.parametrize(
    ("path", "body"), [("/v1/chat/completions", {"messages": HELLO, "n": 2}), ("/v1/completions", {"prompt": "Hi"})]
)
@pytest.mark.parametrize("parent", [PARENT, "junk"])
async def test_of_a_clients_headers_only_its_id_and_a_valid_traceparent_reach_the_engine(
    client, engine, path, body, parent
):
    headers = {
        "traceparent": parent,
        "x-request-id": "mine",
        "cookie": "a=b",
        "tracestate": "a=b",
        "authorization": "Bearer k",
    }
    await call(client, "POST", path, json=body | {"stream": True, "stream_options": {}}, headers=headers)
    sent = [headers for headers, seen in zip(engine.headers, engine.paths, strict=True) if seen == "/v1/completions"]
    ids = {headers.pop("x-request-id") for headers in sent}
    assert len(ids) == body.get("n", 1) and all(id.startswith("mine-") for id in ids)
    assert sent[0].pop("traceparent", None) == (PARENT if parent == PARENT else None)
    assert sent[0].keys() - {"x-session-id"} == {
        "host",
        "content-type",
        "content-length",
        "accept-encoding",
        "user-agent",
    }
