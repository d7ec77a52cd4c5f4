"""The engine that `--local` starts serves nobody but its gateway."""

import os
import sys

import httpx
import psutil
import pytest

from tests.support.client import ask
from tests.support.servers import program, serving

pytestmark = [pytest.mark.live, pytest.mark.timeout(600)]


@pytest.mark.parametrize("engine_for", ["llama.cpp", "transformers"])
async def test_only_the_gateway_can_use_its_engine(engine_for):
    model = os.environ["LIVE_GGUF"]
    if engine_for == "transformers":
        model = model.removesuffix(".gguf")
    async with serving("--local", model, wait=400, launch=program(sys.executable, "-m", "thinkgate")) as (
        server,
        client,
    ):
        assert (await ask(client, "chat", model="default", max_tokens=2)).content
        (port,) = [
            child.cmdline()[-1] for child in psutil.Process(server.pid).children() if "--port" in child.cmdline()
        ]
        async with httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", trust_env=False) as http:
            for headers in ({}, {"authorization": "Bearer unused"}):
                for path in ("/v1/completions", "/v1/chat/completions"):
                    assert (await http.post(path, json={"prompt": "Hi"}, headers=headers)).status_code == 401
