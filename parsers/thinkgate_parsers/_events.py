"""What a parser reports. An event is final: nothing later corrects or withdraws it."""

from collections.abc import Iterable
from itertools import groupby

from msgspec import Struct


class Reasoning(Struct, frozen=True):
    text: str


class Text(Struct, frozen=True):
    text: str


class CallStart(Struct, frozen=True):
    id: str
    name: str


class CallArguments(Struct, frozen=True):
    """A fragment of JSON. The closing brace comes only once the call is known to be complete."""

    text: str


class CallEnd(Struct, frozen=True):
    pass


class CallAbort(Struct, frozen=True):
    """A call went wrong: cut by the token limit, or else malformed. A call that was held back has no CallStart."""

    cut: bool


Event = Reasoning | Text | CallStart | CallArguments | CallEnd | CallAbort


def merged(events: Iterable[Event]) -> list[Event]:
    """Joins neighbouring fragments of one kind."""
    result: list[Event] = []
    for kind, group in groupby(events, type):
        if kind is Reasoning or kind is Text or kind is CallArguments:
            result.append(kind("".join([event.text for event in group])))  # type: ignore[union-attr]
        else:
            result.extend(group)
    return result
