"""Several server processes."""

import asyncio
import sys

import psutil
import pytest

from tests.support.client import ask
from tests.support.samples import CHATML, EXHAUSTIVE
from tests.support.servers import eventually, program, serving

AFRESH = program(sys.executable, "-m", "thinkgate")


def workers_of(server):
    children = psutil.Process(server.pid).children()
    return [child for child in children if child.status() != "zombie" and "spawn_main" in " ".join(child.cmdline())]


@pytest.fixture
async def served(engine, tmp_path):
    with (tmp_path / "log").open("w") as log:
        flags = "--upstream", engine.url, "--template", CHATML, "--workers", 2
        async with serving(*flags, launch=AFRESH, stderr=log) as (server, client):
            yield server, client, tmp_path / "log"


async def test_a_worker_that_dies_is_logged_and_replaced(served):
    server, client, log = served
    (dead := workers_of(server)[0]).kill()

    async def is_replaced():
        return f"worker {dead.pid} died of signal 9" in log.read_text() and len(workers_of(server)) == 2

    await eventually(is_replaced)
    assert (await ask(client, "chat")).content == "Hello."


@pytest.mark.skipif(not EXHAUSTIVE, reason="it waits for seven seconds")
async def test_a_worker_that_gets_no_cpu_is_not_killed(served):
    (slow := workers_of(served[0])[0]).suspend()
    await asyncio.sleep(7)
    assert slow in workers_of(served[0])
    slow.resume()
