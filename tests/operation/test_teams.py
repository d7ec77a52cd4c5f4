"""Several teams on one gateway: what a key may use and read, and what an engine's router is told."""

import asyncio
import json
import logging

import openai
import pytest
from pydantic import ValidationError

from tests.support.samples import CHATML, HELLO
from tests.support.servers import call, eventually, free_port
from thinkgate.config.schema import Config

CHAT = "/v1/chat/completions"
ANN = {"name": "ann", "key": "anns"}
BOB = {"name": "bob", "key": "bobs"}
BODIES = {
    CHAT: {"messages": HELLO},
    f"{CHAT}/render": {"messages": HELLO},
    "/chat/completions": {"messages": HELLO},
    "/v1/responses": {"input": "Hi"},
    "/v1/responses/input_tokens": {"input": "Hi"},
    "/v1/responses/compact": {"input": "Hi"},
    "/v1/messages": {"messages": HELLO, "max_tokens": 9},
    "/v1/messages/count_tokens": {"messages": HELLO},
    "/v1/completions": {"prompt": "Hi", "stream": True, "stream_options": {}},
    "/tokenize": {"prompt": "Hi"},
    "/inspect": {"messages": HELLO},
}


async def send(client, path, body=None, key="anns", **headers):
    headers["authorization"] = f"Bearer {key}"
    return await call(client, "GET" if body is None else "POST", path, json=body, headers=headers)


async def chat(client, key="anns", **fields):
    return await send(client, CHAT, {"model": "m", "messages": HELLO} | fields, key)


@pytest.fixture
def team(start, engine):
    """Starts a gateway with the models `m` and `secret`, which each have an alias."""

    async def team(*keys, **settings):
        model = {"upstream": engine.url, "upstream_model": "m", "template": str(CHATML)}
        models = {"m": model | {"aliases": ["fast"]}, "secret": model | {"aliases": ["hush"]}}
        return await start({"models": models, "api_keys": keys} | settings)

    return team


# Models


@pytest.mark.parametrize("allowed", ["m", "fast"])
async def test_a_key_reaches_only_its_models_on_every_route(team, engine, allowed):
    client = await team(ANN | {"models": [allowed]}, BOB)
    for path, body in BODIES.items():
        for name in ("secret", "hush"):
            refusal = await send(client, path, body | {"model": name})
            assert refusal.status_code == 404, path
            assert refusal.text.count("secret") == (name == "secret")
    assert (await send(client, "/inspect?model=secret", {"model": "m", "messages": HELLO})).status_code == 404
    assert not engine.prompts

    for path, body in BODIES.items():
        for named in ({"model": "m"}, {"model": "fast"}, {}):
            assert (await send(client, path, body | named)).status_code == 200, (path, named)
    assert (await chat(client, "bobs", model="hush")).status_code == 200


async def test_a_key_learns_of_no_other_model(team):
    client = await team(ANN | {"models": ["m"]}, BOB)
    await chat(client, "bobs", model="secret")
    assert [model.id async for model in client.with_options(api_key="anns").models.list()] == ["m", "fast"]
    with pytest.raises(openai.NotFoundError):
        await client.with_options(api_key="anns").models.retrieve("secret")
    for path in ("/ready", "/metrics"):
        assert "secret" not in (await send(client, path)).text
        assert "secret" in (await send(client, path, key="bobs")).text


async def test_a_key_may_name_models_that_an_engine_lists(start, engine):
    engine.models = ("m", "other")
    models = {"*": {"upstream": engine.url, "template": str(CHATML)}}
    client = await start({"models": models, "api_keys": [ANN | {"models": ["other"]}, BOB | {"models": ["*"]}]})
    got = [(await chat(client, key, model=name)).status_code for key in ("anns", "bobs") for name in ("m", "other")]
    assert got == [404, 200, 200, 200]


@pytest.mark.parametrize("kind", ["sglang"])
async def test_a_key_with_models_cannot_name_an_adapter_beside_them(team):
    client = await team(ANN | {"models": ["m"]}, BOB)
    for path in (CHAT, "/v1/completions"):
        refusal = await send(client, path, BODIES[path] | {"model": "m", "lora_path": "secret"})
        assert refusal.json()["error"]["param"] == "lora_path"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"api_keys": [ANN | {"models": ["n"]}]}, "ann may use 'n', which is not one of the models: m"),
        ({"api_keys": [ANN | {"models": []}]}, "at least 1"),
        ({"api_keys": [ANN | {"concurrent_requests": 1}, ANN | {"concurrent_requests": 2}]}, "listed twice"),
        ({"api_keys": [ANN], "metrics_key": "anns"}, "cannot be one of api_keys"),
    ],
)
def test_a_mistake_in_a_key_is_named(settings, message):
    with pytest.raises(ValidationError, match=message):
        Config.model_validate({"models": {"m": {"upstream": "http://a"}}} | settings)


async def test_a_key_that_is_listed_again_keeps_its_limits(team):
    client = await team(ANN | {"models": ["m"]}, "anns")
    assert (await chat(client, model="secret")).status_code == 404


# Requests at once


async def test_a_key_at_its_limit_holds_up_no_other(team, engine):
    limited = {"name": "ann", "concurrent_requests": 3}
    client = await team(limited | {"key": "anns"}, limited | {"key": "next"}, BOB, limits={"concurrent_requests": 4})
    scripts = [engine.writes("Wait", hang=True) for _ in range(3)]
    running = [asyncio.create_task(chat(client, n=2)), asyncio.create_task(chat(client))]
    for script in scripts:
        await script.started.wait()

    for refusal in await asyncio.gather(*(chat(client, key) for key in ("anns", "next") * 4)):
        assert (refusal.status_code, refusal.headers["retry-after"]) == (429, "1")
        assert "This API key" in refusal.text
    assert (await chat(client, "bobs")).status_code == 200
    assert "The gateway is at its limit" in (await chat(client, "bobs", n=2)).text
    assert (await send(client, "/v1/models")).status_code == 200

    for task in running:
        task.cancel()

    async def has_all_its_places_back():
        return (await chat(client, n=3)).status_code == 200

    await eventually(has_all_its_places_back)


@pytest.mark.parametrize(
    ("path", "fields", "status"),
    [
        (CHAT, {"n": 2}, 200),
        (CHAT, {"n": 3}, 400),
        ("/v1/completions", {"n": "3"}, 400),
        ("/v1/completions", {"best_of": 3}, 400),
        ("/v1/completions", {"prompt": ["a", "b"], "n": 2}, 400),
        ("/v1/completions", {"prompt": [[1, 2], [3], [4]]}, 400),
        ("/v1/completions", {"prompt": [[1, 2], [3]]}, 200),
        ("/v1/completions", {"prompt": [1, 2, 3, 4]}, 200),
    ],
)
async def test_each_choice_counts(team, engine, path, fields, status):
    client = await team(ANN | {"concurrent_requests": 2})
    if path != CHAT:
        engine.answers(path, {"choices": []})
    assert (await send(client, path, BODIES[path] | {"model": "m"} | fields)).status_code == status


async def test_one_key_cannot_take_all_the_memory(team, engine):
    client = await team(ANN, BOB, limits={"in_flight_mb": 1})
    padding = {"metadata": {"text": "x" * 200_000}}
    scripts = [engine.writes("Wait", hang=True) for _ in range(3)]
    running = [asyncio.create_task(chat(client, **padding)) for _ in scripts]
    for script in scripts:
        await script.started.wait()
    assert [(await chat(client, key, **padding)).status_code for key in ("anns", "bobs")] == [429, 200]
    for task in running:
        task.cancel()


# Priority


@pytest.mark.parametrize(
    ("kind", "keys", "asked", "operators", "sent"),
    [
        ("vllm", [ANN], -5, None, -5),
        ("vllm", [ANN, BOB], -5, None, None),
        ("vllm", [ANN, BOB], "-5", None, None),
        ("vllm", [ANN, BOB], 5, None, 5),
        ("vllm", [ANN, BOB], 5, 10, 10),
        ("sglang", [ANN, BOB], 5, None, None),
        ("sglang", [ANN, BOB], -5, None, None),
        ("trtllm", [ANN, BOB], 1.0, None, None),
    ],
)
async def test_no_priority_puts_a_key_ahead_of_another(start, engine, caplog, keys, asked, operators, sent):
    caplog.set_level(logging.INFO, "thinkgate.requests")
    client = await start({"api_keys": keys}, extra_body={"priority": operators} if operators else {})
    assert (await chat(client, priority=asked)).status_code == 200
    assert engine.requests[-1].get("priority") == sent
    assert ('"ignored_fields":["priority"]' in caplog.text) == (sent != asked)

    engine.answers("/v1/completions", {"choices": []})
    await send(client, "/v1/completions", {"prompt": "Hi", "priority": asked})
    assert json.loads(engine.relayed[-1]).get("priority") == (asked if sent == asked else None)


# Sessions


@pytest.fixture
def session_of(engine):
    """Sends a request, and gives the one `x-session-id` of all that the engine was asked for it."""

    async def session_of(client, path, body, key="anns", **headers):
        engine.headers.clear()
        assert (await send(client, path, {"model": "m"} | body, key, **headers)).status_code == 200
        (session,) = {headers.get("x-session-id") for headers in engine.headers}
        return session

    return session_of


async def test_a_conversation_has_one_session_id_on_every_route(team, session_of):
    client = await team(ANN, BOB)
    await chat(client)  # This finds out what the engine is, for all conversations.
    later = [*HELLO, {"role": "assistant", "content": "Hello."}, {"role": "user", "content": "And?"}]
    first = await session_of(client, CHAT, {"messages": HELLO})
    assert first
    assert first == await session_of(client, CHAT, {"messages": later, "n": 2})
    assert first == await session_of(client, "/v1/responses", {"input": later})
    assert first == await session_of(client, "/v1/messages/count_tokens", {"messages": later})
    stored = (await send(client, "/v1/responses", {"model": "m", "input": HELLO})).json()["id"]
    assert first == await session_of(client, "/v1/responses", {"input": "And?", "previous_response_id": stored})

    assert first != await session_of(client, CHAT, {"messages": HELLO}, "bobs")
    assert first != await session_of(client, CHAT, {"messages": later[-1:]})
    assert first != await session_of(client, CHAT, {"messages": [{"role": "system", "content": "Be brief."}, *HELLO]})


@pytest.mark.parametrize("header", ["x-session-id", "x-claude-code-session-id", "session_id", None])
async def test_a_clients_own_name_for_its_session_wins(team, session_of, header):
    client = await team(ANN)

    async def named(name, path, body):
        if header:
            return await session_of(client, path, body | {"prompt_cache_key": str(body)}, **{header: name})
        return await session_of(client, path, body | {"prompt_cache_key": f"{name}\r\n潮"})

    first = await named("one", CHAT, {"messages": HELLO})
    assert first == await named("one", "/v1/responses", {"input": "Something else"})
    assert first == await named("one", "/tokenize", {"prompt": "Hi"})
    assert first != await named("two", CHAT, {"messages": HELLO})


# Metrics and the log


async def test_a_key_reads_only_its_own_usage(team):
    keys = ("anns", "bobs", "nameless")
    client = await team(ANN, BOB, "nameless", "also-nameless")
    for key in keys:
        await chat(client, key)
    anns = (await send(client, "/metrics")).text
    assert 'thinkgate_request_seconds_count{key="ann",model="m",route="/v1/chat/completions"} 1.0' in anns
    assert 'key="bob"' not in anns and 'key=""' not in anns
    assert "key=" not in (await send(client, "/metrics", key="also-nameless")).text


async def test_the_metrics_key_reads_all_metrics_and_nothing_else(team):
    client = await team(ANN | {"models": ["m"]}, BOB, metrics_key="scraper")
    await chat(client)
    await chat(client, "bobs", model="secret")
    text = (await send(client, "/metrics", key="scraper")).text
    assert 'key="ann"' in text and 'key="bob",model="secret"' in text
    assert (await send(client, "/metrics")).status_code == 401
    assert (await chat(client, "scraper")).status_code == 401
    assert "models" not in (await send(client, "/ready", key="scraper")).json()


async def test_the_metrics_key_is_needed_even_with_no_other(team):
    client = await team(metrics_key="scraper")
    assert [(await send(client, "/metrics", key=key)).status_code for key in ("any", "scraper")] == [401, 200]


async def test_metrics_say_whether_each_engine_and_the_store_is_up(start, engine, redis_server):
    model = {"upstream": engine.url, "template": str(CHATML)}
    models = {"m": model, "down": model | {"upstream": f"http://127.0.0.1:{free_port()}"}}
    client = await start({"models": models, "store": redis_server.url})

    async def health():
        return {line for line in (await send(client, "/metrics")).text.splitlines() if "_up" in line and line[0] != "#"}

    engines = {'thinkgate_engine_up{model="m"} 1.0', 'thinkgate_engine_up{model="down"} 0.0'}
    assert await health() == engines | {"thinkgate_store_up 1.0"}
    redis_server.stop()
    assert await health() == engines | {"thinkgate_store_up 0.0"}
    assert (await send(client, "/ready")).json()["store"] == "unavailable"
    redis_server.start()
    assert await health() == engines | {"thinkgate_store_up 1.0"}


async def test_the_log_says_why_a_request_failed(team, engine, caplog):
    caplog.set_level(logging.INFO, "thinkgate.requests")
    client = await team(ANN)

    async def line_of(**fields):
        request_id = (await chat(client, **fields)).headers["x-request-id"]
        return next(json.loads(message) for message in caplog.messages if request_id in message)

    assert (await line_of(model="gpt-9")).items() >= {"status": 404, "asked_model": "gpt-9", "param": "model"}.items()
    assert (await line_of(model="fast")).items() >= {"status": 200, "asked_model": "fast", "model": "m"}.items()
    assert (await line_of(temperature="hot"))["param"] == "temperature"
    engine.writes(status=500, error={"error": "out of memory"})
    assert (await line_of()).items() >= {"status": 502, "engine_status": 500}.items()
    assert not {"asked_model", "param", "engine_status"} & (await line_of()).keys()
