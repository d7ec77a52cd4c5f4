"""Keeps a SQLite file within its retention and its size, for responses and traces alike.

When the file is too large, the owner who holds most loses its oldest record, so no owner can push out a smaller one.
The table `holdings` has each owner's share. It is counted anew if its number of records is not the file's, as in a
file that was written without it.
"""

import sqlite3
from collections.abc import Callable
from dataclasses import dataclass

from .records import Sweep

HOLDINGS = "CREATE TABLE holdings (owner TEXT PRIMARY KEY, size INTEGER NOT NULL, records INTEGER NOT NULL)"
_BATCH = 100


@dataclass(frozen=True, slots=True)
class SweepQueries:
    """What a sweep has to ask about one kind of record."""

    expired: str  # the ids from before a given time
    newest: str  # one id
    oldest_of_owner: str  # one id
    count: str
    holdings: str  # each owner, its size and its number of records


def charge(db: sqlite3.Connection, owner: str, size: int, records: int) -> None:
    """Adds to an owner's share, or with negative numbers takes from it."""
    db.execute(
        "INSERT INTO holdings VALUES (:owner, :size, :records) "
        "ON CONFLICT (owner) DO UPDATE SET size = size + :size, records = records + :records",
        {"owner": owner, "size": size, "records": records},
    )


def sweep(
    db: sqlite3.Connection,
    queries: SweepQueries,
    remove: Callable[[sqlite3.Connection, str], None],
    since: float | str,
    max_bytes: int,
) -> Sweep:
    expired = db.execute(f"{queries.expired} LIMIT {_BATCH}", (since,)).fetchall()
    for (record_id,) in expired:
        remove(db, record_id)
    if len(expired) == _BATCH:
        return Sweep(has_more=True, evicted_from=[])
    if _size_of(db) <= max_bytes:
        return Sweep(has_more=False, evicted_from=[])
    if db.execute(queries.count).fetchone() != db.execute("SELECT total(records) FROM holdings").fetchone():
        _count_anew(db, queries)
    newest = db.execute(queries.newest).fetchone()
    evicted_from: list[str] = []
    while _size_of(db) > max_bytes and len(evicted_from) < _BATCH:
        largest = db.execute("SELECT owner FROM holdings WHERE records > 0 ORDER BY size DESC LIMIT 1").fetchone()
        if largest is None:
            break
        oldest = db.execute(queries.oldest_of_owner, largest).fetchone()
        if oldest is None:
            _count_anew(db, queries)
            continue
        if oldest == newest:
            break
        remove(db, oldest[0])
        evicted_from.append(largest[0])
    return Sweep(has_more=len(evicted_from) == _BATCH, evicted_from=evicted_from)


def _count_anew(db: sqlite3.Connection, queries: SweepQueries) -> None:
    db.execute("DELETE FROM holdings")
    db.execute(f"INSERT INTO holdings {queries.holdings}")


def _size_of(db: sqlite3.Connection) -> int:
    pages, free, page_size = (
        db.execute(f"PRAGMA {name}").fetchone()[0] for name in ("page_count", "freelist_count", "page_size")
    )
    return int((pages - free) * page_size)
