"""Turns whatever went wrong with an engine into an error for the client."""

import re
from typing import Any

import httpx
import msgspec

from ..core.errors import OVERFLOW, ApiError

_OVERFLOW_WORDING = re.compile(
    r"context_length_exceeded|exceed_context_size|maximum context length|maximum model length|model context length"
    r"|context size|default_max_tokens|but the model takes at most|model's context length"
    r"|exceeds (the )?maximum (allowed |input |sequence )?length"
    r"|(exceeds?|larger than|greater than|longer than) (the )?`?max_(num_tokens|seq_len|input_len|model_len)",
    re.IGNORECASE,
)


def broken(what: str) -> ApiError:
    return ApiError(502, f"The engine failed: {what}.", code="engine_error")


def overflow(what: str) -> ApiError:
    return ApiError(400, f"{OVERFLOW}: {what}.", code=OVERFLOW, param="messages")


def stalled() -> ApiError:
    return ApiError(504, "The engine stalled: no token came within the time-out.", code="engine_timeout")


def from_transport(error: httpx.HTTPError) -> ApiError:
    if isinstance(error, httpx.ConnectError | httpx.ConnectTimeout):
        return ApiError(503, f"The engine cannot be reached ({error}).", code="engine_unavailable")
    return stalled() if isinstance(error, httpx.TimeoutException) else broken(str(error))


def from_reply(status: int, body: bytes) -> ApiError:
    """The error that an engine's reply stands for. `status` is 200 for one that came inside a stream."""
    details = _details(body)
    unexplained = "it gave an error with no message" if status == 200 else f"HTTP {status}"
    message = str(details.get("message") or details.get("type") or unexplained)[:2000].rstrip(".")
    if status == 200:
        status = int(code) if (code := str(details.get("code"))).isdecimal() else 500
    if _OVERFLOW_WORDING.search(f"{message} {details.get('code')} {details.get('type')}") and (
        status < 500 or "context size" not in message.lower()  # llama.cpp says this too when other requests fill it
    ):
        return overflow(message)
    if status in (400, 413, 422):
        return ApiError(400, f"The engine refused the request: {message}.", code="engine_refused")
    if status in (401, 403):  # its words may repeat the key
        return broken("it did not accept the gateway's key; check upstream_key")
    if status == 429:
        return ApiError(429, f"The engine is busy: {message}.", code="engine_busy")
    if status == 503:
        return ApiError(503, f"The engine is unavailable: {message}.", code="engine_unavailable")
    return stalled() if status == 504 else broken(message)


def _details(body: bytes) -> dict[str, Any]:
    try:
        document = msgspec.json.decode(body)
    except (ValueError, RecursionError):
        return {"message": body[:200].decode(errors="replace").strip()}
    inner = document.get("error") or document.get("detail") or document if isinstance(document, dict) else document
    return inner if isinstance(inner, dict) else {"message": inner}
