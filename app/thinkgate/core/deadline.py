"""Limits the CPU time of work that a client can make long, such as rendering.

Nothing can interrupt a thread, so such work has to call `check_time` often. Outside `within`, that call does nothing.
This module stands apart from `limits.py` so that pure code can call it without importing asyncio.
"""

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
    # The earliest moment at which that CPU time can be reached, by the wall clock, which is five times cheaper to read.
    not_before = math.inf


_deadline = _Deadline()


def within(seconds: float, work: Callable[[], T]) -> T:
    """Gives the work's result, or raises OutOfTime."""
    _deadline.cpu_time = thread_time() + seconds
    _deadline.not_before = monotonic() + seconds
    try:
        return work()
    finally:
        _deadline.not_before = math.inf


def within_wall_time(seconds: float, work: Callable[[], T]) -> T:
    """As `within`, by the wall clock. That spares a system call, and is what others wait for on the event loop."""
    _deadline.cpu_time = 0
    _deadline.not_before = monotonic() + seconds
    try:
        return work()
    finally:
        _deadline.not_before = math.inf


def check_time() -> None:
    """Raises OutOfTime if this thread's work has used up its time."""
    if monotonic() > _deadline.not_before:
        left = _deadline.cpu_time - thread_time()
        if left <= 0:
            raise OutOfTime
        _deadline.not_before = monotonic() + left
