"""Reads the thinking mode from the end of a prompt."""

from enum import Enum

from .description import Format, MarkerPair, stripped


class Thinking(Enum):
    """Whether the text that comes next is reasoning."""

    OPEN = "open"
    CLOSED = "closed"
    UNDECIDED = "left to the model"


def starting_mode(prompt: str, format: Format) -> Thinking:
    """The mode in which a reply begins. With channels it is undecided, since each message's header says."""
    return Thinking.UNDECIDED if format.channels else thinking_mode(prompt, format.reasoning)


def thinking_mode(prompt: str, markers: MarkerPair | None) -> Thinking:
    """The mode that the prompt's last marker sets. Only its end counts, since users' text may hold the markers too."""
    tail = prompt[-1000:].rstrip()
    if markers is None or tail.endswith(stripped(*markers.close)):
        return Thinking.CLOSED
    return Thinking.OPEN if tail.endswith(stripped(*markers.open)) else Thinking.UNDECIDED
