"""Generates one choice: runs its legs on the engine, and feeds all their text to one parser."""

from collections import Counter
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, suppress
from dataclasses import replace

from thinkgate_parsers import CallAbort, CallStart, Reasoning
from thinkgate_parsers import Event as ParserEvent
from thinkgate_parsers._format.ids import next_index
from thinkgate_parsers._read.parser import SteerableParser
from thinkgate_parsers._read.state import Thinking

from ..core.errors import ApiError, bad_output
from ..core.events import Batch, Event, Finish, Raw
from ..core.request import Json, Request
from ..engines.base import EngineRequest
from ..engines.http import failures
from ..engines.http.sse import FINISHES, Frame
from ..models.model import ChatModel
from ..templates.rendering import Prompt
from .filters import Controls
from .logprobs import LogprobMatcher
from .planner import Phase, Planner, constrains_calls
from .usage import UsageCounter


class ChoiceRunner:
    def __init__(self, backend: ChatModel, request: Request, prompt: Prompt, index: int, max_reply: int) -> None:
        config, profile = backend.config, backend.profile
        self._engine, self._request, self._index, self._room = backend.engine, request, index, max_reply
        self._first_index = next_index(call.id for turn in request.turns for call in turn.calls)
        self._parser = SteerableParser(
            profile.format,
            prompt=prompt.head,
            tools=request.tools,
            whole_calls=config.tool_calls == "whole" or not request.stream,
        )
        self._parser.number_calls_from(self._first_index)
        if request.must_call or request.restricts_tools:
            self._parser.accept_only_offered()
        if prompt.prefill:
            self._parser.prefill(prompt.prefill)
        self._plan = Planner(backend, request, self._parser, self._text)
        self._controls = Controls(request, checks_call=constrains_calls(backend, request))
        self._budget = config.thinking_budget if request.thinking_budget is None else request.thinking_budget
        # Where the reply may be taken over or ended early, it is read a frame at a time and its text is kept.
        self._watchful = self._controls.active or self._budget is not None or request.logprobs is not None
        sampling = backend.sampling | request.sampling
        if "seed" in sampling:
            sampling["seed"] += index  # or every choice would be the same
        self._job = EngineRequest(
            prompt=prompt.text,
            sampling=sampling,
            max_tokens=request.max_tokens or config.max_tokens,
            bos=profile.template.tokens["bos_token"],
            wants_bos=profile.lacks_bos,
            markers=backend.markers,
            logprobs=request.logprobs,
            running_usage=self._watchful,
        )
        self._written: list[str] = []
        self._logprobs = None if request.logprobs is None else LogprobMatcher(request.logprobs)
        self._cut = self._called = self._over_budget = False
        self.tally = UsageCounter()
        self.failed_calls = Counter[str]()

    async def run(self) -> AsyncGenerator[Batch, None]:
        """The first batch comes with the engine's first frame, so that a refusal can still be an HTTP status."""
        events: list[Event] = []
        for leg in self._legs():
            self._parser.pause_at(leg.until)
            events += self._feed(leg.prefill, by_model=False)
            if not leg.generates or self._interrupted() or self._is_spent():
                continue
            try:
                async with aclosing(self._engine.generate(self._job_for(leg))) as stream:
                    async for frames in stream:
                        events += self._read(frames)
                        if self._controls.call_unchecked:
                            await self._controls.check_call()
                        yield self._index, events
                        events = []
                        if self._watchful and self._interrupted():
                            break
            except ApiError as error:
                # A later leg's prompt holds the reply so far, so its overflow is only the context running out.
                if error.code != failures.OVERFLOW or not self.tally.usage.completion:
                    raise
                self._cut = True
            finally:
                self.tally.end_leg()
        yield self._index, events + await self._finish()

    def _legs(self) -> Iterator[Phase]:
        for leg in self._plan.legs(self._first_index):
            yield leg
            for insist in (False, True):  # with channels, a model can go back to its reasoning
                if self._over_budget and not (self._cut or self._controls.halted):
                    self._over_budget, self._budget = False, None if insist else self._budget
                    yield replace(leg, prefill=self._plan.end_of_budget(insist=insist))
            if self._cut or self._controls.halted:
                return

    def _is_spent(self) -> bool:
        self._cut = self._job.max_tokens is not None and self.tally.usage.completion >= self._job.max_tokens
        return self._cut

    def _job_for(self, leg: Phase) -> EngineRequest:
        if not self._written and leg.schema is None:
            return self._job
        limit = self._job.max_tokens and self._job.max_tokens - self.tally.usage.completion
        # Tokenizers join a space to the word after it, so a prompt that ends in one misleads the model.
        prompt = self._text().rstrip(" ") if leg.schema is not None else self._text()
        return replace(self._job, prompt=prompt, max_tokens=limit, schema=leg.schema)

    def _text(self) -> str:
        return self._job.prompt + "".join(self._written)

    def _interrupted(self) -> bool:
        return self._controls.halted or self._over_budget or self._parser.discarded is not None

    def _read(self, frames: list[Frame]) -> list[Event]:
        parser, tally = self._parser, self.tally
        events: list[Event] = []
        texts: list[str] = []
        for frame in frames:
            if frame.usage or frame.timings:
                tally.read(frame)
            if not frame.choices:
                continue
            choice = frame.choices[0]
            if choice.text or not choice.finish_reason:
                tally.frames += 1
            if parser.thinking is Thinking.CLOSED and not self._watchful:
                texts.append(choice.text or "")  # nothing depends on where these frames end, so they are parsed as one
            else:
                events += self._read_one(choice.text or "", choice.logprobs)
                if self._watchful and self._interrupted():
                    break
            if choice.finish_reason:
                self._cut = FINISHES.get(choice.finish_reason) == "length"
        return events + self._feed("".join(texts)) if texts else events

    def _read_one(self, text: str, logprobs: Json | None) -> list[Event]:
        parser, tally = self._parser, self.tally
        was_thinking = parser.thinking is Thinking.OPEN
        events = self._feed(text)
        if was_thinking or parser.thinking is Thinking.OPEN or any(isinstance(event, Reasoning) for event in events):
            tally.reasoning_frames = tally.frames
            if self._budget is not None and parser.can_close_reasoning:
                self._over_budget = tally.reasoning >= self._budget
        return self._logprobs.attach(logprobs, events) if self._logprobs else events

    def _feed(self, text: str, *, by_model: bool = True) -> list[Event]:
        self._room -= len(text)
        if self._room < 0:
            raise bad_output("The model's reply is longer than the gateway will hold (limits.reply_mb).")
        events = self._parser.feed(text)
        if self._watchful and text:
            self._written.append(text)
            if self._parser.discarded:
                self._written = ["".join(self._written)[: -self._parser.discarded]]
                text = text[: -self._parser.discarded]
        passed = self._passed(events)
        return [Raw(text, by_model), *passed] if self._request.traced and text else passed

    def _passed(self, events: list[ParserEvent], *, final: bool = False) -> list[Event]:
        if self._controls.active:
            events = self._controls.apply(events, final=final)
        for event in events:
            if type(event) is CallStart:
                self._called = True
            elif type(event) is CallAbort:
                self.failed_calls["cut" if event.cut else "malformed"] += 1
        return [*events]

    async def _finish(self) -> list[Event]:
        events = self._passed(self._parser.finish(cut=self._cut), final=True)
        if self._logprobs:
            events = self._logprobs.attach(None, events)
        cut = self._cut and (not self._controls.halted or "cut" in self.failed_calls)
        await self._controls.check_call()
        if not cut:
            await self._controls.check_reply()
        if self._watchful and not self.tally.usage.prompt:  # the stream was closed before the engine said
            with suppress(ApiError):  # the reply is whole, and worth more than its count
                self.tally.usage.prompt = await self._engine.count(self._job)
        return [*events, Finish("length" if cut else "tool_calls" if self._called else "stop")]
