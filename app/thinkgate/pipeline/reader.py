"""Turns the deltas of one choice into events, and notices when a phase has to end. It does no I/O."""

from collections.abc import Callable, Iterator

from msgspec import Struct, structs

from thinkgate_parsers import CallAbort, CallArguments, CallStart, Format, Reasoning, Text
from thinkgate_parsers import Event as ParserEvent
from thinkgate_parsers.integration import MarkingParser, Point, SteerableParser, Thinking

from ..core.completion import Delta, TokenLogprob
from ..core.deadline import check_time
from ..core.errors import bad_output
from ..core.events import Event, Finish, Logprobs, Raw, Usage
from ..core.json import Json
from ..core.prompt import Generated, Prefilled, Prompt
from ..core.request import Request
from .filters import Filter, StopStrings, TextBesideCalls
from .planner import Goal, Outcome, Phase, PhaseEnd, Purpose

# Gives the answer's text the log probabilities of its own tokens, and none of a marker's or the reasoning's.


class LogprobMatcher:
    """Pairs tokens with Text events, which the parser may emit later than the tokens came."""

    def __init__(self, alternatives: int) -> None:
        self._alternatives = alternatives
        self._waiting: list[TokenLogprob] = []  # tokens whose text the parser still holds, or has dropped as markup

    def attach(self, tokens: list[TokenLogprob] | None, events: list[Event]) -> list[Event]:
        """Takes one delta's tokens, and gives its events with a Logprobs before their text."""
        for token in tokens or ():
            self._waiting.append(structs.replace(token, alternatives=token.alternatives[: self._alternatives]))
        texts = [event for event in events if isinstance(event, Text)]
        if texts:
            at = events.index(texts[0])
            return [*events[:at], Logprobs(self._covering("".join(event.text for event in texts))), *events[at:]]
        if any(isinstance(event, Reasoning | CallArguments) for event in events):
            self.discard_waiting()
        return events

    def discard_waiting(self) -> None:
        self._waiting.clear()

    def _covering(self, text: str) -> list[TokenLogprob]:
        """Takes the waiting tokens that spell the text, and drops those before them."""
        spelt = b"".join(token.utf8 for token in self._waiting)
        wanted = text.encode()
        # The text may begin with the held-back end of a token that has gone out already.
        wanted = wanted if wanted in spelt else wanted.lstrip()
        start = spelt.find(wanted)
        start, end = (start, start + len(wanted)) if start >= 0 else (0, len(spelt))
        covering, later, position = [], [], 0
        for token in self._waiting:
            if position >= end:
                later.append(token)
            elif position >= start or position + len(token.utf8) > start:
                covering.append(token)
            position += len(token.utf8)
        self._waiting = later
        return covering


# Sets a parser up for a reply. A trace keeps the same settings, so that the reply can be parsed again.

_PREFILL_PIECE = 512  # characters


class ParserSettings(Struct, frozen=True):
    """All that decides how a reply's text is read, but for its prompt."""

    format: Format
    tools: list[Json]
    whole_calls: bool
    recover: bool
    only_offered: bool = False
    first_call_index: int = 0
    marks_spans: bool = False

    def parser(self, prompt: Prompt) -> SteerableParser:
        """A parser that has read what the prompt has of the reply."""
        parser = (MarkingParser if self.marks_spans else SteerableParser)(
            self.format,
            prompt=prompt.conversation,
            tools=self.tools,
            whole_calls=self.whole_calls,
            recover=self.recover,
        )
        parser.mark_messages()
        parser.number_calls_from(self.first_call_index)
        if self.only_offered:
            parser.accept_only_offered()
        if reply := prompt.reply:
            parser.prefill_in_pieces(_timed_pieces(reply))
        return parser


def _timed_pieces(text: str) -> Iterator[str]:
    for start in range(0, len(text), _PREFILL_PIECE):
        check_time()
        yield text[start : start + _PREFILL_PIECE]


# Keeps the text of a reply as it grows, for the prompts of its later phases.


class Transcript:
    """A prompt, and all that has been written after it."""

    def __init__(self, prompt: Prompt) -> None:
        self._prompt = prompt
        self._generated: list[str] = []  # since the last prefill or engine request began

    @property
    def prompt(self) -> Prompt:
        """The prompt with the reply so far. Each engine request's text is a segment of its own."""
        return self._prompt.extended(Generated("".join(self._generated)))

    def begin_phase(self, prefill: str) -> None:
        self._prompt, self._generated = self.prompt.extended(Prefilled(prefill)), []

    def add(self, text: str) -> None:
        self._generated.append(text)

    def drop_tail(self, length: int) -> str:
        """Removes the last characters, and gives them."""
        prompt = self.prompt
        self._prompt, self._generated = prompt.without_tail(length), []
        return prompt.reply[-length:] if length else ""

    def rewind(self) -> None:
        """Removes what the last engine request wrote."""
        self._generated = []


# Counts one choice's tokens over all of its phases.


class UsageCounter:
    """The counts of one choice.

    A delta may hold any number of tokens, and the engine's running count says how many. Where it gives none, a delta
    counts as one token, and the reasoning keeps its share when the engine's total comes.
    """

    __slots__ = ("_first_phase", "_is_estimate", "_reasoning", "generated", "usage")

    def __init__(self) -> None:
        self.usage = Usage()  # of the phases that have ended
        self.generated = self._reasoning = 0  # in this phase
        self._first_phase, self._is_estimate = True, False

    def add(self, delta: Delta) -> None:
        if (counts := delta.counts) and self._first_phase:  # later prompts hold text that is already counted
            self.usage.prompt, self.usage.cached = counts.prompt, counts.cached
        if counts and counts.completion:
            if self._is_estimate:
                self._reasoning = round(self._reasoning * counts.completion / self.generated)
            self.generated, self._is_estimate = counts.completion, False
        elif delta.text is not None:
            self.generated += 1
            self._is_estimate = True

    def mark_reasoning(self, but: int = 0) -> None:
        """Counts all of this phase so far as reasoning, but for its last few tokens."""
        self._reasoning = self.generated - but

    @property
    def reasoning(self) -> int:
        """The reasoning's tokens so far, in all phases."""
        return self.usage.reasoning + self._reasoning

    def end_phase(self) -> None:
        self.usage.reasoning = self.reasoning
        self.usage.completion += self.generated
        self.generated = self._reasoning = 0
        self._first_phase = self._is_estimate = False


# The ends that the gateway brings about.
INTERRUPTIONS = (PhaseEnd.PAUSED, PhaseEnd.BUDGET_SPENT, PhaseEnd.STOPPED, PhaseEnd.RAMBLED)
_CLOSED, _OPEN = Thinking.CLOSED, Thinking.OPEN  # each token needs these, and an enum is slow to look into
_LONGEST_PREAMBLE = 1000  # characters
_ENDS = {"stop": PhaseEnd.FINISHED, "length": PhaseEnd.TRUNCATED, "break": PhaseEnd.BROKEN_OFF}


class ReplyReader:
    """One choice's parser, with the filters and counters that follow it. All phases of the reply go through it.

    `end` is how the current phase ends if no more deltas are read.
    """

    def __init__(
        self,
        request: Request,
        goal: Goal,
        prompt: Prompt,
        new_parser: Callable[[Prompt], SteerableParser],
        filters: list[Filter],
        max_chars: int,
    ) -> None:
        self._new_parser, self.parser, self._filters = new_parser, new_parser(prompt), filters
        self._chars_left, self._inspected, self._may_stop = max_chars, request.inspected, goal.may_stop
        # A reply of one phase keeps none of its text, so that a long stream takes no more memory than a short one.
        self.transcript, self._keeps_text = Transcript(prompt), goal.may_continue or request.recorded
        self.events: list[ParserEvent] | None = [] if request.recorded else None  # all that it has given
        self.finish_reason = ""
        self._logprobs = None if request.logprobs is None else LogprobMatcher(request.logprobs)
        self._budget: int | None = None
        self._preamble: list[ParserEvent] | None = None  # held until a call follows it
        self._beside_calls = TextBesideCalls() if goal.tools and goal.answer_schema is not None else None
        self._discarded = ""  # by the last pause
        self._has_call = self._may_interrupt = self.engine_has_finished = False
        self.end = PhaseEnd.FINISHED
        self.counter = UsageCounter()
        self.failed_calls: list[str] = []  # why each one failed

    @property
    def needs_running_counts(self) -> bool:
        """Whether this phase's tokens have to be counted before its end."""
        return self._may_interrupt or self.parser.thinking is not Thinking.CLOSED

    @property
    def recoveries(self) -> list[str]:
        return [str(recovery.kind) for recovery in self.parser.recoveries]

    def outcome(self) -> Outcome:
        point = pause.point if (pause := self.parser.pause) else None
        return Outcome(self.end, self.parser.progress(), self.transcript.prompt, point, self._discarded)

    def begin(self, phase: Phase) -> list[Event]:
        """Starts a phase, and reads its prefill."""
        if phase.rewinds:
            self.transcript.rewind()
            self.parser = self._new_parser(self.transcript.prompt)
            if self._logprobs:
                self._logprobs.discard_waiting()
        self.end, self._budget, self.engine_has_finished = PhaseEnd.FINISHED, phase.budget, False
        self._may_interrupt = self._may_stop or bool(phase.until) or phase.budget is not None
        self._preamble = [] if phase.purpose is Purpose.PREAMBLE else None
        self.parser.pause_at(phase.until)
        self.transcript.begin_phase(phase.prefill)
        return self._feed(phase.prefill, by_model=False)

    def read(self, deltas: list[Delta]) -> list[Event]:
        """Reads deltas until they run out or one interrupts the phase. After the last text, only counts are read."""
        if len(deltas) > 1 or self._may_interrupt or self.engine_has_finished or (delta := deltas[0]).finish:
            return self._read_all(deltas)
        counted = self.counter.generated  # nearly every read of a live stream is as simple as this
        self.counter.add(delta)
        if delta.text is None:
            return []
        if self.parser.thinking is _CLOSED and not self._logprobs:
            return self._feed(delta.text)
        return self._read_one(delta.text, delta, self.counter.generated - counted)

    def _read_all(self, deltas: list[Delta]) -> list[Event]:
        events: list[Event] = []
        texts: list[str] = []
        may_join = not (self._may_interrupt or self._logprobs)
        for delta in deltas if self._budget is None else self._divided_at_budget(deltas):
            if self._may_interrupt and self.end in INTERRUPTIONS and not self.engine_has_finished:
                break
            counted = self.counter.generated
            self.counter.add(delta)
            if delta.text is not None and not self.engine_has_finished:
                if may_join and self.parser.thinking is Thinking.CLOSED:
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
        parsed = [*(self._preamble or ()), *self.parser.finish(cut=self.end is PhaseEnd.TRUNCATED)]
        events = self._filtered(parsed, final=True)
        if self._logprobs:
            events = self._logprobs.attach(None, events)
        stop_string = "".join(stage.found for stage in self._filters if isinstance(stage, StopStrings))
        finish = Finish("tool_calls" if self._has_call else "stop", stop_string)
        finish = Finish("length") if self.end is PhaseEnd.TRUNCATED else finish
        self.finish_reason = finish.reason
        return [*events, finish]

    def _divided_at_budget(self, deltas: list[Delta]) -> Iterator[Delta]:
        """Divides a delta where the budget runs out inside it, taking its tokens to be equally long."""
        assert self._budget is not None
        for delta in deltas:
            counted, left = self.counter.generated, self._budget - self.counter.reasoning
            may_reason = self.parser.thinking is not Thinking.CLOSED and not self._logprobs
            if may_reason and delta.text and delta.counts and 0 < left < (tokens := delta.counts.completion - counted):
                at = len(delta.text) * left // tokens
                at = space if (space := delta.text.rfind(" ", 0, at + 1)) > 0 else at  # most tokens start at a space
                yield Delta(delta.text[:at], counts=structs.replace(delta.counts, completion=counted + left))
                delta = structs.replace(delta, text=delta.text[at:])
            yield delta

    def _read_one(self, text: str, delta: Delta, tokens: int) -> list[Event]:
        parser = self.parser
        was_thinking = parser.thinking is _OPEN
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
        if by_model:
            parsed = self.parser.feed(text)
        else:
            parsed = self.parser.write(text)
        if self._keeps_text:
            if by_model:
                self.transcript.add(text)
            if pause := self.parser.pause:
                self.end = PhaseEnd.BUDGET_SPENT if pause.point is Point.REASONING else PhaseEnd.PAUSED
                self._discarded = self.transcript.drop_tail(pause.discarded)
                text = text[: max(len(text) - pause.discarded, 0)]
        events = self._filtered(parsed if self._preamble is None else self._after_preamble(self._preamble, parsed))
        return [Raw(text, by_model), *events] if self._inspected and text else events

    def _after_preamble(self, preamble: list[ParserEvent], events: list[ParserEvent]) -> list[ParserEvent]:
        """Adds the events to the preamble, and gives all of it once a call has begun."""
        preamble += events
        if self.end is PhaseEnd.PAUSED:
            self._preamble = None
            if self._beside_calls:
                self._beside_calls.is_calling = True
            return preamble
        if sum(len(event.text) for event in preamble if isinstance(event, Text)) > _LONGEST_PREAMBLE:
            self.end = PhaseEnd.RAMBLED
        return []

    def _filtered(self, events: list[ParserEvent], *, final: bool = False) -> list[Event]:
        if self._beside_calls:
            events = self._beside_calls.apply(events)
        for stage in self._filters:
            events = stage.apply(events, final=final)
            if stage.stopped:
                self.end = PhaseEnd.STOPPED
        for event in events:
            if type(event) is CallStart:
                self._has_call = True
            elif type(event) is CallAbort:
                self.failed_calls.append("cut" if event.cut else "malformed")
        if self.events is not None:
            self.events += events
        return [*events]
