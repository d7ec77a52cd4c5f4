"""Counts what the requests in flight hold, so that together they cannot exhaust the process's memory."""

from .errors import ApiError

_LARGE = 4 * 2**20  # bytes
_VALUE_SIZE = 32  # what a decoded JSON value counts for, beside its text


class MemoryBudget:
    """The bytes that all requests may hold. Large ones share half, so that they cannot keep the others out."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._held = self._held_by_large = 0

    def check(self, before: int, after: int) -> None:
        """Raises unless a request that holds `before` bytes may come to hold `after`."""
        half = self.size // 2
        if after > half:
            message = f"This request needs more than {half / 2**20:g} MB, which is half of limits.in_flight_mb."
            raise ApiError(413, message, code="request_too_large")
        growth_of_large = _if_large(after) - _if_large(before)
        if self._held + after - before > self.size or self._held_by_large + growth_of_large > half:
            message = "The gateway holds as many requests as fit in its memory (limits.in_flight_mb). Try again soon."
            raise ApiError(429, message, code="rate_limit_exceeded")

    def record(self, before: int, after: int) -> None:
        self._held += after - before
        self._held_by_large += _if_large(after) - _if_large(before)


class Claim:
    """One request's part of the budget. Only the event loop uses it."""

    def __init__(self, budget: MemoryBudget) -> None:
        self._budget, self._size = budget, 0

    def expect(self, size: int) -> None:
        """Raises if so much more would not fit now. It holds nothing, so a client cannot reserve by announcing."""
        self._budget.check(self._size, self._size + size)

    def add(self, size: int, values: int = 0) -> None:
        """Holds more bytes and JSON values, or raises."""
        after = self._size + size + values * _VALUE_SIZE
        self._budget.check(self._size, after)
        self._budget.record(self._size, after)
        self._size = after

    def release(self) -> None:
        self._budget.record(self._size, 0)
        self._size = 0


def _if_large(size: int) -> int:
    return size if size > _LARGE else 0
