"""Runs the work on a request where it cannot hold up other requests.

Work is tried in the first lane that takes its size. If it runs out of time there, it starts again in the next, so it
must have no side effects. Costly requests therefore wait only for one another, and few of them are in memory at once.
"""

import asyncio
import math
import signal
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from anyio import BrokenWorkerProcess, CapacityLimiter, fail_after, to_process
from anyio.lowlevel import RunVar

from .deadline import OutOfTime, within
from .errors import ApiError, too_costly

T = TypeVar("T")


class _Lane(NamedTuple):
    """A place for work of at most `size` bytes and `seconds` of CPU time."""

    size: float
    seconds: float
    threads: ThreadPoolExecutor | None


_LANES = (
    _Lane(50_000, 0.005, None),  # the event loop itself, since a thread would cost more than the work
    _Lane(2_000_000, 0.25, ThreadPoolExecutor(3, "thinkgate-quick")),
    _Lane(math.inf, 1, ThreadPoolExecutor(1, "thinkgate-large")),
    _Lane(math.inf, 10, ThreadPoolExecutor(1, "thinkgate-slow")),
)
_LIGHT_SIZE = 1_000_000


async def offload(size: int, work: Callable[[], T], *, is_light: bool = False) -> T:
    """`size` is that of the work's input, in bytes. Work that calls `check_time` throughout may give 0.

    Decoding `is_light`: it is several times cheaper than rendering, and a thread would hold the GIL through most of it.
    """
    size = 0 if is_light and size <= _LIGHT_SIZE else size
    for most, seconds, threads in _LANES:
        if size <= most:
            try:
                if threads is None:
                    return within(seconds, work)
                return await asyncio.get_running_loop().run_in_executor(threads, within, seconds, work)
            except OutOfTime:
                pass
    raise too_costly(f"Preparing this request takes more than {seconds:g} seconds. Send fewer messages or tools.")


# Runs work on a client's schema in a child process, which is killed if it takes too long or the client leaves.
#
# A schema is a program: a short one can take years, inside a regular expression that no thread could interrupt. Work
# first gets a quarter of a second, which is ample for real schemas. What needs more starts again in a queue of its own.

_QUICK_SECONDS, _QUICK_PROCESSES = 0.25, 3
_SLOW_SECONDS, _SECONDS_PER_MB, _MOST_SECONDS = 1.5, 10, 30
_WALL_SECONDS = 60  # for a system that has no timer of CPU time
_MEMORY = 2**30
_queues = RunVar[tuple[CapacityLimiter, CapacityLimiter]]("queues")


async def isolated(work: Callable[[], T], what: str, size: int = 0) -> T:
    """The result of work that can be pickled. If there is none, it raises a 400 that begins with `what`.

    `size` is about that of the work's input in bytes, which earns it more time.
    """
    if (queues := _queues.get(None)) is None:
        _queues.set(queues := (CapacityLimiter(_QUICK_PROCESSES), CapacityLimiter(1)))
    slow_seconds = min(_SLOW_SECONDS + _SECONDS_PER_MB * size / 2**20, _MOST_SECONDS)
    for queue, seconds in zip(queues, (_QUICK_SECONDS, slow_seconds), strict=True):
        async with queue:
            try:
                with fail_after(_WALL_SECONDS):
                    unqueued = CapacityLimiter(1)
                    outcome = await to_process.run_sync(_limited, work, seconds, cancellable=True, limiter=unqueued)
            except (BrokenWorkerProcess, TimeoutError):
                continue
            except OSError as error:
                message = f"{what} needs a process, which did not start: {error.strerror}."
                raise ApiError(503, message, code="out_of_resources") from None
        if isinstance(outcome, str):
            raise too_costly(f"{what} failed ({outcome}). Use a simpler schema.")
        return outcome[0]
    raise too_costly(f"{what} takes more than {slow_seconds:.1f} seconds. Use a simpler schema.")


def _limited(work: Callable[[], T], seconds: float) -> tuple[T] | str:
    """Runs in the child. It gives the result, or the name of an error, whose own words may hold a client's text."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # a terminal sends Ctrl+C here too, while replies are still finishing
    _set_limits(seconds)
    try:
        return (work(),)
    except BaseException as error:  # A panic in a library that is written in Rust is not an Exception.
        return type(error).__name__
    finally:
        _set_limits(0)


def _set_limits(seconds: float) -> None:
    """Has the system end this process after so much CPU time, even if the gateway is gone. 0 stops the timer."""
    if sys.platform != "win32":
        import resource

        signal.setitimer(signal.ITIMER_PROF, seconds)
        with suppress(ValueError, OSError):  # the limit may be lower already
            resource.setrlimit(resource.RLIMIT_AS, (_MEMORY, _MEMORY))


# Counts what the requests in flight hold, so that together they cannot exhaust the process's memory.

_LARGE = 4 * 2**20  # bytes
_VALUE_SIZE = 32  # what a decoded JSON value counts for, beside its text


@dataclass(slots=True)
class MemoryBudget:
    """The bytes that all requests may hold. Large ones share half, so that they cannot keep the others out."""

    size: int
    held: int = 0
    held_by_large: int = 0


class Claim:
    """One request's part of the budget. Only the event loop uses it."""

    def __init__(self, budget: MemoryBudget) -> None:
        self._budget = budget
        self._size = self._size_if_large = 0

    def expect(self, more: int) -> None:
        """Raises if so much more would not fit now. It holds nothing, so a client cannot reserve by announcing."""
        budget, size, half = self._budget, self._size + more, self._budget.size // 2
        if size > half:
            message = f"This request needs more than {half / 2**20:g} MB, which is half of limits.in_flight_mb."
            raise ApiError(413, message, code="request_too_large")
        if budget.held + more > budget.size or (
            size > _LARGE and budget.held_by_large - self._size_if_large + size > half
        ):
            message = "The gateway holds as many requests as fit in its memory (limits.in_flight_mb). Try again soon."
            raise ApiError(429, message, code="rate_limit_exceeded")

    def add(self, size: int, values: int = 0) -> None:
        """Holds more bytes and JSON values, or raises."""
        self.expect(more := size + values * _VALUE_SIZE)
        self._size += more
        self._budget.held += more
        if self._size > _LARGE:
            self._budget.held_by_large += self._size - self._size_if_large
            self._size_if_large = self._size

    def release(self) -> None:
        self._budget.held -= self._size
        self._budget.held_by_large -= self._size_if_large
        self._size = self._size_if_large = 0
