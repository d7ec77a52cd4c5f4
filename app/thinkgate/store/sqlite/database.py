"""One SQLite file. Each operation is one transaction, in a thread, so the event loop never waits for the disk."""

import asyncio
import os
import sqlite3
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from ..records import VERSION, StoreUnavailable, check_version

T = TypeVar("T")

_BUSY_SECONDS = 10  # for which another process's lock is waited for


def value_of(db: sqlite3.Connection, query: str, *values: object) -> Any:
    """The first column of a query's first row, or None if it has no row."""
    row = db.execute(query, values).fetchone()
    if row is None:
        return None
    return row[0]


class Database:
    """One file, which is opened at its first use. `schema` has the statement that makes each part of it.

    Reads and writes each have a connection and a thread, so a read never waits behind a write.
    """

    def __init__(self, path: Path, schema: Sequence[str], busy_seconds: float = _BUSY_SECONDS) -> None:
        self._path = path
        connect = partial(_open, path, schema, busy_seconds)
        self._reader = _Session(connect)
        self._writer = _Session(connect)
        self._has_deleted = True  # An earlier process may have.

    def exists(self) -> bool:
        return os.path.exists(self._path)  # noqa: PTH110 (Path.exists raises if the folder is closed to us)

    async def check(self) -> None:
        if not self._reader.is_open:
            await self.read(lambda db: None)

    async def read(self, work: Callable[[sqlite3.Connection], T]) -> T:
        return await self._reader.run("BEGIN", work)

    async def write(self, work: Callable[[sqlite3.Connection], T]) -> T:
        return await self._writer.run("BEGIN IMMEDIATE", work)

    async def write_singly(self, work: Callable[[sqlite3.Connection], T]) -> T:
        """As `write`, for work in which each statement may be a transaction of its own."""
        return await self._writer.run("", work)

    def note_deletion(self) -> None:
        self._has_deleted = True

    async def erase_deleted(self) -> None:
        """Empties the write-ahead log, which still holds deleted text. If it is in use, the next call tries again."""

        def checkpoint(db: sqlite3.Connection) -> None:
            was_busy = value_of(db, "PRAGMA wal_checkpoint(TRUNCATE)")
            self._has_deleted = bool(was_busy)

        if self._has_deleted:
            await self.write_singly(checkpoint)

    async def close(self) -> None:
        await self._reader.close()
        await self._writer.close()


class _Session:
    """A connection, and the one thread that uses it."""

    def __init__(self, connect: Callable[[], sqlite3.Connection]) -> None:
        self._connect = connect
        self._thread = ThreadPoolExecutor(1, "thinkgate-store")
        self._db: sqlite3.Connection | None = None

    @property
    def is_open(self) -> bool:
        return self._db is not None

    async def run(self, begin: str, work: Callable[[sqlite3.Connection], T]) -> T:
        """Does the work in a transaction, which the statement `begin` opens. With "", there is none."""

        def in_transaction() -> T:
            if self._db is None:
                self._db = self._connect()
            if not begin:
                return work(self._db)
            with self._db:
                self._db.execute(begin)
                return work(self._db)

        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, in_transaction)
        except (sqlite3.Error, OSError) as error:
            raise StoreUnavailable(getattr(error, "strerror", None) or error) from None

    async def close(self) -> None:
        def close() -> None:
            if self._db:
                self._db.close()
            self._db = None

        await asyncio.get_running_loop().run_in_executor(self._thread, close)
        self._thread.shutdown()


def _open(path: Path, schema: Sequence[str], busy_seconds: float) -> sqlite3.Connection:
    path.parent.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError):  # Closing a file that SQLite has open would drop its locks.
        path.touch(mode=0o600, exist_ok=False)  # It holds users' conversations.
    db = sqlite3.connect(path, timeout=busy_seconds, isolation_level=None)
    try:
        check_version(value_of(db, "PRAGMA user_version"), str(path))
        _use_wal(db, busy_seconds)
        db.execute("PRAGMA secure_delete = ON")  # Otherwise a deleted conversation stays readable in free pages.
        if _missing_parts(db, schema):
            with db:
                db.execute("BEGIN IMMEDIATE")
                for statement in _missing_parts(db, schema):  # Another worker may have made some meanwhile.
                    db.execute(statement)
                db.execute(f"PRAGMA user_version = {VERSION}")
    except BaseException:
        db.close()
        raise
    return db


def _missing_parts(db: sqlite3.Connection, schema: Sequence[str]) -> list[str]:
    """The statements for those tables, indexes and triggers that the file lacks."""
    present = {name for (name,) in db.execute("SELECT name FROM sqlite_master")}
    missing = []
    for statement in schema:
        _create, _kind, name, *_ = statement.split()
        if name not in present:
            missing.append(statement)
    return missing


def _use_wal(db: sqlite3.Connection, busy_seconds: float) -> None:
    """Switches to WAL, so that a commit survives a kill. The switch ignores the busy time-out, so it is retried."""
    deadline = time.monotonic() + busy_seconds
    while True:
        try:
            db.execute("PRAGMA journal_mode = WAL")
            break
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.02)
    db.execute("PRAGMA synchronous = NORMAL")
