"""Finds a page of a response's input items without reading the others.

A chain can be walked only from its end, and an item's id in a listing depends on the items before it. So the first page
reads the whole conversation, and leaves an index for the pages that follow. A stored response never changes, so an
index is never out of date. It holds ids only, and none of the conversation's text.
"""

from msgspec import Raw, Struct
from msgspec.json import decode

from ..core.deadline import check_time

_MOST_BYTES = 16 * 2**20  # of all indexes; the newest stays even if it alone is larger
_ENTRY_SIZE = 300  # about what an entry takes besides its id, in bytes


class _ResponseOutline(Struct):
    """All that an index needs of a response."""

    output: list[Raw]


class _ItemOutline(Struct):
    """All that an index needs of an item."""

    id: object = None


class InputIndex:
    """The id and the node's key of each input item of one response.

    An item with no id of its own, or a repeated one, is named after its key.
    """

    def __init__(self, document: bytes, chain: list[tuple[str, bytes]]) -> None:
        outputs = len(decode(document, type=_ResponseOutline).output)
        inputs = chain[: len(chain) - outputs]  # A stored conversation ends with the response's output.
        self.size = _ENTRY_SIZE
        self._entries: list[tuple[str, str]] = []
        self._places: dict[str, int] = {}  # of each id in the entries
        for key, body in inputs:
            check_time()
            item_id = decode(body, type=_ItemOutline).id
            if not isinstance(item_id, str) or item_id in self._places:
                item_id = f"item_{key}"
            self._places[item_id] = len(self._entries)
            self._entries.append((item_id, key))
            self.size += len(item_id) + _ENTRY_SIZE

    def __contains__(self, item_id: str) -> bool:
        return item_id in self._places

    def page(self, after: str | None, count: int, *, is_ascending: bool) -> list[tuple[str, str]]:
        """The ids and keys of up to `count` items that follow the item `after` in that order."""
        if is_ascending:
            start = 0
            if after is not None:
                start = self._places[after] + 1
            return self._entries[start : start + count]
        end = len(self._entries)
        if after is not None:
            end = self._places[after]
        return self._entries[max(end - count, 0) : end][::-1]


class InputIndexes:
    """The indexes that one process has used last, by their responses' ids."""

    def __init__(self) -> None:
        self._indexes: dict[str, InputIndex] = {}  # the least recently used first
        self._size = 0

    def get(self, response_id: str) -> InputIndex | None:
        index = self._indexes.pop(response_id, None)
        if index is not None:
            self._indexes[response_id] = index
        return index

    def add(self, response_id: str, index: InputIndex) -> None:
        if response_id in self._indexes:
            return
        self._indexes[response_id] = index
        self._size += index.size
        while self._size > _MOST_BYTES and len(self._indexes) > 1:
            oldest = next(iter(self._indexes))
            self._size -= self._indexes.pop(oldest).size
