"""What only the Responses API has."""

import json
import logging

import openai
import pytest

from tests.support.client import EVENT, ask
from tests.support.samples import CALLS, WEATHER, hermes
from tests.support.servers import call
from thinkgate.core.errors import ApiError
from thinkgate.store.responses import Store

PATCH = {
    "type": "custom",
    "name": "apply_patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": "start: X"},
}
MCP = {"type": "namespace", "name": "mcp__demo", "description": "", "tools": [{"type": "function", "name": "ping"}]}
ASK = {"role": "user", "content": "Hi"}
RESULT = {"type": "function_call_output", "call_id": "c", "output": "18"}
PAST_CALL = {"type": "function_call", "call_id": "c", "name": "clock", "arguments": "{}"}


async def streamed(client, **options):
    return [
        EVENT.validate_python(e.to_dict())
        async for e in await client.responses.create(model="m", stream=True, **options)
    ]


def kinds(events):
    names = [event.type.removeprefix("response.") for event in events]
    return [name for at, name in enumerate(names) if name not in names[max(at - 2, 0) : at] or "delta" not in name]


async def test_the_whole_sequence_of_events(client, engine):
    engine.writes(f"<think>Why so.</think>Now then.{CALLS['hermes']}")
    events = (await ask(client, "responses-stream", tools=[WEATHER])).events
    assert kinds(events) == [
        *("created", "in_progress", "output_item.added", "content_part.added", "reasoning_summary_part.added"),
        *("reasoning_text.delta", "reasoning_summary_text.delta", "reasoning_text.done", "content_part.done"),
        *("reasoning_summary_text.done", "reasoning_summary_part.done", "output_item.done"),
        *("output_item.added", "content_part.added", "output_text.delta", "output_text.done", "content_part.done"),
        *("output_item.done", "output_item.added", "function_call_arguments.delta", "function_call_arguments.done"),
        *("output_item.done", "completed"),
    ]
    assert [event.item for event in events if event.type == "response.output_item.done"] == events[-1].response.output


async def test_reasoning_can_stream_as_summary_only(start, engine):
    engine.writes("<think>Why.</think>So.")
    events = await streamed(await start({"responses_reasoning": "summary"}), input="Hi")
    assert "reasoning_text.delta" not in kinds(events) and events[-1].response.output[0].summary[0].text == "Why."


async def test_a_failure_is_an_error_event_and_then_a_failed_response(client, engine):
    engine.writes("Half an", drop=True, gap=0.01)
    reply = await call(client, "POST", "/v1/responses", json={"model": "m", "input": "Hi", "stream": True})
    *_, error, failed = (EVENT.validate_json(line[6:]) for line in reply.text.split("\n") if line.startswith("data: "))
    assert (error.type, error.code, failed.response.error.code) == ("error", "engine_error", "server_error")
    assert [(item.status, item.content[0].text) for item in failed.response.output] == [("incomplete", "Half an")]


@pytest.mark.parametrize(
    "kept", [["content"], ["summary"], ["encrypted_content"], ["content", "summary", "encrypted_content"]]
)
async def test_reasoning_is_read_back_from_any_one_form(client, engine, kept):
    engine.writes("<think>Why, é.</think>So.")
    item = (await client.responses.create(model="m", input="Hi", store=False)).output[0].to_dict()
    thought = {"type": "reasoning"} | {key: item[key] for key in kept}
    await client.responses.create(model="m", input=[ASK, thought, PAST_CALL, RESULT], store=False)
    assert engine.prompts[1].count("Why, é.") == 1


@pytest.mark.parametrize(
    ("value", "text"), [("tg1.V2h5LCDDqT8-Pg==", "Why, é?>>"), ("gAAAAforeign", "W"), ("tg1.!", "W")]
)
async def test_encrypted_content_of_version_one_always_opens(client, engine, value, text):
    thought = {"type": "reasoning", "encrypted_content": value, "summary": [{"type": "summary_text", "text": "W"}]}
    await client.responses.create(model="m", input=[ASK, thought, PAST_CALL, RESULT])
    assert f"<think>\n{text}\n</think>" in engine.prompts[0]


async def test_items_merge_into_turns(client, engine):
    said = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Looking."}]}
    image = RESULT | {"call_id": "d", "output": [{"type": "input_text", "text": "See:"}, {"type": "input_image"}]}
    items = [ASK, {"type": "reasoning", "summary": []}, said, PAST_CALL, PAST_CALL | {"call_id": "d"}, RESULT, image]
    await client.responses.create(model="m", instructions="Be brief.", input=items)
    roles = [turn.partition("\n")[0] for turn in engine.prompts[0].split("<|im_start|>")[1:]]
    assert roles == ["system", "user", "assistant", "tool", "tool", "assistant"]
    assert "See:\n[The tool returned image data" in engine.prompts[0]


@pytest.mark.parametrize("written", ["mcp__demo__ping", "ping"])
async def test_a_namespace_goes_both_ways(client, engine, written):
    engine.writes(hermes(written))
    (made,) = (await client.responses.create(model="m", input="Hi", tools=[MCP])).output
    assert (made.namespace, made.name) == ("mcp__demo", "ping")
    await client.responses.create(model="m", input=[ASK, made.to_dict()], tools=[MCP])
    assert engine.prompts[1].count('"name": "mcp__demo__ping"') == 2


async def test_a_custom_tool_goes_both_ways(client, engine):
    engine.writes(written := hermes("apply_patch", input='*** Begin\n+"é"\n'))
    events = await streamed(client, input="Hi", tools=[PATCH])
    (made,) = events[-1].response.output
    assert (made.type, made.input) == ("custom_tool_call", '*** Begin\n+"é"\n')
    assert kinds(events)[2:-1] == [
        "output_item.added",
        "custom_tool_call_input.delta",
        "custom_tool_call_input.done",
        "output_item.done",
    ]
    result = {"type": "custom_tool_call_output", "call_id": made.call_id, "output": "Applied."}
    await client.responses.create(model="m", input=[ASK, made.to_dict(), result], tools=[PATCH])
    assert all(text in engine.prompts[1] for text in (written, "Applied.", "start: X"))


async def test_a_cut_custom_call_is_never_shown(client, engine):
    engine.writes(hermes("apply_patch", input="*** Begin")[:-18], finish="length")
    assert kinds(await streamed(client, input="Hi", tools=[PATCH])) == ["created", "in_progress", "incomplete"]


async def test_codexs_search_is_skipped_with_a_log_line_and_additional_tools_are_offered(client, engine, caplog):
    caplog.set_level(logging.INFO, "thinkgate")
    items = [
        {"type": "additional_tools", "role": "developer", "tools": [MCP]},
        ASK,
        {"type": "web_search_call", "id": "w"},
    ]
    await client.responses.create(model="m", input=items, tools=[{"type": "web_search", "external_web_access": False}])
    assert "ping" in engine.prompts[0] and "web_search" not in engine.prompts[0] and "'web_search'" in caplog.text


async def test_stop_strings_are_taken_as_the_engines_own_routes_take_them(client, engine):
    engine.writes("One END two")
    assert (await ask(client, "responses", stop=" END")).content == "One"


async def test_a_websocket_upgrade_gets_426(client):
    headers = {"connection": "upgrade", "upgrade": "websocket", "sec-websocket-version": "13"}
    assert (await call(client, "GET", "/v1/responses", headers=headers)).status_code == 426


@pytest.mark.parametrize("way", ["chat-stream", "responses-stream"])
async def test_a_silent_engine_is_covered_by_heartbeats_that_are_data(start, engine, way):
    engine.writes("So.", wait=0.5)
    answer = await ask(await start({"heartbeat": 0.05}), way)
    documents = [event.to_dict() for event in answer.events]
    beats = [d for d in documents if d.get("type") == "response.in_progress" or '"delta": {}, ' in json.dumps(d)]
    assert len(beats) > 2 and answer.content == "So."


async def test_a_store_that_is_turned_off(start):
    client = await start({"store": "none"})
    response = await client.responses.create(model="m", input="Hi")
    assert response.store is False
    with pytest.raises(openai.BadRequestError, match="stores no responses"):
        await client.responses.create(model="m", input="Hi", previous_response_id=response.id)


async def test_a_response_that_cannot_be_stored_fails_with_no_gap_in_its_events(client, monkeypatch):
    async def refuse(*_):
        raise ApiError(503, "The disk is full.", code="store_unavailable")

    monkeypatch.setattr(Store, "save", refuse)
    reply = await call(client, "POST", "/v1/responses", json={"input": "Hi", "stream": True})
    events = [json.loads(line[6:]) for line in reply.text.splitlines() if line.startswith("data: ")]
    assert [event["type"] for event in events[-3:]] == ["response.output_item.done", "error", "response.failed"]
    assert [event["sequence_number"] for event in events] == [*range(len(events))]
