"""Puts turns together from the pieces that clients send."""

import base64
import json
from collections.abc import Iterable
from itertools import groupby
from operator import attrgetter

from thinkgate_parsers import ToolCall

from ..core.errors import unsupported
from ..core.request import MediaPart, Part, TextPart, Turn
from .tools import without_mark

# Packs text into a value that clients treat as opaque and send back. It needs no store and no key, and is not secret.
#
# A value is a prefix that names its kind and version, then the UTF-8 text in URL-safe base64. Clients keep these, so
# every prefix that was ever released must still open.

ENCRYPTED_CONTENT = "tg1."  # of a reasoning item
SIGNATURE = "tgs1."  # of a thinking block
COMPACTION = "tgc1."  # of the summary in a compaction item


def pack(prefix: str, text: str) -> str:
    return prefix + base64.urlsafe_b64encode(text.encode()).decode()


def unpack(prefix: str, value: object) -> str:
    """The text in a value, or nothing if another server made it."""
    if not isinstance(value, str) or not value.startswith(prefix):
        return ""
    try:
        return base64.b64decode(value.removeprefix(prefix), altchars=b"-_", validate=True).decode()
    except ValueError:
        return ""


def merge_replies(pieces: list[Turn]) -> list[Turn]:
    """The pieces, with each run of the assistant's made into one turn."""
    turns: list[Turn] = []
    for role, group in groupby(pieces, attrgetter("role")):
        run = [*group]
        turns += (_merged(run),) if role == "assistant" else run
    return turns


def _merged(pieces: Iterable[Turn]) -> Turn:
    """The one assistant turn that a run of reasoning, text and calls makes up."""
    texts, thoughts = [], []
    calls: list[ToolCall] = []
    for piece in pieces:
        if piece.content and (text := text_of(piece.content)):
            texts.append(text)
        if piece.reasoning:
            thoughts.append(piece.reasoning)
        calls += piece.calls
    return Turn("assistant", (TextPart("\n\n".join(texts)),), "\n\n".join(thoughts), tuple(calls))


def text_of(parts: Iterable[Part]) -> str:
    """The text of parts in a place where media has no meaning, such as an assistant's message."""
    texts = []
    for part in parts:
        if isinstance(part, MediaPart):
            raise unsupported(part.param, f"it holds {part.medium} data, and only text can stand there")
        texts += [part.text] if isinstance(part, TextPart) else []
    return "\n".join(texts)


def json_text(value: object) -> str:
    """A call's arguments or result as text. A string is taken to be that already."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def call_turn(call_id: str, name: str, arguments: object) -> Turn:
    return Turn("assistant", calls=(ToolCall(call_id, name, without_mark(json_text(arguments))),))
