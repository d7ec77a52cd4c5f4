"""Finds the rest of a call that only seemed to end.

A value may hold the very text that ends a call, if the format does not escape it or the model forgot to. The call then
seems to end early, with a part of the value. What gives it away is the real ending, left over in the text that follows.
So such a call is complete only when the turn ends, another call begins, or the text after it has no such ending.
"""

import re

from .._events import Slip
from .._format.description import KEY, stripped
from .boundaries import Boundaries
from .cursor import SPACE, Malformed, Step, drop
from .state import ReaderState

_PUNCTUATION = "}]), \t\r\n"
_QUOTE_OR_ESCAPE = re.compile(r"\\.|[\"']", re.DOTALL)
_CONTEXT = 200  # characters; more than a value's closer and the whitespace after it


class LeftoverReader:
    """The reader of what follows a call. It consumes nothing, unless that is the rest of the call."""

    def __init__(self, state: ReaderState, boundaries: Boundaries) -> None:
        self._state = state
        self._cursor = state.cursor
        self._format = state.format
        self._boundaries = boundaries

    def confirm_end(self) -> Step[None]:
        """Raises Malformed, past the leftover, if the call that was just read did not really end here."""
        state = self._state
        if not self._format.may_end_early:
            return
        if state.in_draft_call:  # any text after a draft undoes it, so only what could pass for stray closers matters
            if (yield from state.sees(self._value_closer_follows())):
                raise Malformed
            return
        has_every_closer = Slip.MISSING_CLOSER not in state.output.slips
        if has_every_closer and (yield from state.sees(self._markup_follows())):
            return
        if self._cursor.has_reread_too_much:
            raise Malformed
        if self._format.call.close:
            has_leftover = yield from self._take_endings(state.call_name, stops_at_call=state.awaits_call)
        else:
            has_leftover = yield from state.attempt(self._take_rest_of_literal())
        if has_leftover:
            raise Malformed

    def skip_rest_of_failed(self, name: str) -> Step[None]:
        """Consumes the rest of a malformed call, if that goes on past its first closer.

        The calls that stand in it are examples in a value. Where values are not escaped, any later call may be one,
        unless it follows at once.
        """
        if not self._format.call.close:
            return
        if self._cursor.has_reread_too_much:
            yield from self._cursor.stream_until((), drop)
            return
        trusts_openers = True
        if self._format.may_end_early:
            trusts_openers = yield from self._state.sees(self._markup_follows())
        yield from self._take_endings(name, trusts_openers=trusts_openers)

    def _take_endings(self, name: str, *, stops_at_call: bool = False, trusts_openers: bool = True) -> Step[bool]:
        """Consumes the text through the last ending of a call that no opener began, and says whether there is one."""
        state = self._state
        cursor = self._cursor
        boundaries = self._boundaries
        closers = boundaries.call_closers(name)
        openers = boundaries.call_openers + state.misspellings(boundaries.call_openers, in_text=True)
        openers = openers or boundaries.section_openers
        start = cursor.position
        end = start
        open_calls = 0
        while marker := (yield from cursor.stream_before(closers + openers, drop)):
            if marker in closers:
                before = cursor.text_since(max(start, cursor.position - _CONTEXT))
                yield from cursor.take((marker,))
                if open_calls:
                    open_calls -= 1
                elif self._ends_in_value(before.rstrip()):
                    end = cursor.position
                continue
            begins_call = yield from state.sees(boundaries.any_call_begins())
            if begins_call and stops_at_call:
                break
            open_calls += begins_call and trusts_openers
            yield from cursor.take((marker,))
        cursor.back_to(end)
        cursor.hit_eof = False
        return end > start

    def _markup_follows(self) -> Step[bool]:
        """Whether the turn or the message ends next, or another call begins."""
        state = self._state
        cursor = self._cursor
        format = self._format
        boundaries = self._boundaries
        if state.in_list:
            yield from cursor.take_spaced((",", "]"))
        yield from cursor.take_spaced(stripped(format.call.separator))
        yield from state.take_loosely(boundaries.section_closers)
        yield from cursor.read_while(SPACE)
        if (yield from cursor.at_end()):
            return True
        if not format.call.close and (yield from cursor.peek(boundaries.turn_closers)):
            return True
        return (yield from boundaries.any_call_begins())

    def _value_closer_follows(self) -> Step[bool]:
        tags = self._format.arguments.tagged
        yield from self._cursor.take_spaced(self._boundaries.section_closers)
        if tags is None or KEY in tags.close:
            return False
        return bool((yield from self._cursor.peek_spaced(stripped(tags.close))))

    def _ends_in_value(self, text: str) -> bool:
        tags = self._format.arguments.tagged
        if tags is None:
            return text.endswith((self._format.arguments.literal.close, ")"))
        return text.endswith(tags.close.rpartition(KEY)[2].strip())

    def _take_rest_of_literal(self) -> Step[bool]:
        """Whether the text up to the next marker ends as a call does, and has an unmatched bracket or quote."""
        format = self._format
        boundaries = self._boundaries
        pieces: list[str] = []
        marker = yield from self._cursor.stream_before(format.openers + boundaries.turn_closers, pieces.append)
        text = "".join(pieces).rstrip()
        literal = format.arguments.literal
        quotes = _QUOTE_OR_ESCAPE.findall(text)
        if marker in format.openers and quotes.count(literal.quotes[0]) % 2:
            return True  # that opener stands in a string
        for closer in boundaries.section_closers:
            text = text.removesuffix(closer).rstrip()
        if self._state.in_list:
            text = text.removesuffix("]").rstrip()
        if not text.endswith(literal.close) or not text.strip(_PUNCTUATION):
            return False
        has_odd_quote = any(quotes.count(quote) % 2 for quote in literal.quotes)
        return has_odd_quote or text.count(literal.close) > text.count(literal.open)
