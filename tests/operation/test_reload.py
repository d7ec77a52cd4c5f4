"""SIGHUP, in one process and with workers."""

import asyncio
import json
import os
import signal

import pytest

from tests.support.client import ask
from tests.support.samples import CHATML
from tests.support.servers import call, eventually, root_of, sdk, serving


@pytest.mark.parametrize("workers", [1, 2])
async def test_a_reload_changes_models_and_keys_cuts_no_stream_and_survives_a_bad_file(engine, tmp_path, workers):
    path, log, model = tmp_path / "config.yaml", tmp_path / "log", {"upstream": engine.url, "template": str(CHATML)}

    async def reload(text, expected):
        async def is_logged():
            return expected in log.read_text()

        path.write_text(text)
        os.kill(server.pid, signal.SIGHUP)
        await eventually(is_logged)

    async def all_serve_the_new():
        asking = (call(old, "GET", "/v1/models/new", headers={"authorization": "Bearer rotated"}) for _ in range(12))
        return {reply.status_code for reply in await asyncio.gather(*asking)} == {200}

    path.write_text(json.dumps({"models": {"m": model}, "api_keys": ["unused"]}))
    async with serving("--config", path, "--workers", workers, stderr=log) as (server, old):
        script = engine.writes(["tide "] * 10**3, gap=0.05)
        streaming = asyncio.create_task(ask(old, "chat-stream"))
        await script.started.wait()
        (tmp_path / "broken.jinja").write_text("{% if %}")
        await reload("modles: {}", "modles")
        await reload(json.dumps({"models": {"m": model}, "no_auth": True}), "the last API key")
        assert (await call(old, "GET", "/v1/models")).status_code == 401
        broken = {"models": {"m": model | {"template": "broken.jinja"}}, "api_keys": ["unused"]}
        await reload(json.dumps(broken), "broken.jinja")
        assert (await ask(old, "chat")).content == "Hello."
        await reload(json.dumps({"models": {"new": model}, "api_keys": ["rotated"], "heartbeat": 5}), "heartbeat")
        await eventually(all_serve_the_new)
        assert not streaming.done()
        script.gap = 0
        assert (await streaming).summary == ("", "tide " * 10**3, [], "stop")
        async with sdk(root_of(old), "rotated") as new:
            assert (await ask(new, "chat", model="new")).content == "Hello."
        assert (await call(old, "GET", "/v1/models", headers={"authorization": "Bearer unused"})).status_code == 401
    lines = [json.loads(line) for line in log.read_text().splitlines()]
    assert [line["level"] for line in lines if "failed" in line.get("message", "")] == ["error"] * 3
    assert server.poll() == 0


@pytest.mark.parametrize("workers", [1, 2])
async def test_a_removed_key_stops_working_whatever_becomes_of_the_models(engine, tmp_path, workers):
    path, log = tmp_path / "config.yaml", tmp_path / "log"
    held = []  # the connections of an engine that never answers

    def write(keys, **model):
        path.write_text(json.dumps({"models": {"m": {"upstream": engine.url} | model}, "api_keys": keys}))

    async def revoke(key, left, **model):
        async def is_refused():
            asking = (call(client, "GET", "/traces", headers={"authorization": f"Bearer {key}"}) for _ in range(8))
            return {reply.status_code for reply in await asyncio.gather(*asking)} == {401}

        write(left, **model)
        os.kill(server.pid, signal.SIGHUP)
        await eventually(is_refused)

    async def has_failed():
        return "failed on the models" in log.read_text()

    write(["unused", "bob", "cy"], template=str(CHATML))
    (tmp_path / "broken.jinja").write_text("{% if %}")
    async with (
        await asyncio.start_server(lambda _, writer: held.append(writer), "127.0.0.1", 0) as silent,
        serving("--config", path, "--workers", workers, stderr=log) as (server, client),
    ):
        await revoke("bob", ["unused", "cy"], upstream=f"http://127.0.0.1:{silent.sockets[0].getsockname()[1]}")
        await revoke("cy", ["unused"], template="broken.jinja")
        await eventually(has_failed)
        assert "Reloaded" not in log.read_text() and (await ask(client, "chat")).content == "Hello."
        for writer in held:
            writer.close()
