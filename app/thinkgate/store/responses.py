"""The store as the server sees it: the responses, and beside them the traces and the thoughts.

Each response and each trace belongs to the owner of the API key that made it, and a look-up finds only the caller's
own. Retention and the caps on size are applied here, the same for every backend. A sweep runs once a minute, and also
whenever a hundredth of a cap has been written since the last.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from platformdirs import user_data_path

from ..config.schema import MB, StoreConfig, TraceConfig
from ..core.context import Owner
from ..core.errors import ApiError, SetupError, unsupported
from ..core.json import Json
from ..core.limits import offload
from .health import StoreHealth
from .inputs import InputIndexes
from .owners import StoredOwners
from .records import (
    StoreBackend,
    StoreUnavailable,
    ThoughtBackend,
    TraceBackend,
    owned,
    record_of,
    whole_document,
)
from .sqlite import sqlite_backends
from .thoughts import ThoughtStore
from .traces import TraceStore

log = logging.getLogger("thinkgate")

T = TypeVar("T")

_DAY = 86400
_SWEEP_EVERY = 60.0  # seconds
_SWEEPS_PER_CAP = 100


class Store:
    """The responses in a backend, with their retention and their size cap. Beside them are `traces` and `thoughts`."""

    def __init__(self, config: StoreConfig, traces: TraceConfig) -> None:
        self._config = config
        self._backend, trace_backend, thought_backend = _backends(config.url)
        self.owners = StoredOwners(self._backend)
        self.input_indexes = InputIndexes()
        self._health = StoreHealth(self._backend)
        self.traces = TraceStore(trace_backend, traces, self.owners, self._health)
        self.thoughts: ThoughtStore | None = None
        if thought_backend:
            log_evictions = partial(self.owners.log_evictions, records="thoughts", limit="store.reasoning_mb")
            self.thoughts = ThoughtStore(thought_backend, config, log_evictions, self._health)
        self._max_bytes = int(config.max_mb * MB)
        self._unswept = 0  # bytes written since the last sweep that writing brought about

    @property
    def enabled(self) -> bool:
        return self._backend is not None

    async def verify(self) -> None:
        """Stops start-up if the store has a newer schema. One that is down, or cannot be written, gets a warning."""
        if self._backend is None:
            return
        try:
            await self._backend.check()
            trouble = await self.trouble()
        except StoreUnavailable as error:
            trouble = error.reason
        if trouble:
            self._health.warn(trouble)

    async def trouble(self) -> str:
        """Why the store does not work, or "" if it does or is off. The reason names a file or a server.

        It takes about two seconds at most, and never raises.
        """
        return await self._health.trouble()

    async def ready(self, param: str) -> None:
        """Raises unless a response can be saved now. `param` is the request's field that asks for it."""
        async with self._using(param):
            if self._health.has_failed_to_write and (trouble := await self.trouble()):
                raise StoreUnavailable(trouble)

    async def save(self, owner: Owner, items: list[Json], size: int, response: Json) -> None:
        """`items` is the whole conversation that led to the response, and `size` is that of its JSON."""
        assert self._backend
        with self._health.watching_a_write():
            owner_id = await self.owners.id_of(owner)
            record = await offload(size, lambda: record_of(owner_id, items, response, time.time()))
            await self._backend.save(record)
        self._unswept += len(record.document) + sum(len(node.body) for node in record.conversation + record.settings)
        if self._unswept > self._max_bytes // _SWEEPS_PER_CAP:
            self._unswept = 0
            with suppress(StoreUnavailable), self._health.watching():  # The response itself is stored.
                await self._sweep(self._backend)

    async def require(self, owner: Owner, response_id: str) -> None:
        """Raises unless the owner has this response."""
        async with self._using("store") as backend:
            for owner_id in await self.owners.ids_of(owner):
                if await backend.has(owned(owner_id, response_id), self._since()):
                    return
        raise _missing_response(response_id)

    async def document(self, owner: Owner, response_id: str) -> bytes:
        async with self._using("store") as backend:
            pieces = await self._find(owner, response_id, lambda name: backend.document(name, self._since()))
        if pieces is None:
            raise _missing_response(response_id)
        return await offload(sum(map(len, pieces)), lambda: whole_document(pieces))

    async def conversation(self, owner: Owner, response_id: str, param: str | None = None) -> list[tuple[str, bytes]]:
        """Every item up to the end of the response, each with a key that is unique in the conversation."""
        async with self._using(param or "store") as backend:
            chain = await self._find(owner, response_id, lambda name: backend.chain(name, self._since()))
        if chain is None:
            raise _missing_response(response_id, param)
        return chain

    async def items_at(self, response_id: str, keys: list[str]) -> list[bytes]:
        """Some items of a response's conversation, by the keys that `conversation` gave."""
        async with self._using("store") as backend:
            found = [body for body in await backend.bodies(keys) if body]
        if len(found) < len(keys):  # It was deleted meanwhile.
            raise _missing_response(response_id)
        return found

    async def item(self, owner: Owner, item_id: str) -> bytes:
        async with self._using("item_reference") as backend:
            found = await self._find(owner, item_id, backend.item)
        if found is None:
            raise ApiError(404, f"No stored item has the id '{item_id[:200]}'.", code="item_not_found", param="input")
        return found

    async def delete(self, owner: Owner, response_id: str) -> None:
        """Deletes the response and its trace. The trace goes first, so that a failure can be tried again."""
        await self.require(owner, response_id)
        async with self._using("store") as backend:
            await self.traces.delete(response_id)
            for owner_id in await self.owners.ids_of(owner):
                await backend.delete(owned(owner_id, response_id))
            await backend.erase_deleted()

    async def sweep_forever(self) -> None:
        """The store's background task. If the store is down, it simply tries again at the next round."""
        if self.thoughts:
            await asyncio.gather(self._sweep_each_minute(), self.thoughts.sweep_forever())

    async def close(self) -> None:
        self._health.close()
        if self._backend:
            await self._backend.close()
        await self.traces.close()
        if self.thoughts:
            await self.thoughts.close()

    async def _sweep_each_minute(self) -> None:
        while True:
            try:
                async with self._using("store") as backend:
                    await self.owners.adopt()
                    while await self._sweep(backend):
                        pass
                    await backend.erase_deleted()
                    await self.traces.sweep()
            except (ApiError, SetupError) as error:
                log.debug("%s", error)
            await asyncio.sleep(_SWEEP_EVERY)

    @asynccontextmanager
    async def _using(self, param: str) -> AsyncIterator[StoreBackend]:
        """The backend, once its version is checked. `param` is the request's field that needs it, for the error."""
        if self._backend is None:
            raise unsupported(param, "this gateway stores no responses")
        with self._health.watching():
            try:
                await self._backend.check()
            except SetupError as error:
                raise StoreUnavailable(error) from None
            yield self._backend

    async def _find(self, owner: Owner, name: str, look_up: Callable[[str], Awaitable[T | None]]) -> T | None:
        """Looks a name up under each of the owner's ids."""
        for owner_id in await self.owners.ids_of(owner):
            found = await look_up(owned(owner_id, name))
            if found is not None:
                return found
        return None

    async def _sweep(self, backend: StoreBackend) -> bool:
        """One round of removals. Says whether more may be left to remove."""
        sweep = await backend.sweep(self._since(), self._max_bytes)
        self.owners.log_evictions(sweep, "responses", "store.max_mb")
        return sweep.has_more

    def _since(self) -> float:
        return time.time() - self._config.retention_days * _DAY


def _backends(url: str | None) -> tuple[StoreBackend | None, TraceBackend | None, ThoughtBackend | None]:
    """The backends for responses, traces and thoughts that a store's URL stands for."""
    if url == "none":
        return None, None, None
    if url is None or "://" not in url:
        path = Path(url or user_data_path("thinkgate", appauthor=False) / "responses.db")
        return sqlite_backends(path)
    try:
        from .redis import RedisBackend, RedisThoughts, RedisTraces
    except ImportError:
        raise SetupError('a Redis store needs the redis extra: pip install ".[redis]" in the checkout') from None
    try:
        return RedisBackend(url), RedisTraces(url), RedisThoughts(url)
    except ValueError:
        raise SetupError("store: this is not a valid Redis URL") from None


def _missing_response(response_id: str, param: str | None = None) -> ApiError:
    message = f"No stored response has the id '{response_id[:200]}'. It may have expired, or been deleted."
    if param:
        return ApiError(404, message, code="previous_response_not_found", param=param)
    return ApiError(404, message, code="response_not_found")
