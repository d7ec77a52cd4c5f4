"""One request's generation: it checks the request, renders its prompt, and runs its choices.

`Generation.prepare` does all that can refuse a request before the engine is asked. `Generation.batches` then gives the
events, for which each choice has a `ChoiceRunner`.
"""

import asyncio
import sys
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial
from typing import Self

from msgspec.structs import replace

from thinkgate_parsers.integration import Thinking, starting_mode

from ..config.schema import MB, Limits
from ..core.completion import EngineRequest
from ..core.deadline import check_time
from ..core.errors import ApiError, SetupError, bad_request, unavailable_model, unsupported
from ..core.events import Batch, Preparation, Usage
from ..core.limits import Claim, offload
from ..core.prompt import Prompt
from ..core.request import Request, Sampling
from ..engines.base import PRIORITY
from ..models.chat_model import ChatModel
from ..models.registry import Model
from .attempt import ReplyAttempt, as_first_attempted, goal_of, streamed_tools
from .checks import check_schemas
from .filters import FilterChain
from .media import with_media_shown
from .planner import Goal
from .reader import ReplyReader
from .recording import Recording
from .runner import LOGPROB_SIZE, ChoiceRunner
from .sequence import TokenSequence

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
        request = as_first_attempted(chat, chat.engine.with_own_turns(request))

        goal = goal_of(chat, request)
        if request.answer_schema:
            await check_schemas([request.answer_schema.schema], request.answer_schema.param)
        # A forced call in JSON rests on its tool's schema. Elsewhere, a schema that is not valid only guides the model.
        if goal.must_call and goal.can_constrain_calls and goal.format.writes_json:
            await check_schemas([tool.parameters for tool in goal.tools], "tools")

        withheld = [PRIORITY] if chat.engine.jumps_queue(request.other_fields) else []
        generation = await offload(request.size, partial(cls, chat, request, goal, limits, claim, withheld))
        # The request's own size has been claimed already.
        prompt = generation.preparation.prompt
        claim.add(_size_of_choices(request, prompt) - request.size + _size_of_widening(prompt.text))
        if request.returns_ids or request.prompt_logprobs is not None:
            await generation._add_prompt_facts(request, claim)
        return generation

    def __init__(
        self, chat: ChatModel, request: Request, goal: Goal, limits: Limits, claim: Claim, withheld: list[str]
    ) -> None:
        """Renders the prompt and sets up each choice. This may be run again, so it changes nothing but this object.

        `withheld` names fields of the request that the engine would take, and is not to get.
        """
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

        self._own_fields, self.ignored_fields = chat.engine.capabilities.own_fields.partition(
            request.other_fields, withheld
        )
        self._engine = chat.engine
        self._runners: list[ChoiceRunner] = []
        for index in range(request.n):
            check_time()
            filters = FilterChain(request, chat.profile, prompt, goal.forbidden)
            sequence = None
            if request.returns_ids:
                sequence = TokenSequence(request.logprobs)
            reader = ReplyReader(request, goal, prompt, attempt.settings, filters, sequence, int(limits.reply_mb * MB))
            sent = None
            if self.recording:
                sent = self.recording.add_choice(reader)
            base = EngineRequest(
                prompt,
                _sampling_of_choice(sampling, index),
                token_limit,
                logprobs=request.logprobs,
                own_fields=self._own_fields,
                markers=chat.markers,
                sent=sent,
            )
            self._runners.append(ChoiceRunner(attempt, base, reader, self.recording, claim))

    async def _add_prompt_facts(self, request: Request, claim: Claim) -> None:
        """Asks the engine for what the client wants to know of its prompt."""
        if request.returns_ids:
            ids = await self.prompt_ids()
            if not ids:
                why = f"the engine ({self._engine.kind}) does not tokenize the prompt. Let any router pass /tokenize on"
                raise unsupported("return_token_ids", why)
            claim.add(0, values=request.n * len(ids))
            self.preparation = replace(self.preparation, prompt_ids=ids)
        if request.prompt_logprobs is not None:
            prompt = self.preparation.prompt
            logprobs = await self._engine.prompt_logprobs(prompt, request.prompt_logprobs, self._own_fields)
            claim.add(len(logprobs) * (1 + request.prompt_logprobs) * LOGPROB_SIZE)
            self.preparation = replace(self.preparation, prompt_logprobs=logprobs)

    def batches(self) -> AsyncGenerator[Batch, None]:
        """Runs the choices, and gives their events as they come."""
        runs = [runner.run(index, self.preparation.prompt_ids) for index, runner in enumerate(self._runners)]
        if len(runs) == 1:
            return runs[0]
        return _interleaved(runs)

    async def prompt_ids(self) -> list[int]:
        """The ids that the engine makes of the prompt. There are none if it will not say, as for an image."""
        prompt = self.preparation.prompt
        if prompt.images:
            return []
        return await self._engine.prompt_ids(prompt)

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


async def _interleaved(runs: list[AsyncGenerator[Batch, None]]) -> AsyncGenerator[Batch, None]:
    """Runs several choices at once. The first error ends them all."""
    # It holds one batch, so that a slow client holds back every choice. None says that one choice has ended.
    queue = asyncio.Queue[Batch | Exception | None](maxsize=1)

    async def run_choice(run: AsyncGenerator[Batch, None]) -> None:
        try:
            async with aclosing(run) as batches:
                async for batch in batches:
                    await queue.put(batch)
        except Exception as error:
            await queue.put(error)
        else:
            await queue.put(None)

    tasks = []
    try:
        for run in runs:
            tasks.append(asyncio.create_task(run_choice(run)))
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
    if request.shown_tools and chat.hidden_markers:
        why = f"the engine ({chat.engine.kind}) drops {chat.hidden_markers[0]}, which this model's calls need"
        raise unsupported("tools", f"{why}. {chat.engine.hiding_advice}")
    if request.continue_final and (request.tool_choice.required or request.answer_schema or request.answer_grammar):
        raise unsupported("continue_final_message", "a continued message cannot also be a forced call or constrained")


def _size_of_widening(prompt: str) -> int:
    """What a prompt counts for if it is not all ASCII: half of the memory that it takes.

    Python gives each character of a text the room of its widest one. So a single dash doubles the memory of a prompt
    in English, and a single emoji makes it four times as much.
    """
    if prompt.isascii():
        return 0
    return sys.getsizeof(prompt) // 2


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
