"""One request's generation: it checks the request, renders its prompt, and runs its choices.

`Generation.prepare` does all that can refuse a request before the engine is asked. `Generation.batches` then gives the
events. Each choice has a `ChoiceRunner`, which asks the planner for a phase, the engine for that phase's text, and the
reader for the events in it, until the planner has no further phase. Only the runner sends text to be continued.

A reply has one attempt, unless the model begins a call that `tool_choice` forbids: see `attempt.py`.
"""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from functools import partial
from typing import Self

from msgspec.structs import replace

from thinkgate_parsers.integration import Thinking, starting_mode

from ..config.schema import MB, Limits
from ..core.completion import EngineRequest
from ..core.deadline import check_time
from ..core.errors import OVERFLOW, ApiError, SetupError, bad_request, unavailable_model, unsupported
from ..core.events import Batch, Event, Preparation, Usage
from ..core.limits import Claim, offload
from ..core.prompt import Prompt
from ..core.request import Request, Sampling
from ..models.chat_model import ChatModel
from ..models.registry import Model
from .attempt import ReplyAttempt, as_first_attempted, goal_of, streamed_tools
from .checks import ReplyChecker, check_schemas
from .filters import FilterChain
from .media import with_media_shown
from .planner import INTERRUPTIONS, Goal, Phase, PhaseEnd, first_phase, next_phase
from .reader import Ending, ReplyReader
from .recording import Recording

_MOST_TOOLS = 4096
_CHOICES_MB = 64  # of prompt, for all choices together, unless a body may be larger


class Generation:
    """A request that has been checked and rendered, and is ready to run. `prepare` makes one."""

    @classmethod
    async def prepare(cls, model: Model, request: Request, limits: Limits, claim: Claim) -> Self:
        if request.n > limits.choices:
            raise bad_request(f"'n' may be at most {limits.choices}.", "n")
        if len(request.tools) > _MOST_TOOLS:
            raise bad_request(f"A model may be shown at most {_MOST_TOOLS:,} tools.", "tools")
        try:
            chat = await model.for_chat()
        except SetupError as error:
            raise unavailable_model(error) from None
        request = await with_media_shown(request, chat, limits, claim)
        request = as_first_attempted(chat, request)

        goal = goal_of(chat, request)
        if request.answer_schema:
            await check_schemas([request.answer_schema.schema], request.answer_schema.param)
        # A forced call in JSON rests on its tool's schema. Elsewhere, a schema that is not valid only guides the model.
        if goal.must_call and goal.can_constrain_calls and goal.format.writes_json:
            await check_schemas([tool.parameters for tool in goal.tools], "tools")

        generation = await offload(request.size, partial(cls, chat, request, goal, limits))
        # The request's own size has been claimed already.
        claim.add(_size_of_choices(request, generation.preparation.prompt) - request.size)
        return generation

    def __init__(self, chat: ChatModel, request: Request, goal: Goal, limits: Limits) -> None:
        """Renders the prompt and sets up each choice. This may be run again, so it changes nothing but this object."""
        _check_support(chat, request)
        attempt = ReplyAttempt.of(chat, request, goal)
        prompt = attempt.prompt
        chat.check_readable(prompt)
        if request.n > 1 and _size_of_choices(request, prompt) > max(limits.body_mb, _CHOICES_MB) * MB:
            raise bad_request("'n' is too large for so long a prompt, which is sent once for each choice.", "n")

        sampling = request.sampling.over(chat.sampling)
        token_limit = request.max_tokens or chat.config.max_tokens
        self.recording: Recording | None = None
        if request.recorded:
            self.recording = Recording(prompt)
        self.preparation = Preparation(
            prompt,
            sampling,
            engine=chat.engine.kind,
            format=chat.profile.detection.name,
            thinking=_describe_thinking(starting_mode(prompt.conversation, goal.format), request),
            streamed_tools=streamed_tools(chat, request),
            token_limit=token_limit,
            context_size=chat.engine.context_size,
        )

        own_fields, self.ignored_fields = chat.engine.capabilities.own_fields.partition(request.other_fields)
        self._engine = chat.engine
        self._runners: list[ChoiceRunner] = []
        for index in range(request.n):
            check_time()
            filters = FilterChain(request, chat.profile, prompt, goal.forbidden)
            reader = ReplyReader(request, goal, prompt, attempt.settings, filters, int(limits.reply_mb * MB))
            sent = None
            if self.recording:
                sent = self.recording.add_choice(reader)
            base = EngineRequest(
                prompt,
                _sampling_of_choice(sampling, index),
                token_limit,
                logprobs=request.logprobs,
                own_fields=own_fields,
                markers=chat.markers,
                sent=sent,
            )
            self._runners.append(ChoiceRunner(attempt, base, reader))

    def batches(self) -> AsyncGenerator[Batch, None]:
        """Runs the choices, and gives their events as they come."""
        if len(self._runners) == 1:
            return self._runners[0].run(0)
        return _interleaved(self._runners)

    async def count_prompt(self) -> int:
        tokens = await self._engine.count(self.preparation.prompt)
        if tokens is None:
            raise ApiError(501, f"The engine ({self._engine.kind}) does not count tokens.", code="not_implemented")
        return tokens

    @property
    def usage(self) -> Usage:
        """The tokens used so far. The prompt counts once, however many choices share it."""
        first = self._runners[0].reader.counter.usage
        total = Usage(first.prompt, first.cached)
        for runner in self._runners:
            usage = runner.reader.counter.usage
            total.completion += usage.completion
            total.reasoning += usage.reasoning
        return total

    @property
    def finish(self) -> str:
        """Why the reply ended, if it has. Where choices differ, it has each reason once."""
        reasons: list[str] = []
        for runner in self._runners:
            reason = runner.reader.filters.finish_reason
            if reason and reason not in reasons:
                reasons.append(reason)
        return ",".join(reasons)

    @property
    def failed_calls(self) -> list[str]:
        """Why each call failed that did, in any choice."""
        return [reason for runner in self._runners for reason in runner.reader.filters.failed_calls]

    @property
    def recoveries(self) -> list[str]:
        """The kind of each slip that was recovered, in any choice."""
        return [str(recovery.kind) for runner in self._runners for recovery in runner.reader.parser.recoveries]

    @property
    def broken_loops(self) -> int:
        """How many times reasoning was closed because it went round in a circle, in any choice."""
        return sum(runner.reader.broken_circles for runner in self._runners)


class ChoiceRunner:
    """Runs one choice. `base` is the engine request that each phase makes its own changes to."""

    def __init__(self, attempt: ReplyAttempt, base: EngineRequest, reader: ReplyReader) -> None:
        goal = attempt.goal
        self.reader = reader
        self._engine = attempt.chat.engine
        self._base = base
        self._attempt = attempt
        self._first_phase = first_phase(goal, reader.parser.progress(), base.prompt)
        self._checker: ReplyChecker | None = None
        checker = ReplyChecker(goal, reader.filters.failed_calls)
        if checker.has_work:
            self._checker = checker

    async def run(self, index: int) -> AsyncGenerator[Batch, None]:
        """Gives the choice's events. The first come with the engine's first frame, so a refusal can be a status.

        Every token passes through each generator on its way, so the phases are not given one of their own.
        """
        reader = self.reader
        events: list[Event] = []
        phase: Phase | None = self._first_phase
        while phase:
            end = self._begin(phase, events)
            if end is None:
                ending: Ending | None = None
                try:
                    request = self._engine_request(phase)
                    async with aclosing(self._engine.generate(request)) as stream:
                        async for deltas in stream:
                            if ending is None:
                                ending = reader.read(deltas, events)
                            else:
                                reader.read_counts(deltas)
                            if self._checker:
                                await self._checker.check(events)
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
        constraint = phase.constraint
        # Tokenizers join a space to the word after it, so one at the end misleads the model. The gateway's own
        # constraints let the model write it again.
        if constraint and constraint is not self._attempt.goal.answer_grammar:
            text = prompt.text
            prompt = prompt.without_tail(len(text) - len(text.rstrip(" ")))
        # An engine holds back the start of a stop string, which would part the text from its log probabilities.
        breaks = phase.breaks
        if self._base.logprobs is not None:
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

    async def _ending_of_error(self, error: ApiError) -> Ending:
        """Raises the error, unless it only says that the context ran out during the reply.

        A later phase's prompt holds the reply so far. If the engine finds that one too long, the reply is simply cut.
        """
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


async def _interleaved(runners: list[ChoiceRunner]) -> AsyncGenerator[Batch, None]:
    """Runs several choices at once. The first error ends them all."""
    # It holds one batch, so that a slow client holds back every choice. None says that one choice has ended.
    queue = asyncio.Queue[Batch | Exception | None](maxsize=1)

    async def run_choice(index: int, runner: ChoiceRunner) -> None:
        try:
            async with aclosing(runner.run(index)) as batches:
                async for batch in batches:
                    await queue.put(batch)
        except Exception as error:
            await queue.put(error)
        else:
            await queue.put(None)

    tasks = []
    try:
        for index, runner in enumerate(runners):
            tasks.append(asyncio.create_task(run_choice(index, runner)))
            await asyncio.sleep(0)  # Other streams get a turn between two choices' requests.
        running = len(tasks)
        while running:
            item = await queue.get()
            if item is None:
                running -= 1
            elif isinstance(item, Exception):
                raise item
            else:
                yield item
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def _check_support(chat: ChatModel, request: Request) -> None:
    """Refuses what this engine, or any, cannot do."""
    chat.engine.check(request)
    if request.shown_tools:
        hidden = chat.hidden_markers()
        if hidden:
            why = f"the engine ({chat.engine.kind}) drops {hidden[0]}, which this model's calls need"
            raise unsupported("tools", why)
    if request.continue_final and (request.tool_choice.required or request.answer_schema or request.answer_grammar):
        raise unsupported("continue_final_message", "a continued message cannot also be a forced call or constrained")


def _size_of_choices(request: Request, prompt: Prompt) -> int:
    """About how many bytes all the choices hold, each with an engine request of its own."""
    return request.n * max(prompt.size, request.size)


def _sampling_of_choice(sampling: Sampling, index: int) -> Sampling:
    """With one seed, every choice would be the same, so each gets the next."""
    if sampling.seed is None:
        return sampling
    return replace(sampling, seed=sampling.seed + index)


def _describe_thinking(mode: Thinking, request: Request) -> str:
    """The mode in which a reply begins, in words. They also say so if it is not what the client asked for."""
    options = request.thinking
    asked = request.template_kwargs.get("enable_thinking", options.enabled)  # None if the client did not say
    if asked is None and options.effort and not options.prefers_off:
        asked = options.effort != "none"
    if mode is Thinking.CLOSED:
        if asked:
            return "off, though it was asked for"
        return "off"
    state = "left to the model"
    if asked or mode is Thinking.OPEN:
        state = "on"
    if asked is False:
        return f"{state}, since this template cannot turn it off"
    return state
