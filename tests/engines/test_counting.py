"""Budgets, usage and log probabilities are in tokens, however an engine puts them into frames."""

import pytest

from tests.support.client import ask
from tests.support.habits import CHAT, COMPLETIONS, GENERATE, tokens
from tests.support.samples import CALLS, HELLO, OSLO, WEATHER

counting_engines = pytest.mark.parametrize("kind", ["vllm", "sglang", "trtllm", "llamacpp", "lmdeploy"])
JSON = {"type": "json_object"}


def words(count):
    return " word" * count


@counting_engines
@pytest.mark.parametrize("pack", [1, 7, 64])
async def test_a_budget_holds_when_a_frame_has_several_tokens(client, engine, pack):
    engine.pack = pack
    engine.writes(words(200), hang=True)
    engine.writes("So.")
    answer = await ask(client, "chat", enable_thinking=True, thinking_budget=20)
    assert (answer.summary, answer.usage[1:3]) == ((words(20), "So.", [], "stop"), (22, 20))


@counting_engines
@pytest.mark.parametrize("pack", [7, 64, 500])
async def test_reasoning_tokens_hold_when_the_reasoning_ends_inside_a_frame(client, engine, pack):
    engine.pack = pack
    engine.writes(f"{words(99)}</think>{words(100)}")
    usage = (await ask(client, "chat", enable_thinking=True)).usage
    assert usage[1] == 200 and 100 <= usage[2] <= 101


@pytest.mark.parametrize("kind", ["generic"])
async def test_reasoning_keeps_its_share_where_only_a_total_comes(client, engine):
    engine.pack = 3
    engine.writes(f"{words(5)}</think>{words(6)}")
    assert (await ask(client, "chat", enable_thinking=True)).usage[1:3] == (12, 6)


@counting_engines
async def test_a_reply_that_is_stopped_early_has_the_engines_running_counts(client, engine):
    engine.pack = 3
    engine.writes(f"{words(8)} END", hang=True)
    assert (await ask(client, "chat", stop="END")).usage[:2] == (len(tokens(engine.prompts[0])), 9)


@pytest.mark.parametrize("kind", ["vllm", "sglang", "llamacpp"])
@pytest.mark.parametrize(
    ("options", "texts"),
    [
        ({"stop": "END"}, ["<think>END?</think>So END"]),
        ({"response_format": JSON}, ["<think>Why.</think>\n\nSo", "{}"]),
        ({"tools": [WEATHER], "parallel_tool_calls": False}, [CALLS["hermes"] + "\n"]),
    ],
    ids=["stop", "continued", "one call"],
)
async def test_cached_tokens_are_the_engines_own_when_the_gateway_ends_the_first_request(
    client, engine, options, texts
):
    for text in texts:
        engine.writes(text, hang=text != "{}")
    assert (await ask(client, "chat", **options)).usage[3] == 1


async def test_a_stop_string_that_the_engine_meets_in_reasoning_or_a_call_ends_nothing(client, engine):
    engine.writes(f"<think>Oslo?</think>{CALLS['hermes']} Oslo it is.")
    answer = await ask(client, "chat-stream", tools=[WEATHER], stop="Oslo")
    assert answer.summary == ("Oslo?", " ", [OSLO], "tool_calls") and engine.paths.count(COMPLETIONS) == 2


async def test_more_stop_strings_than_the_engine_takes_are_all_matched(client, engine):
    engine.writes("one two three")
    assert (await ask(client, "chat", stop=["a", "b", "c", "d", "two"])).content == "one "


@pytest.mark.parametrize("kind", ["llamacpp"])
@pytest.mark.parametrize("options", [{"response_format": JSON}, {"thinking_budget": 1}], ids=str)
async def test_a_continuation_waits_for_the_slot_that_holds_its_prefix(client, engine, options):
    engine.release_delay = 0.1
    engine.writes("Why</think>So", hang=True)
    engine.writes("{}")
    assert (await ask(client, "chat", enable_thinking=True, **options)).content == "{}"
    assert engine.busy_slots == [0, 0]


@pytest.mark.parametrize("kind", ["lmdeploy"])
@pytest.mark.parametrize(
    ("settings", "options", "route"),
    [
        ({}, {"seed": 1}, CHAT),
        ({"has_reasoning_parser": True}, {}, GENERATE),
        ({"has_reasoning_parser": True}, {"seed": 1}, COMPLETIONS),
        ({"has_reasoning_parser": True}, {"model": "tuned"}, COMPLETIONS),
        ({"is_old": True}, {}, COMPLETIONS),
    ],
)
async def test_lmdeploy_gets_the_best_route_that_loses_nothing(every_model, engine, settings, options, route):
    vars(engine).update(settings, adapters=("tuned",))
    engine.writes("<think>Why.</think>So.")
    answer = await ask(await every_model(), "chat", **options)
    assert (answer.summary, answer.usage[1:3], engine.paths[-1]) == (("Why.", "So.", [], "stop"), (6, 4), route)
    assert options.items() <= engine.requests[0].items()


@pytest.mark.parametrize("options", [{}, {"stream_options": {"include_usage": True}}])
async def test_a_count_in_each_frame_is_asked_for_only_if_the_client_is_told_its_usage(client, engine, options):
    async for _ in await client.chat.completions.create(model="m", messages=HELLO, stream=True, **options):
        pass
    assert engine.requests[0]["stream_options"]["continuous_usage_stats"] is bool(options)
