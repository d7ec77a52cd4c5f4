"""Stored responses as the API sees them. Each belongs to the owner of the API key that made it."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from msgspec.json import encode

from ..config.schema import MB, StoreConfig, TraceConfig
from ..core.context import Owner
from ..core.errors import ApiError, SetupError, unsupported
from ..core.json import Json
from ..core.limits import offload
from .backends import backends
from .owners import StoredOwners
from .records import StoreBackend, chain_of, owned, unavailable
from .traces import TraceStore

T = TypeVar("T")

log = logging.getLogger("thinkgate")
_DAY = 86400
_SWEEP_EVERY = 60.0


class Store:
    """The responses in a backend, with their retention and their size cap. `traces` are kept beside them."""

    def __init__(self, config: StoreConfig, traces: TraceConfig) -> None:
        self._config = config
        self._backend, trace_backend = backends(config.url)
        self.owners = StoredOwners(self._backend)
        self.traces = TraceStore(trace_backend, traces, self.owners)
        self._max_bytes = int(config.max_mb * MB)
        self._unswept = 0

    @property
    def enabled(self) -> bool:
        return self._backend is not None

    async def verify(self) -> None:
        """Stops start-up if the store has a newer schema. One that is down only gets a warning."""
        try:
            if self._backend:
                await self._backend.check()
        except ApiError as error:
            log.warning("%s", error)

    async def ready(self, param: str) -> StoreBackend:
        if self._backend is None:
            raise unsupported(param, "this gateway stores no responses")
        try:
            await self._backend.check()
        except SetupError as error:
            raise unavailable(error) from None
        return self._backend

    async def save(self, owner: Owner, items: list[Json], size: int, response: Json) -> None:
        """`items` is the whole conversation that led to the response, and `size` is that of its JSON."""
        assert self._backend
        owner_id = await self.owners.id_of(owner)
        nodes = await offload(size, lambda: chain_of(owner_id, items + response["output"]))
        document = encode(response)
        await self._backend.save(owned(owner_id, response["id"]), document, nodes, time.time())
        self._unswept += len(document) + sum(len(node.body) for node in nodes)
        if self._unswept > self._max_bytes // 100:
            self._unswept = 0
            await self._sweep(self._backend)

    async def document(self, owner: Owner, response_id: str) -> bytes:
        backend = await self.ready("store")
        if (found := await self._find(owner, response_id, lambda name: backend.document(name, self._since()))) is None:
            raise _missing(response_id)
        return found

    async def conversation(self, owner: Owner, response_id: str, param: str | None = None) -> list[tuple[str, bytes]]:
        """Every item up to the end of the response, each with a key that is unique in the conversation."""
        backend = await self.ready(param or "store")
        if (chain := await self._find(owner, response_id, lambda name: backend.chain(name, self._since()))) is None:
            raise _missing(response_id, param)
        return chain

    async def item(self, owner: Owner, item_id: str) -> bytes:
        if (found := await self._find(owner, item_id, (await self.ready("item_reference")).item)) is None:
            raise ApiError(404, f"No stored item has the id '{item_id[:200]}'.", code="item_not_found", param="input")
        return found

    async def delete(self, owner: Owner, response_id: str) -> None:
        """Deletes the response and its trace. The trace goes first, so that a failure can be tried again."""
        backend = await self.ready("store")
        await self.document(owner, response_id)  # only its owner gets any further
        await self.traces.delete(response_id)
        for owner_id in await self.owners.ids_of(owner):
            await backend.delete(owned(owner_id, response_id))
        await backend.erase_deleted()

    async def keep_tidy(self) -> None:
        while self._backend:
            try:
                backend = await self.ready("store")
                await self.owners.adopt()
                while await self._sweep(backend):
                    pass
                await backend.erase_deleted()
                await self.traces.tidy()
            except (ApiError, SetupError) as error:
                log.debug("%s", error)
            await asyncio.sleep(_SWEEP_EVERY)

    async def close(self) -> None:
        if self._backend:
            await self._backend.close()
        await self.traces.close()

    async def _find(self, owner: Owner, name: str, look_up: Callable[[str], Awaitable[T | None]]) -> T | None:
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


def _missing(response_id: str, param: str | None = None) -> ApiError:
    message = f"No stored response has the id '{response_id[:200]}'. It may have expired, or been deleted."
    return ApiError(404, message, code="previous_response_not_found" if param else "response_not_found", param=param)
