"""Room on the disk that is kept for deletions.

SQLite writes every change to a log first, so on a full disk it cannot even delete. The reserve is a file of zeros,
which is given up for as long as a deletion needs its room. All workers share it.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_SIZE = 8 * 2**20  # bytes; twice what SQLite lets its log grow to
_PIECE = 64 * 1024


class DiskReserve:
    """The file that holds the room. Its methods wait for the disk, so they belong in a thread."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._is_kept = False  # by this process

    def keep(self) -> None:
        """Makes the file, or as much of it as there is room for."""
        self._is_kept = True
        with suppress(OSError), os.fdopen(os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            size = file.seek(0, os.SEEK_END)
            for _ in range(size, _SIZE, _PIECE):
                file.write(bytes(_PIECE))

    @contextmanager
    def lent(self) -> Iterator[None]:
        self._remove()
        try:
            yield
        finally:
            self.keep()

    def close(self) -> None:
        """A gateway that has stopped holds no room. One that goes on makes the file again at its next sweep."""
        if self._is_kept:
            self._remove()

    def _remove(self) -> None:
        with suppress(OSError):
            self._path.unlink()
