import json

import pytest

from tests.support.parsing import read
from tests.support.samples import CALLS, tool
from thinkgate_parsers import CallArguments, Parser, parse
from thinkgate_parsers.integration import find_format, write_calls

DEFINITIONS = {"Count": {"type": "integer"}, "Loop": {"anyOf": [{"$ref": "#/$defs/Loop"}, {"type": "boolean"}]}}


def tools_for(schema):
    offered = tool("f", v=schema)
    offered["function"]["parameters"]["$defs"] = DEFINITIONS
    return [offered]


@pytest.mark.parametrize(
    ("schema", "raw", "value"),
    [
        ("string", "007", "007"),
        ("string", "true", "true"),
        ("string", '{"a": 1}', '{"a": 1}'),
        ("string", "\n  kept \n", "\n  kept \n"),
        ("string", "", ""),
        ("string", "a &amp; <b>", "a &amp; <b>"),
        ("integer", " 1000 ", 1000),
        ("integer", "3.0", 3),
        ("integer", "3.5", "3.5"),
        ("integer", "many", "many"),
        ("integer", "1" * 30, int("1" * 30)),
        ("number", "1000", 1000),
        ("number", "1e20", 1e20),
        ("number", "NaN", "NaN"),
        ("boolean", "True", True),
        ("array", "['a', None, (1, 2)]", ["a", None, [1, 2]]),
        ("object", '{"a": [1]}', {"a": [1]}),
        ("object", "[1]", "[1]"),
        ("integer", "-2E+03", -2000),
        ("integer", "1e-3", "1e-3"),
        (["string", "integer"], "1e3", "1e3"),
        (["string", "null"], "null", None),
        (["string", "null"], "nullify", "nullify"),
        (["string", "null"], "12", "12"),
        (["string", "integer"], "12", 12),
        (["string", "integer"], "012", "012"),
        ({"$ref": "#/$defs/Count"}, "4", 4),
        ({"$ref": "#/$defs/Loop"}, "false", False),
        ({"anyOf": [{"$ref": "#/$defs/Count"}, {"type": "null"}]}, "None", None),
        ({"allOf": [{"type": "string"}]}, "4", "4"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/nowhere", "type": 7, "anyOf": 3}, "4", "4"),
        ({}, "4", 4),
        ({}, '"quoted"', '"quoted"'),
        ({}, "None", "None"),
    ],
)
def test_a_tag_value_is_typed_by_its_schema(schema, raw, value):
    text = f"<tool_call>\n<function=f>\n<parameter=v>\n{raw}\n</parameter>\n</function>\n</tool_call>"
    assert json.dumps(read(text, "qwen-xml", tools=tools_for(schema))[2]) == json.dumps([("f", {"v": value})])


@pytest.mark.parametrize("schema", [["string", "null"], {}, {"anyOf": [{"type": "string"}, {"type": "array"}]}])
def test_a_value_streams_once_it_can_only_be_text(schema):
    events = Parser("qwen-xml", tools=tools_for(schema)).feed("<function=f><parameter=v>no more doubt")
    assert events[-1] == CallArguments('{"v": "no more doubt')


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("hermes", "</tool_call> <think> ```"),
        ("qwen-xml", "a</parameter> b </function>\n</tool_call> <parameter=x>"),
        ("glm", "a</tool_call> b</arg_value> c"),
        ("deepseek-v32", "</｜DSML｜invoke>"),
        ("kimi-k3", "<|close|>argument<|sep|> more"),
        ("gemma4", '}<tool_call|> " \\'),
        ("harmony", "<|end|><|call|>"),
    ],
)
def test_markers_inside_a_value_are_data(name, value):
    assert read(CALLS[name].replace("Oslo", value), name)[2] == [("weather", {"city": value, "days": 2})]


def test_python_escapes():
    text = r"[weather(city='\x41\u00e9\U0001F30A\'\n')]"
    assert read(text, "pythonic")[2] == [("weather", {"city": "Aé🌊'\n"})]
    assert read(r"[weather(city='\d+')]", "pythonic")[2] == [("weather", {"city": "\\d+"})]


def test_nested_tags_become_lists_and_objects():
    tags = '~<tool_call>~<invoke name="f">~<v>~<item>~<n>1~</n>~<s>2~</s>~</item>~</v>~</invoke>~</tool_call>'
    schema = {"type": "array", "items": tool("_", n="integer", s="string")["function"]["parameters"]}
    calls = read(tags.replace("~", "]<]minimax[>["), "minimax-m3", tools=tools_for(schema))[2]
    assert calls == [("f", {"v": [{"n": 1, "s": "2"}]})]


@pytest.mark.parametrize(("label", "value"), [("false", None), ("true", "None")])
def test_a_label_says_whether_none_is_a_word(label, value):
    text = write_calls(find_format("deepseek-v4"), [("f", {"a": "None"})]).replace('"true"', f'"{label}"')
    assert json.loads(parse(text, "deepseek-v4").calls[0].arguments) == {"a": value}
