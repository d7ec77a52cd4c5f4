"""Decompresses a gzipped body as it arrives, from a client or from an engine."""

import zlib
from collections.abc import Iterator

GZIP_NAMES = ("gzip", "x-gzip")  # as `Content-Encoding` may spell it

_WITH_GZIP_HEADER = zlib.MAX_WBITS | 16
_PIECE_SIZE = 2**18  # bytes; a few kilobytes can stand for many megabytes
_MOST_MEMBERS = 1000


class Gunzip:
    """One gzipped body, which may be several members in a row. It raises zlib.error if the body is not valid."""

    def __init__(self) -> None:
        self._member = zlib.decompressobj(_WITH_GZIP_HEADER)
        self._members = 1

    def feed(self, data: bytes) -> Iterator[bytes]:
        """What these bytes stand for, in pieces of a bounded size. A piece may be empty."""
        while True:
            if self._member.eof:
                if not data:
                    return
                self._begin_member()
            piece = self._member.decompress(data, _PIECE_SIZE)
            data = self._member.unused_data or self._member.unconsumed_tail
            yield piece
            if not (data or piece):
                return

    def finish(self) -> None:
        if not self._member.eof:
            raise zlib.error("it ends too soon")

    def _begin_member(self) -> None:
        self._members += 1
        if self._members > _MOST_MEMBERS:  # zlib copies all that follows each one
            raise zlib.error(f"it has more than {_MOST_MEMBERS} members")
        self._member = zlib.decompressobj(_WITH_GZIP_HEADER)
