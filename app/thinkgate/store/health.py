"""Whether the store works, and what the operator is told when it does not.

A store that can be read may still refuse to be written: its disk is full, or its Redis is. So after a write has failed,
the store counts as down until a write succeeds. Meanwhile new responses are refused, so that write cannot be left to a
client. The probe makes one of its own, which it takes back.
"""

import asyncio
import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

from ..core.errors import SetupError
from .records import StoreBackend, StoreUnavailable

log = logging.getLogger("thinkgate")

_PATIENCE = 2.0  # seconds that a caller waits for a probe
_TRIAL_SIZE = 256 * 1024  # bytes. A disk that is full often still takes a few bytes.
_SECONDS_BETWEEN_WARNINGS = 60.0


class StoreHealth:
    """Follows the failures of one backend, and probes it on demand."""

    def __init__(self, backend: StoreBackend | None) -> None:
        self.has_failed_to_write = False
        self._backend = backend
        self._has_written = False
        self._probing: asyncio.Task[str] | None = None  # Callers share a probe, so a stalled store gets only one.
        self._warned_at = -math.inf

    async def trouble(self) -> str:
        """Why the store does not work, or "" if it does."""
        if self._backend is None:
            return ""
        if self._probing is None or self._probing.done():
            self._probing = asyncio.create_task(self._probe(self._backend))
        probing = self._probing
        await asyncio.wait([probing], timeout=_PATIENCE)
        if probing.done() and not probing.cancelled():
            return probing.result()
        return f"{self._backend.place}: no answer in {_PATIENCE:g} s"

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Around any use of the store. It logs a failure's reason, which a client is not told."""
        try:
            yield
        except StoreUnavailable as error:
            self.warn(error.reason)
            raise

    @contextmanager
    def watching_a_write(self) -> Iterator[None]:
        try:
            with self.watching():
                yield
        except StoreUnavailable:
            self.has_failed_to_write = True
            raise

    def warn(self, reason: str) -> None:
        if time.monotonic() - self._warned_at >= _SECONDS_BETWEEN_WARNINGS:
            self._warned_at = time.monotonic()
            log.warning("warning: the store is unavailable: %s", reason)

    def close(self) -> None:
        if self._probing:
            self._probing.cancel()

    async def _probe(self, backend: StoreBackend) -> str:
        try:
            await backend.check()
            if self.has_failed_to_write:
                await backend.try_writing(_TRIAL_SIZE)
                self.has_failed_to_write = False
            elif self._has_written:
                await backend.former_owners()  # a short read
            else:
                await backend.try_writing(0)
                self._has_written = True
        except StoreUnavailable as error:
            return error.reason
        except SetupError as error:
            return str(error)
        return ""
