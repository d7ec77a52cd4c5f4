import json
import re

import pytest
import yaml

from tests.support.parsing import read
from tests.support.prompts import SHOW_TOOLS, learned_alone, past_call, profile_of, prompt_of, template
from tests.support.samples import CALLS, HELLO, OSLO, SHARED, WEATHER, needs_shared, some_of
from thinkgate.cli.check import as_yaml
from thinkgate.core.errors import ApiError
from thinkgate_parsers import Format
from thinkgate_parsers._format.description import builtin_formats

EACH = "{% for c in calls %}"
PAIRS = "{% for k, v in c.arguments.items() %}"
VALUE = "{{ v if v is string else v | tojson }}"
END = "{% endfor %}"
COMMA = "{{ '' if loop.last else ', ' }}"
ARGS = '{"city": "Oslo", "days": 2}'

# Each: how a template prints calls, and what its model writes for weather(city="Oslo", days=2).
INVENTED = {
    "envelope": (
        EACH + '<do>\n{"fn": "{{ c.name }}", "with": {{ c.arguments | tojson }}}\n</do>' + END,
        f'<do>\n{{"fn": "weather", "with": {ARGS}}}\n</do>',
    ),
    "arguments first": (
        EACH + '@@run {"input": {{ c.arguments | tojson }}, "tool": "{{ c.name }}"} @@end' + END,
        f'@@run {{"input": {ARGS}, "tool": "weather"}} @@end',
    ),
    "list": (
        "«acts»[" + EACH + "{{ c | tojson }}" + COMMA + END + "]«/acts»",
        f'«acts»[{{"name": "weather", "arguments": {ARGS}}}]«/acts»',
    ),
    "name as key": (
        "<|go|>" + EACH + "{{ {c.name: c.arguments} | tojson }}\n" + END + "<|went|>",
        f'<|go|>{{"weather": {ARGS}}}\n<|went|>',
    ),
    "name then JSON": (
        EACH + "[[use {{ c.name }}]]{{ c.arguments | tojson }}[[/use]]" + END,
        f"[[use weather]]{ARGS}[[/use]]",
    ),
    "no closer": (EACH + "<|fn|>{{ c.name }}<|in|>{{ c.arguments | tojson }}" + END, f"<|fn|>weather<|in|>{ARGS}"),
    "plain words": (
        EACH + "\nTOOL: {{ c.name }}\nINPUT: {{ c.arguments | tojson }}\n" + END,
        f"TOOL: weather\nINPUT: {ARGS}\n",
    ),
    "numbered, in a section": (
        "<jobs>\n"
        + EACH
        + '<job n="{{ loop.index }}" of="{{ c.name }}">{{ c.arguments | tojson }}</job>\n'
        + END
        + "</jobs>",
        f'<jobs>\n<job n="7" of="weather">{ARGS}</job>\n</jobs>',
    ),
    "with ids": (
        "{% for c in m.tool_calls %}<c>{{ c.id }}|{{ c.function.name }}|{{ c.function.arguments | tojson }}</c>" + END,
        f"<c>call_9|weather|{ARGS}</c>",
    ),
    "name in the closer": (
        EACH + "<run:{{ c.name }}>{{ c.arguments | tojson }}</run:{{ c.name }}>" + END,
        f"<run:weather>{ARGS}</run:weather>",
    ),
    "fenced": (
        EACH + "<|act|>{{ c.name }}\n```json\n{{ c.arguments | tojson }}\n```<|acted|>" + END,
        f"<|act|>weather\n```json\n{ARGS}\n```<|acted|>",
    ),
    "attribute tags": (
        EACH + "<op id='{{ c.name }}'>\n" + PAIRS + "  <in key='{{ k }}'>" + VALUE + "</in>\n" + END + "</op>" + END,
        "<op id='weather'>\n  <in key='city'>Oslo</in>\n  <in key='days'>2</in>\n</op>",
    ),
    "padded tags": (
        EACH + "[ACT {{ c.name }}]\n" + PAIRS + "[SET {{ k }}]\n" + VALUE + "\n[/SET]\n" + END + "[/ACT]" + END,
        "[ACT weather]\n[SET city]\nOslo\n[/SET]\n[SET days]\n2\n[/SET]\n[/ACT]",
    ),
    "keys as tags": (
        EACH + "<exec><what>{{ c.name }}</what>" + PAIRS + "<{{ k }}>" + VALUE + "</{{ k }}>" + END + "</exec>" + END,
        "<exec><what>weather</what><city>Oslo</city><days>2</days></exec>",
    ),
    "wrapped tags": (
        EACH + "<x>{{ c.name }}<all>" + PAIRS + "<p><k>{{ k }}</k><v>" + VALUE + "</v></p>" + END + "</all></x>" + END,
        "<x>weather<all><p><k>city</k><v>Oslo</v></p><p><k>days</k><v>2</v></p></all></x>",
    ),
    "tags with no closer": (
        EACH + "<|f|>{{ c.name }}" + PAIRS + "<|k|>{{ k }}<|v|>" + VALUE + END + "<|e|>" + END,
        "<|f|>weather<|k|>city<|v|>Oslo<|k|>days<|v|>2<|e|>",
    ),
    "typed tags": (
        EACH
        + "⟦{{ c.name }}⟧"
        + PAIRS
        + "⟨{{ k }}:{{ 'text' if v is string else 'json' }}⟩"
        + VALUE
        + "⟨/⟩"
        + END
        + "⟦/⟧"
        + END,
        "⟦weather⟧⟨city:text⟩Oslo⟨/⟩⟨days:json⟩2⟨/⟩⟦/⟧",
    ),
    "python": (
        EACH + "<py>{{ c.name }}(" + PAIRS + "{{ k }}={{ v | tojson }}" + COMMA + END + ")</py>" + END,
        '<py>weather(city="Oslo", days=2)</py>',
    ),
    "a known call in a new wrapper": (
        EACH + "<new><function={{ c.name }}>{{ c.arguments | tojson }}</function></new>" + END,
        f"<new><function=weather>{ARGS}</function></new>",
    ),
}


@pytest.mark.parametrize("shape", INVENTED)
def test_an_invented_format_is_learned(shape):
    printed, written = INVENTED[shape]
    detection = profile_of(template(printed)).detection
    assert detection.basis == "learned"
    assert read(f"Sure.\n{written}{written}", detection.format) == ("", "Sure.", [OSLO, OSLO])


def test_a_learned_end_token_does_not_stand_in_for_an_eos_that_is_printed_beside_it():
    text = template(INVENTED["fenced"][0]).replace("<|stop|>", "<|stop|>{{ eos_token }}")
    assert prompt_of(profile_of(text)) == "<|user|>Hello<|stop|><|assistant|>"


@pytest.mark.parametrize("shape", INVENTED)
def test_a_learned_format_survives_being_printed_as_yaml(shape):
    format = profile_of(template(INVENTED[shape][0])).format
    assert Format.model_validate(yaml.safe_load(as_yaml(format))["parser"]) == format


@pytest.mark.parametrize(("opener", "closer"), [("<muse>", "</muse>"), ("◁mind▷", "◁/mind▷"), ("[[plan]]", "[[go]]")])
@pytest.mark.parametrize("opens", [True, False])
def test_reasoning_markers_are_learned(opener, closer, opens):
    turn = f"{{% if m.reasoning_content %}}{opener}\n{{{{ m.reasoning_content }}}}\n{closer}\n"
    turn += "{% endif %}{{ m.content }}"
    profile = profile_of(template(INVENTED["envelope"][0], turn=turn, tail=opener * opens))
    text = f"{opener * (not opens)}Why.{closer}So."
    assert read(text, profile.format, prompt=prompt_of(profile)) == ("Why.", "So.", [])


def without_days(sample):
    """The sample call with its first argument alone."""
    if "," in sample.partition("Oslo")[2]:
        return re.sub(r", ?\"?days\"?[:=] ?2", "", sample)
    value_end = sample[sample.index("Oslo") + 4 : sample.index("days")]
    after_days = re.search(r"days.*?2(.*)", sample, re.DOTALL)[1].replace("days", "city")
    return sample.partition(value_end + "days")[0] + after_days


def printing(sample):
    """The part of a template that prints a call as the sample does."""
    printed = json.dumps(without_days(sample), ensure_ascii=False)
    fill = "{% set k, v = calls[0].arguments.items() | first or ('', '') %}"
    fill += f"{{{{ {printed}.replace('weather', calls[0].name).replace('city', k).replace('Oslo', v | string) }}}}"
    return fill


def answering(opener, closer=""):
    """The part of a template that prints a message's text, with these markers around an answer."""
    wrapped = f"{opener}{{{{ m.content }}}}{closer}"
    return f"{{% if m.role == 'assistant' and m.content %}}{wrapped}{{% else %}}{{{{ m.content }}}}{{% endif %}}"


# What else a template shows, where a format shares its calls with an earlier one.
TRAITS = {
    "ernie45": {"turn": answering("<response>\n", "\n</response>")},
    "kimi-vl": {"tail": "◁think▷"},
    "hunyuan-a13b": {"tail": "<think>"},
    "granite32": {"before": SHOW_TOOLS + "Think first, and then write 'Here is my response:'."},
}


@pytest.mark.parametrize("name", builtin_formats())
def test_a_built_in_format_is_found_from_the_calls_that_a_template_prints(name):
    """The template is made from the format's sample, and so owes nothing to the format's description."""
    detection = profile_of(template(printing(CALLS[name]), **TRAITS.get(name, {}))).detection
    assert (detection.name, detection.basis) == (name, "read back")
    assert read(CALLS[name], detection.format) == ("", "", [OSLO])


def test_the_way_an_answer_is_printed_decides_between_formats_that_share_their_calls():
    format = profile_of(template(printing(CALLS["apriel"]), turn=answering("助手\uff1a"))).format
    assert read("<think>\nWhy.\n</think>\n<answer>\n助手\uff1aSo.\n</answer>", format) == ("Why.", "So.", [])


@pytest.mark.parametrize(
    ("parser", "name", "suffix"),
    [("hy_v3", "hunyuan3", ""), ("hy_v4", "hunyuan4", ""), ("hy_v4", "hunyuan4", ":a1"), ("auto", "hunyuan3", ":a1")],
)
def test_the_template_gives_a_suffix_that_differs_by_checkpoint(parser, name, suffix):
    call = CALLS[name].replace(":opensource", suffix)
    profile = profile_of(template(printing(call)), parser=parser)
    assert (profile.detection.name, profile.problems()) == (name, [])
    assert read(f"<think{suffix}>Why.</think{suffix}>{call}", profile.format) == ("Why.", "", [OSLO])


PAST_CALL = [*HELLO, {"role": "assistant", "tool_calls": [past_call("a", "weather", city="Oslo", days=2)]}]
BARE_JSON = EACH + "{{ c | tojson }}" + END
ASKS_FOR_A_MARKER = SHOW_TOOLS + "{% if tools %}Put functools before a JSON list of calls.{% endif %}"


@pytest.mark.parametrize("parser", ["auto", "firefunction"])
def test_a_marker_that_the_prompt_asks_for_outweighs_past_calls_that_have_none(parser):
    profile = profile_of(template(BARE_JSON, before=ASKS_FOR_A_MARKER), parser=parser)
    assert (profile.detection.name, profile.problems()) == ("firefunction", [])
    assert CALLS["firefunction"] in prompt_of(profile, PAST_CALL, tools=[WEATHER])


@pytest.mark.parametrize(
    ("calls", "before", "name"),
    [
        (BARE_JSON, SHOW_TOOLS + "{# functools #}", "llama3-json"),
        (BARE_JSON, SHOW_TOOLS + "Python's prompt is >>>.", "llama3-json"),
        (printing(CALLS["hermes"]), ASKS_FOR_A_MARKER, "hermes"),
    ],
)
def test_no_other_mention_outweighs_past_calls(calls, before, name):
    assert profile_of(template(calls, before=before)).detection.name == name


@pytest.mark.parametrize("parser", ["auto", "pythonic"])
def test_a_template_that_forgets_quotes_is_known_and_its_past_calls_are_written_for_it(parser):
    calls = "[" + EACH + "{{ c.name }}(" + PAIRS + "{{ k }}={{ v }}" + COMMA + END + ")" + END + "]"
    profile = profile_of(template(calls), parser=parser)
    assert (profile.detection.name, profile.problems()) == ("pythonic", [])
    assert CALLS["pythonic"] in prompt_of(profile, PAST_CALL, tools=[WEATHER])


def test_a_format_is_learned_from_a_template_that_quotes_every_value():
    calls = EACH + "<go>{{ c.name }}(" + PAIRS + "{{ k }}:<q>{{ v }}<q>" + COMMA + END + ")</go>"
    detection = profile_of(template(calls + END)).detection
    assert detection.basis == "learned"
    assert read("<go>weather(city:<q>Oslo<q>,days:2)</go>", detection.format) == ("", "", [OSLO])


def test_a_template_that_prints_no_calls_is_known_by_the_markers_it_mentions():
    detection = profile_of(template(before=SHOW_TOOLS + "Answer with <|tool_call|> and a list.")).detection
    assert (detection.name, detection.basis) == ("granite3", "mentioned")


@pytest.mark.parametrize("before", ["", SHOW_TOOLS + "Call with <tool_call>."])
def test_tokens_inherited_from_a_base_model_do_not_choose_the_format(before):
    assert profile_of(template(before=before), special_tokens=("<|python_tag|>",)).detection.name == "hermes"


def test_a_format_that_cannot_be_learned_refuses_tools_and_nothing_else():
    profile = profile_of(template(EACH + "{{ c.name | reverse }} {{ c.arguments.values() | join(' ') }}" + END))
    assert "Hello" in prompt_of(profile)
    with pytest.raises(ApiError, match="under `parser:`"):
        prompt_of(profile, tools=[WEATHER])


def test_a_format_written_in_the_configuration_is_used():
    parser = {
        "section": {"open": "<minimax:tool_call>", "close": "</minimax:tool_call>"},
        "call": {"open": '<invoke name="', "head": ["$name", '">'], "close": "</invoke>"},
        "arguments": {"tagged": {"open": '<parameter name="', "key_end": '">', "close": "</parameter>"}},
    }
    format = profile_of(template(tail="<think>"), parser=parser).format
    assert read("Why.</think>" + CALLS["minimax-m2"], format, prompt="<think>") == ("Why.", "", [OSLO])


def test_reasoning_can_be_respelt_or_turned_off():
    text = "<think>a</think>((b))c"
    assert read(text, profile_of(template(), reasoning="none").format) == ("", text, [])
    assert read(text[16:], profile_of(template(), reasoning={"open": "((", "close": "))"}).format) == ("b", "c", [])


@needs_shared
def test_learning_alone_reads_most_public_templates():
    lines = (SHARED / "acceptance" / "cases" / "roundtrip.jsonl").read_text(encoding="utf-8").split("\n")
    misses = []
    for case in map(json.loads, some_of([*filter(None, lines)])):
        profile = profile_of((SHARED / "templates" / case["template"]).read_text(encoding="utf-8"))
        assert profile.detection.basis == "read back", case["id"]
        if (format := learned_alone(profile)) is None:
            misses.append(case["id"])
            continue
        request, expected = case["request"], case["expected"]
        reasoning, content, calls = read(
            case["engine_text"], format, prompt=prompt_of(profile, **request), tools=request["tools"]
        )
        assert (reasoning.strip() or None, content.strip() or None) == (expected["reasoning"], expected["content"])
        assert calls == [(call["name"], call["arguments"]) for call in expected["tool_calls"]]
    assert len(misses) <= 9, misses
