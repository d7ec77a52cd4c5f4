"""Reads a turn whose markers stand in the text itself: reasoning first, then prose and calls in any order.

    <think> reasoning </think> prose <tool_call> call </tool_call> prose

People ask models about these formats, so an opener alone proves little. A call that stands in the reasoning or in a
quotation, or that follows text and opens with a slip, is read as a draft. It counts only if the turn ends with it, and
is otherwise given back as text. No text is tried as a draft twice, which keeps the time linear.
"""

from dataclasses import replace

from .._events import Slip
from .._format.description import NAME, PLACEHOLDERS, MarkerPair, stripped
from .._format.prefills import Thinking
from .call import INVOKE_OPENERS, invoke_format
from .cursor import SPACE, Step
from .mentions import SENTENCE_ENDS, TextReader
from .sections import SectionReader
from .state import Point, ReaderState, is_tag

_BEFORE_A_WORD = (" ", "(", ":")  # a marker after one of these may be the next word of a sentence
_AFTER_A_WORD = (" ", ",", ".", ":")  # a marker before one of these is a word of a sentence


class InlineReader:
    """The reader of a whole turn, for a format with no channels."""

    def __init__(self, state: ReaderState) -> None:
        self._state = state
        self._cursor = state.cursor
        self._output = state.output
        self._format = state.format
        self._calls = SectionReader(state)
        self._answer = TextReader(state, in_answer=True)
        self._openers: tuple[str, ...] = ()  # of calls
        if state.expects_calls:
            self._openers = state.format.openers
        self._tried_until = 0  # where the last draft that did not count ended

    def read(self) -> Step[None]:
        """Reads the turn to its end."""
        if self._format.reasoning:
            yield from self._reasoning_block(self._format.reasoning)
        yield from self._start_of_reply()
        self._state.has_reply = True
        yield from self._prose()

    # The reasoning

    def _reasoning_block(self, markers: MarkerPair) -> Step[None]:
        """Reads the reasoning, if the prompt has opened it or the model does."""
        state = self._state
        cursor = self._cursor
        openers = stripped(*markers.open)
        closers = stripped(*markers.close)
        if state.thinking is not Thinking.CLOSED:
            space = yield from cursor.read_while(SPACE)
            opener = yield from cursor.take(openers)
            if opener:
                state.thinking = Thinking.OPEN
                state.reasoning_opener = opener
                yield from state.reach(Point.REASONING)
            elif state.thinking is Thinking.OPEN:
                self._output.reasoning(space)
            elif not (yield from cursor.take(closers)):
                # The choice was the model's, and it has begun with its answer.
                state.thinking = Thinking.CLOSED
                self._output.text(space)
                return
        if state.thinking is Thinking.OPEN:
            yield from self._reasoning(openers, closers)
        state.thinking = Thinking.CLOSED
        state.reasoning_end = cursor.position
        self._output.end_reasoning()

    def _reasoning(self, openers: tuple[str, ...], closers: tuple[str, ...]) -> Step[None]:
        """Reads through the closer of the reasoning, or through the calls that end the turn inside it."""
        state = self._state
        reasoning = TextReader(state, in_answer=False)
        clipped = state.clipped(closers)
        any_closer = closers + clipped
        example_is_open = False  # a fence holds an opener, whose closer is still to come
        while True:
            marker = yield from reasoning.stream_before(any_closer + openers + self._openers)
            if not marker:
                return
            is_fenced = bool(reasoning.quotes.fence())
            if marker in any_closer:
                closes_example = example_is_open and is_fenced and not state.is_written_by_caller
                example_is_open = False
                if not closes_example and not (yield from reasoning.is_quoted(marker)):
                    break
            elif marker in openers:
                example_is_open = is_fenced
            elif (yield from self._try_draft(reasoning_closers=closers)):
                return
            yield from reasoning.keep(marker)
        yield from self._cursor.take((marker,))
        if marker in clipped:
            state.recovered(Slip.MISSPELT_MARKER)

    # The answer and the calls

    def _start_of_reply(self) -> Step[None]:
        """Reads what only the start of a reply may hold: the answer's opener, or calls that have no opener."""
        state = self._state
        cursor = self._cursor
        format = self._format
        self._tried_until = 0
        space = yield from cursor.read_while(SPACE)
        self._output.text(space)
        yield from state.reach(Point.REPLY)
        answer_opener = yield from cursor.take(format.answer.open + state.clipped(format.answer.open))
        if (yield from cursor.peek(self._openers)):
            return

        caller_awaits_answer = Point.ANSWER in state.pause_at
        if format.unmarked and state.expects_calls and not answer_opener:
            start = cursor.position
            yield from self._calls.read(marked=False)
            if cursor.position != start:
                return
        yield from state.reach(Point.ANSWER)
        state.has_reply = True
        if answer_opener or caller_awaits_answer or not self._may_recover_a_call:
            return
        if (yield from cursor.peek(self._starts_without_opener())):
            yield from self._try_draft(Slip.MISSING_OPENER, marked=False)

    @property
    def _may_recover_a_call(self) -> bool:
        return self._state.can_recover and not self._state.in_prefill

    def _starts_without_opener(self) -> tuple[str, ...]:
        """How a reply begins if it is a call that lacks its opener."""
        starts: tuple[str, ...] = ("{",)
        if self._format.section.listed:
            starts += ("[",)
        for part in self._format.call.head:
            if part == NAME:
                return starts + tuple(filter(None, self._state.tools))
            if isinstance(part, tuple):
                starts += stripped(part[0])
            elif part not in PLACEHOLDERS:
                return starts + stripped(part)
        return starts

    def _prose(self) -> Step[None]:
        """Streams the answer to the end of the turn, and reads whatever each marker in it begins."""
        state = self._state
        cursor = self._cursor
        extra_reasoning = _ExtraReasoningReader(state)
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
            if cursor.position == start:  # nothing was read, so the marker is a mention
                yield from self._answer.keep(marker)

    def _calls_at(self, opener: str) -> Step[None]:
        """Reads the calls that an opener in the answer begins, or nothing if it is only mentioned."""
        state = self._state
        output = self._output
        if state.is_written_by_caller:
            yield from self._calls.read()
        elif output.quotes.fence():
            if self._may_recover_a_call:
                yield from self._try_draft(Slip.OPEN_FENCE)
        elif output.is_in_quotation:
            if not state.in_prefill:
                yield from self._try_draft()
        elif opener in self._openers or (output.is_at_line_start and state.can_recover):
            was_read = yield from self._calls.read()
            if not was_read:
                yield from self._try_draft(drops_cut=True)
        elif self._may_recover_a_call:
            yield from self._try_draft()

    def _plain_invoke_calls(self) -> Step[None]:
        """Reads calls in plain `<invoke>` tags, which count if they end the turn."""
        if self._may_recover_a_call and not self._output.is_in_quotation:
            state = replace(self._state, format=invoke_format(self._format), _spelling=None)
            yield from self._try_draft(Slip.OTHER_NOTATION, reader=SectionReader(state), drops_cut=True)

    def _try_draft(
        self,
        slip: Slip | None = None,
        *,
        reader: SectionReader | None = None,
        marked: bool = True,
        reasoning_closers: tuple[str, ...] = (),
        drops_cut: bool = False,
    ) -> Step[bool]:
        """Reads calls if they end the turn, and otherwise nothing. The options are those of `read_draft`."""
        if self._cursor.position < self._tried_until:
            return False
        if reader is None:
            reader = self._calls
        draft = reader.read_draft(slip, marked=marked, reasoning_closers=reasoning_closers, drops_cut=drops_cut)
        if (yield from draft):
            return True
        self._tried_until = self._cursor.position
        self._cursor.rewind()
        return False


class _ExtraReasoningReader:
    """The reader of reasoning markers that stand in the answer, after the reasoning was closed.

    Such a marker opens a further block of reasoning, or is a stray one, or is a mention. A block is held back until
    its closer shows that it is one.
    """

    def __init__(self, state: ReaderState) -> None:
        self._state = state
        self._cursor = state.cursor
        self._output = state.output
        self._closers: tuple[str, ...] = ()
        self.markers: tuple[str, ...] = ()
        pair = state.format.reasoning
        if pair and state.recover:
            openers = tuple(filter(is_tag, stripped(*pair.open)))
            closers = tuple(filter(is_tag, stripped(*pair.close)))
            self._closers = closers + state.clipped(closers)
            self.markers = openers + self._closers
        self._tried_until = 0  # no text is tried as a block twice, which keeps the time linear

    def read(self, marker: str) -> Step[None]:
        """Reads the block that the marker opens, or drops a stray marker. It reads nothing at a mention."""
        cursor = self._cursor
        is_example = self._output.has_mentions or self._output.is_in_quotation
        if is_example or self._state.in_prefill or cursor.position < self._tried_until:
            return
        cursor.record()
        slip = yield from self._read_slip(marker)
        if slip is None:
            cursor.rewind()
            return
        cursor.recorded()
        self._output.end_reasoning()
        self._state.recovered(slip)

    def _read_slip(self, marker: str) -> Step[Slip | None]:
        """Reads the marker and all that belongs to it, and gives the kind of slip. A mention gives None."""
        cursor = self._cursor
        output = self._output
        yield from cursor.take((marker,))
        if (yield from cursor.peek(_AFTER_A_WORD)):
            return None

        if marker in self._closers:
            if output.has_no_text:
                return Slip.STRAY_MARKER
            if not self._is_in_sentence() and (yield from self._ends_answer()):
                return Slip.STRAY_MARKER
            return None

        if not output.is_at_line_start:
            # In the middle of a line, only an empty block counts.
            if not self._is_in_sentence() and (yield from cursor.take_spaced(self._closers)):
                return Slip.STRAY_MARKER
            return None

        pieces: list[str] = []
        if not (yield from self._block(pieces)):
            self._tried_until = cursor.position
            return None
        output.reasoning("".join(pieces))
        return Slip.EXTRA_REASONING

    def _is_in_sentence(self) -> bool:
        """Whether a marker here would be the next word of a sentence."""
        line = self._output.quotes.line()
        return line.endswith(_BEFORE_A_WORD) and not line.rstrip().endswith(SENTENCE_ENDS)

    def _ends_answer(self) -> Step[bool]:
        """Whether only calls or the end of the turn follow. It consumes the same closer written again."""
        state = self._state
        yield from self._cursor.take(self._closers)
        if (yield from state.sees(self._cursor.peek_spaced(state.format.openers))):
            return True
        return (yield from state.sees(state.has_stopped()))

    def _block(self, pieces: list[str]) -> Step[bool]:
        """Reads through the closer, with the text going to `pieces`, and says whether that is a block of reasoning."""
        cursor = self._cursor
        output = self._output
        closer = yield from cursor.stream_until(self._closers, pieces.append)
        if not closer:
            # A block that never closes counts only if it opens the reply and the token limit cut it.
            return cursor.truncated and output.has_no_text and not output.is_after_call
        if output.has_no_text:
            return True
        # After other text, the block must end its line as well as begin one.
        if (yield from cursor.take(("\n", "\r\n"))):
            return True
        if (yield from cursor.peek(self._state.format.openers + self._state.format.end)):
            return True
        return (yield from cursor.at_end())
