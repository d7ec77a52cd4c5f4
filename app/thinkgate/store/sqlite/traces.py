"""Traces in SQLite. records.py describes the operations."""

import sqlite3
from pathlib import Path
from typing import Any

from ..records import Sweep, TraceRecord
from .database import Database
from .reserve import DiskReserve
from .sweeping import HOLDINGS, SweepQueries, charge, sweep_once

_TRACE_SIZE = "length(summary) + length(document)"
_SCHEMA = (
    "CREATE TABLE traces (key TEXT PRIMARY KEY, owner TEXT, request_id TEXT, reply_id TEXT, "
    "summary BLOB, document BLOB)",
    "CREATE INDEX traces_by_owner ON traces (owner, key)",
    "CREATE INDEX traces_by_request ON traces (request_id)",
    "CREATE INDEX traces_by_reply ON traces (reply_id)",
    "CREATE TABLE deleted_replies (reply_id TEXT PRIMARY KEY, deleted REAL NOT NULL)",
    "CREATE INDEX deleted_replies_by_age ON deleted_replies (deleted)",
    HOLDINGS,
)
_SWEEP = SweepQueries(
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


class SqliteTraces:
    """The traces in one file, which is made only when it is first written to."""

    def __init__(self, path: Path, reserve: DiskReserve) -> None:
        self._database = Database(path, _SCHEMA, reserve)

    async def save(self, record: TraceRecord) -> None:
        def save(db: sqlite3.Connection) -> None:
            request_id, reply_id = record.names
            if db.execute("SELECT 1 FROM deleted_replies WHERE reply_id = ?", (reply_id,)).fetchone():
                return
            row = (record.key, record.owner, request_id, reply_id, record.summary, record.document)
            db.execute("INSERT INTO traces VALUES (?, ?, ?, ?, ?, ?)", row)
            charge(db, record.owner, len(record.summary) + len(record.document), 1)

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

        await self._database.remove(delete)

    async def sweep(self, since: str, max_bytes: int) -> Sweep:
        if not self.exists():
            return Sweep(has_more=False, evicted_from=[])
        return await self._database.remove(lambda db: sweep_once(db, _SWEEP, self._remove, since, max_bytes))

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
        charge(db, owner, -size, -1)
        self._database.note_deletion()
