import pytest

from tests.support.parsing import events_of, read, summary
from tests.support.samples import CALLS, OSLO, WEATHER
from thinkgate_parsers import Parser, Text

OPEN, CLOSED, UNDECIDED = "assistant\n<think>\n", "assistant\n<think>\n\n</think>\n\n", "assistant\n"
CALL = CALLS["qwen-xml"]


@pytest.mark.parametrize(
    ("prompt", "text", "reasoning", "content"),
    [
        (OPEN, "Why.\n</think>\n\nSo.", "Why.", "So."),
        (OPEN, " \n<think>\nWhy.</think>So.", "Why.", "So."),
        (OPEN, "<think><think>Why.</think>So.", "<think>Why.", "So."),
        (OPEN, "One.\n\nTwo.\n", "One.\n\nTwo.", ""),
        (OPEN, "Why.</think>Split on </think> here.", "Why.", "Split on </think> here."),
        (OPEN, "Why.</think>\n\n    indented\n", "Why.", "    indented\n"),
        (OPEN, "a </thin", "a </thin", ""),
        (CLOSED, "\nSo.", "", "So."),
        (CLOSED, "So <think>x</think>", "", "So <think>x</think>"),
        (UNDECIDED, "\n\n<think>\nWhy.\n</think>\n\nSo.", "Why.", "So."),
        (UNDECIDED, "So <think> is a tag.", "", "So <think> is a tag."),
        (UNDECIDED, "</think>\nSo.", "", "So."),
        (UNDECIDED, "<thi", "", "<thi"),
        (UNDECIDED, "<think>\n\n</think>\n\nSo.", "", "So."),
        ("user: <think>\nassistant\n", "So.", "", "So."),
    ],
)
def test_the_end_of_the_prompt_sets_the_mode(prompt, text, reasoning, content):
    assert read(text, "hermes", prompt=prompt) == (reasoning, content, [])
    assert read(text, "hermes", prompt=prompt, cut=True) == (reasoning, content, [])


def test_a_model_that_cannot_think_gives_only_content():
    assert read("<think>a</think>b", "llama3-json", prompt=OPEN) == ("", "<think>a</think>b", [])


def test_a_call_that_ends_the_turn_inside_reasoning_is_real():
    assert read(f"Why.\n{CALL}\n{CALL}\n", "qwen-xml", prompt=OPEN) == ("Why.", "", [OSLO, OSLO])


@pytest.mark.parametrize("draft", [CALL, "the <tool_call> tag", "<function=weather><parameter=city>Os"])
def test_a_call_drafted_inside_reasoning_is_reasoning(draft):
    assert read(f"Try {draft} no.</think>So.", "qwen-xml", prompt=OPEN) == (f"Try {draft} no.", "So.", [])
    assert read(f"Try {draft}", "qwen-xml", prompt=OPEN, cut=True) == (f"Try {draft}", "", [])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "harmony",
            "<|channel|>analysis<|message|>Why.<|end|><|start|>assistant<|channel|>final<|message|>So.<|return|>",
        ),
        ("harmony", "<|channel|> analysis<|message|>Why.<|end|><|start|> assistant<|channel|> final<|message|>So."),
        ("muse", " to=self<|message|>Why.<|eom|><|start|>assistant to=user<|message|>So."),
        ("inkling", "<|content_thinking|>Why.<|end_message|><|message_model|><|content_text|>So.<|end_message|>"),
        ("solar", "<|think|>Why.<|end|><|begin|>assistant<|content|>So.<|end|>"),
        ("gemma4", "<|channel>thought\nWhy.\n<channel|>So."),
        ("cohere", "<|START_THINKING|>Why.<|END_THINKING|><|START_RESPONSE|>So.<|END_RESPONSE|>"),
        (
            "kimi-k3",
            "<|open|>think<|sep|>Why.<|open|>response<|sep|>So.<|close|>response<|sep|><|close|>message<|sep|>",
        ),
        ("granite3", "<think>Why.</think><response>So.</response>"),
        ("apriel", "Here are my reasoning steps:\nWhy.\n[BEGIN FINAL RESPONSE]\nSo.[END FINAL RESPONSE]"),
        ("mistral", "[THINK]Why.[/THINK]So.</s>"),
    ],
)
def test_other_spellings_of_a_turn(name, text):
    assert read(text, name) == ("Why.", "So.", [])


@pytest.mark.parametrize("text", ["Plain.", "No header at all. " * 40])
def test_text_with_no_header_is_not_lost(text):
    assert read(text, "harmony") == ("", text, [])


def test_a_prefill_sets_the_state_and_is_not_repeated():
    parser = Parser("hermes", prompt=OPEN, tools=[WEATHER])
    parser.prefill("Why.</think>Since a <")
    assert parser.feed(" b") + parser.finish() == [Text(" b")]


def test_a_prompt_may_end_inside_a_message():
    events = events_of(["So."], "harmony", prompt="<|start|>assistant<|channel|>final<|message|>")
    assert summary(events) == ("", "So.", [])
