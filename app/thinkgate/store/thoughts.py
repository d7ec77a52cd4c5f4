"""The sealed thoughts in a backend. They are a cache, so whatever becomes of the store, no request fails for them.

A request waits for a backend only briefly. Once one has waited in vain, the others do not wait at all, until a probe in
the background is answered in time. Reads and writes stall apart, since a store that is locked can still be read.

A write costs as much as all else in a short request, so writes are rationed. A thought is written at once while the
ration lasts. Under load, the thoughts of several requests are written together a moment later, and then:

- If another process uses the backend, each request waits for that write, since its next turn may go there.
- If none does, no request waits. This process finds its unwritten thoughts in its own memory.

Thoughts have a cap of their own, so they push out no response. Within it, the owner who holds most loses first.
"""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from ..config.schema import MB, StoreConfig
from ..core.errors import SetupError
from .health import StoreHealth
from .records import SealedThought, StoreUnavailable, Sweep, ThoughtBackend, owned

log = logging.getLogger("thinkgate")

T = TypeVar("T")

_HOUR = 3600
_PATIENCE = 0.5  # seconds that a request waits for a read, or for a write
_SECONDS_BETWEEN_WARNINGS = 60.0
_RENEWALS = 24  # in a thought's lifetime, at most. So a read seldom brings a write with it.
_BETWEEN_WRITES = 0.25  # seconds, on average
_BETWEEN_SHARED_WRITES = 0.01  # the same, where requests wait for each
_WRITES_IN_A_BURST = 10
_LARGEST_WRITE = 256  # thoughts; SQLite limits the values in a statement
_SWEEP_EVERY = 60.0  # seconds
_SWEEPS_PER_CAP = 100


class ThoughtStore:
    """Finds and saves sealed thoughts, within their lifetime and their cap. `on_sweep` is told what was evicted."""

    def __init__(
        self, backend: ThoughtBackend, config: StoreConfig, on_sweep: Callable[[Sweep], None], health: StoreHealth
    ) -> None:
        self._backend = backend
        self._health = health
        self._on_sweep = on_sweep
        self._lifetime = config.reasoning_hours * _HOUR
        self._max_bytes = int(config.reasoning_mb * MB)
        self._unswept = 0  # bytes written since the last sweep
        self._sweep_is_due = asyncio.Event()
        self._warned_at = -math.inf
        self._unwritten: dict[str, SealedThought] = {}  # by id, until their write has ended
        self._batch: list[SealedThought] = []  # those of them whose write has not begun
        self._writing: dict[asyncio.Task[bool], None] = {}  # an ordered set; the last one is for the batch
        self._is_batch_delayed = False
        self._next_write_due = -math.inf
        self._reads = _Guard(lambda: backend.find([], since=0, most_bytes=0), self._warn)
        self._writes = _Guard(lambda: backend.renew([], now=0), self._warn)

    async def find(self, owner_id: str, names: list[str], most_bytes: int) -> dict[str, bytes]:
        """Those of the named thoughts that are kept, by name. They are taken in order, for as long as they fit."""
        now = time.time()
        names_by_id = {owned(owner_id, name): name for name in names}
        found = []
        ids_to_read = []
        for thought_id in names_by_id:
            unwritten = self._unwritten.get(thought_id)
            if unwritten is None:
                ids_to_read.append(thought_id)
                continue
            if len(unwritten.sealed) > most_bytes:
                break
            found.append(unwritten)
            most_bytes -= len(unwritten.sealed)
        if ids_to_read:
            read = partial(self._backend.find, ids_to_read, now - self._lifetime, most_bytes)
            found += await self._reads.ask(read) or []
        if not found:
            return {}
        if min(thought.used for thought in found) < now - self._lifetime / _RENEWALS:
            await self._writes.ask(lambda: self._backend.renew([thought.id for thought in found], now))
        return {names_by_id[thought.id]: thought.sealed for thought in found}

    async def save(self, owner_id: str, name: str, sealed: bytes) -> bool:
        """Says whether the next request will find the thought."""
        if len(sealed) > self._max_bytes:
            return False
        if not self._batch or len(self._batch) >= _LARGEST_WRITE:
            self._begin_batch()
        thought = SealedThought(owned(owner_id, name), time.time(), sealed)
        self._batch.append(thought)
        self._unwritten[thought.id] = thought
        if self._is_batch_delayed and not self._backend.is_shared:
            return not self._writes.is_failing
        return await asyncio.shield(next(reversed(self._writing)))

    def _begin_batch(self) -> None:
        """Schedules a write, which thoughts may join until it begins."""
        interval = _BETWEEN_WRITES
        if self._backend.is_shared:
            interval = _BETWEEN_SHARED_WRITES
        now = time.monotonic()
        delay = min(self._next_write_due - now, interval)
        earliest = now - interval * _WRITES_IN_A_BURST
        self._next_write_due = min(max(self._next_write_due, earliest), now + interval) + interval

        self._batch = []
        self._is_batch_delayed = delay > 0
        write = asyncio.create_task(self._write(self._batch, delay))
        self._writing[write] = None
        write.add_done_callback(self._writing.pop)

    async def _write(self, thoughts: list[SealedThought], delay: float) -> bool:
        async def save() -> bool:
            with self._health.watching_a_write():
                await self._backend.save(thoughts)
            return True

        if delay > 0:
            await asyncio.sleep(delay)
        if self._batch is thoughts:
            self._batch = []
        try:
            if not await self._writes.ask(save):
                return False
        finally:
            for thought in thoughts:
                if self._unwritten.get(thought.id) is thought:  # or a later one has replaced it
                    del self._unwritten[thought.id]
        self._unswept += sum(len(thought.sealed) for thought in thoughts)
        if self._unswept > self._max_bytes // _SWEEPS_PER_CAP:
            self._sweep_is_due.set()
        return True

    async def sweep_forever(self) -> None:
        """Sweeps once a minute, and whenever a hundredth of the cap has been written. No request waits for it."""
        while True:
            self._unswept = 0
            self._sweep_is_due.clear()
            try:
                await self._sweep()
            except (StoreUnavailable, SetupError) as error:
                log.debug("%s", error)
            with suppress(TimeoutError):
                async with asyncio.timeout(_SWEEP_EVERY):
                    await self._sweep_is_due.wait()

    async def close(self) -> None:
        await asyncio.gather(*self._writing)
        self._reads.close()
        self._writes.close()
        await self._backend.close()

    async def _sweep(self) -> None:
        has_more = True
        while has_more:
            sweep = await self._backend.sweep(time.time() - self._lifetime, self._max_bytes)
            self._on_sweep(sweep)
            has_more = sweep.has_more

    def _warn(self, reason: object) -> None:
        if time.monotonic() - self._warned_at >= _SECONDS_BETWEEN_WARNINGS:
            self._warned_at = time.monotonic()
            log.warning("warning: reasoning is not remembered while the store is unavailable (%s)", reason)


class _Guard:
    """Stands between requests and one kind of operation. `probe` is one of that kind that does nothing."""

    def __init__(self, probe: Callable[[], Awaitable[object]], warn: Callable[[object], None]) -> None:
        self._probe = probe
        self._warn = warn
        self._probing: asyncio.Task[None] | None = None  # while the store is stalled
        self.is_failing = False

    async def ask(self, operation: Callable[[], Awaitable[T]]) -> T | None:
        """The operation's result, or None if it fails, takes too long or is not tried."""
        if self._probing:
            return None
        try:
            async with asyncio.timeout(_PATIENCE):
                result = await operation()
        except TimeoutError:
            self._fail(f"no answer in {_PATIENCE:g} s")
            if not self._probing:
                self._probing = asyncio.create_task(self._probe_until_quick())
        except StoreUnavailable as error:  # This cost no wait, so the next request may try again.
            self._fail(error.reason)
        except SetupError as error:
            self._fail(error)
        else:
            self.is_failing = False
            return result
        return None

    def close(self) -> None:
        if self._probing:
            self._probing.cancel()

    def _fail(self, reason: object) -> None:
        if not self.is_failing:
            self._warn(reason)
        self.is_failing = True

    async def _probe_until_quick(self) -> None:
        """It needs no pause, since it goes on only while each probe is slow."""
        seconds = math.inf
        while seconds > _PATIENCE:
            started = time.monotonic()
            with suppress(StoreUnavailable, SetupError):
                await self._probe()
            seconds = time.monotonic() - started
        self._probing = None
