"""Finds where a call ends when its closer is missing or has company. What follows the call is the evidence."""

import re
from functools import lru_cache

from .._events import Slip
from .._format.description import KEY, NAME, PLACEHOLDERS, Head, stripped
from .cursor import SPACE, Malformed, Step, drop
from .state import ReaderState, is_tag

# Reads what stands between a call's opener and its arguments, and decides whether a name may be called.

_NAME = re.compile(r"[^\s<>\"\ud800-\udfff]{1,256}")
_NAMESPACE = "functions"  # OpenAI's, which many models have seen in training


@lru_cache(maxsize=256)
def _word_pattern(following: Head) -> re.Pattern[str]:
    """A name or an id, which ends at any punctuation that the rest of the head can begin with."""
    literals = [part if isinstance(part, str) else part[0] for part in following]
    firsts = {literal[0] for literal in stripped(*literals)}
    return re.compile(rf"[\w{re.escape(''.join(sorted(set('.:/-') - firsts)))}]*")


class HeadReader:
    """The reader of a call's head: its name, and the literals and ids around it."""

    def __init__(self, state: ReaderState, *, takes_any_name: bool = False) -> None:
        self._state = state
        self._cursor = state.cursor
        self._takes_any_name = takes_any_name  # for a look ahead, which only asks whether this is a call

    def read(self, head: Head, *, marked: bool) -> Step[str]:
        """Reads the head, and gives the name if it holds one."""
        cursor, name = self._cursor, ""
        for position, part in enumerate(head):
            yield from cursor.read_while(SPACE)
            if isinstance(part, tuple):
                if (yield from cursor.peek(stripped(part[0]))):
                    yield from self.read(part, marked=marked)
            elif part == NAME:
                name = self.accept((yield from self._name(_word_pattern(head[position + 1 :]))), marked=marked)
            elif part in PLACEHOLDERS:
                yield from cursor.read_while(_word_pattern(head[position + 1 :]))
            elif part.strip():
                yield from self._literal(part.strip())
        return name

    def accept(self, name: str, *, marked: bool) -> str:
        """The tool that the name stands for. With no marker before it, or after a slip, it must be an offered one."""
        state = self._state
        if name not in state.tools and state.can_recover and (offered := self._unqualified(name)):
            state.slip(Slip.QUALIFIED_NAME)
            name = offered
        must_be_offered = state.only_offered or (state.tools and (state.output.slips or not marked))
        is_refused = must_be_offered and name not in state.tools and not self._takes_any_name
        if is_refused or not _NAME.fullmatch(name):
            raise Malformed
        state.call_name = name
        return name

    def _unqualified(self, name: str) -> str:
        if name.strip() in self._state.tools:
            return name.strip()
        first, _, rest = name.partition(".")
        if first == _NAMESPACE:
            first = rest
        elif first != rest and not self._state.format.call.wildcard:
            return ""
        return first if first in self._state.tools else ""

    def _literal(self, literal: str) -> Step[None]:
        """Reads a literal. It may be missing, or only its last sign may be there, if all else shows a call."""
        if not (yield from self._state.take_loosely((literal,))):
            self._state.slip(Slip.MISSING_OPENER)
            if not literal[-1].isalnum():
                yield from self._cursor.take((literal[-1], '"' + literal[-1]))

    def _name(self, word: re.Pattern[str]) -> Step[str]:
        """Reads a tool's name. An offered one may hold punctuation that would otherwise end it, as in `files@read`."""
        name = yield from self._cursor.read_while(word)
        rests = tuple(offered[len(name) :] for offered in self._state.tools if offered.startswith(name))
        if rest := (yield from self._cursor.take(tuple(filter(None, rests)))):
            name += rest + (yield from self._cursor.read_while(word))
        return name


_TAG_NAME = re.compile(r"[^\n<>]*")
_PUNCTUATION = ("}", "]", ")", ",")
_MOST_STRAYS = 4


class Boundaries:
    """The markers that stand between calls, and the questions that readers ask about them."""

    def __init__(self, state: ReaderState) -> None:
        self._state, self._cursor, self._format = state, state.cursor, state.format
        format, tags = state.format, state.format.arguments.tagged
        self.call_openers = stripped(*format.call.open)
        self.section_openers = stripped(*format.section.open)
        self.section_closers = stripped(*format.section.close)
        self._message_closers = format.channels.close if format.channels else ()
        self._answer_closers = stripped(*format.answer.close) + state.clipped(format.answer.close)
        self._closers = stripped(*format.call.close, *format.section.close, tags.close if tags else "")
        self.turn_closers = self._message_closers + format.end
        self.markers = self.call_openers + self.section_openers + self.section_closers

    def call_closers(self, name: str) -> tuple[str, ...]:
        return tuple(closer.replace(NAME, name) for closer in stripped(*self._format.call.close))

    def take_opener(self, openers: tuple[str, ...]) -> Step[str]:
        """Consumes an opener, which may be misspelt or written twice."""
        opener = yield from self._state.take_loosely(openers)
        if opener and is_tag(opener) and self._state.can_recover and (yield from self._cursor.take_spaced(openers)):
            self._state.slip(Slip.STRAY_MARKER)
        return opener

    def mend_closer(self, closers: tuple[str, ...], *, may_stop: bool) -> Step[None]:
        """Ends a call whose closer does not come next.

        `may_stop` lets the end of the text stand for it. The section's closer stands for it too.
        """
        state, cursor = self._state, self._cursor
        if (yield from state.take_loosely(closers)):
            is_over = yield from state.sees(self._section_ends())
        else:
            state.slip(Slip.MISSING_CLOSER)
            is_over = yield from state.sees(self._section_ends())
            if not may_stop and (yield from cursor.at_end()):
                raise Malformed
        if not (is_over or (yield from state.sees(self.no_text_follows()))):
            raise Malformed

    def no_text_follows(self) -> Step[bool]:
        """Whether the turn ends here or another call begins, with at most the closer of the section between."""
        yield from self._state.take_loosely(self.section_closers)
        if (yield from self._cursor.take_spaced(self._message_closers)):
            return True
        yield from self._cursor.take(self._answer_closers)
        return (yield from self._state.attempt(self._next_call())) or (yield from self._state.has_stopped())

    def call_begins(self) -> Step[bool]:
        """Whether a call to an offered tool comes next, leaving its opener aside."""
        state = self._state
        format = self._format
        if format.envelope and (yield from self._cursor.peek_spaced(("{",))):
            return True
        state.call_name = ""
        name = yield from HeadReader(state).read(format.call.head, marked=False)
        return name in state.tools and (yield from self._arguments_begin(name))

    def any_call_begins(self) -> Step[bool]:
        """Whether a call to any tool comes next. It consumes the call's openers, if it has any, and its head."""
        state = self._state
        cursor = self._cursor
        format = self._format
        section = yield from state.take_loosely(self.section_openers)
        if section and format.section.listed:
            yield from cursor.take_spaced(("[",))
        call = yield from state.take_loosely(self.call_openers)
        if self.call_openers and not (section or call):
            return False
        if format.envelope and (yield from cursor.peek_spaced(("{",))):
            return True
        name = yield from HeadReader(state, takes_any_name=True).read(format.call.head, marked=True)
        return bool(name) and (yield from self._arguments_begin(name))

    def _arguments_begin(self, name: str) -> Step[bool]:
        tags = self._format.arguments.tagged
        if tags is None:
            return bool((yield from self._cursor.peek_spaced((self._format.arguments.literal.open,))))
        starts = (*stripped(tags.open), *self.call_closers(name))
        return bool((yield from self._cursor.peek_spaced(starts + self._state.misspellings(starts))))

    def skip_strays(self, expected: tuple[str, ...]) -> Step[bool]:
        """Drops surplus closers before one of the `expected` markers, another call or the end of the turn.

        The format's own closers are dropped before text too.
        """
        if not (self._state.can_recover and (yield from self._state.sees(self.take_stray(expected)))):
            return False
        if (yield from self._state.attempt(self._strays(expected))):
            return True
        return (yield from self._state.attempt(self.take_stray(expected, only_own=True)))

    def take_stray(self, expected: tuple[str, ...], *, only_own: bool = False, only_tags: bool = False) -> Step[bool]:
        """Consumes one closing tag or bracket that has no part to play here."""
        cursor, format = self._cursor, self._format
        meaningful = expected + self._state.misspellings(expected)
        meaningful += self.call_openers + self.section_openers + self._answer_closers + format.end
        meaningful += self._message_closers + (stripped(*format.reasoning.close) if format.reasoning else ())
        own = tuple(filter(is_tag, self._closers))
        others = () if only_own else ("</",) if only_tags else ("</", *_PUNCTUATION)
        marker = yield from cursor.take_spaced(meaningful + own + others)
        if not marker or marker in meaningful:
            return False
        if marker == "</" and not ((yield from cursor.read_while(_TAG_NAME)) and (yield from cursor.take((">",)))):
            return False
        self._state.slip(
            Slip.STRAY_MARKER if marker not in _PUNCTUATION else Slip.COMMA if marker == "," else Slip.BRACKET
        )
        return True

    def _strays(self, expected: tuple[str, ...]) -> Step[bool]:
        state = self._state
        for _ in range(_MOST_STRAYS):
            if not (yield from state.attempt(self.take_stray(expected))):
                break
        return (yield from state.sees(self._cursor.peek_spaced(expected + self._format.end))) or (
            yield from state.sees(self.no_text_follows())
        )

    def _section_ends(self) -> Step[str]:
        return self._state.take_loosely(self.section_closers)

    def _next_call(self) -> Step[bool]:
        section = yield from self._state.take_loosely(self.section_openers)
        call = yield from self._state.take_loosely(self.call_openers)
        if section and self._format.section.listed and (yield from self._cursor.peek(("[",))):
            return True
        return bool(section or call) and (yield from self.call_begins())


# Finds the rest of a call that only seemed to end.
#
# A value may hold the very text that ends a call, if the format does not escape it or the model forgot to. The call
# then
# seems to end early, with a part of the value. What gives it away is the real ending, left over in the text that
# follows.
# So such a call is complete only when the turn ends, another call begins, or the text after it has no such ending.

_CALL_PUNCTUATION = "}]), \t\r\n"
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
        if not text.endswith(literal.close) or not text.strip(_CALL_PUNCTUATION):
            return False
        has_odd_quote = any(quotes.count(quote) % 2 for quote in literal.quotes)
        return has_odd_quote or text.count(literal.close) > text.count(literal.open)
