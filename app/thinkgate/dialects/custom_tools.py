"""OpenAI's custom tools, whose input is raw text. A model is shown each as a function with one string."""

import msgspec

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
    """A custom tool's input: its call's one string, under whatever name the model gave it.

    Any other arguments are passed on as they were written, since to pick one of them would drop the rest.
    """
    try:
        (text,) = msgspec.json.decode(arguments, type=dict[str, str]).values()
    except ValueError:
        return arguments
    return text
