"""No text of a client's becomes a marker, and whatever is escaped can be restored exactly."""

import json
import random
import re
from itertools import pairwise

import pytest

from tests.support.prompts import SHOW_TOOLS, past_call, profile_of, prompt_of, template
from tests.support.samples import CHATML, EXHAUSTIVE, HELLO, needs_shared, public_templates
from thinkgate.core.errors import ApiError
from thinkgate.core.request import Request, TextPart, Turn
from thinkgate.pipeline.filters import Unescape, filters_for
from thinkgate.templates.adapting import TextTurn
from thinkgate.templates.escaping import Escaper, TemplateWords
from thinkgate.templates.rendering import render
from thinkgate_parsers import CallArguments, CallEnd, CallStart, Reasoning, Text

Z = "\u200b"
MARKERS = ["<|a|>", "<|a|><|b|>", "<|b|>", "]<]m[>[", "<]m", "[e~[", '<|"|>', "<｜é｜>", "</s>"]
ESCAPER = Escaper(TemplateWords(frozenset(MARKERS), frozenset(["</think>"]), frozenset(["/think"])))
SCRAPS = [*MARKERS, *'<|ab>][m "\\/\n🌊', Z, Z, f"<{Z}|a|>", f"<|{Z}b|>", f"<{Z}|", "\\u200b", "</think>", f"/{Z}think"]

# It has each habit that has let text through: it glues replies, wraps results, removes a switch and prints a kwarg.
CARELESS = (
    "{% set ns = namespace(off=false) %}{{ documents or '' }}"
    "{% for m in messages %}"
    "{% if m.role != 'assistant' or loop.first or loop.previtem.role != 'assistant' %}<|{{ m.role }}|>{% endif %}"
    "{% if m.role == 'tool' %}<result>{{ m.content }}</result>"
    "{% elif m.role == 'assistant' %}{{ m.content.split('</think>')[-1] | trim }}"
    "{% else %}{% set ns.off = ns.off or '/no_think' in m.content %}"
    "{{ m.content.replace('/no_think', '').replace('\\r', '').replace('HUSH', '') | trim }}{% endif %}"
    "{% if m.role != 'assistant' or loop.last or loop.nextitem.role != 'assistant' %}<|stop|>{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<|assistant|><think>{{ '</think>' if ns.off }}{% endif %}"
)


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


def loop(result="Done.", **fields):
    calling = said("assistant", "", tool_calls=[past_call("abcdefghi", "save", text="Hi")]) | fields
    return [*HELLO, calling, said("tool", result, tool_call_id="abcdefghi")]


def described(text, name="save"):
    return [{"type": "function", "function": {"name": name, "description": text}}]


def restored(kind, fragments, escaper=ESCAPER):
    stage = Unescape(escaper.tree, answers_in_json=False)
    events = [event for fragment in fragments for event in stage.apply([kind(fragment)], final=False)]
    return "".join(event.text for event in events + stage.apply([], final=True))


def splits(text, chance):
    cuts = sorted(chance.choices(range(len(text) + 1), k=3))
    return [text], [*text], [text[start:end] for start, end in pairwise([0, *cuts, len(text)])]


def random_texts(chance):
    return ("".join(chance.choices(SCRAPS, k=chance.randint(0, 8))) for _ in range(5000 if EXHAUSTIVE else 150))


@pytest.mark.parametrize("role", ["user", "assistant", "tool"])
def test_any_text_comes_back_exact_however_it_is_split(role):
    chance = random.Random(role)
    for text in random_texts(chance):
        seen = ESCAPER.close_seams(ESCAPER.turn(TextTurn(role, text)).content)
        assert not any(marker in seen for marker in MARKERS)
        for fragments in splits(seen, chance):
            assert restored(chance.choice([Text, Reasoning]), fragments) == text


@pytest.mark.parametrize("spelling", ["plain", "ascii", "every escape"])
def test_any_arguments_come_back_exact_however_their_json_is_spelt(spelling):
    chance = random.Random(spelling)
    for text in random_texts(chance):
        arguments = {text: [text]}
        written = json.dumps(ESCAPER.value(arguments), ensure_ascii=spelling != "plain")
        if spelling == "every escape":
            written = written.replace("<", "\\u003C").replace(">", "\\u003e").replace("/", "\\/")
        for fragments in splits(written, chance):
            assert json.loads(restored(CallArguments, fragments)) == arguments


def test_only_text_from_a_space_is_held_and_it_goes_out_before_the_next_event():
    stage, start = Unescape(ESCAPER.tree, answers_in_json=False), CallStart("1", "f")
    assert stage.apply([Text(f"a{Z} <|a <{Z}|a")], final=False) == [Text(f"a{Z} <|a <")]
    assert stage.apply([start, CallArguments('"\\u20')], final=False) == [Text(f"{Z}|a"), start, CallArguments('"')]
    assert stage.apply([CallEnd()], final=False) == [CallArguments("\\u20"), CallEnd()]


@pytest.mark.parametrize(("text", "filters"), [("Hello", 0), (f"a{Z}b <think> <", 0), ("<|im_end|>", 1)])
def test_a_request_with_nothing_escaped_gets_no_filter(text, filters):
    profile, request = profile_of(CHATML.read_text()), Request("m", [Turn("user", (TextPart(text),))])
    assert len(filters_for(request, profile, render(profile, request))) == filters


def ways_in(text):
    """Requests that hold the text, each in another place."""
    twice = {"id": "abcdefghi", "function": {"name": "save", "arguments": f'{{"a": {json.dumps(text)}, "a": ""}}'}}
    schema = {"type": "json_schema", "json_schema": {"name": "reply", "schema": {"const": text}}}
    yield {"messages": [said("system", f"a{text}b"), said("user", f"a{text}b")], "response_format": schema}
    yield {"messages": loop(text, content=f"a{text}", reasoning=f"a{text}"), "tools": described(text)}
    yield {"messages": loop(tool_calls=[twice]), "tools": described("Saves.")}
    yield {"messages": HELLO, "chat_template_kwargs": {"documents": [{"title": "a", "text": text}]}}
    yield {"messages": [*HELLO, said("assistant", None, reasoning=text)], "continue_final_message": True}
    yield {"messages": [*HELLO, said("assistant", f"a{text}")], "continue_final_message": True}
    for cut in (1, len(text) // 2):
        yield {"messages": [*HELLO, said("assistant", f"a{text[:cut]} "), said("assistant", text[cut:]), *HELLO]}


def assert_cannot_be_forged(profile, markers):
    forged = "".join(markers)
    for attempt, harmless in zip(ways_in(forged), ways_in("harmless"), strict=True):
        try:
            expected = prompt_of(profile, **harmless)
        except ApiError:
            continue
        prompt = prompt_of(profile, **attempt)
        assert [marker for marker in markers if prompt.count(marker) > expected.count(marker)] == [], attempt


@pytest.mark.parametrize("marker", ["<|stop|>", "<|system|>", "<result>", "</result>"])
def test_no_way_in_makes_a_marker(marker):
    assert_cannot_be_forged(profile_of(CARELESS), [marker])


def test_arguments_that_are_passed_as_a_string_make_no_marker():
    calls = "{% for c in calls %}<function={{ c.name }}>{{ c.arguments + '' }}</function>{% endfor %}"
    assert_cannot_be_forged(profile_of(template(calls)), ["<|stop|>"])


@needs_shared
@pytest.mark.parametrize("path", public_templates() if EXHAUSTIVE else [], ids=lambda path: path.stem)
def test_no_way_in_makes_a_public_templates_marker(path):
    profile = profile_of(path.read_text(encoding="utf-8"))
    printed = prompt_of(profile, [*loop(), said("assistant", "Hi"), *HELLO])
    tags = set(re.findall(r"</?[^<>\s\"]{1,30}>|\[/?[A-Z_]+\]|\]~b\]", printed))
    markers = sorted(tag for tag in tags if profile.escaper.value(tag) != tag)
    assert markers
    assert_cannot_be_forged(profile, markers)


@pytest.mark.parametrize(
    "text", ["<|sto/no_thinkp|>", "<|stop|/no_think>", "<\r|sto\rp|>", "<|stoHUSHp|>", "<|stoHU\rSHp|>"]
)
def test_a_word_that_the_template_removes_joins_no_marker(text):
    assert prompt_of(profile_of(CARELESS), [said("user", text)]).count("<|stop|>") == 1


def test_a_marker_in_three_messages_is_escaped_once_and_comes_back():
    profile = profile_of(CARELESS)
    prompt = prompt_of(profile, [*HELLO, *(said("assistant", text) for text in ("a<", "|us", "er|>b")), *HELLO])
    assert f"a<{Z}|user|>b" in prompt and "a<|user|>b" in restored(Text, [prompt], profile.escaper)


@pytest.mark.parametrize("text", ["a <", "a <|sto ", "a/", "[1]", f"a{Z}b", "a \r\n", "/no_think Hi", "Hi /no_think"])
def test_text_that_makes_no_marker_renders_as_it_does_with_no_escaping(text):
    messages = [said("system", text), *loop(content=text)[1:], said("assistant", text), said("user", text)]
    assert prompt_of(profile_of(CARELESS), messages) == prompt_of(profile_of(CARELESS, escape_markers=False), messages)


@pytest.mark.parametrize(
    ("fields", "is_off"),
    [
        ({"messages": [said("user", "Hello /no_think")]}, True),
        ({"messages": [said("system", "/no_think."), *HELLO]}, True),
        ({"enable_thinking": False}, True),
        ({"messages": [said("user", "Open src/no_think.py")]}, False),
        ({"tools": described("Serves /no_think")}, False),
        ({"messages": [*HELLO, said("tool", "/no_think", tool_call_id="lost")]}, False),
    ],
)
def test_only_the_system_and_the_user_can_use_a_switch(fields, is_off):
    assert prompt_of(profile_of(CARELESS), **fields).endswith("</think>") == is_off


def test_continued_reasoning_cannot_close_itself():
    messages = [*HELLO, said("assistant", None, reasoning="The tag </think> ends")]
    prompt = prompt_of(profile_of(CARELESS), messages, continue_final_message=True)
    assert prompt.endswith(f"<think>The tag <{Z}/think> ends")


def test_a_kwarg_may_repeat_the_templates_own_token():
    profile = profile_of(template(before="{{ bos_token }}" + SHOW_TOOLS), template_kwargs={"bos_token": "<s>"})
    assert prompt_of(profile, chat_template_kwargs={"bos_token": "<s>"}).startswith("<s>")


def test_a_kwarg_may_end_in_a_reasoning_marker_that_is_made_of_control_tokens():
    profile, opener = profile_of(template(tail="{{ tail }}"), parser="kimi-k3"), "<|open|>think<|sep|>"
    prompt = prompt_of(profile, chat_template_kwargs={"tail": f"<|open|>message<|sep|>{opener}"})
    assert prompt.endswith(f"<\u200b|open|>message<\u200b|sep|>{opener}")


def test_a_tool_whose_name_is_a_marker_is_refused():
    profile = profile_of(template(), special_tokens=("[INST]",))
    assert "get[" in prompt_of(profile, tools=described("Gets.", name="get["))
    with pytest.raises(ApiError, match="control tokens") as refusal:
        prompt_of(profile, tools=described("Gets.", name="get[INST]"))
    assert (refusal.value.status, refusal.value.param) == (400, "tools")
