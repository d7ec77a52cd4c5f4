"""A grammar of calls agrees with the writer, the reader and public templates, in every format. xgrammar judges it."""

import json
import re
from random import Random

import jsonschema
import pytest

from tests.support.compiler import Judge, RandomModel, rules_in
from tests.support.parsing import events_of, summary
from tests.support.prompts import profile_of, samples_of, template
from tests.support.samples import EXHAUSTIVE, needs_shared, public_templates, some_of
from tests.templates.test_detection import INVENTED
from thinkgate_parsers import Format, parse
from thinkgate_parsers._format.description import builtin_formats
from thinkgate_parsers._format.writer import call_opening, write_calls
from thinkgate_parsers._grammar import gbnf
from thinkgate_parsers.integration import (
    GrammarForm,
    Place,
    Point,
    Signature,
    SteerableParser,
    calls_grammar,
    envelope_schema,
    find_format,
    json_grammar,
)

TAG, GBNF = GrammarForm.STRUCTURAL_TAG, GrammarForm.XGRAMMAR_GBNF
ROUNDS = 25 if EXHAUSTIVE else 1
STRING, INTEGER = {"type": "string"}, {"type": "integer"}
STOP = {"type": "object", "properties": {"at": STRING, "n": INTEGER}, "required": ["at"]}
TRIP = {
    "type": "object",
    "properties": {
        "note": STRING,
        "unit": {"enum": ["C", "F °"]},
        "days": {"type": "integer", "minimum": -3, "maximum": 120},
        "share": {"anyOf": [{"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}, {"type": "null"}]},
        "fast": {"type": "boolean"},
        "code": {"type": "string", "pattern": r"^[A-Z]{2}-[0-9]+$", "maxLength": 6},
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


@every_format
@pytest.mark.parametrize("form", [TAG, GBNF])
def test_with_no_tools_a_grammar_takes_prose_and_no_call(name, form):
    format = format_of(name)
    judge = Judge(calls_grammar(form, format, [], Place.OPENED, parallel=False))
    call = write_calls(format, [("ping", {})])
    assert judge.accepts("\n\nIt is 5 < 6 in Büsum, or {so} they [say].\n```py\nx = 1\n```")
    assert not judge.accepts("")
    if format.channels:
        assert not judge.accepts(f"Well.{format.channels.close[0]}{format.channels.start}{call}")
    elif not format.unmarked:
        assert not judge.accepts(call) and not judge.accepts("Well. " + call)


def format_of(name):
    return profile_of(template(INVENTED[name][0])).format if name in INVENTED else find_format(name)


def grammar_of(format, signatures=SIGNATURES, place=Place.BEFORE_NAME, form=TAG, **options):
    return calls_grammar(form, format, signatures, place, **{"parallel": True} | options)


def some_trip(random):
    def text():
        return "".join(random.choices("ab <>/\"'\\{}[],:=\n\t&é潮🌊", k=random.randrange(1, 12)))

    values = {
        "note": text(),
        "unit": random.choice(["C", "F °"]),
        "days": random.randint(-3, 120),
        "share": random.choice([1e-07, 0.25, 0.5, None]),
        "fast": random.random() < 0.5,
        "code": "NO-47",
        "stops": [{"n": 10**30, "at": text()}, {"at": text()}][: random.randrange(3)],
    }
    keys = [key for key in values if key in TRIP["required"] or random.random() < 0.7]
    return {key: values[key] for key in random.sample(keys, len(keys))}


def after(opening, text):
    assert text.startswith(opening)
    return text.removeprefix(opening).rstrip()


def takes_arguments(format, schema, form=TAG):
    """A function that says whether the grammar takes a call with these arguments, as the writer writes it."""
    judge = Judge(grammar_of(format, [Signature("f", schema)], Place.NAMED, form, name="f"))
    return lambda arguments: judge.accepts(after(call_opening(format, "f", 0), write_calls(format, [("f", arguments)])))


@every_format
def test_it_accepts_what_the_writer_writes_with_the_keys_in_any_order(name):
    format, random = format_of(name), Random(name)
    from_name = Judge(grammar_of(format))
    from_arguments = Judge(grammar_of(format, place=Place.NAMED, form=GBNF, name="plan-trip.v2"))
    for _ in range(ROUNDS):
        text = write_calls(format, [("plan-trip.v2", some_trip(random)), ("ping", {})][: random.randint(1, 2)])
        assert from_name.accepts(after(call_opening(format, None, 0), text)), text
        assert from_name.accepts(after(call_opening(format, None, 0), text) + "\n"), text
        assert from_arguments.accepts(after(call_opening(format, "plan-trip.v2", 0), text)), text


@pytest.mark.parametrize("form", some_of([TAG, GBNF]), ids=lambda form: form.name)
@every_format
def test_the_reader_reads_whatever_it_accepts_as_valid_calls(name, form):
    format, random = format_of(name), Random(name)
    signatures, markers, tags = SIGNATURES, format.markers(), format.arguments.tagged
    if tags:  # A string inside a tag's literal may hold markers, and the reader may then find two readings.
        stop = STOP | {"properties": {"at": STRING | {"pattern": "^[a-z\"'\\\\]*$"}, "n": INTEGER}}
        signatures = [Signature("plan-trip.v2", TRIP | {"$defs": {"stop": stop}}), SIGNATURES[1]]
        markers.append(tags.closer("note"))
    model = RandomModel(grammar_of(format, signatures, form=form), markers)
    for _ in range(ROUNDS * 2):
        text = call_opening(format, None, 0) + model.write(random)
        _, content, calls = summary(events_of([text], format, tools=TOOLS))
        assert calls and not content.strip(), text
        assert len(parse(text, format, tools=TOOLS, recover=False).calls) == len(calls), text
        for called, arguments in calls:
            assert jsonschema.Draft202012Validator(SCHEMAS[called]).is_valid(arguments), text


@every_format
def test_a_tool_that_is_not_strict_gets_sound_markup_around_any_arguments(name):
    format = format_of(name)
    judge = Judge(grammar_of(format, [Signature("f", STOP, strict=False)], Place.NAMED, name="f"))
    text = after(call_opening(format, "f", 0), write_calls(format, [("f", {"n": 1.5})]))
    assert judge.accepts(text) and not judge.accepts(text + "x")
    assert judge.accepts(after(call_opening(format, "f", 0), write_calls(format, [("f", {})])))


@every_format
def test_it_refuses_a_call_that_is_off_its_schema_or_one_too_many(name):
    format = format_of(name)
    judge, good = Judge(grammar_of(format, parallel=False)), ("plan-trip.v2", {"unit": "C", "days": 2})
    opening = call_opening(format, None, 0)
    for calls in (
        [("other", {})],
        [(good[0], {"unit": "K", "days": 2})],
        [(good[0], {"unit": "C"})],
        [(good[0], {"unit": "C", "days": 121})],
        [(good[0], good[1] | {"more": 1})],
        [(good[0], good[1] | {"share": 0})],
        [(good[0], good[1] | {"code": "NO-4747"})],
        [good, good],
    ):
        assert not judge.accepts(after(opening, write_calls(format, calls))), calls
    repeated = write_calls(format, [(good[0], good[1] | {"stops": 7})]).replace("stops", "days")
    assert not judge.accepts(after(opening, repeated))


@pytest.mark.parametrize("name", ["hermes", "qwen-xml", "deepseek-v4", "minimax-m3", "pythonic", "gemma4"])
def test_an_open_object_takes_keys_of_the_models_choice_and_still_holds_its_own(name):
    takes = takes_arguments(find_format(name), STOP | {"additionalProperties": {"type": "boolean"}})
    assert takes({"content-type": True, "at": "a", "größe": False, "a": True, "ate": True})
    assert not any(map(takes, [{"more": True}, {"at": "a", "more": 1}, {"at": "a", "n": True}]))


@needs_shared
@pytest.mark.parametrize("path", public_templates(), ids=lambda path: path.stem)
def test_it_accepts_calls_as_a_public_template_prints_them(path):
    profile = profile_of(path.read_text(encoding="utf-8"))
    if profile.detection.basis != "read back":
        pytest.skip("the template prints no calls")
    format, samples = profile.format, samples_of(profile)
    first = {"unit": "F °", "share": None, "note": "a é\nb", "fast": True, "days": 2, "stops": [{"n": 1, "at": "é"}]}
    calls = [("plan_trip", first), ("plan_trip", {"share": 1e-07, "fast": False, "days": 1, "unit": "C"})]
    turn = samples.turn(samples.message(calls))
    if not turn.text or (format.channels and "$name" in format.channels.call_header):  # It spells headers its own way.
        turn = samples.turn(samples.message(calls[:1]))
    tools = [{"name": "plan_trip", "parameters": TRIP}]
    read = parse(turn.text, format, prompt=turn.prompt, tools=tools, recover=False).calls
    if not read or not jsonschema.Draft202012Validator(TRIP).is_valid(json.loads(read[0].arguments)):
        pytest.skip("the template does not print values with their types")

    parser = SteerableParser(format, prompt=turn.prompt, tools=tools)
    parser.pause_at((Point.CALL, Point.ARGUMENTS))
    parser.feed(turn.text)
    progress, rest = parser.progress(), turn.text[len(turn.text) - parser.pause.discarded :]
    place = Place.NAMED if parser.pause.point is Point.ARGUMENTS else Place.OPENED
    grammar = grammar_of(format, [Signature("plan_trip", TRIP)], place, name=progress.calling, in_list=progress.in_list)
    left = rest[Judge(grammar).longest_match(rest) or 0 :]
    assert "plan_trip" not in left and "days" not in left and not left.startswith(format.answer.close), rest


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen-xml", "<parameter=v>\nTrue\n</parameter>\n</function>\n</tool_call>"),
        ("qwen-xml", "<parameter=v>\n[None, {'a': 'é'}]\n</parameter>\n</function>\n</tool_call>"),
        ("olmo3", "(v=true)</function_calls>"),
        ("olmo3", '(v=[null, {"a": "\\u00e9"}])</function_calls>'),
        ("olmo3", '(v="""a "b"\nc""")</function_calls>'),
        ("apriel", '{"v": true}, "id": "call_1"}]</tool_calls>'),
        ("hermes", '{\n  "v": [\n    null,\n    {"a":"\\u00e9"}\n  ]\n}}\n</tool_call>'),
        ("apertus", '{"v": true}}]'),  # Its closer is an end token, which no grammar can match.
    ],
)
def test_a_value_may_be_spelt_as_templates_spell_it(name, text):
    format = find_format(name)
    pair = {"prefixItems": [{"type": "null"}, {"properties": {"a": {"const": "é"}}}], "type": "array"}
    options = [{"type": "boolean"}, pair] + [STRING] * (name == "olmo3")
    schema = {"properties": {"v": {"anyOf": options}}}
    assert Judge(grammar_of(format, [Signature("f", schema)], Place.NAMED, name="f")).accepts(text)
    (call,) = parse(call_opening(format, "f", 0) + text, format, tools=[{"name": "f", "parameters": schema}]).calls
    assert json.loads(call.arguments)["v"] in (True, [None, {"a": "é"}], 'a "b"\nc')


@pytest.mark.parametrize("form", [TAG, GBNF], ids=lambda form: form.name)
def test_a_text_value_may_hold_anything_but_the_markers_that_would_end_it(form):
    texts = {"<<b></param</parameter": True, "a</parameter>b": False, "<<parameter=n>": False, "</</function>": False}
    for schema in STRING, STRING | {"minLength": 1}:
        takes = takes_arguments(find_format("qwen-xml"), {"properties": {"at": schema}}, form)
        assert {text: takes({"at": text}) for text in texts} == texts


@pytest.mark.parametrize("name", ["qwen-xml", "glm", "gemma4", "minicpm5", "minimax-m3"])
def test_a_text_with_no_escapes_is_held_to_its_length_and_pattern(name):
    schema = {"properties": {"a": STRING | {"minLength": 1, "maxLength": 3}, "b": STRING | {"pattern": "^.+/$"}}}
    takes = takes_arguments(find_format(name), schema)
    assert all(map(takes, [{"a": "é\nb"}, {"a": "<]"}, {"b": "a<b>]/"}]))
    assert not any(map(takes, [{"a": ""}, {"a": "abcd"}, {"b": "/"}, {"b": "a"}]))


def test_a_closer_that_repeats_its_key_keeps_only_itself_out_of_a_value():
    tags = {"open": "<", "key_end": ">", "close": "</$key>"}
    format = Format(call={"open": "<do ", "head": ["$name", ">"], "close": "</do>"}, arguments={"tagged": tags})
    takes = takes_arguments(format, STOP)
    assert takes({"at": "<b>bold</b>"}) and not takes({"at": "a</at>b"})


def test_a_nul_never_stands_in_a_literal_since_it_would_abort_llama_server():
    schema = {"properties": {"a\0": {"enum": ["\0"]}, "b": STRING | {"pattern": r"^\x00$"}}}
    grammar = grammar_of(find_format("glm"), [Signature("f", schema)], form=GrammarForm.LLAMA_CPP_GBNF)
    assert not re.search(r'"[^" ]*\\u0000|\[\\u0000\]|\0', grammar)


# Size


def test_the_text_is_the_same_whatever_the_order_and_the_descriptions_of_the_tools():
    described = json.loads(json.dumps(TRIP).replace('"type": "string"', '"type": "string", "description": "New"'))
    later = [SIGNATURES[1], Signature("plan-trip.v2", described)]
    assert grammar_of(find_format("glm"), later) == grammar_of(find_format("glm"))


@pytest.mark.parametrize("name", ["hermes", "qwen-xml", "gemma4"])
def test_an_enum_is_written_once_however_many_keys_and_tools_have_it(name):
    def schema():
        zone = {"$ref": "#/$defs/zone", "description": "A zone"}
        uses = {f"k{at}": {"anyOf": [dict(zone), {"type": "null"}]} if at % 2 else dict(zone) for at in range(20)}
        return {"properties": uses, "$defs": {"zone": {"enum": [f"City_{at}" for at in range(50)]}}}

    grammar = grammar_of(find_format(name), [Signature(f"f{at}", schema()) for at in range(3)])
    assert grammar.count("City_49") == 1


@pytest.mark.parametrize("links", [1, 8])
def test_definitions_that_refer_to_one_another_are_each_written_once(links):
    def definition(at):
        properties = {f"to{step}": {"$ref": f"#/$defs/T{(at + step + 1) % 150}"} for step in range(links)}
        return {"type": "object", "properties": properties | {f"own_{at}_": INTEGER}}

    schema = definition(0) | {"$defs": {f"T{at}": definition(at) for at in range(150)}}
    grammar = grammar_of(find_format("hermes"), [Signature("f", schema)])
    assert grammar.count("own_77_") == 1
    takes = takes_arguments(find_format("hermes"), schema)
    assert takes({"to0": {"to0": {"own_2_": 1}}}) and not takes({"to0": {"to0": {"own_3_": 1}}})


def test_a_grammar_grows_in_step_with_its_tools():
    def size(count):
        def fields(at):
            return {f"field_{at}_{key}": INTEGER | {"maximum": 1000 + at} for key in range(8)}

        tools = [Signature(f"f{at}", {"properties": fields(at), "required": [*fields(at)][:2]}) for at in range(count)]
        return len(rules_in(grammar_of(find_format("hermes"), tools)))

    assert size(500) < 1500 * 500 and size(8) < 150_000


def test_a_grammar_that_no_engine_could_compile_is_not_given_out(monkeypatch):
    monkeypatch.setattr(gbnf, "_LONGEST_GRAMMAR", 100)
    with pytest.raises(gbnf.GrammarTooLong):
        grammar_of(find_format("hermes"))


# What an engine with no grammars is given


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
    judge = Judge(json_grammar(TAG, schema))
    assert judge.accepts('{"zip": "150"}') and not judge.accepts('{"zip": 150}')
    text = write_calls(find_format("glm"), [("f", {"zip": "150"})])
    assert parse(text, "glm", tools=[{"name": "f", "parameters": schema}]).calls[0].arguments == '{"zip": "150"}'
    envelope = envelope_schema(find_format("hermes"), [Signature("f", schema)])
    assert envelope["$defs"]["tool0"]["properties"]["zip"] == {"$ref": "#zip"}
