"""Function tools, the choice among them, and the arguments of their calls."""

import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Annotated

import msgspec
from pydantic import AfterValidator, BaseModel
from pydantic_core import from_json

from ..core.errors import bad_request
from ..core.json import Json
from ..core.request import Tool, ToolChoice
from .bodies import refused, validated

# Ends the arguments of a streamed call that will never be complete, so that no client can run it.
#
# A fragment cannot be taken back, and open JSON is not enough: LangChain closes it, and runs the tool with half a
# value.
# So such a call ends with the mark `\u"{]`, written inside a string. It suits each way that clients read arguments:
#
# - A JSON parser finds an escape that is not valid.
# - A reader that closes open brackets leaves the string at the quote, and then finds a bracket that matches nothing.
# - jiter, with which the OpenAI and Anthropic SDKs read arguments as they arrive, waits for the escape's fourth digit.
#   It shows no unfinished value and raises nothing, so its caller still learns why the reply ended.

_MARK = r'\u"{]'
_ESCAPE = re.compile(r"\\.", re.DOTALL)
# What may have to come before the mark.
_ENDS_OF_AN_ESCAPE = ("", "0", "00", "000", "0000")
_STARTS_OF_A_STRING = (',"', ':"', '"', '{"')  # the comma is first, since some releases of jiter overlook a missing one


def last_fragment(arguments: str) -> str:
    """What to send after these unfinished arguments."""
    leads = _leads(arguments)
    for lead in leads:
        with suppress(ValueError):
            from_json(arguments + lead + _MARK, allow_partial=True)  # this is jiter
            return lead + _MARK
    return leads[0] + _MARK  # the SDKs raise on this, which is safe too


def without_mark(arguments: str) -> str:
    """A past call's arguments as the model is shown them. They stay unfinished, and it has no mark to imitate."""
    return arguments.removesuffix(_MARK)


def _leads(arguments: str) -> tuple[str, ...]:
    """The texts after which the arguments are inside a string, and not just after a backslash."""
    plain = _ESCAPE.sub("", arguments)
    is_in_string = plain.count('"') % 2 == 1
    if not is_in_string:
        return _STARTS_OF_A_STRING
    if plain.endswith("\\"):
        return ("\\",)
    return _ENDS_OF_AN_ESCAPE


# OpenAI's custom tools, whose input is raw text. A model is shown each as a function with one string.

INPUT = "input"  # the one parameter of a custom tool


def as_function(tool: Json) -> Json:
    description = "The tool's whole input, as raw text."
    match tool.get("format"):
        case {"definition": str(definition), **rest} | {"grammar": {"definition": str(definition), **rest}}:
            description += f" It must fit this {rest.get('syntax', '')} grammar:\n{definition}"
    parameters = {
        "type": "object",
        "properties": {INPUT: {"type": "string", "description": description}},
        "required": [INPUT],
    }
    return {"name": tool.get("name"), "description": tool.get("description"), "parameters": parameters}


def custom_input(arguments: str) -> str:
    """A custom tool's input: its call's one string, under whatever name the model gave it.

    Any other arguments are passed on as they were written, since to pick one of them would drop the rest.
    """
    try:
        (text,) = msgspec.json.decode(arguments, type=dict[str, str]).values()
    except ValueError:
        return arguments
    return text


# Function tools and the choice among them, which every dialect decodes to.

_NAME = re.compile(r'[^\s<>"]{1,256}')


def _usable_name(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise ValueError('give the tool a name of 1 to 256 characters with no spaces, <, > or ", such as get_weather')
    return name


class FunctionDefinition(BaseModel):
    """A function in a body's `tools`."""

    name: Annotated[str, AfterValidator(_usable_name)]
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    input_schema: Annotated[None, refused("use 'parameters'")] = None


_FUNCTION_FIELDS = frozenset(FunctionDefinition.model_fields) - {"input_schema"}


def function_tool(fields: object, place: str) -> Tool:
    validated(FunctionDefinition, fields, place)
    assert isinstance(fields, dict)
    return Tool({key: value for key, value in fields.items() if key in _FUNCTION_FIELDS and value is not None})


def offer_tools(
    tools: list[Tool], mode: object, names: Iterable[object] | None, *, parallel: bool
) -> tuple[tuple[Tool, ...], ToolChoice]:
    """The tools to show the model, and the choice among them. `names` are those that `allowed_tools` lists."""
    if mode not in ("none", "auto", "required"):
        raise bad_request("The mode of 'tool_choice' must be none, auto or required.", "tool_choice")
    allowed = _offered(tools, [tool.name for tool in tools] if names is None else names)
    if mode == "required" and not allowed:
        raise bad_request("'tool_choice' requires a call, but there are no tools.", "tool_choice")
    shown = () if mode == "none" else tuple(tool for tool in tools if tool.name in allowed)
    return shown, ToolChoice(mode == "required", None if names is None and mode != "required" else allowed, parallel)


def force_tool(tools: list[Tool], name: object) -> tuple[tuple[Tool, ...], ToolChoice]:
    """As `offer_tools`, for a named function. The gateway writes its name, so all tools can stay in the prompt."""
    return tuple(tools), ToolChoice(required=True, allowed=_offered(tools, [name]), parallel=False)


def _offered(tools: list[Tool], names: Iterable[object]) -> frozenset[str]:
    offered, found = {tool.name for tool in tools}, set()
    for name in names:
        if not isinstance(name, str) or name not in offered:
            raise bad_request(f"'tool_choice' names {str(name)[:200]!r}, which is not among 'tools'.", "tool_choice")
        found.add(name)
    return frozenset(found)
