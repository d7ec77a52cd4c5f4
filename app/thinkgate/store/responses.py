"""Stored responses as the API sees them. Each belongs to the API key that made it."""

import asyncio
import logging
import time
from pathlib import Path

from msgspec.json import encode
from platformdirs import user_data_path

from ..config.schema import MB, StoreConfig
from ..core.errors import ApiError, SetupError, unsupported
from ..core.json import Json
from ..core.offload import offload
from .database import Database
from .records import StoreBackend, chain_of, owned, unavailable
from .sqlite import SqliteBackend

log = logging.getLogger("thinkgate")
_DAY = 86400
_SWEEP_EVERY = 60.0


class Store:
    """The responses in a backend, with their retention and their size cap."""

    def __init__(self, config: StoreConfig) -> None:
        self._config = config
        self._backend = _backend(config.url)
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

    async def save(self, owner: str, items: list[Json], size: int, response: Json) -> None:
        """`items` is the whole conversation that led to the response, and `size` is that of its JSON."""
        assert self._backend
        nodes = await offload(size, lambda: chain_of(owner, items + response["output"]))
        document = encode(response)
        await self._backend.save(owned(owner, response["id"]), document, nodes, time.time())
        self._unswept += len(document) + sum(len(node.body) for node in nodes)
        if self._unswept > self._max_bytes // 100:
            self._unswept = 0
            await self._backend.sweep(self._since(), self._max_bytes)

    async def document(self, owner: str, response_id: str) -> bytes:
        found = await (await self.ready("store")).document(owned(owner, response_id), self._since())
        if found is None:
            raise _missing(response_id)
        return found

    async def conversation(self, owner: str, response_id: str, param: str | None = None) -> list[tuple[str, bytes]]:
        """Every item up to the end of the response, each with a key that is unique in the conversation."""
        chain = await (await self.ready(param or "store")).chain(owned(owner, response_id), self._since())
        if chain is None:
            raise _missing(response_id, param)
        return chain

    async def item(self, owner: str, item_id: str) -> bytes:
        found = await (await self.ready("item_reference")).item(owned(owner, item_id))
        if found is None:
            raise ApiError(404, f"No stored item has the id '{item_id[:200]}'.", code="item_not_found", param="input")
        return found

    async def delete(self, owner: str, response_id: str) -> None:
        backend = await self.ready("store")
        if not await backend.delete(owned(owner, response_id), self._since()):
            raise _missing(response_id)
        await backend.erase_deleted()

    async def keep_tidy(self) -> None:
        while self._backend:
            try:
                backend = await self.ready("store")
                while await backend.sweep(self._since(), self._max_bytes):
                    pass
                await backend.erase_deleted()
            except ApiError as error:
                log.debug("%s", error)
            await asyncio.sleep(_SWEEP_EVERY)

    async def close(self) -> None:
        if self._backend:
            await self._backend.close()

    def _since(self) -> float:
        return time.time() - self._config.retention_days * _DAY


def _missing(response_id: str, param: str | None = None) -> ApiError:
    message = f"No stored response has the id '{response_id[:200]}'. It may have expired, or been deleted."
    return ApiError(404, message, code="previous_response_not_found" if param else "response_not_found", param=param)


def _backend(url: str | None) -> StoreBackend | None:
    if url == "none":
        return None
    if url is None or "://" not in url:
        return SqliteBackend(Database(Path(url or user_data_path("thinkgate", appauthor=False) / "responses.db")))
    try:
        from .redis import RedisBackend
    except ImportError:
        raise SetupError('a Redis store needs the redis extra: pip install ".[redis]" in the checkout') from None
    try:
        return RedisBackend(url)
    except ValueError:
        raise SetupError("store: this is not a valid Redis URL") from None
