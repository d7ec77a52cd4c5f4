"""Puts a conversation's turns together from the pieces that clients send back.

Responses and Messages give an assistant's reasoning, text and calls as separate items, and a template expects one turn.

Some of those pieces are opaque values, which the gateway gave out with an earlier reply. Such a value is a prefix that
names its kind and version, then UTF-8 text in URL-safe base64. It needs no store and no key, and is not secret.
Clients keep these values, so every prefix that was ever released must still open.
"""

import base64
import json
from collections.abc import Iterable
from itertools import groupby
from operator import attrgetter

from thinkgate_parsers import ToolCall

from ..core.errors import unsupported
from ..core.request import MediaPart, Part, TextPart, Turn
from .tools import without_mark

# The prefixes of the opaque values.
ENCRYPTED_CONTENT = "tg1."  # of a reasoning item
SIGNATURE = "tgs1."  # of a thinking block
COMPACTION = "tgc1."  # of the summary in a compaction item


def merge_replies(pieces: list[Turn]) -> list[Turn]:
    """The pieces, with each run of the assistant's made into one turn."""
    turns: list[Turn] = []
    for role, run in groupby(pieces, attrgetter("role")):
        if role == "assistant":
            turns.append(_merged(run))
        else:
            turns += run
    return turns


def _merged(pieces: Iterable[Turn]) -> Turn:
    """The one assistant turn that a run of reasoning, text and calls makes up."""
    texts = []
    thoughts = []
    calls: list[ToolCall] = []
    for piece in pieces:
        if piece.content:
            texts.append(text_of(piece.content))
        if piece.reasoning:
            thoughts.append(piece.reasoning)
        calls += piece.calls
    text = "\n\n".join(filter(None, texts))
    return Turn("assistant", (TextPart(text),), "\n\n".join(thoughts), tuple(calls))


def call_turn(call_id: str, name: str, arguments: object) -> Turn:
    """The piece of an assistant's turn that is one past call."""
    call = ToolCall(call_id, name, without_mark(json_text(arguments)))
    return Turn("assistant", calls=(call,))


def text_parts(text: str | None) -> tuple[TextPart, ...]:
    """A text as a turn's content. An empty one has no part."""
    if not text:
        return ()
    return (TextPart(text),)


def text_of(parts: Iterable[Part]) -> str:
    """The text of parts in a place where media has no meaning, such as an assistant's message."""
    texts = []
    for part in parts:
        if isinstance(part, MediaPart):
            raise unsupported(part.param, f"it holds {part.medium} data, and only text can stand there")
        if isinstance(part, TextPart):
            texts.append(part.text)
    return "\n".join(texts)


def json_text(value: object) -> str:
    """A call's arguments or result as text. A string is taken to be that already."""
    if isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False)


def pack(prefix: str, text: str) -> str:
    """The opaque value that holds a text."""
    return prefix + base64.urlsafe_b64encode(text.encode()).decode()


def unpack(prefix: str, value: object) -> str:
    """The text in an opaque value, or "" if another server made it."""
    if not isinstance(value, str) or not value.startswith(prefix):
        return ""
    try:
        return base64.b64decode(value.removeprefix(prefix), altchars=b"-_", validate=True).decode()
    except ValueError:
        return ""
