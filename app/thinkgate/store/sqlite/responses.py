"""Responses in SQLite, with the nodes of their conversations. records.py describes the operations."""

import sqlite3
from pathlib import Path

from ..records import Node, Sweep, owner_of
from .database import Database, value_of
from .sweeping import HOLDINGS, OWNER, ROW_SIZE, SweepQueries, charge, sweep_once

_SCHEMA = (
    "CREATE TABLE nodes (key TEXT PRIMARY KEY, parent TEXT NOT NULL, item_id TEXT NOT NULL, body BLOB NOT NULL)",
    "CREATE INDEX nodes_by_parent ON nodes (parent)",
    "CREATE INDEX nodes_by_item ON nodes (item_id)",
    "CREATE TABLE responses (id TEXT PRIMARY KEY, head TEXT NOT NULL, created REAL NOT NULL, document BLOB NOT NULL)",
    "CREATE INDEX responses_by_head ON responses (head)",
    "CREATE INDEX responses_by_age ON responses (created)",
    f"CREATE INDEX responses_by_owner ON responses ({OWNER}, created)",
    "CREATE TABLE former_owners (former TEXT PRIMARY KEY, owner TEXT NOT NULL)",
    HOLDINGS,
)
_SWEEP = SweepQueries(
    expired="SELECT id FROM responses WHERE created < ? ORDER BY created",
    newest="SELECT id FROM responses ORDER BY created DESC LIMIT 1",
    oldest_of_owner=f"SELECT id FROM responses WHERE {OWNER} = ? ORDER BY created LIMIT 1",
    count="SELECT count(*) FROM responses",
    holdings=f"""
        WITH RECURSIVE held (owner, key) AS (
            SELECT {OWNER}, head FROM responses UNION SELECT owner, parent FROM held JOIN nodes USING (key)
        ) SELECT owner, sum(size), sum(records) FROM (
            SELECT {OWNER} AS owner, length(document) AS size, 1 AS records FROM responses
            UNION ALL SELECT owner, length(body) + {ROW_SIZE}, 0 FROM held JOIN nodes USING (key)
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


class SqliteBackend:
    """Responses in one SQLite file."""

    def __init__(self, path: Path) -> None:
        self._database = Database(path, _SCHEMA)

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
                size += len(node.body) + ROW_SIZE
            head = ""
            if nodes:
                head = nodes[-1].key
            response = (response_id, head, now, document)
            if db.execute("INSERT OR IGNORE INTO responses VALUES (?, ?, ?, ?)", response).rowcount:
                charge(db, owner_of(response_id), size, 1)

        await self._database.write(save)

    async def document(self, response_id: str, since: float) -> bytes | None:
        query = "SELECT document FROM responses WHERE id = ? AND created >= ?"
        return await self._read_bytes(query, response_id, since)

    async def chain(self, response_id: str, since: float) -> list[tuple[str, bytes]] | None:
        def chain(db: sqlite3.Connection) -> list[tuple[str, bytes]] | None:
            head = value_of(db, "SELECT head FROM responses WHERE id = ? AND created >= ?", response_id, since)
            if head is None:
                return None
            return db.execute(_CHAIN, (head,)).fetchall()

        return await self._database.read(chain)

    async def item(self, item_id: str) -> bytes | None:
        return await self._read_bytes("SELECT body FROM nodes WHERE item_id = ? ORDER BY rowid LIMIT 1", item_id)

    async def delete(self, response_id: str) -> None:
        await self._database.write(lambda db: self._remove(db, response_id))

    async def sweep(self, since: float, max_bytes: int) -> Sweep:
        return await self._database.write(lambda db: sweep_once(db, _SWEEP, self._remove, since, max_bytes))

    async def adopt(self, former: str, owner: str) -> str:
        def adopt(db: sqlite3.Connection) -> str:
            db.execute("INSERT OR IGNORE INTO former_owners VALUES (?, ?)", (former, owner))
            return str(value_of(db, "SELECT owner FROM former_owners WHERE former = ?", former))

        return await self._database.write(adopt)

    async def former_owners(self) -> dict[str, str]:
        return await self._database.read(lambda db: dict(db.execute("SELECT former, owner FROM former_owners")))

    async def erase_deleted(self) -> None:
        await self._database.erase_deleted()

    async def close(self) -> None:
        await self._database.close()

    async def _read_bytes(self, query: str, *values: object) -> bytes | None:
        found: bytes | None = await self._database.read(lambda db: value_of(db, query, *values))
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
            size += body_size + ROW_SIZE
            key = parent
        charge(db, owner_of(response_id), -size, -1)
        self._database.note_deletion()
