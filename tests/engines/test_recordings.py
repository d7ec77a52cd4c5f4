"""Real engines' streams, replayed byte for byte. tests/recordings/README.md says how each was made."""

import json
from pathlib import Path

import openai
import pytest

from tests.support.client import ask
from tests.support.samples import HELLO, tool

RECORDINGS = Path(__file__).parents[1] / "recordings"
TOOLS = [tool("get_weather", city="string", days="integer"), tool("get_time", zone="string")]
SUM = (
    "The user wants a sum. Two and three make five, so I say five. No tool is needed for that, and I am sure of it.",
    "The answer is 5. HALT That is all: 五 🙂 done.",
    [],
    "stop",
)
PARIS = ("get_weather", {"city": "Paris", "days": 2})
TWO_CALLS = ("Two things are asked, so two calls.", "", [PARIS, ("get_time", {"zone": "東京 🗼"})], "tool_calls")
FORECAST = ("I need the forecast, so I use the tool.", "Let me check.")
# Each: the reply, and its prompt, completion and cached tokens.
ON_A_GPU = {
    "lmdeploy_plain.thinking_then_answer": (SUM, (17, 55, 0)),
    "lmdeploy_plain.parallel_calls": (TWO_CALLS, (237, 70, 0)),
    "lmdeploy_plain.raw_json_schema": (("", "I like blue best.", [], "stop"), (87, 5, 0)),
    "lmdeploy_plain.raw_structural_tag_at_call": ((*FORECAST, [PARIS], "tool_calls"), (236, 49, 0)),
    "lmdeploy_special.thinking_then_answer": (SUM, (20, 53, 0)),
    "lmdeploy_special.parallel_calls": (TWO_CALLS, (361, 85, 0)),
    "vllm-0.35.0_plain.thinking_then_answer": (SUM, (17, 56, 0)),
    "vllm-0.35.0_plain.parallel_calls": (TWO_CALLS, (237, 71, 192)),
    "vllm-0.35.0_plain.raw_json_schema": (("", '{"colour": "red"' + "\n" * 28 + "}", [], "stop"), (87, 36, 64)),
    "vllm-0.35.0_plain.raw_structural_tag_at_call": (
        (*FORECAST, [("get_weather", {"city": "Lyon"})], "tool_calls"),
        (236, 46, 192),
    ),
    "vllm-0.35.0_special.thinking_then_answer": (SUM, (20, 54, 0)),
    "vllm-0.35.0_special.parallel_calls": (TWO_CALLS, (361, 86, 320)),
}


def replay(engine, name):
    engine.kind = Path(name).name.replace("_", "-").partition("-")[0]
    engine.writes(then=(RECORDINGS / f"{name}.sse").read_bytes())


def test_every_gpu_recording_is_replayed():
    assert {path.stem for path in (RECORDINGS / "gpu").glob("*.sse")} == ON_A_GPU.keys()


@pytest.mark.parametrize("way", ["chat", "responses-stream"])
@pytest.mark.parametrize("name", ON_A_GPU)
async def test_a_stream_from_a_gpu(start, engine, name, way):
    replay(engine, f"gpu/{name}")
    engine.is_old = engine.kind == "lmdeploy"  # these are of /v1/completions
    is_special = "special" in name  # that model writes tags, and its prompt opens the reasoning
    client = await start(parser="qwen-xml" if is_special else "hermes")
    answer = await ask(client, way, tools=TOOLS, enable_thinking=is_special or None)
    assert (answer.summary, (*answer.usage[:2], answer.usage[3])) == ON_A_GPU[name]


@pytest.mark.parametrize(("kind", "name"), [("lmdeploy", "lmdeploy"), ("vllm", "vllm-0.35.0")])
async def test_an_overflow_on_a_gpu(client, engine, name):
    error = json.loads((RECORDINGS / "gpu" / f"{name}_plain.overflow.response.json").read_text())
    for _ in range(2):
        engine.writes(status=400, error=error)
    with pytest.raises(openai.BadRequestError, match="context_length_exceeded"):
        await ask(client, "chat", HELLO)
