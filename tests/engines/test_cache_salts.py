"""No owner learns from the prefix cache what another has sent."""

import json

import pytest

from tests.support.client import ask
from tests.support.pictures import RED, looking_at
from tests.support.servers import call
from thinkgate.core.events import Usage
from thinkgate.server.relay import ResponseFilter

ANN, BOB = {"name": "ann", "key": "key-ann"}, {"name": "bob", "key": "key-bob"}
ANN_AGAIN = {"name": "ann", "key": "key-ann-2"}
LLAMACPP_REPLY = {
    "usage": {"prompt_tokens": 41, "prompt_tokens_details": {"cached_tokens": 40}},
    "tokens_cached": 40,
    "timings": {"cache_n": 40, "prompt_n": 1, "prompt_ms": 2.5},
    "prompt_progress": {"total": 41, "cache": 40},
}
HIDDEN = {
    "usage": {"prompt_tokens": 41, "prompt_tokens_details": {"cached_tokens": 0}},
    "tokens_cached": 0,
    "timings": {},
    "prompt_progress": {},
}


@pytest.fixture
async def client(start, engine):
    engine.answers("/server_info", {"version": "1.0.1"})
    return await start({"api_keys": [ANN, BOB, ANN_AGAIN]})


async def relay(client, owner, path="/v1/completions", **fields):
    reply = await call(client, "POST", path, json=fields, headers={"authorization": f"Bearer {owner['key']}"})
    return reply.json()


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
async def test_each_owner_has_a_salt_that_no_other_can_name(client, engine):
    async def salt(owner, **fields):
        answer = await ask(client.with_options(api_key=owner["key"]), "chat", **fields)
        assert answer.usage[3] == 1
        return engine.requests[-1]["cache_salt"]

    anns = await salt(ANN)
    assert await salt(ANN_AGAIN) == anns
    others = [await salt(BOB), await salt(BOB, cache_salt=anns), await salt(ANN, cache_salt=anns)]
    assert len({anns, *others}) == 4


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
async def test_continuations_images_and_relayed_routes_have_the_same_salt(client, engine):
    own = client.with_options(api_key=ANN["key"])
    engine.writes("<think>\n" + "Hm " * 9)
    await ask(own, "responses", thinking_budget=3)
    await ask(own, "chat", looking_at(RED))
    engine.answers("/v1/completions", {})
    await relay(client, ANN)
    salts = [body["cache_salt"] for body in (*engine.requests, json.loads(engine.relayed[-1]))]
    assert len(salts) == 4 and len(set(salts)) == 1


@pytest.mark.parametrize("kind", ["sglang"])
async def test_a_relayed_request_cannot_name_anothers_salt(client, engine):
    engine.answers("/v1/completions", {})
    await relay(client, ANN)
    anns = json.loads(engine.relayed[-1])
    await relay(client, BOB, cache_salt=[anns["cache_salt"]], extra_key=anns["extra_key"])
    bobs = engine.relayed[-1].decode()
    assert anns["cache_salt"] not in bobs and anns["extra_key"] not in bobs


@pytest.mark.parametrize("kind", ["sglang"])
@pytest.mark.parametrize("info", [{"version": "0.5.10"}, {}])
async def test_a_release_that_may_ignore_the_salt_does_not_say_what_it_hit(client, engine, info):
    engine.answers("/server_info", info)
    assert (await ask(client.with_options(api_key=BOB["key"]), "chat")).usage[3] == 0


@pytest.mark.parametrize("kind", ["llamacpp", "lmdeploy", "trtllm", "generic"])
async def test_an_engine_with_one_cache_does_not_say_what_it_hit(client, engine):
    answer = await ask(client.with_options(api_key=BOB["key"]), "chat-stream")
    assert answer.content == "Hello." and answer.usage[3] == 0
    engine.answers("/v1/completions", LLAMACPP_REPLY)
    assert await relay(client, BOB) == HIDDEN and b"salt" not in engine.relayed[0]


@pytest.mark.parametrize("size", [1, 7])
def test_a_hit_is_hidden_however_the_bytes_are_split(size):
    data = b"data: %s\n\n" % json.dumps(LLAMACPP_REPLY).encode()
    passing = ResponseFilter("text/event-stream", "m", "m", Usage(), hides_cache=True)
    passed = b"".join(passing.feed(data[at : at + size]) for at in range(0, len(data), size)) + passing.finish()
    assert json.loads(passed.removeprefix(b"data: ")) == HIDDEN


@pytest.mark.parametrize("kind", ["vllm", "llamacpp"])
async def test_one_owner_has_the_whole_cache(start, engine):
    client = await start({"api_keys": [ANN, ANN_AGAIN]})
    answer = await ask(client.with_options(api_key=ANN["key"]), "chat")
    assert answer.usage[3] == 1 and "cache_salt" not in engine.requests[0]
