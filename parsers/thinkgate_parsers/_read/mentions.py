"""Tells an end token that ends the turn from one that the text only mentions."""

import re

from .._events import Slip
from .cursor import SPACE, Sink, Step
from .state import ReaderState

_CAPITALS = re.compile(r"[A-Z_]*")
_SENTENCE_ENDS = ".!?\u3002\uff01\uff1f"
_SPECIAL_TOKENS = ("<|", "<\uff5c")


def stream_in_turn(state: ReaderState, markers: tuple[str, ...], sink: Sink, *, is_answer: bool = False) -> Step[str]:
    """As the cursor's `stream_before`, but it drops an end token that ends the turn.

    In the answer, it also drops all that the model wrote after it because the engine did not stop.
    """
    cursor, channels, stops = state.cursor, state.format.channels, markers + state.format.end
    while (marker := (yield from cursor.stream_before(stops, sink))) and marker not in markers:
        yield from cursor.take((marker,))
        space = yield from cursor.read_while(SPACE)
        if (yield from cursor.at_end()) or (channels and (yield from cursor.peek((channels.start,)))):
            return ""
        if is_answer and state.recover and not state.in_prefill and (yield from _ends_the_turn(state, marker, space)):
            yield from drop_the_rest(state)
            return ""
        sink(marker + space)
    return marker


def drop_the_rest(state: ReaderState) -> Step[None]:
    """Consumes all that the model wrote after it had ended its turn."""
    state.recovered(Slip.TEXT_AFTER_END)
    yield from state.cursor.stream_until((), lambda _: None)


def _ends_the_turn(state: ReaderState, marker: str, space: str) -> Step[bool]:
    """Whether an end token was meant as one, although `space` and more text follow it."""
    output = state.output
    if output.is_after_call:
        return True
    before, ends_line = output.fences.line()[-1:], "\n" in space
    is_attached = bool(before.strip()) and before not in "\"'(`"
    if output.fences.inside() or (before and not is_attached and not ends_line):
        return False
    could_be_html = marker.startswith("</")
    if is_attached and (ends_line or before in _SENTENCE_ENDS) and not could_be_html:
        return True
    state.cursor.record()
    token_follows = yield from _takes_token(state, _SPECIAL_TOKENS if could_be_html else ("<",))
    state.cursor.rewind()
    return token_follows


def _takes_token(state: ReaderState, starts: tuple[str, ...]) -> Step[bool]:
    """Whether something like a special token comes next, as at the start of another turn."""
    cursor = state.cursor
    if (start := (yield from cursor.take((*starts, *state.format.end, "[")))) != "[":
        return bool(start)
    return len((yield from cursor.read_while(_CAPITALS))) > 3 and bool((yield from cursor.take(("]",))))
