"""Schemas as users really write them, which the validator's library alone would refuse or misread."""

import json
import random
import socket

import jsonschema
import pytest

from thinkgate.pipeline.schemas import arguments_error, json_error, schema_error

INTEGER = {"type": "integer"}
DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
DRAFT_2019 = {"$schema": "https://json-schema.org/draft/2019-09/schema"}


def items_at(reference, **rest):
    return {"items": {"$ref": reference}, **rest}


def check(schema, fits, fails):
    assert schema_error([schema]) == ""
    assert json_error(json.dumps(fits), schema) == ""
    assert json_error(json.dumps(fails), schema).startswith("does not fit its schema at $")


@pytest.mark.parametrize(
    "schema",
    [
        items_at("#count", **{"$defs": {"a": {"$anchor": "count"} | INTEGER}}),
        items_at("#count", definitions={"a": {"$id": "#count"} | INTEGER}) | DRAFT_7,
        items_at("#/definitions/Page[é] <a>", definitions={"Page[é] <a>": INTEGER}),
        items_at("#/definitions/a%20b~1c", definitions={"a b/c": INTEGER}),
        items_at("#/components/schemas/default", components={"schemas": {"default": INTEGER}}),
        items_at("#/patternProperties/^a", patternProperties={"^a": INTEGER}),
        {"items": {"$id": "inner", "$defs": {"a": INTEGER}, "allOf": [{"$ref": "#/$defs/a"}]}, "$defs": {"a": {}}},
        {"items": INTEGER, "$id": "my schema"},
        {"items": INTEGER, "$schema": "https://example.com/own-draft"},
        {"items": [INTEGER]} | DRAFT_7,
        {"prefixItems": [INTEGER], "items": False},
        {"items": {"$ref": "#/definitions/a", "type": "string"}, "definitions": {"a": INTEGER}} | DRAFT_7,
        {"items": {"$dynamicRef": "#count"}, "$defs": {"a": {"$dynamicAnchor": "count"} | INTEGER}},
        {"items": {"$recursiveRef": "#"}, "type": ["array", "integer"]} | DRAFT_2019,
    ],
)
def test_references_and_drafts(schema):
    check(schema, fits=[1], fails=["one"])


@pytest.mark.parametrize(
    ("pattern", "fits", "fails"),
    [
        (r"^[\w-.]+$", "é-名.a", "a b"),
        (r"^(?=.*\d)(?!.*x).{3,}$", "a1b", "a1x"),
        (r"(?<=a+)b", "aab", "b"),
        (r"^\p{L}{1,255}$", "é", "1"),
        (r"^{\<a\>\:}$", "{<a>:}", "a"),
        (r"\A(?P<one>.)(?P=one)\Z", "aa", "ab"),
    ],
)
def test_patterns(pattern, fits, fails):
    check({"pattern": pattern}, fits, fails)
    check({"propertyNames": {"pattern": pattern}}, {fits: 1}, {fails: 1})
    check({"patternProperties": {pattern: INTEGER}}, {fits: 1, fails: "one"}, {fits: "one"})
    for keyword in ("additionalProperties", "unevaluatedProperties"):
        check({"patternProperties": {pattern: INTEGER}, keyword: False}, {fits: 1}, {fails: 1})


@pytest.mark.parametrize(
    ("schema", "fits", "fails"),
    [
        ({"multipleOf": 0.01}, 19.99, 19.999),
        ({"multipleOf": 3}, 3 * 10**400, 3 * 10**400 + 1),
        ({"maximum": 2**64}, 2**64, 2**64 + 1),
        (INTEGER, 1.0, 1.5),
        ({"maximum": 2.0**53}, 2**53, 2**53 + 1),
        ({"exclusiveMinimum": 0}, 5e-324, -0.0),
        ({"exclusiveMaximum": 0.3}, 0.29999999999999993, 0.3),
        ({"minimum": 0.5} | INTEGER, 1, 0),
        ({"maxLength": 1}, "😀", "e\u0301"),
        ({"minLength": 2}, "e\u0301", "😀"),
        (DRAFT_4 | {"minimum": 1, "exclusiveMinimum": True}, 2, 1),
        (DRAFT_7 | {"type": "string", "format": "email", "contentEncoding": "base64"}, "!", 1),
        (DRAFT_7 | {"dependencies": {"a": ["b"]}}, {"a": 1, "b": 1}, {"a": 1}),
        ({"type": "object", "dependencies": {"a": ["b"]}}, {"a": 1}, 1),
        ({"properties": {"id": INTEGER, "$ref": INTEGER, "pattern": INTEGER}}, {"id": 1, "$ref": 1}, {"id": "one"}),
        ({"properties": {"a": {"pattern": "("}, "b": INTEGER}}, {"b": 1}, {"b": "one"}),
        ({"properties": {"a": INTEGER}, "patternProperties": {"a": {"minimum": 2}}}, {"a": 2}, {"a": 2.5}),
        ({"type": "array", "items": {"$ref": "#"}}, json.loads("[" * 600 + "]" * 600), [[1]]),
    ],
)
def test_numbers_and_other_keywords(schema, fits, fails):
    check(schema, fits, fails)


def test_an_error_names_the_deepest_place():
    schema = {"properties": {"a": {"anyOf": [{"type": "null"}, {"properties": {"b c": {"items": INTEGER}}}]}}}
    assert json_error('{"a": {"b c": [1, "x"]}}', schema).startswith("does not fit its schema at $.a['b c'][1]: ")


def test_a_long_path_keeps_both_its_ends():
    schema = {"properties": {"first": {"$ref": "#"}, "child": {"$ref": "#"}, "last": INTEGER}}
    error = json_error('{"first":' + '{"child":' * 80 + '{"last": "x"}' + "}" * 81, schema)
    assert "at $.first.child" in error and ".child.last: " in error and len(error) < 400


def test_a_misfit_among_the_keys_is_told_in_words():
    schema = {"propertyNames": {"$ref": "#/$defs/key"}, "$defs": {"key": {"maxLength": 2}}}
    assert "longer than 2" in json_error('{"abc": 1}', schema)


def test_a_value_too_deep_to_check_gets_no_verdict():
    links = {f"d{at}": {"$ref": f"#/$defs/d{at + 1}"} for at in range(50)} | {"d50": items_at("#/$defs/d0")}
    with pytest.raises(RecursionError):
        json_error("[" * 100 + "]" * 100, {"not": {"$ref": "#/$defs/d0"}, "$defs": links})


def test_random_schemas_with_references_mean_what_they_do_to_another_validator():
    chance = random.Random(1)
    references = [{"$ref": reference} for reference in ("#", "#/$defs/a", "#/$defs/b")]
    leaves = [True, False, INTEGER, {"type": "object"}, {"required": ["a"]}, {"pattern": "a"}, *references * 2]
    singles = ["not", "items", "additionalProperties", "unevaluatedProperties", "unevaluatedItems"]

    def schema(depth):
        if depth == 0:
            return chance.choice(leaves)
        keywords = {keyword: schema(depth - 1) for keyword in chance.sample(singles, chance.randint(0, 2))}
        keywords[chance.choice(["anyOf", "oneOf", "allOf", "prefixItems"])] = [schema(0), schema(depth - 1)]
        keywords[chance.choice(["properties", "patternProperties"])] = {chance.choice("ab"): schema(depth - 1)}
        return keywords | chance.choice([{}, {}, {}, *references[1:]])

    def value(depth):
        if depth == 0:
            return chance.choice([1, "a", "b"])
        return chance.choice([value(0), [value(depth - 1)], {"a": value(depth - 1)}, {"a": 1, "b": value(depth - 1)}])

    verdicts = []
    while len(verdicts) < 300:
        root = schema(1) | {"$defs": {"a": schema(1), "b": schema(1)}}
        if schema_error([root]):
            continue
        for instance in [value(3) for _ in range(6)]:
            verdicts.append(json_error(json.dumps(instance), root) == "")
            assert verdicts[-1] == jsonschema.Draft202012Validator(root).is_valid(instance), (root, instance)
    assert 50 < sum(verdicts) < 250


def test_half_of_a_surrogate_pair_is_not_json():
    assert json_error(r'"\ud800"', {}).startswith("is not valid JSON")


def test_a_loop_through_an_anchor_is_refused():
    assert "recursive without end" in schema_error([{"$defs": {"a": {"$anchor": "x", "anyOf": [{"$ref": "#x"}]}}}])


def test_any_arguments_pass_a_schema_that_is_not_valid():
    assert schema_error([{"type": "text"}]).startswith("is not a valid JSON Schema")
    assert arguments_error("{}", {"type": "text"}) == ""


@pytest.mark.parametrize("keyword", ["$ref", "$dynamicRef"])
def test_no_file_is_read(keyword, tmp_path):
    (tmp_path / "other.json").write_text("{}")
    assert schema_error([{keyword: (tmp_path / "other.json").as_uri()}]) != ""


@pytest.mark.timeout(20, method="thread")  # A fetch would wait for ever, in code that no signal interrupts.
def test_nothing_is_fetched():
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/other.json"
        for schema in ({"$ref": url}, {"$dynamicRef": url}, {"$id": url, "items": {"$ref": "beside.json"}}):
            assert schema_error([schema]) != ""
        for schema in ({"$schema": url}, {"items": {"$schema": url}}, {"$id": url}, {"examples": [{"$ref": url}]}):
            assert json_error("[1]", schema) == ""
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
