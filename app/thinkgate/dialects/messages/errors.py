"""Errors in Anthropic's shape."""

from ...core.errors import OVERFLOW, ApiError, PromptTooLong
from ...core.json import Json

_NO_THREADS = "thread_unsupported_request"  # the code on which the SDK can go on without one
_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


def thread_refusal() -> ApiError:
    message = (
        "'thread' is not supported: the gateway keeps no threads. Send the whole conversation, as the SDK's helper "
        "does with unsupported_request_behavior='continue_unthreaded'."
    )
    return ApiError(400, message, code=_NO_THREADS, param="thread")


def error_document(error: ApiError) -> Json:
    kind = _TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
    fields: Json = {"type": kind, "message": _message(error)}
    if error.code == _NO_THREADS:
        fields["details"] = {"error_code": _NO_THREADS}
    return {"type": "error", "error": fields}


def _message(error: ApiError) -> str:
    """An overflow has Anthropic's own words, from which clients learn that they must compact, and by how much."""
    if isinstance(error, PromptTooLong):
        return f"prompt is too long: {error.tokens} tokens > {error.maximum} maximum"
    return "prompt is too long" + error.message.removeprefix(OVERFLOW) if error.code == OVERFLOW else error.message
