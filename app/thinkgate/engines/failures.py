"""Turns whatever went wrong with an engine into an error for the client.

An engine's own words are passed on, cut to a bounded length. There are two exceptions. Its refusal of the gateway's key
may repeat the key. And a web page is a proxy's, which tells a client nothing, and may name hosts behind the gateway.
"""

import re
from typing import Any

import httpx
import msgspec

from ..core.errors import OVERFLOW, ApiError, EngineAborted

_OVERFLOW_WORDING = re.compile(
    r"context_length_exceeded|exceed_context_size|maximum context length|maximum model length|model context length"
    r"|context size|default_max_tokens|but the model takes at most|model's context length"
    r"|(exceeds|longer than) the context length"
    r"|exceeds (the )?maximum (allowed |input |sequence )?length"
    r"|(exceeds?|larger than|greater than|longer than) (the )?`?max_(num_tokens|seq_len|input_len|model_len)",
    re.IGNORECASE,
)
_LONGEST_MESSAGE = 2000  # characters
_LONGEST_PLAIN_BODY = 200  # bytes of a body that is not JSON
_MARKUP = re.compile(
    r"<(!doctype html|\?xml|html|head|body|title|h1)\b|^<(!--|\w+[ >].*</\w)", re.IGNORECASE | re.DOTALL
)


class EndedEarly(ApiError):
    """A stream that ended in good order, but with no finish reason."""

    def __init__(self) -> None:
        super().__init__(502, "The engine failed: its stream ended with no finish reason.", code="engine_error")


def broken(what: str) -> ApiError:
    return ApiError(502, f"The engine failed: {what}.", code="engine_error")


def aborted() -> EngineAborted:
    return EngineAborted(502, "The engine failed: it ended the reply with 'abort'.", code="engine_error")


def refused(what: str) -> ApiError:
    return ApiError(400, f"The engine refused the request: {what}.", code="engine_refused")


def overflow(what: str) -> ApiError:
    return ApiError(400, f"{OVERFLOW}: {what}.", code=OVERFLOW, param="messages")


def web_page() -> ApiError:
    return broken("it answered with a web page; check that `upstream` leads to the engine")


def stalled() -> ApiError:
    return ApiError(504, "The engine stalled: no token came within the time-out.", code="engine_timeout")


def from_transport(error: httpx.HTTPError) -> ApiError:
    """The error for a connection that failed."""
    if isinstance(error, httpx.ConnectError | httpx.ConnectTimeout):
        return ApiError(503, f"The engine cannot be reached ({error}).", code="engine_unavailable")
    if isinstance(error, httpx.TimeoutException):
        return stalled()
    return broken(str(error))


def from_reply(status: int, body: bytes) -> ApiError:
    """The error that an engine's reply stands for. `status` is 200 for one that came inside a stream."""
    details = _error_object(body)
    is_json = details is not None
    if details is None:
        details = {"message": body[:_LONGEST_PLAIN_BODY].decode(errors="replace").strip()}
    message = str(details.get("message") or details.get("type") or "")[:_LONGEST_MESSAGE].rstrip(".")
    if _MARKUP.search(message):
        message = ""

    if status == 200:
        return _error_for(_status_in(details), message or "it gave an error with no message", details)
    message = message or f"HTTP {status} {httpx.codes.get_reason_phrase(status)}".strip()
    if status == 502 and not is_json:  # A proxy says that it has no engine to ask.
        error = _error_for(503, message, details)
    else:
        error = _error_for(status, message, details)
    error.engine_status = status
    return error


def _error_for(status: int, message: str, details: dict[str, Any]) -> ApiError:
    if _is_overflow(status, message, details):
        return overflow(message)
    if status in (400, 413, 422):
        return refused(message)
    if status in (401, 403):
        return broken("it did not accept the gateway's key; check upstream_key")
    if status == 429:
        return ApiError(429, f"The engine is busy: {message}.", code="engine_busy")
    if status == 503:
        return ApiError(503, f"The engine is unavailable: {message}.", code="engine_unavailable")
    if status == 504:
        return stalled()
    return broken(message)


def _error_object(body: bytes) -> dict[str, Any] | None:
    """The object with the error's `message`, `type` and `code`, wherever this engine puts it. None if it is no JSON."""
    try:
        details = msgspec.json.decode(body)
    except (ValueError, RecursionError):
        return None
    if isinstance(details, dict):
        details = details.get("error") or details.get("detail") or details
    if isinstance(details, dict):
        return details
    return {"message": details}


def _status_in(details: dict[str, Any]) -> int:
    """The HTTP status that an error inside a stream gives as its code."""
    code = str(details.get("code"))
    if code.isdecimal():
        return int(code)
    return 500


def _is_overflow(status: int, message: str, details: dict[str, Any]) -> bool:
    if status >= 500 and "context size" in message.lower():
        return False  # llama.cpp says this too when other requests have filled its context
    words = f"{message} {details.get('code')} {details.get('type')}"
    return bool(_OVERFLOW_WORDING.search(words))
