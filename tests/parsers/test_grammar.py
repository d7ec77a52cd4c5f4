"""A grammar agrees with the writer and with the reader, in every format, and holds values to their schemas."""

import json
import re
from random import Random

import jsonschema
import pytest
from llguidance import LLMatcher, LLTokenizer, grammar_from

from tests.support.gbnf import Gbnf
from tests.support.parsing import events_of, summary
from tests.support.prompts import profile_of, template
from tests.support.samples import EXHAUSTIVE, some_of
from tests.templates.test_detection import INVENTED
from thinkgate_parsers import parse
from thinkgate_parsers._format.description import builtin_formats
from thinkgate_parsers._format.writer import call_opening, write_calls
from thinkgate_parsers.integration import (
    Place,
    Signature,
    calls_grammar,
    choice_grammar,
    envelope_schema,
    find_format,
    json_grammar,
)

ROUNDS = 25 if EXHAUSTIVE else 1
STOP = {"type": "object", "properties": {"at": {"type": "string"}, "n": {"type": "integer"}}, "required": ["at"]}
TRIP = {
    "type": "object",
    "properties": {
        "note": {"type": "string"},
        "unit": {"enum": ["C", "F °"]},
        "days": {"type": "integer", "minimum": -3, "maximum": 120},
        "share": {"anyOf": [{"type": "number", "minimum": 0, "maximum": 1}, {"type": "null"}]},
        "fast": {"type": "boolean"},
        "code": {"type": "string", "pattern": r"^[A-Z]{2}-\d+$"},
        "stops": {"type": "array", "items": {"$ref": "#/$defs/stop"}, "maxItems": 2},
    },
    "required": ["unit", "days"],
    "additionalProperties": False,
    "$defs": {"stop": STOP},
}
NOTHING = {"type": "object", "properties": {}, "additionalProperties": False}
SCHEMAS = {"plan-trip.v2": TRIP, "ping": NOTHING}
SIGNATURES = [Signature(name, schema) for name, schema in SCHEMAS.items()]
TOOLS = [{"name": name, "parameters": schema} for name, schema in SCHEMAS.items()]
every_format = pytest.mark.parametrize("name", [*builtin_formats(), *some_of([*INVENTED])])


def format_of(name):
    return profile_of(template(INVENTED[name][0])).format if name in INVENTED else find_format(name)


def grammar_of(format, signatures=SIGNATURES, place=Place.BEFORE_NAME, **options):
    return Gbnf(calls_grammar(format, signatures, place, **{"parallel": True} | options))


def some_trip(random):
    def text():
        return "".join(random.choices("ab <>/\"'\\{}[],:=\n\t&é潮🌊", k=random.randrange(1, 12)))

    values = {
        "note": text(),
        "unit": random.choice(["C", "F °"]),
        "days": random.randint(-3, 120),
        "share": random.choice([0, 0.25, 1, None]),
        "fast": random.random() < 0.5,
        "code": "NO-47",
        "stops": [{"at": text(), "n": 10**20}, {"at": text()}][: random.randrange(3)],
    }
    return {key: value for key, value in values.items() if key in TRIP["required"] or random.random() < 0.7}


def after(opening, text):
    assert text.startswith(opening)
    return text.removeprefix(opening).rstrip()


@every_format
def test_it_accepts_what_the_writer_writes(name):
    format, random = format_of(name), Random(name)
    from_name, from_arguments = grammar_of(format), grammar_of(format, place=Place.NAMED, name="plan-trip.v2")
    for _ in range(ROUNDS):
        text = write_calls(format, [("plan-trip.v2", some_trip(random)), ("ping", {})][: random.randint(1, 2)])
        assert from_name.accepts(after(call_opening(format, None, 0), text)), text
        assert from_arguments.accepts(after(call_opening(format, "plan-trip.v2", 0), text)), text


def repeats_a_key(format, text):
    """Arguments with no schema are free to, and the reader then refuses the call rather than lose a value."""
    tags, literal = format.arguments.tagged, format.arguments.literal
    if format.writes_json:
        return False
    if tags:
        keys = re.findall(f"{re.escape(tags.open)}([^/].*?){re.escape(tags.key_end)}", text)
    else:
        keys = re.findall(rf"[{{(,]\s*([^\s{{(,]+?)\s*[:{literal.assign}]", text.replace("'", '"'))
    return len(set(keys)) < len(keys)


@every_format
def test_the_reader_reads_whatever_it_accepts_as_valid_calls(name):
    format, random = format_of(name), Random(name)
    for strict in (True, False):
        grammar = grammar_of(format, [Signature(name, schema, strict) for name, schema in SCHEMAS.items()])
        for _ in range(ROUNDS * 2):
            text = call_opening(format, None, 0) + grammar.draw(random, bait=format.markers())
            _, content, calls = summary(events_of([text], format, tools=TOOLS))
            if not strict and repeats_a_key(format, text):
                continue
            assert calls and not content.strip(), text
            assert len(parse(text, format, tools=TOOLS, recover=False).calls) == len(calls), text
            for called, arguments in calls:
                assert jsonschema.Draft202012Validator(SCHEMAS[called] if strict else {}).is_valid(arguments), text


@every_format
def test_it_refuses_a_call_that_is_off_its_schema_or_one_too_many(name):
    format = format_of(name)
    grammar, good = grammar_of(format, parallel=False), ("plan-trip.v2", {"unit": "C", "days": 2})
    for calls in (
        [("other", {})],
        [(good[0], {"unit": "K", "days": 2})],
        [(good[0], {"unit": "C"})],
        [(good[0], {"unit": "C", "days": 121})],
        [(good[0], good[1] | {"more": 1})],
        [good, good],
    ):
        assert not grammar.accepts(after(call_opening(format, None, 0), write_calls(format, calls))), calls


def for_llguidance(grammar):
    r"""The grammar as llguidance takes it. Its converter misreads \u0022 as \u22, so such escapes are respelt first."""
    grammar = re.sub(r"\\u00([0-7][0-9a-f])", r"\\x\1", grammar)
    grammar = re.sub(r"\\u(0[0-9a-f]{3})|\\U([0-9a-f]{8})", lambda code: chr(int(code[1] or code[2], 16)), grammar)
    return grammar_from("gbnf", grammar)


@every_format
def test_llguidance_compiles_it(name):
    signatures = [*SIGNATURES, Signature("free", STOP, strict=False)]
    grammar = calls_grammar(format_of(name), signatures, Place.BEFORE_NAME, parallel=True)
    assert LLMatcher.validate_grammar(for_llguidance(grammar)) == ""


def llguidance_accepts(grammar, text):
    tokenizer = LLTokenizer("byte")
    matcher = LLMatcher(tokenizer, for_llguidance(grammar), log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


@pytest.mark.parametrize("name", some_of([name for name, f in builtin_formats().items() if not f.arguments.tagged]))
def test_llguidance_accepts_the_literals_that_the_writer_writes(name):
    """Tags are left out: its lexer never goes back, so it refuses valid calls that have a text value in tags."""
    format = find_format(name)
    text = write_calls(format, [("plan-trip.v2", some_trip(Random(name))), ("ping", {})])
    grammar = calls_grammar(format, SIGNATURES, Place.BEFORE_NAME, parallel=True)
    assert llguidance_accepts(grammar, after(call_opening(format, None, 0), text))


@pytest.mark.parametrize("character", '"\\[]^-\n\t\x01\x7f\x85\u061c\u2028\U000f0000', ids=ascii)
def test_a_character_that_needs_care_means_itself(character):
    in_literal = choice_grammar([character + "a"])
    assert llguidance_accepts(in_literal, character + "a") and not llguidance_accepts(in_literal, character)
    assert Gbnf(in_literal).accepts(character + "a")
    if character.isascii() and character.isprintable():
        in_class = json_grammar({"type": "string", "pattern": f"^[{re.escape(character)}a]$"})
        for text, is_allowed in ((character, True), ("a", True), ("B", False)):
            assert llguidance_accepts(in_class, json.dumps(text)) == is_allowed
            assert Gbnf(in_class).accepts(json.dumps(text)) == is_allowed


def value_grammar(schema):
    root = {"properties": {"v": schema}, "required": ["v"], "$defs": {"self": schema}}
    grammar = grammar_of(find_format("deepseek-v31"), [Signature("f", root)], Place.NAMED, name="f", parallel=False)
    return lambda text: grammar.accepts(f'{{"v": {text}}}<｜tool▁call▁end｜><｜tool▁calls▁end｜>')


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "string", "minLength": 1, "maxLength": 2}, ['"a"', '"\\n潮"'], ['""', '"abc"', '"\\ud800"', '"\n"']),
        ({"type": "string", "pattern": "^https?://"}, ['"http://\\"é"'], ['"ftp://"']),
        ({"type": "string", "pattern": r"^(a|bc)+\.[^x]?$"}, ['"abc."', '"a.é"'], ['"b."', '"a.x"', '"aa"']),
        ({"type": "string", "pattern": "^\U000f0000$"}, ['"\U000f0000"'], ['"\uf0000"', '"a"']),
        ({"type": "string", "pattern": "^(?!x)"}, ['"x is checked afterwards"'], ["1"]),
        ({"type": "string", "pattern": "^[^]]$"}, ['"so is this"'], ["1"]),
        ({"type": "string", "format": "date"}, ['"2026-01-31"'], ['"2026-13-01"']),
        ({"type": "number", "minimum": -1.5, "maximum": 2}, ["-1.25", "2.0", "0", "1.99"], ["2.5", "-2", "3"]),
        ({"type": "integer", "exclusiveMinimum": 0}, ["1", "9" * 21], ["0", "-1", "1.5", "01", "9" * 22]),
        ({"type": "integer", "exclusiveMaximum": 10}, ["9", "-10"], ["10", "11"]),
        ({"type": "integer", "exclusiveMinimum": 0.5, "exclusiveMaximum": 2.5}, ["1", "2"], ["0", "3"]),
        (STOP, ['{"at": ""}', '{"at": "", "n": 1}'], ['{"at": "", "more": 1}']),
        (STOP | {"additionalProperties": True}, ['{"at": "", "more": 1}'], ['{"more": 1}']),
        ({"type": ["boolean", "null"]}, ["true", "null"], ["0"]),
        ({"prefixItems": [{"const": 1}, {"const": "a"}], "items": False, "type": "array"}, ['[1, "a"]'], ["[1, 1]"]),
        ({"type": "array", "minItems": 2}, ["[1, {}]", "[1,2,[3]]"], ["[1]", "[1, 2,]"]),
        ({"additionalProperties": {"type": "null"}, "type": "object"}, ["{}", '{"a": null}'], ['{"a": 1}']),
        ({"allOf": [STOP, {"properties": {"z": {}}, "required": ["z"]}]}, ['{"at": "", "z": 1}'], ['{"at": ""}']),
        ({"type": "array", "items": {"$ref": "#/$defs/self"}}, ["[[], [[]]]"], ["[[1]]"]),
        ({"type": "object"}, ['{\n    "a": 1\n}'], ["{" + "\n" * 9 + "}"]),
        ({"$ref": "#/$defs/self", "type": "float", "required": 5, "enum": {}}, ["1", '"anything"'], ["nothing"]),
    ],
    ids=str,
)
def test_a_value_is_held_to_its_schema(schema, good, bad):
    accepts = value_grammar(schema)
    assert [text for text in good + bad if accepts(text)] == good


@pytest.mark.parametrize(("low", "high"), some_of([(a, b) for a in (-120, -7, 0, 9, 101) for b in (101, 110, 1234)]))
def test_an_integers_bounds_are_exact(low, high):
    accepts = value_grammar({"type": "integer", "minimum": low, "maximum": high})
    near = {
        *range(-9, 12),
        99,
        100,
        109,
        999,
        1000,
        1199,
        *(edge + step for edge in (low, high) for step in (-1, 0, 1)),
    }
    assert [n for n in near if accepts(str(n))] == [n for n in near if low <= n <= high]


def test_a_text_value_may_hold_anything_but_the_markers_that_would_end_it():
    grammar = grammar_of(find_format("qwen-xml"), [Signature("f", STOP)], Place.NAMED, name="f")
    texts = {"<<b></param</parameter": True, "a</parameter>b": False, "<<parameter=n>": False, "</</function>": False}
    for text, is_allowed in texts.items():
        assert grammar.accepts(f"<parameter=at>\n{text}\n</parameter>\n</function>\n</tool_call>") == is_allowed


@pytest.mark.parametrize("name", ["hermes", "apertus", "llama3-json"])
def test_an_envelopes_schema_takes_each_tools_own_arguments(name):
    format = find_format(name)
    fits = jsonschema.Draft202012Validator(envelope_schema(format, SIGNATURES)).is_valid
    trip = {"unit": "C", "days": 1, "stops": [{"at": "a"}]}
    for called, arguments, is_valid in [
        ("plan-trip.v2", trip, True),
        ("plan-trip.v2", trip | {"stops": [{}]}, False),
        ("ping", trip, False),
    ]:
        text = write_calls(format, [(called, arguments)])
        assert fits(json.loads(text[text.index("{") : text.rindex("}") + 1])) == is_valid


@pytest.mark.parametrize("naming", [{"$anchor": "zip"}, {"$dynamicAnchor": "zip"}, {"$id": "#zip"}], ids=str)
def test_a_reference_to_an_anchor_is_followed(naming):
    schema = {"properties": {"zip": {"$ref": "#zip"}}, "$defs": {"code": {"type": "string"} | naming}}
    grammar = Gbnf(json_grammar(schema))
    assert grammar.accepts('{"zip": "150"}') and not grammar.accepts('{"zip": 150}')
    text = write_calls(find_format("glm"), [("f", {"zip": "150"})])
    assert parse(text, "glm", tools=[{"name": "f", "parameters": schema}]).calls[0].arguments == '{"zip": "150"}'
    envelope = envelope_schema(find_format("hermes"), [Signature("f", schema)])
    assert envelope["$defs"]["tool0"]["properties"]["zip"] == {"$ref": "#zip"}
