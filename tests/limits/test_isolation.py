"""The child processes are shared fairly, kept where they can be, and replaced when they do not answer."""

import asyncio
import os
import signal
import sys
from functools import partial

import psutil
import pytest

from tests.support.servers import eventually
from thinkgate.core import isolation
from thinkgate.core.context import enter_request
from thinkgate.core.errors import ApiError
from thinkgate.core.isolation import isolated
from thinkgate.pipeline.schemas import json_error

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="it has neither timers of CPU time nor SIGSTOP")

LARGE = 100_000
ENDLESS_TEXT = '"' + "a" * 60 + '!"'
BACKTRACKING = {"pattern": "^(a|aa)+$"}
SPIN = "import time\nstart = time.process_time()\nwhile time.process_time() < start + 0.1: pass"


def script(source):
    return partial(exec, source, {})


def as_owner(name, work, size=0):
    async def run():
        enter_request("id", b"", name)
        return await isolated(work, "Work", size)

    return asyncio.create_task(run())


@pytest.fixture
def little_time(monkeypatch):
    monkeypatch.setattr(isolation, "_QUICK_SECONDS", 0.02)
    monkeypatch.setattr(isolation, "_SLOW_SECONDS", 0.02)


@pytest.mark.parametrize("size", [0, LARGE], ids=["quick", "large"])
async def test_one_owner_cannot_fill_a_lane(monkeypatch, size):
    monkeypatch.setattr(isolation, "_START_SECONDS", 100)
    bobs = [as_owner("bob", script("import time; time.sleep(100)"), size) for _ in range(8)]
    await asyncio.wait_for(as_owner("ann", os.getpid, size), 20)
    assert not any(task.done() for task in bobs)
    for task in bobs:
        task.cancel()
    await asyncio.wait(bobs)


async def test_the_slow_lane_has_room_for_another_owner_and_holds_up_no_other_lane(monkeypatch, tmp_path):
    monkeypatch.setattr(isolation, "_QUICK_SECONDS", 0.01)
    monkeypatch.setattr(isolation, "_START_SECONDS", 100)
    mark = tmp_path / "slow"
    bobs = [as_owner("bob", script(f"{SPIN}\nopen({str(mark)!r}, 'w')\ntime.sleep(100)")) for _ in range(3)]

    async def is_in_the_slow_lane():
        return mark.exists()

    await eventually(is_in_the_slow_lane)
    async with asyncio.timeout(20):
        await as_owner("ann", script(SPIN))
        await as_owner("bob", os.getpid)
        await as_owner("bob", os.getpid, LARGE)
    assert not any(task.done() for task in bobs)
    for task in bobs:
        task.cancel()
    await asyncio.wait(bobs)


async def test_work_gets_the_time_that_its_size_earns_at_once(little_time, tmp_path):
    for size in (50_000, LARGE):
        tries = tmp_path / str(size)
        await isolated(script(f"with open({str(tries)!r}, 'a') as file: file.write('x')\n{SPIN}"), "Work", size)
        assert tries.read_text() == "x"


async def test_an_endless_pattern_gets_no_verdict_and_costs_no_process(little_time):
    process = await isolated(os.getpid, "Work")
    many = f"[{','.join([ENDLESS_TEXT] * 100)}]"
    for text, schema in [(ENDLESS_TEXT, {"not": BACKTRACKING}), (many, {"contains": BACKTRACKING})]:
        with pytest.raises(ApiError, match="takes more than"):
            await isolated(partial(json_error, text, schema), "Work")
    assert await isolated(os.getpid, "Work") == process


async def test_work_that_ignores_its_interruption_gives_no_result(little_time):
    caught = "try:\n    while True: pass\nexcept BaseException: pass\n"
    for source in (caught, caught + "while True: pass"):
        with pytest.raises(ApiError, match="takes more than"):
            await isolated(script(source), "Work", 1)


async def test_a_stopped_process_is_replaced(little_time, monkeypatch):
    stopped = await isolated(os.getpid, "Work")
    os.kill(stopped, signal.SIGSTOP)
    monkeypatch.setattr(isolation, "_START_SECONDS", 0.5)
    monkeypatch.setattr(isolation, "_WAIT_FACTORS", (1, 40))
    assert await asyncio.wait_for(isolated(os.getpid, "Work"), 20) != stopped
    assert not psutil.pid_exists(stopped)
