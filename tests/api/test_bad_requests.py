"""Bad input gets a quick refusal in OpenAI's shape, which names the cause."""

import openai
import pytest

from tests.support.client import ask
from tests.support.samples import HELLO, WEATHER
from tests.support.servers import call

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
GOOD = {CHAT: {"messages": HELLO}, RESPONSES: {"input": "Hi"}, MESSAGES: {"messages": HELLO}}
PAST_CALLS = {"role": "assistant", "content": "Now.", "tool_calls": [{"id": "c", "function": {"name": "f"}}]}


def answer_in(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}}


def saying(*parts):
    return [{"role": "user", "content": list(parts)}]


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"role": "narrator"}]}, "messages[0].role"),
        (CHAT, {"messages": [{"role": "user", "content": 5}]}, "messages[0].content"),
        (CHAT, {"messages": saying({"type": "text"})}, "messages[0].content[0]"),
        (CHAT, {"messages": saying("a", {"type": "image_url", "image_url": {"url": "x"}})}, "messages[0].content[1]"),
        (CHAT, {"messages": saying({"type": "input_audio"})}, "messages[0].content[0]"),
        (CHAT, {"max_tokens": 0}, "max_tokens"),
        (CHAT, {"temperature": "hot"}, "temperature"),
        (CHAT, {"n": 129}, "n"),
        (CHAT, {"stop": ["x"] * 65}, "stop"),
        (CHAT, {"reasoning_effort": "heroic"}, "reasoning_effort"),
        (CHAT, {"tools": [{"type": "function", "function": {}}]}, "tools[0].function.name"),
        (CHAT, {"tools": [{"type": "web_search"}]}, "tools[0].type"),
        (CHAT, {"tools": [{"type": "custom"}]}, "tools[0].custom"),
        (CHAT, {"tool_choice": "required"}, "tool_choice"),
        (CHAT, {"tools": [WEATHER], "tool_choice": {"function": {"name": "x"}}}, "tool_choice"),
        (CHAT, {"tools": [WEATHER], "tool_choice": {}}, "tool_choice"),
        (CHAT, {"functions": [{}]}, "functions[0].name"),
        (CHAT, {"functions": [{"name": "f"}], "tools": [WEATHER]}, "functions"),
        (CHAT, {"chat_template": "{{ 6 * 7 }}"}, "chat_template"),
        (CHAT, {"logit_bias": [1]}, "logit_bias"),
        (CHAT, {"guided_regex": "a", "guided_choice": ["a"]}, "guided_choice"),
        (CHAT, {"chat_template_kwargs": {"tools": []}}, "chat_template_kwargs"),
        (CHAT, {"continue_final_message": True}, "continue_final_message"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "response_format"),
        (CHAT, answer_in({"type": "nothing"}), "response_format"),
        (CHAT, answer_in({"$ref": "#"}), "response_format"),
        (CHAT, answer_in({"$defs": {"a": {"anyOf": [{"$ref": "#/$defs/a"}]}}}), "response_format"),
        (CHAT, answer_in({"$ref": "other.json"}), "response_format"),
        (CHAT, {"tools": [{"function": {"name": "f", "input_schema": {"a": 1}}}]}, "tools[0].function.input_schema"),
        (RESPONSES, {"tools": [{"name": "f", "input_schema": {"a": 1}}]}, "tools[0].input_schema"),
        (RESPONSES, {"input": [PAST_CALLS]}, "input[0].tool_calls"),
        (RESPONSES, {"input": [*HELLO, {"type": "fucntion_call"}]}, "input[1].type"),
        (RESPONSES, {"input": [*HELLO, {"type": "image_generation_call", "result": "AAAA"}]}, "input[1].type"),
        (RESPONSES, {"input": []}, "input"),
        (RESPONSES, {"input": [{"type": "function_call", "name": "f"}]}, "input[0].call_id"),
        (RESPONSES, {"input": [{"type": "program"}]}, "input[0].type"),
        (RESPONSES, {"input": saying({"type": "input_image"})}, "input[0].content[0]"),
        (RESPONSES, {"background": True}, "background"),
        (RESPONSES, {"conversation": "conv_1"}, "conversation"),
        (RESPONSES, {"tool_choice": {"type": "web_search"}}, "tool_choice"),
        (RESPONSES, {"tools": [{"type": "namespace", "name": "x"}]}, "tools[0].tools"),
    ],
)
async def test_a_bad_field_is_named(client, engine, path, fields, param):
    reply = await call(client, "POST", path, json=GOOD[path] | {"stream": True} | fields)
    error = reply.json()["error"]
    assert (reply.status_code, error["param"], error["type"]) == (400, param, "invalid_request_error")
    assert not engine.requests


@pytest.mark.parametrize(
    ("field", "value", "advice"),
    [
        ("messages", HELLO, {RESPONSES: "'input'"}),
        ("input", "Hi", {CHAT: "'messages'", MESSAGES: "'messages'"}),
        ("system", "Be brief.", {CHAT: "role 'system'", RESPONSES: "'instructions'"}),
        ("instructions", "Be brief.", {CHAT: "role 'system'", MESSAGES: "'system'"}),
        ("max_tokens", 9, {RESPONSES: "'max_output_tokens'"}),
        ("max_completion_tokens", 9, {RESPONSES: "'max_output_tokens'", MESSAGES: "'max_tokens'"}),
        ("max_output_tokens", 9, {CHAT: "'max_completion_tokens'", MESSAGES: "'max_tokens'"}),
        ("stop", "END", {MESSAGES: "'stop_sequences'"}),
        ("stop_sequences", ["END"], {CHAT: "'stop'", RESPONSES: "'stop'"}),
        ("response_format", {"type": "json_object"}, {RESPONSES: "'text.format'", MESSAGES: "'output_config.format'"}),
        ("text", {"format": {"type": "json_object"}}, {CHAT: "'response_format'", MESSAGES: "'output_config.format'"}),
        ("output_format", {"type": "json_object"}, {CHAT: "'response_format'", RESPONSES: "'text.format'"}),
        ("output_config", {"effort": "low"}, {CHAT: "'reasoning_effort'", RESPONSES: "'reasoning.effort'"}),
        ("reasoning_effort", "low", {RESPONSES: "'reasoning.effort'", MESSAGES: "'output_config.effort'"}),
        ("functions", [{"name": "f"}], {RESPONSES: "'tools'", MESSAGES: "'tools'"}),
        ("parallel_tool_calls", False, {MESSAGES: "disable_parallel_tool_use"}),
        ("logprobs", True, {RESPONSES: "'top_logprobs'", MESSAGES: "only Chat"}),
        ("n", 2, {RESPONSES: "only Chat", MESSAGES: "only Chat"}),
        ("continue_final_message", True, {RESPONSES: "only Chat", MESSAGES: "always continued"}),
        ("previous_response_id", "resp_1", {CHAT: "keeps no conversations", MESSAGES: "keeps no conversations"}),
        ("thread", {"type": "create"}, {CHAT: "keeps no conversations", RESPONSES: "'previous_response_id'"}),
        ("moderation", {"model": "any"}, {MESSAGES: "no moderation model"}),
        ("web_search_options", {}, dict.fromkeys(GOOD, "runs no tools")),
        ("mcp_servers", [{"name": "docs"}], dict.fromkeys(GOOD, "runs no tools")),
    ],
)
async def test_another_apis_field_is_refused_with_what_to_use(client, engine, field, value, advice):
    for path, words in advice.items():
        reply = await call(client, "POST", path, json=GOOD[path] | {field: value})
        message = reply.json()["error"]["message"]
        assert reply.status_code == 400 and message.startswith(f"'{field}' is not supported") and words in message
    assert not engine.requests


@pytest.mark.parametrize("path", GOOD)
async def test_another_apis_field_is_ignored_if_it_asks_for_nothing(client, path):
    fields = {"n": 1, "stop": [], "stop_sequences": [], "logprobs": False, "instructions": "", "store": False}
    fields |= {"response_format": {"type": "text"}, "text": {"verbosity": "low"}, "parallel_tool_calls": True}
    fields |= {"web_search_options": None, "thread": None, "modalities": ["text"], "a_field_of_next_year": 1}
    assert (await call(client, "POST", path, json=GOOD[path] | fields)).status_code == 200


async def test_calls_in_chats_form_are_refused_on_messages(client):
    reply = await call(client, "POST", MESSAGES, json={"messages": [*HELLO, PAST_CALLS, *HELLO]})
    assert reply.status_code == 400 and "'messages[1].tool_calls'" in reply.text and "tool_use" in reply.text


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b"{", "not valid"),
        (b'{"model": "\xff"}', "not valid"),
        (b"[]", "JSON object"),
        (b'{"a": ' + b"[" * 101 + b"]" * 101 + b"}", "nested"),
        (b"[" * 100_000, "nested"),
    ],
    ids=range(5),
)
async def test_a_body_that_cannot_be_read(client, body, words):
    reply = await call(client, "POST", CHAT, content=body)
    assert reply.status_code == 400 and words in reply.json()["error"]["message"]


async def test_a_body_over_the_limit_with_or_without_a_length(start):
    async def chunks():
        for _ in range(3):
            yield b" " * 1000

    client = await start({"limits": {"body_mb": 0.001}})
    assert [(await call(client, "POST", CHAT, content=body)).status_code for body in (b" " * 3000, chunks())] == [
        413,
        413,
    ]


async def test_unknown_models_and_routes(client):
    with pytest.raises(openai.NotFoundError, match="This gateway serves: m"):
        await ask(client, "chat", model="other")
    for method, path, status in [("GET", "/v1/nothing", 404), ("GET", CHAT, 405)]:
        reply = await call(client, method, path)
        assert (reply.status_code, reply.json()["error"]["code"]) == (status, "unknown_route")


async def test_null_and_unknown_fields_are_ignored(client):
    odd = {"chat_template": None, "tools": None, "stop": None, "n": None, "user": "u", "new_field": [1]}
    assert (await ask(client, "chat", **odd)).content == "Hello."


async def test_a_schema_may_recurse_through_its_data(client, engine):
    engine.writes('{"next": {"next": {}}}')
    schema = {"type": "object", "properties": {"next": {"$ref": "#"}, "$ref": {"type": "string"}}}
    assert (await ask(client, "chat", enable_thinking=False, **answer_in(schema))).finish == "stop"
