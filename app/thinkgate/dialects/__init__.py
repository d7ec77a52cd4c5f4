"""The three APIs that clients speak, each as a pure `Dialect`. Start with base.py."""

from typing import Any

from ..core.json import Json
from .base import Dialect
from .chat import ChatDialect
from .messages import MessagesDialect
from .responses import CompactionDialect, ResponsesDialect

__all__ = ["ChatDialect", "CompactionDialect", "MessagesDialect", "ResponsesDialect", "dialects_by_path", "guess_path"]

_RESPONSES_FIELDS = ("input", "instructions", "previous_response_id")
_ANTHROPIC_FIELDS = ("system", "stop_sequences", "output_config", "output_format")
_ANTHROPIC_BLOCKS = ("tool_use", "tool_result", "redacted_thinking")


def dialects_by_path(
    *, reasoning_field: str = "reasoning_content", reasoning_as_text: bool = False, can_store: bool = False
) -> dict[str, Dialect[Any]]:
    """The dialect of each route that generates a reply."""
    dialects: list[Dialect[Any]] = [
        ChatDialect(reasoning_field),
        ResponsesDialect(reasoning_as_text=reasoning_as_text, can_store=can_store),
        CompactionDialect(),
        MessagesDialect(),
    ]
    return {dialect.path: dialect for dialect in dialects}


def guess_path(body: Json) -> str:
    """The route that a body was written for, where none is given. One that would suit two counts as Chat's."""
    if "messages" not in body:
        if body.keys() & _RESPONSES_FIELDS:
            return ResponsesDialect.path
    elif _is_anthropics(body):
        return MessagesDialect.path
    return ChatDialect.path


def _is_anthropics(body: Json) -> bool:
    if body.keys() & _ANTHROPIC_FIELDS:
        return True
    if any("input_schema" in tool for tool in _objects(body.get("tools"))):
        return True
    for message in _objects(body["messages"]):
        for block in _objects(message.get("content")):
            if block.get("type") in _ANTHROPIC_BLOCKS or "source" in block or "signature" in block:
                return True
    return False


def _objects(entries: object) -> list[Json]:
    """The objects in what should be a list of them. The body has not been validated."""
    if not isinstance(entries, list):
        return []
    return [entry for entry in entries if isinstance(entry, dict)]
