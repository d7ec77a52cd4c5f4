"""Reads a section, which is a run of calls, and decides what becomes of each call in it.

The cursor records from the end of the last complete call, so no text is lost whatever happens to the next one.

- A call that ends properly is committed: its last events go out, and its slips are reported.
- A call that the token limit cut is dropped. It is never closed.
- A malformed call is skipped up to its closer. It becomes text again, unless the client has already seen its start.
- A draft, which may be only an example, is held back. It is committed if the turn ends with it, and forgotten if not.

Throughout, `marked` says that a marker has announced the calls. Where none has, only the name of an offered tool tells
a call from prose.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from .._events import Slip
from .._format.description import stripped
from .boundaries import Boundaries, LeftoverReader
from .call import CallReader
from .cursor import SPACE, Step, drop
from .faults import CallFault, Malformed, end_of, expected
from .state import Doubtful, ReaderState

# After one of these slips a reader goes on inside a literal, and may run past the end of its call.
_SLIPS_IN_LITERALS = (Slip.COMMA, Slip.CONTROL_CHARACTER, Slip.QUOTING, Slip.UNKNOWN_ESCAPE)

# Why a call is malformed
_CUT = "the token limit cut it"
_RAN_ON = "a string in it runs on past its end"


class SectionReader:
    """The reader of a run of calls, with the markers around and between them."""

    def __init__(self, state: ReaderState) -> None:
        self._state = state
        self._cursor = state.cursor
        self._output = state.output
        self._format = state.format
        self._boundaries = Boundaries(state)
        self._call = CallReader(state, self._boundaries)
        self._leftovers = LeftoverReader(state, self._boundaries)
        self._call_openers = self._boundaries.call_openers
        self._section_openers = self._boundaries.section_openers
        self._section_closers = self._boundaries.section_closers
        self._failed_at = 0  # the furthest position at which a call has failed

        # The section being read.
        self._drops_text = False
        self._has_section_opener = False
        self._has_call_opener = False  # or the format has none
        self._is_between_calls = False

    def loose_openers(self) -> tuple[str, ...]:
        """The markers at which a call may begin after a slip: its own opener with no section, and misspellings."""
        if not self._state.can_recover:
            return ()
        misspelt = self._state.misspellings(self._section_openers + self._call_openers, in_text=True)
        return self._call_openers + misspelt

    def read(self, *, marked: bool = True, name: str = "") -> Step[bool]:
        """Reads a section. `name` is that of the tool, if a header gave it.

        If the first call is doubtful, this reads nothing and gives False. The caller may then try it as a draft.
        """
        self._state.has_reply = True
        self._cursor.record()
        steps = self._section(marked, name)
        while True:
            try:
                yield from steps
                yield from self._skip_strays(())
                self._output.text(self._cursor.recorded())  # whitespace that was read while looking for another call
                break
            except Doubtful:
                self._state.call_name = ""
                self._output.discard_calls()
                self._cursor.rewind()
                return False
            except Malformed as failure:
                section_goes_on = yield from self._skip_failed_call(marked, failure.reason)
                if not section_goes_on:
                    break
                self._cursor.record()
                steps = self._calls(marked, listed=False)
        self._state.call_name = ""
        return True

    # Drafts

    def read_draft(
        self, slip: Slip | None, *, marked: bool, reasoning_closers: tuple[str, ...], drops_cut: bool
    ) -> Step[bool]:
        """Reads calls that count only if the turn ends with them, and says whether it did. If not, the caller rewinds.

        `slip` is what makes them doubtful, and `reasoning_closers` are given if they stand in the reasoning. With
        `drops_cut`, a call that the token limit cut is dropped as any other cut call is, and is not left as text.
        """
        cursor = self._cursor
        output = self._output
        cursor.record()
        with self._draft():
            try:
                is_real = yield from self._last_sections(slip, marked, reasoning_closers)
                is_cut = False
            except Malformed:
                is_real = False
                is_cut = bool(output.calls.name) and cursor.hit_token_limit
            self._state.call_name = ""
            if is_real:
                output.commit_calls()
                return True
            if is_cut and drops_cut:
                yield from cursor.stream_until((), drop)
                output.abort_call(cursor.recorded(), truncated=True, is_call=True)
                return True
            return False

    def last_call_follows(self, name: str) -> Step[bool]:
        """Whether a whole call follows a header that gave its `name`, and ends the turn. It is for a look ahead."""
        with self._draft():
            yield from self._section(marked=True, name=name)
            return (yield from self._boundaries.no_text_follows())

    @contextmanager
    def _draft(self) -> Iterator[None]:
        """Holds back the calls that are read meanwhile. Unless they are committed or aborted, they leave no trace."""
        calls = self._output.calls
        first_index = calls.index
        calls.hold()
        self._state.in_draft_call = True
        try:
            yield
        finally:
            self._state.in_draft_call = False
            if calls.is_holding:
                self._output.discard_calls()
                calls.index = first_index

    def _last_sections(self, slip: Slip | None, marked: bool, reasoning_closers: tuple[str, ...]) -> Step[bool]:
        """Reads the sections of a draft, and says whether they count."""
        output = self._output
        if slip:
            self._state.slip(slip)
        yield from self._sections(marked)
        if not output.calls.name:
            return False
        if reasoning_closers:
            return (yield from self._turn_ends_in_reasoning(reasoning_closers))
        if output.slips and output.is_in_quotation and slip is not Slip.OPEN_FENCE:
            return False  # a call that is both quoted and faulty is too doubtful
        return (yield from self._turn_ends_in_answer())

    def _sections(self, marked: bool) -> Step[None]:
        """Reads all the sections that follow one another with only whitespace between them."""
        cursor = self._cursor
        while True:
            start = cursor.position
            yield from self._section(marked)
            yield from self._skip_strays(())
            if cursor.position == start:
                raise Malformed("no call follows")
            yield from cursor.read_while(SPACE)
            if (yield from cursor.peek(self._format.openers + self.loose_openers())):
                marked = True
            elif marked or not (yield from self._state.sees(self._boundaries.offered_call_begins())):
                return

    def _turn_ends_in_reasoning(self, closers: tuple[str, ...]) -> Step[bool]:
        state = self._state
        state.tolerate(Slip.CALL_IN_REASONING)
        # The reasoning's closer may follow, unless a caller waits for it and so must hear of it at once.
        if state.can_recover and not state.pause_at:
            yield from self._cursor.take(closers)
        return (yield from state.has_stopped())

    def _turn_ends_in_answer(self) -> Step[bool]:
        yield from self._cursor.take(stripped(*self._format.answer.close))
        # An end token is enough, except in an example, which may go on past one.
        may_be_example = self._output.quotes.is_open() or self._output.has_mentions
        if not may_be_example and (yield from self._cursor.peek_spaced(self._format.end)):
            return True
        return (yield from self._state.has_stopped())

    # One section

    def _section(self, marked: bool, name: str = "") -> Step[None]:
        state = self._state
        format = self._format
        section = format.section
        state.call_name = ""
        state.opener_confirmed = False
        self._has_call_opener = False

        opener = yield from self._boundaries.take_opener(self._section_openers)
        self._has_section_opener = bool(opener)
        if marked and section.open and not opener:
            if section.optional or format.channels:
                state.tolerate(Slip.MISSING_WRAPPER)
            else:
                state.slip(Slip.MISSING_WRAPPER)
        listed = False
        if section.listed:
            listed = yield from self._open_list(marked)

        is_proper_section = bool(opener) or section.optional or not section.open
        self._drops_text = section.drops_text and is_proper_section
        state.in_list = listed
        has_first_marker = bool(opener or format.channels)
        needs_second_marker = listed or bool(self._call_openers)
        state.opener_confirmed = has_first_marker and needs_second_marker
        yield from self._calls(marked, listed, name)

    def _open_list(self, marked: bool) -> Step[bool]:
        """Reads the bracket that opens a list of calls, and says whether the calls are to be read as a list."""
        if (yield from self._cursor.take_spaced(("[",))):
            return True
        if self._format.section.listed == "maybe":
            return False
        if not (marked or self._state.in_draft_call):
            raise Malformed(expected(("[",)))
        self._state.slip(Slip.BRACKET)
        return True

    def _calls(self, marked: bool, listed: bool, name: str = "") -> Step[None]:
        """Reads the rest of a section, from just before a call."""
        self._state.call_name = ""
        has_next = True
        if self._drops_text:
            has_next = yield from self._skip_text()
        while has_next:
            self._is_between_calls = False
            yield from self._one_call(marked, name)
            self._is_between_calls = True
            if listed:
                has_next = yield from self._next_in_list()
            else:
                has_next = yield from self._next_call()

    def _one_call(self, marked: bool, name: str) -> Step[None]:
        state = self._state
        calls = self._output.calls
        is_atomic = self._format.section.atomic
        state.call_name = ""
        opener = yield from self._boundaries.take_opener(self._call_openers)
        self._has_call_opener = bool(opener) or not self._call_openers
        yield from self._call.read(marked=marked, opened=bool(opener), name=name)
        yield from self._leftovers.confirm_end()
        if not state.recover:
            # A section that lacks its closer is then malformed, and that has to be known before its last call ends.
            missing = yield from state.look_ahead(self._missing_closers())
            if missing:
                state.tolerate_missing_closer(missing)
        if is_atomic:
            calls.hold()
        was_wrapped = calls.end()
        if was_wrapped:
            state.slip(Slip.WRAPPED_ARGUMENTS)
        if not is_atomic:
            self._commit()

    def _missing_closers(self) -> Step[tuple[str, ...]]:
        """The closers of which one should come after this call and does not, if no further call does."""
        cursor = self._cursor
        in_list = self._state.in_list
        list_punctuation: tuple[str, ...] = ()
        if in_list:
            list_punctuation = (",", "]")
        punctuation = yield from cursor.take_spaced(list_punctuation)
        if punctuation == ",":
            return ()
        if in_list and not punctuation:
            missing: tuple[str, ...] = ("]",)
        elif self._has_section_opener and not (yield from cursor.peek_spaced(self._section_closers)):
            missing = self._section_closers
        else:
            return ()
        call_follows = yield from self._state.sees(self._boundaries.any_call_begins())
        if call_follows or cursor.hit_token_limit:
            return ()
        return missing

    def _commit(self) -> None:
        if not self._state.in_draft_call:
            self._output.commit_calls()
            self._cursor.record()

    # Between two calls. Each of the first three reads up to the next call of the section, and says if there is one.

    def _next_in_list(self) -> Step[bool]:
        state = self._state
        cursor = self._cursor
        if state.can_recover and (yield from cursor.take_spaced(("}", ")"))):
            state.slip(Slip.BRACKET)
        comma = yield from cursor.take_spaced((",",))
        if not (yield from cursor.take_spaced(("]",))):
            if comma:
                return True
            if (yield from self._unopened_call_follows()):
                if Slip.BRACKET not in self._output.slips:
                    state.slip(Slip.COMMA)
                return True
            # The list lacks its bracket, so something else has to show that it is over.
            state.slip(Slip.BRACKET)
            section_ends = yield from cursor.peek(self._section_closers)
            if not section_ends and not (yield from state.sees(self._boundaries.no_text_follows())):
                raise Malformed(expected((",", "]")))
        self._commit()
        yield from self._skip_strays(self._section_closers)
        if not (yield from self._close_section()):
            self._note_unclosed_section()
        return False

    def _next_call(self) -> Step[bool]:
        cursor = self._cursor
        format = self._format
        if self._drops_text:
            return (yield from self._skip_text())
        separators = stripped(format.call.separator)
        if not (format.section.open or separators or format.channels):
            return False  # each call stands alone, and the turn's reader finds the next
        yield from self._skip_strays(self._section_closers + separators)
        separator = yield from cursor.take_spaced(separators)
        if (yield from self._close_section()):
            return False

        if self._call_openers:
            if (yield from cursor.peek(self._call_openers + self._state.misspellings(self._call_openers))):
                return True
            if self._section_closers and (yield from self._unopened_call_follows()):
                return True
        elif separator or self._section_closers:
            # Calls have no opener, so whatever follows is one, unless the turn ends.
            is_at_end = yield from cursor.at_end()
            if not is_at_end and not (yield from cursor.peek(format.end)):
                return True
        if cursor.hit_token_limit:
            raise Malformed(_CUT)
        self._note_unclosed_section()
        return False

    def _skip_text(self) -> Step[bool]:
        """Drops the text before the next call, in a section where that text means nothing."""
        state = self._state
        if (yield from self._unopened_call_follows()):
            return True
        if (yield from state.sees(state.take_loosely(self._call_openers))):
            return True
        if state.call_name and state.can_recover and (yield from state.sees(state.has_stopped())):
            state.slip(Slip.MISSING_CLOSER)
            self._commit()
            return False

        proper = self._call_openers + self._section_closers
        markers = proper + self._section_openers + state.misspellings(proper, in_text=True)
        pieces: list[str] = []
        marker = yield from self._cursor.stream_before(markers, pieces.append)
        if not marker or marker in self._section_openers:
            raise Malformed("its section never closes")
        has_no_call = marker in self._section_closers and not state.call_name
        if has_no_call and "".join(pieces).strip():
            raise Malformed("its section holds no call")  # prose that only mentions the two markers
        is_closed = yield from self._close_section()
        return not is_closed

    def _unopened_call_follows(self) -> Step[bool]:
        if not self._state.can_recover:
            return False
        return (yield from self._state.sees(self._boundaries.offered_call_begins()))

    def _skip_strays(self, proper: tuple[str, ...]) -> Step[None]:
        if self._state.call_name and (yield from self._boundaries.skip_strays(proper)):
            self._commit()

    def _close_section(self) -> Step[bool]:
        """Reads the section's closer if it comes next, and says whether it did."""
        if (yield from self._state.take_loosely(self._section_closers)):
            self._commit()
            return True
        if self._cursor.hit_token_limit:
            raise Malformed(_CUT)
        return False

    def _note_unclosed_section(self) -> None:
        if self._has_section_opener and self._state.can_recover:
            self._state.tolerate_missing_closer(self._section_closers)
            if not self._state.in_draft_call:
                self._output.report_slips()

    # A call that failed

    def _skip_failed_call(self, marked: bool, reason: str) -> Step[bool]:
        """Consumes the rest of a call that is cut or malformed, and says whether its section goes on."""
        cursor = self._cursor
        name = self._output.calls.name
        has_started = bool(name)
        is_cut = cursor.hit_token_limit and (marked or has_started)
        is_call = has_started
        if marked and not (has_started or is_cut):
            is_call = self._has_shown_a_call()
        shown_name = name or self._state.call_name
        stopped_at = cursor.position
        self._state.call_name = ""

        section_goes_on = False
        if is_cut:
            yield from cursor.stream_until((), drop)
        elif has_started:
            section_goes_on = yield from self._skip_malformed(name)
        raw = cursor.recorded()
        if is_call and not is_cut:
            self._note_fault(shown_name, reason, stopped_at, raw)
        self._output.abort_call(raw, truncated=is_cut, is_call=is_call)
        return section_goes_on

    def _note_fault(self, name: str, reason: str, stopped_at: int, raw: str) -> None:
        """Notes why the call that has just been skipped is malformed. `raw` is its text."""
        end = self._cursor.position
        if stopped_at > end:  # Reading went on into later text, and what it found there is no fault of this call's.
            reason = _RAN_ON
            stopped_at = end
        before = raw[: len(raw) - (end - stopped_at)]
        self._output.faults.append(CallFault(name, reason, stopped_at, end_of(before)))

    def _has_shown_a_call(self) -> bool:
        """Whether a text that broke before its first argument was a call, by an offered name or a second marker."""
        state = self._state
        if self._is_between_calls:
            return False
        if state.call_name in state.tools:
            return True
        return state.opener_confirmed and self._has_call_opener and not self._output.slips

    def _skip_malformed(self, name: str) -> Step[bool]:
        """Consumes a malformed call through its closer, or up to the next call. It says if the section goes on."""
        cursor = self._cursor
        self._back_to_first_slip()
        closers = self._boundaries.call_closers(name) + self._section_closers
        others = self._call_openers + self._format.openers + self._boundaries.message_closers
        marker = yield from cursor.stream_before(closers + others, drop)
        if marker in closers:
            yield from cursor.take(closers)
        yield from self._leftovers.skip_rest_of_failed(name)
        if not self._format.section.open or (yield from cursor.take_spaced(self._section_closers)):
            return False
        return bool((yield from cursor.peek(self._call_openers)))

    def _back_to_first_slip(self) -> None:
        """Goes back to a failed call's first slip in a literal, since reading on may have run into the next call.

        It never goes back into text that an earlier failure has covered. Otherwise each of several failed calls could
        read all the text after it again.
        """
        slips = self._output.slips
        position = self._cursor.position
        first = min((slips[kind] for kind in _SLIPS_IN_LITERALS if kind in slips), default=position)
        if first >= self._failed_at:
            self._cursor.back_to(first)
        self._failed_at = max(self._failed_at, position)
