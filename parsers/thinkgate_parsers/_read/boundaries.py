"""Finds where a call begins and where it ends. Nothing here emits an event, so all of it can serve a look ahead.

- `HeadReader` reads what stands between a call's opener and its arguments, and decides whether a name may be called.
- `Boundaries` knows the markers between calls. Where a closer is missing or surplus, what follows is the evidence: the
  end of the turn or another call shows that a call is over, and text does not.
- `LeftoverReader` finds the rest of a call that only seemed to end.
"""

import re
from functools import lru_cache

from .._events import Slip
from .._format.description import ID, KEY, NAME, PLACEHOLDERS, Head, Tags, stripped
from .cursor import SPACE, Step, drop
from .faults import TOO_TANGLED, Malformed, quoted
from .state import ReaderState, is_tag

_VALID_NAME = re.compile(r"[^\s<>\"\ud800-\udfff]{1,256}")
_NAME_PUNCTUATION = frozenset(".:/-")
_NAMESPACE = "functions"  # OpenAI's, which many models have seen in training

_CLOSING_TAG_START = "</"
_TAG_NAME = re.compile(r"[^\n<>]*")
_STRAY_BRACKETS = ("}", "]", ")")
_MOST_STRAYS = 4

_ONLY_PUNCTUATION = "}]), \t\r\n"
_QUOTE_OR_ESCAPE = re.compile(r"\\.|[\"']", re.DOTALL)
_LOOK_BEHIND = 200  # characters; more than a value's closer and the whitespace after it

# Why a call is malformed
_ENDS_TWICE = "a second ending follows it, so the first may be a part of a value"


class HeadReader:
    """The reader of a call's head: its name, and the literals and ids around it."""

    def __init__(self, state: ReaderState, *, takes_any_name: bool = False) -> None:
        self._state = state
        self._cursor = state.cursor
        self._takes_any_name = takes_any_name  # for a look ahead, which only asks whether this is a call

    def read(self, head: Head, *, marked: bool) -> Step[str]:
        """Reads the head, and gives the name if it holds one."""
        cursor = self._cursor
        name = ""
        for index, part in enumerate(head):
            following = head[index + 1 :]
            yield from cursor.read_while(SPACE)
            if isinstance(part, tuple):  # an optional group, which its first literal announces
                if (yield from cursor.peek(stripped(part[0]))):
                    yield from self.read(part, marked=marked)
            elif part == NAME:
                written = yield from self._name(_word_pattern(following))
                name = self.accept(written, marked=marked)
            elif part in PLACEHOLDERS:
                word = yield from cursor.read_while(_word_pattern(following))
                if part == ID and not self._takes_any_name:
                    self._state.written_id = word
            elif part.strip():
                yield from self._literal(part.strip())
        return name

    def accept(self, name: str, *, marked: bool) -> str:
        """The tool that the name stands for. With no marker before it, or after a slip, it must be an offered one."""
        state = self._state
        if name not in state.tools and state.can_recover:
            offered = self._unqualified(name)
            if offered:
                state.slip(Slip.QUALIFIED_NAME)
                name = offered
        if name not in state.tools and not self._takes_any_name:
            is_doubtful = bool(state.output.slips) or not marked
            if state.only_offered or (state.tools and is_doubtful):
                raise Malformed(f"{quoted(name)} is not a tool that was offered")
        if not _VALID_NAME.fullmatch(name):
            raise Malformed(f"{quoted(name)} is not a valid name for a tool")
        state.call_name = name
        return name

    def _unqualified(self, name: str) -> str:
        """The offered tool `f` that is meant by `" f "`, `functions.f`, `f.f` or a filled `f.*`, if there is one."""
        tools = self._state.tools
        if name.strip() in tools:
            return name.strip()
        first, _, rest = name.partition(".")
        if first == _NAMESPACE:
            meant = rest
        elif first == rest or self._state.format.call.wildcard:
            meant = first
        else:
            return ""
        if meant not in tools:
            return ""
        return meant

    def _literal(self, literal: str) -> Step[None]:
        """Reads a literal. It may be missing, or only its last sign may be there, if all else shows a call."""
        if (yield from self._state.take_loosely((literal,))):
            return
        self._state.slip(Slip.MISSING_OPENER)
        last_sign = literal[-1]
        if not last_sign.isalnum():
            yield from self._cursor.take((last_sign, '"' + last_sign))

    def _name(self, word: re.Pattern[str]) -> Step[str]:
        """Reads a tool's name. An offered one may hold punctuation that would otherwise end it, as in `files@read`."""
        name = yield from self._cursor.read_while(word)
        longer_names = [offered for offered in self._state.tools if offered.startswith(name) and offered != name]
        rest = yield from self._cursor.take(tuple(longer.removeprefix(name) for longer in longer_names))
        if rest:
            name += rest
            name += yield from self._cursor.read_while(word)
        return name


@lru_cache(maxsize=256)
def _word_pattern(following: Head) -> re.Pattern[str]:
    """A name or an id, which ends at any punctuation that the rest of the head can begin with."""
    punctuation = set(_NAME_PUNCTUATION)
    for part in following:
        if isinstance(part, tuple):
            part = part[0]
        punctuation.discard(part.strip()[:1])
    allowed = re.escape("".join(sorted(punctuation)))
    return re.compile(rf"[\w{allowed}]*")


class Boundaries:
    """The markers that stand between calls, and the questions that readers ask about them.

    A method that asks what follows consumes it, so a caller that only wants the answer passes it to `state.sees`.
    """

    def __init__(self, state: ReaderState) -> None:
        format = state.format
        self._state = state
        self._cursor = state.cursor
        self._format = format
        self.call_openers = stripped(*format.call.open)
        self.section_openers = stripped(*format.section.open)
        self.section_closers = stripped(*format.section.close)
        self.markers = self.call_openers + self.section_openers + self.section_closers
        self.message_closers: tuple[str, ...] = ()
        if format.channels:
            self.message_closers = format.channels.close
        self.turn_closers = self.message_closers + format.end
        self._answer_closers = stripped(*format.answer.close) + state.clipped(format.answer.close)

    def call_closers(self, name: str) -> tuple[str, ...]:
        """The markers that close a call to this tool."""
        return tuple(closer.replace(NAME, name) for closer in stripped(*self._format.call.close))

    # Where a call begins

    def take_opener(self, openers: tuple[str, ...]) -> Step[str]:
        """Consumes an opener, which may be misspelt or written twice."""
        opener = yield from self._state.take_loosely(openers)
        may_be_repeated = is_tag(opener) and self._state.can_recover
        if may_be_repeated and (yield from self._cursor.take_spaced(openers)):
            self._state.slip(Slip.STRAY_MARKER)
        return opener

    def offered_call_begins(self) -> Step[bool]:
        """Whether a call to an offered tool comes next, from just after where its opener would be."""
        state = self._state
        if (yield from self._envelope_begins()):
            return True
        state.call_name = ""
        name = yield from HeadReader(state).read(self._format.call.head, marked=False)
        if name not in state.tools:
            return False
        return (yield from self._arguments_begin(name))

    def any_call_begins(self) -> Step[bool]:
        """Whether a call to any tool comes next. It consumes the call's openers, if it has any, and its head."""
        state = self._state
        section_opener = yield from state.take_loosely(self.section_openers)
        if section_opener and self._format.section.listed:
            yield from self._cursor.take_spaced(("[",))
        call_opener = yield from state.take_loosely(self.call_openers)
        if self.call_openers and not (section_opener or call_opener):
            return False
        if (yield from self._envelope_begins()):
            return True
        name = yield from HeadReader(state, takes_any_name=True).read(self._format.call.head, marked=True)
        if not name:
            return False
        return (yield from self._arguments_begin(name))

    def _opened_call_begins(self) -> Step[bool]:
        """Whether an opener comes next, and then a list or a call to an offered tool."""
        section_opener = yield from self._state.take_loosely(self.section_openers)
        call_opener = yield from self._state.take_loosely(self.call_openers)
        if not (section_opener or call_opener):
            return False
        if section_opener and self._format.section.listed and (yield from self._cursor.peek(("[",))):
            return True
        return (yield from self.offered_call_begins())

    def _envelope_begins(self) -> Step[bool]:
        if not self._format.envelope:
            return False
        return bool((yield from self._cursor.peek_spaced(("{",))))

    def _arguments_begin(self, name: str) -> Step[bool]:
        arguments = self._format.arguments
        starts: tuple[str, ...] = (arguments.literal.open,)
        if arguments.tagged:
            starts = stripped(arguments.tagged.open) + self.call_closers(name)
            starts += self._state.misspellings(starts)
        return bool((yield from self._cursor.peek_spaced(starts)))

    # Where a call ends

    def recover_closer(self, closers: tuple[str, ...], *, may_stop: bool) -> Step[None]:
        """Ends a call whose closer is misspelt or missing, if what follows shows that the call is over.

        The section's closer stands for a missing one. With `may_stop`, so does the end of the text.
        """
        state = self._state
        closer = yield from state.take_loosely(closers)
        if not closer:
            state.slip(Slip.MISSING_CLOSER)
        section_ends = yield from state.sees(state.take_loosely(self.section_closers))
        if not (closer or may_stop) and (yield from self._cursor.at_end()):
            raise Malformed("the reply ends with no closer, and more arguments might have followed")
        if not section_ends and not (yield from state.sees(self.no_text_follows())):
            raise Malformed("other text stands where an argument or the end of the call should")

    def no_text_follows(self) -> Step[bool]:
        """Whether the turn ends here or another call begins, with at most the closer of the section between."""
        yield from self._state.take_loosely(self.section_closers)
        if (yield from self._cursor.take_spaced(self.message_closers)):
            return True
        yield from self._cursor.take(self._answer_closers)
        if (yield from self._state.attempt(self._opened_call_begins())):
            return True
        return (yield from self._state.has_stopped())

    def skip_strays(self, expected: tuple[str, ...]) -> Step[bool]:
        """Drops surplus closers before one of the `expected` markers, another call or the end of the turn.

        One of the format's own closers is dropped before text too. It says whether it dropped anything.
        """
        state = self._state
        if not state.can_recover or not (yield from state.sees(self._take_stray(expected))):
            return False
        if (yield from state.attempt(self._take_strays(expected))):
            return True
        return (yield from state.attempt(self._take_stray(expected, foreign=())))

    def take_stray_tag(self, expected: tuple[str, ...]) -> Step[bool]:
        """Consumes one closing tag that has no part to play here, and says whether there was one."""
        return self._take_stray(expected, foreign=(_CLOSING_TAG_START,))

    def _take_strays(self, expected: tuple[str, ...]) -> Step[bool]:
        """Consumes a few strays, and says whether what follows them shows that they are no text."""
        state = self._state
        for _ in range(_MOST_STRAYS):
            if not (yield from state.attempt(self._take_stray(expected))):
                break
        if (yield from state.sees(self._cursor.peek_spaced(expected + self._format.end))):
            return True
        return (yield from state.sees(self.no_text_follows()))

    def _take_stray(
        self, expected: tuple[str, ...], foreign: tuple[str, ...] = (_CLOSING_TAG_START, *_STRAY_BRACKETS, ",")
    ) -> Step[bool]:
        """Consumes one surplus closer: one of the format's own, or one that begins with a `foreign` marker."""
        cursor = self._cursor
        meaningful = self._meaningful_markers(expected)
        marker = yield from cursor.take_spaced(meaningful + self._own_closing_tags() + foreign)
        if not marker or marker in meaningful:
            return False
        if marker == _CLOSING_TAG_START:
            name = yield from cursor.read_while(_TAG_NAME)
            if not name or not (yield from cursor.take((">",))):
                return False
        if marker == ",":
            self._state.slip(Slip.COMMA)
        elif marker in _STRAY_BRACKETS:
            self._state.slip(Slip.BRACKET)
        else:
            self._state.slip(Slip.STRAY_MARKER)
        return True

    def _meaningful_markers(self, expected: tuple[str, ...]) -> tuple[str, ...]:
        """The markers that may look like strays, but have a part to play after a call."""
        markers = expected + self._state.misspellings(expected)
        markers += self.call_openers + self.section_openers + self._answer_closers + self.turn_closers
        if self._format.reasoning:
            markers += stripped(*self._format.reasoning.close)
        return markers

    def _own_closing_tags(self) -> tuple[str, ...]:
        closers = stripped(*self._format.call.close) + self.section_closers
        tags = self._format.arguments.tagged
        if tags:
            closers += stripped(tags.close)
        return tuple(filter(is_tag, closers))


class AnyValueCloser:
    """The closer of a tag's value, for a reader that does not know the value's key.

    In most formats that is one literal. Where a closer repeats its key, as `</$key>` does, the key may be any name.
    """

    def __init__(self, tags: Tags) -> None:
        self._around_key = tags.close.strip().split(KEY)

    @property
    def markers(self) -> tuple[str, ...]:
        """The closer as the cursor can look for it. There is no such marker if it holds a key."""
        if len(self._around_key) > 1:
            return ()
        return stripped(*self._around_key)

    def ends(self, text: str) -> bool:
        """Whether the text ends with a whole closer, but for whitespace."""
        closer = "[^<>]*".join(map(re.escape, self._around_key))
        return bool(re.search(rf"{closer}\s*\Z", text))

    def may_end(self, text: str) -> bool:
        """As `ends`, but only what follows the key has to be there. It is for a reader that refuses when in doubt."""
        return text.rstrip().endswith(self._around_key[-1].strip())


class LeftoverReader:
    """The reader of what follows a call. It consumes nothing, unless that is the rest of the call.

    A value may hold the very text that ends a call, if the format does not escape it or the model forgot to. The call
    then seems to end early, with a part of the value. What gives it away is the real ending, left over in the text
    that follows. So such a call is complete only when the turn ends, another call begins, or the text after it has no
    such ending.
    """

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
        if state.in_draft_call:
            # Any text after a draft undoes it, so only a leftover that could pass for stray closers matters.
            if (yield from state.sees(self._value_closer_follows())):
                raise Malformed(_ENDS_TWICE)
            return
        has_every_closer = Slip.MISSING_CLOSER not in state.output.slips
        if has_every_closer and (yield from state.sees(self._markup_follows())):
            return
        if self._cursor.has_reread_too_much:
            raise Malformed(TOO_TANGLED)
        if self._format.call.close:
            has_leftover = yield from self._take_endings(state.call_name, stops_at_call=state.awaits_call)
        else:
            has_leftover = yield from state.attempt(self._take_rest_of_literal())
        if has_leftover:
            raise Malformed(_ENDS_TWICE)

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
        """Consumes the text through the last ending of a call that no opener began, and says whether there is one.

        `stops_at_call` ends the search at the next call. Unless it `trusts_openers`, no ending belongs to a later call.
        """
        state = self._state
        cursor = self._cursor
        boundaries = self._boundaries
        closers = boundaries.call_closers(name)
        openers = boundaries.section_openers
        if boundaries.call_openers:
            openers = boundaries.call_openers + state.misspellings(boundaries.call_openers, in_text=True)
        start = cursor.position
        end = start
        open_calls = 0
        while marker := (yield from cursor.stream_before(closers + openers, drop)):
            if marker in closers:
                before = cursor.text_since(max(start, cursor.position - _LOOK_BEHIND))
                if open_calls:
                    open_calls -= 1
                elif self._ends_as_arguments_do(before):
                    end = cursor.position + len(marker)
            elif (yield from state.sees(boundaries.any_call_begins())):
                if stops_at_call:
                    break
                if trusts_openers:
                    open_calls += 1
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
        yield from self._cursor.take_spaced(self._boundaries.section_closers)
        tags = self._format.arguments.tagged
        if tags is None:
            return False
        return bool((yield from self._cursor.peek_spaced(AnyValueCloser(tags).markers)))

    def _ends_as_arguments_do(self, text: str) -> bool:
        arguments = self._format.arguments
        if arguments.tagged:
            return AnyValueCloser(arguments.tagged).may_end(text)
        return text.rstrip().endswith((arguments.literal.close, ")"))

    def _take_rest_of_literal(self) -> Step[bool]:
        """Whether the text up to the next marker ends as a call does, and has an unmatched bracket or quote."""
        format = self._format
        literal = format.arguments.literal
        pieces: list[str] = []
        marker = yield from self._cursor.stream_before(format.openers + self._boundaries.turn_closers, pieces.append)
        text = "".join(pieces).rstrip()
        marks = _QUOTE_OR_ESCAPE.findall(text)
        unmatched_quotes = [quote for quote in literal.quotes if marks.count(quote) % 2]
        if marker in format.openers and literal.quotes[0] in unmatched_quotes:
            return True  # that opener stands in a string

        for closer in self._boundaries.section_closers:
            text = text.removesuffix(closer).rstrip()
        if self._state.in_list:
            text = text.removesuffix("]").rstrip()
        if not text.endswith(literal.close) or not text.strip(_ONLY_PUNCTUATION):
            return False
        has_unmatched_bracket = text.count(literal.close) > text.count(literal.open)
        return has_unmatched_bracket or bool(unmatched_quotes)
