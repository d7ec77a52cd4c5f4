"""Call ids, in the form that a model's template needs."""

import hashlib
import re
import secrets
from collections.abc import Iterable

from .description import Format

_NINE = re.compile(r"[A-Za-z0-9]{9}")
_INDEXED = re.compile(r".*:([0-9]{1,9})")


def new_id(format: Format, name: str, index: int) -> str:
    return native_id(format, f"call_{secrets.token_hex(12)}", name, index)


def native_id(format: Format, call_id: str, name: str, index: int) -> str:
    """The id in the format's own style. It is the same for the same call, so that past turns render the same bytes."""
    if format.ids == "indexed":
        return f"functions.{name}:{index}"
    if format.ids == "nine" and not _NINE.fullmatch(call_id):
        return hashlib.sha256(call_id.encode()).hexdigest()[:9]
    return call_id


def next_index(past_ids: Iterable[str]) -> int:
    """An index that no past call has, even if the client has dropped some of them."""
    ids = list(past_ids)
    return max([len(ids), *(int(match[1]) + 1 for match in map(_INDEXED.fullmatch, ids) if match)])
