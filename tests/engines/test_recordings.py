"""Real engines' streams, replayed byte for byte. tests/recordings/README.md says how each was made."""

import json
from pathlib import Path

import openai
import pytest

from tests.support.client import ask
from tests.support.samples import HELLO, tool
from thinkgate.engines.frames import LogprobReader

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


SPLIT_CHARACTERS = "Hi 𓀀 é龘."  # 11 tokens


@pytest.mark.parametrize("name", ["vllm-0.35.0_logprobs", "sglang-1.0.1_logprobs"])
async def test_each_token_of_a_split_character_has_an_entry_and_their_bytes_spell_the_text(client, engine, name):
    replay(engine, f"scripted/{name}")
    reply = await client.chat.completions.create(model="m", messages=HELLO, logprobs=True, top_logprobs=2)
    entries = reply.choices[0].logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == SPLIT_CHARACTERS
    assert len(entries) == 11


@pytest.mark.parametrize("route", ["chat", "generate"])
async def test_lmdeploys_other_routes(client, engine, route):
    engine.has_reasoning_parser = route == "generate"
    replay(engine, f"scripted/lmdeploy-0.18.0_{route}")
    answer = await ask(client, "chat-stream")
    assert answer.summary == ("Let me see.", SPLIT_CHARACTERS, [], "stop") and answer.usage[1:3] == (21, 8)


@pytest.mark.parametrize(
    ("frames", "expected"),
    [
        ([(["a"], "a"), (["\ufffd"], ""), (["\ufffd"], "é"), (["b"], "b")], [b"a", b"\xc3", b"\xa9", b"b"]),
        ([(["\ufffd", "\ufffd", "b"], "龘b")], [b"", "龘".encode(), b"b"]),
        ([(["\ufffd"], "\ufffd"), (["<eos>"], "")], ["\ufffd".encode(), b"<eos>"]),
        ([(["<hidden>"], ""), (["a"], "a"), (["b"], "b")], [b"<hidden>", b"a", b"b"]),
    ],
    ids=["as U+FFFD", "in one frame", "a real U+FFFD", "a hidden token"],
)
def test_tokens_as_earlier_releases_give_them(frames, expected):
    reader, tokens = LogprobReader(), []
    for at, (texts, text) in enumerate(frames, 1):
        tokens += reader.read({"tokens": texts, "token_logprobs": [-1] * len(texts)}, text, final=at == len(frames))
    assert [token.utf8 for token in tokens] == expected
