"""Runs the gateway in the test's own event loop, or as the command that a user runs."""

import asyncio
import os
import socket
import subprocess
import tempfile
import time
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path

import httpx
import openai

from thinkgate.config.schema import Config
from thinkgate.server.gateway import Gateway
from thinkgate.server.listener import HttpServer

from .command import ForkedCommand


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def sdk(url, key="unused"):
    http = openai.DefaultAsyncHttpxClient(verify=False)  # loading the certificates would take longer than most tests
    return openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, http_client=http)


def root_of(client):
    return str(client.base_url).removesuffix("/v1/")


async def call(client, method, path, **options):
    """Plain HTTP, for what the SDK cannot send."""
    async with httpx.AsyncClient(base_url=root_of(client), trust_env=False, verify=False, timeout=30) as http:
        return await http.request(method, path, **options)


@asynccontextmanager
async def connected(client):
    """A bare connection, for what no HTTP client would do."""
    reader, writer = await asyncio.open_connection("127.0.0.1", client.base_url.port)
    try:
        yield reader, writer
    finally:
        writer.transport.abort()


@asynccontextmanager
async def gateway(settings):
    listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    server = HttpServer(own := Gateway(Config.model_validate(settings)), listener)
    await own.store.owners.adopt()  # all that start-up does besides is to ask the engines
    server.config.load()
    server.lifespan = server.config.lifespan_class(server.config)
    await server.startup()
    try:
        async with sdk(f"http://127.0.0.1:{listener.getsockname()[1]}") as client:
            yield client
    finally:
        # This is Server.shutdown without its fixed pauses.
        await server.stop_accepting()
        for connection in list(server.server_state.connections):
            connection.shutdown()
        await asyncio.gather(*server.server_state.tasks)
        await server.lifespan.shutdown()


@contextmanager
def running(child, url, *, wait=60, path="/health"):
    """A server's process, once that path answers. It is stopped afterwards."""
    try:
        deadline = time.monotonic() + wait
        while not _is_up(url + path):
            assert child.poll() is None and time.monotonic() < deadline, f"the server for {url} did not start"
            time.sleep(0.05)
        yield child
    finally:
        child.terminate()
        with suppress(subprocess.TimeoutExpired):
            child.wait(20)
        child.kill()
        child.wait()


def llama_server(port, *flags, gguf=None, context=2048):
    """The real llama-server with one slot, and by default with the model that LIVE_GGUF names."""
    flags += ("-m", gguf or os.environ["LIVE_GGUF"])
    flags += ("--host", "127.0.0.1", "--port", str(port), "-c", str(context), "-np", "1")
    child = subprocess.Popen(["llama-server", *flags], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    return running(child, f"http://127.0.0.1:{port}")


def _is_up(url):
    with suppress(httpx.HTTPError):
        return httpx.get(url, trust_env=False, verify=False).status_code == 200
    return False


@asynccontextmanager
async def serving(*flags, wait=60, env=None, launch=ForkedCommand, **options):
    """`thinkgate serve`. It is awaited in a thread, since its engine may live in this loop."""
    port = free_port()
    url, arguments = f"http://127.0.0.1:{port}", ["serve", "--port", str(port), *map(str, flags)]
    server = running(launch(arguments, env=os.environ | (env or {}), **options), url, wait=wait)
    child = await asyncio.to_thread(server.__enter__)
    try:
        async with sdk(url) as client:
            yield child, client
    finally:
        await asyncio.to_thread(server.__exit__, None, None, None)


def program(*command):
    """A `launch` for `serving` that starts the command afresh, as a shell would."""
    return lambda arguments, **options: subprocess.Popen([*command, *arguments], **options)


async def run(*arguments, stdin="", env=None):
    with tempfile.TemporaryDirectory() as folder:
        streams = [Path(folder, name) for name in ("in", "out", "err")]
        streams[0].write_text(stdin, encoding="utf-8")
        child = ForkedCommand(arguments, os.environ | (env or {}), *streams)
        status = await asyncio.to_thread(child.wait, 100)
        child.kill()
        return subprocess.CompletedProcess(arguments, status, *(path.read_text("utf-8") for path in streams[1:]))


async def eventually(condition, seconds=20):
    async with asyncio.timeout(seconds):
        while not await condition():
            await asyncio.sleep(0.05)
