"""A grammar holds a value to its schema, and agrees with the check of a finished call. xgrammar judges it."""

import json
import re
from decimal import Decimal
from itertools import permutations, product
from random import Random

import pytest

from tests.support.compiler import Judge, RandomModel
from tests.support.samples import EXHAUSTIVE, some_of
from thinkgate.pipeline.schemas import arguments_error
from thinkgate_parsers.integration import GrammarForm, choice_grammar, json_grammar

ROUNDS = 300 if EXHAUSTIVE else 20
STRING, INTEGER = {"type": "string"}, {"type": "integer"}
STOP = {"type": "object", "properties": {"at": STRING, "n": INTEGER}, "required": ["at"]}
BASE = {"properties": {"child": {"$ref": "#/$defs/base"}, "a": INTEGER}}
DERIVED = {"allOf": [{"$ref": "#/$defs/base"}, {"properties": {"child": {"$ref": "#"}, "b": INTEGER}}]}


def accepts_for(schema, form=GrammarForm.STRUCTURAL_TAG):
    return Judge(json_grammar(form, schema)).accepts


def disagreements(schema, texts):
    accepts = accepts_for(schema)
    return [text for text in texts if accepts(text) != (not arguments_error(text, schema))]


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (STRING | {"minLength": 1, "maxLength": 2}, ['"a"', '"\\n潮"', '"\\ud83c\\udf0aa"'], ['""', '"abc"', '"\n"']),
        (STRING, ['"\\u0001\\/"'], ['"\\ud800"', '"\\x"']),
        (STRING | {"pattern": "^https?://"}, ['"http:\\/\\/\\"é"'], ['"ftp://"']),
        (STRING | {"pattern": "^[a-z]+$", "minLength": 2, "maxLength": 3}, ['"ab"'], ['"a"', '"abcd"', '"aB"']),
        (STRING | {"pattern": r"^\w+ \d$"}, ['"é潮_ ٣"', '"\\u00e9 1"'], ['"a- 1"', '"a 潮"']),
        (STRING | {"pattern": r"^\p{Lu}$"}, ['"É"'], ['"e"']),
        (STRING | {"pattern": "^[a-z]{1,255}$"}, [f'"{"a" * 255}"'], ['""', '"a-"']),
        (STRING | {"pattern": "^\U000f0000$"}, ['"\U000f0000"'], ['"\uf0000"', '"a"']),
        (STRING | {"pattern": "^[^潮]$"}, ['"é"', '"🌊"'], ['"潮"']),
        ({"type": "number"}, ["-0.5e+10", "1" * 40, "25E-8"], ["01", "1.", ".5"]),
        (INTEGER | {"exclusiveMinimum": 0}, ["1", "9" * 78], ["0", "-1", "1.5", "01"]),
        (INTEGER | {"minimum": -20, "maximum": 3000}, ["3e3", "9E+02", "-2e1"], ["4e3", "-3e1", "1e-1"]),
        (INTEGER | {"exclusiveMinimum": 0.5, "exclusiveMaximum": 2.5}, ["1", "2"], ["0", "3"]),
        ({"type": ["boolean", "null"]}, ["true", "null"], ["0", "True"]),
        (STRING | {"nullable": True}, ['"a"', "null"], ["0"]),
        ({"enum": ["é", 2.0, [1, {"a": 1, "b": 2}]]}, ['"\\u00e9"', "2", '[1,{"b": 2,"a":1}]'], ['"e"', "[1]"]),
        ({"prefixItems": [{"const": 1}, STRING], "items": False, "type": "array"}, ["[]", "[1]"], ['[1, "", 1]']),
        ({"prefixItems": [INTEGER, STRING], "minItems": 1, "type": "array"}, ["[1]", '[1, "", 2]'], ["[]", "[1, 1]"]),
        ({"prefixItems": [INTEGER, STRING], "maxItems": 1, "type": "array"}, ["[1]"], ['[1, ""]']),
        ({"type": "array", "minItems": 2, "maxItems": 3}, ["[1, {}]", "[1,2,[3]]"], ["[1]", "[1, 2,]", "[1,2,3,4]"]),
        ({"type": "array", "items": {"$ref": "#"}}, ["[[], [[]]]"], ["[[1]]"]),
        (STOP, ['{"at": ""}', '{"n": 1, "at": ""}'], ['{"n": 1}', '{"at": "", "at": ""}']),
        (STOP | {"additionalProperties": True}, ['{"more": 1, "at": ""}'], ['{"more": 1}', '{"at": "", "n": ""}']),
        (STOP | {"if": {}, "then": {"required": ["z"]}}, ['{"at": "", "z": 1}'], ['{"z": 1}']),
        ({"additionalProperties": {"type": "null"}, "type": "object"}, ["{}", '{"a": null}'], ['{"a": 1}']),
        ({"allOf": [STOP, {"properties": {"z": {}}, "required": ["z"]}]}, ['{"at": "", "z": 1}'], ['{"at": ""}']),
        ({"allOf": [STOP, {"properties": {"n": {"minimum": 1}}}]}, ['{"at": "", "n": 1}'], ['{"at": "", "n": ""}']),
        (DERIVED | {"$defs": {"base": BASE}}, ['{"child": {"child": {"a": 1, "b": 1}}}'], ['{"child": {"b": ""}}']),
    ],
    ids=ascii,
)
def test_the_grammar_and_the_check_hold_a_value_to_its_schema(schema, good, bad):
    accepts = accepts_for(schema)
    assert [text for text in good + bad if accepts(text)] == good
    assert [text for text in good + bad if not arguments_error(text, schema)] == good


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        (STRING | {"pattern": "^(?!x).$"}, '"x"'),
        (STRING | {"pattern": r"^(.)\1$"}, '"ab"'),
        (STRING | {"pattern": "(?i)^a$"}, '"b"'),
        (STRING | {"pattern": "^[^]$"}, '"ab"'),
        (STRING | {"pattern": "a^"}, '"b"'),
        (STRING | {"minLength": 3, "maxLength": 2}, '"b"'),
        (INTEGER | {"minimum": 0.2, "maximum": 0.8}, "5"),
        ({"type": "number", "exclusiveMinimum": 1, "maximum": 1}, "5"),
        ({"$ref": "#", "type": "float", "required": 5, "enum": {}}, '"anything"'),
    ],
    ids=str,
)
def test_what_it_cannot_say_or_nothing_can_meet_is_left_to_the_check(schema, text):
    assert accepts_for(schema)(text) and not accepts_for(schema)("nothing")


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        (STOP, '{"at": "", "more": 1}'),
        (STRING | {"format": "date"}, '"2026-13-01"'),
        ({"type": "object"}, "{" + "\n" * 9 + "}"),
        ({"type": "number", "exclusiveMinimum": 0}, "0." + "0" * 30 + "1"),
    ],
    ids=str,
)
def test_what_a_model_would_write_only_if_it_were_lost_is_refused(schema, text):
    assert not accepts_for(schema)(text)


@pytest.mark.parametrize(("form", "longest"), [(GrammarForm.XGRAMMAR_GBNF, 128), (GrammarForm.LLAMA_CPP_GBNF, 1000)])
def test_a_length_is_held_as_far_as_the_engine_can_afford(form, longest):
    held, left = (accepts_for(STRING | {"maxLength": most}, form) for most in (longest, longest + 1))
    assert held(json.dumps("a" * longest)) and not held(json.dumps("a" * (longest + 1)))
    assert left(json.dumps("a" * (longest + 2)))


def test_all_of_a_grammars_strings_share_a_limit_on_their_states():
    patterns = {f"k{at}": STRING | {"pattern": f"^.{{100}}{at}$"} for at in range(200)}
    assert json_grammar(GrammarForm.XGRAMMAR_GBNF, {"properties": patterns}).count("::=") < 3500


@pytest.mark.parametrize("character", '"\\[]^-\n\t\x01\x7f\x85\u061c\u2028\U000f0000', ids=ascii)
def test_a_character_that_needs_care_means_itself(character):
    in_literal = Judge(choice_grammar([character + "a", ""])).accepts
    assert in_literal(character + "a") and in_literal("") and not in_literal(character)
    texts = [json.dumps(text, ensure_ascii=False) for text in (character, "a", "B")]
    assert not disagreements(STRING | {"pattern": f"^[{re.escape(character)}a]$"}, texts)


def some_pattern(random, depth=0):
    def part():
        if depth < 2 and random.random() < 0.25:
            atom = random.choice(["(%s)", "(?:%s)"]) % some_pattern(random, depth + 1)
        else:
            atom = random.choice(["a", "b", ".", "[ab]", "[^a]", r"\"", r"\W"])
        return atom + random.choice(["", "", "", "?", "*", "+", "{2}", "{1,2}", "{,2}", "{2,}", "+?"])

    def row():
        return random.choice(["", "^"]) + "".join(part() for _ in range(random.randrange(3))) + random.choice(["", "$"])

    return "|".join(row() for _ in range(random.randint(1, 2)))


def test_a_pattern_allows_just_what_the_check_does():
    random = Random(1)
    texts = [json.dumps("".join(text)) for length in range(5) for text in product('ab"', repeat=length)]
    for pattern in ["^a|b$", "^$", "a$|^b", *(some_pattern(random) for _ in range(ROUNDS))]:
        schema = STRING | {"pattern": pattern}
        if not all(arguments_error(text, schema) for text in texts):
            assert not disagreements(schema, texts), pattern


def spellings_near(bound):
    for step in map(Decimal, ("0", "1", "0.5", "0.1", "0.001", "1e-9", "90")):
        for value in (bound + step, bound - step, step, -step):
            value += 0  # so that no zero has a sign
            yield from (f"{value:f}", repr(float(value)))
            if value:
                yield from (f"{value:E}", f"{value.normalize():e}".replace("+", ""))


def test_a_numbers_bounds_are_exact():
    random = Random(1)
    bounds = ["-120", "-1.5", "-0.05", "0", "1e-07", "0.25", "0.299", "0.5", "1", "9", "10", "19.99", "101", "1234"]
    for _ in range(ROUNDS):
        low, high = sorted(map(Decimal, random.sample(bounds, 2)))
        limits = {
            random.choice(["minimum", "exclusiveMinimum"]): low,
            random.choice(["maximum", "exclusiveMaximum"]): high,
        }
        limits = {key: float(limits[key]) for key in random.sample([*limits], random.randint(1, 2))}
        texts = {*spellings_near(low), *spellings_near(high)}
        assert not disagreements({"type": "number"} | limits, texts), limits
        model = RandomModel(json_grammar(GrammarForm.XGRAMMAR_GBNF, {"type": "number"} | limits), [])
        for text in (model.write(random) for _ in range(5)):
            assert not arguments_error(text, {"type": "number"} | limits) or not 1e-300 < abs(float(text)) < 1e300, (
                limits
            )
        if high - low > 2:
            assert not disagreements(INTEGER | limits, {str(int(Decimal(text))) for text in texts}), limits


def test_the_mask_agrees_with_the_grammar_on_tokens_that_run_past_the_end_of_a_string():
    words = {"type": "array", "items": STRING | {"maxLength": 2}, "maxItems": 2}
    schema = {"properties": {"a": STRING}, "additionalProperties": words}
    tokens = [f'{start}"{end}' for start in ("", "a") for end in (",", ":", "}", "]", " ", "\n", ': "', '"', "x")]
    model, random = RandomModel(json_grammar(GrammarForm.STRUCTURAL_TAG, schema), tokens), Random(1)
    for _ in range(10):
        assert isinstance(json.loads(model.write(random)), dict)


# Keys


def an_object(required, optional):
    keys = [f"r{at}" for at in range(required)] + [f"o{at}" for at in range(optional)]
    return keys, {"type": "object", "properties": dict.fromkeys(keys, INTEGER), "required": keys[:required]}


def written(keys):
    return "{" + ", ".join(f'"{key}": 1' for key in keys) + "}"


@pytest.mark.parametrize(("required", "optional"), some_of([(2, 2), (0, 3), (4, 0), (1, 0)]))
def test_a_small_object_takes_its_keys_in_any_order_and_each_once(required, optional):
    keys, schema = an_object(required, optional)
    accepts = accepts_for(schema)
    for count in range(len(keys) + 2):
        valid = {order for order in permutations(keys, count) if {*keys[:required]} <= {*order}}
        assert {order for order in product(keys, repeat=count) if accepts(written(order))} == valid


@pytest.mark.parametrize(("required", "optional"), [(4, 4), (8, 0), (3, 30), (8, 100), (9, 0), (100, 100)])
def test_a_larger_object_takes_any_order_and_needs_its_required_keys_at_a_modest_size(required, optional):
    keys, schema = an_object(required, optional)
    accepts, random = accepts_for(schema), Random(1)
    assert len(json_grammar(GrammarForm.XGRAMMAR_GBNF, schema)) < 25_000
    for _ in range(10):
        order = keys[:required] + random.sample(keys[required:], random.randint(0, optional))
        random.shuffle(order)
        assert accepts(written(order))
        assert not accepts(written([*order, "r0"]))
        order.remove(random.choice(keys[:required]))
        assert not accepts(written(order))


def test_an_open_object_with_very_many_keys_is_still_held_to_its_required_ones():
    properties = {f"{at}_has_a_long_name": STRING for at in range(50)} | {"id": INTEGER}
    accepts = accepts_for({"properties": properties, "required": ["id"], "additionalProperties": INTEGER})
    assert accepts('{"7_has_a_long_name": "a", "more": 1, "id": 1}')
    assert not accepts('{"7_has_a_long_name": "a"}') and not accepts('{"id": "a"}')


def test_the_check_refuses_the_repeated_key_that_a_large_objects_grammar_lets_through():
    _, schema = an_object(1, 30)
    assert accepts_for(schema)(written(["r0", "o1", "o1"]))
    assert "gives the key 'o1' twice" in arguments_error(written(["r0", "o1", "o1"]), schema)
