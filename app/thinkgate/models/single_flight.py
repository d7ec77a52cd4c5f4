"""Lets requests that need the same slow answer share one attempt at it."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class SingleFlight(Generic[T]):
    """At most one running attempt. A caller that arrives meanwhile waits for that one's result, or its error."""

    def __init__(self) -> None:
        self._task: asyncio.Task[T] | None = None

    async def run(self, attempt: Callable[[], Coroutine[Any, Any, T]]) -> T:
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(attempt())
            self._task.add_done_callback(lambda task: task.cancelled() or task.exception())  # all its callers may leave
        return await asyncio.shield(self._task)

    def cancel(self) -> None:
        if self._task:
            self._task.cancel()
