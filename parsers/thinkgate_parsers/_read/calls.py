"""Reads a run of calls, and decides what becomes of one that is cut or malformed."""

from .._format.description import solid
from .call_body import FrameReader
from .cursor import SPACE, Malformed, Step
from .state import Turn


def _drop(text: str) -> None:
    pass


class CallReader:
    def __init__(self, turn: Turn) -> None:
        self._turn, self._cursor, self._output, self._format = turn, turn.cursor, turn.output, turn.format
        self._frame = FrameReader(turn)
        self._call_openers = solid(*turn.format.call.open)
        self._section_closers = solid(*turn.format.section.close)

    def read(self, *, marked: bool = True, name: str = "") -> Step[None]:
        self._cursor.record()
        steps = self._section(marked, name)
        while True:
            try:
                yield from steps
                break
            except Malformed:
                if not (yield from self._give_up(marked)):
                    return
                self._cursor.record()
                steps = self._calls(marked, listed=False)
        self._output.text(self._cursor.recorded())  # whitespace that was read while looking for another call

    def read_if_last(self) -> Step[bool]:
        """Inside reasoning, calls are real only if the turn ends with them. Otherwise nothing is consumed."""
        self._cursor.record()
        self._output.hold()
        self._turn.drafting = True
        try:
            while (yield from self._cursor.peek(self._format.openers)):
                yield from self._section(marked=True)
                yield from self._cursor.run(SPACE)
            real = bool(self._output.calling) and (yield from self._turn.has_stopped())
        except Malformed:
            real = False
        self._turn.drafting = False
        (self._output.commit if real else self._output.withdraw)()
        return real

    def _section(self, marked: bool, name: str = "") -> Step[None]:
        cursor, section = self._cursor, self._format.section
        yield from cursor.take_spaced(solid(*section.open))
        listed = bool(section.listed) and bool((yield from cursor.take_spaced(("[",))))
        if section.listed is True and not listed:
            raise Malformed
        yield from self._calls(marked, listed, name)

    def _calls(self, marked: bool, listed: bool, name: str = "") -> Step[None]:
        cursor, output, section = self._cursor, self._output, self._format.section
        if section.drops_text and not (yield from self._skip_noise()):
            return
        if not (yield from cursor.take_spaced(self._call_openers)) and self._call_openers and marked:
            raise Malformed
        while True:
            yield from self._frame.read(marked=marked, name=name)
            if section.atomic:
                output.hold()
            output.end_call()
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
        separators = solid(format.call.separator)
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
        if cursor.starved and cursor.cut:
            raise Malformed
        return False

    def _skip_noise(self) -> Step[bool]:
        """Says whether another call follows."""
        marker = yield from self._cursor.flow_before(self._call_openers + self._section_closers, _drop)
        if not marker:
            raise Malformed
        return not (yield from self._close_section())

    def _close_section(self) -> Step[bool]:
        if (yield from self._cursor.take_spaced(self._section_closers)):
            self._commit()
            return True
        if self._cursor.starved and self._cursor.cut:
            raise Malformed
        return False

    def _commit(self) -> None:
        if not self._turn.drafting:
            self._output.commit()
            self._cursor.record()

    def _give_up(self, marked: bool) -> Step[bool]:
        """Consumes the rest of a failed call, and says whether its section goes on."""
        cursor, format, name = self._cursor, self._format, self._output.calling
        cut = cursor.starved and cursor.cut and bool(marked or name)
        goes_on = False
        if cut:
            yield from cursor.flow((), _drop)
        elif name:
            closers = self._frame.closers(name) + self._section_closers
            boundaries = self._call_openers + format.openers + (format.channels.close if format.channels else ())
            if (yield from cursor.flow_before(closers + boundaries, _drop)) in closers:
                yield from cursor.take(closers)
            if format.section.open and not (yield from cursor.take_spaced(self._section_closers)):
                goes_on = bool((yield from cursor.peek(self._call_openers)))
        self._output.abort(cursor.recorded(), cut=cut)
        return goes_on
