"""Responses in SQLite, which is the default store."""

import sqlite3
from pathlib import Path

from .database import Database, size_of
from .records import Node

_SWEEP_BATCH = 100
_SCHEMA = (
    "CREATE TABLE nodes (key TEXT PRIMARY KEY, parent TEXT NOT NULL, item_id TEXT NOT NULL, body BLOB NOT NULL)",
    "CREATE INDEX nodes_by_parent ON nodes (parent)",
    "CREATE INDEX nodes_by_item ON nodes (item_id)",
    "CREATE TABLE responses (id TEXT PRIMARY KEY, head TEXT NOT NULL, created REAL NOT NULL, document BLOB NOT NULL)",
    "CREATE INDEX responses_by_head ON responses (head)",
    "CREATE INDEX responses_by_age ON responses (created)",
    "CREATE TABLE former_owners (former TEXT PRIMARY KEY, owner TEXT NOT NULL)",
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
        self._database = Database(path, _SCHEMA)

    async def check(self) -> None:
        await self._database.check()

    async def save(self, response_id: str, document: bytes, nodes: list[Node], now: float) -> None:
        def save(db: sqlite3.Connection) -> None:
            for node in reversed(nodes):  # a node that is already there has all its ancestors too
                row = (node.key, node.parent, node.item_id, node.body)
                if not db.execute("INSERT OR IGNORE INTO nodes VALUES (?, ?, ?, ?)", row).rowcount:
                    break
            head = nodes[-1].key if nodes else ""
            db.execute("INSERT OR IGNORE INTO responses VALUES (?, ?, ?, ?)", (response_id, head, now, document))

        await self._database.write(save)

    async def document(self, response_id: str, since: float) -> bytes | None:
        query = "SELECT document FROM responses WHERE id = ? AND created >= ?"
        return await self._first(query, response_id, since)

    async def chain(self, response_id: str, since: float) -> list[tuple[str, bytes]] | None:
        def chain(db: sqlite3.Connection) -> list[tuple[str, bytes]] | None:
            head = db.execute(
                "SELECT head FROM responses WHERE id = ? AND created >= ?", (response_id, since)
            ).fetchone()
            return db.execute(_CHAIN, head).fetchall() if head else None

        return await self._database.read(chain)

    async def item(self, item_id: str) -> bytes | None:
        # The first is the gateway's own. A client may have sent the item back with parts left out.
        return await self._first("SELECT body FROM nodes WHERE item_id = ? ORDER BY rowid LIMIT 1", item_id)

    async def delete(self, response_id: str) -> None:
        await self._database.write(lambda db: self._remove(db, response_id))

    async def sweep(self, since: float, max_bytes: int) -> bool:
        def sweep(db: sqlite3.Connection) -> bool:
            oldest = db.execute(
                "SELECT id, created FROM responses ORDER BY created LIMIT ?", (_SWEEP_BATCH + 1,)
            ).fetchall()
            for position, (response_id, created) in enumerate(oldest[:_SWEEP_BATCH]):
                is_newest = position == len(oldest) - 1
                if created >= since and (is_newest or size_of(db) <= max_bytes):
                    return False
                self._remove(db, response_id)
            return len(oldest) > _SWEEP_BATCH

        return await self._database.write(sweep)

    async def adopt(self, former: str, owner: str) -> str:
        def adopt(db: sqlite3.Connection) -> str:
            db.execute("INSERT OR IGNORE INTO former_owners VALUES (?, ?)", (former, owner))
            return str(db.execute("SELECT owner FROM former_owners WHERE former = ?", (former,)).fetchone()[0])

        return await self._database.write(adopt)

    async def former_owners(self) -> dict[str, str]:
        return await self._database.read(lambda db: dict(db.execute("SELECT former, owner FROM former_owners")))

    async def erase_deleted(self) -> None:
        await self._database.erase_deleted()

    async def close(self) -> None:
        await self._database.close()

    async def _first(self, query: str, *values: object) -> bytes | None:
        row = await self._database.read(lambda db: db.execute(query, values).fetchone())
        return row[0] if row else None

    def _remove(self, db: sqlite3.Connection, response_id: str) -> None:
        """Also removes the nodes that nothing else needs."""
        row = db.execute("SELECT head FROM responses WHERE id = ?", (response_id,)).fetchone()
        if row is None:
            return
        (key,) = row
        db.execute("DELETE FROM responses WHERE id = ?", (response_id,))
        while key and not db.execute(_IN_USE, {"key": key}).fetchone():
            parent = db.execute("SELECT parent FROM nodes WHERE key = ?", (key,)).fetchone()[0]
            db.execute("DELETE FROM nodes WHERE key = ?", (key,))
            key = parent
        self._database.note_deletion()
