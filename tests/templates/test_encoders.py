"""A model that ships an encoder gets its publisher's layout, with the sentences of its own script."""

import json

import pytest

from tests.support.encoders import FAMILIES, tekken
from tests.support.hub import fetched
from tests.support.prompts import past_call, profile_of, prompt_of
from tests.support.samples import SHARED, needs_shared
from thinkgate.config.schema import ModelConfig
from thinkgate.core.errors import SetupError
from thinkgate.sources.files import SUPPLY_ONE, load_source
from thinkgate.templates.profile import build_profile

FUNCTION = {"parameters": {"type": "object"}, "name": "tide"}
TOOLS = [{"type": "function", "function": FUNCTION}]
TIDY = {"name": "tide", "description": "", "parameters": {"type": "object"}}
ASKED = [{"role": "system", "content": "Rules."}, {"role": "user", "content": "When?"}]
CALL = past_call("abcDEF123", "tide", port="Å", days=[1])
LOOP = [
    *ASKED,
    {"role": "assistant", "content": None, "reasoning_content": "Why.", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "abcDEF123", "content": "Noon"},
]


def dsml(section, space=""):
    return (
        f'<｜Assistant｜><think>Why.</think>\n\n<｜DSML｜{section}>\n<｜DSML｜{space}invoke name="tide">\n'
        f'<｜DSML｜{space}parameter name="port" string="true">Å</｜DSML｜{space}parameter>\n'
        f'<｜DSML｜{space}parameter name="days" string="false">[1]</｜DSML｜{space}parameter>\n'
        f"</｜DSML｜{space}invoke>\n</｜DSML｜{section}><｜end▁of▁sentence｜>"
    )


def element(head, content):
    return f"<|open|>{head}<|sep|>{content}<|close|>{head.split()[0]}<|sep|>"


def message(attributes, content):
    return element(f"message {attributes}", content) + "<|end_of_msg|>"


BOS, QUESTION = "<｜begin▁of▁sentence｜>", "\n<｜User｜>When?"
V4_RESULT = "<｜User｜><tool_result>Noon</tool_result><｜Assistant｜><think>"
K3_ARGUMENTS = element('argument key="port" type="string"', "Å") + element('argument key="days" type="array"', "[1]")
K3_REPLY = element("think", "Why.") + element("response", "")
K3_REPLY += element("tools", element('call tool="tide" index="1"', K3_ARGUMENTS))
OFFER = "<s>[SYSTEM_PROMPT]Rules.[/SYSTEM_PROMPT][AVAILABLE_TOOLS]"
OFFER += json.dumps([{"type": "function", "function": TIDY}]) + "[/AVAILABLE_TOOLS]"
ARGUMENTS = '{"port": "Å", "days": [1]}'
RESULT_WITH_ID = "</s>[TOOL_RESULTS]abcDEF123[TOOL_CONTENT]Noon[/TOOL_RESULTS]"
THINKING_LOOP = (
    f"[INST]When?[/INST][THINK]Why.[/THINK][TOOL_CALLS]tide[ARGS]{ARGUMENTS}</s>[TOOL_RESULTS]Noon[/TOOL_RESULTS]"
)
PROMPTS = {
    "v3.2": f"{BOS}Rules.\n\nUse:\n{json.dumps(FUNCTION)}{QUESTION}{dsml('function_calls')}"
    "\n\n<function_results>\n<result>Noon</result>\n</function_results>\n\n<think>",
    "v4 preview": f"{BOS}Rules.\n\nUse ｜DSML｜:\n{json.dumps(FUNCTION)}{QUESTION}{dsml('tool_calls')}{V4_RESULT}",
    "v4": f"{BOS}More. Rules.\n\nUse ｜DSML｜:\n{json.dumps(TIDY)}{QUESTION}{dsml('tool_calls')}{V4_RESULT}",
    "v4.1": f"{BOS}<｜System｜>Effort 75. Rules.\n\nUse calls {{so}}:\n{json.dumps(TIDY)}{QUESTION}"
    f"{dsml(' calls', ' ')}{V4_RESULT}",
    "k3": message(
        'role="system" type="tool-declare"',
        '# Tools\n[{"function":{"name":"tide","parameters":{"type":"object"}},"type":"function"}].',
    )
    + message('role="system" type="thinking-effort"', "`thinking_effort` is high.")
    + message('role="system"', "Rules.")
    + message('role="user"', "When?")
    + message('role="assistant"', K3_REPLY)
    + message('role="tool" tool="tide" index="1"', "Noon")
    + '<|open|>message role="assistant"<|sep|><|open|>think<|sep|>',
    "mistral 7": f'{OFFER}[INST]When?[/INST][TOOL_CALLS][{{"name": "tide", "arguments": {ARGUMENTS}, '
    f'"id": "abcDEF123"}}]{RESULT_WITH_ID}',
    "mistral 11": f"{OFFER}[INST]When?[/INST][TOOL_CALLS]tide[CALL_ID]abcDEF123[ARGS]{ARGUMENTS}{RESULT_WITH_ID}",
    "mistral 13": OFFER + THINKING_LOOP,
    "mistral 15": OFFER + '[MODEL_SETTINGS]{"reasoning_effort": "high"}[/MODEL_SETTINGS]' + THINKING_LOOP,
}
FORMATS = ["deepseek-v32", "deepseek-v4", "deepseek-v4", "deepseek-v41", "kimi-k3", "mistral-json", *["mistral"] * 3]


@pytest.fixture
def profile(folder):
    return lambda family: build_profile(load_source(folder(FAMILIES[family])), ModelConfig(upstream="http://127.0.0.1"))


@pytest.mark.parametrize(("family", "format"), [*zip(FAMILIES, FORMATS, strict=True)])
def test_a_tool_loop_has_the_publishers_layout_and_only_grows(profile, family, format):
    profile = profile(family)
    assert prompt_of(profile, LOOP, tools=TOOLS, reasoning_effort="high") == PROMPTS[family]
    assert (profile.detection.name, profile.loop_break, profile.problems()) == (format, "", [])


@pytest.mark.parametrize("family", FAMILIES)
def test_a_repository_gives_what_a_folder_does_and_a_models_own_template_wins(hub, folder, family):
    hub.publish("acme/encoded", FAMILIES[family] | {"inference/model.py": "", "model.safetensors": ""})
    assert fetched("acme/encoded").text == load_source(folder(FAMILIES[family])).text
    assert set(hub.downloads) <= set(FAMILIES[family])
    assert load_source(folder({"chat_template.jinja": "own"})).text == "own"


@pytest.mark.parametrize(
    ("family", "fields", "start", "end"),
    [
        ("v3.2", {}, "<｜User｜>", "</think>"),
        ("v3.2", {"chat_template_kwargs": {"thinking": True}}, "<｜User｜>", "<think>"),
        ("v4 preview", {"reasoning_effort": "low"}, "<｜User｜>", "<think>"),
        ("v4 preview", {"reasoning_effort": "max"}, "Most. ", "<think>"),
        ("v4", {}, "More. ", "<think>"),
        ("v4", {"reasoning_effort": "minimal"}, "<｜User｜>", "<think>"),
        ("v4", {"reasoning_effort": "xhigh"}, "More. ", "<think>"),
        ("v4", {"reasoning_effort": "none"}, "<｜User｜>", "</think>"),
        ("v4.1", {"reasoning_effort": "low"}, "<｜System｜>Effort 25. ", "<think>"),
        ("v4.1", {"chat_template_kwargs": {"reasoning_effort": 33}}, "<｜System｜>Effort 33. ", "<think>"),
        (
            "k3",
            {},
            '<|open|>message role="system" type="thinking-effort"<|sep|>`thinking_effort` is max',
            "think<|sep|>",
        ),
        ("k3", {"enable_thinking": False}, '<|open|>message role="user"', "<|open|>response<|sep|>"),
    ],
)
def test_thinking_and_efforts(profile, family, fields, start, end):
    prompt = prompt_of(profile(family), **fields).removeprefix(BOS)
    assert prompt.startswith(start) and prompt.endswith(end)


@pytest.mark.parametrize(
    ("family", "printed"),
    [("v4", "a\n\nb<｜User｜>c\n\nd"), ("v4.1", "a<｜System｜>b<｜User｜>c\n\nd"), ("mistral 15", "[INST]cd[/INST]")],
)
def test_texts_are_joined_as_the_encoder_joins_them(profile, family, printed):
    parts = [{"type": "text", "text": text} for text in "cd"]
    messages = [*({"role": "system", "content": text} for text in "ab"), {"role": "user", "content": parts}]
    assert printed in prompt_of(profile(family), messages)


@pytest.mark.parametrize(
    ("family", "markers"),
    [
        ("v3.2", ["<｜User｜>", "</function_results>", "<｜end▁of▁sentence｜>"]),
        ("v4.1", ["<｜System｜>", "</tool_result>"]),
        ("k3", ["<|close|>", "<|end_of_msg|>"]),
        ("mistral 7", ["[/TOOL_RESULTS]", "[IMG]"]),
        ("mistral 13", ["[THINK]", "[ARGS]", "</s>"]),
    ],
)
def test_a_result_cannot_forge_a_marker(profile, family, markers):
    prompt = prompt_of(profile(family), [*LOOP[:-1], LOOP[-1] | {"content": " ".join(markers)}], tools=TOOLS)
    assert " ".join(f"{marker[0]}\u200b{marker[1:]}" for marker in markers) in prompt


@pytest.mark.parametrize("family", FAMILIES)
def test_an_awkward_conversation_is_printed_whole_and_in_order(profile, family):
    roles = ["assistant", "user", "user", "assistant", "assistant", "system", "user", "system"]
    messages = [{"role": role, "content": f"Text{at}."} for at, role in enumerate(roles)]
    prompt = prompt_of(profile(family), [*messages[:3], {"role": "assistant", "content": ""}, *messages[3:]])
    places = [prompt.index(each["content"]) for each in messages]
    assert places == sorted(places) and "tide" in prompt_of(profile(family), ASKED[:1], tools=TOOLS)


V4_SCRIPT = "encoding/encoding_dsv4.py"


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"config.json": {"model_type": "deepseek_v4"}}, "no script in encoding/"),
        (FAMILIES["v4"] | {V4_SCRIPT: "version https://git-lfs.example/v1 oid"}, "is not Python"),
        (FAMILIES["v4"] | {V4_SCRIPT: "TOOLS_TEMPLATE = open('x').read()"}, "no script in encoding/"),
        (FAMILIES["v4"] | {V4_SCRIPT: FAMILIES["v4"][V4_SCRIPT].replace("dsml_token", "new")}, "unknown field 'new'"),
        (FAMILIES["v4"] | {V4_SCRIPT: FAMILIES["v4"][V4_SCRIPT].replace("'More. '", "3")}, "another shape"),
        (FAMILIES["v4"] | {V4_SCRIPT: FAMILIES["v4"][V4_SCRIPT].replace("PROMPTS", "X")}, "REASONING_EFFORT_MAX"),
        (FAMILIES["v4"] | {"encoding/copy.py": FAMILIES["v4"][V4_SCRIPT]}, "could each be the encoder"),
        (FAMILIES["k3"] | {"encoding_k3.py": "_VALID_THINKING_EFFORTS = {'low'}"}, "exactly one text"),
        ({"config.json": {"model_type": "kimi_k3"}}, "encoding_k3.py is missing"),
        (FAMILIES["k3"] | {"config.json": {"model_type": "kimi_k31"}}, "no Jinja chat template. Public"),
        (tekken("v99"), "no layout for the version 'v99'"),
        (tekken("v13", special_tokens=None), "does not list"),
    ],
)
def test_no_template_is_better_than_a_wrong_one(folder, files, cause):
    with pytest.raises(SetupError, match=cause) as refusal:
        load_source(folder(files))
    assert str(refusal.value).endswith(SUPPLY_ONE)


def test_a_script_as_windows_saves_it_reads_the_same(folder):
    files = FAMILIES["v4.1"]
    clean = load_source(folder(files)).text
    saved = files["encoding/any.py"].replace("\n", "\r\n").encode("utf-8-sig")
    assert load_source(folder({"encoding/any.py": saved})).text == clean


def test_a_template_that_takes_empty_text_for_a_message_gets_null_beside_a_call():
    turn = "<|message_model|>{{ call.function.name }}<|content_invoke_tool_json|>"
    turn += '{"name":"{{ call.function.name }}","args":{{ call.function.arguments | tojson }}}<|end_message|>'
    text = "{{ tools | tojson }}{% for m in messages %}{% set role = m.role | replace('assistant', 'model') %}"
    text += (
        "{% if m.content is string %}<|message_{{ role }}|><|content_text|>{{ m.content }}<|end_message|>{% endif %}"
    )
    text += "{% for call in m.tool_calls or [] %}" + turn + "{% endfor %}{% endfor %}"
    text += "{% if add_generation_prompt %}<|message_model|>{% endif %}"
    assert "When?<|end_message|><|message_model|>tide" in prompt_of(
        profile_of(text, parser="inkling"), LOOP, tools=TOOLS
    )


@needs_shared
def test_inklings_own_template_prints_no_empty_message():
    profile = profile_of((SHARED / "templates" / "thinkingmachines-Inkling.jinja").read_text())
    assert "<|content_text|><|end_message|>" not in prompt_of(profile, LOOP, tools=TOOLS)
