"""Compaction: the model sums a conversation up, and the summary takes the place of all but what the user wrote.

The client throws its conversation away for the result. So a summary that is empty or was cut is an error.
"""

import secrets
import time

from msgspec.json import encode
from msgspec.structs import replace

from ...core.errors import bad_output
from ...core.events import Event, Finish, Usage, message_of
from ...core.json import Json
from ...core.request import Request, TextPart, ToolChoice, Turn
from ..base import Encoder
from ..turns import COMPACTION, pack
from .encode import usage_fields
from .items import TOOL_LISTS, as_listed, kind_of

_ASK = (
    "Write a summary of this conversation, from which you could go on without seeing your own messages or the tools' "
    "results again. Say what was done, what was found and what is left to do. Keep names, paths and figures exact. "
    "Write only the summary."
)


def summary_request(request: Request) -> Request:
    """The request that asks for the summary, as plain text with no calls."""
    return replace(
        request,
        turns=[*request.turns, Turn("user", (TextPart(_ASK),))],
        tools=(),
        tool_choice=ToolChoice(),
        answer_schema=None,
        answer_grammar=None,
        stop=(),
        stream=False,
    )


class CompactionEncoder(Encoder):
    """The encoder of a compacted conversation. `items` is the conversation before."""

    def __init__(self, items: list[Json]) -> None:
        self._items = items
        self.reply_id = f"resp_{secrets.token_hex(16)}"
        self._events: list[Event] = []

    def encode(self, index: int, events: list[Event]) -> bytes:
        self._events += events
        return b""

    def close(self, usage: Usage) -> bytes:
        summary = message_of(self._events).content.strip()
        if Finish("length") in self._events or not summary:
            raise bad_output("The model's summary was empty, or was cut by the token limit.")
        compaction = {"type": "compaction", "encrypted_content": pack(COMPACTION, summary)}
        output = [*filter(None, map(_kept, self._items)), compaction]
        return encode(
            {
                "id": self.reply_id,
                "object": "response.compaction",
                "created_at": int(time.time()),
                "output": [{"id": f"item_{secrets.token_hex(16)}"} | item for item in output],
                "usage": usage_fields(usage),
            }
        )


def _kept(item: Json) -> Json | None:
    """What stays of an item: the client's own messages, and whatever sets the tools and the settings."""
    kind = kind_of(item)
    if kind in TOOL_LISTS:
        return {"type": "additional_tools", "role": "developer", "tools": item["tools"]}
    if kind == "message" and item["role"] != "assistant":
        return as_listed(item)
    if kind == "configuration_update":
        return item
    return None
