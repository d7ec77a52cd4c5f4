"""Takes a request's body in."""

import asyncio
import gzip
import io
import zlib

from starlette.requests import Request

from ..config.schema import MB, Limits
from ..core.errors import ApiError


async def receive_body(http: Request, limits: Limits) -> bytes:
    """The body, decompressed. The limit holds both before and after that."""
    encoding = http.headers.get("content-encoding", "").strip().lower()
    if encoding not in ("", "identity", "gzip"):
        raise ApiError(415, f"A body may be plain or gzip, and not {encoding[:40]}.", code="unsupported_encoding")
    limit = int(limits.body_mb * MB)
    size = int(http.headers.get("content-length", 0))
    chunks: list[bytes] = []
    if size <= limit:
        size = 0
        async for chunk in http.stream():
            chunks.append(chunk)
            if (size := size + len(chunk)) > limit:
                break
    if encoding == "gzip" and size <= limit:
        chunks = [await asyncio.to_thread(_decompressed, b"".join(chunks), limit + 1)]
        size = len(chunks[0])
    if size > limit:
        raise ApiError(413, f"The body is larger than {limits.body_mb:g} MB.", code="request_too_large")
    return b"".join(chunks)


def _decompressed(data: bytes, most: int) -> bytes:
    try:
        return gzip.GzipFile(fileobj=io.BytesIO(data)).read(most)
    except (OSError, EOFError, zlib.error) as error:
        raise ApiError(400, f"The body is not valid gzip: {error}.", code="invalid_value") from None
