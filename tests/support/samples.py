"""Tools, conversations and model output that many tests share."""

import json
import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SHARED = ROOT.parent / "shared"
CHATML = Path(__file__).with_name("chatml.jinja")
EXHAUSTIVE = bool(os.environ.get("EXHAUSTIVE"))  # every split and more examples, as in CI
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the public templates and cases in ../shared are absent")


def tool(name, /, strict=None, **types):
    properties = {key: {"type": kind} if isinstance(kind, str | list) else kind for key, kind in types.items()}
    function = {"name": name, "parameters": {"type": "object", "properties": properties, "required": list(types)[:1]}}
    return {"type": "function", "function": function | ({} if strict is None else {"strict": strict})}


def hermes(name, /, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"


def some_of(cases):
    """Every fifth case of a long list, or all of them in CI."""
    return cases if EXHAUSTIVE else cases[::5]


def split(text):
    """The text as frames that cut through its markers."""
    size = 1 if EXHAUSTIVE else 7
    return [text[at : at + size] for at in range(0, len(text), size)]


def public_templates():
    return some_of(sorted((SHARED / "templates").glob("*.jinja")))


HELLO = [{"role": "user", "content": "Hello"}]
WEATHER = tool("weather", city="string", days="integer")
CLOCK = tool("clock")

# One call to weather(city="Oslo", days=2) in each format, written out apart from the format's own description.
_ARGS = '{"city": "Oslo", "days": 2}'
_ENVELOPE = f'{{"name": "weather", "arguments": {_ARGS}}}'
_COHERE = f'[{{"tool_call_id": "0", "tool_name": "weather", "parameters": {_ARGS}}}]'


def _dsml(section, space="", language="DSML"):
    tag = f"｜{language}｜{space}"
    return (
        f'\n\n<{tag}{section}>\n<{tag}invoke name="weather">\n'
        f'<{tag}parameter name="city" string="true">Oslo</{tag}parameter>\n'
        f'<{tag}parameter name="days" string="false">2</{tag}parameter>\n</{tag}invoke>\n</{tag}{section}>'
    )


def _pairs(pattern):
    return pattern.format(key="city", value="Oslo") + pattern.format(key="days", value=2)


def _plamo(part, text):
    return f"<|plamo:begin_{part}:plamo|>{text}<|plamo:end_{part}:plamo|>"


_PLAMO = _plamo("tool_name", "weather") + _plamo("tool_arguments", f"<|plamo:constrain|>json<|plamo:msg|>{_ARGS}")

CALLS = {
    "hermes": f"<tool_call>\n{_ENVELOPE}\n</tool_call>",
    "ernie45": f"<tool_call>\n{_ENVELOPE}\n</tool_call>",
    "kimi-vl": f"<tool_call>\n{_ENVELOPE}\n</tool_call>",
    "longcat": f"<longcat_tool_call>{_ENVELOPE}</longcat_tool_call>",
    "internlm": f'<|action_start|><|plugin|>\n{{"name": "weather", "parameters": {_ARGS}}}<|action_end|>',
    "llama3-json": f'{{"name": "weather", "parameters": {_ARGS}}}',
    "mistral-json": f'[TOOL_CALLS] [{_ENVELOPE[:-1]}, "id": "abcDEF123"}}]',
    "cohere": f"<|START_ACTION|>{_COHERE}<|END_ACTION|>",
    "command-r": f"Action:\n```json\n{_COHERE}\n```",
    "nemotron-json": f"<TOOLCALL>[{_ENVELOPE}]</TOOLCALL>",
    "apriel": f"<tool_calls>[{_ENVELOPE}]</tool_calls>",
    "hunyuan-a13b": f"<tool_calls>[{_ENVELOPE}]</tool_calls>",
    "minimax-m1": f"<tool_calls>\n{_ENVELOPE}\n</tool_calls>",
    "granite3": f"<|tool_call|>[{_ENVELOPE}]",
    "granite32": f"<|tool_call|>[{_ENVELOPE}]",
    "granite-20b-fc": f"<function_call> {_ENVELOPE}",
    "gigachat3": f"<|function_call|>{_ENVELOPE}",
    "apertus": f'<|tools_prefix|>[{{"weather": {_ARGS}}}]<|tools_suffix|>',
    "firefunction": f" functools[{_ENVELOPE}]",
    "xlam": f"[{_ENVELOPE}]",
    "deepseek-v3": "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>weather\n"
    f"```json\n{_ARGS}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "deepseek-v31": f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>weather<｜tool▁sep｜>{_ARGS}"
    "<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "kimi-k2": "<|tool_calls_section_begin|><|tool_call_begin|>functions.weather:0"
    f"<|tool_call_argument_begin|>{_ARGS}<|tool_call_end|><|tool_calls_section_end|>",
    "mistral": f"[TOOL_CALLS]weather[CALL_ID]abcDEF123[ARGS]{_ARGS}",
    "functionary-v31": f"<function=weather>{_ARGS}</function>",
    "functionary-v32": f"weather\n{_ARGS}",
    "plamo3": _plamo("tool_requests", _plamo("tool_request", _PLAMO)),
    "qwen-xml": "<tool_call>\n<function=weather>\n"
    + _pairs("<parameter={key}>\n{value}\n</parameter>\n")
    + "</function>\n</tool_call>",
    "mimo": "<tool_call>\n<function=weather>\n"
    + _pairs("<parameter={key}>{value}</parameter>\n")
    + "</function>\n</tool_call>",
    "zaya": "<zyphra_tool_call>\n<function=weather>\n"
    + _pairs("<parameter={key}>\n{value}\n</parameter>\n")
    + "</function>\n</zyphra_tool_call>",
    "seed-oss": "<seed:tool_call>\n<function=weather>\n"
    + _pairs("<parameter={key}>{value}</parameter>\n")
    + "</function>\n</seed:tool_call>",
    "glm": "<tool_call>weather" + _pairs("<arg_key>{key}</arg_key><arg_value>{value}</arg_value>") + "</tool_call>",
    "iquest-q1": "<iquest_tool_call>weather"
    + _pairs("<arg_key>{key}</arg_key><arg_value>{value}</arg_value>")
    + "</iquest_tool_call>",
    "xing4": "<tool_call>weather"
    + _pairs("<param_key>{key}</param_key><param_value>{value}</param_value>")
    + "</tool_call>",
    "hunyuan4": "<tool_calls:opensource><tool_call:opensource>weather"
    + _pairs("<arg_key:opensource>{key}</arg_key:opensource><arg_value:opensource>{value}</arg_value:opensource>")
    + "</tool_call:opensource></tool_calls:opensource>",
    "hunyuan3-preview": "<tool_calls>\n<tool_call>weather<tool_sep>\n"
    + _pairs("<arg_key>{key}</arg_key>\n<arg_value>{value}</arg_value>\n")
    + "</tool_call>\n</tool_calls>",
    "hunyuan3": "<tool_calls:opensource>\n<tool_call:opensource>weather<tool_sep:opensource>\n"
    + _pairs("<arg_key:opensource>{key}</arg_key:opensource>\n<arg_value:opensource>{value}</arg_value:opensource>\n")
    + "</tool_call:opensource>\n</tool_calls:opensource>",
    "k2-horizon": "<ifm|tool_calls>\n<ifm|tool_call>weather\n"
    + _pairs("<ifm|arg_key>{key}</ifm|arg_key>\n<ifm|arg_value>{value}</ifm|arg_value>\n")
    + "</ifm|tool_call>\n</ifm|tool_calls>",
    "deepseek-v32": _dsml("function_calls"),
    "deepseek-v4": _dsml("tool_calls"),
    "deepseek-v41": _dsml("calls", " "),
    "gigachat35": _dsml("tool_calls", language="GCML").lstrip(),
    "kimi-k3": '<|close|>response<|sep|><|open|>tools<|sep|><|open|>call tool="weather" index="1"<|sep|>'
    '<|open|>argument key="city" type="string"<|sep|>Oslo<|close|>argument<|sep|>'
    '<|open|>argument key="days" type="number"<|sep|>2<|close|>argument<|sep|>'
    "<|close|>call<|sep|><|close|>tools<|sep|><|close|>message<|sep|>",
    "minimax-m2": '<minimax:tool_call>\n<invoke name="weather">\n'
    + _pairs('<parameter name="{key}">{value}</parameter>\n')
    + "</invoke>\n</minimax:tool_call>",
    "ernie55": '<ernie:tool_call>\n<invoke name="weather">\n'
    + _pairs('<parameter name="{key}">{value}</parameter>\n')
    + "</invoke>\n</ernie:tool_call>",
    "dots": '<dots_function_call>\n<invoke name="weather">\n'
    + _pairs('<parameter name="{key}">{value}</parameter>\n')
    + "</invoke>\n</dots_function_call>",
    "step3": '<｜tool_calls_begin｜>\n<｜tool_call_begin｜>function<｜tool_sep｜><steptml:invoke name="weather">\n'
    + _pairs('<steptml:parameter name="{key}">{value}</steptml:parameter>\n')
    + "</steptml:invoke><｜tool_call_end｜>\n<｜tool_calls_end｜>",
    "minimax-m3": (
        '~<tool_call>\n~<invoke name="weather">' + _pairs("~<{key}>{value}~</{key}>") + "~</invoke>\n~</tool_call>"
    ).replace("~", "]<]minimax[>["),
    "minicpm5": '<function name="weather">' + _pairs('<param name="{key}">{value}</param>') + "</function>",
    "pythonic": '[weather(city="Oslo", days=2)]',
    "lfm2": "<|tool_call_start|>[weather(city='Oslo', days=2)]<|tool_call_end|>",
    "olmo3": '<function_calls>weather(city="Oslo", days=2)</function_calls>',
    "gemma4": '<|tool_call>call:weather{city:<|"|>Oslo<|"|>,days:2}<tool_call|>',
    "functiongemma": "<start_function_call>call:weather{city:<escape>Oslo<escape>,days:2}<end_function_call>",
    "harmony": f" to=functions.weather<|channel|>commentary json<|message|>{_ARGS}",
    "muse": ' to=weather<|message|><atem:function_calls>\n<atem:invoke name="weather">\n'
    + _pairs('<atem:parameter name="{key}">{value}</atem:parameter>\n')
    + "</atem:invoke>\n</atem:function_calls>",
    "inkling": f'weather<|content_invoke_tool_json|>{{"name":"weather","args":{_ARGS}}}<|end_message|>',
    "solar": f"<|tool_calls|><|tool_call:begin|>a1<|tool_call:name|>weather<|tool_call:args|>{_ARGS}<|tool_call:end|>",
}
OSLO = ("weather", {"city": "Oslo", "days": 2})
