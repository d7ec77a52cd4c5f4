"""The same request means the same thing behind every engine."""

import json
import ssl

import openai
import pytest
import trustme

from tests.support.client import ask
from tests.support.engine import StandIn
from tests.support.habits import BOS, CONTEXT, FIELDS
from tests.support.samples import CALLS, CHATML, OSLO, SHARED, WEATHER, needs_shared

every_engine = pytest.mark.parametrize("kind", FIELDS)
FIVE = ["vllm", "sglang", "lmdeploy", "trtllm", "llamacpp"]
SCHEMA = {"type": "object"}


@needs_shared
@pytest.mark.parametrize("name", FIVE)
def test_the_stand_ins_take_only_fields_that_the_real_engines_have(name):
    facts = json.loads((SHARED / "reference" / "engine-fields.json").read_text())
    assert FIELDS[name] - {"model"} <= facts[name]["fields"].keys()


@every_engine
async def test_no_hidden_limit_and_exactly_one_bos(client, engine):
    engine.writes(text := "word" + " word" * 1500)
    assert (await ask(client, "chat")).summary == ("", text, [], "stop")
    assert engine.prompts[0].count(BOS) == 1


@pytest.mark.parametrize("kind", ["trtllm"])
async def test_an_engine_that_adds_a_bos_though_told_not_to_gets_none_from_the_template(client, engine):
    engine.insists_on_bos = True
    await ask(client, "chat")
    assert engine.prompts[0].count(BOS) == 1


@pytest.mark.parametrize("kind", ["trtllm"])
async def test_a_bos_of_several_tokens_is_not_taken_for_one_that_the_engine_adds(start, engine):
    bos = "the start of it"
    await ask(await start(template_kwargs={"bos_token": bos}), "chat")
    assert engine.prompts[-1].startswith(bos + "<|im_start|>")


@every_engine
async def test_an_engine_that_adds_no_bos_gets_the_templates(client, engine):
    engine.adds_bos = False
    await ask(client, "chat")
    assert engine.prompts[0].count(BOS) == 1


@every_engine
async def test_a_template_that_cannot_spell_its_bos_leaves_it_to_the_engine(start, engine):
    await ask(await start(template_kwargs={}), "chat")
    assert engine.prompts[0].count(BOS) == 1


@every_engine
async def test_a_limit_beyond_the_context_is_reduced(client):
    assert (await ask(client, "chat", max_tokens=10 * CONTEXT, top_k=0)).content == "Hello."
    assert (await ask(client, "chat", top_k=-1, presence_penalty=0)).content == "Hello."


@pytest.mark.parametrize("kind", FIVE)
async def test_control_tokens_are_kept(start, engine):
    engine.writes(CALLS["internlm"])
    assert (await ask(await start(parser="internlm"), "chat", tools=[WEATHER])).calls == [OSLO]


@pytest.mark.parametrize("kind", [*FIVE, "transformers"])
async def test_sampling_comes_from_the_request_then_the_config_then_the_model(start, engine, kind, tmp_path):
    (tmp_path / "chat_template.jinja").write_text(CHATML.read_text())
    (tmp_path / "generation_config.json").write_text('{"temperature": 0.6, "top_p": 0.9, "top_k": 20}')
    await ask(
        await start(template=str(tmp_path), sampling={"top_p": 0.8, "top_k": 30}),
        "chat",
        top_k=7,
        repetition_penalty=1.5,
    )
    sent = engine.requests[0] | json.loads(engine.requests[0].get("generation_config", "{}"))
    penalty = "repeat_penalty" if kind == "llamacpp" else "repetition_penalty"
    assert [sent[name] for name in ("top_p", "top_k", penalty)] == [0.8, 7, 1.5]
    assert sent.get("temperature") == {"vllm": None}.get(kind, 0.6)  # vLLM reads the model's file itself


@pytest.mark.parametrize(
    ("kind", "field", "value"),
    [
        ("vllm", "response_format", {"type": "json_schema", "json_schema": {"name": "reply", "schema": SCHEMA}}),
        ("lmdeploy", "response_format", {"type": "json_schema", "json_schema": {"name": "reply", "schema": SCHEMA}}),
        ("sglang", "json_schema", json.dumps(SCHEMA)),
        ("trtllm", "response_format", {"type": "json", "schema": SCHEMA}),
        ("llamacpp", "json_schema", SCHEMA),
    ],
)
async def test_each_engine_gets_a_constraint_in_its_own_words(client, engine, field, value):
    engine.writes("{}")
    await ask(client, "chat", response_format={"type": "json_object"}, enable_thinking=False)
    assert engine.requests[0][field] == value


@pytest.mark.parametrize(
    ("kind", "param", "value"),
    [
        ("lmdeploy", "presence_penalty", 1),
        ("lmdeploy", "logprobs", True),
        ("transformers", "frequency_penalty", 1),
        ("generic", "top_k", 5),
    ],
)
async def test_what_an_engine_cannot_honour_is_refused_by_name(client, param, value):
    with pytest.raises(openai.BadRequestError) as refusal:
        await ask(client, "chat", **{param: value})
    assert refusal.value.param == param


@pytest.mark.parametrize("kind", ["transformers"])
async def test_tools_are_refused_where_the_engine_would_drop_their_markers(start, tmp_path):
    added = {"9": {"content": "<tool_call>", "special": True}}
    (tmp_path / "tokenizer_config.json").write_text(
        json.dumps({"chat_template": CHATML.read_text(), "added_tokens_decoder": added})
    )
    with pytest.raises(openai.BadRequestError, match="drops <tool_call>"):
        await ask(await start(template=str(tmp_path)), "chat", tools=[WEATHER])


@pytest.mark.parametrize("kind", ["transformers"])
async def test_reasoning_never_passes_for_the_answer_where_the_engine_drops_its_markers(start, engine, tmp_path):
    config = {"chat_template": CHATML.read_text(), "additional_special_tokens": ["<think>", "</think>"]}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    client = await start(template=str(tmp_path))
    with pytest.raises(openai.BadRequestError, match="reasoning would pass for the answer"):
        await ask(client, "chat")
    assert not engine.requests
    assert (await ask(client, "chat", enable_thinking=False)).content == "Hello."


async def test_the_engine_gets_its_own_key_and_never_the_clients(start, engine):
    engine.key = "engine-secret"
    assert (await ask(await start({"api_keys": ["unused"]}, upstream_key="engine-secret"), "chat")).content == "Hello."
    assert "unused" not in str(engine.headers)
    with pytest.raises(openai.InternalServerError, match="check upstream_key") as failure:
        await ask(await start(upstream_key="wrong-secret"), "chat")
    assert "secret" not in failure.value.message


async def test_https_is_verified(start, tmp_path):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(ca := str(tmp_path / "ca.pem"))
    async with StandIn(tls=tls) as secure:
        assert (await ask(await start(upstream=f"{secure.url}/v1/", upstream_ca=ca), "chat-stream")).content == "Hello."
        with pytest.raises(openai.InternalServerError, match="TLS failed"):
            await ask(await start(upstream=secure.url), "chat")


@pytest.mark.parametrize("kind", ["generic"])
async def test_an_engine_that_gives_no_counts_is_not_taken_to_add_a_bos(client, engine):
    engine.adds_bos = engine.reports_usage = False
    await ask(client, "chat")
    assert engine.prompts[0].count(BOS) == 1


@pytest.mark.parametrize("kind", ["transformers"])
@pytest.mark.parametrize(("temperature", "settings"), [(0.7, {"do_sample": True}), (0, {})])
async def test_transformers_is_told_to_sample_at_a_temperature(client, engine, temperature, settings):
    await ask(client, "chat", temperature=temperature)
    assert json.loads(engine.requests[0].get("generation_config", "{}")) == settings
