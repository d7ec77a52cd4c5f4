"""The default store, in SQLite. All workers share its files.

Responses, traces and thoughts each have a file, so that no kind delays another or counts against its size.
The tables are a stored format: a table, an index or a trigger may be added, and is made when an older file is opened.
"""

from pathlib import Path

from .reserve import DiskReserve
from .responses import SqliteBackend
from .thoughts import SqliteThoughts
from .traces import SqliteTraces

__all__ = ["SqliteBackend", "SqliteThoughts", "SqliteTraces", "sqlite_backends"]


def sqlite_backends(path: Path) -> tuple[SqliteBackend, SqliteTraces, SqliteThoughts]:
    """`path` is the file of the responses. The others lie beside it."""
    path = path.absolute()  # for the messages that name it
    reserve = DiskReserve(Path(f"{path}.reserve"))
    responses = SqliteBackend(path, reserve)
    traces = SqliteTraces(Path(f"{path}.traces"), reserve)
    thoughts = SqliteThoughts(Path(f"{path}.thoughts"), reserve)
    return responses, traces, thoughts
