"""What a client receives, on both APIs, streamed or not."""

import asyncio
import json
import re
from pathlib import Path

import openai
import pytest

from tests.support.client import WAYS, ask, every_way, followed_by
from tests.support.engine import Script
from tests.support.habits import tokens
from tests.support.samples import CALLS, CLOCK, HELLO, OSLO, WEATHER, hermes, split

RECORDINGS = Path(__file__).parents[1] / "recordings"
CALL = CALLS["hermes"]
MARK = r'\u"{]'


@every_way
@pytest.mark.parametrize(
    ("thinking", "text"), [(True, "Why.\n</think>\n\nSo."), (None, "<think>\nWhy.\n</think>\n\nSo."), (False, "So.")]
)
async def test_reasoning_and_answer(client, engine, way, thinking, text):
    engine.writes(text)
    answer = await ask(client, way, chat_template_kwargs={"enable_thinking": thinking})
    assert answer.summary == ("" if thinking is False else "Why.", "So.", [], "stop")


@every_way
async def test_effort_none_reaches_the_template(client, engine, way):
    await ask(client, way, reasoning_effort="none")
    assert engine.prompts[0].endswith("<think>\n\n</think>\n\n")


@every_way
async def test_reasoning_cut_by_the_limit_is_reasoning(client, engine, way):
    engine.writes("One two three four")
    answer = await ask(client, way, enable_thinking=True, max_tokens=3)
    assert (answer.summary, answer.usage[1:3]) == (("One two three", "", [], "length"), (3, 3))


@every_way
async def test_a_tool_loop_replays_the_turn_as_the_model_wrote_it(client, engine, way):
    turn = f"<think>\nWhy.\n</think>\n\nLooking.{CALL}{hermes('clock')}"
    engine.writes(turn)
    first = await ask(client, way, tools=[WEATHER, CLOCK])
    assert first.summary == ("Why.", "Looking.", [OSLO, ("clock", {})], "tool_calls")
    assert len({id for id, _, _ in first.raw_calls}) == 2
    engine.writes("Sunny.")
    assert (await ask(client, way, HELLO + followed_by(first, "18"), tools=[WEATHER, CLOCK])).content == "Sunny."
    assert engine.prompts[1].startswith(engine.prompts[0] + turn)


@pytest.mark.parametrize("format", CALLS)
async def test_every_format_reaches_the_client_as_a_call(start, engine, format):
    client = await start(parser=format)
    for way in WAYS:
        engine.writes(split(CALLS[format]))
        assert (await ask(client, way, tools=[WEATHER])).summary == ("", "", [OSLO], "tool_calls")


@pytest.mark.parametrize(("format", "pattern"), [("mistral", "[A-Za-z0-9]{9}"), ("kimi-k2", "functions.weather:[01]")])
async def test_ids_have_the_models_form_and_never_recur(start, engine, format, pattern):
    client, history, ids = await start(parser=format), list(HELLO), []
    for _ in range(2):
        engine.writes(CALLS[format])
        answer = await ask(client, "chat", history, tools=[WEATHER])
        history += followed_by(answer, "18")
        ids.append(answer.raw_calls[0][0])
    assert ids[0] != ids[1] and all(re.fullmatch(pattern, id) for id in ids)


async def test_arguments_arrive_while_the_model_is_still_writing(client, engine):
    engine.writes(CALL[: CALL.index("days")], hang=True)
    arguments = ""
    async with await client.chat.completions.create(model="m", messages=HELLO, tools=[WEATHER], stream=True) as stream:
        async for chunk in stream:
            arguments += "".join(call.function.arguments for call in chunk.choices[0].delta.tool_calls or ())
            if "Oslo" in arguments:
                break
    assert arguments.startswith('{"city": "Oslo')


@every_way
@pytest.mark.parametrize("mode", ["incremental", "whole"])
async def test_a_cut_call_is_marked_or_dropped(start, engine, way, mode):
    engine.writes(f"Now.{CALL}\n{CALL[: CALL.index('lo')]}", finish="length")
    answer = await ask(await start(tool_calls=mode), way, tools=[WEATHER])
    left_open = ['{"city": "Os' + MARK] if mode == "incremental" and way.endswith("stream") else []
    assert (answer.content, answer.finish) == ("Now.", "length")
    assert [arguments for _, _, arguments in answer.raw_calls] == [json.dumps(OSLO[1]), *left_open]
    done = [event.item.type for event in answer.events if getattr(event, "type", "") == "response.output_item.done"]
    assert done == (["message", "function_call"] if way == "responses-stream" else [])


@every_way
@pytest.mark.parametrize("mode", ["incremental", "whole"])
async def test_a_malformed_call_is_invalid_json_or_content(start, engine, way, mode):
    engine.writes(text := CALL.replace("2}", "two}"))
    answer = await ask(await start(tool_calls=mode), way, tools=[WEATHER])
    if mode == "incremental" and way.endswith("stream"):
        assert (answer.content, answer.raw_calls[0][2], answer.finish) == (
            "",
            '{"city": "Oslo", "days": "' + MARK,
            "tool_calls",
        )
    else:
        assert answer.summary == ("", text, [], "stop")


async def test_interleaved_streams_never_mix(client, engine):
    def script(body):
        n = body["seed"]
        return Script(list(f"<think>why {n}</think>text {n}{hermes('weather', city=f'city {n}')}"), gap=0.001)

    engine.choose = script
    answers = await asyncio.gather(*(ask(client, WAYS[n % 4], tools=[WEATHER], seed=n) for n in range(40)))
    for n, answer in enumerate(answers):
        assert answer.summary == (f"why {n}", f"text {n}", [("weather", {"city": f"city {n}"})], "tool_calls")


@every_way
async def test_odd_text_arrives_unchanged(client, engine, way):
    engine.writes(list(text := "a\u2028b\x85\r\n\r\ndata: [DONE]\n\n\x00\\n 🌊 %s end\n"))
    assert (await ask(client, way)).content == text


@every_way
async def test_usage_is_the_engines_own(client, engine, way):
    engine.writes(["<think>", "a", "b", "</think>", "c", "d"])
    assert (await ask(client, way)).usage == (len(tokens(engine.prompts[0])), 6, 4, 1)


async def test_the_reasoning_field_can_be_renamed(start, engine):
    engine.writes("<think>Why.</think>So.")
    client = await start({"reasoning_field": "reasoning"})
    message = (await client.chat.completions.create(model="m", messages=HELLO)).choices[0].message
    assert message.model_extra == {"reasoning": "Why."}


@pytest.mark.parametrize(
    ("final", "ending", "text", "expected"),
    [
        ({"content": "It is "}, "</think>\n\nIt is ", "warm.", ("", "warm.")),
        ({"content": "<think>\nLet me"}, "<think>Let me", " see.</think>So.", (" see.", "So.")),
        ({"reasoning": "Let me"}, "<think>Let me", " see.</think>So.", (" see.", "So.")),
    ],
)
async def test_a_final_message_is_continued(client, engine, final, ending, text, expected):
    engine.writes(text)
    answer = await ask(client, "chat-stream", [*HELLO, {"role": "assistant"} | final], continue_final_message=True)
    assert engine.prompts[0].endswith(ending) and (answer.reasoning, answer.content) == expected


def weather_in(*cities):
    return [("get_weather", {"city": city}) for city in cities]


@every_way
@pytest.mark.parametrize(
    ("name", "content", "calls", "finish", "usage"),
    [
        ("thinking_on", "The sum of 2 and 3 is **5**. \n\n**Answer:** 5", [], "stop", (59, 169, 47)),
        ("thinking_then_call", "", weather_in("Canberra"), "tool_calls", (396, 294, 0)),
        ("thinking_empty_then_call", "", weather_in("Paris"), "tool_calls", (197, 24, 44)),
        ("tool_parallel", "", weather_in("Paris", "Tokyo"), "tool_calls", (222, 41, 203)),
        ("tool_cjk_arguments", "", weather_in("東京"), "tool_calls", (222, 20, 197)),
        ("truncated_in_thinking", "", [], "length", (59, 16, 58)),
        ("truncated_in_call", "", [], "length", (213, 16, 212)),
    ],
)
async def test_recorded_smollm3_streams(start, engine, way, name, content, calls, finish, usage):
    recording = (RECORDINGS / f"{name}.sse").read_bytes()
    text = "".join(json.loads(frame)["choices"][0]["text"] for frame in re.findall(rb"data: (\{.*)", recording))
    thought = text.partition("<think>")[2].partition("</think>")[0].strip()
    engine.writes(then=recording)
    answer = await ask(await start(tool_calls="whole"), way, tools=[WEATHER])
    assert answer.summary == (thought, content, calls, finish)
    assert (*answer.usage[:2], answer.usage[3]) == usage


async def test_a_recorded_error_in_mid_stream(client, engine):
    engine.writes(then=(RECORDINGS / "smollm2_midstream_error.sse").read_bytes())
    with pytest.raises(openai.APIError, match="The engine failed"):
        await ask(client, "chat-stream")
