"""Follows a model's engine through restarts and replacements. It needs no chat template.

An open connection leads to the same server for as long as it lasts, and a new one may lead anywhere. So a request that
can reuse a connection asks nothing, and one that needs a new connection first asks for the engine's fingerprint. The
whole discovery runs again only if that has changed, or after a failure. A proxy can change what is behind an open
connection too, so the fingerprint is also asked for at intervals.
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

# Lets requests that need the same slow answer share one attempt at it.

T = TypeVar("T")


class SingleFlight(Generic[T]):
    """At most one running attempt. A caller that arrives meanwhile waits for that one's result, or its error."""

    def __init__(self) -> None:
        self._task: asyncio.Task[T] | None = None

    async def run(self, attempt: Callable[[], Coroutine[Any, Any, T]]) -> T:
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(attempt())
            self._task.add_done_callback(lambda task: task.cancelled() or task.exception())  # all its callers may leave
        return await asyncio.shield(self._task)

    def cancel(self) -> None:
        if self._task:
            self._task.cancel()


_TRUSTED_FOR = 30.0  # seconds
_LISTING_WAIT = 1.0  # one silent engine must not hold up the list of all models


class Upstream:
    """The server behind one model: the connections to it, and the engine that was last found there."""

    def __init__(self, name: str, config: ModelConfig, max_frame: int) -> None:
        self._name, self._config = name, config
        self._client = EngineClient(config, max_frame)
        self._engine: Engine | None = None
        self._fingerprint: object = None
        self._facts: tuple[object, ...] = ()  # all that discovery found
        self._checked_at = 0.0
        self._checking = SingleFlight[Engine]()

    async def engine(self) -> Engine:
        """The engine as it is now. It is the same object for as long as nothing about it has changed."""
        is_recent = time.monotonic() - self._checked_at < _TRUSTED_FOR
        if self._engine and is_recent and not self._engine.is_suspect and self._client.can_reuse(self._checked_at):
            return self._engine
        return await self._checking.run(self._check)

    async def context_size(self) -> int | None:
        """As the engine gives it now, or else as it last did. A model that is not loaded is left so."""
        with suppress(ApiError, SetupError, TimeoutError):
            async with asyncio.timeout(_LISTING_WAIT):
                if await self.is_loaded():
                    await self.engine()
        return self._engine.context_size if self._engine else None

    async def is_loaded(self) -> bool:
        """Asks the server whether the model is in memory. Any other question would make llama.cpp's router load it."""
        listed = (await list_models(self._client)).get(self._config.upstream_model or self._name)
        return listed is None or listed.owner != "llamacpp" or listed.status in ("", "loaded")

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
        engine = known if known and facts == self._facts else found
        self._engine, self._fingerprint, self._facts, engine.is_suspect = engine, fingerprint, facts, False
        return engine
