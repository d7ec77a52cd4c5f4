"""Keeps a file within its retention and its size, for every kind of record alike.

When a file is too large, the owner who holds most loses its oldest record, so no owner can push out a smaller one.
The table `holdings` has each owner's share. It is counted anew if its number of records is not the file's, as in a
file that was written without it.
"""

import sqlite3
from collections.abc import Callable
from dataclasses import dataclass

from ..records import Sweep
from .database import value_of

HOLDINGS = "CREATE TABLE holdings (owner TEXT PRIMARY KEY, size INTEGER NOT NULL, records INTEGER NOT NULL)"
OWNER = "substr(id, 1, instr(id, ':') - 1)"  # of a row whose id has its owner's in front
ROW_SIZE = 250  # about what a row's keys and its entries in the indexes take, in bytes
_BATCH = 100  # records that one sweep removes, so that no transaction is long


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


def sweep_once(
    db: sqlite3.Connection,
    queries: SweepQueries,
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

    if value_of(db, queries.count) != value_of(db, "SELECT total(records) FROM holdings"):
        _count_anew(db, queries)
    newest = value_of(db, queries.newest)
    evicted_from: list[str] = []
    while _size_of(db) > max_bytes and len(evicted_from) < _BATCH:
        owner = value_of(db, "SELECT owner FROM holdings WHERE records > 0 ORDER BY size DESC LIMIT 1")
        if owner is None:
            break
        oldest = value_of(db, queries.oldest_of_owner, owner)
        if oldest is None:  # The holdings are wrong.
            _count_anew(db, queries)
            continue
        if oldest == newest:
            break
        remove(db, oldest)
        evicted_from.append(owner)
    return Sweep(has_more=len(evicted_from) == _BATCH, evicted_from=evicted_from)


def _count_anew(db: sqlite3.Connection, queries: SweepQueries) -> None:
    db.execute("DELETE FROM holdings")
    db.execute(f"INSERT INTO holdings {queries.holdings}")


def _size_of(db: sqlite3.Connection) -> int:
    """The bytes that are in use. The file itself does not shrink."""
    used_pages = value_of(db, "PRAGMA page_count") - value_of(db, "PRAGMA freelist_count")
    return int(used_pages * value_of(db, "PRAGMA page_size"))
