"""Function tools and the choice among them, which every dialect decodes to."""

import re
from collections.abc import Iterable
from typing import Annotated

from pydantic import AfterValidator, BaseModel

from ..core.errors import bad_request
from ..core.json import Json
from ..core.request import Tool, ToolChoice
from .bodies import refused, validated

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
