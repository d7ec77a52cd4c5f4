"""The two kinds of failure: one that a client is told about, and one that stops start-up."""

from typing import Any

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


class SetupError(Exception):
    """The configuration cannot work. The message says what to change."""


class ApiError(Exception):
    def __init__(self, status: int, message: str, *, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.message, self.code, self.param = status, message, code, param

    def fields(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        return {"message": self.message, "type": kind, "param": self.param, "code": self.code}


def bad_request(message: str, param: str | None = None) -> ApiError:
    return ApiError(400, message, code="invalid_value", param=param)


def unsupported(param: str, why: str) -> ApiError:
    return ApiError(400, f"'{param}' is not supported: {why}.", code="unsupported_parameter", param=param)


def bad_output(message: str) -> ApiError:
    return ApiError(502, message, code="invalid_model_output")
