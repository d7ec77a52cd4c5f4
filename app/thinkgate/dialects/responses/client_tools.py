"""OpenAI's built-in tools that the client runs. A model is shown each as a function, whose calls become items."""

from dataclasses import dataclass, field

from ...core.json import Json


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
