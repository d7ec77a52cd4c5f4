"""The store beside a backup, on a full disk, in a full Redis and in a folder that it cannot use."""

import asyncio
import os
import socket
import sqlite3
import subprocess
import sys
from contextlib import asynccontextmanager, closing, suppress
from pathlib import Path

import openai
import pytest
import redis

from tests.support.samples import CHATML
from tests.support.servers import call, eventually, program, run, serving
from thinkgate.config.schema import StoreConfig, TraceConfig
from thinkgate.core.context import Owner
from thinkgate.store.records import StoreUnavailable
from thinkgate.store.responses import Store


async def say(client, text):
    return await client.responses.create(model="m", input=text)


@asynccontextmanager
async def store_at(url):
    store = Store(StoreConfig(url=str(url)), TraceConfig(keep="none"))
    try:
        yield store
    finally:
        await store.close()


async def test_a_backup_holds_up_nothing_and_deleted_text_goes_when_it_ends(start, tmp_path):
    path = tmp_path / "store" / "own.db"
    client = await start({"store": str(path), "traces": "all"})

    async def is_traced():
        return (await call(client, "GET", f"/traces/{private.id}")).is_success

    async def is_erased():
        # Another process reads the files, since closing one here would drop SQLite's locks on it.
        search = await asyncio.to_thread(subprocess.run, ["grep", "-rq", "PRIVATE", path.parent])
        return search.returncode == 1

    private = await say(client, "PRIVATE")
    await eventually(is_traced)
    with closing(sqlite3.connect(path)) as responses, closing(sqlite3.connect(f"{path}.traces")) as traces:
        for backup in (responses, traces):
            backup.execute("BEGIN")
            backup.execute("SELECT * FROM sqlite_master").fetchall()
        async with asyncio.timeout(8):  # less than one wait for a lock
            await client.responses.delete(private.id)
            await client.responses.delete((await say(client, "Hi")).id)
            other = await start({"store": {"url": str(path), "max_mb": 0.001}})  # It sweeps after each response.
            assert [(await say(other, "Hi")).status for _ in range(2)] == ["completed"] * 2
        assert not await is_erased()
        responses.rollback()
        traces.rollback()
        await eventually(is_erased)


@pytest.fixture
def small_disk(tmp_path):
    """A command that runs its arguments with a disk of 24 MB at `tmp_path / "disk"`, which no other process has."""
    (tmp_path / "disk").mkdir()
    mount = 'mount -t tmpfs -o size=24m tmpfs "$0" && exec "$@"'
    command = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c", mount, str(tmp_path / "disk")]
    with suppress(FileNotFoundError):
        if subprocess.run([*command, "true"], capture_output=True).returncode == 0:
            return command
    pytest.skip("this system cannot give a process a disk of its own")


def fill_disk(filler):
    with suppress(OSError), filler.open("ab", buffering=0) as file:
        for _ in range(10_000):
            file.write(bytes(4096))


async def test_a_full_disk_refuses_new_responses_and_still_deletes(engine, small_disk, tmp_path):
    path = tmp_path / "disk" / "own.db"
    flags = ("--upstream", engine.url, "--template", CHATML, "--store", path, "--traces", "all")
    launch = program(*small_disk, sys.executable, "-m", "thinkgate")
    with (tmp_path / "log").open("wb") as log:
        async with serving(*flags, launch=launch, stdout=log, stderr=log) as (gateway, client):
            disk = Path(f"/proc/{gateway.pid}/root{path.parent}")
            stored = [await say(client, f"PRIVATE{n} " + os.urandom(100_000).hex()) for n in range(3)]

            async def is_traced():
                return (await call(client, "GET", f"/traces/{stored[-1].id}")).is_success

            await eventually(is_traced)
            fill_disk(disk / "filler")
            for _ in range(2):
                with pytest.raises(openai.APIStatusError) as failure:
                    await say(client, os.urandom(100_000).hex())
                assert failure.value.code == "store_unavailable" and str(tmp_path) not in failure.value.message
            assert len(engine.prompts) == 4  # Only the first refusal cost a generation.

            for n, response in enumerate(stored):
                fill_disk(disk / "filler")
                assert await client.responses.retrieve(response.id) == response
                await client.responses.delete(response.id)
                assert not any(f"PRIVATE{n}".encode() in file.read_bytes() for file in disk.iterdir())
            (disk / "filler").unlink()
            assert (await say(client, "Hi")).status == "completed"
    assert f"{path}: database or disk is full" in (tmp_path / "log").read_text()


def limit_memory(server, limit):
    with redis.Redis.from_url(server.url) as connection:
        connection.config_set("maxmemory", limit)


async def test_a_full_redis_still_reads_and_deletes(start, redis_server):
    client = await start({"store": redis_server.url, "traces": "all", "api_keys": [{"name": "ann", "key": "unused"}]})
    response = await client.responses.create(model="m", input="Hi", instructions="Long. " * 500)
    limit_memory(redis_server, 1)
    with pytest.raises(openai.APIStatusError, match="store is unavailable"):
        await say(client, "Hi")
    assert await client.responses.retrieve(response.id) == response
    await client.responses.delete(response.id)
    with pytest.raises(openai.NotFoundError):
        await client.responses.retrieve(response.id)
    limit_memory(redis_server, 0)
    assert (await say(client, "Hi")).status == "completed"


async def test_a_store_that_works_or_is_off_has_no_trouble(url):
    async with store_at(url) as working, store_at("none") as off:
        assert [await store.trouble() for store in (working, working, off)] == ["", "", ""]


async def test_trouble_lasts_as_long_as_redis_is_away(redis_server):
    async with store_at(redis_server.url) as store:
        assert await store.trouble() == ""
        redis_server.stop()
        assert (await store.trouble()).startswith(f"{redis_server.url}: ")
        redis_server.start()
        assert await store.trouble() == ""


async def test_trouble_lasts_from_a_failed_write_until_there_is_room(redis_server):
    async with store_at(redis_server.url) as store:
        assert await store.trouble() == ""
        limit_memory(redis_server, 1)
        with pytest.raises(StoreUnavailable):
            await store.save(Owner("anyone"), [], 0, {"id": "resp_1", "output": []})
        assert all(["maxmemory" in await store.trouble() for _ in range(2)])
        limit_memory(redis_server, 0)
        assert await store.trouble() == ""


async def test_a_silent_redis_is_trouble_that_shows_no_password(monkeypatch):
    monkeypatch.setattr("thinkgate.store.health._PATIENCE", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        async with store_at(f"redis://ann:secret@{address}/0?password=secret") as store:
            assert await store.trouble() == f"redis://{address}/0: no answer in 0.1 s"


async def test_only_the_operator_is_told_the_path_of_a_store_that_cannot_be_made(engine, tmp_path):
    (tmp_path / "data").touch()  # Unlike a folder's mode, this stops root too.
    folder = tmp_path / "data" / "thinkgate"
    flags = ("--upstream", engine.url, "--template", CHATML, "--store", folder / "own.db")
    async with serving(*flags, stderr=tmp_path / "log") as (_, client):
        assert f"the store is unavailable: {folder}: Not a directory" in (tmp_path / "log").read_text()
        refusal = await call(client, "POST", "/v1/responses", json={"input": "Hi"})
    assert refusal.status_code == 503 and "log says why" in refusal.text and str(tmp_path) not in refusal.text


async def test_the_trace_command_says_why_it_cannot_read_the_store(redis_server):
    redis_server.stop()
    result = await run("trace", "req_1", "--store", redis_server.url)
    redis_server.start()
    assert result.returncode == 1 and redis_server.url in result.stderr
