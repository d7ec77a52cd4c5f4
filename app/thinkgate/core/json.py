"""JSON that the gateway passes on without giving it a type, such as a client's schemas, and the limits on it.

These functions may meet a body of many megabytes, so none has a loop in Python that runs for each value or byte.
"""

import gc
import sys
from typing import Any

from .errors import too_costly

Json = dict[str, Any]
MAX_NESTING = 100  # Templates and schema checks recurse over a client's JSON.
MAX_VALUES = 500_000  # No other thread runs while they are decoded, and each takes up to 30 times its text.
VALUE_SIZE = 32  # bytes that a decoded JSON value counts for, beside its text
_WINDOW = 2**20  # bytes that are searched at a time


def count_values(document: Json) -> int | None:
    """How many values a document holds, or None if it is nested too deep."""
    level = gc.get_referents(document)  # This gives the members of lists and dicts.
    count = 0
    for _ in range(MAX_NESTING):
        count += len(level)
        level = gc.get_referents(*level)
        if not level:
            return count
    return None


def size_in_memory(document: Json) -> int:
    """The bytes that a document's values take once decoded. `count_values` must have found it not too deep."""
    size = 0
    level = gc.get_referents(document)
    while level:
        size += sum(map(sys.getsizeof, level))
        level = gc.get_referents(*level)
    return size


def check_size(data: bytes, what: str, marks: tuple[bytes, ...] = (b",", b"[", b"{")) -> None:
    """Refuses JSON text with too many values, before it is decoded. It counts the `marks` outside its strings."""
    if len(data) <= _WINDOW or _count_marks(data, marks) <= MAX_VALUES:
        return
    # With no escaped backslash or quote left, every quote begins or ends a string.
    data = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    count = 0
    quotes = 0  # before this window
    for start in range(0, len(data), _WINDOW):
        pieces = data[start : start + _WINDOW].split(b'"')
        outside_strings = b"".join(pieces[quotes % 2 :: 2])
        count += _count_marks(outside_strings, marks)
        quotes += len(pieces) - 1
        if count > MAX_VALUES:
            raise too_costly(f"{what} may hold at most {MAX_VALUES:,} JSON values.")


def _count_marks(data: bytes, marks: tuple[bytes, ...]) -> int:
    return sum(data.count(mark) for mark in marks)
