"""Ollama is served on its raw route, with nothing but its address. tests/live/test_real_ollama.py has the real one."""

import openai
import pytest

from tests.support.client import ask, every_way
from tests.support.gguf import gguf_file
from tests.support.habits import BOS
from tests.support.ollama import OllamaStandIn
from tests.support.samples import CALLS, CHATML, HELLO, OSLO, WEATHER
from tests.support.servers import gateway, run
from thinkgate.models import upstream

VOCABULARY = {"tokenizer.ggml.tokens": [BOS, "<|im_end|>", "<|unprinted|>"], "tokenizer.ggml.token_type": [3, 3, 3]}


@pytest.fixture
async def engine(stack, tmp_path):
    (blob := tmp_path / "sha256-1f").write_bytes(gguf_file(CHATML.read_text(), VOCABULARY))
    return await stack.enter_async_context(OllamaStandIn(blob))


@pytest.fixture
def start(stack, engine):
    async def start(name="m", **model):
        settings = {"models": {name: {"upstream": engine.url} | model}, "store": "none"}
        return await stack.enter_async_context(gateway(settings))

    return start


def wanting(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}}


@every_way
async def test_a_call_with_the_template_of_its_gguf_file_and_one_bos(client, engine, way):
    engine.writes(f"<think>Why.</think>{CALLS['hermes']}")
    answer = await ask(client, way, tools=[WEATHER])
    assert answer.summary == ("Why.", "", [OSLO], "tool_calls") and min(answer.usage[:3]) > 0
    assert engine.prompts[0].count(BOS) == 1 and "<|im_start|>user" in engine.prompts[0]


async def test_its_models_are_listed_and_answer_without_their_usual_tag(start, engine):
    engine.models = ("small:latest", "large:8b")
    client = await start("*")
    assert [model.id async for model in client.models.list()] == [*engine.models] and not engine.loaded
    for name in ("small", "small:latest", "large:8b"):
        await ask(client, "chat", model=name)
    assert [body["model"] for body in engine.requests] == ["small:latest", "small:latest", "large:8b"]
    with pytest.raises(openai.NotFoundError):
        await ask(client, "chat", model="large")


async def test_a_jinja_template_of_its_own_wins_and_is_followed_when_the_model_is_made_anew(
    client, engine, monkeypatch
):
    await ask(client, "chat")
    engine.template, engine.digest = "House rules. " + CHATML.read_text(), "2"
    monkeypatch.setattr(upstream, "_TRUSTED_FOR", 0)
    await ask(client, "chat")
    assert ["House rules." in prompt for prompt in engine.prompts] == [False, True]


@pytest.mark.parametrize("content", [None, b"A secret {{ x }}"], ids=["out of sight", "no GGUF"])
async def test_with_no_file_to_read_it_asks_for_a_template_and_still_knows_the_tokens(start, engine, content):
    engine.file.unlink()
    if content:
        engine.file.write_bytes(content)
    with pytest.raises(openai.InternalServerError, match=r"sha256-1f.*folder of models.*--template"):
        await ask(await start(), "chat")
    await ask(await start(template=str(CHATML)), "chat", [{"role": "user", "content": "<|unprinted|>"}])
    assert "<\u200b|unprinted|>" in engine.prompts[0] and engine.prompts[0].count(BOS) == 1


async def test_the_modelfiles_system_text_examples_and_sampling_hold(start, engine):
    sampling = {"general.sampling.temp": 0.5, "general.sampling.top_k": 7}
    engine.file.write_bytes(gguf_file(CHATML.read_text(), VOCABULARY | sampling))
    examples = [{"role": "user", "content": "EXAMPLE"}, {"role": "assistant", "content": "Yes."}]
    engine.shown = {"system": "THEIRS", "messages": examples, "parameters": 'stop    "x"\ntemperature    0.3'}
    client = await start(extra_body={"keep_alive": "1h", "options": {"num_thread": 2}})
    await ask(client, "chat")
    await ask(client, "chat", [{"role": "system", "content": "OURS"}, *HELLO], temperature=1, repetition_penalty=2)
    first, second = engine.prompts
    assert first.index("THEIRS") < first.index("EXAMPLE") and second.index("OURS") < second.index("EXAMPLE")
    assert "THEIRS" not in second and engine.requests[0]["keep_alive"] == "1h"
    always = {"num_thread": 2, "top_k": 7, "stop": []}
    assert [body["options"] for body in engine.requests] == [always, always | {"temperature": 1, "repeat_penalty": 2}]


async def test_a_long_prompt_is_refused_with_the_real_size_and_fits_once_more_is_asked_for(start, client, engine):
    long = [{"role": "user", "content": "word " * 3000}]
    with pytest.raises(openai.BadRequestError, match=r"context_length_exceeded.*2048 tokens.*context_size"):
        await ask(client, "chat-stream", long)
    assert (await client.models.retrieve("m")).max_model_len == 2048
    larger = await start(context_size=16384)
    assert (await ask(larger, "chat", long)).content == "Hello." and engine.requests[0]["options"]["num_ctx"] == 16384


async def test_a_stream_that_it_ends_for_repeats_is_cut_and_any_other_is_a_failure(client, engine):
    engine.writes(["1", *"0" * 31], finish=None)
    answer = await ask(client, "chat-stream")
    assert answer.summary == ("", "1" + "0" * 31, [], "length") and answer.usage[0] > 0 and answer.usage[1] == 32
    engine.writes("Half a", finish=None)
    with pytest.raises(openai.InternalServerError, match="no finish reason"):
        await ask(client, "chat")


@pytest.mark.parametrize(
    ("frame", "cause"), [(b'{"error": "no memory"}', "no memory"), (b'{"thinking": "Why"}', "took the reasoning")]
)
async def test_a_frame_that_is_no_part_of_the_raw_text_is_a_failure(client, engine, frame, cause):
    engine.writes("Half a", then=frame)
    with pytest.raises(openai.APIError, match=cause):
        await ask(client, "chat-stream")


@pytest.mark.parametrize(
    ("schema", "sent", "answer"),
    [
        ({"type": "string", "pattern": "^(?:a|b)$"}, {"type": "string"}, '"a"'),
        ({"pattern": r"^(a|b)-\d{3}$"}, {"pattern": "^(a|b)-[0-9]{3}$"}, '"a-123"'),
        ({"type": "string", "maxLength": 100_000, "minLength": 1}, {"type": "string", "minLength": 1}, '"a"'),
        ({"anyOf": [{"minimum": 5, "maximum": 1}, {"maximum": 3}]}, {"anyOf": [{}, {"maximum": 3}]}, "2"),
        ({"$ref": "#/x", "x": {"pattern": "^(?:a)$"}}, {}, '"a"'),
        ({"type": "array", "items": True}, None, "[]"),
    ],
)
async def test_it_gets_no_schema_that_would_crash_it(client, engine, schema, sent, answer):
    engine.writes(answer)
    assert (await ask(client, "chat", enable_thinking=False, **wanting(schema))).content == answer
    assert engine.requests[-1].get("format") == sent


async def test_what_it_was_not_held_to_is_still_checked(client, engine):
    engine.writes('"c"')
    with pytest.raises(openai.InternalServerError, match="does not fit its schema"):
        await ask(client, "chat", enable_thinking=False, **wanting({"type": "string", "pattern": "^(?:a|b)$"}))


@pytest.mark.parametrize(("version", "is_served"), [("0.24.0", True), ("0.33.0-rc2", False), ("0.0.0", False)])
async def test_a_model_whose_markers_it_would_hide_is_refused(start, engine, version, is_served):
    engine.version = version
    engine.controls.append("<tool_call>")
    client = await start()
    engine.writes(CALLS["hermes"])
    if is_served:
        assert (await ask(client, "chat", tools=[WEATHER])).calls == [OSLO]
        return
    with pytest.raises(openai.BadRequestError, match=r"drops <tool_call>.*llama-server"):
        await ask(client, "chat", tools=[WEATHER])
    assert not engine.requests


async def test_a_later_release_serves_a_model_whose_markers_are_no_control_tokens(client, engine):
    engine.version = "0.33.0"
    engine.writes(CALLS["hermes"])
    assert (await ask(client, "chat", tools=[WEATHER])).calls == [OSLO]


@pytest.mark.parametrize(
    ("change", "flags", "cause"),
    [
        ({}, ["--engine", "generic", "--template", CHATML], "Ollama, which applies its own chat template"),
        ({"version": "0.12.5"}, [], "may cut a long prompt in silence"),
        ({"models": ()}, [], "ollama pull"),
    ],
)
async def test_what_stops_start_up(engine, change, flags, cause):
    vars(engine).update(change)
    result = await run("serve", "--upstream", engine.url, "--port", 0, *flags)
    assert result.returncode == 1 and cause in result.stderr
