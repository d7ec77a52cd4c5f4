"""Keeps one request from holding up the others, or from exhausting the process. docs/limits.md gives the figures.

There are two tools here, for two kinds of cost. Work on a client's schema is a third kind, which isolation.py bounds.

- `offload` runs the gateway's own work on a request, such as decoding and rendering. The work is tried in the first
  lane that takes its size. If it runs out of time there, it starts again in the next. Costly requests therefore wait
  only for one another, and few of them are in memory at once.
- A `Claim` counts the memory that a request holds, against one budget for the whole process.

Work that is given to `offload` may be abandoned and run again, so it must have no side effects.
"""

import asyncio
import math
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from anyio.lowlevel import RunVar

from .deadline import OutOfTime, within, within_wall_time
from .errors import ApiError, too_costly
from .json import VALUE_SIZE

T = TypeVar("T")

_MB = 2**20


class _Threads:
    """Threads that take new work only once the event loop has taken their last result.

    A busy loop would otherwise let results pile up, which no claim has counted yet.
    """

    def __init__(self, count: int, name: str) -> None:
        self._executor = ThreadPoolExecutor(count, name)
        self._turns = RunVar[asyncio.Semaphore](name)  # for each event loop
        self._count = count

    async def run(self, seconds: float, work: Callable[[], T]) -> T:
        turns = self._turns.get(None)
        if turns is None:
            turns = asyncio.Semaphore(self._count)
            self._turns.set(turns)
        async with turns:
            return await asyncio.get_running_loop().run_in_executor(self._executor, within, seconds, work)


class _Lane(NamedTuple):
    """A place for work of at most `size` bytes and `seconds`: of CPU time, if it has threads."""

    size: float
    seconds: float
    threads: _Threads | None


_LANES = (
    _Lane(50_000, 0.005, None),  # This is the event loop itself, since a thread would cost more than the work.
    _Lane(2_000_000, 0.25, _Threads(3, "thinkgate-quick")),
    _Lane(math.inf, 1, _Threads(1, "thinkgate-large")),
    _Lane(math.inf, 10, _Threads(1, "thinkgate-slow")),
)
_LIGHT_SIZE = 1_000_000  # bytes of light work that are still tried on the event loop

_LARGE_REQUEST = 4 * _MB
_OWNERS_SHARE = 0.75


async def offload(size: int, work: Callable[[], T], *, is_light: bool = False) -> T:
    """The work's result. If even the last lane is too short for it, this raises a 400.

    `size` is that of the work's input, in bytes. Work that calls `check_time` throughout may give 0.
    Decoding `is_light`: it is several times cheaper than rendering, and a thread would hold the GIL through most of it.
    """
    if is_light and size <= _LIGHT_SIZE:
        size = 0
    for max_size, seconds, threads in _LANES:
        if size > max_size:
            continue
        try:
            if threads is None:
                return within_wall_time(seconds, work)
            return await threads.run(seconds, work)
        except OutOfTime:
            continue
    raise too_costly(f"Preparing this request takes more than {seconds:g} seconds. Send fewer messages or tools.")


@dataclass(slots=True)
class MemoryBudget:
    """The bytes that all requests may hold.

    Large requests share half of it, and one of several owners gets three quarters, so neither can keep the others out.
    """

    size: int
    held: int = 0
    held_by_large: int = 0
    held_by_scope: Counter[str] = field(default_factory=Counter)


class Claim:
    """One request's part of the budget. `scope` is its owner's, if there are several. Only the event loop uses it."""

    def __init__(self, budget: MemoryBudget, scope: str = "") -> None:
        self._budget = budget
        self._scope = scope
        self._held = 0
        self._held_as_large = 0  # all that it holds once it is large, and else nothing

    def expect(self, more: int) -> None:
        """Raises if so much more would not fit now. It holds nothing, so a client cannot reserve by announcing."""
        budget = self._budget
        half = budget.size // 2
        size = self._held + more
        if size > half:
            message = f"This request needs more than {half / _MB:g} MB, which is half of limits.in_flight_mb."
            raise ApiError(413, message, code="request_too_large")
        fits = budget.held + more <= budget.size
        if fits and size > _LARGE_REQUEST:
            held_by_other_large = budget.held_by_large - self._held_as_large
            fits = held_by_other_large + size <= half
        if fits and self._scope:
            fits = budget.held_by_scope[self._scope] + more <= budget.size * _OWNERS_SHARE
        if not fits:
            message = "The gateway holds as many requests as fit in its memory (limits.in_flight_mb). Try again soon."
            raise ApiError(429, message, code="rate_limit_exceeded")

    def add(self, size: int, values: int = 0) -> None:
        """Holds more bytes and JSON values, or raises."""
        more = size + values * VALUE_SIZE
        self.expect(more)
        self._held += more
        self._budget.held += more
        self._budget.held_by_scope[self._scope] += more
        if self._held > _LARGE_REQUEST:
            self._budget.held_by_large += self._held - self._held_as_large
            self._held_as_large = self._held

    def release(self) -> None:
        """Gives back all that it holds."""
        self._budget.held -= self._held
        self._budget.held_by_scope[self._scope] -= self._held
        self._budget.held_by_large -= self._held_as_large
        self._held = 0
        self._held_as_large = 0
