"""One request's generation: its prompt, its choices, and what they used."""

import asyncio
from collections import Counter
from collections.abc import AsyncGenerator
from contextlib import aclosing

from ..config.schema import MB, Limits
from ..core.errors import ApiError, SetupError, bad_request, unsupported
from ..core.events import Batch, Usage
from ..core.request import Request
from ..models.model import ChatModel, Model
from ..templates.rendering import Prompt, render
from .planner import constrains_calls, parameters_of
from .runner import ChoiceRunner
from .validation import check_schema

_RENDER_ON_LOOP = 50_000  # characters; beyond this, rendering would hold up other streams


class Generation:
    def __init__(self, model: Model, request: Request, limits: Limits) -> None:
        if request.n > limits.choices:
            raise bad_request(f"'n' may be at most {limits.choices}.", "n")
        self.model, self.request, self._limits = model, request, limits
        self.backend: ChatModel | None = None  # these two are set once it is prepared
        self.prompt = Prompt("")
        self._choices: list[ChoiceRunner] = []

    async def prepare(self) -> None:
        request = self.request
        try:
            backend = await self.model.backend()
        except SetupError as error:
            raise ApiError(503, f"The model cannot be served: {error}.", code="model_unavailable") from None
        _check(backend, request)
        size = sum(
            200 + len(t.content) + len(t.reasoning) + sum(len(c.arguments) for c in t.calls) for t in request.turns
        )
        if request.must_call or request.answer_schema is not None or size + 1000 * len(request.tools) > _RENDER_ON_LOOP:
            self.prompt = await asyncio.to_thread(_checked_prompt, backend, request)
        else:
            self.prompt = render(backend.profile, request)
        self.backend = backend
        room = int(self._limits.reply_mb * MB)
        self._choices = [ChoiceRunner(backend, request, self.prompt, index, room) for index in range(request.n)]

    def batches(self) -> AsyncGenerator[Batch, None]:
        return self._choices[0].run() if len(self._choices) == 1 else self._interleaved()

    @property
    def usage(self) -> Usage:
        """The prompt counts once, however many choices share it."""
        used = [choice.tally.usage for choice in self._choices] or [Usage()]
        return Usage(used[0].prompt, used[0].cached, sum(u.completion for u in used), sum(u.reasoning for u in used))

    @property
    def failed_calls(self) -> Counter[str]:
        return sum((choice.failed_calls for choice in self._choices), Counter[str]())

    async def _interleaved(self) -> AsyncGenerator[Batch, None]:
        queue = asyncio.Queue[Batch | Exception | None](maxsize=1)  # so that a slow client holds back every choice

        async def relay(choice: ChoiceRunner) -> None:
            try:
                async with aclosing(choice.run()) as batches:
                    async for batch in batches:
                        await queue.put(batch)
            except Exception as error:
                await queue.put(error)
            else:
                await queue.put(None)

        tasks = [asyncio.create_task(relay(choice)) for choice in self._choices]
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


def _check(backend: ChatModel, request: Request) -> None:
    backend.engine.check(request.sampling, request.logprobs)
    if request.tools and (hidden := backend.hidden_markers()):
        raise unsupported(
            "tools", f"the engine ({backend.engine.kind}) drops {hidden[0]}, which this model's calls need"
        )
    if request.continue_final and (request.must_call or request.answer_schema is not None):
        raise unsupported("continue_final_message", "a continued message cannot also be a forced call or JSON")


def _checked_prompt(backend: ChatModel, request: Request) -> Prompt:
    if request.answer_schema is not None:
        check_schema(request.answer_schema, request.schema_param)
    if constrains_calls(backend, request):
        for name in request.callable_names:
            check_schema(parameters_of(request, name), "tools")
    return render(backend.profile, request)
