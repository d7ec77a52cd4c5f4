"""The store as the server sees it: responses, traces, and who owns them. thoughts.py has the rest.

Each response and each trace belongs to the owner of the API key that made it, and a look-up finds only the caller's
own. Retention and the caps on size are applied here, the same for every backend. A sweep runs once a minute, and also
whenever a hundredth of a cap has been written since the last.
"""

import asyncio
import logging
import re
import secrets
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from msgspec.json import encode
from platformdirs import user_data_path

from ..config.schema import MB, StoreConfig, TraceConfig
from ..core.context import Owner, id_of_key
from ..core.errors import ApiError, SetupError, unsupported
from ..core.json import Json
from ..core.limits import offload
from .records import StoreBackend, StoreUnavailable, Sweep, ThoughtBackend, TraceBackend, TraceRecord, chain_of, owned
from .sqlite import SqliteBackend, SqliteThoughts, SqliteTraces
from .thoughts import ThoughtStore

log = logging.getLogger("thinkgate")

T = TypeVar("T")

_DAY = 86400
_SWEEP_EVERY = 60.0  # seconds
_SWEEPS_PER_CAP = 100
_MARK_LASTS = 3600  # seconds for which a deleted reply's trace is refused
_LONGEST_WAIT = _MARK_LASTS / 2  # The other half is for clocks that differ.
_TRACE_NAME = re.compile(r"[\w.:-]{1,128}", re.ASCII)
_AFTER_EVERY_KEY = "~"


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


class TraceStore:
    """The traces in a backend, with their own retention and size cap.

    A trace is written some time after its reply, and perhaps by another process than the one that deletes that reply.
    So a deletion leaves a mark in the store, which refuses the trace if it comes later. No trace may wait longer than
    a mark lasts.

    `owners` are the ids of those whose traces the caller may read, or None for all.
    """

    def __init__(self, backend: TraceBackend | None, config: TraceConfig, stored_owners: "StoredOwners") -> None:
        if backend is None and config.keep != "none":
            raise SetupError("traces are kept in the store, so they do not go with `store: none`")
        self.config = config
        self._backend = backend
        self._stored_owners = stored_owners
        self._max_bytes = int(config.max_mb * MB)
        self._unswept = 0

    async def save(self, record: TraceRecord) -> None:
        assert self._backend
        if len(record.document) > self._max_bytes:
            raise ApiError(413, "It is larger than traces.max_mb.")
        if record.key < _first_key_at(time.time() - _LONGEST_WAIT):
            raise ApiError(503, "It waited too long to be written.")
        await self._backend.save(record)
        self._unswept += len(record.document)
        if self._unswept > self._max_bytes // _SWEEPS_PER_CAP:
            self._unswept = 0
            await self._sweep(self._backend)

    async def keys(self, name: str, owners: Sequence[str] | None) -> list[str]:
        """The traces of a request's id, a reply's id or a trace's own key, the newest first."""
        if not (self._backend and _TRACE_NAME.fullmatch(name)):
            return []
        found: set[str] = set()
        if owners is None:
            found.update(await self._backend.keys(name, None))
        else:
            for owner in owners:
                found.update(await self._backend.keys(name, owner))
        since = self._since()
        return sorted((key for key in found if key >= since), reverse=True)

    async def document(self, name: str, owners: Sequence[str] | None) -> bytes:
        """The newest trace of that name, as it is stored."""
        keys = await self.keys(name, owners)
        if self._backend and keys:
            document = await self._backend.document(keys[0])
            if document:
                return document
        raise _missing_trace(name)

    async def summaries(self, owners: Sequence[str], after: str | None, limit: int) -> list[bytes]:
        """The newest first. With `after`, only those that are older than every trace of that name."""
        before = _AFTER_EVERY_KEY
        if after:
            keys = await self.keys(after, owners)
            if not keys:
                raise _missing_trace(after)
            before = keys[-1]
        if not self._backend:
            return []
        found: list[tuple[str, bytes]] = []
        for owner in owners:
            found += await self._backend.summaries(owner, self._since(), before, limit)
        found.sort(reverse=True)
        return [summary for _, summary in found[:limit]]

    async def delete(self, reply_id: str) -> None:
        """Deletes the trace of a reply, whether or not it has been written yet."""
        if self._backend and (self.config.keep != "none" or self._backend.exists()):
            now = time.time()
            await self._backend.delete(reply_id, now, now - _MARK_LASTS)
            await self._backend.erase_deleted()

    async def sweep(self) -> None:
        """Removes what has expired, even if no traces are recorded any more."""
        if self._backend:
            await self._sweep(self._backend)
            await self._backend.erase_deleted()

    async def close(self) -> None:
        if self._backend:
            await self._backend.close()

    async def _sweep(self, backend: TraceBackend) -> None:
        has_more = True
        while has_more:
            sweep = await backend.sweep(self._since(), self._max_bytes)
            self._stored_owners.log_evictions(sweep, "traces", "traces.max_mb")
            has_more = sweep.has_more

    def _since(self) -> str:
        return _first_key_at(max(time.time() - self.config.retention_days * _DAY, 0))


def new_trace_key() -> str:
    """A key that is unique, and that sorts by its time."""
    return _first_key_at(time.time()) + secrets.token_hex(4)


def _first_key_at(seconds: float) -> str:
    return f"trace_{int(seconds * 1e6):014x}"


def _missing_trace(name: str) -> ApiError:
    message = f"No trace has the id '{name[:200]}'. It may have expired, or `traces:` may not keep such a request."
    return ApiError(404, message, code="trace_not_found")


class StoredOwners:
    """Says under which ids an owner's responses and traces are stored.

    A key with no name stores under its own hash. When it is given a name, that name adopts the hash, for good. So the
    key's past stays with its first name, even if the key itself is later handed to someone else. Whoever has the key
    then goes on under a new id, which is derived from the last, and may be adopted in its turn.

    The store's own record says what a name has adopted, and not the configuration.
    """

    def __init__(self, backend: StoreBackend | None) -> None:
        self._backend = backend
        self._names: dict[str, str] = {}  # those that have keys now, by their ids
        self._waiting: list[Owner] = []  # those whose adoptions may still have to be recorded, the earliest first

    def set_named(self, owners: list[Owner]) -> None:
        """Takes the owners that the configuration names now."""
        self._names = {owner.id: owner.name for owner in owners}
        self._waiting += [owner for owner in owners if owner not in self._waiting]

    async def adopt(self) -> None:
        """Gives each name what its keys stored before they had one. If the store is down, that waits."""
        if not (self._backend and self._waiting):
            return
        owners = [*self._waiting]
        with suppress(ApiError, SetupError):
            adopters = await self._backend.former_owners()
            for owner in owners:
                for former in owner.former_ids:
                    await _adopt_first_free(self._backend, former, owner.id, adopters)
            self._waiting = [owner for owner in self._waiting if owner not in owners]

    async def id_of(self, owner: Owner) -> str:
        """The id under which the owner stores now."""
        if owner.name or not (self._backend and self._names):
            return owner.id
        await self.adopt()
        adopters = await self._backend.former_owners()
        own_id = owner.id
        while adopters.get(own_id) in self._names:
            own_id = _next_id(own_id)
        return own_id

    async def ids_of(self, owner: Owner) -> list[str]:
        """Every id under which the owner may read."""
        if not (self._backend and owner.name):
            return [await self.id_of(owner)]
        await self.adopt()
        adopters = await self._backend.former_owners()
        adopted = [former for former, adopter in adopters.items() if adopter == owner.id]
        return [owner.id, *adopted]

    def log_evictions(self, sweep: Sweep, records: str, limit: str) -> None:
        for owner_id, count in Counter(sweep.evicted_from).items():
            name = self._names.get(owner_id, "an owner with no name")
            log.warning("warning: %s is reached, so the oldest %s of %s were removed: %d", limit, records, name, count)


async def _adopt_first_free(backend: StoreBackend, former: str, owner_id: str, adopters: dict[str, str]) -> None:
    """Gives an owner the first of a key's ids that no other name has adopted. `adopters` are those already known."""
    while True:
        adopter = adopters.get(former) or await backend.adopt(former, owner_id)
        if adopter == owner_id:
            return
        former = _next_id(former)


def _next_id(former: str) -> str:
    """The id under which a key goes on. It is no real key's, since no key has a space."""
    return id_of_key(f"the key after {former}".encode())
