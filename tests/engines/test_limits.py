"""Token limits and overflow, on engines whose refusals say nothing that the gateway could go by."""

import openai
import pytest

from tests.support.client import ask
from tests.support.habits import COMPLETIONS, CONTEXT, FIELDS, tokens

LONG = "word" + " word" * 200


async def message_leaving(room, client, engine):
    """A conversation whose prompt leaves so many tokens of the context."""
    await ask(client, "chat", [{"role": "user", "content": "a"}], max_tokens=5)
    return [{"role": "user", "content": "a" + " a" * (CONTEXT - room - len(tokens(engine.prompts[-1])))}]


@pytest.mark.parametrize("kind", ["vllm", "sglang", "lmdeploy"])
@pytest.mark.parametrize("is_old", [False, True])
@pytest.mark.parametrize("limit", [{}, {"max_tokens": 500}, {"max_tokens": 10 * CONTEXT}], ids=str)
async def test_a_reply_may_use_the_rest_of_the_context(client, engine, is_old, limit):
    engine.is_old = is_old
    messages = await message_leaving(100, client, engine)
    engine.writes(LONG)
    answer = await ask(client, "chat", messages, **limit)
    assert answer.finish == "length" and answer.usage[1] in (99, 100)


@pytest.mark.parametrize(("kind", "reserve"), [("vllm", 0), ("sglang", 20)])
async def test_an_engine_that_refused_a_limit_once_is_not_sent_such_a_one_again(client, engine, reserve):
    engine.is_old, engine.reserve = True, reserve
    for _ in range(3):
        assert (await ask(client, "chat")).content == "Hello."
    assert engine.paths.count(COMPLETIONS) == 4


async def test_a_prompt_is_not_counted_where_the_limit_fits_for_certain(client, engine):
    await ask(client, "chat")
    engine.paths.clear()  # of the questions that are asked once, at load
    await ask(client, "chat")
    engine.is_old = True
    assert "/tokenize" not in engine.paths
    await ask(client, "chat")
    engine.paths.clear()
    await ask(client, "chat", max_tokens=50)
    assert engine.paths == [COMPLETIONS]


@pytest.mark.parametrize("kind", ["vllm", "sglang", "lmdeploy", "trtllm", "llamacpp"])
@pytest.mark.parametrize("room", [0, -500])
async def test_a_prompt_that_fills_the_context_is_an_overflow(start, engine, kind, room):
    client = await start(**{"context_size": CONTEXT} if kind in ("lmdeploy", "trtllm") else {})
    with pytest.raises(openai.BadRequestError) as refusal:
        await ask(client, "chat-stream", await message_leaving(room, client, engine))
    assert refusal.value.code == "context_length_exceeded"


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
@pytest.mark.parametrize("is_old", [False, True])
async def test_a_context_that_fills_before_a_continuation_is_a_cut(client, engine, is_old):
    engine.is_old, tools = is_old, [{"type": "function", "function": {"name": "f"}}]
    await ask(client, "chat", [{"role": "user", "content": "a"}], tools=tools, max_tokens=5)
    content = "a" + " a" * (CONTEXT - 12 - len(tokens(engine.prompts[-1])))
    engine.writes("<think>Why.</think>So")
    answer = await ask(client, "chat", [{"role": "user", "content": content}], tools=tools, tool_choice="required")
    assert answer.summary == ("Why.", "", [], "length")


@pytest.mark.parametrize("kind", ["trtllm"])
@pytest.mark.parametrize(
    "message",
    [
        "The sum of prompt length (9000.0), query length (0) should not exceed max_num_tokens (8192)",
        "Prompt length (5056) exceeds maximum input length (2048)",
        "`default_max_tokens` (-3) must be greater than 0",
    ],
)
async def test_an_engine_that_keeps_its_context_size_to_itself_is_taken_at_its_word(client, engine, message):
    engine.writes(then=b'data: {"error": {"message": "%s", "code": null}}\n\n' % message.encode())
    with pytest.raises(openai.BadRequestError, match="context_length_exceeded"):
        await ask(client, "chat")


@pytest.mark.parametrize("kind", ["generic"])
@pytest.mark.parametrize(
    "message",
    ["The maximum context length is 100 tokens.", "max_tokens=4096 cannot be greater than max_model_len=100."],
)
async def test_an_unknown_server_that_states_its_context_gets_a_limit_that_fits(client, engine, message):
    engine.writes(status=400, error={"message": message})
    assert (await ask(client, "chat")).content == "Hello."
    assert engine.requests[1]["max_tokens"] == 100 - len(tokens(engine.prompts[1]))


@pytest.mark.parametrize("kind", FIELDS)
async def test_a_top_p_of_zero_leaves_only_the_likeliest_token(client, engine):
    assert (await ask(client, "chat", top_p=0)).content == "Hello."
    assert 0 < engine.requests[0]["top_p"] < 1e-5
