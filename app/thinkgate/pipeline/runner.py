"""Runs one choice: asks the planner for each phase, and the engine for its text."""

from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from functools import partial

from msgspec.structs import replace

from ..core.completion import EngineRequest
from ..core.errors import OVERFLOW, ApiError
from ..core.events import Batch, Event
from ..core.limits import isolated, offload
from ..core.request import Grammar
from ..engines.base import Engine
from .checks import ReplyChecker
from .phases import Goal, Phase, PhaseEnd, UnwrittenGrammar
from .planner import first_phase, next_phase
from .reader import INTERRUPTIONS, ReplyReader


class ChoiceRunner:
    """One choice of one request. `base` is the engine request that each phase makes its own changes to."""

    def __init__(self, engine: Engine, base: EngineRequest, goal: Goal, reader: ReplyReader) -> None:
        self._engine, self._base, self._goal, self.reader = engine, base, goal, reader
        checker = ReplyChecker(goal, reader.failed_calls)
        self._checker = checker if checker.has_work else None
        self._first_phase = first_phase(goal, reader.outcome().progress, base.prompt)

    async def run(self, index: int) -> AsyncGenerator[Batch, None]:
        """Gives the choice's events. The first come with the engine's first frame, so a refusal can be a status."""
        reader, usage = self.reader, self.reader.counter.usage
        events: list[Event] = []
        phase: Phase | None = self._first_phase
        while phase:
            events += reader.begin(phase)
            generates = phase.generates and reader.end is PhaseEnd.FINISHED
            if generates and self._tokens_left() == 0:
                reader.end = PhaseEnd.TRUNCATED
            elif generates:
                try:
                    async with aclosing(self._engine.generate(await self._engine_request(phase))) as stream:
                        async for deltas in stream:
                            events += reader.read(deltas)
                            if self._checker:
                                await self._checker.check(events)
                            yield index, events
                            events = []
                            if reader.end in INTERRUPTIONS and not reader.engine_has_finished:
                                break
                except ApiError as error:
                    if error.code != OVERFLOW:
                        raise
                    if not usage.completion:
                        raise await self._engine.with_figures(error, self._base.prompt) from None
                    # A later phase's prompt holds the reply so far, so its overflow is only the context running out.
                    reader.end = PhaseEnd.TRUNCATED
                finally:
                    reader.counter.end_phase()
                if reader.end in INTERRUPTIONS and not usage.prompt:  # the stream was closed before the engine said
                    usage.prompt = await self._count_prompt()
            if not self._goal.may_continue:
                break
            phase = await offload(0, partial(next_phase, self._goal, phase, reader.outcome()))
        events += reader.finish()
        if self._checker:
            await self._checker.check(events)
        yield index, events

    def _tokens_left(self) -> int | None:
        limit = self._base.max_tokens
        return None if limit is None else max(limit - self.reader.counter.usage.completion, 0)

    async def _engine_request(self, phase: Phase) -> EngineRequest:
        prompt, constraint = self.reader.transcript.prompt, phase.constraint
        if isinstance(constraint, UnwrittenGrammar):
            constraint = Grammar(await isolated(constraint.write, "Writing a grammar for 'tools'", prompt.size))
        # Tokenizers join a space to the word after it, so one at the end misleads the model. The gateway's own
        # constraints let the model write it again.
        if constraint and constraint is not self._goal.answer_grammar:
            prompt = prompt.without_tail(len(text := prompt.text) - len(text.rstrip(" ")))
        return replace(
            self._base,
            prompt=prompt,
            max_tokens=self._tokens_left(),
            generated=self.reader.counter.usage.completion,
            constraint=constraint,
            running_counts=self.reader.needs_running_counts,
            may_continue=bool(phase.until) or phase.budget is not None,
            # An engine holds back the start of a stop string, which would part the text from its log probabilities.
            breaks=phase.breaks if self._base.logprobs is None else (),
        )

    async def _count_prompt(self) -> int:
        with suppress(ApiError):  # the reply is worth more than its count
            return await self._engine.count(self._base.prompt) or 0
        return 0
