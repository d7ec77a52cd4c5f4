"""Counts what the requests in flight hold, so that together they cannot exhaust the process's memory."""

from dataclasses import dataclass

from .errors import ApiError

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
