"""Tools other than functions: OpenAI's built-in ones, custom ones on Chat, and those that a conversation brings."""

import json

import openai
import pytest
from openai.types.responses import Response

from tests.support.client import EVENT
from tests.support.samples import CLOCK, HELLO, WEATHER
from thinkgate.dialects.responses.items import kind_of, to_turns

FLAT_WEATHER, FLAT_CLOCK = ({"type": "function", **tool["function"]} for tool in (WEATHER, CLOCK))
PATCH = {"type": "update_file", "path": "a.txt", "diff": "@@\n-a\n+b\n"}
EXITED = [{"stdout": "14:20", "stderr": "", "outcome": {"type": "exit", "exit_code": 0}}]
CUSTOM = [{"type": "custom", "custom": {"name": "sql", "description": "Runs a query"}}]


def call(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


async def respond(client, items=HELLO, stream=False, **options):
    reply = await client.responses.create(model="m", input=items, stream=stream, extra_body=options)
    if stream:
        reply = [EVENT.validate_python(event.to_dict()) async for event in reply][-1].response
    return Response.model_validate(reply.to_dict())


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("tool", "key", "arguments", "result"),
    [
        ({"type": "shell"}, "action", {"commands": ["tide"]}, {"output": EXITED}),
        ({"type": "local_shell"}, "action", {"command": ["tide", "-a"]}, {"output": "14:20"}),
        ({"type": "apply_patch"}, "operation", PATCH, {"status": "failed", "output": "Locked at 14:20"}),
    ],
    ids=["shell", "local_shell", "apply_patch"],
)
async def test_a_tool_that_the_client_runs_makes_a_whole_loop(client, engine, stream, tool, key, arguments, result):
    engine.always_writes(written := call(tool["type"], arguments))
    (item,) = (await respond(client, stream=stream, tools=[tool])).output
    assert item.type == f"{tool['type']}_call" and arguments.items() <= item.to_dict()[key].items()
    output = {"type": f"{item.type}_output", "call_id": item.call_id, **result}
    await respond(client, [*HELLO, item.to_dict(), output], tools=[tool])
    assert "14:20" in engine.prompts[-1].partition(f"{written}<|im_end|>\n<|im_start|>tool\n")[2]


async def test_a_built_in_tool_can_be_forced_and_a_cut_call_is_not_sent(client, engine):
    engine.writes(' {"commands": ["rm -r /tm', finish="length")
    options = {"tools": [{"type": "shell"}], "tool_choice": {"type": "shell"}, "enable_thinking": False}
    response = await respond(client, stream=True, **options)
    assert (response.status, response.output) == ("incomplete", []) and '"name": "shell"' in engine.prompts[0][-40:]


async def test_a_search_on_the_client_brings_tools(client, engine):
    engine.always_writes(call("tool_search", {"query": "rain"}))
    tools = [{"type": "tool_search", "execution": "client"}]
    (item,) = (await respond(client, tools=tools)).output
    assert (item.type, item.execution, item.arguments) == ("tool_search_call", "client", {"query": "rain"})
    found = {"type": "tool_search_output", "call_id": item.call_id, "execution": "client", "tools": [FLAT_WEATHER]}
    await respond(client, [*HELLO, item.to_dict(), found], tools=tools)
    assert '"city"' in engine.prompts[-1] and "tool\nweather<|im_end|>" in engine.prompts[-1]


@pytest.mark.parametrize(
    "tool",
    [
        *({"type": kind} for kind in ("web_search", "web_search_preview", "file_search", "code_interpreter", "mcp")),
        *({"type": kind} for kind in ("image_generation", "tool_search", "computer", "fucntion")),
        {"type": "shell", "environment": {"type": "container_auto"}},
        {
            "type": "web_search",
            "external_web_access": False,
            "search_context_size": "medium",
        },  # as openai-agents has it
    ],
    ids=str,
)
async def test_a_tool_that_the_client_does_not_run_is_refused_wherever_it_stands(client, engine, tool):
    more = {"type": "additional_tools", "role": "developer", "tools": [tool]}
    update = {"type": "configuration_update", "tools": {"add": [{"definition": tool}]}}
    for items, tools in [
        (HELLO, [FLAT_WEATHER, tool]),
        (HELLO, [{"type": "namespace", "name": "sky", "tools": [tool]}]),
        ([more, *HELLO], []),
        ([update, *HELLO], []),
    ]:
        with pytest.raises(openai.BadRequestError, match=tool["type"]):
            await respond(client, items, tools=tools)
    assert not engine.requests


@pytest.mark.parametrize(
    ("settings", "fields"),
    [({}, {}), ({"external_web_access": True, "search_context_size": "low"}, {"client_metadata": {"turn": "1"}})],
    ids=["default", "configured"],
)
async def test_codexs_search_is_neither_shown_nor_echoed(client, engine, settings, fields):
    search = {"type": "web_search", "external_web_access": False} | settings
    response = await respond(client, tools=[search, FLAT_WEATHER], **fields)
    assert [tool.name for tool in response.tools] == ["weather"] and "web_search" not in engine.prompts[0]


@pytest.mark.parametrize(
    "past",
    [
        {"type": "file_search_call", "queries": ["tide"], "results": [{"text": "At 14:20"}]},
        {"type": "web_search_call", "action": {"query": "tide"}, "results": [{"snippet": "At 14:20"}]},
        {"type": "code_interpreter_call", "code": "print(tide)", "outputs": [{"type": "logs", "logs": "At 14:20"}]},
    ],
    ids=lambda past: past["type"],
)
async def test_what_a_hosted_tool_found_elsewhere_reaches_the_model(client, engine, past):
    await respond(client, [*HELLO, past | {"id": "h1"}, *HELLO])
    assert engine.prompts[0].index("tide") < engine.prompts[0].index("At 14:20")


async def test_a_past_mcp_call_and_a_namespaces_description_reach_the_model(client, engine):
    past = {"type": "mcp_call", "id": "m1", "server_label": "sea", "name": "tide", "arguments": "{}", "output": "14:20"}
    tools = [{"type": "namespace", "name": "sky", "description": "Scottish ports only.", "tools": [FLAT_WEATHER]}]
    await respond(client, [*HELLO, past, *HELLO], tools=tools)
    assert all(said in engine.prompts[0] for said in ("sea__tide", "14:20", "sky__: Scottish ports only."))


async def test_a_result_with_only_a_name_answers_that_tools_call(client, engine):
    calls = [{"type": "function_call", "call_id": name, "name": name, "arguments": "{}"} for name in ("a", "b")]
    results = [{"type": "function_call_output", "name": name, "output": f"From {name}"} for name in ("b", "a")]
    await respond(client, [*HELLO, *calls, *results])
    assert "tool\nFrom a<|im_end|>\n<|im_start|>tool\nFrom b" in engine.prompts[0]


@pytest.mark.parametrize(
    ("changes", "shown"),
    [
        ({"add": [{"definition": FLAT_CLOCK}]}, ["weather", "clock"]),
        ({"replace": None, "add": [{"definition": FLAT_CLOCK}]}, ["weather", "clock"]),
        ({"replace": [{"definition": FLAT_CLOCK}]}, ["clock"]),
        ({"replace": [{"reference": {"type": "function", "name": "weather"}}]}, ["weather"]),
        ({"remove": [{"reference": {"type": "function", "name": "weather"}}]}, []),
    ],
)
async def test_a_configuration_update_changes_the_tools_and_the_effort(client, engine, changes, shown):
    update = {"type": "configuration_update", "tools": changes, "reasoning": {"effort": "none"}}
    await respond(client, [update, *HELLO], tools=[FLAT_WEATHER])
    assert [name for name in ("weather", "clock") if name in engine.prompts[0]] == shown
    assert engine.prompts[0].endswith("</think>\n\n")


async def test_a_custom_tool_on_chat_makes_a_whole_loop(client, engine):
    engine.always_writes(written := call("sql", {"input": 'SELECT "a"'}))
    message = (await client.chat.completions.create(model="m", messages=HELLO, tools=CUSTOM)).choices[0].message
    (made,) = message.tool_calls
    assert (made.type, made.custom.name, made.custom.input) == ("custom", "sql", 'SELECT "a"')
    history = [*HELLO, message.to_dict(), {"role": "tool", "tool_call_id": made.id, "content": "1"}]
    choice = {"type": "custom", "custom": {"name": "sql"}}
    await client.chat.completions.create(model="m", messages=history, tools=CUSTOM, tool_choice=choice)
    assert written in engine.prompts[1] and "Runs a query" in engine.prompts[1]


@pytest.mark.parametrize(
    ("arguments", "given"),
    [
        ({"query": "DROP a"}, "DROP a"),
        ({"input": "DROP a", "dry_run": "yes"}, '{"input": "DROP a", "dry_run": "yes"}'),
        ({"input": ["DROP a"]}, '{"input": ["DROP a"]}'),
    ],
)
async def test_nothing_of_a_custom_calls_arguments_is_dropped(client, engine, arguments, given):
    engine.writes(call("sql", arguments))
    (made,) = (await respond(client, tools=[{"type": "custom", "name": "sql"}])).output
    assert made.input == given


def test_a_stored_conversation_goes_on_though_it_holds_an_item_that_is_now_refused():
    items = [*HELLO, {"type": "image_generation_call", "result": "AAAA"}, *HELLO]
    turns, skipped = to_turns(items, [*map(kind_of, items)], first_new=2)
    assert (len(turns), skipped) == (2, {"image_generation_call"})


@pytest.mark.parametrize(
    ("missing", "finish", "expected"),
    [
        (0, "stop", (["DROP a WHERE b"], "", "tool_calls")),
        (24, "length", ([], "", "length")),
        (24, "stop", ([], '{"input": "DROP a', "stop")),
    ],
    ids=["whole", "cut", "malformed"],
)
async def test_a_custom_call_is_streamed_only_once_it_is_whole(client, engine, missing, finish, expected):
    written = call("sql", {"input": "DROP a WHERE b"})
    engine.writes(written[: len(written) - missing], finish=finish)
    stream = await client.chat.completions.create(model="m", messages=HELLO, tools=CUSTOM, stream=True)
    choices = [chunk.choices[0] async for chunk in stream]
    inputs = [made.custom["input"] for choice in choices for made in choice.delta.tool_calls or ()]
    assert (inputs, "".join(choice.delta.content or "" for choice in choices), choices[-1].finish_reason) == expected
