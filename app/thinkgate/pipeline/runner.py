"""Runs one choice of a reply, from its first engine request to its Finish.

The runner asks the planner for a phase, the engine for that phase's text, and the reader for the events in it, until
the planner has no further phase. Only the runner sends anything to be continued. A reply has one attempt, unless the
model begins a call that `tool_choice` forbids: see `attempt.py`.
"""

from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from functools import partial

from msgspec.structs import replace

from ..core.completion import EngineRequest
from ..core.errors import BAD_OUTPUT, OVERFLOW, ApiError, EngineAborted
from ..core.events import Batch, Event, Finish
from ..core.limits import Claim, offload
from ..core.trace import Problem
from .attempt import ReplyAttempt
from .checks import ReplyChecker
from .planner import INTERRUPTIONS, Phase, PhaseEnd, first_phase, next_phase
from .reader import Ending, ReplyReader
from .recording import Recording

LOGPROB_SIZE = 100  # bytes that a token, or one of its alternatives, counts for in a request's claim


class ChoiceRunner:
    """Runs one choice. `base` is the engine request that each phase makes its own changes to."""

    def __init__(
        self, attempt: ReplyAttempt, base: EngineRequest, reader: ReplyReader, recording: Recording | None, claim: Claim
    ) -> None:
        goal = attempt.goal
        self.reader = reader
        self._engine = attempt.chat.engine
        self._base = base
        self._attempt = attempt
        self._first_phase = first_phase(goal, reader.parser.progress(), base.prompt)
        self._recording = recording
        self._claim = claim
        self._claimed_tokens = 0  # those whose log probabilities the claim has room for
        self._was_aborted = False
        self._returns_invalid = attempt.request.invalid_output == "return"

        shortfalls = None
        if self._returns_invalid:
            shortfalls = reader.shortfalls
        self._checker: ReplyChecker | None = None
        checker = ReplyChecker(goal, reader.filters.failed_calls, shortfalls)
        if checker.has_work:
            self._checker = checker
        # Once the engine has finished, such a reply can neither go on nor fail.
        self._ends_with_its_phase = not (goal.may_continue or goal.forbidden or self._checker or reader.sequence)

    async def run(self, index: int, prompt_ids: list[int] | None) -> AsyncGenerator[Batch, None]:
        """Gives the choice's events. The first come with the engine's first frame, so a refusal can be a status.

        Every token passes through each generator on its way, so the phases are not given one of their own.
        `prompt_ids` are given if the client wants ids.
        """
        reader = self.reader
        events: list[Event] = []
        has_logprobs = self._base.logprobs is not None
        phase: Phase | None = self._first_phase
        while phase:
            end = self._begin(phase, events)
            if end is None:
                ending: Ending | None = None
                try:
                    request = self._engine_request(phase)
                    if prompt_ids:
                        request = await self._with_ids(request, prompt_ids, events)
                    async with aclosing(self._engine.generate(request)) as stream:
                        async for deltas in stream:
                            if ending is None:
                                ending = reader.read(deltas, events)
                            else:
                                reader.read_counts(deltas)
                            if has_logprobs:
                                self._claim_logprobs()
                            if self._checker:
                                await self._checker.check(events)
                            if ending is not None and ending.engine_has_finished and self._ends_with_its_phase:
                                continue  # These events go out with the Finish, in one write.
                            yield index, events
                            events = []
                            if ending is not None and not ending.engine_has_finished:
                                break
                except ApiError as error:
                    ending = await self._ending_of_error(error)
                finally:
                    reader.counter.end_phase()
                end = await self._end_of_stream(ending)
            phase = await self._phase_after(phase, end, events)

        if self._checker:
            await self._checker.check(events)
        if self._was_aborted or self._returns_invalid:
            events[-1] = await self._finish_in_full(index, events[-1])
        yield index, events

    async def _phase_after(self, phase: Phase, end: PhaseEnd, events: list[Event]) -> Phase | None:
        """The next phase. If there is none, the reply's last events are added to `events`."""
        reader = self.reader
        goal = self._attempt.goal
        if goal.may_continue or end is PhaseEnd.CIRCLING:
            following = await offload(0, partial(next_phase, goal, phase, reader.outcome(end)))
            if following:
                return following
        events += reader.finish(end)
        if reader.filters.needs_attempt:
            return await self._begin_attempt()
        return None

    async def _begin_attempt(self) -> Phase:
        reader = self.reader
        guard = reader.filters.guard
        assert guard
        raw_text = ""
        if guard.has_reasoning:
            raw_text = reader.transcript.prompt.reply
        render_next = partial(self._attempt.after_forbidden_call, raw_text, guard.text)
        attempt = await offload(self._attempt.request.size, render_next)
        self._attempt = attempt
        reader.filters.begin_attempt(attempt.goal.forbidden)
        await offload(0, partial(reader.begin_attempt, attempt.goal, attempt.prompt, attempt.settings))
        return first_phase(attempt.goal, reader.parser.progress(), attempt.prompt)

    def _begin(self, phase: Phase, events: list[Event]) -> PhaseEnd | None:
        """Reads a phase's prefill. Returns the phase's end, or None if the engine has to be asked."""
        end = self.reader.begin(phase, events)
        if end is not None:
            return end
        if not phase.generates:
            return PhaseEnd.FINISHED
        if self._tokens_left() == 0:
            return PhaseEnd.TRUNCATED
        return None

    def _engine_request(self, phase: Phase) -> EngineRequest:
        prompt = self.reader.transcript.prompt
        sequence = self.reader.sequence
        constraint = phase.constraint
        # Tokenizers join a space to the word after it, so one at the end misleads the model. The gateway's own
        # constraints let the model write it again.
        if constraint and constraint is not self._attempt.goal.answer_grammar:
            text = prompt.text
            spaces = len(text) - len(text.rstrip(" "))
            prompt = prompt.without_tail(spaces)
            if sequence:
                sequence.drop_tail(spaces)
        # An engine holds back the start of a stop string, which would part the text from its tokens.
        breaks = phase.breaks
        if self._base.logprobs is not None or sequence:
            breaks = ()
        return replace(
            self._base,
            prompt=prompt,
            max_tokens=self._tokens_left(),
            generated=self.reader.counter.usage.completion,
            constraint=constraint,
            running_counts=self.reader.needs_running_counts,
            may_continue=phase.may_be_interrupted or bool(self._attempt.goal.forbidden),
            breaks=breaks,
        )

    async def _with_ids(self, request: EngineRequest, prompt_ids: list[int], events: list[Event]) -> EngineRequest:
        """The request with its prompt as ids. Those that have now become certain are added to `events`."""
        sequence = self.reader.sequence
        assert sequence
        events += await sequence.take_for_continuation(self._engine)
        return replace(request, ids=prompt_ids + sequence.ids)

    def _claim_logprobs(self) -> None:
        """Counts the log probabilities that the request holds against the memory's budget."""
        counter = self.reader.counter
        held = counter.usage.completion + counter.generated
        if self._attempt.request.streams_logprobs:
            held = self.reader.waiting_tokens
        if held > self._claimed_tokens:
            entries = 1 + (self._base.logprobs or 0)
            self._claim.add((held - self._claimed_tokens) * entries * LOGPROB_SIZE)
            self._claimed_tokens = held

    async def _finish_in_full(self, index: int, finish: Event) -> Finish:
        """A choice's Finish, with what only a client that trains or evaluates is told."""
        assert isinstance(finish, Finish)
        if self._was_aborted:
            finish = replace(finish, reason="abort")
            self.reader.filters.finish_reason = finish.reason
        if self._returns_invalid and self._recording:
            finish = replace(finish, problems=await self._recording.problems_of_choice(index))
        return finish

    async def _ending_of_error(self, error: ApiError) -> Ending:
        """Raises the error, unless it only cuts the reply.

        A later phase's prompt holds the reply so far. If the engine finds that one too long, the reply is simply cut.
        A client that trains or evaluates also gets what there is of a reply that the engine has aborted.
        """
        takes_any_reply = self._returns_invalid or self.reader.sequence is not None
        self._was_aborted = takes_any_reply and isinstance(error, EngineAborted)
        is_too_long = self._returns_invalid and error.code == BAD_OUTPUT
        if self._was_aborted or is_too_long:
            self.reader.shortfalls.append(Problem(kind="error", message=error.message))
            return Ending(PhaseEnd.TRUNCATED, engine_has_finished=True)
        if error.code != OVERFLOW:
            raise error
        if not self.reader.counter.usage.completion:
            raise await self._engine.with_token_counts(error, self._base.prompt) from None
        return Ending(PhaseEnd.TRUNCATED, engine_has_finished=True)

    async def _end_of_stream(self, ending: Ending | None) -> PhaseEnd:
        """How a phase ended, once its stream is closed. If that came before the prompt's count, it asks for that."""
        if ending is None:
            return PhaseEnd.FINISHED
        usage = self.reader.counter.usage
        if not usage.prompt and ending.reason in INTERRUPTIONS:
            with suppress(ApiError):  # The reply is worth more than its count.
                usage.prompt = await self._engine.count(self._base.prompt) or 0
        return ending.reason

    def _tokens_left(self) -> int | None:
        if self._base.max_tokens is None:
            return None
        return max(self._base.max_tokens - self.reader.counter.usage.completion, 0)
