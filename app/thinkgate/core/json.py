"""JSON that the gateway passes on without giving it a type, such as a client's schemas, and the limits on it."""

import gc
from typing import Any

from .errors import too_costly

Json = dict[str, Any]
MAX_NESTING = 100  # templates and schema checks recurse over a client's JSON
MAX_VALUES = 500_000  # no other thread runs while they are decoded, and each takes up to 30 times its text
_WINDOW = 2**20


def count_values(document: Json) -> int | None:
    """How many values a document holds, or None if it is nested too deep."""
    level, count = gc.get_referents(document), 0  # the members of lists and dicts, found with no loop in Python
    for _ in range(MAX_NESTING):
        count += len(level)
        if not (level := gc.get_referents(*level)):
            return count
    return None


def check_size(data: bytes, what: str, marks: tuple[bytes, ...] = (b",", b"[", b"{")) -> None:
    """Refuses JSON text with too many values, before it is decoded. It counts the `marks` outside its strings."""
    if len(data) <= _WINDOW or sum(map(data.count, marks)) <= MAX_VALUES:
        return
    data, count, in_string = data.replace(b"\\\\", b"").replace(b'\\"', b""), 0, False
    for start in range(0, len(data), _WINDOW):
        pieces = data[start : start + _WINDOW].split(b'"')
        count += sum(map(b"".join(pieces[in_string::2]).count, marks))
        in_string ^= len(pieces) % 2 == 0
        if count > MAX_VALUES:
            raise too_costly(f"{what} may hold at most {MAX_VALUES:,} JSON values.")
