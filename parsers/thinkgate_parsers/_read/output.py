"""Turns what the readers find into events."""

from .._events import CallAbort, Event, Recovery, Slip
from .._format.description import Format
from .call_buffer import CallBuffer
from .quotes import Quotes
from .whitespace import ReasoningTrimmer, TextTrimmer


class Output:
    """One reply's list of events, and the three writers that add to it: for reasoning, text and calls."""

    __slots__ = (
        "_reasoning",
        "_text",
        "calls",
        "events",
        "has_kept_marker",
        "marks_messages",
        "quotes",
        "reasoning_quotes",
        "recoveries",
        "slips",
    )

    def __init__(self, format: Format, *, expects_calls: bool, whole_calls: bool) -> None:
        self.events: list[Event] = []
        self.recoveries: list[Recovery] = []
        self.slips: dict[Slip, int] = {}  # of the call being read, by position; they count once it is complete
        self.quotes = Quotes()  # in the answer
        self.reasoning_quotes = Quotes()
        self.has_kept_marker = False  # as text, in the answer
        self.marks_messages = False
        self.calls = CallBuffer(self.events, format, whole_calls=whole_calls)
        self._text = TextTrimmer(self.events, trims_before_calls=expects_calls and format.trim)
        self._reasoning = ReasoningTrimmer(self.events)

    def reasoning(self, text: str) -> None:
        self.reasoning_quotes.add(text)
        self._reasoning.add(text)

    def text(self, text: str) -> None:
        self.quotes.add(text)
        self._text.add(text)

    @property
    def has_no_text(self) -> bool:
        """Whether no text has come since the last call, or since the start."""
        return self._text.is_empty

    @property
    def is_after_call(self) -> bool:
        return self._text.is_after_call

    @property
    def has_mentions(self) -> bool:
        """Whether the answer has named a marker or a special token. It then talks about such things."""
        return self.has_kept_marker or self.quotes.names_token()

    @property
    def is_in_quotation(self) -> bool:
        """Whether the answer is inside a quotation. Blanks at its very start are no indentation."""
        return self.quotes.is_open() and not self.has_no_text

    @property
    def is_at_line_start(self) -> bool:
        return self.has_no_text or not self.quotes.line().strip()

    def begin_message(self, *, is_commentary: bool) -> None:
        self._text.begin_message(is_commentary=is_commentary, marked=self.marks_messages)

    def end_reasoning(self) -> None:
        self.reasoning_quotes.add("\n")
        self._reasoning.end_block()
        self._text.follow_reasoning()

    def commit_calls(self) -> None:
        """Emits the calls that were held back, now that they are certain."""
        self.calls.release()
        self.quotes.reset()
        self._text.follow_call()
        self.report_slips()

    def report_slips(self) -> None:
        self.recoveries += [Recovery(kind, position) for kind, position in self.slips.items()]
        self.slips = {}

    def discard_calls(self) -> None:
        """Forgets the calls that were held back, and their slips."""
        self.calls.discard()
        self.slips = {}

    def abort_call(self, raw: str, *, truncated: bool, is_call: bool) -> None:
        """Gives up on a call. A malformed one that the client has not seen becomes the text `raw` again.

        Unless it `is_call`, the text only began like one, and nothing is reported.
        """
        was_sent = self.calls.was_sent
        has_started = bool(self.calls.name)
        self.discard_calls()
        if is_call:
            self.events.append(CallAbort(cut=truncated))
        if truncated or was_sent:
            self._text.follow_call()
        elif has_started:
            self._text.add(raw)  # a code fence in its arguments must not hide the calls that follow
        else:
            self.text(raw)

    def drop_pending_whitespace(self) -> None:
        self._text.drop_pending()
        self._reasoning.drop_pending()

    def finish(self) -> None:
        self._text.finish()
