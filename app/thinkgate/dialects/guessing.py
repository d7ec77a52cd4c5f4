"""Tells which API a body was written for, where no route says so."""

from ..core.json import Json

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
_ANTHROPIC_FIELDS = ("system", "stop_sequences", "output_config", "output_format")
_ANTHROPIC_BLOCKS = ("tool_use", "tool_result", "redacted_thinking")


def route_of(body: Json) -> str:
    """A body that Chat Completions and Messages would both take counts as Chat's."""
    if "messages" not in body:
        return RESPONSES if body.keys() & {"input", "instructions", "previous_response_id"} else CHAT
    blocks = [block for message in _objects(body["messages"]) for block in _objects(message.get("content"))]
    signs = (
        body.keys() & _ANTHROPIC_FIELDS,
        any("input_schema" in tool for tool in _objects(body.get("tools"))),
        any(block.get("type") in _ANTHROPIC_BLOCKS or block.keys() & {"source", "signature"} for block in blocks),
    )
    return MESSAGES if any(signs) else CHAT


def _objects(value: object) -> list[Json]:
    return [entry for entry in value if isinstance(entry, dict)] if isinstance(value, list) else []
