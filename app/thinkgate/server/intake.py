"""Takes a request's body in."""

import asyncio
import zlib
from collections.abc import AsyncIterator

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope

from ..config.schema import MB, Limits
from ..core.errors import ApiError, bad_request
from ..core.limits import Claim


async def receive_body(scope: Scope, receive: Receive, limits: Limits) -> bytes:
    """The body, decompressed. It is added to the request's claim as it arrives."""
    headers = dict(scope["headers"])
    claim: Claim = scope["claim"]
    encoding = headers.get(b"content-encoding", b"").lower().decode("latin-1")
    if encoding not in ("", "identity", "gzip"):
        raise ApiError(415, f"A body may be plain or gzip, and not {encoding[:40]}.", code="unsupported_encoding")
    _check_size(announced := int(headers.get(b"content-length", 0)), limits)
    claim.expect(announced)
    chunks, size = [], 0
    async for chunk in _decompressed(receive, limits) if encoding == "gzip" else _chunks(receive):
        _check_size(size := size + len(chunk), limits)
        claim.add(len(chunk))
        chunks.append(chunk)
    return b"".join(chunks)


def _check_size(size: int, limits: Limits) -> None:
    if size > limits.body_mb * MB:
        raise ApiError(413, f"The body is larger than {limits.body_mb:g} MB.", code="request_too_large")


async def _chunks(receive: Receive) -> AsyncIterator[bytes]:
    while (message := await receive())["type"] == "http.request":
        yield message["body"]
        if not message.get("more_body"):
            return
    raise ClientDisconnect


async def _decompressed(receive: Receive, limits: Limits) -> AsyncIterator[bytes]:
    """A megabyte at a time, since a few kilobytes can stand for many."""
    gzip, size = zlib.decompressobj(wbits=zlib.MAX_WBITS | 16), 0
    try:
        async for chunk in _chunks(receive):
            _check_size(size := size + len(chunk), limits)
            while piece := gzip.decompress(chunk, MB):
                yield piece
                chunk = gzip.unconsumed_tail
                await asyncio.sleep(0)
            if gzip.unused_data:
                raise bad_request("The body is not valid gzip: more data follows its end.")
    except zlib.error as error:
        raise bad_request(f"The body is not valid gzip: {error}.") from None
    if not gzip.eof:
        raise bad_request("The body is not valid gzip: it ends too soon.")
