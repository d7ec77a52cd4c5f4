"""Schemas as users really write them, which the validator's library alone would refuse or misread."""

import json
import socket

import pytest

from thinkgate.pipeline.schemas import arguments_error, json_error, schema_error

INTEGER = {"type": "integer"}
DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}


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
        (DRAFT_4 | {"minimum": 1, "exclusiveMinimum": True}, 2, 1),
        (DRAFT_7 | {"type": "string", "format": "email", "contentEncoding": "base64"}, "!", 1),
        (DRAFT_7 | {"dependencies": {"a": ["b"]}}, {"a": 1, "b": 1}, {"a": 1}),
        ({"type": "object", "dependencies": {"a": ["b"]}}, {"a": 1}, 1),
        ({"properties": {"id": INTEGER, "$ref": INTEGER, "pattern": INTEGER}}, {"id": 1, "$ref": 1}, {"id": "one"}),
        ({"properties": {"a": {"pattern": "("}, "b": INTEGER}}, {"b": 1}, {"b": "one"}),
        ({"properties": {"a": INTEGER}, "patternProperties": {"a": {"minimum": 2}}}, {"a": 2}, {"a": 2.5}),
        ({"type": "array", "items": {"$ref": "#"}}, json.loads("[" * 200 + "]" * 200), [[1]]),
    ],
)
def test_numbers_and_other_keywords(schema, fits, fails):
    check(schema, fits, fails)


def test_an_error_names_the_deepest_place():
    schema = {"properties": {"a": {"anyOf": [{"type": "null"}, {"properties": {"b c": {"items": INTEGER}}}]}}}
    assert json_error('{"a": {"b c": [1, "x"]}}', schema).startswith("does not fit its schema at $.a['b c'][1]: ")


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
