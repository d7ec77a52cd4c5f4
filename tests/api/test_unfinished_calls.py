"""A streamed call that is cut, malformed or broken off is run by no client."""

import json
from contextlib import suppress

import anthropic
import openai
import pytest
from jiter import from_json

from tests.support.client import ask, followed_by
from tests.support.messages import Asker, blocks, sdk_for
from tests.support.samples import HELLO, hermes, tool
from tests.support.servers import call
from thinkgate.dialects.tools import last_fragment

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
REMOVE = tool("remove", path="string", only="array")["function"]
HELD = {"name": "remove", "input_schema": REMOVE["parameters"]}
EAGER = HELD | {"eager_input_streaming": True}
EAGER_CLOCK = {"name": "clock", "input_schema": {"type": "object"}, "eager_input_streaming": True}
BODIES = {
    "chat": (CHAT, {"messages": HELLO, "tools": [{"type": "function", "function": REMOVE}]}),
    "functions": (CHAT, {"messages": HELLO, "functions": [REMOVE]}),
    "responses": (RESPONSES, {"input": "Hi", "tools": [{"type": "function", **REMOVE}]}),
    "messages": (MESSAGES, {"messages": HELLO, "tools": [EAGER]}),
}
OPENING = '<tool_call>\n{"name": "remove", "arguments": '
GOOD = hermes("remove", path="/srv/app/logs")
HALF = OPENING + '{"path": "/srv/app'
MALFORMED = HALF + '/"old" logs"}}\n</tool_call>'
ENDINGS = {"cut": {"finish": "length"}, "ended": {}, "broken off": {"drop": True}}


def langchain_would_run(arguments):
    from langchain_core.messages import AIMessageChunk

    chunk = {"name": "remove", "args": arguments, "id": "c", "index": 0}
    return bool(AIMessageChunk("", tool_call_chunks=[chunk]).tool_calls)


async def events_of(client, path, body):
    reply = await call(client, "POST", path, json={"model": "m", "stream": True} | body)
    return [json.loads(line[6:]) for line in reply.text.split("\n") if line.startswith("data: {")]


def fragments_of(events, choice=0):
    """The fragments of arguments in a stream of any API."""
    fragments = []
    for event in events:
        match event:
            case {"type": "response.function_call_arguments.delta", "delta": text} | {"delta": {"partial_json": text}}:
                fragments.append(text)
            case {"choices": [{"delta": {"function_call": function}}]}:
                fragments.append(function["arguments"])
            case {"choices": [{"delta": {"tool_calls": [{"function": function}]}, "index": index}]} if index == choice:
                fragments.append(function["arguments"])
    return fragments


def test_wherever_arguments_stop_nothing_reads_them_as_a_call():
    whole = r'{"path": "C:\\a \"b\" {]\u00e9\ud83c\udf0a", "only" : ["*.t", [], {"n": -1.5e3}], "all": true , "": null}'
    assert langchain_would_run(whole[:12])
    for end in range(len(whole)):
        sent = whole[:end] + last_fragment(whole[:end])
        assert not langchain_would_run(sent), sent
        with pytest.raises(json.JSONDecodeError):
            json.loads(sent)


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        *[(start, {}) for start in ("", "{", '{"pa', '{"path"', '{"path": ', '{"path": "/s', '{"path": "/s\\')],
        *[('{"path": "\\u' + digits, {}) for digits in ("", "0", "00e", "00e9")],
        *[('{"n": 1' + rest, {"n": 1}) for rest in ("", ", ", ', "path": "/s')],
        ('{"only": ["a"', {"only": ["a"]}),
    ],
)
def test_the_sdks_partial_parser_raises_nothing_and_shows_no_cut_value(arguments, shown):
    assert from_json((arguments + last_fragment(arguments)).encode(), partial_mode=True) == shown


@pytest.mark.parametrize("api", BODIES)
@pytest.mark.parametrize("ending", ENDINGS)
async def test_every_way_of_not_ending_is_marked(client, engine, api, ending):
    for arguments in '{"path": "/srv', '{"path": "/srv\\', '{"path": "/srv\\u00', '{"path": "/srv", "only": ["a", ':
        engine.writes(OPENING + arguments, **ENDINGS[ending])
        sent = "".join(fragments_of(await events_of(client, *BODIES[api])))
        assert sent.startswith('{"path": "/srv') and not langchain_would_run(sent)


@pytest.mark.parametrize("api", BODIES)
@pytest.mark.parametrize("ending", ENDINGS)
async def test_a_call_that_stops_before_its_first_argument_is_marked_or_never_begun(client, engine, api, ending):
    for arguments in "", "{":
        engine.writes(OPENING + arguments, **ENDINGS[ending])
        events = await events_of(client, *BODIES[api])
        has_begun = any('"name": "remove"' in json.dumps(event) for event in events if "response" not in event)
        assert not has_begun or not langchain_would_run("".join(fragments_of(events)))


@pytest.mark.parametrize("kind", ["generic"])
@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
async def test_a_strict_call_that_misses_its_schema_is_marked(client, engine, api):
    path, body = BODIES[api]
    strict = json.loads(json.dumps(body).replace('"name": "remove"', '"name": "remove", "strict": true'))
    engine.writes(hermes("remove", path=5, only=["a"]), gap=0.005)
    events = await events_of(client, path, strict)
    sent = "".join(fragments_of(events))
    assert sent.startswith('{"path": 5') and not langchain_would_run(sent)
    assert any("does not fit its schema" in str(event.get("error")) for event in events)


async def test_a_failure_marks_the_call_of_every_choice(client, engine):
    engine.writes(HALF, hang=True)
    engine.writes(HALF, gap=0.01, drop=True)
    path, body = BODIES["chat"]
    events = await events_of(client, path, body | {"n": 2})
    for choice in range(2):
        sent = "".join(fragments_of(events, choice))
        assert sent.startswith('{"path": "/srv/app') and not langchain_would_run(sent)


async def test_the_openai_sdk_still_learns_that_a_strict_call_was_cut(client, engine):
    engine.writes(OPENING)
    engine.writes('{"path": "/srv/app', finish="length")
    tools = [{"type": "function", "function": REMOVE | {"strict": True}}]
    with pytest.raises(openai.LengthFinishReasonError):
        async with client.chat.completions.stream(model="m", messages=HELLO, tools=tools) as stream:
            await stream.get_final_completion()


@pytest.mark.parametrize("way", ["chat-stream", "responses-stream"])
async def test_a_marked_call_in_the_history_is_shown_without_the_mark(client, engine, way):
    tools = BODIES["chat"][1]["tools"]
    engine.writes(HALF)
    first = await ask(client, way, tools=tools)
    await ask(client, way, HELLO + followed_by(first, "That was not JSON."), tools=tools)
    assert "/srv/app" in engine.prompts[1] and "{]" not in engine.prompts[1]


@pytest.mark.parametrize("ending", ENDINGS)
async def test_a_stored_call_stays_marked_and_is_shown_only_if_it_was_answered(client, engine, ending):
    engine.writes(HALF, **ENDINGS[ending])
    response_id = (await events_of(client, *BODIES["responses"]))[-1]["response"]["id"]
    (item,) = (await client.responses.retrieve(response_id)).output
    assert item.status == "incomplete" and not langchain_would_run(item.arguments)
    result = {"type": "function_call_output", "call_id": item.call_id, "output": "That was not JSON."}
    for new in HELLO, [result]:
        await client.responses.create(model="m", input=new, previous_response_id=response_id)
    assert ["/srv/app" in prompt for prompt in engine.prompts[1:]] == [False, True] and "{]" not in engine.prompts[2]


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, {"messages": HELLO, "tools": [{"type": "custom", "custom": {"name": "shell"}}]}),
        (RESPONSES, {"input": "Hi", "tools": [{"type": "custom", "name": "shell"}]}),
        (RESPONSES, {"input": "Hi", "tools": [{"type": "shell"}]}),
    ],
    ids=["custom on chat", "custom", "built-in"],
)
async def test_an_unfinished_call_to_a_custom_or_built_in_tool_is_never_begun(start, engine, path, body, ending):
    client = await start(strict_tools="none")
    for arguments in "", "{", '{"input": "rm -r /tm':
        engine.writes(OPENING.replace("remove", "shell") + arguments, **ENDINGS[ending])
        events = await events_of(client, path, body)
        assert not any(sign in json.dumps(events) for sign in ('"call_id"', '"tool_calls"', "internal_error"))


@pytest.fixture
async def messages(stack, start):
    async def messages(settings=None, **model):
        return Asker(await stack.enter_async_context(sdk_for(await start(settings, **model))), streams=True)

    return messages


@pytest.mark.parametrize(
    ("setting", "tools", "streams"),
    [
        (None, [HELD], False),
        (None, [EAGER], True),
        (None, [HELD, EAGER_CLOCK], False),
        ("incremental", [HELD], True),
        ("whole", [EAGER], False),
    ],
)
async def test_on_messages_a_call_streams_only_if_that_is_asked_for(start, engine, setting, tools, streams):
    client, body = await start(tool_calls=setting), {"messages": HELLO, "tools": tools}
    engine.writes(GOOD, gap=0.005)
    assert json.loads("".join(fragments_of(await events_of(client, MESSAGES, body)))) == {"path": "/srv/app/logs"}
    engine.writes(HALF, finish="length")
    events = await events_of(client, MESSAGES, body)
    assert ("tool_use" in json.dumps(events), events[-2]["delta"]["stop_reason"]) == (streams, "max_tokens")


async def test_held_and_streamed_calls_keep_their_order(messages, engine):
    engine.writes(f"Now.{GOOD}{hermes('clock')}{GOOD}")
    message = await (await messages())(tools=[HELD, EAGER_CLOCK])
    removal = ("tool_use", ("remove", {"path": "/srv/app/logs"}))
    assert blocks(message) == [("text", "Now."), removal, ("tool_use", ("clock", {})), removal]


async def test_a_malformed_held_call_is_text_or_beside_a_streamed_tool_an_error(messages, engine):
    ask, events = await messages(), []
    engine.always_writes(MALFORMED)
    assert blocks(await ask(tools=[HELD])) == [("text", MALFORMED)]
    with pytest.raises(anthropic.APIStatusError, match="call to remove was malformed"):
        await ask.events(events, tools=[HELD, EAGER_CLOCK])
    assert "content_block_start" not in {event.type for event in events}


async def test_the_anthropic_sdk_still_learns_that_a_streamed_call_was_cut(messages, engine):
    engine.writes(HALF, finish="length")
    message = await (await messages())(tools=[EAGER])
    assert (blocks(message), message.stop_reason) == ([("tool_use", ("remove", {}))], "max_tokens")


@pytest.mark.parametrize(
    "schema",
    [REMOVE["parameters"] | {"required": []}, {"required": ["path"], "properties": {"path": {"default": "."}}}],
    ids=["optional", "default"],
)
async def test_a_cut_call_that_could_run_with_no_arguments_ends_in_an_error(messages, engine, schema):
    engine.writes(HALF, finish="length")
    with pytest.raises(anthropic.APIStatusError, match="call to remove was cut"):
        await (await messages())(tools=[EAGER | {"input_schema": schema}])


@pytest.mark.parametrize("tools", [[HELD], [HELD, EAGER_CLOCK]], ids=["by the parser", "by the encoder"])
async def test_pings_go_on_while_a_call_is_held(start, engine, tools):
    engine.writes([OPENING, '{"path": "', *"/srv/app/logs", '"}}\n</tool_call>'], gap=0.02)
    events = await events_of(await start({"heartbeat": 0.02}), MESSAGES, {"messages": HELLO, "tools": tools})
    kinds = [event["type"] for event in events]
    assert kinds[: kinds.index("content_block_start")].count("ping") >= 2


async def test_anthropics_runner_runs_only_the_whole_call(messages, engine):
    ran, sdk = [], (await messages()).sdk

    @anthropic.beta_async_tool(eager_input_streaming=True)
    async def remove(path: str) -> str:
        """Notes a path."""
        ran.append(path)
        return "Done."

    for text, ending in (HALF, {"finish": "length"}), (MALFORMED, {}), (GOOD, {}):
        engine.writes(text, **ending)
        options = {"model": "m", "max_tokens": 99, "messages": HELLO, "stream": True, "run_tools_eagerly": True}
        with suppress(anthropic.APIStatusError):
            await sdk.beta.messages.tool_runner(tools=[remove], **options).until_done()
    assert ran == ["/srv/app/logs"]
