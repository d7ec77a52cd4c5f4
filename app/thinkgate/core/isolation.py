"""Runs work on a client's schema in a child process. docs/limits.md gives the figures.

A schema is a program: a short one can take years, inside a regular expression that no thread could interrupt. So this
work runs in a child process, which is killed if it takes too long or the client leaves. It first gets a moment that is
ample for real schemas, and else starts again in a slower queue. So it must have no side effects.
"""

import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple, TypeVar

from anyio import BrokenWorkerProcess, CapacityLimiter, fail_after, to_process
from anyio.lowlevel import RunVar

from .errors import ApiError, too_costly

T = TypeVar("T")

_MB = 2**20

# The child processes. All seconds but the last are CPU time.
_QUICK_PROCESSES = 3
_QUICK_SECONDS = 0.25
_SLOW_SECONDS = 1.5
_SECONDS_PER_MB = 10
_MOST_SECONDS = 30
_WALL_SECONDS = 60  # for a system that has no timer of CPU time
_CHILD_MEMORY = 1024 * _MB
_queues = RunVar[tuple[CapacityLimiter, CapacityLimiter]]("queues")  # the quick and the slow, for each event loop


async def isolated(work: Callable[[], T], what: str, size: int = 0) -> T:
    """The result of work that can be pickled. If there is none, this raises a 400 that begins with `what`.

    `size` is about that of the work's input in bytes, which earns it more time.
    """
    quick_queue, slow_queue = _process_queues()
    slow_seconds = min(_SLOW_SECONDS + _SECONDS_PER_MB * size / _MB, _MOST_SECONDS)
    for queue, seconds in ((quick_queue, _QUICK_SECONDS), (slow_queue, slow_seconds)):
        async with queue:
            # The wait in the queue must not count against the wall clock's limit, so anyio is given no queue to keep.
            unqueued = CapacityLimiter(1)
            try:
                with fail_after(_WALL_SECONDS):
                    outcome = await to_process.run_sync(_run_limited, work, seconds, cancellable=True, limiter=unqueued)
            except (BrokenWorkerProcess, TimeoutError):
                continue
            except OSError as error:
                message = f"{what} needs a process, which did not start: {error.strerror}."
                raise ApiError(503, message, code="out_of_resources") from None
        if isinstance(outcome, _Failure):
            raise too_costly(f"{what} failed ({outcome.error_name}). Use a simpler schema.")
        return outcome
    raise too_costly(f"{what} takes more than {slow_seconds:.1f} seconds. Use a simpler schema.")


def _process_queues() -> tuple[CapacityLimiter, CapacityLimiter]:
    queues = _queues.get(None)
    if queues is None:
        queues = (CapacityLimiter(_QUICK_PROCESSES), CapacityLimiter(1))
        _queues.set(queues)
    return queues


class _Failure(NamedTuple):
    """An error in the child. Only its name comes back, since its message may hold a client's text."""

    error_name: str


def _run_limited(work: Callable[[], T], seconds: float) -> T | _Failure:
    """Runs in the child."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # A terminal sends Ctrl+C here too, while replies are still finishing.
    _set_limits(seconds)
    try:
        return work()
    except BaseException as error:  # A panic in a library that is written in Rust is not an Exception.
        return _Failure(type(error).__name__)
    finally:
        _set_limits(0)


def _set_limits(seconds: float) -> None:
    """Limits this process's memory, and has the system end it after so much CPU time, even if the gateway is gone.

    0 seconds stops the timer.
    """
    if sys.platform != "win32":
        import resource

        signal.setitimer(signal.ITIMER_PROF, seconds)
        with suppress(ValueError, OSError):  # The limit may be lower already.
            resource.setrlimit(resource.RLIMIT_AS, (_CHILD_MEMORY, _CHILD_MEMORY))
