"""Shows a model every kind of tool as a plain function, and maps its calls back."""

import re
from collections import defaultdict
from dataclasses import dataclass, field

from msgspec import Struct

from ...core.deadline import check_time
from ...core.errors import bad_request, unsupported
from ...core.json import Json
from ...core.request import Tool
from ..tools import as_function, function_tool

# OpenAI's built-in tools that the client runs. A model is shown each as a function, whose calls become items.


@dataclass(frozen=True, slots=True)
class ClientTool:
    """One such tool. The item of a call to it has the type `NAME_call`."""

    description: str
    required: Json  # the schemas of its arguments, by name
    optional: Json
    key: str  # where the item holds the arguments
    default_arguments: Json = field(default_factory=dict)  # the item needs these, and the model is not asked for them
    item_fields: Json = field(default_factory=dict)

    def as_function(self, tool: Json) -> Json:
        """It is strict, since clients take its items' fields for granted."""
        own = {"type": "object", "properties": self.required | self.optional, "required": [*self.required]}
        description = tool.get("description") or self.description
        return {
            "name": tool["type"],
            "description": description,
            "parameters": tool.get("parameters") or own,
            "strict": True,
        }

    def arguments_of(self, item: Json) -> object:
        """A past call's arguments, in the schema's order as the model wrote them, which keeps the prefix cache."""
        given = item.get(self.key) or {}
        if not isinstance(given, dict):
            return given
        ordered = {name: given.get(name) for name in (*self.required, *self.optional, *given)}
        return {name: value for name, value in ordered.items() if value not in (None, self.default_arguments.get(name))}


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


def runs_on_client(tool: Json) -> bool:
    """Whether this is one of them. A shell and a search can also be hosted."""
    match tool:
        case {"type": "shell", "environment": {"type": kind}}:
            return bool(kind == "local")
        case {"type": "tool_search"}:
            return tool.get("execution") == "client"
    return str(tool.get("type")) in CLIENT_TOOLS


_NAMESPACE = re.compile(r'[^\s<>"]{0,256}')  # it becomes a part of its functions' names, so it has their rule


class Target(Struct, frozen=True):
    """A tool as the client knows it."""

    name: str
    namespace: str | None = None
    kind: str = "function"  # or "custom", or a key of CLIENT_TOOLS


def flat_name(name: object, namespace: object) -> str:
    return f"{str(namespace).rstrip('_')}__{name}" if namespace else str(name)


class Toolbox:
    """A request's tools as plain functions, and the way back from each one's name to its target."""

    def __init__(self, *, is_for_codex: bool) -> None:
        self._is_for_codex = is_for_codex
        self._functions: dict[str, Tool] = {}
        self._targets: dict[str, Target] = {}
        self._offered: set[str] = set()  # an update can take a tool away again
        self._by_namespace: dict[str | None, dict[str, None]] = defaultdict(dict)
        self._by_own_name: dict[str, set[Target]] = defaultdict(set)
        self.has_skipped_search = False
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
            kind = tool.get("type", "function")
            if kind == "namespace":
                self.add(tool.get("tools"), f"{place}[{at}].tools", name := _namespace(tool, f"{place}[{at}].name"))
                if name and tool.get("description"):
                    self._namespaces[name] = str(tool["description"])
            elif kind in ("function", "custom"):
                self._add_one(tool if kind == "function" else as_function(tool), f"{place}[{at}]", namespace, kind)
            elif runs_on_client(tool):
                self._add_one(CLIENT_TOOLS[kind].as_function(tool), f"{place}[{at}]", None, kind)
            elif str(kind).startswith("computer"):
                raise unsupported(f"{place}[{at}].type", "only OpenAI's own models know the actions of a computer tool")
            elif self._is_codex_search(tool):
                self.has_skipped_search = True
            else:
                # Leaving it out would let a client pass the model's guess off as, say, the results of a search.
                why = f"{str(kind)[:40]} is not a tool that the client runs, and the gateway runs none; remove it"
                raise unsupported(f"{place}[{at}].type", why)

    def update(self, changes: Json, place: str) -> None:
        """Applies the `tools` of a configuration_update."""
        if changes.get("replace") is not None:
            self._offered.clear()
        for key in ("remove", "replace", "add"):
            entries = changes.get(key) or []
            for at, entry in enumerate(entries if isinstance(entries, list) else [None]):
                match entry:
                    case {"reference": dict(reference)} if key == "remove":
                        self._offered.difference_update(self.chosen(reference))
                    case {"reference": dict(reference)}:
                        self._offered.update(filter(self._functions.__contains__, self.chosen(reference)))
                    case dict() if key == "remove":
                        self._offered.difference_update(self.chosen(entry.get("definition", entry)))
                    case dict():
                        self.add([entry.get("definition", entry)], f"{place}.{key}")
                    case _:
                        raise bad_request(f"'{place}.{key}[{at}]' must be a tool, or refer to one.", place)

    def describe_namespaces(self, shown: tuple[Tool, ...]) -> str:
        """What the client said of these tools' namespaces. No template has a place for that."""
        used = {self._targets[tool.name].namespace for tool in shown}
        described = ((flat_name("", name), text) for name, text in self._namespaces.items() if name in used)
        return "\n".join(f"The tools whose names begin with {prefix}: {text}" for prefix, text in described)

    def target(self, name: str) -> Target:
        """The tool that a call is to. A model may leave the namespace out, if only one tool has the name."""
        if name in self._targets:
            return self._targets[name]
        same = self._by_own_name.get(name, set())
        return next(iter(same)) if len(same) == 1 else Target(name)

    def chosen(self, choice: object) -> list[str]:
        """The functions that an entry of tool_choice stands for."""
        check_time()
        if isinstance(choice, dict) and str(choice.get("type")) in CLIENT_TOOLS.keys() & self._targets.keys():
            return [choice["type"]]
        if not isinstance(choice, dict) or choice.get("type", "function") not in ("function", "custom", "namespace"):
            return []
        if choice.get("type") == "namespace":
            name = choice.get("name")
            return [*self._by_namespace.get(name, ())] if isinstance(name, str | None) else []
        target = self.target(flat_name(choice.get("name"), choice.get("namespace")))
        return [flat_name(target.name, target.namespace)]

    def _is_codex_search(self, tool: Json) -> bool:
        """Whether this is the search that Codex offers unasked. To refuse it would lock Codex out.

        Agent libraries can set `external_web_access` too. They always add a context size, which Codex does only if it
        is configured to.
        """
        if tool.get("type") != "web_search" or tool.get("external_web_access") is None:
            return False
        return self._is_for_codex or "search_context_size" not in tool

    def _add_one(self, fields: Json, place: str, namespace: str | None, kind: str) -> None:
        tool = function_tool(fields, place)
        target = Target(fields["name"], namespace or None, kind)
        name = flat_name(target.name, namespace)
        if name not in self._offered:
            if replaced := self._targets.get(name):
                del self._by_namespace[replaced.namespace][name]
                self._by_own_name[replaced.name].discard(replaced)
            self._targets[name], self._functions[name] = target, Tool(tool.definition | {"name": name})
            self._offered.add(name)
            self._by_namespace[target.namespace][name] = None
            self._by_own_name[target.name].add(target)
        elif self._targets[name] != target:
            raise bad_request(f"Two tools would both be called {name!r} in the model's prompt.", place)


def _namespace(tool: Json, place: str) -> str:
    name = str(tool.get("name") or "")
    if not _NAMESPACE.fullmatch(name):
        raise bad_request(f"'{place}' may have at most 256 characters, and no whitespace, <, > or \".", place)
    return name
