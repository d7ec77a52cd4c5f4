"""The default store: one SQLite file, shared by all workers, and used only from a thread of its own."""

import asyncio
import sqlite3
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from .records import VERSION, Node, check_version, unavailable

T = TypeVar("T")

_BUSY_SECONDS = 10
_SWEEP_BATCH = 100
_SCHEMA = (
    "CREATE TABLE nodes (key TEXT PRIMARY KEY, parent TEXT NOT NULL, item_id TEXT NOT NULL, body BLOB NOT NULL)",
    "CREATE INDEX nodes_by_parent ON nodes (parent)",
    "CREATE INDEX nodes_by_item ON nodes (item_id)",
    "CREATE TABLE responses (id TEXT PRIMARY KEY, head TEXT NOT NULL, created REAL NOT NULL, document BLOB NOT NULL)",
    "CREATE INDEX responses_by_head ON responses (head)",
    "CREATE INDEX responses_by_age ON responses (created)",
    f"PRAGMA user_version = {VERSION}",
)
_CHAIN = """
    WITH RECURSIVE chain (key, parent, depth) AS (
        SELECT key, parent, 0 FROM nodes WHERE key = ?
        UNION ALL SELECT nodes.key, nodes.parent, depth + 1 FROM nodes JOIN chain ON nodes.key = chain.parent
    ) SELECT key, body FROM chain JOIN nodes USING (key) ORDER BY depth DESC
"""
_IN_USE = "SELECT 1 FROM nodes WHERE parent = :key UNION ALL SELECT 1 FROM responses WHERE head = :key LIMIT 1"


class SqliteBackend:
    """A store in one SQLite file."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._thread = ThreadPoolExecutor(1, "thinkgate-store")
        self._db: sqlite3.Connection | None = None

    async def check(self) -> None:
        if self._db is None:
            await self._run(lambda db: None)

    async def save(self, response_id: str, document: bytes, nodes: list[Node], now: float) -> None:
        def save(db: sqlite3.Connection) -> None:
            for node in reversed(nodes):  # a node that is already there has all its ancestors too
                row = (node.key, node.parent, node.item_id, node.body)
                if not db.execute("INSERT OR IGNORE INTO nodes VALUES (?, ?, ?, ?)", row).rowcount:
                    break
            head = nodes[-1].key if nodes else ""
            db.execute("INSERT OR IGNORE INTO responses VALUES (?, ?, ?, ?)", (response_id, head, now, document))

        await self._run(save, writes=True)

    async def document(self, response_id: str, since: float) -> bytes | None:
        query = "SELECT document FROM responses WHERE id = ? AND created >= ?"
        return await self._first(query, response_id, since)

    async def chain(self, response_id: str, since: float) -> list[tuple[str, bytes]] | None:
        def chain(db: sqlite3.Connection) -> list[tuple[str, bytes]] | None:
            head = db.execute(
                "SELECT head FROM responses WHERE id = ? AND created >= ?", (response_id, since)
            ).fetchone()
            return db.execute(_CHAIN, head).fetchall() if head else None

        return await self._run(chain)

    async def item(self, item_id: str) -> bytes | None:
        # The first is the gateway's own. A client may have sent the item back with parts left out.
        return await self._first("SELECT body FROM nodes WHERE item_id = ? ORDER BY rowid LIMIT 1", item_id)

    async def delete(self, response_id: str, since: float) -> bool:
        return await self._run(lambda db: _remove(db, response_id) >= since, writes=True)

    async def sweep(self, since: float, max_bytes: int) -> bool:
        def sweep(db: sqlite3.Connection) -> bool:
            oldest = db.execute(
                "SELECT id, created FROM responses ORDER BY created LIMIT ?", (_SWEEP_BATCH + 1,)
            ).fetchall()
            for position, (response_id, created) in enumerate(oldest[:_SWEEP_BATCH]):
                is_newest = position == len(oldest) - 1
                if created >= since and (is_newest or _size(db) <= max_bytes):
                    return False
                _remove(db, response_id)
            return len(oldest) > _SWEEP_BATCH

        return await self._run(sweep, writes=True)

    async def close(self) -> None:
        def close() -> None:
            if self._db:
                self._db.close()
            self._db = None

        await asyncio.get_running_loop().run_in_executor(self._thread, close)
        self._thread.shutdown()

    async def _first(self, query: str, *values: object) -> bytes | None:
        row = await self._run(lambda db: db.execute(query, values).fetchone())
        return row[0] if row else None

    async def _run(self, work: Callable[[sqlite3.Connection], T], *, writes: bool = False) -> T:
        def in_transaction() -> T:
            self._db = self._db or self._open()
            with self._db:
                self._db.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
                return work(self._db)

        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, in_transaction)
        except (sqlite3.Error, OSError) as error:
            raise unavailable(getattr(error, "strerror", None) or error) from None

    def _open(self) -> sqlite3.Connection:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        if not self._path.exists():
            self._path.touch(mode=0o600)  # it holds users' conversations
        db = sqlite3.connect(self._path, timeout=_BUSY_SECONDS, isolation_level=None)
        try:
            check_version(db.execute("PRAGMA user_version").fetchone()[0], str(self._path))
            _use_wal(db)
            db.execute("PRAGMA secure_delete = ON")  # or a deleted conversation stays readable in free pages
            with db:
                db.execute("BEGIN IMMEDIATE")
                for statement in () if db.execute("PRAGMA user_version").fetchone()[0] else _SCHEMA:
                    db.execute(statement)
        except BaseException:
            db.close()
            raise
        return db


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


def _remove(db: sqlite3.Connection, response_id: str) -> float:
    """Also removes the nodes that nothing else needs. Gives the response's time, or -inf if there was none."""
    row = db.execute("SELECT head, created FROM responses WHERE id = ?", (response_id,)).fetchone()
    key, created = row or ("", float("-inf"))
    db.execute("DELETE FROM responses WHERE id = ?", (response_id,))
    while key and not db.execute(_IN_USE, {"key": key}).fetchone():
        parent = db.execute("SELECT parent FROM nodes WHERE key = ?", (key,)).fetchone()[0]
        db.execute("DELETE FROM nodes WHERE key = ?", (key,))
        key = parent
    return float(created)


def _size(db: sqlite3.Connection) -> int:
    pages, free, page_size = (
        db.execute(f"PRAGMA {name}").fetchone()[0] for name in ("page_count", "freelist_count", "page_size")
    )
    return int((pages - free) * page_size)
