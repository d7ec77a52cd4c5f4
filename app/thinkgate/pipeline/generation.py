"""One request's generation: its prompt, its choices, and what they used."""

import asyncio
from collections import Counter
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial
from typing import Self

from msgspec import structs

from thinkgate_parsers.integration import SteerableParser, next_index, starting_mode

from ..config.schema import MB, Limits
from ..core.completion import EngineRequest
from ..core.errors import ApiError, SetupError, bad_request, unavailable_model, unsupported
from ..core.events import Batch, Preparation, Usage
from ..core.offload import off_loop_if_large
from ..core.prompt import Prompt
from ..core.request import Request
from ..models.chat_model import ChatModel
from ..models.model import Model
from ..templates.rendering import render
from .filters import filters_for
from .media import with_media_shown
from .phases import Goal
from .reader import ReplyReader
from .runner import ChoiceRunner
from .unfence import Unfence
from .validation import check_schema


class Generation:
    """A request that has been checked and rendered, and is ready to run. `prepare` makes one."""

    @classmethod
    async def prepare(cls, model: Model, request: Request, limits: Limits) -> Self:
        if request.n > limits.choices:
            raise bad_request(f"'n' may be at most {limits.choices}.", "n")
        try:
            chat = await model.for_chat()
        except SetupError as error:
            raise unavailable_model(error) from None
        request = await with_media_shown(request, chat, limits)
        _check_support(chat, request)
        goal = _goal(chat, request)
        if request.answer_schema or _forces_schemas(goal):
            await asyncio.to_thread(_check_schemas, request, goal)
        prompt = await off_loop_if_large(request.size, lambda: render(chat.profile, request))
        return cls(chat, request, goal, prompt, int(limits.reply_mb * MB))

    def __init__(self, chat: ChatModel, request: Request, goal: Goal, prompt: Prompt, max_chars: int) -> None:
        sampling, limit = request.sampling.over(chat.sampling), request.max_tokens or chat.config.max_tokens
        thinking = starting_mode(prompt.conversation, goal.format).value
        self.preparation = Preparation(prompt, sampling, chat.engine.kind, chat.profile.detection.name, thinking)
        own_fields, self.ignored_fields = chat.engine.capabilities.own_fields.sort(request.other_fields)
        self._engine = chat.engine
        self._runners: list[ChoiceRunner] = []
        for index in range(request.n):
            # With one seed, every choice would be the same.
            own = sampling if sampling.seed is None else structs.replace(sampling, seed=sampling.seed + index)
            base = EngineRequest(
                prompt, own, limit, logprobs=request.logprobs, own_fields=own_fields, markers=chat.markers
            )
            filters = [*filters_for(request, chat.profile, prompt), *([Unfence()] if request.answer_schema else [])]
            reader = ReplyReader(request, goal, prompt, partial(_parser, chat, request, goal), filters, max_chars)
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
    def failed_calls(self) -> Counter[str]:
        return sum((runner.reader.failed_calls for runner in self._runners), Counter[str]())

    @property
    def recoveries(self) -> Counter[str]:
        return sum((runner.reader.recoveries for runner in self._runners), Counter[str]())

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

        tasks = [asyncio.create_task(relay(*numbered)) for numbered in enumerate(self._runners)]
        try:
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


def _forces_schemas(goal: Goal) -> bool:
    """Whether every reply rests on the tools' schemas. Elsewhere, one that is not valid only guides the model."""
    return goal.must_call and goal.can_constrain_calls and goal.format.writes_json


def _check_schemas(request: Request, goal: Goal) -> None:
    if request.answer_schema:
        check_schema(request.answer_schema.schema, request.answer_schema.param)
    for tool in goal.tools if _forces_schemas(goal) else ():
        check_schema(tool.parameters, "tools")


def _goal(chat: ChatModel, request: Request) -> Goal:
    return Goal(
        format=chat.profile.format,
        tools=request.callable_tools,
        must_call=request.tool_choice.required,
        parallel_calls=request.tool_choice.parallel,
        answer_schema=request.answer_schema.schema if request.answer_schema else None,
        answer_grammar=request.answer_grammar.constraint if request.answer_grammar else None,
        stop=request.stop,
        thinking_budget=chat.config.thinking_budget if request.thinking.budget is None else request.thinking.budget,
        first_call_index=next_index(call.id for turn in request.turns for call in turn.calls),
        strict_tools=chat.config.strict_tools,
        constraints=chat.engine.capabilities.constraints,
        escape=chat.profile.escaper.value,
        expects_thought=chat.profile.expects_thought,
    )


def _parser(chat: ChatModel, request: Request, goal: Goal, prompt: Prompt) -> SteerableParser:
    parser = SteerableParser(
        goal.format,
        prompt=prompt.conversation,
        tools=[tool.definition for tool in goal.tools],
        whole_calls=chat.config.tool_calls == "whole" or not request.stream,
        recover=chat.config.recover,
    )
    parser.mark_messages()
    parser.number_calls_from(goal.first_call_index)
    if request.tool_choice.allowed is not None:
        parser.accept_only_offered()
    if prompt.reply:
        parser.prefill(prompt.reply)
    return parser
