"""Reads one call, from its opener through its closer. Its name goes out only once its arguments have begun."""

from .._events import Slip
from .._format.description import JSON, NAME, Call, Envelope, Notation, Tags, stripped
from .boundaries import Boundaries
from .cursor import SPACE, Malformed, Step
from .envelope import EnvelopeReader
from .head import HeadReader
from .loose_literals import literal_reader
from .notations import FUNCTION, FUNCTION_TAGS, INVOKE, invoke_tags, keyword_arguments
from .state import Point, ReaderState
from .tags import TagReader

_ENVELOPE = Envelope()


class CallBodyReader:
    """The reader of one call: its name, its arguments and its closer."""

    def __init__(self, state: ReaderState, boundaries: Boundaries) -> None:
        self._state, self._cursor, self._format = state, state.cursor, state.format
        self._boundaries, self._head = boundaries, HeadReader(state)
        self._keyword_arguments = keyword_arguments(state.format.arguments.literal)

    def read(self, *, marked: bool, opened: bool, name: str = "") -> Step[None]:
        """Reads the call. With no marker before it, only the name of an offered tool tells it from prose.

        `opened` says that the call's own opener was there, and `name` is the one that a header gave.
        """
        state, cursor, format = self._state, self._cursor, self._format
        lacks_opener = marked and not opened and bool(format.call.open)
        if lacks_opener and not state.can_recover:
            raise Malformed
        yield from cursor.read_while(SPACE)
        if marked and format.envelope and (yield from cursor.peek(("{",))):
            state.opener_confirmed = True
        if marked and state.opener_confirmed:
            yield from state.reach(Point.CALL)
        if (marked or state.in_draft_call) and (start := (yield from cursor.peek(self._other_notations()))):
            yield from self._in_other_notation(start, marked, opened)
            return
        if lacks_opener:
            state.slip(Slip.MISSING_OPENER)
            state.output.calls.hold()  # it counts only if it has its closer
        is_tidy = True
        if format.envelope and (NAME not in format.call.head or (yield from cursor.peek(("{",)))):
            name, is_tidy = yield from self._envelope(format.envelope, marked)
        else:
            name = (yield from self._head.read(format.call.head, marked=marked)) or self._head.accept(
                name, marked=marked
            )
            if (yield from self._arguments(name)):
                return
        closers = self._boundaries.call_closers(name)
        if lacks_opener:
            yield from cursor.expect(closers)  # with neither marker, too little is left of the call
        elif closers and not (yield from cursor.take_spaced(closers)):
            yield from self._close_loosely(closers, is_tidy)

    def _arguments(self, name: str) -> Step[bool]:
        """Reads the arguments after a head, and says whether that took the call's closer too."""
        state, cursor = self._state, self._cursor
        tags, own = self._format.arguments.tagged, self._format.arguments.literal
        reader = tags and TagReader(state, tags, self._boundaries, self._boundaries.call_closers(name))
        notations = {other.open: other for other in (JSON, self._keyword_arguments) if state.can_recover}
        notations |= {} if reader else {own.open: own}
        opener = yield from cursor.peek_spaced(tuple(notations))
        if not opener and not (reader and (yield from reader.can_begin())):
            raise Malformed
        if notations.get(opener, own) is not own and not state.awaits_call:
            state.slip(Slip.OTHER_NOTATION)  # already here, since it may make the call doubtful
        yield from self._start(name)
        notation = notations.get((yield from cursor.peek_spaced(tuple(notations))), own)
        if reader and notation is own:
            yield from reader.arguments()
            return True
        if notation is not own:
            state.slip(Slip.OTHER_NOTATION)
        yield from literal_reader(state, notation, state.output.calls.arguments).arguments()
        return False

    def _start(self, name: str) -> Step[None]:
        self._state.start_call(name)
        yield from self._state.reach(Point.ARGUMENTS)

    def _literal(self, name: str, notation: Notation) -> Step[None]:
        yield from self._start(name)
        yield from literal_reader(self._state, notation, self._state.output.calls.arguments).arguments()

    def _envelope(self, envelope: Envelope, marked: bool) -> Step[tuple[str, bool]]:
        reader = EnvelopeReader(self._state, envelope, self._literal)
        return (yield from reader.read(marked=marked)), reader.ends_with_arguments

    def _close_loosely(self, closers: tuple[str, ...], is_tidy: bool) -> Step[None]:
        """Ends a call whose literal is not followed by its closer.

        Unless it `is_tidy`, members followed its arguments, and a surplus brace may mean that they were arguments too.
        """
        state, boundaries = self._state, self._boundaries
        skipped = is_tidy and (yield from boundaries.skip_strays(closers + boundaries.section_closers))
        if skipped and (yield from self._cursor.take_spaced(closers)):
            return
        # A literal shows its own end, so a model that stops right after it has left nothing unwritten.
        if (yield from state.attempt(state.has_stopped())):
            state.tolerate_missing_closer(closers)
            return
        if (yield from self._cursor.peek_spaced(self._format.end)):
            state.slip(Slip.MISSING_CLOSER)
        else:
            yield from boundaries.mend_closer(closers, may_stop=True)

    def _other_notations(self) -> tuple[str, ...]:
        """How a call begins in each notation that is not the format's own."""
        format = self._format
        if not self._state.can_recover or not (format.envelope or NAME in format.call.head):
            return ()
        starts: tuple[str, ...] = () if format.envelope else ("{",)
        starts += tuple(call.open[0] for call in (FUNCTION, INVOKE) if call.open != format.call.open)
        if format.arguments.literal.open != self._keyword_arguments.open:
            starts += tuple(name + self._keyword_arguments.open for name in self._state.tools)
        return starts

    def _in_other_notation(self, start: str, marked: bool, opened: bool) -> Step[None]:
        state, cursor, boundaries = self._state, self._cursor, self._boundaries
        state.slip(Slip.OTHER_NOTATION)
        is_tidy = True
        if start == "{":
            name, is_tidy = yield from self._envelope(_ENVELOPE, marked)
        elif start in FUNCTION.open:
            name = yield from self._in_other_tags(FUNCTION, FUNCTION_TAGS, marked)
        elif start in INVOKE.open:
            name = yield from self._in_other_tags(INVOKE, invoke_tags(self._format), marked)
        else:
            name = self._head.accept((yield from cursor.characters(len(start) - 1)), marked=marked)
            yield from self._literal(name, self._keyword_arguments)
        closers = boundaries.call_closers(name)
        if (yield from cursor.take_spaced(closers)):
            return
        between_calls = (*stripped(self._format.call.separator), *((",", "]") if state.in_list else ()))
        if (opened and closers) or not (yield from cursor.peek(boundaries.section_closers + between_calls)):
            yield from self._close_loosely(closers, is_tidy)

    def _in_other_tags(self, call: Call, tags: Tags, marked: bool) -> Step[str]:
        yield from self._cursor.take(call.open)
        name = yield from self._head.read(call.head, marked=marked)
        reader = TagReader(self._state, tags, self._boundaries, call.close)
        if not (yield from reader.can_begin()):
            raise Malformed
        yield from self._start(name)
        yield from reader.arguments()
        return name
