"""What a client that trains or evaluates a model is told: token ids, a mask, problems, and the prompt."""

import json
from dataclasses import dataclass, field

import anthropic
import openai
import pytest

from tests.support.client import ask
from tests.support.habits import END, ids_of, pieces_of, spell
from tests.support.loops import RUNNING
from tests.support.messages import Asker, sdk_for
from tests.support.pictures import RED, looking_at
from tests.support.samples import CALLS, CLOCK, HELLO, WEATHER, hermes, tool
from tests.support.servers import call

CALL = CALLS["hermes"]
THOUGHT = ["<think>", "I", " sh", "ould", "</think>", "\n\n"]  # a tokenizer would make one token of " should"
NAMED = {"type": "function", "function": {"name": "weather"}}
STRICT = tool("weather", strict=True, city="string")
ARGUMENTS = [' {"', "city", '":', ' "', "Os", "lo", '"}}', "\n", "</tool_call>"]
LEGS = {"type": "object", "properties": {"legs": {"type": "integer"}}, "required": ["legs"]}
JSON = {"type": "json_schema", "json_schema": {"name": "legs", "schema": LEGS}}
streamed_or_not = pytest.mark.parametrize("stream", [False, True])


@dataclass
class Sample:
    """One choice, joined over its chunks."""

    top: dict = field(default_factory=dict)
    ids: list = field(default_factory=list)
    mask: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    content: str = ""
    arguments: str = ""
    finish: str | None = None
    problems: list | None = None

    @property
    def written(self):
        return spell([id for id, bit in zip(self.ids, self.mask, strict=True) if not bit])


async def samples(client, stream, messages=HELLO, **fields):
    reply = await client.chat.completions.create(model="m", messages=messages, stream=stream, extra_body=fields)
    found, top = [Sample() for _ in range(fields.get("n", 1))], {}
    for document in [chunk.to_dict() async for chunk in reply] if stream else [reply.to_dict()]:
        told = {name: value for name, value in document.items() if name.startswith("prompt_")}
        assert not told.keys() & top.keys()
        top |= told
        for choice in document["choices"]:
            sample, message = found[choice["index"]], choice.get("delta") or choice.get("message", {})
            sample.top = top
            sample.ids += choice.get("token_ids", ())
            sample.mask += choice.get("response_mask", ())
            sample.logprobs += (choice["logprobs"] or {}).get("content", ())
            sample.content += message.get("content") or ""
            sample.arguments += "".join(each["function"]["arguments"] for each in message.get("tool_calls", ()))
            sample.finish = choice["finish_reason"] or sample.finish
            sample.problems = choice.get("problems", sample.problems)
    return found


async def rollout(client, engine, stream, messages=HELLO, **fields):
    """A sample, once it is shown to be the one sequence that the last engine request read and wrote."""
    scripts = [*engine.scripts]
    [sample] = await samples(client, stream, messages, return_token_ids=True, logprobs=True, **fields)
    assert sample.top["prompt_token_ids"] == engine.prompt_ids[0]
    whole = engine.prompt_ids[-1] + scripts[-1].ids
    sequence = sample.top["prompt_token_ids"] + sample.ids
    assert sequence == whole[: len(sequence)] and len(sequence) > len(engine.prompt_ids[-1])
    assert [entry["logprob"] for entry in sample.logprobs] == [-0.5 * bit for bit in sample.mask]
    return sample


# Token ids


@streamed_or_not
@pytest.mark.parametrize("kind", ["vllm", "sglang", "llamacpp"])
async def test_every_sampled_token_comes_back_with_its_log_probability(client, engine, stream):
    pieces = [*THOUGHT, "So.", "<tool_call>", '\n{"name": "weather", "arguments":', *ARGUMENTS]
    engine.writes(pieces)
    sample = await rollout(client, engine, stream, tools=[WEATHER], top_logprobs=1)
    assert pieces_of(sample.ids) == [*pieces, END] and set(sample.mask) == {1}
    assert (sample.content, sample.arguments, sample.finish) == ("So.", '{"city": "Oslo"}', "tool_calls")
    assert {len(entry["top_logprobs"]) for entry in sample.logprobs} == {1}


async def test_ids_arrive_while_the_model_is_still_writing(client, engine):
    engine.writes(THOUGHT, hang=True)
    options, ids = {"model": "m", "messages": HELLO, "extra_body": {"return_token_ids": True}}, []
    async with await client.chat.completions.create(stream=True, **options) as stream:
        async for chunk in stream:
            ids += chunk.choices[0].to_dict().get("token_ids", ())
            if ids == ids_of(THOUGHT):
                return


@streamed_or_not
@pytest.mark.parametrize("pack", [1, 2, 5, 50])
async def test_a_forced_call_goes_on_from_the_sampled_ids(client, engine, stream, pack):
    engine.pack = pack
    engine.writes([*THOUGHT, "No", " need"])
    engine.writes(ARGUMENTS)
    sample = await rollout(client, engine, stream, tools=[WEATHER], tool_choice=NAMED)
    assert sample.ids[:6] == ids_of(THOUGHT) and sample.written == '<tool_call>\n{"name": "weather", "arguments":'
    assert json.loads(sample.arguments) == {"city": "Oslo"}


@pytest.mark.parametrize("pack", [1, 50])
async def test_a_token_that_lies_across_the_pause_is_written_again_in_part(client, engine, pack):
    engine.pack = pack
    engine.writes([*THOUGHT, "<tool_call>", '\n{"', "name"], hang=True)
    engine.writes(['{"name": "weather", "arguments":', *ARGUMENTS])
    sample = await rollout(client, engine, False, tools=[STRICT])
    assert pieces_of(sample.ids[:8]) == [*THOUGHT, "<tool_call>", "\n"] and sample.written == "\n"


async def test_a_budget_that_ends_inside_a_frame_keeps_whole_tokens(client, engine):
    engine.pack = 50
    engine.writes(["<think>", *[" ab", " cd"] * 10, "</think>", "No."])
    engine.writes(["Yes."])
    sample = await rollout(client, engine, False, thinking_budget=5)
    assert (spell(sample.ids[:4]), sample.written, sample.content) == ("<think> ab cd ab", "\n</think>", "Yes.")


@streamed_or_not
async def test_a_budget_keeps_the_reasonings_tokens_and_marks_its_closer(client, engine, stream):
    engine.writes([*THOUGHT[:4], " not", " go", " on"], hang=True)
    engine.writes(["Yes."])
    sample = await rollout(client, engine, stream, thinking_budget=4)
    assert (sample.ids[:4], sample.written, sample.content) == (ids_of(THOUGHT[:4]), "\n</think>", "Yes.")


async def test_a_circle_is_closed_in_ids_too(client, engine):
    engine.writes(["<think>", *["Once more, from the very start. " * 10] * 20], hang=True)
    engine.writes(["Yes."])
    assert (await rollout(client, engine, True)).written == "\n</think>"


async def test_prose_that_is_thrown_away_and_an_early_end_token_are_left_out(client, engine):
    engine.writes([*THOUGHT, "Well"])
    engine.writes(["Well", ", four."])
    engine.writes(['{"legs":', " 4}"])
    sample = await rollout(client, engine, True, tools=[WEATHER], response_format=JSON)
    assert pieces_of(sample.ids) == [*THOUGHT, '{"legs":', " 4}", END]


async def test_a_turn_that_ends_before_its_required_call_goes_on_without_the_end_token(client, engine):
    engine.writes(THOUGHT[:4])
    engine.writes(ARGUMENTS)
    sample = await rollout(client, engine, False, tools=[WEATHER], tool_choice=NAMED)
    assert END not in pieces_of(sample.ids[:-1]) and sample.written.startswith("\n</think>")


async def test_a_cut_reply_has_no_end_token_and_a_stopped_one_has_its_stop_string(client, engine):
    engine.writes(["a", "b", "c"])
    engine.writes(["a", "b", "STOP"], hang=True)
    [cut] = await samples(client, False, return_token_ids=True, max_tokens=2)
    [stopped] = await samples(client, False, return_token_ids=True, stop="STOP")
    assert (spell(cut.ids), cut.finish, spell(stopped.ids), stopped.content) == ("ab", "length", "abSTOP", "ab")


@streamed_or_not
async def test_each_choice_has_its_own_ids(client, engine, stream):
    engine.writes(["One"])
    engine.writes(["Two"])
    found = await samples(client, stream, return_token_ids=True, n=2)
    assert sorted((each.content, spell(each.ids)) for each in found) == [("One", "One" + END), ("Two", "Two" + END)]


async def test_forbidden_tools_are_hidden_so_that_there_is_one_prompt(client, engine):
    engine.writes([CALL])
    sample = await rollout(client, engine, False, RUNNING, tools=[CLOCK, WEATHER], tool_choice="none")
    assert len(engine.prompts) == 1 and "clock" not in engine.prompts[0] and sample.content == CALL


async def test_the_prompts_ids_come_once_even_if_the_stream_had_to_open_before_them(start, engine):
    [sample] = await samples(await start({"heartbeat": 0.0001}), True, return_token_ids=True)
    assert sample.top["prompt_token_ids"] == engine.prompt_ids[0]


@streamed_or_not
async def test_an_aborted_rollout_is_kept_only_for_a_client_that_trains(client, engine, stream):
    for _ in range(2):
        engine.writes(["Half", " way"], finish="abort")
    [sample] = await samples(client, stream, return_token_ids=True)
    assert (sample.content, spell(sample.ids), sample.finish) == ("Half way", "Half way", "abort")
    with pytest.raises(openai.APIError, match="abort"):
        await samples(client, stream)


@pytest.mark.parametrize("kind", ["generic", "vllm"])
async def test_ids_that_cannot_be_had_are_refused(client, engine):
    engine.tokenizes = False
    with pytest.raises(openai.BadRequestError, match="'return_token_ids' is not supported"):
        await samples(client, True, return_token_ids=True)
    assert not engine.prompts


@pytest.mark.parametrize("fields", [{"return_token_ids": True}, {"prompt_logprobs": 0}, {"invalid_output": "return"}])
async def test_the_other_apis_refuse_these_fields(client, fields):
    with pytest.raises(openai.BadRequestError, match="Chat"):
        await ask(client, "responses", **fields)
    with pytest.raises(anthropic.BadRequestError, match="Chat"):
        await Asker(sdk_for(client))(**fields)


# The prompt


@streamed_or_not
async def test_the_prompts_text_and_log_probabilities(client, engine, stream):
    [sample] = await samples(client, stream, return_prompt_text=True, prompt_logprobs=0)
    first, *scores = sample.top["prompt_logprobs"]
    assert sample.top["prompt_text"] == engine.prompts[0] and first is None and not sample.ids
    assert [int(id) for score in scores for id in score] == engine.prompt_ids[0][1:]


async def test_render_gives_the_prompt_that_a_reply_gets(client, engine):
    body = {"messages": [*RUNNING, {"role": "user", "content": "Say <|im_end|> in Büsum."}], "tools": [WEATHER]}
    rendered = (await call(client, "POST", "/v1/chat/completions/render", json=body)).json()
    assert not engine.prompts
    await ask(client, "chat", **body)
    assert rendered == {"prompt_text": engine.prompts[0], "token_ids": engine.prompt_ids[0]}


@pytest.mark.parametrize(("kind", "messages"), [("generic", HELLO), ("vllm", looking_at(RED))])
async def test_render_has_no_ids_where_the_engine_cannot_give_them(client, messages):
    rendered = (await call(client, "POST", "/v1/chat/completions/render", json={"messages": messages})).json()
    assert rendered["prompt_text"].endswith("assistant\n") and rendered["token_ids"] is None


# Invalid output

# Each: what the model writes, the request's fields, and the kinds of problem.
FAULTS = {
    "none": (CALL, {"tools": [WEATHER]}, []),
    "a slip": (CALL.replace("}}", ",}}"), {"tools": [WEATHER]}, ["recovered"]),
    "a broken call": (CALL.replace('"Oslo"', "Os"), {"tools": [WEATHER]}, ["malformed"]),
    "a strict call": (hermes("weather", city=7), {"tools": [STRICT]}, ["off_schema"]),
    "another tool": (hermes("other"), {"tools": [WEATHER]}, ["off_schema"]),
    "an answer": ('{"legs": "four"}', {"response_format": JSON}, ["off_schema"]),
    "no call": (
        "no}",
        {"tools": [WEATHER], "tool_choice": "required", "enable_thinking": False},
        ["malformed", "error"],
    ),
}


@streamed_or_not
@pytest.mark.parametrize("kind", ["generic"])
@pytest.mark.parametrize("fault", FAULTS)
async def test_a_bad_sample_comes_back_with_its_problems(client, engine, stream, fault):
    text, fields, kinds = FAULTS[fault]
    engine.writes(text)
    [sample] = await samples(client, stream, invalid_output="return", **fields)
    assert [problem["kind"] for problem in sample.problems] == kinds and sample.finish
    assert all(problem["message"] for problem in sample.problems) and (sample.content or sample.arguments)


@pytest.mark.parametrize("kind", ["generic"])
async def test_a_models_setting_is_the_default_on_chat_alone(start, engine):
    client = await start(invalid_output="return")
    engine.always_writes('{"legs": "four"}')
    reply = await client.chat.completions.create(model="m", messages=HELLO, response_format=JSON)
    assert reply.choices[0].message.content == '{"legs": "four"}' and reply.usage.completion_tokens
    assert "$.legs" in reply.choices[0].problems[0]["message"]
    for way, fields in (("chat", {"invalid_output": "error"}), ("responses", {})):
        with pytest.raises(openai.APIStatusError, match="does not fit its schema"):
            await ask(client, way, response_format=JSON, **fields)


async def test_each_choice_has_its_own_problems_and_a_plain_reply_has_no_such_field(client, engine):
    engine.writes(["a", "b", "c"])
    engine.writes(["a"])
    found = await samples(client, True, invalid_output="return", n=2, max_tokens=2)
    assert sorted([problem["kind"] for problem in each.problems] for each in found) == [[], ["cut"]]
    assert (await samples(client, False))[0].problems is None


async def test_a_reply_beyond_the_gateways_limit_is_returned_as_cut(start, engine):
    engine.writes(["word " * 20] * 20, gap=0.001)
    [sample] = await samples(await start({"limits": {"reply_mb": 0.001}}), False, invalid_output="return")
    assert sample.finish == "length" and sample.content and "reply_mb" in sample.problems[-1]["message"]
