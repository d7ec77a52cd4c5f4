"""Turns the deltas of one choice into events, and notices when a phase has to end. It does no I/O.

One `ReplyReader` reads all the phases of a choice, so the client sees one reply. Each piece of text goes one way:

    delta -> UsageCounter -> parser -> FilterChain -> LogprobMatcher -> events
                               |
                           Transcript, for the prompt of the next phase

For a client that wants token ids, a `TokenSequence` is told all that the transcript is. It then has the log
probabilities too, in the matcher's place.

The reader does not remember how a phase ended. The call that reads the end returns it, and the caller hands it back
to `outcome` or `finish`. These calls append their events to a list of the caller's, since they run for every token.
"""

from collections.abc import Iterable, Iterator

from msgspec import Struct, structs

from thinkgate_parsers import CallArguments, Format, Reasoning, Text
from thinkgate_parsers import Event as ParserEvent
from thinkgate_parsers.integration import MarkingParser, Point, SteerableParser, Thinking, next_index

from ..core.completion import Delta, TokenLogprob
from ..core.deadline import check_time
from ..core.errors import bad_output
from ..core.events import Event, Logprobs, Raw, Usage
from ..core.json import Json
from ..core.prompt import Generated, Prefilled, Prompt
from ..core.request import Request
from ..core.trace import Problem
from .circles import LOOK_EVERY, CircleWatch
from .filters import FilterChain
from .planner import Goal, Outcome, Phase, PhaseEnd, Purpose
from .sequence import TokenSequence, with_alternatives

_LONGEST_PREAMBLE = 1000  # characters
_PREFILL_PIECE = 512  # characters that are parsed between two looks at the clock
_ENGINE_ENDS = {"stop": PhaseEnd.FINISHED, "length": PhaseEnd.TRUNCATED, "break": PhaseEnd.BROKEN_OFF}

# Every token needs these, and an enum's members are slow to look up.
_CLOSED = Thinking.CLOSED
_OPEN = Thinking.OPEN


class Ending(Struct, frozen=True):
    """The end of a phase, as the reader met it in an engine's stream."""

    reason: PhaseEnd
    engine_has_finished: bool  # If so, only counts can follow. If not, the engine is still writing.


class ReplyReader:
    """One choice's parser, with the filters and counters around it."""

    def __init__(
        self,
        request: Request,
        goal: Goal,
        prompt: Prompt,
        settings: "ParserSettings",
        filters: FilterChain,
        sequence: TokenSequence | None,
        max_chars: int,
    ) -> None:
        self.filters = filters
        self.sequence = sequence
        self.counter = UsageCounter()
        self.shortfalls: list[Problem] = []  # what would have been errors, under `invalid_output: return`
        self._logprobs: LogprobMatcher | None = None
        if request.logprobs is not None and not sequence:
            self._logprobs = LogprobMatcher(request.logprobs)
        self._chars_left = max_chars
        self._sends_raw_text = request.inspected
        self._is_recorded = request.recorded
        self._shows_usage = request.shows_usage
        self.broken_circles = 0
        self.begin_attempt(goal, prompt, settings)

        # These belong to the current phase.
        self._may_interrupt = False  # whether the gateway may end it before the engine does
        self._may_discard = False  # whether some of its text may be thrown away
        self._budget: int | None = None
        self._circle_watch: CircleWatch | None = None  # until the reasoning is over
        self._next_look = 0  # what `_chars_left` will be by then
        self._preamble: list[ParserEvent] | None = None  # held until a call follows it

    @property
    def needs_running_counts(self) -> bool:
        """Whether this phase's tokens have to be counted before its end. That makes each frame cost vLLM more."""
        return self._may_interrupt or (self._shows_usage and self.parser.thinking is not _CLOSED)

    @property
    def waiting_tokens(self) -> int:
        """How many tokens it holds the log probabilities of."""
        if self._logprobs:
            return self._logprobs.waiting
        if self.sequence:
            return self.sequence.waiting
        return 0

    def begin_attempt(self, goal: Goal, prompt: Prompt, settings: "ParserSettings") -> None:
        """Starts to read a reply to this prompt. A reply has further attempts only after a forbidden call."""
        self.settings = settings
        self.first_prompt = prompt
        self.parser = settings.parser(prompt)
        self.transcript = Transcript(prompt)
        self._keeps_all_text = goal.may_continue or self._is_recorded
        self._may_stop = goal.may_stop
        self._breaks_circles = goal.breaks_circles
        if self._logprobs:
            self._logprobs.discard_waiting()

    def begin(self, phase: Phase, events: list[Event]) -> PhaseEnd | None:
        """Starts a phase and reads its prefill. Returns the phase's end, if the prefill alone has ended it."""
        if phase.rewinds:
            self.transcript.rewind()
            self.parser = self.settings.parser(self.transcript.prompt)
            if self._logprobs:
                self._logprobs.discard_waiting()
            if self.sequence:
                self.sequence.rewind()
        # A reply with token ids is read delta by delta too.
        self._may_interrupt = self._may_stop or phase.may_be_interrupted or self.sequence is not None
        self._may_discard = bool(phase.until)
        self._budget = phase.budget
        self._circle_watch = None
        if self._breaks_circles and self.parser.thinking is not _CLOSED:
            self._circle_watch = CircleWatch()
            self._next_look = self._chars_left - LOOK_EVERY
        self._preamble = None
        if phase.purpose is Purpose.PREAMBLE:
            self._preamble = []
        self.parser.pause_at(phase.until)
        self.transcript.begin_phase(phase.prefill)
        if self.sequence:
            self.sequence.write(phase.prefill)
        return self._feed(phase.prefill, events, by_model=False)

    def read(self, deltas: list[Delta], events: list[Event]) -> Ending | None:
        """Reads deltas until they run out or the phase ends. Returns its end, or None if it goes on."""
        if len(deltas) > 1 or self._may_interrupt or deltas[0].finish:
            return self._read_all(deltas, events)
        # Nearly every read of a live stream is one delta that ends nothing, so that case is kept short.
        delta = deltas[0]
        tokens = self.counter.add(delta)
        if delta.text is None:
            return None
        if self.parser.thinking is _CLOSED and not self._logprobs:
            end = self._feed(delta.text, events)
        else:
            end = self._read_text(delta.text, delta.logprobs, tokens, events)
        if end is None:
            return None
        return Ending(end, engine_has_finished=False)

    def read_counts(self, deltas: list[Delta]) -> None:
        """Reads deltas that came after the engine's finish."""
        for delta in deltas:
            self.counter.add(delta)

    def outcome(self, end: PhaseEnd) -> Outcome:
        """What the planner needs to know of a phase that has ended so."""
        progress = self.parser.progress()
        pause = self.parser.pause
        if not pause:
            return Outcome(end, progress, self.transcript.prompt)
        return Outcome(end, progress, self.transcript.prompt, pause.point, self.transcript.dropped_tail)

    def finish(self, end: PhaseEnd) -> list[Event]:
        """Ends the reply, whose last phase ended so. Gives all that was still held back, and then the Finish.

        There is no Finish if the reply needs another attempt.
        """
        is_cut = end is PhaseEnd.TRUNCATED
        parsed = [*(self._preamble or ()), *self.parser.finish(cut=is_cut)]
        events: list[Event] = []
        self.filters.apply(parsed, events, final=True)
        if self._logprobs:
            events = self._logprobs.attach(None, events)
        if self.sequence:
            events += self.sequence.take_all()
        if self.filters.needs_attempt:
            return events
        return [*events, self.filters.finish(is_cut=is_cut)]

    def _read_all(self, deltas: list[Delta], events: list[Event]) -> Ending | None:
        end: PhaseEnd | None = None
        finish: str | None = None  # the engine's
        may_join = not (self._may_interrupt or self._logprobs)
        joined: list[str] = []
        read = 0  # characters
        divided: Iterable[Delta] = deltas
        if self.sequence:
            divided = self.sequence.taking(deltas)
        if self._budget is not None:
            divided = self._divided_at_budget(divided, self._budget)
        for delta in divided:
            tokens = self.counter.add(delta)
            if finish:
                continue
            if delta.text is not None:
                read += len(delta.text)
                if may_join and self.parser.thinking is _CLOSED:
                    joined.append(delta.text)  # Nothing depends on where these deltas end, so they are parsed as one.
                else:
                    end = self._read_text(delta.text, delta.logprobs, tokens, events)
            finish = delta.finish
            if end and not finish:
                break
        if joined:
            end = self._feed("".join(joined), events)
        if self.sequence:
            self.sequence.keep_of_last_taken(read)  # A budget may have run out inside a delta.
            if not end and not self._may_discard:
                events += self.sequence.take_spelt()

        if finish:
            return Ending(end or _ENGINE_ENDS[finish], engine_has_finished=True)
        if end:
            return Ending(end, engine_has_finished=False)
        return None

    def _divided_at_budget(self, deltas: Iterable[Delta], budget: int) -> Iterator[Delta]:
        """Divides a delta where the budget runs out inside it, taking its tokens to be equally long."""
        for delta in deltas:
            may_reason = self.parser.thinking is not _CLOSED
            if may_reason and delta.text and delta.counts and not self._logprobs:
                counted = self.counter.generated
                tokens = delta.counts.completion - counted
                tokens_left = budget - self.counter.reasoning
                if 0 < tokens_left < tokens:
                    cut = len(delta.text) * tokens_left // tokens
                    space = delta.text.rfind(" ", 0, cut + 1)
                    if space > 0:
                        cut = space  # Most tokens begin at a space.
                    counts = structs.replace(delta.counts, completion=counted + tokens_left)
                    yield Delta(delta.text[:cut], counts=counts)
                    delta = structs.replace(delta, text=delta.text[cut:])
            yield delta

    def _read_text(
        self, text: str, logprobs: list[TokenLogprob] | None, tokens: int, events: list[Event]
    ) -> PhaseEnd | None:
        """Parses one delta's text, and also counts its reasoning and places its log probabilities."""
        parser = self.parser
        was_thinking = parser.thinking is _OPEN
        given: list[Event] = []
        end = self._feed(text, given)
        thinking = parser.thinking
        if was_thinking or thinking is _OPEN or any(isinstance(event, Reasoning) for event in given):
            # Where the reasoning ends inside a delta of several tokens, each side gets its share of them.
            answer_tokens = 0
            if tokens > 1 and text:
                answer_tokens = tokens * parser.since_reasoning // len(text)
            self.counter.mark_reasoning(answer_tokens)
            if self._budget is not None and parser.can_close_reasoning and self.counter.reasoning >= self._budget:
                end = PhaseEnd.BUDGET_SPENT
        if thinking is _CLOSED:
            self._circle_watch = None
        elif self._chars_left < self._next_look and not end:
            end = self._look_for_circle()
        if self._logprobs:
            given = self._logprobs.attach(logprobs, given)
            if parser.pause:
                self._logprobs.discard_waiting()
        events += given
        return end

    def _look_for_circle(self) -> PhaseEnd | None:
        if not self._circle_watch or not self.parser.can_close_reasoning:
            return None
        self._next_look = self._chars_left - LOOK_EVERY
        if not self._circle_watch.sees_circle(self.transcript.take_new_text()):
            return None
        self.broken_circles += 1
        return PhaseEnd.CIRCLING

    def _feed(self, text: str, events: list[Event], *, by_model: bool = True) -> PhaseEnd | None:
        """Passes text through the parser and the filters. Returns the phase's end, if either of them ends it."""
        self._chars_left -= len(text)
        if self._chars_left < 0:
            raise bad_output("The model's reply is longer than the gateway will hold (limits.reply_mb).")
        if by_model:
            parsed = self.parser.feed(text)
        else:
            parsed = self.parser.write(text)

        end = None
        # Text is kept only while another phase may need it, so a long answer takes no more memory than a short one.
        if by_model and (self._keeps_all_text or self._circle_watch):
            self.transcript.add(text)
        if self._keeps_all_text:  # This is so in every reply that can pause.
            pause = self.parser.pause
            if pause:
                end = PhaseEnd.PAUSED
                if pause.point is Point.REASONING:  # Only a budget of 0 pauses there.
                    end = PhaseEnd.BUDGET_SPENT
                self.transcript.drop_tail(pause.discarded)
                if self.sequence:
                    self.sequence.drop_tail(pause.discarded)
                text = text[: max(len(text) - pause.discarded, 0)]
        if self._sends_raw_text and text:
            events.append(Raw(text, by_model))

        if self._preamble is not None:
            self._preamble += parsed
            parsed = []
            if end is PhaseEnd.PAUSED:  # A call has begun, so the preamble is let through.
                parsed = self._preamble
                self._preamble = None
                self.filters.expect_call()
            elif _text_length(self._preamble) > _LONGEST_PREAMBLE:
                end = PhaseEnd.PREAMBLE_TOO_LONG

        has_stopped = self.filters.apply(parsed, events)
        guard = self.filters.guard
        if guard:
            guard.see(self.parser.certain_call)
            has_stopped |= guard.stopped
        if has_stopped:
            return PhaseEnd.STOPPED
        return end


def _text_length(events: list[ParserEvent]) -> int:
    return sum(len(event.text) for event in events if isinstance(event, Text))


class ParserSettings(Struct, frozen=True):
    """All that decides how a reply's text is read, but for its prompt. A trace keeps it, to parse the reply again."""

    format: Format
    tools: list[Json]
    whole_calls: bool
    recover: bool
    only_offered: bool = False
    past_ids: tuple[str, ...] = ()  # of the conversation's calls
    marks_spans: bool = False

    def parser(self, prompt: Prompt) -> SteerableParser:
        """A parser that has read what the prompt has of the reply."""
        parser_class: type[SteerableParser] = SteerableParser
        if self.marks_spans:
            parser_class = MarkingParser
        parser = parser_class(
            self.format,
            prompt=prompt.conversation,
            tools=self.tools,
            whole_calls=self.whole_calls,
            recover=self.recover,
        )
        parser.mark_messages()
        parser.number_calls_from(next_index(self.past_ids))
        parser.keep_written_ids(self.past_ids)
        if self.only_offered:
            parser.accept_only_offered()
        reply = prompt.reply
        if reply:
            parser.prefill_in_pieces(_timed_pieces(reply))
        return parser


def _timed_pieces(text: str) -> Iterator[str]:
    for start in range(0, len(text), _PREFILL_PIECE):
        check_time()
        yield text[start : start + _PREFILL_PIECE]


class Transcript:
    """A prompt and all that has been written after it, from which the prompt of a later phase is made."""

    def __init__(self, prompt: Prompt) -> None:
        self._prompt = prompt
        self._generated: list[str] = []  # since the last prefill or engine request began
        self._looked_at = 0  # how many of those pieces `take_new_text` has given
        self.dropped_tail = ""  # what `drop_tail` last removed

    @property
    def prompt(self) -> Prompt:
        """The prompt with the reply so far. Each engine request's text is a segment of its own."""
        return self._prompt.extended(Generated("".join(self._generated)))

    def begin_phase(self, prefill: str) -> None:
        self._prompt = self.prompt.extended(Prefilled(prefill))
        self._forget_generated()

    def add(self, text: str) -> None:
        self._generated.append(text)

    def take_new_text(self) -> str:
        """What was added since the last time. It is kept as one piece from now on, which takes far less memory."""
        text = "".join(self._generated[self._looked_at :])
        self._generated[self._looked_at :] = [text]
        self._looked_at += 1
        return text

    def drop_tail(self, length: int) -> None:
        """Removes the last characters, which the model wrote beyond a pause."""
        prompt = self.prompt
        self.dropped_tail = ""
        if length:
            self.dropped_tail = prompt.reply[-length:]
        self._prompt = prompt.without_tail(length)
        self._forget_generated()

    def rewind(self) -> None:
        """Removes what the last engine request wrote."""
        self._forget_generated()

    def _forget_generated(self) -> None:
        self._generated = []
        self._looked_at = 0


class UsageCounter:
    """Counts one choice's tokens, over all of its phases.

    A delta may hold any number of tokens, and the engine's running count says how many. Where it gives none, a delta
    counts as one token, and the reasoning keeps its share when the engine's total comes.
    """

    __slots__ = ("_is_estimate", "_is_first_phase", "_reasoning", "generated", "usage")

    def __init__(self) -> None:
        self.usage = Usage()  # of the phases that have ended
        self.generated = 0  # in this phase
        self._reasoning = 0  # in this phase
        self._is_first_phase = True
        self._is_estimate = False  # whether `generated` has counted deltas since the engine's last count

    @property
    def reasoning(self) -> int:
        """The reasoning's tokens so far, in all phases."""
        return self.usage.reasoning + self._reasoning

    def add(self, delta: Delta) -> int:
        """Counts a delta, and returns how many tokens that added."""
        counts = delta.counts
        if counts and self._is_first_phase:  # A later phase's prompt holds text that is already counted.
            self.usage.prompt = counts.prompt
            self.usage.cached = counts.cached
        if counts and counts.completion:
            added = counts.completion - self.generated
            if self._is_estimate:
                self._reasoning = round(self._reasoning * counts.completion / self.generated)
            self.generated = counts.completion
            self._is_estimate = False
            return added
        if delta.text is None:
            return 0
        self.generated += 1
        self._is_estimate = True
        return 1

    def mark_reasoning(self, answer_tokens: int) -> None:
        """Counts all of this phase so far as reasoning, but for its last `answer_tokens`."""
        self._reasoning = self.generated - answer_tokens

    def end_phase(self) -> None:
        self.usage.reasoning = self.reasoning
        self.usage.completion += self.generated
        self.generated = 0
        self._reasoning = 0
        self._is_first_phase = False
        self._is_estimate = False


class LogprobMatcher:
    """Gives the answer's text the log probabilities of its own tokens, and none of a marker's or the reasoning's.

    The parser may give a text later than its tokens came, so tokens wait here until a Text event spells them.
    """

    def __init__(self, alternatives: int) -> None:
        self._alternatives = alternatives
        self._waiting: list[TokenLogprob] = []  # tokens whose text the parser still holds, or has dropped as markup

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def attach(self, tokens: list[TokenLogprob] | None, events: list[Event]) -> list[Event]:
        """Takes one delta's tokens, and gives its events with a Logprobs before their text."""
        for token in tokens or ():
            self._waiting.append(with_alternatives(token, self._alternatives))
        texts = [event for event in events if isinstance(event, Text)]
        if texts:
            first = events.index(texts[0])
            spelling = self._take_tokens("".join(event.text for event in texts))
            return [*events[:first], Logprobs(spelling), *events[first:]]
        if any(isinstance(event, Reasoning | CallArguments) for event in events):
            self.discard_waiting()
        return events

    def discard_waiting(self) -> None:
        self._waiting.clear()

    def _take_tokens(self, text: str) -> list[TokenLogprob]:
        """Takes the waiting tokens that spell the text, and drops those before them. If none spell it, it takes all."""
        spelt = b"".join(token.utf8 for token in self._waiting)
        wanted = text.encode()
        if wanted not in spelt:
            wanted = wanted.lstrip()  # The text may begin with the held-back end of a token that has gone out already.
        start = spelt.find(wanted)
        end = start + len(wanted)
        if start < 0:
            start = 0
            end = len(spelt)

        taken = []
        later = []
        position = 0
        for token in self._waiting:
            if position >= end:
                later.append(token)
            elif position >= start or position + len(token.utf8) > start:
                taken.append(token)
            position += len(token.utf8)
        self._waiting = later
        return taken
