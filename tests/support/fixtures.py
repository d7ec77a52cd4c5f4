"""The fixtures that all tests share."""

import os
import pickle
import shutil
import socket
import subprocess
import time
from contextlib import AsyncExitStack, suppress

import pytest
from anyio import to_process
from hypothesis import HealthCheck, settings

from tests.support.engine import StandIn
from tests.support.habits import BOS
from tests.support.samples import CHATML, EXHAUSTIVE
from tests.support.servers import free_port, gateway

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40 if EXHAUSTIVE else 8,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def own_surroundings(monkeypatch, tmp_path):
    """No test touches the user's store or settings, and no client reports home."""
    for name in [name for name in os.environ if name.startswith("THINKGATE_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("THINKGATE_STORE", str(tmp_path / "responses.db"))
    for name, value in {
        "OPENAI_AGENTS_DISABLE_TRACING": "1",
        "LANGSMITH_TRACING": "false",
        "OTEL_SDK_DISABLED": "true",
        "PYDANTIC_AI_NO_VERSION_CHECK": "1",
        "PYDANTIC_AI_NO_BANNER": "1",
        "DO_NOT_TRACK": "1",
    }.items():
        monkeypatch.setenv(name, value)


@pytest.fixture(autouse=True)
def schemas_in_this_process(request, monkeypatch):
    """A child process takes longer to start than most tests to run, so only those of the limits always have one.

    The work and its result are still pickled, as they are on their way to the child and back.
    """

    async def run_here(_, work, seconds, **options):
        result = pickle.loads(pickle.dumps(work))()
        return pickle.loads(pickle.dumps(result))

    if not (EXHAUSTIVE or request.path.parent.name in ("limits", "live")):
        monkeypatch.setattr(to_process, "run_sync", run_here)


@pytest.fixture
async def stack():
    async with AsyncExitStack() as stack:
        yield stack


@pytest.fixture
def kind():
    return "vllm"


@pytest.fixture
async def engine(stack, kind):
    return await stack.enter_async_context(StandIn(kind, CHATML.read_text()))


@pytest.fixture
def start(stack, engine, tmp_path):
    """Starts a gateway whose model `m` is in front of `engine`, and gives an SDK client."""

    async def start(settings=None, **model):
        own = {"upstream": engine.url, "template": str(CHATML), "template_kwargs": {"bos_token": BOS}} | model
        config = {"models": {"m": own}, "store": str(tmp_path / "responses.db")} | (settings or {})
        return await stack.enter_async_context(gateway(config))

    return start


@pytest.fixture
def every_model(stack, engine):
    """As `start`, for a gateway that serves whatever `engine` lists."""

    async def start(**model):
        own = {"upstream": engine.url, "template": str(CHATML)} | model
        return await stack.enter_async_context(gateway({"models": {"*": own}, "store": "none"}))

    return start


@pytest.fixture
async def client(start):
    return await start()


class RedisServer:
    def __init__(self, folder):
        self.port, self.folder = free_port(), folder
        self.url = f"redis://127.0.0.1:{self.port}"

    def start(self):
        command = ["redis-server", "--bind", "127.0.0.1", "--port", str(self.port), "--dir", self.folder, "--save", ""]
        self.process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        for _ in range(400):
            with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
                return
            time.sleep(0.025)
        raise AssertionError("redis-server did not start")

    def stop(self):
        self.process.kill()
        self.process.wait()


@pytest.fixture
def redis_server(tmp_path):
    if not shutil.which("redis-server"):
        pytest.skip("redis-server is not on the PATH")
    server = RedisServer(tmp_path)
    server.start()
    yield server
    server.stop()


@pytest.fixture(params=["sqlite", "redis"])
def url(request, tmp_path):
    """That of a store of each kind."""
    return request.getfixturevalue("redis_server").url if request.param == "redis" else str(tmp_path / "own.db")
