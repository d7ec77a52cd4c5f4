"""Responses in SQLite, with the nodes of their conversations. records.py describes the operations."""

import asyncio
import sqlite3
from pathlib import Path

from ..records import Node, ResponseRecord, Sweep, owner_of
from .database import Database, value_of
from .reserve import DiskReserve
from .sweeping import HOLDINGS, OWNER, ROW_SIZE, SweepQueries, charge, sweep_once

_SCHEMA = (
    "CREATE TABLE nodes (key TEXT PRIMARY KEY, parent TEXT NOT NULL, item_id TEXT NOT NULL, body BLOB NOT NULL)",
    "CREATE INDEX nodes_by_parent ON nodes (parent)",
    "CREATE INDEX nodes_by_item ON nodes (item_id)",
    "CREATE TABLE responses (id TEXT PRIMARY KEY, head TEXT NOT NULL, created REAL NOT NULL, document BLOB NOT NULL)",
    "CREATE INDEX responses_by_head ON responses (head)",
    "CREATE INDEX responses_by_age ON responses (created)",
    f"CREATE INDEX responses_by_owner ON responses ({OWNER}, created)",
    "CREATE TABLE settings (id TEXT PRIMARY KEY, head TEXT NOT NULL)",
    "CREATE INDEX settings_by_head ON settings (head)",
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
            SELECT {OWNER}, head FROM responses UNION SELECT {OWNER}, head FROM settings
            UNION SELECT owner, parent FROM held JOIN nodes USING (key)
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
_IN_USE = """
    SELECT 1 FROM nodes WHERE parent = :key
    UNION ALL SELECT 1 FROM responses WHERE head = :key
    UNION ALL SELECT 1 FROM settings WHERE head = :key LIMIT 1
"""
_BODY = "SELECT body FROM nodes WHERE key = ?"


class SqliteBackend:
    """Responses in one SQLite file."""

    def __init__(self, path: Path, reserve: DiskReserve) -> None:
        self._database = Database(path, _SCHEMA, reserve)
        self._reserve = reserve
        self.place = str(path)

    async def check(self) -> None:
        await self._database.check()

    async def try_writing(self, size: int) -> None:
        await self._database.try_writing(size)

    async def save(self, response: ResponseRecord) -> None:
        def save(db: sqlite3.Connection) -> None:
            head = ""
            if response.conversation:
                head = response.conversation[-1].key
            row = (response.id, head, response.created, response.document)
            if not db.execute("INSERT OR IGNORE INTO responses VALUES (?, ?, ?, ?)", row).rowcount:
                return
            size = len(response.document) + _add_chain(db, response.conversation)
            if response.settings:
                db.execute("INSERT INTO settings VALUES (?, ?)", (response.id, response.settings[-1].key))
                size += _add_chain(db, response.settings)
            charge(db, owner_of(response.id), size, 1)

        await self._database.write(save)

    async def has(self, response_id: str, since: float) -> bool:
        query = "SELECT 1 FROM responses WHERE id = ? AND created >= ?"
        return await self._database.read(lambda db: bool(value_of(db, query, response_id, since)))

    async def document(self, response_id: str, since: float) -> list[bytes] | None:
        def document(db: sqlite3.Connection) -> list[bytes] | None:
            found = value_of(db, "SELECT document FROM responses WHERE id = ? AND created >= ?", response_id, since)
            if found is None:
                return None
            head = value_of(db, "SELECT head FROM settings WHERE id = ?", response_id)
            settings = [body for _, body in db.execute(_CHAIN, (head,))]
            return [found, *settings]

        return await self._database.read(document)

    async def chain(self, response_id: str, since: float) -> list[tuple[str, bytes]] | None:
        def chain(db: sqlite3.Connection) -> list[tuple[str, bytes]] | None:
            head = value_of(db, "SELECT head FROM responses WHERE id = ? AND created >= ?", response_id, since)
            if head is None:
                return None
            return db.execute(_CHAIN, (head,)).fetchall()

        return await self._database.read(chain)

    async def bodies(self, keys: list[str]) -> list[bytes | None]:
        return await self._database.read(lambda db: [value_of(db, _BODY, key) for key in keys])

    async def item(self, item_id: str) -> bytes | None:
        query = "SELECT body FROM nodes WHERE item_id = ? ORDER BY rowid LIMIT 1"
        body: bytes | None = await self._database.read(lambda db: value_of(db, query, item_id))
        return body

    async def delete(self, response_id: str) -> None:
        await self._database.remove(lambda db: self._remove(db, response_id))

    async def sweep(self, since: float, max_bytes: int) -> Sweep:
        await self._database.write_singly(lambda _: self._reserve.keep())
        return await self._database.remove(lambda db: sweep_once(db, _SWEEP, self._remove, since, max_bytes))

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
        await asyncio.to_thread(self._reserve.close)

    def _remove(self, db: sqlite3.Connection, response_id: str) -> None:
        """Also removes the nodes that nothing else needs."""
        row = db.execute("SELECT head, length(document) FROM responses WHERE id = ?", (response_id,)).fetchone()
        if row is None:
            return
        head, size = row
        db.execute("DELETE FROM responses WHERE id = ?", (response_id,))
        size += _release_chain(db, head)
        settings_head = value_of(db, "SELECT head FROM settings WHERE id = ?", response_id)
        db.execute("DELETE FROM settings WHERE id = ?", (response_id,))
        size += _release_chain(db, settings_head)
        charge(db, owner_of(response_id), -size, -1)
        self._database.note_deletion()


def _add_chain(db: sqlite3.Connection, nodes: list[Node]) -> int:
    """Adds those nodes that are new, and gives their size."""
    size = 0
    for node in reversed(nodes):
        row = (node.key, node.parent, node.item_id, node.body)
        is_new = db.execute("INSERT OR IGNORE INTO nodes VALUES (?, ?, ?, ?)", row).rowcount
        if not is_new:  # A node that is already there has all its ancestors too.
            break
        size += len(node.body) + ROW_SIZE
    return size


def _release_chain(db: sqlite3.Connection, key: str | None) -> int:
    """Removes a chain from its end, as far as nothing else needs it. Gives the size of what went."""
    size = 0
    while key and not db.execute(_IN_USE, {"key": key}).fetchone():
        parent, body_size = db.execute("SELECT parent, length(body) FROM nodes WHERE key = ?", (key,)).fetchone()
        db.execute("DELETE FROM nodes WHERE key = ?", (key,))
        size += body_size + ROW_SIZE
        key = parent
    return size
