"""Turns a message's parts into the one string that a template prints. This is where media is refused or shown."""

from dataclasses import dataclass

from thinkgate_parsers import ToolCall

from ..core.errors import unsupported
from ..core.request import Part, Role, TextPart, Turn


@dataclass(frozen=True, slots=True)
class TextTurn:
    """A turn whose content is one string."""

    role: Role
    content: str = ""
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    call_id: str = ""
    name: str = ""


def as_text(turn: Turn) -> TextTurn:
    content = "\n".join([_text(part, turn.role) for part in turn.content])
    return TextTurn(turn.role, content, turn.reasoning, turn.calls, turn.call_id, turn.name)


def _text(part: Part, role: Role) -> str:
    if isinstance(part, TextPart):
        return part.text
    if role == "tool":  # a note lets an agent's run go on
        return f"[The tool returned {part.medium} data, which cannot be shown here.]"
    raise unsupported(part.param, f"it holds {part.medium} data, and this gateway passes only text to the model")
