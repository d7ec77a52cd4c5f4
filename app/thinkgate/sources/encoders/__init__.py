"""Templates for the models whose publishers ship an *encoder*, a program that writes the prompt, in place of one.

The gateway has a *layout* for each family: a template that holds its markers, and none of its sentences. Those are
read from the model's own encoder, and are set as variables at the layout's top. What results is a template like any
other, so it is probed, repaired and escaped in the same way.

A family is recognised by the model's files, and never by its name. If an encoder lacks anything that its layout
needs, there is no template, since a wrong prompt is worse than none.
"""

import json
from collections.abc import Callable
from importlib.resources import files
from pathlib import PurePosixPath
from typing import NamedTuple

from ...core.json import Json
from ...core.prompt import Joining
from .script import EncoderScript, Unreadable
from .tekken import Tekken

__all__ = ["Port", "Tekken", "Unreadable", "mistral_port", "port_of"]

_ReadText = Callable[[str], str]  # gives one of the model's files, by its name

_MISTRAL_VERSIONS = (7, 11, 13, 15)
_MISTRAL_THOUGHT = ("[THINK]", "[/THINK]")
_MISTRAL_MARKERS = ("<s>", "</s>", "[INST]", "[SYSTEM_PROMPT]", "[AVAILABLE_TOOLS]", "[TOOL_CALLS]", "[TOOL_RESULTS]")
_KIMI_SCRIPT = "encoding_k3.py"
_DEEPSEEK_FOLDER = PurePosixPath("encoding")
_DEEPSEEK_TOKENS = {"bos_token": "<｜begin▁of▁sentence｜>", "eos_token": "<｜end▁of▁sentence｜>"}
_DEEPSEEK_FIELDS = {"dsml_token": "｜DSML｜", "thinking_start_token": "<think>", "thinking_end_token": "</think>"}


class Port(NamedTuple):
    """The template that stands for one model's encoder."""

    encoder: str  # the file that it was made from
    text: str
    joining: Joining
    tokens: dict[str, str] = {}  # bos_token and eos_token, where the layout spells them out


def port_of(model_type: str, names: list[str], read: _ReadText) -> Port | None:
    """The port for a model with this `model_type` and these files, or None if it is of no known family."""
    match model_type:
        case "deepseek_v32":
            return _deepseek_v32(_deepseek_script(names, read, "TOOLS_SYSTEM_TEMPLATE"))
        case "deepseek_v4":
            return _deepseek_v4(_deepseek_script(names, read, "TOOLS_TEMPLATE"))
        case "deepseek_v41":
            return _deepseek_v41(_deepseek_script(names, read, "TOOLS_TEMPLATE"))
        case "kimi_k3" if _KIMI_SCRIPT in names:
            return _kimi_k3(EncoderScript(_KIMI_SCRIPT, read(_KIMI_SCRIPT)))
        case "kimi_k3":
            raise Unreadable(f"{_KIMI_SCRIPT} is missing")
    return None


def mistral_port(tekken: Tekken) -> Port:
    """Mistral's prompts have no sentences, so its tokenizer's file says all that there is to know."""
    if tekken.version not in _MISTRAL_VERSIONS:
        raise Unreadable(f"the gateway has no layout for the version {tekken.config.version!r} of tekken.json")
    control_ids = tekken.control_ids
    for marker in _MISTRAL_MARKERS:
        if marker not in control_ids:
            raise Unreadable(f"tekken.json does not list the control token {marker}")
    around_thought: tuple[str, ...] = ()
    if all(marker in control_ids for marker in _MISTRAL_THOUGHT):
        around_thought = _MISTRAL_THOUGHT
    variables = {
        "version": tekken.version,
        "around_thought": around_thought,
        "levels": tekken.efforts.values,
        "default_level": tekken.efforts.default or "",
    }
    between_parts = "\n\n"
    if tekken.version >= 15:
        between_parts = ""
    joining = Joining(between_parts, keeps_system_apart=True)
    return Port("tekken.json", _template(variables, "mistral"), joining, {"bos_token": "<s>", "eos_token": "</s>"})


def _kimi_k3(script: EncoderScript) -> Port:
    variables = {
        "levels": sorted(script.constant("_VALID_THINKING_EFFORTS", set[str])),
        "around_tools": script.around_expression("# Tools"),
        "around_level": script.around_expression("`thinking_effort`"),
    }
    return Port(script.name, _template(variables, "kimi-k3"), Joining("", keeps_system_apart=True))


# DeepSeek


def _deepseek_script(names: list[str], read: _ReadText, constant: str) -> EncoderScript:
    """The encoder among the scripts of its folder. Its name differs from release to release."""
    scripts = []
    for name in names:
        path = PurePosixPath(name)
        if path.parent == _DEEPSEEK_FOLDER and path.suffix == ".py" and not path.name.startswith(("test", ".")):
            scripts.append(EncoderScript(name, read(name)))
    encoders = [script for script in scripts if constant in script.constants]
    if not encoders:
        raise Unreadable(f"no script in {_DEEPSEEK_FOLDER}/ has the constant {constant}")
    if len(encoders) > 1:
        raise Unreadable(f"{encoders[0].name} and {encoders[1].name} could each be the encoder")
    return encoders[0]


def _deepseek_v32(script: EncoderScript) -> Port:
    variables = _dsml(script, "TOOLS_SYSTEM_TEMPLATE", "function_calls", "invoke", "parameter")
    variables["thinks_by_default"] = False
    return Port(script.name, _template(variables, "dsml", "deepseek-v32"), Joining(), _DEEPSEEK_TOKENS)


def _deepseek_v4(script: EncoderScript) -> Port:
    """The preview is as its script has it. Later releases follow deepseek-recipe, the publisher's own package."""
    variables = _dsml(script, "TOOLS_TEMPLATE", script.constant("tool_calls_block_name", str), "invoke", "parameter")
    is_preview = "REASONING_EFFORT_PROMPTS" not in script.constants
    if is_preview:
        scale = {"high": "", "max": script.constant("REASONING_EFFORT_MAX", str)}
    else:
        scale = _whole_scale(script, script.constant("REASONING_EFFORT_PROMPTS", dict[str, str]))
        variables["no_arguments"] = ""
    variables |= {"scale": scale, "default_level": "high", "around_number": ()}
    variables |= {"system_marker": "", "is_preview": is_preview}
    return Port(script.name, _template(variables, "dsml", "deepseek-v4"), Joining("\n\n"), _DEEPSEEK_TOKENS)


def _deepseek_v41(script: EncoderScript) -> Port:
    section_tag = script.constant("tool_calls_block_name", str)
    call_tag = script.constant("tool_call_tag_name", str)
    parameter_tag = script.constant("tool_parameter_tag_name", str)
    variables = _dsml(script, "TOOLS_TEMPLATE", section_tag, call_tag, parameter_tag)

    around_number = script.around_field("REASONING_EFFORT_TEMPLATE", "budget", {})
    numbers = script.constant("REASONING_EFFORT_MAPPINGS", dict[str, int])
    scale = _whole_scale(script, {level: str(number).join(around_number) for level, number in numbers.items()})
    default_level = script.constant("DEFAULT_REASONING_EFFORT", str)
    variables |= {"scale": scale, "default_level": default_level, "around_number": around_number}
    variables |= {"system_marker": "<｜System｜>", "is_preview": False}
    joining = Joining("\n\n", keeps_system_apart=True)
    return Port(script.name, _template(variables, "dsml", "deepseek-v4"), joining, _DEEPSEEK_TOKENS)


def _dsml(script: EncoderScript, about_tools: str, section_tag: str, call_tag: str, parameter_tag: str) -> Json:
    """The variables that all of DeepSeek's layouts have. `about_tools` names the text that explains calls."""
    tags = {"tc_block_name": section_tag, "tool_call_tag_name": call_tag, "tool_parameter_tag_name": parameter_tag}
    before_tools, after_tools = script.around_field(about_tools, "tool_schemas", _DEEPSEEK_FIELDS | tags)
    return {
        "before_tools": before_tools,
        "after_tools": after_tools,
        "section_tag": section_tag,
        "call_tag": call_tag,
        "parameter_tag": parameter_tag,
        "no_arguments": "\n",
        "thinks_by_default": True,
    }


def _whole_scale(script: EncoderScript, scale: dict[str, str]) -> dict[str, str]:
    """The text for each effort, with the two neighbours of `high` that the publisher's package takes for it."""
    if "high" not in scale:
        raise Unreadable(f"{script.name} has no text for the effort 'high'")
    return {"medium": scale["high"], "xhigh": scale["high"]} | scale


def _template(variables: Json, *layouts: str) -> str:
    """The layouts, after a line that sets each variable. JSON is also a literal of Jinja's, but for null."""
    lines = [f"{{%- set {name} = {json.dumps(value, ensure_ascii=False)} -%}}" for name, value in variables.items()]
    for name in layouts:
        lines.append(files(__name__).joinpath(f"{name}.jinja").read_text(encoding="utf-8"))
    return "\n".join(lines)
