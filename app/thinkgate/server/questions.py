"""Finds what a request asked, for the row of its trace.

It takes a body of any API, even one that its dialect has refused. So it checks nothing, and passes over whatever does
not have the usual shape. It decodes only the messages that it looks at, from the last one backwards.
"""

from contextlib import suppress

from msgspec import Raw, Struct
from msgspec.json import decode

from ..core.deadline import check_time
from ..core.errors import ApiError
from ..core.json import check_size


class _Conversation(Struct):
    """The fields of a body in which the three APIs have their messages."""

    messages: list[Raw] | None = None
    input: list[Raw] | str | None = None


class _Entry(Struct):
    """A message, or an item of Responses."""

    role: object = None
    content: object = None
    output: object = None  # a tool's result


def last_question(body: bytes) -> str:
    """The user's last text. In a body that only continues a stored loop, it is the last tool's result."""
    try:
        check_size(body, "A body")
        conversation = decode(body, type=_Conversation)
    except (ApiError, ValueError, RecursionError):
        return ""
    entries = conversation.messages or conversation.input or []
    if isinstance(entries, str):
        return entries

    result = ""
    for raw in reversed(entries):
        check_time()
        with suppress(ValueError, RecursionError):
            entry = decode(raw, type=_Entry)
            text = _last_text(entry.content)
            if text and entry.role == "user":
                return text
            result = result or _last_text(entry.output)
    return result


def _last_text(content: object) -> str:
    """Agents put their own notes before the user's words, so the last part counts."""
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        return ""
    for part in reversed(content):
        if isinstance(part, dict) and isinstance(part.get("text"), str):
            return str(part["text"])
    return ""
