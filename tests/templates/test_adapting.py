"""Whatever a template's capabilities, all of an OpenAI conversation reaches the model."""

import re

import pytest

from tests.support.prompts import SHOW_TOOLS, past_call, profile_of, prompt_of, template
from tests.support.samples import CHATML, CLOCK, WEATHER, needs_shared, public_templates, tool
from thinkgate.core.errors import ApiError

HERMES = "{% for c in calls %}<tool_call>{{ c | tojson }}</tool_call>{% endfor %}"
ODD_TOOL = tool("odd", a=["string", "null"], b={"$ref": "#/$defs/B"}, c={"anyOf": [{"type": "array"}]}, d=True)
TOOLS = [WEATHER, {"type": "function", "function": {"name": "bare_tool"}}, ODD_TOOL]
BROKEN = {"id": "c3", "type": "function", "function": {"name": "gone", "arguments": '{"city": "W_BROKEN'}}
AWKWARD = [
    {"role": "system", "content": "W_RULE1"},
    {"role": "developer", "content": [{"type": "text", "text": "W_RULE2"}]},
    {"role": "assistant", "content": "W_GREETING"},
    {"role": "user", "content": "W_ASK1"},
    {"role": "user", "content": [{"type": "text", "text": "W_ASK2"}, {"type": "text", "text": "W_ASK3"}]},
    {
        "role": "assistant",
        "content": "W_BESIDE",
        "reasoning": "why",
        "tool_calls": [past_call("call_1", "weather", city="W_CITY1"), past_call("call_2", "weather", city="W_CITY2")],
    },
    {"role": "tool", "tool_call_id": "call_2", "content": [{"type": "text", "text": "W_RESULT2"}]},
    {"role": "tool", "tool_call_id": "call_1", "content": "W_RESULT1"},
    {"role": "user", "content": "W_ASK4"},
    {"role": "assistant", "content": "W_REPLY1", "tool_calls": []},
    {"role": "assistant", "content": "W_REPLY2"},
    {"role": "developer", "content": "W_LATE"},
    {"role": "tool", "tool_call_id": "nobody", "content": "W_ORPHAN"},
    {"role": "assistant", "content": None, "tool_calls": [BROKEN]},
    {"role": "tool", "tool_call_id": "c3", "content": "W_RESULT3"},
]


def refuses(condition):
    return f"{{% if {condition} %}}{{{{ raise_exception('no') }}}}{{% endif %}}{{{{ m.content }}}}"


FUSSY = {
    "plain": template(HERMES),
    "no system role": template(HERMES, turn=refuses("m.role == 'system'")),
    "system only first": template(HERMES, turn="{{ m.content if loop.first or m.role != 'system' }}"),
    "no tools": template(HERMES, before=""),
    "needs descriptions": template(
        HERMES, before="{% for t in tools %}{{ t.function.name + t.function.description }}{% endfor %}"
    ),
    "needs plain types": template(
        HERMES,
        before="{% for t in tools or [] %}{{ t }}"
        "{% for p in t.function.parameters.properties.values() %}{{ p.type + '' }}{% endfor %}{% endfor %}",
    ),
    "content parts only": template(HERMES, turn="{% for part in m.content %}{{ part.text }}{% endfor %}"),
    "no calls": template(),
    "string arguments": template(
        "{% for c in calls %}<function={{ c.name }}>{{ c.arguments + '' }}</function>{% endfor %}"
    ),
    "first call only": template("<tool_call>{{ calls[0] | tojson }}</tool_call>"),
    "no text beside calls": template(HERMES, turn="{{ m.content if not m.tool_calls }}"),
    "no results": template(HERMES, turn="{{ m.content if m.role != 'tool' }}"),
    "strict alternation": template(turn=refuses("m.role != ['user', 'assistant'][loop.index0 % 2]"), before=""),
}


def assert_nothing_is_lost(profile):
    for size in (5, 8, 9, 12, len(AWKWARD)):
        prompt = prompt_of(profile, AWKWARD[:size], tools=TOOLS)
        wanted = [*re.findall(r"W_\w+", str(AWKWARD[:size])), "weather", "bare_tool", "odd"]
        assert [word for word in wanted if word not in prompt] == []
    assert prompt.index("W_RESULT1") < prompt.index("W_RESULT2") < prompt.index("W_REPLY1") < prompt.index("W_LATE")
    assert '\\"W_CITY1' not in prompt


@pytest.mark.parametrize("capability", FUSSY)
def test_nothing_is_lost(capability):
    assert_nothing_is_lost(profile_of(FUSSY[capability]))


@needs_shared
@pytest.mark.parametrize("path", public_templates(), ids=lambda path: path.stem)
def test_nothing_is_lost_on_a_public_template(path):
    assert_nothing_is_lost(profile_of(path.read_text(encoding="utf-8")))


@pytest.mark.parametrize("capability", FUSSY)
def test_a_longer_conversation_begins_with_the_same_bytes(capability):
    profile = profile_of(FUSSY[capability])
    whole = prompt_of(profile, AWKWARD, tools=TOOLS)
    for size in (5, 9):
        assert whole.startswith(prompt_of(profile, AWKWARD[:size], tools=TOOLS, add_generation_prompt=False))


def test_reasoning_that_is_written_into_the_text_stays_until_the_next_user_message():
    """This is the one repair that changes an earlier turn, as the templates that print reasoning themselves do."""
    profile = profile_of(template(HERMES, tail="<think>"))
    asked, called, answered = (prompt_of(profile, AWKWARD[3:size], add_generation_prompt=False) for size in (5, 8, 9))
    assert "<think>\nwhy\n</think>\nW_BESIDE" in called and called.startswith(asked)
    assert answered.startswith(called.replace("<think>\nwhy\n</think>\n", ""))


def test_a_template_that_ignores_calls_gets_them_in_the_models_own_format():
    profile = profile_of(template(before=SHOW_TOOLS + "<|tool_call_start|>"))
    assert '<|tool_call_start|>[weather(city="W_CITY1"), weather(city="W_CITY2")]' in prompt_of(profile, AWKWARD)


def test_a_template_with_no_tools_at_all_is_taught_hermes():
    prompt = prompt_of(profile_of(template(before="")), tools=[CLOCK])
    assert '"name": "clock"' in prompt and '<tool_call>\n{"name": "tool_name"' in prompt


@pytest.mark.parametrize(
    ("parser", "pattern"), [("mistral", r"[A-Za-z0-9]{9}"), ("kimi-k2", r"functions\.weather:[01]")]
)
def test_past_ids_take_the_form_that_the_model_needs(parser, pattern):
    source = template(
        "{% for c in m.tool_calls %}({{ c.id }}){{ c.function | tojson }}{% endfor %}",
        turn="{% if m.role == 'tool' %}({{ m.tool_call_id }}){% endif %}{{ m.content }}",
    )
    ids = re.findall(r"\((.*?)\)", prompt_of(profile_of(source, parser=parser), AWKWARD[:8]))
    assert ids[:2] == ids[2:] and ids[0] != ids[1] and all(re.fullmatch(pattern, id) for id in ids)


@pytest.mark.parametrize("sent", ["reasoning", "reasoning_content"])
@pytest.mark.parametrize("read", ["m.reasoning", "m.reasoning_content", "m.thinking", "''"])
def test_past_reasoning_reaches_whichever_key_the_template_reads(sent, read):
    profile = profile_of(template(HERMES, turn=f"{{{{ {read} }}}}{{{{ m.content }}}}", tail="<think>"))
    turn = {"role": "assistant", sent: "W_WHY", "tool_calls": [past_call("a", "clock")]}
    assert (
        prompt_of(profile, [AWKWARD[3], turn, {"role": "tool", "tool_call_id": "a", "content": "1"}]).count("W_WHY")
        == 1
    )


def test_a_reply_that_failed_in_its_reasoning_is_left_out():
    profile = profile_of(CHATML.read_text())
    assert prompt_of(profile, [AWKWARD[3], {"role": "assistant", "reasoning": "half"}]) == prompt_of(
        profile, [AWKWARD[3]]
    )


def test_a_refusal_by_the_template_is_a_bad_request():
    with pytest.raises(ApiError, match="refused this request: no") as refusal:
        prompt_of(profile_of(template(turn=refuses("m.content == 'Hello'"))))
    assert refusal.value.status == 400


def test_past_arguments_of_any_depth_are_shown_to_the_model():
    call = BROKEN | {"function": {"name": "f", "arguments": '{"a": ' * 600 + '"W_DEEP"' + "}" * 600}}
    assert "W_DEEP" in prompt_of(profile_of(FUSSY["plain"]), [AWKWARD[3], {"role": "assistant", "tool_calls": [call]}])
