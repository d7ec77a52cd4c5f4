"""What a client of Anthropic's Messages API receives, through its SDK."""

import re

import anthropic
import pytest
from anthropic.types import ModelInfo
from pydantic import BaseModel

from tests.support.habits import CONTEXT, tokens
from tests.support.messages import WEATHER_TOOL, Asker, blocks, sdk_for, user
from tests.support.samples import CALLS, HELLO, OSLO

THINKS = "<think>\nHm.\n</think>\n\n"
CALL, TOOLS = CALLS["hermes"], [WEATHER_TOOL]
EAGER = WEATHER_TOOL | {"eager_input_streaming": True}
HALF = CALL[: CALL.index("lo")]
OMITTED = {"type": "adaptive", "display": "omitted"}


class Town(BaseModel):
    city: str


@pytest.fixture
async def sdk(stack, client):
    return await stack.enter_async_context(sdk_for(client))


@pytest.fixture(params=[False, True], ids=["whole", "stream"])
def ask(request, sdk):
    return Asker(sdk, request.param)


async def test_thinking_text_and_calls_come_as_blocks(ask, engine):
    engine.writes(f"{THINKS}Looking ☂.\n{CALL}\n{CALL}")
    message = await ask(tools=TOOLS)
    assert blocks(message) == [("thinking", "Hm."), ("text", "Looking ☂."), ("tool_use", OSLO), ("tool_use", OSLO)]
    assert (message.stop_reason, message.model) == ("tool_use", "m")
    assert message.content[2].id != message.content[3].id


async def test_a_stream_has_one_block_open_at_a_time(sdk, engine):
    engine.writes(f"{THINKS}Looking.\n{CALL}", gap=0.001)
    events = await Asker(sdk).events(tools=[EAGER])
    steps = [(event.type.removeprefix("content_block_"), getattr(event, "index", None)) for event in events]
    each = [(step, index) for index in range(3) for step in ("start", "delta", "stop")]
    assert [*dict.fromkeys(steps)] == [("message_start", None), *each, ("message_delta", None), ("message_stop", None)]
    assert steps.count(("delta", 2)) > 1 and events[steps.index(("stop", 0)) - 1].delta.type == "signature_delta"


async def test_omitted_thinking_comes_back_in_its_signature(ask, engine):
    engine.writes("Hm.\n</think>\n\n" + CALL)
    first = await ask(tools=TOOLS, thinking=OMITTED)
    assert blocks(first) == [("thinking", ""), ("tool_use", OSLO)]
    result = {"type": "tool_result", "tool_use_id": first.content[1].id, "content": "Rain"}
    past = {"role": "assistant", "content": [block.to_dict() for block in first.content]}
    await ask([*HELLO, past, user(result)], tools=TOOLS, thinking=OMITTED)
    assert engine.prompts[1].startswith(f"{engine.prompts[0]}Hm.\n</think>\n\n{CALL}")


async def test_a_signature_of_version_1_opens_and_a_foreign_one_is_ignored(sdk, engine):
    """Clients keep signatures, so this value must never be edited."""
    signed = [{"type": "thinking", "thinking": "", "signature": value} for value in ("tgs1.VGlkZSDimII_", "EqQBCg==")]
    await Asker(sdk)([*HELLO, {"role": "assistant", "content": [*signed, {"type": "text", "text": "Hi"}]}, *HELLO])
    assert "<think>\nTide ☂?\n</think>\n\nHi" in engine.prompts[0]


async def test_the_stop_sequence_that_matched_is_named(ask, engine):
    engine.writes("<think>\nEND\n</think>\n\nOne END two")
    message = await ask(stop_sequences=["never", " END"])
    assert blocks(message) == [("thinking", "END"), ("text", "One")]
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", " END")


async def test_a_cut_call_is_left_out_or_left_open(sdk, engine):
    engine.writes(HALF, finish="length")
    engine.writes(HALF, finish="length")
    whole, events = await Asker(sdk)(tools=[EAGER]), await Asker(sdk).events(tools=[EAGER])
    assert (blocks(whole), whole.stop_reason, events[-2].delta.stop_reason) == ([], "max_tokens", "max_tokens")
    assert events[1].content_block.type == "tool_use" and "content_block_stop" not in {event.type for event in events}


async def test_a_malformed_call_ends_a_stream_in_an_error_after_all_that_was_whole(sdk, engine):
    engine.writes(f"{CALL}\n{HALF}")
    events = []
    with pytest.raises(anthropic.APIStatusError, match="call to weather was malformed"):
        await Asker(sdk).events(events, tools=[EAGER])
    assert [event.index for event in events if event.type == "content_block_stop"] == [0]


async def test_a_model_that_numbers_its_calls_gets_ids_that_never_repeat(stack, start, engine):
    ask = Asker(await stack.enter_async_context(sdk_for(await start(parser="kimi-k2"))))
    engine.always_writes(CALLS["kimi-k2"])
    messages, ids = [*HELLO], set()
    for _ in range(3):
        (call,) = (await ask(messages, tools=TOOLS)).content
        assert call.input == OSLO[1] and re.fullmatch(r"[\w-]+", call.id) and call.id not in ids
        ids.add(call.id)
        result = {"type": "tool_result", "tool_use_id": call.id, "content": "Cold"}
        # The client keeps only the last call, so the second and the third have the same number.
        messages = [*HELLO, {"role": "assistant", "content": [call.to_dict()]}, {"role": "user", "content": [result]}]


@pytest.mark.parametrize(
    "choice", [{"type": "tool", "name": "weather"}, {"type": "any", "disable_parallel_tool_use": True}], ids=str
)
async def test_a_forced_call(ask, engine, choice):
    engine.always_writes(f"{CALL}\n{CALL}")
    assert blocks(await ask(tools=TOOLS, tool_choice=choice, thinking={"type": "disabled"})) == [("tool_use", OSLO)]
    assert "<tool_call>" in engine.prompts[0].rpartition("</think>")[2]


async def test_a_strict_tool_is_held_to_its_schema(ask, engine):
    engine.always_writes(CALL.replace("2", '"two"'))
    loose, strict = [(await ask(tools=[WEATHER_TOOL | {"strict": on}])).content[0].input for on in (False, True)]
    assert loose["days"] == "two" and isinstance(strict.get("days", 0), int)


async def test_the_sdk_parses_structured_output(sdk, engine):
    engine.always_writes(THINKS + '{"city": "Oslo"}')
    message = await sdk.messages.parse(model="m", max_tokens=99, messages=HELLO, output_format=Town)
    assert message.parsed_output == Town(city="Oslo")


@pytest.mark.parametrize("kind", ["generic"])
async def test_an_answer_that_misses_its_schema_has_a_stop_reason_and_is_never_parsed(sdk, engine):
    engine.always_writes(THINKS + '{"town": "Oslo"}')
    options = {"model": "m", "max_tokens": 99, "messages": HELLO, "output_format": Town}
    whole = await sdk.messages.parse(**options)
    async with sdk.messages.stream(**options) as stream:
        streamed = await stream.get_final_message()
    for message in whole, streamed:
        assert (message.stop_reason, message.parsed_output) == ("schema_enforcement_failed", None)
        assert message.usage.output_tokens > 0
    assert whole.content == []


@pytest.mark.parametrize("kind", ["vllm", "llamacpp", "sglang"])
@pytest.mark.parametrize(
    ("limit", "script", "reason"),
    [
        (CONTEXT, {"text": "word " * 400}, "model_context_window_exceeded"),
        (150, {"text": "word " * 400}, "max_tokens"),
        (CONTEXT, {"text": "word", "finish": "length"}, "max_tokens"),  # the engine has a limit of its own
    ],
    ids=["context", "limit", "engine"],
)
async def test_a_full_context_is_told_from_the_limit(ask, engine, limit, script, reason):
    engine.pack = 50
    engine.writes(**script)
    words = (CONTEXT - 240) * 100 // len(tokens(" word" * 100))
    assert (await ask([{"role": "user", "content": " word" * words}], max_tokens=limit)).stop_reason == reason


async def test_a_thread_is_refused_so_that_the_sdk_can_go_on_without_one(sdk, engine):
    options = {"model": "m", "max_tokens": 99, "system": "Be brief."}
    with pytest.raises(anthropic.BadRequestError, match="continue_unthreaded"):
        await sdk.beta.messages.thread(**options).send(*HELLO)
    thread = sdk.beta.messages.thread(unsupported_request_behavior="continue_unthreaded", **options)
    for question in "First?", "Second?":
        await thread.send({"role": "user", "content": question})
    assert len(engine.prompts) == 2
    assert all(said in engine.prompts[1] for said in ("Be brief.", "First?", "Hello.", "Second?"))


async def test_the_sdk_reads_the_requests_id(sdk):
    message = await sdk.messages.create(model="m", max_tokens=9, messages=HELLO)
    with pytest.raises(anthropic.NotFoundError) as refusal:
        await sdk.messages.create(model="other", max_tokens=9, messages=HELLO)
    assert message._request_id.startswith("req_") and refusal.value.request_id.startswith("req_")


async def test_the_sdk_lists_models_with_its_own_header_for_the_key(start):
    keys = {"api_key": "secret", "default_headers": {"x-api-key": "secret", "Authorization": "none"}}
    async with sdk_for(await start({"api_keys": ["secret"]}), **keys) as sdk:
        (model,) = [ModelInfo.model_validate(model.to_dict()) async for model in sdk.models.list()]
    assert (model.id, model.display_name, model.max_input_tokens) == ("m", "m", CONTEXT)


async def test_a_budget_closes_the_thinking(ask, engine):
    engine.writes("Hm " * 50)
    engine.writes("Hi.")
    thought, answer = (await ask(thinking={"type": "enabled", "budget_tokens": 6})).content
    assert 0 < thought.thinking.count("Hm") <= 6 and answer.text == "Hi."


async def test_a_final_assistant_message_is_continued(ask, engine):
    engine.writes(":20.")
    assert blocks(await ask([*HELLO, {"role": "assistant", "content": "At 14"}])) == [("text", ":20.")]
    assert engine.prompts[0].endswith("At 14")


async def test_a_limit_of_zero_only_fills_the_cache(ask, engine):
    message = await ask(max_tokens=0)
    assert (message.content, message.stop_reason, engine.requests[0]["max_tokens"]) == ([], "max_tokens", 1)


@pytest.mark.parametrize("kind", ["llamacpp"])
async def test_cached_tokens_are_not_counted_as_input_too(ask, engine):
    await ask()
    usage = (await ask()).usage
    assert usage.cache_read_input_tokens > 0
    assert usage.input_tokens + usage.cache_read_input_tokens == len(tokens(engine.prompts[1]))


@pytest.mark.parametrize("kind", ["vllm", "llamacpp", "sglang", "lmdeploy", "trtllm"])
async def test_a_count_is_that_of_the_prompt_that_a_reply_gets(sdk):
    fields = {"model": "m", "messages": HELLO, "system": "Be brief.", "tools": TOOLS}
    usage = (await sdk.messages.create(max_tokens=9, **fields)).usage
    assert (
        await sdk.messages.count_tokens(**fields)
    ).input_tokens == usage.input_tokens + usage.cache_read_input_tokens


async def test_pings_cover_a_silent_engine(stack, start, engine):
    sdk = await stack.enter_async_context(sdk_for(await start({"heartbeat": 0.05})))
    engine.writes("Hi.", wait=0.3)
    async with sdk.messages.with_streaming_response.create(model="m", max_tokens=9, messages=HELLO, stream=True) as raw:
        names = [line async for line in raw.iter_lines() if line.startswith("event:")]
    assert names[:2] == ["event: message_start", "event: ping"]


async def test_an_overflow_has_anthropics_words(ask):
    with pytest.raises(anthropic.BadRequestError) as refusal:
        await ask([{"role": "user", "content": "word " * CONTEXT}])
    start, _, end = refusal.value.body["error"]["message"].partition(" tokens > ")
    assert int(start.removeprefix("prompt is too long: ")) > CONTEXT and end == f"{CONTEXT} maximum"


async def test_an_engine_that_breaks_off_is_an_error(ask, engine):
    engine.writes("At 14", drop=True)
    with pytest.raises(anthropic.APIStatusError) as failure:
        await ask()
    assert failure.value.body["error"]["type"] == "api_error"


async def test_a_key_may_come_in_either_header(start):
    client = await start({"api_keys": ["secret"]})
    beside_another = {"auth_token": "secret", "default_headers": {"x-api-key": "another"}}
    for keys in (
        {"api_key": "secret", "default_headers": {"x-api-key": "secret", "Authorization": "none"}},
        beside_another,
    ):
        async with sdk_for(client, **keys) as sdk:
            assert blocks(await Asker(sdk)()) == [("text", "Hello.")]
    async with sdk_for(client, api_key="wrong") as sdk:
        with pytest.raises(anthropic.AuthenticationError, match="x-api-key") as refusal:
            await Asker(sdk)()
    assert refusal.value.body["error"]["type"] == "authentication_error"
