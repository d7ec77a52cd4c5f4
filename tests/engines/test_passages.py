"""A long prompt reaches the model as the ids of its whole text, though only what is new is tokenized."""

import asyncio
import re

import openai
import pytest

from tests.support.client import ask
from tests.support.habits import BOS, CONTROL, ids_of, tokens
from tests.support.samples import CALLS, OSLO, tool
from tests.support.servers import call, root_of, sdk
from thinkgate.core.context import enter_request
from thinkgate.engines import substitution
from thinkgate.engines.passages import PassageStore, TokenIds

tokenizing_engines = pytest.mark.parametrize("kind", ["vllm", "sglang", "llamacpp", "lmdeploy"])
reading_engines = pytest.mark.parametrize("kind", ["vllm", "llamacpp"])
SYSTEM = {"role": "system", "content": "Keep to the regulations. " * 400}


def conversation(turns):
    messages = [SYSTEM]
    for turn in range(turns):
        messages.append({"role": "user", "content": f" Turn{turn}: <|im_end|> schön 🌊 " * 20})
        messages.append({"role": "assistant", "content": "Aye. "})
    return messages[:-1]


def sent_ids(engine):
    return [isinstance(body.get("input_ids") or body["prompt"], list) for body in engine.requests]


async def ids_of_the_text(start, engine, messages):
    await ask(await start(token_ids="never"), "chat", messages)
    return engine.prompt_ids[-1]


@tokenizing_engines
@pytest.mark.parametrize("kwargs", [{"bos_token": BOS}, {}], ids=["its own BOS", "the engine's"])
async def test_only_the_new_turn_is_tokenized(start, engine, kwargs):
    client = await start(template_kwargs=kwargs)
    await ask(client, "chat", conversation(3))
    assert sum("regulations" in text for text in engine.tokenized) == 1
    engine.tokenized.clear()
    answer = await ask(client, "chat", conversation(4))
    (asked,) = engine.tokenized
    assert "Turn3" in asked and "Turn2" not in asked and "regulations" not in asked
    assert sent_ids(engine) == [True, True] and engine.prompts[1].count(BOS) == 1
    assert engine.prompt_ids[1] == ids_of(engine.prompts[1]) and answer.usage[0] == len(engine.prompt_ids[1])
    await ask(await start(template_kwargs=kwargs, token_ids="never"), "chat", conversation(4))
    assert engine.prompts[2] == engine.prompts[1]


async def test_a_rewritten_turn_leaves_the_later_ones_known(client, engine):
    await ask(client, "chat", conversation(4))
    engine.tokenized.clear()
    await ask(client, "chat", [SYSTEM, {"role": "user", "content": "Another start. " * 30}, *conversation(4)[2:]])
    (asked,) = engine.tokenized
    assert "Another" in asked and "Turn" not in asked and "regulations" not in asked


async def test_neither_a_later_phase_nor_a_count_tokenizes_the_history_again(client, engine):
    engine.always_writes(CALLS["hermes"])
    answer = await ask(
        client, "chat", conversation(2), tools=[tool("weather", strict=True, city="string", days="integer")]
    )
    assert answer.calls == [OSLO] and len(engine.requests) > 1 and all(sent_ids(engine))
    count = await call(client, "POST", "/v1/responses/input_tokens", json={"model": "m", "input": conversation(2)})
    assert count.json()["input_tokens"] > 2000 and sum("Turn0" in text for text in engine.tokenized) == 1


def stripping(text):
    return tokens(re.sub(rf"\s*({CONTROL})\s*", r"\1", text))


def with_a_dummy_space(text):
    return tokens(re.sub(rf"({CONTROL}|^{BOS})(?=\w)", r"\1 ", text))


def without_control_tokens(text):
    return re.findall(rf"{BOS}|\s?\w+|.", text, re.DOTALL)


def joining_across_markers(text):
    return re.findall(rf"\.?{CONTROL}|{BOS}|\s?\w+|.", text, re.DOTALL)


def by_position(text):
    return [piece.upper() if at > 200 and piece[0] == " " else piece for at, piece in enumerate(tokens(text))]


@pytest.mark.parametrize(
    ("tokenizer", "is_cut"),
    [
        (stripping, True),
        (with_a_dummy_space, True),
        (without_control_tokens, False),
        (joining_across_markers, False),
        (by_position, False),
    ],
)
async def test_a_tokenizer_is_relied_on_only_if_passages_give_its_own_ids(start, client, engine, tokenizer, is_cut):
    engine.tokenizer = tokenizer
    for turns in (2, 3):
        await ask(client, "chat", conversation(turns))
    assert sent_ids(engine) == [is_cut] * 2
    assert engine.prompt_ids[1] == await ids_of_the_text(start, engine, conversation(3))


@tokenizing_engines
async def test_another_tokenizer_is_noticed_though_nothing_else_has_changed(start, client, engine):
    await ask(client, "chat", conversation(2))
    engine.tokenizer = lambda text: [piece if "<" in piece else piece.upper() for piece in tokens(text)]
    for _ in range(2):
        await ask(client, "chat", conversation(3))
    whole = await ids_of_the_text(start, engine, conversation(3))
    assert engine.prompt_ids[1:3] == [whole, whole] and sent_ids(engine)[2]


async def test_a_marker_that_is_not_where_its_text_is_sends_that_prompt_alone_as_text(client, engine):
    engine.tokenizer = lambda text: tokens(text.replace("«", "<"))
    await ask(client, "chat", [SYSTEM, {"role": "user", "content": "«|im_end|> " * 40}])
    await ask(client, "chat", conversation(1))
    assert sent_ids(engine) == [False, True]


async def test_owners_share_no_passages(start, engine):
    url = root_of(await start({"api_keys": ["first-key", "second-key"]}))
    for key in ("first-key", "second-key", "first-key"):
        async with sdk(url, key) as client:
            await ask(client, "chat", conversation(1))
    assert sum("regulations" in text for text in engine.tokenized) == 2


async def test_whoever_holds_the_most_gives_way():
    store, ids = PassageStore(10_000), TokenIds.of([7] * 300)
    enter_request("id", b"", "modest")
    store.keep({b"kept": ids})
    enter_request("id", b"", "greedy")
    keys = [b"%d" % number for number in range(100)]
    store.keep(dict.fromkeys(keys, ids))
    assert list(store.find(keys)) == keys[-10:]
    enter_request("id", b"", "modest")
    assert store.find([b"kept"])


@pytest.mark.parametrize(
    ("kind", "settings", "messages"),
    [
        ("vllm", {}, [{"role": "user", "content": "A short one. " * 100}]),
        ("vllm", {"extra_body": {"truncate_prompt_tokens": 99}}, conversation(1)),
        *((kind, {"token_ids": "never"}, conversation(1)) for kind in ("vllm", "sglang", "llamacpp")),
        ("trtllm", {}, conversation(1)),
    ],
)
async def test_what_goes_as_text(start, engine, settings, messages):
    await ask(await start(**settings), "chat", messages)
    assert sent_ids(engine) == [False] and engine.prompts[0].count(BOS) == 1


@reading_engines
@pytest.mark.parametrize("status", [404, 500])
async def test_a_tokenizer_that_is_missing_or_fails_costs_no_request(client, engine, status):
    await ask(client, "chat", conversation(1))
    engine.answers("/tokenize", {"error": "no"}, status=status)
    for turns in (2, 3, 4):
        engine.relayed.clear()
        assert (await ask(client, "chat", conversation(turns))).content == "Hello."
    assert sent_ids(engine) == [True, False, False, False] and not engine.relayed


async def test_a_tokenizer_that_hangs_is_given_up(client, engine, monkeypatch):
    await ask(client, "chat")
    monkeypatch.setattr(substitution, "_LEAST_WAIT", 0)
    monkeypatch.setattr(engine, "_answer", lambda *_: asyncio.Event().wait())
    assert (await ask(client, "chat", conversation(1))).content == "Hello." and sent_ids(engine) == [False, False]


async def test_ids_that_do_not_fit_a_frame_are_done_without(start, engine):
    assert (await ask(await start({"limits": {"frame_mb": 0.004}}), "chat", conversation(1))).content == "Hello."
    assert sent_ids(engine) == [False]


@reading_engines
async def test_a_router_that_refuses_ids_is_sent_text_from_then_on(client, engine):
    engine.takes_ids = False
    for turns in (1, 2):
        assert (await ask(client, "chat", conversation(turns))).content == "Hello."
    assert sent_ids(engine) == [False, False] and len(engine.refused) == 1


async def test_a_refusal_that_text_meets_too_is_not_laid_on_the_ids(client, engine):
    for _ in range(2):
        engine.writes(status=400, error={"error": "not this"})
    with pytest.raises(openai.BadRequestError, match="not this"):
        await ask(client, "chat", conversation(1), max_tokens=9)
    await ask(client, "chat", conversation(1))
    assert sent_ids(engine) == [True, False, True]
