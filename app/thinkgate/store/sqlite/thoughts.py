"""Thoughts in SQLite. records.py describes the operations."""

import json
import sqlite3
from pathlib import Path

from ..records import SealedThought, Sweep
from .database import Database, value_of
from .reserve import DiskReserve
from .sweeping import HOLDINGS, OWNER, ROW_SIZE, SweepQueries, sweep_once

_BUSY_SECONDS = 1  # No request waits as long for a thought, and a shutdown should not either.
_THOUGHT_SIZE = f"length(sealed) + {ROW_SIZE}"
_CHARGE_NEW_THOUGHT = f"""
    INSERT INTO holdings VALUES (substr(new.id, 1, instr(new.id, ':') - 1), length(new.sealed) + {ROW_SIZE}, 1)
    ON CONFLICT (owner) DO UPDATE SET size = size + excluded.size, records = records + 1;
"""
_REFUND_OLD_THOUGHT = f"""
    UPDATE holdings SET size = size - length(old.sealed) - {ROW_SIZE}, records = records - 1
    WHERE owner = substr(old.id, 1, instr(old.id, ':') - 1);
"""
_SCHEMA = (
    "CREATE TABLE thoughts (id TEXT PRIMARY KEY, used REAL NOT NULL, sealed BLOB NOT NULL)",
    "CREATE INDEX thoughts_by_age ON thoughts (used)",
    f"CREATE INDEX thoughts_by_owner ON thoughts ({OWNER}, used)",
    HOLDINGS,
    f"CREATE TRIGGER thought_added AFTER INSERT ON thoughts BEGIN {_CHARGE_NEW_THOUGHT} END",
    f"CREATE TRIGGER thought_removed AFTER DELETE ON thoughts BEGIN {_REFUND_OLD_THOUGHT} END",
    "CREATE TRIGGER thought_replaced AFTER UPDATE OF sealed ON thoughts "
    f"BEGIN {_REFUND_OLD_THOUGHT} {_CHARGE_NEW_THOUGHT} END",
)
_SWEEP = SweepQueries(
    expired="SELECT id FROM thoughts WHERE used < ? ORDER BY used",
    newest="SELECT id FROM thoughts ORDER BY used DESC LIMIT 1",
    oldest_of_owner=f"SELECT id FROM thoughts WHERE {OWNER} = ? ORDER BY used LIMIT 1",
    count="SELECT count(*) FROM thoughts",
    holdings=f"SELECT {OWNER}, sum({_THOUGHT_SIZE}), count(*) FROM thoughts GROUP BY 1",
)
# A cross join keeps the order of the ids.
_FIND = "SELECT thoughts.* FROM json_each(?) CROSS JOIN thoughts ON thoughts.id = value WHERE used >= ?"
_SAVE = """
    INSERT INTO thoughts VALUES {rows}
    ON CONFLICT (id) DO UPDATE SET used = excluded.used, sealed = excluded.sealed
"""
_RENEW = "UPDATE thoughts SET used = ? WHERE id IN (SELECT value FROM json_each(?))"


class SqliteThoughts:
    """The thoughts in one file, which is made only when a request first needs it."""

    def __init__(self, path: Path, reserve: DiskReserve) -> None:
        self._database = Database(path, _SCHEMA, reserve, _BUSY_SECONDS)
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
                version = value_of(db, "PRAGMA data_version")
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
        return await self._database.remove(lambda db: sweep_once(db, _SWEEP, self._remove, since, max_bytes))

    async def close(self) -> None:
        await self._database.close()

    def _remove(self, db: sqlite3.Connection, thought_id: str) -> None:
        db.execute("DELETE FROM thoughts WHERE id = ?", (thought_id,))
