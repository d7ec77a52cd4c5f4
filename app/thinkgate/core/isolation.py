"""Runs work on a client's schema in a child process. docs/limits.md gives the figures.

A schema is a program: a short one can take years, inside a regular expression that no thread could interrupt. So this
work runs in a child process, which ends it if it takes too long, and which is killed if the client leaves.

The work waits in one of three lanes:

- Small work starts in the quick lane, and gets a moment that is ample for real schemas.
- If that is not enough, it starts again in the slow lane. So it must have no side effects.
- Large work has a lane of its own, where it gets all of its time at once.

No owner may fill a lane. However much one of them sends, a process is left for the others.
"""

import signal
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from enum import Enum
from typing import NamedTuple, TypeVar
from weakref import WeakValueDictionary

from anyio import BrokenWorkerProcess, CapacityLimiter, move_on_after, to_process
from anyio.lowlevel import RunVar

from .context import cache_scope
from .deadline import OutOfTime
from .errors import ApiError, too_costly

T = TypeVar("T")

_MB = 2**20
_LARGE_SIZE = 64 * 1024  # bytes
_CHILD_MEMORY = 1024 * _MB

# These are CPU time.
_QUICK_SECONDS = 0.25
_SLOW_SECONDS = 1.5
_SECONDS_PER_MB = 10  # on top of either
_MOST_SECONDS = 30
_GRACE_SECONDS = 0.25  # from the interruption of the work until its process is killed

# These are by the wall clock.
_START_SECONDS = 2.5  # for a process to start
_LONGEST_WAIT = 60
_WAIT_FACTORS = (1, 2, 4, 8)  # Each is one try of a process that does not answer.


class _ProcessLane:
    """A queue for so many processes, of which each owner may use only its `share`."""

    def __init__(self, processes: int, share: int) -> None:
        self._processes = CapacityLimiter(processes)
        self._share = share
        self._shares = WeakValueDictionary[str, CapacityLimiter]()  # of the owners that have work here

    @asynccontextmanager
    async def place(self) -> AsyncIterator[None]:
        """Waits for a place. An owner's further work waits behind its own, and so never in front of another's."""
        share = self._shares.setdefault(cache_scope(), CapacityLimiter(self._share))
        async with share, self._processes:
            yield


class _ProcessLanes(NamedTuple):
    """The three lanes of one event loop."""

    quick: _ProcessLane
    slow: _ProcessLane
    large: _ProcessLane


_lanes = RunVar[_ProcessLanes]("lanes")  # for each event loop


class _NoResult(Enum):
    """Stands where the work gave no result, since None may be one."""

    OUT_OF_TIME = "out of time"


class _Failure(NamedTuple):
    """An error in the child. Only its name comes back, since its message may hold a client's text."""

    error_name: str


async def isolated(work: Callable[[], T], what: str, size: int = 0) -> T:
    """The result of work that can be pickled. If there is none, this raises a 400 that begins with `what`.

    `size` is about that of the work's input in bytes, which earns it more time.
    """
    lanes = _running_lanes()
    earned_seconds = _SECONDS_PER_MB * size / _MB
    all_seconds = min(_SLOW_SECONDS + earned_seconds, _MOST_SECONDS)
    if size > _LARGE_SIZE:
        tries = [(lanes.large, all_seconds)]
    else:
        tries = [(lanes.quick, _QUICK_SECONDS + earned_seconds), (lanes.slow, all_seconds)]
    for lane, seconds in tries:
        try:
            async with lane.place():
                outcome = await _run_in_child(work, seconds)
        except OSError as error:
            message = f"{what} needs a process, which did not start: {error.strerror}."
            raise ApiError(503, message, code="out_of_resources") from None
        if isinstance(outcome, _Failure):
            raise too_costly(f"{what} failed ({outcome.error_name}). Use a simpler schema.")
        if not isinstance(outcome, _NoResult):
            return outcome
    raise too_costly(f"{what} takes more than {all_seconds:.1f} seconds. Use a simpler schema.")


def _running_lanes() -> _ProcessLanes:
    lanes = _lanes.get(None)
    if lanes is None:
        lanes = _ProcessLanes(
            quick=_ProcessLane(3, share=2), slow=_ProcessLane(2, share=1), large=_ProcessLane(2, share=1)
        )
        _lanes.set(lanes)
    return lanes


async def _run_in_child(work: Callable[[], T], seconds: float) -> T | _Failure | _NoResult:
    """Gives the work so much CPU time.

    A process that is silent for much longer than that may have been stopped, so it is killed and another is tried.
    The machine may also just be busy, so each wait is longer than the last.
    Where the system has no timer of CPU time, these waits are the only limit.
    """
    first_wait = _START_SECONDS + 2 * seconds
    for factor in _WAIT_FACTORS:
        unqueued = CapacityLimiter(1)  # Time in a queue must not count as silence, so anyio is given none to keep.
        with move_on_after(min(first_wait * factor, _LONGEST_WAIT)):
            try:
                return await to_process.run_sync(_run_limited, work, seconds, cancellable=True, limiter=unqueued)
            except BrokenWorkerProcess:
                break
    return _NoResult.OUT_OF_TIME


def _run_limited(work: Callable[[], T], seconds: float) -> T | _Failure | _NoResult:
    """Runs in the child."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # A terminal sends Ctrl+C here too, while replies are still finishing.
    is_interrupted = False

    def interrupt(*_: object) -> None:
        nonlocal is_interrupted
        is_interrupted = True
        raise OutOfTime

    outcome: T | _Failure
    try:
        try:
            _set_limits(seconds, interrupt)
            outcome = work()
        finally:
            _stop_timers()
    except BaseException as error:  # A panic in a library that is written in Rust is not an Exception.
        outcome = _Failure(type(error).__name__)
    if is_interrupted:  # A library may have caught the interruption, and so even a result is not to be trusted.
        _stop_timers()  # It may also have come just as they were being stopped.
        return _NoResult.OUT_OF_TIME
    return outcome


def _set_limits(seconds: float, interrupt: Callable[..., None]) -> None:
    """Limits this process's memory and CPU time.

    The first timer interrupts the work, which keeps the process: a new one costs more than most work does.
    Native code may not notice that. So the second timer has the system end the process, even if the gateway is gone.
    """
    if sys.platform != "win32":
        import resource

        with suppress(ValueError, OSError):  # The limit may be lower already.
            resource.setrlimit(resource.RLIMIT_AS, (_CHILD_MEMORY, _CHILD_MEMORY))
        signal.signal(signal.SIGVTALRM, interrupt)
        signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
        signal.setitimer(signal.ITIMER_PROF, seconds + _GRACE_SECONDS)


def _stop_timers() -> None:
    if sys.platform != "win32":
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.setitimer(signal.ITIMER_PROF, 0)
