"""A JSON Schema for a whole call, for an engine that takes a schema but no grammar."""

from collections.abc import Sequence
from typing import Any

from .._format.description import Format
from .._format.writer import envelope_of
from .calls import Signature


def envelope_schema(format: Format, tools: Sequence[Signature]) -> dict[str, Any] | None:
    """The schema of the one object that holds a call's name and arguments, or None if the format has no such object.

    A schema for the arguments alone would forbid the token `}}`, and the model would write some other in its place.
    """
    if not (envelope := envelope_of(format)):
        return None
    definitions, calls = {}, []
    for number, tool in enumerate(tools):
        path = f"#/$defs/tool{number}"
        definitions[f"tool{number}"] = _moved(tool.parameters, path) if tool.strict else {"type": "object"}
        named = {envelope.name[0]: {"const": tool.name}, envelope.arguments[0]: {"$ref": path}}
        keys = {tool.name: {"$ref": path}} if envelope.keyed else named
        calls.append({"type": "object", "properties": keys, "required": [*keys], "additionalProperties": False})
    return {"anyOf": calls, "$defs": definitions}


def _moved(node: Any, path: str) -> Any:
    """A copy of a schema whose references still hold when it stands at `path`."""
    if isinstance(node, list):
        return [_moved(item, path) for item in node]
    if not isinstance(node, dict):
        return node
    copy = {key: _moved(value, path) for key, value in node.items()}
    reference = copy.get("$ref")
    return copy | {"$ref": path + reference[1:]} if isinstance(reference, str) and reference[:1] == "#" else copy
