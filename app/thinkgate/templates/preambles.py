"""Gives the text before a past call its own message, for a template with channels that has no place for it.

Such a template would print the text as reasoning, or as the final answer, and then drop the reasoning of the whole tool
loop. So the text passes through the template inside the call's name, between two marks, and is then moved to its place.
"""

import secrets

from msgspec.structs import replace

from thinkgate_parsers import Format, ToolCall

from .parts import TextTurn

_MARK = secrets.token_hex(16)


def with_text_in_call(turn: TextTurn) -> TextTurn:
    first, *others = turn.calls
    marked = ToolCall(first.id, first.name + _MARK + turn.content + _MARK, first.arguments)
    return replace(turn, content="", calls=(marked, *others))


def place_preambles(rendered: str, format: Format) -> str:
    """Moves each text to a message before its call. A result's header may repeat the name, and there it is dropped."""
    if not (channels := format.channels):
        return rendered
    pieces = rendered.split(_MARK)
    for at in range(1, len(pieces), 2):
        before, start, header = pieces[at - 1].rpartition(channels.start)
        message = start and start + channels.preamble_header + pieces[at] + channels.close[0]
        pieces[at - 1 : at + 1] = before + message + start + header, ""
    return "".join(pieces)
