"""Reads a block of reasoning that stands in the answer. It is held back until its closer shows that it is one."""

from .._events import Slip
from .._format.description import stripped
from .cursor import Step
from .mentions import SENTENCE_ENDS
from .spelling import is_tag
from .state import ReaderState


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
