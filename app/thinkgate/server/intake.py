"""Takes a request's body in."""

from starlette.requests import Request

from ..config.schema import MB, Limits
from ..core.errors import ApiError


async def receive_body(http: Request, limits: Limits) -> bytes:
    limit = limits.body_mb * MB
    size = int(http.headers.get("content-length", 0))
    chunks: list[bytes] = []
    if size <= limit:
        size = 0
        async for chunk in http.stream():
            chunks.append(chunk)
            if (size := size + len(chunk)) > limit:
                break
    if size > limit:
        raise ApiError(413, f"The body is larger than {limits.body_mb:g} MB.", code="request_too_large")
    return b"".join(chunks)
