"""Reasoning and answers that talk about markers and calls. Their text stays whole, and nothing in it is run."""

import pytest

from tests.support.parsing import events_of, read, summary
from tests.support.samples import CALLS, OSLO, WEATHER, some_of
from thinkgate_parsers import CallAbort, Parser, Reasoning, Text
from thinkgate_parsers._format.description import builtin_formats, stripped
from thinkgate_parsers._read.state import is_tag
from thinkgate_parsers.integration import SteerableParser

FORMATS = builtin_formats()
QUOTATIONS = [
    "Write `{}` there.",
    "Write ``a`{}`` there.",
    "Try `split('{}')[1]` and look.",
    'It looks like "Hello.{}", and goes on.',
    "It is '{}', isn't it?",
    "It is “{}” here.",
]
BLOCKS = ["So:\n\n```\n{}\n```\n\nThat is all.", 'So:\ntext = """\n{}\n"""\nThat is all.']


def in_answer(name):
    """The end of a prompt after which the answer begins."""
    format = FORMATS[name]
    if format.channels:
        return format.channels.start + format.channels.answer_header
    return format.reasoning.close[0] if format.reasoning else ""


@pytest.mark.parametrize("name", some_of(list(FORMATS)))
def test_a_quoted_marker_in_the_answer_is_text(name):
    format = FORMATS[name]
    for marker in filter(is_tag, (*format.markers(), *format.end)):
        for quotation in QUOTATIONS + BLOCKS:
            if not any(mark in marker for mark in '"`\n') or quotation in BLOCKS[1:]:
                text = quotation.format(marker)
                assert read(text, name, prompt=in_answer(name)) == ("", text, [])


@pytest.mark.parametrize("name", some_of([name for name in FORMATS if "```" not in CALLS[name]]))
def test_a_quoted_turn_is_not_run_and_stays_whole(name):
    format = FORMATS[name]
    call = CALLS[name].strip() + "".join(format.end[:1])
    texts = [block.format(call) for block in BLOCKS]
    texts.append(f"Try `parse('{call}')` and look.".replace("\n", ""))
    if not (format.channels or format.answer.close):  # an answer may well end on an indented line
        texts.append("So:\n\n    " + call.replace("\n", "\n    ") + "\n\nThat is all.")
    for text in texts:
        assert read(text, name, prompt=in_answer(name), whole=False) == ("", text, [])


@pytest.mark.parametrize("name", some_of([n for n, f in FORMATS.items() if f.reasoning]))
@pytest.mark.parametrize("quotation", QUOTATIONS)
def test_a_quoted_closer_does_not_end_the_reasoning(name, quotation):
    opener, closer = FORMATS[name].reasoning.open[0], stripped(*FORMATS[name].reasoning.close)[0]
    reasoning = quotation.format(closer)
    assert read(f"{reasoning}\n{closer}So.", name, prompt=opener) == (reasoning, "So.", [])


@pytest.mark.parametrize("quotation", QUOTATIONS)
def test_nor_does_it_end_a_message_of_reasoning(quotation):
    reasoning = quotation.format("<|end|>")
    text = f"<|channel|>analysis<|message|>{reasoning}<|end|><|start|>assistant<|channel|>final<|message|>So."
    assert read(text, "harmony") == (reasoning, "So.", [])


def test_a_fenced_block_of_reasoning_inside_the_reasoning_is_an_example():
    reasoning = "Like so:\n```\n<think>\nx\n</think>\n```\nYes."
    assert read(f"{reasoning}</think>So.", "hermes", prompt="<think>") == (reasoning, "So.", [])


@pytest.mark.parametrize(
    ("reasoning", "answer"),
    [
        ('It is 5" tall.', 'The 5" one.'),
        ('They say "hello', 'The word "hello" is a greeting.'),
        ('They say "hi"', '"Hello" it is.'),
        ("Use `ls", "Run `ls` there."),
        ("The '90s, isn't it", "It's so."),
        ("```python\nx = 1", "So:\n```\nx = 1\n```"),
    ],
)
def test_a_quotation_that_was_left_open_hides_no_closer(reasoning, answer):
    assert read(f"{reasoning}</think>{answer}", "hermes", prompt="<think>") == (reasoning, answer, [])


@pytest.mark.parametrize("before", ['He said "look', "Run `ls", "1. First\n    then"])
def test_a_quotation_that_was_left_open_hides_no_call_that_ends_the_turn(before):
    assert read(before + CALLS["hermes"], "hermes") == ("", before, [OSLO])


def test_a_closer_that_the_caller_writes_counts_inside_a_quotation():
    parser = SteerableParser("hermes", prompt="<think>")
    events = parser.feed("Say `") + parser.write("</think>") + parser.feed("`ls`") + parser.finish()
    assert events == [Reasoning("Say `"), Text("`ls`")]


def test_a_quotation_is_remembered_through_a_long_answer():
    text = "```\n" + "line\n" * 500 + CALLS["hermes"] + "\n```\nDone."
    assert read(text, "hermes") == ("", text, [])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen-xml", f"Older models write {CALLS['hermes']} instead."),
        ("qwen-xml", f"Older models write\n{CALLS['hermes']}\ninstead."),
        ("hermes", f"Newer models write {CALLS['qwen-xml']} instead."),
        ("gemma4", 'Some write <|tool_call>call:weather(city="Oslo")<tool_call|> instead.'),
        ("qwen-xml", f"Without its wrapper:\n{CALLS['qwen-xml'].removeprefix('<tool_call>')}\nSo."),
        ("qwen-xml", '<invoke name="weather">\n<parameter name="city">Oslo</parameter>\n</invoke>\nis another way.'),
        ("hermes", "The layout is:\n\n    <think>\n    thoughts\n    </think>\n    answer"),
        ("hermes", "A turn is <|im_start|>user\nHi.<|im_end|>\n<|im_start|>assistant\nand so on."),
        ("hermes", "{{ content }}<|im_end|>\n{% endfor %}"),
        ("hermes", "The last marker is </think>"),
        ("kimi-k2", "Calls stand between <|tool_calls_section_begin|> and <|tool_calls_section_end|> here."),
        ("harmony", "A message ends with <|end|> and a call with <|call|>, always."),
        ("llama3-json", '{"name": "weather", "description": "Today", "parameters": {"type": "object"}}'),
    ],
)
def test_prose_about_a_format_is_text(name, text):
    assert read(text, name, prompt=in_answer(name), whole=False) == ("", text, [])


@pytest.mark.parametrize("end", ["<|return|>", "<|end|>"])
def test_an_answer_with_no_header_is_not_lost_to_its_end_token(end):
    assert read(f"Plain.{end}", "harmony") == ("", "Plain.", [])


def test_a_doubtful_call_that_is_cut_leaves_no_text():
    text = "I will look.\n" + CALLS["hermes"].partition("slo")[0]
    events = events_of(text, "qwen-xml", cut=True, whole=False)
    assert (summary(events), events[-1]) == (("", "I will look.", []), CallAbort(cut=True))


def test_reasoning_streams_on_after_a_quoted_closer():
    events = Parser("hermes", prompt="<think>", tools=[WEATHER]).feed("Strip `</think>` from it")
    assert events == [Reasoning("Strip `</think>` from it")]


@pytest.mark.parametrize("name", ["qwen-xml", "gemma4", "mistral"])
def test_reasoning_streams_on_after_a_drafted_call(name):
    text = f"Try {CALLS[name]} or rather not"
    assert Parser(name, prompt=FORMATS[name].reasoning.open[0], tools=[WEATHER]).feed(text) == [Reasoning(text)]
