"""SmolLM2-135M on real engines.

LIVE_GGUF names its GGUF file, beside a folder of the same name with its files from the hub. llama-server must be on
the PATH.
"""

import json
import os
import re
import sys

import jsonschema
import openai
import pytest

from tests.support.client import WAYS, ask, every_way, followed_by
from tests.support.samples import CALLS, OSLO, WEATHER, tool
from tests.support.servers import free_port, gateway, llama_server, program, run, serving
from thinkgate.engines.llamacpp import LlamaCpp

pytestmark = [pytest.mark.live, pytest.mark.timeout(600)]

QUESTION = [{"role": "user", "content": "What is the weather in Oslo?"}]
CITY = {"enum": ["Oslo", "Lima"]}
FORECAST = tool("forecast", strict=True, city=CITY)
FORECAST["function"]["parameters"]["additionalProperties"] = False


@pytest.fixture(scope="module")
def llama():
    with llama_server(port := free_port()):
        yield f"http://127.0.0.1:{port}"


@pytest.fixture
async def client(llama):
    async with gateway(
        {"models": {"m": {"upstream": llama, "sampling": {"temperature": 0}}}, "store": "none"}
    ) as client:
        yield client


@pytest.fixture
def dictate(monkeypatch):
    """A grammar of one literal makes the real model write any text. A client's would bind only the answer."""
    own_body = LlamaCpp.body

    def dictate(text):
        async def body(self, job):
            return await own_body(self, job) | {"grammar": f"root ::= {json.dumps(text, ensure_ascii=False)}"}

        monkeypatch.setattr(LlamaCpp, "body", body)

    return dictate


@every_way
async def test_a_tool_loop_in_the_models_own_tokens(client, dictate, way):
    dictate(f"<think>\nSchön 🌊\n</think>\n\nLooking.\n{CALLS['hermes']}")
    first = await ask(client, way, QUESTION, tools=[WEATHER])
    assert first.summary == ("Schön 🌊", "Looking.", [OSLO], "tool_calls") and 0 < first.usage[2] < first.usage[1]
    dictate("Sunny.")
    second = await ask(client, way, QUESTION + followed_by(first, "sunny"), tools=[WEATHER])
    assert second.content == "Sunny." and second.usage[3] > first.usage[0] / 2  # the engine's prefix cache held


@every_way
@pytest.mark.parametrize(
    "choice", ["required", {"type": "function", "function": {"name": "forecast"}}], ids=["required", "named"]
)
async def test_a_forced_call_fits_its_schema(client, way, choice):
    tools = [FORECAST, tool("climate", strict=True, city=CITY)]
    tools[1]["function"]["parameters"]["additionalProperties"] = False
    answer = await ask(
        client, way, QUESTION, tools=tools, tool_choice=choice, parallel_tool_calls=False, max_tokens=100
    )
    ((name, arguments),) = answer.calls
    jsonschema.validate(arguments, FORECAST["function"]["parameters"])
    assert name in (("forecast", "climate") if choice == "required" else ("forecast",)) and answer.usage[0] > 50


@every_way
async def test_an_answer_fits_its_schema(client, way):
    schema = FORECAST["function"]["parameters"]
    wanted = {"type": "json_schema", "json_schema": {"name": "place", "schema": schema}}
    jsonschema.validate(
        json.loads((await ask(client, way, QUESTION, response_format=wanted, max_tokens=100)).content), schema
    )


async def test_stop_strings_and_logprobs(client, dictate):
    dictate("one two three four")
    reply = await client.chat.completions.create(model="m", messages=QUESTION, stop=" thr", logprobs=True)
    assert reply.choices[0].message.content == "one two" and reply.usage.prompt_tokens > 10
    assert "".join(entry.token for entry in reply.choices[0].logprobs.content).startswith("one two")


async def test_context_overflow(client):
    with pytest.raises(openai.BadRequestError, match="context_length_exceeded"):
        await ask(client, "chat-stream", [{"role": "user", "content": "word " * 3000}])


@pytest.mark.parametrize("engine_for", ["llama.cpp", "transformers"])
async def test_serve_local(engine_for):
    gguf = os.environ["LIVE_GGUF"]
    model = gguf if engine_for == "llama.cpp" else gguf.removesuffix(".gguf")
    question = [{"role": "user", "content": "What is the capital of France?"}]
    async with serving("--local", model, wait=400, launch=program(sys.executable, "-m", "thinkgate")) as (_, client):
        for way in WAYS:
            answer = await ask(client, way, question, model="default", temperature=0, max_tokens=30)
            assert "Paris" in answer.content and answer.usage[0] > 10


async def test_a_template_from_hugging_face():
    result = await run("check", "--template", "HuggingFaceTB/SmolLM3-3B")
    assert result.returncode == 0 and "format        hermes" in result.stdout, result.stderr


async def test_an_answer_fits_a_pattern_with_escapes(client):
    schema = tool("f", code={"type": "string", "pattern": r"^\d{3}-\w$"})["function"]["parameters"]
    wanted = {"type": "json_schema", "json_schema": {"name": "code", "schema": schema}}
    answer = await ask(client, "chat", QUESTION, response_format=wanted, max_tokens=100)
    assert re.fullmatch(r"\d{3}-\w", json.loads(answer.content)["code"])


@pytest.mark.parametrize("format", ["hermes", "qwen-xml", "gemma4", "pythonic", "deepseek-v32", "minimax-m3"])
async def test_the_engine_holds_the_model_to_a_grammar_in_a_format_that_it_never_saw(llama, format):
    model = {"upstream": llama, "parser": format, "reasoning": "none"}
    tools = [tool("forecast", strict=True, city=CITY, days={"type": "integer", "minimum": 1, "maximum": 9})]
    async with gateway({"models": {"m": model}, "store": "none"}) as client:
        options = {"tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 200, "temperature": 0}
        ((_, arguments),) = (await ask(client, "chat", QUESTION, tools=tools, **options)).calls
    jsonschema.validate(arguments, tools[0]["function"]["parameters"])
