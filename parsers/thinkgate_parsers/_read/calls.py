"""Reads a run of calls, and decides what becomes of one that is cut or malformed."""

from .._format.description import stripped
from .call_body import CallBodyReader
from .cursor import SPACE, Malformed, Step
from .state import ReaderState


def _drop(text: str) -> None:
    pass


class CallReader:
    """The reader of a section: a run of calls, with the markers around and between them."""

    def __init__(self, state: ReaderState) -> None:
        self._state, self._cursor, self._output, self._format = state, state.cursor, state.output, state.format
        self._body_reader = CallBodyReader(state)
        self._call_openers = stripped(*state.format.call.open)
        self._section_closers = stripped(*state.format.section.close)

    def read(self, *, marked: bool = True, name: str = "") -> Step[None]:
        """Reads a section. `marked` says that an opener comes first, and `name` is the one that a header gave."""
        self._state.has_reply = True
        self._cursor.record()
        steps = self._section(marked, name)
        while True:
            try:
                yield from steps
                break
            except Malformed:
                if not (yield from self._skip_failed_call(marked)):
                    return
                self._cursor.record()
                steps = self._calls(marked, listed=False)
        self._output.text(self._cursor.recorded())  # whitespace that was read while looking for another call

    def read_if_last(self) -> Step[bool]:
        """Reads calls inside reasoning, and says whether they were real: they are only if the turn ends with them."""
        self._cursor.record()
        self._output.calls.hold()
        self._state.in_draft_call = True
        try:
            while (yield from self._cursor.peek(self._format.openers)):
                yield from self._section(marked=True)
                yield from self._cursor.read_while(SPACE)
            real = bool(self._output.calls.name) and (yield from self._state.has_stopped())
        except Malformed:
            real = False
        self._state.in_draft_call = False
        (self._output.commit_calls if real else self._output.calls.discard)()
        return real

    def _section(self, marked: bool, name: str = "") -> Step[None]:
        cursor, section = self._cursor, self._format.section
        opener = yield from cursor.take_spaced(stripped(*section.open))
        listed = bool(section.listed) and bool((yield from cursor.take_spaced(("[",))))
        if section.listed is True and not listed:
            raise Malformed
        self._state.in_list = listed
        self._state.opener_confirmed = bool((opener or self._format.channels) and (listed or self._call_openers))
        yield from self._calls(marked, listed, name)

    def _calls(self, marked: bool, listed: bool, name: str = "") -> Step[None]:
        cursor, output, section = self._cursor, self._output, self._format.section
        if section.drops_text and not (yield from self._skip_noise()):
            return
        if not (yield from cursor.take_spaced(self._call_openers)) and self._call_openers and marked:
            raise Malformed
        while True:
            yield from self._body_reader.read(marked=marked, name=name)
            if section.atomic:
                output.calls.hold()
            output.calls.end()
            if not section.atomic:
                self._commit()
            if not (yield from (self._next_in_list() if listed else self._next_call())):
                return

    def _next_in_list(self) -> Step[bool]:
        cursor = self._cursor
        comma = yield from cursor.take_spaced((",",))
        if (yield from cursor.take_spaced(("]",))):
            self._commit()
            yield from self._close_section()
            return False
        if not comma:
            raise Malformed
        yield from cursor.expect(self._call_openers)
        return True

    def _next_call(self) -> Step[bool]:
        cursor, format = self._cursor, self._format
        if format.section.drops_text:
            return (yield from self._skip_noise()) and bool((yield from cursor.take(self._call_openers)))
        separators = stripped(format.call.separator)
        if not (format.section.open or separators or format.channels):
            return False
        separated = yield from cursor.take_spaced(separators)
        if (yield from self._close_section()):
            return False
        if self._call_openers:
            if (yield from cursor.take(self._call_openers)):
                return True
        elif (separated or self._section_closers) and not (yield from cursor.at_end()):
            return not (yield from cursor.peek(format.end))
        if cursor.hit_eof and cursor.truncated:
            raise Malformed
        return False

    def _skip_noise(self) -> Step[bool]:
        """Drops the text before the next call, and says whether there is one."""
        marker = yield from self._cursor.stream_before(self._call_openers + self._section_closers, _drop)
        if not marker:
            raise Malformed
        return not (yield from self._close_section())

    def _close_section(self) -> Step[bool]:
        if (yield from self._cursor.take_spaced(self._section_closers)):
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
        cursor, format, name = self._cursor, self._format, self._output.calls.name
        truncated = cursor.hit_eof and cursor.truncated and bool(marked or name)
        goes_on = False
        if truncated:
            yield from cursor.stream_until((), _drop)
        elif name:
            closers = self._body_reader.closers(name) + self._section_closers
            boundaries = self._call_openers + format.openers + (format.channels.close if format.channels else ())
            if (yield from cursor.stream_before(closers + boundaries, _drop)) in closers:
                yield from cursor.take(closers)
            if format.section.open and not (yield from cursor.take_spaced(self._section_closers)):
                goes_on = bool((yield from cursor.peek(self._call_openers)))
        self._output.abort_call(cursor.recorded(), truncated=truncated)
        return goes_on
