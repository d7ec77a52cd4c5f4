"""One request's generation: its prompt, its choices, and what they used."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from functools import partial
from typing import Self

from msgspec import structs
from msgspec.structs import replace

from thinkgate_parsers.integration import Thinking, next_index, starting_mode

from ..config.schema import MB, Limits
from ..core.completion import EngineRequest
from ..core.deadline import check_time
from ..core.errors import OVERFLOW, ApiError, SetupError, bad_request, unavailable_model, unsupported
from ..core.events import Batch, Event, Preparation, Usage
from ..core.limits import Claim, isolated, offload
from ..core.request import Grammar, Request
from ..engines.base import Engine
from ..models.chat_model import ChatModel
from ..models.registry import Model
from ..templates.rendering import render
from .checks import ReplyChecker, check_schemas
from .filters import Unfence, filters_for
from .media import with_media_shown
from .planner import Goal, Phase, PhaseEnd, UnwrittenGrammar, first_phase, next_phase
from .reader import INTERRUPTIONS, ParserSettings, ReplyReader
from .recording import Recording

# Runs one choice: asks the planner for each phase, and the engine for its text.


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
                        raise await self._engine.with_token_counts(error, self._base.prompt) from None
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
        goal = _goal(chat, request)
        if wanted := request.answer_schema:
            await check_schemas([wanted.schema], wanted.param)
        if _forces_schemas(goal):
            await check_schemas([tool.parameters for tool in goal.tools], "tools")
        generation = await offload(request.size, partial(cls, chat, request, goal, limits))
        claim.add(max(request.n * max(generation.preparation.prompt.size, request.size) - request.size, 0))
        return generation

    def __init__(self, chat: ChatModel, request: Request, goal: Goal, limits: Limits) -> None:
        _check_support(chat, request)
        prompt, max_chars = render(chat.profile, request), int(limits.reply_mb * MB)
        chat.check_readable(prompt)
        if request.n > 1 and request.n * max(prompt.size, request.size) > max(limits.body_mb, _CHOICES_MB) * MB:
            raise bad_request("'n' is too large for so long a prompt, which is sent once for each choice.", "n")
        sampling, limit = request.sampling.over(chat.sampling), request.max_tokens or chat.config.max_tokens
        thinking = _thinking(starting_mode(prompt.conversation, goal.format), request)
        settings = _parser_settings(chat, request, goal)
        recording = Recording(prompt, settings) if request.recorded else None
        self.preparation = Preparation(
            prompt,
            sampling,
            engine=chat.engine.kind,
            format=chat.profile.detection.name,
            thinking=thinking,
            streamed_tools=_streamed_tools(chat, request),
            token_limit=limit,
            context_size=chat.engine.context_size,
            report=recording.report if recording else None,
        )
        self.recording = recording
        own_fields, self.ignored_fields = chat.engine.capabilities.own_fields.partition(request.other_fields)
        self._engine = chat.engine
        self._runners: list[ChoiceRunner] = []
        for index in range(request.n):
            check_time()
            # With one seed, every choice would be the same.
            own = sampling if sampling.seed is None else structs.replace(sampling, seed=sampling.seed + index)
            filters = [*filters_for(request, chat.profile, prompt), *([Unfence()] if request.answer_schema else [])]
            reader = ReplyReader(request, goal, prompt, settings.parser, filters, max_chars)
            sent = recording.add_choice(reader) if recording else None
            base = EngineRequest(
                prompt, own, limit, logprobs=request.logprobs, own_fields=own_fields, markers=chat.markers, sent=sent
            )
            self._runners.append(ChoiceRunner(chat.engine, base, goal, reader))

    def batches(self) -> AsyncGenerator[Batch, None]:
        """Runs the choices, and gives their events as they come."""
        return self._runners[0].run(0) if len(self._runners) == 1 else self._interleaved()

    async def count_prompt(self) -> int:
        if (tokens := await self._engine.count(self.preparation.prompt)) is None:
            raise ApiError(501, f"The engine ({self._engine.kind}) does not count tokens.", code="not_implemented")
        return tokens

    @property
    def usage(self) -> Usage:
        """The tokens used so far. The prompt counts once, however many choices share it."""
        used = [runner.reader.counter.usage for runner in self._runners]
        return Usage(used[0].prompt, used[0].cached, sum(u.completion for u in used), sum(u.reasoning for u in used))

    @property
    def finish(self) -> str:
        """Why the reply ended, if it has. Where choices differ, it has each reason once."""
        return ",".join(
            dict.fromkeys([runner.reader.finish_reason for runner in self._runners if runner.reader.finish_reason])
        )

    @property
    def failed_calls(self) -> list[str]:
        return [reason for runner in self._runners for reason in runner.reader.failed_calls]

    @property
    def recoveries(self) -> list[str]:
        return [kind for runner in self._runners for kind in runner.reader.recoveries]

    async def _interleaved(self) -> AsyncGenerator[Batch, None]:
        queue = asyncio.Queue[Batch | Exception | None](maxsize=1)  # so that a slow client holds back every choice

        async def relay(index: int, runner: ChoiceRunner) -> None:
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
            for numbered in enumerate(self._runners):
                tasks.append(asyncio.create_task(relay(*numbered)))
                await asyncio.sleep(0)  # other streams get a turn between two choices' requests
            for _ in tasks:
                while (item := await queue.get()) is not None:
                    if isinstance(item, Exception):
                        raise item
                    yield item
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)


def _check_support(chat: ChatModel, request: Request) -> None:
    chat.engine.check(request)
    if request.tools and (hidden := chat.hidden_markers()):
        raise unsupported("tools", f"the engine ({chat.engine.kind}) drops {hidden[0]}, which this model's calls need")
    if request.continue_final and (request.tool_choice.required or request.answer_schema or request.answer_grammar):
        raise unsupported("continue_final_message", "a continued message cannot also be a forced call or constrained")


def _thinking(mode: Thinking, request: Request) -> str:
    """The mode in which a reply begins, in words that also agree with what the client asked for."""
    options = request.thinking
    asked = request.template_kwargs.get("enable_thinking", options.enabled)
    if asked is None and options.effort and not options.prefers_off:
        asked = options.effort != "none"
    if mode is Thinking.CLOSED:
        return "off, though it was asked for" if asked else "off"
    state = "on" if asked or mode is Thinking.OPEN else "left to the model"
    return f"{state}, since this template cannot turn it off" if asked is False else state


def _forces_schemas(goal: Goal) -> bool:
    """Whether every reply rests on the tools' schemas. Elsewhere, one that is not valid only guides the model."""
    return goal.must_call and goal.can_constrain_calls and goal.format.writes_json


def _goal(chat: ChatModel, request: Request) -> Goal:
    return Goal(
        format=chat.profile.format,
        tools=request.callable_tools,
        unshown_tools=request.unshown_tools,
        must_call=request.tool_choice.required,
        parallel_calls=request.tool_choice.parallel,
        answer_schema=request.answer_schema.schema if request.answer_schema else None,
        answer_grammar=request.answer_grammar.constraint if request.answer_grammar else None,
        stop=request.stop,
        thinking_budget=chat.config.thinking_budget if request.thinking.budget is None else request.thinking.budget,
        first_call_index=next_index([call.id for turn in request.turns for call in turn.calls]),
        strict_tools=chat.config.strict_tools,
        constraints=chat.engine.capabilities.constraints,
        escape=chat.profile.escaper.value,
        expects_thought=chat.profile.expects_thought,
    )


def _streamed_tools(chat: ChatModel, request: Request) -> frozenset[str] | None:
    """The tools whose arguments go out in fragments, or None for all. A model's `tool_calls` overrules the client."""
    if not request.stream or chat.config.tool_calls == "whole":
        return frozenset()
    if chat.config.tool_calls == "incremental":
        return None
    return request.streamed_tools


def _parser_settings(chat: ChatModel, request: Request, goal: Goal) -> ParserSettings:
    return ParserSettings(
        goal.format,
        tools=[tool.definition for tool in goal.tools],
        whole_calls=_streamed_tools(chat, request) == frozenset(),
        recover=chat.config.recover,
        only_offered=request.tool_choice.allowed is not None,
        first_call_index=goal.first_call_index,
        marks_spans=request.recorded,
    )
