"""Gives a model its own earlier thoughts in a tool loop, when the client does not send them back.

A reply is part of a loop if it has calls, or follows their results. Its reasoning is saved before the client learns
that it has ended, so the next request finds it in any process. It is restored only into a turn that has none, and
before anything is escaped or rendered. So the prompt is the one that a client which keeps reasoning would get.

A thought that is not found leaves the turn as the client sent it. `store/sealing.py` says how one is found.
"""

from collections import defaultdict
from contextlib import suppress
from functools import partial
from typing import NamedTuple, Self

from msgspec.structs import replace

from thinkgate_parsers import CallAbort

from ..config.schema import MB
from ..core.errors import ApiError, SetupError
from ..core.events import Event, Finish, Logprobs, Tokens, message_of
from ..core.limits import offload
from ..core.request import Request, TextPart, Turn
from ..dialects.base import Exchange
from ..models.registry import Model
from ..store.sealing import HistoryHash, Seal
from ..store.thoughts import ThoughtStore
from .context import RequestContext

# These bound what one request gets back, the latest thoughts first. Both are beyond any model's context.
_MOST_THOUGHTS = 4096
_MOST_BYTES = 8 * MB


class _LoopGaps(NamedTuple):
    """Where a conversation's loops lack reasoning."""

    places: list[int]  # among the turns
    ends_in_results: bool  # results have come since the last reply, so the next one is part of a loop
    kept: int  # how many of the loops' replies came back with their reasoning

    @property
    def client_keeps_all(self) -> bool:
        """It takes two replies to show that, since some clients send back only the latest reasoning."""
        return self.kept >= 2 and not self.places


class LoopMemory:
    """The memory as one request uses it. `of` makes one."""

    @classmethod
    async def of(cls, context: RequestContext, model: Model, exchange: Exchange) -> Self | None:
        """None if there is no loop, or nothing could come of remembering it."""
        store = context.gateway.store.thoughts
        if not (store and context.gateway.config.remember_reasoning):
            return None
        request = exchange.request
        gaps = _gaps_in(request)
        may_loop = bool(request.tools) or gaps.ends_in_results
        if gaps.client_keeps_all or not (gaps.places or may_loop) or not await _reads_its_thoughts(model):
            return None
        saves = may_loop and exchange.may_be_remembered and not request.continue_final
        return cls(context, store, model.name, exchange, gaps, saves=saves)

    def __init__(
        self,
        context: RequestContext,
        store: ThoughtStore,
        model: str,
        exchange: Exchange,
        gaps: _LoopGaps,
        *,
        saves: bool,
    ) -> None:
        self._context = context
        self._store = store
        self._model = model
        self._request = exchange.request
        self._encoder = exchange.encoder
        self._gaps = gaps
        self._history: HistoryHash | None = None  # of all the request's turns, once they have been hashed
        self.saves = saves  # only then is it to follow the reply
        self._events: dict[int, list[Event]] = defaultdict(list)  # of each choice
        self._has_tokens = self._request.logprobs is not None or self._request.returns_ids  # among its events

    async def restore(self) -> Request:
        """The request with its thoughts put back. It is the same object if none was."""
        request = self._request
        if not self._gaps.places:
            return request
        self._history, seals = await offload(request.size, self._hash_history, is_light=True)
        room = min(_MOST_BYTES, int(self._context.gateway.config.limits.body_mb * MB) - request.size)
        names = [seal.name for seal in reversed(seals.values())]
        found = await self._store.find(self._context.owner.id, names, room)

        size = sum(map(len, found.values()))
        thoughts: dict[int, str] = {}
        with suppress(ApiError):  # A request that has no room for its thoughts goes on without them.
            self._context.claim.add(size)
            thoughts = await offload(size, partial(_opened, seals, found), is_light=True)
        self._context.log.restored_thoughts = len(thoughts)
        self._count("restored", len(thoughts))
        self._count("missed", len(seals) - len(thoughts))
        if not thoughts:
            return request
        turns = [*request.turns]
        for at, thought in thoughts.items():
            turns[at] = replace(turns[at], reasoning=thought)
        return replace(request, turns=turns, size=request.size + size)

    def follow(self, index: int, events: list[Event]) -> None:
        """Takes each batch of a choice's events."""
        if self._has_tokens:
            events = [event for event in events if not isinstance(event, Logprobs | Tokens)]
        self._events[index] += events

    async def save(self, index: int) -> None:
        """Saves the thought of a choice whose events have all been encoded."""
        events = self._events.pop(index)
        size = len(events)
        if self._history is None:
            size += self._request.size
        sealed = await offload(size, partial(self._sealed_thought, events), is_light=True)
        if sealed and await self._store.save(self._context.owner.id, *sealed):
            self._count("saved", 1)

    def _sealed_thought(self, events: list[Event]) -> tuple[str, bytes] | None:
        """The name of a reply's thought and the thought itself, sealed. It is None if there is none to keep."""
        reply, thought = self._reply_in(events)
        if not thought or not (reply.calls or self._gaps.ends_in_results):
            return None
        if self._history is None:  # It is the same for every choice, and however often this is run.
            self._history, _ = self._hash_history()
        seal = self._history.seal_of_reply(reply)
        return seal.name, seal.close(thought)

    def _reply_in(self, events: list[Event]) -> tuple[Turn, str]:
        """The turn that the client will send back, and its thought. A reply that is not whole has none to keep."""
        finish = events[-1]
        assert isinstance(finish, Finish)
        if finish.reason in ("length", "abort") or CallAbort in map(type, events):
            return Turn("assistant"), ""
        message = message_of(events)
        calls = self._encoder.as_sent_back(message.calls)
        return Turn("assistant", (TextPart(message.content),), calls=calls), message.reasoning

    def _hash_history(self) -> tuple[HistoryHash, dict[int, Seal]]:
        """The hash of all the turns, and the seal of each gap."""
        history = HistoryHash(self._context.owner.id, self._model)
        places = set(self._gaps.places)
        seals = {}
        for at, turn in enumerate(self._request.turns):
            history.add(turn)
            if at in places:
                seals[at] = history.seal()
        return history, seals

    def _count(self, outcome: str, count: int) -> None:
        self._context.gateway.metrics.thoughts(self._model, outcome).inc(count)


async def with_thoughts(context: RequestContext, model: Model, exchange: Exchange) -> Request:
    """The exchange's request with its thoughts put back, for a route that saves none."""
    memory = await LoopMemory.of(context, model, exchange)
    if memory is None:
        return exchange.request
    return await memory.restore()


def _gaps_in(request: Request) -> _LoopGaps:
    turns = request.turns
    if request.continue_final:  # That turn is the client's own, and is not finished.
        turns = turns[:-1]
    places = []
    kept = 0
    follows_results = False
    for at, turn in enumerate(turns):
        if turn.role == "tool":
            follows_results = True
        elif turn.role == "assistant":
            is_in_loop = bool(turn.calls) or follows_results
            if is_in_loop and turn.reasoning:
                kept += 1
            elif is_in_loop:
                places.append(at)
            follows_results = False
    return _LoopGaps(places[-_MOST_THOUGHTS:], follows_results, kept)


async def _reads_its_thoughts(model: Model) -> bool:
    """Whether the model reasons, and its template has a place for past reasoning."""
    try:
        profile = await model.profile()
    except SetupError:  # Preparing the request reports this.
        return False
    return profile.expects_thought and profile.capabilities.reasoning != "dropped"


def _opened(seals: dict[int, Seal], found: dict[str, bytes]) -> dict[int, str]:
    """The thought for each place that has one."""
    thoughts = {}
    for at, seal in seals.items():
        if seal.name in found:
            thoughts[at] = seal.open(found[seal.name])
    return {at: thought for at, thought in thoughts.items() if thought}
