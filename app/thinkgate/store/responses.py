"""The store as the server sees it: the responses, and beside them the traces and the thoughts.

Each response and each trace belongs to the owner of the API key that made it, and a look-up finds only the caller's
own. Retention and the caps on size are applied here, the same for every backend. A sweep runs once a minute, and also
whenever a hundredth of a cap has been written since the last.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

from msgspec.json import encode
from platformdirs import user_data_path

from ..config.schema import MB, StoreConfig, TraceConfig
from ..core.context import Owner
from ..core.errors import ApiError, SetupError, unsupported
from ..core.json import Json
from ..core.limits import offload
from .owners import StoredOwners
from .records import StoreBackend, StoreUnavailable, ThoughtBackend, TraceBackend, chain_of, owned
from .sqlite import SqliteBackend, SqliteThoughts, SqliteTraces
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
        self.traces = TraceStore(trace_backend, traces, self.owners)
        self.thoughts: ThoughtStore | None = None
        if thought_backend:
            log_evictions = partial(self.owners.log_evictions, records="thoughts", limit="store.reasoning_mb")
            self.thoughts = ThoughtStore(thought_backend, config, log_evictions)
        self._max_bytes = int(config.max_mb * MB)
        self._unswept = 0  # bytes written since the last sweep that writing brought about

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
        """The backend, if it can be used now. `param` is the request's field that needs it, for the error."""
        if self._backend is None:
            raise unsupported(param, "this gateway stores no responses")
        try:
            await self._backend.check()
        except SetupError as error:
            raise StoreUnavailable(error) from None
        return self._backend

    async def save(self, owner: Owner, items: list[Json], size: int, response: Json) -> None:
        """`items` is the whole conversation that led to the response, and `size` is that of its JSON."""
        assert self._backend
        owner_id = await self.owners.id_of(owner)
        nodes = await offload(size, lambda: chain_of(owner_id, items + response["output"]))
        document = encode(response)
        await self._backend.save(owned(owner_id, response["id"]), document, nodes, time.time())
        self._unswept += len(document) + sum(len(node.body) for node in nodes)
        if self._unswept > self._max_bytes // _SWEEPS_PER_CAP:
            self._unswept = 0
            await self._sweep(self._backend)

    async def document(self, owner: Owner, response_id: str) -> bytes:
        backend = await self.ready("store")
        found = await self._find(owner, response_id, lambda name: backend.document(name, self._since()))
        if found is None:
            raise _missing_response(response_id)
        return found

    async def conversation(self, owner: Owner, response_id: str, param: str | None = None) -> list[tuple[str, bytes]]:
        """Every item up to the end of the response, each with a key that is unique in the conversation."""
        backend = await self.ready(param or "store")
        chain = await self._find(owner, response_id, lambda name: backend.chain(name, self._since()))
        if chain is None:
            raise _missing_response(response_id, param)
        return chain

    async def item(self, owner: Owner, item_id: str) -> bytes:
        backend = await self.ready("item_reference")
        found = await self._find(owner, item_id, backend.item)
        if found is None:
            raise ApiError(404, f"No stored item has the id '{item_id[:200]}'.", code="item_not_found", param="input")
        return found

    async def delete(self, owner: Owner, response_id: str) -> None:
        """Deletes the response and its trace. The trace goes first, so that a failure can be tried again."""
        backend = await self.ready("store")
        await self.document(owner, response_id)  # Only its owner gets any further.
        await self.traces.delete(response_id)
        for owner_id in await self.owners.ids_of(owner):
            await backend.delete(owned(owner_id, response_id))
        await backend.erase_deleted()

    async def sweep_forever(self) -> None:
        """The store's background task. If the store is down, it simply tries again at the next round."""
        if self.thoughts:
            await asyncio.gather(self._sweep_each_minute(), self.thoughts.sweep_forever())

    async def close(self) -> None:
        if self._backend:
            await self._backend.close()
        await self.traces.close()
        if self.thoughts:
            await self.thoughts.close()

    async def _sweep_each_minute(self) -> None:
        while True:
            try:
                backend = await self.ready("store")
                await self.owners.adopt()
                while await self._sweep(backend):
                    pass
                await backend.erase_deleted()
                await self.traces.sweep()
            except (ApiError, SetupError) as error:
                log.debug("%s", error)
            await asyncio.sleep(_SWEEP_EVERY)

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
        return SqliteBackend(path), SqliteTraces(Path(f"{path}.traces")), SqliteThoughts(Path(f"{path}.thoughts"))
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
