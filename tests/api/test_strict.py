"""Strict tools and JSON answers, on stand-ins that apply the constraints they are given."""

import json
import logging

import anthropic
import openai
import pytest

from tests.support.client import ask, every_way
from tests.support.grammar import is_constrained
from tests.support.messages import Asker, sdk_for
from tests.support.samples import CALLS, CLOCK, HELLO, OSLO, WEATHER, hermes, some_of, tool
from tests.support.servers import call

BERGEN = tool("weather", strict=True, city={"enum": ["Bergen"]}, days="integer")
STRICT = tool("weather", strict=True, city="string", days="integer")
LEGS = {
    "type": "json_schema",
    "json_schema": {"name": "legs", "schema": tool("f", legs="integer")["function"]["parameters"]},
}


@pytest.mark.parametrize("format", sorted({*some_of([*CALLS]), "qwen-xml", "llama3-json", "harmony", "gemma4"}))
async def test_a_strict_call_passes_if_it_is_good_and_is_made_to_fit_if_not(start, engine, format):
    engine.always_writes(CALLS[format].replace('"tool_call_id": "0", ', "") if format == "command-r" else CALLS[format])
    client = await start(parser=format)
    good = await ask(client, "chat-stream", tools=[STRICT, CLOCK], enable_thinking=False)
    assert good.summary == ("", "", [OSLO], "tool_calls") and is_constrained(engine.requests[-1])
    bad = await ask(client, "chat-stream", tools=[BERGEN], enable_thinking=False)
    assert bad.calls == [("weather", {"city": "Bergen"})]


@pytest.mark.parametrize("kind", ["vllm", "sglang", "trtllm", "llamacpp", "lmdeploy"])
@pytest.mark.parametrize("choice", ["auto", "required", {"type": "function", "function": {"name": "weather"}}], ids=str)
async def test_strict_holds_on_every_engine_and_under_every_choice(client, engine, choice):
    engine.always_writes(f"<think>Why.</think>\n{CALLS['hermes']}")
    answer = await ask(client, "responses-stream", tools=[BERGEN], tool_choice=choice, parallel_tool_calls=False)
    assert answer.summary == ("Why.", "", [("weather", {"city": "Bergen"})], "tool_calls")
    assert not is_constrained(engine.requests[0])


@pytest.mark.parametrize("kind", ["vllm", "lmdeploy"])
async def test_text_before_strict_calls_is_kept_and_their_arguments_stream(client, engine):
    engine.always_writes(f"Let me see.\n{CALLS['hermes']}\n{hermes('clock')}")
    answer = await ask(client, "chat-stream", tools=[STRICT, CLOCK], enable_thinking=False)
    assert answer.summary == ("", "Let me see.", [OSLO, ("clock", {})], "tool_calls")
    assert sum(bool(chunk.choices and chunk.choices[0].delta.tool_calls) for chunk in answer.events) > 5


@pytest.mark.parametrize(
    "text", ["A call begins with <tool_call> and names a tool.", f"Like this:\n```\n{hermes('weather', city=1)}\n```"]
)
async def test_prose_that_mentions_a_call_is_never_constrained(client, engine, text):
    engine.always_writes(f"<think>{hermes('weather', city=1)} No.</think>{text}")
    answer = await ask(client, "chat", tools=[STRICT])
    assert (answer.content, answer.calls) == (text, []) and not any(map(is_constrained, engine.requests))


@pytest.mark.parametrize(
    ("setting", "strict", "city"), [("all", False, "Bergen"), ("requested", False, "Oslo"), ("none", True, "Oslo")]
)
async def test_the_setting_says_whose_calls_are_constrained(start, engine, setting, strict, city):
    engine.always_writes(CALLS["hermes"])
    tools = [tool("weather", strict=strict, city={"enum": ["Bergen"]}, days="integer")]
    assert (await ask(await start(strict_tools=setting), "chat", tools=tools)).calls[0][1]["city"] == city


@every_way
@pytest.mark.parametrize(("kind", "format"), [("generic", "hermes"), ("transformers", "hermes"), ("lmdeploy", "glm")])
async def test_where_nothing_can_constrain_a_miss_is_an_error(start, engine, way, format):
    engine.always_writes(CALLS[format])
    with pytest.raises(openai.APIError, match="call to weather does not fit its schema"):
        await ask(await start(parser=format), way, tools=[BERGEN])


@pytest.mark.parametrize("kind", ["generic"])
async def test_a_strict_tool_is_checked_under_every_name_that_the_client_would_run(stack, client, engine):
    engine.always_writes(CALLS["hermes"])
    namespace = {"type": "namespace", "name": "sky", "tools": [{"type": "function", **BERGEN["function"]}]}
    with pytest.raises(openai.InternalServerError, match="does not fit its schema"):
        await client.responses.create(model="m", input="Hi", tools=[namespace])
    deferred = {"name": "weather", "input_schema": BERGEN["function"]["parameters"], "defer_loading": True}
    tools = [deferred | {"strict": True}, {"name": "clock", "input_schema": {}}]
    with pytest.raises(anthropic.InternalServerError, match="does not fit its schema"):
        await Asker(await stack.enter_async_context(sdk_for(client)))(tools=tools)


@pytest.mark.parametrize("kind", ["generic"])
async def test_with_strict_tools_off_a_miss_is_passed_on_counted_and_logged(start, engine, caplog):
    caplog.set_level(logging.INFO, "thinkgate.requests")
    client = await start(strict_tools="none")
    engine.writes(CALLS["hermes"])
    assert (await ask(client, "chat", tools=[BERGEN])).calls == [OSLO]
    assert 'failed_tool_calls_total{model="m",reason="off_schema"} 1' in (await call(client, "GET", "/metrics")).text
    assert json.loads(caplog.records[0].message)["off_schema_calls"] == 1


async def test_a_miss_despite_a_constraint_is_an_error_that_the_sdk_does_not_retry(client, engine):
    engine.drops_constraints = True
    engine.always_writes(CALLS["hermes"])
    with pytest.raises(openai.InternalServerError, match="does not fit its schema"):
        await ask(client.with_options(max_retries=2), "chat", tools=[BERGEN], enable_thinking=False)
    assert sum(map(is_constrained, engine.requests)) == 1


@pytest.mark.parametrize(
    "parameters", [{"type": "dict", "required": "city"}, {"$ref": "#/nowhere"}, {"$ref": "#"}], ids=str
)
async def test_a_strict_tool_whose_schema_is_not_valid_can_still_be_called(client, engine, parameters):
    engine.always_writes(CALLS["hermes"])
    tools = [{"type": "function", "function": {"name": "weather", "strict": True, "parameters": parameters}}]
    assert (await ask(client, "chat", tools=tools)).calls == [OSLO]


@every_way
async def test_a_sentence_before_a_call_does_not_cost_the_call(client, engine, way):
    engine.always_writes(f"<think>Why.</think>\n\nLet me check.\n\n{CALLS['hermes']}")
    answer = await ask(client, way, tools=[WEATHER], response_format=LEGS)
    assert answer.summary == ("Why.\nLet me check.", "", [OSLO], "tool_calls")


@pytest.mark.parametrize("prose", ["It has eight legs. ```", "It has legs. " * 200], ids=["short", "endless"])
async def test_prose_that_leads_to_no_call_is_replaced_by_the_json(client, engine, prose):
    engine.writes("<think>Why.</think>\n\nIt")
    engine.writes(prose, hang=len(prose) > 1000)
    engine.writes(pieces := ["{", '"legs"', ": 8}"])
    options = {"tools": [WEATHER], "response_format": LEGS, "logprobs": True}
    choice = (await client.chat.completions.create(model="m", messages=HELLO, **options)).choices[0]
    assert (choice.message.reasoning_content, choice.message.content) == ("Why.", '{"legs": 8}')
    assert [entry.token for entry in choice.logprobs.content] == pieces and engine.prompts[2] == engine.prompts[1]


@pytest.mark.parametrize("kind", ["generic"])
@pytest.mark.parametrize("fenced", ["```json\n{}\n```\n", "\n```\n{}\n```", "```JSON {}```", "```json\n{}", "{}"])
async def test_a_fenced_answer_is_unwrapped(client, engine, fenced):
    value = '{"legs": 8, "code": "``` "}'
    for pieces in (list, lambda text: [text]):
        engine.writes(pieces(fenced.replace("{}", value)))
        assert (await ask(client, "chat-stream", response_format=LEGS)).content == value


@pytest.mark.parametrize("choice", ["auto", "required"])
async def test_a_marker_in_an_enum_is_constrained_as_the_model_sees_it_and_comes_back_exact(client, engine, choice):
    engine.always_writes(CALLS["hermes"])
    tools = [tool("weather", strict=True, city={"enum": ["<|im_end|>"]})]
    answer = await ask(client, "chat", tools=tools, tool_choice=choice, enable_thinking=False)
    assert answer.calls == [("weather", {"city": "<|im_end|>"})]
    assert "<|im_end|>" not in str(engine.requests[-1]["structured_outputs"])


@pytest.mark.parametrize("format", ["hermes", "qwen-xml", "minimax-m2", "deepseek-v32"])
async def test_a_strict_call_takes_two_engine_requests_and_the_first_gives_its_counts(start, engine, format):
    engine.always_writes(CALLS[format])
    strict = tool("weather", strict=True, city="string", days="integer")
    answer = await ask(await start(parser=format), "chat", tools=[strict], enable_thinking=False)
    assert (answer.calls, len(engine.requests), answer.usage[3]) == ([OSLO], 2, 1)
