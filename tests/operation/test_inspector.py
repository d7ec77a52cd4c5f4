import asyncio
import json
import logging

import pytest

from tests.support.samples import CHATML, HELLO, WEATHER, hermes
from tests.support.servers import call, connected, eventually

CHAT = "/v1/chat/completions"
MESSAGES = "/v1/messages"
FUNCTION = WEATHER["function"]
BODIES = {
    "/v1/chat/completions": {"messages": HELLO, "tools": [WEATHER]},
    "/v1/responses": {"input": "Hi", "instructions": "Be brief.", "tools": [{"type": "function", **FUNCTION}]},
    "/v1/messages": {"messages": HELLO, "tools": [{"name": "weather", "input_schema": FUNCTION["parameters"]}]},
}


async def test_it_streams_the_prompt_the_raw_text_and_the_events(client, engine):
    engine.writes(text := "<think>Why.</think>So." + hermes("weather"))
    reply = await call(client, "POST", "/inspect", json={"model": "m", "messages": HELLO, "tools": [WEATHER]})
    events = [json.loads(line[6:]) for line in reply.text.split("\n") if line]
    assert events[0]["text"] == engine.prompts[0]
    assert "".join(event["text"] for event in events if event["type"] == "Raw") == text
    assert {"Reasoning", "Text", "CallStart", "CallEnd", "Finish", "Usage"} <= {event["type"] for event in events}


async def test_a_failure_is_an_event_and_the_report_still_comes(client, engine):
    engine.writes("Half", drop=True, gap=0.005)
    reply = await call(client, "POST", "/inspect", json={"messages": HELLO})
    *_, error, report = [json.loads(line[6:]) for line in reply.text.split("\n") if line]
    assert (error["type"], report["type"], report["raw"]) == ("Error", "Report", "Half")


@pytest.mark.parametrize("kind", ["vllm", "llamacpp"])
async def test_a_quiet_stream_has_heartbeats_and_leaving_it_frees_the_engine(start, engine, caplog):
    caplog.set_level(logging.INFO, "thinkgate")
    script = engine.writes("a", hang=True)
    body = json.dumps({"messages": HELLO}).encode()
    async with connected(await start({"heartbeat": 0.02})) as (reader, writer):
        writer.write(b"POST /inspect HTTP/1.1\r\ncontent-length: %d\r\n\r\n%s" % (len(body), body))
        await script.started.wait()
        await asyncio.wait_for(reader.readuntil(b'"Heartbeat"'), 20)
    await asyncio.wait_for(script.hung_up.wait(), 20)

    async def is_logged_as_left():
        return '"status":499' in caplog.text

    await eventually(is_logged_as_left)


async def test_it_can_be_turned_off(start):
    client = await start({"inspector": False})
    assert [
        (await call(client, *route)).status_code
        for route in [("GET", "/"), ("GET", "/inspector/main.js"), ("POST", "/inspect")]
    ] == [404] * 3


@pytest.mark.parametrize("route", BODIES)
async def test_it_takes_a_body_of_any_api_with_another_model_and_leaves_no_trace(start, engine, route):
    client = await start({"traces": "all"})
    await call(client, "POST", route, json=BODIES[route] | {"store": False})
    reply = await call(client, "POST", "/inspect?model=m", json=BODIES[route] | {"model": "gpt-5"})
    prompt = json.loads(reply.text.split("\n")[0][6:])
    assert (prompt["route"], prompt["model"], prompt["text"]) == (route, "m", engine.prompts[0])
    await eventually(lambda: listed(client))
    assert len(await listed(client)) == 1


@pytest.mark.parametrize(
    ("body", "likely", "routes"),
    [
        ({"messages": HELLO}, "", [CHAT, MESSAGES]),
        ({"messages": HELLO}, MESSAGES, [MESSAGES, CHAT]),
        ({"messages": HELLO, "system": "Be brief."}, CHAT, [MESSAGES, None]),
        ({"messages": [{"role": "system", "content": "Be brief."}, *HELLO]}, MESSAGES, [CHAT, None]),
        (BODIES[CHAT], MESSAGES, [CHAT, None]),
        ({"input": "Hi"}, "/v1/responses/compact", ["/v1/responses/compact", None]),
    ],
)
async def test_a_refusal_says_which_api_the_body_was_taken_for(client, body, likely, routes):
    reply = await call(client, "POST", f"/inspect?likely_route={likely}", json=body | {"model": "gpt-5"})
    run = reply.json()["run"]
    assert reply.status_code == 404 and [run["route"], run.get("other_route")] == routes


async def test_a_key_inspects_only_its_own_models(start, engine):
    models = {name: {"upstream": engine.url, "template": str(CHATML)} for name in ("m", "other")}
    client = await start({"models": models, "api_keys": [{"name": "ann", "key": "anns", "models": ["m"]}]})
    replies = [
        await call(client, "POST", f"/inspect?model={name}", json={"messages": HELLO}, headers={"x-api-key": "anns"})
        for name in ("m", "other")
    ]
    assert [reply.status_code for reply in replies] == [200, 404]


async def listed(client):
    return (await call(client, "GET", "/traces")).json()["data"]
