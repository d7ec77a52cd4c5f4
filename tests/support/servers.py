"""Runs the gateway in the test's own event loop, or as the command that a user runs."""

import asyncio
import os
import socket
import subprocess
import sys
import time
from contextlib import asynccontextmanager, contextmanager, suppress

import httpx
import openai
import uvicorn

from thinkgate.config.schema import Config
from thinkgate.server.app import create_app

COMMAND = [sys.executable, "-m", "thinkgate"]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def sdk(url, key="unused"):
    return openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0)


def root_of(client):
    return str(client.base_url).removesuffix("/v1/")


async def call(client, method, path, **options):
    """Plain HTTP, for what the SDK cannot send."""
    async with httpx.AsyncClient(base_url=root_of(client), trust_env=False, verify=False, timeout=30) as http:
        return await http.request(method, path, **options)


@asynccontextmanager
async def gateway(settings):
    app = create_app(Config.model_validate(settings))
    server = uvicorn.Server(uvicorn.Config(app, port=0, log_config=None, access_log=False, ws="none"))
    server.config.load()
    server.lifespan = server.config.lifespan_class(server.config)
    await server.startup()
    try:
        async with sdk(f"http://127.0.0.1:{server.servers[0].sockets[0].getsockname()[1]}") as client:
            yield client
    finally:
        await server.shutdown()


@contextmanager
def process(command, url, *, wait=60, **options):
    """A server, once its /health answers."""
    with subprocess.Popen(command, **options) as child:
        try:
            deadline = time.monotonic() + wait
            while not _is_up(url):
                assert child.poll() is None and time.monotonic() < deadline, f"{command} did not start"
                time.sleep(0.05)
            yield child
        finally:
            child.terminate()
            with suppress(subprocess.TimeoutExpired):
                child.wait(20)
            child.kill()


def _is_up(url):
    with suppress(httpx.HTTPError):
        return httpx.get(f"{url}/health", trust_env=False, verify=False).status_code == 200
    return False


@asynccontextmanager
async def serving(*flags, wait=60, env=None, **options):
    """`thinkgate serve`. It starts in a thread, since its engine may live in this loop."""
    port = free_port()
    url, command = f"http://127.0.0.1:{port}", [*COMMAND, "serve", "--port", str(port), *map(str, flags)]
    running = process(command, url, wait=wait, env=os.environ | (env or {}), **options)
    child = await asyncio.to_thread(running.__enter__)
    try:
        async with sdk(url) as client:
            yield child, client
    finally:
        await asyncio.to_thread(running.__exit__, None, None, None)


async def run(*arguments, stdin="", env=None):
    options = {
        "input": stdin,
        "capture_output": True,
        "encoding": "utf-8",
        "timeout": 120,
        "env": os.environ | (env or {}),
    }
    return await asyncio.to_thread(subprocess.run, [*COMMAND, *map(str, arguments)], **options)


async def eventually(condition):
    async with asyncio.timeout(20):
        while not await condition():
            await asyncio.sleep(0.05)
