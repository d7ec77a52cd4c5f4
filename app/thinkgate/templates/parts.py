"""Turns a message's parts into the one string that a template prints."""

from msgspec import Struct

from thinkgate_parsers import ToolCall

from ..core.request import Image, Role, TextPart, Turn, numbered_mark


class TextTurn(Struct, frozen=True):
    """A turn whose content is one string."""

    role: Role
    content: str = ""
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    call_id: str = ""
    name: str = ""


def as_text(turn: Turn, images: list[Image]) -> TextTurn:
    """Each image is added to `images`, and leaves its mark in the text. A newline parts two texts, and nothing else."""
    if len(turn.content) == 1 and type(only := turn.content[0]) is TextPart:
        return TextTurn(turn.role, only.text, turn.reasoning, turn.calls, turn.call_id, turn.name)
    pieces, follows_text = [], False
    for part in turn.content:
        if isinstance(part, Image):
            pieces.append(numbered_mark(len(images)))
            images.append(part)
        else:
            assert isinstance(part, TextPart), "pipeline/media.py has replaced all other media"
            pieces += ("\n", part.text) if follows_text else (part.text,)
        follows_text = isinstance(part, TextPart)
    return TextTurn(turn.role, "".join(pieces), turn.reasoning, turn.calls, turn.call_id, turn.name)
