"""Chooses the backends that a store's URL stands for."""

from pathlib import Path

from platformdirs import user_data_path

from ..core.errors import SetupError
from .records import StoreBackend, TraceBackend
from .sqlite import SqliteBackend
from .sqlite_traces import SqliteTraces


def backends(url: str | None) -> tuple[StoreBackend | None, TraceBackend | None]:
    if url == "none":
        return None, None
    if url is None or "://" not in url:
        path = Path(url) if url else user_data_path("thinkgate", appauthor=False) / "responses.db"
        return SqliteBackend(path), SqliteTraces(path.parent / f"{path.name}.traces")
    try:
        from .redis import RedisBackend, RedisTraces
    except ImportError:
        raise SetupError('a Redis store needs the redis extra: pip install ".[redis]" in the checkout') from None
    try:
        return RedisBackend(url), RedisTraces(url)
    except ValueError:
        raise SetupError("store: this is not a valid Redis URL") from None
