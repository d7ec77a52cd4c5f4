"""Keeps the work on a large request off the event loop, where it would hold up other streams."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")
_LARGE = 50_000  # bytes; below this, the work costs little more than handing it to a thread


async def off_loop_if_large(size: int, work: Callable[[], T]) -> T:
    return await asyncio.to_thread(work) if size > _LARGE else work()
