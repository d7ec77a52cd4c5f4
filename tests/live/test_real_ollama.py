"""The real Ollama, with granite-4.0-350m and SmolVLM.

`ollama` must be on the PATH. LIVE_TOOLS_GGUF names granite's file, and LIVE_VISION_GGUF the other's.
"""

import json
import os
import subprocess
from pathlib import Path

import httpx
import openai
import pytest

from tests.support.client import ask, followed_by
from tests.support.pictures import data_url, disc, looking_at
from tests.support.samples import tool
from tests.support.servers import free_port, running, serving

pytestmark = [pytest.mark.live, pytest.mark.timeout(600)]

QUESTION = [{"role": "user", "content": "What is the weather in Oslo?"}]
WEATHER = tool("get_weather", city="string")
GRANITE = {"model": "granite", "temperature": 0}


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    home, address = tmp_path_factory.mktemp("ollama"), f"127.0.0.1:{free_port()}"
    env = os.environ | {"HOME": str(home), "OLLAMA_HOST": address, "OLLAMA_MODELS": str(home), "OLLAMA_NO_CLOUD": "1"}
    quiet = {"env": env, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    vision = Path(os.environ["LIVE_VISION_GGUF"])
    files = {"granite": [os.environ["LIVE_TOOLS_GGUF"]], "sees": [vision, vision.with_name(f"mmproj-{vision.name}")]}
    with running(subprocess.Popen(["ollama", "serve"], **quiet), f"http://{address}", path="/"):
        for name, paths in files.items():
            (home / "Modelfile").write_text("".join(f"FROM {path}\n" for path in paths))
            subprocess.run(["ollama", "create", name, "-f", home / "Modelfile"], check=True, **quiet)
        yield f"http://{address}"


@pytest.fixture
async def client(ollama):
    async with serving("--upstream", ollama) as (_, client):
        yield client.with_options(timeout=300)


async def test_a_streamed_tool_loop_with_nothing_but_its_address(client):
    first = await ask(client, "chat-stream", QUESTION, tools=[WEATHER], **GRANITE)
    assert first.calls == [("get_weather", {"city": "Oslo"})] and first.finish == "tool_calls"
    messages = QUESTION + followed_by(first, "Sunny, 23 degrees")
    second = await ask(client, "chat-stream", messages, tools=[WEATHER], **GRANITE)
    assert "23" in second.content and second.finish == "stop" and second.usage[0] > first.usage[0] > 100


async def test_a_forced_call_and_an_answer_under_a_schema_that_would_crash_it(client):
    forced = await ask(client, "responses-stream", QUESTION, tools=[WEATHER], tool_choice="required", **GRANITE)
    assert forced.calls == [("get_weather", {"city": "Oslo"})] and forced.usage[0] > 100
    city = {"type": "string", "pattern": r"^(?:\w+)$", "maxLength": 100_000}
    schema = {"type": "object", "properties": {"city": city}, "required": ["city"], "additionalProperties": False}
    wanted = {"type": "json_schema", "json_schema": {"name": "place", "schema": schema}}
    answer = await ask(client, "chat", QUESTION, response_format=wanted, max_tokens=40, **GRANITE)
    assert json.loads(answer.content) == {"city": "Oslo"}


async def test_a_long_prompt_is_never_cut_in_silence(client):
    with pytest.raises(openai.BadRequestError, match=r"context_length_exceeded.*4096 tokens"):
        await ask(client, "chat-stream", [{"role": "user", "content": "word " * 5000}], **GRANITE)


async def test_logprobs_have_the_bytes_of_a_split_character(client):
    messages = [{"role": "user", "content": "Waves?"}, {"role": "assistant", "content": "🌊🌊🌊🌊🌊"}]
    more = {"max_tokens": 6, "logprobs": True, "top_logprobs": 2, "extra_body": {"continue_final_message": True}}
    [choice] = (await client.chat.completions.create(messages=messages, **more, **GRANITE)).choices
    spelt = b"".join(bytes(entry.bytes) for entry in choice.logprobs.content)
    assert "🌊" in choice.message.content and spelt.decode() == choice.message.content


async def test_a_reply_that_it_breaks_off_for_repeats_is_cut(client):
    messages = [{"role": "user", "content": "Zeros."}, {"role": "assistant", "content": "0" * 300}]
    answer = await ask(client, "chat", messages, continue_final_message=True, repetition_penalty=1, **GRANITE)
    assert answer.finish == "length" and answer.usage[0] > 100 and 30 <= answer.usage[1] < 40


async def test_a_client_that_leaves_frees_the_model(client, ollama):
    story = [{"role": "user", "content": "Count from 1 to 3000, with commas."}]
    stream = await client.chat.completions.create(messages=story, stream=True, **GRANITE)
    await anext(stream)
    await stream.close()
    body = {"model": "granite", "prompt": "a", "raw": True, "stream": False, "options": {"num_predict": 1}}
    async with httpx.AsyncClient(trust_env=False, timeout=30) as http:  # It has one slot, and the count takes minutes.
        assert (await http.post(f"{ollama}/api/generate", json=body)).json()["done"]


async def test_an_image_is_shown_only_to_a_model_that_sees(client):
    red = looking_at(data_url(disc((224, 0, 0), 128)), question="What colour is the circle?")
    assert "red" in (await ask(client, "chat", red, model="sees", temperature=0, max_tokens=20)).content.lower()
    with pytest.raises(openai.BadRequestError, match="does not list vision"):
        await ask(client, "chat", red, **GRANITE)
