"""OpenAI's custom tools, whose input is raw text. A model is shown each as a function with one string."""

import json

from ..core.json import Json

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
    """A custom tool's input, from its call's arguments. Models sometimes give the one parameter another name."""
    try:
        fields = json.loads(arguments)
    except (ValueError, RecursionError):  # valid JSON that is beyond Python's limits
        return arguments
    value = fields.get(INPUT, next(iter(fields.values())) if len(fields) == 1 else None)
    return value.encode(errors="replace").decode() if isinstance(value, str) else arguments
