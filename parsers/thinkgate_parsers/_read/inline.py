"""Reads a turn whose markers stand in the text itself: reasoning first, then prose and calls in any order."""

from dataclasses import replace

from .._events import Slip
from .._format.description import NAME, PLACEHOLDERS, MarkerPair, stripped
from .._format.prefills import Thinking
from .call import INVOKE_OPENERS, invoke_format
from .cursor import SPACE, Step
from .mentions import SENTENCE_ENDS, Mentions
from .sections import CallReader
from .state import Point, ReaderState, is_tag


class InlineReader:
    """The reader of a whole turn, for a format with no channels."""

    def __init__(self, state: ReaderState) -> None:
        self._state, self._cursor, self._output, self._format = state, state.cursor, state.output, state.format
        self._calls = CallReader(state)
        self._openers = state.format.openers if state.expects_calls else ()
        self._answer = Mentions(state, in_answer=True)
        self._tried_until = 0  # no text is tried as a call twice, which keeps the time linear

    def read(self) -> Step[None]:
        if self._format.reasoning:
            yield from self._reasoning_block(self._format.reasoning)
        yield from self._reply()

    def _reasoning_block(self, markers: MarkerPair) -> Step[None]:
        state, cursor, output = self._state, self._cursor, self._output
        if state.thinking is not Thinking.CLOSED:
            space = yield from cursor.read_while(SPACE)
            if opener := (yield from cursor.take(stripped(*markers.open))):
                state.thinking, state.reasoning_opener = Thinking.OPEN, opener
                yield from state.reach(Point.REASONING)
            elif state.thinking is Thinking.OPEN:
                output.reasoning(space)
            elif not (yield from cursor.take(stripped(*markers.close))):
                state.thinking = Thinking.CLOSED
                output.text(space)
                return
        if state.thinking is Thinking.OPEN:
            yield from self._reasoning(stripped(*markers.open), stripped(*markers.close))
        state.thinking, state.reasoning_end = Thinking.CLOSED, cursor.position
        output.end_reasoning()

    def _reasoning(self, openers: tuple[str, ...], closers: tuple[str, ...]) -> Step[None]:
        """Reads through the closer of the reasoning, or through the calls that end the turn inside it."""
        state = self._state
        reasoning = Mentions(state, in_answer=False)
        clipped = state.clipped(closers)
        example_is_open = False  # a fence holds an opener, whose closer is still to come
        while True:
            marker = yield from reasoning.stream_before(closers + clipped + openers + self._openers)
            if not marker:
                return
            is_fenced = bool(reasoning.quotes.fence())
            if marker in closers + clipped:
                closes_example = example_is_open and is_fenced and not state.is_written_by_caller
                example_is_open = False
                if not (closes_example or (yield from reasoning.is_quoted(marker))):
                    break
            elif marker in openers:
                example_is_open = is_fenced
            elif (yield from self._try_last_calls(closers=closers)):
                return
            yield from reasoning.keep(marker)
        yield from self._cursor.take((marker,))
        if marker in clipped:
            state.recovered(Slip.MISSPELT_MARKER)

    def _try_last_calls(
        self,
        slip: Slip | None = None,
        *,
        reader: CallReader | None = None,
        marked: bool = True,
        closers: tuple[str, ...] = (),
        drops_cut: bool = False,
    ) -> Step[bool]:
        """Reads doubtful calls if they end the turn, and otherwise nothing."""
        if self._cursor.position < self._tried_until:
            return False
        reader = reader or self._calls
        if (yield from reader.read_if_last(slip, marked=marked, closers=closers, drops_cut=drops_cut)):
            return True
        self._tried_until = self._cursor.position
        self._cursor.rewind()
        return False

    def _reply(self) -> Step[None]:
        state, cursor, output, format = self._state, self._cursor, self._output, self._format
        self._tried_until = 0
        output.text((yield from cursor.read_while(SPACE)))
        yield from state.reach(Point.REPLY)
        wrapped = yield from cursor.take(format.answer.open + state.clipped(format.answer.open))
        if not (yield from cursor.peek(self._openers)):
            start, is_awaited = cursor.position, Point.ANSWER in state.pause_at
            if format.unmarked and state.expects_calls and not wrapped:
                yield from self._calls.read(marked=False)
            if cursor.position == start:
                yield from state.reach(Point.ANSWER)
                state.has_reply = True
                if (
                    self._may_hold_a_call
                    and not (wrapped or is_awaited)
                    and (yield from cursor.peek(self._bare_starts()))
                ):
                    yield from self._try_last_calls(Slip.MISSING_OPENER, marked=False)
        state.has_reply = True
        yield from self._prose()

    @property
    def _may_hold_a_call(self) -> bool:
        return self._state.can_recover and not self._state.in_prefill

    def _bare_starts(self) -> tuple[str, ...]:
        """How a reply begins if it is a call with no opener."""
        format, names = self._format, tuple(filter(None, self._state.tools))
        starts: tuple[str, ...] = ("{", "[") if format.section.listed else ("{",)
        for part in format.call.head:
            if part == NAME:
                return starts + names
            if isinstance(part, tuple):
                starts += stripped(part[0])
            elif part not in PLACEHOLDERS:
                return starts + stripped(part)
        return starts

    def _prose(self) -> Step[None]:
        state = self._state
        cursor = self._cursor
        extra_reasoning = ExtraReasoningReader(state)
        call_openers = self._openers + self._calls.loose_openers()
        answer_closers = self._format.answer.close + state.clipped(self._format.answer.close)
        markers = call_openers + answer_closers + extra_reasoning.markers
        if state.can_recover:
            markers += INVOKE_OPENERS
        while marker := (yield from self._answer.stream_before(markers)):
            start = cursor.position
            if marker in answer_closers and marker not in self._openers:
                if not (yield from self._answer.is_quoted(marker)):
                    yield from cursor.take((marker,))
            elif marker in extra_reasoning.markers:
                yield from extra_reasoning.read(marker)
            elif marker in call_openers:
                yield from self._calls_at(marker)
            else:
                yield from self._plain_invoke_calls()
            if cursor.position == start:
                yield from self._answer.keep(marker)

    def _calls_at(self, opener: str) -> Step[None]:
        """Reads the calls that an opener in the answer begins, or nothing if it is only mentioned."""
        state = self._state
        output = self._output
        if state.is_written_by_caller:
            yield from self._calls.read()
        elif output.quotes.fence():
            if self._may_hold_a_call:
                yield from self._try_last_calls(Slip.OPEN_FENCE)
        elif output.is_in_quotation:
            if not state.in_prefill:
                yield from self._try_last_calls()
        elif opener in self._openers or (output.is_at_line_start and state.can_recover):
            if not (yield from self._calls.read()):
                yield from self._try_last_calls(drops_cut=True)
        elif self._may_hold_a_call:
            yield from self._try_last_calls()

    def _plain_invoke_calls(self) -> Step[None]:
        """Reads calls in plain `<invoke>` tags, which count if they end the turn."""
        if self._may_hold_a_call and not self._output.is_in_quotation:
            state = replace(self._state, format=invoke_format(self._format), _spelling=None)
            yield from self._try_last_calls(Slip.OTHER_NOTATION, reader=CallReader(state), drops_cut=True)


# Reads a block of reasoning that stands in the answer. It is held back until its closer shows that it is one.


class ExtraReasoningReader:
    """The reader of reasoning markers that come after the reasoning was closed."""

    def __init__(self, state: ReaderState) -> None:
        self._state, self._cursor, self._output = state, state.cursor, state.output
        pair = state.format.reasoning if state.recover else None
        self._openers = tuple(filter(is_tag, stripped(*pair.open))) if pair else ()
        self._closers = tuple(filter(is_tag, stripped(*pair.close))) if pair else ()
        self._closers += state.clipped(self._closers)
        self._tried_until = 0  # no text is tried as a block twice, which keeps the time linear
        self.markers = self._openers + self._closers

    def read(self, marker: str) -> Step[None]:
        """Reads the block that the marker opens, or drops a stray closer. It reads nothing at a mere mention."""
        cursor = self._cursor
        output = self._output
        is_example = output.has_mentions or output.is_in_quotation
        if is_example or self._state.in_prefill or cursor.position < self._tried_until:
            return
        cursor.record()
        yield from cursor.take((marker,))
        if (yield from cursor.peek((" ", ",", ".", ":"))):
            cursor.rewind()  # a sentence that goes on after the marker
        elif marker in self._closers:
            if output.has_no_text or (not self._is_in_sentence() and (yield from self._ends_answer())):
                self._accept(Slip.STRAY_MARKER)
            else:
                cursor.rewind()
        elif not output.is_at_line_start:
            if not self._is_in_sentence() and (yield from cursor.take_spaced(self._closers)):
                self._accept(Slip.STRAY_MARKER)  # an empty block
            else:
                cursor.rewind()
        elif (text := (yield from self._block())) is not None:
            output.reasoning(text)
            self._accept(Slip.EXTRA_REASONING)
        else:
            self._tried_until = cursor.position
            cursor.rewind()

    def _is_in_sentence(self) -> bool:
        """Whether a marker here would be the next word of a sentence."""
        line = self._output.quotes.line()
        return line.endswith((" ", "(", ":")) and not line.rstrip().endswith(SENTENCE_ENDS)

    def _ends_answer(self) -> Step[bool]:
        """Whether only calls or the end of the turn follow. It consumes the same closer written again."""
        state = self._state
        yield from self._cursor.take(self._closers)
        if (yield from state.sees(self._cursor.peek_spaced(state.format.openers))):
            return True
        return (yield from state.sees(state.has_stopped()))

    def _block(self) -> Step[str | None]:
        """The text through the closer. After other text, the block must end its line as well as begin one."""
        cursor, pieces = self._cursor, list[str]()
        if not (yield from cursor.stream_until(self._closers, pieces.append)):
            was_cut = cursor.truncated and self._output.has_no_text and not self._output.is_after_call
            return "".join(pieces) if was_cut else None
        format = self._state.format
        ends_line = self._output.has_no_text or (yield from cursor.take(("\n", "\r\n")))
        ends_line = ends_line or (yield from cursor.peek(format.openers + format.end))
        return "".join(pieces) if ends_line or (yield from cursor.at_end()) else None

    def _accept(self, slip: Slip) -> None:
        self._cursor.recorded()
        self._output.end_reasoning()
        self._state.recovered(slip)
