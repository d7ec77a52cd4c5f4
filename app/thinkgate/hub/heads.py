"""The head of a file is as much of its start as a reader took. The hub's client knows only whole files."""

import io
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from huggingface_hub import constants


class Download(io.RawIOBase):
    """A response's body as a file, which remembers all that has arrived."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self.received = bytearray()
        self._chunks, self._position = chunks, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if self._position == len(self.received):
            self.received += next(self._chunks, b"")
        data = self.received[self._position : self._position + len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


class SavedHeads:
    """The heads of one revision's files, in the part of Hugging Face's cache that is meant for other libraries."""

    def __init__(self, name: str, revision: str | None) -> None:
        self._folder = Path(constants.HF_ASSETS_CACHE, "thinkgate", quote(f"{name}@{revision or 'main'}", safe="@"))

    def find(self, commit: str | None) -> dict[str, Path]:
        """Each file's head at a commit, or its newest head if the commit is not known."""
        heads = {}
        for path in sorted(self._folder.glob("*.head"), key=os.path.getmtime):
            saved_commit, _, name = unquote(path.stem).partition("/")
            if commit in (None, saved_commit):
                heads[name] = path
        return heads

    def save(self, commit: str, name: str, head: bytearray) -> None:
        path = self._folder / (quote(f"{commit}/{name}", safe="") + ".head")
        unfinished = path.with_suffix(f".{os.urandom(4).hex()}")  # another worker may be saving or reading it too
        self._folder.mkdir(parents=True, exist_ok=True)
        unfinished.write_bytes(head)
        unfinished.replace(path)
