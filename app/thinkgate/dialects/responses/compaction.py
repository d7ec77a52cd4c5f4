"""Compaction: the model sums a conversation up, and the summary takes the place of all but what the user wrote.

A client asks for it on a route of its own, or with a `compaction_trigger` item at the end of an ordinary request. The
prompt is the conversation's own, tools and all, with the request for a summary at its end. So the engine has nearly
all of it in its cache, and the model still sees the reasoning of a loop that is running.

The client throws its conversation away for the result. So a summary that is empty or was cut is an error.
"""

import secrets
import time

from msgspec.json import encode
from msgspec.structs import replace

from ...core.errors import bad_output
from ...core.events import Event, Finish, Usage, message_of
from ...core.json import Json
from ...core.request import Request, Showing, TextPart, ToolChoice, Turn
from ..base import Encoder
from ..turns import COMPACTION, pack
from .decode import ResponsesBody
from .encode import ResponseEncoder, usage_fields
from .items import TOOL_LISTS, as_listed, kind_of
from .output import CompactionItem
from .tools import Toolbox

_ASK = (
    "Write a summary of this conversation, from which you could go on without seeing your own messages or the tools' "
    "results again. Say what was done, what was found and what is left to do. Keep names, paths and figures exact. "
    "Write only the summary."
)


def summary_request(request: Request) -> Request:
    """The request that asks for the summary, as plain text with no calls."""
    choice = ToolChoice()
    if request.tools:
        choice = ToolChoice(allowed=frozenset(), showing=Showing.TOLD)
    return replace(
        request,
        turns=[*request.turns, Turn("user", (TextPart(_ASK),), is_note=True)],
        tool_choice=choice,
        answer_schema=None,
        answer_grammar=None,
        stop=(),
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
        compaction = {"type": "compaction", "encrypted_content": _packed_summary(self._events)}
        output = [*after_compaction(self._items), compaction]
        return encode(
            {
                "id": self.reply_id,
                "object": "response.compaction",
                "created_at": int(time.time()),
                "output": [{"id": f"item_{secrets.token_hex(16)}"} | item for item in output],
                "usage": usage_fields(usage),
            }
        )


class TriggeredCompactionEncoder(ResponseEncoder):
    """The encoder of an ordinary response, streamed or not, whose one output item is the summary."""

    def __init__(self, body: ResponsesBody, toolbox: Toolbox) -> None:
        super().__init__(body, toolbox, reasoning_as_text=False)
        self._events: list[Event] = []

    def encode(self, index: int, events: list[Event]) -> bytes:
        self._events += events
        if not events or not isinstance(events[-1], Finish):
            return b""
        item = CompactionItem(self._writer, 0, _packed_summary(self._events))
        self._open_item(item)
        self._close_item()
        return self._writer.take()


def _packed_summary(events: list[Event]) -> str:
    summary = message_of(events).content.strip()
    if Finish("length") in events or not summary:
        raise bad_output("The model's summary was empty, or was cut by the token limit.")
    return pack(COMPACTION, summary)


def after_compaction(items: list[Json]) -> list[Json]:
    """What stays of a conversation, before its summary."""
    return [*filter(None, map(_kept, items))]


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
