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
from .reserve import DiskReserve

T = TypeVar("T")

_BUSY_SECONDS = 10  # for which another process's lock is waited for
_QUICK_PAUSES = (0.002, 0.005, 0.01, 0.03, 0.05)  # seconds
_SLOW_PAUSE = 0.5  # seconds
_NO_ROOM = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE, sqlite3.SQLITE_IOERR_SHMSIZE)  # A quota gives the second.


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

    def __init__(
        self, path: Path, schema: Sequence[str], reserve: DiskReserve, busy_seconds: float = _BUSY_SECONDS
    ) -> None:
        self._path = path
        self._reserve = reserve
        connect = partial(_open, path, schema, busy_seconds)
        self._reader = _Session(path, connect)
        self._writer = _Session(path, connect)
        self._has_deleted = True  # An earlier process may have.
        self._erasing: asyncio.Task[None] | None = None  # while the log cannot be emptied

    def exists(self) -> bool:
        return os.path.exists(self._path)  # noqa: PTH110 (Path.exists raises if the folder is closed to us)

    async def check(self) -> None:
        if not self._reader.is_open:
            await self.read(lambda db: None)

    async def try_writing(self, size: int) -> None:
        def write(db: sqlite3.Connection) -> None:
            db.execute("CREATE TABLE trial (filler BLOB)")
            db.execute("INSERT INTO trial VALUES (zeroblob(?))", (size,))
            db.execute("DROP TABLE trial")

        await self.write(write)

    async def read(self, work: Callable[[sqlite3.Connection], T]) -> T:
        return await self._reader.run(partial(_in_transaction, "BEGIN", work))

    async def write(self, work: Callable[[sqlite3.Connection], T]) -> T:
        return await self._writer.run(partial(_in_transaction, "BEGIN IMMEDIATE", work))

    async def write_singly(self, work: Callable[[sqlite3.Connection], T]) -> T:
        """As `write`, for work in which each statement may be a transaction of its own."""
        return await self._writer.run(work)

    async def remove(self, work: Callable[[sqlite3.Connection], T]) -> T:
        """As `write`, for work that removes records. That can be done on a full disk too."""
        transaction = partial(_in_transaction, "BEGIN IMMEDIATE", work)
        return await self._writer.run(partial(self._with_room, transaction))

    def note_deletion(self) -> None:
        self._has_deleted = True

    async def erase_deleted(self) -> None:
        """Empties the write-ahead log, which still holds deleted text.

        That cannot be done while anyone reads. The gateway's own reads end in a moment, so a few more tries follow.
        A backup may read for minutes, so after those the tries go on in the background.
        """
        if await self._try_erasing() or self._erasing:
            return
        for pause in _QUICK_PAUSES:
            await asyncio.sleep(pause)
            if await self._try_erasing():
                return
        if not self._erasing:
            self._erasing = asyncio.create_task(self._keep_erasing())

    async def close(self) -> None:
        if self._erasing:
            self._erasing.cancel()
        await self._reader.close()
        await self._writer.close()

    async def _keep_erasing(self) -> None:
        while self._has_deleted:
            await asyncio.sleep(_SLOW_PAUSE)
            await self._try_erasing()
        self._erasing = None

    async def _try_erasing(self) -> bool:
        """Says whether nothing is left to erase."""

        def erase(db: sqlite3.Connection) -> None:
            self._has_deleted = not self._with_room(_empty_log, db)

        if self._has_deleted:
            with suppress(StoreUnavailable):  # The deletion itself stands.
                await self._writer.run(erase)
        return not self._has_deleted

    def _with_room(self, work: Callable[[sqlite3.Connection], T], db: sqlite3.Connection) -> T:
        """If the disk has no room for the work, it is done again in the room of the reserve and of the log."""
        try:
            return work(db)
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode not in _NO_ROOM:
                raise
        with self._reserve.lent():
            with suppress(sqlite3.OperationalError):
                _empty_log(db)
            result = work(db)
            with suppress(sqlite3.OperationalError):
                _empty_log(db)  # The reserve needs that room back.
        return result


class _Session:
    """A connection, and the one thread that uses it."""

    def __init__(self, path: Path, connect: Callable[[], sqlite3.Connection]) -> None:
        self._path = path
        self._connect = connect
        self._thread = ThreadPoolExecutor(1, "thinkgate-store")
        self._db: sqlite3.Connection | None = None

    @property
    def is_open(self) -> bool:
        return self._db is not None

    async def run(self, work: Callable[[sqlite3.Connection], T]) -> T:
        def connected() -> T:
            if self._db is None:
                self._db = self._connect()
            return work(self._db)

        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, connected)
        except sqlite3.Error as error:
            raise StoreUnavailable(f"{self._path}: {error}") from None
        except OSError as error:
            raise StoreUnavailable(f"{error.filename or self._path}: {error.strerror}") from None

    async def close(self) -> None:
        def close() -> None:
            if self._db:
                self._db.close()
            self._db = None

        await asyncio.get_running_loop().run_in_executor(self._thread, close)
        self._thread.shutdown()


def _in_transaction(begin: str, work: Callable[[sqlite3.Connection], T], db: sqlite3.Connection) -> T:
    with db:
        db.execute(begin)
        return work(db)


def _empty_log(db: sqlite3.Connection) -> bool:
    """Says whether it could. It waits for no reader, since every write would wait with it."""
    busy_timeout = value_of(db, "PRAGMA busy_timeout")
    db.execute("PRAGMA busy_timeout = 0")
    try:
        was_busy = value_of(db, "PRAGMA wal_checkpoint(TRUNCATE)")
    finally:
        db.execute(f"PRAGMA busy_timeout = {busy_timeout}")
    return not was_busy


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
