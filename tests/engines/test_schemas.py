"""An engine gets the part of a schema that its grammar compiles, and the gateway checks the rest."""

import json

import jsonschema
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.client import ask
from tests.support.grammar import compiles, is_constrained, schema_in
from tests.support.samples import hermes, tool
from thinkgate.engines.attempts import loosenings

constraining_engines = pytest.mark.parametrize("kind", ["vllm", "sglang", "trtllm", "llamacpp", "lmdeploy"])
SET = {"type": "array", "items": {"type": "integer", "multipleOf": 5}, "uniqueItems": True, "maxItems": 3}
# Each: a schema, what the engine is given of it, and a value that fits.
ORDINARY = {
    "a set": (SET, {"type": "array", "items": {"type": "integer"}, "maxItems": 3}, [5, 10]),
    "a path": ({"type": "string", "format": "path", "minLength": 1}, {"type": "string", "minLength": 1}, "a/b"),
    "a date": ({"format": "date", "maxLength": 10}, {"format": "date"}, "2026-01-02"),
    "a whole pattern": ({"pattern": "^[a-z]+$"}, {"pattern": "^[a-z]+$"}, "ab"),
    "a prefix": ({"pattern": "^https://"}, {}, "https://a"),
    "a lookahead": ({"pattern": "^(?!x).+$"}, {}, "a"),
    "a map": (
        {"patternProperties": {"^x": {}}, "additionalProperties": False},
        {"additionalProperties": True},
        {"x": 1},
    ),
    "a union": ({"oneOf": [{"multipleOf": 2}, {"multipleOf": 3}]}, {"anyOf": [{}, {}]}, 4),
    "a keyword as a key": ({"properties": {"not": {"const": {"if": 1}}}},) * 2 + ({"not": {"if": 1}},),
}
LEAVES = st.sampled_from([schema for schema, _, _ in ORDINARY.values()])
SCHEMAS = st.recursive(
    LEAVES,
    lambda inner: st.one_of(
        *(st.builds(lambda a, b, key=key: {key: [a, b]}, inner, inner) for key in ("anyOf", "oneOf", "allOf")),
        *(st.builds(lambda a, key=key: {key: a}, inner) for key in ("not", "items", "additionalProperties")),
    ),
    max_leaves=4,
)


def answer_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


@pytest.mark.parametrize("name", ORDINARY)
def test_only_what_a_grammar_lacks_is_left_out(name):
    schema, portable, _ = ORDINARY[name]
    before = json.dumps(schema)
    assert loosenings({"$defs": {"a": schema}})[0] == {"$defs": {"a": portable}} and json.dumps(schema) == before


@given(schemas=st.lists(SCHEMAS, min_size=10, max_size=10))
def test_a_loosened_schema_compiles_and_allows_every_value_that_the_clients_does(schemas):
    values = [value for _, _, value in ORDINARY.values()]
    for schema in schemas:
        fitting = [*filter(jsonschema.Draft202012Validator(schema).is_valid, [*values, values, {"a": values}])]
        for looser in loosenings(schema):
            assert compiles(looser) and all(map(jsonschema.Draft202012Validator(looser).is_valid, fitting))


@constraining_engines
async def test_a_call_and_an_answer_with_an_ordinary_schema_are_constrained_and_arrive(client, engine, kind):
    value = {name: value for name, (_, _, value) in ORDINARY.items()}
    function = tool("f", strict=True, **{name: schema for name, (schema, _, _) in ORDINARY.items()})
    is_named = kind != "lmdeploy"  # which is given the whole envelope's schema
    engine.writes(hermes("f", **value).partition('"arguments":' if is_named else "\n")[2])
    engine.writes(json.dumps(value))
    options = {"enable_thinking": False, "parallel_tool_calls": False}
    call = await ask(client, "chat", tools=[function], tool_choice="required", **options)
    answer = await ask(client, "chat", response_format=answer_format(function["function"]["parameters"]), **options)
    assert (call.calls, json.loads(answer.content)) == ([("f", value)], value)
    assert [*map(is_constrained, engine.requests)] == [True, True]


async def test_what_the_engine_was_not_given_is_still_checked(client, engine):
    engine.writes("[5, 5]")
    with pytest.raises(openai.InternalServerError, match="non-unique"):
        await ask(client, "chat", response_format=answer_format(SET), enable_thinking=False)


@pytest.mark.parametrize("kind", ["vllm", "llamacpp"])
@pytest.mark.parametrize(
    ("keyword", "given"), [("maxItems", {"type": "array", "items": {"type": "integer"}}), ("items", None)]
)
async def test_a_schema_that_is_refused_all_the_same_is_loosened_further(client, engine, keyword, given):
    engine.lacks_keyword = keyword
    engine.writes("[5]")
    assert (await ask(client, "chat", response_format=answer_format(SET), enable_thinking=False)).content == "[5]"
    assert schema_in(engine.requests[0]) == given


@constraining_engines
async def test_the_constraint_overrules_a_model_that_would_write_prose(client, engine):
    engine.writes("I would rather not.")
    schema = tool("f", colour={"enum": ["red"]})["function"]["parameters"]
    answer = await ask(client, "chat", response_format=answer_format(schema), enable_thinking=False)
    assert answer.content == '{"colour": "red"}'
