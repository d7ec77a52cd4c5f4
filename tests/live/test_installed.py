"""A plain install in the virtual environment that INSTALLED names, used from outside the checkout."""

import os
from pathlib import Path

import openai
import pytest

from tests.support.client import WAYS, ask
from tests.support.samples import CALLS, CHATML, OSLO, WEATHER
from tests.support.servers import call, program, serving

pytestmark = pytest.mark.installed


@pytest.fixture
def serve(stack, engine, tmp_path):
    async def serve(*flags):
        options = {"launch": program(Path(os.environ["INSTALLED"], "bin", "thinkgate")), "cwd": tmp_path}
        server = serving("--upstream", engine.url, "--template", CHATML, *flags, **options)
        return (await stack.enter_async_context(server))[1]

    return serve


async def test_it_serves(serve, engine):
    client = await serve("--workers", 2)
    for way in WAYS:
        engine.writes(CALLS["hermes"])
        assert (await ask(client, way, tools=[WEATHER])).calls == [OSLO]
    engine.drops_constraints = True
    engine.writes("[]")
    with pytest.raises(openai.InternalServerError, match="does not fit its schema"):
        await ask(client, "chat", response_format={"type": "json_object"}, enable_thinking=False)
    assert (await call(client, "POST", "/v1/responses", content=b"{")).json()["error"]["code"] == "invalid_json"
    assert "inspector" in (await call(client, "GET", "/")).text
    assert "thinkgate_requests_total" in (await call(client, "GET", "/metrics")).text


def is_installed(name):
    return any(Path(os.environ["INSTALLED"]).glob(f"lib/*/site-packages/{name}"))


async def test_it_stores_in_redis(serve, redis_server):
    if not is_installed("redis"):
        pytest.skip("this install has no redis extra")
    client = await serve("--store", redis_server.url)
    response = await client.responses.create(model="m", input="Hi")
    assert (await client.responses.retrieve(response.id)).output_text == "Hello."


def test_it_brings_no_model_libraries():
    assert [name for name in ("fastapi", "torch", "transformers") if is_installed(name)] == ["fastapi"]
