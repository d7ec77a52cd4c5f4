"""Tools and their calls, as far as the three APIs share them.

A model is only ever shown functions. So each dialect decodes its tools to those, and its `tool_choice` to an `Offer`.
On the way back, a call whose arguments were streamed and will never be complete is ended with a mark.
"""

import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Annotated, NamedTuple

import msgspec
from pydantic import AfterValidator, BaseModel
from pydantic_core import from_json

from ..core.errors import bad_request
from ..core.json import Json
from ..core.request import Showing, Tool, ToolChoice, Turn
from .bodies import refused, validated

INPUT = "input"  # the one parameter of the function that stands for a custom tool

_NAME = re.compile(r'[^\s<>"]{1,256}')

_MARK = r'\u"{]'  # see `last_fragment`
_ESCAPE = re.compile(r"\\.", re.DOTALL)
_ENDS_OF_AN_ESCAPE = ("", "0", "00", "000", "0000")
_STARTS_OF_A_STRING = (',"', ':"', '"', '{"')  # the comma is first, since some releases of jiter overlook a missing one


class Offer(NamedTuple):
    """The tools of a conversation, and which calls to them it may and must make."""

    tools: tuple[Tool, ...]
    choice: ToolChoice

    def for_conversation(self, turns: list[Turn]) -> "Offer":
        """Tools that cannot be called are worth showing only if an earlier prompt has had them."""
        is_running = any(turn.role == "assistant" for turn in turns)
        if self.choice.allowed == frozenset() and not (is_running and self.tools):
            return Offer((), ToolChoice())
        return self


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
    """The tool for a function's definition. Its keys keep the client's order, since the model sees them."""
    validated(FunctionDefinition, fields, place)
    assert isinstance(fields, dict)
    return Tool({key: value for key, value in fields.items() if key in _FUNCTION_FIELDS and value is not None})


def offer_tools(tools: list[Tool], mode: object, names: Iterable[object] | None, *, parallel: bool) -> Offer:
    """The offer for a mode of none, auto or required. `names` are those that `allowed_tools` lists, if it is given."""
    if mode not in ("none", "auto", "required"):
        raise bad_request("The mode of 'tool_choice' must be none, auto or required.", "tool_choice")
    if names is None:
        allowed = frozenset([tool.name for tool in tools])
    else:
        allowed = _checked_names(tools, names)
    is_required = mode == "required"
    if is_required and not allowed:
        raise bad_request("'tool_choice' requires a call, but there are no tools.", "tool_choice")
    if mode == "none" or (tools and not allowed):
        return Offer(tuple(tools), ToolChoice(allowed=frozenset(), showing=Showing.TOLD))
    if names is None and not is_required:
        return Offer(tuple(tools), ToolChoice(parallel=parallel))
    return Offer(tuple(tools), ToolChoice(is_required, allowed, parallel))


def force_tool(tools: list[Tool], name: object) -> Offer:
    """The offer for a named function."""
    choice = ToolChoice(required=True, allowed=_checked_names(tools, [name]), parallel=False, is_named=True)
    return Offer(tuple(tools), choice)


def _checked_names(tools: list[Tool], names: Iterable[object]) -> frozenset[str]:
    """The names, each of which must be that of one of the tools."""
    offered = {tool.name for tool in tools}
    found = set()
    for name in names:
        if not isinstance(name, str) or name not in offered:
            raise bad_request(f"'tool_choice' names {str(name)[:200]!r}, which is not among 'tools'.", "tool_choice")
        found.add(name)
    return frozenset(found)


def custom_as_function(tool: Json) -> Json:
    """The function that stands for one of OpenAI's custom tools, whose input is raw text. It takes one string."""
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


def last_fragment(arguments: str) -> str:
    r"""What to send after the arguments of a call that will never be complete, so that no client can run it.

    A fragment cannot be taken back, and to leave the JSON open is not enough: LangChain closes it, and runs the tool
    with half a value. So the call ends with the mark `\u"{]`, written inside a string. It suits each kind of client:

    - A JSON parser finds an escape that is not valid.
    - One that closes open brackets leaves the string at the quote, and then finds a bracket that matches nothing.
    - jiter, with which the OpenAI and Anthropic SDKs read arguments as they arrive, waits for the escape's fourth
      digit. It shows no unfinished value and raises nothing, so its caller still learns why the reply ended.
    """
    endings = [lead + _MARK for lead in _ways_into_a_string(arguments)]
    for ending in endings:
        with suppress(ValueError):
            from_json(arguments + ending, allow_partial=True)  # this is jiter
            return ending
    return endings[0]  # the SDKs raise on this, which is safe too


def without_mark(arguments: str) -> str:
    """A past call's arguments as the model is shown them. They stay unfinished, and it has no mark to imitate."""
    return arguments.removesuffix(_MARK)


def _ways_into_a_string(arguments: str) -> tuple[str, ...]:
    """The texts after which the arguments are inside a string, and not just after a backslash."""
    plain = _ESCAPE.sub("", arguments)
    is_in_string = plain.count('"') % 2 == 1
    if not is_in_string:
        return _STARTS_OF_A_STRING
    if plain.endswith("\\"):
        return ("\\",)
    return _ENDS_OF_AN_ESCAPE
