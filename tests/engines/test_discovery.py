"""An upstream alone is enough, and the gateway keeps up with what is behind it."""

import asyncio
import re

import openai
import pytest

from tests.support.client import ask
from tests.support.engine import StandIn
from tests.support.habits import BOS, COMPLETIONS, CONTEXT
from tests.support.prompts import template
from tests.support.samples import CALLS, CHATML, HELLO, OSLO, WEATHER
from tests.support.servers import call, gateway, run, serving
from thinkgate.engines import transport
from thinkgate.models import upstream

OTHER_TEMPLATE = template()


async def names(client):
    return [model.id async for model in client.models.list()]


@pytest.mark.parametrize("kind", ["llamacpp", "vllm"])
async def test_an_upstream_alone_is_enough_where_the_engine_gives_its_template(engine):
    engine.hands_out_template = True
    async with serving(env={"THINKGATE_UPSTREAM": engine.url}) as (_, client):
        assert await names(client) == ["m"]
        for name in ("m", "default"):
            engine.writes(CALLS["hermes"])
            assert (await ask(client, "chat", model=name, tools=[WEATHER])).calls == [OSLO]


async def test_a_model_with_no_template_is_served_until_it_is_asked_to_chat(engine, tmp_path):
    async with serving("--upstream", engine.url, stderr=tmp_path / "log") as (_, client):
        assert await names(client) == ["m"]
        ready = await call(client, "GET", "/ready")
        assert ready.status_code == 200 and "relayed routes only" in ready.text
        with pytest.raises(openai.InternalServerError, match=r"--enable-tokenizer-info-endpoint.*--template"):
            await ask(client, "chat")
    assert "--template" in (tmp_path / "log").read_text() and "Traceback" not in (tmp_path / "log").read_text()


@pytest.mark.parametrize("kind", ["vllm", "sglang", "lmdeploy"])
async def test_an_adapter_answers_to_its_name_and_the_base_model_to_default(every_model, engine):
    engine.adapters = ("tuned",)
    client = await every_model()
    assert await names(client) == ["m", "tuned"]
    for name in ("tuned", "default", "m"):
        await ask(client, "chat", model=name)
    assert [*map(engine.weights, engine.requests)] == ["tuned", "m", "m"]


async def test_an_adapter_has_its_base_models_template_and_context(every_model, engine):
    engine.models, engine.adapters, engine.hands_out_template = ("m", "alias"), ("tuned",), True
    client = await every_model(template=None)
    for name in ("tuned", "alias", "default"):
        await ask(client, "chat", model=name)
    assert [(body["model"], body["max_tokens"]) for body in engine.requests] == [
        (name, CONTEXT) for name in ("tuned", "alias", "m")
    ]


@pytest.mark.parametrize("kind", ["sglang"])
async def test_the_base_model_never_answers_for_an_adapter_that_is_misspelt_or_gone(start, every_model, engine):
    engine.adapters = ("tuned",)
    client, misspelt = await every_model(), await start(upstream_model="tuend")
    await ask(client, "chat", model="tuned")
    with pytest.raises(openai.InternalServerError, match="no model 'tuend'"):
        await ask(misspelt, "chat")
    engine.adapters = ()
    for words in ("unknown model", "no longer has the adapter", "no longer has the adapter"):
        with pytest.raises(openai.APIError, match=words):
            await ask(client, "chat", model="tuned")
    assert len(engine.requests) == 1


@pytest.mark.parametrize("kind", ["generic"])
async def test_a_name_that_the_engine_lists_is_used_and_any_other_needs_a_choice(engine):
    engine.models = ("a", "b")
    model = {"upstream": engine.url, "template": str(CHATML)}
    async with gateway({"models": {"b": model, "c": model}, "store": "none"}) as client:
        await ask(client, "chat", model="b")
        with pytest.raises(openai.InternalServerError, match="upstream_model"):
            await ask(client, "chat", model="c")
    assert engine.requests[0]["model"] == "b"


@pytest.mark.parametrize("kind", ["llamacpp"])
async def test_a_router_loads_only_what_is_asked_for_and_each_model_has_its_own_template(engine):
    engine.router = {"a": "{{ bos_token }}" + OTHER_TEMPLATE, "b/c:Q4": CHATML.read_text(), "broken": "{% if %}"}
    engine.loaded = {"a", "broken"}
    async with serving("--upstream", engine.url) as (_, client):
        assert (await call(client, "GET", "/ready")).status_code == 200 and engine.loaded == {"a", "broken"}
        for name in ("a", "b/c:Q4"):
            await ask(client, "chat", model=name)
        with pytest.raises(openai.InternalServerError, match="line 1"):
            await ask(client, "chat", model="broken")
        with pytest.raises(openai.NotFoundError, match="serves: a, b/c:Q4, broken"):
            await ask(client, "chat", model="default")
    assert engine.prompts[0].startswith("<s><|user|>") and engine.prompts[1].startswith("<s><|im_start|>user")


class Swapped(StandIn):
    """llama-swap before two servers. It passes few routes on, but all of them under /upstream."""

    passes_props = True

    def describe(self, target, body):
        if target == "/v1/models":
            states = {name: "loaded" if name in self.loaded else "unloaded" for name in self.models}
            listed = [{"id": name, "owned_by": "llama-swap", "status": {"value": states[name]}} for name in states]
            return 200, {"data": listed}
        if direct := re.fullmatch(r"/upstream/(\w+)(/.*)", target):
            return super().describe(f"{direct[2]}?model={direct[1]}", body)
        if self.passes_props and target.startswith("/props?model="):
            return super().describe(target, body)
        return 404, b"404 page not found"


@pytest.mark.parametrize("passes_props", [True, False])
async def test_llama_swap_is_taken_for_the_llama_server_behind_it_and_loads_only_what_is_asked_for(passes_props):
    async with Swapped("llamacpp", CHATML.read_text(), ("one", "two")) as engine:
        engine.passes_props = passes_props
        async with serving("--upstream", engine.url) as (_, client):
            assert await names(client) == ["one", "two"] and (await call(client, "GET", "/ready")).is_success
            assert not engine.loaded
            engine.writes(CALLS["hermes"])
            assert (await ask(client, "chat", model="two", tools=[WEATHER])).calls == [OSLO]
            reply = await call(client, "POST", "/v1/chat/completions/render", json={"model": "two", "messages": HELLO})
    assert engine.loaded == {"two"} and "preserved_tokens" in engine.requests[0] and engine.prompts[0].count(BOS) == 1
    assert reply.json()["token_ids"]


async def test_llama_swap_before_another_server_is_generic():
    async with Swapped("generic", models=("one",)) as engine:
        result = await run("check", "--upstream", engine.url, "--template", CHATML)
    assert "generic, serving one" in result.stdout


@pytest.mark.parametrize("kind", ["generic"])
async def test_a_status_alone_does_not_make_a_server_transformers(engine):
    engine.answers("/v1/models", {"data": [{"id": "m", "owned_by": "koboldcpp", "status": {"value": "loaded"}}]})
    assert "generic, serving m" in (await run("check", "--upstream", engine.url, "--template", CHATML)).stdout


@pytest.mark.parametrize("kind", ["generic"])
@pytest.mark.parametrize("reason", ["eos_token", "stop_sequence"])
async def test_tgis_finish_reasons(client, engine, reason):
    engine.writes("Done.", finish=reason)
    assert (await ask(client, "chat-stream")).summary == ("", "Done.", [], "stop")


@pytest.mark.parametrize("kind", ["llamacpp"])
async def test_a_llama_server_whose_tokenizer_cannot_be_reached_gets_one_bos(client, engine):
    engine.tokenizes = False
    await ask(client, "chat")
    assert engine.prompts[-1].count(BOS) == 1


@pytest.mark.parametrize("kind", ["llamacpp", "vllm"])
@pytest.mark.parametrize("name", ["m", "default"])
async def test_a_pause_between_requests_costs_no_question(every_model, engine, monkeypatch, name):
    monkeypatch.setattr(transport, "_IDLE_EXPIRY", 0.01)
    client = await every_model()
    await ask(client, "chat", model=name)
    await asyncio.sleep(0.1)
    engine.paths.clear()
    await ask(client, "chat", model=name)
    assert engine.paths == [COMPLETIONS]


@pytest.mark.parametrize("kind", ["llamacpp"])
async def test_a_new_connection_costs_one_question_and_not_a_discovery(client, engine):
    await ask(client, "chat")
    await engine.__aexit__()
    await engine.__aenter__()
    engine.paths.clear()
    await ask(client, "chat")
    assert engine.paths == ["/props", COMPLETIONS]


async def test_an_engine_that_closes_the_connection_of_a_question_is_not_asked_before_every_request(
    client, engine, monkeypatch
):
    monkeypatch.setattr(upstream, "_VOUCHES_FOR", 10)
    engine.answers("/v1/models", engine.describe("/v1/models", {})[1])
    await engine.__aexit__()
    await engine.__aenter__()
    await ask(client, "chat")
    engine.paths.clear()
    await ask(client, "chat")
    assert engine.paths == [COMPLETIONS]


async def test_a_restarted_engine_is_asked_again_what_it_is(every_model, engine):
    client = await every_model()
    await ask(client, "chat", model="default")
    await engine.__aexit__()
    engine.kind, engine.models = "llamacpp", ("other",)
    await engine.__aenter__()
    assert (await ask(client, "chat", model="default")).content == "Hello."
    assert engine.requests[1]["model"] == "other" and "preserved_tokens" in engine.requests[1]


@pytest.mark.parametrize("kind", ["llamacpp", "vllm"])
async def test_an_engine_replaced_under_load_never_gets_the_old_template(start, engine, kind):
    new = StandIn(kind, OTHER_TEMPLATE)
    engine.hands_out_template = new.hands_out_template = True
    client, slow = await start(template=None), engine.writes("one two three", gap=0.1)
    running = asyncio.create_task(ask(client, "chat-stream"))
    await slow.started.wait()
    engine.stop_listening()
    new.port = engine.port
    async with new:
        await ask(client, "chat")
        assert (await running).content == "one two three"
        await ask(client, "chat")  # the old engine's connection is free again, and must not be used
    assert len(engine.prompts) == 1 and ["<|user|>" in prompt for prompt in new.prompts] == [True, True]


async def test_an_engine_replaced_behind_a_proxy_is_asked_again_after_an_error(client, engine):
    await ask(client, "chat")
    engine.models = ("other",)  # and the connection stays open
    with pytest.raises(openai.APIError, match="unknown model"):
        await ask(client, "chat")
    assert (await ask(client, "chat")).content == "Hello." and engine.requests[-1]["model"] == "other"


@pytest.mark.parametrize("kind", ["llamacpp"])
async def test_an_engine_replaced_behind_a_proxy_with_no_error_is_noticed_in_time(start, engine, monkeypatch):
    client = await start(template=None)
    await ask(client, "chat", HELLO)
    engine.template = OTHER_TEMPLATE
    monkeypatch.setattr(upstream, "_TRUSTED_FOR", 0)
    await ask(client, "chat", HELLO)
    assert "<|user|>" in engine.prompts[1]
