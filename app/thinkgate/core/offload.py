"""Runs the work on a request where it cannot hold up other requests.

Work is tried in the first lane that takes its size. If it runs out of time there, it starts again in the next, so it
must have no side effects. Costly requests therefore wait only for one another, and few of them are in memory at once.
"""

import asyncio
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

from .deadline import OutOfTime, within
from .errors import too_costly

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
