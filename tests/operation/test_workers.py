"""Several server processes."""

import asyncio
import json
import shutil
import signal
import sys

import certifi
import psutil
import pytest

from tests.support.client import ask
from tests.support.samples import CHATML, EXHAUSTIVE
from tests.support.servers import call, connected, eventually, program, serving

AFRESH = program(sys.executable, "-m", "thinkgate")


def workers_of(server):
    children = psutil.Process(server.pid).children()
    return [child for child in children if child.status() != "zombie" and "spawn_main" in " ".join(child.cmdline())]


@pytest.fixture
def serve(stack, engine, tmp_path):
    """Starts two workers, in front of `engine`, with a copy of the template that a test may change."""

    async def serve(env=None, model=None, **settings):
        template = shutil.copy(CHATML, tmp_path / "own.jinja")
        models = {"m": {"upstream": engine.url, "template": str(template)} | (model or {})}
        (tmp_path / "config.yaml").write_text(json.dumps({"models": models} | settings))
        log = stack.enter_context((tmp_path / "log").open("w"))
        flags = "--config", tmp_path / "config.yaml", "--workers", 2
        server, client = await stack.enter_async_context(serving(*flags, launch=AFRESH, stderr=log, env=env))
        return server, client, tmp_path / "log"

    return serve


async def logged(log, text, seconds=20):
    async def is_there():
        return text in log.read_text()

    await eventually(is_there, seconds)


async def chats_counted(client):
    lines = (await call(client, "GET", "/metrics")).text.splitlines()
    counts = [line for line in lines if line.startswith("thinkgate_requests_total") and "/v1/chat" in line]
    return sum(float(line.split()[-1]) for line in counts)


async def chat_afresh(client, times):
    """Each chat has a new connection, so any worker may take it."""
    body = {"messages": [{"role": "user", "content": "Hi"}]}
    for _ in range(times):
        assert (await call(client, "POST", "/v1/chat/completions", json=body)).status_code == 200


async def test_dead_workers_come_back_with_their_counts_and_the_template_that_was_loaded(serve, engine, tmp_path):
    server, client, log = await serve()
    await chat_afresh(client, 6)
    assert await chats_counted(client) == 6
    prompt = engine.prompts[-1]

    (tmp_path / "own.jinja").write_text("{% if %}")
    dead = workers_of(server)
    for worker in dead:
        worker.kill()
    for worker in dead:
        await logged(log, f"worker {worker.pid} died of signal 9")
    await chat_afresh(client, 3)
    assert engine.prompts[-1] == prompt
    assert await chats_counted(client) == 9


async def test_workers_need_no_temporary_folder(serve, tmp_path):
    (folder := tmp_path / "temporary").mkdir()
    _, client, _ = await serve(env={"TMPDIR": str(folder)})
    await chat_afresh(client, 4)
    assert await chats_counted(client) == 4
    assert not any(folder.iterdir())


async def test_the_parent_exits_if_no_worker_can_start(serve, tmp_path):
    authority = shutil.copy(certifi.where(), tmp_path / "ca.pem")
    server, _, log = await serve(model={"upstream": "https://127.0.0.1:1", "upstream_ca": str(authority)})
    authority.unlink()
    for worker in workers_of(server):
        worker.kill()
    assert await asyncio.to_thread(server.wait, 90) == 1
    *lines, last = log.read_text().splitlines()
    assert "no worker can start" in last
    assert any("ca.pem cannot be used" in json.loads(line).get("message", "") for line in lines)


async def test_while_workers_finish_the_port_is_closed_and_a_reload_is_ignored(serve, engine):
    server, client, _ = await serve()
    script = engine.writes(["tide "] * 40, gap=0.1)
    reply = asyncio.create_task(ask(client, "chat"))

    async def is_refused():
        try:
            async with connected(client):
                return False
        except ConnectionError:
            return True

    await script.started.wait()
    server.terminate()
    await eventually(is_refused)
    server.send_signal(signal.SIGHUP)
    assert (await reply).content.split() == ["tide"] * 40
    assert await asyncio.to_thread(server.wait, 30) == 0


@pytest.mark.skipif(not EXHAUSTIVE, reason="it waits for half a minute")
async def test_a_worker_is_killed_once_it_hangs_but_not_while_it_is_only_slow(serve):
    server, client, log = await serve(shutdown_grace=1)

    async def have_both_started():
        return all(worker.status() == "sleeping" and worker.cpu_percent(0.2) < 20 for worker in workers_of(server))

    await eventually(have_both_started)
    (hung := workers_of(server)[0]).suspend()
    await asyncio.sleep(7)
    assert hung in workers_of(server)
    await chat_afresh(client, 2)
    assert await chats_counted(client) == 2
    await logged(log, f"worker {hung.pid} died of signal 9", seconds=240)
    assert f"worker {hung.pid} hangs" in log.read_text()


@pytest.mark.skipif(not EXHAUSTIVE, reason="it waits for eleven seconds")
async def test_a_worker_that_hangs_does_not_block_the_shutdown(serve):
    server, _, log = await serve(shutdown_grace=1)
    (hung := workers_of(server)[0]).suspend()
    server.terminate()
    assert await asyncio.to_thread(server.wait, 60) == 0
    assert not hung.is_running()
    assert f"worker {hung.pid} has not stopped" in log.read_text()
