"""Events folded into one assistant message."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import assert_never

from ._events import CallAbort, CallArguments, CallEnd, CallStart, Event, Reasoning, Text, merged


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A complete call. `arguments` is a JSON object, as text."""

    id: str
    name: str
    arguments: str


@dataclass(frozen=True, slots=True)
class Message:
    """An assistant's whole reply."""

    reasoning: str = ""
    content: str = ""
    calls: tuple[ToolCall, ...] = ()


def fold(events: Iterable[Event]) -> Message:
    """The message that the events add up to. Only calls that ended are kept."""
    reasoning: list[str] = []
    content: list[str] = []
    calls: list[ToolCall] = []
    call_id = name = arguments = ""
    for event in merged(events):
        match event:
            case Reasoning(text):
                reasoning.append(text)
            case Text(text):
                content.append(text)
            case CallStart():
                call_id, name = event.id, event.name
            case CallArguments(text):
                arguments = text
            case CallEnd():
                calls.append(ToolCall(call_id, name, arguments))
            case CallAbort():
                pass
            case _:
                assert_never(event)
    return Message("".join(reasoning), "".join(content), tuple(calls))
