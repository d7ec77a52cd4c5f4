"""Where a reply stands, and the text that takes it on to its next part.

The thinking mode is read from the end of the rendered prompt, and never from a flag. A prefill is written as the model
would have written it. Each function that makes one is given `text`, the end of the prompt and of the reply so far, and
leaves out what is already there.
"""

from enum import Enum

from .description import NAME, Format, MarkerPair, canonical, stripped
from .writer import call_opening, envelope_of

_PROMPT_TAIL = 1000  # characters; more than a marker and the whitespace after it


class Thinking(Enum):
    """Whether the text that comes next is reasoning."""

    OPEN = "open"
    CLOSED = "closed"
    UNDECIDED = "left to the model"


def starting_mode(prompt: str, format: Format) -> Thinking:
    """The mode in which a reply begins. With channels it is undecided, since each message's header says."""
    if format.channels:
        return Thinking.UNDECIDED
    return thinking_mode(prompt, format.reasoning)


def thinking_mode(prompt: str, markers: MarkerPair | None) -> Thinking:
    """The mode that the prompt's last marker sets. Only its end counts, since users' text may hold the markers too."""
    tail = prompt[-_PROMPT_TAIL:].rstrip()
    if markers is None or tail.endswith(stripped(*markers.close)):
        return Thinking.CLOSED
    if tail.endswith(stripped(*markers.open)):
        return Thinking.OPEN
    return Thinking.UNDECIDED


# Prefills


def end_of_reasoning(format: Format, text: str, opener: str) -> str:
    """Closes open reasoning. Where a format has several pairs of markers, `opener` picks the closer."""
    if format.channels:
        return format.channels.close[0] + format.channels.start
    assert format.reasoning
    closer = _matching_closer(format.reasoning, opener)
    if text.endswith("\n"):
        return closer
    return "\n" + closer


def _matching_closer(markers: MarkerPair, opener: str) -> str:
    for known_opener, closer in zip(stripped(*markers.open), markers.close, strict=False):
        if opener.endswith(known_opener):
            return closer
    return markers.close[0]


def rule_out_reasoning(format: Format, text: str) -> str:
    """Keeps a model from reasoning again. Only channels let it do so, and there the answer's header prevents it."""
    if format.channels:
        return start_of_answer(format, text)
    return ""


def start_of_answer(format: Format, text: str) -> str:
    """Everything between closed reasoning and the answer's first word."""
    if format.channels:
        return _in_new_message(format.channels.start, text, format.channels.answer_header)
    if text.rstrip().endswith(stripped(*format.answer.open)):
        return ""
    return canonical(format.answer.open)


def start_of_call(format: Format, text: str, name: str | None, index: int) -> str:
    """Everything before a call's arguments. With no name, as much as comes before the model has to choose one."""
    opening = call_opening(format, name, index)
    if format.channels:
        return _in_new_message(format.channels.start, text, opening)
    opener = canonical(format.call.open)
    if format.unmarked and text.endswith(opener):
        opening = opening.removeprefix(opener)
    if text[-1:].isspace():
        return opening.lstrip()
    return opening


def _in_new_message(start: str, text: str, header: str) -> str:
    if text.rstrip().endswith(start):
        return header
    return start + header


def end_of_call(format: Format, name: str) -> str:
    """What follows a call's JSON. That JSON is the envelope if the format has one, and otherwise the arguments."""
    return canonical(format.call.close).replace(NAME, name)


def has_envelope(format: Format) -> bool:
    """Whether a call is written as one JSON object that holds its name and its arguments."""
    return envelope_of(format) is not None


# The markers at which a part of the reply ends


def reasoning_closers(format: Format) -> tuple[str, ...]:
    """The markers at which reasoning usually ends."""
    if format.channels:
        return stripped(*format.channels.close)
    if format.reasoning:
        return stripped(*format.reasoning.close)
    return ()


def start_of_any_call(format: Format) -> tuple[str, ...]:
    """The text with which every call begins, as far as it takes to tell one from a mention of its opener.

    It is only the opener where models differ in what follows that, as in the spaces of a list.
    """
    opening = call_opening(format, None, 0).lstrip()
    if format.channels or format.section.listed or not opening.startswith(format.openers):
        return format.openers[:1]
    if envelope_of(format):
        opening += "{"
    return (opening,)


def call_closers(format: Format) -> tuple[str, ...]:
    """The marker at which a call usually ends, if the format has one that is the same for every tool.

    There is none if a value may hold that marker, since only what follows it then shows that the call is over.
    """
    closer = canonical(format.call.close)
    if format.may_end_early or NAME in closer:
        return ()
    return stripped(closer)
