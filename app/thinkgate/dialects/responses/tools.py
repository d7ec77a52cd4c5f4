"""Shows a model every kind of tool that Responses has as a plain function, and maps its calls back.

    The client's tool                              The model's function
    a function                                     the same
    a function in a namespace                      namespace__name
    a custom tool, whose input is raw text         one with a single string
    a built-in tool that the client runs: shell    a strict one of that name

A hosted tool, which OpenAI's servers would run, is refused: the model's guess would pass for the tool's result.
"""

import re
from collections import defaultdict
from dataclasses import dataclass, field

from msgspec import Struct

from ...core.deadline import check_time
from ...core.errors import ApiError, bad_request, unsupported
from ...core.json import Json
from ...core.request import Tool
from ..tools import custom_as_function, function_tool

_NAMESPACE = re.compile(r'[^\s<>"]{0,256}')  # it becomes a part of its functions' names, so it has their rule


@dataclass(frozen=True, slots=True)
class ClientTool:
    """One of OpenAI's built-in tools that the client runs. The item of a call to it has the type `NAME_call`."""

    description: str
    required: Json  # the schemas of its arguments, by name
    optional: Json  # likewise
    key: str  # where the item holds the arguments
    default_arguments: Json = field(default_factory=dict)  # the item needs these, and the model is not asked for them
    item_fields: Json = field(default_factory=dict)

    def as_function(self, tool: Json) -> Json:
        """The function that stands for it. That is strict, since clients take its items' fields for granted."""
        own_schema = {"type": "object", "properties": self.required | self.optional, "required": [*self.required]}
        return {
            "name": tool["type"],
            "description": tool.get("description") or self.description,
            "parameters": tool.get("parameters") or own_schema,
            "strict": True,
        }

    def arguments_of(self, item: Json) -> object:
        """A past call's arguments, in the schema's order as the model wrote them, which keeps the prefix cache."""
        given = item.get(self.key) or {}
        if not isinstance(given, dict):
            return given
        arguments = {}
        for name in (*self.required, *self.optional, *given):
            value = given.get(name)
            if value is not None and value != self.default_arguments.get(name):
                arguments[name] = value
        return arguments


_TEXT: Json = {"type": "string"}
_TEXTS: Json = {"type": "array", "items": _TEXT}
_NUMBER: Json = {"type": "integer"}

CLIENT_TOOLS = {
    "shell": ClientTool(
        "Runs shell commands, in order, and gives their output.",
        required={"commands": _TEXTS},
        optional={"timeout_ms": _NUMBER, "max_output_length": _NUMBER},
        key="action",
    ),
    "local_shell": ClientTool(
        "Runs one program, given as its name and then its arguments, and gives its output.",
        required={"command": _TEXTS},
        optional={"working_directory": _TEXT, "timeout_ms": _NUMBER},
        key="action",
        default_arguments={"type": "exec", "env": {}},
    ),
    "apply_patch": ClientTool(
        "Creates, changes or deletes one file. For a new file, the diff is its lines, each after a +. For a change, it "
        "is hunks that each begin with a line of @@, whose other lines begin with a space (context), - or +. For a "
        "deletion, it is empty.",
        required={
            "type": _TEXT | {"enum": ["create_file", "update_file", "delete_file"]},
            "path": _TEXT,
            "diff": _TEXT,
        },
        optional={},
        key="operation",
    ),
    "tool_search": ClientTool(
        "Finds more tools.",
        required={"query": _TEXT},
        optional={},
        key="arguments",
        item_fields={"execution": "client"},
    ),
}


class Target(Struct, frozen=True):
    """A tool as the client knows it."""

    name: str
    namespace: str | None = None
    kind: str = "function"  # or "custom", or a key of CLIENT_TOOLS


def flat_name(name: object, namespace: object) -> str:
    """The name that a model knows a tool by."""
    if not namespace:
        return str(name)
    return f"{str(namespace).rstrip('_')}__{name}"


class Toolbox:
    """A request's tools as plain functions, and the way back from each one's flat name to its target."""

    def __init__(self, *, is_for_codex: bool) -> None:
        self._is_for_codex = is_for_codex
        self.has_skipped_search = False

        # These go by flat names.
        self._functions: dict[str, Tool] = {}
        self._targets: dict[str, Target] = {}
        self._offered: set[str] = set()  # an update can take a tool away again

        self._by_namespace: dict[str | None, dict[str, None]] = defaultdict(dict)  # flat names, as an ordered set
        self._by_own_name: dict[str, set[Target]] = defaultdict(set)
        self._namespaces: dict[str, str] = {}  # the description of each that has one

    @property
    def functions(self) -> list[Tool]:
        return [tool for name, tool in self._functions.items() if name in self._offered]

    @property
    def unshown(self) -> tuple[Tool, ...]:
        """The functions that an update took away, and those that a model may call without their namespace."""
        tools = [tool for name, tool in self._functions.items() if name not in self._offered]
        for name, target in self._targets.items():
            if target.namespace and self.target(target.name) == target:
                tools.append(Tool(self._functions[name].definition | {"name": target.name}))
        return tuple(tools)

    def add(self, tools: object, place: str, namespace: str | None = None) -> None:
        if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
            raise bad_request(f"'{place}' must be a list of tools.", place)
        for at, tool in enumerate(tools):
            check_time()
            self._add_tool(tool, f"{place}[{at}]", namespace)

    def update(self, changes: Json, place: str) -> None:
        """Applies the `tools` of a configuration_update."""
        if changes.get("replace") is not None:
            self._offered.clear()
        for action in ("remove", "replace", "add"):
            entries = changes.get(action) or []
            if not isinstance(entries, list):
                raise _not_a_tool(place, action, 0)
            for at, entry in enumerate(entries):
                match entry:
                    case {"reference": dict(reference)} if action == "remove":
                        self._offered.difference_update(self.chosen(reference))
                    case {"reference": dict(reference)}:
                        self._offered.update(name for name in self.chosen(reference) if name in self._functions)
                    case dict() if action == "remove":
                        self._offered.difference_update(self.chosen(entry.get("definition", entry)))
                    case dict():
                        self.add([entry.get("definition", entry)], f"{place}.{action}")
                    case _:
                        raise _not_a_tool(place, action, at)

    def describe_namespaces(self, shown: tuple[Tool, ...]) -> str:
        """What the client said of these tools' namespaces. No template has a place for that."""
        used = {self._targets[tool.name].namespace for tool in shown}
        lines = []
        for namespace, description in self._namespaces.items():
            if namespace in used:
                lines.append(f"The tools whose names begin with {flat_name('', namespace)}: {description}")
        return "\n".join(lines)

    def target(self, name: str) -> Target:
        """The tool that a call is to. A model may leave the namespace out, if only one tool has the name."""
        if name in self._targets:
            return self._targets[name]
        namesakes = self._by_own_name.get(name, set())
        if len(namesakes) == 1:
            return next(iter(namesakes))
        return Target(name)

    def chosen(self, choice: object) -> list[str]:
        """The flat names of the functions that an entry of `tool_choice` stands for."""
        check_time()
        if not isinstance(choice, dict):
            return []
        kind = str(choice.get("type", "function"))
        name = choice.get("name")
        if kind in CLIENT_TOOLS and kind in self._targets:
            return [kind]
        if kind == "namespace" and isinstance(name, str | None):
            return [*self._by_namespace.get(name, ())]
        if kind in ("function", "custom"):
            target = self.target(flat_name(name, choice.get("namespace")))
            return [flat_name(target.name, target.namespace)]
        return []

    def _add_tool(self, tool: Json, place: str, namespace: str | None) -> None:
        kind = tool.get("type", "function")
        if kind == "function":
            self._add_function(tool, place, namespace, kind)
        elif kind == "custom":
            self._add_function(custom_as_function(tool), place, namespace, kind)
        elif kind == "namespace":
            self._add_namespace(tool, place)
        elif _runs_on_client(tool):
            self._add_function(CLIENT_TOOLS[kind].as_function(tool), place, None, kind)
        elif str(kind).startswith("computer"):
            raise unsupported(f"{place}.type", "only OpenAI's own models know the actions of a computer tool")
        elif self._is_codex_search(tool):
            self.has_skipped_search = True
        else:
            why = f"{str(kind)[:40]} is not a tool that the client runs, and the gateway runs none; remove it"
            raise unsupported(f"{place}.type", why)

    def _add_namespace(self, tool: Json, place: str) -> None:
        name = str(tool.get("name") or "")
        if not _NAMESPACE.fullmatch(name):
            param = f"{place}.name"
            raise bad_request(f"'{param}' may have at most 256 characters, and no whitespace, <, > or \".", param)
        self.add(tool.get("tools"), f"{place}.tools", name)
        if name and tool.get("description"):
            self._namespaces[name] = str(tool["description"])

    def _add_function(self, fields: Json, place: str, namespace: str | None, kind: str) -> None:
        """Adds a function. It takes the place of one of its name that an update took away."""
        tool = function_tool(fields, place)
        target = Target(fields["name"], namespace or None, kind)
        name = flat_name(target.name, namespace)
        earlier = self._targets.get(name)
        if name in self._offered:
            if earlier != target:
                raise bad_request(f"Two tools would both be called {name!r} in the model's prompt.", place)
            return
        if earlier:
            del self._by_namespace[earlier.namespace][name]
            self._by_own_name[earlier.name].discard(earlier)
        self._functions[name] = Tool(tool.definition | {"name": name})
        self._targets[name] = target
        self._offered.add(name)
        self._by_namespace[target.namespace][name] = None
        self._by_own_name[target.name].add(target)

    def _is_codex_search(self, tool: Json) -> bool:
        """Whether this is the search that Codex offers unasked. To refuse it would lock Codex out.

        Agent libraries can set `external_web_access` too. They always add a context size, which Codex does only if it
        is configured to.
        """
        if tool.get("type") != "web_search" or tool.get("external_web_access") is None:
            return False
        return self._is_for_codex or "search_context_size" not in tool


def _runs_on_client(tool: Json) -> bool:
    """Whether this is one of CLIENT_TOOLS. A shell and a search can also be hosted."""
    match tool:
        case {"type": "shell", "environment": {"type": kind}}:
            return bool(kind == "local")
        case {"type": "tool_search"}:
            return tool.get("execution") == "client"
    return str(tool.get("type")) in CLIENT_TOOLS


def _not_a_tool(place: str, action: str, at: int) -> ApiError:
    return bad_request(f"'{place}.{action}[{at}]' must be a tool, or refer to one.", place)
