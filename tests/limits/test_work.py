"""The work on a request is bounded, and what is long happens off the event loop."""

import json
from threading import current_thread, main_thread

import openai
import pytest

from tests.support.client import ask
from tests.support.samples import HELLO, WEATHER, tool
from tests.support.servers import call
from thinkgate.core import limits
from thinkgate.core.json import MAX_VALUES
from thinkgate.pipeline.generation import Generation

CHAT = "/v1/chat/completions"
CUBIC = "{% for a in messages %}{% for b in messages %}{% for c in messages %}{% endfor %}{% endfor %}{% endfor %}"


def exchanges(count):
    return [{"role": role, "content": "a"} for _ in range(count) for role in ("user", "assistant")] + HELLO


def history_with(arguments):
    calls = [{"id": f"c{at}", "function": {"name": "f", "arguments": text}} for at, text in enumerate(arguments)]
    return [*HELLO, {"role": "assistant", "tool_calls": calls}]


@pytest.fixture
def on_the_loop(monkeypatch):
    """For each request that was prepared, whether that happened on the event loop."""
    places, prepare = [], Generation.__init__

    def noted(*given):
        prepare(*given)
        places.append(current_thread() is main_thread())

    monkeypatch.setattr(Generation, "__init__", noted)
    return places


@pytest.fixture
async def slow_template(start, engine, tmp_path):
    (tmp_path / "slow.jinja").write_text(CUBIC + engine.template)
    return await start(template=str(tmp_path / "slow.jinja"))


async def test_a_small_request_that_a_template_is_slow_on_moves_off_the_loop(slow_template, on_the_loop):
    assert (await ask(slow_template, "chat", exchanges(40))).content == "Hello."
    assert on_the_loop == [False]


async def test_a_continued_message_with_many_choices_is_read_off_the_loop(client, on_the_loop):
    messages = [*HELLO, {"role": "assistant", "content": "<tool_call> " * 300}]
    await call(
        client, "POST", CHAT, json={"messages": messages, "tools": [WEATHER], "n": 16, "continue_final_message": True}
    )
    assert on_the_loop == [False]


async def test_a_request_that_is_too_slow_to_render_is_refused(slow_template, monkeypatch):
    monkeypatch.setattr(limits, "_LANES", [lane._replace(seconds=0.02) for lane in limits._LANES])
    with pytest.raises(openai.BadRequestError, match="Preparing this request takes more than"):
        await ask(slow_template, "chat", exchanges(500))


@pytest.mark.parametrize("path", [CHAT, "/v1/responses", "/v1/messages", "/v1/messages/count_tokens", "/v1/embeddings"])
async def test_a_body_of_too_many_values_is_refused_before_it_is_decoded(client, path):
    reply = await call(client, "POST", path, content=b'{"other": [' + b'{"a":0},' * (MAX_VALUES + 1))
    assert reply.status_code == 400 and "500,000 JSON values" in reply.text


async def test_punctuation_in_text_counts_for_no_values(client, engine):
    text = 'a\\", [{"\\\\' * MAX_VALUES
    reply = await client.chat.completions.create(model="m", messages=HELLO, user=text)
    assert reply.choices[0].message.content == "Hello."


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (lambda: {"messages": history_with([json.dumps({"a": [0] * 200_000})] * 3)}, "arguments of past calls"),
        (lambda: {"messages": HELLO, "tools": [tool(f"t{at}") for at in range(4097)]}, "4,096 tools"),
        (lambda: {"messages": HELLO, "guided_choice": ["a" * 600_000] * 2}, "1,000,000 characters"),
        (
            lambda: {"messages": [{"role": "user", "content": "\\ud83d 😀 cut \ud83d"}]},
            "ud83d at byte 68 is half of a surrogate",
        ),
        (lambda: {"messages": [{"role": "user", "content": "<" * 500_001}]}, "could begin a marker, 500,000 times"),
        (lambda: {"messages": HELLO, "logit_bias": {at: [] for at in range(1000)}}, "each bias must be a number"),
        (lambda: {"messages": HELLO, "user": "a" * 600_000, "n": 128}, "'n' is too large"),
        (lambda: {"input": [{"id": "a"}] * 10_001}, "10,000 stored items"),
        (lambda: {"input": HELLO * 50_001}, "50,000 items"),
    ],
)
async def test_each_refusal_names_its_cause(client, body, cause):
    fields = body()
    reply = await call(client, "POST", CHAT if "messages" in fields else "/v1/responses", content=json.dumps(fields))
    assert reply.status_code == 400 and cause in reply.text


async def test_hosted_tools_get_one_short_refusal_however_many(client):
    body = {"model": "m", "input": HELLO, "tools": [{"type": f"t{at}"} for at in range(500)]}
    reply = await call(client, "POST", "/v1/responses", json=body)
    assert reply.status_code == 400 and len(reply.text) < 500
