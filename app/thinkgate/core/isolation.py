"""Runs work on a client's schema in a child process, which is killed if it takes too long or the client leaves.

A schema is a program: a short one can take years, inside a regular expression that no thread could interrupt. Work
first gets a quarter of a second, which is ample for real schemas. What needs more starts again in a queue of its own.
"""

import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from anyio import BrokenWorkerProcess, CapacityLimiter, fail_after, to_process
from anyio.lowlevel import RunVar

from .errors import ApiError, too_costly

T = TypeVar("T")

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
    except Exception as error:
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
