"""What an engine's operator has set for templates and sampling holds, and no prompt is sent to be misread."""

import json

import openai
import pytest

from tests.support.client import ask
from tests.support.samples import CHATML
from tests.support.servers import run
from tests.support.vllm import VllmStandIn

HOUSE_RULES = "House rules. " + CHATML.read_text()
NAMES = ("temperature", "top_p", "top_k")


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "model").mkdir()
    (folder / "chat_template.jinja").write_text(CHATML.read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps({"additional_special_tokens": ["<|unprinted|>"]}))
    (folder / "generation_config.json").write_text('{"temperature": 0.6, "top_p": 0.9}')
    return folder


@pytest.fixture
async def vllm(stack, folder):
    engine = await stack.enter_async_context(VllmStandIn(CHATML.read_text()))
    engine.folder = folder
    return engine


def sampling_of(engine):
    return {name: value for name, value in engine.requests[-1].items() if name in NAMES}


async def test_the_template_that_vllm_hands_out_wins_and_keeps_the_models_tokens(start, vllm):
    vllm.template, vllm.hands_out_template = HOUSE_RULES, True
    client = await start(upstream=vllm.url, template=None, template_kwargs={})
    await ask(client, "chat", [{"role": "user", "content": "<|unprinted|>"}])
    assert "House rules." in vllm.prompts[0] and "<\u200b|unprinted|>" in vllm.prompts[0]
    await ask(await start(upstream=vllm.url), "chat")
    assert "House rules." not in vllm.prompts[1]


async def test_a_template_that_vllm_keeps_to_itself_is_found_out(start, vllm):
    vllm.template = HOUSE_RULES
    with pytest.raises(openai.InternalServerError, match=r"--enable-tokenizer-info-endpoint.*--template"):
        await ask(await start(upstream=vllm.url, template=None), "chat")
    assert not vllm.requests


async def test_the_date_and_the_gateways_kwargs_are_no_sign_of_another_template(start, vllm, folder):
    vllm.template = "31 Dec 2026 " + CHATML.read_text()
    (folder / "chat_template.jinja").write_text("1 Jan 2027 " + CHATML.read_text())
    client = await start(upstream=vllm.url, template=None, template_kwargs={"enable_thinking": False})
    assert (await ask(client, "chat")).content == "Hello." and "/detokenize" in vllm.paths


@pytest.mark.parametrize(
    ("kind", "path", "answer", "sent"),
    [
        ("vllm", "/unasked", {}, {}),
        ("sglang", "/server_info", {"sampling_defaults": "model"}, {"temperature": 0.6, "top_p": 0.9}),
        ("sglang", "/server_info", {"sampling_defaults": "openai"}, {}),
        ("sglang", "/server_info", {"preferred_sampling_params": {"top_p": 0.5}}, {"temperature": 0.6, "top_p": 0.5}),
        (
            "llamacpp",
            "/props",
            {"default_generation_settings": {"params": {"temperature": 0.25, "top_p": 0.949999988079071}}},
            {"top_p": 0.9},
        ),
        *(
            (
                "lmdeploy",
                "/openapi.json",
                {"components": {"schemas": {"CompletionRequest": {"properties": {"temperature": schema}}}}},
                sent,
            )
            for schema, sent in (({}, {}), ({"default": 0.7}, {"temperature": 0.6, "top_p": 0.9}))
        ),
    ],
)
async def test_the_models_sampling_never_beats_the_engines_own(start, engine, folder, path, answer, sent):
    engine.answers(path, answer)
    client = await start(template=str(folder), sampling={"top_k": 7})
    await ask(client, "chat")
    assert sampling_of(engine) == sent | {"top_k": 7}
    await ask(client, "chat", temperature=1.5)
    assert sampling_of(engine)["temperature"] == 1.5


@pytest.mark.parametrize("kind", ["sglang"])
async def test_sglangs_own_template_and_kwargs_hold(start, engine, folder, tmp_path):
    (own := tmp_path / "own.jinja").write_text(HOUSE_RULES)
    engine.answers("/model_info", {"model_path": str(folder)})
    engine.answers(
        "/server_info", {"chat_template": str(own), "default_chat_template_kwargs": {"enable_thinking": True}}
    )
    await ask(await start(template=None), "chat")
    assert "House rules." in engine.prompts[0] and engine.prompts[0].endswith("<think>\n")


@pytest.mark.parametrize("kind", ["sglang"])
@pytest.mark.parametrize("named", ["chatml", "/unseen/own.jinja", __file__], ids=["built in", "unseen", "no template"])
async def test_a_template_that_sglang_only_names_has_to_be_supplied(start, engine, folder, named):
    engine.answers("/model_info", {"model_path": str(folder)})
    engine.answers("/server_info", {"chat_template": named})
    with pytest.raises(openai.InternalServerError, match=r"was started with the chat template.*--template"):
        await ask(await start(template=None), "chat")
    assert (await ask(await start(), "chat")).content == "Hello."


async def test_a_tokenizer_that_reads_control_tokens_as_text_stops_start_up(vllm):
    vllm.reads_control_tokens = False
    result = await run("serve", "--upstream", vllm.url, "--port", 0)
    assert result.returncode == 1 and "--tokenizer-mode hf" in result.stderr and not vllm.requests


async def test_a_model_whose_markers_are_plain_text_is_served(start, vllm, tmp_path):
    (plain := tmp_path / "plain.jinja").write_text("{% for m in messages %}[INST] {{ m.content }} [/INST]{% endfor %}")
    client = await start(upstream=vllm.url, template=str(plain), template_kwargs={})
    assert (await ask(client, "chat")).content == "Hello."


@pytest.mark.parametrize("kind", ["generic"])
async def test_a_server_that_parses_raw_completions_is_refused(start, engine):
    engine.models = ("a", "b")
    engine.answers("/", b"Not Found", status=404)
    with pytest.raises(openai.InternalServerError, match=r"mlx_lm\.server.*llama-server"):
        await ask(await start(), "chat")
    engine.answers("/", b"Not Found", "text/plain", status=404)
    assert (await ask(await start(upstream_model="a"), "chat", model="m")).content == "Hello."
