"""Each engine gets the grammar of a call in its best form, and a looser one if it refuses that."""

import json

import openai
import pytest

from tests.support.client import ask
from tests.support.compiler import Judge
from tests.support.grammar import grammar_in, is_constrained, schema_in
from tests.support.samples import CALLS, OSLO, tool
from thinkgate.core.context import enter_request
from thinkgate.core.request import Tool, ValidCalls
from thinkgate.engines import grammars
from thinkgate_parsers.integration import GrammarForm, find_format

BERGEN = tool("weather", strict=True, city={"enum": ["Bergen"]}, days="integer")
STRICT = tool("weather", strict=True, city="string", days="integer")
BEST_FORMS = {"vllm": "tag", "sglang": "tag", "trtllm": "gbnf", "llamacpp": "gbnf"}
ARGUMENTS = '{"city": "Oslo", "days": 2}}\n</tool_call>'
FORCED = {"tool_choice": "required", "enable_thinking": False}
GUIDED_DECODING_ERROR = b'data: {"error": {"message": "Guided decoding error: no such rule", "code": null}}\n\n'


def form_of(body):
    grammar = grammar_in(body)
    if not grammar:
        return None
    return "tag" if grammar.startswith("{") else "gbnf"


@pytest.mark.parametrize(("kind", "form"), BEST_FORMS.items())
async def test_each_engine_gets_its_own_form(client, engine, form):
    engine.writes(ARGUMENTS)
    assert (await ask(client, "chat", tools=[BERGEN], **FORCED)).calls == [("weather", {"city": "Bergen"})]
    assert [*map(form_of, engine.requests)] == [form] and not engine.refused


@pytest.mark.parametrize(("kind", "allows_it"), [("trtllm", True), ("llamacpp", False)])
async def test_only_on_trtllm_may_a_grammar_end_in_an_end_token_that_is_not_the_eos(client, engine, allows_it):
    engine.writes(ARGUMENTS)
    await ask(client, "chat", tools=[STRICT], **FORCED)
    judge = Judge(grammar_in(engine.requests[0]))
    assert judge.accepts(ARGUMENTS) and judge.accepts(ARGUMENTS + "<|im_end|>") == allows_it


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
async def test_a_release_that_takes_no_tag_gets_gbnf_and_is_not_asked_again(client, engine, caplog):
    engine.grammar_backend = "early xgrammar"
    engine.always_writes(ARGUMENTS)
    refusals = []
    for _ in range(2):
        assert (await ask(client, "chat", tools=[BERGEN], **FORCED)).calls == [("weather", {"city": "Bergen"})]
        refusals.append(len(engine.refused))
    assert [*map(form_of, engine.requests)] == ["gbnf", "gbnf"]
    assert {*map(form_of, engine.refused)} == {"tag"} and refusals[0] == refusals[1]
    assert "only checked" not in caplog.text


async def test_an_engine_that_knows_tags_and_fails_is_not_asked_again(client, engine):
    engine.writes(status=500, error={"error": "out of memory"})
    with pytest.raises(openai.InternalServerError, match="out of memory"):
        await ask(client, "chat", tools=[STRICT], **FORCED)
    engine.writes(ARGUMENTS)
    await ask(client, "chat", tools=[STRICT], **FORCED)
    assert [*map(form_of, engine.requests)] == ["tag", "tag"]


@pytest.mark.parametrize("kind", ["vllm", "sglang", "trtllm"])
async def test_llguidance_is_detected_and_named_once_and_calls_are_still_checked(client, engine, caplog):
    engine.grammar_backend = "llguidance"
    engine.always_writes(ARGUMENTS)
    assert (await ask(client, "chat", tools=[STRICT], **FORCED)).calls == [OSLO]
    refusals = len(engine.refused)
    with pytest.raises(openai.InternalServerError, match="does not fit its schema"):
        await ask(client, "chat", tools=[BERGEN], **FORCED)
    assert len(engine.refused) == refusals and not any(map(is_constrained, engine.requests))
    if engine.kind != "trtllm":  # which is given no tag to refuse first
        assert not any("weather" in grammar_in(body) for body in engine.refused if form_of(body) == "gbnf")
    (warning,) = [record.message for record in caplog.records if "only checked" in record.message]
    assert "llguidance" in warning and "xgrammar" in warning


async def test_a_backend_that_was_left_out_is_tried_again_later(start, engine, monkeypatch):
    monkeypatch.setattr(grammars, "_LEFT_OUT_SECONDS", 0)
    client = await start()
    engine.always_writes(ARGUMENTS)
    for engine.grammar_backend in ("llguidance", "xgrammar"):
        await ask(client, "chat", tools=[STRICT], **FORCED)
    assert [*map(form_of, engine.requests)] == [None, "tag"]


@pytest.mark.parametrize("kind", ["vllm", "llamacpp"])
async def test_a_grammar_that_is_refused_costs_no_other_call_its_own(client, engine, caplog):
    engine.refuses_grammars_with = "unusual"
    engine.always_writes(ARGUMENTS)
    unusual = tool("weather", strict=True, city="string", days="integer", unusual="string")
    for function in unusual, STRICT:
        assert (await ask(client, "chat", tools=[function], **FORCED)).calls == [OSLO]
    assert [*map(is_constrained, engine.requests)] == [False, True]
    assert caplog.text.count("could not compile") == 1 and "llguidance" not in caplog.text


@pytest.mark.parametrize("kind", ["trtllm"])
@pytest.mark.parametrize("pieces", [[], [""]], ids=["at once", "after an empty frame"])
async def test_on_trtllm_a_constraint_that_fails_before_any_text_gets_a_looser_retry(client, engine, pieces):
    engine.writes(pieces, finish=None, then=GUIDED_DECODING_ERROR)
    engine.writes(ARGUMENTS)
    assert (await ask(client, "chat-stream", tools=[STRICT], **FORCED)).calls == [OSLO]
    engine.writes(pieces, finish=None, then=GUIDED_DECODING_ERROR)
    engine.writes("[5]")
    wanted = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": "array", "maxItems": 2}}}
    assert (await ask(client, "chat", response_format=wanted, enable_thinking=False)).content == "[5]"
    assert [*map(is_constrained, engine.requests)] == [True, False, True, True]
    assert engine.requests[-1]["response_format"]["schema"] == {"type": "array"}


@pytest.mark.parametrize("kind", ["trtllm"])
async def test_on_trtllm_a_clients_own_grammar_that_fails_is_a_400_and_a_later_failure_a_502(client, engine):
    engine.writes([], finish=None, then=GUIDED_DECODING_ERROR)
    with pytest.raises(openai.BadRequestError, match="no such rule"):
        await ask(client, "chat", grammar="root ::= missing", enable_thinking=False)
    engine.writes(["{"], finish=None, then=GUIDED_DECODING_ERROR)
    with pytest.raises(openai.InternalServerError, match="no such rule"):
        await ask(client, "chat", tools=[STRICT], **FORCED)
    assert len(engine.requests) == 2


@pytest.mark.parametrize("kind", ["lmdeploy"])
async def test_an_engine_that_takes_only_a_schema_gets_one_that_allows_keys_in_any_order(client, engine):
    stop = {"type": "object", "properties": {"at": {"type": "string"}, "n.b": {"type": "integer"}}}
    function = tool("f", strict=True, city="string", days="integer", stop=stop)
    function["function"]["parameters"]["required"] = ["city"]
    engine.always_writes('{"name": "f", "arguments": {"city": "Oslo"}}')
    await ask(client, "chat", tools=[function], parallel_tool_calls=False, **FORCED)
    accepts = Judge(schema_in(engine.requests[0])).accepts
    good = [{"days": 2, "city": "Oslo"}, {"stop": {"n.b": 1, "at": "a"}, "city": "Oslo", "days": 2}]
    bad = [{}, {"city": 1}, {"city": "Oslo", "more": 1}, {"city": "Oslo", "stop": {"nxb": 1}}]
    assert [each for each in good + bad if accepts(json.dumps({"name": "f", "arguments": each}))] == good


# The cache


@pytest.fixture
def writings(monkeypatch):
    """An empty cache, and a list that grows with each grammar that is written."""
    written = []

    async def isolated(write, *_):
        written.append(write())
        return written[-1]

    monkeypatch.setattr(grammars, "_written", grammars.LRUCache(20_000, getsizeof=len))
    monkeypatch.setattr(grammars, "isolated", isolated)
    return written


async def test_an_agents_turns_send_one_text_that_is_written_once(client, engine, writings):
    engine.always_writes(CALLS["hermes"])
    for question in ("Oslo?", "And now?", "Once more?"):
        await ask(client, "chat", [{"role": "user", "content": question}], tools=[STRICT], enable_thinking=False)
    assert [*filter(None, map(grammar_in, engine.requests))] == writings * 3


async def test_the_cache_is_bounded_and_tells_calls_and_owners_apart(writings):
    async def text_for(key="city", owner="", form=GrammarForm.STRUCTURAL_TAG, format="hermes", parallel=True):
        enter_request("id", b"", owner)
        function = Tool(tool("f", strict=True, **{key: "string"})["function"])
        calls = ValidCalls(find_format(format), (function,), "opened", "", parallel, in_list=False)
        return await grammars._grammar_of(calls, form)

    others = [{"key": "town"}, {"form": GrammarForm.XGRAMMAR_GBNF}, {"format": "longcat"}, {"parallel": False}]
    assert len({await text_for(**options) for options in [{}, *others]}) == len(writings) == 5
    assert await text_for() == await text_for(owner="ann") and len(writings) == 6
    for at in range(30):
        await text_for(f"key{at}")
    await text_for()
    assert len(writings) == 37


async def test_a_call_that_repeats_a_key_is_refused_though_the_engine_let_it_through(client, engine):
    engine.drops_constraints = True
    engine.writes(ARGUMENTS.replace('"days": 2', json.dumps({"city": "Lima"})[1:-1]))
    with pytest.raises(openai.InternalServerError, match="gives the key 'city' twice"):
        await ask(client, "chat", tools=[STRICT], **FORCED)
