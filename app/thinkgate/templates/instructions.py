"""The sentences that the gateway adds to a conversation, whatever its dialect."""

import json

from thinkgate_parsers import Format
from thinkgate_parsers.integration import write_calls

from ..core.json import Json

USER_FILLER, ASSISTANT_FILLER = "Continue.", "Understood."
IMAGE_FOLLOWS, IMAGES_FROM_TOOLS = "[An image, which is in the next message.]", "The images from the tool results:"


def describe_tools(definitions: list[Json]) -> str:
    listing = "\n".join(json.dumps(definition, ensure_ascii=False) for definition in definitions)
    return f"You can use the tools below. Each line gives one, with a JSON Schema for its arguments.\n\n{listing}"


def with_schema(description: str, schema: Json) -> str:
    return f"{description} The full JSON Schema of its arguments: {json.dumps(schema, ensure_ascii=False)}".lstrip()


def explain_calls(format: Format) -> str:
    example = write_calls(format, [("tool_name", {"argument_name": "value"})]).strip()
    return (
        f"To use a tool, write a call in exactly this form, outside any code fence:\n\n{example}\n\n"
        "Then end your turn, and the result will be sent to you. If no tool is needed, just answer."
    )


def ask_for_json(schema: Json, description: str) -> str:
    request = "Give your final answer as JSON alone, with no code fence and no other text."
    request = f"{request} {description}\n" if description else f"{request} "
    return f"{request}It must fit this JSON Schema:\n{json.dumps(schema, ensure_ascii=False)}"


def tool_result(name: str, result: str) -> str:
    return f"Result from {f'the tool {name}' if name else 'a tool'}:\n{result}"


def late_system(text: str) -> str:
    return f"System message:\n{text}"


def unshown_media(medium: str, reason: str, *, from_tool: bool) -> str:
    source = "The tool returned" if from_tool else "The user sent"
    return f"[{source} {medium} data, which cannot be shown here{f': {reason}' if reason else ''}.]"
