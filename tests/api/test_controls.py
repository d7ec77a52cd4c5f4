"""Request controls, which hold while the model thinks."""

import json

import openai
import pytest

from tests.support.client import ask, every_way
from tests.support.engine import Script
from tests.support.grammar import is_constrained
from tests.support.habits import tokens
from tests.support.samples import CALLS, CLOCK, HELLO, OSLO, WEATHER, hermes, split, tool

CALL, ARGUMENTS = CALLS["hermes"], json.dumps(OSLO[1])
REST = ARGUMENTS + "}\n</tool_call>"  # of a call whose name has been written
NAMED = {"type": "function", "function": {"name": "weather"}}
SCHEMA = {"type": "object", "properties": {"legs": {"type": "integer"}}, "required": ["legs"]}
LEGS = {"type": "json_schema", "json_schema": {"name": "legs", "schema": SCHEMA}}
# Where a model has two spellings of a call and its sample shows the other one.
FORCED_SPELLING = {
    "command-r": CALLS["command-r"].replace('"tool_call_id": "0", ', ""),
    "mistral": f"[TOOL_CALLS]weather[ARGS]{ARGUMENTS}",
    "harmony": f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{ARGUMENTS}",
    "solar": CALLS["solar"].replace("a1", "call_0"),
}


def constraints(engine):
    return [body.get("response_format", {}).get("json_schema", {}).get("schema") for body in engine.requests]


def allowed(mode, *tools):
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": list(tools)}}


@every_way
async def test_a_named_call_follows_free_reasoning(client, engine, way):
    thought = engine.writes(["<think>", "Why.", "</think>", "\n\n", "No", " need"], hang=True)
    engine.writes([REST])
    answer = await ask(client, way, tools=[CLOCK, WEATHER], tool_choice=NAMED, max_tokens=50)
    assert answer.summary == ("Why.", "", [OSLO], "tool_calls")
    assert (
        engine.prompts[1] == engine.prompts[0] + '<think>Why.</think>\n\n<tool_call>\n{"name": "weather", "arguments":'
    )
    assert [*map(is_constrained, engine.requests)] == [False, True]
    assert [body["max_tokens"] for body in engine.requests] == [50, 45]
    assert answer.usage[:3] == (len(tokens(engine.prompts[0])), 6, 3)
    await thought.hung_up.wait()


@every_way
async def test_required_lets_the_model_choose_and_then_call_again(client, engine, way):
    engine.writes(f"{CALL}\n{hermes('clock')}".removeprefix("<tool_call>\n"))
    answer = await ask(client, way, tools=[CLOCK, WEATHER], tool_choice="required", enable_thinking=False)
    assert (answer.summary, len(engine.requests)) == (("", "", [OSLO, ("clock", {})], "tool_calls"), 1)


@pytest.mark.parametrize("format", CALLS)
@pytest.mark.parametrize("kind", ["generic"])
async def test_a_forced_call_is_begun_in_the_models_own_format(start, engine, format):
    """The model goes on only if the prompt ends with its sample call up to the name, whitespace aside."""
    sample = FORCED_SPELLING.get(format, CALLS[format])

    def go_on(body):
        prompt = "".join(body["prompt"].split())
        ends = range(sample.index("Oslo"), sample.index("weather"), -1)
        return Script(next((split(sample[at:]) for at in ends if prompt.endswith("".join(sample[:at].split()))), []))

    engine.choose = go_on
    answer = await ask(
        await start(parser=format), "chat-stream", tools=[WEATHER], tool_choice=NAMED, enable_thinking=False
    )
    assert answer.summary == ("", "", [OSLO], "tool_calls")


async def test_reasoning_that_ends_the_turn_is_closed_for_a_forced_call(client, engine):
    engine.writes("Why.")
    engine.writes(REST)
    answer = await ask(client, "chat", tools=[WEATHER], tool_choice=NAMED, enable_thinking=True)
    assert answer.summary == ("Why.", "", [OSLO], "tool_calls") and "Why.\n</think><tool_call>" in engine.prompts[1]


async def test_a_forced_call_after_a_reasoning_message(start, engine):
    engine.writes("<|channel|>analysis<|message|>Why.<|end|><|start|>assistant<|channel|>final<|message|>No need.")
    engine.writes(ARGUMENTS)
    answer = await ask(await start(parser="harmony"), "chat", tools=[WEATHER], tool_choice=NAMED)
    assert answer.summary == ("Why.", "", [OSLO], "tool_calls")
    assert engine.prompts[1].endswith(
        "<|end|><|start|>assistant<|channel|>commentary to=functions.weather <|constrain|>json<|message|>"
    )


@every_way
async def test_a_forced_call_that_never_comes_is_an_error(client, engine, way):
    engine.drops_constraints = True
    engine.writes("No.")
    with pytest.raises(openai.APIError, match="requires a call"):
        await ask(client, way, tools=[CLOCK, WEATHER], tool_choice="required", enable_thinking=False)


async def test_a_strict_call_that_breaks_its_schema_is_never_completed(client, engine):
    engine.drops_constraints = True
    engine.writes('{"city": 7}}</tool_call>')
    options = {"tools": [tool("weather", strict=True, city="string")], "tool_choice": NAMED, "reasoning_effort": "none"}
    arguments = ""
    with pytest.raises(openai.APIError, match=r"does not fit its schema at \$.city"):
        async for chunk in await client.chat.completions.create(model="m", messages=HELLO, stream=True, **options):
            arguments += "".join(call.function.arguments for call in chunk.choices[0].delta.tool_calls or ())
    assert arguments == r'{"city": 7,"\u"{]'


@every_way
async def test_one_call_when_parallel_calls_are_off(client, engine, way):
    script = engine.writes(f"{CALL}\n{hermes('clock')}", hang=True)
    answer = await ask(client, way, tools=[WEATHER, CLOCK], parallel_tool_calls=False)
    assert answer.summary == ("", "", [OSLO], "tool_calls") and answer.usage[0] > 0
    await script.hung_up.wait()


@every_way
async def test_a_schema_binds_the_answer_alone(client, engine, way):
    engine.writes('<think>Is it {"legs": "six"}?</think>\n\nWell, eight.')
    engine.writes('{"legs": 8}')
    answer = await ask(client, way, response_format=LEGS)
    assert answer.summary == ('Is it {"legs": "six"}?', '{"legs": 8}', [], "stop")
    assert constraints(engine) == [None, SCHEMA] and engine.prompts[1].endswith("</think>\n\n")


@every_way
async def test_a_schema_still_lets_the_model_call(client, engine, way):
    engine.writes(f"<think>Why.</think>\n{CALL}")
    assert (await ask(client, way, response_format=LEGS, tools=[WEATHER])).calls == [OSLO]
    assert constraints(engine) == [None]


@pytest.mark.parametrize("kind", ["generic"])
async def test_an_engine_that_cannot_constrain_gets_the_schema_in_the_prompt(client, engine):
    engine.writes('{"legs": 8}')
    assert (await ask(client, "chat", response_format=LEGS)).content == '{"legs": 8}'
    assert json.dumps(SCHEMA) in engine.prompts[0]


@every_way
@pytest.mark.parametrize(
    ("wanted", "text", "problem"),
    [
        (LEGS, '{"legs": "8"}', "does not fit its schema"),
        (LEGS, "Eight.", "not valid JSON"),
        ({"type": "json_object"}, "[]", "not of type"),
    ],
)
async def test_an_answer_that_breaks_its_schema_is_an_error(client, engine, way, wanted, text, problem):
    engine.drops_constraints = True
    engine.writes(text)
    with pytest.raises(openai.APIError, match=problem):
        await ask(client, way, response_format=wanted, enable_thinking=False)


async def test_json_cut_by_the_limit_is_only_cut(client, engine):
    engine.writes('{"legs": ', finish="length")
    assert (await ask(client, "chat", response_format=LEGS, enable_thinking=False)).finish == "length"


async def test_a_limit_spent_on_reasoning_asks_the_engine_no_more(client, engine):
    engine.writes(["Why", "</think>", "So"])
    answer = await ask(client, "chat", response_format=LEGS, enable_thinking=True, max_tokens=3)
    assert (answer.summary, len(engine.requests)) == (("Why", "", [], "length"), 1)


@every_way
@pytest.mark.parametrize("where", ["request", "model"])
async def test_a_spent_thinking_budget_makes_the_model_answer(start, engine, way, where):
    engine.writes("One two three four five", hang=True)
    engine.writes("\n\nSo.")
    budget = {"thinking_budget": 3}
    client = await start(**budget if where == "model" else {})
    answer = await ask(client, way, enable_thinking=True, **budget if where == "request" else {})
    assert (answer.summary, answer.usage[1:3]) == (("One two three", "So.", [], "stop"), (6, 3))
    assert engine.prompts[1].endswith("One two three\n</think>")


async def test_a_budget_closes_a_reasoning_message(start, engine):
    engine.writes("<|channel|>analysis<|message|>One two three four five")
    engine.writes("So.")
    answer = await ask(await start(parser="harmony"), "chat", thinking_budget=5)
    assert answer.summary == ("One two", "So.", [], "stop") and engine.prompts[1].endswith("final<|message|>")


async def test_a_budget_never_fires_inside_a_call(client, engine):
    engine.writes(f"Why{CALL}")
    answer = await ask(client, "chat", tools=[WEATHER], enable_thinking=True, thinking_budget=4)
    assert (answer.calls, len(engine.requests)) == ([OSLO], 1)


@pytest.mark.parametrize("way", ["chat", "chat-stream"])
@pytest.mark.parametrize("kind", ["vllm", "llamacpp", "lmdeploy"])
async def test_stop_strings_match_only_in_the_answer(client, engine, way):
    script = engine.writes(list(f"<think>END?</think>{hermes('weather', city='END')}a EN b END c"), hang=True)
    answer = await ask(client, way, tools=[WEATHER], stop=["END", "zzz"])
    assert answer.summary == ("END?", "a EN b ", [("weather", {"city": "END"})], "tool_calls")
    assert answer.usage[0] == len(tokens(engine.prompts[0]))
    await script.hung_up.wait()


async def test_the_start_of_a_stop_string_is_released_at_the_end(client, engine):
    engine.writes("to the EN", finish="length")
    assert (await ask(client, "chat-stream", stop="END")).summary == ("", "to the EN", [], "length")


async def test_several_choices(client, engine):
    engine.choose = lambda body: Script(["<think>", "x", "</think>", f"seed {body['seed']}"], gap=0.001)
    whole = await client.chat.completions.create(model="m", messages=HELLO, n=3, seed=5)
    async with client.chat.completions.stream(model="m", messages=HELLO, n=3, seed=5) as stream:
        streamed = await stream.get_final_completion()
    for reply in (whole, streamed):
        assert [(choice.index, choice.message.content) for choice in reply.choices] == [
            (n, f"seed {5 + n}") for n in range(3)
        ]
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (len(tokens(engine.prompts[0])), 12)


@pytest.mark.parametrize("kind", ["vllm", "llamacpp"])
@pytest.mark.parametrize("tools", [[], [WEATHER]])
async def test_logprobs_are_those_of_the_answers_tokens(client, engine, tools):
    engine.choose = lambda body: Script(["<think>", "x", "</think>", "\n\n", "So", " ", "it", " <", " is"])
    options = {"model": "m", "messages": HELLO, "logprobs": True, "top_logprobs": 1, "tools": tools}
    whole = (await client.chat.completions.create(**options)).choices[0].logprobs.content
    chunks = [chunk.choices[0] async for chunk in await client.chat.completions.create(**options, stream=True)]
    assert whole == [entry for choice in chunks if choice.logprobs for entry in choice.logprobs.content]
    assert [entry.token for entry in whole] == ["So", " ", "it", " <", " is"]
    assert [(top.token, top.logprob) for top in whole[0].top_logprobs] == [("So", -0.5)]
    response = await client.responses.create(model="m", input="Hi", include=["message.output_text.logprobs"])
    assert [entry.token for entry in response.output[1].content[0].logprobs] == ["So", " ", "it", " <", " is"]


@pytest.mark.parametrize("field", ["max_tokens", "max_completion_tokens"])
async def test_both_token_limit_fields(client, engine, field):
    engine.writes("one two three")
    assert (await ask(client, "chat", **{field: 2})).summary == ("", "one two", [], "length")


@pytest.mark.parametrize(("ending", "finish"), [("2,}}</tool_call>" + CALL, "tool_calls"), ("", "length")])
async def test_a_call_that_went_wrong_is_still_the_one_call(client, engine, ending, finish):
    engine.writes(CALL.partition("2")[0] + ending, finish="stop" if ending else "length")
    answer = await ask(client, "chat-stream", tools=[WEATHER], parallel_tool_calls=False)
    assert (len(answer.raw_calls), answer.finish) == (1, finish)


@every_way
@pytest.mark.parametrize("kind", ["trtllm"])
async def test_a_context_that_fills_between_two_engine_requests_is_a_cut(client, engine, way):
    engine.writes(["Why", "</think>", "So"])
    engine.writes(status=400, error={"code": "context_length_exceeded"})
    answer = await ask(client, way, response_format=LEGS, enable_thinking=True)
    assert answer.summary == ("Why", "", [], "length")


async def test_a_model_that_goes_back_to_reasoning_after_its_budget_is_made_to_answer(start, engine):
    for _ in range(2):
        engine.writes("<|channel|>analysis<|message|>One two three four five", hang=True)
    engine.writes("So.")
    answer = await ask(await start(parser="harmony"), "chat", tools=[WEATHER], thinking_budget=5)
    assert answer.summary == ("One two", "So.", [], "stop")
    assert engine.prompts[1].endswith("One two<|end|><|start|>assistant")
    assert engine.prompts[2].endswith("<|end|><|start|>assistant<|channel|>final<|message|>")


async def test_a_stop_string_that_ends_just_at_the_token_limit_is_a_stop(client, engine):
    engine.writes("to the END", finish="length")
    assert (await ask(client, "chat", stop=["END", "ENDING"])).summary == ("", "to the ", [], "stop")


async def test_a_forced_call_made_inside_reasoning_is_not_asked_for_again(client, engine):
    engine.writes(f"Why.{CALL}")
    answer = await ask(client, "chat", tools=[WEATHER], tool_choice=NAMED, enable_thinking=True)
    assert (answer.summary, len(engine.requests)) == (("Why.", "", [OSLO], "tool_calls"), 1)


@pytest.mark.parametrize("kind", ["lmdeploy"])
async def test_a_call_that_the_model_closed_itself_is_not_closed_again(client, engine):
    """An engine may drop a constraint, and the model then writes on past the arguments."""
    engine.drops_constraints = True
    engine.writes(CALL.removeprefix("<tool_call>\n"))
    answer = await ask(client, "chat", tools=[WEATHER], tool_choice="required", enable_thinking=False)
    assert (answer.summary, len(engine.requests)) == (("", "", [OSLO], "tool_calls"), 1)


@every_way
async def test_a_draft_call_to_another_tool_does_not_stand_in_for_the_named_one(client, engine, way):
    engine.writes(draft := f"Why.{hermes('clock')}")
    engine.writes(REST)
    answer = await ask(client, way, tools=[CLOCK, WEATHER], tool_choice=NAMED, enable_thinking=True)
    assert answer.summary == (draft, "", [OSLO], "tool_calls")


async def test_text_that_a_constraint_replaces_leaves_no_logprobs(client, engine):
    engine.writes(["Why", "</think>", '{"wrong'])
    engine.writes(pieces := ["{", '"legs"', ": 8}"])
    options = {"response_format": LEGS, "logprobs": True, "reasoning_effort": "high"}
    choice = (await client.chat.completions.create(model="m", messages=HELLO, **options)).choices[0]
    assert [entry.token for entry in choice.logprobs.content] == pieces


@every_way
@pytest.mark.parametrize("thought", ["Why.</think>", "Why.</think>\n\n", "Why."])
async def test_a_model_that_stops_after_its_reasoning_is_still_asked_for_the_json(client, engine, way, thought):
    engine.writes(thought)
    engine.writes('{"legs": 8}')
    answer = await ask(client, way, response_format=LEGS, enable_thinking=True)
    assert answer.summary == ("Why.", '{"legs": 8}', [], "stop") and constraints(engine) == [None, SCHEMA]


@every_way
async def test_a_budget_of_zero_closes_open_reasoning_before_the_first_token(client, engine, way):
    engine.writes("So.")
    answer = await ask(client, way, enable_thinking=True, thinking_budget=0)
    assert (answer.summary, answer.usage[2]) == (("", "So.", [], "stop"), 0)
    assert engine.prompts[0].endswith("<think>\n</think>")


@pytest.mark.parametrize(("parser", "opener"), [("hermes", "<think>"), ("harmony", "<|channel|>analysis<|message|>")])
async def test_a_budget_of_zero_lets_no_word_out_of_reasoning_that_the_model_opens(start, engine, parser, opener):
    engine.writes([f"{opener}One two"], hang=True)
    engine.writes("So.")
    assert (await ask(await start(parser=parser), "chat-stream", thinking_budget=0)).summary == ("", "So.", [], "stop")


@pytest.mark.parametrize("stream", [False, True])
async def test_a_response_states_the_sampling_that_the_engine_got(start, stream):
    client = await start(sampling={"temperature": 0.6, "top_p": 0.9})
    reply = await client.responses.create(model="m", input="Hi", top_p=0.5, stream=stream)
    responses = [event.response async for event in reply if hasattr(event, "response")] if stream else [reply]
    assert {(response.temperature, response.top_p) for response in responses} == {(0.6, 0.5)}
