"""The store for several replicas, in Redis.

Every operation is one call of a Lua script, and so is atomic across replicas. The scripts are store.lua, traces.lua
and thoughts.lua, each with sweeping.lua in front of it. This module only passes arguments, and decodes the results.
"""

from importlib.resources import files
from typing import Any
from urllib.parse import urlsplit

from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisError

from .records import VERSION, ResponseRecord, SealedThought, StoreUnavailable, Sweep, TraceRecord, check_version

# The names of the Redis keys, in the order in which the scripts unpack them. They are part of the stored format.
_SWEEP_NAMES = "size ages holdings counted scan"
_NAMES = (
    f"{_SWEEP_NAMES} version bodies parents uses item_ids items documents heads by_owner former_owners settings trial"
)
_TRACE_NAMES = f"{_SWEEP_NAMES} documents summaries labels by_owner by_name deleted_replies"
_THOUGHT_NAMES = f"{_SWEEP_NAMES} sealed by_owner"
_TIMEOUT = 5  # seconds


class _LuaScript:
    """One Lua script, with its keys and its own connections. A call's first argument names the operation."""

    def __init__(self, url: str, file: str, keys: list[str]) -> None:
        # The one retry replaces a pooled connection that a restart has closed.
        pool = BlockingConnectionPool.from_url(
            url, timeout=_TIMEOUT, socket_timeout=_TIMEOUT, socket_connect_timeout=_TIMEOUT, retry=Retry(NoBackoff(), 1)
        )
        self._redis = Redis.from_pool(pool)
        self._keys = keys
        self.place = _place_of(url)
        sources = [files(__package__).joinpath(name).read_text() for name in ("sweeping.lua", file)]
        self._script = self._redis.register_script("".join(sources))

    async def __call__(self, *arguments: str | bytes | float) -> Any:
        try:
            return await self._script(keys=self._keys, args=arguments)
        except (RedisError, OSError) as error:
            raise StoreUnavailable(f"{self.place}: {error}") from None

    async def sweep(self, since: float | str, max_bytes: int) -> Sweep:
        has_more, evicted_from = await self("sweep", since, max_bytes)
        return Sweep(bool(has_more), [owner.decode() for owner in evicted_from])

    async def close(self) -> None:
        await self._redis.aclose()


def _place_of(url: str) -> str:
    """The URL without a password, which may stand before the host or in the query."""
    parts = urlsplit(url)
    host = parts.netloc.rpartition("@")[2]
    return f"{parts.scheme}://{host}{parts.path}"


class RedisBackend:
    """Responses in Redis."""

    def __init__(self, url: str) -> None:
        self._run = _LuaScript(url, "store.lua", [f"thinkgate:{name}" for name in _NAMES.split()])
        self.place = self._run.place

    async def check(self) -> None:
        check_version(await self._run("version", VERSION), "The Redis store")

    async def try_writing(self, size: int) -> None:
        await self._run("try_writing", bytes(size))

    async def save(self, response: ResponseRecord) -> None:
        fields: list[str | bytes] = []
        for node in reversed(response.conversation + response.settings):
            fields += (node.key, node.parent, node.item_id, node.body)
        created = f"{response.created:.6f}"
        await self._run("save", response.id, response.document, created, len(response.settings), *fields)

    async def has(self, response_id: str, since: float) -> bool:
        return bool(await self._run("has", response_id, since))

    async def document(self, response_id: str, since: float) -> list[bytes] | None:
        return await self._run("document", response_id, since) or None

    async def chain(self, response_id: str, since: float) -> list[tuple[str, bytes]] | None:
        found = await self._run("chain", response_id, since)
        if not isinstance(found, list):
            return None
        return [(key.decode(), body) for key, body in reversed(found)]

    async def bodies(self, keys: list[str]) -> list[bytes | None]:
        return [body or None for body in await self._run("bodies", *keys)]

    async def item(self, item_id: str) -> bytes | None:
        return await self._run("item", item_id) or None

    async def delete(self, response_id: str) -> None:
        await self._run("delete", response_id)

    async def sweep(self, since: float, max_bytes: int) -> Sweep:
        return await self._run.sweep(since, max_bytes)

    async def adopt(self, former: str, owner: str) -> str:
        adopter: bytes = await self._run("adopt", former, owner)
        return adopter.decode()

    async def former_owners(self) -> dict[str, str]:
        found = [each.decode() for each in await self._run("former_owners")]  # Keys and values alternate.
        return dict(zip(found[::2], found[1::2], strict=True))

    async def erase_deleted(self) -> None:
        """Redis's own settings decide when its files are written anew."""

    async def close(self) -> None:
        await self._run.close()


class RedisTraces:
    """Traces in Redis."""

    def __init__(self, url: str) -> None:
        self._run = _LuaScript(url, "traces.lua", [f"thinkgate:traces:{name}" for name in _TRACE_NAMES.split()])

    async def save(self, record: TraceRecord) -> None:
        await self._run("save", record.key, record.owner, *record.names, record.summary, record.document)

    async def keys(self, name: str, owner: str | None) -> list[str]:
        if owner is None:
            found = await self._run("keys", name)
        else:
            found = await self._run("keys", name, owner)
        return [key.decode() for key in found]

    async def document(self, key: str) -> bytes | None:
        return await self._run("document", key) or None

    async def summaries(self, owner: str, since: str, before: str, limit: int) -> list[tuple[str, bytes]]:
        found = await self._run("summaries", owner, since, before, limit)
        return [(key.decode(), summary) for key, summary in found]

    async def delete(self, reply_id: str, now: float, marks_since: float) -> None:
        await self._run("delete", reply_id, now, marks_since)

    def exists(self) -> bool:
        return True

    async def sweep(self, since: str, max_bytes: int) -> Sweep:
        return await self._run.sweep(since, max_bytes)

    async def erase_deleted(self) -> None:
        """Redis's own settings decide when its files are written anew."""

    async def close(self) -> None:
        await self._run.close()


class RedisThoughts:
    """Thoughts in Redis."""

    is_shared = True

    def __init__(self, url: str) -> None:
        self._run = _LuaScript(url, "thoughts.lua", [f"thinkgate:thoughts:{name}" for name in _THOUGHT_NAMES.split()])

    async def save(self, thoughts: list[SealedThought]) -> None:
        fields: list[str | bytes | float] = []
        for thought in thoughts:
            fields += [thought.id, thought.sealed, thought.used]
        await self._run("save", *fields)

    async def find(self, ids: list[str], since: float, most_bytes: int) -> list[SealedThought]:
        found = await self._run("find", since, most_bytes, *ids)
        return [SealedThought(thought_id.decode(), float(used), sealed) for thought_id, used, sealed in found]

    async def renew(self, ids: list[str], now: float) -> None:
        await self._run("renew", now, *ids)

    async def sweep(self, since: float, max_bytes: int) -> Sweep:
        return await self._run.sweep(since, max_bytes)

    async def close(self) -> None:
        await self._run.close()
