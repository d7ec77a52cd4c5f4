"""Keys, limits, logs, metrics and shutdown."""

import asyncio
import json
import logging
import sys
from threading import current_thread, main_thread

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.client import ask
from tests.support.samples import CALLS, CHATML, HELLO, WEATHER, tool
from tests.support.servers import call, eventually, free_port, gateway, program, root_of, sdk, serving
from thinkgate.templates.template import Template


async def metric(client, name, **labels):
    families = text_string_to_metric_families((await call(client, "GET", "/metrics")).text)
    samples = [sample for family in families for sample in family.samples if sample.name == f"thinkgate_{name}"]
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


async def test_every_route_but_the_probes_and_the_page_needs_a_key(start):
    stranger = await start({"api_keys": ["one", "two"]})
    statuses = {
        path: (await call(stranger, "GET", path)).status_code
        for path in ("/health", "/ready", "/", "/metrics", "/v1/models")
    }
    assert list(statuses.values()) == [200, 200, 200, 401, 401]
    assert (await call(stranger, "POST", "/inspect", json={})).status_code == 401
    assert (await call(stranger, "GET", "/ready")).json() == {"ready": True}
    with pytest.raises(openai.AuthenticationError):
        await ask(stranger, "chat")
    async with sdk(root_of(stranger), "two") as known:
        assert (await ask(known, "chat")).content == "Hello."


async def test_cors_is_off_unless_configured(start):
    preflight = {"origin": "http://app.test", "access-control-request-method": "POST"}
    for settings, allowed in [
        ({}, None),
        ({"cors_origins": ["http://app.test"], "api_keys": ["k"]}, "http://app.test"),
    ]:
        reply = await call(await start(settings), "OPTIONS", "/v1/chat/completions", headers=preflight)
        assert reply.headers.get("access-control-allow-origin") == allowed


async def test_the_cap_on_concurrent_requests(start, engine):
    client, script = await start({"limits": {"concurrent_requests": 1}}), engine.writes("a", hang=True)
    async with await client.chat.completions.create(model="m", messages=HELLO, stream=True):
        with pytest.raises(openai.RateLimitError) as refusal:
            await ask(client, "chat")
        assert refusal.value.response.headers["retry-after"] == "1" and await metric(client, "open_streams") == 1
    await script.hung_up.wait()
    assert (await ask(client, "chat")).content == "Hello."


async def test_one_log_line_with_the_headers_id_and_no_secrets(start, caplog):
    caplog.set_level(logging.DEBUG, "thinkgate")
    client = await start({"api_keys": ["unused"]})
    reply = await client.chat.completions.with_raw_response.create(
        model="m", messages=[{"role": "user", "content": "PRIVATE"}]
    )
    (line,) = (json.loads(record.message) for record in caplog.records if record.name == "thinkgate.requests")
    assert (line["id"], line["status"], line["model"], line["tokens"]["answer"]) == (
        reply.headers["x-request-id"],
        200,
        "m",
        2,
    )
    assert "PRIVATE" not in caplog.text and "unused" not in caplog.text


async def test_metrics_count_what_happened(client, engine):
    engine.writes(["<think>", "a", "</think>", "b"])
    engine.writes(CALLS["hermes"][:-20], finish="length")
    engine.writes(CALLS["hermes"].replace("2}", "}"))
    engine.writes("Half", drop=True, gap=0.01)
    for _ in range(3):
        await ask(client, "chat", tools=[WEATHER])
    with pytest.raises(openai.APIError):
        await ask(client, "responses-stream")
    assert await metric(client, "requests_total", route="/v1/chat/completions", model="m", status="200") == 3
    assert await metric(client, "requests_total", route="/v1/responses", status="502") == 1
    assert await metric(client, "tokens_total", kind="reasoning") == 3
    assert [await metric(client, "failed_tool_calls_total", reason=reason) for reason in ("cut", "malformed")] == [1, 1]
    assert (await metric(client, "time_to_first_token_seconds_count"), await metric(client, "open_streams")) == (4, 0)


async def test_metrics_and_stored_responses_are_shared_by_workers(engine):
    afresh = program(sys.executable, "-m", "thinkgate")
    async with serving("--upstream", engine.url, "--template", CHATML, "--workers", 2, launch=afresh) as (_, client):
        body = {"model": "m", "input": "Hi"}
        replies = await asyncio.gather(*(call(client, "POST", "/v1/responses", json=body) for _ in range(30)))
        fetched = await asyncio.gather(
            *(call(client, "GET", f"/v1/responses/{reply.json()['id']}") for reply in replies)
        )
        assert {reply.status_code for reply in fetched} == {200}

        async def all_agree():
            counts = await asyncio.gather(*(metric(client, "requests_total", model="m") for _ in range(8)))
            return set(counts) == {30}

        await eventually(all_agree)


async def test_run_as_a_module_it_can_start_the_process_that_checks_schemas(engine):
    engine.always_writes("{}")
    afresh = program(sys.executable, "-m", "thinkgate")
    async with serving("--upstream", engine.url, "--template", CHATML, launch=afresh) as (_, client):
        assert (await ask(client, "chat", response_format={"type": "json_object"})).content == "{}"


async def test_sigterm_lets_a_stream_finish_and_fails_one_that_outlasts_the_grace(engine, tmp_path):
    config = {"models": {"m": {"upstream": engine.url, "template": str(CHATML)}}, "shutdown_grace": 2}
    (tmp_path / "config.yaml").write_text(json.dumps(config))
    async with serving("--config", tmp_path / "config.yaml", stderr=tmp_path / "log") as (server, client):
        inspected = []
        for options in ({"gap": 0.1}, {"hang": True}):
            script = engine.writes("one two three four", **options)
            inspected.append(asyncio.create_task(call(client, "POST", "/inspect", json={"messages": HELLO})))
            await script.started.wait()
        asking = []
        for options in ({"gap": 0.1}, {"hang": True}):
            script = engine.writes("one two three four", **options)
            asking.append(asyncio.create_task(ask(client, "chat-stream")))
            await script.started.wait()
        await call(client, "GET", "/a\u2028b\x85c潮")
        server.terminate()
        assert (await asking[0]).summary == ("", "one two three four", [], "stop")
        with pytest.raises(openai.APIError, match="shutting down"):
            await asking[1]
        assert ['"Report"' in (await reply).text for reply in inspected] == [True, False]
        assert await asyncio.to_thread(server.wait, 20) == 0
    lines = [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()]
    assert [line["status"] for line in lines if line.get("path") == "/inspect"] == [200, 503]
    assert any(line.get("path") == "/a\u2028b\x85c潮" for line in lines), "a path has broken a line of the log"


@pytest.mark.parametrize("path", ["/v1/responses/resp_1", "/responses/resp_1"])
async def test_a_route_has_one_name_in_the_metrics_and_lists_all_its_methods(client, path):
    refusal = await call(client, "PUT", path)
    assert (refusal.status_code, refusal.headers["allow"]) == (405, "DELETE, GET, HEAD")
    assert refusal.json()["error"]["message"] == f"Method Not Allowed: PUT {path}"
    assert (await call(client, "HEAD", path)).status_code == 404
    assert await metric(client, "requests_total", route="/v1/responses/{response_id}") == 2
    await call(client, "GET", "/openapi.json")
    assert await metric(client, "requests_total", route="other") == 0


async def test_a_fault_in_the_gateway_is_a_500_in_the_shape_of_its_api(client, monkeypatch, caplog):
    monkeypatch.setattr("thinkgate.server.generate.decode_body", lambda *_: 1 / 0)
    reply = await call(client, "POST", "/v1/messages", json={"messages": HELLO})
    assert (reply.status_code, reply.json()["error"]["type"]) == (500, "api_error")
    assert reply.headers["request-id"] in reply.json()["error"]["message"]
    assert [record.name for record in caplog.records if record.exc_info] == ["thinkgate"]


async def test_an_engine_of_every_model_that_is_down_hides_no_named_model_and_is_not_ready(engine):
    models = {
        "m": {"upstream": engine.url, "template": str(CHATML)},
        "*": {"upstream": f"http://127.0.0.1:{free_port()}"},
    }
    async with gateway({"models": models, "store": "none"}) as client:
        assert [model.id async for model in client.models.list()] == ["m"]
        ready = await call(client, "GET", "/ready")
    assert ready.status_code == 503 and "cannot be reached" in ready.json()["models"]["*"]


@pytest.mark.parametrize("way", ["chat", "responses"])
async def test_one_large_tool_is_rendered_off_the_event_loop(client, monkeypatch, way):
    threads, own_render = [], Template.render
    await ask(client, way)
    monkeypatch.setattr(Template, "render", lambda *given: threads.append(current_thread()) or own_render(*given))
    for size in (10, 200_000):
        await ask(client, way, tools=[tool("f", text={"description": "x" * size})])
    assert [thread is main_thread() for thread in threads] == [True, False]
