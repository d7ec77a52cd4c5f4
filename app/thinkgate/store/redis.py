"""The store for several replicas. The operations themselves are in store.lua."""

from importlib.resources import files
from typing import Any

from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisError

from .records import VERSION, Node, check_version, unavailable

_NAMES = ("version", "size", "bodies", "parents", "uses", "item_ids", "items", "documents", "heads", "ages")
_KEYS = [f"thinkgate:{name}" for name in _NAMES]
_SECONDS = 5


class RedisBackend:
    """A store in Redis."""

    def __init__(self, url: str) -> None:
        # The one retry replaces a pooled connection that a restart has closed.
        pool = BlockingConnectionPool.from_url(
            url, timeout=_SECONDS, socket_timeout=_SECONDS, socket_connect_timeout=_SECONDS, retry=Retry(NoBackoff(), 1)
        )
        self._redis = Redis.from_pool(pool)
        self._script = self._redis.register_script(files(__package__).joinpath("store.lua").read_text())

    async def check(self) -> None:
        check_version(await self._run("version", VERSION), "The Redis store")

    async def save(self, response_id: str, document: bytes, nodes: list[Node], now: float) -> None:
        fields = (field for node in reversed(nodes) for field in (node.key, node.parent, node.item_id, node.body))
        await self._run("save", response_id, document, f"{now:.6f}", *fields)

    async def document(self, response_id: str, since: float) -> bytes | None:
        return await self._run("document", response_id, since) or None

    async def chain(self, response_id: str, since: float) -> list[tuple[str, bytes]] | None:
        found = await self._run("chain", response_id, since)
        return [(key.decode(), body) for key, body in reversed(found)] if isinstance(found, list) else None

    async def item(self, item_id: str) -> bytes | None:
        return await self._run("item", item_id) or None

    async def delete(self, response_id: str, since: float) -> bool:
        return bool(await self._run("delete", response_id, since))

    async def sweep(self, since: float, max_bytes: int) -> bool:
        return bool(await self._run("sweep", since, max_bytes))

    async def erase_deleted(self) -> None:
        """Redis's own settings decide when its files are written anew."""

    async def close(self) -> None:
        await self._redis.aclose()

    async def _run(self, *arguments: str | bytes | float) -> Any:
        try:
            return await self._script(keys=_KEYS, args=arguments)
        except (RedisError, OSError) as error:
            raise unavailable(type(error).__name__) from None  # its message would show clients the address
