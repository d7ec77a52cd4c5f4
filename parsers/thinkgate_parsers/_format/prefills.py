"""Text that takes a reply from where it stands to its next part, written as the model would have written it.

Each function is given `text`, the end of the prompt and of the reply so far, and leaves out what is already there.
"""

from enum import Enum

from .description import NAME, Format, MarkerPair, canonical, stripped
from .writer import call_opening, envelope_of

# Reads the thinking mode from the end of a prompt.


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


def end_of_reasoning(format: Format, text: str, opener: str) -> str:
    """Closes open reasoning. Where a format has several pairs of markers, `opener` picks the closer."""
    if format.channels:
        return format.channels.close[0] + format.channels.start
    assert format.reasoning
    pairs = zip(stripped(*format.reasoning.open), format.reasoning.close, strict=False)
    closer = next((close for open, close in pairs if opener.endswith(open)), format.reasoning.close[0])
    return closer if text.endswith("\n") else "\n" + closer


def rule_out_reasoning(format: Format, text: str) -> str:
    """Keeps a model from reasoning again after it was closed. Only channels allow that, and need an answer's header."""
    return start_of_answer(format, text) if format.channels else ""


def start_of_answer(format: Format, text: str) -> str:
    """Everything between closed reasoning and the answer's first word."""
    if format.channels:
        return _in_new_message(format.channels.start, text, format.channels.answer_header)
    return "" if text.rstrip().endswith(stripped(*format.answer.open)) else canonical(format.answer.open)


def start_of_call(format: Format, text: str, name: str | None, index: int) -> str:
    """Everything before a call's arguments. With no name, as much as comes before the model has to choose one."""
    opening = call_opening(format, name, index)
    if format.channels:
        return _in_new_message(format.channels.start, text, opening)
    if format.unmarked and format.call.open and text.endswith(format.call.open[0]):
        opening = opening.removeprefix(format.call.open[0])
    return opening.lstrip() if text[-1:].isspace() else opening


def end_of_call(format: Format, name: str) -> str:
    """What follows a call's JSON: its envelope, if it has one, and otherwise its arguments."""
    return canonical(format.call.close).replace(NAME, name)


def has_envelope(format: Format) -> bool:
    return envelope_of(format) is not None


def reasoning_closers(format: Format) -> tuple[str, ...]:
    """The markers at which reasoning usually ends."""
    closers = format.channels.close if format.channels else format.reasoning.close if format.reasoning else ()
    return stripped(*closers)


def call_closers(format: Format) -> tuple[str, ...]:
    """The marker at which a call usually ends, if the format has one that is the same for every tool.

    There is none if a value may hold that marker, since only what follows it then shows that the call is over.
    """
    if format.may_end_early:
        return ()
    return tuple(closer for closer in stripped(canonical(format.call.close)) if NAME not in closer)


def _in_new_message(start: str, text: str, header: str) -> str:
    return header if text.rstrip().endswith(start) else start + header
