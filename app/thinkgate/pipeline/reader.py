"""Turns the deltas of one choice into events, and notices when a phase has to end. It does no I/O."""

from collections import Counter
from collections.abc import Iterator

from msgspec import structs

from thinkgate_parsers import CallAbort, CallStart, Reasoning
from thinkgate_parsers import Event as ParserEvent
from thinkgate_parsers.integration import Point, SteerableParser, Thinking

from ..core.completion import Delta
from ..core.errors import bad_output
from ..core.events import Event, Finish, Raw
from ..core.request import Request
from .filters import Filter
from .logprobs import LogprobMatcher
from .planner import Phase, PhaseEnd
from .transcript import Transcript
from .usage import UsageCounter

INTERRUPTIONS = (PhaseEnd.PAUSED, PhaseEnd.BUDGET_SPENT, PhaseEnd.STOPPED)  # the ends that the gateway brings about
_ENDS = {"stop": PhaseEnd.FINISHED, "length": PhaseEnd.TRUNCATED, "break": PhaseEnd.BROKEN_OFF}


class ReplyReader:
    """One choice's parser, with the filters and counters that follow it. All phases of the reply go through it.

    `end` is how the current phase ends if no more deltas are read.
    """

    def __init__(
        self,
        parser: SteerableParser,
        filters: list[Filter],
        request: Request,
        transcript: Transcript | None,
        max_chars: int,
    ) -> None:
        self._parser, self._transcript, self._chars_left, self._traced = parser, transcript, max_chars, request.traced
        self._filters = filters
        self._logprobs = None if request.logprobs is None else LogprobMatcher(request.logprobs)
        self._budget: int | None = None
        self._has_call = False
        self.may_interrupt = self.engine_has_finished = False
        self.end = PhaseEnd.FINISHED
        self.counter = UsageCounter()
        self.failed_calls = Counter[str]()

    def begin(self, phase: Phase) -> list[Event]:
        """Starts a phase, and reads its prefill."""
        self.end, self._budget, self.engine_has_finished = PhaseEnd.FINISHED, phase.budget, False
        self.may_interrupt = bool(self._filters or phase.until) or phase.budget is not None
        self._parser.pause_at(phase.until)
        if self._transcript:
            self._transcript.begin_phase(phase.prefill)
        return self._feed(phase.prefill, by_model=False)

    def read(self, deltas: list[Delta]) -> list[Event]:
        """Reads deltas until they run out or one interrupts the phase. After the last text, only counts are read."""
        events: list[Event] = []
        texts: list[str] = []
        may_join = not (self.may_interrupt or self._logprobs)
        for delta in deltas if self._budget is None else self._divided_at_budget(deltas):
            if self.may_interrupt and self.end in INTERRUPTIONS and not self.engine_has_finished:
                break
            counted = self.counter.generated
            self.counter.add(delta)
            if delta.text is not None and not self.engine_has_finished:
                if may_join and self._parser.thinking is Thinking.CLOSED:
                    texts.append(delta.text)  # nothing depends on where these deltas end, so they are parsed as one
                else:
                    events += self._read_one(delta.text, delta, self.counter.generated - counted)
            if delta.finish:
                self.engine_has_finished = True
                if self.end not in INTERRUPTIONS:
                    self.end = _ENDS[delta.finish]
        return events + self._feed("".join(texts)) if texts else events

    def finish(self) -> list[Event]:
        """Ends the reply. The last of the events is its Finish."""
        events = self._filtered(self._parser.finish(cut=self.end is PhaseEnd.TRUNCATED), final=True)
        if self._logprobs:
            events = self._logprobs.attach(None, events)
        if self.end is PhaseEnd.TRUNCATED:
            return [*events, Finish("length")]
        return [*events, Finish("tool_calls" if self._has_call else "stop")]

    def _divided_at_budget(self, deltas: list[Delta]) -> Iterator[Delta]:
        """Divides a delta where the budget runs out inside it, taking its tokens to be equally long."""
        assert self._budget is not None
        for delta in deltas:
            counted, left = self.counter.generated, self._budget - self.counter.reasoning
            may_reason = self._parser.thinking is not Thinking.CLOSED and not self._logprobs
            if may_reason and delta.text and delta.counts and 0 < left < (tokens := delta.counts.completion - counted):
                at = len(delta.text) * left // tokens
                at = space if (space := delta.text.rfind(" ", 0, at + 1)) > 0 else at  # most tokens start at a space
                yield Delta(delta.text[:at], counts=structs.replace(delta.counts, completion=counted + left))
                delta = structs.replace(delta, text=delta.text[at:])
            yield delta

    def _read_one(self, text: str, delta: Delta, tokens: int) -> list[Event]:
        parser = self._parser
        was_thinking = parser.thinking is Thinking.OPEN
        events = self._feed(text)
        if was_thinking or parser.thinking is Thinking.OPEN or any(isinstance(event, Reasoning) for event in events):
            # Where the reasoning ends inside a delta of several tokens, each side gets its share of them.
            self.counter.mark_reasoning(but=tokens * parser.since_reasoning // len(text) if tokens > 1 and text else 0)
            if self._budget is not None and parser.can_close_reasoning and self.counter.reasoning >= self._budget:
                self.end = PhaseEnd.BUDGET_SPENT
        if self._logprobs:
            events = self._logprobs.attach(delta.logprobs, events)
            if parser.pause:
                self._logprobs.discard_waiting()
        return events

    def _feed(self, text: str, *, by_model: bool = True) -> list[Event]:
        self._chars_left -= len(text)
        if self._chars_left < 0:
            raise bad_output("The model's reply is longer than the gateway will hold (limits.reply_mb).")
        parsed = self._parser.feed(text)
        if self._transcript:
            if by_model:
                self._transcript.add(text)
            if pause := self._parser.pause:
                self.end = PhaseEnd.BUDGET_SPENT if pause.point is Point.REASONING else PhaseEnd.PAUSED
                self._transcript.drop_tail(pause.discarded)
                text = text[: max(len(text) - pause.discarded, 0)]
        events = self._filtered(parsed)
        return [Raw(text, by_model), *events] if self._traced and text else events

    def _filtered(self, events: list[ParserEvent], *, final: bool = False) -> list[Event]:
        for stage in self._filters:
            events = stage.apply(events, final=final)
            if stage.stopped:
                self.end = PhaseEnd.STOPPED
        for event in events:
            if type(event) is CallStart:
                self._has_call = True
            elif type(event) is CallAbort:
                self.failed_calls["cut" if event.cut else "malformed"] += 1
        return [*events]
