"""Follows a model's engine through restarts and replacements. It needs no chat template.

An open connection leads to the same server for as long as it lasts, and a new one may lead anywhere. So:

- A request that can reuse a connection asks the engine nothing.
- A request that needs a new connection first asks for the engine's fingerprint. The answer also vouches for connections
  that are opened a moment later, since the server may close the one that it answered on.
- The whole discovery runs again only if the fingerprint has changed, or after a failure.

A proxy can change what is behind an open connection too, so the fingerprint is also asked for at intervals.
"""

import asyncio
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, Generic, TypeVar

from ..config.schema import ModelConfig
from ..core.errors import ApiError, SetupError
from ..engines.base import Engine
from ..engines.client import EngineClient
from ..engines.discovery import discover
from ..engines.listing import list_models

T = TypeVar("T")

# Seconds
_TRUSTED_FOR = 30.0  # between two requests for the fingerprint, at most
_VOUCHES_FOR = 0.1  # after a fingerprint, in which new connections are taken to reach the same server
_LISTING_WAIT = 1.0  # one silent engine must not hold up the list of all models


class Upstream:
    """The server behind one model: the connections to it, and the engine that was last found there."""

    def __init__(self, name: str, config: ModelConfig, max_frame: int) -> None:
        self._name = name
        self._config = config
        self._client = EngineClient(config, max_frame)
        self._engine: Engine | None = None
        self._fingerprint: object = None
        self._facts: tuple[object, ...] = ()  # all that discovery found
        self._checked_at = 0.0
        self._checking = SingleFlight[Engine]()

    async def engine(self) -> Engine:
        """The engine as it is now. It is the same object for as long as nothing about it has changed."""
        engine = self._engine
        if engine and not engine.is_suspect:
            is_recent = time.monotonic() - self._checked_at < _TRUSTED_FOR
            if is_recent and self._client.can_reuse(opened_before=self._checked_at + _VOUCHES_FOR):
                return engine
        return await self._checking.run(self._check)

    async def context_size(self) -> int | None:
        """The size that the engine gives now, or else the one that it last gave. This never loads a model."""
        with suppress(ApiError, SetupError, TimeoutError):
            async with asyncio.timeout(_LISTING_WAIT):
                if await self.is_loaded():
                    await self.engine()
        if self._engine is None:
            return None
        return self._engine.context_size

    async def is_loaded(self) -> bool:
        """Asks the server whether the model is in memory. Any other question might make it load the model."""
        models = await list_models(self._client)
        listed = models.get(self._config.upstream_model or self._name)
        return listed is None or not listed.is_asleep

    async def close(self) -> None:
        self._checking.cancel()
        await self._client.close()

    async def _check(self) -> Engine:
        engine = self._engine
        if engine is None or engine.is_suspect or await engine.fingerprint() != self._fingerprint:
            engine = await self._discover()
        self._checked_at = time.monotonic()
        return engine

    async def _discover(self) -> Engine:
        known = self._engine
        if known:
            known.is_suspect = True  # until this ends well
        found = await discover(self._client, self._name, self._config)
        if known and known.listed.parent and found.listed.id != known.listed.id:
            raise SetupError(f"the engine no longer has the adapter '{known.listed.id}'")
        fingerprint = await found.fingerprint()
        if known and fingerprint != self._fingerprint:
            self._client.retire_connections()  # they may lead to the server that was replaced

        facts = (fingerprint, found.kind, found.model, found.context_size, found.capabilities, found.settings())
        if known and facts == self._facts:
            found = known  # a new object would have its template loaded again
        found.is_suspect = False
        self._engine = found
        self._fingerprint = fingerprint
        self._facts = facts
        return found


class SingleFlight(Generic[T]):
    """Lets requests that need the same slow answer share one attempt at it.

    A caller that arrives while an attempt is running waits for that one's result, or its error.
    """

    def __init__(self) -> None:
        self._task: asyncio.Task[T] | None = None

    async def run(self, attempt: Callable[[], Coroutine[Any, Any, T]]) -> T:
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(attempt())
            self._task.add_done_callback(_retrieve_error)
        return await asyncio.shield(self._task)

    def cancel(self) -> None:
        if self._task:
            self._task.cancel()


def _retrieve_error(task: asyncio.Task[Any]) -> None:
    """All of a task's callers may have left, and asyncio would log an error that nobody has retrieved."""
    if not task.cancelled():
        task.exception()
