"""Reads the metadata at the start of a GGUF file, and stops before its tensors.

The layout is little-endian: `GGUF`, a 32-bit version, 64-bit counts of the tensors and of the entries, and then the
entries. Each is a key, a 32-bit type and a value. A string is a 64-bit length and UTF-8. An array is its items' type, a
64-bit count and the items. The `gguf` package would do this too, but it needs numpy and a file on the disk, and takes
many seconds over a vocabulary.
"""

import struct
from typing import Any, BinaryIO

from ..core.errors import SetupError

MAX_METADATA = 256 * 2**20  # bytes; the largest vocabularies take under a tenth of this
_VERSIONS = (2, 3)
_UINT32, _STRING, _ARRAY, _UINT64 = 4, 8, 9, 10
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_MAX_DEPTH = 8


def read_metadata(file: BinaryIO, origin: str) -> dict[str, Any]:
    if file.read(4) != b"GGUF":
        raise SetupError(f"{origin} is not a GGUF file: it does not start with the letters GGUF")
    return _MetadataReader(file, origin).entries()


class _MetadataReader:
    """Reads forward only, so that the file may be a download. No length is trusted beyond MAX_METADATA."""

    def __init__(self, file: BinaryIO, origin: str) -> None:
        self._file, self._origin, self._left = file, origin, MAX_METADATA

    def entries(self) -> dict[str, Any]:
        if (version := self._number(_UINT32)) not in _VERSIONS:
            raise SetupError(f"{self._origin} has GGUF version {version}; only little-endian versions 2 and 3 are read")
        self._number(_UINT64)  # the count of tensors
        return {self._string(): self._value(self._number(_UINT32), 0) for _ in range(self._count())}

    def _value(self, kind: int, depth: int) -> Any:
        if kind == _STRING:
            return self._string()
        if kind != _ARRAY:
            return self._number(kind)
        if depth == _MAX_DEPTH:
            raise self._damaged("its arrays are nested too deeply")
        kind, count = self._number(_UINT32), self._count()
        if kind == _STRING:
            return [self._string() for _ in range(count)]
        if kind == _ARRAY:
            return [self._value(kind, depth + 1) for _ in range(count)]
        return self._numbers(kind, count)

    def _string(self) -> str:
        # Some vocabularies hold tokens that are not whole characters.
        return self._bytes(int.from_bytes(self._bytes(8), "little")).decode(errors="replace")

    def _count(self) -> int:
        count: int = self._number(_UINT64)
        if count > self._left // 8:
            raise self._damaged(f"it claims to hold {count} values")
        return count

    def _number(self, kind: int) -> Any:
        return self._numbers(kind, 1)[0]

    def _numbers(self, kind: int, count: int) -> list[Any]:
        if kind not in _NUMBERS:
            raise self._damaged(f"it has a value of the unknown type {kind}")
        layout = f"<{count}{_NUMBERS[kind]}"
        return list(struct.unpack(layout, self._bytes(struct.calcsize(layout))))

    def _bytes(self, size: int) -> bytes:
        self._left -= size
        if self._left < 0:
            raise self._damaged(f"its metadata claims to be over {MAX_METADATA // 2**20} MB")
        data = self._file.read(size)
        if len(data) < size:
            raise SetupError(f"{self._origin} is truncated: it ends inside its GGUF metadata")
        return data

    def _damaged(self, sign: str) -> SetupError:
        return SetupError(f"{self._origin} is a damaged GGUF file: {sign}")
