"""The finer points of OpenAI's contract: counts, compaction, commentary, echoes and HTTP."""

import gzip
import json

import httpx
import openai
import pytest
from openai.types.responses import Response
from pydantic import BaseModel

from tests.support.client import ask, every_way
from tests.support.samples import CALLS, HELLO, WEATHER
from thinkgate_parsers import parse

THINKS = "<think>\nHm.\n</think>\n\n"
NEXT = "<|end|><|start|>assistant<|channel|>"
COMMENTED = f"<|channel|>commentary<|message|>Looking.{NEXT}analysis<|message|>Hm.{NEXT}final<|message|>Done."
LONG = [*HELLO, {"role": "assistant", "content": "A long answer."}]


class Forecast(BaseModel):
    city: str
    days: int


async def test_a_count_is_that_of_the_prompt_that_a_reply_gets(client):
    first = await client.responses.create(model="m", input=HELLO)
    fields = {"model": "m", "input": HELLO, "instructions": "Be brief.", "previous_response_id": first.id}
    counted, reply = await client.responses.input_tokens.count(**fields), await client.responses.create(**fields)
    assert counted.input_tokens == reply.usage.input_tokens > first.usage.input_tokens


async def test_a_summary_takes_the_place_of_all_but_the_users_messages_and_the_tools(client, engine):
    found = {"type": "tool_search_output", "execution": "client", "tools": [{"type": "function", "name": "clock"}]}
    engine.writes(THINKS + "We spoke of tides.")
    compacted = await client.responses.compact(model="m", input=[*LONG, found])
    assert [item.type for item in compacted.output] == ["message", "additional_tools", "compaction"]
    await client.responses.create(model="m", input=[item.to_dict(warnings=False) for item in compacted.output])
    assert "A long answer." in engine.prompts[0] and "A long answer." not in engine.prompts[1]
    assert all(kept in engine.prompts[1] for kept in ("Hello", "clock", "We spoke of tides."))


@pytest.mark.parametrize(("summary", "finish"), [("We spoke", "length"), (THINKS, "stop")])
async def test_a_cut_or_empty_summary_is_an_error(client, engine, summary, finish):
    engine.writes(summary, finish=finish)
    with pytest.raises(openai.InternalServerError, match="summary"):
        await client.responses.compact(model="m", input=LONG)


async def test_a_compaction_of_version_1_opens_and_a_foreign_one_is_refused(client, engine):
    """Clients keep these, so this value must never be edited."""
    await client.responses.create(model="m", input=[{"type": "compaction", "encrypted_content": "tgc1.VGlkZSDimII_"}])
    assert "Tide ☂?" in engine.prompts[0]
    with pytest.raises(openai.BadRequestError, match="another server"):
        await client.responses.create(model="m", input=[{"type": "compaction", "encrypted_content": "gAAAAB"}])


async def test_prewarming_gives_no_output(client, engine):
    reply = await client.responses.create(model="m", input=HELLO, prompt_cache_options={"prewarm": True})
    assert (reply.output, reply.status, engine.requests[0]["max_tokens"]) == ([], "completed", 1)


@every_way
async def test_commentary_is_kept_apart_from_the_answer(start, engine, way):
    client = await start(parser="harmony")
    engine.writes(COMMENTED)
    answer = await ask(client, way, **{"stop": ["never"]} if "chat" in way else {})
    if way == "responses-stream":
        messages = [item for item in answer.events[-1].response.output if item.type == "message"]
        assert [item.phase for item in messages] == ["commentary", "final_answer"]
        assert [item.content[0].text for item in messages] == ["Looking.", "Done."]
    assert answer.content == ("Looking.\n\nDone." if "chat" in way else "Looking.Done.") and answer.reasoning == "Hm."


def test_the_parser_alone_puts_a_break_between_messages():
    assert parse(COMMENTED, "harmony").content == "Looking.\n\nDone."


async def test_the_sdk_parses_a_reply_with_text_beside_a_call(client, engine):
    engine.always_writes(f"{THINKS}Let me look.\n{CALLS['hermes']}")
    options = {"model": "m", "tools": [openai.pydantic_function_tool(Forecast, name="weather")]}
    message = (
        (await client.chat.completions.parse(messages=HELLO, response_format=Forecast, **options)).choices[0].message
    )
    assert (message.reasoning_content, message.content) == ("Hm.\nLet me look.", None)
    response = await client.responses.parse(input=HELLO, text_format=Forecast, **options)
    parsed = message.tool_calls[0].function.parsed_arguments, response.output[-1].parsed_arguments
    assert parsed == (Forecast(city="Oslo", days=2),) * 2


@every_way
async def test_a_schemas_description_reaches_the_model(client, engine, way):
    engine.always_writes("{}")
    wanted = {"name": "tide", "description": "Times are in UTC.", "schema": {"type": "object"}}
    await ask(client, way, response_format={"type": "json_schema", "json_schema": wanted})
    assert "Times are in UTC." in engine.prompts[0]


async def test_a_schema_with_only_a_name_is_any_object(client, engine):
    engine.always_writes('{"a": 1}')
    answer = await ask(client, "chat", response_format={"type": "json_schema", "json_schema": {"name": "any"}})
    assert answer.content == '{"a": 1}'


async def test_settings_are_echoed_in_a_form_that_the_sdk_allows(client):
    tools = [{"type": "function", **WEATHER["function"]}]
    loose = {"metadata": {"turn": 1}, "reasoning": {"summary": "long"}, "text": {"verbosity": "low"}}
    loose |= {"tools": tools, "tool_choice": {"type": "allowed_tools", "tools": tools}}
    reply = await client.responses.create(model="m", input=HELLO, user="ann", max_tool_calls=2, extra_body=loose)
    reply = Response.model_validate(reply.to_dict())
    assert (reply.user, reply.max_tool_calls, reply.metadata, reply.text.verbosity) == ("ann", 2, {"turn": "1"}, "low")


@every_way
async def test_moderation_is_refused(client, way):
    with pytest.raises(openai.BadRequestError, match="moderation"):
        await ask(client, way, moderation={"model": "any"})


@pytest.mark.parametrize("way", ["chat", "chat-stream"])
async def test_reasoning_can_go_out_under_both_names(start, engine, way):
    engine.writes(THINKS + "Hi.")
    answer = await ask(await start({"reasoning_field": "both"}), way)
    messages = [choice.to_dict() for document in answer.events for choice in document.choices]
    assert "".join((m.get("delta") or m.get("message", {})).get("reasoning", "") for m in messages) == "Hm."
    assert answer.reasoning == "Hm."


async def test_chunks_before_the_last_have_null_usage(client):
    *chunks, last = (await ask(client, "chat-stream")).events
    assert {chunk.to_dict()["usage"] for chunk in chunks} == {None} and last.usage


async def test_head_allow_and_gzip(start):
    client = await start({"limits": {"body_mb": 0.01}})
    body = json.dumps({"messages": HELLO}).encode()
    async with httpx.AsyncClient(base_url=str(client.base_url.copy_with(path="/")), trust_env=False) as http:

        async def status(data, encoding="gzip"):
            return (
                await http.post("/v1/chat/completions", content=data, headers={"content-encoding": encoding})
            ).status_code

        assert (await http.head("/health")).status_code == 200
        assert (await http.get("/v1/chat/completions")).headers["allow"] == "POST"
        packed, too_large = gzip.compress(body), gzip.compress(body + b" " * 100_000)
        assert [await status(packed), await status(packed[:-9]), await status(too_large)] == [200, 400, 413]
        assert await status(body, "br") == 415
        assert await status(gzip.compress(body[:9]) + gzip.compress(body[9:]), "x-gzip") == 200
        assert [await status(packed + b"junk"), await status(gzip.compress(b"") * 9 + packed)] == [400, 200]
        assert await status(b"\xef\xbb\xbf" + body, "identity") == 200
