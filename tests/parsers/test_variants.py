"""What single formats read besides their sample call."""

import pytest

from tests.support.parsing import read
from tests.support.samples import CALLS, OSLO


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("ernie45", "<think>\nWhy.\n</think>\n\n<response>\nSo.\n</response>\n"),
        ("ernie45", "<think>Why.</think>\nSo."),
        ("hunyuan_a13b", "<think>\nWhy.\n</think>\n<answer>\nSo.\n</answer>"),
        ("hunyuan_a13b", "<think>\nWhy.\n</think>\n<answer>\n助手\uff1aSo.\n</answer>"),
        ("kimi", "◁think▷Why.◁/think▷So."),
        ("granite32", "Here is my thought process:\nWhy.\n\nHere is my response:\nSo."),
        ("granite32", "Here's my thought process:\nWhy.\nHere's my response:\nSo."),
        ("ernie55", "<ernie:think>Why.</ernie:think>So."),
        ("plamo3", "<|plamo:begin_think:plamo|>Why.<|plamo:end_think:plamo|>So."),
        ("gemma4", "<|channel>thought\nWhy.<channel|>So."),
        ("gemma4", "<|channel>Why.<channel|>So."),
        ("inkling", "<|content_thinking|>Why.<|end_message|><|message_model|><|content_invoke_tool_text|>So."),
        ("inkling", "<|content_thinking|>Why.<|end_message|><|message_model|><|content_tool_error|>So."),
    ],
)
def test_reads_reasoning_and_an_answer(name, text):
    assert read(text, name) == ("Why.", "So.", [])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("granite", CALLS["granite3"].replace("<|tool_call|>", "<tool_call> ")),
        ("mistral", '[TOOL_CALLS]weather{"city": "Oslo", "days": 2}'),
        ("hunyuan_a13b", f"<think>\n\n</think>\n<answer>\n{CALLS['hunyuan-a13b']}\n</answer>"),
        ("hunyuan", CALLS["hunyuan4"]),
        ("xing4_0", CALLS["hermes"]),
        ("dots", CALLS["dots"].replace("Oslo", "\nOslo\n")),
        ("phi4_mini_json", CALLS["firefunction"].lstrip() + "<|end|>"),
    ],
)
def test_reads_another_spelling_of_a_call(name, text):
    assert read(text, name) == ("", "", [OSLO])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("granite", "Write <tool_call> before a list."),
        ("mistral", "[TOOL_CALLS] is a token."),
        ("xlam", '[{"name": "Ann", "age": 3}]'),
        ("xlam", "[1, 2]"),
    ],
)
def test_text_that_only_begins_like_a_call_is_text(name, text):
    assert read(text, name) == ("", text, [])


def test_mimo_keeps_the_newlines_at_the_ends_of_a_value():
    calls = read(CALLS["mimo"].replace("Oslo", "\nOslo\n"), "mimo")[2]
    assert calls == [("weather", {"city": "\nOslo\n", "days": 2})]
