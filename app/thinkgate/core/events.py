"""What the pipeline adds to the parser's events."""

from dataclasses import dataclass
from typing import Literal

from msgspec import Struct

from thinkgate_parsers import Event as ParserEvent
from thinkgate_parsers import Message, fold

from .request import Json


class Logprobs(Struct, frozen=True):
    """Those of the text that comes next."""

    entries: list[Json]


class Raw(Struct, frozen=True):
    """The text that the parser was given. Only the inspector asks for it."""

    text: str
    by_model: bool


class Finish(Struct, frozen=True):
    reason: Literal["stop", "length", "tool_calls"]


Event = ParserEvent | Logprobs | Raw | Finish
Batch = tuple[int, list[Event]]  # a choice's index, and what one read from the engine gave


def message_of(events: list[Event]) -> Message:
    return fold(event for event in events if not isinstance(event, Logprobs | Raw | Finish))


@dataclass(slots=True)
class Usage:
    prompt: int = 0
    cached: int = 0
    completion: int = 0
    reasoning: int = 0
