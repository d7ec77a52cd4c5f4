"""What a parser reports, and the message that its reports add up to.

An event is final: nothing later corrects or withdraws it. A whole reply is the same events as a streamed one, folded.
A reply that reasons and then calls a tool gives:

    Reasoning("Let me look.")  CallStart(id, "f")  CallArguments('{"n": 2')  CallArguments("}")  CallEnd()
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum, auto
from itertools import groupby
from typing import Literal, assert_never

from msgspec import Struct


class Reasoning(Struct, frozen=True):
    """A fragment of the model's reasoning."""

    text: str


class Text(Struct, frozen=True):
    """A fragment of the answer."""

    text: str


class MessageStart(Text, frozen=True):
    """The start of a message that is commentary or that follows another, in a format with channels.

    Only a steerable parser gives these. The text is the break between the two messages, for a caller that joins them.
    """

    is_commentary: bool


class CallStart(Struct, frozen=True):
    """The start of a tool call."""

    id: str
    name: str


class CallArguments(Struct, frozen=True):
    """A fragment of a call's JSON. The closing brace comes only once the call is known to be complete."""

    text: str


class CallEnd(Struct, frozen=True):
    """The end of a call that is complete."""


class CallAbort(Struct, frozen=True):
    """The end of a call that was cut by the token limit, or is malformed. If it was held back, it had no CallStart."""

    cut: bool


Event = Reasoning | Text | CallStart | CallArguments | CallEnd | CallAbort


class Slip(StrEnum):
    """The kinds of mistake that can be recovered. docs/recovery.md gives an example of each."""

    MISSING_WRAPPER = auto()
    MISSING_OPENER = auto()
    MISSING_CLOSER = auto()
    MISSPELT_MARKER = auto()
    STRAY_MARKER = auto()
    CONTROL_CHARACTER = auto()
    UNKNOWN_ESCAPE = auto()
    BRACKET = auto()
    COMMA = auto()
    QUOTING = auto()
    OTHER_NOTATION = auto()
    QUALIFIED_NAME = auto()
    LOOSE_TYPE = auto()
    WRAPPED_ARGUMENTS = auto()
    REPEATED_KEY = auto()
    HEADER = auto()
    OPEN_FENCE = auto()
    CALL_IN_REASONING = auto()
    EXTRA_REASONING = auto()
    TEXT_AFTER_END = auto()


class Recovery(Struct, frozen=True):
    """A slip of the model's that had one possible reading, and was read so. It is reported apart from the events."""

    kind: Slip
    position: int  # in the text that the parser was fed


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A complete call. `arguments` is a JSON object, as text."""

    id: str
    name: str
    arguments: str


@dataclass(frozen=True, slots=True)
class ReadingProblem:
    """Something that was wrong with a reply's text. Programs should go by `kind`, and `message` is for people."""

    kind: Literal["recovered", "malformed", "cut"]
    message: str


@dataclass(frozen=True, slots=True)
class Message:
    """An assistant's whole reply. Two are equal if they say the same, whatever problems their texts had."""

    reasoning: str = ""
    content: str = ""
    calls: tuple[ToolCall, ...] = ()
    problems: tuple[ReadingProblem, ...] = field(default=(), compare=False)


def fold(events: Iterable[Event], problems: Iterable[ReadingProblem] = ()) -> Message:
    """The message that the events add up to. Only calls that ended are kept. `problems` are those of the parser."""
    reasoning: list[str] = []
    content: list[str] = []
    calls: list[ToolCall] = []
    call_id = ""
    name = ""
    arguments = ""
    for event in merged(events):
        match event:
            case Reasoning(text):
                reasoning.append(text)
            case Text(text):
                content.append(text)
            case CallStart():
                call_id = event.id
                name = event.name
            case CallArguments(text):
                arguments = text
            case CallEnd():
                calls.append(ToolCall(call_id, name, arguments))
            case CallAbort():
                pass
            case _:
                assert_never(event)
    return Message("".join(reasoning), "".join(content), tuple(calls), tuple(problems))


def merged(events: Iterable[Event]) -> list[Event]:
    """Joins neighbouring fragments of one kind."""
    result: list[Event] = []
    for kind, group in groupby(events, type):
        if kind is Reasoning or kind is Text or kind is CallArguments:
            result.append(kind("".join([event.text for event in group])))  # type: ignore[union-attr]
        else:
            result.extend(group)
    return result
