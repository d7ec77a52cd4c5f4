"""One SQLite file, shared by all workers. Reads and writes each have a thread, so a read never waits behind a write."""

import asyncio
import sqlite3
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from .records import VERSION, check_version, unavailable

T = TypeVar("T")

_BUSY_SECONDS = 10


class Database:
    """The file, which is opened at its first use. `schema` has the statement that makes each table and index."""

    def __init__(self, path: Path, schema: Sequence[str]) -> None:
        self.path = path
        self._reader, self._writer = _Session(path, schema), _Session(path, schema)
        self._has_deleted = True  # as an earlier process may have

    async def check(self) -> None:
        if not self._reader.is_open:
            await self.read(lambda db: None)

    async def read(self, work: Callable[[sqlite3.Connection], T]) -> T:
        return await self._reader.run("BEGIN", work)

    async def write(self, work: Callable[[sqlite3.Connection], T]) -> T:
        return await self._writer.run("BEGIN IMMEDIATE", work)

    def note_deletion(self) -> None:
        self._has_deleted = True

    async def erase_deleted(self) -> None:
        """Empties the write-ahead log, which still holds deleted text. If it is in use, the next call tries again."""

        def checkpoint(db: sqlite3.Connection) -> None:
            self._has_deleted = bool(db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0])

        if self._has_deleted:
            await self._writer.run("", checkpoint)

    async def close(self) -> None:
        await self._reader.close()
        await self._writer.close()


class _Session:
    """A connection, and the one thread that uses it."""

    def __init__(self, path: Path, schema: Sequence[str]) -> None:
        self._path, self._schema = path, schema
        self._thread = ThreadPoolExecutor(1, "thinkgate-store")
        self._db: sqlite3.Connection | None = None

    @property
    def is_open(self) -> bool:
        return self._db is not None

    async def run(self, begin: str, work: Callable[[sqlite3.Connection], T]) -> T:
        def in_transaction() -> T:
            self._db = self._db or _open(self._path, self._schema)
            with self._db:
                self._db.execute(begin)
                return work(self._db)

        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, in_transaction)
        except (sqlite3.Error, OSError) as error:
            raise unavailable(getattr(error, "strerror", None) or error) from None

    async def close(self) -> None:
        def close() -> None:
            if self._db:
                self._db.close()
            self._db = None

        await asyncio.get_running_loop().run_in_executor(self._thread, close)
        self._thread.shutdown()


def _open(path: Path, schema: Sequence[str]) -> sqlite3.Connection:
    path.parent.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError):  # closing a file that SQLite has open would drop its locks
        path.touch(mode=0o600, exist_ok=False)  # it holds users' conversations
    db = sqlite3.connect(path, timeout=_BUSY_SECONDS, isolation_level=None)
    try:
        check_version(db.execute("PRAGMA user_version").fetchone()[0], str(path))
        _use_wal(db)
        db.execute("PRAGMA secure_delete = ON")  # or a deleted conversation stays readable in free pages
        if _missing_parts(db, schema):
            with db:
                db.execute("BEGIN IMMEDIATE")
                for statement in (*_missing_parts(db, schema), f"PRAGMA user_version = {VERSION}"):
                    db.execute(statement)
    except BaseException:
        db.close()
        raise
    return db


def _missing_parts(db: sqlite3.Connection, schema: Sequence[str]) -> list[str]:
    present = {name for (name,) in db.execute("SELECT name FROM sqlite_master")}
    return [statement for statement in schema if statement.split()[2] not in present]


def _use_wal(db: sqlite3.Connection) -> None:
    """Switches to WAL, so that a commit survives a kill. The switch ignores the busy time-out, so it is retried."""
    deadline = time.monotonic() + _BUSY_SECONDS
    while True:
        try:
            db.execute("PRAGMA journal_mode = WAL")
            break
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.02)
    db.execute("PRAGMA synchronous = NORMAL")
