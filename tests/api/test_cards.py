"""What /v1/models says of each model."""

import asyncio

import openai
import pytest

from tests.support.engine import StandIn
from tests.support.habits import CONTEXT
from tests.support.samples import CHATML
from tests.support.servers import free_port, gateway, root_of, sdk

PLAIN = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}<|assistant|>"
WITH_EFFORTS = "<|system|>Effort: {{ reasoning_effort }}<|end|>" + PLAIN + "<think>"


async def listed(client):
    return {card.id: card async for card in client.models.list()}


@pytest.mark.parametrize("kind", ["vllm", "llamacpp"])
@pytest.mark.parametrize("sees", [True, False])
async def test_the_engine_decides_whether_a_model_sees(client, engine, sees):
    engine.sees = sees
    card = await client.models.retrieve("m")
    assert card.abilities == {"images": sees, "thinking": True, "efforts": ["none"]}
    assert await listed(client) == {"m": card}


@pytest.mark.parametrize(
    ("template", "thinking", "efforts"), [(PLAIN, False, []), (WITH_EFFORTS, True, ["low", "medium", "high"])]
)
async def test_the_template_decides_how_a_model_thinks(start, tmp_path, template, thinking, efforts):
    (tmp_path / "own.jinja").write_text(template)
    client = await start(template=str(tmp_path / "own.jinja"))
    assert (await client.models.retrieve("m")).abilities == {"images": False, "thinking": thinking, "efforts": efforts}


async def test_an_alias_names_its_model(start):
    cards = await listed(await start(aliases=["other"]))
    assert {name: card.alias_of for name, card in cards.items()} == {"m": None, "other": "m"}
    assert cards["other"].abilities == cards["m"].abilities is not None


async def test_a_model_that_cannot_chat_has_a_size_and_no_abilities(start):
    card = await (await start(template=None)).models.retrieve("m")
    assert (card.max_model_len, card.abilities) == (CONTEXT, None)


@pytest.mark.parametrize("kind", ["llamacpp"])
async def test_no_card_makes_a_router_load_a_model(every_model, engine):
    engine.router = {"awake": CHATML.read_text(), "asleep": CHATML.read_text()}
    engine.loaded = {"awake"}
    client = await every_model()
    assert (await listed(client))["awake"].abilities["thinking"] is True
    assert (await client.models.retrieve("asleep")).abilities is None
    assert engine.loaded == {"awake"}


@pytest.mark.parametrize("name", ["silent", "*"])
async def test_engines_that_are_silent_or_down_hide_no_other_model(stack, engine, name):
    connections = []
    silent = await asyncio.start_server(lambda _, writer: connections.append(writer), "127.0.0.1", 0)
    stack.callback(silent.close)
    stack.callback(lambda: [writer.close() for writer in connections])
    urls = {"m": engine.url, name: f"http://127.0.0.1:{silent.sockets[0].getsockname()[1]}"}
    urls["down"] = f"http://127.0.0.1:{free_port()}"
    models = {name: {"upstream": url, "template": str(CHATML)} for name, url in urls.items()}
    async with gateway({"models": models, "store": "none"}) as client:
        cards = await listed(client)
    assert connections and cards.keys() == urls.keys() - {"*"}
    assert [name for name, card in cards.items() if card.abilities] == ["m"]


async def test_a_key_sees_only_its_models_and_no_other_engine_is_asked(stack, engine):
    other = await stack.enter_async_context(StandIn())
    models = {
        "m": {"upstream": engine.url, "template": str(CHATML), "aliases": ["mine"]},
        "secret": {"upstream": other.url, "template": str(CHATML), "aliases": ["hidden"]},
    }
    keys = [{"name": "ci", "key": "ci-key", "models": ["m"]}]
    stranger = await stack.enter_async_context(gateway({"models": models, "api_keys": keys, "store": "none"}))
    async with sdk(root_of(stranger), "ci-key") as client:
        assert [*await listed(client)] == ["m", "mine"]
        with pytest.raises(openai.NotFoundError):
            await client.models.retrieve("hidden")
    assert other.paths == []
