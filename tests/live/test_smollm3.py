"""The real SmolLM3-3B. Start it with `make run`, then: make test FLAGS="-m smollm3 -s"."""

import os

import pytest

from tests.support.client import ask, every_way, followed_by
from tests.support.samples import tool
from tests.support.servers import sdk

pytestmark = [pytest.mark.smollm3, pytest.mark.timeout(1800)]
SETTINGS = {"model": "default", "temperature": 0}


@pytest.fixture
async def client():
    async with sdk(os.environ.get("LIVE_GATEWAY", "http://127.0.0.1:8080")) as client:
        yield client.with_options(timeout=1800)


@every_way
async def test_it_thinks_and_answers(client, way):
    messages = [{"role": "system", "content": "Be very brief."}, {"role": "user", "content": "What is 2 + 3?"}]
    answer = await ask(client, way, messages, thinking_budget=60, max_tokens=150, **SETTINGS)
    print(way, answer.summary, answer.usage)
    assert answer.reasoning and "5" in answer.content and answer.finish == "stop"
    assert "think>" not in answer.reasoning + answer.content


@every_way
async def test_it_finishes_a_tool_loop(client, way):
    messages = [{"role": "user", "content": "What is the weather in Paris?"}]
    options = SETTINGS | {"tools": [tool("get_weather", city="string")], "reasoning_effort": "none", "max_tokens": 80}
    first = await ask(client, way, messages, **options)
    assert first.calls == [("get_weather", {"city": "Paris"})]
    second = await ask(client, way, messages + followed_by(first, '{"celsius": 18}'), **options)
    print(way, first.summary, second.summary)
    assert "18" in second.content and not second.calls
