"""Reads a run of calls, and decides what becomes of one that is cut or malformed."""

from .._events import Slip
from .._format.description import stripped
from .boundaries import Boundaries, LeftoverReader
from .call import CallBodyReader
from .cursor import SPACE, Malformed, Step, drop
from .state import Doubtful, ReaderState

_IN_LITERALS = (Slip.COMMA, Slip.CONTROL_CHARACTER, Slip.QUOTING, Slip.UNKNOWN_ESCAPE)


class CallReader:
    """The reader of a section: a run of calls, with the markers around and between them."""

    def __init__(self, state: ReaderState) -> None:
        self._state, self._cursor, self._output, self._format = state, state.cursor, state.output, state.format
        self._boundaries = Boundaries(state)
        self._body_reader = CallBodyReader(state, self._boundaries)
        self._leftovers = LeftoverReader(state, self._boundaries)
        self._call_openers, self._section_closers = self._boundaries.call_openers, self._boundaries.section_closers
        self._drops_text = False  # in the section being read
        self._has_section_opener = False
        self._has_call_opener = False  # or the format has none
        self._is_between_calls = False
        self._failed_at = 0  # no text is read a third time, which keeps the time linear

    def loose_openers(self) -> tuple[str, ...]:
        """The markers at which a call may begin after a slip: its own opener with no section, and misspellings."""
        if not self._state.can_recover:
            return ()
        return self._call_openers + self._state.misspellings(
            self._boundaries.section_openers + self._call_openers, in_text=True
        )

    def read(self, *, marked: bool = True, name: str = "") -> Step[bool]:
        """Reads a section. `marked` says that an opener comes first, and `name` is the one that a header gave.

        It reads nothing and gives False if the first call is doubtful, and so counts only if it ends the turn.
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
            except Malformed:
                if not (yield from self._skip_failed_call(marked)):
                    break
                self._cursor.record()
                steps = self._calls(marked, listed=False)
        self._state.call_name = ""
        return True

    def read_if_last(
        self, slip: Slip | None = None, *, marked: bool = True, closers: tuple[str, ...] = (), drops_cut: bool = False
    ) -> Step[bool]:
        """Reads calls that are real only if the turn ends with them, and says whether it did. If not, rewind.

        `slip` is what makes them doubtful, and `closers` are those of the reasoning in which they stand. With
        `drops_cut`, a call that the token limit cut is dropped as any other cut call is, and is not left as text.
        """
        state, output, first_index = self._state, self._output, self._output.calls.index
        self._cursor.record()
        output.calls.hold()
        state.in_draft_call = True
        is_cut = False
        try:
            if slip:
                state.slip(slip)
            yield from self._sections(marked)
            # A call that is both quoted and faulty is too doubtful.
            is_example = bool(output.slips) and output.is_in_quotation and not (closers or slip is Slip.OPEN_FENCE)
            real = bool(output.calls.name) and not is_example and (yield from self._ends_the_turn(closers))
        except Malformed:
            real = False
            is_cut = drops_cut and bool(output.calls.name) and self._cursor.hit_eof and self._cursor.truncated
        state.in_draft_call, state.call_name = False, ""
        if is_cut:
            yield from self._cursor.stream_until((), drop)
            output.abort_call(self._cursor.recorded(), truncated=True, is_call=True)
            return True
        if real:
            output.commit_calls()
        else:
            output.discard_calls()
            output.calls.index = first_index
        return real

    def last_call_follows(self, name: str) -> Step[bool]:
        """Whether a whole call follows a header that gave its `name`, and ends the turn. It is for a look ahead."""
        state = self._state
        calls = self._output.calls
        first_index = calls.index
        calls.hold()
        state.in_draft_call = True
        try:
            yield from self._section(True, name)
            return (yield from self._boundaries.no_text_follows())
        finally:
            state.in_draft_call = False
            calls.discard()
            calls.index = first_index

    def _sections(self, marked: bool) -> Step[None]:
        while True:
            start = self._cursor.position
            yield from self._section(marked)
            yield from self._skip_strays(())
            if self._cursor.position == start:
                raise Malformed
            yield from self._cursor.read_while(SPACE)
            if (yield from self._cursor.peek(self._format.openers + self.loose_openers())):
                marked = True
            elif marked or not (yield from self._state.sees(self._boundaries.call_begins())):
                return

    def _ends_the_turn(self, reasoning_closers: tuple[str, ...]) -> Step[bool]:
        state, cursor = self._state, self._cursor
        if not reasoning_closers:
            yield from cursor.take(stripped(*self._format.answer.close))
            # After an end token an example goes on too, up to the end of its quotation.
            is_quoted = self._output.quotes.is_open() or self._output.has_mentions
            if not is_quoted and (yield from cursor.peek_spaced(self._format.end)):
                return True
            return (yield from state.has_stopped())
        state.tolerate(Slip.CALL_IN_REASONING)
        # A caller that waits for the end of the reasoning must hear of it at once.
        if state.can_recover and not state.pause_at:
            yield from cursor.take(reasoning_closers)
        return (yield from state.has_stopped())

    def _section(self, marked: bool, name: str = "") -> Step[None]:
        state, cursor, format, section = self._state, self._cursor, self._format, self._format.section
        state.call_name = ""
        state.opener_confirmed = False
        self._has_call_opener = False
        opener = yield from self._boundaries.take_opener(self._boundaries.section_openers)
        self._has_section_opener = bool(opener)
        if marked and section.open and not opener:
            if section.optional or format.channels:
                state.tolerate(Slip.MISSING_WRAPPER)
            else:
                state.slip(Slip.MISSING_WRAPPER)
        listed = bool(section.listed) and bool((yield from cursor.take_spaced(("[",))))
        if section.listed is True and not listed:
            if not (marked or state.in_draft_call):
                raise Malformed
            state.slip(Slip.BRACKET)
            listed = True
        self._drops_text = section.drops_text and bool(opener or section.optional or not section.open)
        state.in_list = listed
        state.opener_confirmed = bool((opener or format.channels) and (listed or self._call_openers))
        yield from self._calls(marked, listed, name)

    def _calls(self, marked: bool, listed: bool, name: str = "") -> Step[None]:
        output, section = self._output, self._format.section
        self._state.call_name = ""
        if self._drops_text and not (yield from self._skip_noise()):
            return
        while True:
            self._state.call_name = ""
            self._is_between_calls = False
            opened = bool((yield from self._boundaries.take_opener(self._call_openers)))
            self._has_call_opener = opened or not self._call_openers
            yield from self._body_reader.read(marked=marked, opened=opened, name=name)
            yield from self._leftovers.confirm_end()
            if not self._state.recover:  # the call must then not be complete before its section is known to be
                missing = yield from self._state.look_ahead(self._missing_closers())
                self._state.tolerate_missing_closer(missing or ())
            if section.atomic:
                output.calls.hold()
            if output.calls.end():
                self._state.slip(Slip.WRAPPED_ARGUMENTS)
            if not section.atomic:
                self._commit()
            self._is_between_calls = True
            if not (yield from (self._next_in_list() if listed else self._next_call())):
                return

    def _missing_closers(self) -> Step[tuple[str, ...]]:
        """The closers of which one should come after this call and does not, if no further call does."""
        cursor = self._cursor
        missing = self._section_closers
        punctuation = yield from cursor.take_spaced((",", "]") if self._state.in_list else ())
        if self._state.in_list and not punctuation:
            missing = ("]",)
        elif (
            punctuation == "," or not self._has_section_opener or (yield from cursor.peek_spaced(self._section_closers))
        ):
            return ()
        if (yield from self._state.sees(self._boundaries.any_call_begins())) or (cursor.hit_eof and cursor.truncated):
            return ()
        return missing

    def _next_in_list(self) -> Step[bool]:
        state, cursor = self._state, self._cursor
        if state.can_recover and (yield from cursor.take_spaced(("}", ")"))):
            state.slip(Slip.BRACKET)
        comma = yield from cursor.take_spaced((",",))
        if not (yield from cursor.take_spaced(("]",))):
            if comma:
                return True
            if state.can_recover and (yield from state.sees(self._boundaries.call_begins())):
                if Slip.BRACKET not in self._output.slips:
                    state.slip(Slip.COMMA)
                return True
            state.slip(Slip.BRACKET)
            if not (yield from cursor.peek(self._section_closers)) and not (
                yield from state.sees(self._boundaries.no_text_follows())
            ):
                raise Malformed
        self._commit()
        yield from self._skip_strays(self._section_closers)
        if not (yield from self._close_section()):
            self._note_unclosed_section()
        return False

    def _note_unclosed_section(self) -> None:
        if self._has_section_opener and self._state.can_recover:
            self._state.tolerate_missing_closer(self._section_closers)
            if not self._state.in_draft_call:
                self._output.report_slips()

    def _next_call(self) -> Step[bool]:
        """Reads up to the next call of the section, and says whether there is one."""
        cursor, format = self._cursor, self._format
        if self._drops_text:
            return (yield from self._skip_noise())
        separators = stripped(format.call.separator)
        if not (format.section.open or separators or format.channels):
            return False
        yield from self._skip_strays(self._section_closers + separators)
        separated = yield from cursor.take_spaced(separators)
        if (yield from self._close_section()):
            return False
        if self._call_openers:
            if (yield from cursor.peek(self._call_openers + self._state.misspellings(self._call_openers))):
                return True
            if self._section_closers and (yield from self._unopened_call_follows()):
                return True
        elif (separated or self._section_closers) and not (
            (yield from cursor.at_end()) or (yield from cursor.peek(format.end))
        ):
            return True
        if cursor.hit_eof and cursor.truncated:
            raise Malformed
        self._note_unclosed_section()
        return False

    def _unopened_call_follows(self) -> Step[bool]:
        return self._state.can_recover and (yield from self._state.sees(self._boundaries.call_begins()))

    def _skip_noise(self) -> Step[bool]:
        """Drops the text before the next call, and says whether there is one."""
        state = self._state
        if (yield from self._unopened_call_follows()) or (
            yield from state.sees(state.take_loosely(self._call_openers))
        ):
            return True
        if state.call_name and state.can_recover and (yield from state.sees(state.has_stopped())):
            state.slip(Slip.MISSING_CLOSER)
            self._commit()
            return False
        misspelt = state.misspellings(self._call_openers + self._section_closers, in_text=True)
        section_openers = self._boundaries.section_openers
        markers = self._call_openers + self._section_closers + section_openers + misspelt
        noise: list[str] = []
        marker = yield from self._cursor.stream_before(markers, noise.append)
        is_prose = "".join(noise).strip() and not state.call_name and marker in self._section_closers
        if not marker or marker in section_openers or is_prose:
            raise Malformed
        return not (yield from self._close_section())

    def _skip_strays(self, expected: tuple[str, ...]) -> Step[None]:
        if self._state.call_name and (yield from self._boundaries.skip_strays(expected)):
            self._commit()

    def _close_section(self) -> Step[bool]:
        if (yield from self._state.take_loosely(self._section_closers)):
            self._commit()
            return True
        if self._cursor.hit_eof and self._cursor.truncated:
            raise Malformed
        return False

    def _commit(self) -> None:
        if not self._state.in_draft_call:
            self._output.commit_calls()
            self._cursor.record()

    def _skip_failed_call(self, marked: bool) -> Step[bool]:
        """Consumes the rest of a failed call, and says whether its section goes on."""
        state = self._state
        cursor = self._cursor
        format = self._format
        has_started = bool(self._output.calls.name)
        truncated = cursor.hit_eof and cursor.truncated and (marked or has_started)
        is_call = has_started or (marked and not truncated and self._has_shown_a_call)
        name = self._output.calls.name
        state.call_name = ""
        goes_on = False
        if truncated:
            yield from cursor.stream_until((), drop)
        elif has_started:
            self._undo_slips()
            closers = self._boundaries.call_closers(name) + self._section_closers
            boundaries = self._call_openers + format.openers + (format.channels.close if format.channels else ())
            if (yield from cursor.stream_before(closers + boundaries, drop)) in closers:
                yield from cursor.take(closers)
            yield from self._leftovers.skip_rest_of_failed(name)
            if format.section.open and not (yield from cursor.take_spaced(self._section_closers)):
                goes_on = bool((yield from cursor.peek(self._call_openers)))
        self._output.abort_call(cursor.recorded(), truncated=truncated, is_call=is_call)
        return goes_on

    @property
    def _has_shown_a_call(self) -> bool:
        """Whether a text that broke before its first argument was a call, by an offered name or a second marker."""
        state = self._state
        if self._is_between_calls:
            return False
        if state.call_name in state.tools:
            return True
        return state.opener_confirmed and self._has_call_opener and not self._output.slips

    def _undo_slips(self) -> None:
        """Goes back to a failed call's first slip in a literal, since reading on may have run into the next call."""
        slips, position = self._output.slips, self._cursor.position
        first = min((slips[kind] for kind in _IN_LITERALS if kind in slips), default=position)
        if first >= self._failed_at:
            self._cursor.back_to(first)
        self._failed_at = max(self._failed_at, position)
