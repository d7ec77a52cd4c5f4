"""What an engine's own chat route would honour is honoured or refused, and the spellings that people send are taken."""

import json
import logging
import re

import openai
import pytest

from tests.support.client import ask, every_way
from tests.support.engine import Script
from tests.support.grammar import grammar_in
from tests.support.samples import CALLS, HELLO, WEATHER
from thinkgate.dialects.chat.decode import ChatBody, decode

THINKS = "<think>\nHm.\n</think>\n\n"
YES_OR_NO = 'root ::= "YES" | "NO"'


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("vllm", {"min_tokens": 3, "priority": -1, "cache_salt": "tenant"}),
        ("sglang", {"lora_path": "sea", "cache_salt": "tenant"}),
        ("lmdeploy", {"ignore_eos": True}),
        ("trtllm", {"min_tokens": 3}),
        ("llamacpp", {"repeat_penalty": 1.5, "lora": [{"id": 0, "scale": 0.5}], "dry_multiplier": 0.8}),
    ],
)
@pytest.mark.parametrize("way", ["chat", "responses-stream"])
async def test_an_engines_own_fields_reach_it(client, engine, fields, way):
    await ask(client, way, **fields)
    assert fields.items() <= engine.requests[0].items()


async def test_every_phase_has_the_salt_and_the_least_length_counts_down(client, engine):
    engine.writes(["<think>\n", *["Hm "] * 20])
    await ask(client, "chat", thinking_budget=5, cache_salt="tenant", min_tokens=8)
    assert [(body["cache_salt"], body["min_tokens"]) for body in engine.requests] == [("tenant", 8), ("tenant", 3)]


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("vllm", {"use_beam_search": True}),
        ("vllm", {"kv_transfer_params": {"remote_host": "elsewhere"}}),
        ("sglang", {"return_hidden_states": True}),
        ("trtllm", {"cache_salt": "tenant"}),
        ("llamacpp", {"grammar_lazy": True}),
        ("llamacpp", {"grammar": "%llguidance {}\nstart: /a/"}),
        ("llamacpp", {"grammar": f'root ::= {"(" * 101}"a"{")" * 101}'}),
        ("llamacpp", {"grammar": "root ::= <[99999999]>"}),
        ("llamacpp", {"grammar": 'root ::= "a"{5,2}'}),
        ("llamacpp", {"grammar": r'root ::= "\x00"'}),
        ("llamacpp", {"guided_regex": "a+"}),
        ("lmdeploy", {"grammar": YES_OR_NO}),
        ("generic", {"guided_choice": ["YES"]}),
    ],
)
async def test_what_cannot_be_honoured_is_refused_by_name(client, engine, fields):
    with pytest.raises(openai.BadRequestError) as refusal:
        await ask(client, "chat", **fields)
    assert refusal.value.param == next(iter(fields)) and not engine.requests


async def test_a_field_of_another_engine_is_ignored_and_named_in_the_log(client, engine, caplog):
    with caplog.at_level(logging.INFO, "thinkgate.requests"):
        await ask(client, "chat", dry_multiplier=0.8, use_beam_search=False, tide="high")
    assert "dry_multiplier" not in engine.requests[0]
    assert json.loads(caplog.records[-1].message)["ignored_fields"] == ["dry_multiplier", "tide"]


@pytest.mark.parametrize("kind", ["llamacpp"])
async def test_the_operators_fields_are_defaults_for_every_phase(start, engine):
    client = await start(extra_body={"dry_multiplier": 0.8, "lora": []})
    engine.always_writes(f"<think>\n{'Hm ' * 20}</think>\n\nHi.")
    await ask(client, "chat", thinking_budget=5, dry_multiplier=0.1)
    assert [(body["dry_multiplier"], body["lora"]) for body in engine.requests] == [(0.1, [])] * 2


@pytest.mark.parametrize("kind", ["vllm", "sglang", "trtllm", "llamacpp"])
@pytest.mark.parametrize(
    "fields", [{"grammar": YES_OR_NO}, {"structured_outputs": {"choice": ["YES", "NO"]}}], ids=["grammar", "choice"]
)
async def test_a_clients_grammar_binds_the_answer_alone(client, engine, fields):
    engine.always_writes(THINKS + "NO, it is not.")
    assert (await ask(client, "chat-stream", **fields)).summary == ("Hm.", "NO", [], "stop")
    assert not grammar_in(engine.requests[0])


@every_way
@pytest.mark.parametrize("name", ["json_schema", "guided_json"])
async def test_a_schema_under_an_engines_name_is_an_answer_schema(client, engine, way, name):
    engine.always_writes(THINKS + "Perhaps.")
    assert (await ask(client, way, **{name: {"enum": ["YES"]}})).summary == ("Hm.", '"YES"', [], "stop")


@pytest.mark.parametrize("kind", ["llamacpp"])
async def test_a_grammar_whose_literals_only_look_dangerous_is_sent(client, engine):
    grammar = 'root ::= ")<[" [^)\\x00]  # {9,1} ('
    engine.choose = lambda body: Script(status=400, error={"error": "seen"})
    with pytest.raises(openai.BadRequestError, match="seen"):
        await ask(client, "chat", enable_thinking=False, grammar=grammar)
    assert grammar_in(engine.requests[0]) == grammar


async def test_a_clients_grammar_is_never_left_out(client, engine):
    engine.choose = lambda body: Script(status=400, error={"error": "no such rule"})
    with pytest.raises(openai.BadRequestError, match="no such rule"):
        await ask(client, "chat", enable_thinking=False, grammar=YES_OR_NO)
    assert {*map(grammar_in, engine.requests)} == {YES_OR_NO}


@pytest.mark.parametrize(
    ("fields", "sent"),
    [
        ({"n_predict": 2}, {"max_tokens": 2}),
        ({"max_tokens": -1, "seed": -1}, {"max_tokens": 8192}),
        ({"logit_bias": [[4000, 5], [7, False]]}, {"logit_bias": {"4000": 5, "7": -100}}),
    ],
)
async def test_llama_servers_spellings(client, engine, fields, sent):
    await ask(client, "chat", **fields)
    assert sent.items() <= engine.requests[0].items() and "seed" not in engine.requests[0]


@pytest.mark.parametrize(
    "off", [{"reasoning": {"enabled": False}}, {"thinking": {"type": "disabled"}}, {"think": False}], ids=str
)
async def test_each_spelling_of_the_thinking_switch(client, engine, off):
    await ask(client, "chat", **off)
    await ask(client, "chat", enable_thinking=False)
    await ask(client, "chat")
    assert engine.prompts[0] == engine.prompts[1] != engine.prompts[2]


@every_way
async def test_reasoning_can_be_left_out_of_the_reply(client, engine, way):
    engine.writes(THINKS + "Hi.")
    answer = await ask(client, way, include_reasoning=False)
    assert answer.summary == ("", "Hi.", [], "stop") and answer.usage[2] > 0


@pytest.mark.parametrize("stream", [False, True])
async def test_functions_are_answered_with_a_function_call(client, engine, stream):
    engine.writes(THINKS + CALLS["hermes"] * 2)
    options = {"model": "m", "messages": HELLO, "functions": [WEATHER["function"]]}
    if stream:
        async with client.chat.completions.stream(**options) as events:
            choice = (await events.get_final_completion()).choices[0]
    else:
        choice = (await client.chat.completions.create(**options)).choices[0]
    call = choice.message.function_call
    assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "Oslo", "days": 2})
    assert choice.finish_reason == "function_call" and not choice.message.tool_calls


@pytest.mark.parametrize(
    "fields",
    [
        {"json_schema": "", "guided_json": "", "guided_choice": [], "regex": False, "grammar": "", "ebnf": []},
        {"structured_outputs": {"json": "", "choice": [], "regex": False}},
        {"structured_outputs": True, "moderation": False},
        {"n_predict": -2, "thinking_budget_tokens": -2, "reasoning_budget_tokens": "auto"},
        {"thinking": {"budget_tokens": -2}, "think": "auto", "include_reasoning": "auto"},
        {"thinking": "auto", "reasoning": {"enabled": "auto"}, "logit_bias": {"7": None}},
        {"prompt_cache_options": "auto"},
    ],
)
@pytest.mark.parametrize("way", ["chat", "responses"])
async def test_a_value_that_asks_for_nothing_changes_nothing(client, engine, way, fields):
    engine.always_writes(THINKS + "Hello.")
    assert (await ask(client, way, **fields)).summary == (await ask(client, way)).summary
    assert engine.requests[0] == engine.requests[1]


@pytest.mark.parametrize(
    ("loose", "exact"),
    [
        ({"thinking": "enabled"}, {"thinking": {"type": "enabled"}}),
        ({"thinking": "disabled"}, {"enable_thinking": False}),
        ({"thinking": "none"}, {"reasoning_effort": "none"}),
        ({"thinking": 2}, {"thinking_budget": 2}),
        ({"think": "max"}, {"reasoning_effort": "max"}),
        ({"json_schema": True}, {"json_schema": {}}),
        ({"guided_choice": [1, 2.5]}, {"guided_choice": ["1", "2.5"]}),
        ({"documents": ["Tides"]}, {"documents": [{"text": "Tides"}]}),
    ],
)
def test_a_value_with_one_plain_meaning_has_that_meaning(loose, exact):
    assert decode(ChatBody(messages=HELLO, **loose)) == decode(ChatBody(messages=HELLO, **exact))
    assert decode(ChatBody(messages=HELLO, **loose)) != decode(ChatBody(messages=HELLO))


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"json_schema": "{oops"}, "json_schema"),
        ({"thinking": "sometimes"}, "thinking"),
        ({"thinking": {"budget_tokens": "many"}}, "thinking.budget_tokens"),
        ({"reasoning": "some"}, "reasoning"),
        ({"moderation": {"model": "strict"}}, "moderation"),
    ],
)
async def test_a_value_with_no_plain_meaning_is_refused_in_the_clients_own_words(client, fields, param):
    with pytest.raises(openai.BadRequestError) as refusal:
        await ask(client, "chat", **fields)
    assert refusal.value.param == param
    assert not re.search(r"[a-z][A-Z]", refusal.value.body["message"]), "it names a class"
