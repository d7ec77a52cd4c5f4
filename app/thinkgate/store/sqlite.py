"""The default store, in SQLite. All workers share its files.

Responses, traces and thoughts each have a file, so that no kind delays another or counts against its size. Each
operation is one transaction, in a thread, so the event loop never waits for the disk. The tables are a stored format:
a table, an index or a trigger may be added, and is then made when an older file is opened.

When a file is too large, the owner who holds most loses its oldest record, so no owner can push out a smaller one.
The table `holdings` has each owner's share. It is counted anew if its number of records is not the file's, as in a
file that was written without it.
"""

import asyncio
import json
import os
import sqlite3
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from .records import VERSION, Node, SealedThought, StoreUnavailable, Sweep, TraceRecord, check_version, owner_of

T = TypeVar("T")

_BUSY_SECONDS = 10  # for which another process's lock is waited for
_THOUGHTS_BUSY_SECONDS = 1  # No request waits as long for a thought, and a shutdown should not either.
_BATCH = 100  # records that one sweep removes, so that no transaction is long
_HOLDINGS = "CREATE TABLE holdings (owner TEXT PRIMARY KEY, size INTEGER NOT NULL, records INTEGER NOT NULL)"


@dataclass(frozen=True, slots=True)
class _SweepQueries:
    """What a sweep has to ask about one kind of record."""

    expired: str  # the ids from before a given time
    newest: str  # one id
    oldest_of_owner: str  # one id
    count: str
    holdings: str  # each owner, its size and its number of records


# The SQL for responses.

_OWNER = "substr(id, 1, instr(id, ':') - 1)"
_ROW_SIZE = 250  # about what a node's keys and its entries in the indexes take, in bytes
_SCHEMA = (
    "CREATE TABLE nodes (key TEXT PRIMARY KEY, parent TEXT NOT NULL, item_id TEXT NOT NULL, body BLOB NOT NULL)",
    "CREATE INDEX nodes_by_parent ON nodes (parent)",
    "CREATE INDEX nodes_by_item ON nodes (item_id)",
    "CREATE TABLE responses (id TEXT PRIMARY KEY, head TEXT NOT NULL, created REAL NOT NULL, document BLOB NOT NULL)",
    "CREATE INDEX responses_by_head ON responses (head)",
    "CREATE INDEX responses_by_age ON responses (created)",
    f"CREATE INDEX responses_by_owner ON responses ({_OWNER}, created)",
    "CREATE TABLE former_owners (former TEXT PRIMARY KEY, owner TEXT NOT NULL)",
    _HOLDINGS,
)
_SWEEP = _SweepQueries(
    expired="SELECT id FROM responses WHERE created < ? ORDER BY created",
    newest="SELECT id FROM responses ORDER BY created DESC LIMIT 1",
    oldest_of_owner=f"SELECT id FROM responses WHERE {_OWNER} = ? ORDER BY created LIMIT 1",
    count="SELECT count(*) FROM responses",
    holdings=f"""
        WITH RECURSIVE held (owner, key) AS (
            SELECT {_OWNER}, head FROM responses UNION SELECT owner, parent FROM held JOIN nodes USING (key)
        ) SELECT owner, sum(size), sum(records) FROM (
            SELECT {_OWNER} AS owner, length(document) AS size, 1 AS records FROM responses
            UNION ALL SELECT owner, length(body) + {_ROW_SIZE}, 0 FROM held JOIN nodes USING (key)
        ) GROUP BY owner
    """,
)
_CHAIN = """
    WITH RECURSIVE chain (key, parent, depth) AS (
        SELECT key, parent, 0 FROM nodes WHERE key = ?
        UNION ALL SELECT nodes.key, nodes.parent, depth + 1 FROM nodes JOIN chain ON nodes.key = chain.parent
    ) SELECT key, body FROM chain JOIN nodes USING (key) ORDER BY depth DESC
"""
_IN_USE = "SELECT 1 FROM nodes WHERE parent = :key UNION ALL SELECT 1 FROM responses WHERE head = :key LIMIT 1"


# The SQL for traces.

_TRACE_SIZE = "length(summary) + length(document)"
_TRACES_SCHEMA = (
    "CREATE TABLE traces (key TEXT PRIMARY KEY, owner TEXT, request_id TEXT, reply_id TEXT, "
    "summary BLOB, document BLOB)",
    "CREATE INDEX traces_by_owner ON traces (owner, key)",
    "CREATE INDEX traces_by_request ON traces (request_id)",
    "CREATE INDEX traces_by_reply ON traces (reply_id)",
    "CREATE TABLE deleted_replies (reply_id TEXT PRIMARY KEY, deleted REAL NOT NULL)",
    "CREATE INDEX deleted_replies_by_age ON deleted_replies (deleted)",
    _HOLDINGS,
)
_TRACES_SWEEP = _SweepQueries(
    expired="SELECT key FROM traces WHERE key < ? ORDER BY key",
    newest="SELECT key FROM traces ORDER BY key DESC LIMIT 1",
    oldest_of_owner="SELECT key FROM traces WHERE owner = ? ORDER BY key LIMIT 1",
    count="SELECT count(*) FROM traces",
    holdings=f"SELECT owner, sum({_TRACE_SIZE}), count(*) FROM traces GROUP BY owner",
)
_KEYS = """
    SELECT key FROM traces WHERE (key = :name OR request_id = :name OR reply_id = :name)
    AND (:owner IS NULL OR owner = :owner) ORDER BY key DESC LIMIT 100
"""
_SUMMARIES = "SELECT key, summary FROM traces WHERE owner = ? AND key >= ? AND key < ? ORDER BY key DESC LIMIT ?"


# The SQL for thoughts.

_THOUGHT_SIZE = f"length(sealed) + {_ROW_SIZE}"
_CHARGE_NEW_THOUGHT = f"""
    INSERT INTO holdings VALUES (substr(new.id, 1, instr(new.id, ':') - 1), length(new.sealed) + {_ROW_SIZE}, 1)
    ON CONFLICT (owner) DO UPDATE SET size = size + excluded.size, records = records + 1;
"""
_REFUND_OLD_THOUGHT = f"""
    UPDATE holdings SET size = size - length(old.sealed) - {_ROW_SIZE}, records = records - 1
    WHERE owner = substr(old.id, 1, instr(old.id, ':') - 1);
"""
_THOUGHTS_SCHEMA = (
    "CREATE TABLE thoughts (id TEXT PRIMARY KEY, used REAL NOT NULL, sealed BLOB NOT NULL)",
    "CREATE INDEX thoughts_by_age ON thoughts (used)",
    f"CREATE INDEX thoughts_by_owner ON thoughts ({_OWNER}, used)",
    _HOLDINGS,
    f"CREATE TRIGGER thought_added AFTER INSERT ON thoughts BEGIN {_CHARGE_NEW_THOUGHT} END",
    f"CREATE TRIGGER thought_removed AFTER DELETE ON thoughts BEGIN {_REFUND_OLD_THOUGHT} END",
    "CREATE TRIGGER thought_replaced AFTER UPDATE OF sealed ON thoughts "
    f"BEGIN {_REFUND_OLD_THOUGHT} {_CHARGE_NEW_THOUGHT} END",
)
_THOUGHTS_SWEEP = _SweepQueries(
    expired="SELECT id FROM thoughts WHERE used < ? ORDER BY used",
    newest="SELECT id FROM thoughts ORDER BY used DESC LIMIT 1",
    oldest_of_owner=f"SELECT id FROM thoughts WHERE {_OWNER} = ? ORDER BY used LIMIT 1",
    count="SELECT count(*) FROM thoughts",
    holdings=f"SELECT {_OWNER}, sum({_THOUGHT_SIZE}), count(*) FROM thoughts GROUP BY 1",
)
# A cross join keeps the order of the ids.
_FIND = "SELECT thoughts.* FROM json_each(?) CROSS JOIN thoughts ON thoughts.id = value WHERE used >= ?"
_SAVE = """
    INSERT INTO thoughts VALUES {rows}
    ON CONFLICT (id) DO UPDATE SET used = excluded.used, sealed = excluded.sealed
"""
_RENEW = "UPDATE thoughts SET used = ? WHERE id IN (SELECT value FROM json_each(?))"


class SqliteBackend:
    """Responses in one SQLite file."""

    def __init__(self, path: Path) -> None:
        self._database = _Database(path, _SCHEMA)

    async def check(self) -> None:
        await self._database.check()

    async def save(self, response_id: str, document: bytes, nodes: list[Node], now: float) -> None:
        def save(db: sqlite3.Connection) -> None:
            size = len(document)
            for node in reversed(nodes):  # A node that is already there has all its ancestors too.
                row = (node.key, node.parent, node.item_id, node.body)
                is_new = db.execute("INSERT OR IGNORE INTO nodes VALUES (?, ?, ?, ?)", row).rowcount
                if not is_new:
                    break
                size += len(node.body) + _ROW_SIZE
            head = ""
            if nodes:
                head = nodes[-1].key
            response = (response_id, head, now, document)
            if db.execute("INSERT OR IGNORE INTO responses VALUES (?, ?, ?, ?)", response).rowcount:
                _charge(db, owner_of(response_id), size, 1)

        await self._database.write(save)

    async def document(self, response_id: str, since: float) -> bytes | None:
        query = "SELECT document FROM responses WHERE id = ? AND created >= ?"
        return await self._read_bytes(query, response_id, since)

    async def chain(self, response_id: str, since: float) -> list[tuple[str, bytes]] | None:
        def chain(db: sqlite3.Connection) -> list[tuple[str, bytes]] | None:
            head = _value(db, "SELECT head FROM responses WHERE id = ? AND created >= ?", response_id, since)
            if head is None:
                return None
            return db.execute(_CHAIN, (head,)).fetchall()

        return await self._database.read(chain)

    async def item(self, item_id: str) -> bytes | None:
        return await self._read_bytes("SELECT body FROM nodes WHERE item_id = ? ORDER BY rowid LIMIT 1", item_id)

    async def delete(self, response_id: str) -> None:
        await self._database.write(lambda db: self._remove(db, response_id))

    async def sweep(self, since: float, max_bytes: int) -> Sweep:
        return await self._database.write(lambda db: _sweep(db, _SWEEP, self._remove, since, max_bytes))

    async def adopt(self, former: str, owner: str) -> str:
        def adopt(db: sqlite3.Connection) -> str:
            db.execute("INSERT OR IGNORE INTO former_owners VALUES (?, ?)", (former, owner))
            return str(_value(db, "SELECT owner FROM former_owners WHERE former = ?", former))

        return await self._database.write(adopt)

    async def former_owners(self) -> dict[str, str]:
        return await self._database.read(lambda db: dict(db.execute("SELECT former, owner FROM former_owners")))

    async def erase_deleted(self) -> None:
        await self._database.erase_deleted()

    async def close(self) -> None:
        await self._database.close()

    async def _read_bytes(self, query: str, *values: object) -> bytes | None:
        found: bytes | None = await self._database.read(lambda db: _value(db, query, *values))
        return found

    def _remove(self, db: sqlite3.Connection, response_id: str) -> None:
        """Also removes the nodes that nothing else needs."""
        row = db.execute("SELECT head, length(document) FROM responses WHERE id = ?", (response_id,)).fetchone()
        if row is None:
            return
        key, size = row
        db.execute("DELETE FROM responses WHERE id = ?", (response_id,))
        while key and not db.execute(_IN_USE, {"key": key}).fetchone():
            parent, body_size = db.execute("SELECT parent, length(body) FROM nodes WHERE key = ?", (key,)).fetchone()
            db.execute("DELETE FROM nodes WHERE key = ?", (key,))
            size += body_size + _ROW_SIZE
            key = parent
        _charge(db, owner_of(response_id), -size, -1)
        self._database.note_deletion()


class SqliteTraces:
    """The traces in one file, which is made only when it is first written to."""

    def __init__(self, path: Path) -> None:
        self._database = _Database(path, _TRACES_SCHEMA)

    async def save(self, record: TraceRecord) -> None:
        def save(db: sqlite3.Connection) -> None:
            request_id, reply_id = record.names
            if db.execute("SELECT 1 FROM deleted_replies WHERE reply_id = ?", (reply_id,)).fetchone():
                return
            row = (record.key, record.owner, request_id, reply_id, record.summary, record.document)
            db.execute("INSERT INTO traces VALUES (?, ?, ?, ?, ?, ?)", row)
            _charge(db, record.owner, len(record.summary) + len(record.document), 1)

        await self._database.write(save)

    async def keys(self, name: str, owner: str | None) -> list[str]:
        return [key for (key,) in await self._rows(_KEYS, {"name": name, "owner": owner})]

    async def document(self, key: str) -> bytes | None:
        rows = await self._rows("SELECT document FROM traces WHERE key = ?", (key,))
        if not rows:
            return None
        document: bytes = rows[0][0]
        return document

    async def summaries(self, owner: str, since: str, before: str, limit: int) -> list[tuple[str, bytes]]:
        return await self._rows(_SUMMARIES, (owner, since, before, limit))

    async def delete(self, reply_id: str, now: float, marks_since: float) -> None:
        def delete(db: sqlite3.Connection) -> None:
            db.execute("DELETE FROM deleted_replies WHERE deleted < ?", (marks_since,))
            db.execute("INSERT OR REPLACE INTO deleted_replies VALUES (?, ?)", (reply_id, now))
            for (key,) in db.execute("SELECT key FROM traces WHERE reply_id = ?", (reply_id,)).fetchall():
                self._remove(db, key)

        await self._database.write(delete)

    async def sweep(self, since: str, max_bytes: int) -> Sweep:
        if not self.exists():
            return Sweep(has_more=False, evicted_from=[])
        return await self._database.write(lambda db: _sweep(db, _TRACES_SWEEP, self._remove, since, max_bytes))

    async def erase_deleted(self) -> None:
        if self.exists():
            await self._database.erase_deleted()

    async def close(self) -> None:
        await self._database.close()

    def exists(self) -> bool:
        return self._database.exists()

    async def _rows(self, query: str, values: Any) -> list[Any]:
        if not self.exists():
            return []
        return await self._database.read(lambda db: db.execute(query, values).fetchall())

    def _remove(self, db: sqlite3.Connection, key: str) -> None:
        owner, size = db.execute(f"SELECT owner, {_TRACE_SIZE} FROM traces WHERE key = ?", (key,)).fetchone()
        db.execute("DELETE FROM traces WHERE key = ?", (key,))
        _charge(db, owner, -size, -1)
        self._database.note_deletion()


class SqliteThoughts:
    """The thoughts in one file, which is made only when a request first needs it."""

    def __init__(self, path: Path) -> None:
        self._database = _Database(path, _THOUGHTS_SCHEMA, _THOUGHTS_BUSY_SECONDS)
        self.is_shared = False  # until another process has written to the file
        self._data_version: int | None = None  # SQLite changes it when another connection writes

    async def save(self, thoughts: list[SealedThought]) -> None:
        """One statement saves them all, since the thread has to win the GIL back several times for each."""
        statement = _SAVE.format(rows=", ".join(["(?, ?, ?)"] * len(thoughts)))
        values: list[object] = []
        for thought in thoughts:
            values += [thought.id, thought.used, thought.sealed]

        def save(db: sqlite3.Connection) -> None:
            db.execute(statement, values)
            if not self.is_shared:
                version = _value(db, "PRAGMA data_version")
                self.is_shared = self._data_version not in (None, version)
                self._data_version = version

        await self._database.write_singly(save)

    async def find(self, ids: list[str], since: float, most_bytes: int) -> list[SealedThought]:
        def find(db: sqlite3.Connection) -> list[SealedThought]:
            found = []
            size = 0
            for thought_id, used, sealed in db.execute(_FIND, (json.dumps(ids), since)):
                size += len(sealed)
                if size > most_bytes:
                    break
                found.append(SealedThought(thought_id, used, sealed))
            return found

        return await self._database.read(find)

    async def renew(self, ids: list[str], now: float) -> None:
        await self._database.write(lambda db: db.execute(_RENEW, (now, json.dumps(ids))).close())

    async def sweep(self, since: float, max_bytes: int) -> Sweep:
        if not self._database.exists():
            return Sweep(has_more=False, evicted_from=[])
        return await self._database.write(lambda db: _sweep(db, _THOUGHTS_SWEEP, self._remove, since, max_bytes))

    async def close(self) -> None:
        await self._database.close()

    def _remove(self, db: sqlite3.Connection, thought_id: str) -> None:
        db.execute("DELETE FROM thoughts WHERE id = ?", (thought_id,))


def _charge(db: sqlite3.Connection, owner: str, size: int, records: int) -> None:
    """Adds to an owner's share, or with negative numbers takes from it."""
    db.execute(
        "INSERT INTO holdings VALUES (:owner, :size, :records) "
        "ON CONFLICT (owner) DO UPDATE SET size = size + :size, records = records + :records",
        {"owner": owner, "size": size, "records": records},
    )


def _sweep(
    db: sqlite3.Connection,
    queries: _SweepQueries,
    remove: Callable[[sqlite3.Connection, str], None],
    since: float | str,
    max_bytes: int,
) -> Sweep:
    """One round of removals, as `Sweep` describes it."""
    expired = db.execute(f"{queries.expired} LIMIT {_BATCH}", (since,)).fetchall()
    for (record_id,) in expired:
        remove(db, record_id)
    if len(expired) == _BATCH:
        return Sweep(has_more=True, evicted_from=[])
    if _size_of(db) <= max_bytes:
        return Sweep(has_more=False, evicted_from=[])

    if _value(db, queries.count) != _value(db, "SELECT total(records) FROM holdings"):
        _count_anew(db, queries)
    newest = _value(db, queries.newest)
    evicted_from: list[str] = []
    while _size_of(db) > max_bytes and len(evicted_from) < _BATCH:
        owner = _value(db, "SELECT owner FROM holdings WHERE records > 0 ORDER BY size DESC LIMIT 1")
        if owner is None:
            break
        oldest = _value(db, queries.oldest_of_owner, owner)
        if oldest is None:  # The holdings are wrong.
            _count_anew(db, queries)
            continue
        if oldest == newest:
            break
        remove(db, oldest)
        evicted_from.append(owner)
    return Sweep(has_more=len(evicted_from) == _BATCH, evicted_from=evicted_from)


def _count_anew(db: sqlite3.Connection, queries: _SweepQueries) -> None:
    db.execute("DELETE FROM holdings")
    db.execute(f"INSERT INTO holdings {queries.holdings}")


def _size_of(db: sqlite3.Connection) -> int:
    """The bytes that are in use. The file itself does not shrink."""
    used_pages = _value(db, "PRAGMA page_count") - _value(db, "PRAGMA freelist_count")
    return int(used_pages * _value(db, "PRAGMA page_size"))


def _value(db: sqlite3.Connection, query: str, *values: object) -> Any:
    """The first column of a query's first row, or None if it has no row."""
    row = db.execute(query, values).fetchone()
    if row is None:
        return None
    return row[0]


class _Database:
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
            was_busy = _value(db, "PRAGMA wal_checkpoint(TRUNCATE)")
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
        check_version(_value(db, "PRAGMA user_version"), str(path))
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
