"""A past reply reaches the model as what it was."""

import re

import pytest

from tests.support.prompts import past_call, profile_of, prompt_of, template
from tests.support.samples import EXHAUSTIVE, WEATHER, needs_shared, public_templates
from thinkgate_parsers.integration import stripped

ASK, AGAIN = {"role": "user", "content": "W_ASK"}, {"role": "user", "content": "W_AGAIN"}
RESULT = {"role": "tool", "tool_call_id": "abcdefghi", "content": "W_RESULT"}
HERMES = "{% for c in calls %}<tool_call>{{ c | tojson }}</tool_call>{% endfor %}"
HABITS = {
    "cuts text at the closer": template(HERMES, turn="{{ m.content.split('</think>')[-1] }}", tail="<think>"),
    "takes text beside a call for reasoning": template(
        HERMES,
        turn="{% if m.tool_calls %}<think>{{ m.content }}{{ m.reasoning }}</think>{% else %}{{ m.content }}{% endif %}",
    ),
    "refuses an empty reply": template(
        HERMES, turn="{{ m.content or ('' if m.tool_calls else raise_exception('empty')) }}"
    ),
    "leaves an empty reply open": template(HERMES).replace("<|stop|>", "{{ '<|stop|>' if m.content or m.tool_calls }}"),
}
PUBLIC = public_templates() if EXHAUSTIVE else []


@pytest.fixture(params=[*HABITS, *(pytest.param(path, id=path.stem, marks=needs_shared) for path in PUBLIC)])
def profile(request):
    return profile_of(HABITS.get(request.param) or request.param.read_text(encoding="utf-8"))


def reply(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def calling(content, **fields):
    return reply(content, tool_calls=[past_call("abcdefghi", "weather", city="Oslo")], **fields)


@pytest.mark.parametrize("reasoning", ["", "Why."])
def test_text_before_a_call_stays_text(profile, reasoning):
    for later in ([], [reply("W_REPLY"), AGAIN]):
        spoken = prompt_of(profile, [ASK, calling("W_TEXT", reasoning=reasoning), RESULT, *later], tools=[WEATHER])
        thought = prompt_of(profile, [ASK, calling("", reasoning="W_TEXT"), RESULT, *later], tools=[WEATHER])
        assert spoken.count("W_TEXT") == 1 and spoken != thought


@pytest.mark.parametrize("reasoning", ["", "Why."])
def test_an_answer_that_mentions_reasoning_markers_is_whole(profile, reasoning):
    markers = profile.format.reasoning
    opener, closer = stripped(markers.open[0], markers.close[0]) if markers else ("<think>", "</think>")
    for text in (f"Write {closer} last.", f"Put {opener} first and {closer} last.", f"Write {opener} first."):
        assert text in prompt_of(profile, [ASK, reply(text, reasoning=reasoning), AGAIN]).replace("\u200b", "")


@pytest.mark.parametrize("empty", [reply(""), reply(None), reply(" \n"), reply("", reasoning="Why.")])
def test_an_empty_reply_leaves_the_turns_around_it_whole(profile, empty):
    prompt = prompt_of(profile, [ASK, empty, AGAIN])
    with_text = prompt_of(profile, [ASK, reply("W_REPLY"), AGAIN])
    next_turn = with_text.partition("W_REPLY")[2].strip()
    if "reasoning" in empty:  # a template may close reasoning with another marker
        next_turn = re.sub(r"^<[^>]*>", "", next_turn)
    is_left_out = prompt == prompt_of(profile, [ASK, AGAIN])
    assert "W_ASK" in prompt and (is_left_out or prompt.strip().endswith(next_turn))


def test_reasoning_that_a_client_keeps_at_the_start_of_an_answer_is_still_reasoning():
    messages = [ASK, reply("<think>W_WHY</think>Write </think> last."), AGAIN]
    prompt = prompt_of(profile_of(HABITS["cuts text at the closer"]), messages)
    assert "<|assistant|>Write <\u200b/think> last." in prompt and "W_WHY" not in prompt


CHANNELS = """{%- for m in messages -%}
{%- if m.tool_calls -%}
    {%- if m.content or m.reasoning -%}
        <|start|>assistant<|channel|>analysis<|message|>{{ m.content or m.reasoning }}<|end|>
    {%- endif -%}
    {%- set call = m.tool_calls[0].function -%}
    <|start|>assistant to=functions.{{ call.name }}<|channel|>commentary<|message|>{{ call.arguments | tojson }}<|call|>
{%- elif m.role == 'tool' -%}
    <|start|>functions.{{ messages[loop.index0 - 1].tool_calls[0].function.name }}<|message|>{{ m.content }}<|end|>
{%- else -%}
    <|start|>{{ m.role }}{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}<|end|>
{%- endif -%}
{%- endfor -%}
{{ '<|start|>assistant' if add_generation_prompt }}"""


@pytest.mark.parametrize("later", [[], [reply("W_REPLY"), AGAIN]])
def test_text_before_a_call_goes_back_on_the_channel_for_it_and_the_reasoning_stays(later):
    messages = [ASK, calling("One <|end|>.", reasoning="W_WHY"), RESULT, calling("Two."), RESULT, *later]
    prompt = prompt_of(profile_of(CHANNELS), messages, tools=[WEATHER])
    preamble, call = "<|start|>assistant<|channel|>commentary<|message|>", "<|start|>assistant to=functions.weather<"
    assert f"W_WHY<|end|>{preamble}One <\u200b|end|>.<|end|>{call}" in prompt
    assert f"W_RESULT<|end|>{preamble}Two.<|end|>{call}" in prompt and prompt.count("functions.weather<") == 4
