"""The sentences that the gateway adds to a conversation, whatever its dialect.

A model reads each of them, so a change here changes prompts, and an engine's cached prefixes no longer match.
"""

import json

from thinkgate_parsers import Format
from thinkgate_parsers.integration import write_calls

from ..core.json import Json

# For a template that needs a message where the conversation has none
USER_FILLER = "Continue."
ASSISTANT_FILLER = "Understood."

# For a template that cannot print an image inside a tool's result
IMAGE_FOLLOWS = "[An image, which is in the next message.]"
IMAGES_FROM_TOOLS = "The images from the tool results:"


def describe_tools(definitions: list[Json]) -> str:
    listing = "\n".join(_as_json(definition) for definition in definitions)
    return f"You can use the tools below. Each line gives one, with a JSON Schema for its arguments.\n\n{listing}"


def with_schema(description: str, schema: Json) -> str:
    """A tool's description, for a template that would drop a part of the tool's schema."""
    return f"{description} The full JSON Schema of its arguments: {_as_json(schema)}".lstrip()


def explain_calls(format: Format) -> str:
    example = write_calls(format, [("tool_name", {"argument_name": "value"})]).strip()
    return (
        f"To use a tool, write a call in exactly this form, outside any code fence:\n\n{example}\n\n"
        "Then end your turn, and the result will be sent to you. If no tool is needed, just answer."
    )


def ask_for_json(schema: Json, description: str) -> str:
    text = "Give your final answer as JSON alone, with no code fence and no other text. "
    if description:
        text += f"{description}\n"
    return f"{text}It must fit this JSON Schema:\n{_as_json(schema)}"


def calls_come_first(direction: str) -> str:
    """At a prompt's end, a request for JSON alone would make a model answer before it has called its tools."""
    return f"{direction}\nThat is only for the final answer. First call any tools that you still need."


def allow_only(names: list[str]) -> str:
    """For a request that forbids some of the tools that the model is shown, or all of them."""
    if not names:
        return "(Do not call any tools now. Answer with what you know so far.)"
    return f"(Only these tools can be called now: {', '.join(names)}.)"


def tool_result(name: str, result: str) -> str:
    """A tool's result, as a user's text."""
    if name:
        return f"Result from the tool {name}:\n{result}"
    return f"Result from a tool:\n{result}"


def late_system(text: str) -> str:
    """A system message in mid-conversation, as a user's text."""
    return f"System message:\n{text}"


def unshown_media(medium: str, reason: str, *, from_tool: bool) -> str:
    """The note that stands in for an image, a sound or a file."""
    source = "The user sent"
    if from_tool:
        source = "The tool returned"
    note = f"{source} {medium} data, which cannot be shown here"
    if reason:
        note += f": {reason}"
    return f"[{note}.]"


def _as_json(value: Json) -> str:
    return json.dumps(value, ensure_ascii=False)
