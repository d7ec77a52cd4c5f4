"""Calls among prose, and calls that go wrong."""

import json

import pytest

from tests.support.parsing import events_of, read, summary
from tests.support.samples import CALLS, OSLO, WEATHER, hermes, tool
from thinkgate_parsers import CallAbort, CallArguments, CallEnd, Parser, Text

CALL = CALLS["hermes"]
MALFORMED_LATER = {
    "hermes": '<tool_call>\n{"name": "weather", "arguments": {"city": Oslo}}\n</tool_call>',
    "deepseek-v31": CALLS["deepseek-v31"].replace("2}", "two}"),
    "gemma4": CALLS["gemma4"].replace("days:2", "days"),
    "glm": "<tool_call>weather<arg_key>city</arg_key>Oslo</tool_call>",
    "lfm2": "<|tool_call_start|>[weather(city=__import__('os'))]<|tool_call_end|>",
}


def test_text_around_calls_is_kept_and_whitespace_between_them_is_not():
    assert read(f"Before.\n\n{CALL}\n{CALL}\nAfter.", "hermes") == ("", "Before.\nAfter.", [OSLO, OSLO])


def test_text_before_a_call_comes_in_the_same_delta():
    assert Parser("hermes", tools=[WEATHER]).feed("Checking.<tool_call>") == [Text("Checking.")]


def test_a_possible_marker_is_released_once_it_is_prose():
    parser = Parser("hermes", tools=[WEATHER])
    assert [parser.feed("a<tool"), parser.feed("box> <"), parser.finish()] == [
        [Text("a")],
        [Text("<toolbox>")],
        [Text(" <")],
    ]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", "Use the <tool_call> tag, then </tool_call>."),
        ("hermes", f"Like so:\n```xml\n{CALL}\n```\nDone."),
        ("hermes", f"1. ````\n```\n{CALL}\n```\n````"),
        ("hermes", f"~~~\n{CALL}\n~~~"),
        ("hermes", 'Write `<tool_call>{"name": "clock"}</tool_call>` there.'),
        ("hermes", "The end token is <|im_end|> here."),
        ("hermes", "<tool_call>not JSON</tool_call>"),
        ("hermes", '<tool_call>{"arguments": {}}</tool_call>'),
        ("glm", "The <tool_call> tag opens a call."),
        ("kimi-k2", "It begins with <|tool_calls_section_begin|> and goes on."),
        ("llama3-json", '{"name": "Ada", "parameters": {}}'),
        ("llama3-json", '{"name": "weather"}'),
        ("llama3-json", '{"answer": 42}'),
        ("pythonic", "[1, 2] is a list, and [link](url) a link."),
        ("pythonic", "[]"),
        ("firefunction", "import functools\n"),
        ("functionary-v32", "Try this:\n>>> print(1)"),
    ],
)
@pytest.mark.parametrize("whole", [True, False])
def test_markers_in_prose_stay_text(name, text, whole):
    assert read(text, name, whole=whole) == ("", text, [])


@pytest.mark.parametrize("before", ["```sh\nls\n```", "```\nls```", "Run `ls`", "```ls```"])
def test_a_call_after_code_is_a_call(before):
    assert read(before + CALL, "hermes") == ("", before, [OSLO])


def test_a_json_answer_is_not_held_back_as_a_possible_call():
    assert Parser("llama3-json", tools=[WEATHER]).feed('{"answer": "a long') == [Text('{"answer": "a long')]


@pytest.mark.parametrize("name", MALFORMED_LATER)
def test_a_malformed_call_is_content_when_calls_are_whole(name):
    text = f"Look: {MALFORMED_LATER[name]} and on."
    assert read(text, name) == ("", text, [])


@pytest.mark.parametrize("name", MALFORMED_LATER)
def test_a_call_that_goes_wrong_after_it_began_is_left_invalid(name):
    events = events_of(MALFORMED_LATER[name], name, whole=False)
    assert events[-1] == CallAbort(cut=False) and CallEnd() not in events
    with pytest.raises(json.JSONDecodeError):
        json.loads("".join(event.text for event in events if isinstance(event, CallArguments)))


@pytest.mark.parametrize("name", MALFORMED_LATER)
def test_good_calls_around_a_malformed_one_are_kept(name):
    assert read(CALLS[name] + MALFORMED_LATER[name] + CALLS[name], name)[2] == [OSLO, OSLO]


def test_a_section_goes_on_after_a_malformed_call():
    good = CALLS["deepseek-v31"].removeprefix("<｜tool▁calls▁begin｜>")
    bad = MALFORMED_LATER["deepseek-v31"].removesuffix("<｜tool▁calls▁end｜>")
    assert read(bad + good, "deepseek-v31") == ("", bad, [OSLO])


def test_a_call_that_the_model_abandons_is_content_but_one_that_is_cut_is_dropped():
    text = 'Now.\n<tool_call>\n{"name": "weather", "arguments": {"city": "Os'
    assert read(text, "hermes") == ("", text, [])
    assert read(text, "hermes", cut=True) == ("", "Now.", [])


def test_complete_json_needs_no_closer_if_the_model_stopped_by_itself():
    text = CALL.removesuffix("</tool_call>")
    assert read(text, "hermes")[2] == [OSLO]
    assert read(text, "hermes", cut=True)[2] == []


def test_a_cut_python_list_gives_no_call_in_either_mode():
    for whole in (True, False):
        assert summary(events_of('[clock(), weather(city="Os', "pythonic", cut=True, whole=whole)) == ("", "", [])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", '<tool_call>{"arguments": {"city": "Oslo", "days": 2}, "id": [1], "name": "weather"}</tool_call>'),
        ("hermes", hermes("weather").replace("{}", json.dumps(json.dumps(OSLO[1])))),
        ("internlm", CALLS["internlm"].replace("><|plugin", "> <|plugin")),
        ("llama3-json", "<|python_tag|>" + CALLS["llama3-json"]),
        ("mistral", CALLS["mistral-json"]),
        ("qwen-xml", CALLS["qwen-xml"].removeprefix("<tool_call>\n")),
        ("qwen-xml", CALLS["qwen-xml"].replace("</parameter>\n", "")),
        ("qwen-xml", CALLS["qwen-xml"].replace("\n", "")),
        ("glm", CALLS["glm"].replace("2</arg_value>", "2")),
        ("pythonic", "<|python_start|>[weather(city = '''Oslo''', days=2,),]<|python_end|>"),
    ],
)
def test_sloppy_calls_that_leave_no_doubt(name, text):
    assert read(text, name) == ("", "", [OSLO])


def test_llama_calls_joined_by_semicolons():
    assert read("; ".join([CALLS["llama3-json"]] * 2), "llama3-json") == ("", "", [OSLO, OSLO])


@pytest.mark.parametrize("text", ['{"name": "clock"}', '{"name": "clock", "arguments": null}'])
def test_no_arguments_is_an_empty_object(text):
    assert read(f"<tool_call>{text}</tool_call>", "hermes")[2] == [("clock", {})]


def test_a_call_to_a_tool_that_was_not_offered_is_for_the_client_to_refuse():
    assert read(hermes("other"), "hermes")[2] == [("other", {})]


def test_endless_nesting_is_malformed_and_no_crash():
    text = '<tool_call>{"name": "clock", "arguments": {"a": ' + "[" * 5000
    assert read(text, "hermes", tools=[tool("clock")]) == ("", text, [])


def test_a_fence_inside_a_broken_call_hides_no_later_call():
    broken = '<tool_call>{"name": "weather", "arguments": {"city": "\n```py\n" 2}}</tool_call>'
    assert read(f"{broken}\n{CALL}", "hermes") == ("", broken, [OSLO])
