"""Limits the CPU time of work that a client can make long, such as rendering. That work calls `check_time` often."""

import math
import threading
from collections.abc import Callable
from time import monotonic, thread_time
from typing import TypeVar

T = TypeVar("T")


class OutOfTime(BaseException):
    """The work has used up its time. Like a cancellation, it passes the handlers that catch a template's errors."""


class _Deadline(threading.local):
    """One thread's deadline."""

    cpu_time = math.inf
    not_before = math.inf  # on the wall clock, which is five times cheaper to read


_deadline = _Deadline()


def within(seconds: float, work: Callable[[], T]) -> T:
    """Gives the work's result, or raises OutOfTime."""
    _deadline.cpu_time, _deadline.not_before = thread_time() + seconds, monotonic() + seconds
    try:
        return work()
    finally:
        _deadline.not_before = math.inf


def check_time() -> None:
    if monotonic() > _deadline.not_before:
        if (left := _deadline.cpu_time - thread_time()) <= 0:
            raise OutOfTime
        _deadline.not_before = monotonic() + left
