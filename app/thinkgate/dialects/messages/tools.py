"""A Messages request's tools, some of which the model is not shown until the conversation has named them."""

import json
from typing import Literal

from pydantic import BaseModel

from ...core.errors import bad_request, unsupported
from ...core.json import Json
from ...core.request import Tool, ToolChoice
from ..bodies import NO_ENTRIES, Entries, Options, validated
from ..tools import force_tool, function_tool, offer_tools


class ToolFields(BaseModel):
    """An entry of `tools`."""

    name: str
    description: str | None = None
    input_schema: Json
    input_examples: Entries[Json] = NO_ENTRIES
    strict: bool | None = None
    defer_loading: bool = False
    eager_input_streaming: bool = False


class ToolChoiceOptions(Options):
    """A body's `tool_choice`."""

    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class ToolCatalog:
    """Every tool that a request declares, and which of them are hidden at its conversation's end."""

    def __init__(self, tools: list[Json]) -> None:
        self._tools: dict[str, Tool] = {}
        self._hidden: set[str] = set()
        self._eager: set[str] = set()
        for at, tool in enumerate(tools):
            self.declare(tool, f"tools[{at}]")
        if len(self._tools) < len(tools):
            raise bad_request("Two tools have the same name.", "tools")

    def declare(self, tool: Json, place: str) -> str:
        """Adds a tool, and gives its name."""
        if (kind := tool.get("type") or "custom") != "custom":
            # Leaving it out would let a client pass the model's guess off as, say, the results of a search.
            raise unsupported(f"{place}.type", f"{str(kind)[:60]} is a tool that only Anthropic's own models have")
        fields = validated(ToolFields, tool, place)
        description = fields.description
        if fields.input_examples:
            examples = json.dumps(fields.input_examples, ensure_ascii=False)
            description = f"{description or ''} Examples of its arguments: {examples}".lstrip()
        definition = {"name": fields.name, "description": description, "parameters": fields.input_schema}
        self._tools[fields.name] = function_tool(definition | {"strict": fields.strict}, place)
        if fields.defer_loading:
            self._hidden.add(fields.name)
        if fields.eager_input_streaming:
            self._eager.add(fields.name)
        else:
            self._eager.discard(fields.name)  # a later definition replaces an earlier one
        return fields.name

    @property
    def eager(self) -> frozenset[str]:
        """The tools that ask for their arguments in fragments."""
        return frozenset(self._eager)

    @property
    def hidden(self) -> tuple[Tool, ...]:
        return tuple(tool for name, tool in self._tools.items() if name in self._hidden)

    def show(self, name: str) -> None:
        self._hidden.discard(name)

    def hide(self, name: str) -> None:
        self._hidden.add(name)

    def offer(self, choice: ToolChoiceOptions) -> tuple[tuple[Tool, ...], ToolChoice]:
        shown = [tool for name, tool in self._tools.items() if name not in self._hidden or name == choice.name]
        if choice.type == "tool":
            return force_tool(shown, choice.name)
        mode = "required" if choice.type == "any" else choice.type
        return offer_tools(shown, mode, None, parallel=not choice.disable_parallel_tool_use)
