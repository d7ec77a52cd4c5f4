"""`tool_choice` holds without a change to the start of the prompt, until the model begins a call that it forbids."""

import json

import pytest

from tests.support.client import ask, every_way
from tests.support.engine import Script
from tests.support.grammar import grammar_in, is_constrained
from tests.support.loops import RUNNING
from tests.support.messages import WEATHER_TOOL, Asker, blocks, sdk_for, text, tool_loop
from tests.support.samples import CALLS, CLOCK, HELLO, OSLO, WEATHER, hermes, split, tool

CALL, BOTH = CALLS["hermes"], [CLOCK, WEATHER]
OPENING = "<|im_end|>\n<|im_start|>assistant\n"


def only(name, mode="auto"):
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [{"function": {"name": name}}]}}


def shown(engine, name):
    return [f'{{"name": "{name}", "parameters"' in prompt for prompt in engine.prompts]


@every_way
async def test_a_new_conversation_is_not_shown_tools_that_it_cannot_call(client, engine, way):
    engine.writes(CALL)
    assert (await ask(client, way, tools=[WEATHER], tool_choice="none")).summary == ("", CALL, [], "stop")
    assert shown(engine, "weather") == [False]


@every_way
async def test_none_only_adds_a_sentence_to_a_running_conversation(client, engine, way):
    await ask(client, way, RUNNING, tools=BOTH)
    assert (await ask(client, way, RUNNING, tools=BOTH, tool_choice="none")).content == "Hello."
    free, told = engine.prompts
    assert told.startswith(free.removesuffix(OPENING) + "\n\n(Do not call any tools")


@every_way
@pytest.mark.parametrize("history", [HELLO, RUNNING])
async def test_an_allowed_call_costs_nothing(client, engine, way, history):
    await ask(client, way, history, tools=BOTH)
    engine.writes(CALL)
    assert (await ask(client, way, history, tools=BOTH, tool_choice=only("weather"))).calls == [OSLO]
    assert engine.prompts[1:] == engine.prompts[:1]


@every_way
@pytest.mark.parametrize("kind", ["vllm", "llamacpp"])
async def test_a_grammar_keeps_the_model_from_calling_again(client, engine, way):
    first = engine.writes(split(f"<think>Call it.</think>\n\n{CALL[: CALL.index('Oslo')]}"), hang=True)
    engine.writes("It is 18.")
    answer = await ask(client, way, RUNNING, tools=BOTH, tool_choice="none")
    assert answer.summary == ("Call it.", "It is 18.", [], "stop")
    assert engine.prompts[1] == engine.prompts[0] + "<think>Call it.</think>" and grammar_in(engine.requests[1])
    await first.hung_up.wait()


@every_way
@pytest.mark.parametrize("kind", ["generic", "lmdeploy"])
async def test_with_no_grammar_the_reply_is_made_again_without_the_tools(client, engine, way):
    engine.writes(f"<think>Call it.</think>{CALL}")
    engine.writes("<think>Just say it.</think>It is 18.")
    answer = await ask(client, way, RUNNING, tools=BOTH, tool_choice="none")
    assert answer.summary == ("Call it.\n\nJust say it.", "It is 18.", [], "stop")
    assert shown(engine, "weather") == [True, False] and engine.prompts[1].endswith("Result1." + OPENING)


@every_way
@pytest.mark.parametrize("kind", ["generic"])
async def test_text_that_has_gone_out_is_continued_and_not_repeated(client, engine, way):
    engine.writes(split(f"<think>Hm.</think>Let me see.\n{hermes('clock')}"))
    engine.writes(f" Now.\n{CALL}")
    answer = await ask(client, way, RUNNING, tools=BOTH, tool_choice=only("weather"))
    assert answer.summary == ("Hm.", "Let me see. Now.", [OSLO], "tool_calls")
    assert shown(engine, "clock") == [True, False] and engine.prompts[1].endswith("<think>Hm.</think>Let me see.")


@pytest.mark.parametrize("strict", [None, True])
@pytest.mark.parametrize("mode", ["auto", "required"])
async def test_the_model_is_told_and_chooses_again_before_a_grammar_picks_a_name(client, engine, mode, strict):
    def reply(prompt):
        return (
            "<think>Then this.</think>" + CALL if "Only these" in prompt else "<think>Time.</think>" + hermes("clock")
        )

    engine.always_writes(reply)
    tools = [CLOCK, tool("weather", strict=strict, city="string", days="integer")]
    answer = await ask(client, "chat-stream", RUNNING, tools=tools, tool_choice=only("weather", mode))
    assert answer.summary == ("Time.\n\nThen this.", "", [OSLO], "tool_calls") and all(shown(engine, "clock"))
    uninformed = [body for body in engine.requests if "Only these" not in body["prompt"]]
    assert uninformed and not any(map(is_constrained, uninformed))


@every_way
async def test_a_model_that_heeds_nothing_ends_with_its_call_as_text(client, engine, way):
    engine.drops_constraints = True
    engine.choose = lambda body: Script(hermes("clock"))
    answer = await ask(client, way, RUNNING, tools=BOTH, tool_choice=only("weather"))
    assert answer.summary == ("", hermes("clock"), [], "stop") and shown(engine, "clock") == [True, True, True, False]


@every_way
async def test_a_reply_ends_with_its_allowed_calls(client, engine, way):
    engine.writes(f"{CALL}\n{hermes('clock')}", hang=True)
    answer = await ask(client, way, RUNNING, tools=BOTH, tool_choice=only("weather"))
    assert (answer.summary, len(engine.prompts)) == (("", "", [OSLO], "tool_calls"), 1)


@pytest.mark.parametrize("kind", ["generic"])
@pytest.mark.parametrize("format", CALLS)
async def test_no_format_lets_a_forbidden_call_through(start, engine, format):
    engine.writes(split(CALLS[format]))
    answer = await ask(await start(parser=format), "chat-stream", RUNNING, tools=BOTH, tool_choice="none")
    assert answer.summary == ("", "Hello.", [], "stop")


@pytest.mark.parametrize("kind", ["generic"])
async def test_a_call_that_ends_the_turn_inside_the_reasoning_is_forbidden_too(client, engine):
    engine.writes(f"<think>So: {CALL}")
    answer = await ask(client, "chat-stream", RUNNING, tools=BOTH, tool_choice="none")
    assert (answer.content, answer.calls, answer.finish) == ("Hello.", [], "stop")


async def test_a_call_that_is_only_quoted_changes_nothing(client, engine):
    said = f"It would be:\n```\n{CALL}\n```\nBut I cannot."
    engine.writes(f"<think>Not {CALL} now.</think>{said}")
    answer = await ask(client, "chat-stream", RUNNING, tools=BOTH, tool_choice="none")
    assert (answer.content, len(engine.prompts)) == (said, 1)


async def test_an_answer_in_json_takes_the_forbidden_calls_place(client, engine):
    engine.writes(f"<think>Hm.</think>{CALL}")
    engine.writes('{"degrees": 18}')
    options = {"tools": BOTH, "tool_choice": "none", "response_format": {"type": "json_object"}}
    answer = await ask(client, "chat-stream", RUNNING, **options)
    assert (answer.reasoning, json.loads(answer.content), answer.calls) == ("Hm.", {"degrees": 18}, [])


@pytest.mark.parametrize("kind", ["generic"])
async def test_all_attempts_share_the_token_limit(client, engine):
    engine.writes(["<think>", "a", "</think>", CALL])
    engine.writes(["b", "c", "d", "e"])
    answer = await ask(client, "chat", RUNNING, tools=BOTH, tool_choice="none", max_tokens=6)
    assert (answer.content, answer.finish, answer.usage[1]) == ("bc", "length", 6)


@pytest.mark.parametrize("streams", [False, True])
async def test_none_on_messages(client, engine, streams):
    engine.writes(CALL)
    engine.writes("It is 18.")
    fields = {"tools": [WEATHER_TOOL], "tool_choice": {"type": "none"}}
    message = await Asker(sdk_for(client), streams)(tool_loop(text("18")), **fields)
    assert (blocks(message), message.stop_reason) == ([("text", "It is 18.")], "end_turn")
