"""The default store, in SQLite. All workers share its files.

Responses, traces and thoughts each have a file, so that no kind delays another or counts against its size.
The tables are a stored format: a table, an index or a trigger may be added, and is made when an older file is opened.
"""

from .responses import SqliteBackend
from .thoughts import SqliteThoughts
from .traces import SqliteTraces

__all__ = ["SqliteBackend", "SqliteThoughts", "SqliteTraces"]
