"""Runs one choice: asks the planner for each phase, and the engine for its text."""

from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from dataclasses import replace

from thinkgate_parsers.integration import SteerableParser, Thinking

from ..core.completion import EngineRequest
from ..core.errors import OVERFLOW, ApiError
from ..core.events import Batch, Event
from ..core.request import Request
from ..engines.base import Engine
from .checks import ReplyChecker
from .filters import Filter
from .planner import Goal, Outcome, Phase, PhaseEnd, first_phase, next_phase
from .reader import INTERRUPTIONS, ReplyReader
from .transcript import Transcript


class ChoiceRunner:
    """One choice of one request. `base` is the engine request that each phase makes its own changes to."""

    def __init__(
        self,
        engine: Engine,
        base: EngineRequest,
        request: Request,
        goal: Goal,
        parser: SteerableParser,
        filters: list[Filter],
        max_chars: int,
    ) -> None:
        self._engine, self._base, self._goal, self._parser = engine, base, goal, parser
        self._transcript = Transcript(base.prompt)
        self._checker = ReplyChecker(goal) if goal.must_call or goal.answer_schema is not None else None
        # A reply of one phase keeps none of its text, so that a long stream takes no more memory than a short one.
        self.reader = ReplyReader(parser, filters, request, self._transcript if goal.may_continue else None, max_chars)

    async def run(self, index: int) -> AsyncGenerator[Batch, None]:
        """Gives the choice's events. The first come with the engine's first frame, so a refusal can be a status."""
        reader, usage = self.reader, self.reader.counter.usage
        events: list[Event] = []
        phase: Phase | None = first_phase(self._goal, self._parser.progress(), self._base.prompt)
        while phase:
            events += reader.begin(phase)
            generates = phase.generates and reader.end is PhaseEnd.FINISHED
            if generates and self._tokens_left() == 0:
                reader.end = PhaseEnd.TRUNCATED
            elif generates:
                try:
                    async with aclosing(self._engine.generate(self._engine_request(phase))) as stream:
                        async for deltas in stream:
                            events += reader.read(deltas)
                            if self._checker:
                                await self._checker.check(events)
                            yield index, events
                            events = []
                            if reader.end in INTERRUPTIONS and not reader.engine_has_finished:
                                break
                except ApiError as error:
                    # A later phase's prompt holds the reply so far, so its overflow is only the context running out.
                    if error.code != OVERFLOW or not usage.completion:
                        raise
                    reader.end = PhaseEnd.TRUNCATED
                finally:
                    reader.counter.end_phase()
                if reader.end in INTERRUPTIONS and not usage.prompt:  # the stream was closed before the engine said
                    usage.prompt = await self._count_prompt()
            phase = next_phase(self._goal, phase, Outcome(reader.end, self._parser.progress(), self._transcript.prompt))
        events += reader.finish()
        if self._checker:
            await self._checker.check(events)
        yield index, events

    def _tokens_left(self) -> int | None:
        limit = self._base.max_tokens
        return None if limit is None else max(limit - self.reader.counter.usage.completion, 0)

    def _engine_request(self, phase: Phase) -> EngineRequest:
        prompt = self._transcript.prompt
        if phase.constraint:  # tokenizers join a space to the word after it, so one at the end misleads the model
            prompt = prompt.without_tail(len(text := prompt.text) - len(text.rstrip(" ")))
        return replace(
            self._base,
            prompt=prompt,
            max_tokens=self._tokens_left(),
            constraint=phase.constraint,
            running_counts=self.reader.may_interrupt or self._parser.thinking is not Thinking.CLOSED,
            may_continue=bool(phase.until) or phase.budget is not None,
            # An engine holds back the start of a stop string, which would part the text from its log probabilities.
            breaks=phase.breaks if self._base.logprobs is None else (),
        )

    async def _count_prompt(self) -> int:
        with suppress(ApiError):  # the reply is worth more than its count
            return await self._engine.count(self._base.prompt) or 0
        return 0
